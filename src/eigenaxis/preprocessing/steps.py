"""The steps of ``preprocess=``: their formulas, their domains, and their string syntax."""

import math
from abc import ABC, abstractmethod
from dataclasses import astuple, dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from eigenaxis._typing import PreprocessOption
from eigenaxis.backends.block import Array, NativeArray
from eigenaxis.errors import Keyword, OptionError
from eigenaxis.validation import require_valid_option

# Output columns per banded product of a derivative. More multiply zeros, and fewer add calls.
_TILE_COLUMNS = 64


@dataclass(frozen=True)
class Step(ABC):
    """A map from a row to a row of the same length. Its fields are its parameters."""

    name: ClassVar[str]
    usage: ClassVar[str]
    preserves_sparsity: ClassVar[bool] = False
    needs_complete_rows: ClassVar[bool] = False
    """Whether the result for an element depends on the other elements of its row."""
    domain_message: ClassVar[str] = "finite numbers."
    """The step's domain and a remedy. In an error message it follows the word "needs"."""
    row_error_message: ClassVar[str] = "is too large to square or add up"
    """The reason why a row whose elements are all valid has no finite result."""

    @abstractmethod
    def __call__(self, ops: Any, values: NativeArray, column_count: int) -> NativeArray:
        """Apply the formula, with the dense, sparse or graph operations ``ops`` of `pipeline`."""

    def find_invalid(self, values: NativeArray) -> NativeArray | None:
        """Return a mask of the non-missing values outside the domain, or None if unrestricted."""
        return None

    def is_valid(self) -> bool:
        """Return whether the parameters are within their allowed ranges."""
        return True

    def __str__(self) -> str:
        values = [repr(value).removesuffix(".0") for value in astuple(self) if value]
        return f"{self.name}={':'.join(values)}" if values else self.name


@dataclass(frozen=True)
class Normalize(Step):
    """Scale each row to sum to ``total``, by default the median total of the training rows."""

    total: float | None = None

    name, usage = "normalize", "normalize, or normalize=TOTAL with a positive total"
    preserves_sparsity = needs_complete_rows = True
    domain_message = "counts or amounts, which are not negative. Give it the raw values."
    row_error_message = "adds up to 0"

    def __call__(self, ops: Any, values: NativeArray, column_count: int) -> NativeArray:
        return values / ops.sum_rows(values) * self.total

    def find_invalid(self, values: NativeArray) -> NativeArray:
        return values < 0

    def is_valid(self) -> bool:
        return self.total is None or 0 < self.total < math.inf


@dataclass(frozen=True)
class Hellinger(Step):
    """The square root of each element divided by its row sum (Legendre and Gallagher, 2001)."""

    name = usage = "hellinger"
    preserves_sparsity = needs_complete_rows = True
    domain_message, row_error_message = Normalize.domain_message, Normalize.row_error_message

    def __call__(self, ops: Any, values: NativeArray, column_count: int) -> NativeArray:
        return ops.sqrt(values / ops.sum_rows(values))

    def find_invalid(self, values: NativeArray) -> NativeArray:
        return values < 0


@dataclass(frozen=True)
class Log(Step):
    """The natural logarithm."""

    name = usage = "log"
    domain_message = "positive numbers. For counts with zeros, use log1p."

    def __call__(self, ops: Any, values: NativeArray, column_count: int) -> NativeArray:
        return ops.log(values)

    def find_invalid(self, values: NativeArray) -> NativeArray:
        return values <= 0


@dataclass(frozen=True)
class Log1p(Step):
    """The natural logarithm of 1 + x."""

    name = usage = "log1p"
    preserves_sparsity = True
    domain_message = "numbers above -1. Give it the raw values."

    def __call__(self, ops: Any, values: NativeArray, column_count: int) -> NativeArray:
        return ops.log1p(values)

    def find_invalid(self, values: NativeArray) -> NativeArray:
        return values <= -1


@dataclass(frozen=True)
class Sqrt(Step):
    """The square root."""

    name = usage = "sqrt"
    preserves_sparsity = True
    domain_message = "numbers that are not negative. Give it the raw values."

    def __call__(self, ops: Any, values: NativeArray, column_count: int) -> NativeArray:
        return ops.sqrt(values)

    def find_invalid(self, values: NativeArray) -> NativeArray:
        return values < 0


@dataclass(frozen=True)
class Clr(Step):
    """The centred log-ratio: log(x + pseudocount), minus its mean over the row."""

    pseudocount: float = 0.0

    name, usage = "clr", "clr, or clr=PSEUDOCOUNT with a pseudocount >= 0"
    needs_complete_rows = True
    domain_message = "positive numbers. For counts with zeros, add a pseudocount, as in clr=1."

    def __call__(self, ops: Any, values: NativeArray, column_count: int) -> NativeArray:
        return _centre_rows(ops, ops.log(values + self.pseudocount), column_count)

    def find_invalid(self, values: NativeArray) -> NativeArray:
        return values < 0 if self.pseudocount else values <= 0

    def is_valid(self) -> bool:
        return 0 <= self.pseudocount < math.inf


