"""Device arrays as input, on the GPU code path and on the NumPy path for CPU tensors."""

import pickle
from contextlib import contextmanager

import array_api_strict as strict
import numpy as np
import pytest
import scipy.sparse as sp
from devices import H100, assert_device_contract, find_device, set_rates, to_host, use_device
from oracle import ROUTES, assert_contract, generate_with_spectrum

import eigenaxis as ea
from eigenaxis.backends.gpu import Device, DeviceBlock, JaxDevice, TorchDevice
from eigenaxis.io import Selection
from eigenaxis.sources import open_source
from eigenaxis.sources.device_stream import DeviceStreamSource

DATA = generate_with_spectrum(300, 40, 0.8 ** np.arange(30)) + 1e3
WEIGHTS = np.random.default_rng(0).integers(0, 4, len(DATA))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", [{}, {"scale": True, "weights": WEIGHTS}], ids=["", "weighted"])
def test_routes_meet_contract_on_device(device, route, dtype, options):
    data = DATA.astype(dtype)
    array = device.put(data.copy())
    assert all(open_source(array).map(lambda block: type(block) is DeviceBlock))
    device_options = {
        name: device.put(value) if name == "weights" else value for name, value in options.items()
    }
    model = ea.fit(array, 3, solver=route, **device_options)
    assert Device.from_array(model.components) == device
    assert to_host(model.components).dtype == dtype
    assert_device_contract(model, data, **options)
    np.testing.assert_array_equal(to_host(array), data)


def test_small_variances_are_refined(device):
    data = generate_with_spectrum(200, 6, np.logspace(0, -9, 6))
    assert_device_contract(ea.fit(device.put(data)), data)


@pytest.mark.parametrize("factor", [2.0**-700, 2.0**700])
def test_variance_ratios_are_invariant_to_extreme_scale(device, factor):
    ratios = to_host(ea.fit(device.put(DATA * factor), 3).variance_ratios)
    np.testing.assert_allclose(ratios, (1 - 0.64) * 0.64 ** np.arange(3) / (1 - 0.64**30))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.uint32, np.int64])
def test_integer_dtypes_meet_contract_despite_large_offset(device, dtype):
    data = np.random.default_rng(0).integers(0, 2 if dtype is bool else 100, (200, 5)).astype(dtype)
    if dtype is np.int64:
        data += 1_700_000_000_000_000_000
    model = ea.fit(device.put(data), 2)
    assert_device_contract(model, data)
    scores = model.transform(device.put(data))
    assert Device.from_array(scores) == device
    np.testing.assert_allclose(to_host(scores).var(axis=0, ddof=1), to_host(model.variances))


def test_per_row_results_stay_on_device(device):
    model, array = ea.fit(DATA, 4, scale=True, whiten=True), device.put(DATA)
    for method in (model.transform, model.reconstruct, model.q, model.t2):
        assert Device.from_array(method(array)) == device
        np.testing.assert_allclose(to_host(method(array)), method(DATA), rtol=1e-9, atol=1e-9)
    rows = model.inverse_transform(model.transform(array))
    np.testing.assert_allclose(to_host(rows), model.reconstruct(DATA))
    assert model.transform(array[:0, :]).shape == (0, 4)
    assert model.verify(array).ok


def test_pickle_preserves_device(device):
    model = pickle.loads(pickle.dumps(ea.fit(device.put(DATA), 2)))
    assert Device.from_array(model.mean) == device


def test_missing_value_raises_with_location_or_drops_row(device):
    data = DATA.copy()
    data[250, 7] = np.nan
    with pytest.raises(ea.DataError, match="row 250, column 7"):
        ea.fit(device.put(data), 2)
    assert_device_contract(
        ea.fit(device.put(data), 2, missing="drop"), np.delete(data, 250, axis=0)
    )


def test_imputation_on_device_matches_host(device):
    data = generate_with_spectrum(100, 10, [9, 5]) + np.random.default_rng(1).normal(
        0, 0.1, (100, 10)
    )
    data[::7, 3] = np.nan
    model, reference = (ea.fit(array, 2, missing="impute") for array in (device.put(data), data))
    np.testing.assert_allclose(to_host(model.variances), reference.variances, rtol=1e-6)
    scores = to_host(model.transform(device.put(data)))
    np.testing.assert_allclose(scores, reference.transform(data), atol=1e-3)


