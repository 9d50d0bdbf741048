"""The `Source` interface, its metadata, and the two generic sources: block loaders and the view.

This module also validates values that are paired with the rows by position, such as weights.
"""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Literal, Self, override

import numpy as np
from numpy.typing import DTypeLike

from eigenaxis.backends.block import Array, Block, Names, NativeArray
from eigenaxis.backends.namespace import to_float64
from eigenaxis.errors import DataError, OptionError
from eigenaxis.io import TableInterpretation
from eigenaxis.runtime import blas, threads

if TYPE_CHECKING:
    from eigenaxis.backends.gpu import Device
    from eigenaxis.backends.gpu.devices import SolverDevice

type BlockLoader = Callable[[], Block]
type SourceFactory = Callable[..., Source]
"""`open_source`, passed as an argument to the sources that open their batches or chunks."""

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

# Maximum elements in a block that is copied or read. Larger uses more memory, smaller more merges.
MAX_COPY_ELEMENTS = 1 << 21


@dataclass(frozen=True, slots=True)
class SourceMetadata:
    """The properties of a source that are known before its rows are read."""

    row_count: int | None
    """None if counting the rows requires a pass. See `Source.known_metadata`."""
    column_count: int
    precision: np.dtype[Any] = FLOAT64
    features: Names | None = None
    density: float | None = None
    """Fraction of the elements that are stored, possibly estimated. None for dense blocks."""
    is_weighted: bool = False
    is_rereadable: bool = True
    supports_column_blocks: bool = False
    """Whether `Source.to_column_blocks` is implemented."""
    read_seconds: float = 0.0
    """Estimated time of one pass, excluding arithmetic: parsing, disk I/O and scheduling."""
    estimated_row_count: int | None = None
    """Used by the planner while ``row_count`` is None."""
    can_materialize: bool = True
    """Whether all rows may be copied into this process, provided that they fit in memory."""
    interpretation: TableInterpretation = field(default_factory=TableInterpretation, compare=False)
    """The column roles and notes of a table. All views of a source share this object."""
    is_preprocessed: bool = False
    """Whether a model's preprocessing or encoding has already been applied to the rows."""
    custom_fit: Callable[..., Any] | None = None
    """Replaces the fit of ``(source, options)``, for a format that has its own preprocessing."""
    is_packed: bool = False
    """Whether large blocks hold packed codes, which cannot represent a missing value."""
    all_labels: Any = field(default=None, compare=False)
    """For packed blocks, the labels of all rows, including those excluded as all-missing."""
    device: SolverDevice | None = None
    """The device for `Source.reduce` and for the solvers' matrices. None means the host."""
    tracked_tensor: Any = field(default=None, compare=False)
    """The PyTorch tensor that holds the rows, if autograd is recording operations on it."""


