"""YᵀY of sparse rows, in float64.

Multiplying pairs of nonzeros does no redundant work, but is scalar. A vector instruction is about
twenty times as fast per element, zeros included. The columns are therefore ordered by density. The
sparse columns are multiplied pairwise. The dense columns are expanded into small dense panels, and
each panel is multiplied by the entries of its own and all preceding columns.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from eigenaxis.backends.block import Array
from eigenaxis.backends.jit.language import (
    Lanes,
    Value,
    Variable,
    View,
    emit_if,
    loop,
    loop_while,
    multiply_add,
    splat,
)
from eigenaxis.backends.jit.loader import kernel
from eigenaxis.backends.jit.scatter import mirror_upper_triangle
from eigenaxis.backends.jit.tile import (
    CACHE_LINE_BYTES,
    allocate_aligned_zeros,
    get_tile_size,
    round_up,
)

# Panel shape. A larger one exceeds the L2 cache, and a smaller one updates the result more often.
_PANEL_ROWS, _PANEL_COLUMNS = 1024, 32
# The density above which a column goes into panels, and the cost of a result update in entries.
_MIN_PANEL_DENSITY, _RESULT_UPDATE_COST = 0.05, 12

# Nonzeros per pairwise chunk. More exceed the cache, and fewer need more passes over the result.
_CHUNK_NONZEROS = 1 << 17
# Entries of a row that are updated together, so that their loads overlap.
_UNROLL_FACTOR = 4


class CsrArrays(NamedTuple):
    """The three arrays of a CSR matrix, as a kernel argument."""

    pointers: Any
    indices: Any
    data: Any

    @classmethod
    def from_matrix(cls, matrix: Any) -> CsrArrays:
        return cls(matrix.indptr, matrix.indices, matrix.data)

    def slice_rows(self, span: slice) -> CsrArrays:
        """Return the rows in ``span``. Their pointers still index the full arrays."""
        return CsrArrays(self.pointers[span.start : span.stop + 1], self.indices, self.data)

    def iter_entries(self, row: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Emit a loop over the position, column and value of each entry of ``row``."""
        for position in loop(self.pointers[row], self.pointers[row + 1]):
            yield position, self.indices[position], self.data[position].astype(np.float64)


class _CscArrays(NamedTuple):
    """The entries of a chunk of rows, in column-major order."""

    pointers: Any
    row_indices: Any
    """The row of each entry."""
    data: Any
    """Each entry's value or, if the dtype is an integer, its position in the CSR arrays."""


