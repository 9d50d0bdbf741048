"""Dense blocks on BLAS, and the checks that low-precision arithmetic needs.

`DenseBlock` computes in float64 with any array API library. `ArrayBlock` specializes it for NumPy,
and is the fallback for the JIT kernels.

The rounding error of a float32 scatter matrix is measured: its diagonal is also summed in float64,
and the errors there estimate those of the other entries. That needs independent errors, but columns
that are duplicates, or have few distinct values, would round identically. Each column is therefore
multiplied by a distinct dither scale, which is divided out afterwards.
"""

from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from eigenaxis.backends import missing_values
from eigenaxis.backends.block import (
    Arithmetic,
    Array,
    Block,
    Gram,
    NativeArray,
    ScatterProduct,
    Sums,
    bound_summation_error,
)
from eigenaxis.runtime import threads
from eigenaxis.runtime.threads import partition_range, run_partitioned

# BLAS accumulates about this many terms in a register before it adds them to the result.
BLAS_BLOCK_TERMS = 384

# Terms per partial scatter. More need a larger copy, and fewer update the p×p result more often.
SCATTER_TERMS = 2048

MIN_LOW_PRECISION_COLUMNS = 48
"""With fewer columns, float64 products are memory-bound, so lower precision is no faster."""

# The margin covers the more numerous off-diagonal sums. The floor covers rounding of the inputs.
_ROUNDING_MARGIN, _ROUNDING_FLOOR = 2.0, 6e-8

# A larger measured error indicates overflow or underflow in float32.
_MAX_FLOAT32_ROUNDING = 2e-5

_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2

FLOAT32_SAFE_MAGNITUDE = 2.0**60
"""A float32 product is safe if each operand is within this factor of 1."""

# Minimum rows per matrix product. With fewer, packing the other operand dominates in BLAS.
_MIN_PRODUCT_ROWS = 512

# Elements in a copy that fits in the L2 cache.
_L2_ELEMENTS = 1 << 16

# Ufunc loops are slow on rows shorter than this, so several rows are reshaped into one.
_MIN_UFUNC_LENGTH = 256

MAX_GRID_INTEGER = 2**30
"""Integers below this magnitude fit in int32, and their differences do not overflow."""


class DenseBlock(Block):
    """Rows in a two-dimensional array of any real dtype and memory order."""

    __slots__ = ()

    fill_missing = missing_values.fill_missing
    impute_missing = missing_values.impute_missing

    def estimate_origin(self, sample_size: int) -> Array:
        # A median is within one standard deviation of the mean, and it is a value of the column,
        # so integers stay integers and a constant column becomes exactly zero.
        sampled = self._take(self.sample_row_indices(sample_size), axis=0)
        median_index = sampled.shape[0] // 2
        sampled = self._copy_as_float64(sampled)  # not every library can sort every dtype
        return self.to_host(
            (self.xp.sort(sampled, axis=0) if median_index else sampled)[median_index, :]
        )

    def shift_and_scale(
        self, origin: Array | None = None, factors: Array | None = None
    ) -> NativeArray:
        rows = self._copy_as_float64(self.values)
        if origin is not None:
            rows -= self.to_device(origin)
        if factors is not None:
            rows *= self.to_device(factors)
        return rows

    def compute_sums(
        self, origin: Array | None, factors: Array | None, full: bool, arithmetic: Arithmetic
    ) -> Sums:
        xp = self.xp
        first_moment: NativeArray = 0.0
        second_moment: NativeArray = 0.0
        max_rows = chunk_count = 0
        for chunk in self.iter_chunks(min_rows=SCATTER_TERMS if full else 1):
            rows = chunk.shift_and_scale(origin, factors)
            if chunk.weights is None:
                sqrt_weights = self.to_device(np.ones(chunk.shape[0]))
            else:
                sqrt_weights = self.to_device(np.sqrt(chunk.weights))
                rows *= sqrt_weights[:, None]
            first_moment += sqrt_weights @ rows
            if not full:
                rows *= rows
            second_moment += rows.T @ rows if full else xp.ones_like(sqrt_weights) @ rows
            max_rows, chunk_count = max(max_rows, chunk.shape[0]), chunk_count + 1
        term_count = min(max_rows, BLAS_BLOCK_TERMS) if full else max_rows
        rounding_error = bound_summation_error(term_count + chunk_count)
        return Sums(self.to_host(first_moment), self.to_host(second_moment), rounding_error)

    def compute_gram(self, origin: Array | None, factors: Array, arithmetic: Arithmetic) -> Gram:
        gram: NativeArray = 0.0
        for panel in self._iter_column_panels(origin, factors):
            gram += panel @ panel.T
        column_count = self.shape[1]
        term_count = min(column_count, BLAS_BLOCK_TERMS) + column_count // SCATTER_TERMS
        return Gram(self.to_host(gram), bound_summation_error(term_count))

    def project(
        self, origin: Array | None, matrix: Array, bias: Array | None, dtype: DTypeLike = np.float64
    ) -> NativeArray:
        xp = self.xp
        directions = self.to_device(matrix)
        results = [rows @ directions for _, rows in self._iter_blas_operands(origin)]
        scores = results[0] if len(results) == 1 else xp.concat(results)
        if bias is not None:
            scores -= self.to_device(bias)
        return xp.astype(scores, getattr(xp, np.dtype(dtype).name), copy=False)

    def project_transposed(self, origin: Array | None, rows: NativeArray) -> Array:
        rows = self.to_device(rows)
        product: NativeArray = 0.0
        for chunk, values in self._iter_blas_operands(origin):
            start = chunk.start - self.start
            product += rows[start : start + chunk.shape[0], :].T @ values
        return self.to_host(product).T

    def _iter_column_panels(self, origin: Array | None, factors: Array) -> Iterator[NativeArray]:
        """Yield (X − origin) · factors in panels of ``SCATTER_TERMS`` columns."""
        for start in range(0, self.shape[1], SCATTER_TERMS):
            columns = slice(start, min(start + SCATTER_TERMS, self.shape[1]))
            panel = type(self)(self.values[:, columns])
            yield panel.shift_and_scale(
                None if origin is None else origin[columns], factors[columns]
            )

    def _iter_blas_operands(self, origin: Array | None) -> Iterator[tuple[Self, NativeArray]]:
        """Yield each chunk with its X − origin as a BLAS operand, without a copy if possible."""
        if origin is None and self._is_blas_compatible():
            yield self, self.values
        else:
            for chunk in self.iter_chunks(min_rows=64):
                yield chunk, chunk.shift_and_scale(origin)

    def _is_blas_compatible(self) -> bool:
        return self.values.dtype == np.float64 and self.values.itemsize in self.values.strides

    def _copy_as_float64(self, values: NativeArray) -> NativeArray:
        """Return a new float64 copy."""
        return values.astype(np.float64)


