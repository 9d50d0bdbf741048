import re

import numpy as np
import pandas as pd
import pytest
from plot_helpers import create_axes, make_rank_two_table, make_spectra
from sklearn.datasets import load_digits

import eigenaxis as ea
from eigenaxis.report import context
from eigenaxis.report.context import ReportContext
from eigenaxis.report.findings import build_findings

ARRESTS = pd.read_csv(ea.sample("usarrests"), index_col=0)


def compute_findings(data, *arguments, **options):
    result = build_findings(ReportContext.from_analysis(ea.analyze(data, *arguments, **options)))
    return {finding.topic: "".join(finding.parts).replace("\xa0", " ") for finding in result}


def test_finding_values_match_r():
    result = compute_findings(ARRESTS, scale=True)
    assert result["How many"].startswith("2 components explain 86.8% of the variance of 4 columns.")
    assert result["PC1"].startswith(
        "It rises with Assault (r = 0.92), Rape (r = 0.86) and Murder (r = 0.84)."
    )
    assert "from North Dakota at the low end to Florida at the high end" in result["PC1"]
    assert "Units" not in result


def test_scale_dominance_warning_is_first():
    topic, text = next(iter(compute_findings(ARRESTS).items()))
    ratio = ARRESTS.var().Assault / ARRESTS.var().sum()
    assert topic == "One unit dominates"
    assert text.startswith(f"Assault alone holds {ratio:.1%} of the variance")


def test_dominance_lists_only_large_scale_columns():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 6)), columns=list("abcdef"))
    assert "None dominates" in compute_findings(table)["Units"]
    table[["b", "e"]] *= [100, 90]
    assert compute_findings(table)["Units dominate"].startswith(
        "b and e hold >99.9% of the variance"
    )


def test_associated_covariates_are_reported():
    iris = pd.read_csv(ea.sample("iris"), index_col=0)
    result = compute_findings(
        iris.assign(area=iris.iloc[:, 2] * iris.iloc[:, 3]), scale=True, supplementary="area"
    )
    assert (
        "Species accounts for 93% of it: virginica is highest and setosa lowest." in result["PC1"]
    )
    assert "it correlates with area (r = 0.9" in result["PC1"]


def test_chance_association_of_small_groups_is_ignored():
    table = make_rank_two_table(40).assign(
        pair=np.repeat([f"p{number}" for number in range(20)], 2)
    )
    assert "pair" not in compute_findings(table, 2)["PC1"]


@pytest.mark.parametrize("kind", ["array", "chunks of unknown size", "dropped rows"])
def test_outlier_is_reported_with_its_column(kind):
    table = make_rank_two_table(300).to_numpy(copy=True)
    table[251, 5] += 6
    if kind == "dropped rows":
        table[:3, 0] = np.nan
    elif kind != "array":
        import dask.array

        table = dask.array.from_array(table, chunks=(100, 8))
        table = table[table[:, 0] < np.inf]
    text = compute_findings(table, 2, missing="drop")["Unusual rows"]
    assert "It is row 251 (column 5 is " in text


def test_influential_row_warning_is_first():
    table = make_rank_two_table(60)
    table.iloc[9, 2] = 999
    topic, text = next(iter(compute_findings(table, 2, scale=False).items()))
    assert topic == "Unusual rows"
    assert "due to row 9 alone" in text


def test_imputed_values_and_excluded_columns_are_reported():
    table = make_rank_two_table(50).assign(site="north", flat=2.0)
    table.iloc[[1, 2], 0] = table.iloc[2, 3] = np.nan
    result = compute_findings(table, 2, exclude=["x7"])
    assert result["Missing values"].startswith("3 missing values (0.8% of the table) were imputed")
    assert result["Missing values"].endswith("Values are missing in x0 (2) and x3 (1).")
    for phrase in ("site labels the rows", "x7 is left out", "flat never varies"):
        assert phrase in result["Left out"]
    assert (
        "2 rows (4.0%) were left out"
        in compute_findings(table, 2, missing="drop")["Missing values"]
    )


def test_image_components_are_described_by_region():
    assert "pixels" in compute_findings(load_digits().data, 3)["PC1"]


def test_join_labels_formats_and_truncates():
    formatted = ["".join(context.join_labels("abcde"[:count], 3)) for count in (1, 2, 3, 5)]
    assert formatted == ["a", "a and b", "a, b and c", "a, b, c and 2 more"]


def make_table_with_typo(seed):
    """Return a low-rank table with missing values and one typo, and the typo's row and column."""
    rng = np.random.default_rng(seed)
    row_count, column_count = int(rng.integers(30, 300)), int(rng.integers(5, 25))
    rank = int(rng.integers(1, 4))
    table = rng.normal(size=(row_count, rank)) @ rng.normal(size=(rank, column_count))
    table += rng.uniform(0.2, 1) * rng.normal(size=table.shape)
    table = (table / table.std(axis=0) + 15) * 10 ** rng.uniform(0, 3, column_count)
    table = table.round(1)
    row, column = int(rng.integers(row_count)), int(rng.integers(column_count))
    typo = round(table[row, column] * rng.choice([0.1, 10, -1]), 2)
    table[rng.random(table.shape) < 0.02] = np.nan
    table[row, column] = typo
    names = (
        [f"s{index}" for index in range(row_count)],
        [f"c{index}" for index in range(column_count)],
    )
    return pd.DataFrame(table, *names), row, column


