"""Each feature above the solvers matches the host's result, for every kind of device input."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from devices import find_device, put_sparse, use_device
from oracle import generate_with_spectrum

import eigenaxis as ea
from eigenaxis.backends.namespace import to_array
from eigenaxis.sources import open_source
from eigenaxis.sources.device_stream import stream_through_device

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(np.exp(generate_with_spectrum(200, 70, [8, 6, 4]).clip(-3, 3) - 1)).astype(
    float
)
COUNTS[:, 0] += 1
COUNTS[:, 5] = 0
INCOMPLETE = np.where(RNG.random(COUNTS.shape) < 0.002, np.nan, COUNTS)
WEIGHTS = RNG.uniform(0.5, 2, len(COUNTS))

FEATURES = {
    "scale": lambda data: ea.fit(data, 3, scale=True).variances,
    "preprocess": lambda data: ea.fit(data, 3, preprocess="normalize,log1p", top=66).variances,
    "preprocess, gram": lambda data: ea.fit(data, 3, preprocess="sqrt", solver="gram").variances,
    "preprocess, krylov": lambda data: ea.fit(data, 3, preprocess="snv", solver="krylov").variances,
    "drop": lambda data: ea.fit(data, 3, missing="drop").variances,
    "impute": lambda data: ea.fit(data, 3, missing="impute").variances,
    "zca": lambda data: ea.PCA(3, whiten="zca").fit_transform(data),
    "reconstruct": lambda data: ea.fit(data, 3).reconstruct(data),
    "verify": lambda data: ea.fit(data, 3).verify(data).ok,
    "moments": lambda data: ea.Moments.of(data).fit(3).variances,
    "incremental": lambda data: ea.IncrementalPCA(3).fit(data).explained_variance_,
    "svd": lambda data: ea.TruncatedSVD(3).fit(data).explained_variance_,
    "likelihood": lambda data: ea.PCA(3).fit(data).score(data),
    "analysis": lambda data: ea.analyze(data, 3, scale=True).rows.scores,
    "adequacy": lambda data: ea.analyze(data, 3, scale=True).adequacy.kmo,
    "robust": lambda data: ea.analyze(data, 3, scale=False, robust=True).model.variances,
}


@pytest.fixture(params=["torch", "torch:cuda", "cupy:cuda", "cupy:alone"])
def gpu(request, monkeypatch):
    """A device that ``device="cuda"`` finds."""
    with use_device(request.param, monkeypatch) as (device, _):
        monkeypatch.setattr("eigenaxis.sources.device_stream._find_gpu", lambda index: device)
        yield device


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("kind", ["dense", "sparse", "batches", "host", "host sparse"])
def test_feature_matches_host(gpu, kind, feature):
    data = INCOMPLETE if feature in ("drop", "impute") else COUNTS
    host = sp.csr_array(data) if "sparse" in kind and feature != "robust" else data
    argument = {
        "dense": lambda: gpu.put(data),
        "sparse": lambda: put_sparse(gpu, data),
        "batches": lambda: [gpu.put(batch) for batch in np.split(data, [30, 120])],
    }.get(kind, lambda: stream_through_device(open_source(host), "cuda"))()
    result, expected = to_array(FEATURES[feature](argument)), FEATURES[feature](host)
    np.testing.assert_allclose(
        result, expected, rtol=1e-5 if feature == "impute" else 1e-7, atol=1e-8
    )


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
@pytest.mark.parametrize("suffix", ["npy", "csv", "parquet", "npz"])
def test_files_stream_through_device(gpu, tmp_path, suffix, solver):
    path, frame = tmp_path / f"rows.{suffix}", pd.DataFrame(COUNTS + 0.5).add_prefix("x")
    {
        "npy": lambda: np.save(path, frame.to_numpy()),
        "csv": lambda: frame.to_csv(path, index=False),
        "parquet": lambda: frame.to_parquet(path),
        "npz": lambda: sp.save_npz(path, sp.csr_array(COUNTS)),
    }[suffix]()
    model = ea.fit(path, 3, solver=solver, device="cuda", weights=WEIGHTS)
    expected = ea.fit(COUNTS, 3, weights=WEIGHTS)
    np.testing.assert_allclose(model.variances, expected.variances, rtol=1e-9)
    np.testing.assert_allclose(model.components, expected.components, atol=1e-7)


def test_nonfinite_sparse_value_error_gives_location(gpu):
    data = COUNTS.copy()
    data[150, 7] = np.nan
    for argument, options in (put_sparse(gpu, data), {}), (sp.csr_array(data), {"device": "cuda"}):
        with pytest.raises(ea.DataError, match="row 150, column 7"):
            ea.fit(argument, 3, **options)


def test_csr_sums_duplicates_and_rejects_out_of_range_indices(gpu):
    def build(indices):
        arrays = np.arange(1.0, 6), np.array(indices, "i4"), np.array([0, 3, 4, 5], "i4")
        return gpu.build_csr(*map(gpu.put, arrays), (3, 3))

    variances = ea.fit(build([2, 0, 2, 1, 0]), 2).variances
    expected = ea.fit([[2.0, 0, 4], [0, 4, 0], [5, 0, 0]], 2).variances
    np.testing.assert_allclose(to_array(variances), expected)
    with pytest.raises(ea.DataError, match="damaged"):
        ea.fit(build([0, 1, 99, 1, 0]), 2)


def test_anndata_streams_through_device(gpu):
    import anndata

    cells = [anndata.AnnData(sp.csr_matrix(np.log1p(COUNTS, dtype="f4"))) for _ in range(2)]
    ea.pp.pca(cells[0], 3, device="cuda")
    ea.pp.pca(cells[1], 3)
    np.testing.assert_allclose(*(adata.obsm["X_pca"] for adata in cells), atol=1e-4)


def test_single_cell_pca_accepts_device_matrix(gpu):
    for matrix in gpu.put(COUNTS), put_sparse(gpu, COUNTS):
        np.testing.assert_allclose(ea.pp.pca(matrix, 3), ea.pp.pca(COUNTS, 3), atol=1e-4)


def test_streamed_cpu_tensor_returns_cpu_results(torch):
    device = find_device("torch:cuda")
    model = ea.fit(
        torch.tensor(generate_with_spectrum(2000, 1000, 1 / np.arange(1, 900))), device=device.name
    )
    assert model.components.device == model.mean.device == torch.device("cpu")


def test_device_option_conflicting_with_data_raises(gpu, monkeypatch):
    source = open_source(gpu.put(COUNTS))
    monkeypatch.setattr(type(source.device), "is_cuda", True)
    assert stream_through_device(source, "cuda") is source
    for name in "cpu", "cuda:7":
        with pytest.raises(ea.OptionError, match="Leave out the device"):
            stream_through_device(source, name)
