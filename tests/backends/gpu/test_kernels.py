"""The Triton kernels: their results, their self-test, and their compilation for real GPUs."""

import os
import subprocess
import sys

import numpy as np
import pytest
from devices import assert_device_contract, use_device
from oracle import generate_with_spectrum

import eigenaxis as ea
from eigenaxis import solvers
from eigenaxis.backends.block import Arithmetic
from eigenaxis.backends.gpu import products
from eigenaxis.backends.gpu.products import ShiftedMatrix
from eigenaxis.linalg.method import DIVIDE_AND_CONQUER, Method
from eigenaxis.solvers.plan import Plan

load_kernels = products.load_kernels.__wrapped__

PLANES_PLAN = Plan("covariance", Arithmetic.PLANES, Method(DIVIDE_AND_CONQUER, on_device=True), "")


@pytest.fixture(params=["triton", "torch:cuda"])
def kernels(request, monkeypatch):
    with use_device(request.param, monkeypatch) as (device, _):
        yield products.load_kernels(device, device.torch.float32)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("float32", (517, 131)),
        ("float8_e4m3fn", (100, 20)),
        ("bfloat16", (300, 17)),
        ("float64", (90, 70)),
        ("uint8", (70, 1)),
    ],
)
def test_kernels_match_numpy(kernels, monkeypatch, dtype, shape, transposed):
    monkeypatch.setattr(products, "_PLANE_SEGMENT_LENGTH", 64)
    monkeypatch.setattr(products, "SEGMENT_LENGTH", 64)
    device, rng = kernels.device, np.random.default_rng(0)
    data = device.put(rng.uniform(0, 99, (shape[0], 2 * shape[1])))
    data = data.to(getattr(device.torch, dtype))[:, 1::2]
    origin, factors, roots = (rng.uniform(1, 2, shape[axis]) for axis in (1, 1, 0))
    expected = (device.get(data) - origin) * factors * roots[:, None]
    matrix = ShiftedMatrix(data, None, *map(device.put, (origin, roots, factors)))
    if transposed:
        matrix, expected = matrix.transpose(), expected.T
    right, bias = rng.standard_normal((expected.shape[1], 19)), rng.standard_normal(19)
    row_products = kernels.compute_float64_gram(matrix)
    for result, exact, tolerance in (
        (row_products.moments[0], expected @ (roots if transposed else factors), 1e-14),
        (row_products.moments[1], np.square(expected).sum(axis=1), 1e-14),
        (row_products.matrix, expected @ expected.T, 1e-14),
        (kernels.compute_planes_gram(matrix), expected @ expected.T, 1e-6),
        (kernels.multiply(matrix, device.put(right)), expected @ right, 1e-14),
        (
            kernels.multiply(matrix, device.put(right).float(), device.put(bias)),
            expected @ right - bias,
            2e-6,
        ),
    ):
        np.testing.assert_allclose(
            device.get(result), exact, atol=tolerance * abs(exact).max(), rtol=0
        )


def test_panelled_gram_matches_numpy(device, monkeypatch):
    monkeypatch.setattr(products, "_MIN_PANEL_WIDTH", 64)
    monkeypatch.setattr(products, "_MIN_PANEL_WORK", 0)
    rows = np.random.default_rng(0).standard_normal((450, 200))
    row_products = products.compute_row_products(ShiftedMatrix(device.put(rows).T), full=True)
    np.testing.assert_allclose(device.get(row_products.matrix), rows.T @ rows, atol=1e-11)


def patch_planes_gram(monkeypatch, transform):
    compute_gram = products.FusedKernels.compute_planes_gram
    monkeypatch.setattr(
        products.FusedKernels,
        "compute_planes_gram",
        lambda *arguments: transform(compute_gram(*arguments)),
    )


@pytest.mark.parametrize("failure_mode", [None, "wrong result", "compiler error"])
def test_self_test_rejects_failing_kernels(kernels, monkeypatch, failure_mode):
    monkeypatch.setattr(products, "create_untested_kernels", lambda device: kernels)
    if failure_mode == "wrong result":
        patch_planes_gram(monkeypatch, lambda matrix: matrix * (1 - 1e-5))
    elif failure_mode:
        monkeypatch.setattr(products.FusedKernels, "_launch", lambda *_, **options: 1 / 0)
    loaded = load_kernels(kernels.device, kernels.device.torch.float32)
    assert loaded == (None if failure_mode else kernels)


@pytest.mark.parametrize("error", [3e-6, 1e-3])
def test_excess_gpu_rounding_preserves_contract(kernels, monkeypatch, error):
    noise = np.random.default_rng(0).uniform(-error, error, (150, 150))
    factors = kernels.device.put(1 + (noise + noise.T) / 2)
    patch_planes_gram(monkeypatch, lambda matrix: matrix * factors)
    monkeypatch.setattr(solvers, "_build_plans", lambda source, options: (PLANES_PLAN,))
    monkeypatch.setattr(products, "MIN_FUSED_ELEMENTS", 2000)
    data = generate_with_spectrum(500, 150, np.arange(1, 151) ** -1.5).astype(np.float32)
    model = ea.fit(kernels.device.put(data), 100)
    assert_device_contract(model, data)
    assert model.certificate.arithmetic == ("float64" if error > 1e-4 else "two float16 planes")


