"""Plots with one point per row: colour mapping, scatter and density plots, and control charts."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, LogNorm, Normalize, to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from eigenaxis.analysis.outliers import compute_limit_ratios, rank_outliers
from eigenaxis.analysis.outliers.row_sample import MAX_OUTLIER_ROWS, format_row_names
from eigenaxis.analysis.supplementary import has_category_codes
from eigenaxis.backends.block import Array
from eigenaxis.fitting.robust import COVERAGE
from eigenaxis.plots import marks, style
from eigenaxis.plots.marks import MAX_VECTOR_MARKS, LabelLayout
from eigenaxis.plots.text import build_literal_properties, shorten_label, shorten_labels

if TYPE_CHECKING:
    from eigenaxis.analysis.monitoring.limits import Limits

# Maximum number of distinguishable legend entries. The least frequent categories are pooled.
MAX_CATEGORIES = 20

_MAX_SCATTER_POINTS = 10_000
# Bins along each axis of a density plot. More bins give higher resolution and noisier counts.
_BINS_PER_AXIS = 140
# The lightest colour is darker than white, so that a bin with one row is visible.
_DENSITY_COLOURMAP = LinearSegmentedColormap.from_list(
    "density", ["#a9cdf0", style.BLUE, "#0b2545"]
)

_STATISTIC_TITLES = {"t2": "T², within the components", "q": "Q, off the components"}
_MAX_LABELLED_ALARMS = 8
# An axis becomes logarithmic if a value exceeds this multiple of its control limit.
_LOG_SCALE_RATIO = 12


@dataclass(frozen=True)
class LegendGroup:
    """One entry of a legend."""

    name: str
    colour: str
    marker: str
    is_pooled: bool = False
    """Whether the entry is for rare or missing categories, and so gets no ellipse or label."""


@dataclass(frozen=True)
class ColourMapping:
    """How rows are coloured: ``values`` are indices into ``groups``, or numbers if it is empty."""

    title: str
    values: Array
    groups: tuple[LegendGroup, ...] = ()

    @classmethod
    def from_column(cls, column: pd.Series[Any]) -> ColourMapping:
        """Map a numeric column to a colour scale, and text or category codes to groups."""
        title = "" if column.name is None else str(column.name)
        if column.dtype.kind in "iuf":
            numbers = column.to_numpy(float, na_value=np.nan)
            numbers = np.where(np.isfinite(numbers), numbers, np.nan)
            if not has_category_codes(pd.Series(numbers)):
                return cls(title, numbers)
        return cls(title, *_group_categories(column))

    def compute_limits(self) -> tuple[float, float]:
        """Return the minimum and maximum of the numeric colour scale."""
        return float(np.nanmin(self.values)), float(np.nanmax(self.values))


def _group_categories(column: pd.Series[Any]) -> tuple[Array, tuple[LegendGroup, ...]]:
    """Return each row's group index, and the groups: categories, then pooled rare and missing."""
    codes, categories = pd.factorize(column)
    counts = np.bincount(codes[codes >= 0], minlength=len(categories))
    max_groups = MAX_CATEGORIES - (len(categories) > MAX_CATEGORIES)
    frequent = np.argsort(-counts, kind="stable")[:max_groups]
    # factorize respects the order of a Categorical, and can sort values of mixed types.
    displayed = frequent[np.argsort(pd.factorize(categories[frequent], sort=True)[0])]
    groups = [
        LegendGroup(
            f"{category:.0f}"
            if isinstance(category, float) and category % 1 == 0
            else str(category),
            style.COLOURS[index % len(style.COLOURS)],
            style.MARKERS[index % len(style.MARKERS)],
        )
        for index, category in enumerate(categories[displayed])
    ]
    group_indices = np.full(len(categories) + 1, len(displayed))
    group_indices[displayed] = np.arange(len(displayed))
    if len(categories) > len(displayed):
        groups.append(
            LegendGroup(
                f"({len(categories) - len(displayed):,} others)", style.LIGHT_GREY, "o", True
            )
        )
    if (codes < 0).any():
        group_indices[-1] = len(groups)
        groups.append(LegendGroup("(missing)", style.LIGHT_GREY, "X", True))
    return group_indices[codes], tuple(groups)


