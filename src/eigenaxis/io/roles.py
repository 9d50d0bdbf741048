"""Assignment of column roles. The same rules apply to text files, typed files and frames."""

from abc import ABC
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, takewhile
from typing import Any

from eigenaxis.backends.block import Names
from eigenaxis.errors import (
    MAX_MESSAGE_NAMES,
    DataError,
    Keyword,
    Message,
    OptionError,
    format_names,
    pluralize,
)
from eigenaxis.io import ColumnKind, ColumnRole, Selection, TableInterpretation, find_column_indices
from eigenaxis.io.identifiers import (
    ID_START_VALUES,
    SAMPLE_ROWS,
    detect_identifier_kind,
    is_id_name,
)

# For each column kind that could be fitted, the reason that a note gives for making it a label.
_LABEL_REASONS: dict[ColumnKind, str] = {
    "id": "an id",
    "counter": "a row number",
    "calendar": "a calendar field",
    "zero_padded": "digits with leading zeros",
    "numeric_text": "digits that are stored as text",
    "boolean": "true or false",
    "value_labelled": "codes that have value labels",
}
# Columns of one of these kinds are fitted if they outnumber the numeric columns two to one.
_CODED_KINDS: tuple[ColumnKind, ...] = ("numeric_text", "zero_padded", "value_labelled", "boolean")

# Ids are searched for in this many columns at each end of a table.
_ID_SEARCH_COLUMNS = 64


class Schema(ABC):
    """The column names and kinds that a table's format provides."""

    column_count: int
    names: Sequence[Hashable] | None = None
    kinds: dict[int, ColumnKind]
    """The kind of each column that is not ordinary numeric data, by index."""
    index_columns: Sequence[int] = ()
    """The columns that the format itself marks as row labels."""
    infers_roles: bool = True
    """False for a matrix, in which every column is a measurement regardless of its name."""

    def read_sample(self, column: int, count: int = SAMPLE_ROWS) -> Sequence[Any]:
        """Return up to ``count`` leading values of a column, with None for a missing value."""
        return ()

    def has_id_start(self, column: int) -> bool:
        """Return whether a column's first value is in `ID_START_VALUES`.

        It is called for many columns, so a format overrides it if `read_sample` is expensive.
        """
        return not ID_START_VALUES.isdisjoint(self.read_sample(column, 1))

    def find_type_error(self, column: int) -> Message | None:
        """Return an error message if a column has a text type but contains numeric data."""
        return None

    def get_column_name(self, column: int) -> Hashable:
        return self.names[column] if self.names else make_default_name(column, self.kinds)


def make_default_name(column: int, unfitted: Collection[int]) -> str:
    """Return "column N" for an unfitted column, and x0, x1, ... for the others, as a model does."""
    if column in unfitted:
        return f"column {column + 1}"
    return f"x{column - sum(other < column for other in unfitted)}"


@dataclass(frozen=True)
class ColumnRequest:
    """The indices of the columns to read."""

    numeric_columns: Sequence[int]
    label_columns: Sequence[int] = ()
    numeric_labels: frozenset[int] = frozenset()
    """The label columns to parse as numbers, in a format without declared types."""
    inferred_labels: frozenset[int] = frozenset()
    """The columns that were excluded by inference, not by the user. Readers verify these."""


@dataclass(frozen=True)
class RoleAssignment:
    """The result of applying a `Selection` to a table."""

    request: ColumnRequest
    """Its last label column is the weight column, if there is one."""
    feature_names: Names | None
    interpretation: TableInterpretation
    label_names: tuple[str, ...] = ()
    """The names of the labels that blocks carry."""
    categorical_names: frozenset[str] = frozenset()
    """The labels to cast to text, so that they are categorical in every format."""
    id_index: int | None = None
    """The column of row labels."""
    unused_numeric_names: tuple[Hashable, ...] = ()
    """The numeric columns that are neither fitted nor named in the selection."""


