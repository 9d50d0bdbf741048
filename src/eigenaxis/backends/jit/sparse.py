"""Sparse blocks on JIT kernels, which read the entries in their stored dtype and sum in float64."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from eigenaxis.backends.block import Array, ScatterProduct
from eigenaxis.backends.jit import with_fallback
from eigenaxis.backends.jit.language import (
    Lanes,
    Value,
    Variable,
    View,
    loop,
    loop_while,
    maximum,
    minimum,
    multiply_add,
    select,
    splat,
)
from eigenaxis.backends.jit.loader import detect_cpu, get_address, kernel
from eigenaxis.backends.jit.sparse_scatter import CsrArrays, compute_sparse_scatter
from eigenaxis.backends.jit.tile import (
    CACHE_LINE_BYTES,
    allocate_aligned,
    allocate_aligned_zeros,
    iter_vectors,
    round_up,
)
from eigenaxis.backends.jit.worker_pool import run_parallel
from eigenaxis.backends.sparse import SparseBlock, create_row_view
from eigenaxis.runtime import threads
from eigenaxis.runtime.threads import MIN_JIT_PARTITION_WORK, partition_range

# Vectors of one row's scores that stay in registers.
_MAX_REGISTER_VECTORS = 8

# Scores in a block of rows, which fill half of the L2 cache.
_BLOCK_SCORES = 1 << 16


class JitSparseBlock(SparseBlock):
    """Rows in a canonical CSR array that is large enough for the JIT kernels to be faster."""

    __slots__ = ()
    uses_thread_pool = True
    fallback_class = SparseBlock

    @with_fallback(SparseBlock.project)
    def project(
        self, origin: Array | None, matrix: Array, bias: Array | None, dtype: DTypeLike = np.float64
    ) -> Array:
        scores = np.empty((self.shape[0], matrix.shape[1]), dtype)
        self._multiply(origin, matrix, bias, scores, None, multiply_back=False)
        return scores

    @with_fallback(SparseBlock.project_transposed)
    def project_transposed(self, origin: Array | None, rows: Array) -> Array:
        return self._multiply(origin, None, None, np.ascontiguousarray(rows), None).product

    @with_fallback(SparseBlock.multiply_scatter)
    def multiply_scatter(
        self, origin: Array | None, matrix: Array, bias: Array | None
    ) -> ScatterProduct:
        return self._multiply(origin, matrix, bias, None, self.weights)

    def _multiply(
        self,
        origin: Array | None,
        matrix: Array | None,
        bias: Array | None,
        scores: Any,
        weights: Array | None,
        multiply_back: bool = True,
    ) -> ScatterProduct:
        """Run `_multiply_csr_kernel` on as many columns at a time as the registers hold.

        If ``matrix`` is None, ``scores`` is the input, and otherwise an optional output. With
        ``multiply_back``, the result holds the transposed product of the data with the scores.
        """
        rows, column_count = CsrArrays.from_matrix(self._shift_csr(origin)), self.shape[1]
        vector_count = (scores if matrix is None else matrix).shape[1]
        width = min(detect_cpu().count_lanes(np.float64), 4 if vector_count <= 4 else 8)
        partitions = _partition_rows(rows, 4 * round_up(vector_count, width) + 16)
        totals = allocate_aligned_zeros(
            (len(partitions), 1 + column_count * multiply_back, round_up(vector_count, width))
        )
        for start in range(0, vector_count, _MAX_REGISTER_VECTORS * width):
            span = slice(start, start + _MAX_REGISTER_VECTORS * width)
            padded_count = totals[0, 0, span].size
            operands = (
                None if matrix is None else _pad_columns(matrix[:, span], padded_count),
                None if bias is None else _pad_columns(bias[None, span], padded_count),
            )
            calls = [
                _multiply_csr_kernel.bind(
                    rows.slice_rows(partition),
                    *operands,
                    None if scores is None else scores[partition, span],
                    None if weights is None else weights[partition],
                    partials[:, span] if multiply_back else None,
                    lanes=tuple(Lanes(lane, width) for lane in range(0, padded_count, width)),
                )
                for partition, partials in zip(partitions, totals, strict=True)
            ]
            run_parallel(calls)
        for partial in totals[1:]:
            totals[0] += partial
        return ScatterProduct(totals[0, 1:, :vector_count], totals[0, 0, :vector_count])

    @with_fallback(SparseBlock._compute_column_sums)
    def _compute_column_sums(self, rows: Any, factors: Array | None) -> tuple[Array, Array, Array]:
        arrays, weights = CsrArrays.from_matrix(rows), self.weights
        partitions = _partition_rows(arrays, 64)
        totals = allocate_aligned_zeros((len(partitions), self.shape[1], 4))
        run_parallel(
            [
                _sum_columns_kernel.bind(
                    arrays.slice_rows(partition),
                    factors,
                    None if weights is None else weights[partition],
                    partials,
                )
                for partition, partials in zip(partitions, totals, strict=True)
            ]
        )
        first_moment, squares, counts, _ = totals.sum(axis=0).T.copy()
        return first_moment, squares, counts

    @with_fallback(SparseBlock._compute_scatter)
    def _compute_scatter(
        self, matrix: Any, counts: Array, factors: Array | None, sqrt_weights: Array | None
    ) -> tuple[Array, int]:
        def compute_partition(partition: slice) -> tuple[Array, int]:
            rows = create_row_view(matrix, partition)
            partition_weights = None if sqrt_weights is None else sqrt_weights[partition]
            return compute_sparse_scatter(
                rows, counts * (rows.nnz / max(matrix.nnz, 1)), factors, partition_weights
            )

        (total, term_count), *results = threads.map_parallel(
            compute_partition, _partition_rows(CsrArrays.from_matrix(matrix), 16)
        )
        for partial, partial_terms in results:
            total += partial
            term_count = max(term_count, partial_terms) + 1
        return total, term_count


def multiply_csc(matrix: Any, right: Array, bias: Array) -> Array:
    """Return matrix @ right − bias for sorted CSC, in blocks of rows that stay in cache."""
    (row_count, column_count), vector_count = matrix.shape, right.shape[1]
    width = min(detect_cpu().count_lanes(np.float64), 1 << (vector_count - 1).bit_length())
    padded_count = round_up(vector_count, width)
    out = np.empty((row_count, vector_count), matrix.dtype)
    operands = (
        CsrArrays.from_matrix(matrix),
        _pad_columns(right, padded_count),
        _pad_columns(bias[None, :], padded_count),
    )
    # Each block visits every column, which must be cheap relative to the block's own entries.
    step = max(_BLOCK_SCORES // padded_count, 4 * row_count * column_count // matrix.nnz, 1)
    calls = []
    for partition in partition_range(
        row_count, matrix.nnz * (4 * padded_count + 32) + 8 * out.size, MIN_JIT_PARTITION_WORK
    ):
        buffers = (
            allocate_aligned((min(step, row_count), padded_count)),
            np.empty(column_count, np.int64),
        )
        calls.append(
            _multiply_csc_kernel.bind(
                *operands, *buffers, partition.start, out[partition], width=width
            )
        )
    run_parallel(calls)
    return out


@kernel
def _multiply_csc_kernel(
    columns: CsrArrays,
    right: View,
    bias: View,
    sums: View,
    cursors: View,
    first_row: Value,
    out: View,
    *,
    width: int,
) -> None:
    """Write the product's rows from ``first_row`` on. ``cursors`` has each column's next entry."""
    _, indices, data = columns
    for column in loop(0, cursors.shape[0]):
        cursors[column] = _find_first_entry(columns, column, first_row)
    for offset in loop(0, out.shape[0], sums.shape[0]):
        target, start = out[offset : offset + sums.shape[0]], first_row + offset
        for row in loop(0, target.shape[0]):
            for lane in loop(0, sums.shape[1], width):
                sums[row, Lanes(lane, width)] = 0 - bias[0, Lanes(lane, width)]
        for column in loop(0, cursors.shape[0]):
            for position in _iter_entries_before(columns, column, cursors, start + target.shape[0]):
                row, value = indices[position] - start, data[position].astype(np.float64)
                for lane in loop(0, sums.shape[1], width):
                    lanes = Lanes(lane, width)
                    sums[row, lanes] = multiply_add(value, right[column, lanes], sums[row, lanes])
        for row in loop(0, target.shape[0]):
            for lanes in iter_vectors(target.shape[1], width):
                vector = sums[row, Lanes(lanes.start, width)]
                target[row, lanes if width > 1 else lanes.start] = vector


def _find_first_entry(columns: CsrArrays, column: Value, row: Value) -> Value:
    """Return by binary search the position of the first entry of ``column`` at or after ``row``."""
    low, high = (Variable(columns.pointers[column + end].astype(np.int64)) for end in (0, 1))
    for _ in loop_while(lambda: (low.value < high.value) & (row > 0)):
        middle = (low.value + high.value) // 2
        is_before = columns.indices[middle] < row
        low.value = select(is_before, middle + 1, low.value)
        high.value = select(is_before, high.value, middle)
    return low.value


def _iter_entries_before(
    columns: CsrArrays, column: Value, cursors: View, row: Value
) -> Iterator[Value]:
    """Emit a loop over the next entries of ``column`` before ``row``, and advance its cursor."""
    position, end = Variable(cursors[column]), columns.pointers[column + 1].astype(np.int64)
    last = maximum(end - 1, 0)
    for _ in loop_while(
        lambda: (position.value < end) & (columns.indices[minimum(position.value, last)] < row)
    ):
        yield position.value
        position.value += 1
    cursors[column] = position.value


def _partition_rows(rows: CsrArrays, work: int) -> list[slice]:
    """Partition the rows by nonzero count, at a cost of ``work`` multiply-adds per nonzero."""
    nonzero_count = int(rows.pointers[-1])
    partitions = partition_range(nonzero_count, nonzero_count * work, MIN_JIT_PARTITION_WORK)
    starts = [rows.pointers.dtype.type(partition.start) for partition in partitions[1:]]
    edges = [0, *map(rows.pointers.searchsorted, starts), len(rows.pointers) - 1]
    return [slice(start, stop) for start, stop in pairwise(edges) if start < stop]


def _pad_columns(matrix: Array, column_count: int) -> Array:
    """Return ``matrix`` aligned, contiguous and zero-padded to ``column_count`` columns."""
    if (
        matrix.shape[1] == column_count
        and matrix.flags.c_contiguous
        and get_address(matrix) % CACHE_LINE_BYTES == 0
    ):
        return matrix
    padded = allocate_aligned_zeros((len(matrix), column_count))
    padded[:, : matrix.shape[1]] = matrix
    return padded


@kernel
def _multiply_csr_kernel(
    rows: CsrArrays,
    matrix: View | None,
    bias: View | None,
    scores: View | None,
    weights: View | None,
    totals: View | None,
    *,
    lanes: tuple[Lanes, ...],
) -> None:
    """Compute each row's scores if ``matrix`` is given, and otherwise load them from ``scores``.

    Computed scores are stored in ``scores``, if given. ``totals``, if given, accumulates a
    `ScatterProduct`: the score sums in row 0, and the product in the other rows.
    """
    for row in loop(0, rows.pointers.shape[0] - 1):
        masked_lanes = [*lanes[:-1], lanes[-1]._replace(stop=scores.shape[1])] if scores else []
        if matrix:
            sums = [Variable(splat(0.0, np.float64, span.width)) for span in lanes]
            for _, column, value in rows.iter_entries(row):
                for span, total in zip(lanes, sums, strict=True):
                    total.value = multiply_add(value, matrix[column, span], total.value)
            row_scores = [
                total.value - (bias[0, span] if bias else 0)
                for span, total in zip(lanes, sums, strict=True)
            ]
            for span, vector in zip(masked_lanes, row_scores, strict=False):
                scores[row, span] = vector  # type: ignore[index]
        else:
            row_scores = [scores[row, span].astype(np.float64) for span in masked_lanes]  # type: ignore[index]
        if totals:
            row_scores = [vector * weights[row] for vector in row_scores] if weights else row_scores
            for span, vector in zip(lanes, row_scores, strict=True):
                totals[0, span] += vector
            product = totals[1:]
            for _, column, value in rows.iter_entries(row):
                for span, vector in zip(lanes, row_scores, strict=True):
                    product[column, span] = multiply_add(value, vector, product[column, span])


@kernel
def _sum_columns_kernel(
    rows: CsrArrays, factors: View | None, weights: View | None, totals: View
) -> None:
    """Add each column's weighted sum, its weighted sum of squares, and its count of entries."""
    for row in loop(0, rows.pointers.shape[0] - 1):
        weight = weights[row] if weights else 1.0
        for _, column, value in rows.iter_entries(row):
            value = value * factors[column] if factors else value
            for index, term in enumerate((value * weight, value * weight * value, 1.0)):
                totals[column, index] += term


