"""Sources for Dask arrays, Dask DataFrames, and files that are read on Dask workers.

The rows stay on the workers, and per-row results are lazy collections.
"""

import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed, delayed
from numpy.typing import DTypeLike

from eigenaxis.backends import is_sparse
from eigenaxis.backends.block import Block, Names, NativeArray
from eigenaxis.errors import DataError, Message, OptionError
from eigenaxis.io import Selection
from eigenaxis.io.identifiers import SAMPLE_ROWS
from eigenaxis.sources.array import get_row_weights, require_real_table
from eigenaxis.sources.base import (
    Source,
    SourceFactory,
    SourceMetadata,
    concatenate_indexes,
    fold_results,
    get_index,
    get_result_dtype,
    get_result_shape,
    require_same_index,
)
from eigenaxis.sources.batches import propagate_roles
from eigenaxis.sources.dask import graph as tasks
from eigenaxis.sources.dask.graph import ChunkReader, DaskSource, collect_chunk_rows, list_chunks
from eigenaxis.sources.file import FileSource, load_file

# Maximum stored elements after rechunking. Larger uses more memory, smaller creates more tasks.
_MAX_CHUNK_ELEMENTS = 1 << 24

# The assumed density of a sparse array until one of its chunks has been measured.
_DEFAULT_DENSITY = 0.01

# The assumed throughput of computing or transferring chunks.
_BYTES_PER_SECOND = 1e9

type Notes = dict[Message, None]


def open_dask(
    data: Any, selection: Selection, as_frame: bool, source_factory: SourceFactory
) -> Source:
    """Return the source for a Dask array or frame. ``as_frame=False`` makes all results arrays."""
    source: DaskSource
    if isinstance(data, da.Array):
        require_real_table(data)
        source, weights = DaskArraySource(data, source_factory), get_row_weights(selection)
    elif hasattr(type(data), "columns") and data.ndim == 2:
        weights = None if selection.weight_column else selection.weights
        selection = replace(selection, weights=selection.weight_column)
        source = DaskFrameSource(data, selection, as_frame, source_factory)
        source.require_aligned(weights)
    else:
        raise DataError(f"Expected a 2D Dask array or DataFrame, not a {type(data).__name__}.")
    return source if weights is None else source.with_weights(weights)


class DaskArraySource(DaskSource):
    """A Dask array, rechunked so that each chunk spans all columns (all rows if ``axis`` is 1)."""

    def __init__(
        self,
        array: da.Array,
        source_factory: SourceFactory,
        axis: int = 0,
        density: float | None = None,
    ) -> None:
        if math.isnan(array.shape[1 - axis]) or math.isnan(array.shape[1]):
            array = array.copy().compute_chunk_sizes()
        self.array, self.open_source = array, source_factory
        if _is_any_sparse(da.utils.meta_from_array(array)):
            density = density or _DEFAULT_DENSITY
        row_count, column_count = array.shape
        has_known_length = not math.isnan(row_count)
        byte_count = array.size * array.dtype.itemsize * (density or 1)
        metadata = SourceMetadata(
            row_count if has_known_length else None,
            column_count,
            get_result_dtype(array.dtype),
            density=density,
            supports_column_blocks=has_known_length,
            read_seconds=byte_count / _BYTES_PER_SECOND if has_known_length else 0.0,
        )
        rechunked = _rechunk_along_axis(array, axis, density)
        sizes = rechunked.chunks[axis] if has_known_length else None
        super().__init__(
            list_chunks(rechunked), partial(_open_chunk, source_factory, axis), metadata, sizes
        )

    def with_measured_metadata(self) -> Self:
        source = super().with_measured_metadata()
        sizes, density = source.chunk_sizes, source.metadata.density
        if density is not None:
            sample = self.chunks[0 if sizes is None else int(np.argmax(sizes))]
            density = dask.delayed(_measure_density)(self.open_source, sample).compute()
            density = density or _DEFAULT_DENSITY
        return source.with_metadata(supports_column_blocks=sizes is not None, density=density)

    def to_column_blocks(self) -> Source:
        # Routes that read column blocks make several passes, and rechunking transfers the data.
        return DaskArraySource(self.array, self.open_source, 1, self.metadata.density).with_cache()


