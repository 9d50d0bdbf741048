"""SPSS, Stata and SAS files, through pyreadstat: missing codes, value labels and date formats.

These formats store dates and times as numbers, which only the display format identifies.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from eigenaxis.backends.block import Array
from eigenaxis.errors import DataError, Message, format_names, import_extra
from eigenaxis.io.binary.arrow import ArrowTable
from eigenaxis.io.buffers import cast_to_text, to_arrow_numbers, to_arrow_text, to_numpy_dtype
from eigenaxis.io.filesystem import ByteSource
from eigenaxis.io.identifiers import SAMPLE_ROWS
from eigenaxis.io.options import File, make_file_keyword
from eigenaxis.io.roles import ColumnRequest
from eigenaxis.io.table import Chunk, ChunkLoader
from eigenaxis.runtime import limits

_DAY_SECONDS = 86_400
_MIN_DATETIME, _MAX_DATETIME = np.datetime64("0001-01-01", "us"), np.datetime64("9999-12-31", "us")

_SAS_DATETIME = (
    r"DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC|WEEKV)|NLDATM[A-Z]*|[A-Z]{3}DFDT"
    r"|(E|B|IS|ND)8601(D[NTXZ]|LX)"
)
_SAS_DATE = (
    r"DATE|DAY|DOWNAME|MONNAME|MONTH|MONYY|YEAR|YYMON|QTRR?|WEEK(DAY|DAT[EX]|[UVW])|WORDDAT[EX]"
    r"|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYQZ|YYWEEK[UVW]|JULDAY|JULIAN|PDJUL[GI]"
    r"|NLDATE[A-Z]*|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)|(E|B|IS|ND)8601DA|HDATE|HEBDATE"
    r"|MINGUO|J?NENGO[A-Z]*|JDATE[A-Z]+"
)
_SAS_TIME = r"TIME|HHMM|HOUR|MMSS|(E|B|IS|ND)8601(T[MXZ]|LZ)|JTIME[A-Z]+"
_FORMAT_WIDTH = r"\d*\.?\d*"

# A value label that names a nonresponse, after any copy of its code, as in "-9. Refused".
_NONRESPONSE_LABEL = re.compile(
    r"[\W\d]*(refus(ed|al)|do ?n.?t know|dk|n/?a|unknown|missing|inapplicable|prefer not"
    r"|no (answer|response|data)|not (applicable|asked|answered|ascertained|stated|known))\b",
    re.IGNORECASE,
)
# The positive codes that surveys reserve by convention, such as 9, 98, 777 and 9999.
_RESERVED_CODE = re.compile(r"[89]|9+[5-9]|([678])\1+")
# A prefix this long includes the signature, and does not recur by chance.
_SIGNATURE_BYTES = 24


def _convert_to_text(values: Array) -> Any:
    return cast_to_text(to_arrow_numbers(values))


def _convert_to_timedelta(seconds: Array) -> Array:
    # A float64 cannot count centuries in microseconds, so the fraction is converted separately.
    fraction, integer = np.modf(seconds)
    return integer.astype("m8[s]") + np.round(fraction * 1e6).astype("m8[us]")


def _convert_to_datetime(epoch: str, unit_seconds: float, precision: str, values: Array) -> Any:
    origin, seconds = np.datetime64(epoch, "us"), values * unit_seconds
    low, high = (np.array([_MIN_DATETIME, _MAX_DATETIME]) - origin) / np.timedelta64(1, "s")
    if ((seconds < low) | (seconds >= high + _DAY_SECONDS)).any():
        return _convert_to_text(values)  # Python's dates end at year 9999
    times = (origin + _convert_to_timedelta(seconds)).astype(f"M8[{precision}]")
    return pa.array(times, from_pandas=True)


def _convert_to_time(seconds: Array) -> Any:
    """Return times of day, or durations if some are not within one day."""
    durations = pa.array(_convert_to_timedelta(seconds), from_pandas=True)
    is_duration = ((seconds < 0) | (seconds >= _DAY_SECONDS)).any()
    return durations if is_duration else durations.view(pa.time64("us"))


def _convert_to_time_of_day(unit_seconds: float, values: Array) -> Any:
    return _convert_to_time(values % (_DAY_SECONDS / unit_seconds) * unit_seconds)


def _convert_to_period(periods_per_year: int, template: str, values: Array) -> Any:
    """Return Stata's counts of periods since 1960 as text, such as ``2020Q1``."""
    years, periods = np.divmod(np.nan_to_num(values).astype(np.int64), periods_per_year)
    texts = list(map(template.format, years + 1960, periods + 1))
    return pa.array(texts, pa.large_string(), np.isnan(values))