def test_estimator_and_analysis_accept_device_arrays(device):
    array, reference = device.put(DATA), ea.PCA(3).fit(DATA)
    pca = ea.PCA(3)
    assert (
        Device.from_array(pca.fit_transform(array)) == Device.from_array(pca.components_) == device
    )
    np.testing.assert_allclose(to_host(pca.score_samples(array)), reference.score_samples(DATA))
    scores = ea.analyze(array, 3, scale=False).rows.scores
    np.testing.assert_allclose(scores, reference.transform(DATA), atol=1e-9)


def test_from_components_accepts_device_arrays(device):
    reference, array = ea.fit(DATA, 3), device.put(DATA)
    arrays = (device.put(chunk) for chunk in (reference.components, reference.mean))
    model = ea.Model.from_components(*arrays, variances=device.put(reference.variances))
    assert Device.from_array(model.components) == device
    np.testing.assert_allclose(to_host(model.t2(array)), reference.t2(DATA))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frame_output_is_returned_on_host(device, library):
    frames, array = pytest.importorskip(library), device.put(DATA)
    pca = ea.PCA(3).set_output(transform=library)
    for scores in (pca.fit_transform(array), pca.transform(array)):
        assert isinstance(scores, frames.DataFrame)
        np.testing.assert_allclose(scores.to_numpy(), ea.PCA(3).fit_transform(DATA), atol=1e-9)


def make_device_batches(device, data=DATA):
    return [device.put(chunk.copy()) for chunk in np.split(data, [100, 200])]


@pytest.mark.parametrize("kind", [list, iter])
def test_batches_and_results_stay_on_device(device, kind):
    blocks = open_source(kind(make_device_batches(device))).map(type, allow_views=True)
    assert set(blocks) == {DeviceBlock}
    model = ea.fit(kind(make_device_batches(device)), 2, weights=device.put(WEIGHTS))
    assert Device.from_array(model.components) == device
    assert_device_contract(model, DATA, weights=WEIGHTS)
    scores = model.transform(kind(make_device_batches(device)))
    assert Device.from_array(scores) == device
    np.testing.assert_allclose(to_host(scores), model.transform(DATA), atol=1e-9)
    assert Device.from_array(ea.PCA(2).fit_transform(kind(make_device_batches(device)))) == device


@pytest.mark.parametrize("count", [2, None], ids=["scatter", "factor"])
def test_long_stream_is_summarized_on_device(device, monkeypatch, count):
    monkeypatch.setattr("eigenaxis.solvers.streaming.get_buffer_bytes", lambda device: 0)
    data = generate_with_spectrum(300, 6, np.logspace(0, -9, 6)) + 1
    model = ea.fit(iter(make_device_batches(device, data)), count)
    assert Device.from_array(model.components) == device
    assert_device_contract(model, data)


def test_first_batch_determines_result_device(device):
    first, second, third = make_device_batches(device)
    mixed = [first, to_host(second), third]
    model = ea.fit(mixed, 2)
    assert_device_contract(model, DATA)
    assert Device.from_array(model.transform(mixed)) == device
    scores = model.transform([to_host(first), second, third])
    np.testing.assert_allclose(scores, to_host(model.transform(mixed)), atol=1e-9)
    assert type(scores) is np.ndarray


def test_host_fits_accept_device_weights_and_rows(device):
    weights = device.put(WEIGHTS)
    assert_contract(ea.fit(DATA, 2, weights=weights), DATA, weights=WEIGHTS)
    assert_contract(ea.Moments.of(device.put(DATA), weights).fit(2), DATA, weights=WEIGHTS)
    assert_contract(ea.fit([device.put(row) for row in DATA[:9]], 2), DATA[:9])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("options", [{}, {"missing": "mean"}, {"missing": "impute"}, {"top": 4}])
def test_sparse_cpu_tensor_returns_tensors(torch, options):
    model = ea.fit(torch.tensor(DATA).to_sparse_csr(), 2, **options)
    assert torch.allclose(model.components, ea.fit(torch.tensor(DATA), 2, **options).components)


