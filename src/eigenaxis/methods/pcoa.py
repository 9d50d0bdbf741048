"""Principal coordinates analysis (Gower, 1966), also called classical multidimensional scaling."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import (
    Any,
    NamedTuple,
    overload,
)

import numpy as np

from eigenaxis._typing import (
    Count,
    Data,
    DataFrame,
    FloatArray,
)
from eigenaxis.backends.block import Array, Names
from eigenaxis.backends.namespace import to_array, to_float64
from eigenaxis.errors import DataError, format_count
from eigenaxis.io import Selection
from eigenaxis.linalg import compute_leading_eigenpairs
from eigenaxis.linalg.contract import Contract
from eigenaxis.methods.embedding import (
    Embedding,
    compute_embedding,
    decode_embedding,
    encode_embedding,
)
from eigenaxis.migrations import PickleState, add_version, set_public_module, upgrade_state
from eigenaxis.model import Certificate
from eigenaxis.model.summary import EIGENVALUE_HEADER, VarianceTable
from eigenaxis.solvers.input_matrices import PrecomputedMatrix
from eigenaxis.solvers.kernel_functions import ENTRY_ROUNDING_ERROR
from eigenaxis.solvers.pairwise import DoubleCentredOperator, ReflectedOperator
from eigenaxis.sources import open_source
from eigenaxis.sources.base import FLOAT64, get_result_dtype
from eigenaxis.sources.materialize import collect_host_blocks, concatenate_blocks
from eigenaxis.validation import allow_integers, validate_option

type UnlabelledDistances = Array | Sequence[float] | Sequence[Sequence[float]]


@overload
def pcoa(
    distances: UnlabelledDistances, k: Count | None = None
) -> PrincipalCoordinates[FloatArray]: ...
@overload
def pcoa(distances: Data, k: Count | None = None) -> PrincipalCoordinates[DataFrame | Any]: ...
def pcoa(distances: Data, k: Count | None = None) -> PrincipalCoordinates[Any]:
    """Compute the points whose Euclidean distances best approximate ``distances``.

    Parameters
    ----------
    distances : array_like, frame or path
        A symmetric matrix with a zero diagonal: an array, a frame, scikit-bio's ``DistanceMatrix``,
        a path or a `File`. Or a condensed vector, as from ``scipy.spatial.distance.pdist``.
    k : int, optional
        The number of axes. By default, all that have a positive eigenvalue.

    Returns
    -------
    PrincipalCoordinates
        The coordinates of each sample, and the eigenvalue of each axis.

    References
    ----------
    Gower, J. C. (1966). Some distance properties of latent root and vector methods used in
    multivariate analysis. *Biometrika*, 53(3–4), 325–338.

    Examples
    --------
    >>> import eigenaxis as ea
    >>> ea.pcoa([[0, 1, 5], [1, 0, 4], [5, 4, 0]]).scores.round(6).ravel()
    array([-2., -1.,  3.])
    """
    matrix = _align_columns(_strip_numeric_labels(_read_distances(distances)))
    labels = matrix.row_names or matrix.column_names
    table = PrecomputedMatrix(matrix.values, True, labels, matrix.column_names or labels)
    sample_count = table.shape[0]
    if sample_count < 2:
        raise DataError(
            f"The matrix has {format_count(sample_count, 'row')}. It needs at least two samples."
        )
    if k is not None:
        validate_option("k", k, allow_integers(1, sample_count))
    axis_count, unit = int(k or sample_count), table.compute_distance_unit()
    precision = get_result_dtype(matrix.values.dtype)
    embedding, operator = compute_embedding(table.to_similarity_matrix(unit), axis_count, precision)
    if not embedding.eigenvalues[0]:
        raise DataError("Every distance is zero, so there are no axes to find.")
    if k is None:
        embedding = embedding.truncate(int(np.count_nonzero(embedding.eigenvalues)))
    return PrincipalCoordinates(labels, embedding, operator, unit, precision)


@set_public_module
@dataclass(frozen=True, eq=False, repr=False)
class PrincipalCoordinates[Scores = Any]:
    """The result of `pcoa`. An axis with no positive eigenvalue has the eigenvalue and scores 0.

    Attributes
    ----------
    labels : tuple or None
        The samples' names, if the matrix had any.
    """

    labels: Names | None
    _embedding: Embedding
    """In units of ``_distance_scale``."""
    _operator: DoubleCentredOperator
    _distance_scale: float
    _precision: np.dtype[Any]

    @property
    def n_samples(self) -> int:
        """The number of fitted samples."""
        return self._operator.size

    @property
    def names(self) -> tuple[str, ...]:
        """The axes' names: ``PCo1``, ``PCo2`` and so on."""
        return self.table.names

    @cached_property
    def scores(self) -> Scores:
        """Each sample's coordinates: a pandas frame if the samples have names, or else an array."""
        return self._wrap_scores(self._embedding.coordinates, self.labels)

    @property
    def eigenvalues(self) -> FloatArray:
        """The sum of the squared scores on each axis."""
        return self.table.variances.astype(self._precision)

    @property
    def variance_ratios(self) -> FloatArray:
        """Each eigenvalue divided by the sum of all eigenvalues, negative ones included."""
        return self.table.ratios.astype(self._precision)

    @property
    def total(self) -> float:
        """The sum of all the eigenvalues: Σ d² over the pairs, divided by the number of samples."""
        return float(self._rescale_eigenvalues(self._operator.trace * self._operator.unit))

    @cached_property
    def smallest_eigenvalue(self) -> float:
        """The most negative eigenvalue, to about 10⁻⁵ of the largest. It is 0 if there is none.

        An axis whose eigenvalue does not exceed this one's magnitude is not interpretable.
        """
        operator = self._operator
        max_eigenvalue = self._embedding.eigenvalues[0] / operator.unit
        reflected = ReflectedOperator(operator, max_eigenvalue)
        contract = Contract.create_for_matrix(FLOAT64, 1e-5)
        eigenvalue = max_eigenvalue - compute_leading_eigenpairs(reflected, 1, contract).values[0]
        is_negative = eigenvalue < -self._rounding_error
        return float(self._rescale_eigenvalues(eigenvalue * operator.unit)) if is_negative else 0.0

    @cached_property
    def negative_share(self) -> float:
        """The sum of the negative eigenvalues' magnitudes, divided by that of all eigenvalues.

        It is 0 for Euclidean distances. It requires the full spectrum, which takes O(n³) time.
        """
        eigenvalues = np.linalg.eigvalsh(self._operator.to_dense())
        negative = eigenvalues[eigenvalues < -self._rounding_error]
        return float(np.abs(negative).sum() / np.abs(eigenvalues).sum())

    @cached_property
    def certificate(self) -> Certificate:
        """The accuracy certificate. Its ``variance_errors`` bound the errors of the eigenvalues."""
        certificate = self._embedding.certificate
        errors = self._rescale_eigenvalues(certificate.variance_errors)
        return replace(certificate, variance_errors=errors)

    @property
    def table(self) -> VarianceTable:
        """Each axis's name, eigenvalue, variance ratio and cumulative variance ratio."""
        eigenvalues = self._embedding.eigenvalues
        ratios = eigenvalues / (self._operator.trace * self._operator.unit)
        return VarianceTable.from_ratios(self._rescale_eigenvalues(eigenvalues), ratios, "PCo")

    @overload
    def transform(self, distances: UnlabelledDistances) -> FloatArray: ...
    @overload
    def transform(self, distances: Data) -> DataFrame | Any: ...
    def transform(self, distances: Data) -> Any:
        """Compute the scores of new samples from their distances to the fitted samples.

        Parameters
        ----------
        distances : array_like, frame or path
            One row for each new sample and one column for each fitted sample, or a vector for one
            new sample. Named columns are matched by name.

        Returns
        -------
        ndarray or DataFrame
            The scores, in a pandas frame if the rows have names.

        References
        ----------
        Gower, J. C. (1968). Adding a point to vector diagrams in multivariate analysis.
        *Biometrika*, 55(3), 582–585.
        """
        matrix = _strip_numeric_labels(_read_distances(distances))
        values, names = np.atleast_2d(matrix.values), matrix.column_names
        if names and self.labels:
            values, names = values[:, _locate_names(self.labels, names)], self.labels
        if values.shape[1] != self.n_samples:
            raise DataError(
                f"The distances have {values.shape[1]:,} columns, and {self.n_samples:,} samples "
                "were fitted. Give each new sample's distance to every fitted one."
            )
        table = PrecomputedMatrix(values, False, matrix.row_names, names)
        pairs = table.to_similarity_matrix(self._distance_scale)
        scores = self._wrap_scores(self._embedding.project(pairs), matrix.row_names)
        return scores[0] if matrix.values.ndim == 1 else scores

    def to_dict(self) -> dict[str, Any]:
        """Return the summary as built-in Python values.

        Returns
        -------
        dict
            The sample count, the axis names, the eigenvalue statistics and the certificate.
        """
        return {
            "n_samples": self.n_samples,
            "names": list(self.names),
            "eigenvalues": self.eigenvalues.tolist(),
            "variance_ratios": self.variance_ratios.tolist(),
            "total": self.total,
            "smallest_eigenvalue": self.smallest_eigenvalue,
            "certificate": self.certificate.to_dict(),
        }

    @property
    def _rounding_error(self) -> float:
        """The largest eigenvalue that rounding of the distances can cause, in operator units."""
        return max(self._operator.entry_noise, 2 * float(np.finfo(self._precision).eps))

    def _rescale_eigenvalues(self, values: Any) -> Any:
        """Multiply by ``_distance_scale`` twice, since its square alone could overflow."""
        with np.errstate(over="ignore"):
            return values * np.float64(self._distance_scale) * self._distance_scale

    def _wrap_scores(self, coordinates: Array, labels: Names | None) -> Any:
        scores = (coordinates * self._distance_scale).astype(self._precision, copy=False)
        if labels is None:
            return scores
        import pandas as pd

        return pd.DataFrame(scores, pd.Index(labels), list(self.names), copy=False)

    def __getstate__(self) -> PickleState:
        state = {
            "labels": self.labels,
            "embedding": encode_embedding(self._embedding),
            "tiles": self._operator.list_tiles(),
            "distance_scale": self._distance_scale,
            "dtype": self._precision.name,
        }
        return add_version(state)

    def __setstate__(self, state: PickleState) -> None:
        state = upgrade_state("PCoA result", state)
        result: PrincipalCoordinates = PrincipalCoordinates(
            state["labels"],
            decode_embedding(state["embedding"]),
            DoubleCentredOperator.from_tiles(state["tiles"], ENTRY_ROUNDING_ERROR),
            state["distance_scale"],
            np.dtype(state["dtype"]),
        )
        vars(self).update(vars(result))

    def __repr__(self) -> str:
        min_eigenvalue = self.smallest_eigenvalue
        negative_note = (
            f"The smallest eigenvalue is {min_eigenvalue:.6g}, so the distances are not Euclidean."
        )
        return "\n".join(
            [
                f"Principal coordinates of {format_count(self.n_samples, 'sample')}",
                *self.table.format_lines(header=EIGENVALUE_HEADER),
                negative_note if min_eigenvalue else "No eigenvalue is negative.",
                f"Certificate: {'ok' if self.certificate.ok else 'FAILED'}",
            ]
        )


