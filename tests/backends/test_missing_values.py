"""Imputation on each block class, against a direct solve for each row."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from eigenaxis import DataError
from eigenaxis.backends import create_block
from eigenaxis.preprocessing.imputation import Filler
from eigenaxis.solvers.scaling import Centre

COLUMN_COUNT = 203

# The full table exceeds MIN_JIT_ELEMENTS, so it uses the JIT kernels if they are enabled.
STORAGE_FORMATS = {
    "small": lambda table: table[:50],
    "large": np.asarray,
    "column-major": np.asfortranarray,
    "sparse": lambda table: sp.csr_array(table[:50]),
}


def build_problem(rank):
    random = np.random.default_rng(rank)
    mean, scale = random.standard_normal(COLUMN_COUNT), random.uniform(0.5, 2, COLUMN_COUNT)
    basis = np.linalg.qr(random.standard_normal((COLUMN_COUNT, rank)))[0]
    imputer = Filler.from_basis(
        Centre(mean, 0 * mean, scale), scale, basis, np.linspace(0.01, 0.5, rank)
    )
    table = random.standard_normal((700, COLUMN_COUNT)) * scale + mean
    table[random.random(table.shape) < np.arange(700)[:, None] % 10 / 10] = np.nan
    return imputer, table


@pytest.mark.parametrize("rank", [3, 19])
@pytest.mark.parametrize("storage", STORAGE_FORMATS)
def test_missing_values_get_conditional_means(storage, rank):
    imputer, table = build_problem(rank)
    expected = (table[:50] - imputer.high) / imputer.scale
    precision = np.eye(COLUMN_COUNT) - imputer.loadings @ imputer.loadings.T
    for row, is_missing in zip(expected, np.isnan(expected), strict=True):
        row[is_missing] = -np.linalg.solve(
            precision[is_missing][:, is_missing],
            precision[is_missing][:, ~is_missing] @ row[~is_missing],
        )
    filled = imputer.impute_block(create_block(STORAGE_FORMATS[storage](table))).shift_and_scale()[
        :50
    ]
    assert_allclose(filled, expected * imputer.scale + imputer.high, atol=1e-10)
    observed = ~np.isnan(table[:50])
    assert_array_equal(filled[observed], table[:50][observed])


@pytest.mark.parametrize("storage", STORAGE_FORMATS)
def test_infinite_element_error_gives_location(storage):
    imputer, table = build_problem(3)
    table[17, 202] = np.inf
    with pytest.raises(DataError, match="row 17, column 202"):
        imputer.impute_block(create_block(STORAGE_FORMATS[storage](table)))
