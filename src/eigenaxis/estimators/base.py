"""The base classes and input handling that implement scikit-learn's estimator protocol."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, overload

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.exceptions import NotFittedError

from eigenaxis._typing import (
    Data,
    FloatArray,
    NumPyData,
    PandasFrame,
    PolarsFrame,
    Tensor,
)
from eigenaxis.backends.block import Names
from eigenaxis.backends.namespace import to_array
from eigenaxis.errors import DataError, OptionError
from eigenaxis.io import Selection
from eigenaxis.methods.incremental import IncrementalFit, decode_incremental, encode_incremental
from eigenaxis.migrations import FIT_KEY, PickleState, add_version, upgrade_state
from eigenaxis.model import Certificate, Model, open_scores
from eigenaxis.sources import DEFAULT_SELECTION, open_source
from eigenaxis.sources.base import Source

# mypy treats this name as true, and Python and other type checkers use scikit-learn's classes.
MYPY = False
if MYPY:
    # scikit-learn has no type information, and mypy accepts any attribute of a subclass of `Any`.
    class BaseEstimator:
        set_fit_request: Callable[..., Self]
        set_partial_fit_request: Callable[..., Self]
        set_score_request: Callable[..., Self]
        get_metadata_routing: Callable[[], Any]

        def get_params(self, deep: bool = True) -> dict[str, Any]: ...
        def set_params(self, **params: Any) -> Self: ...
        def __getstate__(self) -> PickleState: ...
        def __setstate__(self, state: PickleState) -> None: ...
        def __sklearn_tags__(self) -> Any: ...

    class TransformerMixin:
        # The result is `Any`, since the result types of its methods now depend on ``transform``.
        def set_output(
            self, *, transform: Literal["default", "pandas", "polars"] | None = None
        ) -> Any: ...

    class ClassNamePrefixFeaturesOutMixin:
        def get_feature_names_out(
            self, input_features: FeatureNames | None = None
        ) -> NameArray: ...
else:
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin  # noqa: F401

type HostData = NumPyData | PandasFrame | PolarsFrame[Any]
"""The inputs for which an estimator returns a NumPy array by default."""
type FeatureNames = Sequence[str] | NameArray
type NameArray = NDArray[np.object_]
type RandomState = int | np.random.RandomState | np.random.Generator | None

# The value of NaT, a missing date or duration, after conversion to float.
_NAT_AS_FLOAT = -(2.0**63)


class InvalidParameterError(OptionError, TypeError):
    """A parameter is invalid. Like scikit-learn's error, it is a ValueError and a TypeError."""


class InsufficientRowsError(DataError, OptionError, NotFittedError):
    """The batches so far have too few rows for a PCA.

    It is also an `AttributeError`, so ``hasattr`` is false for the fitted attributes.
    """


class VersionedEstimator(BaseEstimator):
    """The base of all the estimators. Its pickle holds versioned state, not private attributes.

    Parameters, public attributes, and those that a user or a subclass adds are pickled unchanged.
    """

    def onnx_shape_calculator(self) -> Callable[..., None]:
        """Return the shape calculator for skl2onnx, which calls this method.

        Returns
        -------
        callable
            Sets the type and shape of the scores.
        """
        from eigenaxis.estimators.onnx import set_output_type

        return set_output_type

    def _pop_fit_state(self) -> PickleState:
        """Delete the private attributes, and return the state that represents them."""
        raise NotImplementedError

    def _set_fit_state(self, state: PickleState) -> None:
        """Set the private attributes from the result of `_pop_fit_state`."""
        raise NotImplementedError

    def __getstate__(self) -> PickleState:
        shallow_copy: VersionedEstimator = object.__new__(type(self))
        shallow_copy.__dict__.update(super().__getstate__())
        fit_state = shallow_copy._pop_fit_state()
        return add_version(vars(shallow_copy) | {FIT_KEY: fit_state})

    def __setstate__(self, state: PickleState) -> None:
        state = upgrade_state("estimator", state)
        self._set_fit_state(state.pop(FIT_KEY))
        super().__setstate__(state)