_convert_spss_datetime = partial(_convert_to_datetime, "1582-10-14", 1)
_convert_since_1960 = partial(_convert_to_datetime, "1960-01-01")

# For each program: a pattern for a display format, and its converter. The first match applies.
_DATE_FORMATS: dict[str, dict[str, Callable[[Array], Any]]] = {
    "SPSS": {
        rf"([AEJS]?DATE|QYR|MOYR|WKYR){_FORMAT_WIDTH}": partial(_convert_spss_datetime, "D"),
        rf"(DATETIME|YMDHMS){_FORMAT_WIDTH}": partial(_convert_spss_datetime, "us"),
        rf"[DM]?TIME{_FORMAT_WIDTH}": _convert_to_time,
        rf"(WKDAY|MONTH){_FORMAT_WIDTH}": _convert_to_text,
    },
    "Stata": {
        r"%-?t?d.*": partial(_convert_since_1960, _DAY_SECONDS, "D"),
        r"%-?t[cC][Hh][HhMS:.s_aApm]*": partial(_convert_to_time_of_day, 1e-3),
        r"%-?t[cC].*": partial(_convert_since_1960, 1e-3, "us"),
        r"%-?tw.*": partial(_convert_to_period, 52, "{}w{:02}"),
        r"%-?tm.*": partial(_convert_to_period, 12, "{}-{:02}"),
        r"%-?tq.*": partial(_convert_to_period, 4, "{}Q{}"),
        r"%-?th.*": partial(_convert_to_period, 2, "{}H{}"),
        # Years, generic periods, and business days, whose calendar is in another file.
        r"%-?t[ygb].*": _convert_to_text,
    },
    "SAS": {
        rf"(?i:{_SAS_DATETIME}){_FORMAT_WIDTH}": partial(_convert_since_1960, 1, "us"),
        rf"(?i:{_SAS_DATE}){_FORMAT_WIDTH}": partial(_convert_since_1960, _DAY_SECONDS, "D"),
        rf"(?i:TOD|TIMEAMPM|NLTIMAP|NLTIME){_FORMAT_WIDTH}": partial(_convert_to_time_of_day, 1),
        rf"(?i:{_SAS_TIME}){_FORMAT_WIDTH}": _convert_to_time,
    },
}


def find_date_converter(program: str, display_format: str) -> Callable[[Array], Any] | None:
    """Return the function from stored numbers to Arrow labels, if the format is a date or time."""
    for pattern, converter in _DATE_FORMATS[program].items():
        if re.fullmatch(pattern, display_format):
            return converter
    return None


