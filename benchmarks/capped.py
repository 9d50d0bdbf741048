"""`fit` with scores for every row, on files four times as large as the process's memory limit."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import data
from benchmarks.harness import Benchmark, make_process_timer, register_case

MEMORY_LIMIT = 700_000_000
COMPONENT_COUNT = 10

LIMITED_SCRIPT = f"""
import resource
resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_LIMIT}, {MEMORY_LIMIT}))
from eigenaxis.cli import main
main()
"""


def write_npy(base_table: np.ndarray, copy_count: int, path: Path) -> None:
    shape = copy_count * len(base_table), base_table.shape[1]
    np.lib.format.open_memmap(path, "w+", base_table.dtype, shape).reshape(
        copy_count, *base_table.shape
    )[:] = base_table


def write_parquet(base_table: np.ndarray, copy_count: int, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({f"x{index}": column for index, column in enumerate(base_table.T)})
    pq.write_table(pa.concat_tables([table] * copy_count), path, use_dictionary=False)


def write_h5ad(base_table: object, copy_count: int, path: Path) -> None:
    import anndata
    from scipy import sparse

    anndata.AnnData(sparse.vstack([base_table] * copy_count, format="csr")).write_h5ad(path)


def build_benchmark(
    extension: str, load: Callable[[], np.ndarray], copy_count: int, write: Callable
) -> Benchmark:
    """Build the benchmark for a file of ``copy_count`` copies of a table with known variances."""
    base_table = load()
    path = data.ensure_cached_file(f"capped.{extension}", partial(write, base_table, copy_count))
    row_count, compute_error = (
        base_table.shape[0],
        data.make_error_metric(f"capped-{extension}", base_table, COMPONENT_COUNT),
    )
    divisor_ratio = (copy_count * row_count - 1) / (copy_count * (row_count - 1))
    arguments = (
        "fit",
        path,
        "-k",
        COMPONENT_COUNT,
        "--json",
        "--scores",
        data.get_cache_directory() / "capped-scores.npy",
    )
    return Benchmark(
        f"a {path.stat().st_size / 1e9:.1f} GB .{extension} file, "
        f"{copy_count * row_count}×{base_table.shape[1]}, "
        f"{COMPONENT_COUNT}, under a cap of {MEMORY_LIMIT / 1e6:.0f} MB",
        make_process_timer(sys.executable, "-c", LIMITED_SCRIPT, *arguments),
        compute_error=lambda stdout: compute_error(
            np.array(json.loads(stdout)["variances"]) * divisor_ratio
        ),
    )


for row in [
    ("npy", partial(data.make_planted, 500_000, 100), 7, write_npy),
    ("parquet", partial(data.make_planted, 500_000, 100), 7, write_parquet),
    ("h5ad", data.make_cell_counts, 22, write_h5ad),
]:
    register_case(partial(build_benchmark, *row), row[0], __name__)
