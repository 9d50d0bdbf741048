"""Symmetric eigenproblems by Householder reduction to a tridiagonal matrix T.

LAPACK reads the matrix from memory once per column, on one core. Here the rows are distributed
block-cyclically, so each core's rows stay in its cache, and one pass over them both applies the
previous reflector I − τvvᵀ and multiplies by the next. The reflectors are stored in the rows of the
upper triangle.

The leading eigenpairs of T come from bisection and twisted factorizations, one per vector lane.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from eigenaxis.backends.block import Array
from eigenaxis.backends.jit.language import (
    Lanes,
    Value,
    Variable,
    View,
    call_address,
    emit_if,
    loop,
    multiply_add,
    select,
    splat,
)
from eigenaxis.backends.jit.loader import detect_cpu, kernel
from eigenaxis.backends.jit.tile import (
    allocate_aligned,
    allocate_aligned_zeros,
    get_tile_size,
    round_up,
)
from eigenaxis.backends.jit.worker_pool import run_parallel, submit_calls
from eigenaxis.runtime import threads
from eigenaxis.runtime.threads import MIN_JIT_PARTITION_WORK, partition_range

# Minimum bytes of the trailing submatrix per thread for a parallel update.
_MIN_PARTITION_BYTES = 1 << 19

# Vector registers per row of a band of eigenvectors that is back-transformed together.
_BAND_VECTORS = 3

# Smaller entries are flushed to zero, since subnormal arithmetic is slow.
_FLUSH_THRESHOLD = 1e-100

# Bisection searches this many powers of two below the upper bound, to a relative width of 5e-13.
_SEARCH_BITS, _BISECTION_STEPS = 100, 47

# With this relative gap, a shift that is accurate to 5e-13 converges to the nearest eigenvalue.
_MIN_RELATIVE_GAP = 1e-8


class _ReductionState(NamedTuple):
    """State shared by the threads. An update subtracts vwᵀ + wvᵀ, then multiplies by u."""

    v: Any
    w: Any
    u: Any
    first_row: Any
    """A one-element array: the index of the first row that is not yet reduced."""


def reduce_to_tridiagonal(matrix: Array, dtype: DTypeLike) -> tuple[Array, Array, Array, Array]:
    """Return the reflectors in `pad_matrix` layout, T's diagonal and subdiagonal, and each τ."""
    size, rows = len(matrix), pad_matrix(matrix, dtype)
    v, w, u = allocate_aligned_zeros((3, rows.shape[1]), dtype)
    state = _ReductionState(v, w, u, np.zeros(1, np.int64))
    max_thread_count = size * size * rows.itemsize // (2 * _MIN_PARTITION_BYTES)
    thread_count = max(min(threads.get_thread_count(), max_thread_count), 1)
    products = allocate_aligned_zeros((thread_count, rows.shape[1]), dtype)
    serial_call = _update_and_multiply.bind(rows, state, products[0], 0, 1)
    calls = [
        _update_and_multiply.bind(rows, state, product, thread_index, thread_count)
        for thread_index, product in enumerate(products)
    ]
    min_parallel_size = int((2 * _MIN_PARTITION_BYTES / rows.itemsize) ** 0.5)
    result = np.zeros((3, size))
    with submit_calls(calls) as parallel_call:
        addresses = *serial_call.addresses, *parallel_call.addresses
        _reduce_kernel(rows, state, products, result, min_parallel_size, *addresses)
    return rows, result[0], result[1, :-1], result[2, :-1]


