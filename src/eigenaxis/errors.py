"""Exception classes, structured messages, and formatters for the values that messages contain."""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Literal, NamedTuple, Self

MAX_MESSAGE_NAMES = 12
"""The default maximum number of names that a message lists."""

# Characters that move the cursor, start an escape code, reverse the text or cannot be encoded.
_CONTROL_CHARACTERS = "[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


class Keyword(NamedTuple):
    """A reference to an option inside a message, formatted separately for each interface.

    ``Keyword("missing", "drop")`` is ``missing="drop"`` in Python, and ``--missing drop`` on the
    command line.
    """

    name: str
    value: object = ...
    """``...`` if the message names only the option."""
    class_name: str = ""
    """The class that takes the keyword in Python, if the function that was called does not."""

    def __str__(self) -> str:
        text = f"{self.name}={'' if self.value is ... else format_literal(self.value)}"
        return f"{self.class_name}(..., {text})" if self.class_name else text


def format_literal(value: object) -> str:
    """Format ``value`` as Python source, with double quotes around a string."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_literal, value))}]"
    return f'"{value}"' if isinstance(value, str) and '"' not in value else repr(value)


def format_cli_option(keyword: Keyword) -> str:
    """Format ``keyword`` as a command-line option with its shell-quoted value."""
    name, value = keyword.name.replace("_", "-"), keyword.value
    flag = "-k" if name in ("n-components", "k") else f"--{name}"
    if value is ... or value is True:
        return flag
    if value is False:
        return f"--no-{name}"
    if isinstance(value, list | tuple):
        # Quote a name that contains a comma, as in a CSV file.
        value = ",".join(f'"{item}"' if "," in str(item) else str(item) for item in value)
    import shlex

    return f"{flag} {'all' if value is None else shlex.quote(str(value))}"


class FileName(NamedTuple):
    """A file's path inside a message, which the HTML report formats without its directories."""

    path: str

    def __str__(self) -> str:
        return f'"{self.path}"'


type MessagePart = str | Keyword | FileName


class Message(str):
    """A string that retains its structured parts. Its value uses Python's option syntax."""

    parts: tuple[MessagePart, ...]

    def __new__(cls, *parts: MessagePart) -> Self:
        message = super().__new__(cls, "".join(map(str, parts)))
        nested = (part.parts if isinstance(part, Message) else (part,) for part in parts)
        message.parts = tuple(part for group in nested for part in group)
        return message

    def render(
        self,
        format_keyword: Callable[[Keyword], str],
        format_file_name: Callable[[FileName], str] = str,
    ) -> str:
        """Return the text with each `Keyword` and `FileName` formatted by the given function."""

        def format_part(part: MessagePart) -> str:
            if isinstance(part, Keyword):
                return format_keyword(part)
            return format_file_name(part) if isinstance(part, FileName) else str(part)

        return "".join(map(format_part, self.parts))


type LocationUnit = Literal["row", "line"]


class RowLocation(NamedTuple):
    """A row's location in the input. It is formatted as in ``"a.csv", line 9 ("setosa")``."""

    number: int
    """1-based in text and workbooks, and 0-based otherwise."""
    unit: LocationUnit = "row"
    file_name: str = ""
    """Empty unless the input has several files."""
    partition: int | None = None
    """The index of the Dask partition to which ``number`` is relative, if it is."""
    detail: str = ""
    """Text that identifies the row, such as its id. It is shown in parentheses."""

    def to_message(self) -> Message:
        file_parts = (FileName(self.file_name), ", ") if self.file_name else ()
        partition = "" if self.partition is None else f"partition {self.partition}, "
        detail = self.detail and f" ({self.detail})"
        return Message(*file_parts, f"{partition}{self.unit} {self.number}{detail}")

    def __str__(self) -> str:
        return str(self.to_message())


class EigenaxisError(Exception):
    """Base class of the errors that a user can correct. The arguments form one `Message`."""

    def __init__(self, *parts: MessagePart) -> None:
        super().__init__(Message(*parts))

    @property
    def message(self) -> Message:
        """The text, with its references to options as `Keyword` parts."""
        return Message(*self.args)


class DataError(EigenaxisError, ValueError):
    """The data cannot be read, or has no principal components."""


class MissingValueError(DataError):
    """The data has a missing value, and the call does not allow missing values."""


class OptionError(EigenaxisError, ValueError):
    """An option's value is invalid, in itself or for this data."""


class TooLargeError(EigenaxisError, MemoryError):
    """The problem exceeds a documented size limit or the available memory."""


class AccuracyError(EigenaxisError, ArithmeticError):
    """No route could meet the accuracy contract."""


class MissingExtraError(EigenaxisError, ImportError):
    """An optional dependency is not installed."""


class CompileError(Exception):
    """A JIT kernel failed to compile. `backends.jit.with_fallback` catches this."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import ``module``, or raise `MissingExtraError` naming the ``extra`` that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'This needs {module}. Install the "{extra}" extra: pip install ".[{extra}]"'
        ) from error


def format_byte_size(byte_count: float) -> str:
    """Format ``byte_count`` in decimal units, such as ``1.5 GB``."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if byte_count < 999.5:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1000
    return f"{byte_count:,.1f} TB"


def pluralize(count: float, singular: str) -> str:
    """Return ``singular`` if ``count`` is 1, and otherwise its regular plural."""
    return singular if count == 1 else f"{singular}s"


def format_count(count: int, singular: str) -> str:
    """Format a count followed by its noun, such as ``1,200 rows``."""
    return f"{count:,} {pluralize(count, singular)}"


def format_names(
    names: Sequence[object],
    max_count: int = MAX_MESSAGE_NAMES,
    format_name: Callable[[object], str] = '"{}"'.format,
) -> str:
    """Join the first ``max_count`` names with commas, and count the remaining ones."""
    return ", ".join(map(format_name, names[:max_count])) + format_omitted(len(names) - max_count)


def format_omitted(omitted_count: int, separator: str = " ") -> str:
    """Return the "and N more" suffix of a truncated list, or "" if ``omitted_count`` is <= 0."""
    return f"{separator}and {omitted_count:,} more" if omitted_count > 0 else ""


def escape_text(text: object, max_length: int | None = None) -> str:
    """Escape terminal control characters in ``text``, after truncating it to ``max_length``."""
    string = str(text)
    if max_length and len(string) > max_length:
        string = f"{string[: max_length - 3]}..."
    if string.isprintable():
        return string
    import re

    return re.sub(_CONTROL_CHARACTERS, lambda match: ascii(match[0])[1:-1], string)
