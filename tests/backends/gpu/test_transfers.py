"""Device-to-host transfer counts, and the handling of invalid batches in a device stream."""

import pickle

import numpy as np
import pytest
from devices import assert_device_contract, use_device

import eigenaxis as ea
from eigenaxis import solvers
from eigenaxis.backends.block import Arithmetic
from eigenaxis.linalg.method import DIVIDE_AND_CONQUER, Method
from eigenaxis.solvers.plan import Plan

COLUMN_COUNT = 128


def draw_rows(row_count, column_count=COLUMN_COUNT):
    rows = np.random.default_rng(0).standard_normal((row_count, column_count))
    return (rows * np.linspace(2, 1, column_count) + 5).astype(np.float32)


def count_transfers(log, call):
    log.synchronizations = log.bytes = 0
    call()
    return log.synchronizations, log.bytes


def fit_in_batches(batches):
    pca = ea.PCA(100)
    for batch in batches:
        pca.partial_fit(batch)
    return pca.components_


CALLS = {
    "fit": lambda rows: ea.fit(rows).components,
    "fit_transform": lambda rows: ea.PCA(100).fit_transform(rows),
    "partial_fit": lambda rows: fit_in_batches(rows.split(50)),
    "iterator": lambda rows: ea.fit(iter(rows.split(50))).components,
    "list": lambda rows: ea.fit(list(rows.split(50))).components,
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", ["torch", "triton"])
def test_transfers_do_not_grow_with_rows_or_batches(monkeypatch, small_chunks, name, call):
    monkeypatch.setattr("eigenaxis.backends.gpu._SCORE_ELEMENTS", 1 << 27)
    monkeypatch.setattr("eigenaxis.backends.gpu.products.SEGMENT_LENGTH", 2048)
    arithmetic = Arithmetic.PLANES if name == "triton" else Arithmetic.DOUBLE
    plan = Plan("covariance", arithmetic, Method(DIVIDE_AND_CONQUER, on_device=True), "")
    monkeypatch.setattr(solvers, "_build_plans", lambda source, options: (plan,))
    with use_device(name, monkeypatch) as (device, log):
        small, large = (device.put(draw_rows(row_count)) for row_count in (1000, 4000))
        CALLS[call](small)  # the first use of a device tests its float64
        counts = [
            count_transfers(log, lambda rows=rows: CALLS[call](rows)) for rows in (small, large)
        ]
    assert counts[0] == counts[1]
    synchronization_count, byte_count = counts[0]
    assert 0 < synchronization_count <= 25
    assert byte_count < 4 * COLUMN_COUNT**2  # so neither the matrix nor the components


def test_wide_data_components_stay_on_device(monkeypatch):
    with use_device("torch", monkeypatch) as (device, log):
        rows = device.put(draw_rows(600, 3000))
        _, byte_count = count_transfers(log, lambda: ea.PCA(300).fit_transform(rows))
    assert byte_count < 8 * 3000 * 10


def test_transform_uploads_only_on_first_call(monkeypatch):
    model = ea.fit(draw_rows(500), 10, scale=True, whiten=True)
    with use_device("triton", monkeypatch) as (device, log):
        rows = device.put(draw_rows(300))
        expected = model.inverse_transform(model.transform(rows))
        monkeypatch.setattr(type(device), "put", None)
        assert count_transfers(log, lambda: model.transform(rows))[0] == 1
        assert model.inverse_transform(model.transform(rows)).equal(expected)


@pytest.mark.parametrize("buffer_bytes", [1 << 30, 200_000], ids=["at the end", "in a later call"])
def test_invalid_batch_raises_later_and_valid_batches_are_retained(
    solver_device, monkeypatch, buffer_bytes
):
    monkeypatch.setattr("eigenaxis.solvers.streaming.get_buffer_bytes", lambda device: buffer_bytes)
    data, pca, errors = draw_rows(600, 20), ea.PCA(3), []
    data[250, 7] = np.nan

    def call_until_accepted(call):
        try:
            call()
        except ea.DataError as error:
            errors.append(str(error))
            call()

    for batch in np.split(data, 6):
        call_until_accepted(lambda batch=batch: pca.partial_fit(solver_device.put(batch)))
    call_until_accepted(lambda: pca.components_)
    (message,) = errors
    assert "row 250, column 7" in message
    assert "100 rows in all, were left out" in message
    assert_device_contract(pca.model_, np.delete(data, slice(200, 300), axis=0))


def test_stream_continues_after_buffer_is_discarded(solver_device, monkeypatch):
    monkeypatch.setattr("eigenaxis.solvers.streaming._PENDING_BYTES", 0)
    data = draw_rows(600, 20)
    pca = ea.PCA(3).fit(solver_device.put(data[:300]))
    pca.partial_fit(solver_device.put(np.full_like(data, np.nan)))
    with pytest.raises(ea.DataError, match="600 rows in all, were left out"):
        _ = pca.components_
    assert_device_contract(pca.model_, data[:300])
    pca.partial_fit(solver_device.put(data[300:]))
    assert_device_contract(pca.model_, data)


def test_iterator_error_gives_row_of_nonfinite_value(solver_device, monkeypatch):
    monkeypatch.setattr("eigenaxis.solvers.streaming.get_buffer_bytes", lambda device: 100_000)
    data = draw_rows(600, 20)
    data[450, 7] = np.inf
    with pytest.raises(ea.DataError, match="row 450, column 7"):
        ea.fit(map(solver_device.put, np.split(data, 6)), 3)


def test_buffered_rows_are_neither_pickled_nor_fitted_twice(solver_device, monkeypatch):
    monkeypatch.setattr("eigenaxis.solvers.streaming._PENDING_BYTES", 0)
    data, pca = draw_rows(3000, 20), ea.PCA(3)
    for batch in np.split(data[:2000], 4):
        pca.partial_fit(solver_device.put(batch))
    stored = pickle.dumps(pca)
    assert len(stored) < data.nbytes / 10
    assert_device_contract(pca.model_, data[:2000])
    for estimator in pca, pickle.loads(stored):
        estimator.partial_fit(solver_device.put(data[2000:]))
        assert len(estimator._fitted.stream.pending) == 1
        assert_device_contract(estimator.model_, data)


def test_stream_accepts_reused_buffer_and_host_batches(solver_device):
    data = draw_rows(600, 80)
    pca = ea.PCA(3).fit(solver_device.put(data[:200]))
    pca.partial_fit(data[200:300])
    buffer = solver_device.put(data[:100].copy())
    for batch in np.split(data[300:], 3):
        if hasattr(buffer, "at"):  # JAX's arrays cannot be written to
            buffer = solver_device.put(batch)
        else:
            buffer[...] = solver_device.put(batch)
        pca.partial_fit(buffer)
    assert_device_contract(pca.model_, data)
