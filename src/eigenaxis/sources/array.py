"""Sources for sliceable matrices: arrays, memory maps, sparse matrices and on-disk datasets.

This module also converts and validates array-like input, whose columns have no names.
"""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, override

import numpy as np
from numpy.typing import DTypeLike

from eigenaxis.backends import create_block, is_sparse
from eigenaxis.backends.block import Array, Block, Names, NativeArray
from eigenaxis.backends.dispatch import select_dense_block_class
from eigenaxis.backends.namespace import has_mask, to_array
from eigenaxis.errors import DataError, OptionError, RowLocation
from eigenaxis.io import Selection
from eigenaxis.runtime import limits, threads
from eigenaxis.sources.base import (
    MAX_COPY_ELEMENTS,
    BlockLoader,
    LoaderSource,
    Source,
    SourceMetadata,
    get_result_dtype,
    get_result_shape,
    map_loaders,
    validate_weights,
)

# Below this number of stored elements, the overhead of threads exceeds their speedup.
MIN_THREADED_ELEMENTS = 1 << 17

# Maximum stored elements in a view. Larger delays Ctrl-C, smaller needs more p×p merges.
_MAX_VIEW_ELEMENTS = 1 << 26


def open_array(data: Any, selection: Selection) -> Source:
    """Return the source for a NumPy array, a list of rows, or any other array-like."""
    try:
        array = to_array(data)
    except ValueError as error:
        raise DataError(f"The rows must all have the same length: {error}") from None
    if array.ndim == 2 and array.dtype.kind == "O":
        array = _convert_object_array(array)
    require_real_table(array)
    table = _MaskedTable(array) if has_mask(array) else np.asarray(array)
    return ArraySource(table, get_row_weights(selection))


class MatrixSource(Source):
    """A source over an object with ``shape``, ``dtype`` and slicing by ``table[rows, columns]``.

    Parameters
    ----------
    table
        An array, a canonical CSR array, or an object that reads or builds slices on demand.
    weights, features, labels, integer_offset
        As in `Block`, for all rows of the table.
    """

    is_materialized = True
    axis = 0
    """0 for row blocks, and 1 for column blocks."""
    is_unpartitioned = False
    """Whether views are as large as possible, instead of one for each thread."""
    first_row = 0
    """The index of the table's first row in the enclosing stream, for error locations."""
    locate: Callable[[int, int], RowLocation] | None = None
    """`Block.locate`, with the index of the block's first row as an additional first argument."""

    def __init__(
        self,
        table: Any,
        weights: Any = None,
        features: Names | None = None,
        labels: Any = None,
        integer_offset: Array | None = None,
    ) -> None:
        row_count, column_count = table.shape
        self.table, self.labels, self.integer_offset = table, labels, integer_offset
        self.weights = None if weights is None else validate_weights(weights, row_count)
        self.is_sparse = is_sparse(table)
        self.element_count = table.nnz if self.is_sparse else row_count * column_count
        density = self.element_count / max(row_count * column_count, 1) if self.is_sparse else None
        self.metadata = SourceMetadata(
            row_count,
            column_count,
            get_result_dtype(table.dtype),
            features,
            density,
            is_weighted=weights is not None,
            supports_column_blocks=True,
        )

    def iter_block_loaders(self, allow_views: bool) -> list[BlockLoader]:
        """Return the loader of each block, in order."""
        spans = pairwise(self._compute_boundaries(allow_views))
        return [partial(self._load_block, *span) for span in spans]

    @override
    def to_column_blocks(self) -> Source:
        source = copy.copy(self)
        source.axis = 1
        return source

    @override
    def without_partitioning(self) -> Source:
        source = copy.copy(self)
        source.is_unpartitioned = True
        return source

    @override
    def reweight_rows(self, factors: Array | float) -> Source:
        # Unlike a view, the result keeps zero-copy blocks and column blocks.
        weights = np.ones(self.table.shape[0]) if self.weights is None else self.weights
        source = self.with_metadata(is_weighted=True)
        source.weights = weights * factors
        return source

    @abstractmethod
    def _compute_boundaries(self, allow_views: bool) -> list[int]:
        """Return the block boundaries along ``axis``."""

    def _load_block(self, start: int, stop: int) -> Block:
        """Return the rows from ``start`` to ``stop``, or the columns if ``axis`` is 1."""
        span, offset = slice(start, stop), self.integer_offset
        if self.axis:
            offset = None if offset is None else offset[span]
            return create_block(self.table[:, span], None, start, integer_offset=offset)
        if self.is_sparse:
            from eigenaxis.backends.sparse import create_row_view

            values = create_row_view(self.table, span)
        else:
            values = self.table[span, :]
        return create_block(
            values,
            None if self.weights is None else self.weights[span],
            self.first_row + start,
            integer_offset=offset,
            features=self.metadata.features,
            labels=None if self.labels is None else self.labels[span],
            locate=None if self.locate is None else partial(self.locate, start),
        )


