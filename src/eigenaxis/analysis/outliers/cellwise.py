"""Cellwise outlier detection: the elements that make a row an outlier.

An element is a *marginal* outlier if it is far from its column's mean, and a *conditional* outlier
if it is far from its prediction from the rest of its row. Both are tested against inlier rows,
because a corrupt element inflates its column's variance and rotates the components toward itself.

The prediction is the ridge regression of each column on all the others. With P the inverse of the
inliers' scatter plus a ridge, its error is (Pz)ⱼ / Pⱼⱼ, and excluding element j reduces the row's
squared Mahalanobis distance by (Pz)ⱼ² / Pⱼⱼ. A corrupt element distorts the predictions of the
others, so the element with the largest reduction is excluded before the others are tested again.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from eigenaxis.analysis.rows import read_rows_at, to_dense_array
from eigenaxis.analysis.tables import divide_or_zero
from eigenaxis.backends import create_block
from eigenaxis.backends.block import Array
from eigenaxis.sources.base import Source

if TYPE_CHECKING:
    from eigenaxis.analysis.outliers.row_sample import RowSample

# False positive rate per row. It is low because a false flag costs more than a missed one.
_ALPHA = 0.001
# If a row has more conditional outliers than this, none is reported: the entire row is outlying.
_MAX_CONDITIONAL_OUTLIERS = 3
# An element is isolated if the next largest deviation in its column is below this fraction of its
# own. More isolated elements than the maximum indicate heavy tails, and none is reported.
_MAX_SECOND_DEVIATION_RATIO, _MAX_ISOLATED_OUTLIERS = 0.5, 5
# Conditioning costs the cube of the number of excluded elements.
_MAX_EXCLUDED_ELEMENTS = 300
# Twice the log-likelihood ratio by which a flagged element must beat any alternative.
_MIN_DEVIANCE_MARGIN = 4.0
# Candidate ridge penalties relative to a column's variance, and the columns used to select one.
_RIDGES, _RIDGE_TUNING_COLUMNS = 10.0 ** np.arange(-6, 3), 64
# More inlier rows make the test more precise, at quadratic cost in a wide table.
_MAX_INLIER_ROWS, _MAX_ELEMENTS, _MIN_INLIER_ROWS = 400, 1 << 21, 20


class ElementOutlier(NamedTuple):
    """An outlying element of a row."""

    column: int
    value: float
    expected: float
    """The column median if ``is_marginal``, else the prediction from the row's other elements."""
    is_marginal: bool


