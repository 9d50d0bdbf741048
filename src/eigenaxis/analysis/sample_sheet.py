"""Aligning a sample sheet, or one labelled column, with the data's rows by name."""

import os
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from eigenaxis.analysis.rows import concatenate_labels
from eigenaxis.analysis.supplementary import has_category_codes
from eigenaxis.backends.block import Array
from eigenaxis.errors import DataError, Keyword, OptionError, format_count, format_names
from eigenaxis.io import Selection, TableInterpretation
from eigenaxis.io.buffers import convert_labels
from eigenaxis.io.options import File
from eigenaxis.sources.base import Source, is_default_index

if TYPE_CHECKING:
    import pandas as pd

_MAX_DISPLAYED_NAMES = 8


class Unmatched(NamedTuple):
    """The row names that occur in only one of the data and its sample sheet."""

    rows: tuple[str, ...] = ()
    """Rows that are only in the data. They are fitted, and their covariates are missing."""
    samples: tuple[str, ...] = ()
    """Rows that are only in the sample sheet."""

    def iter_notes(self) -> Iterator[str]:
        if self.rows:
            count = format_count(len(self.rows), "name")
            yield f"The sample sheet lacks {count} of the data: {_format_names(self.rows)}."
        if self.samples:
            count = format_count(len(self.samples), "name")
            yield f"The data lacks {count} of the sample sheet: {_format_names(self.samples)}."


def load_sample_sheet(samples: Any) -> pd.DataFrame:
    """Return a sample sheet, given as a path or as any kind of table, as a pandas frame."""
    import narwhals.stable.v2 as nw
    import pandas as pd

    if isinstance(samples, str | os.PathLike | File):
        from eigenaxis.sources.file import read_sample_sheet

        samples = read_sample_sheet(samples)
    if isinstance(samples, pd.DataFrame | pd.Series | Mapping):
        return pd.DataFrame(samples)
    if not nw.dependencies.is_into_dataframe(samples):
        raise OptionError(
            f"samples is a {type(samples).__name__}. Pass a data frame or the path of a table."
        )
    return nw.from_native(samples, eager_only=True).to_pandas()


def split_selection(selection: Selection, sheet: pd.DataFrame) -> tuple[Selection, pd.DataFrame]:
    """Split the columns that ``selection`` names between the data and its sample sheet.

    Return the data's selection, and the sheet with its ``categorical`` columns as text and without
    its excluded ones. A column that is both excluded and supplementary stays in the sheet.
    """
    text_columns = {
        name: _to_text_index(sheet[name]) for name in selection.categorical if name in sheet
    }
    excluded = [name for name in selection.exclude if name in sheet]
    sheet = sheet.drop(columns=list({*excluded} - {*selection.carry, *text_columns}))
    for name, text in text_columns.items():
        sheet[name] = text.to_numpy()
    carry = [name for name in selection.carry if name not in sheet]
    categorical = [name for name in selection.categorical if name not in sheet]
    optional = [*excluded, *(name for name in selection.numeric if name in sheet)]
    return replace(selection, carry=carry, categorical=categorical, optional=optional), sheet


def convert_coded_columns(
    sheet: pd.DataFrame, numeric: Collection[Hashable], interpretation: TableInterpretation
) -> pd.DataFrame:
    """Return a copy of ``sheet`` with integer-coded columns made categorical, and record a note."""
    coded = [
        name
        for name, column in sheet.items()
        if name not in numeric and has_category_codes(column) and column.nunique() > 1
    ]
    if coded:
        interpretation.add_note(
            "In the sample sheet, integers with few distinct values were treated as categories: "
            f"{_format_names(coded)}. To test them as numeric variables, pass ",
            Keyword("numeric", coded),
            ".",
        )
    sheet = sheet.copy()
    for name in coded:
        # Categories are text, as in other categorical columns, but keep their numeric order.
        column = sheet[name].astype("category")
        sheet[name] = column.cat.rename_categories(lambda code: str(int(code)))
    return sheet


