"""Column roles are the same in every file format and for a frame."""

import bz2
import gzip
import lzma
import pickle
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal

import eigenaxis as ea

ROW_COUNT = 36
RNG = np.random.default_rng(0)
NUMBERS = pd.DataFrame(RNG.normal(10, 2, (ROW_COUNT, 3)).round(3), columns=["mass", "span", "tilt"])
MEASUREMENTS = {
    "Age": np.arange(1, ROW_COUNT + 1),
    "Years": RNG.integers(1, 30, ROW_COUNT),
    "birth_year": RNG.integers(1940, 2000, ROW_COUNT),
    "lipid": np.sort(RNG.integers(100, 200, ROW_COUNT)),
    "school": RNG.integers(8, 18, ROW_COUNT),
    "index": RNG.normal(100, 5, ROW_COUNT).round(2),
    "day": np.tile([3, 14, 28], ROW_COUNT // 3),
}
LABELS = {
    "Unnamed: 0": np.arange(ROW_COUNT),
    "rownames": np.arange(1, ROW_COUNT + 1),
    "ID": np.repeat(np.arange(ROW_COUNT // 2), 2),
    "patient_id": RNG.permutation(ROW_COUNT) * 977 + 5,
    "SubjectNo": RNG.integers(1, 9, ROW_COUNT),
    "Chick": np.repeat(np.arange(1, 13), 3),
    "year": RNG.integers(2007, 2010, ROW_COUNT),
    "Month": np.tile(np.arange(1, 13), 3),
    "date": 45000 + np.arange(ROW_COUNT) * 7,
    "wait": RNG.choice(["<6m", ">6m"], ROW_COUNT),
    "children": np.tile(["0", "1", "2", "3+"], ROW_COUNT // 4),
    "smokes": RNG.random(ROW_COUNT) > 0.5,
    "site": [f"site {index}" for index in range(ROW_COUNT)],
}


def require_fastexcel():
    pytest.importorskip("fastexcel", exc_type=ImportError)


def iter_formats(frame, directory):
    yield frame
    yield pa.Table.from_pandas(frame, preserve_index=False)
    frame.to_csv(directory / "t.csv", index=False)
    frame.to_csv(directory / "t.txt", index=False, sep=";", decimal=",", float_format="%.4f")
    frame.to_parquet(directory / "t.parquet", index=False)
    frame.to_feather(directory / "t.feather")
    for name, codec in (("gz", gzip), ("bz2", bz2), ("xz", lzma)):
        (directory / f"t.{name}").write_bytes(
            codec.compress(
                (directory / "t.csv").read_bytes(), **({} if name == "xz" else {"compresslevel": 1})
            )
        )
    yield from sorted(directory.iterdir())
    require_fastexcel()
    frame.to_excel(directory / "t.xlsx", index=False)
    frame.to_excel(directory / "low.xlsx", index=False, startrow=2)
    yield from (directory / "t.xlsx", directory / "low.xlsx")


@pytest.mark.parametrize("seed", range(8))
def test_result_is_invariant_to_format(tmp_path, seed):
    rng = np.random.default_rng(seed)
    extra = {name: cells for name, cells in (MEASUREMENTS | LABELS).items() if rng.random() < 0.5}
    frame = NUMBERS.assign(**extra, blank=np.nan)
    frame = frame[rng.permutation(frame.columns)]
    fitted = [name for name in frame if name not in (*LABELS, "blank")]
    frame[fitted] = frame[fitted].where(frame.index.to_series() != 20, axis=0)
    if not extra.keys() & LABELS.keys():
        frame["site"] = LABELS["site"]
    expected = np.linalg.eigvalsh(frame[fitted].dropna().corr())[::-1][:2]
    roles = None
    for data in iter_formats(frame, tmp_path):
        analysis = ea.analyze(data, 2, scale=True)
        assert (list(analysis.model.features), analysis.model.n_samples) == (
            fitted,
            ROW_COUNT - 1,
        ), data
        assert_allclose(analysis.model.variances, expected, rtol=1e-9)
        assert analysis.reading.roles == (roles := roles or analysis.reading.roles), data
        assert analysis.reading.empty_rows == [20]
        assert 'Column "blank" is empty, and was left out.' in analysis.reading.notes


def test_year_is_categorical_unless_in_numeric_option(tmp_path):
    frame = NUMBERS.assign(year=LABELS["year"], dose=np.tile([0.5, 2], ROW_COUNT // 2))
    for data in iter_formats(frame, tmp_path):
        analysis = ea.analyze(data, categorical=["dose"])
        assert analysis.model.features == ("mass", "span", "tilt")
        assert any('numeric=["year"]' in note for note in analysis.reading.notes)
        categories = {
            (name, float(str(category).replace(",", ".")))
            for name, category in analysis.categories.counts.index
        }
        assert categories == {
            ("year", 2007),
            ("year", 2008),
            ("year", 2009),
            ("dose", 0.5),
            ("dose", 2),
        }
        assert ea.analyze(data, numeric=["year"]).model.features == tuple(frame)
    assert ea.fit(ea.File(tmp_path / "t.csv", numeric="year")).features == tuple(frame)


LONG_ROW_COUNT = 120
# (values, is_label). The test gives each column a neutral name, so only the values decide.
VALUE_INFERENCE_CASES = {
    "ids with dropouts": (np.delete(np.arange(501, 651), np.s_[::5]), True),
    "panel key": (np.repeat(np.cumsum(RNG.integers(1, 90, 30)), 4), True),
    "six equal groups": (np.repeat(np.arange(1, 7), 20), True),
    "cyclic counter": (np.tile(np.arange(1, 11), 12), True),
    "repeated years": (np.tile(np.arange(1981, 2011), 4), True),
    "fractional years": ((1990 + np.arange(LONG_ROW_COUNT) / 12).round(3), True),
    "ranks": (RNG.permutation(LONG_ROW_COUNT) + 1, False),
    "sorted counts": (np.sort(RNG.poisson(30, LONG_ROW_COUNT)), False),
    "sorted ordinal scale": (np.sort(RNG.binomial(4, 0.4, LONG_ROW_COUNT) + 1), False),
    "cumulative sum": (np.cumsum(RNG.integers(1, 30, LONG_ROW_COUNT)), False),
    "factor settings": (np.repeat(np.arange(1, 31) * 5, 4), False),
    "sorted sizes near 1900": (np.sort(RNG.normal(1900, 15, LONG_ROW_COUNT).astype(int)), False),
}


@pytest.mark.parametrize("case", VALUE_INFERENCE_CASES)
def test_identifiers_are_distinguished_from_measurements(tmp_path, case):
    cells, is_label = VALUE_INFERENCE_CASES[case]
    frame = pd.DataFrame({"kiln": cells, "mass": np.sin(np.arange(LONG_ROW_COUNT))})
    frame.to_csv(tmp_path / "t.csv")
    frame.to_parquet(tmp_path / "t.parquet")
    for data in (frame, *tmp_path.iterdir()):
        assert ("kiln" not in ea.analyze(data, 1).model.features) == is_label, data


def test_group_constant_panel_variable_is_fitted():
    income = VALUE_INFERENCE_CASES["panel key"][0]
    for key in (np.repeat(np.arange(30), 4), np.repeat([f"p{index}" for index in range(30)], 4)):
        frame = pd.DataFrame(
            {"id": key, "income": income, "mass": np.sin(np.arange(LONG_ROW_COUNT))}
        )
        assert ea.analyze(frame).model.features == ("income", "mass")


def test_time_column_is_label_only_for_year_series():
    for start, fitted in ((1961, False), (0, True)):
        frame = NUMBERS.assign(
            time=start + np.arange(ROW_COUNT) / 4, birth_year=1950 + np.arange(ROW_COUNT)
        )
        features = ea.analyze(frame).model.features
        assert ("time" in features, "birth_year" in features) == (fitted, True)


def test_parts_may_differ_in_number_format(tmp_path):
    for index, decimal in enumerate("..,."):
        part = NUMBERS[9 * index : 9 * index + 9]
        part.to_csv(tmp_path / f"{index}.csv", sep=";", decimal=decimal, index=False)
    assert_array_equal(ea.analyze(tmp_path).imputed, NUMBERS)


def test_transposed_index_name_ignores_corner_cell(tmp_path):
    NUMBERS.rename(index="g{}".format).to_csv(path := tmp_path / "t.csv", index_label="gene")
    scores = ea.analyze(ea.File(path, transpose=True), 1).rows.scores
    assert (scores.index.name, list(scores.index)) == ("sample", list(NUMBERS))


def test_fit_uses_all_columns_of_in_memory_frame():
    frame = NUMBERS.assign(year=LABELS["year"], ID=LABELS["ID"], smokes=LABELS["smokes"])
    assert ea.fit(frame).features == tuple(frame)


def test_zero_padded_column_is_reported_and_can_be_fitted(tmp_path):
    bearings = np.arange(ROW_COUNT) * 9
    NUMBERS.assign(bearing=[f"{value:03}" for value in bearings]).to_csv(path := tmp_path / "t.csv")
    assert 'numeric=["bearing"]' in ea.analyze(path).reading.notes[0]
    assert_array_equal(ea.analyze(path, numeric=["bearing"]).imputed["bearing"], bearings)


@pytest.mark.parametrize("write", [pd.DataFrame.to_parquet, pd.DataFrame.to_feather])
def test_categoricals_and_periods_are_labels_in_typed_file(tmp_path, write):
    months = pd.period_range("2031-01", periods=ROW_COUNT, freq="M")
    write(NUMBERS.assign(dose=pd.Categorical([1, 5, 10] * 12), when=months), path := tmp_path / "t")
    analysis = ea.analyze(path)
    assert analysis.model.features == ("mass", "span", "tilt")
    assert (
        analysis.rows.scores.index[1] == "2031-02"
        and analysis.categories.counts["dose"].tolist() == [12] * 3
    )


def test_period_without_pandas_metadata_is_label(tmp_path):
    table = pa.table(NUMBERS.assign(when=pd.PeriodIndex(["2031-01", "2040-07"] * 18, freq="M")))
    pq.write_table(table.replace_schema_metadata(None), path := tmp_path / "t.parquet")
    # In this process, pandas has registered its extension types already.
    script = "import sys, eigenaxis; print(*eigenaxis.fit(sys.argv[1]).features)"
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert output.split() == ["mass", "span", "tilt"]


def test_nested_fields_do_not_shift_parquet_columns(tmp_path):
    nested = pa.array([{"a": 1, "b": [2, 3]}] * ROW_COUNT)
    table = pa.table({"meta": nested, "none": pa.nulls(ROW_COUNT, pa.float64()), **NUMBERS})
    pq.write_table(table, path := tmp_path / "t.parquet")
    assert_allclose(ea.fit(path).variances, ea.fit(NUMBERS).variances)


def test_hive_partitions_are_labels(tmp_path):
    frame = NUMBERS.assign(batch=np.repeat([7, 8], 18), site=np.repeat(["a b", "c/d"], 18))
    frame.to_parquet(tmp_path / "t", partition_cols=["batch", "site"], index=False)
    analysis = ea.analyze(tmp_path / "t")
    assert_array_equal(analysis.imputed, NUMBERS)
    assert_array_equal(analysis.rows.labels, frame[["batch", "site"]].astype(str))


def test_workbook_preserves_text_ids_and_numeric_precision(tmp_path):
    require_fastexcel()
    ids = ["1E3", "1.10", "1.1", *map(str, range(3, ROW_COUNT))]
    tiny = NUMBERS * np.pi * 1e-12
    mixed = tiny.astype(object)
    mixed.loc[4, "span"], tiny.loc[4, "span"] = "0.5", 0.5
    with pd.ExcelWriter(path := tmp_path / "t.xlsx", engine="openpyxl") as book:
        NUMBERS[:5].to_excel(book, sheet_name="lookup")
        mixed.assign(clone=ids).to_excel(book, sheet_name="data", index=False)
        book.sheets["lookup"].sheet_state, book.book.active = "hidden", 1
    table = ea.analyze(path, scale=True).imputed
    assert table.index.tolist() == ids
    assert_allclose(table, tiny, rtol=1e-15)


def test_headerless_workbook_retains_first_row_and_drops_total(tmp_path):
    require_fastexcel()
    numbers = NUMBERS.to_numpy() * np.pi
    rows = pd.DataFrame([*numbers, numbers.sum(axis=0)])
    rows.to_excel(path := tmp_path / "t.xlsx", header=False, index=False)
    assert_allclose(ea.analyze(path).imputed, numbers, rtol=1e-15)


@pytest.mark.parametrize("mode", ["r", "a"])
def test_already_open_hdf5_file_is_readable(tmp_path, mode):
    with h5py.File(path := tmp_path / "t.h5", "w") as store:
        store.create_dataset("x", data=NUMBERS, chunks=True)
    with h5py.File(path, mode):
        assert_allclose(ea.fit(path).variances, ea.fit(NUMBERS).variances)


@pytest.mark.parametrize("extension", ["sav", "dta", "xpt"])
def test_statistical_files_preserve_missing_codes_and_value_labels(tmp_path, extension):
    pyreadstat = pytest.importorskip("pyreadstat", exc_type=ImportError)
    frame, path = NUMBERS.assign(arm=[1, 2] * 18), str(tmp_path / f"t.{extension}")
    labels = {"variable_value_labels": {"arm": {1: "drug", 2: "placebo"}, "mass": {99: "refused"}}}
    frame.loc[3, "mass"] = 99 if extension == "sav" else np.nan
    if extension == "sav":
        pyreadstat.write_sav(frame, path, missing_ranges={"mass": [99]}, **labels)
    elif extension == "dta":
        pyreadstat.write_dta(frame, path, variable_value_labels={"arm": {1: "drug", 2: "placebo"}})
    else:
        pyreadstat.write_xport(frame.drop(columns="arm"), path)
    analysis = ea.analyze(path, 2, missing="drop")
    assert_allclose(analysis.model.variances, ea.fit(NUMBERS.drop(index=3), 2).variances)
    if extension != "xpt":
        assert analysis.rows.labels["arm"].tolist()[:2] == ["drug", "placebo"]
        assert ea.analyze(path, numeric=["arm"]).imputed["arm"].tolist()[:2] == [1, 2]


def test_matlab_matrix_is_not_transposed(tmp_path):
    scipy.io.savemat(path := tmp_path / "t.mat", {"X": NUMBERS.to_numpy(), "note": "made up"})
    assert_array_equal(ea.analyze(path).imputed, NUMBERS)


def test_unsupported_format_error_names_format(tmp_path, write_file):
    with h5py.File(matlab := tmp_path / "t.mat", "w", userblock_size=512) as store:
        store["X"] = NUMBERS.T
    with matlab.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    with h5py.File(netcdf := tmp_path / "t.nc", "w") as store:
        store["X"], store.attrs["_NCProperties"] = NUMBERS, "version=2"
    with zipfile.ZipFile(archive := tmp_path / "t.zip", "w") as members:
        members.writestr("t.csv", NUMBERS.to_csv())
    (tmp_path / "delta" / "_delta_log").mkdir(parents=True)
    NUMBERS.to_parquet(tmp_path / "delta" / "part-0.parquet")
    (tmp_path / "zarr").mkdir()
    write_file("{}", "zarr/zarr.json")
    vcf = b"##fileformat=VCFv4.2\n#CHROM\tPOS\tQUAL\n1\t5\t9\n1\t8\t3\n2\t9\t4\n"
    for path, name in (
        (matlab, "MATLAB 7.3"),
        (netcdf, "NetCDF"),
        (write_file(b"CDF\x01" + bytes(40), "old.nc"), "NetCDF"),
        (archive, "zip archive"),
        (tmp_path / "delta", "Delta table"),
        (tmp_path / "delta" / "*.parquet", "Delta table"),
        (tmp_path / "zarr", "zarr"),
        (write_file(vcf, "t.vcf"), "VCF"),
        (write_file(gzip.compress(vcf), "t.vcf.gz"), "VCF"),
        (write_file(pickle.dumps(NUMBERS), "t.pkl"), "pickle"),
        (write_file(NUMBERS.to_json(), "t.json"), "JSON"),
    ):
        with pytest.raises(ea.DataError, match=f"is an? .*{name}"):
            ea.fit(path)


def test_workbook_with_numbers_stored_as_text_is_fitted(tmp_path):
    require_fastexcel()
    frame = NUMBERS.assign(count=MEASUREMENTS["Years"])
    frame.astype(str).to_excel(path := tmp_path / "t.xlsx", index=False)
    assert_array_equal(ea.analyze(path).imputed, frame)


def test_column_that_is_empty_in_first_part_takes_its_role_from_later_part(write_file):
    paths = [
        write_file("x,y,dose,site\n1.5,2.5,,\n2.5,0.5,,\n4.5,3.5,,\n", "first.csv"),
        write_file("site,dose,y,x\nN,0.5,1.5,3.5\nS,2.5,4.5,0.5\nN,1.0,2.0,2.0\n", "second.csv"),
    ]
    model = ea.fit(paths, missing="mean")
    assert model.features == ("x", "y", "dose")
    assert model.mean.tolist() == pytest.approx([14.5 / 6, 14.5 / 6, 4 / 3])
