import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import eigenaxis as ea

TABLE = pd.DataFrame(
    {
        "x": [1, 4, 2, 8, 5, 7, 3, 9],
        "a": list("uvuwvwuv"),
        "y": [2.5, 1, 0, 4, 4.5, 3, 6, 2],
        "b": list("ppqqpqqp"),
    }
)

# Eigenvalues, and the first row's coordinates, from FactoMineR's FAMD and MCA of this table.
FAMD = (
    [1.9372374521, 1.8434602322, 0.8866884663, 0.2196617465, 0.1129521029],
    [1.4667857300, 1.2832509628, 0.2228009016, 0.8412884881, 0.4405228989],
)
MCA = [0.90824829046, 0.5, 0.09175170954], [0.2958758548, 0.8660254038, 0.7041241452]


def convert_table(table, kind, directory):
    if kind == "file":
        table.to_csv(directory / "table.csv", index=False)
        return directory / "table.csv"
    if kind == "categorical":
        return table.astype({"a": "category", "b": object})
    if kind == "batches":
        return [table[:1], table[1:]]
    return (
        pytest.importorskip("polars").DataFrame(table.to_dict("list"))
        if kind == "polars"
        else table
    )


@pytest.mark.parametrize("kind", ["pandas", "categorical", "polars", "file", "batches"])
@pytest.mark.parametrize(("columns", "expected"), [("xayb", FAMD), ("ab", MCA)])
def test_famd_and_mca_match_factominer(columns, expected, kind, tmp_path):
    data = convert_table(TABLE[list(columns)], kind, tmp_path)
    model = ea.fit(data, mixed=True, ddof=0)
    assert_allclose(model.variances, expected[0], rtol=1e-8)
    assert_allclose(np.abs(np.asarray(model.transform(data))[0]), expected[1], rtol=1e-8)
    assert_allclose(ea.fit(data, mixed=True).variances, expected[0], rtol=1e-8)
    assert model.verify(data).ok


def test_saved_model_matches_columns_and_categories_by_name(tmp_path):
    model = ea.fit(TABLE, 3, mixed=True)
    assert model.features == ("x", "y", "a=u", "a=v", "a=w", "b=p", "b=q")
    model.save(tmp_path / "model.npz")
    new_data = TABLE.iloc[[5, 3], ::-1].assign(remark="text")
    scores = ea.load(tmp_path / "model.npz").transform(new_data)
    pd.testing.assert_frame_equal(scores, model.transform(TABLE).iloc[[5, 3]])
    assert_allclose(model.transform(TABLE.iloc[5]), scores.loc[5])
    with pytest.raises(ea.DataError, match='"b"'):
        model.transform(TABLE.drop(columns="b"))
    with pytest.raises(ea.EigenaxisError, match=r"names|labels"):
        model.transform(np.ones((2, 4)))


def test_unseen_category_gets_mean_scores(caplog):
    model = ea.fit(TABLE, mixed=True)
    category_scores = model.transform(TABLE.iloc[[0] * 8].assign(a=TABLE["a"].to_numpy()))
    assert_allclose(
        model.transform(TABLE[:1].assign(a="new")).iloc[0], category_scores.mean(), atol=1e-12
    )
    assert '"a" has categories that the model was not fitted on' in caplog.text


def test_missing_category_follows_missing_option():
    table = TABLE.copy()
    table.loc[[2, 4], "a"] = None
    with pytest.raises(ea.DataError, match='row 2, column "a": the value is missing'):
        ea.fit(table, 2, mixed=True)
    for missing, equivalent in (("drop", table.dropna()), ("impute", table.fillna("z"))):
        model = ea.fit(table, 2, mixed=True, missing=missing)
        assert_allclose(model.variances, ea.fit(equivalent, 2, mixed=True).variances)


def test_weights_equal_repeated_rows():
    weights = np.arange(1, 9)
    repeated = ea.fit(TABLE.loc[TABLE.index.repeat(weights)], mixed=True)
    assert_allclose(ea.fit(TABLE, mixed=True, weights=weights).variances, repeated.variances)


def test_mixed_without_categorical_column_raises():
    numbers = TABLE[["x", "y"]]
    for data in (numbers, numbers.to_numpy()):
        with pytest.raises(ea.OptionError, match=r"needs a categorical column.* scale=True"):
            ea.fit(data, mixed=True)
    assert_allclose(ea.fit(numbers, scale=True).variances, np.linalg.eigvalsh(numbers.corr())[::-1])


def test_unique_valued_categorical_column_raises():
    with pytest.raises(ea.DataError, match='column "remark" has 8 categories in 8 rows'):
        ea.fit(TABLE.assign(remark=list("stuvwxyz")), mixed=True)


def test_options_conflicting_with_mixed_raise():
    for options in ({"top": 2}, {"center": False}, {"scale": "pareto"}):
        with pytest.raises(ea.OptionError, match="own rule"):
            ea.fit(TABLE, mixed=True, **options)


@pytest.mark.parametrize(
    "categories", [(False, True), (1.0, 2.0), ("1.50", "2"), ("FALSE", "TRUE")]
)
def test_categories_match_between_frame_and_file(categories, tmp_path):
    table = TABLE.assign(b=pd.Categorical(TABLE["b"].map(dict(zip("pq", categories, strict=True)))))
    table.to_csv(path := tmp_path / "table.csv", index=False)
    expected = ea.fit(TABLE, 3, mixed=True).transform(TABLE)
    for fitted in (table, path):
        model = ea.analyze(fitted, 3, mixed=True, categorical=["b"]).model
        for new_data in (table, path, pd.read_csv(path)):
            assert_allclose(model.transform(new_data), expected, atol=1e-12)


def test_numerically_equal_categories_stay_distinct():
    table = TABLE.assign(a=TABLE["a"].map({"u": "7", "v": "007", "w": "x"}).astype("category"))
    model, baseline = ea.fit(table, 3, mixed=True), ea.fit(TABLE, 3, mixed=True)
    assert_allclose(model.transform(table), baseline.transform(TABLE), atol=1e-12)
    unseen = model.transform(table.assign(a="7.0"))
    assert_allclose(unseen, baseline.transform(TABLE.assign(a="z")), atol=1e-12)
