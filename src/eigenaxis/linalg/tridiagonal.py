"""Reduction to tridiagonal form, followed by computing only the requested eigenvectors.

SciPy takes longer to import than most fits take, so each of its routines is imported where it runs.
"""

from functools import cached_property

import numpy as np

from eigenaxis.backends import jit
from eigenaxis.backends.block import Array
from eigenaxis.backends.jit import tridiagonal
from eigenaxis.backends.products import orthonormalize
from eigenaxis.errors import AccuracyError
from eigenaxis.linalg.operator import MAX_UNSKETCHED_COUNT, estimate_orthogonality_error
from eigenaxis.runtime import threads
from eigenaxis.runtime.threads import run_partitioned

# LAPACK's block size for the reduction. Half of the work is memory-bound, so larger gains nothing.
_PANEL_WIDTH = 16

# Inner products between eigenvectors: below the first they are well within the contract, and above
# the second two eigenvalues were too close to be resolved.
_OVERLAP_TOLERANCE, _MAX_OVERLAP = 3e-13, 1e-6

# For many eigenvectors, the first pass orthogonalises each against this many on either side.
_NEIGHBOUR_COUNT = 32

# Up to this fraction of the eigenvectors, LAPACK's MRRR is faster than divide and conquer.
_MAX_MRRR_FRACTION = 0.12

# A larger triangle exceeds the last-level cache, where LAPACK's blocked reduction is faster.
_MAX_CACHED_BYTES = 24 << 20


class TridiagonalForm:
    """A symmetric matrix as QTQᵀ, where Q is a product of reflectors I − τvvᵀ."""

    def __init__(self, matrix: Array, in_float32: bool = False) -> None:
        self.size = len(matrix)
        row_major = matrix.T if matrix.strides[0] < matrix.strides[1] else matrix
        if in_float32 and not _is_in_float32_range(matrix):
            raise AccuracyError("the matrix is outside the range of float32")
        factors = _reduce_to_tridiagonal(row_major, np.float32 if in_float32 else np.float64)
        self.reflectors, self.diagonal, self.off_diagonal, self.taus = factors
        self._values: Array | None = None

    @property
    def values(self) -> Array:
        """All eigenvalues, in descending order."""
        if self._values is None:
            from scipy.linalg.lapack import dsterf

            self._values = dsterf(self.diagonal, self.off_diagonal)[0][::-1]
        return self._values

    def compute_leading(self, count: int) -> tuple[Array, Array, float]:
        """Return leading eigenvalues, ``count`` eigenvectors, and the lowest eigenvalue.

        There are at least ``count`` + 1 eigenvalues if the size allows. The lowest serves only to
        find the norm, so it is returned as 0 if Gershgorin's bound shows that λ₁ is the norm.
        """
        with threads.limit_blas():
            pairs = _solve_selected_pairs(self.diagonal, self.off_diagonal, count, self._values)
            if pairs is None or (vectors := _reorthogonalize(pairs[1][:, :count])) is None:
                values, vectors = self._all_pairs
            else:
                values = pairs[0]
            vectors = _apply_reflectors(self.reflectors, self.taus, vectors[:, :count])
        # If T has no negative eigenvalue, its Gershgorin discs all lie above −λ₁.
        is_top_dominant = (
            self.diagonal.min() - 2 * np.abs(self.off_diagonal).max(initial=0.0) >= -values[0]
        )
        return values, vectors, 0.0 if is_top_dominant else float(self.values[-1])

    @cached_property
    def _all_pairs(self) -> tuple[Array, Array]:
        from scipy.linalg.lapack import dstevd

        with threads.configure_blas_for_work(self.size**3):
            values, vectors, info = dstevd(self.diagonal, self.off_diagonal)
        if info:
            raise AccuracyError("LAPACK's tridiagonal eigensolver did not converge")
        return values[::-1], vectors[:, ::-1]


def _reorthogonalize(vectors: Array) -> Array | None:
    """Reorthogonalise independently computed eigenvectors, or return None if they overlap too much.

    Two of them have an inner product of about ε·λ/gap, so removing it adds ε·λ to the residuals.
    """
    count = vectors.shape[1]
    if count <= MAX_UNSKETCHED_COUNT:
        error = _orthogonalize_first_order(vectors) ** 2 * count
    else:

        def orthogonalize_neighbours(partition: slice) -> None:
            for start in range(partition.start, partition.stop, _NEIGHBOUR_COUNT):
                stop = min(start + 2 * _NEIGHBOUR_COUNT, partition.stop)
                _orthogonalize_first_order(vectors[:, start:stop])

        work = 8 * _NEIGHBOUR_COUNT * vectors.size
        for partition in run_partitioned(orthogonalize_neighbours, count, work)[1:]:
            start = max(partition.start - _NEIGHBOUR_COUNT, 0)
            orthogonalize_neighbours(slice(start, partition.start + _NEIGHBOUR_COUNT))
        error = estimate_orthogonality_error(vectors.T)
    if error < _OVERLAP_TOLERANCE:
        return vectors
    return orthonormalize(vectors, _OVERLAP_TOLERANCE) if error < _MAX_OVERLAP else None


