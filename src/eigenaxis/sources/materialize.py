"""Copying and concatenating blocks, and materializing a source in memory."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from eigenaxis.backends import create_block, is_sparse
from eigenaxis.backends.block import Array, Block, NativeArray
from eigenaxis.errors import DataError
from eigenaxis.runtime import limits, threads
from eigenaxis.sources.array import MIN_THREADED_ELEMENTS, ArraySource
from eigenaxis.sources.base import (
    MAX_COPY_ELEMENTS,
    BlockLoader,
    LoaderSource,
    Source,
    SourceMetadata,
    get_block_weights,
)

if TYPE_CHECKING:
    from eigenaxis.backends.gpu import Device


def materialize_source(source: Source) -> Source:
    """Copy all rows, which must be finite, into one host array that supports column blocks."""
    blocks = collect_host_blocks(source)
    for block in blocks:
        block.require_finite()
    return wrap_stacked_block(concatenate_blocks(blocks), source.metadata)


def materialize_on_device(source: Source) -> Source:
    """Like `materialize_source`, but keep the rows on `SourceMetadata.device`."""
    blocks = source.reduce(lambda block: [*block.iter_chunks()], operator.iadd)
    for block in blocks:
        block.require_finite()
    gathered = create_block_source(blocks, source.metadata.precision)
    return gathered.with_metadata(interpretation=source.metadata.interpretation)


def collect_host_blocks(source: Source) -> list[Block]:
    """Copy every block to the host. Raise as soon as twice their size exceeds the memory limit."""
    blocks, byte_count = [], 0
    for block in source.map(copy_to_host):
        byte_count += 2 * count_stored_bytes(block)
        limits.require_memory(
            byte_count,
            "Keeping these rows for a second pass",
            "Save them to a file and pass its path.",
        )
        blocks.append(block)
    if not blocks:
        raise DataError("The data has no rows.")
    return blocks


def create_block_source(blocks: Sequence[Block], precision: np.dtype[Any]) -> Source:
    """Return a source over ``blocks``. If they share a device, they are concatenated on it."""
    first_block = blocks[0]
    device, features, shape = first_block.device, first_block.features, first_block.shape
    if device and all(block.device == device for block in blocks):
        from eigenaxis.sources.device import DeviceSource, DeviceTable

        stacked = concatenate_blocks(blocks)
        source = DeviceSource(DeviceTable(stacked.values), stacked.weights, device, device)
        source.integer_offset, source.first_row = stacked.integer_offset, first_block.start
        return source.with_metadata(precision=precision, features=features)
    density = first_block.values.size / np.prod(shape) if first_block.is_compressed else None
    return wrap_blocks(blocks, SourceMetadata(None, shape[1], precision, features, density))


def wrap_blocks(blocks: Sequence[Block], metadata: SourceMetadata) -> LoaderSource:
    """Return a source over blocks in memory. With ``allow_views``, it concatenates small blocks."""
    is_on_device = any(block.device for block in blocks)
    metadata = replace(
        metadata,
        row_count=sum(block.shape[0] for block in blocks),
        is_weighted=any(block.weights is not None for block in blocks),
        is_rereadable=True,
        supports_column_blocks=False,
        read_seconds=0.0,
        device=None,
    )

    def iter_loaders(allow_views: bool) -> list[BlockLoader]:
        groups = (
            _group_blocks(blocks, is_on_device) if allow_views else [[block] for block in blocks]
        )
        return [partial(concatenate_blocks, group) for group in groups]

    return LoaderSource(metadata, iter_loaders, is_on_device=is_on_device)


def wrap_stacked_block(block: Block, metadata: SourceMetadata, labels: Any = None) -> ArraySource:
    """Return a source over a host ``block`` with all the rows of a source with ``metadata``."""
    source = ArraySource(
        block.values, block.weights, metadata.features, labels, block.integer_offset
    )
    return source.with_metadata(
        precision=metadata.precision, interpretation=metadata.interpretation
    )


def concatenate_blocks(blocks: Sequence[Block]) -> Block:
    """Concatenate row blocks: on their device if they share one, and otherwise on the host.

    All are rebased to the first integer offset among them. A single block is returned unchanged.
    """
    first_block = blocks[0]
    if len(blocks) == 1:
        return first_block
    device = first_block.device
    if any(block.device != device for block in blocks):
        return concatenate_blocks([copy_to_host(block) for block in blocks])
    arrays = [block.values for block in blocks]
    if device and any(array.dtype != first_block.values.dtype for array in arrays):
        arrays = [block.shift_and_scale() for block in blocks]
    offsets = [block.integer_offset for block in blocks]
    offset = next((offset for offset in offsets if offset is not None), None)
    if offset is not None:
        arrays = [
            block.shift_and_scale(offset - (0.0 if block_offset is None else block_offset))
            for block, block_offset in zip(blocks, offsets, strict=True)
        ]
    if device:
        values = device.stack_rows(arrays)
    elif any(map(is_sparse, arrays)):
        import scipy.sparse as sp

        values = sp.vstack([sp.csr_array(array) for array in arrays], format="csr")
    else:
        values = np.concatenate(arrays)
    weights = None
    if any(block.weights is not None for block in blocks):
        weights = np.concatenate([get_block_weights(block) for block in blocks])
    start, features = first_block.start, first_block.features
    return create_block(values, weights, start, integer_offset=offset, features=features)


def copy_block(block: Block) -> Block:
    """Return a copy of ``block`` on the same device, sharing no values or weights with it."""
    device = block.device
    if device is None:
        return copy_to_host(block)
    weights = None if block.weights is None else block.weights.copy()
    return replace(block, values=device.stack_rows([block.values]), weights=weights)


def copy_to_host(block: Block) -> Block:
    """Return a copy of ``block`` on the host, sharing no values or weights with it."""
    values = block.values
    if isinstance(values, np.ndarray):
        values = np.array(values)
    else:
        values = values.copy() if is_sparse(values) else block.to_host(block.shift_and_scale())
    weights = None if block.weights is None else block.weights.copy()
    return _replace_values(block, values, weights)


def move_block(block: Block, device: Device | None) -> Block:
    """Return a dense copy of ``block`` on ``device``, or `copy_to_host` if ``device`` is None."""
    block = copy_to_host(block)
    if device is None:
        return block
    with device.activate():
        values = device.put(block.values.toarray() if block.is_compressed else block.values)
    return _replace_values(block, values, block.weights)


def count_stored_elements(block: Block) -> int:
    return block.values.nnz if block.is_compressed else block.shape[0] * block.shape[1]


def count_stored_bytes(block: Block) -> int:
    """Return the size of a block's values in bytes. A dtype without ``itemsize`` counts as 8."""
    return count_stored_elements(block) * getattr(block.values.dtype, "itemsize", 8)


