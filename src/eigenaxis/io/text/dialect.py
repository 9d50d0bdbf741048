"""Splitting delimited text into rows of cells, and comparing a row with its neighbours."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np

from eigenaxis.backends.block import Array
from eigenaxis.errors import DataError, LocationUnit, MessagePart, RowLocation
from eigenaxis.io.identifiers import is_row_label_heading
from eigenaxis.io.options import make_file_keyword
from eigenaxis.io.table import RowNote
from eigenaxis.io.text import parse_any_number, parse_float_literals, parse_number, quote_cell

_HORIZONTAL_RULE = re.compile(r"[-=:+| ]*(?:---|===)[-=:+| ]*")
_COMMENT = re.compile(r"#(?!\d|[A-Z/0]+[!?]?$)")
_DIGIT = re.compile(r"\d")
match_number_prefix = re.compile(r"[-+−<>~$€£(]{0,2}[.,]?\d").match

MAX_LINE_BYTES = 1 << 24
MAX_COLUMNS = 1_000_000

_SEPARATORS = "\t;|, "
_CARRIAGE_RETURN, _LINE_FEED = b"\r\n"

type RowAnomaly = Literal[
    "out_of_range",  # most values are far outside their column's range
    "integer",  # the values are integers, and most others are not
    "monotonic",  # at least eight values are strictly monotonic
    "evenly_spaced",  # the values are monotonic and evenly spaced
    "years",  # the values are all calendar years
    "atypical_label",  # see `has_atypical_label`
    "text",  # some numeric columns contain words
]
"""A property that distinguishes a row from the data rows, and so suggests a header."""


class Row(NamedTuple):
    """One record, with the number of its first line."""

    line: int
    cells: list[str]
    """Stripped of surrounding whitespace."""

    @property
    def nonempty_cells(self) -> list[str]:
        return list(filter(None, self.cells))

    @property
    def used_length(self) -> int:
        """The number of cells up to the last that is not empty."""
        return next((index for index in range(len(self.cells), 0, -1) if self.cells[index - 1]), 0)

    @property
    def is_blank(self) -> bool:
        """Whether the row is empty or a horizontal rule."""
        return all(map(_HORIZONTAL_RULE.fullmatch, filter(None, self.cells)))

    @property
    def is_comment(self) -> bool:
        """Whether the row starts with a # that is not part of a value such as #N/A or #12."""
        return bool(_COMMENT.match(self.cells[0]))

    def locate(self, unit: LocationUnit) -> RowLocation:
        """Return the row's location, with its first cells as the detail."""
        text = " ".join(self.nonempty_cells[:40])
        return RowLocation(self.line, unit, detail=text and quote_cell(text))

    def build_note(self, unit: LocationUnit, *parts: MessagePart) -> RowNote:
        """Return a note that consists of the row's capitalized location and ``parts``."""
        location = str(self.locate(unit))
        return RowNote(location[0].upper() + location[1:], *parts)

    def get_cell(self, column: int) -> str:
        return self.cells[column] if 0 <= column < len(self.cells) else ""


def infer_column_count(rows: Sequence[Row]) -> int:
    """Return the most frequent row length among the last rows. Ties go to the later row."""
    tail = [row for row in rows[-64:] if not row.is_blank and not row.is_comment] or rows
    lengths = [len(row.cells) for row in reversed(tail) if any(map(match_number_prefix, row.cells))]
    return Counter(lengths or [len(row.cells) for row in tail]).most_common(1)[0][0]


def parse_value(cell: str, decimal: str) -> float:
    """Return a cell's value, or NaN if it is not a finite number."""
    try:
        value = float(cell if decimal == "." else cell.replace(".", "?").replace(",", "."))
    except ValueError:
        parsed = parse_number(cell, decimal) or parse_any_number(cell)
        value = float(parsed.value) if parsed else math.nan
    return value if math.isfinite(value) else math.nan


def parse_values(rows: Sequence[Row], columns: Sequence[int], decimal: str) -> Array:
    """Return the matrix of `parse_value` for ``rows`` and ``columns``."""
    cells = [
        row.cells[index] if index < len(row.cells) else "" for row in rows for index in columns
    ]
    values = parse_float_literals(cells, decimal)
    if values is None or np.isinf(values).any():
        values = np.array([parse_value(cell, decimal) for cell in cells], np.float64)
    return values.reshape(len(rows), len(columns))


