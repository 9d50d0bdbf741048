"""Weights and counts, robust fits, rotation, adequacy, scaling and sample sheets."""

import io
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import eigenaxis as ea
from eigenaxis.analysis.inference import compute_chi_square_sf
from eigenaxis.cli import main
from eigenaxis.errors import Keyword, format_cli_option

ROOT = Path(__file__).parents[2]


def read_stdout_csv(result):
    return pd.read_csv(io.StringIO(result.stdout), index_col=0)


def compute_eigenvalues(matrix):
    return np.linalg.eigvalsh(matrix)[::-1]


@pytest.mark.parametrize(("flag", "kind"), [("--weights", "aweights"), ("--counts", "fweights")])
def test_weights_and_counts_fit_and_verify(run, survey, numbers, flag, kind):
    weights = 1 + np.arange(60) % 4 * 10
    survey.assign(w=weights).to_csv("survey.csv", index=False)
    summary = run.json(f"fit survey.csv {flag} w -k 3 --model m.npz")
    assert_allclose(
        summary["variances"], compute_eigenvalues(np.cov(numbers.T, **{kind: weights}))[:3]
    )
    kish = weights.sum() ** 2 / (weights**2).sum()
    assert summary["weight"] == pytest.approx(kish if flag == "--weights" else weights.sum())
    run(f"verify m.npz survey.csv {flag} w")
    assert "--weights or --counts" in run("verify m.npz survey.csv", status=1).stderr
    assert run.json(f"monitor survey.csv survey.csv {flag} w")["n_rows"] == 60


@pytest.mark.parametrize("options", ["-k 2", "--scale", "--weights w", "--missing drop --top 4"])
def test_robust_fit_lists_outliers_and_verifies(run, survey, options):
    survey.loc[[4, 30], list("abcde")] += np.array([60, -50, 70, 40, -90])
    survey.loc[10, "b"] = np.nan if "drop" in options else survey.loc[10, "b"]
    weighted = options if "weights" in options else ""
    (survey.assign(w=1 + np.arange(60) % 2) if weighted else survey).to_csv("s.csv", index=False)
    summary = run.json(f"fit s.csv --robust {options} --model m.npz --scores scores.csv")
    names = [outlier["label"] for outlier in summary["outliers"]]
    assert {"r4", "r30"} <= set(names)
    scores = pd.read_csv("scores.csv", index_col=0)
    assert scores.index[scores.outlier].tolist() == names
    assert summary["n_samples"] == (~scores.outlier).sum()
    assert "  r30 " in run(f"fit s.csv --robust {options}").stdout
    run(f"verify m.npz s.csv --robust {weighted}")
    run(f"verify m.npz s.csv {weighted}", status=1)
    assert len(read_stdout_csv(run("inverse m.npz scores.csv"))) == len(scores)


@pytest.mark.parametrize("method", ["varimax", "promax"])
def test_rotation_applies_to_all_outputs(run, survey, method):
    outputs = "--scores s.csv --loadings l.csv --model m.npz"
    summary = run.json(f"fit survey.csv --scale -k 2 --rotate {method} {outputs}")["rotation"]
    expected = ea.analyze("survey.csv", 2, scale=True).rotate(method)
    loadings, scores = pd.read_csv("l.csv", index_col=0), pd.read_csv("s.csv", index_col=0)
    assert list(loadings) == summary["names"] == ["RC1", "RC2"]
    assert_allclose(loadings, expected.loadings)
    assert_allclose(summary["loadings"], loadings)
    assert_allclose(scores[["RC1", "RC2"]], expected.scores)
    assert_allclose(scores[["RC1", "RC2"]].cov(), summary["correlations"], atol=1e-9)
    transformed = read_stdout_csv(run(f"transform m.npz survey.csv --rotate {method}"))
    assert_allclose(transformed[["RC1", "RC2"]], expected.scores)
    text = run(f"show m.npz --rotate {method}").stdout
    assert f"loadings after {method}" in text
    assert ("their correlations" in text) == (method == "promax")
    assert "rotated" in run.assert_fails("inverse m.npz s.csv")


def test_scaled_fit_reports_adequacy_from_stdin(run, numbers):
    summary = run.json("fit - --scale", input=Path("survey.csv").read_bytes())["adequacy"]
    correlations = np.corrcoef(numbers.T)
    inverse, pairs = np.linalg.inv(correlations), np.triu_indices(5, 1)
    correlation_sum = np.square(correlations[pairs]).sum()
    partial_sum = (inverse**2 / np.outer(inverse.diagonal(), inverse.diagonal()))[pairs].sum()
    assert summary["kmo"] == pytest.approx(correlation_sum / (correlation_sum + partial_sum))
    assert summary["bartlett_chi2"] == pytest.approx(-56.5 * np.linalg.slogdet(correlations)[1])
    assert "KMO" in run("fit survey.csv --scale").stdout
    assert "adequacy" not in run.json("fit survey.csv")


