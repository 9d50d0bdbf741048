"""Cell Ranger's directories and .h5 files are read as cells × genes."""

import csv
import gzip
import io
import pickle

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from click.testing import CliRunner
from mutation import assert_no_silent_misread
from numpy.testing import assert_allclose
from reader_references import parse_matrix_market

import eigenaxis as ea
from eigenaxis.cli import main
from eigenaxis.io import Selection
from eigenaxis.sources.file import create_file_source

COUNTS = np.random.default_rng(0).poisson(0.8, (30, 6))
CELLS = [f"AAC{index}-1" for index in range(30)]
SYMBOLS = ["ID2", "CD3", "TBCE", "TBCE", "YEAR", "CD19"]
TYPES = ["Gene Expression", "Antibody Capture", *["Gene Expression"] * 3, "Antibody Capture"]


def write_multimodal_directory(
    path, prefix="", is_compressed=True, features="features", field_count=3
):
    path.mkdir()
    scipy.io.mmwrite(matrix := io.BytesIO(), sp.coo_array(COUNTS.T))
    genes = [
        "\t".join([f"ENSG{index}", *symbol_and_type][:field_count])
        for index, symbol_and_type in enumerate(zip(SYMBOLS, TYPES, strict=True))
    ]
    texts = {"barcodes.tsv": CELLS, f"{features}.tsv": genes}
    files = {name: "\n".join([*lines, ""]).encode() for name, lines in texts.items()}
    for name, content in (files | {"matrix.mtx": matrix.getvalue()}).items():
        if is_compressed:
            name, content = f"{name}.gz", gzip.compress(content, mtime=0)
        (path / f"{prefix}{name}").write_bytes(content)


def write_multimodal_hdf5(path):
    matrix = sp.csr_array(COUNTS)
    with h5py.File(path, "w") as store:
        group = store.create_group("matrix")
        group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
        group.update(shape=COUNTS.T.shape, barcodes=np.array(CELLS, "S"))
        group["features/name"] = np.array(SYMBOLS, "S")
        group["features/feature_type"] = np.array(TYPES, "S")


@pytest.mark.parametrize(
    "write",
    [
        write_multimodal_directory,
        lambda path: write_multimodal_directory(path, "GSM1_", False),
        write_multimodal_hdf5,
    ],
)
def test_cells_are_rows_and_only_genes_are_fitted(tmp_path, write):
    write(path := tmp_path / "counts")
    analysis = ea.analyze(path, 2)
    assert analysis._source.metadata.density is not None
    assert analysis.model.features == ("ID2", "TBCE", "TBCE-1", "YEAR")
    assert analysis.rows.scores.index.tolist() == CELLS and analysis.rows.labels.shape[1] == 0
    assert_allclose(
        analysis.model.variances, np.linalg.eigvalsh(np.cov(COUNTS[:, [0, 2, 3, 4]].T))[:1:-1]
    )
    assert "Antibody Capture: 2" in analysis.reading.notes[0]
    assert "CD19" in ea.analyze(path, 2, numeric=["CD19"]).model.features


def test_legacy_directory_is_read_and_bare_matrix_is_not_transposed(tmp_path):
    write_multimodal_directory(
        path := tmp_path / "hg19", is_compressed=False, features="genes", field_count=2
    )
    assert_allclose(ea.fit(path, 2).variances, ea.fit(COUNTS, 2).variances)
    assert ea.fit(path / "matrix.mtx", 2).n_samples == 6
    (path / "barcodes.tsv").write_text("A\nB\n")
    with pytest.raises(ea.DataError, match=r'30 cells.*"barcodes.tsv" has 2'):
        ea.fit(path)


GENES = {"E0": "ID2", "E1": "TBCE", "E2": "CD3", "E3": "TBCE", "E4": "TBCE-1", "E5": "TBCE"}
FRAME = pd.DataFrame(COUNTS, CELLS, list(GENES))


def write_directory(path, genes):
    path.mkdir()
    scipy.io.mmwrite(path / "matrix.mtx", sp.coo_array(FRAME[list(genes)].T))
    (path / "barcodes.tsv").write_text("".join(f"{cell}\n" for cell in CELLS))
    lines = (f"{id}\t{symbol}\tGene Expression\n" for id, symbol in genes.items())
    (path / "features.tsv").write_text("".join(lines))
    return path


def write_hdf5(path, genes):
    matrix = sp.csr_array(FRAME[list(genes)])
    with h5py.File(path, "w") as store:
        group = store.create_group("matrix")
        group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
        group.update(shape=matrix.shape[::-1], barcodes=np.array(CELLS, "S"))
        group["features/name"] = np.array(list(genes.values()), "S")
        group["features/id"] = np.array(list(genes), "S")
    return path


def write_h5ad(path, genes):
    adata = anndata.AnnData(FRAME[list(genes)].to_numpy(float))
    adata.var["gene_ids"], adata.var_names = list(genes), list(genes.values())
    adata.write_h5ad(path)
    return path


@pytest.mark.filterwarnings("ignore:Suffix used")
@pytest.mark.parametrize("write", [write_directory, write_hdf5, write_h5ad])
def test_repeated_symbols_follow_anndata_naming(tmp_path, write):
    expected = anndata.utils.make_index_unique(pd.Index(GENES.values()))
    assert ea.fit(write(tmp_path / "counts", GENES), 2).features == tuple(expected)


