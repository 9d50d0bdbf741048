"""`File`: a path with reader options, and its expansion to a list of data files."""

import codecs
import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from eigenaxis._typing import DecimalMark, FilePath, LineNumbers, MissingTokens
from eigenaxis.errors import DataError, Keyword, format_names
from eigenaxis.io.filesystem import ByteSource, build_file_error
from eigenaxis.migrations import set_public_module
from eigenaxis.samples import sample
from eigenaxis.validation import (
    allow_choices,
    allow_if,
    allow_integers,
    normalize_fields,
    require_valid_option,
)

STANDARD_INPUT = "-"
_SAMPLE_PREFIX = "sample:"

_SEPARATOR_NAMES = {
    **dict.fromkeys(("tab", "\\t"), "\t"),
    **dict.fromkeys(("space", "whitespace", "\\s+"), " "),
    "comma": ",",
    "semicolon": ";",
}
_COMPRESSED_EXTENSIONS = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_TABLE_EXTENSIONS = {
    *(".csv", ".tsv", ".tab", ".xlsx", ".xls", ".ods"),
    *(".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc"),
    *(".npy", ".npz", ".mtx", ".mat", ".h5", ".hdf5", ".h5ad"),
    *(".sav", ".zsav", ".dta", ".sas7bdat", ".xpt"),
}
# Prose files have these extensions too. If the directory has other tables, the content decides.
_AMBIGUOUS_EXTENSIONS = {".txt", ".dat", ".data", ""}
_NUMBER_CELL = re.compile(rb'(?<![^\s,;|"])[-+]?\.?\d[\d.]*+(?:[eE][-+]?\d+)?(?![^\s,;|"])')
_SNIFFED_BYTES = 1 << 16

# Markers of directory-based formats, whose files cannot be read as the parts of one table.
_STORE_MARKERS = {
    "_delta_log": ("a Delta table", "Its files hold deleted rows too. Load it with deltalake."),
    ".hoodie": ("a Hudi table", "Its files hold deleted rows too. Export it as Parquet."),
    "metadata/*.metadata.json": ("an Iceberg table", "Load it with pyiceberg."),
    **dict.fromkeys(
        ("zarr.json", ".zarray", ".zgroup"),
        ("a zarr store", "Open it with zarr, Dask or anndata, and pass the array."),
    ),
}

_MAX_LINE_RANGE = 1_000_000


class MissingFileError(DataError, FileNotFoundError):
    """A path or pattern matches no data file."""


