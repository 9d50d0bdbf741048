"""Eleven large workloads. Only "pixels" has integer data."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

import eigenaxis as ea
from benchmarks import data, machine, peers
from benchmarks.harness import Benchmark, register_case


def describe_table(table: Any) -> str:
    """Format a table's shape and dtype."""
    kind = "sparse " if sparse.issparse(table) else ""
    return f"{table.shape[0]}×{table.shape[1]} {kind}{table.dtype}"


def register_fit_case(
    module: str,
    name: str,
    load: Callable[[], Any],
    n_components: float | None,
    peer_keys: str,
    target: float | None = None,
) -> None:
    """Register a default fit against ``peer_keys``, the peers that are competitive on its shape."""

    def build() -> Benchmark:
        table = load()
        max_count = n_components if isinstance(n_components, int) else min(table.shape)
        return Benchmark(
            f"{describe_table(table)}, {n_components or 'all'}",
            run_eigenaxis=lambda: ea.fit(table, n_components).variances,
            peers=peers.bind_peers(peer_keys, table, n_components),
            compute_error=data.make_error_metric(
                f"{name}-{describe_table(table)}", table, max_count
            ),
            target=target,
            estimate_min_seconds=None
            if sparse.issparse(table)
            else lambda: machine.estimate_min_seconds(table),
        )

    register_case(build, name, module)


for row in [
    ("tall", lambda: data.make_planted(70_000, 784), 50, "intelex faiss", 2),
    ("pixels", data.load_pixels, 50, "intelex faiss", 4),
    ("embeddings", data.load_embeddings, 128, "intelex faiss", 2),
    ("narrow", lambda: data.make_planted(4_000_000, 20), 5, "intelex faiss", 4),
    ("genes", data.load_genes, 20, "arpack faiss", 3),
    ("wide", lambda: data.make_planted(1500, 40_000), 20, "arpack faiss", 5),
    ("middle", lambda: data.make_planted(30_000, 2000, np.float32), 50, "eigh intelex faiss", 2.5),
    ("square", lambda: data.make_planted(8000, 8000), 20, "arpack", 4),
    ("fraction", lambda: data.make_planted(6000, 1500), 0.95, "eigh intelex", 1.5),
    ("text", data.load_text, 50, "rspectra", 3.5),
    ("cells", data.make_cell_counts, 50, "eigh rspectra", 8),
]:
    register_fit_case(__name__, *row)
