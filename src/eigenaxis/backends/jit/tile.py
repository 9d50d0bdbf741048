"""The matrix product microkernel, its operand types, and the self-test of its instructions.

The microkernel accumulates one tile of a product in registers:

    totals[i, j] += Σₜ left[t, i] · right[t, j]

For each term t it loads up to three vectors of ``right``, and multiplies them by one scalar of
``left`` per tile row. With AVX-512 that is 24 multiply-adds per 11 loads, which saturates the FMA
units. The sums over one segment of terms stay in registers, and are then added to ``totals``.
"""

import math
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from eigenaxis.backends.block import Array
from eigenaxis.backends.jit.language import (
    Lanes,
    Number,
    Value,
    Variable,
    View,
    call_intrinsic,
    emit_if,
    loop,
    loop_while,
    minimum,
    multiply_add,
    select,
    splat,
)
from eigenaxis.backends.jit.loader import detect_cpu, get_address, kernel

CACHE_LINE_BYTES = 64
"""Bytes in a cache line."""

GROUP_TERMS = 64
"""Terms per inner sum in low precision. More increase the rounding error, and fewer the time."""


class Instruction(Enum):
    """A multiply-add instruction: its lane dtype, terms per lane, and whether sums are grouped."""

    DOUBLE = np.float64, 1, False
    SINGLE = np.float32, 1, True
    INT16 = np.int32, 2, False
    """Pairs of 16-bit integers."""
    QUANTIZED = np.int32, 2, True
    """Like INT16, with an extra term after each group that holds its float32 step size."""
    INT8 = np.int32, 4, False
    """Four 8-bit integers. The instruction reads ``right`` as unsigned, with 128 added."""

    def __init__(self, dtype: type, terms_per_lane: int, is_grouped: bool) -> None:
        self.dtype: np.dtype = np.dtype(dtype)
        self.terms_per_lane, self.is_grouped = terms_per_lane, is_grouped

    @property
    def width(self) -> int:
        """Lanes in a vector."""
        return detect_cpu().count_lanes(self.dtype)

    @property
    def tile_vectors(self) -> int:
        """Vectors per tile row. Three use all 16 AVX2 registers, so unfused products allow two."""
        is_fused = self.terms_per_lane == 1 or Instruction.INT8.is_available
        return 3 if is_fused or self.width == 16 else 2

    @property
    def is_available(self) -> bool:
        """Whether this CPU has the instruction."""
        if self is Instruction.INT8:
            return detect_cpu().has_features(
                "avx2", "avx512vnni" if self.width == 16 else "avxvnni"
            )
        return self.terms_per_lane == 1 or detect_cpu().has_features("avx2")

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        if self.terms_per_lane == 1:
            return multiply_add(left, right, total)
        bits = 32 * self.width
        if self is Instruction.INT8:
            return call_intrinsic(
                f"x86.avx512.vpdpbusd.{bits}", total, total, right ^ 0x80808080, left
            )
        if Instruction.INT8.is_available:
            return call_intrinsic(f"x86.avx512.vpdpwssd.{bits}", total, total, right, left)
        name = "x86.avx512.pmaddw.d.512" if bits == 512 else "x86.avx2.pmadd.wd"
        return total + call_intrinsic(name, total, left.view(np.int16), right.view(np.int16))


def get_tile_size() -> int:
    """Return the rows per tile, which equal the float64 lanes: 8 with AVX-512, 4 with AVX2."""
    return detect_cpu().count_lanes(np.float64)


class Prefetcher:
    """Prefetches ``step`` bytes further at each term, to overlap memory reads with arithmetic."""

    def __init__(self, memory: View, step: Number) -> None:
        self.memory, self.step, self.offset = memory, step, Variable(0)

    def advance(self) -> None:
        self.memory.prefetch(self.offset.value, level=2)
        self.offset.value += self.step


def multiply_tile_row(
    instruction: Instruction,
    left: list[View],
    right: View,
    totals: View,
    scale: Number = 1.0,
    prefetcher: Prefetcher | None = None,
    is_scatter: bool = True,
) -> None:
    """Add ``scale`` times the product to `get_tile_size` rows of ``totals``, one tile at a time.

    ``left`` has the terms of each row, and ``right`` is indexed by (vector, term, lane). With
    ``is_scatter``, the totals are prefetched, and low-precision sums are taken in groups.
    """
    width, max_vectors, position = instruction.width, instruction.tile_vectors, Variable(0)
    for _ in loop_while(lambda: position.value < right.shape[0]):
        start = position.value
        remaining = right.shape[0] - start
        # Split four vectors into two tiles of two, since a one-vector tile is the slowest.
        count = select(remaining == 4, 2, minimum(remaining, max_vectors))
        target = totals[:, start * width :]
        for vector_count in range(1, max_vectors + 1):
            with emit_if(count == vector_count):
                for row in range(len(left) if is_scatter else 0):
                    for offset in range(0, 8 * vector_count * width, CACHE_LINE_BYTES):
                        target[row].prefetch(offset)
                for index, sums in enumerate(
                    _multiply_tile(
                        instruction, vector_count, left, right[start:], prefetcher, is_scatter
                    )
                ):
                    location = index // vector_count, Lanes(index % vector_count * width, width)
                    target[location] = multiply_add(
                        sums.astype(totals.dtype), scale, target[location]
                    )
        position.value += count


