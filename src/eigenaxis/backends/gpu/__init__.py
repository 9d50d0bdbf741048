"""Blocks of PyTorch, CuPy, JAX and other array API arrays. The dense `DeviceBlock` is defined here.

| Module | Contents |
|---|---|
| `devices` | What differs between the libraries: dtypes, transfers, memory and factorisations. |
| `products` | Sums and products of the implicitly centred matrix, by the array API or Triton. |
| `triton_kernels` | The Triton kernels. |
| `sparse` | The sparse `Block` on a device. |
| `upload` | Transfer of host blocks to a GPU through pinned memory. |
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from eigenaxis.backends import dense
from eigenaxis.backends.block import (
    CHUNK_ELEMENTS,
    Arithmetic,
    Array,
    Gram,
    NativeArray,
    ScatterProduct,
    Sums,
    bound_summation_error,
)
from eigenaxis.backends.dense import DenseBlock
from eigenaxis.backends.gpu import products
from eigenaxis.backends.gpu.devices import (
    CuPyDevice,
    Device,
    JaxDevice,
    SolverDevice,
    TorchDevice,
    get_host_dtype,
    has_float64,
)
from eigenaxis.backends.gpu.products import RowProducts, ShiftedMatrix
from eigenaxis.backends.namespace import MAX_HOST_SIZE, move_like, to_host

__all__ = [
    "CuPyDevice",
    "Device",
    "DeviceBlock",
    "JaxDevice",
    "TorchDevice",
    "get_host_dtype",
    "has_float64",
]

MAX_FUSED_SIZE = 192
"""Up to this size, a float64 matrix costs less from the Triton kernel than from a widened copy."""

MAX_FUSED_VECTORS = 64
"""With more vectors than this, a float64 copy and cuBLAS are faster than the Triton kernel."""

# The origin is the mean of a sample, which is limited to these numbers of rows and elements.
_SAMPLE_ROWS, _SAMPLE_ELEMENTS = 1024, 1 << 22

# Maximum elements in a chunk of scores. More need more memory; fewer synchronize more often.
_SCORE_ELEMENTS = 1 << 27

# Each row of a matrix is scaled to this norm before it is split into planes, and then by up to 2.
# No entry can then overflow float16, and a typical one is far above its subnormal numbers.
_PLANE_ROW_NORM = 2.0**14


class DeviceBlock(DenseBlock):
    """Dense rows on a device that supports float64. Use it inside `Device.activate`."""

    __slots__ = ()

    @property
    def device(self) -> Any:
        return Device.from_array(self.values)

    @property
    def xp(self) -> Any:
        return self.device.xp

    @property
    def has_float32_product(self) -> bool:
        """Whether `project` has a float32 product that TF32 and autocast settings do not affect."""
        return self._find_kernels() is not None

    def to_device(self, array: NativeArray) -> NativeArray:
        return self.device.put(array) if isinstance(array, np.ndarray) else array

    def to_host(self, array: NativeArray) -> Array:
        return np.require(self.device.get(array), requirements="W")

    def estimate_origin(self, sample_size: int) -> Array:
        # Sorting is slow on a GPU, so use a mean. Shifting by the first row keeps constants exact.
        count = min(max(_SAMPLE_ELEMENTS // self.shape[1], 32), _SAMPLE_ROWS)
        rows = self._take_sample(count)
        first_row = self.xp.astype(rows[0, :], self.xp.float64, copy=False)
        differences = products.materialize_float64(ShiftedMatrix(rows, column_origin=first_row))
        return self.to_host(first_row + self.xp.mean(differences, axis=0))

    def shift_and_scale(
        self, origin: Array | None = None, factors: Array | None = None
    ) -> NativeArray:
        with self.device.activate():
            return super().shift_and_scale(origin, factors)

    def iter_chunks(self, max_elements: int = CHUNK_ELEMENTS, min_rows: int = 1) -> Iterator[Self]:
        return super().iter_chunks(max(max_elements, products.DEVICE_CHUNK_ELEMENTS), min_rows)

    def split_for_scores(self, count: int) -> Iterator[Self]:
        step = _SCORE_ELEMENTS // count + 1
        return iter([self]) if step >= self.shape[0] else self.iter_chunks(0, step)

    def compute_sums(
        self, origin: Array | None, factors: Array | None, full: bool, arithmetic: Arithmetic
    ) -> Sums:
        matrices = _ReusableIterable(
            self._iter_transposes, self.to_device(origin), self.to_device(factors)
        )
        if not full:
            moments, _, term_count = _add_row_products(map(_compute_moments, matrices))
            first_moment, squares = self.to_host(moments)
            return Sums(first_moment, squares, bound_summation_error(term_count))
        sums = self._form_matrix(matrices, arithmetic)
        if sums.arithmetic is Arithmetic.DOUBLE:
            return sums
        weight = self.shape[0] if self.weights is None else self.weights.sum()
        squares = to_host(sums.second_moment.diagonal())
        return sums._replace(
            rounding_error=sums.rounding_error
            * _compute_offset_factor(sums.first_moment, squares, weight)
        )

    def compute_gram(self, origin: Array | None, factors: Array, arithmetic: Arithmetic) -> Gram:
        matrices = _ReusableIterable(
            self._iter_strips, self.to_device(origin), self.to_device(factors)
        )
        return Gram(*self._form_matrix(matrices, arithmetic)[1:])

    def project(
        self,
        origin: Array | None,
        matrix: NativeArray,
        bias: NativeArray,
        dtype: DTypeLike = np.float64,
    ) -> NativeArray:
        """See `Block.project`. It uses float32 arithmetic only if ``matrix`` is float32."""
        xp, matrix, bias = self.xp, self.to_device(matrix), self.to_device(bias)
        result_type = getattr(xp, np.dtype(dtype).name)
        rows = ShiftedMatrix(self.values, column_origin=self.to_device(origin))
        if kernels := self._find_product_kernels(origin, matrix):
            return xp.astype(kernels.multiply(rows, matrix, bias), result_type, copy=False)
        matrix, chunks = xp.astype(matrix, xp.float64, copy=False), []
        for _, widened in self._iter_blas_operands(rows.column_origin):
            scores = widened @ matrix
            if bias is not None:
                scores -= bias
            chunks.append(xp.astype(scores, result_type, copy=False))
        return chunks[0] if len(chunks) == 1 else xp.concat(chunks)

    def project_transposed(self, origin: Array | None, rows: NativeArray) -> NativeArray:
        product = self._multiply_transposed(self.to_device(origin), self.to_device(rows))
        return move_like(product, rows)

    def multiply_scatter(
        self, origin: Array | None, matrix: NativeArray, bias: NativeArray
    ) -> ScatterProduct:
        origin = self.to_device(origin)
        scores = self.project(origin, matrix, bias)
        if self.weights is not None:
            scores *= self.to_device(self.weights[:, None])
        product, score_sums = self._multiply_transposed(origin, scores), self.xp.sum(scores, axis=0)
        return ScatterProduct(move_like(product, matrix), move_like(score_sums, matrix))

    def multiply_gram(
        self, origin: Array | None, factors: Array, vectors: NativeArray
    ) -> NativeArray:
        origin = self.to_device(origin)
        directions = self._multiply_transposed(origin, self.to_device(vectors))
        column_factors = self.to_device(factors[:, None])
        product = self.project(origin, directions * column_factors * column_factors, None)
        return move_like(product, vectors)

    def iter_nonfinite_elements(self) -> Iterator[tuple[Array, Array, Array]]:
        xp = self.xp
        for chunk in self.iter_chunks():
            values = chunk.shift_and_scale()
            invalid = ~xp.isfinite(values)
            if xp.any(invalid):
                rows, columns = map(self.to_host, xp.nonzero(invalid))
                yield rows + (chunk.start - self.start), columns, self.to_host(values[invalid])

    def _form_matrix(self, matrices: Iterable[ShiftedMatrix], arithmetic: Arithmetic) -> Sums:
        """Return Σ AAᵀ in the requested arithmetic, or in float64 if that one fails its check."""
        sums = None
        if arithmetic in (Arithmetic.PLANES, Arithmetic.SINGLE):
            sums = self._form_inexact_matrix(matrices, arithmetic)
        if sums is None:
            moments, matrix, term_count = _add_row_products(map(_compute_float64_gram, matrices))
            sums = Sums(self.to_host(moments)[0], matrix, bound_summation_error(term_count))
        if isinstance(self.device, SolverDevice) and len(sums.first_moment) > MAX_HOST_SIZE:
            return sums
        return sums._replace(second_moment=self.to_host(sums.second_moment))

    def _form_inexact_matrix(
        self, matrices: Iterable[ShiftedMatrix], arithmetic: Arithmetic
    ) -> Sums | None:
        """Return Σ AAᵀ from float16 planes or float32, or None if its rounding error is too large.

        Rows are multiplied by dither scales, and the error is measured on the diagonal against
        float64 sums of squares.
        """
        xp, kernels = self.xp, self._find_kernels()
        if arithmetic is Arithmetic.PLANES:
            if kernels is None:
                return None
            moments = _add_row_products(map(kernels.compute_moments, matrices)).moments
            row_norms = _PLANE_ROW_NORM * dense.generate_dither_scales(moments.shape[1])
            scales = self.to_device(row_norms)
            scales = xp.where(moments[1] > 0, scales / xp.sqrt(moments[1]), scales)
            matrix = None
            for shifted in matrices:
                factors = scales if shifted.row_factors is None else scales * shifted.row_factors
                gram = kernels.compute_planes_gram(shifted._replace(row_factors=factors))
                matrix = products.accumulate(matrix, gram)
        else:
            row_products = (
                products.compute_row_products(shifted, True, in_float32=True)
                for shifted in matrices
            )
            moments, matrix, _ = _add_row_products(row_products)
            scales = self.to_device(dense.generate_dither_scales(moments.shape[1]))
        diagonal = xp.linalg.diagonal(matrix)
        statistics = self.to_host(xp.concat([moments, xp.stack([diagonal, scales])]))
        first_moment, exact, computed, host_scales = statistics
        with np.errstate(all="ignore"):
            rounding_error = dense.measure_rounding(computed / host_scales / host_scales, exact)
        if rounding_error is None:
            return None
        # Scaling to the exact diagonal removes the dither, and most of the tensor cores' bias.
        correction = self.to_device(np.sqrt(exact / np.where(computed > 0, computed, 1.0)))
        matrix *= correction
        matrix *= correction[:, None]
        return Sums(first_moment, matrix, rounding_error, arithmetic)

    def _iter_transposes(
        self, origin: NativeArray, factors: NativeArray
    ) -> Iterator[ShiftedMatrix]:
        """Yield matrices A for which Σ AAᵀ is the weighted scatter."""
        roots = None if self.weights is None else self.to_device(np.sqrt(self.weights))
        yield ShiftedMatrix(self.values.T, origin, None, factors, roots)

    def _iter_strips(self, origin: NativeArray, factors: NativeArray) -> Iterator[ShiftedMatrix]:
        """Yield matrices A for which Σ AAᵀ is the Gram matrix."""
        yield ShiftedMatrix(self.values, None, origin, None, factors)

    def _multiply_transposed(self, origin: NativeArray, rows: NativeArray) -> NativeArray:
        """Return (X − origin)ᵀ @ rows on the device."""
        columns = ShiftedMatrix(self.values.T, row_origin=origin)
        if kernels := self._find_product_kernels(origin, rows):
            return kernels.multiply(columns, rows)
        row_count, column_count = self.shape
        if row_count < column_count and not (origin is None and self._is_blas_compatible()):
            step = max(products.DEVICE_CHUNK_ELEMENTS // row_count, 1)
            table = columns.transpose()
            strips = (
                table.slice_columns(start, start + step) for start in range(0, column_count, step)
            )
            return self.xp.concat(
                [products.materialize_float64(strip).T @ rows for strip in strips]
            )
        product = None
        for chunk, widened in self._iter_blas_operands(origin):
            start = chunk.start - self.start
            product = products.accumulate(
                product, widened.T @ rows[start : start + chunk.shape[0], :]
            )
        return product

    def _iter_blas_operands(self, origin: NativeArray) -> Iterator[tuple[Self, NativeArray]]:
        for chunk in (
            [self]
            if origin is None and self._is_blas_compatible()
            else self.iter_chunks(min_rows=64)
        ):
            yield (
                chunk,
                products.materialize_float64(ShiftedMatrix(chunk.values, column_origin=origin)),
            )

    def _find_kernels(self) -> products.FusedKernels | None:
        return products.find_kernels(self.values)

    def _find_product_kernels(
        self, origin: NativeArray, vectors: NativeArray
    ) -> products.FusedKernels | None:
        """Return the Triton kernels, or None if the array API multiplies ``vectors`` faster."""
        count, in_float64 = vectors.shape[1], vectors.dtype == self.xp.float64
        needs_copy = origin is not None or not self._is_blas_compatible()
        if not count or (in_float64 and not (needs_copy and count <= MAX_FUSED_VECTORS)):
            return None
        return self._find_kernels()

    def _take_sample(self, count: int) -> NativeArray:
        if self.weights is None:
            return self.values[:: -(-self.shape[0] // count), :]
        return self._take(self.sample_row_indices(count), axis=0)

    def _take(self, indices: Array, axis: int) -> Any:
        return self.xp.take(self.values, self.to_device(indices), axis=axis)

    def _is_blas_compatible(self) -> bool:
        return self.values.dtype == self.xp.float64

    def _copy_as_float64(self, values: NativeArray) -> NativeArray:
        with self.device.activate():
            return self.xp.astype(values, self.xp.float64, copy=True)


class _ReusableIterable:
    """The items of a generator function, which is called again for each loop over them."""

    def __init__(self, generate: Any, *arguments: Any) -> None:
        self.generate, self.arguments = generate, arguments

    def __iter__(self) -> Iterator[ShiftedMatrix]:
        return self.generate(*self.arguments)


def _compute_moments(matrix: ShiftedMatrix) -> RowProducts:
    kernels = products.find_kernels(matrix.data)
    return (
        kernels.compute_moments(matrix) if kernels else products.compute_row_products(matrix, False)
    )


def _compute_float64_gram(matrix: ShiftedMatrix) -> RowProducts:
    kernels = matrix.data.shape[0] <= MAX_FUSED_SIZE and products.find_kernels(matrix.data)
    return (
        kernels.compute_float64_gram(matrix)
        if kernels
        else products.compute_row_products(matrix, True)
    )


def _add_row_products(row_products: Iterator[RowProducts]) -> RowProducts:
    """Sum the `RowProducts` of several column ranges of one matrix."""
    moments, matrix, term_count = next(row_products)
    for term in row_products:
        moments = products.accumulate(moments, term.moments)
        matrix = products.accumulate(matrix, term.matrix)
        term_count = max(term_count, term.term_count) + 1
    return RowProducts(moments, matrix, term_count)


def _compute_offset_factor(first_moment: Array, squares: Array, weight: float) -> float:
    """Return the factor by which an origin other than the mean inflates a biased rounding error.

    The offset adds an eigenvalue Σ offset² to the matrix. Centring removes it, but not its part of
    the bias. It is compared with the diagonal term of `estimate_scatter_error_norm`, both in the
    columns' own units and in standardised ones.
    """
    offsets = first_moment**2 / weight
    varying = squares > 0
    if not varying.any():
        return 1.0
    unscaled = offsets.sum() / math.sqrt(squares.max()) / math.sqrt(squares.sum())
    scaled = (offsets[varying] / squares[varying]).sum() / math.sqrt(varying.sum())
    return 1 + max(unscaled, scaled) / 2
