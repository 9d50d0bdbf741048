"""Dask's array expressions, which must be enabled before Dask is imported."""

import os
import subprocess
import sys

SCRIPT = """
import dask, dask.array as da, dask.dataframe as dd, numpy as np, pandas as pd
from numpy.testing import assert_allclose
import eigenaxis as ea

assert da.array_expr_enabled()
rows, weights = np.random.default_rng(0).normal(size=(60, 5)), np.arange(60) % 3
expected = np.linalg.eigvalsh(np.cov(rows.T, fweights=weights))[:2:-1]
array = da.from_array(rows, (25, 3))
for solver in ("covariance", "gram", "krylov"):
    model = ea.fit(array, 2, weights=da.from_array(weights, 7), solver=solver)
    assert_allclose(model.variances, expected)

# Two results of the same shape in one graph must not share keys.
difference = model.q(array) - model.t2(array)
assert isinstance(difference, da.Array)
assert_allclose(difference.compute(), model.q(rows) - model.t2(rows))

table = dd.from_pandas(pd.DataFrame(rows).assign(w=weights), npartitions=3)
frame, pca = table[table["w"] >= 0].drop(columns="w"), ea.PCA(2)
scores = pca.fit_transform(frame, sample_weight=table[table["w"] >= 0]["w"])
assert_allclose(pca.explained_variance_, expected)
assert_allclose(scores.compute(), model.transform(rows), atol=1e-9)
"""


def test_array_expressions_match_in_memory_results():
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
