"""The report in a headless browser, opened from its file."""

import csv
import io
from xml.etree import ElementTree

import browsers
import numpy as np
import pandas as pd
import pytest
from browsers import open_page
from numpy.testing import assert_allclose
from plot_helpers import SPECIAL_LABELS, make_special_label_table

import eigenaxis as ea
from eigenaxis.report import write_report

expect = pytest.importorskip("playwright.sync_api").expect

PHONE_VIEWPORT = {"width": 360, "height": 700}
FORMULA = '=HYPERLINK("x"), or not'
PLOT = "document.getElementById('scores')"


@pytest.fixture(scope="module")
def flowers():
    """Iris, with named rows, one mistyped value, and a category that is a spreadsheet formula."""
    table = pd.read_csv(ea.sample("iris"), index_col=0).rename(index="Plant {}".format)
    table = table.rename(index={"Plant 7": "Zoë's plant"})
    table.loc["Plant 120", "Sepal.Length"] = 0.6
    return table.assign(bed=[FORMULA, "north"] * 75)


@pytest.fixture(scope="module")
def analysis(flowers):
    return ea.analyze(flowers, 3, scale=True)


@pytest.fixture(scope="module")
def report(analysis, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    write_report(analysis, path, "eigenaxis fit flowers.csv --scale")
    return path


@pytest.fixture(scope="module")
def chromium():
    with browsers.launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def phone_tab(request, report, tmp_path_factory):
    if request.param == "chromium":
        with open_page(
            request.getfixturevalue("chromium"), report, viewport=PHONE_VIEWPORT
        ) as page:
            yield browsers.ChromiumTab(page)
    else:
        with browsers.launch_firefox(tmp_path_factory.mktemp("firefox")) as tab:
            tab.open(report, PHONE_VIEWPORT)
            yield tab


def move_to_point(page, point):
    page.locator("#scores").scroll_into_view_if_needed()
    page.locator("#scores .scatterlayer .point").nth(point).hover(force=True)
    return page.locator("#scores .hovertext")


def get_axis_ranges(page):
    return np.array(page.evaluate(f"[{PLOT}.layout.xaxis.range, {PLOT}.layout.yaxis.range]"))


def get_trace(page, name):
    return page.evaluate(f"{PLOT}.data.find((trace) => trace.name === '{name}')")


def parse_csv(content):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"))))


def test_page_fits_phone_viewport_with_legible_fonts(phone_tab):
    page = "document.documentElement"
    assert phone_tab.evaluate(f"{page}.scrollWidth <= {page}.clientWidth")
    smallest = phone_tab.evaluate(
        """[...document.images].map((image) => {
            const svg = atob(image.src.split(",")[1]);
            const fonts = [...svg.matchAll(/font(?:-size)?: [^;"]*?([\\d.]+)px/g)];
            const sizes = fonts.map((font) => Number(font[1]));
            return Math.min(...sizes) * image.clientWidth / svg.match(/viewBox="0 0 ([\\d.]+)/)[1];
        })"""
    )
    assert len(smallest) >= 8
    assert min(smallest) > 9.6  # 10 pixels, less the effect of a desktop scroll bar
    box = phone_tab.evaluate("document.querySelector('.nsewdrag').getBoundingClientRect().toJSON()")
    assert min(box["width"], box["height"]) > 240


def test_overflowing_table_shows_scroll_hint(phone_tab):
    # Whether these small tables overflow depends on the fonts, so force the first one to.
    phone_tab.evaluate("document.querySelector('.table .scroll').style.maxWidth = '9rem'")
    tables = phone_tab.evaluate(
        """new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => done(
            [...document.querySelectorAll(".table")].map((table) => {
                const box = table.querySelector(".scroll");
                const hint = table.querySelector(".scroll-hint");
                return [box.scrollWidth > box.clientWidth + 1, hint.checkVisibility()];
            })))))"""
    )
    assert tables[0] == [True, True]
    assert all(overflows == has_hint for overflows, has_hint in tables)


def test_csv_download_has_full_values_and_escapes_formulas(phone_tab, analysis):
    name, content = phone_tab.download("[data-table=columns]")
    assert name == "columns.csv"
    table = pd.read_csv(io.BytesIO(content), index_col=0)
    assert_allclose(table[["PC1", "PC2", "PC3"]], analysis.columns.correlations, rtol=1e-9)
    assert (table.to_numpy() < 0).any()
    categories = [row[1] for row in parse_csv(phone_tab.download("[data-table=categories]")[1])]
    assert f"'{FORMULA}" in categories
    rows = pd.read_csv(io.BytesIO(phone_tab.download("#rows-csv")[1]), index_col=0)
    assert_allclose(rows.loc[analysis.rows.index, "PC1":"PC3"], analysis.rows.scores, rtol=1e-3)


@pytest.mark.parametrize(
    ("button", "name"), [("[data-figure=biplot]", "biplot.svg"), ("#plot-svg", "rows.svg")]
)
def test_svg_download_includes_legend(phone_tab, button, name):
    filename, content = phone_tab.download(button)
    assert filename == name
    assert {"setosa", "virginica"} <= set(ElementTree.XML(content).itertext())


def test_row_search_and_copy_button(chromium, report, analysis, flowers):
    with open_page(chromium, report, permissions=["clipboard-read", "clipboard-write"]) as page:
        page.fill("#search", "zoe")
        expect(page.locator("#row-name")).to_have_text("Zoë's plant")
        mark = get_trace(page, "found")
        assert_allclose(mark["x"] + mark["y"], analysis.rows.scores.iloc[6, :2], rtol=1e-3)
        page.fill("#search", "12")
        expect(page.locator("#row-name")).to_have_text("Plant 12")
        expect(page.locator("#matches")).to_contain_text("12 rows match")
        page.fill("#search", "cactus")
        expect(page.locator("#matches")).to_contain_text("None of the 150 rows")
        expect(page.locator("#row")).to_be_hidden()

        page.locator("#findings a", has_text="Plant 120").last.click()
        first = page.locator("#row-cells tr").first.locator("th, td")
        median = f"{flowers['Sepal.Length'].median():g}"
        expect(first).to_contain_text(["Sepal.Length", "0.6", median])

        page.get_by_text("Copy the command").click()
        expect(page.get_by_text("Copied")).to_be_visible()
        assert (
            page.evaluate("navigator.clipboard.readText()") == "eigenaxis fit flowers.csv --scale"
        )


def test_keyboard_navigation_preserves_zoom(chromium, report, flowers):
    with open_page(chromium, report) as page:
        initial = get_axis_ranges(page)
        page.focus("#arrows")
        for key in ("Space", "Tab", "+", "ArrowRight"):
            page.keyboard.press(key)
        zoomed = get_axis_ranges(page)
        assert_allclose(np.diff(zoomed), np.diff(initial) / 1.5, rtol=0.02)
        assert zoomed[0].mean() > initial[0].mean()
        arrows = page.evaluate(f"{PLOT}.layout.annotations.filter((a) => a.name === 'arrow')")
        assert {arrow["text"] for arrow in arrows} == set(flowers.columns[:4])

        assert 119 in get_trace(page, "unusual row")["customdata"]
        page.locator("#legend button", has_text="virginica").press("Enter")
        assert 119 not in get_trace(page, "unusual row")["customdata"]
        page.select_option("#colour", label="Petal.Width")
        assert page.evaluate(f"{PLOT}.data[1].marker.color") == list(flowers["Petal.Width"][:100])
        # The colour bar narrows the plot, and the equal aspect ratio then changes the ranges.
        assert_allclose(get_axis_ranges(page).mean(axis=1), zoomed.mean(axis=1), atol=1e-6)
        assert_allclose(np.diff(get_axis_ranges(page)), np.diff(zoomed), rtol=0.15)
        page.locator("#legend button", has_text="Species: virginica").press("Enter")
        page.locator("#scores").press("0")
        assert page.evaluate(f"{PLOT}.layout.xaxis.autorange")

        page.select_option("#y", index=3)
        expect(page.locator("#scores .ytitle")).to_contain_text("PC4 (")
        numbers = flowers.iloc[:, :4]
        left_vectors, values, _ = np.linalg.svd((numbers - numbers.mean()) / numbers.std(), False)
        fourth = np.abs(page.evaluate(f"{PLOT}.data[1].y"))
        assert_allclose(fourth, np.abs(left_vectors[:, 3] * values[3]), rtol=1e-3)


def test_touch_zooms_and_selects_row(chromium, report):
    with open_page(
        chromium, report, viewport=PHONE_VIEWPORT, has_touch=True, is_mobile=True
    ) as page:
        initial = get_axis_ranges(page)
        page.get_by_label("Zoom in").tap()
        assert_allclose(np.diff(get_axis_ranges(page)), np.diff(initial) / 1.5, rtol=0.02)
        page.get_by_text("Reset zoom").tap()
        assert_allclose(get_axis_ranges(page), initial, rtol=0.02)

        page.locator("#scores").scroll_into_view_if_needed()
        box, session = page.locator(".nsewdrag").bounding_box(), page.context.new_cdp_session(page)
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        for event_type, distance in (("touchStart", 30), ("touchMove", 60), ("touchMove", 90)):
            points = [{"x": x + side * distance, "y": y} for side in (-1, 1)]
            session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        assert_allclose(np.diff(get_axis_ranges(page)), np.diff(initial) / 3, rtol=0.02)

        page.get_by_text("Reset zoom").tap()
        page.locator("#scores .scatterlayer .trace").nth(3).locator(".point").first.tap(force=True)
        expect(page.locator("#row-name")).to_have_text("Plant 120 (unusual)")


def test_labels_are_rendered_literally(chromium, tmp_path):
    ea.analyze(make_special_label_table(), 2).report(tmp_path / "report.html")
    with open_page(chromium, tmp_path / "report.html", viewport=PHONE_VIEWPORT) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
        assert set(SPECIAL_LABELS) <= set(page.locator("tbody th").all_text_contents())
        for row, label in enumerate(SPECIAL_LABELS):
            expect(move_to_point(page, row)).to_contain_text(label)
        page.select_option("#colour", label="$<i>_kind$")
        page.check("#arrows")
        page.fill("#search", "bold")
        for selector in ("#legend bdi", "#row-cells th", "#scores .annotation-text"):
            assert set(SPECIAL_LABELS[:-1]) <= set(page.locator(selector).all_text_contents())
        assert page.locator("main b, main i, main script").count() == 0
        page.emulate_media(media="print")
        expect(page.locator("#explorer")).to_be_hidden()
        expect(page.get_by_alt_text("Biplot")).to_be_visible()
