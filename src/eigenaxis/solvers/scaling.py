"""Centring and scaling: the definition of Z, the centred, scaled and weighted data."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from eigenaxis.backends.block import (
    Array,
    Block,
    NativeArray,
)
from eigenaxis.backends.namespace import (
    is_column_major,
    move_like,
)
from eigenaxis.errors import DataError, Keyword, OptionError
from eigenaxis.solvers.moments import ScatterMoments

# A mean within this many standard deviations of zero is subtracted after a product instead of
# before it. That loses at most two bits, and keeps a sparse column sparse.
_MAX_DEFERRED_MEAN = 4.0

# A smaller number is subnormal: it has reduced precision, and its reciprocal may overflow.
_MIN_NORMAL = float(np.finfo(np.float64).tiny)


@dataclass(frozen=True)
class Centre:
    """The column means in double-double precision (``high + low``), and the spread about them."""

    high: Array
    low: Array
    spread: Array
    """Each column's standard deviation in data units, or its root mean square if not centred."""

    @cached_property
    def _minimal_split(self) -> tuple[Array | None, Array]:
        """The result of `split` whose origin is non-zero only in columns with a large mean."""
        is_far = ~(np.abs(self.high) / _MAX_DEFERRED_MEAN <= self.spread)
        mean_offset = np.where(is_far, self.low, self.high)
        return (np.where(is_far, self.high, 0.0) if is_far.any() else None), mean_offset

    @property
    def is_near_zero(self) -> bool:
        """Whether every mean is small enough to be subtracted after a product."""
        return self._minimal_split[0] is None

    def split(self, block: Block, minimize_offset: bool = False) -> tuple[Array | None, Array]:
        """Split the centre into an origin, subtracted from each element, and a remaining offset.

        The caller subtracts the offset after the product. With ``minimize_offset``, the origin is
        the full mean unless the block is compressed.
        """
        if block.is_compressed or not (minimize_offset or block.integer_offset is not None):
            origin, mean_offset = self._minimal_split
        else:
            origin, mean_offset = self.high, self.low
        if block.integer_offset is not None:
            origin = (0.0 if origin is None else origin) - block.integer_offset
        return origin, mean_offset

    def multiply_scatter(self, block: Block, matrix: NativeArray) -> NativeArray:
        """Return the scatter of ``block`` about this centre, times ``matrix``."""
        origin, mean_offset = self.split(block)
        mean_offset = move_like(mean_offset, matrix)
        product, score_sums = block.multiply_scatter(origin, matrix, mean_offset @ matrix)
        if is_column_major(product):
            product -= np.outer(score_sums, mean_offset).T
        else:
            product -= multiply_outer(mean_offset, score_sums, product)
        return product

    def __getitem__(self, columns: slice) -> Centre:
        return Centre(self.high[columns], self.low[columns], self.spread[columns])


@dataclass(frozen=True)
class MixedScale:
    """The scaling of FAMD and MCA, for ``numbers`` numeric columns followed by indicators."""

    numbers: int
    labels: int
    """The number of categorical columns that the indicator columns encode."""


type Scale = bool | str | tuple[float, ...] | dict[Hashable, float] | MixedScale
"""No scaling, standardization, a named rule, or explicit divisors by position or by name."""


def compute_divisors(scale: Scale, centre: Centre) -> Array:
    """Return the divisor of each column. Under a rule, a constant column's divisor is 1."""
    mean, spread = centre.high, centre.spread
    if scale is False:
        return np.ones_like(spread)
    if isinstance(scale, tuple | dict):
        # `Options.align_scale` has resolved names already. Moments and batches have none to match.
        if isinstance(scale, dict) or len(scale) != len(spread):
            raise OptionError(
                Keyword("scale"),
                f" needs a list of {len(spread):,} numbers, in the columns' order.",
            )
        return np.array(scale)
    if scale is True:
        divisors = spread
    elif scale == "pareto":
        divisors = np.sqrt(spread)
    elif isinstance(scale, MixedScale):
        # An indicator with mean p has variance p(1 − p) and is divided by √p, so a column with L
        # categories has total variance L − 1. MCA also divides by the number of columns.
        divisors, indicators = spread.copy(), slice(scale.numbers, None)
        divisors[indicators] /= np.sqrt(np.where(mean[indicators] < 1, 1 - mean[indicators], 1.0))
        divisors *= 1 if scale.numbers else math.sqrt(scale.labels)
    else:
        # A binomial(2, p) allele count has mean 2p and variance 2p(1 − p).
        variances = np.where(spread > 0, mean * (1 - mean / 2), 1.0)
        if not (variances > 0).all():
            column = int(variances.argmin())
            raise OptionError(
                Keyword("scale", "binomial"),
                f" is for centred allele counts from 0 to 2, and column {column} is centred on "
                f"{mean[column]:.6g}. For other data, pass ",
                Keyword("scale", True),
                ".",
            )
        divisors = np.sqrt(variances)
    return np.where(spread > 0, divisors, 1.0)


