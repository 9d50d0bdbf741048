"""Numerically difficult and invalid inputs, each on every applicable route."""

import functools
import itertools
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    ROUTES,
    assert_contract,
    compute_exact_variances,
    generate_with_spectrum,
    standardize,
)
from threadpoolctl import threadpool_limits

import eigenaxis as ea
from eigenaxis.backends import jit
from eigenaxis.solvers import streaming

DEVIATIONS = np.array([3, 2.5, 2, 1.5, 1, 0.5])


def split_three_batches(data):
    edges = [0, 1, data.shape[0] // 3, data.shape[0]]
    return (data[start:stop] for start, stop in itertools.pairwise(edges))


def fit_merged_moments(data, n_components=None, **options):
    return functools.reduce(ea.Moments.merge, map(ea.Moments.of, split_three_batches(data))).fit(
        n_components, **options
    )


@pytest.fixture(params=[*ROUTES, "stream", "moments"])
def fit(request, monkeypatch):
    if request.param == "stream":
        monkeypatch.setattr(streaming, "_PENDING_BYTES", 0)
        return lambda data, *count, **options: ea.fit(split_three_batches(data), *count, **options)
    if request.param == "moments":
        return fit_merged_moments
    return functools.partial(ea.fit, solver=request.param)


@pytest.mark.parametrize(("precision", "offset"), [("float32", 1e4), ("float64", 1e9)])
def test_variances_are_invariant_to_offset(fit, precision, offset):
    data = (generate_with_spectrum(300, 6, DEVIATIONS) + offset).astype(precision)
    model = fit(data, 3)
    assert_allclose(model.variances, [9, 6.25, 4], rtol=1e-4)
    assert_contract(model, data)


def test_timestamp_column_dominates_first_component(fit):
    data = generate_with_spectrum(300, 6, DEVIATIONS)
    data[:, 0] = 1.7e9 + np.linspace(0, 60, 300)
    model = fit(data)
    assert model.variances[0] == pytest.approx(303, rel=0.01)
    assert_contract(model, data)


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("route", ["covariance", "krylov"])
def test_long_float32_sums_stay_accurate(route, kind):
    data = (generate_with_spectrum(500_000, 3, [3, 2, 1]) + 300).astype(np.float32)
    model = ea.fit(kind(data), solver=route)
    assert_allclose(model.variances, [9, 4, 1], rtol=1e-5)
    assert_allclose(model.mean, 300, rtol=1e-7)


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("row_count", [50, 40_000])
def test_rows_are_centred_before_projection(row_count, kind):
    data = (generate_with_spectrum(row_count, 6, DEVIATIONS) + 1e6).astype(np.float32)
    model = ea.fit(kind(data), 3)
    centred = data - data.mean(axis=0, dtype=float)
    assert_allclose(model.transform(kind(data)), centred @ model.components.T, atol=1e-5)


@pytest.mark.parametrize("shape", [(300, 10), (40, 150), (200, 120)])
@pytest.mark.parametrize("min_deviation", [1e-9, 1e-14])
def test_small_variances_meet_contract(fit, shape, min_deviation):
    data = generate_with_spectrum(*shape, np.geomspace(1, min_deviation, 10))
    assert_contract(fit(data, 10), data)


def test_flat_spectrum_is_solved_exactly(fit):
    variances = np.arange(1, 601) ** -0.5
    model = fit(generate_with_spectrum(1000, 600, np.sqrt(variances)), 50)
    assert_allclose(model.variances, variances[:50], rtol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_repeated_eigenvalue_has_full_multiplicity(fit, seed):
    block = sp.random_array((40, 30), density=0.3, rng=seed)
    data = sp.block_diag([block] * 12, format="csr")
    model = fit(data, 11)
    assert_allclose(model.variances, np.linalg.norm(block.toarray(), 2) ** 2 / 479, rtol=1e-9)
    assert model.verify(data).ok


def test_one_hot_columns_with_equal_counts_have_equal_variances(fit):
    data = sp.vstack([sp.eye_array(300)] * 3, format="csr")
    assert_allclose(fit(data, 40).variances, np.full(40, 3 / 899), rtol=1e-9)


@pytest.mark.parametrize("scale", [False, True])
def test_sparse_matrix_with_dense_offset_column_meets_contract(fit, scale):
    dense = sp.random_array((300, 200), density=0.05, rng=0).toarray()
    dense[:, 3] = 1.7e9 + np.random.default_rng(0).uniform(-2, 2, 300)
    model = fit(sp.csr_array(dense), 4, scale=scale)
    assert_contract(model, dense, scale=scale)
    assert_allclose(model.transform(sp.csr_array(dense)), model.transform(dense), atol=1e-11)
    assert_allclose(model.q(sp.csr_array(dense)), model.q(dense), rtol=1e-9)


def test_fit_is_bitwise_reproducible(fit):
    data = np.random.default_rng(0).standard_normal((500, 300))
    assert_array_equal(fit(data, 5).transform(data), fit(data.copy(), 5).transform(data))


@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_signs_are_stable_under_tied_loadings(fit, precision):
    rng = np.random.default_rng(0)
    data = (rng.standard_normal((60, 2)) @ [[1, -0.6], [0, 30]]).astype(precision)
    for _ in range(40):
        assert (fit(rng.permutation(data), scale=True).components[:, 0] > 0).all()


@pytest.mark.parametrize("magnitude", [1.0, 1e-18])
def test_whitened_scores_have_unit_or_zero_variance(fit, magnitude):
    data = generate_with_spectrum(100, 6, [3, 2, 1]) * magnitude
    model = fit(data, whiten=True)
    assert_array_equal(model.variances[3:], 0)
    assert_allclose(model.transform(data).std(axis=0, ddof=1), [1, 1, 1, 0, 0, 0], rtol=1e-9)
    assert_allclose(model.components @ model.components.T, np.eye(6), atol=1e-12)


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1e-9, 0), (1, 1e7), (1e150, 0)])
def test_mle_is_invariant_to_scale_and_offset(fit, factor, offset):
    data = generate_with_spectrum(400, 12, [5, 4, 3]) + np.random.default_rng(1).normal(
        0, 0.3, (400, 12)
    )
    assert fit(data * factor + offset, "mle").n_components == 3


