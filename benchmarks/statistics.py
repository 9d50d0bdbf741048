"""`ea.analyze`, imputation, monitoring, robust PCA and the bootstrap."""

import shutil
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

import eigenaxis as ea
from benchmarks import data
from benchmarks.harness import Benchmark, SkipBenchmark, Timing, make_process_timer, register_case
from benchmarks.workloads import describe_table

COMPONENT_COUNT = 50


def compute_eigenaxis_tables(frame: pd.DataFrame) -> list[pd.DataFrame]:
    analysis = ea.analyze(frame, COMPONENT_COUNT)
    columns = [
        analysis.columns.loadings,
        analysis.columns.correlations,
        analysis.columns.cos2,
        analysis.columns.contributions,
    ]
    return [
        analysis.variance,
        *columns,
        analysis.rows.scores,
        analysis.rows.cos2,
        analysis.rows.contributions,
    ]


def compute_prince_tables(frame: pd.DataFrame) -> list[pd.DataFrame]:
    import prince

    pca = prince.PCA(n_components=COMPONENT_COUNT, rescale_with_std=False, random_state=0).fit(
        frame
    )
    columns = [pca.column_correlations, pca.column_cosine_similarities_, pca.column_contributions_]
    rows = [pca.row_coordinates(frame), pca.row_cosine_similarities(frame), pca.row_contributions_]
    return [pca.eigenvalues_summary, *columns, *rows]


@register_case
def tables() -> Benchmark:
    frame = pd.DataFrame(data.load_images())
    peers = {"prince": partial(compute_prince_tables, frame)}
    return Benchmark(
        "all tables of images, 50", partial(compute_eigenaxis_tables, frame), peers, target=3
    )


@register_case
def tables_beside_fit() -> Benchmark:
    frame = pd.DataFrame(data.load_images())
    peers = {"our `fit` and `transform`": lambda: ea.fit(frame, COMPONENT_COUNT).transform(frame)}
    return Benchmark("the same", partial(compute_eigenaxis_tables, frame), peers, target=0.5)


def build_auto_benchmark(load: Callable[[], np.ndarray]) -> Benchmark:
    table = load()
    count = ea.fit(table, "auto").n_components
    return Benchmark(
        f'`"auto"` on {describe_table(table)}',
        lambda: ea.fit(table, "auto"),
        {f"our `fit` of the {count} that it keeps": lambda: ea.fit(table, count)},
        target=1 / 3,
    )


for name, load in [
    ("images", data.load_images),
    ("square", partial(data.make_planted, 8000, 8000)),
    ("text", data.load_text),
]:
    register_case(partial(build_auto_benchmark, load), f"auto_{name}", __name__)


@register_case
def impute() -> Benchmark:
    table = data.make_planted(20_000, 200)
    incomplete = np.where(np.random.default_rng(0).random(table.shape) < 0.1, np.nan, table)

    def fit_statsmodels() -> object:
        from statsmodels.multivariate.pca import PCA

        return PCA(incomplete, 10, standardize=False, missing="fill-em", method="eig")

    return Benchmark(
        "20000×200 with 10% missing, 10",
        lambda: ea.fit(incomplete, 10, missing="impute"),
        {"statsmodels' EM": fit_statsmodels},
        target=5,
    )


@register_case
def monitor() -> Benchmark:
    table = data.load_images()
    return Benchmark(
        "limits from 60000 images, and a check of 10000",
        lambda: ea.analyze(table[:60_000], COMPONENT_COUNT).monitor().check(table[60_000:]),
    )


# Timed inside R, so that R's startup and reading the table are excluded.
RRCOV_SCRIPT = """
suppressMessages(library(rrcov))
table <- matrix(readBin(commandArgs(TRUE)[1], "double", 4e6), 20000, byrow = TRUE)
cat(system.time(PcaHubert(table, k = 5))[["elapsed"]])
"""


@register_case
def robust() -> Benchmark:
    table = np.array(data.make_planted(20_000, 200), np.float64)
    table[::10] += 10 * table.std() * np.random.default_rng(0).standard_normal(200)
    path = data.ensure_cached_file("contaminated.bin", table.tofile)

    def time_rrcov() -> Timing:
        if not shutil.which("Rscript"):
            raise SkipBenchmark("R is not installed")
        return Timing(float(make_process_timer("Rscript", "-e", RRCOV_SCRIPT, path)().value))

    return Benchmark(
        "robust PCA of 20000×200 with 10% outliers, 5",
        lambda: ea.analyze(table, 5, robust=True).rows.outliers,
        {"rrcov's PcaHubert": time_rrcov},
        target=5,
    )


def build_bootstrap_benchmark(row_count: int, column_count: int, resample_count: int) -> Benchmark:
    table = data.make_planted(row_count, column_count)

    def fit_resamples() -> object:
        from sklearn.decomposition import PCA

        draws = np.random.default_rng(0).integers(row_count, size=(resample_count, row_count))
        return [PCA(5).fit(table[indices]).components_ for indices in draws]

    return Benchmark(
        f"{resample_count} resamples of {row_count}×{column_count}, 5",
        lambda: ea.analyze(table, 5).bootstrap(resample_count),
        {"a loop over scikit-learn": fit_resamples},
    )


register_case(partial(build_bootstrap_benchmark, 2500, 25, 1000), "bootstrap_tall", __name__)
register_case(partial(build_bootstrap_benchmark, 100, 10_000, 100), "bootstrap_wide", __name__)
