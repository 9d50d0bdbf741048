from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from oracle import generate_with_spectrum

import eigenaxis as ea


@pytest.fixture(params=["tall", "wide", "float32", "sparse"])
def data(request):
    if request.param == "sparse":
        return sp.random_array((3000, 2500), density=0.002, format="csr", rng=0)
    shape = (30, 400) if request.param == "wide" else (300, 20)
    rows = generate_with_spectrum(*shape, 1 / np.arange(1, 21)) + 3
    return rows.astype(np.float32) if request.param == "float32" else rows


@pytest.mark.parametrize("scale", [False, True])
def test_fitted_model_verifies(data, scale):
    assert ea.fit(data, 3, scale).verify(data).ok


def test_rotated_component_fails(data):
    model = ea.fit(data, 4)
    angle = 3e-2 if data.dtype == np.float32 else 1e-4
    rotated = model.directions[:3].copy()
    rotated[2] = np.cos(angle) * rotated[2] + np.sin(angle) * model.directions[3]
    certificate = replace(ea.fit(data, 3), _stored_directions=rotated).verify(data)
    assert certificate.failures == ("PC3 is not an eigenvector with its variance",)


def test_perturbed_variance_or_mean_fails(data):
    model = ea.fit(data, 3)
    assert not replace(model, deviations=model.deviations * 1.001).verify(data).ok
    shifted = replace(model.centre, high=model.centre.high + 0.01)
    assert "mean of column 0" in replace(model, centre=shifted).verify(data).failures[0]


@pytest.mark.parametrize("with_variances", [False, True])
def test_non_leading_eigenvectors_fail(data, with_variances):
    model = ea.fit(data, 4)

    def build_subset_model(indices):
        variances = model.variances[indices] if with_variances else None
        return ea.Model.from_components(model.components[indices], model.mean, variances=variances)

    assert not build_subset_model([0, 1, 2]).certificate.ok
    assert build_subset_model([0, 1, 2]).verify(data).ok
    assert not build_subset_model([0, 1, 3]).verify(data).ok
    assert not build_subset_model([1, 2, 3]).verify(data).ok


def test_weighted_model_verifies_only_with_weights():
    data, weights = generate_with_spectrum(50, 4, [4, 3, 2, 1]), np.arange(50)
    model = ea.fit(data, 2, weights=weights)
    assert model.verify(data, weights).ok
    assert not model.verify(data).ok
