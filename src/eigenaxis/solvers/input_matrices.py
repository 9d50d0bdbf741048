"""Reading and validation of user-supplied covariance, correlation, kernel and distance matrices."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from eigenaxis.backends import is_sparse
from eigenaxis.backends.block import Array, Block, Names
from eigenaxis.errors import DataError, Keyword
from eigenaxis.runtime import limits
from eigenaxis.solvers.pairwise import ENTRY_ROUNDING_ERROR, PairwiseMatrix
from eigenaxis.sources.array import ArraySource
from eigenaxis.sources.base import Source

# Size of the leading submatrix that is tested for symmetry.
_SYMMETRY_SAMPLE_SIZE = 64

# Tolerated error of an entry, relative to the largest in its tile. It covers float32 arithmetic and
# printing to six digits. Within it, the two triangles are averaged.
_ENTRY_TOLERANCE = 1e-5

_ENTRY_SECONDS = 2e-9


@dataclass(frozen=True, eq=False)
class CovarianceMatrix:
    """A symmetric matrix that is positive semidefinite to within the rounding of its precision."""

    values: Array
    features: Names | None
    precision: np.dtype[Any]

    @classmethod
    def from_source(cls, source: Source) -> CovarianceMatrix:
        """Read a square table. Named rows may be in any order, and one triangle may be empty."""
        metadata = source.known_metadata
        size = metadata.column_count
        _require_square(metadata.row_count or size, size)
        limits.require_memory(
            40.0 * size**2, f"A {size:,}×{size:,} matrix", "Fit the rows instead."
        )
        chunks, row_count = [], 0
        for chunk in source.map(lambda block: _read_values_and_names(block, source.id_column)):
            chunks.append(chunk)
            row_count += len(chunk[0])
            if row_count > size:
                break
        _require_square(row_count, size, is_exact_count=row_count < size)
        values = np.concatenate([chunk_values for chunk_values, _ in chunks])
        names = [name for _, names in chunks for name in names]
        order = _find_row_order(names if source.index is None else source.index, metadata.features)
        matrix = cls(
            values if order is None else values[order], metadata.features, metadata.precision
        )
        matrix._symmetrize()
        matrix._require_semidefinite()
        return matrix

    def compute_factor(self) -> Array:
        """Return F such that FᵀF is the matrix, with one row per eigenvalue above rounding error.

        F is computed from the correlation matrix, so its accuracy is independent of column units.
        """
        correlations, deviations = self._compute_correlations()
        eigenvalues, eigenvectors = np.linalg.eigh(correlations)
        is_significant = eigenvalues > self._bound_eigenvalue_error(eigenvalues[-1])
        return (eigenvectors[:, is_significant] * np.sqrt(eigenvalues[is_significant])).T * (
            deviations * (self.values.diagonal() > 0)
        )

    def to_row_source(self) -> Source:
        """Return rows whose uncentred covariance, with ``ddof=0``, is the matrix."""
        size, factor = len(self.values), self.compute_factor()
        rows = np.zeros((size, size))
        rows[: len(factor)] = factor * math.sqrt(size)
        return ArraySource(rows, features=self.features).with_metadata(precision=self.precision)

    def _compute_correlations(self) -> tuple[Array, Array]:
        """Return the correlation matrix and the standard deviations, with 1 for a zero variance."""
        variances = self.values.diagonal()
        deviations = np.sqrt(np.where(variances > 0, variances, 1.0))
        return self.values / deviations / deviations[:, None], deviations

    def _bound_eigenvalue_error(self, max_eigenvalue: float) -> float:
        """Bound the rounding error of the correlation matrix's eigenvalues, given the largest."""
        return (
            8 * float(np.finfo(self.precision).eps) * (max_eigenvalue + math.sqrt(len(self.values)))
        )

    def _symmetrize(self) -> None:
        """Fill missing entries from the transpose, validate symmetry, and average in place."""
        values = self.values
        np.copyto(values, values.T, where=np.isnan(values))
        if not np.isfinite(values).all():
            row, column = np.argwhere(~np.isfinite(values))[0].tolist()
            raise DataError(
                f"{self._format_location(row, column)}: the entry is {values[row, column]}. A "
                "covariance matrix needs a finite number for every pair of columns, in one "
                "triangle at least."
            )
        deviations = np.sqrt(np.abs(values.diagonal()))
        tolerance = math.sqrt(np.finfo(self.precision).eps) * np.outer(deviations, deviations)
        is_asymmetric = np.abs(values - values.T) > tolerance
        if is_asymmetric.any():
            row, column = np.argwhere(is_asymmetric)[0].tolist()
            raise DataError(
                f"The matrix is not symmetric: {self._format_location(row, column)} is "
                f"{values[row, column]:.10g}, and {self._format_location(column, row)} is "
                f"{values[column, row]:.10g}. Correct the entry. If these are rows of data, "
                "leave out ",
                Keyword("matrix"),
                ".",
            )
        values += (values.T - values) / 2

    def _require_semidefinite(self) -> None:
        variances = self.values.diagonal()
        is_invalid = (variances < 0) | ((variances == 0) & self.values.any(axis=0))
        if is_invalid.any():
            index = int(is_invalid.argmax())
            raise DataError(
                f"{self._format_location(index, index)}: a variance of {variances[index]:.6g} is "
                "inconsistent with the other entries. The diagonal of a correlation matrix is 1. "
                "For distances, use principal coordinates: pcoa in Python, or --matrix distances "
                "on the command line."
            )
        correlations, _ = self._compute_correlations()
        shift = self._bound_eigenvalue_error(float(np.linalg.norm(correlations)))
        correlations.flat[:: len(correlations) + 1] += shift
        try:
            np.linalg.cholesky(correlations)
        except np.linalg.LinAlgError:
            min_eigenvalue = np.linalg.eigvalsh(correlations)[0] - shift
            raise DataError(
                f"The matrix is not positive semidefinite: its correlations have an eigenvalue of "
                f"{min_eigenvalue:.3g}, so no data has this covariance. A mistyped entry, too few "
                "digits or correlations over different sets of rows can do that. Correct the "
                "entries, set the negative eigenvalues to zero, or fit the rows themselves."
            ) from None

    def _format_location(self, row: int, column: int) -> str:
        return _format_entry_location(row, column, self.features, self.features)


