"""Every file, array and column is fitted, reported as left out, or an error."""

import bz2
import gzip
import lzma
from compression import zstd
from functools import partial

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pyreadstat
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal

import eigenaxis as ea

DATA = np.random.default_rng(0).normal(size=(20, 6))
FRAME = pd.DataFrame(DATA, columns=list("abcdef"))
VARIANCES = np.linalg.eigvalsh(np.cov(DATA.T))[::-1]
ARROW_WRITERS = [pq.write_table, pyarrow.feather.write_feather]


@pytest.mark.parametrize("name", ["feb.txt", "feb.dat.gz", "feb", "feb.tsv"])
@pytest.mark.parametrize("options", [{}, {"sep": "\t"}, {"sep": " "}, {"sep": ";", "decimal": ","}])
def test_directory_with_two_data_extensions_raises(tmp_path, name, options):
    FRAME[:10].to_csv(first := tmp_path / "jan.csv", index=False)
    FRAME[10:].to_csv(second := tmp_path / name, index=False, **options)
    with pytest.raises(ea.DataError, match=rf'"{name}", "jan.csv". List the files'):
        ea.fit(tmp_path)
    assert_allclose(ea.fit([first, second]).variances, VARIANCES)


def test_unread_files_in_directory_are_reported(tmp_path):
    FRAME.to_csv(tmp_path / "jan.csv", index=False)
    FRAME[:0].to_csv(tmp_path / "feb.csv", index=False)
    (tmp_path / "notes.txt").write_text("Collected in 2021 at site 4, by the river.\n")
    (tmp_path / "jan.csv.bak").write_text("a,b\n1,2\n")
    (tmp_path / "_SUCCESS").touch()
    analysis = ea.analyze(tmp_path, 6)
    assert_allclose(analysis.model.variances, VARIANCES)
    others, empty = analysis.reading.notes
    assert "2 files" in others and "notes.txt" in others and "jan.csv.bak" in others
    assert "no rows" in empty and "feb.csv" in empty


def test_file_with_compressed_copy_raises(tmp_path):
    for name in ("t.csv", "t.csv.gz"):
        FRAME.to_csv(tmp_path / name, index=False)
    with pytest.raises(ea.DataError, match="count twice"):
        ea.fit(tmp_path)


@pytest.mark.parametrize("open_file", [open, gzip.open])
@pytest.mark.parametrize("memory_budget", [0, 1 << 20])
def test_two_arrays_in_one_npy_file_raise(tmp_path, monkeypatch, open_file, memory_budget):
    monkeypatch.setattr("eigenaxis.io.binary.npy.get_memory_budget", lambda: memory_budget)
    with open_file(path := tmp_path / "t.npy", "wb") as file:
        np.save(file, DATA[:10])
        np.save(file, DATA[10:])
    with pytest.raises(ea.DataError, match=r"data after its array.*numpy\.concatenate"):
        ea.fit(path)
    with open_file(path, "rb") as file:
        arrays = np.load(file), np.load(file)
    np.save(path, np.concatenate(arrays))
    assert_allclose(ea.fit(path).variances, VARIANCES)


def test_two_archives_in_one_npz_file_raise(tmp_path):
    with open(path := tmp_path / "t.npz", "wb") as file:
        np.savez(file, DATA[:10])
        np.savez(file, DATA[10:])
    with pytest.raises(ea.DataError, match="data before its last archive"):
        ea.fit(path)


def test_two_streams_in_one_arrow_file_raise(tmp_path):
    table = pa.table(FRAME)
    with open(path := tmp_path / "t.arrows", "wb") as file:
        for part in (table[:10], table[10:]):
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(part)
    with pytest.raises(ea.DataError, match="data after the end"):
        ea.fit(path)


@pytest.mark.parametrize(
    "write",
    [
        pd.DataFrame.to_parquet,
        pd.DataFrame.to_feather,
        partial(pd.DataFrame.to_feather, compression="uncompressed", chunksize=5),
        pyreadstat.write_dta,
        pyreadstat.write_sav,
        pyreadstat.write_xport,
    ],
)
def test_concatenated_files_raise(tmp_path, write):
    paths = [tmp_path / "first", tmp_path / "second"]
    write(FRAME[:10], paths[0])
    write(FRAME[10:], paths[1])
    (tmp_path / "both").write_bytes(b"".join(path.read_bytes() for path in paths))
    with pytest.raises(ea.DataError, match="has a second table"):
        ea.fit(tmp_path / "both")
    assert_allclose(ea.fit(paths).variances, VARIANCES)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("LICENSE", "Version 3, 29 June 2007\n\nYou may copy this\nunder the terms below.\n"),
        ("CITATION", "Journal of Tables, 12(3), 45-67, 2020.\n"),
        ("log.txt", "2020-01-01 12:00:01 started\n2020-01-01 12:00:02 done\n"),
    ],
)
def test_prose_file_with_numbers_is_skipped(tmp_path, caplog, name, text):
    FRAME.to_csv(tmp_path / "data.csv", index=False)
    (tmp_path / name).write_text(text)
    assert_allclose(ea.fit(tmp_path).variances, VARIANCES)
    assert "Left out 1 file" in caplog.text and name in caplog.text


