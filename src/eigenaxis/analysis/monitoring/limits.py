"""Control limits on T² and Q for a given false alarm probability.

Components overfit their training rows, which therefore have a larger T² and a smaller Q than new
rows. Limits for new rows are thus estimated by cross-validation. If rows are autocorrelated,
information would leak from a held-out row's neighbours. The folds are then contiguous segments,
and the effective sample size is reduced according to the integrated autocorrelation time.
"""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from eigenaxis.analysis.rows import RowBlock, project_block
from eigenaxis.analysis.tables import divide_or_zero, get_sample_size
from eigenaxis.backends.block import Array, Block
from eigenaxis.backends.missing_values import find_missing
from eigenaxis.errors import DataError, OptionError
from eigenaxis.fitting import fit_source
from eigenaxis.fitting.imputation import fit_incomplete
from eigenaxis.model import Model
from eigenaxis.solvers.options import Options
from eigenaxis.sources.base import Source
from eigenaxis.validation import PROBABILITY, validate_option

# Autocorrelation is estimated from the scores on the leading components, and on random directions
# in the residual subspace.
_MAX_SCORE_SERIES, _RESIDUAL_SERIES_COUNT = 16, 8
_MAX_SERIES_LENGTH = 200_000

# Significance threshold for the lag-1 autocorrelation, in standard errors. With independent rows,
# some series exceeds it in under 1% of tables.
_AUTOCORRELATION_Z_THRESHOLD = 3.5

# With fewer effectively independent rows, both the variance of the slowest mode and its
# correlation time are underestimated.
_MIN_EFFECTIVE_ROWS = 20

# Target for folds × rows. Fewer folds make each refit worse, which matters less with more rows.
_REFIT_ROW_BUDGET = 6000
_MIN_FOLDS = 10

# Target number of held-out rows. With m of them, a 5% false alarm rate has an error of 22% / √m.
_HELD_OUT_ROWS = 5000
_LARGE_TABLE_HELD_OUT_ROWS = 1000
_LARGE_TABLE_ELEMENTS = 1 << 24

# Lower bound on the observed fraction of Q, which limits the upscaling of an incomplete row.
_MIN_OBSERVED_Q_FRACTION = 0.25

# Training rows whose ∛Q (nearly normal) is this many deviations high are omitted from the Q limit.
_GROSS_OUTLIER_DEVIATIONS = 6


class Limits(NamedTuple):
    """Control limits on T² and Q.

    Attributes
    ----------
    t2 : float
        The limit on Hotelling's T², the squared Mahalanobis distance within the components.
    q : float
        The limit on Q, the squared distance from the components' subspace.
    """

    t2: float
    q: float


class RowStatistics(NamedTuple):
    """Per-row T², Q relative to the total variance, and frequency weights."""

    t2: Array
    q: Array
    weights: Array

    @classmethod
    def from_blocks(cls, model: Model, blocks: Iterable[RowBlock]) -> RowStatistics:
        """Collect the rows of positive weight, with Q relative to ``model``'s total variance."""
        block_statistics = [
            (rows.t2, _compute_relative_q(rows, model), rows.row_weights) for rows in blocks
        ]
        t2, q, weights = map(np.concatenate, zip(*block_statistics, strict=True))
        has_weight = weights > 0
        weights = weights[has_weight] * (get_sample_size(model) / model.weight)
        return cls(t2[has_weight], q[has_weight], weights)


def estimate_correlation_time(model: Model, source: Source) -> float:
    """Return the largest integrated autocorrelation time of the score series, in rows.

    That many consecutive rows carry the information of one independent row.
    """
    projection = model._projection
    directions = projection.basis[:, : min(model._rank, _MAX_SCORE_SERIES)]
    if model._compute_residual_deviation(1):
        residual_directions = np.random.default_rng(0).standard_normal(
            (model.n_features, _RESIDUAL_SERIES_COUNT)
        )
        residual_directions -= projection.basis @ (projection.basis.T @ residual_directions)
        directions = np.hstack([directions, residual_directions])
    matrix = directions / projection.scale[:, None] / model.total_deviation
    score_blocks, row_count = [], 0
    for scores in source.map(lambda block: block.to_host(projection.project(block, matrix))):
        score_blocks.append(scores)
        if (row_count := row_count + len(scores)) >= _MAX_SERIES_LENGTH:
            break
    # T² and Q are sums of squares, and the squares of a normal series have autocorrelation ρ².
    # If ρ² is not significant, the rows can be treated as independent.
    min_correlation = math.sqrt(_AUTOCORRELATION_Z_THRESHOLD / math.sqrt(row_count))
    return max(
        estimate_integrated_time(series, min_correlation)
        for series in np.concatenate(score_blocks).T
    )


