"""Sources for one file, or several with the same columns, and their caches in memory or on disk."""

import os
import pickle
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, cast, override

import numpy as np

from eigenaxis.backends import create_block
from eigenaxis.backends.block import Array, Block
from eigenaxis.errors import (
    DataError,
    FileName,
    LocationUnit,
    OptionError,
    RowLocation,
    TooLargeError,
)
from eigenaxis.io import Selection, filesystem
from eigenaxis.io.binary import MatrixTable
from eigenaxis.io.binary.disk_matrix import DiskMatrix, SpillStore, StripMatrix
from eigenaxis.io.buffers import (
    cast_to_text,
    to_arrow_numbers,
    to_numpy_dtype,
    to_numpy_numbers,
    to_numpy_with_nan,
)
from eigenaxis.io.caching import ITERATIVE_PASS_COUNT, choose_cache, estimate_reread_seconds
from eigenaxis.io.formats import detect_supported_options
from eigenaxis.io.options import File, make_file_keyword
from eigenaxis.io.parts import Part, align_request, annotate_errors, open_parts, require_same_units
from eigenaxis.io.roles import RoleAssignment, assign_roles
from eigenaxis.io.table import Chunk, RowNote, find_empty_rows
from eigenaxis.plugins import load_entry_point
from eigenaxis.runtime import threads
from eigenaxis.sources.base import (
    BlockLoader,
    LoaderSource,
    Source,
    SourceMetadata,
    get_common_result_dtype,
    get_result_dtype,
    map_loaders,
    require_valid_weights,
    slice_weights,
    validate_weights,
)
from eigenaxis.sources.materialize import concatenate_blocks, wrap_stacked_block

type _BlockResult[T] = tuple[tuple[T, ...], list[int], RowLocation | None, int]


def open_file(data: Any, selection: Selection) -> Source:
    """Return the source for a `File`, a path, a directory or a glob, or for a list of those."""
    files = _to_file_list(data)
    for file in files:
        if read := load_entry_point("readers", os.path.splitext(file.path)[1].lower()):
            return cast("Source", read(files, selection))
    source = create_file_source(data, selection)
    # Wide data requires several passes on every route.
    is_wide = source.metadata.column_count > 4 * (source.metadata.estimated_row_count or 0)
    return source.prepare_for_passes(ITERATIVE_PASS_COUNT if is_wide else 1)


def create_file_source(data: Any, selection: Selection) -> FileSource:
    """Return an uncached source, reading only enough of the files to determine their columns."""
    return FileSource(*open_parts(_to_file_list(data), selection))


def read_sample_sheet(file: Any) -> Any:
    """Return all columns of a path or `File` as a ``pyarrow.Table``, preserving numeric types."""
    import pyarrow as pa

    file = file if isinstance(file, File) else File(file)
    # A header cannot be inferred if every column is text, so assume that there is one.
    if file.header is None and "header" in detect_supported_options(file):
        file = replace(file, header=True)
    table = create_file_source(file, Selection(columns=[], labels=True, keep_empty=True)).tables[0]
    names = [table.get_column_name(column) for column in range(table.column_count)]
    source = create_file_source(
        file, Selection(columns=[], carry=names, labels=True, keep_empty=True)
    )
    chunks = list(source.map(lambda block: block.labels))
    return pa.concat_tables(chunks, promote_options="permissive")


