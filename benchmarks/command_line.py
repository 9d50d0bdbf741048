"""The command line, timed end to end against equivalent Python scripts."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import eigenaxis as ea
from benchmarks import data
from benchmarks.harness import Benchmark, Timing, make_process_timer, register_case

ROW_COUNT, COLUMN_COUNT, COMPONENT_COUNT = 500_000, 100, 10
POLARS, PANDAS = "polars and scikit-learn", "pandas and scikit-learn"

FIT_SCRIPT = """
import json, sys, {library}
from sklearn.decomposition import PCA
table = {library}.read_csv(sys.argv[1])
pca = PCA(int(sys.argv[2])).fit(rows := table.{numbers}.to_numpy())
print(json.dumps({{"variances": pca.explained_variance_.tolist()}}))
"""
POLARS_SCRIPT = FIT_SCRIPT.format(library="polars", numbers="select(polars.selectors.numeric())")
PANDAS_SCRIPT = FIT_SCRIPT.format(library="pandas", numbers="select_dtypes('number')")
WRITERS = {
    "csv": "polars.DataFrame(pca.transform(rows)).write_csv(sys.argv[3])",
    "parquet": "polars.DataFrame(pca.transform(rows)).write_parquet(sys.argv[3])",
    "npy": "import numpy; numpy.save(sys.argv[3], pca.transform(rows))",
}
ARRAY_SCRIPT = """
import sys, numpy, scipy.sparse
from sklearn.decomposition import PCA
load = scipy.sparse.load_npz if sys.argv[1].endswith(".npz") else numpy.load
PCA(int(sys.argv[2])).fit(load(sys.argv[1]))
"""


def make_cli_timer(*arguments: object) -> Callable[[], Timing]:
    return make_process_timer(sys.executable, "-m", "eigenaxis", *arguments)


def make_script_timer(source: str, *arguments: object) -> Callable[[], Timing]:
    return make_process_timer(sys.executable, "-c", source, *arguments)


def make_table() -> np.ndarray:
    return data.make_planted(ROW_COUNT, COLUMN_COUNT).round(5)


def ensure_large_csv() -> Path:
    """Return the path of a cached 420 MB CSV file of `make_table`."""
    import polars as pl

    return data.ensure_cached_file(
        "command-line.csv",
        lambda path: pl.DataFrame(make_table()).write_csv(path, float_precision=5),
    )


def make_json_error_metric() -> Callable[[str], float]:
    compute_error = data.make_error_metric("command-line", make_table(), COMPONENT_COUNT)
    return lambda stdout: compute_error(json.loads(stdout)["variances"])


@register_case
def help() -> Benchmark:
    return Benchmark("`eigenaxis --help`", make_cli_timer("--help"))


@register_case
def small() -> Benchmark:
    path = ea.sample("usarrests")
    peers = {
        POLARS: make_script_timer(POLARS_SCRIPT, path, 2),
        PANDAS: make_script_timer(PANDAS_SCRIPT, path, 2),
    }
    return Benchmark("`fit` of a 50×4 CSV file", make_cli_timer("fit", path), peers)


@register_case
def csv() -> Benchmark:
    path = ensure_large_csv()
    return Benchmark(
        f"`fit` of a {path.stat().st_size / 1e6:.0f} MB CSV file, "
        f"{ROW_COUNT}×{COLUMN_COUNT}, {COMPONENT_COUNT}",
        make_cli_timer("fit", path, "-k", COMPONENT_COUNT, "--json"),
        {
            POLARS: make_script_timer(POLARS_SCRIPT, path, COMPONENT_COUNT),
            PANDAS: make_script_timer(PANDAS_SCRIPT, path, COMPONENT_COUNT),
        },
        make_json_error_metric(),
        target=2,
    )


def build_scores_benchmark(extension: str) -> Benchmark:
    path, scores = (
        ensure_large_csv(),
        data.get_cache_directory() / f"command-line-scores.{extension}",
    )
    return Benchmark(
        f"the same, and `--scores` as .{extension}",
        make_cli_timer("fit", path, "-k", COMPONENT_COUNT, "--json", "--scores", scores),
        {
            POLARS: make_script_timer(
                POLARS_SCRIPT + WRITERS[extension], path, COMPONENT_COUNT, scores
            )
        },
        make_json_error_metric(),
    )


for extension in WRITERS:
    register_case(partial(build_scores_benchmark, extension), f"scores_{extension}", __name__)


def build_array_file_benchmark(description: str, path: Path) -> Benchmark:
    peers = {"scikit-learn": make_script_timer(ARRAY_SCRIPT, path, 50)}
    return Benchmark(f"`fit` of {description}, 50", make_cli_timer("fit", path, "-k", 50), peers)


@register_case
def npy() -> Benchmark:
    path = data.ensure_cached_file("images.npy", lambda path: np.save(path, data.load_images()))
    return build_array_file_benchmark("images in a .npy file", path)


@register_case
def npz() -> Benchmark:
    data.load_text()
    return build_array_file_benchmark(
        "text in a sparse .npz file", data.get_cache_directory() / "text.npz"
    )