@set_public_module
@dataclass(frozen=True)
class File:
    r"""A file path with reader options. It is accepted wherever data is.

    Every option except ``transpose`` is needed only if the file itself is ambiguous. An option
    that does not apply to the file's format raises `OptionError`.

    Parameters
    ----------
    path : str or path-like
        A file, a directory of part files, a glob pattern, ``"-"`` for standard input, or a
        built-in table such as ``"sample:iris"``. The file's first bytes determine its format.
    sep : str, optional
        The delimiter: one punctuation mark, or ``"tab"``, ``"space"``, ``"comma"`` or
        ``"semicolon"``. A space matches any sequence of spaces and tabs. Detected by default.
    decimal : {".", ","}, optional
        The decimal mark. The other one may then be the thousands separator. Detected by default.
    na : str, float or iterable of these
        Additional tokens for a missing value. A numeric token, such as ``-999``, is matched by
        value in every format.
    encoding : str
        The encoding of a text, SPSS, Stata, SAS, ``.bim`` or ``.fam`` file.
    skip : int, optional
        The number of lines, or of a sheet's rows, above the table. Detected by default.
    header : bool, optional
        Whether the table starts with a row of column names. Detected by default.
    sheet : str or int, optional
        The name of a workbook's sheet, or its 1-based position. The default is the first visible
        sheet that has numeric data.
    dataset : str, optional
        The dataset in an HDF5 file, the array in an ``.npz`` or MATLAB file, or the layer or path
        in an AnnData file, such as ``"counts"``, ``"raw/X"`` or ``"obsm/X_scvi"``. The default is
        AnnData's ``X``, or the file's only matrix.
    transpose : bool
        Whether the samples are the file's columns.
    skip_lines : int, str or iterable of these
        The 1-based numbers of the lines, or of a sheet's rows, to skip. A string may have ranges,
        as in ``"2,5-7"``.
    keep_lines : int, str or iterable of these
        Likewise, the lines to read as data although they resemble a second header or a total.
    quotes : bool
        Whether a double quote at the start of a cell opens a quoted cell.
    numeric : str or iterable of str
        Columns to fit although they are detected as labels, such as a year.
    chr_set : int or str, optional
        The chromosome set of a ``.bed`` file that is not human, as in plink2: a species such as
        ``"cow"``, or a number of autosomes with any modifiers, such as ``"29 no-xy"``.
    nonfounders : bool
        Whether a ``.bed`` file's allele frequencies come from all samples, not only founders.

    Raises
    ------
    OptionError
        If an option's value is invalid. The file itself is not opened until it is read.

    See Also
    --------
    fit : Fit a model to a file.
    analyze : Also report, in ``Analysis.reading``, how the file was interpreted.

    Examples
    --------
    A file with decimal commas, in which -999 marks a missing value:

    >>> from pathlib import Path
    >>> import eigenaxis as ea
    >>> _ = Path("lab.csv").write_text("mass;pH\n12,5;6,9\n9,8;7,4\n10,1;-999\n8,9;7,1\n")
    >>> model = ea.fit(ea.File("lab.csv", na=-999), missing="drop")
    >>> model.features, model.n_samples
    (('mass', 'pH'), 3)

    Options are stored in a normalized form:

    >>> ea.File("lab.csv", skip_lines="2,5-7").skip_lines
    (2, 5, 6, 7)
    """

    path: FilePath
    _: KW_ONLY
    sep: str | None = None
    decimal: DecimalMark | None = None
    na: Sequence[str] = ()
    encoding: str = "utf-8"
    skip: int | None = None
    header: bool | None = None
    sheet: str | int | None = None
    dataset: str | None = None
    transpose: bool = False
    skip_lines: Sequence[int] = ()
    keep_lines: Sequence[int] = ()
    quotes: bool = True
    numeric: Sequence[str] = ()
    chr_set: int | str | None = None
    nonfounders: bool = False

    if TYPE_CHECKING:
        # The arguments have wider types than the fields, which `__post_init__` normalizes.
        def __init__(
            self,
            path: FilePath,
            *,
            sep: str | None = None,
            decimal: DecimalMark | None = None,
            na: MissingTokens = (),
            encoding: str = "utf-8",
            skip: int | None = None,
            header: bool | None = None,
            sheet: str | int | None = None,
            dataset: str | None = None,
            transpose: bool = False,
            skip_lines: LineNumbers = (),
            keep_lines: LineNumbers = (),
            quotes: bool = True,
            numeric: str | Iterable[str] = (),
            chr_set: int | str | None = None,
            nonfounders: bool = False,
        ) -> None: ...

    def __post_init__(self) -> None:
        normalize_fields(self, _CONSTRAINTS)
        na = [self.na] if isinstance(self.na, str | int | float) else self.na
        normalized = {
            "path": os.fsdecode(self.path),
            "na": tuple(str(token).strip() for token in na),
            "skip_lines": _parse_line_numbers("skip_lines", self.skip_lines),
            "keep_lines": _parse_line_numbers("keep_lines", self.keep_lines),
            "numeric": (self.numeric,) if isinstance(self.numeric, str) else tuple(self.numeric),
        }
        for name, value in normalized.items():
            object.__setattr__(self, name, value)

    def list_paths(self) -> list[Path]:
        """Return the data files that ``path`` denotes.

        Returns
        -------
        list of pathlib.Path
            In natural order, ``part2`` before ``part10``. It is empty for standard input.

        Raises
        ------
        FileNotFoundError
            If ``path`` matches no data file.
        """
        return scan_paths(self)[0]


def scan_paths(file: File) -> tuple[list[Path], list[Path]]:
    """Return `File.list_paths`, and the files in the scanned directories that are not data."""
    if file.path == STANDARD_INPUT:
        return [], []
    path = os.fspath(file.path)
    if not os.path.lexists(path):
        if path.startswith(_SAMPLE_PREFIX):
            return [sample(path.removeprefix(_SAMPLE_PREFIX))], []  # type: ignore[arg-type]
        path = os.path.expanduser(path)
    matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
    if not matches:
        raise MissingFileError(f'There is no file "{file.path}".')
    data_paths: set[Path] = set()
    skipped: set[Path] = set()
    for directory in {Path(match).parent for match in matches if match != path}:
        _require_no_store(directory)
    for match in map(Path, matches):
        parts, other_paths = _scan_directory(match) if match.is_dir() else ([match], set())
        data_paths.update(parts)
        skipped.update(other_paths)
    if not data_paths:
        raise MissingFileError(f'The directory "{file.path}" contains no data files.')
    for part in data_paths:
        if part.suffix.lower() in _COMPRESSED_EXTENSIONS and part.with_suffix("") in data_paths:
            raise DataError(
                f'"{file.path}" includes "{part.stem}" and its compressed copy "{part.name}", '
                "so their rows would count twice. Move one of them elsewhere."
            )
    sort_naturally = partial(sorted, key=_to_natural_sort_key)
    return sort_naturally(data_paths), sort_naturally(skipped - data_paths)


def get_extension(path: Path) -> str:
    """Return the lower-case extension, ignoring a compression suffix such as ``.gz``."""
    is_compressed = path.suffix.lower() in _COMPRESSED_EXTENSIONS
    return (path.with_suffix("") if is_compressed else path).suffix.lower()


def find_tenx_sidecars(matrix: Path) -> tuple[Path, Path] | None:
    """Return the paths of Cell Ranger's barcodes and features for a matrix, if both exist."""
    prefix, separator, _ = matrix.name.partition("matrix.mtx")

    def find_sidecar(*stems: str) -> Path | None:
        names = (f"{prefix}{stem}.tsv{extension}" for stem in stems for extension in (".gz", ""))
        return next(filter(Path.is_file, map(matrix.with_name, names)), None)

    barcodes = find_sidecar("barcodes") if separator else None
    features = find_sidecar("features", "genes") if barcodes else None
    return (barcodes, features) if barcodes and features else None


