import base64
import html
import json
import re
import shlex
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from plot_helpers import (
    SPECIAL_LABELS,
    create_axes,
    make_rank_two_table,
    make_special_label_table,
    make_spectra,
)

import eigenaxis as ea
from eigenaxis.preprocessing.steps import Step
from eigenaxis.report import explorer, provenance
from eigenaxis.report.context import ReportContext
from eigenaxis.report.figures import build_figures
from eigenaxis.report.tables import build_tables

TABLE = make_rank_two_table(30)


def render_report(analysis, directory, **options):
    analysis.report(directory / "report.html", **options)
    return (directory / "report.html").read_text(encoding="utf-8")


def extract_body(page):
    return re.sub(r'src="[^"]*"', "", page[page.index("<main>") : page.index("</main>")])


def test_embedded_script_reproduces_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    analysis = ea.analyze(ea.sample("usarrests"), 0.8, scale=True, supplementary=("Rape",))
    page = render_report(analysis, tmp_path)
    (tmp_path / "report.html").unlink()
    # The caller's matplotlib style must neither affect the report nor be changed by it.
    with matplotlib.style.context("dark_background"):
        before, figures = dict(matplotlib.rcParams.copy()), pyplot.get_fignums()
        exec(html.unescape(re.search(r"<code>(.*?)</code>", page, re.DOTALL)[1]), {})
        assert (dict(matplotlib.rcParams.copy()), pyplot.get_fignums()) == (before, figures)
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == page
    headings = re.findall("<h2>(.*?)</h2>", extract_body(page))
    assert headings[0] == "Findings"
    assert headings[-3:] == ["Certificate", "Methods", "To reproduce this report"]


def test_script_does_not_embed_in_memory_data():
    analysis = ea.analyze(TABLE, weights=np.full(30, 7), supplementary={"who": ["secret"] * 30})
    script = provenance.build_script(analysis, "/home/someone/out.html")
    assert "ea.analyze(data, weights=weights, supplementary=supplementary)" in script
    assert script.endswith("analysis.report('out.html')")


def test_page_omits_excluded_columns(tmp_path):
    TABLE.assign(email="someone@example.org").to_csv(tmp_path / "t.csv", index=False)
    assert "someone@" not in render_report(
        ea.analyze(tmp_path / "t.csv", exclude=["email"]), tmp_path
    )


def test_figure_labels_and_command_are_escaped(tmp_path):
    page = render_report(
        ea.analyze(make_special_label_table(), 2), tmp_path, command="fit '</code><img>'"
    )
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', page)
    texts = {
        text for image in images for text in ElementTree.XML(base64.b64decode(image)).itertext()
    }
    assert set(SPECIAL_LABELS[:-1]) <= texts
    assert "fit &#39;&lt;/code&gt;&lt;img&gt;&#39;" in page


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (TABLE[["x0"]], {}),
        (TABLE[["x0", "x1"]], {}),
        (TABLE[:3], {"n_components": None}),
        (
            TABLE.assign(none=None, same="a", day=pd.date_range("2024", periods=30)),
            {"n_components": 1},
        ),
        (TABLE * 1e200, {"whiten": True, "center": False, "weights": np.arange(30)}),
    ],
    ids=["one column", "two columns", "a null component", "odd labels", "huge and weighted"],
)
def test_degenerate_tables_render_without_nan(data, options, tmp_path):
    assert not re.search(
        r"\bnan\b", extract_body(render_report(ea.analyze(data, **options), tmp_path))
    )


def test_explorer_sample_is_noted_and_keeps_outliers():
    table = make_rank_two_table(40_000)
    outliers = np.arange(17, 40_000, 800)
    table.iloc[outliers, 3] += 8
    text, note, _ = explorer.build_explorer_data(ReportContext.from_analysis(ea.analyze(table, 2)))
    rows = json.loads(text)
    assert {f"row {row}" for row in outliers} <= {rows["names"][index] for index in rows["unusual"]}
    assert note.startswith(f"It shows {len(rows['names']):,} of the 40,000 rows")
    assert len(rows["names"]) < 5100


def test_explorer_size_is_bounded_with_long_labels():
    notes = [f"{row} {'长' * 200}" for row in range(6000)]
    table = make_rank_two_table(6000).set_axis(notes).assign(one=notes, two=notes)
    assert (
        len(
            explorer.build_explorer_data(ReportContext.from_analysis(ea.analyze(table, 2)))[
                0
            ].encode()
        )
        < 2_000_000
    )


def test_unwritable_path_error_names_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere\W+report\.html"):
        render_report(ea.analyze(TABLE), tmp_path / "nowhere")


def get_element_text(page, element_id):
    return html.unescape(re.search(rf'id="{element_id}"[^>]*>(.*?)</', page, re.DOTALL)[1])


def test_page_omits_local_directories(tmp_path):
    page = render_report(ea.analyze(ea.sample("iris")), tmp_path)
    assert "ea.analyze('sample:iris')" in get_element_text(page, "command")
    assert ea.sample("iris").parent.name not in extract_body(page).replace("sample:", "")

    directory = tmp_path / "private-project"
    directory.mkdir()
    TABLE.rename(index="s{}".format).to_csv(directory / "t.csv")
    sheet = pd.DataFrame({"name": [f"s{row}" for row in range(28)], "site": ["a", "b"] * 14})
    sheet.to_csv(directory / "sheet.csv", index=False)
    analysis = ea.analyze(ea.File(directory / "t.csv", sep=","), samples=directory / "sheet.csv")
    assert "private-project" not in render_report(analysis, tmp_path)


