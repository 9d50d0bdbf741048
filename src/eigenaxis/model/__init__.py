"""`Model`: the result of a fit, and its methods that take data."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast, overload

import numpy as np

from eigenaxis._typing import (
    ColumnValues,
    Count,
    Data,
    DataFrame,
    FilePath,
    FloatArray,
    MissingOption,
    NumPyData,
    PandasFrame,
    PolarsFrame,
    Series,
    Tensor,
    Vector,
    Weights,
    WhitenOption,
)
from eigenaxis.backends import is_sparse
from eigenaxis.backends.block import Array, Block, Names, NativeArray
from eigenaxis.backends.namespace import (
    copy_array,
    find_array_device,
    get_device,
    to_array,
    to_float64,
    use_device,
)
from eigenaxis.errors import DataError, Keyword, OptionError
from eigenaxis.io import Selection
from eigenaxis.linalg.operator import estimate_orthogonality_error
from eigenaxis.migrations import (
    PickleState,
    add_version,
    convert_model_arguments,
    set_public_module,
    upgrade_state,
)
from eigenaxis.model.certificate import SUPPLIED, Certificate
from eigenaxis.model.projection import Operation, Projection, attach_gradient
from eigenaxis.model.state import ModelState
from eigenaxis.preprocessing import require_column_count
from eigenaxis.runtime import limits, threads
from eigenaxis.solvers.options import Options, align_to_columns
from eigenaxis.solvers.scaling import Centre
from eigenaxis.sources import DEFAULT_SELECTION, open_source
from eigenaxis.sources.base import (
    FLOAT32,
    FLOAT64,
    Source,
    get_index,
    get_result_dtype,
    is_default_index,
)
from eigenaxis.validation import require_valid_option

if TYPE_CHECKING:
    from eigenaxis.plots import ModelPlots

__all__ = ["Certificate", "Model"]

# Up to this many elements, `transform` is faster than opening a source.
_MAX_FAST_PATH_ELEMENTS = 1 << 13

# Orthogonality tolerance of supplied components. It admits values rounded to four digits.
_SUPPLIED_TOLERANCE = 1e-3


@set_public_module
class Model(ModelState):
    """An immutable PCA: the components, their variances and an accuracy certificate.

    Create one with `eigenaxis.fit`, `eigenaxis.load` or `Model.from_components`. The constructor
    is not public.

    The properties `components`, `variances`, `variance_ratios`, `mean` and `scale` have the fitted
    data's precision and are on its device. The other arrays are read-only NumPy arrays.

    Attributes
    ----------
    deviations : ndarray of shape (k,)
        The standard deviation along each component, in float64. It is finite even where the
        variance overflows.
    total_deviation : float
        The square root of `total_variance`.
    n_samples : int
        The number of fitted rows, or 0 if it is unknown.
    weight : float
        The total weight of the fitted rows.
    options : Options
        The normalized options of the fit, with the names of `eigenaxis.fit`'s parameters.
    features : tuple or None
        The names of the fitted columns, if they had names.
    feature_ids : dict or None
        The id of each gene by name, if the fitted file had ids. New files are matched by id.
    certificate : Certificate
        The accuracy checks of the fit.
    centre : Centre
        The column statistics in float64: the mean as ``high + low``, and the standard deviations
        as ``spread``.
    preprocessor : Preprocessor or None
        The map from the input columns to the fitted columns: preprocessing steps, indicator
        encoding or allele matching.

    Examples
    --------
    >>> import eigenaxis as ea
    >>> model = ea.fit(ea.sample("usarrests"), 2, scale=True)
    >>> model.variance_ratios.round(3)
    array([0.62 , 0.247])
    >>> model.transform(ea.sample("usarrests")).shape
    (50, 2)
    """

    def __post_init__(self) -> None:
        if isinstance(self.centre, Centre):
            super().__post_init__()
        else:  # an unversioned pickle has called the constructor
            arguments = [getattr(self, field.name) for field in fields(self)]
            self.__setstate__(convert_model_arguments(arguments))

    def __getstate__(self) -> PickleState:
        from eigenaxis.model.serialization import encode_model

        return add_version(encode_model(self))

    def __setstate__(self, state: PickleState) -> None:
        from eigenaxis.model.serialization import decode_model

        vars(self).update(vars(decode_model(ModelState, upgrade_state("model", state))))

    @classmethod
    def from_components(
        cls,
        rows: Vector | Sequence[Vector],
        mean: ColumnValues | None = None,
        *,
        variances: Vector | None = None,
        total_variance: float | None = None,
        scale: ColumnValues | None = None,
        features: Sequence[Hashable] | None = None,
    ) -> Model:
        """Create a model from given components.

        Parameters
        ----------
        rows : array_like of shape (k, p)
            Orthonormal components. Their order, signs and device are preserved.
        mean : array_like of shape (p,), optional
            The value to subtract from each column. A Series or a mapping is matched by name.
        variances : array_like of shape (k,), optional
            The variance along each component. `t2` and whitening require it.
        total_variance : float, optional
            The sum of all p variances. If k < p, the variance ratios, imputation and the
            likelihood require it.
        scale : array_like of shape (p,), optional
            The divisor of each centred column. A Series or a mapping is matched by name.
        features : sequence, optional
            The column names. The default is the columns of ``rows``, if it is a pandas frame.

        Returns
        -------
        Model
            Its certificate is not ``ok``, because no data was checked. See `verify`.

        Examples
        --------
        >>> import eigenaxis as ea
        >>> ea.Model.from_components([[0.6, 0.8]]).transform([[5.0, 0.0]])
        array([[3.]])
        """
        if hasattr(rows, "columns") and get_index(rows) is not None:
            if features is not None and set(features) == set(rows.columns):
                rows = cast(DataFrame, rows)[list(features)]
            elif features is None and not is_default_index(rows.columns):
                features = list(rows.columns)
        device = find_array_device(rows)
        array = np.atleast_2d(to_array(rows))
        if array.ndim != 2 or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise OptionError("`rows` must be a matrix of finite numbers, one component per row.")
        directions = np.array(array, get_result_dtype(array.dtype), order="C")
        component_count, column_count = directions.shape
        orthogonality = estimate_orthogonality_error(directions)
        if orthogonality > _SUPPLIED_TOLERANCE:
            raise OptionError(
                f"`rows` must be orthonormal, got an error of {orthogonality:.2g}. "
                "Orthonormalize them, for example with numpy.linalg.qr(rows.T)[0].T."
            )
        if features is not None and len(set(features)) != column_count:
            raise OptionError(
                f"`features` must have {column_count} unique names, got {len(set(features))}."
            )
        names = None if features is None else tuple(features)
        mean, scale = (
            align_to_columns(name, values, names, column_count)
            if hasattr(values, "items")
            else values
            for name, values in (("mean", mean), ("scale", scale))
        )
        variances = _validate_vector(
            "variances", variances, component_count, math.nan, min_value=0.0
        )
        spread = _validate_vector(
            "scale", scale, column_count, math.nan, min_value=np.finfo(float).tiny
        )
        unknown = np.full(component_count, np.nan)
        reason, failures = "no data has been seen", ("not checked: call verify(data)",)
        return cls(
            directions,
            np.sqrt(variances),
            math.sqrt(_resolve_total_variance(variances, total_variance, column_count)),
            Centre(
                _validate_vector("mean", mean, column_count, 0.0), np.zeros(column_count), spread
            ),
            0,
            0.0,
            Options(component_count, center=mean is not None, scale=scale is not None),
            names,
            Certificate(SUPPLIED, reason, 0, unknown, unknown, orthogonality, failures),
            device.convert_result if device else None,
        )

    def truncate(self, n_components: Count) -> Model:
        """Return the model of the leading components.

        Parameters
        ----------
        n_components : int
            The number of components to retain, at most `n_components`.

        Returns
        -------
        Model
            The variance ratios and certificate entries of those components are unchanged.
        """
        options, max_count = replace(self.options, n_components=n_components), self.n_components
        count = options.n_components
        is_valid = isinstance(count, int) and count <= max_count
        require_valid_option(is_valid, "n_components", n_components, f"an integer <= {max_count}")
        retained, certificate = slice(count), self.certificate
        with use_device(get_device(self._stored_directions)):
            directions = copy_array(self._stored_directions[retained])
        return replace(
            self,
            _stored_directions=directions,
            deviations=self.deviations[retained],
            options=options,
            certificate=replace(
                certificate,
                residuals=certificate.residuals[retained],
                variance_errors=certificate.variance_errors[retained],
            ),
        )

    def with_options(
        self, *, whiten: WhitenOption | None = None, missing: MissingOption | None = None
    ) -> Model:
        """Return the same components with different options for new rows.

        Parameters
        ----------
        whiten : bool or "zca", optional
            As in `eigenaxis.fit`. None leaves it unchanged.
        missing : {"error", "drop", "impute", "mean", "half-min"}, optional
            As in `eigenaxis.fit`. None leaves it unchanged. Changing it to ``"mean"`` or
            ``"half-min"`` requires a new fit.

        Returns
        -------
        Model
        """
        if missing in ("mean", "half-min") and missing != self.options.missing:
            raise OptionError(
                Keyword("missing", missing),
                " requires column statistics that this model's fit did not compute. "
                "Fit again with it, or pass ",
                Keyword("missing", "impute"),
                ".",
            )
        if missing == "impute" and missing != self.options.missing:
            self._require_variances('missing="impute"')
        options = replace(
            self.options,
            whiten=self.options.whiten if whiten is None else whiten,
            missing=self.options.missing if missing is None else missing,
        )
        return self if options == self.options else replace(self, options=options)

    @overload
    def transform[T: PandasFrame | PolarsFrame[Any]](self, data: T) -> T: ...
    @overload
    def transform(self, data: NumPyData) -> FloatArray: ...
    @overload
    def transform[T: Tensor](self, data: T) -> T: ...
    @overload
    def transform(self, data: Data) -> Any: ...
    def transform(self, data: Any) -> Any:
        """Project rows onto the components.

        Parameters
        ----------
        data : array_like, data frame, path or iterable of batches
            The rows, in any container that `eigenaxis.fit` accepts. Named columns are matched by
            name. A vector or a pandas Series is a single row.

        Returns
        -------
        array or data frame of shape (n, k)
            The scores, whitened if the model whitens. With ``whiten="zca"`` there are p columns.
            A frame gives a frame of its library, a tensor gives a tensor on its device, and a Dask
            collection gives a lazy one. Other inputs give a NumPy array.

        Examples
        --------
        >>> import eigenaxis as ea
        >>> model = ea.fit([[0.0, 0.0], [6.0, 8.0]], 1)
        >>> model.transform([[6.0, 8.0], [3.0, 4.0]]).round(6)
        array([[5.],
               [0.]])
        """
        if self._to_device:
            self._require_unmodified()
        if (
            type(data) is np.ndarray
            and data.size <= _MAX_FAST_PATH_ELEMENTS
            and self.preprocessor is None
            and data.shape[1:] == self._stored_directions.shape[1:]
            and (data.dtype is FLOAT64 or data.dtype is FLOAT32)
            and math.isfinite(np.vdot(data, data))
        ):
            if self._has_unknown_mean:
                from eigenaxis.model.verification import require_standardized

                require_standardized(self, data)
            return self._projection.compute_small_scores(data).astype(data.dtype, copy=False)
        if _is_one_row(data):
            return _get_first_row(self.transform(_as_table(data)))
        if (
            self._can_use_sparse_product(data)
            and (scores := self._projection.compute_sparse_scores(data)) is not None
        ):
            return scores
        return self._collect_product(
            Projection.compute_scores, self._open_input(data), self.score_names
        )

    @overload
    def inverse_transform[T: PandasFrame | PolarsFrame[Any]](self, scores: T) -> T: ...
    @overload
    def inverse_transform(self, scores: NumPyData) -> FloatArray: ...
    @overload
    def inverse_transform[T: Tensor](self, scores: T) -> T: ...
    @overload
    def inverse_transform(self, scores: Data) -> Any: ...
    def inverse_transform(self, scores: Data) -> Any:
        """Map scores back to the fitted columns.

        Whitening, scaling and centring are inverted. Preprocessing is not, so the result is in the
        units of the last preprocessing step.

        Parameters
        ----------
        scores : array_like or data frame of shape (n, k)
            Scores as `transform` returns them. Named columns are matched by name.

        Returns
        -------
        array or data frame of shape (n, p)
            The rows with these scores and zero residual, in a container as in `transform`.
        """
        self._require_unmodified()
        if _is_one_row(scores):
            return _get_first_row(self.inverse_transform(_as_table(scores)))
        source = open_scores(scores, self.score_names)
        if source.metadata.column_count != len(self.score_names):
            raise DataError(
                f"`scores` must have {len(self.score_names)} columns, one for each component, "
                f"got {source.metadata.column_count}."
            )
        return self._collect_product(Projection.inverse_transform, source, self.column_names)

    @overload
    def reconstruct[T: PandasFrame | PolarsFrame[Any]](self, data: T) -> T: ...
    @overload
    def reconstruct(self, data: NumPyData) -> FloatArray: ...
    @overload
    def reconstruct[T: Tensor](self, data: T) -> T: ...
    @overload
    def reconstruct(self, data: Data) -> Any: ...
    def reconstruct(self, data: Data) -> Any:
        """Approximate rows by their projections onto the components.

        Parameters
        ----------
        data : array_like, data frame, path or iterable of batches
            The rows, as in `transform`.

        Returns
        -------
        array or data frame of shape (n, p)
            ``inverse_transform(transform(data))``, computed in one pass.
        """
        return self._collect_rows(Projection.reconstruct, data, self.column_names)

    @overload
    def q(self, data: PandasFrame) -> Series: ...
    @overload
    def q[S](self, data: PolarsFrame[S]) -> S: ...
    @overload
    def q(self, data: NumPyData) -> FloatArray: ...
    @overload
    def q[T: Tensor](self, data: T) -> T: ...
    @overload
    def q(self, data: Data) -> Any: ...
    def q(self, data: Data) -> Any:
        """Compute the Q statistic: each row's squared reconstruction error.

        Parameters
        ----------
        data : array_like, data frame, path or iterable of batches
            The rows, as in `transform`.

        Returns
        -------
        array or series of shape (n,)
            The squared norms of the residuals, in scaled units if the model scales.
        """
        return self._collect_rows(Projection.compute_q, data, "q")

    @overload
    def t2(self, data: PandasFrame) -> Series: ...
    @overload
    def t2[S](self, data: PolarsFrame[S]) -> S: ...
    @overload
    def t2(self, data: NumPyData) -> FloatArray: ...
    @overload
    def t2[T: Tensor](self, data: T) -> T: ...
    @overload
    def t2(self, data: Data) -> Any: ...
    def t2(self, data: Data) -> Any:
        """Compute Hotelling's T² statistic: each row's sum of squared standardized scores.

        Parameters
        ----------
        data : array_like, data frame, path or iterable of batches
            The rows, as in `transform`.

        Returns
        -------
        array or series of shape (n,)
            Null components do not contribute.
        """
        return self._collect_rows(Projection.compute_t2, data, "t2")

    def verify(self, data: Data, weights: Weights | None = None) -> Certificate:
        """Check that the model is the PCA of ``data``, independently of its own certificate.

        Parameters
        ----------
        data : array_like, data frame, path or iterable of batches
            The rows, as in `transform`. For a model of a covariance matrix, that matrix.
        weights : array_like or str, optional
            The frequency weight of each row, or the name of the column that holds the weights.

        Returns
        -------
        Certificate
            It is ``ok`` only if the mean and scale are the data's, and the components are
            orthonormal eigenvectors of its covariance matrix with the largest eigenvalues.

        Examples
        --------
        >>> import eigenaxis as ea
        >>> model = ea.fit([[2.0, 1.0], [4.0, 5.0], [6.0, 3.0]], 1)
        >>> model.verify([[2.0, 1.0], [4.0, 5.0], [6.0, 3.0]]).ok
        True
        >>> model.verify([[2.0, 1.0], [4.0, 5.0], [6.0, 9.0]]).ok
        False
        """
        from eigenaxis.model.verification import verify_model

        options, selection = self._refit_options, Selection(weights=weights)
        if not self.options.matrix:
            return verify_model(replace(self, options=options), self._open_input(data, selection))
        from eigenaxis.solvers.input_matrices import CovarianceMatrix, is_correlation

        source = open_source(data, self._build_selection(replace(selection, labels=True)))
        require_column_count(source, self.n_features)
        if source.metadata.is_weighted:
            raise OptionError(
                "A covariance matrix has no rows. Leave out ", Keyword("weights"), "."
            )
        matrix, spread = CovarianceMatrix.from_source(source), self.centre.spread
        # A matrix cannot verify `mean`, and a correlation matrix cannot verify `std`.
        if options.is_standardized and is_correlation(matrix.values.diagonal()):
            spread = np.sqrt(matrix.values.diagonal())
        centre = replace(self.centre, high=np.zeros(self.n_features), spread=spread)
        options = replace(options, center=False, ddof=0, missing="error")
        return verify_model(replace(self, centre=centre, options=options), matrix.to_row_source())

    def save(self, path: FilePath) -> None:
        """Write the model to an ``.npz`` file, which `eigenaxis.load` reads.

        Parameters
        ----------
        path : str or path-like
            The file to create or replace, atomically. No suffix is added.
        """
        from eigenaxis.model.serialization import save_model

        self._require_unmodified()
        save_model(self, path)

    def to_onnx(self, path: FilePath) -> None:
        """Write `transform` as an ONNX graph from ``X`` to ``scores``.

        This requires the ``onnx`` extra.

        Parameters
        ----------
        path : str or path-like
            The file to create or replace, atomically.
        """
        from eigenaxis.model.onnx import write_onnx

        self._require_unmodified()
        write_onnx(self, path)

    @property
    def plot(self) -> ModelPlots:
        """The plots that require no data, such as ``model.plot.scree()``."""
        from eigenaxis.plots import ModelPlots

        return ModelPlots(self)

    def _require_variances(self, operation: str) -> None:
        """Raise if supplied components lack their variances or the variance outside their span."""
        if np.isnan(self.deviations).any() or math.isnan(self._projection.noise_deviation):
            raise OptionError(
                f"{operation} needs the variance in every direction. Pass variances= and "
                "total_variance= to Model.from_components."
            )

    def _can_use_sparse_product(self, data: Any) -> bool:
        """Return whether ``data`` is a sparse matrix that `transform` can multiply as stored."""
        if not is_sparse(data) or data.format not in ("csr", "csc") or self.preprocessor:
            return False
        max_bytes = limits.get_memory_limit() / (2 + threads.get_thread_count())
        return (
            not self._has_unknown_mean  # `_open_input` must check that the rows are centred
            and 8.0 * data.shape[0] * self.n_components < max_bytes
            and data.shape[1:] == (self.n_features,)
            and data.dtype in (FLOAT32, FLOAT64)
        )

    def _build_selection(self, selection: Selection = DEFAULT_SELECTION) -> Selection:
        """Return ``selection`` with its columns replaced by the model's input columns."""
        if self.feature_ids:
            selection = replace(selection, feature_ids=self.feature_ids)
        if self.preprocessor:
            return self.preprocessor.update_selection(selection)
        if self.features is None and selection is DEFAULT_SELECTION:
            return selection
        return replace(selection, columns=self.features)

    def _open_input(
        self, data: Any, selection: Selection | None = None, as_frame: bool = True
    ) -> Source:
        """Return ``data`` as a source of the fitted columns, in order, after any preprocessing.

        ``data`` may be a source that was opened with `_build_selection`, or an earlier result.
        """
        source = open_source(data, self._build_selection(selection or DEFAULT_SELECTION), as_frame)
        if self.preprocessor and not source.metadata.is_preprocessed:
            return self.preprocessor.apply(source, self.options.missing)
        require_column_count(source, self.n_features)
        if self._has_unknown_mean:
            from eigenaxis.model.verification import check_standardized

            return check_standardized(self, source)
        return source

    def _collect_product(self, operation: Operation, source: Source, names: Names) -> Any:
        """Apply an operation that is one matrix product to ``source``, without copying an array."""
        dtype, options = source.metadata.precision, self.options
        function = self._bind_operation(operation, source)
        # Imputation and ZCA allocate temporaries, whose size is bounded only by blocking.
        if options.fills_missing or options.whiten == "zca":
            result = source.collect_rows(function, names, dtype)
        else:
            result = source.collect_product_rows(function, names, dtype)
        return self._with_gradient(result, operation, source)

    def _collect_rows(self, operation: Operation, data: Any, names: Names | str) -> Any:
        """Apply ``operation`` to each block of ``data``. A string ``names`` names a 1D result."""
        self._require_unmodified()
        if _is_one_row(data):
            return _get_first_row(self._collect_rows(operation, _as_table(data), names))
        source = self._open_input(data)
        result = source.collect_rows(
            self._bind_operation(operation, source), names, source.metadata.precision
        )
        return self._with_gradient(result, operation, source)

    def _bind_operation(
        self, operation: Operation, source: Source
    ) -> Callable[[Block], NativeArray]:
        """Bind ``operation`` to the projection for the device of ``source``, and to its dtype."""
        dtype = source.metadata.precision
        if source.metadata.device is None:
            return partial(operation, self._projection, dtype=dtype)
        # With `device=`, host rows are uploaded only for the fit, so a block may be on the host.
        return lambda block: operation(self._get_projection(block.device), block, dtype)

    def _with_gradient(self, result: Any, operation: Operation, source: Source) -> Any:
        """Connect ``result`` to autograd, if the input requires a gradient."""
        metadata = source.metadata
        if metadata.tracked_tensor is None:
            return result
        if factors := self._get_projection(metadata.device).list_jacobian_factors(operation):
            return attach_gradient(result, metadata, self.options.fills_missing, factors)
        return result

    def __repr__(self) -> str:
        from eigenaxis.model.summary import format_text

        return format_text(self)

    def _repr_html_(self) -> str:
        from eigenaxis.model.summary import format_html

        return format_html(self)


