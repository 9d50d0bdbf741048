"""Parquet files that are too wide or too long to read as one chunk."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import assert_contract, generate_with_spectrum

import eigenaxis as ea
from eigenaxis.io.binary import parquet

DATA = generate_with_spectrum(90, 12, 0.7 ** np.arange(12))
FRAME = pd.DataFrame(DATA).add_prefix("gene")


def test_wide_file_is_read_in_column_subsets(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_MAX_OPEN_COLUMNS", 5)
    counts = np.random.default_rng(0).integers(0, 9, 90)
    groups = ["a", "b", "c"] * 30
    FRAME.assign(ticks=counts + 2**60, group=groups).to_parquet(tmp_path / "wide.parquet")
    analysis = ea.analyze(tmp_path / "wide.parquet", 3)
    expected = np.linalg.eigvalsh(np.cov(np.column_stack([DATA, counts]).T))[::-1]
    assert_allclose(analysis.model.variances, expected[:3], rtol=1e-9)
    assert analysis.rows.labels["group"].tolist() == groups


@pytest.mark.parametrize("memory_limit", [1e9, 16 * 24 * 90 * 5], ids=["all open", "five open"])
def test_large_row_group_is_streamed(tmp_path, monkeypatch, memory_limit):
    monkeypatch.setattr(parquet.ParquetTable, "choose_chunk_rows", lambda self, request: 16)
    monkeypatch.setattr(parquet, "limits", SimpleNamespace(get_memory_limit=lambda: memory_limit))
    FRAME.to_parquet(tmp_path / "long.parquet")
    model = ea.fit(tmp_path / "long.parquet", 3)
    assert_contract(model, DATA)
    assert_allclose(model.transform(tmp_path / "long.parquet"), model.transform(DATA), atol=1e-12)
