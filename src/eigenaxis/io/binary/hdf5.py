"""HDF5 files: a dataset, a sparse matrix group, Cell Ranger's counts, or AnnData (``.h5ad``).

AnnData's default layout is read directly, and anndata decodes all others: importing anndata takes
seconds and about 200 MB, and it holds all of a column's Python strings at once.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from eigenaxis.backends.block import Array
from eigenaxis.errors import import_extra
from eigenaxis.io.binary import (
    UNLABELLED_AXIS,
    AxisMetadata,
    MatrixTable,
    build_compressed_matrix,
    build_gene_axis,
    exclude_non_gene_features,
    record_unread_arrays,
    require_matrix,
    select_matrix_name,
)
from eigenaxis.io.binary.disk_matrix import DenseMatrix, DiskMatrix, MappedArray
from eigenaxis.io.buffers import to_arrow_numbers, to_arrow_text
from eigenaxis.io.filesystem import ByteSource
from eigenaxis.io.options import File, build_unsupported_error
from eigenaxis.io.table import DEFAULT_INDEX_NAME, get_chunk_elements, make_names_unique

# Python strings take ten times the memory of Arrow's, so they are converted in chunks.
_CHUNK_ROWS = 1 << 16

# The type and version of a node that declares none, as some other programs write it.
_UNDECLARED = ("", "")

# The encodings that `read_column` decodes.
_COLUMN_ENCODINGS = {
    _UNDECLARED,
    *((kind, "0.2.0") for kind in ("array", "string-array", "categorical")),
    *((f"nullable-{kind}", "0.1.0") for kind in ("integer", "boolean", "string-array")),
}


def open_hdf5(byte_source: ByteSource, file: File) -> MatrixTable:
    """Open ``file.dataset``, or else AnnData's ``X`` or the file's only matrix."""
    with _open_root(byte_source) as root:
        _reject_derived_formats(byte_source.name, root)
        is_anndata = "obs" in root and "var" in root
        requested = file.dataset and file.dataset.strip("/")
        stored_paths = {}
        if is_anndata:
            stored_paths = list_matrix_paths(root)
            aliases = {None: "X" if "X" in root else None, "raw": "raw/X"}
            aliases |= {name.partition("/")[2]: name for name in reversed(stored_paths)}
            if requested not in ("X", *stored_paths):
                requested = aliases.get(requested, requested)
        path = stored_paths.get(requested or "", requested)
        if not (path and path in root and (_is_sparse(root[path]) or _is_array(root[path]))):
            public_names = {stored: name for name, stored in stored_paths.items()}
            matrices = {public_names.get(stored, stored): stored for stored in _list_matrices(root)}
            path = matrices[select_matrix_name(byte_source.name, requested, list(matrices))]
        node = root[path]
        matrix = (_open_sparse if _is_sparse(node) else _open_dense)(byte_source, node)
        values = node["data"] if _is_sparse(node) else node
        cost_factor = 30 if values.compression else 4 if values.chunks else 1  # relative to mmap
        rows, columns, types = UNLABELLED_AXIS, UNLABELLED_AXIS, []
        if is_anndata and path.partition("/")[0] in ("X", "layers", "raw", "obsm"):
            rows = _open_annotations(byte_source, root["obs"])
            if not path.startswith("obsm"):
                var = root["raw/var" if path == "raw/X" else "var"]
                genes = _open_annotations(byte_source, var)
                # scanpy's readers keep Cell Ranger's feature ids in the column "gene_ids".
                readers = map(genes.labels.get, (genes.id_name or DEFAULT_INDEX_NAME, "gene_ids"))
                columns = build_gene_axis(*(read().to_pylist() for read in readers if read))
        elif _is_sparse(node) and "barcodes" in node:
            # Cell Ranger stores genes in rows and cells in columns.
            matrix = matrix.transpose()
            rows = AxisMetadata.from_ids(partial(_read_label, byte_source, node["barcodes"].name))
            has_features = "features" in node
            keys = ("features/name", "features/id") if has_features else ("gene_names", "genes")
            columns = build_gene_axis(*(_read_strings(node[key]) for key in keys if key in node))
            if "features/feature_type" in node:
                types = _read_strings(node["features/feature_type"])
        names = [] if requested or is_anndata or rows.labels else _list_arrays(root)
    table = MatrixTable(byte_source, matrix, rows, columns)
    other_names = [name for name in names if not name.startswith(f"{path}/")]
    record_unread_arrays(table, file, path, other_names)
    exclude_non_gene_features(table, types)
    table.read_seconds *= cost_factor
    return table


def decode_string(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def list_matrix_paths(root: Any) -> dict[str, str]:
    """Return the HDF5 path of each layer and ``obsm`` entry."""
    return {
        f"{parent}/{name}": path.strip("/")
        for parent in ("layers", "obsm")
        if isinstance(root.get(parent), Mapping)
        for name, path in _list_children(root[parent]).items()
    }


def list_column_keys(group: Any) -> list[str] | None:
    """Return the keys of a dataframe's index and columns, or None if it needs `read_frame`."""
    if _get_encoding(group) not in (_UNDECLARED, ("dataframe", "0.2.0")):
        return None
    # A column with the name of the index is a copy of it.
    names = [group.attrs["_index"], *group.attrs.get("column-order", ())]
    keys = dict.fromkeys(map(decode_string, names))
    return list(keys) if {_get_encoding(group[key]) for key in keys} <= _COLUMN_ENCODINGS else None