class FileSource(Source):
    """Files that are parsed again on every pass. A table's all-missing rows are excluded."""

    restores_empty_rows = True

    def __init__(self, parts: Sequence[Part], selection: Selection) -> None:
        self.tables = tables = [part.table for part in parts]
        first_table = tables[0]
        self.assignment = assignment = assign_roles(first_table, selection)
        assignment.interpretation.feature_ids = first_table.feature_ids
        selects_all_columns = selection.columns is None
        self.requests = [
            align_request(first_table, table, assignment.request, selects_all_columns)
            for table in tables
        ]
        require_same_units(tables, self.requests)
        self.block_builders = [
            _BlockBuilder(
                table.byte_source.name if len(tables) > 1 else "",
                table.location_unit,
                missing_codes,
                assignment,
                selection.weight_column,
                selection.keep_empty or isinstance(table, MatrixTable),
            )
            for table, missing_codes in parts
        ]
        keeps_all_rows = all(builder.keep_empty for builder in self.block_builders)
        row_counts = [table.row_count if keeps_all_rows else None for table in tables]
        row_count = None if None in row_counts else sum(count or 0 for count in row_counts)
        self.weights = None
        if selection.weights is not None and selection.weight_column is None:
            self.weights = validate_weights(selection.weights, row_count)
        dtypes = {
            table.get_dtype(request.numeric_columns)
            for table, request in zip(tables, self.requests, strict=True)
        }
        densities = [table.density for table in tables if table.density is not None]
        self.metadata = SourceMetadata(
            row_count,
            len(assignment.request.numeric_columns),
            get_common_result_dtype(dtypes),
            assignment.feature_names,
            density=float(np.mean(densities)) if densities else None,
            is_weighted=selection.weights is not None,
            supports_column_blocks=True,
            read_seconds=sum(table.read_seconds for table in tables),
            estimated_row_count=sum(table.estimated_row_count for table in tables),
            interpretation=assignment.interpretation,
        )
        # Set if the source is one matrix file, with all columns selected and no missing codes.
        self.matrix: DiskMatrix | None = None
        if len(tables) == 1 and isinstance(first_table, MatrixTable) and not parts[0].missing_codes:
            is_full = assignment.request.numeric_columns == range(first_table.matrix.shape[1])
            self.matrix = first_table.matrix if is_full else None
        self.pass_count = 0
        self._cached: Source | None = None
        self._collect_notes()

    def _collect_notes(self) -> None:
        """Add the tables' notes to the interpretation. Notes on a footer may need a full pass."""
        for table, builder in zip(self.tables, self.block_builders, strict=True):
            for note in table.notes:
                has_prefix = builder.file_name and isinstance(note, RowNote)
                prefix = (FileName(builder.file_name), ": ") if has_prefix else ()
                self.metadata.interpretation.add_note(*prefix, note)

    def _iter_loaders(self) -> Iterator[tuple[Callable[[], _LoadedBlock], int]]:
        """Yield a loader for each block, with the cumulative bytes read once it is loaded."""
        byte_offset = 0
        for table, request, builder in zip(
            self.tables, self.requests, self.block_builders, strict=True
        ):
            table.byte_source.require_unchanged()
            with annotate_errors(builder.file_name):
                for chunk in table.iter_loaders(request):
                    table_bytes = int(chunk.fraction_done * table.byte_source.known_size)
                    yield partial(builder, chunk.read), byte_offset + table_bytes
            byte_offset += table.byte_source.known_size

    @override
    def map[T](self, function: Callable[[Block], T], allow_views: bool = False) -> Iterator[T]:
        # Blocks are parsed in parallel, and each gets its first row index from its predecessor,
        # which was submitted earlier. Each future holds the cumulative (retained, total) row count.
        end: Future[tuple[int, int]] = Future()
        end.set_result((0, 0))

        def iter_tasks() -> Iterator[Callable[[], _BlockResult[T]]]:
            nonlocal end
            for load, bytes_read in self._iter_loaders():
                start, end = end, Future()
                yield partial(self._process_block, function, load, start, end, bytes_read)

        description, total_bytes = self.start_pass()
        empty_indices, first_location = [], None
        for results, indices, location, bytes_read in threads.map_ordered(
            lambda task: task(), iter_tasks()
        ):
            filesystem.report_progress(description, bytes_read, total_bytes)
            empty_indices += indices
            first_location = first_location or location
            yield from results
        for table in self.tables:
            table.byte_source.require_unchanged()
        self.counted_rows, total_row_count = end.result()
        self._collect_notes()
        self.metadata.interpretation.record_empty_rows(empty_indices, first_location)
        if self.weights is not None:
            validate_weights(self.weights, total_row_count)

    def start_pass(self) -> tuple[str, int | None]:
        """Report that a pass starts, and return its description and its size in bytes."""
        self.pass_count += 1
        names = [os.path.basename(table.byte_source.name) for table in self.tables]
        description = f"Reading {names[0] if len(names) == 1 else f'{len(names):,} files'}"
        if self.pass_count > 1:
            description += f" (pass {self.pass_count})"
        sizes = [table.byte_source.size for table in self.tables]
        total_bytes = None if None in sizes else sum(size or 0 for size in sizes)
        filesystem.report_progress(description, 0, total_bytes)
        return description, total_bytes

    def _process_block[T](
        self,
        function: Callable[[Block], T],
        load: Callable[[], _LoadedBlock],
        start: Future[tuple[int, int]],
        end: Future[tuple[int, int]],
        bytes_read: int,
    ) -> _BlockResult[T]:
        """Load a block, await its row offset in ``start``, resolve ``end``, and apply ``function``.

        Return the result as a tuple (empty for an empty block), the global indices of the excluded
        rows, the location of the first of those, and ``bytes_read``.
        """
        try:
            block, empty_indices, location = load()
            block.start, first_row = start.result()
        except BaseException as error:
            end.set_exception(error)
            raise
        stop_row = first_row + block.shape[0] + len(empty_indices)
        end.set_result((block.start + block.shape[0], stop_row))
        if self.weights is not None:
            weights = slice_weights(self.weights, first_row, stop_row)
            block.weights = np.delete(weights, empty_indices)
        results = (function(block),) if block.shape[0] else ()
        return results, (first_row + empty_indices).tolist(), location, bytes_read

    @override
    def with_cache(self) -> Source:
        return self.prepare_for_passes(ITERATIVE_PASS_COUNT)

    @override
    def prepare_for_passes(self, pass_count: int) -> Source:
        if self._cached is None:
            metadata = self.known_metadata
            byte_count, is_sparse = estimate_stored_bytes(metadata), metadata.density is not None
            if kind := choose_cache(byte_count, metadata.read_seconds, is_sparse, pass_count):
                self._cached = load_file(self) if kind == "memory" else SpilledFileSource(self)
        return self._cached or self

    @override
    def to_column_blocks(self) -> Source:
        return create_column_source(self._cached or self, self.matrix)


