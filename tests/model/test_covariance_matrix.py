import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import eigenaxis as ea

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(50, 4)) @ RNG.normal(size=(4, 4))
MATRIX = pd.DataFrame(ROWS, columns=list("abcd")).cov()


def fit_covariance(matrix, *arguments, **options):
    return ea.fit(matrix, *arguments, matrix="covariance", **options)


@pytest.mark.parametrize("n_components", [None, 2, 0.8, "mle"])
@pytest.mark.parametrize("scale", [False, True, "pareto"])
def test_covariance_fit_matches_row_fit(n_components, scale):
    model, expected = (
        fit_covariance(MATRIX, n_components, scale, n_samples=50),
        ea.fit(ROWS, n_components, scale),
    )
    assert_allclose(model.variances, expected.variances)
    assert_allclose(model.transform(ROWS - ROWS.mean(axis=0)), expected.transform(ROWS))
    assert model.n_samples == 50 and model.features == tuple("abcd")
    assert model.verify(MATRIX).ok and not model.verify(MATRIX + 1).ok


def test_matrix_accepts_file_triangle_and_permuted_rows(tmp_path):
    MATRIX.to_csv(tmp_path / "matrix.csv")
    lower = MATRIX.where(np.tri(4, dtype=bool))
    for matrix in (tmp_path / "matrix.csv", lower, MATRIX[::-1], MATRIX.to_numpy().tolist()):
        assert_allclose(fit_covariance(matrix).variances, np.linalg.eigvalsh(MATRIX)[::-1])


def test_model_without_row_count_round_trips(tmp_path):
    fit_covariance(MATRIX, 2).save(tmp_path / "model.npz")
    model = ea.load(tmp_path / "model.npz")
    assert model.n_samples == 0 and model.verify(MATRIX).ok


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_singular_matrix_has_null_components(dtype):
    rows = RNG.normal(size=(6, 20))
    model = fit_covariance(np.cov(rows.T).astype(dtype))
    assert_allclose(model.variances[:5], ea.fit(rows, 5).variances, rtol=1e-5)
    assert model.variances[5:].max() < 1e-6 and model.variances.dtype == dtype


def test_badly_scaled_matrix_keeps_small_variances():
    rows = ROWS * [1e6, 1, 1e-3, 1]
    assert_allclose(fit_covariance(np.cov(rows.T)).variances, ea.fit(rows).variances, rtol=1e-6)


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (ROWS, {}, "4 numeric columns and 50 rows"),
        ([[1, 0.5], [0.4, 1]], {}, "not symmetric: row 0, column 1 is 0.5"),
        ([[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]], {}, "eigenvalue of -0.8"),
        ([[0, 2], [2, 0]], {}, "pcoa"),
        ([[1, np.nan], [np.nan, 1]], {}, "row 0, column 1: the entry is nan"),
        (MATRIX, {"n_components": "auto"}, "n_samples"),
        (MATRIX, {"n_samples": 3}, "rank 4, which 3 rows cannot give"),
        (MATRIX, {"n_samples": 1}, "`n_samples` must be an integer >= 2, got 1"),
        (MATRIX, {"preprocess": "log"}, "gives no rows"),
    ],
)
def test_invalid_covariance_matrix_is_rejected(matrix, options, message):
    with pytest.raises(ea.EigenaxisError, match=message):
        fit_covariance(matrix, **options)


def test_symmetric_file_requires_matrix_option(tmp_path):
    MATRIX.to_csv(path := tmp_path / "matrix.csv")
    for call in (lambda: ea.fit(path), lambda: ea.analyze(MATRIX)):
        with pytest.raises(ea.DataError, match=r'matrix="covariance" .* matrix="data"'):
            call()
    model = ea.fit(path, 2, matrix="data")
    assert_allclose(model.variances, ea.fit(MATRIX, 2).variances)
    assert model.options.matrix is None and model.verify(path).ok

    pd.DataFrame(ROWS[:4], list("abcd"), list("abcd")).to_csv(path)
    assert ea.fit(path).n_samples == 4


RAW = pd.read_csv(ea.sample("usarrests"), index_col=0)
STANDARDIZED = (RAW - RAW.mean()) / RAW.std()


def compute_scores(rows):
    """Return the first two scores of centred rows, up to their signs."""
    return np.abs(rows @ np.linalg.eigh(np.cov(rows.T))[1][:, :-3:-1])


def test_correlation_model_with_statistics_transforms_raw_rows(tmp_path):
    fit_covariance(RAW.corr(), 2, mean=RAW.mean()[::-1], std=RAW.std()[::-1]).save(
        tmp_path / "model.npz"
    )
    model = ea.load(tmp_path / "model.npz")
    assert_allclose(np.abs(model.transform(RAW)), compute_scores(STANDARDIZED))
    assert_allclose(model.reconstruct(RAW), ea.fit(RAW, 2, scale=True).reconstruct(RAW))
    assert model.verify(RAW.corr()).ok and not model.verify(RAW.corr() ** 2).ok