class DaskFrameSource(DaskSource):
    """A Dask DataFrame. Its results are frames with the same index and partitions."""

    def __init__(
        self, frame: Any, selection: Selection, as_frame: bool, source_factory: SourceFactory
    ) -> None:
        from dask.dataframe.utils import make_meta

        # A partition's results must have a row for each of its rows.
        selection = replace(selection, keep_empty=True)
        first_source = source_factory(
            _read_first_rows(frame) if selection.labels else make_meta(frame), selection
        )
        self.as_frame = as_frame
        feature_names = first_source.metadata.features or ()
        selection = propagate_roles(first_source, selection)
        if not selection.labels:
            # Column projection lets a reader of columnar files skip the other columns.
            frame = frame[[*feature_names, *filter(None, [selection.weight_column])]]
            selection = Selection(feature_names, weights=selection.weight_column)
        self.frame = frame
        # Tuning would fuse partitions, and errors must report the caller's partition indices.
        with dask.config.set({"optimization.tune.active": False}):
            chunks = frame.to_delayed()
        metadata = replace(first_source.metadata, row_count=None, supports_column_blocks=False)
        super().__init__(
            chunks, partial(source_factory, selection=selection, as_frame=as_frame), metadata
        )

    def read_index(self) -> Any:
        return concatenate_indexes(dask.compute(*self.frame.index.to_delayed()))

    def require_aligned(self, weights: Any) -> None:
        """Raise if ``weights`` is a pandas or Dask Series whose index contradicts the frame's."""
        if hasattr(weights, "to_dask_array"):
            frame_indexes = self.frame.index.to_delayed()
            weight_indexes = weights.index.to_delayed()
            # Equal partitions are compared on the workers, so that no index is gathered.
            comparisons = [
                index.equals(other_index)
                for index, other_index in zip(frame_indexes, weight_indexes, strict=False)
            ]
            if len(frame_indexes) == len(weight_indexes) and all(dask.compute(*comparisons)):
                return
            weight_index = concatenate_indexes(dask.compute(*weight_indexes))
        elif (weight_index := get_index(weights)) is None:
            return
        require_same_index(self.read_index(), weight_index, "The weights")

    def collect_rows(
        self, function: Callable[[Block], NativeArray], names: Names | str, dtype: DTypeLike
    ) -> Any:
        from dask.dataframe.utils import make_meta

        if not self.as_frame:
            return super().collect_rows(function, names, dtype)
        meta = self.source_factory(make_meta(self.frame)).wrap_result(
            np.empty(get_result_shape(0, names), dtype), names
        )
        operands = dask.delayed((function, names, dtype), traverse=False)
        return self.frame.map_partitions(
            _transform_partition, operands, self.source_factory, meta=meta
        )


class DaskFileSource(DaskSource):
    """Files that are read on the workers. Each chunk is the pickled `FileSource` of one file."""

    def __init__(self, files: FileSource) -> None:
        chunks = [delayed(_pickle_file_source(files, index)) for index in range(len(files.tables))]
        row_counts: Any = [table.row_count for table in files.tables]
        sizes = None if files.metadata.row_count is None else row_counts
        metadata = replace(files.metadata, supports_column_blocks=False)
        super().__init__(chunks, pickle.loads, metadata, sizes)

    def reduce[T](self, function: Callable[[Block], T], merge: Callable[[T, T], T]) -> T:
        # Each task returns its notes, such as those on excluded rows, together with its result.
        def merge_with_notes(left: tuple[T, Notes], right: tuple[T, Notes]) -> tuple[T, Notes]:
            return merge(left[0], right[0]), left[1] | right[1]

        result, notes = super().reduce(lambda block: (function(block), {}), merge_with_notes)
        for note in notes:
            self.metadata.interpretation.add_note(note)
        return result

    def _build_layer(self, task: Callable[..., Any], *operands: Any, ndim: int = 1) -> Any:
        return super()._build_layer(
            _reduce_chunk_with_notes if task is tasks.reduce_chunk else task, *operands, ndim=ndim
        )

    def _prepare_chunks_to_persist(self) -> Sequence[Delayed]:
        return [delayed(_load_into_memory)(chunk) for chunk in self.chunks]