class SpilledFileSource(Source):
    """A file whose parsed blocks are written to a `SpillStore` during the first complete pass."""

    restores_empty_rows = True

    def __init__(self, inner: FileSource) -> None:
        self.inner, metadata = inner, inner.known_metadata
        seconds = estimate_reread_seconds(estimate_stored_bytes(metadata))
        self.metadata = replace(metadata, read_seconds=seconds)
        self.loaders: list[BlockLoader] | None = None

    @override
    def map[T](self, function: Callable[[Block], T], allow_views: bool = False) -> Iterator[T]:
        if self.loaders is None:
            return self._map_and_spill(function)
        return self._map_spilled(function, self.loaders)

    def _map_and_spill[T](self, function: Callable[[Block], T]) -> Iterator[T]:
        spill_store = SpillStore()
        loaders: list[BlockLoader | None] = []

        def apply_and_spill(block: Block) -> tuple[T, BlockLoader | None]:
            try:
                load = _spill_block(spill_store, block) if None not in loaders[-1:] else None
            except TooLargeError:  # the disk is full, so every pass parses the file again
                load = None
            return function(block), load

        for result, load in self.inner.map(apply_and_spill):
            loaders.append(load if None not in loaders[-1:] else None)
            yield result
        self.counted_rows = self.inner.counted_rows
        if None not in loaders:
            self.loaders = [load for load in loaders if load]

    def _map_spilled[T](
        self, function: Callable[[Block], T], loaders: list[BlockLoader]
    ) -> Iterator[T]:
        for table in self.inner.tables:
            table.byte_source.require_unchanged()
        description, total_bytes = self.inner.start_pass()
        for index, result in enumerate(map_loaders(function, loaders)):
            filesystem.report_progress(
                description, (total_bytes or 0) * (index + 1) // len(loaders), total_bytes
            )
            yield result

    @override
    def to_column_blocks(self) -> Source:
        return create_column_source(self, self.inner.matrix)


@dataclass(frozen=True)
class RowLocator:
    """A picklable `Block.locate`, which returns the location in the file of a chunk's row."""

    file_name: str
    unit: LocationUnit
    row_numbers: Any

    def __call__(self, row: int) -> RowLocation:
        return RowLocation(int(self.row_numbers[row]), self.unit, self.file_name)