def compute_sparse_scatter(
    matrix: Any, counts: Array, factors: Array | None, sqrt_weights: Array | None
) -> tuple[Array, int]:
    """Return the scatter of matrix · factors · sqrt_weights, and its longest sum's length.

    ``counts`` has the approximate number of entries in each column.
    """
    row_count, column_count = matrix.shape
    updates_per_entry = column_count * row_count / _PANEL_ROWS / max(matrix.nnz, 1)
    dense_count = np.count_nonzero(
        counts > _MIN_PANEL_DENSITY * row_count * (1 + _RESULT_UPDATE_COST * updates_per_entry)
    )
    dense_count = min(round_up(dense_count, _PANEL_COLUMNS), column_count)
    sparse_count = column_count - dense_count
    order = np.argsort(counts, kind="stable")
    order[:sparse_count].sort()  # keeps each row's entries in the sparse columns sorted
    ranks = np.argsort(order).astype(np.int32)
    size = round_up(sparse_count + round_up(dense_count, _PANEL_COLUMNS), get_tile_size())
    totals = allocate_aligned_zeros((size, size))

    def iter_chunks(
        edges: Array, columns: int, dtype: Any
    ) -> Iterator[tuple[CsrArrays, _CscArrays]]:
        """Yield as CSR and CSC the first ``columns`` columns of the rows between ``edges``."""
        capacity = int(np.diff(matrix.indptr[edges]).max()) + CACHE_LINE_BYTES
        buffers = np.empty(capacity, np.int32), np.empty(capacity)
        transposed = _CscArrays(
            *map(np.zeros, (columns + 2, capacity, capacity), (np.int32, np.int32, dtype))
        )
        for start, stop in pairwise(edges):
            source = CsrArrays(matrix.indptr[start : stop + 1], matrix.indices, matrix.data)
            chunk = CsrArrays(np.zeros(stop - start + 1, np.int32), *buffers)
            chunk_weights = None if sqrt_weights is None else sqrt_weights[start:]
            _permute_and_transpose(source, ranks, factors, chunk_weights, chunk, transposed)
            yield chunk, transposed

    term_count = 0
    if nonzero_count := math.ceil(counts[order[:sparse_count]].sum()) if matrix.nnz else 0:
        # A pass over the result must be cheap relative to a chunk's products.
        step = (
            max(_CHUNK_NONZEROS, 2 * sparse_count * sparse_count * row_count // nonzero_count)
            * matrix.nnz
            // nonzero_count
        )
        edges = np.searchsorted(matrix.indptr, np.arange(0, matrix.nnz, step), side="right") - 1
        edges, row_buffer = np.unique(np.append(edges, row_count)), np.zeros(sparse_count)
        for chunk, columns in iter_chunks(edges, sparse_count, np.int32):
            _accumulate_pairs(chunk, columns, row_buffer, totals)
        term_count = int(np.diff(edges).max()) + len(edges)
    if dense_count:
        edges = np.append(np.arange(0, row_count, _PANEL_ROWS), row_count)
        # Reading the panel dominates the time, so it is float32 where that is exact.
        is_float32_exact = (
            factors is None and sqrt_weights is None and np.can_cast(matrix.dtype, np.float32)
        )
        panel = allocate_aligned_zeros(
            (_PANEL_ROWS, _PANEL_COLUMNS), np.float32 if is_float32_exact else np.float64
        )
        for _, columns in iter_chunks(edges, column_count, panel.dtype):
            _accumulate_panels(columns, sparse_count, panel, totals)
        term_count = max(term_count, _PANEL_ROWS + len(edges))
    mirror_upper_triangle(totals, None)
    if dense_count:
        _restore_order(totals, ranks, np.empty(column_count))
    return totals[:column_count, :column_count], term_count


@kernel
def _permute_and_transpose(
    rows: CsrArrays,
    ranks: View,
    factors: View | None,
    sqrt_weights: View | None,
    selected: CsrArrays,
    transposed: _CscArrays,
) -> None:
    """Scale ``rows`` and renumber their columns by ``ranks``.

    The entries in the columns that ``transposed`` has are written to ``selected`` as CSR, and to
    ``transposed`` by a counting sort.
    """
    starts, end = transposed.pointers, Variable(0)
    column_count, row_count = starts.shape[0] - 2, selected.pointers.shape[0] - 1
    for row in loop(0, row_count):
        for _, column, value in rows.iter_entries(row):
            value = value * factors[column] if factors else value
            selected.data[end.value] = value * sqrt_weights[row] if sqrt_weights else value
            selected.indices[end.value] = rank = ranks[column]
            end.value += (rank < column_count).astype(np.int64)
        selected.pointers[row + 1] = end.value

    for column in loop(0, column_count + 2):
        starts[column] = 0
    for position in loop(0, end.value):
        starts[selected.indices[position] + 2] += 1
    for column in loop(2, column_count + 2):
        starts[column] += starts[column - 1]
    for row in loop(0, row_count):
        for position, column, value in selected.iter_entries(row):
            csc_position = starts[column + 1]
            transposed.data[csc_position] = value if transposed.data.dtype.kind == "f" else position
            transposed.row_indices[csc_position], starts[column + 1] = row, csc_position + 1


@kernel
def _accumulate_pairs(rows: CsrArrays, columns: _CscArrays, row_buffer: View, totals: View) -> None:
    """Add each entry times the rest of its row to ``totals``, via the L1-resident row buffer."""
    pointers, indices, values = rows
    for column in loop(0, row_buffer.shape[0]):
        for csc_position in loop(columns.pointers[column], columns.pointers[column + 1]):
            for source in (values, indices):
                for distance in (0, CACHE_LINE_BYTES):
                    source[columns.data[csc_position + 2] :].prefetch(distance)
            start, end = columns.data[csc_position], pointers[columns.row_indices[csc_position] + 1]
            factor, unrolled_end = values[start], end - (end - start) % _UNROLL_FACTOR
            for first, last, step in (
                (start, unrolled_end, _UNROLL_FACTOR),
                (unrolled_end, end, 1),
            ):
                for position in loop(first, last, step):
                    targets = [indices[position + offset] for offset in range(step)]
                    sums = [
                        multiply_add(factor, values[position + offset], row_buffer[target])
                        for offset, target in enumerate(targets)
                    ]
                    for target, total in zip(targets, sums, strict=True):
                        row_buffer[target] = total
        for other in loop(column, row_buffer.shape[0]):
            totals[column, other] += row_buffer[other]
            row_buffer[other] = 0.0


@kernel
def _accumulate_panels(columns: _CscArrays, sparse_count: Value, panel: View, totals: View) -> None:
    """Add the products of the dense columns with themselves and with all preceding columns."""
    starts, row_indices, values = columns
    column_count = starts.shape[0] - 2
    panel = panel.with_strides(panel.shape, (panel.strides[1] * _PANEL_COLUMNS, panel.strides[1]))
    spans = [Lanes(lane, get_tile_size()) for lane in range(0, _PANEL_COLUMNS, get_tile_size())]
    for first in loop(sparse_count, column_count, _PANEL_COLUMNS):
        last = starts[:column_count][: first + _PANEL_COLUMNS].shape[0]

        def fill(value: Any, first: Value = first, last: Value = last) -> None:
            for column in loop(first, last):
                for csc_position in loop(starts[column], starts[column + 1]):
                    panel[row_indices[csc_position], column - first] = value(csc_position)

        fill(values.__getitem__)
        for column in loop(0, last):
            with emit_if(starts[column] < starts[column + 1]):
                target = totals[column, first:]
                for offset in range(0, 8 * _PANEL_COLUMNS, CACHE_LINE_BYTES):
                    target.prefetch(offset)
                sums = [Variable(splat(0.0, np.float64, span.width)) for span in spans]
                for csc_position in loop(starts[column], starts[column + 1]):
                    row = panel[row_indices[csc_position]]
                    value = values[csc_position].astype(np.float64)
                    for span, total in zip(spans, sums, strict=True):
                        total.value = multiply_add(value, row[span], total.value)
                for span, total in zip(spans, sums, strict=True):
                    target[span] += total.value
        fill(lambda _: 0.0)


@kernel
def _restore_order(matrix: View, ranks: View, row_buffer: View) -> None:
    """Permute the rows and columns of ``matrix`` back to the data's order, in place."""
    for row in loop(0, ranks.shape[0]):
        # If the source row was already swapped, follow the permutation cycle to its position.
        source = Variable(ranks[row])
        for _ in loop_while(lambda: source.value < row):  # noqa: B023
            source.value = ranks[source.value]
        for column in loop(0, ranks.shape[0]):
            row_buffer[column] = matrix[source.value, column]
            matrix[source.value, column] = matrix[row, column]
        for column in loop(0, ranks.shape[0]):
            matrix[row, column] = row_buffer[ranks[column]]