def needs_density_plot(points: Array) -> bool:
    return len(points) > _MAX_SCATTER_POINTS


def draw_points(
    ax: Axes, points: Array, colour_mapping: ColourMapping | None = None, note: str = ""
) -> None:
    """Draw n×2 points, as markers or a density, with a legend or a colour bar.

    ``note`` is appended to the legend's title.
    """
    if needs_density_plot(points):
        _draw_density(ax, points, colour_mapping)
    else:
        _draw_markers(ax, points, colour_mapping)
    if colour_mapping is None:
        return
    if colour_mapping.groups:
        is_density = needs_density_plot(points)
        handles = [
            Line2D(
                [], [], marker="s" if is_density else group.marker, color=group.colour, ls="", mew=0
            )
            for group in colour_mapping.groups
        ]
        title = " · ".join(filter(None, [shorten_label(colour_mapping.title), note]))
        style.add_legend(
            ax, handles, shorten_labels(group.name for group in colour_mapping.groups), title
        )
    else:
        mappable = ScalarMappable(Normalize(*colour_mapping.compute_limits()), style.SEQUENTIAL)
        style.add_colour_bar(ax, mappable, shorten_label(colour_mapping.title, 40))


def annotate_sample_size(ax: Axes, sample_size: int, row_count: int) -> None:
    if sample_size < row_count:
        note = f"{sample_size:,} of {row_count:,} rows:\na random sample, and the unusual ones"
        ax.set_title(note, loc="right", fontsize="small", color=style.GREY)


def add_group_labels(labels: LabelLayout, points: Array, colour_mapping: ColourMapping) -> None:
    """Label each category at its median, for density plots, which have no markers."""
    patch = {"boxstyle": "round,pad=0.12", "facecolor": "white", "alpha": 0.85, "linewidth": 0.8}
    names = shorten_labels((group.name for group in colour_mapping.groups), 20)
    for code, group in enumerate(colour_mapping.groups):
        if not group.is_pooled:
            median = np.median(points[colour_mapping.values == code], axis=0, keepdims=True)
            box = {**patch, "edgecolor": group.colour}
            labels.add(median, [names[code]], max_distance=10, bbox=box, color="black")


def add_row_labels(
    ax: Axes, labels: LabelLayout, points: Array, selected: Array, index: pd.Index, **options: Any
) -> None:
    """Label the ``selected`` points from ``index``. On a density plot, also draw their markers."""
    if needs_density_plot(points):
        ax.plot(*points[selected].T, "o", color=style.NAVY, ms=3, mew=0, zorder=1.5)
    labels.add_obstacle_points(points)
    labels.add(points[selected], shorten_labels(format_row_names(index[selected]), 20), **options)


def choose_marker_style(point_count: int) -> dict[str, Any]:
    """Return ``scatter`` keywords whose marker size and opacity decrease with ``point_count``."""
    return {
        "s": float(np.clip(260 / math.sqrt(point_count or 1), 5, 28)),
        "alpha": 0.9 if point_count <= MAX_VECTOR_MARKS else 0.6,
        "linewidths": 0,
        "rasterized": point_count > MAX_VECTOR_MARKS,
        "zorder": 2,
    }


def _draw_markers(ax: Axes, points: Array, colour_mapping: ColourMapping | None) -> None:
    marker_style = choose_marker_style(len(points))
    if colour_mapping is None:
        ax.scatter(*points.T, color=style.BLUE, **marker_style)
    elif colour_mapping.groups:
        # Larger groups are drawn first, so that they do not cover smaller ones.
        for code in np.argsort(-np.bincount(colour_mapping.values), kind="stable"):
            group, members = colour_mapping.groups[code], points[colour_mapping.values == code]
            ax.scatter(*members.T, color=group.colour, marker=group.marker, **marker_style)
    else:
        ax.scatter(
            *points.T, color=_map_to_colours(colour_mapping, colour_mapping.values), **marker_style
        )