@pytest.mark.parametrize("seed", range(12))
def test_typo_is_attributed_only_to_its_column(seed):
    table, row, column = make_table_with_typo(seed)
    value = f"{table.iloc[row, column]:.12g}".replace("-", "−")
    text = " ".join(compute_findings(table, scale=seed % 2 == 0).values())
    (description,) = re.findall(rf"s{row} \((.*?)\)", text)
    typical = re.fullmatch(rf"c{column} is {value}, where about ([\d.]+) is usual", description)[1]
    assert float(typical) == pytest.approx(table.iloc[:, column].median(), rel=0.02)


def test_typo_in_small_scale_column_is_reported():
    table = make_rank_two_table(60).assign(ph=np.random.default_rng(1).normal(0.7, 0.01, 60))
    table.loc[8, "ph"] = 0.07
    assert "row 8 (ph is 0.07, where about 0.7" in compute_findings(table, 2)["Extreme values"]
    skewed = np.random.default_rng(0).lognormal(sigma=2, size=(60, 100))
    assert "Extreme values" not in compute_findings(skewed, 2)


def test_decimal_typo_is_not_attributed_to_imputed_values():
    table = (make_rank_two_table(50) + 70).round(1)
    table.iloc[11, 2] = 7.1
    table.iloc[[4, 20, 33], 2] = table.iloc[[11, 40], 5] = np.nan
    text = compute_findings(table, scale=True)["Unusual rows"]
    assert text.startswith("1 row of 50 lies")
    assert re.findall(r"(x\d) is ([\d.]+)", text) == [("x2", "7.1")]


def test_unnamed_row_is_identified_by_line_number(tmp_path):
    table = make_rank_two_table(60).assign(note=["two\nlines", *["a", "b"] * 29, "a"])
    table.iloc[40, 2] = 77.7
    lines = ["A title", "", *table.to_csv(index=False).splitlines()]
    lines[20:20] = ["", ",,,,,,,,"]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    (line,) = (number for number, text in enumerate(lines, 1) if ",77.7," in text)
    assert (
        f"It is line {line} (x2 is 77.7," in compute_findings(tmp_path / "t.csv", 2)["Unusual rows"]
    )
    plot = ea.analyze(tmp_path / "t.csv", 2).plot
    ax = plot.control_chart(statistic="t2", ax=create_axes())
    assert (ax.texts[0].get_text(), ax.texts[0].xy[0]) == (f"line {line}", line)
    assert (
        plot.row_contributions(ax=create_axes()).get_yticklabels()[0].get_text() == f"line {line}"
    )


def test_masked_outliers_are_detected():
    table = make_rank_two_table(75, 4)
    table.iloc[:14] = 40 + 0.5 * np.random.default_rng(1).normal(size=(14, 4))
    assert ea.analyze(table, 2).rows.t2.max() < 14  # below the limit of a non-robust fit
    text = compute_findings(table, 2)["Unusual rows"]
    assert sorted(map(int, re.findall(r"row (\d+)", text))) == list(range(14))


def test_robust_fit_reports_excluded_rows():
    table = make_rank_two_table(80)
    table.iloc[5, 1] += 20
    is_outlier = ea.analyze(table, 2, robust=True).rows.outliers
    text = compute_findings(table, 2, robust=True)["Unusual rows"]
    assert set(map(int, re.findall(r"row (\d+)", text))) == set(np.flatnonzero(is_outlier))
    assert "row 5 (x1 is " in text


def test_dominance_lists_minimal_columns_and_both_remedies():
    table = make_spectra() / 100
    table.insert(0, "octane", np.random.default_rng(0).normal(87, 1.5, len(table)))
    text = compute_findings(table)["One unit dominates"]
    assert text.startswith("octane alone holds")
    assert "nm" not in text
    assert "--scale" in text
    assert "--supplementary octane" in text


def test_missing_category_is_not_reported_as_association():
    table = make_rank_two_table(90)
    order = ea.analyze(table, 2).rows.scores.PC1.rank()
    table["sex"] = np.where(order <= 9, None, np.where(order > 50, "male", "female"))
    table["note"] = np.where(order <= 45, None, "seen")
    assert "male is highest and female lowest" in compute_findings(table, 2)["PC1"]
    assert "note" not in compute_findings(table, 2)["PC1"]
    mixed = compute_findings(table.drop(columns="note"), 2, mixed=True)
    assert "(missing)" not in " ".join(mixed.values())
    assert mixed["Unusual rows"].startswith("No row")
    assert mixed["Missing values"].endswith("a separate category in sex.")


def test_long_labels_keep_distinguishing_substring():
    topics = ["price", "speed", "range", "tone", "taste", "size", "look", "smell"]
    template = "How satisfied were you last month with the {} of the service that you were given?"
    table = make_rank_two_table(60).set_axis(list(map(template.format, topics)), axis=1)
    result = build_findings(ReportContext.from_analysis(ea.analyze(table, 2)))
    labels = {part for finding in result for part in finding.parts if "…" in part}
    assert len(labels) > 1
    assert all(any(topic in name for topic in topics) for name in labels)


def test_value_pair_keeps_input_digits_and_differs():
    assert context.format_value_pair(7.1, 70.23456) == ("7.1", "70.2")
    assert context.format_value_pair(-1234567.25, 1234.5678) == ("−1234567.25", "1235")
    assert context.format_value_pair(float(np.float32(7.1)), 71, is_float32=True) == ("7.1", "71")
    assert context.format_value_pair(1000.012345678901, 1000.0001234) == ("1000.012", "1000")


def test_finding_eta2_matches_association_with_missing_values():
    iris = pd.read_csv(ea.sample("iris"), index_col=0)
    iris["Species"] = iris.Species.mask(np.arange(150) % 3 == 0)
    eta2 = ea.analyze(iris, scale=True).associations.value["Species", "PC1"]
    assert f"Species accounts for {eta2:.0%} of it" in compute_findings(iris, scale=True)["PC1"]
