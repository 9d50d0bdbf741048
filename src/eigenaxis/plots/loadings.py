"""Plots of loadings, and detection of the column layout: image, spectrum or unordered."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from numpy.lib.stride_tricks import sliding_window_view

from eigenaxis.backends.block import Array
from eigenaxis.errors import format_omitted
from eigenaxis.model import Model
from eigenaxis.plots import marks, style
from eigenaxis.plots.text import build_literal_properties, format_component_title

# Minimum column count for an image or a spectrum. Fewer columns are displayed individually.
_MIN_STRUCTURED_COLUMNS = 36
_MAX_PEAK_RADIUS = 256
# Minimum fraction of the columns in a spectrum, since its line plot omits the other columns.
_MIN_BAND_FRACTION = 0.75
_NUMBER = re.compile(r"\d+(?:\.\d+)?")

DEFAULT_COMPONENT_COUNTS = {"bars": 2, "heatmap": 8, "lines": 10, "stack": 10}
"""The default number of components for each ``kind`` of plot."""


@dataclass(frozen=True)
class SpectralBand:
    """The columns that form a spectrum or a time series, and their coordinates along it."""

    columns: Array
    positions: Array
    """The numbers in the column names, such as wavelengths, or else the column indices."""


@dataclass(frozen=True)
class ColumnLayout:
    """The structure of a model's columns, inferred from the smoothness of its components."""

    image_shape: tuple[int, ...] | None
    """The shape of the square image, grey or RGB, if the rows are images."""
    band: SpectralBand
    is_spectrum: bool
    """Whether the components vary smoothly along ``band``."""

    @classmethod
    def from_model(cls, model: Model) -> ColumnLayout:
        shape, band = _detect_image_shape(model), _detect_band(model)
        if model.options.mixed:
            return cls(None, band, False)
        if shape or len(band.columns) < _MIN_STRUCTURED_COLUMNS:
            return cls(shape, band, False)
        # A common factor makes columns similar at every lag, so lag 1 is compared with a long lag.
        long_lag_roughness = _compute_roughness(model, len(band.columns) // 4, band.columns)
        return cls(
            None,
            band,
            _compute_roughness(model, 1, band.columns) < 0.1 * min(1.0, long_lag_roughness),
        )

    def select_top_columns(self, magnitudes: Array, max_count: int) -> Array:
        """Return the indices of up to ``max_count`` columns with the largest absolute values.

        The rankings of the rows of ``magnitudes`` are interleaved. In a spectrum only local maxima
        are eligible, since the neighbours of one peak would otherwise fill the result.
        """
        magnitudes = np.abs(np.atleast_2d(magnitudes))
        if max_count < magnitudes.shape[1] and self.is_spectrum:
            band_magnitudes = magnitudes[:, self.band.columns]
            radius = min(band_magnitudes.shape[1] // 32, _MAX_PEAK_RADIUS)
            padded = np.pad(band_magnitudes, [(0, 0), (radius, radius)])
            local_maxima = sliding_window_view(padded, 2 * radius + 1, axis=1).max(axis=2)
            magnitudes[:, self.band.columns] = band_magnitudes * (band_magnitudes == local_maxima)
        ranked = np.argsort(-magnitudes, axis=1, kind="stable")[:, :max_count]
        interleaved = ranked.T[np.take_along_axis(magnitudes, ranked, axis=1).T > 0]
        return np.array(list(dict.fromkeys(interleaved.tolist()))[:max_count], dtype=int)


def _detect_image_shape(model: Model) -> tuple[int, ...] | None:
    """Return the shape of the square grey or RGB image that the columns form, or None."""
    for channels in (1, 3):
        side = math.isqrt(model.n_features // channels)
        if side * side * channels == model.n_features >= _MIN_STRUCTURED_COLUMNS:
            # In an image, vertical neighbours are more similar than pixels half a row apart.
            vertical_roughness = _compute_roughness(model, side * channels)
            if vertical_roughness < 0.6 * min(1.0, _compute_roughness(model, side // 2 * channels)):
                return (side, side) if channels == 1 else (side, side, channels)
    return None


def _detect_band(model: Model) -> SpectralBand:
    """Return the columns whose names differ only in one monotonic number, or else all columns."""
    names = [str(name) for name in model.features or ()]
    templates = [_NUMBER.sub("\0", name) for name in names]
    template, count = Counter(templates).most_common(1)[0] if names else ("", 0)
    if template.count("\0") == 1 and count >= _MIN_BAND_FRACTION * len(names):
        columns = np.flatnonzero([other == template for other in templates])
        positions = np.array([_NUMBER.findall(names[index])[0] for index in columns], dtype=float)
        steps = np.diff(positions)
        if (steps > 0).all() or (steps < 0).all():
            return SpectralBand(columns, positions)
    return SpectralBand(np.arange(model.n_features), np.arange(model.n_features))


def _compute_roughness(model: Model, lag: int, columns: Array | slice = slice(None)) -> float:
    """Return the normalized mean squared difference at ``lag`` in the first three components.

    It is near 0 if entries ``lag`` columns apart are equal, and near 1 if they are uncorrelated.
    """
    components = model.directions[:3, columns].astype(float)
    weights = np.nan_to_num(model._host_variance_ratios[:3], nan=1.0)
    mean_squared_differences = np.mean((components[:, lag:] - components[:, :-lag]) ** 2, axis=1)
    normalizer = 2 * weights @ np.mean(components**2, axis=1)
    return float(weights @ mean_squared_differences / normalizer) if normalizer else 1.0


@dataclass(frozen=True)
class LoadingsPlot:
    """The loadings of selected components, rotated or not, and the labels to plot them with."""

    values: Array
    """One row for each component."""
    component_names: Sequence[str]
    variance_ratios: Array
    column_labels: Sequence[str]
    column_layout: ColumnLayout
    quantity: str
    max_abs: float | None
    """The upper bound on ``abs(values)``, if there is one. It fixes a heat map's colour range."""
    bounds: Array | None = None
    """The lower and upper confidence bounds of ``values``, stacked on the first axis."""

    def draw(self, kind: str, top: int, ax: Axes | None) -> Axes:
        """Draw a plot of this ``kind``. Bars and heat maps show at most ``top`` columns."""
        if kind in ("lines", "stack"):
            return self._draw_spectrum(kind, ax)
        selected = self.column_layout.select_top_columns(self.values, top)
        # Group the columns by the component of their largest loading, in decreasing magnitude.
        magnitudes = np.abs(self.values[:, selected])
        selected = selected[np.lexsort([-magnitudes.max(axis=0), magnitudes.argmax(axis=0)])]
        ax = style.prepare_axes(
            ax, "x" if kind == "bars" else None, style.compute_figure_height(len(selected))
        )
        marks.set_row_labels(
            ax,
            [self.column_labels[index] for index in selected],
            len(self.column_labels),
            "columns",
        )
        if kind == "bars":
            titles = list(map(format_component_title, self.component_names, self.variance_ratios))
            marks.draw_horizontal_bars(
                ax, self.values[:, selected], titles, self._select_bounds(selected)
            )
            ax.set_xlabel(f"{self.quantity} on {titles[0]}" if len(titles) == 1 else self.quantity)
        else:
            marks.draw_heat_map(ax, self.values[:, selected].T, self.max_abs, self.quantity)
            marks.set_component_labels(ax, self.component_names, self.variance_ratios)
        return ax

    def _draw_spectrum(self, kind: str, ax: Axes | None) -> Axes:
        """Draw the loadings as lines over the spectral band, and note any columns outside it."""
        band = self.column_layout.band
        values = self.values[:, band.columns]
        if kind == "lines":
            ax = style.prepare_axes(ax)
            titles = list(map(format_component_title, self.component_names, self.variance_ratios))
            marks.draw_lines(ax, band.positions, values, titles, self._select_bounds(band.columns))
            ax.set_ylabel(self.quantity)
        else:
            ax = style.prepare_axes(ax, "x", style.compute_figure_height(2 * len(values)))
            titles = [
                format_component_title(*pair, "\n")
                for pair in zip(self.component_names, self.variance_ratios, strict=True)
            ]
            marks.draw_stacked_lines(ax, band.positions, values, titles)
        first, last = (self.column_labels[index] for index in band.columns[[0, -1]])
        title = f"Column, from {first} to {last}"
        excluded = np.setdiff1d(np.arange(len(self.column_labels)), band.columns)
        if excluded.size:
            suffix = format_omitted(excluded.size - 1)
            title += f"\n(not drawn: {self.column_labels[int(excluded[0])]}{suffix})"
        ax.set_xlabel(title, **build_literal_properties(title))
        return ax

    def _select_bounds(self, columns: Array) -> Array | None:
        return None if self.bounds is None else self.bounds[..., columns]
