"""Survey weights and frequency weights."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import generate_with_spectrum

import eigenaxis as ea

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(generate_with_spectrum(200, 6, [5, 3, 1, 1, 1, 1]), columns=list("abcdef"))
FRAME["group"], FRAME["age"] = RANDOM.choice(list("xyz"), 200), RANDOM.normal(size=200)
NUMBERS = FRAME.iloc[:, :6].to_numpy()
WEIGHTS = RANDOM.lognormal(8, 0.7, 200)


def collect_statistics(a):
    tests = a.associations[["value", "p", "p_adjusted"]]
    return [a.variance, a.categories.v_test, tests, a.limits(), a.adequacy.bartlett_chi2]


@pytest.mark.parametrize("factor", [1e-200, 1e-7, 1e150])
def test_results_are_invariant_to_survey_weight_scale(factor):
    baseline, rescaled = (
        ea.analyze(FRAME, supplementary=["age"], weights=WEIGHTS * multiplier)
        for multiplier in (1, factor)
    )
    for actual, expected in zip(
        collect_statistics(baseline), collect_statistics(rescaled), strict=True
    ):
        assert_allclose(actual, expected, rtol=1e-8)
    pd.testing.assert_frame_equal(baseline.advice, rescaled.advice)
    assert baseline.monitor().q_limit == pytest.approx(rescaled.monitor().q_limit)
    assert rescaled.categories.counts.sum() == pytest.approx(WEIGHTS.sum() * factor)


@pytest.mark.parametrize("kind", ["frame", "file", "batches"])
def test_weighted_variances_are_unbiased_over_fitted_rows(kind, tmp_path):
    frame = FRAME.iloc[:, :6].assign(w=WEIGHTS)
    frame.loc[np.argsort(WEIGHTS)[-5:], "a"] = np.nan
    frame.to_csv(tmp_path / "rows.csv", index=False)
    data = {"frame": frame, "file": tmp_path / "rows.csv", "batches": iter([frame[:9], frame[9:]])}
    a, complete = ea.analyze(data[kind], 6, weights="w", missing="drop"), frame.dropna()
    expected = np.linalg.eigvalsh(np.cov(complete.iloc[:, :6].T, aweights=complete.w))[::-1]
    assert_allclose(a.model.variances, expected)
    assert a.model.weight == pytest.approx(complete.w.sum() ** 2 / (complete.w**2).sum())


def test_frequency_weights_equal_repeated_rows():
    counts = RANDOM.integers(0, 4, 200)
    weighted = ea.analyze(FRAME, 3, supplementary=["age"], counts=counts)
    repeated = ea.analyze(FRAME.loc[FRAME.index.repeat(counts)], 3, supplementary=["age"])
    for actual, expected in zip(
        collect_statistics(weighted), collect_statistics(repeated), strict=True
    ):
        assert_allclose(actual, expected, rtol=1e-8)


@pytest.mark.parametrize("oversampled", [False, True])
def test_weighted_tests_have_nominal_type_1_error(oversampled):
    random = np.random.default_rng(1)
    group = np.arange(500) < 200
    weights = random.lognormal(8, 0.5, 500) * np.where(group & oversampled, 0.1, 1)
    covariates = {"group": group, "level": group + random.normal(size=500)}
    v, p = [], []
    for _ in range(25):
        a = ea.analyze(
            random.normal(size=(500, 20)), None, weights=weights, supplementary=covariates
        )
        v.append(a.categories.v_test.iloc[0])
        p.append(a.associations.p.to_numpy().reshape(2, 20))
    assert np.std(v) == pytest.approx(1, abs=0.1)
    assert_allclose((np.hstack(p) < 0.05).mean(axis=1), 0.05, atol=0.025)


def test_invalid_weights_are_rejected():
    with pytest.raises(ea.OptionError, match="not both"):
        ea.analyze(NUMBERS, weights=WEIGHTS, counts=np.ones(200))
    with pytest.raises(ea.DataError, match="uneven"):
        ea.analyze(NUMBERS, weights=np.append(1e9, np.ones(199)))
    with pytest.raises(ea.OptionError, match="proportions"):
        ea.analyze(NUMBERS, counts=np.full(200, 0.005), ddof=0)
    with pytest.raises(ea.DataError, match="zero"):
        ea.analyze(NUMBERS, weights=np.zeros(200))