@dataclass(frozen=True)
class Snv(Step):
    """The standard normal variate: each row minus its mean, divided by its standard deviation."""

    name = usage = "snv"
    needs_complete_rows = True
    row_error_message = "is constant"

    def __call__(self, ops: Any, values: NativeArray, column_count: int) -> NativeArray:
        centred = _centre_rows(ops, values, column_count)
        return centred / ops.sqrt(ops.sum_rows(centred * centred) / (column_count - 1.0))


@dataclass(frozen=True)
class Derivative(Step):
    """The Savitzky–Golay derivative along a row, with unit spacing between columns.

    It is the derivative of the least-squares polynomial in a window centred on each column. Near
    the ends the window is shifted to stay inside the row, so the column count is unchanged.
    """

    order: int = 1
    window: int = 11
    degree: int = 2

    name = "derivative"
    usage = (
        "derivative=ORDER:WINDOW:DEGREE, such as derivative=2:15:3, with an odd window and "
        "1 ≤ order ≤ degree < window"
    )
    needs_complete_rows = True

    def __call__(self, ops: Any, values: NativeArray, column_count: int) -> NativeArray:
        window, half = self.window, self.window // 2
        if window > column_count:
            raise OptionError(
                f"{self} has a window of {window} columns, and the data has only {column_count}. "
                f"Pass a narrower one, as in derivative={self.order}:WINDOW."
            )
        weights, band, interior_count = self._weights, self._band, column_count - window + 1
        tile = ops.create_constant(band)
        segments = [values[:, 0:window] @ ops.create_constant(weights[:, :half].copy())]
        for start in range(0, interior_count, _TILE_COLUMNS):
            count = min(_TILE_COLUMNS, interior_count - start)
            if count < _TILE_COLUMNS:
                tile = ops.create_constant(band[: count + window - 1, :count].copy())
            segments.append(values[:, start : start + count + window - 1] @ tile)
        segments.append(
            values[:, column_count - window : column_count]
            @ ops.create_constant(weights[:, -half:].copy())
        )
        return ops.concatenate_columns(segments)

    @cached_property
    def _weights(self) -> Array:
        """Column j holds the weights that give the derivative at position j of a window."""
        from numpy.polynomial import legendre

        positions = np.linspace(-1, 1, self.window)
        coefficients = np.linalg.pinv(legendre.legvander(positions, self.degree))
        return legendre.legval(
            positions, legendre.legder(coefficients, self.order, 2 / (self.window - 1))
        )

    @cached_property
    def _band(self) -> Array:
        """The banded matrix that applies the window's central weights to a tile of columns."""
        band = np.zeros((_TILE_COLUMNS + self.window - 1, _TILE_COLUMNS))
        for column in range(_TILE_COLUMNS):
            band[column : column + self.window, column] = self._weights[:, self.window // 2]
        return band

    def is_valid(self) -> bool:
        return 1 <= self.order <= self.degree < self.window and self.window % 2 == 1


def _centre_rows(ops: Any, values: NativeArray, column_count: int) -> NativeArray:
    # Subtracting the first element makes a constant row exactly zero, and prevents cancellation.
    values = values - values[:, 0:1]
    return values - ops.sum_rows(values) / float(column_count)


_STEP_TYPES = {
    kind.name: kind for kind in (Normalize, Log, Log1p, Sqrt, Hellinger, Clr, Snv, Derivative)
}


def normalize_steps(steps: PreprocessOption | None) -> str | None:
    """Validate the option ``preprocess``, and return its canonical string, or None if empty."""
    if steps is None:
        return None
    specs: Any = steps if isinstance(steps, list | tuple) else [steps]
    is_valid = all(isinstance(spec, str) for spec in specs)
    require_valid_option(is_valid, "preprocess", steps, 'steps such as "normalize=1e4,log1p"')
    text = ",".join(specs)
    return format_steps(parse_steps(text)) if text else None


def parse_steps(text: str) -> tuple[Step, ...]:
    """Parse a string such as ``"normalize=1e4,log1p"``, or raise `OptionError`."""
    return tuple(_parse_step(spec.strip()) for spec in text.split(","))


def format_steps(steps: tuple[Step, ...]) -> str | None:
    """Return the canonical string for ``steps``, the inverse of `parse_steps`, or None if empty."""
    return ",".join(map(str, steps)) or None


def _parse_step(spec: str) -> Step:
    name, has_values, values = spec.partition("=")
    step_type: Any = _STEP_TYPES.get(name.strip().lower())
    if step_type is None:
        step_names = ", ".join(_STEP_TYPES)
        raise OptionError(
            Keyword("preprocess"), f" has no step {name!r}. The steps are {step_names}."
        )
    try:
        number_type = int if step_type is Derivative else float
        parameters = [number_type(value) for value in values.split(":")] if has_values else []
        step = step_type(*parameters) if len(parameters) <= len(fields(step_type)) else None
    except ValueError:
        step = None
    if step is None or not step.is_valid():
        raise OptionError(
            f"The step {spec!r} of ",
            Keyword("preprocess"),
            f" is not valid. Write {step_type.usage}.",
        )
    return step
