"""The CPU cost model: time and memory of each route, and whether reduced precision suffices.

Costs depend on the spectrum, which `SpectrumEstimate` predicts from a sample of rows. A wrong
estimate costs time but never accuracy, because every result is checked against the contract.
"""

import math
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import ClassVar, NamedTuple

import numpy as np

from eigenaxis.backends import dense
from eigenaxis.backends.block import EXACT, Arithmetic, Array, Block
from eigenaxis.backends.dispatch import MEMORY_BANDWIDTH, Throughput
from eigenaxis.linalg.contract import Contract
from eigenaxis.linalg.method import (
    LANCZOS,
    Method,
    choose_basis_size,
    choose_direct_method,
    choose_matrix_method,
    plan_lanczos,
)
from eigenaxis.linalg.refine import AUDIT_PROBE_COUNT, THIN_BLOCK_SIZE
from eigenaxis.solvers import quantized
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.spectrum import resolve_fixed_count
from eigenaxis.sources.base import FLOAT32, Source, SourceMetadata

# The component count assumed for "auto" and "mle".
_EXPECTED_RULE_COUNT = 12

# Seconds for each entry of a matrix, beyond the products: to clear, mirror, merge and scale it.
_ENTRY_SECONDS = 4e-9

# Skip the Krylov route below this many multiply-adds, where Python overhead dominates. The sparse
# limit is higher: sparse data is not probed, and its often flat spectrum needs many Lanczos steps.
_MIN_KRYLOV_FLOPS, _MIN_SPARSE_KRYLOV_FLOPS = 5e7, 2e8

# This row count is several times the size of a typical Lanczos basis.
_MIN_ROW_OPERATOR_ROWS = 600

# Maximum number of sampled columns. More add little accuracy, and take longer to copy.
_MAX_PROBE_COLUMNS = 1536

# The exponents α of the power laws i^-α that a tail is matched against.
_TAIL_EXPONENTS = np.array([0.0, 0.25, 0.4, 0.55, 0.7, 0.85, 1.0, 1.25, 1.5, 2.0, 3.0, 5.0, 10.0])

# A sample cannot distinguish a smaller variance ratio from zero.
_MIN_VARIANCE_RATIO = 1e-16


@dataclass(frozen=True)
class SpectrumEstimate:
    """Approximate eigenvalues and value range of the data, for the planner's cost estimates."""

    variance_ratios: Array
    """The min(n, p) eigenvalues divided by the total variance, in decreasing order."""
    max_column_ratio: float
    """The largest column variance divided by the total variance."""
    integer_range: float = math.inf
    """The largest range of a column in grid steps, or inf if the elements lie on no grid."""

    @classmethod
    def from_shape(cls, row_count: int, column_count: int) -> SpectrumEstimate:
        """Return the default for data that is not sampled: eigenvalues proportional to 1/i."""
        size = min(row_count, column_count, 1 << 16)
        variance_ratios = 1 / np.arange(1, size + 1)
        return cls(variance_ratios / (math.log(size) + 0.6), 2 / column_count)

    @classmethod
    def from_source(
        cls, source: Source, row_count: int, sample_size: int, is_scaled: bool
    ) -> SpectrumEstimate:
        """Estimate the spectrum from ``sample_size`` rows of a dense source's first block."""
        estimates = source.map(
            partial(_probe_block, row_count, sample_size, is_scaled), allow_views=True
        )
        return next(estimates, None) or cls.from_shape(row_count, source.metadata.column_count)

    def count_components(self, fraction: float) -> int:
        """Return the number of components that explain ``fraction`` of the variance."""
        return min(
            int(np.searchsorted(np.cumsum(self.variance_ratios), fraction)) + 1,
            len(self.variance_ratios),
        )

    def get_variance_ratio(self, position: int) -> float:
        """Return the variance ratio of the component at the 1-based ``position``."""
        return float(self.variance_ratios[min(position, len(self.variance_ratios)) - 1])

    def compute_relative_gap(self, component_count: int, offset: int) -> float:
        """Return λₖ / λₖ₊ⱼ − 1, for k = ``component_count`` and j = ``offset``."""
        next_ratio = self.get_variance_ratio(component_count + offset)
        return max(self.get_variance_ratio(component_count) / next_ratio - 1, 1e-6)


class CostEstimate(NamedTuple):
    method: Method
    seconds: float
    bytes: float


def estimate_krylov_bytes(size: int, component_count: int, block_size: int) -> float:
    """Estimate the peak memory of block Lanczos on an operator of dimension ``size``."""
    basis_count = min(choose_basis_size(component_count, block_size), size)
    return 8.0 * (size * (1.5 * basis_count + component_count) + 4 * basis_count**2)


