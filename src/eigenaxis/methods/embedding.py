"""Embeddings from a matrix of pairwise values, for kernel PCA and principal coordinates."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from eigenaxis.backends.block import Array
from eigenaxis.errors import AccuracyError, DataError
from eigenaxis.linalg import EigenSolution
from eigenaxis.linalg.contract import Contract
from eigenaxis.linalg.operator import estimate_orthogonality_error
from eigenaxis.migrations import PickleState
from eigenaxis.model import Model
from eigenaxis.model.certificate import Certificate
from eigenaxis.model.postprocess import normalize_signs
from eigenaxis.runtime import threads
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.pairwise import (
    DoubleCentredOperator,
    PairwiseMatrix,
    plan_pairwise,
    solve_pairwise,
)
from eigenaxis.sources import open_source
from eigenaxis.sources.base import FLOAT32, FLOAT64


@dataclass(frozen=True, eq=False)
class Embedding:
    """The leading eigenpairs of a double-centred matrix, and the coordinates that they define.

    Attributes
    ----------
    eigenvalues : ndarray of shape (k,)
        In decreasing order. Null and negative ones are set to 0, as are their coordinates.
    eigenvectors : ndarray of shape (n, k)
        Orthonormal columns, each with its largest entry positive.
    min_eigenvalue : float
        The last eigenvalue before a negative one is set to 0.
    column_means : ndarray of shape (n,)
        The mean of each column of the matrix before centring.
    """

    eigenvalues: Array
    eigenvectors: Array
    min_eigenvalue: float
    column_means: Array
    certificate: Certificate

    @classmethod
    def from_eigenpairs(
        cls, operator: DoubleCentredOperator, pairs: EigenSolution, precision: np.dtype[Any]
    ) -> Embedding:
        """Zero the null eigenvalues of ``pairs``, normalize signs, and build the certificate."""
        with threads.limit_blas():
            vectors = normalize_signs(pairs.vectors.T, FLOAT64)
            orthogonality = estimate_orthogonality_error(vectors)
        if not orthogonality <= Contract.create_for_data(precision).orthogonality_tolerance:
            raise AccuracyError(f"The components are {orthogonality:.1e} from orthonormal.")
        noise = operator.entry_noise + operator.estimate_error_norm(pairs.max_eigenvalue)
        above_noise = np.where(pairs.values > noise, pairs.values, 0.0)
        eigenvalues = clip_null_eigenvalues(above_noise, precision)
        errors = pairs.errors + operator.entry_noise + (np.maximum(pairs.values, 0.0) - eigenvalues)
        errors += np.finfo(precision).eps * eigenvalues
        certificate = Certificate(
            "pairwise",
            f"the double-centred {operator.size:,}×{operator.size:,} matrix",
            operator.pass_count,
            pairs.residuals / np.where(eigenvalues > 0, eigenvalues, pairs.max_eigenvalue or 1.0),
            errors * operator.unit,
            orthogonality,
            arithmetic="float64",
            method=pairs.method,
        )
        min_eigenvalue = float(pairs.values[-1] if pairs.values[-1] < -noise else eigenvalues[-1])
        return cls(
            eigenvalues * operator.unit,
            vectors.T,
            min_eigenvalue * operator.unit,
            operator.row_means,
            certificate,
        )

    @classmethod
    def from_coincident_points(cls, row_count: int, component_count: int) -> Embedding:
        """Return the embedding of ``row_count`` identical points, whose eigenvalues are all 0."""
        zeros = np.zeros(component_count)
        certificate = Certificate("pairwise", "all the rows coincide", 1, zeros, zeros, 0.0)
        return cls(zeros, np.eye(row_count, component_count), 0.0, np.zeros(row_count), certificate)

    def truncate(self, component_count: int) -> Embedding:
        """Return the embedding with only the first ``component_count`` components."""
        certificate = self.certificate
        certificate = replace(
            certificate,
            residuals=certificate.residuals[:component_count],
            variance_errors=certificate.variance_errors[:component_count],
        )
        values = self.eigenvalues[:component_count]
        vectors = np.ascontiguousarray(self.eigenvectors[:, :component_count])
        return replace(self, eigenvalues=values, eigenvectors=vectors, certificate=certificate)

    @property
    def coordinates(self) -> Array:
        """The fitted points' coordinates, as a new array."""
        return np.multiply(self.eigenvectors, np.sqrt(self.eigenvalues), order="C")

    @cached_property
    def projection_matrix(self) -> Array:
        """The matrix that maps a point's entries, minus ``column_means``, to its coordinates."""
        roots = np.sqrt(self.eigenvalues)
        # Columns that sum to zero subtract each new row's mean implicitly.
        centred = self.eigenvectors - self.eigenvectors.mean(axis=0)
        return np.divide(centred, np.where(roots > 0, roots, np.inf), order="C")

    def project(self, pairs: PairwiseMatrix) -> Array:
        """Return the coordinates of new points, given their ``pairs`` with the fitted points."""
        with np.errstate(all="ignore"):
            projection = self.projection_matrix
            coordinates = pairs.multiply(projection) - self.column_means @ projection
        is_finite = np.isfinite(coordinates).all(axis=1)
        if not is_finite.all():
            raise DataError(
                f"row {is_finite.argmin()}: its kernel with the fitted rows is too large, or is "
                "not a number. Check that it is in the same units as they are."
            )
        return coordinates


