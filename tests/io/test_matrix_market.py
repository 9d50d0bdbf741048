"""A Matrix Market file is checked against its header."""

import gzip
import io
import re

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from mutation import assert_no_silent_misread
from numpy.testing import assert_array_equal
from reader_references import parse_matrix_market, read_matrix

import eigenaxis as ea
from eigenaxis.io.binary import market

DATA = np.random.default_rng(0).normal(size=(6, 6)).round(2) * (np.arange(36).reshape(6, 6) % 4 > 0)
MATRICES = {
    "general": DATA[:, :4],
    "symmetric": DATA + DATA.T,
    "skew-symmetric": DATA - DATA.T,
}


@pytest.fixture(params=["one chunk", "many chunks"])
def chunk_size(request, monkeypatch):
    if request.param == "many chunks":
        monkeypatch.setattr(market, "get_chunk_elements", lambda: 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("array real symmetric\n2 30\n" + "1\n" * 60, "must be square"),
        ("coordinate real symmetric\n2 30 1\n1 1 1\n", "must be square"),
        ("array real general\n0 2\n", r"shape \(0, 2\), which is empty"),
        ("array real general\n2 0\n", r"shape \(2, 0\), which is empty"),
        ("array real general\n2 2.5\n1\n2\n3\n4\n", "line 2 is '2 2.5'"),
        ("array real general\n-2 -2\n1\n2\n3\n4\n", "line 2 is '-2 -2'"),
        ("array real general\n% only a comment\n", "line 3 is ''"),
        ("array real symmetric\n3 3\n1\n2\n3\n", "declares 6 entries, and it has 3"),
        ("array real skew-symmetric\n2 2\n1\n2\n", "declares 1 entries, and it has 2"),
        ("coordinate real general\n2 2 3\n1 1 1\n2 2 1\n", "declares 3 entries, and it has 2"),
        ("coordinate real general\n2 2 2\n1 1 1\n2 2.5\n", "line 4 is '2 2.5'"),
        ("coordinate real general\n2 2 2\n1 1 1\n2 2 2.5.7\n", "line 4 is '2 2 2.5.7'"),
        ("coordinate real general\n2 2 2\n1 1 1\n2 2 1 7\n", "line 4 is '2 2 1 7'"),
        ("coordinate pattern general\n2 2 2\n1 1\n2 2 7\n", "line 4 is '2 2 7'"),
        ("coordinate real general\n2 2 1\n3 1 1\n", "out of bounds"),
        ("array real general\n2 2\n1\n2\n3\n3,5\n", "line 6 is '3,5'"),
        ("array real general\n2 2\n1\n2\n3\n4.5x", "line 6 is '4.5x'"),
        ("array real general\n2 2\n1\n2\n3\n4e\n", "line 6 is '4e'"),
        ("array real general\n2 2\n1\n2\n3\n3\0\n", "line 6"),
        ("array integer general\n2 2\n1\n2\n3\n1.5\n", "line 6 is '1.5'"),
        ("array pattern general\n2 2\n", "requires the layout 'coordinate'"),
        ("array complex general\n1 1\n1 2\n", "complex numbers"),
        ("array real\n2 2\n1\n2\n3\n4\n", "expected a banner"),
    ],
)
def test_invalid_file_raises(write_file, chunk_size, content, message):
    with pytest.raises(ea.DataError, match=f"t.mtx.*{message}"):
        ea.fit(write_file(f"%%MatrixMarket matrix {content}", "t.mtx"))


def test_symmetric_file_with_both_triangles_raises_and_remedy_works(write_file, chunk_size):
    matrix = MATRICES["symmetric"]
    scipy.io.mmwrite(stream := io.BytesIO(), sp.coo_array(matrix), symmetry="general")
    with pytest.raises(ea.DataError, match="replace 'symmetric' with 'general'"):
        ea.fit(write_file(stream.getvalue().replace(b"general", b"symmetric"), "t.mtx"))
    assert_array_equal(read_matrix(write_file(stream.getvalue(), "t.mtx")), matrix)


@pytest.mark.parametrize("convert", [np.asarray, sp.coo_array])
@pytest.mark.parametrize(
    ("pattern", "replacement"), [(b"\n", b"\r\n"), (b"\n", b" \n\n"), (rb"\n(?=\d)", b"\n\t ")]
)
def test_whitespace_is_ignored(write_file, chunk_size, convert, pattern, replacement):
    scipy.io.mmwrite(stream := io.BytesIO(), convert(DATA))
    content = re.sub(pattern, replacement, stream.getvalue())
    assert_array_equal(read_matrix(write_file(content, "t.mtx")), DATA)


def test_missing_final_line_break_is_reported(write_file):
    path = write_file("%%MatrixMarket matrix array real general\n3 2\n1\n2\n4\n3\n9\n5.2", "t.mtx")
    assert "may be truncated" in ea.analyze(path, 1).reading.notes[0]


@pytest.mark.parametrize("convert", [np.asarray, sp.coo_array])
@pytest.mark.parametrize("symmetry", MATRICES)
def test_mutated_file_is_never_misread(tmp_path, chunk_size, convert, symmetry):
    scipy.io.mmwrite(path := tmp_path / "t.mtx", convert(MATRICES[symmetry]), symmetry=symmetry)
    assert_array_equal(read_matrix(path), MATRICES[symmetry])
    assert_no_silent_misread(
        path, lambda: read_matrix(path), lambda: parse_matrix_market(path.read_bytes())
    )


def test_mutated_compressed_file_raises_or_is_unchanged(write_file, chunk_size):
    scipy.io.mmwrite(stream := io.BytesIO(), sp.coo_array(DATA))
    path = write_file(gzip.compress(stream.getvalue(), mtime=0), "t.mtx.gz")
    assert_no_silent_misread(path, lambda: read_matrix(path))
