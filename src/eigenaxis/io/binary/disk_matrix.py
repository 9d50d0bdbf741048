"""Out-of-core dense and sparse matrices, read by row ranges regardless of storage order."""

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from eigenaxis.backends import is_sparse
from eigenaxis.backends.block import Array
from eigenaxis.errors import FileName, Message
from eigenaxis.io.caching import get_memory_budget
from eigenaxis.io.filesystem import ByteSource, ScratchFile, build_file_error
from eigenaxis.io.table import get_chunk_elements
from eigenaxis.runtime import threads
from eigenaxis.runtime.interrupts import InterruptSafeLock

# Wider matrices rarely use the covariance route.
_MAX_COVARIANCE_COLUMNS = 5000


@dataclass(frozen=True)
class MappedArray:
    """A C-ordered array in a file. Each slice maps only its own bytes, until it is released."""

    storage: ByteSource | ScratchFile
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice) -> Array:
        start_row, stop_row, _ = rows.indices(self.shape[0])
        shape, row_elements = (stop_row - start_row, *self.shape[1:]), math.prod(self.shape[1:])
        start = self.offset + start_row * row_elements * self.dtype.itemsize
        if not (element_count := math.prod(shape)):
            return np.empty(shape, self.dtype)
        padding, source = start % mmap.ALLOCATIONGRANULARITY, self.storage
        offset, length = start - padding, padding + element_count * self.dtype.itemsize
        opened = source.open_mappable() if isinstance(source, ByteSource) else nullcontext(source)
        with opened as file:
            window = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=offset)
        return np.require(np.ndarray(shape, self.dtype, window, padding), requirements="A")

    def read_columns(self, start: int, stop: int) -> Array:
        """Read the columns ``start:stop`` of a matrix, with one read per row."""
        result = np.empty((self.shape[0], stop - start), self.dtype)
        assert isinstance(self.storage, ByteSource)  # spilled arrays are stored in read order
        itemsize = self.dtype.itemsize
        with self.storage.open() as file:
            for index, row in enumerate(result):
                file.seek(self.offset + (index * self.shape[1] + start) * itemsize)
                file.readinto(row.view(np.uint8))  # type: ignore[attr-defined]
        return result


class SpillStore:
    """Array storage: in memory up to `get_memory_budget`, then in a temporary file."""

    def __init__(self) -> None:
        self.remaining_bytes = get_memory_budget()
        self._lock = InterruptSafeLock()
        self._scratch: ScratchFile | None = None

    def store_array(self, array: Array) -> Array | MappedArray:
        """Store a copy of ``array``, and return an object that supports row slicing."""
        with self._lock:
            self.remaining_bytes -= array.nbytes
            if self.remaining_bytes >= 0:
                return np.array(array, order="C")
            scratch = self._scratch = self._scratch or ScratchFile()
        flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with self._lock:
            scratch.append(bytes(-scratch.size % 64))
            return MappedArray(scratch, scratch.append(flat), array.dtype, array.shape)

    def store_matrix(self, values: Any) -> DiskMatrix:
        """Store a dense or sparse matrix, and return it as a `DiskMatrix`."""
        if not is_sparse(values):
            return DenseMatrix(self.store_array(values))
        rows = values.tocsr()
        indptr, indices, data = map(self.store_array, (rows.indptr, rows.indices, rows.data))
        return CsrMatrix(indptr, indices, data, rows.shape)


