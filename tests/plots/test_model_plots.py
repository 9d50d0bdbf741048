import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import font_manager, pyplot
from numpy.testing import assert_allclose
from plot_helpers import (
    SPECIAL_LABELS,
    create_axes,
    find_overlapping_labels,
    list_drawn_texts,
    make_spectra,
)

import eigenaxis as ea
from eigenaxis.plots import text
from eigenaxis.plots.loadings import ColumnLayout

ARRESTS = pd.read_csv(ea.sample("usarrests"), index_col=0)
PLOTS = ["scree", "reconstruction_error", "correlation_circle", "loadings", "contributions"]


@pytest.mark.parametrize("name", PLOTS)
def test_plot_draws_on_axes_without_global_side_effects(name):
    before, figures, ax = dict(matplotlib.rcParams.copy()), pyplot.get_fignums(), create_axes()
    assert getattr(ea.fit(ARRESTS, 3, scale=True).plot, name)(ax=ax) is ax
    assert not find_overlapping_labels(ax)
    assert pyplot.get_fignums() == figures
    assert dict(matplotlib.rcParams.copy()) == before


def test_plot_without_axes_creates_pyplot_figure():
    ax = ea.fit(ARRESTS).plot.scree()
    assert ax.figure is pyplot.gcf()
    pyplot.close(ax.figure)


def test_scree_ratios_match_r():
    ax = ea.fit(ARRESTS, scale=True).plot.scree(ax=create_axes())
    ratios = [0.6201, 0.2474, 0.0891, 0.0434]
    assert_allclose([bar.get_height() for bar in ax.patches], ratios, atol=1e-4)
    assert_allclose(ax.lines[0].get_ydata(), np.cumsum(ratios), atol=1e-4)


def test_reconstruction_error_matches_direct_rmse():
    table = ARRESTS.to_numpy()
    curve = ea.fit(table).plot.reconstruction_error(ax=create_axes()).lines[0].get_ydata()
    errors = [np.sqrt(np.mean((ea.fit(table, k).reconstruct(table) - table) ** 2)) for k in (1, 2)]
    assert_allclose(curve[1:3], errors)


@pytest.mark.parametrize("scale", [False, True])
def test_correlation_circle_arrows_match_correlations(scale):
    model = ea.fit(ARRESTS, 3, scale=scale)
    ax = model.plot.correlation_circle((1, "PC3"), ax=create_axes())
    scores = model.transform(ARRESTS)
    for annotation in ax.texts:
        assert_allclose(
            annotation.xy, scores[["PC1", "PC3"]].corrwith(ARRESTS[annotation.get_text()])
        )
    assert len(ax.texts) == 4
    assert ax.get_aspect() == 1
    assert ax.get_ylabel() == f"PC3 ({model.variance_ratios[2]:.1%})"


def test_contributions_are_weighted_by_eigenvalue():
    values, vectors = np.linalg.eigh(ARRESTS.corr())
    expected = vectors[:, -2:] ** 2 @ values[-2:] / values[-2:].sum()
    ax = ea.fit(ARRESTS, scale=True).plot.contributions([1, 2], ax=create_axes())
    assert_allclose([bar.get_width() for bar in ax.patches], np.sort(expected)[::-1])
    assert ax.get_yticklabels()[0].get_text() == ARRESTS.columns[expected.argmax()]


def test_wide_model_shows_only_top_columns():
    table = np.random.default_rng(0).normal(size=(20, 10_000))
    table[:, 1234] *= 50
    plot = ea.fit(table, 2).plot
    ax = plot.loadings(1, ax=create_axes())
    assert [label.get_text() for label in ax.get_yticklabels()][:1] == ["1234"]
    assert ax.get_ylabel() == "20 strongest of 10,000 columns"
    ax = plot.correlation_circle(ax=create_axes())
    assert len(ax.texts) == 15
    assert not find_overlapping_labels(ax)


def test_spectrum_loadings_use_wavelength_axis():
    ax = ea.fit(make_spectra(), 3).plot.loadings(ax=create_axes())
    assert_allclose(ax.lines[0].get_xdata(), np.arange(900, 1700, 2))


