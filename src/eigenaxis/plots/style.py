"""The style common to all plots. It is applied to each `Axes`, never to ``rcParams``."""

import math
from collections.abc import Sequence
from typing import Literal

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import offset_copy

from eigenaxis.plots.text import MAX_LABEL_WIDTH, build_literal_properties

# Petroff's ten colours (arXiv:2107.02270), distinguishable under colour-vision deficiency.
# There is one marker fewer, so categories that repeat a colour have different markers.
COLOURS = (
    *("#3f90da", "#ffa90e", "#bd1f01", "#832db6", "#94a4a2"),
    *("#a96b59", "#e76300", "#92dadd", "#717581", "#b9ac70"),
)
MARKERS = "o^sDvPX<>"

BLUE, RED = COLOURS[0], COLOURS[2]
NAVY, GREY, LIGHT_GREY = "#1c4e80", "#717581", "#c5cad1"
SEQUENTIAL, DIVERGING = "viridis", "RdBu_r"


def prepare_axes(
    ax: Axes | None, grid: Literal["x", "y", "both"] | None = "both", height: float = 4.8
) -> Axes:
    """Style ``ax``, or the axes of a new pyplot figure of ``height`` inches, and return them.

    ``grid`` is "x", "y" or "both". None hides the grid and the spines.
    """
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(6.4, height), layout="constrained").add_subplot()
    for side, spine in ax.spines.items():
        spine.set(visible=grid is not None and side in ("left", "bottom"), color=LIGHT_GREY)
    ax.tick_params(length=0, labelsize="small")
    ax.set_axisbelow(True)
    ax.grid(False)
    if grid is not None:
        ax.grid(axis=grid, color=GREY, alpha=0.14, linewidth=0.6)
    return ax


def compute_figure_height(row_count: int) -> float:
    """Return the figure height, in inches, for ``row_count`` labelled rows."""
    return max(2.8, 1.3 + 0.22 * row_count)


def set_equal_aspect(ax: Axes) -> None:
    """Set an equal aspect ratio, and draw the lines x = 0 and y = 0."""
    # matplotlib cannot adjust the limits of shared axes, so their box is resized instead.
    is_shared = ax in ax.get_shared_x_axes() or ax in ax.get_shared_y_axes()
    ax.set_aspect("equal", adjustable="box" if is_shared else "datalim")
    for draw_line in (ax.axhline, ax.axvline):
        draw_line(0, color=GREY, linewidth=0.6, alpha=0.6, zorder=0.9)


def set_percent_ticks(axis: Axis) -> None:
    """Put ticks at round percentages on an axis of fractions."""
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(lambda ratio, _: f"{100 * ratio:g}%")


def set_integer_ticks(axis: Axis, max_ticks: int = 8) -> None:
    """Put at most about ``max_ticks`` ticks at round integers."""
    axis.set_major_locator(MaxNLocator(max_ticks, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axis.set_major_formatter("{x:,.0f}")


def set_log_tick_format(axis: Axis) -> None:
    """Format log-scale ticks without superscripts, which are illegible on small screens."""
    axis.set_major_formatter(lambda value, _: f"{value:g}".replace("-", "−"))


def measure_width_in_ems(ax: Axes) -> float:
    """Return the width of the axes in units of the small font's size."""
    font_size = FontProperties(size="small").get_size_in_points()
    return float(ax.bbox.width / ax.figure.dpi * 72 / font_size)


def add_legend(ax: Axes, handles: Sequence[Artist], names: Sequence[str], title: str = "") -> None:
    """Add a legend below the axes if the figure has a layout engine, and otherwise inside them."""
    figure = ax.figure.figure
    placement: dict = {"loc": "best", "ncols": len(names) // 11 + 1, "framealpha": 0.7}
    if figure.get_layout_engine() is not None:
        font_size = ax.xaxis.label.get_fontproperties().get_size_in_points()
        below_axes = offset_copy(ax.transAxes, figure, y=-3.2 * font_size, units="points")
        placement = {
            "loc": "upper center",
            "ncols": _count_legend_columns(names, measure_width_in_ems(ax)),
            "bbox_to_anchor": (0.5, 0),
            "bbox_transform": below_axes,
            "frameon": False,
        }
    # The labels are set afterwards, because matplotlib omits those that start with an underscore.
    legend = ax.legend(
        handles,
        ["-"] * len(names),
        title=title,
        fontsize="small",
        title_fontsize="small",
        handlelength=1.4,
        handletextpad=0.4,
        columnspacing=1.2,
        **placement,
    )
    for text, name in zip([*legend.get_texts(), legend.get_title()], [*names, title], strict=True):
        text.set(text=name, **build_literal_properties(name))


def estimate_legend_height(names: Sequence[str], figure_width: float) -> float:
    """Estimate the height of a 10-point legend below a figure. Both lengths are in inches."""
    return (
        0.2 * math.ceil(len(names) / _count_legend_columns(names, 5.6 * figure_width))
        if names
        else 0.0
    )


def _count_legend_columns(names: Sequence[str], width_in_ems: float) -> int:
    widths = [0.55 * min(len(name), MAX_LABEL_WIDTH) + 2.7 for name in names]
    return len(names) if sum(widths) < width_in_ems else max(1, int(width_in_ems / max(widths)))


def add_colour_bar(ax: Axes, mappable: ScalarMappable, title: str) -> Colorbar:
    """Add a narrow colour bar to the right of the axes."""
    bar = ax.figure.colorbar(mappable, ax=ax, aspect=30, shrink=0.8, pad=0.02)
    bar.set_label(title, fontsize="small", **build_literal_properties(title))
    bar.ax.tick_params(which="both", length=0, labelsize="small")
    bar.ax.spines["outline"].set_visible(False)
    return bar
