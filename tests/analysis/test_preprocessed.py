"""Result tables under preprocessing, column selection, scaling and categorical variables."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from plot_helpers import create_axes

import eigenaxis as ea

R = json.loads((Path(__file__).parents[1] / "data" / "psych.json").read_text("utf-8"))
IRIS = pd.read_csv(ea.sample("iris"), index_col=0)
SIZE = pd.cut(IRIS["Sepal.Width"], [0, 2.8, 3.2, 9], labels=["narrow", "medium", "wide"])
MIXED = IRIS.drop(columns="Sepal.Width").assign(Size=SIZE.astype(str))
LABELS = MIXED[["Species", "Size"]].assign(Long=np.where(IRIS["Sepal.Length"] > 6, "yes", "no"))

RANDOM = np.random.default_rng(0)
RATES = RANDOM.lognormal(2, 1, 40) * RANDOM.lognormal(0, 0.2, (2, 40))[np.arange(90) % 2]
COUNTS = pd.DataFrame(RANDOM.poisson(RATES * RANDOM.lognormal(0, 0.6, (90, 1)))).add_prefix("g")
COVARIATES = {"group": list("ab") * 45, "age": RANDOM.normal(size=90)}


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize(("method", "frame"), [("famd", MIXED), ("mca", LABELS)])
def test_mixed_tables_match_factominer(method, frame, as_file, tmp_path):
    frame.to_csv(tmp_path / "rows.csv", index=False)
    expected = R[method]
    a = ea.analyze(tmp_path / "rows.csv" if as_file else frame, 3, ddof=0, mixed=True)
    signs = np.sign(a.rows.scores.to_numpy()[0] * expected["ind"][0])
    order = ["setosa", "versicolor", "virginica", "narrow", "medium", "wide", "no", "yes"]

    def order_by_category(table):
        return table.droplevel("column").loc[order[: len(table)]]

    tables = {
        "eig": a.variance,
        "ind": a.rows.scores[:5] * signs,
        "ind_cos2": a.rows.cos2[:5],
        "ind_contrib": a.rows.contributions[:5],
        "var": a.variables.r2,
        "var_contrib": a.variables.contributions,
        "quanti": a.columns.correlations[:3] * signs,
        "coord": order_by_category(a.levels.coordinates) * signs,
        "cos2": order_by_category(a.levels.cos2),
        "contrib": order_by_category(a.levels.contributions),
        "v_test": order_by_category(a.levels.v_test) * signs,
    }
    for name in tables.keys() & expected.keys():
        assert_allclose(tables[name], expected[name], rtol=1e-8, atol=1e-10, err_msg=name)


def test_mixed_fit_excludes_supplementary_labels_and_projects_new_rows():
    a = ea.analyze(MIXED, 3, mixed=True, supplementary=["Species"])
    assert_allclose(a.variance, ea.analyze(MIXED.drop(columns="Species"), 3, mixed=True).variance)
    assert a.associations.index.unique("covariate").tolist() == ["Species"]
    assert_allclose(a.variables.r2.loc["Size"], a.categories.eta2.loc["Size"])
    assert_allclose(a.levels.coordinates, a.categories.scores.loc[["Size"]])
    assert_allclose(a.project(MIXED[7:9]).scores, a.rows.scores[7:9])
    assert_allclose(a.monitor().check(MIXED).q, a.rows.q)
    assert (a.bootstrap(20).variances.lower < a.variance.variance).all()


def test_categorical_only_table_suggests_mixed(tmp_path):
    LABELS.to_csv(tmp_path / "rows.csv", index=False)
    for data in (LABELS, tmp_path / "rows.csv"):
        with pytest.raises(ea.DataError, match="mixed=True"):
            ea.analyze(data)


def transform_manually(options):
    table = COUNTS.astype(float)
    if "preprocess" in options:
        table = np.log1p(table.div(table.sum(axis=1), axis=0) * 1e3)
    if "top" in options:
        table = table.loc[:, table.var().rank(ascending=False) <= options["top"]]
    if "scale" in options:
        table /= np.sqrt(table.std()) if isinstance(options["scale"], str) else options["scale"]
    return table


@pytest.mark.parametrize(
    "options",
    [
        {"preprocess": "normalize=1000,log1p"},
        {"preprocess": "normalize=1000,log1p", "top": 12, "scale": "pareto"},
        {"scale": np.arange(1.0, 41)},
    ],
)
def test_preprocessing_options_match_manual_transform(options, tmp_path):
    table = transform_manually(options)
    actual = ea.analyze(COUNTS, 3, supplementary=COVARIATES, **options)
    reference = ea.analyze(table, 3, supplementary=COVARIATES)
    paths = """variance shares rows.scores rows.cos2 rows.q columns.loadings columns.communalities
        supplementary.correlations categories.v_test categories.cos2 associations.p
        advice.components adequacy.kmo"""
    for path in paths.split():
        values = [actual, reference]
        for name in path.split("."):
            values = [getattr(value, name) for value in values]
        assert_allclose(*values, atol=1e-9, err_msg=path)
    assert_allclose(actual.extended(5).transform(COUNTS), reference.extended(5).transform(table))
    assert_allclose(actual.project(COUNTS[:4]).scores, reference.rows.scores[:4])
    assert_allclose(actual.rotate().transform(COUNTS), reference.rotate().scores, atol=1e-9)

    actual.monitor().save(tmp_path / "monitor.npz")
    monitor = ea.Monitor.load(tmp_path / "monitor.npz")
    assert monitor.q_limit == pytest.approx(reference.monitor().q_limit, rel=0.05)
    assert_allclose(monitor.check(COUNTS).q, reference.rows.q)
    assert_allclose(
        monitor.contributions(COUNTS), reference.monitor().contributions(table), atol=1e-9
    )


def test_robust_fit_detects_outliers_after_preprocessing():
    table = COUNTS.copy()
    table.iloc[3] *= 50
    table.iloc[4] = table.iloc[4].to_numpy()[::-1]
    outliers = ea.analyze(table, 2, preprocess="hellinger", top=30, robust=True).rows.outliers
    assert outliers[4] and not outliers[3]


def test_zca_changes_only_scores():
    zca, whitened = (
        ea.analyze(COUNTS, 3, whiten=mode, supplementary=COVARIATES) for mode in ("zca", True)
    )
    pd.testing.assert_frame_equal(zca.rows.scores, zca.model.transform(COUNTS))
    assert_allclose(zca.categories.scores, whitened.rows.scores.groupby(COVARIATES["group"]).mean())
    assert_allclose(zca.rotate().transform(COUNTS), whitened.rotate().scores)
    pd.testing.assert_frame_equal(zca.monitor().check(COUNTS), whitened.monitor().check(COUNTS))


@pytest.mark.parametrize("scale", [False, True])
def test_normalization_hint_requires_counts_correlated_with_totals(scale):
    assert 'preprocess="normalize,log1p"' in repr(ea.analyze(COUNTS, scale=scale))
    answers = (RANDOM.normal(4, 1, (90, 1)) + RANDOM.normal(0, 0.5, (90, 20))).round().clip(1, 7)
    even = RANDOM.poisson(RATES / RATES.sum(axis=1, keepdims=True) * 900)
    for table in (answers, even, COUNTS * 0.37):
        assert not ea.analyze(table, scale=scale).notes
    assert not ea.analyze(COUNTS, scale=scale, preprocess="hellinger").notes


@pytest.mark.parametrize("steps", ["hellinger", "clr=1", "snv"])
def test_monitor_flags_incomplete_row_under_rowwise_preprocessing(steps):
    monitor = ea.analyze(COUNTS, 2, preprocess=steps, missing="drop").monitor()
    new = COUNTS[:4].astype(float)
    new.iloc[1, 5] = np.nan
    result = monitor.check(new)
    assert result.q_alarm[1] and result.t2_alarm[1] and np.isnan(result.q[1])
    assert_allclose(result.q.drop(1), monitor.model.q(new.drop(1)))
    assert_allclose(monitor.contributions(new).sum(axis=1, skipna=False), result.q)


def test_mixed_summary_lists_only_unfitted_columns():
    a = ea.analyze(MIXED, 2, mixed=True, supplementary=["Size"])
    assert "Other columns: label 'Size'." in repr(a)


def test_robust_with_mixed_is_rejected():
    with pytest.raises(ea.OptionError, match="rare categories"):
        ea.analyze(MIXED, 2, mixed=True, robust=True)


def test_bartlett_test_of_matrix_requires_n_samples():
    a = ea.analyze(COUNTS.corr(), 2, matrix="covariance")
    assert repr(a.adequacy).endswith("Bartlett's test needs n_samples.")


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize(
    "columns",
    [["Petal.Width", "Sepal.Length", "Size"], ["Species", "Size"]],
)
def test_columns_selects_categorical_columns(columns, as_file, tmp_path):
    MIXED.to_csv(tmp_path / "rows.csv")
    a = ea.analyze(tmp_path / "rows.csv" if as_file else MIXED, 2, mixed=True, columns=columns)
    assert list(a.model.input_features) == columns
    expected = ea.fit(MIXED[columns], 2, mixed=True).transform(MIXED)
    assert_allclose(a.rows.scores, expected, atol=1e-10)


def test_supplementary_mca_categories_match_factominer():
    # FactoMineR 2.7: MCA(LABELS, ncp = 2, quali.sup = 3)
    analysis = ea.analyze(LABELS, 2, ddof=0, mixed=True, supplementary=["Long"])
    categories, signs = analysis.categories, np.sign(analysis.rows.scores.to_numpy()[0])
    expected = [[0.313714750611, 0.385760455017], [-0.457714964006, -0.562830827811]]
    assert_allclose(categories.scores.loc["Long"] * signs, expected)
    assert_allclose(categories.cos2.loc["Long"], [[0.143591935784, 0.217117876234]] * 2)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("frame", [MIXED, LABELS], ids=["famd", "mca"])
def test_category_coordinates_agree_across_tables_and_plots(frame, whiten):
    analysis = ea.analyze(frame, 2, whiten=whiten, mixed=True)
    coordinates = analysis.levels.coordinates
    assert_allclose(analysis.categories.scores.loc[coordinates.index], coordinates)
    assert_allclose(analysis.categories.cos2.loc[coordinates.index], analysis.levels.cos2)
    ax = analysis.plot.categories(ax=create_axes())
    drawn = np.vstack([collection.get_offsets() for collection in ax.collections])
    assert_allclose(np.sort(drawn, axis=0), np.sort(coordinates, axis=0))


def test_suggested_preprocessing_recovers_treatment_in_deep_counts():
    random = np.random.default_rng(0)
    treated, donor = np.arange(8) % 2, np.arange(8) // 4
    rates = np.tile(random.lognormal(8.5, 1, 2000), (8, 1))
    rates[:, :300] *= 1 + 3 * treated[:, None]
    rates[:, 300:600] = 20 * donor[:, None]  # weakly expressed, and in one donor only
    counts = random.poisson(rates * np.geomspace(0.3, 6, 8)[:, None])
    steps = re.search(r'preprocess="(.*?)"', ea.analyze(counts).notes[0])[1]
    for preprocess, expected in [(steps, treated), ("normalize,log1p", donor)]:
        scores = ea.analyze(counts, preprocess=preprocess, top=500).rows.scores
        assert abs(np.corrcoef(scores.PC1, expected)[0, 1]) > 0.95