class Source(ABC):
    """A matrix that is read as a sequence of row blocks, independent of where it is stored."""

    metadata: SourceMetadata
    counted_rows: int | None = None
    """The row count of the last complete pass, if this source records it."""
    index: Any = None
    """The row labels of a pandas frame, or None."""
    unused_numeric_columns: Sequence[Hashable] = ()
    """The numeric columns of a frame that are neither fitted nor named in the selection."""
    has_row_order = True
    """False if the rows come from a query whose row order can differ between executions."""
    to_device: Callable[[Array], Any] | None = None
    """Converts a NumPy array to the input's library and device. None if that is NumPy."""
    block_device: Device | None = None
    """The device of the blocks, if the rows are one matrix on a device."""
    is_materialized = False
    """Whether the rows are one matrix, which is cheap to reweight and to read repeatedly."""
    restores_empty_rows = False
    """Whether per-row results get a row of NaN for each all-missing row that was excluded."""

    @property
    def known_metadata(self) -> SourceMetadata:
        """`metadata`, with ``row_count`` set if an earlier pass has counted the rows."""
        if self.counted_rows is None:
            return self.metadata
        return replace(self.metadata, row_count=self.counted_rows)

    @property
    def plain_array(self) -> Array | None:
        """The rows as a NumPy array, if that array as input would give the same per-row results."""
        return None

    @property
    def id_column(self) -> str | None:
        """The name of the column of `Block.labels` that identifies the rows."""
        return self.metadata.interpretation.id_column

    @property
    def roles(self) -> tuple[tuple[str, str], ...]:
        """For a table, each column's name and role."""
        return tuple(self.metadata.interpretation.roles.items())

    def read_index(self) -> Any:
        """Return the row labels of one or more pandas frames, or None. This may require a pass."""
        return self.index

    def require_row_order(self, description: str) -> None:
        """Raise unless the row order is stable. ``description`` names the values to be paired."""
        if not self.has_row_order:
            raise DataError(
                f"{description} would be paired with the rows by position, and a polars LazyFrame "
                "has no stable row order. Call .collect() once, and take the data and all other "
                "values for its rows, such as y or weights, from that DataFrame."
            )

    @abstractmethod
    def map[T](self, function: Callable[[Block], T], allow_views: bool = False) -> Iterator[T]:
        """Yield ``function(block)`` for each block in order, with few blocks in memory at a time.

        Blocks are never empty. They are small enough to copy, unless ``allow_views`` permits views
        of any size.
        """

    def reduce[T](self, function: Callable[[Block], T], merge: Callable[[T, T], T]) -> T:
        """Merge ``function(block)`` over all blocks, in a deterministic order.

        Blocks may be large views, so a ``function`` that copies must use `Block.iter_chunks`.
        ``merge`` may overwrite its arguments.
        """
        with blas.release_nested_limits():
            return merge_results(self.map(function, allow_views=True), merge)

    def collect_rows(
        self, function: Callable[[Block], NativeArray], names: Names | str, dtype: DTypeLike
    ) -> Any:
        """Concatenate ``function(block)`` over all blocks, in the container type of the input.

        ``names`` labels the result's columns. If it is one string, the result is a vector.
        """
        chunks = [np.empty(get_result_shape(0, names), dtype), *self.map(function)]
        return self.wrap_result(np.concatenate(chunks, dtype=dtype), names)

    def collect_product_rows(
        self, function: Callable[[Block], NativeArray], names: Names, dtype: DTypeLike
    ) -> Any:
        """Like `collect_rows`, for a ``function`` that is one product and suits any block size."""
        return self.collect_rows(function, names, dtype)

    def wrap_result(self, rows: Array, names: Names | str) -> Any:
        """Convert ``rows``, one for each row of this source, to the input's container type."""
        self.require_row_order("The results")
        if self.restores_empty_rows:
            rows = insert_empty_rows(rows, self.metadata)
        return self.to_device(rows) if self.to_device else rows

    def to_column_blocks(self) -> Source:
        """Return a source of column blocks. Requires `SourceMetadata.supports_column_blocks`."""
        raise NotImplementedError

    def prepare_for_products(self) -> Source:
        """Return an equivalent source, optimized for sums and products of large blocks."""
        return self

    def prepare_for_passes(self, pass_count: int) -> Source:
        """Return an equivalent source, cached if ``pass_count`` passes would cost more to parse."""
        return self

    def without_partitioning(self) -> Source:
        """Return an equivalent source whose views are not divided among the threads."""
        return self

    def with_metadata(self, **changes: Any) -> Self:
        """Return a shallow copy of this source with fields of its metadata replaced."""
        source = copy.copy(self)
        source.metadata = replace(self.metadata, **changes)
        return source

    def with_measured_metadata(self) -> Source:
        """Return an equivalent source with the metadata for planning, which may require a pass."""
        return self

    def with_row_indices(self) -> Source:
        """Return an equivalent source in which `Block.start` is the global row index."""
        return self

    def with_cache(self) -> Source:
        """Return an equivalent source that is cheap to read repeatedly."""
        return self

    def transform_blocks(self, transform: Callable[[Block], Block], **metadata: Any) -> Source:
        """Return a view whose blocks are ``transform(block)``, with ``metadata`` fields replaced.

        ``transform`` receives blocks that are small enough to copy, and may return an empty block.
        """
        return SourceView(
            self, transform, replace(self.known_metadata, supports_column_blocks=False, **metadata)
        )

    def reweight_rows(self, factors: Array | float) -> Source:
        """Return a source with the row weights multiplied by a scalar, or by one factor per row."""
        source = self.with_row_indices() if np.ndim(factors) else self
        transform = partial(_reweight_block, np.asarray(factors))
        return source.transform_blocks(transform, is_weighted=True)


