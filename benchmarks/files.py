"""`ea.fit` of a path, against the standard loader for its format followed by scikit-learn.

The tall table is 200000×100 and the gene table is 271×47192. Files are timed in the page cache.
"""

import gzip
import json
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import scipy.io
import scipy.sparse
from sklearn.decomposition import PCA

import eigenaxis as ea
from benchmarks import command_line, data
from benchmarks.harness import Benchmark, make_process_timer, register_case

COMPONENT_COUNT = 10


def make_tall_table() -> np.ndarray:
    return command_line.make_table()[:200_000]


def make_short_table() -> np.ndarray:
    return make_tall_table()[:5000]


def make_small_table() -> np.ndarray:
    return make_tall_table()[:1000, :20]


def make_narrow_table() -> np.ndarray:
    return command_line.make_table().reshape(-1, 10)[:2_000_000]


def load_rounded_genes() -> np.ndarray:
    return data.load_genes().round(5)


def to_frame(table: np.ndarray) -> pl.DataFrame:
    return pl.DataFrame(table, orient="row")


def write_csv(table: np.ndarray, path: Path, **options: Any) -> None:
    to_frame(table).write_csv(path, **options)


def write_labelled(table: np.ndarray, path: Path) -> None:
    names = pl.format("sample {}", pl.int_range(pl.len())).alias("name")
    to_frame(table).select(names, pl.all()).write_csv(path)


def write_compressed(table: np.ndarray, path: Path, codec: str) -> None:
    opener = partial(gzip.open, mode="wb", compresslevel=1) if codec == "gzip" else pa.output_stream
    with opener(path) as stream:
        stream.write(to_frame(table).write_csv().encode())


def write_partitioned(table: np.ndarray, path: Path) -> None:
    path.mkdir()
    for index, chunk in enumerate(np.array_split(table, 200)):
        write_csv(chunk, path / f"part-{index:03}.csv")


def write_h5ad(table: Any, path: Path) -> None:
    import anndata

    anndata.AnnData(table).write_h5ad(path)


def read_h5ad(path: Path) -> Any:
    import anndata

    return anndata.read_h5ad(path).X


def read_csv(path: Path, **options: Any) -> np.ndarray:
    return pl.read_csv(path, **options).select(pl.selectors.numeric()).to_numpy()


def build_benchmark(
    name: str,
    description: str,
    build: Callable[[], Any],
    write: Callable[[Any, Path], object],
    peer: str,
    read: Callable[[Path], Any],
    **options: Any,
) -> Benchmark:
    table = build()
    path = data.ensure_cached_file(f"files-{name}", partial(write, table))
    return Benchmark(
        f"{description}, {table.shape[0]}×{table.shape[1]}, {COMPONENT_COUNT}",
        lambda: ea.fit(ea.File(path, **options), COMPONENT_COUNT).variances,
        {f"{peer} and scikit-learn": lambda: fit_scikit_learn(read(path)).explained_variance_},
        data.make_error_metric(f"files-{build.__name__}", table, COMPONENT_COUNT),
    )


def fit_scikit_learn(table: Any) -> PCA:
    """Fit with the fastest of scikit-learn's solvers that is accurate for this shape."""
    solver = "covariance_eigh" if table.shape[1] <= 1000 else "arpack"
    return PCA(COMPONENT_COUNT, svd_solver=solver).fit(table)


DECIMAL_COMMA_OPTIONS = {"separator": ";", "decimal_comma": True}

