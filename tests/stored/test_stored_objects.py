"""Model files, monitor files and pickles written by commit 7414d16 give its results."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

import eigenaxis as ea

DIRECTORY = Path(__file__).parent / "7414d16"
TABLE = pd.read_csv(DIRECTORY / "table.csv")
VARIANCES = np.linalg.eigvalsh(TABLE.cov())[:2:-1]
RESULTS = dict(np.load(DIRECTORY / "results.npz"))

# scikit-learn warns whenever its version is not the one that wrote a pickle.
pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")


@pytest.fixture
def objects():
    return pickle.loads((DIRECTORY / "objects.pickle").read_bytes())


def read_format_version(path):
    with np.load(path) as archive:
        return int(archive["format_version"])


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("imputed", "missing.csv"),
        ("preprocessed", "table.csv"),
        ("mixed", "mixed.csv"),
        ("genotypes", "calls.bed"),
        ("counts", "counts"),
    ],
)
def test_model_file_keeps_its_scores_and_is_saved_as_version_2(tmp_path, name, path):
    model = ea.load(DIRECTORY / f"{name}.npz")
    assert_allclose(model.transform(DIRECTORY / path), RESULTS[name], atol=1e-12)
    assert model.verify(DIRECTORY / path).ok
    model.save(saved := tmp_path / "model.npz")
    assert read_format_version(saved) == 2


def test_monitor_file_keeps_its_limits_and_statistics():
    monitor = ea.Monitor.load(DIRECTORY / "monitor.npz")
    assert [monitor.t2_limit, monitor.q_limit] == RESULTS["limits"].tolist()
    assert_allclose(monitor.check(TABLE)[["t2", "q"]], RESULTS["monitor"], atol=1e-12)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("imputing_pca", pd.read_csv(DIRECTORY / "missing.csv")),
        ("counts_pca", DIRECTORY / "counts"),
        ("truncated_svd", TABLE),
        ("kernel_pca", TABLE),
    ],
)
def test_pickled_estimator_keeps_its_scores_and_can_be_cloned(objects, name, data):
    assert_allclose(objects[name].transform(data), RESULTS[name], atol=1e-12)
    assert clone(objects[name]).get_params() == objects[name].get_params()


def test_pickled_genotype_model_keeps_its_scores(objects):
    scores = objects["genotypes"].transform(DIRECTORY / "calls.bed")
    assert_allclose(scores, RESULTS["genotypes"], atol=1e-12)


@pytest.mark.parametrize("name", ["partial_pca", "incremental_pca"])
def test_pickled_estimator_continues_partial_fit(objects, name):
    assert_allclose(objects[name].partial_fit(TABLE[25:]).explained_variance_, VARIANCES)


def test_pickled_moments_merge_with_new_ones(objects):
    merged = objects["moments"].merge(ea.Moments.of(TABLE[25:]))
    assert_allclose(merged.fit(2).variances, VARIANCES)
