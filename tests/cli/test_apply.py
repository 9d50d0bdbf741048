"""The commands that use a saved model."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA

import eigenaxis as ea

SCORES = ["PC1", "PC2"]


@pytest.fixture(autouse=True)
def sklearn_pca(run, survey, numbers):
    run("fit survey.csv -k 2 --model m.npz")
    return PCA(2).fit(numbers)


def read_stdout_csv(result):
    return pd.read_csv(io.StringIO(result.stdout))


def test_columns_are_matched_by_name_and_labels_are_carried(run, survey, numbers, sklearn_pca):
    survey.assign(serial=range(100, 160), other=1.5).iloc[:, ::-1].to_parquet("new.parquet")
    scores = read_stdout_csv(run("transform m.npz new.parquet --id serial"))
    assert_allclose(scores[SCORES], sklearn_pca.transform(numbers), atol=1e-9)
    assert set(scores.columns) == {"serial", "name", "group", *SCORES}
    assert list(scores["serial"]) == list(range(100, 160))


def test_unnamed_columns_are_matched_by_position(run, numbers, sklearn_pca):
    np.save("rows.npy", numbers)
    run("transform m.npz rows.npy -o s.npy")
    assert_allclose(np.load("s.npy"), sklearn_pca.transform(numbers), atol=1e-9)
    ea.fit(numbers, 2).save("unnamed.npz")
    assert_allclose(
        read_stdout_csv(run("transform unnamed.npz survey.csv"))[SCORES], np.load("s.npy")
    )


def test_mismatched_columns_are_rejected(run, survey, numbers):
    survey.drop(columns="c").to_csv("fewer.csv", index=False)
    assert 'no column "c"' in run.assert_fails("transform m.npz fewer.csv")
    np.save("fewer.npy", numbers[:, :4])
    assert "column" in run.assert_fails("transform m.npz fewer.npy")
    ea.fit(numbers, 2).save("unnamed.npz")
    assert "4 numeric columns" in run.assert_fails("transform unnamed.npz fewer.npy")


def test_transform_accepts_single_row(run, survey, numbers, sklearn_pca):
    text = survey[:1].to_csv(index=False)
    scores = read_stdout_csv(run("transform m.npz -", input=text))
    assert_allclose(scores[SCORES], sklearn_pca.transform(numbers[:1]))


def test_incomplete_row_is_imputed_dropped_or_rejected(run, survey, numbers, sklearn_pca):
    survey.loc[4, "b"] = np.nan
    survey.to_csv("missing.csv", index=False)
    result = run("transform m.npz missing.csv")
    assert "1 missing value imputed, in 1 row" in result.stderr
    assert_allclose(read_stdout_csv(result)[SCORES], sklearn_pca.transform(numbers), atol=0.5)
    dropped = read_stdout_csv(run("transform m.npz missing.csv --missing drop")).set_index("name")
    assert len(dropped) == 60 and dropped.index[dropped["PC1"].isna()].tolist() == ["r4"]
    assert 'line 6, column "b"' in run.assert_fails("transform m.npz missing.csv --missing error")


@pytest.mark.parametrize("suffix", ["csv", "tsv.gz", "parquet", "npy"])
def test_inverse_of_full_rank_scores_reconstructs_rows(run, survey, numbers, suffix):
    survey.assign(serial=range(60)).to_csv("survey.csv", index=False)
    run(f"fit survey.csv -k all --id serial --scale --whiten --model m.npz --scores s.{suffix}")
    rows = read_stdout_csv(run(f"inverse m.npz s.{suffix}"))
    assert_allclose(rows[list("abcde")], numbers, atol=1e-9)
    assert suffix == "npy" or list(rows["serial"]) == list(range(60))


def test_scores_are_matched_by_name(run, numbers, sklearn_pca):
    scores = pd.DataFrame(sklearn_pca.transform(numbers), columns=SCORES)
    scores[SCORES[::-1]].to_csv("s.csv", index=False)
    assert_allclose(
        read_stdout_csv(run("inverse m.npz s.csv")),
        sklearn_pca.inverse_transform(scores.to_numpy()),
    )
    assert "2 components" in run.assert_fails("inverse m.npz survey.csv")


def test_show_matches_fit_summary(run):
    displayed, fitted = run.json("show m.npz"), run.json("fit survey.csv -k 2")
    assert displayed == fitted | {"roles": {}, "notes": []}
    assert "76.31%" in run("show m.npz").stdout
    assert list(read_stdout_csv(run("show m.npz --loadings -"))["column"]) == list("abcde")


def test_show_accepts_model_from_components(run):
    ea.Model.from_components([[0.6, 0.8]]).save("given.npz")
    assert run.json("show given.npz")["variances"] == [None]
    assert "not checked" in run("show given.npz").stdout


def test_invalid_unicode_name_is_escaped(run):
    ea.Model.from_components([[0.6, 0.8]], features=["a", "\ud800"]).save("given.npz")
    assert list(read_stdout_csv(run("show given.npz --loadings -"))["column"]) == ["a", "\\ud800"]


def test_verify_fails_on_other_data(run, survey):
    assert run.json("verify m.npz survey.csv")["ok"]
    survey[1:].to_csv("other.csv", index=False)
    assert "FAILED" in run("verify m.npz other.csv", status=1).stdout


def test_verify_suggests_weights_option(run, survey):
    survey.assign(n=np.arange(60) % 4).to_csv("survey.csv", index=False)
    run("fit survey.csv --weights n --model m.npz")
    assert "--weights" in run("verify m.npz survey.csv", status=1).stderr
    assert run.json("verify m.npz survey.csv --weights n")["ok"]


def test_exported_onnx_graph_matches_transform(run, numbers, sklearn_pca):
    runtime = pytest.importorskip("onnxruntime")
    run("export m.npz -o m.onnx")
    session = runtime.InferenceSession("m.onnx")
    (scores,) = session.run(None, {session.get_inputs()[0].name: numbers})
    assert_allclose(scores, sklearn_pca.transform(numbers), atol=1e-9)


@pytest.mark.parametrize("command", ["show {}", "transform {} survey.csv", "export {} -o m.onnx"])
def test_invalid_model_file_prints_one_line_error(run, command):
    Path("cut.npz").write_bytes(Path("m.npz").read_bytes()[:-200])
    for name in "cut.npz", "survey.csv", "absent.npz", ".":
        (message,) = run.assert_fails(command.format(name)).splitlines()
        assert f'"{name}"' in message


@pytest.mark.parametrize("missing", ["impute", "drop", "error"])
def test_empty_row_gets_empty_scores(run, survey, missing):
    survey.loc[4, list("abcde")] = np.nan
    survey.to_csv("missing.csv", index=False)
    result = run(f"transform m.npz missing.csv --missing {missing}")
    assert result.stdout.splitlines()[5] == "r4,south,,"
    assert len(read_stdout_csv(result)) == 60 and "1 row with no numbers" in result.stderr