def warn_if_reference_is_short(row_count: int, correlation_time: float) -> str:
    """Log and return a warning if ``row_count`` is too small for ``correlation_time``, else ""."""
    if correlation_time == 1 or row_count >= _MIN_EFFECTIVE_ROWS * correlation_time:
        return ""
    note = (
        f"The reference is too short for its autocorrelation: its {row_count:,} rows have an "
        f"effective sample size of {row_count / correlation_time:.0f}, so the limits are "
        f"uncertain. Pass at least {math.ceil(_MIN_EFFECTIVE_ROWS * correlation_time):,} rows, or "
        "shuffle them if they are not a time series."
    )
    logging.getLogger("eigenaxis").warning(note)
    return note


def estimate_integrated_time(series: Array, min_correlation: float = 0.0) -> float:
    """Return the integrated autocorrelation time, 1 + 2·Σρ over the lags.

    Return 1 if ρ at lag 1 is not significant or is below ``min_correlation``. The sum stops at the
    first pair of successive autocorrelations whose sum is not positive (Geyer, 1992).
    """
    length = len(series)
    series = series - series.mean()
    series = divide_or_zero(series, np.abs(series).max())
    min_correlation = max(min_correlation, _AUTOCORRELATION_Z_THRESHOLD / math.sqrt(length))
    if not series[1:] @ series[:-1] > min_correlation * (series @ series):
        return 1.0
    power = np.abs(np.fft.rfft(series, 1 << (2 * length).bit_length())) ** 2
    covariances = np.fft.irfft(power)[: length - length % 2]
    pair_sums = covariances.reshape(-1, 2).sum(axis=1) / covariances[0]
    return 2 * float(pair_sums[np.logical_and.accumulate(pair_sums > 0)].sum()) - 1


def _compute_relative_q(rows: RowBlock, model: Model) -> Array:
    """Return the Q of ``rows``, which may come from a refit, over ``model``'s total variance."""
    factor = rows.model.total_deviation / model.total_deviation
    # Multiply twice: factor² can underflow to 0, and an extreme row can have an infinite Q.
    with np.errstate(over="ignore"):
        return rows.residuals * factor * factor


def compute_training_limits(model: Model, statistics: RowStatistics, alpha: float) -> Limits:
    """Return the beta limit on T² (Tracy, Young and Mason), and Box's scaled χ² limit on Q."""
    from scipy.special import betainccinv

    validate_option("alpha", alpha, PROBABILITY)
    rank, sample_size = model._rank, get_sample_size(model)
    df = sample_size - model.options.center
    beta_quantile = betainccinv(rank / 2, (df - rank) / 2, alpha) if df > rank else 1 + 1e-6
    t2 = beta_quantile * _compute_divisor(model) * df / sample_size
    is_inlier = _is_inlier(statistics.q)
    q = _compute_chi_square_limit(statistics.q[is_inlier], statistics.weights[is_inlier], alpha)
    return Limits(float(t2), _to_q_limit(model, q))


def compute_new_row_limits(
    model: Model, held_out: RowStatistics, alpha: float, is_autocorrelated: bool = False
) -> Limits:
    """Return limits for new rows, from the empirical quantiles of the ``held_out`` statistics.

    T² uses the theoretical F limit instead if the held-out rows are consistent with it.
    ``is_autocorrelated`` means that the rows were held out in contiguous segments.
    """
    from scipy.special import fdtri

    validate_option("alpha", alpha, PROBABILITY)
    t2, q, weights = held_out
    rank, sample_size, total_weight = model._rank, get_sample_size(model), weights.sum()
    t2_time, q_time = (
        estimate_integrated_time(series) if is_autocorrelated else 1.0 for series in (t2, q)
    )
    limit = max(
        _estimate_upper_quantile(t2, weights, alpha, t2_time),
        _compute_min_t2_limit(model, held_out, alpha),
    )
    df = sample_size - model.options.center - rank + 1
    if df > 2 and not is_autocorrelated:
        f_scale = rank * _compute_divisor(model) * (1 + model.options.center / sample_size) / df
        f_limit = f_scale * fdtri(rank, df, 1 - alpha)
        # A bias of a tenth of T²'s standard deviation changes a 5% rate by under one point.
        bias = np.average(t2, weights=weights) / (f_scale * df / (df - 2)) - 1
        excess = weights @ (t2 > f_limit) - alpha * total_weight
        is_unbiased = abs(bias) < 0.1 * math.sqrt(2 / rank)
        if is_unbiased and abs(excess) < 3 * math.sqrt(alpha * total_weight):
            limit = float(f_limit)
    return Limits(limit, _to_q_limit(model, _estimate_upper_quantile(q, weights, alpha, q_time)))