def read_column(node: Any) -> Any:
    """Return a dataset, or a categorical or nullable group, as an Arrow array."""
    import pyarrow as pa

    def decode(values: Array) -> Array:
        is_numeric = values.dtype.kind in "biuf"
        return values if is_numeric else np.array(list(map(decode_string, values)), object)

    dataset, mask, categories = node, None, None
    if isinstance(node, Mapping) and "codes" in node:
        # The code of a missing value is -1.
        names = map(decode_string, read_column(node["categories"]).to_pylist())
        dataset, categories = node["codes"], np.array([*names, ""], object)
    elif isinstance(node, Mapping):
        dataset, mask = node["values"], node["mask"]

    def read_chunk(rows: slice) -> Any:
        values = decode(dataset[rows]) if categories is None else categories[dataset[rows]]
        if mask is not None:
            values = np.where(mask[rows], "" if values.dtype == object else np.nan, values)
        return _convert_to_arrow(values)

    starts = range(0, max(len(dataset), 1), _CHUNK_ROWS)
    return pa.concat_arrays([read_chunk(slice(start, start + _CHUNK_ROWS)) for start in starts])


def read_frame(group: Any) -> dict[str, Any]:
    """Return the index and the columns of a dataframe as Arrow arrays, decoded by anndata."""
    anndata = import_extra("anndata", "anndata")
    with warnings.catch_warnings(action="ignore", category=anndata.OldFormatWarning):
        frame = anndata.io.read_elem(group)

    def convert(column: Any) -> Array:
        if column.dtype.kind not in "biuf":
            return column.astype(object).where(column.notna(), "").map(str).to_numpy(object)
        return column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy()

    columns = {frame.index.name or "_index": frame.index.to_series(), **frame}
    return {name: _convert_to_arrow(convert(column)) for name, column in columns.items()}


def _get_encoding(node: Any) -> tuple[str, ...]:
    keys = "encoding-type", "encoding-version"
    return tuple(decode_string(node.attrs.get(key, "")) for key in keys)


def _list_children(group: Any) -> dict[str, str]:
    if _get_encoding(group) in (_UNDECLARED, ("dict", "0.1.0")):
        return {name: f"{group.name}/{name}" for name in group}

    def dispatch(decode: Any, name: str, node: Any, iospec: Any) -> Any:
        return decode(node) if node == group else node.name

    return import_extra("anndata", "anndata").experimental.read_dispatched(group, dispatch)


def _convert_to_arrow(values: Array) -> Any:
    if values.dtype == object:
        return to_arrow_text(values.tolist())
    return to_arrow_numbers(values.astype(values.dtype.newbyteorder("=")))


@contextmanager
def _open_root(byte_source: ByteSource) -> Iterator[Any]:
    h5py = import_extra("h5py", "hdf5")
    byte_source.require_unchanged()
    with byte_source.translate_errors("HDF5"), ExitStack() as stack:
        # With the chunk cache disabled, the library retains no data between reads.
        try:
            file = byte_source.path or stack.enter_context(byte_source.open())
            root = h5py.File(file, "r", rdcc_nbytes=0, locking=False)
        except OSError:  # this process has it open, and a second handle needs the same locking
            root = h5py.File(byte_source.path, "r", rdcc_nbytes=0)
        yield stack.enter_context(root)


def _reject_derived_formats(name: str, root: Any) -> None:
    """Raise for NetCDF, pandas HDFStore and loom files, whose raw datasets would be misread."""
    nodes = (node for node in (root, *root.values()) if node is not None)
    attribute_names = {key for node in nodes for key in node.attrs}
    if attribute_names & {"_NCProperties", "_Netcdf4Dimid"}:
        remedy = "Open it with xarray, and pass the array."
        raise build_unsupported_error(name, "a NetCDF file", remedy)
    if "pandas_type" in attribute_names:
        raise build_unsupported_error(name, "a pandas HDFStore", "Load it with pandas.read_hdf.")
    if "row_attrs" in root and "col_attrs" in root:
        raise build_unsupported_error(name, "a loom file", "Convert it to .h5ad with anndata.")


def _read_strings(dataset: Any) -> list[str]:
    return list(map(decode_string, dataset[()]))


def _is_array(node: Any) -> bool:
    return isinstance(node, import_extra("h5py", "hdf5").Dataset)


def _is_sparse(node: Any) -> bool:
    return isinstance(node, Mapping) and all(key in node for key in ("data", "indices", "indptr"))


def _list_arrays(root: Any) -> list[str]:
    paths: list[str] = []
    root.visit(paths.append)
    return [path for path in paths if _is_array(root[path])]


