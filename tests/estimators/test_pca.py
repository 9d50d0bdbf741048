import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_contract, generate_with_spectrum
from scipy.stats import multivariate_normal
from sklearn import decomposition
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import eigenaxis as ea
from eigenaxis import PCA

DATA = generate_with_spectrum(120, 8, np.linspace(4, 0.5, 8)) * np.arange(1, 9) + 10


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator_class", [PCA, ea.IncrementalPCA, ea.TruncatedSVD, ea.KernelPCA])
def test_estimator_checks_pass(estimator_class):
    results = check_estimator(estimator_class())
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize("name", ["PCA", "IncrementalPCA", "TruncatedSVD", "KernelPCA"])
def test_parameters_and_public_names_cover_scikit_learn(name):
    expected, actual = (getattr(library, name)(2).fit(DATA) for library in (decomposition, ea))
    assert expected.get_params().items() <= actual.get_params().items()
    assert [name for name in dir(expected) if name[0] != "_" and not hasattr(actual, name)] == []


@pytest.mark.parametrize("n_components", [3, 0.9, "mle", None])
def test_results_match_scikit_learn(n_components):
    expected, actual = (
        decomposition.PCA(n_components, svd_solver="full").fit(DATA),
        PCA(n_components).fit(DATA),
    )
    for name in (name for name in vars(expected) if name[0] != "_" and name[-1] == "_"):
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-10, err_msg=name)
    for name in ("transform", "score", "score_samples"):
        assert_allclose(getattr(actual, name)(DATA), getattr(expected, name)(DATA), atol=1e-9)
    assert_allclose(actual.get_covariance(), expected.get_covariance(), atol=1e-9)
    assert_allclose(actual.get_precision(), expected.get_precision(), atol=1e-9)


@pytest.mark.parametrize("svd_solver", ["auto", "full", "covariance_eigh", "arpack", "randomized"])
def test_every_svd_solver_meets_contract(svd_solver):
    pca = PCA(3, svd_solver=svd_solver, tol=0.5, iterated_power=0, n_oversamples=1)
    assert_contract(pca.fit(sp.csr_array(DATA)).model_, DATA)


@pytest.mark.parametrize(
    "options", [{"svd_solver": "fast"}, {"tol": -1}, {"n_oversamples": 0}, {"whiten": "yes"}]
)
def test_invalid_parameter_is_named_in_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PCA(**options).fit(DATA)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("shape", [(200, 10), (50, 500)])
def test_whitening_changes_neither_covariance_nor_likelihood(shape, scale):
    data = np.random.default_rng(0).standard_normal(shape) * np.linspace(1, 3, shape[1])
    unwhitened, whitened = (
        PCA(4, whiten=whiten, scale=scale).fit(data) for whiten in (False, True)
    )
    covariance = whitened.get_covariance()
    assert_array_equal(covariance, unwhitened.get_covariance())
    total = (data.var(axis=0, ddof=1) / whitened.scale_**2).sum()
    assert (covariance.diagonal() / whitened.scale_**2).sum() == pytest.approx(total, rel=1e-12)
    assert_allclose(covariance @ whitened.get_precision(), np.eye(shape[1]), atol=1e-11)
    expected = multivariate_normal(whitened.mean_, covariance).logpdf(data)
    assert_allclose(whitened.score_samples(data), expected, rtol=1e-10)
    weights = np.arange(len(data))
    assert whitened.score(data, None, weights) == pytest.approx(np.average(expected, None, weights))


def test_likelihood_without_noise_variance_is_supported_on_span():
    data = generate_with_spectrum(40, 5, [3, 2])
    pca = PCA(4).fit(data)
    expected = multivariate_normal(cov=np.cov(data.T), allow_singular=True).logpdf(data)
    assert_allclose(pca.score_samples(data), expected, rtol=1e-9)
    assert pca.score(data + 1) == -np.inf


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, sp.csr_array, np.ndarray.tolist])
def test_fit_transform_equals_fit_then_transform(container):
    scores = PCA(3).fit_transform(container(DATA))
    assert type(scores) is np.ndarray
    assert_array_equal(scores, PCA(3).fit(container(DATA)).transform(container(DATA)))


def test_fit_transform_accepts_iterator():
    assert_allclose(PCA(3).fit_transform(iter(np.split(DATA, 4))), PCA(3).fit_transform(DATA))


@pytest.mark.parametrize("output", ["pandas", "polars"])
def test_set_output_names_score_columns(output):
    frame = pd.DataFrame(DATA, np.arange(120) * 2, list("abcdefgh"))
    pca = PCA().set_output(transform=output)
    scores = pca.fit_transform(frame)
    assert list(scores.columns) == [f"pca{index}" for index in range(8)]
    assert list(pca.feature_names_in_) == list("abcdefgh")
    assert_allclose(pca.inverse_transform(scores), DATA)
    assert_allclose(pca.inverse_transform(scores[list(scores.columns)[::-1]]), DATA)


