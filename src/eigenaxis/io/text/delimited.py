"""Delimited text. A sequential scan splits the file into spans of records for parallel parsing."""

import codecs
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from eigenaxis.backends.block import Array
from eigenaxis.errors import DataError, TooLargeError, format_byte_size
from eigenaxis.io.filesystem import ByteSource, build_file_error
from eigenaxis.io.options import File, make_file_keyword
from eigenaxis.io.roles import ColumnRequest
from eigenaxis.io.table import Chunk, ChunkLoader, FileTable, get_chunk_elements
from eigenaxis.io.text import detect_decimal_mark
from eigenaxis.io.text.dialect import (
    MAX_COLUMNS,
    MAX_LINE_BYTES,
    Dialect,
    Row,
    build_unclosed_quote_error,
    count_lines,
    detect_dialect,
    infer_column_count,
)
from eigenaxis.io.text.footer import EDGE_ROWS, drop_footnotes, drop_summaries
from eigenaxis.io.text.layout import Layout, LayoutTable, infer_layout
from eigenaxis.io.text.parser import Parser, convert_rows
from eigenaxis.runtime import threads

# The bytes and cells from which the layout is inferred. Parts after the first use fewer.
_HEAD_BYTES, HEAD_CELLS = 1 << 18, 12_000
_PART_HEAD_BYTES, _PART_HEAD_CELLS = 1 << 15, 1000

# Regardless of those limits, the head extends to this many consecutive mostly numeric rows, or to
# the maximum length of a preamble.
_MIN_NUMERIC_ROWS, _MAX_PREAMBLE_ROWS = 16, 200

_PARSE_BYTES_PER_SECOND = 4e8

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n|\Z)")
_SEP_LINE = re.compile(rb'"?sep=([^\r\n"])"?[^\w\r\n]*(?:\r\n|\r|\n)', re.IGNORECASE)


@dataclass(frozen=True)
class Span:
    """A byte range of complete records."""

    first_line: int
    line_end_count: int
    """The number of line terminators in the range."""
    offset: int
    size: int
    data: bytes | None
    """None if the bytes can be read again at ``offset``."""
    fraction_done: float
    is_last: bool


def open_text(byte_source: ByteSource, file: File, first_part: FileTable | None) -> TextTable:
    """Open a text file. A short head is sufficient if its layout matches ``first_part``."""
    if isinstance(first_part, TextTable):
        with suppress(DataError):
            part = TextTable(byte_source, file, first_part.layout)
            if part.dialect == first_part.dialect and part.layout.is_equivalent(first_part.layout):
                return part
    return TextTable(byte_source, file)


