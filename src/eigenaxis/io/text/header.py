"""Detection of a table's header and first data row.

A profile of the data is built from the lower rows, and the top rows are compared with it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from eigenaxis.errors import DataError, LocationUnit, Message, RowLocation
from eigenaxis.io.options import File, make_file_keyword
from eigenaxis.io.text import (
    infer_column_role,
    is_censored,
    is_optional_unit,
    normalize_unit,
    parse_any_number,
    parse_float_literals,
    quote_cell,
)
from eigenaxis.io.text.dialect import (
    Row,
    RowAnomaly,
    find_row_anomalies,
    has_atypical_label,
    infer_column_count,
    match_number_prefix,
    parse_values,
)

# The size of the comparison sample. A larger one costs time and rarely changes the result.
_COMPARED_ROWS, _COMPARED_COLUMNS = 20, 16

# The number of numeric rows below a header that are tested for being a second header or codes.
_CHECKED_ROWS = 3


class TableStart(NamedTuple):
    """A table's header and the position of its first data row."""

    header: list[str] | None
    header_line: int
    data_line: int
    """The line number of the first data row."""
    notes: list[Message]
    ambiguity: Message | None = None
    """An error message if the row on ``data_line`` may not be data."""


def find_table_start(
    rows: Sequence[Row],
    file: File,
    missing: frozenset[str],
    location_unit: LocationUnit,
    decimal: str,
) -> TableStart:
    """Find the header and the first data row in ``rows``, the file's first non-blank rows."""
    column_count = infer_column_count(rows)
    body = _BodyProfile.from_rows(rows, column_count, missing, decimal)
    detector = _HeaderDetector(rows, body, file, location_unit, column_count, [])
    index = detector.find_text_header()
    if index is None:
        index = next((index for index, row in enumerate(rows) if body.is_table_row(row)), 0)
        if not (detector.is_header(index) if file.header is None else file.header):
            return detector.build_headerless_start(index)
    detector.record_titles(index)
    header = detector.extract_names(index)
    data_index = index + 1
    if not file.transpose:
        data_index = detector.find_first_data_row(data_index, len(set(header)) < len(header))
    start = rows[data_index].line if data_index < len(rows) else rows[-1].line + 1
    return TableStart(header, rows[index].line, start, detector.notes, detector.ambiguity)


def build_skipped_row_note(
    row: Row, location_unit: LocationUnit, reason: str, is_reversible: bool
) -> Message:
    """Return the note for a skipped row, which suggests ``keep_lines`` if ``is_reversible``."""
    option = make_file_keyword("keep_lines", [row.line])
    remedy = (" If it is data, pass ", option, ".") if is_reversible else ()
    return row.build_note(location_unit, f" was left out as {reason}.", *remedy)


def _is_comment_line(row: Row) -> bool:
    """Return whether a row is a comment, as opposed to a header such as ``#OTU ID``."""
    return row.cells[0][:2] in ("#", "# ", "##")


