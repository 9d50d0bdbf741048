"""The HTML report: end-to-end time for a small table, and time after the fit for a large one."""

import sys
import time

import numpy as np

import eigenaxis as ea
from benchmarks import data
from benchmarks.harness import Benchmark, Timing, make_process_timer, register_case


def _format_file_size(name: str) -> str:
    return f"{(data.get_cache_directory() / name).stat().st_size / 1e6:.1f} MB"


@register_case
def small() -> Benchmark:
    arguments = (
        "fit",
        "sample:usarrests",
        "--scale",
        "--report",
        data.get_cache_directory() / "small.html",
    )
    run = make_process_timer(
        sys.executable, "-c", "from eigenaxis.cli import main; main()", *arguments
    )
    run()
    return Benchmark(
        f"50×4 CSV, whole process (target 2 s); the page is {_format_file_size('small.html')}", run
    )


@register_case
def large() -> Benchmark:
    rng = np.random.default_rng(0)
    table = rng.standard_normal((1_000_000, 100))
    table /= np.sqrt(np.arange(1, 101))
    table[::5000] *= 3  # outliers, whose contributions need an extra pass
    labels = {"group": rng.choice(list("abcdef"), len(table)), "level": table[:, 0] ** 3}
    return _build_report_benchmark("with two labels", table, supplementary=labels)


@register_case
def named() -> Benchmark:
    import pyarrow as pa

    rng, row_count = np.random.default_rng(0), 1_000_000
    columns = {
        f"x{index}": rng.standard_normal(row_count) / np.sqrt(index) for index in range(1, 101)
    }
    names = pa.array(np.arange(row_count)).cast(pa.string())
    labels = {key: rng.choice(list("abcdef"), row_count) for key in ("group", "site")}
    table = pa.table({"name": names, **columns, **labels})
    return _build_report_benchmark("with names and two text labels", table, id="name")


def _build_report_benchmark(description: str, table: object, **options: object) -> Benchmark:
    def time_report() -> Timing:
        analysis = ea.analyze(table, **options)
        start = time.perf_counter()
        analysis.report(data.get_cache_directory() / "large.html")
        return Timing(time.perf_counter() - start)

    time_report()
    return Benchmark(
        f"1,000,000×100 {description}, beyond the fit (target 4 s); "
        f"the page is {_format_file_size('large.html')} (target 8 MB)",
        time_report,
    )
