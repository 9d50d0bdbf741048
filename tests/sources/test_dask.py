"""Dask arrays and frames on the default scheduler."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from oracle import ROUTES, assert_contract, generate_with_spectrum

import eigenaxis as ea
from eigenaxis.io import Selection
from eigenaxis.runtime import threads
from eigenaxis.sources import open_source
from eigenaxis.sources.dask import graph

DATA = generate_with_spectrum(240, 30, 0.7 ** np.arange(30)) + 1e6
SPARSE = sp.random_array((240, 30), density=0.2, format="csr", rng=0)
WEIGHTS = np.random.default_rng(0).integers(0, 4, 240)
FRAME = pd.DataFrame(DATA, [f"r{row:03}" for row in range(240)], [f"c{c}" for c in range(30)])

CHUNKS = {
    "one": (240, 30),
    "uneven": ((1, 0, 100, 7, 0, 0, 0, 0, 130, 2), (30,)),
    "columns": ((240,), (1, 0, 20, 9)),
    "grid": ((100, 0, 140), (12, 18)),
}


def to_dask_array(data, chunks=(50, -1), chunk_type=None):
    array = da.from_array(data.toarray() if sp.issparse(data) else data, chunks)
    return array.map_blocks(chunk_type, meta=chunk_type(np.empty((0, 0)))) if chunk_type else array


def drop_chunk_sizes(array):
    """Return the same array with unknown chunk sizes along axis 0."""
    return array[da.ones(array.shape[0], dtype=bool, chunks=array.chunks[:1])]


@pytest.fixture
def forbid_compute():
    def raise_on_compute(*args, **options):
        raise AssertionError("unexpected call of the Dask scheduler")

    return lambda: dask.config.set(scheduler=raise_on_compute)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("chunks", CHUNKS)
@pytest.mark.parametrize("chunk_type", [None, sp.csr_matrix, sp.coo_array])
def test_any_chunking_meets_contract_on_every_route(route, chunks, chunk_type):
    data = SPARSE if chunk_type else DATA
    model = ea.fit(to_dask_array(data, CHUNKS[chunks], chunk_type), 3, solver=route)
    assert model.n_samples == 240
    assert_contract(model, data)


def test_pydata_sparse_chunks_stay_sparse():
    array = to_dask_array(SPARSE, CHUNKS["grid"], pytest.importorskip("sparse").COO.from_numpy)
    assert all(open_source(array).map(lambda block: block.is_compressed))
    assert_contract(ea.fit(array, 3), SPARSE)


def test_measured_metadata_includes_density():
    metadata = (
        open_source(to_dask_array(SPARSE, chunk_type=sp.csr_array))
        .with_measured_metadata()
        .metadata
    )
    assert metadata.density == pytest.approx(0.2, rel=0.2)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "weights", [WEIGHTS, to_dask_array(WEIGHTS, 77), drop_chunk_sizes(to_dask_array(WEIGHTS, 77))]
)
def test_weighted_scaled_fit_meets_contract(route, weights):
    data = DATA.astype(np.float32) - np.float32(1e6)
    model = ea.fit(
        to_dask_array(data, CHUNKS["uneven"]), 3, scale=True, weights=weights, solver=route
    )
    assert model.components.dtype == np.float32
    assert_contract(model, data, scale=True, weights=WEIGHTS)


def test_invalid_weights_raise():
    with pytest.raises(ea.OptionError, match="one weight for each row"):
        ea.fit(to_dask_array(DATA), weights=to_dask_array(WEIGHTS[1:], 50))
    with pytest.raises(ea.DataError, match="row 170: the weight is -1"):
        ea.fit(
            to_dask_array(DATA), weights=to_dask_array(np.where(np.arange(240) == 170, -1, 1), 64)
        )


@pytest.mark.parametrize("chunks", ["uneven", "grid"])
def test_unknown_chunk_sizes_are_supported(chunks):
    array = drop_chunk_sizes(to_dask_array(DATA, CHUNKS[chunks]))
    assert_contract(ea.fit(array, 3), DATA)
    assert_contract(ea.fit(array, 3, weights=WEIGHTS, solver="krylov"), DATA, weights=WEIGHTS)
    assert_contract(ea.fit(array.T, 3), DATA.T)
    assert np.isnan(array.shape[0])


def test_wide_data_of_unknown_length_uses_gram_route():
    data = generate_with_spectrum(20, 50_000, 0.7 ** np.arange(10))
    model = ea.fit(drop_chunk_sizes(to_dask_array(data, (7, -1))), 3)
    assert model.certificate.solver == "gram"
    assert_contract(model, data)


@pytest.mark.parametrize("n_components", [None, 0.99, "mle", "auto"])
def test_every_form_of_n_components_selects_expected_count(n_components):
    data = generate_with_spectrum(240, 30, [9, 5, 3]) + np.random.default_rng(1).normal(
        0, 0.1, (240, 30)
    )
    model = ea.fit(to_dask_array(data), n_components)
    assert model.n_components == (30 if n_components is None else 3)
    assert_contract(model, data)


def test_graded_spectrum_and_large_integers_meet_contract():
    graded = generate_with_spectrum(240, 6, np.logspace(0, -9, 6))
    assert_contract(ea.fit(to_dask_array(graded)), graded)
    large_integers = (
        np.random.default_rng(0).integers(0, 1000, (240, 4)) + 1_700_000_000_000_000_000
    )
    assert_contract(ea.fit(to_dask_array(large_integers), 2), large_integers)
    assert_contract(ea.fit(to_dask_array(large_integers), 2, solver="gram"), large_integers)


def test_components_are_bitwise_equal_across_schedulers():
    expected = ea.fit(to_dask_array(DATA, (11, -1)), 5)
    with dask.config.set(scheduler="synchronous"):
        np.testing.assert_array_equal(
            ea.fit(to_dask_array(DATA, (11, -1)), 5).components, expected.components
        )


def test_merge_task_is_idempotent(monkeypatch):
    merge = graph.merge_task_results
    monkeypatch.setattr(
        graph, "merge_task_results", lambda *arguments: merge(*arguments) and merge(*arguments)
    )
    assert_contract(ea.fit(to_dask_array(DATA, (11, -1)), 3), DATA)


def test_tasks_are_single_threaded():
    assert (
        open_source(to_dask_array(DATA)).reduce(lambda block: threads.get_thread_count(), max) == 1
    )


@pytest.mark.parametrize(
    "array",
    [
        to_dask_array(DATA, CHUNKS["uneven"]),
        drop_chunk_sizes(to_dask_array(DATA, CHUNKS["grid"])),
        to_dask_array(DATA, 9, sp.csr_array),
    ],
    ids=["uneven", "unknown", "sparse"],
)
def test_row_results_are_lazy(array, forbid_compute):
    model = ea.fit(DATA, 3, whiten=True)
    methods = (model.transform, model.reconstruct, model.q, model.t2)
    with forbid_compute():
        results = [method(array) for method in methods]
        rows = model.inverse_transform(results[0])
    for method, result in zip(methods, results, strict=True):
        assert isinstance(result, da.Array)
        np.testing.assert_allclose(result.compute(), method(DATA), rtol=1e-7, atol=1e-9)
    np.testing.assert_allclose(rows.compute(), model.reconstruct(DATA))
    assert model.verify(array).ok


def test_missing_value_is_located_or_dropped():
    data = DATA.copy()
    data[163, 7] = np.nan
    data[230, 1] = np.nan
    masked = np.ma.masked_invalid(data)
    for array in to_dask_array(data, CHUNKS["grid"]), to_dask_array(masked, CHUNKS["grid"]):
        with pytest.raises(ea.DataError, match=r"^row 163, column 7"):
            ea.fit(array, 2)
        assert_contract(ea.fit(array, 2, missing="drop"), np.delete(data, [163, 230], axis=0))
    with pytest.raises(ea.DataError, match="partition 3, row 13, column 7"):
        ea.fit(drop_chunk_sizes(to_dask_array(data)), 2)
    frame = dd.from_pandas(FRAME.mask(masked.mask), chunksize=50)
    with pytest.raises(ea.DataError, match=r'partition 3, row 13 \(index r163\), column "c7"'):
        ea.fit(frame, 2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (da.ones(5), "2D"),
        (da.ones((5, 2), dtype=complex), "Complex"),
        (da.ones((0, 2)), "no rows"),
        (da.ones((5, 2))[da.zeros(5, dtype=bool)], "no rows"),
        (dd.from_pandas(FRAME["c0"]), "not a Series"),
        (dd.from_pandas(FRAME.assign(kind="a")), '"kind" holds text'),
    ],
)
def test_invalid_input_raises(data, message):
    with pytest.raises(ea.DataError, match=message):
        ea.fit(data)


def test_frame_results_preserve_names_and_index(forbid_compute):
    frame = dd.from_pandas(FRAME, npartitions=5)
    model = ea.fit(frame, 3)
    assert model.features == tuple(FRAME.columns)
    assert_contract(model, DATA)
    with forbid_compute():
        scores = model.transform(frame.assign(kind="a")[["kind", *FRAME.columns[::-1]]])
        rows, frame_with_q = model.inverse_transform(scores), frame.assign(q=model.q(frame))
    assert scores.divisions == frame.divisions
    pd.testing.assert_frame_equal(scores.compute(), model.transform(FRAME), check_index_type=False)
    np.testing.assert_allclose(rows.compute(), model.reconstruct(DATA))
    np.testing.assert_allclose(frame_with_q.compute()["q"], model.q(DATA))


def test_frame_accepts_column_array_or_series_weights():
    frame = dd.from_pandas(FRAME.assign(w=WEIGHTS), npartitions=5)
    frame = frame[frame["c0"] > 0]
    numbers = frame.drop(columns="w")
    for data, weights in (frame, "w"), (numbers, WEIGHTS), (numbers, frame["w"]):
        assert_contract(ea.fit(data, 3, weights=weights, solver="krylov"), DATA, weights=WEIGHTS)


def test_frame_labels_are_read_after_empty_partitions():
    frame = dd.from_pandas(FRAME.assign(name=FRAME.index, row=range(240)), npartitions=6)
    selection = Selection(id="name", exclude=["row"], labels=True)
    source = open_source(frame[frame["row"] >= 100], selection)
    names = source.map(lambda block: block.labels["name"].to_pylist())
    assert [name for chunk in names for name in chunk] == list(FRAME.index[100:])
    assert source.id_column == "name"


def test_moments_of_dask_array_meet_contract():
    assert_contract(ea.Moments.of(to_dask_array(DATA, CHUNKS["uneven"])).fit(3), DATA)


@pytest.mark.parametrize("kind", ["array", "sparse", "frame"])
def test_imputation_matches_in_memory_result(kind, forbid_compute):
    data = generate_with_spectrum(240, 30, [9, 5, 3]) + np.random.default_rng(1).normal(
        0, 0.1, (240, 30)
    )
    complete = data.copy()
    data[np.random.default_rng(2).random(data.shape) < 0.05] = np.nan
    rows = {
        "array": to_dask_array(data, CHUNKS["grid"]),
        "sparse": to_dask_array(data, (100, -1), sp.csr_array),
        "frame": dd.from_pandas(pd.DataFrame(data), npartitions=2),
    }[kind]
    model, expected = (ea.fit(table, 3, missing="impute") for table in (rows, data))
    assert model.certificate.imputed == np.isnan(data).sum()
    np.testing.assert_allclose(model.variances, expected.variances, rtol=1e-5)
    np.testing.assert_allclose(model.variances, [81, 25, 9], rtol=0.01)
    with forbid_compute():
        filled = model.reconstruct(rows)
    assert np.abs(np.asarray(filled.compute()) - complete).max() < 0.5


def test_dask_frame_analysis_matches_pandas():
    frame = pd.read_csv(ea.sample("iris"))
    expected, actual = (
        ea.analyze(table, 2) for table in (frame, dd.from_pandas(frame, npartitions=3))
    )
    pd.testing.assert_frame_equal(actual.rows.scores, expected.rows.scores)
    pd.testing.assert_frame_equal(actual.columns.loadings, expected.columns.loadings)


@pytest.mark.parametrize("kind", ["dask", "batches"])
def test_partitions_share_column_roles_of_first_partition(kind, caplog):
    frame = FRAME.iloc[:, :4].reset_index(drop=True)
    frame = frame.assign(no=range(1, 241), year=2000 + frame.index // 80, site=["a", "b"] * 120)
    partitions = [frame[:80], frame[80:160], frame[160:]]
    data = (
        partitions
        if kind == "batches"
        else dd.concat([dd.from_pandas(table) for table in partitions])
    )
    expected, actual = (open_source(table, Selection(labels=True)) for table in (frame, data))
    caplog.clear()
    assert actual.metadata.features == expected.metadata.features == ("c0", "c1", "c2", "c3")
    expected_labels, *labels = (
        [row for chunk in source.map(lambda block: block.labels.to_pylist()) for row in chunk]
        for source in (expected, actual)
    )
    assert labels == [expected_labels]
    assert not caplog.records
