"""Byte-level I/O: input files and pipes, temporary files, atomic writes and progress callbacks."""

import errno
import io
import os
import re
import stat
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from eigenaxis.errors import DataError, EigenaxisError, FileName, MessagePart, TooLargeError
from eigenaxis.runtime.interrupts import InterruptSafeLock

type Codec = Literal["gzip", "zstd", "bz2", "xz"]

_CODECS: dict[bytes, Codec] = {
    rb"\x1f\x8b": "gzip",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"BZh[1-9]": "bz2",
    rb"\xfd7zXZ": "xz",
}
_PIPE_BYTES = 1 << 20

type ProgressCallback = Callable[[str, int, int | None], object]

_progress_callback: ContextVar[ProgressCallback | None] = ContextVar("progress", default=None)


class ScratchFile:
    """A thread-safe, append-only temporary file. It is anonymous, so a crash cannot leak it."""

    def __init__(self) -> None:
        self.size = 0
        self._lock = InterruptSafeLock()
        with self._translate_write_errors():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TooLargeError(
                f"A temporary copy of the data cannot be written: {error.strerror}. "
                "Set TMPDIR to a directory with more free space."
            ) from None

    def append(self, data: Any) -> int:
        """Append a one-dimensional byte buffer, and return the offset at which it starts."""
        unwritten = memoryview(data)
        with self._lock, self._translate_write_errors():
            start = self._file.seek(self.size)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            self.size = self._file.tell()
        return start

    def fileno(self) -> int:
        return self._file.fileno()

    def read_into(self, buffer: Any, offset: int) -> int:
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(buffer)


class ChangeStamp(NamedTuple):
    """The attributes of a file that change when it is modified or replaced."""

    size: int
    mtime_ns: int
    inode: int

    @classmethod
    def read(cls, file: str | Path | int) -> ChangeStamp:
        """Return the current stamp of ``file``, a path or a file descriptor."""
        status = os.stat(file)
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)

    def require_unchanged(self, file: str | Path | int, name: str) -> None:
        """Raise `DataError` if ``file`` was modified or removed after this stamp was read."""
        with suppress(OSError):
            if self.read(file) == self:
                return
        raise self.build_error(name)

    @staticmethod
    def build_error(name: str) -> DataError:
        return build_file_error(
            name, "changed while it was being read. Run this again once nothing is writing to it."
        )


class ByteSource:
    """An input file. Reads raise if its size, modification time or inode has changed."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path: Path | None = path.absolute()
        with self.translate_errors():
            self._stamp = ChangeStamp.read(self.path)

    @property
    def size(self) -> int | None:
        return self._stamp.size

    @property
    def known_size(self) -> int:
        """The number of bytes known to exist: a file's size, or the bytes read from a pipe."""
        return self._stamp.size

    def require_unchanged(self) -> None:
        """Raise `DataError` if the file was modified or removed after it was first opened."""
        self._stamp.require_unchanged(str(self.path), self.name)

    def open(self) -> IO[bytes]:
        """Open the file for binary reading, without decompression. The caller closes it."""
        self.require_unchanged()
        return open(str(self.path), "rb")

    @contextmanager
    def open_mappable(self) -> Iterator[Any]:
        """Yield an object whose ``fileno`` can be memory-mapped to access the full content."""
        with self.open() as file:
            yield file

    def require_single_table(self, boundary: bytes, start: int = 0) -> None:
        """Raise if ``boundary``, the start of another table, occurs from byte ``start`` on."""
        with self.open() as file:
            file.seek(start)
            window = b""
            while chunk := file.read(_PIPE_BYTES):
                if boundary in (window := window[-len(boundary) :] + chunk):
                    raise build_file_error(
                        self.name,
                        "has a second table, as after concatenating files. "
                        "Save each table to a file of its own, and pass those as a list.",
                    )

    def read_head(self, size: int = 8) -> bytes:
        with self.translate_errors(), self.open() as file:
            return file.read(size)

    @cached_property
    def codec(self) -> Codec | None:
        head = self.read_head()
        return next((name for magic, name in _CODECS.items() if re.match(magic, head)), None)

    def decompress(self, file: IO[bytes]) -> IO[bytes]:
        """Wrap a stream from `open` in a decompressor, or return it if it is uncompressed."""
        if not (codec := self.codec):
            return file
        if codec == "xz":
            return io.BufferedReader(_XzReader(file), _PIPE_BYTES)
        if codec == "gzip":
            # ISA-L is twice as fast as zlib, but is not built for every processor.
            with suppress(ImportError):
                from isal import igzip

                return igzip.IGzipFile(fileobj=file, mode="rb")  # type: ignore[return-value]
        if codec == "zstd":
            from compression import zstd

            return zstd.open(file)  # type: ignore[return-value]
        # The standard library's bz2 would silently ignore data after the compressed stream.
        import pyarrow as pa

        return io.BufferedReader(pa.input_stream(file, compression=codec), _PIPE_BYTES)

    @contextmanager
    def translate_errors(self, format_name: str = "") -> Iterator[None]:
        """Re-raise any library exception as a `DataError` that names the file and its format."""
        try:
            yield
        except EigenaxisError, MemoryError:
            raise
        except Exception as error:
            if format_name:
                self.require_unchanged()
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise build_file_error(
                self.name,
                f"cannot be read{format_name and ' as ' + format_name}: "
                f"{reason.splitlines()[0].rstrip('.')}.",
            ) from error