@pytest.mark.parametrize("deviations", [[5, 5, 5, *[1] * 7], [5, 4, 3, *[1] * 7], [5, 5, 5]])
def test_mle_handles_tied_variances(fit, deviations):
    assert fit(generate_with_spectrum(400, 10, deviations), "mle").n_components == 3


@pytest.mark.parametrize("value", [0.1, 1.0, 0.0, 1.7e18])
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_constant_column_has_zero_variance_and_loadings(fit, value, kind):
    data = generate_with_spectrum(41, 5, DEVIATIONS[:5])
    model = fit(kind(np.insert(data, 2, value, axis=1)), scale=True)
    assert model.constant_features == (2,)
    assert_allclose(model.variances, [*np.linalg.eigvalsh(np.corrcoef(data.T))[::-1], 0], 1e-12)
    assert_array_equal(model.components[:5, 2], 0)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("precision", "magnitude"),
    [("float64", 1e200), ("float64", 1e-200), ("float32", 1e18), ("float32", 1e-30)],
)
def test_components_are_invariant_to_extreme_magnitudes(fit, precision, magnitude, kind, scale):
    data = generate_with_spectrum(200, 6, DEVIATIONS) + 1
    baseline, extreme = ea.fit(data, 3, scale), (data * magnitude).astype(precision)
    model = fit(kind(extreme), 3, scale=scale, whiten=True)
    tolerance = 1e-12 if precision == "float64" else 1e-5
    assert_allclose(model.components, baseline.components, atol=tolerance)
    assert_allclose(model.variance_ratios, baseline.variance_ratios, rtol=tolerance)
    assert_allclose(model.transform(kind(extreme)).std(axis=0, ddof=1), 1, rtol=tolerance)


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array, pd.DataFrame])
@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_large_integers_are_shifted_before_conversion(fit, dtype, kind):
    small = np.random.default_rng(0).integers(0, 1000, (200, 4))
    data = small.astype(dtype) + np.array([1_700_000_000_000_000_001, 0, 2**62, 5], dtype)
    model, baseline = fit(kind(data)), ea.fit(small)
    assert_allclose(model.variances, baseline.variances, rtol=1e-12)
    assert_allclose(model.transform(kind(data)), baseline.transform(small), atol=1e-9)