class RowAligner:
    """Reorders external per-row values to match the rows of a source."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def align(self, values: Any, description: str) -> Any:
        """Return one value per row, matching a Series by label and anything else by position.

        ``description`` names the values in error messages, as a plural noun phrase.
        """
        import pandas as pd

        self._source.require_row_order(description)
        row_count, empty_rows = self._row_count, self._source.metadata.interpretation.empty_rows
        if isinstance(values, pd.Series):
            values = self._align_by_label(values, description)
        if empty_rows and len(values) == row_count + len(empty_rows):
            return pd.Series(values).iloc[np.delete(np.arange(len(values)), empty_rows)]
        if len(values) != row_count:
            raise OptionError(
                f"{description} have length {len(values):,}, but the data has {row_count:,} rows. "
                "Pass one value for each row."
            )
        return values

    def join(self, sheet: pd.DataFrame) -> tuple[dict[str, Any], Unmatched]:
        """Return a sheet's columns as Arrow arrays in the data's order, and the unmatched names.

        The join key is the pair of candidate columns with the most matches. It is not returned.
        """
        import pyarrow as pa

        keys = [
            (name, _to_text_index(column))
            for name, column in sheet.items()
            if _is_candidate_key(column)
        ]
        has_index = not is_default_index(sheet.index)
        if has_index:
            keys.insert(0, (None, _to_text_index(sheet.index)))
        names, index = self._candidate_keys, self._index
        if has_index and not names and index is not None and index.isin(sheet.index).all():
            # Integer indices are a join key only if the sheet was reordered and kept its index.
            names, keys = [_to_text_index(index)], keys[:1]
        if not names:
            raise OptionError(
                "The rows have no names to join the sample sheet by. Name their column with ",
                Keyword("id"),
                ". In Python, a table that is in the rows' order can be passed as supplementary.",
            )
        if not keys:
            raise DataError("The sample sheet has no column of names. Add one.")

        def score_pair(pair: tuple[pd.Index, tuple[Hashable, pd.Index]]) -> tuple[int, bool]:
            rows, (_, key) = pair
            return _count_matches(rows, key), key.name == rows.name

        rows, (column, key) = max(((rows, key) for rows in names for key in keys), key=score_pair)
        _require_overlap(rows, key)
        indices = _match_keys(rows, key, "The sample sheet")
        order = pa.array(indices, mask=indices < 0)
        columns = {
            str(name): to_arrow_array(values).take(order)
            for name, values in sheet.items()
            if name != column and str(name) != self._source.id_column
        }
        missing, extra = rows[indices < 0], key[~key.isin(rows)]
        return columns, Unmatched(tuple(missing.dropna().unique()), tuple(extra.dropna()))

    def _align_by_label(self, values: pd.Series, description: str) -> pd.Series:
        """Reorder ``values`` by index label. Raise if the labels match partly or ambiguously."""
        from eigenaxis.sources.frame import require_same_order

        value_index, index = values.index, self._index
        if is_default_index(value_index) or (index is not None and value_index.equals(index)):
            require_same_order(index, values, description)
            return values
        key = _to_text_index(value_index)
        candidates = self._candidate_keys + ([] if index is None else [_to_text_index(index)])
        for rows in candidates:
            if rows.equals(key):
                return values
            if rows.isin(key).all():
                return values.iloc[_match_keys(rows, key, description)]

        remedy = "Correct the labels, or pass the values with .to_numpy() to match by position."
        rows = max(self._candidate_keys, key=lambda rows: _count_matches(rows, key), default=None)
        if rows is not None and (self._has_names or _count_matches(rows, key)):
            missing = _format_names(rows[~rows.isin(key)].unique())
            raise OptionError(
                f"{description} are labelled, but have no value for the rows {missing}. {remedy}"
            )
        if value_index.dtype.kind in "iu" and is_default_index(value_index.sort_values()):
            raise OptionError(
                f"{description} are labelled by row numbers in another order. Pass them with "
                ".sort_index() to match by number, or with .to_numpy() to match by position."
            )
        return values

    @cached_property
    def _index(self) -> pd.Index | None:
        return self._source.read_index()

    @property
    def _has_names(self) -> bool:
        return self._source.id_column is not None or not is_default_index(self._index)

    @cached_property
    def _row_count_and_labels(self) -> tuple[int, Any]:
        blocks = list(
            self._source.map(lambda block: (block.shape[0], block.labels), allow_views=True)
        )
        row_count = sum(row_count for row_count, _ in blocks)
        return row_count, concatenate_labels([labels for _, labels in blocks])

    @property
    def _row_count(self) -> int:
        return self._source.known_metadata.row_count or self._row_count_and_labels[0]

    @cached_property
    def _candidate_keys(self) -> list[pd.Index]:
        """The id column, the frame's index, and each non-numeric label with unique values."""
        labels, id_column = self._row_count_and_labels[1], self._source.id_column
        frame = {} if labels is None else convert_labels(labels)
        names = [] if id_column is None else [frame[id_column]]
        names += [] if is_default_index(self._index) else [self._index]
        names += [
            column
            for name, column in frame.items()
            if name != id_column and column.dtype.kind not in "biuf" and column.is_unique
        ]
        return [_to_text_index(column) for column in names]


