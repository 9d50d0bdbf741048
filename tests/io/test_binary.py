"""Each file format gives the same result as the array that was written to it."""

import subprocess
import sys

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse as sp
from numpy.testing import assert_allclose
from oracle import ROUTES, assert_contract, generate_with_spectrum

import eigenaxis as ea
from eigenaxis.io import caching

DATA = generate_with_spectrum(90, 12, 0.7 ** np.arange(12)).round(6) * (
    np.arange(90 * 12).reshape(90, 12) % 5 < 2
)
FRAME = pd.DataFrame(DATA, [f"cell{row}" for row in range(90)]).add_prefix("gene")


def write_hdf5(path, **datasets):
    with h5py.File(path, "w") as store:
        for name, values in datasets.items():
            store.create_dataset(name, data=values, compression="gzip")


def write_h5ad(path, values):
    anndata.AnnData(values, FRAME[[]], FRAME.T[[]]).write_h5ad(path)


def write_arrow_stream(path):
    table = pa.table(FRAME)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 25)


def write_workbook(path):
    pytest.importorskip("fastexcel", exc_type=ImportError)
    FRAME.to_excel(path)


def write_parts(path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    for number in range(10):
        order = slice(None, None, -1 if number % 2 else 1)
        FRAME.iloc[9 * number : 9 * number + 9, order].to_parquet(path / f"{number + 5}.parquet")


LABELLED_WRITERS = {
    "t.parquet": lambda path: FRAME.to_parquet(path, row_group_size=25),
    "t.feather": FRAME.to_feather,
    "t.arrows": write_arrow_stream,
    "t.xlsx": write_workbook,
    "t.csv": FRAME.to_csv,
    "parts": write_parts,
    "dense.h5ad": lambda path: write_h5ad(path, DATA),
    "csr.h5ad": lambda path: write_h5ad(path, sp.csr_matrix(DATA)),
    "csc.h5ad": lambda path: write_h5ad(path, sp.csc_matrix(DATA)),
}
WRITERS = LABELLED_WRITERS | {
    "t.npy": lambda path: np.save(path, DATA),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(DATA, ">f8")),
    "dense.npz": lambda path: np.savez_compressed(path, DATA),
    "csr.npz": lambda path: sp.save_npz(path, sp.csr_array(DATA)),
    "csc.npz": lambda path: sp.save_npz(path, sp.csc_array(DATA), compressed=False),
    "coo.npz": lambda path: sp.save_npz(path, sp.coo_array(DATA)),
    "sparse.mtx": lambda path: scipy.io.mmwrite(path, sp.coo_array(DATA)),
    "dense.mtx": lambda path: scipy.io.mmwrite(path, DATA),
    "t.h5": lambda path: write_hdf5(path, table=DATA),
}


