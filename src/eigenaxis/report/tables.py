"""The report's tables: formatted for the page, and with more rows and digits for CSV export."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from eigenaxis.analysis.tables import VariableResults
from eigenaxis.backends.block import Array
from eigenaxis.model.summary import VarianceTable
from eigenaxis.plots.text import format_percent, shorten_label, shorten_labels
from eigenaxis.preprocessing.encoding import MISSING_CATEGORY
from eigenaxis.report.context import (
    FULL_LABEL_WIDTH,
    ReportContext,
    format_fixed,
    format_p_value,
    format_significant,
)
from eigenaxis.report.findings import format_suspect_values

# Display limits that keep a table readable.
_MAX_COMPONENT_COLUMNS, _MAX_TABLE_ROWS, _MAX_ASSOCIATION_ROWS = 12, 30, 12
# CSV exports are embedded in the page, so this bounds the page's size.
_MAX_EXPORTED_CELLS = 12_000
_STRONG_CORRELATION, _STRONG_V_TEST = 0.5, 1.96


class Cell(NamedTuple):
    text: str
    css_class: str = ""


class ReportTable(NamedTuple):
    title: str
    note: str
    header: list[Cell]
    rows: list[tuple[str, list[Cell]]]
    csv_rows: list[list[Any]]
    """The rows of the CSV export, header included."""


def build_tables(report_context: ReportContext) -> list[ReportTable]:
    builders = (
        _build_variance_table,
        _build_retention_table,
        _build_column_table,
        _build_rotation_tables,
        _build_supplementary_table,
        _build_category_table,
        _build_association_table,
        _build_outlier_table,
    )
    return [table for build in builders for table in build(report_context)]


def _build_variance_table(report_context: ReportContext) -> Iterator[ReportTable]:
    model, retained_count = report_context.model, report_context.model.n_components
    table = VarianceTable.from_model(
        model,
        np.concatenate(
            [model._host_variance_ratios, report_context.analysis.shares[retained_count:]]
        ),
    )
    displayed = range(min(len(table.names), max(retained_count + 2, 10), _MAX_TABLE_ROWS))
    rows = []
    for index in sorted({*displayed, retained_count - 1}):
        percentages = map(format_percent, (table.ratios[index], table.cumulative[index]))
        texts = [format_significant(table.variances[index], 4), *percentages]
        css_class = "muted" if index >= retained_count else ""
        rows.append((table.names[index], [Cell(text, css_class) for text in texts]))
    if retained_count > len(displayed) + 1:
        rows.insert(-1, ("…", [Cell("")] * 3))
    note = "Components in grey were not kept." if len(displayed) > retained_count else ""
    if retained_count > len(rows):
        note = (
            f"These are the first {len(displayed)} and the last of the {retained_count:,} that "
            "were kept."
        )
    columns = {"variance": table.variances, "share": table.ratios, "cumulative": table.cumulative}
    export = pd.DataFrame(columns, pd.Index(table.names, name="component"))
    yield _assemble_table(
        "Variance",
        note,
        _build_header("Component", "Variance", "Percent", "Cumulative"),
        rows,
        export,
    )


def _build_retention_table(report_context: ReportContext) -> Iterator[ReportTable]:
    if not report_context.model.n_samples:
        return
    advice = report_context.analysis.advice
    rows = [
        (
            rule,
            [
                Cell(f"{'≥ ' if entry.at_least else ''}{entry.components:,}"),
                Cell(entry.assumes, "text"),
            ],
        )
        for rule, entry in advice.iterrows()
    ]
    note = "The rules assume different things, so they often disagree."
    header = [*_build_header("Rule", "Keeps"), Cell("Assumes", "text")]
    yield _assemble_table("How many to keep", note, header, rows, advice)


def _build_column_table(report_context: ReportContext) -> Iterator[ReportTable]:
    if report_context.column_layout.image_shape:
        return
    model, table = report_context.model, _join_communalities(report_context.analysis.columns)
    note = (
        f"Each column's correlation with {_describe_component_range(model.n_components)}. Held is "
        "its communality: the fraction of its variance that the retained components explain."
    )
    yield _build_loadings_table(report_context, "Columns", note, table, model.directions)


def _build_rotation_tables(report_context: ReportContext) -> Iterator[ReportTable]:
    rotation = report_context.rotation
    if rotation is None:
        return
    loadings, correlations = rotation.loadings, rotation.correlations
    components = _describe_component_range(len(correlations))
    note = f"Each column's loading on {components}, after {rotation.method}."
    yield _build_loadings_table(
        report_context, "Rotated loadings", note, loadings, loadings.to_numpy(float).T
    )
    if np.abs(np.triu(correlations, 1)).max() > 1e-6:
        components = _describe_component_range(len(correlations), "the components")
        note = f"The correlations between {components}."
        displayed = correlations.iloc[:_MAX_COMPONENT_COLUMNS]
        header, rows = _format_coefficients("Component", displayed.index, displayed, 1.0)
        yield _assemble_table(
            "Rotated components", note, header, rows, correlations.rename_axis("component")
        )


def _build_loadings_table(
    report_context: ReportContext, title: str, note: str, table: pd.DataFrame, weights: Array
) -> ReportTable:
    """Build a table with one row per fitted column, truncated to those of largest ``weights``."""

    def select_top_columns(count: int) -> Array:
        if count >= len(table):
            return np.arange(len(table))
        return np.sort(
            report_context.column_layout.select_top_columns(weights[:_MAX_COMPONENT_COLUMNS], count)
        )

    displayed = select_top_columns(_MAX_TABLE_ROWS)
    if len(displayed) < len(table):
        note += f" These are the {len(displayed)} strongest of {len(table):,} columns."
    names = shorten_labels(
        [report_context.column_names[index] for index in displayed], FULL_LABEL_WIDTH
    )
    is_unitless = "held" in table or report_context.model.options.is_standardized
    max_abs = 1.0 if is_unitless else float(np.abs(table.to_numpy()).max())
    header, rows = _format_coefficients("Column", names, table.iloc[displayed], max_abs)
    export = table.iloc[select_top_columns(_MAX_EXPORTED_CELLS // table.shape[1])].rename_axis(
        "column"
    )
    return _assemble_table(title, note, header, rows, export, len(table))


def _build_supplementary_table(report_context: ReportContext) -> Iterator[ReportTable]:
    if len(report_context.correlations):
        table = _join_communalities(report_context.analysis.supplementary)
        components = _describe_component_range(report_context.model.n_components)
        note = f"How the supplementary numeric columns correlate with {components}."
        if report_context.rows.labels[table.index].isna().any(axis=None):
            note += (
                " A missing value counts as its column's mean. Under Associations it is left out."
            )
        displayed = table.iloc[:_MAX_TABLE_ROWS]
        header, rows = _format_coefficients(
            "Column", shorten_labels(displayed.index, FULL_LABEL_WIDTH), displayed, 1.0
        )
        export = table.rename_axis("column")
        yield _assemble_table(
            "Supplementary columns",
            note + _format_truncation_note(len(table)),
            header,
            rows,
            export,
        )


def _build_category_table(report_context: ReportContext) -> Iterator[ReportTable]:
    if not report_context.has_labels or report_context.analysis.categories.counts.empty:
        return
    categories, rows = report_context.analysis.categories, []
    means, v_tests = (
        frame.to_numpy(float)[:, :_MAX_COMPONENT_COLUMNS]
        for frame in (categories.scores, categories.v_test)
    )
    max_abs = np.abs(means).max()
    for index, ((label, category), count) in enumerate(
        categories.counts.iloc[:_MAX_TABLE_ROWS].items()
    ):
        css_classes = _classify_values(
            v_tests[index], math.inf if category == MISSING_CATEGORY else _STRONG_V_TEST
        )
        cells = map(
            Cell,
            (format_significant(mean, reference=max_abs) for mean in means[index]),
            css_classes,
        )
        count_text = f"{count:,.0f}" if count % 1 == 0 else format_significant(count)
        name = ": ".join(shorten_label(text, FULL_LABEL_WIDTH) for text in (label, category))
        rows.append((name, [Cell(count_text), *cells]))
    note = (
        f"Each category's {report_context.category_statistic} on "
        f"{_describe_component_range(report_context.model.n_components)}. A shaded one "
        "differs from that of all rows at the 5% level, by the v-test."
    ) + _format_truncation_note(len(means))
    header = _build_header(
        "Category", "Rows", *report_context.model.component_names[:_MAX_COMPONENT_COLUMNS]
    )
    export = pd.concat(
        [categories.counts, categories.scores, categories.v_test.add_prefix("v_test ")], axis=1
    )
    yield _assemble_table("Categories", note, header, rows, export)


def _build_association_table(report_context: ReportContext) -> Iterator[ReportTable]:
    table = report_context.associations
    if table.empty:
        return
    displayed = table.sort_values("p_adjusted", kind="stable").iloc[:_MAX_ASSOCIATION_ROWS]
    rows = []
    for (covariate, component), test in displayed.iterrows():
        effect_size = f"{'r' if test.statistic == 'r' else 'η²'} = {format_fixed(test.value)}"
        p = Cell(format_p_value(test.p_adjusted), "strong" if test.p_adjusted < 0.05 else "")
        rows.append(
            (shorten_label(covariate, FULL_LABEL_WIDTH), [Cell(component), Cell(effect_size), p])
        )
    note = "Each covariate against each component. The p-values are adjusted (Benjamini–Hochberg)."
    if len(displayed) < len(table):
        note += f" These are the {len(displayed)} clearest of {len(table):,} tests."
    yield _assemble_table(
        "Associations", note, _build_header("Covariate", "Component", "Size", "p"), rows, table
    )


def _build_outlier_table(report_context: ReportContext) -> Iterator[ReportTable]:
    if not report_context.has_rows or not report_context.suspect_values:
        return
    sample, reference = report_context.rows, report_context.rows.reference
    if (outliers := reference.outliers) is None:
        titles, fields, bounds = ["T²", "Q"], ["t2", "q"], tuple(reference.outlier_limits)
        values = np.column_stack([sample.t2, sample.q])
    else:
        titles = ["Score distance", "Orthogonal distance"]
        fields = ["score_distance", "orthogonal_distance"]
        bounds = outliers.score_limit, outliers.orthogonal_limit
        values = np.column_stack([outliers.score, outliers.orthogonal])[sample.positions]
    if not reference.has_q:
        titles, fields, values = titles[:1], fields[:1], values[:, :1]
    reasons = {
        row: "".join(format_suspect_values(report_context, suspects))
        for row, suspects in report_context.suspect_values.items()
    }
    rows = []
    for row, name in zip(
        reasons,
        shorten_labels(report_context.format_row_names(list(reasons)), FULL_LABEL_WIDTH),
        strict=True,
    ):
        pairs = zip(values[row], sample.limit_ratios[row], strict=False)
        cells = [
            Cell(format_significant(value), "alarm" if limit_ratio > 1 else "")
            for value, limit_ratio in pairs
        ]
        rows.append((name, [*cells, Cell(reasons[row] or "no single value", "text")]))
    limits = zip(titles, bounds, strict=False)
    conditions = (f"{title} above {format_significant(limit)}" for title, limit in limits)
    note = f"Rows with {' or '.join(conditions)}"
    note += "." if reference.robust_limits is None else ", measured from a robust PCA."
    if len(rows) < sample.outlier_count:
        note += f" These are the furthest {len(rows)} of {sample.outlier_count:,}."
    if not sample.has_names and sample.locations is None:
        note += " Rows are counted from 0."
    index = pd.Index(report_context.format_row_names(sample.outlier_indices), name="row")
    export = pd.DataFrame(values[sample.outlier_indices], index, fields)
    export["cells"] = [reasons.get(row, "").replace("−", "-") for row in sample.outlier_indices]
    header = [*_build_header("Row", *titles), Cell("Values to check", "text")]
    yield _assemble_table("Unusual rows", note, header, rows, export, sample.outlier_count)


def _assemble_table(
    title: str,
    note: str,
    header: list[Cell],
    rows: list[tuple[str, list[Cell]]],
    frame: pd.DataFrame,
    row_count: int = 0,
) -> ReportTable:
    """Return a table with ``frame`` as its CSV export, and note any truncation of the export.

    ``row_count`` is the full number of rows, if ``frame`` is already truncated.
    """
    exported = frame.iloc[: _MAX_EXPORTED_CELLS // frame.shape[1]]
    row_count = max(row_count, len(frame))
    if len(exported) < row_count:
        note += f" The CSV file has {len(exported):,} of the {row_count:,} rows."
    csv_rows = [[*exported.index.names, *exported.columns]]
    for key, *values in exported.itertuples(name=None):
        keys = key if exported.index.nlevels > 1 else [key]
        csv_rows.append([_to_json_value(value) for value in (*map(str, keys), *values)])
    return ReportTable(title, note, header, rows, csv_rows)


def _to_json_value(value: Any) -> Any:
    """Convert ``value`` for JSON: round a float, map non-finite to None, and shorten a string."""
    if isinstance(value, float):
        return float(f"{value:.10g}") if math.isfinite(value) else None
    return shorten_label(value, FULL_LABEL_WIDTH) if isinstance(value, str) else value


def _join_communalities(variables: VariableResults) -> pd.DataFrame:
    return variables.correlations.assign(held=variables.communalities.to_numpy(float))


def _format_coefficients(
    index_title: str, names: Sequence[str], table: pd.DataFrame, max_abs: float
) -> tuple[list[Cell], list[tuple[str, list[Cell]]]]:
    """Return the header and rows of a coefficient table, shaded from half of ``max_abs``.

    A "held" column of ``table`` holds communalities, and is formatted as percentages.
    """
    coefficients = table.drop(columns="held", errors="ignore").iloc[:, :_MAX_COMPONENT_COLUMNS]
    header, rows = _build_header(index_title, *coefficients.columns), []
    for name, values in zip(names, coefficients.to_numpy(float), strict=True):
        texts = (
            format_fixed(value) if max_abs == 1 else format_significant(value, reference=max_abs)
            for value in values
        )
        rows.append(
            (name, list(map(Cell, texts, _classify_values(values, _STRONG_CORRELATION * max_abs))))
        )
    if "held" in table:
        header.append(Cell("Held"))
        for (_, cells), communality in zip(rows, table.held, strict=True):
            cells.append(Cell(f"{communality:.0%}"))
    return header, rows


def _describe_component_range(component_count: int, default: str = "each component") -> str:
    if component_count <= _MAX_COMPONENT_COLUMNS:
        return default
    return (
        f"the first {_MAX_COMPONENT_COLUMNS} of {component_count:,} components (the CSV file has "
        "them all)"
    )


def _classify_values(values: Iterable[float], threshold: float) -> Iterator[str]:
    """Yield each value's CSS class: "high" or "low" from ±``threshold``, and otherwise none."""
    return (
        "high" if value >= threshold else "low" if value <= -threshold else "" for value in values
    )


def _build_header(*titles: str) -> list[Cell]:
    return [Cell(title) for title in titles]


def _format_truncation_note(row_count: int) -> str:
    return (
        f" These are the first {_MAX_TABLE_ROWS} of {row_count:,}."
        if row_count > _MAX_TABLE_ROWS
        else ""
    )
