"""One-hot encoding of categorical columns, for FAMD and MCA.

Both methods are the PCA of the numeric columns and the indicator columns, under `MixedScale`.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from eigenaxis.backends.block import Array, Block, Names
from eigenaxis.errors import DataError, Keyword, MissingValueError, OptionError
from eigenaxis.io import Selection
from eigenaxis.io.buffers import format_nested
from eigenaxis.preprocessing import (
    AddNode,
    Preprocessor,
    PreprocessorState,
    preprocess_source,
    replace_values,
)
from eigenaxis.runtime import threads
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.scaling import MixedScale
from eigenaxis.sources.array import MIN_THREADED_ELEMENTS
from eigenaxis.sources.base import Source

if TYPE_CHECKING:
    from eigenaxis.io import TableInterpretation


type Categories = tuple[str | None, ...]
"""A column's categories as sorted strings. None, which comes last, stands for missing values."""

MISSING_CATEGORY = "(missing)"


@dataclass(frozen=True, eq=False)
class IndicatorEncoder(Preprocessor):
    """Keeps the numeric columns, and appends a sparse 0/1 indicator column for each category.

    An unseen category has no indicator. Its scores equal those of a row that is average in that
    column, because every component is orthogonal to the sum of the column's indicators.
    """

    numeric_columns: Names
    categorical_columns: tuple[str, ...]
    categories: tuple[Categories, ...]

    @classmethod
    def from_source(
        cls, source: Source, missing: str, excluded: Collection[Hashable] = ()
    ) -> IndicatorEncoder:
        """Collect the categories of each label column that is not ``excluded``, in one pass."""
        interpretation = source.metadata.interpretation
        skipped = {*map(str, excluded), interpretation.id_column}
        categorical_columns = tuple(
            name
            for name, role in interpretation.roles.items()
            if role in ("label", "id") and name not in skipped
        )
        if not categorical_columns:
            return cls(source.metadata.features or (), (), ())
        row_count, category_sets = 0, [set[Any]() for _ in categorical_columns]
        for block_row_count, block_sets in source.map(
            partial(_collect_categories, categorical_columns)
        ):
            row_count += block_row_count
            for seen, block_set in zip(category_sets, block_sets, strict=True):
                seen |= block_set
        if not row_count:
            raise DataError("The data has no rows.")
        categories = []
        for name, seen in zip(categorical_columns, category_sets, strict=True):
            non_missing = sorted(seen - {None})
            if len(non_missing) >= row_count > 1:
                raise DataError(
                    f'column "{name}" has {len(non_missing):,} categories in {row_count:,} rows, '
                    "so it is a row identifier and not a categorical variable. Leave it out, as "
                    "with ",
                    Keyword("id", name),
                    " or ",
                    Keyword("exclude", [name]),
                    ".",
                )
            has_missing_category = None in seen and (
                missing not in ("error", "drop") or not non_missing
            )
            categories.append((*non_missing, None) if has_missing_category else tuple(non_missing))
        return cls(source.metadata.features or (), categorical_columns, tuple(categories))

    @property
    def input_features(self) -> Names:
        return (*self.numeric_columns, *self.categorical_columns)

    @property
    def n_inputs(self) -> int:
        return len(self.numeric_columns) + len(self.categorical_columns)

    @cached_property
    def feature_sources(self) -> tuple[tuple[Hashable, str | None], ...]:
        """The input column and category of each fitted column. A numeric one has category None."""
        return tuple((name, None) for name in self.numeric_columns) + tuple(
            (name, MISSING_CATEGORY if category is None else category)
            for name, categories in zip(self.categorical_columns, self.categories, strict=True)
            for category in categories
        )

    @cached_property
    def features(self) -> Names:
        """The numeric columns' names, then ``column=category`` for each indicator."""
        names = dict.fromkeys(self.numeric_columns)
        for column, category in self.feature_sources[len(self.numeric_columns) :]:
            name = f"{column}={category}"
            while name in names:
                name += "′"
            names[name] = None
        return tuple(names)

    @property
    def max_rank(self) -> int:
        """The maximum rank. The indicators of each categorical column sum to 1."""
        return len(self.features) - len(self.categorical_columns)

    @property
    def scale(self) -> MixedScale:
        """The scaling under which PCA is FAMD or MCA. Constant columns are not counted."""
        varying_count = sum(len(categories) > 1 for categories in self.categories)
        return MixedScale(len(self.numeric_columns), max(varying_count, 1))

    def update_selection(self, selection: Selection) -> Selection:
        categorical_columns = [name for name in self.categorical_columns if name != selection.id]
        return replace(
            selection,
            columns=self.numeric_columns or None,
            carry=list(dict.fromkeys([*selection.carry, *categorical_columns])),
            categorical=list(dict.fromkeys([*selection.categorical, *categorical_columns])),
            labels=True,
            keep_empty=True,
        )

    def apply(self, source: Source, missing: str) -> Source:
        metadata, column_count = source.metadata, len(self.features)
        missing_columns = [
            name for name in self.categorical_columns if name not in metadata.interpretation.roles
        ]
        if missing_columns or (self.numeric_columns and metadata.features != self.numeric_columns):
            expected = missing_columns[0] if missing_columns else self.numeric_columns[0]
            raise DataError(
                "The model was fitted on a table with categorical columns, and needs columns like "
                f'"{expected}". Pass a frame or a file that has all of them.'
            )
        transform = partial(self._encode_block, missing, metadata.interpretation)
        density = self.n_inputs / column_count
        return preprocess_source(
            source, transform, self.features, column_count, density, needs_labels=True
        )

    def add_to_graph(self, add_node: AddNode, input_name: str) -> str:
        raise OptionError(
            "An ONNX graph takes one numeric matrix, and this model also takes categorical "
            "columns. Save the model, and use its transform."
        )

    def encode_state(self) -> PreprocessorState:
        columns = {"numbers": self.numeric_columns, "labels": self.categorical_columns}
        return {"kind": "indicators", **columns, "levels": self.categories}, {}

    @classmethod
    def decode_state(
        cls, state: PreprocessorState, options: Options, features: Names | None
    ) -> Self:
        entry, _ = state
        return cls(entry["numbers"], entry["labels"], entry["levels"])

    def _encode_block(
        self, missing: str, interpretation: TableInterpretation, block: Block
    ) -> Block:
        """Return a CSR block with the numeric columns followed by the indicators."""
        import scipy.sparse as sp

        # Every row has one stored entry per input column, so ``indptr`` is evenly spaced.
        row_count = block.shape[0]
        numeric_count = len(self.numeric_columns)
        column_count = len(self.features)
        index_type = np.int32 if row_count * self.n_inputs < 2**31 else np.int64
        indices = np.empty((self.n_inputs, row_count), index_type)
        indices[:numeric_count] = np.arange(numeric_count)[:, None]
        values = np.ones(
            (row_count, self.n_inputs), np.float64 if numeric_count or missing == "drop" else "u1"
        )
        if numeric_count:
            values[:, :numeric_count] = block.shift_and_scale()
        offset = numeric_count
        categories_by_name = dict(zip(self.categorical_columns, self.categories, strict=True))
        column_codes = _map_columns(
            block,
            self.categorical_columns,
            lambda name, column: _encode_column(column, categories_by_name[name]),
        )
        for index, (name, codes) in enumerate(
            zip(self.categorical_columns, column_codes, strict=True), numeric_count
        ):
            if codes.min() < 0:
                values[:, index] = _compute_indicator_values(
                    block, name, codes, missing, interpretation
                )
                codes = np.maximum(codes, 0)
            np.add(codes, offset, out=indices[index])
            offset += len(categories_by_name[name])
        indptr = np.arange(0, values.size + 1, self.n_inputs, dtype=index_type)
        rows = sp.csr_array(
            (values.ravel(), indices.T.ravel(), indptr), shape=(row_count, column_count)
        )
        rows.has_canonical_format = True
        result = replace_values(block, rows, self.features)
        if numeric_count and block.integer_offset is not None:
            result.integer_offset = np.append(
                block.integer_offset, np.zeros(column_count - numeric_count)
            )
        return result


