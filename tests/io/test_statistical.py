"""SPSS, Stata and SAS files are read by their declared formats and value labels."""

from datetime import date, datetime, time, timedelta

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import eigenaxis as ea
from eigenaxis.cli import main

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(8, 2)), columns=["mass", "span"])
WRITERS = {"dta": pyreadstat.write_dta, "sav": pyreadstat.write_sav, "xpt": pyreadstat.write_xport}

DAY, DATETIME, TIME = date(2021, 7, 1), datetime(2021, 7, 1, 13, 5, 9), time(13, 5, 9)
DAYS = (DAY - date(1960, 1, 1)).days
TIME_SECONDS = 13 * 3600 + 5 * 60 + 9
SECONDS = DAYS * 86_400 + TIME_SECONDS
SPSS_SECONDS = (DAY - date(1582, 10, 14)).days * 86_400
DATE_CASES = [
    ("dta", "%td %tdDD/NN/CCYY %-td %d %dD_m_Y", DAYS, DAY),
    ("dta", "%tc %tC %tcDDmonCCYY_HH:MM", 1000 * SECONDS, DATETIME),
    ("dta", "%tcHH:MM:SS", 1000 * SECONDS, TIME),
    ("dta", "%tw", 61 * 52 + 25, "2021w26"),
    ("dta", "%tm %tmCCYY-NN", 61 * 12 + 6, "2021-07"),
    ("dta", "%tm", -1, "1959-12"),
    ("dta", "%tq", 61 * 4 + 2, "2021Q3"),
    ("dta", "%th", 61 * 2 + 1, "2021H2"),
    ("dta", "%ty %tg %tbnyse", 2021, "2021"),
    ("dta", "%td", 99_999_999, "99999999"),
    ("sav", "DATE11 ADATE10 EDATE10 JDATE7 SDATE10 MOYR8 QYR8 WKYR10", SPSS_SECONDS, DAY),
    ("sav", "DATETIME20", SPSS_SECONDS + TIME_SECONDS, DATETIME),
    ("sav", "TIME8", TIME_SECONDS, TIME),
    ("sav", "DTIME12", 200_000, timedelta(seconds=200_000)),
    ("sav", "WKDAY3 MONTH3", 7, "7"),
    (
        "xpt",
        "DATE9. MONYY7. YYQ6. YYMMDD10. WORDDATE. YEAR4. NLDATE. EURDFDE9. E8601DA.",
        DAYS,
        DAY,
    ),
    ("xpt", "DATETIME20. DTMONYY7. E8601DZ. NLDATM.", SECONDS, DATETIME),
    ("xpt", "TIME8. MMSS. HOUR.", TIME_SECONDS, TIME),
    ("xpt", "TOD.", SECONDS, TIME),
]


def write_column(tmp_path, extension, values, **metadata):
    """Write `FRAME` with one more column, "item", and the given metadata for that column."""
    metadata = {name: {"item": value} for name, value in metadata.items()}
    frame = FRAME.assign(item=np.array(values, float))
    WRITERS[extension](frame, path := tmp_path / f"t.{extension}", **metadata)
    return path


@pytest.mark.parametrize(("extension", "formats", "stored", "expected"), DATE_CASES)
def test_date_variable_is_label(tmp_path, extension, formats, stored, expected):
    for display_format in formats.split():
        values = [stored] * 7 + [np.nan]
        path = write_column(tmp_path, extension, values, variable_format=display_format)
        analysis = ea.analyze(path, 1)
        assert analysis.model.features == ("mass", "span"), display_format
        labels = analysis.rows.labels["item"]
        assert labels.iloc[0] == expected and pd.isna(labels.iloc[-1]), display_format


@pytest.mark.parametrize(
    ("extension", "display_format"),
    [("dta", "%9.2f"), ("sav", "DOLLAR8.2"), ("xpt", "BEST12."), ("xpt", "DAYSOFF.")],
)
def test_other_display_format_is_fitted(tmp_path, extension, display_format):
    path = write_column(tmp_path, extension, FRAME["mass"] * 2, variable_format=display_format)
    assert ea.fit(path).features == ("mass", "span", "item")


def test_numeric_option_fits_stored_date_values(tmp_path):
    path = write_column(tmp_path, "dta", range(700, 708), variable_format="%tm")
    assert ea.fit(ea.File(path, numeric="item")).mean[2] == 703.5


