"""Dense blocks on JIT kernels, including the row-wise kernels for norms and missing values."""

from dataclasses import replace
from typing import cast

import numpy as np

from eigenaxis.backends import dense
from eigenaxis.backends.block import (
    EPSILON,
    Arithmetic,
    Array,
    Block,
    Gram,
    QuantizedMatrix,
    ScatterProduct,
    Sums,
)
from eigenaxis.backends.dense import ArrayBlock
from eigenaxis.backends.jit import multiply, quantized, scatter, with_fallback
from eigenaxis.backends.jit.language import (
    Lanes,
    Number,
    Value,
    Variable,
    View,
    emit_if,
    loop,
    loop_while,
    maximum,
    multiply_add,
    select,
    splat,
)
from eigenaxis.backends.jit.loader import detect_cpu, kernel
from eigenaxis.backends.jit.scatter import accumulate_moments
from eigenaxis.backends.jit.tile import (
    Instruction,
    LazyMatrix,
    allocate_aligned_zeros,
    get_tile_size,
    iter_vectors,
    round_up,
)
from eigenaxis.backends.missing_values import (
    CG_SQUARED_TOLERANCE,
    NOT_CONVERGED,
    STEPS_PER_COMPONENT,
    get_filled_dtype,
    subtract_integer_offset,
)
from eigenaxis.errors import AccuracyError

# Rows that are accumulated together for column-major data.
_COLUMN_MAJOR_CHUNK_ROWS = 2048

# Scores in memory between a projection and the transposed product.
_MAX_CHUNK_SCORES = 1 << 19


def compute_squared_norms(data: LazyMatrix, bias: Array) -> Array:
    """Return ‖row − bias‖² for each row."""
    out = np.zeros(data.shape[0])
    (_sum_squares_row_major if data.is_row_major else _sum_squares_column_major)(data, bias, out)
    return out


@kernel
def _sum_squares_row_major(data: LazyMatrix, bias: View, out: View) -> None:
    for row in loop(0, data.shape[0]):
        total = Variable(splat(0, np.float64, get_tile_size()))
        for lanes in iter_vectors(data.shape[1], get_tile_size()):
            terms = lanes.mask_to_zero(data.load_vector(row, lanes) - bias[lanes])
            total.value = multiply_add(terms, terms, total.value)
            data.values[row, lanes.start :].prefetch(2048)
        out[row] = total.value.sum()


@kernel
def _sum_squares_column_major(data: LazyMatrix, bias: View, out: View) -> None:
    for start in loop(0, data.shape[0], _COLUMN_MAJOR_CHUNK_ROWS):
        chunk = data.get_slice(slice(start, start + _COLUMN_MAJOR_CHUNK_ROWS)).T
        totals = out[start:]
        for column in loop(0, chunk.shape[0]):
            for lanes in iter_vectors(chunk.shape[1], get_tile_size()):
                terms = chunk.load_vector(column, lanes) - bias[column]
                totals[lanes] = multiply_add(terms, terms, totals[lanes])


def fill_missing_jit(block: Block, fill_values: Array) -> tuple[Block, Array]:
    """Implement `Block.fill_missing` for a dense block, in one pass that also counts and checks."""
    values: Array = np.empty(block.shape, get_filled_dtype(block.values))
    counts = np.empty(len(values), np.int64)
    if _fill_missing_kernel(
        block.values, subtract_integer_offset(block, fill_values), values, counts
    ):
        block.require_finite(allow_missing=True)
    return (replace(block, values=values) if counts.any() else block), counts


@kernel
def _fill_missing_kernel(values: View, fill_values: View, out: View, counts: View) -> Number:
    """Copy ``values`` to ``out`` with each NaN filled. Return whether any element is infinite."""
    is_infinite = Variable(splat(0, bool, get_tile_size()))
    for row in loop(0, values.shape[0]):
        count = Variable(splat(0, np.int64, get_tile_size()))
        for lanes in iter_vectors(values.shape[1], get_tile_size()):
            loaded = lanes.mask_to_zero(values[row, lanes].astype(np.float64))
            is_missing = loaded != loaded
            out[row, lanes] = select(is_missing, fill_values[lanes], loaded)
            count.value += is_missing.astype(np.int64)
            is_infinite.value |= abs(loaded) == np.inf
        counts[row] = count.value.sum()
    return is_infinite.value.sum()


