"""Plots that need the analysed rows as well as the model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import override

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from eigenaxis._typing import (
    ColorOption,
    ComponentSelection,
    Data,
    EllipseKind,
    LoadingsKind,
    RotationMethod,
    StatisticName,
)
from eigenaxis.analysis import Analysis
from eigenaxis.analysis.diagnostics import combine_contributions, compute_ellipse
from eigenaxis.analysis.inference.bootstrap import Bootstrap
from eigenaxis.analysis.inference.component_count import select_standard_rules
from eigenaxis.analysis.monitoring.limits import Limits
from eigenaxis.analysis.outliers import DEFAULT_ALPHA
from eigenaxis.analysis.outliers.row_sample import RowSample, format_row_names, resolve_color_column
from eigenaxis.analysis.rotation import Rotation
from eigenaxis.analysis.rows import locate_rows
from eigenaxis.analysis.tables import compute_loadings, divide_or_zero
from eigenaxis.backends.block import Array
from eigenaxis.errors import OptionError
from eigenaxis.plots import marks, scatter, style
from eigenaxis.plots.marks import LabelLayout
from eigenaxis.plots.model import ModelPlots, validate_count
from eigenaxis.plots.scatter import ColourMapping
from eigenaxis.plots.text import (
    MAX_LABEL_WIDTH,
    build_literal_properties,
    shorten_label,
    shorten_labels,
)
from eigenaxis.validation import NONE, PROBABILITY, allow_choices, validate_option

# Scores on this many components are cached in the first pass, so later plots need no other pass.
CACHED_COMPONENT_COUNT = 12
# All rows are labelled up to the first count. Above it, at most the second count of outliers are.
_MAX_FULLY_LABELLED_ROWS, _MAX_LABELLED_OUTLIERS = 60, 8
# An outlier is labelled only beyond this distance, in units of the mean absolute score.
_MIN_LABEL_DISTANCE = 3
# No ellipses are drawn for more groups than this, since they would obscure the points.
_MAX_ELLIPSES = 10


class AnalysisPlots(ModelPlots):
    """The plots of an analysis: ``analysis.plot``.

    Each method draws on ``ax``, or on a new pyplot figure, and returns the axes. Components are
    given by number, counting from 1, or by name, such as ``"PC2"``.
    """

    def __init__(
        self,
        analysis: Analysis,
        rows: RowSample | None = None,
        max_label_width: int = MAX_LABEL_WIDTH,
    ) -> None:
        super().__init__(analysis.model, max_label_width)
        self._analysis = analysis
        # Cached samples, keyed by whether their distances are robust. `rows` is used for both.
        self._samples = {} if rows is None else {False: rows, True: rows}

    def scores(
        self,
        components: ComponentSelection | None = None,
        color: ColorOption = None,
        *,
        ellipses: EllipseKind | None = "rows",
        level: float = 0.95,
        labels: bool | int | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the rows on two components, at equal scales. Many rows are drawn as a density.

        Parameters
        ----------
        components : pair of int or str, optional
            By default, the first two. A single component is drawn against the row order.
        color : str or array_like, optional
            The name of a column, fitted or not, or one value for each row. Text, or integers with
            few distinct values, are categories. Other numbers get a colour scale.
        ellipses : {"rows", "mean", None}
            For each category, draw the normal prediction region of its rows, or the confidence
            region of its mean.
        level : float
            The probability of each ellipse.
        labels : bool or int, optional
            Label all rows, none, or this number of the outermost ones. By default, a small table's
            rows are labelled where there is space, and a large table's outliers.
        ax : Axes, optional
            The axes to draw on. By default, those of a new pyplot figure.

        Returns
        -------
        Axes
        """
        return self._plot_scores(components, color, ellipses, level, labels, ax, arrow_count=0)

    def biplot(
        self,
        components: ComponentSelection | None = None,
        color: ColorOption = None,
        *,
        top: int = 12,
        ellipses: EllipseKind | None = "rows",
        level: float = 0.95,
        labels: bool | int | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw `scores`, and each column as an arrow along its loadings.

        All arrows are scaled by one factor, to the radius of the scores.

        Parameters
        ----------
        components, color, ellipses, level, labels
            As for `scores`.
        top : int
            The maximum number of columns to draw.
        ax : Axes, optional
            The axes to draw on. By default, those of a new pyplot figure.

        Returns
        -------
        Axes

        Examples
        --------
        >>> import eigenaxis as ea
        >>> ax = ea.analyze(ea.sample("iris")).plot.biplot(color="Species")  # doctest: +SKIP
        """
        return self._plot_scores(
            components, color, ellipses, level, labels, ax, validate_count("top", top)
        )

    def row_contributions(
        self, components: ComponentSelection = 1, top: int = 15, *, ax: Axes | None = None
    ) -> Axes:
        """Draw the rows that contribute most to the variance of one or more components.

        Parameters
        ----------
        components : int, str or sequence
            The contributions to several components are averaged, weighted by eigenvalue.
        top : int
            The maximum number of rows to show.
        ax : Axes, optional
            The axes to draw on. By default, those of a new pyplot figure.

        Returns
        -------
        Axes
        """
        selected, table = self._resolve_components(components, 1), self._analysis.rows.contributions
        contributions = combine_contributions(
            self._model, table.iloc[:, selected].to_numpy(float).T / 100, selected
        )
        rows = self._get_row_sample()

        def get_labels(indices: Array) -> list[str]:
            index = table.index[indices]
            locations = (
                None if rows.has_names else locate_rows(self._analysis._source, index.to_numpy())
            )
            return format_row_names(index if locations is None else locations)

        return self._plot_ranking(ax, contributions, top, get_labels, "rows", selected)

    def categories(
        self, components: ComponentSelection | None = None, top: int = 30, *, ax: Axes | None = None
    ) -> Axes:
        """Draw each category of each categorical column at its `Analysis.categories` score.

        Parameters
        ----------
        components : pair of int or str, optional
            The components on the two axes. By default, the first two.
        top : int
            The maximum number of categories to label, by decreasing v-test on these components.
        ax : Axes, optional
            The axes to draw on. By default, those of a new pyplot figure.

        Returns
        -------
        Axes
        """
        plane, top = self._resolve_plane(components), validate_count("top", top)
        result = self._analysis.categories
        if len(plane) != 2 or result.scores.empty:
            raise OptionError("This plot needs two components and a categorical column.")
        points = result.scores.iloc[:, plane].to_numpy(float)
        squared_v_tests = (result.v_test.iloc[:, plane].to_numpy(float) ** 2).sum(axis=1)
        displayed = np.argsort(-squared_v_tests, kind="stable")[:top]
        columns, categories = (result.scores.index.get_level_values(level) for level in (0, 1))
        # A category that occurs in several columns, such as "yes", is prefixed with its column.
        names = np.where(
            categories.duplicated(False), columns + "=" + categories.astype(str), categories
        )
        ax = style.prepare_axes(ax, height=5.6)
        self._set_component_axes(ax, plane)
        labels = LabelLayout(ax)
        labels.add_obstacle_points(points)
        has_distinct_colours = columns.nunique() <= len(style.COLOURS)
        scatter.draw_points(
            ax,
            points,
            ColourMapping.from_column(pd.Series(columns, name=""))
            if has_distinct_colours
            else None,
        )
        labels.add(
            points[displayed],
            shorten_labels(names[displayed], self._max_label_width),
            max_distance=18,
        )
        ax.margins(0.12)
        return ax

    def associations(
        self, components: ComponentSelection | None = None, top: int = 20, *, ax: Axes | None = None
    ) -> Axes:
        """Draw `Analysis.associations` as a heat map. An asterisk marks an adjusted p < 0.05.

        Parameters
        ----------
        components : int, str or sequence, optional
            By default, the first eight.
        top : int
            The maximum number of covariates to show, by decreasing r² or η².
        ax : Axes, optional
            The axes to draw on. By default, those of a new pyplot figure.

        Returns
        -------
        Axes
        """
        selected, table = self._resolve_components(components, 8), self._analysis.associations
        top, component_count = validate_count("top", top), self._model.n_components
        if table.empty:
            raise OptionError(
                "There is no covariate. Pass a sample sheet, or supplementary columns."
            )
        values, p_values, statistics = (
            table[name].to_numpy().reshape(-1, component_count)[:, selected]
            for name in ("value", "p_adjusted", "statistic")
        )
        displayed = np.argsort(
            -np.where(statistics == "r", values**2, values).max(axis=1), kind="stable"
        )[:top]
        names = shorten_labels(
            table.index.get_level_values(0)[::component_count], self._max_label_width - 5
        )
        ax = style.prepare_axes(ax, None, style.compute_figure_height(len(displayed)))
        titles = [
            f"{names[index]} ({'r' if statistics[index, 0] == 'r' else 'η²'})"
            for index in displayed
        ]
        marks.set_row_labels(ax, titles, len(names), "covariates")
        marks.draw_heat_map(
            ax, values[displayed], 1.0, "r or η² (* adjusted p < 0.05)", p_values[displayed] < 0.05
        )
        marks.set_component_labels(
            ax,
            [self._model.component_names[index] for index in selected],
            self._model._host_variance_ratios[selected],
        )
        return ax

    def rotated_loadings(
        self,
        rotation: RotationMethod | Rotation = "varimax",
        kind: LoadingsKind = "auto",
        top: int = 25,
        *,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the `loadings` of all the rotated components.

        Parameters
        ----------
        rotation : {"varimax", "quartimax", "promax", "oblimin"} or Rotation
            A method of `Analysis.rotate`, or its result.
        kind, top
            As for `loadings`.
        ax : Axes, optional
            The axes to draw on. By default, those of a new pyplot figure.

        Returns
        -------
        Axes
        """
        kind, top = self._resolve_kind(kind, None, False), validate_count("top", top)
        rotated = self._analysis.rotate(rotation) if isinstance(rotation, str) else rotation
        loadings = replace(
            self._build_loadings_plot([0], None),
            values=rotated.loadings.to_numpy(float).T,
            component_names=list(map(str, rotated.names)),
            variance_ratios=rotated.variance.percent.to_numpy(float) / 100,
            quantity=f"Loading after {rotated.method}",
        )
        return loadings.draw(kind, top, ax)

    def outliers(
        self,
        data: Data | None = None,
        alpha: float = DEFAULT_ALPHA,
        *,
        robust: bool = False,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw each row's T² against its Q, with the control limits, and label the extreme rows.

        If the components leave no residual, draw the `control_chart` of T² instead.

        Parameters
        ----------
        data : array_like, table or path, optional
            New rows, to compare with the limits of `Analysis.monitor`. By default, the fitted rows.
        alpha : float
            The probability that a normally distributed row exceeds each limit.
        robust : bool
            Compute the fitted rows' distances from a PCA of the inliers, as the report does, so
            that outliers cannot mask each other.
        ax : Axes, optional
            The axes to draw on. By default, those of a new pyplot figure.

        Returns
        -------
        Axes
        """
        if not self._get_row_sample(robust=robust).reference.has_q:
            return self.control_chart(data, alpha, statistic="t2", robust=robust, ax=ax)
        return scatter.plot_t2_against_q(self._build_chart_data(data, alpha, robust), ax)

    def control_chart(
        self,
        data: Data | None = None,
        alpha: float = DEFAULT_ALPHA,
        *,
        statistic: StatisticName | None = None,
        robust: bool = False,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw Q or T² for each row in data order, with its control limit.

        Parameters
        ----------
        data, alpha, robust
            As for `outliers`.
        statistic : {"q", "t2"}, optional
            By default Q, unless the components leave no residual.
        ax : Axes, optional
            The axes to draw on. By default, those of a new pyplot figure.

        Returns
        -------
        Axes
        """
        has_residual = self._get_row_sample(robust=robust).reference.has_q
        statistic = statistic or ("q" if has_residual else "t2")
        validate_option("statistic", statistic, allow_choices(StatisticName))
        if statistic == "q" and not has_residual:
            raise OptionError('The components leave no residual. Keep fewer, or draw "t2".')
        return scatter.plot_control_chart(
            self._build_chart_data(data, alpha, robust), statistic, ax
        )

    def _get_row_sample(self, components: Iterable[int] = (), robust: bool = False) -> RowSample:
        """Return the cached row sample, recomputed if it lacks the scores on ``components``."""
        robust = robust or self._analysis.outliers is not None
        requested = {*self._resolve_components(None, CACHED_COMPONENT_COUNT), *components}
        if robust not in self._samples or not requested <= set(self._samples[robust].components):
            self._samples[robust] = RowSample.from_analysis(self._analysis, requested, robust)
        return self._samples[robust]

    def _plot_scores(
        self,
        components: ComponentSelection | None,
        color: ColorOption | ColourMapping,
        ellipses: EllipseKind | None,
        level: float,
        row_labels: bool | int | None,
        ax: Axes | None,
        arrow_count: int,
    ) -> Axes:
        """Draw a score plot, or a biplot if ``arrow_count`` is positive."""
        validate_option("ellipses", ellipses, allow_choices(EllipseKind) | NONE)
        validate_option("level", level, PROBABILITY)
        plane = self._resolve_plane(components)
        rows = self._get_row_sample(plane)
        colour_mapping = (
            color
            if color is None or isinstance(color, ColourMapping)
            else ColourMapping.from_column(resolve_color_column(self._analysis, rows, color))
        )
        points = rows.get_scores(plane)
        displayed = _select_labelled_rows(rows, points, row_labels)
        ax = style.prepare_axes(ax, height=5.6)
        labels = LabelLayout(ax)
        if len(plane) == 1:
            title, positions = rows.sequence_axis
            points, ellipses = np.column_stack([positions, points]), None
            ax.set_xlabel(shorten_label(title), **build_literal_properties(title))
            ax.set_ylabel(self._format_title(plane[0]))
            style.set_integer_ticks(ax.xaxis, 5)
        else:
            self._set_component_axes(ax, plane)
            if arrow_count:
                self._draw_loading_arrows(ax, labels, plane, points, arrow_count)

        note = ""
        if colour_mapping is not None and colour_mapping.groups:
            if ellipses and _draw_group_ellipses(
                ax, points, rows.weights, colour_mapping, ellipses, level
            ):
                note = f"{100 * level:g}% ellipses{' of the means' if ellipses == 'mean' else ''}"
            if scatter.needs_density_plot(points):
                scatter.add_group_labels(labels, points, colour_mapping)
        scatter.draw_points(ax, points, colour_mapping, note)
        scatter.annotate_sample_size(ax, len(points), rows.row_count)
        is_crowded = row_labels is None and len(displayed) > _MAX_LABELLED_OUTLIERS
        placement = {"max_distance": 10 if is_crowded else 28, "hide_if_occluding": is_crowded}
        scatter.add_row_labels(ax, labels, points, displayed, rows.index, alpha=0.8, **placement)
        ax.margins(0.07)
        return ax

    def _draw_loading_arrows(
        self, ax: Axes, labels: LabelLayout, plane: list[int], points: Array, top: int
    ) -> None:
        """Draw the ``top`` loading vectors, scaled by one factor to the radius of ``points``."""
        tips = compute_loadings(self._model, plane)
        displayed = self._column_layout.select_top_columns(tips.T, top)
        if displayed.size:
            # A quantile, so that one outlier does not determine the scale.
            scale_factor = (
                np.quantile(np.hypot(*points.T), 0.97) / np.hypot(*tips[displayed].T).max()
            )
            marks.draw_arrows(
                ax,
                labels,
                tips[displayed] * scale_factor,
                self._get_column_labels(displayed),
                style.NAVY,
            )

    def _build_chart_data(
        self, data: Data | None, alpha: float, robust: bool
    ) -> scatter.ControlChartData:
        """Return T², Q and their limits for ``data``, or for the fitted rows if it is None."""
        if data is None:
            rows = self._get_row_sample(robust=robust)
            reference = rows.reference
            chart_data = scatter.ControlChartData(
                *(rows.index, rows.sequence_axis, rows.t2, rows.q, rows.row_count, alpha),
                *reference.compute_limits(alpha),
                is_capped=reference.is_capped,
            )
            if reference.excludes_outliers:
                return replace(chart_data, familywise_limits=None, outlier_ratios=rows.limit_ratios)
            return chart_data
        monitor = self._analysis.monitor(alpha)
        result = monitor.check(data)
        positions = np.flatnonzero(result.t2.notna())
        t2, q = result[["t2", "q"]].to_numpy(float)[positions].T
        limits = Limits(monitor.t2_limit, monitor.q_limit)
        order_axis = "Row, counted from 0", positions
        return scatter.ControlChartData(
            result.index[positions], order_axis, t2, q, len(positions), alpha, limits
        )

    @override
    def _resolve_intervals(self, intervals: Bootstrap | bool | None) -> Bootstrap | None:
        if intervals is True:
            return self._analysis.bootstrap()
        return super()._resolve_intervals(intervals)

    @override
    def _get_variance_ratios(self) -> Array:
        return self._analysis.shares

    @override
    def _group_retention_rules(self) -> dict[int, list[str]]:
        if not self._model.n_samples:
            return {}
        rules = select_standard_rules(self._analysis.advice)
        return {
            int(k): list(group.index) for k, group in rules[~rules.at_least].groupby("components")
        }

    @override
    def _get_supplementary_correlations(self, plane: list[int]) -> tuple[list[str], Array]:
        if not self._analysis.has_rows or self._get_row_sample().labels.columns.empty:
            return super()._get_supplementary_correlations(plane)
        table = self._analysis.supplementary.correlations
        names = shorten_labels(table.index, self._max_label_width)
        return names, table.iloc[:, plane].to_numpy(float)


def _select_labelled_rows(rows: RowSample, scores: Array, requested: bool | int | None) -> Array:
    """Return the indices of the rows to label, most extreme first, for the ``labels`` argument."""
    if requested is None and not (rows.has_names and len(scores) <= _MAX_FULLY_LABELLED_ROWS):
        # An outlier in other components can be central in this plane, where a label covers points.
        distances = np.hypot.reduce(
            divide_or_zero(scores, np.abs(scores).mean(axis=0)), axis=1, initial=0
        )
        outliers = rows.outlier_indices
        return outliers[distances[outliers] > _MIN_LABEL_DISTANCE][:_MAX_LABELLED_OUTLIERS]
    if not requested and requested is not None:
        return np.empty(0, int)
    count = (
        marks.MAX_VECTOR_MARKS
        if requested is None or requested is True
        else validate_count("labels", requested)
    )
    return np.argsort(-np.hypot.reduce(scores, axis=1, initial=0), kind="stable")[:count]


def _draw_group_ellipses(
    ax: Axes,
    points: Array,
    weights: Array,
    colour_mapping: ColourMapping,
    kind: EllipseKind,
    level: float,
) -> bool:
    """Draw each category's ellipse, and return whether there are any."""
    groups = [
        (code, group) for code, group in enumerate(colour_mapping.groups) if not group.is_pooled
    ]
    initial_patch_count = len(ax.patches)
    for code, group in groups if len(groups) <= _MAX_ELLIPSES else ():
        members = colour_mapping.values == code
        outline = compute_ellipse(points[members], weights[members], kind, level)
        if outline is not None:
            scatter.draw_ellipse(ax, outline, group.colour, int(members.sum()))
    return len(ax.patches) > initial_patch_count
