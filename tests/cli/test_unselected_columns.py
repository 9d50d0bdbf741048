"""No output contains a value from a column that ``columns`` or ``exclude`` deselected."""

import base64
import re
import zipfile
from pathlib import Path

import pandas as pd
import pytest

import eigenaxis as ea

SELECTIONS = ["--columns a,b,c", "--exclude email,city"]


@pytest.fixture(autouse=True)
def people(survey):
    """Write people.csv, whose first column is an id candidate and whose first row is an outlier."""
    frame = survey.drop(columns="name").assign(city=["secret-east", "secret-west"] * 30)
    frame.insert(0, "email", [f"secret-{row}@example.org" for row in range(60)])
    frame.loc[0, "a"] += 100
    frame.to_csv("people.csv", index=False)
    frame.to_parquet("people.parquet")
    Path("out").mkdir()
    return frame


def read_outputs():
    """Return the text of every output file, with archives and embedded figures decoded."""
    contents = []
    for path in filter(Path.is_file, Path("out").rglob("*")):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents += [archive.read(name).replace(b"\0", b"") for name in archive.namelist()]
        else:
            contents.append(content := path.read_bytes())
            images = re.findall(rb'src="data:image/svg\+xml;base64,([^"]*)"', content)
            contents += map(base64.b64decode, images)
    assert contents
    return b"\n".join(contents).decode(errors="replace")


def has_unselected_value(text):
    return bool(re.search(r"secret-(\d|east|west)", text))


@pytest.mark.parametrize("selection", SELECTIONS)
def test_fit_outputs_omit_unselected_columns(run, selection):
    outputs = "--report out/r.html --figures out/figures --model out/m.npz --scores out/s.csv"
    result = run(f"fit people.csv {selection} --robust --json {outputs}")
    assert not has_unselected_value(result.output + read_outputs())


@pytest.mark.parametrize("selection", [*SELECTIONS, "--mixed --columns a,b,group"])
@pytest.mark.parametrize("path", ["people.csv", "people.parquet"])
def test_scores_and_alarms_omit_unselected_columns(run, selection, path):
    run(f"fit {path} {selection} --model out/m.npz --scores out/s.csv")
    run(f"transform out/m.npz {path} {selection.removeprefix('--mixed')} -o out/t.csv")
    run(f"monitor {path} {path} {selection} --save out/monitor.npz -o out/checked.csv")
    output = run(f"monitor {path} {path} {selection} --json").output
    assert not has_unselected_value(output + read_outputs())
    assert ea.Monitor.load("out/monitor.npz").id_column is None


def test_monitored_rows_may_omit_excluded_column(run, people):
    people.drop(columns="email").to_csv("new.csv", index=False)
    run("monitor people.csv new.csv --exclude email,city -o out/checked.csv")
    assert not has_unselected_value(read_outputs())


@pytest.mark.parametrize("selection", [{"columns": list("abc")}, {"exclude": ["email", "city"]}])
def test_analyze_omits_unselected_columns(people, selection):
    analysis = ea.analyze(people, **selection)
    analysis.report("out/r.html")
    assert not has_unselected_value(read_outputs())
    assert {"email", "city"}.isdisjoint(analysis.rows.labels)


def test_columns_named_by_other_options_are_kept(run):
    (note,) = run.json("fit people.csv --columns a,b,c")["notes"]
    remedy = re.search(r"--id \w+", note)[0]
    run(f"fit people.csv --columns a,b,c {remedy} --color group --figures out --scores s.csv")
    assert list(pd.read_csv("s.csv")) == ["email", "group", "PC1", "PC2"]


def test_color_error_names_remedy(people):
    with pytest.raises(ea.OptionError, match="supplementary="):
        ea.analyze(people, columns=list("abc")).report("out/r.html", color="group")
    analysis = ea.analyze(people, columns=list("abc"), supplementary=["group"])
    assert analysis.rows.labels.group.equals(people.group)


def test_declared_row_names_are_kept(survey):
    survey.set_index("name").to_parquet("indexed.parquet")
    analysis = ea.analyze("indexed.parquet", columns=list("abc"))
    assert analysis.rows.scores.index.tolist() == survey.name.tolist()


@pytest.mark.parametrize("also_in_data", [False, True])
def test_exclude_applies_to_sample_sheet(run, survey, people, also_in_data):
    survey[["name", "group"]].assign(email=people.email).to_csv("sheet.csv", index=False)
    data = survey.assign(email=people.email) if also_in_data else survey
    data.to_csv("data.csv", index=False)
    run("fit data.csv --samples sheet.csv --exclude email --scores out/s.csv")
    assert list(pd.read_csv("out/s.csv")) == ["name", "group", "PC1", "PC2"]


@pytest.mark.parametrize(("name", "factor"), [("Total", 1), ("secret-east", 1), ("Total", 0)])
def test_summary_line_note_omits_unselected_columns(run, people, name, factor):
    table = people[["city", "email", "a", "b", "c"]]
    table.loc[60] = [name, "secret-60", *(factor * table[list("abc")].sum())]
    table.to_csv("totals.csv", index=False)
    output = run("fit totals.csv --columns a,b,c --report out/r.html").output
    assert "Line 62" in output and not has_unselected_value(output + read_outputs())
