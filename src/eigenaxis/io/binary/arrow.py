"""The base class for tables with an Arrow schema, and the reader of Arrow IPC files."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from eigenaxis.backends.block import Array
from eigenaxis.errors import DataError, Message
from eigenaxis.io import ColumnKind
from eigenaxis.io.buffers import (
    list_pandas_index_fields,
    stack_columns,
    to_arrow_numbers,
    to_numpy_dtype,
    to_numpy_numbers,
    to_numpy_with_nan,
)
from eigenaxis.io.filesystem import ByteSource, build_file_error
from eigenaxis.io.identifiers import ID_START_VALUES, SAMPLE_ROWS
from eigenaxis.io.options import File
from eigenaxis.io.roles import ColumnRequest
from eigenaxis.io.table import Chunk, ChunkLoader, FileTable, get_chunk_elements, make_names_unique
from eigenaxis.io.text import find_numeric_text_error
from eigenaxis.runtime import threads

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())


_LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def get_storage_type(arrow_type: Any) -> Any:
    return arrow_type.storage_type if isinstance(arrow_type, pa.BaseExtensionType) else arrow_type


def convert_to_lists(column: Any) -> Any:
    """Return a column of numeric tensors or list views as plain lists, or None for other types."""
    if _get_item_type(column.type) is None:
        return None
    lists = _get_storage(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column)
    values, lengths = lists.flatten(), lists.value_lengths().fill_null(0).to_numpy()
    if isinstance(column.type, pa.FixedShapeTensorType):
        indices = np.arange(len(values)).reshape(-1, lists.type.list_size)
        values = values.take(indices[:, _list_items(column.type, indices.shape[1])].ravel())
    offsets = np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)
    return pa.LargeListArray.from_arrays(offsets, values, mask=lists.is_null())


@dataclass(frozen=True)
class FieldMap:
    """A map from table columns to Arrow fields. A numeric list field expands to several columns."""

    names: list[str]
    types: list[Any]
    field_indices: list[int]
    item_indices: list[int]
    """Each column's index within its field's lists."""
    list_lengths: dict[int, int]
    """The list length of each numeric list field."""
    period_dtypes: dict[int, str]
    """The pandas dtype of each field that stores periods as ordinals."""

    def get_dtype(self, columns: Sequence[int]) -> np.dtype[Any]:
        arrow_types = (self.types[self.field_indices[column]] for column in columns)
        narrow_floats = pa.float32(), pa.float16()
        is_single_precision = all(
            (_get_item_type(arrow_type) or arrow_type) in narrow_floats
            for arrow_type in arrow_types
        )
        return np.dtype(np.float32 if is_single_precision else np.float64)

    def list_required_fields(self, request: ColumnRequest) -> list[int]:
        columns = chain(request.numeric_columns, request.label_columns)
        return sorted({self.field_indices[column] for column in columns})

    def convert_field(self, field: int, array: Any, first_row: int) -> tuple[Array, Array | None]:
        """Return a field's values, with one row per table column, and their integer offset."""
        name, length = self.names[field], self.list_lengths.get(field)
        present = None
        if length is not None:
            array = _get_storage(array)
            lists = () if _has_uniform_length(array, length) else array.to_pylist()
            for row, items in enumerate(lists, first_row):
                if items is not None and len(items) != length:
                    raise DataError(
                        f'row {row}, column "{name}": the list has {len(items):,} numbers, '
                        f"and the first has {length:,}. All lists must have the same length."
                    )
            present = to_numpy_numbers(array.is_valid())[0] > 0 if array.null_count else None
            array = array.flatten()
        if to_numpy_dtype(array.type) is None:
            raise DataError(
                f'column "{name}" holds {array.type}, not numbers. Convert it, or leave it out.'
            )
        values, integer_offset = to_numpy_with_nan(array, length or 1)
        if present is not None:
            values, present_values = np.full((len(present), length or 1), np.nan), values
            values[present] = present_values
        return values.T, integer_offset

    def build_chunk(
        self, request: ColumnRequest, fields: Sequence[int], batch: Any, rows: range
    ) -> Chunk:
        """Return the requested columns of ``batch``, which contains ``fields`` for ``rows``."""
        batch_index = {field: index for index, field in enumerate(fields)}
        converted: dict[int, tuple[Array, Array | None]] = {}

        def convert_field(field: int) -> tuple[Array, Array | None]:
            if field not in converted:
                array = batch.column(batch_index[field])
                converted[field] = self.convert_field(field, array, rows.start)
            return converted[field]

        def extract_column(column: int) -> tuple[Array, float]:
            values, integer_offset = convert_field(self.field_indices[column])
            item = self.item_indices[column]
            return values[item], 0.0 if integer_offset is None else integer_offset[item]

        def extract_label(column: int) -> Any:
            if (field := self.field_indices[column]) in self.list_lengths:
                return to_arrow_numbers(np.add(*extract_column(column)))
            return _decode_label(batch.column(batch_index[field]), self.period_dtypes.get(field))

        labels, columns = list(map(extract_label, request.label_columns)), request.numeric_columns
        numeric_fields = [self.field_indices[column] for column in columns]
        arrow_type = self.types[numeric_fields[0]] if numeric_fields else None
        is_float = arrow_type in (pa.float64(), pa.float32())
        if is_float and all(self.types[field] == arrow_type for field in numeric_fields):
            if numeric_fields != fields:
                batch = batch.select([batch_index[field] for field in numeric_fields])
            return Chunk(stack_columns(batch), None, labels, rows)
        is_single_field = len(set(numeric_fields)) == 1
        if is_single_field and len(columns) == self.list_lengths.get(numeric_fields[0]):
            # The values of a single list field are already a row-major matrix.
            values, integer_offset = convert_field(numeric_fields[0])
            order = [self.item_indices[column] for column in columns]
            if order == sorted(order):
                return Chunk(values.T, integer_offset, labels, rows)
        values = np.empty((len(columns), len(rows)), self.get_dtype(columns))
        integer_offset = np.zeros(len(values))
        for index, column in enumerate(columns):
            values[index], integer_offset[index] = extract_column(column)
        return Chunk(values.T, integer_offset if integer_offset.any() else None, labels, rows)