@pytest.mark.parametrize("write", [write_directory, write_hdf5, write_h5ad])
@pytest.mark.parametrize("options", [{}, {"preprocess": "log1p", "top": 5}])
def test_new_file_is_matched_by_feature_id(tmp_path, write, options):
    model = ea.fit(reference := write_directory(tmp_path / "reference", GENES), 3, **options)
    query = write(tmp_path / "query", dict(reversed((GENES | {"E2": "CD3E"}).items())))
    expected = model.transform(COUNTS)
    model.save(model_path := tmp_path / "model.npz")
    for copy in (model, ea.load(model_path), pickle.loads(pickle.dumps(model))):
        assert_allclose(copy.transform(query), expected, atol=1e-12)
    assert_allclose(ea.PCA(3).fit(reference).transform(query), ea.PCA(3).fit_transform(COUNTS))
    arguments = ["transform", model_path, query, "-o", tmp_path / "scores.npy"]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    assert_allclose(np.load(tmp_path / "scores.npy"), expected, atol=1e-12)


@pytest.mark.parametrize("write", [write_directory, write_hdf5, write_h5ad])
@pytest.mark.parametrize("flags", [[], ["--missing-columns", "mean"]])
def test_repeated_symbols_accept_r_aliases(tmp_path, write, flags):
    names = ["ID2", "TBCE", "CD3", "TBCE.1", "TBCE-1", "TBCE.2"]
    model, path = ea.fit(FRAME.set_axis(names, axis=1), 3), write(tmp_path / "counts", GENES)
    model.save(model_path := tmp_path / "model.npz")
    arguments = ["transform", model_path, path, "-o", tmp_path / "scores.npy", *flags]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    assert_allclose(np.load(tmp_path / "scores.npy"), model.transform(COUNTS), atol=1e-12)
    assert_allclose(ea.analyze(path, 2, exclude=["TBCE.2"]).model.mean, COUNTS[:, :5].mean(axis=0))


def test_parts_are_matched_by_feature_id(tmp_path):
    first = write_directory(tmp_path / "first", GENES)
    second = write_hdf5(tmp_path / "second", dict(reversed(GENES.items())))
    assert_allclose(ea.fit([first, second], 2).mean, COUNTS.mean(axis=0))


def test_same_symbol_with_another_id_is_not_matched(tmp_path):
    model = ea.fit(write_directory(tmp_path / "reference", {"E0": "ID2", "E1": "TBCE"}))
    with pytest.raises(ea.DataError, match=r'no column "TBCE".*"TBCE \(E3\)"'):
        model.transform(write_directory(tmp_path / "query", {"E0": "ID2", "E3": "TBCE"}))


def test_file_with_other_ids_is_matched_by_name_with_note(tmp_path, caplog):
    model = ea.fit(write_directory(tmp_path / "reference", {"E0": "ID2", "E1": "TBCE"}))
    query = write_directory(tmp_path / "query", {"E2": "TBCE", "E3": "ID2"})
    assert_allclose(model.transform(query), model.transform(COUNTS[:, [3, 2]]))
    assert "matched by name" in caplog.text


def read_directory(path):
    source = create_file_source(path, Selection(labels=True))
    (block,) = source.map(lambda block: block)
    return block.values.toarray(), list(source.metadata.features), block.labels[0].to_pylist()


def parse_directory(path):
    """Return what `read_directory` should, for features with no repeated symbol."""
    matrix = parse_matrix_market((path / "matrix.mtx").read_bytes()).T
    barcodes, features = (
        [line.split("\t") for line in (path / name).read_text("utf-8").split("\n") if line]
        for name in ("barcodes.tsv", "features.tsv")
    )
    if matrix.shape != (len(barcodes), len(features)):
        raise ValueError("the sidecars do not match the matrix")
    genes = [index for index, (_, _, kind) in enumerate(features) if kind == "Gene Expression"]
    return matrix[:, genes], [features[index][1] for index in genes], [cell for (cell,) in barcodes]


@pytest.mark.parametrize("name", ["matrix.mtx", "barcodes.tsv", "features.tsv"])
def test_mutated_directory_is_never_misread(tmp_path, name):
    path = write_directory(tmp_path / "counts", {id: f"GENE{id}{id}" for id in GENES})
    assert_no_silent_misread(
        path / name, lambda: read_directory(path), lambda: parse_directory(path)
    )


@pytest.mark.parametrize("name", ["matrix.mtx.gz", "barcodes.tsv.gz", "features.tsv.gz"])
def test_mutated_compressed_directory_raises_or_is_unchanged(tmp_path, name):
    write_multimodal_directory(path := tmp_path / "counts")
    assert_no_silent_misread(path / name, lambda: read_directory(path))


def test_sidecar_quotes_are_stripped(tmp_path):
    write_multimodal_directory(path := tmp_path / "counts", is_compressed=False)
    for sidecar in path.glob("*.tsv"):
        table = pd.read_csv(sidecar, sep="\t", header=None)
        table.to_csv(sidecar, sep="\t", header=False, index=False, quoting=csv.QUOTE_ALL)
    analysis = ea.analyze(path, 2)
    assert analysis.model.features == ("ID2", "TBCE", "TBCE-1", "YEAR")
    assert analysis.rows.scores.index.tolist() == CELLS
