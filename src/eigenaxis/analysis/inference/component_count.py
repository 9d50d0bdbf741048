"""Standard rules for selecting the number of components, evaluated on one spectrum."""

import math
from typing import NamedTuple

import numpy as np

from eigenaxis._typing import DataFrame
from eigenaxis.backends.block import Array
from eigenaxis.fitting.imputation import sample_submatrix
from eigenaxis.model import Model
from eigenaxis.runtime import threads
from eigenaxis.solvers.spectrum import (
    MAX_AUTO_COUNT,
    Spectrum,
    apply_auto_rule,
    compute_marchenko_pastur_quantiles,
    compute_null_eigenvalues,
    count_leading_true,
    select_auto_count,
    select_by_fraction,
    select_by_mle,
    select_count,
)
from eigenaxis.sources.base import Source

_AUTO_RULE = "auto"
_THRESHOLD_RULES = {f"{ratio:.0%} of variance": ratio for ratio in (0.8, 0.9, 0.95)}

# Size limits of the subsample for cross-validation, which keeps the highest-variance columns.
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_COLUMNS = 1500, 600
_FOLD_COUNT = 5

# Parallel analysis permutes tables of up to this many elements. For larger ones the asymptotic
# null distribution is accurate enough.
_MAX_PERMUTATION_ELEMENTS = 30_000
_PERMUTATION_COUNT = 100


class RuleResult(NamedTuple):
    """The result of one rule. The field names are columns of `Analysis.advice`."""

    components: int
    at_least: bool
    """Whether ``components`` is only a lower bound, because the spectrum examined was truncated."""


def describe_component_count(model: Model, spectrum: Spectrum) -> str:
    """Return a sentence that explains the component count, given the spectrum of the fit."""
    requested = model.options.n_components
    if requested is None or isinstance(requested, int):
        return (
            "All components were requested." if requested is None else "That count was requested."
        )
    count = select_count(requested, spectrum)
    if isinstance(requested, float):
        reason = f"It takes {count} to explain more than {100 * requested:g}% of the variance."
    elif requested == "auto" and (choice := apply_auto_rule(spectrum)):
        reason = f"The automatic rule keeps {count}: {choice.reason}."
    else:
        reason = f"Minka's estimate of the rank is {count}."
    return reason if count == model.n_components else f"{reason} A second is kept for plots."