def impute_missing_jit(
    block: Block,
    initial_fill: tuple[Block, Array],
    scores: Array,
    loadings: Array,
    fill_values: Array,
    scale: Array,
    tolerance: float,
) -> Block:
    """Implement `Block.impute_missing` for a dense block, by conjugate gradients on each row.

    Unlike the NumPy version, a step multiplies only by the row's missing columns, and each row
    stops at its own convergence.
    """
    (filled, counts), (column_count, rank) = initial_fill, loadings.shape
    padded = allocate_aligned_zeros((column_count, round_up(rank, get_tile_size())))
    padded[:, :rank] = loadings
    unconverged_count = np.zeros(1, np.int64)
    _impute_missing_kernel(
        block.values,
        counts,
        filled.values,
        np.ascontiguousarray(scores),
        padded,
        subtract_integer_offset(block, fill_values),
        scale,
        np.empty(column_count + 1, np.int64),
        unconverged_count,
        CG_SQUARED_TOLERANCE,
        float(tolerance) ** 2,
        STEPS_PER_COMPONENT * rank,
        vector_count=padded.shape[1] // get_tile_size(),
    )
    if unconverged_count[0]:
        raise AccuracyError(NOT_CONVERGED)
    return filled


@kernel
def _impute_missing_kernel(
    values: View,
    counts: View,
    out: View,
    scores: View,
    loadings: View,
    fill_values: View,
    scale: View,
    missing_columns: View,
    unconverged_count: View,
    relative: Value,
    absolute: Value,
    max_steps: Value,
    *,
    vector_count: int,
) -> None:
    """Solve each incomplete row's system, and write its imputed values to ``out``.

    ``relative`` and ``absolute`` are tolerances on the squared residual norm.
    """
    spans = [Lanes(vector * get_tile_size(), get_tile_size()) for vector in range(vector_count)]
    masked_spans = [*spans[:-1], spans[-1]._replace(stop=scores.shape[1])]

    def load_loadings(index: Value) -> list[Value]:
        return [loadings[missing_columns[index], lanes] for lanes in spans]

    for row in loop(0, values.shape[0]):
        with emit_if(counts[row] > 0):
            missing_count = Variable(0)
            for column in loop(0, values.shape[1]):  # branchless, since the NaNs are unpredictable
                missing_columns[missing_count.value] = column
                element = values[row, column].astype(np.float64)
                missing_count.value += (element != element).astype(np.int64)

            rhs = [lanes.mask_to_zero(scores[row, lanes]) for lanes in masked_spans]
            solution = _RegisterVector([0 * register for register in rhs])
            residual, direction = _RegisterVector(rhs), _RegisterVector(rhs)
            squared_norm, steps = Variable(residual.compute_dot(rhs)), Variable(0)
            threshold = maximum(relative * squared_norm.value, absolute)
            for _ in loop_while(
                lambda: (squared_norm.value > threshold) & (steps.value < max_steps)  # noqa: B023
            ):
                product = _RegisterVector(direction.registers)
                for index in loop(0, missing_count.value):
                    product.add_scaled(
                        0 - direction.compute_dot(load_loadings(index)), load_loadings(index)
                    )
                previous_norm = squared_norm.value
                step_size = squared_norm.value / direction.compute_dot(product.registers)
                solution.add_scaled(step_size, direction.registers)
                residual.add_scaled(0 - step_size, product.registers)
                squared_norm.value = residual.compute_dot(residual.registers)
                previous_direction, direction.registers = direction.registers, residual.registers
                direction.add_scaled(squared_norm.value / previous_norm, previous_direction)
                steps.value += 1
            unconverged_count[0] += (squared_norm.value > threshold).astype(np.int64)
            for index in loop(0, missing_count.value):
                column = missing_columns[index]
                offset = solution.compute_dot(load_loadings(index))
                out[row, column] = fill_values[column] + scale[column] * offset