def _rechunk_along_axis(array: da.Array, axis: int, density: float | None) -> da.Array:
    """Merge the chunks of the other axis, and split oversized chunks along ``axis``."""
    if array.numblocks[1 - axis] == 1:
        return array
    sizes = array.chunks[axis]
    if not math.isnan(array.shape[axis]):
        step = max(int(_MAX_CHUNK_ELEMENTS / max(array.shape[1 - axis] * (density or 1), 1)), 1)
        boundary_lists = (
            np.linspace(0, size, -(-size // step) + 1).astype(int).tolist() for size in sizes
        )
        sizes = tuple(
            stop - start for boundaries in boundary_lists for start, stop in pairwise(boundaries)
        ) or (0,)
    chunks = {axis: sizes, 1 - axis: -1}
    if density is None:
        return array.rechunk(chunks)
    # Dask can rechunk CSR but not every sparse format, and only with method="tasks".
    meta = _as_csr(da.utils.meta_from_array(array))
    return array.map_blocks(_as_csr, meta=meta).rechunk(chunks, method="tasks")


def _is_any_sparse(chunk: Any) -> bool:
    """Return whether ``chunk`` is a sparse matrix of SciPy or of the ``sparse`` package."""
    return is_sparse(chunk) or hasattr(chunk, "to_scipy_sparse")


def _as_scipy(chunk: Any) -> Any:
    if not _is_any_sparse(chunk):
        return chunk
    return chunk if is_sparse(chunk) else chunk.to_scipy_sparse()


def _as_csr(chunk: Any) -> Any:
    from eigenaxis.backends.sparse_input import to_validated_csr

    return to_validated_csr(_as_scipy(chunk)) if _is_any_sparse(chunk) else chunk


def _open_chunk(source_factory: SourceFactory, axis: int, chunk: Any) -> Source:
    source = source_factory(_as_scipy(chunk))
    return source.to_column_blocks() if axis else source


def _measure_density(source_factory: SourceFactory, chunk: Any) -> float | None:
    return source_factory(_as_scipy(chunk)).metadata.density


def _read_first_rows(frame: Any) -> Any:
    """Return the first rows of the first nonempty partition, from which roles are inferred."""
    for partition in frame.partitions:
        rows = partition.map_partitions(_take_head).compute()
        if len(rows):
            break
    return rows


def _take_head(partition: Any) -> Any:
    return partition.head(SAMPLE_ROWS)


def _transform_partition(
    frame: Any, operands: Any, source_factory: Any, partition_info: Any = None
) -> Any:
    return collect_chunk_rows(
        operands, ChunkReader(source_factory, partition_info["number"]), frame
    )


@tasks.wrap_pickled_task
def _reduce_chunk_with_notes(
    operands: tuple[Any, Any], reader: tasks.ChunkReader, *inputs: Any
) -> Iterator[Any]:
    """Like `reduce_chunk`, but yield the result paired with the notes from reading the file."""
    function, merge = operands
    source, bound_function = reader.bind_function(function, *inputs)
    for result, _ in fold_results(source.map(bound_function, allow_views=True), merge):
        yield result, dict.fromkeys(source.metadata.interpretation.notes)


def _pickle_file_source(files: FileSource, index: int) -> bytes:
    """Return the pickled `FileSource` for only the file at ``index``."""
    table = files.tables[index]
    row_count = None if files.metadata.row_count is None else table.row_count
    source = files.with_metadata(row_count=row_count)
    source.tables, source.requests = [table], [files.requests[index]]
    source.block_builders = [files.block_builders[index]]
    try:
        return pickle.dumps(source)
    except TypeError:  # the source references a pipe or a temporary file
        raise OptionError(
            f'Workers cannot read "{table.byte_source.name}" this way. '
            "Save the rows as Parquet or CSV parts, or fit them without a cluster."
        ) from None


def _load_into_memory(chunk: bytes) -> bytes:
    return pickle.dumps(load_file(pickle.loads(chunk)))