@dataclass(slots=True)
class Scaling:
    """The map z = (x − centre) · factors, for which Σ w·z·zᵀ is the covariance / ``unit``².

    The units of z are called solver units.
    """

    row_count: int
    weight: float
    is_centred: bool
    centre: Centre
    factors: Array
    """The multiplier of each column. It is zero for a constant column."""
    unit: float
    """A power of two that brings the largest variance near 1, so that solvers cannot overflow."""
    diagonal: Array
    """Each column's variance in solver units."""
    varying_columns: Array | None
    """Indices of the non-constant columns, or None if no column is constant."""
    rounding_error: float
    """Relative error of ``diagonal``."""

    @classmethod
    def from_moments(
        cls, moments: ScatterMoments, center: bool, scale: Scale, ddof: float
    ) -> Scaling:
        """Compute the scaling from ``moments``, which must be uncentred if ``center`` is false.

        Raises if there are too few rows or no variance.
        """
        _require_enough_rows(moments, center, ddof)
        sqrt_dof = math.sqrt(moments.weight - ddof)
        spread = np.sqrt(moments.sums_of_squares)
        spread /= sqrt_dof
        if moments.scale_factors is not None:
            spread /= moments.scale_factors
        max_spread = float(spread.max())
        if not max_spread:
            raise DataError(
                f"Every column is {'constant' if center else 'zero'}, so there is no variance "
                "to analyse. Check that the right columns were selected."
            )
        is_varying, centre = spread > 0, Centre(moments.mean, moments.mean_low, spread)
        factors: Array
        if scale is False:
            if max_spread < _MIN_NORMAL:
                raise _build_subnormal_error(max_spread, int(spread.argmax()), "all the data")
            scaled_spread, factors = spread, is_varying
        else:
            divisors = compute_divisors(scale, centre)
            if divisors.min() < _MIN_NORMAL:
                raise _build_subnormal_error(divisors.min(), int(divisors.argmin()), "that column")
            scaled_spread, factors = spread / divisors, is_varying / divisors
            max_spread = float(scaled_spread.max())
        unit = math.ldexp(1.0, math.frexp(max_spread)[1] - 1)
        diagonal, factors = np.square(scaled_spread / unit), factors * (1 / unit / sqrt_dof)
        return cls(
            moments.row_count,
            moments.weight,
            center,
            centre,
            factors,
            unit,
            diagonal,
            None if is_varying.all() else np.flatnonzero(is_varying),
            moments.rounding_error,
        )

    @property
    def varying_count(self) -> int:
        """The number of non-constant columns."""
        return len(self.factors if self.varying_columns is None else self.varying_columns)

    @property
    def max_rank(self) -> int:
        """The maximum number of positive eigenvalues."""
        return min(self.row_count - self.is_centred, self.varying_count)

    def rescale_rows(self, rows: NativeArray, moments: ScatterMoments) -> NativeArray:
        """Convert ``rows`` from the scale of ``moments`` to solver units, in place."""
        factors = (
            self.factors if moments.scale_factors is None else self.factors / moments.scale_factors
        )
        rows *= move_like(factors, rows)
        return rows

    def compute_covariance(self, moments: ScatterMoments) -> NativeArray:
        """Convert ``moments.scatter`` to the covariance matrix in solver units, in place."""
        assert moments.scatter is not None
        return self.rescale_rows(self.rescale_rows(moments.scatter, moments).T, moments).T


def _build_subnormal_error(divisor: float, column_index: int, target: str) -> DataError:
    return DataError(
        f"column {column_index}: its scale of {divisor:.3g} is below the smallest normal float64, "
        f"{_MIN_NORMAL:.3g}, so it cannot be used as a divisor. Multiply {target} by 1e300, which "
        "changes no component."
    )


def _require_enough_rows(moments: ScatterMoments, center: bool, ddof: float) -> None:
    if moments.row_count == 1 and (center or ddof):
        raise DataError("The data has only one row (1 sample). PCA needs at least two.")
    if not moments.weight:
        raise DataError("All the weights are zero. At least two rows need a positive weight.")
    if ddof and moments.weight < (ddof + 1) * (1 - 1e-12):
        raise OptionError(
            f"The total row weight is {moments.weight:.6g}, and the divisor n − ddof needs at "
            f"least {ddof + 1:g}. Weights are frequency weights: for proportions, pass ",
            Keyword("ddof", 0),
            ".",
        )


def multiply_outer(left: NativeArray, right: NativeArray, reference: NativeArray) -> NativeArray:
    """Return the outer product of two vectors, on the device of ``reference``."""
    return move_like(left, reference)[:, None] * move_like(right, reference)
