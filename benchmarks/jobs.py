"""Transforms and small, scaled, weighted and incremental fits, against scikit-learn."""

import numpy as np
from sklearn import datasets, decomposition, pipeline, preprocessing

import eigenaxis as ea
from benchmarks import data
from benchmarks.harness import Benchmark, register_case

PEER = "scikit-learn"
COMPONENT_COUNT = 50


def fit_estimators(
    table: np.ndarray, count: int = COMPONENT_COUNT
) -> tuple[ea.PCA, decomposition.PCA]:
    return ea.PCA(count).fit(table), decomposition.PCA(count).fit(table)


def build_method_benchmark(
    name: str, description: str, table: np.ndarray, count: int = COMPONENT_COUNT, **options: float
) -> Benchmark:
    """Build the benchmark of the estimator method ``name``, on ``table`` or on its scores."""
    estimator, peer = fit_estimators(table, count)
    argument = estimator.transform(table) if name == "inverse_transform" else table
    estimator, peer = getattr(estimator, name), getattr(peer, name)
    return Benchmark(
        f"`{name}` of {description}",
        lambda: estimator(argument),
        {PEER: lambda: peer(argument)},
        **options,
    )


@register_case
def iris() -> Benchmark:
    table = datasets.load_iris().data
    peers = {PEER: lambda: decomposition.PCA(2).fit(table)}
    return Benchmark("`fit` of 150×4, 2", lambda: ea.PCA(2).fit(table), peers, target=2)


@register_case
def row() -> Benchmark:
    table = data.load_images()[:5000]
    (estimator, peer), single_row = fit_estimators(table), table[:1]
    peers = {PEER: lambda: peer.transform(single_row)}
    return Benchmark(
        "`transform` of one image", lambda: estimator.transform(single_row), peers, target=10
    )


@register_case
def transform() -> Benchmark:
    return build_method_benchmark("transform", "images", data.load_images(), target=1.5)


@register_case
def transform32() -> Benchmark:
    return build_method_benchmark("transform", "embeddings", data.load_embeddings(), 128)


@register_case
def transform_narrow() -> Benchmark:
    return build_method_benchmark("transform", "narrow", data.make_planted(4_000_000, 20), 5)


@register_case
def transform_fortran() -> Benchmark:
    return build_method_benchmark(
        "transform", "images in Fortran order", np.asfortranarray(data.load_images())
    )


@register_case
def transform_sparse() -> Benchmark:
    return build_method_benchmark(
        "transform", "text, whose entries are not sorted", data.load_text()
    )


@register_case
def inverse() -> Benchmark:
    return build_method_benchmark("inverse_transform", "images", data.load_images())


@register_case
def inverse32() -> Benchmark:
    return build_method_benchmark("inverse_transform", "embeddings", data.load_embeddings(), 128)


@register_case
def q() -> Benchmark:
    table = data.load_images()
    estimator, peer = fit_estimators(table)

    def compute_residuals() -> np.ndarray:
        differences = table - peer.inverse_transform(peer.transform(table))
        return np.vecdot(differences, differences)

    return Benchmark("`q` of images", lambda: estimator.model_.q(table), {PEER: compute_residuals})


@register_case
def scaled() -> Benchmark:
    table = data.load_images()
    peer = pipeline.make_pipeline(
        preprocessing.StandardScaler(), decomposition.PCA(COMPONENT_COUNT)
    )
    return Benchmark(
        "scale, fit and transform images",
        lambda: ea.PCA(COMPONENT_COUNT, scale=True).fit_transform(table),
        {"`StandardScaler` and `PCA`": lambda: peer.fit_transform(table)},
        target=2.5,
    )


@register_case
def weighted() -> Benchmark:
    table = data.load_images()
    weights = np.random.default_rng(0).integers(1, 5, len(table))
    return Benchmark(
        "`fit` of images with weights",
        lambda: ea.fit(table, COMPONENT_COUNT, weights=weights),
        {"`np.cov` and `eigh`": lambda: np.linalg.eigh(np.cov(table.T, fweights=weights))},
    )


@register_case
def batches() -> Benchmark:
    table = data.load_images()

    def fit_batches(pca: ea.PCA | decomposition.IncrementalPCA) -> np.ndarray:
        for batch in np.array_split(table, 18):  # about the peer's default of 5·p rows each
            pca.partial_fit(batch)
        return pca.explained_variance_

    return Benchmark(
        "`partial_fit` of images in 18 batches",
        lambda: fit_batches(ea.PCA(COMPONENT_COUNT)),
        {"`IncrementalPCA`": lambda: fit_batches(decomposition.IncrementalPCA(COMPONENT_COUNT))},
        compute_error=data.make_error_metric("images-70000×784 float64", table, COMPONENT_COUNT),
        target=15,
    )
