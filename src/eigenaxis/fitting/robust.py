"""Robust PCA: detect outliers in the manner of ROBPCA, then take the exact PCA of the other rows.

Detection runs on low-dimensional coordinates from spherical PCA (Locantore and others, 1999), which
bounds each row's influence, so it works for any column count and any source.

Hubert, Rousseeuw and Vanden Branden (2005) start from the 75% of the rows with the lowest
outlyingness over many directions. They compute each row's score and orthogonal distance under the
PCA of those rows, and refit on the rows that are within both limits. Here the distances are
cross-validated. Components are biased toward their training rows, so on short or wide data every
excluded row would otherwise appear to be an outlier.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from eigenaxis.backends.block import EPSILON, Array, Block
from eigenaxis.backends.missing_values import find_missing
from eigenaxis.errors import DataError
from eigenaxis.fitting import FitResult, fit_source
from eigenaxis.model import Model
from eigenaxis.preprocessing.imputation import impute_source
from eigenaxis.runtime import threads
from eigenaxis.runtime.limits import require_memory
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.scaling import Centre
from eigenaxis.sources.base import MAX_COPY_ELEMENTS, Source, get_block_weights
from eigenaxis.sources.views import drop_incomplete_rows, exclude_rows, sample_rows

COVERAGE = 0.75
"""The fraction of rows assumed to be regular, so at most 1 − COVERAGE are flagged as outliers."""

CAP_NOTE = (
    f"The search for outliers reached its cap of {1 - COVERAGE:.0%} of the rows, so some of the "
    "fitted rows may be outlying too. The data may have distinct groups or heavy tails."
)

SIGNIFICANCE_LEVEL = 0.01
"""The probability that a normally distributed row exceeds each of the two distance limits."""

# Maximum sample size for estimating the components and limits. More rows barely change either.
_MAX_SAMPLE_ROWS = 3000
_DIRECTION_COUNT = 250
_FOLD_COUNT = 20
# Each round readmits regular rows that the previous one excluded. Iterating to convergence would
# gradually absorb a nearby cluster of outliers.
_REWEIGHTING_ROUNDS = 3
# Each component's variance estimate needs this many distinct rows.
_MIN_ROWS_PER_COMPONENT = 5
# Values within this many standard deviations of the centre enter the trimmed scale estimate.
_TRIM_SIGMAS = 2.75

MIN_ROBUST_ROWS = 10

# Maximum components in the score distance. Further ones count toward the orthogonal distance.
_MAX_COMPONENTS = 50
# Additional dimensions, for the directions that clusters of outliers occupy.
_EXTRA_COMPONENTS = 20
# Bounds on the sample size for the columns' medians and spreads, which `MAX_COPY_ELEMENTS` sets.
_PILOT_ROW_RANGE = 50, 1000
# Detection needs a subspace that contains the leading components, not accurate eigenvalues.
_SUBSPACE_TOLERANCE = 1e-2
# Elements are winsorised at this many robust standard deviations to estimate a column's spread.
_WINSOR_SIGMAS = 3.0
# Coordinates are clipped to this magnitude, so that their sum of squares cannot overflow.
_MAX_COORDINATE = 1e100


class RobustDistances(NamedTuple):
    """Each row's score and orthogonal distances from the regular rows, and their limits."""

    score: Array
    """The Mahalanobis distance within the components: √T²."""
    orthogonal: Array
    """The Euclidean distance from the components' subspace: √Q."""
    score_limit: float
    orthogonal_limit: float
    capped: bool = False
    """Whether at least 1 − `COVERAGE` of the rows exceeded the limits before they were inflated."""

    @property
    def limit_ratios(self) -> Array:
        """Each row's two distances as multiples of their limits."""
        limits = self.score_limit, self.orthogonal_limit
        with np.errstate(over="ignore"):
            return np.column_stack([self.score, self.orthogonal]) / limits

    @property
    def is_outlier(self) -> Array:
        """Whether each row exceeds either limit."""
        return (self.score > self.score_limit) | (self.orthogonal > self.orthogonal_limit)


def fit_robust(
    source: Source, options: Options, level: float = SIGNIFICANCE_LEVEL
) -> tuple[FitResult, RobustDistances]:
    """Return the fit of the rows that are not outliers, and every row's distances.

    A normally distributed row exceeds each limit with probability ``level``. A row that is dropped
    for missing values has NaN for both distances. The source is read several times.
    """
    result = classical_result = fit_source(source, options)
    has_missing = bool(classical_result.model.certificate.imputed)
    for _ in range(2):
        previous_model = result.model
        distances = _compute_row_distances(previous_model, source, has_missing, level)
        if not distances.is_outlier.any():
            return classical_result, distances
        try:
            result = fit_source(exclude_rows(source, distances.is_outlier), options)
        except DataError as error:
            raise DataError("Without the outlying rows: ", error.message) from error
        # Outliers also affect the selected component count, the selected columns and the imputed
        # values. In those cases, repeat the detection once with the refitted model.
        has_same_count = result.model.n_components == previous_model.n_components
        if not has_missing and has_same_count and result.model.features == previous_model.features:
            break
    return result, distances


