"""Detection of numeric columns that are not measurements: ids, row counters and calendar fields.

A name such as ``patient_id`` or ``year`` is sufficient. An ambiguous name, such as ``school``, also
needs supporting values. For any other name that does not denote a quantity, the values alone
decide: assigned numbers are dense and have uniform frequencies, and measurements do not.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import Any, Literal

SAMPLE_ROWS = 1000
"""The number of leading rows that are tested for integer or distinct values."""

_MIN_YEAR, _MAX_YEAR = 1600, 2100
ID_START_VALUES = frozenset([1, *range(_MIN_YEAR, _MAX_YEAR + 1)])
"""First values for which a column is tested as an identifier, even if its name is unknown."""

_PEOPLE = "subj(?:ect)?|patient|participant|respondent"
# Entities that a study may number.
_STUDY_UNITS = (
    f"(?:{_PEOPLE}|person|individual|case|sample|specimen|record|obs(?:ervation)?|row|household"
    "|family|firm|store|school|student|pupil|customer|user|account|order|item|product|animal|tree"
    "|plot|site|station|run|trial|batch|lot|block|group|replicate|cluster|strat(?:a|um)|series"
    "|study|exp(?:t|eriment)|state|county|country|district|municipality|city|town|region|gene)"
)
_NUMBER = "(?:no|nr|num|number|code|key)"

# The patterns match the result of `_normalize_name`.
_ID = (
    rf"(?:.* )?(?:id(?: .*)?|uid|identifier)|(?:{_STUDY_UNITS}|p|hh|pat) ?id"
    rf"|(?:id|{_STUDY_UNITS}) ?{_NUMBER}|.* code|row ?names?|(?:zip|post)code|zip|fips|seqn|serial"
)
_NAME_PATTERNS = {
    "id": _ID,
    "index": r"unnamed \d+(?: \d+)*|index|idx|(?:index )?level 0",
    "counter": r"x(?: 1)?|v1|column ?1|number|seq|#",
    "probable_id": rf"{_PEOPLE}|.*(?:code|fips?)",
    # English words such as acid, lipid and paid end in "id" too.
    "study_unit": rf"{_STUDY_UNITS}|.*(?:no|nr|num)|.*[^abkou]id(?<!acid)(?<!lipid)",
    "time": "t|time",
    "year": "(?:(?:fiscal|calendar|survey|study|crop|model|census) )?(?:year|yr|yyyy)"
    "|jahr|ann[eé]e|a[nñ]n?o",
    "date": "(?:.* )?(?:date|datetime|timestamp)|date .*|datum|fecha",
}
_ANY_NAME_PATTERN = "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _NAME_PATTERNS.items())
_CALENDAR_PERIODS = {"month": 12, "quarter": 4, "qtr": 4, "week": 53, "weekday": 7, "day": 31}
_CALENDAR_PERIODS |= {"day of week": 7, "day of month": 31, "day of year": 366}

# Names of quantities by which a table may be sorted. A plural name is taken to be a count.
_QUANTITY = (
    r".{1,2}|.*(?:\d|s)|.*\b(?:age|time|dose|size|count|score|level|grade|rank|seed|rating|quality"
    r"|temp\w*|weight|mass|height|length|width|depth|dist|distance|birth\w*|born)\b.*"
)
# With fewer distinct values, a sorted ordinal scale is as likely as a numbering.
_MIN_GROUPS, _MIN_ROWS = 8, 10
# An experimental factor rarely has this many settings.
_MIN_KEY_GROUPS = 20


def is_id_name(name: object) -> bool:
    return bool(re.fullmatch(_ID, _normalize_name(name)))


def is_row_label_heading(name: str) -> bool:
    """Return whether ``name`` is a typical heading of a column of row labels, as ``sample`` is."""
    pattern = rf"{_STUDY_UNITS}|name|label|id|.* (?:id|name)|date|year"
    return bool(re.fullmatch(pattern, _normalize_name(name)))


def detect_identifier_kind(
    name: object,
    read_sample: Callable[[], Sequence[Any]],
    has_id_start: Callable[[], bool],
    is_first_numeric: bool,
    is_leading: bool,
) -> Literal["id", "counter", "calendar"] | None:
    """Return the kind of a numeric column that is an identifier, or None for a measurement.

    ``read_sample`` returns the leading values, and ``has_id_start`` whether the first is in
    `ID_START_VALUES`; each is called only if needed. The thresholds are lower for the first numeric
    column, and lower again if only index, counter or calendar columns precede it (``is_leading``).
    """
    normalized_name = _normalize_name(name)
    match = re.fullmatch(_ANY_NAME_PATTERN, normalized_name)
    kind = match and match.lastgroup
    has_known_name = kind or normalized_name in _CALENDAR_PERIODS
    if not has_known_name and (
        re.fullmatch(_QUANTITY, normalized_name) or not (is_leading or has_id_start())
    ):
        return None
    values = [cell for cell in read_sample() if cell is not None and cell == cell]
    if not values:
        return None
    distinct_count, is_integer = len(set(values)), not any(value % 1 for value in values)
    if _is_calendar(kind, normalized_name, values, is_integer):
        return "calendar"
    if not is_integer:
        return "id" if normalized_name == "id" and distinct_count == len(values) else None

    steps = {current - previous for previous, current in pairwise(values)}
    has_index_name = kind == "index" or normalized_name in ("rownames", "row names")
    if has_index_name and distinct_count == len(values):
        return "counter"
    # R names its row numbers "X", but a lower-case "x" is more often a variable.
    if kind == "counter":
        return "counter" if steps == {1} and values[0] in (0, 1) and name != "x" else None
    if kind == "time":
        is_counter = steps == {1} and _is_counting_sequence(values, is_first_numeric=False)
        return "counter" if is_counter else None

    segment_count = len(list(groupby(values)))
    # Grouped: each value forms one contiguous segment, or there are many values and most rows
    # repeat the previous one.
    is_grouped = (
        min(values) > 0
        and 2 * segment_count <= len(values)
        and (segment_count == distinct_count or distinct_count > _MIN_KEY_GROUPS)
    )
    is_sorted = min(values) > 0 and min(steps, default=0) >= 0
    values_support_kind = {
        "id": {*values} != {0, 1} or -1 not in steps,
        "probable_id": distinct_count > 2 or is_grouped,
        "study_unit": distinct_count > 2 and (is_grouped or is_sorted),
    }
    if values_support_kind.get(kind or "") or _is_counting_sequence(values, is_first_numeric):
        return "id"
    return "id" if is_leading and _is_key(values) else None


def _normalize_name(name: object) -> str:
    """Return a name in lower case, split into words that are separated by single spaces."""
    return re.sub(r"[^\w#]+|_+|(?<=[a-z])(?=[A-Z])", " ", str(name)).strip().lower()


def _is_calendar(
    kind: str | None, normalized_name: str, values: Sequence[Any], is_integer: bool
) -> bool:
    """Return whether a column holds years, dates or a periodic field such as the month."""
    low, high, distinct_count = min(values), max(values), len(set(values))
    if kind in ("year", "date") and not is_integer:
        return 1000 < low <= high < 3000  # such as 1947.25
    if kind == "year" or (kind == "date" and low >= 10_000):
        return True
    if is_integer and 1 <= low <= high <= _CALENDAR_PERIODS.get(normalized_name, 0):
        # Elapsed times, unlike calendar fields, are sparse or have a mode where a study ends.
        mode_count = Counter(values).most_common(1)[0][1]
        return high <= low + 2 * distinct_count and (
            distinct_count <= 4 or 2 * mode_count <= len(values)
        )
    if distinct_count < _MIN_GROUPS or not _MIN_YEAR <= low <= high <= _MAX_YEAR:
        return False
    # Without a calendar name, years must have regular spacing and uniform frequencies.
    spacings = _compute_spacings(values)
    step = sorted(spacings)[len(spacings) // 2]
    regular_count = sum(abs(spacing - step) <= 0.02 * step for spacing in spacings)
    return step <= 10 and 4 * regular_count >= 3 * len(spacings) and _is_balanced(values)


def _is_balanced(values: Sequence[Any]) -> bool:
    """Return whether at least 3/4 of the distinct values have the same frequency."""
    counts = Counter(values).values()
    return 4 * Counter(counts).most_common(1)[0][1] >= 3 * len(counts)


def _compute_spacings(values: Sequence[Any]) -> list[Any]:
    return [current - previous for previous, current in pairwise(sorted(set(values)))]


def _is_counting_sequence(values: Sequence[Any], is_first_numeric: bool) -> bool:
    """Return whether values count 1, 2, 3, ..., allowing consecutive repeats and restarts at 1."""
    max_value = max(values)
    min_period = (
        _MIN_GROUPS if 2 * max_value <= len(values) else _MIN_ROWS * (1 if is_first_numeric else 3)
    )
    is_successor = (
        current in (previous, previous % max_value + 1) for previous, current in pairwise(values)
    )
    return values[0] == 1 and max_value >= min_period and all(is_successor)


def _is_key(values: Sequence[Any]) -> bool:
    """Return whether values number rows or contiguous groups, with any start and with omissions."""
    spacings, distinct_count = _compute_spacings(values), len(set(values))
    if min(values) <= 0 or len(list(groupby(values))) > distinct_count or not _is_balanced(values):
        return False
    if distinct_count == len(values):
        # Measurements this dense would have ties. Ranks have no ties, but omit no value.
        is_ranking = max(values) == distinct_count
        return 3 * _MIN_ROWS <= distinct_count <= 2 * spacings.count(1) and not is_ranking
    if 2 * distinct_count > len(values):
        return False
    # The settings of an experimental factor are few, or are multiples of a common step.
    return max(values) == distinct_count > 4 or (
        distinct_count >= _MIN_KEY_GROUPS and math.gcd(*map(int, spacings)) == 1
    )