class _Distances(NamedTuple):
    """A matrix or vector of distances, with its labels if it has any."""

    values: Array
    row_names: Names | None = None
    column_names: Names | None = None


def _read_distances(data: Any) -> _Distances:
    """Return the values and labels of any supported distance matrix or vector."""
    if isinstance(getattr(data, "ids", None), tuple):  # scikit-bio's DistanceMatrix
        return _Distances(data.data, tuple(data.ids), tuple(data.ids))
    if hasattr(data, "iloc") and data.ndim == 1:
        return _Distances(data.to_numpy(float), None, _to_labels(data.index))
    if hasattr(data, "iloc") and all(dtype.kind in "biuf" for dtype in set(data.dtypes)):
        values = data.to_numpy()
        values = data.to_numpy(float, na_value=np.nan) if values.dtype == object else values
        return _Distances(values, _to_labels(data.index), _to_labels(data.columns))
    if isinstance(data, list | tuple) and data and isinstance(data[0], numbers.Real):
        data = np.array(data)
    if getattr(data, "ndim", 0) == 1 or isinstance(data, np.ndarray):
        values = to_array(data)
        if values.ndim in (1, 2) and values.dtype.kind in "biuf":
            return _Distances(to_float64(values) if np.ma.isMA(values) else np.asarray(values))
    return _read_table(data)


