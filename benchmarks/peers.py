"""Other tools' PCA, each as a function of (table, n_components) that returns the variances."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import SkipBenchmark, Timing

DEFAULT_PEER = "scikit-learn default"


def fit_scikit_learn(table: Any, n_components: Any, solver: str = "auto") -> np.ndarray:
    from sklearn.decomposition import PCA

    return PCA(n_components, svd_solver=solver, random_state=0).fit(table).explained_variance_


def import_intelex_pca() -> Any:
    """Return scikit-learn-intelex's PCA class."""
    from sklearn.utils import extmath

    # scikit-learn-intelex 2026.2 imports this function, which scikit-learn 1.10 removed.
    extmath.stable_cumsum = partial(np.cumsum, dtype=np.float64)
    from sklearnex.decomposition import PCA

    return PCA


def fit_intelex(table: Any, n_components: Any) -> np.ndarray:
    pca = import_intelex_pca()(n_components, svd_solver="covariance_eigh")
    return pca.fit(table).explained_variance_


def fit_faiss(table: Any, n_components: int) -> np.ndarray:
    import faiss

    row_count, column_count = table.shape
    pca = faiss.PCAMatrix(column_count, n_components or min(row_count, column_count))
    pca.max_points_per_d = row_count  # otherwise faiss subsamples the rows
    pca.train(np.ascontiguousarray(table, np.float32))
    return faiss.vector_to_array(pca.eigenvalues)[:n_components] / (row_count - 1)


_RSPECTRA_SCRIPT = """
if (!requireNamespace("RSpectra", quietly = TRUE)) quit(status = 3)
size <- as.integer(commandArgs(TRUE))
x <- Matrix::sparseMatrix(
  i = readBin("indices", "integer", size[3]), p = readBin("indptr", "integer", size[2] + 1),
  x = readBin("data", "double", size[3]), dims = size[1:2], index1 = FALSE)
invisible(gc(reset = TRUE)); before <- sum(gc()[, 2])
seconds <- system.time(
  fit <- RSpectra::svds(x, size[4], nu = 0, opts = list(center = Matrix::colMeans(x))))[[3]]
memory <- (sum(gc()[, 6]) - before) * 2^20
cat(format(c(seconds, memory, fit$d^2 / (size[1] - 1)), digits = 17))
"""


def time_rspectra(table: Any, n_components: int) -> Timing:
    """Time RSpectra's `svds` inside R, excluding R's startup and the transfer of the matrix."""
    if not shutil.which("Rscript"):
        raise SkipBenchmark("R is not installed")
    table = table.tocsc()
    with tempfile.TemporaryDirectory() as directory:
        for attribute, dtype in (("indices", np.int32), ("indptr", np.int32), ("data", np.float64)):
            getattr(table, attribute).astype(dtype).tofile(Path(directory, attribute))
        Path(directory, "fit.R").write_text(_RSPECTRA_SCRIPT)
        arguments = ["Rscript", "fit.R", *map(str, (*table.shape, table.nnz, n_components))]
        process = subprocess.run(arguments, cwd=directory, capture_output=True, text=True)
    if process.returncode == 3:
        raise SkipBenchmark("RSpectra is not installed")
    process.check_returncode()
    seconds, memory, *variances = map(float, process.stdout.split())
    return Timing(seconds, memory, value=variances)


_PEERS_BY_KEY: dict[str, tuple[str, Callable[..., Any]]] = {
    "default": (DEFAULT_PEER, fit_scikit_learn),
    "eigh": ("scikit-learn covariance_eigh", partial(fit_scikit_learn, solver="covariance_eigh")),
    "arpack": ("scikit-learn arpack", partial(fit_scikit_learn, solver="arpack")),
    "intelex": ("scikit-learn-intelex", fit_intelex),
    "faiss": ("faiss", fit_faiss),
    "rspectra": ("RSpectra", time_rspectra),
}


def bind_peers(peer_keys: str, table: Any, n_components: Any) -> dict[str, Callable[[], Any]]:
    """Return calls of scikit-learn's default and of the peers in space-separated ``peer_keys``."""
    selected = (_PEERS_BY_KEY[key] for key in ["default", *peer_keys.split()])
    return {name: partial(fit, table, n_components) for name, fit in selected}
