"""Explicit operators and the sketched error estimates, against direct computations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from eigenaxis.linalg.contract import estimate_ritz_errors
from eigenaxis.linalg.operator import (
    MAX_UNSKETCHED_COUNT,
    ExplicitOperator,
    estimate_orthogonality_error,
    estimate_residual_norms,
)

SIZE = 200
ROUNDING_ERROR = 1e-9


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def matrix(rng):
    data = rng.normal(size=(300, SIZE)) * np.geomspace(1, 1e-3, SIZE)
    return data.T @ data


def draw_orthonormal(rng, count):
    return np.linalg.qr(rng.normal(size=(SIZE, count)))[0]


@pytest.mark.parametrize("order", "CF")
def test_projection_matches_explicit_products(rng, matrix, order):
    vectors = draw_orthonormal(rng, 5)
    projected = ExplicitOperator(np.asarray(matrix, order=order)).project_onto(vectors)
    assert_allclose(projected.product, np.einsum("ij,jk", matrix, vectors), atol=1e-12)
    assert_allclose(projected.matrix, np.einsum("ia,ij,jb", vectors, matrix, vectors), atol=1e-12)


@pytest.mark.parametrize("kind", ["independent", "correlated"])
def test_error_estimates_cover_entrywise_error(rng, matrix, kind):
    deviations = np.sqrt(matrix.diagonal())
    noise = rng.uniform(-0.5, 0.5, matrix.shape)
    error = (
        (noise + noise.T) * np.outer(deviations, deviations) if kind == "independent" else matrix
    )
    error = ROUNDING_ERROR * error
    operator = ExplicitOperator(matrix + error, ROUNDING_ERROR)
    values, vectors = np.linalg.eigh(matrix)
    assert 1 <= operator.estimate_error_norm(values[-1]) / np.linalg.norm(error, 2) < 20

    small = vectors[:, :50]
    projected_error = small.T @ error @ small
    assert 1 <= operator.estimate_projected_error(small) / np.linalg.norm(projected_error, 2) < 100
    bounds = ROUNDING_ERROR * operator.compute_error_scales(small)
    assert (np.abs(projected_error.diagonal()) <= bounds).all()


@pytest.mark.parametrize(("count", "tolerance"), [(96, 1e-12), (97, 0.5)], ids=["exact", "sketch"])
def test_residual_norms_match_direct_computation(rng, matrix, count, tolerance):
    vectors, values = draw_orthonormal(rng, count), rng.random(count)
    expected = np.linalg.norm(matrix @ vectors - vectors * values, axis=0)
    actual = estimate_residual_norms(ExplicitOperator(matrix), values, vectors.T)
    assert_allclose(actual, expected, rtol=tolerance)


@pytest.mark.parametrize("count", [MAX_UNSKETCHED_COUNT, MAX_UNSKETCHED_COUNT + 1])
def test_orthogonality_estimate_detects_one_overlapping_pair(rng, count):
    rows = draw_orthonormal(rng, count).T
    assert estimate_orthogonality_error(rows) < 1e-13
    rows[3] += 1e-6 * rows[70]
    assert 0.999e-6 <= estimate_orthogonality_error(rows) <= 3e-6
    assert estimate_orthogonality_error(rows, threshold=1e-7) == pytest.approx(1e-6)


@pytest.mark.parametrize("perturbation", [1e-6, 1e-4, 1e-2])
def test_ritz_errors_cover_distance_to_eigenvalues(rng, perturbation):
    exact = 1 / np.arange(1, SIZE + 1)
    basis = np.linalg.qr(np.eye(SIZE, 5) + perturbation * rng.normal(size=(SIZE, 5)))[0]
    values, rotation = np.linalg.eigh(basis.T * exact @ basis)
    values, vectors = values[::-1], basis @ rotation[:, ::-1]
    residuals = np.linalg.norm(exact[:, None] * vectors - vectors * values, axis=0)
    errors = estimate_ritz_errors(values, residuals, exact[5])
    assert (exact[:5] - values <= errors).all()
    assert (errors < 200 * (exact[:5] - values)).all()
