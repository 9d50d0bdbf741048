"""Sources for dense and sparse arrays of PyTorch, CuPy, JAX and other array API libraries.

Results use the input's library. SciPy is imported only for sparse input.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, override

import array_api_compat as compat
import numpy as np
from numpy.typing import DTypeLike

from eigenaxis.backends import split_integer_offset
from eigenaxis.backends.block import Block, Names, NativeArray
from eigenaxis.backends.gpu import Device, get_host_dtype, has_float64, products
from eigenaxis.backends.gpu.devices import SolverDevice, to_working_array
from eigenaxis.backends.gpu.sparse import DeviceCsr, SparseDeviceBlock
from eigenaxis.backends.namespace import is_gradient_tracked
from eigenaxis.errors import DataError
from eigenaxis.io import Selection
from eigenaxis.sources.array import (
    ArraySource,
    MatrixSource,
    get_row_weights,
    open_array,
    require_real_table,
)
from eigenaxis.sources.base import BlockLoader, Source, get_result_shape


def open_device(data: Any, selection: Selection) -> Source:
    """Return the source for an array that is not NumPy's."""
    if not compat.is_array_api_obj(data):
        return open_array(data, selection)
    source = _open_table(data, get_row_weights(selection))
    return source.with_metadata(tracked_tensor=data) if is_gradient_tracked(data) else source


def open_cupy_matrix(matrix: Any, weights: Any) -> Source:
    """Return the source for a matrix of ``cupyx.scipy.sparse``."""
    from eigenaxis.backends.sparse_input import to_validated_csr

    require_real_table(matrix)
    arrays = (matrix.data, matrix.indices, matrix.indptr) if matrix.format == "csr" else None
    owner = Device.from_array(matrix.data)
    return _open_csr(arrays, matrix.shape, lambda: to_validated_csr(matrix.get()), weights, owner)


class DeviceTable:
    """An array with a NumPy ``dtype``, whose slices pass through ``fetch``."""

    def __init__(
        self, array: NativeArray, fetch: Callable[[NativeArray], Any] = lambda part: part
    ) -> None:
        self.array, self.fetch = array, fetch
        self.shape, self.ndim, self.dtype = tuple(array.shape), array.ndim, get_host_dtype(array)

    def __getitem__(self, key: tuple[slice, slice]) -> Any:
        is_full_slice = key[0].indices(self.shape[0]) + key[1].indices(self.shape[1]) == (
            *(0, self.shape[0], 1),
            *(0, self.shape[1], 1),
        )
        return self.fetch(self.array if is_full_slice else self.array[key])


class DeviceSource(MatrixSource):
    """Rows that are processed on ``device``: ``owner``, or the same GPU through another library."""

    def __init__(self, table: Any, weights: Any, owner: Device, device: Device) -> None:
        super().__init__(table, weights)
        self.owner, self.to_device = owner, owner.convert_result
        self.device = self.block_device = device
        if isinstance(device, SolverDevice):
            self.metadata = replace(self.metadata, device=device)

    @override
    def map[T](self, function: Callable[[Block], T], allow_views: bool = False) -> Iterator[T]:
        for load in self.iter_block_loaders(allow_views):
            with self.device.activate():
                result = function(load())
            yield result
        if self.device != self.owner and self.metadata.device:
            # DLPack does not make the owner wait before it reuses memory that is still to be read.
            self.metadata.device.synchronize()

    @override
    def reduce[T](self, function: Callable[[Block], T], merge: Callable[[T, T], T]) -> T:
        with self.device.activate():
            return super().reduce(function, merge)

    @override
    def collect_rows(
        self, function: Callable[[Block], NativeArray], names: Names | str, dtype: DTypeLike
    ) -> Any:
        if not (chunks := list(self.map(function))):
            return self.wrap_result(np.empty(get_result_shape(0, names), dtype), names)
        rows = chunks[0] if len(chunks) == 1 else self.device.stack_rows(chunks)
        return self.wrap_result(rows, names)

    @override
    def collect_product_rows(
        self, function: Callable[[Block], NativeArray], names: Names, dtype: DTypeLike
    ) -> Any:
        if results := list(self.prepare_for_products().map(function, allow_views=True)):
            return self.wrap_result(results[0], names)
        return self.collect_rows(function, names, dtype)

    @override
    def _compute_boundaries(self, allow_views: bool) -> list[int]:
        length, breadth = self.table.shape[self.axis], self.table.shape[1 - self.axis]
        step = length if allow_views else products.DEVICE_CHUNK_ELEMENTS // max(breadth, 1)
        return [*range(0, length, max(step, 1)), length]


