"""A replacement for scikit-learn's ``KernelPCA``."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, Self, overload

import numpy as np
from narwhals.dependencies import is_pandas_dataframe, is_polars_dataframe, is_polars_lazyframe
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from eigenaxis._typing import (
    Count,
    Data,
    EigenSolverOption,
    FloatArray,
    IteratedPower,
    KernelName,
    Tensor,
)
from eigenaxis.backends import is_sparse
from eigenaxis.backends.block import Array
from eigenaxis.backends.namespace import find_array_device, is_gradient_tracked, to_array
from eigenaxis.errors import DataError, OptionError, format_names
from eigenaxis.estimators.base import (
    ClassNamePrefixFeaturesOutMixin,
    HostData,
    InvalidParameterError,
    NameArray,
    RandomState,
    TransformerMixin,
    VersionedEstimator,
    has_frame_output,
)
from eigenaxis.methods.embedding import (
    Embedding,
    LinearKernel,
    compute_embedding,
    decode_embedding,
    encode_embedding,
    normalize_if_cosine,
)
from eigenaxis.migrations import PickleState, set_public_module
from eigenaxis.model import Certificate
from eigenaxis.runtime import limits, threads
from eigenaxis.solvers.input_matrices import AsymmetryError, PrecomputedMatrix
from eigenaxis.solvers.kernel_functions import (
    CallableKernel,
    GaussianKernel,
    InnerProductKernel,
    Kernel,
)
from eigenaxis.sources.base import FLOAT32
from eigenaxis.validation import (
    BOOLEAN,
    FINITE,
    NON_NEGATIVE,
    NONE,
    POSITIVE_INTEGER,
    allow_choices,
    allow_if,
    allow_integers,
    validate_attributes,
)

_CONSTRAINTS = {
    "n_components": POSITIVE_INTEGER | NONE,
    "kernel": allow_choices(KernelName) | allow_if("a function of two rows", callable),
    "gamma": NONE | NON_NEGATIVE,
    "degree": NON_NEGATIVE,
    "coef0": FINITE,
    "kernel_params": allow_if("a dict", lambda value: isinstance(value, dict)) | NONE,
    "alpha": NON_NEGATIVE,
    "fit_inverse_transform": BOOLEAN,
    "eigen_solver": allow_choices(EigenSolverOption),
    "tol": NON_NEGATIVE,
    "max_iter": POSITIVE_INTEGER | NONE,
    "iterated_power": allow_integers(0) | allow_choices(IteratedPower),
    "remove_zero_eig": BOOLEAN,
    "copy_X": BOOLEAN,
}
# Each kernel parameter's default, and the kernels that use it.
_KERNEL_PARAMETERS = {
    "gamma": (None, ("poly", "rbf", "sigmoid")),
    "degree": (3, ("poly",)),
    "coef0": (1, ("poly", "sigmoid")),
    "kernel_params": (None, ("callable",)),
}
_VALIDATION_OPTIONS = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}


@set_public_module
class KernelPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, VersionedEstimator):
    """Exact, certified kernel PCA, as a replacement for scikit-learn's ``KernelPCA``.

    It stores at most one triangle of the kernel matrix, and recomputes the part that does not fit
    in memory. The linear and cosine kernels need no kernel matrix.

    Parameters
    ----------
    n_components : int or None, default None
        None keeps every component with a positive eigenvalue.
    kernel : {"linear", "poly", "rbf", "sigmoid", "cosine", "precomputed"} or callable
        A callable takes two rows and returns a number. The default is ``"linear"``.
    gamma, degree, coef0 : float
        The parameters of the kernel. ``gamma`` defaults to 1 / n_features.
    kernel_params : dict, optional
        Keyword arguments for a callable kernel.
    alpha : float, default 1.0
        The ridge penalty of the inverse transform.
    fit_inverse_transform : bool, default False
        Fit `inverse_transform` by kernel ridge regression, which stores an n×n matrix.
    remove_zero_eig : bool, default False
        Drop the components whose eigenvalue is 0.
    copy_X : bool, default True
        Store a copy of the fitted rows, instead of a reference to the caller's array.
    eigen_solver, tol, max_iter, iterated_power, random_state, n_jobs
        Accepted for compatibility with scikit-learn. They do not affect the result.

    Attributes
    ----------
    eigenvalues_ : ndarray of shape (n_components,)
        The eigenvalues of the centred kernel matrix, in decreasing order.
    eigenvectors_ : ndarray of shape (n_samples, n_components)
    certificate_ : Certificate
        Its ``variance_errors`` bound the errors of the eigenvalues.
    X_fit_, X_transformed_fit_, dual_coef_, gamma_, n_features_in_, feature_names_in_
        As in scikit-learn.

    References
    ----------
    Schölkopf, B., Smola, A. and Müller, K.-R. (1997). Kernel principal component analysis.
    *International Conference on Artificial Neural Networks*.

    Bakır, G. H., Weston, J. and Schölkopf, B. (2004). Learning to find pre-images.
    *Advances in Neural Information Processing Systems*, 16, 449–456.

    Examples
    --------
    >>> from eigenaxis import KernelPCA
    >>> KernelPCA(1, kernel="rbf").fit([[0.0], [1.0]]).eigenvalues_.round(6)
    array([0.632121])
    """

    eigenvalues_: FloatArray
    eigenvectors_: FloatArray
    certificate_: Certificate
    X_fit_: Any
    X_transformed_fit_: FloatArray
    dual_coef_: FloatArray
    gamma_: float
    n_features_in_: int
    feature_names_in_: NameArray
    _column_labels: list[Any] | None = None

    def __init__(
        self,
        n_components: Count | None = None,
        *,
        kernel: KernelName | Callable[..., float] = "linear",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        alpha: float = 1.0,
        fit_inverse_transform: bool = False,
        eigen_solver: EigenSolverOption = "auto",
        tol: float = 0,
        max_iter: int | None = None,
        iterated_power: IteratedPower = "auto",
        remove_zero_eig: bool = False,
        random_state: RandomState = None,
        copy_X: bool = True,
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.alpha = alpha
        self.fit_inverse_transform = fit_inverse_transform
        self.eigen_solver = eigen_solver
        self.tol = tol
        self.max_iter = max_iter
        self.iterated_power = iterated_power
        self.remove_zero_eig = remove_zero_eig
        self.random_state = random_state
        self.copy_X = copy_X
        self.n_jobs = n_jobs

    def fit(self, X: Data, y: object = None) -> Self:
        """Compute the leading eigenpairs of the centred kernel matrix.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)
            The rows, or with ``kernel="precomputed"`` their n×n kernel matrix.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.
        """
        validate_attributes(self, _CONSTRAINTS, InvalidParameterError)
        if self.fit_inverse_transform and self.kernel == "precomputed":
            raise OptionError("Cannot fit_inverse_transform with a precomputed kernel.")
        self._warn_on_unused_parameters()
        self._column_labels = _get_column_labels(X)
        rows = validate_data(self, _to_host_rows(X), copy=self.copy_X, **_VALIDATION_OPTIONS)
        row_count, column_count = rows.shape
        if self.fit_inverse_transform:
            job = f"The inverse transform of {row_count:,} rows"
            limits.require_memory(9.0 * row_count * row_count, job, "Fit a sample of the rows.")
        self.gamma_ = 1 / column_count if self.gamma is None else self.gamma

        with self._limit_threads():
            embedding = self._solve(rows, int(min(self.n_components or row_count, row_count)))
        component_count = len(embedding.eigenvalues)
        if self.remove_zero_eig or self.n_components is None:
            component_count = int(np.count_nonzero(embedding.eigenvalues))
        self._embedding = embedding.truncate(component_count)
        self.eigenvalues_ = self._embedding.eigenvalues.astype(rows.dtype)
        self.eigenvectors_ = self._embedding.eigenvectors.astype(rows.dtype, copy=False)
        self.certificate_ = self._embedding.certificate
        self.X_fit_ = rows
        if self.fit_inverse_transform:
            self._fit_inverse(rows)
        return self

    @overload
    def fit_transform(self, X: HostData, y: object = None) -> FloatArray: ...
    @overload
    def fit_transform[T: Tensor](self, X: T, y: object = None) -> T: ...
    @overload
    def fit_transform(self, X: Data, y: object = None) -> Any: ...
    def fit_transform(self, X: Any, y: object = None) -> Any:
        """Fit the components, and return the scores of ``X``, which are the scaled eigenvectors.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)
            The rows, or with ``kernel="precomputed"`` their n×n kernel matrix.
        y : None
            Ignored.

        Returns
        -------
        array of shape (n_samples, n_components)
            A NumPy array, unless ``X`` is a tensor or `set_output` selects a frame.
        """
        scores = self.fit(X)._embedding.coordinates.astype(self.X_fit_.dtype, copy=False)
        return scores if has_frame_output(self) else _move_result(scores, X)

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
            The rows, or with ``kernel="precomputed"`` their kernel with the fitted rows.

        Returns
        -------
        array of shape (n_samples, n_components)
            A NumPy array, unless ``X`` is a tensor or `set_output` selects a frame.
        """
        check_is_fitted(self)
        _require_column_order(X, self._column_labels)
        rows = validate_data(self, _to_host_rows(X), reset=False, **_VALIDATION_OPTIONS)
        scores = self._project_rows(rows)
        return scores if has_frame_output(self) else _move_result(scores, X)

    @overload
    def inverse_transform(self, X: HostData) -> FloatArray: ...
    @overload
    def inverse_transform[T: Tensor](self, X: T) -> T: ...
    @overload
    def inverse_transform(self, X: Data) -> Any: ...
    def inverse_transform(self, X: Any) -> Any:
        """Estimate rows from their scores. It requires ``fit_inverse_transform=True``.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_components)
            Scores, as `transform` returns them.

        Returns
        -------
        array of shape (n_samples, n_features_in_)
            The predictions of the kernel ridge regression.
        """
        if not (self.fit_inverse_transform and hasattr(self, "dual_coef_")):
            raise NotFittedError(
                "The inverse transform was not learned. Fit with fit_inverse_transform=True."
            )
        _require_column_order(X, list(self.get_feature_names_out()))
        original, X = X, check_array(_to_host_rows(X), dtype=_VALIDATION_OPTIONS["dtype"])
        if X.shape[1] != len(self.eigenvalues_):
            raise DataError(
                f"The scores have {X.shape[1]} columns, and the fit has "
                f"{len(self.eigenvalues_)} components. Give one column for each."
            )
        matrix = self._inverse_kernel.build_matrix(normalize_if_cosine(X, self.kernel == "cosine"))
        with self._limit_threads():
            rows = matrix.multiply(np.ascontiguousarray(self._dual_coefficients)).astype(
                X.dtype, copy=False
            )
        return _move_result(rows, original)

    def onnx_converter(self) -> Callable[..., None]:
        """Return the converter for skl2onnx, which calls this method.

        Returns
        -------
        callable
            Adds `transform` to an ONNX graph.
        """
        from eigenaxis.estimators.onnx import add_kernel_transform

        return partial(add_kernel_transform, self._kernel, self._embedding)

    def _warn_on_unused_parameters(self) -> None:
        """Warn instead of raising, since a grid search combines each kernel with each parameter."""
        kernel = "callable" if callable(self.kernel) else self.kernel
        for name, (default, kernels) in _KERNEL_PARAMETERS.items():
            if kernel not in kernels and getattr(self, name) not in (default, {}):
                warnings.warn(f"{name} has no effect with kernel={self.kernel!r}.", stacklevel=3)
        if self.alpha != 1 and not self.fit_inverse_transform:
            warnings.warn("alpha has no effect without fit_inverse_transform=True.", stacklevel=3)

    def _solve(self, X: Any, component_count: int) -> Embedding:
        self._kernel: Kernel | LinearKernel | None = None
        if self.kernel == "precomputed":
            embedding = _solve_precomputed(X, component_count)
        elif self.kernel in ("linear", "cosine"):
            requested = component_count if self.n_components else min(X.shape)
            self._kernel, embedding = LinearKernel.fit(X, requested, self.kernel == "cosine")
        else:
            self._kernel = self._build_kernel(X, centred=True)
            embedding = compute_embedding(self._kernel.build_matrix(), component_count, X.dtype)[0]
        # scikit-learn's tolerances for a negative eigenvalue that is due to rounding.
        relative, absolute = (5e-3, 1e-6) if X.dtype == FLOAT32 else (1e-5, 1e-10)
        eigenvalues, min_eigenvalue = embedding.eigenvalues, embedding.min_eigenvalue
        if min_eigenvalue < -max(relative * eigenvalues[0], absolute):
            raise DataError(
                f"There are significant negative eigenvalues, down to {min_eigenvalue:.3g}: the "
                "kernel is not positive semidefinite on these rows. Ask for at most "
                f"{np.count_nonzero(eigenvalues):,} components, or change the kernel."
            )
        return embedding

    def _build_kernel(self, rows: Any, centred: bool) -> Kernel:
        if callable(self.kernel):
            from sklearn.metrics.pairwise import pairwise_kernels

            parameters = self.kernel_params or {}
            return CallableKernel(rows, partial(pairwise_kernels, metric=self.kernel, **parameters))
        if self.kernel == "rbf":
            return GaussianKernel(rows, self.gamma_, centred)
        if self.kernel in ("linear", "cosine"):
            return InnerProductKernel(rows, 1.0, 0.0, 1)
        degree = self.degree if self.kernel == "poly" else None
        return InnerProductKernel(rows, self.gamma_, self.coef0, degree)

    def _limit_threads(self) -> AbstractContextManager[None]:
        """Run a callable kernel on the calling thread only, since it may not be thread-safe."""
        return threads.run_serially() if callable(self.kernel) else nullcontext()

    def _project_rows(self, X: Any) -> Array:
        kernel = self._kernel
        if isinstance(kernel, LinearKernel):
            return kernel.compute_scores(X)[:, : len(self.eigenvalues_)]
        matrix = (
            kernel.build_matrix(X)
            if kernel
            else PrecomputedMatrix(X, is_square=False).to_kernel_matrix()
        )
        with self._limit_threads():
            return self._embedding.project(matrix).astype(X.dtype, copy=False)

    def _fit_inverse(self, X: Any) -> None:
        from scipy.linalg import cho_factor, cho_solve

        scores = self._embedding.coordinates
        normalized = normalize_if_cosine(scores, self.kernel == "cosine")
        self._inverse_kernel = self._build_kernel(normalized, centred=False)
        with self._limit_threads():
            matrix = self._inverse_kernel.build_matrix().to_dense()
        matrix.flat[:: len(matrix) + 1] += self.alpha
        try:
            factor = cho_factor(matrix.T, overwrite_a=True)
        except np.linalg.LinAlgError:
            raise OptionError(
                f"alpha={self.alpha} is too small: the regularized kernel matrix of the scores is "
                "not positive definite, so there is no inverse transform. Pass a larger alpha."
            ) from None
        self._dual_coefficients = cho_solve(
            factor, X.toarray() if is_sparse(X) else X, check_finite=False
        )
        self.dual_coef_ = self._dual_coefficients.astype(X.dtype, copy=False)
        self.X_transformed_fit_ = scores.astype(X.dtype, copy=False)

    @property
    def _n_features_out(self) -> int:
        return len(self.eigenvalues_)

    def _pop_fit_state(self) -> PickleState:
        # A fit that raised may have set only some of these attributes.
        state: PickleState = {"column_labels": self._column_labels}
        with suppress(AttributeError):
            del self._column_labels
        if hasattr(self, "_kernel"):
            state["kernel"] = None if self._kernel is None else _encode_kernel(self._kernel)
            del self._kernel
        if hasattr(self, "_embedding"):
            state["embedding"] = encode_embedding(self._embedding)
            del self._embedding
        if hasattr(self, "_inverse_kernel"):
            state["inverse_kernel"] = _encode_kernel(self._inverse_kernel)
            del self._inverse_kernel
        if hasattr(self, "_dual_coefficients"):
            state["dual_coefficients"] = self._dual_coefficients
            del self._dual_coefficients
        return state

    def _set_fit_state(self, state: PickleState) -> None:
        if column_labels := state.get("column_labels"):
            self._column_labels = column_labels
        if "kernel" in state:
            self._kernel = state["kernel"] and _decode_kernel(state["kernel"])
        if "embedding" in state:
            self._embedding = decode_embedding(state["embedding"])
        if "inverse_kernel" in state:
            self._inverse_kernel = _decode_kernel(state["inverse_kernel"])
        if "dual_coefficients" in state:
            self._dual_coefficients = state["dual_coefficients"]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "X_fit_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _encode_kernel(kernel: Kernel | LinearKernel) -> PickleState:
    """Return the kind of a kernel and the arguments of its constructor."""
    if isinstance(kernel, LinearKernel):
        kind = "cosine" if kernel.cosine else "linear"
        return {"kind": kind, "model": kernel.model, "signs": kernel.signs}
    state: PickleState = {"rows": kernel.training_rows}
    if isinstance(kernel, InnerProductKernel):
        parameters = {"gamma": kernel.gamma, "offset": kernel.offset, "degree": kernel.degree}
        return state | {"kind": "inner_product", **parameters}
    if isinstance(kernel, GaussianKernel):
        uses_expm1 = kernel.function is np.expm1
        return state | {"kind": "gaussian", "gamma": kernel.gamma, "expm1": uses_expm1}
    assert isinstance(kernel, CallableKernel)
    return state | {"kind": "callable", "function": kernel.function}


