import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import savgol_filter

import eigenaxis as ea

COUNTS = np.random.default_rng(0).poisson(np.linspace(0.3, 6, 90), (60, 90)).astype(float)
NAMES = [f"g{index}" for index in range(90)]


def normalize_rows(rows):
    return rows / rows.sum(axis=1, keepdims=True)


def centre_rows(rows):
    return rows - rows.mean(axis=1, keepdims=True)


def apply_snv(rows):
    return centre_rows(rows) / rows.std(axis=1, ddof=1, keepdims=True)


REFERENCE_STEPS = {
    "normalize=1e4,log1p": lambda rows: np.log1p(1e4 * normalize_rows(rows)),
    "normalize": lambda rows: normalize_rows(rows) * np.median(COUNTS.sum(axis=1)),
    "sqrt": np.sqrt,
    "hellinger": lambda rows: np.sqrt(normalize_rows(rows)),
    "clr=0.5": lambda rows: centre_rows(np.log(rows + 0.5)),
    "snv": apply_snv,
    "derivative": lambda rows: savgol_filter(rows, 11, 2, deriv=1),
    "snv, derivative=2:7:3": lambda rows: savgol_filter(apply_snv(rows), 7, 3, deriv=2),
}


def assert_same_pca(model, data, rows):
    """Check a model of ``data`` against the SVD of the independently preprocessed ``rows``."""
    centred = rows - rows.mean(axis=0)
    left, singular_values, _ = np.linalg.svd(centred, full_matrices=False)
    count = model.n_components
    assert_allclose(
        np.asarray(model.variances), singular_values[:count] ** 2 / (len(rows) - 1), rtol=1e-9
    )
    scores = np.abs(np.asarray(model.transform(data)))
    assert_allclose(
        scores, np.abs(left * singular_values)[:, :count], atol=1e-7 * singular_values[0]
    )


def select_by_variance(rows, count):
    return np.sort(np.argsort(-np.nanvar(rows, axis=0))[:count])


@pytest.mark.parametrize("steps", REFERENCE_STEPS)
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_steps_match_reference_formulas(steps, kind):
    data = kind(COUNTS)
    model = ea.fit(data, 3, preprocess=steps)
    assert_same_pca(model, data, REFERENCE_STEPS[steps](COUNTS))
    assert model.verify(data).ok
    assert_allclose(model.transform(COUNTS[7]), model.transform(data)[7])


def test_log_and_clr_match_reference_formulas():
    rows = COUNTS + 1
    assert_same_pca(ea.fit(rows, 2, preprocess="log"), rows, np.log(rows))
    assert_same_pca(ea.fit(rows, 2, preprocess="clr"), rows, centre_rows(np.log(rows)))


def create_input(kind, directory):
    frame = pd.DataFrame(COUNTS.astype(int), columns=NAMES)
    if kind == "file":
        frame.to_csv(directory / "counts.csv", index=False)
        return directory / "counts.csv"
    if kind == "dask":
        return pytest.importorskip("dask.array").from_array(COUNTS, chunks=(25, 40))
    if kind == "device":
        return pytest.importorskip("array_api_strict").asarray(COUNTS)
    batches = [COUNTS[:1], COUNTS[1:40], COUNTS[40:]]
    return {"frame": frame, "list": batches, "stream": iter(batches)}[kind]


@pytest.mark.parametrize("kind", ["frame", "file", "list", "stream", "dask", "device"])
@pytest.mark.parametrize("steps", ["normalize", "snv, derivative=2:7:3"])
def test_top_selects_columns_after_steps_for_every_source(kind, steps, tmp_path):
    model = ea.fit(create_input(kind, tmp_path), 3, preprocess=steps, top=20)
    rows = REFERENCE_STEPS[steps](COUNTS)
    selected = select_by_variance(rows, 20)
    assert_array_equal(model.preprocessor.selected_columns, selected)
    assert (model.n_inputs, model.n_features) == (90, 20)
    if kind == "device":
        scores = np.from_dlpack(model.transform(create_input(kind, tmp_path)))
        assert_allclose(scores, model.transform(COUNTS), atol=1e-9)
    else:
        assert_same_pca(model, create_input(kind, tmp_path), rows[:, selected])


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_every_route_reads_preprocessed_blocks(solver, monkeypatch):
    monkeypatch.setattr("eigenaxis.fitting.MAX_COPY_ELEMENTS", 0)
    monkeypatch.setattr("eigenaxis.preprocessing.MAX_COPY_ELEMENTS", 1000)
    for steps in ("hellinger", "clr=0.5"):
        data = sp.csr_array(COUNTS)
        model = ea.fit(data, 3, preprocess=steps, solver=solver)
        assert_same_pca(model, data, REFERENCE_STEPS[steps](COUNTS))


def test_sparse_counts_stay_sparse():
    rng = np.random.default_rng(0)
    indices = np.repeat(np.arange(2000), 10), rng.zipf(1.3, 20_000) % 20_000
    counts = sp.csr_array((np.ones(20_000), indices), shape=(2000, 20_000))
    model = ea.fit(counts, 2, preprocess="normalize=1e4,log1p", top=100)
    tracemalloc.start()
    assert all(model._open_input(counts).map(lambda block: block.is_compressed))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


def test_reconstruction_is_in_preprocessed_space():
    frame = pd.DataFrame(COUNTS, columns=NAMES)
    model = ea.fit(frame, preprocess="hellinger", top=5, scale=True)
    expected = np.sqrt(frame.div(frame.sum(axis=1), axis=0))[list(model.features)]
    pd.testing.assert_frame_equal(model.reconstruct(frame.iloc[:, ::-1]), expected)
    pd.testing.assert_frame_equal(model.inverse_transform(model.transform(frame)), expected)


