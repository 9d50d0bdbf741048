"""Models of directions that the caller supplies."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import eigenaxis as ea

AXES = np.eye(4)[:2]


@pytest.mark.parametrize("arguments", [{}, {"variances": [5, 3]}, {"total_variance": 10}])
def test_likelihood_without_all_variances_raises(arguments):
    model = ea.Model.from_components(AXES, **arguments)
    pca = ea.PCA.from_model(model)
    for call in (
        pca.get_covariance,
        pca.get_precision,
        lambda: pca.score(AXES),
        lambda: pca.score_samples(AXES),
        lambda: model.with_options(missing="impute"),
    ):
        with pytest.raises(ea.OptionError, match="Pass variances= and total_variance="):
            call()


def test_total_variance_determines_covariance_and_ratios(tmp_path):
    ea.Model.from_components(AXES, variances=[5, 3], total_variance=10).save(tmp_path / "m.npz")
    pca, expected = ea.PCA.from_model(tmp_path / "m.npz"), np.diag([5.0, 3, 1, 1])
    assert_allclose(pca.get_covariance(), expected)
    assert_allclose(pca.explained_variance_ratio_, [0.5, 0.3])
    assert_allclose(pca.score_samples(AXES), multivariate_normal(cov=expected).logpdf(AXES))
    assert np.isnan(pca.singular_values_).all()


def test_total_variance_below_explained_variance_raises():
    with pytest.raises(ea.OptionError, match=r"`total_variance` must be .*, got 7"):
        ea.Model.from_components(AXES, variances=[5, 3], total_variance=7)


def test_unchecked_model_repr_does_not_report_failure():
    model = ea.Model.from_components(AXES)
    for text in (repr(model), model._repr_html_()):
        assert "not checked" in text and "FAILED" not in text
    assert not model.certificate.ok
    assert "FAILED" in repr(model.verify(np.random.default_rng(0).normal(size=(20, 4))))


@pytest.mark.parametrize("features", [None, ["y", "x"]])
def test_labelled_arguments_are_matched_by_name(features):
    rows = pd.DataFrame([[0.6, 0.8]], columns=["x", "y"])
    mean, scale = pd.Series({"y": 10, "x": 1}), pd.Series({"x": 1, "y": 2})
    model = ea.Model.from_components(rows, mean, scale=scale, features=features)
    assert_allclose(model.transform(pd.DataFrame({"y": [14.0], "x": [2.0]})), [[0.6 + 0.8 * 2]])
