"""Statistical tests on a fit: sampling adequacy, sphericity and association with covariates."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from eigenaxis._typing import DataFrame, Series
from eigenaxis.analysis.supplementary import CategoryCodes, find_numeric_labels, get_fitted_labels
from eigenaxis.analysis.tables import divide_or_zero, get_feature_names, get_sample_size
from eigenaxis.analysis.weights import compute_squared_weights
from eigenaxis.backends.block import Array
from eigenaxis.errors import AccuracyError, DataError
from eigenaxis.model import Model
from eigenaxis.model.postprocess import build_model
from eigenaxis.solvers.moments import ScatterMoments
from eigenaxis.solvers.streaming import solve_moments

MAX_ADEQUACY_COLUMNS = 300
"""Adequacy needs a full eigendecomposition, so above this it is computed only on request."""

FULL_CORRELATION_OPTIONS: dict[str, Any] = {
    "n_components": None,
    "center": True,
    "scale": True,
    "tol": None,
}
"""Fit options that give the full eigendecomposition of the correlation matrix."""


@dataclass(frozen=True, eq=False, repr=False)
class Adequacy:
    """The Kaiser–Meyer–Olkin measure, and Bartlett's test of sphericity.

    Attributes
    ----------
    kmo : float
        Σr² / (Σr² + Σa²) over pairs of columns, for correlations r and partial correlations a.
        It is near 1 where columns share common factors, and 0.5 or less where they do not.
    bartlett_chi2, bartlett_df, bartlett_p : float, int, float
        The test that the correlation matrix is the identity. The statistic and the p-value are
        NaN for matrix input without ``n_samples``.

    References
    ----------
    Kaiser and Rice (1974). Little Jiffy, Mark IV. Educational and Psychological Measurement 34,
    111–117.
    """

    kmo: float
    _kmo_values: Array
    """`kmo_by_column` as an array, for callers that avoid importing pandas."""
    bartlett_chi2: float
    bartlett_df: int
    bartlett_p: float
    _names: Sequence[Hashable]

    @cached_property
    def kmo_by_column(self) -> Series:
        """The KMO over the pairs that include each column. NaN for a constant column."""
        import pandas as pd

        return pd.Series(self._kmo_values, list(self._names), name="kmo")

    def __repr__(self) -> str:
        kmo = f"KMO {self.kmo:.3f}, and {self.kmo_by_column.min():.3f} for the lowest column."
        if math.isnan(self.bartlett_chi2):
            return f"{kmo} Bartlett's test needs n_samples."
        p = "< 1e-16" if self.bartlett_p < 1e-16 else f"= {self.bartlett_p:.3g}"
        return (
            f"{kmo} Bartlett's χ² {self.bartlett_chi2:,.2f} on {self.bartlett_df:,} degrees of "
            f"freedom, p {p}."
        )


def compute_adequacy_from_moments(moments: ScatterMoments, model: Model) -> Adequacy | None:
    """Compute adequacy from the ``moments`` of a fit, without a pass over the data.

    Return None if the moments are not accurate enough to resolve the smallest eigenvalue.
    """
    options = replace(model._refit_options, **FULL_CORRELATION_OPTIONS)
    try:
        solution = solve_moments(moments.copy(), options, model.directions.dtype)
        return compute_adequacy(build_model(solution, model.features))
    except AccuracyError:
        return None


def compute_adequacy(full_model: Model) -> Adequacy:
    """Compute adequacy from a model that holds every eigenpair of the correlation matrix."""
    is_varying = full_model.centre.spread > 0
    column_count = int(is_varying.sum())
    if full_model._rank < column_count:
        raise DataError(
            "KMO and Bartlett's test need the inverse of the correlation matrix, which is "
            f"singular: {_find_collinear_column(full_model)} is a combination of other columns. "
            "Exclude it."
        )
    eigenvalues = full_model.deviations[:column_count] ** 2
    basis = full_model._projection.basis[is_varying, :column_count]
    inverse = (basis / eigenvalues) @ basis.T
    squared_correlations = np.square((basis * eigenvalues) @ basis.T)
    squared_partials = np.square(inverse) / np.outer(inverse.diagonal(), inverse.diagonal())
    np.fill_diagonal(squared_correlations, 0.0)
    np.fill_diagonal(squared_partials, 0.0)
    correlation_sums, partial_sums = squared_correlations.sum(axis=1), squared_partials.sum(axis=1)
    kmo = divide_or_zero(correlation_sums.sum(), correlation_sums.sum() + partial_sums.sum())
    by_column = np.full(len(is_varying), np.nan)
    by_column[is_varying] = divide_or_zero(correlation_sums, correlation_sums + partial_sums)

    bartlett_factor = (get_sample_size(full_model) or np.nan) - 1 - (2 * column_count + 5) / 6
    chi2 = max(-bartlett_factor * float(np.log(eigenvalues).sum()), 0.0)
    df = column_count * (column_count - 1) // 2
    p = compute_chi_square_sf(df, chi2)
    return Adequacy(float(kmo), by_column, chi2, df, p, get_feature_names(full_model))


def compute_chi_square_sf(df: int, value: float) -> float:
    """Return the survival function P(χ² > ``value``) for ``df`` degrees of freedom.

    With h = value / 2, it is the sum of e⁻ʰ·hᵃ / Γ(a + 1) for a = df/2 − 1, df/2 − 2, … down to 0,
    or for an odd df down to ½ and with erfc(√h) added. SciPy is avoided because importing it takes
    longer than a small fit.
    """
    half = value / 2
    if not half > 0:
        return 1.0 if half == 0 else math.nan
    powers = np.arange(df // 2) + df % 2 / 2
    log_gammas = np.fromiter(map(math.lgamma, powers + 1), float)
    terms = np.exp(powers * math.log(half) - half - log_gammas)
    return min(float(terms.sum()) + (math.erfc(math.sqrt(half)) if df % 2 else 0.0), 1.0)


def should_report_adequacy(model: Model, is_rotated: bool) -> bool:
    """Return whether a fit is standardized, of a matrix or rotated, and has few enough columns."""
    is_factor_analysis = model.options.is_standardized or bool(model.options.matrix) or is_rotated
    return is_factor_analysis and 2 < model.n_features <= MAX_ADEQUACY_COLUMNS


def require_invertible_shape(model: Model) -> None:
    """Raise DataError if the column types or the shape rule out an invertible correlation."""
    if get_fitted_labels(model):
        raise DataError("KMO and Bartlett's test are not defined for categorical variables.")
    column_count = np.count_nonzero(model.centre.spread)
    if not 2 <= column_count < (get_sample_size(model) or np.inf):
        raise DataError(
            "KMO and Bartlett's test need at least two non-constant columns, and more rows than "
            f"columns. The data has {get_sample_size(model):,.6g} rows and {column_count:,} such "
            "columns."
        )


def _find_collinear_column(full_model: Model) -> str:
    """Describe the non-constant column with the largest projection onto the null space."""
    spanned = np.square(full_model._projection.basis[:, full_model.deviations > 0]).sum(axis=1)
    column = np.where(full_model.centre.spread > 0, spanned.round(7), np.inf).argmin()
    return f"column {get_feature_names(full_model)[int(column)]!r}"


def compute_associations(
    covariates: DataFrame,
    components: DataFrame,
    categories: CategoryCodes,
    weights: Array,
    is_survey: bool,
) -> DataFrame:
    """Test each covariate against each component, on the rows where the covariate is observed.

    A categorical covariate gets η² and an F test, and a numeric one Pearson's r and a t test.
    Constant covariates are omitted. ``p_adjusted`` is the Benjamini–Hochberg adjusted p-value.
    """
    import pandas as pd

    numeric_names = find_numeric_labels(covariates)
    squared_weights = compute_squared_weights(weights, is_survey)
    scores, names = components.to_numpy(float), components.columns
    tests: dict[str, tuple[Any, ...]] = {}
    for name, column in covariates.items():
        if name in categories:
            x, category_values = categories[name]
            statistic, test, is_observed = "eta2", _compute_anova, ~category_values.isna()[x]
        elif name in numeric_names:
            x = column.to_numpy(float, na_value=np.nan)
            statistic, test, is_observed = "r", _compute_pearson_test, ~np.isnan(x)
        else:
            continue
        is_observed &= weights > 0
        rows = slice(None) if is_observed.all() else is_observed
        x = x[rows]
        if (x != x[:1]).any():
            tests[name] = statistic, *test(x, scores[rows], weights[rows], squared_weights[rows])

    statistics, values, p = ([test[index] for test in tests.values()] for index in range(3))
    columns = {
        "statistic": np.repeat(np.array(statistics, object), len(names)),
        "value": np.ravel(values),
        "p": np.ravel(p),
        "p_adjusted": _adjust_benjamini_hochberg(np.ravel(p)),
    }
    index = pd.MultiIndex.from_product([list(tests), names], names=("covariate", "component"))
    return pd.DataFrame(columns, index)


def _compute_pearson_test(
    x: Array, scores: Array, weights: Array, squared_weights: Array
) -> tuple[Array, Array]:
    """Return Pearson's r with each score, and the p-value of its t test."""
    x = x - x[0]
    x = (x - np.average(x, weights=weights)) / np.abs(x).max()
    scores = scores - weights @ scores / weights.sum()
    sum_of_squares = weights @ x**2
    norms = np.sqrt(sum_of_squares * (weights @ scores**2))
    r = np.clip(divide_or_zero((weights * x) @ scores, norms), -1, 1)
    # Kish's effective sample size with each row weighted by x², as in the regression slope.
    # For equal weights it is the row count.
    effective_size = weights.sum() * sum_of_squares / (squared_weights @ x**2)
    return r, _compute_f_test_p_value(r**2, 1, effective_size - 2)


