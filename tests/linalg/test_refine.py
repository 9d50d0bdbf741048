"""Refinement and audits, against eigenvalues that are known exactly."""

import math

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import hadamard

from eigenaxis.backends.block import EPSILON
from eigenaxis.errors import AccuracyError
from eigenaxis.linalg import DirectSolver, compute_leading_eigenpairs
from eigenaxis.linalg.contract import Contract, Eigenpairs
from eigenaxis.linalg.lanczos import LanczosSolver
from eigenaxis.linalg.method import DIVIDE_AND_CONQUER, LANCZOS, Method
from eigenaxis.linalg.operator import ExplicitOperator, FactoredOperator, ProjectedOperator
from eigenaxis.linalg.refine import (
    Refinement,
    audit_against_data,
    audit_against_matrix,
    is_isolated,
)

CONTRACT = Contract.create_for_data(np.dtype(float))
DIRECT = Method(DIVIDE_AND_CONQUER)


class DataOperator(FactoredOperator):
    """The matrix ZᵀZ. Each element of a product gets a seeded relative error of ``noise``."""

    def __init__(self, data, noise=0.0, seed=0):
        self.data, self.size, self.rng = data, data.shape[1], np.random.default_rng(seed)
        self.noise, self.rounding_error = noise, 2 * noise + 64 * EPSILON

    def apply(self, vectors):
        self.pass_count += 1
        product = self.data.T @ (self.data @ vectors)
        return product * (1 + self.noise * self.rng.normal(size=product.shape))

    def project_onto(self, vectors):
        scores = self.data @ vectors
        matrix, rounding_error = scores.T @ scores, 64 * EPSILON
        error_norm = 3 * rounding_error * np.trace(matrix)
        return ProjectedOperator(self.apply(vectors), matrix, error_norm, rounding_error)

    def compute_rayleigh_quotients(self, vectors):
        self.pass_count += 1
        return np.square(self.data @ vectors).sum(axis=0), 64 * EPSILON


def build_data(singular_values, size=64):
    """Return ΣQᵀ and its eigenvalues. Q is orthogonal with entries ±2⁻ᵏ, so nothing is rounded."""
    singular_values = np.pad(singular_values, (0, size - len(singular_values)))
    return singular_values[:, None] * hadamard(size) / math.isqrt(size), singular_values**2


def form_scatter(data, rounding_error=4 * EPSILON, can_reread=True, seed=0):
    """Return ZᵀZ, with seeded errors of up to rounding_error·σᵢ·σⱼ in entry (i, j)."""
    matrix = data.T @ data
    noise = np.random.default_rng(seed).uniform(-0.5, 0.5, matrix.shape)
    deviations = np.sqrt(matrix.diagonal())
    matrix += rounding_error * (noise + noise.T) * np.outer(deviations, deviations)
    exact_operator = DataOperator(data) if can_reread else None
    return ExplicitOperator(matrix, rounding_error, exact_operator=exact_operator)