def assign_roles(table: Schema, selection: Selection) -> RoleAssignment:
    """Assign each column's role: from ``selection`` if it names the column, else by inference."""
    selection, weight = _expand_vector_names(selection, table.names or ()), selection.weight_column
    missing_names = set(selection.optional).difference(table.names or ())
    selection = replace(
        selection,
        exclude=[name for name in selection.exclude if name not in missing_names],
        numeric=[name for name in selection.numeric if name not in missing_names],
    )
    name_lists = [selection.exclude, selection.carry, selection.categorical, selection.numeric]
    name_lists += [[] if name is None else [name] for name in (selection.id, weight)]
    requested = selection.columns
    if not (table.names or table.kinds or requested or any(map(len, name_lists))):
        # Avoid generating names: a sparse matrix may have millions of columns.
        return RoleAssignment(ColumnRequest(range(table.column_count)), None, TableInterpretation())

    unfitted = _find_unfitted_columns(table, requested)
    names = table.names or _list_default_names(table, unfitted)
    exclude, carry, categorical, numeric, ids, weights = (
        find_column_indices(name_list, names) for name_list in name_lists
    )
    if conflicts := set(numeric).intersection(categorical):
        name = names[conflicts.pop()]
        raise OptionError(
            f'Column "{name}" is in ', Keyword("numeric"), " and in ", Keyword("categorical"), "."
        )
    explicit = {*exclude, *carry, *categorical, *ids, *weights}
    still_unfitted = {column: kind for column, kind in unfitted.items() if column not in numeric}
    numeric_columns = [
        column
        for column in range(table.column_count)
        if column not in explicit and column not in still_unfitted
    ]
    unused: list[int] = []
    # Unnamed columns are matched by position, unless the requested names are the default names.
    if requested is not None and not table.names and len(numeric_columns) == len(requested):
        requested = requested if set(names) >= set(map(str, requested)) else None
    features: Names | None = tuple(names[column] for column in numeric_columns)
    selected: dict[int, Hashable] = {}
    if requested is not None:
        selected = dict(zip(find_column_indices(requested, names), requested, strict=True))
        unused = [column for column in numeric_columns if column not in selected]
        numeric_columns = [
            column
            for column in selected
            if column not in explicit and not (selection.mixed and column in still_unfitted)
        ]
        features = tuple(selected[column] for column in numeric_columns)
    elif not table.names and len(numeric_columns) == table.column_count - len(unfitted):
        features = None

    roles: dict[int, ColumnRole] = dict.fromkeys(range(table.column_count), "excluded")
    roles |= {
        column: kind if kind in ("empty", "excluded") else "label"
        for column, kind in still_unfitted.items()
    }
    roles |= dict.fromkeys(exclude, "excluded")
    roles |= dict.fromkeys([*carry, *categorical], "label")
    roles |= dict.fromkeys(numeric_columns, "number")
    roles |= dict.fromkeys(weights, "weight")
    candidates = {
        column: still_unfitted[column]
        for column in still_unfitted
        if roles[column] == "label" and column not in explicit
    }
    id_index = ids[0] if ids else _choose_id_column(table, candidates)
    if id_index is not None:
        roles[id_index] = "id"
    interpretation = TableInterpretation()
    if id_index is not None and features and table.names:
        interpretation.rows_named_as_columns = _match_feature_names(
            table.read_sample(id_index, _ID_SEARCH_COLUMNS), features
        )
    if (allowed := selection.allowed_labels) is not None:
        for index in candidates.keys() - selected.keys() - ({id_index} & {*table.index_columns}):
            if str(names[index]) not in allowed:
                roles[index] = "excluded"
        if id_index is not None and roles[id_index] == "excluded":
            interpretation.add_note(
                f'Column "{names[id_index]}" was not selected. To name the rows by it, pass ',
                Keyword("id", names[id_index]),
                ".",
            )
            id_index = None

    labels = [
        column for column, role in roles.items() if role in ("id", "label") and selection.labels
    ]
    interpretation.roles = {str(names[column]): role for column, role in roles.items()}
    if id_index is not None and selection.labels:
        interpretation.id_column = str(names[id_index])
    inferred_labels = [] if requested is not None else sorted(still_unfitted.keys() - explicit)
    for column in inferred_labels:
        is_id = column in table.index_columns or is_id_name(names[column])
        if not is_id and (type_error := table.find_type_error(column)):
            raise DataError(type_error)
    inferred_kinds = {column: still_unfitted[column] for column in inferred_labels}
    _record_unfitted_columns(table, interpretation, inferred_kinds, names)

    # A supplementary numeric column stays numeric, even if its name suggests an identifier.
    numeric_labels = {
        column for column in carry if column not in table.kinds or column in numeric
    } - {*categorical, *ids}
    prefix = range(len(numeric_columns))
    request = ColumnRequest(
        prefix if numeric_columns == list(prefix) else numeric_columns,
        labels + weights,
        frozenset([*numeric_labels, *weights]),
        frozenset(inferred_labels),
    )
    label_names = tuple(str(names[column]) for column in labels)
    coded_labels = [
        column
        for column in labels
        if still_unfitted.get(column) not in (None, "label", "nested") and column != id_index
    ]
    categorical_names = frozenset(
        str(names[column]) for column in {*coded_labels} - numeric_labels | {*categorical}
    )
    unused_names = tuple(names[column] for column in unused)
    return RoleAssignment(
        request, features, interpretation, label_names, categorical_names, id_index, unused_names
    )


def _expand_vector_names(selection: Selection, names: Sequence[Hashable]) -> Selection:
    """Expand the name of a vector column to its elements: ``v`` to ``v[0]``, ``v[1]``, ..."""
    if not (selection.exclude or selection.columns):
        return selection
    known_names = set(names)

    def expand_names(requested: Sequence[Hashable]) -> list[Hashable]:
        result: list[Hashable] = []
        for name in requested:
            items = () if name in known_names else (f"{name}[{item}]" for item in count())
            result.extend([*takewhile(known_names.__contains__, items)] or [name])
        return result

    columns = selection.columns and expand_names(selection.columns)
    return replace(selection, columns=columns, exclude=expand_names(selection.exclude))


def _list_default_names(table: Schema, unfitted: Collection[int]) -> list[Hashable]:
    if len(unfitted) == len(table.kinds):
        return [table.get_column_name(column) for column in range(table.column_count)]
    return [make_default_name(column, unfitted) for column in range(table.column_count)]


