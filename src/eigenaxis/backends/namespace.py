"""Conversion of user arrays to NumPy, and array operations that work on the host or on a device.

In the solvers, a float64 matrix stays on the device that computed it. A vector with one entry per
column or eigenvalue is a NumPy array on the host, where control flow is decided. `to_host` is
therefore their only call that synchronizes with a device.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from eigenaxis.backends.block import Array, NativeArray

if TYPE_CHECKING:
    from eigenaxis.backends.gpu import Device
    from eigenaxis.backends.gpu.devices import SolverDevice

MAX_HOST_SIZE = 64
"""Up to this size, LAPACK factorizes a matrix faster than a GPU does, transfers included."""

_UNMASKED_TYPES = (list, tuple, int, float, np.generic)


def get_device(array: NativeArray) -> SolverDevice | None:
    """Return the device that holds a dense array, or None for a NumPy array."""
    return None if isinstance(array, np.ndarray) else _find_device(array)


def _find_device(array: NativeArray) -> SolverDevice:
    from eigenaxis.backends.gpu.devices import Device

    return cast("SolverDevice", Device.from_array(array))


def use_device(device: SolverDevice | None) -> AbstractContextManager[Any]:
    """Return the context in which this thread can compute on a device, or on the host for None."""
    return nullcontext() if device is None else device.activate()


def get_namespace(array: NativeArray) -> Any:
    """Return an array's array API namespace."""
    return np if isinstance(array, np.ndarray) else _find_device(array).xp


def to_host(array: NativeArray) -> Array:
    """Return ``array`` as a NumPy array, without a copy if it already is one."""
    if isinstance(array, np.ndarray):
        return array
    return np.require(_find_device(array).get(array), requirements="W")


def to_device(array: NativeArray, device: SolverDevice | None) -> NativeArray:
    """Return ``array`` on ``device``, or on the host for None, copying it only if necessary."""
    if device is None:
        return to_host(array)
    return array if get_device(array) == device else device.put(to_host(array))


def move_like(array: NativeArray, reference: NativeArray) -> NativeArray:
    """Return ``array`` on the device of ``reference``."""
    if type(array) is type(reference) is np.ndarray:
        return array
    return to_device(array, get_device(reference))


def create_zeros(shape: tuple[int, ...], device: SolverDevice | None) -> NativeArray:
    return np.zeros(shape) if device is None else device.allocate(shape)


def create_identity(size: int, device: SolverDevice | None) -> NativeArray:
    identity = create_zeros((size, size), device)
    add_to_diagonal(identity, 1.0)
    return identity


def add_to_diagonal(matrix: NativeArray, value: float) -> None:
    if isinstance(matrix, np.ndarray):
        matrix.flat[:: len(matrix) + 1] += value
    else:
        diagonal = matrix.diagonal()
        diagonal += value


def copy_array(array: NativeArray) -> NativeArray:
    """Return a copy, in row-major order on the host."""
    if isinstance(array, np.ndarray):
        return array.copy()
    return get_namespace(array).asarray(array, copy=True)


def to_contiguous(array: NativeArray, order: Any = "C") -> NativeArray:
    """Return a host array in the given memory order. A device's products take either order."""
    return np.asarray(array, order=order) if isinstance(array, np.ndarray) else array


def is_column_major(array: NativeArray) -> bool:
    """Return whether ``array`` is a column-major host matrix. On a device, order is irrelevant."""
    return isinstance(array, np.ndarray) and array.strides[0] < array.strides[1]


def sum_row_squares(rows: NativeArray) -> Array:
    """Return each row's squared norm, on the host."""
    if isinstance(rows, np.ndarray):
        return np.vecdot(rows, rows)
    return to_host((rows * rows).sum(1))


def compute_column_norms(columns: NativeArray) -> Array:
    """Return each column's Euclidean norm, on the host."""
    if isinstance(columns, np.ndarray):
        return np.linalg.norm(columns, axis=0)
    return np.sqrt(sum_row_squares(columns.T))


def factorize_cholesky(matrix: NativeArray) -> NativeArray:
    """Return the upper Cholesky factor, or raise `numpy.linalg.LinAlgError`."""
    device = get_device(matrix)
    if device is None:
        return np.linalg.cholesky(matrix, upper=True)
    factor = device.factorize_cholesky(matrix)
    if np.isnan(to_host(factor.diagonal())).any():
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    return factor


def decompose_symmetric(
    matrix: NativeArray, device: SolverDevice | None
) -> tuple[Array, NativeArray]:
    """Return all eigenvalues, largest first and on the host, and the eigenvectors on ``device``.

    Only the lower triangle is read. The matrix may be on that device or on the host.
    """
    if device is not None and len(matrix) > MAX_HOST_SIZE:
        values, vectors = device.xp.linalg.eigh(to_device(matrix, device))
        return to_host(values)[::-1], device.xp.flip(vectors, axis=1)
    values, vectors = np.linalg.eigh(to_host(matrix))
    return values[::-1], to_device(vectors[:, ::-1], device)


def to_array(values: Any) -> Array:
    """Convert ``values`` to a host array. Unlike `numpy.asarray`, keep masks and accept GPU arrays.

    The result is a masked array if ``values``, or one of its rows, is masked.
    """
    if isinstance(values, np.ndarray):
        return values
    if isinstance(values, list | tuple):
        if all(
            item_type is np.ndarray or issubclass(item_type, _UNMASKED_TYPES)
            for item_type in set(map(type, values))
        ):
            return np.asarray(values)
        rows = [to_array(row) for row in values]
        return np.ma.stack(rows) if any(map(has_mask, rows)) else np.asarray(rows)
    device = find_array_device(values)
    return np.asanyarray(values) if device is None else device.get(values)


def find_array_device(values: Any) -> Device | None:
    """Return the device of a PyTorch, CuPy, JAX or other array API array, and otherwise None."""
    if isinstance(values, np.ndarray) or not hasattr(values, "__dlpack__"):
        return None
    from array_api_compat import is_array_api_obj

    from eigenaxis.backends.gpu import Device

    return Device.from_array(values) if is_array_api_obj(values) else None


def is_gradient_tracked(values: Any) -> bool:
    """Return whether PyTorch's autograd records the operations on ``values``."""
    return getattr(values, "requires_grad", False) and sys.modules["torch"].is_grad_enabled()


def to_float64(values: Any) -> Array:
    """Return an unmasked float64 array on the host, with NaN for each masked element."""
    if hasattr(values, "to_physical") and values.dtype.is_integer():
        values = values.cast(float)  # a polars Series: NumPy has no type for its Int128
    array = to_array(values)
    if has_mask(array):
        array = np.ma.filled(array.astype(np.float64), np.nan)
    return np.asarray(array, dtype=np.float64)


def has_mask(array: Array) -> bool:
    """Return whether any element is masked, without importing `numpy.ma` for an ndarray."""
    return type(array) is not np.ndarray and bool(np.ma.is_masked(array))
