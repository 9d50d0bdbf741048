import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from oracle import generate_with_spectrum

import eigenaxis as ea
from eigenaxis.fitting import fit_source
from eigenaxis.runtime import limits
from eigenaxis.solvers.options import Options
from eigenaxis.sources import open_source

DATA = generate_with_spectrum(60, 5, [5, 4, 3, 2, 1]) * [1, 2, 3, 4, 5] + 7
COLUMNS = {name: DATA[:, index].copy() for index, name in enumerate("abcde")}


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("scale", [False, True])
def test_row_statistics_match_definitions(scale, whiten, container):
    model = ea.fit(container(DATA), 2, scale, whiten=whiten)
    mean, units = DATA.mean(axis=0), DATA.std(axis=0, ddof=1) if scale else 1
    rows = (DATA - mean) / units
    scores = rows @ model.components.T
    nearest, deviations = scores @ model.components, scores.std(axis=0, ddof=1)
    actual = model.transform(container(DATA))
    assert_allclose(actual, scores / deviations if whiten else scores, atol=1e-12)
    assert_allclose(model.inverse_transform(actual), nearest * units + mean, atol=1e-12)
    assert_allclose(model.reconstruct(container(DATA)), nearest * units + mean, atol=1e-12)
    assert_allclose(model.q(container(DATA)), ((rows - nearest) ** 2).sum(axis=1), rtol=1e-10)
    assert_allclose(model.t2(container(DATA)), ((scores / deviations) ** 2).sum(axis=1), rtol=1e-10)
    assert_allclose(model.transform(DATA[3]), actual[3], atol=1e-12)


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
def test_small_residual_avoids_cancellation(container):
    model = ea.Model.from_components([[0.6, 0.8, 0.0]])
    assert_allclose(model.q(container([[3e3, 4e3, 1e-6]])), [1e-12], rtol=1e-9)


@pytest.mark.parametrize(
    "container",
    [pd.DataFrame, lambda columns: pytest.importorskip("polars").DataFrame(columns), pa.table],
)
def test_result_type_matches_input_type(container):
    frame = container(COLUMNS)
    model = ea.fit(frame)
    scores = model.transform(frame)
    restored = model.inverse_transform(scores)
    assert type(scores) is type(restored) is type(frame)
    assert model.features == tuple("abcde")
    assert_allclose(scores["PC2"], (DATA - DATA.mean(axis=0)) @ model.components[1], atol=1e-12)
    assert_allclose(restored["c"], DATA[:, 2])


def test_tall_mixed_dtype_frame_is_read_in_blocks():
    rng, row_count = np.random.default_rng(0), 60_000
    small = rng.integers(0, 1000, row_count)
    frame = pd.DataFrame(
        {"time": small + 2**60, "flag": small > 300, "size": rng.random(row_count, np.float32)},
        index=np.arange(row_count)[::-1],
    )
    array = frame.assign(time=small).to_numpy(float)
    model = ea.fit(frame)
    assert_allclose(model.variances, np.linalg.eigvalsh(np.cov(array.T))[::-1], rtol=1e-8)
    assert model.q(frame).index.equals(frame.index)


def test_repr_escapes_feature_names():
    model = ea.fit(pd.DataFrame({**COLUMNS, "<b>\x1b[31m": 1.0}), 2, scale=True)
    assert "2 components of 60 rows × 6 columns" in repr(model)
    assert "Certificate: ok" in repr(model)
    assert "\x1b" not in repr(model)
    assert "&lt;b&gt;" in model._repr_html_()


def test_pickled_model_is_identical_and_read_only():
    model = ea.fit(DATA, 2)
    copy = pickle.loads(pickle.dumps(model))
    assert_array_equal(copy.transform(DATA), model.transform(DATA))
    assert not copy.components.flags.writeable


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_components": 6}, "60 rows and 5 columns"),
        ({"n_components": 1.0}, r"`n_components` must be .*, got 1.0"),
        ({"n_components": -1}, r"`n_components` must be .*, got -1"),
        ({"n_components": True}, r"`n_components` must be .*, got True"),
        ({"scale": "no"}, "True, False"),
        ({"missing": "skip"}, '"drop"'),
        ({"tol": -1}, r"`tol` must be .*, got -1"),
        ({"weights": np.ones(3)}, "60 in all"),
        ({"weights": -np.arange(60)}, "row 1: the weight is -1"),
        ({"weights": np.zeros(60)}, "weights are zero"),
        ({"weights": np.full(60, 1 / 60)}, "ddof=0"),
    ],
)
def test_invalid_option_is_named_in_error(options, message):
    with pytest.raises(ea.EigenaxisError, match=message):
        ea.fit(DATA, **options)


def test_supplied_components_must_be_orthonormal():
    with pytest.raises(ea.OptionError, match="orthonormal"):
        ea.Model.from_components([[1, 1]])


def test_memory_error_reports_required_size(monkeypatch):
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 8e9)
    with pytest.raises(ea.TooLargeError, match=r"need about [\d.]+ TB"):
        ea.fit(sp.eye_array(400_000, format="csr"))
    model = ea.Model.from_components(np.eye(1, 400_000))
    with pytest.raises(ea.TooLargeError, match=r"needs about [\d.]+ TB"):
        model.reconstruct(sp.eye_array(400_000, format="csr"))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["float64", "float32", "int64"])
