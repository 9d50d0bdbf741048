"""Conversion of text records to a `Chunk`.

pyarrow parses regular spans. Any other span is parsed row by row in Python, which also locates the
first invalid cell for the error message.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from eigenaxis.backends.block import Array
from eigenaxis.errors import DataError, Keyword
from eigenaxis.io.buffers import (
    stack_columns,
    to_arrow_numbers,
    to_arrow_text,
    to_numpy_numbers,
    to_numpy_with_nan,
    wrap_utf8_buffer,
)
from eigenaxis.io.options import make_file_keyword
from eigenaxis.io.roles import ColumnRequest
from eigenaxis.io.table import Chunk, find_empty_rows
from eigenaxis.io.text import (
    CellError,
    NumberFormat,
    infer_column_role,
    is_currency,
    parse_any_number,
    quote_cell,
)
from eigenaxis.io.text.dialect import Dialect, Row
from eigenaxis.io.text.layout import ColumnError, Layout

# Below this size, parsing in Python is faster than importing pyarrow.
_MIN_ARROW_BYTES = 1 << 17
_BLOCK_BYTES = 1 << 20

# Above this many columns, pyarrow's per-column overhead dominates.
_WIDE_TABLE_COLUMNS = 1000


def convert_rows(layout: Layout, request: ColumnRequest, rows: Sequence[Row]) -> Chunk:
    """Convert the result of `Layout.filter_data_rows`, or raise at the first invalid cell."""
    text_rows = find_text_rows(layout, request, rows)
    rows = [row for row in rows if row.line not in text_rows]
    lines = np.array([row.line for row in rows], np.int64)
    columns = list(zip(*(row.cells for row in rows), strict=True)) or [()] * layout.column_count
    for column in list_unconfirmed_columns(layout, request):
        require_no_numbers(layout, column, columns[column], lines)

    def parse(column: int) -> tuple[Array, float]:
        return parse_column(layout, column, columns[column], lines)

    values = np.empty((len(request.numeric_columns), len(rows)))
    integer_offset, errors = np.zeros(len(values)), []
    for index, column in enumerate(request.numeric_columns):
        try:
            values[index], integer_offset[index] = parse(column)
        except ColumnError as error:
            errors.append(error)
    if errors:
        raise min(errors, key=lambda column_error: (column_error.line, column_error.column))
    labels = [
        to_arrow_numbers(np.add(*parse(column)))
        if column in request.numeric_labels
        else to_arrow_text(columns[column])
        for column in request.label_columns
    ]
    offset = integer_offset if integer_offset.any() else None
    return Chunk(values.T, offset, labels, lines, list(text_rows.values()))


def find_text_rows(
    layout: Layout, request: ColumnRequest, rows: Sequence[Row]
) -> dict[int, list[str]]:
    """Return `Chunk.text_rows` by line number. It is empty unless the table is transposed."""
    if not (layout.file.transpose and request.numeric_columns):
        return {}
    name_column = request.label_columns[0] if request.label_columns else -1
    sample, missing = request.numeric_columns[:200], layout.missing_tokens
    return {
        row.line: [row.get_cell(column) for column in (name_column, *request.numeric_columns)]
        for row in rows
        if infer_column_role([row.cells[column] for column in sample], missing) == "label"
    }


def parse_column(
    layout: Layout, column: int, cells: Sequence[str], lines: Any
) -> tuple[Array, float]:
    """Return `NumberFormat.parse_cells`, or raise a `ColumnError` with the cell's location."""
    number_format = layout.number_formats[column]
    try:
        return number_format.parse_cells(cells, layout.missing_tokens, layout.default_decimal)
    except CellError as error:
        (row, problem), name = error.args, [layout.get_column_name(column)]
        parts = (
            *(problem, " To make the column a label, pass ", Keyword("categorical", name)),
            *("; to leave it out, ", Keyword("exclude", name), "."),
        )
        raise layout.build_cell_error(lines[row], column, *parts) from None


def list_unconfirmed_columns(layout: Layout, request: ColumnRequest) -> list[int]:
    """Return the columns whose inferred exclusion must be verified against later rows."""
    empty = [column for column, kind in layout.kinds.items() if kind == "empty"]
    return sorted(request.inferred_labels.intersection([*layout.unconfirmed_labels, *empty]))


def require_no_numbers(layout: Layout, column: int, cells: Sequence[str], lines: Any) -> None:
    """Raise if ``cells`` are numeric, although the column was excluded for having no numbers."""
    if infer_column_role(cells, layout.missing_tokens) != "number":
        return
    row = next(row for row, cell in enumerate(cells) if re.search(r"\d|inf", cell, re.IGNORECASE))
    name = [layout.get_column_name(column)]
    raise layout.build_cell_error(
        lines[row],
        column,
        f"{quote_cell(cells[row])} is a number, but the rows above have none in this column. Pass ",
        Keyword("numeric", name),
        " to fit it, with any words that mark a missing value as ",
        make_file_keyword("na"),
        ", or ",
        Keyword("categorical", name),
        " to make it a label.",
    )