def _list_matrices(root: Any) -> list[str]:
    paths = []

    def visit_node(path: str, node: Any) -> None:
        if _is_sparse(node) or (_is_array(node) and node.ndim == 2 and node.dtype.kind in "biuf"):
            paths.append(path)

    root.visititems(visit_node)
    return paths


@dataclass(frozen=True)
class _Dataset:
    """A dataset that cannot be memory-mapped, such as a chunked one, and is sliced through h5py."""

    byte_source: ByteSource
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, selection: Any) -> Array:
        with _open_root(self.byte_source) as root:
            return root[self.path][selection]


def _wrap_dataset(byte_source: ByteSource, node: Any) -> Any:
    """Return a sliceable view of a dataset, memory-mapped if its storage is contiguous."""
    offset = node.id.get_offset()
    is_native_type = node.id.get_type() == import_extra("h5py", "hdf5").h5t.py_create(node.dtype)
    if offset is not None and is_native_type and not node.external and not node.file.userblock_size:
        return MappedArray(byte_source, offset, node.dtype, node.shape)
    return _Dataset(byte_source, node.name, node.shape, node.dtype)


class _ChunkedMatrix(DiskMatrix):
    """A dataset or its transpose, read along HDF5 chunk boundaries to decompress each one once."""

    def __init__(
        self, dataset: _Dataset, chunk_shape: tuple[int, ...], is_transposed: bool
    ) -> None:
        self.dataset, self.chunk_shape, self.is_transposed = dataset, chunk_shape, is_transposed
        self.shape = dataset.shape[is_transposed], dataset.shape[not is_transposed]
        self.dtype, self.chunk_rows = dataset.dtype.newbyteorder("="), chunk_shape[is_transposed]

    @property
    def fits_in_budget(self) -> bool:
        """Whether one full-width band of HDF5 chunks is small enough to read at once."""
        return self.chunk_rows * self.shape[1] <= 4 * get_chunk_elements()

    def compute_chunk_bounds(self) -> list[int]:
        step = max(get_chunk_elements() // max(self.shape[1], 1), 1)
        if self.fits_in_budget:
            step = max(step // self.chunk_rows, 1) * self.chunk_rows
        return [*range(0, self.shape[0], step), self.shape[0]]

    def read_rows(self, start: int, stop: int) -> Array:
        values = self.dataset[:, start:stop].T if self.is_transposed else self.dataset[start:stop]
        return values.astype(self.dtype, copy=False)

    def transpose(self) -> DiskMatrix:
        other = _ChunkedMatrix(self.dataset, self.chunk_shape, not self.is_transposed)
        return other if other.fits_in_budget or not self.fits_in_budget else super().transpose()


def _open_dense(byte_source: ByteSource, node: Any) -> DiskMatrix:
    require_matrix(byte_source.name, node.shape or (), node.dtype)
    array = _wrap_dataset(byte_source, node)
    if isinstance(array, MappedArray):
        return DenseMatrix(array)
    chunk_shape = node.chunks or (1, math.isqrt(node.shape[1]) + 1)
    return _ChunkedMatrix(array, chunk_shape, is_transposed=True).transpose()


def _open_sparse(byte_source: ByteSource, group: Any) -> DiskMatrix:
    attributes = dict(group.attrs)
    shape = attributes.get("shape", attributes.get("h5sparse_shape"))
    shape = tuple(map(int, group["shape"][()] if shape is None else shape))
    encoding = str(attributes.get("encoding-type", attributes.get("h5sparse_format", "")))
    # A square matrix without a declared format is CSR, except in Cell Ranger's files.
    defaults_to_csr = len(group["indptr"]) == shape[0] + 1 and "barcodes" not in group
    indices, data = (_wrap_dataset(byte_source, group[key]) for key in ("indices", "data"))
    is_csr = "csr" in encoding or ("csc" not in encoding and defaults_to_csr)
    return build_compressed_matrix(byte_source, group["indptr"][()], indices, data, shape, is_csr)


def _open_annotations(byte_source: ByteSource, frame: Any) -> AxisMetadata:
    """Return AnnData's ``obs`` or ``var``. In the default layout, columns are read on demand."""
    if _is_array(frame):  # before version 0.7, one dataset of records
        id_field = frame.dtype.names[0]
        return AxisMetadata.from_ids(partial(_read_label, byte_source, frame.name, id_field))
    if keys := list_column_keys(frame):
        readers = {key: partial(_read_label, byte_source, frame[key].name) for key in keys}
    else:
        columns = read_frame(frame)
        readers = {key: partial(columns.__getitem__, key) for key in columns}
    names = make_names_unique([DEFAULT_INDEX_NAME if key == "_index" else key for key in readers])
    return AxisMetadata(names[0], dict(zip(names, readers.values(), strict=True)))


def _read_label(byte_source: ByteSource, path: str, field: str | None = None) -> Any:
    """Return a column, or one field of a dataset of records, as an Arrow array."""
    with _open_root(byte_source) as root:
        return read_column(root[path] if field is None else root[path].fields(field))
