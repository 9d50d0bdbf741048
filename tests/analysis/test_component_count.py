"""The rules for selecting the number of components."""

import numpy as np
import pytest

import eigenaxis as ea
from eigenaxis.analysis.inference.component_count import evaluate_retention_rules
from eigenaxis.solvers.spectrum import Spectrum


def make_low_rank_data(row_count, column_count, rank, seed, missing_fraction=0.0):
    """Return unit noise plus ``rank`` components, the weakest at 3× the top noise eigenvalue."""
    random = np.random.default_rng(seed)
    edge = 1 + np.sqrt(column_count / row_count)
    deviations = edge * np.sqrt(3) * np.geomspace(1, 3, rank)
    directions = np.linalg.qr(random.standard_normal((column_count, rank)))[0].T
    table = random.standard_normal((row_count, rank)) * deviations @ directions
    table += random.standard_normal(table.shape) + 10
    return np.where(random.random(table.shape) < missing_fraction, np.nan, table)


@pytest.mark.parametrize(
    ("row_count", "column_count", "missing"),
    [(500, 20, 0), (60, 800, 0), (400, 40, 0.2), (80, 400, 0.2)],
)
def test_auto_recovers_planted_rank(row_count, column_count, missing):
    def is_rank_recovered(seed):
        rank = 1 + seed % 6
        table = make_low_rank_data(row_count, column_count, rank, seed, missing)
        return ea.fit(table, "auto", missing="impute").n_components == rank

    assert sum(map(is_rank_recovered, range(20))) >= 18


@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_rules_are_invariant_to_scale(unit):
    table = make_low_rank_data(300, 12, 3, 0)
    assert ea.analyze(table * unit).advice.equals(ea.analyze(table).advice)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_auto_is_independent_of_route(solver):
    assert ea.fit(make_low_rank_data(400, 500, 5, 0), "auto", solver=solver).n_components == 5


def test_rules_recover_strong_signal_and_match_definitions():
    table = make_low_rank_data(600, 30, 4, 1)
    advice = ea.analyze(table, 2).advice
    counts = advice["components"]
    for rule in ("auto", "cross-validation", "Gavish-Donoho", "Minka"):
        assert counts[rule] == 4, rule
    assert counts["parallel analysis"] in (3, 4)  # strong components may mask the weakest
    variances = np.linalg.eigvalsh(np.cov(table.T))[::-1]
    assert counts["Kaiser"] == (variances > variances.mean()).sum()
    assert counts["90% of variance"] == (variances.cumsum() <= 0.9 * variances.sum()).sum() + 1
    assert advice["assumes"].str.len().min() > 20


def test_analyze_keeps_second_component_for_plots():
    a = ea.analyze(make_low_rank_data(300, 10, 1, 0))
    assert (a.model.n_components, a.advice["components"]["auto"]) == (2, 1)
    assert "kept for plots" in a.reason


def test_spectrum_only_rules_apply_without_rows():
    table = make_low_rank_data(300, 12, 3, 0)
    covariance = np.cov(table.T)
    spectrum = Spectrum(np.linalg.eigvalsh(covariance)[::-1], covariance.diagonal(), 300, 12)
    counts = evaluate_retention_rules(ea.fit(table), spectrum, None)["components"]
    assert "cross-validation" not in counts
    assert counts["auto"] == counts["Minka"] == 3


def test_advice_is_invariant_to_survey_weight_scale():
    table, weights = make_low_rank_data(300, 12, 3, 0), np.random.default_rng(0).lognormal(size=300)
    small, large = (ea.analyze(table, weights=weights * unit).advice for unit in (1, 1e4))
    assert small.equals(large)