def estimate_stored_bytes(metadata: SourceMetadata) -> float:
    """Estimate the size of a source's values in bytes, including 4 per sparse index."""
    row_count = metadata.row_count or metadata.estimated_row_count or 0
    itemsize, density = metadata.precision.itemsize, metadata.density
    element_bytes = itemsize if density is None else (itemsize + 4) * density
    return row_count * max(metadata.column_count, 1) * element_bytes


def load_file(source: FileSource) -> Source:
    """Parse the files once, and return a source over their rows as one array in memory."""
    # Copy matrix blocks, because a memory map would reflect later changes to the file.
    if any(isinstance(table, MatrixTable) for table in source.tables):
        blocks = list(source.map(lambda block: replace(block, values=block.values.copy())))
    else:
        blocks = list(source.map(lambda block: block))
    if not blocks:
        raise DataError(f'"{source.tables[0].byte_source.name}" has no rows of data.')
    labels = blocks[0].labels
    if labels is not None and len(blocks) > 1:
        import pyarrow as pa

        labels = pa.concat_tables([block.labels for block in blocks], promote_options="permissive")
    loaded = wrap_stacked_block(concatenate_blocks(blocks), source.metadata, labels)
    loaded.locate = partial(_locate_row, [(block.start, block.locate) for block in blocks])
    loaded.restores_empty_rows = True
    return loaded


def create_column_source(source: Source, matrix: DiskMatrix | None) -> Source:
    """Return a source of column blocks, which are read as the rows of an on-disk transpose.

    Without ``matrix``, one pass writes the transpose.
    """
    transpose, integer_offset = (matrix.transpose(), None) if matrix else _spill_transpose(source)

    def load_columns(start: int, stop: int) -> Block:
        offset = None if integer_offset is None else integer_offset[start:stop]
        return create_block(transpose.read_rows(start, stop).T, None, start, integer_offset=offset)

    def iter_loaders(allow_views: bool) -> list[BlockLoader]:
        return [partial(load_columns, *span) for span in pairwise(transpose.compute_chunk_bounds())]

    return LoaderSource(source.known_metadata, iter_loaders)


def _locate_row(block_locators: Sequence[tuple[int, Any]], offset: int, row: int) -> RowLocation:
    """Return the location in the file of the row with global index ``offset + row``."""
    index = bisect_right(block_locators, offset + row, key=lambda entry: entry[0]) - 1
    start, locate = block_locators[index]
    return locate(offset + row - start)


def _spill_block(spill_store: SpillStore, block: Block) -> BlockLoader:
    """Write ``block`` to ``spill_store`` in its memory order, and return its loader."""
    is_column_major = not block.is_compressed and not block.values.flags.c_contiguous
    matrix = spill_store.store_matrix(block.values.T if is_column_major else block.values)
    pickled_fields = pickle.dumps((block.weights, block.integer_offset, block.labels, block.locate))
    stored_fields = spill_store.store_array(np.frombuffer(pickled_fields, np.uint8))
    start, features = block.start, block.features

    def load() -> Block:
        values = matrix.read_rows(0, matrix.shape[0])
        weights, integer_offset, labels, locate = pickle.loads(stored_fields[:].data)
        return create_block(
            values.T if is_column_major else values,
            weights,
            start,
            integer_offset=integer_offset,
            features=features,
            labels=labels,
            locate=locate,
            split_offset=False,
        )

    return load


def _spill_transpose(source: Source) -> tuple[DiskMatrix, Array | None]:
    """Write the transpose of ``source`` to disk, and return it with its integer offset."""
    spill_store, integer_offset = SpillStore(), next(source.map(lambda block: block.integer_offset))

    def store_transpose(block: Block) -> DiskMatrix:
        if integer_offset is None and block.integer_offset is None:
            return spill_store.store_matrix(block.values.T)
        offset_difference = (0.0 if integer_offset is None else integer_offset) - (
            0.0 if block.integer_offset is None else block.integer_offset
        )
        return spill_store.store_matrix(block.shift_and_scale(np.asarray(offset_difference)).T)

    return StripMatrix.from_strips(list(source.map(store_transpose))), integer_offset


def _to_file_list(data: Any) -> list[File]:
    files = data if isinstance(data, list | tuple) else [data]
    return [file if isinstance(file, File) else File(file) for file in files]


