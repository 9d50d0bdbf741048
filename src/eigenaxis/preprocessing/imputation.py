"""Imputation of missing values: column statistics, fillers, and the imputed source.

`eigenaxis.fitting.imputation` fits a filler by iterative PCA.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from eigenaxis.backends.block import Array, Block
from eigenaxis.backends.missing_values import clip_filled, find_missing, mask_rows
from eigenaxis.errors import DataError, Keyword, RowLocation
from eigenaxis.preprocessing import estimate_stored_elements
from eigenaxis.runtime import limits
from eigenaxis.solvers.moments import compute_moments
from eigenaxis.solvers.scaling import Centre
from eigenaxis.sources.base import Source, SourceView

# Minimum noise ratio of a component, so that a row with too few observed values still has a unique
# solution. A smaller one lets rounding error determine it, and a larger one biases noiseless data.
_MIN_SHRINKAGE = 1e-9


@dataclass(frozen=True, eq=False)
class Filler:
    """A probabilistic PCA model, which gives each missing value its conditional mean.

    With V the ``loadings`` and y = (x − centre) / scale, that is the unique solution for which
    the missing entries of y equal those of VVᵀy.
    """

    high: Array
    low: Array
    spread: Array
    """With ``high`` and ``low``, the fields of a `Centre`."""
    scale: Array
    loadings: Array
    """p×r: orthonormal directions, each times √(1 − noise variance / its variance)."""
    non_negative: Array | None = None
    """A mask of the columns in which a negative conditional mean is clipped to 0."""

    @classmethod
    def from_basis(cls, centre: Centre, scale: Array, basis: Array, noise_ratios: Array) -> Filler:
        """Shrink each direction by ``noise_ratios``, the fraction of its variance that is noise."""
        signal_ratios = 1 - np.maximum(noise_ratios, _MIN_SHRINKAGE)
        loadings = basis[:, signal_ratios > 0] * np.sqrt(signal_ratios[signal_ratios > 0])
        loadings[centre.spread == 0] = 0.0
        return cls(centre.high, centre.low, centre.spread, scale, loadings)

    @classmethod
    def from_constants(cls, fill_values: Array) -> Filler:
        """Return the filler that replaces each missing value of column j by ``fill_values[j]``."""
        zeros = np.zeros_like(fill_values)
        return cls(fill_values, zeros, zeros, zeros + 1, np.empty((len(fill_values), 0)))

    @classmethod
    def from_components(
        cls, centre: Centre, scale: Array, basis: Array, deviations: Array, noise_deviation: float
    ) -> Filler:
        """Return the filler of a model that was fitted on complete data, from its projection."""
        deviations = deviations[deviations > 0]
        min_deviation = deviations.min(initial=np.inf)
        # With the last of all p variances as the noise, the model is the full covariance matrix.
        is_full = len(deviations) == len(scale)
        noise_deviation = min_deviation if is_full else max(noise_deviation, min_deviation / 1e4)
        basis = np.linalg.qr(basis[:, : len(deviations)])[0]
        unit = deviations.max() if deviations.size else 1.0
        return cls.from_basis(centre, scale * unit, basis, (noise_deviation / deviations) ** 2)

    @cached_property
    def centre(self) -> Centre:
        return Centre(self.high, self.low, self.spread)

    def impute_block(self, block: Block, tolerance: float = 0.0) -> Block:
        """Impute a block's missing values, or raise at an infinite one. An empty row stays NaN.

        ``tolerance`` is the residual, in scaled units, at which the iterative solver stops.
        """
        filled, missing_counts = initial_fill = block.fill_missing(self.high)
        if self.loadings.size and missing_counts.any():
            origin, mean_offset = self.centre.split(block)
            scores = block.to_host(
                filled.project(origin, self._scaled_loadings, mean_offset @ self._scaled_loadings)
            )
            filled = block.impute_missing(
                initial_fill, scores, self.loadings, self.high, self.scale, tolerance
            )
            if self.non_negative is not None:
                filled = clip_filled(block, filled, np.where(self.non_negative, 0.0, -np.inf))
        is_empty = missing_counts == block.shape[1]
        return mask_rows(filled, is_empty) if is_empty.any() else filled

    @cached_property
    def _scaled_loadings(self) -> Array:
        return self.loadings / self.scale[:, None]


def impute_source(source: Source, filler: Filler) -> Source:
    """Return a view of ``source`` with its missing values imputed."""
    metadata = replace(source.known_metadata, supports_column_blocks=False)
    return SourceView(source, filler.impute_block, metadata, build_cache=_cache_imputed)


def _cache_imputed(view: Source) -> Source | None:
    """Keep the imputed rows in memory if they fit, since imputation costs many products."""
    from eigenaxis.sources.materialize import materialize_source

    metadata = view.metadata
    byte_count = 16 * estimate_stored_elements(metadata)
    is_local = not (metadata.read_seconds or view.to_device or metadata.device)
    if is_local and metadata.can_materialize and byte_count < limits.get_memory_limit() / 2:
        return materialize_source(view)
    return None


@dataclass
class ColumnStatistics:
    """For each column, the missing value count, and the weight and mean of the observed values."""

    missing_counts: Array
    observed_weights: Array
    mean: Array
    weight: float
    empty_row_count: int
    first_empty_location: RowLocation | None
    """The location of the first entirely missing row."""

    @classmethod
    def from_block(cls, block: Block) -> ColumnStatistics:
        missing, (row_count, column_count) = find_missing(block), block.shape
        counts, weights = np.bincount(missing.columns, minlength=column_count), block.weights
        if weights is None:
            weight, observed = float(row_count), float(row_count) - counts
        else:
            weight = float(weights.sum())
            observed = weight - np.bincount(missing.columns, weights[missing.rows], column_count)
            weighted_missing = np.bincount(missing.columns, weights[missing.rows] > 0, column_count)
            observed[weighted_missing == np.count_nonzero(weights)] = 0.0
        # The second iteration makes a constant column's mean exact, so that it stays constant.
        mean = np.zeros(column_count)
        for _ in range(2):
            filled, row_missing_counts = block.fill_missing(mean)
            moments = compute_moments(filled, full=False)
            error = (moments.mean - mean) + moments.mean_low
            mean += error * (weight / np.where(observed > 0, observed, np.inf))
        empty_rows = np.flatnonzero(row_missing_counts == column_count)
        first_empty_location = block.locate_row(int(empty_rows[0])) if empty_rows.size else None
        return cls(counts, observed, mean, weight, len(empty_rows), first_empty_location)

    def merge(self, other: ColumnStatistics) -> ColumnStatistics:
        observed = self.observed_weights + other.observed_weights
        other_fraction = other.observed_weights / np.where(observed > 0, observed, 1.0)
        return ColumnStatistics(
            self.missing_counts + other.missing_counts,
            observed,
            self.mean + (other.mean - self.mean) * other_fraction,
            self.weight + other.weight,
            self.empty_row_count + other.empty_row_count,
            self.first_empty_location or other.first_empty_location,
        )

    @property
    def observed_fraction(self) -> float:
        """The weighted fraction of the elements that are observed."""
        return float(self.observed_weights.mean() / self.weight)

    def build_mean_filler(self) -> Filler:
        """Return a filler that replaces missing values by their column's mean."""
        return Filler.from_constants(self.mean)

    def require_no_empty_row(self) -> None:
        """Raise `DataError` with the location of the first entirely missing row, if any."""
        if self.empty_row_count == 1:
            raise DataError(
                f"{self.first_empty_location} is empty, so it has no observed values to impute "
                "from. Remove the row."
            )
        if self.empty_row_count:
            raise DataError(
                f"{self.first_empty_location} is empty, the first of {self.empty_row_count:,} such "
                "rows, so they have no observed values to impute from. Remove those rows."
            )


