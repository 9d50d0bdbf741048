"""Upload of host blocks through pinned memory, overlapped with the work on the previous block."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from eigenaxis.backends.block import Array, Block, NativeArray
from eigenaxis.backends.gpu import DeviceBlock
from eigenaxis.backends.gpu.devices import SolverDevice, get_transfer_dtype
from eigenaxis.backends.gpu.sparse import DeviceCsr, SparseDeviceBlock
from eigenaxis.runtime import threads

STAGING_BYTES = 8 << 20
"""Size of one thread's pinned buffer. Larger pins more memory; smaller needs more copy calls."""

type _Copy = tuple[Array, NativeArray]


def upload_blocks(blocks: Iterable[Block], device: SolverDevice) -> Iterator[DeviceBlock]:
    """Yield each block on a device. The next one is copied while the caller works on this one."""
    with ThreadPoolExecutor(1, "eigenaxis-upload") as executor:
        previous: tuple[DeviceBlock, Future[Any]] | None = None
        for block in blocks:
            copies: list[_Copy] = []
            with device.activate():
                uploaded = _convert_block(
                    block, device, partial(_allocate_destination, device, copies)
                )
                # The copies run on other streams, so the memory's earlier uses must have ended.
                device.synchronize()
            current = uploaded, executor.submit(threads.map_parallel, device.copy_from_host, copies)
            if previous:
                previous[1].result()
                yield previous[0]
            previous = current
        if previous:
            previous[1].result()
            yield previous[0]


def upload_block(block: Block, device: SolverDevice) -> DeviceBlock:
    (uploaded,) = upload_blocks([block], device)
    return uploaded


def _convert_block(
    block: Block, device: SolverDevice, transfer: Callable[[Array], NativeArray]
) -> DeviceBlock:
    """Return the device version of a host block, whose arrays are moved by ``transfer``."""
    attributes: dict[str, Any] = {field.name: getattr(block, field.name) for field in fields(Block)}
    values = block.values
    if not block.is_compressed:
        dense = values if isinstance(values, np.ndarray) else block.shift_and_scale()
        return DeviceBlock(**attributes | {"values": transfer(dense)})
    data = values.data if values.dtype == np.float32 else np.asarray(values.data, np.float64)
    indptr = values.indptr.astype(values.indices.dtype, copy=False)
    attributes["values"] = DeviceCsr(
        device, transfer(data), transfer(values.indices), transfer(indptr), values.shape
    )
    return SparseDeviceBlock(**attributes)


def _allocate_destination(device: SolverDevice, copies: list[_Copy], array: Array) -> NativeArray:
    """Allocate a device array in ``array``'s memory order, and append its chunks to ``copies``."""
    if array.ndim == 2 and abs(array.strides[0]) < abs(array.strides[1]):
        return _allocate_destination(device, copies, array.T).T
    dtype = get_transfer_dtype(array.dtype)
    destination = device.allocate(array.shape, getattr(device.xp, dtype.name))
    step = max(STAGING_BYTES * len(array) // max(array.nbytes, 1), 1)
    spans = (slice(start, start + step) for start in range(0, len(array), step))
    copies.extend((array[span], destination[span]) for span in spans)
    return destination
