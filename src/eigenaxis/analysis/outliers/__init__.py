"""Outlier limits on T² and Q, corrected for testing every row, and the robust screening fit."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from eigenaxis.analysis.monitoring.limits import (
    Limits,
    RowStatistics,
    compute_held_out_statistics,
    compute_new_row_limits,
    compute_training_limits,
)
from eigenaxis.backends.block import Array
from eigenaxis.errors import AccuracyError, DataError, OptionError
from eigenaxis.fitting.robust import RobustDistances, fit_robust
from eigenaxis.model import Model
from eigenaxis.sources.array import ArraySource
from eigenaxis.sources.base import Source
from eigenaxis.sources.views import exclude_rows, sample_rows
from eigenaxis.validation import PROBABILITY, validate_option

DEFAULT_ALPHA = 0.05

# Stored elements in the sample, and bounds on its row count. It is fitted about ten times.
_SAMPLE_ELEMENTS = 1 << 20
_SAMPLE_ROW_RANGE = 200, 2000
_FOLD_COUNT = 5
_MAX_COMPONENTS = 50


def compute_limit_ratios(t2: Array, q: Array, limits: Limits) -> Array:
    """Return each row's T² and Q as multiples of their limits, or 0 where there is no limit."""
    pairs = ((t2, limits.t2), (q, limits.q))
    return np.column_stack(
        [values / limit if 0 < limit < np.inf else np.zeros(len(t2)) for values, limit in pairs]
    )


def rank_outliers(limit_ratios: Array, max_count: int) -> Array:
    """Return the indices of up to ``max_count`` ratios that exceed 1, largest first."""
    outliers = np.flatnonzero(limit_ratios > 1)
    return outliers[np.argsort(-limit_ratios[outliers], kind="stable")[:max_count]]


@dataclass(frozen=True, eq=False)
class OutlierReference:
    """The model against which rows are tested for outliers, with the T² and Q of all rows."""

    model: Model
    statistics: RowStatistics
    robust_limits: Limits | None = None
    """The limits of the `Screen`, if ``model`` is its fit of the inliers."""
    outliers: RobustDistances | None = None
    """The distances of a robust fit. If set, they define the outliers instead of T² and Q."""
    is_capped: bool = False
    """Whether the robust fit behind ``robust_limits`` or ``outliers`` reached its cap."""

    def compute_limits(self, alpha: float) -> tuple[Limits, Limits]:
        """Return the limits at false alarm rate ``alpha`` per row, and per table (Bonferroni)."""
        return self._default_limits if alpha == DEFAULT_ALPHA else self._estimate_limits(alpha)

    @property
    def outlier_limits(self) -> Limits:
        """The T² and Q above which a row is an outlier, if ``outliers`` is None."""
        return self._default_limits[1]

    @property
    def excludes_outliers(self) -> bool:
        """Whether the outliers were excluded from the fit, by ``robust=True``."""
        return self.outliers is not None

    @cached_property
    def _default_limits(self) -> tuple[Limits, Limits]:
        return self._estimate_limits(DEFAULT_ALPHA)

    def _estimate_limits(self, alpha: float) -> tuple[Limits, Limits]:
        from scipy.special import chdtri, ndtri

        if self.robust_limits is not None:
            # The model was fitted without the outliers, so they must not inflate its limits.
            is_inlier = ~self._is_outlier(self.robust_limits)
            robust_inliers = RowStatistics(*(values[is_inlier] for values in self.statistics))
            return compute_training_limits(self.model, robust_inliers, alpha), self.robust_limits
        row_limits = compute_training_limits(self.model, self.statistics, alpha)
        corrected_alpha = alpha / (2 * len(self.statistics.q))
        # A gross outlier would raise the limit above its own Q, so those are excluded first.
        # The cube root of Q is close to normal (Wilson and Hilferty).
        roots = np.cbrt(self.statistics.q)
        roots -= np.median(roots)
        is_not_gross = roots <= (-2 * ndtri(corrected_alpha) * np.median(np.abs(roots)) or np.inf)
        inliers = RowStatistics(*(values[is_not_gross] for values in self.statistics))
        t2, q = compute_training_limits(self.model, inliers, corrected_alpha)
        # Two moments underestimate the far tail. Pearson's shifted χ² matches three.
        mean = np.average(inliers.q, weights=inliers.weights)
        squares = np.square(inliers.q - mean)
        second_moment = np.average(squares, weights=inliers.weights)
        third_moment = np.average(squares * (inliers.q - mean), weights=inliers.weights)
        if third_moment > 0:
            scale = third_moment / (4 * second_moment)
            df = second_moment / (2 * scale * scale)
            q = max(q, self._to_data_units(mean + scale * (chdtri(df, corrected_alpha) - df)))
        return row_limits, Limits(t2, max(q, row_limits.q))

    @cached_property
    def has_q(self) -> bool:
        """Whether the residual variance is positive and finite in float64."""
        residual_deviation = self.model._compute_residual_deviation(1)
        return 0 < residual_deviation * residual_deviation < np.inf

    @cached_property
    def outlier_count(self) -> int:
        is_outlier = (
            self.outliers.is_outlier if self.outliers else self._is_outlier(self.outlier_limits)
        )
        return int(np.count_nonzero(is_outlier))

    def _is_outlier(self, limits: Limits) -> Array:
        q = self._to_data_units(self.statistics.q)
        return compute_limit_ratios(self.statistics.t2, q, limits).max(axis=1) > 1

    def _to_data_units(self, relative_q: Any) -> Any:
        with np.errstate(over="ignore"):
            return relative_q * self.model.total_deviation * self.model.total_deviation


