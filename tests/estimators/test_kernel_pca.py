import pickle
import threading
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn import decomposition

import eigenaxis as ea
from eigenaxis import KernelPCA
from eigenaxis.runtime import limits
from eigenaxis.solvers import pairwise

RNG = np.random.default_rng(0)
ROWS, NEW_ROWS = np.split(RNG.standard_normal((330, 6)) * [3, 2, 1.5, 1, 0.7, 0.5] + 1, [300])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(pairwise, "TILE_ROWS", 64)
    monkeypatch.setattr(pairwise, "TILE_COLUMNS", 200)


def compute_centred_spectrum(matrix):
    centred = matrix - matrix.mean(axis=0)
    return np.linalg.eigvalsh(centred - centred.mean(axis=1, keepdims=True))[::-1]


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    "kernel",
    [
        {"kernel": "linear"},
        {"kernel": "cosine"},
        {"kernel": "rbf", "gamma": 0.05},
        {"kernel": "rbf", "gamma": 1e-3},
        {"kernel": "poly"},
        {"kernel": "poly", "degree": 2.5, "gamma": 0.01, "coef0": 2},
        {"kernel": "sigmoid", "gamma": 0.003, "coef0": 0},
    ],
    ids=str,
)
def test_results_match_scikit_learn(kernel, container):
    expected = decomposition.KernelPCA(
        4, eigen_solver="dense", fit_inverse_transform=True, **kernel
    )
    actual = KernelPCA(4, fit_inverse_transform=True, **kernel)
    assert_allclose(actual.fit_transform(container(ROWS)), expected.fit_transform(ROWS), atol=1e-6)
    assert_allclose(actual.eigenvalues_, expected.eigenvalues_, rtol=1e-9)
    assert_allclose(actual.eigenvectors_, expected.eigenvectors_, atol=1e-7)
    scores = expected.transform(NEW_ROWS)
    assert_allclose(
        pickle.loads(pickle.dumps(actual)).transform(container(NEW_ROWS)), scores, atol=1e-6
    )
    assert_allclose(actual.inverse_transform(scores), expected.inverse_transform(scores), atol=1e-4)
    assert actual.certificate_.ok


@pytest.mark.parametrize("gamma", [0.3, 300])
def test_sparse_input_matches_dense_result(gamma):
    rows = sp.random_array((120, 400), density=0.01, rng=0, format="csr")
    sparse, dense = (
        KernelPCA(3, kernel="rbf", gamma=gamma).fit(data) for data in (rows, rows.toarray())
    )
    expected = compute_centred_spectrum(
        np.exp(-gamma * cdist(rows.toarray(), rows.toarray(), "sqeuclidean"))
    )
    assert_allclose([sparse.eigenvalues_, dense.eigenvalues_], [expected[:3]] * 2, rtol=1e-9)
    assert_allclose(sparse.transform(rows.toarray()), sparse.transform(rows), atol=1e-10)


def test_precomputed_and_callable_kernels_match_built_in_kernel():
    thread_ids = set()

    def compute_gaussian(left, right, width):
        thread_ids.add(threading.get_ident())
        return np.exp(-((left - right) ** 2).sum() / width)

    rows = ROWS[:70]
    expected = KernelPCA(3, kernel="rbf", gamma=0.1).fit(rows).transform(NEW_ROWS)
    callable_pca = KernelPCA(3, kernel=compute_gaussian, kernel_params={"width": 10}).fit(rows)
    assert_allclose(callable_pca.transform(NEW_ROWS), expected, atol=1e-8)
    assert thread_ids == {threading.get_ident()}
    train_kernel, test_kernel = (
        np.exp(-cdist(data, rows, "sqeuclidean") / 10) for data in (rows, NEW_ROWS)
    )
    precomputed_pca = KernelPCA(3, kernel="precomputed").fit(train_kernel)
    assert_allclose(precomputed_pca.transform(test_kernel), expected, atol=1e-8)
    # Centring removes a constant from each column, though it makes the matrix asymmetric.
    precomputed_pca.fit(train_kernel + np.arange(70))
    assert_allclose(precomputed_pca.transform(test_kernel + np.arange(70)), expected, atol=1e-8)