@dataclass(eq=False, repr=False)
class LoaderSource(Source):
    """Blocks in memory or on disk, which are given only by functions that load them."""

    metadata: SourceMetadata
    iter_block_loaders: Callable[[bool], Iterable[BlockLoader]]
    """Given ``allow_views``, returns the loader of each block, in order."""
    origin: Source | None = None
    """The source that the blocks were cached from, which has their row labels and column blocks."""
    is_on_device: bool = False

    def __post_init__(self) -> None:
        if self.origin:
            self.to_device = self.origin.to_device

    @override
    def map[T](self, function: Callable[[Block], T], allow_views: bool = False) -> Iterator[T]:
        return map_loaders(function, self.iter_block_loaders(allow_views), self.is_on_device)

    @override
    def read_index(self) -> Any:
        return self.origin.read_index() if self.origin else None

    @override
    def to_column_blocks(self) -> Source:
        return self.origin.to_column_blocks() if self.origin else super().to_column_blocks()


@dataclass(eq=False, repr=False)
class SourceView(Source):
    """A lazy view that applies ``transform`` to each block of ``inner`` and skips empty results.

    The functions that it passes to ``inner`` do not reference the view, since Dask pickles them.
    """

    inner: Source
    transform: Callable[[Block], Block]
    metadata: SourceMetadata
    kind: Literal["filter", "rowwise", "zero_copy"] = "filter"
    """What ``transform`` does, which determines the size of the blocks that it receives.

    - "filter" may remove rows, and receives blocks that are small enough to copy.
    - "rowwise" keeps every row, so per-row results have the container type of ``inner``.
    - "zero_copy" does not read the values, and receives blocks of any size.
    """
    max_rows: int | None = None
    """The maximum row count of a block that ``transform`` receives."""
    needs_labels: bool = False
    """Whether ``transform`` reads `Block.labels`, which a source may omit from large blocks."""
    column_transform: Callable[[Block], Block] | None = None
    """The equivalent of ``transform`` for column blocks, if there is one."""
    build_empty_error: Callable[[Source], DataError] | None = None
    """Given ``inner``, returns the error that `map` and `reduce` raise if no rows are left."""
    build_cache: Callable[[SourceView], Source | None] | None = None
    """Given the view, returns the result of `with_cache`, or None to cache ``inner`` instead."""

    def __post_init__(self) -> None:
        self.has_row_order, self.to_device = self.inner.has_row_order, self.inner.to_device
        self.index = self.inner.index

    @override
    def map[T](self, function: Callable[[Block], T], allow_views: bool = False) -> Iterator[T]:
        apply = partial(_map_chunks, self.transform, self.max_rows, function)
        allow_views = allow_views and self.kind == "zero_copy"
        is_empty = True
        for results in self.inner.map(lambda block: list(apply(block)), allow_views):
            is_empty = is_empty and not results
            yield from results
        if is_empty and self.build_empty_error:
            raise self.build_empty_error(self.inner)

    @override
    def reduce[T](self, function: Callable[[Block], T], merge: Callable[[T, T], T]) -> T:
        if self.needs_labels:
            return super().reduce(function, merge)
        apply = partial(_map_chunks, self.transform, self.max_rows, function)
        is_filter = self.kind == "filter"

        def reduce_block(block: Block) -> list[T]:
            is_split = is_filter and not block.is_compressed
            chunks = block.iter_chunks(MAX_COPY_ELEMENTS) if is_split else [block]
            return fold_results(chain.from_iterable(map(apply, chunks)), merge)

        results = self.inner.reduce(reduce_block, lambda a, b: fold_results(a + b, merge))
        if results:
            return results[0]
        if self.build_empty_error:
            raise self.build_empty_error(self.inner)
        raise DataError("No rows are left.")

    @override
    def collect_rows(
        self, function: Callable[[Block], NativeArray], names: Names | str, dtype: DTypeLike
    ) -> Any:
        if self.kind != "rowwise":
            return super().collect_rows(function, names, dtype)
        apply = partial(_concatenate_chunk_results, self.transform, self.max_rows, function)
        return self.inner.collect_rows(apply, names, dtype)

    @override
    def wrap_result(self, rows: Array, names: Names | str) -> Any:
        return self.inner.wrap_result(rows, names) if self.kind == "rowwise" else rows

    @override
    def to_column_blocks(self) -> Source:
        if self.column_transform is None:
            return super().to_column_blocks()
        columns = self.inner.to_column_blocks()
        return SourceView(columns, self.column_transform, columns.metadata, self.kind)

    @override
    def with_measured_metadata(self) -> Source:
        inner = self.inner.with_measured_metadata()
        if inner is self.inner:
            return self
        row_count = inner.known_metadata.row_count or inner.metadata.estimated_row_count
        density = None if self.metadata.density is None else inner.metadata.density
        metadata = replace(self.metadata, density=density, estimated_row_count=row_count)
        return replace(self, inner=inner, metadata=metadata)

    @override
    def with_cache(self) -> Source:
        if self.build_cache and (cached := self.build_cache(self)):
            return cached
        inner = self.inner.with_cache()
        is_rereadable, seconds = inner.metadata.is_rereadable, inner.metadata.read_seconds
        metadata = replace(self.metadata, is_rereadable=is_rereadable, read_seconds=seconds)
        return replace(self, inner=inner, metadata=metadata)


