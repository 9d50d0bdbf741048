"""Sparse blocks on a device: sparse products, and dense tiles for everything else."""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from eigenaxis.backends.block import (
    CHUNK_ELEMENTS,
    Arithmetic,
    Array,
    NativeArray,
    Sums,
    bound_summation_error,
)
from eigenaxis.backends.gpu import DeviceBlock, products
from eigenaxis.backends.gpu.devices import SolverDevice, get_host_dtype
from eigenaxis.backends.gpu.products import ShiftedMatrix
from eigenaxis.backends.namespace import to_host

TILE_ELEMENTS = 1 << 27
"""Elements in a dense tile of a scatter: more need more memory, fewer add p×p results often."""

BYTES_PER_ENTRY = 48
"""The memory of one stored entry, with its row index, its float64 copy and its transpose."""

# Rows in the sample that shows which columns have a large offset.
_SAMPLE_ROWS = 33


@dataclass(eq=False)
class DeviceCsr:
    """A CSR matrix without duplicate entries on a device. A slice of its rows is dense."""

    device: SolverDevice
    data: NativeArray
    indices: NativeArray
    indptr: NativeArray
    shape: tuple[int, int]

    ndim = 2

    @property
    def dtype(self) -> np.dtype[Any]:
        return get_host_dtype(self.data)

    @property
    def nnz(self) -> int:
        return self.data.shape[0]

    @cached_property
    def row_indices(self) -> NativeArray:
        xp = self.device.xp
        entries = self.device.create_range(self.nnz, self.indices.dtype)
        return xp.astype(xp.searchsorted(self.indptr[1:], entries, side="right"), entries.dtype)

    @cached_property
    def transposed(self) -> DeviceCsr:
        """The transpose as CSR. Its products need no atomic additions, so they are reproducible."""
        order = self.device.xp.argsort(self.indices, stable=True)
        return self._from_entries(
            self.data[order], self.indices[order], self.row_indices[order], self.shape[::-1]
        )

    @cached_property
    def _operand(self) -> Any:
        xp = self.device.xp
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # "in beta state"
            data = xp.astype(self.data, xp.float64, copy=False)
            return self.device.build_csr(data, self.indices, self.indptr, self.shape)

    def is_canonical(self) -> bool:
        """Return whether the arrays are consistent, with sorted, unique, in-range row entries."""
        xp, indices, indptr = self.device.xp, self.indices, self.indptr
        if indptr.shape != (self.shape[0] + 1,) or indices.shape != self.data.shape:
            return False
        rows = self.row_indices
        checks = (
            (indptr[0] == 0) & (indptr[-1] == self.nnz),
            xp.all(indptr[1:] >= indptr[:-1]),
            xp.all((indices >= 0) & (indices < self.shape[1])),
            xp.all((indices[1:] > indices[:-1]) | (rows[1:] != rows[:-1])),
        )
        return bool(xp.all(xp.stack(checks)))

    def multiply(self, vectors: NativeArray) -> NativeArray:
        """Return the product with a float64 matrix."""
        if not (self.nnz and vectors.shape[1]):
            return self.device.allocate((self.shape[0], vectors.shape[1]))
        return self._operand @ vectors

    def take_rows(self, rows: Array) -> NativeArray:
        """Return the rows at some indices as a dense array."""
        put = self.device.put
        starts, stops = to_host(self.indptr[put(np.stack([rows, rows + 1]))])
        counts = stops - starts
        entries = np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
        return self._densify(len(rows), put(np.repeat(np.arange(len(rows)), counts)), put(entries))

    def take_columns(self, columns: Array) -> DeviceCsr:
        """Return the columns at some increasing indices."""
        xp, lookup = self.device.xp, np.full(self.shape[1], -1)
        lookup[columns] = np.arange(len(columns))
        indices = xp.astype(self.device.put(lookup), self.indices.dtype)[self.indices]
        (selected,) = xp.nonzero(indices >= 0)
        shape = self.shape[0], len(columns)
        return self._from_entries(
            self.data[selected], self.row_indices[selected], indices[selected], shape
        )

    def __getitem__(self, key: tuple[slice, slice]) -> NativeArray:
        start, stop, _ = key[0].indices(self.shape[0])
        pointers = to_host(self.indptr[self.device.put(np.array([start, stop]))])
        entries = slice(*pointers.tolist())
        return self._densify(stop - start, self.row_indices[entries] - start, entries)[:, key[1]]

    def _densify(self, row_count: int, rows: NativeArray, entries: Any) -> NativeArray:
        dense = self.device.allocate((row_count, self.shape[1]), self.data.dtype)
        dense[rows, self.indices[entries]] = self.data[entries]
        return dense

    def _from_entries(
        self, data: NativeArray, rows: NativeArray, columns: NativeArray, shape: Any
    ) -> DeviceCsr:
        """Return the CSR matrix of COO entries that are sorted by row."""
        xp = self.device.xp
        indptr = xp.searchsorted(rows, self.device.create_range(shape[0] + 1, rows.dtype))
        matrix = DeviceCsr(self.device, data, columns, xp.astype(indptr, rows.dtype), shape)
        matrix.row_indices = rows
        return matrix


