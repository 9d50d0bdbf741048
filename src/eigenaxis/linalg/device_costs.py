"""A device's measured throughput, and the cost models of the eigenvalue methods on it.

Throughput varies too much for constants: float64 runs at the float32 rate on one GPU, and at 1/64
of it on another. It is measured once per process and rounded coarsely, so that timing noise seldom
changes a plan. Latency dominates the eigenvalue methods and varies little between GPUs. Its
constants were measured on an NVIDIA H100.

Import this module only for data on a device, since it loads `backends.gpu`.
"""

import math
import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from eigenaxis.backends.dispatch import FALLBACK_THROUGHPUT
from eigenaxis.backends.gpu import products
from eigenaxis.backends.gpu.devices import SolverDevice
from eigenaxis.backends.namespace import MAX_HOST_SIZE
from eigenaxis.linalg.method import (
    DIVIDE_AND_CONQUER,
    LANCZOS,
    MAX_STEP_FACTOR,
    SUBSPACE,
    Method,
    choose_basis_size,
    choose_matrix_method,
    choose_subspace_width,
    estimate_eigh_seconds,
    estimate_lanczos_steps,
)

LAUNCH_SECONDS = 1e-5
"""Host-side latency of one operation of an array library."""

# Size of the timed matrices. It saturates a large GPU, and takes 15 ms on a small one.
_GPU_SIZE, _CPU_SIZE = 2048, 128

FACTORIZATION_COPIES = 6
"""The copies of a matrix, itself included, that exist while cuSOLVER factorises it."""

# cuSOLVER's symmetric eigensolver fails from a size of about 25,000.
_MAX_SIZE = 23_000

# cuSOLVER reduces a matrix one column at a time, and each takes at least this long.
_COLUMN_SECONDS = 1.1e-5

# The launches and synchronizations of one step of Lanczos, and of one Rayleigh–Ritz round of a
# subspace iteration with the Cholesky QR factorisations before it.
_LANCZOS_STEP_SECONDS, _ROUND_SECONDS = 4e-4, 1e-3

# Typical number of Rayleigh–Ritz rounds in a subspace iteration.
_ROUND_COUNT = 3

# Above this size, sending the matrix to the host is considered only if the device cannot hold it.
_MAX_TRANSFERRED_SIZE = 512

# Bytes per second between a device and pageable host memory.
_TRANSFER_RATE = 8e9


class DeviceRates(NamedTuple):
    """Operations per second in large products of each dtype, and bandwidth in bytes per second."""

    float64_flops: float
    float32_flops: float
    float16_flops: float
    """On tensor cores, or 0 if the Triton kernels cannot run here."""
    bandwidth: float
    memory_bytes: float

    def estimate_product_seconds(
        self, element_count: float, vector_count: float, itemsize: int = 8
    ) -> float:
        """Return the time of a float64 product of a dense matrix with some vectors."""
        read_seconds = element_count * itemsize / self.bandwidth
        return (
            LAUNCH_SECONDS
            + read_seconds
            + 2.5 * element_count * max(vector_count, 16) / self.float64_flops
        )


@cache
def measure_rates(device: SolverDevice) -> DeviceRates:
    """Measure a device's throughput, once per process."""
    xp, size = device.xp, _GPU_SIZE if device.is_cuda else _CPU_SIZE

    def measure_flops(dtype: object) -> float:
        matrix = xp.astype(device.draw_uniform((size, size), 0), dtype)
        return _measure_rate(device, lambda: matrix @ matrix, 2 * size**3)

    with device.activate():
        array = device.allocate((4 * size, size))  # larger than the cache
        return DeviceRates(
            measure_flops(xp.float64),
            measure_flops(xp.float32),
            measure_flops(xp.float16) if products.create_untested_kernels(device) else 0.0,
            _measure_rate(device, lambda: array + 1.0, 16 * 4 * size**2),
            device.get_total_bytes(),
        )


