"""Declarative validation of options: constraints that combine with ``|``, and one error format."""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cache
from numbers import Integral, Real
from typing import Any, NamedTuple

from eigenaxis._typing import get_choices
from eigenaxis.errors import Keyword, OptionError, format_literal


class _Alternative(NamedTuple):
    description: str
    predicate: Callable[[Any], object]
    convert: Callable[[Any], Any] | None


class Constraint:
    """The values that an option accepts. ``left | right`` accepts those of either operand."""

    def __init__(self, *alternatives: _Alternative) -> None:
        self.alternatives = alternatives

    def __or__(self, other: Constraint) -> Constraint:
        return Constraint(*self.alternatives, *other.alternatives)

    def __str__(self) -> str:
        *others, last = (item.description for item in self.alternatives if item.description)
        return f"{', '.join(others)} or {last}" if others else last


def allow_if(
    description: str,
    predicate: Callable[[Any], object],
    convert: Callable[[Any], Any] | None = None,
) -> Constraint:
    """Allow the values that satisfy ``predicate``, and normalize them with ``convert``.

    ``description`` follows "must be" in the error message, which omits it if it is empty.
    """
    return Constraint(_Alternative(description, predicate, convert))


def allow_choices(alias: object) -> Constraint:
    """Allow the string literals of a `typing.Literal`, or of an alias that contains some."""
    return Constraint(*map(_match_string, get_choices(alias)))


def _match_string(choice: str) -> _Alternative:
    return _Alternative(
        format_literal(choice), lambda value: isinstance(value, str) and value == choice, None
    )


def allow_integers(min_value: int, max_value: float = math.inf) -> Constraint:
    """Allow the integers in [``min_value``, ``max_value``], converted to `int`."""
    bounds = f">= {min_value}" if max_value == math.inf else f"from {min_value} to {max_value:,}"
    return allow_if(
        f"an integer {bounds}",
        lambda value: (
            (type(value) is int or _is_integer(value)) and min_value <= value <= max_value
        ),
        int,
    )


def allow_reals(description: str, predicate: Callable[[Any], bool]) -> Constraint:
    """Allow the real numbers that satisfy ``predicate``, converted to `float`."""
    return allow_if(description, lambda value: _is_real(value) and predicate(value), float)


def _is_boolean(value: object) -> bool:
    # NumPy's boolean type has this name too, and `File` must be usable without importing NumPy.
    return type(value).__name__ == "bool"


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and type(value) is not bool


def _is_real(value: object) -> bool:
    # The exact types are tested first, because a test against an abstract class is much slower.
    return type(value) in (float, int) or (isinstance(value, Real) and type(value) is not bool)


NONE = allow_if("None", lambda value: value is None)
BOOLEAN = Constraint(
    _Alternative("True", lambda value: _is_boolean(value) and value, bool),
    _Alternative("False", lambda value: _is_boolean(value) and not value, bool),
)
FLAG = BOOLEAN | allow_if("", lambda value: isinstance(value, Integral) and value in (0, 1), bool)
"""A boolean, or the integer 0 or 1."""
POSITIVE_INTEGER = allow_integers(1)
FINITE = allow_reals("finite", math.isfinite)
NON_NEGATIVE = allow_reals("finite and >= 0", lambda value: 0 <= value < math.inf)
PROBABILITY = allow_reals("a probability between 0 and 1", lambda value: 0 < value < 1)


def validate_option(
    name: str, value: Any, constraint: Constraint, error_type: type[OptionError] = OptionError
) -> Any:
    """Return the normalized ``value`` of the option ``name``, or raise ``error_type``."""
    for _, predicate, convert in constraint.alternatives:
        if predicate(value):
            return convert(value) if convert else value
    raise _build_error(name, value, str(constraint), error_type)


def validate_attributes(
    owner: object,
    constraints: Mapping[str, Constraint],
    error_type: type[OptionError] = OptionError,
) -> None:
    """Raise ``error_type`` for the first attribute of ``owner`` that violates its constraint."""
    for name, constraint in constraints.items():
        validate_option(name, getattr(owner, name), constraint, error_type)


def normalize_fields(owner: Any, constraints: Mapping[str, Constraint]) -> None:
    """Validate the fields of a frozen dataclass, and replace them with their normalized values.

    A field that holds its default value is valid, whether or not its constraint allows that value.
    """
    values = vars(owner)
    for name, default in _list_field_defaults(owner.__class__):
        if values[name] is not default and name in constraints:
            values[name] = validate_option(name, values[name], constraints[name])


@cache
def _list_field_defaults(dataclass_type: Any) -> list[tuple[str, object]]:
    return [(field.name, field.default) for field in fields(dataclass_type)]


def require_valid_option(is_valid: bool, name: str, value: object, expected: str) -> None:
    """Raise `OptionError` unless ``is_valid``, for a condition that depends on other values."""
    if not is_valid:
        raise _build_error(name, value, expected, OptionError)


class _OptionName(Keyword):
    """The subject of a message: a name in backticks in Python, a flag on the command line."""

    def __str__(self) -> str:
        return f"`{self.name}`"


def _build_error(
    name: str, value: object, expected: str, error_type: type[OptionError]
) -> OptionError:
    return error_type(_OptionName(name), f" must be {expected}, got {format_literal(value)}.")
