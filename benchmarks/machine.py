"""This machine's peak throughput and library versions, as a reference for the timings."""

import contextlib
import functools
import platform
import re
from importlib import metadata
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from benchmarks.harness import measure_best_time
from eigenaxis.backends import jit
from eigenaxis.runtime import threads

_PACKAGES = ("numpy", "scipy", "llvmlite", "scikit-learn", "scikit-learn-intelex", "faiss-cpu")


@functools.cache
def measure_flops(dtype: type) -> float:
    """Return BLAS's operations per second in a large product."""
    square = np.ones((2000, 2000), dtype)
    return 2 * len(square) ** 3 / measure_best_time(lambda: square @ square).seconds


@functools.cache
def measure_bandwidth() -> float:
    """Return the bytes per second that BLAS reads from memory."""
    table, vector = np.ones((20_000, 2000)), np.ones(2000)
    return table.nbytes / measure_best_time(lambda: table @ vector).seconds


def estimate_min_seconds(table: np.ndarray) -> float:
    """Return the minimum time for BLAS to read ``table`` and form the smaller of XᵀX and XXᵀ."""
    dtype = np.float32 if table.dtype == np.float32 else np.float64
    return max(
        table.nbytes / measure_bandwidth(), table.size * min(table.shape) / measure_flops(dtype)
    )


def describe_machine() -> str:
    """Return a description of the CPU, its BLAS throughput and the library versions."""
    name, versions = platform.processor() or platform.machine(), []
    with contextlib.suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    vector_bits = 8 * jit.get_tuned_vector_bytes()
    kernels = f"our kernels on {vector_bits}-bit vectors" if vector_bits else "our fallback path"
    blas = {library.get("architecture") for library in threadpool_info()} - {None}
    return (
        f"{threads.get_thread_count()} cores of {name} "
        f"({kernels}, OpenBLAS for {', '.join(sorted(blas))}). "
        f"BLAS multiplies at {measure_flops(np.float64) / 1e9:.0f} GFLOP/s in float64 and "
        f"{measure_flops(np.float32) / 1e9:.0f} in float32, "
        f"and reads {measure_bandwidth() / 1e9:.0f} GB/s.\n"
        f"Python {platform.python_version()}, {', '.join(versions)}."
    )
