"""Sparse blocks. Zeros stay implicit, except in the few columns that an origin shifts."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from eigenaxis.backends import missing_values
from eigenaxis.backends.block import (
    EXACT,
    Arithmetic,
    Array,
    Block,
    Gram,
    NativeArray,
    Sums,
    bound_summation_error,
)
from eigenaxis.backends.dense import ArrayBlock
from eigenaxis.backends.dispatch import select_dense_block_class
from eigenaxis.runtime import threads

MAX_SPARSE_DENSITY = 0.25
"""Above this density, the scatter matrix is faster to compute from dense chunks of rows."""


def to_canonical_csr(matrix: Any) -> sp.csr_array:
    """Return ``matrix`` as CSR with sorted indices and no duplicates, without modifying it."""
    rows = matrix if isinstance(matrix, sp.csr_array) else sp.csr_array(matrix)
    if not rows.has_canonical_format:
        rows = rows.copy()
        edges = np.linspace(0, rows.shape[0], threads.get_thread_count() + 1).astype(int)
        views = (create_row_view(rows, slice(*span)) for span in pairwise(edges))
        for _ in threads.map_ordered(_sort_indices, views):
            pass
        rows.sum_duplicates()
    return rows


def _sort_indices(matrix: sp.csr_array) -> None:
    matrix.has_sorted_indices = False
    matrix.sort_indices()


def create_row_view(matrix: sp.csr_array, span: slice) -> sp.csr_array:
    """Return a view of the rows in ``span`` of a canonical CSR array. SciPy's slicing copies."""
    pointers = matrix.indptr[span.start : span.stop + 1]
    entries = slice(pointers[0], pointers[-1])
    view = sp.csr_array((len(pointers) - 1, matrix.shape[1]), dtype=matrix.dtype)
    view.data, view.indices = matrix.data[entries], matrix.indices[entries]
    view.indptr = pointers - pointers[0]
    view.has_canonical_format = True
    return view


