"""Fits of data on a GPU, against equivalent PyTorch code.

    python -m benchmarks.gpu random SEED [--jobs 40]    random fits: the headline figure
    python -m benchmarks.gpu large                      large fits of fixed shapes
    python -m benchmarks.gpu calls                      streams, transforms, host and sparse data

A time is the median of synchronized calls after a first one. The baseline is the fastest method
whose variances are accurate to 1e-4. Every eigenaxis fit is checked against the accuracy contract.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import eigenaxis as ea
from benchmarks.gpu_data import Job, ReferenceSolution, draw_jobs, generate_table
from benchmarks.harness import MAX_BASELINE_ERROR

# The summary covers jobs whose baseline takes over LARGE_SECONDS. A ratio under MIN_RATIO loses.
LARGE_SECONDS, MIN_RATIO = 0.02, 0.9

# Calls are repeated for this long, within these counts.
_TIMING_SECONDS, _MIN_CALLS, _MAX_CALLS = 0.1, 3, 21

LARGE_JOBS = (
    Job(10_000, 256, "float32", 10),
    Job(60_000, 1000, "float64", 10),
    Job(20_000_000, 32, "float32", 8),
    Job(2_000_000, 768, "float32", 128),
    Job(1_000_000, 1024, "float16", 256),
    Job(500_000, 4096, "bfloat16", 64),
    Job(200_000, 4096, "float32", None),
    Job(2000, 200_000, "float32", 20),
    Job(50_000, 8192, "float32", 50),
    Job(12_000, 12_000, "float32", 50),
)


def time_call(call: Callable[[], Any], max_seconds: float = math.inf) -> float:
    """Return the median time of a warmed-up call. One over ``max_seconds`` is not repeated."""
    import torch

    times: list[float] = []
    while len(times) < _MIN_CALLS or (sum(times) < _TIMING_SECONDS and len(times) < _MAX_CALLS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        if times[0] > max_seconds:
            break
    return statistics.median(times)


def fit_by_eigh(table: Any, requested: int | float | None, dtype: Any) -> Any:
    """Fit by `eigh` of the smaller of the scatter and Gram matrices, and return the variances."""
    import torch

    centred = table.to(dtype)
    centred = centred - centred.mean(0)
    is_wide = len(table) < table.shape[1]
    values, vectors = torch.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
    values, count = values.flip(0), requested or len(values)
    if isinstance(requested, float):
        count = int(torch.searchsorted(values.cumsum(0), requested * values.sum())) + 1
    if is_wide:
        (vectors.flip(1)[:, :count] / values[:count].sqrt()).T @ centred
    return values[:count] / (len(table) - 1)


def fit_by_sketch(table: Any, count: int, sketch_size: int, iteration_count: int) -> Any:
    import torch

    table = table.float() if table.itemsize < 4 else table
    return torch.pca_lowrank(table, sketch_size, niter=iteration_count)[1][:count] ** 2 / (
        len(table) - 1
    )


def time_baseline(
    table: Any, requested: int | float | None, reference: ReferenceSolution
) -> tuple[float, str]:
    """Return the time and the name of the fastest accurate method."""
    import torch

    # Each family stops at its first accurate member, or once it is slower than the best so far.
    families = [
        [(f"eigh {dtype}", partial(fit_by_eigh, table, requested, getattr(torch, dtype)))]
        for dtype in ("float32", "float64")
    ]
    if isinstance(requested, int):
        families += [
            [
                (
                    f"pca_lowrank {sketch_size}, {count}",
                    partial(fit_by_sketch, table, requested, sketch_size, count),
                )
                for count in (0, 1, 2, 3, 4, 6, 8, 12, 16, 24)
            ]
            for sketch_size in (requested + 10, 2 * requested + 20)
            if sketch_size < min(table.shape)
        ]
    best = math.inf, "none"
    for family in families:
        for name, call in family:
            is_accurate = reference.measure_error(call()) <= MAX_BASELINE_ERROR
            seconds = time_call(call, min(1.3 * best[0], 0.3) if is_accurate else 0.0)
            if is_accurate:
                best = min(best, (seconds, name))
            if is_accurate or seconds > best[0]:
                break
    return best


def run_fit_benchmarks(jobs: list[Job], device: str) -> None:
    """Time and check some fits, and print the summary figures."""
    results = []
    for job in jobs:
        table = generate_table(job, device)
        reference, model = ReferenceSolution.from_table(table), ea.fit(table, job.n_components)
        if violations := reference.list_violations(model, table):
            raise AssertionError(f"{job} breaks the contract: {', '.join(violations)}")
        seconds = time_call(lambda: ea.fit(table, job.n_components).components)  # noqa: B023
        baseline, name = time_baseline(table, job.n_components, reference)
        certificate = model.certificate
        path = f"{certificate.solver}, {certificate.arithmetic}, {certificate.method}"
        print_row(str(job), seconds, baseline, f"{name} | {path}, {certificate.passes}")
        if baseline < math.inf:
            results.append((baseline, baseline / seconds))
    ratios = [ratio for _, ratio in results]
    if large := [ratio for baseline, ratio in results if baseline > LARGE_SECONDS]:
        print(f"{len(large)} jobs over 20 ms: {statistics.geometric_mean(large):.2f}×")
    print(
        f"all {len(ratios)} jobs: {statistics.geometric_mean(ratios):.2f}×, the worst "
        f"{min(ratios):.2f}×, {sum(ratio < MIN_RATIO for ratio in ratios)} under {MIN_RATIO}×"
    )


def iter_calls(device: str) -> Iterator[tuple[str, Callable[[], Any], Callable[[], Any]]]:
    """Yield (name, eigenaxis call, baseline call) for streams, transforms, host and sparse data."""
    import torch

    table = generate_table(Job(1_000_000, 768, "float32", 128), device)
    model, batches = ea.fit(table, 128), table[: 98 * 4096].split(4096)
    mean, components, scores = model.mean, model.components, model.transform(table)

    def fit_batches() -> Any:
        pca = ea.PCA(128)
        for batch in batches:
            pca.partial_fit(batch)
        return pca.components_

    def accumulate_batches() -> Any:
        total = torch.zeros(768, dtype=torch.float64, device=device)
        scatter = torch.zeros(768, 768, dtype=torch.float64, device=device)
        for batch in batches:
            widened = batch.double()
            total += widened.sum(0)
            scatter.addmm_(widened.T, widened)
        return torch.linalg.eigh(scatter.addr_(total, total, alpha=-1 / (98 * 4096)))

    yield "partial_fit of 98 batches", fit_batches, accumulate_batches
    for name, rows in ("transform", table), ("transform of 64 rows", table[:64]):
        yield name, partial(model.transform, rows), lambda rows=rows: (rows - mean) @ components.T
    inverse = partial(model.inverse_transform, scores)
    yield "inverse_transform", inverse, lambda: torch.addmm(mean, scores, components)
    array = table.numpy(force=True)
    fit_host = partial(ea.fit, array, 128, device=device)
    yield "NumPy array, against its upload", fit_host, lambda: torch.from_numpy(array).to(device)

    counts = generate_table(Job(500_000, 2000, "float32", 50, "rectified"), device).log1p_()
    counts *= torch.rand_like(counts) < 0.08 / (counts > 0).float().mean()
    sparse = counts.to_sparse_csr()
    yield "500000×2000 CSR at 8%", partial(ea.fit, sparse, 50), partial(fit_by_tiles, sparse)


def fit_by_tiles(matrix: Any, tile_rows: int = 50_000) -> Any:
    """Find the components of a CSR tensor from dense tiles, in float32."""
    import torch

    row_count, column_count = matrix.shape
    pointers, indices, data = matrix.crow_indices(), matrix.col_indices(), matrix.values()
    total, scatter = 0, torch.zeros(column_count, column_count, device=data.device)
    for start in range(0, row_count, tile_rows):
        tile_pointers = pointers[start : start + tile_rows + 1]
        entries, shape = (
            slice(int(tile_pointers[0]), int(tile_pointers[-1])),
            (len(tile_pointers) - 1, column_count),
        )
        tile = torch.sparse_csr_tensor(
            tile_pointers - tile_pointers[0], indices[entries], data[entries], shape
        )
        dense = tile.to_dense()
        total = total + dense.sum(0)
        scatter.addmm_(dense.T, dense)
    return torch.linalg.eigh(scatter.addr_(total, total, alpha=-1 / row_count))


def run_call_benchmarks(device: str) -> None:
    for name, call, baseline in iter_calls(device):
        call(), baseline()
        print_row(name, time_call(call), time_call(baseline))


def print_row(name: str, seconds: float, baseline: float, detail: str = "") -> None:
    measurements = f"{1e3 * baseline:9.2f}{1e3 * seconds:9.2f}{baseline / seconds:7.2f}"
    print(f"{name:<44}{measurements}  {detail}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("suite", choices=["random", "large", "calls"])
    parser.add_argument(
        "seed", type=int, nargs="?", default=int(np.random.SeedSequence().entropy % 9999)
    )
    parser.add_argument("--jobs", type=int, default=40)
    options = parser.parse_args()
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, seed {options.seed}")
    print(f"{'ms':<44}{'baseline':>9}{'ours':>9}{'ratio':>7}")
    if options.suite == "calls":
        run_call_benchmarks("cuda")
    else:
        is_random = options.suite == "random"
        run_fit_benchmarks(
            draw_jobs(options.seed, options.jobs) if is_random else [*LARGE_JOBS], "cuda"
        )


if __name__ == "__main__":
    main()
