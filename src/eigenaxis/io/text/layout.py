"""The layout of a text table: inferred from its first rows, and applied to all rows."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

from eigenaxis.errors import (
    DataError,
    LocationUnit,
    Message,
    MessagePart,
    OptionError,
    RowLocation,
)
from eigenaxis.io import ColumnKind
from eigenaxis.io.identifiers import SAMPLE_ROWS
from eigenaxis.io.options import File, make_file_keyword
from eigenaxis.io.roles import make_default_name
from eigenaxis.io.table import FileTable, make_names_unique
from eigenaxis.io.text import (
    MISSING_TOKENS,
    NumberFormat,
    build_ambiguous_mark_message,
    choose_decimal_mark,
    count_decimal_marks,
    detect_decimal_mark,
    infer_column_kind,
    parse_any_number,
    quote_cell,
)
from eigenaxis.io.text.dialect import Row, infer_column_count, parse_value
from eigenaxis.io.text.header import TableStart, build_skipped_row_note, find_table_start

# A column is numeric if this many leading cells are float literals with a decimal mark.
_FAST_PATH_CELLS = 16


class ColumnError(DataError):
    """A cell cannot be parsed. The attributes give its location."""

    line: int
    column: int


@dataclass
class Layout:
    """The position of a table's data, and the kind and number format of each column."""

    file: File
    location_unit: LocationUnit
    """The word for a row in messages: "line", or "row" for a sheet."""
    default_decimal: str
    """The decimal mark that the delimiter implies."""
    column_count: int = 0
    data_line: int = 0
    """The line number of the first data row."""
    header: list[str] | None = None
    """The header cells as stored. ``names`` has them after `make_names_unique`."""
    header_line: int = 0
    names: list[str] | None = None
    kinds: dict[int, ColumnKind] = field(default_factory=dict)
    """As in `Schema.kinds`."""
    number_formats: list[NumberFormat] = field(default_factory=list)
    unconfirmed_labels: list[int] = field(default_factory=list)
    """Label columns with at most two distinct values, which may be placeholders for numbers."""
    skipped_lines: set[int] = field(default_factory=set)
    """The lines from ``data_line`` on that are not data."""
    notes: list[Message] = field(default_factory=list)
    ambiguity: Message | None = None
    """As in `TableStart`."""

    @cached_property
    def missing_tokens(self) -> frozenset[str]:
        return MISSING_TOKENS | set(self.file.na)

    @cached_property
    def decimal(self) -> str:
        """The decimal mark of most columns."""
        marks = Counter(number_format.decimal or "" for number_format in self.number_formats)
        return choose_decimal_mark(marks) or self.default_decimal

    @cached_property
    def repeated_headers(self) -> list[list[str]]:
        """The forms of the header to skip wherever they recur, as in concatenated files."""
        header = self.header
        if not header or all(map(parse_any_number, filter(None, header))):
            return []  # a data row may equal a numeric header
        return [header] if header[0] else [header, header[1:]]

    def is_equivalent(self, other: Layout) -> bool:
        get_signature = attrgetter("data_line", "header", "column_count", "kinds", "number_formats")
        return get_signature(self) == get_signature(other)

    def get_column_name(self, column: int) -> str:
        return self.names[column] if self.names else make_default_name(column, self.kinds)

    def build_cell_error(self, line: int, column: int, *problem: MessagePart) -> DataError:
        location = RowLocation(line, self.location_unit)
        error = ColumnError(f'{location}, column "{self.get_column_name(column)}": ', *problem)
        error.line, error.column = line, column
        return error

    def add_note(self, note: Message) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def skip_row(self, row: Row, reason: str, is_reversible: bool) -> None:
        self.skipped_lines.add(row.line)
        self.add_note(build_skipped_row_note(row, self.location_unit, reason, is_reversible))

    def require_unambiguous(self) -> None:
        """Raise if the first data row is ambiguous, unless it was since skipped as a summary."""
        if self.ambiguity and self.data_line not in self.skipped_lines:
            raise DataError(self.ambiguity)

    def is_padding(self, column: int) -> bool:
        """Return whether a column is unnamed and empty, as a trailing delimiter makes it."""
        header = self.header or ()
        has_name = column < len(header) and header[column]
        return self.kinds.get(column) == "empty" and not has_name

    def is_data(self, row: Row) -> bool:
        """Return whether a row has a valid length, and is neither a header nor skipped."""
        length, column_count = len(row.cells), self.column_count
        has_valid_length = length == column_count or row.used_length <= column_count < length
        return has_valid_length and not self._is_excluded(row)

    def _is_excluded(self, row: Row) -> bool:
        is_skipped = row.line < self.data_line or row.line in self.skipped_lines
        return is_skipped or row.cells in self.repeated_headers

    def filter_data_rows(self, rows: Iterable[Row]) -> list[Row]:
        """Return the data rows, each padded or trimmed to ``column_count``, or raise if ragged."""
        column_count, repeated_headers, data_rows = self.column_count, self.repeated_headers, []
        min_length = column_count
        while min_length > 1 and self.is_padding(min_length - 1):
            min_length -= 1
        for row in rows:
            cells = row.cells
            if self._is_excluded(row):
                continue
            if row.is_blank:
                if len(cells) != column_count or column_count == 1 or any(cells):
                    continue
                # Without labels, only its position identifies a row, so an empty one is retained.
                if "label" in self.kinds.values():
                    self.add_note(Message("Rows in which every cell is empty were left out."))
                    continue
            if len(cells) != column_count or row.is_comment:
                has_valid_length = min_length <= len(cells) and row.used_length <= column_count
                if row.is_comment and not (
                    has_valid_length and any(map(parse_any_number, cells[1:]))
                ):
                    continue
                if not has_valid_length:
                    raise self._build_ragged_error(row, min_length)
                row = Row(row.line, cells[:column_count] + [""] * (column_count - len(cells)))
            if row.cells not in repeated_headers:
                data_rows.append(row)
        return data_rows

    def _build_ragged_error(self, row: Row, column_count: int) -> DataError:
        location = RowLocation(row.line, self.location_unit)
        problem = f"{location} has {len(row.cells):,} cells, and the table has {column_count:,}. "
        if len(row.nonempty_cells) == column_count and self.file.sep in (None, "\t"):
            return DataError(
                problem,
                "If sequences of tabs or spaces separate the cells, pass ",
                make_file_keyword("sep", "space"),
                ", or else remove the extra separator.",
            )
        return DataError(
            f"{problem}Fix that {location.unit}, with an empty cell where a value is missing and "
            "quotes around one that holds the separator. Or pass ",
            make_file_keyword("skip_lines", [row.line]),
            " to leave it out, or ",
            make_file_keyword("skip"),
            " if the table starts further down.",
        )

    def classify_columns(self, columns: Mapping[int, Sequence[str]]) -> None:
        """Set ``kinds`` and ``number_formats`` for ``columns``, a map of index to sample cells."""
        decimal, missing = self.file.decimal, self.missing_tokens
        detected_marks: dict[int, str] = {}
        numeric_cells: dict[int, list[str]] = {}
        for column, cells in columns.items():
            self.kinds.pop(column, None)
            if mark := detect_decimal_mark(cells[:_FAST_PATH_CELLS]):
                detected_marks[column] = mark
                continue
            present_cells = [cell for cell in cells if cell not in missing]
            if (kind := infer_column_kind(present_cells, missing)) != "number":
                self.kinds[column] = kind
            if kind in ("number", "zero_padded"):
                numeric_cells[column] = present_cells
            elif kind == "label":
                self._check_label_column(column, present_cells, len(cells))
        mark_counts = {index: count_decimal_marks(cells) for index, cells in numeric_cells.items()}
        votes = Counter(detected_marks.values())
        votes.update(choose_decimal_mark(marks) or "" for marks in mark_counts.values())
        majority_mark = decimal or choose_decimal_mark(votes)
        default_formats = {mark: NumberFormat(decimal or mark, "", bool(decimal)) for mark in ".,"}
        for column, mark in detected_marks.items():
            self.number_formats[column] = default_formats[mark]
        for column, present_cells in numeric_cells.items():
            mark = decimal or choose_decimal_mark(mark_counts[column]) or majority_mark
            self.number_formats[column] = NumberFormat.infer(present_cells, mark, bool(decimal))
            if unit := self.number_formats[column].unit:
                name = self.get_column_name(column)
                self.add_note(Message(f'Column "{name}" was read as written, without its {unit}.'))

    def _check_label_column(
        self, column: int, present_cells: Sequence[str], row_count: int
    ) -> None:
        """Flag a label column that may be numeric, so that it is not excluded silently."""
        categories = dict.fromkeys(present_cells)
        words = [cell for cell in list(categories)[:50] if not parse_any_number(cell)]
        if len(categories) <= 2 < row_count:
            self.unconfirmed_labels.append(column)
        if 0 < len(words) < len(categories) <= 50:
            text = (
                f'Column "{self.get_column_name(column)}" is a label, as it has words such as '
                f"{quote_cell(words[0])} among its numbers. If they mark missing values, pass them "
            )
            self.add_note(Message(text, "as ", make_file_keyword("na"), "."))


