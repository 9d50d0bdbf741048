"""The sample of rows, always including the outliers, that plots and the report display."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from eigenaxis.analysis.monitoring.limits import Limits, RowStatistics
from eigenaxis.analysis.outliers import OutlierReference, compute_limit_ratios, rank_outliers
from eigenaxis.analysis.rows import (
    LOCATION_LEVELS,
    RowResults,
    build_row_index,
    concatenate_labels,
    locate_rows,
    read_rows_at,
    to_dense_array,
    to_label_frame,
)
from eigenaxis.analysis.supplementary import get_fitted_labels
from eigenaxis.backends.block import Array
from eigenaxis.errors import Keyword, OptionError
from eigenaxis.sources.base import Source

if TYPE_CHECKING:
    from eigenaxis.analysis import Analysis

# More rows than this do not change a density plot, so larger tables are sampled at random.
MAX_SAMPLE_ROWS = 1_000_000
# The number of rows with the largest T², and with the largest Q, that sampling always keeps.
MAX_OUTLIER_ROWS = 4000
# A smaller fraction f of outliers cannot mask each other, because each still has T² > 1/f.
_MIN_MASKING_FRACTION = 0.01


@dataclass(frozen=True, eq=False)
class RowSample:
    """All the rows of an analysis or, above `MAX_SAMPLE_ROWS`, a random sample plus outliers."""

    components: list[int]
    """The indices of the components in the columns of ``scores``."""
    row_count: int
    dropped_count: int
    reference: OutlierReference
    """The model and limits that ``t2`` and ``q`` refer to."""
    index: pd.Index
    has_names: bool
    """Whether the rows have names, and not only positions or line numbers."""
    locations: pd.MultiIndex | None
    """Each row's location in its file."""
    labels: pd.DataFrame
    positions: Array
    """Each row's position in the data."""
    ordinals: Array
    """Each row's position among the rows that were not dropped."""
    weights: Array
    is_testable: Array
    """Whether each row is eligible to be flagged as an outlier."""
    scores: Array
    t2: Array
    q: Array

    @classmethod
    def from_analysis(
        cls, analysis: Analysis, components: Iterable[int], robust: bool = False
    ) -> RowSample:
        """Collect the sample. With ``robust``, T² and Q may refer to a fit of the inliers."""
        model, source, components = analysis.model, analysis._source, sorted(set(components))
        outliers = analysis.outliers
        should_screen = robust and outliers is None
        reference, robust_t2_q = _fit_robust_reference(analysis) if should_screen else (None, None)
        sample_fraction, random = MAX_SAMPLE_ROWS / model.n_samples, np.random.default_rng(0)
        row_count, largest = 0, np.zeros((2, MAX_OUTLIER_ROWS))
        block_arrays, labels, statistics = [], [], []
        for rows in analysis.rows.blocks():
            block_row_count, weights = len(rows.positions), rows.row_weights
            # The outliers of a robust fit have zero weight, but must still be flagged.
            is_testable = (weights > 0) | (outliers is not None)
            # A missing label is encoded as a rare category, which alone would flag the row.
            for name in get_fitted_labels(model):
                is_testable &= np.asarray(rows.labels[name].is_valid())
            if robust_t2_q is None:
                t2_q = np.stack([rows.t2, rows.q])
                statistics.append(RowStatistics.from_blocks(model, [rows]))
            else:
                t2_q = robust_t2_q[:, row_count : row_count + block_row_count]
            scores = rows.scores[:, components]
            ordinals = row_count + np.arange(block_row_count)
            arrays = [rows.positions, ordinals, weights, is_testable, scores, *t2_q]
            table = rows.labels
            if sample_fraction < 1:
                candidates = np.hstack([largest, t2_q])
                largest = np.partition(candidates, block_row_count)[:, block_row_count:]
                is_extreme = (t2_q >= largest[:, :1]).any(axis=0)
                selected = np.flatnonzero(
                    is_extreme | (random.random(block_row_count) < sample_fraction)
                )
                arrays = [column[selected] for column in arrays]
                table = None if table is None else table.take(selected)
            block_arrays.append(arrays)
            labels.append(table)
            row_count += block_row_count

        if reference is None:
            all_statistics = RowStatistics(*map(np.concatenate, zip(*statistics, strict=True)))
            reference = OutlierReference(
                model, all_statistics, None, outliers, bool(outliers and outliers.capped)
            )
        positions, *other_arrays = map(np.concatenate, zip(*block_arrays, strict=True))
        table = concatenate_labels(labels)
        index = _build_sample_index(source, table, positions)
        locations = locate_rows(source, positions)
        has_names = index.dtype.kind not in "iu" or not np.array_equal(index, positions)
        if locations is not None and not has_names:
            index = locations
        return cls(
            components,
            row_count,
            analysis.dropped,
            reference,
            index,
            has_names,
            locations,
            to_label_frame(table, source.id_column, index),
            positions,
            *other_arrays,
        )

    @cached_property
    def limit_ratios(self) -> Array:
        """Each row's two distances divided by their outlier limits, as an n×2 array."""
        if (outliers := self.reference.outliers) is not None:
            return outliers.limit_ratios[self.positions]
        return (
            compute_limit_ratios(self.t2, self.q, self.reference.outlier_limits)
            * self.is_testable[:, None]
        )

    @cached_property
    def outlier_indices(self) -> Array:
        """The indices of the outliers in this sample, most extreme first."""
        return rank_outliers(self.limit_ratios.max(axis=1), MAX_OUTLIER_ROWS)

    @cached_property
    def outlier_count(self) -> int:
        """The number of outliers in the full data, including those not in this sample."""
        if len(self.index) < self.row_count:
            return self.reference.outlier_count
        return int(np.count_nonzero(self.limit_ratios.max(axis=1) > 1))

    @cached_property
    def sequence_axis(self) -> tuple[str, Array]:
        """The title and the coordinates of a plot axis that shows the rows in data order."""
        if self.locations is not None and len(prefixes := self.locations.levels[0]) == 1:
            numbers = self.locations.get_level_values(1).to_numpy()
            return f"{prefixes[0].capitalize()} in the file", numbers
        if self.has_names and self.index.dtype.kind in "iu" and self.index.is_monotonic_increasing:
            return str(self.index.name or "Row"), self.index.to_numpy()
        return "Row, counted from 0", self.positions

    def get_scores(self, components: list[int]) -> Array:
        return self.scores[:, [self.components.index(component) for component in components]]

    def compute_contributions(self, rows: Array) -> Array:
        """Return the fraction of each component's variance that each of ``rows`` contributes."""
        max_abs = np.maximum(self.scores.max(axis=0), -self.scores.min(axis=0))
        squares = np.square(self.scores / np.where(max_abs > 0, max_abs, 1.0))
        sums = self.weights @ squares * (self.row_count / len(squares))
        return squares[rows] * self.weights[rows, None] / np.where(sums > 0, sums, np.inf)

    def resolve_column(self, color: Any) -> pd.Series[Any]:
        """Return the sample's values of ``color``: a label's name, or one value per data row."""
        if np.ndim(color) == 0:
            if str(color) not in self.labels:
                label_names = ", ".join(f'"{name}"' for name in self.labels.columns[:12]) or "none"
                raise OptionError(
                    f'There is no column "{color}" to colour by. The labels are: {label_names}. '
                    "Give ",
                    Keyword("color"),
                    " one of those, or a column that was fitted. A column outside ",
                    Keyword("columns"),
                    " is read only if ",
                    Keyword("supplementary"),
                    " names it.",
                )
            return self.labels[str(color)]
        valid_lengths = self.row_count, self.row_count + self.dropped_count
        if np.ndim(color) != 1 or len(color) not in valid_lengths:
            raise OptionError(
                f"color has shape {np.shape(color)}. Pass a column's name, or one value for each "
                f"of the {self.row_count:,} rows."
            )
        column = pd.Series(color)
        by_name = self.has_names and isinstance(color, pd.Series) and color.index.is_unique
        if by_name and self.index.isin(color.index).all():
            return column.loc[self.index]
        return column.iloc[self.ordinals if len(column) == self.row_count else self.positions]


