"""Formats with declared types: typed tables and matrices.

This module holds what the matrix readers share: `MatrixTable`, validation, and the gene and barcode
names of 10x Genomics' Cell Ranger, which stores features in rows and cells in columns.
"""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from eigenaxis.backends.block import Array
from eigenaxis.errors import DataError, FileName, Keyword, Message, format_names
from eigenaxis.io.binary.disk_matrix import CsrMatrix, DenseMatrix, DiskMatrix
from eigenaxis.io.buffers import to_arrow_numbers, to_arrow_text
from eigenaxis.io.caching import estimate_reread_seconds
from eigenaxis.io.filesystem import ByteSource, build_file_error
from eigenaxis.io.identifiers import SAMPLE_ROWS
from eigenaxis.io.options import File, make_file_keyword
from eigenaxis.io.roles import ColumnRequest
from eigenaxis.io.table import DEFAULT_INDEX_NAME, Chunk, ChunkLoader, FileTable, make_names_unique
from eigenaxis.runtime import limits

_GENE_EXPRESSION = "Gene Expression"


@dataclass(frozen=True)
class AxisMetadata:
    """The labels of a matrix's rows or of its columns."""

    id_name: str | None = None
    labels: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    """For each label name, a function that reads its Arrow array."""
    feature_ids: Mapping[str, str] | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    """A map from each alternative name to the canonical name."""

    @classmethod
    def from_ids(cls, read_ids: Callable[[], Any], **fields: Any) -> AxisMetadata:
        """Return an axis whose only label is the id that ``read_ids`` returns."""
        return cls(DEFAULT_INDEX_NAME, {DEFAULT_INDEX_NAME: read_ids}, **fields)


UNLABELLED_AXIS = AxisMetadata()


class MatrixTable(FileTable):
    """The columns of a matrix, followed by the labels of its rows."""

    infers_roles = False

    def __init__(
        self,
        byte_source: ByteSource,
        matrix: DiskMatrix,
        rows: AxisMetadata = UNLABELLED_AXIS,
        columns: AxisMetadata = UNLABELLED_AXIS,
    ) -> None:
        self.byte_source, self.matrix, self.axes = byte_source, matrix, (rows, columns)
        self.notes = []
        row_count, column_count = matrix.shape
        self.row_count = self.estimated_row_count = row_count
        self.column_count = column_count + len(rows.labels)
        self.kinds = dict.fromkeys(range(column_count, self.column_count), "label")
        if rows.id_name is not None:
            self.index_columns = [column_count + list(rows.labels).index(rows.id_name)]
        if columns.id_name is not None:
            names = [str(name or "") for name in columns.labels[columns.id_name]().to_pylist()]
            if len(names) != column_count:
                raise build_file_error(
                    byte_source.name, f"has {len(names):,} names for {column_count:,} columns."
                )
            self.names = make_names_unique([*names, *rows.labels])
            self.feature_ids = columns.feature_ids
        byte_count = row_count * column_count * matrix.dtype.itemsize
        if matrix.nnz is not None:
            self.density = matrix.nnz / max(row_count * column_count, 1)
            byte_count = matrix.nnz * (matrix.dtype.itemsize + 4)
        self.read_seconds = estimate_reread_seconds(byte_count)

    def get_column_name(self, column: int) -> Hashable:
        if self.names or column < self.matrix.shape[1]:
            return super().get_column_name(column)
        return list(self.axes[0].labels)[column - self.matrix.shape[1]]

    def read_sample(self, column: int, count: int = SAMPLE_ROWS) -> Sequence[Any]:
        """Return the leading row labels of a square matrix. Role inference needs no others."""
        (row_count, column_count), rows = self.matrix.shape, self.axes[0]
        if row_count != column_count or rows.id_name is None or column not in self.index_columns:
            return ()
        return rows.labels[rows.id_name]()[:count].to_pylist()

    def get_dtype(self, columns: Sequence[int]) -> np.dtype[Any]:
        return self.matrix.dtype

    def transpose(self) -> MatrixTable:
        return MatrixTable(self.byte_source, self.matrix.transpose(), *self.axes[::-1])

    def iter_loaders(self, request: ColumnRequest) -> Iterator[ChunkLoader]:
        matrix, (row_count, column_count) = self.matrix, self.matrix.shape
        columns = None
        if request.numeric_columns != range(column_count):
            columns = np.array(request.numeric_columns, np.intp)
            if (column := int(columns.max(initial=0))) >= column_count:
                raise DataError(
                    f'Column "{self.get_column_name(column)}" describes the rows and is not in the '
                    "matrix, so it cannot be fitted."
                )
        readers = list(self.axes[0].labels.values())
        labels = [
            readers[index - column_count]() if index >= column_count else index
            for index in request.label_columns
        ]
        if any(not isinstance(label, int) and len(label) != row_count for label in labels):
            raise build_file_error(self.byte_source.name, "does not have one label for each row.")
        for start, stop in pairwise(matrix.compute_chunk_bounds()):
            chunk_labels = [
                label if isinstance(label, int) else label[start:stop] for label in labels
            ]
            read = partial(_read_matrix_chunk, matrix, range(start, stop), columns, chunk_labels)
            yield ChunkLoader(read, stop / row_count)