@pytest.mark.parametrize("scale", [False, True])
def test_covariance_model_with_means_transforms_raw_rows(scale):
    model = fit_covariance(RAW.cov(), 2, scale, mean=RAW.mean().to_numpy())
    expected = compute_scores(STANDARDIZED if scale else RAW - RAW.mean())
    assert_allclose(np.abs(model.transform(RAW)), expected)
    assert model.verify(RAW.cov()).ok


@pytest.mark.parametrize("method", ["transform", "reconstruct", "q", "t2"])
@pytest.mark.parametrize(
    "rows",
    [
        RAW,
        RAW.to_numpy(),
        RAW.iloc[0],
        sp.csr_array(RAW.to_numpy()),
        RAW / RAW.max(),
        RAW - RAW.mean(),
        STANDARDIZED / 100,
    ],
    ids=["frame", "array", "row", "sparse", "proportions", "centred", "small"],
)
def test_correlation_model_rejects_raw_rows(rows, method):
    with pytest.raises(ea.DataError, match=r"seem to be raw.* divide by its standard deviation"):
        getattr(fit_covariance(RAW.corr(), 2), method)(rows)


def test_stream_and_dask_rows_are_checked_when_read():
    import dask.dataframe as dd

    model = fit_covariance(RAW.corr(), 2)
    for transform in (
        lambda rows: model.transform(iter([rows])),
        lambda rows: model.transform(dd.from_pandas(rows, npartitions=2, sort=False)).compute(),
    ):
        assert_allclose(np.abs(transform(STANDARDIZED)), compute_scores(STANDARDIZED))
        with pytest.raises(ea.DataError, match="seem to be raw"):
            transform(RAW)


def test_covariance_model_rejects_uncentred_rows():
    with pytest.raises(ea.DataError, match=r"column \"UrbanPop\".* mean first"):
        fit_covariance(RAW.cov(), 2).transform(RAW)


def test_subsets_and_outliers_of_standardised_rows_are_transformed():
    model, expected = fit_covariance(RAW.corr(), 2), compute_scores(STANDARDIZED)
    for rows in ([0], range(50), np.argsort(expected[0].to_numpy())[-5:]):
        assert_allclose(np.abs(model.transform(STANDARDIZED.iloc[rows])), expected.iloc[rows])
    outlier = np.array([[6.0, 0, 0, 0]])
    assert_allclose(model.transform(outlier), outlier @ model.components.T)


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (RAW.corr(), {"mean": RAW.mean()}, "Pass them as std="),
        (RAW.corr(), {"mean": RAW.mean(), "scale": RAW.std()}, "Pass them as std="),
        (RAW.corr(), {"std": RAW.std()}, "Pass them as mean="),
        (RAW.corr(), {"mean": RAW.mean(), "std": [1, 1, 0, 1]}, "positive"),
        (RAW.cov(), {"mean": RAW.mean(), "std": RAW.std()}, "std= is for a correlation"),
        (RAW.cov(), {"mean": RAW.mean()[1:]}, 'no entry for column "Murder"'),
        (RAW.cov(), {"mean": [1, 2, 3, np.nan]}, "finite"),
        (RAW.cov(), {"ddof": 0}, "ddof=0 needs rows"),
        (RAW.cov(), {"missing": "half-min"}, "needs rows"),
        (RAW.cov(), {"solver": "krylov"}, "needs rows"),
        (RAW.cov(), {"device": "cuda"}, "Leave out device"),
    ],
)
def test_inapplicable_matrix_arguments_raise(matrix, options, message):
    with pytest.raises(ea.OptionError, match=message):
        fit_covariance(matrix, **options)


def test_mean_without_matrix_raises():
    with pytest.raises(ea.OptionError, match='are for matrix="covariance"'):
        ea.fit(RAW, mean=RAW.mean())


def test_matrix_verification_with_weights_raises():
    with pytest.raises(ea.OptionError, match="Leave out weights="):
        fit_covariance(MATRIX).verify(MATRIX, weights=[1, 2, 3, 4])


def test_subgroups_shifts_and_group_means_of_standardised_rows_are_transformed():
    rows = np.random.default_rng(0).normal(size=(2000, 8))
    rows[:, 0] = np.arange(2000) < 100
    rows = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    model = fit_covariance(np.corrcoef(rows.T), 2)
    for valid in (rows[:100], rows + [0, 5] * 4, rows.reshape(50, 40, 8).mean(axis=0), 0 * rows):
        assert_allclose(model.transform(valid), valid @ model.components.T, atol=1e-12)


def test_zero_mean_and_unit_std_disable_raw_row_check(tmp_path):
    fit_covariance(RAW.corr(), 2, mean=np.zeros(4), std=np.ones(4)).save(tmp_path / "model.npz")
    model = ea.load(tmp_path / "model.npz")
    assert_allclose(model.transform(RAW), RAW @ model.components.T)
