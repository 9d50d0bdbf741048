"""`Source.map` and `Source.reduce` as Dask graph layers, and the tasks that run on the workers.

A task opens its chunk as an ordinary single-threaded source, and returns its results pickled.
Bytes are immutable, so a task that is retried after a worker failure sees the same inputs, and Dask
can measure their size. Data errors are pickled too. The error that is raised is therefore the first
in row order, and no worker logs an exception that the caller may handle.
"""

import copy
import functools
import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any, Self

import cloudpickle
import dask
import dask.array as da
import numpy as np
from dask.base import get_scheduler
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT
from dask.task_spec import Alias, DataNode, Task, TaskRef
from numpy.typing import DTypeLike

from eigenaxis.backends.block import Array, Block, Names, NativeArray
from eigenaxis.errors import DataError, EigenaxisError, OptionError, RowLocation
from eigenaxis.runtime import limits, threads
from eigenaxis.sources.base import (
    Source,
    SourceMetadata,
    fold_results,
    get_result_shape,
    validate_weights,
)
from eigenaxis.sources.views import count_rows

# Results merged per task. Larger holds more p×p matrices at once, smaller creates more tasks.
_FAN_IN = 4

# Maximum fraction of worker memory for persisted chunks. Both row and column blocks may be
# persisted, and workers start to spill at 0.6.
_MAX_PERSISTED_FRACTION = 0.3

# Up to this column count the covariance route is fast for any row count, so rows are not counted.
_MAX_UNCOUNTED_COLUMNS = 1024

# Dask would recommend scattering large operands, but scattered data is lost if its worker fails.
_NO_LARGE_GRAPH_WARNING = {"distributed.admin.large-graph-warning-threshold": "1 PB"}


@dataclass(frozen=True)
class ChunkReader:
    """Opens one chunk as a source, and records the chunk's position in the collection."""

    source_factory: Callable[[Any], Source]
    index: int
    start: int | None = None
    """The index of its first row, or column, if the sizes of the earlier chunks are known."""

    def open_chunk(self, chunk: Any) -> Source:
        try:
            return self.source_factory(chunk)
        except DataError as error:
            raise type(error)(f"partition {self.index}, ", error.message) from None

    def bind_function[T](
        self, function: Callable[[Block], T], chunk: Any, weights: Array | None = None
    ) -> tuple[Source, Callable[[Block], T]]:
        """Return the chunk's source, and a wrapper of ``function`` for the source's blocks.

        The wrapper attaches ``weights`` and the global row index. If ``start`` is unknown, it
        attaches a `Block.locate` that is relative to the partition instead.
        """
        source = self.open_chunk(chunk)
        if weights is not None:
            weights = validate_weights(weights, source.metadata.row_count, self.start or 0)

        def apply_function(block: Block) -> T:
            offset = block.start

            def locate(row: int) -> RowLocation:
                detail = "" if source.index is None else f"index {source.index[offset + row]}"
                return RowLocation(offset + row, partition=self.index, detail=detail)

            if weights is not None:
                block = replace(block, weights=weights[offset : offset + block.shape[0]])
            if self.start is None:
                return function(replace(block, locate=block.locate or locate))
            return function(replace(block, start=self.start + offset))

        return source, apply_function


def wrap_pickled_task(task: Callable[..., Iterable[Any]]) -> Callable[..., bytes]:
    """Wrap ``task`` to run on one thread, and return its values or its `EigenaxisError` pickled."""

    @functools.wraps(task)
    def run_task(*arguments: Any) -> bytes:
        try:
            with threads.run_serially():
                return cloudpickle.dumps(list(task(*arguments)))
        except EigenaxisError as error:
            return cloudpickle.dumps(error)

    return run_task


def load_task_result(result: bytes) -> list[Any]:
    """Unpickle the result of a task, and return its values or raise its error."""
    values = pickle.loads(result)
    if isinstance(values, EigenaxisError):
        raise values
    return values


