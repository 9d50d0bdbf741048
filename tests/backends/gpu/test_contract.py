"""Each route, arithmetic, eigenvalue method and refinement on a device."""

import functools
import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
from devices import SOLVER_DEVICES, assert_device_contract, include_interpreter, put_sparse, to_host
from oracle import ROUTES, compute_exact_variances, generate_with_spectrum, standardize

import eigenaxis as ea
from eigenaxis import solvers
from eigenaxis.backends.block import Arithmetic
from eigenaxis.backends.gpu import Device, products
from eigenaxis.linalg.method import DIVIDE_AND_CONQUER, LANCZOS, SUBSPACE, Method
from eigenaxis.solvers.plan import Plan
from eigenaxis.sources import open_source

SHAPES = {"covariance": (700, 200), "gram": (170, 600), "krylov": (420, 400)}
METHODS = {
    "eigh": Method(DIVIDE_AND_CONQUER, on_device=True),
    "host": Method(DIVIDE_AND_CONQUER),
    "subspace": Method(SUBSPACE, block_size=8, max_steps=500, on_device=True),
    "lanczos": Method(LANCZOS, 1e-2, False, 16, 1e-3, 1000, on_device=True),
}


@pytest.fixture
def force_plan(monkeypatch):
    """Return a function that fixes the plan, as the planner would choose it for a larger table."""
    monkeypatch.setattr(products, "MIN_FUSED_ELEMENTS", 2000)

    def set_plan(route, arithmetic=Arithmetic.DOUBLE, method="eigh"):
        plan = Plan(route, arithmetic, METHODS[method], "it is under test")
        safe = replace(plan, arithmetic=Arithmetic.DOUBLE, method=METHODS["eigh"])
        plans = (plan,) if plan.is_guaranteed or route == "krylov" else (plan, safe)
        monkeypatch.setattr(solvers, "_build_plans", lambda source, options: plans)

    return set_plan


@functools.cache
def build_job(route, precision, name):
    """Return data with zeros, an offset and a constant column, options, and the exact variances."""
    row_count, column_count = SHAPES[route]
    rng = np.random.default_rng(3)
    data = generate_with_spectrum(row_count, column_count, 3 / np.arange(1, 151)) * rng.uniform(
        0.5, 2, column_count
    )
    data *= rng.random(data.shape) < 0.6
    data[:, 7] += 1000 if name != "uncentred" else 1
    data[:, 9] = 0.1
    options = {
        "default": {},
        "uncentred": {"center": False},
        "scaled and weighted": {
            "scale": True,
            "weights": rng.integers(0, 4, row_count) / 7,
            "ddof": 0,
        },
    }[name]
    data = data.astype(precision)
    return data, options, compute_exact_variances(standardize(data, **options))


def require_planes(array):
    source = open_source(array)
    if products.load_kernels(source.device, source.table.array.dtype) is None:
        assert not source.device.is_cuda or source.device.library.endswith("cupy")
        return "float64"
    return "two float16 planes"


@pytest.mark.parametrize(
    ("solver_device", "name"),
    [
        ("triton", "scaled and weighted"),
        *itertools.product(SOLVER_DEVICES, ["default", "uncentred", "scaled and weighted"]),
    ],
    indirect=["solver_device"],
)
@pytest.mark.parametrize(
    ("route", "precision", "arithmetic", "method"),
    [
        *(
            (route, *rest)
            for route in ("covariance", "gram")
            for rest in (
                ("float64", Arithmetic.DOUBLE, "eigh"),
                ("float64", Arithmetic.DOUBLE, "subspace"),
                ("float32", Arithmetic.SINGLE, "host"),
                ("float32", Arithmetic.PLANES, "subspace"),
            )
        ),
        ("covariance", "float16", Arithmetic.PLANES, "eigh"),
    ],
    ids=str,
)
def test_plan_meets_contract(solver_device, force_plan, route, precision, arithmetic, method, name):
    data, options, exact = build_job(route, precision, name)
    array = solver_device.put(data)
    force_plan(route, arithmetic, method)
    model = ea.fit(array, 6, **options)
    assert Device.from_array(model.components) == solver_device
    assert_device_contract(model, data, exact, **options)
    used = require_planes(array) if arithmetic is Arithmetic.PLANES else str(arithmetic)
    assert (model.certificate.arithmetic, model.certificate.method) == (used, METHODS[method].name)


def make_noisy_low_rank(row_count, column_count, noise_level):
    rng = np.random.default_rng(0)
    return generate_with_spectrum(
        row_count, column_count, [5, 4, 3, 2, 1]
    ) + noise_level * rng.standard_normal((row_count, column_count))


def make_repeated_blocks():
    return np.kron(np.eye(12), np.random.default_rng(0).random((30, 16)))


def make_data_with_outlier():
    data = make_noisy_low_rank(1500, 70, 0.1)
    data[1, :3] = 1e7
    return data


