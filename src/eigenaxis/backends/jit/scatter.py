"""YᵀY in one pass over the data: the scatter matrix, or for a transposed block the Gram matrix.

Each row of Y is a term of the sums, and each column a vector lane. A segment of rows is packed into
panels, one vector wide, that stay in cache while the microkernel computes the upper triangle.

Small integers give exact results from 8-bit or 16-bit products. A sample selects the width to try,
and the kernel checks every element. If one does not fit, the integer functions return None, and the
caller uses float64.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from eigenaxis.backends import dense
from eigenaxis.backends.block import EPSILON, Arithmetic, Array, Gram, Sums, bound_summation_error
from eigenaxis.backends.jit import multiply
from eigenaxis.backends.jit.language import (
    Lanes,
    Number,
    Value,
    Variable,
    View,
    emit_if,
    emit_return,
    loop,
    maximum,
    minimum,
    multiply_add,
    select,
    splat,
)
from eigenaxis.backends.jit.loader import detect_cpu, kernel
from eigenaxis.backends.jit.tile import (
    Instruction,
    LazyMatrix,
    Prefetcher,
    allocate_aligned,
    allocate_aligned_zeros,
    get_tile_size,
    iter_vectors,
    multiply_tile_row,
    round_up,
)
from eigenaxis.backends.jit.worker_pool import run_parallel
from eigenaxis.runtime.threads import MIN_JIT_PARTITION_WORK, partition_range

# Vectors per panel. More exceed the L1 cache and add rounding; fewer update the totals more often.
_PANEL_DEPTH = 376
# The largest depth that cannot overflow int32: 2 × 248 × 2048² < 2³¹.
_INT16_PANEL_DEPTH = 248
# Bytes of panels that fit in the L1 cache, which holds a full segment of narrow data.
_L1_PANEL_BYTES = 24 << 10
# Panels per band. A band fills half of the L2 cache, and is reused by every row of tiles.
_BAND_PANELS = 18
# Rows that are packed together. More exceed the streams that the hardware prefetcher tracks.
_PACK_ROWS = 8
# Segments per partial sum. Two-level summation bounds the rounding error for many rows.
_SEGMENTS_PER_PARTIAL = 256
# The cost of reading and packing one element, in multiply-adds.
_PACKING_COST = 12

INTEGER_LIMITS = {Instruction.INT8: 128, Instruction.INT16: 2048}
"""Integers must lie in [−limit, limit): the int8 range, or one whose panel sums fit in int32."""


def accumulate_moments(
    data: LazyMatrix, instruction: Instruction, full: bool = True
) -> Sums | None:
    """Return the sums of the rows and of their outer products, or only squares if not ``full``.

    Return None if ``instruction`` cannot represent ``data``: if an element is not an integer within
    `INTEGER_LIMITS`, or if float32 overflows, underflows or has too large a rounding error.

    Integer instructions interpret the fields of ``data`` as (values · denominator − origin) & mask.
    """
    row_count, column_count = data.shape
    width = instruction.width
    padded = round_up(column_count, width)
    l1_depth = _L1_PANEL_BYTES // (padded * instruction.dtype.itemsize) // _PACK_ROWS * _PACK_ROWS
    fits_l1 = l1_depth >= 4 * _PACK_ROWS
    segment_rows = min(l1_depth, _PANEL_DEPTH) if fits_l1 else _PANEL_DEPTH
    if instruction is Instruction.INT16:
        segment_rows = min(segment_rows, _INT16_PANEL_DEPTH)
    panel_depth, segment_rows = segment_rows, segment_rows * instruction.terms_per_lane
    pack_rows = _PACK_ROWS if data.is_row_major and not fits_l1 else segment_rows
    prefetch_step = compute_prefetch_step(data, instruction)
    scales = dense.generate_dither_scales(padded) if instruction is Instruction.SINGLE else None

    work = row_count * padded * (_PACKING_COST + full * padded * instruction.dtype.itemsize / 16)
    sums: list[Array] = []
    calls = []
    for partition in partition_range(row_count, work, MIN_JIT_PARTITION_WORK, _PACK_ROWS):
        partial_rows = segment_rows * _SEGMENTS_PER_PARTIAL
        partial_count = (partition.stop - partition.start) // partial_rows + 1
        partials = allocate_aligned_zeros((partial_count, 2 + padded * full, padded))
        panels = (
            allocate_aligned((padded // width, panel_depth, width), instruction.dtype)
            if full
            else None
        )
        buffers = scales, panels, allocate_aligned_zeros((2, padded)), partials
        calls.append(
            _accumulate_scatter.bind(
                data.get_slice(partition),
                *buffers,
                segment_rows,
                pack_rows,
                prefetch_step,
                instruction=instruction,
            )
        )
        sums.extend(partials)
    if run_parallel(calls):
        return None
    totals = sums[0]
    for partial in sums[1:]:
        totals += partial

    first_moment, squares, products = totals[0], totals[1, :column_count], totals[2:]
    rounding_error = bound_summation_error(
        min(row_count, segment_rows)
        + min(row_count // len(calls) // segment_rows, _SEGMENTS_PER_PARTIAL)
        + len(sums)
    )
    if not full:
        return Sums(first_moment[:column_count], squares, rounding_error)
    if instruction is Instruction.INT8:
        products -= 128 * first_moment[:, None]
    mirror_upper_triangle(products, None if scales is None else 1 / scales)
    second_moment = products[:column_count, :column_count]
    # The squares were also summed with generic instructions, which checks the integer dot products.
    if instruction.terms_per_lane > 1 and (second_moment.diagonal() != squares).any():
        return None
    if instruction is Instruction.SINGLE:
        return dense.validate_float32_sums(first_moment[:column_count], second_moment, squares)
    rounding_error = rounding_error if instruction is Instruction.DOUBLE else EPSILON
    return Sums(
        first_moment[:column_count], second_moment, rounding_error, Arithmetic[instruction.name]
    )


def compute_prefetch_step(data: LazyMatrix, instruction: Instruction) -> int:
    """Return the bytes to prefetch per term, so that the next segment loads during this one."""
    if not data.is_row_major:
        return 0
    column_count = data.shape[1]
    # In the upper triangle, a row of tiles has on average half as many tiles as a full row.
    tile_row_count = -(-column_count // get_tile_size())
    tiles_per_row = column_count / (instruction.tile_vectors * instruction.width)
    tile_count = tile_row_count * max((tiles_per_row + 1) / 2, 1)
    return int(data.values.strides[0] * instruction.terms_per_lane / tile_count) + 1


@kernel
def _accumulate_scatter(
    data: LazyMatrix,
    scales: View | None,
    panels: View | None,
    segment_sums: View,
    partials: View,
    segment_rows: Value,
    pack_rows: Value,
    prefetch_step: Value,
    *,
    instruction: Instruction,
) -> None:
    """Accumulate into each of ``partials``: sums in row 0, squares in row 1, then the triangle."""
    for start in loop(0, data.shape[0], segment_rows):
        totals = partials[start // (segment_rows * _SEGMENTS_PER_PARTIAL)]
        segment = data.get_slice(slice(start, start + segment_rows))
        scale: Number = 1.0
        if instruction is Instruction.SINGLE:
            # Repeated values would round identically, so each segment has its own dither scale.
            scale = 1 + ((start // segment_rows * 40503 + 12345) & 0xFFFF).astype(float) / 0x10000
        for pack_start in loop(0, segment.shape[0], pack_rows):
            for lanes in iter_vectors(data.shape[1], instruction.width):
                pack = _pack_floats if instruction.terms_per_lane == 1 else _pack_integers
                pack_stop = minimum(pack_start + pack_rows, segment.shape[0])
                terms = loop(pack_start, pack_stop, instruction.terms_per_lane)
                panel = panels and panels[lanes.start // lanes.width]
                unmasked = Lanes(lanes.start, lanes.width)
                lane_scales = scales[unmasked] * scale if scales else scale
                for row, sums in enumerate(
                    pack(instruction, segment, terms, lanes, panel, lane_scales)
                ):
                    segment_sums[row, unmasked] += sums
        for lane in loop(0, segment_sums.shape[1], instruction.width):
            lanes = Lanes(lane, instruction.width)
            for row in (0, 1):
                totals[row, lanes] += segment_sums[row, lanes]
                segment_sums[row, lanes] = 0
        if panels:
            terms_per_lane = instruction.terms_per_lane
            filled = panels[:, : (segment.shape[0] + (terms_per_lane - 1)) // terms_per_lane]
            prefetcher = Prefetcher(data.values[start + segment_rows :], prefetch_step)
            accumulate_upper_triangle(
                instruction, filled, totals[2:], data.shape[1], 1 / (scale * scale), prefetcher
            )


def _pack_floats(
    instruction: Instruction,
    data: LazyMatrix,
    terms: Iterable[Value],
    lanes: Lanes,
    panel: View | None,
    scale: Number,
) -> list[Value]:
    """Pack ``terms`` into ``panel``, and return their float64 sums and sums of squares.

    The squares are omitted if the float64 microkernel computes them on its diagonal.
    """
    sums, squares = (Variable(splat(0, np.float64, lanes.width)) for _ in range(2))
    for term in terms:
        row = data.load_vector(term, lanes)
        sums.value += row if data.sqrt_weights is None else row * data.sqrt_weights[term, lanes]
        squares.value = multiply_add(row, row, squares.value)
        if panel:
            panel[term, Lanes(0, lanes.width)] = row * scale
    return (
        [sums.value] if panel and instruction is Instruction.DOUBLE else [sums.value, squares.value]
    )


def _pack_integers(
    instruction: Instruction,
    data: LazyMatrix,
    terms: Iterable[Value],
    lanes: Lanes,
    panel: Any,
    scale: Number,
) -> list[Value]:
    """Pack ``terms`` into ``panel``, several per lane, and return their sums and sums of squares.

    The kernel returns 1 if an element is not an integer within `INTEGER_LIMITS`.
    """
    bits, limit = 32 // instruction.terms_per_lane, INTEGER_LIMITS[instruction]
    zero = splat(0, np.int32, lanes.width)
    sums, squares, range_bits = Variable(zero), Variable(zero), Variable(zero)
    is_inexact = Variable(zero != zero)
    for start in terms:
        packed = zero
        for slot in range(instruction.terms_per_lane):
            values, origin, denominator, mask = data.get_slice(
                minimum(start + slot, data.shape[0] - 1), lanes
            )
            if denominator is not None:
                row = (values * denominator).rint().astype(np.int32)
                is_inexact.value |= row.astype(np.float64) / denominator != values
            elif np.can_cast(values.dtype, np.int32):
                row = values.astype(np.int32)
            else:
                values = values.astype(np.promote_types(values.dtype, np.float32))
                row = values.astype(np.int32)
                is_inexact.value |= row.astype(values.dtype) != values
            row = row - origin if mask is None else (row - origin) & mask
            row = select(start + slot < data.shape[0], row, 0)
            sums.value += row
            squares.value += row * row
            range_bits.value |= row + limit
            packed |= (row & (2**bits - 1)) << (bits * slot)
        panel[start // instruction.terms_per_lane, Lanes(0, lanes.width)] = packed
    is_invalid = is_inexact.value | (range_bits.value.astype(np.uint32) >= 2 * limit)
    with emit_if((is_invalid if lanes.stop is None else is_invalid & lanes.mask).sum()):
        emit_return(1)
    return [sums.value, squares.value]


def accumulate_upper_triangle(
    instruction: Instruction,
    panels: View,
    totals: View,
    column_count: Value,
    scale: Number,
    prefetcher: Prefetcher,
) -> None:
    """Add to ``totals`` the products of each panel with itself and with every later panel."""
    width = instruction.width
    panels = panels.with_strides(
        panels.shape, (panels.strides[0], detect_cpu().vector_bytes, panels.strides[2])
    )
    for band in loop(0, panels.shape[0], _BAND_PANELS):
        for row in loop(0, minimum((band + _BAND_PANELS) * width, column_count), get_tile_size()):
            panel_index = row // width
            first_panel = maximum(panel_index, band)
            left = [
                panels[panel_index, :, row - panel_index * width + offset]
                for offset in range(get_tile_size())
            ]
            right = panels[first_panel : band + _BAND_PANELS]
            multiply_tile_row(
                instruction, left, right, totals[row:, first_panel * width :], scale, prefetcher
            )


@kernel
def mirror_upper_triangle(matrix: View, scales: View | None) -> None:
    """Copy the upper triangle of a tile-padded ``matrix`` to the lower, in place.

    With ``scales``, first multiply element (i, j) by scales[i] · scales[j].
    """
    width = get_tile_size()
    for row in loop(0, matrix.shape[0]):
        if scales:
            for column in loop(row // width * width, matrix.shape[0], width):
                matrix[row, Lanes(column, width)] *= scales[Lanes(column, width)] * scales[row]
        for column in loop(row // width * width, row):
            matrix[row, column] = matrix[column, row]
    for band in loop(0, matrix.shape[0], 4 * width):
        for row in loop(band + width, matrix.shape[0]):
            for column in loop(band, minimum(band + 4 * width, row // width * width), width):
                matrix[row, Lanes(column, width)] = matrix.T[row, Lanes(column, width)]


def compute_integer_sums(
    values: Array, origin: Array | None, min_arithmetic: Arithmetic
) -> Sums | None:
    """Return the sums of unweighted rows, or None unless they and ``origin`` are on a small grid.

    The grid is the integers, or the multiples of 1/255.
    """
    row_count, column_count = values.shape
    if column_count < dense.MIN_LOW_PRECISION_COLUMNS:
        return None
    sample, columns = _sample_elements(values)
    denominator = dense.detect_grid_denominator(sample, values.dtype)
    origin = np.zeros(column_count) if origin is None else origin
    if not (denominator and dense.is_on_grid(origin, denominator)):
        return None
    origin = np.rint(origin * denominator)
    scale = None if denominator == 1 else np.float64(denominator)
    numerators = np.rint(sample * float(denominator))
    for instruction, center in _iter_integer_candidates(
        numerators, columns, origin, min_arithmetic, allow_unsigned=True
    ):
        if result := accumulate_moments(LazyMatrix.from_array(values, center, scale), instruction):
            break
    else:
        return None
    # Shift the sums from the center to the origin. Every value here is an integer below 2⁵³.
    shift, second_moment = center - origin, result.second_moment
    first_moment = result.first_moment + row_count * shift
    if shift.any():
        second_moment += np.stack([shift, result.first_moment], axis=1) @ np.stack(
            [first_moment, shift]
        )
    if denominator == 1:
        return result._replace(first_moment=first_moment)
    # An element is within ε/2 of its grid point, and equals the origin or is at least a step away.
    offsets = np.abs(origin) * np.sqrt(row_count / np.maximum(second_moment.diagonal(), row_count))
    second_moment /= denominator**2
    return result._replace(
        first_moment=first_moment / denominator, rounding_error=EPSILON * (2 + 2 * offsets.max())
    )


def compute_integer_gram(
    values: Array, origin: Array | None, column_mask: Array, min_arithmetic: Arithmetic
) -> Gram | None:
    """Return the Gram matrix of the columns in ``column_mask``, or None unless small integers."""
    sample, columns = _sample_elements(values)
    if (
        len(values) < dense.MIN_LOW_PRECISION_COLUMNS
        or dense.detect_grid_denominator(sample, values.dtype) != 1
    ):
        return None
    origin = np.zeros(values.shape[1]) if origin is None else origin
    rounded_origin, mask = np.rint(origin), -column_mask.astype(np.int32)
    for instruction, center in _iter_integer_candidates(
        sample, columns, rounded_origin, min_arithmetic, allow_unsigned=False
    ):
        if result := accumulate_moments(
            LazyMatrix.from_array(values, center, None, mask).T, instruction
        ):
            # The center is the integer nearest to the origin, so this shift causes no cancellation.
            shift = (origin - rounded_origin) * column_mask
            half_correction = np.empty((len(values), 1))
            bias = np.array([shift @ shift / 2])
            rows = LazyMatrix.from_array(values, rounded_origin)
            multiply.multiply_tiled(rows, shift[:, None], bias, half_correction, Instruction.DOUBLE)
            matrix = result.second_moment
            matrix -= half_correction
            matrix -= half_correction.T
            rounding_error = 4 * bound_summation_error(
                multiply.count_sequential_additions(values.shape[1])
            )
            return Gram(matrix, rounding_error, result.arithmetic)
    return None


def _sample_elements(values: Array) -> tuple[Array, slice]:
    """Return up to 64 × 64 evenly spaced elements, and the slice of their columns."""
    rows, columns = (slice(None, None, size // 64 + 1) for size in values.shape)
    return values[rows, columns].astype(np.float64), columns


def _iter_integer_candidates(
    sample: Array, columns: slice, origin: Array, min_arithmetic: Arithmetic, allow_unsigned: bool
) -> Iterator[tuple[Instruction, Array]]:
    """Yield each integer instruction that fits ``sample``, fastest first, and its center.

    The center is subtracted. It is ``origin``, or 128 for uint8-range data if ``allow_unsigned``.
    """
    if not np.abs(origin).max() < dense.MAX_GRID_INTEGER:
        return
    candidates = [(Instruction.INT16, origin)]
    if min_arithmetic is Arithmetic.INT8:
        is_uint8 = allow_unsigned and origin.min() >= 0 and origin.max() < 256 and sample.min() >= 0
        candidates.insert(0, (Instruction.INT8, np.full_like(origin, 128) if is_uint8 else origin))
    for instruction, center in candidates:
        deltas, limit = sample - center[columns], INTEGER_LIMITS[instruction]
        if instruction.is_available and -limit <= deltas.min() and deltas.max() < limit:
            yield instruction, center.astype(np.int32)