def accumulate_truncating(total, rows):
    """Add rows·rowsᵀ as an H100 does: 16 terms at a time, truncated 2 bits past float32."""
    for terms in np.split(rows, rows.shape[1] // 16, axis=1):
        addends = np.concatenate([terms[:, None] * terms, total[..., None]], axis=2)
        unit = np.ldexp(1.0, np.frexp(abs(addends).max(axis=2, keepdims=True))[1] - 26)
        total = (np.trunc(addends / unit) * unit).sum(axis=2)
        unit = np.ldexp(1.0, np.frexp(total)[1] - 24)
        total = np.trunc(total / unit) * unit
    return total


def simulate_truncated_planes_gram(kernels, matrix):
    values = kernels.device.get(products.materialize_float64(matrix)).astype(np.float32)
    high = values.astype(np.float16)
    planes = np.array([high, (values - high).astype(np.float16)], float)
    total = np.zeros((len(values),) * 2, np.float32)
    for high, low in np.split(planes, values.shape[1] // 64, axis=2):
        total += accumulate_truncating(low @ high.T + high @ low.T, high).astype(np.float32)
    return kernels.device.put(total.astype(float))


def test_truncation_model_matches_h100_bias():
    rows = np.random.default_rng(0).normal(size=(30, 256)).astype(np.float16).astype(float)
    ratios = accumulate_truncating(np.zeros((30, 30)), rows).diagonal() / np.vecdot(rows, rows)
    assert 1 - ratios.mean() == pytest.approx(9e-7, rel=0.1)


@pytest.mark.parametrize("threshold", [None, 0.0, 0.3], ids=["continuous", "binary", "rare"])
def test_truncating_tensor_cores_meet_contract_without_projection(monkeypatch, threshold):
    data = generate_with_spectrum(1024, 66, 1 / np.arange(1, 67))
    data = (data if threshold is None else 3.3 * (data > threshold)).astype(np.float32)
    monkeypatch.setattr(
        products.FusedKernels, "compute_planes_gram", simulate_truncated_planes_gram
    )
    monkeypatch.setattr(solvers, "_build_plans", lambda source, options: (PLANES_PLAN,))
    with use_device("triton", monkeypatch) as (device, _):
        model = ea.fit(device.put(data))
        assert_device_contract(model, data)
    assert model.certificate.arithmetic == "two float16 planes"
    assert "projected the data" not in model.certificate.reason


COMPILE_SCRIPT = """
import sys, types
import torch, triton
from triton.backends.compiler import GPUTarget
from eigenaxis.backends.gpu import triton_kernels
from eigenaxis.backends.gpu.devices import TorchDevice
from eigenaxis.backends.gpu.products import FusedKernels, ShiftedMatrix

capability, shared_bytes = map(int, sys.argv[1:])
triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", capability, 32),
))

def compile_kernel(self, name, grid, *arguments, **options):
    kernel = getattr(triton_kernels, name)
    compiled = kernel.warmup(*arguments, grid=grid, enable_fp_fusion=True, **options)
    assert compiled.asm["cubin"] and compiled.metadata.shared <= shared_bytes, name
    print(name, "mma" in compiled.asm["ptx"])

FusedKernels._launch = compile_kernel
kernels = FusedKernels(TorchDevice("cpu"), 100, shared_bytes)
origin = torch.zeros(160, dtype=torch.float64)
matrix = ShiftedMatrix(torch.zeros(320, 160, dtype=torch.bfloat16), column_origin=origin)
kernels.compute_float64_gram(matrix.transpose())
kernels.compute_planes_gram(matrix.transpose())
if capability >= 89:
    kernels.compute_moments(matrix._replace(data=matrix.data.to(torch.float8_e4m3fn)))
kernels.multiply(matrix, torch.zeros(160, 64, dtype=torch.float64))
kernels.multiply(ShiftedMatrix(matrix.data.float()), torch.zeros(128, 160).T)
"""


@pytest.mark.parametrize(
    ("capability", "shared_kilobytes"),
    [(80, 163), (89, 99), (90, 227)],
    ids=["A100", "RTX", "H100"],
)
def test_kernels_compile_for_tensor_cores_within_shared_memory(capability, shared_kilobytes):
    import triton  # noqa: F401

    command = [sys.executable, "-c", COMPILE_SCRIPT, str(capability), str(shared_kilobytes << 10)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    # Only the data-centre cards have float64 tensor cores.
    uses_tensor_cores = set(result.stdout.splitlines())
    assert {"add_planes_gram True", "multiply True"} <= uses_tensor_cores
    assert f"add_float64_gram {capability != 89}" in uses_tensor_cores