class ArrowTable(FileTable):
    """A table that has an Arrow schema."""

    format_name: str

    def load_schema(self, byte_source: ByteSource, schema: Any, row_count: int) -> None:
        """Initialize the column names, kinds and field map from an Arrow schema."""
        self.byte_source, self.notes, self.kinds = byte_source, [], {}
        self.row_count = self.estimated_row_count = row_count
        pandas_columns = {
            entry.get("field_name"): entry
            for entry in (schema.pandas_metadata or {}).get("columns", ())
        }
        index_fields = list_pandas_index_fields(schema)
        names: list[str] = []
        field_map = self.field_map = FieldMap(schema.names, schema.types, [], [], {}, {})
        pairs = zip(field_map.names, field_map.types, strict=True)
        for index, (name, arrow_type) in enumerate(pairs):
            length, is_float = 0, pa.types.is_floating(arrow_type) and name not in pandas_columns
            if not is_float and _get_item_type(arrow_type) is not None and row_count:
                lists = _get_storage(self.read_field_head(index))
                length = next((len(entry) for entry in lists if entry.is_valid and len(entry)), 0)
            if length:
                field_map.list_lengths[index] = length
                names += [f"{name}[{item}]" for item in range(length)]
            else:
                metadata = pandas_columns.get(name, {})
                if not is_float and (kind := _infer_field_kind(schema.field(index), metadata)):
                    self.kinds[len(names)] = kind
                    if period_dtype := _get_period_dtype(metadata):
                        field_map.period_dtypes[index] = period_dtype
                elif self.is_empty(index):
                    self.kinds[len(names)] = "empty"
                names.append(name)
            field_map.field_indices.extend([index] * (length or 1))
            field_map.item_indices.extend(_list_items(arrow_type, length) if length else [0])
        self.column_count, self.read_seconds = len(names), row_count * len(names) * 6e-9
        unnamed_index = [0] if names[:1] == [""] and self.kinds.get(0) != "empty" else []
        named_indices = [names.index(name) for name in index_fields if name in names]
        self.index_columns = unnamed_index + named_indices
        self.names = make_names_unique(
            ["" if name == "__index_level_0__" else name for name in names]
        )

    def find_type_error(self, column: int) -> Message | None:
        if self.field_map.types[self.field_map.field_indices[column]] not in _TEXT_TYPES:
            return None
        cells = filter(None, self.read_sample(column))
        return find_numeric_text_error(self.get_column_name(column), cells)

    def read_sample(self, column: int, count: int = SAMPLE_ROWS) -> list[Any]:
        if self.field_map.field_indices[column] in self.field_map.list_lengths:
            return []
        with self.byte_source.translate_errors(self.format_name):
            cells = self.read_field_head(self.field_map.field_indices[column])[:count]
        cells = _get_storage(cells)
        # Dates may need pandas to become Python objects.
        if pa.types.is_temporal(cells.type):
            cells = cells.view(pa.int64() if cells.type.bit_width == 64 else pa.int32())
        return [] if pa.types.is_nested(cells.type) else cells.to_pylist()

    @abstractmethod
    def read_field_head(self, field: int) -> Any:
        """Return up to `SAMPLE_ROWS` leading values of a field as an Arrow array."""

    def is_empty(self, field: int) -> bool:
        return pa.types.is_null(self.field_map.types[field])

    def get_dtype(self, columns: Sequence[int]) -> np.dtype[Any]:
        return self.field_map.get_dtype(columns)

    def choose_chunk_rows(self, request: ColumnRequest) -> int:
        """Return the number of rows per chunk."""
        # Each column has a fixed overhead per chunk, so very short chunks are avoided.
        row_cost = max(len(request.numeric_columns) + 4 * len(request.label_columns), 1)
        chunk_elements = get_chunk_elements()
        return max(chunk_elements // row_cost, min(4 * chunk_elements // row_cost, 256), 1)


def open_arrow_file(byte_source: ByteSource) -> Any:
    byte_source.require_unchanged()
    return pa.OSFile(str(byte_source.path)) if byte_source.path else byte_source.open()


def serialize_batch(batch: Any) -> Array:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return np.frombuffer(sink.getvalue(), np.uint8)


def deserialize_batch(buffer: Array) -> Any:
    return pa.ipc.open_stream(pa.py_buffer(buffer)).read_next_batch()


class IpcTable(ArrowTable):
    """An Arrow IPC file, such as Feather, or an IPC stream, read one record batch at a time."""

    format_name = "Arrow"

    def __init__(self, byte_source: ByteSource, file: File) -> None:
        self.byte_source = byte_source
        with byte_source.translate_errors(self.format_name):
            reader = self._open_reader(open_arrow_file(byte_source))
            first_batch = next(filter(len, self._iter_batches()), None)
            self.first_batch: Any = first_batch
            has_footer = isinstance(reader, pa.ipc.RecordBatchFileReader)
            if has_footer:
                self._require_single_file()
            row_count = (
                sum(map(len, self._iter_batches([0]))) if has_footer else len(first_batch or ())
            )
            self.load_schema(byte_source, reader.schema, row_count)
        # Copy the first row, since a slice would keep the full batch in memory.
        self.first_row: Any = first_batch and deserialize_batch(serialize_batch(first_batch[:1]))
        self.first_batch = None
        if row_count and not has_footer:
            self.row_count = None
            row_bytes = 8 * self.column_count
            self.estimated_row_count = max(byte_source.known_size // row_bytes, row_count)

    def _require_single_file(self) -> None:
        """Raise for concatenated files, whose last footer has offsets into the first file."""
        with self.byte_source.open() as file:
            # Reading one field of the last batch seeks to it, so only what follows is searched.
            reader = self._open_reader(file)
            if reader.num_record_batches:
                reader = self._open_reader(file, [len(reader.schema) - 1])
                reader.get_batch(reader.num_record_batches - 1)
            self.byte_source.require_single_table(b"ARROW1ARROW1", file.tell())

    def _open_reader(self, source: Any, fields: Sequence[int] | None = None) -> Any:
        use_threads = threads.get_thread_count() > 1
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=use_threads)
        is_file = self.byte_source.read_head(6) == b"ARROW1"
        return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source, options=options)

    def _iter_batches(self, fields: Sequence[int] | None = None) -> Iterator[Any]:
        reader = self._open_reader(source := open_arrow_file(self.byte_source), fields)
        if is_file := isinstance(reader, pa.ipc.RecordBatchFileReader):
            reader = map(reader.get_batch, range(reader.num_record_batches))
        for batch in reader:
            batch.validate()
            yield batch
        if not is_file and source.read(1):
            raise build_file_error(
                self.byte_source.name,
                "has data after the end of its Arrow stream. "
                "Save each stream to a file of its own.",
            )

    def is_empty(self, field: int) -> bool:
        if not self.first_batch:
            return True
        batches = chain([self.first_batch.select([field])], self._iter_batches([field]))
        return all(batch.column(0).null_count == len(batch) for batch in batches)

    def has_id_start(self, column: int) -> bool:
        field = self.field_map.field_indices[column]
        return bool(self.first_row) and self.first_row.column(field)[0].as_py() in ID_START_VALUES

    def read_field_head(self, field: int) -> Any:
        if self.first_batch is None:
            return next(filter(len, self._iter_batches([field]))).column(0)[:SAMPLE_ROWS]
        return self.first_batch.column(field)[:SAMPLE_ROWS]

    def iter_loaders(self, request: ColumnRequest) -> Iterator[ChunkLoader]:
        fields = self.field_map.list_required_fields(request)
        chunk_rows, start = self.choose_chunk_rows(request), 0
        with self.byte_source.translate_errors(self.format_name):
            for batch in _resize_batches(self._iter_batches(fields), chunk_rows):
                rows = range(start, start := start + len(batch))
                read = partial(self.field_map.build_chunk, request, fields, batch, rows)
                yield ChunkLoader(read, min(start / self.estimated_row_count, 1.0))


