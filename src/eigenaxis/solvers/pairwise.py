"""Eigenpairs of a double-centred pairwise matrix, for kernel PCA and PCoA.

With P = I − 11ᵀ/n, PKP is the Gram matrix of the mean-centred points. K is symmetric, so only the
tiles of its upper triangle are computed. Tiles are cached up to a memory limit, and the others are
recomputed for each product. `plan_pairwise` chooses between Lanczos and a direct solver.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from eigenaxis.backends import create_block
from eigenaxis.backends.block import EPSILON, Array
from eigenaxis.backends.dispatch import get_throughput
from eigenaxis.errors import AccuracyError, DataError, TooLargeError, format_byte_size
from eigenaxis.linalg import EigenSolution, compute_leading_eigenpairs
from eigenaxis.linalg.contract import Contract
from eigenaxis.linalg.method import Method, choose_basis_size, choose_direct_method, plan_lanczos
from eigenaxis.linalg.operator import ExplicitOperator, Operator
from eigenaxis.runtime import limits, threads
from eigenaxis.sources.base import FLOAT64

# Smaller tiles shorten the products' inner loops, and larger ones are evicted from the cache
# between products. A power-of-two row length would cause cache set conflicts.
TILE_ROWS, TILE_COLUMNS = 512, 2056

# The fraction of the memory limit for cached tiles. The data and the Lanczos basis use the rest.
_TILE_MEMORY_FRACTION = 0.5

ENTRY_ROUNDING_ERROR = 16 * EPSILON
"""Relative error of an entry from a short sum and an elementary function, and of its products."""

# A job whose matrix does not fit in memory is rejected if its estimated time exceeds this.
_MAX_SECONDS = 600

# Forming the centred matrix takes a few passes over each entry.
_FORMING_SECONDS = 1e-8


@dataclass(frozen=True)
class PairwiseMatrix:
    """A matrix with one entry for each pair of points, computed on demand in tiles."""

    shape: tuple[int, int]
    compute_tile: Callable[[slice, slice], Array]
    """Return the entries in a row slice and a column slice, as a new float64 array."""
    rounding_error: float
    """Upper estimate of an entry's relative error."""
    entry_seconds: float
    """Approximate time to compute one entry."""

    def to_dense(self) -> Array:
        """Return the full matrix as a new array."""
        matrix = np.empty(self.shape)

        def fill_rows(rows: slice) -> None:
            for columns in _iter_slices(0, self.shape[1], TILE_COLUMNS):
                matrix[rows, columns] = self.compute_tile(rows, columns)

        threads.map_parallel(fill_rows, _iter_slices(0, self.shape[0], TILE_ROWS))
        return matrix

    def multiply(self, matrix: Array) -> Array:
        """Return the product with ``matrix``, with one tile in memory for each thread."""
        product = np.zeros((self.shape[0], matrix.shape[1]))

        def fill_rows(rows: slice) -> None:
            for columns in _iter_slices(0, self.shape[1], TILE_COLUMNS):
                tile = create_block(self.compute_tile(rows, columns))
                product[rows] += tile.project(None, matrix[columns], None)

        if matrix.size:
            threads.map_parallel(fill_rows, _iter_slices(0, self.shape[0], TILE_ROWS))
        return product


@dataclass(slots=True)
class _Tile:
    rows: slice
    columns: slice
    is_cached: bool
    values: Array | None = None


class _TileSums(NamedTuple):
    row_sums: Array
    column_sums: Array
    norm: float
    trace: float


