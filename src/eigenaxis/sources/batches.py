"""A source over an iterable of row batches, each of which may be any supported input type."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, override

import numpy as np
from numpy.typing import DTypeLike

from eigenaxis.backends.block import Array, Block, Names, NativeArray
from eigenaxis.backends.namespace import to_float64
from eigenaxis.errors import DataError
from eigenaxis.io import Selection
from eigenaxis.sources.base import (
    BlockLoader,
    Source,
    SourceFactory,
    concatenate_indexes,
    get_common_result_dtype,
    get_index,
    get_result_shape,
    map_loaders,
    require_same_index,
    slice_weights,
    validate_weights,
)
from eigenaxis.sources.materialize import (
    collect_host_blocks,
    concatenate_blocks,
    copy_block,
    count_stored_elements,
    get_buffer_bytes,
    move_block,
    wrap_blocks,
)

_EXHAUSTED = object()

# Small batches are stacked to 8p² + _MIN_STACK_ELEMENTS elements, at most _MAX_STACK_ELEMENTS.
# Larger stacks use more memory, and smaller ones need more merges of p×p results.
_MIN_STACK_ELEMENTS, _MAX_STACK_ELEMENTS = 1 << 18, 1 << 23

# Square arrays with a side in this range are treated as possible images, whatever their values.
_SMALL_IMAGE_SIDES = range(4, 32)

# Larger arrays may be images if they are this close to square, and neighbouring rows and
# neighbouring columns both have this correlation. Independent rows have none.
_MAX_ASPECT_RATIO, _MIN_AUTOCORRELATION = 2, 0.5


class BatchSource(Source):
    """Batches with the same columns. Only a list or a tuple can be read more than once.

    The first batch determines the device of the blocks, and the array library of the results.
    """

    indexes: list[Any] | None
    """Each batch's row labels. A stream records them only if they will be needed."""
    weight_index: Any
    """The row labels of the weights, until a pass has compared them with the batches'."""

    def __init__(
        self, batches: Iterable[Any], selection: Selection, source_factory: SourceFactory
    ) -> None:
        self.source_factory, self.weights = source_factory, None
        self.weight_index = get_index(selection.weights)
        if selection.weights is not None and selection.weight_column is None:
            self.weights = validate_weights(selection.weights, None)
            selection = replace(selection, weights=None)
        # Weights and error messages use the caller's row indices, so empty rows are not dropped.
        selection = replace(selection, keep_empty=True)
        is_rereadable = isinstance(batches, list | tuple)
        iterator = iter(batches)
        if (batch := next(iterator, _EXHAUSTED)) is _EXHAUSTED:
            raise DataError("The data has no rows: there were no batches, or they were used up.")
        first_source = source_factory(batch, selection)
        self.to_device, self.device = first_source.to_device, first_source.block_device
        self.unused_numeric_columns = first_source.unused_numeric_columns
        self.fits_all_columns = selection.columns is None
        self.selection = propagate_roles(first_source, selection)
        self.metadata = replace(
            first_source.metadata,
            row_count=None,
            is_weighted=first_source.metadata.is_weighted or self.weights is not None,
            is_rereadable=is_rereadable,
            supports_column_blocks=False,
            tracked_tensor=None,
        )
        self.indexes = [] if is_rereadable or self.weight_index is not None else None
        self.batch_sources: Iterable[Source] | None = map(
            self._register_batch, chain([first_source], self._open_batches(iterator))
        )
        if is_rereadable:
            self.batch_sources = sources = list(self.batch_sources)
            metadata = [source.known_metadata for source in sources]
            row_count = sum(batch.row_count or batch.estimated_row_count or 0 for batch in metadata)
            precision = get_common_result_dtype(batch.precision for batch in metadata)
            self.metadata = replace(
                self.metadata, estimated_row_count=row_count, precision=precision
            )

    @override
    def read_index(self) -> Any:
        return concatenate_indexes(self.indexes or [])

    def _register_batch(self, source: Source) -> Source:
        """Record a batch's row labels, row-order stability and column names, and return it."""
        self.has_row_order &= source.has_row_order
        if self.weights is not None:
            self.require_row_order("The weights")
        if self.indexes is not None:
            self.indexes.append(source.index)
        if self.selection.columns is None and source.metadata.features:
            # After unnamed batches, the first names fix the column order of all later batches.
            self.selection = replace(self.selection, columns=source.metadata.features)
        return source

    def _open_batches(self, batches: Iterator[Any]) -> Iterator[Source]:
        """Yield a source for each batch after the first, validating that its columns match."""
        for batch_number, batch in enumerate(batches, 2):
            source = self.source_factory(batch, self.selection)
            if source.metadata.column_count != self.metadata.column_count:
                raise DataError(
                    f"Batch {batch_number} has {source.metadata.column_count:,} columns, and the "
                    f"first has {self.metadata.column_count:,}. Every batch needs the same columns."
                )
            extra_columns = [
                name
                for name in source.unused_numeric_columns
                if name not in self.unused_numeric_columns
            ]
            if extra_columns and self.fits_all_columns:
                raise DataError(
                    f'Batch {batch_number} has a column "{extra_columns[0]}" of numbers, and the '
                    "first does not. Give every batch the same columns."
                )
            yield source

    @override
    def map[T](self, function: Callable[[Block], T], allow_views: bool = False) -> Iterator[T]:
        return map_loaders(function, self._iter_block_loaders(allow_views), bool(self.device))

    @override
    def collect_rows(
        self, function: Callable[[Block], NativeArray], names: Names | str, dtype: DTypeLike
    ) -> Any:
        if not self.device:
            return super().collect_rows(function, names, dtype)
        chunks = list(self.map(function)) or [np.empty(get_result_shape(0, names), dtype)]
        return self.wrap_result(
            self.device.stack_rows([self.device.convert_result(chunk) for chunk in chunks]), names
        )

    def _iter_block_loaders(self, allow_views: bool) -> Iterator[BlockLoader]:
        group: list[Block] = []
        element_count, column_count = 0, self.metadata.column_count
        max_elements = min(8 * column_count**2 + _MIN_STACK_ELEMENTS, _MAX_STACK_ELEMENTS)
        if self.device:
            max_elements = int(get_buffer_bytes(self.device) / self.metadata.precision.itemsize)
        for block in self._iter_blocks():
            group.append(block)
            element_count += count_stored_elements(block)
            if not allow_views or element_count >= max_elements:
                yield partial(concatenate_blocks, group)
                group, element_count = [], 0
        if group:
            yield partial(concatenate_blocks, group)

    def _iter_blocks(self) -> Iterator[Block]:
        """Yield the blocks of all batches on ``device``, with global row indices and weights."""
        sources, start = self.batch_sources, 0
        if sources is None:
            raise DataError("These batches can be read only once. Pass them as a list.")
        if not self.metadata.is_rereadable:
            self.batch_sources = None
        for source in sources:
            for block in source.map(lambda block: block):
                if block.device != self.device:
                    block = move_block(block, self.device)
                elif not self.metadata.is_rereadable:
                    # A generator may overwrite its buffer while the block is still in use.
                    block = copy_block(block)
                end = start + block.shape[0]
                weights = block.weights
                if self.weights is not None:
                    weights = slice_weights(self.weights, start, end)
                yield replace(block, start=start, weights=weights)
                start = end
        if self.weights is not None:
            validate_weights(self.weights, start)
        if self.weight_index is not None:
            require_same_index(self.read_index(), self.weight_index, "The weights")
            self.weight_index = None

    @override
    def with_cache(self) -> Source:
        if self.metadata.is_rereadable:
            return self
        # The row count is unbounded, so cache on the host, which has more memory than a device.
        self.indexes = []
        cached = replace(wrap_blocks(collect_host_blocks(self), self.metadata), origin=self)
        cached.has_row_order = self.has_row_order
        return cached


