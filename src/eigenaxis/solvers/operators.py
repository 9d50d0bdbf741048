"""The covariance matrix as a matrix-free operator.

With Z as `Scaling` defines it, `RowOperator` is ZᵀZ and `ColumnOperator` is ZZᵀ. They have the same
non-zero eigenvalues, so a solver can use the smaller one. The eigensolvers access the data only
through these operators.
"""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from eigenaxis.backends import create_block
from eigenaxis.backends.block import (
    EPSILON,
    Arithmetic,
    Array,
    Block,
    Gram,
    NativeArray,
    QuantizedMatrix,
    bound_summation_error,
)
from eigenaxis.backends.namespace import (
    copy_array,
    get_namespace,
    move_like,
    sum_row_squares,
    to_device,
    to_host,
)
from eigenaxis.backends.products import add_product, orthonormalize
from eigenaxis.linalg.operator import (
    MAX_UNSKETCHED_COUNT,
    ExplicitOperator,
    FactoredOperator,
    ProjectedOperator,
    estimate_orthogonality_error,
    estimate_scatter_error_norm,
)
from eigenaxis.solvers.scaling import Centre, Scaling, multiply_outer
from eigenaxis.sources.base import Source


class RowOperator(FactoredOperator):
    """The covariance matrix ZᵀZ. Each product is one pass over blocks of rows."""

    def __init__(self, source: Source, scaling: Scaling) -> None:
        self.source, self.scaling, self.device = source, scaling, source.metadata.device
        self.size, self.varying_indices = len(scaling.factors), scaling.varying_columns
        self.terms = scaling.row_count
        self.rounding_error = 2 * scaling.rounding_error + 64 * EPSILON

    def apply(self, vectors: NativeArray) -> NativeArray:
        (product,) = self._reduce(_multiply_row_block, vectors)
        product *= move_like(self.scaling.factors[:, None], product)
        return product

    def project_onto(self, vectors: NativeArray) -> ProjectedOperator:
        product, score_sums, projected, rounding_error, chunk_count = self._reduce(
            _project_row_block, vectors
        )
        product *= move_like(self.scaling.factors[:, None], product)
        if self.scaling.is_centred:
            projected -= multiply_outer(score_sums, score_sums / self.scaling.weight, projected)
        return _build_projection(product, projected, rounding_error / chunk_count)

    def compute_rayleigh_quotients(self, vectors: NativeArray) -> tuple[Array, float]:
        score_sums, squares, rounding_error, chunk_count = self._reduce(
            _sum_row_block_scores, vectors
        )
        if self.scaling.is_centred:
            squares -= score_sums * score_sums / self.scaling.weight
        return squares, rounding_error / chunk_count + chunk_count * EPSILON

    def compute_quantized(self) -> QuantizedMatrix:
        """Form an approximation of ZᵀZ from elements quantized to 16 bits."""
        self.pass_count += 1
        matrix, noise_variance = self.source.reduce(
            functools.partial(_quantize_row_block, self.scaling), QuantizedMatrix.merge
        )
        return QuantizedMatrix(matrix, noise_variance + _compute_centring_variance(self.scaling))

    def _reduce(self, function: Callable[..., tuple], vectors: NativeArray) -> tuple:
        """Sum ``function(centre, factors * vectors, block)`` over all blocks, in one pass."""
        self.pass_count += 1
        factors = self.scaling.factors[:, None]
        if isinstance(vectors, np.ndarray):
            matrix = np.multiply(vectors, factors, order="C")
        else:
            matrix = vectors * move_like(factors, vectors)
        return self.source.reduce(
            functools.partial(function, self.scaling.centre, matrix), _add_tuples
        )


def _multiply_row_block(centre: Centre, matrix: NativeArray, block: Block) -> tuple[NativeArray]:
    return (centre.multiply_scatter(block, matrix),)


def _quantize_row_block(scaling: Scaling, block: Block) -> QuantizedMatrix:
    return block.compute_quantized(
        scaling.centre.split(block, minimize_offset=True)[0], scaling.factors, gram=False
    )


def _sum_row_block_scores(centre: Centre, matrix: NativeArray, block: Block) -> tuple:
    """Return the scores' sums and sums of squares, the summed rounding error and chunk count."""
    origin, mean_offset = centre.split(block, minimize_offset=True)
    bias = move_like(mean_offset, matrix) @ matrix

    def sum_chunk(chunk: Block) -> tuple:
        scores = create_block(chunk.project(origin, matrix, bias), chunk.weights)
        return *scores.compute_sums(None, None, False, Arithmetic.DOUBLE)[:3], 1

    return functools.reduce(_add_tuples, map(sum_chunk, block.split_for_scores(matrix.shape[1])))