class DoubleCentredOperator(Operator):
    """PKP / ``unit`` for a symmetric matrix K. It may be indefinite.

    Attributes
    ----------
    unit : float
        A power of two that brings the norm near 1, so that the solver cannot overflow.
    row_means : ndarray
        The mean of each row of K.
    trace, entry_noise : float
        The operator's trace, and an upper estimate of the norm of its entries' rounding error.
    """

    def __init__(self, matrix: PairwiseMatrix) -> None:
        self.size = matrix.shape[0]
        self._compute_tile: Callable[[slice, slice], Array] | None = matrix.compute_tile
        self._tiles = list(_iter_upper_tiles(self.size, count_tile_elements(self.size)[1]))
        self.pass_count = 1
        sums, norm, trace = np.zeros(self.size), 0.0, 0.0
        results = threads.map_ordered(self._initialize_tile, self._tiles)
        for tile, tile_sums in zip(self._tiles, results, strict=True):
            sums[tile.rows] += tile_sums.row_sums
            sums[tile.columns] += tile_sums.column_sums
            norm, trace = math.hypot(norm, tile_sums.norm), trace + tile_sums.trace
        if not math.isfinite(norm * self.size):
            raise DataError(
                "Some entries of the kernel matrix are not numbers, or are too large to add up. "
                "Scale the columns, or choose other parameters for the kernel."
            )
        if self._tiles[-1].is_cached:
            self._compute_tile = None  # so that the caller's table can be freed
        self.unit = math.ldexp(1.0, math.frexp(norm)[1])
        self.row_means = sums / self.size
        self.trace = (trace - float(self.row_means.sum())) / self.unit
        self.entry_noise = matrix.rounding_error * norm / self.unit

    @classmethod
    def from_tiles(
        cls, tiles: list[tuple[int, int, Array]], rounding_error: float
    ) -> DoubleCentredOperator:
        """Invert `list_tiles`. The tiles may have any shape, so the tile size can change."""
        size = max(first_row + len(values) for first_row, _, values in tiles)

        def read_entries(rows: slice, columns: slice) -> Array:
            entries = np.zeros((rows.stop - rows.start, columns.stop - columns.start))
            for first_row, first_column, values in tiles:
                _add_overlap(entries, values, first_row - rows.start, first_column - columns.start)
                _add_overlap(
                    entries, values.T, first_column - rows.start, first_row - columns.start
                )
            return entries

        return cls(PairwiseMatrix((size, size), read_entries, rounding_error, 0.0))

    def list_tiles(self) -> list[tuple[int, int, Array]]:
        """Return the first row, first column and values of each tile of U, for K = U + Uᵀ."""
        return [
            (tile.rows.start, tile.columns.start, self._load_tile(tile)) for tile in self._tiles
        ]

    def _initialize_tile(self, tile: _Tile) -> _TileSums:
        """Compute a tile, cache it if ``tile.is_cached``, and return its sums, norm and trace."""
        with np.errstate(all="ignore"):
            values = self._load_tile(tile)
            norm, trace = _compute_frobenius_norm(values), 0.0
            if tile.rows.start == tile.columns.start:
                diagonal_block = values[:, : len(values)]
                norm = math.hypot(norm, _compute_frobenius_norm(diagonal_block))
                trace = 2 * float(diagonal_block.trace())
            ones = np.ones(values.shape[1])
            column_sums = np.ones(len(values)) @ values
            sums = _TileSums(values @ ones, column_sums, math.sqrt(2) * norm, trace)
        if tile.is_cached:
            tile.values = values
        return sums

    def _load_tile(self, tile: _Tile) -> Array:
        """Return a tile of U, where K = U + Uᵀ, from the cache or by computing it."""
        if tile.values is not None:
            return tile.values
        assert self._compute_tile is not None
        values = self._compute_tile(tile.rows, tile.columns)
        if tile.rows.start == tile.columns.start:
            values[:, : len(values)] *= 0.5
        return values

    def apply(self, vectors: Array) -> Array:
        self.pass_count += self._compute_tile is not None
        centred = np.ascontiguousarray(vectors - vectors.mean(axis=0))

        def multiply_tile(tile: _Tile) -> tuple[Array, Array]:
            block = create_block(self._load_tile(tile))
            row_product = block.project(None, centred[tile.columns], None)
            return row_product, block.project_transposed(None, centred[tile.rows])

        product = np.zeros_like(centred)
        results = threads.map_ordered(multiply_tile, self._tiles)
        for tile, (row_product, column_product) in zip(self._tiles, results, strict=True):
            product[tile.rows] += row_product
            product[tile.columns] += column_product
        product -= product.mean(axis=0)
        product /= self.unit
        return product

    def to_dense(self) -> Array:
        """Return the operator as a new array."""
        description = f"The full spectrum of {self.size:,} rows"
        limits.require_memory(
            estimate_dense_bytes(self.size), description, "Use a sample of the rows."
        )
        matrix = np.zeros((self.size, self.size))
        for tile, values in zip(
            self._tiles, threads.map_ordered(self._load_tile, self._tiles), strict=True
        ):
            matrix[tile.rows, tile.columns] += values
            matrix[tile.columns, tile.rows] += values.T
        # The second iteration removes the rounding error of the means, which grows with n.
        for _ in range(2):
            means = matrix.mean(axis=1)
            means -= means.mean() / 2
            matrix -= means
            matrix -= means[:, None]
        matrix /= self.unit
        return matrix


class ReflectedOperator(Operator):
    """shift·I − A, whose largest eigenvalues correspond to the smallest of A."""

    def __init__(self, inner: DoubleCentredOperator, shift: float) -> None:
        self.inner, self.shift, self.size = inner, shift, inner.size

    def apply(self, vectors: Array) -> Array:
        return self.shift * vectors - self.inner.apply(vectors)


class PairwisePlan(NamedTuple):
    """The methods to try, in this order. A method that is too slow or too large is None."""

    lanczos: Method | None
    direct: Method | None