class SparseDeviceBlock(DeviceBlock):
    """Rows in a `DeviceCsr`. `take_rows` and `iter_chunks` return dense blocks.

    Subtracting an origin would make a column dense, so the few columns with a nonzero origin are
    multiplied as dense tiles, and the others in sparse form.
    """

    __slots__ = ()

    @property
    def device(self) -> SolverDevice:
        return self.values.device

    @property
    def has_float32_product(self) -> bool:
        return False

    def estimate_origin(self, sample_size: int) -> Array:
        import scipy.sparse as sp

        from eigenaxis.backends.sparse import SparseBlock

        rows = self.to_host(self.values.take_rows(self.sample_row_indices(_SAMPLE_ROWS)))
        return SparseBlock(sp.csr_array(rows.astype(np.float64))).estimate_origin(sample_size)

    def take_rows(self, selection: slice | Array) -> Any:
        return DeviceBlock.from_block(super().take_rows(selection))

    def iter_chunks(self, max_elements: int = CHUNK_ELEMENTS, min_rows: int = 1) -> Iterator[Any]:
        step = max(
            max(max_elements, products.DEVICE_CHUNK_ELEMENTS) // max(self.shape[1], 1), min_rows
        )
        return (
            self.take_rows(slice(start, start + step)) for start in range(0, self.shape[0], step)
        )

    def shift_and_scale(
        self, origin: Array | None = None, factors: Array | None = None
    ) -> NativeArray:
        return self.take_rows(slice(None)).shift_and_scale(origin, factors)

    def compute_sums(
        self, origin: Array | None, factors: Array | None, full: bool, arithmetic: Arithmetic
    ) -> Sums:
        if full or factors is not None:
            return super().compute_sums(origin, factors, full, arithmetic)
        xp, columns = self.xp, self.values.transposed
        weights = self.to_device(np.ones(self.shape[0]) if self.weights is None else self.weights)
        squared = replace(columns, data=xp.astype(columns.data, xp.float64) ** 2)
        moments = [matrix.multiply(weights[:, None])[:, 0] for matrix in (columns, squared)]
        first_moment, squares = self.to_host(xp.stack(moments))
        if origin is not None and len(shifted := _find_shifted_columns(origin)):
            dense = DeviceBlock.compute_sums(
                self.take_columns(shifted), origin[shifted], None, False, arithmetic
            )
            first_moment[shifted], squares[shifted] = dense[:2]
        term_count = int(xp.max(columns.indptr[1:] - columns.indptr[:-1]))
        return Sums(
            first_moment, squares, bound_summation_error(max(term_count, products.SEGMENT_LENGTH))
        )

    def project(
        self,
        origin: Array | None,
        matrix: NativeArray,
        bias: NativeArray,
        dtype: DTypeLike = np.float64,
    ) -> NativeArray:
        xp, shifted = self.xp, _find_shifted_columns(origin)
        matrix = xp.astype(self.to_device(matrix), xp.float64, copy=bool(len(shifted)))
        if len(shifted):
            dense_origin, dense_matrix = to_host(origin)[shifted], matrix[self.to_device(shifted)]
            tiles = self.take_columns(shifted).iter_chunks()
            dense = xp.concat([tile.project(dense_origin, dense_matrix, None) for tile in tiles])
            matrix[self.to_device(shifted)] = 0.0
        scores = self.values.multiply(matrix)
        if len(shifted):
            scores += dense
        if bias is not None:
            scores -= self.to_device(bias)
        return xp.astype(scores, getattr(xp, np.dtype(dtype).name), copy=False)

    def _multiply_transposed(self, origin: NativeArray, rows: NativeArray) -> NativeArray:
        product = self.values.transposed.multiply(rows)
        if len(shifted := _find_shifted_columns(origin)):
            dense_origin, start = origin[self.to_device(shifted)], self.start
            tile_products = (
                tile.project_transposed(dense_origin, rows[tile.start - start :][: tile.shape[0]])
                for tile in self.take_columns(shifted).iter_chunks()
            )
            product[self.to_device(shifted)] = functools.reduce(products.accumulate, tile_products)
        return product

    def _iter_transposes(
        self, origin: NativeArray, factors: NativeArray
    ) -> Iterator[ShiftedMatrix]:
        for tile in self.iter_chunks(TILE_ELEMENTS):
            yield from tile._iter_transposes(origin, factors)

    def _iter_strips(self, origin: NativeArray, factors: NativeArray) -> Iterator[ShiftedMatrix]:
        for tile in SparseDeviceBlock(self.values.transposed).iter_chunks(TILE_ELEMENTS):
            span = slice(tile.start, tile.start + tile.shape[0])
            strip_origin = None if origin is None else origin[span]
            yield ShiftedMatrix(tile.values.T, None, strip_origin, None, factors[span])

    def _find_kernels(self) -> products.FusedKernels | None:
        return products.load_kernels(self.device, self.values.data.dtype)

    def _take(self, indices: Array, axis: int) -> Any:
        return self.values.take_columns(indices) if axis else self.values.take_rows(indices)


def _find_shifted_columns(origin: NativeArray) -> Array:
    return np.flatnonzero(() if origin is None else to_host(origin))