def _read_table(data: Any) -> _Distances:
    """Read distances through `open_source`. The id or first label column names the rows."""
    source = open_source(data, Selection(labels=True, keep_empty=True))
    blocks = collect_host_blocks(source)
    stacked = concatenate_blocks(blocks)
    values = stacked.shift_and_scale() if stacked.is_compressed else stacked.values
    label_columns = [] if blocks[0].labels is None else blocks[0].labels.column_names
    name = source.id_column or next(iter(label_columns), None)
    row_names = name and tuple(
        label for block in blocks for label in block.labels[name].to_pylist()
    )
    return _Distances(values, row_names or None, _to_labels(source.metadata.features or ()))


def _to_labels(names: Any) -> Names | None:
    """Return ``names`` as a tuple, or None if they are the default labels 0, 1, 2, ..."""
    names = tuple(names)
    return None if names == tuple(range(len(names))) else names


def _strip_numeric_labels(matrix: _Distances) -> _Distances:
    """Move numeric sample labels that were parsed as distances out of the values.

    The first column holds labels if it equals the header, or a first row whose corner is missing.
    """
    values, row_names, column_names = matrix
    if values.ndim != 2 or not values.size:
        return matrix
    if len(values) == values.shape[1] and np.isnan(values[0, 0]):
        names, body = values[1:, 0], values[1:, 1:]
        is_repeated = np.array_equal(names, values[0, 1:])
    elif column_names and len(column_names) == len(values) + 1:
        names, body = values[:, 0], values[:, 1:]
        is_repeated = _format_labels(names) == tuple(map(str, column_names[1:]))
    else:
        return matrix
    # An unlabelled matrix with a missing diagonal also has a missing corner.
    if not is_repeated or row_names or np.isnan(body.diagonal()).any():
        return matrix
    return _Distances(body, _format_labels(names), _format_labels(names))