@dataclass(frozen=True)
class ProjectedRows:
    """The rows' coordinates in a leading subspace, and their residuals."""

    points: Array
    residuals: Array
    """Each row's squared distance from the subspace."""
    weights: Array
    rounding_error: float
    """Orthogonal distances below this are numerically zero."""

    def compute_distances(self, component_count: int, level: float) -> RobustDistances:
        """Return the cross-validated robust distances, and limits at significance ``level``."""
        rng = np.random.default_rng(0)
        rows = _sample_stratified(self.weights, rng)
        # Resampled copies of a row share its fold. Random folds do not alias with periodic rows.
        folds = rng.permutation(len(self.points)) % _FOLD_COUNT
        points, residuals = self.points[rows], self.residuals[rows]
        component_count = min(
            component_count, max(len(np.unique(rows)) // _MIN_ROWS_PER_COMPONENT, 1)
        )
        min_regular_count = math.ceil(COVERAGE * len(rows))

        outlyingness = _compute_outlyingness(
            points, np.cbrt(residuals + self.rounding_error**2), rng
        )
        is_regular = outlyingness <= np.sort(outlyingness)[min_regular_count - 1]
        for round_level in [SIGNIFICANCE_LEVEL] * (_REWEIGHTING_ROUNDS - 1) + [level]:
            fits = _FoldFits.from_points(
                points[is_regular], folds[rows][is_regular], component_count
            )
            score, orthogonal = fits.compute_distances(points, residuals, folds[rows])
            limits = (
                max(_estimate_cutoff(score, round_level), EPSILON),
                max(_estimate_cutoff(orthogonal, round_level), self.rounding_error),
            )
            limit_ratios = np.maximum(score / limits[0], orthogonal / limits[1])
            inflation = max(
                float(np.sort(limit_ratios)[min_regular_count - 1]) * (1 + 4 * EPSILON), 1.0
            )
            is_regular = limit_ratios <= inflation
        all_distances = fits.compute_distances(self.points, self.residuals, folds)
        is_capped = bool(np.count_nonzero(limit_ratios > 1) >= len(rows) - min_regular_count)
        return RobustDistances(
            *all_distances, limits[0] * inflation, limits[1] * inflation, is_capped
        )


class _FoldFits(NamedTuple):
    """For each fold, the PCA of the regular rows in all the other folds."""

    means: Array
    axes: Array
    precisions: Array
    """1 / variance along each retained axis, and 0 along the others."""

    @classmethod
    def from_points(cls, points: Array, folds: Array, component_count: int) -> _FoldFits:
        centre = points.mean(axis=0)
        fold_points = [points[folds == fold] - centre for fold in range(_FOLD_COUNT)]
        row_counts = np.maximum(len(points) - np.bincount(folds, minlength=_FOLD_COUNT), 2)[:, None]
        means = -np.array([subset.sum(axis=0) for subset in fold_points]) / row_counts
        scatters = np.array([subset.T @ subset for subset in fold_points])
        scatters = (
            scatters.sum(axis=0) - scatters - (row_counts * means)[..., None] * means[:, None]
        )
        eigenvalues, axes = np.linalg.eigh(scatters)
        is_retained = eigenvalues > 1e3 * EPSILON * eigenvalues.max()
        is_retained[:, :-component_count] = False
        return cls(
            centre + means, axes, (row_counts - 1) / np.where(is_retained, eigenvalues, np.inf)
        )

    def compute_distances(
        self, points: Array, residuals: Array, folds: Array
    ) -> tuple[Array, Array]:
        """Return each row's score and orthogonal distance under the PCA that excludes its fold."""
        t2, q = np.empty(len(points)), residuals.copy()
        for fold, (mean, axes, precisions) in enumerate(zip(*self, strict=True)):
            rows = np.flatnonzero(folds == fold)
            squares = np.square((points[rows] - mean) @ axes)
            t2[rows] = squares @ precisions
            q[rows] += squares @ (precisions == 0)
        return np.sqrt(t2), np.sqrt(q)


def _sample_stratified(weights: Array, rng: np.random.Generator) -> Array:
    """Sample one row index from each stratum of equal weight.

    With integer weights whose sum is small enough, each row occurs as many times as its weight.
    """
    cumulative = np.cumsum(weights)
    sample_size = min(max(round(cumulative[-1]), np.count_nonzero(weights)), _MAX_SAMPLE_ROWS)
    return np.searchsorted(
        cumulative,
        (np.arange(sample_size) + rng.random(sample_size)) * (cumulative[-1] / sample_size),
    )


def _compute_outlyingness(
    points: Array, extra_coordinate: Array, rng: np.random.Generator
) -> Array:
    """Return each row's Stahel–Donoho outlyingness: its maximum robust z-score over directions.

    The directions are the axes and the lines through random pairs of rows. ``extra_coordinate`` is
    one additional, approximately normal, value for each row.
    """
    pairs = rng.integers(len(points), size=(2, _DIRECTION_COUNT))
    directions = points[pairs[0]] - points[pairs[1]]
    directions /= np.maximum(np.abs(directions).max(axis=1, keepdims=True), EPSILON)
    values = np.vstack([directions @ points.T, points.T, extra_coordinate])
    centres, spreads = _estimate_location_scale(values)
    # If most values are tied, as for a rare category, the scale is zero: ignore that direction.
    spreads[spreads <= 1e3 * EPSILON * np.abs(centres)] = np.inf
    return (np.abs(values - centres[:, None]) / spreads[:, None]).max(axis=0)


def _estimate_location_scale(values: Array) -> tuple[Array, Array]:
    """Return each row's mean and consistent deviation over its shortest `COVERAGE` window."""
    ordered, window_size = np.sort(values), math.ceil(COVERAGE * values.shape[1])
    starts = (
        ordered[:, window_size - 1 :] - ordered[:, : values.shape[1] - window_size + 1]
    ).argmin(axis=1)
    windows = np.take_along_axis(ordered, starts[:, None] + np.arange(window_size), axis=1)
    cutoff = NormalDist().inv_cdf((1 + COVERAGE) / 2)
    return windows.mean(axis=1), windows.std(axis=1) / _compute_truncated_deviation(cutoff)


def _compute_truncated_deviation(cutoff: float) -> float:
    """Return the standard deviation of a standard normal truncated at ±``cutoff``."""
    return math.sqrt(1 - 2 * cutoff * NormalDist().pdf(cutoff) / math.erf(cutoff / math.sqrt(2)))


def _estimate_cutoff(distances: Array, level: float) -> float:
    """Estimate the distance that a regular row exceeds with probability ``level``.

    The cube root of a sum of squares is approximately normal (Wilson and Hilferty).
    """
    from scipy.special import stdtrit

    transformed = distances ** (2 / 3)
    [centre], [spread] = _estimate_location_scale(transformed[None])
    for _ in range(_REWEIGHTING_ROUNDS):
        inliers = transformed[
            np.abs(transformed - centre) <= (_TRIM_SIGMAS + 1e-9) * spread + EPSILON * centre
        ]
        centre = inliers.mean()
        spread = inliers.std(ddof=1) / _compute_truncated_deviation(_TRIM_SIGMAS)
    # A trimmed deviation has about the sampling error of an untrimmed one from half as many values.
    return float(centre - spread * stdtrit(len(inliers) / 2, level)) ** 1.5


def _compute_row_distances(
    model: Model, source: Source, has_missing: bool, level: float
) -> RobustDistances:
    """Compute the robust distances, with the preprocessing and component count of ``model``."""
    rows, is_complete = model._open_input(source), None
    if model.options.missing == "drop":
        is_complete = np.concatenate(list(rows.map(_find_complete_rows)))
        rows = drop_incomplete_rows(rows)
    elif has_missing:
        rows = impute_source(rows, model._projection.effective_filler).with_cache()
    projected, unit = _project_rows(model, rows)
    with threads.limit_blas():
        distances = projected.compute_distances(min(model.n_components, _MAX_COMPONENTS), level)
    all_distances = np.full(
        (2, len(distances.score if is_complete is None else is_complete)), np.nan
    )
    all_distances[:, slice(None) if is_complete is None else is_complete] = (
        distances.score,
        distances.orthogonal * unit,
    )
    limit = distances.orthogonal_limit * unit
    return distances._replace(
        score=all_distances[0], orthogonal=all_distances[1], orthogonal_limit=limit
    )


def _find_complete_rows(block: Block) -> Array:
    return np.bincount(find_missing(block).rows, minlength=block.shape[0]) == 0


def _project_rows(model: Model, source: Source) -> tuple[ProjectedRows, float]:
    """Return the rows' coordinates under spherical PCA, and the length unit of the coordinates."""
    pilot, row_count = _sample_pilot_rows(source)
    column_count = source.metadata.column_count
    dimension = min(
        min(model.n_components, _MAX_COMPONENTS) + _EXTRA_COMPONENTS, row_count - 1, column_count
    )
    require_memory(
        24.0 * row_count * dimension, "The search for outliers", "Fit a sample of the rows."
    )

    origin = pilot.estimate_origin(pilot.shape[0])
    zeros = np.zeros(column_count)
    median = Centre(
        origin if pilot.integer_offset is None else origin + pilot.integer_offset, zeros, zeros
    )
    divisors, rule = model._projection.scale, model.options.scale
    if rule in (True, "pareto") and not pilot.is_compressed:
        spreads = _compute_robust_spreads(pilot.shift_and_scale(origin))
        divisors = np.where(spreads > 0, spreads if rule is True else np.sqrt(spreads), divisors)
    unit = _estimate_typical_norm(pilot, median, divisors)

    factors = 1 / divisors / unit
    reweighted = source.transform_blocks(
        partial(_apply_spherical_weights, median, factors), is_weighted=True
    )
    options = Options(dimension, scale=rule and tuple(divisors), ddof=0, tol=_SUBSPACE_TOLERANCE)
    spherical = fit_source(reweighted, options).model._projection
    block_results = source.map(partial(_project_block, spherical.centre, factors, spherical.basis))
    points, residuals, weights = map(np.concatenate, zip(*block_results, strict=True))
    rounding_error = max(100 * float(np.finfo(source.metadata.precision).eps), 1e-8)
    return ProjectedRows(points, residuals, weights, rounding_error), unit


def _sample_pilot_rows(source: Source) -> tuple[Block, int]:
    """Return a random row sample as one host block, and the count of rows with non-zero weight."""
    row_count = sum(source.map(lambda block: int(np.count_nonzero(get_block_weights(block)))))
    if row_count < MIN_ROBUST_ROWS:
        raise DataError(
            f"Outlier detection needs at least {MIN_ROBUST_ROWS} rows, and the data has "
            f"{row_count}. Fit it without outlier detection."
        )
    fraction = (
        np.clip(MAX_COPY_ELEMENTS / source.metadata.column_count, *_PILOT_ROW_RANGE) / row_count
    )
    return sample_rows(source, fraction), row_count


def _compute_robust_spreads(deviations: Array) -> Array:
    """Return each column's winsorised root mean square, or 0 if most of its values are tied."""
    magnitudes = np.abs(deviations)
    normal_quantile = NormalDist().inv_cdf((1 + COVERAGE) / 2)
    initial_spreads = np.quantile(magnitudes, COVERAGE, axis=0) / normal_quantile
    clipped = np.minimum(magnitudes, _WINSOR_SIGMAS * initial_spreads)
    clipped /= np.where(initial_spreads > 0, initial_spreads, 1.0)
    return initial_spreads * np.sqrt(np.square(clipped).mean(axis=0))


def _estimate_typical_norm(pilot: Block, median: Centre, divisors: Array) -> float:
    """Return the `COVERAGE` quantile of the rows' non-zero scaled distances from ``median``."""
    origin, _ = median.split(pilot, minimize_offset=True)
    max_abs = float((pilot.compute_max_abs(origin) / divisors).max()) or 1.0
    squares = _compute_squared_norms(median, 1 / divisors / max_abs, pilot)
    return max_abs * math.sqrt(np.quantile(squares[squares > 0], COVERAGE) if squares.any() else 1)


def _compute_squared_norms(centre: Centre, factors: Array, block: Block) -> Array:
    with np.errstate(all="ignore"):
        split_centre = centre.split(block, minimize_offset=True)
        empty_basis = np.empty((len(factors), 0))
        return block.to_host(block.compute_residuals(*split_centre, factors, empty_basis))


def _apply_spherical_weights(median: Centre, factors: Array, block: Block) -> Block:
    """Weight each row so that it adds no more to the scatter than a row of length 1 does."""
    squares = _compute_squared_norms(median, factors, block)
    return replace(block, weights=get_block_weights(block) / np.maximum(squares, 1.0))


def _project_block(centre: Centre, factors: Array, basis: Array, block: Block) -> tuple[Array, ...]:
    """Return a block's coordinates in ``basis``, squared residuals and weights, all finite."""
    origin, mean_offset = centre.split(block, minimize_offset=True)
    matrix = basis * factors[:, None]
    with np.errstate(all="ignore"):
        points = block.to_host(block.project(origin, matrix, mean_offset @ matrix))
        residuals = block.to_host(block.compute_residuals(origin, mean_offset, factors, basis))
    points = np.clip(np.nan_to_num(points), -_MAX_COORDINATE, _MAX_COORDINATE)
    residuals = np.clip(np.nan_to_num(residuals, nan=np.inf), 0, _MAX_COORDINATE**2)
    return points, residuals, get_block_weights(block)
