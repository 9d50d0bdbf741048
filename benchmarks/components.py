"""The cost of selecting the component count, and of filling missing values with constants."""

from functools import partial

import numpy as np

import eigenaxis as ea
from benchmarks import data
from benchmarks.harness import Benchmark, register_case


@register_case
def auto_cells() -> Benchmark:
    table = data.make_cell_counts(20_000, 2000)
    count = ea.fit(table, "auto").n_components
    return Benchmark(
        '`"auto"` on 20000×2000 sparse float32',
        lambda: ea.fit(table, "auto"),
        {f"our `fit` of the {count} that it keeps": lambda: ea.fit(table, count)},
        target=1 / 3,
    )


def build_constant_fill_benchmark(method: str) -> Benchmark:
    table = np.exp(data.make_planted(20_000, 200))
    incomplete = np.where(np.random.default_rng(0).random(table.shape) < 0.1, np.nan, table)

    def fit_scikit_learn() -> object:
        from sklearn.decomposition import PCA

        fill_values = (
            np.nanmean(incomplete, axis=0)
            if method == "mean"
            else np.nanmin(incomplete, axis=0) / 2
        )
        return PCA(10).fit(np.where(np.isnan(incomplete), fill_values, incomplete))

    return Benchmark(
        f'20000×200 with 10% missing, `"{method}"`, 10',
        lambda: ea.fit(incomplete, 10, missing=method),
        {"NumPy and scikit-learn": fit_scikit_learn},
    )


for method in ("mean", "half-min"):
    register_case(
        partial(build_constant_fill_benchmark, method), method.replace("-", "_"), __name__
    )