def _get_storage(array: Any) -> Any:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def _get_item_type(arrow_type: Any) -> Any:
    """Return the type of the items of a list or tensor of numbers, and None for any other type."""
    arrow_type = get_storage_type(arrow_type)
    if isinstance(arrow_type, _LIST_TYPES) and to_numpy_dtype(arrow_type.value_type) is not None:
        return arrow_type.value_type
    return None


def _has_nested_numbers(arrow_type: Any) -> bool:
    arrow_type = get_storage_type(arrow_type)
    children = [arrow_type.field(index).type for index in range(arrow_type.num_fields)]
    return any(
        to_numpy_dtype(child) is not None or _has_nested_numbers(child) for child in children
    )


def _list_items(arrow_type: Any, length: int) -> Sequence[int]:
    """Return the storage index of each item of a list, or of a tensor in row-major order."""
    if isinstance(arrow_type, pa.FixedShapeTensorType) and arrow_type.permutation:
        indices = np.arange(length).reshape(arrow_type.shape)
        return indices.transpose(arrow_type.permutation).ravel().tolist()
    return range(length)


def _has_uniform_length(lists: Any, length: int) -> bool:
    if isinstance(lists.type, pa.FixedSizeListType):
        return True
    if isinstance(lists.type, pa.ListViewType | pa.LargeListViewType):
        return bool((to_numpy_numbers(lists.sizes)[0] == length).all())
    return bool((np.diff(to_numpy_numbers(lists.offsets)[0]) == length).all())