def is_correlation(variances: Array) -> bool:
    """Return whether a matrix's diagonal is that of correlations, within float32 rounding."""
    return bool(np.allclose(variances, 1.0))


def reject_symmetric_table(source: Source) -> None:
    """Raise for a symmetric or triangular table whose row names equal its column names.

    Only the first block is tested, since a data matrix is not symmetric by chance.
    """
    metadata = source.metadata
    has_matching_names = metadata.interpretation.rows_named_as_columns
    if not metadata.features or not (
        has_matching_names or _find_row_order(source.index, metadata.features)
    ):
        return
    submatrix = next(source.map(_read_leading_submatrix), np.empty((0, 0)))
    with np.errstate(all="ignore"):
        is_missing = np.isnan(submatrix)
        is_symmetric = np.isclose(submatrix, submatrix.T, rtol=1e-6, atol=0) | (
            is_missing != is_missing.T
        )
    if len(submatrix) > 1 and (is_symmetric | np.eye(len(submatrix), dtype=bool)).all():
        raise DataError(
            "The table is square and symmetric, so it seems to compare its columns and not to hold "
            "samples. Pass ",
            Keyword("matrix", "covariance"),
            " for covariances or correlations, or ",
            Keyword("matrix", "data"),
            " to fit its rows as they are. For distances, use principal coordinates: "
            "pcoa in Python, or --matrix distances on the command line.",
        )