# The data, the number of components, and a part of the certificate that shows the path in float64.
ILL_CONDITIONED_JOBS = {
    "repeated variances": (make_repeated_blocks, 11, ""),
    "flat spectrum": (lambda: np.random.default_rng(0).normal(size=(500, 200)), 10, ""),
    "low rank": (lambda: generate_with_spectrum(400, 150, [3, 2, 1]), 8, ""),
    "low rank, wide": (lambda: generate_with_spectrum(100, 300, [3, 2, 1]), None, ""),
    "measured errors": (lambda: make_noisy_low_rank(900, 150, 2e-2), None, "measured the errors"),
    "quotients": (lambda: make_noisy_low_rank(900, 150, 5e-4), 20, "summed the scores' squares"),
    "projection": (lambda: make_noisy_low_rank(900, 150, 1e-8), None, "projected the data"),
    "projection, wide": (lambda: make_noisy_low_rank(150, 500, 1e-8), 40, "projected the data"),
    "mixed units": (lambda: make_noisy_low_rank(900, 150, 1.0) * np.logspace(4, -4, 150), None, ""),
    "nearly white": (
        lambda: generate_with_spectrum(400, 300, np.sqrt([1 + 1e-10] + [1] * 299)),
        3,
        "",
    ),
    "outlier": (make_data_with_outlier, 8, ""),
    "indicators": (lambda: 1.0 * (make_noisy_low_rank(900, 150, 1.0) > 0), 0.5, ""),
    "huge": (lambda: make_noisy_low_rank(400, 150, 0.1) * 1e17, 5, ""),
    "tiny": (lambda: make_noisy_low_rank(400, 150, 0.1) * 1e-17, 5, ""),
}


@pytest.mark.parametrize(
    ("solver_device", "precision"),
    [("triton", "float32"), *itertools.product(SOLVER_DEVICES, ["float64", "float32"])],
    indirect=["solver_device"],
)
@pytest.mark.parametrize("name", ILL_CONDITIONED_JOBS)
def test_ill_conditioned_spectra_meet_contract(solver_device, force_plan, name, precision):
    build, requested, path = ILL_CONDITIONED_JOBS[name]
    data = build().astype(precision)
    arithmetic = Arithmetic.PLANES if precision == "float32" else Arithmetic.DOUBLE
    route = "covariance" if len(data) > data.shape[1] else "gram"
    force_plan(route, arithmetic, "subspace" if requested else "eigh")
    pca, array = ea.PCA(requested), solver_device.put(data)
    scores = to_host(pca.fit_transform(array))
    assert_device_contract(pca.model_, data)
    tolerance = np.abs(scores).max() * (1e-5 if precision == "float32" else 1e-9)
    np.testing.assert_allclose(scores, pca.model_.transform(data), rtol=0, atol=tolerance)
    if precision == "float64":
        assert re.search(path, pca.certificate_.reason)


@pytest.mark.parametrize("name", ["default", "uncentred", "scaled and weighted"])
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_lanczos_meets_contract(solver_device, force_plan, precision, name):
    data, options, exact = build_job("krylov", precision, name)
    force_plan("krylov", method="lanczos")
    assert_device_contract(ea.fit(solver_device.put(data), 6, **options), data, exact, **options)


def test_lanczos_resolves_repeated_and_small_eigenvalues(solver_device, force_plan):
    force_plan("krylov", method="lanczos")
    blocks = np.kron(np.eye(20), np.random.default_rng(0).random((24, 22)))
    for data, count in (blocks, 19), (make_noisy_low_rank(420, 400, 1e-7), 7):
        assert_device_contract(ea.fit(solver_device.put(data), count), data)


@pytest.mark.parametrize("requested", [None, 0.6, "mle", "auto", 1, 0])
@pytest.mark.parametrize("route", ROUTES)
def test_n_components_forms_match_host(solver_device, route, requested):
    data = make_noisy_low_rank(*SHAPES[route], 0.1)[:, :250]
    model = ea.fit(solver_device.put(data), requested, solver=route)
    expected = ea.fit(data, requested)
    np.testing.assert_allclose(to_host(model.variances), expected.variances, rtol=1e-8)
    np.testing.assert_allclose(to_host(model.components)[:5], expected.components[:5], atol=1e-6)


def test_fit_is_bitwise_reproducible(solver_device, force_plan):
    force_plan("covariance", Arithmetic.PLANES, "subspace")
    array = solver_device.put(build_job("covariance", "float32", "default")[0])
    first, second = (ea.fit(array, 6).directions for _ in range(2))
    np.testing.assert_array_equal(first, second)


@include_interpreter
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", ["default", "scaled and weighted"])
@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("route", ROUTES)
def test_sparse_data_meets_contract(solver_device, force_plan, monkeypatch, route, precision, name):
    monkeypatch.setattr("eigenaxis.backends.gpu.sparse.TILE_ELEMENTS", 50_000)
    monkeypatch.setattr("eigenaxis.backends.gpu.products.DEVICE_CHUNK_ELEMENTS", 50_000)
    data, options, exact = build_job(route, precision, name)
    is_matrix = route != "krylov"
    arithmetic = Arithmetic.PLANES if is_matrix and precision == "float32" else Arithmetic.DOUBLE
    force_plan(route, arithmetic, "subspace" if is_matrix else "lanczos")
    matrix = put_sparse(solver_device, data)
    assert open_source(matrix).metadata.device is not None
    model = ea.fit(matrix, 6, **options)
    assert_device_contract(model, data, exact, **options)
    for method in (model.transform, model.q):
        np.testing.assert_allclose(to_host(method(matrix)), method(data), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("count", [4, None], ids=["scatter", "factor"])
@pytest.mark.parametrize("noise_level", [0.1, 1e-8])
def test_stream_exceeding_buffer_meets_contract(solver_device, monkeypatch, noise_level, count):
    monkeypatch.setattr("eigenaxis.solvers.streaming.get_buffer_bytes", lambda device: 0)
    data, pca = make_noisy_low_rank(900, 80, noise_level) + 3, ea.PCA(count)
    for batch in np.split(data, 6):
        pca.partial_fit(solver_device.put(batch))
    assert pca._fitted.stream.moments.device is not None
    assert_device_contract(pca.model_, data)