@pytest.mark.parametrize("display_format", ["MOYR8", "DATETIME20", "TIME8", "DTIME12"])
def test_date_label_is_written_to_outputs(tmp_path, display_format):
    step = 60 if display_format == "TIME8" else 86_400
    path = write_column(tmp_path, "sav", np.arange(8) * step, variable_format=display_format)
    scores, report = tmp_path / "scores.csv", tmp_path / "report.html"
    arguments = ["fit", path, "--scores", scores, "--report", report]
    assert (
        CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    )
    assert pd.read_csv(scores)["item"].nunique() == 8


@pytest.mark.parametrize("extension", ["dta", "sav"])
@pytest.mark.parametrize(
    ("code", "label"), [(-9, "Refused"), (-8, "-8. Don’t know"), (99, "Not applicable")]
)
def test_nonresponse_code_is_missing(tmp_path, extension, code, label):
    values = [code, 12, 40, 3, 150, 8, 21, 5]
    path = write_column(tmp_path, extension, values, variable_value_labels={code: label})
    with pytest.raises(ea.DataError, match='column "item"'):
        ea.fit(path)
    analysis = ea.analyze(path, 1, missing="drop")
    assert_allclose(analysis.model.mean[2], np.mean(values[1:]))
    assert f'{code} ("{label}") in "item"' in analysis.reading.notes[0]
    assert np.isnan(ea.analyze(path, 1, supplementary=["item"]).rows.labels["item"].iloc[0])


def test_nonresponse_remains_category_of_label_column(tmp_path):
    labels = {-9: "Refused", 1: "Low", 2: "Medium", 3: "High"}
    path = write_column(tmp_path, "dta", [-9, 1, 2, 3] * 2, variable_value_labels=labels)
    assert ea.analyze(path, 1).rows.labels["item"].iloc[0] == "Refused"
    assert ea.fit(ea.File(path, numeric="item"), missing="drop").mean[2] == 2


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        ({-1: "Verweigert"}, [-1, 0, 1, 2, 3, 0, 1, 5]),
        ({99: "Verweigert", 98: "Weiß nicht"}, [99, 20, 31, 45, 38, 52, 27, 33]),
        ({9: "Verweigert", 1: "Nie", 5: "Immer"}, [9, 1, 2, 3, 4, 5, 3, 2]),
        ({-9: "Verweigert", -2: "Nie", 2: "Immer"}, [-9, -2, -1, 0, 1, 2, 0, 1]),
    ],
)
def test_ambiguous_code_raises_and_both_remedies_work(tmp_path, labels, values):
    path = write_column(tmp_path, "dta", values, variable_value_labels=labels)
    with pytest.raises(ea.DataError, match=r'na="Verweigert".*numeric=\["item"\]'):
        ea.fit(path)
    model = ea.fit(ea.File(path, na="Verweigert"), missing="drop")
    assert_allclose(model.mean[2], np.mean(values[1:]))
    assert_allclose(ea.analyze(path, numeric=["item"]).model.mean[2], np.mean(values))
    assert ea.analyze(path, exclude=["item"]).model.n_samples == 8


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        ({1: "Disagree", 9: "Agree"}, [5, 2, 9, 1, 6, 8, 7, 5]),
        ({-1: "Left", 1: "Right"}, [-1, 0, 1, 0, -1, 1, 0, 1]),
        ({99: "99 or more"}, [99, 3, 8, 20, 4, 7, 11, 2]),
        ({0: "None"}, [0, 1200, 3400, 0, 2800, 5100, 900, 1500]),
        ({1: "Refused"}, [0, 1, 0, 0, 1, 0, 0, 1]),
    ],
)
def test_labelled_measurement_is_fitted(tmp_path, labels, values):
    path = write_column(tmp_path, "dta", values, variable_value_labels=labels)
    assert_allclose(ea.fit(path).mean[2], np.mean(values))


def test_nonresponse_label_inside_scale_is_fitted(tmp_path):
    frame = FRAME.assign(item=[1.0, 2, 3, 3, 2, 1, 1, 3])
    labels = {"item": {1: "No", 2: "Don't know", 3: "Yes"}}
    options = {"variable_value_labels": labels, "variable_measure": {"item": "ordinal"}}
    pyreadstat.write_sav(frame, path := tmp_path / "t.sav", **options)
    assert_allclose(ea.fit(path).mean, frame.mean())