def find_element_outliers(
    source: Source, sample: RowSample, rows: Array, column_count: int
) -> list[list[ElementOutlier]]:
    """Return the outlying elements of each of ``rows``, which index ``sample``, in one pass.

    Only the first ``column_count`` columns are tested. Any others are category indicators.
    """
    model = sample.reference.model
    max_inliers = np.clip(_MAX_ELEMENTS // model.n_features, _MIN_INLIER_ROWS, _MAX_INLIER_ROWS)
    inliers = np.flatnonzero((sample.limit_ratios.max(axis=1) <= 1) & (sample.weights > 0))
    if len(inliers) > max_inliers:
        inliers = np.random.default_rng(0).choice(inliers, max_inliers, replace=False)
    if len(inliers) < 3 or not len(rows) or not column_count:
        return [[] for _ in rows]
    requested = np.union1d(inliers, rows)
    elements = read_rows_at(source, sample.positions[requested], to_dense_array)
    inlier_values = elements[np.searchsorted(requested, inliers)]
    if np.isnan(inlier_values).any():
        inlier_values = to_dense_array(model._projection.impute_block(create_block(inlier_values)))
    inlier_model = InlierModel.fit(
        inlier_values[:, :column_count], model.centre.spread[:column_count]
    )
    return [
        inlier_model.find_outliers(row)
        for row in elements[np.searchsorted(requested, rows), :column_count]
    ]


def find_isolated_outliers(
    source: Source, sample: RowSample, column_count: int
) -> list[tuple[int, ElementOutlier]]:
    """Return (row index, element) for isolated extreme values in the first ``column_count``.

    T² and Q miss such a value if its column has a small scale, or is one of very many. The result
    is empty for a table with heavy tails, or with more than `_MAX_ELEMENTS` elements.
    """
    from scipy.special import stdtrit

    rows = np.flatnonzero(sample.weights > 0)
    if (
        not column_count
        or len(rows) < 4
        or len(rows) * sample.reference.model.n_features > _MAX_ELEMENTS
    ):
        return []
    elements = read_rows_at(source, sample.positions[rows], to_dense_array)[:, :column_count]
    median, columns = compute_column_percentiles(elements)[1], np.arange(column_count)
    is_observed = ~np.isnan(elements)
    offsets = np.where(is_observed, elements - median, 0.0)
    extreme_rows = np.abs(offsets).argmax(axis=0)
    # Divide by the largest deviation, which is then removed, so that no square overflows.
    offsets = divide_or_zero(offsets, np.abs(offsets[extreme_rows, columns]))
    offsets[extreme_rows, columns] = 0.0
    df = np.maximum(is_observed.sum(axis=0) - 2, 1)
    deviations = np.sqrt(np.vecdot(offsets.T, offsets.T) / df)
    limits = -stdtrit(df, _ALPHA / (2 * elements.size))
    is_isolated = np.abs(offsets).max(axis=0) < _MAX_SECOND_DEVIATION_RATIO
    outlier_columns = np.flatnonzero(is_isolated & (deviations > 0) & (deviations * limits < 1))
    if len(outlier_columns) > _MAX_ISOLATED_OUTLIERS:
        return []
    return [
        (
            int(rows[extreme_rows[column]]),
            ElementOutlier(
                column, float(elements[extreme_rows[column], column]), float(median[column]), True
            ),
        )
        for column in outlier_columns.tolist()
    ]


@dataclass(frozen=True)
class RidgePrecision:
    """The matrix ridge·(ZᵀZ + ridge·I)⁻¹, stored as I − KKᵀ with K = ``factor``."""

    factor: Array
    ridge: float

    @classmethod
    def from_eigenpairs(
        cls, eigenvectors: Array, eigenvalues: Array, ridge: float
    ) -> RidgePrecision:
        return cls(eigenvectors * np.sqrt(eigenvalues / (eigenvalues + ridge)), ridge)

    def multiply(self, rows: Array, columns: Array | slice = slice(None)) -> Array:
        return rows[..., columns] - rows @ self.factor @ self.factor[columns].T

    def compute_diagonal(self, columns: Array | slice = slice(None)) -> Array:
        return 1 - np.vecdot(self.factor[columns], self.factor[columns])

    def compute_columns(self, indices: Array) -> Array:
        result = -self.factor @ self.factor[indices].T
        result[indices, np.arange(len(indices))] += 1
        return result

    def compute_leave_one_out_errors(
        self, rows: Array, columns: Array | slice = slice(None)
    ) -> Array:
        """Return each column's RMS leave-one-out prediction error. ``rows`` must be Z.

        Removing a row is a rank-one update of the scatter, so the Sherman–Morrison formula gives
        all the errors from one inverse.
        """
        centring_factor = len(rows) / (len(rows) - 1)
        scores = rows @ self.factor
        leverages = (
            centring_factor * (np.vecdot(rows, rows) - np.vecdot(scores, scores)) / self.ridge
        )
        products = self.multiply(rows, columns)
        leverage_complement = np.maximum(1 - leverages, 0.0)[:, None]
        diagonals = (
            self.compute_diagonal(columns) * leverage_complement
            + centring_factor * products**2 / self.ridge
        )
        errors = centring_factor * products / np.maximum(diagonals, np.finfo(float).tiny)
        return np.sqrt(np.mean(errors**2, axis=0))


@dataclass(frozen=True)
class InlierModel:
    """The marginal and conditional distributions of the columns among the inlier rows."""

    mean: Array
    deviations: Array
    median: Array
    precision: RidgePrecision
    prediction_errors: Array
    """The RMS error of predicting each column from the others, in standard deviations."""
    threshold: float
    """The z-score, marginal or conditional, above which an element is an outlier."""

    @classmethod
    def fit(cls, inliers: Array, fallback_deviations: Array) -> InlierModel:
        """Fit complete rows. A column that is constant in them takes ``fallback_deviations``."""
        from scipy.special import stdtrit

        row_count, column_count = inliers.shape
        median = np.median(inliers, axis=0)
        unit = np.where(fallback_deviations > 0, fallback_deviations, 1.0)
        rows = (inliers - median) / unit
        mean, inlier_deviations = rows.mean(axis=0), rows.std(axis=0, ddof=1)
        inlier_deviations[inlier_deviations == 0] = 1.0
        rows = (rows - mean) / inlier_deviations
        eigenvectors, eigenvalues = _compute_scatter_eigenpairs(rows)
        tuning_columns = np.flatnonzero(rows.any(axis=0))
        tuning_columns = tuning_columns[:: len(tuning_columns) // _RIDGE_TUNING_COLUMNS + 1]
        precision = min(
            (
                RidgePrecision.from_eigenpairs(eigenvectors, eigenvalues, row_count * ridge)
                for ridge in _RIDGES
            ),
            key=lambda precision: np.log(
                precision.compute_leave_one_out_errors(rows, tuning_columns) + 1e-12
            ).sum(),
        )
        # The lower bound keeps rounding from being flagged in a column that others determine.
        errors = np.where(
            rows.any(axis=0), np.maximum(precision.compute_leave_one_out_errors(rows), 1e-3), 1.0
        )
        threshold = -stdtrit(row_count - 1, _ALPHA / (2 * column_count))
        return cls(
            median + mean * unit,
            inlier_deviations * unit,
            median,
            precision,
            errors,
            float(threshold),
        )

    def find_outliers(self, row: Array) -> list[ElementOutlier]:
        """Return a row's marginal outliers, largest first, then its conditional outliers.

        Missing values are never flagged.
        """
        is_missing = np.isnan(row)
        standardized = np.where(is_missing, 0.0, (row - self.mean) / self.deviations)
        marginal_columns = np.flatnonzero(np.abs(standardized) > self.threshold)
        marginal_columns = marginal_columns[
            np.argsort(-np.abs(standardized[marginal_columns]), kind="stable")
        ]
        outliers = [
            ElementOutlier(int(column), float(row[column]), float(self.median[column]), True)
            for column in marginal_columns
        ]
        excluded = np.concatenate([np.flatnonzero(is_missing), marginal_columns])
        if len(excluded) > _MAX_EXCLUDED_ELEMENTS:
            return outliers
        standardized[excluded] = 0.0
        for column, prediction in self._find_conditional_outliers(standardized, excluded):
            expected = self.mean[column] + prediction * self.deviations[column]
            outliers.append(ElementOutlier(column, float(row[column]), float(expected), False))
        return outliers

    def _find_conditional_outliers(
        self, standardized: Array, excluded: Array
    ) -> list[tuple[int, float]]:
        """Return the column and standardized prediction of each unambiguous conditional outlier."""
        outliers: list[tuple[int, float]] = []
        while True:
            reductions, errors, z_scores = self._compute_conditional_errors(standardized, excluded)
            best = int(reductions.argmax())
            if z_scores[best] <= self.threshold:
                return outliers
            if len(outliers) == _MAX_CONDITIONAL_OUTLIERS:
                return []
            excluded = np.append(excluded, best)
            # If excluding either of two elements explains the row equally well, neither is flagged.
            is_explained = (z_scores > self.threshold) & (
                self._compute_conditional_errors(standardized, excluded)[2] <= self.threshold
            )
            is_explained[best] = False
            relative_margin = 1 - reductions[is_explained].max(initial=0) / reductions[best]
            if relative_margin * z_scores[best] ** 2 < _MIN_DEVIANCE_MARGIN:
                return outliers
            outliers.append((best, float(standardized[best] - errors[best])))

    def _compute_conditional_errors(
        self, standardized: Array, excluded: Array
    ) -> tuple[Array, Array, Array]:
        """Return each element's distance reduction, prediction error and z-score.

        The ``excluded`` columns are marginalized out: the precision of the remaining ones is the
        Schur complement of their block.
        """
        product = self.precision.multiply(standardized)
        full_diagonal = self.precision.compute_diagonal()
        block = self.precision.compute_columns(excluded)
        solved = np.linalg.solve(block[excluded], block.T).T
        product = product - solved @ product[excluded]
        diagonal = full_diagonal - np.vecdot(solved, block)
        diagonal[excluded] = np.inf
        diagonal[diagonal <= 0] = np.inf
        errors = product / diagonal
        z_scores = np.abs(product) / np.sqrt(diagonal * full_diagonal) / self.prediction_errors
        return product * errors, errors, z_scores


def _compute_scatter_eigenpairs(rows: Array) -> tuple[Array, Array]:
    """Return the eigenvectors and nonzero eigenvalues of ZᵀZ, through ZZᵀ if that is smaller."""
    is_wide = rows.shape[1] > len(rows)
    eigenvalues, vectors = np.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
    is_nonzero = eigenvalues > 1e-12 * eigenvalues[-1]
    eigenvalues, vectors = eigenvalues[is_nonzero], vectors[:, is_nonzero]
    return (rows.T @ vectors / np.sqrt(eigenvalues) if is_wide else vectors), eigenvalues


def compute_column_percentiles(elements: Array) -> Array:
    """Return the 5th, 50th and 95th percentiles of each column's observed values, as three rows."""
    observed = np.count_nonzero(~np.isnan(elements), axis=0)
    ranks = np.array([[0.05], [0.5], [0.95]]) * np.maximum(observed - 1, 0)
    ordered = np.sort(elements, axis=0)  # NaN sorts last
    below, above = (
        np.take_along_axis(ordered, round_rank(ranks).astype(int), axis=0)
        for round_rank in (np.floor, np.ceil)
    )
    return below + (above - below) * (ranks % 1)
