"""Extended-precision reference results, and an independent statement of the accuracy contract."""

import mpmath
import numpy as np
import scipy.sparse as sp

ROUTES = ("covariance", "gram", "krylov")


def generate_with_spectrum(row_count, column_count, deviations, seed=0):
    """Return centred rows with these standard ``deviations`` along random orthogonal directions."""
    rng = np.random.default_rng(seed)
    deviations = np.asarray(deviations, float)
    left = rng.standard_normal((row_count, len(deviations)))
    left = np.linalg.qr(left - left.mean(axis=0))[0]
    right = np.linalg.qr(rng.standard_normal((column_count, len(deviations))))[0]
    return (left * deviations * np.sqrt(row_count - 1)) @ right.T


def standardize(data, scale=False, center=True, weights=None, ddof=1):
    """Return Z in extended precision, where ZᵀZ is the covariance matrix of the stored numbers."""
    data = data.toarray() if sp.issparse(data) else np.asarray(data)
    if center and data.dtype.kind in "iu":
        data = (data.astype(object) - data[0].astype(object)).astype(float)
    rows = data.astype(np.longdouble)
    weights = np.ones(len(rows)) if weights is None else np.asarray(weights, float)
    if center:
        rows -= rows[np.flatnonzero(weights)[0]].copy()
        rows -= (weights[:, None] * rows).sum(axis=0) / weights.sum(dtype=np.longdouble)
    rows *= np.sqrt(weights.astype(np.longdouble) / (weights.sum() - ddof))[:, None]
    if scale:
        column_norms = np.sqrt((rows * rows).sum(axis=0))
        rows /= np.where(column_norms > 0, column_norms, 1)
    return rows


def compute_exact_variances(rows):
    """Return the squared singular values, with far less error than the contract allows.

    LAPACK's right singular vectors nearly diagonalise the problem. Small problems are then solved
    with 40 digits, and large ones by Rayleigh quotients in extended precision.
    """
    rows = rows if rows.shape[0] >= rows.shape[1] else rows.T
    basis = np.linalg.svd(rows.astype(float), full_matrices=False)[2].T.astype(np.longdouble)
    basis = basis @ (1.5 * np.eye(len(basis)) - 0.5 * (basis.T @ basis))
    scores = rows @ basis
    if len(basis) > 12:
        return np.sort((scores * scores).sum(axis=0).astype(float))[::-1]
    scatter = scores.T @ scores
    high = scatter.astype(float)
    with mpmath.workdps(40):
        matrix = mpmath.matrix(high.tolist()) + mpmath.matrix(
            (scatter - high).astype(float).tolist()
        )
        eigenvalues = mpmath.eigsy(matrix, eigvals_only=True)
    return np.sort(np.maximum([float(value) for value in eigenvalues], 0))[::-1]


def assert_contract(model, data, exact=None, reference_error=0.0, **options):
    """Check a model against the exact PCA of the data, and its certificate against its errors.

    ``reference_error`` is the error of the square roots of ``exact``, relative to the largest.
    """
    rows = standardize(data, **options)
    component_count = model.n_components
    exact = (compute_exact_variances(rows) if exact is None else exact)[:component_count]
    components = np.asarray(model.components)
    variances = np.asarray(model.variances, float)
    is_float32 = components.dtype == np.float32
    epsilon, max_eigenvalue = float(np.finfo(components.dtype).eps), exact[0]
    relative_tolerance, orthogonality_tolerance = (1e-5, 1e-5) if is_float32 else (1e-9, 1e-12)

    errors = np.abs(variances - exact)
    tolerance = relative_tolerance * exact + 50 * epsilon * np.sqrt(max_eigenvalue * exact)
    if is_float32:
        # A null variance must be within its columns' rounding error. Others need three digits.
        rounding_error = (50 * epsilon) ** 2 * (components**2 @ (rows * rows).sum(axis=0)).astype(
            float
        )
        unresolved = 50 * np.finfo(float).eps * np.sqrt(max_eigenvalue * exact)
        tolerance = np.minimum(
            tolerance, np.where(variances > 0, 1e-3 * exact, rounding_error) + unresolved
        )
    # Extended precision itself cannot distinguish a variance this small from zero.
    oracle_error = (8 * float(np.finfo(np.longdouble).eps)) ** 2 * max_eigenvalue * rows.shape[1]
    oracle_error += reference_error * (
        2 * np.sqrt(max_eigenvalue * exact) + reference_error * max_eigenvalue
    )
    assert (errors <= tolerance + oracle_error).all(), (errors / (tolerance + oracle_error)).max()
    assert (errors <= model.certificate.variance_errors + oracle_error).all()

    # Residuals of a large table are computed in float64, which is well within their tolerance.
    rows = rows.astype(float) if rows.size > 500_000 else rows
    basis = components.T.astype(rows.dtype)
    residual_vectors = rows.T @ (rows @ basis) - basis * variances
    residuals = np.sqrt((residual_vectors * residual_vectors).sum(axis=0)).astype(float)
    tolerance = 10 * relative_tolerance * exact + 50 * epsilon * max_eigenvalue
    assert (residuals <= tolerance).all(), (residuals / tolerance).max()
    assert np.abs(basis.T @ basis - np.eye(component_count)).max() <= orthogonality_tolerance
    assert model.certificate.ok
