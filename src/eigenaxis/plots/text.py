"""Label formatting for matplotlib: sanitizing, shortening, literal rendering and font fallback."""

import functools
import itertools
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from matplotlib import font_manager, rcParams

# Control characters, surrogates and non-characters are not allowed in SVG, and the
# bidirectional overrides would reorder whatever follows a label.
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]+")
# Default maximum display width of a label. East Asian wide characters count as 2.
MAX_LABEL_WIDTH = 26


def sanitize_label(label: object) -> str:
    """Return ``str(label)`` with each run of unprintable characters replaced by one space."""
    return _UNPRINTABLE.sub(" ", str(label))


def shorten_label(label: object, max_width: int = MAX_LABEL_WIDTH) -> str:
    """Elide the middle of a label to fit ``max_width``. Names often differ only in their suffix."""
    text = sanitize_label(label)
    if len(text) <= max_width and (
        text.isascii() or _count_fitting_characters(text, max_width) == len(text)
    ):
        return text
    head = _count_fitting_characters(text, max_width - max_width // 3 - 1)
    tail = _count_fitting_characters(reversed(text), max_width // 3)
    return f"{text[:head]}…{text[len(text) - tail :]}"


def shorten_labels(labels: Iterable[object], max_width: int = MAX_LABEL_WIDTH) -> list[str]:
    """Shorten labels as `shorten_label` does, keeping distinct labels distinct."""
    texts = list(map(sanitize_label, labels))
    shortened: dict[str, str] = {}
    for short_text, colliding in _group_by_shortened(texts, max_width).items():
        shortened |= (
            {colliding[0]: short_text}
            if len(colliding) == 1
            else _shorten_colliding(colliding, max_width)
        )
    # Labels that still collide get a numeric suffix.
    texts_by_shortened: dict[str, list[str]] = defaultdict(list)
    for text, short_text in shortened.items():
        texts_by_shortened[short_text].append(text)
    for short_text, duplicates in texts_by_shortened.items():
        if len(duplicates) > 1:
            stem = shorten_label(short_text, max_width - len(str(len(duplicates))) - 3)
            shortened |= {text: f"{stem} ({index + 1})" for index, text in enumerate(duplicates)}
    return [shortened[text] for text in texts]


def _group_by_shortened(texts: Iterable[str], max_width: int) -> dict[str, list[str]]:
    """Group the distinct ``texts`` by their `shorten_label` result."""
    groups = defaultdict(list)
    for text in dict.fromkeys(texts):
        groups[shorten_label(text, max_width)].append(text)
    return groups


def _shorten_colliding(texts: list[str], max_width: int) -> dict[str, str]:
    """Map colliding ``texts`` to part of their common prefix plus their differing substring."""
    prefix_length = _measure_common_prefix(texts, max_width // 4)
    suffix_length = _measure_common_prefix(
        [text[prefix_length:][::-1] for text in texts], max_width // 4
    )
    middles = [text[prefix_length : len(text) - suffix_length] for text in texts]
    tail, middle_width = "…" if suffix_length else "", max_width - max_width // 4 - 2
    short_middles = (
        shorten_labels(middles, middle_width)
        if prefix_length + suffix_length
        else [shorten_label(middle, middle_width) for middle in middles]
    )
    max_middle_width = max(sum(map(_get_display_width, middle)) for middle in short_middles)
    head = texts[0][
        : min(prefix_length, _count_fitting_characters(texts[0], max_width - max_middle_width - 2))
    ]
    if len(head) < prefix_length:
        head = f"{head.rpartition(' ')[0] or head}…"
    return {text: head + middle + tail for text, middle in zip(texts, short_middles, strict=True)}


def _measure_common_prefix(texts: list[str], max_backtrack: int) -> int:
    """Return the length of the common prefix of ``texts``.

    A trailing partial word is excluded if it has at most ``max_backtrack`` characters.
    """
    first, last = min(texts), max(texts)
    prefix = first[: sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, first, last)))]
    partial_word_length = sum(1 for _ in itertools.takewhile(str.isalnum, reversed(prefix)))
    return len(prefix) - (partial_word_length if partial_word_length <= max_backtrack else 0)


def _get_display_width(character: str) -> int:
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _count_fitting_characters(characters: Iterable[str], max_width: int) -> int:
    """Return how many leading ``characters`` fit in the display width ``max_width``."""
    widths = itertools.accumulate(map(_get_display_width, characters))
    return sum(1 for _ in itertools.takewhile(max_width.__ge__, widths))


def build_literal_properties(*texts: str) -> dict[str, Any]:
    """Return `Text` properties that disable math parsing and add fallback fonts for ``texts``."""
    families = list(rcParams["font.family"])
    characters = {character for text in texts if not text.isascii() for character in text}
    if characters:
        default_font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
        missing = (
            character for character in characters if not default_font.get_char_index(ord(character))
        )
        families += sorted(set(filter(None, map(_find_font_family, missing))))
    return {"parse_math": False, "usetex": False, "fontfamily": families}


@functools.cache
def _find_font_family(character: str) -> str | None:
    return next(
        (name for name, path in _list_regular_fonts() if ord(character) in _load_code_points(path)),
        None,
    )


@functools.cache
def _list_regular_fonts() -> list[tuple[str, str]]:
    """Return (family, path) for each installed regular font, sans-serif families first."""
    files = {
        font.name: font.fname
        for font in font_manager.fontManager.ttflist
        # The Last Resort font covers every code point, but only with placeholder glyphs.
        if font.style == "normal" and font.weight == 400 and "Resort" not in font.name
    }
    return sorted(files.items(), key=lambda item: ("Sans" not in item[0], item[0]))


@functools.cache
def _load_code_points(path: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(path).get_charmap())


def format_percent(ratio: float) -> str:
    """Format ``ratio`` as a percentage, without rounding a proper fraction to 0% or 100%."""
    if 1e-12 < ratio < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= ratio < 1 - 1e-12 else f"{abs(ratio):.1%}".replace("100.0", "100")


def format_component_title(name: str, ratio: float, separator: str = " ") -> str:
    """Return a component's name, followed by its variance ratio unless that is NaN."""
    return name if math.isnan(ratio) else f"{name}{separator}({format_percent(ratio)})"
