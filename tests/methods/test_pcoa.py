import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist, pdist, squareform

import eigenaxis as ea
from eigenaxis.solvers import pairwise

COUNTS = np.random.default_rng(0).poisson(np.linspace(0.3, 6, 12), (260, 12)) + np.eye(260, 12)
BRAY = squareform(pdist(COUNTS, "braycurtis"))
NAMES = [f"site {index}" for index in range(30)]
FRAME = pd.DataFrame(BRAY[:30, :30], NAMES, NAMES)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(pairwise, "TILE_ROWS", 64)
    monkeypatch.setattr(pairwise, "TILE_COLUMNS", 100)


def compute_gower_eigenpairs(distances):
    centring = np.eye(len(distances)) - 1 / len(distances)
    values, vectors = np.linalg.eigh(-0.5 * centring @ distances**2 @ centring)
    return values[::-1], vectors[:, ::-1]


@pytest.mark.parametrize("convert", [np.asarray, squareform, np.ndarray.tolist, pd.DataFrame])
def test_bray_curtis_axes_and_negative_eigenvalues_match_reference(convert):
    values, vectors = compute_gower_eigenpairs(BRAY)
    result = pickle.loads(pickle.dumps(ea.pcoa(convert(BRAY), 3)))
    assert_allclose(result.eigenvalues, values[:3], rtol=1e-9)
    assert_allclose(np.abs(result.scores), np.abs(vectors[:, :3]) * values[:3] ** 0.5, atol=1e-7)
    assert_allclose(result.variance_ratios, values[:3] / values.sum(), rtol=1e-9)
    assert result.smallest_eigenvalue == pytest.approx(values[-1], abs=1e-5 * values[0])
    assert result.negative_share == pytest.approx(-values[values < 0].sum() / np.abs(values).sum())
    assert "not Euclidean" in repr(result)
    assert json.loads(json.dumps(result.to_dict()))["certificate"]["ok"]


@pytest.mark.parametrize("unit", [1.0, 1e-200, 1e200])
def test_euclidean_distances_reproduce_pca(unit):
    rows, new_rows = COUNTS[:250], COUNTS[250:]
    result, model = ea.pcoa(pdist(rows) * unit), ea.fit(rows)
    signs = np.sign(np.vecdot(result.scores.T / unit, model.transform(rows).T))
    assert_allclose(result.scores / unit * signs, model.transform(rows), atol=1e-8)
    assert_allclose(result.variance_ratios, model.variance_ratios, rtol=1e-9)
    projected = result.transform(cdist(new_rows, rows) * unit)
    assert_allclose(projected / unit * signs, model.transform(new_rows), atol=1e-8)
    assert (result.smallest_eigenvalue, result.negative_share) == (0, 0)


def test_default_tiles_cover_large_matrix(monkeypatch):
    monkeypatch.undo()
    rows = np.random.default_rng(1).standard_normal((2200, 3)) * [3, 2, 1]
    expected = np.linalg.svd(rows - rows.mean(axis=0), compute_uv=False) ** 2
    assert_allclose(ea.pcoa(pdist(rows), 4).eigenvalues, [*expected, 0], rtol=1e-9)


def test_axes_without_positive_eigenvalue_are_zero():
    positive_count = int((compute_gower_eigenpairs(BRAY[:30, :30])[0] > 1e-12).sum())
    assert ea.pcoa(FRAME).scores.shape == (30, positive_count)
    result = ea.pcoa(FRAME, 30)
    assert np.count_nonzero(result.eigenvalues) == positive_count
    assert not result.scores.to_numpy()[:, positive_count:].any()


@pytest.mark.parametrize("names", [NAMES, range(1, 31), [7 * index % 31 for index in range(1, 31)]])
@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_file_labels_are_preserved(tmp_path, names, suffix):
    path = tmp_path / f"distances.{suffix}"
    pd.DataFrame(FRAME.to_numpy(), names, names).to_csv(path, sep="," if suffix == "csv" else "\t")
    result = ea.pcoa(path, 2)
    assert list(map(str, result.scores.index)) == list(map(str, names))
    assert_allclose(result.scores, ea.pcoa(FRAME, 2).scores, atol=1e-10)
    assert_allclose(result.transform(path), result.scores, atol=1e-10)
    unindexed = pd.read_csv(path, sep=None, engine="python")
    assert_allclose(ea.pcoa(unindexed, 2).scores, result.scores, atol=1e-10)


def test_columns_are_matched_to_rows_by_name():
    result = ea.pcoa(FRAME[NAMES[::-1]], 2)
    assert list(result.scores.columns) == ["PCo1", "PCo2"]
    pd.testing.assert_frame_equal(result.scores, ea.pcoa(FRAME, 2).scores)
    pd.testing.assert_frame_equal(result.transform(FRAME.iloc[:4, ::-1]), result.scores[:4])
    assert_allclose(result.transform(FRAME.iloc[3, ::-1]), result.scores.iloc[3])
    with pytest.raises(ea.DataError, match="2 of the 30 fitted samples"):
        result.transform(FRAME.iloc[:, 2:])


def replace_distances(*entries):
    frame = FRAME.copy()
    for row, column, value in entries:
        frame.iloc[row, column] = value
    return frame


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (replace_distances((2, 7, 0.99)), 'row "site 2", column "site 7".*must be symmetric'),
        (np.tril(BRAY), "both triangles"),
        (replace_distances((2, 7, -1), (7, 2, -1)), '"site 7".*cannot be negative'),
        (replace_distances((7, 2, np.nan)), 'row "site 7", column "site 2": the entry is missing'),
        (np.ma.masked_equal(BRAY, BRAY[3, 9]), "the entry is missing"),
        (1 - FRAME, "similarities"),
        (COUNTS, "must be square"),
        (np.ones(4), "condensed"),
        (np.zeros((5, 5)), "Every distance is zero"),
        (np.zeros((1, 1)), "at least two"),
    ],
)
def test_invalid_distances_raise(data, message):
    with pytest.raises(ea.DataError, match=message):
        ea.pcoa(data, 1)


def test_rounding_asymmetry_is_averaged():
    perturbed = replace_distances((2, 7, FRAME.iloc[2, 7] + 1e-7))
    expected = compute_gower_eigenpairs((perturbed + perturbed.T).to_numpy() / 2)[0][:2]
    assert_allclose(ea.pcoa(perturbed, 2).eigenvalues, expected, rtol=1e-11)