def _decode_kernel(state: PickleState) -> Any:
    """Invert `_encode_kernel`."""
    match state["kind"]:
        case "linear" | "cosine":
            return LinearKernel(state["model"], state["signs"], state["kind"] == "cosine")
        case "inner_product":
            return InnerProductKernel(
                state["rows"], state["gamma"], state["offset"], state["degree"]
            )
        case "gaussian":
            return GaussianKernel(state["rows"], state["gamma"], state["expm1"])
    return CallableKernel(state["rows"], state["function"])


def _to_host_rows(X: Any) -> Any:
    """Return ``X`` on the host, in a dtype that scikit-learn accepts. float16 becomes float32."""
    if is_polars_dataframe(X):
        import polars as pl

        return X.cast({pl.Int128: pl.Float64, pl.UInt128: pl.Float64})  # NumPy lacks these types
    X = X if find_array_device(X) is None else to_array(X)
    dtypes = set(X.dtypes) if is_pandas_dataframe(X) else {getattr(X, "dtype", None)}
    return X.astype(np.float32) if dtypes == {np.dtype(np.float16)} else X


def _move_result(result: Array, like: Any) -> Any:
    """Return ``result`` in the array library of ``like``, and on its device."""
    if is_gradient_tracked(like):
        raise OptionError(
            "The tensor requires a gradient, and KernelPCA is not differentiable. "
            "Pass tensor.detach(), or call this under torch.no_grad()."
        )
    owner = find_array_device(like)
    return result if owner is None else owner.convert_result(result)