def test_truncated_sas_transport_file_raises(tmp_path):
    pyreadstat.write_xport(FRAME, path := tmp_path / "t.xpt")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ea.DataError, match="truncated"):
        ea.fit(path)


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as store:
        store.update(arrays)


@pytest.mark.parametrize(
    "write", [lambda path, arrays: np.savez(path, **arrays), scipy.io.savemat, write_hdf5]
)
def test_unread_arrays_in_container_are_reported(tmp_path, write):
    write(path := tmp_path / "t.npz", {"X": DATA, "target": DATA[:, 0]})
    assert 'read the matrix "X", and left out "target"' in ea.analyze(path).reading.notes[0]
    assert ea.analyze(ea.File(path, dataset="X")).reading.notes == []


@pytest.mark.parametrize("write", ARROW_WRITERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 2, 1)])
def test_tensor_column_is_fitted_in_row_major_order(tmp_path, write, dtype, axes):
    tensors = np.random.default_rng(0).normal(size=(30, 2, 3, 4)).astype(dtype).transpose(axes)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)
    write(pa.table({"image": column, "name": [f"r{row}" for row in range(30)]}), tmp_path / "t")
    analysis = ea.analyze(tmp_path / "t", 2)
    assert analysis.model.features == tuple(f"image[{index}]" for index in range(24))
    assert analysis.model.components.dtype == dtype
    assert_array_equal(analysis.imputed, tensors.reshape(30, 24))


@pytest.mark.parametrize("write", ARROW_WRITERS)
def test_list_view_column_is_fitted(tmp_path, write):
    write(pa.table({"emb": pa.array(DATA.tolist(), pa.list_view(pa.float64()))}), tmp_path / "t")
    assert_allclose(ea.fit(tmp_path / "t").variances, VARIANCES)


def test_list_column_with_empty_first_list_raises(tmp_path):
    pq.write_table(pa.table({**FRAME, "emb": [[], *DATA[1:].tolist()]}), tmp_path / "t")
    with pytest.raises(ea.DataError, match='row 0, column "emb": the list has 0 numbers'):
        ea.fit(tmp_path / "t")


@pytest.mark.parametrize("cell", [{"x": 1.5}, [[1.5, 2.5], [3.5, 4.5]]])
def test_nested_numbers_are_reported(tmp_path, cell):
    pq.write_table(pa.table({**FRAME, "extra": [cell] * 20}), path := tmp_path / "t")
    assert 'nested column "extra" were left out' in ea.analyze(path).reading.notes[0]
    assert ea.analyze(path, exclude=["extra"]).reading.notes == []


@pytest.mark.parametrize("cells", [[{"x": 1}, {"x": 2}], [["u", "v"], ["w"]]])
def test_nested_labels_are_categories_of_their_text(tmp_path, cells):
    pq.write_table(pa.table({**FRAME, "extra": cells * 10}), path := tmp_path / "t")
    analysis = ea.analyze(path, 2)
    scores = analysis.rows.scores.to_numpy()
    expected = [scores[::2].mean(axis=0), scores[1::2].mean(axis=0)]
    assert_allclose(analysis.categories.scores, expected)
    analysis.report(tmp_path / "report.html", color="extra")
    assert "extra" in (tmp_path / "report.html").read_text(encoding="utf-8")
    as_text = FRAME.assign(extra=list(map(str, cells * 10)))
    model, reference = (ea.fit(data, 2, mixed=True) for data in (path, as_text))
    assert_allclose(model.transform(path), reference.transform(as_text))


@pytest.mark.parametrize("codec", [gzip, bz2, lzma, zstd], ids=lambda codec: codec.__name__)
def test_data_after_compressed_stream_is_read_or_rejected(codec, write_file):
    head = codec.compress(FRAME[:12].to_csv(index=False).encode())
    tail = FRAME[12:].to_csv(index=False, header=False).encode()
    padding = bytes(8) if codec is lzma else b""
    path = write_file(head + padding + codec.compress(tail) + padding, "concatenated.csv")
    assert_allclose(ea.fit(path).variances, VARIANCES)
    for content in (head + tail, head + codec.compress(tail)[:-9]):
        with pytest.raises(ea.DataError, match=r"invalid\.csv"):
            ea.fit(write_file(content, "invalid.csv"))
