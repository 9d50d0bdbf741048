"""A robust fit detects planted outliers, and equals the exact PCA of the inliers."""

import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import eigenaxis as ea
from eigenaxis.runtime import threads
from eigenaxis.sources import open_source
from eigenaxis.sources.views import sample_rows


def make_inliers(row_count, column_count, seed=0):
    """Return three components plus unit noise, a direction in their span, and one orthogonal."""
    random = np.random.default_rng(seed)
    basis = np.linalg.qr(random.normal(size=(column_count, 4)))[0].T
    signal = random.normal(size=(row_count, 3)) * [3, 2, 1.5] * column_count**0.5
    return signal @ basis[:3] + random.normal(size=(row_count, column_count)), basis[2], basis[3]


SHAPES = [(60, 6), (400, 30), (50, 500), (5000, 12)]


@pytest.mark.parametrize("shape", SHAPES)
def test_false_positive_rate_is_low(shape):
    tables = (make_inliers(*shape, seed)[0] for seed in range(1 + 600 // shape[0]))
    assert np.mean([ea.analyze(matrix, 3, robust=True).rows.outliers for matrix in tables]) < 0.04


@pytest.mark.parametrize("is_compact", [False, True])
@pytest.mark.parametrize("is_in_subspace", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_outlier_cluster_is_not_masked(shape, is_in_subspace, is_compact):
    table, in_subspace, orthogonal = make_inliers(*shape)
    planted = np.arange(shape[0]) % 5 == 0
    table[planted] *= 0.05 if is_compact else 1
    table[planted] += (15 * in_subspace if is_in_subspace else 4 * orthogonal) * shape[1] ** 0.5
    flagged = ea.analyze(table, "auto" if shape[0] > 100 else 3, robust=True).rows.outliers
    assert flagged[planted].all() and flagged[~planted].mean() < 0.09


@pytest.mark.parametrize("scale", [False, True, "pareto"])
def test_result_equals_pca_of_inliers(scale):
    table = make_inliers(200, 8)[0] * np.geomspace(1, 10, 8)
    table[[3, 50], [0, 5]] = 9.97e36, -999
    frame = pd.DataFrame(table, [f"r{row}" for row in range(200)])
    covariates = {"group": list("ab") * 100, "level": table[:, 1]}
    a = ea.analyze(frame, 3, scale, robust=True, supplementary=covariates)
    rows, is_inlier = a.rows, ~a.rows.outliers
    assert rows.outliers[["r3", "r50"]].all() and a.model.certificate.ok and a.dropped == 0
    assert rows.outliers.equals(
        (rows.score_distance > a.outliers.score_limit)
        | (rows.orthogonal_distance > a.outliers.orthogonal_limit)
    )
    inlier_analysis = ea.analyze(
        frame[is_inlier], 3, scale, supplementary=pd.DataFrame(covariates, frame.index)[is_inlier]
    )
    assert_allclose(a.model.components, inlier_analysis.model.components, atol=1e-10)
    assert_allclose(rows.q, inlier_analysis.model.q(frame))
    assert_allclose(rows.contributions.sum(), 100)
    assert_allclose(a.limits(), inlier_analysis.limits())
    assert_allclose(a.categories.v_test, inlier_analysis.categories.v_test)
    assert_allclose(a.supplementary.correlations, inlier_analysis.supplementary.correlations)
    assert_allclose(a.associations.p, inlier_analysis.associations.p)


@pytest.mark.parametrize("kind", ["array", "tiny", "sparse", "file", "batches", "dask", "float32"])
def test_outliers_are_independent_of_input_type(kind, tmp_path):
    table, _, orthogonal = make_inliers(120, 10)
    table[:9] += 20 * orthogonal
    np.save(tmp_path / "rows.npy", table)
    data = {
        "array": table,
        "tiny": table * 1e-200,
        "sparse": sp.csr_array(table),
        "file": tmp_path / "rows.npy",
        "batches": iter(np.split(table, 4)),
        "float32": table.astype(np.float32),
    }.get(kind)
    if kind == "dask":
        data = pytest.importorskip("dask.dataframe").from_pandas(pd.DataFrame(table), 3)
    actual, expected = (ea.analyze(matrix, 3, robust=True) for matrix in (data, table))
    assert actual.rows.outliers.tolist() == expected.rows.outliers.tolist()
    assert_allclose(
        actual.model._host_variance_ratios, expected.model._host_variance_ratios, rtol=1e-4
    )


@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_outlier_flags_stay_aligned_with_missing_values(missing):
    table = make_inliers(100, 8)[0]
    table[[2, 11, 30], [0, 1, 2]] = np.nan
    table[40, 1] = 5000
    a = ea.analyze(table, 3, missing=missing, robust=True)
    flagged = a.rows.outliers[a.rows.outliers].index
    assert 40 in flagged and not {2, 11, 30} & set(flagged)
    assert a.dropped == (3 if missing == "drop" else 0)
    assert a.imputed.notna().all(axis=None) and a.monitor().check(table).q_alarm[40]


def test_weights_are_normalized_over_inliers():
    table, weights = make_inliers(100, 8)[0], np.random.default_rng(0).uniform(100, 300, 100)
    table[:5] += 50
    a = ea.analyze(table, 3, weights=weights, robust=True)
    is_inlier = ~a.rows.outliers.to_numpy()
    assert not is_inlier[:5].any()
    assert_allclose(
        a.variance, ea.analyze(table[is_inlier], 3, weights=weights[is_inlier]).variance
    )


def test_large_group_is_not_flagged():
    assert ea.analyze(ea.sample("iris"), scale=True, robust=True).rows.outliers[:50].sum() < 25


def test_rounding_error_creates_no_outliers_in_low_rank_data():
    random = np.random.default_rng(0)
    table = random.uniform(size=(300, 2)) @ random.normal(size=(2, 7))
    table[7, 0] += 1e-3
    assert np.flatnonzero(ea.analyze(table, 2, robust=True).rows.outliers).tolist() == [7]


def test_undefined_outlier_results_raise_or_return_none():
    with pytest.raises(ea.DataError, match="at least 10 rows"):
        ea.analyze(make_inliers(6, 4)[0], robust=True)
    with pytest.raises(ea.OptionError, match="robust=True"):
        _ = ea.analyze(make_inliers(20, 4)[0]).rows.outliers
    assert ea.analyze(make_inliers(6, 4)[0]).screen() is None


def compute_screen_flags(table):
    screen = ea.analyze(table, 3, scale=True).screen()
    model = screen.model
    return (model.t2(table) > screen.score_limit**2) | (model.q(table) > screen.orthogonal_limit**2)


@pytest.mark.parametrize("shape", [(50, 8), (30, 60), (6000, 10)])
def test_screen_flags_only_masked_cluster_and_corrupt_element(shape):
    table, _, orthogonal = make_inliers(*shape)
    assert not compute_screen_flags(table).any()
    table[-1, 2] += 8 * table[:, 2].std()
    table[: shape[0] // 6] += 6 * shape[1] ** 0.5 * orthogonal
    assert np.flatnonzero(compute_screen_flags(table)).tolist() == [
        *range(shape[0] // 6),
        shape[0] - 1,
    ]


def test_row_sample_releases_source_blocks():
    references, live_counts = [], []

    def copy_block(block):
        live_counts.append(sum(reference() is not None for reference in references))
        block = replace(block, values=block.values.copy())
        references.append(weakref.ref(block.values))
        return block

    with threads.run_serially():
        source = open_source([np.ones((1000, 3))] * 40).transform_blocks(copy_block)
        assert 300 < sample_rows(source.with_row_indices(), 0.01).shape[0] < 500
    assert len(references) > 10
    assert max(live_counts) < 5


def test_variances_match_uncontaminated_rows():
    table, in_subspace, orthogonal = make_inliers(1000, 10)
    table[:220] += 200 * (in_subspace + orthogonal)
    analysis = ea.analyze(table, 3, robust=True)
    expected = np.linalg.eigvalsh(np.cov(table[220:].T))[:-4:-1]
    assert_allclose(analysis.model.variances, expected, rtol=0.08)
    assert not analysis.outliers.capped and "cap" not in repr(analysis)