def has_atypical_label(row: Row, others: Sequence[Row], labels: Sequence[int]) -> bool:
    """Return whether a row's first label, unlike the others', is empty, a heading or digit-free."""
    if not labels or len(others) < 2:
        return False
    label, cells = row.get_cell(labels[0]), [other.get_cell(labels[0]) for other in others]
    if not label:
        return all(cells)
    if _is_heading(label):
        return not any(map(_is_heading, cells))
    return not _DIGIT.search(label) and all(map(_DIGIT.search, cells))


def find_row_anomalies(values: Array, others: Array) -> set[RowAnomaly]:
    """Return the numeric properties that distinguish the row ``values`` from ``others``."""
    is_present = ~np.isnan(values)
    values, others = values[is_present], others[:, is_present]
    if len(values) < 2 or not len(others):
        return set()
    low, high = np.fmin.reduce(others), np.fmax.reduce(others)
    margin = np.maximum(3 * (high - low), 1)
    table = np.vstack([values, others])
    steps = table[:, 1:] - table[:, :-1]
    is_monotonic = (steps > 0).all(axis=1) | (steps < 0).all(axis=1)
    is_equal_step = np.abs(steps - steps[:, :1]) <= 0.02 * np.abs(steps[:, :1])
    is_evenly_spaced = is_monotonic & is_equal_step.all(axis=1)
    is_integer = bool((values == np.floor(values)).all())
    is_year = ((table > 1800) & (table < 2200)).all(axis=1)
    outside_count = np.count_nonzero((values < low - margin) | (values > high + margin))
    anomalies: dict[RowAnomaly, bool | np.bool] = {
        "out_of_range": len(others) > 2 and 2 * outside_count > len(values),
        "integer": is_integer and 2 * np.count_nonzero(others > np.floor(others)) > others.size,
        "evenly_spaced": len(values) > 2 and _is_rare(is_evenly_spaced),
        "years": is_integer and _is_rare(is_year),
    }
    anomalies["monotonic"] = (
        len(values) >= 8 and is_monotonic[0] and (_is_rare(is_monotonic) or any(anomalies.values()))
    )
    return {name for name, applies in anomalies.items() if applies}


@dataclass(frozen=True)
class Dialect:
    """The delimiter and quoting of UTF-8 text.

    A quote is special only at the start of a cell, so ``5" pipe`` is literal text. A space as the
    delimiter matches any sequence of spaces and tabs.
    """

    sep: str
    quotes: bool = True
    """Whether a double quote can open a quoted cell."""

    def has_quotes(self, data: bytes) -> bool:
        return self.quotes and b'"' in data

    @property
    def _boundary_characters(self) -> bytes:
        """The body of a regex character class for the characters that delimit a cell."""
        return rb"\r\n" + (rb" \t" if self.sep == " " else re.escape(self.sep).encode())

    def _iter_quoted_cells(self, data: bytes, start: int = 0) -> Iterator[re.Match[bytes]]:
        """Yield a match for each quoted cell. Group 1 is None if the cell is unclosed."""
        cell = rb'(?<![^%b]) *+"(?:[^"]++|"")*+(")?' % self._boundary_characters
        return re.compile(cell).finditer(data, start)

    def find_records_end(self, data: bytes) -> int:
        """Return the byte length of the complete records in ``data``, which starts at a record."""

        def find_line_end(limit: int) -> int:
            line_feed = data.rfind(b"\n", 0, limit)
            # A trailing CR may be the first half of CRLF.
            return 1 + max(line_feed, data.rfind(b"\r", line_feed + 1, min(limit, len(data) - 1)))

        end = find_line_end(len(data))
        if not self.has_quotes(data):
            return end
        # After an undoubled quote that follows ordinary text, no cell is open, whatever preceded.
        closing = re.compile(rb'[^%b" ]"(?!")' % self._boundary_characters)
        anchor = closing.search(data, max(end - (1 << 14), 0), end)
        start = anchor.end() if anchor else 0
        for cell in reversed(list(self._iter_quoted_cells(data, start))):
            if cell.start() < end and (end < cell.end() or not cell[1]):
                end = find_line_end(cell.start())
                if end < start:
                    return self.find_records_end(data[: start - 1] + b" ")
        return end

    def require_closed_quotes(self, data: bytes, line: int, column_count: int) -> None:
        """Raise if an unclosed quote or a ditto mark makes one cell absorb the rows after it."""
        cell_end = re.compile(rb" *(?:[%b]|\Z)" % self._boundary_characters)
        for cell in self._iter_quoted_cells(data) if self.quotes else ():
            if cell[1] and b"\n" not in cell[0] and b"\r" not in cell[0]:
                continue
            tokens = re.split(rb"[%b]" % self._boundary_characters, cell[0][: 1 << 20])
            texts = [token.decode(errors="replace").strip() for token in tokens]
            number_count = sum(_mark_numbers(texts))
            contains_rows = len(tokens) > column_count > 1 and 3 * number_count >= len(tokens) - 1
            if contains_rows or not (cell[1] and cell_end.match(data, cell.end())):
                raise build_unclosed_quote_error(line + count_lines(data[: cell.start()]))

    def iter_rows(self, text: str, line: int) -> Iterator[Row]:
        """Yield the records of ``text``, whose first line has the number ``line``."""
        if csv.field_size_limit() < MAX_LINE_BYTES:
            csv.field_size_limit(MAX_LINE_BYTES)
        lines: Iterator[str] = io.StringIO(text, newline="")
        if self.sep == " ":
            lines = (text_line.replace("\t", " ").strip() + "\n" for text_line in lines)
        quote = '"' if self.quotes else None
        reader = csv.reader(lines, delimiter=self.sep, skipinitialspace=True, quotechar=quote)
        record_line = line
        for cells in reader:
            cells = list(map(str.strip, cells)) or [""]
            cells[0] = cells[0].removeprefix("\ufeff")
            yield Row(record_line, cells)
            record_line = line + reader.line_num


