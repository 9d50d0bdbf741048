"""Kernel PCA, PCoA, single-cell PCA and EOF analysis, each against its field's standard library."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import pdist, squareform

import eigenaxis as ea
from benchmarks import data
from benchmarks.harness import Benchmark, register_case


def _make_error_metric(compute_reference: Callable[[], Any]) -> Callable[[Any], float]:
    """Return a function that computes the maximum relative error against reference eigenvalues."""
    compute_reference = cache(compute_reference)
    return lambda values: float(np.abs(np.asarray(values) / compute_reference() - 1).max())


def _build_kernel_benchmark(name: str, rows: np.ndarray) -> Benchmark:
    from sklearn.decomposition import KernelPCA

    def fit_kernel_pca(estimator_class: Any, **options: Any) -> np.ndarray:
        estimator = estimator_class(20, kernel="rbf", **options)
        estimator.fit_transform(rows)
        return estimator.eigenvalues_

    def fit_arpack() -> np.ndarray:
        return fit_kernel_pca(KernelPCA, eigen_solver="arpack", random_state=0)

    return Benchmark(
        f"RBF kernel PCA, 10000×100 {name}, 20",
        lambda: fit_kernel_pca(ea.KernelPCA),
        {"scikit-learn arpack": fit_arpack},
        _make_error_metric(lambda: data.load_cached_array(f"kernel-{name}", fit_arpack)),
        target=3,
    )


@register_case
def kernel() -> Benchmark:
    rows = np.random.default_rng(0).standard_normal((10_000, 100))
    return _build_kernel_benchmark("decaying", rows * 3 / np.sqrt(np.arange(1, 101)))


@register_case
def kernel_of_noise() -> Benchmark:
    return _build_kernel_benchmark("noise", np.random.default_rng(0).standard_normal((10_000, 100)))


@register_case
def coordinates() -> Benchmark:
    def compute_distances() -> np.ndarray:
        rng = np.random.default_rng(0)
        rates = rng.gamma(0.5, 1, (5000, 8)) @ rng.gamma(0.5, 1, (8, 60))
        return pdist(rng.poisson(rates) + np.eye(1, 60), "braycurtis")

    distances = squareform(data.load_cached_array("bray-curtis", compute_distances))

    def fit_scikit_bio(method: str) -> np.ndarray:
        from skbio import DistanceMatrix
        from skbio.stats.ordination import pcoa

        return pcoa(DistanceMatrix(distances, validate=False), method, 10).eigvals.to_numpy()

    def compute_reference() -> np.ndarray:
        from scipy.sparse.linalg import eigsh

        squares = -0.5 * distances**2
        squares -= squares.mean(axis=0)
        return eigsh(squares - squares.mean(axis=1, keepdims=True), 10, which="LA")[0][::-1]

    def fit_eigenaxis() -> np.ndarray:
        result = ea.pcoa(distances, 10)
        return np.square(result.scores).sum(axis=0)

    return Benchmark(
        "Principal coordinates of 5000×5000 Bray–Curtis distances, 10",
        fit_eigenaxis,
        {f"scikit-bio {name}": lambda name=name: fit_scikit_bio(name) for name in ("eigh", "fsvd")},
        _make_error_metric(lambda: data.load_cached_array("bray-curtis-values", compute_reference)),
        target=10,
    )


@register_case
def cells() -> Benchmark:
    import anndata

    def write(path: Any) -> None:
        rng = np.random.default_rng(0)
        programs = rng.gamma(0.3, 1, (30, 15_000)) * rng.lognormal(0, 1, 15_000)
        programs *= 0.105 / programs.mean()
        chunks = []
        for _ in range(50):
            counts = rng.poisson(rng.dirichlet(np.full(30, 0.2), 1000) @ programs)
            chunks.append(sparse.csr_matrix(counts, dtype=np.float32).log1p())
        sparse.save_npz(path, sparse.vstack(chunks, format="csr"), compressed=False)

    adata = anndata.AnnData(sparse.load_npz(data.ensure_cached_file("cell-counts.npz", write)))
    adata.var["highly_variable"] = np.random.default_rng(1).permutation(15_000) < 2000

    def fit_with_library(library: Any, **options: Any) -> np.ndarray:
        library.pp.pca(adata, 50, **options)
        return adata.uns["pca"]["variance"]

    def fit_scanpy(**options: Any) -> np.ndarray:
        import scanpy

        return fit_with_library(scanpy, **options)

    def compute_reference() -> np.ndarray:
        table = adata.X[:, adata.var["highly_variable"].to_numpy()].toarray()
        return np.linalg.eigvalsh(np.cov(table.T))[:-51:-1]

    return Benchmark(
        f"50000×15000 counts ({adata.X.nnz / 1e6:.0f}M entries), 2,000 variable genes, 50",
        lambda: fit_with_library(ea),
        {"scanpy": fit_scanpy},
        _make_error_metric(lambda: data.load_cached_array("cell-variances", compute_reference)),
        target=5,
    )


@register_case
def field() -> Benchmark:
    import xarray as xr

    grid = {"time": np.arange(600), "lat": np.arange(-89, 90, 2), "lon": np.arange(0, 360, 2)}
    values = xr.DataArray(data.make_planted(600, 90 * 180).reshape(600, 90, 180) + 288, grid)
    values = values.where(np.sin(values.lat / 20) * np.cos(values.lon / 40) < 0.3)
    values = values.transpose(*grid).copy()

    def fit_xeofs() -> np.ndarray:
        from xeofs.single import EOF

        model = EOF(10, use_coslat=True, random_state=0).fit(values, "time")
        model.components(), model.scores()
        return model.explained_variance().to_numpy()

    def fit_eigenaxis() -> np.ndarray:
        result = ea.eof(values, 10)
        _ = result.components, result.scores
        return result.variances.to_numpy()

    def compute_reference() -> np.ndarray:
        anomalies = (values - values.mean("time")) * np.sqrt(np.cos(np.radians(values.lat)))
        table = np.nan_to_num(anomalies.to_numpy().reshape(600, -1))
        return np.linalg.eigvalsh(table @ table.T)[:-11:-1] / 599

    return Benchmark(
        "A 600×90×180 field with land, 10",
        fit_eigenaxis,
        {"xeofs": fit_xeofs},
        _make_error_metric(compute_reference),
        3,
    )