def _format_labels(numbers: Array) -> Names:
    return tuple(np.format_float_positional(number, trim="-") for number in numbers.astype(float))


def _align_columns(matrix: _Distances) -> _Distances:
    """Reorder the columns to match the rows, if their labels are a permutation of the rows'."""
    values, row_names, column_names = matrix
    if not row_names or not column_names or row_names == column_names:
        return matrix
    if len(set(row_names)) < len(row_names):
        return matrix
    if sorted(map(str, row_names)) != sorted(map(str, column_names)):
        return matrix
    return _Distances(values[:, _locate_names(row_names, column_names)], row_names, row_names)


def _locate_names(requested: Names, names: Names) -> list[int]:
    """Return the index in ``names`` of each requested name, compared as text, as files store it."""
    if requested == names:
        return list(range(len(names)))
    index_by_name = {str(name): index for index, name in enumerate(names)}
    if len(index_by_name) < len(names) or len(set(requested)) < len(requested):
        raise DataError("Two samples have the same name. They are matched by name, so rename one.")
    missing_names = [name for name in requested if str(name) not in index_by_name]
    if missing_names:
        raise DataError(
            f"There is no column for {len(missing_names):,} of the {len(requested):,} fitted "
            f'samples, such as "{missing_names[0]}". Give the distance to every one.'
        )
    return [index_by_name[str(name)] for name in requested]