def generate_dither_scales(count: int) -> Array:
    """Return ``count`` distinct, evenly distributed scales in [1, 2) (a golden ratio sequence)."""
    return 1 + np.arange(1, count + 1) * _GOLDEN_RATIO_CONJUGATE % 1


def validate_float32_sums(first_moment: Array, second_moment: Array, squares: Array) -> Sums | None:
    """Return `Sums` with the measured rounding error, or None if float32 overflowed or underflowed.

    ``squares`` is the diagonal of ``second_moment`` computed in float64, and overwrites it.
    """
    rounding_error = measure_rounding(second_moment.diagonal(), squares)
    if rounding_error is None:
        return None
    np.fill_diagonal(second_moment, squares)
    return Sums(first_moment, second_moment, rounding_error, Arithmetic.SINGLE)


def measure_rounding(diagonal: Array, squares: Array) -> float | None:
    """Estimate `Sums.rounding_error` from a ``diagonal`` and its exact values, ``squares``.

    Return None if the error is too large.
    """
    with np.errstate(all="ignore"):
        errors = np.abs(diagonal - squares) / np.where(squares == 0, 1, squares)
    rounding_error = _ROUNDING_FLOOR + _ROUNDING_MARGIN * float(errors.max())
    return rounding_error if rounding_error < _MAX_FLOAT32_ROUNDING else None


