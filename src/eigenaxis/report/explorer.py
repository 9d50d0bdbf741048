"""The JSON data of the interactive score plot. plot.js documents its keys and draws it."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jinja2.utils import htmlsafe_json_dumps

from eigenaxis.analysis.outliers.cellwise import compute_column_percentiles
from eigenaxis.analysis.rows import project_block, read_rows_at, to_dense_array
from eigenaxis.analysis.tables import compute_loadings
from eigenaxis.backends.block import Array, Block
from eigenaxis.errors import format_count
from eigenaxis.model import Model
from eigenaxis.plots import style
from eigenaxis.plots.scatter import ColourMapping
from eigenaxis.plots.text import format_component_title, shorten_label, shorten_labels
from eigenaxis.report.context import FULL_LABEL_WIDTH, SHORT_LABEL_WIDTH, ReportContext

# A browser redraws this many points without lag. Outliers and linked rows are added to them.
_MAX_POINTS = 5000
# Minimum counts when rows and columns compete for the `_MAX_VALUES` budget.
_MIN_POINTS, _MIN_COLUMNS = 2000, 10
# The columns are entries of a menu, which is unusable above this length.
_MAX_COLUMNS = 2000
# Together with Plotly and the figures, these limits keep a page under 8 MB.
_MAX_VALUES, _MAX_BYTES = 240_000, 2_000_000
# Up to this many data elements are embedded at full precision.
_MAX_EXACT_ELEMENTS = 50_000
# The number of components in the axis menus is clip(retained + _EXTRA_AXES, _MIN_AXES, _MAX_AXES).
_MIN_AXES, _EXTRA_AXES, _MAX_AXES = 10, 2, 50
_MAX_ARROWS = 60


class ExplorerData(NamedTuple):
    data: str
    """JSON, escaped for use in a script element."""
    note: str
    """A description of the rows, columns and components that are omitted."""
    data_indices: dict[int, int]
    """The index in ``data`` of each embedded row, keyed by its index in the `RowSample`."""


def as_json(value: Any) -> str:
    return htmlsafe_json_dumps(value, json.dumps, ensure_ascii=False, separators=(",", ":"))


def build_explorer_data(
    report_context: ReportContext, linked_rows: Collection[int] = ()
) -> ExplorerData:
    """Encode the ``linked_rows``, the outliers, and a random sample that fits the size limits."""
    rows, model = report_context.rows, _extend_model(report_context)
    required = np.union1d(np.fromiter(linked_rows, int), rows.outlier_indices)
    values_per_row = min(model.n_components, _MAX_AXES) + rows.labels.shape[1] + 5
    max_rows = _MAX_VALUES // (values_per_row + min(model.n_features, _MAX_COLUMNS))
    sample_size = (
        rows.row_count
        if rows.row_count <= max_rows
        else np.clip(max_rows, _MIN_POINTS, _MAX_POINTS)
    )
    sample = np.random.default_rng(0).choice(
        len(rows.index), min(sample_size, len(rows.index)), False
    )
    loaded = np.union1d(sample, required)
    columns = _select_columns(report_context, _MAX_VALUES // len(loaded) - values_per_row)
    values = read_rows_at(
        report_context.analysis._source,
        rows.positions[loaded],
        partial(_read_values_and_scores, model, columns),
    )
    max_label_width = FULL_LABEL_WIDTH
    while True:
        row_indices = np.union1d(sample, required)
        elements, scores = np.split(
            values[np.searchsorted(loaded, row_indices)], [len(columns)], axis=1
        )
        encoder = _ExplorerEncoder(report_context, row_indices, max_label_width)
        plotted = np.union1d(sample[:_MAX_POINTS], required)
        data = as_json(
            {
                **encoder.encode_rows(columns, plotted),
                **encoder.encode_axes(model, scores),
                "labels": encoder.encode_labels(),
                "columns": encoder.encode_columns(
                    columns, elements, np.searchsorted(row_indices, sample)
                ),
            }
        )
        if len(data.encode(errors="replace")) <= _MAX_BYTES or len(sample) < 100:
            break
        # Long labels exceeded _MAX_BYTES. Outliers are sorted, so the least extreme are dropped.
        sample, max_label_width = sample[: len(sample) * 2 // 3], max(max_label_width // 3, 20)
        required = np.union1d(
            np.fromiter(linked_rows, int), rows.outlier_indices[: max(len(sample), 100)]
        )
    data_indices = {row: index for index, row in enumerate(row_indices.tolist())}
    return ExplorerData(
        data,
        _describe_omissions(report_context, model, row_indices, len(plotted), len(columns)),
        data_indices,
    )


def _extend_model(report_context: ReportContext) -> Model:
    """Return the model with further non-null components after the retained ones, if any exist."""
    model, retained_count = report_context.model, report_context.model.n_components
    requested = min(max(_MIN_AXES, retained_count + _EXTRA_AXES), _MAX_AXES)
    component_count = min(requested, model.n_features, model.n_samples)
    if component_count <= retained_count or not model._compute_residual_deviation(1):
        return model
    extended = report_context.analysis.extended(component_count)
    axis_count = max(extended._rank, retained_count)
    return extended.truncate(axis_count) if axis_count < component_count else extended


def _read_values_and_scores(model: Model, columns: Array, block: Block) -> Array:
    return np.hstack(
        [to_dense_array(block, columns), project_block(model, block).scores[:, :_MAX_AXES]]
    )


def _select_columns(report_context: ReportContext, max_columns: int) -> Array:
    """Return all column indices or, above ``max_columns``, the top-weighted and suspect ones."""
    model, max_columns = report_context.model, int(np.clip(max_columns, _MIN_COLUMNS, _MAX_COLUMNS))
    if model.n_features <= max_columns:
        return np.arange(model.n_features)
    suspect_columns = [
        suspect.column
        for suspects in report_context.suspect_values.values()
        for suspect in suspects[:3]
    ]
    suspect_columns += [suspect.column for _, suspect in report_context.isolated_extremes]
    top_columns = report_context.column_layout.select_top_columns(
        model.directions[:_MIN_AXES], max_columns
    )
    return np.union1d(top_columns, np.array(suspect_columns, int))


def _describe_omissions(
    report_context: ReportContext,
    model: Model,
    row_indices: Array,
    plotted_count: int,
    column_count: int,
) -> str:
    rows, sentences = report_context.rows, []
    if plotted_count < rows.row_count:
        outlier_count = int(np.isin(rows.outlier_indices, row_indices).sum())
        outliers = ", every unusual row" if outlier_count else ""
        if outlier_count < rows.outlier_count:
            outliers = f", the {format_count(outlier_count, 'most unusual row')}"
        searchable = "Any row" if len(row_indices) == rows.row_count else "Only these"
        sentences.append(
            f"It shows {plotted_count:,} of the {rows.row_count:,} rows: a random sample{outliers} "
            f"and those named above. {searchable} can be found."
        )
    if report_context.model.options.preprocess:
        sentences.append("The values are those after preprocessing.")
    if column_count < model.n_features:
        sentences.append(f"It has the {column_count:,} strongest of {model.n_features:,} columns.")
    if model.n_components > _MAX_AXES:
        sentences.append(f"It has the first {_MAX_AXES} of {model.n_components:,} components.")
    return " ".join(sentences)


@dataclass(frozen=True)
class _ExplorerEncoder:
    """Encodes the parts of the JSON data for the sampled rows ``row_indices``."""

    report_context: ReportContext
    row_indices: Array
    max_label_width: int

    def encode_rows(self, columns: Array, plotted: Array) -> dict[str, Any]:
        """Return the row names, the plotted and outlying rows, suspect columns and the palette."""
        rows, row_indices = self.report_context.rows, self.row_indices
        column_indices = {column: index for index, column in enumerate(columns.tolist())}
        return {
            "names": shorten_labels(
                self.report_context.format_row_names(row_indices), self.max_label_width
            ),
            "drawn": np.searchsorted(row_indices, plotted).tolist(),
            "unusual": np.searchsorted(
                row_indices, rows.outlier_indices[np.isin(rows.outlier_indices, row_indices)]
            ).tolist(),
            "blamed": {
                int(np.searchsorted(row_indices, row)): [
                    column_indices[suspect.column]
                    for suspect in suspects
                    if suspect.column in column_indices
                ]
                for row, suspects in self.report_context.suspect_values.items()
            },
            "paint": {
                "plain": style.BLUE,
                "missing": style.LIGHT_GREY,
                "alarm": style.RED,
                "ink": style.NAVY,
            },
        }

    def encode_axes(self, extended: Model, scores: Array) -> dict[str, Any]:
        """Return the selectable axes (components, row order, T² and Q) and the biplot arrows."""
        report_context, row_indices = self.report_context, self.row_indices
        rows = report_context.rows
        model, component_count = report_context.model, scores.shape[1]
        # A refit can rotate components with equal eigenvalues, so the original scores are reused.
        scores = np.hstack([rows.scores[row_indices], scores[:, len(rows.components) :]])
        loadings = compute_loadings(extended, slice(component_count)).T
        ratios = extended._host_variance_ratios
        components = list(zip(extended.component_names, ratios, scores.T, loadings, strict=False))
        if (rotation := report_context.rotation) is not None:
            ordinals = rows.ordinals[row_indices]
            rotated_scores = rotation.scores.to_numpy(float)[ordinals].T[:_MAX_AXES]
            ratios, pattern = rotation.variance.percent / 100, rotation.loadings.to_numpy(float).T
            components += zip(
                map(str, rotation.names), ratios, rotated_scores, pattern, strict=False
            )
        arrows = report_context.column_layout.select_top_columns(
            np.array([component[3] for component in components]), _MAX_ARROWS
        )
        axes: list[dict[str, Any]] = [
            {
                "name": name,
                "title": format_component_title(name, ratio),
                "family": "PC" if name in extended.component_names else "RC",
                "spare": name in extended.component_names[model.n_components :],
                "values": _round_for_json(values, 4),
                "arrows": _round_for_json(loading[arrows] / model.total_deviation, 4),
            }
            for name, ratio, values, loading in components
        ]
        title, positions = rows.sequence_axis
        axes.append(
            {
                "name": shorten_label(title),
                "title": shorten_label(title),
                "values": positions[row_indices].tolist(),
            }
        )
        distances = {"T²": rows.t2, "Q": rows.q} if rows.reference.has_q else {"T²": rows.t2}
        for title, values in distances.items():
            axes.append(
                {"name": title, "title": title, "values": _round_for_json(values[row_indices], 4)}
            )
        names = shorten_labels(report_context.column_names[index] for index in arrows)
        return {"axes": axes, "arrows": names}

    def encode_labels(self) -> list[dict[str, Any]]:
        """Return the columns that were not fitted. "first" marks the initial colour column."""
        report_context, default_column = self.report_context, self.report_context.colour_values
        columns = dict(report_context.rows.labels.items())
        mappings = dict(report_context.colour_mappings)
        if default_column is not None and report_context.colour_mapping is not None:
            columns[default_column.name] = default_column
            mappings[default_column.name] = report_context.colour_mapping
        return [
            {
                "title": shorten_label(label, FULL_LABEL_WIDTH),
                "brief": short_title,
                "first": default_column is not None and label == default_column.name,
                **self._encode_colours(column, mappings[label]),
            }
            for (label, column), short_title in zip(
                columns.items(), shorten_labels(columns, SHORT_LABEL_WIDTH), strict=True
            )
        ]

    def encode_columns(
        self, columns: Array, elements: Array, sample: Array
    ) -> list[dict[str, Any]]:
        """Return the fitted ``columns``, each with its typical range over the ``sample`` rows."""
        report_context, centre = self.report_context, self.report_context.model.centre
        max_digits = 7 if report_context.model.directions.dtype == np.float32 else 12
        # A column with a large offset needs more digits to resolve its variation.
        offsets = (
            np.abs(centre.high[columns])
            / np.where(centre.spread > 0, centre.spread, np.inf)[columns]
        )
        digits = np.minimum(4 + np.log10(1 + offsets).astype(int), max_digits).tolist()
        is_exact = elements.size <= _MAX_EXACT_ELEMENTS
        ranges = compute_column_percentiles(elements[sample]).T
        return [
            {
                "title": shorten_label(report_context.column_names[column], self.max_label_width),
                "brief": report_context.column_labels[column],
                "values": _round_for_json(values, max_digits if is_exact else min_digits),
                "usual": _round_for_json(typical_range, min_digits),
            }
            for column, values, typical_range, min_digits in zip(
                columns, elements.T, ranges, digits, strict=True
            )
        ]

    def _encode_colours(
        self, column: pd.Series[Any], colour_mapping: ColourMapping
    ) -> dict[str, Any]:
        """Return a numeric column's values, or a categorical column's codes and legend groups."""
        if not colour_mapping.groups:
            return {"values": _round_for_json(colour_mapping.values[self.row_indices], 12)}
        codes, categories = pd.factorize(column.iloc[self.row_indices], use_na_sentinel=False)
        groups = np.zeros(len(categories), int)
        groups[codes] = colour_mapping.values[self.row_indices]
        names = shorten_labels(group.name for group in colour_mapping.groups)
        return {
            "values": codes.tolist(),
            "levels": shorten_labels(
                ("missing" if pd.isna(category) else category for category in categories),
                self.max_label_width,
            ),
            "groupOfLevel": groups.tolist(),
            "groups": [
                {"name": name, "colour": group.colour, "marker": group.marker}
                for name, group in zip(names, colour_mapping.groups, strict=True)
            ],
        }


def _round_for_json(values: Array, digits: int) -> list[float | None]:
    """Round to ``digits`` significant digits, keeping every integer digit of values below 1e15.

    Non-finite values become None.
    """
    template = f"%.{digits}g"
    return [
        None if not is_finite else round(value) if is_integer else float(template % value)
        for value, is_finite, is_integer in zip(
            values.tolist(),
            np.isfinite(values).tolist(),
            ((np.abs(values) >= 10.0**digits) & (np.abs(values) < 1e15) | (values == 0)).tolist(),
            strict=True,
        )
    ]
