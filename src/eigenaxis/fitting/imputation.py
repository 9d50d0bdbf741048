"""Fitting data with missing values: fit a filler, then take the exact PCA of the completed data.

The imputation rank is selected by holding out observed values from a sample of the data.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from eigenaxis.backends.block import Array, Block
from eigenaxis.backends.missing_values import subtract_integer_offset
from eigenaxis.errors import AccuracyError, Keyword, Message, MissingValueError, format_count
from eigenaxis.fitting.iterative_pca import LOOSE_STOPPING, STRICT_STOPPING, IterativePCA
from eigenaxis.fitting.result import FitResult, fit_complete
from eigenaxis.model import Model
from eigenaxis.preprocessing.imputation import (
    ColumnStatistics,
    Filler,
    build_half_min_filler,
    compute_column_statistics,
    find_minima,
    impute_source,
)
from eigenaxis.preprocessing.steps import Clr, Derivative, Log, Snv, parse_steps
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.spectrum import compute_null_eigenvalues, count_leading_true
from eigenaxis.sources.array import ArraySource
from eigenaxis.sources.base import Source, get_block_weights

# Its multiples modulo 1 form a low-discrepancy sequence, which does not alias with periodic rows.
_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

# The holdout sample has about this many elements, and at most this many rows, for any data size.
_SAMPLE_ELEMENTS, _MAX_SAMPLE_ROWS = 1 << 18, 2000

# The fraction of rows that receive another row's missingness pattern, and of elements held out at
# random. Larger fractions estimate the error more precisely, but on less representative data.
_PATTERN_ROW_FRACTION, _RANDOM_HOLDOUT_FRACTION = 0.25, 0.08

# A row receives a pattern only if it retains this fraction of the donor's observed count.
_MIN_OBSERVED_RATIO = 0.85

# A better rank must reduce the squared error by this fraction, plus this fraction of the variance.
_MIN_RELATIVE_GAIN, _NEGLIGIBLE_ERROR = 0.01, 1e-6

# With fewer held-out values, a rank can score worse by chance, so the next rank is also tried.
_SMALL_HOLDOUT_SIZE = 5000


def fit_incomplete(source: Source, options: Options, rank: int | None = None) -> FitResult:
    """Fit a source whose missing values are imputed by the method in ``options.missing``.

    ``rank`` is the imputation rank, if it is already known from similar data.
    """
    if not source.metadata.is_rereadable:
        source = source.with_cache()
    # The other methods need column statistics even for complete data, to impute new rows.
    if options.missing == "impute":
        try:
            return fit_complete(source, options)
        except MissingValueError:
            pass
    source = source.with_cache()
    statistics = compute_column_statistics(source)
    statistics.require_no_empty_row()
    notes: list[str] = []
    if options.missing == "mean":
        filler, pass_count, description = statistics.build_mean_filler(), 0, "with column means"
    elif options.missing == "half-min":
        filler, pass_count = build_half_min_filler(source, statistics), 1
        description = "with half of each column's minimum positive value"
    else:
        filler, pass_count, description, notes = _fit_iterative_filler(
            source, options, statistics, rank
        )

    missing_count = int(statistics.missing_counts.sum())
    result = fit_complete(impute_source(source, filler) if missing_count else source, options)
    certificate = result.model.certificate
    certificate = replace(
        certificate, passes=1 + pass_count + certificate.passes, imputed=missing_count
    )
    if missing_count:
        verb = "was" if missing_count == 1 else "were"
        note = (
            f"{format_count(missing_count, 'missing value')} {verb} imputed {description}. "
            "The certificate covers the completed table, not the values that are missing."
        )
        certificate = replace(certificate, note=note)
    model = replace(result.model, certificate=certificate, _filler=filler)
    return replace(result, model=model, notes=tuple(notes))


def sample_submatrix(
    model: Model, source: Source, row_count: float, column_count: int
) -> tuple[Array, Array]:
    """Sample about ``row_count`` rows of the ``column_count`` most variable columns, with weights.

    The rows are centred and scaled as in ``model``, to a total variance of 1, and missing values
    stay NaN. A row's inclusion probability is proportional to its weight, and the returned weights
    are divided by that probability. The sample is independent of the source's block boundaries.
    """
    centre = model._projection.centre
    factors = 1 / model._projection.scale / model.total_deviation
    scaled_spread = (centre.spread * factors).round(9)
    order = np.random.default_rng(0).permutation(np.flatnonzero(centre.spread))
    columns = np.sort(order[np.argsort(-scaled_spread[order], kind="stable")[:column_count]])
    uses_all_rows, rate = model.n_samples <= row_count, row_count / model.weight

    def sample_block(block: Block) -> tuple[Array, Array]:
        weights = get_block_weights(block)
        probabilities = weights > 0 if uses_all_rows else np.minimum(weights * rate, 1.0)
        fractions = (block.start + np.arange(len(weights))) * _INVERSE_GOLDEN_RATIO % 1
        rows = np.flatnonzero(fractions < probabilities)
        sample = block.take_rows(rows)
        origin, mean_offset = centre.split(sample, minimize_offset=True)
        origin = None if origin is None else origin[columns]
        values = sample.to_host(sample.take_columns(columns).shift_and_scale(origin))
        values = (values - mean_offset[columns]) * factors[columns]
        return values, weights[rows] / probabilities[rows]

    values, weights = zip(*source.map(sample_block), strict=True)
    return np.concatenate(values), np.concatenate(weights)


def select_rank_path(
    source: Source, initial_model: Model, initial_rank: int, max_rank: int
) -> tuple[int, ...]:
    """Return the ranks to fit in sequence. The last has the lowest holdout error.

    The search increases the rank from ``initial_rank``, then decreases it, while the error falls.
    ``initial_model`` is the fit of ``source`` after mean imputation.
    """
    column_count = min(
        initial_model.n_features,
        max(math.isqrt(_SAMPLE_ELEMENTS), _SAMPLE_ELEMENTS // initial_model.n_samples),
    )
    row_count = min(_SAMPLE_ELEMENTS // column_count, _MAX_SAMPLE_ROWS)
    holdout = _Holdout.from_sample(
        *sample_submatrix(initial_model, source, row_count, column_count),
        initial_rank,
        initial_model.options.center,
    )
    if holdout is None or (max_rank := min(max_rank, holdout.iteration.max_rank)) < initial_rank:
        return (initial_rank,)
    best = previous = holdout.evaluate_rank(initial_rank)
    # With contiguous missing values, mean imputation creates spurious components that decay slowly.
    # Each rank must then be warm-started from a lower one.
    is_initial_converged = previous.is_converged
    if initial_rank > 1 and not is_initial_converged:
        best = previous = holdout.evaluate_rank(1)
    failure_count, max_failures = 0, 2 if len(holdout.true_values) < _SMALL_HOLDOUT_SIZE else 1
    while previous.rank < max_rank and (
        failure_count < max_failures or previous.rank < initial_rank
    ):
        next_rank = min(previous.rank + max(previous.rank // 2, 1), max_rank)
        previous = holdout.evaluate_rank(next_rank, previous)
        failure_count += 1
        if previous.is_better_than(best):
            best, failure_count = previous, 0
    # The full data can resolve components that are too weak to detect in a sample.
    is_full_table = (
        row_count >= initial_model.n_samples and column_count == initial_model.n_features
    )
    min_rank = 1 if is_full_table else initial_rank
    # The geometric increments may have skipped the best rank.
    while best.rank > min_rank:
        lower = holdout.evaluate_rank(best.rank - 1, best)
        if not (lower.is_better_than(best) or lower.error < _NEGLIGIBLE_ERROR):
            break
        best = lower
    # Passes over large data are expensive, so skip intermediate ranks if the first one converged.
    path = best.ranks if is_full_table or not is_initial_converged else best.ranks[:1]
    return (*(rank for rank in path if rank < best.rank), best.rank)


class _RankEvaluation(NamedTuple):
    ranks: tuple[int, ...]
    """The sequence of warm-started ranks, ending with the evaluated one."""
    filler: Filler
    is_converged: bool
    error: float
    """The mean squared error of the held-out values, divided by the mean column variance."""

    @property
    def rank(self) -> int:
        return self.ranks[-1]

    def is_better_than(self, other: _RankEvaluation) -> bool:
        return self.error < (1 - _MIN_RELATIVE_GAIN) * other.error - _NEGLIGIBLE_ERROR


@dataclass
class _Holdout:
    """A sample of the data in which some observed values are held out for validation."""

    iteration: IterativePCA
    mask: Array
    """True for each held-out element."""
    true_values: Array
    weights: Array
    """The row weight of each entry of ``true_values``."""

    @classmethod
    def from_sample(
        cls, table: Array, weights: Array, initial_rank: int, center: bool
    ) -> _Holdout | None:
        """Hold out some values of the sample ``table``. Return None if it is too small for that."""
        table = table[:, _find_varying_columns(table)]
        is_nonempty = ~np.isnan(table).all(axis=1)
        table, weights = table[is_nonempty], weights[is_nonempty]
        mask = _draw_holdout_mask(np.isnan(table))
        # Every row keeps one observed value, and every column keeps two distinct ones.
        mask[(mask | np.isnan(table)).all(axis=1)] = False
        mask[:, ~_find_varying_columns(np.where(mask, np.nan, table))] = False
        if not mask.any():
            return None
        is_uniform = weights.min() == weights.max()
        source = ArraySource(np.where(mask, np.nan, table), None if is_uniform else weights)
        statistics = compute_column_statistics(source)
        options = Options(min(initial_rank, *table.shape), center, ddof=0)
        initial_model = fit_complete(
            impute_source(source, statistics.build_mean_filler()), options
        ).model
        divisors = np.full(table.shape[1], initial_model.total_deviation)
        effective_sample_size = max(weights.sum() ** 2 / (weights @ weights), 2.0)
        iteration = IterativePCA(
            source, initial_model, divisors, effective_sample_size, statistics.observed_fraction
        )
        return cls(iteration, mask, table[mask], weights[mask.nonzero()[0]])

    @property
    def element_variance(self) -> float:
        initial_model = self.iteration.initial_model
        return initial_model.total_deviation**2 / initial_model.n_features

    def evaluate_rank(self, rank: int, previous: _RankEvaluation | None = None) -> _RankEvaluation:
        """Impute at ``rank``, warm-started from ``previous``, and measure the holdout error."""
        filler, is_converged = self.iteration.run(
            rank, LOOSE_STOPPING, previous.filler if previous else None
        )
        tolerance = math.sqrt(_NEGLIGIBLE_ERROR / self.mask.shape[1]) / 10
        blocks = self.iteration.source.map(
            lambda block: filler.impute_block(block, tolerance).values
        )
        errors = np.concatenate(list(blocks))[self.mask] - self.true_values
        error = float(np.average(errors**2, weights=self.weights))
        ranks = (*previous.ranks, rank) if previous else (rank,)
        return _RankEvaluation(ranks, filler, is_converged, error / self.element_variance)


def _find_varying_columns(table: Array) -> Array:
    minima, maxima = np.fmin.reduce(table, initial=np.inf), np.fmax.reduce(table, initial=-np.inf)
    return minima < maxima


def _draw_holdout_mask(is_missing: Array) -> Array:
    """Return a mask of observed elements to hold out, partly copying the real missingness patterns.

    Contiguous missing columns are much harder to impute than equally many scattered elements, and
    their optimal rank is lower.
    """
    # A small fixed seed could equal the one that generated the missing values, and reselect them.
    rng = np.random.default_rng([*is_missing.shape, np.count_nonzero(is_missing)])
    mask = rng.random(is_missing.shape) < _RANDOM_HOLDOUT_FRACTION
    donors = np.flatnonzero(is_missing.any(axis=1))
    if donors.size:
        recipients = np.flatnonzero(rng.random(len(is_missing)) < _PATTERN_ROW_FRACTION)
        patterns = is_missing[rng.choice(donors, len(recipients))]
        # A row left with far fewer observed values than its donor would be unrepresentative.
        remaining_counts = (~patterns & ~is_missing[recipients]).sum(axis=1)
        is_comparable = remaining_counts >= _MIN_OBSERVED_RATIO * (~patterns).sum(axis=1)
        mask[recipients[is_comparable]] |= patterns[is_comparable]
    return mask & ~is_missing


def _fit_iterative_filler(
    source: Source, options: Options, statistics: ColumnStatistics, rank: int | None
) -> tuple[Filler, int, str, list[str]]:
    """Fit a filler by iterative PCA. Return it, the pass count, a description, and notes."""
    # The filler is independent of the requested component count and solver.
    initial_options = Options("auto", options.center, options.scale, ddof=options.ddof)
    result = fit_complete(impute_source(source, statistics.build_mean_filler()), initial_options)
    initial_model, spectrum = result.model, result.spectrum
    divisors = initial_model._projection.scale * initial_model.total_deviation
    if options.scale is True:  # mean imputation underestimates a column's standard deviation
        divisors = divisors * np.sqrt(
            statistics.observed_fraction * statistics.weight / statistics.observed_weights
        )
    iteration = IterativePCA(
        source, initial_model, divisors, spectrum.sample_count, statistics.observed_fraction
    )
    iteration.passes = initial_model.certificate.passes

    max_rank = iteration.max_rank
    # A step in this spectrum may be an artefact of mean imputation, so use only parallel analysis.
    significant_count = count_leading_true(
        spectrum.eigenvalues > compute_null_eigenvalues(spectrum)
    )
    initial_rank = min(max(significant_count, 1), initial_model.n_components, max_rank)
    ranks: Sequence[int] = ()
    if initial_rank and rank is None:
        ranks = select_rank_path(source, initial_model, initial_rank, max_rank)
        iteration.passes += 1
    elif initial_rank and rank:
        ranks = sorted({min(initial_rank, rank), min(rank, max_rank)})

    filler = _fit_filler_with_fallback(iteration, ranks) if ranks else None
    if not (filler and filler.loadings.size):
        description = "with column means, as no component fills better"
        return statistics.build_mean_filler(), iteration.passes, description, []
    rank_text = format_count(filler.loadings.shape[1], "component")
    description = f"from {rank_text}, to {STRICT_STOPPING.tolerance:g} of the residual"

    # A linear model can extrapolate non-negative data below 0. After a signed step, 0 is no bound.
    steps = parse_steps(options.preprocess) if options.preprocess else ()
    if any(isinstance(step, Log | Clr | Snv | Derivative) for step in steps):
        return filler, iteration.passes, description, []
    minima = find_minima(source)[0]
    non_negative, pass_count = minima >= 0, iteration.passes + 2
    clipped_count = sum(impute_source(source, filler).map(partial(_count_negative, non_negative)))
    if not clipped_count:
        return filler, pass_count, description, []
    description += f", with {clipped_count:,} clipped to 0"
    note = _describe_clipping(clipped_count, (minima > 0).all() and options.uses_raw_rows)
    return replace(filler, non_negative=non_negative), pass_count, description, [note]


def _describe_clipping(clipped_count: int, suggest_log: bool) -> Message:
    estimates = format_count(clipped_count, "negative estimate")
    text = f"Imputation clipped {estimates} to 0, in columns that have no negative value."
    if not suggest_log:
        return Message(text)
    advice = " If the columns vary by ratios, as growing series do, pass "
    return Message(text, advice, Keyword("preprocess", "log"), ".")


def _fit_filler_with_fallback(iteration: IterativePCA, ranks: Sequence[int]) -> Filler:
    """Return the filler for the last of ``ranks``, or for a lower rank if it does not converge."""
    start, rank = None, ranks[-1]
    for lower_rank in ranks[:-1]:
        start = iteration.run(lower_rank, LOOSE_STOPPING, start).filler
    while rank:
        filler, converged = iteration.run(rank, STRICT_STOPPING, start)
        if converged:
            return filler
        # Ranks just below one that diverges tend to converge to the same inflated values.
        rank = max((lower for lower in ranks if lower < rank), default=rank // 2)
    raise AccuracyError(
        "Imputation did not converge, even with 1 component: the observed values do not determine "
        "the missing ones. Pass ",
        Keyword("missing", "mean"),
        " or ",
        Keyword("missing", "drop"),
        ", or leave out the columns with the most missing values.",
    )


def _count_negative(column_mask: Array, block: Block) -> int:
    """Count the negative values in the ``column_mask`` columns, over rows with non-zero weight."""
    block = block.take_rows(np.flatnonzero(get_block_weights(block)))
    zeros = subtract_integer_offset(block, np.where(column_mask, 0.0, -np.inf))
    if block.is_compressed:
        return int(np.count_nonzero(block.values.data < zeros[block.values.indices]))
    return int(np.count_nonzero(block.to_host(block.values) < zeros))
