"""Labelled result tables, and the per-column results. pandas is imported on first use."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from eigenaxis._typing import DataFrame, Series
from eigenaxis.backends.block import Array, Names
from eigenaxis.model import Model
from eigenaxis.model.summary import VarianceTable


@dataclass(frozen=True, eq=False, repr=False)
class VariableResults:
    """Loadings, correlations and squared cosines of numeric columns on the components."""

    _model: Model
    _names: Sequence[Hashable]
    _loadings: Array
    _deviations: Array

    @cached_property
    def loadings(self) -> DataFrame:
        """Each column's covariance with each score of variance 1: with scaling, its correlation."""
        return build_frame(self._model, self._loadings.copy(), self._names)

    @cached_property
    def correlations(self) -> DataFrame:
        """Each column's correlation with each component; 0 for a constant column."""
        return build_frame(self._model, self._correlations, self._names)

    @cached_property
    def cos2(self) -> DataFrame:
        """The fraction of each column's variance that each component explains."""
        return self.correlations**2

    @cached_property
    def communalities(self) -> Series:
        """The fraction of each column's variance that all components explain, rotated or not."""
        communalities = np.square(self._correlations).sum(axis=1)
        return build_series(self._model, communalities, self._names, "communality")

    @property
    def _correlations(self) -> Array:
        return divide_or_zero(self._loadings, self._deviations[:, None])

    def __repr__(self) -> str:
        return f"Loadings\n{self.loadings!r}"


class ColumnResults(VariableResults):
    """`VariableResults` of the fitted columns, which also have contributions."""

    @cached_property
    def contributions(self) -> DataFrame:
        """Each column's contribution to each component, in percent."""
        return build_frame(self._model, 100 * np.square(self._model._projection.basis), self._names)


def build_column_results(model: Model) -> ColumnResults:
    """Return the result tables of a model's fitted columns."""
    deviations = model.centre.spread / model._projection.scale
    return ColumnResults(model, get_feature_names(model), compute_loadings(model), deviations)


def build_frame(model: Model, values: Array, index: Any, columns: Any = None) -> DataFrame:
    """Return a DataFrame in the model's dtype. ``columns`` defaults to the component names."""
    import pandas as pd

    with np.errstate(over="ignore"):
        values = values.astype(model.directions.dtype, copy=False)
    columns = model.component_names if columns is None else columns
    return pd.DataFrame(values, _to_axis_labels(index), _to_axis_labels(columns), copy=False)


def build_variance_frame(
    model: Model, variance_ratios: Array | None = None, names: Names | None = None
) -> DataFrame:
    """Tabulate the explained variance of a model's components, or of other ``variance_ratios``."""
    table = VarianceTable.from_model(model, variance_ratios)
    values = np.column_stack([table.variances, 100 * table.ratios, 100 * table.cumulative])
    return build_frame(
        model, values, names or table.names, ("variance", "percent", "cumulative_percent")
    )


def build_series(model: Model, values: Array, index: Any, name: str) -> Series:
    """Return a Series in the model's dtype."""
    return build_frame(model, values[:, None], index, (name,))[name]


def get_feature_names(model: Model) -> Sequence[Hashable]:
    """Return the fitted columns' names, or else their indices."""
    return model.features or range(model.n_features)


def get_sample_size(model: Model) -> float:
    """Return the total weight, or the row count if the weights are proportions (sum below 2)."""
    return model.weight if model.weight >= 2 else model.n_samples


def divide_or_zero(numerator: Array, denominator: Array | float) -> Array:
    """Divide elementwise, giving 0 where ``denominator`` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


def compute_loadings(model: Model, components: list[int] | slice = slice(None)) -> Array:
    """Return the p×k loadings: each component times its standard deviation, or 1 if unknown."""
    deviations = model.deviations[components]
    return model._projection.basis[:, components] * np.where(np.isnan(deviations), 1, deviations)


def _to_axis_labels(labels: Any) -> Any:
    return list(labels) if isinstance(labels, tuple) else labels