def require_batches(data: Any) -> None:
    """Raise if an iterable's items are not consecutive partitions of one table's rows."""
    is_list = isinstance(data, list | tuple)
    # The window, resampling and grouping objects of frame libraries have `agg`.
    if hasattr(data, "agg") or (is_list and len(data) > 1 and _has_overlap(*data[-2:])):
        raise DataError(
            f"This {type(data).__name__} yields windows or groups, not batches of one table. "
            "For one model of each, call fit on each window or group in a loop. For one model of "
            "all rows, pass the frame itself."
        )
    if is_list and _is_image_like(data):
        row_count, column_count = data[0].shape
        raise DataError(
            f"The list has {len(data):,} arrays of shape ({row_count}, {column_count}), which may "
            "be images or batches of rows. If each array is one sample, pass "
            "numpy.reshape(arrays, (len(arrays), -1)). If they are batches, pass "
            "numpy.concatenate(arrays), or iter(arrays) to avoid the copy."
        )


def propagate_roles(first_source: Source, selection: Selection) -> Selection:
    """Return a selection that gives later batches the column roles of ``first_source``.

    Some roles are inferred from values, and would differ between batches. For example, a row
    counter starts from 1 only in the first batch.
    """
    selection = replace(selection, columns=first_source.metadata.features or selection.columns)
    if not (selection.labels and first_source.metadata.is_rereadable):
        return selection
    labels = next(first_source.map(lambda block: block.labels), None)
    fields = () if labels is None else labels.schema
    text_columns = [field.name for field in fields if field.type in ("string", "large_string")]
    roles = first_source.metadata.interpretation.roles
    categorical_columns = [name for name in text_columns if name in roles and name != selection.id]
    return replace(selection, categorical=[*selection.categorical, *categorical_columns])


