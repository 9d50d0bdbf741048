"""Text tables, for which the header, column kinds and number formats are inferred.

This module parses individual cells: numbers in any locale and with units, and missing values.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal, NamedTuple

import numpy as np

from eigenaxis.backends.block import Array
from eigenaxis.errors import Keyword, Message
from eigenaxis.io import ColumnKind
from eigenaxis.io.options import make_file_keyword

_MISSING_WORDS = (
    *("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan"),
    *("null", "none", "nil", "missing"),
)
MISSING_TOKENS = frozenset(
    [spelling for word in _MISSING_WORDS for spelling in (word, word.upper(), word.title())]
    + ["", "NaN", "-NaN", "#N/A N/A", "#NA", "#NULL!", "\\N", "?", ".", "..", "-", "--", "–", "—"]
)

_BOOLEANS = ("false", "true")
_CURRENCY = r"[A-Z]{0,2}[$€£¥₹₩₽₺₪¢]"
_SIGNS = r"\-−–‐‑"
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_SPACES = " \u00a0\u202f\u2009"
_NON_FLOAT_CHARACTER = {mark: re.compile(rf"[^-+0-9eE{mark}]") for mark in ".,"}
_FLOAT_LINES = {
    mark: re.compile(rf"(?:-?[0-9]++(?:[{mark}][0-9]++)?+(?:[eE][-+]?[0-9]++)?+\n)++")
    for mark in ".,"
}
_UNAMBIGUOUS_DECIMAL = re.compile(r"[.,](?![0-9]{3}\n)|(?<![0-9])0[.,]|[0-9]{4}[.,]")
_INFINITY = re.compile(rf"([+{_SIGNS}]?)(?:inf|infinity|∞)", re.IGNORECASE)
_MONTH = re.compile(r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|[ap]m$", re.IGNORECASE)
_CENSORED = re.compile(r"[<>≤≥~≈]=?\s?[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?(?:%|\s\S{1,8})?")
# A decimal number with a suffix, such as "1.5*" or "1.5 ± 0.2".
_ANNOTATED_DECIMAL = re.compile(r"[-+−]?\d+[.,]\d+(?:\s?[^\d.,:]{1,8}|\s?±.*)")
_INTERVAL = re.compile(r"\d+\s?(?:\+|[-–]\s?\d+|or (?:more|less))(?: \w+)?|[<>≤≥]=?\s?\d+")
_SIMPLE_NUMBER = re.compile(r"-?[0-9]{1,15}(?:\.[0-9]+)?")

# A column with repeated values, and at most this many distinct ones, may be categorical.
_MAX_CATEGORIES = 12


def _compile_grammar(decimal: str, group: str) -> re.Pattern[str]:
    """Compile the pattern of a number with optional sign, thousands separators and unit."""
    # Digit groups have three digits. In India, all but the last group have two.
    grouped = rf"(?!0)\d{{1,3}}(?P<mark>[{group}'’{_SPACES}])(?:\d{{2,3}}(?P=mark))*\d{{3}}"
    return re.compile(
        rf"(?P<open>\()?(?P<sign>[+{_SIGNS}])?(?:(?P<before>{_CURRENCY})\s?)?(?P<inner>[{_SIGNS}])?"
        rf"(?=[{decimal}]?\d)(?P<integer>{grouped}|\d*)(?:[{decimal}](?P<fraction>\d*))?"
        rf"(?:(?:[eE]|(?(fraction)[dD]|(?!)))(?P<exponent>[+{_SIGNS}]?\d+))?(?P<last>[{_SIGNS}])?"
        rf"(?:\s?(?P<after>{_CURRENCY}|[%‰]|°[CF]?)|\s(?P<word>[^\W\d_]{{1,8}}(?:/\w{{1,4}})?))?"
        r"(?(open)\))"
    )


_GRAMMARS = {".": _compile_grammar(".", ","), ",": _compile_grammar(",", ".")}


class ParsedNumber(NamedTuple):
    """The result of parsing a cell with a given decimal mark."""

    value: float | int
    unit: str
    thousands_separator: str
    """Empty if the cell has none."""


def parse_number(cell: str, decimal: str) -> ParsedNumber | None:
    """Parse a cell with the mark ``decimal``, or return None. Integers below 1e20 stay exact."""
    cell = cell if cell.isascii() else cell.translate(_FULL_WIDTH)
    match = _GRAMMARS[decimal].fullmatch(cell) if len(cell) < 1100 else None
    if not match:
        if infinite := _INFINITY.fullmatch(cell):
            return ParsedNumber(math.inf if infinite[1] in ("", "+") else -math.inf, "", "")
        return None
    groups = match.groups()
    parenthesis, sign, currency, inner_sign, integer_digits, separator = groups[:6]
    fraction_digits, exponent_text, trailing_sign, unit_symbol, unit_word = groups[6:]
    signs = [symbol for symbol in (parenthesis, sign, inner_sign, trailing_sign) if symbol]
    if len(signs) > 1 or (unit_word and _MONTH.match(unit_word)):
        return None
    digits = integer_digits.replace(separator, "") if separator else integer_digits
    value: float | int
    if fraction_digits is None and exponent_text is None and len(digits) <= 20:
        value = int(digits)
    else:
        exponent = re.sub(f"[{_SIGNS}]", "-", exponent_text) if exponent_text else "0"
        value = float(f"{digits}.{fraction_digits or 0}e{exponent}")
    unit = (currency or "") + (unit_symbol or unit_word or "")
    return ParsedNumber(-value if signs and signs != ["+"] else value, unit, separator or "")


def parse_any_number(cell: str) -> ParsedNumber | None:
    """Parse a cell with the decimal mark ".", or else with ",". Return None if both fail."""
    if _SIMPLE_NUMBER.fullmatch(cell):
        return ParsedNumber(float(cell) if "." in cell else int(cell), "", "")
    has_mark = "," in cell or "." in cell
    return parse_number(cell, ".") or (parse_number(cell, ",") if has_mark else None)


def is_censored(cell: str) -> bool:
    """Return whether a cell is a censored value, such as ``<0.05``."""
    return bool(_CENSORED.fullmatch(cell))


def normalize_unit(unit: str) -> str:
    """Return a unit's comparison key: singular, and lower case except for a prefix m or M."""
    key = unit[:1] + unit[1:].lower() if unit[:1] in ("m", "M") else unit.lower()
    return key.removesuffix("s") if len(key) > 3 else key


