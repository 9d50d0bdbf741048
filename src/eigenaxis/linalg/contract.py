"""The accuracy contract, and eigenpairs with the error estimates that it is checked against."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from eigenaxis.backends.block import EPSILON, Array, NativeArray
from eigenaxis.backends.namespace import get_namespace

# The contract allows the error of a backward stable SVD: this multiple of ε times the data's norm.
_FLOOR_EPSILONS = 50

NULL_EPSILONS = 40
"""Standard deviations below this multiple of ε times the data's scale are reported as zero.

The contract allows `_FLOOR_EPSILONS`. The difference covers the error in the comparison itself.
"""

# Maximum relative error of a non-null float32 eigenvalue, however large λ₁ is.
_MAX_FLOAT32_RELATIVE_ERROR = 1e-3

# Minimum error allowed for a matrix input, relative to its norm. It has no data to refine against.
_MATRIX_FLOOR = 1e-12


@dataclass(slots=True)
class Eigenpairs:
    """Leading eigenvalues in descending order, with eigenvectors, residuals and error estimates."""

    values: Array
    vectors: NativeArray
    """One column for each value, on the operator's device."""
    residuals: Array
    """‖Av − λv‖."""
    errors: Array
    """Upper estimate of each value's absolute error."""
    next_eigenvalue: float = -math.inf
    """Upper estimate of the largest eigenvalue outside ``vectors``."""
    norm: float = 0.0
    """Lower bound on the operator's norm, for when that may exceed the first eigenvalue."""

    def __len__(self) -> int:
        return len(self.values)

    @property
    def max_eigenvalue(self) -> float:
        """The operator's norm: λ₁, unless a negative eigenvalue has a larger magnitude."""
        return max(float(self.values[0]), self.norm)

    def truncate(self, count: int) -> Eigenpairs:
        """Return the first ``count`` pairs, with `next_eigenvalue` raised to cover the others."""
        if count >= len(self):
            return self
        next_eigenvalue = max(self.next_eigenvalue, self.values[count] + self.errors[count])
        return replace(self.select(slice(count)), next_eigenvalue=next_eigenvalue)

    def select(self, selection: slice | Array) -> Eigenpairs:
        """Return the pairs at a slice or an index array, with `next_eigenvalue` unchanged."""
        return Eigenpairs(
            self.values[selection],
            self.vectors[:, selection],
            self.residuals[selection],
            self.errors[selection],
            self.next_eigenvalue,
            self.norm,
        )

    def with_matrix_error(self, error_norm: float) -> Eigenpairs:
        """Add ``error_norm``, the norm of the matrix's own error, which residuals do not show."""
        errors, next_eigenvalue = self.errors + error_norm, self.next_eigenvalue + error_norm
        return Eigenpairs(
            self.values, self.vectors, self.residuals, errors, next_eigenvalue, self.norm
        )

    def merge(self, other: Eigenpairs) -> Eigenpairs:
        """Merge with ``other``, pairs from the orthogonal complement, in descending order."""
        merged = Eigenpairs(
            np.concatenate([self.values, other.values]),
            get_namespace(self.vectors).concat([self.vectors, other.vectors], axis=1),
            np.concatenate([self.residuals, other.residuals]),
            np.concatenate([self.errors, other.errors]),
            other.next_eigenvalue,
            max(self.norm, other.norm),
        )
        if (merged.values[1:] <= merged.values[:-1]).all():
            return merged
        return merged.select(np.argsort(-merged.values, kind="stable"))


def estimate_ritz_errors(values: Array, residuals: Array, next_eigenvalue: float) -> Array:
    """Estimate how far Ritz values lie below the corresponding eigenvalues.

    A residual norm r perturbs a value by min(r²/gap, r), where gap is the distance to the spectrum
    outside the subspace (Li and Li, 2005). For a value below ``next_eigenvalue``, the difference
    is added, since an eigenvalue outside the subspace may rank above it.
    """
    eigengaps = np.maximum(values - next_eigenvalue, np.finfo(float).tiny)
    squares = residuals**2
    leading_terms = np.cumsum(squares / np.maximum(eigengaps, residuals))
    trailing_squares = np.zeros(len(values))
    trailing_squares[:-1] = np.cumsum(squares[:0:-1])[::-1]
    overlap = np.maximum(next_eigenvalue - values, 0.0)
    trailing_terms = trailing_squares / np.maximum(eigengaps, np.sqrt(trailing_squares))
    return 2 * (leading_terms + trailing_terms) + overlap


