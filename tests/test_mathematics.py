"""Theoretical identities, agreement with R's prcomp, and invariance properties."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import ROUTES, assert_contract, generate_with_spectrum

import eigenaxis as ea

deterministic_settings = settings(max_examples=30, derandomize=True, deadline=None, database=None)


def test_worked_example_matches_closed_form():
    model = ea.Model.from_components([[np.sqrt(2) / 2, np.sqrt(2) / 2]])
    assert_allclose(model.transform([[4, 3]]), [[7 / np.sqrt(2)]])
    assert_allclose(model.reconstruct([[4, 3]]), [[3.5, 3.5]])
    assert_allclose(model.q([[4, 3]]), [0.5])


@pytest.mark.parametrize("route", ROUTES)
def test_residual_and_explained_variance_sum_to_total(route):
    data = np.random.default_rng(0).gamma(2, size=(150, 120))
    model = ea.fit(data, 7, solver=route)
    total = data.var(axis=0, ddof=1).sum()
    assert model.q(data).sum() / 149 + model.variances.sum() == pytest.approx(total, rel=1e-12)
    assert model.total_variance == pytest.approx(total, rel=1e-13)


def test_fitted_subspace_is_optimal():
    rng = np.random.default_rng(0)
    data = generate_with_spectrum(80, 8, np.linspace(3, 1, 8)) + 4
    model = ea.fit(data, 3)
    min_residual = model.q(data).sum()
    for distance in np.geomspace(1e-4, 100, 200):
        rows = np.linalg.qr(model.components.T + distance * rng.standard_normal((8, 3)))[0].T
        other = ea.Model.from_components(rows, model.mean)
        assert other.q(data).sum() > min_residual
        assert other.transform(data).var(axis=0, ddof=1).sum() < model.variances.sum()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("name", ["iris", "usarrests"])
def test_results_match_prcomp(name, scale, route):
    values = json.loads((Path(__file__).parent / "data" / "prcomp.json").read_text())
    expected = values[name]["scaled" if scale else "centred"]
    table = pd.read_csv(ea.sample(name)).select_dtypes("number").iloc[:, -4:]
    model = ea.fit(table, scale=scale, solver=route)
    rotation = np.array(expected["rotation"])
    signs = np.sign(np.vecdot(rotation.T, model.components))
    assert_allclose(np.sqrt(model.variances), expected["sdev"], rtol=1e-11)
    assert_allclose(model.components.T * signs, rotation, atol=1e-11)
    assert_allclose(model.transform(table[:5]) * signs, expected["scores"], atol=1e-9)


@st.composite
def draw_case(draw):
    """Draw data with well separated variances, a count, a route and a generator."""
    row_count, column_count, seed = draw(st.tuples(*[st.integers(5, 130)] * 3))
    rank = min(row_count - 1, column_count)
    component_count = draw(st.integers(1, min(rank, 6)))
    data = generate_with_spectrum(row_count, column_count, 0.8 ** np.arange(rank), seed)
    return data, component_count, draw(st.sampled_from(ROUTES)), np.random.default_rng(seed)


def assert_same_model(model, other, factor=1.0):
    assert_allclose(other.variances, model.variances * factor**2, rtol=1e-8)
    assert_allclose(other.components, model.components, atol=1e-6)


@deterministic_settings
@given(draw_case(), st.floats(-1e5, 1e5))
def test_shift_changes_only_mean(case, shift):
    data, component_count, route, rng = case
    offset = shift * rng.random(data.shape[1])
    shifted = ea.fit(data + offset, component_count, solver=route)
    assert_same_model(ea.fit(data, component_count), shifted)
    assert_allclose(shifted.mean, offset, atol=1e-9)


@deterministic_settings
@given(draw_case(), st.integers(-100, 100))
def test_variances_scale_with_units_unless_standardized(case, power):
    data, component_count, route, rng = case
    assert_same_model(
        ea.fit(data, component_count),
        ea.fit(data * 10.0**power, component_count, solver=route),
        10.0**power,
    )
    units = 10.0 ** rng.uniform(-abs(power), abs(power), data.shape[1])
    assert_same_model(
        ea.fit(data, component_count, True),
        ea.fit(data * units, component_count, True, solver=route),
    )


@deterministic_settings
@given(draw_case())
def test_components_are_rotation_equivariant(case):
    data, component_count, route, rng = case
    rotation = np.linalg.qr(rng.standard_normal((data.shape[1],) * 2))[0]
    model, rotated = (
        ea.fit(data, component_count),
        ea.fit(data @ rotation, component_count, solver=route),
    )
    assert_allclose(rotated.variances, model.variances, rtol=1e-9)
    assert_allclose(
        np.abs(np.vecdot(rotated.components, model.components @ rotation)), 1, rtol=1e-9
    )


@deterministic_settings
@given(draw_case())
def test_model_is_invariant_to_row_order(case):
    data, component_count, route, rng = case
    assert_same_model(
        ea.fit(data, component_count), ea.fit(rng.permutation(data), component_count, solver=route)
    )


@deterministic_settings
@given(draw_case(), st.booleans())
def test_weights_equal_repeated_rows(case, scale):
    data, component_count, route, rng = case
    weights = rng.integers(0, 4, len(data))
    weights[:3] = 1
    repeated = np.repeat(data, weights, axis=0)
    model = ea.fit(data, min(component_count, len(repeated)), scale, weights=weights, solver=route)
    assert_contract(model, repeated, scale=scale)
