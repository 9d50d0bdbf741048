"""Conversions between Arrow and NumPy arrays. pyarrow's own would incur the import of pandas."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from eigenaxis.backends import split_integer_offset
from eigenaxis.backends.block import Array


def list_pandas_index_fields(schema: Any) -> list[str]:
    """Return the fields of an Arrow schema that pandas metadata marks as index columns."""
    declared = (schema.pandas_metadata or {}).get("index_columns", ())
    return [name for name in declared if name in schema.names]


def to_arrow_text(cells: Sequence[str]) -> Any:
    """Return strings as an Arrow array, with null for each empty string."""
    encoded = [cell.encode() for cell in cells]
    return wrap_utf8_buffer(b"".join(encoded), np.cumsum([0, *map(len, encoded)]))


def wrap_utf8_buffer(content: bytes, offsets: Array) -> Any:
    """Return the UTF-8 strings between int64 ``offsets`` as an Arrow array. Empty ones are null."""
    import pyarrow as pa

    buffers = list(map(pa.py_buffer, (_pack_bits(np.diff(offsets) > 0), offsets, content)))
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def to_arrow_numbers(values: Array) -> Any:
    """Return a one-dimensional NumPy array as an Arrow array, with null for NaN."""
    import pyarrow as pa

    data = _pack_bits(values) if values.dtype == bool else np.ascontiguousarray(values)
    buffers = [pa.py_buffer(_pack_bits(values == values)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def to_numpy_dtype(arrow_type: Any) -> np.dtype[Any] | None:
    """Return the NumPy dtype for a numeric Arrow type, or None for any other type."""
    import pyarrow as pa

    if pa.types.is_dictionary(arrow_type):
        return to_numpy_dtype(arrow_type.value_type)
    if pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type):
        type_code = "f" if pa.types.is_floating(arrow_type) else str(arrow_type)[0]
        return np.dtype(f"{type_code}{arrow_type.byte_width}")
    if pa.types.is_boolean(arrow_type):
        return np.dtype(np.uint8)
    is_float64 = pa.types.is_decimal(arrow_type) or pa.types.is_null(arrow_type)
    return np.dtype(np.float64) if is_float64 else None


def to_numpy_numbers(column: Any) -> tuple[Array, Array | None]:
    """Return a NumPy view of an Arrow array's values, and its null mask (None without nulls)."""
    import pyarrow as pa

    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    dtype = to_numpy_dtype(column.type)
    if column.type != (storage_type := pa.from_numpy_dtype(dtype)):
        column = column.cast(storage_type)
    validity, data = column.buffers()
    rows = slice(column.offset, column.offset + len(column))
    values = np.frombuffer(data or b"", dtype, rows.stop)[rows]
    if not column.null_count:
        return values, None
    bits = np.unpackbits(np.frombuffer(validity, np.uint8), count=rows.stop, bitorder="little")
    return values, bits[rows] == 0


def to_numpy_with_nan(column: Any, column_count: int = 1) -> tuple[Array, Array | None]:
    """Return an Arrow array as a matrix with NaN for null, and its integer offset or None.

    The offset is subtracted from 64-bit integers that float64 would otherwise round.
    """
    values, nulls = to_numpy_numbers(column)
    values, integer_offset = values.reshape(-1, column_count), None
    if values.dtype.kind in "iu" and values.itemsize == 8:
        if nulls is not None and not nulls.all():
            values = np.where(nulls.reshape(values.shape), values.flat[nulls.argmin()], values)
        values, integer_offset = split_integer_offset(values)
    if nulls is not None:
        values = np.where(nulls.reshape(values.shape), np.nan, values)
    return values, integer_offset


def stack_columns(batch: Any) -> Array:
    """Return a record batch of floats as a column-major matrix, with NaN for null."""
    return np.asarray(batch.to_tensor(null_to_nan=True, row_major=False))


def format_nested(column: Any) -> Any:
    """Convert a list or struct column, which is unhashable, to text. Others are unchanged."""
    import pyarrow as pa

    if not pa.types.is_nested(getattr(column.type, "storage_type", column.type)):
        return column
    texts = [None if cell is None else str(cell) for cell in column.to_pylist()]
    text = pa.array(texts, pa.large_string())
    return pa.chunked_array([text]) if isinstance(column, pa.ChunkedArray) else text


def convert_labels(labels: Any) -> Any:
    """Return an Arrow table of labels as a pandas frame of hashable values."""
    for index, name in enumerate(labels.column_names):
        labels = labels.set_column(index, name, format_nested(labels[index]))
    return labels.to_pandas()


def cast_to_text(column: Any) -> Any:
    """Return an Arrow array of any type as category names, with null for NaN."""
    import pyarrow as pa

    if pa.types.is_floating(column.type):
        values = to_numpy_with_nan(column)[0][:, 0]
        column = to_arrow_numbers(values)
        # Cast integral floats first, or a long id would be formatted with an exponent.
        if not (np.abs(values) >= 2**53).any() and not (values > np.floor(values)).any():
            column = column.cast(pa.int64())
    elif pa.types.is_timestamp(column.type):
        with suppress(pa.ArrowInvalid):  # raised if there are fractional seconds
            column = column.cast(pa.timestamp("s", column.type.tz))
    return format_nested(column).cast(pa.large_string())


def _pack_bits(flags: Array) -> Array:
    return np.packbits(flags, bitorder="little")
