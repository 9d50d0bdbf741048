"""Bootstrap confidence intervals for eigenvalues, explained variance ratios and loadings.

Sampling spreads eigenvalues apart and shrinks loadings, and resampling repeats that bias, so
percentile intervals are shifted the wrong way. These are t intervals about the bias-corrected
estimate, on a scale that is close to normal: log eigenvalues, logit variance ratios, and Fisher's z
for loadings that are correlations. Only sums are accumulated, so memory is constant in resamples.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from eigenaxis._typing import DataFrame, Series
from eigenaxis.analysis.tables import (
    build_frame,
    compute_loadings,
    divide_or_zero,
    get_feature_names,
)
from eigenaxis.backends.block import EPSILON, Array
from eigenaxis.errors import DataError
from eigenaxis.fitting import fit_complete
from eigenaxis.model import Model
from eigenaxis.runtime import threads
from eigenaxis.solvers.options import Options
from eigenaxis.sources.array import MIN_THREADED_ELEMENTS, ArraySource
from eigenaxis.sources.base import Source, get_block_weights
from eigenaxis.sources.materialize import materialize_source
from eigenaxis.validation import PROBABILITY, allow_integers, validate_option

_MIN_RESAMPLES = 20
# Extra components in each refit, so that a component whose rank falls can still be matched.
_EXTRA_COMPONENTS = 2
# A standard error depends on fourth moments, so it has fewer degrees of freedom than rows: for
# normal data, n/7 for a variance and n/4 for a covariance.
_ROWS_PER_DF = 5
# Relative tolerance of each refit, far below the sampling error.
_TOLERANCE = 1e-4
# Attempts per resample. With integer frequency weights, at most half of the draws are constant.
_MAX_DRAWS = 100


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """Confidence intervals for a model's variances, explained variance ratios and loadings.

    Attributes
    ----------
    resamples : int
        The number of resamples.
    level : float
        The confidence level of each interval.
    variances, shares : DataFrame
        Each component's ``estimate``, ``lower`` and ``upper``. ``shares`` are variance ratios.
    loadings, loadings_lower, loadings_upper : DataFrame
        As `Analysis.columns`' loadings, with their bounds.
    distinct : Series of bool
        False where an eigenvalue does not differ significantly from an adjacent one. The subspace
        of such components may be well determined, but their individual loadings are not.
    """

    resamples: int
    level: float
    variances: DataFrame
    shares: DataFrame
    loadings: DataFrame
    loadings_lower: DataFrame
    loadings_upper: DataFrame
    distinct: Series

    def __repr__(self) -> str:
        frame = self.variances.assign(distinct=self.distinct)
        return f"Variances, at {100 * self.level:g}% from {self.resamples:,} resamples\n{frame!r}"


def compute_bootstrap_intervals(
    model: Model, fitted: Source, is_survey: bool, resamples: int, level: float
) -> Bootstrap:
    """Return intervals at confidence ``level`` from refits on resamples of the ``fitted`` rows.

    ``is_survey`` means that the row weights are survey weights and not frequency weights.
    """
    import pandas as pd
    from scipy.special import stdtrit

    validate_option("resamples", resamples, allow_integers(_MIN_RESAMPLES))
    validate_option("level", level, PROBABILITY)
    rows: Any = fitted if fitted.is_materialized else materialize_source(fitted)
    rank = model._rank
    weights = np.concatenate(list(rows.map(get_block_weights, allow_views=True)))
    normalizer, axes = _NormalizingTransform(model), None
    options = replace(model._refit_options, tol=_TOLERANCE)
    if not options.scale and model.n_samples < model.n_features and not rows.metadata.density:
        # Every resample lies in the span of the n rows, so n coordinates are enough.
        span_model = fit_complete(rows, replace(model._refit_options, n_components=None)).model
        rows = ArraySource(_compute_scores(span_model, rows), weights)
        axes = span_model._projection.basis
    component_count = min(rank + _EXTRA_COMPONENTS, model.n_samples, model.n_features)
    options = replace(options, n_components=component_count)

    estimate = normalizer.transform(model, None)
    eigengaps, contrasts = _compute_eigengaps(fit_complete(rows, options).model, rows, rank)
    normalize = partial(normalizer.transform, axes=axes)
    fit_resample = partial(_fit_resample, rows, weights, is_survey, options, normalize, contrasts)
    # Accumulate about the point estimate, to avoid cancellation in the sums of squares.
    centre = np.append(estimate, weights @ contrasts / weights.sum())
    sums, squares = np.zeros((2, len(centre)))
    # Small fits are dominated by Python overhead, so threads would only slow them down.
    map_function: Any = map if rows.element_count < MIN_THREADED_ELEMENTS else threads.map_ordered
    for statistics in map_function(fit_resample, range(resamples)):
        sums += statistics - centre
        squares += np.square(statistics - centre)
    bias = sums / resamples
    standard_errors = np.sqrt(np.maximum(squares - sums * bias, 0.0) / (resamples - 1))

    # For equal eigenvalues, the eigengap in standard errors is χ with two degrees of freedom.
    is_separated = eigengaps > math.sqrt(-2 * math.log1p(-level)) * standard_errors[len(estimate) :]
    distinct = np.zeros(model.n_components, bool)
    distinct[:rank] = is_separated & np.append(True, is_separated[:-1])

    corrected_estimate = estimate - bias[: len(estimate)]
    df = 1 / (_ROWS_PER_DF / model.weight + 1 / resamples)
    half_width = stdtrit(df, (1 + level) / 2) * standard_errors[: len(estimate)]
    lower = normalizer.inverse_transform(np.minimum(corrected_estimate - half_width, estimate))
    upper = normalizer.inverse_transform(np.maximum(corrected_estimate + half_width, estimate))
    with np.errstate(over="ignore"):
        point_estimates = model.deviations**2, model._host_variance_ratios, compute_loadings(model)
    variances, shares, loadings = zip(point_estimates, lower, upper, strict=True)
    bounds = ("estimate", "lower", "upper")
    return Bootstrap(
        int(resamples),
        float(level),
        build_frame(model, np.column_stack(variances), model.component_names, bounds),
        build_frame(model, np.column_stack(shares), model.component_names, bounds),
        build_frame(model, loadings[0], get_feature_names(model)),
        build_frame(model, loadings[1], get_feature_names(model)),
        build_frame(model, loadings[2], get_feature_names(model)),
        pd.Series(distinct, list(model.component_names), name="distinct"),
    )


@dataclass(frozen=True)
class _NormalizingTransform:
    """Maps variances, variance ratios and loadings to one vector of nearly normal statistics."""

    model: Model

    def transform(self, refit: Model, axes: Array | None) -> Array:
        """Return the statistics of ``refit``, with loadings matched to the model's order and sign.

        If ``refit`` was fitted on coordinates in a subspace, ``axes`` is the basis of the subspace.
        """
        from scipy.optimize import linear_sum_assignment

        model, rank = self.model, self.model._rank
        basis = refit._projection.basis if axes is None else axes @ refit._projection.basis
        cosines = model._projection.basis[:, :rank].T @ basis
        model_indices, refit_indices = linear_sum_assignment(np.square(cosines), maximize=True)
        loadings = basis[:, refit_indices] * np.copysign(
            refit.deviations[refit_indices], cosines[model_indices, refit_indices]
        )
        if model.options.is_standardized:
            loadings = np.arctanh(np.clip(loadings, -1 + EPSILON, 1 - EPSILON))
        else:
            loadings /= model.total_deviation
        # Eigenvalues are identified by their order, so they are not permuted like the loadings.
        deviations = np.maximum(refit.deviations[:rank] / model.deviations[:rank], EPSILON)
        variance_ratios = np.clip(
            refit._host_variance_ratios[:rank],
            EPSILON * model._host_variance_ratios[:rank],
            1 - EPSILON,
        )
        return np.concatenate(
            [np.log(deviations), np.log(variance_ratios / (1 - variance_ratios)), loadings.ravel()]
        )

    def inverse_transform(self, statistics: Array) -> tuple[Array, ...]:
        """Return variances, variance ratios and loadings, with zeros for the null components."""
        model, rank = self.model, self.model._rank
        logs, logits, loadings = np.split(statistics, [rank, 2 * rank])
        with np.errstate(over="ignore"):
            variances = np.square(np.exp(logs) * model.deviations[:rank])
            variance_ratios = 1 / (1 + np.exp(-logits))
        standardized = model.options.is_standardized
        loadings = np.tanh(loadings) if standardized else loadings * model.total_deviation
        padding = (0, model.n_components - rank)
        loadings = np.pad(loadings.reshape(-1, rank), ((0, 0), padding))
        return np.pad(variances, padding), np.pad(variance_ratios, padding), loadings


def _compute_scores(model: Model, rows: Source) -> Array:
    projection = model._projection
    score_blocks = rows.map(
        lambda block: block.to_host(projection.project(block, projection.unwhitened_matrix))
    )
    return np.concatenate(list(score_blocks))


def _compute_eigengaps(model: Model, rows: Source, rank: int) -> tuple[Array, Array]:
    """Return the differences of consecutive variance ratios, and each row's term in them."""
    squares = np.square(_compute_scores(model, rows)[:, : rank + 1] / model.total_deviation)
    eigengaps = -np.diff(model._host_variance_ratios[: rank + 1], append=0.0)[:rank]
    return eigengaps, -np.diff(squares, append=0.0)[:, :rank]


