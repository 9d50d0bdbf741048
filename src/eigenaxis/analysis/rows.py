"""Per-row results, computed block by block, and access to rows by position."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from eigenaxis._typing import DataFrame, Series
from eigenaxis.analysis.tables import build_frame, build_series, divide_or_zero
from eigenaxis.backends.block import Array, Block
from eigenaxis.backends.missing_values import find_missing
from eigenaxis.errors import DataError, FileName, Keyword, OptionError, RowLocation
from eigenaxis.fitting.robust import RobustDistances
from eigenaxis.io import Selection
from eigenaxis.io.buffers import convert_labels
from eigenaxis.model import Model
from eigenaxis.model.projection import whiten_scores
from eigenaxis.sources.base import Source

if TYPE_CHECKING:
    import pandas as pd


LOCATION_LEVELS = ("location prefix", "location number")
"""The level names of a MultiIndex that holds each row's location in its file."""


@dataclass(frozen=True, eq=False)
class RowBlock:
    """The results for a block of rows, as NumPy arrays."""

    model: Model
    positions: Array
    """Each row's zero-based position in the data."""
    labels: Any
    """A ``pyarrow.Table`` of the id and label columns, or None."""
    weights: Array | None
    coordinates: Array
    """Scores before whitening. Like ``residuals``, in units of the total standard deviation."""
    residuals: Array
    is_imputed: bool
    """Whether any missing value was imputed."""

    @property
    def row_weights(self) -> Array:
        """``weights``, or 1 for each row if there are none."""
        return np.ones(len(self.positions)) if self.weights is None else self.weights

    @property
    def standardized_scores(self) -> Array:
        """Scores with unit variance, whether or not the model whitens."""
        return whiten_scores(self.coordinates, np.sqrt(self.model._host_variance_ratios))

    @property
    def scores(self) -> Array:
        """One column for each component, whitened if the model whitens in any way."""
        if self.model.options.whiten:
            return self.standardized_scores
        return self.coordinates * self.model.total_deviation

    @property
    def t2(self) -> Array:
        """Hotelling's T²: the squared Mahalanobis distance within the components."""
        scores = self.standardized_scores
        return np.einsum("ij,ij->i", scores, scores)

    @property
    def q(self) -> Array:
        """Q: the squared distance from the components' subspace."""
        with np.errstate(over="ignore"):
            return self.residuals * self.model.total_deviation * self.model.total_deviation

    @property
    def cos2(self) -> Array:
        """The fraction of each row's squared distance from the centre on each component."""
        squares = np.square(self.coordinates)
        squared_norms = np.einsum("ij->i", squares) + self.residuals
        squares *= divide_or_zero(np.array(1.0), squared_norms)[:, None]
        return squares

    @property
    def contributions(self) -> Array:
        """Each row's contribution to each component's variance, in percent."""
        model = self.model
        percent = divide_or_zero(
            np.array(100.0), model._host_variance_ratios * (model.weight - model.options.ddof)
        )
        squares = np.square(self.coordinates)
        squares *= percent
        return squares if self.weights is None else squares * self.weights[:, None]


def project_block(model: Model, block: Block) -> RowBlock:
    """Return the coordinates and squared residuals of a block's rows.

    Missing values are handled by the model's ``missing`` option. Dropped rows are omitted.
    """
    projection, unit = model._projection, model.total_deviation
    positions, is_imputed = np.arange(block.shape[0]), False
    scaling = *projection.centre.split(block, minimize_offset=True), 1 / projection.scale / unit

    def compute_squared_norms(rows: Block) -> Array:
        with np.errstate(all="ignore"):
            return rows.to_host(rows.compute_residuals(*scaling, projection.basis[:, :0]))

    squared_norms = compute_squared_norms(block)
    if not np.isfinite(squared_norms).all():
        if is_imputed := model.options.fills_missing:
            block = projection.impute_block(block)
        else:
            block.require_finite(allow_missing=projection.missing == "drop")
            positions = np.delete(positions, find_missing(block).rows)
            block = block.take_rows(positions)
        squared_norms = compute_squared_norms(block)
    coordinates = block.to_host(projection.project(block, projection.unwhitened_matrix / unit))
    with np.errstate(all="ignore"):
        residuals = squared_norms - np.einsum("ij,ij->i", coordinates, coordinates)
    residuals = block.correct_cancellation(
        np.where(squared_norms < np.inf, residuals, squared_norms),
        squared_norms,
        *scaling,
        projection.basis,
    )
    return RowBlock(
        model, positions, block.labels, block.weights, coordinates, residuals, is_imputed
    )