def _decode_label(array: Any, period: str | None) -> Any:
    """Return a label column with periods formatted as text and dictionaries decoded."""
    if period:
        import pandas as pd

        ordinals = _get_storage(array).fill_null(pd.NaT.value).to_numpy()
        periods = pd.PeriodIndex.from_ordinals(ordinals, freq=pd.PeriodDtype(period).freq)
        return pa.array(periods.astype(str).to_numpy(object), pa.large_string(), periods.isna())
    # Each chunk has a different dictionary, which one output file could not represent.
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def _get_period_dtype(pandas_metadata: dict[str, Any]) -> str | None:
    dtype = str(pandas_metadata.get("numpy_type"))
    return dtype if dtype.startswith("period") else None


def _infer_field_kind(field: Any, pandas_metadata: dict[str, Any]) -> ColumnKind | None:
    """Return a field's entry in `Schema.kinds`, or None for ordinary numeric data."""
    arrow_type = field.type
    # Until pandas registers its extension types, a period has the type of its ordinals.
    if (field.metadata or {}).get(b"ARROW:extension:name") == b"pandas.period":
        return "label"
    if _has_nested_numbers(arrow_type):
        return "nested"
    if to_numpy_dtype(arrow_type) is None or _get_period_dtype(pandas_metadata):
        return "label"
    if pandas_metadata.get("pandas_type") == "categorical" or pa.types.is_dictionary(arrow_type):
        return "category"
    return "boolean" if pa.types.is_boolean(arrow_type) else None


def _resize_batches(batches: Iterator[Any], chunk_rows: int) -> Iterator[Any]:
    """Split batches longer than ``chunk_rows``, and merge those under a quarter of it."""
    pending: list[Any] = []
    pending_rows = 0
    for batch in batches:
        for start in range(0, len(batch), chunk_rows):
            pending.append(batch[start : start + chunk_rows])
            pending_rows += len(pending[-1])
            if 4 * pending_rows >= chunk_rows:
                yield pending[0] if len(pending) == 1 else pa.concat_batches(pending)
                pending, pending_rows = [], 0
    if pending:
        yield pa.concat_batches(pending)
