"""The estimators' arguments take effect, and their columns are matched by label."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from oracle import assert_contract
from sklearn import decomposition
from sklearn.base import clone

import eigenaxis as ea

ROWS = np.random.default_rng(0).uniform(1, 9, (40, 4)) * [1, 2, 3, 4]
FRAME = pd.DataFrame(ROWS, columns=list("abcd"))
DIVISORS = pd.Series([4.0, 3, 2, 1], list("dcba"))


def record_warnings(estimator, fitted, method, rows):
    estimator.fit(fitted)
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        getattr(estimator, method)(rows)
    return [(record.category, str(record.message)) for record in records]


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *((name, "transform") for name in ("PCA", "IncrementalPCA", "TruncatedSVD", "KernelPCA")),
        ("PCA", "score"),
        ("PCA", "score_samples"),
        ("IncrementalPCA", "partial_fit"),
    ],
)
@pytest.mark.parametrize(
    ("fitted", "rows", "warning_count"),
    [
        (FRAME, ROWS, 1),
        (FRAME, ROWS.tolist(), 1),
        (FRAME, pd.DataFrame(ROWS), 1),
        (ROWS, FRAME, 1),
        (FRAME, FRAME, 0),
        (pd.DataFrame(ROWS), ROWS, 0),
    ],
)
def test_feature_name_warnings_match_scikit_learn(name, method, fitted, rows, warning_count):
    actual, expected = (
        record_warnings(getattr(library, name)(2), fitted, method, rows)
        for library in (ea, decomposition)
    )
    assert len(actual) == warning_count and set(actual) == set(expected)


def test_sparse_input_after_frame_fit_warns():
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        ea.PCA(2).fit(FRAME).transform(sp.csr_array(ROWS))


@pytest.mark.parametrize(
    "options",
    [
        {"preprocess": "normalize,log1p"},
        {"top": 3, "scale": True},
        {"ddof": 0},
        {"scale": DIVISORS},
    ],
    ids=lambda options: next(iter(options)),
)
def test_clone_from_model_preserves_options(options):
    model = ea.fit(FRAME, 2, **options)
    pca = clone(ea.PCA.from_model(model))
    assert_allclose(pca.fit_transform(FRAME[list("cabd")]), model.transform(FRAME))
    assert_allclose(pca.explained_variance_, model.variances)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("numeric_columns", [[], ["a", "b"]])
def test_clone_from_mixed_model_fits_categories(numeric_columns):
    table = FRAME[numeric_columns].assign(kind=list("xyzz") * 10, size=list("ssmll") * 8)
    table.loc[:5, "size"] = "s"
    model = ea.fit(table, 2, mixed=True)
    pca = clone(ea.PCA.from_model(model))
    assert_allclose(pca.fit_transform(table), model.transform(table), atol=1e-12)
    assert_allclose(pca.transform(table), model.transform(table), atol=1e-12)


def test_clone_from_correlation_model_standardises():
    pca = clone(ea.PCA.from_model(ea.fit(FRAME.corr(), 2, matrix="covariance")))
    assert_contract(pca.fit(FRAME).model_, ROWS, scale=True)


def test_partial_fit_rejects_preprocessing():
    with pytest.raises(ea.OptionError, match="Use fit"):
        ea.PCA(preprocess="log").partial_fit(ROWS)
    assert_contract(ea.PCA(preprocess="log").fit(ROWS).model_, np.log(ROWS))


def test_partial_fit_rejects_new_numeric_column():
    with pytest.raises(ea.DataError, match='numeric column "e"'):
        ea.PCA().partial_fit(FRAME).partial_fit(FRAME.assign(e=1.5))


def test_named_divisors_apply_to_batches_and_moments():
    expected = ROWS / [1, 2, 3, 4]
    variances = np.linalg.eigvalsh(np.cov(expected.T))[::-1]
    assert_allclose(ea.PCA(scale=DIVISORS).partial_fit(FRAME).explained_variance_, variances)
    assert_allclose(ea.Moments.of(FRAME).fit(scale=DIVISORS).variances, variances)


def test_moments_match_numeric_names_with_their_text():
    left = ea.Moments.of(FRAME[:20].set_axis([1, 2, 3, 4], axis=1))
    right = ea.Moments.of(FRAME[20:].set_axis(list("1234"), axis=1).iloc[:, ::-1])
    assert_contract(left.merge(right).fit(), ROWS)


@pytest.mark.parametrize("solver", ["gram", "krylov"])
def test_solver_applies_to_stream_within_buffer_limit(solver, monkeypatch):
    batches = np.split(ROWS, 4)
    assert ea.fit(iter(batches), 2, solver=solver).certificate.solver == solver
    monkeypatch.setattr("eigenaxis.solvers.streaming._PENDING_BYTES", 1)
    with pytest.raises(ea.OptionError, match=r"too long to keep in memory\. Leave it out"):
        ea.fit(iter(batches), 2, solver=solver)
    assert_contract(ea.fit(iter(batches), 2), ROWS)


@pytest.mark.parametrize("estimator", [ea.PCA, ea.IncrementalPCA])
@pytest.mark.parametrize("row_count", [1, 2])
def test_estimator_with_insufficient_rows_has_html_repr(estimator, row_count):
    pca = estimator(3).partial_fit(ROWS[:row_count])
    assert "n_features_in_" in pca._repr_mimebundle_()["text/html"]
    assert not hasattr(pca, "components_")
    with pytest.raises(ea.DataError, match="Pass more rows to partial_fit"):
        pca.transform(ROWS)
    assert_contract(pca.partial_fit(ROWS[row_count:]).model_, ROWS)


def test_scores_are_matched_by_name():
    pca = ea.PCA(4).fit(FRAME)
    scores = pca.model_.transform(FRAME)
    assert_allclose(pca.inverse_transform(scores.iloc[:, ::-1]), ROWS)
    with pytest.raises(ea.DataError, match='no column "PC1"'):
        pca.model_.truncate(2).inverse_transform(scores[["PC2", "PC3"]])


@pytest.mark.parametrize(
    "parameters",
    [
        {"gamma": 5},
        {"degree": 2, "kernel": "rbf"},
        {"coef0": 0, "kernel": "cosine"},
        {"kernel_params": {"gamma": 5}, "kernel": "rbf"},
        {"alpha": 0.1},
    ],
)
def test_kernel_pca_warns_of_unused_parameter(parameters):
    with pytest.warns(UserWarning, match=f"{next(iter(parameters))} has no effect"):
        ea.KernelPCA(2, **parameters).fit(ROWS)


def test_kernel_pca_rejects_permuted_columns():
    frame = pd.DataFrame(ROWS, columns=[400, 410, 420, 430])
    pca = ea.KernelPCA(2, fit_inverse_transform=True).set_output(transform="pandas")
    scores = pca.fit_transform(frame)
    with pytest.raises(ea.DataError, match="order 400, 410, 420, 430"):
        pca.transform(frame.iloc[:, ::-1])
    with pytest.raises(ea.DataError, match="order 'kernelpca0', 'kernelpca1'"):
        pca.inverse_transform(scores.iloc[:, ::-1])


def test_kernel_pca_rejects_lazy_frame():
    with pytest.raises(ea.DataError, match="no stable row order"):
        ea.KernelPCA().fit(pl.from_pandas(FRAME).lazy())