def _draw_weight_factors(weights: Array, is_survey: bool, random: np.random.Generator) -> Array:
    """Draw one resample, as a factor for each row's weight."""
    if is_survey or (weights == 1).all():
        rows = np.flatnonzero(weights)
        return np.bincount(random.choice(rows, len(rows)), minlength=len(weights)).astype(float)
    # With frequency weights, each repetition of a row is drawn independently.
    total = weights.sum()
    return divide_or_zero(random.multinomial(round(total), weights / total), weights)


def _fit_resample(
    rows: Source,
    weights: Array,
    is_survey: bool,
    options: Options,
    compute_statistics: Callable[[Model], Array],
    contrasts: Array,
    seed: int,
) -> Array:
    """Return the statistics of one resample, then its eigengaps along the original components."""
    random, total = np.random.default_rng(seed), weights.sum()
    for _ in range(_MAX_DRAWS):
        factors = _draw_weight_factors(weights, is_survey, random)
        factors *= total / (factors @ weights)
        try:
            refit = fit_complete(rows.reweight_rows(factors), options).model
        except DataError:  # all the drawn rows are identical
            continue
        return np.append(compute_statistics(refit), (factors * weights) @ contrasts / total)
    raise DataError(
        f"{_MAX_DRAWS} consecutive bootstrap draws had zero variance, because nearly all the "
        "weight is on identical rows. Add more distinct rows."
    )