def test_cpu_tensor_batches_return_tensors(torch):
    batches = [torch.tensor(chunk) for chunk in np.split(DATA, 3)]
    model = ea.fit(iter(batches), 2)
    assert_device_contract(model, DATA)
    assert torch.allclose(model.transform(batches), model.transform(torch.tensor(DATA)))


@pytest.mark.parametrize("name", ["no_float64", "no_x64"])
def test_device_without_float64_meets_float32_contract(name):
    device, data = find_device(f"strict:{name}"), DATA.astype(np.float32)
    model = ea.fit(device.put(data), 3)
    assert_device_contract(model, data)
    assert Device.from_array(model.transform(device.put(data))) == device
    assert ea.fit(device.put(data.astype(np.int16)), 1).variances.dtype == strict.float32


@pytest.mark.parametrize(
    ("array", "message_pattern"),
    [(strict.ones(3), "2D"), (strict.ones((3, 2), dtype=strict.complex64), "Complex")],
)
def test_non_2d_and_complex_arrays_are_rejected(array, message_pattern):
    with pytest.raises(ea.DataError, match=message_pattern):
        ea.fit(array)


def test_cpu_tensors_use_numpy_path_without_copy(torch):
    for tensor in torch.tensor(DATA, requires_grad=True), torch.tensor(DATA).T[::2]:
        data = tensor.detach().numpy()
        (values,) = open_source(tensor).map(lambda block: block.values)
        assert np.shares_memory(values, data)
        model, reference = ea.fit(tensor, 3), ea.fit(data, 3)
        assert torch.equal(model.components, torch.tensor(reference.components))
        assert torch.allclose(model.transform(tensor), torch.tensor(reference.transform(data)))


