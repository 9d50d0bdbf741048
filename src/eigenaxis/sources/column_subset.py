"""A column subset of a row-major matrix, in memory or on disk, without a full copy."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, override

import numpy as np
import scipy.sparse as sp

from eigenaxis.backends import create_block, is_sparse, jit
from eigenaxis.backends.block import Array, Block, Names
from eigenaxis.backends.sparse import create_row_view
from eigenaxis.backends.sparse_input import to_validated_csr
from eigenaxis.runtime import limits, threads
from eigenaxis.sources.array import MIN_THREADED_ELEMENTS
from eigenaxis.sources.base import (
    MAX_COPY_ELEMENTS,
    Source,
    SourceMetadata,
    get_result_dtype,
    map_loaders,
)
from eigenaxis.sources.materialize import wrap_blocks

# Read time per stored element, keyed by whether the matrix is in memory (True) or on disk (False).
_READ_SECONDS_PER_ELEMENT = {True: 1e-9, False: 4e-9}

# Fraction of the memory limit for loaded blocks. Their temporaries need a few times as much.
_BLOCK_MEMORY_FRACTION = 1 / 16


class ColumnSubsetSource(Source):
    """A source of selected columns, which copies only the blocks that are being processed.

    Parameters
    ----------
    table
        An array, a CSR matrix, or a dataset for which ``table[start:stop]`` returns one of those.
    columns
        The indices of the selected columns, or None for all.
    indptr
        The CSR row pointers of a sparse table, or None for a dense one.
    """

    def __init__(
        self, table: Any, columns: Array | None, features: Names | None, indptr: Array | None
    ) -> None:
        self.table, self.columns = table, columns
        row_count, column_count = table.shape
        self.row_offsets = np.arange(row_count + 1) * column_count if indptr is None else indptr
        self.is_in_memory = isinstance(table, np.ndarray) or is_sparse(table)
        self.stored_count = int(self.row_offsets[-1])
        selected_count = column_count if columns is None else len(columns)
        self.selected_fraction, density = selected_count / max(column_count, 1), None
        if indptr is not None:
            # Selected columns, such as variable genes, may have another density, so sample it.
            boundaries = self._compute_boundaries(0, row_count, MAX_COPY_ELEMENTS // 16)
            start, stop = next(pairwise(boundaries), (0, 0))
            sampled_count = self._read_rows(start, stop).nnz
            self.selected_fraction = (sampled_count + 1) / (int(self.row_offsets[stop]) + 1)
            element_count = max(row_count * selected_count, 1)
            density = min(self.selected_fraction * self.stored_count / element_count, 1.0)
        seconds = self.stored_count * _READ_SECONDS_PER_ELEMENT[self.is_in_memory]
        precision = get_result_dtype(table.dtype)
        self.metadata = SourceMetadata(
            row_count, selected_count, precision, features, density, read_seconds=seconds
        )

    @override
    def map[T](self, function: Callable[[Block], T], allow_views: bool = False) -> Iterator[T]:
        selected_count = self.stored_count * self.selected_fraction
        worker_count = (
            threads.get_thread_count() if self.stored_count >= MIN_THREADED_ELEMENTS else 1
        )
        # Each block of a reduction costs a merge of p×p results, so those blocks have more rows.
        capacity = _BLOCK_MEMORY_FRACTION * limits.get_memory_limit() / 8 / worker_count
        max_elements = min(
            2 * MAX_COPY_ELEMENTS if allow_views else MAX_COPY_ELEMENTS // 2, capacity
        )
        block_count = worker_count * math.ceil((selected_count + 1) / (worker_count * max_elements))
        boundaries = self._compute_boundaries(
            0, self.table.shape[0], (self.stored_count + 1) / block_count
        )
        loaders = [partial(self._load_block, *span) for span in pairwise(boundaries)]
        return map_loaders(function, loaders)

    @override
    def with_cache(self) -> Source:
        # Iterative solvers make many passes, so select the columns once.
        if not self.is_in_memory:
            return self
        return wrap_blocks(list(self.map(lambda block: block, allow_views=True)), self.metadata)

    def _compute_boundaries(self, start: int, stop: int, element_count: float) -> list[int]:
        """Return row boundaries for chunks of about ``element_count`` stored elements."""
        offsets = np.arange(
            self.row_offsets[start] + element_count, self.row_offsets[stop], element_count
        )
        return sorted(
            {start, *np.searchsorted(self.row_offsets, offsets.astype(np.int64)).tolist(), stop}
        )

    def _load_block(self, start: int, stop: int) -> Block:
        chunks = [
            self._read_rows(*span)
            for span in pairwise(self._compute_boundaries(start, stop, MAX_COPY_ELEMENTS))
        ]
        values = (
            np.concatenate(chunks) if self.metadata.density is None else sp.vstack(chunks, "csr")
        )
        return create_block(values, None, start, features=self.metadata.features)

    def _read_rows(self, start: int, stop: int) -> Any:
        """Return the selected columns of the rows from ``start`` to ``stop``, dense or CSR."""
        span = slice(start, stop)
        rows = create_row_view(self.table, span) if is_sparse(self.table) else self.table[span]
        if not is_sparse(rows):
            return rows if self.columns is None else np.take(rows, self.columns, axis=1)
        # Full validation also sorts each row, which is cheaper after the columns are selected.
        if not _is_in_bounds(rows):
            rows = to_validated_csr(rows)
        if self.columns is None:
            return rows
        if rows.nnz < jit.MIN_JIT_ELEMENTS or not jit.is_enabled():
            return rows[:, self.columns]
        from eigenaxis.backends.jit.sparse import select_csr_columns

        return select_csr_columns(rows, self.columns)


def _is_in_bounds(rows: Any) -> bool:
    """Return whether ``indptr`` and ``indices`` of a CSR matrix are within its bounds."""
    indptr, indices = rows.indptr, rows.indices
    is_monotonic = indptr[0] == 0 and (np.diff(indptr) >= 0).all()
    if not (is_monotonic and indptr[-1] == len(indices) == len(rows.data)):
        return False
    return not indices.size or bool(indices.min() >= 0 and indices.max() < rows.shape[1])
