"""Format detection from a file's first bytes, and the `File` options that each format supports."""

import importlib
import re
from collections.abc import Collection, Sequence
from dataclasses import fields, replace

from eigenaxis.errors import OptionError
from eigenaxis.io.filesystem import ByteSource, build_file_error
from eigenaxis.io.options import File, build_unsupported_error, get_extension, make_file_keyword
from eigenaxis.io.table import FileTable
from eigenaxis.io.text import parse_any_number
from eigenaxis.plugins import load_entry_point

# "na_numbers" denotes the entries of `File.na` that are numbers, and "na" all of them.
_TABLE_OPTIONS = frozenset({"transpose", "numeric", "na_numbers"})
_CONTAINER_OPTIONS = _TABLE_OPTIONS | {"dataset"}
_STATISTICAL_OPTIONS = _TABLE_OPTIONS | {"na", "encoding"}
_LAYOUT_OPTIONS = _TABLE_OPTIONS | {"na", "decimal", "header", "skip", "skip_lines", "keep_lines"}
_TEXT_OPTIONS = _LAYOUT_OPTIONS | {"sep", "quotes", "encoding"}

# Signature pattern -> (reader, supported options). A reader is imported when it is first used.
_READERS = {
    rb"\x93NUMPY": ("binary.npy.open_npy", _TABLE_OPTIONS),
    rb"PK\x03\x04.*\.npy": ("binary.npy.open_npz", _CONTAINER_OPTIONS),
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": ("text.workbook.open_workbook", _LAYOUT_OPTIONS | {"sheet"}),
    rb"PAR1": ("binary.parquet.ParquetTable", _TABLE_OPTIONS),
    rb"ARROW1|\xff\xff\xff\xff": ("binary.arrow.IpcTable", _TABLE_OPTIONS),
    rb"\x89HDF": ("binary.hdf5.open_hdf5", _CONTAINER_OPTIONS),
    rb"MATLAB 5\.0": ("binary.market.open_matlab", _CONTAINER_OPTIONS),
    rb"(?i:%%MatrixMarket)": ("binary.market.open_market", _TABLE_OPTIONS),
    rb"\$FL[23]": ("binary.statistical.open_spss", _STATISTICAL_OPTIONS),
    rb"<stata_dta>|[h-s][\x01\x02]\x01": ("binary.statistical.open_stata", _STATISTICAL_OPTIONS),
    rb"\0{12}\xc2\xea\x81\x60": ("binary.statistical.open_sas", _STATISTICAL_OPTIONS),
    rb"HEADER RECORD\*{7}LIB": ("binary.statistical.open_sas_transport", _STATISTICAL_OPTIONS),
}
# A file with one of these extensions and no signature is damaged, though it may parse as text.
_SIGNATURES = {".mtx": "%%MatrixMarket", ".npy": r"\x93NUMPY"}
_STREAMING_READERS = ("binary.npy.open_npy", "binary.market.open_market")

_CONVERSION_REMEDY = "Save the table as Parquet or CSV."
# Signature pattern -> (format name, remedy), for formats that are recognized but not supported.
_UNSUPPORTED_FORMATS = {
    rb"MATLAB 7\.3": ("a MATLAB 7.3 file", "Save it with save(..., '-v7')."),
    rb"##fileformat=VCF|BCF\x02": ("a VCF file", "Export dosages with plink2 --export A."),
    rb"\x6c\x1b\x01": (
        "a PLINK file under another name",
        "Name it NAME.bed, uncompressed, in the directory of NAME.bim and NAME.fam.",
    ),
    rb"CDF[\x01\x02\x05]": ("a NetCDF file", "Open it with xarray, and pass the array."),
    rb"RD[XAB]\d\n|X\n\0\0\0": ("an R data file", _CONVERSION_REMEDY),
    rb"\x80[\x02-\x05]": ("a Python pickle", _CONVERSION_REMEDY),
    rb"SQLite format 3": ("an SQLite database", _CONVERSION_REMEDY),
    rb"ORC[\0-\x08\x11\n]|Obj\x01": ("an ORC or Avro file", _CONVERSION_REMEDY),
    rb"FEA1": ("a Feather file of version 1", _CONVERSION_REMEDY),
    rb'\s*(?:\{\s*"|\[\s*[{\[])': ("a JSON file", _CONVERSION_REMEDY),
    rb"(?i:\s*<(?:\?xml|!doctype|html|table))": ("an XML or HTML file", _CONVERSION_REMEDY),
    rb"%PDF-": ("a PDF document", _CONVERSION_REMEDY),
    rb"\x89PNG|\xff\xd8\xff|II\*\0|MM\0\*": ("an image", "Load its pixels as an array."),
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar": ("an archive", "Unpack the table first."),
}
_PATTERNS = [*_READERS, *_UNSUPPORTED_FORMATS]
_ANY_FORMAT = b"|".join(b"(%b)" % pattern for pattern in _PATTERNS)