@dataclass
class _BodyProfile:
    """The common properties of a sample of data rows."""

    rows: list[Row]
    numeric_units: dict[int, set[str]]
    """The units in each of the first numeric columns, by column index."""
    label_columns: list[int]
    missing: frozenset[str]
    decimal: str
    used_length: int
    dense_column_count: int
    """The number of columns that are non-empty in at least half of the rows."""

    @classmethod
    def from_rows(
        cls, rows: Sequence[Row], column_count: int, missing: frozenset[str], decimal: str
    ) -> _BodyProfile:
        regular_rows = [row for row in rows[len(rows) // 3 :] if len(row.cells) == column_count]
        sample = regular_rows[-_COMPARED_ROWS:]
        numeric_units: dict[int, set[str]] = {}
        labels, dense_column_count = [], 0
        for index, cells in enumerate(zip(*(row.cells for row in sample), strict=True)):
            dense_column_count += 2 * cells.count("") <= len(cells)
            if len(numeric_units) == _COMPARED_COLUMNS:
                continue
            role = infer_column_role(cells, missing)
            if role == "number":
                parsed_cells = (parse_any_number(cell) for cell in cells if not cell[-1:].isdigit())
                units = (normalize_unit(parsed.unit) for parsed in parsed_cells if parsed)
                numeric_units[index] = {"", *units}
            elif role == "label":
                labels.append(index)
        used_length = max((row.used_length for row in sample), default=column_count)
        return cls(sample, numeric_units, labels, missing, decimal, used_length, dense_column_count)

    def is_full_width(self, row: Row) -> bool:
        """Return whether a row spans the table's columns, unlike a title or a note."""
        nonempty_count = len(row.cells) - row.cells.count("") + (not row.cells[0])
        is_long_enough = len(row.cells) >= self.used_length - 1
        return is_long_enough and 2 * nonempty_count > self.dense_column_count

    def is_table_row(self, row: Row) -> bool:
        """Return whether a row is full-width and is not a comment."""
        return self.is_full_width(row) and not _is_comment_line(row)

    def is_missing_corner(self, row: Row) -> bool:
        """Return whether a row is one cell short, as R's header is for a table with row names."""
        column_count = len(self.rows[0].cells) if self.rows else 0
        return (
            len(row.cells) == self.used_length - 1
            or row.used_length + 1 == self.used_length <= len(row.cells) < column_count
        )

    def count_cell_types(self, row: Row) -> tuple[int, int]:
        """Return the counts of numbers and of words among a row's cells in numeric columns."""
        number_count = word_count = 0
        shift = self.is_missing_corner(row)
        cells = [row.get_cell(index - shift) for index in self.numeric_units]
        if self.missing.isdisjoint(cells) and parse_float_literals(cells, self.decimal) is not None:
            return len(cells), 0
        for cell, units in zip(cells, self.numeric_units.values(), strict=True):
            if cell not in self.missing:
                parsed = parse_any_number(cell)
                # "4 wk" above unitless numbers is a name. "<0.05" is data, reported later.
                if parsed:
                    unit = parsed.unit
                    is_number = normalize_unit(unit) in units or is_optional_unit(unit)
                else:
                    is_number = is_censored(cell)
                number_count, word_count = number_count + is_number, word_count + (not is_number)
        return number_count, word_count

    def is_textual(self, row: Row) -> bool:
        """Return whether a row has words in numeric columns, at least as many as numbers."""
        number_count, word_count = self.count_cell_types(row)
        return word_count >= max(number_count, 1)

    def compare_row(self, row: Row, others: Sequence[Row]) -> tuple[set[RowAnomaly], bool]:
        """Return a row's anomalies relative to ``others``, and whether it is strictly monotonic."""
        others = [other for other in others if other.line != row.line][:_COMPARED_ROWS]
        table = parse_values([row, *others], list(self.numeric_units), self.decimal)
        anomalies = find_row_anomalies(table[0], table[1:])
        if has_atypical_label(row, others, self.label_columns if row.cells[0] else [0]):
            anomalies.add("atypical_label")
        steps = np.diff(table[0][~np.isnan(table[0])])
        return anomalies, bool(steps.size and ((steps > 0).all() or (steps < 0).all()))


@dataclass
class _HeaderDetector:
    """The steps of `find_table_start`. Row positions are indices into ``rows``."""

    rows: Sequence[Row]
    body: _BodyProfile
    file: File
    location_unit: LocationUnit
    column_count: int
    notes: list[Message]
    ambiguity: Message | None = None

    def get_rows_below(self, index: int) -> list[Row]:
        rows = self.rows[index + 1 : index + 2 * _COMPARED_ROWS]
        return [row for row in rows if len(row.cells) == self.column_count]

    def find_text_end(self, first: int) -> int:
        """Return the end index of the textual rows from ``first`` up to the first data row."""
        body, end = self.body, first
        numeric_rows: list[Row] = []
        for index, row in enumerate(self.rows[first:], first):
            if not body.is_table_row(row):
                continue
            if body.is_textual(row):
                # Numeric rows between textual rows are notes only if all of them are anomalous.
                if not all(body.compare_row(other, body.rows)[0] for other in numeric_rows):
                    break
                end, numeric_rows = index + 1, []
            elif len(numeric_rows) == _CHECKED_ROWS + 1:
                break
            else:
                numeric_rows.append(row)
        return end

    def find_text_header(self) -> int | None:
        """Return the index of the best header among the leading textual rows, or None."""
        rows, body = self.rows, self.body
        if self.file.header is False:
            return None
        text_end = self.find_text_end(0)
        full_width = [index for index in range(text_end) if body.is_full_width(rows[index])]
        textual = [
            index
            for index in full_width
            if body.is_textual(rows[index]) and not _is_comment_line(rows[index])
        ]
        if not textual or self.file.skip is not None:
            return textual[0] if textual[:1] == full_width[:1] != [] else None
        above_text = range(full_width[0], textual[0])
        if above_text and not any(map(self._is_break, above_text)):
            return None  # a numeric row is first, such as years above a row of units
        last_break = max(filter(self._is_break, range(textual[-1])), default=-1)
        after_break = [index for index in textual if index > last_break]
        if self.file.transpose:
            return next(
                (index for index in after_break if rows[index].used_length >= body.used_length - 1),
                after_break[0],
            )
        return max(
            textual,
            key=lambda index: (*self._score_header(rows[index]), index in after_break, -index),
        )

    def _is_break(self, index: int) -> bool:
        """Return whether a row ends a preamble section: it is short, or a blank line follows it."""
        row = self.rows[index]
        return not self.body.is_full_width(row) or self.rows[index + 1].line > row.line + 1

    def _score_header(self, row: Row) -> tuple[bool, int]:
        """Score a row by its distinct names, since unit rows and group rows repeat values."""
        shift = self.body.is_missing_corner(row)
        names = {row.get_cell(index - shift) for index in self.body.numeric_units}
        return row.used_length <= self.column_count, len(names - self.body.missing)

    def is_header(self, index: int) -> bool:
        """Return whether a mostly numeric first row is a header, or raise if that is ambiguous."""
        row, body, below = self.rows[index], self.body, self.get_rows_below(index)
        if not below or not body.numeric_units:
            return not any(map(parse_any_number, row.cells[1:] or row.cells))
        # pandas and R leave the cell above the row names empty, or omit it.
        first_cells = {other.cells[0] for other in below}
        has_row_names = len(first_cells) == len(below) > 1 and (
            0 in body.label_columns or all(map(str.isdecimal, first_cells))
        )
        is_unique = len(set(row.cells)) == len(row.cells)
        is_unique_digits = is_unique and all(map(str.isdecimal, row.cells))
        is_one_short = has_row_names and body.is_missing_corner(row)
        if is_one_short and (
            is_unique_digits or 0 in body.label_columns or body.compare_row(row, below)[1]
        ):
            return True
        # Skip the next two rows, which may be additional headers.
        anomalies, is_monotonic = body.compare_row(row, below[2:] if len(below) > 6 else below)
        number_count, word_count = body.count_cell_types(row)
        cells = [row.get_cell(column) for column in body.numeric_units]
        if not row.cells[0] and "" not in first_cells:
            is_atypical = bool(anomalies - {"atypical_label"} or first_cells <= {*row.cells})
            return is_monotonic or 0 in body.label_columns or (has_row_names and is_atypical)
        if word_count and not any(
            match_number_prefix(cell) and not parse_any_number(cell) for cell in cells
        ):
            anomalies.add("text")
        if number_count < 2 or (len(set(cells)) < len(cells) and "years" not in anomalies):
            return False
        # Years, and pandas' 0, 1, 2, ..., are conventional column names.
        is_conventional = ("years" in anomalies and number_count > 2) or (
            "integer" in anomalies and cells[:2] == ["0", "1"]
        )
        if len(anomalies) + is_conventional >= (2 if is_monotonic else 3):
            text = " was read as column names. If it is data, pass "
            option = make_file_keyword("header", False)
            self.notes.append(row.build_note(self.location_unit, text, option, "."))
            return True
        # Two or three numbers may be integers or evenly spaced by chance.
        if anomalies - {"integer", "evenly_spaced"} or (anomalies and number_count > 3):
            raise DataError(
                f"{row.locate(self.location_unit)} may be column names or data. Pass ",
                make_file_keyword("header", True),
                " or ",
                make_file_keyword("header", False),
                ".",
            )
        return False

    def extract_names(self, index: int) -> list[str]:
        """Return the column names in the row at ``index``, or raise if its length is wrong."""
        row, below = self.rows[index], self.get_rows_below(index)
        names = row.cells[: max(row.used_length, min(self.column_count, len(row.cells)))]
        has_row_names = len({other.cells[0] for other in below}) == len(below)
        if has_row_names and self.body.is_missing_corner(row):
            return ["", *row.cells]
        is_ragged = len(row.cells) < self.body.used_length or row.used_length > self.column_count
        if below and is_ragged:
            raise self.build_ragged_error(row, below[0])
        return [re.sub(r"^#\s+", "", names[0]), *names[1:]]

    def find_first_data_row(self, first: int, has_repeated_names: bool) -> int:
        """Return the index of the first data row, skipping units, notes and additional headers.

        If the header ``has_repeated_names``, a row of years below it may be its second level.
        """
        rows, body = self.rows, self.body
        if not body.numeric_units:
            return first
        for index in range(first, self.find_text_end(first)):
            row = rows[index]
            # A textual row with a number, or with a numbered label, is malformed data, not a note.
            is_constant = len({row.get_cell(column) for column in body.numeric_units}) == 1
            has_numbered_label = (
                is_constant
                and body.label_columns
                and re.search(r"\d", row.get_cell(body.label_columns[0]))
            )
            has_number = body.count_cell_types(row)[0] or has_numbered_label
            if (has_number and body.is_textual(row)) or row.line in self.file.keep_lines:
                break
            self.record_skipped_row(row, "a note under the header")
            first = index + 1

        others = self.get_rows_below(first + _CHECKED_ROWS - 1)
        if len(others) < _CHECKED_ROWS:
            return first
        for row in rows[first : first + _CHECKED_ROWS]:
            if len(row.cells) != self.column_count or row.line in self.file.keep_lines:
                break
            anomalies, is_monotonic = body.compare_row(row, others)
            # Many series start with a row of zeros, so that is data.
            is_zero = not any(row.get_cell(index).strip("0.,") for index in body.numeric_units)
            is_second_level = has_repeated_names and "years" in anomalies
            if is_zero or not (is_second_level or len(anomalies - {"years"}) > 1):
                break
            if not (is_monotonic and "atypical_label" in anomalies and len(anomalies) > 2):
                self.ambiguity = Message(
                    f"{row.locate(self.location_unit)} is unlike the rows below it, and may be "
                    "codes or a second header. Pass ",
                    make_file_keyword("skip_lines", [row.line]),
                    " to leave it out, or ",
                    make_file_keyword("keep_lines", [row.line]),
                    " if it is data.",
                )
                break
            self.record_skipped_row(row, "a second header")
            first += 1
        return first

    def record_skipped_row(self, row: Row, reason: str) -> None:
        is_reversible = bool(self.body.count_cell_types(row)[0])
        self.notes.append(build_skipped_row_note(row, self.location_unit, reason, is_reversible))

    def build_headerless_start(self, index: int) -> TableStart:
        """Return the start of a table that has no header row. A comment may supply the names."""
        rows, header = self.rows, None
        # A row without words is data, even if most of its cells are empty.
        while index and not rows[index - 1].is_comment and self._is_sparse_data(rows[index - 1]):
            index -= 1
        start = rows[index].line
        if index and rows[index - 1].is_comment and self.file.header is None:
            first, *other_cells = rows[index - 1].cells
            for cells in (
                other_cells if first == "#" else [first.lstrip("# "), *other_cells],
                [first, *other_cells],
            ):
                header = header or (cells if len(cells) == self.column_count else None)
        for title in rows[:index]:
            if not (header or title.is_comment) and len(title.nonempty_cells) > 1:
                raise self.build_ragged_error(title, rows[index])
        self.record_titles(index)
        return TableStart(header, rows[index - 1].line if header else 0, start, self.notes)

    def _is_sparse_data(self, row: Row) -> bool:
        """Return whether a row has only numbers and missing values, apart from label columns."""
        numbers, words = self.body.count_cell_types(row)
        if len(row.cells) == self.column_count and numbers and not words:
            return True
        return all(map(parse_any_number, set(row.cells) - self.body.missing))

    def record_titles(self, index: int) -> None:
        """Add a note if any non-comment row precedes the row at ``index``."""
        if titles := [row for row in self.rows[:index] if not row.is_comment]:
            title, line = quote_cell(titles[0].nonempty_cells[0]), self.rows[index].line
            location = RowLocation(line, self.location_unit)
            self.notes.append(Message(f"The table starts on {location}, under {title}."))

    def build_ragged_error(self, above: Row, below: Row) -> DataError:
        upper, lower = (RowLocation(row.line, self.location_unit) for row in (above, below))
        return DataError(
            f"{upper} has {above.used_length:,} cells, and {lower} has {below.used_length:,}. "
            f"If the table starts on {lower}, pass ",
            make_file_keyword("skip", below.line - 1),
            ". Otherwise check ",
            make_file_keyword("sep"),
            ", and put quotes around each cell that holds the separator.",
        )