class SparseDeviceSource(DeviceSource):
    """A sparse matrix on a device. Blocks are dense tiles, except after `prepare_for_products`."""

    def __init__(self, matrix: DeviceCsr, weights: Any, owner: Device) -> None:
        super().__init__(matrix, weights, owner, matrix.device)
        self.metadata = replace(self.metadata, density=matrix.nnz / max(self.element_count, 1))

    @override
    def prepare_for_products(self) -> Source:
        return self.without_partitioning()

    @override
    def iter_block_loaders(self, allow_views: bool) -> list[BlockLoader]:
        if not (allow_views and self.is_unpartitioned and self.table.shape[0]):
            return super().iter_block_loaders(False)
        weights = None if self.axis else self.weights
        return [lambda: SparseDeviceBlock(self.table, weights)]


def _open_table(data: NativeArray, weights: Any) -> Source:
    """Return a device source, or a host source for CPU arrays and unsupported dtypes."""
    owner, table = Device.from_array(data), DeviceTable(data)
    require_real_table(table)
    if compat.is_torch_array(data) and data.layout != owner.xp.strided:
        return _open_sparse_tensor(data.detach(), weights)
    if owner.is_host and table.dtype != np.float16:
        return _open_on_host(owner.get(data), weights, owner)
    if owner.is_host or not has_float64(owner) or _has_huge_integers(table, owner):
        return _open_on_host(DeviceTable(data, owner.get), weights, owner)
    table.array = to_working_array(data)
    return DeviceSource(table, weights, owner, Device.from_array(table.array))


def _open_on_host(table: Any, weights: Any, owner: Device) -> Source:
    """Return a source that is processed by NumPy, with its results converted to ``owner``."""
    source = ArraySource(table, weights)
    source.to_device = owner.convert_result
    return source


def _has_huge_integers(table: DeviceTable, device: Device) -> bool:
    """Return whether the rows need `Block.integer_offset`, which only the host can subtract."""
    if table.dtype.kind not in "iu" or table.dtype.itemsize < 8 or not table.shape[0]:
        return False
    return split_integer_offset(device.get(table[:1, :]))[1] is not None


def _open_sparse_tensor(tensor: Any, weights: Any) -> Source:
    """Return the source for a sparse PyTorch tensor of any layout."""
    if tensor.dense_dim():
        raise DataError("This sparse tensor has a dense dimension. Pass tensor.to_dense().")
    owner = Device.from_array(tensor)
    if owner.is_host or not has_float64(owner):
        return _open_on_host(_to_scipy(tensor, owner), weights, owner)
    arrays = None
    if tensor.layout == owner.xp.sparse_csr:
        arrays = tensor.values(), tensor.col_indices(), tensor.crow_indices()
    return _open_csr(arrays, tuple(tensor.shape), lambda: _to_scipy(tensor, owner), weights, owner)


def _open_csr(
    arrays: tuple[NativeArray, NativeArray, NativeArray] | None,
    shape: tuple[int, int],
    convert: Callable[[], Any],
    weights: Any,
    owner: Device,
) -> Source:
    """Use CSR ``arrays`` in place if they are canonical floats, or else upload ``convert()``.

    ``convert`` validates the matrix on the host, by the same code as a SciPy matrix.
    """
    from eigenaxis.backends.gpu.upload import upload_block
    from eigenaxis.backends.sparse import SparseBlock

    device = Device.from_array(to_working_array(arrays[0] if arrays else owner.put(np.zeros(1))))
    assert isinstance(device, SolverDevice)
    if arrays is not None and get_host_dtype(arrays[0]) in (np.float32, np.float64):
        data, indices, indptr = map(to_working_array, arrays)
        matrix = DeviceCsr(device, data, indices, indptr, shape)
        with device.activate():
            if matrix.is_canonical():
                return SparseDeviceSource(matrix, weights, owner)
    return SparseDeviceSource(upload_block(SparseBlock(convert()), device).values, weights, owner)


def _to_scipy(tensor: Any, device: Device) -> Any:
    """Return a sparse PyTorch tensor as a canonical CSR array on the host.

    PyTorch does not check a tensor's indices, so its own conversions are not used.
    """
    from eigenaxis.backends.sparse import to_canonical_csr
    from eigenaxis.backends.sparse_input import (
        build_csr_from_compressed,
        build_csr_from_coordinates,
    )

    torch, shape, get = device.xp, tuple(tensor.shape), device.get
    is_coo = tensor.layout == torch.sparse_coo
    # The underscored methods are PyTorch's documented way to read a tensor that is not coalesced.
    values = get(tensor._values() if is_coo else tensor.values())
    values = values.astype(np.float32) if values.dtype == np.float16 else values
    if is_coo:
        rows, columns = get(tensor._indices())
        return build_csr_from_coordinates(values, rows, columns, shape)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return build_csr_from_compressed(
            values, get(tensor.col_indices()), get(tensor.crow_indices()), shape
        )
    values = values.mT if values.ndim == 3 else values
    indices, pointers = get(tensor.row_indices()), get(tensor.ccol_indices())
    description = "The transpose of the sparse tensor"
    return to_canonical_csr(
        build_csr_from_compressed(values, indices, pointers, shape[::-1], description).T
    )