@pytest.mark.parametrize(
    ("rows", "gamma"),
    [
        (ROWS + 1e9, 0.1),
        (ROWS + 1e7 * (np.arange(300)[:, None] % 3), 0.1),
        (ROWS, 1e-14),
        (ROWS, 1e6),
        (np.tile(np.eye(12), (25, 1)), 1.0),
    ],
    ids=["offset", "far clusters", "nearly constant", "identity", "repeated eigenvalues"],
)
def test_rbf_eigenvalues_are_accurate_on_ill_conditioned_data(rows, gamma):
    fitted = KernelPCA(10, kernel="rbf", gamma=gamma).fit(rows)
    expected = compute_centred_spectrum(np.expm1(-gamma * cdist(rows, rows, "sqeuclidean")))[:10]
    assert_allclose(fitted.eigenvalues_, expected, rtol=1e-9, atol=1e-12 * expected[0])
    tolerance = fitted.certificate_.variance_errors + 1e-13 * expected[0]
    assert (np.abs(fitted.eigenvalues_ - expected) <= tolerance).all()
    scores = fitted.eigenvectors_ * np.sqrt(fitted.eigenvalues_)
    assert_allclose(fitted.transform(rows), scores, atol=1e-7 * np.sqrt(expected[0]))


@pytest.mark.parametrize(("kernel", "rank"), [("linear", 6), ("poly", 27)])
def test_components_beyond_rank_are_null(kernel, rank):
    assert KernelPCA(kernel=kernel, degree=2).fit_transform(ROWS).shape == (300, rank)
    fitted = KernelPCA(30, kernel=kernel, degree=2).fit(ROWS)
    assert np.count_nonzero(fitted.eigenvalues_) == rank
    assert not fitted.transform(NEW_ROWS)[:, rank:].any()
    assert_allclose(fitted.eigenvectors_.T @ fitted.eigenvectors_, np.eye(30), atol=1e-9)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_precomputed_kernel_supports_extreme_scales(unit):
    fitted = KernelPCA(3, kernel="precomputed").fit(ROWS @ ROWS.T * unit)
    assert_allclose(
        fitted.eigenvalues_ / unit, compute_centred_spectrum(ROWS @ ROWS.T)[:3], rtol=1e-9
    )


def test_kernel_above_memory_limit_is_not_materialized(monkeypatch):
    rows = np.random.default_rng(1).standard_normal((2000, 2)) * [2, 1]
    expected = KernelPCA(2, kernel="rbf", gamma=0.05).fit_transform(rows)
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 4e6)
    tracemalloc.start()
    scores = KernelPCA(2, kernel="rbf", gamma=0.05).fit_transform(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(scores, expected, atol=1e-7)
    assert peak < 8 * 2000**2 / 3


@pytest.mark.parametrize("options", [{"n_components": 2}, {}, {"fit_inverse_transform": True}])
def test_kernel_above_memory_and_time_limits_raises(options):
    with pytest.raises(ea.TooLargeError, match="sample of the rows"):
        KernelPCA(kernel="rbf", **options).fit(np.arange(3e6)[:, None])


@pytest.mark.parametrize(
    ("estimator", "data", "message"),
    [
        (KernelPCA(2, kernel="precomputed"), ROWS, "must be square"),
        (KernelPCA(2, kernel="precomputed"), ROWS[:6], "must be symmetric"),
        (KernelPCA(2, kernel="poly", degree=0.5), ROWS, "not numbers"),
        (KernelPCA(kernel="sigmoid"), ROWS, "negative eigenvalues"),
        (KernelPCA(kernel="laplace"), ROWS, "`kernel` must be"),
    ],
)
def test_invalid_input_raises(estimator, data, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(data)


def test_tensor_with_requires_grad_raises():
    torch = pytest.importorskip("torch")
    options = {"kernel": "rbf", "fit_inverse_transform": True}
    pca = KernelPCA(6, **options).fit(ROWS)
    tensor = torch.tensor(NEW_ROWS, requires_grad=True)
    for method in (pca.transform, pca.inverse_transform, KernelPCA(2).fit_transform):
        with pytest.raises(ea.OptionError, match=r"Pass tensor\.detach"):
            method(tensor)
    expected = decomposition.KernelPCA(6, **options).fit(ROWS).transform(NEW_ROWS)
    assert_allclose(pca.transform(tensor.detach()), expected, atol=1e-9)
    with torch.no_grad():
        assert_allclose(pca.transform(tensor), expected, atol=1e-9)


def test_polars_128_bit_integers_are_fitted():
    import polars as pl

    integers = (100 * ROWS).astype(int)
    scores = KernelPCA(2).fit_transform(pl.DataFrame(integers).cast(pl.Int128))
    assert_allclose(scores, decomposition.KernelPCA(2).fit_transform(integers), atol=1e-8)
