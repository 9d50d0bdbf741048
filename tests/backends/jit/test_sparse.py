"""The compiled sparse kernels against dense arithmetic."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import eigenaxis as ea
from eigenaxis.backends.block import EXACT
from eigenaxis.backends.dense import DenseBlock
from eigenaxis.backends.jit import loader
from eigenaxis.backends.jit.sparse import JitSparseBlock

DENSITIES = {
    "light": lambda columns: np.full(columns, 0.01),
    "heavy": lambda columns: np.full(columns, 0.2),
    "mixed": lambda columns: 0.9 / (1 + np.arange(columns)[::-1] % 37) ** 1.3,
    "nearly empty": lambda columns: np.full(columns, 1e-4),
}


@pytest.fixture(autouse=True)
def bounds_checking(monkeypatch):
    monkeypatch.setattr(loader, "_check_bounds", True)


@pytest.mark.parametrize("density", DENSITIES)
@pytest.mark.parametrize("shape", [(2500, 131), (1025, 33), (700, 5)])
@pytest.mark.parametrize(("dtype", "is_unscaled"), [("f4", True), ("f8", False), ("u1", True)])
def test_kernels_match_dense_block(density, shape, dtype, is_unscaled):
    random = np.random.default_rng(0)
    rows, columns = shape
    dense = (
        random.uniform(1, 9, shape) * (random.random(shape) < DENSITIES[density](columns))
    ).astype(dtype)
    weights = origin = factors = None
    if not is_unscaled:
        weights, factors = random.uniform(0, 2, rows), random.uniform(1, 2, columns)
        origin = 3.0 * (np.arange(columns) == 2)
    blocks = JitSparseBlock(sp.csr_array(dense), weights), DenseBlock(dense, weights)

    def assert_same_results(compute):
        for actual, expected in zip(*map(compute, blocks), strict=True):
            assert_allclose(actual, expected, rtol=0, atol=1e-12 * (1 + np.abs(expected).max()))

    assert_same_results(lambda block: block.compute_sums(origin, factors, True, EXACT)[:2])
    assert_same_results(lambda block: block.compute_sums(origin, factors, False, EXACT)[:2])
    for count in (1, 8, 70):
        matrix, bias = random.normal(size=(columns, count)), random.normal(size=count)
        scores = random.normal(size=(rows, count))
        assert_same_results(lambda block, m=matrix, b=bias: block.multiply_scatter(origin, m, b))
        assert_same_results(lambda block, m=matrix, b=bias: [block.project(origin, m, b)])
        assert_same_results(lambda block, s=scores: [block.project_transposed(origin, s)])


@pytest.mark.parametrize("storage", ["csc", "unsorted csc", "unsorted csr", "duplicates"])
@pytest.mark.parametrize(("dtype", "count"), [("f8", 1), ("f4", 3), ("f8", 70)])
def test_transform_accepts_noncanonical_storage(storage, dtype, count):
    random = np.random.default_rng(0)
    dense = (random.random((9000, 80)) * (random.random((9000, 80)) < 0.15)).astype(dtype)
    dense[:, 5] = dense[-50:] = 0
    model = ea.fit(dense, count, scale=True, whiten=True)
    matrix = (sp.csc_array if "csc" in storage else sp.csr_array)(dense)
    data, indices, pointers = matrix.data, matrix.indices, matrix.indptr
    if "unsorted" in storage:
        order = np.lexsort((-indices, np.repeat(np.arange(len(pointers) - 1), np.diff(pointers))))
        data, indices = data[order], indices[order]
    elif storage == "duplicates":
        data, indices, pointers = np.repeat(data / 2, 2), np.repeat(indices, 2), 2 * pointers
    matrix = type(matrix)((data, indices.copy(), pointers), dense.shape)
    scores = model.transform(matrix)
    assert scores.dtype == dtype
    assert_allclose(scores, model.transform(dense), rtol=0, atol=100 * np.finfo(dtype).eps)
    assert (matrix.indices == indices).all()
    matrix.data[-1] = np.nan
    with pytest.raises(ea.DataError, match="missing"):
        model.transform(matrix)