@pytest.mark.parametrize("steps", REFERENCE_STEPS)
def test_saved_and_onnx_models_apply_steps(steps, tmp_path):
    model = ea.fit(COUNTS, 3, preprocess=steps, top=30, scale="pareto", whiten="zca")
    new_rows = COUNTS[:9, ::-1] * 3
    model.save(tmp_path / "model.npz")
    for copy in (ea.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.transform(new_rows), model.transform(new_rows))
        assert copy.options == model.options
    runtime = pytest.importorskip("onnxruntime")
    model.to_onnx(tmp_path / "model.onnx")
    [scores] = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": new_rows})
    assert_allclose(scores, model.transform(new_rows), atol=1e-10)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": True, "whiten": True, "missing": "impute", "top": 1000},
        {"preprocess": "sqrt"},
        {"top": 5},
        {"scale": "pareto"},
        {"scale": np.arange(1.0, 91)},
        {"whiten": "zca"},
    ],
)
def test_options_round_trip_in_format_2(options, tmp_path):
    model = ea.fit(COUNTS, 2, **options)
    model.save(tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as file:
        assert file["format_version"] == 2
    assert_array_equal(ea.load(tmp_path / "model.npz").transform(COUNTS), model.transform(COUNTS))


def test_pareto_and_explicit_scales_match_reference():
    deviations = COUNTS.std(axis=0, ddof=1)
    assert_same_pca(ea.fit(COUNTS, 3, scale="pareto"), COUNTS, COUNTS / np.sqrt(deviations))
    divisors = pd.Series(np.linspace(1, 50, 90), NAMES)
    frame = pd.DataFrame(COUNTS, columns=NAMES)
    model = ea.fit(frame, 3, scale=divisors[::-1], top=10)
    selected = select_by_variance(COUNTS, 10)
    assert_same_pca(model, frame, (COUNTS / divisors.to_numpy())[:, selected])
    assert_array_equal(model.scale, divisors.iloc[selected])
    assert model.verify(frame).ok


def test_weights_apply_to_median_total_and_column_selection():
    weights = np.arange(60) % 3
    options = {"n_components": 2, "preprocess": "normalize,log1p", "top": 10}
    weighted = ea.fit(COUNTS, weights=weights, **options)
    repeated = ea.fit(np.repeat(COUNTS, weights, axis=0), **options)
    assert weighted.options == repeated.options
    assert_allclose(weighted.transform(COUNTS), repeated.transform(COUNTS), atol=1e-9)


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("steps", "index", "value", "message"),
    [
        ("log", (3, 4), 0, "row 3, column 4: the value is 0, and log .* log1p"),
        ("clr", (3, 4), 0, "row 3, column 4: .* clr=1"),
        ("sqrt", (3, 4), -2, "row 3, column 4: the value is -2"),
        ("log1p", (3, 4), -1, "row 3, column 4: the value is -1"),
        ("normalize", (3, 4), -0.5, "row 3, column 4: the value is -0.5"),
        ("log,sqrt", (3, 4), 0.5, "row 3, column 4: the value is -0.693147 after log"),
        ("hellinger", (3, 4), np.nan, "row 3, column 4: the value is missing"),
        ("normalize=1", (3, 4), np.inf, "row 3, column 4: the cell is inf"),
        ("hellinger", 3, 0, "row 3 adds up to 0"),
        ("snv", 3, 0.1, "row 3 is constant"),
    ],
)
def test_out_of_domain_value_raises_with_location(steps, index, value, message, kind):
    rows = COUNTS + 2
    model = ea.fit(rows, 2, preprocess=steps)
    rows[index] = value
    for call in (model.transform, lambda data: ea.fit(data, 2, preprocess=steps)):
        with pytest.raises(ea.DataError, match=message):
            call(kind(rows))


def test_steps_combine_with_missing_options():
    rows = COUNTS + 2
    rows[3, 80] = np.nan
    dropped = ea.fit(rows, 2, preprocess="snv", missing="drop")
    assert_same_pca(dropped, np.delete(rows, 3, 0), apply_snv(np.delete(rows, 3, 0)))
    assert np.isnan(dropped.transform(rows)[3]).all()

    imputed = ea.fit(rows, 2, preprocess="log", top=30, missing="impute")
    expected = ea.fit(np.log(rows)[:, select_by_variance(np.log(rows), 30)], 2, missing="impute")
    assert_allclose(imputed.variances, expected.variances)

    halved = ea.fit(rows, 2, preprocess="clr", missing="half-min")
    filled = np.where(np.isnan(rows), np.nanmin(rows, axis=0) / 2, rows)
    assert_same_pca(halved, rows, centre_rows(np.log(filled)))
    assert halved.certificate.imputed == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preprocess": "log2"}, "no step 'log2'. The steps are normalize"),
        ({"preprocess": "normalize=0"}, "positive total"),
        ({"preprocess": "log=2"}, "Write log"),
        ({"preprocess": "derivative=1:4"}, "odd window"),
        ({"preprocess": "derivative=1:91"}, "only 90"),
        ({"preprocess": np.log}, "steps such as"),
        ({"top": 0}, "`top` must be an integer >= 1, got 0"),
        ({"scale": [1, 2]}, "2 entries"),
        ({"scale": np.zeros(90)}, r"scale\[0\] is 0"),
        ({"scale": "binomial"}, "allele counts"),
    ],
)
def test_invalid_option_raises(options, message):
    with pytest.raises(ea.OptionError, match=message):
        ea.fit(COUNTS, 2, **options)