def evaluate_retention_rules(model: Model, spectrum: Spectrum, source: Source | None) -> DataFrame:
    """Tabulate the component count under each rule.

    ``source`` holds the fitted rows. It is None for matrix input, which omits cross-validation.
    """
    import pandas as pd

    eigenvalues, known_count = spectrum.eigenvalues, len(spectrum.eigenvalues)

    def count_above(thresholds: Array | float) -> RuleResult:
        count = count_leading_true(eigenvalues > thresholds * (1 + 1e-9))
        return RuleResult(count, count == known_count and not spectrum.is_complete)

    def to_result(count: int | None, lower_bound: int = known_count) -> RuleResult:
        return RuleResult(lower_bound, True) if count is None else RuleResult(count, False)

    null_thresholds, row_rules = compute_null_eigenvalues(spectrum), {}
    if source is not None:
        # Survey weights sum to the effective sample size, which therefore bounds the subsample.
        max_rows = min(_MAX_SAMPLE_ROWS, max(round(spectrum.sample_count), _FOLD_COUNT))
        rows, weights = sample_submatrix(model, source, max_rows, _MAX_SAMPLE_COLUMNS)
        table_shape = spectrum.sample_count, len(spectrum.column_variances)
        is_full_table = rows.shape == table_shape and not np.ptp(weights)
        with threads.limit_blas_for_columns(rows.shape[1]):
            if is_full_table and rows.size <= _MAX_PERMUTATION_ELEMENTS:
                null_thresholds = (
                    _compute_permutation_thresholds(rows)[:known_count] * spectrum.total_variance
                )
            cross_validation_result = _select_by_cross_validation(rows, model)
        row_rules["cross-validation"] = (
            cross_validation_result,
            "a component is signal if it helps to predict held-out values of new rows",
        )
    rules = {
        _AUTO_RULE: (
            to_result(select_auto_count(spectrum)),
            "as parallel analysis, but stricter where the columns' variances differ, "
            "and guided by any clear gap or long plateau in the eigenvalues",
        ),
        "parallel analysis": (
            count_above(null_thresholds),
            "noise is what independent columns give; a strong component can mask weak ones",
        ),
        **row_rules,
        "Gavish-Donoho": (
            count_above(_compute_hard_threshold(spectrum)),
            "the noise variance is the same everywhere, and the aim is the best reconstruction",
        ),
        "Minka": (
            to_result(select_by_mle(spectrum), 3 * known_count // 4),
            "rows are normally distributed, with isotropic noise",
        ),
        "Kaiser": (
            count_above(spectrum.column_variances.mean()),
            "an eigenvalue should exceed the mean column variance; meant for scaled data",
        ),
        **{
            name: (
                to_result(select_by_fraction(variance_ratio, spectrum), known_count + 1),
                "nothing about noise: that explained variance is the requirement",
            )
            for name, variance_ratio in _THRESHOLD_RULES.items()
        },
    }
    return pd.DataFrame(
        [(*result, assumes) for result, assumes in rules.values()],
        pd.Index(list(rules), name="rule"),
        [*RuleResult._fields, "assumes"],
    )


def select_standard_rules(advice: DataFrame) -> DataFrame:
    """Return `Analysis.advice` without the package's own rule and the variance thresholds."""
    return advice.drop(index=[_AUTO_RULE, *_THRESHOLD_RULES])


def _compute_permutation_thresholds(rows: Array) -> Array:
    """Return the 95th percentile of each variance ratio under permutation of columns (Horn)."""
    random = np.random.default_rng(0)
    tables = (random.permuted(rows, axis=0) for _ in range(_PERMUTATION_COUNT))
    is_tall = len(rows) >= rows.shape[1]
    eigenvalues = np.linalg.eigvalsh(
        [matrix.T @ matrix if is_tall else matrix @ matrix.T for matrix in tables]
    )
    return np.quantile(eigenvalues[:, ::-1], 0.95, axis=0) / np.vdot(rows, rows)


def _select_by_cross_validation(rows: Array, model: Model) -> RuleResult:
    """Return the component count that best predicts each held-out element from the rest of its row.

    Under probabilistic PCA that error is (Px)ⱼ / Pⱼⱼ, with P ∝ I − W·diag(1 − noise/λ)·Wᵀ.
    """
    row_count, column_count = rows.shape
    fold_count = min(_FOLD_COUNT, row_count)
    max_rank = (
        min(row_count - math.ceil(row_count / fold_count) - model.options.center, column_count) - 1
    )
    max_count = min(max_rank, MAX_AUTO_COUNT)
    if max_count < 1:
        return RuleResult(1, False)
    errors = np.zeros((max_count + 1, row_count))
    fold_indices = np.random.default_rng(0).permutation(row_count) % fold_count
    for fold in range(fold_count):
        training, held_out = rows[fold_indices != fold], rows[fold_indices == fold]
        mean = training.mean(axis=0) * model.options.center
        eigenvalues, basis = np.linalg.eigh((training - mean).T @ (training - mean))
        eigenvalues, basis = np.maximum(eigenvalues[::-1], eigenvalues[-1] * 1e-14), basis[:, ::-1]
        held_out = held_out - mean
        scores = held_out @ basis[:, :max_count]
        for count in range(max_count + 1):
            signal = (1 - eigenvalues[count:].mean() / eigenvalues[:count]) * basis[:, :count]
            residuals = held_out - scores[:, :count] @ signal.T
            residuals /= 1 - np.vecdot(signal, basis[:, :count])
            errors[count, fold_indices == fold] = np.vecdot(residuals, residuals)
    # The error curve is flat beyond the true rank, so apply the one-standard-error rule.
    excess = errors - errors[errors.mean(axis=1).argmin()]
    tolerance = excess.std(axis=1) / math.sqrt(row_count) + 1e-12 * errors[0].mean()
    count = int((excess.mean(axis=1) <= tolerance).argmax())
    return RuleResult(count, max_count < max_rank and count > 0.9 * max_count)


def _compute_hard_threshold(spectrum: Spectrum) -> float:
    """Return Gavish and Donoho's optimal hard threshold, as an eigenvalue.

    The noise variance is estimated from the median eigenvalue or, if the spectrum is truncated,
    from the mean of the eigenvalues that were not computed.
    """
    shape = spectrum.sample_count, len(spectrum.column_variances)
    aspect = min(shape) / max(shape)
    denominator = aspect + 1 + math.sqrt(aspect**2 + 14 * aspect + 1)
    squared_coefficient = 2 * (aspect + 1) + 8 * aspect / denominator
    eigenvalues = spectrum.eigenvalues
    tail_count = spectrum.max_rank - len(eigenvalues)
    if not spectrum.is_complete:
        return squared_coefficient * (spectrum.total_variance - eigenvalues.sum()) / tail_count
    [median] = compute_marchenko_pastur_quantiles(aspect, np.array([0.5]))
    return float(squared_coefficient / median * np.median(np.pad(eigenvalues, (0, tail_count))))