def _has_overlap(previous: Any, last: Any) -> bool:
    """Return whether a pandas frame or a NumPy view starts with the rows that end another."""
    if isinstance(previous, np.ndarray) and isinstance(last, np.ndarray):
        if last.ndim != 2 or previous.strides != last.strides or not last.strides[0]:
            return False
        start, remainder = divmod(last.ctypes.data - previous.ctypes.data, last.strides[0])
        return not remainder and start >= 0 and 1 < len(previous) - start < len(last)
    if get_index(previous) is None or get_index(last) is None:
        return False
    is_shared = last.index.to_flat_index().isin(previous.index.to_flat_index())
    count = int(np.count_nonzero(is_shared))
    return 1 < count < len(last) and previous.tail(count).equals(last.head(count))


def _is_image_like(arrays: Sequence[Any]) -> bool:
    array, shape = arrays[len(arrays) // 2], arrays[0].shape
    if len(arrays) < 3 or not hasattr(array, "__dlpack__"):
        return False
    # A view of a table with the same columns, as from numpy.split, is a batch of its rows.
    base = getattr(array, "base", getattr(array, "_base", None))
    base_shape = getattr(base, "shape", shape)
    is_row_slice = base_shape != shape and base_shape[1:] == shape[1:]
    if is_row_slice or any(getattr(other, "shape", None) != shape for other in arrays):
        return False
    short_side, long_side = sorted(shape)
    if short_side == long_side and short_side in _SMALL_IMAGE_SIDES:
        return True
    if short_side < _SMALL_IMAGE_SIDES.start or long_side > _MAX_ASPECT_RATIO * short_side:
        return False
    crop = (slice(max(side // 2 - 64, 0), min(side // 2 + 64, side)) for side in shape)
    values = to_float64(array[tuple(crop)])
    return _has_correlated_rows(values) and _has_correlated_rows(values.T)


def _has_correlated_rows(values: Array) -> bool:
    """Return whether the columns have a pooled lag-1 autocorrelation that is typical of images."""
    with np.errstate(all="ignore"):
        centered = values - values.mean(axis=0)
        lagged_product = np.vdot(centered[1:], centered[:-1])
        return bool(lagged_product > _MIN_AUTOCORRELATION * np.vdot(centered, centered))