def parse_float_literals(cells: Sequence[str], decimal: str) -> Array | None:
    """Convert cells in bulk if all are float literals with the mark ``decimal``, else None."""
    if _NON_FLOAT_CHARACTER[decimal].search("".join(cells)):
        return None
    try:
        if decimal != ".":
            cells = [cell.replace(decimal, ".") for cell in cells]
        return np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        return None


def detect_decimal_mark(cells: Sequence[str]) -> str | None:
    """Return the decimal mark of cells that are all float literals, or "" if none has a mark.

    Return None if some cell is not a literal, or if the mark may be a thousands separator. This
    fast path avoids cell-by-cell parsing for most columns of a wide file.
    """
    text = "\n".join(cells) + "\n"
    mark = "," if "," in text else "."
    if not _FLOAT_LINES[mark].fullmatch(text):
        return None
    return "" if mark not in text else mark if _UNAMBIGUOUS_DECIMAL.search(text) else None


def count_decimal_marks(cells: Sequence[str]) -> Counter[str]:
    """Count the cells that parse only with "." or only with ",", and under "?" with either.

    Counting stops after five unambiguous cells.
    """
    marks: Counter[str] = Counter()
    for cell in cells:
        if "." in cell or "," in cell:
            valid_marks = [mark for mark in ".," if parse_number(cell, mark)]
            marks.update(valid_marks if len(valid_marks) < 2 else "?")
            if marks["."] + marks[","] == 5:
                break
    return marks


def choose_decimal_mark(marks: Counter[str]) -> str | None:
    """Return the more frequent of "." and "," in ``marks``, or None if neither occurs."""
    return max(".,", key=marks.__getitem__) if marks["."] or marks[","] else None


def infer_column_role(
    cells: Sequence[str], missing: frozenset[str]
) -> Literal["number", "label", "empty"]:
    """Classify a column from a sample of its cells.

    A numeric column with a few words is still "number", so that parsing reports each as an error.
    """
    present_cells = [cell for cell in cells if cell not in missing]
    if not present_cells:
        return "empty"
    if detect_decimal_mark(present_cells) is not None:
        return "number"
    parsed_cells = {cell: parse_any_number(cell) for cell in set(present_cells)}
    is_low_cardinality = len(parsed_cells) <= min(_MAX_CATEGORIES, 0.75 * len(present_cells))
    units = {normalize_unit(parsed.unit) for parsed in parsed_cells.values() if parsed}
    # Two units in a numeric column are an error, but "4 wk" and "1 yr" may be categories.
    has_mixed_units = len(units) > (1 if is_low_cardinality else 3)
    numbers = {
        cell
        for cell, parsed in parsed_cells.items()
        if parsed and not (has_mixed_units and parsed.unit[-1:].isalpha())
    }
    words = parsed_cells.keys() - numbers
    is_integer = all(cell.partition(" ")[0].isdecimal() for cell in numbers)
    if is_low_cardinality and is_integer and any(map(_INTERVAL.fullmatch, words)):
        return "label"  # such as 0, 1, 2 and 3+
    near_numbers = {
        cell for cell in words if is_censored(cell) or _ANNOTATED_DECIMAL.fullmatch(cell)
    }
    if not is_low_cardinality or (numbers and near_numbers == words):
        numbers, words = numbers | near_numbers, words - near_numbers
        is_integer = is_integer and not near_numbers
    word_fraction = sum(cell in words for cell in present_cells) / len(present_cells)
    if is_integer and len(words) >= 10 and word_fraction > 0.15:
        return "label"  # alphanumeric codes, of which some have no letters
    return "number" if word_fraction <= 0.5 or len(numbers) > 2 * len(words) else "label"