def assert_meets_contract(pairs, exact):
    exact = exact[: len(pairs)]
    errors = np.abs(pairs.values - exact)
    limits = 1e-9 * exact + 50 * EPSILON * np.sqrt(exact[0] * exact)
    assert (errors <= np.where(exact > 0, limits, (40 * EPSILON) ** 2 * exact[0])).all()
    assert (errors <= pairs.errors).all()
    assert_allclose(pairs.vectors.T @ pairs.vectors, np.eye(len(pairs)), atol=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_null_eigenvalues_converge_despite_rounding_error_in_products(seed):
    data, exact = build_data([1.0, 0.03], 256)
    operator = DataOperator(data, noise=300 * EPSILON, seed=seed)
    assert_meets_contract(compute_leading_eigenpairs(operator, 10, CONTRACT), exact)


def test_deflation_damps_locked_vectors_of_every_request():
    data, _ = build_data([1.0, 1e-4, 1e-5], 16)
    small_eigenvector = hadamard(16)[:, 1:2] / 4
    solver = LanczosSolver(DataOperator(data), CONTRACT, Method(LANCZOS, block_size=8), 0, None)
    for count in (2, 3):  # as a `CountRule` requests more pairs
        locked_pairs = solver.compute_leading(count).select(slice(1))
        locked_pairs.vectors = locked_pairs.vectors + 1e-8 * small_eigenvector
        pairs = solver.compute_deflated(locked_pairs, count - 1, 1.0)
        assert abs(pairs.vectors[:, 0] @ small_eigenvector) < 1e-14


def test_projection_recomputes_converged_null_pairs():
    data, exact = build_data([1.0], 16)
    errors = np.array([EPSILON, EPSILON**2, *[EPSILON] * 14])
    pairs = Eigenpairs(exact, hadamard(16) / 4, np.zeros(16), errors)
    assert CONTRACT.count_converged(pairs) == 2
    refinement = Refinement(CONTRACT, None, DataOperator(data))
    assert_meets_contract(refinement.refine_to_contract(pairs, 16), exact)


@pytest.mark.parametrize(
    ("singular_values", "expected_steps"),
    [
        (np.geomspace(1, 0.1, 64), ()),
        (np.geomspace(1, 2e-5, 64), ("summed the scores' squares",)),
        (np.geomspace(1, 1e-12, 64), ("projected the data",)),
        (np.repeat([1, 1e-4, 1e-8, 0], 16), ("projected the data",)),
    ],
    ids=["flat", "moderate", "steep", "repeated and null"],
)
def test_refinement_recovers_small_eigenvalues_from_data(singular_values, expected_steps):
    data, exact = build_data(singular_values)
    solution = compute_leading_eigenpairs(form_scatter(data), 64, CONTRACT, DIRECT)
    assert_meets_contract(solution, exact)
    assert set(expected_steps) <= set(solution.refinement)
    assert bool(solution.refinement) == bool(expected_steps)


def test_graded_columns_are_refined_without_data():
    data = np.random.default_rng(0).normal(size=(60, 8)) * np.geomspace(1e-10, 1, 8)
    with mpmath.workdps(60):
        singular_values = mpmath.svd_r(mpmath.matrix(data.tolist()), compute_uv=False)
        exact = np.array([float(value**2) for value in singular_values])
    solution = compute_leading_eigenpairs(form_scatter(data, can_reread=False), 8, CONTRACT, DIRECT)
    assert_meets_contract(solution, exact)
    assert solution.refinement == ("projected the matrix",)


@pytest.mark.parametrize(("can_reread", "max_projected_count"), [(False, math.inf), (True, 2)])
def test_collinear_columns_raise_if_data_cannot_be_projected(can_reread, max_projected_count):
    operator = form_scatter(build_data(np.geomspace(1, 1e-12, 64))[0], can_reread=can_reread)
    method = DIRECT._replace(max_projected_count=max_projected_count)
    with pytest.raises(AccuracyError, match="rounding error"):
        compute_leading_eigenpairs(operator, 64, CONTRACT, method)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("count", [64, 30])
def test_data_audit_tightens_errors_and_still_covers_them(count, seed):
    data, exact = build_data(np.geomspace(1, 0.01, 64))
    operator = form_scatter(data, 1e-9, seed=seed)
    operator.rounding_error *= 100  # a pessimistic bound, as for real sums
    pairs = DirectSolver(operator, DIRECT).compute_leading(count)
    audited = audit_against_data(pairs, operator.exact_operator, pairs.values[-1])
    assert (np.abs(audited.values - exact[:count]) <= audited.errors).all()
    assert (audited.errors <= pairs.errors).all()
    assert np.median(audited.errors / pairs.errors) < 0.1
    assert operator.exact_operator.pass_count == 1


@pytest.mark.parametrize("seed", range(3))
def test_matrix_audit_bounds_errors_of_graded_columns(seed):
    # The rows are orthogonal, and each is nonzero in only four columns of similar scale.
    singular_values = np.geomspace(1, 1e-3, 64)
    data = singular_values[:, None] * np.kron(np.eye(16), hadamard(4) / 2)
    operator = form_scatter(data, 1e-11, can_reread=False, seed=seed)
    pairs = DirectSolver(operator, DIRECT).compute_leading(64)
    error_scales = operator.compute_error_scales(pairs.vectors)
    audited = audit_against_matrix(pairs, operator, error_scales, pairs.values[-1])
    assert (np.abs(audited.values - singular_values**2) <= audited.errors).all()
    assert audited.errors[-1] < 1e-3 * pairs.errors[-1]


def test_isolation_requires_gap_to_next_eigenvalue():
    errors = np.full(2, 1e-14)
    pairs = Eigenpairs(np.array([1.0, 1e-8]), np.eye(2), errors, errors)
    next_eigenvalues = np.array([1e-8, 0.999e-8, 0.5e-8, 0.0])
    assert is_isolated(pairs, 2, CONTRACT, next_eigenvalues, 1.0).tolist() == [0, 0, 1, 1]