class LinearEstimator(TransformerMixin, VersionedEstimator):
    """A transformer whose fitted attributes are read-only views of ``model_``."""

    _fitted: Model | IncrementalFit

    @overload
    def transform(self, X: HostData) -> FloatArray: ...
    @overload
    def transform[T: Tensor](self, X: T) -> T: ...
    @overload
    def transform(self, X: Data) -> Any: ...
    def transform(self, X: Any) -> Any:
        """Project rows onto the components.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features_in_)
            Rows with the fitted columns. Named columns are matched by name.

        Returns
        -------
        array of shape (n_samples, n_components)
            A NumPy array, unless ``X`` is a tensor or a Dask collection, or `set_output`
            selects a frame.
        """
        model = self.model_
        is_float_matrix = type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind == "f"
        if (is_float_matrix or model._can_use_sparse_product(X)) and model._to_device is None:
            self._warn_on_feature_names(None)
            return model.transform(X)
        self._require_same_namespace(X, "transform")
        source = self._open_rows(X, model._build_selection())
        # Transform a list of rows with the same arithmetic as the equivalent array, as `fit` does.
        if isinstance(X, list | tuple) and source.plain_array is not None:
            return model.transform(source.plain_array)
        return self._prepare_output(model.transform(source))

    @overload
    def inverse_transform(self, X: HostData) -> FloatArray: ...
    @overload
    def inverse_transform[T: Tensor](self, X: T) -> T: ...
    @overload
    def inverse_transform(self, X: Data) -> Any: ...
    def inverse_transform(self, X: Any) -> Any:
        """Reconstruct rows from their scores.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_components)
            Scores, as `transform` returns them.

        Returns
        -------
        array of shape (n_samples, n_features)
            The rows that have the scores ``X`` and a residual of zero.
        """
        self._require_same_namespace(X, "inverse_transform")
        if not isinstance(X, np.ndarray | list | tuple):
            name_options = tuple(self.get_feature_names_out()), self.model_.score_names
            X = open_scores(X, *name_options, as_frame=False)
        return self.model_.inverse_transform(X)

    def get_feature_names_out(self, input_features: FeatureNames | None = None) -> NameArray:
        """Return the names of the columns of `transform`.

        Parameters
        ----------
        input_features : sequence of str, optional
            Only validated against ``feature_names_in_`` and ``n_features_in_``.

        Returns
        -------
        ndarray of str
            The lower-case class name followed by an index from 0, such as ``pca0``.
        """
        score_count = len(self.model_.score_names)
        if input_features is not None:
            if list(input_features) != list(getattr(self, "feature_names_in_", input_features)):
                raise DataError("input_features is not equal to feature_names_in_.")
            if len(input_features) != self.n_features_in_:
                raise DataError(
                    f"input_features should have length equal to number of features "
                    f"({self.n_features_in_}), got {len(input_features)}."
                )
        prefix = type(self).__name__.lower()
        return np.array([f"{prefix}{index}" for index in range(score_count)], dtype=object)

    @property
    def model_(self) -> Model:
        """The fitted model, of which the other fitted attributes are read-only views."""
        state = self._state
        try:
            return state if isinstance(state, Model) else state.model
        except (DataError, OptionError) as error:
            raise InsufficientRowsError(error.message, " Pass more rows to partial_fit.") from None

    @property
    def certificate_(self) -> Certificate:
        """The accuracy certificate of the fit."""
        return self.model_.certificate

    @property
    def components_(self) -> FloatArray:
        """The orthonormal components, one in each row."""
        return self.model_.components

    @property
    def singular_values_(self) -> FloatArray:
        """The singular value of the fitted matrix for each component."""
        model = self.model_
        # Supplied components, and a matrix without n_samples, have an unknown number of rows.
        divisor = max(model.weight - model.options.ddof, 0) if model.weight else math.nan
        return model._to_output_array(model.deviations * math.sqrt(divisor))

    @property
    def n_features_in_(self) -> int:
        """The number of input columns."""
        state = self._state
        return state.n_inputs if isinstance(state, Model) else state.n_features

    @property
    def feature_names_in_(self) -> NameArray:
        """The names of the input columns. It is defined only if they are all strings."""
        names = self._input_names
        if not _has_string_names(names):
            raise AttributeError("feature_names_in_ needs columns whose names are all strings.")
        return np.array(names, dtype=object)

    def onnx_converter(self) -> Callable[..., None]:
        """Return the converter for skl2onnx, which calls this method.

        Returns
        -------
        callable
            Adds `transform` to an ONNX graph.
        """
        from eigenaxis.estimators.onnx import add_linear_transform

        return add_linear_transform

    def _open_rows(self, X: Any, selection: Selection) -> Source:
        """Open ``X`` for a fitted estimator, and compare its feature names with the fitted ones."""
        source = open_input(X, selection)
        # `IndicatorEncoder` matches categorical columns by name, even without numeric columns.
        if not selection.labels:
            self._warn_on_feature_names(source.metadata.features)
        return source

    def _warn_on_feature_names(self, features: Names | None) -> None:
        """Issue scikit-learn's warning if only the fit or only the data has feature names."""
        has_names = _has_string_names(features)
        if (features and self._input_names) or has_names == _has_string_names(self._input_names):
            return
        name = type(self).__name__
        warnings.warn(
            f"X has feature names, but {name} was fitted without feature names"
            if has_names
            else f"X does not have valid feature names, but {name} was fitted with feature names",
            skip_file_prefixes=(os.path.dirname(__file__),),
        )

    def _prepare_output(self, scores: Any) -> Any:
        """Copy ``scores`` to the host if `set_output` will convert them to a frame."""
        if isinstance(scores, np.ndarray):
            return scores
        return to_array(scores) if has_frame_output(self) else scores

    def _require_same_namespace(self, X: Any, method: str) -> None:
        """With ``array_api_dispatch``, raise unless ``X`` has the fit's namespace and device."""
        if not get_config()["array_api_dispatch"]:
            return
        if _get_namespace_and_device(X) != _get_namespace_and_device(self.components_):
            raise DataError(
                f"Inputs passed to {type(self).__name__}.{method}() must use the same namespace "
                "and the same device as those passed to fit(). Move the data there, or fit again."
            )

    @property
    def _state(self) -> Model | IncrementalFit:
        try:
            return self._fitted
        except AttributeError:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call fit first."
            ) from None

    @property
    def _input_names(self) -> Names | None:
        state = self._state
        return state.input_features if isinstance(state, Model) else state.features

    def _pop_fit_state(self) -> PickleState:
        if not hasattr(self, "_fitted"):
            return {}
        fitted = self._fitted
        del self._fitted
        if isinstance(fitted, Model):
            return {"model": fitted}
        return {"incremental": encode_incremental(fitted)}

    def _set_fit_state(self, state: PickleState) -> None:
        if "model" in state:
            self._fitted = state["model"]
        elif "incremental" in state:
            self._fitted = decode_incremental(state["incremental"])

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = True
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def has_frame_output(estimator: BaseEstimator) -> bool:
    """Return whether `set_output` converts the scores of ``estimator`` to a data frame."""
    requested = getattr(estimator, "_sklearn_output_config", {}).get("transform")
    return (requested or get_config()["transform_output"]) != "default"


