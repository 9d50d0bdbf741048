"""Random `fit_transform` jobs against the fastest accurate peer: the main performance figure.

    python -m benchmarks.random_jobs SEED [--jobs 40] [--kinds dense|other|all]

Every eigenaxis result is checked against the accuracy contract, and its `variance_errors` against
the true errors. The summary has the geometric mean of the ratios, the worst job and the loss count.
"""

import argparse
import contextlib
import functools
import math
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

import eigenaxis as ea
from benchmarks import machine
from benchmarks.harness import COOLDOWN_SECONDS, MAX_BASELINE_ERROR, format_seconds
from benchmarks.peers import DEFAULT_PEER, import_intelex_pca
from benchmarks.random_data import Job, ReferenceSolution, draw_jobs
from eigenaxis.backends import jit

# A ratio under this is a loss. The margin is for the noise in a timing.
MIN_RATIO = 0.9

# Repeat for _MIN_TIMING_SECONDS, and at least three times unless the repeats exceed _SLOW_SECONDS.
_MIN_TIMING_SECONDS, _SLOW_SECONDS = 0.1, 0.5

# A call that takes this long is made only once.
_SINGLE_CALL_SECONDS = 4.0

# Timeout for a peer's call while no accurate peer has finished.
_MAX_PEER_SECONDS = 120.0

# Upper bound on any peer's throughput. A peer that would be too slow even at this rate is skipped.
_PEAK_FLOPS = 600e9


class Peer(NamedTuple):
    name: str
    min_flops: float
    """Lower bound on the peer's floating-point operation count."""
    run: Callable[[], np.ndarray]
    """Fits and transforms, and returns the variances."""


class JobResult(NamedTuple):
    eigenaxis_seconds: float
    fallback_seconds: float
    """eigenaxis's time with the JIT disabled."""
    baseline: str
    baseline_seconds: float
    default_seconds: float


def time_fastest_call(
    call: Callable[[], Any], max_repeat_seconds: float = math.inf
) -> tuple[float, Any]:
    """Return the minimum time of repeated calls, and the last call's value.

    A call that takes longer than ``max_repeat_seconds`` is not repeated.
    """
    time.sleep(COOLDOWN_SECONDS)
    times: list[float] = []
    while True:
        start = time.perf_counter()
        value = call()
        times.append(time.perf_counter() - start)
        repeated = len(times) > 2 or sum(times[1:]) > _SLOW_SECONDS
        if (repeated and sum(times) > _MIN_TIMING_SECONDS) or min(times) > min(
            max_repeat_seconds, _SINGLE_CALL_SECONDS
        ):
            return min(times), value


def fit_eigenaxis(job: Job, table: Any, weights: np.ndarray | None) -> ea.Model:
    estimator = ea.PCA(job.n_components, scale=job.kind == "scaled")
    if weights is None:
        estimator.fit_transform(table)
    else:
        estimator.fit_transform(table, sample_weight=weights)
    return estimator.model_


