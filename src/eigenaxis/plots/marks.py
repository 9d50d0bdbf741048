"""Drawing primitives, independent of PCA: label layout, bars, heat maps, lines, arrows, images."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, override

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Patch
from matplotlib.text import Annotation
from matplotlib.transforms import IdentityTransform

from eigenaxis.backends.block import Array
from eigenaxis.plots import style
from eigenaxis.plots.style import GREY
from eigenaxis.plots.text import build_literal_properties, format_percent

# Candidate label positions: 16 directions from the anchor, at each of these radii in points.
_ANGLES = np.arange(16) * np.pi / 8
_RADII = np.array([4.0, 10.0, 18.0, 28.0, 42.0, 60.0])
_CANDIDATE_DIRECTIONS = np.tile(
    np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]), (len(_RADII), 1)
)
_CANDIDATE_DISTANCES = np.repeat(_RADII, len(_ANGLES))
# Offset of the label's centre from each candidate position, in units of its half size.
_CANDIDATE_ALIGNMENTS = np.clip(1.5 * _CANDIDATE_DIRECTIONS, -1, 1)
_PADDING = np.array([2.0, 0.5])

# Cost of covering one mark, as an equivalent distance from the anchor in points.
_OCCLUSION_PENALTY = 14.0
# Obstacle points are subsampled to this count per call, to bound the layout time.
_MAX_OBSTACLE_POINTS = 1500

# Above these counts marks are too small to distinguish: bars become a step patch, points a raster.
_MAX_BARS, MAX_VECTOR_MARKS = 80, 500
_MAX_ANNOTATED_ROWS = 25
# Character width in ems, and the factor by which a layout engine widens the axes with their labels.
_CHARACTER_WIDTH, _LAYOUT_WIDTH_FACTOR = 0.62, 1.2
# A translucent box that keeps a label legible over other marks.
_LABEL_BACKGROUND = {
    "boxstyle": "round,pad=0.05",
    "facecolor": "white",
    "alpha": 0.6,
    "linewidth": 0,
}


class LabelLayout(Artist):
    """An artist that places the labels of one plot so that they do not overlap.

    Placement is greedy, in insertion order, and a label with no free position is hidden. It is
    repeated at each draw, so it remains valid after resizing and zooming.
    """

    zorder = 2.9  # below that of text, so that the layout runs before any label is drawn

    def __init__(self, ax: Axes) -> None:
        super().__init__()
        self._ax = ax
        self._annotations: list[tuple[Annotation, Array, float, bool]] = []
        self._obstacle_boxes = np.empty((0, 2, 2))
        self._obstacle_points = np.empty((0, 2))
        self.set_in_layout(False)
        ax.add_artist(self)

    def add_obstacle_points(self, points: Array) -> None:
        """Penalize label positions that cover these n×2 points, in data coordinates."""
        self._obstacle_points = np.vstack(
            [self._obstacle_points, points[:: len(points) // _MAX_OBSTACLE_POINTS + 1]]
        )

    def add_obstacle_boxes(self, boxes: Array) -> None:
        """Exclude label positions that overlap ``boxes``: (lower left, upper right) corners."""
        self._obstacle_boxes = np.concatenate([self._obstacle_boxes, boxes])

    def add(
        self,
        points: Array,
        texts: Sequence[str],
        preferred_direction: Any = (0.0, 1.0),
        max_distance: float = _RADII[-1],
        hide_if_occluding: bool = False,
        **properties: Any,
    ) -> None:
        """Add a label for each point, at most ``max_distance`` typographic points from it.

        Positions toward ``preferred_direction`` cost less. With ``hide_if_occluding``, a label is
        hidden if every free position covers an obstacle point.
        """
        defaults: dict[str, Any] = {
            "fontsize": "small",
            "ha": "center",
            "va": "center",
            "zorder": 6,
        }
        properties = defaults | properties
        directions = np.broadcast_to(preferred_direction, np.shape(points))
        for point, text, direction in zip(points, texts, directions, strict=True):
            annotation = self._ax.annotate(
                text,
                tuple(point),
                (0, 0),
                textcoords="offset points",
                **properties,
                **build_literal_properties(text),
            )
            annotation.set_in_layout(False)
            unit_direction = direction / (np.hypot(*direction) or 1.0)
            self._annotations.append((annotation, unit_direction, max_distance, hide_if_occluding))
        self.add_obstacle_points(points)

    @override
    def draw(self, renderer: RendererBase) -> None:
        """Move each label to its cheapest free position, and draw the leader lines."""
        ax, pixels_per_point = self._ax, np.asarray(renderer.points_to_pixels(1.0))
        obstacles = ax.transData.transform(self._obstacle_points) / pixels_per_point
        low, high = ax.bbox.get_points() / pixels_per_point
        legend = ax.get_legend()
        occupied = (
            ax.transData.transform(self._obstacle_boxes.reshape(-1, 2)).reshape(-1, 2, 2)
            / pixels_per_point
        )
        if legend is not None:
            occupied = np.vstack(
                [occupied, legend.get_window_extent(renderer).get_points()[None] / pixels_per_point]
            )
        leader_lines = []
        for annotation, preferred_direction, max_distance, hide_if_occluding in self._annotations:
            annotation.set_visible(True)
            point = ax.transData.transform(annotation.xy) / pixels_per_point
            half_size = (
                np.array(annotation.get_window_extent(renderer).size) / pixels_per_point / 2
                + _PADDING
            )
            ends: Array = point + _CANDIDATE_DIRECTIONS * _CANDIDATE_DISTANCES[:, None]
            centres = ends + _CANDIDATE_ALIGNMENTS * half_size
            boxes = np.stack([centres - half_size, centres + half_size], axis=1)
            is_free = ((boxes[:, 0] >= low) & (boxes[:, 1] <= high)).all(axis=1) & (
                max_distance >= _CANDIDATE_DISTANCES
            )
            is_free &= ~_find_overlaps(boxes, occupied).any(axis=1)
            nearby = obstacles[
                (np.abs(obstacles - point) < max_distance + 2 * half_size).all(axis=1)
            ]
            occluded_counts = _find_overlaps(boxes, np.stack([nearby - 2, nearby + 2], axis=1)).sum(
                axis=1
            )
            is_free &= occluded_counts == 0 if hide_if_occluding else True
            if not is_free.any() or (point < low).any() or (point > high).any():
                annotation.set_visible(False)
                continue
            costs = (
                _CANDIDATE_DISTANCES
                - 3 * (_CANDIDATE_DIRECTIONS @ preferred_direction)
                + _OCCLUSION_PENALTY * np.sqrt(occluded_counts)
            )
            best = np.where(is_free, costs, np.inf).argmin()
            annotation.xyann = tuple(centres[best] - point)
            occupied = np.concatenate([occupied, boxes[best, None]])
            if _CANDIDATE_DISTANCES[best] > _RADII[0]:
                leader_lines.append(np.array([point, ends[best]]) * pixels_per_point)
                obstacles = np.vstack([obstacles, np.linspace(point, ends[best], 6)])
        lines = LineCollection(
            leader_lines, colors=GREY, linewidths=0.5, transform=IdentityTransform()
        )
        lines.set_figure(ax.figure)
        lines.draw(renderer)


def _find_overlaps(boxes: Array, others: Array) -> Array:
    """Return a boolean matrix: whether ``boxes[i]`` overlaps ``others[j]``. A box is 2 corners."""
    (left, bottom), (right, top) = boxes.transpose(1, 2, 0)[..., None]
    (x0, y0), (x1, y1) = others.transpose(1, 2, 0)
    return (left < x1) & (right > x0) & (bottom < y1) & (top > y0)


def sample_polyline(vertices: Array) -> Array:
    """Return points sampled along the polyline through ``vertices``, for use as label obstacles."""
    return np.linspace(vertices[:-1], vertices[1:], 6).reshape(-1, 2)


def _compute_bar_width(bar_count: int) -> float:
    """Return the bar width as a fraction of the spacing. It is reduced for fewer than 4 bars."""
    return min(0.74, 0.15 * (bar_count + 1))


def draw_vertical_bars(
    ax: Axes, labels: LabelLayout, heights: Array, retained_count: int
) -> list[Artist]:
    """Draw bars at x = 1, 2, …, grey after ``retained_count``, and return their legend handles."""
    handles: list[Artist] = []
    bar_width = _compute_bar_width(len(heights))
    tops = np.column_stack([np.arange(len(heights)) + 1, heights])
    half_width = np.array([bar_width / 2, 0])
    labels.add_obstacle_boxes(np.stack([tops * (1, 0) - half_width, tops + half_width], axis=1))
    for start, values, colour in (
        (1, heights[:retained_count], style.BLUE),
        (retained_count + 1, heights[retained_count:], style.LIGHT_GREY),
    ):
        if len(values):
            positions = np.arange(start, start + len(values) + 1)
            if len(heights) <= _MAX_BARS:
                ax.bar(positions[:-1], values, bar_width, color=colour)
            else:
                ax.stairs(values, positions - 0.5, fill=True, color=colour)
            handles.append(Patch(color=colour))
    return handles


def draw_horizontal_bars(
    ax: Axes, series: Array, titles: Sequence[str], bounds: Array | None = None
) -> None:
    """Draw grouped horizontal bars, one colour for each row of ``series``.

    ``bounds`` holds the lower and upper ends of error bars, with shape (2, *series.shape).
    """
    group_width = _compute_bar_width(series.size)
    bar_width, positions = group_width / len(series), np.arange(series.shape[1]) - group_width / 2
    groups = [
        ax.barh(positions + index * bar_width, values, bar_width, align="edge", color=colour)
        for index, (values, colour) in enumerate(zip(series, itertools.cycle(style.COLOURS)))
    ]
    if bounds is not None:
        centres = positions + (np.arange(len(series))[:, None] + 0.5) * bar_width
        draw_error_bars(ax, centres.ravel(), bounds[0].ravel(), bounds[1].ravel(), vertical=False)
    ax.axvline(0, color=style.GREY, linewidth=0.6)
    ax.spines["left"].set_visible(False)
    if len(groups) > 1:
        style.add_legend(ax, [group[0] for group in groups], titles)


def set_row_labels(ax: Axes, names: Sequence[str], total_count: int, noun: str) -> None:
    """Set the y tick labels from top to bottom, and state ``total_count`` if rows are omitted."""
    ax.set_yticks(range(len(names)), names, **build_literal_properties(*names))
    ax.set_ylim(max(len(names), 1) - 0.5, -0.5)
    if len(names) < total_count:
        ax.set_ylabel(f"{len(names)} strongest of {total_count:,} {noun}", fontsize="small")


def draw_heat_map(
    ax: Axes, values: Array, limit: float | None, title: str, starred: Array | None = None
) -> None:
    """Draw a diverging heat map, annotated with its values if they fit, or else with a colour bar.

    The colours span ±``limit``, by default the largest absolute value. Cells where ``starred`` is
    true get an asterisk. Call `set_row_labels` first, since the labels reduce the available width.
    """
    limit = limit or float(np.abs(values).max(initial=0)) or 1.0
    row_count, column_count = values.shape
    mesh = ax.pcolormesh(
        np.arange(column_count + 1) - 0.5,
        np.arange(row_count + 1) - 0.5,
        values,
        cmap=style.DIVERGING,
        vmin=-limit,
        vmax=limit,
        edgecolor="white",
        linewidth=0.6,
    )
    decimals = max(0, 2 - math.floor(math.log10(limit)))
    character_count = len(f"{-limit:.{decimals}f}") + (starred is not None)
    is_annotated = (
        row_count <= _MAX_ANNOTATED_ROWS
        and character_count <= 8
        and has_width_for(ax, column_count, character_count)
    )
    if is_annotated:
        ax.set_xlabel(title, fontsize="small")
    else:
        style.add_colour_bar(ax, mesh, title)
    for index, value in np.ndenumerate(values):
        star = "*" if starred is not None and starred[index] else ""
        if is_annotated or star:
            text = f"{value:z.{decimals}f}".replace("-", "−") if is_annotated else ""
            text_colour = "white" if abs(value) > 0.6 * limit else "black"
            alignment: dict[str, Any] = {
                "ha": "center",
                "va": "center_baseline",
                "in_layout": False,
            }
            ax.text(
                index[1], index[0], text + star, color=text_colour, fontsize="small", **alignment
            )


def has_width_for(ax: Axes, text_count: int, character_count: int) -> bool:
    """Return whether ``text_count`` texts of ``character_count`` fit next to the y tick labels."""
    row_label_length = max((len(label.get_text()) for label in ax.get_yticklabels()), default=0)
    return (
        _CHARACTER_WIDTH * (text_count * character_count + row_label_length)
        <= style.measure_width_in_ems(ax) * _LAYOUT_WIDTH_FACTOR
    )


def set_component_labels(ax: Axes, names: Sequence[str], variance_ratios: Array) -> None:
    """Set the x tick labels to component names, with their variance ratios if those fit."""
    if has_width_for(ax, len(names), 8) and not np.isnan(variance_ratios).any():
        names = [
            f"{name}\n({format_percent(ratio)})"
            for name, ratio in zip(names, variance_ratios, strict=True)
        ]
    ax.set_xticks(range(len(names)), names, rotation=0 if has_width_for(ax, len(names), 5) else 90)


def draw_error_bars(
    ax: Axes, positions: Array, lower: Array, upper: Array, vertical: bool, colour: str = "black"
) -> Artist:
    """Draw an interval from ``lower`` to ``upper`` at each position, and return a legend handle."""
    draw = ax.vlines if vertical else ax.hlines
    draw(positions, lower, upper, color=colour, linewidth=1.2, zorder=3)
    return Line2D([], [], color=colour, linewidth=1.2)


def draw_stacked_lines(ax: Axes, positions: Array, series: Array, titles: Sequence[str]) -> None:
    """Draw each row of ``series`` as a vertically offset line, normalized by its maximum."""
    max_abs = np.abs(series).max(axis=1, keepdims=True)
    for index, values in enumerate(series / np.where(max_abs > 0, max_abs, 1.0)):
        ax.axhline(-index, color=style.LIGHT_GREY, linewidth=0.6, zorder=1)
        ax.plot(positions, 0.48 * values - index, color=style.NAVY, linewidth=1.1)
    ax.set_yticks(-np.arange(len(series)), titles)
    ax.set_ylim(0.45 - len(series), 0.55)
    ax.margins(x=0.01)


def draw_lines(
    ax: Axes, positions: Array, series: Array, titles: Sequence[str], bounds: Array | None = None
) -> None:
    """Draw each row of ``series`` as a line, and shade the band between any ``bounds``."""
    styles = zip(itertools.cycle(style.COLOURS), itertools.cycle(["-", (0, (5, 1)), (0, (1.5, 1))]))
    handles = [
        ax.plot(positions, values, color=colour, linestyle=dash, linewidth=1.3)[0]
        for values, (colour, dash) in zip(series, styles, strict=False)
    ]
    if bounds is not None:
        for line, lower, upper in zip(handles, *bounds, strict=True):
            ax.fill_between(positions, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.axhline(0, color=style.GREY, linewidth=0.6, zorder=1)
    ax.margins(x=0.01)
    style.add_legend(ax, handles, titles)


def draw_arrows(
    ax: Axes,
    labels: LabelLayout,
    tips: Array,
    names: Sequence[str],
    colour: str,
    dashed: bool = False,
) -> None:
    """Draw labelled arrows from the origin to ``tips``."""
    for tip in tips:
        arrow = FancyArrowPatch(
            (0, 0),
            tuple(tip),
            arrowstyle="->" if dashed else "-|>",
            mutation_scale=9,
            shrinkA=0,
            shrinkB=0,
            color=colour,
            linewidth=1,
            linestyle="--" if dashed else "-",
            zorder=2.5,
            in_layout=False,
        )
        ax.add_artist(arrow)
    ax.update_datalim(tips)
    labels.add_obstacle_points(np.linspace(0 * tips, tips, 24).reshape(-1, 2))
    labels.add(tips, names, tips, color=colour, bbox=_LABEL_BACKGROUND)


def draw_background_points(ax: Axes, points: Array) -> Artist:
    """Draw small grey points behind the other marks, and return their legend handle."""
    properties: dict[str, Any] = {"color": style.LIGHT_GREY, "ms": 3, "mew": 0, "zorder": 1}
    return ax.plot(*points.T, "o", rasterized=len(points) > MAX_VECTOR_MARKS, **properties)[0]


def draw_image_grid(ax: Axes, images: Array, titles: Sequence[str]) -> None:
    """Draw signed images in a titled grid, each normalized by its largest absolute value."""
    image_count, image_height, image_width = images.shape[:3]
    grid_column_count = min(
        image_count, math.ceil(math.sqrt(1.3 * image_count * image_height / image_width))
    )
    step = (1.08 * image_width, image_height + 0.24 * image_width)
    for index, (image, title) in enumerate(zip(images, titles, strict=True)):
        left, top = index % grid_column_count * step[0], index // grid_column_count * step[1]
        intensities = 0.5 + image / (2 * np.abs(image).max())
        colours = (
            intensities.clip(0, 1) if image.ndim == 3 else colormaps[style.DIVERGING](intensities)
        )
        ax.imshow(
            colours,
            extent=(left, left + image_width, top + image_height, top),
            interpolation="none",
        )
        font_size = "small" if grid_column_count <= 4 else 40 / grid_column_count
        ax.text(
            left + image_width / 2,
            top - 0.02 * image_width,
            title,
            ha="center",
            va="bottom",
            size=font_size,
        )
    bottom = (image_count - 1) // grid_column_count * step[1] + image_height
    ax.set(
        xlim=(0, (grid_column_count - 1) * step[0] + image_width),
        ylim=(bottom, image_height - step[1]),
    )
    ax.set_axis_off()