class StatisticalTable(ArrowTable):
    """A file that is loaded into memory. A variable whose every value has a label is categorical.

    If SPSS marks it as ordinal or scale, as for questionnaire items, its codes are numeric data.
    """

    def __init__(self, format_name: str, reader: str, byte_source: ByteSource, file: File) -> None:
        self.format_name, self.file = format_name, file
        pyreadstat = import_extra("pyreadstat", "stats")
        limits.require_memory(
            40 * byte_source.known_size, f"This {format_name} file", "Save it as a Parquet file."
        )
        with byte_source.translate_errors(f"a {format_name} file"), byte_source.open() as raw:
            # The default leaves the encoding to the file's own declaration.
            encoding = None if file.encoding == File.encoding else file.encoding
            options = {"output_format": "dict", "encoding": encoding}
            # pyreadstat would convert some date formats, and return the others as plain numbers.
            columns, meta = getattr(pyreadstat, reader)(
                byte_source.path or raw, disable_datetime_conversion=True, **options
            )
            if reader == "read_xport":
                _require_single_member(byte_source)
            elif format_name != "SAS":
                byte_source.require_single_table(byte_source.read_head(_SIGNATURE_BYTES), 1)
            self.value_labels = meta.variable_value_labels
            # SAS stores value labels in a separate catalogue file.
            catalogue = byte_source.path and byte_source.path.with_suffix(".sas7bcat")
            if format_name == "SAS" and catalogue and catalogue.exists():
                formats = pyreadstat.read_sas7bcat(catalogue, **options)[1].value_labels
                label_sets = meta.variable_to_label.items()
                self.value_labels = {
                    name: formats[label_set]
                    for name, label_set in label_sets
                    if label_set in formats
                }
            arrays = [pa.array(cells, from_pandas=True) for cells in columns.values()]
        self.batch = pa.record_batch(arrays, list(columns))
        self.load_schema(byte_source, self.batch.schema, len(self.batch))
        self.date_converters = {}
        for index, (name, cells) in enumerate(zip(columns, arrays, strict=True)):
            if index in self.kinds:
                continue
            display_format = meta.original_variable_types[name] or ""
            if converter := find_date_converter(format_name, display_format):
                self.kinds[index], self.date_converters[index] = "label", converter
            elif name in self.value_labels:
                unlabelled = {*cells.unique().to_pylist()} - {None, *self.value_labels[name]}
                if not unlabelled and meta.variable_measure.get(name) not in ("ordinal", "scale"):
                    self.kinds[index] = "value_labelled"

    def read_field_head(self, field: int) -> Any:
        return self.batch.column(field)[:SAMPLE_ROWS]

    def is_empty(self, field: int) -> bool:
        return self.batch.column(field).null_count == len(self.batch)

    def iter_loaders(self, request: ColumnRequest) -> Iterator[ChunkLoader]:
        quantities = {*request.numeric_columns, *request.numeric_labels}
        missing_codes = {index: self._find_missing_codes(index) for index in sorted(quantities)}
        descriptions = [
            f'{code:g} ("{label}") in "{self.get_column_name(index)}"'
            for index, codes in missing_codes.items()
            for code, label in codes.items()
        ]
        if descriptions:
            summary = format_names(descriptions, format_name=str)
            self.notes.append(Message(f"Labelled codes were read as missing values: {summary}."))
        yield ChunkLoader(partial(self._read_chunk, request, missing_codes), 1.0)

    def _find_missing_codes(self, index: int) -> dict[float, str]:
        """Return the labelled values of a quantity that are missing, or raise if one may be."""
        name, column = str(self.get_column_name(index)), self.batch.column(index)
        if name not in self.value_labels or to_numpy_dtype(column.type) is None:
            return {}
        values = set(column.drop_null().unique().to_pylist())
        # Stata's and SAS's own missing values, such as ".a", have letters as codes.
        labels = {
            code: text for code, text in self.value_labels[name].items() if type(code) is not str
        }
        # In an indicator, such as 0 "Consented" and 1 "Refused", the label names an outcome.
        is_indicator = values.union(labels) <= {0, 1}
        nonresponses = {code for code, text in labels.items() if _NONRESPONSE_LABEL.match(text)}
        # Between two responses, as in 1 "No", 2 "Don't know", 3 "Yes", it is a point of the scale.
        responses = labels.keys() - nonresponses
        nonresponses = {code for code in nonresponses if not {code - 1, code + 1} <= responses}
        missing = {
            code: text
            for code, text in labels.items()
            if text.strip() in self.file.na or (code in nonresponses and not is_indicator)
        }
        remaining = {
            code: text
            for code, text in labels.items()
            if code not in missing and f"{code:g}" not in self.file.na
        }
        reserved = _find_reserved_codes(values - (labels.keys() - remaining.keys()), remaining)
        for code in reserved:
            label = labels[code].strip()
            message = Message(
                f'Column "{name}" has the value {code:g}, labelled "{label}", outside the range of '
                "its other values. If that is a missing value, pass ",
                make_file_keyword("na", label),
                ".",
            )
            if name not in self.file.numeric:
                option = make_file_keyword("numeric", [name])
                raise DataError(message, " To fit it, pass ", option, ".")
            self.notes.append(message)
        return {code: text for code, text in missing.items() if code in values}

    def _read_chunk(
        self, request: ColumnRequest, missing_codes: Mapping[int, Collection[float]]
    ) -> Chunk:
        fields = self.field_map.list_required_fields(request)
        arrays = [
            _mask_codes(self.batch.column(index), missing_codes.get(index, ())) for index in fields
        ]
        batch = pa.record_batch(arrays, list(map(str, fields)))
        chunk = self.field_map.build_chunk(request, fields, batch, range(len(self.batch)))
        for position, index in enumerate(request.label_columns):
            if index in request.numeric_labels:
                continue
            if converter := self.date_converters.get(index):
                chunk.labels[position] = converter(np.asarray(chunk.labels[position], np.float64))
            elif value_labels := self.value_labels.get(self.get_column_name(index)):
                codes = chunk.labels[position].to_pylist()
                texts = (_format_category(value_labels, code) for code in codes)
                categories = ["" if text in self.file.na else text for text in texts]
                chunk.labels[position] = to_arrow_text(categories)
        return chunk