@dataclass(frozen=True)
class LinearKernel:
    """Kernel PCA with the linear or cosine kernel, computed as ordinary PCA without an n×n matrix.

    With ``cosine``, each row is first scaled to unit norm.
    """

    model: Model | None
    """None if all the rows are identical."""
    signs: Array
    """The factor from each of the model's scores to kernel PCA's: ±1, or 0 if it is null."""
    cosine: bool

    @classmethod
    def fit(cls, X: Any, component_count: int, cosine: bool) -> tuple[LinearKernel, Embedding]:
        """Return the fitted kernel and the embedding of ``X``, padded with null components."""
        from eigenaxis.fitting import fit_source  # not needed by pcoa, which imports this module

        rows, row_count = normalize_if_cosine(X, cosine), X.shape[0]
        if not (rows.max(axis=0) != rows.min(axis=0)).sum():
            embedding = Embedding.from_coincident_points(row_count, component_count)
            return cls(None, np.zeros(component_count), cosine), embedding
        fit = fit_source(open_source(rows), Options(min(component_count, *X.shape), ddof=0))
        model, padding = fit.model, (0, component_count - fit.model.n_components)
        raw_eigenvalues = np.pad(model.deviations**2 * row_count, padding)
        eigenvalues = clip_null_eigenvalues(raw_eigenvalues, X.dtype)
        rank = np.count_nonzero(eigenvalues)

        vectors = fit.compute_scores()[:, :rank] / np.sqrt(eigenvalues[:rank])
        if rank < component_count:
            # Complete the orthonormal basis with eigenvectors for the null eigenvalues.
            samples = np.random.default_rng(0).standard_normal((row_count, component_count - rank))
            basis = np.linalg.qr(np.hstack([vectors, samples]))[0]
            vectors = np.hstack([vectors, basis[:, rank:]])
        flipped = normalize_signs(vectors.T, FLOAT64)
        signs = np.sign(np.vecdot(flipped, vectors.T)) * (eigenvalues > 0)
        errors = np.pad(model.certificate.variance_errors * row_count, padding)
        errors = errors + (raw_eigenvalues - eigenvalues)
        certificate = replace(
            model.certificate,
            residuals=np.pad(model.certificate.residuals, padding),
            variance_errors=errors,
        )
        embedding = Embedding(eigenvalues, flipped.T, 0.0, np.zeros(row_count), certificate)
        return cls(model, signs, cosine), embedding

    def compute_scores(self, X: Any) -> Array:
        """Return the kernel PCA scores of the rows ``X``."""
        scores = np.zeros((X.shape[0], len(self.signs)), X.dtype)
        if self.model is not None:
            rows = normalize_if_cosine(X, self.cosine)
            scores[:, : self.model.n_components] = self.model.transform(rows)
        scores *= self.signs
        return scores


def normalize_if_cosine(rows: Any, cosine: bool) -> Any:
    """Return ``rows`` scaled to unit norm if ``cosine``, and otherwise unchanged."""
    if not cosine:
        return rows
    from sklearn.preprocessing import normalize

    return normalize(rows.astype(np.float64, copy=False))


def compute_embedding(
    matrix: PairwiseMatrix, component_count: int, precision: np.dtype[Any]
) -> tuple[Embedding, DoubleCentredOperator]:
    """Return the leading components of a symmetric matrix, and its double-centred operator."""
    plan = plan_pairwise(matrix, component_count)
    operator = DoubleCentredOperator(matrix)
    if not operator.entry_noise:  # every entry is zero
        return Embedding.from_coincident_points(operator.size, component_count), operator
    pairs = solve_pairwise(operator, component_count, precision, plan)
    return Embedding.from_eigenpairs(operator, pairs, precision), operator


def clip_null_eigenvalues(eigenvalues: Array, precision: np.dtype[Any]) -> Array:
    """Set to 0 the eigenvalues below scikit-learn's threshold, relative to the largest."""
    threshold = (2e-7 if precision == FLOAT32 else 1e-12) * eigenvalues[0]
    return np.where(eigenvalues > threshold, eigenvalues, 0.0)


def encode_embedding(embedding: Embedding) -> PickleState:
    """Return the pickled state of an embedding."""
    return {
        "eigenvalues": embedding.eigenvalues,
        "eigenvectors": embedding.eigenvectors,
        "min_eigenvalue": embedding.min_eigenvalue,
        "means": embedding.column_means,
        "certificate": embedding.certificate,
    }


def decode_embedding(state: PickleState) -> Embedding:
    """Invert `encode_embedding`."""
    return Embedding(
        eigenvalues=state["eigenvalues"],
        eigenvectors=state["eigenvectors"],
        min_eigenvalue=state["min_eigenvalue"],
        column_means=state["means"],
        certificate=state["certificate"],
    )