class SparseBlock(Block):
    """Rows in a canonical CSR array (see `to_canonical_csr`)."""

    __slots__ = ("_last_shift",)
    is_compressed = True

    fill_missing = missing_values.fill_missing
    impute_missing = missing_values.impute_missing

    def estimate_origin(self, sample_size: int) -> Array:
        # Use zero, except in columns whose sampled range is below the magnitude of their median.
        rows = self.values[self.sample_row_indices(33)]
        full_columns = np.flatnonzero(np.bincount(rows.indices) == rows.shape[0])
        ordered = np.sort(rows[:, full_columns].toarray().astype(np.float64), axis=0)
        median, origin = ordered[len(ordered) // 2], np.zeros(self.shape[1])
        origin[full_columns] = np.where(ordered[-1] - ordered[0] < np.abs(median), median, 0.0)
        return origin

    def shift_and_scale(
        self, origin: Array | None = None, factors: Array | None = None
    ) -> NativeArray:
        return ArrayBlock(self.values.toarray()).shift_and_scale(origin, factors)

    def compute_sums(
        self, origin: Array | None, factors: Array | None, full: bool, arithmetic: Arithmetic
    ) -> Sums:
        if full and self.values.nnz > MAX_SPARSE_DENSITY * self.shape[0] * self.shape[1]:
            return self._compute_dense_sums(origin, factors, arithmetic)
        rows = self._shift_csr(origin)
        first_moment, squares, counts = self._compute_column_sums(rows, factors)
        if not full:
            return Sums(first_moment, squares, bound_summation_error(int(counts.max())))
        sqrt_weights = None if self.weights is None else np.sqrt(self.weights)
        scatter, terms = self._compute_scatter(rows, counts, factors, sqrt_weights)
        return Sums(first_moment, scatter, bound_summation_error(terms))

    def compute_gram(self, origin: Array | None, factors: Array, arithmetic: Arithmetic) -> Gram:
        columns = self._shift_and_scale_csr(origin, factors).T.tocsr()
        return Gram(*type(self)(columns).compute_sums(None, None, True, arithmetic)[1:])

    def _compute_dense_sums(
        self, origin: Array | None, factors: Array | None, arithmetic: Arithmetic
    ) -> Sums:
        """Compute the sums and the full scatter matrix from dense copies of chunks of rows."""
        first_moment: NativeArray = 0.0
        second_moment: NativeArray = 0.0
        errors, widest = [], EXACT
        for chunk in self.iter_chunks(1 << 21, min_rows=2 * self.shape[1]):
            dense = chunk.values.toarray()
            sums = select_dense_block_class(dense)(dense, chunk.weights).compute_sums(
                origin, factors, True, arithmetic
            )
            first_moment += sums.first_moment
            second_moment += sums.second_moment
            errors.append(sums.rounding_error)
            widest = max(widest, sums.arithmetic)
        return Sums(
            first_moment, second_moment, max(errors) + bound_summation_error(len(errors)), widest
        )

    def _compute_column_sums(
        self, rows: sp.csr_array, factors: Array | None
    ) -> tuple[Array, Array, Array]:
        """Return each column's weighted sum, weighted sum of squares, and count of entries."""
        data = _scale_columns(rows, factors).data
        weights = 1.0 if self.weights is None else np.repeat(self.weights, np.diff(rows.indptr))
        first_moment, squares, counts = (
            np.bincount(rows.indices, terms, minlength=self.shape[1]).astype(np.float64)
            for terms in (data * weights, data * weights * data, None)
        )
        return first_moment, squares, counts

    def _compute_scatter(
        self, matrix: sp.csr_array, counts: Array, factors: Array | None, sqrt_weights: Array | None
    ) -> tuple[Array, int]:
        """Return the scatter of matrix · factors · sqrt_weights, and its longest sum's length."""
        rows = _scale_columns(matrix, factors)
        if sqrt_weights is not None:
            rows = sp.diags_array(sqrt_weights) @ rows
        return (rows.T.tocsr() @ rows).toarray(), int(counts.max())

    def project(
        self, origin: Array | None, matrix: Array, bias: Array | None, dtype: DTypeLike = np.float64
    ) -> NativeArray:
        scores = self._shift_and_scale_csr(origin, None) @ matrix
        if bias is not None:
            scores -= bias
        return scores.astype(dtype, copy=False)

    def project_transposed(self, origin: Array | None, rows: NativeArray) -> Array:
        return self._shift_and_scale_csr(origin, None).T @ rows

    def compute_residuals(
        self, origin: Array | None, mean_offset: Array, factors: Array, basis: Array
    ) -> NativeArray:
        rows, mean = self._shift_and_scale_csr(origin, factors), mean_offset * factors
        scores = rows @ basis - mean @ basis
        squared_norms = rows.power(2).sum(axis=1) + mean @ mean
        residuals = squared_norms - 2 * (rows @ mean) - np.vecdot(scores, scores)
        return self.correct_cancellation(
            residuals, squared_norms, origin, mean_offset, factors, basis
        )

    def compute_max_abs(self, origin: Array | None) -> Array:
        block = self if self.weights is None else self.take_rows(np.flatnonzero(self.weights))
        rows = block._shift_and_scale_csr(origin, None)
        max_abs = np.zeros(self.shape[1])
        np.maximum.at(max_abs, rows.indices, np.abs(rows.data))
        return max_abs

    def iter_nonfinite_elements(self) -> Iterator[tuple[Array, Array, Array]]:
        values = self.values
        nonfinite = np.flatnonzero(~np.isfinite(values.data))
        if nonfinite.size:
            rows = np.searchsorted(values.indptr, nonfinite, side="right") - 1
            yield rows, values.indices[nonfinite], values.data[nonfinite]

    def _shift_and_scale_csr(self, origin: Array | None, factors: Array | None) -> sp.csr_array:
        """Return (X − origin) · factors as a float64 sparse array."""
        return _scale_columns(self._shift_csr(origin), factors)

    def _shift_csr(self, origin: Array | None) -> sp.csr_array:
        """Return X − origin as CSR. It is cached, because iterative solvers repeat the origin."""
        if origin is None or not origin.any():
            return self.values
        cached = getattr(self, "_last_shift", None)
        if cached is None or not np.array_equal(cached[0], origin):
            shift = sp.csr_array(np.ones((self.shape[0], 1))) @ sp.csr_array(origin[None, :])
            shift.sort_indices()
            cached = self._last_shift = origin.copy(), _scale_columns(self.values, None) - shift
        return cached[1]


def _scale_columns(rows: sp.csr_array, factors: Array | None) -> sp.csr_array:
    if factors is None and rows.dtype == np.float64:
        return rows
    data = rows.data.astype(np.float64, copy=False)
    data = data if factors is None else data * factors[rows.indices]
    return sp.csr_array((data, rows.indices, rows.indptr), shape=rows.shape)
