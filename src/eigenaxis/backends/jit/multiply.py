"""Products of the data with a matrix. The data is cast and shifted as it is loaded.

The tiled kernel keeps a block of the matrix in the L2 cache, and streams the rows through the L1
cache in small patches. The microkernel takes scalars from a patch and vectors from the matrix, so
the same code handles a transposed block.

That is efficient only if the matrix has enough columns to fill a register. With fewer, the thin
kernels vectorize along the data's contiguous axis instead, and copy nothing. A *line* is a row or a
column, whichever is contiguous, and there are two forms:

    dot:   out[line, j] += Σᵢ data[line, i] · vectors[j, i]
    axpy:  out[j, i]    += Σₗ data[l, i] · vectors[l, j]
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from eigenaxis.backends.block import Array, ScatterProduct
from eigenaxis.backends.dense import FLOAT32_SAFE_MAGNITUDE, is_float32_safe
from eigenaxis.backends.jit.language import (
    Lanes,
    Number,
    Value,
    Variable,
    View,
    emit_if,
    loop,
    minimum,
    multiply_add,
    select,
    splat,
)
from eigenaxis.backends.jit.loader import kernel
from eigenaxis.backends.jit.tile import (
    CACHE_LINE_BYTES,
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

# Terms per patch. More exceed the L1 cache, and fewer shorten the microkernel's inner loop.
_PATCH_TERMS = 256
# Padding that keeps the lines of a patch from mapping to the same cache set.
_PATCH_PADDING = 16
# Rows per patch for column-major data or short rows.
_PATCH_ROWS = 64
# A block of the matrix is at most this many vectors wide, and fills half of the L2 cache.
_BAND_VECTORS, _BLOCK_BYTES = 24, 3 << 17
# A band wider than this takes long enough to hide a prefetch of the next rows and their results.
_MIN_PREFETCH_VECTORS = 6

# On shorter lines, the horizontal sums take longer than the products.
_MIN_LINE_LENGTH = 96

# Elements of the vectors that stay in the L1 cache while all the lines are streamed.
_L1_VECTOR_ELEMENTS = 3072

# Bytes of rows that stay in the L2 cache between a projection and the transposed product.
_CHUNK_BYTES = 3 << 16

# The corresponding number of rows for column-major data.
_COLUMN_MAJOR_CHUNK_ROWS = 512

# Lines that are completed together, so that memory is read almost sequentially.
_BATCH_LINES = 48


class _Workspace(NamedTuple):
    """The buffers and sizes of one call."""

    patch: Any
    sums: Any
    """The results for the rows of a patch and one band of the matrix, padded to full tiles."""
    initial: Any
    """The initial value of each result row (the negated bias), padded to full vectors."""
    depth: Any
    """Terms in a block of the matrix."""
    prefetch_step: Any
    """Bytes of the next rows to prefetch per term."""


def count_sequential_additions(term_count: int) -> int:
    """Return the longest chain of additions in the tiled kernel's sum of ``term_count`` terms."""
    return _PATCH_TERMS + term_count // _PATCH_TERMS


