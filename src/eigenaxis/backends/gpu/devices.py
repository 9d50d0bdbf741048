"""The devices of PyTorch, CuPy, JAX and other array API libraries, and their dtypes."""

import importlib
import importlib.util
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import array_api_compat as compat
import numpy as np

from eigenaxis.backends.block import EPSILON, Array, NativeArray
from eigenaxis.errors import DataError
from eigenaxis.runtime import limits

_NON_NUMPY_FLOATS = ("bfloat16", "float8_")

_import_module = cache(importlib.import_module)

_DLPACK_MANAGED_MEMORY = 13


def get_transfer_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which host data is uploaded: native byte order, and at most 64 bits."""
    return np.dtype(np.float64) if dtype.itemsize > 8 else dtype.newbyteorder("=")


def get_host_dtype(array: NativeArray) -> np.dtype[Any]:
    """Return the NumPy equivalent of an array's dtype: float16 for any float under 32 bits."""
    return _parse_type_name(_get_type_name(array))


@cache
def _parse_type_name(name: str) -> np.dtype[Any]:
    if name.startswith(_NON_NUMPY_FLOATS):
        return np.dtype(np.float16)
    if name.startswith("complex"):
        return np.dtype(complex)
    if not re.fullmatch(r"bool|(u?int|float)(8|16|32|64)", name):
        raise DataError(f"The array's dtype {name} is not supported. Convert it to float32.")
    return np.dtype(name)


def _get_type_name(array: NativeArray) -> str:
    return str(array.dtype).rpartition(".")[2]


def is_non_numpy_float(array: NativeArray) -> bool:
    return _get_type_name(array).startswith(_NON_NUMPY_FLOATS)


@dataclass(frozen=True)
class Device:
    """A device of an array library. Unlike the libraries' own handles, it can be pickled."""

    name: Any
    library: str

    @staticmethod
    def from_array(array: NativeArray) -> Device:
        """Return the device that holds ``array``. Raise TypeError if it is no array API array."""
        if compat.is_torch_array(array):
            return _get_torch_device(array.device)
        if compat.is_cupy_array(array):
            return CuPyDevice(array.device.id)
        if compat.is_jax_array(array):
            jax_device, *others = array.devices()
            return JaxDevice((jax_device.platform, None if others else jax_device.id))
        return Device(array.device, compat.array_namespace(array).__name__)

    @property
    def xp(self) -> Any:
        return _import_module(self.library)

    @property
    def is_host(self) -> bool:
        """Whether NumPy can read this device's arrays without a transfer."""
        return False

    @property
    def is_cuda(self) -> bool:
        """Whether this is one GPU that PyTorch would call ``cuda``."""
        return False

    def activate(self) -> AbstractContextManager[Any]:
        """Return a context manager that makes this device current and enables float64."""
        return nullcontext()

    def get_total_bytes(self) -> float:
        """Return the total memory. Unlike `get_free_bytes`, it gives reproducible plans."""
        return limits.get_memory_limit()

    def get_free_bytes(self) -> float:
        """Return the memory that is known to be free."""
        return 0

    def put(self, array: Array) -> NativeArray:
        """Return a host array on this device. On the CPU it may be shared, unless read-only."""
        # Not every library takes negative strides, foreign byte order or extended precision.
        copy = not array.flags.forc or min(array.strides, default=0) < 0
        array = array.astype(get_transfer_dtype(array.dtype), copy=copy)
        return self._put(array, copy=None if array.flags.writeable else True)

    def get(self, array: NativeArray) -> Array:
        """Return an array on the host, perhaps shared. Floats that NumPy lacks become float32."""
        if is_non_numpy_float(array):
            array = self.xp.astype(array, self.xp.float32)
        return self._get(array)

    def convert_result(self, array: NativeArray) -> NativeArray:
        """Return ``array`` on this device, as float32 if the device does not support float64."""
        if not isinstance(array, np.ndarray):
            current = Device.from_array(array)
            if current == self or not isinstance(current, SolverDevice):
                return array
            if (
                isinstance(current, TorchDevice)
                and self.is_cuda
                and not isinstance(self, TorchDevice)
            ):
                with self.activate(), current.activate():
                    return self.xp.from_dlpack(array.contiguous())
            array = current.get(array)
        with np.errstate(over="ignore"):
            return self.put(array if has_float64(self) else array.astype(np.float32))

    def stack_rows(self, chunks: Sequence[NativeArray]) -> NativeArray:
        """Return a new array that concatenates ``chunks``, which are on this device, by rows."""
        with self.activate():
            return self.xp.concat(list(chunks))

    def watch_array(self, array: NativeArray) -> Callable[[], bool]:
        """Return a function that tells whether the array has been written to since this call."""
        with self.activate():
            xp, original = self.xp, self.xp.asarray(array, copy=True)

        def is_modified() -> bool:
            with self.activate():
                return bool(xp.any((array != original) & ~xp.isnan(original)))

        return is_modified

    def _put(self, array: Array, copy: bool | None) -> NativeArray:
        return self.xp.asarray(array, device=self.name, copy=copy)

    def _get(self, array: NativeArray) -> Array:
        return np.from_dlpack(array, device="cpu")


