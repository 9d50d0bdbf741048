"""Eigenpairs from a matrix formed in 16-bit arithmetic, and then corrected against the data.

The quantized matrix is the exact scatter of Z + Δ. Stochastic rounding makes the elements of Δ
independent, with mean zero and bounded variance. The matrix's error is E = ZᵀΔ + ΔᵀZ + ΔᵀΔ, which
`_QuantizationNoise` bounds as derived in docs/theory.md. That is often within the float32
tolerances. Otherwise one float64 pass makes the matrix exact on the span of its leading
eigenvectors, so that E affects only the small part of each eigenvector outside that span.
"""

import math
from dataclasses import dataclass

import numpy as np

from eigenaxis.backends.block import EPSILON, Array
from eigenaxis.backends.products import add_product, matmul
from eigenaxis.errors import AccuracyError
from eigenaxis.linalg import EigenSolution, compute_leading_eigenpairs
from eigenaxis.linalg.contract import Contract, Eigenpairs, estimate_ritz_errors
from eigenaxis.linalg.method import Method
from eigenaxis.linalg.operator import ExplicitOperator
from eigenaxis.solvers.operators import ColumnOperator, RowOperator
from eigenaxis.solvers.problem import Problem
from eigenaxis.sources.base import FLOAT32

GUARD_COUNT = 4
"""Extra eigenpairs to compute, which separate the requested ones from the rest of the spectrum."""

# Standard deviations in an upper estimate. The probability of exceeding it is below 3·10⁻⁸.
_CONFIDENCE_SIGMAS = 6

# Each correction gains about four digits. Beyond this many, exact sums are faster.
_MAX_CORRECTIONS = 3

# Maximum number of eigenvectors that warm-start the next solve. A larger block is too slow.
_MAX_WARM_START_SIZE = 32

# Typical quantization noise of an element, relative to its column's standard deviation.
_TYPICAL_RELATIVE_NOISE = 1.6e-4

_SINGLE_EPSILON = float(np.finfo(np.float32).eps)

_PRECISION_MESSAGE = "16 bits were too coarse for the smaller variances"


def solve_quantized(
    exact_operator: RowOperator | ColumnOperator, problem: Problem, method: Method
) -> EigenSolution:
    """Return the leading eigenpairs via the quantized matrix, or raise `AccuracyError`."""
    contract, component_count = problem.contract, problem.component_count or 1
    if component_count + GUARD_COUNT >= problem.scaling.max_rank:
        raise AccuracyError(_PRECISION_MESSAGE)
    with np.errstate(all="ignore"):
        matrix, variances = exact_operator.compute_quantized()
        if not math.isfinite(matrix.trace() + variances.sum()):
            raise AccuracyError(_PRECISION_MESSAGE)
    noise = _QuantizationNoise(variances, exact_operator.terms, matrix.diagonal().copy())

    def solve_matrix(target: Contract, start: Array | None = None) -> EigenSolution:
        # This rounding error is that of a correction. Quantization error is added afterwards.
        operator = ExplicitOperator(
            matrix, 32 * EPSILON, varying_indices=exact_operator.varying_indices
        )
        return compute_leading_eigenpairs(
            operator, component_count + GUARD_COUNT, target, method, start=start
        )

    def build_result(pairs: EigenSolution, bounded: Eigenpairs) -> EigenSolution:
        leading = bounded.truncate(component_count)
        fields = leading.values, leading.vectors, leading.residuals, leading.errors
        return EigenSolution(
            *fields, leading.next_eigenvalue, spectrum=leading.values, method=pairs.method
        )

    # Solving far below the quantization noise gains no accuracy.
    pairs = solve_matrix(
        Contract.create_for_data(FLOAT32, tolerance_fraction=contract.tolerance_fraction)
    )
    if contract.count_converged(bounded := noise.add_error_bounds(pairs)) >= component_count:
        return build_result(pairs, bounded)

    norm = noise.bound_complement_norm(pairs)
    last_eigenvalue = pairs.values[component_count - 1 : component_count]
    tolerance = contract.compute_residual_limits(last_eigenvalue, pairs.max_eigenvalue)[0]
    if _count_corrections(norm, last_eigenvalue[0] - pairs.next_eigenvalue, tolerance):
        for _ in range(_MAX_CORRECTIONS):
            basis, next_eigenvalue = pairs.vectors, pairs.next_eigenvalue
            _correct_matrix(matrix, basis, exact_operator.apply(basis))
            pairs = solve_matrix(contract, basis if len(pairs) <= _MAX_WARM_START_SIZE else None)
            # A warm-started solve explores little of the spectrum, so keep the previous estimate.
            pairs.next_eigenvalue = max(pairs.next_eigenvalue, next_eigenvalue)
            bounded = _add_corrected_error(pairs, basis, norm)
            if contract.count_converged(bounded) >= component_count:
                return build_result(pairs, bounded)
    raise AccuracyError(_PRECISION_MESSAGE)


def estimate_correction_count(
    variance_ratios: Array,
    component_count: int,
    term_count: int,
    max_diagonal_ratio: float,
    contract: Contract,
) -> int | None:
    """Estimate the correction passes needed to meet ``contract``, or None if they are too many.

    ``variance_ratios`` are the estimated eigenvalues, and ``max_diagonal_ratio`` is the largest
    diagonal entry of the matrix. Both are divided by its trace.
    """
    last_eigenvalue = variance_ratios[component_count - 1 : component_count]
    max_eigenvalue, deviation = float(variance_ratios[0]), math.sqrt(last_eigenvalue[0])
    spread = _TYPICAL_RELATIVE_NOISE * math.sqrt(max_diagonal_ratio / term_count)
    error = 2 * _CONFIDENCE_SIGMAS * spread * deviation + term_count * spread**2
    if error < contract.compute_variance_limits(last_eigenvalue, max_eigenvalue)[0]:
        return 0
    norm_factor = 1 + _CONFIDENCE_SIGMAS * deviation + deviation / math.sqrt(max_diagonal_ratio)
    gap = last_eigenvalue[0] - variance_ratios[: component_count + GUARD_COUNT + 1][-1]
    tolerance = contract.compute_residual_limits(last_eigenvalue, max_eigenvalue)[0]
    return _count_corrections(6 * spread * norm_factor, gap, tolerance)


