"""The weight, mean and scatter matrix of a set of rows, with a numerically stable merge."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from eigenaxis.backends.block import EPSILON, EXACT, Arithmetic, Array, Block, NativeArray
from eigenaxis.backends.namespace import (
    copy_array,
    create_identity,
    create_zeros,
    factorize_cholesky,
    get_device,
    get_namespace,
    sum_row_squares,
    to_device,
    to_host,
)
from eigenaxis.backends.products import add_product
from eigenaxis.errors import DataError

if TYPE_CHECKING:
    from eigenaxis.backends.gpu.devices import SolverDevice

# Magnitudes in this range can be squared and summed in float64. Columns outside it are rescaled by
# a power of two.
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-120, 1e120

# Number of sampled rows whose median is the origin for accumulating a scatter matrix.
_ORIGIN_SAMPLE_SIZE = 33

# Shifting sums from the origin to the mean amplifies their rounding error by about
# (distance / standard deviation)². Above this factor they are recomputed about the mean.
_MAX_CANCELLATION = 16.0

# Maximum relative eigenvalue error at which a Cholesky factor may replace the slower QR factor.
_MAX_CHOLESKY_ERROR = 2e-10


@dataclass
class ScatterMoments:
    """The total weight, mean and centred scatter matrix of a set of rows.

    The scatter of (x − mean) · scale_factors is ``scatter + factor.T @ factor``. Forming the
    scatter loses eigenvalues below ε·λ₁, and a factor preserves them, so single-pass data may be
    accumulated in ``factor``.
    """

    row_count: int
    weight: float
    mean: Array
    mean_low: Array
    """The rounding error of ``mean``. Without it, merges are inaccurate at offsets near 10⁹."""
    scale_factors: Array | None
    """Per-column multipliers, such as powers of two that prevent overflow or underflow."""
    scatter: NativeArray | None
    """The p×p matrix, or only its diagonal. The matrix and ``factor`` may be on a device."""
    rounding_error: float
    """Relative error of the entries of ``scatter``, as in `Sums.rounding_error`."""
    factor: NativeArray | None = None
    factor_rounding_error: float = 0.0
    """Relative error in each eigenvalue from forming ``factor``."""
    arithmetic: Arithmetic = Arithmetic.DOUBLE
    """The widest arithmetic in which any block was accumulated."""

    @property
    def sums_of_squares(self) -> Array:
        """The diagonal of ``scatter + factor.T @ factor``."""
        squares = np.zeros(len(self.mean))
        if self.scatter is not None:
            squares += _get_diagonal(self.scatter)
        if self.factor is not None:
            squares += sum_row_squares(self.factor.T)
        return squares

    def copy(self) -> ScatterMoments:
        return replace(self, scatter=None if self.scatter is None else copy_array(self.scatter))

    @property
    def device(self) -> SolverDevice | None:
        matrix = self.factor if self.scatter is None else self.scatter
        return None if matrix is None else get_device(matrix)

    def to_device(self, device: SolverDevice | None) -> ScatterMoments:
        """Return the moments with their matrices on ``device``, or on the host if it is None."""
        if self.device == device:
            return self
        scatter, factor = (
            None if matrix is None else to_device(matrix, device)
            for matrix in (self.scatter, self.factor)
        )
        return replace(self, scatter=scatter, factor=factor)

    def merge(self, other: ScatterMoments) -> ScatterMoments:
        """Return the moments of the union of both row sets. ``self.scatter`` is overwritten."""
        row_count, weight = self.row_count + other.row_count, self.weight + other.weight
        if not other.weight or not self.weight:
            return replace(self if self.weight else other.copy(), row_count=row_count)
        other_fraction = other.weight / weight
        mean_difference = (other.mean - self.mean) + (other.mean_low - self.mean_low)
        # Only mean_difference is squared, so a large common offset cannot cause cancellation.
        combined = _combine_scatters(
            [self, other.to_device(self.device)],
            mean_difference * math.sqrt(self.weight * other_fraction),
        )
        mean, mean_low = _add_with_error(
            self.mean, self.mean_low + mean_difference * other_fraction
        )
        return replace(combined, row_count=row_count, weight=weight, mean=mean, mean_low=mean_low)

    def to_uncentred(self) -> ScatterMoments:
        """Return the moments about zero, with a zero mean. ``self.scatter`` is overwritten."""
        zeros = np.zeros_like(self.mean)
        combined = _combine_scatters([self], self.mean * math.sqrt(self.weight))
        return replace(combined, mean=zeros, mean_low=zeros)

    def rescale(self, scale_factors: Array | None) -> ScatterMoments:
        """Return the same moments expressed with other ``scale_factors``."""
        if scale_factors is None and self.scale_factors is None:
            return self
        ratios = _resolve_scale_factors(scale_factors, self.mean)
        ratios = ratios / _resolve_scale_factors(self.scale_factors, self.mean)
        scatter, ratios = self.scatter, to_device(ratios, self.device)
        if scatter is not None:
            scatter = scatter * ratios * (ratios[:, None] if scatter.ndim == 2 else ratios)
        factor = None if self.factor is None else self.factor * ratios
        return replace(self, scale_factors=scale_factors, scatter=scatter, factor=factor)


def compute_moments(
    block: Block, full: bool, arithmetic: Arithmetic = EXACT, is_scaled: bool = True
) -> ScatterMoments:
    """Compute the moments of one block, or raise `DataError` at its first non-finite element.

    Parameters
    ----------
    full
        Form the full scatter matrix. Otherwise compute only its diagonal.
    arithmetic
        The narrowest arithmetic to try.
    is_scaled
        Whether the fit scales the columns, so that a column of tiny magnitude needs full relative
        accuracy even if the other columns are much larger.
    """
    row_count, column_count = block.shape
    weight = float(row_count if block.weights is None else block.weights.sum())
    if not weight:
        block.require_finite()
        zeros = np.zeros(column_count)
        return ScatterMoments(row_count, 0.0, zeros, zeros, None, None, 0.0)

    with np.errstate(all="ignore"):
        origin, scale_factors = block.estimate_origin(_ORIGIN_SAMPLE_SIZE if full else 1), None
        first_moment, second_moment, rounding_error, used_arithmetic = block.compute_sums(
            origin, None, full, arithmetic
        )
        squares = _get_diagonal(second_moment)
        if not _MIN_MAGNITUDE**2 < squares.min() <= squares.max() < _MAX_MAGNITUDE**2:
            scale_factors = _find_scale_factors(block, origin, squares, is_scaled)
            if scale_factors is not None:
                first_moment, second_moment, rounding_error, used_arithmetic = block.compute_sums(
                    origin, scale_factors, full, arithmetic
                )
                squares = _get_diagonal(second_moment)

        correction = first_moment * first_moment / weight
        is_cancelled = correction > squares * (1 - 1 / _MAX_CANCELLATION)
        if is_cancelled.any():
            columns = np.flatnonzero(is_cancelled)
            column_factors = None if scale_factors is None else scale_factors[columns]
            shift = first_moment[columns] / weight
            origin[columns] += shift if column_factors is None else shift / column_factors
            if full:
                first_moment, second_moment, rounding_error, used_arithmetic = block.compute_sums(
                    origin, scale_factors, full, arithmetic
                )
            else:
                subset = block.take_columns(columns)
                sums = subset.compute_sums(origin[columns], column_factors, full, arithmetic)
                first_moment[columns], second_moment[columns] = sums[:2]
            squares, correction = _get_diagonal(second_moment), first_moment * first_moment / weight
        # The error was relative to the scatter about the origin, which exceeds the centred scatter.
        rounding_error /= max(1 - float(np.fmax.reduce(correction / squares, initial=0.0)), EPSILON)

    offset = first_moment / weight
    _add_outer(second_moment, first_moment, -offset)
    mean, mean_low = _add_with_error(
        origin, offset if scale_factors is None else offset / scale_factors
    )
    if block.integer_offset is not None:
        mean, base_error = _add_with_error(block.integer_offset, mean)
        mean_low += base_error
    return ScatterMoments(
        row_count,
        weight,
        mean,
        mean_low,
        scale_factors,
        second_moment,
        rounding_error,
        arithmetic=used_arithmetic,
    )


def factorize_moments(moments: ScatterMoments, block: Block) -> ScatterMoments:
    """Replace the scatter of ``block`` by a triangular factor, which preserves tiny eigenvalues.

    Uses Cholesky if the scatter is well conditioned, and otherwise a QR factorization of the rows.
    """
    if moments.scatter is None:
        return moments
    factor, error = _try_cholesky(moments.scatter, moments.rounding_error)
    if factor is None:
        scale_factors = _resolve_scale_factors(moments.scale_factors, moments.mean)
        origin = (
            moments.mean if block.integer_offset is None else moments.mean - block.integer_offset
        )
        device = moments.device
        factor = create_zeros((0, block.shape[1]), device)
        for chunk in block.iter_chunks(min_rows=4 * block.shape[1]):
            rows = to_device(chunk.shift_and_scale(origin, moments.scale_factors), device)
            rows = rows - to_device(moments.mean_low * scale_factors, device)
            if chunk.weights is not None:
                rows *= to_device(np.sqrt(chunk.weights)[:, None], device)
            factor = _compress_rows(get_namespace(rows).concat([factor, rows]))
        error = 64 * EPSILON
    return replace(
        moments, scatter=None, rounding_error=0.0, factor=factor, factor_rounding_error=error
    )


def _try_cholesky(scatter: NativeArray, rounding_error: float) -> tuple[NativeArray | None, float]:
    """Return a Cholesky factor and its relative eigenvalue error, or (None, 0) if too inaccurate.

    The entries' errors are relative to the column norms, so the relative error of each eigenvalue
    is at most ‖error of the correlation matrix‖ / its minimum eigenvalue (Demmel and Veselić,
    1992).
    """
    device, squares = get_device(scatter), _get_diagonal(scatter)
    varying = to_device(np.flatnonzero(squares > 0), device)
    column_norms = to_device(np.sqrt(squares[squares > 0]), device)
    correlations = scatter[varying[:, None], varying] / column_norms / column_norms[:, None]
    norm = float(get_namespace(scatter).linalg.norm(correlations))
    noise = rounding_error * (norm + 2 * math.sqrt(len(varying)))
    try:
        shift = create_identity(len(varying), device) * (noise / _MAX_CHOLESKY_ERROR)
        factorize_cholesky(correlations - shift)
    except np.linalg.LinAlgError:
        return None, 0.0
    factor = create_zeros((len(varying), len(scatter)), device)
    factor[:, varying] = factorize_cholesky(correlations) * column_norms
    return factor, _MAX_CHOLESKY_ERROR


def _compress_rows(rows: NativeArray) -> NativeArray:
    """Return at most p rows with the same uncentred scatter: the R factor of a QR factorization."""
    if len(rows) <= rows.shape[1]:
        return rows
    if device := get_device(rows):
        return device.factorize_qr(rows)
    from scipy.linalg.lapack import dgeqrt

    # On a tall matrix, the recursive dgeqrt is several times as fast as dgeqrf.
    return np.triu(dgeqrt(min(rows.shape[1], 96), rows)[0][: rows.shape[1]])


def _combine_scatters(operands: list[ScatterMoments], row: Array) -> ScatterMoments:
    """Sum the scatters of ``operands`` and row·rowᵀ, overwriting the first operand's scatter."""
    magnitudes = np.abs(row)
    scale_factors = _compute_scale_factors(magnitudes)
    if scale_factors is not None or any(operand.scale_factors is not None for operand in operands):
        for operand in operands:
            multipliers = _resolve_scale_factors(operand.scale_factors, row)
            magnitudes = np.maximum(magnitudes, np.sqrt(operand.sums_of_squares) / multipliers)
        scale_factors = _compute_scale_factors(magnitudes)
        operands = [operand.rescale(scale_factors) for operand in operands]
        row = row * _resolve_scale_factors(scale_factors, row)

    scatter, factor = operands[0].scatter, None
    for operand in operands[1:]:
        if scatter is None and operand.scatter is not None:
            scatter = copy_array(operand.scatter)
        elif operand.scatter is not None:
            scatter += operand.scatter
    if scatter is not None and operands[-1].factor is None:
        _add_outer(scatter, row, row)
        factor = operands[0].factor
    else:
        factors = [operand.factor for operand in operands if operand.factor is not None]
        factors.append(to_device(row[None, :], operands[0].device))
        factor = _compress_rows(get_namespace(factors[0]).concat(factors))
    return replace(
        operands[0],
        scatter=scatter,
        rounding_error=max(operand.rounding_error for operand in operands) + EPSILON / 4,
        factor=factor,
        arithmetic=max(operand.arithmetic for operand in operands),
        factor_rounding_error=max(operand.factor_rounding_error for operand in operands)
        + 2 * EPSILON,
    )


