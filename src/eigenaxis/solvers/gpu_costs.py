"""The GPU cost model: time and memory of each route, from the device's measured throughput."""

from dataclasses import dataclass
from typing import override

from eigenaxis.backends.block import Arithmetic
from eigenaxis.backends.gpu import MAX_FUSED_SIZE
from eigenaxis.linalg.device_costs import (
    FACTORIZATION_COPIES,
    DeviceRates,
    choose_device_direct_method,
    choose_device_matrix_method,
    measure_rates,
    plan_device_lanczos,
)
from eigenaxis.linalg.method import DIVIDE_AND_CONQUER, Method, choose_subspace_width
from eigenaxis.solvers.costs import CostModel
from eigenaxis.sources.base import FLOAT32

# The Triton kernels reach about this fraction of cuBLAS's rate.
_KERNEL_EFFICIENCY = 0.6

# Reads and writes of a matrix beyond the products: to clear, mirror, centre and scale it.
_MATRIX_PASSES = 14

# The copies of a matrix that exist at once while it is formed.
_FORMATION_COPIES = 3

# `Sums.rounding_error` of a matrix accumulated from float16 planes or float32 segments.
_INEXACT_ROUNDING_ERROR = 1e-6

# Below this float64 time, the extra kernel launches of other routes and arithmetics dominate.
_SMALL_JOB_SECONDS = 1.5e-3


@dataclass(frozen=True)
class DeviceCostModel(CostModel):
    """The cost model of a fit whose matrices stay on `SourceMetadata.device`."""

    _PASS_SECONDS = 2e-4  # kernel launches and synchronization
    _AUDIT_GAIN = 100
    _AUDIT_SECONDS = 2 * _PASS_SECONDS

    @property
    def rates(self) -> DeviceRates:
        assert self.metadata.device is not None
        return measure_rates(self.metadata.device)

    @property
    @override
    def is_small(self) -> bool:
        size = min(self.row_count, self.column_count)
        seconds = self._estimate_formation_time(size, Arithmetic.DOUBLE)
        seconds += self._select_method(size, Arithmetic.DOUBLE).seconds
        return seconds < 4 * _SMALL_JOB_SECONDS

    @override
    def list_arithmetics(self, route: str) -> tuple[Arithmetic, ...]:
        if self.metadata.precision != FLOAT32 or self.is_small:
            return (Arithmetic.DOUBLE,)
        inexact = Arithmetic.PLANES if self.rates.float16_flops else Arithmetic.SINGLE
        return Arithmetic.DOUBLE, inexact

    @override
    def _count_matrix_copies(self, method: Method) -> int:
        is_factorized = method.on_device and method.name == DIVIDE_AND_CONQUER
        return FACTORIZATION_COPIES if is_factorized else _FORMATION_COPIES

    @property
    @override
    def _materialized_bytes(self) -> float:
        # Sparse rows are also gathered into one dense array.
        return self.row_count * self.column_count * self.metadata.precision.itemsize

    @override
    def _list_block_sizes(self) -> list[int]:
        return [16, *(size for size in (32, 64) if size < 4 * self.component_count)]

    @override
    def _plan_lanczos(self, size: int, block_size: int, gap: float) -> Method:
        seconds = self._estimate_pass_time(block_size) + self._estimate_product_time(block_size)
        return plan_device_lanczos(
            size, self.component_count, block_size, seconds, self.rates, gap, self._required_digits
        )

    @override
    def _estimate_product_time(self, vector_count: int) -> float:
        if self.metadata.density is None:
            itemsize = self.metadata.precision.itemsize
            return self.rates.estimate_product_seconds(self.element_count, vector_count, itemsize)
        return self.element_count * (24 + 8 * vector_count) / self.rates.bandwidth

    @override
    def _estimate_formation_time(self, size: int, arithmetic: Arithmetic) -> float:
        rates, itemsize = self.rates, self.metadata.precision.itemsize
        # Memory traffic and product time per data element. About half of the matrix is computed.
        if arithmetic is Arithmetic.PLANES:
            element_bytes = 2 * itemsize + 8
            product_seconds = 3 * (size + 128) / (_KERNEL_EFFICIENCY * rates.float16_flops)
        elif arithmetic is Arithmetic.SINGLE:
            element_bytes, product_seconds = itemsize + 64, 1.25 * size / rates.float32_flops
        elif size <= MAX_FUSED_SIZE and rates.float16_flops:
            element_bytes = 2 * itemsize
            product_seconds = (size + 64) / (_KERNEL_EFFICIENCY * rates.float64_flops)
        else:
            element_bytes = itemsize + 24
            product_seconds = 1.25 * (size + 256) / rates.float64_flops
        if self.metadata.density is not None:  # dense tiles are written first
            element_bytes += 4 * itemsize
        element_seconds = element_bytes / rates.bandwidth + product_seconds
        seconds = self.row_count * self.column_count * element_seconds
        seconds += _MATRIX_PASSES * 8 * size**2 / rates.bandwidth
        return self.metadata.read_seconds + 2 * self._PASS_SECONDS + seconds

    @override
    def _select_method(self, size: int, arithmetic: Arithmetic) -> Method:
        count, digits = min(self.component_count, size), max(self._required_digits, 7)
        if not self._has_expected_count:
            return choose_device_direct_method(size, count, self.rates)
        gap = self.spectrum.compute_relative_gap(count, choose_subspace_width(count) - count)
        return choose_device_matrix_method(size, count, self.rates, gap, digits)

    @override
    def _estimate_correction_time(
        self, arithmetic: Arithmetic, size: int, term_count: int
    ) -> float | None:
        if arithmetic is Arithmetic.DOUBLE:
            return 0.0
        return self._estimate_audit_time(size, _INEXACT_ROUNDING_ERROR)
