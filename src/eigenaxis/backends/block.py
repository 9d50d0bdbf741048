"""The `Block` interface, and the result types of its operations.

A block is a set of rows of the data. Vectors with one entry per column (origins, sums) are float64
NumPy arrays on the host. Results with one row per row of the block are *native* arrays: they stay
on the block's device, as a scatter or Gram matrix also may. A product with a matrix of directions
is returned on the device of that matrix.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from eigenaxis.errors import DataError, Keyword, MissingValueError, RowLocation

type Array = NDArray[Any]
type NativeArray = Any
type Names = tuple[Hashable, ...]

EPSILON = float(np.finfo(np.float64).eps)

# Elements in a temporary dense copy. More exceed the cache, and fewer add Python overhead.
CHUNK_ELEMENTS = 1 << 18

# Scores in memory at a time. More exceed the cache, and fewer need more merges.
_SCORE_ELEMENTS = 1 << 20

# ‖x‖² − ‖z‖² is accurate to twelve digits while it is at least this fraction of ‖x‖².
_MIN_SAFE_RESIDUAL_RATIO = 1e-3


def bound_summation_error(term_count: int) -> float:
    """Return the worst-case relative error of a sequential float64 sum of ``term_count`` terms."""
    return EPSILON * (4 + term_count / 6)


class Arithmetic(IntEnum):
    """The number format in which a scatter or Gram matrix is computed, from narrowest to widest.

    The planner requests one. A block checks its elements, and uses a wider format if needed.
    """

    PLANES = 0
    """Two float16 planes on tensor cores. GPU only."""
    INT8 = 1
    INT16 = 2
    QUANTIZED = 3
    SINGLE = 4
    DOUBLE = 5

    def __str__(self) -> str:
        integers = ("8-bit integers", "16-bit integers", "16-bit quantized")
        return ("two float16 planes", *integers, "float32", "float64")[self]


EXACT = Arithmetic.INT8
"""The request for data that has not been sampled. It widens to int16, and then to float64."""


class Sums(NamedTuple):
    """Weighted sums over the rows y = (x − origin) · factors."""

    first_moment: Array
    """Σ w·y."""
    second_moment: NativeArray
    """Σ w·y·yᵀ, both triangles, or only its diagonal. The caller may overwrite it."""
    rounding_error: float
    """Upper estimate of the error of S[i, j], relative to √(S[i, i]·S[j, j]), for that matrix S."""
    arithmetic: Arithmetic = Arithmetic.DOUBLE


class Gram(NamedTuple):
    """YYᵀ for the rows Y = (X − origin) · factors, unweighted. Other fields are as in `Sums`."""

    matrix: NativeArray
    rounding_error: float
    arithmetic: Arithmetic = Arithmetic.DOUBLE


class QuantizedMatrix(NamedTuple):
    """A scatter or Gram matrix of data with independent, zero-mean quantization noise."""

    matrix: Array
    noise_variance: Array
    """For each row of ``matrix``, an upper bound on the noise variance of its data elements."""

    def merge(self, other: QuantizedMatrix) -> QuantizedMatrix:
        """Return the sum of both matrices, overwriting ``self.matrix``."""
        matrix = np.add(self.matrix, other.matrix, out=self.matrix)
        return QuantizedMatrix(matrix, np.maximum(self.noise_variance, other.noise_variance))


class ScatterProduct(NamedTuple):
    """Weighted sums over the scores z = (x − origin) @ matrix − bias."""

    product: Array
    """Σ w·(x − origin)·zᵀ."""
    score_sums: Array
    """Σ w·z."""


@dataclass(slots=True)
class Block(ABC):
    """Rows of the data with their weights and metadata. No method modifies ``values``.

    An ``origin`` of None means zeros, and ``factors`` of None means ones.
    """

    values: Any
    weights: Array | None = None
    start: int = 0
    """Index of the first row in its source, or of the first column for a column block."""
    integer_offset: Array | None = None
    """The data is ``values + integer_offset``, which keeps integers above 2⁵³ exact."""
    features: Names | None = None
    labels: Any = None
    """A ``pyarrow.Table`` of the label columns, which are not fitted."""
    locate: Callable[[int], RowLocation] | None = None
    """Returns a row's location, such as line 9. The default for row i is row ``start + i``."""

    is_compressed: ClassVar[bool] = False
    """Whether zeros are implicit, so that each nonzero entry of an origin densifies a column."""
    uses_thread_pool: ClassVar[bool] = False
    """Whether sums and products parallelize internally when called from outside the pool."""
    fallback_class: ClassVar[type[Block] | None] = None
    """For a class that uses JIT kernels, the equivalent class that does not."""

    @classmethod
    def from_block(cls, block: Block) -> Self:
        """Return a block of this class that shares the values and metadata of ``block``."""
        return cls(*(getattr(block, field.name) for field in fields(cls)))

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    def sample_row_indices(self, count: int) -> Array:
        """Return the indices of up to ``count`` rows that are evenly spaced by weight."""
        if self.weights is None:
            return np.arange(0, self.shape[0], max(self.shape[0] // count, 1))[:count]
        # Estimate the cumulative weight from a strided subset, unless that misses most of it.
        step = self.shape[0] // (16 * count) + 1
        cumulative = np.cumsum(self.weights[::step])
        if step > 1 and 2 * step * cumulative[-1] <= self.weights.sum():
            step, cumulative = 1, np.cumsum(self.weights)
        return step * cumulative.searchsorted((np.arange(count) + 0.5) * (cumulative[-1] / count))

    def read_submatrix(self, rows: Array, columns: Array) -> Array:
        """Return the given ``rows`` and ``columns`` as a float64 array on the host."""
        return self.to_host(self.take_rows(rows).take_columns(columns).shift_and_scale())

    @abstractmethod
    def estimate_origin(self, sample_size: int) -> Array:
        """Estimate each column's center from ``sample_size`` rows, exactly if it is constant."""

    @abstractmethod
    def compute_sums(
        self, origin: Array | None, factors: Array | None, full: bool, arithmetic: Arithmetic
    ) -> Sums:
        """Return the first and second moments: the scatter matrix if ``full``, else its diagonal.

        Overflow or a non-finite element gives non-finite sums, not an exception.
        """

    @abstractmethod
    def compute_gram(self, origin: Array | None, factors: Array, arithmetic: Arithmetic) -> Gram:
        """Return the unweighted Gram matrix of the rows (X − origin) · factors."""

    @abstractmethod
    def project(
        self, origin: Array | None, matrix: Array, bias: Array | None, dtype: DTypeLike = np.float64
    ) -> NativeArray:
        """Return (X − origin) @ matrix − bias. A float32 result may use float32 arithmetic."""

    def project_into(
        self, out: Array, origin: Array | None, matrix: Array, bias: Array | None
    ) -> None:
        """Write the result of `project` to the contiguous host array ``out``, in its dtype."""
        out[...] = self.to_host(self.project(origin, matrix, bias, out.dtype))

    @abstractmethod
    def project_transposed(self, origin: Array | None, rows: NativeArray) -> Array:
        """Return (X − origin)ᵀ @ rows, unweighted. ``rows`` may be native or on the host."""

    @abstractmethod
    def shift_and_scale(
        self, origin: Array | None = None, factors: Array | None = None
    ) -> NativeArray:
        """Return (X − origin) · factors as a new dense float64 array. Use with `iter_chunks`."""

    @abstractmethod
    def fill_missing(self, fill_values: Array) -> tuple[Block, Array]:
        """Replace the missing values of column j by ``fill_values[j]``.

        Return the filled block, which is a copy if any value was missing, and each row's count of
        missing values. An infinite element raises `DataError` with its location.
        """

    @abstractmethod
    def impute_missing(
        self,
        initial_fill: tuple[Block, Array],
        scores: Array,
        loadings: Array,
        fill_values: Array,
        scale: Array,
        tolerance: float,
    ) -> Block:
        """Replace each row's missing values by their conditional means.

        These are fill_values + scale · Vt, where V is ``loadings`` and t solves
        (I − Vᵀ·diag(missing)·V) t = the row's ``scores``, to a residual norm of ``tolerance``.
        ``initial_fill`` is the result of `fill_missing`, and may be overwritten.
        """

    def compute_quantized(
        self, origin: Array | None, factors: Array, gram: bool
    ) -> QuantizedMatrix:
        """Return the Gram matrix if ``gram``, else the scatter, in 16 bits where that is faster."""
        if gram:
            return QuantizedMatrix(
                self.compute_gram(origin, factors, Arithmetic.DOUBLE)[0], np.zeros(self.shape[0])
            )
        scatter = self.compute_sums(origin, factors, True, Arithmetic.DOUBLE).second_moment
        return QuantizedMatrix(scatter, np.zeros(self.shape[1]))

    def multiply_scatter(
        self, origin: Array | None, matrix: Array, bias: Array | None
    ) -> ScatterProduct:
        """Project onto ``matrix`` and back, giving this block's term of scatter @ ``matrix``."""
        scores = self.project(origin, matrix, bias)
        if self.weights is not None:
            scores = scores * self.to_device(self.weights[:, None])
        return ScatterProduct(
            self.project_transposed(origin, scores),
            self.to_host(self.to_device(np.ones(self.shape[0])) @ scores),
        )

    def multiply_gram(self, origin: Array | None, factors: Array, vectors: Array) -> Array:
        """Return the Gram matrix times ``vectors``, without forming the Gram matrix."""
        directions = self.project_transposed(origin, vectors) * factors[:, None]
        return self.to_host(self.project(origin, directions * factors[:, None], None))

    def compute_residuals(
        self, origin: Array | None, mean_offset: Array, factors: Array, basis: Array
    ) -> NativeArray:
        """Return each row's squared distance from the span of the orthonormal ``basis``.

        The rows are (X − origin − mean_offset) · factors.
        """
        xp = self.xp
        directions, bias = self.to_device(basis), self.to_device(mean_offset * factors)
        results = []
        for chunk in self.iter_chunks():
            rows = chunk.shift_and_scale(origin, factors)
            rows -= bias
            rows -= (rows @ directions) @ directions.T
            results.append(xp.vecdot(rows, rows))
        return xp.concat(results)

    def compute_residuals_from_norms(
        self,
        squared_norms: Array,
        origin: Array | None,
        mean_offset: Array,
        factors: Array,
        basis: Array,
    ) -> Array:
        """Return `compute_residuals` as ‖x‖² − ‖z‖², where ``squared_norms`` holds ‖x‖²."""
        if not basis.size:
            return squared_norms
        matrix = basis * factors[:, None]
        scores = self.project(origin, matrix, mean_offset @ matrix)
        residuals = squared_norms - np.vecdot(scores, scores)
        arguments = origin, mean_offset, factors, basis
        return self.correct_cancellation(residuals, squared_norms, *arguments)

    def correct_cancellation(
        self, residuals: Array, squared_norms: Array, *arguments: Any
    ) -> Array:
        """Recompute directly, in place, the ``residuals`` ‖x‖² − ‖z‖² that suffered cancellation.

        ``arguments`` are those of `compute_residuals`.
        """
        cancelled = np.flatnonzero(residuals < _MIN_SAFE_RESIDUAL_RATIO * squared_norms)
        if cancelled.size:
            residuals[cancelled] = self.to_host(
                Block.compute_residuals(self.take_rows(cancelled), *arguments)
            )
        return residuals

    def to_fallback(self) -> Block:
        """Return the same rows in a block class that uses no JIT kernels."""
        return self.fallback_class.from_block(self) if self.fallback_class else self

    @property
    def device(self) -> Any:
        """The `Device` that holds the values, or None for the host."""
        return None

    @property
    def xp(self) -> Any:
        """The array API namespace of native results."""
        return np

    def to_device(self, array: NativeArray) -> NativeArray:
        """Return a host or native ``array`` on this block's device."""
        return array

    def to_host(self, array: NativeArray) -> Array:
        """Return a native array on the host."""
        return array

    def take_rows(self, selection: slice | Array) -> Self:
        """Return a block of the rows in ``selection``, a slice or a host array of indices."""
        if isinstance(selection, slice):
            selected: Any = range(self.shape[0])[selection]
            values = self.values[selected.start : selected.stop, :]
            start = self.start + selected.start
        else:
            selected, values, start = selection, self._take(selection, axis=0), self.start
        labels = self.labels
        if labels is not None:
            labels = labels[selection] if isinstance(selection, slice) else labels.take(selection)
        return replace(
            self,
            values=values,
            weights=None if self.weights is None else self.weights[selection],
            start=start,
            labels=labels,
            locate=partial(_locate_selected_row, self.locate, self.start, selected),
        )

    def take_columns(self, indices: Array) -> Self:
        """Return a block of the columns at ``indices``."""
        return replace(
            self,
            values=self._take(indices, axis=1),
            integer_offset=None if self.integer_offset is None else self.integer_offset[indices],
            features=self.features and tuple(self.features[index] for index in indices),
        )

    def _take(self, indices: Array, axis: int) -> Any:
        return self.values[indices] if axis == 0 else self.values[:, indices]

    def iter_chunks(self, max_elements: int = CHUNK_ELEMENTS, min_rows: int = 1) -> Iterator[Self]:
        """Yield consecutive rows in chunks of ``max_elements``, or ``min_rows`` if that is more."""
        row_count, column_count = self.shape
        step = max(max_elements // max(column_count, 1), min_rows)
        if step >= row_count:
            yield self
        else:
            for start in range(0, row_count, step):
                yield self.take_rows(slice(start, start + step))

    def split_for_scores(self, count: int) -> Iterator[Self]:
        """Yield chunks of rows whose scores on ``count`` directions fit in the cache."""
        return self.iter_chunks(min_rows=_SCORE_ELEMENTS // count + 1)

    def compute_max_abs(self, origin: Array | None) -> Array:
        """Return the maximum of |x − origin| in each column, over rows with nonzero weight."""
        block = self if self.weights is None else self.take_rows(np.flatnonzero(self.weights))
        xp = self.xp
        max_abs = np.zeros(self.shape[1])
        for chunk in block.iter_chunks():
            chunk_max = xp.max(xp.abs(chunk.shift_and_scale(origin)), axis=0)
            np.maximum(max_abs, self.to_host(chunk_max), out=max_abs)
        return max_abs

    def iter_nonfinite_elements(self) -> Iterator[tuple[Array, Array, Array]]:
        """Yield the rows, columns and values of the non-finite elements, in row-major order."""
        for chunk in self.iter_chunks():
            values = self.to_host(chunk.shift_and_scale())
            rows, columns = np.nonzero(~np.isfinite(values))
            if rows.size:
                yield rows + (chunk.start - self.start), columns, values[rows, columns]

    def locate_row(self, row: int) -> RowLocation:
        """Return the location of ``row`` in the source."""
        return self.locate(row) if self.locate else RowLocation(self.start + row)

    def require_finite(self, allow_missing: bool = False) -> None:
        """Raise `DataError` at the first infinite element, or NaN unless ``allow_missing``."""
        for rows, columns, values in self.iter_nonfinite_elements():
            is_rejected = np.isinf(values) | (not allow_missing)
            if is_rejected.any():
                index = int(is_rejected.argmax())
                column = int(columns[index])
                name = f'"{self.features[column]}"' if self.features else column
                location = f"{self.locate_row(int(rows[index]))}, column {name}"
                if np.isinf(values[index]):
                    raise DataError(
                        f"{location}: the cell is {values[index]} (infinity), so the variance is "
                        "undefined. Correct the value or remove its row."
                    )
                raise MissingValueError(
                    f"{location}: the cell is missing (NaN). Fill it in, or fit with ",
                    Keyword("missing", "impute"),
                    " or ",
                    Keyword("missing", "drop"),
                    ".",
                )


def _locate_selected_row(
    locate: Callable[[int], RowLocation] | None, start: int, selected: Any, row: int
) -> RowLocation:
    """Return the location of row ``selected[row]``, with no reference to the parent block."""
    return locate(int(selected[row])) if locate else RowLocation(start + int(selected[row]))