def open_scores(scores: Any, *name_options: Names, as_frame: bool = True) -> Source:
    """Open ``scores``, ordered by the first of ``name_options`` that overlaps its column names."""
    source = open_source(scores, as_frame=as_frame)
    features = source.metadata.features or ()
    for names in name_options:
        if features != names and not set(names).isdisjoint(features):
            return open_source(scores, Selection(columns=names), as_frame)
    return source


def _is_one_row(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], int | float | np.number)
    return getattr(data, "ndim", None) == 1 and (
        isinstance(data, np.ndarray) or hasattr(data, "iloc") or find_array_device(data) is not None
    )


def _as_table(row: Any) -> Any:
    """Return a vector as a table of one row. The index of a pandas Series names the columns."""
    if hasattr(row, "iloc"):
        return row.to_frame().T.infer_objects()
    return (np.asanyarray(row) if find_array_device(row) is None else row)[None, :]


def _get_first_row(table: Any) -> Any:
    if find_array_device(table) is not None:
        return table[0, ...]  # the array API requires an index for each axis
    return table.iloc[0] if hasattr(table, "iloc") else table[0]


def _validate_vector(
    name: str, argument: Any, size: int, default: float, min_value: float = -math.inf
) -> Array:
    if argument is None:
        return np.full(size, default)
    values = to_float64(argument).copy()
    if values.shape != (size,) or not (np.isfinite(values) & (values >= min_value)).all():
        constraint = "finite" if min_value < 0 else "positive" if min_value else "non-negative"
        raise OptionError(
            f"`{name}` must be {size} {constraint} numbers, got an array of shape {values.shape}."
        )
    return values


def _resolve_total_variance(variances: Array, total: float | None, column_count: int) -> float:
    """Return the total variance of supplied components, or NaN if it is unknown."""
    explained = float(variances.sum())
    if total is None:
        return explained if len(variances) == column_count and explained > 0 else math.nan
    # Supplied variances may be rounded, so their sum may slightly exceed the total.
    is_valid = 0 < total < math.inf and not explained > total * (1 + _SUPPLIED_TOLERANCE)
    require_valid_option(
        is_valid, "total_variance", total, "a positive number that is at least sum(variances)"
    )
    return total
