"""File formats, column roles, writers and the cache policy.

This module holds the input and the output of role assignment, `Selection` and
`TableInterpretation`. It imports no reader: `formats` loads each one on first use.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from eigenaxis.errors import DataError, Message, MessagePart, RowLocation, format_names

type ColumnRole = Literal["number", "id", "label", "weight", "excluded", "empty"]
"""How a column is used. Users see these values in `TableInterpretation.roles`."""

type ColumnKind = Literal[
    "label",  # text, dates or another non-numeric type
    "empty",
    "nested",  # a list or struct that contains numbers
    "boolean",
    "zero_padded",  # digits with leading zeros
    "numeric_text",  # numbers in a workbook's text cells
    "value_labelled",  # codes that all have a value label
    "category",  # numbers with a categorical type
    "partition",  # a Hive partition key
    "excluded",  # numbers that the format marks as not to be fitted
    "index",  # numbers that the format marks as row labels
    "id",
    "counter",
    "calendar",
]
"""Why a column is not ordinary numeric data. Its role is derived from this and the `Selection`."""


@dataclass(frozen=True, slots=True)
class Selection:
    """The user's choice of columns to fit, and of roles for the other columns."""

    columns: Sequence[Hashable] | None = None
    """The exact columns to fit, in order. Unnamed columns are matched by position."""
    exclude: Sequence[Hashable] = ()
    id: Hashable | None = None
    """The column of row labels."""
    carry: Sequence[Hashable] = ()
    """Columns to pass through in `Block.labels` without fitting. Numeric ones stay numeric."""
    weights: Any = None
    """One weight for each row, or the name of the column that holds them."""
    labels: bool = False
    """Whether blocks carry labels. Roles are then inferred for a frame as they are for a file."""
    categorical: Sequence[Hashable] = ()
    """Columns to carry as categorical labels, regardless of their type."""
    numeric: Sequence[Hashable] = ()
    """Columns to fit although they are detected as labels, such as a year."""
    keep_empty: bool = False
    """Whether to retain the rows in which every numeric value is missing."""
    mixed: bool = False
    """Whether label columns are fitted too, so that ``columns`` also selects among them."""
    allowed_labels: Collection[str] | None = None
    """The only labels to read besides those that other fields name and the format's own row
    names. None allows all."""
    optional: Collection[Hashable] = ()
    """Requested names that this table may lack, even if ``exclude`` or ``numeric`` has them."""
    feature_ids: Mapping[str, str] | None = None
    """A map from feature name to id. A file that has ids is matched on them."""

    @property
    def weight_column(self) -> str | None:
        return self.weights if isinstance(self.weights, str) else None


@dataclass(eq=False)
class TableInterpretation:
    """The result of interpreting a table: the role of each column, and what was excluded.

    Attributes
    ----------
    roles : dict
        Each column's role by its name: "number", "id", "label", "weight", "excluded" or "empty".
        It is empty for a matrix without names.
    id_column : str or None
        The column that labels the rows of results. For a frame, the default is its index.
    notes : list of str
        One message for each heuristic decision, with the option that overrides it. Notes on the
        last rows of a large file are added during the first pass.
    empty_rows : list of int
        The indices of the table's rows that were excluded because all their values are missing.
    rows_named_as_columns : bool
        Whether the first row labels are all names of fitted columns, as in a correlation matrix.
    feature_ids : dict or None
        The id of each gene by its name, if the file has ids.
    """

    roles: dict[str, ColumnRole] = field(default_factory=dict)
    id_column: str | None = None
    notes: list[Message] = field(default_factory=list)
    empty_rows: list[int] = field(default_factory=list, repr=False)
    rows_named_as_columns: bool = field(default=False, repr=False)
    feature_ids: Mapping[str, str] | None = field(default=None, repr=False)

    def add_note(self, *parts: MessagePart) -> None:
        """Append a note and log it as a warning, unless it is a duplicate."""
        if (message := Message(*parts)) not in self.notes:
            import logging

            self.notes.append(message)
            printable = message if message.isprintable() else repr(message)
            logging.getLogger("eigenaxis").warning(printable)

    def record_empty_rows(self, indices: list[int], first_row: RowLocation | str | None) -> None:
        """Store the indices of the excluded empty rows, and add a note if there are any.

        ``first_row`` is the location of the first of them, or its name.
        """
        self.empty_rows = indices
        if first_row:
            text = (
                "One row holds no numbers, and was left out: "
                if len(indices) == 1
                else f"{len(indices):,} rows hold no numbers, and were left out. The first is "
            )
            first = first_row.to_message() if isinstance(first_row, RowLocation) else first_row
            self.add_note(text, first, ".")


def find_column_indices(requested: Sequence[Hashable], names: Sequence[Hashable]) -> list[int]:
    """Return the index in ``names`` of each requested name, or raise if one is missing.

    Names match exactly, else as strings, else as numbers: 400, "400" and "400.0" are equivalent.
    """
    if not len(requested):
        return []
    index_by_name = {name: index for index, name in enumerate(names)}
    if all(name in index_by_name for name in requested):
        return [index_by_name[name] for name in requested]
    index_by_text = {str(name): index for name, index in index_by_name.items()}
    index_by_value = {_parse_name_value(name): index for name, index in index_by_name.items()}
    if len(index_by_value) < len(index_by_name):  # such as the codes "1.1" and "1.10"
        index_by_value = {}
    indices = [
        index_by_name.get(name, index_by_text.get(str(name), index_by_value.get(value, -1)))
        for name, value in zip(requested, map(_parse_name_value, requested), strict=True)
    ]
    if missing_names := [name for name, index in zip(requested, indices, strict=True) if index < 0]:
        raise DataError(_format_missing_columns(missing_names, len(requested), names))
    return indices


def _parse_name_value(name: Hashable) -> float | str:
    try:
        return float(str(name))
    except ValueError:
        return str(name)


def _format_missing_columns(
    missing_names: Sequence[Hashable], requested_count: int, names: Sequence[Hashable]
) -> str:
    """Return the error message for missing columns, with a near match if there is one."""

    def normalize_name(name: Hashable) -> str:
        return "".join(filter(str.isalnum, str(name))).lower()

    text = f'There is no column "{missing_names[0]}".'
    if len(missing_names) > 1:
        counts = f"{len(missing_names):,} of {requested_count:,}"
        text += f" In all, {counts} are missing: {format_names(missing_names, 6)}."
    key = normalize_name(missing_names[0])
    if similar_names := [name for name in names if normalize_name(name) == key]:
        text += f' "{similar_names[0]}" differs from it only in case, spaces or punctuation.'
    return f"{text} The columns are {format_names(names)}."