@pytest.mark.parametrize(
    "dtype", ["uint8", "int8", "int32", "bool", "float16", ">f8", "longdouble"]
)
def test_float16_gives_float32_and_other_types_float64(fit, dtype):
    data = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (200, 8))
    model = fit(data.astype(dtype), 4)
    expected = np.float32 if dtype == "float16" else np.float64
    assert model.components.dtype == model.transform(data.astype(dtype)).dtype == expected
    assert_contract(model, data.astype(dtype).astype(float))


def generate_with_value(value, row_count=30):
    data = generate_with_spectrum(row_count, 4, [3, 2, 1, 1])
    data[row_count - 3, 2] = value
    return data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.ones((1, 3)), "one row"),
        (np.ones((0, 3)), "no rows"),
        (np.ones((5, 0)), "no numeric columns"),
        (np.full((5, 3), 0.1), "constant"),
        (sp.csr_array((5, 3)), "constant"),
        (generate_with_value(np.inf), "row 27, column 2: the cell is inf"),
        (generate_with_value(np.nan), "row 27, column 2: the cell is missing"),
        (generate_with_value(np.nan, 100_000), "row 99997, column 2: the cell is missing"),
        (sp.csc_array(generate_with_value(-np.inf)), "row 27, column 2: the cell is -inf"),
        (np.ones((3, 3), complex), "Complex"),
        (np.array([["a", "b"], ["c", "d"]]), "text"),
        (np.array([[1, 2], [3, "x"]], object), "row 1, column 1: 'x'"),
        (pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}), 'column "b" holds text'),
        (pd.DataFrame([[1, 2], [3, 5]], columns=["a", "a"]), 'named "a"'),
        (np.ones(4), "2D"),
        ([[1, 2], [3]], "same length"),
    ],
)
def test_invalid_data_raises(data, message):
    for route in ROUTES[:: 1 if len(getattr(data, "data", ())) < 1000 else 2]:
        with pytest.raises(ea.DataError, match=message):
            ea.fit(data, solver=route)


INCOMPLETE_COLUMN = [1, 2, None, 5]


@pytest.mark.parametrize(
    "data",
    [
        np.ma.masked_equal([[1, 1], [4, 2], [2, -1], [3, 5]], -1),
        pd.DataFrame({"a": [1, 4, 2, 3], "b": pd.array(INCOMPLETE_COLUMN, "Int64")}),
        pd.DataFrame({"a": [1, 4, 2, 3], "b": pd.array(INCOMPLETE_COLUMN, "Float64")}),
        pd.DataFrame({"a": [1, 4, 2, 3], "b": pd.array(INCOMPLETE_COLUMN, "int64[pyarrow]")}),
        pd.DataFrame({"a": [1, 4, 2, 3], "b": np.array([1, 2, pd.NA, 5], object)}),
        pytest.importorskip("polars", exc_type=ImportError).DataFrame(
            {"a": [1, 4, 2, 3], "b": INCOMPLETE_COLUMN}
        ),
        pa.table({"a": [1, 4, 2, 3], "b": INCOMPLETE_COLUMN}),
        [[1, 1], [4, 2], [2, None], [3, 5]],
    ],
)
def test_masks_and_nulls_are_missing_values(data):
    with pytest.raises(ea.DataError, match=r'row 2, column (1|"b"): the cell is missing'):
        ea.fit(data)
    assert_contract(ea.fit(data, missing="drop"), [[1, 1], [4, 2], [3, 5]])