def _require_single_member(byte_source: ByteSource) -> None:
    """Check a SAS transport file, which has records of 80 bytes and declares no row count."""
    # The first member's header is the fourth record.
    byte_source.require_single_table(b"HEADER RECORD*******MEMB", 4 * 80)
    if byte_source.known_size % 80:
        raise ValueError("its size is not a multiple of 80 bytes, so it is truncated")


def _find_reserved_codes(values: set[float], labels: Mapping[float, str]) -> list[float]:
    """Return the labelled values that lie outside a variable's scale, where missing codes do.

    The labelled ends of a rating scale, and a top code such as 99 "99 or more", are on the scale.
    """
    max_code = max(labels, default=0)
    is_bipolar = max_code > 0 and -max_code in labels
    scale_start = min([-max_code if is_bipolar else 0, *values.difference(labels)])
    reserved = [code for code in labels if code < scale_start]
    candidates: list[float] = []
    for code, below in pairwise(sorted(values.union(labels), reverse=True)):
        digits = f"{code:.0f}"
        if code not in labels or not _RESERVED_CODE.fullmatch(digits) or digits in labels[code]:
            break
        candidates.append(code)
        if code - below > 1:
            reserved += candidates
    return sorted(values.intersection(reserved))


def _mask_codes(column: Any, codes: Collection[float]) -> Any:
    if not codes:
        return column
    values = np.asarray(column, np.float64)
    return pa.array(np.where(np.isin(values, list(codes)), np.nan, values), from_pandas=True)


def _format_category(value_labels: dict[Any, str], code: Any) -> str:
    return "" if code is None else value_labels.get(code) or str(code).removesuffix(".0")


open_spss = partial(StatisticalTable, "SPSS", "read_sav")
open_stata = partial(StatisticalTable, "Stata", "read_dta")
open_sas = partial(StatisticalTable, "SAS", "read_sas7bdat")
open_sas_transport = partial(StatisticalTable, "SAS", "read_xport")
