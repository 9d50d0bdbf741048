"""The benchmarks' data: built or read by name, and cached outside the repository.

Real data comes from Debian's `dataset-fashion-mnist` (Zalando Research), `r-bioc-hsmmsinglecell`
(Trapnell et al.) and `dict-gcide` (the GNU dictionary), and from `distilbert/distilgpt2`.
"""

import gzip
import os
import string
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from benchmarks.harness import SkipBenchmark


def get_cache_directory() -> Path:
    """Return EIGENAXIS_BENCHMARK_DATA, or a directory in the user's cache. Create it if needed."""
    cache_root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(os.environ.get("EIGENAXIS_BENCHMARK_DATA") or cache_root / "eigenaxis-benchmarks")
    path.mkdir(parents=True, exist_ok=True)
    return path


def ensure_cached_file(name: str, write: Callable[[Path], object]) -> Path:
    """Return the path of a cached file, calling `write(path)` if it is not there yet."""
    path = get_cache_directory() / name
    if not path.exists():
        temporary_path = path.with_name(f"partial-{os.getpid()}-{name}")
        write(temporary_path)
        temporary_path.replace(path)
    return path


def load_cached_array(name: str, build: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the cached array ``name``, calling ``build`` if it is not cached yet."""
    return np.load(ensure_cached_file(f"{name}.npy", lambda path: np.save(path, build())))


def _load_cached_sparse(name: str, build: Callable[[], Any]) -> Any:
    path = ensure_cached_file(
        f"{name}.npz", lambda path: sparse.save_npz(path, build(), compressed=False)
    )
    return sparse.load_npz(path)


def _require_package_file(path: str, package: str) -> Path:
    if not Path(path).exists():
        raise SkipBenchmark(f"install Debian's {package}")
    return Path(path)


def make_planted(row_count: int, column_count: int, dtype: Any = np.float64) -> np.ndarray:
    """Return up to 400 directions of variance 1/i, plus noise at the last one's level and means."""

    def build() -> np.ndarray:
        rng = np.random.default_rng([row_count, column_count])
        rank = min(400, column_count)
        directions = np.linalg.qr(rng.standard_normal((column_count, rank)))[0].T
        directions /= np.sqrt(np.arange(1, rank + 1))[:, None]
        table = rng.standard_normal((row_count, column_count))
        table /= np.sqrt(rank)
        table += rng.standard_normal((row_count, rank)) @ directions
        table += 0.1 * rng.standard_normal(column_count)
        return table.astype(dtype, copy=False)

    return load_cached_array(f"planted-{row_count}x{column_count}-{np.dtype(dtype)}", build)


def load_pixels() -> np.ndarray:
    """Return Fashion-MNIST, 70000×784 uint8."""

    def read_split(name: str) -> np.ndarray:
        path = f"/usr/share/datasets/fashion-mnist/{name}-images-idx3-ubyte.gz"
        raw = gzip.decompress(_require_package_file(path, "dataset-fashion-mnist").read_bytes())
        return np.frombuffer(raw, np.uint8, offset=16).reshape(-1, 784)

    return load_cached_array("pixels", lambda: np.vstack([read_split("train"), read_split("t10k")]))


def load_images() -> np.ndarray:
    """Return Fashion-MNIST as float64, with values 0 to 255."""
    return load_pixels().astype(np.float64)


def load_embeddings() -> np.ndarray:
    """Return DistilGPT-2's token embeddings, 50257×768 float32."""

    def build() -> np.ndarray:
        from huggingface_hub import hf_hub_download
        from safetensors import safe_open

        try:
            path = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
        except OSError as error:
            raise SkipBenchmark("distilbert/distilgpt2 cannot be downloaded") from error
        with safe_open(path, "numpy") as weights:
            return weights.get_tensor("transformer.wte.weight")

    return load_cached_array("embeddings", build)


def load_genes() -> np.ndarray:
    """Return log1p of the HSMM expression matrix, 271 cells × 47192 genes."""

    def build() -> np.ndarray:
        import rdata

        path = "/usr/lib/R/site-library/HSMMSingleCell/data/HSMM_expr_matrix.rda"
        with warnings.catch_warnings(action="ignore"):
            tables = rdata.read_rda(_require_package_file(path, "r-bioc-hsmmsinglecell"))
        return np.ascontiguousarray(np.log1p(np.asarray(tables["HSMM_expr_matrix"])).T)

    return load_cached_array("genes", build)


def load_text() -> Any:
    """Return TF-IDF of the GCIDE entries over 150 characters, as CSR."""

    def build() -> Any:
        from sklearn.feature_extraction.text import TfidfVectorizer

        digits = string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/"

        def decode_base64_integer(encoded: str) -> int:
            return sum(
                digits.index(digit) * 64**position for position, digit in enumerate(encoded[::-1])
            )

        index = _require_package_file("/usr/share/dictd/gcide.index", "dict-gcide")
        body = gzip.decompress(index.with_suffix(".dict.dz").read_bytes())
        lines = index.read_text(errors="replace").splitlines()
        spans = sorted({tuple(map(decode_base64_integer, line.split("\t")[1:3])) for line in lines})
        entries = [body[start : start + size] for start, size in spans if size > 150]
        return TfidfVectorizer(min_df=5, decode_error="replace").fit_transform(entries)

    return _load_cached_sparse("text", build)


def make_cell_counts(
    row_count: int = 100_000, column_count: int = 2000, density: float = 0.08
) -> Any:
    """Return log1p of Poisson counts with 30 latent factors, as float32 CSR."""

    def build() -> Any:
        rng = np.random.default_rng([row_count, column_count])
        loadings = rng.standard_normal((30, column_count)) * 0.15
        log_means = rng.standard_normal(column_count)

        def draw_rates(count: int) -> np.ndarray:
            return np.exp(rng.standard_normal((count, 30)) @ loadings + log_means)

        trial, depth = draw_rates(500), 1.0
        for _ in range(30):
            depth *= density / np.mean(1 - np.exp(-depth * trial))
        counts = (
            rng.poisson(depth * draw_rates(min(5000, row_count - i)))
            for i in range(0, row_count, 5000)
        )
        return sparse.vstack([sparse.csr_matrix(c).astype(np.float32).log1p() for c in counts])

    return _load_cached_sparse(f"cells-{row_count}x{column_count}-{density}", build)


def compute_exact_variances(table: Any, count: int) -> np.ndarray:
    """Return the largest variances in float64, by LAPACK or ARPACK and without eigenaxis."""
    row_count, column_count = table.shape
    table = table.astype(np.float64)
    mean = np.asarray(table.mean(axis=0)).ravel()
    if not sparse.issparse(table):
        table -= mean
        mean = np.zeros(column_count)
        if max(row_count, column_count) <= 1000:  # squaring would lose the smallest
            return np.linalg.svdvals(table)[:count] ** 2 / (row_count - 1)
        if min(row_count, column_count) <= 3000:
            gram = table.T @ table if row_count > column_count else table @ table.T
            return np.linalg.eigvalsh(gram)[::-1][:count] / (row_count - 1)
    scatter = LinearOperator(
        (column_count, column_count),
        lambda v: table.T @ (table @ v) - row_count * mean * (mean @ v),
        dtype=float,
    )
    return np.sort(eigsh(scatter, count, return_eigenvectors=False))[::-1] / (row_count - 1)


def make_error_metric(name: str, table: Any, max_count: int = 1500) -> Callable[[Any], float]:
    """Return a function that computes the maximum relative error of ``max_count`` variances."""
    exact = load_cached_array(
        f"variances-{name}-{max_count}", lambda: compute_exact_variances(table, max_count)
    )
    exact = exact[: table.shape[0] - 1]  # centring makes any others zero

    def compute_error(variances: Any) -> float:
        computed = np.asarray(variances)[: len(exact)]
        return np.max(np.abs(computed / exact[: len(computed)] - 1))

    return compute_error