def require_no_arrow_numbers(layout: Layout, column: int, cells: Any, lines: Any) -> None:
    """Apply `require_no_numbers` to an Arrow array, if any distinct value is a number."""
    distinct = filter(None, cells.unique().to_pylist())
    if "number" in (infer_column_role([cell.strip()], layout.missing_tokens) for cell in distinct):
        require_no_numbers(layout, column, to_stripped_strings(cells), lines)


def to_stripped_strings(cells: Any) -> list[str]:
    return [(cell or "").strip() for cell in cells.to_pylist()]


def to_arrow_label(cells: Any) -> Any:
    """Return an Arrow string array with whitespace stripped, and null for each empty string."""
    import pyarrow as pa
    import pyarrow.compute as pc

    _, offsets, content = pc.utf8_trim_whitespace(cells.cast(pa.large_string())).buffers()
    return wrap_utf8_buffer(content or b"", np.frombuffer(offsets, np.int64, len(cells) + 1))


class _IrregularError(Exception):
    """A span must be parsed row by row."""


@dataclass(frozen=True)
class Parser:
    """Parses the requested columns from spans of one file."""

    dialect: Dialect
    layout: Layout
    request: ColumnRequest
    header: bytes
    """The bytes of the header line if it may recur in concatenated files, else empty."""

    def parse(self, data: bytes, line: int, line_end_count: int) -> Chunk:
        """Parse UTF-8 records that start at ``line`` and have ``line_end_count`` terminators."""
        if len(data) >= _MIN_ARROW_BYTES or "pyarrow" in sys.modules:
            with suppress(_IrregularError, DataError):
                chunk = self._parse_flattened(data, line)
                return chunk or self._parse_with_arrow(data, line, line_end_count)
        if self.dialect.has_quotes(data):
            self.dialect.require_closed_quotes(data, line, self.layout.column_count)
        rows = self.layout.filter_data_rows(self.dialect.iter_rows(data.decode(), line))
        return convert_rows(self.layout, self.request, rows)

    @cached_property
    def _column_types(self) -> tuple[dict[str, Any], ...]:
        """Two maps of column to Arrow type: the inferred types, and an all-text fallback."""
        import pyarrow as pa

        layout, request = self.layout, self.request
        text_columns = [*request.label_columns, *list_unconfirmed_columns(layout, request)]
        text_type, float_type = pa.large_string(), pa.float64()
        columns = [*request.numeric_columns, *text_columns] or [0]
        text_types = dict.fromkeys(map(str, columns), text_type)
        types = dict(text_types)
        for column in set(request.numeric_columns).difference(text_columns):
            number_format = layout.number_formats[column]
            if _is_float_literal_format(number_format, layout.decimal):
                types[str(column)] = pa.int64() if number_format.is_large_integer else float_type
        return types, text_types

    @cached_property
    def _header_fails_conversion(self) -> bool:
        """Whether a repeated header would make pyarrow's numeric conversion fail."""
        layout, (numeric_types, text_types) = self.layout, self._column_types
        header = enumerate(layout.header or ())
        names = (
            name
            for column, name in header
            if numeric_types.get(str(column)) != text_types.get(str(column))
        )
        return any(
            name[:1].isalpha() and name not in layout.missing_tokens and not parse_any_number(name)
            for name in names
        )

    def _read_batch(
        self, data: bytes, types: dict[str, Any], missing: Iterable[str], is_flattened: bool = False
    ) -> Any:
        """Return a record batch, or None if there are no records or they do not match ``types``.

        With ``is_flattened``, each line is one cell, and an empty line is a missing value.
        """
        import pyarrow as pa
        from pyarrow import csv

        layout, quote = self.layout, self.dialect.quotes and '"'
        names = list(map(str, range(1 if is_flattened else layout.column_count)))
        # Cache-sized blocks are faster, but pyarrow splits them at any line end, even in quotes.
        needs_single_block = len(names) > _WIDE_TABLE_COLUMNS or self.dialect.has_quotes(data)
        block_size = len(data) + 1 if needs_single_block else _BLOCK_BYTES
        read_options = csv.ReadOptions(use_threads=False, block_size=block_size, column_names=names)
        parse_options = csv.ParseOptions(
            delimiter=self.dialect.sep, quote_char=quote, ignore_empty_lines=not is_flattened
        )
        convert_options = csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            null_values=list(missing),
            decimal_point=layout.decimal,
            check_utf8=False,
        )
        try:
            table = csv.read_csv(
                pa.BufferReader(data), read_options, parse_options, convert_options
            )
        except pa.ArrowInvalid:
            return None
        return table.combine_chunks().to_batches()[0] if table.num_rows else None

    @cached_property
    def _wide_float_range(self) -> range | None:
        """The numeric columns if they are very many, contiguous and all float literals, or None."""
        numbers, number_formats = self.request.numeric_columns, self.layout.number_formats
        if len(numbers) <= _WIDE_TABLE_COLUMNS or self.dialect.sep == " ":
            return None
        column_range, decimal = range(numbers[0], numbers[0] + len(numbers)), self.layout.decimal
        is_float_literal = all(
            _is_float_literal_format(number_format, decimal) and not number_format.is_large_integer
            for number_format in {*number_formats[column_range.start : column_range.stop]}
        )
        return column_range if is_float_literal and list(numbers) == list(column_range) else None

    def _parse_flattened(self, data: bytes, line: int) -> Chunk | None:
        """Parse a wide table's numbers as a single column, or return None if that does not apply.

        This avoids pyarrow's per-column overhead. The other cells are parsed row by row.
        """
        import pyarrow as pa

        layout, column_range, sep = self.layout, self._wide_float_range, self.dialect.sep.encode()
        if not column_range or self.dialect.has_quotes(data):
            return None
        rows, numbers, placeholders = [], [], [""] * len(column_range)
        for line_number, text in enumerate(data.splitlines(), line):
            if text and text != self.header:
                if text.count(sep) != layout.column_count - 1:
                    return None
                *leading_cells, text = text.split(sep, column_range.start)
                text, *trailing_cells = text.rsplit(sep, layout.column_count - column_range.stop)
                cells = [cell.decode().strip() for cell in leading_cells + trailing_cells]
                cells[column_range.start : column_range.start] = placeholders
                rows.append(Row(line_number, cells))
                numbers.append(text.replace(sep, b"\n"))
        flattened, types = b"\n".join([*numbers, b""]), {"0": pa.float64()}
        batch = self._read_batch(flattened, types, layout.missing_tokens, is_flattened=True)
        if batch is None:
            return None
        values = to_numpy_with_nan(batch[0], len(column_range))[0]
        if find_empty_rows(values).size:
            return None
        label_chunk = convert_rows(layout, replace(self.request, numeric_columns=()), rows)
        return replace(label_chunk, values=values)

    def _parse_with_arrow(self, data: bytes, line: int, line_end_count: int) -> Chunk:
        """Parse records with pyarrow's CSV reader, or raise `_IrregularError`."""
        layout, request = self.layout, self.request
        numeric_types, text_types = self._column_types
        missing, batch = layout.missing_tokens, None
        # First attempt: a repeated textual header fails conversion, so it needs no search. Missing
        # tokens that start like numbers are rare and slow to match, so they are omitted too.
        if self._header_fails_conversion:
            text = _normalize_spaces(data, self.dialect)
            common_tokens = (token for token in missing if not token.startswith(("-", ".")))
            batch = self._read_batch(text, numeric_types, common_tokens)
        if batch is None:
            data = data.replace(self.header, b"") if self.header else data
            text = _normalize_spaces(data, self.dialect)
            batch = self._read_batch(text, numeric_types, missing)
            batch = batch or self._read_batch(text, text_types, ())
        if batch is None:
            raise _IrregularError
        if len(batch) == line_end_count + (not data.endswith((b"\r", b"\n"))):
            lines = line + np.arange(len(batch))
        else:
            lines = line + self._find_record_lines(text, line, len(batch))
        values, integer_offset = self._convert_numeric_columns(batch, lines)
        for column in list_unconfirmed_columns(layout, request):
            require_no_arrow_numbers(layout, column, batch[str(column)], lines)
        labels = [
            to_arrow_numbers(_parse_formatted_column(layout, column, batch[str(column)], lines))
            if column in request.numeric_labels
            else self._convert_label(batch[str(column)])
            for column in request.label_columns
        ]
        chunk = Chunk(values, integer_offset, labels, lines)
        # A row without values may be a comment or a line of delimiters, which the layout drops.
        if (empty := lines[find_empty_rows(values)]).size:
            texts = data.splitlines()
            rows = [
                next(self.dialect.iter_rows(texts[number - line].decode(), number))
                for number in empty.tolist()
            ]
            data_lines = [row.line for row in layout.filter_data_rows(rows)]
            return chunk.drop_rows(np.flatnonzero(np.isin(lines, np.setdiff1d(empty, data_lines))))
        return chunk

    def _find_record_lines(self, data: bytes, line: int, row_count: int) -> Array:
        """Return the 0-based index of the line on which each record starts."""
        texts = data.splitlines()
        starts = np.array(list(map(len, texts))) > 0
        if np.count_nonzero(starts) != row_count:
            self.dialect.require_closed_quotes(data, line, self.layout.column_count)
            starts[1:] &= np.cumsum([text.count(b'"') for text in texts[:-1]]) % 2 == 0
        if np.count_nonzero(starts) != row_count:
            raise _IrregularError
        return np.flatnonzero(starts)

    def _convert_numeric_columns(self, batch: Any, lines: Array) -> tuple[Array, Array | None]:
        """Return the numeric columns of ``batch`` as a matrix, and its integer offset or None."""
        import pyarrow as pa

        columns = self.request.numeric_columns
        batch, float_type = batch.select(range(len(columns))), pa.float64()
        if columns and all(arrow_type == float_type for arrow_type in batch.schema.types):
            return stack_columns(batch), None
        values, integer_offset = np.empty((len(columns), len(lines))), np.zeros(len(columns))
        for index, (column, cells) in enumerate(zip(columns, batch.columns, strict=True)):
            if cells.type != pa.large_string():
                numbers, offset = to_numpy_with_nan(cells)
                values[index] = numbers[:, 0]
                integer_offset[index] = 0 if offset is None else offset[0]
            elif self.layout.number_formats[column].is_large_integer:
                values[index], integer_offset[index] = parse_column(
                    self.layout, column, to_stripped_strings(cells), lines
                )
            else:
                values[index] = _parse_formatted_column(self.layout, column, cells, lines)
        return values.T, integer_offset if integer_offset.any() else None

    def _convert_label(self, cells: Any) -> Any:
        import pyarrow.compute as pc

        label = to_arrow_label(cells)
        # pyarrow treats a quote after a space as literal text.
        if self.dialect.quotes and pc.starts_with(label, '"').true_count:
            raise _IrregularError
        return label


