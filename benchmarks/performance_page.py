"""Store the latest result of each case, and write them all into docs/performance.md.

The page marks each table's location with ``<!-- MODULE -->`` and ``<!-- end -->``.
"""

import json
import re
from dataclasses import asdict
from pathlib import Path

from benchmarks import data, machine
from benchmarks.harness import (
    EIGENAXIS,
    BenchmarkResult,
    Timing,
    compute_mean_ratio,
    format_error,
    format_memory,
    format_seconds,
)
from benchmarks.peers import DEFAULT_PEER

PAGE_PATH = Path(__file__).parents[1] / "docs" / "performance.md"
CHART_PATH = PAGE_PATH.parent / "images" / "speed.svg"
CHART_GROUP = "workloads"


def _get_result_path(group: str, name: str) -> Path:
    return data.get_cache_directory() / f"result-{group}-{name}.json"


def save_result(group: str, name: str, result: BenchmarkResult) -> None:
    """Write a result as JSON in the cache directory."""
    _get_result_path(group, name).write_text(json.dumps(asdict(result)))


def _load_results(group: str, names: list[str]) -> dict[str, BenchmarkResult]:
    results = {}
    for name in names:
        if _get_result_path(group, name).exists():
            fields = json.loads(_get_result_path(group, name).read_text())
            fields["timings"] = {
                tool: Timing(**timing_fields) for tool, timing_fields in fields["timings"].items()
            }
            results[name] = BenchmarkResult(**fields)
    return results


def write_page(cases: dict[str, list[str]]) -> str:
    """Rewrite the page's tables and its chart, and return the tables."""
    results = {group: _load_results(group, names) for group, names in cases.items()}
    sections = {"machine": machine.describe_machine()}
    sections |= {
        group: _format_table(group_results)
        for group, group_results in results.items()
        if group_results
    }
    text = PAGE_PATH.read_text(encoding="utf-8")
    for name, section in sections.items():
        match = re.search(rf"(?s)<!-- {name} -->\n(.*?)<!-- end -->", text)
        if not match:
            raise SystemExit(f"Add the lines <!-- {name} --> and <!-- end --> to {PAGE_PATH}.")
        text = f"{text[: match.start(1)]}{section}\n{text[match.end(1) :]}"
    PAGE_PATH.write_text(text, encoding="utf-8")
    if results[CHART_GROUP]:
        _draw_chart(results[CHART_GROUP])
    return "\n\n".join(f"{name}\n{section}" for name, section in sections.items())


def _format_timing(timing: Timing | None) -> str:
    if timing is None:
        return ""
    error = format_error(timing.error)
    return format_seconds(timing.seconds) + (error and f" ({error})")


def _format_row(name: str, result: BenchmarkResult) -> dict[str, str]:
    eigenaxis_timing, baseline, ratio = result.timings[EIGENAXIS], result.baseline, result.ratio
    min_seconds = result.min_seconds
    if baseline is None:  # no peer is accurate, so show the first one
        baseline = next((tool for tool in result.timings if tool != EIGENAXIS), None)
        ratio = baseline and result.timings[baseline].seconds / eigenaxis_timing.seconds
    return {
        "Case": name,
        "Job": result.description,
        EIGENAXIS: _format_timing(eigenaxis_timing),
        "Baseline": f"{baseline}: {_format_timing(result.timings[baseline])}" if baseline else "",
        "Ratio": f"**{ratio:.1f}×**" if ratio else "",
        DEFAULT_PEER: _format_timing(result.timings.get(DEFAULT_PEER)),
        "Floor ÷ ours": f"{min_seconds / eigenaxis_timing.seconds:.1f}" if min_seconds else "",
        "Memory": format_memory(eigenaxis_timing.memory),
    }


def _format_table(results: dict[str, BenchmarkResult]) -> str:
    rows = [_format_row(name, result) for name, result in results.items()]
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    lines = [
        headers,
        ["---"] * len(headers),
        *([row[header] for header in headers] for row in rows),
    ]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    if not all(result.baseline and DEFAULT_PEER in result.timings for result in results.values()):
        return table
    mean = compute_mean_ratio(results.values())
    return f"{table}\n\nThe geometric mean of the ratios is **{mean:.1f}×**."


def _draw_chart(results: dict[str, BenchmarkResult]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 0.45 * len(results) + 1), layout="constrained")
    axes = figure.subplots()
    peers = {
        "fastest accurate peer": ("#1f6fb2", -0.19, lambda result: result.baseline or DEFAULT_PEER),
        DEFAULT_PEER: ("#b8c2cc", 0.19, lambda result: DEFAULT_PEER),
    }
    for label, (color, shift, select_peer) in peers.items():
        ratios = [
            result.timings[select_peer(result)].seconds / result.timings[EIGENAXIS].seconds
            for result in results.values()
        ]
        positions = [index + shift for index in range(len(ratios))]
        bars = axes.barh(positions, [r - 1 for r in ratios], 0.38, left=1, color=color, label=label)
        axes.bar_label(bars, [f"{ratio:.1f}×" for ratio in ratios], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(results)), list(results))
    axes.set(xlabel="their time ÷ eigenaxis's time", ylim=(len(results) - 0.4, -0.6), xmargin=0.1)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    CHART_PATH.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": EIGENAXIS, "svg.fonttype": "none"}):
        figure.savefig(CHART_PATH, metadata={"Date": None})