def open_table(
    byte_source: ByteSource, file: File, first_part: FileTable | None = None
) -> FileTable:
    """Detect a file's format and open it. ``first_part`` speeds up text layout detection."""
    if (pattern := _detect_format(byte_source)) is None:
        from eigenaxis.io.text.delimited import open_text

        if byte_source.path and (signature := _SIGNATURES.get(get_extension(byte_source.path))):
            raise build_file_error(
                byte_source.name,
                f"does not start with {signature}. Copy or export it again. "
                "If it is a plain text table, give it the extension .txt.",
            )
        require_supported_options(file, _TEXT_OPTIONS, byte_source.name)
        return open_text(byte_source, file, first_part)
    if pattern in _UNSUPPORTED_FORMATS:
        raise build_unsupported_error(byte_source.name, *_UNSUPPORTED_FORMATS[pattern])
    reader, options = _READERS[pattern]
    require_supported_options(file, options, byte_source.name)
    if byte_source.codec and reader not in _STREAMING_READERS:
        raise build_file_error(
            byte_source.name, "cannot be read while it is compressed. Decompress it first."
        )
    module, _, name = reader.rpartition(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)(byte_source, file)


def detect_supported_options(file: File) -> Collection[str]:
    """Return the options of the format of a file's first part. A pipe may have any format."""
    paths = file.list_paths()
    if not (paths and paths[0].is_file()):
        return vars(file).keys()
    if plugin_options := load_entry_point("file_options", paths[0].suffix.lower()):
        return frozenset(plugin_options)
    if (pattern := _detect_format(ByteSource(paths[0]))) is None:
        return _TEXT_OPTIONS
    return _READERS[pattern][1] if pattern in _READERS else vars(file).keys()


def require_supported_options(file: File, supported: Collection[str], name: object) -> None:
    """Raise if ``file`` sets an option that is not in ``supported``."""
    effective = vars(_reset_unsupported_options(file, supported))
    for option, value in vars(file).items():
        if value != effective[option]:
            if option == "na":
                value = next(entry for entry in value if entry not in effective[option])
            raise OptionError(
                make_file_keyword(option, value),
                f' does not apply to the format of "{name}". Remove it.',
            )


def distribute_options(files: Sequence[File]) -> list[File]:
    """Given files that share one set of flags, keep each flag on the files that support it.

    A flag that none of them supports stays on all, so that opening any of them raises.
    """
    if len(files) < 2 or all(file == File(file.path) for file in files):
        return list(files)
    supported = [detect_supported_options(file) for file in files]
    effective = list(map(_reset_unsupported_options, files, supported))
    defaults = vars(File(""))
    used = {item for file in effective for item in vars(file).items() - defaults.items()}
    return [
        replace(result, **dict(vars(file).items() - used))
        for file, result in zip(files, effective, strict=True)
    ]


def _detect_format(byte_source: ByteSource) -> bytes | None:
    """Return the matching key of `_READERS` or `_UNSUPPORTED_FORMATS`, or None for text."""
    with byte_source.translate_errors(), byte_source.open() as raw:
        match = re.match(_ANY_FORMAT, byte_source.decompress(raw).read(512), re.DOTALL)
    return _PATTERNS[match.lastindex - 1] if match and match.lastindex else None


def _reset_unsupported_options(file: File, supported: Collection[str]) -> File:
    """Return a copy of ``file`` with each option that is not in ``supported`` at its default."""
    defaults = {field.name: field.default for field in fields(File) if field.kw_only}
    if "na_numbers" in supported:
        defaults["na"] = tuple(filter(parse_any_number, file.na))
    return replace(file, **{name: defaults[name] for name in defaults if name not in supported})  # type: ignore[arg-type]
