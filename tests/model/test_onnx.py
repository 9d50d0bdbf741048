import json

import numpy as np
import pytest
from oracle import generate_with_spectrum, standardize

import eigenaxis as ea

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def export_session(model, directory):
    model.to_onnx(directory / "m.onnx")
    onnx.checker.check_model(directory / "m.onnx", full_check=True)
    return onnxruntime.InferenceSession(directory / "m.onnx", providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e5), (np.float64, 1e12)])
def test_graph_scores_match_centred_projection(tmp_path, dtype, offset, scale, whiten):
    rows = (generate_with_spectrum(200, 6, [1000, 100, 10, 1, 0.5, 0.2]) + offset).astype(dtype)
    model = ea.fit(rows, 5, scale=scale, whiten=whiten)
    [scores] = export_session(model, tmp_path).run(["scores"], {"X": rows})
    expected = (standardize(rows, scale) * np.sqrt(199)) @ model.components.T
    expected /= model.deviations if whiten else 1
    assert scores.dtype == dtype
    errors = np.abs(scores - expected).max(axis=0) / expected.std(axis=0)
    assert errors.max() < (1e-6 if dtype is np.float32 else 1e-10)


def test_null_directions_whiten_to_zero(tmp_path):
    rows = np.column_stack([generate_with_spectrum(30, 4, [2, 1]), np.full(30, 0.1)])
    session = export_session(ea.fit(rows, scale=True, whiten=True), tmp_path)
    [scores] = session.run(None, {"X": rows})
    np.testing.assert_allclose(scores[:, :2].std(axis=0, ddof=1), 1, rtol=1e-12)
    assert scores.shape == (30, 5) and not scores[:, 2:].any()


def test_graph_stores_feature_names_and_accepts_one_row(tmp_path):
    model = ea.Model.from_components([[0.6, 0.8]], [1, 1], features=["x", "y"])
    session = export_session(model, tmp_path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["features"]) == ["x", "y"]
    np.testing.assert_allclose(session.run(None, {"X": np.array([[4.0, 5.0]])})[0], [[5.0]])
