"""A model's results as tensors: precision, gradients, and detection of in-place writes."""

import contextlib

import numpy as np
import pytest
from devices import include_interpreter, to_host, use_device
from oracle import generate_with_spectrum

import eigenaxis as ea
from eigenaxis.backends.gpu import Device, TorchDevice

DATA = generate_with_spectrum(60, 8, [5, 4, 3, 2, 1, 0.5]) + np.arange(8)


@pytest.fixture(params=["host", "torch", "torch:cuda"])
def tensor_device(request, monkeypatch, torch):
    if request.param == "host":
        yield TorchDevice("cpu")
    else:
        with use_device(request.param, monkeypatch) as (device, _):
            yield device


@pytest.mark.parametrize("whiten", [False, True, "zca"])
def test_gradients_match_finite_differences(tensor_device, whiten):
    model = ea.fit(tensor_device.put(DATA), 3, scale=True, whiten=whiten)
    estimator, rng = ea.PCA.from_model(model), np.random.default_rng(0)
    scores = model.transform(DATA)
    for function, rows in (
        (model.transform, DATA),
        (estimator.transform, DATA),
        (model.reconstruct, DATA),
        (model.inverse_transform, scores),
        (estimator.inverse_transform, scores),
    ):
        tensor = tensor_device.put(rows.copy()).requires_grad_()
        result = function(tensor)
        assert result.detach().equal(function(tensor.detach()))
        weights, step = rng.standard_normal(result.shape), rng.standard_normal(rows.shape)
        (result * tensor_device.put(weights)).sum().backward()
        expected = (weights * (function(rows + step) - function(rows))).sum()
        assert (to_host(tensor.grad) * step).sum() == pytest.approx(expected, rel=1e-9)


def test_gradients_flow_after_inference_mode_transform(tensor_device, torch):
    tensor = tensor_device.put(DATA.copy())
    model = ea.fit(tensor, 3)
    with torch.inference_mode():
        model.transform(tensor)
    model.transform(tensor.requires_grad_())[:, 0].sum().backward()
    np.testing.assert_allclose(to_host(tensor.grad)[0], model.directions[0])


def test_residual_gradient_is_orthogonal_to_components(tensor_device):
    tensor = tensor_device.put(DATA.copy()).requires_grad_()
    model = ea.fit(tensor, 3)
    (tensor - model.reconstruct(tensor)).sum().backward()
    np.testing.assert_allclose(to_host(tensor.grad @ model.components.T), 0, atol=1e-13)


@pytest.mark.parametrize("options", [{"preprocess": "snv"}, {"missing": "mean"}], ids=str)
def test_unsupported_gradient_raises(tensor_device, torch, options):
    data = DATA.copy()
    data[0, 0] = np.nan if "missing" in options else 1.0
    model, tensor = ea.fit(data, 3, **options), tensor_device.put(data).requires_grad_()
    with pytest.raises(ea.OptionError, match=r"tensor\.detach\(\)"):
        model.transform(tensor)
    with torch.no_grad():
        assert model.transform(tensor).equal(model.transform(tensor.detach()))
    assert ea.analyze(tensor, 3, **options).rows.scores.shape == (60, 3)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", ["components", "mean", "variances", "scale"])
def test_modified_result_raises_and_is_restored(tensor_device, torch, name, inference):
    with torch.inference_mode() if inference else contextlib.nullcontext():
        tensor = tensor_device.put(generate_with_spectrum(200, 100, 0.9 ** np.arange(90)) + 1)
        model = ea.fit(tensor, 90)
        original, scores = getattr(model, name).clone(), model.transform(tensor)
        getattr(model, name)[0] *= -2
        with pytest.raises(ea.OptionError, match=f'"{name}".*from_components'):
            model.transform(tensor)
        assert getattr(model, name).equal(original)
        assert model.transform(tensor).equal(scores)


def test_write_through_numpy_view_raises(torch):
    model = ea.fit(torch.tensor(DATA), 3)
    model.components.numpy()[0] *= -1
    with pytest.raises(ea.OptionError, match="read-only"):
        model.transform(DATA)


def test_write_to_cupy_components_raises(monkeypatch):
    with use_device("cupy:cuda", monkeypatch) as (device, _):
        model = ea.fit(device.put(DATA), 3)
        model.components[0] *= -1
        with pytest.raises(ea.OptionError, match="read-only"):
            model.transform(DATA)


@include_interpreter
@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e6, 1), (0, 1e-25), (0, 1e25)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_transforms_preserve_input_precision(solver_device, monkeypatch, dtype, offset, unit):
    monkeypatch.setattr("eigenaxis.backends.gpu.products.MIN_FUSED_ELEMENTS", 2000)
    data = ((generate_with_spectrum(300, 90, 5 / np.arange(1, 61)) + offset) * unit).astype(dtype)
    model = ea.fit(solver_device.put(data), 20, whiten=True)
    basis, deviations = model.directions.astype(float), model.deviations
    mean, tolerance = data.mean(axis=0, dtype=float), 3e-6 if dtype == "float32" else 1e-7
    scores = model.transform(solver_device.put(data))
    rows = model.inverse_transform(scores)
    assert Device.from_array(scores) == Device.from_array(rows) == solver_device
    assert to_host(scores).dtype == to_host(rows).dtype == dtype
    expected = (data - mean) @ basis.T / deviations
    np.testing.assert_allclose(to_host(scores), expected, rtol=0, atol=10 * tolerance)
    expected = expected * deviations @ basis + mean
    np.testing.assert_allclose(
        to_host(rows), expected, atol=tolerance * abs(expected).max(), rtol=0
    )


def test_kernel_pca_returns_device_arrays(device):
    array, options = device.put(DATA), {"kernel": "rbf", "fit_inverse_transform": True}
    pca, expected = ea.KernelPCA(3, **options), ea.KernelPCA(3, **options).fit(DATA)
    scores = expected.transform(DATA)
    for result, values in (
        (pca.fit_transform(array), scores),
        (pca.transform(array), scores),
        (pca.inverse_transform(device.put(scores)), expected.inverse_transform(scores)),
    ):
        assert Device.from_array(result) == device
        np.testing.assert_allclose(to_host(result), values, atol=1e-9)
    assert pca.set_output(transform="pandas").transform(array).shape == (60, 3)