def _multiply_tile(
    instruction: Instruction,
    vector_count: int,
    left: list[View],
    right: View,
    prefetcher: Prefetcher | None,
    use_groups: bool,
) -> list[Value]:
    """Return one tile's sums over all terms of ``left``, as vectors in row-major order."""
    width, term_count = instruction.width, left[0].shape[0]

    def create_accumulators(dtype: DTypeLike) -> list[Variable]:
        return [Variable(splat(0, dtype, width)) for _ in range(len(left) * vector_count)]

    def iter_operands(term: Value) -> Iterator[tuple[Value, Value]]:
        operands = [right[vector, term, Lanes(0, width)] for vector in range(vector_count)]
        for numbers in left:
            number = splat(numbers[term], instruction.dtype, width)
            yield from ((number, operand) for operand in operands)

    def accumulate(start: Number, stop: Number) -> list[Value]:
        sums = create_accumulators(instruction.dtype)
        for term in loop(start, stop):
            for total, pair in zip(sums, iter_operands(term), strict=True):
                total.value = instruction.multiply_add(*pair, total.value)
            if prefetcher:
                prefetcher.advance()
        return [total.value for total in sums]

    if not (use_groups and instruction.is_grouped):
        return accumulate(0, term_count)
    sums, is_quantized = create_accumulators(np.float32), instruction is Instruction.QUANTIZED
    for start in loop(0, term_count, GROUP_TERMS + is_quantized):
        group = accumulate(start, minimum(start + GROUP_TERMS, term_count))
        if is_quantized:
            for total, partial, step_sizes in zip(
                sums, group, iter_operands(start + GROUP_TERMS), strict=True
            ):
                step_size = step_sizes[0].view(np.float32) * step_sizes[1].view(np.float32)
                total.value = multiply_add(partial.astype(np.float32), step_size, total.value)
        else:
            for total, partial in zip(sums, group, strict=True):
                total.value += partial
    return [total.value for total in sums]


class LazyMatrix(NamedTuple):
    """The matrix (values − origin) · factors · sqrt_weights, evaluated one vector at a time.

    Each field is None or has the shape of ``values``: an array outside a kernel, a `View` inside.
    """

    values: Any
    origin: Any = None
    factors: Any = None
    sqrt_weights: Any = None

    @classmethod
    def from_array(cls, values: Array, *fields: ArrayLike | None) -> LazyMatrix:
        """Construct from ``values``, broadcasting the other ``fields`` to its shape."""
        return cls(
            values,
            *[field if field is None else _broadcast(field, values.shape) for field in fields],
        )

    @property
    def shape(self) -> Any:
        return self.values.shape

    @property
    def T(self) -> LazyMatrix:
        return LazyMatrix(*[field if field is None else field.T for field in self])

    @property
    def is_row_major(self) -> bool:
        """Whether the memory order is row-major. Available only outside a kernel."""
        return abs(self.values.strides[1]) <= abs(self.values.strides[0])

    def get_slice(self, *index: Any) -> LazyMatrix:
        return LazyMatrix(*[field if field is None else field[index] for field in self])

    def load_vector(self, row: Number, lanes: Lanes) -> Value:
        """Cast, shift, scale and weight one vector, in float64."""
        values, origin, *scales = self.get_slice(row, lanes)
        vector = values.astype(np.float64)
        if origin is not None:
            vector -= origin
        for scale in scales:
            if scale is not None:
                vector *= scale
        return vector


def _broadcast(numbers: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Broadcast a scalar, row or column like `numpy.broadcast_to`, at a fifth of its cost."""
    array = np.ascontiguousarray(numbers)
    strides = (
        (array.itemsize, 0) if array.ndim == 2 else (0, array.itemsize * (np.ndim(numbers) > 0))
    )
    return np.ndarray(shape, array.dtype, array, 0, strides)


def iter_vectors(count: Number, width: int) -> Any:
    """Emit a loop over ``count`` elements by full vectors, then a masked vector for any tail."""
    full_count = count // width * width
    for start in loop(0, full_count, width):
        yield Lanes(start, width)
    with emit_if(full_count < count):
        yield Lanes(full_count, width, count)


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
    """Return zeros aligned to a cache line, since a vector that spans two lines loads twice."""
    return _allocate_aligned(np.zeros, shape, np.dtype(dtype))


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
    return _allocate_aligned(np.empty, shape, np.dtype(dtype))


def _allocate_aligned(
    allocate: Callable[..., Array], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Array:
    memory = allocate(dtype.itemsize * math.prod(shape) + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -get_address(memory) % CACHE_LINE_BYTES)


def round_up(count: Number, step: int) -> Number:
    return (count + (step - 1)) // step * step


def run_self_test() -> bool:
    """Return whether each available multiply-add instruction compiles and gives correct results.

    The test also covers masked loads and stores.
    """
    try:
        return all(
            _verify_instruction(instruction)
            for instruction in Instruction
            if instruction.is_available
        )
    except Exception:  # llvmlite is missing or broken, or executable memory is forbidden
        return False


def _verify_instruction(instruction: Instruction) -> bool:
    # Only the lowest term of a packed integer is nonzero, so each lane has one product.
    # The last lane is masked, whatever the vector width.
    values = np.arange(2, instruction.width + 1, dtype=instruction.dtype)
    out = np.zeros(instruction.width, instruction.dtype)
    _compute_square_plus_one(values, out, instruction=instruction)
    right_values = values + 128 if instruction is Instruction.INT8 else values
    return bool((out == [*(values * right_values + 1), 0]).all())


@kernel
def _compute_square_plus_one(values: View, out: View, *, instruction: Instruction) -> None:
    lanes = Lanes(0, instruction.width, values.shape[0])
    ones = splat(1, instruction.dtype, instruction.width)
    out[lanes] = instruction.multiply_add(values[lanes], values[lanes], ones)
