"""Time eigenaxis and its peers one after another, and print the results.

A module in this package adds cases by decorating functions that return a `Benchmark`::

    @register_case
    def csv() -> Benchmark:
        path = data.ensure_cached_file("table.csv", write_table)    # not timed
        return Benchmark(
            "500000×100 CSV, 10",
            run_eigenaxis=lambda: ea.fit(path, 10).variances,
            peers={"polars": make_process_timer(sys.executable, "-c", SCRIPT, path)},
            target=1.5,
        )

The function's name is the case's name. `python -m benchmarks MODULE` runs all of a module's cases,
and `python -m benchmarks MODULE.csv` runs that one.
"""

import contextlib
import gc
import math
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

# A peer can be the baseline only if its relative error is at most this.
MAX_BASELINE_ERROR = 1e-4
EIGENAXIS = "eigenaxis"
# Idle BLAS and OpenMP threads spin for a while, and would slow the next timed call.
COOLDOWN_SECONDS = 0.15
# Fast calls are repeated for at least this long, since a few microsecond timings are mostly noise.
MIN_TIMING_SECONDS = 0.3
# Time budget that limits the repeats of slow calls.
MAX_TIMING_SECONDS = 4.0


class SkipBenchmark(Exception):
    """Raised by a case or a peer whose data or library is not installed."""


@dataclass(frozen=True)
class Benchmark:
    """One job, implemented with eigenaxis and with each peer.

    Each implementation is a call without arguments, which may return a `Timing` of itself.
    `compute_error` maps a call's return value to its relative error. `target` is the required
    ratio of the baseline's time to eigenaxis's. `estimate_min_seconds` returns the time that the
    textbook method would take at the machine's peak throughput.
    """

    description: str
    run_eigenaxis: Callable[[], Any]
    peers: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    compute_error: Callable[[Any], float] | None = None
    target: float | None = None
    estimate_min_seconds: Callable[[], float] | None = None


@dataclass(frozen=True)
class Timing:
    """Minimum time, peak additional memory in bytes, and error of one implementation."""

    seconds: float
    memory: float | None = None
    error: float | None = None
    value: Any = None


@dataclass(frozen=True)
class BenchmarkResult:
    """The timings of one benchmark, keyed by implementation."""

    description: str
    target: float | None
    timings: dict[str, Timing]
    min_seconds: float | None = None

    @property
    def baseline(self) -> str | None:
        """The name of the fastest accurate peer."""
        accurate = {
            name: timing.seconds
            for name, timing in self.timings.items()
            if name != EIGENAXIS and (timing.error is None or timing.error <= MAX_BASELINE_ERROR)
        }
        return min(accurate, key=accurate.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The baseline's time divided by eigenaxis's."""
        return (
            self.timings[self.baseline].seconds / self.timings[EIGENAXIS].seconds
            if self.baseline
            else None
        )


CASES: dict[str, dict[str, Callable[[], Benchmark]]] = defaultdict(dict)


def register_case(
    build: Callable[[], Benchmark], name: str | None = None, module: str | None = None
) -> Any:
    """Register a function that builds a `Benchmark`, by default under its own name and module."""
    group = (module or build.__module__).rpartition(".")[2]
    CASES[group][name or build.__name__] = build
    return build


# A child inherits its parent's peak memory, so commands are started from this small process.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
seconds = time.perf_counter() - start
unit = 1 if sys.platform == "darwin" else 1024
print("\\n", seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit)
"""


def make_process_timer(
    *arguments: object, env: Mapping[str, str] | None = None
) -> Callable[[], Timing]:
    """Return a call that times a subprocess. Its `Timing.value` is the standard output."""

    def time_process() -> Timing:
        launcher_command = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, arguments)]
        process = subprocess.run(launcher_command, env=env, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(process.stderr)
        output, _, measurements = process.stdout.rstrip().rpartition("\n")
        seconds, memory = map(float, measurements.split())
        return Timing(seconds, memory, value=output)

    return time_process


def read_memory_status(field_name: str) -> float:
    """Return a memory field of /proc/self/status, such as VmRSS or VmHWM, in bytes."""
    status = Path("/proc/self/status").read_text()
    return 1024 * float(re.findall(rf"{field_name}:\s*(\d+)", status)[0])


def _time_call(call: Callable[[], Any]) -> Timing:
    start = time.perf_counter()
    value = call()
    seconds = time.perf_counter() - start
    return value if isinstance(value, Timing) else Timing(seconds, value=value)


def _time_call_with_memory(call: Callable[[], Any]) -> Timing:
    import ctypes

    gc.collect()
    try:
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)  # reused free memory would not be counted
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except OSError, TypeError:
        return _time_call(call)
    before = read_memory_status("VmRSS")
    timing = _time_call(call)
    if timing.memory is None:
        return replace(timing, memory=max(read_memory_status("VmHWM") - before, 0))
    return timing


