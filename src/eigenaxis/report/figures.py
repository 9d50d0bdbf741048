"""The report's figures, as images with captions."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from eigenaxis.plots import AnalysisPlots, scatter, style
from eigenaxis.report.context import ReportContext

# In inches. At this width one point is one pixel on a phone, where text needs at least 10 pixels.
_FIGURE_WIDTH, _SQUARE_HEIGHT, _DEFAULT_HEIGHT = 4.8, 4.9, 3.9
# The longest label that leaves enough of that width for a heat map.
_MAX_LABEL_WIDTH = 22
# The number of a spectrum's components in one figure, and their maximum over all figures.
_LINES_PER_FIGURE, _MAX_STACKED_LINES = 8, 32
_RC_PARAMS = {
    "font.size": 12.1,  # "small", the smallest size in the plots, is 5/6 of this
    "axes.labelsize": 11,
    # Text is rendered by the browser, which can fall back to any installed font.
    "svg.fonttype": "none",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    # A fixed salt makes the SVG ids, and so the output, deterministic.
    "svg.hashsalt": "eigenaxis",
    "pdf.fonttype": 42,
}
# For each format, the metadata keys that are removed to make the output deterministic.
_OMITTED_METADATA = {"svg": ["Date", "Creator"], "pdf": ["CreationDate"], "png": []}


class FigureSpec(NamedTuple):
    """A figure that is drawn on demand by ``draw(ax=...)``. ``height`` is in inches."""

    title: str
    caption: str
    draw: Callable[..., object]
    height: float = _DEFAULT_HEIGHT

    @property
    def stem(self) -> str:
        return to_file_stem(self.title)

    def render(self, format: str = "svg") -> bytes:
        """Return the figure's file content. The caller's matplotlib settings have no effect."""
        with matplotlib.style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
            if format == "svg":
                warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            figure = Figure((_FIGURE_WIDTH, self.height), layout="constrained")
            FigureCanvasSVG(figure)
            self.draw(ax=figure.add_subplot())
            image, dpi = io.BytesIO(), 300 if format == "png" else 160
            metadata = dict.fromkeys(_OMITTED_METADATA[format])
            figure.savefig(image, format=format, dpi=dpi, metadata=metadata)
        return image.getvalue()


def to_file_stem(title: str) -> str:
    """Convert the title of a figure or a table to a file name without a suffix."""
    return re.sub(r"\W+", "-", title.lower().replace("²", "2"))


def build_figures(report_context: ReportContext) -> dict[str, list[FigureSpec]]:
    """Return the report's figures, grouped by section heading."""
    plot = AnalysisPlots(
        report_context.analysis,
        report_context.rows if report_context.has_rows else None,
        _MAX_LABEL_WIDTH,
    )
    sections = {
        "Overview": _iter_overview_figures(report_context, plot),
        "The columns": _iter_column_figures(report_context, plot),
    }
    if report_context.has_rows:
        sections["The rows"] = _iter_row_figures(report_context, plot)
    return {heading: list(plots) for heading, plots in sections.items()}


def _iter_overview_figures(
    report_context: ReportContext, plot: AnalysisPlots
) -> Iterator[FigureSpec]:
    caption = "The explained variance of each component."
    if report_context.model.n_samples:
        caption += " Rings mark where the usual rules would stop."
    yield FigureSpec("Scree plot", caption, plot.scree, _SQUARE_HEIGHT)
    if not report_context.has_rows:
        return
    layout, height = report_context.column_layout, _SQUARE_HEIGHT
    options: dict[str, Any] = {}
    if (colour_mapping := report_context.colour_mapping) is not None:
        options["color"] = colour_mapping
        height += style.estimate_legend_height(
            [group.name for group in colour_mapping.groups], _FIGURE_WIDTH
        )
    if scatter.needs_density_plot(report_context.rows.scores):
        options["ellipses"] = None  # the density plot already shows each group's distribution
    has_one_component = report_context.model.n_components == 1
    if (
        layout.image_shape
        or layout.is_spectrum
        or report_context.categorical_columns
        or has_one_component
    ):
        caption = "Rows that lie close together are alike on these components."
        yield FigureSpec("Scores", caption, partial(plot.scores, **options), height)
    else:
        caption = "Rows that lie together are alike. An arrow points where its column is high."
        yield FigureSpec("Biplot", caption, partial(plot.biplot, top=8, **options), height)


