"""Joining covariates to rows by name, and testing their association with the components."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import eigenaxis as ea

RANDOM = np.random.default_rng(0)
NAMES = pd.Index([f"s{number}" for number in range(24)], name="sample")
SHEET = pd.DataFrame(
    {"condition": list("cab") * 8, "batch": list("uuvv") * 6, "age": RANDOM.normal(50, 9, 24)},
    NAMES,
)
DATA = pd.DataFrame(RANDOM.normal(size=(24, 5)), NAMES, list("ABCDE"))
DATA["A"] += 9 * (SHEET.condition == "a")
SORTED = SHEET.sort_values("condition")


@pytest.fixture(params=["frame", "column", "file", "transposed"])
def data(request, tmp_path):
    path = tmp_path / "data.csv"
    (DATA.T if request.param == "transposed" else DATA).to_csv(path)
    kinds = {"frame": DATA, "column": DATA.reset_index(), "file": path}
    return kinds.get(request.param, ea.File(path, transpose=True))


def test_labelled_series_is_matched_by_name(data):
    a = ea.analyze(data, 2, supplementary={"condition": SORTED.condition})
    assert a.rows.labels.condition.tolist() == SHEET.condition.tolist()


def test_labelled_weights_are_matched_by_name(data):
    actual, expected = (
        ea.analyze(data, 2, weights=SORTED.age),
        ea.analyze(DATA, 2, weights=SHEET.age),
    )
    assert_allclose(actual.variance, expected.variance)


def test_series_with_ambiguous_labels_is_rejected(data):
    typo = SORTED.condition.rename({"s3": "S3"})
    with pytest.raises(ea.OptionError, match="'s3'"):
        ea.analyze(data, 2, supplementary={"condition": typo})
    numbered = SHEET.reset_index().sort_values("condition").condition
    for rows in (DATA, DATA.to_numpy()):
        with pytest.raises(ea.OptionError, match="to_numpy"):
            ea.analyze(rows, 2, supplementary={"condition": numbered})


def test_supplementary_series_is_read_as_column_names():
    assert ea.analyze(DATA, 2, supplementary=pd.Series(["A"])).model.features == tuple("BCDE")
    with pytest.raises(ea.DataError, match='"c"'):
        ea.analyze(DATA, 2, supplementary=SHEET.condition)


def test_unlabelled_values_are_matched_by_position():
    for rows, values in [(DATA.to_numpy(), SORTED.batch), (DATA, pd.Series(SORTED.batch.tolist()))]:
        a = ea.analyze(rows, 2, supplementary={"batch": values})
        assert a.rows.labels.batch.tolist() == SORTED.batch.tolist()


@pytest.mark.parametrize("as_file", [False, True])
def test_empty_row_is_dropped_from_covariates(as_file, tmp_path):
    frame = DATA.mask(np.outer(NAMES == "s4", [True] * 5))
    frame.to_csv(tmp_path / "data.csv")
    covariates = {"listed": SHEET.age.tolist(), "labelled": SORTED.age}
    rows = tmp_path / "data.csv" if as_file else frame
    a = ea.analyze(rows, 2, supplementary=covariates, samples=SORTED, weights=SORTED.age)
    for name in ("listed", "labelled", "age"):
        assert_allclose(a.rows.labels[name], SHEET.age.drop("s4"))


def test_covariates_align_across_dask_partitions():
    frame = pytest.importorskip("dask.dataframe").from_pandas(DATA.reset_index(drop=True), 3)
    a = ea.analyze(frame, 2, supplementary={"age": SHEET.age.to_numpy()})
    assert_allclose(a.rows.labels.age, SHEET.age)


@pytest.mark.parametrize("kind", ["index", "column", "polars", "path"])
def test_join_is_independent_of_sheet_order(data, kind, tmp_path):
    flat = SORTED.rename_axis("name").reset_index().iloc[:, ::-1]
    flat.to_csv(tmp_path / "sheet.csv", index=False)
    sheet = {"index": SORTED, "column": flat}.get(kind, tmp_path / "sheet.csv")
    if kind == "polars":
        sheet = pytest.importorskip("polars").from_pandas(flat)
    a = ea.analyze(data, 2, samples=sheet, supplementary=["batch"])
    assert a.rows.labels.condition.tolist() == SHEET.condition.tolist()
    assert_allclose(a.rows.labels.age, SHEET.age)
    assert a.unmatched == ((), ())


def test_unmatched_names_are_reported():
    a = ea.analyze(DATA, 2, samples=SORTED.rename({"s3": "S3"}))
    assert a.unmatched == (("s3",), ("S3",))
    assert "'s3'" in repr(a) and "'S3'" in repr(a)
    assert a.rows.labels.isna().all(axis=1).tolist() == (NAMES == "s3").tolist()


def test_reordered_sheet_is_joined_by_integer_index():
    sheet = SHEET.reset_index(drop=True).sort_values("age")
    a = ea.analyze(DATA.reset_index(drop=True), 2, samples=sheet)
    assert_allclose(a.rows.labels.age, SHEET.age)


def test_numbered_samples_match_as_text_or_as_numbers():
    sheet = SHEET.reset_index(drop=True).assign(id=np.arange(1.0, 25)).sample(24, random_state=0)
    a = ea.analyze(DATA.set_axis([str(n) for n in range(1, 25)]), 2, samples=sheet)
    assert_allclose(a.rows.labels.age, SHEET.age)


@pytest.mark.parametrize(
    ("rows", "sheet", "message"),
    [
        (DATA, SHEET.rename(str.upper), "0 of the data's 24"),
        (DATA, pd.concat([SHEET, SHEET[2:3]]), "'s2' occurs more than once"),
        (DATA.to_numpy(), SHEET, "no names"),
        (DATA.reset_index(drop=True), SORTED.reset_index(), "no names"),
        (DATA, [1, 2], "data frame"),
    ],
)
def test_unjoinable_sheet_is_rejected(rows, sheet, message):
    with pytest.raises(ea.EigenaxisError, match=message):
        ea.analyze(rows, 2, samples=sheet)


def test_associations_match_scipy_on_observed_rows():
    a = ea.analyze(DATA, 3, samples=SORTED.drop("s5").assign(site="one"))
    associations, sheet = a.associations, SHEET.drop("s5")
    assert associations.index.unique("covariate").tolist() == ["condition", "batch", "age"]
    for component, scores in a.rows.scores.drop("s5").items():
        groups = [group for _, group in scores.groupby(sheet.condition)]
        f, p = stats.f_oneway(*groups)
        row = associations.loc["condition", component]
        assert (row.statistic, row.value, row.p) == pytest.approx(("eta2", f / (f + 10), p))
        r, p = stats.pearsonr(sheet.age, scores)
        row = associations.loc["age", component]
        assert (row.statistic, row.value, row.p) == pytest.approx(("r", r, p))
    assert_allclose(associations.p_adjusted, stats.false_discovery_control(associations.p))
    assert ea.analyze(DATA, 2).associations.empty


@pytest.mark.parametrize(
    "text",
    [
        "sample,condition\n{rows}",
        "\ufeffsample;condition\r\n{rows}",
        ",condition\n{rows}",
        "sample,condition,dose\n{rows}",
    ],
)
@pytest.mark.parametrize("pattern", ["s{}", "{:03}", "{}"])
def test_sheet_is_joined_across_csv_dialects(text, pattern, tmp_path):
    names = [pattern.format(number + 1) for number in range(24)]
    DATA.set_axis(names).to_csv(tmp_path / "data.csv", index_label="id")
    separator = ";" if ";" in text else ","
    doses = [[str(index) if index % 5 else ""] if "dose" in text else [] for index in range(24)]
    lines = [
        separator.join([names[index], SHEET.condition.iloc[index], *doses[index]])
        for index in range(24)
    ]
    (tmp_path / "sheet.csv").write_text(text.format(rows="\n".join(lines[::-1])), "utf-8")
    a = ea.analyze(tmp_path / "data.csv", 2, id="id", samples=tmp_path / "sheet.csv")
    assert a.rows.labels.condition.tolist() == SHEET.condition.tolist()


BATCHES = SHEET.assign(batch=np.tile([10, 1, 2], 8), visits=np.arange(24) % 13)


@pytest.mark.parametrize("kind", ["frame", "float", "nullable", "path"])
def test_low_cardinality_integers_are_tested_as_categories(kind, tmp_path):
    BATCHES.to_csv(tmp_path / "sheet.csv")
    sheet = {
        "frame": BATCHES,
        "float": BATCHES.astype({"batch": float}),
        "nullable": BATCHES.convert_dtypes(),
        "path": tmp_path / "sheet.csv",
    }[kind]
    analysis = ea.analyze(DATA, 2, samples=sheet)
    groups = [group for _, group in analysis.rows.scores.PC1.groupby(BATCHES.batch)]
    tests = analysis.associations.xs("PC1", level="component")
    assert tests.p["batch"] == pytest.approx(stats.f_oneway(*groups).pvalue)
    assert tests.statistic["visits"] == "r"
    assert analysis.categories.counts["batch"].to_dict() == {"1": 8, "2": 8, "10": 8}
    assert 'numeric=["batch"]' in repr(analysis)


def test_numeric_keeps_sheet_column_quantitative(data):
    analysis = ea.analyze(data, 2, samples=BATCHES, numeric=["batch"])
    expected = stats.pearsonr(BATCHES.batch, analysis.rows.scores.PC1).pvalue
    assert analysis.associations.p["batch", "PC1"] == pytest.approx(expected)
    assert "categories" not in repr(analysis)


def test_integer_codes_beyond_float_precision_stay_distinct():
    sheet = SHEET.assign(plate=10**17 + np.arange(24) % 2)
    counts = ea.analyze(DATA, 2, samples=sheet).categories.counts["plate"]
    assert counts.to_dict() == {str(10**17): 12, str(10**17 + 1): 12}