class _RegisterVector:
    """A mutable vector of scores that spans several vector registers."""

    def __init__(self, registers: list[Value]) -> None:
        self._slots = [Variable(register) for register in registers]

    @property
    def registers(self) -> list[Value]:
        return [slot.value for slot in self._slots]

    @registers.setter
    def registers(self, registers: list[Value]) -> None:
        for slot, register in zip(self._slots, registers, strict=True):
            slot.value = register

    def compute_dot(self, other: list[Value]) -> Value:
        products = [
            current * register for current, register in zip(self.registers, other, strict=True)
        ]
        return sum(products[1:], products[0]).sum()

    def add_scaled(self, factor: Value, other: list[Value]) -> None:
        pairs = zip(other, self.registers, strict=True)
        self.registers = [multiply_add(factor, register, current) for register, current in pairs]


def supports_array(values: Array) -> bool:
    """Return whether the JIT kernels can read ``values``, and are faster than BLAS on it."""
    dtype = values.dtype
    if dtype.kind not in "biuf" or dtype.itemsize > 8 or not dtype.isnative:
        return False
    if dtype == np.float16 and not detect_cpu().has_features("f16c"):
        return False
    # The microkernel is tuned for AVX2 and AVX-512. Elsewhere it only saves passes over memory.
    return (
        detect_cpu().has_features("avx2", "fma")
        or values.shape[1] < dense.MIN_LOW_PRECISION_COLUMNS
    )


