"""Orthogonal and oblique rotation of loadings toward simple structure."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, overload

import numpy as np

from eigenaxis._typing import (
    Data,
    DataFrame,
    FloatArray,
    NumPyData,
    PandasFrame,
    PolarsFrame,
    RotationMethod,
    Tensor,
    get_choices,
)
from eigenaxis.analysis.rows import RowResults
from eigenaxis.analysis.tables import (
    build_frame,
    build_variance_frame,
    divide_or_zero,
    get_feature_names,
)
from eigenaxis.backends.block import Array, Block, NativeArray
from eigenaxis.errors import AccuracyError, OptionError
from eigenaxis.model import Model
from eigenaxis.model.projection import Projection

_PROMAX_POWER = 4
_TOLERANCE = 1e-12
_MAX_STEP_NORM = 0.2
_MAX_ITERATIONS = 20_000


@dataclass(frozen=True, eq=False, repr=False)
class Rotation:
    """Rotated components, by decreasing variance, each with its largest loading positive.

    Attributes
    ----------
    method : {"varimax", "quartimax", "promax", "oblimin"}
        The rotation criterion.
    matrix : ndarray of shape (k, k)
        The rotated loadings are the unrotated ones times this.
    """

    method: RotationMethod
    matrix: FloatArray
    _model: Model
    _get_rows: Callable[[], RowResults] | None

    @property
    def names(self) -> tuple[str, ...]:
        """``RC1``, ``RC2`` and so on."""
        return tuple(f"RC{number + 1}" for number in range(len(self.matrix)))

    @cached_property
    def loadings(self) -> DataFrame:
        """The pattern matrix: each column's coefficients on the rotated scores."""
        loadings = self._unrotated_loadings @ self.matrix * self._model.total_deviation
        return build_frame(self._model, loadings, get_feature_names(self._model), self.names)

    @cached_property
    def structure(self) -> DataFrame:
        """Each column's covariance with each rotated score: with scaling, its correlation.

        It differs from the pattern only if the rotation is oblique.
        """
        structure = self._unrotated_loadings @ self._score_rotation * self._model.total_deviation
        return build_frame(self._model, structure, get_feature_names(self._model), self.names)

    @cached_property
    def correlations(self) -> DataFrame:
        """The correlations of the rotated scores: the identity, unless the rotation is oblique."""
        return build_frame(
            self._model, _compute_factor_correlations(self.matrix), self.names, self.names
        )

    @cached_property
    def variance(self) -> DataFrame:
        """The variance that each rotated component explains. Rotation preserves the total."""
        ratios = _compute_rotated_variances(self._unrotated_loadings, self.matrix)
        return build_variance_frame(self._model, ratios, self.names)

    @cached_property
    def scores(self) -> DataFrame:
        """The rotated scores of the fitted rows. Each column has variance 1."""
        if self._get_rows is None:
            raise OptionError("A saved model holds no rows. Pass the rows to transform.")
        rows = self._get_rows()
        scores = rows._combined.standardized_scores[:, : len(self.matrix)]
        return build_frame(self._model, scores @ self._score_rotation, rows.index, self.names)

    @overload
    def transform[T: PandasFrame | PolarsFrame[Any]](self, data: T) -> T: ...
    @overload
    def transform(self, data: NumPyData) -> FloatArray: ...
    @overload
    def transform[T: Tensor](self, data: T) -> T: ...
    @overload
    def transform(self, data: Data) -> Any: ...
    def transform(self, data: Any) -> Any:
        """Compute the rotated scores of any rows.

        Parameters
        ----------
        data : array_like, table or path
            Rows with the fitted columns, as for `Model.transform`.

        Returns
        -------
        array or table of shape (n, k)
            The scores, in the container type of ``data``.
        """
        source = self._model._open_input(data)
        dtype = source.metadata.precision
        scores = partial(self._compute_block_scores, self._model._projection, dtype=dtype)
        return source.collect_rows(scores, self.names, dtype)

    @cached_property
    def _compute_block_scores(self) -> Callable[..., NativeArray]:
        """The rotated `Projection.compute_scores`. It references no rows, so it pickles cheaply."""
        whitening = self._model._projection.whitening_matrix[:, : len(self.matrix)]
        return partial(_project_rotated, whitening @ self._score_rotation)

    @property
    def _unrotated_loadings(self) -> Array:
        return _compute_relative_loadings(self._model)

    @property
    def _column_correlations(self) -> Array:
        """Each column's correlation with each rotated score."""
        deviations = self._model.centre.spread / self._model._projection.scale
        return divide_or_zero(self.structure.to_numpy(float), deviations[:, None])

    @property
    def _score_rotation(self) -> Array:
        return np.linalg.inv(self.matrix).T

    def __repr__(self) -> str:
        return f"Loadings after {self.method}\n{self.loadings!r}"


def rotate_components(
    model: Model,
    method: RotationMethod,
    normalize: bool | None = None,
    get_rows: Callable[[], RowResults] | None = None,
) -> Rotation:
    """Rotate the non-null components of ``model``. `Rotation.scores` requires ``get_rows``."""
    if method not in (methods := get_choices(RotationMethod)):
        raise OptionError(f"There is no rotation {method!r}. Pass one of {', '.join(methods)}.")
    if normalize is None:
        normalize = method in ("varimax", "promax")
    loadings = _compute_relative_loadings(model)
    matrix = _solve_rotation(loadings, method, normalize)
    matrix = matrix[:, np.argsort(-_compute_rotated_variances(loadings, matrix), kind="stable")]
    rotated = loadings @ matrix
    signs = np.sign(rotated[np.abs(rotated).round(7).argmax(axis=0), np.arange(model._rank)])
    return Rotation(method, matrix * signs, model, get_rows)