@pytest.mark.parametrize("path", ["host", "device"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn"])
def test_half_precision_gives_float32(torch, monkeypatch, dtype, path):
    monkeypatch.setattr(TorchDevice, "is_host", path == "host")
    tensor = torch.tensor(DATA - 999).to(getattr(torch, dtype))
    model = ea.fit(tensor, 3)
    assert model.components.dtype == model.transform(tensor).dtype == torch.float32
    assert_device_contract(model, tensor.double().numpy())


@contextmanager
def reduce_precision(torch, device_type):
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device_type, torch.bfloat16):
            yield
    finally:
        torch.set_float32_matmul_precision(previous)


@pytest.mark.parametrize("name", ["torch", "torch:cuda"])
def test_results_are_invariant_to_tf32_and_autocast(torch, monkeypatch, name):
    monkeypatch.setattr(TorchDevice, "is_host", False)
    monkeypatch.setattr("eigenaxis.backends.gpu.products.MIN_FUSED_ELEMENTS", 2000)
    set_rates(monkeypatch, H100._replace(float16_flops=0.0) if name == "torch" else H100)
    tensor = find_device(name).put(DATA.astype(np.float32)).T.requires_grad_()
    reference = ea.fit(tensor, 3)
    with reduce_precision(torch, tensor.device.type):
        model = ea.fit(tensor, 3)
        scores = model.transform(tensor)
    assert torch.equal(model.components, reference.components)
    assert torch.equal(scores, reference.transform(tensor))


def test_float32_arithmetic_falls_back_under_autocast(torch, monkeypatch):
    monkeypatch.setattr(TorchDevice, "is_host", False)
    set_rates(monkeypatch, H100._make([1e8, 1e11, 0.0, 1e10, 1e10]))  # very slow float64
    data = DATA.astype(np.float32).T
    assert ea.fit(torch.tensor(data), 3).certificate.arithmetic == "float32"
    with reduce_precision(torch, "cpu"):
        model = ea.fit(torch.tensor(data), 3)
    assert model.certificate.arithmetic == "float64"
    assert_device_contract(model, data)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_tensors_stay_sparse(torch, layout):
    data = sp.random_array((80, 30), density=0.1, rng=0).toarray()
    blocks = (2, 3) if layout.startswith("b") else None
    tensor = torch.tensor(data).to_sparse(
        layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks
    )
    assert 0.1 <= open_source(tensor).metadata.density <= (0.6 if blocks else 0.1)
    assert_device_contract(ea.fit(tensor, 3), data)
    assert_device_contract(ea.fit(tensor, 3, solver="krylov"), data)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensor_with_out_of_range_index_is_rejected(torch):
    values, indices, pointers = [1.0, 2.0], [0, 10**9], [0, 1, 2]
    for tensor in (
        torch.sparse_coo_tensor([[0, 1], indices], values, (2, 2), check_invariants=False),
        torch.sparse_csr_tensor(pointers, indices, values, (2, 2), check_invariants=False),
        torch.sparse_csc_tensor(pointers, indices, values, (2, 2), check_invariants=False),
    ):
        with pytest.raises(ea.DataError, match="damaged"):
            ea.fit(tensor)


@pytest.mark.parametrize("path", ["host", "device"])
def test_jax_without_x64_meets_contract(monkeypatch, path):
    device, data = find_device("jax"), DATA.astype(np.float32)
    monkeypatch.setattr(JaxDevice, "is_host", path == "host")
    array = device.put(data)
    model = pickle.loads(pickle.dumps(ea.fit(array, 3)))
    assert_device_contract(model, data)
    scores = model.transform(array)
    assert Device.from_array(scores) == device
    np.testing.assert_allclose(to_host(scores), model.transform(data), atol=1e-5)
    assert model.transform(array.astype("int16")).dtype == np.float32
    for kind in (list, iter):
        assert_device_contract(ea.fit(kind(make_device_batches(device, data)), 3), data)
        batch_scores = model.transform(kind(make_device_batches(device, data)))
        np.testing.assert_allclose(to_host(batch_scores), to_host(scores), atol=1e-5)
        assert batch_scores.dtype == np.float32


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("free_bytes", [0, 1 << 30], ids=["streamed", "resident"])
@pytest.mark.parametrize("name", ["torch", "torch:cuda", "cupy:alone"])
@pytest.mark.parametrize("kind", ["big-endian", "column-major", "sparse", "batches"])
def test_host_rows_stream_through_device(monkeypatch, small_chunks, name, kind, route, free_bytes):
    monkeypatch.setattr("eigenaxis.sources.array._MAX_VIEW_ELEMENTS", 10_000)
    monkeypatch.setattr("eigenaxis.sources.array.MIN_THREADED_ELEMENTS", 1000)
    data = generate_with_spectrum(300, 90, 0.9 ** np.arange(80))
    data[np.abs(data) < 0.1] = 0.0
    host_input = {
        "big-endian": data[::-1].astype(">f8")[::-1],
        "column-major": np.asfortranarray(data),
        "sparse": sp.csr_array(data),
        "batches": np.split(data, 3),
    }[kind]
    with use_device(name, monkeypatch) as (device, _):
        monkeypatch.setattr(type(device), "get_free_bytes", lambda self: free_bytes)
        source = DeviceStreamSource(open_source(host_input, Selection(weights=WEIGHTS)), device)
        assert source.reduce(lambda block: {block.device}, set.union) == {device}
        assert bool(source.resident_blocks) == bool(free_bytes)
        model = ea.fit(source, 3, solver=route)
        assert_contract(model, data, weights=WEIGHTS)
        np.testing.assert_allclose(model.transform(source), model.transform(data), atol=1e-12)


@pytest.mark.parametrize("name", ["torch:cuda", "cupy:cuda"])
def test_file_streams_through_gpu(name, tmp_path):
    find_device(name)
    np.save(tmp_path / "rows.npy", DATA)
    assert_contract(ea.fit(tmp_path / "rows.npy", 3, device="cuda"), DATA)


@pytest.mark.parametrize(
    ("data", "name", "message_pattern"),
    [
        (DATA, "cuda:99", 'no GPU "cuda:99"'),
        (DATA, "gpu", "not known"),
        (iter([DATA]), "cuda", "only once"),
    ],
)
def test_unusable_device_raises(data, name, message_pattern):
    with pytest.raises(ea.OptionError, match=message_pattern):
        ea.fit(data, 2, device=name)


def test_missing_gpu_library_is_reported(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ea.OptionError, match="neither CuPy nor PyTorch is installed"):
        ea.fit(DATA, 2, device="cuda")
