"""Detection of footnotes, and of summary rows such as totals at either end of a table."""

import functools
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from eigenaxis.backends.block import Array
from eigenaxis.errors import DataError
from eigenaxis.io.options import make_file_keyword
from eigenaxis.io.text import parse_any_number
from eigenaxis.io.text.dialect import Row, has_atypical_label, match_number_prefix, parse_values
from eigenaxis.io.text.layout import ColumnError, Layout

EDGE_ROWS = 24
"""The number of rows that are examined at each end of a table."""

_MAX_SUMMARY_ROWS = 8
_MAX_CHECKED_COLUMNS = 12
# With fewer rows, one may equal a statistic of the others by chance, so it must be named as one.
_MIN_BODY_ROWS = 5

_FOOTNOTE = re.compile(r"[^\w<>~+−.-]|.*:|.* .* ")
_STATISTIC = re.compile(
    r"(?:grand |column )?(?:totals?|sum|average|avg|mean|median|min|minimum|max|maximum|count"
    r"|s\.?d|st[d. ]*(?:dev)?|standard deviation|variance)[.:]?",
    re.IGNORECASE,
)

type ColumnReader = Callable[[Sequence[int], set[int]], Iterable[Array]]
"""Yields blocks of the given columns for all rows, except those on the given lines."""


def drop_footnotes(layout: Layout, rows: Sequence[Row]) -> None:
    """Add the trailing footnotes in ``rows`` to ``layout.skipped_lines``."""
    rows = [row for row in rows if row.line > layout.data_line]
    for index in reversed(range(len(rows))):
        row, follows_blank = rows[index], index > 0 and rows[index - 1].is_blank
        if row.is_blank or row.line in layout.skipped_lines:
            continue
        if row.line in layout.file.keep_lines or not _is_footnote(layout, row, follows_blank):
            return
        layout.skip_row(row, "a footnote", is_reversible=False)