def _project_rotated(
    matrix: Array, projection: Projection, block: Block, dtype: np.dtype[Any]
) -> NativeArray:
    return projection.compute_checked(block, lambda rows: projection.project(rows, matrix, dtype))


def _compute_relative_loadings(model: Model) -> Array:
    """Return the loadings of the non-null components, in units of the total deviation."""
    rank = model._rank
    return model._projection.basis[:, :rank] * np.sqrt(model._host_variance_ratios[:rank])


def _compute_factor_correlations(matrix: Array) -> Array:
    return np.linalg.inv(matrix.T @ matrix)


def _compute_rotated_variances(loadings: Array, matrix: Array) -> Array:
    pattern = loadings @ matrix
    return np.vecdot(pattern.T, _compute_factor_correlations(matrix) @ pattern.T)


def _solve_rotation(loadings: Array, method: RotationMethod, normalize: bool) -> Array:
    """Return T for which ``loadings @ T`` is the rotated pattern."""
    if loadings.shape[1] < 2:
        return np.eye(loadings.shape[1])
    normalized = loadings
    if normalize:
        normalized = divide_or_zero(loadings, np.linalg.norm(loadings, axis=1, keepdims=True))
    normalized = normalized / np.linalg.norm(normalized * normalized) ** 0.5
    if method == "oblimin":
        quartimin = partial(_evaluate_quartimin, normalized)
        return np.linalg.inv(_find_minimum(quartimin, _normalize_columns, loadings.shape[1])).T
    orthomax = partial(_evaluate_orthomax, normalized, method != "quartimax")
    matrix = _find_minimum(orthomax, _project_to_orthogonal, loadings.shape[1])
    if method != "promax":
        return matrix
    # Hendrickson and White: regress on a target, the varimax loadings raised to a power.
    varimax = loadings @ matrix
    target = varimax * np.abs(varimax) ** (_PROMAX_POWER - 1)
    matrix = matrix @ _normalize_columns(np.linalg.lstsq(varimax, target)[0])
    return matrix * np.sqrt(_compute_factor_correlations(matrix).diagonal())


def _evaluate_orthomax(unrotated: Array, is_varimax: bool, rotation: Array) -> tuple[float, Array]:
    """Return the negated varimax or quartimax criterion, and its gradient.

    The gradient is projected onto the tangent space of the orthogonal matrices at ``rotation``.
    """
    loadings = unrotated @ rotation
    squares = loadings * loadings
    if is_varimax:
        squares -= squares.mean(axis=0)
    gradient = -loadings.T @ (loadings * squares)
    return -np.vdot(squares, squares) / 4, rotation @ (gradient - gradient.T) / 2


def _evaluate_quartimin(unrotated: Array, axes: Array) -> tuple[float, Array]:
    """Return the quartimin criterion, and its gradient projected to keep ``axes`` unit vectors."""
    inverse = np.linalg.inv(axes)
    loadings = unrotated @ inverse.T
    squares = loadings * loadings
    other_squares = squares.sum(axis=1, keepdims=True) - squares
    gradient = -(loadings.T @ (loadings * other_squares) @ inverse).T
    return np.vdot(squares, other_squares) / 4, gradient - axes * np.vecdot(axes.T, gradient.T)


def _project_to_orthogonal(matrix: Array) -> Array:
    u, _, vt = np.linalg.svd(matrix)
    return u @ vt


def _normalize_columns(matrix: Array) -> Array:
    return matrix / np.linalg.norm(matrix, axis=0)


def _find_minimum(
    criterion: Callable[[Array], tuple[float, Array]],
    project: Callable[[Array], Array],
    dimension: int,
) -> Array:
    """Minimize ``criterion`` from the identity, by gradient projection with Barzilai–Borwein steps.

    ``criterion`` returns a value and a gradient. ``project`` maps a matrix onto the feasible set.
    """
    # Perturb the start: for symmetric data the identity is a maximum, where the gradient is zero.
    point = project(np.eye(dimension) + 1e-4 * np.tri(dimension, k=-1))
    value, gradient = criterion(point)
    recent_values, step = deque([value], maxlen=10), 1.0
    for _ in range(_MAX_ITERATIONS):
        gradient_norm = float(np.linalg.norm(gradient))
        if gradient_norm < _TOLERANCE:
            return point
        # Bounded steps converge to the nearest local minimum, which other programs also report.
        step = min(step, _MAX_STEP_NORM / gradient_norm)
        trial = project(point - step * gradient)
        value, next_gradient = criterion(trial)
        if value > max(recent_values) + 1e-15:
            step /= 2
            continue
        point_change, gradient_change = trial - point, next_gradient - gradient
        curvature = np.vdot(point_change, gradient_change)
        step = curvature / np.vdot(gradient_change, gradient_change) if curvature > 0 else math.inf
        point, gradient = trial, next_gradient
        recent_values.append(value)
    raise AccuracyError("The rotation did not converge. Use fewer components, or scale the data.")