def _iter_column_figures(
    report_context: ReportContext, plot: AnalysisPlots
) -> Iterator[FigureSpec]:
    model, rotation = report_context.model, report_context.rotation
    if rotation is not None:
        caption = f"The loadings after {rotation.method}, which ties each column to few components."
        is_spectrum = report_context.column_layout.is_spectrum
        draw = partial(plot.rotated_loadings, rotation, "stack" if is_spectrum else "auto")
        row_count = 2 * len(rotation.names) if is_spectrum else model.n_features
        yield FigureSpec("Rotated loadings", caption, draw, _compute_height(min(row_count, 25)))
    if report_context.column_layout.image_shape:
        caption = "Each component as an image. It rises with red pixels and falls with blue ones."
        yield FigureSpec(
            "Components",
            caption + _format_truncation_note(12, model.n_components),
            plot.images,
            _SQUARE_HEIGHT,
        )
    elif report_context.column_layout.is_spectrum:
        yield from _iter_spectrum_figures(report_context, plot)
    else:
        yield from _iter_tabular_figures(report_context, plot)
    caption = "The root-mean-square difference between the data and its reconstruction."
    yield FigureSpec("Reconstruction error", caption, plot.reconstruction_error)


def _iter_spectrum_figures(
    report_context: ReportContext, plot: AnalysisPlots
) -> Iterator[FigureSpec]:
    names = report_context.model.component_names
    displayed = names[:_MAX_STACKED_LINES]
    caption = "Where each component has its weight. Each line has its own scale and its own zero."
    for start in range(0, len(displayed), _LINES_PER_FIGURE):
        batch = displayed[start : start + _LINES_PER_FIGURE]
        title = "Loadings" if batch == names else f"Loadings, {batch[0]} to {batch[-1]}"
        note = (
            _format_truncation_note(_MAX_STACKED_LINES, len(names))
            if batch[-1] == displayed[-1]
            else ""
        )
        yield FigureSpec(
            title,
            caption + note,
            partial(plot.loadings, batch, "stack"),
            _compute_height(2 * len(batch)),
        )


def _iter_tabular_figures(
    report_context: ReportContext, plot: AnalysisPlots
) -> Iterator[FigureSpec]:
    model = report_context.model
    if model.n_components > 1 and report_context.categorical_columns:
        caption = f"Each category at its {report_context.category_statistic}. "
        caption += "Categories that lie together tend to occur in the same rows."
        yield FigureSpec("Categories", caption, plot.categories, _SQUARE_HEIGHT + 0.6)
    if model.n_components > 1 and report_context.numeric_column_count:
        caption = "The nearer an arrow comes to the circle, the better its column is shown."
        yield FigureSpec(
            "Correlation circle", caption, partial(plot.correlation_circle, top=12), _SQUARE_HEIGHT
        )
    caption = "How far each column moves when a component rises by one standard deviation."
    if model.options.is_standardized:
        caption = "The correlation of each column with each component."
    caption += _format_truncation_note(12, model.n_components)
    draw = partial(plot.loadings, model.component_names[:12])
    yield FigureSpec("Loadings", caption, draw, _compute_height(min(model.n_features, 20)))
    if model.n_features > 2:
        plane = model.component_names[:2]
        caption = f"How much of {' and '.join(plane)} each column makes up."
        draw = partial(plot.contributions, plane)
        yield FigureSpec("Contributions", caption, draw, _compute_height(min(model.n_features, 15)))


def _iter_row_figures(report_context: ReportContext, plot: AnalysisPlots) -> Iterator[FigureSpec]:
    reference, component_count = report_context.rows.reference, report_context.model.n_components
    if covariate_count := len(report_context.associations) // component_count:
        caption = (
            "The association of each covariate with each component: its correlation r, or the "
            "fraction η² of variance between its categories."
        ) + _format_truncation_note(8, component_count)
        yield FigureSpec(
            "Associations",
            caption,
            plot.associations,
            style.compute_figure_height(min(covariate_count, 20) + 2),
        )
    note = " About 1 normal row in 20 passes a dashed limit; few normal tables pass a dotted one."
    if reference.excludes_outliers:
        note = (
            " About 1 fitted row in 20 passes a dashed limit. Triangles were left out of the fit."
        )
    elif reference.robust_limits is not None:
        note += " Distances are from a robust PCA, which unusual rows do not shape."
    if reference.has_q:
        caption = f"Rows on the right are extreme; rows at the top break the pattern.{note}"
        yield FigureSpec("T² against Q", caption, plot.outliers, _SQUARE_HEIGHT)
        note = ""
    caption = f"The rows in their order in the data, where a drift or a bad batch shows.{note}"
    yield FigureSpec("Control chart", caption, plot.control_chart, _SQUARE_HEIGHT)


def _compute_height(row_count: int) -> float:
    return max(_DEFAULT_HEIGHT, style.compute_figure_height(row_count))


def _format_truncation_note(displayed_count: int, component_count: int) -> str:
    return (
        f" The first {displayed_count} of {component_count:,} components are drawn."
        if component_count > displayed_count
        else ""
    )
