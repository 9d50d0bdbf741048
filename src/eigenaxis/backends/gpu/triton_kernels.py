"""The Triton kernels. `products.FusedKernels` chooses their tiles and launches them.

Each reads a `products.Operand` A in its stored type and layout, and shifts it in registers, so that
no centred or widened copy of the data is written. A sum along the rows of A is divided into
slices, one program each, whose float64 partial sums are added afterwards in a fixed order.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _load_tile(matrix, rows, columns, DTYPE: tl.constexpr):
    """Return A[rows, columns] as ``DTYPE``, with zeros outside A. Shifts are in float64."""
    row_mask, column_mask = rows < matrix.row_count, columns < matrix.column_count
    mask = row_mask[:, None] & column_mask[None, :]
    offsets = rows[:, None] * matrix.row_stride + columns[None, :] * matrix.column_stride
    tile = tl.load(matrix.data + offsets, mask, 0.0)
    if tile.dtype.is_fp8():  # it converts to no wider type than this
        tile = tile.to(tl.float16)
    if matrix.row_origin is not None:
        tile = tl.where(mask, tile - tl.load(matrix.row_origin + rows, row_mask)[:, None], 0)
    if matrix.column_origin is not None:
        origin = tl.load(matrix.column_origin + columns, column_mask)
        tile = tl.where(mask, tile - origin[None, :], 0)
    if matrix.row_factors is not None:
        tile *= tl.load(matrix.row_factors + rows, row_mask, 0)[:, None]
    if matrix.column_factors is not None:
        tile *= tl.load(matrix.column_factors + columns, column_mask, 0)[None, :]
    tile = tile.to(DTYPE)
    if tl.float64 == DTYPE and matrix.data.dtype.element_ty.primitive_bitwidth < 32:
        # Triton 3.6 cannot compile a float64 product of values that it traces to a narrower load.
        # A sum over an axis of length 1 changes no value, and ends that trace.
        tile = tl.sum(tile[:, :, None], 2)
    return tile


@triton.jit
def _make_range(start, LENGTH: tl.constexpr):
    """Return 64-bit indices, since a matrix may have more than 2³¹ elements."""
    return start + tl.arange(0, LENGTH).to(tl.int64)


@triton.jit
def _get_tile_indices(index):
    """Return the row and column of a tile of the lower triangle, which is numbered row by row."""
    row = ((tl.sqrt(8.0 * index.to(tl.float64) + 2.0) - 1.0) / 2.0).to(tl.int64)
    return row, index - row * (row + 1) // 2


@triton.jit
def _add_tile(partial_sums, total, tile_row, tile_column, size, TILE: tl.constexpr):
    """Add a tile to this slice's triangle L, halved on the diagonal so that L + Lᵀ is the sum.

    L is padded to whole tiles.
    """
    size = tl.cdiv(size, TILE) * TILE
    rows, columns = _make_range(tile_row * TILE, TILE), _make_range(tile_column * TILE, TILE)
    pointers = partial_sums + (tl.program_id(1).to(tl.int64) * size + rows[:, None]) * size
    pointers += columns[None, :]
    total *= tl.where(tile_row == tile_column, 0.5, 1.0)
    tl.store(pointers, tl.load(pointers) + total)


@triton.jit(do_not_specialize=["slice_steps"])
def sum_moments(matrix, partial_sums, slice_steps, TILE: tl.constexpr, STEP: tl.constexpr):
    """Write Σⱼ Aᵢⱼ·column_factors[j] and Σⱼ Aᵢⱼ² to ``partial_sums[slice, 0:2, i]``."""
    rows = _make_range(tl.program_id(0) * TILE, TILE)
    slice_index = tl.program_id(1).to(tl.int64)
    first_moment = tl.zeros((TILE, STEP), tl.float64)
    second_moment = tl.zeros((TILE, STEP), tl.float64)
    for step in range(slice_steps):
        columns = _make_range((slice_index * slice_steps + step) * STEP, STEP)
        tile = _load_tile(matrix, rows, columns, tl.float64)
        second_moment += tile * tile
        if matrix.column_factors is not None:
            mask = columns < matrix.column_count
            tile *= tl.load(matrix.column_factors + columns, mask, 0)[None, :]
        first_moment += tile
    pointers = partial_sums + 2 * slice_index * matrix.row_count + rows
    tl.store(pointers, tl.sum(first_moment, 1), rows < matrix.row_count)
    tl.store(pointers + matrix.row_count, tl.sum(second_moment, 1), rows < matrix.row_count)


@triton.jit(do_not_specialize=["slice_steps"])
def add_float64_gram(matrix, partial_sums, slice_steps, TILE: tl.constexpr, STEP: tl.constexpr):
    """Add the lower triangle of AAᵀ to ``partial_sums[slice]``, in float64."""
    tile_row, tile_column = _get_tile_indices(tl.program_id(0))
    left_rows, right_rows = (
        _make_range(tile_row * TILE, TILE),
        _make_range(tile_column * TILE, TILE),
    )
    total = tl.zeros((TILE, TILE), tl.float64)
    for step in range(slice_steps):
        columns = _make_range((tl.program_id(1).to(tl.int64) * slice_steps + step) * STEP, STEP)
        left = _load_tile(matrix, left_rows, columns, tl.float64)
        right = _load_tile(matrix, right_rows, columns, tl.float64)
        total = tl.dot(left, tl.trans(right), total, out_dtype=tl.float64)
    _add_tile(partial_sums, total, tile_row, tile_column, matrix.row_count, TILE)


@triton.jit(do_not_specialize=["step_count"])
def split_planes(matrix, planes, step_count, TILE: tl.constexpr, STEP: tl.constexpr):
    """Write A as two float16 planes, high + low, which hold 22 bits of it.

    The layout is ``planes[row tile, step, high or low, TILE, STEP]``, padded with zeros.
    """
    step, tile_row = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, columns = _make_range(tile_row * TILE, TILE), _make_range(step * STEP, STEP)
    tile = _load_tile(matrix, rows, columns, tl.float32)
    high = tile.to(tl.float16)
    pointers = planes + (tile_row * step_count + step) * (2 * TILE * STEP)
    pointers += tl.arange(0, TILE)[:, None] * STEP + tl.arange(0, STEP)[None, :]
    tl.store(pointers, high)
    tl.store(pointers + TILE * STEP, (tile - high.to(tl.float32)).to(tl.float16))


@triton.jit(do_not_specialize=["size", "step_count", "slice_steps"])
def add_planes_gram(
    planes, partial_sums, size, step_count, slice_steps, TILE: tl.constexpr, STEP: tl.constexpr
):
    """Add the lower triangle of low·highᵀ + high·lowᵀ + high·highᵀ to ``partial_sums[slice]``."""
    tile_row, tile_column = _get_tile_indices(tl.program_id(0))
    first_step = tl.program_id(1) * slice_steps
    offsets = tl.arange(0, TILE)[:, None] * STEP + tl.arange(0, STEP)[None, :]
    left = planes + (tile_row * step_count + first_step) * (2 * TILE * STEP)
    right = planes + (tile_column * step_count + first_step) * (2 * TILE * STEP)
    total = tl.zeros((TILE, TILE), tl.float32)
    for _ in range(tl.minimum(slice_steps, step_count - first_step)):
        left_high, left_low = tl.load(left + offsets), tl.load(left + TILE * STEP + offsets)
        right_high, right_low = tl.load(right + offsets), tl.load(right + TILE * STEP + offsets)
        # A tensor core truncates its accumulator, which biases a long sum toward zero. So the
        # small products come first, and each step's sum leaves it for a rounded addition.
        product = tl.dot(left_low, tl.trans(right_high))
        product = tl.dot(left_high, tl.trans(right_low), product)
        total += tl.dot(left_high, tl.trans(right_high), product)
        left += 2 * TILE * STEP
        right += 2 * TILE * STEP
    _add_tile(partial_sums, total, tile_row, tile_column, size, TILE)


@triton.jit(do_not_specialize=["slice_steps"])
def multiply(
    left,
    right,
    bias,
    product,
    slice_steps,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Write left·right − bias to ``product[slice]``, in the arithmetic of ``right``'s type."""
    dtype: tl.constexpr = right.data.dtype.element_ty
    column_tiles = tl.cdiv(right.column_count, COLUMNS)
    rows = _make_range((tl.program_id(0) // column_tiles).to(tl.int64) * ROWS, ROWS)
    columns = _make_range(tl.program_id(0) % column_tiles * COLUMNS, COLUMNS)
    slice_index = tl.program_id(1).to(tl.int64)
    total = tl.zeros((ROWS, COLUMNS), dtype)
    for step in range(slice_steps):
        terms = _make_range((slice_index * slice_steps + step) * STEP, STEP)
        left_tile = _load_tile(left, rows, terms, dtype)
        right_tile = _load_tile(right, terms, columns, dtype)
        total = tl.dot(left_tile, right_tile, total, PRECISION, out_dtype=dtype)
    column_mask = columns < right.column_count
    if bias is not None:
        offset = tl.load(bias + columns, column_mask, 0)
        total -= tl.where(slice_index == 0, offset, 0).to(dtype)[None, :]
    pointers = product + (slice_index * left.row_count + rows[:, None]) * right.column_count
    mask = (rows[:, None] < left.row_count) & column_mask[None, :]
    tl.store(pointers + columns[None, :], total, mask)