# Maps a file name to the other arguments of `build_benchmark`.
FORMATS: dict[str, tuple[Any, ...]] = {
    "small.csv": ("CSV", make_small_table, write_csv, "polars", read_csv),
    "short.csv": ("CSV", make_short_table, write_csv, "polars", read_csv),
    "tall.csv": ("CSV", make_tall_table, write_csv, "polars", read_csv),
    "digits.csv": (
        "CSV with 17 digits",
        make_tall_table,
        lambda table, path: write_csv(np.nextafter(table, 2 * table), path),
        "polars",
        read_csv,
    ),
    "labelled.csv": ("CSV with row names", make_narrow_table, write_labelled, "polars", read_csv),
    "wide.csv": ("CSV", load_rounded_genes, write_csv, "polars", read_csv),
    "commas.csv": (
        "CSV with decimal commas",
        make_tall_table,
        partial(write_csv, **DECIMAL_COMMA_OPTIONS),
        "polars",
        partial(read_csv, **DECIMAL_COMMA_OPTIONS),
    ),
    "aligned.txt": (
        "aligned text",
        make_tall_table,
        lambda table, path: np.savetxt(path, table, "%9.5f"),
        "`np.loadtxt`",
        np.loadtxt,
    ),
    "gzip.gz": (
        "gzip CSV",
        make_tall_table,
        partial(write_compressed, codec="gzip"),
        "polars",
        read_csv,
    ),
    "zstd.zst": (
        "zstd CSV",
        make_tall_table,
        partial(write_compressed, codec="zstd"),
        "polars",
        read_csv,
    ),
    "parts": (
        "200 CSV files",
        make_tall_table,
        write_partitioned,
        "polars",
        lambda path: read_csv(path / "*.csv"),
    ),
    "tall.parquet": (
        "Parquet",
        make_tall_table,
        lambda table, path: to_frame(table).write_parquet(path),
        "polars",
        lambda path: pl.read_parquet(path).to_numpy(),
    ),
    "wide.parquet": (
        "Parquet",
        load_rounded_genes,
        lambda table, path: to_frame(table).write_parquet(path),
        "polars",
        lambda path: pl.read_parquet(path).to_numpy(),
    ),
    "tall.arrow": (
        "Arrow",
        make_tall_table,
        lambda table, path: to_frame(table).write_ipc(path),
        "polars",
        lambda path: pl.read_ipc(path).to_numpy(),
    ),
    "short.xlsx": (
        "xlsx",
        make_short_table,
        lambda table, path: pd.DataFrame(table).add_prefix("x").to_excel(path, index=False),
        "polars",
        lambda path: pl.read_excel(path).to_numpy(),
    ),
    "tall.npy": (
        ".npy",
        make_tall_table,
        lambda table, path: np.save(path, table),
        "NumPy",
        np.load,
    ),
    "wide.npy": (
        ".npy",
        load_rounded_genes,
        lambda table, path: np.save(path, table),
        "NumPy",
        np.load,
    ),
    "text.npz": (
        "sparse .npz",
        data.load_text,
        lambda table, path: scipy.sparse.save_npz(path, table),
        "SciPy",
        scipy.sparse.load_npz,
    ),
    "text.mtx": (
        "Matrix Market",
        data.load_text,
        lambda table, path: scipy.io.mmwrite(path, table),
        "SciPy",
        lambda path: scipy.io.mmread(path).tocsr(),
    ),
    "tall.h5ad": ("dense .h5ad", make_tall_table, write_h5ad, "anndata", read_h5ad),
    "cells.h5ad": ("sparse .h5ad", data.make_cell_counts, write_h5ad, "anndata", read_h5ad),
}

for name, settings in FORMATS.items():
    register_case(partial(build_benchmark, name, *settings), name.replace(".", "_"), __name__)


@register_case
def transposed_csv() -> Benchmark:
    description, write = "CSV with samples in columns", lambda table, path: write_csv(table.T, path)
    read = lambda path: read_csv(path).T  # noqa: E731
    return build_benchmark(
        "transposed.csv", description, load_rounded_genes, write, "polars", read, transpose=True
    )


@register_case
def long_csv() -> Benchmark:
    """No peer: this shows that time grows linearly with the row count, and memory does not."""

    def write(path: Path) -> None:
        with command_line.ensure_large_csv().open("rb") as source_file, path.open("wb") as file:
            file.write(header := source_file.readline())
            for _ in range(10):
                source_file.seek(len(header))
                shutil.copyfileobj(source_file, file)

    path, row_count = data.ensure_cached_file("files-long.csv", write), command_line.ROW_COUNT
    compute_error = data.make_error_metric(
        "command-line", command_line.make_table(), COMPONENT_COUNT
    )
    divisor_ratio = (10 * row_count - 1) / (10 * row_count - 10)
    return Benchmark(
        f"whole process on a {path.stat().st_size / 1e9:.1f} GB CSV file, "
        f"{10 * row_count}×100, {COMPONENT_COUNT}",
        make_process_timer(
            sys.executable, "-m", "eigenaxis", "fit", path, "-k", COMPONENT_COUNT, "--json"
        ),
        compute_error=lambda stdout: compute_error(
            np.array(json.loads(stdout)["variances"]) * divisor_ratio
        ),
    )
