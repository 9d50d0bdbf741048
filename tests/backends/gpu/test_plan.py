"""The planner's choices for GPUs with known throughput."""

import numpy as np
import pytest
from devices import CONSUMER_CARD, H100, find_device, set_rates

from eigenaxis.backends.gpu import TorchDevice
from eigenaxis.linalg import device_costs
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.plan import select_plans
from eigenaxis.sources.base import SourceMetadata

WITHOUT_TRITON = CONSUMER_CARD._replace(float16_flops=0.0)
PLANES = "two float16 planes"


@pytest.mark.parametrize(
    ("device_rates", "shape", "dtype", "count", "expected"),
    [
        (H100, (10_000, 100), "f4", 10, ("covariance", "float64", False)),
        (H100, (2_000_000, 768), "f4", 400, ("covariance", PLANES, "divide and conquer")),
        (H100, (500_000, 4096), "f4", 64, ("covariance", PLANES, "subspace iteration")),
        (H100, (60_000, 2000), "f8", 10, ("covariance", "float64", "subspace iteration")),
        (H100, (2000, 200_000), "f4", 100, ("gram", PLANES, "subspace iteration")),
        (H100, (60_000, 60_000), "f4", 10, ("krylov", "float64", "Lanczos")),
        (H100, (100_000, 256), "f4", None, ("covariance", "float64", "divide and conquer")),
        (CONSUMER_CARD, (100_000, 256), "f4", None, ("covariance", PLANES, "divide and conquer")),
        (
            WITHOUT_TRITON,
            (500_000, 512),
            "f4",
            None,
            ("covariance", "float32", "divide and conquer"),
        ),
    ],
)
def test_planner_selects_expected_plan(monkeypatch, device_rates, shape, dtype, count, expected):
    set_rates(monkeypatch, device_rates)
    metadata = SourceMetadata(
        *shape, np.dtype(dtype), supports_column_blocks=True, device=TorchDevice("cuda:0")
    )
    best, *fallback = select_plans(metadata, Options(count), 64e9, 1)
    assert (
        best.route,
        str(best.arithmetic),
        best.method.on_device and best.method.name,
    ) == expected
    assert best.is_guaranteed or best.route == "krylov" or fallback[0].is_guaranteed


def test_matrix_exceeding_gpu_memory_is_factorized_on_host(monkeypatch):
    set_rates(monkeypatch, CONSUMER_CARD._replace(memory_bytes=8e9))
    metadata = SourceMetadata(
        20_000, 10_000, np.dtype("f4"), supports_column_blocks=True, device=TorchDevice("cuda:0")
    )
    assert not select_plans(metadata, Options(None), 6.4e9, 1)[0].method.on_device


@pytest.mark.parametrize("name", ["torch", "torch:cuda", "cupy:cuda"])
def test_rates_are_measured_once(name):
    device = find_device(name)
    measured = device_costs.measure_rates(device)
    assert min(measured.float64_flops, measured.float32_flops, measured.bandwidth) > 0
    assert bool(measured.float16_flops) == (name == "torch:cuda")
    assert device_costs.measure_rates(device) is measured
