"""Opening a table's part files: Hive partitions, column alignment by name, and transposition."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from eigenaxis.errors import (
    MAX_MESSAGE_NAMES,
    DataError,
    FileName,
    Keyword,
    Message,
    format_count,
    format_omitted,
)
from eigenaxis.io import Selection
from eigenaxis.io.binary import (
    UNLABELLED_AXIS,
    AxisMetadata,
    MatrixTable,
    apply_aliases,
    apply_tenx_sidecars,
    match_feature_ids,
)
from eigenaxis.io.binary.disk_matrix import DiskMatrix, SpillStore, StripMatrix
from eigenaxis.io.buffers import cast_to_text, to_arrow_text, wrap_utf8_buffer
from eigenaxis.io.filesystem import build_file_error, open_byte_source, report_progress
from eigenaxis.io.formats import open_table
from eigenaxis.io.identifiers import SAMPLE_ROWS
from eigenaxis.io.options import File, find_tenx_sidecars, scan_paths
from eigenaxis.io.roles import ColumnRequest, assign_roles
from eigenaxis.io.table import Chunk, ChunkLoader, FileTable, find_empty_rows, make_names_unique
from eigenaxis.io.text import parse_number
from eigenaxis.io.text.layout import LayoutTable, require_lines_in_range
from eigenaxis.runtime import threads


class Part(NamedTuple):
    """One opened file of a table."""

    table: FileTable
    missing_codes: list[float]
    """The numbers that denote a missing value."""


def open_parts(files: Sequence[File], selection: Selection) -> tuple[list[Part], Selection]:
    """Open all files, and return the non-empty parts and the selection for their columns."""
    numeric = [name for file in files for name in file.numeric]
    selection = replace(selection, numeric=[*selection.numeric, *numeric])
    parts: list[Part] = []
    consumed_names: set[str] = set()
    feature_ids = selection.feature_ids
    skipped: list[str] = []
    layout_tables: list[LayoutTable] = []
    requested = [selection.columns or (), selection.exclude, selection.numeric, selection.optional]
    for file in files:
        file = replace(file, numeric=list(map(str, selection.numeric)))
        paths, other_paths = scan_paths(file)
        skipped += map(str, other_paths)
        for path in paths if paths else (None,):
            byte_source = open_byte_source(path)
            with annotate_errors(byte_source.name if max(len(paths), len(files)) > 1 else ""):
                table = open_table(byte_source, file, parts[0].table if parts else None)
                if isinstance(table, LayoutTable):
                    layout_tables.append(table)
                table = _attach_tenx_names(table, file, path)
                if isinstance(table, MatrixTable):
                    apply_aliases(table, chain(*requested))
                feature_ids = feature_ids or table.feature_ids
                if feature_ids is not table.feature_ids:
                    match_feature_ids(table, feature_ids or {})
                parsed_codes = (
                    parse_number(token, table.decimal) or parse_number(token, ".")
                    for token in file.na
                )
                missing_codes = [float(parsed.value) for parsed in parsed_codes if parsed]
                if file.transpose:
                    table, used_names = transpose_table(table, selection)
                    consumed_names |= used_names
            if table.names and table.infers_roles and (keys := _parse_partition_keys(file, path)):
                table = _HivePartition(table, keys)
            parts.append(Part(table, missing_codes))
    require_lines_in_range(layout_tables)
    if consumed_names:
        selection = remove_consumed_names(selection, consumed_names)
    if not (nonempty_parts := [part for part in parts if part.table.row_count != 0]):
        raise build_file_error(parts[0].table.byte_source.name, "has no rows of data.")
    _infer_empty_column_kinds([part.table for part in nonempty_parts])
    empty_names = [part.table.byte_source.name for part in parts if part.table.row_count == 0]
    for reason, names in {"not recognised as data": skipped, "with no rows": empty_names}.items():
        if names:
            text = f"Left out {format_count(len(names), 'file')} {reason}: "
            nonempty_parts[0].table.notes.append(Message(text, _list_file_names(names), "."))
    return nonempty_parts, selection


@contextmanager
def annotate_errors(part_name: str) -> Iterator[None]:
    """Prefix any `DataError` with ``part_name``, unless that is empty or already in the message."""
    try:
        yield
    except DataError as error:
        if part_name and FileName(part_name) not in error.message.parts:
            error.args = (Message(FileName(part_name), ", ", error.message),)
        raise


def require_same_units(tables: Sequence[FileTable], requests: Sequence[ColumnRequest]) -> None:
    """Raise if a numeric column has different units in two parts."""
    if len(tables) == 1:
        return
    for columns in zip(*(request.numeric_columns for request in requests), strict=True):
        pairs = zip(tables, columns, strict=True)
        units = {table.get_column_unit(index): table for table, index in pairs}
        if len(explicit_units := list(filter(None, units))) > 1:
            first, second = (
                f'{unit} in "{units[unit].byte_source.name}"' for unit in explicit_units[:2]
            )
            raise DataError(
                f'column "{tables[0].get_column_name(columns[0])}" is in {first}, and in {second}. '
                "Convert them to one unit."
            )


def align_request(
    first: FileTable, part: FileTable, request: ColumnRequest, require_all_numeric: bool
) -> ColumnRequest:
    """Translate a request for columns of ``first`` to the column indices of ``part``, by name.

    Raise if a column is missing or, with ``require_all_numeric``, if ``part`` has an extra numeric
    column.
    """
    if part.names == first.names and part.column_count == first.column_count:
        return request
    quoted_names = f'"{part.byte_source.name}"', f'"{first.byte_source.name}"'
    if not (part.names and first.names):
        if part.column_count != first.column_count:
            raise DataError(
                f"{quoted_names[0]} has {part.column_count:,} columns, and {quoted_names[1]} has "
                f"{first.column_count:,}. Every part needs the same columns."
            )
        return request
    names, index_by_name = first.names, {name: column for column, name in enumerate(part.names)}
    requested = (names[index] for index in (*request.numeric_columns, *request.label_columns))
    missing_names = [name for name in requested if name not in index_by_name]
    first_names = set(names)
    extra_names = [
        name
        for name, index in (index_by_name.items() if require_all_numeric else ())
        if name not in first_names and part.kinds.get(index) in (None, "zero_padded")
    ]
    if mismatched := missing_names or extra_names:
        name_without, name_with = quoted_names if missing_names else quoted_names[::-1]
        count = f" ({len(mismatched):,} columns in all)" if len(mismatched) > 1 else ""
        raise DataError(
            f'{name_with} has a column "{mismatched[0]}", and {name_without} does not{count}. '
            "Name the columns that all parts share with ",
            Keyword("columns"),
            ".",
        )
    index_map = {
        index: index_by_name[name] for index, name in enumerate(names) if name in index_by_name
    }
    return ColumnRequest(
        [index_map[index] for index in request.numeric_columns],
        [index_map[index] for index in request.label_columns],
        frozenset(index_map[index] for index in request.numeric_labels if index in index_map),
        frozenset(index_map[index] for index in request.inferred_labels if index in index_map),
    )


def _list_file_names(names: Sequence[str]) -> Message:
    """Return the same text as `format_names`, with each name as a `FileName` part."""
    parts = [part for name in names[:MAX_MESSAGE_NAMES] for part in (", ", FileName(name))]
    return Message(*parts[1:], format_omitted(len(names) - MAX_MESSAGE_NAMES))


def _attach_tenx_names(table: FileTable, file: File, path: Path | None) -> FileTable:
    """Apply the sidecar files of a 10x directory. A matrix given by its own path is unchanged."""
    if not (path and isinstance(table, MatrixTable)) or ".mtx" in Path(file.path).name:
        return table
    sidecars = find_tenx_sidecars(path)
    return apply_tenx_sidecars(table, *sidecars) if sidecars else table


def _parse_partition_keys(file: File, path: Path | None) -> dict[str, str]:
    """Return the keys and values of Hive partition directories, such as ``year=2020/``."""
    if path is None:
        return {}
    input_directories = set(Path(file.path).parents) | {Path(file.path)}
    directories = [
        directory.name for directory in reversed(path.parents) if directory not in input_directories
    ]
    matches = filter(None, (re.fullmatch(r"([^=]+)=(.*)", directory) for directory in directories))
    keys = {unquote(match[1]): unquote(match[2]) for match in matches}
    return {key: value.replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in keys.items()}


class _HivePartition(FileTable):
    """A part with one more label column for each partition key that the file does not store."""

    def __init__(self, inner: FileTable, keys: dict[str, str]) -> None:
        self.inner, stored_names = inner, list(inner.names or ())
        self.values = [value.encode() for key, value in keys.items() if key not in stored_names]
        self.names = names = stored_names + [key for key in keys if key not in stored_names]
        self.column_count, self.index_columns = len(names), inner.index_columns
        self.kinds = inner.kinds | {names.index(key): "partition" for key in keys}
        self.byte_source, self.notes = inner.byte_source, inner.notes
        self.location_unit, self.read_seconds = inner.location_unit, inner.read_seconds
        self.row_count, self.estimated_row_count = inner.row_count, inner.estimated_row_count

    def read_sample(self, column: int, count: int = SAMPLE_ROWS) -> Sequence[Any]:
        is_key = self.kinds.get(column) == "partition"
        return () if is_key else self.inner.read_sample(column, count)

    def has_id_start(self, column: int) -> bool:
        return self.inner.has_id_start(column)

    def find_type_error(self, column: int) -> Message | None:
        return None if self.kinds.get(column) == "partition" else self.inner.find_type_error(column)

    def get_column_unit(self, column: int) -> str | None:
        return self.inner.get_column_unit(column) if column < self.inner.column_count else None

    def get_dtype(self, columns: Sequence[int]) -> np.dtype[Any]:
        if keys := [index for index in columns if index >= self.inner.column_count]:
            name = self.get_column_name(keys[0])
            raise DataError(f'Column "{name}" is a Hive partition key, so it cannot be fitted.')
        return self.inner.get_dtype(columns)

    def iter_loaders(self, request: ColumnRequest) -> Iterator[ChunkLoader]:
        labels = request.label_columns
        stored_labels = [index for index in labels if index < self.inner.column_count]
        for loader in self.inner.iter_loaders(replace(request, label_columns=stored_labels)):
            yield loader._replace(read=partial(self._read_with_keys, loader.read, labels))

    def _read_with_keys(self, read: Callable[[], Chunk], labels: Sequence[int]) -> Chunk:
        chunk = read()
        row_count = len(chunk.locations)
        for index, column in enumerate(labels):
            if column >= self.inner.column_count:
                value = self.values[column - self.inner.column_count]
                offsets = np.arange(row_count + 1) * len(value)
                chunk.labels.insert(index, wrap_utf8_buffer(value * row_count, offsets))
        return chunk


def _infer_empty_column_kinds(tables: Sequence[FileTable]) -> None:
    """Take the kind of each column that is empty in the first part from a later part."""
    first = tables[0]
    for column in [column for column, kind in first.kinds.items() if kind == "empty"]:
        for table in tables[1:]:
            index: int | None = column
            if first.names and table.names:
                name = first.names[column]
                index = table.names.index(name) if name in table.names else None
            if index is not None and index not in table.kinds:
                del first.kinds[column]
                break
            if index is not None and table.kinds[index] != "empty":
                first.kinds[column] = table.kinds[index]
                break


def transpose_table(table: FileTable, selection: Selection) -> tuple[FileTable, set[str]]:
    """Transpose a table, so that row labels become feature names and column names row labels.

    ``selection`` may name columns of the untransposed file. These names are applied here, and are
    returned as the second result, for `remove_consumed_names`.
    """
    if isinstance(table, MatrixTable):
        return table.transpose(), set()
    if table.row_count == 0:
        return table, set()
    file_selection = _select_file_columns(table, selection)
    assignment = assign_roles(table, file_selection)
    numeric_columns = assignment.request.numeric_columns
    roles = assignment.interpretation.roles.values()
    label_columns = [index for index, role in enumerate(roles) if role == "label"]
    name_columns = label_columns[:1] if assignment.id_index is None else [assignment.id_index]
    spill_store, byte_source = SpillStore(), table.byte_source

    def transpose_chunk(loader: ChunkLoader) -> tuple[DiskMatrix, Chunk, float, int]:
        chunk = loader.read()
        chunk = chunk.drop_rows(empty := find_empty_rows(chunk.values))
        strip = spill_store.store_matrix(_add_integer_offset(chunk).T)
        return strip, replace(chunk, values=None), loader.fraction_done, len(empty)

    strips, features, text_rows, empty_count = [], [], [], 0
    inferred = assignment.request.inferred_labels
    loaders = table.iter_loaders(
        ColumnRequest(numeric_columns, name_columns, inferred_labels=inferred)
    )
    for strip, chunk, fraction_done, count in threads.map_ordered(transpose_chunk, loaders):
        done_bytes = int(fraction_done * byte_source.known_size)
        report_progress("Transposing", done_bytes, byte_source.size)
        strips += [strip] if strip.shape[1] else []
        for names in chunk.labels:
            features += [name or "" for name in cast_to_text(names).to_pylist()]
        text_rows += chunk.text_rows
        empty_count += count
    if not strips or not numeric_columns:
        raise build_file_error(byte_source.name, "has no numbers to transpose.")

    if table.names:
        # The corner cell is the heading of the feature names, so it cannot name the sample index.
        text_rows.insert(0, ["sample", *(table.names[column] for column in numeric_columns)])
    label_names = make_names_unique([row[0] for row in text_rows])
    labels = {
        label_name: partial(to_arrow_text, row[1:])
        for label_name, row in zip(label_names, text_rows, strict=True)
    }
    rows = AxisMetadata(label_names[0] if table.names else None, labels)
    read_features = partial(to_arrow_text, features)
    columns = AxisMetadata("", {"": read_features}) if name_columns else UNLABELLED_AXIS
    result = MatrixTable(byte_source, StripMatrix.from_strips(strips), rows, columns)
    result.notes = [*table.notes, *assignment.interpretation.notes]
    for index in label_columns:
        if index not in name_columns and table.names:
            text = f'Column "{table.names[index]}" describes the features, and was left out.'
            result.notes.append(Message(text))
    if empty_count:
        text = f"Left out {format_count(empty_count, 'row')} with no numbers."
        result.notes.append(Message(text))
    id_names = () if file_selection.id is None else [file_selection.id]
    return result, set(map(str, chain(id_names, *_get_name_lists(file_selection))))


def _get_name_lists(selection: Selection) -> list[Sequence[Hashable]]:
    return [selection.columns or (), selection.exclude, selection.categorical, selection.numeric]


def _select_file_columns(table: FileTable, selection: Selection) -> Selection:
    """Return ``selection`` restricted to the names that are file columns and not row labels."""
    names = set(table.names or ())
    id = selection.id if selection.id is not None and str(selection.id) in names else None
    lists = _get_name_lists(selection)
    matched_names = names.intersection(map(str, chain(*lists)))
    if matched_names and (id_column := assign_roles(table, Selection(id=id)).id_index) is not None:
        for loader in table.iter_loaders(ColumnRequest((), [id_column])):
            names.difference_update(cast_to_text(loader.read().labels[0]).to_pylist())

    def filter_names(requested: Sequence[Hashable]) -> list[Hashable]:
        return [name for name in requested if str(name) in names]

    columns, exclude, categorical, numeric = map(filter_names, lists)
    return Selection(columns or None, exclude, id, categorical=categorical, numeric=numeric)


def remove_consumed_names(selection: Selection, consumed_names: set[str]) -> Selection:
    """Return ``selection`` without the names that `transpose_table` has applied."""

    def filter_names(requested: Sequence[Hashable]) -> list[Hashable]:
        return [name for name in requested if str(name) not in consumed_names]

    columns = filter_names(selection.columns or ()) or None
    return replace(
        selection,
        columns=columns,
        allowed_labels=selection.allowed_labels if columns else None,
        id=None if str(selection.id) in consumed_names else selection.id,
        exclude=filter_names(selection.exclude),
        categorical=filter_names(selection.categorical),
        numeric=filter_names(selection.numeric),
    )


def _add_integer_offset(chunk: Chunk) -> Any:
    """Return a chunk's values plus its integer offset, as int64 if that is exact.

    An offset applies to a column, so it cannot be retained through a transposition.
    """
    if chunk.integer_offset is None:
        return chunk.values
    if (chunk.values % 1 == 0).all() and (np.abs(chunk.values_with_offset) < 2.0**63).all():
        return chunk.values.astype(np.int64) + chunk.integer_offset.astype(np.int64)
    return chunk.values_with_offset
