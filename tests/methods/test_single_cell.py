import inspect
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn import decomposition

import eigenaxis as ea
from eigenaxis.sources import column_subset

anndata = pytest.importorskip("anndata")
A = pytest.importorskip("anndata.acc").A

RNG = np.random.default_rng(0)
RATES = RNG.gamma(0.5, 1, (400, 4)) @ RNG.gamma(0.3, 1, (4, 90))
COUNTS = np.log1p(RNG.poisson(RATES))
IS_VARIABLE = np.arange(90) % 3 > 0


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(column_subset, "MAX_COPY_ELEMENTS", 4096)


def create_adata(container=sp.csr_matrix):
    genes = pd.DataFrame({"highly_variable": IS_VARIABLE}, [f"gene{index}" for index in range(90)])
    return anndata.AnnData(container(COUNTS), var=genes)


def assert_matches_pca(adata, data, mask, keys=("X_pca", "PCs", "pca"), component_count=5):
    expected = decomposition.PCA(component_count, svd_solver="full").fit(data[:, mask])
    assert adata.obsm[keys[0]].dtype == np.float32
    assert_allclose(adata.obsm[keys[0]], expected.transform(data[:, mask]), atol=1e-5)
    assert_allclose(adata.varm[keys[1]][mask], expected.components_.T, atol=1e-7)
    assert not adata.varm[keys[1]][~mask].any()
    assert_allclose(adata.uns[keys[2]]["variance"], expected.explained_variance_)
    assert_allclose(adata.uns[keys[2]]["variance_ratio"], expected.explained_variance_ratio_)


@pytest.mark.parametrize("backed", [False, True])
@pytest.mark.parametrize("container", [np.array, sp.csr_matrix, sp.csc_matrix])
def test_variable_genes_are_used_for_every_storage_format(container, backed, tmp_path):
    adata = create_adata(container)
    if backed:
        adata.write_h5ad(tmp_path / "cells.h5ad")
        adata = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    assert ea.pp.pca(adata, 5) is None
    assert_matches_pca(adata, COUNTS, IS_VARIABLE)
    parameters = {"zero_center": True, "use_highly_variable": True, "mask_var": "highly_variable"}
    assert adata.uns["pca"]["params"] == parameters
    ea.pp.pca(adata, 5, mask=None)
    assert_matches_pca(adata, COUNTS, np.ones(90, bool))


@pytest.mark.parametrize("compiled", ["0", "1"])
def test_genes_are_selected_from_large_unsorted_csr_matrix(compiled, monkeypatch):
    monkeypatch.setenv("EIGENAXIS_NATIVE", compiled)
    monkeypatch.setattr(column_subset, "MAX_COPY_ELEMENTS", 1 << 21)
    counts = np.tile(COUNTS, (12, 1))
    adata = anndata.AnnData(sp.csr_matrix(counts)[:, np.arange(90)[::-1]])
    ea.pp.pca(adata, 5, mask_var=IS_VARIABLE)
    assert_matches_pca(adata, counts[:, ::-1], IS_VARIABLE)
    adata.X.indices[-5] = 90
    with pytest.raises(ea.DataError, match="damaged"):
        ea.pp.pca(adata, 5, mask_var=IS_VARIABLE)


def test_dask_matrix_is_accepted():
    array = pytest.importorskip("dask.array")
    adata = create_adata(lambda counts: array.from_array(counts, (150, -1)))
    ea.pp.pca(adata, 5)
    assert_matches_pca(adata, COUNTS, IS_VARIABLE)


def test_layer_mask_key_and_copy_arguments_combine():
    adata = create_adata()
    adata.layers["squares"] = COUNTS**2
    result = ea.pp.pca(adata, layer="squares", mask_var=~IS_VARIABLE, key_added="other", copy=True)
    assert not adata.obsm
    assert_matches_pca(result, COUNTS**2, ~IS_VARIABLE, ["other"] * 3, component_count=29)
    assert result.uns["other"]["params"]["layer"] == "squares"


def test_uncentred_fit_matches_truncated_svd():
    scores, components, variance_ratios, variances = ea.pp.pca(
        sp.csr_matrix(COUNTS), 4, zero_center=False, return_info=True, dtype="float64"
    )
    expected = decomposition.TruncatedSVD(4, algorithm="arpack").fit(COUNTS)
    assert_allclose(scores, expected.transform(COUNTS), atol=1e-7)
    assert_allclose(components, expected.components_, atol=1e-8)
    assert_allclose(variance_ratios, expected.explained_variance_ratio_)
    assert_allclose(variances, expected.explained_variance_)