def iter_peers(job: Job, table: Any, weights: np.ndarray | None) -> Iterator[Peer]:
    """Yield every peer that supports ``job``. None supports weights, so those jobs use NumPy."""
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import StandardScaler

    row_count, column_count = table.shape
    min_dimension, element_count = (
        min(row_count, column_count),
        table.nnz if sparse.issparse(table) else row_count * column_count,
    )
    divisor_ratio = (row_count - 1) / row_count if job.kind == "scaled" else 1.0

    def prepare_table() -> Any:
        return StandardScaler().fit_transform(table) if job.kind == "scaled" else table

    def make_runner(estimator_class: Any, solver: str) -> Callable[[], np.ndarray]:
        def run() -> np.ndarray:
            pca = estimator_class(job.n_components, svd_solver=solver, random_state=0)
            pca.fit_transform(prepare_table())
            return pca.explained_variance_ * divisor_ratio

        return run

    def fit_numpy() -> np.ndarray:
        mean = np.average(table, axis=0, weights=weights).astype(table.dtype)
        centred = table - mean
        scaled = centred * np.sqrt(weights / (weights.sum() - 1)).astype(table.dtype)[:, None]
        if row_count >= column_count:
            values, vectors = np.linalg.eigh(scaled.T @ scaled)
            values, vectors = values[::-1], vectors[:, ::-1]
        else:
            vectors, roots, _ = np.linalg.svd(scaled.T, full_matrices=False)
            values = roots**2
        count = job.n_components or min_dimension
        if isinstance(count, float):
            count = int(np.searchsorted(np.cumsum(values), count * values.sum())) + 1
        centred @ np.ascontiguousarray(vectors[:, :count])
        return values[:count]

    def fit_faiss() -> np.ndarray:
        import faiss

        pca, float32_table = (
            faiss.PCAMatrix(column_count, job.n_components),
            np.ascontiguousarray(prepare_table(), "f"),
        )
        pca.max_points_per_d = row_count  # otherwise faiss subsamples the rows
        pca.train(float32_table)
        pca.apply(float32_table)
        values = faiss.vector_to_array(pca.eigenvalues)[: job.n_components]
        return values / (row_count - 1) * divisor_ratio

    def fit_intelex() -> np.ndarray:
        return make_runner(import_intelex_pca(), "covariance_eigh")()

    if weights is not None:
        yield Peer("NumPy", 0.0, fit_numpy)
        return
    covariance_flops = element_count * element_count / row_count + 20 * column_count**3
    yield Peer(DEFAULT_PEER, 0.0, make_runner(PCA, "auto"))
    yield Peer(
        "scikit-learn covariance_eigh", covariance_flops, make_runner(PCA, "covariance_eigh")
    )
    if isinstance(job.n_components, int) and job.n_components < min_dimension:
        # ARPACK takes at least 2k products and orthogonalises each, all memory-bound.
        arpack_flops = job.n_components * (
            150 * element_count + 400 * min_dimension * job.n_components
        )
        yield Peer("scikit-learn arpack", arpack_flops, make_runner(PCA, "arpack"))
    if not sparse.issparse(table):
        yield Peer("scikit-learn-intelex", covariance_flops, fit_intelex)
        yield Peer(
            "scikit-learn full", 25 * element_count * min_dimension, make_runner(PCA, "full")
        )
        if isinstance(job.n_components, int):
            yield Peer("faiss", element_count * min_dimension + 20 * min_dimension**3, fit_faiss)


@functools.cache
def _get_peer_executor() -> ProcessPoolExecutor:
    """Return the process that runs the peers. Only a kill can stop a call to LAPACK."""
    return ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), initializer=_initialize_peers
    )


@functools.lru_cache(maxsize=1)
def _load_peers(job: Job) -> dict[str, Peer]:
    return {peer.name: peer for peer in iter_peers(job, *job.generate_table())}


def _prepare_job(job: Job) -> None:
    _load_peers(job)


def _run_peer(job: Job, name: str, max_repeat_seconds: float) -> tuple[float, np.ndarray]:
    return time_fastest_call(_load_peers(job)[name].run, max_repeat_seconds)


def time_peer(job: Job, name: str, best_seconds: float, timeout: float | None) -> tuple[float, Any]:
    """Return a peer's seconds and variances, or kill it and raise `TimeoutError`."""
    executor = _get_peer_executor()
    executor.submit(_prepare_job, job).result()  # the timeout excludes building the table
    try:
        return executor.submit(_run_peer, job, name, 3 * best_seconds).result(timeout)
    except TimeoutError:
        executor.kill_workers()
        _get_peer_executor.cache_clear()
        raise