def get_buffer_bytes(device: Device) -> float:
    """Return the number of bytes of batches that a device buffers before it computes their moments.

    Each such computation synchronizes with the device a few times, and doubles the memory in use.
    """
    return device.get_total_bytes() / 128


def _replace_values(block: Block, values: NativeArray, weights: Array | None) -> Block:
    """Return ``block`` with new values and weights, as the block class for ``values``."""
    return create_block(
        values,
        weights,
        block.start,
        integer_offset=block.integer_offset,
        features=block.features,
        labels=block.labels,
        locate=block.locate,
        split_offset=False,
    )


def _group_blocks(blocks: Sequence[Block], is_on_device: bool) -> Iterable[Sequence[Block]]:
    """Divide ``blocks`` into consecutive groups of similar size, equally many for each thread."""
    cumulative_counts = np.cumsum([count_stored_elements(block) for block in blocks])
    element_count = int(cumulative_counts[-1])
    is_threaded = element_count >= MIN_THREADED_ELEMENTS and not is_on_device
    worker_count = threads.get_thread_count() if is_threaded else 1
    if len(blocks) == 1 and worker_count > 1:
        chunk_rows = -(-blocks[0].shape[0] // worker_count)
        return [[chunk] for chunk in blocks[0].iter_chunks(0, chunk_rows)]
    group_count = worker_count * -(-(element_count + 1) // (4 * MAX_COPY_ELEMENTS * worker_count))
    targets = np.arange(1, group_count) * (element_count / group_count)
    boundaries = [0, *np.searchsorted(cumulative_counts, targets, "right").tolist(), len(blocks)]
    return [blocks[start:stop] for start, stop in pairwise(boundaries) if start < stop]