def resolve_color_column(analysis: Analysis, rows: RowSample, color: Any) -> pd.Series[Any]:
    """Return `RowSample.resolve_column`, or read a fitted column by name in one pass."""
    if np.ndim(color):
        analysis._source.require_row_order("The values of color")
    fitted = [str(name) for name in analysis.model.features or ()]
    if np.ndim(color) or str(color) in rows.labels or str(color) not in fitted:
        return rows.resolve_column(color)
    read_column = partial(to_dense_array, columns=np.array([fitted.index(str(color))]))
    return pd.Series(
        read_rows_at(analysis._source, rows.positions, read_column)[:, 0], name=str(color)
    )


def format_row_names(index: pd.Index) -> list[str]:
    """Format row names as pandas does: dates without a zero time, and index levels joined."""
    if tuple(index.names) == LOCATION_LEVELS:
        return [f"{prefix} {number}" for prefix, number in index]
    levels = (index.get_level_values(level).astype(str) for level in range(index.nlevels))
    return [", ".join(map(str, values)) for values in zip(*levels, strict=True)]


def _build_sample_index(source: Source, table: Any, positions: Array) -> pd.Index:
    """Return the row index. Text stays in Arrow, because few names are ever displayed."""
    name = source.id_column
    if table is not None and name is not None and pd.ArrowDtype(table[name].type).kind == "U":
        return pd.Index(pd.arrays.ArrowExtensionArray(table[name]), name=name or None)
    return build_row_index(source, table, positions)


def _fit_robust_reference(analysis: Analysis) -> tuple[OutlierReference, Array] | tuple[None, None]:
    """Return a reference fitted on the inliers, and each row's T² and Q under it, as 2×n.

    Return (None, None) if screening is not possible, or if outliers are too few to cause masking.
    """
    # A robust fit would flag the rows of any rare category as outliers.
    screen = None if get_fitted_labels(analysis.model) else analysis.screen()
    if screen is None or (screen.is_sampled and screen.outlier_fraction <= _MIN_MASKING_FRACTION):
        return None, None
    model = screen.model
    blocks = RowResults(model, analysis._source).blocks()
    block_arrays = [
        (np.stack([rows.t2, rows.q]), *RowStatistics.from_blocks(model, [rows])) for rows in blocks
    ]
    t2_q, *columns = (np.concatenate(arrays, axis=-1) for arrays in zip(*block_arrays, strict=True))
    limits = Limits(screen.score_limit**2, screen.orthogonal_limit**2)
    return OutlierReference(model, RowStatistics(*columns), limits, is_capped=screen.capped), t2_q
