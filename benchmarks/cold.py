"""Cold starts: a new process imports the library, loads an array, fits it and transforms it."""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks import data
from benchmarks.harness import Benchmark, Timing, make_process_timer, register_case
from benchmarks.workloads import describe_table

LOAD_SCRIPT = "import sys, numpy; table, count = numpy.load(sys.argv[1]), int(sys.argv[2])\n"
FIT_SCRIPT = LOAD_SCRIPT + "import eigenaxis; eigenaxis.fit(table, count).transform(table)"
ESTIMATOR_SCRIPT = LOAD_SCRIPT + "from {} import PCA; PCA(count).fit_transform(table)"


def build_benchmark(
    name: str,
    load: Callable[[], np.ndarray],
    count: int,
    source: str,
    has_empty_cache: bool,
    note: str,
) -> Benchmark:
    table = load()
    arguments = (
        data.ensure_cached_file(f"cold-{name}.npy", lambda path: np.save(path, table)),
        count,
    )

    def time_with_empty_cache() -> Timing:
        with tempfile.TemporaryDirectory() as cache_directory:
            env = os.environ | {"EIGENAXIS_CACHE_DIR": cache_directory}
            return make_process_timer(sys.executable, "-c", source, *arguments, env=env)()

    peer_source = ESTIMATOR_SCRIPT.format("sklearn.decomposition")
    return Benchmark(
        f"{describe_table(table)}, {count}; {note}",
        time_with_empty_cache
        if has_empty_cache
        else make_process_timer(sys.executable, "-c", source, *arguments),
        {"scikit-learn": make_process_timer(sys.executable, "-c", peer_source, *arguments)},
    )


VARIANTS = {
    "": (FIT_SCRIPT, False, "`ea.fit`"),
    "_first": (FIT_SCRIPT, True, "`ea.fit`, nothing compiled yet"),
    "_estimator": (ESTIMATOR_SCRIPT.format("eigenaxis"), False, "`ea.PCA`"),
}

for name, load, count in [
    ("tiny", partial(data.make_planted, 150, 4), 2),
    ("medium", partial(data.make_planted, 10_000, 300), 20),
    ("embeddings", data.load_embeddings, 128),
]:
    for suffix, variant in VARIANTS.items():
        register_case(
            partial(build_benchmark, name, load, count, *variant), name + suffix, __name__
        )