@wrap_pickled_task
def count_chunk_rows(_: tuple[()], reader: ChunkReader, chunk: Any) -> Iterator[int]:
    yield count_rows(reader.open_chunk(chunk))


@wrap_pickled_task
def map_chunk[T](
    operands: tuple[Callable[[Block], T], bool], reader: ChunkReader, *inputs: Any
) -> Iterator[T]:
    function, allow_views = operands
    source, bound_function = reader.bind_function(function, *inputs)
    return source.map(bound_function, allow_views)


@wrap_pickled_task
def reduce_chunk[T](
    operands: tuple[Callable[[Block], T], Any], reader: ChunkReader, *inputs: Any
) -> list[T]:
    function, merge = operands
    source, bound_function = reader.bind_function(function, *inputs)
    return fold_results(source.map(bound_function, allow_views=True), merge)


@wrap_pickled_task
def merge_task_results[T](merge: Callable[[T, T], T], *results: bytes) -> list[T]:
    return fold_results(chain.from_iterable(map(load_task_result, results)), merge)


def collect_chunk_rows(operands: tuple[Any, ...], reader: ChunkReader, *inputs: Any) -> Any:
    """Return one chunk of a lazy result. The user computes it, so it is not pickled."""
    function, names, dtype = operands
    with threads.run_serially():
        source, bound_function = reader.bind_function(function, *inputs)
        return source.collect_rows(bound_function, names, dtype)