class SolverDevice(Device):
    """A device that stores scatter matrices and eigenvectors, and runs the eigensolvers.

    Those need NumPy's mutable indexing, and a few operations that the array API lacks. Any other
    device only sums and multiplies the data, and sends its matrices to the host.
    """

    def allocate(self, shape: tuple[int, ...], dtype: Any = None) -> NativeArray:
        """Return zeros: float64, or of one of the library's types."""
        with self.activate():
            return self.xp.zeros(shape, dtype=self.xp.float64 if dtype is None else dtype)

    def draw_uniform(self, shape: tuple[int, ...], seed: int) -> NativeArray:
        """Return float64 numbers in [0, 1), without using the library's global random state."""
        raise NotImplementedError

    def accumulate_product(
        self,
        matrix: NativeArray,
        left: NativeArray,
        right: NativeArray,
        beta: float = 1.0,
        alpha: float = 1.0,
    ) -> None:
        """Overwrite a matrix with beta·matrix + alpha·left·right."""
        matrix *= beta
        matrix += alpha * (left @ right)

    def create_range(self, count: int, dtype: Any) -> NativeArray:
        return self.xp.arange(count, dtype=dtype)

    def synchronize(self) -> None:
        """Wait for the work that is queued on this thread's stream."""
        raise NotImplementedError

    def copy_from_host(self, pair: tuple[Array, NativeArray]) -> None:
        """Fill a contiguous array from a host one, through pinned memory and another stream."""
        raise NotImplementedError

    def factorize_cholesky(self, matrix: NativeArray) -> NativeArray:
        """Return the upper Cholesky factor. If there is none, raise `LinAlgError` or return NaN."""
        raise NotImplementedError

    def divide_triangular(self, matrix: NativeArray, upper: NativeArray) -> NativeArray:
        """Return matrix·upper⁻¹."""
        raise NotImplementedError

    def factorize_qr(self, matrix: NativeArray) -> NativeArray:
        """Return R of the QR factorisation."""
        raise NotImplementedError

    def factorize_svd(self, matrix: NativeArray) -> tuple[NativeArray, NativeArray]:
        """Return the singular values and the right singular vectors, as rows."""
        raise NotImplementedError

    def build_csr(
        self, data: NativeArray, indices: NativeArray, indptr: NativeArray, shape: Any
    ) -> Any:
        """Return the library's CSR matrix for canonical CSR arrays, without copying them."""
        raise NotImplementedError