def plan_pairwise(matrix: PairwiseMatrix, component_count: int) -> PairwisePlan:
    """Choose the eigenvalue methods, or raise `TooLargeError` before any entry is computed."""
    size = matrix.shape[0]
    rates, (element_count, cached_count) = get_throughput(size * size), count_tile_elements(size)
    recompute_seconds = (element_count - cached_count) * matrix.entry_seconds

    def estimate_method(block_size: int) -> Method:
        product_seconds = (
            rates.estimate_dense_product_time(2 * element_count, block_size) + recompute_seconds
        )
        return plan_lanczos(size, component_count, block_size, product_seconds, rates)

    # Reading the tiles dominates a product, so 16 vectors cost little more than 8.
    block_sizes = (8, 16, 32, 64) if component_count <= 8 else (16, 32, 64)
    lanczos = min(map(estimate_method, block_sizes), key=lambda method: method.seconds)
    if estimate_dense_bytes(size) + 8 * cached_count < limits.get_memory_limit():
        direct = choose_direct_method(size, component_count, rates)
        seconds = direct.seconds + _FORMING_SECONDS * size * size
        if seconds < lanczos.seconds:
            return PairwisePlan(None, direct)
        return PairwisePlan(lanczos._replace(max_steps=seconds / lanczos.step_seconds), direct)

    description = f"Finding {component_count:,} components from the pairs of {size:,} rows"
    remedy = "Ask for fewer components, or fit a sample of the rows and transform the rest."
    basis_count = min(choose_basis_size(component_count, lanczos.block_size), size)
    limits.require_memory(
        8.0 * (cached_count + size * (basis_count + 2 * component_count) + 4 * basis_count**2),
        description,
        remedy,
    )
    if recompute_seconds and lanczos.seconds > _MAX_SECONDS:
        raise TooLargeError(
            f"{description} is too large a job. Their matrix takes "
            f"{format_byte_size(8 * element_count)}, which does not fit in memory, and computing "
            f"it at each step would take about {lanczos.seconds / 60:,.0f} minutes. {remedy}"
        )
    max_steps = min(lanczos.max_steps, 4 * _MAX_SECONDS / lanczos.step_seconds)
    return PairwisePlan(lanczos._replace(max_steps=max_steps), None)


def solve_pairwise(
    operator: DoubleCentredOperator,
    component_count: int,
    precision: np.dtype[Any],
    plan: PairwisePlan,
) -> EigenSolution:
    """Execute ``plan``. The error bounds exclude the rounding error of the matrix's entries."""
    # The entries are float64 for any input dtype, so the float64 absolute tolerance applies.
    contract = replace(
        Contract.create_for_data(precision),
        matrix_floor=Contract.create_for_matrix(FLOAT64).matrix_floor,
    )
    if plan.lanczos:
        try:
            return compute_leading_eigenpairs(operator, component_count, contract, plan.lanczos)
        except AccuracyError as error:
            if not plan.direct:
                raise AccuracyError(
                    f"The leading eigenvalues could not be found: {error}. Ask for fewer "
                    "components, or fit a sample of the rows."
                ) from None
    return compute_leading_eigenpairs(
        ExplicitOperator(operator.to_dense()), component_count, contract, plan.direct
    )


def count_tile_elements(size: int) -> tuple[float, float]:
    """Return the element count of a square matrix's upper tiles, and how many can be cached."""
    element_count = size * (size + min(TILE_ROWS, size)) / 2
    return element_count, min(element_count, _TILE_MEMORY_FRACTION * limits.get_memory_limit() / 8)


def estimate_dense_bytes(size: int) -> float:
    """Return the bytes needed to form a square matrix of this ``size`` and factorize it."""
    return 4 * 8.0 * size * size


def _compute_frobenius_norm(values: Array) -> float:
    """Return the Frobenius norm, even where the squares overflow or underflow."""
    norm = math.sqrt(np.vecdot(values, values).sum())
    if 1e-100 < norm < 1e100:
        return norm
    max_abs = float(np.abs(values).max())
    return max_abs and max_abs * float(np.linalg.norm(values / max_abs))


def _iter_slices(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(offset, min(offset + step, stop)) for offset in range(start, stop, step))


def _iter_upper_tiles(size: int, capacity: float) -> Iterator[_Tile]:
    """Yield tiles that cover the upper triangle, marking up to ``capacity`` elements as cached."""
    for rows in _iter_slices(0, size, TILE_ROWS):
        for columns in _iter_slices(rows.start, size, TILE_COLUMNS):
            capacity -= (rows.stop - rows.start) * (columns.stop - columns.start)
            yield _Tile(rows, columns, is_cached=capacity >= 0)


def _add_overlap(target: Array, values: Array, row_offset: int, column_offset: int) -> None:
    """Add the part of ``values`` that overlaps ``target`` when it is shifted by the offsets."""
    region = target[max(row_offset, 0) :, max(column_offset, 0) :]
    values = values[max(-row_offset, 0) :, max(-column_offset, 0) :]
    overlap = tuple(map(slice, map(min, region.shape, values.shape)))
    region[overlap] += values[overlap]
