"""Symmetric linear operators, and sketched estimates of eigenvector residuals and orthogonality."""

import functools
import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from eigenaxis.backends.block import EPSILON, Array, NativeArray
from eigenaxis.backends.namespace import (
    add_to_diagonal,
    compute_column_norms,
    get_device,
    get_namespace,
    is_column_major,
    move_like,
    sum_row_squares,
    to_host,
)
from eigenaxis.backends.products import compute_column_gram, matmul

if TYPE_CHECKING:
    from eigenaxis.backends.gpu.devices import SolverDevice

# Number of random columns in a sketch. More estimate a norm better, and cost more.
_SKETCH_WIDTH = 32

MAX_UNSKETCHED_COUNT = 4 * _SKETCH_WIDTH
"""Up to this many vectors, their full Gram matrix costs less than a sketch of it."""


def estimate_scatter_error_norm(
    rounding_error: float, diagonal: Array, max_eigenvalue: float
) -> float:
    """Estimate the norm of a scatter matrix's error, if entry (i, j) has rounding_error·σᵢ·σⱼ.

    Errors that are correlated with the data scale with ``max_eigenvalue``. Independent errors form
    a random matrix, whose norm scales with 2·σ_max·√trace.
    """
    return rounding_error * (max_eigenvalue + 2 * math.sqrt(diagonal.max() * diagonal.sum()))


class Operator(ABC):
    """A real symmetric matrix, defined by its products with vectors. It may be indefinite."""

    size: int
    varying_indices: Array | None = None
    """Indices of the matrix's nonzero rows, or None if no row is known to be zero."""
    rounding_error = 64 * EPSILON
    """The error of a product, relative to the matrix's norm."""
    pass_count = 0
    """Number of passes over the data so far."""
    device: SolverDevice | None = None
    """The device that holds a solver's vectors, or None for the host."""

    @property
    def varying_count(self) -> int:
        """The number of rows that are not known to be zero."""
        return self.size if self.varying_indices is None else len(self.varying_indices)

    @abstractmethod
    def apply(self, vectors: NativeArray) -> NativeArray:
        """Return A @ vectors as a new array, on the same device as ``vectors``."""

    def estimate_error_norm(self, max_eigenvalue: float) -> float:
        """Estimate the norm of a product's rounding error, given the matrix's norm."""
        return self.rounding_error * max_eigenvalue


class ProjectedOperator(NamedTuple):
    """The projection of an operator A onto the columns of V."""

    product: NativeArray
    """AV."""
    matrix: NativeArray
    """VᵀAV."""
    error_norm: float
    """Upper estimate of the norm of the rounding error in ``matrix``."""
    rounding_error: float | None = None
    """Entrywise error as in `ExplicitOperator` if ``matrix`` is itself a scatter, else None."""


class FactoredOperator(Operator):
    """A matrix ZᵀZ whose factor Z is available, so that its small eigenvalues can be refined."""

    @abstractmethod
    def project_onto(self, vectors: NativeArray) -> ProjectedOperator:
        """Return AV and VᵀAV, the latter as (ZV)ᵀZV, whose error scales with ZV and not with λ₁."""

    @abstractmethod
    def compute_rayleigh_quotients(self, vectors: NativeArray) -> tuple[Array, float]:
        """Return ‖Zv‖² for each vector, and the relative error of the sums of squares."""


