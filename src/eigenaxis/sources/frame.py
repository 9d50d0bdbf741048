"""A source for data frames: pandas, polars, Arrow and any other library that narwhals supports.

Columns are classified by dtype, and converted to NumPy arrays or to Arrow label columns.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, override

import narwhals.stable.v2 as nw
import numpy as np

from eigenaxis.backends import split_integer_offset
from eigenaxis.backends.block import Array, Names
from eigenaxis.backends.namespace import to_float64
from eigenaxis.errors import DataError, Message, RowLocation
from eigenaxis.io import ColumnKind, Selection, TableInterpretation
from eigenaxis.io.buffers import cast_to_text, list_pandas_index_fields
from eigenaxis.io.identifiers import SAMPLE_ROWS
from eigenaxis.io.roles import ColumnRequest, RoleAssignment, Schema, assign_roles
from eigenaxis.io.table import find_empty_rows
from eigenaxis.sources.array import ArraySource
from eigenaxis.sources.base import (
    FLOAT64,
    get_common_result_dtype,
    get_index,
    require_same_index,
)

_NUMERIC_INFERRED_DTYPES = ("integer", "floating", "mixed-integer-float", "decimal", "empty")

# A frame with fewer rows is converted eagerly, because one call per column per block would cost
# more than the copy.
_MIN_LAZY_STACK_ROWS = 20_000


class FrameSource(ArraySource):
    """The numeric columns of a data frame. Nulls are missing values.

    Parameters
    ----------
    as_frame
        Whether per-row results are frames of the input's library (True) or NumPy arrays (False).
    """

    def __init__(self, data: Any, selection: Selection, as_frame: bool = True) -> None:
        self.is_pandas = nw.dependencies.is_pandas_dataframe(data)
        index_names: list[str] = []
        if not self.is_pandas:
            if nw.dependencies.is_pyarrow_table(data):
                _require_unique_names(data.column_names)
                index_names = list_pandas_index_fields(data.schema)
            if nw.dependencies.is_polars_lazyframe(data):
                data, self.has_row_order = data.collect(), False
            data = convert_vector_columns(nw.from_native(data, eager_only=True))
        self.frame, self.as_frame = data, as_frame
        self.index = data.index if self.is_pandas else None
        columns = FrameColumns(data, self.is_pandas)
        _require_unique_names(columns.names)
        columns.index_columns = [columns.names.index(name) for name in index_names]
        if drops_empty := selection.labels and not selection.keep_empty:
            columns.mark_empty_columns()
        assignment = _assign_frame_roles(columns, selection)
        request = assignment.request

        weights = selection.weights
        require_same_order(self.index, weights, "The weights")
        if selection.weight_column is not None:
            weights = columns.read_numbers(request.label_columns[-1])
        elif weights is not None:
            self.require_row_order("The weights")
        table, integer_offset = self._build_table(columns, request.numeric_columns)
        interpretation = assignment.interpretation if selection.labels else TableInterpretation()
        if drops_empty and (empty_indices := find_empty_rows(table)).size:
            detail = "" if self.index is None else f"index {self.index[empty_indices[0]]}"
            interpretation.record_empty_rows(
                empty_indices.tolist(), RowLocation(int(empty_indices[0]), detail=detail)
            )
            if weights is not None and (weights := to_float64(weights)).shape == (len(data),):
                weights = np.delete(weights, empty_indices)
            nonempty_indices = np.delete(np.arange(len(data)), empty_indices)
            self.frame = data.iloc[nonempty_indices] if self.is_pandas else data[nonempty_indices]
            self.index = self.frame.index if self.is_pandas else None
            columns = FrameColumns(self.frame, self.is_pandas)
            table, integer_offset = self._build_table(columns, request.numeric_columns)

        # The frame's index identifies the rows, unless `selection.id` names a column.
        categorical_names = {*assignment.categorical_names}
        if selection.id is None:
            interpretation.id_column, inferred_id = None, assignment.id_index
            if inferred_id is not None and inferred_id not in columns.kinds:
                categorical_names.add(str(columns.names[inferred_id]))
        labels = None
        if assignment.label_names:
            import pyarrow as pa

            label_arrays = map(columns.read_labels, request.label_columns)
            arrays = dict(zip(assignment.label_names, label_arrays, strict=False))
            text_arrays = {name: cast_to_text(arrays[name]) for name in categorical_names}
            labels = pa.table(arrays | text_arrays)
        super().__init__(table, weights, assignment.feature_names or (), labels, integer_offset)
        self.metadata = replace(self.metadata, interpretation=interpretation)
        self.unused_numeric_columns = assignment.unused_numeric_names

    def _build_table(
        self, columns: FrameColumns, selected: Sequence[int]
    ) -> tuple[Any, Array | None]:
        """Return the ``selected`` columns as a sliceable matrix, and its integer offset or None.

        With mixed dtypes, 64-bit integers are offset so that conversion to float is accurate.
        """
        frame, row_count = self.frame, len(self.frame)
        if columns.locations and selected:
            frame_index, vector_index = columns.locations[selected[0]]
            if vector_index == 0:
                vectors = columns.read_vectors(frame_index)
                if list(selected) == list(range(selected[0], selected[0] + vectors.shape[1])):
                    return vectors, None
        elif self.is_pandas:
            if selected != range(columns.column_count):
                frame = frame.iloc[:, list(selected)]
            dtypes = set(frame.dtypes.to_numpy())
            common_dtype = dtypes.pop() if len(dtypes) == 1 else None
            is_numeric = isinstance(common_dtype, np.dtype) and common_dtype.kind in "biuf"
            if is_numeric and _is_cheap_to_stack(frame):
                return frame.to_numpy(), None
        arrays = [columns.read_numbers(column) for column in selected]
        dtypes = {array.dtype for array in arrays}
        dtype = next(iter(dtypes)) if len(dtypes) == 1 else get_common_result_dtype(dtypes)
        integer_offset = np.zeros(len(arrays))
        for index, array in enumerate(arrays if len(dtypes) > 1 else ()):
            if array.dtype.kind in "iu" and array.itemsize == 8:
                shifted, column_offset = split_integer_offset(array[:, None])
                arrays[index] = shifted[:, 0]
                integer_offset[index] = 0.0 if column_offset is None else column_offset[0]
        stack = LazyColumnStack(arrays, row_count, dtype)
        table = stack[:, :] if row_count < _MIN_LAZY_STACK_ROWS else stack
        return table, integer_offset if integer_offset.any() else None

    @property
    @override
    def plain_array(self) -> None:
        return None

    @override
    def wrap_result(self, rows: Array, names: Names | str) -> Any:
        self.require_row_order("The results")
        if not self.as_frame:
            return rows
        if self.is_pandas:
            import pandas as pd

            if isinstance(names, str):
                return pd.Series(rows, self.index, name=names, copy=False)
            return pd.DataFrame(rows, self.index, list(names), copy=False)
        backend = self.frame.implementation
        if isinstance(names, str):
            return nw.new_series(names, rows, backend=backend).to_native()
        return nw.from_numpy(rows, [str(name) for name in names], backend=backend).to_native()


class FrameColumns(Schema):
    """The schema of a pandas or narwhals frame. A vector column expands to one per element."""

    names: list[Hashable]

    def __init__(self, frame: Any, is_pandas: bool) -> None:
        self.frame, self.is_pandas = frame, is_pandas
        self.names, self.kinds = list(frame.columns), {}
        self.locations: Sequence[tuple[int, int | None]] = ()
        """Each column's (frame index, vector index or None). Empty if no column holds vectors."""
        self._vectors: dict[int, Array] = {}
        kinds = self._classify_pandas_columns() if is_pandas else self._classify_narwhals_columns()
        label_indices = [index for index, kind in kinds.items() if kind == "label"]
        lengths = {index: self._infer_vector_length(index) for index in label_indices}
        for index, length in lengths.items():
            if not (is_pandas or length) and _has_numbers(self._get_series(index).dtype):
                kinds[index] = "nested"
        if any(lengths.values()):
            self.locations = [
                (index, element)
                for index in range(len(self.names))
                for element in range(lengths.get(index, 0)) or [None]
            ]
            self.names = [
                self.names[index] if element is None else f"{self.names[index]}[{element}]"
                for index, element in self.locations
            ]
            kinds = {
                column: kinds[index]
                for column, (index, element) in enumerate(self.locations)
                if element is None and index in kinds
            }
        self.kinds, self.column_count = kinds, len(self.names)

    def _classify_pandas_columns(self) -> dict[int, ColumnKind]:
        """Return the kind of each non-numeric column, keyed by its index in the frame."""
        from pandas.api.types import infer_dtype

        dtypes = self.frame.dtypes.to_numpy()
        if all(dtype.kind in "iuf" for dtype in set(dtypes)):
            return {}
        kinds: dict[int, ColumnKind] = {}
        for index, dtype in enumerate(dtypes):
            inferred = "integer" if dtype.kind in "iuf" else infer_dtype(self.frame.iloc[:, index])
            if inferred == "categorical" and dtype.categories.dtype.kind in "biuf":
                kinds[index] = "category"
            elif inferred not in _NUMERIC_INFERRED_DTYPES:
                kinds[index] = "boolean" if inferred == "boolean" else "label"
        return kinds

    def _classify_narwhals_columns(self) -> dict[int, ColumnKind]:
        dtypes = enumerate(self.frame.schema.dtypes())
        return {
            index: "boolean" if dtype == nw.Boolean else "label"
            for index, dtype in dtypes
            if not dtype.is_numeric()
        }

    def _get_series(self, frame_index: int) -> Any:
        return self.frame.iloc[:, frame_index] if self.is_pandas else self.frame[:, frame_index]

    def _locate_column(self, column: int) -> tuple[int, int | None]:
        return self.locations[column] if self.locations else (column, None)

    def _infer_vector_length(self, frame_index: int) -> int:
        """Return the length of a column's first non-null value if it is a numeric vector, or 0."""
        series = self._get_series(frame_index)
        if series.dtype.kind != "O" if self.is_pandas else not series.dtype.is_nested():
            return 0
        head = series.head(SAMPLE_ROWS)
        non_null = head.dropna() if self.is_pandas else head.drop_nulls()
        first_value = next(iter(non_null.head(1).to_list()), None)
        if not isinstance(first_value, list | tuple | np.ndarray):
            return 0
        is_numeric = all(
            value is None or isinstance(value, int | float | np.number) for value in first_value
        )
        return len(first_value) if is_numeric else 0

    def read_sample(self, column: int, count: int = SAMPLE_ROWS) -> Sequence[Any]:
        frame_index, vector_index = self._locate_column(column)
        if vector_index is not None:
            return ()
        series = self._get_series(frame_index).head(count)
        missing_mask = (series.isna() if self.is_pandas else series.is_null()).to_list()
        values = map(str, series.to_list()) if column in self.kinds else series.to_list()
        return [
            None if is_missing else value
            for value, is_missing in zip(values, missing_mask, strict=True)
        ]

    def find_type_error(self, column: int) -> Message | None:
        from eigenaxis.io.text import find_numeric_text_error

        series = self._get_series(self._locate_column(column)[0])
        if self.kinds.get(column) != "label" or not self._is_text(series):
            return None
        # The iterator is lazy: only a column that starts with numbers is read in full.
        return find_numeric_text_error(
            self.names[column], _iter_text_values(series, self.is_pandas)
        )

    def mark_empty_columns(self) -> None:
        """Set the kind to "empty" for each non-boolean column in which every value is missing."""
        if self.is_pandas:
            candidates = np.flatnonzero(self.frame.iloc[:1].isna().to_numpy().any(axis=0)).tolist()
        else:
            first_row = self.frame.row(0) if len(self.frame) else ()
            candidates = [
                index for index, value in enumerate(first_row) if value is None or value != value
            ]
        for frame_index in candidates:
            location = (frame_index, None)
            column = self.locations.index(location) if location in self.locations else frame_index
            if self._locate_column(column) == location and self.kinds.get(column) != "boolean":
                series = self._get_series(frame_index)
                if (series.isna() if self.is_pandas else series.is_null()).all() or (
                    column not in self.kinds and np.isnan(self.read_numbers(column)).all()
                ):
                    self.kinds[column] = "empty"

    def read_numbers(self, column: int) -> Array:
        """Return a column as a NumPy array, without a copy where its layout allows."""
        frame_index, vector_index = self._locate_column(column)
        if vector_index is not None:
            return self.read_vectors(frame_index)[:, vector_index]
        series = self._get_series(frame_index)
        convert = _convert_pandas_series if self.is_pandas else _convert_narwhals_series
        try:
            return convert(series)
        except DataError:
            raise
        except TypeError, ValueError, nw.exceptions.NarwhalsError:
            type_name = "text" if self._is_text(series) else series.dtype
            raise DataError(
                f'column "{self.names[column]}" holds {type_name}, not real numbers. '
                "Convert it, or leave it out of the frame."
            ) from None

    def _is_text(self, series: Any) -> bool:
        if self.is_pandas:
            return series.dtype.kind in "OU" and str(series.dtype).startswith(("object", "str"))
        return series.dtype == nw.String

    def read_vectors(self, frame_index: int) -> Array:
        """Return a vector column as a matrix, in which a null vector is a row of NaN."""
        if frame_index not in self._vectors:
            series, length = self._get_series(frame_index), self._infer_vector_length(frame_index)
            vectors = (series if self.is_pandas else _cast_128_bit_integers(series)).to_numpy()
            if vectors.ndim == 1:
                missing_vector = np.full(length, np.nan, np.float32)
                vectors = [vector if np.ndim(vector) else missing_vector for vector in vectors]
                if ragged_rows := [
                    row for row, vector in enumerate(vectors) if len(vector) != length
                ]:
                    raise DataError(
                        f'row {ragged_rows[0]}, column "{series.name}": the list has '
                        f"{len(vectors[ragged_rows[0]]):,} numbers, and the first has {length:,}. "
                        "All lists must have the same length."
                    )
            matrix = np.asarray(vectors)
            self._vectors[frame_index] = (
                matrix.astype(np.float64) if matrix.dtype == object else matrix
            )
        return self._vectors[frame_index]

    def read_labels(self, column: int) -> Any:
        """Return a column as an Arrow array."""
        import pyarrow as pa

        frame_index, vector_index = self._locate_column(column)
        if vector_index is not None:
            return pa.array(self.read_numbers(column), from_pandas=True)
        series = self._get_series(frame_index)
        if not self.is_pandas:
            return _cast_128_bit_integers(series, is_label=True).to_arrow()
        if self.kinds.get(column) == "label" and self._is_text(series):
            with suppress(pa.ArrowInvalid, pa.ArrowTypeError):  # objects of several types
                is_arrow_backed = "pyarrow" in repr(series.dtype) or series.dtype == "str"
                values = series if is_arrow_backed else np.asarray(series, object)
                return pa.array(values, pa.string(), from_pandas=True)
            return pa.array(series.astype("string"))
        return pa.array(series.astype("string") if "period" in str(series.dtype) else series)


