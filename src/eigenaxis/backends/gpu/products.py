"""Sums and products of a `ShiftedMatrix`: the centred, scaled, weighted data, never stored in full.

The functions use the array API, for any library and device. `FusedKernels` launches the Triton
kernels instead, on GPUs that pass a self-test.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from eigenaxis.backends import dense
from eigenaxis.backends.block import NativeArray
from eigenaxis.backends.gpu.devices import Device, TorchDevice, has_triton

DEVICE_CHUNK_ELEMENTS = 1 << 25
"""Elements in a float64 copy on a device: more need more memory, fewer leave the device idle."""

SEGMENT_LENGTH = 2048
"""Terms that one product sums. A GPU adds them sequentially, so this bounds the rounding error."""

# A symmetric product is computed in panels of at least this many columns, which skips up to 7/16 of
# it. Narrower panels run under the device's peak rate.
_MIN_PANEL_WIDTH, _MAX_PANEL_COUNT = 256, 8

# Below this many multiply-adds, the extra launches of the panels cost more than they save.
_MIN_PANEL_WORK = 5e9

MIN_FUSED_ELEMENTS = 1 << 20
"""A smaller matrix takes microseconds through the array API, far less than a Triton compilation."""

# Tensor cores for float64 and TF32 came with this compute capability.
_MIN_CAPABILITY = (8, 0)

# Terms that a program sums in float32 before adding them to a float64 total. More increase the
# rounding error; fewer write the total more often.
_PLANE_SEGMENT_LENGTH = 4096

# Elements that are split into planes at a time, at four bytes each.
_MAX_PLANE_ELEMENTS = 1 << 27

# The shared memory that three stages of 64 terms take. Consumer GPUs have half of it.
_LARGE_SHARED_BYTES = 192 << 10

# Programs run in waves of one for each multiprocessor. The last wave may idle this much of the GPU.
_MAX_IDLE_FRACTION = 0.08


class ShiftedMatrix(NamedTuple):
    """Aᵢⱼ = (dataᵢⱼ − row_origin[i] − column_origin[j]) · row_factors[i] · column_factors[j].

    The vectors are float64 and on the data's device, and None stands for zeros or ones. A scatter
    matrix is AAᵀ for the transposed data, and a Gram matrix is AAᵀ for the data, so both take the
    same code.
    """

    data: NativeArray
    row_origin: NativeArray = None
    column_origin: NativeArray = None
    row_factors: NativeArray = None
    column_factors: NativeArray = None

    def transpose(self) -> ShiftedMatrix:
        return ShiftedMatrix(
            self.data.T, self.column_origin, self.row_origin, self.column_factors, self.row_factors
        )

    def slice_columns(self, start: int, stop: int) -> ShiftedMatrix:
        if not start and stop >= self.data.shape[1]:
            return self
        span = slice(start, min(stop, self.data.shape[1]))
        origin, factors = self.column_origin, self.column_factors
        return self._replace(
            data=self.data[:, span],
            column_origin=None if origin is None else origin[span],
            column_factors=None if factors is None else factors[span],
        )


class RowProducts(NamedTuple):
    """Sums along the rows of a `ShiftedMatrix` A. They are float64, and still on the device."""

    moments: NativeArray
    """Two rows: A·column_factors, and the diagonal of AAᵀ. Both are summed in float64."""
    matrix: NativeArray
    """AAᵀ, or None if only the moments were requested."""
    term_count: int
    """The longest chain of float64 additions behind one sum."""


def compute_row_products(
    matrix: ShiftedMatrix, full: bool, in_float32: bool = False
) -> RowProducts:
    """Return the moments of the rows of A = ``matrix`` and, if ``full``, AAᵀ.

    With ``in_float32``, each row and column of AAᵀ is multiplied by its entry of
    `generate_dither_scales`. TF32 or autocast may then apply, which the caller detects on the
    diagonal.
    """
    device = Device.from_array(matrix.data)
    xp, (size, term_count) = device.xp, matrix.data.shape
    segment_length = min(max(SEGMENT_LENGTH, size if full else 0), term_count)
    scales = device.put(dense.generate_dither_scales(size)) if in_float32 else None
    first_moment = second_moment = gram = None
    for terms, factors in _iter_chunks(matrix, segment_length if full else 1):
        chunk_sums = xp.sum(terms if factors is None else terms * factors[:, None], axis=0)
        first_moment = accumulate(first_moment, chunk_sums)
        for segments in _split_segments(xp, terms, segment_length):
            if in_float32 or not full:
                squares = xp.sum(xp.sum(segments * segments, axis=1), axis=0)
                second_moment = accumulate(second_moment, squares)
            if full:
                operand = segments if scales is None else xp.astype(segments * scales, xp.float32)
                gram = accumulate(gram, _multiply_segments(xp, operand))
    if second_moment is None:
        second_moment = xp.linalg.diagonal(gram)
    moments = xp.stack([first_moment, second_moment])
    return RowProducts(moments, gram, segment_length + term_count // segment_length)


def materialize_float64(matrix: ShiftedMatrix) -> NativeArray:
    """Return ``matrix`` as a float64 array. It aliases the data if no conversion is needed."""
    xp, result = Device.from_array(matrix.data).xp, matrix.data
    origin = matrix.column_origin if matrix.row_origin is None else matrix.row_origin[:, None]
    # The subtraction widens float32 by itself, which saves a pass.
    if origin is None or result.dtype != xp.float32:
        result = xp.astype(result, xp.float64, copy=False)
    if origin is not None:
        result = result - origin
    if matrix.row_factors is not None:
        result = result * matrix.row_factors[:, None]
    if matrix.column_factors is not None:
        result = result * matrix.column_factors
    return result


def _iter_chunks(matrix: ShiftedMatrix, multiple: int) -> Iterator[tuple[NativeArray, NativeArray]]:
    """Yield Aᵀ in float64, a ``multiple`` of rows at a time, each with its column factors."""
    size, term_count = matrix.data.shape
    step = multiple * max(DEVICE_CHUNK_ELEMENTS // (size * multiple), 1)
    for start in range(0, term_count, step):
        chunk = matrix.slice_columns(start, start + step)
        yield materialize_float64(chunk.transpose()), chunk.column_factors


def _split_segments(xp: Any, terms: NativeArray, segment_length: int) -> Iterator[NativeArray]:
    """Yield the rows of ``terms`` as 3D stacks: the complete segments, then the remainder."""
    count, size = terms.shape
    complete_count = count - count % segment_length
    if complete_count:
        yield xp.reshape(terms[:complete_count, :], (-1, segment_length, size))
    if complete_count < count:
        yield terms[None, complete_count:count, :]


def _multiply_segments(xp: Any, segments: NativeArray) -> NativeArray:
    """Return the sum of RᵀR over a stack of segments R, in float64."""
    segment_count, segment_length, size = segments.shape

    def multiply(start: int, stop: int) -> NativeArray:
        grams = xp.matrix_transpose(segments[:, :, start:stop]) @ segments[:, :, start:size]
        if segment_count == 1:
            return xp.astype(grams[0, ...], xp.float64, copy=False)
        return xp.sum(grams, axis=0, dtype=xp.float64)

    panel_count = min(size // _MIN_PANEL_WIDTH, _MAX_PANEL_COUNT)
    if panel_count < 2 or segment_count * segment_length * size * size < _MIN_PANEL_WORK:
        return multiply(0, size)
    panel_width = 64 * -(-size // (64 * panel_count))
    panels = []
    for start in range(0, size, panel_width):
        panel = multiply(start, min(start + panel_width, size))
        zero_column = xp.zeros_like(panel[:, :1])
        panels.append(
            xp.concat([xp.broadcast_to(zero_column, (panel.shape[0], start)), panel], axis=1)
        )
    upper = xp.concat(panels)
    return xp.triu(upper) + xp.triu(upper, k=1).T


def accumulate(total: NativeArray, term: NativeArray) -> NativeArray:
    """Return ``total`` + ``term``, overwriting ``term``. ``total`` is None for the first term."""
    if total is not None:
        term += total
    return term


class Operand(NamedTuple):
    """A `ShiftedMatrix` with its shape and strides, as a Triton kernel's argument."""

    row_count: int
    column_count: int
    row_stride: int
    column_stride: int
    data: NativeArray
    row_origin: NativeArray
    column_origin: NativeArray
    row_factors: NativeArray
    column_factors: NativeArray


