"""Block-wise writers for CSV, TSV, Parquet and ``.npy``, selected by the path's extension."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib import format as npy

from eigenaxis.backends.block import Array
from eigenaxis.errors import DataError, OptionError
from eigenaxis.io.buffers import to_arrow_numbers, to_arrow_text
from eigenaxis.io.filesystem import replace_atomically
from eigenaxis.runtime import threads

STANDARD_OUTPUT = "-"

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_CODECS = {".gz": "gzip", ".zst": "zstd"}

# Cells formatted per task. More cost memory; fewer cost call overhead.
_TEXT_CHUNK_CELLS = 1 << 17

# More bytes per Parquet row group cost memory; fewer enlarge the footer and slow down reading.
_ROW_GROUP_BYTES = 32 << 20

# A spreadsheet evaluates a non-numeric cell with this prefix as a formula, even if it is quoted.
_FORMULA = r"(?s)^(\s*[=+\-@＝＋－＠].|[\t\r])"
_NUMBER = r"^\s*[+-](\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*$"
_NEEDS_QUOTES = r'[",;\t\r\n]|^ | $'
_CONTROLS = r"[\p{Cc}\x{202a}-\x{202e}\x{2066}-\x{2069}]"


@dataclass(frozen=True)
class OutputRows:
    """A block of output: a numeric matrix, with Arrow tables of columns before and after it."""

    values: Array
    names: Sequence[str]
    before: pa.Table | None = None
    after: pa.Table | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> OutputRows:
        tables = (None if table is None else table[rows] for table in (self.before, self.after))
        return OutputRows(self.values[rows], self.names, *tables)

    def build_header(self) -> list[str]:
        """Return all column names. A label whose name is in use gets the suffix ``_label``."""
        result_names = [*self.names, *(() if self.after is None else self.after.column_names)]
        used_names, labels = set(result_names), []
        for name in () if self.before is None else self.before.column_names:
            while name in used_names:
                name += "_label"
            used_names.add(name)
            labels.append(name)
        return labels + result_names

    def assemble_columns(
        self, numbers: Iterable[pa.Array], convert: Callable[[pa.Array], pa.Array]
    ) -> list[pa.Array]:
        """Return ``numbers`` between the ``before`` and ``after`` columns, each converted."""
        before, after = (
            [] if table is None else [convert(column.combine_chunks()) for column in table.columns]
            for table in (self.before, self.after)
        )
        return [*before, *numbers, *after]


type Writer = Callable[[BinaryIO, OutputRows, Iterator[OutputRows]], None]


def write_table(path: str | os.PathLike[str], blocks: Iterable[OutputRows]) -> None:
    """Write blocks in order, atomically. ``"-"`` writes CSV to standard output.

    Floats round-trip exactly. An ``.npy`` file contains only the numeric matrix.
    """
    write, blocks = select_writer(path), iter(blocks)
    first = next(blocks, None)
    if first is None:
        raise DataError("The data has no rows.")
    if path == STANDARD_OUTPUT:
        write(sys.stdout.buffer, first, chain([first], blocks))
        sys.stdout.buffer.flush()
    else:
        with replace_atomically(path) as temporary, open(temporary, "wb") as file:
            write(file, first, chain([first], blocks))


def select_writer(path: str | os.PathLike[str]) -> Writer:
    """Return the writer for the extension of ``path``, or raise `OptionError`."""
    name = Path("-.csv" if path == STANDARD_OUTPUT else os.fspath(path).lower())
    codec = _CODECS.get(name.suffix)
    if separator := _SEPARATORS.get((name.with_suffix("") if codec else name).suffix):
        return partial(_write_text, separator=separator, codec=codec)
    if name.suffix in (".parquet", ".pq"):
        return _write_parquet
    if name.suffix == ".npy":
        return _write_npy
    raise OptionError(
        f'"{path}" has no supported extension. Use .csv, .tsv, .parquet or .npy, '
        'or pass "-" for standard output.'
    )


def supports_labels(path: str | os.PathLike[str]) -> bool:
    return select_writer(path) is not _write_npy


def _write_npy(file: BinaryIO, first: OutputRows, blocks: Iterator[OutputRows]) -> None:
    dtype, column_count = first.values.dtype, len(first.names)

    # NumPy pads the header to a length independent of the row count, so it can be overwritten.
    def write_header(row_count: int) -> None:
        fields = {"descr": dtype.str, "fortran_order": False, "shape": (row_count, column_count)}
        npy.write_array_header_1_0(file, fields)

    write_header(row_count := 0)
    for rows in blocks:
        file.write(np.ascontiguousarray(rows.values, dtype).reshape(-1).data)
        row_count += len(rows)
    file.seek(0)
    write_header(row_count)


def _write_parquet(file: BinaryIO, first: OutputRows, blocks: Iterator[OutputRows]) -> None:
    import pyarrow.parquet as pq

    header, numeric_names = first.build_header(), set(first.names)

    def to_table(rows: OutputRows) -> pa.Table:
        columns = map(to_arrow_numbers, np.ascontiguousarray(rows.values.T))
        return pa.Table.from_arrays(rows.assemble_columns(columns, lambda column: column), header)

    schema = to_table(first[:0]).schema
    # Dictionary encoding and compression do not shrink scores, and would dominate the run time.
    labels = [name for name in header if name not in numeric_names]
    compression = dict.fromkeys(labels, "snappy") or "none"
    with pq.ParquetWriter(file, schema, use_dictionary=labels, compression=compression) as writer:
        group, byte_count = [], 0
        for table in threads.map_ordered(to_table, blocks):
            group.append(table if table.schema == schema else table.cast(schema))
            byte_count += table.nbytes
            if byte_count >= _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, byte_count = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))


def _write_text(
    file: BinaryIO,
    first: OutputRows,
    blocks: Iterator[OutputRows],
    separator: str,
    codec: str | None,
) -> None:
    # Arrow's own CSV writer quotes every label and name, and is slow on wide tables.
    delimiter, line_end, empty_text, nan = to_arrow_text([separator, "\n", "", "nan"])
    format_cells = partial(_format_cells, is_terminal=file.isatty())
    join = partial(pc.binary_join_element_wise, null_handling="replace")

    def compress(text: Any) -> Any:
        # Concatenated gzip members, or zstd frames, are a valid file.
        return pa.Codec(codec, 1).compress(text) if codec else text

    def format_rows(rows: OutputRows) -> pa.Buffer:
        # Without labels, write "nan", since readers skip a row of empty cells.
        missing_text = nan if rows.before is None else pc.utf8_slice_codeunits(nan, 0, 0)
        elements = to_arrow_numbers(rows.values.reshape(-1))
        flat = elements.cast(pa.large_string()).fill_null(missing_text)
        starts = to_arrow_numbers(np.arange(len(rows) + 1) * len(rows.names))
        numbers = pc.binary_join(pa.LargeListArray.from_arrays(starts, flat), delimiter)
        lines = join(*rows.assemble_columns([numbers], format_cells), delimiter)
        _, offsets, text = join(lines, empty_text, line_end).buffers()
        return compress(text[: np.frombuffer(offsets, np.int64)[len(rows)]])

    names = format_cells(to_arrow_text(first.build_header())).to_pylist()
    header = separator.join(name or "" for name in names)
    file.write(compress(f"{header}\n".encode()))
    step = max(_TEXT_CHUNK_CELLS // max(len(first.names), 1), 1)
    chunks = (rows[start : start + step] for rows in blocks for start in range(0, len(rows), step))
    file.writelines(threads.map_ordered(format_rows, chunks))


def _format_cells(column: pa.Array, is_terminal: bool) -> pa.Array:
    """Format a column as CSV cells: quote as needed, and escape spreadsheet formulas.

    With ``is_terminal``, control characters are also replaced with U+FFFD.
    """
    try:
        text = column.cast(pa.large_string())
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:  # lists, records and raw bytes
        text = to_arrow_text(["" if cell is None else str(cell) for cell in column.to_pylist()])
    if pa.types.is_primitive(column.type):
        return text
    if is_terminal:
        text = pc.replace_substring_regex(text, _CONTROLS, "\ufffd")
    formulas = pc.match_substring_regex(text, _FORMULA)
    if formulas.true_count:
        formulas = pc.and_not(formulas, pc.match_substring_regex(text, _NUMBER))
        text = pc.if_else(formulas, pc.utf8_replace_slice(text, 0, 0, "'"), text)
    needs_quotes = pc.match_substring_regex(text, _NEEDS_QUOTES)
    if needs_quotes.true_count:
        escaped = pc.replace_substring(text, '"', '""')
        quoted = pc.replace_substring_regex(escaped, "(?s)^.*$", r'"\0"', max_replacements=1)
        text = pc.if_else(needs_quotes, quoted, text)
    return text