class LayoutTable(FileTable):
    """A table whose columns are described by a `Layout`."""

    layout: Layout

    @abstractmethod
    def has_line(self, line: int) -> bool:
        """Return whether the file or sheet has at least ``line`` lines."""

    def set_layout(self, layout: Layout, rows: Sequence[Row]) -> None:
        """Initialize the schema from ``layout`` and the ``rows`` from which it was inferred."""
        self.layout, self.column_count, self.names = layout, layout.column_count, layout.names
        self.kinds, self.notes, self.decimal = layout.kinds, layout.notes, layout.decimal
        self.head_rows = [row for row in rows if layout.is_data(row) and not row.is_blank]
        is_first_unnamed = layout.header and not layout.header[0]
        self.index_columns = [0] if is_first_unnamed and layout.kinds.get(0) != "empty" else []

    def read_sample(self, column: int, count: int = SAMPLE_ROWS) -> list[object]:
        rows = [row for row in self.head_rows[:count] if row.line not in self.layout.skipped_lines]
        if column in self.kinds:
            return [row.get_cell(column) or None for row in rows]
        values = (parse_value(row.get_cell(column), self.decimal) for row in rows)
        return [value if value == value else None for value in values]

    def get_column_unit(self, column: int) -> str | None:
        return self.layout.number_formats[column].unit