class _LoadedBlock(NamedTuple):
    """A block, and the indices in its chunk of the rows that were excluded as all-missing."""

    block: Block
    empty_indices: Array
    first_empty_location: RowLocation | None


@dataclass(frozen=True)
class _BlockBuilder:
    """A callable that converts the chunks of one file to blocks."""

    file_name: str
    """The file's name if the source has several files, and otherwise an empty string."""
    location_unit: LocationUnit
    missing_codes: list[float]
    """Sentinel values that denote a missing value."""
    assignment: RoleAssignment
    weight_column: str | None
    keep_empty: bool

    def __call__(self, read: Callable[[], Chunk]) -> _LoadedBlock:
        with annotate_errors(self.file_name):
            chunk = self._replace_missing_codes(read()) if self.missing_codes else read()
        assignment, first_location = self.assignment, None
        empty_indices = np.empty(0, np.intp) if self.keep_empty else find_empty_rows(chunk.values)
        if empty_indices.size:
            row = int(empty_indices[0])
            number, row_id = int(chunk.locations[row]), self._format_row_id(chunk, row)
            first_location = RowLocation(number, self.location_unit, self.file_name, detail=row_id)
            chunk = chunk.drop_rows(empty_indices)
        locate = RowLocator(self.file_name, self.location_unit, chunk.locations)
        labels = None
        if assignment.label_names:
            import pyarrow as pa

            pairs = zip(assignment.label_names, chunk.labels, strict=False)
            arrays = [
                cast_to_text(column) if name in assignment.categorical_names else column
                for name, column in pairs
            ]
            labels = pa.Table.from_arrays(arrays, assignment.label_names)
        weights = self._read_weights(chunk.labels[-1], locate) if self.weight_column else None
        block = create_block(
            chunk.values,
            weights,
            integer_offset=chunk.integer_offset,
            features=assignment.feature_names,
            labels=labels,
            locate=locate,
        )
        return _LoadedBlock(block, empty_indices, first_location)

    def _format_row_id(self, chunk: Chunk, row: int) -> str:
        """Return the row's quoted id, or "" if it has no id."""
        if (column := self.assignment.interpretation.id_column) is None:
            return ""
        cell = chunk.labels[self.assignment.label_names.index(column)][row]
        return f'"{cell}"' if cell.is_valid else ""

    def _read_weights(self, column: Any, locate: RowLocator) -> Array:
        """Return an Arrow column as float64 weights, or raise at the first invalid row."""
        if to_numpy_dtype(column.type) is None:
            raise DataError(
                f'column "{self.weight_column}" holds {column.type}. Weights must be numeric.'
            )
        numbers, is_null = to_numpy_numbers(column)
        weights = np.where(
            False if is_null is None else is_null, np.nan, numbers.astype(np.float64)
        )
        require_valid_weights(weights, lambda row: f'{locate(row)}, column "{self.weight_column}"')
        return weights

    def _replace_missing_codes(self, chunk: Chunk) -> Chunk:
        """Return ``chunk`` with NaN, or null in numeric labels, in place of ``missing_codes``."""
        block = create_block(chunk.values, integer_offset=chunk.integer_offset)
        values = block.values.astype(get_result_dtype(block.values.dtype))
        elements = values.data if block.is_compressed else values
        if block.is_compressed and 0 in self.missing_codes:
            raise OptionError(
                make_file_keyword("na", "0"),
                " does not apply to a sparse matrix. Save it as a dense array, or remove it.",
            )
        for code in self.missing_codes:
            offset = 0.0 if block.integer_offset is None else block.integer_offset
            elements[elements == np.asarray(code - offset, values.dtype)] = np.nan
        request = self.assignment.request
        labels = [
            self._mask_codes(label) if index in request.numeric_labels else label
            for index, label in zip(request.label_columns, chunk.labels, strict=True)
        ]
        return replace(chunk, values=values, integer_offset=block.integer_offset, labels=labels)

    def _mask_codes(self, column: Any) -> Any:
        """Return a supplementary or weight column with null in place of each missing code."""
        if to_numpy_dtype(column.type) is None:
            return column
        values, offset = to_numpy_with_nan(column)
        values = values[:, 0] if offset is None else values[:, 0] + offset
        return to_arrow_numbers(np.where(np.isin(values, self.missing_codes), np.nan, values))