def open_new_rows(model: Model, data: Any, id_column: str | None) -> Source:
    """Open new rows with a model's columns, and with their labels. A 1-D array is one row."""
    if getattr(data, "ndim", None) == 1:
        data = data.to_frame().T.infer_objects() if hasattr(data, "iloc") else data[None, :]
    source = model._open_input(data, Selection(labels=True, keep_empty=True))
    if (
        source.metadata.is_rereadable
        and id_column != source.id_column
        and id_column in dict(source.roles)
    ):
        return model._open_input(data, Selection(id=id_column, labels=True, keep_empty=True))
    return source


def concatenate_labels(labels: list[Any]) -> Any:
    """Concatenate the Arrow label tables of blocks. Return None if there are no labels."""
    if not labels or labels[0] is None:
        return None
    import pyarrow as pa

    return pa.concat_tables(labels, promote_options="permissive")


def to_label_frame(labels: Any, id_column: str | None, index: pd.Index) -> DataFrame:
    """Return Arrow labels as a frame. The id is dropped first, since converting it is slow."""
    import pandas as pd

    if labels is not None and id_column in labels.column_names:
        labels = labels.drop_columns([id_column])
    if labels is None or not labels.num_columns:
        return pd.DataFrame(index=index)
    return convert_labels(labels).set_axis(index)


def build_row_index(source: Source, labels: Any, positions: Array) -> pd.Index:
    """Return an index from the id column, else the frame's index, else the row positions."""
    import pandas as pd

    if source.id_column is not None and labels is not None:
        return pd.Index(labels[source.id_column].to_pandas(), name=source.id_column or None)
    source.require_row_order("Results without an id column")
    index = source.index
    if index is None:
        index = pd.RangeIndex(positions.max(initial=-1) + 1)
    return index if len(index) == len(positions) else index[positions]


class RowResults:
    """Scores, squared cosines, contributions and distances of rows, computed in one pass.

    The outliers of a robust fit are included, with a weight of zero.
    """

    def __init__(
        self, model: Model, source: Source, distances: RobustDistances | None = None
    ) -> None:
        self._model, self._source, self._distances = model, source, distances

    def blocks(self) -> Iterator[RowBlock]:
        """Compute the results block by block, for data that does not fit in memory.

        Yields
        ------
        RowBlock
            The results of consecutive rows, as NumPy arrays.
        """
        model, block_start = self._model, 0
        is_inlier = None if self._distances is None else ~self._distances.is_outlier
        for row_count, rows in self._source.map(
            lambda block: (block.shape[0], project_block(model, block))
        ):
            positions, weights = rows.positions + block_start, rows.weights
            if is_inlier is not None:
                weights = is_inlier[positions] * (1.0 if weights is None else weights)
            if positions.size:
                yield replace(rows, model=model, positions=positions, weights=weights)
            block_start += row_count

    @cached_property
    def index(self) -> pd.Index:
        """The rows' names: the id column, the frame's index, or positions."""
        return build_row_index(self._source, self._combined.labels, self._combined.positions)

    @cached_property
    def labels(self) -> DataFrame:
        """The text and supplementary columns."""
        return self._label_values.set_axis(self.index)

    @cached_property
    def scores(self) -> DataFrame:
        """Each row's coordinates, as from `Model.transform`."""
        model = self._model
        scores = model._projection.apply_whitening(
            self._combined.coordinates * model.total_deviation
        )
        return build_frame(model, scores, self.index, model.score_names)

    @cached_property
    def cos2(self) -> DataFrame:
        """The fraction of each row's squared distance from the centre on each component."""
        return build_frame(self._model, self._combined.cos2, self.index)

    @cached_property
    def contributions(self) -> DataFrame:
        """Each row's contribution to each component's variance, in percent."""
        return build_frame(self._model, self._combined.contributions, self.index)

    @cached_property
    def t2(self) -> Series:
        """Hotelling's T²: each row's squared Mahalanobis distance within the fitted subspace."""
        return build_series(self._model, self._combined.t2, self.index, "t2")

    @cached_property
    def q(self) -> Series:
        """Q: each row's squared distance from the fitted subspace."""
        return build_series(self._model, self._combined.q, self.index, "q")

    @cached_property
    def outliers(self) -> Series:
        """Whether a robust fit excluded each row, because either distance exceeds its limit."""
        import pandas as pd

        return pd.Series(
            self._robust_distances.is_outlier[self._combined.positions], self.index, name="outlier"
        )

    @cached_property
    def score_distance(self) -> Series:
        """Each row's √T² in a robust fit, relative to the inliers other than itself."""
        values = self._robust_distances.score[self._combined.positions]
        return build_series(self._model, values, self.index, "score_distance")

    @cached_property
    def orthogonal_distance(self) -> Series:
        """Each row's √Q in a robust fit, relative to the inliers other than itself."""
        values = self._robust_distances.orthogonal[self._combined.positions]
        return build_series(self._model, values, self.index, "orthogonal_distance")

    @cached_property
    def _combined(self) -> RowBlock:
        """The results of all blocks, concatenated into one `RowBlock`."""
        blocks = list(self.blocks())
        if not blocks:
            raise DataError("The data has no rows, or every row has a missing value.")
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(block, name) for block in blocks])
            for name in ("positions", "coordinates", "residuals", "weights")
            if getattr(blocks[0], name) is not None
        }
        return replace(
            blocks[0], labels=concatenate_labels([block.labels for block in blocks]), **arrays
        )

    @cached_property
    def _label_values(self) -> DataFrame:
        """`labels` with a positional index, because row names are slow to build for many rows."""
        import pandas as pd

        rows = self._combined
        return to_label_frame(
            rows.labels, self._source.id_column, pd.RangeIndex(len(rows.positions))
        )

    @property
    def _robust_distances(self) -> RobustDistances:
        if self._distances is None:
            raise OptionError(
                "Outliers are available only for the rows of a robust fit. Pass ",
                Keyword("robust", True),
                ", or check new rows with a monitor.",
            )
        return self._distances

    def __repr__(self) -> str:
        return f"Scores\n{self.scores!r}"