def build_weighted_selection(weights: Any) -> Selection:
    """Return the selection of every column, with ``weights`` as the row weights."""
    return DEFAULT_SELECTION if weights is None else Selection(weights=weights)


def ensure_rereadable(source: Source) -> Source:
    """Return ``source``, cached if necessary so that a second pass can compute the scores."""
    return source if source.metadata.is_rereadable else source.with_cache()


def open_input(data: Any, selection: Selection = DEFAULT_SELECTION) -> Source:
    """Open any data that `eigenaxis.fit` or scikit-learn's ``check_array`` accepts."""
    try:
        return open_source(data, selection, False)
    except DataError:
        is_dask = hasattr(data, "__dask_graph__")
        converted = None if is_dask else _convert_with_sklearn(data, selection)
        if converted is None:
            raise
    return open_source(converted, selection, False)


def _has_string_names(names: Names | None) -> bool:
    return bool(names) and all(isinstance(name, str) for name in names or ())


def _convert_with_sklearn(data: Any, selection: Selection) -> Any:
    """Return ``data`` converted by scikit-learn's ``check_array``, or None if that rejects it.

    Numbers that are stored as text, categories or dates become floats. The column names are
    dropped, for matching by position, if only the fit or only the data has the names 0, 1, 2, ...
    """
    from sklearn.utils import check_array

    try:
        floats = check_array(data, dtype=[np.float64, np.float32], ensure_all_finite=False)
    except ValueError, TypeError:
        return None
    if (floats == _NAT_AS_FLOAT).any():
        floats = np.where(floats == _NAT_AS_FLOAT, np.nan, floats)
    names = getattr(data, "column_names", getattr(data, "columns", None))
    if names is None:
        return floats
    positions = list(range(len(names)))
    fitted_names = list(names if selection.columns is None else selection.columns)
    if positions in (list(names), fitted_names) and not set(fitted_names) <= set(names):
        return floats
    import pandas as pd

    index = data.index if isinstance(data, pd.DataFrame) else None
    return pd.DataFrame(floats, index, names, copy=False)


def _get_namespace_and_device(array: Any) -> tuple[Any, Any] | None:
    """Return an array's namespace and device, or None for a NumPy array or a non-array."""
    import array_api_compat as compat

    if not compat.is_array_api_obj(array) or compat.is_numpy_array(array):
        return None
    return compat.array_namespace(array), compat.device(array)