def infer_column_kind(
    present_cells: Sequence[str], missing: frozenset[str]
) -> ColumnKind | Literal["number"]:
    """Return "boolean" or "zero_padded" if all cells are so, or else `infer_column_role`."""
    if present_cells and all(cell.lower() in _BOOLEANS for cell in present_cells):
        return "boolean"
    is_all_digits = all(map(str.isdecimal, present_cells))
    if is_all_digits and any(cell[0] == "0" and cell[2:] for cell in present_cells):
        return "zero_padded"
    return infer_column_role(present_cells, missing)


def find_numeric_text_error(name: object, cells: Iterable[str]) -> Message | None:
    """Return an error message if a column with a text type contains numeric data.

    One invalid cell makes a library infer a text type. A column of digits only is accepted, since
    it may hold codes.
    """
    cells = iter(cells)
    sample = [cell.strip() for cell in islice(cells, 1000)]
    if infer_column_role(sample, MISSING_TOKENS) != "number":
        return None
    non_digit_cells = [cell for cell in chain(sample, cells) if cell and not cell.isdecimal()]
    if not non_digit_cells:
        return None
    words = (cell for cell in non_digit_cells if not parse_any_number(cell.strip()))
    example = quote_cell(next(words, non_digit_cells[0]))
    return Message(
        f'column "{name}" holds numbers as text, with cells such as {example}. '
        "Convert it, or pass ",
        Keyword("categorical", [name]),
        " to make it a label, or ",
        Keyword("exclude", [name]),
        ".",
    )


class CellError(Exception):
    """A cell cannot be parsed. ``args`` is its row index and a `Message`."""


@dataclass(frozen=True)
class NumberFormat:
    """The format of the numbers in one column."""

    decimal: str | None = None
    """None until a cell determines it."""
    unit: str | None = None
    """None until a cell determines it."""
    is_decimal_explicit: bool = False
    """Whether the user specified the decimal mark."""
    thousands_separator: str | None = None
    """The thousands separator, if it is certain and is an ASCII character."""
    is_large_integer: bool = False
    """Whether the cells are integers that float64 would round."""

    @classmethod
    def infer(
        cls, present_cells: Sequence[str], decimal: str | None, is_decimal_explicit: bool
    ) -> NumberFormat:
        """Infer the format from a column's non-missing cells, given its decimal mark if known."""
        mark = decimal or "."
        if (values := parse_float_literals(present_cells, mark)) is not None:
            is_large = bool(is_in_large_integer_range(values[:1]).any())
            is_large = is_large and present_cells[0].lstrip("-").isdecimal()
            unit = "" if present_cells else None
            return cls(decimal, unit, is_decimal_explicit, is_large_integer=is_large)
        parsed_cells = [parse_number(cell, mark) for cell in present_cells]
        units = Counter(parsed.unit for parsed in parsed_cells if parsed).most_common(1)
        separator = None
        if is_decimal_explicit or _is_grouping_certain(present_cells, parsed_cells, decimal):
            separators = (parsed.thousands_separator for parsed in parsed_cells if parsed)
            separator = next((text for text in separators if text and text.isascii()), None)
        return cls(decimal, units[0][0] if units else None, is_decimal_explicit, separator)

    def parse_cells(
        self, cells: Sequence[str], missing: frozenset[str], default_decimal: str
    ) -> tuple[Array, float]:
        """Return float64 values and the offset subtracted from them, or raise `CellError`.

        The offset is 0 except for integers that float64 would round. Missing values are NaN.
        ``default_decimal`` is the decimal mark that the file's delimiter implies.
        """
        is_missing = None if missing.isdisjoint(cells) else [cell in missing for cell in cells]
        present_cells = [cell for cell in cells if cell not in missing] if is_missing else cells
        rows = np.flatnonzero(np.logical_not(is_missing)) if is_missing else np.arange(len(cells))
        mark, integer_offset = self.decimal or default_decimal, 0.0
        values = None if self.unit else parse_float_literals(present_cells, mark)
        if values is None or is_in_large_integer_range(values[:1]).any():
            exact_values: Sequence[float | int]
            try:
                if values is not None and all(map(str.isdecimal, present_cells)):
                    exact_values = list(map(int, present_cells))
                else:
                    exact_values = self._parse_individually(present_cells, default_decimal)
            except CellError as error:
                raise CellError(rows[error.args[0]], error.args[1]) from None
            first = exact_values[0] if exact_values else None
            if isinstance(first, int) and is_in_large_integer_range(float(first)):
                integer_offset = float(first)
            values = np.array([value - int(integer_offset) for value in exact_values], np.float64)
        column = np.full(len(cells), np.nan)
        column[rows] = values
        return column, integer_offset

    def _parse_individually(self, cells: Sequence[str], default_decimal: str) -> list[float | int]:
        """Parse each cell, and raise `CellError` at the first that is invalid or ambiguous."""
        # Booleans are parsed only in a column in which no number has been seen.
        if self.unit is None and all(cell.lower() in _BOOLEANS for cell in cells):
            return [_BOOLEANS.index(cell.lower()) for cell in cells]
        decimal = self.decimal or choose_decimal_mark(count_decimal_marks(cells))
        mark = decimal or default_decimal
        parsed_cells = [parse_number(cell, mark) for cell in cells]
        unit = self.unit
        if unit is None and parsed_cells and parsed_cells[0]:
            unit = parsed_cells[0].unit
        is_grouping_certain = self.is_decimal_explicit or _is_grouping_certain(
            cells, parsed_cells, decimal
        )
        values, other_mark = [], "," if mark == "." else "."
        for row, (cell, parsed) in enumerate(zip(cells, parsed_cells, strict=True)):
            if not parsed or (parsed.unit != unit and _is_unit_conflict(parsed, unit or "")):
                raise CellError(row, _build_parse_message(cell, mark, parsed, unit))
            if (
                parsed.thousands_separator == other_mark != self.thousands_separator
                and not is_grouping_certain
                and parse_number(cell, other_mark)
            ):
                raise CellError(row, build_ambiguous_mark_message(cell))
            values.append(parsed.value)
        return values