def _map_to_colours(colour_mapping: ColourMapping, numbers: Array) -> Array:
    colourmap = colormaps[style.SEQUENTIAL].with_extremes(bad=style.LIGHT_GREY)
    return colourmap(Normalize(*colour_mapping.compute_limits())(numbers))


def _draw_density(ax: Axes, points: Array, colour_mapping: ColourMapping | None) -> None:
    """Draw a 2-D histogram of ``points`` with a logarithmic count scale.

    With a colour mapping, a bin has the colour of its most frequent group or of its mean value, and
    the count sets its opacity.
    """
    edges, bins = [], np.zeros(len(points), np.intp)
    for axis, values in ((ax.yaxis, points[:, 1]), (ax.xaxis, points[:, 0])):
        transform = axis.get_transform()
        values = transform.transform(values)
        low, span = values.min(), np.ptp(values) or 1.0
        edges.append(
            transform.inverted().transform(np.linspace(low, low + span, _BINS_PER_AXIS + 1))
        )
        axis_bins = ((values - low) / span * _BINS_PER_AXIS).astype(np.intp)
        bins = bins * _BINS_PER_AXIS + axis_bins.clip(0, _BINS_PER_AXIS - 1)
    counts = np.bincount(bins, minlength=_BINS_PER_AXIS**2)
    normalize = LogNorm(1, max(int(counts.max()), 10))
    if colour_mapping is None:
        colours = _DENSITY_COLOURMAP(normalize(counts))
        bar = style.add_colour_bar(
            ax, ScalarMappable(normalize, _DENSITY_COLOURMAP), "Rows per bin"
        )
        bar.ax.yaxis.set(
            major_formatter=StrMethodFormatter("{x:,.0f}"), minor_formatter=NullFormatter()
        )
    else:
        if groups := colour_mapping.groups:
            group_counts = np.bincount(
                bins * len(groups) + colour_mapping.values, None, len(counts) * len(groups)
            )
            palette = to_rgba_array([group.colour for group in groups])
            colours = palette[group_counts.reshape(len(counts), -1).argmax(axis=1)]
        else:
            is_observed = ~np.isnan(colour_mapping.values)
            sums = np.bincount(bins[is_observed], colour_mapping.values[is_observed], len(counts))
            with np.errstate(invalid="ignore"):
                colours = _map_to_colours(
                    colour_mapping, sums / np.bincount(bins[is_observed], None, len(counts))
                )
        colours[:, 3] = np.ma.filled(0.4 + 0.6 * normalize(counts), 0)
    grid = colours.reshape(_BINS_PER_AXIS, _BINS_PER_AXIS, 4)
    mesh = ax.pcolormesh(edges[1], edges[0], grid, rasterized=True, zorder=0.8)
    mesh.sticky_edges.x.clear()
    mesh.sticky_edges.y.clear()


def draw_ellipse(ax: Axes, outline: Array, colour: str, point_count: int) -> None:
    """Draw a group's ellipse. It is shaded unless the group's ``point_count`` is large."""
    fill = (colour, 0.08 if point_count < MAX_VECTOR_MARKS else 0.0)
    ax.add_patch(Polygon(outline, edgecolor=colour, facecolor=fill, linewidth=1))


@dataclass(frozen=True)
class ControlChartData:
    """T² and Q of a set of rows, with their control limits."""

    index: pd.Index
    order_axis: tuple[str, Array]
    """The title and coordinates of the axis that shows the rows in input order."""
    t2: Array
    q: Array
    row_count: int
    """The number of rows from which these were sampled."""
    alpha: float
    limits: Limits
    familywise_limits: Limits | None = None
    """Limits corrected for the number of rows. A row beyond them is an outlier."""
    outlier_ratios: Array | None = None
    """`RobustDistances.limit_ratios` of a robust fit. If set, they determine the marked rows."""
    is_capped: bool = False
    """Whether a robust fit excluded the maximum allowed fraction of rows."""


