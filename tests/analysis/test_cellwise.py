import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from eigenaxis.analysis.outliers.cellwise import (
    InlierModel,
    RidgePrecision,
    compute_column_percentiles,
)
from eigenaxis.analysis.rows import read_rows_at, to_dense_array
from eigenaxis.sources import open_source


def make_correlated_data(row_count, column_count, seed=0):
    random = np.random.default_rng(seed)
    table = random.normal(size=(row_count, 2)) @ random.normal(size=(2, column_count))
    return table + 0.1 * random.normal(size=table.shape)


@pytest.mark.parametrize("shape", [(15, 4), (8, 12)])
def test_leave_one_out_errors_match_ridge_refits(shape):
    rows = make_correlated_data(*shape)
    rows -= rows.mean(axis=0)
    errors = np.empty(shape)
    for row, column in np.ndindex(shape):
        others = np.delete(rows, row, axis=0)
        new, others = rows[row] - others.mean(axis=0), others - others.mean(axis=0)
        predictors = np.delete(others, column, axis=1)
        scatter = predictors.T @ predictors + 0.3 * np.eye(shape[1] - 1)
        slopes = np.linalg.solve(scatter, predictors.T @ others[:, column])
        errors[row, column] = new[column] - np.delete(new, column) @ slopes
    _, values, axes = np.linalg.svd(rows, full_matrices=False)
    actual = RidgePrecision.from_eigenpairs(axes.T, values**2, 0.3).compute_leave_one_out_errors(
        rows
    )
    assert_allclose(actual, np.sqrt(np.mean(errors**2, axis=0)))


def test_conditional_outlier_is_flagged_and_missing_value_is_not():
    table = make_correlated_data(101, 8)
    inlier_model, row = InlierModel.fit(table[:100], table.std(axis=0)), table[100].copy()
    row[[0, 3]] = np.nan
    assert inlier_model.find_outliers(row) == []
    row[6] -= 2 * np.sign(row[6]) * table[:, 6].std()
    (outlier,) = inlier_model.find_outliers(row)
    assert (outlier.column, outlier.value, outlier.is_marginal) == (6, row[6], False)
    assert outlier.expected == pytest.approx(table[100, 6], abs=0.4)


def test_ambiguous_column_pair_is_not_flagged():
    table = make_correlated_data(200, 1) + 0.02 * np.random.default_rng(1).normal(size=(200, 2))
    assert (
        InlierModel.fit(table, table.std(axis=0)).find_outliers(table.std(axis=0) * [1, -1]) == []
    )


def test_column_percentiles_skip_missing_values():
    table = make_correlated_data(50, 3)
    table[:20, 1] = np.nan
    assert_allclose(
        compute_column_percentiles(table), np.nanquantile(table, [0.05, 0.5, 0.95], axis=0)
    )


def test_read_rows_at_supports_unknown_chunk_sizes():
    import dask.array

    table, positions = make_correlated_data(60, 3), np.array([0, 19, 20, 59])
    chunks = dask.array.from_array(table, chunks=(20, 3))
    for data in (table, chunks, chunks[chunks[:, 0] < np.inf]):
        assert_array_equal(
            read_rows_at(open_source(data), positions, to_dense_array), table[positions]
        )