class ArrayBlock(DenseBlock):
    """Rows in a NumPy array of any real dtype and memory order."""

    __slots__ = ()

    def read_submatrix(self, rows: Array, columns: Array) -> Array:
        elements = self.values[rows if len(columns) == self.shape[1] else np.ix_(rows, columns)]
        return elements.astype(np.float64, order="C", copy=False)

    def estimate_origin(self, sample_size: int) -> Array:
        rows = self.values[self.sample_row_indices(sample_size)].astype(np.float64, copy=False)
        if len(rows) > 1:
            rows = np.sort(np.ascontiguousarray(rows.T)).T
        return rows[len(rows) // 2].copy()

    def shift_and_scale(self, origin: Array | None = None, factors: Array | None = None) -> Array:
        rows = self.values.astype(np.float64)
        if origin is not None:
            _apply_to_rows(np.subtract, rows, origin)
        if factors is not None:
            _apply_to_rows(np.multiply, rows, factors)
        return rows

    def compute_sums(
        self, origin: Array | None, factors: Array | None, full: bool, arithmetic: Arithmetic
    ) -> Sums:
        if full and arithmetic is Arithmetic.SINGLE and self.shape[1] >= MIN_LOW_PRECISION_COLUMNS:
            chunks = (
                chunk._compute_weighted_rows(origin, factors)
                for chunk in self.iter_chunks(0, SCATTER_TERMS)
            )
            if sums := _compute_float32_sums(chunks, self.shape[1]):
                return sums
        return super().compute_sums(origin, factors, full, arithmetic)

    def compute_gram(self, origin: Array | None, factors: Array, arithmetic: Arithmetic) -> Gram:
        if arithmetic is Arithmetic.SINGLE and self.shape[0] >= MIN_LOW_PRECISION_COLUMNS:
            chunks = (
                (panel.T, np.ones(panel.shape[1]))
                for panel in self._iter_column_panels(origin, factors)
            )
            if sums := _compute_float32_sums(chunks, self.shape[0]):
                return Gram(*sums[1:])
        return super().compute_gram(origin, factors, arithmetic)

    def project(
        self, origin: Array | None, matrix: Array, bias: Array | None, dtype: DTypeLike = np.float64
    ) -> Array:
        out = np.empty((self.shape[0], matrix.shape[1]), dtype)
        self.project_into(out, origin, matrix, bias)
        return out

    def project_into(
        self, out: Array, origin: Array | None, matrix: Array, bias: Array | None
    ) -> None:
        if out.dtype == self.values.dtype == np.float32 and is_float32_safe(matrix):
            try:
                with np.errstate(over="raise"):
                    return self._project_as_dtype(np.float32, out, origin, matrix, bias)
            except FloatingPointError:
                pass
        self._project_as_dtype(np.float64, out, origin, matrix, bias)

    def project_transposed(self, origin: Array | None, rows: Array) -> Array:
        (row_count, column_count), vector_count = self.shape, rows.shape[1]
        work = self.values.size * (vector_count + 8)
        if row_count >= column_count:

            def multiply_rows(partition: slice) -> Array:
                return DenseBlock.project_transposed(
                    self.take_rows(partition), origin, rows[partition]
                )

            head, *others = threads.map_parallel(multiply_rows, partition_range(row_count, work))
            return sum(others, head)
        product = np.empty((vector_count, column_count))
        step = max(_L2_ELEMENTS // row_count, _MIN_PRODUCT_ROWS)

        def multiply_columns(partition: slice) -> None:
            for start in range(partition.start, partition.stop, step):
                span = slice(start, min(start + step, partition.stop))
                panel = ArrayBlock(self.values[:, span])
                if origin is not None or not panel._is_blas_compatible():
                    panel.values = panel.shift_and_scale(None if origin is None else origin[span])
                np.matmul(rows.T, panel.values, out=product[:, span])

        run_partitioned(multiply_columns, column_count, work)
        return product.T

    def multiply_scatter(
        self, origin: Array | None, matrix: Array, bias: Array | None
    ) -> ScatterProduct:
        # Each chunk is converted once, and is still in the cache for the transposed product.
        product, score_sums = np.zeros((matrix.shape[1], len(matrix))), np.zeros(matrix.shape[1])
        for chunk in self.iter_chunks(min_rows=8 * matrix.shape[1]):
            is_compatible = origin is None and chunk._is_blas_compatible()
            rows = chunk.values if is_compatible else chunk.shift_and_scale(origin)
            scores = rows @ matrix
            if bias is not None:
                scores -= bias
            if chunk.weights is not None:
                scores *= chunk.weights[:, None]
            product += scores.T @ rows
            score_sums += np.ones(len(scores)) @ scores
        return ScatterProduct(product.T, score_sums)

    def iter_nonfinite_elements(self) -> Iterator[tuple[Array, Array, Array]]:
        # A finite sum of squares proves that all elements are finite, much faster than a search.
        if self.values.flags.forc:
            elements = self.values.ravel("K")
            if elements.dtype.kind != "f" or np.isfinite(np.vdot(elements, elements)):
                return iter(())
        return super().iter_nonfinite_elements()

    def _compute_weighted_rows(
        self, origin: Array | None, factors: Array | None
    ) -> tuple[Array, Array]:
        """Return √w · (X − origin) · factors, and √w, for the row weights w."""
        rows = self.shift_and_scale(origin, factors)
        if self.weights is None:
            return rows, np.ones(len(rows))
        sqrt_weights = np.sqrt(self.weights)
        rows *= sqrt_weights[:, None]
        return rows, sqrt_weights

    def _project_as_dtype(
        self, dtype: type, out: Array, origin: Array | None, matrix: Array, bias: Array | None
    ) -> None:
        """Do `project_into` in ``dtype``, without copying the rows if BLAS can read them."""
        values = self.values
        if origin is not None and dtype is np.float32:
            # Round the origin to float32, and move the small remainder into the bias.
            rounded = origin.astype(dtype)
            correction = (origin - rounded) @ matrix
            origin, bias = rounded, correction if bias is None else correction + bias
        is_compatible = (
            origin is None and values.dtype == dtype and values.itemsize in values.strides
        )
        matrix = matrix.astype(dtype, copy=False)
        offset: Array | None = None if bias is None else bias.astype(dtype)
        step = max(_L2_ELEMENTS // max(*matrix.shape, 1), _MIN_PRODUCT_ROWS)

        def project_partition(partition: slice) -> None:
            for start in range(partition.start, partition.stop, step):
                span = slice(start, min(start + step, partition.stop))
                rows = values[span] if is_compatible else values[span].astype(dtype)
                target = out[span]
                if origin is not None:
                    _apply_to_rows(np.subtract, rows, origin)
                scores = np.matmul(rows, matrix, out=target if out.dtype == dtype else None)
                if offset is not None:
                    _apply_to_rows(np.subtract, scores, offset)
                if scores is not target:
                    target[...] = scores

        work = values.size * (matrix.shape[1] * matrix.itemsize / 8 + 8)
        run_partitioned(project_partition, len(values), work)


def is_float32_safe(matrix: Array) -> bool:
    """Return whether each nonzero row and column has a maximum within float32's safe range."""
    magnitudes = np.abs(matrix)
    low, high = 1 / FLOAT32_SAFE_MAGNITUDE, FLOAT32_SAFE_MAGNITUDE
    if magnitudes.min(initial=1.0) > low and magnitudes.max(initial=1.0) < high:
        return True
    maxima = np.concatenate([magnitudes.max(axis=0), magnitudes.max(axis=1)])
    return bool(((maxima == 0) | ((maxima > low) & (maxima < high))).all())


def _apply_to_rows(operation: np.ufunc, rows: Array, vector: Array) -> None:
    """Apply ``operation(row, vector)`` to each of ``rows``, in place."""
    group_size = _MIN_UFUNC_LENGTH // max(len(vector), 1)
    if group_size > 3 and len(rows) > 8 * group_size and rows.flags.c_contiguous:
        grouped_count = len(rows) // group_size * group_size
        grouped = rows[:grouped_count].reshape(-1, group_size * len(vector))
        rows = rows[grouped_count:]
        operation(grouped, np.tile(vector, group_size), out=grouped)
    operation(rows, vector, out=rows)


def _compute_float32_sums(chunks: Iterator[tuple[Array, Array]], column_count: int) -> Sums | None:
    """Accumulate `Sums` with float32 products, or return None if they are too inaccurate.

    Each of ``chunks`` is a pair of weighted float64 rows and the square roots of their weights.
    """
    first_moment = np.zeros(column_count)
    squares = np.zeros(column_count)
    second_moment = np.zeros((column_count, column_count))
    scales = generate_dither_scales(column_count)
    with np.errstate(all="ignore"):
        for rows, sqrt_weights in chunks:
            first_moment += sqrt_weights @ rows
            squares += np.einsum("ij,ij->j", rows, rows)
            float32_rows = np.multiply(rows, scales, out=np.empty_like(rows, np.float32))
            second_moment += float32_rows.T @ float32_rows
        second_moment /= scales
        second_moment /= scales[:, None]
    return validate_float32_sums(first_moment, second_moment, squares)


def detect_grid_denominator(sample: Array, dtype: np.dtype[np.generic]) -> int:
    """Return 1 if ``sample`` holds integers, 255 if float64 multiples of 1/255 (pixels), else 0."""
    for denominator in (1, 255) if dtype == np.float64 else (1,):
        # Testing one element first rejects most data cheaply.
        element = float(sample.flat[sample.size // 2]) * denominator
        if (
            abs(element) < MAX_GRID_INTEGER
            and abs(element - round(element)) < 1e-6
            and is_on_grid(sample, denominator)
        ):
            return denominator
    return 0


def is_on_grid(values: Array, denominator: int) -> bool:
    """Return whether each value is the float64 nearest to a multiple of 1/``denominator``."""
    with np.errstate(all="ignore"):
        numerators = np.rint(values * float(denominator), dtype=np.float64)
        return bool(
            ((numerators / denominator == values) & (np.abs(numerators) < MAX_GRID_INTEGER)).all()
        )
