import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.collections import PathCollection, QuadMesh
from numpy.testing import assert_allclose
from plot_helpers import (
    SPECIAL_LABELS,
    create_axes,
    find_overlapping_labels,
    list_drawn_texts,
    make_rank_two_table,
    make_special_label_table,
)
from scipy import stats

import eigenaxis as ea
from eigenaxis.analysis.outliers import row_sample
from eigenaxis.analysis.outliers.row_sample import RowSample

ARRESTS = pd.read_csv(ea.sample("usarrests"), index_col=0)
IRIS = ea.analyze(ea.sample("iris"), scale=True)
PLOTS = ["scree", "scores", "biplot", "row_contributions", "outliers", "control_chart"]


def get_scatter_points(ax):
    return [
        np.asarray(item.get_offsets()) for item in ax.collections if type(item) is PathCollection
    ]


@pytest.mark.parametrize("name", PLOTS)
def test_plot_draws_on_axes_without_global_side_effects(name):
    before, figures, ax = dict(matplotlib.rcParams.copy()), pyplot.get_fignums(), create_axes()
    assert getattr(ea.analyze(ARRESTS, scale=True).plot, name)(ax=ax) is ax
    assert not find_overlapping_labels(ax)
    assert pyplot.get_fignums() == figures
    assert dict(matplotlib.rcParams.copy()) == before


def test_scores_match_svd_with_equal_aspect():
    centred = (ARRESTS - ARRESTS.mean()).to_numpy()
    left_vectors, values, _ = np.linalg.svd(centred, full_matrices=False)
    ax = ea.analyze(ARRESTS, 3).plot.scores((3, 1), ax=create_axes())
    assert_allclose(np.abs(get_scatter_points(ax)[0]), np.abs(left_vectors * values)[:, [2, 0]])
    assert ax.get_aspect() == 1
    assert ax.get_ylabel() == "PC1 (96.6%)"


def test_scree_marks_retention_rules():
    ax = ea.analyze(ARRESTS, scale=True).plot.scree(ax=create_axes())
    # R's eigenvalues are 2.48 and 0.99, so Kaiser's rule keeps one.
    assert [note.xy[0] for note in ax.texts if "Kaiser" in note.get_text()] == [1]
    assert len(ax.patches) == 4


@pytest.mark.parametrize("kind", ["rows", "mean"])
def test_ellipse_matches_chi2_or_hotelling_region(kind):
    ax = IRIS.plot.scores(color="Species", ellipses=kind, level=0.9, ax=create_axes())
    setosa = IRIS.rows.scores.to_numpy()[:50]
    offsets = ax.patches[0].get_xy() - setosa.mean(axis=0)
    distances = np.vecdot(offsets @ np.linalg.inv(np.cov(setosa.T)), offsets)
    hotelling_quantile = 2 * 49 / (50 * 48) * stats.f.ppf(0.9, 2, 48)
    assert_allclose(distances, stats.chi2.ppf(0.9, 2) if kind == "rows" else hotelling_quantile)


def test_categories_have_distinct_markers_and_colours():
    keys = IRIS.plot.scores(color="Species", ax=create_axes()).get_legend().legend_handles
    assert len({key.get_marker() for key in keys}) == len({key.get_color() for key in keys}) == 3


def test_color_series_is_aligned_by_index():
    plot = ea.analyze(ARRESTS).plot
    colors = [ARRESTS.Murder.to_numpy(), ARRESTS.Murder[::-1]]
    first, second = (plot.scores(color=color, ax=create_axes()).collections[0] for color in colors)
    assert_allclose(first.get_facecolors(), second.get_facecolors())


def test_colours_stay_aligned_after_dropping_rows():
    table = make_rank_two_table(40)
    table.iloc[3, 0] = np.nan
    analysis = ea.analyze(table, 2, missing="drop")
    ax = analysis.plot.scores(color=np.where(np.arange(40) == 10, "b", "a"), ax=create_axes())
    assert_allclose(get_scatter_points(ax)[-1], analysis.rows.scores.loc[[10]])


def test_biplot_arrows_are_proportional_to_loadings():
    analysis = ea.analyze(ARRESTS, scale=True)
    ax = analysis.plot.biplot(labels=False, ax=create_axes())
    tips = pd.DataFrame({note.get_text(): note.xy for note in ax.texts})[ARRESTS.columns]
    scale_factors = tips.to_numpy().T / analysis.columns.loadings.to_numpy()
    assert_allclose(scale_factors, scale_factors[0, 0])


