"""The "auto" component count, against simulated parallel analysis and data of known rank."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import datasets

import eigenaxis as ea
from eigenaxis.solvers.spectrum import (
    INITIAL_EIGENVALUE_COUNT,
    MAX_AUTO_COUNT,
    Spectrum,
    apply_auto_rule,
    compute_null_eigenvalues,
    estimate_required_count,
    select_auto_count,
)


def compute_variances(table):
    table = table - table.mean(axis=0)
    return np.linalg.svd(table, compute_uv=False)[: len(table) - 1] ** 2 / (len(table) - 1)


def scale_columns(table):
    table = table[:, np.ptp(table, axis=0) > 0]
    return table / table.std(axis=0, ddof=1)


def compute_spectrum(table):
    values = compute_variances(table)
    return Spectrum(values, table.var(axis=0, ddof=1), len(table), len(values))


def simulate_null_variances(shape, draw_count=40):
    rng = np.random.default_rng(0)
    return np.array(
        [compute_variances(scale_columns(rng.standard_normal(shape))) for _ in range(draw_count)]
    )


def run_parallel_analysis(table):
    table = scale_columns(table)
    return int(
        np.argmin(
            compute_variances(table)
            > np.quantile(simulate_null_variances(table.shape), 0.95, axis=0)
        )
    )


def generate_questionnaire(row_count):
    """Return 25 items on five traits, with many minor factors, as real answers have."""
    rng = np.random.default_rng(row_count)
    loadings = np.vstack([np.eye(5).repeat(5, axis=1) * 0.8, rng.normal(0, 0.1, (30, 25))])
    table = rng.standard_normal((row_count, 35)) @ loadings
    return table + rng.standard_normal(table.shape) * rng.uniform(0.5, 1, 25)


def generate_with_dominant_component(row_count, column_count, rank, seed=0, noise=1.0):
    rng = np.random.default_rng(seed)
    deviations = np.append(
        200, (2 + 2 * np.sqrt(column_count / row_count)) * np.geomspace(1, 2, rank - 1)
    )
    directions = np.linalg.qr(rng.standard_normal((column_count, rank)))[0].T
    table = rng.standard_normal((row_count, rank)) * deviations @ directions
    return table + noise * rng.standard_normal(table.shape)


def generate_genotypes(population_count, drift, linkage, row_count=240, marker_count=2400):
    """Return allele counts. A marker repeats its neighbour's draw with probability ``linkage``."""
    rng = np.random.default_rng(0)
    ancestral_frequencies = rng.uniform(0.1, 0.5, marker_count)
    concentration = (1 - drift) / drift
    frequencies = rng.beta(
        ancestral_frequencies * concentration,
        (1 - ancestral_frequencies) * concentration,
        (population_count, marker_count),
    )
    is_independent = rng.random((2, row_count, marker_count)) >= linkage
    origins = np.maximum.accumulate(is_independent * np.arange(marker_count), axis=2)
    draws = np.take_along_axis(rng.random(is_independent.shape), origins, axis=2)
    return (draws < frequencies[np.arange(row_count) % population_count]).sum(axis=0, dtype=float)


@pytest.mark.parametrize("shape", [(200, 30), (40, 300), (2000, 12)])
def test_null_eigenvalues_match_simulation(shape):
    table = scale_columns(np.random.default_rng(1).standard_normal(shape))
    half = min(shape) // 2
    expected = np.quantile(simulate_null_variances(shape), 0.95, axis=0)
    assert_allclose(
        compute_null_eigenvalues(compute_spectrum(table))[:half], expected[:half], rtol=0.04
    )


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "diabetes", "digits"])
def test_count_matches_parallel_analysis_on_real_data(name):
    table = getattr(datasets, f"load_{name}")().data
    assert abs(ea.fit(table, "auto", scale=True).n_components - run_parallel_analysis(table)) <= 1