@dataclass(frozen=True)
class CostModel:
    """The time and memory model of one fit, with estimates for quantities not known in advance."""

    # Python overhead of one pass over the data.
    _PASS_SECONDS: ClassVar[float] = 1.5e-4
    # The error that an audit measures is smaller than its bound by about this factor.
    _AUDIT_GAIN: ClassVar[float] = 30
    # Overhead of an audit, beyond its two passes.
    _AUDIT_SECONDS: ClassVar[float] = 0.0

    metadata: SourceMetadata
    options: Options
    thread_count: int
    speeds: Throughput
    probe: SpectrumEstimate | None
    spectrum: SpectrumEstimate
    """``probe``, or the default estimate if there is none."""
    row_count: int
    column_count: int
    component_count: int
    """The requested count, or an estimate if it depends on the spectrum."""
    is_count_fixed: bool

    @classmethod
    def from_metadata(
        cls,
        metadata: SourceMetadata,
        options: Options,
        thread_count: int,
        speeds: Throughput,
        probe: SpectrumEstimate | None,
    ) -> CostModel:
        column_count, requested = metadata.column_count, options.n_components
        row_count = max(metadata.row_count or metadata.estimated_row_count or 10 * column_count, 1)
        spectrum = probe or SpectrumEstimate.from_shape(row_count, column_count)
        count = resolve_fixed_count(requested, metadata.row_count, column_count)
        is_count_fixed = count is not None
        if isinstance(requested, float):
            count = spectrum.count_components(requested)
        elif count is None:
            count = _EXPECTED_RULE_COUNT
        shape = row_count, column_count
        count = min(max(count, 1), *shape)
        return cls(
            metadata, options, thread_count, speeds, probe, spectrum, *shape, count, is_count_fixed
        )

    @property
    def element_count(self) -> float:
        density = self.metadata.density
        return self.row_count * self.column_count * (1.0 if density is None else density)

    @property
    def contract(self) -> Contract:
        return Contract.create_for_data(self.metadata.precision, self.options.tol, 0.5)

    @property
    def projection_seconds(self) -> float:
        """The time to project the data onto one additional direction, during refinement."""
        return (self._estimate_product_time(64) - self._estimate_product_time(32)) / 32 * 2.5

    @property
    def is_small(self) -> bool:
        """Whether the job is so small that Python overhead outweighs the gain of a faster plan."""
        flops = self.row_count * self.column_count * min(self.row_count, self.column_count)
        is_dense = self.metadata.density is None
        return flops < (_MIN_KRYLOV_FLOPS if is_dense else _MIN_SPARSE_KRYLOV_FLOPS)

    def list_arithmetics(self, route: str) -> tuple[Arithmetic, ...]:
        """Return the candidate arithmetics for forming the matrix, with the exact one first."""
        if self.probe is None:
            return (EXACT,)
        return self._select_exact_arithmetic(route), Arithmetic.QUANTIZED, Arithmetic.SINGLE

    def estimate_explicit(self, route: str, arithmetic: Arithmetic) -> CostEstimate | None:
        """Estimate the cost to form and solve a matrix, or None if ``arithmetic`` is too coarse."""
        is_gram, shape = route == "gram", (self.row_count, self.column_count)
        size, term_count = shape if is_gram else shape[::-1]
        correction_seconds = self._estimate_correction_time(arithmetic, size, term_count)
        if correction_seconds is None:
            return None
        method = self._select_method(size, arithmetic)
        seconds = self._estimate_formation_time(size, arithmetic) + method.seconds
        seconds += correction_seconds
        byte_count = 8.0 * self._count_matrix_copies(method) * size**2 + self._result_bytes
        if is_gram or arithmetic is Arithmetic.QUANTIZED:
            seconds += self._estimate_pass_time(1)
        if is_gram:
            seconds += self._estimate_pass_time(self.component_count)
            if not self.metadata.supports_column_blocks:  # the rows are read once, into memory
                seconds -= 2 * self.metadata.read_seconds
                byte_count += 2 * self._materialized_bytes
        return CostEstimate(method, seconds, byte_count)

    def estimate_krylov(self) -> CostEstimate:
        """Estimate the cost of matrix-free block Lanczos, with the fastest block size."""
        uses_rows = should_use_row_operator(self.metadata, self.row_count)
        size, count = self.column_count if uses_rows else self.row_count, self.component_count
        methods = (
            self._plan_lanczos(
                size, block_size, self.spectrum.compute_relative_gap(count, block_size)
            )
            for block_size in self._list_block_sizes()
        )
        method = min(methods, key=attrgetter("seconds"))
        # An unknown count is reached incrementally, and may be far from the estimate.
        iteration_seconds = method.seconds * (1 if self.is_count_fixed else 1.5)
        byte_count = estimate_krylov_bytes(size, count, method.block_size) + self._result_bytes
        return CostEstimate(method, 2 * self._estimate_pass_time(1) + iteration_seconds, byte_count)

    def _select_exact_arithmetic(self, route: str) -> Arithmetic:
        """Return the narrowest arithmetic that represents the elements exactly."""
        # Integer arithmetic does not apply if each term of a sum has its own weight or scale.
        has_term_factors = self.options.scale if route == "gram" else self.metadata.is_weighted
        integer_range = self.spectrum.integer_range
        if has_term_factors or not self.speeds.quantized_speedup or integer_range >= 2048:
            return Arithmetic.DOUBLE
        return Arithmetic.INT8 if integer_range < 256 else Arithmetic.INT16

    def _count_matrix_copies(self, method: Method) -> int:
        """Return how many copies of the matrix exist at once while it is formed and solved."""
        return max(self.thread_count + 2, 0 if method.name == LANCZOS else 5)

    @property
    def _materialized_bytes(self) -> float:
        index_bytes = 0 if self.metadata.density is None else 4
        return self.element_count * (self.metadata.precision.itemsize + index_bytes)

    def _list_block_sizes(self) -> list[int]:
        """Return the candidate block sizes of Lanczos."""
        return [4, 8, *(size for size in (16, 32, 64) if size < 2 * self.component_count)]

    def _plan_lanczos(self, size: int, block_size: int, gap: float) -> Method:
        # A slow source is cached in a faster form before the iteration.
        read_seconds = min(self.metadata.read_seconds, 0.05 + 8 * self.element_count / 2e9)
        # For a small block, the products with Z and Zᵀ are fused into one read of the data.
        is_fused = self.metadata.density is None and block_size <= self.speeds.lane_count
        product_seconds = (1.5 if is_fused else 2) * self._estimate_product_time(block_size)
        seconds = read_seconds + product_seconds + self._PASS_SECONDS / 2
        return plan_lanczos(
            size, self.component_count, block_size, seconds, self.speeds, gap, self._required_digits
        )

    @property
    def _required_digits(self) -> float:
        return 1 - math.log10(self.contract.residual_tolerance)

    @property
    def _has_expected_count(self) -> bool:
        is_fraction = isinstance(self.options.n_components, float)
        return self.is_count_fixed or (is_fraction and self.probe is not None)

    @property
    def _result_bytes(self) -> float:
        return 3 * 8.0 * self.component_count * self.column_count

    def _estimate_product_time(self, vector_count: int) -> float:
        """Estimate the seconds to multiply the data by ``vector_count`` vectors, excluding I/O."""
        if self.metadata.density is None:
            return self.speeds.estimate_dense_product_time(
                self.element_count, vector_count, self.metadata.precision.itemsize
            )
        return self.speeds.estimate_sparse_product_time(self.element_count, vector_count)

    def _estimate_pass_time(self, vector_count: int) -> float:
        product_seconds = self._estimate_product_time(vector_count)
        return self.metadata.read_seconds + product_seconds + self._PASS_SECONDS

    def _estimate_formation_time(self, size: int, arithmetic: Arithmetic) -> float:
        """Estimate the seconds to form the ``size``×``size`` matrix in ``arithmetic``."""
        speeds, density, element_count = self.speeds, self.metadata.density, self.element_count
        if density is not None:
            pair_seconds = min(density * 2e-10, 1e-11) if speeds.is_jit else density * 2e-9
            product_seconds = element_count * (size * pair_seconds + 3e-9)
        elif arithmetic is Arithmetic.QUANTIZED:
            product_seconds = element_count * (size / speeds.quantized_speedup + 30) / speeds.flops
        elif arithmetic is Arithmetic.SINGLE:
            packing_seconds = 5 / speeds.flops if speeds.is_jit else 16 / MEMORY_BANDWIDTH
            product_seconds = element_count * (size / 1.9 / speeds.flops + packing_seconds)
        else:
            is_integer = self.probe is not None and arithmetic <= Arithmetic.INT16
            speedup = speeds.quantized_speedup if is_integer else 1
            product_seconds = element_count * size / speeds.flops / speedup
        return self._estimate_pass_time(1) + product_seconds + _ENTRY_SECONDS * size**2

    def _select_method(self, size: int, arithmetic: Arithmetic) -> Method:
        """Return the fastest sufficiently accurate eigenvalue method for the explicit matrix."""
        component_count, speeds = min(self.component_count, size), self.speeds
        if self._has_expected_count:
            gap = self.spectrum.compute_relative_gap(component_count, 8)
            method = choose_matrix_method(
                size, component_count, speeds, gap, self._required_digits + 0.5
            )
        else:
            method = choose_direct_method(size, component_count, speeds)
        # Tridiagonal reduction in float32 adds an error of a few ε·λ₁ to every eigenvalue.
        if self.probe and self._variance_tolerance > 3e-7 * self.spectrum.get_variance_ratio(1):
            float32_method = choose_direct_method(size, component_count, speeds, in_float32=True)
            if float32_method.seconds < method.seconds and arithmetic is not Arithmetic.QUANTIZED:
                return float32_method
        return method

    @property
    def _variance_tolerance(self) -> float:
        """The tolerance of the last requested eigenvalue, relative to the total variance."""
        # A small number of trailing eigenvalues of the full spectrum are cheap to refine.
        ratios = self.spectrum.variance_ratios
        position = min(self.component_count, max(len(ratios) - THIN_BLOCK_SIZE, 1))
        limits = self.contract.compute_variance_limits(
            ratios[position - 1 : position], float(ratios[0])
        )
        return float(limits[0])

    def _estimate_correction_time(
        self, arithmetic: Arithmetic, size: int, term_count: int
    ) -> float | None:
        """Estimate the seconds to make an inexact matrix meet the contract, or None if unlikely."""
        if arithmetic not in (Arithmetic.SINGLE, Arithmetic.QUANTIZED):
            return 0.0
        if self.probe is None or size < dense.MIN_LOW_PRECISION_COLUMNS:
            return None
        if arithmetic is Arithmetic.SINGLE:
            if self.metadata.precision != FLOAT32:
                return None
            return self._estimate_audit_time(size, 6e-8 + 1e-5 / math.sqrt(term_count))
        count, pair_count = self.component_count, self.component_count + quantized.GUARD_COUNT
        if not (self.speeds.quantized_speedup and self.is_count_fixed and pair_count < size // 2):
            return None
        ratios, max_diagonal_ratio = self.probe.variance_ratios, self._estimate_diagonal_ratio(size)
        correction_count = quantized.estimate_correction_count(
            ratios, count, term_count, max_diagonal_ratio, self.contract
        )
        if correction_count is None:
            return None
        solve_seconds = self._select_method(size, arithmetic).seconds
        return correction_count * (2 * self._estimate_pass_time(pair_count) + solve_seconds)

    def _estimate_audit_time(self, size: int, rounding_error: float) -> float | None:
        """Estimate the seconds to measure the matrix's error, or None if that will be too large."""
        diagonal_term = 2 * math.sqrt(self._estimate_diagonal_ratio(size))
        noise = rounding_error * (self.spectrum.get_variance_ratio(1) + diagonal_term)
        if noise > self._AUDIT_GAIN * self._variance_tolerance:
            return None
        if 2 * noise < self._variance_tolerance:  # the bound suffices
            return 0.0
        return 2 * self._estimate_pass_time(AUDIT_PROBE_COUNT) + self._AUDIT_SECONDS

    def _estimate_diagonal_ratio(self, size: int) -> float:
        """Estimate the largest diagonal entry of the matrix, divided by its trace."""
        # For a Gram matrix, assume that the rows have similar norms.
        return self.spectrum.max_column_ratio if size == self.column_count else 2 / size


def should_use_row_operator(metadata: SourceMetadata, row_count: int) -> bool:
    """Return whether Lanczos should iterate on ZᵀZ, and not on the smaller ZZᵀ of wide data."""
    # A product with ZᵀZ reads dense data only once, which outweighs longer vectors if n is large.
    has_many_rows = metadata.density is None and row_count >= _MIN_ROW_OPERATOR_ROWS
    is_wide = 2 * row_count < metadata.column_count
    return has_many_rows or not (is_wide and metadata.supports_column_blocks)


def _probe_block(
    row_count: int, sample_size: int, is_scaled: bool, block: Block
) -> SpectrumEstimate | None:
    """Estimate the spectrum from one block. Return None if the sample is tiny or degenerate."""
    column_count = block.shape[1]
    submatrix = block.read_submatrix(
        block.sample_row_indices(sample_size),
        np.arange(0, column_count, column_count // _MAX_PROBE_COLUMNS + 1),
    )
    with np.errstate(all="ignore"):
        steps_per_unit = dense.detect_grid_denominator(submatrix, np.dtype(np.float64))
        integer_range = (
            steps_per_unit * float(np.ptp(submatrix, axis=0).max()) if steps_per_unit else math.inf
        )
        submatrix -= submatrix.mean(axis=0)
        squares = np.einsum("ij,ij->j", submatrix, submatrix)
        if is_scaled:
            submatrix /= np.sqrt(np.where(squares > 0, squares, 1.0))
            squares = np.sign(squares)
        total = squares.sum()
        if len(submatrix) < 8 or not 0 < total < math.inf:
            return None
        is_wide = len(submatrix) <= submatrix.shape[1]
        gram = submatrix @ submatrix.T if is_wide else submatrix.T @ submatrix
    eigenvalues = np.linalg.eigvalsh(gram / total)[::-1][: len(submatrix) - 1]
    sampled_columns = submatrix.shape[1]
    # Sampling a subset of the columns biases Σλ² / (Σλ)² upward by this amount.
    excess = float(np.square(squares / total).sum()) * (1 - sampled_columns / column_count)
    variance_ratios = _estimate_full_spectrum(
        np.maximum(eigenvalues, _MIN_VARIANCE_RATIO),
        len(submatrix) - 1,
        row_count,
        column_count,
        excess,
    )
    # The smallest eigenvalues are bounded by the smallest column variances (Schur's theorem).
    column_ratios = np.sort(squares)[::-1] * (sampled_columns / column_count / total)
    tail_indices = np.arange(len(eigenvalues), len(variance_ratios))
    variance_ratios[tail_indices] = np.minimum(
        variance_ratios[tail_indices],
        2 * column_ratios[tail_indices * sampled_columns // column_count] + _MIN_VARIANCE_RATIO,
    )
    return SpectrumEstimate(np.sort(variance_ratios)[::-1], float(column_ratios[0]), integer_range)


def _estimate_full_spectrum(
    eigenvalues: Array, sample_size: int, row_count: int, column_count: int, excess: float
) -> Array:
    """Estimate the variance ratios of the full data from the eigenvalues of a row sample.

    The sample spectrum is modelled as spikes above a Marchenko–Pastur bulk. The bulk's mean and
    variance give the sum and the sum of squares of the remaining eigenvalues.
    """
    tail_lengths = sample_size - np.arange(len(eigenvalues))
    means = np.cumsum(eigenvalues[::-1])[::-1] / tail_lengths
    ratios = np.maximum(np.cumsum(eigenvalues[::-1] ** 2)[::-1] / tail_lengths / means**2 - 1, 0.0)
    edges = means * (1 + np.sqrt(ratios)) ** 2
    is_spike = (eigenvalues[:-1] > 1.05 * edges[1:])[: 3 * len(eigenvalues) // 4]
    spike_count = int(np.flatnonzero(is_spike).max(initial=-1)) + 1
    # Each spike is biased upward by the mean of the bulk (Yata and Aoshima, 2012).
    spikes = np.maximum(
        eigenvalues[:spike_count] - means[1 : spike_count + 1], eigenvalues[:spike_count] / 4
    )

    concentration = ratios[spike_count] / tail_lengths[spike_count] - excess
    positions = np.arange(spike_count + 1.0, min(row_count, column_count) + 1)
    tail = positions ** -_estimate_tail_exponent(spike_count, column_count, concentration)
    # A finite sample spreads even equal eigenvalues between the edges (1 ± √y)².
    spread = math.sqrt(min(row_count, column_count) / max(row_count, column_count))
    tail *= (
        1 + spread * (1 - 2 * ((positions - spike_count - 0.5) / len(positions)) ** (2 / 3))
    ) ** 2
    tail *= means[spike_count] * sample_size / tail.sum()
    return np.concatenate([spikes, np.maximum(tail, _MIN_VARIANCE_RATIO)])


def _estimate_tail_exponent(spike_count: int, column_count: int, concentration: float) -> float:
    """Return α such that a tail i^-α after ``spike_count`` has Σλ² / (Σλ)² = ``concentration``."""
    # Below this limit, the tail is within the sampling error of a flat floor.
    if concentration * (column_count - spike_count) < 1.3:
        return 0.0
    edges = (spike_count + 0.5) * ((column_count + 0.5) / (spike_count + 0.5)) ** (
        np.arange(33) / 32
    )
    widths = edges[1:] - edges[:-1]
    powers = (edges[1:] * edges[:-1]) ** (-_TAIL_EXPONENTS[:, None] / 2)
    return float(
        np.interp(concentration, powers**2 @ widths / (powers @ widths) ** 2, _TAIL_EXPONENTS)
    )
