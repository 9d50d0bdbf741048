"""Iterables whose items are not batches of one table's rows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from oracle import assert_contract
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_digits

import eigenaxis as ea

ROWS = np.random.default_rng(0).normal(size=(80, 8))
FRAME = pd.DataFrame(ROWS, pd.date_range("2020", periods=80), list("abcdefgh"))


@pytest.mark.parametrize(
    "windows",
    [
        FRAME.rolling(60),
        list(FRAME.rolling(60)),
        [FRAME[start : start + 20] for start in range(0, 70, 10)],
        [FRAME.to_numpy()[start : start + 20] for start in range(0, 70, 10)],
        list(np.lib.stride_tricks.sliding_window_view(FRAME.to_numpy(), 20, axis=0).mT),
        FRAME.expanding(),
        FRAME.ewm(span=5),
        FRAME.resample("W"),
        FRAME.groupby(FRAME["a"] > 0),
        pl.from_pandas(FRAME).group_by("a"),
    ],
    ids=lambda windows: type(windows).__name__,
)
def test_windows_and_groups_raise(windows):
    with pytest.raises(ea.DataError, match="windows or groups"):
        ea.fit(windows)


@pytest.mark.parametrize("order", ["C", "F"])
def test_disjoint_or_repeated_slices_are_batches(order):
    rows = np.array(FRAME, order=order)
    for batches in (np.split(rows, [5, 25]), [rows[25:], rows[:25]], [rows, rows]):
        assert ea.fit(batches).n_samples == sum(map(len, batches))


def test_image_array_error_suggests_flattening_shape():
    with pytest.raises(ea.DataError, match=r"Reshape your data: reshape\(1797, -1\)"):
        ea.fit(load_digits().images)
    model = ea.fit(load_digits().images.reshape(1797, -1))
    assert np.allclose(model.mean, load_digits().data.mean(axis=0))


@pytest.mark.parametrize("fit", [ea.fit, ea.analyze, ea.Moments.of, ea.PCA().fit])
def test_list_of_images_raises(fit):
    with pytest.raises(ea.DataError, match=r"1,797 arrays of shape \(8, 8\)"):
        fit(list(load_digits().images))


@pytest.mark.parametrize("shape", [(8, 8), (62, 47), (300, 300), (360, 640)])
def test_flattened_images_are_samples(shape):
    noise = [np.random.default_rng(seed).normal(size=shape) for seed in range(4)]
    images = [gaussian_filter(array, 2) for array in noise]
    with pytest.raises(ea.DataError, match=r"numpy\.reshape"):
        ea.fit(images)
    model = ea.fit(np.reshape(images, (len(images), -1)), 2)
    assert (model.n_samples, model.n_features) == (4, np.prod(shape))


@pytest.mark.parametrize(
    "batches",
    [
        np.split(ROWS, 10),
        iter([batch.copy() for batch in np.split(ROWS, 10)]),
        [batch.copy() for batch in np.split(ROWS, 5)],
        [batch.copy() for batch in np.split(ROWS, [8, 16, 24])],
        [FRAME[start : start + 8] for start in range(0, 80, 8)],
    ],
    ids=["views", "iterator", "tall", "uneven", "frames"],
)
def test_batches_are_not_mistaken_for_images(batches):
    assert_contract(ea.fit(batches), ROWS)


@pytest.mark.parametrize("library", ["numpy", "torch", "array_api_strict"])
@pytest.mark.parametrize("shape", [(16, 12), (32, 32), (128, 100), (512, 512)])
def test_near_square_batches_of_independent_rows_are_fitted(shape, library):
    # Cumulative sums make neighbouring columns correlate, as those of spectra do.
    rows = np.random.default_rng(0).normal(size=(3, *shape)).cumsum(axis=2)
    batches = [pytest.importorskip(library).asarray(batch) for batch in rows]
    expected = np.linalg.eigvalsh(np.cov(np.concatenate(rows).T))[:-3:-1]
    assert_allclose(np.from_dlpack(ea.fit(batches, 2).variances), expected)


def test_frames_with_overlapping_labels_and_different_values_are_fitted():
    batches = [FRAME[:40], FRAME[40:].set_axis(FRAME.index[20:60])]
    assert_contract(ea.fit(batches), ROWS)