class Screen(NamedTuple):
    """A PCA of a table's inliers, with distance limits that apply to all its rows.

    Attributes
    ----------
    model : Model
        The fit of the inliers. Its input is the rows after any preprocessing.
    score_limit, orthogonal_limit : float
        The limits on √T² and on √Q.
    is_sampled : bool
        Whether the model was fitted on a sample of the rows.
    outlier_fraction : float
        The fraction of the sample that the robust fit flagged as outliers.
    capped : bool
        Whether that fraction reached the cap of the robust fit.
    """

    model: Model
    score_limit: float
    orthogonal_limit: float
    is_sampled: bool
    outlier_fraction: float
    capped: bool = False


def fit_outlier_screen(model: Model, source: Source, row_count: int, alpha: float) -> Screen | None:
    """Fit a robust PCA to a sample of ``source``, with limits at family-wise error rate ``alpha``.

    Return None if there are too few inliers, or if they have no variance.
    """
    from scipy.special import chdtri

    validate_option("alpha", alpha, PROBABILITY)
    sample_size = np.clip(
        _SAMPLE_ELEMENTS / (model.n_features * (source.metadata.density or 1.0)), *_SAMPLE_ROW_RANGE
    )
    block = sample_rows(source, sample_size / row_count)
    sample = ArraySource(
        block.values, block.weights, model.features, integer_offset=block.integer_offset
    )
    component_count = min(model._rank, _MAX_COMPONENTS, block.shape[0] // 3)
    options = replace(model._refit_options, n_components=component_count, tol=1e-4)
    corrected_alpha = alpha / (2 * row_count)
    try:
        fit, distances = fit_robust(sample, options, level=corrected_alpha)
        inliers = exclude_rows(sample, distances.is_outlier)
        held_out = compute_held_out_statistics(
            fit.model, inliers, block.shape[0], fold_count=_FOLD_COUNT
        )
    except AccuracyError, DataError, OptionError:
        return None
    t2, q = compute_new_row_limits(fit.model, held_out, corrected_alpha)
    # On a component that is mostly noise, training rows have larger scores than new rows.
    t2 = max(t2, float(chdtri(component_count, corrected_alpha)))
    outlier_fraction = float(distances.is_outlier.mean())
    return Screen(
        fit.model,
        math.sqrt(t2),
        math.sqrt(q),
        bool(sample_size < row_count),
        outlier_fraction,
        distances.capped,
    )
