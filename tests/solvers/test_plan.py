"""The planner's choice of route and arithmetic, its fallbacks, and its memory errors."""

import numpy as np
import pytest
import scipy.sparse as sp
from oracle import assert_contract

import eigenaxis as ea
from eigenaxis.backends.block import Arithmetic
from eigenaxis.backends.dispatch import AVX2_THROUGHPUT, AVX512_THROUGHPUT, FALLBACK_THROUGHPUT
from eigenaxis.linalg.method import DIVIDE_AND_CONQUER, LANCZOS, TRIDIAGONAL, Method
from eigenaxis.solvers.costs import SpectrumEstimate
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.plan import Plan, choose_probe_size, select_plans
from eigenaxis.solvers.routes import PlanExecutor
from eigenaxis.sources import open_source
from eigenaxis.sources.base import SourceMetadata


@pytest.mark.parametrize(
    ("row_count", "column_count", "density", "component_count", "route"),
    [
        (4_000_000, 20, None, 5, "covariance"),
        (70_000, 784, None, 50, "covariance"),
        (300, 50_000, None, 20, "gram"),
        (8000, 8000, None, 20, "krylov"),
        (3000, 3000, None, None, "covariance"),
        (70_000, 35_000, 0.001, 50, "krylov"),
        (100_000, 2000, 0.08, 50, "covariance"),
    ],
)
def test_route_is_selected_by_shape(row_count, column_count, density, component_count, route):
    metadata = SourceMetadata(row_count, column_count, density=density, supports_column_blocks=True)
    assert select_plans(metadata, Options(component_count), 16e9, 2)[0].route == route


def test_memory_limit_excludes_routes_or_raises():
    metadata = SourceMetadata(1_000_000, 4000, supports_column_blocks=True)
    assert [candidate.route for candidate in select_plans(metadata, Options(100), 2e8, 2)] == [
        "krylov"
    ]
    with pytest.raises(ea.TooLargeError, match=r"need about \d.* GB"):
        select_plans(metadata, Options(None), 2e8, 2)


def plan_with_probe(table, component_count, speeds=AVX512_THROUGHPUT):
    source = open_source(table)
    probe = SpectrumEstimate.from_source(
        source, len(table), choose_probe_size(source.metadata), is_scaled=False
    )
    return select_plans(source.metadata, Options(component_count), 16e9, 2, speeds, probe)


@pytest.fixture(scope="module")
def noise():
    return np.random.default_rng(0).standard_normal((1100, 1000))


@pytest.mark.parametrize("speeds", [AVX512_THROUGHPUT, AVX2_THROUGHPUT, FALLBACK_THROUGHPUT])
def test_spectrum_decay_selects_krylov_or_covariance(noise, speeds):
    assert plan_with_probe(noise / np.arange(1, 1001) ** 1.5, 3, speeds)[0].route == "krylov"
    assert plan_with_probe(noise, 10, speeds)[0].route == "covariance"


def test_arithmetic_depends_on_eigenvalue_and_integer_range(noise):
    tall = np.concatenate([noise[:, :500], noise[:, 500:]] * 4)
    assert plan_with_probe(tall.astype("f4"), 0.9)[0].arithmetic == Arithmetic.SINGLE
    ill_conditioned = tall * np.where(np.arange(500) < 3, 1e5, 1)
    assert plan_with_probe(ill_conditioned.astype("f4"), None)[0].arithmetic == Arithmetic.DOUBLE
    assert plan_with_probe(tall.round(), 0.9)[0].arithmetic == Arithmetic.INT8
    assert plan_with_probe((100 * tall).round(), 0.9)[0].arithmetic == Arithmetic.INT16


@pytest.mark.parametrize("exponent", [0.0, 0.5, 1.0, 2.0])
def test_probe_estimates_variance_ratios_within_factor_of_3(noise, exponent):
    rng = np.random.default_rng(1)
    table = (
        noise
        * np.arange(1, 1001) ** (-exponent / 2)
        @ np.linalg.qr(rng.normal(size=(1000, 1000)))[0]
    )
    exact = np.linalg.eigvalsh(np.cov(table.T))[::-1]
    estimate = SpectrumEstimate.from_source(open_source(table), len(table), 96, is_scaled=False)
    for position in (1, 10, 50, 250):
        assert (
            1 / 3 < estimate.get_variance_ratio(position) / (exact[position - 1] / exact.sum()) < 3
        )


