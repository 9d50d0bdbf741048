"""YᵀY of floating-point data from 16-bit integer products, with noise of bounded variance.

Each group of 128 rows has its own step size for each column, so an outlier affects only its group.
The step size is the smallest for which the group's squares sum to less than 2³¹. By the
Cauchy–Schwarz inequality no sum of products can then overflow.

Rounding is stochastic: an element that lies a fraction f of a step above an integer rounds up with
probability f. For any data, its error has mean zero and variance f(1 − f) ≤ 1/4 squared steps, and
is independent of all the others. The error is about 1e-4 of the column's magnitude.
"""

import functools
from collections.abc import Iterable

import numpy as np

from eigenaxis.backends.block import QuantizedMatrix
from eigenaxis.backends.jit.language import (
    Lanes,
    Value,
    Variable,
    View,
    loop,
    maximum,
    multiply_add,
    splat,
)
from eigenaxis.backends.jit.loader import kernel
from eigenaxis.backends.jit.scatter import (
    accumulate_upper_triangle,
    compute_prefetch_step,
    mirror_upper_triangle,
)
from eigenaxis.backends.jit.tile import (
    CACHE_LINE_BYTES,
    GROUP_TERMS,
    Instruction,
    LazyMatrix,
    Prefetcher,
    allocate_aligned_zeros,
    iter_vectors,
    round_up,
)
from eigenaxis.runtime import threads
from eigenaxis.runtime.threads import partition_range

# Groups per panel. More exceed the L1 cache, and fewer update the totals more often.
_PANEL_GROUPS = 6
# Limits in steps on a group's norm and largest element, with headroom for rounding away from zero.
_MAX_GROUP_NORM, _MAX_MAGNITUDE = 46_300, 32_760
# The product of two step sizes must be a normal float32 number.
_MIN_STEP_SIZE = 2.0**-60


def compute_quantized_scatter(data: LazyMatrix, seed: int) -> QuantizedMatrix:
    """Return the quantized scatter matrix of ``data``, with its rows partitioned over the pool."""
    row_count, column_count = data.shape

    def compute_partition(partition: slice) -> QuantizedMatrix:
        return accumulate_quantized_scatter(
            [data.get_slice(partition)], column_count, seed + partition.start
        )

    partitions = partition_range(
        row_count, row_count * column_count * column_count / 6, alignment=2 * GROUP_TERMS
    )
    return functools.reduce(
        QuantizedMatrix.merge, threads.map_parallel(compute_partition, partitions)
    )


