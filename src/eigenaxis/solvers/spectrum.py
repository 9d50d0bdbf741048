"""The rules that select a component count from the eigenvalue spectrum.

``n_components`` may be a variance fraction, ``"mle"`` (Minka, 2000) or ``"auto"``. The last is
Horn's parallel analysis, computed analytically, with corrections for two known biases. Strong
components mask weaker ones, which appears in the spectrum as a step down to a flat noise floor.
Weakly correlated columns, such as linked markers, make it retain noise, which appears as a long
plateau. It uses only ratios of eigenvalues. ``docs/components.md`` gives the references.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from eigenaxis._typing import ComponentRequest
from eigenaxis.backends.block import Array
from eigenaxis.errors import Keyword, OptionError

MAX_AUTO_COUNT = 120
"""The cap on parallel analysis, for spectra such as those of text and images, with no cutoff."""

INITIAL_EIGENVALUE_COUNT = 4
"""The number of eigenvalues that an iterative route computes before it first applies the rule."""

# Minimum ratio of consecutive eigenvalues that counts as a step in the spectrum.
_MIN_STEP_RATIO = 1.5

# A noise floor is white if its largest eigenvalue is within this factor of the theoretical edge.
_WHITE_NOISE_RATIO = 1.1

# A floor of m eigenvalues may exceed the white-noise edge by m to this power. A larger exponent
# mistakes the tails of real spectra for floors, and a smaller one misses true ranks in scaled data.
_FLOOR_EXPONENT = 1 / 6

# A noise floor has at least this many eigenvalues, and at least half of all of them.
_MIN_FLOOR_LENGTH = 4

# Minimum length of a plateau. Real data can have a shorter sequence of weak, similar components.
_MIN_PLATEAU_LENGTH = 40

# After a step, this many eigenvalues above their thresholds indicate nearly white noise.
_NOISE_RUN_LENGTH = 10


@dataclass(frozen=True)
class Spectrum:
    """The leading eigenvalues that are known so far, in an arbitrary common unit."""

    eigenvalues: Array
    """In decreasing order. Those of null directions are exactly zero."""
    column_variances: Array
    """The variance of each column that is not constant."""
    sample_count: float
    """The total row weight, or the row count if the weights are proportions."""
    max_rank: int
    """The maximum number of positive eigenvalues: min(n − 1, p) for centred data."""

    @property
    def total_variance(self) -> float:
        return float(self.column_variances.sum())

    @property
    def is_complete(self) -> bool:
        """Whether ``eigenvalues`` includes every positive eigenvalue."""
        return len(self.eigenvalues) >= self.max_rank or not self.eigenvalues[-1]


class CountSelection(NamedTuple):
    """A component count, and the reason for it as a clause for reports."""

    component_count: int
    reason: str


def resolve_fixed_count(
    requested: ComponentRequest, row_count: int | None, column_count: int
) -> int | None:
    """Return the component count if it does not depend on the spectrum, and otherwise None.

    ``row_count`` is None if it is unknown. Raises `OptionError` if the count exceeds min(n, p).
    """
    max_count = column_count if row_count is None else min(row_count, column_count)
    if requested is None:
        return max_count
    if not isinstance(requested, int):
        return None
    if requested > max_count:
        shape = (
            f"{column_count:,} columns"
            if row_count is None
            else f"{row_count:,} rows and {column_count:,} columns"
        )
        raise OptionError(
            Keyword("n_components", requested),
            f" must be between 0 and min(n_samples, n_features)={max_count}: the data has {shape}.",
        )
    return requested


def select_count(requested: ComponentRequest, spectrum: Spectrum) -> int | None:
    """Apply a variance fraction or a named rule. Return None if it needs more eigenvalues."""
    if isinstance(requested, float):
        return select_by_fraction(requested, spectrum)
    if requested == "mle":
        return select_by_mle(spectrum)
    return select_auto_count(spectrum)


def select_auto_count(spectrum: Spectrum) -> int | None:
    """Return the count for ``n_components="auto"``, or None if it needs more eigenvalues."""
    selection = apply_auto_rule(spectrum)
    return None if selection is None else selection.component_count


def select_by_fraction(fraction: float, spectrum: Spectrum) -> int | None:
    """Return the minimum count that explains more than ``fraction``, or None if not yet known."""
    cumulative = np.cumsum(spectrum.eigenvalues)
    # A ratio within rounding error of ``fraction`` does not exceed it, so all routes agree.
    threshold = fraction * spectrum.total_variance * (1 + 1e-13)
    count = int(np.searchsorted(cumulative, threshold, side="right")) + 1
    if count <= np.count_nonzero(spectrum.eigenvalues):
        return count
    return int(np.count_nonzero(spectrum.eigenvalues)) if spectrum.is_complete else None


def estimate_required_count(requested: ComponentRequest, spectrum: Spectrum) -> int:
    """Return the total number of eigenvalues to compute after `select_count` returns None."""
    known_count = len(spectrum.eigenvalues)
    if isinstance(requested, float):  # even equal eigenvalues could not reach it with fewer
        remaining_variance = requested * spectrum.total_variance - spectrum.eigenvalues.sum()
        min_increment = math.ceil(1.25 * remaining_variance / spectrum.eigenvalues[-1])
        return known_count + max(known_count // 2, min_increment)
    if requested == "mle":
        return max(2 * known_count, 32)
    thresholds = compute_null_eigenvalues(spectrum)
    count = count_leading_true(spectrum.eigenvalues > thresholds)
    if count < known_count:
        return min(2 * known_count, _compute_search_limit(count))
    # Eigenvalues that continued to decay as 1/i would cross the threshold at this index.
    crossing_index = math.ceil(known_count * spectrum.eigenvalues[-1] / thresholds[-1])
    return min(
        int(np.clip(crossing_index + 1, known_count + INITIAL_EIGENVALUE_COUNT, 3 * known_count)),
        MAX_AUTO_COUNT + 1,
    )


def apply_auto_rule(spectrum: Spectrum) -> CountSelection | None:
    """Return the count for ``"auto"`` and its reason, or None if it needs more eigenvalues."""
    eigenvalues = spectrum.eigenvalues[spectrum.eigenvalues > 0]
    rank = len(eigenvalues) if spectrum.is_complete else spectrum.max_rank
    # A small number of null directions only indicates redundant columns, such as a row total.
    if spectrum.max_rank - rank >= max(rank / 2, 2):
        return CountSelection(rank, "the other directions hold no variance")

    thresholds = compute_null_eigenvalues(spectrum)[: len(eigenvalues)]
    count = count_leading_true(eigenvalues > thresholds)
    edge_ratios = _compute_edge_ratios(eigenvalues, rank, spectrum)
    floor_start = _find_noise_floor(eigenvalues, edge_ratios, rank, spectrum.sample_count)
    # The thresholds are inflated by the fraction of the variance that is signal.
    has_dominant_components = (
        eigenvalues[: max(count, 1)].sum() > (1 - 1 / _MIN_STEP_RATIO) * spectrum.total_variance
    )
    # After a step, noise eigenvalues can exceed the decreasing thresholds. Treat them as noise if
    # they are white, or nearly white and numerous.
    if 0 < floor_start < count and edge_ratios[floor_start] <= (
        _MIN_STEP_RATIO if count >= floor_start + _NOISE_RUN_LENGTH else _WHITE_NOISE_RATIO
    ):
        return CountSelection(
            floor_start, "the variance then falls in a clear step to a level floor"
        )
    plateau_length = _find_plateau(eigenvalues[: min(count, MAX_AUTO_COUNT)], thresholds)
    if plateau_length > floor_start:
        return _select_by_onatski(eigenvalues[:plateau_length])
    if not spectrum.is_complete:
        is_unfinished = count == len(eigenvalues) <= MAX_AUTO_COUNT
        # A later step is still possible unless the eigenvalues have reached the noise floor.
        may_have_masked = has_dominant_components and edge_ratios[-1] > _MIN_STEP_RATIO
        if is_unfinished or (may_have_masked and len(eigenvalues) < _compute_search_limit(count)):
            return None

    if floor_start > count and has_dominant_components:
        return CountSelection(
            floor_start,
            f"parallel analysis finds {count or 'none'}, but strong components hide weaker ones "
            "from it, and the variance then falls in a clear step to a level floor",
        )
    if count > MAX_AUTO_COUNT:
        return CountSelection(
            MAX_AUTO_COUNT, "parallel analysis finds more, and the rule keeps no more than that"
        )
    if count:
        return CountSelection(
            count, "each has more variance than unrelated columns would give (parallel analysis)"
        )
    return CountSelection(1, _describe_empty_selection(spectrum, thresholds[0]))


def select_by_mle(spectrum: Spectrum) -> int | None:
    """Return the rank with the greatest evidence under probabilistic PCA (Minka, 2000).

    For wide data, rows and columns exchange roles. Unknown eigenvalues are assumed equal. Return
    None if more eigenvalues are needed.
    """
    size, known = spectrum.max_rank, spectrum.eigenvalues[: spectrum.max_rank]
    if not known[-1] or size == 1:
        return int(np.count_nonzero(known))  # with no noise, the evidence is infinite at the rank
    sample_count = max(spectrum.sample_count, len(spectrum.column_variances), 2.0)
    unknown_count = size - len(known)
    tail_mean = max(spectrum.total_variance - known.sum(), 0.0) / max(unknown_count, 1)
    values = np.concatenate(
        [known, np.full(unknown_count, np.clip(tail_mean, known[-1] * 1e-9, known[-1]))]
    )
    values /= values[0]
    logs, tail_sums = np.log(values), np.cumsum(values[::-1])[::-1]
    # Eigenvalues this close are tied by construction, not by sampling. The Laplace approximation
    # has zero curvature between them, so ranks that would separate them are skipped.
    sqrt_count = math.sqrt(sample_count)
    tie_tolerance = 1e-3 / sqrt_count

    evidence = np.full(len(known), -np.inf)
    prior = spacings = 0.0
    for rank in range(1, len(known)):
        value, noise_dimension = values[rank - 1], size - rank
        prior += (
            math.lgamma((noise_dimension + 1) / 2)
            - math.log(math.pi) * (noise_dimension + 1) / 2
            - math.log(2)
        )
        lower_spacings, upper_spacings = value - values[rank:], values[: rank - 1] - value
        for differences in (lower_spacings, upper_spacings):
            is_distinct = differences > tie_tolerance * value
            spacings += np.log(np.where(is_distinct, differences, value / sqrt_count)).sum()
        spacings -= logs[: rank - 1].sum() + (rank - 1) * logs[rank - 1]
        if lower_spacings[0] <= tie_tolerance * value:
            continue
        noise = tail_sums[rank] / noise_dimension
        parameter_count = size * rank - rank * (rank + 1) / 2
        curvature = spacings + noise_dimension * np.log(1 / noise - 1 / values[:rank]).sum()
        evidence[rank] = (
            prior
            - sample_count / 2 * (logs[:rank].sum() + noise_dimension * math.log(noise))
            + (parameter_count + rank) / 2 * math.log(2 * math.pi / sample_count)
            - curvature / 2
        )
    best_rank = max(int(evidence.argmax()), 1)
    return best_rank if not unknown_count or best_rank < 0.75 * len(known) else None


def count_leading_true(mask: Array) -> int:
    """Return how many entries are true before the first false one."""
    return len(mask) if mask.all() else int(mask.argmin())


def compute_null_eigenvalues(spectrum: Spectrum) -> Array:
    """Return the thresholds of parallel analysis: the eigenvalues of uncorrelated columns.

    There is one for each known eigenvalue. For scaled data they are the Marchenko–Pastur quantiles,
    the limit of Horn's simulation. For unequal column variances the first is exact and the others
    decay in the same proportions, which is biased toward fewer components.
    """
    shape = max(spectrum.sample_count - 1, 1), len(spectrum.column_variances)
    tail_probabilities = np.arange(len(spectrum.eigenvalues)) / min(shape)
    quantiles = compute_marchenko_pastur_quantiles(min(shape) / max(shape), tail_probabilities)
    return compute_noise_edge(spectrum) * quantiles / quantiles[0]


def compute_marchenko_pastur_quantiles(aspect_ratio: float, tail_probabilities: Array) -> Array:
    """Return the upper quantiles of the unit-mean Marchenko–Pastur distribution."""
    return np.interp(tail_probabilities, *_compute_marchenko_pastur_table(aspect_ratio))


@lru_cache(maxsize=8)
def _compute_marchenko_pastur_table(aspect_ratio: float) -> tuple[Array, Array]:
    """Return the survival function of the Marchenko–Pastur law, and its abscissae."""
    # With x = 1 + β + 2√β·cos θ the density is sin²θ / x, which suits the midpoint rule.
    angles = np.linspace(0, math.pi, 513)
    points = 1 + aspect_ratio + 2 * math.sqrt(aspect_ratio) * np.cos(angles)
    mass = np.cumsum(np.sin(angles[1::2]) ** 2 / points[1::2])
    return np.append(0.0, mass / mass[-1]), points[::2]


def compute_noise_edge(spectrum: Spectrum) -> float:
    """Return the largest eigenvalue expected if the columns were uncorrelated.

    That is the upper edge of the Marchenko–Pastur law for unequal column variances v: the minimum
    of t + Σ t·v / (t − v) / n over t > max v. For equal variances it is v·(1 + √(p/n))².
    """
    max_variance, sample_count = spectrum.column_variances.max(), max(spectrum.sample_count - 1, 1)
    variances = spectrum.column_variances / max_variance
    # The minimum is where Σ (v / (t − v))² = n. Newton's method on the −½ power of that sum,
    # which is concave and nearly linear, converges to it from below.
    excess = 1 / math.sqrt(sample_count)
    for _ in range(8):
        inverses = 1 / (1 - variances + excess)
        ratios = variances * inverses
        total = ratios @ ratios
        newton_step = total * (math.sqrt(total / sample_count) - 1) / (ratios**2 @ inverses)
        if newton_step < 1e-6 * excess:
            break
        excess += newton_step
    mean_ratio = (variances / (1 - variances + excess)).sum() / sample_count
    return float(max_variance * (1 + excess) * (1 + mean_ratio))


def _compute_edge_ratios(eigenvalues: Array, rank: int, spectrum: Spectrum) -> Array:
    """Return each eigenvalue divided by the white-noise edge of the tail that starts with it."""
    unknown_variance = (
        0.0 if spectrum.is_complete else max(spectrum.total_variance - eigenvalues.sum(), 0.0)
    )
    tail_sums = np.cumsum(eigenvalues[::-1])[::-1] + unknown_variance
    indices = np.arange(len(eigenvalues))
    long_dimensions = np.maximum(
        max(spectrum.sample_count - 1, len(spectrum.column_variances)) - indices, 1
    )
    return eigenvalues / (
        tail_sums / (rank - indices) * (1 + np.sqrt((rank - indices) / long_dimensions)) ** 2
    )


def _find_noise_floor(
    eigenvalues: Array, edge_ratios: Array, rank: int, sample_count: float
) -> int:
    """Return the number of eigenvalues before the last step down to a flat noise floor, or 0."""
    counts = np.arange(1, min(len(eigenvalues) - 1, rank // 2, rank - _MIN_FLOOR_LENGTH) + 1)
    # Sampling error separates equal eigenvalues by a relative 2/√n, and rarely by 6/√n.
    min_ratio = max(_MIN_STEP_RATIO, math.exp(6 / math.sqrt(sample_count)))
    step_ratios = eigenvalues[counts - 1] / eigenvalues[counts]
    # Noise may be heteroscedastic, so a long floor after a large step may be less flat.
    max_edge_ratios = np.minimum(np.sqrt(step_ratios), (rank - counts) ** _FLOOR_EXPONENT)
    is_floor = (step_ratios >= min_ratio) & (edge_ratios[counts] <= max_edge_ratios)
    return int(counts[is_floor].max(initial=0))


def _compute_search_limit(count: int) -> int:
    """Return how many eigenvalues an iterative route computes to search for masked components."""
    return min(2 * (count + _NOISE_RUN_LENGTH), MAX_AUTO_COUNT + 1)


def _find_plateau(eigenvalues: Array, thresholds: Array) -> int:
    """Return the minimum count whose last three quarters are flat and near ``thresholds``, or 0."""
    ends = np.arange(_MIN_PLATEAU_LENGTH - 1, len(eigenvalues))
    is_plateau = (eigenvalues[ends // 4] < _MIN_STEP_RATIO * eigenvalues[ends]) & (
        eigenvalues[ends] < 2 * thresholds[ends]
    )
    return int(ends[is_plateau.argmax()]) + 1 if is_plateau.any() else 0


def _select_by_onatski(eigenvalues: Array) -> CountSelection:
    """Apply Onatski's (2010) estimator, which allows for correlated noise.

    Near the upper edge of a noise spectrum, eigenvalue j decreases linearly in j^⅔. The count ends
    at the last spacing that is at least twice that slope, fitted to the next five eigenvalues.
    """
    count = max_count = len(eigenvalues) - 5
    spacings = eigenvalues[:max_count] - eigenvalues[1 : max_count + 1]
    for _ in range(5):
        indices = np.arange(count, count + 5)
        slope = np.polyfit(indices ** (2 / 3), eigenvalues[indices], 1)[0]
        count = int(np.flatnonzero(spacings >= 2 * abs(slope)).max(initial=-1)) + 1
    prefix = "parallel analysis keeps a long plateau of weak components, as related noise makes"
    if not count:
        return CountSelection(
            1, f"{prefix}; Onatski's test finds none above it, and one is the minimum"
        )
    return CountSelection(count, f"{prefix}, and Onatski's test finds that many above it")


def _describe_empty_selection(spectrum: Spectrum, threshold: float) -> str:
    """Return the reason why no eigenvalue exceeds its threshold, which need not be noise."""
    if len(spectrum.column_variances) == 1:
        return "only one column varies"
    variance_ratio = spectrum.column_variances.max() / spectrum.total_variance
    if variance_ratio > 0.5 + 1e-9:
        percentage = f"{variance_ratio:.1%}" if variance_ratio < 0.9995 else "over 99.9%"
        return (
            f"one column alone has {percentage} of the variance, and in these units the rule can "
            "judge no weaker component"
        )
    # With very few rows, the asymptotic threshold approaches or exceeds the total variance.
    if threshold > 0.75 * spectrum.total_variance:
        return "there are too few rows for parallel analysis, and one is the minimum"
    return (
        "unrelated columns could give a first component as large (parallel analysis), "
        "and one is the minimum"
    )
