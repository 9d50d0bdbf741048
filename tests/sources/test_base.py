"""Tests of the source metadata and of `SourceView`."""

import operator
from dataclasses import FrozenInstanceError

import numpy as np
import pytest

import eigenaxis as ea
from eigenaxis.io import Selection
from eigenaxis.sources import open_source
from eigenaxis.sources.base import Source, SourceView
from eigenaxis.sources.file import SpilledFileSource, create_file_source
from eigenaxis.sources.views import count_rows, drop_incomplete_rows, shift_rows

ROWS = np.arange(30.0).reshape(10, 3) ** 2


@pytest.fixture
def file_source(tmp_path):
    path = tmp_path / "rows.csv"
    np.savetxt(path, ROWS + 0.5, delimiter=",", header="a,b,c", comments="")
    return create_file_source(path, Selection())


def list_block_sizes(source: Source) -> list[int]:
    return source.reduce(lambda block: [block.shape[0]], operator.add)


def test_metadata_is_frozen():
    with pytest.raises(FrozenInstanceError):
        open_source(ROWS).metadata.row_count = 3


@pytest.mark.parametrize("is_spilled", [False, True])
def test_pass_sets_known_row_count_and_keeps_metadata(file_source, is_spilled):
    source = SpilledFileSource(file_source) if is_spilled else file_source
    metadata = source.metadata
    assert source.known_metadata.row_count is None
    list_block_sizes(source)
    assert source.metadata is metadata
    assert source.known_metadata.row_count == 10
    assert source.transform_blocks(lambda block: block).metadata.row_count == 10


def test_rows_are_counted_only_once(file_source):
    assert count_rows(file_source) == count_rows(file_source) == 10
    assert file_source.pass_count == 1


def test_view_limits_block_size_to_max_rows():
    source = open_source(ROWS)
    view = SourceView(source, lambda block: block, source.metadata, "rowwise", max_rows=4)
    assert list_block_sizes(view) == list(view.map(lambda block: block.shape[0])) == [4, 4, 2]
    collected = view.collect_rows(lambda block: block.values, ("a", "b", "c"), np.float64)
    np.testing.assert_array_equal(collected, ROWS)


def test_shifted_view_offsets_column_blocks_without_a_copy():
    centre = ROWS.mean(axis=0)
    (block,) = shift_rows(open_source(ROWS), centre).to_column_blocks().map(lambda block: block)
    assert np.shares_memory(block.values, ROWS)
    np.testing.assert_array_equal(block.integer_offset, -centre)


def test_map_and_reduce_raise_if_no_row_is_complete():
    view = drop_incomplete_rows(open_source(np.where([False, True, False], np.nan, ROWS)))
    with pytest.raises(ea.DataError, match="Column 1 has the most missing values: 10"):
        list(view.map(lambda block: block))
    with pytest.raises(ea.DataError, match="Column 1 has the most missing values: 10"):
        list_block_sizes(view)
