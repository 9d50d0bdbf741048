"""The end-to-end speedup of each JIT kernel. A kernel whose speedup is under 1.3× is removed."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

import eigenaxis as ea
from benchmarks import data
from benchmarks.harness import Benchmark, register_case
from eigenaxis.backends import dispatch, jit
from eigenaxis.backends.jit import multiply as multiply_kernels
from eigenaxis.backends.jit import scatter as scatter_kernels
from eigenaxis.linalg import tridiagonal

MIN_SPEEDUP = 1.3

KernelDisabler = Callable[[], AbstractContextManager[Any]]


def _build_benchmark(
    description: str, job: Callable[[], Any], disable_kernel: KernelDisabler = jit.disable
) -> Benchmark:
    def run_fallback() -> Any:
        with disable_kernel():
            return job()

    return Benchmark(description, job, {"without it": run_fallback}, target=MIN_SPEEDUP)


def _build_fit_benchmark(
    table: Any, count: Any, disable_kernel: KernelDisabler = jit.disable, **options: Any
) -> Benchmark:
    description = f"`fit` of {table.shape[0]}×{table.shape[1]} {table.dtype}, {count or 'all'}"
    return _build_benchmark(description, lambda: ea.fit(table, count, **options), disable_kernel)


@register_case
def scatter() -> Benchmark:
    return _build_fit_benchmark(data.make_planted(200_000, 60), 10)


@register_case
def whole_numbers() -> Benchmark:
    return _build_fit_benchmark(
        data.load_pixels()[:30_000],
        50,
        partial(patch.object, scatter_kernels, "compute_integer_sums", lambda *_: None),
    )


@register_case
def quantized() -> Benchmark:
    unquantized_throughputs = {
        name: getattr(dispatch, name)._replace(quantized_speedup=0)
        for name in ("AVX2_THROUGHPUT", "AVX512_THROUGHPUT")
    }
    return _build_fit_benchmark(
        data.make_planted(1500, 40_000),
        20,
        partial(patch.multiple, dispatch, **unquantized_throughputs),
    )


@register_case
def multiply() -> Benchmark:
    table = data.make_planted(200_000, 60) + 100
    model = ea.fit(table, 20)
    return _build_benchmark(
        "`transform` of 200000×60 float64 with an offset, 20", lambda: model.transform(table)
    )


@register_case
def thin_products() -> Benchmark:
    disable_kernel = partial(
        patch.object, multiply_kernels, "should_use_thin_kernel", lambda *_: False
    )
    return _build_fit_benchmark(data.make_planted(4000, 3000, np.float32), 2, disable_kernel)


@register_case
def householder() -> Benchmark:
    fallbacks = {
        "_reduce_to_tridiagonal": tridiagonal._reduce_by_lapack,
        "_apply_reflectors": tridiagonal._apply_reflectors_by_lapack,
    }
    return _build_fit_benchmark(
        data.make_planted(1200, 900), 100, partial(patch.multiple, tridiagonal, **fallbacks)
    )


@register_case
def eigenvectors() -> Benchmark:
    disable_kernel = partial(
        patch.object, tridiagonal, "_solve_selected_pairs", tridiagonal._solve_by_mrrr
    )
    return _build_fit_benchmark(data.make_planted(1200, 900), 225, disable_kernel)


@register_case
def sparse() -> Benchmark:
    return _build_fit_benchmark(data.make_cell_counts(40_000, 3000, 0.03), 20, solver="krylov")


@register_case
def sparse_scatter() -> Benchmark:
    return _build_fit_benchmark(data.make_cell_counts(40_000, 3000, 0.03)[:, :1000], None)


@register_case
def rows() -> Benchmark:
    table = data.make_planted(20_000, 200)
    table[np.random.default_rng(0).random(table.shape) < 0.1] = np.nan
    return _build_fit_benchmark(table, 10, missing="impute")