def is_currency(unit: str) -> bool:
    return bool(re.fullmatch(_CURRENCY, unit))


def is_in_large_integer_range(values: Array | float) -> Array:
    """Return whether each magnitude is in [2**52, 2**64], where float64 may round an integer."""
    return np.asarray((np.abs(values) >= 2.0**52) & (np.abs(values) <= 2.0**64))


def is_optional_unit(unit: str) -> bool:
    """Return whether ``unit`` is a currency or degree sign, which some cells may omit."""
    return is_currency(unit) or unit.startswith("°")


def quote_cell(cell: str) -> str:
    """Return a cell in double quotes for a message, truncated to 40 characters."""
    return '"' + (cell if len(cell) <= 40 else cell[:39] + "…") + '"'


def build_ambiguous_mark_message(cell: str) -> Message:
    return Message(
        f"the mark in {quote_cell(cell)} may be a decimal mark or a thousands separator. Pass ",
        make_file_keyword("decimal", "."),
        " or ",
        make_file_keyword("decimal", ","),
        ".",
    )


def _is_grouping_certain(
    cells: Sequence[str], parsed_cells: Sequence[ParsedNumber | None], decimal: str | None
) -> bool:
    """Return whether a mark other than ``decimal`` must be a thousands separator.

    Among 1.25 and 1.5, the cell 1,234 may be a typo. Next to 1,234.5 it is unambiguous.
    """
    if not decimal:
        return False
    pairs = zip(cells, parsed_cells, strict=True)
    fractional = [parsed for cell, parsed in pairs if parsed and decimal in cell]
    return not fractional or any(parsed.thousands_separator for parsed in fractional)


def _is_unit_conflict(parsed: ParsedNumber, unit: str) -> bool:
    """Return whether a cell's unit differs from the column's ``unit`` in a way that matters."""
    if parsed.unit and unit:
        return normalize_unit(parsed.unit) != normalize_unit(unit)
    return parsed.value != 0 and not is_optional_unit(parsed.unit or unit)


def _build_parse_message(
    cell: str, mark: str, parsed: ParsedNumber | None, unit: str | None
) -> Message:
    """Return the error message for a cell with the wrong unit or decimal mark, or no number."""
    if parsed:
        cell_unit = f"is in {parsed.unit}" if parsed.unit else "has no unit"
        column_unit = f"are in {unit}" if unit else "have no unit"
        return Message(
            f"{quote_cell(cell)} {cell_unit}, and the other cells {column_unit}. Use one unit."
        )
    if parse_any_number(cell):
        return Message(
            f'{quote_cell(cell)} is not a number with the decimal mark "{mark}". '
            "Fix the cell, or pass the right mark as ",
            make_file_keyword("decimal"),
            ".",
        )
    return Message(
        f"{quote_cell(cell)} is not a number. Fix the cell, or pass ",
        make_file_keyword("na", cell if len(cell) <= 40 else ...),
        " if it marks a missing value.",
    )
