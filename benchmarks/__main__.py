"""Run benchmarks by name."""

import argparse
import importlib
import importlib.util
import pkgutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness, performance_page

DEFAULT_GROUP = "workloads"


def load_cases(group: str) -> dict:
    importlib.import_module(f"benchmarks.{group}")
    return harness.CASES[group]


def list_groups() -> list[str]:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    return [m.name for m in modules if not m.name.startswith("_") and load_cases(m.name)]


def resolve_cases(names: list[str]) -> Iterator[tuple[str, str]]:
    """Yield (group, case) for each MODULE, MODULE.CASE, workload name, or `all`."""
    for name in list_groups() if names == ["all"] else names:
        group, _, case_name = name.partition(".")
        if not importlib.util.find_spec(f"benchmarks.{group}"):
            group, case_name = DEFAULT_GROUP, name
        if case_name and case_name not in load_cases(group):
            raise SystemExit(f"There is no benchmark named {name}. See --list.")
        yield from (
            (group, selected_name)
            for selected_name in ([case_name] if case_name else load_cases(group))
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="MODULE, MODULE.CASE, a workload, or all")
    add("--list", action="store_true", help="list every benchmark")
    add("--ours", dest="peers", action="store_const", const=[], help="time no peer")
    add("--peer", dest="peers", action="append", help="time only peers with this in their name")
    add("--repeats", type=int, default=3, help="timed calls after the first (default 3)")
    add("--page", action="store_true", help="write the latest results to docs/performance.md")
    options = parser.parse_args()
    for category in (FutureWarning, UserWarning):  # peers warn about each other's versions
        warnings.simplefilter("ignore", category)
    if options.list:
        for group in list_groups():
            print(f"{group}: {' '.join(load_cases(group))}")
        return
    if options.names or not options.page:
        run_benchmarks(options.names or [DEFAULT_GROUP], options.peers, options.repeats)
    if options.page:
        print(
            performance_page.write_page({group: list(load_cases(group)) for group in list_groups()})
        )


def run_benchmarks(names: list[str], peers: list[str] | None, repeats: int) -> None:
    results: dict[str, list[harness.BenchmarkResult]] = {}
    print(f"{'':<32}{'time':>9}{'ratio':>9}{'memory':>9}{'error':>8}")
    for group, name in list(resolve_cases(names)):
        try:
            benchmark = load_cases(group)[name]()
            print(f"{name}: {benchmark.description}", flush=True)
            result = harness.run_benchmark(benchmark, peers, repeats)
        except (harness.SkipBenchmark, ModuleNotFoundError) as skip_reason:
            print(f"{name}: skipped ({skip_reason})")
            continue
        del benchmark  # frees its data before the next is loaded
        harness.print_result(result)
        if peers is None:
            performance_page.save_result(group, name, result)
        results.setdefault(group, []).append(result)
    for group, group_results in results.items():
        if (count := sum(bool(result.baseline) for result in group_results)) > 1:
            mean = harness.compute_mean_ratio(group_results)
            print(f"{group}: {mean:.2f}× the baseline (geometric mean of {count})")


if __name__ == "__main__":
    main()