def test_weights_are_routed_through_pipeline():
    weights, labels = np.arange(120) % 4, np.arange(120) % 2
    with sklearn.config_context(enable_metadata_routing=True):
        pca = PCA(2).set_fit_request(sample_weight=True)
        classifier = RidgeClassifier().set_fit_request(sample_weight=False)
        make_pipeline(pca, classifier).fit(DATA, labels, sample_weight=weights)
    assert_contract(pca.model_, DATA, weights=weights)


def test_parallel_grid_search_matches_scikit_learn():
    def search(pca, jobs):
        pipeline, grid = make_pipeline(pca, RidgeClassifier()), {"pca__n_components": [2, 20]}
        return GridSearchCV(pipeline, grid, cv=2, n_jobs=jobs).fit(*load_digits(return_X_y=True))

    actual, expected = search(PCA(), 2), search(decomposition.PCA(svd_solver="full"), 1)
    assert_allclose(actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])


def test_pickle_size_is_close_to_model_size():
    data = np.random.default_rng(0).random((600, 300))
    stored = pickle.dumps(pca := PCA(2).fit(data))
    assert len(stored) < 30_000
    assert_array_equal(pickle.loads(stored).transform(data), pca.transform(data))


def test_from_model_loads_saved_model(tmp_path):
    model = ea.fit(DATA, 3, scale=True, whiten=True)
    model.save(tmp_path / "model.npz")
    pca = PCA.from_model(tmp_path / "model.npz")
    assert (pca.n_components, pca.scale, pca.whiten) == (3, True, True)
    assert_array_equal(pca.transform(DATA), model.transform(DATA))


def test_unfitted_estimator_raises_not_fitted_error():
    assert not hasattr(PCA(), "components_")
    with pytest.raises(NotFittedError):
        PCA().transform(DATA)


def test_weights_requested_by_final_step_are_not_routed_to_pca():
    weights, labels = np.arange(120) % 4, np.arange(120) % 2
    with sklearn.config_context(enable_metadata_routing=True):
        classifier = RidgeClassifier().set_fit_request(sample_weight=True)
        pipeline = make_pipeline(PCA(2), classifier).fit(DATA, labels, sample_weight=weights)
    assert_contract(pipeline[0].model_, DATA)


@pytest.mark.parametrize(("weight", "component_count"), [(2, 8), (0.75, 6), (1.01, 6)])
def test_integer_weights_give_component_count_of_repeated_rows(weight, component_count):
    pca = PCA().fit(DATA[:6], sample_weight=np.full(6, weight))
    assert pca.n_components_ == component_count
    assert_allclose(pca.components_ @ pca.components_.T, np.eye(component_count), atol=1e-12)


@pytest.mark.parametrize("estimator_class", [PCA, ea.IncrementalPCA])
def test_whitening_can_be_changed_after_fit(estimator_class):
    pca = estimator_class(3).fit(DATA).set_params(whiten=True)
    scores = pca.transform(DATA)
    assert_allclose(scores.std(axis=0, ddof=1), 1)
    restored = pca.inverse_transform(scores)
    pca.whiten = False
    assert_allclose(pca.transform(DATA).var(axis=0, ddof=1), pca.explained_variance_)
    assert_allclose(pca.inverse_transform(pca.transform(DATA)), restored)


def test_zca_output_has_one_column_per_feature():
    scores = PCA(3, whiten="zca").set_output(transform="pandas").fit_transform(DATA)
    assert scores.shape == DATA.shape


def test_clone_from_model_reproduces_fit():
    model = ea.fit(DATA, 3, center=False, missing="drop")
    cloned = clone(PCA.from_model(model)).fit(np.vstack([DATA, np.full(8, np.nan)]))
    assert_allclose(cloned.components_, model.components, atol=1e-10)


def test_partial_fit_supports_drop_and_rejects_impute():
    incomplete = DATA.copy()
    incomplete[:3, 1] = np.nan
    pca = PCA(2, missing="drop").partial_fit(incomplete[:2]).partial_fit(incomplete[2:])
    assert_contract(pca.model_, DATA[3:])
    assert np.isfinite(PCA(2, missing="impute").fit_transform(incomplete)).all()
    with pytest.raises(ea.OptionError, match="Use fit"):
        PCA(2, missing="impute").partial_fit(incomplete)


INTEGER_FRAME = pd.DataFrame(np.random.default_rng(0).integers(0, 9, (12, 3)), columns=list("abc"))