def _cast_to_string(column: Any) -> Any:
    """Cast an Arrow column to strings, so that categories are comparable across formats."""
    import pyarrow as pa

    is_string = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    return column if is_string else column.cast(pa.large_string())


def _map_columns[T](
    block: Block, names: Sequence[str], function: Callable[[str, Any], T]
) -> list[T]:
    """Call ``function(name, column)`` on each named label column, in threads for a large block."""

    def apply_to_column(name: str) -> T:
        return function(name, format_nested(block.labels[name]))

    if block.shape[0] * len(names) < MIN_THREADED_ELEMENTS:
        return list(map(apply_to_column, names))
    return threads.map_parallel(apply_to_column, names)


def _collect_categories(names: Sequence[str], block: Block) -> tuple[int, list[set[Any]]]:
    results = _map_columns(
        block, names, lambda _, column: set(_cast_to_string(column.unique()).to_pylist())
    )
    return block.shape[0], results


def _encode_column(column: Any, categories: Categories) -> Array:
    """Return the index in ``categories`` of each value in ``column``, or -1 if it is unknown."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def find_indices(values: Any) -> Array:
        text = _cast_to_string(values)
        indices = pc.index_in(text, pa.array(categories, text.type))
        if indices.null_count:
            unmatched = text.filter(indices.is_null()).unique()
            matches = pa.array(_match_by_value(unmatched.to_pylist(), categories), indices.type)
            indices = pc.coalesce(indices, matches.take(pc.index_in(text, unmatched)))
        return indices.fill_null(-1).to_numpy()

    chunk_codes = []
    for chunk in column.chunks:
        if pa.types.is_dictionary(chunk.type) and not chunk.null_count:
            chunk_codes.append(find_indices(chunk.dictionary).take(chunk.indices.to_numpy()))
        else:
            chunk_codes.append(find_indices(chunk))
    return chunk_codes[0] if len(chunk_codes) == 1 else np.concatenate(chunk_codes)


def _match_by_value(texts: Categories, categories: Categories) -> list[int | None]:
    """Match ``texts`` to the categories of equal value, such as 2 to 2.0, or TRUE to true.

    The result is None for a text with no match, or with more than one.
    """
    indices: dict[object, int | None] = {}
    for index, value in enumerate(map(_normalize_category, categories)):
        indices[value] = None if value in indices else index
    return [indices.get(_normalize_category(text)) for text in texts]


def _normalize_category(text: str | None) -> object:
    """Return a comparison key: a lower-case boolean, a finite `Decimal`, or ``text`` itself."""
    if text is None or text.lower() in ("true", "false"):
        return text and text.lower()
    try:
        number = Decimal(text)  # as floats, long codes could be equal
    except InvalidOperation:
        return text
    return number if number.is_finite() else text


def _compute_indicator_values(
    block: Block, name: str, codes: Array, missing: str, interpretation: TableInterpretation
) -> Array:
    """Return each row's indicator value: 1, 0 for an unseen category, or NaN to drop the row."""
    column = block.labels[name]
    is_missing = column.is_null().to_numpy() & (codes < 0)
    if is_missing.any() and missing == "error":
        raise MissingValueError(
            f'{block.locate_row(int(is_missing.argmax()))}, column "{name}": the value is missing. '
            "Fill it in, or fit with ",
            Keyword("missing", "impute"),
            " to treat missing values as a category, or with ",
            Keyword("missing", "drop"),
            ".",
        )
    if ((codes < 0) & ~is_missing).any():
        interpretation.add_note(
            f'Column "{name}" has categories that the model was not fitted on. Those values add '
            "nothing to the scores."
        )
    return np.where(is_missing & (missing == "drop"), np.nan, codes >= 0)