def require_matrix(name: str, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
    """Raise unless ``shape`` and ``dtype`` are those of a two-dimensional real array."""
    if dtype.kind not in "biuf":
        descriptions = {"c": "complex numbers", "S": "text", "U": "text", "O": "Python objects"}
        raise build_file_error(
            name,
            f"holds {descriptions.get(dtype.kind, dtype)}, not real numbers. "
            "Save it as an array of numbers, or as a CSV or Parquet table.",
        )
    if len(shape) != 2:
        raise build_file_error(
            name,
            f"holds an array of shape {tuple(shape)}, not rows and columns. "
            "Reshape it to one row for each sample.",
        )


def select_matrix_name(name: str, requested: str | None, matrices: Sequence[str]) -> str:
    """Return ``requested``, or the only entry of ``matrices`` if it is None. Otherwise raise."""
    if requested in matrices or (requested is None and len(matrices) == 1):
        return requested or matrices[0]
    if not matrices:
        raise build_file_error(name, "holds no matrix with rows and columns.")
    problem = "several matrices" if requested is None else f'no matrix "{requested}"'
    raise build_file_error(
        name,
        f"holds {problem}. Pass ",
        make_file_keyword("dataset"),
        f" with one of {format_names(matrices)}.",
    )


def record_unread_arrays(table: MatrixTable, file: File, name: str, names: Sequence[str]) -> None:
    """Report the other arrays of a file in which the matrix ``name`` was chosen by default."""
    if file.dataset is None and (unread := [other for other in names if other != name]):
        text = f': read the matrix "{name}", and left out {format_names(unread)}.'
        table.notes.append(Message(FileName(table.byte_source.name), text))


def build_compressed_matrix(
    byte_source: ByteSource,
    indptr: Any,
    indices: Any,
    data: Any,
    shape: tuple[int, ...],
    is_csr: bool,
) -> DiskMatrix:
    """Return a validated matrix from the three CSR or CSC arrays in a file."""
    require_matrix(byte_source.name, shape, data.dtype)
    row_count, column_count = shape if is_csr else shape[::-1]
    matrix = CsrMatrix(indptr, indices, data, (row_count, column_count), byte_source.name)
    return matrix if is_csr else matrix.transpose()


def wrap_in_memory_matrix(byte_source: ByteSource, matrix: Any) -> DiskMatrix:
    """Validate an array or any SciPy sparse matrix, and return it as a `DiskMatrix`."""
    require_matrix(byte_source.name, matrix.shape, matrix.dtype)
    if isinstance(matrix, np.ndarray):
        return DenseMatrix(matrix)
    limits.require_memory(
        8 * matrix.shape[0], f"A matrix of {matrix.shape[0]:,} rows", "Check its shape."
    )
    from eigenaxis.backends.sparse_input import to_validated_csr

    rows = to_validated_csr(matrix, Message(FileName(byte_source.name)))
    return CsrMatrix(rows.indptr, rows.indices, rows.data, rows.shape)


def apply_tenx_sidecars(counts: MatrixTable, barcodes: Path, features: Path) -> MatrixTable:
    """Return a 10x matrix as cells × genes, labelled from the barcodes and features files."""
    cells, genes = _read_sidecar(barcodes), _read_sidecar(features)
    if counts.matrix.shape != (len(genes), len(cells)):
        row_count, column_count = counts.matrix.shape
        raise build_file_error(
            counts.byte_source.name,
            f"has {row_count:,} features and {column_count:,} cells, but "
            f'"{features.name}" has {len(genes):,} lines and "{barcodes.name}" has {len(cells):,}.',
        )
    rows = AxisMetadata.from_ids(partial(to_arrow_text, [fields[0] for fields in cells]))
    # A feature's fields are id, symbol and type. Older files have fewer fields.
    columns = build_gene_axis([fields[:2][-1] for fields in genes], [fields[0] for fields in genes])
    table = MatrixTable(counts.byte_source, counts.matrix.transpose(), rows, columns)
    types = [fields[2] if fields[2:] else _GENE_EXPRESSION for fields in genes]
    exclude_non_gene_features(table, types)
    return table


def build_gene_axis(symbols: Sequence[str | None], ids: Sequence[object] = ()) -> AxisMetadata:
    """Name genes as scanpy does, ``TBCE`` and ``TBCE-1``, and keep unique ids."""
    texts = [str(symbol or "") for symbol in symbols]
    names = make_names_unique(texts, "-")
    # R, and the text reader, name the duplicate ``TBCE.1``.
    pairs = zip(make_names_unique(texts), names, strict=True)
    aliases = {alias: name for alias, name in pairs if alias != name}
    has_ids = len(set(ids) - {None, ""}) == len(ids) == len(names)
    feature_ids = dict(zip(names, map(str, ids), strict=True)) if has_ids else None
    read_names = partial(to_arrow_text, names)
    return AxisMetadata.from_ids(read_names, feature_ids=feature_ids, aliases=aliases)


def apply_aliases(table: MatrixTable, requested: Iterable[Hashable]) -> None:
    """Rename the genes that a model or an option requests by an alias."""
    aliases = table.axes[1].aliases
    if renamed := {aliases[name]: name for name in aliases.keys() & set(requested)}:
        _rename_genes(table, renamed)


def match_feature_ids(table: FileTable, reference: Mapping[str, str]) -> None:
    """Give a table's genes the names that their ids have in ``reference``, a map of names to ids.

    The suffix of a repeated symbol depends on the order of the genes, so names alone can mismatch.
    """
    if not (table.names and table.feature_ids):
        return
    reference_names = {id: name for name, id in reference.items()}
    if reference_names.keys().isdisjoint(table.feature_ids.values()):
        text = " has none of the expected feature ids, so its genes were matched by name."
        table.notes.append(Message(FileName(table.byte_source.name), text))
        return
    renamed = {
        name: reference_names.get(id, f"{name} ({id})" if name in reference else name)
        for name, id in table.feature_ids.items()
    }
    _rename_genes(table, renamed)


def exclude_non_gene_features(table: MatrixTable, types: Sequence[str]) -> None:
    """Exclude the features that are not genes, such as antibodies, unless there are no genes."""
    non_genes = {index: kind for index, kind in enumerate(types) if kind != _GENE_EXPRESSION}
    if 0 < len(non_genes) < len(types):
        table.kinds |= dict.fromkeys(non_genes, "excluded")
        type_counts = Counter(non_genes.values())
        counts = ", ".join(f"{kind}: {count:,}" for kind, count in type_counts.items())
        text = f"Features other than gene expression were left out ({counts}). To fit some, pass "
        table.notes.append(Message(text, Keyword("numeric"), "."))


def _read_matrix_chunk(
    matrix: DiskMatrix, rows: range, columns: Array | None, labels: list[Any]
) -> Chunk:
    """Read one chunk. An integer in ``labels`` is the index of a matrix column to use as one."""
    values = matrix.read_rows(rows.start, rows.stop)

    def extract_column(index: int) -> Any:
        elements = values[:, [index]]
        dense = elements if isinstance(elements, np.ndarray) else elements.toarray()
        return to_arrow_numbers(dense[:, 0])

    labels = [extract_column(label) if isinstance(label, int) else label for label in labels]
    return Chunk(values if columns is None else values[:, columns], None, labels, rows)


def _rename_genes(table: FileTable, renamed: Mapping[str, str]) -> None:
    table.names = make_names_unique([renamed.get(name, name) for name in table.names or ()])
    if table.feature_ids:
        table.feature_ids = {renamed.get(name, name): id for name, id in table.feature_ids.items()}


def _remove_quotes(field: str) -> str:
    """Remove the enclosing quotes, which R's ``write.table`` adds by default."""
    return field[1:-1] if field.startswith('"') and field.endswith('"', 1) else field


def _read_sidecar(path: Path) -> list[list[str]]:
    """Return the fields of each non-empty line of a TSV file, or raise if their counts differ."""
    byte_source = ByteSource(path)
    with byte_source.translate_errors("text"), byte_source.open() as raw:
        text = byte_source.decompress(raw).read().decode("utf-8-sig")
    rows: list[list[str]] = []
    for line_number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line:
            rows.append([_remove_quotes(field) for field in line.split("\t")])
            if len(rows[-1]) != len(rows[0]):
                raise DataError(
                    f'"{path}", line {line_number:,}: found {len(rows[-1])} tab-separated fields, '
                    f"and the first line has {len(rows[0])}. Correct that line, or copy the file "
                    "again."
                )
    return rows
