"""The kernels of kernel PCA, evaluated in tiles between any rows and the training rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from eigenaxis.backends import is_sparse
from eigenaxis.backends.block import CHUNK_ELEMENTS, EPSILON, Array
from eigenaxis.backends.dispatch import AVX2_THROUGHPUT
from eigenaxis.solvers.pairwise import ENTRY_ROUNDING_ERROR, PairwiseMatrix

# Time per entry for an elementary function and the elementwise passes around it.
_FUNCTION_SECONDS = 1e-9

# Above this density, BLAS on a dense copy is faster than a sparse product.
_MAX_SPARSE_DENSITY = 0.05

# ‖x‖² + ‖y‖² − 2x·y has an absolute error of ε‖x‖², which becomes the entry's relative error. Above
# this γ‖x‖², close pairs are recomputed from x − y. A lower limit costs time, a higher one digits.
_MAX_EXPANDED_NORM = 100.0

# Entries below exp(−_NEGLIGIBLE_EXPONENT) are smaller than the rounding error of the diagonal.
_NEGLIGIBLE_EXPONENT = 50.0


class Kernel(ABC):
    """A kernel function, bound to the training rows."""

    def __init__(self, training_rows: Any) -> None:
        self.training_rows = self._prepare_rows(training_rows)

    @abstractmethod
    def build_matrix(self, rows: Any = None) -> PairwiseMatrix:
        """Return the kernel matrix of ``rows`` (default: the training rows) by training rows."""

    def _prepare_rows(self, rows: Any) -> Any:
        return _prepare_for_products(rows)

    def _create_matrix(
        self, left: Any, compute_tile: Callable[[slice, slice], Array], rounding_error: float
    ) -> PairwiseMatrix:
        term_count = left.size / max(left.shape[0], 1)
        seconds = (
            _FUNCTION_SECONDS + term_count * (20 if is_sparse(left) else 2) / AVX2_THROUGHPUT.flops
        )
        return PairwiseMatrix(
            (left.shape[0], self.training_rows.shape[0]), compute_tile, rounding_error, seconds
        )


class InnerProductKernel(Kernel):
    """f(γ·x·y + c), where f is a power or, if ``degree`` is None, tanh."""

    def __init__(
        self, training_rows: Any, gamma: float, offset: float, degree: float | None
    ) -> None:
        super().__init__(training_rows)
        self.gamma, self.offset, self.degree = gamma, offset, degree

    def build_matrix(self, rows: Any = None) -> PairwiseMatrix:
        left = self.training_rows if rows is None else self._prepare_rows(rows)

        def compute_tile(row_slice: slice, column_slice: slice) -> Array:
            tile = _compute_inner_products(
                left[row_slice] * self.gamma, self.training_rows[column_slice]
            )
            for strip in _split_tile(tile):
                strip += self.offset
                if self.degree is None:
                    np.tanh(strip, out=strip)
                else:
                    _apply_power(strip, self.degree)
            return tile

        return self._create_matrix(
            left, compute_tile, ENTRY_ROUNDING_ERROR * max(self.degree or 1, 1)
        )


class GaussianKernel(Kernel):
    """exp(−γ‖x − y‖²).

    With ``is_centred``, the matrix will be double-centred, so a constant may be omitted from it.
    """

    def __init__(self, training_rows: Any, gamma: float, is_centred: bool) -> None:
        super().__init__(training_rows)
        self.gamma = gamma
        # The kernel is translation invariant, so shift the rows to make their norms small.
        self.origin = (
            None if is_sparse(self.training_rows) else np.median(self.training_rows[:1024], axis=0)
        )
        self.shifted_rows = self._shift_rows(self.training_rows)
        self.squared_norms = gamma * _compute_squared_norms(self.shifted_rows)
        # If every entry is near 1, centring keeps only entry − 1, which expm1 computes accurately.
        self.function = np.expm1 if is_centred and self.squared_norms.mean() < 0.1 else np.exp

    def _shift_rows(self, rows: Any) -> Any:
        if self.origin is None:
            return rows
        return (rows.toarray() if is_sparse(rows) else rows) - self.origin

    def build_matrix(self, rows: Any = None) -> PairwiseMatrix:
        prepared = self.training_rows if rows is None else self._prepare_rows(rows)
        left = self.shifted_rows if rows is None else self._shift_rows(prepared)
        squared_norms = self.gamma * _compute_squared_norms(left)
        max_squared_norm = max(squared_norms.max(initial=0), self.squared_norms.max())

        def compute_tile(row_slice: slice, column_slice: slice) -> Array:
            tile = self._compute_exponents(left[row_slice], squared_norms[row_slice], column_slice)
            if max_squared_norm > _MAX_EXPANDED_NORM:
                self._refine_close_pairs(
                    tile, prepared[row_slice], squared_norms[row_slice], column_slice
                )
                # Subnormal numbers would slow every later product.
                np.maximum(tile, -4 * _NEGLIGIBLE_EXPONENT, out=tile)
            return self.function(tile, out=tile)

        return self._create_matrix(
            left,
            compute_tile,
            ENTRY_ROUNDING_ERROR + 4 * EPSILON * min(max_squared_norm, _MAX_EXPANDED_NORM),
        )

    def _compute_exponents(self, rows: Any, squared_norms: Array, column_slice: slice) -> Array:
        """Return 2γx·y − γ‖x‖² − γ‖y‖² for shifted rows x and a slice of the training rows y."""
        rows = rows * (2 * self.gamma)
        training_rows = self.shifted_rows[column_slice]
        training_norms = self.squared_norms[column_slice]
        if is_sparse(training_rows) or len(rows) < training_rows.shape[1]:
            tile = _compute_inner_products(rows, training_rows)
            tile -= squared_norms[:, None]
            tile -= training_norms
            return tile
        # Two more terms in the product cost less than two passes over the tile.
        left = np.column_stack([rows, -squared_norms, np.ones(len(rows))])
        return (
            left @ np.column_stack([training_rows, np.ones(len(training_norms)), -training_norms]).T
        )

    def _refine_close_pairs(
        self, tile: Array, rows: Any, squared_norms: Array, column_slice: slice
    ) -> None:
        """Recompute from x − y the non-negligible exponents of rows with a large norm, in place."""
        thresholds = np.where(
            squared_norms > _MAX_EXPANDED_NORM,
            -_NEGLIGIBLE_EXPONENT - ENTRY_ROUNDING_ERROR * squared_norms,
            np.inf,
        )
        row_indices, column_indices = np.nonzero(tile > thresholds[:, None])
        chunk_size = max(CHUNK_ELEMENTS * rows.shape[0] // max(rows.size, 1), 1)
        for start in range(0, len(row_indices), chunk_size):
            pairs = (
                row_indices[start : start + chunk_size],
                column_indices[start : start + chunk_size],
            )
            differences = rows[pairs[0]] - self.training_rows[column_slice.start + pairs[1]]
            tile[pairs] = -self.gamma * _compute_squared_norms(differences)


class CallableKernel(Kernel):
    """A kernel computed by a Python function of two arrays of rows."""

    def __init__(self, training_rows: Any, function: Callable[[Any, Any], Array]) -> None:
        super().__init__(training_rows)
        self.function = function

    def _prepare_rows(self, rows: Any) -> Any:
        return rows.astype(np.float64, copy=False)

    def build_matrix(self, rows: Any = None) -> PairwiseMatrix:
        left = self.training_rows if rows is None else self._prepare_rows(rows)

        def compute_tile(row_slice: slice, column_slice: slice) -> Array:
            return np.array(
                self.function(left[row_slice], self.training_rows[column_slice]), np.float64
            )

        return PairwiseMatrix(
            (left.shape[0], self.training_rows.shape[0]), compute_tile, ENTRY_ROUNDING_ERROR, 2e-6
        )


def _prepare_for_products(rows: Any) -> Any:
    """Return rows in float64, as a NumPy array or a sparse array, whichever multiplies faster."""
    rows = rows.astype(np.float64, copy=False)
    if not is_sparse(rows):
        return rows
    from eigenaxis.backends.sparse import to_canonical_csr

    is_dense = rows.nnz > _MAX_SPARSE_DENSITY * rows.shape[0] * rows.shape[1]
    return rows.toarray() if is_dense else to_canonical_csr(rows)


def _compute_inner_products(left: Any, right: Any) -> Array:
    product = left @ right.T
    return product.toarray(order="C") if is_sparse(product) else np.ascontiguousarray(product)


def _compute_squared_norms(rows: Any) -> Array:
    return rows.power(2).sum(axis=1) if is_sparse(rows) else np.vecdot(rows, rows)


def _split_tile(tile: Array) -> list[Array]:
    """Split a tile into views that stay in the cache between elementwise passes."""
    return np.array_split(tile, 4 * tile.size // CHUNK_ELEMENTS + 1)


def _apply_power(values: Array, degree: float) -> None:
    """Raise ``values`` to ``degree`` in place. Repeated multiplication is much faster than pow."""
    if degree in range(1, 9):
        base = values.copy()
        for _ in range(int(degree) - 1):
            values *= base
    else:
        np.power(values, degree, out=values)