def to_arrow_array(values: Any) -> Any:
    """Return values as an Arrow array. A mixture of text and numbers becomes text."""
    import pandas as pd
    import pyarrow as pa

    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowInvalid, pa.ArrowTypeError:
        return pa.array(pd.Series(values, dtype="string"))


def _is_candidate_key(column: pd.Series) -> bool:
    """Return whether a column holds text or integers, at least half of them distinct."""
    values = column.dropna()
    # Integers are read as floats if the column has a missing value or comes from a spreadsheet.
    is_discrete = column.dtype.kind != "f" or bool((values % 1 == 0).all())
    return is_discrete and 2 * values.nunique() >= len(values) > 0


def _to_text_index(names: pd.Index | pd.Series) -> pd.Index:
    """Convert names to text that compares equal whether they were read as text or as numbers."""
    import pandas as pd

    index = pd.Index(names).to_flat_index()
    text = index.astype(str).str.strip()
    if index.dtype.kind == "f":
        text = text.str.removesuffix(".0")
    return text.astype(object).where(~index.isna(), None)


def _count_matches(rows: pd.Index, key: pd.Index) -> int:
    return int(key.dropna().unique().isin(rows).sum())


def _require_overlap(rows: pd.Index, key: pd.Index) -> None:
    """Raise DataError if under half of the names match, since so few could be a coincidence."""
    match_count = _count_matches(rows, key)
    if 2 * match_count < max(min(rows.nunique(), len(key.dropna())), 1):
        raise DataError(
            f"The sample sheet has {match_count:,} of the data's {rows.nunique():,} row names. The "
            f"data has {_format_names(rows[~rows.isin(key)].unique())}, and the sheet has "
            f"{_format_names(key[~key.isin(rows)].unique())}. Make the names match, or transpose "
            "the data if its samples are columns."
        )


def _match_keys(rows: pd.Index, key: pd.Index, description: str) -> Array:
    """Return the index in ``key`` of each name in ``rows``, or −1 if it has no match."""
    matched = np.flatnonzero(key.isin(rows) & key.notna())
    if not key[matched].is_unique:
        duplicates = key[matched][key[matched].duplicated()].unique()
        raise DataError(
            f"{description}: the name {_format_names(duplicates)} occurs more than once. "
            "Remove the duplicates."
        )
    return np.append(matched, -1)[key[matched].get_indexer(rows)]


def _format_names(names: Any) -> str:
    # repr escapes control characters, so a name cannot inject terminal escape codes.
    return format_names(names, _MAX_DISPLAYED_NAMES, repr) or "no others"