@pytest.fixture(params=["cached", "streamed"])
def cache_mode(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(caching, "get_memory_budget", lambda: 0)


@pytest.mark.parametrize("name", WRITERS)
def test_file_meets_contract_on_every_route(tmp_path, name, cache_mode):
    WRITERS[name](path := tmp_path / name)
    for route in ROUTES:
        model = ea.fit(path, 3, solver=route)
        assert_contract(model, DATA)
    assert_allclose(model.transform(path), model.transform(DATA), atol=1e-12)
    if name != "parts":  # parts are transposed separately, and these have different row labels
        assert_contract(ea.fit(ea.File(path, transpose=True), 3), DATA.T)


@pytest.mark.parametrize("name", LABELLED_WRITERS)
def test_row_and_column_names_are_preserved(tmp_path, name, cache_mode):
    LABELLED_WRITERS[name](path := tmp_path / name)
    analysis = ea.analyze(path, 2)
    assert analysis.rows.scores.index.tolist() == FRAME.index.tolist()
    assert analysis.columns.loadings.index.tolist() == FRAME.columns.tolist()


@pytest.mark.parametrize("name", sorted(WRITERS.keys() - {"parts", "t.csv"}))
def test_truncated_file_raises(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ea.DataError, match=name):
        ea.fit(path)


@pytest.mark.parametrize("compat", ["0.13", "0.14"])  # dataframe encodings 0.2.0 and 0.3.0
def test_h5ad_annotations_become_labels(tmp_path, monkeypatch, compat):
    monkeypatch.setattr("eigenaxis.io.binary.hdf5._CHUNK_ROWS", 40)
    depth = pd.array([None, *range(89)], "Int64")
    rows = FRAME[[]].assign(kind=pd.Categorical(list("abc") * 30), depth=depth, size=DATA[:, 0])
    rows = rows.assign(
        dose=pd.Categorical([None, 5, 10] * 30), row=[f"r{index}" for index in range(90)]
    )
    anndata.AnnData(DATA, rows).write_h5ad(tmp_path / "t.h5ad", compat=compat)
    labels = ea.analyze(tmp_path / "t.h5ad", 2).rows.labels
    assert labels["kind"].tolist() == list("abc") * 30
    assert labels["dose"].fillna("").tolist() == ["", "5", "10"] * 30
    assert labels.index.tolist() == rows.index.tolist() and labels["row.1"].iloc[1] == "r1"
    assert_allclose(labels[["depth", "size"]], rows[["depth", "size"]].astype(float))


def test_default_h5ad_layout_does_not_import_anndata(tmp_path, monkeypatch):
    obs = FRAME[[]].assign(kind=pd.Categorical(list("abc") * 30), is_kept=True)
    anndata.AnnData(DATA, obs, layers={"counts": 2 * DATA}).write_h5ad(path := tmp_path / "t.h5ad")
    monkeypatch.setitem(sys.modules, "anndata", None)
    analysis = ea.analyze(ea.File(path, dataset="counts"), 2)
    assert analysis.rows.labels["kind"].tolist() == list("abc") * 30
    assert_allclose(analysis.model.mean, 2 * DATA.mean(axis=0))


def test_h5ad_without_declared_encodings_is_read(tmp_path):
    with h5py.File(path := tmp_path / "t.h5ad", "w") as store:
        store["X"] = DATA
        for key, names in (("obs", FRAME.index), ("var", FRAME.columns)):
            store[f"{key}/_index"] = np.array(names, "S")
            store[key].attrs["_index"] = "_index"
    assert ea.fit(path, 2).features == tuple(FRAME.columns)


def test_categories_in_dataframe_encoding_0_1_0_are_decoded(tmp_path):
    with h5py.File(path := tmp_path / "t.h5ad", "w") as store:
        store["X"] = DATA
        for key, names in (("obs", FRAME.index), ("var", FRAME.columns)):
            group = store.create_group(key)
            group["_index"] = np.array(names, h5py.string_dtype())
            group.attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0"})
            group.attrs.update({"_index": "_index", "column-order": ["kind"] * (key == "obs")})
        store["obs/__categories/kind"] = np.array(["B cell", "T cell"], h5py.string_dtype())
        store["obs/kind"] = np.array([1, 0, -1] * 30, np.int8)
        store["obs/kind"].attrs["categories"] = store["obs/__categories/kind"].ref
    analysis = ea.analyze(path, 2)
    assert analysis.rows.labels["kind"].fillna("").tolist() == ["T cell", "B cell", ""] * 30
    assert analysis.model.features == tuple(FRAME.columns)


@pytest.mark.parametrize("compat", ["0.13", "0.14"])
@pytest.mark.parametrize(
    ("dataset", "factor"),
    [(None, 1), ("counts", 2), ("layers/counts", 2), ("obsm/emb", 3), ("emb", 3), ("raw", 4)],
)
def test_h5ad_matrix_is_selected_by_name(tmp_path, compat, dataset, factor):
    adata = anndata.AnnData(DATA, layers={"counts": 2 * DATA}, obsm={"emb": 3 * DATA})
    adata.raw = anndata.AnnData(4 * DATA)
    adata.write_h5ad(path := tmp_path / "t.h5ad", compat=compat)
    assert_allclose(ea.fit(ea.File(path, dataset=dataset), 2).mean, factor * DATA.mean(axis=0))
    with pytest.raises(ea.DataError, match='"layers/counts", "obsm/emb"'):
        ea.fit(ea.File(path, dataset="absent"))


def test_parquet_preserves_float32_and_nulls_are_missing(tmp_path):
    FRAME.astype(np.float32).to_parquet(path := tmp_path / "t.parquet")
    assert ea.fit(path, 2).components.dtype == np.float32
    pq.write_table(pa.table({"a": [1, None, 4, 2], "b": [0.5, 1, 3, 9]}), path)
    with pytest.raises(ea.DataError, match='column "a": the cell is missing'):
        ea.fit(path)


def test_multiple_tables_require_selection(tmp_path):
    write_hdf5(store := tmp_path / "t.h5", first=DATA, second=DATA[:40])
    with pytest.raises(ea.EigenaxisError, match=r"first.*second"):
        ea.fit(store)
    assert ea.fit(ea.File(store, dataset="second")).n_samples == 40
    pytest.importorskip("fastexcel", exc_type=ImportError)
    with pd.ExcelWriter(book := tmp_path / "t.xlsx") as sheets:
        FRAME.to_excel(sheets, sheet_name="May")
        FRAME[:40].to_excel(sheets, sheet_name="June", startrow=3, startcol=1)
    assert ea.fit(ea.File(book, sheet="June")).n_samples == 40


def test_part_with_mismatched_columns_raises(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv")
    FRAME.drop(columns="gene3").to_csv(tmp_path / "b.csv")
    with pytest.raises(ea.DataError, match=r'"gene3", and .*b.csv" does not'):
        ea.fit(tmp_path / "*.csv")


@pytest.mark.parametrize("name", ["t.csv", "t.npy", "t.parquet"])
def test_file_modified_between_passes_raises(tmp_path, monkeypatch, name):
    monkeypatch.setattr(caching, "get_memory_budget", lambda: 0)
    WRITERS[name](path := tmp_path / name)
    analysis = ea.analyze(path, 2)
    with path.open("ab") as stream:
        stream.write(b"\n")
    with pytest.raises(ea.DataError, match="changed"):
        analysis.rows.scores.sum()


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the data segment")
def test_model_exceeding_memory_limit_raises_before_fitting(tmp_path):
    path = tmp_path / "wide.npz"
    sp.save_npz(path, sp.random_array((50_000, 2_000_000), density=1e-7, format="csr", rng=0))
    script = (
        "import resource, sys, eigenaxis;"
        "resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31));"
        "eigenaxis.fit(sys.argv[1], 1000)"
    )
    process = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert "TooLargeError: 1,000 components" in process.stderr
