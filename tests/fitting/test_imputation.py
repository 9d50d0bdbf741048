"""Fitting and transforming data with missing values."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_contract, generate_with_spectrum

import eigenaxis as ea
from eigenaxis.backends import create_block
from eigenaxis.fitting import imputation
from eigenaxis.fitting.imputation import fit_incomplete
from eigenaxis.preprocessing.imputation import Filler
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.scaling import Centre
from eigenaxis.sources import open_source


def mask_at_random(table, missing_fraction=0.1, seed=0):
    return np.where(
        np.random.default_rng(seed).random(table.shape) < missing_fraction, np.nan, table
    )


def generate_low_rank(row_count, column_count, noise=0.1):
    table = generate_with_spectrum(row_count, column_count, [9, 6, 4]) + np.arange(column_count)
    return table + np.random.default_rng(1).normal(0, noise, table.shape)


def compute_imputation_rmse(filled, table, incomplete):
    return np.sqrt(np.mean((np.asarray(filled) - table)[np.isnan(incomplete)] ** 2))


@pytest.mark.parametrize("shape", [(300, 20), (30, 400), (5000, 40)])
@pytest.mark.parametrize("scale", [False, True])
def test_imputation_reaches_noise_level_and_preserves_observed_values(shape, scale):
    table = generate_low_rank(*shape)
    incomplete = mask_at_random(table)
    before = incomplete.copy()
    analysis = ea.analyze(incomplete, 3, scale=scale)
    filled = analysis.imputed.to_numpy()
    assert compute_imputation_rmse(filled, table, incomplete) < 0.125
    assert_array_equal(filled[~np.isnan(incomplete)], incomplete[~np.isnan(incomplete)])
    assert_array_equal(incomplete, before)
    assert_contract(analysis.model, filled, scale=scale)
    assert analysis.model.certificate.imputed == analysis.gaps.sum() == np.isnan(incomplete).sum()
    assert "completed table" in analysis.model.certificate.note


def test_noiseless_data_is_recovered():
    table = generate_low_rank(200, 15, noise=0)
    assert_allclose(ea.analyze(mask_at_random(table), 3).imputed, table, atol=1e-4)


def test_white_noise_is_not_overfitted():
    table = np.random.default_rng(2).standard_normal((40, 12))
    incomplete = mask_at_random(table, 0.3)
    mean_fill_rmse = compute_imputation_rmse(
        np.broadcast_to(np.nanmean(incomplete, axis=0), table.shape), table, incomplete
    )
    assert (
        compute_imputation_rmse(ea.analyze(incomplete, 5).imputed, table, incomplete)
        < 1.1 * mean_fill_rmse
    )


def test_new_rows_are_scored_from_observed_values(tmp_path):
    table = generate_low_rank(400, 30)
    for training in (table[:300], mask_at_random(table[:300])):
        model = ea.fit(training, 3, missing="impute")
        scores = model.transform(mask_at_random(table[300:], 0.3))
        assert np.abs(scores - model.transform(table[300:])).max() < 0.5
        model.save(tmp_path / "m.npz")
        assert_allclose(
            ea.load(tmp_path / "m.npz").transform(mask_at_random(table[300:], 0.3)), scores
        )


@pytest.mark.parametrize("kind", ["sparse", "file", "batches", "masked", "nullable"])
def test_imputation_is_independent_of_input_type(kind, tmp_path):
    incomplete = mask_at_random(generate_low_rank(200, 10))
    pd.DataFrame(incomplete, columns=list("abcdefghij")).to_csv(tmp_path / "t.csv", index=False)
    data = {
        "sparse": sp.csr_array(incomplete),
        "file": tmp_path / "t.csv",
        "batches": iter(np.split(incomplete, 5)),
        "masked": np.ma.masked_array(np.nan_to_num(incomplete), np.isnan(incomplete)),
        "nullable": pd.DataFrame(incomplete).convert_dtypes(),
    }[kind]
    model, baseline = (ea.fit(dataset, 3, missing="impute") for dataset in (data, incomplete))
    assert_allclose(model.variances, baseline.variances, rtol=1e-6)


def test_weights_equal_repeated_rows():
    incomplete, weights = mask_at_random(generate_low_rank(100, 8)), np.arange(100) % 3
    weighted = ea.fit(incomplete, 3, weights=weights, missing="impute")
    repeated = ea.fit(incomplete.repeat(weights, axis=0), 3, missing="impute")
    assert_allclose(weighted.variances, repeated.variances, rtol=1e-6)


def test_imputation_is_invariant_to_scale_offset_and_constant_columns():
    incomplete = mask_at_random(np.column_stack([generate_low_rank(150, 8), np.full(150, 0.1)]))
    baseline, transformed = ea.analyze(incomplete, 3), ea.analyze((incomplete + 1e6) * 1e100, 3)
    assert_allclose(transformed.variance["percent"], baseline.variance["percent"], rtol=1e-5)
    assert (baseline.imputed[8] == 0.1).all()


def test_empty_row_or_column_raises_with_location():
    frame = pd.DataFrame(generate_low_rank(20, 4), columns=list("abcd"))
    with pytest.raises(ea.DataError, match='column "c" is empty'):
        ea.fit(frame.assign(c=np.nan), missing="impute")
    frame.loc[7] = np.nan
    with pytest.raises(ea.DataError, match=r"row 7.* is empty"):
        ea.fit(frame, missing="impute")
    frame.loc[9] = np.nan
    with pytest.raises(ea.DataError, match=r"row 7.* the first of 2 such rows"):
        ea.fit(frame, missing="mean")


def test_drop_equals_fit_of_complete_rows():
    incomplete = mask_at_random(generate_low_rank(100, 6))
    complete = ~np.isnan(incomplete).any(axis=1)
    analysis = ea.analyze(incomplete, 2, missing="drop")
    assert_contract(analysis.model, incomplete[complete])
    assert analysis.rows.scores.index.tolist() == np.flatnonzero(complete).tolist()
    assert analysis.dropped == (~complete).sum()


def test_empty_new_row_has_nan_scores():
    table = generate_low_rank(60, 6)
    new_rows = mask_at_random(table[:5])
    new_rows[2] = np.nan
    model = ea.fit(mask_at_random(table), 3, missing="impute")
    for rows in (new_rows, sp.csr_array(new_rows)):
        scores = model.transform(rows)
        assert np.isnan(scores[2]).all()
        assert_allclose(np.delete(scores, 2, 0), model.transform(np.delete(new_rows, 2, 0)))


def test_imputation_is_independent_of_component_count():
    table = generate_low_rank(200, 20)
    incomplete = mask_at_random(table)
    imputed_rank_1, imputed_rank_12 = (ea.analyze(incomplete, count).imputed for count in (1, 12))
    assert_array_equal(imputed_rank_1, imputed_rank_12)
    assert compute_imputation_rmse(imputed_rank_1, table, incomplete) < 0.125


def test_imputation_rank_can_exceed_parallel_analysis_count():
    rng = np.random.default_rng(0)
    table = generate_with_spectrum(300, 40, 1 / np.arange(1, 41))
    incomplete = np.where(rng.random(table.shape) < 0.05, np.nan, table)
    # The conditional mean under the true covariance attains the minimum expected error.
    precision, optimal = np.linalg.inv(np.cov(table.T)), table - table.mean(axis=0)
    for row, is_missing in zip(optimal, np.isnan(incomplete), strict=True):
        row[is_missing] -= np.linalg.solve(
            precision[is_missing][:, is_missing], precision[is_missing] @ row
        )
    analysis = ea.analyze(incomplete)
    assert analysis.model._filler.loadings.shape[1] > 2 * analysis.model.n_components
    assert compute_imputation_rmse(
        analysis.imputed, table, incomplete
    ) < 1.3 * compute_imputation_rmse(optimal + table.mean(axis=0), table, incomplete)


@pytest.mark.parametrize(
    ("shape", "rank", "missing_fraction"), [((150, 60), 10, 0.5), ((60, 300), 5, 0.4)]
)
def test_low_rank_matrix_is_recovered_from_half_of_elements(shape, rank, missing_fraction):
    table = generate_with_spectrum(*shape, np.geomspace(10, 1, rank))
    assert_allclose(
        ea.analyze(mask_at_random(table, missing_fraction), 2).imputed, table, atol=1e-3
    )


@pytest.mark.parametrize(("seed", "decimals"), [(0, 2), (3, 12)])
@pytest.mark.parametrize("scale", [False, True])
def test_truncated_curves_are_imputed_within_pass_budget(scale, seed, decimals):
    rng = np.random.default_rng(seed)
    positions = np.linspace(0, 1, 90)
    shapes = np.cos(np.pi * np.arange(12)[:, None] * positions) * 0.35 ** np.arange(12)[:, None]
    table = (8 + rng.standard_normal((240, 12)).cumsum(axis=0) @ shapes / 4).round(decimals)
    incomplete = table.copy()
    incomplete[:40, 20:] = incomplete[:60, 45:] = incomplete[:90, 60:] = np.nan
    analysis = ea.analyze(incomplete, scale=scale)
    mean_fill_rmse = compute_imputation_rmse(
        np.broadcast_to(np.nanmean(incomplete, axis=0), table.shape), table, incomplete
    )
    assert compute_imputation_rmse(analysis.imputed, table, incomplete) < 0.6 * mean_fill_rmse
    assert analysis.model.certificate.passes < 160


@pytest.mark.parametrize("shape", [(2, 2), (3, 2), (4, 3), (3, 40), (40, 2)])
def test_table_too_small_for_holdout_is_imputed(shape):
    table = np.random.default_rng(0).standard_normal(shape)
    table[0, 0] = np.nan
    assert np.isfinite(ea.analyze(table).imputed.to_numpy()).all()


def generate_non_negative():
    table = np.exp(generate_low_rank(80, 5) / 10)
    table[::7, 1] = 0.0
    return table


FILL_VALUES = {
    "mean": lambda table: np.nanmean(table, axis=0),
    "half-min": lambda table: np.nanmin(np.where(table > 0, table, np.inf), axis=0) / 2,
}


@pytest.mark.parametrize("method", FILL_VALUES)
@pytest.mark.parametrize("kind", [np.array, sp.csr_array, lambda rows: iter(np.split(rows, 4))])
@pytest.mark.parametrize("center", [True, False])
def test_constant_methods_fill_per_column_values(method, kind, center):
    incomplete = mask_at_random(generate_non_negative())
    model = ea.fit(kind(incomplete), 3, center=center, missing=method)
    filled = np.where(np.isnan(incomplete), FILL_VALUES[method](incomplete), incomplete)
    assert_contract(model, filled, center=center)
    assert model.certificate.imputed == np.isnan(incomplete).sum()


@pytest.mark.parametrize("method", FILL_VALUES)
@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_new_rows_use_training_fill_values(method, missing_fraction, tmp_path):
    training, new_rows = (
        mask_at_random(generate_non_negative(), missing_fraction),
        mask_at_random(3 * generate_non_negative(), 0.2, seed=1),
    )
    model = ea.fit(training, 3, missing=method)
    model.save(tmp_path / "m.npz")
    filled = np.where(np.isnan(new_rows), FILL_VALUES[method](training), new_rows)
    for candidate in (model, ea.load(tmp_path / "m.npz")):
        assert_allclose(candidate.transform(new_rows), model.transform(filled), atol=1e-12)


@pytest.mark.parametrize("method", FILL_VALUES)
def test_fill_values_treat_weights_as_repeated_rows(method):
    incomplete, weights = mask_at_random(generate_non_negative()), np.arange(80) % 3
    weighted = ea.fit(incomplete, 3, weights=weights, missing=method)
    repeated = ea.fit(incomplete.repeat(weights, axis=0), 3, missing=method)
    assert_allclose(weighted.variances, repeated.variances, rtol=1e-10)


def test_half_min_rejects_incomplete_column_with_negative_values():
    frame = pd.DataFrame(generate_non_negative(), columns=list("abcde"))
    frame.loc[3, "c"] = -1.5
    assert ea.fit(frame, 2, missing="half-min").certificate.ok
    frame.loc[4, "c"] = np.nan
    with pytest.raises(ea.DataError, match=r'column "c" has missing values and a value of -1\.5'):
        ea.fit(frame, 2, missing="half-min")


def test_imputed_value_of_outlier_does_not_diverge():
    rng = np.random.default_rng(2)
    table = np.exp(rng.standard_normal((80, 3)) @ rng.uniform(0, 1.2, (3, 12)))
    incomplete = np.where(rng.random(table.shape) < 0.2, np.nan, table)
    options = Options(2, scale=True, missing="impute")
    model = fit_incomplete(open_source(incomplete), options, rank=6).model
    assert (model.centre.spread < 1.3 * table.std(axis=0, ddof=1)).all()
    assert model._filler.loadings.shape[1] < 6
    assert "to 0.001 of the residual" in model.certificate.note


@pytest.fixture
def late_series():
    """Positive, growing series, of which five start late."""
    return pd.read_csv(Path(__file__).parents[1] / "data" / "long_gaps.csv", index_col="quarter")


@pytest.mark.parametrize("scale", [False, True])
def test_late_starting_positive_series_are_imputed_non_negative(late_series, scale):
    analysis = ea.analyze(late_series, scale=scale)
    filled = analysis.imputed.to_numpy()
    assert filled.min() == 0 and (filled <= late_series.max().to_numpy()).all()
    assert_contract(analysis.model, filled, scale=scale)
    count = np.count_nonzero(filled == 0)
    assert f"0.001 of the residual, with {count} clipped" in analysis.model.certificate.note
    assert f"clipped {count} negative" in analysis.notes[0]


def test_suggested_log_step_avoids_clipping(late_series):
    assert 'preprocess="log"' in ea.analyze(late_series, scale=True).notes[0]
    analysis = ea.analyze(late_series, scale=True, preprocess="log")
    first_row = np.exp(analysis.imputed.iloc[0, 3:])
    assert not analysis.notes and first_row.between(1, late_series.min()[3:]).all()


@pytest.mark.parametrize("kind", [np.array, sp.csr_array])
def test_saved_model_clips_only_imputed_values(late_series, kind, tmp_path):
    table = late_series.to_numpy()
    model = ea.fit(kind(table), scale=True, missing="impute")
    model.save(tmp_path / "m.npz")
    row = np.array([[-5.0, *table[0, 1:]]])
    reconstructed = ea.load(tmp_path / "m.npz").reconstruct(kind(row))
    assert_allclose(reconstructed[0, [0, 4, 5]], [-5, 0, 0], atol=1e-9)


def test_log_transformed_values_are_not_clipped():
    rng = np.random.default_rng(0)
    expected = np.outer(np.linspace(-3, 5, 80), rng.uniform(0.8, 1.2, 6))
    table = np.exp(expected + rng.normal(0, 0.01, expected.shape))
    table[:35, 4:] = np.nan
    assert_allclose(ea.analyze(table, preprocess="log").imputed, expected, atol=0.1)


def test_unclipped_fit_does_not_clip_new_rows():
    rng = np.random.default_rng(0)
    temperatures = rng.normal(20, 3, (200, 1)) + rng.normal(0, 0.1, (200, 5))
    temperatures[::7, 0] = np.nan
    model = ea.fit(temperatures, 1, missing="impute")
    assert_allclose(model.reconstruct([[np.nan, -10, -10, -10, -10]]), -10, atol=0.5)


def test_imputation_raises_at_pass_limit(late_series, monkeypatch):
    monkeypatch.setattr(
        imputation, "STRICT_STOPPING", imputation.STRICT_STOPPING._replace(max_passes=1)
    )
    with pytest.raises(ea.AccuracyError, match=r'did not converge.* missing="mean"'):
        ea.analyze(late_series, scale=True)
    assert_allclose(
        ea.analyze(late_series, missing="mean").imputed, late_series.fillna(late_series.mean())
    )


def create_ill_conditioned_problem():
    """Return a filler for noiseless smooth curves, and rows whose trailing values are missing."""
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(np.cos(np.pi * np.arange(40) * np.linspace(0, 1, 90)[:, None]))[0]
    noise_ratios = np.geomspace(1e-9, 0.5, 40)
    rows = rng.normal(size=(40, 40)) / np.sqrt(noise_ratios) @ basis.T / 1e4
    rows[np.arange(90) > rng.integers(18, 89, (40, 1))] = np.nan
    zeros, ones = np.zeros(90), np.ones(90)
    return Filler.from_basis(Centre(zeros, zeros, ones), ones, basis, noise_ratios), rows


def test_ill_conditioned_rows_get_exact_conditional_means():
    filler, rows = create_ill_conditioned_problem()
    precision = np.eye(90) - filler.loadings @ filler.loadings.T
    expected = np.nan_to_num(rows)
    for row, missing in zip(expected, np.isnan(rows), strict=True):
        row[missing] = -np.linalg.solve(precision[missing][:, missing], precision[missing] @ row)
    assert_allclose(filler.impute_block(create_block(rows)).values, expected, atol=1e-4)


@pytest.mark.parametrize("repeat_count", [1, 50])  # the larger block reaches the compiled loop
def test_conditional_means_raise_at_step_limit(repeat_count, monkeypatch):
    filler, rows = create_ill_conditioned_problem()
    monkeypatch.setattr("eigenaxis.backends.missing_values.STEPS_PER_COMPONENT", 1)
    compiled = pytest.importorskip("eigenaxis.backends.jit.dense")
    monkeypatch.setattr(compiled, "STEPS_PER_COMPONENT", 1)
    with pytest.raises(ea.AccuracyError, match="did not converge"):
        filler.impute_block(create_block(np.tile(rows, (repeat_count, 1))))
