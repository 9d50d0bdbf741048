"""Batches in any order and of any size give the same result as a single fit."""

import functools
import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_contract, generate_with_spectrum

import eigenaxis as ea
from eigenaxis.methods import incremental
from eigenaxis.solvers import streaming


def fit_incrementally(batches, component_count, scale):
    pca = ea.PCA(component_count, scale=scale)
    for batch in batches:
        pca.partial_fit(batch)
    return pca.model_


FIT_METHODS = {
    "partial_fit": fit_incrementally,
    "iterator": lambda batches, *options: ea.fit(iter(batches), *options),
    "moments": lambda batches, *options: functools.reduce(
        ea.Moments.merge, map(ea.Moments.of, batches)
    ).fit(*options),
}


@pytest.fixture(autouse=True)
def small_stream_buffer(monkeypatch):
    monkeypatch.setattr(streaming, "_PENDING_BYTES", 20_000)


def generate_drifting():
    """Return data whose first rows vary in different columns than the later rows."""
    data = np.random.default_rng(0).standard_normal((1200, 12))
    data[:60, :4] *= 30
    data[60:, 8:] *= 5
    return data + 1e6


def generate_with_late_outliers():
    """Return data whose last rows are 10⁸ times as large as the others, along one direction."""
    data = generate_with_spectrum(1200, 12, np.linspace(2, 1, 12))
    data[-200:] += 1e8 * np.outer(np.sin(np.arange(200)), np.linspace(1, 2, 12))
    return data


TABLES = {
    "drifting": generate_drifting,
    "exploding": generate_with_late_outliers,
    "graded": lambda: generate_with_spectrum(1200, 12, np.geomspace(1, 1e-11, 12)),
    "float32": lambda: generate_drifting().astype(np.float32),
    "sparse": lambda: sp.random_array((1200, 12), density=0.3, format="csr", rng=0),
}


@pytest.mark.parametrize(
    ("component_count", "scale"), [(3, False), (3, True), (None, False), (0.999, True)]
)
@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("method", FIT_METHODS)
def test_contract_holds_for_any_batch_order_and_size(method, table, component_count, scale):
    data = TABLES[table]()
    edges = np.unique([0, 1, *np.random.default_rng(1).integers(0, 1200, 20), 1200])
    batches = [data[start:stop] for start, stop in itertools.pairwise(edges)]
    for ordered in (batches, batches[::-1]):
        assert_contract(FIT_METHODS[method](ordered, component_count, scale), data, scale=scale)


def test_rows_from_reused_buffer_are_copied():
    data, buffer = generate_with_spectrum(900, 2, [2, 1]), np.empty((1, 2))

    def iter_rows():
        for row in data:
            buffer[:] = row
            yield buffer

    assert_contract(ea.fit(iter_rows()), data)


def test_partial_fit_solves_lazily_and_can_resume(monkeypatch):
    data, calls = generate_drifting(), []
    solve = incremental.solve_stream
    monkeypatch.setattr(incremental, "solve_stream", lambda rows: calls.append(1) or solve(rows))
    pca = ea.PCA(3).partial_fit(data[:1]).partial_fit(data[1:500])
    assert (pca.n_features_in_, calls) == (12, [])
    assert_contract(pca.model_, data[:500])
    assert (pca.n_samples_, calls) == (500, [1])
    assert_contract(pickle.loads(pickle.dumps(pca)).partial_fit(data[500:]).model_, data)


@pytest.mark.parametrize("scale", [False, True])
def test_partial_fit_extends_previous_fit(scale):
    data, weights = generate_drifting(), np.arange(1200) % 3
    pca = ea.PCA(3, scale=scale).fit(data[:700], sample_weight=weights[:700])
    stored = pickle.dumps(pca)
    pca.partial_fit(data[700:], sample_weight=weights[700:])
    assert_contract(pca.model_, data, scale=scale, weights=weights)
    with pytest.raises(ea.OptionError, match="give every batch to partial_fit"):
        pickle.loads(stored).partial_fit(data)


def test_invalid_batch_leaves_state_unchanged():
    data = generate_drifting()
    pca = ea.PCA(3).partial_fit(data)
    before, invalid = pca.components_, np.tile(data, (30, 1))
    invalid[-1, 5] = np.nan
    for batch, message in ((invalid, "row 35999, column 5"), (data[:, :5], "5 features")):
        with pytest.raises(ea.DataError, match=message):
            pca.partial_fit(batch)
    assert_array_equal(pca.partial_fit(data[:0]).components_, before)


@pytest.mark.parametrize("method", FIT_METHODS)
def test_batches_are_matched_by_name(method):
    frame = pd.DataFrame(generate_drifting(), columns=list("abcdefghijkl"))
    model = FIT_METHODS[method]([frame[:500], frame.iloc[500:, ::-1]], 3, False)
    assert model.features == tuple(frame.columns)
    assert_contract(model, frame.to_numpy())


def test_moments_are_immutable_and_picklable():
    data = generate_drifting()
    left, right = ea.Moments.of(data[:100]), ea.Moments.of(data[100:])
    before = left.scatter
    merged = pickle.loads(pickle.dumps(left.merge(right)))
    assert_allclose(merged.scatter / 1199, np.cov(data.T), atol=1e-8)
    assert_array_equal(left.scatter, before)


@pytest.mark.parametrize("method", FIT_METHODS)
def test_stream_over_column_limit_raises(method):
    with pytest.raises(ea.TooLargeError, match="up to 16,384 columns"):
        FIT_METHODS[method]([np.eye(3, 16_385)], 2, False)
