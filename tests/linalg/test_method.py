"""The cost models: the methods that they select, and their step counts against real iterations."""

import numpy as np
import pytest

from eigenaxis.backends.dispatch import AVX2_THROUGHPUT, AVX512_THROUGHPUT, FALLBACK_THROUGHPUT
from eigenaxis.linalg import compute_leading_eigenpairs, device_costs
from eigenaxis.linalg.contract import Contract
from eigenaxis.linalg.method import (
    DIVIDE_AND_CONQUER,
    LANCZOS,
    SUBSPACE,
    TRIDIAGONAL,
    choose_direct_method,
    choose_matrix_method,
    estimate_lanczos_steps,
    plan_lanczos,
)
from eigenaxis.linalg.operator import Operator

GPU_RATES = device_costs.DeviceRates(5e13, 5e13, 6e14, 3e12, 80e9)

run_on_throughputs = pytest.mark.parametrize(
    "throughput",
    [FALLBACK_THROUGHPUT, AVX2_THROUGHPUT, AVX512_THROUGHPUT],
    ids=["fallback", "avx2", "avx512"],
)


class DiagonalOperator(Operator):
    def __init__(self, values):
        self.size, self.values = len(values), values

    def apply(self, vectors):
        self.pass_count += 1
        return self.values[:, None] * vectors


@run_on_throughputs
@pytest.mark.parametrize(
    ("size", "count", "relative_gap", "expected"),
    [
        (48, 2, None, DIVIDE_AND_CONQUER),
        (1000, 300, None, TRIDIAGONAL),
        (5000, 5, None, LANCZOS),
        (2000, 5, 1e-6, TRIDIAGONAL),
    ],
    ids=["small", "many pairs", "few pairs", "flat spectrum"],
)
def test_matrix_method_suits_problem(throughput, size, count, relative_gap, expected):
    assert choose_matrix_method(size, count, throughput, relative_gap).name == expected


@run_on_throughputs
def test_factorization_cost_is_cubic_and_lower_in_float32(throughput):
    small, large = (choose_direct_method(size, 10, throughput).seconds for size in (10**4, 10**5))
    assert large / small == pytest.approx(1000, rel=0.05)
    assert 0.5 < choose_direct_method(10**4, 10, throughput, in_float32=True).seconds / small < 1


@run_on_throughputs
def test_lanczos_step_limit_costs_one_factorization(throughput):
    method = choose_matrix_method(5000, 5, throughput)
    direct = choose_direct_method(5000, 5, throughput)
    assert method.max_steps * method.step_seconds == pytest.approx(direct.seconds)


@pytest.mark.parametrize("decay", [0.1, 0.5, 1.0])
@pytest.mark.parametrize(("count", "block_size"), [(4, 4), (30, 8)])
def test_step_estimate_predicts_product_count(decay, count, block_size):
    values = np.arange(1, 1501) ** -decay
    values -= values[-1]  # the estimate assumes that the spectrum extends to zero
    relative_gap = values[count - 1] / values[count - 1 + block_size] - 1
    operator = DiagonalOperator(values)
    method = plan_lanczos(len(values), count, block_size, 1.0, AVX2_THROUGHPUT, relative_gap)
    compute_leading_eigenpairs(operator, count, Contract.create_for_data(np.dtype(float)), method)
    estimate = estimate_lanczos_steps(count, block_size, relative_gap, 8)
    assert operator.pass_count == pytest.approx(estimate, rel=0.35)


@pytest.mark.parametrize(
    ("size", "count", "expected", "on_device"),
    [
        (40, 2, DIVIDE_AND_CONQUER, False),
        (4000, 10, SUBSPACE, True),
        (4000, 2000, DIVIDE_AND_CONQUER, True),
        (30_000, 15_000, TRIDIAGONAL, False),
    ],
    ids=["small", "few pairs", "many pairs", "above the cuSOLVER limit"],
)
def test_device_method_suits_problem(size, count, expected, on_device):
    method = device_costs.choose_device_matrix_method(size, count, GPU_RATES)
    assert (method.name, method.on_device) == (expected, on_device)


def test_factorization_moves_to_host_if_device_memory_is_insufficient():
    rates = GPU_RATES._replace(memory_bytes=2 * 8 * 4000**2)
    assert not device_costs.choose_device_direct_method(4000, 2000, rates).on_device
