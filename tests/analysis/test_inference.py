"""Adequacy, communalities, structure and bootstrap intervals, against R and against simulation."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from oracle import generate_with_spectrum

import eigenaxis as ea

R = json.loads((Path(__file__).parents[1] / "data" / "psych.json").read_text("utf-8"))
ARRESTS = pd.read_csv(ea.sample("usarrests"), index_col=0)[
    ["Murder", "Assault", "UrbanPop", "Rape"]
]
INPUT_FORMS = {
    "rows": (ARRESTS, {"scale": True}),
    "correlations": (ARRESTS.corr(), {"matrix": "covariance", "n_samples": 50}),
    "covariances": (ARRESTS.cov(), {"matrix": "covariance", "n_samples": 50, "scale": True}),
}


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_adequacy_communalities_and_structure_match_psych(form):
    data, options = INPUT_FORMS[form]
    a = ea.analyze(data, 2, **options)
    result = a.adequacy
    assert (result.kmo, result.bartlett_chi2, result.bartlett_df) == pytest.approx(
        (R["kmo"], R["chi2"], R["df"]), rel=1e-10
    )
    assert_allclose(result.bartlett_p, R["p"], rtol=1e-9)
    assert_allclose(result.kmo_by_column, R["kmo_by_column"])
    assert_allclose(a.columns.communalities, R["communalities"])
    assert_allclose(a.rotate("oblimin").structure.abs(), np.abs(R["structure"]), atol=1e-6)
    assert a.advice.components["Kaiser"] == 1


def test_structure_equals_correlations_with_rotated_scores():
    rotation = ea.analyze(ARRESTS, 3, scale=True).rotate("promax")
    assert_allclose(rotation.structure, np.corrcoef(ARRESTS.T, rotation.scores.T)[:4, 4:])


def test_adequacy_ignores_units_and_constant_columns():
    result = ea.analyze((ARRESTS * [1e-8, 1, 1e8, 3]).assign(one=1.0)).adequacy
    assert_allclose(result.kmo_by_column, [*R["kmo_by_column"], np.nan])
    assert result.bartlett_chi2 == pytest.approx(R["chi2"])


def test_adequacy_error_explains_singular_matrix():
    with pytest.raises(ea.DataError, match=r"'Rape' is a combination"):
        _ = ea.analyze(ARRESTS.assign(twice=2 * ARRESTS.Rape)).adequacy
    with pytest.raises(ea.DataError, match="more rows than columns"):
        _ = ea.analyze(ARRESTS[:4]).adequacy


@pytest.mark.parametrize(
    "operation",
    [
        lambda a: a.rows,
        lambda a: a.categories,
        lambda a: a.associations,
        lambda a: a.imputed,
        lambda a: a.rotate().scores,
        lambda a: a.bootstrap(),
        lambda a: a.limits(),
        lambda a: a.monitor(),
        lambda a: ea.analyze(ARRESTS.corr(), 2, matrix="covariance", robust=True),
    ],
)
def test_covariance_input_rejects_row_operations(operation):
    a = ea.analyze(ARRESTS.corr(), 2, matrix="covariance")
    with pytest.raises(ea.OptionError, match="covariance matrix"):
        operation(a)


def test_covariance_without_n_samples_has_kmo_only():
    a = ea.analyze(ARRESTS.corr(), 2, matrix="covariance")
    assert a.adequacy.kmo == pytest.approx(R["kmo"]) and np.isnan(a.adequacy.bartlett_p)
    assert a.shares.sum() == pytest.approx(1) and "4 columns" in repr(a)
    with pytest.raises(ea.OptionError, match="n_samples"):
        _ = a.advice


@pytest.mark.parametrize("scale", [False, True])
def test_bootstrap_intervals_have_nominal_coverage(scale):
    random = np.random.default_rng(0)
    mixing = (
        np.array([4, 2, 1, 0.5, 0.4, 0.3])[:, None] * np.linalg.qr(random.normal(size=(6, 6)))[0]
    )
    mixing /= np.linalg.norm(mixing, axis=0) if scale else 1
    values, vectors = np.linalg.eigh(mixing.T @ mixing)
    variances, loadings = values[:3:-1], (vectors * np.sqrt(values))[:, :3:-1]
    covered = []
    for _ in range(50):
        result = ea.analyze(random.normal(size=(150, 6)) @ mixing, 2, scale).bootstrap(25, 0.8)
        signed = loadings * np.sign(np.vecdot(result.loadings.T.to_numpy(), loadings.T))
        triples = [
            (result.variances.lower, variances, result.variances.upper),
            (result.shares.lower, variances / values.sum(), result.shares.upper),
            (result.loadings_lower, signed, result.loadings_upper),
        ]
        covered.append([np.mean((low <= true) & (true <= high)) for low, true, high in triples])
    assert_allclose(np.mean(covered, axis=0), 0.8, atol=0.1)


def test_bootstrap_marks_close_eigenvalues_and_zeroes_null_components():
    result = ea.analyze(generate_with_spectrum(400, 6, [9, 4, 3.9, 1]), 5).bootstrap(40)
    assert result.distinct.tolist() == [True, False, False, True, False]
    assert not result.variances.loc["PC5"].any()


def test_interval_width_depends_on_counts_not_weight_scale():
    table = generate_with_spectrum(300, 5, [9, 4, 1, 1, 1])

    def compute_interval_width(data=table, **options):
        bounds = ea.analyze(data, 2, **options).bootstrap(150).variances
        return (bounds.upper - bounds.lower).to_numpy()

    assert_allclose(compute_interval_width(weights=np.full(300, 1e4)), compute_interval_width())
    assert_allclose(
        compute_interval_width(sp.csr_array(table)), compute_interval_width(), rtol=1e-6
    )
    assert_allclose(
        compute_interval_width(counts=np.full(300, 16)), compute_interval_width() / 4, rtol=0.25
    )


def test_resampling_in_row_space_preserves_intervals():
    table = generate_with_spectrum(20, 60, np.geomspace(9, 0.1, 19)) + 5
    actual, expected = (ea.analyze(table, 3, scale).bootstrap(30) for scale in (False, np.ones(60)))
    assert_allclose(actual.variances, expected.variances, rtol=1e-6)
    assert_allclose(actual.loadings_lower, expected.loadings_lower, atol=1e-6)


@pytest.mark.parametrize("arguments", [(3,), (50.5,), (50, 95), (50, "high")])
def test_bootstrap_rejects_invalid_options(arguments):
    with pytest.raises(ea.OptionError):
        ea.analyze(ARRESTS).bootstrap(*arguments)


def test_bootstrap_raises_if_all_draws_are_constant():
    analysis = ea.analyze([[0.0, 1], [1, 3], [2, 2]], 1, counts=[10, 1e-9, 1e-9])
    with pytest.raises(ea.DataError, match="bootstrap draws"):
        analysis.bootstrap(20)