def test_column_layout_detects_spectra_and_images():
    from sklearn.datasets import load_digits

    rng = np.random.default_rng(0)
    survey = 3 * rng.normal(size=(200, 1)) + rng.normal(size=(200, 64))
    models = [ea.fit(table, 3) for table in (make_spectra(), load_digits().data, survey)]
    assert [ColumnLayout.from_model(model).is_spectrum for model in models] == [True, False, False]
    assert [ColumnLayout.from_model(model).image_shape for model in models] == [None, (8, 8), None]


def test_images_reshape_components():
    model = ea.fit(np.random.default_rng(0).normal(size=(30, 24)), 5)
    for shape in [(4, 6), (2, 4, 3)]:
        ax = model.plot.images(shape, ax=create_axes())
        assert [image.get_array().shape[:2] for image in ax.images] == [shape[:2]] * 5
    intensities = ax.images[1].get_array().ravel()
    assert_allclose(np.corrcoef(intensities, model.components[1])[0, 1], 1)


@pytest.mark.parametrize("name", PLOTS)
def test_plots_support_one_component(name):
    assert getattr(ea.fit(ARRESTS.iloc[:, :2], 1).plot, name)(ax=create_axes()).has_data()


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("name", ["correlation_circle", "loadings", "contributions"])
def test_labels_are_rendered_literally(name):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 6)), columns=SPECIAL_LABELS)
    ax = getattr(ea.fit(table, 2).plot, name)(ax=create_axes())
    displayed = {label.get_text(): label for label in list_drawn_texts(ax)}
    for label in [*SPECIAL_LABELS[:-1], "long long long lo…ng label"]:
        assert not displayed[label].get_parse_math()


def test_fallback_font_supplies_missing_glyphs():
    if not any("CJK" in font.name for font in font_manager.fontManager.ttflist):
        pytest.skip("no Chinese font is installed")
    path = font_manager.findfont(text.build_literal_properties("身高")["fontfamily"][-1])
    assert font_manager.get_font(path).get_char_index(ord("身"))


def test_model_without_variances_plots_weights_and_rejects_scree():
    plot = ea.Model.from_components([[0.6, 0.8]]).plot
    assert plot.loadings(ax=create_axes()).get_xlabel() == "Weight on PC1"
    with pytest.raises(ea.OptionError, match="needs the variances"):
        plot.scree()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("loadings", {"components": 0}, "numbers from 1 to 3"),
        ("loadings", {"kind": "pie"}, "heatmap"),
        ("correlation_circle", {"components": [1, 2, 3]}, "one or two"),
        ("contributions", {"top": 0}, "`top` must be an integer >= 1, got 0"),
        ("images", {"shape": (3, 3)}, "4 columns do not make an image"),
    ],
)
def test_invalid_option_raises_without_creating_figure(name, options, message):
    figures = pyplot.get_fignums()
    with pytest.raises(ea.OptionError, match=message):
        getattr(ea.fit(ARRESTS, 3).plot, name)(**options)
    assert pyplot.get_fignums() == figures


@pytest.mark.parametrize("seed", range(20))
def test_shortened_labels_are_unique(seed):
    rng = np.random.default_rng(seed)
    stems = [
        "How well did the staff do at ",
        "身高" * 9,
        "x" * 30,
        " on a scale of one to five",
        "_",
    ]
    parts = [[*rng.choice(stems, 2), "a", "bb"] for _ in range(5)]
    names = list({"".join(map(rng.choice, parts)) for _ in range(40)})
    shortened = text.shorten_labels(names)
    assert len(set(shortened)) == len(names)
    assert shortened == [
        text.shorten_label(name) for name in shortened
    ]  # each is within the maximum width


def test_long_labels_keep_distinguishing_substring():
    names = [
        f"Concentration of {metal} in the upper soil layer" for metal in ("lead", "zinc", "tin")
    ]
    ax = ea.fit(ARRESTS.iloc[:, :3].set_axis(names, axis=1), 2).plot.loadings(ax=create_axes())
    displayed = {label.get_text() for label in ax.get_yticklabels()}
    assert displayed == {f"Concentration of {metal}…" for metal in ("lead", "zinc", "tin")}