class TextTable(LayoutTable):
    """A CSV, TSV or space-aligned file, compressed or not."""

    location_unit = "line"

    def __init__(
        self, byte_source: ByteSource, file: File, reference: Layout | None = None
    ) -> None:
        self.byte_source, self.encoding = byte_source, file.encoding
        is_plain_file = bool(byte_source.path) and not byte_source.codec
        self.is_seekable = is_plain_file and file.encoding == "utf-8"
        self.spans: list[Span] | None = None
        self.dialect, self.skipped_line_count = Dialect("\n", file.quotes), file.skip or 0
        head_bytes = _PART_HEAD_BYTES if reference else _HEAD_BYTES
        head, line, is_complete, head_fraction = self._read_head(head_bytes)
        if not file.skip and (declared := _SEP_LINE.match(head)):
            file = replace(file, sep=file.sep or declared[1].decode())
            head, line, self.skipped_line_count = head[declared.end() :], line + 1, 1
        head = clear_lines(head, line, file.skip_lines)
        text = decode_utf8(head, line)
        self.dialect = (
            Dialect(file.sep, file.quotes) if file.sep else detect_dialect(text, file.quotes)
        )
        if not is_complete and self.dialect.has_quotes(head):
            text = head[: self.dialect.find_records_end(head + b" ")].decode() or text

        records = self.dialect.iter_rows(text, line)
        rows = take_head_rows(records, _PART_HEAD_CELLS if reference else HEAD_CELLS)
        self.is_fully_loaded = is_complete = is_complete and next(records, None) is None
        if is_complete and rows and self.dialect.has_quotes(head):
            self.dialect.require_closed_quotes(head, line, infer_column_count(rows))
        default_decimal = "," if self.dialect.sep == ";" else "."
        layout = infer_layout(rows, file, self.location_unit, default_decimal, reference)
        self.set_layout(layout, rows)
        self.rows = rows if is_complete else []
        self.skipped_line_count = max(layout.data_line - 1, self.skipped_line_count)
        line_count, preamble_length = count_lines(head) + 1, layout.data_line - line
        self.estimated_row_count = max(int(line_count / head_fraction) - preamble_length, 1)
        self.estimated_bytes, self.line_bytes = len(head) / head_fraction, len(head) / line_count
        self.read_seconds = self.estimated_bytes / _PARSE_BYTES_PER_SECOND
        self.header = b""
        if layout.repeated_headers and layout.column_count > 1:
            *_, header = islice(_LINE.finditer(head), layout.header_line - line + 1)
            self.header = header[0].rstrip(b"\r\n")

        self.is_footer_resolved = is_complete
        if not is_complete:
            self._classify_empty_columns()
        elif not rows or layout.data_line > rows[-1].line:
            self.row_count = 0
        else:
            self._resolve_footer(rows[len(rows) // 2 :], rows)
        drop_summaries(layout, rows, False, self._read_columns)
        layout.require_unambiguous()

    def has_line(self, line: int) -> bool:
        for span in self._scan_spans(_HEAD_BYTES, 1):
            is_unterminated = not (span.data or b"\n").endswith((b"\r", b"\n"))
            if line < span.first_line + span.line_end_count + is_unterminated:
                return True
        return False

    def _read_head(self, size: int) -> tuple[bytes, int, bool, float]:
        """Return ``(head, first_line, is_complete, head_fraction)`` for the start of the file."""
        spans: list[Span] = []
        for span in self._scan_spans(size, 1):
            spans.append(span)
            head = b"".join(head_span.data or b"" for head_span in spans)
            line_count = count_lines(head)
            if line_count > _MAX_PREAMBLE_ROWS or (line_count > 2 and len(head) > MAX_LINE_BYTES):
                break
            if line_count > _MIN_NUMERIC_ROWS and _is_mostly_digits(
                head.splitlines()[-_MIN_NUMERIC_ROWS:]
            ):
                break
        if head.count(b"\0") > len(head) / 8:
            raise _build_encoding_error(spans[0].first_line)
        for line in head.splitlines()[:3] if len(head) > MAX_COLUMNS else ():
            separator_count = max(line.count(sep) for sep in (b",", b";", b"\t", b"|"))
            if (separator_count or len(line.split(maxsplit=MAX_COLUMNS)) - 1) >= MAX_COLUMNS:
                raise TooLargeError(
                    f"A text file may have {MAX_COLUMNS:,} columns, and this one has more. "
                    "Save the table as a .npy or HDF5 file."
                )
        # The length of a pipe is unknown, so assume 1,000 times the head.
        return head, spans[0].first_line, span.is_last, span.fraction_done or 1e-3

    def _classify_empty_columns(self) -> None:
        """Scan ahead to classify the named columns that are empty in the head."""
        layout = self.layout

        def list_pending_columns() -> list[int]:
            empty = [index for index, kind in layout.kinds.items() if kind == "empty"]
            return [index for index in empty if not layout.is_padding(index)]

        if columns := list_pending_columns():
            loaders = self.iter_loaders(ColumnRequest((), columns))
            for chunk in threads.map_ordered(lambda loader: loader.read(), loaders):
                cells_by_column = {
                    index: [cell for cell in cells.unique().to_pylist() if cell]
                    for index, cells in zip(columns, chunk.labels, strict=True)
                    if index in list_pending_columns()
                }
                layout.classify_columns(cells_by_column)
                if not list_pending_columns():
                    break

    def _iter_buffers(self, raw: Any, size: int, margin: int) -> Iterator[tuple[bytes, bool]]:
        """Yield ``(utf8_bytes, is_last)``. The last buffer includes the final ``margin`` bytes."""
        # Buffers end at a line boundary, so that splitting them into records needs no copy.
        if self.is_seekable:
            start, total = 0, self.byte_source.known_size
            max_line_bytes = min(size, _HEAD_BYTES)
            while start + size + max_line_bytes + margin < total:
                raw.seek(start + size)
                length = size + len(raw.readline(max_line_bytes))
                raw.seek(start)
                yield raw.read(length), False
                start += length
            yield raw.read(), True
            return
        stream: Any = self.byte_source.decompress(raw)
        lookahead = b""
        if self.encoding != "utf-8":
            stream = io.TextIOWrapper(stream, self.encoding, newline="")
        while True:
            try:
                segments = [stream.read(size), stream.readline(_HEAD_BYTES), stream.read(margin)]
            except UnicodeError as error:
                raise build_file_error(
                    self.byte_source.name,
                    f"is not {self.encoding} text ({error}). Pass its encoding as ",
                    make_file_keyword("encoding"),
                    ".",
                ) from None
            *segments, next_lookahead = (
                segment if isinstance(segment, bytes) else segment.encode() for segment in segments
            )
            if len(next_lookahead) < margin:
                yield b"".join([lookahead, *segments, next_lookahead]), True
                return
            yield b"".join([lookahead, *segments]), False
            lookahead = next_lookahead

    def _scan_spans(self, size: int, margin: int) -> Iterator[Span]:
        """Yield the text after the skipped lines, in spans of about ``size`` bytes.

        The last span has at least ``margin`` bytes, so that it contains the entire footer.
        """
        with self.byte_source.translate_errors("text"), self.byte_source.open() as raw:
            data, offset, line = b"", 0, 1
            for index, (buffer, is_last) in enumerate(self._iter_buffers(raw, size, margin)):
                if not index and buffer.startswith(codecs.BOM_UTF8):
                    offset = len(codecs.BOM_UTF8)
                    buffer = buffer[offset:]
                data += buffer
                while line <= self.skipped_line_count and (
                    end := self._measure_skipped_lines(data, line, is_last)
                ):
                    offset, line, data = offset + end, line + count_lines(data[:end]), data[end:]
                if is_last:
                    end = len(data)
                elif line > self.skipped_line_count:
                    end = self.dialect.find_records_end(data)
                else:
                    end = 0
                records, data = data[:end], data[end:]
                if len(data) > MAX_LINE_BYTES or end > MAX_LINE_BYTES:
                    _require_line_limit(records + data, line, bool(end))
                total, line_end_count = self.byte_source.size, count_lines(records)
                if records or is_last:
                    fraction_done = 1.0 if is_last else raw.tell() / total if total else 0.0
                    yield Span(line, line_end_count, offset, end, records, fraction_done, is_last)
                offset, line = offset + end, line + line_end_count

    def _measure_skipped_lines(self, data: bytes, line: int, is_last: bool) -> int:
        """Return the byte length of the lines to skip in ``data``, which starts at ``line``."""
        end = len(data) if is_last else Dialect("\n", quotes=False).find_records_end(data)
        *_, last_match = islice(_LINE.finditer(data, 0, end), self.skipped_line_count - line + 1)
        return last_match.end()

    def _iter_spans(self) -> Iterator[Span]:
        """Yield the spans of one pass. The first pass resolves the footer and caches offsets."""
        if self.spans is not None:
            yield from self.spans
            return
        spans, chunk_elements = [], get_chunk_elements()
        # Each chunk costs a merge of p×p sums, so a wide file needs longer spans.
        size = int(min(max(2 * chunk_elements, 512 * self.line_bytes), 8 * chunk_elements))
        # Split even a small file into four spans, so that it is parsed in parallel.
        size = min(size, max(int(self.estimated_bytes / 4), _HEAD_BYTES))
        margin = min(int(EDGE_ROWS * self.line_bytes) + 2000, MAX_LINE_BYTES)
        for span in self._scan_spans(size, margin):
            if span.is_last and not self.is_footer_resolved:
                tail = self._parse_tail(span)
                self._resolve_footer(tail, tail)
            spans.append(replace(span, data=None))
            yield span
        self.spans = spans if self.is_seekable else None

    def _parse_tail(self, span: Span) -> list[Row]:
        """Return the last rows of ``span``, for footer detection."""
        data = span.data or b""
        # Long lines are slow to parse, and half as many are sufficient.
        count = EDGE_ROWS if self.line_bytes < 2000 else EDGE_ROWS // 2 + 1
        start = max(len(data) - int(count * self.line_bytes) - 2000, 0)
        start = self.dialect.find_records_end(data[:start])
        line = span.first_line + span.line_end_count - count_lines(data[start:])
        return list(self.dialect.iter_rows(decode_utf8(data[start:], line), line))

    def _resolve_footer(self, footer_candidates: Sequence[Row], rows: Sequence[Row]) -> None:
        """Skip the footnotes in ``footer_candidates``, and then the trailing summary rows."""
        self.is_footer_resolved = True
        drop_footnotes(self.layout, footer_candidates)
        drop_summaries(self.layout, rows, True, self._read_columns)

    def _read_columns(self, columns: Sequence[int], excluded_lines: set[int]) -> Iterator[Array]:
        loaders = self.iter_loaders(ColumnRequest(columns), excluded_lines)
        return threads.map_ordered(lambda loader: loader.read().values_with_offset, loaders)

    def iter_loaders(
        self, request: ColumnRequest, excluded_lines: Set[int] = frozenset()
    ) -> Iterator[ChunkLoader]:
        if self.is_fully_loaded:
            rows = self.layout.filter_data_rows(
                row for row in self.rows if row.line not in excluded_lines
            )
            yield ChunkLoader(partial(convert_rows, self.layout, request, rows), 1.0)
            return
        parser = Parser(self.dialect, self.layout, request, self.header)
        for span in self._iter_spans():
            byte_source = self.byte_source if span.data is None else None
            skipped = self.layout.skipped_lines | excluded_lines
            read = partial(_read_span, byte_source, span, parser, skipped)
            yield ChunkLoader(read, span.fraction_done)


def take_head_rows(records: Iterator[Row], cell_budget: int) -> list[Row]:
    """Take records up to about ``cell_budget`` cells, and further until past any preamble."""
    rows = []
    for row in records:
        rows.append(row)
        cell_budget -= len(row.cells)
        last_rows = rows[-_MIN_NUMERIC_ROWS:]
        if len(rows) == 2 * _MIN_NUMERIC_ROWS and all(map(_is_decimal_row, last_rows)):
            break  # the layout is already unambiguous
        if cell_budget < 0 and len(rows) >= _MIN_NUMERIC_ROWS:
            row_suffixes = (",".join(row.cells[-30:]).encode() for row in reversed(last_rows))
            if len(rows) > _MAX_PREAMBLE_ROWS or _is_mostly_digits(row_suffixes):
                break
    return rows


def clear_lines(data: bytes, first_line: int, skipped: Collection[int]) -> bytes:
    """Empty the ``skipped`` lines of ``data`` but keep their terminators, to preserve numbering."""
    last_line = first_line + count_lines(data) if skipped else 0
    line_indices = [line - first_line for line in skipped if first_line <= line <= last_line]
    if not line_indices:
        return data
    lines = [*data.splitlines(keepends=True), b""]
    for index in line_indices:
        lines[index] = b"\r\n" if lines[index].endswith((b"\r", b"\n")) else b""
    return b"".join(lines)


def decode_utf8(data: bytes, line: int) -> str:
    """Decode ``data``, which starts at ``line``, or raise an error that names the invalid line."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise _build_encoding_error(line + count_lines(data[: error.start])) from None


def _is_decimal_row(row: Row) -> bool:
    """Return whether a row is an optional label followed by float literals with a decimal point."""
    cells = row.cells[not row.cells[0].replace(".", "", 1).lstrip("-").isdecimal() :]
    return bool(detect_decimal_mark(cells)) and "".join(cells).count(".") == len(cells)


def _is_mostly_digits(lines: Iterable[bytes]) -> bool:
    """Return whether more than a third of the last 300 bytes of every line are digits."""
    suffixes = (line[-300:] for line in lines)
    return all(
        3 * len(suffix.translate(None, b"0123456789")) < 2 * len(suffix) for suffix in suffixes
    )


def _read_span(
    byte_source: ByteSource | None, span: Span, parser: Parser, skipped: set[int]
) -> Chunk:
    """Parse ``span`` without the ``skipped`` lines, reading it from ``byte_source`` if given."""
    data = span.data or b""
    if byte_source:
        with byte_source.translate_errors("text"), byte_source.open() as file:
            file.seek(span.offset)
            data = file.read(span.size)
        byte_source.require_unchanged()
    data = clear_lines(data, span.first_line, skipped)
    if not data.isascii():
        decode_utf8(data, span.first_line)
    return parser.parse(data, span.first_line, span.line_end_count)


def _build_encoding_error(line: int) -> DataError:
    return DataError(
        f"line {line} is not UTF-8 text. If the file is text, pass its encoding as ",
        make_file_keyword("encoding"),
        '. Excel writes cp1252 in western Europe and the Americas, and utf-16 as "Unicode text".',
    )


def _require_line_limit(data: bytes, line: int, has_complete_record: bool) -> None:
    """Raise if a line exceeds `MAX_LINE_BYTES`, or if an unclosed quote makes a record do so."""
    for index, text in enumerate(data.splitlines()):
        if len(text) > MAX_LINE_BYTES:
            raise TooLargeError(
                f"line {line + index} is longer than {format_byte_size(MAX_LINE_BYTES)}, the "
                "limit for a text file. Check that this is a table, or save it as a .npy or HDF5 "
                "file."
            )
    if not has_complete_record:
        raise build_unclosed_quote_error(line)
