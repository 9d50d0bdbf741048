"""Selection of the block class for a NumPy array, and each backend's throughput for the planner.

The throughput values are for two cores. They are constants for each instruction set, not run-time
measurements, so that the same input always takes the same route. Only their ratios matter.
"""

import math
from typing import NamedTuple

import numpy as np

from eigenaxis.backends import jit
from eigenaxis.backends.block import Array
from eigenaxis.backends.dense import ArrayBlock

# Near and above this magnitude, float64 cannot represent every integer.
_MIN_OFFSET_MAGNITUDE = 2**52

MEMORY_BANDWIDTH = 40e9
"""Bytes read per second."""


def select_dense_block_class(values: Array) -> type[ArrayBlock]:
    """Return `JitDenseBlock` if ``values`` is large enough and supported, else `ArrayBlock`."""
    # The choice is independent of which kernels are loaded, so results are bitwise reproducible.
    if values.size >= jit.MIN_JIT_ELEMENTS and jit.is_enabled():
        from eigenaxis.backends.jit.dense import JitDenseBlock, supports_array

        if supports_array(values):
            return JitDenseBlock
    return ArrayBlock


def split_integer_offset(integers: Array) -> tuple[Array, Array | None]:
    """Return int64 or uint64 rows as float64 differences from an offset, and that offset.

    The offset is near the first row. A direct conversion would round away the variation of large
    values, such as timestamps in nanoseconds. Smaller integers are returned unchanged, with None.
    """
    first_row = integers[:1].astype(np.float64)
    is_large = np.abs(first_row) >= _MIN_OFFSET_MAGNITUDE
    if not is_large.any():
        return integers, None
    offset = np.where(is_large, first_row, 0.0)[0]
    # Both halves convert exactly, and unlike an integer subtraction this cannot overflow.
    low_bits = integers & integers.dtype.type(0xFFFFFFFF)
    return ((integers - low_bits).astype(np.float64) - offset) + low_bits, offset


class Throughput(NamedTuple):
    """The throughput of one backend, and time estimates derived from it."""

    flops: float
    """Floating-point operations per second in a large float64 product."""
    is_jit: bool = True
    lane_count: int = 4
    """The number of float64 values in a vector register."""
    quantized_speedup: float = 0.0
    """The speedup of 16-bit products over float64, or 0 if they are unavailable."""

    @property
    def tridiagonal_element_seconds(self) -> float:
        """Seconds per element of an eigenvector of a tridiagonal matrix."""
        return 1.2e-8 if self.is_jit else 6e-8

    def estimate_dense_product_time(
        self, element_count: float, vector_count: float, itemsize: int = 8
    ) -> float:
        """Estimate the seconds to multiply a dense matrix by ``vector_count`` vectors."""
        if self.is_jit:
            read_seconds = 0.7 * itemsize / MEMORY_BANDWIDTH
            if vector_count <= self.lane_count:  # thin kernels overlap reads with arithmetic
                return element_count * math.hypot(read_seconds, 2.4 * vector_count / self.flops)
            padded = -(-vector_count // self.lane_count) * self.lane_count
            return element_count * (read_seconds + 2.4 * padded / self.flops)
        # BLAS packs the matrix first, and NumPy copies it before that unless it is float64.
        copies = 1 if itemsize == 8 else 2
        return element_count * (copies * 12 / MEMORY_BANDWIDTH + 2.2 * vector_count / self.flops)

    def estimate_sparse_product_time(self, nonzero_count: float, vector_count: float) -> float:
        """Estimate the seconds to multiply a sparse matrix by ``vector_count`` vectors."""
        multiply_seconds = 3.5e-11 * max(vector_count, 4) if self.is_jit else 1.5e-10 * vector_count
        return nonzero_count * (3e-10 + multiply_seconds)


FALLBACK_THROUGHPUT = Throughput(120e9, is_jit=False)
AVX2_THROUGHPUT = Throughput(110e9, quantized_speedup=2.7)
AVX512_THROUGHPUT = Throughput(210e9, lane_count=8, quantized_speedup=3.0)


def get_throughput(element_count: float) -> Throughput:
    """Return the throughput for a matrix of ``element_count``. A small one never loads llvmlite."""
    if element_count < jit.MIN_JIT_ELEMENTS:
        return FALLBACK_THROUGHPUT
    return {64: AVX512_THROUGHPUT, 32: AVX2_THROUGHPUT}.get(
        jit.get_tuned_vector_bytes(), FALLBACK_THROUGHPUT
    )