def test_multi_file_locations_omit_parent_directories(tmp_path):
    directory = tmp_path / "private-project" / "parts"
    directory.mkdir(parents=True)
    table = make_rank_two_table(60)
    table.iloc[40, 2] += 30
    table.iloc[50] = np.nan
    for name, rows in (("a.csv", table[:30]), ("b.csv", table[30:])):
        rows.to_csv(directory / name, index=False, na_rep="NA")
    page = render_report(ea.analyze(directory, 2), tmp_path)
    assert '>"b.csv", line 12' in html.unescape(extract_body(page))
    assert "private-project" not in page


def test_strip_directories_changes_only_paths(tmp_path):
    arguments = ["fit", tmp_path / "t.csv", f"--report={tmp_path / 'r.html'}", "--exclude", "mg/L"]
    command = provenance.strip_directories(shlex.join([*map(str, arguments), "--sep", "/"]))
    assert command == "fit t.csv --report=r.html --exclude mg/L --sep /"


@pytest.mark.parametrize("count", [10, 20])
def test_tables_note_truncated_components(count):
    report_context = ReportContext.from_analysis(
        ea.analyze(make_rank_two_table(60, 20), count, scale=True)
    )
    (table,) = (item for item in build_tables(report_context) if item.title == "Columns")
    assert len(table.header) == min(count, 12) + 2
    assert ("each component" if count == 10 else "first 12 of 20 components") in table.note
    assert table.csv_rows[0] == ["column", *report_context.model.component_names, "held"]


@pytest.mark.parametrize("supplementary", [(), ["octane"]])
def test_spectrum_with_extra_column_plots_all_components(supplementary):
    table = make_spectra().assign(octane=np.random.default_rng(0).normal(87, 150, 40))
    plots = build_figures(
        ReportContext.from_analysis(ea.analyze(table, 10, supplementary=supplementary))
    )
    lines = []
    for plot in plots["The columns"][:-1]:
        lines += [line for line in plot.draw(ax=create_axes()).lines if len(line.get_xdata()) > 2]
    assert [list(line.get_xdata()) for line in lines] == [list(range(900, 1700, 2))] * 10


def test_sampled_explorer_includes_linked_rows(tmp_path):
    page = render_report(
        ea.analyze(make_rank_two_table(30_000).rename(index="r{}".format), 5), tmp_path
    )
    rows = json.loads(get_element_text(page, "rows"))
    links = re.findall(r'data-row="(\d+)"><bdi class="name">(\w+)', page)
    assert len(links) >= 11
    assert len(rows["drawn"]) < 5100
    for index, name in links:
        assert rows["names"][int(index)] == name
        assert int(index) in rows["drawn"]


def test_figure_files_use_requested_color(tmp_path):
    analysis = ea.analyze(TABLE, 2)
    paths = analysis.figures(tmp_path / "new", color="x3", rotate="varimax")
    assert sorted(paths) == sorted((tmp_path / "new").iterdir())
    assert {"scree-plot.svg", "biplot.svg", "rotated-loadings.svg"} <= {item.name for item in paths}
    assert list(ElementTree.parse(tmp_path / "new" / "biplot.svg").getroot().itertext()).count("x3")
    with pytest.raises(ea.OptionError, match='no column "x9"'):
        analysis.figures(tmp_path / "other", color="x9")
    assert not (tmp_path / "other").exists()


def test_rotation_appears_in_all_report_sections(tmp_path):
    analysis = ea.analyze(TABLE, 2, scale=True)
    page, rotation = render_report(analysis, tmp_path, rotate="promax"), analysis.rotate("promax")
    top = rotation.loadings.RC1.idxmax()
    r = np.corrcoef(TABLE[top], rotation.scores.RC1)[0, 1]
    assert re.search(rf"<dt>RC1.*?{top}</bdi> \(r\xa0=\xa0{r:.2f}\)", page, re.DOTALL)
    axes = {
        axis["name"]: axis["values"] for axis in json.loads(get_element_text(page, "rows"))["axes"]
    }
    np.testing.assert_allclose(axes["RC2"], rotation.scores.RC2, rtol=1e-3)
    assert "rotated by promax" in get_element_text(page, "paragraph")
    assert "rotate='promax'" in get_element_text(page, "command")


def test_methods_text_states_steps_rule_and_version():
    counts = np.random.default_rng(0).poisson(20, (40, 30))
    analysis = ea.analyze(counts, preprocess="normalize=1e4,log1p", top=12, scale="pareto")
    text = provenance.describe_methods(ReportContext.from_analysis(analysis))
    phrases = [
        "40 rows and 30 columns",
        ea.__version__,
        "total of 10,000, then transformed to log(1",
    ]
    for phrase in [*phrases, "12 most variable", "Pareto", "Horn, 1965"]:
        assert phrase in text
    assert "preprocess='normalize=1e4,log1p'" in provenance.build_script(analysis, "r.html")


def test_every_preprocessing_step_has_description():
    assert set(provenance.STEP_DESCRIPTIONS) == {kind.name for kind in Step.__subclasses__()}


def test_covariance_report_omits_row_sections(tmp_path):
    page = render_report(
        ea.analyze(TABLE.cov(), 2, matrix="covariance"), tmp_path, rotate="varimax"
    )
    assert "KMO" in page
    assert "Unusual" not in page
    assert len(page) < 500_000


def test_mixed_report_has_category_figure(tmp_path):
    table = TABLE.map(lambda value: "high" if value > 0 else "low")
    page = render_report(ea.analyze(table, 2, mixed=True), tmp_path)
    assert 'data-figure="categories"' in page
    assert "multiple correspondence analysis" in page
    assert "not fitted" not in extract_body(page)