class LazyColumnStack:
    """An array-like over separate 1D columns, which stacks only the requested slice."""

    def __init__(self, columns: Sequence[Array], row_count: int, dtype: np.dtype[Any]) -> None:
        self.columns, self.shape, self.dtype = columns, (row_count, len(columns)), dtype

    def __getitem__(self, key: tuple[Any, slice]) -> Array:
        rows, columns = key
        if arrays := [column[rows] for column in self.columns[columns]]:
            return np.array(arrays, self.dtype).T
        return np.empty((self.shape[0], 0), self.dtype)[rows]


def is_frame(data: object) -> bool:
    return nw.dependencies.is_into_dataframe(data) or nw.dependencies.is_polars_lazyframe(data)


def convert_vector_columns(frame: Any) -> Any:
    """Convert Arrow tensor and list-view columns, which narwhals does not support, to lists."""
    for name, dtype in frame.schema.items():
        if dtype == nw.Unknown:
            import pyarrow as pa

            from eigenaxis.io.binary.arrow import convert_to_lists

            if (lists := convert_to_lists(frame[name].to_arrow())) is not None:
                column = nw.from_arrow(pa.table({name: lists}), backend=frame.implementation)
                frame = frame.with_columns(column[name])
    return frame


def require_same_order(index: Any, column: Any, description: str) -> None:
    """Raise if ``column`` is a pandas Series whose labels contradict a frame's ``index``."""
    require_same_index(index, get_index(column), description)