def _find_scale_factors(
    block: Block, origin: Array, squares: Array, is_scaled: bool
) -> Array | None:
    """Return scale factors for columns whose ``squares`` overflow or underflow, or None.

    Raises `DataError` if the cause is a non-finite element.
    """
    is_out_of_range = ~(squares < _MAX_MAGNITUDE**2)
    if is_out_of_range.any():
        block.require_finite()
    if is_scaled or squares.max() < _MIN_MAGNITUDE:
        is_out_of_range |= squares <= _MIN_MAGNITUDE**2  # constant, or too small to square
    if not is_out_of_range.any():
        return None
    magnitudes = np.ones(len(origin))
    columns = np.flatnonzero(is_out_of_range)
    magnitudes[columns] = block.take_columns(columns).compute_max_abs(origin[columns])
    if not np.isfinite(magnitudes).all():
        raise DataError("A column's range exceeds the largest float64. Divide the data by 4.")
    return _compute_scale_factors(magnitudes)


def _compute_scale_factors(magnitudes: Array) -> Array | None:
    """Return powers of two that bring extreme ``magnitudes`` near 1, or None if none is extreme."""
    is_extreme = (magnitudes > _MAX_MAGNITUDE) | ((magnitudes < _MIN_MAGNITUDE) & (magnitudes > 0))
    if not is_extreme.any():
        return None
    return np.where(is_extreme, np.ldexp(1.0, np.clip(-np.frexp(magnitudes)[1], -1000, 1000)), 1.0)


def _resolve_scale_factors(scale_factors: Array | None, template: Array) -> Array:
    return np.ones_like(template) if scale_factors is None else scale_factors


def _get_diagonal(scatter: NativeArray) -> Array:
    return to_host(scatter.diagonal()) if scatter.ndim == 2 else scatter


def _add_outer(scatter: NativeArray, left: Array, right: Array) -> None:
    """Add left·rightᵀ to a scatter, or to its diagonal."""
    if scatter.ndim == 1:
        scatter += left * right
    elif len(left) <= 64 and isinstance(scatter, np.ndarray):
        scatter += left[:, None] * right
    else:
        add_product(scatter, left[None, :], right[None, :])


def _add_with_error(left: Array, right: Array) -> tuple[Array, Array]:
    """Return the rounded sum and its exact rounding error (Knuth's TwoSum)."""
    total = left + right
    rounded_right = total - left
    return total, (left - (total - rounded_right)) + (right - rounded_right)