class ExplicitOperator(Operator):
    """A matrix in memory, with a model of its rounding error.

    Parameters
    ----------
    rounding_error
        The error of entry (i, j) is at most about rounding_error·√(diagonal[i]·diagonal[j]).
    diagonal, removed_eigenvalue
        If the matrix was centred after it was formed: its diagonal before centring, and the
        eigenvalue that centring removed.
    exact_operator
        The same matrix as a product of the data, without that rounding error.
    """

    def __init__(
        self,
        matrix: NativeArray,
        rounding_error: float = 0.0,
        diagonal: Array | None = None,
        removed_eigenvalue: float = 0.0,
        exact_operator: FactoredOperator | None = None,
        varying_indices: Array | None = None,
    ) -> None:
        self.matrix = matrix
        self.rounding_error = rounding_error
        self.removed_eigenvalue = removed_eigenvalue
        self.diagonal = np.abs(to_host(matrix.diagonal())) if diagonal is None else diagonal
        self.size = len(matrix)
        self.exact_operator = exact_operator
        self.varying_indices = varying_indices
        self.device = get_device(matrix)
        # By symmetry a product may use the transpose, whichever is contiguous by rows.
        self.row_major_matrix = matrix.T if is_column_major(matrix) else matrix
        # Cached by `DirectSolver`, so that a request for more pairs repeats no factorisation.
        self.decomposition: tuple[Array, NativeArray] | None = None

    def apply(self, vectors: NativeArray) -> NativeArray:
        return move_like(matmul(self.row_major_matrix, move_like(vectors, self.matrix)), vectors)

    def to_host(self) -> ExplicitOperator:
        """Return the same operator with its matrix on the host."""
        arguments = (
            self.rounding_error,
            self.diagonal,
            self.removed_eigenvalue,
            self.exact_operator,
            self.varying_indices,
        )
        return ExplicitOperator(to_host(self.matrix), *arguments)

    def estimate_error_norm(self, max_eigenvalue: float) -> float:
        norm = max_eigenvalue + self.removed_eigenvalue
        scatter_error = estimate_scatter_error_norm(self.rounding_error, self.diagonal, norm)
        return scatter_error + 8 * EPSILON * max_eigenvalue

    def compute_error_scales(self, vectors: NativeArray) -> Array:
        """Return (Σ|vⱼ|σⱼ)² for each vector v, the scale of the rounding error in vᵀAv.

        It is small for a vector with little weight on the high-variance columns.
        """
        weighted_sums = to_host(move_like(np.sqrt(self.diagonal), vectors) @ abs(vectors))
        return np.square(weighted_sums) + self.removed_eigenvalue

    def estimate_projected_error(self, vectors: NativeArray) -> float:
        """Estimate the norm of the rounding error in VᵀAV."""
        weighted_diagonal = self.diagonal * sum_row_squares(vectors)
        rounding_error = self.rounding_error + 2 * EPSILON
        trace = float(weighted_diagonal.sum())
        scatter_error = estimate_scatter_error_norm(rounding_error, weighted_diagonal, trace)
        return scatter_error + rounding_error * self.removed_eigenvalue

    def project_onto(self, vectors: NativeArray) -> ProjectedOperator:
        """Return AV and VᵀAV from the stored matrix."""
        product = self.apply(vectors)
        return ProjectedOperator(
            product, matmul(vectors.T, product), self.estimate_projected_error(vectors)
        )


@functools.lru_cache(maxsize=4)
def _draw_sketch(size: int) -> Array:
    """Return a fixed random matrix S for which ‖xS‖ is within about 25% of ‖x‖ for a row x."""
    uniform = np.random.default_rng(0).random((size, _SKETCH_WIDTH)) - 0.5
    return uniform * math.sqrt(12 / _SKETCH_WIDTH)


def estimate_residual_norms(operator: ExplicitOperator, values: Array, rows: NativeArray) -> Array:
    """Return ‖Av − λv‖ for each row v: exact for up to 96 rows, and sketched for more."""
    values = move_like(values, rows)
    if len(rows) > 3 * _SKETCH_WIDTH:
        probes = move_like(_draw_sketch(operator.size), rows)
        products = matmul(
            rows, get_namespace(rows).concat([operator.apply(probes), probes], axis=1)
        )
        residuals = products[:, :_SKETCH_WIDTH] - values[:, None] * products[:, _SKETCH_WIDTH:]
    else:
        residuals = operator.apply(rows.T).T - values[:, None] * rows
    return np.sqrt(sum_row_squares(residuals))


def estimate_orthogonality_error(rows: NativeArray, threshold: float = math.inf) -> float:
    """Return the largest absolute entry of WᵀW − I, where ``rows`` is Wᵀ.

    For more than `MAX_UNSKETCHED_COUNT` rows, return an upper estimate from the sketched row norms
    of WᵀW − I, unless it exceeds ``threshold``.
    """
    xp = get_namespace(rows)
    rows = xp.astype(rows, xp.float64, copy=False)
    if len(rows) > MAX_UNSKETCHED_COUNT:
        probes = move_like(_draw_sketch(len(rows)), rows)
        residuals = matmul(rows, matmul(rows.T, probes)) - probes
        if (estimate := 2 * float(compute_column_norms(residuals.T).max())) <= threshold:
            return estimate
    gram = compute_column_gram(rows.T)
    add_to_diagonal(gram, -1.0)
    return float(abs(gram).max()) if len(rows) else 0.0