def get_result_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the result dtype for input of ``dtype``: float32 for floats of at most 32 bits."""
    return FLOAT32 if dtype.kind == "f" and dtype.itemsize <= 4 else FLOAT64


def get_common_result_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """Return the result dtype for columns or batches of ``dtypes``: float32 if each gives that."""
    return FLOAT32 if set(map(get_result_dtype, dtypes)) == {FLOAT32} else FLOAT64


def map_loaders[T](
    function: Callable[[Block], T], loaders: Iterable[BlockLoader], is_on_device: bool = False
) -> Iterator[T]:
    """Yield ``function(load())`` in order: on the thread pool, or serially for a device."""
    if is_on_device:
        return (_call_on_device(function, load()) for load in loaders)
    return threads.map_ordered(lambda load: function(load()), loaders)


def merge_results[T](results: Iterable[T], merge: Callable[[T, T], T]) -> T:
    """Merge the results of a source's blocks in order, or raise if there are none."""
    if not (merged := fold_results(results, merge)):
        raise DataError("The data has no rows.")
    return merged[0]


def fold_results[T](results: Iterable[T], merge: Callable[[T, T], T]) -> list[T]:
    """Return a list of the left fold of ``results`` under ``merge``, or [] if there are none."""
    iterator = iter(results)
    return [functools.reduce(merge, iterator, first) for first in islice(iterator, 1)]


def insert_empty_rows(results: Array, metadata: SourceMetadata) -> Array:
    """Insert a row of NaN into ``results`` for each input row that was excluded as all-missing."""
    if not (empty_rows := metadata.interpretation.empty_rows):
        return results
    return np.insert(results, np.array(empty_rows) - np.arange(len(empty_rows)), np.nan, axis=0)


def get_result_shape(row_count: int, names: Names | str) -> tuple[int, ...]:
    """Return the shape of a per-row result: a vector if ``names`` is a string, else a matrix."""
    return (row_count,) if isinstance(names, str) else (row_count, len(names))


def get_block_weights(block: Block) -> Array:
    """Return the row weights of a block, or ones if it is unweighted."""
    return np.ones(block.shape[0]) if block.weights is None else block.weights


def validate_weights(weights: Any, row_count: int | None, start: int = 0) -> Array:
    """Return ``weights`` as float64, or raise unless each row has one finite weight >= 0.

    A scalar is broadcast if ``row_count`` is known. ``start`` offsets the row index in errors.
    """
    try:
        values = to_float64(weights)
    except (TypeError, ValueError) as error:
        raise OptionError(f"Weights must be numbers, one for each row: {error}") from None
    if values.ndim == 0 and row_count is not None:
        values = np.full(row_count, values)
    if values.ndim != 1 or (row_count is not None and len(values) != row_count):
        raise OptionError(
            f"The weights have shape {values.shape}. Give one weight for each row"
            + (f": {row_count:,} in all." if row_count is not None else ".")
        )
    require_valid_weights(values, lambda row: f"row {start + row}")
    return values


def require_valid_weights(weights: Array, locate: Callable[[int], str]) -> None:
    """Raise unless every weight is finite and >= 0. ``locate`` formats the location of a row."""
    if not (is_valid := (weights >= 0) & (weights < np.inf)).all():
        row = int(is_valid.argmin())
        value = "missing" if np.isnan(weights[row]) else weights[row]
        raise DataError(f"{locate(row)}: the weight is {value}. Weights must be finite and >= 0.")