def _is_float_literal_format(number_format: NumberFormat, decimal: str) -> bool:
    is_unformatted = number_format.unit == "" and not number_format.thousands_separator
    return is_unformatted and number_format.decimal in (None, decimal)


def _parse_formatted_column(layout: Layout, column: int, cells: Any, lines: Array) -> Array:
    """Parse numbers with separators or a unit: in bulk where they match the column's format."""
    import pyarrow as pa
    import pyarrow.compute as pc

    number_format = layout.number_formats[column]
    decimal = number_format.decimal or layout.default_decimal
    matches = pc.match_substring_regex(cells, _build_number_pattern(number_format, decimal))
    digits = cells.filter(matches)
    unit, separator = number_format.unit, number_format.thousands_separator
    for old, new in ((unit, ""), (separator, ""), (decimal, ".")):
        if old and old != new:
            digits = pc.replace_substring(digits, old, new)
    values, is_regular = np.empty(len(cells)), to_numpy_numbers(matches)[0] > 0
    values[is_regular] = to_numpy_numbers(pc.ascii_trim(digits, " \t+").cast(pa.float64()))[0]
    if not is_regular.all():
        others = to_stripped_strings(cells.filter(pc.invert(matches)))
        values[~is_regular] = np.add(*parse_column(layout, column, others, lines[~is_regular]))
    return values


