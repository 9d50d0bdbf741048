"""``eigenaxis monitor``."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA


@pytest.fixture(autouse=True)
def new_rows(survey, numbers):
    """Write five rows at the mean, then add a spike to one and a large PC1 score to another."""
    rows = np.tile(numbers.mean(axis=0), (5, 1))
    rows[1, 3] += 5
    rows[3] += 60 * PCA(1).fit(numbers).components_[0]
    frame = pd.DataFrame(rows, columns=list("abcde"))
    frame.assign(name=[f"new{row}" for row in range(5)]).to_csv("new.csv", index=False)
    return rows


def test_alarm_lists_row_statistic_and_columns(run):
    lines = run("monitor survey.csv new.csv").stdout.splitlines()
    q_alarm, t2_alarm = (line.replace(",", "").split() for line in lines[1:3])
    assert (q_alarm[:2], q_alarm[4], t2_alarm[:2]) == (["new1", "Q"], "d", ["new3", "T2"])
    assert "2 of 5 rows flagged" in lines


def test_output_contains_t2_and_q_of_every_row(run, numbers, new_rows):
    run("monitor survey.csv new.csv -k 2 -o checked.parquet")
    result, sklearn_pca = pd.read_parquet("checked.parquet"), PCA(2).fit(numbers)
    scores = sklearn_pca.transform(new_rows)
    assert_allclose(
        result["t2"], (scores**2 / sklearn_pca.explained_variance_).sum(axis=1), atol=1e-9
    )
    residuals = new_rows - sklearn_pca.inverse_transform(scores)
    assert_allclose(result["q"], (residuals**2).sum(axis=1), atol=1e-9)
    assert list(result["name"][result["q_alarm"]]) == ["new1"]


def test_saved_monitor_reproduces_alarms(run):
    run("monitor survey.csv --scale --alpha 0.01 --save monitor.npz")
    saved = run.json("monitor monitor.npz new.csv")
    assert saved == run.json("monitor survey.csv new.csv --scale --alpha 0.01")
    assert (saved["alpha"], [alarm["row"] for alarm in saved["alarms"]]) == (0.01, [1, 3])
    assert "already fitted" in run.assert_fails("monitor monitor.npz new.csv --alpha 0.1")


def test_new_rows_need_no_weights_and_no_excluded_columns(run, survey):
    survey.assign(n=2, junk=np.arange(60)).to_csv("survey.csv", index=False)
    assert run.json("monitor survey.csv new.csv --weights n --exclude junk")["q_alarms"] == 1


def test_missing_new_rows_or_limits_are_rejected(run):
    assert "NEW" in run.assert_fails("monitor survey.csv")
    run("fit survey.csv --model m.npz")
    assert "no limits" in run.assert_fails("monitor m.npz new.csv")
