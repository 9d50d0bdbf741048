"""NumPy's .npy and .npz files, and the sparse matrices that SciPy saves in the latter."""

import math
import struct
import zipfile
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import numpy as np

from eigenaxis.backends.block import Array
from eigenaxis.io.binary import (
    MatrixTable,
    build_compressed_matrix,
    record_unread_arrays,
    require_matrix,
    select_matrix_name,
    wrap_in_memory_matrix,
)
from eigenaxis.io.binary.disk_matrix import DenseMatrix, DiskMatrix, MappedArray
from eigenaxis.io.caching import get_memory_budget
from eigenaxis.io.filesystem import ByteSource, ScratchFile, build_file_error
from eigenaxis.io.formats import require_supported_options
from eigenaxis.io.options import File
from eigenaxis.runtime import limits, threads

_COPY_BYTES = 1 << 22


def open_npy(byte_source: ByteSource, file: File) -> MatrixTable:
    """Open a .npy file. It is memory-mapped unless it is compressed."""
    with byte_source.translate_errors("a .npy file"), byte_source.open() as raw:
        end = raw.seek(0, 2)
        raw.seek(0)
        stream = byte_source.decompress(raw)
        extent = (0, end) if stream is raw else None
        return MatrixTable(byte_source, _open_dense(byte_source, stream, extent))


def open_npz(byte_source: ByteSource, file: File) -> MatrixTable:
    """Open a SciPy sparse matrix, the member ``file.dataset``, or else the only matrix."""
    with (
        byte_source.translate_errors("a .npz file"),
        byte_source.open() as raw,
        zipfile.ZipFile(raw) as archive,
    ):
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if min(member.header_offset for member in archive.infolist()):
            raise build_file_error(
                byte_source.name,
                "has data before its last archive, as after two calls of "
                "numpy.savez on one open file. Save each archive to a file of its own.",
            )
        extents = {name: _locate_member(raw, member) for name, member in members.items()}

        def read_member(name: str) -> Array | MappedArray:
            with archive.open(members[name]) as stream:
                return _open_array(byte_source, stream, extents[name])[0]

        if {"format", "shape", "data"} <= set(members):
            # The members are the arrays of one sparse matrix, so there is none to choose.
            require_supported_options(file, vars(file).keys() - {"dataset"}, byte_source.name)
            return MatrixTable(byte_source, _open_sparse(byte_source, raw, read_member))
        shapes = {name: _read_header(archive.open(member))[0] for name, member in members.items()}
        matrix_names = [name for name, shape in shapes.items() if len(shape) > 1]
        name = select_matrix_name(byte_source.name, file.dataset, matrix_names)
        with archive.open(members[name]) as stream:
            table = MatrixTable(byte_source, _open_dense(byte_source, stream, extents[name]))
    record_unread_arrays(table, file, name, list(members))
    return table


def _locate_member(raw: IO[bytes], member: zipfile.ZipInfo) -> tuple[int, int] | None:
    """Return the byte range of a large, uncompressed zip member, or None for any other."""
    if member.compress_type != zipfile.ZIP_STORED or member.file_size < get_memory_budget() // 4:
        return None
    # The local header has 30 bytes, and ends with the lengths of the name and the extra field.
    raw.seek(member.header_offset + 26)
    start = member.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4)))
    return start, start + member.file_size


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def _open_array(
    byte_source: ByteSource,
    stream: IO[bytes],
    extent: tuple[int, int] | None,
    must_be_matrix: bool = False,
) -> tuple[Array | MappedArray, bool]:
    """Return the array in a .npy stream in storage order, and whether that is Fortran order.

    With a byte ``extent`` it is memory-mapped. Otherwise it is loaded or, if large, spilled.
    """
    shape, is_fortran, dtype = _read_header(stream)
    if must_be_matrix or dtype.hasobject:
        require_matrix(byte_source.name, shape, dtype)
    shape, byte_count = shape[::-1] if is_fortran else shape, math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0:
        raise ValueError(f"its header declares the shape {shape}")
    if extent:
        start = extent[0] + stream.tell()
        _require_size(byte_source.name, extent[1] - start, byte_count)
        return MappedArray(byte_source, start, dtype, shape), is_fortran
    if byte_count <= get_memory_budget():
        data = stream.read(byte_count)
        # Reading to the end also verifies the checksum of a compressed stream.
        excess = sum(map(len, iter(partial(stream.read, _COPY_BYTES), b"")))
        _require_size(byte_source.name, len(data) + excess, byte_count)
        return np.frombuffer(data, dtype).reshape(shape), is_fortran
    scratch = ScratchFile()
    while data := stream.read(_COPY_BYTES):
        scratch.append(data)
    _require_size(byte_source.name, scratch.size, byte_count)
    return MappedArray(scratch, 0, dtype, shape), is_fortran


def _require_size(name: str, actual: int, declared: int) -> None:
    sizes = f"its header declares {declared:,} bytes of data, and it has {actual:,}"
    if actual < declared:
        raise build_file_error(name, f"is truncated: {sizes}. Copy or save the file again.")
    if actual > declared:
        raise build_file_error(
            name,
            f"has data after its array: {sizes}. If numpy.save wrote several arrays to "
            "it, call numpy.load once for each on the open file, and save their numpy.concatenate.",
        )


def _open_dense(
    byte_source: ByteSource, stream: IO[bytes], extent: tuple[int, int] | None
) -> DiskMatrix:
    array, is_fortran = _open_array(byte_source, stream, extent, must_be_matrix=True)
    return DenseMatrix(array).transpose() if is_fortran else DenseMatrix(array)


def _open_sparse(
    byte_source: ByteSource, raw: IO[bytes], read_member: Callable[[str], Any]
) -> DiskMatrix:
    sparse_format = read_member("format").astype(str).item()
    shape = tuple(read_member("shape").tolist())
    if sparse_format not in ("csr", "csc"):
        import scipy.sparse as sp

        byte_count = sum(member.file_size for member in zipfile.ZipFile(raw).infolist())
        description = f"A {sparse_format.upper()} matrix"
        limits.require_memory(3 * byte_count, description, "Save it as CSR, to be read in blocks.")
        raw.seek(0)
        return wrap_in_memory_matrix(byte_source, sp.load_npz(raw))
    indptr, indices, data = threads.map_ordered(read_member, ("indptr", "indices", "data"))
    return build_compressed_matrix(
        byte_source, indptr, indices, data, shape, is_csr=sparse_format == "csr"
    )
