"""Statistics for plots and the report: dominant scales, groups and reconstruction error."""

import math
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from eigenaxis._typing import EllipseKind
from eigenaxis.analysis.inference import compute_eta2
from eigenaxis.analysis.tables import divide_or_zero
from eigenaxis.backends.block import Array, Block
from eigenaxis.errors import Keyword, Message
from eigenaxis.model import Model
from eigenaxis.sources.base import Source

if TYPE_CHECKING:
    import pandas as pd

# A dominant column has at least this many times the median standard deviation of the others.
_MIN_DOMINANCE_RATIO = 3
# Pairs of (column count, minimum fraction of the total variance), in the order they are tried.
_DOMINANCE_CRITERIA = ((1, 0.8), (2, 0.8), (3, 0.8), (1, 0.5))

# Count data has many columns with very unequal means, none of which is most of the total. That
# distinguishes it from ratings on one scale, and from integers in mixed units.
_MIN_COUNT_COLUMNS = 10
_MIN_VARIATION_COEFFICIENT = 0.5
_MAX_COLUMN_FRACTION = 0.5

_MIN_TOTAL_CORRELATION = 0.9
_MIN_CORRELATION_ROWS = 5

# log1p adds 1 after normalizing. Above this row total, as in bulk RNA-seq, that is too small to
# damp the low-count columns, which then have the largest variances.
_MAX_TOTAL = 1e6


class Dominance(NamedTuple):
    """The non-constant columns in order of decreasing variance, and how many dominate."""

    columns: Array
    variance_ratios: Array
    dominant_count: int
    """The smallest number of leading columns that dominate, or 0 if none do."""
    median_deviation: float
    """The median standard deviation of the other columns."""


def find_dominant_columns(model: Model) -> Dominance:
    """Find the smallest set of columns whose scale dominates an unscaled fit."""
    columns = np.argsort(-model.centre.spread, kind="stable")
    columns = columns[: np.count_nonzero(model.centre.spread)]
    deviations = model.centre.spread[columns]
    variance_ratios = np.square(deviations / deviations[0])
    variance_ratios /= variance_ratios.sum()
    for count, min_ratio in _DOMINANCE_CRITERIA:
        if count < len(columns) and variance_ratios[:count].sum() >= min_ratio:
            median_deviation = float(np.median(deviations[count:]))
            if deviations[count - 1] >= _MIN_DOMINANCE_RATIO * median_deviation:
                return Dominance(columns, variance_ratios, count, median_deviation)
    return Dominance(columns, variance_ratios, 0, float(np.median(deviations)))


class Separation(NamedTuple):
    """The separation of a label's categories along one component."""

    eta2: float
    """The fraction of the component's variance that is between categories."""
    null_eta2: float
    """The expected η² if rows were assigned to the same number of categories at random."""
    highest: object
    """The category with the highest mean score."""
    lowest: object


def compute_separations(
    labels: pd.DataFrame, scores: Array, weights: Array
) -> dict[str, list[Separation]]:
    """Return one `Separation` per score column for each label with at least two categories.

    Rows where the label is missing are excluded, as in `Analysis.associations`.
    """
    import pandas as pd

    separations = {}
    for name, label in labels.items():
        rows = label.notna().to_numpy() & (weights > 0)
        codes, categories = pd.factorize(label[rows])
        if len(categories) < 2:
            continue
        eta2_values, means = compute_eta2(codes, scores[rows], weights[rows])
        null_eta2 = (len(categories) - 1) / (len(codes) - 1)
        separations[name] = [
            Separation(float(eta2), null_eta2, categories[mean.argmax()], categories[mean.argmin()])
            for eta2, mean in zip(eta2_values, means.T, strict=True)
        ]
    return separations