def _select_columns_with_scipy(rows: sp.csr_array, columns: Array) -> sp.csr_array:
    return rows[:, columns]


@with_fallback(_select_columns_with_scipy)
def select_csr_columns(rows: sp.csr_array, columns: Array) -> sp.csr_array:
    """Return the distinct ``columns`` of a CSR array, without SciPy's mispredicted branches."""
    new_indices = np.full(rows.shape[1], -1, rows.indices.dtype)
    new_indices[columns] = np.arange(len(columns))
    pointers, entries = np.zeros_like(rows.indptr), np.empty(rows.nnz + 1, np.intp)
    _find_selected_entries(
        rows.indptr, rows.indices, (new_indices >= 0).view(np.uint8), pointers, entries
    )
    entries = entries[: pointers[-1]]
    arrays = rows.data.take(entries), new_indices.take(rows.indices.take(entries)), pointers
    return sp.csr_array(arrays, shape=(rows.shape[0], len(columns)))


@kernel
def _find_selected_entries(
    starts: View, indices: View, is_selected: View, pointers: View, entries: View
) -> None:
    """List the selected columns' entries. Each is written, then overwritten unless selected."""
    count = Variable(splat(0, np.intp))
    for row in loop(0, starts.shape[0] - 1):
        for entry in loop(starts[row], starts[row + 1]):
            entries[count.value] = entry
            count.value += is_selected[indices[entry]]
        pointers[row + 1] = count.value
