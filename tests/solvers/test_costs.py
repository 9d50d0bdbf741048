"""The CPU and GPU cost models: monotonicity, memory estimates and feasibility."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from devices import CONSUMER_CARD, H100, set_rates

import eigenaxis as ea
from eigenaxis.backends.block import Arithmetic
from eigenaxis.backends.dispatch import AVX2_THROUGHPUT, FALLBACK_THROUGHPUT
from eigenaxis.solvers.costs import CostModel, SpectrumEstimate, should_use_row_operator
from eigenaxis.solvers.gpu_costs import DeviceCostModel
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.plan import select_plans
from eigenaxis.sources.base import FLOAT32, FLOAT64, SourceMetadata

ROUTES = ["covariance", "gram", "krylov"]


def build_cost_model(
    row_count=6000,
    column_count=2000,
    n_components=10,
    model_class=CostModel,
    speeds=AVX2_THROUGHPUT,
    probe=None,
    options=None,
    **fields,
):
    # A device is only a key for its rates, which `set_rates` replaces.
    device = "gpu" if model_class is DeviceCostModel else None
    fields = {"supports_column_blocks": True, "device": device} | fields
    metadata = SourceMetadata(row_count, column_count, **fields)
    options = Options(n_components, **options or {})
    return model_class.from_metadata(metadata, options, 2, speeds, probe)


def estimate_route(route, **arguments):
    cost_model = build_cost_model(**arguments)
    if route == "krylov":
        return cost_model.estimate_krylov()
    return cost_model.estimate_explicit(route, Arithmetic.DOUBLE)


def build_power_law(exponent, integer_range=np.inf, size=2000):
    eigenvalues = np.arange(1.0, size + 1) ** -exponent
    return SpectrumEstimate(eigenvalues / eigenvalues.sum(), 2 / size, integer_range)


@pytest.fixture(params=[CostModel, DeviceCostModel])
def model_class(request, monkeypatch):
    set_rates(monkeypatch, H100)
    return request.param


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("parameter", "values"),
    [
        ("row_count", [3000, 10_000, 30_000, 100_000]),
        ("column_count", [500, 1500, 4000, 10_000]),
        ("n_components", [2, 20, 200, 1000]),
        ("read_seconds", [0.0, 0.01, 1.0, 100.0]),
    ],
)
def test_time_increases_with_job_size(model_class, route, parameter, values):
    estimates = [
        estimate_route(route, model_class=model_class, **{parameter: value}) for value in values
    ]
    assert (np.diff([estimate.seconds for estimate in estimates]) > 0).all()
    assert (np.diff([estimate.bytes for estimate in estimates]) >= 0).all()


@pytest.mark.parametrize("route", ROUTES)
def test_time_increases_with_density(model_class, route):
    seconds = [
        estimate_route(route, model_class=model_class, density=density).seconds
        for density in (0.001, 0.1)
    ]
    # A GPU forms the covariance matrix from dense tiles.
    uses_dense_tiles = model_class is DeviceCostModel and route == "covariance"
    assert seconds[0] == seconds[1] if uses_dense_tiles else seconds[0] < seconds[1]


@pytest.mark.parametrize("route", ROUTES)
def test_time_decreases_with_throughput(route):
    faster = AVX2_THROUGHPUT._replace(flops=4 * AVX2_THROUGHPUT.flops)
    assert estimate_route(route, speeds=faster).seconds < estimate_route(route).seconds


def test_large_covariance_time_approaches_operation_count():
    # A symmetric product takes n·p²/2 multiply-adds, which are n·p² operations.
    seconds = estimate_route("covariance", row_count=10**7, column_count=4000).seconds
    assert seconds == pytest.approx(10**7 * 4000**2 / AVX2_THROUGHPUT.flops, rel=0.1)


@pytest.mark.parametrize(("route", "pass_count"), [("covariance", 1), ("gram", 3)])
def test_read_time_is_charged_once_per_pass(model_class, route, pass_count):
    seconds = [
        estimate_route(route, model_class=model_class, read_seconds=read_seconds).seconds
        for read_seconds in (0.0, 10.0)
    ]
    assert seconds[1] - seconds[0] == pytest.approx(10 * pass_count)


def test_gram_route_without_column_blocks_reads_once_into_memory(model_class):
    arguments = {"model_class": model_class, "supports_column_blocks": False, "read_seconds": 10.0}
    materialized = estimate_route("gram", **arguments)
    in_memory = estimate_route("gram", model_class=model_class)
    assert materialized.seconds - in_memory.seconds == pytest.approx(10)
    assert materialized.bytes - in_memory.bytes == 2 * 6000 * 2000 * 8


def test_krylov_time_increases_as_spectrum_flattens(model_class):
    seconds = [
        estimate_route("krylov", model_class=model_class, probe=build_power_law(exponent)).seconds
        for exponent in (2, 0.5, 0.05)
    ]
    assert seconds[0] < seconds[1] < seconds[2]


def test_memory_is_quadratic_for_matrix_and_linear_for_krylov(model_class):
    def compute_growth(route):
        small, large = (
            estimate_route(route, row_count=10**6, column_count=size, model_class=model_class).bytes
            for size in (10_000, 20_000)
        )
        return large / small

    assert compute_growth("covariance") == pytest.approx(4, rel=0.01)
    assert 1.5 < compute_growth("krylov") <= 2


@pytest.mark.parametrize(
    ("route", "shape"), [("covariance", (700, 400)), ("gram", (400, 700)), ("krylov", (700, 400))]
)
def test_memory_estimate_is_within_factor_of_measured_peak(route, shape):
    table = np.random.default_rng(0).standard_normal(shape) / np.arange(1, shape[1] + 1)
    ea.fit(table, 10, solver=route)  # so that imports are not measured
    tracemalloc.start()
    try:
        ea.fit(table, 10, solver=route)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    estimate = estimate_route(route, row_count=shape[0], column_count=shape[1])
    # The estimate excludes working copies of the rows, which are at most one block.
    assert peak_bytes - table.nbytes < estimate.bytes < 10 * peak_bytes


@pytest.mark.parametrize("density", [None, 0.01])
def test_plans_respect_memory_limit_and_never_slow_down_as_it_grows(density):
    metadata = SourceMetadata(50_000, 3000, density=density, supports_column_blocks=True)
    seconds = []
    for memory_limit in np.geomspace(1e8, 1e11, 10):
        plans = select_plans(metadata, Options(200), memory_limit, 2)
        assert max(plan.bytes for plan in plans) <= memory_limit
        seconds.append(plans[0].seconds)
    assert seconds == sorted(seconds, reverse=True)


def test_memory_limit_is_inclusive():
    cost_model = build_cost_model()
    arguments = cost_model.metadata, cost_model.options
    min_bytes = min(estimate_route(route).bytes for route in ROUTES)
    assert [plan.route for plan in select_plans(*arguments, min_bytes, 2)] == ["krylov"]
    with pytest.raises(ea.TooLargeError):
        select_plans(*arguments, min_bytes - 1, 2)


@pytest.mark.parametrize(
    ("requested", "expected", "is_fixed"),
    [(0, 1, True), (7, 7, True), (None, 50, True), (0.9, 4, False), ("auto", 12, False)],
)
def test_component_count_is_resolved_from_request(requested, expected, is_fixed):
    # The first k variance ratios sum to 1 − 2⁻ᵏ.
    probe = SpectrumEstimate(0.5 ** np.arange(1, 51), 0.1)
    cost_model = build_cost_model(50, 2000, requested, probe=probe)
    assert (cost_model.component_count, cost_model.is_count_fixed) == (expected, is_fixed)


@pytest.mark.parametrize(("estimate", "expected"), [(777, 777), (None, 20_000)])
def test_unknown_row_count_is_estimated(estimate, expected):
    assert build_cost_model(None, estimated_row_count=estimate).row_count == expected


def is_feasible(arithmetic, **arguments):
    arguments = {"precision": FLOAT32, "probe": build_power_law(1)} | arguments
    return build_cost_model(**arguments).estimate_explicit("covariance", arithmetic) is not None


@pytest.mark.parametrize("arithmetic", [Arithmetic.SINGLE, Arithmetic.QUANTIZED])
def test_inexact_arithmetic_needs_probe_and_large_eigenvalues(arithmetic):
    assert is_feasible(arithmetic)
    assert not is_feasible(arithmetic, probe=None)
    assert not is_feasible(arithmetic, probe=build_power_law(6), n_components=100)


def test_float32_sums_need_float32_data():
    assert not is_feasible(Arithmetic.SINGLE, precision=FLOAT64)


@pytest.mark.parametrize(
    "arguments", [{"speeds": FALLBACK_THROUGHPUT}, {"n_components": 0.5}, {"n_components": 1000}]
)
def test_quantized_sums_need_kernel_and_small_fixed_count(arguments):
    assert not is_feasible(Arithmetic.QUANTIZED, **arguments)


@pytest.mark.parametrize(
    ("route", "integer_range", "arguments", "expected"),
    [
        ("covariance", 255, {}, Arithmetic.INT8),
        ("covariance", 256, {}, Arithmetic.INT16),
        ("covariance", 2048, {}, Arithmetic.DOUBLE),
        ("covariance", 2, {"is_weighted": True}, Arithmetic.DOUBLE),
        ("covariance", 2, {"options": {"scale": True}}, Arithmetic.INT8),
        ("gram", 2, {"is_weighted": True}, Arithmetic.INT8),
        ("gram", 2, {"options": {"scale": True}}, Arithmetic.DOUBLE),
        ("gram", 2, {"speeds": FALLBACK_THROUGHPUT}, Arithmetic.DOUBLE),
    ],
)
def test_exact_arithmetic_is_narrowest_that_holds_terms(route, integer_range, arguments, expected):
    cost_model = build_cost_model(probe=build_power_law(1, integer_range), **arguments)
    assert cost_model.list_arithmetics(route)[0] is expected


def test_float16_planes_gain_more_where_float64_is_slow(monkeypatch):
    def compute_speedup(rates):
        set_rates(monkeypatch, rates)
        cost_model = build_cost_model(10**6, model_class=DeviceCostModel, precision=FLOAT32)
        double, planes = (
            cost_model.estimate_explicit("covariance", arithmetic).seconds
            for arithmetic in cost_model.list_arithmetics("covariance")
        )
        return double / planes

    assert 1 < compute_speedup(H100) < compute_speedup(CONSUMER_CARD)


def test_only_tiny_job_is_small(model_class):
    assert build_cost_model(200, 60, model_class=model_class).is_small
    assert not build_cost_model(10**6, 2000, model_class=model_class).is_small


def test_column_operator_is_only_for_wide_data_with_column_blocks():
    metadata = SourceMetadata(100, 5000, supports_column_blocks=True)
    assert not should_use_row_operator(metadata, 100)
    assert should_use_row_operator(replace(metadata, supports_column_blocks=False), 100)
    # Dense rows are read only once per product, which outweighs the longer vectors.
    assert should_use_row_operator(metadata, 1000)
    assert not should_use_row_operator(replace(metadata, density=0.01), 1000)
