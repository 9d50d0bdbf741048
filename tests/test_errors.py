"""The formatters that error messages share."""

import pytest

from eigenaxis.errors import escape_text, format_names


@pytest.mark.parametrize(
    ("count", "expected"),
    [(0, ""), (2, '"0", "1"'), (3, '"0", "1" and 1 more'), (1202, '"0", "1" and 1,200 more')],
)
def test_names_beyond_max_count_are_counted(count, expected):
    assert format_names(range(count), max_count=2) == expected


def test_terminal_control_characters_are_escaped():
    assert escape_text("\x1b[2J\n\u202e\ud800") == r"\x1b[2J\n\u202e\ud800"


def test_joiners_and_non_breaking_spaces_are_not_escaped():
    assert escape_text("東\u200c\xa0é") == "東\u200c\xa0é"


def test_text_is_truncated_before_it_is_escaped():
    assert escape_text("\nabcdefg", max_length=6) == r"\nab..."
