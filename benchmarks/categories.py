"""Multiple correspondence analysis of categorical columns, against prince."""

from functools import partial

import numpy as np
import pandas as pd

import eigenaxis as ea
from benchmarks.harness import Benchmark, register_case

ROW_COUNT, COLUMN_COUNT, CATEGORY_COUNT, COMPONENT_COUNT = 200_000, 30, 5, 5


def make_survey(dtype: str) -> pd.DataFrame:
    """Return ordinal survey responses that depend on three latent factors."""
    rng = np.random.default_rng(0)
    traits = rng.normal(size=(ROW_COUNT, 3)) @ rng.normal(size=(3, COLUMN_COUNT))
    codes = (
        (traits + rng.normal(size=traits.shape) + CATEGORY_COUNT / 2)
        .clip(0, CATEGORY_COUNT - 1)
        .astype(int)
    )
    categories = np.array(["never", "rarely", "sometimes", "often", "always"], object)
    return pd.DataFrame(categories[codes], dtype=object).add_prefix("question").astype(dtype)


def build_benchmark(dtype: str) -> Benchmark:
    table = make_survey(dtype)

    def fit_prince() -> np.ndarray:
        import prince

        return prince.MCA(COMPONENT_COUNT).fit(table).eigenvalues_

    return Benchmark(
        f"{ROW_COUNT}×{COLUMN_COUNT} labels of {CATEGORY_COUNT} levels as {dtype}, "
        f"{COMPONENT_COUNT}",
        lambda: ea.fit(table, COMPONENT_COUNT, mixed=True).variances,
        {"prince": fit_prince},
        target=10,
    )


for kind in ("string", "category", "object"):
    register_case(partial(build_benchmark, kind), kind, __name__)
