"""``eigenaxis fit``: its options, and what it prints and writes."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA

import eigenaxis as ea


def compute_variances(rows, **options):
    return np.linalg.eigvalsh(np.cov(np.asarray(rows, float).T, **options))[::-1]


def test_usarrests_matches_prcomp(run):
    summary = run.json("fit sample:usarrests --scale -k all")
    assert_allclose(
        np.sqrt(summary["variances"]), [1.5748783, 0.9948694, 0.5971291, 0.4164494], 1e-6
    )


def test_json_contains_full_result(run, numbers):
    summary, sklearn_pca = run.json("fit survey.csv -k 3"), PCA(3).fit(numbers)
    assert (summary["n_samples"], summary["features"]) == (60, list("abcde"))
    assert summary["roles"] == {"name": "id", "group": "label"} | dict.fromkeys("abcde", "number")
    assert_allclose(summary["mean"], sklearn_pca.mean_, atol=1e-12)
    assert_allclose(summary["variances"], sklearn_pca.explained_variance_)
    assert_allclose(summary["variance_ratios"], sklearn_pca.explained_variance_ratio_)
    assert_allclose(summary["components"], sklearn_pca.components_, atol=1e-9)
    assert summary["certificate"]["ok"]


def test_summary_lists_roles_variances_top_columns_and_certificate(run, survey):
    survey.assign(flat=1).to_csv("survey.csv", index=False)
    lines = [" ".join(line.split()) for line in run("fit survey.csv").stdout.splitlines()]
    assert lines[:4] == [
        "survey.csv: 60 rows × 6 columns, centred, not scaled",
        "number a, b, c, d, e, flat",
        "id name",
        "label group",
    ]
    assert lines[4].startswith("constant flat")
    assert any(line.startswith("PC1 81 76.31% 76.31% ████████████ +") for line in lines)
    assert "Certificate: ok" in lines


@pytest.mark.parametrize(
    ("option", "count"), [("", 2), ("-k 1", 1), ("-k 0.5", 1), ("-k .9995", 3), ("-k all", 5)]
)
def test_k_option_sets_component_count(run, option, count):
    assert run.json(f"fit survey.csv {option}")["n_components"] == count


def test_mle_component_count_matches_sklearn(run, numbers):
    assert (
        run.json("fit survey.csv -k mle")["n_components"] == PCA("mle").fit(numbers).n_components_
    )


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ("--columns c,a", "ca"),
        ("--columns c a --ddof 1", "ca"),
        ("--columns c --columns a", "ca"),
        ("--exclude a b", "cde"),
        ("--id a --supplementary b,group", "cde"),
    ],
)
def test_columns_are_selected_by_name(run, survey, options, columns):
    summary = run.json(f"fit survey.csv {options} -k all")
    assert summary["features"] == list(columns)
    assert_allclose(summary["variances"], compute_variances(survey[list(columns)]))


def test_quoted_column_name_may_contain_comma(run, survey):
    survey.rename(columns={"a": "mass, kg"}).to_csv("survey.csv", index=False)
    assert run.json("""fit survey.csv --columns '"mass, kg",b'""")["features"] == ["mass, kg", "b"]


def test_weights_and_ddof_match_numpy(run, survey, numbers):
    counts = np.arange(60) % 4
    survey.assign(n=counts).to_csv("survey.csv", index=False)
    summary = run.json("fit survey.csv --weights n --ddof 0 -k all")
    assert_allclose(summary["variances"], compute_variances(numbers, fweights=counts, ddof=0))


def test_no_center_matches_svd(run, numbers):
    singular = np.linalg.svd(numbers, compute_uv=False)
    assert_allclose(run.json("fit survey.csv --no-center -k all")["variances"], singular**2 / 59)


def test_supplementary_columns_report_correlation_and_eta2(run, survey):
    summary = run.json("fit survey.csv -k 2 --supplementary e,group")["supplementary"]
    scores = pd.DataFrame(PCA(2).fit_transform(survey[list("abcd")]))
    assert_allclose(summary["correlation"]["e"], scores.corrwith(survey["e"]))
    between = scores.groupby(survey["group"]).transform("mean")
    assert_allclose(summary["eta2"]["group"], between.var() / scores.var())
    assert "supplementary eta2" in run("fit survey.csv --supplementary group").stdout


def test_missing_values_are_imputed_dropped_or_rejected(run, survey, numbers):
    survey.loc[[3, 7], "b"] = np.nan
    survey.to_csv("survey.csv", index=False)
    assert "imputed 2 missing values" in run("fit survey.csv --json").stderr
    assert_allclose(run.json("fit survey.csv")["variances"], [81, 25], rtol=0.01)
    dropped = run.json("fit survey.csv --missing drop -k all --scores s.csv")
    assert (dropped["n_samples"], dropped["dropped_rows"]) == (58, 2)
    assert_allclose(dropped["variances"], compute_variances(np.delete(numbers, [3, 7], axis=0)))
    assert list(pd.read_csv("s.csv")["name"]) == list(survey.dropna()["name"])
    error = run.assert_fails("fit survey.csv --missing error")
    assert 'line 5, column "b"' in error
    assert "--missing impute or --missing drop" in error


def test_dropped_unnamed_row_keeps_position(run, numbers):
    np.save("rows.npy", np.where(np.arange(60)[:, None] == 7, np.nan, numbers))
    run("fit rows.npy --missing drop --scores s.npy")
    assert np.flatnonzero(np.isnan(np.load("s.npy")[:, 0])).tolist() == [7]


def test_reader_options_are_applied(run, survey, numbers):
    table = survey.rename(columns={"a": "größe"}).astype({"b": object})
    text = table.to_csv(index=False, sep="|").replace(".", ",") + "r60|1|leer|1|1|1|west\n"
    Path("odd.txt").write_text(f"x|y|z|1|2|3|4\n{text}", encoding="cp1252")
    options = "--sep '|' --decimal , --na leer --encoding cp1252 --skip 1 --missing drop"
    summary = run.json(f"fit odd.txt {options} -k all")
    assert summary["features"][0] == "größe"
    assert_allclose(summary["variances"], compute_variances(numbers))


def test_transposed_worksheet_is_read(run, survey, numbers):
    with pd.ExcelWriter("book.xlsx") as book:
        pd.DataFrame(np.eye(3)).to_excel(book, sheet_name="other")
        survey.set_index("name")[list("abcde")].T.to_excel(book, sheet_name="turned")
    for sheet in "turned", "2":
        summary = run.json(f"fit book.xlsx --sheet {sheet} --transpose -k all --scores s.csv")
        assert_allclose(summary["variances"], compute_variances(numbers))
    assert list(pd.read_csv("s.csv").iloc[:, 0]) == list(survey["name"])


def test_multiple_files_and_stdin_are_read_in_order(run, survey, numbers):
    survey[:25].to_csv("one.csv", index=False)
    survey[25:].to_csv("two.csv", index=False)
    for data in "one.csv two.csv", "-":
        result = run(f"fit {data} -k 2 --scores -", input=Path("survey.csv").read_bytes())
        scores = pd.read_csv(io.StringIO(result.stdout))
        assert_allclose(scores[["PC1", "PC2"]], PCA(2).fit_transform(numbers), atol=1e-9)
        assert "Certificate: ok" in result.stderr


def test_sparse_float32_file_gives_float32_scores(run):
    matrix = sp.random_array((80, 30), density=0.2, format="csr", dtype=np.float32, rng=0)
    sp.save_npz("matrix.npz", matrix)
    summary = run.json("fit matrix.npz -k 3 --scores s.npy")
    assert_allclose(summary["variances"], compute_variances(matrix.toarray())[:3], rtol=1e-5)
    assert np.load("s.npy").dtype == np.float32


@pytest.mark.parametrize(("suffix", "read"), [("csv", pd.read_csv), ("parquet", pd.read_parquet)])
def test_scores_and_loadings_are_labelled(run, survey, numbers, suffix, read):
    run(f"fit survey.csv -k 2 --whiten --scores s.{suffix} --loadings l.{suffix} --model m.npz")
    sklearn_pca = PCA(2, whiten=True).fit(numbers)
    scores, loadings = read(f"s.{suffix}"), read(f"l.{suffix}").set_index("column")
    assert list(scores.columns) == ["name", "group", "PC1", "PC2"]
    assert list(scores["name"]) == list(survey["name"])
    assert_allclose(scores[["PC1", "PC2"]], sklearn_pca.transform(numbers), atol=1e-9)
    assert list(loadings.index) == list("abcde")
    assert_allclose(loadings, sklearn_pca.components_.T * np.sqrt(sklearn_pca.explained_variance_))
    assert_allclose(ea.load("m.npz").transform(numbers), sklearn_pca.transform(numbers), atol=1e-9)


def test_report_includes_command_line(run):
    run("fit sample:usarrests --scale --report report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert "eigenaxis fit sample:usarrests --scale --report report.html" in page
    assert "Murder" in page


def test_labels_are_escaped_for_terminal_and_spreadsheet(run, survey):
    survey.loc[0, "name"] = "=1+1"
    survey.rename(columns={"a": "[red]", "b": "\x1b[2J", "c": "@SUM(1)"}).to_csv(
        "survey.csv", index=False
    )
    output = run("fit survey.csv --scores s.csv --loadings l.csv").stdout
    assert "[red], \\x1b[2J, @SUM(1)" in output
    assert pd.read_csv("s.csv")["name"][0] == "'=1+1"
    assert pd.read_csv("l.csv")["column"][2] == "'@SUM(1)"
    assert "\\x1b[2J" in run.assert_fails("fit survey.csv --id absent")


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("absent.csv", 'no file "absent.csv"'),
        ("sample:absent", '"usarrests" and "iris"'),
        ("survey.csv -k 6", "-k 6"),
        ("survey.csv --columns a,z", 'no column "z"'),
        ("survey.csv --columns group", '"group"'),
        ("survey.csv --exclude a,b,c,d,e", "No column holds numbers"),
        ("survey.csv --weights group", '"group"'),
        ("survey.csv --ddof 60", "--ddof"),
        ("survey.csv --tol -1", "--tol"),
        ("survey.csv --encoding klingon", "--encoding"),
        ("survey.csv --device cuda:99", 'no GPU "cuda:99"'),
        ("survey.csv --device cuda --scheduler 127.0.0.1:1", "cannot be used together"),
    ],
)
def test_user_error_prints_one_line(run, line, expected_text):
    (message,) = run.assert_fails(f"fit {line}").splitlines()
    assert expected_text in message


@pytest.mark.parametrize("count", ["0", "-1", "1.5", "nan", "many", "²"])
def test_invalid_component_count_is_rejected(run, count):
    assert "not a count" in run.assert_fails(f"fit survey.csv -k {count}", status=2)


def test_inferred_roles_are_printed_with_override_options(run, survey):
    survey.assign(year=[2030, 2031] * 30, dose=[1, 2, 5] * 20).to_csv("t.csv", index=False)
    result = run("fit t.csv --categorical dose --skip-lines 2-3,9 --json")
    fitted = json.loads(result.stdout)
    assert (fitted["n_samples"], fitted["features"]) == (57, list("abcde"))
    assert "--numeric year" in fitted["notes"][0] and fitted["notes"][0] in result.stderr
    assert run.json("fit t.csv --numeric year")["features"] == [*"abcde", "year", "dose"]


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("", {}),
        ("--columns a,b,c --id name", {"columns": ["a", "b", "c"], "id": "name"}),
        ("--exclude a --categorical w", {"exclude": ["a"], "categorical": ["w"]}),
        ("--weights w --robust", {"weights": "w", "robust": True}),
        ("--counts w --missing drop", {"counts": "w", "missing": "drop"}),
        ("--mixed --columns a,b,group", {"mixed": True, "columns": ["a", "b", "group"]}),
        ("--mixed --supplementary a", {"mixed": True, "supplementary": ["a"]}),
        ("--samples sheet.csv --numeric batch", {"samples": "sheet.csv", "numeric": ["batch"]}),
        ("--top 3 --scale pareto", {"top": 3, "scale": "pareto"}),
    ],
)
def test_fit_command_matches_analyze(run, survey, flags, keywords):
    survey.loc[7, "b"] = np.nan
    survey.assign(w=1 + np.arange(60) * 7 % 4).to_csv("survey.csv", index=False)
    survey[["name"]].assign(batch=np.arange(60) % 5).to_csv("sheet.csv", index=False)
    summary = run.json(f"fit survey.csv {flags} --model m.npz")
    analysis = ea.analyze("survey.csv", **keywords)
    supplementary = dict.fromkeys(keywords.get("supplementary", ()), "supplementary")
    assert summary["roles"] == analysis.reading.roles | supplementary
    assert summary["variances"] == analysis.model.variances.tolist()
    assert summary["components"] == analysis.model.components.tolist()
    assert ea.load("m.npz").options == analysis.model.options


def test_fraction_may_select_one_component_unlike_in_analyze(run):
    assert run.json("fit survey.csv -k 0.1")["n_components"] == 1
    assert ea.analyze("survey.csv", 0.1).model.n_components == 2