def test_outlier_plot_draws_limits_and_labels_q_outlier():
    table = make_rank_two_table(200).rename(index="r{}".format)
    table.loc["r77", "x3"] += 6
    analysis = ea.analyze(table, 2)
    ax = analysis.plot.outliers(ax=create_axes())
    assert_allclose(ax.lines[0].get_xdata(), 199**2 / 200 * stats.beta.ppf(0.95, 1, 197 / 2))
    assert_allclose(ax.lines[2].get_ydata(), analysis.limits().q)
    assert_allclose(get_scatter_points(ax)[-1], [[analysis.rows.t2["r77"], analysis.rows.q["r77"]]])
    assert ax.texts[0].get_text() == "r77"


def test_control_chart_marks_monitor_alarms():
    table = make_rank_two_table(260)
    table.iloc[240:, 1] += 3
    analysis = ea.analyze(table[:200], 2)
    alarms = analysis.monitor().check(table[200:]).q_alarm
    ax = analysis.plot.control_chart(table[200:], ax=create_axes())
    assert sorted(get_scatter_points(ax)[-1][:, 0]) == np.flatnonzero(alarms).tolist()
    assert alarms[40:].all()


def test_large_table_uses_density_and_sample_keeps_outliers(monkeypatch):
    monkeypatch.setattr(row_sample, "MAX_SAMPLE_ROWS", 15_000)
    table = make_rank_two_table(60_000)
    table.iloc[[5, 59_999], 2] += 8
    plot = ea.analyze(table, 2).plot
    ax = plot.scores(ax=create_axes())
    assert [type(item) for item in ax.collections] == [QuadMesh]
    assert "of 60,000 rows" in ax.get_title("right")
    assert {5, 59_999} <= set(get_scatter_points(plot.control_chart(ax=create_axes()))[-1][:, 0])


def test_familywise_false_alarm_rate_is_bounded():
    rng = np.random.default_rng(0)
    tables = rng.normal(size=(200, 80, 12)) / np.arange(1, 13)
    flagged = [
        RowSample.from_analysis(ea.analyze(table, 3), []).outlier_count > 0 for table in tables
    ]
    assert np.mean(flagged) <= 0.08


def test_gross_outlier_does_not_mask_itself():
    table = make_rank_two_table(50)
    table.iloc[7, 4] += 15
    assert RowSample.from_analysis(ea.analyze(table, 2), []).outlier_indices[:1].tolist() == [7]


@pytest.mark.parametrize("name", PLOTS)
@pytest.mark.parametrize("count", [1, 2])
def test_plots_support_two_columns(name, count):
    assert getattr(ea.analyze(ARRESTS.iloc[:, :2], count).plot, name)(ax=create_axes()).has_data()


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("scores", {"labels": True}),
        ("scores", {"labels": False, "color": "$<i>_kind$"}),
        ("biplot", {"labels": False}),
        ("row_contributions", {}),
    ],
)
def test_labels_are_rendered_literally(name, options):
    ax = getattr(ea.analyze(make_special_label_table(), 2).plot, name)(
        **options, ax=create_axes((9, 7))
    )
    displayed = {label.get_text(): label for label in list_drawn_texts(ax)}
    (long,) = (label for label in displayed if label.startswith("long long"))
    assert len(long) <= 26
    for label in [*SPECIAL_LABELS[:-1], long]:
        assert not displayed[label].get_parse_math()


def test_multiindex_row_labels_format_dates():
    index = pd.MultiIndex.from_arrays([pd.date_range("2024-03-01", periods=2), [7, 8]])
    assert row_sample.format_row_names(index) == ["2024-03-01, 7", "2024-03-02, 8"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("scores", {"color": "Kind"}, 'The labels are: .*"Species"'),
        ("scores", {"color": [1, 2]}, "each of the 150 rows"),
        ("scores", {"color": np.arange(151)}, "each of the 150 rows"),
        ("scores", {"ellipses": "hull"}, "`ellipses` must be"),
        ("biplot", {"level": 95}, "between 0 and 1"),
        ("control_chart", {"statistic": "spe"}, "`statistic` must be"),
        ("outliers", {"alpha": 5}, "probability"),
    ],
)
def test_invalid_option_raises_without_creating_figure(name, options, message):
    figures = pyplot.get_fignums()
    with pytest.raises(ea.OptionError, match=message):
        getattr(IRIS.plot, name)(**options)
    assert pyplot.get_fignums() == figures