def _read_leading_submatrix(block: Block) -> Array:
    size = min(*block.shape, _SYMMETRY_SAMPLE_SIZE)
    return block.to_host(
        block.take_rows(slice(size)).take_columns(np.arange(size)).shift_and_scale()
    )


def _require_square(row_count: int, column_count: int, is_exact_count: bool = True) -> None:
    if row_count != column_count or not column_count:
        raise DataError(
            f"A covariance matrix is square, and this table has {column_count:,} numeric columns "
            f"and {f'{row_count:,}' if is_exact_count else 'more'} rows. If these are rows of "
            "data, leave out ",
            Keyword("matrix"),
            ".",
        )


def _read_values_and_names(block: Block, id_column: str | None) -> tuple[Array, list[Any]]:
    has_names = id_column is not None and block.labels is not None
    values = block.to_host(
        block.shift_and_scale(None if block.integer_offset is None else -block.integer_offset)
    )
    return values, block.labels[id_column].to_pylist() if has_names else []


def _find_row_order(row_names: Any, features: Names | None) -> list[int] | None:
    """Return the row index for each of ``features``, or None if the row names differ from them."""
    indices = {
        str(name): index for index, name in enumerate(() if row_names is None else row_names)
    }
    if not features or indices.keys() != set(map(str, features)):
        return None
    return [indices[str(name)] for name in features]


class AsymmetryError(DataError):
    """An entry (i, j) differs from the entry (j, i)."""