def _get_column_labels(X: Any) -> list[Any] | None:
    """Return a frame's column labels, of any type. scikit-learn checks only strings."""
    if is_polars_lazyframe(X):
        raise DataError("A polars LazyFrame has no stable row order. Call .collect() first.")
    return list(X.columns) if is_pandas_dataframe(X) or is_polars_dataframe(X) else None


def _require_column_order(X: Any, expected: list[Any] | None) -> None:
    labels = _get_column_labels(X)
    if labels and expected and labels != expected and set(labels) == set(expected):
        raise DataError(
            "The feature names should match those that were passed during fit.\n"
            "Feature names must be in the same order as they were in fit.\n"
            f"Select the columns in the order {format_names(expected, format_name=repr)}."
        )


def _solve_precomputed(kernel: Any, component_count: int) -> Embedding:
    """Embed a kernel matrix, which must be symmetric after double centring."""

    def embed_matrix(matrix: Any) -> Embedding:
        pairs = PrecomputedMatrix(matrix, is_square=True).to_kernel_matrix()
        return compute_embedding(pairs, component_count, kernel.dtype)[0]

    try:
        return embed_matrix(kernel)
    except AsymmetryError:
        if not is_sparse(kernel):
            # Centring removes a constant from each row, so shift column 0 to equal row 0.
            shifted = kernel - np.subtract(kernel[:, 0], kernel[0], dtype=np.float64)[:, None]
            with suppress(AsymmetryError):
                return embed_matrix(shifted)
        raise
