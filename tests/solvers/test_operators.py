"""`Scaling` and the row, column and pairwise operators, against explicit NumPy matrices."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import eigenaxis as ea
from eigenaxis.backends import create_block
from eigenaxis.backends.block import Arithmetic
from eigenaxis.io import Selection
from eigenaxis.solvers import kernel_functions, pairwise
from eigenaxis.solvers.moments import ScatterMoments, compute_moments
from eigenaxis.solvers.operators import ColumnOperator, RowOperator
from eigenaxis.solvers.scaling import Centre, MixedScale, Scaling, compute_divisors
from eigenaxis.sources import open_source

ROW_COUNT, COLUMN_COUNT = 30, 8
assert_close = partial(assert_allclose, rtol=0, atol=1e-12)


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def compute_scaling(table, weights=None, center=True, scale=False, ddof=1):
    """Return the source of ``table``, its `Scaling`, and its moments."""
    source = open_source(table, Selection(weights=weights))
    moments = source.reduce(partial(compute_moments, full=True), ScatterMoments.merge)
    moments = moments if center else moments.to_uncentred()
    return source, Scaling.from_moments(moments, center, scale, ddof), moments


class Case:
    """A table with a constant column and a large offset, its operators, and the explicit Z."""

    def __init__(self, is_sparse=False, is_weighted=False, center=True, scale=False):
        rng = np.random.default_rng(0)
        # The elements are multiples of 1/1024, so that adding the offset is exact.
        values = rng.integers(-4096, 4096, (ROW_COUNT, COLUMN_COUNT)) / 1024
        values[rng.random(values.shape) < 0.4], values[:, 3] = 0, 0
        offsets = np.array([0, 2.0**30, 1, 7, 0, 0, 0, 0]) * center
        weights = rng.uniform(0.5, 3, ROW_COUNT) if is_weighted else np.ones(ROW_COUNT)
        table = sp.csr_array(values + offsets) if is_sparse else values + offsets
        row_weights = weights if is_weighted else None
        source, self.scaling, self.moments = compute_scaling(table, row_weights, center, scale)
        self.row_operator = RowOperator(source, self.scaling)
        self.column_operator = ColumnOperator(source.to_column_blocks(), self.scaling, row_weights)

        rows = values - center * np.average(values, axis=0, weights=weights)
        rows *= np.sqrt(weights / (weights.sum() - 1))[:, None]
        spreads = np.linalg.norm(rows, axis=0)
        self.rows = rows / (np.where(spreads > 0, spreads, 1) if scale else 1) / self.scaling.unit


@pytest.fixture(
    params=[
        {},
        {"scale": True},
        {"center": False},
        {"is_weighted": True},
        {"is_sparse": True},
        {"is_sparse": True, "is_weighted": True, "scale": True},
        {"is_weighted": True, "center": False, "scale": True},
    ],
    ids=lambda options: "-".join(options) or "default",
)
def case(request):
    return Case(**request.param)


@pytest.fixture(params=["row", "column"])
def operator_and_matrix(request, case):
    if request.param == "row":
        return case.row_operator, case.rows.T @ case.rows
    return case.column_operator, case.rows @ case.rows.T


def test_apply_matches_explicit_product_in_one_pass(operator_and_matrix):
    operator, matrix = operator_and_matrix
    vectors = draw_normal(operator.size, 3)
    assert_close(operator.apply(vectors), matrix @ vectors)
    assert_array_equal(vectors, draw_normal(operator.size, 3))
    assert operator.pass_count == 1


def test_projection_matches_explicit_matrix(operator_and_matrix):
    operator, matrix = operator_and_matrix
    vectors = np.linalg.qr(draw_normal(operator.size, 3))[0]
    projection = operator.project_onto(vectors)
    assert_close(projection.product, matrix @ vectors)
    error = np.linalg.norm(projection.matrix - vectors.T @ matrix @ vectors, 2)
    assert error <= projection.error_norm < 1e-12


def test_rayleigh_quotients_match_explicit_matrix(operator_and_matrix):
    operator, matrix = operator_and_matrix
    vectors = draw_normal(operator.size, 3)
    quotients, _ = operator.compute_rayleigh_quotients(vectors)
    assert_allclose(quotients, (vectors.T @ matrix @ vectors).diagonal(), rtol=1e-13)


def test_covariance_matches_explicit_matrix(case):
    expected = case.rows.T @ case.rows
    assert_close(case.scaling.compute_covariance(case.moments), expected)
    assert_close(case.scaling.diagonal, expected.diagonal())


def test_gram_matrix_matches_explicit_matrix(case):
    gram, _ = case.column_operator.to_explicit(Arithmetic.DOUBLE)
    assert_close(gram.matrix, case.rows @ case.rows.T)


def test_components_are_right_singular_vectors(case):
    left, singular_values, right = np.linalg.svd(case.rows, full_matrices=False)
    components = case.column_operator.compute_components(
        left[:, :4], singular_values[:4] ** 2, 1e-13
    )
    assert_close(components, right[:4].T)


def test_rayleigh_quotient_resolves_eigenvalue_below_epsilon():
    table = draw_normal(ROW_COUNT, 2)
    table[:, 1] = table[:, 0] + 2.0**-34 * table[:, 1]
    source, scaling, _ = compute_scaling(table)
    quotients, _ = RowOperator(source, scaling).compute_rayleigh_quotients(np.array([[1.0], [-1]]))
    expected = np.var(table[:, 0] - table[:, 1], ddof=1) / scaling.unit**2
    assert_allclose(quotients, expected, rtol=1e-4)


def test_constant_column_has_zero_factor_and_no_rank():
    scaling = Case().scaling
    assert scaling.factors[3] == 0
    assert_array_equal(scaling.varying_columns, [0, 1, 2, 4, 5, 6, 7])
    assert scaling.max_rank == 7


@pytest.mark.parametrize(("center", "expected"), [(True, 4), (False, 5)])
def test_centring_reduces_rank_of_wide_data(center, expected):
    assert compute_scaling(draw_normal(5, 9), center=center)[1].max_rank == expected


@pytest.mark.parametrize("ddof", [0, 1, 2.5])
@pytest.mark.parametrize("exponent", [-900, 0, 900])
def test_solver_units_bring_largest_variance_near_one(exponent, ddof):
    table = draw_normal(ROW_COUNT, 3) * [1, 10, 100]
    _, scaling, _ = compute_scaling(np.ldexp(table, exponent), ddof=ddof)
    assert np.log2(scaling.unit).is_integer()
    assert 1 <= scaling.diagonal.max() < 4
    spreads = np.ldexp(np.sqrt(scaling.diagonal) * scaling.unit, -exponent)
    assert_allclose(spreads, table.std(axis=0, ddof=ddof), rtol=1e-13)


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (False, [1, 1, 1]),
        (True, [4, 0.4, 1]),
        ("pareto", [2, 0.4**0.5, 1]),
        ("binomial", [(2 * 0.5 * 0.5) ** 0.5, (2 * 0.1 * 0.9) ** 0.5, 1]),
        ((2.0, 3.0, 5.0), [2, 3, 5]),
        (MixedScale(1, 1), [4, 0.2**0.5, 1]),
    ],
)
def test_divisors_follow_scale_rule(scale, expected):
    centre = Centre(np.array([1, 0.2, 0]), np.zeros(3), np.array([4, 0.4, 0]))
    assert_allclose(compute_divisors(scale, centre), expected, rtol=1e-15)


@pytest.mark.parametrize(
    ("table", "options", "error_type", "message"),
    [
        ([[1, 2]], {}, ea.DataError, "only one row"),
        ([[1, 2], [1, 2]], {}, ea.DataError, "Every column is constant"),
        ([[0, 0], [0, 0]], {"center": False}, ea.DataError, "Every column is zero"),
        ([[1], [2]], {"weights": [0, 0]}, ea.DataError, "weights are zero"),
        ([[1], [2]], {"weights": [0.5, 0.5]}, ea.OptionError, "ddof=0"),
        ([[0], [1e-310]], {}, ea.DataError, "smallest normal"),
        ([[0, 1], [1e-310, 2]], {"scale": True}, ea.DataError, "smallest normal"),
        ([[3], [4]], {"scale": "binomial"}, ea.OptionError, "allele counts"),
        ([[3], [4]], {"scale": (1.0, 2.0)}, ea.OptionError, "list of 1"),
    ],
)
def test_degenerate_scaling_raises(table, options, error_type, message):
    with pytest.raises(error_type, match=message):
        compute_scaling(np.array(table, float), **options)


def test_split_subtracts_only_large_means_from_elements():
    centre = Centre(np.array([0.5, 1e9]), np.array([0, 1e-8]), np.ones(2))
    origin, mean_offset = centre.split(create_block(sp.csr_array(np.eye(2))))
    assert_array_equal([origin, mean_offset], [[0, 1e9], [0.5, 1e-8]])
    assert centre[:1].is_near_zero
    assert not centre.is_near_zero


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(pairwise, "TILE_ROWS", 7)
    monkeypatch.setattr(pairwise, "TILE_COLUMNS", 11)


KERNELS = {
    "polynomial": (
        partial(kernel_functions.InnerProductKernel, gamma=0.3, offset=1.0, degree=3),
        lambda left, right: (0.3 * left @ right.T + 1) ** 3,
    ),
    "fractional": (
        partial(kernel_functions.InnerProductKernel, gamma=0.01, offset=1.0, degree=1.5),
        lambda left, right: (0.01 * left @ right.T + 1) ** 1.5,
    ),
    "sigmoid": (
        partial(kernel_functions.InnerProductKernel, gamma=0.3, offset=-0.5, degree=None),
        lambda left, right: np.tanh(0.3 * left @ right.T - 0.5),
    ),
    "gaussian": (
        partial(kernel_functions.GaussianKernel, gamma=0.3, is_centred=False),
        lambda left, right: np.exp(-0.3 * cdist(left, right, "sqeuclidean")),
    ),
    "callable": (partial(kernel_functions.CallableKernel, function=cdist), cdist),
}


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("name", KERNELS)
def test_kernel_matrix_matches_formula(name):
    create_kernel, formula = KERNELS[name]
    training_rows, new_rows = draw_normal(ROW_COUNT, 4), draw_normal(9, 4, seed=1)
    kernel, vectors = create_kernel(training_rows), draw_normal(ROW_COUNT, 2)
    assert_close(kernel.build_matrix().to_dense(), formula(training_rows, training_rows))
    expected = formula(new_rows, training_rows) @ vectors
    assert_close(kernel.build_matrix(new_rows).multiply(vectors), expected)


def test_gaussian_kernel_is_accurate_in_distant_clusters():
    rows = draw_normal(ROW_COUNT, 4) + 1e6 * (np.arange(ROW_COUNT) % 3)[:, None]
    create_kernel, formula = KERNELS["gaussian"]
    assert_close(create_kernel(rows).build_matrix().to_dense(), formula(rows, rows))


def create_pairwise_matrix(values):
    return pairwise.PairwiseMatrix(values.shape, lambda *tile: values[tile].copy(), 1e-15, 1e-9)


@pytest.fixture
def symmetric_matrix(small_tiles):
    values = draw_normal(ROW_COUNT, ROW_COUNT)
    return values + values.T + 5


def apply_double_centring(matrix):
    projector = np.eye(len(matrix)) - 1 / len(matrix)
    return projector @ matrix @ projector


@pytest.mark.parametrize("exponent", [-900, 0, 900])
@pytest.mark.parametrize(("memory_limit", "pass_count"), [(1, 2), (4000, 2), (1e9, 1)])
def test_double_centred_operator_is_invariant_to_cache_size_and_units(
    symmetric_matrix, memory_limit, pass_count, exponent, monkeypatch
):
    matrix = create_pairwise_matrix(np.ldexp(symmetric_matrix, exponent))
    with monkeypatch.context() as patch:
        patch.setattr(pairwise.limits, "get_memory_limit", lambda: memory_limit)
        operator = pairwise.DoubleCentredOperator(matrix)
    expected = apply_double_centring(symmetric_matrix) / np.ldexp(operator.unit, -exponent)
    vectors = draw_normal(ROW_COUNT, 3)
    assert_close(operator.apply(vectors), expected @ vectors)
    assert operator.pass_count == pass_count
    assert_close(operator.to_dense(), expected)
    assert_close(operator.trace, expected.trace())
    assert_close(np.ldexp(operator.row_means, -exponent), symmetric_matrix.mean(axis=1))


def test_tiles_round_trip_with_another_tile_size(symmetric_matrix, monkeypatch):
    tiles = pairwise.DoubleCentredOperator(create_pairwise_matrix(symmetric_matrix)).list_tiles()
    monkeypatch.setattr(pairwise, "TILE_ROWS", 4)
    restored = pairwise.DoubleCentredOperator.from_tiles(tiles, 1e-15)
    assert_close(restored.to_dense() * restored.unit, apply_double_centring(symmetric_matrix))


def test_reflected_operator_reverses_spectrum(symmetric_matrix):
    operator = pairwise.DoubleCentredOperator(create_pairwise_matrix(symmetric_matrix))
    reflected = pairwise.ReflectedOperator(operator, 2.0).apply(np.eye(ROW_COUNT))
    expected = np.linalg.eigvalsh(apply_double_centring(symmetric_matrix) / operator.unit)
    assert_close(np.linalg.eigvalsh(reflected), 2 - expected[::-1])


def test_non_finite_pairwise_entry_raises(symmetric_matrix):
    symmetric_matrix[3, 20] = np.inf
    with pytest.raises(ea.DataError, match="not numbers"):
        pairwise.DoubleCentredOperator(create_pairwise_matrix(symmetric_matrix))