def test_backed_matrix_is_not_materialized(tmp_path, monkeypatch):
    monkeypatch.setattr(column_subset, "MAX_COPY_ELEMENTS", 1 << 14)
    monkeypatch.setattr(column_subset.threads, "get_thread_count", lambda: 1)
    matrix = sp.csr_matrix(np.tile(COUNTS, (100, 1)))
    anndata.AnnData(matrix).write_h5ad(tmp_path / "cells.h5ad")
    adata = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    ea.pp.pca(adata, 2, mask_var=IS_VARIABLE)  # the first call imports the compiled kernels
    tracemalloc.start()
    ea.pp.pca(adata, 2, mask_var=IS_VARIABLE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < matrix[:, IS_VARIABLE].data.nbytes / 2


def test_query_is_projected_by_gene_name_onto_saved_reference(tmp_path):
    ea.pp.pca(reference := create_adata(), 5)
    reference.write_h5ad(tmp_path / "reference.h5ad")
    reference = anndata.read_h5ad(tmp_path / "reference.h5ad")
    assert reference.uns["pca_model"]["certificate"]["ok"]
    query = ea.pp.project(create_adata()[:20, ::-1], reference, copy=True)
    assert_allclose(query.obsm["X_pca"], reference.obsm["X_pca"][:20], atol=1e-5)


def test_missing_query_genes_raise_or_take_reference_mean():
    ea.pp.pca(reference := create_adata(), 5)
    query = create_adata()[:20, 9:].copy()
    with pytest.raises(ea.DataError, match="lacks 6 of the 60 fitted genes"):
        ea.pp.project(query, reference)
    with pytest.warns(UserWarning, match="lacks 6 of the 60"):
        ea.pp.project(query, reference, missing_genes="mean")
    filled = np.where(np.arange(90) < 9, COUNTS.mean(axis=0), COUNTS[:20])
    expected = (filled - COUNTS.mean(axis=0)) @ reference.varm["PCs"]
    assert_allclose(query.obsm["X_pca"], expected, atol=1e-5)


def test_reference_with_stale_model_is_rejected():
    ea.pp.pca(reference := create_adata(), 5)
    reference.uns["pca"]["variance"] = np.ones(5)
    with pytest.raises(ea.OptionError, match="Run eigenaxis"):
        ea.pp.project(create_adata(), reference)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_var": "absent"}, 'no column "absent"'),
        ({"mask_var": np.arange(90)}, "must be boolean"),
        ({"mask_var": np.zeros(90, bool)}, "keeps no genes"),
        ({"layer": "absent"}, 'no layer "absent"'),
        ({"n_comps": 61}, "60"),
        ({"mask": "highly_variable"}, '"var.highly_variable"'),
        ({"mask": "var.absent"}, 'no column "absent"'),
        ({"mask": A.obs["batch"]}, "one value per gene"),
        ({"mask": A.varm["absent"][:, 0]}, "does not have"),
        ({"mask": IS_VARIABLE, "mask_var": IS_VARIABLE}, "mask and mask_var are incompatible"),
        ({"mask": IS_VARIABLE, "use": "obsm.protein"}, "obsm and mask are incompatible"),
        ({"use": "X", "layer": "counts"}, "use and layer are incompatible"),
        ({"use": "counts"}, '"layers.KEY"'),
        ({"use": A.varm["PCs"]}, '"layers.KEY"'),
        ({"use": A.uns["nested"].AD.X}, '"layers.KEY"'),
        ({"use": "obsm.absent"}, "no obsm"),
        ({"out": "varm.key"}, '"obsm.KEY"'),
        ({"out": None}, '"obsm.KEY"'),
        ({"out": {"loadings": "varm.key"}}, 'include "embedding"'),
        ({"out": {"embedding": "obsm.key", "scores": "obsm.other"}}, "scores"),
        ({"out": True, "key_added": "key"}, "out and key_added are incompatible"),
        ({"out": True, "copy": True}, "Omit copy"),
        ({"device": "tpu"}, '"tpu" is not known'),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ea.OptionError, match=message):
        ea.pp.pca(create_adata(), **options)


def test_missing_value_error_names_gene():
    adata = create_adata(np.array)
    adata.X[300, 4] = np.nan
    with pytest.raises(ea.DataError, match='row 300, column "gene4"'):
        ea.pp.pca(adata, 2)


@pytest.mark.parametrize("name", ["use", "obsm", "out", "key_added"])
def test_anndata_arguments_are_rejected_for_matrix_input(name):
    with pytest.raises(ea.OptionError, match=f"{name} needs an AnnData"):
        ea.pp.pca(COUNTS, 2, **{name: "obsm.key"})


