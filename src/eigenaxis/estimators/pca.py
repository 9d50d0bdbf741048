"""Replacements for scikit-learn's ``PCA`` and ``IncrementalPCA``."""

import math
import operator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast, overload

import numpy as np
from sklearn.utils.metadata_routing import UNUSED

from eigenaxis._typing import (
    ComponentRequest,
    Count,
    Data,
    FilePath,
    FloatArray,
    IteratedPower,
    MissingOption,
    PowerIterationNormalizer,
    PreprocessOption,
    ScaleOption,
    SvdSolver,
    Tensor,
    Weights,
    WhitenOption,
)
from eigenaxis.backends.block import Array, Block, NativeArray
from eigenaxis.errors import DataError, OptionError
from eigenaxis.estimators.base import (
    HostData,
    InvalidParameterError,
    LinearEstimator,
    RandomState,
    build_weighted_selection,
    ensure_rereadable,
    open_input,
)
from eigenaxis.fitting import FitResult, fit_source
from eigenaxis.io import Selection
from eigenaxis.methods.incremental import IncrementalFit
from eigenaxis.migrations import PickleState, set_public_module
from eigenaxis.model import Model
from eigenaxis.model.postprocess import build_model
from eigenaxis.model.projection import Projection
from eigenaxis.solvers.moments import ScatterMoments
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.spectrum import resolve_fixed_count
from eigenaxis.solvers.streaming import MAX_STREAM_COLUMNS
from eigenaxis.sources.base import FLOAT64, Source, SourceMetadata
from eigenaxis.validation import (
    NON_NEGATIVE,
    NONE,
    POSITIVE_INTEGER,
    allow_choices,
    allow_integers,
    validate_attributes,
)

if TYPE_CHECKING:
    from eigenaxis.plots import ModelPlots
    from eigenaxis.solvers.scaling import Scale

type _Plots = ModelPlots

_PCA_CONSTRAINTS = {
    "svd_solver": allow_choices(SvdSolver),
    "power_iteration_normalizer": allow_choices(PowerIterationNormalizer),
    "tol": NON_NEGATIVE,
    "iterated_power": allow_integers(0) | allow_choices(IteratedPower),
    "n_oversamples": POSITIVE_INTEGER,
}
_INCREMENTAL_CONSTRAINTS = {
    "n_components": POSITIVE_INTEGER | NONE,
    "batch_size": POSITIVE_INTEGER | NONE,
}

# scikit-learn's PCA takes no weights, so metadata routing passes them only on explicit request.
_UNWEIGHTED = {"sample_weight": False}