def _compute_min_t2_limit(model: Model, held_out: RowStatistics, alpha: float) -> float:
    """Return the T² limit if new rows had only the residual noise variance on each component.

    This is a lower bound. Where components are mostly noise, the held-out T² values share a common
    error, and the Q values do not.
    """
    from scipy.special import chdtri

    rank = model._rank
    residual_dimension = np.count_nonzero(model.centre.spread) - rank
    noise_variance = (
        np.average(held_out.q, weights=held_out.weights) / residual_dimension
        if residual_dimension > 0
        else 0.0
    )
    terms = 1 / model._host_variance_ratios[:rank]
    chi_square_scale = terms @ terms / terms.sum()
    return float(noise_variance * chi_square_scale * chdtri(terms.sum() / chi_square_scale, alpha))


def compute_held_out_statistics(
    model: Model,
    source: Source,
    row_count: int,
    correlation_time: float = 1.0,
    fold_count: int | None = None,
) -> RowStatistics:
    """Return cross-validated T² and Q: each fold is scored by a model refitted without it.

    Folds are interleaved. If ``correlation_time`` > 1, each is a contiguous segment instead, and
    the refit also excludes a margin of about half that time on each side.
    """
    # Each refit imputes again, or the held-out rows would leak into it through imputed values.
    budget_fold_count = 0 if model._filler else _REFIT_ROW_BUDGET // row_count
    fold_count = fold_count or min(
        max(budget_fold_count, row_count // (4 * _HELD_OUT_ROWS), _MIN_FOLDS), row_count
    )
    is_large = row_count * model.n_features >= _LARGE_TABLE_ELEMENTS
    target_row_count = _LARGE_TABLE_HELD_OUT_ROWS if is_large else _HELD_OUT_ROWS
    margin = 0
    if correlation_time > 1:
        fold_count = min(fold_count, max(int(row_count / correlation_time), _MIN_FOLDS))
        source = source.with_row_indices()
        margin = math.ceil(min(correlation_time, row_count / _MIN_FOLDS) / 2)
    component_count = min(
        model._rank, model.n_samples - math.ceil(row_count / fold_count) - 2 * margin
    )
    options = replace(model._refit_options, n_components=component_count, solver="auto", tol=1e-4)
    if model.weight < options.ddof + 2:
        options = replace(options, ddof=0)
    blocks: list[RowBlock] = []
    for fold in range(
        min(math.ceil(target_row_count * correlation_time * fold_count / row_count), fold_count)
    ):
        is_held_out = is_excluded = partial(_is_in_interleaved_fold, fold_count, fold)
        if margin:
            start, stop = row_count * fold // fold_count, row_count * (fold + 1) // fold_count
            is_held_out = partial(_is_in_range, start, stop)
            is_excluded = partial(_is_in_range, start - margin, stop + margin)
        try:
            training = source.transform_blocks(
                partial(_filter_rows, is_excluded, False),
                row_count=None,
                estimated_row_count=row_count,
            )
            refit = _fit_training_rows(model, training, options)
        except (DataError, OptionError) as error:
            raise DataError(
                "Limits for new rows are cross-validated, and a refit without one fold failed: ",
                error.message,
                " Add more reference rows.",
            ) from error
        blocks += source.transform_blocks(partial(_filter_rows, is_held_out, True)).map(
            partial(score_new_rows, refit)
        )
    return RowStatistics.from_blocks(model, blocks)


def _fit_training_rows(model: Model, rows: Source, options: Options) -> Model:
    if model._filler:
        return fit_incomplete(rows, options, model._filler.loadings.shape[1]).model
    return fit_source(rows, options).model


def score_new_rows(model: Model, block: Block) -> RowBlock:
    """Project new rows, scaling up the Q of incomplete ones so that one limit applies to all."""
    rows = project_block(model, block)
    if not rows.is_imputed:
        return rows
    return replace(rows, residuals=rows.residuals / compute_observed_q_fraction(model, block))


def compute_observed_q_fraction(model: Model, block: Block) -> Array:
    """Return the fraction of a complete row's expected Q that each row's observed values carry.

    An imputed value has no residual. As in regression, omitting a column of residual variance ψ
    and leverage h reduces the sum of squares by ψ / (1 − h).
    """
    projection, missing = model._projection, find_missing(block)
    variances = np.square(model.centre.spread / projection.scale / model.total_deviation)
    residual_variances = np.maximum(
        variances - np.square(projection.basis) @ model._host_variance_ratios, 0.0
    )
    loadings = projection.effective_filler.loadings
    losses = divide_or_zero(
        residual_variances, residual_variances.sum() * (1 - np.vecdot(loadings, loadings))
    )
    return np.maximum(
        1 - np.bincount(missing.rows, losses[missing.columns], block.shape[0]),
        _MIN_OBSERVED_Q_FRACTION,
    )


def _filter_rows(predicate: Callable[[Array], Array], expected: bool, block: Block) -> Block:
    """Return the rows for whose position ``predicate`` equals ``expected``."""
    return block.take_rows(
        np.flatnonzero(predicate(block.start + np.arange(block.shape[0])) == expected)
    )


def _is_in_interleaved_fold(fold_count: int, fold: int, positions: Array) -> Array:
    # Each cycle is shifted by one fold, so that periodic data cannot align with the folds.
    cycles, offsets = np.divmod(positions, fold_count)
    return (cycles + offsets) % fold_count == fold


def _is_in_range(start: int, stop: int, positions: Array) -> Array:
    return (start <= positions) & (positions < stop)


def _estimate_upper_quantile(
    values: Array, weights: Array, alpha: float, correlation_time: float
) -> float:
    """Return the value that a new row from the same distribution exceeds with probability alpha.

    For any distribution, it exceeds the jth largest of m independent values with probability
    j / (m + 1). Beyond the maximum, the tail is extrapolated as a scaled χ². With autocorrelation,
    high values occur in clusters, and j and m count clusters. Extremes are less correlated than
    other values: clusters of √correlation_time rows give the nominal rate on autoregressive data.
    """
    order = np.argsort(-values)
    # Repetitions of a row are held out together, so they count as a cluster of equal values.
    mean_weight, cluster_size = weights.mean(), math.sqrt(correlation_time)
    exceedance = (np.cumsum(weights[order]) + (cluster_size - 1) * mean_weight) / (
        weights.sum() + cluster_size * mean_weight
    )
    if alpha >= exceedance[0]:
        return float(np.interp(alpha, exceedance, values[order]))
    limit_at_maximum, limit_at_alpha = (
        _compute_chi_square_limit(values, weights, probability)
        for probability in (exceedance[0], alpha)
    )
    return float(values[order[0]] + limit_at_alpha - limit_at_maximum)


def _is_inlier(values: Array) -> Array:
    """Return a mask of the Q values that are not gross outliers, which would inflate the limit."""
    roots = np.cbrt(values[:: len(values) // _HELD_OUT_ROWS + 1])
    median, upper = np.quantile(roots, [0.5, 0.84])
    return values <= (
        (median + _GROSS_OUTLIER_DEVIATIONS * (upper - median)) ** 3 if upper > median else np.inf
    )


def _compute_chi_square_limit(values: Array, weights: Array, alpha: float) -> float:
    """Return the upper ``alpha`` quantile of a scaled χ² with the mean and variance of values."""
    from scipy.special import chdtri

    mean = float(np.average(values, weights=weights))
    relative_variance = weights @ (values / (mean or 1.0) - 1) ** 2 / max(weights.sum() - 1, 1)
    if not relative_variance:
        return mean
    return mean * float(relative_variance / 2 * chdtri(2 / relative_variance, alpha))


def _to_q_limit(model: Model, relative_q: float) -> float:
    """Convert ``relative_q`` to data units, bounded below by the Q that rounding can cause."""
    offsets = np.abs(model.centre.high) * (model.centre.spread > 0) / model._projection.scale
    magnitude = 100 + np.linalg.norm(offsets / model.total_deviation)
    rounding_error = float(10 * np.finfo(model.directions.dtype).eps * magnitude) ** 2
    return max(relative_q, rounding_error) * model.total_deviation * model.total_deviation


def _compute_divisor(model: Model) -> float:
    """Return the covariance divisor n − ddof, with n given by `get_sample_size`."""
    return (1 - model.options.ddof / model.weight) * get_sample_size(model)
