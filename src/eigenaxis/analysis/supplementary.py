"""Results for supplementary columns, and for the categorical variables of FAMD and MCA.

A category's centroid and a numeric column's covariances are both weighted row sums, Zᵀ(w·y), where
y is an indicator or the centred column. So each costs one pass, with no dense copy of the data.
"""

import functools
import math
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from eigenaxis._typing import DataFrame, Series
from eigenaxis.analysis.tables import (
    VariableResults,
    build_column_results,
    build_frame,
    compute_loadings,
    divide_or_zero,
)
from eigenaxis.analysis.weights import compute_squared_weights
from eigenaxis.backends.block import Array, Block
from eigenaxis.errors import Keyword, OptionError
from eigenaxis.io.buffers import convert_labels
from eigenaxis.model import Model
from eigenaxis.preprocessing.encoding import MISSING_CATEGORY, IndicatorEncoder
from eigenaxis.sources.base import MAX_COPY_ELEMENTS, Source

if TYPE_CHECKING:
    import pandas as pd

MAX_CATEGORIES = 1000
"""Maximum number of categories in a column that the user declares as supplementary."""

# An undeclared text column with more distinct values holds identifiers or free text.
_MAX_INFERRED_CATEGORIES = 50
# Integers with more distinct values than this are measurements.
_MAX_CODE_COUNT = 12

type CategoryCodes = dict[str, tuple[Array, pd.Index]]
"""For each categorical column, the per-row integer codes and the categories that they index."""

type _CategoryIndex = pd.MultiIndex
type _LabelEncoder = Callable[[DataFrame], Array]


def find_numeric_labels(labels: DataFrame) -> list[str]:
    """Return the names of the numeric label columns. Raise OptionError if one holds infinity."""
    names = [name for name, dtype in labels.dtypes.items() if dtype.kind in "iuf"]
    for name in names:
        if np.isinf(labels[name].to_numpy(float, na_value=np.nan)).any():
            raise OptionError(f'The supplementary column "{name}" holds infinity. Correct it.')
    return names


