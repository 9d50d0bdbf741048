"""Lazy views of a source that sample, filter, label or shift its rows."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from eigenaxis.backends.block import Array, Block
from eigenaxis.errors import DataError, Keyword
from eigenaxis.sources.base import Source, SourceView, get_block_weights
from eigenaxis.sources.materialize import concatenate_blocks, copy_to_host


def count_rows(source: Source) -> int:
    """Return the number of rows, making a pass if they have not been counted."""
    return source.known_metadata.row_count or sum(source.map(lambda block: block.shape[0]))


def sample_rows(source: Source, fraction: float) -> Block:
    """Return a seeded Bernoulli sample of the rows with positive weight, as one host block.

    Each row is selected with probability ``fraction``, which doubles until the sample is nonempty.
    """

    def sample_block(block: Block) -> Block:
        draws = np.random.default_rng(block.start).random(block.shape[0])
        selected = block.take_rows(
            np.flatnonzero((draws < fraction) & (get_block_weights(block) > 0))
        )
        # `locate` references the parent block, and would keep it in memory.
        return replace(selected, locate=None)

    blocks = list(source.transform_blocks(sample_block).map(copy_to_host))
    return concatenate_blocks(blocks) if blocks else sample_rows(source, 2 * fraction)


def exclude_rows(source: Source, is_excluded: Array) -> Source:
    """Return a view without the rows for which the boolean mask ``is_excluded`` is True."""
    if not is_excluded.any():
        return source
    remaining_count = len(is_excluded) - int(np.count_nonzero(is_excluded))
    return source.with_row_indices().transform_blocks(
        partial(_exclude_block_rows, is_excluded),
        row_count=None,
        estimated_row_count=remaining_count,
    )


def add_labels(source: Source, columns: Mapping[str, Any]) -> Source:
    """Return a view with Arrow ``columns`` added to the labels, replacing any of the same name."""
    return source.with_row_indices().transform_blocks(partial(_add_block_labels, columns))


def drop_incomplete_rows(source: Source) -> Source:
    """Return a view of ``source`` without the rows that have a missing value."""
    estimate = source.known_metadata.row_count or source.metadata.estimated_row_count
    metadata = replace(
        source.metadata, row_count=None, estimated_row_count=estimate, supports_column_blocks=False
    )
    return SourceView(source, select_complete_rows, metadata, build_empty_error=_build_empty_error)


def select_complete_rows(block: Block) -> Block:
    """Return the rows of ``block`` that have no NaN. The result may be empty."""
    is_complete = np.ones(block.shape[0], dtype=bool)
    for rows, _, values in block.iter_nonfinite_elements():
        is_complete[rows[np.isnan(values)]] = False
    return block if is_complete.all() else block.take_rows(np.flatnonzero(is_complete))


def shift_rows(source: Source, centre: Array) -> Source:
    """Return a view of the rows minus ``centre``, which only adjusts `Block.integer_offset`."""
    shift, shift_columns = partial(_shift_block, centre, 0), partial(_shift_block, centre, 1)
    return SourceView(source, shift, source.metadata, "zero_copy", column_transform=shift_columns)


def _get_row_slice(block: Block) -> slice:
    return slice(block.start, block.start + block.shape[0])


def _exclude_block_rows(is_excluded: Array, block: Block) -> Block:
    return block.take_rows(np.flatnonzero(~is_excluded[_get_row_slice(block)]))


def _add_block_labels(columns: Mapping[str, Any], block: Block) -> Block:
    import pyarrow as pa

    names = () if block.labels is None else block.labels.column_names
    existing = {name: block.labels[name] for name in names}
    added = {name: column[_get_row_slice(block)] for name, column in columns.items()}
    return replace(block, labels=pa.table(existing | added))


def _build_empty_error(source: Source) -> DataError:
    """Return the error for no complete rows, naming the column with the most missing values."""
    metadata, column_note = source.metadata, ""
    if metadata.is_rereadable:
        missing_counts = source.reduce(_count_missing_by_column, operator.add)
        column = int(missing_counts.argmax())
        name = f'"{metadata.features[column]}"' if metadata.features else column
        column_note = f" Column {name} has the most missing values: {missing_counts[column]:,}."
    return DataError(
        f"No rows are left, as every row has a missing value.{column_note} "
        "Exclude the columns with the most missing values, or pass ",
        Keyword("missing", "impute"),
        ".",
    )


def _count_missing_by_column(block: Block) -> Array:
    missing_counts = np.zeros(block.shape[1], dtype=np.int64)
    for _, columns, values in block.iter_nonfinite_elements():
        missing_counts += np.bincount(columns[np.isnan(values)], minlength=len(missing_counts))
    return missing_counts


def _shift_block(centre: Array, axis: int, block: Block) -> Block:
    if axis:
        centre = centre[block.start : block.start + block.shape[1]]
    return replace(
        block,
        integer_offset=-centre if block.integer_offset is None else block.integer_offset - centre,
    )