def accumulate_quantized_scatter(
    chunks: Iterable[LazyMatrix], column_count: int, seed: int
) -> QuantizedMatrix:
    """Return the scatter of all ``chunks``, and a bound on each column's noise variance.

    The largest columns should have magnitudes near 1. If a sum overflows, its bound is not finite.
    """
    width = Instruction.QUANTIZED.width
    padded = round_up(column_count, width)
    panels = allocate_aligned_zeros(
        (padded // width, _PANEL_GROUPS * (GROUP_TERMS + 1), width), np.int32
    )
    buffer = allocate_aligned_zeros((2 * GROUP_TERMS, width), np.float32)
    totals, step_sizes = allocate_aligned_zeros((1 + padded, padded)), np.zeros(padded, np.float32)
    random, row_count = np.random.default_rng(seed), 0
    for data in chunks:
        state = random.integers(1, 2**32, width, np.uint32)
        prefetch_step = compute_prefetch_step(data, Instruction.QUANTIZED)
        _accumulate_quantized(data, panels, buffer, totals, step_sizes, state, prefetch_step)
        row_count += data.shape[0]
    mirror_upper_triangle(totals[1:], None)
    squares, matrix = totals[0, :column_count], totals[1 : 1 + column_count, :column_count]
    noise_variance = np.square(step_sizes[:column_count] / 2, dtype=float)
    # The squares were also summed with generic instructions, which checks the integer dot products.
    is_consistent = np.abs(matrix.diagonal() - squares) <= 0.01 * (
        squares + 400 * noise_variance * row_count
    )
    return QuantizedMatrix(matrix, np.where(is_consistent, noise_variance, np.inf))


@kernel
def _accumulate_quantized(
    data: LazyMatrix,
    panels: View,
    buffer: View,
    totals: View,
    step_sizes: View,
    state: View,
    prefetch_step: Value,
) -> None:
    """Add the squares to row 0 of ``totals``, and the upper triangle to its other rows.

    ``step_sizes`` is updated to each column's largest step size.
    """
    width, segment_rows = Instruction.QUANTIZED.width, 2 * GROUP_TERMS * _PANEL_GROUPS
    random = Variable(state[Lanes(0, width)])
    for start in loop(0, data.shape[0], segment_rows):
        segment = data.get_slice(slice(start, start + segment_rows))
        group_count = (segment.shape[0] + (2 * GROUP_TERMS - 1)) // (2 * GROUP_TERMS)
        for group in loop(0, group_count):
            rows = segment.get_slice(slice(2 * GROUP_TERMS * group, 2 * GROUP_TERMS * (group + 1)))
            for lanes in iter_vectors(data.shape[1], width):
                squares, max_abs = _load_group(rows, lanes, buffer)
                step_size = maximum(
                    maximum(squares.sqrt() / _MAX_GROUP_NORM, max_abs / _MAX_MAGNITUDE),
                    _MIN_STEP_SIZE,
                )
                panel = panels[lanes.start // width, (GROUP_TERMS + 1) * group :]
                _round_stochastically(buffer, step_size, random, panel)
                unmasked = Lanes(lanes.start, width)
                step_sizes[unmasked] = maximum(step_sizes[unmasked], step_size)
                totals[0, unmasked] += squares
        filled = panels[:, : (GROUP_TERMS + 1) * group_count]
        prefetcher = Prefetcher(data.values[start + segment_rows :], prefetch_step)
        accumulate_upper_triangle(
            Instruction.QUANTIZED, filled, totals[1:], data.shape[1], 1.0, prefetcher
        )


def _load_group(rows: LazyMatrix, lanes: Lanes, buffer: View) -> tuple[Value, Value]:
    """Copy one group of ``lanes`` to ``buffer``, zero-padded. Return squared norms and maxima."""
    squares, max_abs = (Variable(splat(0, np.float32, lanes.width)) for _ in range(2))
    for term in loop(0, rows.shape[0]):
        row = rows.load_vector(term, lanes).astype(np.float32)
        buffer[term, Lanes(0, lanes.width)] = row
        squares.value = multiply_add(row, row, squares.value)
        max_abs.value = maximum(max_abs.value, abs(row))
        if rows.values.is_contiguous(1):
            rows.values[term, lanes.start :].prefetch(2 * CACHE_LINE_BYTES)
    for term in loop(rows.shape[0], 2 * GROUP_TERMS):
        buffer[term, Lanes(0, lanes.width)] = 0
    return squares.value, max_abs.value


def _round_stochastically(buffer: View, step_size: Value, random: Variable, panel: View) -> None:
    """Quantize ``buffer`` into ``panel`` as int16 pairs, followed by ``step_size``."""
    lanes, scale = Lanes(0, step_size.width), 2**16 / step_size
    for term in loop(0, GROUP_TERMS):
        # Marsaglia's xorshift gives 32 bits: a 16-bit random fraction for each element of the pair.
        bits = random.value
        bits ^= bits << 13
        bits ^= bits >> 17
        random.value = bits = bits ^ (bits << 5)
        low, high = (
            (buffer[2 * term + slot, lanes] * scale).astype(np.int32).view(np.uint32) + fraction
            for slot, fraction in enumerate([bits & 0xFFFF, bits >> 16])
        )
        panel[term, lanes] = (low >> 16) | (high & 0xFFFF0000)
    panel[GROUP_TERMS, lanes] = step_size.view(np.int32)