def _project_row_block(centre: Centre, matrix: NativeArray, block: Block) -> tuple:
    """Return AV, the score sums, VᵀAV, the summed rounding error and the chunk count."""
    # VᵀAV is computed as the scatter of the scores, so its error is relative to them and not to λ₁.
    origin, mean_offset = centre.split(block, minimize_offset=True)
    bias = move_like(mean_offset, matrix) @ matrix

    def project_chunk(chunk: Block) -> tuple:
        scores = chunk.project(origin, matrix, bias)
        score_sums, projected, rounding_error, _ = create_block(scores, chunk.weights).compute_sums(
            None, None, True, Arithmetic.DOUBLE
        )
        if chunk.weights is not None:
            scores = scores * chunk.to_device(chunk.weights[:, None])
        product = move_like(chunk.project_transposed(origin, scores), matrix)
        product = product - multiply_outer(mean_offset, score_sums, product)
        return product, score_sums, move_like(projected, matrix), rounding_error, 1

    return functools.reduce(
        _add_tuples, map(project_chunk, block.split_for_scores(matrix.shape[1]))
    )


class ColumnOperator(FactoredOperator):
    """The Gram matrix ZZᵀ. Each product is one pass over blocks of complete columns."""

    def __init__(self, column_source: Source, scaling: Scaling, weights: Array | None) -> None:
        self.column_source, self.scaling, self.size = column_source, scaling, scaling.row_count
        self.terms = scaling.varying_count
        self.rounding_error = 2 * scaling.rounding_error + 64 * EPSILON
        self.sqrt_weights = np.ones(self.size) if weights is None else np.sqrt(weights)
        self.constant_vector = self.sqrt_weights / math.sqrt(scaling.weight)
        self.device = column_source.metadata.device

    def to_explicit(self, arithmetic: Arithmetic) -> tuple[ExplicitOperator, Arithmetic]:
        """Form the Gram matrix. Also return the widest arithmetic that any block needed."""
        self.pass_count += 1
        block_function = functools.partial(_compute_column_block_gram, self.scaling, arithmetic)
        gram, rounding_error, used_arithmetic = self.column_source.reduce(
            block_function, _add_grams
        )
        diagonal, excess = to_host(self._apply_weights(gram).diagonal()).copy(), 0.0
        if self.scaling.is_centred:
            # (I − ccᵀ)G(I − ccᵀ) = G − chᵀ − hcᵀ, where h = Gc − (cᵀGc / 2)·c.
            update_vector = to_host(gram @ move_like(self.constant_vector, gram))
            excess = float(self.constant_vector @ update_vector)
            update_vector -= excess / 2 * self.constant_vector
            add_product(
                gram,
                np.stack([self.constant_vector, update_vector]),
                -np.stack([update_vector, self.constant_vector]),
            )
        explicit = ExplicitOperator(gram, rounding_error, diagonal, excess, exact_operator=self)
        return explicit, used_arithmetic

    def compute_quantized(self) -> QuantizedMatrix:
        """Form an approximation of ZZᵀ from elements quantized to 16 bits."""
        self.pass_count += 1
        gram, noise_variance = self.column_source.reduce(
            functools.partial(_quantize_column_block, self.scaling), QuantizedMatrix.merge
        )
        return QuantizedMatrix(
            self._apply_weights(gram),
            noise_variance * self.sqrt_weights**2 + _compute_centring_variance(self.scaling),
        )

    def apply(self, vectors: NativeArray) -> NativeArray:
        product = self._reduce(_multiply_column_block, vectors, operator.iadd)
        return self._centre_vectors(self._scale_by_sqrt_weights(product))

    def project_onto(self, vectors: NativeArray) -> ProjectedOperator:
        product, projected = self._reduce(_project_column_block, vectors, _add_tuples)
        product = self._centre_vectors(self._scale_by_sqrt_weights(product))
        return _build_projection(product, projected, 64 * EPSILON)

    def compute_rayleigh_quotients(self, vectors: NativeArray) -> tuple[Array, float]:
        squares = self._reduce(_sum_direction_squares, vectors, operator.iadd)
        return squares, bound_summation_error(self.terms)

    def compute_components(
        self, vectors: NativeArray, eigenvalues: Array, tolerance: float
    ) -> NativeArray:
        """Map eigenvectors u to components Zᵀu / √λ, orthonormal to within ``tolerance``."""
        self.pass_count += 1
        prepared = to_device(self._prepare_vectors(vectors), self.device)
        prepared = prepared / move_like(np.sqrt(eigenvalues), prepared)
        block_function = functools.partial(_list_column_directions, self.scaling, prepared)
        chunks = self.column_source.reduce(block_function, operator.iadd)
        directions = chunks[0] if len(chunks) == 1 else get_namespace(prepared).concat(chunks)
        if (
            len(eigenvalues) > MAX_UNSKETCHED_COUNT
            and estimate_orthogonality_error(directions.T) < tolerance
        ):
            return directions
        # Zᵀ amplifies the error of u along eigenvectors with larger eigenvalues. Orthogonalizing in
        # order of decreasing eigenvalue removes that error.
        return orthonormalize(directions, tolerance)

    def _reduce[T](
        self, function: Callable[..., T], vectors: NativeArray, merge: Callable[[T, T], T]
    ) -> T:
        """Merge ``function(scaling, prepared vectors, block)`` over all blocks, in one pass."""
        self.pass_count += 1
        block_function = functools.partial(function, self.scaling, self._prepare_vectors(vectors))
        return self.column_source.reduce(block_function, merge)

    def _apply_weights(self, gram: NativeArray) -> NativeArray:
        if (self.sqrt_weights != 1).any():
            sqrt_weights = move_like(self.sqrt_weights, gram)
            gram *= sqrt_weights
            gram *= sqrt_weights[:, None]
        return gram

    def _scale_by_sqrt_weights(self, vectors: NativeArray) -> NativeArray:
        return vectors * move_like(self.sqrt_weights[:, None], vectors)

    def _centre_vectors(self, vectors: NativeArray) -> NativeArray:
        """Project out ``constant_vector`` in place, which centres the columns for any origin."""
        if self.scaling.is_centred:
            constant = move_like(self.constant_vector, vectors)
            vectors -= multiply_outer(constant, constant @ vectors, vectors)
        return vectors

    def _prepare_vectors(self, vectors: NativeArray) -> NativeArray:
        """Return a copy of ``vectors`` with centring and row weights applied, to multiply by Xᵀ."""
        return self._scale_by_sqrt_weights(self._centre_vectors(copy_array(vectors)))