def _to_operand(matrix: ShiftedMatrix) -> Operand:
    return Operand._make((*matrix.data.shape, *matrix.data.stride(), *matrix))


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _choose_tile(length: int, min_size: int, max_size: int) -> int:
    """Return the smallest power of two >= ``length``, clamped to [min_size, max_size]."""
    return min(max(1 << (length - 1).bit_length(), min_size), max_size)


@dataclass(frozen=True)
class FusedKernels:
    """Launches the Triton kernels on one GPU. Call it inside `Device.activate`."""

    device: TorchDevice
    processor_count: int
    shared_bytes: int

    def compute_moments(self, matrix: ShiftedMatrix) -> RowProducts:
        """Return `RowProducts.moments`, in one pass over the data."""
        size, term_count = matrix.data.shape
        # A tile is long in the direction in which the data is contiguous.
        tile = 16 if matrix.data.stride(1) == 1 else _choose_tile(size, 16, 128)
        step = 2048 // tile
        tile_count, step_count = _divide_up(size, tile), _divide_up(term_count, step)
        slice_count, slice_steps = self._slice_steps(tile_count, step_count, 16)
        partial_sums = self._allocate(slice_count, 2, size)
        arguments = _to_operand(matrix), partial_sums, slice_steps, tile, step
        self._launch("sum_moments", (tile_count, slice_count), *arguments)
        return RowProducts(partial_sums.sum(0), None, slice_steps + step + slice_count)

    def compute_float64_gram(self, matrix: ShiftedMatrix) -> RowProducts:
        """Return the moments and AAᵀ in float64, with no widened copy of the data."""
        size, term_count = matrix.data.shape
        tile, step = _choose_tile(size, 16, 64), 16 if size > 32 else 32

        def add_chunk(
            chunk: ShiftedMatrix, partial_sums: NativeArray, grid: Any, steps: int
        ) -> None:
            arguments = _to_operand(chunk), partial_sums, steps, tile, step
            self._launch("add_float64_gram", grid, *arguments, num_warps=tile // 16)

        segment_length = SEGMENT_LENGTH
        gram = self._sum_triangle(matrix, add_chunk, tile, step, segment_length, 8)
        moments = self.compute_moments(matrix).moments
        return RowProducts(moments, gram, segment_length + term_count // segment_length)

    def compute_planes_gram(self, matrix: ShiftedMatrix) -> NativeArray:
        """Return AAᵀ from two float16 planes on tensor cores. A must be within float16's range."""
        size = matrix.data.shape[0]
        tile = _choose_tile(size, 64, 128)
        step = 64 if self.shared_bytes >= _LARGE_SHARED_BYTES else 32
        tile_count, options = _divide_up(size, tile), {"num_warps": tile // 16}

        def add_chunk(
            chunk: ShiftedMatrix, partial_sums: NativeArray, grid: Any, steps: int
        ) -> None:
            step_count = _divide_up(chunk.data.shape[1], step)
            planes = self._allocate(tile_count, step_count, 2, tile, step, dtype="float16")
            arguments: Any = _to_operand(chunk), planes, step_count, tile, step
            self._launch("split_planes", (step_count, tile_count), *arguments, **options)
            arguments = planes, partial_sums, size, step_count, steps, tile, step
            self._launch("add_planes_gram", grid, *arguments, **options)

        max_terms = _MAX_PLANE_ELEMENTS // (tile_count * tile)
        return self._sum_triangle(
            matrix, add_chunk, tile, step, _PLANE_SEGMENT_LENGTH, 4, max_terms
        )

    def multiply(
        self, left: ShiftedMatrix, right: NativeArray, bias: NativeArray = None
    ) -> NativeArray:
        """Return left·right − bias in the type of ``right``, whatever PyTorch's TF32 setting is.

        A float32 product is the sum of three TF32 products, which hold as many bits as float32.
        """
        (row_count, term_count), column_count = left.data.shape, right.shape[1]
        is_float32 = right.itemsize == 4
        tile_rows, step = (
            128,
            32 if is_float32 or (column_count <= 16 and left.data.itemsize < 8) else 16,
        )
        tile_columns = _choose_tile(column_count, 16, 128 if is_float32 else 64)
        tile_count = _divide_up(row_count, tile_rows) * _divide_up(column_count, tile_columns)
        slice_count, slice_steps = self._slice_steps(tile_count, _divide_up(term_count, step), 4)
        product = right.new_empty((slice_count, row_count, column_count))
        operands = _to_operand(left), _to_operand(ShiftedMatrix(right))
        tiles = tile_rows, tile_columns, step, "tf32x3" if is_float32 else "ieee"
        self._launch(
            "multiply",
            (tile_count, slice_count),
            *(*operands, bias, product, slice_steps, *tiles),
            num_warps=8 if tile_columns * right.itemsize >= 512 else 4,
        )
        return product[0] if slice_count == 1 else product.sum(0)

    def _sum_triangle(
        self,
        matrix: ShiftedMatrix,
        add_chunk: Callable[[ShiftedMatrix, NativeArray, Any, int], None],
        tile: int,
        step: int,
        segment_length: int,
        wave_count: int,
        max_terms: int = 1 << 40,
    ) -> NativeArray:
        """Return AAᵀ from launches in which no program sums more than ``segment_length`` terms."""
        size, term_count = matrix.data.shape
        side = _divide_up(size, tile)
        tile_count = side * (side + 1) // 2
        step_count = _divide_up(min(term_count, max_terms), step)
        slice_count, slice_steps = self._slice_steps(tile_count, step_count, wave_count)
        chunk_length = slice_count * min(slice_steps * step, segment_length)
        partial_sums = self.device.allocate((slice_count, side * tile, side * tile))
        for start in range(0, term_count, chunk_length):
            chunk = matrix.slice_columns(start, start + chunk_length)
            step_count = _divide_up(chunk.data.shape[1], step)
            steps = _divide_up(step_count, slice_count)
            add_chunk(chunk, partial_sums, (tile_count, _divide_up(step_count, steps)), steps)
        triangle = partial_sums[0] if slice_count == 1 else partial_sums.sum(0)
        return triangle[:size, :size] + triangle[:size, :size].T

    def _slice_steps(self, tile_count: int, step_count: int, wave_count: int) -> tuple[int, int]:
        """Return a number of slices that keeps every multiprocessor busy, and the steps in each."""
        processors = self.processor_count
        count = max(wave_count * processors // tile_count, 1)
        while -(count * tile_count) % processors > _MAX_IDLE_FRACTION * count * tile_count:
            count += 1
        steps = max(_divide_up(step_count, count), 4)  # a shorter loop is mostly its prologue
        return _divide_up(step_count, steps), steps

    def _allocate(self, *shape: int, dtype: str = "float64") -> NativeArray:
        torch = self.device.torch
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device.name)

    def _launch(self, name: str, grid: tuple[int, int], *arguments: Any, **options: int) -> None:
        from triton import OutOfResources

        from eigenaxis.backends.gpu import triton_kernels

        launch = partial(getattr(triton_kernels, name)[grid], enable_fp_fusion=True, **options)
        try:
            launch(*arguments)
        except OutOfResources:  # without prefetching, a kernel needs a third of the shared memory
            launch(*arguments, num_stages=1)


def find_kernels(data: NativeArray) -> FusedKernels | None:
    """Return the kernels for a matrix, or None if it should use the array API."""
    if data.shape[0] * data.shape[1] < MIN_FUSED_ELEMENTS:
        return None
    return load_kernels(Device.from_array(data), data.dtype)


@cache
def load_kernels(device: Device, dtype: Any) -> FusedKernels | None:
    """Return the kernels for data of one type, if they compile here and pass the self-test."""
    if (kernels := create_untested_kernels(device)) is None:
        return None
    try:
        with device.activate():
            return kernels if _run_self_test(kernels, dtype) else None
    # Running out of memory does not show that the kernels fail, so it must not be cached.
    except kernels.device.torch.OutOfMemoryError:
        raise
    except Exception:  # Triton raises many types, for a missing C compiler or an unknown GPU
        return None


def create_untested_kernels(device: Device) -> FusedKernels | None:
    """Return the untested kernels, if Triton is installed and supports the GPU."""
    if not (isinstance(device, TorchDevice) and device.is_cuda and has_triton()):
        return None
    if device.torch.version.hip:
        return None
    properties = device.torch.cuda.get_device_properties(device.name)
    if (properties.major, properties.minor) < _MIN_CAPABILITY:
        return None
    shared_bytes = properties.shared_memory_per_block_optin
    return FusedKernels(device, properties.multi_processor_count, shared_bytes)


def _run_self_test(kernels: FusedKernels, dtype: Any) -> bool:
    """Return whether each kernel matches NumPy, on a shape with partial tiles along both axes."""
    device, rng = kernels.device, np.random.default_rng(0)
    data = device.put(rng.uniform(0, 100, (300, 144))).to(dtype)
    origin, right = rng.uniform(40, 60, 144), rng.standard_normal((144, 80))
    rows = device.get(data) - origin
    matrix, scatter = ShiftedMatrix(data, column_origin=device.put(origin)), rows.T @ rows
    row_products = kernels.compute_float64_gram(matrix.transpose())
    right_float32 = device.put(right.astype(np.float32))
    checks = (
        (row_products.moments[1], scatter.diagonal(), 1e-13),
        (row_products.matrix, scatter, 1e-13),
        (kernels.compute_planes_gram(matrix.transpose()), scatter, 2e-6),
        (kernels.multiply(matrix, device.put(right)), rows @ right, 1e-13),
        (kernels.multiply(matrix, right_float32), rows @ right, 2e-6),
    )
    return all(
        np.abs(device.get(result) - expected).max() <= tolerance * np.abs(expected).max()
        for result, expected, tolerance in checks
    )