class ArraySource(MatrixSource):
    """A matrix whose blocks are processed on the host's thread pool."""

    @property
    @override
    def plain_array(self) -> Array | None:
        is_converted = self.to_device or self.restores_empty_rows or self.integer_offset is not None
        return self.table if type(self.table) is np.ndarray and not is_converted else None

    @override
    def map[T](self, function: Callable[[Block], T], allow_views: bool = False) -> Iterator[T]:
        loaders = self.iter_block_loaders(allow_views)
        if allow_views and self.is_unpartitioned:
            return (function(load()) for load in loaders)
        return map_loaders(function, loaders)

    @override
    def reduce[T](self, function: Callable[[Block], T], merge: Callable[[T, T], T]) -> T:
        max_elements = _MAX_VIEW_ELEMENTS if self.is_unpartitioned else MIN_THREADED_ELEMENTS
        if 0 < self.element_count < max_elements:
            return function(self._load_block(0, self.table.shape[self.axis]))
        return super().reduce(function, merge)

    @override
    def collect_rows(
        self, function: Callable[[Block], NativeArray], names: Names | str, dtype: DTypeLike
    ) -> Any:
        shape = get_result_shape(self.table.shape[0], names)
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        limits.require_memory(byte_count, "The result", "Pass the rows a part at a time.")
        rows = np.empty(shape, dtype)
        chunk_rows = MAX_COPY_ELEMENTS // 2 // max(math.prod(shape[1:]), 1) + 1

        def fill_rows(block: Block) -> None:
            # Chunking bounds the temporary array when the result is wider than the block.
            for chunk in block.iter_chunks(0, chunk_rows):
                rows[chunk.start : chunk.start + chunk.shape[0]] = function(chunk)

        for _ in self.map(fill_rows):
            pass
        return self.wrap_result(rows, names)

    @override
    def collect_product_rows(
        self, function: Callable[[Block], NativeArray], names: Names, dtype: DTypeLike
    ) -> Any:
        # An in-memory table is processed as one block, unless that would delay Ctrl-C too long.
        is_in_memory = type(self.table) is np.ndarray or self._uses_thread_pool()
        if not (is_in_memory and 0 < self.element_count < _MAX_VIEW_ELEMENTS):
            return self.collect_rows(function, names, dtype)
        row_count, column_count = self.table.shape
        byte_count = row_count * len(names) * np.dtype(dtype).itemsize
        limits.require_memory(byte_count, "The result", "Pass the rows a part at a time.")
        with threads.limit_blas_for_columns(max(column_count, len(names))):
            return self.wrap_result(function(self._load_block(0, row_count)), names)

    @override
    def prepare_for_products(self) -> Source:
        # Blocks that parallelize internally are not partitioned, so that the Python code runs once
        # instead of once per thread under the GIL.
        return self.without_partitioning() if self._uses_thread_pool() else self

    @override
    def with_cache(self) -> Source:
        if not self.is_sparse:
            return self
        # Slicing a sparse matrix is expensive, so iterative solvers reuse the large slices.
        blocks = list(self.map(lambda block: block, allow_views=True))
        cached = [partial(blocks.__getitem__, index) for index in range(len(blocks))]

        def iter_loaders(allow_views: bool) -> Iterable[BlockLoader]:
            return cached if allow_views else self.iter_block_loaders(allow_views)

        return LoaderSource(self.metadata, iter_loaders, origin=self)

    @override
    def _compute_boundaries(self, allow_views: bool) -> list[int]:
        """Return block boundaries along ``axis`` that divide the work evenly among the threads."""
        length = self.table.shape[self.axis]
        if self.element_count < MIN_THREADED_ELEMENTS:
            return [0, length] if length else []
        if self.is_sparse:
            max_elements = _MAX_VIEW_ELEMENTS if allow_views else MAX_COPY_ELEMENTS // 4
        elif isinstance(self.table, np.ndarray) and allow_views:
            max_elements = _MAX_VIEW_ELEMENTS
        else:
            max_elements = MAX_COPY_ELEMENTS
        worker_count = 1 if allow_views and self.is_unpartitioned else threads.get_thread_count()
        block_count = worker_count * -(-self.element_count // (max_elements * worker_count))
        if self.is_sparse and self.axis == 0:
            interior = np.searchsorted(
                self.table.indptr, np.arange(1, block_count) * (self.element_count / block_count)
            ).tolist()
        else:
            interior = [index * length // block_count for index in range(1, block_count)]
        return sorted({0, *interior, length})

    def _uses_thread_pool(self) -> bool:
        """Return whether the block class for the table parallelizes its own products."""
        table = self.table
        if self.is_sparse:
            from eigenaxis.backends.sparse_input import select_sparse_block_class

            return select_sparse_block_class(table).uses_thread_pool
        return type(table) is np.ndarray and select_dense_block_class(table).uses_thread_pool


class ElementTypeError(DataError, TypeError):
    """An element of an object array has a type that cannot be converted to float."""


def get_row_weights(selection: Selection) -> Any:
    """Return ``selection.weights`` for unnamed columns. Raise if ``selection`` names a column."""
    for name in (selection.weight_column, selection.id, *selection.exclude, *selection.carry):
        if name is not None:
            raise OptionError(f'There is no column "{name}": these columns have no names.')
    return selection.weights


def require_real_table(table: Any) -> None:
    """Raise unless ``table``, an array of any library, is 2D and has a real numeric dtype."""
    if table.ndim != 2:
        remedy = "reshape(-1, 1) makes one column, and reshape(1, -1) one row"
        if table.ndim > 2:
            remedy = (
                f"reshape({table.shape[0]}, -1) makes one row of each item, such as an image, and "
                f"reshape(-1, {table.shape[-1]}) keeps only the last axis as columns"
            )
        raise DataError(
            f"Expected a 2D table of rows and columns, but the data has shape {table.shape}. "
            f"Reshape your data: {remedy}."
        )
    if table.dtype.kind == "c":
        raise DataError(
            "Complex data not supported. Put the real and imaginary parts in separate columns."
        )
    if table.dtype.kind not in "biuf":
        type_name = "text" if table.dtype.kind in "SUT" else table.dtype
        raise DataError(
            f"The array holds {type_name}, not numbers. Convert it, or pass a data frame."
        )


def _convert_object_array(array: Array) -> Array:
    """Convert a 2D object array to float64. None, ``pd.NA`` and masked elements become NaN."""
    numbers = np.empty(array.shape)
    is_masked = np.ma.getmaskarray(array)
    for (row, column), stored in np.ndenumerate(np.asarray(array)):
        element = None if is_masked[row, column] or stored is np.ma.masked else stored
        location = f"row {row}, column {column}"
        if isinstance(element, str | bytes | complex):
            raise DataError(
                f"{location}: {element!r} is not a real number. Correct the value or exclude its "
                "column."
            )
        try:
            numbers[row, column] = (
                np.nan if element is None or str(element) == "<NA>" else float(element)
            )
        except TypeError as error:
            raise ElementTypeError(f"{location}: {error}") from None
    return numbers


class _MaskedTable:
    """A wrapper of a masked array whose slices have NaN in place of masked elements."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.dtype = array, array.shape, get_result_dtype(array.dtype)

    def __getitem__(self, key: tuple[slice, slice]) -> Array:
        return np.asarray(self.array[key].astype(self.dtype).filled(np.nan))