def multiply_tiled(
    data: LazyMatrix, matrix: Array, bias: Array | None, out: Array, instruction: Instruction
) -> bool:
    """Write data @ matrix − bias to the contiguous array ``out``.

    Return False if ``matrix`` is outside the safe range of ``instruction``, or a result is not
    finite.
    """
    (row_count, term_count), is_row_major = data.shape, data.is_row_major
    panels, dtype = _pack_panels(matrix, instruction), instruction.dtype
    if panels is None:
        return False
    vector_count, _, width = panels.shape
    initial = np.zeros(vector_count * width, dtype)
    if bias is not None:
        with np.errstate(over="ignore"):
            initial[: len(bias)] = -bias

    band, patch_terms = min(vector_count, _BAND_VECTORS), min(term_count, _PATCH_TERMS)
    # For column-major data, a deeper block would exceed the hardware prefetcher's streams.
    patch_count = (
        _BLOCK_BYTES // (band * width * dtype.itemsize * _PATCH_TERMS) if is_row_major else 1
    )
    depth = max(patch_count, 1) * _PATCH_TERMS
    step = (
        min(round_up(4 * _PATCH_TERMS // patch_terms, get_tile_size()), _PATCH_ROWS)
        if is_row_major
        else _PATCH_ROWS
    )
    patch = (
        (step, round_up(patch_terms, width) + _PATCH_PADDING)
        if is_row_major
        else (patch_terms, step + _PATCH_PADDING)
    )
    # With this prefetch step, the next rows are in the cache when the last tile of these is done.
    is_sequential = (
        is_row_major
        and term_count <= depth
        and data.values.strides[0] < 2 * term_count * data.values.itemsize
    )
    prefetch_step = (
        get_tile_size() * data.values.strides[0] // (term_count * -(-band // 3)) + 1
        if is_sequential
        else None
    )

    calls = []
    work = data.values.size * (vector_count * width * dtype.itemsize / 8 + 8)
    for partition in partition_range(row_count, work, MIN_JIT_PARTITION_WORK, get_tile_size()):
        sums = allocate_aligned((step, band * width), dtype)
        workspace = _Workspace(
            allocate_aligned_zeros(patch, dtype), sums, initial, depth, prefetch_step
        )
        arguments = data.get_slice(partition), panels, workspace, out[partition]
        calls.append(
            _multiply_tiled_kernel.bind(
                *arguments, instruction=instruction, is_row_major=is_row_major
            )
        )
    return not run_parallel(calls)


def _pack_panels(matrix: Array, instruction: Instruction) -> Array | None:
    """Pack ``matrix`` as (vector, term, lane), or return None if it is unsafe in float32."""
    width = instruction.width
    panels = allocate_aligned((-(-matrix.shape[1] // width), len(matrix), width), instruction.dtype)
    if len(panels) > 1:
        partitions = partition_range(len(panels), 16 * matrix.size, MIN_JIT_PARTITION_WORK)
        tasks = [
            (matrix[:, partition.start * width :], panels[partition]) for partition in partitions
        ]
    else:
        partitions = partition_range(len(matrix), 16 * panels.size, MIN_JIT_PARTITION_WORK)
        tasks = [(matrix[partition], panels[:, partition]) for partition in partitions]
    is_extreme = run_parallel([_pack_panels_kernel.bind(*task, width=width) for task in tasks])
    return None if is_extreme and not is_float32_safe(matrix) else panels


@kernel
def _pack_panels_kernel(matrix: View, panels: View, *, width: int) -> Number:
    """Fill ``panels``. Return whether they are float32 with an element outside its safe range."""
    is_extreme = Variable(splat(0, bool, width))
    for start in loop(0, matrix.shape[0], _PATCH_ROWS):
        rows = matrix[start : start + _PATCH_ROWS]
        for lanes in iter_vectors(minimum(matrix.shape[1], panels.shape[0] * width), width):
            for row in loop(0, rows.shape[0]):
                vector = rows[row, lanes].astype(np.float64)
                vector = lanes.mask_to_zero(vector)
                panels[lanes.start // width, start + row, Lanes(0, width)] = vector
                if panels.dtype == np.float32:
                    magnitude = abs(vector)
                    is_extreme.value |= (magnitude > FLOAT32_SAFE_MAGNITUDE) | (
                        (magnitude < 1 / FLOAT32_SAFE_MAGNITUDE) & (magnitude > 0)
                    )
    return is_extreme.value.sum()


@kernel
def _multiply_tiled_kernel(
    data: LazyMatrix,
    panels: View,
    workspace: _Workspace,
    out: View,
    *,
    instruction: Instruction,
    is_row_major: bool,
) -> Number:
    """Write data @ panels plus the initial values to ``out``. Return whether any is non-finite."""
    width, step = instruction.width, workspace.sums.shape[0]
    is_nonfinite = Variable(splat(0, bool, width))
    for band in loop(0, panels.shape[0], _BAND_VECTORS):
        right = panels[band : band + _BAND_VECTORS]
        results = out[:, band * width : (band + _BAND_VECTORS) * width]
        for term in loop(0, data.shape[1], workspace.depth):
            for row in loop(0, data.shape[0], step):
                rows = data.get_slice(slice(row, row + step), slice(term, term + workspace.depth))
                target = results[row : row + step]
                with emit_if(term == 0):
                    _initialize_sums(
                        workspace.sums, workspace.initial[band * width :], right.shape[0], width
                    )
                with emit_if(term > 0):
                    _load_sums(target, workspace.sums, width)
                with emit_if(right.shape[0] > _MIN_PREFETCH_VECTORS):
                    _prefetch_rows(results[row + step : row + 2 * step])
                    if is_row_major and workspace.prefetch_step is None:
                        _prefetch_rows(
                            data.values[row + step : row + 2 * step, term : term + workspace.depth]
                        )
                prefetcher = (
                    None
                    if workspace.prefetch_step is None
                    else Prefetcher(data.values[row + step :], workspace.prefetch_step)
                )
                _add_products(
                    instruction, rows, right[:, term:], workspace, prefetcher, is_row_major
                )
                # A masked store is slow, so a vector may overrun into rows that are written later.
                is_single_pass = (panels.shape[0] <= _BAND_VECTORS) & (
                    data.shape[1] <= workspace.depth
                )
                _store_sums(
                    workspace.sums,
                    target,
                    is_single_pass & (row + step + width <= out.shape[0]),
                    is_nonfinite,
                )
    return is_nonfinite.value.sum()


def _prefetch_rows(rows: View) -> None:
    for row in loop(0, rows.shape[0]):
        for offset in loop(0, rows.shape[1] * rows.strides[1], CACHE_LINE_BYTES):
            rows[row].prefetch(offset, level=2)


def _initialize_sums(sums: View, initial: View, vector_count: Value, width: int) -> None:
    for lane in loop(0, vector_count * width, width):
        vector = initial[Lanes(lane, width)]
        for row in loop(0, sums.shape[0], get_tile_size()):
            for offset in range(get_tile_size()):
                sums[row + offset, Lanes(lane, width)] = vector


def _load_sums(results: View, sums: View, width: int) -> None:
    for row in loop(0, results.shape[0]):
        for lanes in iter_vectors(results.shape[1], width):
            sums[row, Lanes(lanes.start, width)] = results[row, lanes]


def _store_sums(sums: View, results: View, may_overrun: Value, is_nonfinite: Variable) -> None:
    width, count = is_nonfinite.value.width, results.shape[1]

    def store(row: Value, lanes: Lanes) -> None:
        results[row, lanes] = vector = sums[row, Lanes(lanes.start, width)].astype(results.dtype)
        is_nonfinite.value |= vector * 0 != 0

    with emit_if(may_overrun):
        for row in loop(0, results.shape[0]):
            for lane in loop(0, count, width):
                store(row, Lanes(lane, width))
    with emit_if(may_overrun ^ True):
        for row in loop(0, results.shape[0]):
            for lanes in iter_vectors(count, width):
                store(row, lanes)


def _add_products(
    instruction: Instruction,
    rows: LazyMatrix,
    right: View,
    workspace: _Workspace,
    prefetcher: Prefetcher | None,
    is_row_major: bool,
) -> None:
    """Add rows @ right to ``workspace.sums``, one patch of terms at a time."""
    width = instruction.width
    is_direct = is_row_major and rows.origin is None and rows.values.dtype == instruction.dtype
    for term in loop(0, rows.shape[1], _PATCH_TERMS):
        segment = rows.get_slice(slice(None), slice(term, term + _PATCH_TERMS))
        left = segment.values
        if not is_direct:
            stored = segment if is_row_major else segment.T
            patch = workspace.patch[: stored.shape[0], : stored.shape[1]]
            for line in loop(0, stored.shape[0]):
                for lanes in iter_vectors(stored.shape[1], width):
                    patch[line, Lanes(lanes.start, width)] = stored.load_vector(line, lanes)
                    if not prefetcher:
                        distance = _PATCH_TERMS if is_row_major else _PATCH_ROWS
                        stored.values[line, lanes.start + distance :].prefetch(level=2)
            left = patch if is_row_major else patch.T
        for row in loop(0, left.shape[0], get_tile_size()):
            lines = [row + offset for offset in range(get_tile_size())]
            if is_direct:  # a patch has spare rows for the last tile to read, but the data has none
                lines = [minimum(line, left.shape[0] - 1) for line in lines]
            operands = [left[line] for line in lines], right[:, term:]
            multiply_tile_row(
                instruction,
                *operands,
                workspace.sums[row:],
                prefetcher=prefetcher,
                is_scatter=False,
            )


def should_use_thin_kernel(data: LazyMatrix, count: int) -> bool:
    """Return whether the thin kernels apply and beat the tiled kernel for ``count`` vectors."""
    values = data.values if data.is_row_major else data.values.T
    is_contiguous = values.strides[1] == values.itemsize
    return 0 < count <= get_tile_size() and is_contiguous and values.shape[1] >= _MIN_LINE_LENGTH


def multiply_thin(data: LazyMatrix, matrix: Array) -> Array:
    """Return data @ matrix in float64."""
    row_count, count = data.shape[0], matrix.shape[1]
    partitions = partition_range(
        row_count, _estimate_thin_work(data, count), MIN_JIT_PARTITION_WORK, get_tile_size()
    )
    if data.is_row_major:
        out, vectors = np.zeros((row_count, count)), _transpose_to_contiguous(matrix)
        run_parallel(
            [
                _multiply_by_dots.bind(
                    data.get_slice(partition), vectors, out[partition], count=count
                )
                for partition in partitions
            ]
        )
        return out
    out = allocate_aligned_zeros((count, round_up(row_count, get_tile_size())))
    run_parallel(
        [
            _multiply_by_axpy.bind(
                data.get_slice(partition).T, matrix, out[:, partition.start :], count=count
            )
            for partition in partitions
        ]
    )
    return out[:, :row_count].T


def multiply_scatter_thin(
    data: LazyMatrix, matrix: Array, bias: Array | None, weights: Array | None
) -> ScatterProduct:
    """Implement `Block.multiply_scatter` in one pass, reusing each chunk of rows in the cache."""
    (row_count, column_count), count = data.shape, matrix.shape[1]
    partitions = partition_range(
        row_count, 2 * _estimate_thin_work(data, count), MIN_JIT_PARTITION_WORK, get_tile_size()
    )
    partial_sums, calls = np.zeros((len(partitions), count)), []
    if data.is_row_major:
        matrix = _transpose_to_contiguous(matrix)
        products = allocate_aligned_zeros(
            (len(partitions), count, round_up(column_count, get_tile_size()))
        )
        # Every line group size divides 12.
        step = round_up(_CHUNK_BYTES // (column_count * data.values.itemsize) + 1, 12)
    else:
        products = np.zeros((len(partitions), column_count, count))
        step = _COLUMN_MAJOR_CHUNK_ROWS
    for partition, product, score_sums in zip(partitions, products, partial_sums, strict=True):
        scores = allocate_aligned_zeros((count, round_up(step, get_tile_size())))
        partition_weights = None if weights is None else weights[partition]
        arguments = matrix, bias, partition_weights, product, score_sums, scores, step
        calls.append(
            _multiply_scatter_kernel.bind(
                data.get_slice(partition), *arguments, count=count, is_row_major=data.is_row_major
            )
        )
    run_parallel(calls)
    product = products.sum(axis=0) if len(partitions) > 1 else products[0]
    return ScatterProduct(
        product[:, :column_count].T if data.is_row_major else product, partial_sums.sum(axis=0)
    )


def _estimate_thin_work(data: LazyMatrix, count: int) -> int:
    return data.values.size * max(count, data.values.itemsize)


def _transpose_to_contiguous(matrix: Array) -> Array:
    """Return the columns of a matrix as contiguous rows, aligned if they have to be copied."""
    if matrix.strides[0] == matrix.itemsize:
        return matrix.T
    padded_length = round_up(len(matrix), get_tile_size())
    lines = allocate_aligned((matrix.shape[1], padded_length))[:, : len(matrix)]
    lines[...] = matrix.T
    return lines


def _iter_line_groups(
    data: LazyMatrix, count: int
) -> Iterator[tuple[Value, LazyMatrix, Value, list[Value]]]:
    """Emit loops over segments of the lines, and over groups of lines whose sums fit in registers.

    Yield the segment's start, its data, the group's first line, and the indices of all its lines.
    In the last group, the final line is repeated as padding.
    """
    group_size, segment_length = _compute_group_size(count), _L1_VECTOR_ELEMENTS // count // 64 * 64
    for start in loop(0, data.shape[1], segment_length):
        segment = data.get_slice(slice(None), slice(start, start + segment_length))
        for first_line in loop(0, data.shape[0], group_size):
            lines = [minimum(first_line + line, data.shape[0] - 1) for line in range(group_size)]
            yield start, segment, first_line, lines


def _compute_group_size(count: int) -> int:
    return min(3 * get_tile_size() // count, get_tile_size() // 2 + 2)


def _load_lines(
    data: LazyMatrix, lines: list[Value], lanes: Lanes, prefetch_lines: Number | None
) -> list[Value]:
    """Load one vector of each line, and prefetch the lines ``prefetch_lines`` further on."""
    vectors = [data.load_vector(line, lanes) for line in lines]
    if prefetch_lines is not None:
        for line in lines:
            data.values[line + prefetch_lines, lanes.start :].prefetch(level=2)
    return [lanes.mask_to_zero(vector) for vector in vectors]


def _add_dot_products(
    data: LazyMatrix, vectors: View, out: View, count: int, prefetch_lines: Number | None
) -> None:
    """Emit out[line, j] += Σᵢ data[line, i] · vectors[j, i], for j below ``count``."""
    width = get_tile_size()
    for start, segment, first_line, lines in _iter_line_groups(data, count):
        sums = [[Variable(splat(0, np.float64, width)) for _ in range(count)] for _ in lines]
        for lanes in iter_vectors(segment.shape[1], width):
            loaded = _load_lines(segment, lines, lanes, prefetch_lines)
            for index in range(count):
                vector = lanes.mask_to_zero(vectors[index, start:][lanes])
                for line_sums, line in zip(sums, loaded, strict=True):
                    line_sums[index].value = multiply_add(line, vector, line_sums[index].value)
        for offset, line_sums in enumerate(sums):
            with emit_if(first_line + offset < data.shape[0]):
                for index, total in enumerate(line_sums):
                    out[first_line + offset, index] += total.value.sum()


def _add_scaled_lines(
    data: LazyMatrix, vectors: View, out: View, count: int, prefetch_lines: Number | None
) -> None:
    """Emit out[j, i] += Σₗ data[l, i] · vectors[l, j], for j below ``count``."""
    width = get_tile_size()
    for start, segment, first_line, lines in _iter_line_groups(data, count):
        factors = [
            [
                splat(
                    select(first_line + index_in_group < data.shape[0], vectors[line, index], 0.0),
                    float,
                    width,
                )
                for index_in_group, line in enumerate(lines)
            ]
            for index in range(count)
        ]
        for lanes in iter_vectors(segment.shape[1], width):
            loaded = _load_lines(segment, lines, lanes, prefetch_lines)
            for index, line_factors in enumerate(factors):
                location = index, Lanes(start + lanes.start, width)
                total = out[location]
                for line, factor in zip(loaded, line_factors, strict=True):
                    total = multiply_add(line, factor, total)
                out[location] = total


@kernel
def _multiply_by_dots(data: LazyMatrix, vectors: View, out: View, *, count: int) -> None:
    for first_line in loop(0, data.shape[0], _BATCH_LINES):
        lines = data.get_slice(slice(first_line, first_line + _BATCH_LINES))
        _add_dot_products(lines, vectors, out[first_line:], count, _compute_group_size(count))


@kernel
def _multiply_by_axpy(data: LazyMatrix, vectors: View, out: View, *, count: int) -> None:
    for first_line in loop(0, data.shape[0], _BATCH_LINES):
        lines = data.get_slice(slice(first_line, first_line + _BATCH_LINES))
        _add_scaled_lines(lines, vectors[first_line:], out, count, _compute_group_size(count))


@kernel
def _multiply_scatter_kernel(
    rows: LazyMatrix,
    vectors: View,
    bias: View | None,
    weights: View | None,
    product: View,
    score_sums: View,
    scores: View,
    step: Value,
    *,
    count: int,
    is_row_major: bool,
) -> None:
    """Accumulate the two fields of a `ScatterProduct`, one chunk of ``step`` rows at a time."""
    width = get_tile_size()
    for start in loop(0, rows.shape[0], step):
        chunk = rows.get_slice(slice(start, start + step))
        for index in loop(0, count):
            for lane in loop(0, scores.shape[1], width):
                scores[index, Lanes(lane, width)] = 0
        if is_row_major:
            _add_dot_products(chunk, vectors, scores.T, count, None)
        else:
            _add_scaled_lines(chunk.T, vectors, scores, count, _compute_group_size(count))
        for index in loop(0, count):
            sums = Variable(splat(0, np.float64, width))
            for lanes in iter_vectors(chunk.shape[0], width):
                weighted = scores[index, lanes] - (bias[index] if bias else 0.0)
                weighted = weighted * weights[start:][lanes] if weights else weighted
                weighted = lanes.mask_to_zero(weighted)
                scores[index, Lanes(lanes.start, width)] = weighted
                sums.value += weighted
            score_sums[index] += sums.value.sum()
        if is_row_major:
            _add_scaled_lines(chunk, scores.T, product, count, step)
        else:
            _add_dot_products(chunk.T, scores, product, count, _compute_group_size(count))