def compute_column_statistics(source: Source) -> ColumnStatistics:
    """Compute the statistics in one pass. Raise `DataError` for an entirely missing column."""
    statistics = _split_blocks(source).reduce(ColumnStatistics.from_block, ColumnStatistics.merge)
    empty_columns = np.flatnonzero(statistics.observed_weights == 0)
    if empty_columns.size and statistics.weight:
        raise DataError(
            f"column {_format_column(source, int(empty_columns[0]))} is empty, so it has no "
            "observed values to impute from. Leave the column out."
        )
    return statistics


def build_half_min_filler(source: Source, statistics: ColumnStatistics | None = None) -> Filler:
    """Return a filler that replaces missing values by half the column's minimum positive value.

    A column with a negative value, or with no positive one, uses its minimum instead.

    Raises
    ------
    DataError
        If a column has both missing and negative values.
    """
    missing_counts = (statistics or compute_column_statistics(source)).missing_counts
    minima, positive_minima = find_minima(source)
    invalid_columns = np.flatnonzero((minima < 0) & (missing_counts > 0))
    if invalid_columns.size:
        column = int(invalid_columns[0])
        raise DataError(
            f"column {_format_column(source, column)} has missing values and a value of "
            f"{minima[column]:g}. ",
            Keyword("missing", "half-min"),
            " is for amounts under a detection limit, which cannot be negative. Give the values "
            "before any logarithm or centring, or pass ",
            Keyword("missing", "impute"),
            ".",
        )
    has_detection_limit = (minima >= 0) & (positive_minima < np.inf)
    return Filler.from_constants(
        np.where(has_detection_limit, positive_minima / 2, np.minimum(minima, 0.0))
    )


def find_minima(source: Source) -> Array:
    """Return each column's minimum and minimum positive value, over rows with non-zero weight."""
    return _split_blocks(source).reduce(_find_block_minima, np.minimum)


def _find_block_minima(block: Block) -> Array:
    if block.weights is not None:
        block = block.take_rows(np.flatnonzero(block.weights))
    minima = np.full((2, block.shape[1]), np.inf)
    base = np.zeros(block.shape[1]) if block.integer_offset is None else block.integer_offset
    if block.is_compressed:
        columns = block.values.indices
        values = block.values.data + base[columns]
        np.fmin.at(minima[0], columns, values)
        np.fmin.at(minima[1], columns[values > 0], values[values > 0])
        return minima
    for chunk in block.iter_chunks():
        values = block.to_host(
            chunk.shift_and_scale(None if block.integer_offset is None else -base)
        )
        chunk_minima = np.fmin.reduce(values, initial=np.inf)
        np.minimum(minima[0], chunk_minima, out=minima[0])
        if chunk_minima.min() <= 0:
            chunk_minima = np.where(values > 0, values, np.inf).min(axis=0)
        np.minimum(minima[1], chunk_minima, out=minima[1])
    return minima


def _split_blocks(source: Source) -> Source:
    """Return the same rows in blocks that are small enough to copy."""
    return source.transform_blocks(lambda block: block)


def _format_column(source: Source, column: int) -> str:
    features = source.metadata.features
    return f'"{features[column]}"' if features else str(column)
