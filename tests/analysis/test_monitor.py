"""Control limits on T² and Q, and the alarms that they raise."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import eigenaxis as ea


def make_normal_rows(row_count, column_count, seed, decay=1):
    """Return normal rows whose column i has the standard deviation 1 / i**decay."""
    table = np.random.default_rng(seed).standard_normal((row_count, column_count))
    return table / np.arange(1, column_count + 1) ** decay


def make_spectra(row_count, seed):
    random = np.random.default_rng(seed)
    wavelengths = np.arange(900, 1100, 2)
    peaks = np.exp(-(((wavelengths - np.array([[940], [1000], [1060]])) / 20) ** 2))
    table = random.uniform(1, 2, (row_count, 3)) @ peaks + random.normal(
        0, 0.002, (row_count, len(wavelengths))
    )
    return pd.DataFrame(table, columns=[f"{wavelength} nm" for wavelength in wavelengths])


@pytest.mark.parametrize("decay", [0, 1])
@pytest.mark.parametrize(
    ("row_count", "column_count", "component_count"), [(600, 10, 3), (40, 200, 2), (50, 200, 8)]
)
def test_false_alarm_rate_matches_alpha(row_count, column_count, component_count, decay):
    new = make_normal_rows(2000, column_count, 1000, decay)
    references = (make_normal_rows(row_count, column_count, seed, decay) for seed in range(60))
    monitors = (ea.analyze(table, component_count).monitor() for table in references)
    rates = pd.concat(monitor.check(new, top=0) for monitor in monitors)[
        ["t2_alarm", "q_alarm"]
    ].mean()
    assert rates.between(0.03, 0.07).all(), rates


def test_false_alarm_rate_holds_with_missing_values():
    random = np.random.default_rng(0)
    table = random.normal(size=(6000, 3)) @ random.normal(size=(3, 30))
    table += random.normal(size=table.shape)
    monitor = ea.analyze(table[:3000], 3).monitor()
    new = np.where(random.random((3000, 30)) < 0.1, np.nan, table[3000:])
    assert 0.03 < monitor.check(new).q_alarm.mean() < 0.08


def test_spike_is_flagged_and_attributed_to_column():
    monitor, new = ea.analyze(make_spectra(60, 0), 3).monitor(0.01), make_spectra(5, 1)
    new.loc[2, "1030 nm"] += 0.05
    result = monitor.check(new)
    assert result.q_alarm.tolist() == [False, False, True, False, False]
    assert result.variables[2][0] == "1030 nm"


@pytest.mark.parametrize("statistic", ["q", "t2"])
def test_contributions_sum_to_statistic(statistic):
    monitor, new = ea.analyze(make_spectra(60, 0), 2, scale=True).monitor(), make_spectra(9, 1)
    contributions = monitor.contributions(new, statistic)
    assert_allclose(contributions.sum(axis=1), getattr(monitor.model, statistic)(new))


def test_saved_monitor_round_trips_and_loads_as_model(tmp_path):
    monitor, new = ea.analyze(make_spectra(60, 0), 2).monitor(0.1), make_spectra(40, 1)
    monitor.save(tmp_path / "m.npz")
    pd.testing.assert_frame_equal(
        ea.Monitor.load(tmp_path / "m.npz").check(new), monitor.check(new)
    )
    assert_allclose(ea.load(tmp_path / "m.npz").components, monitor.model.components)
    monitor.model.save(tmp_path / "plain.npz")
    with pytest.raises(ea.DataError, match="no limits"):
        ea.Monitor.load(tmp_path / "plain.npz")


def test_rounding_error_raises_no_q_alarm_at_full_rank():
    monitor = ea.analyze(make_normal_rows(100, 4, 0) + 1e6, 4).monitor()
    assert not monitor.check(make_normal_rows(500, 4, 1) + 1e6).q_alarm.any()


def make_autoregressive_rows(row_count, phi, seed):
    innovations = np.random.default_rng(seed).normal(size=(row_count + 300, 13))
    series = lfilter([1], [1, -phi], innovations, axis=0)[300:]
    return series[:, :3] @ np.random.default_rng(0).normal(0, 1.5, (3, 10)) + series[:, 3:]


@pytest.mark.parametrize("phi", [0.5, 0.9])
def test_false_alarm_rate_holds_with_autocorrelation(phi):
    new = make_autoregressive_rows(10_000, phi, 1000)
    references = (make_autoregressive_rows(400, phi, seed) for seed in range(20))
    monitors = (ea.analyze(table, 3, scale=True).monitor(0.01) for table in references)
    rates = pd.concat(monitor.check(new, top=0) for monitor in monitors)[
        ["t2_alarm", "q_alarm"]
    ].mean()
    assert rates.between(0.003, 0.018).all(), rates


def test_short_autocorrelated_reference_warns(tmp_path, caplog):
    assert not ea.analyze(make_autoregressive_rows(3000, 0.9, 1), 3).monitor().note
    assert not ea.analyze(make_autoregressive_rows(15, 0, 1), 3).monitor().note
    ea.analyze(make_autoregressive_rows(500, 0.98, 1), 3).monitor().save(tmp_path / "m.npz")
    assert "too short" in caplog.text
    assert "too short" in repr(ea.Monitor.load(tmp_path / "m.npz"))


def test_empty_row_raises_alarm():
    new = make_spectra(3, 1)
    new.loc[1] = np.nan
    result = ea.analyze(make_spectra(60, 0), 3).monitor(0.001).check(new)
    assert result.q_alarm.tolist() == result.q.isna().tolist() == [False, True, False]


def test_version_1_monitor_file_reproduces_alarms():
    monitor = ea.Monitor.load(Path(__file__).with_name("usarrests-monitor-version-1.npz"))
    assert (monitor.t2_limit, monitor.q_limit) == pytest.approx((6.64468968, 2.49170782))
    result = monitor.check(ea.sample("usarrests"))
    assert result.index[result.q_alarm].tolist() == ["Alaska"]


@pytest.mark.filterwarnings("error")
def test_overflowing_value_is_rejected_in_reference_and_flagged_in_new_row():
    reference = np.random.default_rng(0).standard_normal((100, 5))
    contaminated = reference.copy()
    contaminated[3, 2] = 1e200
    with pytest.raises(ea.DataError, match="out of float64's range"):
        ea.analyze(contaminated, 2).monitor()
    monitor = ea.analyze(reference, 2).monitor()
    assert monitor.check(contaminated).variables[3][0] == 2