def _orthogonalize_first_order(vectors: Array) -> float:
    """Orthonormalise columns in place to first order. Return max |VᵀV − I| before the update."""
    gram_error = vectors.T @ vectors
    gram_error.flat[:: len(gram_error) + 1] -= 1.0
    error = float(np.abs(gram_error).max())
    if error > _OVERLAP_TOLERANCE / 10:
        vectors -= vectors @ (gram_error / 2)
    return error


def _solve_by_mrrr(
    diagonal: Array, off_diagonal: Array, count: int, known_values: Array | None
) -> tuple[Array, Array] | None:
    """Return ``count`` + 1 pairs of T by LAPACK's MRRR, or None if it fails or would be slower.

    ``known_values`` is unused. It matches the signature of the JIT version.
    """
    size = len(diagonal)
    if count > _MAX_MRRR_FRACTION * size:
        return None
    from scipy.linalg import lapack

    count += 1
    by_index, off_diagonal = 2, np.append(off_diagonal, 0.0)
    pair_count, values, vectors, info = lapack.dstemr(
        diagonal, off_diagonal, by_index, 0.0, 0.0, size - count + 1, size
    )
    if info or pair_count != count:
        return None
    return values[:count][::-1], vectors[:, :count][:, ::-1]


def _is_in_float32_range(matrix: Array) -> bool:
    """Return whether the entries can be squared in float32. The JIT kernels do not rescale."""
    return bool(1e-12 < np.abs(matrix.diagonal()).max() < 1e12)


def _reduce_by_lapack(matrix: Array, dtype: type) -> tuple[Array, Array, Array, Array]:
    """Return the reflectors in the rows of the upper triangle, T's two diagonals, and each τ."""
    from scipy.linalg import lapack

    reduce = lapack.ssytrd if dtype is np.float32 else lapack.dsytrd
    with threads.configure_blas_for_work(len(matrix) ** 3):
        packed, *outputs, _ = reduce(matrix.T, lower=True, lwork=_PANEL_WIDTH * len(matrix))
    diagonal, off_diagonal, taus = (output.astype(np.float64) for output in outputs)
    return packed.T, diagonal, off_diagonal, taus


@jit.with_fallback(_reduce_by_lapack)
def _reduce_to_tridiagonal(matrix: Array, dtype: type) -> tuple[Array, Array, Array, Array]:
    triangle_bytes = matrix.size * np.dtype(dtype).itemsize / 2
    if _is_in_float32_range(matrix) and triangle_bytes < _MAX_CACHED_BYTES:
        return tridiagonal.reduce_to_tridiagonal(matrix, dtype)
    reflectors, diagonal, off_diagonal, taus = _reduce_by_lapack(matrix, dtype)
    return tridiagonal.pad_matrix(reflectors, np.float64), diagonal, off_diagonal, taus


def _apply_reflectors_by_lapack(reflectors: Array, taus: Array, vectors: Array) -> Array:
    """Return Q @ vectors. Each reflector has an implicit 1 just right of the diagonal."""
    from scipy.linalg import lapack

    size, count = vectors.shape
    rows = reflectors[: size - 1, 1:size].astype(np.float64)
    if reflectors.dtype == np.float32:  # τ = 2 / vᵀv restores orthogonality in float64
        tails = np.triu(rows, 1)
        taus = np.where(taus == 0, 0.0, 2 / (1 + np.vecdot(tails, tails)))
    workspace_size = 64 * (count + 65)  # enough for LAPACK's largest block size
    with threads.configure_blas_for_work(size * size * count):
        trailing_rows = lapack.dormqr("L", "N", rows.T, taus, vectors[1:], workspace_size)[0]
    return np.concatenate([vectors[:1], trailing_rows])


_solve_selected_pairs = jit.with_fallback(_solve_by_mrrr)(
    tridiagonal.compute_tridiagonal_eigenpairs
)
_apply_reflectors = jit.with_fallback(_apply_reflectors_by_lapack)(tridiagonal.apply_reflectors)
