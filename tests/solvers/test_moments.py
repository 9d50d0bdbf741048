"""`ScatterMoments` against exact rational arithmetic and two-pass formulas."""

import functools
import statistics
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from oracle import generate_with_spectrum

import eigenaxis as ea
from eigenaxis.backends import create_block
from eigenaxis.backends.block import EPSILON
from eigenaxis.solvers.moments import ScatterMoments, compute_moments, factorize_moments

to_fractions = np.frompyfunc(Fraction, 1, 1)


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return rng.standard_normal((60, 4)) @ rng.standard_normal((4, 4)) + [0, 1, -5, 20]


@pytest.fixture
def weights():
    return np.random.default_rng(1).uniform(0.1, 3, 60)


def compute_exact_moments(table, weights=None):
    """Return the mean as fractions, and the correctly rounded scatter about it."""
    rows = to_fractions(table.astype(object))
    weights = to_fractions(np.ones(len(table)) if weights is None else weights)
    mean = weights @ rows / weights.sum()
    return mean, (((rows - mean).T * weights) @ (rows - mean)).astype(float)


def merge_blocks(table, boundaries, weights=None, full=True, factorize=False):
    """Compute the moments of each block of rows between ``boundaries``, and merge them."""
    results = []
    for rows in np.split(np.arange(len(table)), boundaries):
        block = create_block(table[rows], None if weights is None else weights[rows])
        moments = compute_moments(block, full)
        results.append(factorize_moments(moments, block) if factorize else moments)
    return functools.reduce(ScatterMoments.merge, results)


def get_scatter(moments, column_units=1.0):
    """Return the total scatter of the columns divided by ``column_units``."""
    scatter = 0.0 if moments.scatter is None else moments.scatter
    if moments.factor is not None:
        scatter = scatter + moments.factor.T @ moments.factor
    factors = np.ones(len(moments.mean)) if moments.scale_factors is None else moments.scale_factors
    return scatter / (factors * column_units) / (factors * column_units)[:, None]


def assert_scatter_equal(actual, expected, tolerance=1e-13):
    """Assert that the error of entry (i, j) is within ``tolerance``·σᵢ·σⱼ."""
    norms = np.sqrt(expected.diagonal())
    assert_allclose((actual - expected) / norms / norms[:, None], 0, atol=tolerance)


@pytest.mark.parametrize("factorize", [False, True])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("boundaries", [[], [30], [1, 2, 59], range(1, 60)])
def test_merge_is_invariant_to_block_boundaries(table, weights, boundaries, is_weighted, factorize):
    weights = weights if is_weighted else None
    moments = merge_blocks(table, boundaries, weights, factorize=factorize)
    mean, scatter = compute_exact_moments(table, weights)
    assert moments.row_count == 60
    assert moments.weight == pytest.approx(weights.sum() if is_weighted else 60, rel=1e-14)
    assert_allclose(moments.mean, mean.astype(float), rtol=0, atol=1e-14)
    assert_scatter_equal(get_scatter(moments), scatter)
    assert_allclose(moments.sums_of_squares, scatter.diagonal(), rtol=1e-13)


def test_diagonal_moments_are_sums_of_squares(table, weights):
    moments = merge_blocks(table, [7, 40], weights, full=False)
    assert_allclose(moments.scatter, compute_exact_moments(table, weights)[1].diagonal(), 1e-13)


@pytest.mark.parametrize("is_left_factorized", [False, True])
def test_scatter_merges_with_factor(table, is_left_factorized):
    left = merge_blocks(table[:25], [], factorize=is_left_factorized)
    right = merge_blocks(table[25:], [], factorize=not is_left_factorized)
    assert_scatter_equal(get_scatter(left.merge(right)), compute_exact_moments(table)[1])


def test_merge_modifies_neither_right_operand_nor_copy(table):
    left, right = merge_blocks(table[:25], []), merge_blocks(table[25:], [])
    expected = left.scatter.copy(), right.scatter.copy()
    left.copy().merge(right)
    assert_array_equal((left.scatter, right.scatter), expected)


@pytest.mark.parametrize("rows", [slice(0, 20), slice(20, 40), slice(0, 40)])
def test_zero_weight_rows_only_add_to_row_count(table, weights, rows):
    weights[rows], table[rows] = 0, 1e6
    moments = merge_blocks(table, [20, 40], weights)
    assert moments.row_count == 60
    assert_scatter_equal(get_scatter(moments), compute_exact_moments(table, weights)[1])


@pytest.mark.parametrize("factorize", [False, True])
@pytest.mark.parametrize("offset", [1e6, -1e9, 1e13])
def test_large_offset_causes_no_cancellation(table, offset, factorize):
    moments = merge_blocks(table + offset, [3, 17, 40], factorize=factorize)
    mean, scatter = compute_exact_moments(table + offset)
    assert_scatter_equal(get_scatter(moments), scatter)
    mean_error = to_fractions(moments.mean) + to_fractions(moments.mean_low) - mean
    assert_allclose(mean_error.astype(float), 0, atol=1e-14)