class _XzReader(io.RawIOBase):
    """Decompresses concatenated xz streams. Unlike `lzma.open`, it raises on trailing data."""

    def __init__(self, file: IO[bytes]) -> None:
        from lzma import LZMADecompressor

        self._file, self._decompressor = file, LZMADecompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            compressed = b""
            if self._decompressor.eof:
                compressed = self._decompressor.unused_data
                # The format allows null padding after each stream.
                while not (compressed := compressed.lstrip(b"\0")):
                    if not (compressed := self._file.read(_PIPE_BYTES)):
                        return 0
                self._decompressor = type(self._decompressor)()
            elif self._decompressor.needs_input and not (
                compressed := self._file.read(_PIPE_BYTES)
            ):
                raise EOFError("the file ends before the end of its compressed stream")
            if data := self._decompressor.decompress(compressed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)


class PipeSource(ByteSource):
    """A non-seekable stream, spooled to a temporary file so that it can be read repeatedly."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self.name, self.path = name, None
        self.spool = ScratchFile()
        self._stream: IO[bytes] | None = stream
        self._lock = InterruptSafeLock()

    @property
    def size(self) -> int | None:
        return None if self._stream else self.spool.size

    @property
    def known_size(self) -> int:
        return self.spool.size

    def require_unchanged(self) -> None:
        pass

    def fill_spool(self, end: float = float("inf")) -> int:
        """Spool the stream up to at least byte ``end``, and return the size of the spool."""
        with self._lock:
            while self._stream and self.spool.size < end:
                if data := self._stream.read(_PIPE_BYTES):
                    self.spool.append(data)
                else:
                    self._stream = None
        return self.spool.size

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_SpoolReader(self))

    @contextmanager
    def open_mappable(self) -> Iterator[Any]:
        self.fill_spool()
        yield self.spool


class _SpoolReader(io.RawIOBase):
    """A seekable reader of a `PipeSource`, with an independent position."""

    def __init__(self, pipe: PipeSource) -> None:
        self.pipe, self.position = pipe, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            offset += self.position if whence == os.SEEK_CUR else self.pipe.fill_spool()
        self.position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        self.pipe.fill_spool(self.position + len(buffer))
        count = self.pipe.spool.read_into(buffer, self.position)
        self.position += count
        return count


def build_file_error(name: str, *parts: MessagePart) -> DataError:
    """Return an error whose message is the quoted file name, a space, and ``parts``."""
    return DataError(FileName(name), " ", *parts)


def open_byte_source(path: Path | None) -> ByteSource:
    """Return the byte source for a file or a named pipe, or for standard input if None."""
    if path is None:
        return PipeSource("standard input", sys.stdin.buffer)
    byte_source = ByteSource(path)
    if path.is_file():
        return byte_source
    with byte_source.translate_errors():
        pipe = PipeSource(byte_source.name, stream := path.open("rb"))
    weakref.finalize(pipe, stream.close)
    return pipe


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same extension, and rename it to ``path`` on success.

    An existing file is intact until the rename, and its permissions are preserved. Symbolic links
    are followed. A device or a pipe cannot be replaced, so its own path is yielded.
    """
    requested_path = Path(path).expanduser()
    existing_status = requested_path.stat() if requested_path.exists() else None
    if existing_status and stat.S_ISDIR(existing_status.st_mode):
        raise _build_os_error(requested_path, errno.EISDIR)
    if existing_status and not os.access(requested_path, os.W_OK):
        raise _build_os_error(requested_path, errno.EACCES)
    if existing_status and not stat.S_ISREG(existing_status.st_mode):
        yield requested_path
        return

    target = Path(os.path.realpath(requested_path))
    temporary = target.with_name(f".partial-{os.urandom(6).hex()}-{requested_path.name[-32:]}")
    mode = stat.S_IMODE(existing_status.st_mode) if existing_status else 0o666
    try:
        temporary.touch(mode | stat.S_IWUSR, exist_ok=False)
        yield temporary
        # Flush before the rename, so that a crash cannot leave an incomplete file at `path`.
        # Some file systems also report a full disk only here.
        with open(temporary, "ab") as file:
            os.fsync(file.fileno())
        if existing_status:
            temporary.chmod(mode)
        temporary.replace(target)
    except OSError as error:
        if error.errno and str(error.filename) == str(temporary):
            raise _build_os_error(requested_path, error.errno) from None
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and error.filename is None:
            raise _build_os_error(requested_path, error.errno) from None
        raise
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()


def _build_os_error(path: Path, code: int) -> OSError:
    return OSError(code, os.strerror(code), os.fspath(path))


@contextmanager
def track_progress(callback: ProgressCallback) -> Iterator[None]:
    """Call ``callback(description, done_bytes, total_bytes)`` while this thread reads files.

    It is called on this thread, at the start of a pass and after each block. Each pass has a
    distinct description. ``total_bytes`` is None for a pipe.
    """
    token = _progress_callback.set(callback)
    try:
        yield
    finally:
        _progress_callback.reset(token)


def report_progress(description: str, done_bytes: int, total_bytes: int | None) -> None:
    """Call the callback that `track_progress` installed, if any."""
    if callback := _progress_callback.get():
        callback(description, done_bytes, total_bytes)