def measure_best_time(call: Callable[[], Any], repeats: int = 3) -> Timing:
    """Return the minimum time of repeated calls, with the second call's peak memory and value.

    There are up to ``repeats`` calls after the first, or more if they are fast. The first includes
    imports and compilation, so it is the only call just when it is too slow for that to matter.
    """
    time.sleep(COOLDOWN_SECONDS)
    start = time.perf_counter()
    first = _time_call_with_memory(call)
    if time.perf_counter() - start > 3 * MAX_TIMING_SECONDS:
        return first
    start = time.perf_counter()
    second = _time_call_with_memory(call)
    times = [first.seconds, second.seconds]
    while (elapsed := time.perf_counter() - start) < MIN_TIMING_SECONDS or (
        len(times) <= repeats and elapsed < MAX_TIMING_SECONDS / 2
    ):
        times.append(_time_call(call).seconds)
    return replace(second, seconds=min(times))


def run_benchmark(
    benchmark: Benchmark, peers: Iterable[str] | None = None, repeats: int = 3
) -> BenchmarkResult:
    """Time eigenaxis, then each peer whose name contains one of ``peers`` (all by default)."""
    calls = {EIGENAXIS: benchmark.run_eigenaxis} | {
        name: call
        for name, call in benchmark.peers.items()
        if peers is None or any(substring in name for substring in peers)
    }
    timings = {}
    for name, call in calls.items():
        try:
            timing = measure_best_time(call, repeats)
        except (SkipBenchmark, ModuleNotFoundError) as skip_reason:
            if name == EIGENAXIS:
                raise
            print(f"  {name}: skipped ({skip_reason})")
            continue
        error = float(benchmark.compute_error(timing.value)) if benchmark.compute_error else None
        timings[name] = Timing(timing.seconds, timing.memory, error)
    return BenchmarkResult(
        benchmark.description,
        benchmark.target,
        timings,
        benchmark.estimate_min_seconds and benchmark.estimate_min_seconds(),
    )


def format_seconds(seconds: float) -> str:
    """Format a duration to three significant digits, with a unit."""
    for unit, unit_seconds in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= 0.9995 * unit_seconds:
            return f"{seconds / unit_seconds:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def format_memory(memory: float | None) -> str:
    """Format a byte count in MB, or None as an empty string."""
    return "" if memory is None else f"{memory / 1e6:.0f} MB"


def format_error(error: float | None) -> str:
    """Format a relative error to one significant digit."""
    return "" if error is None else re.sub(r"e([-+])0", r"e\1", f"{error:.0e}") if error else "0"


def print_result(result: BenchmarkResult) -> None:
    """Print each implementation's time, ratio to eigenaxis, peak additional memory and error."""
    eigenaxis_seconds = result.timings[EIGENAXIS].seconds
    for name, timing in result.timings.items():
        note = ""
        if name == result.baseline:
            note = "baseline"
            if result.target:
                meets_target = timing.seconds / eigenaxis_seconds >= result.target
                note += f"; target {result.target:g}× {'met' if meets_target else 'MISSED'}"
        line = f"  {name:<30}{format_seconds(timing.seconds):>9}"
        line += f"{timing.seconds / eigenaxis_seconds:>8.2f}×"
        line += f"{format_memory(timing.memory):>9}{format_error(timing.error):>8}  {note}"
        print(line.rstrip(), flush=True)


def compute_mean_ratio(results: Iterable[BenchmarkResult]) -> float:
    """Return the geometric mean of the ratios, or NaN if no benchmark has a baseline."""
    ratios = [result.ratio for result in results if result.ratio]
    return statistics.geometric_mean(ratios) if ratios else math.nan