class JitDenseBlock(ArrayBlock):
    """Rows in a NumPy array for which `supports_array` is true."""

    __slots__ = ()
    uses_thread_pool = True
    fallback_class = ArrayBlock

    fill_missing = with_fallback(ArrayBlock.fill_missing)(fill_missing_jit)
    impute_missing = with_fallback(ArrayBlock.impute_missing)(impute_missing_jit)

    @with_fallback(ArrayBlock.compute_sums)
    def compute_sums(
        self, origin: Array | None, factors: Array | None, full: bool, arithmetic: Arithmetic
    ) -> Sums:
        try_integers = full and self.weights is None and arithmetic <= Arithmetic.INT16
        if try_integers and (sums := scatter.compute_integer_sums(self.values, origin, arithmetic)):
            if factors is None:
                return sums
            np.multiply(sums.second_moment, np.outer(factors, factors), out=sums.second_moment)
            return sums._replace(
                first_moment=sums.first_moment * factors,
                rounding_error=sums.rounding_error + EPSILON,
            )
        return _compute_float_sums(self._build_weighted_matrix(origin, factors), full, arithmetic)

    @with_fallback(ArrayBlock.compute_gram)
    def compute_gram(self, origin: Array | None, factors: Array, arithmetic: Arithmetic) -> Gram:
        if arithmetic <= Arithmetic.INT16:
            factor = factors.max()
            is_uniform = ((factors == factor) | (factors == 0)).all() and factor**2 > 0
            if is_uniform and (
                gram := scatter.compute_integer_gram(self.values, origin, factors != 0, arithmetic)
            ):
                np.multiply(gram.matrix, factor**2, out=gram.matrix)
                return gram
        columns = LazyMatrix.from_array(self.values, origin, factors).T
        return Gram(*_compute_float_sums(columns, True, arithmetic)[1:])

    @with_fallback(ArrayBlock.compute_quantized)
    def compute_quantized(
        self, origin: Array | None, factors: Array, gram: bool
    ) -> QuantizedMatrix:
        if not Instruction.QUANTIZED.is_available:
            return ArrayBlock.compute_quantized(self, origin, factors, gram)
        data = (
            LazyMatrix.from_array(self.values, origin, factors).T
            if gram
            else self._build_weighted_matrix(origin, factors)
        )
        return quantized.compute_quantized_scatter(data, seed=self.start)

    @with_fallback(ArrayBlock.project_into)
    def project_into(
        self, out: Array, origin: Array | None, matrix: Array, bias: Array | None
    ) -> None:
        _multiply_into(LazyMatrix.from_array(self.values, origin), matrix, bias, out)

    @with_fallback(ArrayBlock.project_transposed)
    def project_transposed(self, origin: Array | None, rows: Array) -> Array:
        columns = LazyMatrix.from_array(self.values, origin).T
        if multiply.should_use_thin_kernel(columns, rows.shape[1]):
            return multiply.multiply_thin(columns, rows)
        product = np.empty((self.shape[1], rows.shape[1]))
        _multiply_into(columns, rows, None, product)
        return product

    @with_fallback(ArrayBlock.multiply_scatter)
    def multiply_scatter(
        self, origin: Array | None, matrix: Array, bias: Array | None
    ) -> ScatterProduct:
        data = LazyMatrix.from_array(self.values, origin)
        if multiply.should_use_thin_kernel(data, matrix.shape[1]):
            return multiply.multiply_scatter_thin(data, matrix, bias, self.weights)
        chunks = self.iter_chunks(0, min_rows=_MAX_CHUNK_SCORES // matrix.shape[1])
        products, score_sums = zip(
            *(Block.multiply_scatter(chunk, origin, matrix, bias) for chunk in chunks), strict=True
        )
        return ScatterProduct(sum(products[1:], products[0]), sum(score_sums[1:], score_sums[0]))

    @with_fallback(ArrayBlock.multiply_gram)
    def multiply_gram(self, origin: Array | None, factors: Array, vectors: Array) -> Array:
        columns = LazyMatrix.from_array(self.values, origin).T
        max_factor, min_factor = factors.max(), factors.min(where=factors > 0, initial=1.0)
        if (
            multiply.should_use_thin_kernel(columns, vectors.shape[1])
            and min_factor > 1e-100
            and max_factor < 1e100
        ):
            return multiply.multiply_scatter_thin(columns, vectors, None, factors * factors).product
        return ArrayBlock.multiply_gram(self, origin, factors, vectors)

    @with_fallback(ArrayBlock.compute_residuals)
    def compute_residuals(
        self, origin: Array | None, mean_offset: Array, factors: Array, basis: Array
    ) -> Array:
        squared_norms = compute_squared_norms(
            LazyMatrix.from_array(self.values, origin, factors), mean_offset * factors
        )
        return self.compute_residuals_from_norms(squared_norms, origin, mean_offset, factors, basis)

    def _build_weighted_matrix(self, origin: Array | None, factors: Array | None) -> LazyMatrix:
        sqrt_weights = None if self.weights is None else np.sqrt(self.weights)[:, None]
        return LazyMatrix.from_array(self.values, origin, factors, sqrt_weights)


def _multiply_into(data: LazyMatrix, matrix: Array, bias: Array | None, out: Array) -> None:
    """Write data @ matrix − bias to ``out`` with the fastest kernel, in float32 if that is safe."""
    if not (out.size and matrix.size):
        out[...] = 0.0 if bias is None else -bias
    elif multiply.should_use_thin_kernel(data, matrix.shape[1]):
        np.subtract(multiply.multiply_thin(data, matrix), 0.0 if bias is None else bias, out=out)
    else:
        try_float32 = out.dtype == data.values.dtype == np.float32
        if not (
            try_float32 and multiply.multiply_tiled(data, matrix, bias, out, Instruction.SINGLE)
        ):
            multiply.multiply_tiled(data, matrix, bias, out, Instruction.DOUBLE)


def _compute_float_sums(data: LazyMatrix, full: bool, arithmetic: Arithmetic) -> Sums:
    """Return the sums in float32 if it is requested and accurate enough, else in float64."""
    try_float32 = (
        full
        and arithmetic is Arithmetic.SINGLE
        and data.shape[1] >= dense.MIN_LOW_PRECISION_COLUMNS
    )
    if try_float32 and (sums := accumulate_moments(data, Instruction.SINGLE)):
        return sums
    return cast(Sums, accumulate_moments(data, Instruction.DOUBLE, full))