def _count_corrections(norm: float, gap: float, tolerance: float) -> int | None:
    """Return the corrections needed, or None. Each scales a residual by about norm / gap / 20."""
    if norm > gap / 4:
        return None
    counts = range(1, _MAX_CORRECTIONS + 1)
    return next((count for count in counts if norm * (norm / gap / 20) ** count <= tolerance), None)


def _correct_matrix(matrix: Array, basis: Array, product: Array) -> None:
    """Make ``matrix @ basis`` equal ``product``. E becomes PEP, where P = I − basis·basisᵀ."""
    residual = product - matmul(matrix, basis)
    residual -= basis @ (basis.T @ residual / 2)
    add_product(
        matrix, np.concatenate([residual.T, basis.T]), np.concatenate([basis.T, residual.T])
    )


def _add_corrected_error(pairs: Eigenpairs, basis: Array, norm: float) -> Eigenpairs:
    """Add to the error bounds a perturbation of this ``norm`` that is orthogonal to ``basis``."""
    complement_norms = np.linalg.norm(pairs.vectors - basis @ (basis.T @ pairs.vectors), axis=0)
    residuals = pairs.residuals + norm * complement_norms
    next_eigenvalue = pairs.next_eigenvalue + norm
    errors = (
        pairs.errors
        + norm * complement_norms**2
        + estimate_ritz_errors(pairs.values, residuals, next_eigenvalue)
    )
    return Eigenpairs(pairs.values, pairs.vectors, residuals, errors, next_eigenvalue)


@dataclass(frozen=True)
class _QuantizationNoise:
    """Probabilistic upper bounds on the effect of the quantization error E.

    For unit vectors u and v, uᵀZᵀΔv has a standard deviation of at most deviation(u) · spread(v),
    where deviation(u)² is the variance along u, and spread(v)² = Σ variances·v².
    """

    variances: Array
    """For each row of the matrix, the maximum variance of an element of Δ."""
    term_count: int
    diagonal: Array

    def compute_deviations(self, values: Array | float) -> Array:
        # The added term covers the kernel's float32 sums, whose error is independent of direction.
        return np.sqrt(np.maximum(values, 0.0) + 1e-3 * self.diagonal.max())

    def bound_product_norm(
        self,
        spreads: Array | float,
        values: Array | float,
        max_eigenvalue: float,
        total_variance: float,
    ) -> Array:
        """Bound ‖Ev‖ within a subspace with this ``max_eigenvalue`` and ``total_variance``."""
        data_term = spreads * (
            self.compute_deviations(total_variance)
            + _CONFIDENCE_SIGMAS * self.compute_deviations(max_eigenvalue)
        )
        noise_term = math.sqrt(self.variances.sum()) + _CONFIDENCE_SIGMAS * math.sqrt(
            self.variances.max()
        )
        bias = self.term_count * self.variances.max() + 2 * _SINGLE_EPSILON * max_eigenvalue
        return data_term + self.compute_deviations(values) * noise_term + bias

    def bound_complement_norm(self, pairs: Eigenpairs) -> float:
        """Bound the norm of E on the orthogonal complement of the eigenvectors in ``pairs``."""
        max_eigenvalue = pairs.next_eigenvalue
        total_variance = self.diagonal.sum() - pairs.values.sum()
        return 2 * float(
            self.bound_product_norm(
                math.sqrt(self.variances.max()), max_eigenvalue, max_eigenvalue, total_variance
            )
        )

    def add_error_bounds(self, pairs: Eigenpairs) -> Eigenpairs:
        """Return the quantized matrix's ``pairs`` with the effect of E in their error bounds."""
        values, total_variance = pairs.values, self.diagonal.sum()
        spreads = np.sqrt(self.variances @ np.square(pairs.vectors))
        couplings = np.outer(spreads, self.compute_deviations(values))
        couplings = (couplings + couplings.T) * (_CONFIDENCE_SIGMAS / 2)
        # A coupling c between eigenvalues a gap apart perturbs each by c²/gap, and by at most c.
        spacings = np.abs(values - values[:, None])
        subspace_errors = (couplings**2 / np.maximum(spacings, couplings)).sum(
            axis=1
        ) + couplings.diagonal()
        next_eigenvalue = pairs.next_eigenvalue + self.bound_complement_norm(pairs)
        complement_coupling = self.bound_product_norm(
            spreads, values, pairs.next_eigenvalue, total_variance - values.sum()
        )
        complement_errors = (
            2 * complement_coupling**2 / np.maximum(values - next_eigenvalue, complement_coupling)
        )
        bias = self.term_count * spreads**2 + 4 * _SINGLE_EPSILON * np.abs(values)
        product_norms = self.bound_product_norm(spreads, values, values[0], total_variance)
        errors = pairs.errors + subspace_errors + complement_errors + bias
        errors += np.maximum(next_eigenvalue - values, 0.0)
        residuals = pairs.residuals + product_norms
        return Eigenpairs(values, pairs.vectors, residuals, errors, next_eigenvalue)