def count_lines(data: bytes) -> int:
    """Count the LF, CR and CRLF line terminators."""
    codes = np.frombuffer(data, np.uint8)
    feeds = codes == _LINE_FEED
    count = np.count_nonzero(feeds)
    if b"\r" in data:
        returns = codes == _CARRIAGE_RETURN
        count += np.count_nonzero(returns) - np.count_nonzero(returns[:-1] & feeds[1:])
    return int(count)


def build_unclosed_quote_error(line: int) -> DataError:
    return DataError(
        f'line {line}: a quote (") opens a cell that extends into the following rows. Close it, or '
        "pass ",
        make_file_keyword("quotes", False),
        " if quotes are ordinary text in this file.",
    )


def detect_dialect(text: str, quotes: bool) -> Dialect:
    """Return the dialect that splits ``text`` into the most regular table of numbers."""

    def score_dialect(dialect: Dialect) -> tuple[bool, int, int, bool]:
        rows = [row for row in islice(dialect.iter_rows(text, 1), 200) if not row.is_blank]
        rows = [row for row in rows if not row.is_comment] or rows
        column_count = infer_column_count(rows) if rows else 1
        regular = [row for row in rows if len(row.cells) == column_count]
        if column_count == 1:
            return False, 0, 0, False
        numbers = [
            _mark_numbers(row.nonempty_cells[:50] + row.nonempty_cells[-50:])
            for row in regular[-5:]
        ]
        # R omits the first name from the header.
        count = len(regular) + (len(rows[0].cells) == column_count - 1 > 1)
        # The last rows outrank the total count, since a preamble may be longer than the table.
        tail_score = -sum(len(row.cells) != column_count for row in rows[len(rows) // 2 :][-20:])
        return any(map(any, numbers)), tail_score, count, all(map(all, numbers))

    candidates = [Dialect(sep, quotes) for sep in _SEPARATORS if sep in text]
    if len(candidates) == 1 and candidates[0].sep != " ":
        return candidates[0]
    scores = {dialect: score_dialect(dialect) for dialect in candidates}
    best = max(candidates, key=scores.__getitem__, default=None)
    return best if best and scores[best][2] else Dialect(",", quotes)


def _is_heading(cell: str) -> bool:
    return cell.endswith(":") or is_row_label_heading(cell)


def _is_rare(flags: Any) -> bool:
    """Return whether ``flags`` is true for the first row and for under 10% of the others."""
    return bool(flags[0] and 10 * np.count_nonzero(flags[1:]) < len(flags) - 1)


def _mark_numbers(cells: Sequence[str]) -> list[bool]:
    """Return whether each cell is a number without an alphabetic unit."""
    return [bool(parsed and not parsed.unit.isalpha()) for parsed in map(parse_any_number, cells)]