@dataclass(frozen=True)
class TorchDevice(SolverDevice):
    library: str = "array_api_compat.torch"

    @property
    def torch(self) -> Any:
        return _import_module("torch")

    @property
    def is_host(self) -> bool:
        return self.name == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.name.startswith("cuda")

    def activate(self) -> AbstractContextManager[Any]:
        # Triton launches on each thread's current device, wherever the operands are.
        return self.torch.cuda.device(self.name) if self.is_cuda else nullcontext()

    def get_total_bytes(self) -> float:
        if not self.is_cuda:
            return limits.get_memory_limit()
        return self.torch.cuda.get_device_properties(self.name).total_memory

    def get_free_bytes(self) -> float:
        if not self.is_cuda:
            return 0
        cuda = self.torch.cuda
        cached = cuda.memory_reserved(self.name) - cuda.memory_allocated(self.name)
        return cuda.mem_get_info(self.name)[0] + cached

    def stack_rows(self, chunks: Sequence[NativeArray]) -> NativeArray:
        return self.torch.cat(list(chunks))

    def allocate(self, shape: tuple[int, ...], dtype: Any = None) -> NativeArray:
        return self.torch.zeros(shape, dtype=dtype or self.torch.float64, device=self.name)

    def watch_array(self, array: NativeArray) -> Callable[[], bool]:
        # The version counter avoids a GPU synchronization. An inference tensor has none, and it
        # misses a write through `.numpy()` or `.data`.
        if array.is_inference() or self.is_host:
            return super().watch_array(array)
        version = array._version
        return lambda: array._version != version

    def draw_uniform(self, shape: tuple[int, ...], seed: int) -> NativeArray:
        torch = self.torch
        generator = torch.Generator(self.name).manual_seed(seed)
        return torch.rand(shape, generator=generator, dtype=torch.float64, device=self.name)

    def accumulate_product(
        self,
        matrix: NativeArray,
        left: NativeArray,
        right: NativeArray,
        beta: float = 1.0,
        alpha: float = 1.0,
    ) -> None:
        matrix.addmm_(left, right, beta=beta, alpha=alpha)

    def create_range(self, count: int, dtype: Any) -> NativeArray:
        return self.torch.arange(count, dtype=dtype, device=self.name)

    def synchronize(self) -> None:
        if self.is_cuda:
            self.torch.cuda.current_stream(self.name).synchronize()

    def copy_from_host(self, pair: tuple[Array, NativeArray]) -> None:
        (source, destination), torch, is_cuda = pair, self.torch, self.is_cuda
        stream = torch.cuda.stream(torch.cuda.Stream(self.name)) if is_cuda else nullcontext()
        # The destination is an inference tensor if the caller's thread is in that mode.
        with stream, torch.inference_mode():
            staging = torch.empty_like(destination, device="cpu", pin_memory=is_cuda)
            np.copyto(staging.numpy(), source)
            destination.copy_(staging)

    def factorize_cholesky(self, matrix: NativeArray) -> NativeArray:
        factor, failure = self.torch.linalg.cholesky_ex(matrix, upper=True)
        return factor.masked_fill_(failure != 0, np.nan)

    def divide_triangular(self, matrix: NativeArray, upper: NativeArray) -> NativeArray:
        return self.torch.linalg.solve_triangular(upper, matrix, upper=True, left=False)

    def factorize_qr(self, matrix: NativeArray) -> NativeArray:
        return self.torch.linalg.qr(matrix, mode="r").R

    def factorize_svd(self, matrix: NativeArray) -> tuple[NativeArray, NativeArray]:
        # The default on CUDA is Jacobi's method with a tolerance, which loses orthogonality.
        driver = "gesvd" if self.is_cuda and not self.torch.version.hip else None
        return self.torch.linalg.svd(matrix, full_matrices=False, driver=driver)[1:]

    def build_csr(
        self, data: NativeArray, indices: NativeArray, indptr: NativeArray, shape: Any
    ) -> Any:
        return self.torch.sparse_csr_tensor(
            indptr, indices, data, shape, device=self.name, check_invariants=False
        )

    def _put(self, array: Array, copy: bool | None) -> NativeArray:
        # CUDA has staged pageable memory when the call returns, so nothing needs to wait for it.
        tensor = self.torch.from_numpy(array.copy("K") if copy else array)
        return tensor.to(self.name, non_blocking=self.is_cuda)

    def _get(self, array: NativeArray) -> Array:
        return array.numpy(force=True)


@cache
def _get_torch_device(handle: Any) -> TorchDevice:
    return TorchDevice(str(handle))


