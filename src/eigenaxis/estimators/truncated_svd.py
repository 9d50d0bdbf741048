"""A replacement for scikit-learn's ``TruncatedSVD``, which is PCA without centring."""

from typing import Any, Self, overload

from eigenaxis._typing import (
    Count,
    Data,
    FloatArray,
    PowerIterationNormalizer,
    SvdAlgorithm,
    Tensor,
)
from eigenaxis.estimators.base import (
    HostData,
    InvalidParameterError,
    LinearEstimator,
    RandomState,
    ensure_rereadable,
    open_input,
)
from eigenaxis.fitting import FitResult, fit_source
from eigenaxis.migrations import PickleState, set_public_module
from eigenaxis.model.postprocess import compute_centred_variances
from eigenaxis.solvers.options import Options
from eigenaxis.validation import (
    NON_NEGATIVE,
    POSITIVE_INTEGER,
    allow_choices,
    allow_integers,
    validate_attributes,
)

_CONSTRAINTS = {
    "n_components": POSITIVE_INTEGER,
    "algorithm": allow_choices(SvdAlgorithm),
    "n_iter": allow_integers(0),
    "n_oversamples": POSITIVE_INTEGER,
    "power_iteration_normalizer": allow_choices(PowerIterationNormalizer),
    "tol": NON_NEGATIVE,
}


@set_public_module
class TruncatedSVD(LinearEstimator):
    """Exact, certified truncated SVD, as a replacement for scikit-learn's ``TruncatedSVD``.

    Parameters
    ----------
    n_components : int, default 2
        The number of components, at most the number of columns. It is reduced to the number of
        rows if that is smaller.
    algorithm, n_iter, n_oversamples, power_iteration_normalizer, random_state, tol
        Accepted for compatibility with scikit-learn. They do not affect the result.

    Attributes
    ----------
    components_ : array of shape (n_components, n_features_in_)
        The leading right singular vectors.
    singular_values_ : array of shape (n_components,)
    explained_variance_, explained_variance_ratio_ : array of shape (n_components,)
        The variance of each score column about its mean, with divisor n, and its ratio to the
        total variance. They need not be in decreasing order.
    n_features_in_, feature_names_in_, model_, certificate_
        As in `PCA`.

    References
    ----------
    Eckart, C. and Young, G. (1936). The approximation of one matrix by another of lower rank.
    *Psychometrika*, 1(3), 211–218.

    Examples
    --------
    >>> from eigenaxis import TruncatedSVD
    >>> TruncatedSVD(1).fit([[3.0, 0.0], [4.0, 0.0], [0.0, 1.0]]).singular_values_.round(6)
    array([5.])
    """

    def __init__(
        self,
        n_components: Count = 2,
        *,
        algorithm: SvdAlgorithm = "randomized",
        n_iter: int = 5,
        n_oversamples: int = 10,
        power_iteration_normalizer: PowerIterationNormalizer = "auto",
        random_state: RandomState = None,
        tol: float = 0.0,
    ) -> None:
        self.n_components = n_components
        self.algorithm = algorithm
        self.n_iter = n_iter
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.tol = tol

    def fit(self, X: Data, y: object = None) -> Self:
        """Compute the leading right singular vectors of ``X``.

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
        self._fit(X)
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
        return self._prepare_output(self._fit(X).compute_scores())

    @property
    def explained_variance_(self) -> FloatArray:
        """The variance of each score column about its mean, with divisor n."""
        return self.model_._to_output_array(self._variances_and_ratios[0])

    @property
    def explained_variance_ratio_(self) -> FloatArray:
        """`explained_variance_` divided by the sum of the columns' variances."""
        return self.model_._to_output_array(self._variances_and_ratios[1])

    def _fit(self, X: Any) -> FitResult:
        validate_attributes(self, _CONSTRAINTS, InvalidParameterError)
        source = ensure_rereadable(open_input(X))
        component_count, metadata = self.n_components, source.metadata
        if metadata.row_count and component_count <= metadata.column_count:
            component_count = min(component_count, metadata.row_count)
        fit = fit_source(source, Options(component_count, center=False, ddof=0))
        self._variances_and_ratios = compute_centred_variances(fit.model, fit.source)
        self._fitted = fit.model
        return fit

    def _pop_fit_state(self) -> PickleState:
        state = super()._pop_fit_state()
        if hasattr(self, "_variances_and_ratios"):
            state["variances"], state["variance_ratios"] = self._variances_and_ratios
            del self._variances_and_ratios
        return state

    def _set_fit_state(self, state: PickleState) -> None:
        super()._set_fit_state(state)
        if "variances" in state:
            self._variances_and_ratios = state["variances"], state["variance_ratios"]