def test_html_repr_is_truncated_and_escaped():
    page = ea.analyze(make_rank_two_table(300, 60).rename(columns="<b>{}".format), 40)._repr_html_()
    assert "40 components of 300 rows × 60 columns" in page
    assert page.count("<tr>") <= 12
    assert "&lt;b&gt;x" in page
    assert "<b>x" not in page


def test_scree_and_loadings_draw_bootstrap_intervals():
    analysis = ea.analyze(ARRESTS, 2, scale=True)
    bootstrap = analysis.bootstrap(200)

    def get_segments(ax):
        return np.concatenate([lines.get_segments() for lines in ax.collections])

    ends = get_segments(analysis.plot.scree(intervals=bootstrap, ax=create_axes()))
    assert_allclose(ends[:, :, 1], bootstrap.shares[["lower", "upper"]])
    ax = analysis.plot.loadings(2, intervals=bootstrap, ax=create_axes())
    names = [label.get_text() for label in ax.get_yticklabels()]
    bounds = bootstrap.loadings_lower.PC2[names], bootstrap.loadings_upper.PC2[names]
    assert_allclose(get_segments(ax)[:, :, 0].T, bounds)
    with pytest.raises(ea.OptionError, match="for this model"):
        ea.analyze(ARRESTS, 3).plot.scree(intervals=bootstrap)


def test_association_heat_map_marks_significant_tests():
    table = pd.read_csv(ea.sample("iris"), index_col=0).assign(coin=["heads", "tails"] * 75)
    analysis = ea.analyze(table, 2, scale=True, supplementary=["Sepal.Width"])
    ax = analysis.plot.associations(ax=create_axes())
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert names == ["Species (η²)", "Sepal.Width (r)", "coin (η²)"]
    values = ax.collections[0].get_array()
    assert_allclose(values[1], analysis.rows.scores.corrwith(table["Sepal.Width"]))
    assert [text.get_text().endswith("*") for text in ax.texts[::2]] == [True, True, False]


def test_categories_are_drawn_at_mean_scores():
    ax = IRIS.plot.categories(ax=create_axes())
    means = IRIS.rows.scores.groupby(IRIS.rows.labels.Species).mean()
    assert_allclose(
        [note.xy for note in ax.texts], means.loc[[item.get_text() for item in ax.texts]]
    )


def test_color_accepts_fitted_column():
    plot = ea.analyze(ARRESTS).plot
    colors = ["Murder", ARRESTS.Murder.to_numpy()]
    first, second = (plot.scores(color=color, ax=create_axes()).collections[0] for color in colors)
    assert_allclose(first.get_facecolors(), second.get_facecolors())


def create_contaminated_table():
    table = make_rank_two_table(200)
    table.iloc[:40, 3] += 10
    return table


@pytest.mark.parametrize("alpha", [0.05, 0.01])
def test_robust_plots_match_limits_and_row_statistics(alpha):
    analysis = ea.analyze(create_contaminated_table(), 2, robust=True)
    rows, limits = analysis.rows, analysis.limits(alpha)
    ax = analysis.plot.outliers(alpha=alpha, ax=create_axes())
    assert_allclose([ax.lines[0].get_xdata()[0], ax.lines[1].get_ydata()[0]], limits)
    expected = np.column_stack([rows.t2, rows.q])[rows.outliers]
    assert_allclose(np.sort(get_scatter_points(ax)[-1], axis=0), np.sort(expected, axis=0))
    chart = analysis.plot.control_chart(alpha=alpha, ax=create_axes())
    assert_allclose(chart.lines[-1].get_ydata(), limits.q)


def test_robust_plot_limit_is_insensitive_to_outliers():
    table = create_contaminated_table()
    ax = ea.analyze(table, 2).plot.outliers(robust=True, ax=create_axes())
    assert_allclose(ax.lines[2].get_ydata(), ea.analyze(table[40:], 2).limits().q, rtol=0.15)


def test_density_plot_colours_by_category_or_value():
    table = make_rank_two_table(60_000)
    analysis = ea.analyze(table, 2)
    scores = analysis.rows.scores["PC1"].to_numpy()
    ax = analysis.plot.scores(color=np.where(scores > 0, "right", "left"), ax=create_axes())
    assert {"left", "right"} <= {text.get_text() for text in ax.texts}
    colours = ax.collections[0].get_array().reshape(-1, 4)
    assert len(np.unique(colours[colours[:, 3] > 0, :3], axis=0)) == 2
    ax = analysis.plot.scores(color=scores, ax=create_axes())
    colours = ax.collections[0].get_array().reshape(-1, 4)
    assert len(np.unique(colours[colours[:, 3] > 0, :3], axis=0)) > 20