def _has_numbers(dtype: Any) -> bool:
    """Return whether a narwhals type is numeric, or nests a numeric type at any depth."""
    if dtype == nw.Struct:
        return any(_has_numbers(field.dtype) for field in dtype.fields)
    return _has_numbers(dtype.inner) if dtype.is_nested() else bool(dtype.is_numeric())


def _iter_text_values(series: Any, is_pandas: bool) -> Iterator[str]:
    for start in range(0, len(series), SAMPLE_ROWS):
        span = slice(start, start + SAMPLE_ROWS)
        values = series.iloc[span].dropna() if is_pandas else series[span].drop_nulls()
        yield from map(str, values.to_list())


def _convert_pandas_series(series: Any) -> Array:
    """Return a pandas Series as real numbers, NaN for nulls, or raise TypeError or ValueError."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return series.to_numpy()
    if dtype.kind in "cmM":
        raise TypeError(dtype)
    numpy_dtype = getattr(dtype, "numpy_dtype", FLOAT64)
    if numpy_dtype.kind not in "biuf" or (numpy_dtype.kind != "f" and series.hasnans):
        numpy_dtype = FLOAT64
    if dtype.kind in "OU":  # text and categories convert if every value is numeric
        return series.to_numpy(object, na_value=np.nan).astype(numpy_dtype)
    return series.to_numpy(numpy_dtype, **({"na_value": np.nan} if series.hasnans else {}))


def _convert_narwhals_series(series: Any) -> Array:
    """Return a narwhals Series as real numbers. Integers with nulls are cast to float64."""
    dtype = series.dtype
    if dtype.is_temporal() or dtype.is_nested():
        raise TypeError(dtype)
    if dtype in (nw.Categorical, nw.Enum):
        series = series.cast(nw.String)
    is_integral = dtype.is_integer() or dtype == nw.Boolean
    if not dtype.is_float() and (not is_integral or series.null_count()):
        series = series.cast(nw.Float64)
    return _cast_128_bit_integers(series).to_numpy()


def _cast_128_bit_integers(series: Any, is_label: bool = False) -> Any:
    """Cast polars' 128-bit integers, which NumPy and Arrow do not support, to Int64.

    Values outside its range are cast to strings if ``is_label``, and otherwise raise.
    """
    is_vector = series.dtype in (nw.List, nw.Array)
    if (series.dtype.inner if is_vector else series.dtype) not in (nw.Int128, nw.UInt128):
        return series
    elements = series.to_native().explode() if is_vector else series
    if (elements.min() or 0) >= -(2**63) and (elements.max() or 0) < 2**63:
        return series.cast(nw.List(nw.Int64) if is_vector else nw.Int64)
    if is_label:
        return series.cast(nw.List(nw.String) if is_vector else nw.String)
    raise DataError(
        f'column "{series.name}" has integers outside the range of Int64. Cast it to Float64, '
        "after subtracting any large offset."
    )


def _assign_frame_roles(columns: FrameColumns, selection: Selection) -> RoleAssignment:
    """Assign column roles. Unless ``selection.labels`` is set, none is inferred from values."""
    if selection.labels:
        return assign_roles(columns, selection)
    columns.kinds, columns.infers_roles = {}, False
    has_named_columns = (
        selection.weight_column or selection.exclude or selection.carry or columns.index_columns
    )
    selects_all = list(selection.columns or columns.names) == columns.names
    if selects_all and not has_named_columns and selection.id is None:
        request = ColumnRequest(range(columns.column_count))
        return RoleAssignment(request, tuple(columns.names), TableInterpretation())
    return assign_roles(columns, selection)


def _is_cheap_to_stack(frame: Any) -> bool:
    """Return whether ``to_numpy`` is cheap: the pandas frame is short, or the result is a view."""
    if len(frame) < _MIN_LAZY_STACK_ROWS:
        return True
    return np.may_share_memory(frame.iloc[:1].to_numpy(), frame.iloc[:, 0].to_numpy())


def _require_unique_names(names: Sequence[Hashable]) -> None:
    if len(set(names)) < len(names):
        name, count = Counter(names).most_common(1)[0]
        raise DataError(
            f'{count} columns are named "{name}". Columns are matched by name, so rename them.'
        )