@pytest.mark.parametrize("names", [list("abcd"), [3, 1, 0, 2]])
def test_columns_are_matched_by_name(names):
    frame = pd.DataFrame(generate_with_spectrum(20, 4, [4, 3, 2, 1]), columns=names)
    model = ea.fit(frame, 2)
    shuffled = frame[names[::-1]].assign(note="x")
    assert_allclose(model.transform(shuffled), frame.to_numpy() @ model.components.T, atol=1e-12)
    with pytest.raises(ea.DataError, match=f'no column "{names[0]}"'):
        model.transform(frame[names[1:]])


def test_input_and_model_are_not_mutated(fit):
    data = generate_with_spectrum(700, 200, 1 / np.arange(1, 50)) + 5
    data.setflags(write=False)
    model = fit(data, 5, scale=True, whiten=True)
    expected, results = model.transform(data), []
    workers = [
        threading.Thread(target=lambda: results.append(model.transform(data))) for _ in range(4)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert_array_equal(results, [expected] * 4)
    with pytest.raises(ValueError, match="read-only"):
        model.components[0, 0] = 1


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
def test_every_sparse_format_matches_dense_result(sparse_format):
    data = sp.random_array((30, 20), density=0.3, rng=0)
    assert_contract(ea.fit(data.asformat(sparse_format), 4), data)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_array])
def test_unsorted_and_duplicate_entries_with_64_bit_indices_are_summed(kind, route):
    rng = np.random.default_rng(0)
    values, indices = rng.random(3000), rng.integers(0, 150, 3000)
    data = kind((values, indices, np.arange(0, 3001, 20)), shape=(150, 150))
    data.indices, data.indptr = indices.copy(), np.arange(0, 3001, 20)
    assert_contract(ea.fit(data, 4, solver=route), data.toarray())
    assert_array_equal(data.indices, indices)
    assert_array_equal(data.data, values)