class _ProbabilisticPCA(LinearEstimator):
    """The attributes and methods that `PCA` and `IncrementalPCA` share."""

    whiten: WhitenOption
    _summary: ScatterMoments | None

    @property
    def model_(self) -> Model:
        """The fitted model, of which the other fitted attributes are read-only views."""
        model = super().model_
        # As in scikit-learn, `whiten` can be changed after the fit.
        if model.options.whiten == self.whiten:
            return model
        return model.with_options(whiten=self.whiten)

    def get_covariance(self) -> FloatArray:
        """Return the covariance matrix of the probabilistic PCA model.

        Returns
        -------
        array of shape (n_features, n_features)
            In the squared units of the data.
        """
        matrix = _GaussianModel.from_model(self.model_).compute_covariance()
        return self.model_._to_output_array(matrix, read_only=False)

    def get_precision(self) -> FloatArray:
        """Return the inverse of the matrix that `get_covariance` returns.

        Returns
        -------
        array of shape (n_features, n_features)
            If the covariance matrix is singular, its inverse on the span of the components.
        """
        matrix = _GaussianModel.from_model(self.model_).compute_precision()
        return self.model_._to_output_array(matrix, read_only=False)

    @property
    def explained_variance_(self) -> FloatArray:
        """The variance along each component."""
        return self.model_.variances

    @property
    def explained_variance_ratio_(self) -> FloatArray:
        """The fraction of the total variance along each component."""
        return self.model_.variance_ratios

    @property
    def mean_(self) -> FloatArray:
        """The value that is subtracted from each column."""
        return self.model_.mean

    @property
    def noise_variance_(self) -> float:
        """The mean variance of the directions that were not kept."""
        noise = self.model_._projection.noise_deviation
        return noise * noise

    @property
    def n_components_(self) -> int:
        """The number of components that were kept."""
        return self.model_.n_components

    @property
    def plot(self) -> _Plots:
        """The plots that need no rows, such as ``pca.plot.scree()``."""
        return self.model_.plot

    def _build_options(self) -> Options:
        raise NotImplementedError

    def _add_batch(self, X: Any, weights: Any) -> Self:
        """Add a batch atomically: the estimator is unchanged if this raises."""
        options, fitted = self._build_options(), getattr(self, "_fitted", None)
        if options.fills_missing:
            raise OptionError(
                f'missing="{options.missing}" needs all the rows at once, and partial_fit sees '
                'one batch. Use fit, or pass missing="drop".'
            )
        if not options.uses_raw_rows:
            raise OptionError("partial_fit does not support preprocess, top or mixed. Use fit.")
        if fitted is None:
            batch = open_input(X, build_weighted_selection(weights))
            fitted = IncrementalFit(batch.metadata, options)
        else:
            fitted = self._resume_fit(fitted, options) if isinstance(fitted, Model) else fitted
            batch = self._open_rows(X, Selection(fitted.features, weights=weights))
        if batch.unused_numeric_columns:
            raise DataError(
                f'The batch has a numeric column "{batch.unused_numeric_columns[0]}", and the '
                "earlier rows do not. Give every batch the same columns."
            )
        fitted.add(batch, options.align_scale(fitted.features, fitted.n_features))
        self._fitted, self._summary = fitted, None
        return self

    def _resume_fit(self, model: Model, options: Options) -> IncrementalFit:
        """Return an incremental fit that starts from the moments that `fit` kept."""
        summary = getattr(self, "_summary", None)
        if summary is None or model.preprocessor:
            raise OptionError(
                "partial_fit cannot add to this fit, which kept no covariance matrix. "
                f"Start from a new {type(self).__name__}, and give every batch to partial_fit."
            )
        metadata = SourceMetadata(None, model.n_features, model.precision, model.features)
        return IncrementalFit(metadata, options, summary)

    def _pop_fit_state(self) -> PickleState:
        # A fit's p×p summary would make a pickle many times as large as its model.
        if hasattr(self, "_summary"):
            del self._summary
        return super()._pop_fit_state()