def _build_number_pattern(number_format: NumberFormat, decimal: str) -> str:
    """Return an RE2 pattern for the cells that exactly follow ``number_format``."""
    integer_pattern = r"\d+"
    if separator := number_format.thousands_separator:
        integer_pattern = rf"(?:[1-9]\d{{0,2}}(?:[{separator}]\d{{3}})+|\d+)"
    digits, unit = rf"{integer_pattern}(?:[{decimal}]\d+)?", number_format.unit or ""
    if not unit:
        forms = rf"{digits}(?:[eE][-+]?\d+)?"
    elif is_currency(unit):
        forms = rf"\Q{unit}\E{digits}|{digits} ?\Q{unit}\E"
    else:
        forms = rf"{digits} {'' if unit[0].isalpha() else '?'}\Q{unit}\E"
    return rf"^[ \t]*[-+]?(?:{forms})[ \t]*$"


def _normalize_spaces(data: bytes, dialect: Dialect) -> bytes:
    """Return space-aligned text with one space between cells, and none at the ends of a line."""
    if dialect.sep != " ":
        return data
    codes = np.frombuffer(data.replace(b"\t", b" ") + b"\n", np.uint8)
    is_removed = codes == ord(" ")
    if dialect.has_quotes(data):
        is_removed &= ~np.logical_xor.accumulate(codes == ord('"'))
    # Keep the last space of each sequence, unless a line end follows. Then drop leading spaces.
    is_removed[:-1] &= codes[1:] <= ord(" ")
    collapsed = codes[~is_removed][:-1].tobytes().removeprefix(b" ").replace(b"\n ", b"\n")
    return collapsed.replace(b"\r ", b"\r") or b"\n"