@pytest.mark.parametrize("convert", [lambda adata: adata, lambda adata: adata.to_df()])
def test_permuted_mask_series_is_rejected(convert):
    adata = create_adata()
    with pytest.raises(ea.OptionError, match="entries of mask"):
        ea.pp.pca(convert(adata), 2, mask=adata.var["highly_variable"][::-1])


def test_mask_series_applies_to_polars_frame():
    adata = create_adata(np.array)
    frame, mask = pl.from_pandas(adata.to_df()), adata.var["highly_variable"]
    expected = ea.pp.pca(COUNTS[:, IS_VARIABLE], 2)
    assert_allclose(ea.pp.pca(frame, 2, mask=mask), expected, atol=1e-5)


def test_mask_var_none_selects_variable_genes():
    ea.pp.pca(adata := create_adata(), 5, mask_var=None, rng=1, device="cpu")
    assert_matches_pca(adata, COUNTS, IS_VARIABLE)


def test_projection_uses_key_and_layer_of_reference_fit():
    reference = create_multimodal_adata()
    ea.pp.pca(reference, 5, use=A.layers["squares"], mask="var.other", out="obsm.key")
    assert_matches_pca(reference, COUNTS**2, ~IS_VARIABLE, ["key"] * 3)
    query = ea.pp.project(create_multimodal_adata(), reference, key="key", copy=True)
    assert_allclose(query.obsm["key"], reference.obsm["key"], atol=1e-5)


def test_projection_onto_obsm_fit_suggests_valid_alternative():
    reference = create_multimodal_adata()
    ea.pp.pca(reference, 5, use="obsm.protein")
    with pytest.raises(ea.OptionError, match=r"Use eigenaxis\.fit"):
        ea.pp.project(create_adata(), reference)
    scores = ea.fit(reference.obsm["protein"], 5).transform(reference.obsm["protein"])
    assert_allclose(scores, reference.obsm["X_pca"], atol=1e-5)


def create_multimodal_adata():
    adata = create_adata(np.array)
    adata.layers["squares"], adata.obsm["protein"] = COUNTS**2, COUNTS[:, :12].copy()
    adata.var["other"], adata.varm["masks"] = (
        ~IS_VARIABLE,
        np.column_stack([IS_VARIABLE, ~IS_VARIABLE]),
    )
    return adata


def test_signature_has_every_scanpy_parameter():
    scanpy = pytest.importorskip("scanpy")
    actual = inspect.signature(ea.pp.pca).parameters
    expected = inspect.signature(scanpy.pp.pca).parameters
    assert list(actual) == [*expected, "use_highly_variable", "random_state", "device"]
    for name, parameter in expected.items():
        assert actual[name].kind == parameter.kind, name
        # Each library has its own sentinel for the default of mask.
        assert name == "mask" or actual[name].default == parameter.default, name


@pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask": None},
        {"mask": "var.other"},
        {"mask": A.var["other"]},
        {"mask": A.varm["masks"][:, 1]},
        {"mask": ~IS_VARIABLE},
        {"mask_var": None},
        {"mask_var": "other"},
        {"mask_var": A.var["other"]},
        {"mask": None, "mask_var": "other"},
        {"use": A.X, "rng": 1},
        {"use": "layers.squares"},
        {"use": A.obsm["protein"]},
        {"use": "obsm.protein", "out": "obsm.key"},
        {"obsm": "protein", "key_added": "key"},
        {"out": A.obsm["key"]},
        {"out": "obsm.X_pca"},
        {"out": {"embedding": A.obsm["X_pca"]}},
        {"out": {"embedding": "obsm.key", "loadings": A.varm["weights"]}},
        {"out": True},
    ],
    ids=lambda options: ",".join(options),
)
def test_entries_match_scanpy(options):
    scanpy = pytest.importorskip("scanpy")
    actual, expected = create_multimodal_adata(), create_multimodal_adata()
    result = ea.pp.pca(actual, 3, **options)
    expected_result = scanpy.pp.pca(expected, 3, **options)
    if options.get("out") is True:
        assert_entries_close(result._asdict(), expected_result._asdict())
    else:
        assert result is expected_result is None
    assert_entries_close(actual.obsm, expected.obsm)
    assert_entries_close(actual.varm, expected.varm)
    assert set(actual.uns) == {key + suffix for key in expected.uns for suffix in ("", "_model")}
    for key, summary in expected.uns.items():
        parameters = actual.uns[key].pop("params")
        del parameters["use_highly_variable"]
        np.testing.assert_equal(parameters, summary.pop("params"))
        assert_entries_close(actual.uns[key], summary)


def assert_entries_close(actual, expected):
    assert set(actual) == set(expected)
    for key in expected:
        assert_allclose(actual[key], expected[key], atol=1e-5, err_msg=key)