def _measure_rate(device: SolverDevice, operation: Callable[[], object], work: float) -> float:
    """Return the best rate of a few trials, rounded to a power of √2."""
    seconds = math.inf
    for call_count in (1, 4, 4):  # the first loads the library's kernel
        device.synchronize()
        start = time.perf_counter()
        for _ in range(call_count):
            operation()
        device.synchronize()
        seconds = min(seconds, (time.perf_counter() - start) / call_count)
    return 2 ** (round(2 * math.log2(work / seconds)) / 2)


def estimate_device_eigh_seconds(size: float, rates: DeviceRates) -> float:
    """Return the time of `decompose_symmetric`."""
    if size <= MAX_HOST_SIZE:
        return 5e-5 + estimate_eigh_seconds(size, FALLBACK_THROUGHPUT)
    return size * (_COLUMN_SECONDS + size**2 * (2.6 / rates.bandwidth + 8 / rates.float64_flops))


def choose_device_direct_method(size: int, count: int, rates: DeviceRates) -> Method:
    """Return the device's factorisation or, for a small or a huge matrix, a method on the host."""
    method = Method(DIVIDE_AND_CONQUER, estimate_device_eigh_seconds(size, rates), on_device=True)
    can_factorize = (
        size <= _MAX_SIZE and 8 * FACTORIZATION_COPIES * size**2 < rates.memory_bytes / 2
    )
    if can_factorize and size > _MAX_TRANSFERRED_SIZE:
        return method
    host = choose_matrix_method(size, count, FALLBACK_THROUGHPUT)
    host = host._replace(seconds=host.seconds + 8 * size**2 / _TRANSFER_RATE)
    return (
        method if can_factorize and size > MAX_HOST_SIZE and method.seconds < host.seconds else host
    )


def choose_device_matrix_method(
    size: int,
    count: int,
    rates: DeviceRates,
    relative_gap: float | None = None,
    digits: float = 8.0,
) -> Method:
    """Return the cheapest method for a covariance matrix on a device.

    ``relative_gap`` is λₖ / λ_w − 1 for the block size w of a subspace iteration, which has to
    reduce its residuals by 10**digits. The default assumes that the eigenvalues decay like 1/i.
    """
    direct = choose_device_direct_method(size, count, rates)
    block_size = choose_subspace_width(count)
    if 3 * block_size > size:
        return direct
    relative_gap = block_size / count - 1 if relative_gap is None else relative_gap
    product_count = 2 * _ROUND_COUNT + 1.3 * digits * math.log(10) / math.acosh(
        1 + 2 * relative_gap
    )
    product_seconds = rates.estimate_product_seconds(size * size, block_size)
    round_seconds = _ROUND_COUNT * (
        _ROUND_SECONDS + estimate_device_eigh_seconds(block_size, rates)
    )
    seconds = round_seconds + product_count * product_seconds
    if seconds > direct.seconds:
        return direct
    max_products = direct.seconds / product_seconds
    return Method(SUBSPACE, seconds, False, 8, product_seconds, max_products, on_device=True)


def plan_device_lanczos(
    size: int,
    count: int,
    block_size: int,
    product_seconds: float,
    rates: DeviceRates,
    relative_gap: float,
    digits: float,
) -> Method:
    """Return the block Lanczos method and its cost, for a basis that is stored on a device."""
    step_count = estimate_lanczos_steps(count, block_size, relative_gap, digits)
    basis_size = choose_basis_size(count, block_size)
    orthogonalization_seconds = 4 * rates.estimate_product_seconds(
        size * min(step_count * block_size, basis_size), block_size
    )
    whitening_seconds = 2 * estimate_eigh_seconds(block_size, FALLBACK_THROUGHPUT)
    step_seconds = (
        product_seconds + orthogonalization_seconds + whitening_seconds + _LANCZOS_STEP_SECONDS
    )
    test_count = 2 + step_count * block_size / basis_size
    seconds = step_count * step_seconds + test_count * estimate_device_eigh_seconds(
        min(step_count * block_size, basis_size), rates
    )
    max_steps = MAX_STEP_FACTOR * step_count
    return Method(LANCZOS, seconds, False, block_size, step_seconds, max_steps, on_device=True)
