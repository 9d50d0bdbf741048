"""Validation of SciPy sparse input, selection of its block class, and products in its own format.

SciPy checks little more than the lengths of a matrix's arrays, and only at construction. Its
conversions and products, and the JIT kernels, then use the indices without bounds checks.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from eigenaxis.backends import jit
from eigenaxis.backends.block import Array
from eigenaxis.backends.dispatch import split_integer_offset
from eigenaxis.backends.sparse import SparseBlock, to_canonical_csr
from eigenaxis.errors import DataError
from eigenaxis.runtime import threads

# Indices per scan task. More exceed the cache, and fewer add Python overhead.
_SCAN_CHUNK_SIZE = 1 << 18

_DEFAULT_DESCRIPTION = "The sparse matrix"

# Below this many nonzeros, SciPy's kernels take about a millisecond or less.
_MIN_JIT_NONZEROS = 1 << 16


class _StructureError(Exception):
    """An inconsistency in the arrays. The message is a clause for `_build_data_error`."""


def to_validated_csr(matrix: Any, description: str = _DEFAULT_DESCRIPTION) -> sp.csr_array:
    """Return a 2D SciPy sparse matrix of any format as a canonical CSR array, or raise `DataError`.

    ``matrix`` is not modified, and a canonical CSR matrix shares its arrays with the result.
    ``description`` names the matrix at the start of the error message.
    """
    try:
        if matrix.format != "csr":
            _check_before_converting(matrix)
            matrix = matrix.tocsr()
        is_sorted = _check_compressed(matrix.data, matrix.indices, matrix.indptr, matrix.shape)
        rows = sp.csr_array(matrix)
    except (_StructureError, ValueError, OverflowError) as error:
        raise _build_data_error(description, error) from None
    # SciPy caches these flags, and does not invalidate them when the indices change.
    rows.has_sorted_indices = rows.has_canonical_format = is_sorted
    return to_canonical_csr(rows)


def check_indices(matrix: Any) -> bool:
    """Validate a CSR or CSC matrix without conversion. Return whether it is canonical CSC."""
    is_csc = matrix.format == "csc"
    shape, axis = (matrix.shape[::-1], "row") if is_csc else (matrix.shape, "column")
    try:
        return _check_compressed(matrix.data, matrix.indices, matrix.indptr, shape, axis, is_csc)
    except _StructureError as error:
        raise _build_data_error(_DEFAULT_DESCRIPTION, error) from None


def build_csr_from_compressed(
    data: Array,
    indices: Array,
    pointers: Array,
    shape: tuple[int, ...],
    description: str = _DEFAULT_DESCRIPTION,
) -> sp.csr_array:
    """Build a validated CSR array from CSR arrays, or from BSR arrays if ``data`` is 3D."""
    try:
        _require_integers(indices, pointers)  # SciPy would round them
        array_class = sp.bsr_array if data.ndim == 3 else sp.csr_array
        matrix = array_class((data, indices, pointers), shape=shape)
    except (_StructureError, ValueError) as error:
        raise _build_data_error(description, error) from None
    return to_validated_csr(matrix, description)


def build_csr_from_coordinates(
    data: Array,
    rows: Array,
    columns: Array,
    shape: tuple[int, ...],
    description: str = _DEFAULT_DESCRIPTION,
) -> sp.csr_array:
    """Build a validated CSR array from COO arrays."""
    try:
        _check_coordinates(data, rows, columns, shape)
    except _StructureError as error:
        raise _build_data_error(description, error) from None
    return to_validated_csr(sp.coo_array((data, (rows, columns)), shape=shape), description)


def _build_data_error(description: str, error: Exception) -> DataError:
    return DataError(
        description, f" is damaged: {error}. Check the shape and indices it was given."
    )


def _check_before_converting(matrix: Any) -> None:
    """Check what SciPy's conversion to CSR relies on. It checks a DOK matrix's keys itself."""
    row_count, column_count = matrix.shape
    if matrix.format == "csc":
        arrays = matrix.data, matrix.indices, matrix.indptr
        _check_compressed(*arrays, (column_count, row_count), "row", check_order=False)
    elif matrix.format == "bsr":
        block_shape = matrix.data.shape[1:]
        if (
            len(block_shape) != 2
            or 0 in block_shape
            or row_count % block_shape[0]
            or column_count % block_shape[1]
        ):
            raise _StructureError(
                f"blocks of shape {block_shape} do not tile its shape {matrix.shape}"
            )
        block_counts = (row_count // block_shape[0], column_count // block_shape[1])
        entries = matrix.data[:, 0, 0]
        _check_compressed(entries, matrix.indices, matrix.indptr, block_counts, "block column")
    elif matrix.format == "coo":
        _check_coordinates(matrix.data, matrix.row, matrix.col, matrix.shape)
    elif matrix.format == "dia":
        _require_integers(matrix.offsets)
        offsets = matrix.offsets
        if matrix.data.ndim != 2 or not len(matrix.data) == len(offsets) == len(set(offsets)):
            raise _StructureError("it does not have one distinct offset for each diagonal")
    elif matrix.format == "lil":
        lengths = list(map(len, matrix.rows))
        if len(lengths) != row_count or lengths != list(map(len, matrix.data)):
            raise _StructureError("its rows do not have one index for each value")


def _check_coordinates(data: Array, rows: Array, columns: Array, shape: tuple[int, ...]) -> None:
    _require_integers(rows, columns)
    if not data.shape == rows.shape == columns.shape:
        raise _StructureError("it does not have one row and one column for each value")
    _scan_indices(rows, shape[0], "row")
    _scan_indices(columns, shape[1], "column")


def _check_compressed(
    data: Array,
    indices: Array,
    pointers: Array,
    shape: tuple[int, ...],
    axis: str = "column",
    check_order: bool = True,
) -> bool:
    """Validate CSR arrays. With ``check_order``, return whether each row's indices increase."""
    _require_integers(indices, pointers)
    if data.shape != indices.shape:
        raise _StructureError(f"it has {data.size:,} values and {indices.size:,} indices")
    if len(pointers) != shape[0] + 1:
        raise _StructureError(f"it has {len(pointers):,} index pointers, not {shape[0] + 1:,}")
    if pointers[0] != 0 or pointers[-1] > len(indices) or (pointers[1:] < pointers[:-1]).any():
        raise _StructureError(
            f"its index pointers do not increase from 0 to its {len(indices):,} values"
        )
    return _scan_indices(indices[: pointers[-1]], shape[1], axis, pointers if check_order else None)