class DaskSource(Source):
    """A source whose row blocks, or column blocks, are Dask chunks that stay on the workers.

    Parameters
    ----------
    chunks
        A lazy value for each chunk, in order.
    source_factory
        Converts a computed chunk to a source. It must be picklable.
    chunk_sizes
        The length of each chunk, if known.
    """

    def __init__(
        self,
        chunks: Sequence[Delayed],
        source_factory: Callable[[Any], Source],
        metadata: SourceMetadata,
        chunk_sizes: Sequence[int] | None = None,
    ) -> None:
        self.chunks, self.source_factory, self.chunk_sizes = chunks, source_factory, chunk_sizes
        self.weights: Sequence[Delayed] = ()
        self.is_persisted = False
        seconds = metadata.read_seconds + (0.03 + 1e-3 * len(chunks))
        self.metadata = replace(metadata, can_materialize=False, read_seconds=seconds)

    def map[T](self, function: Callable[[Block], T], allow_views: bool = False) -> Iterator[T]:
        name, layer = self._build_layer(map_chunk, function, allow_views)
        # A cluster stores results until they are fetched. A local scheduler returns all at once, so
        # results that may be as large as their blocks are computed in batches.
        return self._iter_results(name, layer, batch_size=None if allow_views else 2 * CPU_COUNT)

    def reduce[T](self, function: Callable[[Block], T], merge: Callable[[T, T], T]) -> T:
        name, layer = self._build_layer(reduce_chunk, function, merge)
        keys: list[Any] = [(name, index) for index in range(len(self.chunks))]
        while len(keys) > 1:
            groups = [keys[start : start + _FAN_IN] for start in range(0, len(keys), _FAN_IN)]
            keys = [(f"merge-{name}", len(layer) + index) for index in range(len(groups))]
            for key, group in zip(keys, groups, strict=True):
                layer[key] = Task(key, merge_task_results, merge, *map(TaskRef, group))
        results = list(self._iter_results(name, layer, keys))
        if not results:
            raise DataError("The data has no rows.")
        return results[0]

    def collect_rows(
        self, function: Callable[[Block], NativeArray], names: Names | str, dtype: DTypeLike
    ) -> Any:
        """Return a lazy array with one chunk for each chunk of this source."""
        trailing_shape = get_result_shape(0, names)[1:]
        name, layer = self._build_layer(
            collect_chunk_rows, function, names, dtype, ndim=1 + len(trailing_shape)
        )
        # An array expression with unknown chunk sizes cannot be computed.
        chunk_sizes = (
            self.with_row_indices().chunk_sizes if da.array_expr_enabled() else self.chunk_sizes
        )
        row_chunks = (np.nan,) * len(self.chunks) if chunk_sizes is None else tuple(chunk_sizes)
        chunks = (row_chunks, *((size,) for size in trailing_shape))
        return _build_array(
            self._build_graph(name, layer), name, chunks, np.empty((0, *trailing_shape), dtype)
        )

    def with_measured_metadata(self) -> Self:
        return (
            self.with_row_indices() if self.metadata.column_count > _MAX_UNCOUNTED_COLUMNS else self
        )

    def with_row_indices(self) -> Self:
        """Return this source with known ``chunk_sizes``, making a pass if necessary."""
        if self.chunk_sizes is not None:
            return self
        chunk_sizes = list(self._iter_results(*self._build_layer(count_chunk_rows)))
        return self._copy_with(
            chunk_sizes=chunk_sizes, metadata=replace(self.metadata, row_count=sum(chunk_sizes))
        )

    def with_weights(self, weights: Any) -> Self:
        """Return this source with one weight per row, from an array or Series that may be lazy."""
        source = self.with_row_indices()
        chunk_sizes = tuple(source.chunk_sizes or ())
        row_count = sum(chunk_sizes)
        if hasattr(weights, "to_dask_array"):
            weights = _convert_series(weights)
        if not isinstance(weights, da.Array):
            weights = da.from_array(
                validate_weights(weights, row_count), (chunk_sizes,), name=False
            )
        if np.isnan(weights.size):
            weights = weights.copy().compute_chunk_sizes()
        if weights.shape != (row_count,):  # the workers check the values
            raise OptionError(
                f"The weights have shape {weights.shape}, and the data has {row_count:,} rows. "
                "Give one weight for each row."
            )
        weight_chunks = list_chunks(weights.rechunk((chunk_sizes,)))
        return source._copy_with(
            weights=weight_chunks, metadata=replace(source.metadata, is_weighted=True)
        )

    def with_cache(self) -> Self:
        """Persist the chunks in worker memory if they fit, for the lifetime of the result."""
        source = self if self.metadata.estimated_row_count else self.with_row_indices()
        metadata = source.metadata
        bytes_per_element = (
            metadata.precision.itemsize if metadata.density is None else 12 * metadata.density
        )
        row_count = metadata.row_count or metadata.estimated_row_count or 0
        byte_count = bytes_per_element * metadata.column_count * row_count
        if self.is_persisted or byte_count > _MAX_PERSISTED_FRACTION * _query_worker_memory():
            return source
        with dask.config.set(_NO_LARGE_GRAPH_WARNING):
            persisted = dask.persist(
                *self._prepare_chunks_to_persist(), *self.weights, optimize_graph=False
            )
        chunk_count = len(self.chunks)
        return source._copy_with(
            chunks=persisted[:chunk_count], weights=persisted[chunk_count:], is_persisted=True
        )

    def _prepare_chunks_to_persist(self) -> Sequence[Delayed]:
        """Return the chunks in the representation that is fastest to open."""
        return self.chunks

    def _copy_with(self, **changes: Any) -> Self:
        source = copy.copy(self)
        vars(source).update(changes)
        return source

    def _build_layer(
        self, task: Callable[..., Any], *operands: Any, ndim: int = 1
    ) -> tuple[str, dict[Any, Any]]:
        """Return a unique name, and a layer that runs ``task`` on each chunk.

        The keys are ``(name, index)``, or ``(name, index, 0)`` if ``ndim`` is 2.
        """
        name = f"eigenaxis-{task.__name__}-{uuid.uuid4().hex}"
        # The operands have a key of their own, so each worker fetches them once.
        operands_key = f"operands-{name}"
        layer: dict[Any, Any] = {operands_key: DataNode(operands_key, operands)}
        starts = [0, *accumulate(self.chunk_sizes or ())]
        for index, chunk in enumerate(self.chunks):
            start = None if self.chunk_sizes is None else starts[index]
            reader = ChunkReader(self.source_factory, index, start)
            inputs = [
                TaskRef(dependency.key) for dependency in (chunk, *self.weights[index : index + 1])
            ]
            key = (name, index, 0)[: 1 + ndim]
            layer[key] = Task(key, task, TaskRef(operands_key), reader, *inputs)
        return name, layer

    def _build_graph(self, name: str, layer: dict[Any, Any]) -> HighLevelGraph:
        return HighLevelGraph.from_collections(name, layer, [*self.chunks, *self.weights])

    def _iter_results(
        self,
        name: str,
        layer: dict[Any, Any],
        keys: Sequence[Any] = (),
        batch_size: int | None = None,
    ) -> Iterator[Any]:
        """Compute ``keys``, by default one per chunk, and yield their unpickled values in order.

        Without a distributed client, ``batch_size`` limits the keys that are computed at once.
        """
        graph, client = self._build_graph(name, layer), _get_client()
        keys = keys or [(name, index) for index in range(len(self.chunks))]
        results = [Delayed(key, graph, layer=name) for key in keys]
        if client is None:
            batch_size = batch_size or len(results)
            for start in range(0, len(results), batch_size):
                for result in dask.compute(*results[start : start + batch_size]):
                    yield from load_task_result(result)
            return
        with dask.config.set(_NO_LARGE_GRAPH_WARNING):
            futures = client.compute(results, optimize_graph=False)[::-1]
        while futures:
            yield from load_task_result(futures.pop().result())


