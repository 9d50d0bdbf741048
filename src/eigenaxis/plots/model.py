"""Plots that need only a fitted model, and not its data."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Circle

from eigenaxis._typing import ComponentSelection, LoadingsKind
from eigenaxis.analysis.diagnostics import combine_contributions, compute_reconstruction_errors
from eigenaxis.analysis.inference.bootstrap import Bootstrap
from eigenaxis.analysis.tables import build_column_results, compute_loadings
from eigenaxis.backends.block import Array
from eigenaxis.errors import OptionError
from eigenaxis.model import Model
from eigenaxis.plots import marks, style
from eigenaxis.plots.loadings import DEFAULT_COMPONENT_COUNTS, ColumnLayout, LoadingsPlot
from eigenaxis.plots.marks import LabelLayout
from eigenaxis.plots.text import (
    MAX_LABEL_WIDTH,
    format_component_title,
    format_percent,
    shorten_labels,
)
from eigenaxis.validation import (
    POSITIVE_INTEGER,
    allow_choices,
    require_valid_option,
    validate_option,
)

# By default a scree plot shows the larger of this count and this factor times the retained count.
_MIN_SCREE_COMPONENTS, _SCREE_COMPONENT_FACTOR = 15, 1.3
# Above this many components, labelling each one clutters the plot.
_MAX_LABELLED_COMPONENTS = 12


class ModelPlots:
    """The plots of a fitted model: ``model.plot``.

    Each method draws on ``ax``, or on a new pyplot figure, and returns the axes. Components are
    given by number, counting from 1, or by name, such as ``"PC2"``.
    """

    def __init__(self, model: Model, max_label_width: int = MAX_LABEL_WIDTH) -> None:
        self._model, self._max_label_width = model, max_label_width

    def scree(
        self,
        top: int | None = None,
        *,
        intervals: Bootstrap | bool | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw each component's explained variance ratio, and the cumulative ratio.

        Parameters
        ----------
        top : int, optional
            The number of components to show. By default, somewhat more than were retained.
        intervals : Bootstrap or bool, optional
            The result of `Analysis.bootstrap` or, for an analysis, True to run it. Each retained
            ratio gets its confidence interval, in red if the component is not distinct.
        ax : Axes, optional
            The axes to draw on. By default, those of a new pyplot figure.

        Returns
        -------
        Axes

        Examples
        --------
        >>> import eigenaxis as ea
        >>> ax = ea.fit(ea.sample("usarrests"), scale=True).plot.scree()  # doctest: +SKIP
        """
        ratios, retained_count = self._select_variance_ratios(top), self._model.n_components
        intervals = self._resolve_intervals(intervals)
        ax = style.prepare_axes(ax, "y")
        counts, cumulative = np.arange(1, len(ratios) + 1), np.cumsum(ratios)
        is_short = len(ratios) <= _MIN_SCREE_COMPONENTS
        labels = LabelLayout(ax)
        bars = marks.draw_vertical_bars(ax, labels, ratios, retained_count)
        handles = dict(zip(["kept", "not kept"], bars, strict=False))
        line = ax.plot(counts, cumulative, "o-" if is_short else "-", color=style.NAVY, ms=3.5)[0]
        handles["cumulative"] = line
        if intervals is not None:
            lower, upper = intervals.shares[["lower", "upper"]].to_numpy(float)[: len(ratios)].T
            is_distinct = intervals.distinct.to_numpy(bool)[: len(lower)]
            for name, indices, colour in (
                (f"{100 * intervals.level:g}% interval", np.flatnonzero(is_distinct), "black"),
                ("too close to tell apart", np.flatnonzero(~is_distinct), style.RED),
            ):
                if indices.size:
                    handles[name] = marks.draw_error_bars(
                        ax, indices + 1, lower[indices], upper[indices], True, colour
                    )
        style.add_legend(ax, list(handles.values()), list(handles))

        labels.add_obstacle_points(marks.sample_polyline(np.column_stack([counts, cumulative])))
        advice = {
            k: rules for k, rules in self._group_retention_rules().items() if 1 <= k <= len(ratios)
        }
        if is_short and intervals is None:
            tops = np.column_stack([counts, ratios])[
                : retained_count if len(ratios) > _MAX_LABELLED_COMPONENTS else None
            ]
            labels.add(tops, list(map(format_percent, tops[:, 1])), max_distance=4)
        if retained_count <= len(ratios):
            note = f"{format_percent(cumulative[retained_count - 1])} with {retained_count:,}"
            labels.add(
                np.array([[retained_count, cumulative[retained_count - 1]]]),
                [note],
                (-1, 1),
                weight="bold",
            )
        if advice:
            points = np.array([(k, cumulative[k - 1]) for k in advice])
            ax.plot(*points.T, "o", ms=8, mfc="none", mec=style.RED)
            texts = ["\n".join(rules) for rules in advice.values()]
            labels.add(points, texts, (1, -1), color=style.RED, ma="left")

        ax.set(xlabel="Component", ylabel="Explained variance")
        ax.set(xlim=(0.4, len(ratios) + 0.6), ylim=(0, min(1.25 * cumulative[-1], 1.1)))
        style.set_integer_ticks(ax.xaxis, _MIN_SCREE_COMPONENTS + 1 if is_short else 8)
        style.set_percent_ticks(ax.yaxis)
        return ax

    def reconstruction_error(self, top: int | None = None, *, ax: Axes | None = None) -> Axes:
        """Draw the root-mean-square reconstruction error against the number of components.

        The error is per element, in the data's units, or in scaled units if the model scales.

        Parameters
        ----------
        top : int, optional
            The largest number of components to show.
        ax : Axes, optional
            The axes to draw on. By default, those of a new pyplot figure.

        Returns
        -------
        Axes
        """
        model = self._model
        unexplained, errors = compute_reconstruction_errors(
            model, self._select_variance_ratios(top)
        )
        curve = np.column_stack([np.arange(len(errors)), errors])
        ax = style.prepare_axes(ax, "y")
        ax.plot(
            *curve.T, "o-" if len(curve) <= 30 else "-", color=style.NAVY, ms=3.5, clip_on=False
        )
        if (retained_count := model.n_components) < len(unexplained):
            ax.plot(*curve[retained_count], "o", color=style.RED, ms=7, clip_on=False)
            labels = LabelLayout(ax)
            labels.add_obstacle_points(marks.sample_polyline(curve))
            note = (
                f"{errors[retained_count]:.3g} with {retained_count:,}\n"
                f"{format_percent(unexplained[retained_count])} of the variance lost"
            )
            labels.add(curve[retained_count, None], [note], (1, 1), ma="left")
        unit = ", scaled" if model.options.scale else ""
        ax.set(xlabel="Components kept", ylabel=f"RMS error per value{unit}", ylim=(0, None))
        style.set_integer_ticks(ax.xaxis)
        return ax

    def correlation_circle(
        self, components: ComponentSelection | None = None, top: int = 15, *, ax: Axes | None = None
    ) -> Axes:
        """Draw each column as an arrow to its correlations with two components.

        For a single component, draw a bar plot of its loadings instead.

        Parameters
        ----------
        components : pair of int or str, optional
            The components on the two axes. By default, the first two.
        top : int
            The maximum number of columns to draw as labelled arrows. The others are points.
        ax : Axes, optional
            The axes to draw on. By default, those of a new pyplot figure.

        Returns
        -------
        Axes
        """
        plane, model = self._resolve_plane(components), self._model
        if len(plane) == 1:
            return self.loadings(plane[0] + 1, "bars", top, ax=ax)
        self._require_variances()
        tips = build_column_results(model).correlations.to_numpy(float)[:, plane]
        displayed = self._column_layout.select_top_columns(tips.T, validate_count("top", top))
        ax = style.prepare_axes(ax, None, height=6.0)
        ax.add_patch(Circle((0, 0), 1, fill=False, color=style.LIGHT_GREY, linewidth=1))
        labels = LabelLayout(ax)
        marks.draw_arrows(
            ax, labels, tips[displayed], self._get_column_labels(displayed), style.NAVY
        )
        handles = {}
        if len(displayed) < np.count_nonzero(model.centre.spread):
            others = np.delete(tips, displayed, axis=0)
            handles["other columns"] = marks.draw_background_points(ax, others)
        names, correlations = self._get_supplementary_correlations(plane)
        if names:
            marks.draw_arrows(ax, labels, correlations[:top], names[:top], style.RED, dashed=True)
            handles["supplementary"] = Line2D([], [], color=style.RED, linestyle="--", linewidth=1)
        if handles:
            style.add_legend(ax, list(handles.values()), list(handles))
        ax.update_datalim([(-1.1, -1.05), (1.1, 1.05)])
        ax.set(xticks=np.linspace(-1, 1, 5), yticks=np.linspace(-1, 1, 5))
        ax.margins(0.02)
        self._set_component_axes(ax, plane)
        return ax

    def loadings(
        self,
        components: ComponentSelection | None = None,
        kind: LoadingsKind = "auto",
        top: int = 20,
        *,
        intervals: Bootstrap | bool | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the loadings: each component times its standard deviation.

        Parameters
        ----------
        components : int, str or sequence, optional
            By default, the first 2 for bars, 8 for a heat map and 10 for lines.
        kind : {"auto", "bars", "heatmap", "lines", "stack"}
            ``"auto"`` draws lines for spectra, bars for one component, and otherwise a heat map.
            ``"stack"`` offsets and normalizes each line, so that small components are visible.
        top : int
            The maximum number of columns to show as bars or in a heat map.
        intervals : Bootstrap or bool, optional
            As for `scree`. Each loading gets its confidence interval, on bars or lines.
        ax : Axes, optional
            The axes to draw on. By default, those of a new pyplot figure.

        Returns
        -------
        Axes
        """
        kind = self._resolve_kind(kind, components, bool(intervals))
        selected = self._resolve_components(components, DEFAULT_COMPONENT_COUNTS[kind])
        top = validate_count("top", top)
        plot = self._build_loadings_plot(selected, self._resolve_intervals(intervals))
        return plot.draw(kind, top, ax)

    def contributions(
        self, components: ComponentSelection = 1, top: int = 15, *, ax: Axes | None = None
    ) -> Axes:
        """Draw the columns that contribute most to the variance of one or more components.

        A dashed line marks the uniform contribution, 1 / p.

        Parameters
        ----------
        components : int, str or sequence
            The contributions to several components are averaged, weighted by eigenvalue.
        top : int
            The maximum number of columns to show.
        ax : Axes, optional
            The axes to draw on. By default, those of a new pyplot figure.

        Returns
        -------
        Axes
        """
        selected = self._resolve_components(components, 1)
        contributions = combine_contributions(
            self._model, self._model.directions[selected].astype(float) ** 2, selected
        )
        return self._plot_ranking(
            ax, contributions, top, self._get_column_labels, "columns", selected
        )

    def images(
        self,
        shape: Sequence[int] | None = None,
        components: ComponentSelection | None = None,
        *,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw components as a grid of images. Red is positive and blue is negative.

        Parameters
        ----------
        shape : (height, width) or (height, width, 3), optional
            The shape of the image that each row holds. By default, a square.
        components : int, str or sequence, optional
            By default, the first 12.
        ax : Axes, optional
            The axes to draw on. By default, those of a new pyplot figure.

        Returns
        -------
        Axes
        """
        model = self._model
        selected = self._resolve_components(components, _MAX_LABELLED_COMPONENTS)
        side = math.isqrt(model.n_features)
        shape = tuple(shape or self._column_layout.image_shape or (side, side))
        if math.prod(shape) != model.n_features or shape[2:] not in ((), (3,)) or len(shape) < 2:
            raise OptionError(
                f"{model.n_features:,} columns do not make an image of shape {shape}. "
                "Pass shape=(height, width), or (height, width, 3) for colour."
            )
        ax = style.prepare_axes(ax, None)
        images = model.directions[selected].reshape(-1, *shape)
        marks.draw_image_grid(ax, images, [self._format_title(index) for index in selected])
        return ax

    @cached_property
    def _column_layout(self) -> ColumnLayout:
        return ColumnLayout.from_model(self._model)

    @cached_property
    def _column_labels(self) -> list[str]:
        return shorten_labels(
            self._model.features or range(self._model.n_features), self._max_label_width
        )

    def _resolve_kind(
        self, kind: LoadingsKind, components: ComponentSelection | None, has_intervals: bool
    ) -> LoadingsKind:
        """Validate the ``kind`` of a loadings plot, and resolve ``"auto"``."""
        if kind == "auto":
            if self._column_layout.is_spectrum:
                return "lines"
            uses_bars = has_intervals or len(self._resolve_components(components, 2)) == 1
            return "bars" if uses_bars else "heatmap"
        validate_option("kind", kind, allow_choices(LoadingsKind))
        if has_intervals and kind not in ("bars", "lines"):
            raise OptionError(f'kind={kind!r} cannot show intervals. Pass "bars" or "lines".')
        return kind

    def _build_loadings_plot(
        self, selected: list[int], intervals: Bootstrap | None
    ) -> LoadingsPlot:
        model, bounds = self._model, None
        if intervals is not None:
            ends = intervals.loadings_lower, intervals.loadings_upper
            bounds = np.stack([end.to_numpy(float).T[selected] for end in ends])
        return LoadingsPlot(
            compute_loadings(model, selected).T,
            [model.component_names[index] for index in selected],
            model._host_variance_ratios[selected],
            self._column_labels,
            self._column_layout,
            "Weight" if np.isnan(model.deviations[0]) else "Loading",
            1.0 if model.options.is_standardized else None,
            bounds,
        )

    def _resolve_intervals(self, intervals: Bootstrap | bool | None) -> Bootstrap | None:
        """Validate the ``intervals`` argument, and return its `Bootstrap` or None."""
        if intervals is None or intervals is False:
            return None
        if intervals is True or len(getattr(intervals, "shares", ())) != self._model.n_components:
            raise OptionError("`intervals` must be a result of Analysis.bootstrap for this model.")
        return intervals

    def _get_variance_ratios(self) -> Array:
        """Return the variance ratio of every known component, or raise if there are none."""
        self._require_variances()
        if np.isnan(self._model.total_deviation):
            raise OptionError(
                "This plot needs the total variance. Pass total_variance= to Model.from_components."
            )
        return self._model._host_variance_ratios

    def _group_retention_rules(self) -> dict[int, list[str]]:
        """Map each suggested component count to the names of the rules that suggest it."""
        return {}

    def _get_supplementary_correlations(self, plane: list[int]) -> tuple[list[str], Array]:
        """Return the supplementary columns' names, and their correlations with two components."""
        return [], np.empty((0, 2))

    def _require_variances(self) -> None:
        if np.isnan(self._model.deviations).any():
            raise OptionError(
                "This plot needs the variances. Pass variances= and total_variance= to "
                "Model.from_components."
            )

    def _select_variance_ratios(self, top: int | None) -> Array:
        """Return the first ``top`` variance ratios, or by default more than were retained."""
        default_count = max(
            _MIN_SCREE_COMPONENTS,
            int(_SCREE_COMPONENT_FACTOR * len(self._resolve_components(None, None))),
        )
        return self._get_variance_ratios()[
            : default_count if top is None else validate_count("top", top)
        ]

    def _resolve_components(
        self, components: ComponentSelection | None, default_count: int | None
    ) -> list[int]:
        """Return the 0-based indices of ``components``, or of the first ``default_count``."""
        names = self._model.component_names
        if not names:
            raise OptionError("The model has no components to draw. Fit it with at least one.")
        if components is None:
            return list(range(len(names))[:default_count])
        items = np.atleast_1d(np.asarray(components, dtype=object)).tolist()
        requested = [item if isinstance(item, str) else f"PC{item}" for item in items]
        is_valid = bool(requested) and set(requested) <= set(names)
        expected = f'numbers from 1 to {len(names)}, or names such as "PC1"'
        require_valid_option(is_valid, "components", components, expected)
        return [names.index(name) for name in requested]

    def _resolve_plane(self, components: ComponentSelection | None) -> list[int]:
        """Return the 0-based indices of one or two ``components``, by default the first two."""
        plane = self._resolve_components(components, 2)
        require_valid_option(len(plane) <= 2, "components", components, "one or two components")
        return plane

    def _format_title(self, index: int) -> str:
        return format_component_title(
            self._model.component_names[index], self._model._host_variance_ratios[index]
        )

    def _set_component_axes(self, ax: Axes, plane: list[int]) -> None:
        style.set_equal_aspect(ax)
        ax.set(xlabel=self._format_title(plane[0]), ylabel=self._format_title(plane[1]))

    def _get_column_labels(self, indices: Sequence[int] | Array) -> list[str]:
        return [self._column_labels[index] for index in indices]

    def _plot_ranking(
        self,
        ax: Axes | None,
        contributions: Array,
        top: int,
        get_labels: Callable[[Array], list[str]],
        noun: str,
        selected: list[int],
    ) -> Axes:
        """Draw the ``top`` largest ``contributions`` as bars, with a line at the uniform value."""
        displayed = np.argsort(-contributions, kind="stable")[: validate_count("top", top)]
        ax = style.prepare_axes(ax, "x", style.compute_figure_height(len(displayed)))
        marks.draw_horizontal_bars(ax, contributions[None, displayed], [])
        marks.set_row_labels(
            ax,
            shorten_labels(get_labels(displayed), self._max_label_width),
            len(contributions),
            noun,
        )
        uniform_line = ax.axvline(
            1 / len(contributions), color=style.RED, linestyle="--", linewidth=1
        )
        style.add_legend(ax, [uniform_line], [f"if all {noun} were equal"])
        names = [self._model.component_names[index] for index in selected]
        target = " + ".join(names) if len(selected) < 4 else f"{len(selected)} components"
        ax.set_xlabel(
            format_component_title(
                f"Contribution to {target}", self._model._host_variance_ratios[selected].sum()
            )
        )
        style.set_percent_ticks(ax.xaxis)
        return ax


def validate_count(name: str, value: object) -> int:
    """Return ``value`` as an int. Raise OptionError, naming ``name``, unless it is >= 1."""
    return validate_option(name, value, POSITIVE_INTEGER)
