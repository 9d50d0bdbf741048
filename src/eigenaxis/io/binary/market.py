"""Matrices that SciPy reads: Matrix Market, and MATLAB files before version 7.3.

Matrix Market entries are unordered, so a large file is stored as a sum of one matrix per chunk.
"""

import io
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import scipy.io

from eigenaxis.backends.block import Array
from eigenaxis.errors import FileName, Message
from eigenaxis.io.binary import (
    MatrixTable,
    record_unread_arrays,
    require_matrix,
    select_matrix_name,
    wrap_in_memory_matrix,
)
from eigenaxis.io.binary.disk_matrix import DiskMatrix, SpillStore
from eigenaxis.io.buffers import wrap_utf8_buffer
from eigenaxis.io.filesystem import ByteSource
from eigenaxis.io.options import File
from eigenaxis.io.table import get_chunk_elements
from eigenaxis.io.text.dialect import MAX_LINE_BYTES
from eigenaxis.runtime import limits

_FORMAT_NAME = "Matrix Market"
_BANNER = re.compile(
    r"%%matrixmarket\s+matrix\s+(array|coordinate)\s+"
    r"(real|double|complex|integer|unsigned-integer|pattern)\s+"
    r"(general|symmetric|skew-symmetric|hermitian)(?:\s.*)?",
    re.ASCII | re.DOTALL,
)
_REAL = r"-?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|(?i:nan|inf|infinity))"
# The patterns of an entry's values, for each field type.
_VALUE_PATTERNS = {
    **dict.fromkeys(("real", "double"), (_REAL,)),
    "integer": (r"-?\d+",),
    "unsigned-integer": (r"\d+",),
    "pattern": (),
}


def open_matlab(byte_source: ByteSource, file: File) -> MatrixTable:
    """Load the variable ``file.dataset``, or else the only matrix, from a MATLAB file."""
    with byte_source.translate_errors("a MATLAB file"), byte_source.open() as raw:
        variables = scipy.io.whosmat(raw)
        matrices = [
            name
            for name, shape, kind in variables
            if kind not in ("char", "cell", "struct", "object") and min(shape) > 1
        ]
        name = select_matrix_name(byte_source.name, file.dataset, matrices)
        limits.require_memory(
            4 * byte_source.known_size, "This MATLAB file", "Save it as HDF5 with h5write."
        )
        raw.seek(0)
        matrix = scipy.io.loadmat(raw, variable_names=[name])[name]
        table = MatrixTable(byte_source, wrap_in_memory_matrix(byte_source, matrix))
    record_unread_arrays(table, file, name, [variable[0] for variable in variables])
    return table


def open_market(byte_source: ByteSource, file: File) -> MatrixTable:
    """Parse a Matrix Market file. A large sparse matrix is spilled to a temporary file."""
    with byte_source.translate_errors(_FORMAT_NAME), byte_source.open() as raw:
        parser = _MarketParser(byte_source.name, byte_source.decompress(raw))
        row_count, column_count = parser.shape
        limits.require_memory(
            24 * row_count * column_count if parser.is_dense else 32 * (row_count + column_count),
            f"A matrix of {row_count:,} rows and {column_count:,} columns",
            "Check its shape, or save it as a .npy file.",
        )
        if parser.is_dense or parser.entry_count <= 4 * get_chunk_elements():
            chunks = [lines for lines, _ in parser.read_chunks()]
            entries = parser.parse_entries(chunks, parser.entry_count)
            matrix = wrap_in_memory_matrix(byte_source, entries)
        else:
            matrix = _SparseSum(parser.shape)
            for lines, entry_count in parser.read_chunks():
                matrix.add_term(parser.parse_entries([lines], entry_count))
    table = MatrixTable(byte_source, matrix)
    table.notes += parser.notes
    return table