def read_rows_at(source: Source, positions: Array, function: Callable[[Block], Array]) -> Array:
    """Concatenate ``function`` of the rows at the sorted ``positions``, in one pass."""
    results = source.with_row_indices().map(partial(_apply_to_selected_rows, positions, function))
    return np.concatenate([result for result in results if result is not None])


def to_dense_array(block: Block, columns: Array | None = None) -> Array:
    """Return a block's values as a dense host array, with NaN for missing values."""
    block = block if columns is None else block.take_columns(columns)
    return block.to_host(
        block.shift_and_scale(None if block.integer_offset is None else -block.integer_offset)
    )


def _apply_to_selected_rows(
    positions: Array, function: Callable[[Block], Array], block: Block
) -> Array | None:
    start, stop = np.searchsorted(positions, [block.start, block.start + block.shape[0]])
    return function(block.take_rows(positions[start:stop] - block.start)) if stop > start else None


def locate_rows(source: Source, positions: Array) -> pd.MultiIndex | None:
    """Return the file location of the rows at ``positions``, as pairs such as ``("line", 12)``.

    Return None if the data is not a file, or if the locations equal the positions.
    """
    import pandas as pd

    segments: list[tuple[int, RowLocation]] = []
    block_start = 0
    for row_count, block_segments in source.map(_find_location_segments):
        if block_segments is None:
            return None
        segments += [(block_start + row, location) for row, location in block_segments]
        block_start += row_count
    starts, locations = zip(*segments, strict=True)
    if starts == (numbers := tuple(location.number for location in locations)):
        return None
    segment_indices = np.searchsorted(starts, positions, "right") - 1
    row_numbers = positions + np.subtract(numbers, starts)[segment_indices]
    file_prefixes = {
        name: name and f"{format_short_name(FileName(name))}, "
        for name in {location.file_name for location in locations}
    }
    prefixes = [file_prefixes[location.file_name] + location.unit for location in locations]
    codes, unique_prefixes = pd.factorize(np.array(prefixes))
    levels = [unique_prefixes, pd.RangeIndex(row_numbers.max() + 1)]
    return pd.MultiIndex(
        levels, [codes[segment_indices], row_numbers], names=LOCATION_LEVELS, verify_integrity=False
    )


def format_short_name(file_name: FileName) -> str:
    """Format ``file_name`` without its directories, except Hive partitions such as ``year=1``."""
    *directories, name = Path(file_name.path).parts
    partitions = [*takewhile(lambda directory: "=" in directory, reversed(directories))]
    return str(FileName("/".join([*reversed(partitions), name])))


def _find_location_segments(block: Block) -> tuple[int, list[tuple[int, RowLocation]] | None]:
    """Return a block's row count, and its segments of consecutively numbered rows.

    A segment is its first row and that row's location. The list is None if the block has no
    locations, or if they are relative to a Dask partition.
    """
    row_count = block.shape[0]
    if block.locate is None or block.locate(0).partition is not None:
        return row_count, None

    def is_past_segment(first_row: int, first: RowLocation, row: int) -> bool:
        location = block.locate_row(row)
        is_consecutive = location.number - first.number == row - first_row
        return not is_consecutive or location.file_name != first.file_name

    # Location numbers increase, so the end of each segment can be found by bisection.
    segments, row = [], 0
    while row < row_count:
        segments.append(segment := (row, block.locate_row(row)))
        row = bisect_left(range(row_count), True, row, key=partial(is_past_segment, *segment))
    return row_count, segments