@pytest.mark.parametrize("row_count", [300, 3000, 30_000])
def test_count_is_independent_of_row_count(row_count):
    analysis = ea.analyze(generate_questionnaire(row_count), scale=True)
    assert analysis.model.n_components == 5
    assert "parallel analysis" in analysis.reason


@pytest.mark.parametrize("shape", [(500, 20), (60, 800), (2000, 100)])
def test_rank_is_recovered_despite_dominant_component(shape):
    for rank in range(2, 8):
        assert (
            ea.fit(generate_with_dominant_component(*shape, rank, rank), "auto").n_components
            == rank
        )


@pytest.mark.parametrize("solver", ["covariance", "krylov"])
def test_weak_components_after_step_are_retained(solver):
    rng = np.random.default_rng(0)
    directions = np.linalg.qr(rng.standard_normal((600, 25)))[0].T
    table = rng.standard_normal((900, 25)) * np.append(9, np.full(24, 2.6)) @ directions
    table += rng.standard_normal(table.shape)
    assert ea.fit(table, "auto", solver=solver).n_components == 25


def test_rank_is_recovered_under_heteroscedastic_noise():
    table = generate_with_dominant_component(2000, 60, 5, noise=np.linspace(0.6, 1.1, 60))
    analysis = ea.analyze(table)
    assert analysis.model.n_components == 5
    assert "hide weaker ones" in analysis.reason


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("linkage", [0, 0.5, 0.85])
def test_genotype_count_is_invariant_to_linkage(linkage, scale):
    assert ea.fit(generate_genotypes(4, 0.05, linkage), "auto", scale=scale).n_components == 3


def test_onatski_detects_structure_above_correlated_noise():
    table = generate_genotypes(3, 0.009, 0.85, row_count=300, marker_count=3000)
    analysis = ea.analyze(table, scale=True)
    assert analysis.advice["components"]["parallel analysis"] > 40
    assert analysis.advice["components"]["auto"] == 2
    assert "Onatski" in analysis.reason


def test_white_noise_selects_one_component_with_reason():
    selection = apply_auto_rule(
        compute_spectrum(scale_columns(np.random.default_rng(0).standard_normal((300, 20))))
    )
    assert selection.component_count == 1
    assert "unrelated columns could give" in selection.reason


def test_reason_reports_dominant_column():
    table = np.random.default_rng(0).standard_normal((100, 4)) * [100, 4, 3, 1]
    variance_ratio = table.var(axis=0).max() / table.var(axis=0).sum()
    reason = ea.analyze(table).reason
    assert f"one column alone has {variance_ratio:.1%} of the variance" in reason
    assert "noise" not in reason


def test_reason_reports_insufficient_rows():
    table = np.arange(4.0)[:, None] + np.random.default_rng(0).normal(0, 0.01, (4, 4))
    assert "too few rows" in ea.analyze(table, scale=True).reason


def test_power_law_spectrum_is_capped_at_max_count():
    values = 1 / np.arange(1.0, 3001)
    selection = apply_auto_rule(Spectrum(values, np.full(3000, values.mean()), 1e5, 3000))
    assert selection.component_count == MAX_AUTO_COUNT
    assert "finds more" in selection.reason


@pytest.mark.parametrize(
    "make_table",
    [
        lambda: scale_columns(generate_questionnaire(1000)),
        lambda: scale_columns(datasets.load_digits().data),
        lambda: generate_with_dominant_component(400, 300, 12),
        lambda: generate_genotypes(4, 0.05, 0.85),
    ],
)
def test_partial_spectrum_gives_same_count_as_full_spectrum(make_table):
    spectrum, known_count = compute_spectrum(make_table()), INITIAL_EIGENVALUE_COUNT
    while (
        count := select_auto_count(
            truncated := replace(spectrum, eigenvalues=spectrum.eigenvalues[:known_count])
        )
    ) is None:
        assert estimate_required_count("auto", truncated) > known_count
        known_count = estimate_required_count("auto", truncated)
    assert count == select_auto_count(spectrum)
    assert known_count <= max(2 * count + 20, 40)
