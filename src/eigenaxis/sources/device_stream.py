"""Host rows that are streamed through a GPU, one block at a time."""

import copy
import importlib.util
import math
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from numpy.typing import DTypeLike

from eigenaxis.backends.block import Array, Block, Names, NativeArray
from eigenaxis.backends.gpu import CuPyDevice, TorchDevice
from eigenaxis.backends.gpu.devices import SolverDevice
from eigenaxis.backends.gpu.sparse import BYTES_PER_ENTRY, SparseDeviceBlock
from eigenaxis.backends.gpu.upload import upload_blocks
from eigenaxis.errors import OptionError
from eigenaxis.sources.base import Source, merge_results
from eigenaxis.sources.materialize import create_block_source

# Rows stay on a device for later passes if they take at most this fraction of its free memory. As
# much again may be needed to join them, and the rest is for the solvers.
_RESIDENT_FRACTION = 1 / 3

# Bytes per second from pageable memory through pinned buffers to a GPU.
_UPLOAD_RATE = 20e9


def stream_through_device(source: Source, device: Any) -> Source:
    """Return a source that is summed and multiplied on ``"cpu"``, ``"cuda"`` or ``"cuda:N"``."""
    name, current = str(device), source.metadata.device
    requested = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", name)
    if not requested:
        raise OptionError(f'The device "{name}" is not known. Pass "cpu", "cuda" or "cuda:N".')
    if current is not None and current.is_cuda:
        index = str(current.name).rpartition(":")[2]
        if name not in ("cuda", f"cuda:{index}"):
            raise OptionError(
                f'The data is on "cuda:{index}", and device is "{name}". Leave out the device, or '
                "move the data there first."
            )
        return source
    if name == "cpu":
        return source
    if not source.metadata.is_rereadable:
        raise OptionError(
            "Rows that can be read only once are fitted where they are. Leave out the device, or "
            "pass an array, a file or a list of batches."
        )
    return DeviceStreamSource(source, _find_gpu(int(requested[1] or 0)))


class DeviceStreamSource(Source):
    """A source whose `reduce` runs on a device. If the rows fit there, they are uploaded once.

    Methods with one result per row run on the host, where they take less time than the transfers.
    """

    def __init__(self, inner: Source, device: SolverDevice) -> None:
        self.inner, self.device, self.to_device = inner, device, inner.to_device
        self.index, self.unused_numeric_columns = inner.index, inner.unused_numeric_columns
        metadata = inner.known_metadata
        row_count = metadata.row_count or metadata.estimated_row_count or math.inf
        entry_count = row_count * metadata.column_count
        if metadata.density is None:
            byte_count = entry_count * metadata.precision.itemsize
        else:
            byte_count = entry_count * metadata.density * BYTES_PER_ENTRY
        is_resident = byte_count <= _RESIDENT_FRACTION * device.get_free_bytes()
        self.resident_blocks: list[Block] | None = [] if is_resident else None
        """The uploaded blocks after a pass, shared with copies. None if they do not fit."""
        self.keeps_sparse = False
        # A single upload costs the same in every plan, so it is not counted.
        seconds = 0.0 if is_resident else metadata.read_seconds + byte_count / _UPLOAD_RATE
        self.metadata = replace(metadata, device=device, read_seconds=min(seconds, 1e9))

    def map[T](self, function: Callable[[Block], T], allow_views: bool = False) -> Iterator[T]:
        return self.inner.map(function, allow_views)

    def reduce[T](self, function: Callable[[Block], T], merge: Callable[[T, T], T]) -> T:
        with self.device.activate(), closing(self._iter_blocks()) as blocks:
            return merge_results(map(function, blocks), merge)

    def collect_rows(
        self, function: Callable[[Block], NativeArray], names: Names | str, dtype: DTypeLike
    ) -> Any:
        return self.inner.collect_rows(function, names, dtype)

    def wrap_result(self, rows: Array, names: Names | str) -> Any:
        return self.inner.wrap_result(rows, names)

    def prepare_for_products(self) -> Source:
        source = copy.copy(self)
        source.keeps_sparse = True
        return source

    def to_column_blocks(self) -> Source:
        if self.resident_blocks and self.metadata.density is None:
            rows = create_block_source(self.resident_blocks, self.metadata.precision)
            return rows.to_column_blocks()
        return DeviceStreamSource(self.inner.to_column_blocks(), self.device).prepare_for_products()

    def with_measured_metadata(self) -> Source:
        return self._with_inner(self.inner.with_measured_metadata())

    def with_cache(self) -> Source:
        return (
            self if self.resident_blocks is not None else self._with_inner(self.inner.with_cache())
        )

    def _with_inner(self, inner: Source) -> Source:
        if inner is self.inner:
            return self
        source = DeviceStreamSource(inner, self.device)
        source.keeps_sparse = self.keeps_sparse
        return source

    def _iter_blocks(self) -> Generator[Block]:
        for block in self.resident_blocks or self._upload_blocks():
            is_tiled = isinstance(block, SparseDeviceBlock) and not self.keeps_sparse
            yield from block.iter_chunks() if is_tiled else [block]

    def _upload_blocks(self) -> Iterator[Block]:
        inner = self.inner.without_partitioning()  # one block per thread would only add merges
        uploaded: list[Block] = []
        for block in upload_blocks(inner.map(lambda block: block, allow_views=True), self.device):
            if self.resident_blocks is not None:
                uploaded.append(block)
            yield block
        if self.resident_blocks is not None:
            self.resident_blocks.extend(uploaded)


def _find_gpu(index: int) -> SolverDevice:
    """Return a CUDA device of PyTorch, which brings Triton, or else of CuPy."""
    counts = {}
    if importlib.util.find_spec("torch"):
        import torch

        counts["PyTorch"] = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if index < counts["PyTorch"]:
            return TorchDevice(f"cuda:{index}")
    if importlib.util.find_spec("cupy"):
        import cupy

        counts["CuPy"] = cupy.cuda.runtime.getDeviceCount() if cupy.cuda.is_available() else 0
        if index < counts["CuPy"]:
            return CuPyDevice(index)
    descriptions = [f"{library} finds {count or 'none'}" for library, count in counts.items()]
    description = " and ".join(descriptions) or "neither CuPy nor PyTorch is installed"
    raise OptionError(
        f'There is no GPU "cuda:{index}": {description}. '
        "Install a CUDA build of one of them on a machine with a GPU, or leave out the device."
    )