def list_chunks(array: da.Array) -> list[Delayed]:
    """Return an array's chunks in C order. An array expression has no ``to_delayed``."""
    keys = list(flatten(array.__dask_keys__()))
    name = f"chunks-{array.name}"
    optimized = array.__dask_optimize__(array.__dask_graph__(), keys)
    graph = HighLevelGraph.from_collections(name, optimized, dependencies=())
    return [Delayed(key, graph, layer=name) for key in keys]


def _convert_series(series: Any) -> da.Array:
    """Return a Dask Series as an array. Its ``to_dask_array`` fails with array expressions."""
    partitions, name = series.to_delayed(), f"eigenaxis-series-{uuid.uuid4().hex}"
    lengths = dask.compute(*map(dask.delayed(len), partitions))
    layer = {
        (name, index): Task((name, index), np.asarray, TaskRef(partition.key))
        for index, partition in enumerate(partitions)
    }
    graph = HighLevelGraph.from_collections(name, layer, partitions)
    return _build_array(graph, name, (lengths,), np.empty(0))


def _build_array(graph: HighLevelGraph, name: str, chunks: Any, meta: Array) -> da.Array:
    """Return the array whose chunks are the tasks with keys ``(name, *chunk_index)``."""
    if not da.array_expr_enabled():
        return da.Array(graph, name, chunks, meta=meta)
    # An array expression has no constructor from a graph but that of the collection protocol.
    # The template is never computed. Mapping over it gives it keys that no other result has.
    template = da.empty(tuple(map(sum, chunks)), dtype=meta.dtype, chunks=chunks)
    template = template.map_blocks(np.asarray, name=f"array-{name}", meta=meta)
    aliases = {key: Alias(key, (name, *key[1:])) for key in flatten(template.__dask_keys__())}
    rebuild, arguments = template.__dask_postpersist__()
    return rebuild({**graph, **aliases}, *arguments)


def _get_client() -> Any:
    """Return the `distributed.Client` that Dask would compute on, or None."""
    return getattr(get_scheduler(), "__self__", None)


def _query_worker_memory() -> float:
    """Return the sum of the workers' memory limits in bytes, or the local limit if no client."""
    client = _get_client()
    if client is None:
        return limits.get_memory_limit()
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    return sum(worker["memory_limit"] or 0 for worker in workers)
