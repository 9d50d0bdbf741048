"""Parquet files. Small row groups are read together, and large ones are streamed in batches."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from eigenaxis.io.binary.arrow import (
    ArrowTable,
    FieldMap,
    deserialize_batch,
    get_storage_type,
    open_arrow_file,
    serialize_batch,
)
from eigenaxis.io.binary.disk_matrix import SpillStore
from eigenaxis.io.filesystem import ByteSource, build_file_error
from eigenaxis.io.identifiers import ID_START_VALUES, SAMPLE_ROWS
from eigenaxis.io.options import File
from eigenaxis.io.roles import ColumnRequest
from eigenaxis.io.table import Chunk, ChunkLoader
from eigenaxis.runtime import limits, threads

# The reader's memory per open column: a compressed page, a decompressed page and a dictionary.
_COLUMN_BYTES = 4 << 20

# The maximum number of columns per read call. With more, decoder memory is not reused.
_MAX_OPEN_COLUMNS = 256


class ParquetTable(ArrowTable):
    """A Parquet file. Its row groups may be of any size."""

    format_name = "Parquet"

    def __init__(self, byte_source: ByteSource, file: File) -> None:
        with byte_source.translate_errors(self.format_name), _open_parquet(byte_source) as parquet:
            self.metadata, schema = parquet.metadata, parquet.schema_arrow
            if len(set(schema.names)) < len(schema):
                raise build_file_error(byte_source.name, "has two columns of one name. Rename one.")
            groups = map(self.metadata.row_group, range(parquet.num_row_groups))
            self.group_row_counts = [group.num_rows for group in groups]
            # The index of each field's first leaf column. A nested field has several leaves.
            self.leaf_starts: Sequence[int] = range(len(schema) + 1)
            if self.metadata.num_columns != len(schema):
                self.leaf_starts = [0, *accumulate(map(_count_leaves, schema.types))]
            if self.group_row_counts and len(schema):
                # After concatenation, the last footer's offsets point into the first file.
                group = self.metadata.row_group(len(self.group_row_counts) - 1)
                chunk = group.column(group.num_columns - 1)
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                byte_source.require_single_table(b"PAR1PAR1", start + chunk.total_compressed_size)
            self.load_schema(byte_source, schema, self.metadata.num_rows)

    def _get_statistics(self, group: int, field: int) -> Any:
        return self.metadata.row_group(group).column(self.leaf_starts[field]).statistics

    def has_id_start(self, column: int) -> bool:
        statistics = self._get_statistics(0, self.field_map.field_indices[column])
        if statistics and statistics.has_min_max and statistics.min not in ID_START_VALUES:
            return False
        return super().has_id_start(column)

    def read_field_head(self, field: int) -> Any:
        leaves, groups = _list_leaves(self.leaf_starts, [field]), range(len(self.group_row_counts))
        with _open_parquet(self.byte_source, self.metadata) as parquet:
            batches = parquet.iter_batches(SAMPLE_ROWS, groups, leaves, use_threads=False)
            return next(batches).column(0)

    def is_empty(self, field: int) -> bool:
        for group, row_count in enumerate(self.group_row_counts):
            statistics = self._get_statistics(group, field)
            if row_count and not (statistics and statistics.null_count == row_count):
                return super().is_empty(field)
        return True

    def iter_loaders(self, request: ColumnRequest) -> Iterator[ChunkLoader]:
        chunk_rows, total_rows = self.choose_chunk_rows(request), self.estimated_row_count
        reader = _RowGroupReader(
            self.byte_source, self.field_map, self.leaf_starts, request, self.metadata
        )
        fields = self.field_map.list_required_fields(request)
        build_chunk = partial(self.field_map.build_chunk, request, fields)
        groups: list[int] = []
        start = stop = 0
        for index, group_rows in enumerate(self.group_row_counts):
            groups.append(index)
            stop += group_rows
            next_group_rows = self.group_row_counts[index + 1] if stop < total_rows else chunk_rows
            if stop > start and stop - start + next_group_rows > chunk_rows:
                rows = range(start, stop)
                if len(rows) <= 2 * chunk_rows:
                    yield ChunkLoader(partial(reader.read_groups, groups, rows), stop / total_rows)
                else:
                    with self.byte_source.translate_errors(self.format_name):
                        for batch, batch_rows in reader.stream_groups(groups, rows, chunk_rows):
                            read = partial(build_chunk, batch, batch_rows)
                            yield ChunkLoader(read, batch_rows.stop / total_rows)
                groups, start = [], stop


@dataclass(frozen=True)
class _RowGroupReader:
    """Reads row groups of a Parquet file."""

    byte_source: ByteSource
    field_map: FieldMap
    leaf_starts: Sequence[int]
    request: ColumnRequest
    metadata: Any

    def read_groups(self, groups: list[int], rows: range) -> Chunk:
        """Read row groups as one chunk, in parallel over column subsets if there are many."""
        request, numeric_columns = self.request, self.request.numeric_columns
        with (
            self.byte_source.translate_errors("Parquet"),
            _open_parquet(self.byte_source, self.metadata, buffered=False) as parquet,
        ):

            def read_columns(subrequest: ColumnRequest) -> Chunk:
                fields = self.field_map.list_required_fields(subrequest)
                leaves = _list_leaves(self.leaf_starts, fields)
                table = parquet.read_row_groups(groups, leaves, use_threads=False)
                batch = table.combine_chunks().to_batches()[0]
                return self.field_map.build_chunk(subrequest, fields, batch, rows)

            if len(numeric_columns) <= _MAX_OPEN_COLUMNS or self.field_map.list_lengths:
                return read_columns(request)
            starts = range(0, len(numeric_columns), _MAX_OPEN_COLUMNS)
            subrequests = [
                ColumnRequest(numeric_columns[start : start + _MAX_OPEN_COLUMNS])
                for start in starts
            ]
            subrequests[0] = replace(request, numeric_columns=subrequests[0].numeric_columns)
            chunks = list(threads.map_ordered(read_columns, subrequests))
        values = np.concatenate([chunk.values.T for chunk in chunks]).T
        offsets = np.zeros(len(numeric_columns))
        for start, chunk in zip(starts, chunks, strict=True):
            if chunk.integer_offset is not None:
                offsets[start : start + _MAX_OPEN_COLUMNS] = chunk.integer_offset
        return Chunk(values, offsets if offsets.any() else None, chunks[0].labels, rows)

    def stream_groups(
        self, groups: list[int], rows: range, chunk_rows: int
    ) -> Iterator[tuple[Any, range]]:
        """Yield ``(batch, row_range)`` for large row groups, in batches of ``chunk_rows`` rows."""
        fields = self.field_map.list_required_fields(self.request)
        column_bytes = min(_COLUMN_BYTES, 24 * len(rows))
        max_fields = max(int(limits.get_memory_limit() / 16 / column_bytes), 1)
        field_groups = [
            fields[offset : offset + max_fields] for offset in range(0, len(fields), max_fields)
        ]
        # If not all fields can be open at once, every field group but the last is spilled first.
        spill_store = SpillStore()
        spilled = [
            [
                spill_store.store_array(serialize_batch(batch))
                for batch in self._iter_batches(groups, field_group, chunk_rows)
            ]
            for field_group in field_groups[:-1]
        ]
        start = rows.start
        for index, batch in enumerate(self._iter_batches(groups, field_groups[-1], chunk_rows)):
            batches = [*(deserialize_batch(buffers[index][:]) for buffers in spilled), batch]
            yield _concatenate_columns(batches), range(start, start + len(batch))
            start += len(batch)

    def _iter_batches(
        self, groups: list[int], fields: Sequence[int], chunk_rows: int
    ) -> Iterator[Any]:
        leaves = _list_leaves(self.leaf_starts, fields)
        with _open_parquet(self.byte_source, self.metadata) as parquet:
            use_threads = threads.get_thread_count() > 1
            yield from parquet.iter_batches(chunk_rows, groups, leaves, use_threads=use_threads)


def _open_parquet(byte_source: ByteSource, metadata: Any = None, buffered: bool = True) -> Any:
    # ParquetFile would rebuild its column name index on each open, which is slow for a wide table.
    reader, buffer_size = pq.ParquetReader(), 1 << 16 if buffered else 0
    reader.open(
        open_arrow_file(byte_source), metadata=metadata, buffer_size=buffer_size, pre_buffer=False
    )
    return closing(reader)


def _count_leaves(arrow_type: Any) -> int:
    arrow_type = get_storage_type(arrow_type)
    children = map(arrow_type.field, range(arrow_type.num_fields))
    return sum(_count_leaves(child.type) for child in children) or 1


def _list_leaves(starts: Sequence[int], fields: Sequence[int]) -> list[int]:
    return [leaf for index in fields for leaf in range(starts[index], starts[index + 1])]


def _concatenate_columns(batches: Sequence[Any]) -> Any:
    if len(batches) == 1:
        return batches[0]
    arrays = [array for batch in batches for array in batch.columns]
    return pa.RecordBatch.from_arrays(arrays, [""] * len(arrays))