def has_category_codes(column: Series) -> bool:
    """Return whether a column has few distinct integers, with two or more rows per value."""
    if column.dtype.kind not in "iuf":
        return False
    distinct = np.asarray(column.dropna().unique(), float)
    has_small_count = len(distinct) <= min(_MAX_CODE_COUNT, len(column) // 2)
    return bool(has_small_count and np.isfinite(distinct).all() and (distinct % 1 == 0).all())


def factorize_labels(labels: DataFrame, categorical_names: Collection[str]) -> CategoryCodes:
    """Factorize the non-numeric labels that are in ``categorical_names`` or have few categories.

    Categories are sorted. Missing values, if any, form the last category.
    """
    import pandas as pd

    result = {}
    for name, column in labels.items():
        if column.dtype.kind in "iuf":
            continue
        # Skip identifiers early, from the first rows, because sorting them is slow.
        if (
            name not in categorical_names
            and column.iloc[:MAX_CATEGORIES].nunique() > _MAX_INFERRED_CATEGORIES
        ):
            continue
        codes, categories = pd.factorize(column, sort=True, use_na_sentinel=False)
        count = len(categories)
        if name in categorical_names and count > MAX_CATEGORIES:
            raise OptionError(
                f'The supplementary column "{name}" has {count:,} categories, and the limit is '
                f"{MAX_CATEGORIES:,}. Group them, or pass the column as the id."
            )
        if name in categorical_names or count <= min(_MAX_INFERRED_CATEGORIES, len(column) - 1):
            result[name] = codes, categories
    return result


def project_numeric_labels(
    model: Model, source: Source, labels: DataFrame, weights: Array
) -> VariableResults:
    """Project the numeric ``labels`` onto the components. Missing values take the column mean."""
    frame = labels[find_numeric_labels(labels)]
    values = frame.to_numpy(float, na_value=np.nan)
    origin = np.zeros(frame.shape[1])
    if model.options.center:
        # Shift by one of the column's values, so that a constant column centres to exactly zero.
        shift = np.fmax.reduce(values, initial=-np.inf)
        observed_weight = weights @ ~np.isnan(values)
        origin = shift + divide_or_zero(weights @ np.nan_to_num(values - shift), observed_weight)
    divisor = model.weight - model.options.ddof
    centred = np.nan_to_num(values - origin)
    max_abs = np.abs(centred).max(axis=0)
    deviations = max_abs * np.sqrt(weights @ np.square(divide_or_zero(centred, max_abs)) / divisor)

    def standardize(labels: DataFrame) -> Array:
        values = labels.to_numpy(float, na_value=np.nan)
        return divide_or_zero(np.nan_to_num(values - origin), deviations)

    sums = _compute_weighted_sums(model, source, list(frame.columns), standardize, frame.shape[1])
    correlations = divide_or_zero(
        sums @ model._projection.basis / divisor, np.sqrt(model._host_variance_ratios)
    )
    # A column that was not fitted is scaled by the model's rule, or else standardised.
    if model.options.scale:
        deviations = np.sqrt(deviations) if model.options.scale == "pareto" else np.sign(deviations)
    return VariableResults(
        model, tuple(frame.columns), correlations * deviations[:, None], deviations
    )


def is_mca(model: Model) -> bool:
    """Return whether a model was fitted on categorical columns only."""
    return (
        isinstance(model.preprocessor, IndicatorEncoder) and not model.preprocessor.numeric_columns
    )


def scale_category_means(model: Model, standardized_means: Array) -> Array:
    """Return category coordinates, given the category means of the unit-variance scores.

    In MCA those means are the principal coordinates, whose variance is the eigenvalue.
    """
    if model.options.whiten or is_mca(model):
        return standardized_means
    return standardized_means * model.deviations


@dataclass(frozen=True, eq=False, repr=False)
class Categories:
    """Category centroids on the components. Tables are indexed by ``column`` and ``level``."""

    _model: Model
    _index: _CategoryIndex
    _weights: Array
    _squared_weights: Array
    """Each category's Σw², which with Σw gives its effective sample size."""
    _weight_factor: float
    """The factor by which the user's weights were rescaled."""
    _centroids: Array
    """The mean row of each category, in units of the total standard deviation."""

    @cached_property
    def counts(self) -> Series:
        """The row count or total weight of each category."""
        import pandas as pd

        return pd.Series(self._weights / self._weight_factor, self._index, name="count")

    @cached_property
    def scores(self) -> DataFrame:
        """The mean score of each category. In MCA, the mean of the unit-variance scores."""
        model = self._model
        means = model._projection.standardize_scores(self._coordinates * model.total_deviation)
        return build_frame(model, scale_category_means(model, means), self._index)

    @cached_property
    def cos2(self) -> DataFrame:
        """The fraction of each category's squared distance from the centre on each component."""
        if is_mca(self._model):
            # The χ² distance of an indicator from the centre is √((1 − s) / s), for frequency s.
            odds = divide_or_zero(self._weights, self._model.weight - self._weights)
            return build_frame(
                self._model, self._standardized_means**2 * odds[:, None], self._index
            )
        distances = np.vecdot(self._centroids, self._centroids)[:, None]
        return build_frame(
            self._model, divide_or_zero(self._coordinates**2, distances), self._index
        )

    @cached_property
    def v_test(self) -> DataFrame:
        """The z-score of each mean score, relative to a random sample of as many rows."""
        model = self._model
        # For a category with fraction s of the weight, its mean minus the overall mean is (1 − s)
        # times its mean minus that of the other rows. Each mean has the variance Σw² / (Σw)². For
        # both survey and frequency weights, Σw² over all rows equals Σw.
        category_weight, other_weight = self._weights, model.weight - self._weights
        other_weight = np.where(other_weight > 1e-12 * model.weight, other_weight, 0.0)
        variances = divide_or_zero(self._squared_weights, category_weight**2) * other_weight**2 + (
            model.weight - self._squared_weights
        )
        errors = np.sqrt(np.maximum(variances, 0.0) / (model.weight - 1) / model.weight)
        errors *= (category_weight > 0) & (other_weight > 0)
        return build_frame(
            model, divide_or_zero(self._standardized_means, errors[:, None]), self._index
        )

    @cached_property
    def eta2(self) -> DataFrame:
        """The fraction of each component's variance that is between each column's categories."""
        between = self._standardized_means**2 * (self._weights[:, None] / self._model.weight)
        return build_frame(self._model, between, self._index).groupby("column", sort=False).sum()

    @cached_property
    def _coordinates(self) -> Array:
        return self._centroids @ self._model._projection.basis

    @cached_property
    def _standardized_means(self) -> Array:
        """Mean scores, in standard deviations (divisor n) from the mean of all rows."""
        model = self._model
        # Each column's categories partition the rows. The mean is zero if the model is centred.
        mean = divide_or_zero(self._weights @ self._coordinates, self._weights.sum())
        variances = model._host_variance_ratios * (1 - model.options.ddof / model.weight) - mean**2
        return divide_or_zero(self._coordinates - mean, np.sqrt(np.maximum(variances, 0.0)))

    def __repr__(self) -> str:
        return f"Mean scores\n{self.scores!r}"


def compute_categories(
    model: Model,
    source: Source,
    category_codes: CategoryCodes,
    weights: Array,
    survey_factor: float | None,
) -> Categories:
    """Compute the centroids of the categories from `factorize_labels`, in one pass."""
    import pandas as pd

    def sum_by_category(values: Array) -> Array:
        sums = (np.bincount(codes, values) for codes, _ in category_codes.values())
        return np.concatenate([np.empty(0), *sums])

    def encode_labels(labels: DataFrame) -> Array:
        return np.hstack(
            [_encode_indicators(labels[name], categories[name]) for name in categories]
        )

    categories = {name: values for name, (_, values) in category_codes.items()}
    totals = sum_by_category(weights)
    squared_weights = sum_by_category(compute_squared_weights(weights, bool(survey_factor)))
    sums = _compute_weighted_sums(model, source, list(categories), encode_labels, len(totals))
    centroids = divide_or_zero(sums, totals[:, None])
    pairs = [
        (name, MISSING_CATEGORY if pd.isna(category) else category)
        for name in categories
        for category in categories[name]
    ]
    index = pd.MultiIndex.from_tuples(pairs, names=("column", "level"))
    return Categories(model, index, totals, squared_weights, survey_factor or 1.0, centroids)


def _encode_indicators(column: Series, categories: pd.Index) -> Array:
    codes = np.where(column.isna(), len(categories) - 1, categories.get_indexer(column))
    return codes[:, None] == np.arange(len(categories))


def _compute_weighted_sums(
    model: Model, source: Source, names: list[str], encode: _LabelEncoder, encoded_count: int
) -> Array:
    """Return Σ w·y·zᵀ over rows, for y = ``encode(labels)`` and z in total standard deviations."""
    if not encoded_count:
        return np.empty((0, model.n_features))
    sums = source.reduce(
        partial(_compute_block_sums, model, names, encode, encoded_count), operator.iadd
    )
    return sums / model._projection.scale / model.total_deviation


def _compute_block_sums(
    model: Model, names: list[str], encode: _LabelEncoder, encoded_count: int, block: Block
) -> Array:
    origin, mean_offset = model.centre.split(block)

    def sum_chunk(chunk: Block) -> Array:
        rows = encode(convert_labels(chunk.labels.select(names))).astype(float, copy=False)
        if chunk.weights is not None:
            rows *= chunk.weights[:, None]
        return chunk.project_transposed(origin, rows).T - np.outer(rows.sum(axis=0), mean_offset)

    chunks = block.iter_chunks(0, min_rows=math.ceil(MAX_COPY_ELEMENTS / encoded_count))
    return functools.reduce(operator.iadd, map(sum_chunk, chunks))


def get_fitted_labels(model: Model) -> tuple[str, ...]:
    """Return the names of the categorical columns that a model was fitted on."""
    encoder = model.preprocessor
    return encoder.categorical_columns if isinstance(encoder, IndicatorEncoder) else ()


def _get_encoding(model: Model) -> IndicatorEncoder:
    if not isinstance(model.preprocessor, IndicatorEncoder):
        raise OptionError("No categorical column was fitted. Pass ", Keyword("mixed", True), ".")
    return model.preprocessor


@dataclass(frozen=True, eq=False, repr=False)
class MixedVariableResults:
    """The relation of each variable of a FAMD or MCA, numeric or categorical, to the components.

    Attributes
    ----------
    r2 : DataFrame
        The squared correlation with each component: r² if numeric, η² if categorical.
    contributions : DataFrame
        Each variable's contribution to each component, in percent.
    """

    r2: DataFrame
    contributions: DataFrame

    def __repr__(self) -> str:
        return f"Squared correlations\n{self.r2!r}"


def compute_mixed_results(model: Model) -> MixedVariableResults:
    """Sum the squared loadings of each variable's indicators. Raise unless the model is mixed."""
    encoding = _get_encoding(model)
    column_counts = np.array([1] * len(encoding.numeric_columns) + [*map(len, encoding.categories)])
    starts = np.cumsum(column_counts) - column_counts
    fractions = np.add.reduceat(np.square(model._projection.basis), starts)
    # FAMD maximises the sum of r² over the columns, and MCA their mean.
    r2 = fractions * model.deviations**2 * (encoding.scale.labels if is_mca(model) else 1)
    names = encoding.input_features
    return MixedVariableResults(
        build_frame(model, r2, names), build_frame(model, 100 * fractions, names)
    )


class FittedCategories:
    """Results for the fitted categories, by FactoMineR's conventions. Indexed by column, level."""

    def __init__(self, model: Model, get_categories: Callable[[], Categories]) -> None:
        import pandas as pd

        encoding = _get_encoding(model)
        self._model, self._get_categories = model, get_categories
        self._columns = slice(len(encoding.numeric_columns), None)
        origins = encoding.feature_sources[self._columns]
        self._index = pd.MultiIndex.from_tuples(origins, names=("column", "level"))

    @cached_property
    def coordinates(self) -> DataFrame:
        """The mean score of each category. In MCA, the mean of the unit-variance scores."""
        model, columns = self._model, self._columns
        # The covariance of an indicator and a score is the category's frequency × its mean score.
        covariances = compute_loadings(model)[columns] * model._projection.scale[columns, None]
        covariances *= 1 - model.options.ddof / model.weight
        means = divide_or_zero(covariances, model.centre.high[columns, None])
        return build_frame(model, scale_category_means(model, means), self._index)

    @cached_property
    def contributions(self) -> DataFrame:
        """Each category's contribution to each component, in percent."""
        squares = np.square(self._model._projection.basis[self._columns])
        return build_frame(self._model, 100 * squares, self._index)

    @cached_property
    def cos2(self) -> DataFrame:
        """The fraction of each category's squared distance from the centre on each component."""
        if is_mca(self._model):
            return build_column_results(self._model).cos2.set_axis(self._index)
        return self._get_categories().cos2.reindex(self._index)

    @cached_property
    def v_test(self) -> DataFrame:
        """As `Categories.v_test`, but only descriptive, because the categories were fitted."""
        return self._get_categories().v_test.reindex(self._index)

    def __repr__(self) -> str:
        return f"Coordinates\n{self.coordinates!r}"