@set_public_module
class PCA(_ProbabilisticPCA):
    """Exact, certified principal component analysis, as a replacement for scikit-learn's ``PCA``.

    It accepts any data that `eigenaxis.fit` accepts, and never modifies it.

    Parameters
    ----------
    n_components : int, float, "mle", "auto" or None, default None
        A count, a fraction of the variance, a selection rule, or None for all
        min(n_samples, n_features) components.
    whiten : bool or "zca", default False
        Scale each score column to unit variance. ``"zca"`` then rotates back to the feature axes.
    center, scale, missing, ddof, preprocess, top, mixed
        As in `eigenaxis.fit`. ``scale=True`` uses standard deviations with divisor n − ddof.
    copy, svd_solver, tol, iterated_power, n_oversamples, power_iteration_normalizer, random_state
        Accepted for compatibility with scikit-learn. They do not affect the result, which always
        meets the accuracy contract.

    Attributes
    ----------
    components_ : array of shape (n_components_, n_features)
        n_features is ``n_features_in_``, unless ``top`` or ``mixed`` changes the columns.
    explained_variance_, explained_variance_ratio_, singular_values_ : array
        One value for each component.
    mean_, scale_ : array of shape (n_features,)
    noise_variance_ : float
        The unexplained variance, divided by n_features − n_components_.
    n_components_, n_samples_, n_features_in_ : int
    feature_names_in_ : ndarray of str
        Defined only if the column names are all strings.
    model_ : Model
        The fitted model, of which the attributes above are read-only views.
    certificate_ : Certificate

    References
    ----------
    Tipping, M. E. and Bishop, C. M. (1999). Probabilistic principal component analysis.
    *Journal of the Royal Statistical Society B*, 61(3), 611–622.

    Minka, T. P. (2000). Automatic choice of dimensionality for PCA. *NIPS*, 598–604.

    Examples
    --------
    >>> from eigenaxis import PCA
    >>> PCA(1).fit([[2.0, 1.0], [4.0, 5.0], [6.0, 3.0]]).explained_variance_ratio_.round(6)
    array([0.75])
    """

    __metadata_request__fit = _UNWEIGHTED
    __metadata_request__partial_fit = _UNWEIGHTED
    __metadata_request__score = _UNWEIGHTED

    def __init__(
        self,
        n_components: ComponentRequest = None,
        *,
        copy: bool = True,
        whiten: WhitenOption = False,
        center: bool = True,
        scale: ScaleOption = False,
        missing: MissingOption = "error",
        ddof: float = 1,
        preprocess: PreprocessOption | None = None,
        top: int | None = None,
        mixed: bool = False,
        svd_solver: SvdSolver = "auto",
        tol: float = 0.0,
        iterated_power: IteratedPower = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: PowerIterationNormalizer = "auto",
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.center = center
        self.scale = scale
        self.missing = missing
        self.ddof = ddof
        self.preprocess = preprocess
        self.top = top
        self.mixed = mixed
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state

    @classmethod
    def from_model(cls, model: Model | FilePath) -> Self:
        """Wrap a fitted model in an estimator.

        Parameters
        ----------
        model : Model or path
            A model, or the file that `Model.save` wrote.

        Returns
        -------
        PCA
            A fitted estimator whose parameters are the model's options.
        """
        from eigenaxis.model.loading import load
        from eigenaxis.solvers.input_matrices import is_correlation

        fitted = model if isinstance(model, Model) else load(model)
        options = fitted.options
        scale: Any = options.scale
        if options.mixed:
            scale = False
        elif isinstance(scale, tuple) and fitted.features:
            scale = dict(zip(fitted.features, scale, strict=True))
        elif options.matrix and is_correlation(fitted.centre.spread**2):
            scale = scale or True
        estimator = cls(
            fitted.n_components,
            whiten=options.whiten,
            center=options.center,
            scale=scale,
            missing=options.missing,
            ddof=options.ddof,
            preprocess=options.preprocess,
            top=options.top,
            mixed=options.mixed,
        )
        estimator._fitted = fitted
        return estimator

    def fit(self, X: Data, y: object = None, sample_weight: Weights | None = None) -> Self:
        """Compute the principal components of ``X``.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)
            Any data that `eigenaxis.fit` accepts.
        y : None
            Ignored.
        sample_weight : array_like of shape (n_samples,), optional
            The frequency weight of each row.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._fit(self._open_for_fit(X, sample_weight))
        return self

    @overload
    def fit_transform(
        self, X: HostData, y: object = None, sample_weight: Weights | None = None
    ) -> FloatArray: ...
    @overload
    def fit_transform[T: Tensor](
        self, X: T, y: object = None, sample_weight: Weights | None = None
    ) -> T: ...
    @overload
    def fit_transform(
        self, X: Data, y: object = None, sample_weight: Weights | None = None
    ) -> Any: ...
    def fit_transform(self, X: Any, y: object = None, sample_weight: Weights | None = None) -> Any:
        """Fit the components, and return the scores of ``X``.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)
            Any data that `eigenaxis.fit` accepts.
        y : None
            Ignored.
        sample_weight : array_like of shape (n_samples,), optional
            The frequency weight of each row.

        Returns
        -------
        array of shape (n_samples, n_components)
            A NumPy array, unless ``X`` is a tensor or a Dask collection, or `set_output`
            selects a frame.
        """
        source = ensure_rereadable(self._open_for_fit(X, sample_weight))
        return self._prepare_output(self._fit(source).compute_scores())

    def partial_fit(self, X: Data, y: object = None, sample_weight: Weights | None = None) -> Self:
        """Add a batch of any size. The result equals that of one fit of all the rows so far.

        The eigenproblem is solved only when a result is accessed. If this raises, the estimator is
        unchanged.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)
            Any data that `eigenaxis.fit` accepts.
        y : None
            Ignored.
        sample_weight : array_like of shape (n_samples,), optional
            The frequency weight of each row.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._add_batch(X, sample_weight)

    @overload
    def score_samples(self, X: HostData) -> FloatArray: ...
    @overload
    def score_samples[T: Tensor](self, X: T) -> T: ...
    @overload
    def score_samples(self, X: Data) -> Any: ...
    def score_samples(self, X: Any) -> Any:
        """Compute each row's log-likelihood under the probabilistic PCA model.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features_in_)
            Rows with the fitted columns. Named columns are matched by name.

        Returns
        -------
        array of shape (n_samples,)
            The natural logarithm of the density at each row.
        """
        source = self._open_for_score(X, None)
        dtype = source.metadata.precision
        model = _GaussianModel.from_model(self.model_)
        densities = partial(model.compute_log_densities, dtype=dtype)
        return source.collect_rows(densities, "log_likelihood", dtype)

    def score(self, X: Data, y: object = None, sample_weight: Weights | None = None) -> float:
        """Compute the mean log-likelihood under the probabilistic PCA model.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features_in_)
            Rows with the fitted columns. Named columns are matched by name.
        y : None
            Ignored.
        sample_weight : array_like of shape (n_samples,), optional
            The frequency weight of each row.

        Returns
        -------
        float
            The weighted mean of `score_samples`.
        """
        model = _GaussianModel.from_model(self.model_)
        return model.compute_mean_log_density(self._open_for_score(X, sample_weight))

    @property
    def scale_(self) -> FloatArray:
        """The divisor of each column."""
        return self.model_.scale

    @property
    def n_samples_(self) -> int:
        """The number of fitted rows."""
        return self.model_.n_samples

    def _open_for_fit(self, X: Any, weights: Any) -> Source:
        if self.mixed:
            return open_input(X, Selection(weights=weights, labels=True, keep_empty=True))
        return open_input(X, build_weighted_selection(weights))

    def _fit(self, source: Source) -> FitResult:
        fit = fit_source(source, self._build_options())
        if self.n_components is None and source.metadata.is_weighted and not self.mixed:
            fit = _resize_for_frequency_weights(fit)
        self._fitted, self._summary = fit.model, fit.solution.moments
        return fit

    def _open_for_score(self, X: Any, weights: Any) -> Source:
        selection = self.model_._build_selection(build_weighted_selection(weights))
        return self.model_._open_input(self._open_rows(X, selection))

    def _build_options(self) -> Options:
        validate_attributes(self, _PCA_CONSTRAINTS, InvalidParameterError)
        preprocess = None
        if self.preprocess is not None:
            from eigenaxis.preprocessing.steps import normalize_steps

            preprocess = normalize_steps(self.preprocess)
        return Options(
            self.n_components,
            center=self.center,
            scale=cast("Scale", self.scale),
            whiten=self.whiten,
            ddof=self.ddof,
            missing=self.missing,
            preprocess=preprocess,
            top=self.top,
            mixed=self.mixed,
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing != "error"
        return tags


@set_public_module
class IncrementalPCA(_ProbabilisticPCA):
    """Exact, certified PCA from batches, as a replacement for scikit-learn's ``IncrementalPCA``.

    The result equals that of one fit of all the rows, for any order and size of the batches.

    Parameters
    ----------
    n_components : int or None, default None
        None keeps min(n_samples_seen_, n_features) components.
    whiten : bool, default False
        Scale each score column to unit variance.
    copy, batch_size
        Accepted for compatibility with scikit-learn. They do not affect the result.

    Attributes
    ----------
    var_ : array of shape (n_features_in_,)
        The variance of each column, with divisor n.
    n_samples_seen_, batch_size_ : int
    components_, explained_variance_, explained_variance_ratio_, singular_values_, mean_
        As in `PCA`.
    noise_variance_, n_components_, n_features_in_, feature_names_in_, model_, certificate_
        As in `PCA`.

    References
    ----------
    Chan, T. F., Golub, G. H. and LeVeque, R. J. (1983). Algorithms for computing the sample
    variance: analysis and recommendations. *The American Statistician*, 37(3), 242–247.

    Examples
    --------
    >>> from eigenaxis import IncrementalPCA
    >>> pca = IncrementalPCA(1).partial_fit([[2.0, 1.0]]).partial_fit([[4.0, 5.0], [6.0, 3.0]])
    >>> pca.explained_variance_ratio_.round(6)
    array([0.75])
    """

    __metadata_request__partial_fit: ClassVar = {"check_input": UNUSED}

    def __init__(
        self,
        n_components: Count | None = None,
        *,
        whiten: bool = False,
        copy: bool = True,
        batch_size: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.copy = copy
        self.batch_size = batch_size

    def fit(self, X: Data, y: object = None) -> Self:
        """Discard any earlier batches, and fit ``X``. `partial_fit` can add more rows.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)
            Any data that `eigenaxis.fit` accepts.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.
        """
        source, options = open_input(X), self._build_options()
        metadata = source.metadata
        resolve_fixed_count(options.n_components, metadata.row_count, metadata.column_count)
        if metadata.column_count > MAX_STREAM_COLUMNS:
            self._fitted = fit_source(source, options).model
            return self
        fitted = IncrementalFit(metadata, options)
        fitted.add(source, options)
        _ = fitted.model  # solve now, so that invalid data raises in this call
        self._fitted = fitted
        return self

    @overload
    def fit_transform(self, X: HostData, y: object = None) -> FloatArray: ...
    @overload
    def fit_transform[T: Tensor](self, X: T, y: object = None) -> T: ...
    @overload
    def fit_transform(self, X: Data, y: object = None) -> Any: ...
    def fit_transform(self, X: Any, y: object = None) -> Any:
        """Fit the components, and return the scores of ``X``.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)
            Any data that `eigenaxis.fit` accepts.
        y : None
            Ignored.

        Returns
        -------
        array of shape (n_samples, n_components)
            A NumPy array, unless ``X`` is a tensor or a Dask collection, or `set_output`
            selects a frame.
        """
        source = ensure_rereadable(open_input(X))
        return self._prepare_output(self.fit(source).model_.transform(source))

    def partial_fit(self, X: Data, y: object = None, check_input: bool = True) -> Self:
        """Add a batch of any size. The result equals that of one fit of all the rows so far.

        The eigenproblem is solved only when a result is accessed. If this raises, the estimator is
        unchanged.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)
            Any data that `eigenaxis.fit` accepts.
        y : None
            Ignored.
        check_input : bool, default True
            Ignored. The batch is always validated.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._add_batch(X, None)

    @property
    def var_(self) -> FloatArray:
        """The variance of each column, with divisor n."""
        model = self.model_
        return model._to_output_array(model.centre.spread**2 * (1 - 1 / model.weight))

    @property
    def n_samples_seen_(self) -> int:
        """The number of rows so far."""
        state = self._state
        return state.n_samples if isinstance(state, Model) else state.row_count

    @property
    def batch_size_(self) -> int:
        """``batch_size``, or scikit-learn's default of 5 × `n_features_in_`."""
        default = 5 * self.n_features_in_
        return self.batch_size or default

    def _build_options(self) -> Options:
        validate_attributes(self, _INCREMENTAL_CONSTRAINTS, InvalidParameterError)
        return Options(self.n_components, whiten=self.whiten)


@dataclass(frozen=True)
class _GaussianModel:
    """The normal distribution of probabilistic PCA (Tipping and Bishop, 1999).

    If the noise variance is 0, its support is the span of the non-null components.
    """

    projection: Projection
    """The model's projection, without the null components."""
    residual_tolerance: float
    """The largest squared residual of a row that counts as inside that span."""

    @classmethod
    def from_model(cls, model: Model) -> _GaussianModel:
        model._require_variances("Probabilistic PCA")
        full, is_nonnull = model._projection, model.deviations != 0
        projection = replace(
            full, basis=full.basis[:, is_nonnull], deviations=full.deviations[is_nonnull]
        )
        epsilon = float(np.finfo(model.directions.dtype).eps)
        return cls(projection, epsilon ** (2 / 3) * model.total_variance)

    def compute_covariance(self) -> Array:
        """Return the covariance matrix, in the data's units."""
        scale = self.projection.scale
        return self._compute_matrix_power(2) * scale * scale[:, None]

    def compute_precision(self) -> Array:
        """Return the inverse of the covariance matrix on the support of the distribution."""
        scale = self.projection.scale
        return self._compute_matrix_power(-2) / scale / scale[:, None]

    def _compute_matrix_power(self, power: int) -> Array:
        """Return the covariance matrix of the scaled data, raised to ``power / 2``."""
        basis, noise = self.projection.basis, self.projection.noise_deviation
        noise_term = noise**power if noise else 0.0
        matrix = (basis * (self.projection.deviations**power - noise_term)) @ basis.T
        matrix.flat[:: len(matrix) + 1] += noise_term
        return matrix

    def compute_mean_log_density(self, source: Source) -> float:
        """Return the weighted mean of the rows' log-likelihoods."""
        total, weight = source.reduce(self._sum_log_densities, operator.add)
        return float(total / weight)

    def _sum_log_densities(self, block: Block) -> Array:
        densities = block.to_host(self.compute_log_densities(block, FLOAT64))
        weights = np.ones(len(densities)) if block.weights is None else block.weights
        return np.array([weights[weights > 0] @ densities[weights > 0], weights.sum()])

    def compute_log_densities(self, block: Block, dtype: np.dtype[Any]) -> NativeArray:
        """Return each row's log-likelihood, from its T² and Q."""
        projection, xp = self.projection, block.xp
        column_count, component_count = projection.basis.shape
        noise, distances = projection.noise_deviation, projection.compute_t2(block)
        noise_deviations = np.full(column_count - component_count if noise else 0, noise)
        deviations = np.concatenate([projection.deviations, noise_deviations])
        constant = np.log(deviations * math.sqrt(2 * math.pi)).sum()
        constant += np.log(projection.scale).sum()
        if noise:
            distances = distances + projection.compute_q(block) / noise / noise
        elif component_count < column_count:
            is_outside_span = projection.compute_q(block) > self.residual_tolerance
            distances = xp.where(is_outside_span, xp.full_like(distances, math.inf), distances)
        return xp.astype(-0.5 * distances - float(constant), getattr(xp, dtype.name))


def _resize_for_frequency_weights(fit: FitResult) -> FitResult:
    """Return ``fit`` with the component count that repeating each row by its weight would give.

    scikit-learn's checks require this, and only null components are added or removed. The count is
    unchanged if it would more than double, since the null components could cost more than the fit.
    """
    model, solution = fit.model, fit.solution
    component_count = min(int(model.weight), model.n_features)
    if (
        model.weight % 1
        or component_count == model.n_components
        or component_count > 2 * model.n_components
    ):
        return fit
    if model.deviations[component_count:].any():
        return fit
    solution = replace(solution, problem=replace(solution.problem, component_count=component_count))
    resized = build_model(solution, None)
    model = replace(
        model,
        _stored_directions=resized._stored_directions,
        deviations=resized.deviations,
        certificate=resized.certificate,
    )
    return replace(fit, model=model, solution=solution)