@pytest.mark.parametrize("df", [1, 2, 3, 10, 301, 44850])
def test_chi_square_sf_matches_scipy(df):
    values = stats.chi2.isf([1, 0.999, 0.5, 1e-3, 1e-100], df)
    assert_allclose(
        [compute_chi_square_sf(df, value) for value in values], stats.chi2.sf(values, df), 1e-9
    )


@pytest.mark.parametrize(
    ("arguments", "power"),
    [
        ("--scale survey.csv", 1),
        ("--scale -- survey.csv", 1),
        ("--scale --whiten survey.csv", 1),
        ("--scale pareto survey.csv", 0.5),
        ("survey.csv --scale=pareto", 0.5),
        ("survey.csv --exclude group --scale pareto", 0.5),
    ],
)
def test_scale_value_is_optional(run, numbers, arguments, power):
    run(f"fit -k all --model m.npz {arguments}")
    scaled = numbers / numbers.std(axis=0, ddof=1) ** power
    assert_allclose(run.json("show m.npz")["variances"], compute_eigenvalues(np.cov(scaled.T)))


def test_zca_scores_keep_column_names_and_invert(run, numbers):
    run("fit survey.csv -k all --whiten zca --model m.npz --scores s.csv")
    values, vectors = np.linalg.eigh(np.cov(numbers.T))
    whitened = (numbers - numbers.mean(axis=0)) @ (vectors / np.sqrt(values)) @ vectors.T
    assert_allclose(pd.read_csv("s.csv")[list("abcde")], whitened, atol=1e-8)
    assert_allclose(read_stdout_csv(run("inverse m.npz s.csv"))[list("abcde")], numbers, atol=1e-8)
    assert "--rotate cannot apply" in run.assert_fails("show m.npz --rotate varimax")


@pytest.mark.parametrize("method", ["mean", "half-min"])
def test_constant_imputation_is_saved_with_model(run, survey, method):
    table = survey[list("abcde")] + 100
    table.loc[[3, 7], "b"] = np.nan
    table.to_csv("missing.csv", index=False)
    filled = table.fillna(table.b.mean() if method == "mean" else table.b.min() / 2)
    summary = run.json(f"fit missing.csv --missing {method} -k all --model m.npz")
    assert_allclose(summary["variances"], compute_eigenvalues(filled.cov()))
    run("verify m.npz missing.csv")
    result = run("transform m.npz missing.csv")
    assert "2 missing values imputed" in result.stderr
    expected = (filled - filled.mean()) @ np.transpose(summary["components"])
    assert_allclose(pd.read_csv(io.StringIO(result.stdout)), expected, atol=1e-9)


@pytest.fixture
def experiment():
    """Write a genes × samples table of counts, and a shuffled sheet that differs by two names."""
    random = np.random.default_rng(0)
    treated = np.arange(12) % 2
    means = random.gamma(1, 50, (200, 1)) * np.exp(np.outer(random.normal(0, 0.6, 200), treated))
    names = [f"s{index}" for index in range(12)]
    counts = pd.DataFrame(random.poisson(means * random.uniform(1, 4, 12)), columns=names)
    counts = counts.set_axis([f"g{index}" for index in range(200)])
    counts.to_csv("counts.tsv", sep="\t", index_label="gene")
    conditions = np.where(treated, "treated", "control")
    sheet = pd.DataFrame({"sample": names, "condition": conditions, "batch": np.arange(12) // 4})
    sheet.loc[11, "sample"] = "other"
    sheet.sample(frac=1, random_state=0).to_csv("sheet.csv", index=False)
    return counts


def test_counts_with_sample_sheet_produce_colored_report(run, experiment):
    summary = run.json(
        "fit counts.tsv --transpose --preprocess normalize=1e4,log1p --top 50 --samples sheet.csv "
        "--color condition --categorical batch --report r.html --scores s.csv"
    )
    logs = np.log1p(experiment / experiment.sum() * 1e4).T
    selected = logs[logs.var().nlargest(50).index]
    assert_allclose(summary["variances"][:2], compute_eigenvalues(selected.cov())[:2])
    assert summary["unmatched"] == {"rows": ["s11"], "samples": ["other"]}
    scores = pd.read_csv("s.csv", index_col=0).iloc[:11]
    assert scores.condition.tolist() == (["control", "treated"] * 6)[:11]
    for name in ("condition", "batch"):
        test = stats.f_oneway(*(group for _, group in scores.PC1.groupby(scores[name])))
        assert summary["associations"][name]["p"][0] == pytest.approx(test.pvalue)
    page = Path("r.html").read_text(encoding="utf-8")
    assert re.findall(r'"brief": ?"(\w+)", ?"first": ?true', page) == ["condition"]


def test_summary_marks_associations_and_figures_are_written(run, experiment):
    result = run("fit counts.tsv --transpose --preprocess clr=1 --samples sheet.csv --figures a/b")
    assert re.search(r"condition \(eta2\) +0\.9\d\d\*", result.stdout)
    assert "lacks 1 name of the data: 's11'" in result.stderr
    assert {Path(name).suffix for name in os.listdir("a/b")} == {".svg"}


def test_column_in_both_sheet_and_data_is_rejected(run, survey):
    survey[["name", "e"]].to_csv("sheet.csv", index=False)
    line = "fit survey.csv --samples sheet.csv --supplementary e"
    assert "--exclude e" in run.assert_fails(line)
    assert list(run.json(f"{line} --exclude e")["supplementary"]["correlation"]) == ["e"]


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ("--weights a --counts b", "--weights or --counts, not both"),
        ("--color group", "--report or --figures"),
        ("--figure-format png", "--figures"),
        ("--figures survey.csv/figures", "not a writable directory"),
        ("--plink-out out", ".bed"),
        ("--rotate varimax --whiten zca", "--rotate cannot apply"),
        ("--n-samples 9", "--matrix covariance"),
        ("--mixed --top 3", "cannot be combined with --top"),
        ("--preprocess logg", "log1p"),
        ("--top 0", "--top must be an integer >= 1, got 0."),
        ("--matrix covariance --device cuda", "--device is for a table of rows"),
        ("--matrix covariance --scores s.csv", "--scores is for a table of rows"),
        ("--matrix distances --model m.npz", "--model is for a table of rows"),
        ("--matrix distances -k 0.9", "a number of axes"),
        ("--samples survey.csv --scores survey.csv", "also an input"),
    ],
)
def test_invalid_option_combination_is_rejected_before_reading(run, options, expected_text):
    Path("unread.csv").write_bytes(b"\xff\x00")
    assert expected_text in run.assert_fails(f"fit unread.csv {options}")


