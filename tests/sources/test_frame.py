"""Dtype conversion, column roles and label matching for data frames."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import eigenaxis as ea

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=list("abc"))


def test_pandas_index_column_in_arrow_table_is_not_fitted():
    subset = FRAME[FRAME["a"] > 0]
    table = pa.Table.from_pandas(subset)
    for model in (ea.fit(table, 2), ea.analyze(table, 2).model):
        assert_allclose(model.variances, ea.fit(subset, 2).variances)


@pytest.fixture(params=["pandas", "polars", "parquet"])
def convert_frame(request, tmp_path):
    def write_parquet(frame):
        frame.to_parquet(tmp_path / "t.parquet")
        return tmp_path / "t.parquet"

    if request.param == "polars":
        return pytest.importorskip("polars", exc_type=ImportError).from_pandas
    return {"pandas": pd.DataFrame, "parquet": write_parquet}[request.param]


@pytest.mark.parametrize("text", ["<0.1", "refused"])
def test_numeric_text_column_with_non_numeric_value_raises(convert_frame, text):
    data = convert_frame(FRAME.assign(level=[*map(str, range(39)), text]))
    with pytest.raises(ea.DataError, match=f'"level" holds numbers as text.*{text}'):
        ea.analyze(data)
    assert ea.analyze(data, exclude=["level"]).model.features == ("a", "b", "c")


def test_text_typed_codes_are_categorical(convert_frame):
    data = convert_frame(FRAME.assign(zone=["02134", "10001"] * 20))
    assert ea.analyze(data).categories.counts.tolist() == [20, 20]


def test_permuted_series_raises():
    series, shuffled = pd.Series(np.arange(40.0)), FRAME.sort_values("a")
    with pytest.raises(ea.OptionError, match="another order"):
        ea.fit(shuffled, weights=series)
    with pytest.raises(ea.OptionError, match="another order"):
        ea.analyze(shuffled, supplementary={"age": series})
    matched = ea.fit(shuffled, weights=series.reindex(shuffled.index))
    assert_allclose(matched.variances, ea.fit(FRAME, weights=series).variances)


def test_vector_column_expands_to_one_column_per_element(convert_frame):
    data = convert_frame(pd.DataFrame({"v": list(FRAME.to_numpy()), "w": FRAME["a"] ** 2}))
    model = ea.fit(data)
    assert model.features == ("v[0]", "v[1]", "v[2]", "w")
    assert_allclose(model.variances, ea.fit(FRAME.assign(w=FRAME["a"] ** 2)).variances)
    assert_allclose(ea.analyze(data, 3, columns=["v"]).model.variances, ea.fit(FRAME).variances)
    with pytest.raises(ea.DataError, match='row 2, column "v": the list has 1 numbers'):
        ea.fit(convert_frame(pd.DataFrame({"v": [[1.0, 2.0], [3.0, 5.0], [1.0]]})))


@pytest.mark.parametrize("dtype", ["category", object, str, "Float64", pd.SparseDtype(float)])
def test_estimator_accepts_same_dtypes_as_scikit_learn(dtype):
    from sklearn.decomposition import PCA

    frame = FRAME.astype({"b": dtype})
    expected = PCA(2).fit(FRAME).explained_variance_
    assert_allclose(ea.PCA(2).fit(frame).explained_variance_, expected)


def test_names_match_as_numbers_and_as_text():
    model = ea.fit(FRAME.set_axis([400, 410, 420], axis=1), 2)
    expected = model.transform(FRAME.to_numpy())
    for names in (["400", "410", "420"], ["400.0", "410.0", "420.0"]):
        assert_allclose(model.transform(FRAME.set_axis(names, axis=1).iloc[:, ::-1]), expected)


def test_missing_column_error_reports_count_and_similar_name():
    with pytest.raises(ea.DataError, match=r'2 of 3 are missing.*"A " differs from it only in'):
        ea.fit(FRAME).transform(FRAME.set_axis(["A ", "b", "d"], axis=1))


def test_series_transforms_as_one_row():
    model = ea.fit(FRAME, 2)
    assert_allclose(model.transform(FRAME.iloc[5, ::-1]), model.transform(FRAME).iloc[5])


def test_extra_numeric_column_in_later_batch_raises():
    with pytest.raises(ea.DataError, match='"d"'):
        ea.fit([FRAME[:20], FRAME[20:].assign(d=1.5)])


@pytest.mark.parametrize("dtype", ["Int128", "UInt128"])
def test_128_bit_integers_are_fitted_exactly(dtype):
    import polars as pl

    integers = np.random.default_rng(0).integers(1, 99, (40, 3))
    expected = np.linalg.eigvalsh(np.cov(integers.T))[::-1]
    table = pl.DataFrame(integers + 2**62).cast(getattr(pl, dtype))
    for data in (table, table.select(pl.concat_list("*")), table.select(pl.concat_arr("*"))):
        assert_allclose(ea.fit(data).variances, expected)
    weights = pl.Series([2] * 40, dtype=getattr(pl, dtype))
    assert_allclose(ea.fit(table, weights=weights).variances, expected * 78 / 79)


def test_integers_outside_int64_are_accepted_only_as_labels():
    import polars as pl

    keys = [2**100 + row * row for row in range(40)]
    table = pl.from_pandas(FRAME).with_columns(key=pl.Series(keys, dtype=pl.Int128))
    with pytest.raises(ea.DataError, match='"key" has integers outside the range of Int64'):
        ea.fit(table)
    assert list(ea.analyze(table, id="key").rows.scores.index) == list(map(str, keys))


@pytest.mark.parametrize("layout", ["tensor", "permuted tensor", "list view", "polars tensor"])
def test_tensor_columns_in_memory_are_fitted(layout):
    import polars as pl

    items = np.random.default_rng(1).normal(size=(40, 2, 3))
    items = items.mT if layout == "permuted tensor" else items
    vectors = items.reshape(40, -1)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(items)
    if layout == "list view":
        column = pa.array(vectors.tolist(), pa.list_view(pa.float64()))
    table = pa.table({"a": FRAME["a"], "e": pa.chunked_array([column[:7], column[7:]])})[1:]
    data = pl.from_arrow(table) if layout == "polars tensor" else table
    expected = np.column_stack([FRAME["a"], vectors])[1:]
    for model in (ea.fit(data, 2), ea.analyze(data, 2).model):
        assert_allclose(model.mean, expected.mean(axis=0))
        assert_allclose(model.variances, np.linalg.eigvalsh(np.cov(expected.T))[:-3:-1])


def test_numeric_struct_column_is_excluded_with_note(caplog):
    structs = pa.array([{"x": index / 2} for index in range(40)])
    analysis = ea.analyze(pa.Table.from_pandas(FRAME).append_column("s", structs), 2)
    assert analysis.model.features == ("a", "b", "c")
    assert 'nested column "s" were left out' in caplog.text