def test_tall_array_is_not_copied(dtype, order):
    data = np.array(np.random.default_rng(0).random((300_000, 50)) * 1e4, dtype, order=order)
    ea.fit(data, 3, scale=True)
    tracemalloc.start()
    ea.fit(data, 3, scale=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 10


def test_small_fit_imports_no_heavy_library():
    script = (
        "import sys, eigenaxis as ea; ea.fit([[1, 2], [3, 1], [0, 0]]).transform([[1, 1]]);"
        "print(*{'sklearn', 'numba', 'llvmlite', 'pandas', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_truncate_matches_smaller_fit():
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 5)), columns=list("abcde"))
    truncated, direct = ea.fit(rows, scale=True).truncate(2), ea.fit(rows, 2, scale=True)
    pd.testing.assert_frame_equal(truncated.transform(rows), direct.transform(rows))
    assert_allclose(truncated.variance_ratios, direct.variance_ratios)
    assert_allclose(truncated.q(rows), direct.q(rows))
    assert truncated.certificate.ok and truncated.certificate.residuals.shape == (2,)
    assert truncated.verify(rows).ok
    for count in (3, -1, 0.5, None):
        with pytest.raises(ea.OptionError, match="n_components"):
            truncated.truncate(count)


@pytest.mark.parametrize("row_count", [50, 5000])
def test_zca_applies_inverse_square_root_of_covariance(row_count, tmp_path):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(row_count, 4)) @ rng.normal(size=(4, 4)) + 5
    values, vectors = np.linalg.eigh(np.cov(rows.T))
    model = ea.fit(rows, whiten="zca")
    whitened = model.transform(rows)
    assert_allclose(
        whitened, (rows - rows.mean(0)) @ (vectors / values**0.5) @ vectors.T, atol=1e-9
    )
    assert_allclose(model.inverse_transform(whitened), rows)
    truncated = model.truncate(2)
    assert_allclose(
        truncated.inverse_transform(truncated.transform(rows)), truncated.reconstruct(rows)
    )
    frame = pd.DataFrame(rows, columns=list("abcd"))
    ea.fit(frame, 2, whiten="zca").save(tmp_path / "m.npz")
    assert list(ea.load(tmp_path / "m.npz").transform(frame)) == list("abcd")


def test_series_is_single_row_matched_by_name():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 3)), columns=list("abc"))
    model = ea.fit(frame, 2)
    row = frame.assign(note="text").iloc[4, ::-1]
    scores = model.transform(row)
    pd.testing.assert_series_equal(scores, model.transform(frame).iloc[4])
    pd.testing.assert_series_equal(
        model.inverse_transform(scores), model.reconstruct(frame).iloc[4]
    )
    assert model.q(row) == pytest.approx(model.q(frame)[4])


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_from_components_accepts_device_arrays(library):
    xp = pytest.importorskip(library)
    model = ea.Model.from_components(xp.eye(3)[:2], xp.ones(3), variances=xp.ones(2))
    assert type(model.components) is type(xp.ones(1))
    assert_allclose(model.transform(np.array([[2.0, 4.0, 0.0]])), [[1, 3]])


@pytest.mark.parametrize("whiten", [False, True, "zca"])
@pytest.mark.parametrize("missing", ["error", "drop"])
def test_fit_scores_match_transform(whiten, missing):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 300)), list("abcdefghijkl"))
    if missing == "drop":
        frame.iloc[3, 4] = np.nan
    options = Options(whiten=whiten, scale=True, missing=missing, solver="gram")
    fit = fit_source(open_source(frame), options)
    pd.testing.assert_frame_equal(fit.compute_scores(), fit.model.transform(frame), atol=1e-10)


@pytest.mark.parametrize("magnitude", [9.97e36, 1e-25])
def test_variance_outside_float32_range_is_float64(magnitude):
    rows = np.float32([[0], [0], [magnitude]])
    assert_allclose(ea.fit(rows).variances, np.var(rows.astype(float), ddof=1), rtol=1e-6)


@pytest.mark.parametrize("library", ["torch", "jax.numpy", "array_api_strict"])
def test_single_row_accepts_array_api_vector(library):
    xp = pytest.importorskip(library)
    rows = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
    model, row = ea.fit(rows, 2), xp.asarray(rows[3])
    scores = model.transform(row)
    assert type(scores) is type(row)
    expected = (rows[3] - rows.mean(axis=0)) @ model.components.T
    assert_allclose(np.from_dlpack(scores), expected, atol=1e-6)
    residual = rows[3] - np.from_dlpack(model.inverse_transform(scores))
    assert float(model.q(row)) == pytest.approx(residual @ residual, rel=1e-5)


def test_single_row_jacobian_equals_components():
    torch = pytest.importorskip("torch")
    rows = np.random.default_rng(0).normal(size=(20, 4))
    model = ea.fit(rows, 2)
    jacobian = torch.autograd.functional.jacobian(model.transform, torch.asarray(rows[3]))
    assert_allclose(jacobian, model.components)
