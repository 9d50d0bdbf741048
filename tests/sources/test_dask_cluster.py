"""A real cluster: a scheduler and two worker processes on loopback."""

import os
import subprocess
import sys

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from click.testing import CliRunner
from distributed import Client, LocalCluster, wait
from oracle import assert_contract, generate_with_spectrum

import eigenaxis as ea
from eigenaxis.cli import main
from eigenaxis.sources import open_source

TALL = generate_with_spectrum(4000, 20, 0.7 ** np.arange(20)) + 1e6
WIDE = generate_with_spectrum(40, 3000, 0.7 ** np.arange(20)) + 1e3
SPARSE = sp.random_array((400, 300), density=0.05, format="csr", rng=0) * 0.7 ** np.arange(300)


@pytest.fixture(scope="module")
def cluster():
    # Fail immediately if Python cannot start a subprocess. Dask would block waiting for workers.
    subprocess.run([sys.executable, "-c", ""], check=True)
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 100}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


def test_blocks_are_read_in_worker_processes(client):
    source = open_source(da.from_array(TALL, (100, -1)))
    processes = source.reduce(lambda block: {os.getpid()}, set.union)
    assert processes <= set(client.run(os.getpid).values())
    assert list(source.map(lambda block: block.start)) == list(range(0, 4000, 100))


def test_tall_fit_is_single_pass_and_bitwise_equal_to_local_fit(cluster):
    array = da.from_array(TALL, (300, -1))
    expected = ea.fit(array, 4, scale=True)
    with Client(cluster):
        model = ea.fit(array, 4, scale=True)
        scores = ea.PCA(4, scale=True).fit_transform(array).compute()
    assert model.certificate.passes == 1
    assert_contract(model, TALL, scale=True)
    np.testing.assert_array_equal(model.components, expected.components)
    np.testing.assert_allclose(scores, model.transform(TALL), atol=1e-9)


@pytest.mark.parametrize("chunks", [(10, -1), (-1, 700)], ids=["by rows", "by columns"])
def test_wide_data_uses_gram_route(client, chunks):
    weights = np.arange(40) % 3
    model = ea.fit(da.from_array(WIDE, chunks), 4, weights=weights)
    assert model.certificate.solver == "gram"
    assert_contract(model, WIDE, weights=weights)


def test_krylov_fit_releases_persisted_chunks(client):
    array = da.from_array(SPARSE.toarray(), (150, 200)).map_blocks(sp.csr_matrix)
    assert_contract(ea.fit(array, 3, solver="krylov"), SPARSE)
    assert not client.futures


def test_worker_error_preserves_type_and_row_location(client):
    data = TALL.copy()
    data[2345, 6] = np.inf
    with pytest.raises(ea.DataError, match="row 2345, column 6"):
        ea.fit(da.from_array(data, (500, -1)), 2)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_cli_fits_multiple_files_on_workers(cluster, tmp_path, suffix):
    frame = pd.DataFrame(TALL, [f"r{row}" for row in range(len(TALL))]).add_prefix("x")
    for index in range(4):
        getattr(frame[1000 * index :][:1000], f"to_{suffix}")(tmp_path / f"{index}.{suffix}")
    model, scores = tmp_path / "m.npz", tmp_path / "scores.tsv"
    arguments = (
        f"fit {tmp_path}/*.{suffix} -k 3 --model {model} --scores {scores} --scheduler".split()
    )
    result = CliRunner().invoke(main, [*arguments, cluster.scheduler_address])
    assert result.exit_code == 0, result.output
    assert_contract(ea.load(model), TALL)
    written = pd.read_table(scores, index_col=0)
    assert written.index.tolist() == frame.index.tolist()
    np.testing.assert_allclose(written, ea.load(model).transform(TALL), atol=1e-9)


def pop_transfers(client):
    """Return the (key, size) of each transfer between workers, and clear the transfer logs."""

    def pop_incoming_log(dask_worker):
        log = dask_worker.transfer_incoming_log
        return [item for _ in range(len(log)) for item in log.pop()["keys"].items()]

    return [item for items in client.run(pop_incoming_log).values() for item in items]


def test_pass_transfers_operands_once_without_gathering_rows(client):
    array = da.random.default_rng(0).random((16 * 20_000, 5), chunks=(20_000, 5)).persist()
    wait(array)
    operand = np.ones((5, 2))
    pop_transfers(client)
    open_source(array).reduce(lambda block: (block.values @ operand).sum(axis=0), np.add)
    transfers = pop_transfers(client)
    assert sum(str(key).startswith("operands") for key, _ in transfers) == 1
    # Work stealing may move a chunk to an idle worker, but the rows are never gathered.
    assert sum(size for _, size in transfers) < array.nbytes / 2


@pytest.mark.parametrize(("route", "fatal_call"), [("covariance", 6), ("krylov", 14)])
def test_result_is_bitwise_equal_after_worker_exit(client, tmp_path, route, fatal_call):
    def stop_worker_once(block):
        with open(tmp_path / "calls", "a") as calls:
            print(end=".", file=calls, flush=True)
            if calls.tell() == fatal_call:
                os._exit(1)
        return block

    client.wait_for_workers(2)
    initial_pids = set(client.run(os.getpid).values())
    source = open_source(da.from_array(TALL, (500, -1)))
    expected = ea.fit(source.transform_blocks(lambda block: block), 3, solver=route)
    model = ea.fit(source.transform_blocks(stop_worker_once), 3, solver=route)
    assert not initial_pids <= set(client.run(os.getpid).values())
    assert model.n_samples == len(TALL)
    assert_contract(model, TALL)
    np.testing.assert_array_equal(model.components, expected.components)