@dataclass(frozen=True)
class PrecomputedMatrix:
    """A kernel or distance matrix with one column per training point, validated tile by tile.

    Attributes
    ----------
    table
        A dense or sparse array, or a condensed vector: the upper triangle in row-major order.
    is_square : bool
        Whether the rows are also the training points, so that the matrix must be symmetric.
    row_names, column_names : tuple or None
        Labels for error messages.
    """

    table: Any
    is_square: bool
    row_names: Names | None = None
    column_names: Names | None = None

    @property
    def shape(self) -> tuple[int, int]:
        if self.table.ndim == 2:
            return self.table.shape
        size = (1 + math.isqrt(1 + 8 * len(self.table))) // 2
        if size * (size - 1) // 2 != len(self.table):
            raise DataError(
                f"A condensed vector has n(n − 1)/2 distances, and this one has "
                f"{len(self.table):,}. Pass the result of scipy's pdist, or a square matrix."
            )
        return size, size

    def to_kernel_matrix(self) -> PairwiseMatrix:
        """Return the entries unchanged, as a kernel matrix."""
        return self._create_matrix(self._read_symmetric_tile)

    def to_similarity_matrix(self, unit: float) -> PairwiseMatrix:
        """Return −(d/unit)²/2 for each distance d. Double-centring makes these inner products."""
        return self._create_matrix(partial(self._compute_similarity_tile, unit))

    def _compute_similarity_tile(self, unit: float, rows: slice, columns: slice) -> Array:
        tile = self._read_symmetric_tile(rows, columns)
        self._require_distances(tile, rows, columns)
        tile *= math.sqrt(0.5) / unit
        tile *= tile
        return np.negative(tile, out=tile)

    def compute_distance_unit(self) -> float:
        """Return a power of two near the first point's largest distance, to keep squares finite."""
        first_row = self._read_tile(slice(0, 1), slice(0, self.shape[1]))
        return math.ldexp(1.0, math.frexp(np.abs(first_row).max())[1] - 1)

    def _create_matrix(self, compute_tile: Callable[[slice, slice], Array]) -> PairwiseMatrix:
        row_count, column_count = self.shape
        if self.is_square and row_count != column_count:
            raise DataError(
                f"The matrix has {row_count:,} rows and {column_count:,} columns, and must be "
                "square, with a row and a column for each sample."
            )
        return PairwiseMatrix(self.shape, compute_tile, ENTRY_ROUNDING_ERROR, _ENTRY_SECONDS)

    def _read_tile(self, rows: slice, columns: slice) -> Array:
        if self.table.ndim == 1:
            return self._read_condensed_tile(rows, columns)
        tile = self.table[rows, columns]
        return np.array(tile.toarray() if is_sparse(tile) else tile, np.float64, order="C")

    def _read_condensed_tile(self, rows: slice, columns: slice) -> Array:
        """Expand a tile of a condensed vector. It must start on the diagonal or lie above it."""
        size, row_count = self.shape[0], rows.stop - rows.start
        tile = np.zeros((row_count, columns.stop - columns.start))
        for tile_row, row in zip(tile, range(rows.start, rows.stop), strict=True):
            # The pair (i, j) is at i·n − i(i + 1)/2 + j − i − 1.
            offset, start = row * size - (row + 1) * (row + 2) // 2, max(columns.start, row + 1)
            tile_row[start - columns.start :] = self.table[offset + start : offset + columns.stop]
        if rows.start == columns.start:
            tile[:, :row_count] += tile[:, :row_count].T
        return tile

    def _read_symmetric_tile(self, rows: slice, columns: slice) -> Array:
        """Read a finite tile and, for a square matrix, average it with its transposed tile."""
        tile = self._read_finite_tile(rows, columns)
        if not self.is_square or self.table.ndim == 1:
            return tile
        transposed = self._read_tile(columns, rows).T
        if np.array_equal(tile, transposed):
            return tile
        self._read_finite_tile(columns, rows)
        differences = np.abs(tile - transposed)
        if differences.max() > _ENTRY_TOLERANCE * np.abs(tile).max():
            index = np.unravel_index(differences.argmax(), differences.shape)
            raise AsymmetryError(
                f"{self._format_location(rows, columns, index)}: the entry is {tile[index]:g}, but "
                f"the transposed entry is {transposed[index]:g}. The matrix must be symmetric: "
                "fill in both triangles, or average it with its transpose."
            )
        tile += transposed
        tile *= 0.5
        return tile

    def _read_finite_tile(self, rows: slice, columns: slice) -> Array:
        tile = self._read_tile(rows, columns)
        is_finite = np.isfinite(tile)
        if not is_finite.all():
            index = np.unravel_index(is_finite.argmin(), tile.shape)
            description = "missing (NaN)" if np.isnan(tile[index]) else "infinite"
            raise DataError(
                f"{self._format_location(rows, columns, index)}: the entry is {description}. Every "
                "pair needs a finite value in both triangles: fill it in, or remove one of the two "
                "samples."
            )
        return tile

    def _require_distances(self, tile: Array, rows: slice, columns: slice) -> None:
        min_distance = tile.min()
        if min_distance < 0 and min_distance < -_ENTRY_TOLERANCE * tile.max():
            index = divmod(int(tile.argmin()), tile.shape[1])
            raise DataError(
                f"{self._format_location(rows, columns, index)}: the distance is {min_distance:g}, "
                "and cannot be negative. If these are similarities, turn them into distances first."
            )
        if self.is_square and rows.start == columns.start:
            index = (int(tile.diagonal().argmax()),) * 2
            if tile[index] > 0 and tile[index] > _ENTRY_TOLERANCE * tile.max():
                raise DataError(
                    f"{self._format_location(rows, columns, index)}: a sample's distance from "
                    f"itself is {tile[index]:g}, and must be 0. If these are similarities, turn "
                    "them into distances first."
                )

    def _format_location(self, rows: slice, columns: slice, index: tuple[Any, ...]) -> str:
        row, column = rows.start + int(index[0]), columns.start + int(index[1])
        return _format_entry_location(row, column, self.row_names, self.column_names)


def _format_entry_location(
    row: int, column: int, row_names: Names | None, column_names: Names | None
) -> str:
    row_label = f'"{row_names[row]}"' if row_names else row
    column_label = f'"{column_names[column]}"' if column_names else column
    return f"row {row_label}, column {column_label}"