@dataclass(frozen=True)
class Contract:
    """Error tolerances for eigenpairs. ``max_eigenvalue`` is always the operator's norm, λ₁."""

    variance_tolerance: float
    residual_tolerance: float
    orthogonality_tolerance: float
    epsilon: float
    tolerance_fraction: float = 1.0
    """The fraction of each tolerance that may be used."""
    null_variance: float = 0.0
    """A variance up to this is null in any direction: it is below every column's rounding error."""
    matrix_floor: float = 0.0
    """Absolute error allowed in every eigenvalue, as a fraction of the norm. 0 for data."""

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def create_for_data(
        precision: np.dtype[Any], tol: float | None = None, tolerance_fraction: float = 1.0
    ) -> Contract:
        """Return the contract for the covariance matrix of data. ``tol`` can only loosen it."""
        variance, orthogonality = (1e-5, 1e-5) if precision == np.float32 else (1e-9, 1e-12)
        variance = max(variance, tol or 0.0)
        residual = min(10 * variance, max(variance, 0.01))
        return Contract(
            variance, residual, orthogonality, float(np.finfo(precision).eps), tolerance_fraction
        )

    @staticmethod
    def create_for_matrix(precision: np.dtype[Any], tol: float | None = None) -> Contract:
        """Return the contract for a matrix that is the input itself, and may be indefinite."""
        contract = Contract.create_for_data(precision, tol)
        return replace(
            contract, matrix_floor=max(_FLOOR_EPSILONS * contract.epsilon, _MATRIX_FLOOR)
        )

    def with_column_variances(self, variances: Array) -> Contract:
        """Return the contract for data whose columns have these positive variances."""
        if self.epsilon == EPSILON:  # the threshold from float64's resolution is then larger
            return self
        return replace(
            self, null_variance=(NULL_EPSILONS * self.epsilon) ** 2 * float(variances.min())
        )

    def with_safety_factor(self, factor: float) -> Contract:
        """Return the contract with `tolerance_fraction` divided by ``factor``."""
        return replace(self, tolerance_fraction=self.tolerance_fraction / factor)

    def compute_variance_limits(self, values: Array, max_eigenvalue: float) -> Array:
        """Return the maximum absolute error of each eigenvalue λ.

        For data it is tolerance·λ + 50·ε·√(λ₁·λ), with a cap on the relative error in float32.
        """
        if self.matrix_floor:
            return self.tolerance_fraction * (
                self.variance_tolerance * np.abs(values) + self.matrix_floor * max_eigenvalue
            )
        roots = np.sqrt(np.maximum(values, 0.0))
        floor = self.tolerance_fraction * _FLOOR_EPSILONS * math.sqrt(max_eigenvalue)
        limits = roots * (
            self.tolerance_fraction * self.variance_tolerance * roots + self.epsilon * floor
        )
        if self.epsilon == EPSILON:
            return limits
        max_relative_error = self.tolerance_fraction * max(
            self.variance_tolerance, _MAX_FLOAT32_RELATIVE_ERROR
        )
        return np.minimum(limits, roots * (max_relative_error * roots + EPSILON * floor))

    def compute_residual_limits(self, values: Array, max_eigenvalue: float) -> Array:
        """Return the maximum ‖Av − λv‖ of each eigenvalue: tolerance·|λ| plus a multiple of λ₁."""
        floor = max(_FLOOR_EPSILONS * self.epsilon, self.matrix_floor) * max_eigenvalue
        return self.tolerance_fraction * self.residual_tolerance * np.abs(values) + floor

    def compute_null_threshold(self, max_eigenvalue: float) -> float:
        """Return the threshold up to which an eigenvalue is zero, whatever its eigenvector."""
        relative_threshold = max((NULL_EPSILONS * EPSILON) ** 2, self.matrix_floor)
        return max(self.null_variance, relative_threshold * max_eigenvalue)

    def is_accurate(
        self,
        values: Array,
        errors: Array,
        max_eigenvalue: float,
        null_thresholds: Array | None = None,
    ) -> Array:
        """Return a mask of the eigenvalues that meet the contract once null ones are set to zero.

        ``null_thresholds`` has one threshold per eigenvalue, and replaces `compute_null_threshold`.
        """
        within_limits = errors <= self.compute_variance_limits(values, max_eigenvalue)
        if null_thresholds is None:
            threshold: float | Array = self.compute_null_threshold(max_eigenvalue)
        else:
            threshold = null_thresholds
        if self.matrix_floor or np.count_nonzero(values <= threshold) == 0:
            return within_limits
        is_null = (
            np.maximum(values, 0.0) + errors <= (_FLOOR_EPSILONS / NULL_EPSILONS) ** 2 * threshold
        )
        return np.where(values <= threshold, is_null, within_limits)

    def is_met(self, pairs: Eigenpairs) -> Array:
        """Return a mask of the pairs whose error and residual both meet the contract."""
        max_eigenvalue = pairs.max_eigenvalue
        mask = self.is_accurate(pairs.values, pairs.errors, max_eigenvalue)
        mask &= pairs.residuals <= self.compute_residual_limits(pairs.values, max_eigenvalue)
        return mask

    def count_converged(self, pairs: Eigenpairs) -> int:
        """Return the length of the longest prefix of ``pairs`` that meets the contract."""
        mask = self.is_met(pairs)
        first_failure = int(mask.argmin())
        return len(mask) if mask[first_failure] else first_failure