def _get_column_scaling(
    scaling: Scaling, block: Block, minimize_offset: bool
) -> tuple[Array | None, Array]:
    """Return the origin and the scale factors of the columns in a column block."""
    span = slice(block.start, block.start + block.shape[1])
    centre = scaling.centre if block.shape[1] == len(scaling.factors) else scaling.centre[span]
    return centre.split(block, minimize_offset)[0], scaling.factors[span]


def _compute_column_block_gram(scaling: Scaling, arithmetic: Arithmetic, block: Block) -> Gram:
    return Gram(
        *block.compute_gram(*_get_column_scaling(scaling, block, minimize_offset=True), arithmetic)
    )


def _quantize_column_block(scaling: Scaling, block: Block) -> QuantizedMatrix:
    return block.compute_quantized(
        *_get_column_scaling(scaling, block, minimize_offset=True), gram=True
    )


def _compute_column_directions(scaling: Scaling, vectors: NativeArray, block: Block) -> NativeArray:
    origin, factors = _get_column_scaling(scaling, block, minimize_offset=False)
    directions = block.project_transposed(origin, vectors)
    directions *= move_like(factors[:, None], directions)
    return directions


def _list_column_directions(
    scaling: Scaling, vectors: NativeArray, block: Block
) -> list[NativeArray]:
    return [_compute_column_directions(scaling, vectors, block)]


def _sum_direction_squares(scaling: Scaling, vectors: NativeArray, block: Block) -> Array:
    directions = _compute_column_directions(scaling, vectors, block)
    if isinstance(directions, np.ndarray):
        return np.einsum("ij,ij->j", directions, directions)
    return sum_row_squares(directions.T)


def _multiply_column_block(scaling: Scaling, vectors: NativeArray, block: Block) -> NativeArray:
    return block.multiply_gram(*_get_column_scaling(scaling, block, minimize_offset=False), vectors)


def _project_column_block(
    scaling: Scaling, vectors: NativeArray, block: Block
) -> tuple[NativeArray, NativeArray]:
    origin, factors = _get_column_scaling(scaling, block, minimize_offset=False)
    column_factors = move_like(factors[:, None], vectors)
    directions = block.project_transposed(origin, vectors) * column_factors
    product = block.project(origin, directions * column_factors, None)
    return move_like(product, vectors), directions.T @ directions


def _build_projection(
    product: NativeArray, projected: NativeArray, rounding_error: float
) -> ProjectedOperator:
    diagonal = np.abs(to_host(projected.diagonal()))
    norm = float(get_namespace(projected).linalg.norm(projected))
    error_norm = estimate_scatter_error_norm(rounding_error, diagonal, norm)
    return ProjectedOperator(product, projected, error_norm, rounding_error)


def _add_tuples(left: tuple, right: tuple) -> tuple:
    return tuple(map(operator.iadd, left, right))


def _add_grams(left: Gram, right: Gram) -> Gram:
    rounding_error = max(left.rounding_error, right.rounding_error) + EPSILON / 4
    matrix = operator.iadd(left.matrix, right.matrix)
    return Gram(matrix, rounding_error, max(left.arithmetic, right.arithmetic))


def _compute_centring_variance(scaling: Scaling) -> float:
    """Return the spurious variance that results from omitting ``centre.low``."""
    return scaling.weight * float(np.square(scaling.centre.low * scaling.factors).sum())