@pytest.mark.parametrize(
    "data",
    [
        INTEGER_FRAME.astype({"a": "category"}),
        INTEGER_FRAME.astype({"a": str}),
        INTEGER_FRAME.astype("datetime64[ns]"),
        INTEGER_FRAME.assign(a=[True, 1.5] * 6),
        INTEGER_FRAME.to_numpy().astype(str),
        INTEGER_FRAME.to_numpy().astype(str).astype(object),
        INTEGER_FRAME.to_numpy().astype("timedelta64[s]"),
    ],
)
def test_input_coercion_matches_scikit_learn(data):
    expected = decomposition.PCA(2).fit_transform(data)
    pca = PCA(2)
    assert_allclose(pca.fit_transform(data), expected, atol=1e-10)
    assert_allclose(pca.transform(data), expected, atol=1e-10)


def test_nat_is_missing_value():
    dates = INTEGER_FRAME.astype("datetime64[ns]")
    dates.iloc[4, 1] = pd.NaT
    with pytest.raises(ea.DataError, match='row 4, column "b": the cell is missing'):
        PCA(2).fit(dates)


def test_non_numeric_text_column_is_named_in_error():
    with pytest.raises(ea.DataError, match='"a"'):
        PCA(2).fit(INTEGER_FRAME.assign(a="word"))


def test_default_column_labels_are_matched_by_position():
    numbered, expected = pd.DataFrame(INTEGER_FRAME.to_numpy()), PCA(2).fit_transform(INTEGER_FRAME)
    assert_allclose(PCA(2).fit(INTEGER_FRAME).transform(numbered), expected)
    assert_allclose(PCA(2).fit(numbered).transform(INTEGER_FRAME), expected)
    assert_allclose(PCA(2).fit(numbered).transform(numbered[[2, 0, 1]]), expected)
    with pytest.raises(ea.DataError, match='"c"'):
        PCA(2).fit(INTEGER_FRAME).transform(INTEGER_FRAME.rename(columns={"c": "d"}))


def test_incremental_pca_is_invariant_to_batching():
    pca = ea.IncrementalPCA(3).fit(DATA[:50])
    for batch in np.split(DATA[50:], [1, 2, 30]):
        pca = pickle.loads(pickle.dumps(pca)).partial_fit(batch)
    assert pca.n_samples_seen_ == 120
    assert_contract(pca.model_, DATA)
    expected = decomposition.IncrementalPCA(3, batch_size=120).fit(DATA)
    for name in ("components_", "singular_values_", "var_", "mean_", "noise_variance_"):
        assert_allclose(getattr(pca, name), getattr(expected, name), atol=1e-10, err_msg=name)
    assert pca.fit(DATA[:50]).n_samples_seen_ == 50


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("offset", [-10, 0, 1e6])
def test_truncated_svd_reports_centred_variances(container, offset):
    data = DATA + offset
    svd = ea.TruncatedSVD(3)
    scores = svd.fit_transform(container(data))
    left_vectors, singular_values, right_vectors = np.linalg.svd(data, full_matrices=False)
    assert_allclose(svd.singular_values_, singular_values[:3], rtol=1e-9)
    assert_allclose(np.abs(svd.components_), np.abs(right_vectors[:3]), atol=1e-7)
    variances = (left_vectors[:, :3] * singular_values[:3]).var(axis=0)
    assert_allclose(svd.explained_variance_, variances, rtol=1e-7)
    assert_allclose(svd.explained_variance_ratio_, variances / data.var(axis=0).sum(), rtol=1e-7)
    assert_allclose(scores, data @ svd.components_.T, atol=1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "step",
    [
        PCA(3, whiten=True, scale=True),
        ea.IncrementalPCA(3),
        ea.TruncatedSVD(3),
        ea.KernelPCA(3, kernel="cosine"),
        ea.KernelPCA(3, kernel="poly", gamma=1e-3),
        ea.KernelPCA(3, kernel="sigmoid", gamma=1e-4),
        ea.KernelPCA(3, kernel="rbf", gamma=1e-2),
        ea.KernelPCA(3, kernel="rbf", gamma=1e-5),
    ],
    ids=repr,
)
def test_skl2onnx_converts_pipeline(step, dtype):
    skl2onnx, runtime = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxruntime")
    data = DATA.astype(dtype)
    pipeline = make_pipeline(clone(step), PCA(2), decomposition.PCA(2)).fit(data)
    graph = skl2onnx.to_onnx(pipeline, data[:1])
    (scores,) = runtime.InferenceSession(graph.SerializeToString()).run(None, {"X": data})
    expected = pipeline.transform(data)
    assert scores.dtype == dtype
    assert_allclose(scores, expected, atol=1e3 * np.finfo(dtype).eps * np.abs(expected).max())


def test_large_weights_on_wide_data_add_no_null_components():
    rows = np.random.default_rng(0).standard_normal((10, 3000))
    assert PCA().fit(rows, sample_weight=np.full(10, 1000)).n_components_ == 10