def _find_unfitted_columns(
    table: Schema, requested: Sequence[Hashable] | None
) -> dict[int, ColumnKind]:
    """Return the kind of each column that is not fitted unless it is requested, by index."""
    unfitted: dict[int, ColumnKind] = {
        column: "index" for column in table.index_columns if column not in table.kinds
    }
    skipped = set(requested or ())
    is_first_numeric = is_leading = True
    for column, name in enumerate(table.names or () if table.infers_roles else ()):
        kind = table.kinds.get(column)
        if kind in _CODED_KINDS and is_id_name(name):
            unfitted[column] = "id"
        # Only the ends of a table are searched, since one of thousands of genes may be named "ID".
        is_interior = _ID_SEARCH_COLUMNS <= column < table.column_count - _ID_SEARCH_COLUMNS
        if not (kind or is_interior or column in unfitted or name in skipped):
            readers = partial(table.read_sample, column), partial(table.has_id_start, column)
            if id_kind := detect_identifier_kind(name, *readers, is_first_numeric, is_leading):
                unfitted[column] = id_kind
        is_first_numeric = is_first_numeric and (column in unfitted or bool(kind))
        # After an id or a label, a piecewise constant column may be a group-level measurement.
        is_leading = is_leading and (
            column in table.index_columns or unfitted.get(column) in ("counter", "calendar")
        )
    unfitted = table.kinds | unfitted
    for kind in _CODED_KINDS:
        coded = [
            column
            for column in unfitted
            if unfitted[column] == kind and column not in table.index_columns
        ]
        if len(coded) >= 2 * (table.column_count - len(unfitted)):
            for column in coded:
                del unfitted[column]
    return unfitted


def _choose_id_column(table: Schema, candidates: dict[int, ColumnKind]) -> int | None:
    """Return the candidate that best identifies the rows. Names rank above row numbers."""

    def rank_column(column: int) -> tuple[int, int]:
        kind, name = candidates[column], str(table.get_column_name(column)).lower()
        if column in table.index_columns:
            return (4 if kind == "index" and name == "row" else 0), column
        return (1 if name in ("id", "index") else {"id": 3, "counter": 4}.get(kind, 2)), column

    for column in sorted(candidates, key=rank_column):
        if column in table.index_columns:
            return column
        if candidates[column] not in ("calendar", "boolean", "value_labelled", "category"):
            cells = table.read_sample(column)
            if cells and None not in cells and len(set(cells)) == len(cells):
                return column
    return None


def _match_feature_names(cells: Sequence[Any], names: Names) -> bool:
    """Return whether all row labels are in ``names``, ignoring punctuation and R's "X" prefix."""

    def normalize_name(name: object) -> str:
        return "".join(filter(str.isalnum, str(name).removesuffix(".0"))).removeprefix("X")

    if not cells:
        return False
    is_first_match = normalize_name(cells[0]) == normalize_name(names[0])
    if not is_first_match and str(cells[0]) not in map(str, names):
        return False
    return {*map(normalize_name, cells)} <= {*map(normalize_name, names)}


def _record_unfitted_columns(
    table: Schema,
    interpretation: TableInterpretation,
    unfitted: dict[int, ColumnKind],
    names: Sequence[Any],
) -> None:
    """Add notes on the empty, nested and label-like columns, with the way to fit them."""
    reasons = {
        column: _LABEL_REASONS[kind] for column, kind in unfitted.items() if kind in _LABEL_REASONS
    }
    for column in table.index_columns:
        # pandas and R write row numbers as an unnamed first column, so only fractions get a note.
        if unfitted.get(column) == "index" and any(
            cell and cell % 1 > 0 for cell in table.read_sample(column)
        ):
            reasons[column] = "the row labels"
    # A trailing delimiter creates an empty, unnamed column, which needs no note.
    empty = [
        names[column]
        for column, kind in unfitted.items()
        if kind == "empty" and names[column] not in ("row", f"column {column + 1}")
    ]
    if empty:
        verb = "is empty, and was" if len(empty) == 1 else "are empty, and were"
        interpretation.add_note(
            f"{pluralize(len(empty), 'Column')} {format_names(empty)} {verb} left out."
        )
    if nested := [names[column] for column, kind in unfitted.items() if kind == "nested"]:
        interpretation.add_note(
            f"The numbers in the nested {pluralize(len(nested), 'column')} {format_names(nested)} "
            "were left out. To fit them, store them as columns, or as flat lists of one length."
        )
    if columns := sorted(reasons):
        descriptions = [f'"{names[column]}" ({reasons[column]})' for column in columns]
        label_names = [names[column] for column in columns]
        interpretation.add_note(
            f"{pluralize(len(columns), 'Column')} {format_names(descriptions, format_name=str)} ",
            "was carried as a label. To fit it, pass "
            if len(columns) == 1
            else "were carried as labels. To fit them, pass ",
            Keyword("numeric", label_names if len(columns) <= MAX_MESSAGE_NAMES else ...),
            ".",
        )
