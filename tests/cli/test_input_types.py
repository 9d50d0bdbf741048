"""Preprocessed rows, categorical columns, matrices and genotypes, through every command."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import eigenaxis as ea

PCS = ["PC1", "PC2"]


def read_stdout_csv(result):
    return pd.read_csv(io.StringIO(result.stdout), index_col=0)


@pytest.fixture
def cells():
    random = np.random.default_rng(0)
    counts = random.poisson(random.gamma(2, 20, (40, 2)) @ random.random((2, 12)))
    frame = pd.DataFrame(
        counts, [f"c{index}" for index in range(40)], [f"g{index}" for index in range(12)]
    )
    frame.to_csv("cells.csv", index_label="cell")
    return frame


def test_all_commands_apply_saved_preprocessing(run, cells):
    steps = "--preprocess hellinger --top 6 -k 2"
    summary = run.json(f"fit cells.csv {steps} --model m.npz --scores s.csv")
    roots = np.sqrt(cells.div(cells.sum(axis=1), axis=0))[summary["features"]]
    expected = (roots - roots.mean()) @ np.transpose(summary["components"])
    assert_allclose(pd.read_csv("s.csv", index_col=0), expected, atol=1e-12)
    run("verify m.npz cells.csv")
    assert "12 columns, hellinger, the 6 most variable" in run("show m.npz").stdout
    assert "not undone" in run("inverse m.npz s.csv").stderr
    run(f"monitor cells.csv {steps} --save monitor.npz")
    assert run.json("monitor monitor.npz cells.csv")["n_rows"] == 40

    cells.iloc[:, ::-1].reindex([*cells.index, "empty"]).to_csv("new.csv", index_label="cell")
    scores = read_stdout_csv(run("transform m.npz new.csv"))
    assert_allclose(scores[:40], expected, atol=1e-12)
    assert scores.loc["empty"].isna().all()

    runtime = pytest.importorskip("onnxruntime", exc_type=ImportError)
    run("export m.npz -o m.onnx")
    [exported] = runtime.InferenceSession("m.onnx").run(None, {"X": cells.to_numpy(float)})
    assert_allclose(exported, expected, atol=1e-12)


@pytest.mark.parametrize("steps", ["", "--scale", "--preprocess normalize=100,log1p --top 8"])
def test_missing_genes_are_rejected_or_mean_imputed(run, cells, steps):
    summary = run.json(f"fit cells.csv -k 2 {steps} --model m.npz")
    query = cells.drop(columns=summary["features"][1:3])
    query.to_csv("query.csv", index_label="cell")
    message = run.assert_fails("transform m.npz query.csv")
    assert "2 of 12" in message
    assert "--missing-columns mean" in message

    result = run("transform m.npz query.csv --missing-columns mean")
    assert "lacks 2 of the model's 12 columns" in result.stderr
    rows = np.log1p(100 * query.div(query.sum(axis=1), axis=0)) if "log" in steps else query
    centred = (rows.reindex(columns=summary["features"]) - summary["mean"]).fillna(0) / summary[
        "scale"
    ]
    assert_allclose(
        read_stdout_csv(result), centred @ np.transpose(summary["components"]), atol=1e-10
    )


@pytest.mark.parametrize("columns", [["a", "b", "group", "kind"], ["group", "kind"]])
def test_mixed_fits_categorical_columns(run, survey, columns):
    table = survey.assign(kind=np.where(survey.a > 0, "high", "low"))[["name", *columns]]
    table.to_csv("t.csv", index=False)
    summary = run.json("fit t.csv --mixed -k 2 --ddof 0 --model m.npz --scores s.csv")
    indicators, numbers = pd.get_dummies(table[["group", "kind"]]), table.select_dtypes("number")
    matrix = np.hstack([numbers / numbers.std(ddof=0), indicators / np.sqrt(indicators.mean())])
    expected = np.linalg.eigvalsh(np.cov(matrix.astype(float).T, ddof=0))[::-1][:2]
    assert_allclose(summary["variances"], expected / (1 if "a" in columns else 2))
    assert_allclose(read_stdout_csv(run("transform m.npz t.csv"))[PCS], pd.read_csv("s.csv")[PCS])
    run("verify m.npz t.csv")
    assert "fitted label    group, kind" in run("show m.npz").stdout
    assert "kind=low" in read_stdout_csv(run("inverse m.npz s.csv"))
    assert run.json("monitor t.csv t.csv --mixed -k 2")["n_rows"] == 60
    if "a" not in columns:
        assert "--mixed" in run.assert_fails("fit t.csv")


def test_covariance_matrix_matches_pca_of_rows(run, survey):
    survey[list("abcde")].corr().to_csv("r.csv")
    assert "--matrix covariance" in run.assert_fails("fit r.csv")
    assert run.json("fit r.csv --matrix data")["n_samples"] == 5
    assert "--n-samples" in run.assert_fails("fit r.csv --matrix covariance")
    summary = run.json(
        "fit r.csv --matrix covariance --n-samples 60 --rotate varimax --model m.npz"
    )
    rows = run.json("fit survey.csv --scale --rotate varimax")
    assert_allclose(summary["variances"], rows["variances"])
    assert_allclose(summary["rotation"]["loadings"], rows["rotation"]["loadings"], atol=1e-8)
    assert summary["adequacy"]["bartlett_chi2"] == pytest.approx(rows["adequacy"]["bartlett_chi2"])
    run("verify m.npz r.csv")
    text = run("fit - --matrix covariance -k 2", input=Path("r.csv").read_bytes()).stdout
    assert text.startswith("standard input: 5 columns, from a covariance matrix")


def test_pcoa_of_euclidean_distances_matches_pca(run, survey, numbers):
    pd.DataFrame(cdist(numbers, numbers), survey.name, survey.name).to_csv("d.csv")
    summary = run.json("fit d.csv --matrix distances -k 2 --scores s.csv")
    u, singular_values, _ = np.linalg.svd(numbers - numbers.mean(axis=0), full_matrices=False)
    assert_allclose(summary["eigenvalues"], singular_values[:2] ** 2)
    scores = pd.read_csv("s.csv", index_col="name")
    assert scores.index.tolist() == survey.name.tolist()
    assert_allclose(scores.abs(), np.abs(u * singular_values)[:, :2], atol=1e-8)
    text = run("fit d.csv --matrix distances").stdout
    assert "PCo5" in text
    assert "Certificate: ok" in text
    assert "-k must be an integer from 1 to 60, got 61." in run.assert_fails(
        "fit d.csv --matrix distances -k 61"
    )


def write_bed(name, copies, ids, alleles="A G"):
    """Write variants × samples, with −1 for a missing call."""
    codes = np.array([3, 2, 0, 1], np.uint8)[copies]
    packed = sum(codes[:, index::4] << 2 * index for index in range(4))
    Path(f"{name}.bed").write_bytes(b"\x6c\x1b\x01" + packed.tobytes())
    Path(f"{name}.bim").write_text(
        "".join(f"1 rs{index} 0 {index + 1} {alleles}\n" for index in ids)
    )
    Path(f"{name}.fam").write_text(
        "".join(f"f s{index} 0 0 0 -9\n" for index in range(copies.shape[1]))
    )


def test_genotypes_write_plink_files_and_project_new_samples(run):
    random = np.random.default_rng(0)
    copies = random.binomial(2, random.uniform(0.2, 0.8, (300, 2))[:, np.arange(40) % 2])
    copies[random.random(copies.shape) < 0.02] = -1
    write_bed("x", copies, range(300))
    result = run("fit x.bed -k 2 --plink-out out --model m.npz --scores s.csv")
    assert "--missing drop" not in result.stderr
    calls = np.where(copies < 0, np.nan, copies).T
    frequencies = np.nanmean(calls, axis=0) / 2
    standardized = (calls - 2 * frequencies) / np.sqrt(2 * frequencies * (1 - frequencies))
    u, singular_values, _ = np.linalg.svd(np.nan_to_num(standardized), full_matrices=False)
    assert_allclose(np.loadtxt("out.eigenval"), singular_values[:2] ** 2 / 300, rtol=1e-5)
    vectors = pd.read_csv("out.eigenvec", sep="\t")[PCS]
    assert_allclose(vectors.abs(), np.abs(u[:, :2]), atol=1e-5)
    run("verify m.npz x.bed")

    write_bed("y", np.where(copies < 0, -1, 2 - copies)[::-1, :8], range(299, -1, -1), "G A")
    projected = read_stdout_csv(run("transform m.npz y.bed"))
    assert projected.IID.tolist() == [f"s{index}" for index in range(8)]
    assert_allclose(projected[PCS], pd.read_csv("s.csv")[PCS][:8])
    assert_allclose(projected[PCS], ea.load("m.npz").transform("y.bed"))


def test_genotype_error_remedies_succeed(run):
    copies = np.random.default_rng(0).binomial(2, 0.4, (30, 40))
    write_bed("x", copies, range(30))
    Path("x.bim").write_text("".join(f"{code} rs{code} 0 1 A G\n" for code in range(1, 31)))
    Path("x.fam").write_text(Path("x.fam").read_text().replace("s9 0 0", "s9 s0 s1"))
    assert "--chr-set" in run.assert_fails("fit x.bed -k 2")
    assert "--nonfounders" in run.assert_fails("fit x.bed -k 2 --chr-set cow")
    result = run.json("fit x.bed -k 2 --chr-set cow --nonfounders")
    assert result["features"] == [f"rs{code}" for code in range(1, 30)]


def test_top_keeps_original_column_indices_in_names(run):
    np.save("x.npy", np.random.default_rng(0).standard_normal((30, 4)) * [1, 9, 1, 9])
    assert run.json("fit x.npy --top 2")["features"] == ["x1", "x3"]


def test_half_min_does_not_impute_empty_row(run, cells):
    cells.reindex([*cells.index, "empty"]).add(1).to_csv("new.csv", index_label="cell")
    run("fit new.csv --missing half-min --preprocess log -k 2 --model m.npz")
    assert read_stdout_csv(run("transform m.npz new.csv")).isna().all(axis=1).tolist() == [
        0
    ] * 40 + [1]
    rows = pd.read_csv("new.csv", index_col=0).to_numpy()
    with pytest.raises(ea.DataError, match="row 40 is empty"):
        ea.fit(rows, 2, missing="half-min", preprocess="log")
