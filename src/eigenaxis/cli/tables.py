"""Writers for scores, loadings, reconstructed rows and principal coordinates. Imports pyarrow."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from eigenaxis.analysis.tables import compute_loadings
from eigenaxis.backends.block import Array, Block, NativeArray
from eigenaxis.cli.summary import format_column_names, get_score_names
from eigenaxis.io.buffers import to_arrow_numbers, to_arrow_text
from eigenaxis.io.writers import OutputRows, supports_labels, write_table
from eigenaxis.methods.pcoa import PrincipalCoordinates
from eigenaxis.model import Model
from eigenaxis.model.projection import Projection
from eigenaxis.sources.base import MAX_COPY_ELEMENTS, Source, insert_empty_rows

if TYPE_CHECKING:
    from eigenaxis.analysis.rotation import Rotation
    from eigenaxis.fitting.robust import RobustDistances


@dataclass
class MissingCounts:
    """Counts of missing values and incomplete rows. Entirely empty rows are counted separately."""

    element_count: int = 0
    row_count: int = 0
    empty_row_count: int = 0


def write_scores(
    model: Model,
    source: Source,
    path: str,
    rotation: Rotation | None = None,
    outliers: RobustDistances | None = None,
    keep_all_rows: bool = False,
) -> MissingCounts:
    """Write each row's labels, scores and any outlier distances, and count the missing values.

    A dropped row is omitted if the output has row names and ``keep_all_rows`` is false. Otherwise
    it is written with empty scores, because an unnamed row is identified only by its position.
    """
    has_names = source.id_column is not None and supports_labels(path)
    omits_dropped_rows = model.options.missing == "drop" and has_names and not keep_all_rows
    is_packed = source.metadata.is_packed
    names = rotation.names if rotation else get_score_names(model)
    compute_scores = rotation._compute_block_scores if rotation else Projection.compute_scores
    scorer = _Scorer(
        model._projection,
        compute_scores,
        names,
        source.metadata.precision,
        omits_dropped_rows,
        is_packed,
    )
    total = MissingCounts()

    def iter_output_rows() -> Iterator[OutputRows]:
        start = 0
        for rows, selected, row_count, missing_counts in source.map(scorer, allow_views=is_packed):
            total.element_count += missing_counts.element_count
            total.row_count += missing_counts.row_count
            total.empty_row_count += missing_counts.empty_row_count
            if outliers is not None:
                indices = start + np.arange(row_count)[selected]
                rows = replace(rows, after=_build_outlier_columns(outliers, indices))
            start += row_count
            yield rows

    if keep_all_rows and is_packed and source.metadata.interpretation.empty_rows:
        # A packed block cannot hold a missing value, so the empty rows are in no block.
        values = insert_empty_rows(
            np.concatenate([rows.values for rows in iter_output_rows()]), source.metadata
        )
        write_table(path, [OutputRows(values, names, source.metadata.all_labels)])
    else:
        write_table(path, iter_output_rows())
    return total


def write_loadings(model: Model, rotation: Rotation | None, path: str) -> None:
    """Write the loadings, rotated if ``rotation`` is set, with one row per column of the data."""
    loadings = rotation.loadings.to_numpy() if rotation else compute_loadings(model)
    values = np.ascontiguousarray(loadings, model.directions.dtype)
    labels = pa.table({"column": to_arrow_text(format_column_names(model))})
    names = rotation.names if rotation else model.component_names
    write_table(path, [OutputRows(values, names, labels)])


def write_inverse(model: Model, scores: Source, path: str) -> None:
    """Write the rows reconstructed from ``scores``. NaN scores, as of a dropped row, give NaN."""
    projection, names = replace(model._projection, missing="drop"), format_column_names(model)
    dtype = scores.metadata.precision
    # Reconstruction expands a block by a factor of p/k, so it is done in chunks.
    max_elements = MAX_COPY_ELEMENTS * scores.metadata.column_count // model.n_features

    def iter_output_rows() -> Iterator[OutputRows]:
        for block in scores.map(lambda block: block):
            block.require_finite(allow_missing=True)
            for chunk in block.iter_chunks(max_elements):
                yield OutputRows(projection.inverse_transform(chunk, dtype), names, chunk.labels)

    write_table(path, iter_output_rows())


def write_pcoa_scores(result: PrincipalCoordinates, id_column: str | None, path: str) -> None:
    labels = None
    if result.labels is not None:
        labels = pa.table({id_column or "sample": to_arrow_text(list(map(str, result.labels)))})
    write_table(path, [OutputRows(np.ascontiguousarray(result.scores), result.names, labels)])


@dataclass(frozen=True)
class _Scorer:
    """Maps a block to (output rows, their selection in the block, row count, missing counts)."""

    projection: Projection
    compute_scores: Callable[[Projection, Block, np.dtype], NativeArray]
    names: tuple[str, ...]
    dtype: np.dtype
    omits_dropped_rows: bool
    is_complete: bool

    def __call__(self, block: Block) -> tuple[OutputRows, Array | slice, int, MissingCounts]:
        projection, missing_counts, labels = self.projection, MissingCounts(), block.labels
        selected: Array | slice = slice(None)
        if not self.is_complete and (missing_per_row := _count_missing_per_row(block)).any():
            is_empty = missing_per_row == block.shape[1]
            nonempty_counts = missing_per_row[~is_empty]
            missing_counts = MissingCounts(
                int(nonempty_counts.sum()),
                int(np.count_nonzero(nonempty_counts)),
                int(is_empty.sum()),
            )
            if projection.missing == "error":
                if missing_counts.element_count:
                    block.take_rows(np.flatnonzero(~is_empty)).require_finite()
                projection = replace(projection, missing="drop")
            if self.omits_dropped_rows:
                selected = np.flatnonzero(missing_per_row == 0)
                labels = block.take_rows(selected).labels
        scores = block.to_host(self.compute_scores(projection, block, self.dtype))
        rows = OutputRows(scores[selected], self.names, labels)
        return rows, selected, block.shape[0], missing_counts


def _count_missing_per_row(block: Block) -> Array:
    """Return the number of missing values in each row."""
    with np.errstate(all="ignore"):
        is_finite = not block.is_compressed and block.xp.isfinite(block.xp.sum(block.values))
    elements = () if is_finite else block.iter_nonfinite_elements()
    missing = [rows[np.isnan(values)] for rows, _, values in elements]
    return np.bincount(np.concatenate([np.empty(0, np.intp), *missing]), minlength=block.shape[0])


def _build_outlier_columns(outliers: RobustDistances, indices: Array) -> pa.Table:
    distances = outliers._replace(
        score=outliers.score[indices], orthogonal=outliers.orthogonal[indices]
    )
    return pa.table(
        {
            "outlier": to_arrow_numbers(distances.is_outlier),
            "score_distance": to_arrow_numbers(distances.score),
            "orthogonal_distance": to_arrow_numbers(distances.orthogonal),
        }
    )
