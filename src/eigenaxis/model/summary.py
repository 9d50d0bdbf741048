"""The variance table of a model, and the text and HTML that display it."""

import math
from typing import NamedTuple

import numpy as np

from eigenaxis.backends.block import Array
from eigenaxis.errors import format_count, format_names
from eigenaxis.model.state import ModelState

VARIANCE_HEADER = ("", "variance", "share", "cumulative")
EIGENVALUE_HEADER = ("", "eigenvalue", *VARIANCE_HEADER[2:])

_MAX_DISPLAYED_COUNT = 10


class VarianceTable(NamedTuple):
    """Each component's variance, explained variance ratio and cumulative ratio."""

    names: tuple[str, ...]
    variances: Array
    ratios: Array
    cumulative: Array

    @classmethod
    def from_ratios(cls, variances: Array, ratios: Array, prefix: str) -> VarianceTable:
        """Tabulate components that are named by ``prefix`` and a number from 1."""
        names = tuple(f"{prefix}{index + 1}" for index in range(len(ratios)))
        return cls(names, variances, ratios, np.cumsum(ratios))

    @classmethod
    def from_model(
        cls, model: ModelState, ratios: Array | None = None, prefix: str = "PC"
    ) -> VarianceTable:
        """Tabulate the model's components, or the given ``ratios`` of its total variance."""
        if ratios is None:
            ratios, deviations = model._host_variance_ratios, model.deviations
        else:
            deviations = np.sqrt(ratios) * model.total_deviation
        with np.errstate(over="ignore"):
            return cls.from_ratios(np.square(deviations), ratios, prefix)

    def format_rows(self, max_rows: int = 10) -> list[tuple[str, ...]]:
        """Return up to ``max_rows`` rows of strings. The last component is always included."""
        return [
            ("…", "", "", "") if index is None else self.format_row(index)
            for index in self.select_rows(max_rows)
        ]

    def format_lines(
        self, max_rows: int = 10, header: tuple[str, ...] = VARIANCE_HEADER
    ) -> list[str]:
        """Return ``header`` and the result of `format_rows` as right-aligned lines."""
        rows = [header, *self.format_rows(max_rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  " + "  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]

    def select_rows(self, max_rows: int = 10) -> list[int | None]:
        """Return the indices of the components to display, with None for an omitted range."""
        count = len(self.names)
        return list(range(count)) if count <= max_rows else [*range(max_rows - 2), None, count - 1]

    def format_row(self, index: int) -> tuple[str, ...]:
        """Return the strings for component ``index``, with ``?`` for an unknown value."""
        values = self.variances[index], self.ratios[index], self.cumulative[index]
        texts = (
            "?" if math.isnan(value) else format(value, format_spec)
            for value, format_spec in zip(values, (".6g", ".2%", ".2%"), strict=True)
        )
        return self.names[index], *texts


def format_text(model: ModelState) -> str:
    """Return the ``repr`` of a model."""
    table = VarianceTable.from_model(model).format_lines(_MAX_DISPLAYED_COUNT)
    return "\n".join([_format_title(model), *table, *format_notes(model), repr(model.certificate)])


def format_html(model: ModelState) -> str:
    """Return the HTML that a notebook displays for a model."""
    import html

    header = "".join(f"<th>{cell}</th>" for cell in VARIANCE_HEADER)
    body = "".join(
        "<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>"
        for row in VarianceTable.from_model(model).format_rows(_MAX_DISPLAYED_COUNT)
    )
    footer = html.escape("\n".join([*format_notes(model), repr(model.certificate)]))
    table = f"<table><tr>{header}</tr>{body}</table>"
    return f"<div><b>{_format_title(model)}</b>{table}<pre>{footer}</pre></div>"


def _format_title(model: ModelState) -> str:
    rows = f"{model.n_samples:,} rows × " if model.n_samples else ""
    shape = f"{format_count(model.n_components, 'component')} of {rows}{model.n_features:,} columns"
    return ", ".join([f"PCA model: {shape}", *model.options.describe_transforms()])


def format_notes(model: ModelState) -> list[str]:
    """Return the lines that name the constant columns, if there are any."""
    constant = model.constant_features
    if not constant:
        return []
    # `repr` escapes control characters, so a name cannot inject terminal sequences.
    names = format_names(constant, _MAX_DISPLAYED_COUNT, repr)
    return [f"Constant columns, with zero variance: {names}"]