def require_lines_in_range(tables: Sequence[LayoutTable]) -> None:
    """Raise if ``skip_lines`` or ``keep_lines`` names a line that none of the parts has."""
    for option in ("skip_lines", "keep_lines"):
        names = {getattr(table.layout.file, option): table.byte_source.name for table in tables}
        for lines, name in names.items():
            # A range takes effect if it starts within the file, wherever it ends.
            start = max(set(lines).difference(line + 1 for line in lines), default=0)
            if start and not any(table.has_line(start) for table in tables):
                raise OptionError(
                    make_file_keyword(option, [start]),
                    f' is past the end of "{name}". Correct that line number, or remove it.',
                )


def infer_layout(
    rows: Sequence[Row],
    file: File,
    location_unit: LocationUnit,
    default_decimal: str,
    reference: Layout | None = None,
) -> Layout:
    """Infer the layout from a file's first rows. ``reference`` is that of an earlier part."""
    layout = Layout(file, location_unit, default_decimal, skipped_lines={*file.skip_lines})
    rows = [row for row in rows if row.line not in layout.skipped_lines and not row.is_blank]
    if not rows:
        return layout
    if reference and reference.data_line == 2 and rows[0] == (1, reference.header):
        start = TableStart(reference.header, 1, 2, [])
    else:
        reference, decimal = None, file.decimal or default_decimal
        start = find_table_start(rows, file, layout.missing_tokens, location_unit, decimal)
    layout.header, layout.header_line, layout.data_line, layout.notes, layout.ambiguity = start
    header, layout.column_count = layout.header or [], infer_column_count(rows)
    body = [row for row in rows if layout.is_data(row)]
    column_count = layout.column_count = max(layout.column_count, len(header))
    if header:
        layout.names = make_names_unique([*header, *[""] * (column_count - len(header))])
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            text = f'{count} columns are named "{name}", so the later ones got a number.'
            layout.add_note(Message(text))

    padded = (row.cells[:column_count] + [""] * (column_count - len(row.cells)) for row in body)
    columns = list(zip(*padded, strict=True)) or [()] * column_count
    unknown_format = NumberFormat(file.decimal, is_decimal_explicit=bool(file.decimal))
    layout.number_formats = [unknown_format] * column_count
    unclassified = dict(enumerate(columns))
    if reference and reference.column_count == column_count:
        # One bulk check shows whether all numeric columns have the format of the earlier part.
        numeric_columns = [index for index in range(column_count) if index not in reference.kinds]
        default_format = NumberFormat(reference.decimal, "", bool(file.decimal))
        mark = detect_decimal_mark([cell for index in numeric_columns for cell in columns[index]])
        if mark == reference.decimal and all(
            reference.number_formats[index] == default_format for index in numeric_columns
        ):
            layout.number_formats = [*reference.number_formats]
            unclassified = {index: columns[index] for index in reference.kinds}
    layout.classify_columns(unclassified)
    for column, number_format in enumerate(layout.number_formats):
        if number_format.decimal is None and column not in layout.kinds:
            for row, cell in zip(body, columns[column], strict=True):
                has_mark = "," in cell or (default_decimal == "," and "." in cell)
                if has_mark and parse_any_number(cell):
                    problem = build_ambiguous_mark_message(cell)
                    raise layout.build_cell_error(row.line, column, problem)
    return layout
