"""Projection of data with missing columns, such as a query without some reference genes."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from eigenaxis.analysis.rows import to_dense_array
from eigenaxis.backends.block import Array, Block, Names
from eigenaxis.errors import DataError, OptionError
from eigenaxis.model import Model
from eigenaxis.preprocessing import AddNode, Preprocessor, preprocess_source, replace_values
from eigenaxis.preprocessing.pipeline import Pipeline
from eigenaxis.sources.base import Source


def supports_missing_columns(model: Model) -> bool:
    """Return whether `exclude_input_columns` supports ``model``.

    It requires named columns and no derivative step, which depends on neighbouring columns.
    """
    preprocessor = model.preprocessor
    if preprocessor is None:
        return model.features is not None
    has_names = isinstance(preprocessor, Pipeline) and preprocessor.input_names is not None
    return has_names and "derivative" not in (model.options.preprocess or "")


def exclude_input_columns(model: Model, missing_names: Collection[Hashable]) -> tuple[Model, float]:
    """Return a model for data without ``missing_names``, and their fraction of squared loadings.

    Preprocessing runs on the remaining columns, so row totals are taken over those. Each missing
    fitted column is then set to the model's mean, and contributes 0 to the scores.
    """
    pipeline = model.preprocessor or Pipeline(model.features, model.n_features, ())
    assert isinstance(pipeline, Pipeline)
    excluded = set(missing_names)
    input_names, fitted_names = pipeline.input_names or (), model.column_names
    is_present = np.array([name not in excluded for name in input_names])
    present_indices = np.flatnonzero([name not in excluded for name in fitted_names])
    if not present_indices.size:
        raise DataError("The data has none of the fitted columns. Check how they are named.")
    reduced_pipeline = replace(
        pipeline,
        input_names=tuple(name for name in input_names if name not in excluded),
        input_count=int(is_present.sum()),
        selected_columns=None
        if pipeline.selected_columns is None
        else (np.cumsum(is_present) - 1)[pipeline.selected_columns[present_indices]],
        fill_values=None if pipeline.fill_values is None else pipeline.fill_values[is_present],
    )
    missing_loadings = np.delete(model._projection.basis, present_indices, axis=0)
    loading_fraction = np.square(missing_loadings).sum() / model.n_components
    preprocessor = _MeanFillPreprocessor(
        reduced_pipeline, present_indices, model.centre.high, fitted_names
    )
    return replace(model, preprocessor=preprocessor), float(loading_fraction)


@dataclass(frozen=True, eq=False)
class _MeanFillPreprocessor(Preprocessor):
    """Puts the output of ``pipeline`` at ``present_indices``, and ``means`` in other columns."""

    pipeline: Pipeline
    present_indices: Array
    means: Array
    features: Names

    @property
    def input_features(self) -> Names | None:
        return self.pipeline.input_names

    @property
    def n_inputs(self) -> int:
        return self.pipeline.input_count

    def apply(self, source: Source, missing: str) -> Source:
        preprocessed = self.pipeline.apply(source, missing)
        transform = partial(_insert_mean_columns, self.present_indices, self.means, self.features)
        return preprocess_source(preprocessed, transform, self.features, len(self.features), None)

    def add_to_graph(self, add_node: AddNode, input_name: str) -> str:
        raise OptionError("ONNX export requires all input columns. Export the original model.")


def _insert_mean_columns(
    present_indices: Array, means: Array, features: Names, block: Block
) -> Block:
    present_values = to_dense_array(block)
    values = np.tile(means, (len(present_values), 1))
    values[:, present_indices] = present_values
    values[np.isnan(present_values).all(axis=1)] = np.nan  # an all-missing row keeps NaN scores
    return replace_values(block, values, features)