def pad_matrix(matrix: Array, dtype: DTypeLike) -> Array:
    """Copy ``matrix`` into aligned rows of full vectors, with at least one column of padding."""
    size, width = len(matrix), detect_cpu().count_lanes(dtype)
    # An odd number of vectors per row keeps the rows from mapping to the same cache set.
    rows = allocate_aligned(
        (round_up(size, width), (round_up(size + 1, width) // width | 1) * width), dtype
    )
    rows[:size, :size], rows[:size, size:], rows[size:] = matrix, 0, 0
    return rows


@kernel
def _update_and_multiply(
    rows: View, state: _ReductionState, product: View, thread_index: Value, thread_count: Value
) -> None:
    """Update this thread's rows, and add their term of the product with u to ``product``.

    Diagonal blocks are stored in full. Each block to their right also represents its transpose.
    """
    width, group = detect_cpu().count_lanes(rows.dtype), get_tile_size() // 2
    first_row = (
        state.first_row[0] // (group * thread_count) * (group * thread_count) + thread_index * group
    )
    for block_start in loop(first_row, rows.shape[0], group * thread_count):
        row_scalars = [
            [splat(vector[block_start + row], rows.dtype, width) for vector in state[:3]]
            for row in range(group)
        ]
        sums = [Variable(splat(0, rows.dtype, width)) for _ in range(group)]
        diagonal_start = block_start // width * width
        for start, stop, is_mirrored in (
            (diagonal_start, diagonal_start + 1, False),
            (diagonal_start + width, rows.shape[0], True),
        ):
            for column in loop(start, stop, width):
                lanes = Lanes(column, width)
                v, w, u, total = (vector[lanes] for vector in (*state[:3], product))
                for row, (row_v, row_w, row_u) in enumerate(row_scalars):
                    elements = multiply_add(
                        row_v, w, multiply_add(row_w, v, rows[block_start + row, lanes])
                    )
                    rows[block_start + row, lanes] = elements
                    sums[row].value = multiply_add(elements, u, sums[row].value)
                    total = multiply_add(elements, row_u, total)
                if is_mirrored:
                    product[lanes] = total
        for row, total in enumerate(sums):
            product[block_start + row] += total.value.sum()


@kernel
def _reduce_kernel(
    rows: View,
    state: _ReductionState,
    products: View,
    result: View,
    min_parallel_size: Value,
    serial_call: Value,
    serial_arguments: Value,
    parallel_call: Value,
    parallel_arguments: Value,
) -> None:
    """Reduce ``rows`` in place, writing T's diagonal, off-diagonal and τ to the rows of ``result``.

    ``state.w`` is stored negated, so that the update only adds.
    """
    size, width, dtype = result.shape[1], detect_cpu().count_lanes(rows.dtype), rows.dtype
    v, w, u, _ = state

    def iter_trailing_lanes(row: Value) -> Any:
        return (Lanes(column, width) for column in loop(row // width * width, rows.shape[0], width))

    def mask_leading(row: Value, lanes: Lanes, vector: Value) -> Value:
        return select(lanes._replace(stop=row + 1).mask, 0.0, vector)

    for row in loop(0, size):
        squares, row_v, row_w = Variable(splat(0, np.float64, width)), v[row], w[row]
        for lanes in iter_trailing_lanes(row):
            elements = multiply_add(
                row_v, w[lanes], multiply_add(row_w, v[lanes], rows[row, lanes])
            )
            rows[row, lanes] = elements
            tail = mask_leading(row + 1, lanes, elements).astype(np.float64)
            squares.value = multiply_add(tail, tail, squares.value)
        head, tail_squares = rows[row, row + 1].astype(np.float64), squares.value.sum()
        # A tail that is negligible relative to any diagonal in range needs no reflector.
        needs_reflector = tail_squares > (1e-34 if dtype == np.float32 else 1e-280)
        norm = (head * head + tail_squares).sqrt()
        off_diagonal = select(needs_reflector, select(head > 0, 0 - norm, norm), head)
        tau = select(needs_reflector, 1 - head / off_diagonal, 0.0)
        scale = select(needs_reflector, 1 / (head - off_diagonal), 0.0)
        result[0, row], result[1, row], result[2, row] = rows[row, row], off_diagonal, tau
        for lanes in iter_trailing_lanes(row):
            rows[row, lanes] = u[lanes] = mask_leading(
                row + 1, lanes, rows[row, lanes] * scale.astype(dtype)
            )
        u[row + 1], v[row], w[row], state.first_row[0] = 1, 0, 0, row + 1

        is_parallel = size - row > min_parallel_size
        call_address(
            select(is_parallel, parallel_call, serial_call),
            select(is_parallel, parallel_arguments, serial_arguments),
        )

        dot = Variable(splat(0, dtype, width))
        for lanes in iter_trailing_lanes(row):
            total = Variable(splat(0, dtype, width))
            for thread_index in loop(0, products.shape[0]):
                total.value += products[thread_index, lanes]
                products[thread_index, lanes] = 0
            w[lanes] = product = mask_leading(row, lanes, total.value)
            dot.value = multiply_add(product, u[lanes], dot.value)
        half_dot = (tau * dot.value.sum() / 2).astype(dtype)
        for lanes in iter_trailing_lanes(row):
            w[lanes], v[lanes] = (half_dot * u[lanes] - w[lanes]) * tau.astype(dtype), u[lanes]


def apply_reflectors(rows: Array, taus: Array, vectors: Array) -> Array:
    """Return Q @ ``vectors``, where Q is the product of the reflectors in ``rows``."""
    size, count = vectors.shape
    rows, result = rows.astype(np.float64, copy=False), np.array(vectors, order="C")
    inner_products = allocate_aligned_zeros((round_up(size, get_tile_size()), get_tile_size()))
    _compute_reflector_products(rows, taus, inner_products)
    width = _BAND_VECTORS * get_tile_size()
    partitions = partition_range(
        count, size * size * count, MIN_JIT_PARTITION_WORK, get_tile_size()
    )
    run_parallel(
        [
            _apply_reflectors_kernel.bind(
                rows, inner_products, result[:, partition], allocate_aligned((size, width))
            )
            for partition in partitions
        ]
    )
    return result


@kernel
def _compute_reflector_products(rows: View, taus: View, out: View) -> None:
    """Write each reflector's inner products with the others of its group to ``out``.

    This first stores its implicit leading zeros and one in ``rows``. Its own entry in ``out`` gets
    τ = 2 / vᵀv, which is accurate in float64 even if v was computed in float32.
    """
    width = get_tile_size()
    for block_start in loop(0, out.shape[0], width):
        for row in loop(block_start, block_start + width):
            for column in loop(block_start, row + 1):
                rows[row, column] = 0
            with emit_if(row < taus.shape[0]):
                rows[row, row + 1] = 1
        for row in loop(block_start, block_start + width):
            sums = [Variable(splat(0, np.float64, width)) for _ in range(width)]
            for column in loop(block_start, out.shape[0], width):
                lanes = Lanes(column, width)
                for other, total in enumerate(sums):
                    total.value = multiply_add(
                        rows[row, lanes], rows[block_start + other, lanes], total.value
                    )
            for other, total in enumerate(sums):
                out[row, other] = total.value.sum()
            tau = Variable(0.0)
            with emit_if(row < taus.shape[0]):
                tau.value = select(taus[row] != 0, 2 / out[row, row - block_start], 0.0)
            out[row, row - block_start] = tau.value


@kernel
def _apply_reflectors_kernel(rows: View, inner_products: View, vectors: View, band: View) -> None:
    """Apply all reflectors to ``vectors``, by bands of columns and in groups, last group first."""
    width, size = get_tile_size(), vectors.shape[0]
    band_lanes = [Lanes(index * width, width) for index in range(_BAND_VECTORS)]
    for start in loop(0, vectors.shape[1], _BAND_VECTORS * width):
        columns = vectors[:, start:]
        for row in loop(0, size):
            for lanes in band_lanes:
                band[row, lanes] = columns[row, lanes._replace(stop=columns.shape[1])]
        for offset in loop(0, inner_products.shape[0], width):
            block_start = inner_products.shape[0] - width - offset
            sums = [
                [Variable(splat(0, np.float64, width)) for _ in band_lanes] for _ in range(width)
            ]
            for row in loop(block_start, size):
                elements = [band[row, lanes] for lanes in band_lanes]
                for index, totals in enumerate(sums):
                    for total, vector in zip(totals, elements, strict=True):
                        total.value = multiply_add(
                            rows[block_start + index, row], vector, total.value
                        )
            # Correct each dot product for the later reflectors of its group, which apply first.
            factors: dict[int, list[Value]] = {}
            for index in reversed(range(width)):
                dots = [total.value for total in sums[index]]
                for later, others in factors.items():
                    inner_product = inner_products[block_start + index, later]
                    dots = [
                        multiply_add(inner_product, *pair)
                        for pair in zip(others, dots, strict=True)
                    ]
                factors[index] = [
                    (0 - inner_products[block_start + index, index]) * dot for dot in dots
                ]
            for row in loop(block_start, size):
                elements = [band[row, lanes] for lanes in band_lanes]
                for index, others in factors.items():
                    entry = rows[block_start + index, row]
                    elements = [
                        multiply_add(entry, *pair) for pair in zip(others, elements, strict=True)
                    ]
                for lanes, vector in zip(band_lanes, elements, strict=True):
                    band[row, lanes] = vector
        for row in loop(0, size):
            for lanes in band_lanes:
                columns[row, lanes._replace(stop=columns.shape[1])] = band[row, lanes]


def compute_tridiagonal_eigenpairs(
    diagonal: Array, off_diagonal: Array, count: int, known_eigenvalues: Array | None
) -> tuple[Array, Array] | None:
    """Return up to ``count`` + 1 leading eigenvalues of T, and ``count`` eigenvectors.

    Return None if the eigenvalues are not positive or are too clustered, or on a zero pivot.
    ``known_eigenvalues`` has all the eigenvalues, if they are already computed.
    """
    size, off_diagonal = len(diagonal), np.concatenate([[0.0], off_diagonal, [0.0]])
    eigenvalue_count = min(count + 1, size)
    values = (
        _bisect_eigenvalues(diagonal, off_diagonal, eigenvalue_count)
        if known_eigenvalues is None
        else known_eigenvalues[:eigenvalue_count].copy()
    )
    if not (values[1:] < values[:-1] * (1 - _MIN_RELATIVE_GAP)).all() or not values[count - 1] > 0:
        return None
    vectors, calls = np.empty((size, count)), []
    width = 2 * get_tile_size()  # two registers hide the latency of division
    for partition in partition_range(count, 100 * vectors.size, MIN_JIT_PARTITION_WORK, width):
        workspace = allocate_aligned_zeros((3, size + 1, width))
        arguments = diagonal, off_diagonal, values[partition], workspace, vectors[:, partition]
        calls.append(_solve_twisted.bind(*arguments, width=width))
    run_parallel(calls)
    return (values, vectors) if np.isfinite(vectors).all() else None  # a pivot may be zero


def _bisect_eigenvalues(diagonal: Array, off_diagonal: Array, count: int) -> Array:
    """Return upper bounds on the top eigenvalues, to twelve digits. A nonpositive one gives ≈ 0."""
    upper_bound = float(diagonal.max() + 2 * np.abs(off_diagonal).max())  # by Gershgorin's theorem
    squares = np.maximum(off_diagonal * off_diagonal, _FLUSH_THRESHOLD**2)
    ranks = np.arange(float(count))
    values, width = np.empty(count), 4 * get_tile_size()
    run_parallel(
        [
            _bisect_kernel.bind(
                diagonal, squares, upper_bound, ranks[partition], values[partition], width=width
            )
            for partition in partition_range(
                count, 300 * count * len(diagonal), MIN_JIT_PARTITION_WORK, width
            )
        ]
    )
    return values


@kernel
def _bisect_kernel(
    diagonal: View, squares: View, upper_bound: Value, ranks: View, out: View, *, width: int
) -> None:
    """Bisect each eigenvalue's interval geometrically. T − xI has a positive pivot per λ > x."""
    for start in loop(0, out.shape[0], width):
        lanes = Lanes(start, width, out.shape[0])
        high = Variable(splat(upper_bound, np.float64, width))
        low = Variable(high.value * 2.0**-_SEARCH_BITS)
        for _ in loop(0, _BISECTION_STEPS):
            middle = (low.value * high.value).sqrt()
            pivot = Variable(splat(np.inf, np.float64, width))
            sturm_count = Variable(splat(0, np.float64, width))
            for row in loop(0, diagonal.shape[0]):
                pivot.value = diagonal[row] - middle - squares[row] / pivot.value
                sturm_count.value += select(pivot.value >= 0, 1.0, 0.0)
            is_below = sturm_count.value > ranks[lanes]
            low.value = select(is_below, middle, low.value)
            high.value = select(is_below, high.value, middle)
        out[lanes] = high.value


@kernel
def _solve_twisted(
    diagonal: View, off_diagonal: View, values: View, workspace: View, out: View, *, width: int
) -> None:
    """Fill each column of ``out`` with a unit eigenvector of T, and refine its eigenvalue.

    Eliminating T − λI from the top and from the bottom leaves one equation at the twist index, with
    coefficient γ. Twisting where |γ| is minimal and substituting outward from z = 1 there gives the
    vector in O(n) steps, with residual |γ|/‖z‖ (Fernando, 1997; Parlett and Dhillon, 1997).

    ``off_diagonal[i]`` couples rows i − 1 and i, and is zero at both ends.
    """
    size, lanes = diagonal.shape[0], Lanes(0, width)
    down, up, vector = workspace[0], workspace[1], workspace[2]

    def create_variable(number: float) -> Variable:
        return Variable(splat(number, np.float64, width))

    def flush_to_zero(entry: Value) -> Value:
        return select(abs(entry) < _FLUSH_THRESHOLD, 0.0, entry)

    for start in loop(0, out.shape[1], width):
        output_lanes = Lanes(start, width, out.shape[1])
        shift = Variable(select(output_lanes.mask, values[output_lanes], values[start]))
        squares = create_variable(0)
        for _ in loop(0, 2):  # the second iteration uses the Rayleigh quotient of the first
            # down[i] and up[i] are off_diagonal[i] divided by the pivots above and below it.
            above, below = create_variable(0), create_variable(0)
            for row in loop(0, size):
                last = size - 1 - row
                pivot = diagonal[row] - shift.value - off_diagonal[row] * above.value
                down[row + 1, lanes] = above.value = off_diagonal[row + 1] / pivot
                pivot = diagonal[last] - shift.value - off_diagonal[last + 1] * below.value
                up[last, lanes] = below.value = off_diagonal[last] / pivot

            min_gamma, twist = create_variable(np.inf), create_variable(0)
            for row in loop(0, size):
                gamma = diagonal[row] - shift.value - off_diagonal[row] * down[row, lanes]
                gamma -= off_diagonal[row + 1] * up[row + 1, lanes]
                is_smaller = abs(gamma) < abs(min_gamma.value)
                min_gamma.value = select(is_smaller, gamma, min_gamma.value)
                twist.value = select(is_smaller, row.astype(float), twist.value)

            entry, squares.value = create_variable(0), 0
            for step in loop(0, size):
                row = size - 1 - step
                outward = flush_to_zero(0 - down[row + 1, lanes] * entry.value)
                vector[row, lanes] = entry.value = select(twist.value == row, 1.0, outward)
            for row in loop(0, size):
                outward = flush_to_zero(0 - up[row, lanes] * entry.value)
                entry.value = select(twist.value < row, outward, vector[row, lanes])
                vector[row, lanes] = entry.value
                squares.value += entry.value * entry.value
            shift.value += min_gamma.value / squares.value

        values[output_lanes] = shift.value
        scale = 1 / squares.value.sqrt()
        for row in loop(0, size):
            out[row, output_lanes] = vector[row, lanes] * scale