class _MarketParser:
    """Validates a Matrix Market stream, and has SciPy convert its entries.

    SciPy alone reads ``2.5.7`` as 2.5, pads a truncated symmetric array with zeros, and crashes the
    process on some sizes. Invalid input raises `ValueError`.
    """

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self.name, self.stream = name, stream
        self.notes: list[Message] = []
        banner = stream.readline(MAX_LINE_BYTES).decode("latin-1")
        if not (match := _BANNER.fullmatch(banner.lower())):
            raise ValueError(
                f"line 1 is {banner.strip()[:80]!r}, expected a banner such as "
                "'%%MatrixMarket matrix coordinate real general'"
            )
        self.layout, self.field, self.symmetry = match.groups()
        self.is_dense = self.layout == "array"
        self.line_count = 2
        while (line := stream.readline(MAX_LINE_BYTES)).startswith(b"%") or line.isspace():
            self.line_count += 1
        self.shape, self.entry_count = self._parse_sizes(line)
        require_matrix(name, self.shape, np.dtype("c16" if self.field == "complex" else "f8"))
        if self.is_dense and self.field == "pattern":
            raise ValueError("the field type 'pattern' requires the layout 'coordinate'")
        tokens = (*(() if self.is_dense else (r"\d+", r"\d+")), *_VALUE_PATTERNS[self.field])
        self.entry_pattern = r"[ \t]*" + r"[ \t]+".join(tokens) + r"[ \t\r]*"
        # The signs of row - column that have occurred, in a file that stores one triangle.
        self.triangles: set[int] = set()

    def _parse_sizes(self, line: bytes) -> tuple[tuple[int, int], int]:
        """Return the declared shape and number of entries."""
        expected = ["rows", "columns", *([] if self.is_dense else ["entries"])]
        tokens, location = line.split(), f"line {self.line_count:,}"
        if len(tokens) != len(expected) or not all(map(bytes.isdigit, tokens)):
            raise ValueError(
                f"{location} is {_quote_line(line)}, expected the numbers of {', '.join(expected)}"
            )
        row_count, column_count, *entry_counts = map(int, tokens)
        shape, problem = (row_count, column_count), ""
        if 0 in shape:
            problem = "which is empty"
        elif self.symmetry != "general" and row_count != column_count:
            problem = f"but a {self.symmetry} matrix must be square"
        if problem:
            raise ValueError(f"{location} declares the shape {shape}, {problem}")
        if entry_counts or self.symmetry == "general":
            return shape, entry_counts[0] if entry_counts else row_count * column_count
        diagonal = -1 if self.symmetry == "skew-symmetric" else 1
        return shape, row_count * (row_count + diagonal) // 2

    def read_chunks(self) -> Iterator[tuple[bytes, int]]:
        """Yield chunks of valid lines, each with its number of entries."""
        total, chunk_bytes = 0, 16 * get_chunk_elements()
        while lines := self.stream.read(chunk_bytes) + self.stream.readline(MAX_LINE_BYTES):
            if not lines.endswith(b"\n"):
                if not lines[-1:].isspace():
                    text = " has no final line break, so its last value may be truncated."
                    self.notes = [Message(FileName(self.name), text)]
                lines += b"\n"
            total += (entry_count := self._count_entries(lines))
            if entry_count:
                yield lines, entry_count
        if total != self.entry_count:
            raise ValueError(
                f"its header declares {self.entry_count:,} entries, and it has {total:,}. "
                "Copy or export the file again"
            )

    def _count_entries(self, lines: bytes) -> int:
        """Return the number of entries in ``lines``, or raise at the first invalid line."""
        import pyarrow as pa
        import pyarrow.compute as pc

        first_line, line_count = self.line_count + 1, lines.count(b"\n")
        self.line_count += line_count
        # Arrow's regular expressions are three times as fast as Python's here.
        buffer = wrap_utf8_buffer(lines, np.array([0, len(lines)])).view(pa.large_binary())
        if pc.match_substring_regex(buffer, rf"^(?:{self.entry_pattern}\n)*$")[0].as_py():
            return line_count
        entry_count, pattern = 0, re.compile(self.entry_pattern.encode())
        for line_number, line in enumerate(lines.split(b"\n"), first_line):
            if pattern.fullmatch(line):
                entry_count += 1
            elif line.strip(b" \t\r"):
                raise ValueError(
                    f"line {line_number:,} is {_quote_line(line)}, which is not a valid "
                    f"'{self.layout} {self.field}' entry. Correct that line"
                )
        return entry_count

    def parse_entries(self, chunks: list[bytes], entry_count: int) -> Any:
        """Return the array, or the COO array, that holds some chunks' entries."""
        sizes = " ".join(map(str, self.shape if self.is_dense else (*self.shape, entry_count)))

        def parse(symmetry: str) -> Any:
            header = f"%%MatrixMarket matrix {self.layout} {self.field} {symmetry}\n{sizes}\n"
            content = b"".join([header.encode(), *chunks])
            return scipy.io.mmread(io.BytesIO(content), spmatrix=False)

        if self.symmetry != "general" and not self.is_dense:
            stored = parse("general")
            self.triangles.update(np.unique(np.sign(stored.row - stored.col)).tolist())
            if {-1, 1} <= self.triangles:
                raise ValueError(
                    f"it is declared {self.symmetry}, and has entries on both sides of the "
                    f"diagonal. If it lists every entry, replace '{self.symmetry}' with 'general'"
                )
        return parse(self.symmetry)


def _quote_line(line: bytes) -> str:
    return repr(line.strip()[:80].decode(errors="replace"))


class _SparseSum(DiskMatrix):
    """A sum of sparse matrices, each stored as the band of rows in which it has entries."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape, self.nnz, self.spill_store = shape, 0, SpillStore()
        self.bands: list[tuple[int, DiskMatrix]] = []
        self.indptr = np.zeros(shape[0] + 1, np.int64)

    def add_term(self, term: Any) -> None:
        rows, first_row = term.tocsr(), int(term.row.min())
        band = rows[first_row : int(term.row.max()) + 1]
        self.bands.append((first_row, self.spill_store.store_matrix(band)))
        self.indptr += rows.indptr
        self.dtype, self.nnz = rows.dtype, int(self.indptr[-1])

    def read_indptr(self) -> Array:
        return self.indptr

    def read_rows(self, start: int, stop: int) -> Any:
        import scipy.sparse as sp

        rows, columns, data = [np.empty(0, int)], [np.empty(0, int)], [np.empty(0, self.dtype)]
        for band_start, band in self.bands:
            low, high = max(start, band_start), min(stop, band_start + band.shape[0])
            if low < high:
                overlap = band.read_rows(low - band_start, high - band_start).tocoo()
                rows.append(overlap.row + (low - start))
                columns.append(overlap.col)
                data.append(overlap.data)
        coordinates = np.concatenate(rows), np.concatenate(columns)
        return sp.csr_array((np.concatenate(data), coordinates), (stop - start, self.shape[1]))