def test_unknown_color_column_is_rejected_before_fit(run, monkeypatch):
    monkeypatch.delattr("eigenaxis.cli.fit.run_analysis")
    assert "The labels are: group" in run.assert_fails(
        "fit survey.csv --color grup --report r.html"
    )


def test_options_in_messages_and_docs_exist():
    params = [param for command in main.commands.values() for param in command.params]
    known_flags = {flag for param in params for flag in (*param.opts, *param.secondary_opts)}
    code = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    keywords = set(re.findall(r'(?:Keyword|make_file_keyword)\(\s*"(\w+)"(, False)?', code))
    flags = {format_cli_option(Keyword(name, False if off else ...)) for name, off in keywords}
    # This one appears only in errors for values that the command line cannot pass.
    assert flags - known_flags == {"--solver"}
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        lines = page.read_text(encoding="utf-8").splitlines()
        eigenaxis_lines = [
            line for line in lines if not re.search("plink2|pip |python |--no-deps", line)
        ]
        documented_flags = set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", "\n".join(eigenaxis_lines)))
        assert documented_flags <= {*known_flags, "--help", "--strict-skips"}, page.name


def test_capped_robust_fit_is_reported_in_all_outputs(run):
    random = np.random.default_rng(0)
    table = random.normal(size=(200, 4))
    table[:70] *= np.geomspace(5, 100, 70)[:, None]
    pd.DataFrame(table, columns=list("abcd")).to_csv("heavy.csv", index=False)
    cap = "cap of 25%"
    outputs = "--model m.npz --report r.html --figures figures"
    result = run(f"fit heavy.csv -k 2 --robust {outputs}")
    assert cap in result.stderr and "left out 50 outlying rows" in result.stderr
    summary = run.json("fit heavy.csv -k 2 --robust")
    assert summary["outliers_capped"] and cap in " ".join(summary["notes"])
    assert cap in run("show m.npz").stdout
    assert cap in Path("r.html").read_text("utf-8")
    assert "capped at 25%" in Path("figures/control-chart.svg").read_text("utf-8")
    run("monitor heavy.csv -k 2 --robust --save monitor.npz")
    assert cap in run("monitor monitor.npz heavy.csv").stderr
    assert repr(ea.analyze(table, 2, robust=True)).count(cap) == 1


def test_integer_category_note_names_override_option(run, survey):
    survey[["name"]].assign(batch=np.arange(60) % 5 + 1).to_csv("sheet.csv", index=False)
    summary = run.json("fit survey.csv --samples sheet.csv --scores s.csv --report r.html")
    assert summary["associations"]["batch"]["statistic"] == "eta2"
    assert pd.read_csv("s.csv").batch.tolist() == [1, 2, 3, 4, 5] * 12
    assert summary["notes"][0].endswith("pass --numeric batch.")
    summary = run.json("fit survey.csv --samples sheet.csv --numeric batch")
    assert summary["associations"]["batch"]["statistic"] == "r"