def compute_ellipse(points: Array, weights: Array, kind: EllipseKind, level: float) -> Array | None:
    """Return the outline of a bivariate normal region of probability ``level``, as 120×2 vertices.

    ``kind`` is "rows" for the prediction region, or "mean" for the confidence region of the mean.
    Return None if fewer than 3 ``points`` have a positive weight.
    """
    if np.count_nonzero(weights) < 3:
        return None
    # Weights are frequencies, unless they sum to less than the number of weighted rows.
    n = max(weights.sum(), np.count_nonzero(weights))
    unit = np.abs(points).max() or 1.0
    covariance = np.cov(points.T / unit, aweights=weights, ddof=0) * n / (n - 1)
    if kind == "rows":
        squared_radius = -2 * math.log1p(-level)  # the χ² quantile with 2 degrees of freedom
    else:
        # Hotelling's region: 2(n − 1) / (n(n − 2)) times the F(2, n − 2) quantile.
        squared_radius = (n - 1) / n * math.expm1(-2 / (n - 2) * math.log1p(-level))
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    outline = circle * np.sqrt(squared_radius * eigenvalues.clip(0)) @ eigenvectors.T * unit
    return np.average(points, axis=0, weights=weights) + outline


def compute_reconstruction_errors(model: Model, variance_ratios: Array) -> tuple[Array, Array]:
    """Return the unexplained variance ratio and RMS error per element with 0, 1, … components."""
    unexplained = np.clip(1 - np.cumsum([0, *variance_ratios]), 0, 1)
    unexplained[unexplained < 1e-12] = 0
    element_factor = (1 - model.options.ddof / (model.weight or math.inf)) / model.n_features
    return unexplained, model.total_deviation * np.sqrt(element_factor * unexplained)


def combine_contributions(model: Model, contributions: Array, components: list[int]) -> Array:
    """Average ``contributions``, one row for each of ``components``, weighted by eigenvalue."""
    weights = np.nan_to_num(model.deviations[components] / model.deviations[0], nan=1.0)
    return np.average(contributions, axis=0, weights=weights**2 if weights.any() else None)


def build_normalization_hint(model: Model, source: Source) -> Message | None:
    """Suggest preprocessing if PC1 of raw counts tracks the row totals in the first block."""
    if model.options.preprocess or model.options.mixed or not _has_count_like_columns(model):
        return None
    correlation = next(source.map(partial(_compute_row_total_correlation, model)))
    if correlation < _MIN_TOTAL_CORRELATION:
        return None
    step = "normalize=1e6" if _get_column_magnitudes(model).sum() > _MAX_TOTAL else "normalize"
    return Message(
        f"PC1 is correlated with the row totals (r = {correlation:.2f}), and the values look like "
        "counts. To compare the rows' composition and not their totals, pass ",
        Keyword("preprocess", f"{step},log1p"),
        ", or ",
        Keyword("preprocess", "hellinger"),
        " for species.",
    )


def _get_column_magnitudes(model: Model) -> Array:
    """Return each column's mean or, if the model is not centred, its root mean square."""
    return model.centre.high if model.options.center else model.centre.spread


def _has_count_like_columns(model: Model) -> bool:
    magnitudes = _get_column_magnitudes(model)
    if model.n_features < _MIN_COUNT_COLUMNS or magnitudes.min() < 0 or not magnitudes.any():
        return False
    magnitudes = magnitudes / magnitudes.max()
    return (
        magnitudes.std() > _MIN_VARIATION_COEFFICIENT * magnitudes.mean()
        and _MAX_COLUMN_FRACTION * magnitudes.sum() > 1
    )


def _compute_row_total_correlation(model: Model, block: Block) -> float:
    """Return |r| between PC1 and the row totals, or 0 if the values are not counts."""
    first_chunk = next(block.iter_chunks())
    elements = first_chunk.to_host(first_chunk.shift_and_scale())
    if (
        (elements < 0).any()
        or (elements != np.floor(elements)).any()
        or block.shape[0] < _MIN_CORRELATION_ROWS
    ):
        return 0.0
    projection = model._projection
    matrix = np.column_stack([projection.unwhitened_matrix[:, 0], np.ones(model.n_features)])
    with np.errstate(all="ignore"):
        pair = block.to_host(projection.project(block, matrix))
        pair -= pair.mean(axis=0)
        cosine = divide_or_zero(pair[:, 0] @ pair[:, 1], np.linalg.norm(pair, axis=0).prod())
    return abs(float(np.nan_to_num(cosine)))
