"""Mutation tests of the .npy and .npz readers."""

import gzip
import io

import numpy as np
import pytest
import scipy.sparse as sp
from mutation import assert_no_silent_misread
from reader_references import read_matrix

DATA = np.arange(24, dtype=np.int32).reshape(6, 4) ** 2 % 11


def parse_npy(content):
    array = np.load(stream := io.BytesIO(content))
    if stream.read():
        raise ValueError("trailing bytes")
    return array


@pytest.mark.parametrize("array", [DATA, np.asfortranarray(DATA, ">f8")])
def test_mutated_npy_file_is_never_misread(tmp_path, array):
    np.save(path := tmp_path / "t.npy", array)
    assert_no_silent_misread(path, lambda: read_matrix(path), lambda: parse_npy(path.read_bytes()))


def test_mutated_compressed_npy_file_raises_or_is_unchanged(write_file):
    np.save(stream := io.BytesIO(), DATA)
    path = write_file(gzip.compress(stream.getvalue(), mtime=0), "t.npy.gz")
    assert_no_silent_misread(path, lambda: read_matrix(path))


@pytest.mark.parametrize(
    "write",
    [np.savez, np.savez_compressed, lambda path, data: sp.save_npz(path, sp.csr_array(data))],
)
def test_mutated_npz_file_raises_or_is_unchanged(tmp_path, write):
    write(path := tmp_path / "t.npz", DATA)
    assert_no_silent_misread(path, lambda: read_matrix(path))
