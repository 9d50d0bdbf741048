"""The text and HTML representations of an `Analysis`."""

import html
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from eigenaxis.analysis.tables import get_feature_names
from eigenaxis.backends.block import Array
from eigenaxis.errors import escape_text, format_count, format_names
from eigenaxis.model import Model
from eigenaxis.model.summary import VARIANCE_HEADER, VarianceTable, format_notes

_MAX_COMPONENTS = 10
_TOP_COLUMN_COUNT = 3
_MAX_DISPLAYED_NAMES = 5
_BAR_WIDTH = 12
_MAX_NAME_LENGTH = 20
_HEADER = (*VARIANCE_HEADER, "", "top columns")


def find_top_columns(model: Model, component: int, count: int) -> list[tuple[Hashable, float]]:
    """Return the name and coefficient of the ``count`` largest entries of a component."""
    direction, names = model._projection.basis[:, component], get_feature_names(model)
    # Rounding breaks near-ties by column order, as the sign convention does.
    sort_keys = -np.abs(direction).round(7)
    cutoff_index = min(count, len(sort_keys)) - 1
    candidates = np.flatnonzero(sort_keys <= np.partition(sort_keys, cutoff_index)[cutoff_index])
    order = candidates[np.argsort(sort_keys[candidates], kind="stable")[:count]]
    return [(names[index], float(direction[index])) for index in order]


def format_variance_table(model: Model, max_components: int = _MAX_COMPONENTS) -> list[str]:
    """Return a table of the variances, with a scree bar and each component's top columns."""
    rows = [_HEADER, *_format_rows(model, max_components)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligners = (str.ljust, str.rjust, str.rjust, str.rjust, str.ljust, str.ljust)
    return [
        "  ".join(
            align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def describe_column_roles(roles: Mapping[str, str], fitted_labels: Collection[str]) -> list[str]:
    """Return a sentence that lists the unfitted columns by role, or nothing if there are none."""
    groups: dict[str, list[str]] = {}
    for name, role in roles.items():
        if role != "number" and name not in fitted_labels:
            groups.setdefault(role, []).append(name)
    descriptions = [
        f"{role} {format_names(names, _MAX_DISPLAYED_NAMES, repr)}"
        for role, names in groups.items()
    ]
    return [f"Other columns: {'; '.join(descriptions)}."] if descriptions else []


def format_text_summary(model: Model, extra_notes: Sequence[str]) -> str:
    return "\n".join(
        [
            _format_title(model),
            "",
            *format_variance_table(model),
            "",
            *_format_notes(model, extra_notes),
        ]
    )


def format_html_summary(model: Model, extra_notes: Sequence[str]) -> str:
    """Return the content of `format_text_summary` as HTML for a notebook."""

    def format_row(tag: str, cells: tuple[str, ...]) -> str:
        alignments = ("left", "right", "right", "right", "left", "left")
        return "".join(
            f'<{tag} style="text-align: {alignment}">{html.escape(cell)}</{tag}>'
            for alignment, cell in zip(alignments, cells, strict=True)
        )

    lines = [
        format_row("th", _HEADER),
        *(format_row("td", row) for row in _format_rows(model, _MAX_COMPONENTS)),
    ]
    # The classes stop MathJax from typesetting text between two dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><b>{_format_title(model)}</b>'
        f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>"
        f"<p>{'<br>'.join(map(html.escape, _format_notes(model, extra_notes)))}</p></div>"
    )


def _format_title(model: Model) -> str:
    rows = f"{model.n_samples:,} rows × " if model.n_samples else ""
    columns = format_count(model.n_features, "column")
    transforms = ", ".join(model.options.describe_transforms())
    return (
        f"{format_count(model.n_components, 'component')} of {rows}{columns} ({transforms}): "
        f"{model._host_variance_ratios.sum():.1%} of the variance"
    )


def _format_rows(model: Model, max_components: int) -> list[tuple[str, ...]]:
    variances = VarianceTable.from_model(model)
    return [
        (*cells, "", "")
        if index is None
        else (*cells, _format_bar(variances.ratios, index), _format_top_columns(model, index))
        for index, cells in zip(
            variances.select_rows(max_components),
            variances.format_rows(max_components),
            strict=True,
        )
    ]


def _format_bar(variance_ratios: Array, component: int) -> str:
    if not variance_ratios[component] > 0:
        return ""
    return "█" * round(_BAR_WIDTH * variance_ratios[component] / variance_ratios[0]) or "▏"


def _format_top_columns(model: Model, component: int) -> str:
    top = (
        find_top_columns(model, component, _TOP_COLUMN_COUNT) if model.deviations[component] else []
    )
    return "  ".join(
        f"{'+' if entry > 0 else '-'}{_format_column_name(name, model)}"
        for name, entry in top
        if abs(entry) >= abs(top[0][1]) / 4
    )


def _format_notes(model: Model, extra_notes: Sequence[str]) -> list[str]:
    certificate = model.certificate
    status = "ok" if certificate.ok else "FAILED"
    residual = certificate.residuals.max(initial=0)
    return [
        *map(escape_text, extra_notes),
        *format_notes(model),
        *([certificate.note] if certificate.note and certificate.note not in extra_notes else []),
        f"Certificate: {status} ({certificate.solver}, residual {residual:.0e}).",
    ]


def _format_column_name(name: Hashable, model: Model) -> str:
    text = escape_text(str(name) if model.input_features else f"x{name}")
    return text if len(text) <= _MAX_NAME_LENGTH else text[: _MAX_NAME_LENGTH - 1] + "…"