def slice_weights(weights: Array, start: int, stop: int) -> Array:
    """Return ``weights[start:stop]`` during a pass over rows that were not counted beforehand."""
    if stop > len(weights):
        raise OptionError("There are more rows than weights. Give one for each row.")
    return weights[start:stop]


def get_index(values: Any) -> Any:
    """Return the index of a pandas object, or None for anything else."""
    index = getattr(values, "index", None)
    return index if hasattr(index, "equals") else None


def is_default_index(index: Any) -> bool:
    """Return whether ``index`` is None or 0, 1, 2, ..., and so carries no labels."""
    if index is None:
        return True
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def concatenate_indexes(indexes: Sequence[Any]) -> Any:
    """Return the index of consecutive partitions, or None unless each has one.

    If every partition has a default index, as chunks of a file do, the result is a default index.
    """
    if not indexes or any(index is None for index in indexes):
        return None
    if all(map(is_default_index, indexes)):
        import pandas as pd

        return pd.RangeIndex(sum(map(len, indexes)))
    return indexes[0].append(list(indexes[1:]))


def require_same_index(index: Any, value_index: Any, description: str) -> None:
    """Raise if pairing values with rows by position would pair different labels.

    A default index is treated as positional, unless the other index is a permutation of it.
    The caller must report a length mismatch. ``description`` names the values in the error.
    """
    if index is None or value_index is None or len(index) != len(value_index):
        return
    if value_index.equals(index):
        return
    row_labels, value_labels = index.to_flat_index(), value_index.to_flat_index()
    unmatched = [
        *row_labels[~row_labels.isin(value_labels)][:1],
        *value_labels[~value_labels.isin(row_labels)][:1],
    ]
    if not unmatched:
        remedy = (
            "Pass them with .reindex(frame.index) to match by label"
            if index.is_unique
            else "The labels are not unique, so make the values a column of the frame"
        )
        raise OptionError(
            f"{description} have the frame's row labels in another order. {remedy}, or pass them "
            "with .to_numpy() to match by position."
        )
    if not (is_default_index(index) or is_default_index(value_index)):
        raise OptionError(
            f"{description} and the frame have different row labels: only one has "
            f"{unmatched[0]!r}. Correct the labels, or pass the values with .to_numpy() to match "
            "by position."
        )


def require_id_order(source: Source, weight_index: Any) -> None:
    """Raise if the weights are labelled with the values of a file's id column in another order."""
    id_column = source.id_column
    if id_column is None or not source.metadata.is_rereadable:
        return
    chunks = source.map(lambda block: block.labels[id_column].to_pylist())
    ids, labels = [str(value) for chunk in chunks for value in chunk], list(map(str, weight_index))
    if ids != labels and sorted(ids) == sorted(labels):
        raise OptionError(
            f'The weights have the labels of id column "{id_column}" in another order. Pass them '
            "with .reindex(ids) to match by label, or with .to_numpy() to match by position."
        )


def _call_on_device[T](function: Callable[[Block], T], block: Block) -> T:
    with block.device.activate() if block.device else nullcontext():
        return function(block)


def _reweight_block(factors: Array, block: Block) -> Block:
    factors = factors[block.start : block.start + block.shape[0]] if factors.ndim else factors
    return replace(block, weights=get_block_weights(block) * factors)


def _map_chunks[T](
    transform: Callable[[Block], Block],
    max_rows: int | None,
    function: Callable[[Block], T],
    block: Block,
) -> Iterator[T]:
    """Yield ``function`` of each nonempty ``transform(chunk)``, for chunks of ``max_rows`` rows."""
    chunks = block.iter_chunks(0, max_rows) if max_rows else [block]
    # Unlike a loop variable, these iterators release each chunk before the next is transformed.
    return map(function, filter(lambda chunk: chunk.shape[0], map(transform, chunks)))


def _concatenate_chunk_results(
    transform: Callable[[Block], Block],
    max_rows: int | None,
    function: Callable[[Block], NativeArray],
    block: Block,
) -> NativeArray:
    results = list(_map_chunks(transform, max_rows, function, block))
    return results[0] if len(results) == 1 else block.xp.concat(results)