class DiskMatrix(ABC):
    """A dense or sparse matrix that is read by row ranges."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    nnz: int | None = None
    """The number of stored elements of a sparse matrix, or None if it is dense."""

    @abstractmethod
    def read_rows(self, start: int, stop: int) -> Any:
        """Return the rows ``start:stop`` as an array or a CSR array."""

    def read_indptr(self) -> Array:
        """Return the CSR row pointers of a sparse matrix."""
        raise NotImplementedError

    def compute_chunk_bounds(self) -> list[int]:
        """Return the row boundaries of chunks with about equal numbers of stored elements."""
        row_count, column_count = self.shape
        # A chunk smaller than its p×p scatter matrix would be dominated by the cost of merging.
        min_elements, chunk_elements = 0, get_chunk_elements()
        if column_count <= _MAX_COVARIANCE_COLUMNS:
            min_elements = min(column_count * column_count, 2 * chunk_elements)
        if self.nnz is None:
            step = max(max(chunk_elements, min_elements) // max(column_count, 1), 1)
            return [*range(0, row_count, step), row_count]
        targets = np.arange(0, self.nnz, max(chunk_elements // 2, min_elements))
        return sorted({0, *np.searchsorted(self.read_indptr(), targets).tolist(), row_count})

    def transpose(self) -> DiskMatrix:
        return StripMatrix(self.shape[::-1], self.dtype, self.nnz, self._transpose_chunks, self)

    def _transpose_chunks(self, spill_store: SpillStore) -> Iterable[DiskMatrix]:
        return threads.map_ordered(
            lambda span: spill_store.store_matrix(self.read_rows(*span).T),
            pairwise(self.compute_chunk_bounds()),
        )


class DenseMatrix(DiskMatrix):
    """A dense matrix, backed by an array or a `MappedArray`."""

    # Below this size, the overhead of a read call exceeds the cost of the copy.
    _MIN_READ_BYTES = 2048

    def __init__(self, array: Array | MappedArray) -> None:
        self.array, self.dtype = array, array.dtype.newbyteorder("=")
        self.shape = array.shape[0], array.shape[1]

    def read_rows(self, start: int, stop: int) -> Array:
        return self.array[start:stop].astype(self.dtype, copy=False)

    def transpose(self) -> DiskMatrix:
        array = self.array
        if isinstance(array, np.ndarray):
            return DenseMatrix(array.T)
        read_bytes = get_chunk_elements() // max(self.shape[0], 1) * self.dtype.itemsize
        if isinstance(array.storage, ByteSource) and read_bytes >= self._MIN_READ_BYTES:
            return _StridedTranspose(self, array)
        return super().transpose()


class _StridedTranspose(DiskMatrix):
    """The transpose of a `MappedArray` that has few enough rows for one read per row and chunk."""

    def __init__(self, inner: DenseMatrix, array: MappedArray) -> None:
        self.inner, self.array = inner, array
        self.shape, self.dtype = inner.shape[::-1], inner.dtype

    def read_rows(self, start: int, stop: int) -> Array:
        return self.array.read_columns(start, stop).T.astype(self.dtype, copy=False)

    def transpose(self) -> DiskMatrix:
        return self.inner


class CsrMatrix(DiskMatrix):
    """A CSR matrix of three sliceable arrays. If it has a file ``name``, indices are validated."""

    def __init__(
        self, indptr: Any, indices: Any, data: Any, shape: tuple[int, int], name: str = ""
    ) -> None:
        self.indptr, self.indices, self.data, self.name = indptr, indices, data, name
        self.shape, self.dtype = shape, data.dtype.newbyteorder("=")
        if self.dtype == np.float16:  # SciPy has no sparse arrays of it
            self.dtype = np.dtype(np.float64)
        self.nnz = int(indptr[shape[0] :][0]) if indptr.shape == (shape[0] + 1,) else -1
        if name:
            offsets = self.read_indptr()
            self._require_valid(0 <= self.nnz <= min(indices.shape[0], data.shape[0]))
            self._require_valid(offsets[0] == 0 and (offsets[1:] >= offsets[:-1]).all())

    def _require_valid(self, is_valid: Any) -> None:
        if not is_valid:
            raise build_file_error(
                self.name, "is damaged: its sparse indices do not match its shape."
            )

    def read_indptr(self) -> Array:
        return self.indptr[:]

    def read_rows(self, start: int, stop: int) -> Any:
        import scipy.sparse as sp

        indptr = self.indptr[start : stop + 1]
        span = slice(int(indptr[0]), int(indptr[-1]))
        indices, data = self.indices[span], self.data[span].astype(self.dtype, copy=False)
        shape = stop - start, self.shape[1]
        if self.name:  # the kernels do no bounds checks, so validate indices from a user's file
            from eigenaxis.backends.sparse_input import build_csr_from_compressed

            description = Message(FileName(self.name))
            return build_csr_from_compressed(data, indices, indptr - indptr[0], shape, description)
        fits_int32 = max(self.shape[1], len(data)) < 2**31
        to_index_array = partial(np.asarray, dtype=np.int32 if fits_int32 else np.int64)
        return sp.csr_array((data, *map(to_index_array, (indices, indptr - indptr[0]))), shape)


class StripMatrix(DiskMatrix):
    """A horizontal concatenation of strips, built on first use. It implements transposition.

    With b strips, a pass takes b² reads, each of about 1/b of a chunk.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        dtype: np.dtype[Any],
        nnz: int | None,
        build_strips: Callable[[SpillStore], Iterable[DiskMatrix]],
        inner: DiskMatrix | None = None,
    ) -> None:
        self.shape, self.dtype, self.nnz = shape, dtype, nnz
        self.build_strips, self.inner = build_strips, inner

    @classmethod
    def from_strips(cls, strips: list[DiskMatrix]) -> StripMatrix:
        """Return the horizontal concatenation of matrices with equal row counts."""
        shape = strips[0].shape[0], sum(strip.shape[1] for strip in strips)
        counts = [strip.nnz for strip in strips if strip.nnz is not None]
        dtype = np.result_type(*{strip.dtype for strip in strips})
        return cls(shape, dtype, sum(counts) if counts else None, lambda _: strips)

    @cached_property
    def strips(self) -> list[DiskMatrix]:
        return list(self.build_strips(SpillStore()))

    def read_indptr(self) -> Array:
        zeros = np.zeros(self.shape[0] + 1, np.int64)
        return sum((strip.read_indptr() for strip in self.strips), zeros)

    def compute_chunk_bounds(self) -> list[int]:
        return super().compute_chunk_bounds() if self.strips else [0]

    def read_rows(self, start: int, stop: int) -> Any:
        blocks = [strip.read_rows(start, stop) for strip in self.strips]
        if len(blocks) == 1:
            return blocks[0]
        if self.nnz is None:
            return np.concatenate(blocks, axis=1)
        import scipy.sparse as sp

        return sp.hstack(blocks, format="csr")

    def transpose(self) -> DiskMatrix:
        return self.inner or super().transpose()