def select_baseline(
    job: Job, table: Any, weights: np.ndarray | None, reference: ReferenceSolution
) -> tuple[str, float, float]:
    """Return the fastest accurate peer, its seconds, and those of scikit-learn's default."""
    timings: dict[str, tuple[float, float]] = {}
    best_seconds = math.inf
    for peer in sorted(iter_peers(job, table, weights), key=lambda candidate: candidate.min_flops):
        if peer.min_flops / _PEAK_FLOPS > best_seconds:
            break
        # A faster peer makes one call under `best_seconds`, or two under `_SINGLE_CALL_SECONDS`.
        timeout = (
            min(best_seconds, _MAX_PEER_SECONDS) + 3 * _SINGLE_CALL_SECONDS if timings else None
        )
        try:
            seconds, variances = time_peer(job, peer.name, best_seconds, timeout)
        except ModuleNotFoundError, TimeoutError:
            continue
        timings[peer.name] = seconds, reference.measure_error(variances)
        best_seconds = min(
            best_seconds, seconds if timings[peer.name][1] <= MAX_BASELINE_ERROR else math.inf
        )
    # If no peer is accurate, the one with the smallest error is the baseline.
    name = min(
        timings,
        key=lambda candidate: (
            max(timings[candidate][1], MAX_BASELINE_ERROR),
            timings[candidate][0],
        ),
    )
    return name, timings[name][0], timings.get(DEFAULT_PEER, timings[name])[0]


def run_job(job: Job) -> JobResult:
    """Time one job, check eigenaxis's result, and print a table row."""
    table, weights = job.generate_table()
    reference = ReferenceSolution.compute(job, table, weights)
    seconds, model = time_fastest_call(lambda: fit_eigenaxis(job, table, weights))
    reference.check_model(model, job, table, weights)
    with jit.disable():
        fallback_seconds, model = time_fastest_call(lambda: fit_eigenaxis(job, table, weights))
    reference.check_model(model, job, table, weights)
    result = JobResult(seconds, fallback_seconds, *select_baseline(job, table, weights, reference))
    baseline_seconds, default = result.baseline_seconds, result.default_seconds
    ratios = "".join(
        f"{ratio:>7.2f}×"
        for ratio in (
            baseline_seconds / seconds,
            default / seconds,
            baseline_seconds / fallback_seconds,
        )
    )
    print(f"{job!s:<52}{format_seconds(seconds):>9}{ratios}  {result.baseline}", flush=True)
    return result


def format_summary(title: str, results: dict[Job, JobResult]) -> str:
    ratios = {
        job: result.baseline_seconds / result.eigenaxis_seconds for job, result in results.items()
    }
    default_ratio = statistics.geometric_mean(
        result.default_seconds / result.eigenaxis_seconds for result in results.values()
    )
    fallback_ratio = statistics.geometric_mean(
        result.baseline_seconds / result.fallback_seconds for result in results.values()
    )
    worst = min(ratios, key=ratios.__getitem__)
    return (
        f"{title}: {statistics.geometric_mean(ratios.values()):.2f}× the baseline and "
        f"{default_ratio:.2f}× scikit-learn's default, "
        f"in the geometric mean of {len(ratios)} jobs. "
        f"{sum(ratio < MIN_RATIO for ratio in ratios.values())} lost. "
        f"The worst is {ratios[worst]:.2f}×: {worst}. "
        f"With compiled code off, {fallback_ratio:.2f}×."
    )


def _initialize_peers() -> None:
    """Run every peer once, so that no timed call includes imports or initialisation."""
    warnings.simplefilter("ignore")  # peers warn about each other's versions
    job = Job((0,), 2000, 100, "float32", 5, "spikes")
    for peer in iter_peers(job, *job.generate_table()):
        with contextlib.suppress(ModuleNotFoundError):
            peer.run()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.random_jobs", description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--jobs", type=int, default=40, help="dense jobs; a third as many others")
    parser.add_argument("--kinds", choices=["dense", "other", "all"], default="all")
    options = parser.parse_args()
    print(machine.describe_machine())
    print(f"{'':<52}{'ours':>9}{'baseline':>9}{'default':>8}{'no JIT':>7}")
    groups = {
        "Dense arrays": draw_jobs(options.seed, options.jobs * (options.kinds != "other")),
        "Sparse, weighted, scaled and frames": draw_jobs(
            options.seed, options.jobs // 3 * (options.kinds != "dense"), use_other_kinds=True
        ),
    }
    results = {title: {job: run_job(job) for job in jobs} for title, jobs in groups.items() if jobs}
    for title, group in results.items():
        print(format_summary(title, group))


if __name__ == "__main__":
    main()
