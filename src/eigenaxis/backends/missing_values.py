"""Locating, filling and imputing the missing values of a block with NumPy."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from eigenaxis.backends.block import CHUNK_ELEMENTS, Array, Block
from eigenaxis.errors import AccuracyError, Keyword, Message

# Conjugate gradients stop at this ratio of the squared residual norm to its initial value.
CG_SQUARED_TOLERANCE = 1e-26

# Exact arithmetic needs one step per component. Many consecutive missing values in noise-free data
# give a condition number of up to 1e9, which needs up to about 100.
STEPS_PER_COMPONENT = 500

NOT_CONVERGED = Message(
    "The conditional means of a row's missing values did not converge. Pass ",
    Keyword("missing", "mean"),
    ", or leave out the rows with the most missing values.",
)


class MissingIndices(NamedTuple):
    """The row and column indices of a block's missing values, in row-major order."""

    rows: Array
    columns: Array


def find_missing(block: Block) -> MissingIndices:
    """Return the indices of the NaN elements of a dense or sparse block."""
    values = block.values
    if block.is_compressed:
        entries = np.flatnonzero(np.isnan(values.data))
        return MissingIndices(
            np.searchsorted(values.indptr, entries, "right") - 1, values.indices[entries]
        )
    flat_indices = np.flatnonzero(block.to_host(block.xp.isnan(values)))
    rows = flat_indices // block.shape[1]
    return MissingIndices(rows, flat_indices - rows * block.shape[1])


def fill_missing(block: Block, fill_values: Array) -> tuple[Block, Array]:
    """Implement `Block.fill_missing` with NumPy, for a dense or sparse block."""
    xp = block.xp
    if xp.any(xp.isinf(block.values.data if block.is_compressed else block.values)):
        block.require_finite(allow_missing=True)
    missing = find_missing(block)
    counts = np.bincount(missing.rows, minlength=block.shape[0])
    values = subtract_integer_offset(block, fill_values)[missing.columns]
    return _replace_missing(block, missing, values), counts


def impute_missing(
    block: Block,
    initial_fill: tuple[Block, Array],
    scores: Array,
    loadings: Array,
    fill_values: Array,
    scale: Array,
    tolerance: float,
) -> Block:
    """Implement `Block.impute_missing` with NumPy, for a dense or sparse block.

    This uses conjugate gradients. A row with m missing values needs at most m + 1 steps, and
    usually far fewer, whereas a factorization would cost O(r³) for r components.
    """
    missing, counts = find_missing(block), initial_fill[1]
    rows = np.flatnonzero(counts)
    offsets = _compute_missing_offsets(
        loadings, scores[rows], counts[rows], missing.columns, tolerance
    )
    means = subtract_integer_offset(block, fill_values)[missing.columns]
    values = means + offsets * scale[missing.columns]
    return _replace_missing(block, missing, values)


def clip_filled(block: Block, filled: Block, minima: Array) -> Block:
    """Clip the values of ``filled`` that are missing in ``block`` to the columns' ``minima``."""
    missing = find_missing(block)
    if block.is_compressed:
        values = filled.values.data[np.isnan(block.values.data)]
    else:
        values = filled.to_host(filled.values)[missing]
    bounds = subtract_integer_offset(block, minima)[missing.columns]
    if not (values < bounds).any():
        return filled
    return _replace_missing(block, missing, np.maximum(values, bounds))


def mask_rows(block: Block, row_mask: Array) -> Block:
    """Copy a floating-point block, with NaN in the stored elements of the rows in ``row_mask``."""
    if block.is_compressed:
        values = block.values.copy()
        values.data[np.repeat(row_mask, np.diff(values.indptr))] = np.nan
    else:
        values = np.array(block.to_host(block.values))
        values[row_mask] = np.nan
    return replace(block, values=block.to_device(values))


def subtract_integer_offset(block: Block, values: Array) -> Array:
    """Return per-column ``values`` relative to the block's integer offset, as its elements are."""
    return values if block.integer_offset is None else values - block.integer_offset


def get_filled_dtype(values: Array) -> type:
    """Return the dtype of a dense block after its missing values are filled."""
    return np.float32 if values.dtype == np.float32 else np.float64


def _replace_missing(block: Block, missing: MissingIndices, fill_values: Array) -> Block:
    """Return a copy of ``block`` with one of ``fill_values`` at each index in ``missing``."""
    if not missing.rows.size:
        return block
    if block.is_compressed:
        values = block.values.copy()
        values.data[np.isnan(values.data)] = fill_values
    else:
        values = block.to_host(block.values)
        values = np.array(values, get_filled_dtype(values), order="C")
        values.ravel()[missing.rows * block.shape[1] + missing.columns] = fill_values
    return replace(block, values=block.to_device(values))


def _compute_missing_offsets(
    loadings: Array, scores: Array, counts: Array, columns: Array, tolerance: float
) -> Array:
    """Return the element of Vt for each missing value, with V and t as in `Block.impute_missing`.

    ``counts`` has each row's number of missing values, and ``columns`` their column indices. Each
    chunk of rows is solved with only the rows of V for the columns that it lacks.
    """
    ends = np.append(0, np.cumsum(counts))
    step = max(CHUNK_ELEMENTS // 4 // int(np.count_nonzero(np.bincount(columns))), 64)
    offsets = np.empty(len(columns))
    for start, stop in pairwise([*range(0, len(counts), step), len(counts)]):
        span = slice(ends[start], ends[stop])
        is_used = np.bincount(columns[span], minlength=len(loadings)) > 0
        used_loadings = loadings[is_used]
        flat_indices = np.repeat(np.arange(stop - start) * len(used_loadings), counts[start:stop])
        flat_indices += (np.cumsum(is_used) - 1)[columns[span]]
        mask = np.zeros((stop - start, len(used_loadings)))
        mask.ravel()[flat_indices] = 1.0
        solution = _solve_conjugate_gradient(used_loadings, mask, scores[start:stop], tolerance)
        offsets[span] = (solution @ used_loadings.T).take(flat_indices)
    return offsets


def _solve_conjugate_gradient(loadings: Array, mask: Array, rhs: Array, tolerance: float) -> Array:
    """Solve (I − Vᵀ·diag(mask[i])·V) t = rhs[i] for all rows i, with two products per step."""
    solution, residual, direction = np.zeros_like(rhs), rhs.copy(), rhs.copy()
    squared_norms = np.vecdot(rhs, rhs)
    thresholds = np.maximum(CG_SQUARED_TOLERANCE * squared_norms, tolerance**2)
    masked, loadings_t = np.empty_like(mask), np.ascontiguousarray(loadings.T)
    for _ in range(STEPS_PER_COMPONENT * loadings.shape[1]):
        is_active = squared_norms > thresholds
        if not is_active.any():
            break
        np.matmul(direction, loadings_t, out=masked)
        masked *= mask
        product = direction - masked @ loadings
        curvatures = np.where(is_active, np.vecdot(direction, product), np.inf)
        step_size = (squared_norms / curvatures)[:, None]
        solution += step_size * direction
        residual -= step_size * product
        previous = np.where(is_active, squared_norms, np.inf)
        squared_norms = np.vecdot(residual, residual)
        direction = residual + (squared_norms / previous)[:, None] * direction
    if (squared_norms > thresholds).any():
        raise AccuracyError(NOT_CONVERGED)
    return solution
