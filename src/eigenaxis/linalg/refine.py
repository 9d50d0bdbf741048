"""Refinement of the small eigenvalues that lose accuracy when a covariance matrix is formed.

A covariance matrix holds each eigenvalue only to about ε·λ₁. The subspace of the unconverged
eigenvalues is still accurate, so they can be recomputed at their own scale. From the cheapest step:

1. Audit the errors, which are often far below their bound.
2. Replace each unconverged eigenvalue by its Rayleigh quotient from the data, which squares its
   relative error.
3. Project the matrix onto the unconverged subspace. This suffices if columns differ only in scale.
4. Project the data onto it. The result is a graded matrix, which steps 1 and 3 can finish.

An audit estimates the errors from random probes. The bound on a matrix's rounding error is
proportional to λ₁, and the effect on a small eigenvalue is usually thousands of times less. With
the computed pairs V and Λ, write

    Λ^-½ VᵀAV Λ^-½ = I + M.

Then each eigenvalue of A is λᵢ(1 + θ) with |θ| ≤ ‖M‖ (Ostrowski's theorem), and to first order only
the rows of M whose eigenvalues are close to λᵢ matter. For a Gaussian g and s = VΛ^-½g, the number
vᵢᵀ(As − λᵢs)/√λᵢ has the norm of row i of M as its standard deviation. One product with a few such
probes therefore estimates the errors of all the eigenvalues.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from eigenaxis.backends.block import EPSILON, Array, NativeArray
from eigenaxis.backends.namespace import (
    compute_column_norms,
    decompose_symmetric,
    get_device,
    get_namespace,
    move_like,
    sum_row_squares,
    to_contiguous,
    to_host,
)
from eigenaxis.backends.products import matmul
from eigenaxis.errors import AccuracyError
from eigenaxis.linalg.contract import Contract, Eigenpairs, estimate_ritz_errors
from eigenaxis.linalg.operator import (
    ExplicitOperator,
    FactoredOperator,
    Operator,
    ProjectedOperator,
)
from eigenaxis.runtime import threads

AUDIT_PROBE_COUNT = 8

# Eight probes underestimate a norm by this factor with probability 6e-6. Even then the error is
# covered unless it dominates its row of M, and a row's other entries are usually larger.
_AUDIT_SAFETY_FACTOR = 6.0

# Eigenvalues are close if their relative difference is at most this multiple of ‖M‖.
_CLUSTER_WINDOW = 4.0

# A round gains at least five orders of magnitude, and λ₁ is 28 orders above the null threshold.
_MAX_ROUNDS = 12

# Typical and maximum ratio of the bound on a matrix's rounding error to its measured effect.
_TYPICAL_BOUND_RATIO, _MAX_BOUND_RATIO = 100, 300

# Project the matrix only if that reduces the first unconverged error by at least this factor.
_MIN_ERROR_REDUCTION = 30

_SMALLEST_NORMAL = float(np.finfo(float).tiny)

THIN_BLOCK_SIZE = 24
"""A pass with up to this many directions takes little longer than a pass with one."""


def audit_against_data(pairs: Eigenpairs, exact_operator: Operator, floor: float) -> Eigenpairs:
    """Estimate each eigenvalue's total error, from matrix and factorisation, in one data pass.

    Eigenvalues below ``floor`` are scaled as if they equalled it, so that their large relative
    errors do not dominate the estimates for the others.
    """
    scales = np.maximum(pairs.values, floor)
    row_norms = _estimate_row_norms(pairs, exact_operator, scales)
    return _update_errors(pairs, _estimate_errors_from_norms(pairs.values, scales, row_norms))


def audit_against_matrix(
    pairs: Eigenpairs, explicit_operator: ExplicitOperator, error_scales: Array, floor: float
) -> Eigenpairs:
    """Estimate the factorisation's error by probes, and bound the matrix's error per eigenvector.

    This reads no data, and suffices if the eigenvalues spread through column scales more than
    through collinearity. ``error_scales`` is from `ExplicitOperator.compute_error_scales`.
    """
    scales = np.maximum(pairs.values, floor)
    row_norms = _estimate_row_norms(pairs, explicit_operator, scales)
    measured = _estimate_errors_from_norms(pairs.values, scales, row_norms)
    # Entry (i, j) of M is at most √(aᵢaⱼ), so the norm of any block is at most its sum of a.
    relative_bounds = (explicit_operator.rounding_error + 2 * EPSILON) * error_scales / scales
    bounded = scales * _sum_over_windows(
        pairs.values, scales, relative_bounds, relative_bounds.sum()
    )
    return _update_errors(pairs, measured + (1 + 1 / _CLUSTER_WINDOW) * bounded)


def _estimate_row_norms(pairs: Eigenpairs, operator: Operator, scales: Array) -> Array:
    """Return an upper estimate of the norm of each row of M (see the module docstring)."""
    vectors, roots = pairs.vectors, np.sqrt(scales)
    gaussian = np.random.default_rng(0).standard_normal((len(vectors), AUDIT_PROBE_COUNT))
    gaussian, xp = move_like(gaussian, vectors), get_namespace(vectors)
    coefficients = matmul(vectors.T, gaussian)
    probes = matmul(vectors, coefficients / move_like(roots[:, None], vectors))
    if pairs.next_eigenvalue > -math.inf:
        # Directions outside the computed pairs get the same weight as the last pair.
        probes += (gaussian - matmul(vectors, coefficients)) / float(roots[-1])
    products = to_host(matmul(vectors.T, xp.concat([operator.apply(probes), probes], axis=1)))
    residuals = (
        products[:, :AUDIT_PROBE_COUNT] - pairs.values[:, None] * products[:, AUDIT_PROBE_COUNT:]
    )
    return (
        _AUDIT_SAFETY_FACTOR * np.sqrt(np.vecdot(residuals, residuals) / AUDIT_PROBE_COUNT) / roots
    )


def _estimate_errors_from_norms(values: Array, scales: Array, row_norms: Array) -> Array:
    """Return each eigenvalue's error, from the Frobenius norm of M's rows for the values near it.

    The other rows add at most row_norm² / (window · ‖M‖), which the safety factor covers.
    """
    squares = np.square(row_norms)
    return scales * np.sqrt(_sum_over_windows(values, scales, squares, math.sqrt(squares.sum())))


def _sum_over_windows(values: Array, scales: Array, terms: Array, norm: float) -> Array:
    """For each eigenvalue, sum ``terms`` over those within ``_CLUSTER_WINDOW * norm * scales``."""
    radius = _CLUSTER_WINDOW * norm * scales
    starts = np.searchsorted(-values, -(values + radius), "left")
    stops = np.searchsorted(-values, -(values - radius), "right")
    prefix_sums = np.append(0.0, np.cumsum(terms))
    return np.maximum(prefix_sums[stops] - prefix_sums[starts], terms)


def _update_errors(pairs: Eigenpairs, errors: Array) -> Eigenpairs:
    """Keep the smaller of the old and new errors, for values separated from `next_eigenvalue`."""
    errors = errors + 16 * EPSILON * np.abs(pairs.values)
    is_separated = pairs.values - 2 * errors > pairs.next_eigenvalue
    return replace(
        pairs, errors=np.where(is_separated, np.minimum(errors, pairs.errors), pairs.errors)
    )


@dataclass
class Refinement:
    """Refines the eigenpairs of one operator, and records the applied steps in ``steps``."""

    contract: Contract
    explicit_operator: ExplicitOperator | None
    exact_operator: FactoredOperator | None
    """The operator as a product of the data, or None if the data cannot be read again."""
    extend: Callable[[Eigenpairs, int, float], Eigenpairs] | None = None
    """Maps (pairs, converged count, coupling divisor) to pairs that satisfy `is_isolated`."""
    max_projected_count: float = math.inf
    steps: set[str] = field(default_factory=set)

    def refine_to_contract(self, pairs: Eigenpairs, count: int) -> Eigenpairs:
        """Return the first ``count`` pairs to the contract, or raise `AccuracyError`."""
        pairs = self.refine_pairs(pairs, count)
        if self.contract.count_converged(pairs) < count:
            raise AccuracyError("the smallest variances could not be separated from rounding error")
        return pairs.truncate(count)

    def refine_pairs(self, pairs: Eigenpairs, count: int) -> Eigenpairs:
        """Refine ``pairs`` until the first ``count`` meet the contract, or no step applies."""
        contract, explicit = self.contract, self.explicit_operator
        if explicit and explicit.size - contract.count_converged(pairs) > THIN_BLOCK_SIZE:
            pairs = self._refine_eigenvalues(pairs, count, explicit)
        for round_index in range(_MAX_ROUNDS):
            converged_count = contract.count_converged(pairs)
            if converged_count >= count:
                break
            if self.extend:
                # The first round assumes a rounding error well below its bound. Each later round
                # requires a wider eigengap.
                pairs = self.extend(
                    pairs, converged_count, _TYPICAL_BOUND_RATIO ** (1 - round_index)
                )
                converged_count = min(contract.count_converged(pairs), count - 1)
            # The Newton step divides by the converged eigenvalues, so recompute any that may be 0.
            is_nonzero = np.abs(pairs.values) > pairs.errors
            converged_count = int(np.append(is_nonzero[:converged_count], False).argmin())
            unconverged = to_contiguous(pairs.vectors[:, converged_count:])
            matrix_error = explicit.estimate_projected_error(unconverged) if explicit else math.inf
            if explicit and _MIN_ERROR_REDUCTION * matrix_error < pairs.errors[converged_count]:
                self.steps.add("projected the matrix")
                projected = explicit.project_onto(unconverged)
            elif self.exact_operator and unconverged.shape[1] <= self.max_projected_count:
                self.steps.add("projected the data")
                projected = self.exact_operator.project_onto(unconverged)
            else:
                break
            pairs = _refine_by_projection(pairs, converged_count, projected, contract)
        return pairs

    def _refine_eigenvalues(
        self, pairs: Eigenpairs, count: int, explicit_operator: ExplicitOperator
    ) -> Eigenpairs:
        """Apply audits and Rayleigh quotients where they should help. The vectors do not change."""
        contract, exact_operator = self.contract, self.exact_operator

        def count_attainable(errors: Array) -> int:
            """Return how many leading eigenvalues would meet the contract with these errors."""
            improved = replace(pairs, errors=np.minimum(pairs.errors, errors))
            return min(contract.count_converged(improved), count)

        def compute_floor(attainable_count: int) -> float:
            null_threshold = contract.compute_null_threshold(pairs.max_eigenvalue)
            return max(pairs.values[attainable_count - 1], null_threshold)

        error_scales = explicit_operator.compute_error_scales(pairs.vectors)
        converged_count = count_attainable(pairs.errors)
        error_bounds = 2 * (explicit_operator.rounding_error + 2 * EPSILON) * error_scales
        attainable_count = count_attainable(error_bounds)
        if attainable_count > converged_count + AUDIT_PROBE_COUNT:
            self.steps.add("measured the errors")
            pairs = audit_against_matrix(
                pairs, explicit_operator, error_scales, compute_floor(attainable_count)
            )
            converged_count = count_attainable(pairs.errors)
        if exact_operator is None or converged_count == count:
            return pairs

        quotient_errors = _estimate_quotient_errors(pairs)
        if (
            count - converged_count > 2 * THIN_BLOCK_SIZE
            or count_attainable(quotient_errors) < count
        ):
            error_norm = explicit_operator.estimate_error_norm(pairs.max_eigenvalue)
            best_errors = np.minimum(pairs.errors, error_norm / _MAX_BOUND_RATIO)
            best_quotient_errors = _estimate_quotient_errors(replace(pairs, errors=best_errors))
            attainable_count = count_attainable(np.minimum(best_errors, best_quotient_errors))
            if attainable_count == count or attainable_count - converged_count > THIN_BLOCK_SIZE:
                self.steps.add("measured the errors")
                pairs = audit_against_data(pairs, exact_operator, compute_floor(attainable_count))
                converged_count = count_attainable(pairs.errors)
                quotient_errors = _estimate_quotient_errors(pairs)
        if converged_count < count == count_attainable(quotient_errors):
            self.steps.add("summed the scores' squares")
            pairs = _apply_rayleigh_quotients(
                pairs, slice(converged_count, count), quotient_errors, exact_operator
            )
        return pairs


def _estimate_quotient_errors(pairs: Eigenpairs) -> Array:
    """Return the errors that the values would have as Rayleigh quotients of their vectors.

    A vector whose residual is r has a quotient within r²/gap of its eigenvalue (Kato and Temple).
    """
    values, errors = pairs.values, pairs.errors
    gap_below = values - np.append(values[1:] + errors[1:], max(pairs.next_eigenvalue, 0.0))
    gap_above = np.append(math.inf, values[:-1] - errors[:-1]) - values
    eigengaps = np.minimum(np.minimum(gap_below, gap_above) - errors, values)
    quotient_errors = 2 * errors**2 / np.maximum(eigengaps, np.finfo(float).tiny ** 0.5)
    quotient_errors += estimate_projection_error(values, pairs.max_eigenvalue)
    return np.where(eigengaps > errors, quotient_errors, math.inf)


def _apply_rayleigh_quotients(
    pairs: Eigenpairs, selection: slice, quotient_errors: Array, exact_operator: FactoredOperator
) -> Eigenpairs:
    """Replace the selected eigenvalues by Rayleigh quotients wherever that lowers the error."""
    vectors = pairs.vectors[:, selection]
    quotients, rounding_error = exact_operator.compute_rayleigh_quotients(vectors)
    quotients /= sum_row_squares(vectors.T)
    errors = quotient_errors[selection] + (rounding_error + 4 * EPSILON) * quotients
    is_better = errors < pairs.errors[selection]
    result = replace(pairs, values=pairs.values.copy(), errors=pairs.errors.copy())
    result.values[selection][is_better] = quotients[is_better]
    result.errors[selection][is_better] = errors[is_better]
    return result


def is_isolated(
    pairs: Eigenpairs,
    count: int,
    contract: Contract,
    next_eigenvalue: float | Array,
    coupling_divisor: float,
) -> Array:
    """Return whether eigenvalues up to ``next_eigenvalue`` are too low to perturb the leading ones.

    The coupling is taken as the error or residual of pair ``count`` − 1, whichever is larger,
    divided by ``coupling_divisor``. An array ``next_eigenvalue`` gives an array.
    """
    value, error = pairs.values[count - 1], pairs.errors[count - 1]
    error_limit = contract.compute_variance_limits(np.asarray(value - error), pairs.max_eigenvalue)
    gap = np.maximum(value - error - np.maximum(next_eigenvalue, 0.0), 0.0)
    coupling = max(error, pairs.residuals[count - 1]) / coupling_divisor
    return np.asarray(
        (16 * coupling**2 < error_limit * gap)
        | (next_eigenvalue < contract.compute_null_threshold(pairs.max_eigenvalue) / 2)
    )


def _refine_by_projection(
    pairs: Eigenpairs, converged_count: int, projected: ProjectedOperator, contract: Contract
) -> Eigenpairs:
    """Recompute the pairs from ``converged_count`` on, from the operator projected onto them."""
    converged = pairs.select(slice(converged_count))
    unconverged = pairs.vectors[:, converged_count:]
    max_eigenvalue = pairs.max_eigenvalue

    # The unconverged vectors have small components along the converged ones, whose eigenvalues
    # would dominate theirs. One Newton step removes those, and leaves a Schur complement to solve.
    coupling = matmul(converged.vectors.T, projected.product)
    correction = coupling / move_like(converged.values[:, None], coupling)
    schur_pairs = _solve_projected(
        projected, projected.matrix - matmul(coupling.T, correction), max_eigenvalue, contract
    )
    values, rotation = schur_pairs.values, schur_pairs.vectors
    rotated_correction = matmul(correction, rotation)
    vectors = matmul(unconverged, rotation) - matmul(converged.vectors, rotated_correction)
    if pairs.next_eigenvalue > -math.inf:
        residual_block = projected.product - matmul(
            pairs.vectors, matmul(pairs.vectors.T, projected.product)
        )
        residuals = compute_column_norms(matmul(residual_block, rotation))
    else:
        residuals = np.zeros(len(values))
    converged.vectors = converged.vectors + matmul(unconverged, correction.T)
    if converged_count and float(abs(correction).max()) > math.sqrt(EPSILON) / 100:
        converged.vectors, vectors = _restore_orthonormality(
            converged.vectors, vectors, correction, rotated_correction
        )

    # The Newton step divided by the converged eigenvalue; the exact step divides by the difference.
    larger, smaller = move_like(converged.values[:, None], vectors), move_like(values, vectors)
    couplings = abs(rotated_correction) * larger
    ratios = move_like(np.maximum(values, 0.0), vectors) / larger
    distances = get_namespace(vectors).maximum(abs(larger - smaller), couplings + _SMALLEST_NORMAL)
    errors = to_host((ratios * couplings**2 / distances).sum(0)) + schur_pairs.errors
    # The converged eigenvalues in that division have errors too.
    errors += to_host(move_like(converged.errors, vectors) @ rotated_correction**2)
    ritz_errors = estimate_ritz_errors(values, residuals, pairs.next_eigenvalue)
    errors += ritz_errors + estimate_projection_error(values, max_eigenvalue)
    residuals += schur_pairs.residuals
    return converged.merge(
        Eigenpairs(values, vectors, residuals, errors, pairs.next_eigenvalue, max_eigenvalue)
    )


def _solve_projected(
    projected: ProjectedOperator, matrix: NativeArray, max_eigenvalue: float, contract: Contract
) -> Eigenpairs:
    """Return all eigenpairs of a projected matrix, refined if it has an entrywise error model."""
    with threads.configure_blas_for_work(len(matrix) ** 3):
        values, rotation = decompose_symmetric(matrix, get_device(matrix))
    rotation = to_contiguous(rotation)
    largest = max(values[0], 0.0)
    solver_errors = np.full(len(values), 16 * EPSILON * largest)
    pairs = Eigenpairs(
        values, rotation, solver_errors, solver_errors + projected.error_norm, norm=max_eigenvalue
    )
    if projected.rounding_error is None:
        return pairs
    graded = ExplicitOperator(
        matrix, projected.rounding_error, np.abs(to_host(projected.matrix.diagonal()))
    )
    # Half of the tolerance is reserved for the errors of the projection itself.
    return Refinement(contract.with_safety_factor(2), graded, None).refine_pairs(pairs, len(pairs))


def _restore_orthonormality(
    converged: NativeArray,
    refined: NativeArray,
    correction: NativeArray,
    rotated_correction: NativeArray,
) -> tuple[NativeArray, NativeArray]:
    """Remove the second-order error that the Newton step leaves in each set's orthonormality.

    The two sets are already orthogonal to each other. A large correction needs a full QR.
    """
    xp = get_namespace(converged)
    if float(xp.linalg.norm(correction)) > EPSILON**0.25:
        with threads.configure_blas_for_work(
            len(converged) * (converged.shape[1] + refined.shape[1]) ** 2
        ):
            combined = xp.flip(xp.concat([converged, refined], axis=1), axis=1)
            combined = xp.flip(xp.linalg.qr(combined)[0], axis=1)
        return combined[:, : converged.shape[1]], combined[:, converged.shape[1] :]
    return (
        converged - matmul(matmul(converged, correction), correction.T / 2),
        refined - matmul(refined, matmul(rotated_correction.T, rotated_correction / 2)),
    )


def estimate_projection_error(values: Array, max_eigenvalue: float) -> Array:
    """Return the eigenvalue errors that result from rounding each score by 6·ε·√λ₁."""
    rounding_error = 6 * EPSILON * math.sqrt(max_eigenvalue)
    return rounding_error * (2 * np.sqrt(np.maximum(values, 0.0)) + rounding_error)