@dataclass(frozen=True)
class CuPyDevice(SolverDevice):
    library: str = "array_api_compat.cupy"

    @property
    def is_cuda(self) -> bool:
        return True

    def activate(self) -> Any:
        # CuPy computes on each thread's current device, wherever the operands are.
        return _import_module("cupy").cuda.Device(self.name)

    def get_total_bytes(self) -> float:
        return self.activate().mem_info[1]

    def get_free_bytes(self) -> float:
        with self.activate() as device:
            pool = _import_module("cupy").get_default_memory_pool()
            return device.mem_info[0] + pool.free_bytes()

    def draw_uniform(self, shape: tuple[int, ...], seed: int) -> NativeArray:
        return _import_module("cupy").random.default_rng(seed).random(shape)

    def synchronize(self) -> None:
        _import_module("cupy").cuda.get_current_stream().synchronize()

    def copy_from_host(self, pair: tuple[Array, NativeArray]) -> None:
        source, destination = pair
        with self.activate():
            staging = _import_module("cupyx").empty_pinned(source.shape, destination.dtype)
            np.copyto(staging, source)
            stream = _import_module("cupy").cuda.Stream(non_blocking=True)
            destination.set(staging, stream)
            stream.synchronize()

    def factorize_cholesky(self, matrix: NativeArray) -> NativeArray:
        with _import_module("cupyx").errstate(linalg="raise"):
            return _import_module("cupy").linalg.cholesky(matrix).T

    def divide_triangular(self, matrix: NativeArray, upper: NativeArray) -> NativeArray:
        return _import_module("cupyx.scipy.linalg").solve_triangular(upper, matrix.T, trans=1).T

    def factorize_qr(self, matrix: NativeArray) -> NativeArray:
        return _import_module("cupy").linalg.qr(matrix, mode="r")

    def factorize_svd(self, matrix: NativeArray) -> tuple[NativeArray, NativeArray]:
        return _import_module("cupy").linalg.svd(matrix, full_matrices=False)[1:]

    def build_csr(
        self, data: NativeArray, indices: NativeArray, indptr: NativeArray, shape: Any
    ) -> Any:
        matrix = _import_module("cupyx.scipy.sparse").csr_matrix((data, indices, indptr), shape)
        matrix.has_canonical_format = True
        return matrix

    def _get(self, array: NativeArray) -> Array:
        return array.get()


@dataclass(frozen=True)
class JaxDevice(Device):
    """``name`` is a platform and a device's id, or None for an array that spans several."""

    library: str = "jax.numpy"

    @property
    def is_host(self) -> bool:
        return self.name[0] == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.name[0] == "gpu" and self.name[1] is not None

    def activate(self) -> Any:
        return _import_module("jax").enable_x64(True)

    def convert_result(self, array: NativeArray) -> NativeArray:
        array = super().convert_result(array)
        return array if _import_module("jax").config.jax_enable_x64 else array.astype(np.float32)

    def watch_array(self, array: NativeArray) -> Callable[[], bool]:
        return lambda: False

    def _put(self, array: Array, copy: bool | None) -> NativeArray:
        jax, (platform, device_id) = _import_module("jax"), self.name
        device = next(
            (jax_device for jax_device in jax.devices(platform) if jax_device.id == device_id), None
        )
        return jax.device_put(array, device)

    def _get(self, array: NativeArray) -> Array:
        return np.asarray(array)


@cache
def has_triton() -> bool:
    """Return whether Triton and PyTorch are installed, and PyTorch finds a GPU."""
    installed = all(map(importlib.util.find_spec, ("triton", "torch")))
    return installed and _import_module("torch").cuda.is_available()


def to_working_array(array: NativeArray) -> NativeArray:
    """Return an array in the library that computes on it, without gradients or a copy.

    Triton launches through PyTorch, so CuPy and JAX arrays become tensors where it is installed.
    """
    if compat.is_torch_array(array):
        return array.detach()
    if not (Device.from_array(array).is_cuda and has_triton()):
        return array
    if array.__dlpack_device__()[0] == _DLPACK_MANAGED_MEMORY:  # PyTorch rejects it
        return array
    if min(getattr(array, "strides", None) or [0]) < 0:  # tensors have no negative strides
        array = array.copy()
    return _import_module("torch").from_dlpack(array)


@cache
def has_float64(device: Device) -> bool:
    """Return whether a device has IEEE float64. Apple's GPUs reject it, and TPUs approximate it."""
    probe = np.array([1 + EPSILON, 1e300])
    try:
        with device.activate():
            return np.array_equal(device.get(device.put(probe) * 2.0), probe * 2.0)
    except TypeError, ValueError:
        return False