def plot_t2_against_q(data: ControlChartData, ax: Axes | None) -> Axes:
    ax = style.prepare_axes(ax)
    ax.set(xlabel=_STATISTIC_TITLES["t2"], ylabel=_STATISTIC_TITLES["q"])
    _draw_with_limits(ax, data, np.column_stack([data.t2, data.q]), {"x": "t2", "y": "q"})
    return ax


def plot_control_chart(data: ControlChartData, statistic: str, ax: Axes | None) -> Axes:
    ax = style.prepare_axes(ax, "y")
    ax.set(ylabel=_STATISTIC_TITLES[statistic])
    title, positions = data.order_axis
    ax.set_xlabel(shorten_label(title), **build_literal_properties(title))
    style.set_integer_ticks(ax.xaxis, 5)
    points = np.column_stack([positions, getattr(data, statistic)])
    if len(points) <= marks.MAX_VECTOR_MARKS:
        ax.plot(*points.T, color=style.LIGHT_GREY, linewidth=0.8, zorder=1)
    _draw_with_limits(ax, data, points, {"y": statistic})
    return ax


def _draw_with_limits(
    ax: Axes, data: ControlChartData, points: Array, statistics: dict[str, str]
) -> None:
    """Draw points and control limits, mark the alarms, and label the most extreme rows.

    ``statistics`` maps an axis name, "x" or "y", to the statistic on it, "t2" or "q".
    """

    def compute_max_ratios(limits: Limits) -> Array:
        columns = [("t2", "q").index(statistic) for statistic in statistics.values()]
        return compute_limit_ratios(data.t2, data.q, limits)[:, columns].max(axis=1)

    handles: dict[str, Artist] = {}
    lines = {f"{100 * (1 - data.alpha):g}% limit": (data.limits, style.GREY, "--")}
    if data.familywise_limits is not None:
        lines["whole-table limit"] = (data.familywise_limits, style.RED, ":")
    for axis_name, statistic in statistics.items():
        limit = getattr(data.limits, statistic)
        if getattr(data, statistic).max() > _LOG_SCALE_RATIO * limit > 0:
            set_scale = ax.set_xscale if axis_name == "x" else ax.set_yscale
            set_scale("symlog", linthresh=10 ** np.floor(np.log10(limit)))
            style.set_log_tick_format(ax.xaxis if axis_name == "x" else ax.yaxis)
        for name, (limits, colour, dash) in lines.items():
            draw_line = ax.axvline if axis_name == "x" else ax.axhline
            handles[name] = draw_line(
                getattr(limits, statistic), color=colour, ls=dash, linewidth=1.1
            )
    ax.update_datalim([(0, 0)], updatex="x" in statistics)

    if data.outlier_ratios is None:
        ratios = compute_max_ratios(data.familywise_limits or data.limits)
        name = "alarm" if data.familywise_limits is None else "unusual row"
    else:
        ratios, name = data.outlier_ratios.max(axis=1), "left out"
    if data.is_capped:
        name += f" (search capped at {1 - COVERAGE:.0%})"
    alarms = rank_outliers(ratios, MAX_OUTLIER_ROWS)
    draw_points(ax, points if needs_density_plot(points) else np.delete(points, alarms, 0))
    annotate_sample_size(ax, len(points), data.row_count)
    if alarms.size:
        marker_style = choose_marker_style(len(alarms))
        marker_style["s"] *= 1.4
        handles[name] = ax.scatter(*points[alarms].T, color=style.RED, marker="^", **marker_style)
    style.add_legend(ax, list(handles.values()), list(handles))

    labelled = rank_outliers(compute_max_ratios(data.limits), _MAX_LABELLED_ALARMS)
    add_row_labels(ax, LabelLayout(ax), points, labelled, data.index)
    ax.margins(0.06)
