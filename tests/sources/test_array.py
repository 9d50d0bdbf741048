"""Validation of array input: masks, sparse structure, and tables with no complete rows."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_contract

import eigenaxis as ea
from eigenaxis.backends import sparse_input
from eigenaxis.backends.sparse_input import to_validated_csr

DATA = np.random.default_rng(0).integers(1, 100, (12, 4))
MASKED = np.ma.masked_equal(np.where(np.arange(48).reshape(12, 4) == 22, -999, DATA), -999)


class Variable:
    """Like a NetCDF variable, which converts to a masked array."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


MASKED_FORMS = {
    "array": MASKED,
    "rows": list(MASKED),
    "tuple": tuple(MASKED.astype(np.float32).astype(float)),
    "one masked row": [row if row.mask.any() else row.tolist() for row in MASKED],
    "masked constant": [list(row) for row in MASKED],
    "objects": MASKED.astype(object),
    "matrix": np.ma.array(MASKED.data.view(np.matrix), mask=MASKED.mask),
    "batches": [MASKED[:3], MASKED[3:]],
    "variable": Variable(MASKED),
    "rows of variables": [Variable(row) for row in MASKED],
}


@pytest.mark.filterwarnings("ignore:.*converting a masked element")
@pytest.mark.parametrize("form", MASKED_FORMS)
def test_masked_element_is_missing_in_any_container(form):
    with pytest.raises(ea.DataError, match="row 5, column 2: the cell is missing"):
        ea.fit(MASKED_FORMS[form])
    assert_contract(ea.fit(MASKED_FORMS[form], missing="drop"), np.delete(DATA, 5, axis=0))


def test_masked_element_of_dask_array_is_missing():
    lazy = pytest.importorskip("dask.array").from_array(MASKED, (4, 2), asarray=False)
    assert_contract(ea.fit(lazy, missing="drop"), np.delete(DATA, 5, axis=0))


@pytest.mark.parametrize("data", [DATA, [DATA[:3], DATA[3:]]], ids=["array", "batches"])
def test_masked_weight_raises(data):
    with pytest.raises(ea.DataError, match="row 3: the weight is missing"):
        ea.fit(data, weights=np.ma.array(np.ones(12), mask=np.arange(12) == 3))


def create_sparse_matrix(sparse_format):
    matrix = sp.csr_array(np.where(DATA > 40, DATA, 0.0))
    return matrix.tobsr((2, 2)) if sparse_format == "bsr" else matrix.asformat(sparse_format)


@pytest.mark.parametrize("index", [-1, 12, 2**30, -(2**31)])
@pytest.mark.parametrize(
    ("sparse_format", "name"),
    [("csr", "indices"), ("csc", "indices"), ("bsr", "indices"), ("coo", "row"), ("coo", "col")],
)
def test_out_of_range_sparse_index_raises(sparse_format, name, index):
    matrix, model = (
        create_sparse_matrix(sparse_format),
        ea.fit(create_sparse_matrix(sparse_format), 2),
    )
    getattr(matrix, name)[-1] = index
    for call in (ea.fit, model.transform, lambda rows: ea.fit([rows, rows])):
        with pytest.raises(ea.DataError, match=rf"damaged: .* (row|column) {index}\."):
            call(matrix)


def make_truncation(name):
    return lambda matrix: setattr(matrix, name, getattr(matrix, name)[:-1])


def make_overwrite(name, index, value):
    return lambda matrix: getattr(matrix, name).__setitem__(index, value)


COMPRESSED_CORRUPTIONS = [
    make_overwrite("indptr", 0, 1),
    make_overwrite("indptr", 1, 10**6),
    make_overwrite("indptr", 1, -5),
    make_overwrite("indptr", -1, 10**6),
    make_truncation("indptr"),
    make_truncation("indices"),
    make_truncation("data"),
    lambda matrix: setattr(matrix, "indices", matrix.indices + 0.5),
]


@pytest.mark.parametrize(
    ("sparse_format", "corrupt"),
    [
        (sparse_format, corruption)
        for sparse_format in ("csr", "csc", "bsr")
        for corruption in COMPRESSED_CORRUPTIONS
    ]
    + [
        ("coo", make_truncation("data")),
        ("dia", make_truncation("offsets")),
        ("dia", make_truncation("data")),
        ("lil", lambda matrix: matrix.rows[2].append(3)),
        ("lil", lambda matrix: matrix.rows[2].__setitem__(0, 4)),
        ("lil", lambda matrix: matrix.rows[2].__setitem__(0, 2**40)),
        ("dok", lambda matrix: matrix._dict.update({(99, 0): 1.0})),
    ],
)
def test_inconsistent_sparse_structure_raises(sparse_format, corrupt):
    matrix = create_sparse_matrix(sparse_format)
    corrupt(matrix)
    with pytest.raises(ea.DataError, match="damaged"):
        ea.fit(matrix)


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "bsr", "coo", "dia", "lil", "dok"])
def test_every_valid_sparse_format_is_fitted(sparse_format):
    assert_contract(
        ea.fit(create_sparse_matrix(sparse_format)), create_sparse_matrix(sparse_format).toarray()
    )


def test_out_of_range_dia_offset_is_ignored():
    matrix = sp.dia_array((DATA[:3] * 1.0, [0, 2**31 - 1, -(2**31)]), shape=(4, 4))
    assert_array_equal(to_validated_csr(matrix).toarray(), np.diag(DATA[0]))


def test_canonical_format_is_rechecked_without_mutating_input(monkeypatch):
    monkeypatch.setattr(sparse_input, "_SCAN_CHUNK_SIZE", 3)
    rng = np.random.default_rng(0)
    for _ in range(200):
        matrix = sp.random_array((6, 5), density=rng.uniform(0.1, 0.6), format="csr", rng=rng)
        assert np.shares_memory(to_validated_csr(matrix).indices, matrix.indices)
        assert matrix.has_canonical_format  # SciPy caches this flag
        matrix.indices[rng.integers(matrix.nnz)] = rng.integers(5)
        indices, rows = matrix.indices.copy(), to_validated_csr(matrix)
        assert sp.csr_array((rows.data, rows.indices, rows.indptr), (6, 5)).has_canonical_format
        assert_allclose(rows.toarray(), matrix.toarray())
        assert_array_equal(matrix.indices, indices)


@pytest.mark.parametrize("solver", ["auto", "covariance", "gram", "krylov"])
@pytest.mark.parametrize("container", [np.asarray, sp.csr_array, pd.DataFrame])
@pytest.mark.parametrize("shape", [(50, 540), (50, 9)])
def test_dropping_every_row_reports_column_with_max_missing_count(shape, container, solver):
    data = np.random.default_rng(0).random(shape)
    data[:, 7] = data[3, 2] = np.nan
    with pytest.raises(
        ea.DataError, match=r'No rows are left.* "?7"? has the most missing.*: 50\.'
    ):
        ea.fit(container(data), 2, missing="drop", solver=solver)


def test_dropping_every_row_of_stream_raises():
    with pytest.raises(ea.DataError, match="every row has a missing value"):
        ea.fit(iter([np.full((3, 2), np.nan)]), missing="drop")


def test_memoryview_is_fitted_as_array():
    assert_contract(ea.fit(memoryview(DATA)), DATA)
