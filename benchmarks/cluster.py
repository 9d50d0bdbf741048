"""Dask arrays, on threads and on clusters of local processes."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import eigenaxis as ea
from benchmarks import data
from benchmarks.harness import Benchmark, Timing, register_case

COMPONENT_COUNT = 50


@contextmanager
def start_local_cluster(worker_count: int, **options: Any) -> Iterator[Any]:
    from distributed import Client

    options |= {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    # Dask sets its workers' thread limits in this process, and later benchmarks would inherit them.
    with mock.patch.dict(os.environ), Client(n_workers=worker_count, **options) as client:
        yield client


def _generate_chunk(row_count: int, column_count: int, block_id: tuple[int, int]) -> np.ndarray:
    chunk = np.random.default_rng(block_id[0]).random((row_count, column_count))
    chunk /= np.sqrt(np.arange(1, column_count + 1))
    return chunk


def make_lazy_array(chunk_count: int, row_count: int, column_count: int) -> Any:
    """Return a Dask array with variances like 1/i, whose chunks are generated on the workers."""
    import dask.array as da

    shape = (row_count,) * chunk_count, (column_count,)
    return da.map_blocks(
        partial(_generate_chunk, row_count, column_count), chunks=shape, meta=np.empty((0, 0))
    )


def time_cluster_fit(array: Any, worker_count: int, **options: Any) -> Timing:
    with start_local_cluster(worker_count, **options) as client:
        ea.fit(array.blocks[: 4 * worker_count], 10)  # imports
        start = time.perf_counter()
        ea.fit(array, 10)
        return Timing(time.perf_counter() - start, sum(client.run(_read_peak_memory).values()))


def _read_peak_memory() -> int:
    from benchmarks.harness import read_memory_status

    return int(read_memory_status("VmHWM"))


def build_dask_ml_benchmark(solver: str, target: float) -> Benchmark:
    import dask.array as da
    from dask_ml.decomposition import PCA

    table = data.load_images()
    array = da.from_array(table, (10_000, -1), name=False)
    return Benchmark(
        "images in 7 chunks, on threads, 50",
        lambda: ea.fit(array, COMPONENT_COUNT).variances,
        {
            f"dask-ml `{solver}`": lambda: (
                PCA(COMPONENT_COUNT, svd_solver=solver).fit(array).explained_variance_
            )
        },
        data.make_error_metric("images-70000×784 float64", table, COMPONENT_COUNT),
        target,
    )


register_case(partial(build_dask_ml_benchmark, "tsqr", 10), "tsqr", __name__)
register_case(partial(build_dask_ml_benchmark, "auto", 1), "default", __name__)


@register_case
def two_workers() -> Benchmark:
    array = make_lazy_array(64, 20_000, 500)
    return Benchmark(
        "1,280,000×500 made on two workers, 10",
        partial(time_cluster_fit, array, 2),
        {"one worker": partial(time_cluster_fit, array, 1)},
        target=1.6,
    )


@register_case
def beyond_memory() -> Benchmark:
    array = make_lazy_array(250, 10_000, 300)
    description = "a 6 GB array on two workers of 600 MB each, 10"
    return Benchmark(description, partial(time_cluster_fit, array, 2, memory_limit="600MB"))


def build_transfer_benchmark(description: str, array: Any, solver: str) -> Benchmark:
    """Build a benchmark that reports a route's pass count and the bytes that its workers send."""

    def get_sent_bytes(dask_worker: Any) -> int:
        return dask_worker.transfer_outgoing_bytes_total

    with start_local_cluster(2) as client:
        start = time.perf_counter()
        pass_count = ea.fit(array, 10, solver=solver).certificate.passes
        timing = Timing(time.perf_counter() - start, sum(client.run(_read_peak_memory).values()))
        sent_bytes = sum(client.run(get_sent_bytes).values())
    description += f" ({array.nbytes / 1e6:.0f} MB) in {array.npartitions} chunks, 10"
    return Benchmark(
        f"{description}: read {pass_count}×, {sent_bytes / 1e6:.0f} MB sent", lambda: timing
    )


for route, rows, columns in [
    ("covariance", 20_000, 500),
    ("gram", 32, 80_000),
    ("krylov", 500, 8000),
]:
    register_case(
        lambda route=route, shape=(rows, columns): build_transfer_benchmark(
            f"{16 * shape[0]}×{shape[1]}", make_lazy_array(16, *shape), route
        ),
        route,
        __name__,
    )