def _scan_indices(indices: Array, length: int, axis: str, pointers: Array | None = None) -> bool:
    """Check that every index is in ``range(length)``.

    Given the row ``pointers``, also return whether the indices strictly increase within each row.
    """
    # Viewed as unsigned, a negative index is too large, so one comparison checks both bounds.
    unsigned = indices.view(indices.dtype.str.replace("i", "u"))
    bound = min(length, np.iinfo(indices.dtype).max + 1)

    def scan_chunk(start: int) -> bool:
        chunk = unsigned[start : start + _SCAN_CHUNK_SIZE + 1]
        if chunk.max() >= bound:
            index = indices[start + np.argmax(chunk >= bound)]
            raise _StructureError(f"it has {length:,} {axis}s, and a value in {axis} {index}")
        if pointers is None:
            return False
        bounds = np.array([start + 1, start + len(chunk)], pointers.dtype)
        low, high = pointers.searchsorted(bounds).tolist()
        is_increasing = chunk[1:] > chunk[:-1]
        is_increasing[np.subtract(pointers[low:high], start + 1, dtype=np.intp)] = True
        return bool(is_increasing.all())

    return all(threads.map_parallel(scan_chunk, range(0, len(indices), _SCAN_CHUNK_SIZE)))


def _require_integers(*arrays: Array) -> None:
    if any(array.ndim != 1 or array.dtype.kind not in "iu" for array in arrays):
        raise _StructureError("its indices are not vectors of integers")


def select_sparse_block_class(rows: Any) -> type[SparseBlock]:
    """Return `JitSparseBlock` if ``rows`` is large enough and supported, else `SparseBlock`."""
    if rows.nnz < _MIN_JIT_NONZEROS or rows.dtype.itemsize > 8 or not jit.is_enabled():
        return SparseBlock
    from eigenaxis.backends.jit.sparse import JitSparseBlock

    return JitSparseBlock


def _multiply_with_scipy(matrix: Any, right: Array, bias: Array) -> Array:
    scores = matrix @ right
    scores -= bias
    return scores.astype(matrix.dtype, copy=False)


def multiply_compressed(matrix: Any, right: Array, bias: Array, is_sorted: bool) -> Array:
    """Return matrix @ right − bias for CSR or CSC with validated indices, with no conversion.

    The product is linear in the entries, so unsorted indices and duplicates are allowed.
    ``is_sorted`` enables the JIT kernel for CSC.
    """
    block_class = select_sparse_block_class(matrix)
    if matrix.format == "csr":
        return block_class(matrix).project(None, right, bias, matrix.dtype)
    if block_class is SparseBlock or not is_sorted:
        return _multiply_with_scipy(matrix, right, bias)
    from eigenaxis.backends.jit.sparse import multiply_csc

    return jit.with_fallback(_multiply_with_scipy)(multiply_csc)(matrix, right, bias)


def split_sparse_offset(rows: sp.csr_array) -> tuple[sp.csr_array, Array | None]:
    """Apply `split_integer_offset` to the columns that have no implicit zeros.

    In any other column, the distance from zero is far larger than the conversion error.
    """
    first_row = slice(rows.indptr[min(rows.shape[0], 1)])
    if split_integer_offset(rows.data[None, first_row])[1] is None:
        return rows, None
    is_full = np.bincount(rows.indices, minlength=rows.shape[1]) == rows.shape[0]
    entries = is_full[rows.indices]
    data = rows.data.astype(np.float64)
    offset = np.zeros(len(is_full))
    deltas, full_offset = split_integer_offset(rows.data[entries].reshape(rows.shape[0], -1))
    data[entries], offset[is_full] = deltas.ravel(), 0.0 if full_offset is None else full_offset
    return sp.csr_array((data, rows.indices, rows.indptr), shape=rows.shape), offset