def test_element_count_can_exceed_int32():
    # Overlapping windows on one byte array give 2³¹ elements in 34 MB, with periodic columns.
    cycle, row_count = np.random.default_rng(0).integers(0, 256, 1024, np.uint8), 2**25 + 1024
    line = np.tile(cycle, row_count // 1024 + 1)
    data = np.lib.stride_tricks.sliding_window_view(line, 64)[:row_count]
    exact = np.linalg.svd(standardize(data[:1024], ddof=0).astype(float), compute_uv=False) ** 2
    assert data.size > 2**31
    assert_allclose(ea.fit(data, 3, ddof=0).variances, exact[:3], rtol=1e-9)


@pytest.mark.parametrize("wrap", [np.asarray, np.asfortranarray, np.transpose, sp.csr_array])
def test_nonzero_boolean_byte_is_true(wrap):
    mask = np.random.default_rng(0).random((1000, 300)) < np.linspace(0.1, 0.6, 300)
    data, clean = wrap((mask * np.uint8(255)).view(bool)), wrap(mask.astype(float))
    if sp.issparse(data):
        data.data.view(np.uint8)[:] = 255
    model, baseline = ea.fit(data, 3), ea.fit(clean, 3)
    assert_allclose(model.variances, baseline.variances, rtol=1e-9)
    assert_allclose(model.transform(data), baseline.transform(clean), atol=1e-6)


@pytest.mark.skipif(not jit.get_tuned_vector_bytes(), reason="this CPU has no tuned kernel")
def test_verify_detects_jit_kernel_error(monkeypatch):
    from eigenaxis.backends.jit.tile import LazyMatrix

    data, original = (
        generate_with_spectrum(jit.MIN_JIT_ELEMENTS // 30, 60, 1 / np.arange(1, 61)),
        LazyMatrix.from_array,
    )
    monkeypatch.setattr(
        LazyMatrix, "from_array", lambda values, *arguments: original(values * 2, *arguments)
    )
    model = ea.fit(data, 3)
    assert model.certificate.ok
    assert model.variances[0] == pytest.approx(4)
    assert not model.verify(data).ok


@pytest.mark.parametrize("row_count", [500, 40_000])
@pytest.mark.parametrize("route", ["auto", *ROUTES[::2], "stream"])
def test_float32_null_detection_is_relative_to_column_scale(route, row_count):
    data = np.random.default_rng(0).normal(size=(row_count, 4)) * np.sqrt([1e11, 144, 2, 0.08])
    data = np.column_stack([data, data[:, 1] + data[:, 2]]).astype(np.float32)
    input_data, solver = (iter([data]), "auto") if route == "stream" else (data, route)
    model = ea.fit(input_data, whiten=True, solver=solver)
    assert_contract(model, data)
    assert model.variances[4] == 0
    assert_allclose(
        model.transform(data).std(axis=0, ddof=1, dtype=float), [1, 1, 1, 1, 0], atol=1e-3
    )


@pytest.mark.parametrize("shape", [(368, 360), (3680, 360), (360, 3680)])
@pytest.mark.parametrize("thread_count", [1, 2])
def test_error_bounds_hold_for_duplicated_float32_columns(shape, thread_count):
    bits = (np.arange(shape[0])[:, None] % 16 >> np.arange(shape[1]) % 4) & 1
    data = (bits * np.float32(0.365)).astype(np.float32)
    exact = np.linalg.svd(standardize(data).astype(float), compute_uv=False) ** 2
    with threadpool_limits(thread_count):
        for route in ("auto", "covariance" if shape[0] > shape[1] else "gram"):
            assert_contract(ea.fit(data, 2, solver=route), data, exact)


@pytest.mark.parametrize("magnitude", [9.97e36, 1e-30])
def test_variance_outside_float32_range_is_accurate(magnitude):
    data = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    data *= np.float32(min(magnitude, 1))
    data[7, 1] = magnitude
    model, exact = ea.fit(data, 1), compute_exact_variances(standardize(data))[:1]
    assert np.abs(model.variances - exact) <= model.certificate.variance_errors <= 1e-5 * exact


def test_variance_outside_float64_range_has_infinite_error_bound():
    model = ea.fit(generate_with_spectrum(50, 3, [3e155, 2e155, 1e150]))
    assert_allclose(model.deviations, [3e155, 2e155, 1e150])
    assert (np.isinf(model.certificate.variance_errors) == [True, True, False]).all()
    assert "outside the range" in model.certificate.note


def test_krylov_detects_null_directions_of_duplicated_columns():
    rng = np.random.default_rng(291)
    data = (rng.normal(size=(369, 2)) + 30 * rng.normal(size=(369, 1)))[:, np.arange(3695) % 2]
    model = ea.fit(data, 10, solver="krylov")
    assert np.count_nonzero(model.variances) == 2


@pytest.mark.parametrize("scale", [True, False])
def test_subnormal_scale_raises_with_valid_remedy(fit, scale):
    data = generate_with_spectrum(50, 4, [4, 3, 2, 1])
    columns = 1 if scale else slice(None)
    data[:, columns] *= 1e-310
    with pytest.raises(ea.DataError, match=r"column \d.*smallest normal float64.*by 1e300"):
        fit(data, 2, scale=scale)
    data[:, columns] *= 1e300
    assert_contract(fit(data, 2, scale=scale), data, scale=scale)


@pytest.mark.parametrize("kind", ["npy", "parquet", "feather", "frame", "mixed frame", "kernel"])
def test_float16_gives_float32_from_every_source(kind, tmp_path):
    data = generate_with_spectrum(100, 5, [5, 4, 3, 2, 1]).astype(np.float16)
    frame, path = pd.DataFrame(data).add_prefix("x"), tmp_path / f"rows.{kind}"
    if kind == "kernel":
        assert ea.KernelPCA(2).fit_transform(frame).dtype == np.float32
        return
    if kind == "npy":
        np.save(path, data)
    elif "frame" not in kind:
        getattr(frame, f"to_{kind}")(path)
    model = ea.fit({"frame": frame, "mixed frame": frame.astype({"x0": "f4"})}.get(kind, path), 3)
    assert model.components.dtype == np.float32
    assert_contract(model, data)
