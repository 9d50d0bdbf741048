"""The interpretation tables and rotations, against R and against their definitions."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from oracle import generate_with_spectrum

import eigenaxis as ea

R = json.loads((Path(__file__).parents[1] / "data" / "factominer.json").read_text("utf-8"))
SAMPLES = ["iris", "usarrests"]


def assert_close(actual, expected, tolerance=1e-9):
    expected = np.asarray(expected)
    actual = np.asarray(actual)[tuple(map(slice, expected.shape))]
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def analyze_dataset(path, reference, component_count=None, **options):
    covariates = reference["quanti_sup"] + reference["quali_sup"]
    return ea.analyze(
        path,
        component_count,
        True,
        columns=reference["active"],
        supplementary=covariates,
        **options,
    )


def check_tables(path, reference, weighted):
    expected = reference["factominer_weighted" if weighted else "factominer"]
    columns = np.array(expected["var"]["coord"])
    a = analyze_dataset(path, reference, counts=expected.get("row_weights"), ddof=0)
    signs = np.ones(a.model.n_components)
    signs[: columns.shape[1]] = np.sign(
        np.vecdot(a.columns.loadings.to_numpy().T[: columns.shape[1]], columns.T)
    )
    assert_close(a.variance, expected["eig"])
    assert_close(a.columns.correlations * signs, columns)
    for actual, attribute, key in [(a.columns, "loadings", "var"), (a.rows, "scores", "ind_head")]:
        assert_close(getattr(actual, attribute) * signs, expected[key]["coord"])
        assert_close(actual.cos2, expected[key]["cos2"])
        assert_close(actual.contributions, expected[key]["contrib"])
    if numbers := expected.get("quanti_sup"):
        assert_close(a.supplementary.loadings * signs, numbers["coord"])
        assert_close(a.supplementary.cos2, numbers["cos2"])
    if categories := expected.get("quali_sup"):
        assert_close(a.categories.scores * signs, categories["coord"])
        assert_close(a.categories.v_test * signs, categories["v_test"])
        assert_close(a.categories.cos2, categories["cos2"])
        assert_close(a.categories.eta2, categories["eta2"])


def check_rotation(path, reference, method):
    expected = reference["rotation"]["promax_converged" if method == "promax" else method]
    loadings = np.array(expected["loadings"])
    rotation = analyze_dataset(path, reference, loadings.shape[1]).rotate(method)
    # R neither sorts the columns nor fixes their signs.
    rotation_matrix = np.linalg.lstsq(rotation.loadings, loadings)[0].round()
    assert_allclose(rotation_matrix.T @ rotation_matrix, np.eye(len(rotation_matrix)))
    assert_close(rotation.loadings @ rotation_matrix, loadings, 1e-5)
    assert_close(
        rotation_matrix.T @ rotation.correlations @ rotation_matrix,
        expected.get("phi", np.eye(len(rotation_matrix))),
        1e-5,
    )


def check_distances(path, reference):
    expected, a = reference["monitor_scaled"], analyze_dataset(path, reference, 2)
    assert_close(a.rows.t2, expected["T2"])
    assert_close(a.rows.q, expected["Q"])
    assert a.limits().t2 == pytest.approx(expected["T2_limit_train_beta"], rel=1e-9)
    assert a.limits().q == pytest.approx(expected["Q_limit_box_moments"], rel=1e-9)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", SAMPLES)
def test_tables_match_factominer(name, weighted):
    check_tables(ea.sample(name), R[name], weighted)


@pytest.mark.parametrize("method", ["varimax", "promax"])
@pytest.mark.parametrize("name", SAMPLES)
def test_rotations_match_r(name, method):
    check_rotation(ea.sample(name), R[name], method)


@pytest.mark.parametrize("name", SAMPLES)
def test_t2_and_q_match_r(name):
    check_distances(ea.sample(name), R[name])


DATA = generate_with_spectrum(120, 7, [5, 4, 3, 1, 0.5, 0.2, 0.1]) + np.arange(7)
FRAME = pd.DataFrame(DATA, [f"r{row}" for row in range(120)], list("abcdefg"))


@pytest.mark.parametrize("method", ["varimax", "quartimax", "promax", "oblimin"])
def test_rotation_preserves_reconstruction_and_transforms_new_rows(method):
    a = ea.analyze(FRAME, 3)
    rotation = a.rotate(method)
    assert_allclose(rotation.scores @ rotation.loadings.T + a.model.mean, a.model.reconstruct(DATA))
    assert_allclose(rotation.scores.cov(), rotation.correlations, atol=1e-12)
    assert_allclose(rotation.transform(FRAME[:5]), rotation.scores[:5])
    assert rotation.variance["variance"].sum() == pytest.approx(50)
    assert rotation.variance["variance"].is_monotonic_decreasing


def compute_quartimax_criterion(loadings, rotation_matrix):
    return -((loadings @ rotation_matrix) ** 4).sum()


def compute_quartimin_criterion(loadings, axes):
    squares = (loadings @ np.linalg.inv(axes / np.linalg.norm(axes, axis=0)).T) ** 2
    return (squares.sum(axis=1) ** 2).sum() - (squares**2).sum()


def test_rotation_is_local_minimum():
    a = ea.analyze(FRAME, 3)
    loadings = a.columns.loadings.to_numpy()
    rotation_matrix, axes = (
        a.rotate("quartimax").matrix,
        np.linalg.inv(a.rotate("oblimin").matrix).T,
    )
    for perturbation in np.random.default_rng(0).normal(0, 1e-3, (50, 3, 3)):
        assert compute_quartimax_criterion(
            loadings, np.linalg.qr(rotation_matrix + perturbation)[0]
        ) > compute_quartimax_criterion(loadings, rotation_matrix)
        assert compute_quartimin_criterion(
            loadings, axes + perturbation
        ) > compute_quartimin_criterion(loadings, axes)


def test_supplementary_copy_has_coordinates_of_original():
    a = ea.analyze(FRAME.assign(copy=FRAME["c"]), 3, supplementary=["copy"])
    assert_allclose(a.supplementary.loadings.loc["copy"], a.columns.loadings.loc["c"])
    assert_allclose(a.supplementary.cos2.loc["copy"], a.columns.cos2.loc["c"])
    new = a.project(FRAME.iloc[[7, 3], ::-1])
    for name in ("scores", "cos2", "contributions"):
        pd.testing.assert_frame_equal(getattr(new, name), getattr(a.rows, name).loc[["r7", "r3"]])


@pytest.mark.parametrize("kind", ["sparse", "file", "batches", "float32"])
def test_tables_are_independent_of_input_type(kind, tmp_path):
    dense = np.where(np.abs(DATA) > 2, DATA, 0).astype(np.float32)
    np.save(tmp_path / "rows.npy", dense.astype(float))
    data = {
        "sparse": sp.csr_array(dense.astype(float)),
        "file": tmp_path / "rows.npy",
        "batches": iter(np.split(dense.astype(float), 4)),
        "float32": dense,
    }[kind]
    covariates = {"group": list("xyz") * 40, "level": DATA[:, 0] ** 2}
    actual, baseline = (
        ea.analyze(variant, 3, supplementary=covariates) for variant in (data, dense.astype(float))
    )
    for group, names in {
        "rows": "scores cos2 contributions t2 q",
        "columns": "loadings correlations contributions",
        "supplementary": "correlations",
        "categories": "scores cos2 v_test eta2",
    }.items():
        for name in names.split():
            tables = (getattr(getattr(variant, group), name) for variant in (actual, baseline))
            assert_close(*tables, 1e-4 if kind == "float32" else 1e-9)


def test_contributions_sum_to_100_and_cos2_to_1():
    a = ea.analyze(FRAME, None, weights=np.arange(120) % 3)
    for group in (a.rows, a.columns):
        assert_allclose(group.contributions.sum(), 100)
        assert_allclose(group.cos2.sum(axis=1), 1)


def test_summary_escapes_column_names():
    a = ea.analyze(FRAME[["a", "b"]].set_axis(["<b>x</b>", "\x1b[31my"], axis=1))
    assert "&lt;b&gt;x" in a._repr_html_()
    assert "\x1b" not in repr(a)
