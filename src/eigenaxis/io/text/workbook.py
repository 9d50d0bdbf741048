"""Spreadsheet files. The layout is inferred as for text, and declared cell types take priority."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import fastexcel
import numpy as np
import pyarrow as pa

from eigenaxis.backends.block import Array
from eigenaxis.errors import DataError, Message, format_names
from eigenaxis.io.buffers import (
    cast_to_text,
    to_arrow_numbers,
    to_arrow_text,
    to_numpy_numbers,
    to_numpy_with_nan,
)
from eigenaxis.io.filesystem import ByteSource, build_file_error
from eigenaxis.io.options import File, make_file_keyword
from eigenaxis.io.roles import ColumnRequest
from eigenaxis.io.table import Chunk, ChunkLoader
from eigenaxis.io.text import detect_decimal_mark
from eigenaxis.io.text.delimited import HEAD_CELLS, take_head_rows
from eigenaxis.io.text.dialect import Row
from eigenaxis.io.text.footer import EDGE_ROWS, drop_footnotes, drop_summaries
from eigenaxis.io.text.layout import LayoutTable, infer_layout
from eigenaxis.io.text.parser import (
    find_text_rows,
    list_unconfirmed_columns,
    parse_column,
    require_no_arrow_numbers,
    to_arrow_label,
    to_stripped_strings,
)
from eigenaxis.runtime import limits, threads

_FORMAT_NAME = "a workbook"


def open_workbook(byte_source: ByteSource, file: File) -> SheetTable:
    """Open ``file.sheet``, or else the first sheet with numeric data, preferring visible ones."""
    # Loaded cells take roughly 100 times the size of the compressed file.
    byte_count = 60 * byte_source.known_size
    limits.require_memory(byte_count, "This workbook", "Save the sheet as a CSV file.")
    with byte_source.translate_errors(_FORMAT_NAME), byte_source.open() as raw:
        content = raw.read()
        if content.startswith(b"PK"):
            members = zipfile.ZipFile(raw).namelist()
            if not any(name.startswith(("xl/", "content.xml")) for name in members):
                raise build_file_error(
                    byte_source.name, "is a zip archive. Unpack the table first."
                )
        sheets = fastexcel.read_excel(content).sheet_names
        if not sheets:
            raise ValueError("it has no sheets")
    if file.sheet is not None:
        sheet = _resolve_sheet_name(byte_source, sheets, file.sheet)
        return SheetTable(byte_source, file, content, sheet)
    tables: list[SheetTable | DataError] = []
    for sheet in sheets:
        tables.append(table := _try_open_sheet(byte_source, file, content, sheet))
        if _rank_sheet(table) == 0:
            break
    best = min(tables, key=_rank_sheet)
    if isinstance(best, DataError):
        raise best
    if len(sheets) > 1:
        text = f'Of {len(sheets)} sheets, "{best.sheet}" was read. Pass '
        best.layout.add_note(Message(text, make_file_keyword("sheet"), " for another."))
    return best


def _try_open_sheet(
    byte_source: ByteSource, file: File, content: bytes, sheet: str
) -> SheetTable | DataError:
    """Open a sheet. An error in a hidden sheet is returned, so that others can be tried."""
    try:
        return SheetTable(byte_source, file, content, sheet)
    except DataError as error:
        with byte_source.translate_errors(_FORMAT_NAME):
            if fastexcel.read_excel(content).load_sheet(sheet, n_rows=0).visible == "visible":
                raise
        return error


def _rank_sheet(table: SheetTable | DataError) -> int:
    """Return 0 for a visible sheet, 1 for a hidden one, 2 for an error, 3 for no numeric data."""
    if isinstance(table, DataError):
        return 2
    nonnumeric_count = sum(kind in ("label", "empty") for kind in table.kinds.values())
    return 3 if nonnumeric_count == table.column_count else int(table.is_hidden)


def _resolve_sheet_name(byte_source: ByteSource, sheets: list[str], requested: str | int) -> str:
    """Return the sheet name for ``requested``, which is a name or a 1-based position."""
    if requested in sheets:
        return str(requested)
    if str(requested).isdecimal() and 1 <= int(requested) <= len(sheets):
        return sheets[int(requested) - 1]
    problem = f'has no sheet "{requested}". Pass '
    raise build_file_error(
        byte_source.name,
        problem,
        make_file_keyword("sheet"),
        f" with one of {format_names(sheets)}.",
    )


class SheetTable(LayoutTable):
    """One sheet, loaded into memory.

    fastexcel gives a column one type, and each load parses the sheet again. One load suffices if
    every column has a single type below the first row. Otherwise the cells are loaded as text,
    which rounds numbers to nine decimals, and mixed columns are loaded again as numbers.
    """

    def __init__(self, byte_source: ByteSource, file: File, content: bytes, sheet: str) -> None:
        self.byte_source, self.sheet, self.is_hidden = byte_source, sheet, False

        def load_sheet(dtypes: Any, header_row: int | None = None) -> Any:
            options: Any = {"header_row": header_row, "skip_rows": 0, "schema_sample_rows": None}
            with byte_source.translate_errors(_FORMAT_NAME):
                cells = fastexcel.read_excel(content).load_sheet(sheet, dtypes=dtypes, **options)
                self.is_hidden = cells.visible != "visible"
                return cells.to_arrow()

        self.cells: list[Any] = []
        with suppress(DataError):  # some combinations of cell types have no common type
            self.cells = _split_header_cells(load_sheet(None, header_row=0))
        has_typed_columns = bool(self.cells)
        while True:
            if not has_typed_columns:
                self.cells = [(None, column) for column in load_sheet("string").columns]
            self.sheet_row_count = len(self.cells[0][1]) + has_typed_columns if self.cells else 0
            first_row = min(file.skip or 0, self.sheet_row_count)
            row_indices = range(first_row, self.sheet_row_count)
            rows = take_head_rows(self._iter_rows(row_indices), HEAD_CELLS)
            layout = infer_layout(rows, file, self.location_unit, ".")
            if layout.data_line != 1 or not has_typed_columns:
                break
            # The first row is data, and loading it as names rounded its numbers.
            has_typed_columns = False

        # The value of each cell that is typed as a number, and NaN for any other.
        self.values: dict[int, Array] = {
            index: np.append(np.nan, to_numpy_with_nan(cells)[0])
            for index, (_, cells) in enumerate(self.cells)
            if pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type)
        }
        self.set_layout(layout, rows)
        self._classify_empty_columns()
        untyped = (index for index in range(self.column_count) if index not in self.values)
        if mixed := [index for index in untyped if self.kinds.get(index) in (None, "zero_padded")]:
            floats, booleans = threads.map_ordered(load_sheet, ("float", "boolean"))
            self._load_mixed_columns(mixed, floats.columns, booleans.columns)

        tail = list(self._iter_rows(row_indices[-EDGE_ROWS:]))
        drop_footnotes(layout, tail)
        drop_summaries(layout, tail, True, self._read_columns)
        drop_summaries(layout, rows, False, self._read_columns)
        layout.require_unambiguous()
        if self.column_count:
            self.estimated_row_count = self.sheet_row_count - layout.data_line + 1
        self.row_count = None if self.estimated_row_count > 0 else 0

    def has_line(self, line: int) -> bool:
        return line <= self.sheet_row_count

    def _read_text(self, column: int, row_indices: Array) -> Any:
        """Return the cells of a column at sorted ``row_indices`` as an Arrow string array."""
        name, cells = self.cells[column]
        if name is None:
            return cells.take(to_arrow_numbers(row_indices))
        text = cast_to_text(cells.take(to_arrow_numbers(row_indices[row_indices > 0] - 1)))
        has_first_row = len(text) < len(row_indices)
        return pa.concat_arrays([to_arrow_text([name]), text]) if has_first_row else text

    def _read_strings(self, column: int, row_indices: Array) -> list[str]:
        """Return `_read_text` as a list. Python formats a few floats faster than Arrow does."""
        name, cells = self.cells[column]
        if name is None or cells.type != pa.float64() or cells.null_count:
            return to_stripped_strings(self._read_text(column, row_indices))
        values = to_numpy_numbers(cells)[0][row_indices[row_indices > 0] - 1].tolist()
        texts = [repr(value).removesuffix(".0") for value in values]
        return [name.strip(), *texts] if len(texts) < len(row_indices) else texts

    def _iter_rows(self, row_indices: Sequence[int] | Array) -> Iterator[Row]:
        step = max(HEAD_CELLS // max(len(self.cells), 1) // 4, EDGE_ROWS + 10)
        for start in range(0, len(row_indices), step):
            batch_indices = np.array(row_indices[start : start + step])
            columns = [self._read_strings(index, batch_indices) for index in range(len(self.cells))]
            yield from map(Row, (batch_indices + 1).tolist(), map(list, zip(*columns, strict=True)))

    def _classify_empty_columns(self) -> None:
        """Classify the columns that are empty in the head from all of their cells."""
        empty = [index for index, kind in self.kinds.items() if kind == "empty"]
        row_indices = np.arange(self.layout.data_line, self.sheet_row_count)
        distinct_cells = {
            index: to_stripped_strings(self._read_text(index, row_indices).unique())
            for index in empty
        }
        self.layout.classify_columns(distinct_cells)

    def _load_mixed_columns(
        self, columns: list[int], floats: list[Any], booleans: list[Any]
    ) -> None:
        """Extract the numbers from columns that also contain text.

        ``floats`` and ``booleans`` are the sheet loaded with those types. Text does not convert to
        a boolean, so the null mask of ``booleans`` identifies the text cells.
        """
        first_row, texts = self.layout.data_line - 1, {}
        for index in columns:
            is_numeric = to_numpy_numbers(booleans[index].is_valid())[0] > 0
            numbers = to_numpy_with_nan(floats[index])[0][:, 0]
            values = self.values[index] = np.where(is_numeric, numbers, np.nan)
            # Boolean cells also convert to 0 and 1, and must be removed.
            binary_rows = np.flatnonzero((values == 0) | (values == 1))
            binary_cells = to_stripped_strings(self._read_text(index, binary_rows))
            values[binary_rows[np.fromiter(map(str.isalpha, binary_cells), bool)]] = np.nan
            if not is_numeric[first_row:].any():
                cells = (row.cells[index] for row in self.head_rows)
                texts[index] = [cell.upper() for cell in cells if cell]
        self.kinds.update(dict.fromkeys(_find_code_columns(texts), "numeric_text"))

    def _read_columns(self, columns: Sequence[int], excluded_lines: set[int]) -> Iterator[Array]:
        yield self._read_chunk(ColumnRequest(columns), excluded_lines).values_with_offset

    def iter_loaders(self, request: ColumnRequest) -> Iterator[ChunkLoader]:
        yield ChunkLoader(partial(self._read_chunk, request, set()), 1.0)

    def _read_chunk(self, request: ColumnRequest, excluded_lines: set[int]) -> Chunk:
        layout = self.layout
        row_indices = np.arange(layout.data_line - 1, self.sheet_row_count)
        is_skipped = np.isin(row_indices + 1, [*layout.skipped_lines, *excluded_lines])
        row_indices = row_indices[~is_skipped]
        # A row whose first numeric cell is a number is data. Others are filtered as text rows are.
        ambiguous_rows = row_indices
        if typed := [index for index in request.numeric_columns if index in self.values]:
            ambiguous_rows = row_indices[np.isnan(self.values[typed[0]][row_indices])]
        rows = layout.filter_data_rows(self._iter_rows(ambiguous_rows))
        text_rows = find_text_rows(layout, request, rows)
        data_indices = [row.line - 1 for row in rows if row.line not in text_rows]
        dropped_indices = np.setdiff1d(ambiguous_rows, data_indices)
        row_indices = np.setdiff1d(row_indices, dropped_indices, assume_unique=True)
        lines = row_indices + 1

        def read_numbers(column: int) -> Array:
            values = self.values.get(column, np.full(self.sheet_row_count, np.nan))[row_indices]
            if (text_indices := row_indices[is_text := np.isnan(values)]).size:
                cells = to_stripped_strings(self._read_text(column, text_indices))
                values[is_text] = np.add(*parse_column(layout, column, cells, text_indices + 1))
            return values

        for index in list_unconfirmed_columns(layout, request):
            require_no_arrow_numbers(layout, index, self._read_text(index, row_indices), lines)
        labels = [
            to_arrow_numbers(read_numbers(index))
            if index in request.numeric_labels
            else to_arrow_label(self._read_text(index, row_indices))
            for index in request.label_columns
        ]
        values = np.array(list(map(read_numbers, request.numeric_columns))).reshape(-1, len(lines))
        return Chunk(values.T, None, labels, lines, list(text_rows.values()))


def _find_code_columns(texts: dict[int, list[str]]) -> list[int]:
    """Return the text columns that parse as numbers but are ids, such as ``1.10``."""
    marks = {
        index: mark
        for index, cells in texts.items()
        if (mark := detect_decimal_mark(cells)) is not None
    }

    def is_id(index: int) -> bool:
        cells = set(texts[index])
        has_collisions = len({float(cell.replace(",", ".")) for cell in cells}) < len(cells)
        return has_collisions or not (marks[index] or (index and all(map(str.isdecimal, cells))))

    # If some measurements are stored as text, assume that counts and a first decimal column are.
    if any(
        index and (index not in marks or (marks[index] and not is_id(index))) for index in texts
    ):
        return list(filter(is_id, marks))
    return list(marks)


def _split_header_cells(batch: Any) -> list[tuple[str, Any]]:
    """Return ``(first_cell, other_cells)`` per column, or [] if fastexcel renamed a duplicate."""
    names = ["" if name.startswith("__UNNAMED__") else name for name in batch.schema.names]
    known_names = set(names)
    split_names = (name.rpartition("_") for name in names)
    if any(stem and suffix.isdecimal() and stem in known_names for stem, _, suffix in split_names):
        return []
    return list(zip(names, batch.columns, strict=True))