def test_fallible_plan_has_guaranteed_fallback(noise):
    primary, fallback = plan_with_probe(noise / np.arange(1, 1001) ** 1.5, 3)
    assert not primary.is_guaranteed
    assert fallback.is_guaranteed
    assert primary.method.max_steps * primary.method.step_seconds == pytest.approx(fallback.seconds)


def test_stalled_krylov_falls_back_and_records_reason(noise, monkeypatch):
    misleading = SpectrumEstimate(1 / np.arange(1.0, 1001) ** 3, 1e-3)
    monkeypatch.setattr(SpectrumEstimate, "from_source", lambda *arguments: misleading)
    model = ea.fit(noise, 3)
    assert model.certificate.solver == "covariance"
    assert "too flat" in model.certificate.reason
    assert model.certificate.passes > 3
    assert_contract(model, noise, exact=np.linalg.eigvalsh(np.cov(noise.T))[::-1])


@pytest.mark.parametrize("method_name", [DIVIDE_AND_CONQUER, TRIDIAGONAL, LANCZOS])
def test_reused_matrix_is_unchanged_and_gives_same_eigenpairs(noise, method_name):
    # The smaller eigenvalues need refinement.
    rotation = np.linalg.qr(noise[:60, :60])[0]
    source = open_source(noise[:, :60] * 0.6 ** np.arange(60) @ rotation)
    method = Method(method_name, block_size=4, step_seconds=1e-3, max_steps=100)
    plan = Plan("covariance", Arithmetic.DOUBLE, method, "")
    previous = PlanExecutor(source, Options(2), 0).execute(plan)
    original = previous.matrix.matrix.copy()
    for count in (25, 3):
        actual = PlanExecutor(source, Options(count), 0, previous).execute(plan)
        expected = PlanExecutor(source, Options(count), 0).execute(plan)
        assert actual.matrix.matrix is previous.matrix.matrix
        np.testing.assert_array_equal(actual.eigenpairs.values, expected.eigenpairs.values)
        np.testing.assert_array_equal(actual.eigenpairs.vectors, expected.eigenpairs.vectors)
    np.testing.assert_array_equal(previous.matrix.matrix, original)


def test_expensive_gram_matrix_is_quantized():
    """The spectrum has three spikes, and the other seven components lie at the bulk's edge."""
    bulk = (1 + 0.26 * (1 - 2 * ((np.arange(3997) + 0.5) / 4000) ** (2 / 3))) ** 2
    probe = SpectrumEstimate(np.concatenate([[25.0, 24.0, 23.0], bulk]) / 4000, 2 / 60_000)
    metadata = SourceMetadata(4000, 60_000, supports_column_blocks=True)
    primary, fallback = select_plans(metadata, Options(10), 16e9, 2, AVX512_THROUGHPUT, probe)
    assert (primary.route, primary.arithmetic) == ("gram", Arithmetic.QUANTIZED)
    assert fallback.is_guaranteed


@pytest.mark.parametrize("density", [0.01, 0.1, 0.3])
@pytest.mark.parametrize("component_count", [1, 10])
def test_small_sparse_matrix_matches_dense_components(density, component_count):
    rng = np.random.default_rng(0)
    matrix = sp.random_array((1000, 300), density=density, rng=rng) * rng.random(300)
    sparse, dense = ea.fit(matrix, component_count), ea.fit(matrix.toarray(), component_count)
    np.testing.assert_allclose(sparse.components, dense.components, rtol=1e-7, atol=1e-12)


def test_mle_raises_if_no_matrix_fits_in_memory():
    metadata = SourceMetadata(200_000, 100_000, density=1e-4, supports_column_blocks=True)
    with pytest.raises(ea.TooLargeError, match=r"all 100,000 variances.*n_components=50"):
        select_plans(metadata, Options("mle"), 16e9, 2)
    assert select_plans(metadata, Options(50), 16e9, 2)[0].route == "krylov"