def test_integers_beyond_float64_precision_keep_their_scatter():
    table = np.random.default_rng(2).integers(0, 9, (40, 3)) + 2**60
    assert_scatter_equal(get_scatter(merge_blocks(table, [15])), compute_exact_moments(table)[1])


@pytest.mark.parametrize("full", [False, True])
def test_outlying_origin_causes_no_cancellation(full):
    table = np.random.default_rng(3).standard_normal((100_000, 2))
    # The origin is the median of these rows, about 50 standard deviations from the mean.
    table[create_block(table).sample_row_indices(33), 0] += 1e7
    moments = compute_moments(create_block(table), full)
    expected = [len(table) * statistics.pvariance(column) for column in table.T.tolist()]
    assert_allclose(moments.sums_of_squares, expected, rtol=1e-13)
    assert moments.rounding_error < 1000 * EPSILON


def test_constant_column_has_exactly_zero_scatter(table, weights):
    table[:, 1] = 0.1
    moments = merge_blocks(table, [7, 40], weights)
    assert moments.mean[1] == 0.1
    assert not moments.scatter[1].any()


def test_rounding_error_covers_actual_error(table, weights):
    moments = merge_blocks(table, [7, 40], weights)
    assert moments.rounding_error < 100 * EPSILON
    expected = compute_exact_moments(table, weights)[1]
    assert_scatter_equal(moments.scatter, expected, moments.rounding_error + EPSILON)


def test_sparse_block_includes_implicit_zeros(table, weights):
    table[np.abs(table) < 2] = 0
    moments = compute_moments(create_block(sp.csr_array(table), weights), full=True)
    assert_scatter_equal(get_scatter(moments), compute_exact_moments(table, weights)[1])


@pytest.mark.parametrize("factorize", [False, True])
@pytest.mark.parametrize("exponents", [[900] * 4, [-900] * 4, [900, 0, -900, 500]])
def test_extreme_magnitudes_neither_overflow_nor_underflow(table, exponents, factorize):
    column_units = np.ldexp(1.0, exponents)
    moments = merge_blocks(table * column_units, [1, 17, 40], factorize=factorize)
    mean, scatter = compute_exact_moments(table)
    assert_scatter_equal(get_scatter(moments, column_units), scatter)
    assert_allclose(moments.mean / column_units, mean.astype(float), rtol=0, atol=1e-14)


def test_merge_rescales_blocks_of_different_magnitudes(table):
    unit = 2.0**600
    table[:30] /= unit
    moments = merge_blocks(table * unit, [30])
    assert_scatter_equal(get_scatter(moments, unit), compute_exact_moments(table)[1])


@pytest.mark.parametrize("factorize", [False, True])
def test_rescale_multiplies_columns_and_is_invertible(table, factorize):
    moments = merge_blocks(table, [], factorize=factorize)
    factors = np.array([0.25, 1, 8, 2.0**-40])
    rescaled = moments.rescale(factors)
    expected = compute_exact_moments(table * factors)[1].diagonal()
    assert_allclose(rescaled.sums_of_squares, expected, rtol=1e-13)
    assert_array_equal(get_scatter(rescaled.rescale(None)), get_scatter(moments))


@pytest.mark.parametrize("factorize", [False, True])
def test_uncentred_moments_are_scatter_about_zero(table, weights, factorize):
    moments = merge_blocks(table, [20], weights, factorize=factorize).to_uncentred()
    assert not moments.mean.any()
    assert_scatter_equal(get_scatter(moments), (table.T * weights) @ table)


def test_factor_preserves_eigenvalues_below_epsilon():
    table = generate_with_spectrum(80, 4, [1, 1e-3, 1e-6, 1e-10])
    factor = merge_blocks(table, [30, 50], factorize=True).factor
    expected = np.linalg.svdvals(table - table.mean(axis=0))
    assert expected[-1] ** 2 < EPSILON * expected[0] ** 2
    assert_allclose(np.linalg.svdvals(factor), expected, rtol=1e-4)


@pytest.mark.parametrize("weight", [0.0, 1.0])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_element_raises_with_location(table, value, weight):
    table[12, 2] = value
    with pytest.raises(ea.DataError, match="row 12, column 2"):
        compute_moments(create_block(table, np.full(60, weight)), full=True)


def test_range_beyond_float64_raises():
    table = np.array([[1.7e308], [1.7e308], [-1.7e308]])
    with pytest.raises(ea.DataError, match="exceeds the largest float64"):
        compute_moments(create_block(table), full=True)