def compute_eta2(codes: Array, scores: Array, weights: Array) -> tuple[Array, Array]:
    """Return η² of each score column, and each category's mean of the centred scores.

    Every code from 0 to the largest must occur in a row of positive weight.
    """
    totals = np.bincount(codes, weights)
    scores = scores - weights @ scores / weights.sum()
    sums = np.column_stack([np.bincount(codes, weights * column) for column in scores.T])
    means = sums / totals[:, None]
    return divide_or_zero(totals @ means**2, weights @ scores**2), means


def _compute_anova(
    x: Array, scores: Array, weights: Array, squared_weights: Array
) -> tuple[Array, Array]:
    """Return η² of each score column for category codes ``x``, and one-way ANOVA p-values."""
    codes = (np.cumsum(np.bincount(x) > 0) - 1)[x]  # renumber, since a category may be empty
    totals = np.bincount(codes, weights)
    eta2, means = compute_eta2(codes, scores, weights)
    total_squares = weights @ (scores - weights @ scores / weights.sum()) ** 2
    # The precision of a category mean follows its effective sample size, not its total weight.
    effective_sizes = totals**2 / np.bincount(codes, squared_weights)
    explained = effective_sizes @ (means - np.average(means, axis=0, weights=effective_sizes)) ** 2
    within = np.maximum(1 - eta2, 0.0) * total_squares * (effective_sizes.sum() / totals.sum())
    p = _compute_f_test_p_value(
        divide_or_zero(explained, explained + within),
        len(effective_sizes) - 1,
        effective_sizes.sum() - len(effective_sizes),
    )
    return eta2, p


def _compute_f_test_p_value(explained_ratio: Array, model_df: float, residual_df: float) -> Array:
    """Return the p-value of the F test for an R² of ``explained_ratio``."""
    from scipy.special import betaincc

    if residual_df > 1e-9:
        return betaincc(model_df / 2, residual_df / 2, explained_ratio)
    return np.ones_like(explained_ratio)


def _adjust_benjamini_hochberg(p: Array) -> Array:
    """Return adjusted p-values: the lowest false discovery rate at which each test rejects."""
    order = np.argsort(-p)
    adjusted = np.empty(len(p))
    adjusted[order] = np.minimum.accumulate(p[order] * len(p) / np.arange(len(p), 0, -1))
    return adjusted