def drop_summaries(
    layout: Layout,
    rows: Sequence[Row],
    is_footer: bool,
    read_columns: ColumnReader,
    invalid_columns: Sequence[int] = (),
) -> None:
    """Skip the last rows (``is_footer``) or the first row if they are statistics of the others.

    Verification reads the full table, so it runs only if a row differs from its neighbours.
    """
    input_rows, from_edge = rows, reversed(rows) if is_footer else rows
    data_rows = (row for row in from_edge if layout.is_data(row) and not row.is_blank)
    rows = list(islice(data_rows, EDGE_ROWS))
    excluded_columns = {*layout.kinds, *invalid_columns}
    columns = [index for index in range(layout.column_count) if index not in excluded_columns]
    columns = columns[:: len(columns) // _MAX_CHECKED_COLUMNS + 1]
    columns = [index for index in columns if rows and parse_any_number(rows[0].get_cell(index))]
    if layout.file.transpose or len(rows) < 3 or not columns:
        return
    values = parse_values(rows, columns, layout.decimal)
    with warnings.catch_warnings(action="ignore"):  # NumPy warns about all-NaN columns
        max_count = _MAX_SUMMARY_ROWS if is_footer else 1
        is_named, candidate_count = _find_summary_candidates(layout, rows, values, max_count)
        if not candidate_count:
            return
        candidate_lines = {row.line for row in rows[:candidate_count]}
        try:
            body = _ColumnStatistics.from_blocks(read_columns(columns, candidate_lines))
        except ColumnError as error:  # the column may be excluded, so retry without it
            invalid_columns = [*invalid_columns, error.column]
            drop_summaries(layout, input_rows, is_footer, read_columns, invalid_columns)
            return
        for count in range(candidate_count, 0, -1):
            summaries, others = rows[:count], rows[count:]
            if _is_summary_block(layout, summaries, values[:count], is_named, body, others):
                for row in map(_strip_cells, sorted(summaries)):
                    layout.skip_row(row, "a summary of the other rows", is_reversible=True)
                return
            body = body.merge(_ColumnStatistics.from_blocks([values[count - 1 : count]]))
    if is_named[0]:
        _handle_unverified_summary(layout, rows[0], values)


def _is_footnote(layout: Layout, row: Row, follows_blank: bool) -> bool:
    """Return whether a row is prose, as opposed to a sparse or truncated data row."""
    cells = row.nonempty_cells
    is_incomplete = layout.column_count > 1 and (
        len(cells) == 1 or len(row.cells) != layout.column_count
    )
    if not is_incomplete or cells[0] in layout.missing_tokens:
        return False
    if all(map(parse_any_number, cells[1:] or cells)):
        return False
    if _FOOTNOTE.match(cells[0]):
        return True
    is_prose = not any(map(match_number_prefix, cells))
    return is_prose and (follows_blank or bool(_FOOTNOTE.match(" ".join(cells))))


def _strip_cells(row: Row) -> Row:
    """Keep only a statistic's name, since a note must not quote a column that is not selected."""
    return row._replace(cells=list(filter(_STATISTIC.fullmatch, row.nonempty_cells[:1])))


def _list_label_columns(layout: Layout) -> list[int]:
    return sorted(index for index, kind in layout.kinds.items() if kind == "label")


def _find_summary_candidates(
    layout: Layout, rows: list[Row], values: Array, max_count: int
) -> tuple[list[bool], int]:
    """Return whether each row is named as a statistic, and the count of leading candidates.

    ``rows`` is ordered from the edge of the table inward.
    """
    labels = _list_label_columns(layout)
    # A name must be the row's first non-empty cell and be unique. A repeated one is a category.
    first_cells = [row.nonempty_cells[0] for row in rows]
    has_statistic_name = [
        bool(_STATISTIC.fullmatch(cell)) and first_cells.count(cell) == 1 for cell in first_cells
    ]
    named_count = has_statistic_name.index(False) if False in has_statistic_name else 0
    kept_indices = [index for index, row in enumerate(rows) if row.line in layout.file.keep_lines]
    max_count = min(max_count, max(len(rows) - _MIN_BODY_ROWS, named_count), *kept_indices)
    edge, interior = values[:max_count], values[max_count:]
    if not len(interior):
        return has_statistic_name, 0
    # Candidates: a sum exceeds its terms, and a mean is within three standard errors of theirs.
    max_abs = np.fmax.reduce(np.abs(interior), initial=0)
    is_large = 2 * np.count_nonzero(np.abs(edge) > 1.5 * max_abs, axis=1) > values.shape[1]
    max_deviation = 3 * interior.std(axis=0) / np.sqrt(len(interior))
    is_near_mean = np.abs(edge - interior.mean(axis=0)) <= max_deviation
    is_candidate = [
        has_statistic_name[index]
        or is_large[index]
        or has_atypical_label(rows[index], rows[max_count:], labels)
        or (
            index == 0 < max_count - 1
            and is_near_mean[0].all()
            and _has_unique_name(rows[0], rows[1:], labels)
        )
        for index in range(max_count)
    ]
    counts = (index + 1 for index in range(max_count) if is_candidate[index])
    return has_statistic_name, max(counts, default=0)


def _has_unique_name(row: Row, others: Sequence[Row], labels: Sequence[int]) -> bool:
    """Return whether a row's first label has no digits and does not occur in ``others``."""
    name = row.get_cell(labels[0]) if labels else "0"
    return not re.search(r"\d", name) and all(other.get_cell(labels[0]) != name for other in others)


class _ColumnStatistics:
    """Per-column count, mean, centred sum of squares, minimum, maximum and median."""

    def __init__(self, *fields: Array) -> None:
        self.count, self.mean, self.sum_of_squares, self.minimum, self.maximum, self.median = fields

    @classmethod
    def from_blocks(cls, blocks: Iterable[Array]) -> _ColumnStatistics:
        def summarize_block(block: Array) -> _ColumnStatistics:
            count = np.isfinite(block).sum(axis=0)
            mean = np.nansum(block, axis=0) / np.maximum(count, 1)
            extremes = np.fmin.reduce(block, initial=np.inf), np.fmax.reduce(block, initial=-np.inf)
            squares = np.nansum((block - mean) ** 2, axis=0)
            return cls(count, mean, squares, *extremes, np.nanmedian(block, axis=0))

        return functools.reduce(cls.merge, map(summarize_block, blocks))

    def merge(self, other: _ColumnStatistics) -> _ColumnStatistics:
        """Return the statistics of the union of two row sets. Medians cannot merge, so are NaN."""
        count, mean_difference = self.count + other.count, other.mean - self.mean
        other_fraction = other.count / np.maximum(count, 1)
        mean = self.mean + mean_difference * other_fraction
        between_squares = mean_difference**2 * self.count * other_fraction
        squares = self.sum_of_squares + other.sum_of_squares + between_squares
        extremes = np.fmin(self.minimum, other.minimum), np.fmax(self.maximum, other.maximum)
        return _ColumnStatistics(count, mean, squares, *extremes, np.full(len(mean), np.nan))


def _is_summary_block(
    layout: Layout,
    rows: list[Row],
    values: Array,
    has_statistic_name: list[bool],
    body: _ColumnStatistics,
    others: list[Row],
) -> bool:
    """Return whether each of ``rows`` may be a statistic of ``body``, and one certainly is."""
    variance = body.sum_of_squares / (body.count - 1)
    std, sums = np.sqrt(variance), body.mean * body.count
    distinctive = [sums, body.mean, std, np.sqrt(body.sum_of_squares / body.count), variance]
    statistics = np.array([*distinctive, body.minimum, body.median, body.maximum, body.count])
    # A balanced design may have a centre point, which equals the mean and possibly the sum.
    is_balanced = np.allclose(2 * body.mean, body.minimum + body.maximum, rtol=1e-9, atol=0)
    is_sum_out_of_range = ((sums > body.maximum) | (sums < body.minimum)).any()
    is_confirmed: Any = False
    for row, numbers, is_named in zip(rows, values, has_statistic_name, strict=False):
        # Allow for rounding of the statistic and of a sum's terms, up to a fraction of the std.
        tolerance = np.tile(0.51 * _compute_last_digit_unit(numbers), (len(statistics), 1))
        tolerance[0] *= 1 + np.sqrt(body.count)
        tolerance = np.minimum(tolerance, std / (5 if is_named else 100)) + 1e-9 * np.abs(numbers)
        equal = (np.abs(numbers - statistics) <= tolerance)[:, std > 0]
        matches_all = equal.all(axis=1) & (equal.shape[1] > 1)
        if is_named:  # one row may mix totals of some columns with means or ratios of others
            matched_count = np.count_nonzero(equal[: len(distinctive)].any(axis=0))
            is_confirmed |= 2 * matched_count >= max(equal.shape[1], 1)
        elif matches_all.any():
            labels = _list_label_columns(layout)
            has_unique_name = not is_balanced and _has_unique_name(row, others, labels)
            is_confirmed |= (matches_all[0] and is_sum_out_of_range) or (
                has_unique_name and matches_all[1 : len(distinctive)].any()
            )
        else:
            return False
    return bool(is_confirmed)


def _compute_last_digit_unit(values: Array) -> Array:
    """Return the place value of each number's last decimal digit, at most 1."""
    steps = 10.0 ** -np.arange(13)[:, None]
    scaled = values / steps
    exact = np.abs(scaled - np.round(scaled)) <= 1e-13 * np.abs(scaled)
    return np.where(exact, steps, 0).max(axis=0)


def _handle_unverified_summary(layout: Layout, row: Row, values: Array) -> None:
    """Handle a row that is named as a statistic but equals none: raise if large, else note it."""
    row, skip_option = _strip_cells(row), make_file_keyword("skip_lines", [row.line])
    if 2 * np.count_nonzero(values[0] > np.fmax.reduce(values[1:])) > values.shape[1]:
        raise DataError(
            f"{row.locate(layout.location_unit)} is named like a summary and is larger than its "
            "neighbours, but it is not the sum of the other rows. Pass ",
            skip_option,
            " to leave it out, or ",
            make_file_keyword("keep_lines", [row.line]),
            " if it is data.",
        )
    text = " is named like a summary, but its values match none, so it was read as data. Pass "
    layout.add_note(row.build_note(layout.location_unit, text, skip_option, " to leave it out."))