def make_file_keyword(name: str, value: object = ...) -> Keyword:
    """Return a reference to an option of `File`, for use in a `Message`."""
    return Keyword(name, value, class_name="File")


def build_unsupported_error(name: str, format_name: str, remedy: str) -> DataError:
    return build_file_error(name, f"is {format_name}, which eigenaxis does not read. {remedy}")


def _is_separator(sep: object) -> bool:
    return isinstance(sep, str) and bool(
        sep in _SEPARATOR_NAMES or re.fullmatch(r"[\t\x01\x1f !#-/:-@\[-`{-~]", sep)
    )


def _is_text_encoding(encoding: str) -> bool:
    try:
        "".encode(encoding)
    except LookupError, TypeError, UnicodeError:
        return False
    return True


_CONSTRAINTS = {
    "sep": allow_if(
        'one punctuation mark, "tab" or "space"',
        _is_separator,
        lambda sep: _SEPARATOR_NAMES.get(sep, sep),
    ),
    "decimal": allow_choices(DecimalMark),
    "skip": allow_integers(0),
    "encoding": allow_if(
        "the name of a text encoding, such as cp1252 or utf-16",
        _is_text_encoding,
        lambda encoding: codecs.lookup(encoding).name,
    ),
}


def _parse_line_numbers(name: str, value: object) -> tuple[int, ...]:
    """Return the sorted line numbers in an integer, a string such as "2,5-7", or an iterable."""
    lines: set[int] = set()
    for item in value if isinstance(value, Iterable) and not isinstance(value, str) else [value]:
        for line_range in str(item).split(","):
            match = re.fullmatch(r" *([1-9][0-9]*)(?:-([0-9]+))? *", line_range)
            first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
            is_valid = 0 <= last - first < _MAX_LINE_RANGE
            require_valid_option(is_valid, name, value, "line numbers >= 1, such as 2,5-7")
            lines.update(range(first, last + 1))
    return tuple(sorted(lines))


def _require_no_store(directory: Path) -> None:
    """Raise if ``directory`` belongs to a format in `_STORE_MARKERS`."""
    # A glob pattern may match inside key=value partitions, whose marker is in an ancestor.
    while "=" in directory.name:
        directory = directory.parent
    for marker, error_arguments in _STORE_MARKERS.items():
        if any(directory.glob(marker)):
            raise build_unsupported_error(str(directory), *error_arguments)


def _to_natural_sort_key(path: Path) -> tuple[list[str | int], Path]:
    tokens = re.split(r"([0-9]+)", str(path))
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], path


def _walk_directory(directory: Path) -> Iterator[Path]:
    """Yield the files under ``directory`` recursively, except hidden files and READMEs."""
    _require_no_store(directory)
    for path in directory.iterdir():
        # Spark, Dask and Excel leave markers, checksums and locks with such names.
        if not path.name.startswith((".", "_", "~$")) and path.stem.upper() != "README":
            yield from _walk_directory(path) if path.is_dir() else [path]


def _scan_directory(directory: Path) -> tuple[list[Path], set[Path]]:
    """Return the parts of the table in a directory, and the files that are not read."""
    files = sorted(_walk_directory(directory), key=_to_natural_sort_key)
    extensions = {path: get_extension(path) for path in files}
    matrices = [path for path in files if path.parent == directory and extensions[path] == ".mtx"]
    if sidecars := {path: names for path in matrices if (names := find_tenx_sidecars(path))}:
        return list(sidecars), set(files).difference(sidecars, *sidecars.values())
    has_tables = not _TABLE_EXTENSIONS.isdisjoint(extensions.values())
    parts = [
        path
        for path, extension in extensions.items()
        if extension in _TABLE_EXTENSIONS
        or (extension in _AMBIGUOUS_EXTENSIONS and (not has_tables or _has_table_content(path)))
    ]
    examples = {extensions[path]: path.relative_to(directory) for path in reversed(parts)}
    if len(examples) > 1:
        extension = min(examples.keys() & _TABLE_EXTENSIONS or examples.keys() - {""})
        raise DataError(
            f'The directory "{directory}" has data files with different extensions, such as '
            f"{format_names(sorted(examples.values()))}. List the files to fit, or select them "
            f'with a pattern such as "{directory / f"*{extension}"}".'
        )
    return parts, set(files).difference(parts)


def _has_table_content(path: Path) -> bool:
    """Return whether a file is binary, or has a number in at least two and most of its lines."""
    byte_source = ByteSource(path)
    with byte_source.translate_errors(), byte_source.open() as raw:
        head = byte_source.decompress(raw).read(_SNIFFED_BYTES)
    lines = list(filter(bytes.strip, head.splitlines()))
    numeric_line_count = sum(1 for line in lines if _NUMBER_CELL.search(line))
    return b"\0" in head or numeric_line_count > max(len(lines) / 2, 1)
