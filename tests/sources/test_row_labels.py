"""Values that are paired with rows by position must not contradict the rows' labels."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from oracle import assert_contract
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

import eigenaxis as ea

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(40, 3))
FRAME = pd.DataFrame(ROWS, [f"r{row:02}" for row in range(40)], list("abc"))
WEIGHTS = pd.Series(RNG.integers(1, 9, 40), FRAME.index)
SHUFFLED = WEIGHTS.sample(frac=1, random_state=0)

CONTAINERS = {
    "pandas": lambda frame: frame,
    "dask": lambda frame: dd.from_pandas(frame, npartitions=3, sort=False),
    "list": lambda frame: [frame[:15], frame[15:]],
    "stream": lambda frame: iter([frame[:15], frame[15:]]),
}


@pytest.fixture(params=CONTAINERS)
def container(request):
    return CONTAINERS[request.param]


@pytest.mark.parametrize("summarize", [ea.fit, ea.Moments.of])
def test_permuted_weights_raise(container, summarize):
    with pytest.raises(ea.OptionError, match="another order"):
        summarize(container(FRAME), weights=SHUFFLED)


def test_reindexed_weights_meet_contract(container):
    model = ea.fit(container(FRAME), weights=SHUFFLED.reindex(FRAME.index))
    assert_contract(model, ROWS, weights=WEIGHTS.to_numpy())


def test_weights_with_different_labels_raise(container):
    with pytest.raises(ea.OptionError, match="only one has 'r07'"):
        ea.fit(container(FRAME), weights=SHUFFLED.rename({"r07": "x"}))


def test_weights_with_default_index_pair_by_position(container):
    model = ea.fit(container(FRAME), weights=WEIGHTS.reset_index(drop=True))
    assert_contract(model, ROWS, weights=WEIGHTS.to_numpy())


def test_permuted_duplicate_labels_raise():
    labels = ["x", "y"] * 20
    with pytest.raises(ea.OptionError, match="not unique"):
        ea.fit(FRAME.set_axis(labels), weights=WEIGHTS.set_axis(sorted(labels)))


@pytest.mark.parametrize("partition_count", [2, 3])
def test_dask_series_is_compared_with_dask_frame(partition_count):
    frame = dd.from_pandas(FRAME, npartitions=3)
    with pytest.raises(ea.OptionError, match="another order"):
        ea.fit(frame, weights=dd.from_pandas(SHUFFLED, npartitions=partition_count, sort=False))
    model = ea.fit(frame, weights=dd.from_pandas(WEIGHTS, npartitions=partition_count))
    assert_contract(model, ROWS, weights=WEIGHTS.to_numpy())


def test_analyze_matches_series_by_label(container):
    analysis = ea.analyze(container(FRAME), 3, counts=SHUFFLED)
    assert_contract(analysis.model, ROWS, weights=WEIGHTS.to_numpy())


@pytest.mark.parametrize("writer", ["to_csv", "to_parquet"])
def test_weight_labels_are_compared_with_file_ids(writer, tmp_path):
    path = tmp_path / f"rows.{writer[3:]}"
    getattr(FRAME, writer)(path)
    with pytest.raises(ea.OptionError, match="another order"):
        ea.fit(path, weights=SHUFFLED)
    model = ea.fit(path, weights=SHUFFLED.reindex(FRAME.index))
    assert_allclose(model.variances, np.linalg.eigvalsh(np.cov(ROWS.T, fweights=WEIGHTS))[::-1])


def test_list_of_series_is_matched_by_label():
    rows = [row[::-1] if index % 2 else row for index, (_, row) in enumerate(FRAME.iterrows())]
    model = ea.fit(rows)
    assert_contract(model, ROWS)
    assert_allclose(model.transform(rows), model.transform(ROWS))


def test_named_batches_after_unnamed_batch_are_matched_by_name():
    assert_contract(ea.fit([ROWS[:10], FRAME[10:20], FRAME[20:][list("cab")]]), ROWS)


TABLE = pl.from_pandas(FRAME.reset_index(names="name"))
JOINED = TABLE.lazy().select("name", "a").join(TABLE.lazy().drop("a"), on="name")
LAZY = JOINED.drop("name")


@pytest.mark.parametrize(
    "call",
    [
        lambda: make_pipeline(ea.PCA(), LinearRegression()).fit(LAZY, ROWS[:, 0]),
        lambda: ea.IncrementalPCA().fit_transform(LAZY),
        lambda: ea.TruncatedSVD().fit_transform(LAZY),
        lambda: ea.PCA().fit(FRAME).score_samples(LAZY),
        lambda: ea.fit(FRAME).transform(LAZY),
        lambda: ea.fit(FRAME).q([TABLE, LAZY]),
        lambda: ea.fit(FRAME, preprocess="snv").transform(iter([LAZY])),
        lambda: ea.fit(LAZY, weights=WEIGHTS.to_numpy()),
        lambda: ea.fit(iter([LAZY]), weights=WEIGHTS.to_numpy()),
        lambda: ea.analyze(LAZY, weights=WEIGHTS),
        lambda: ea.analyze(LAZY, supplementary={"age": np.arange(40)}),
        lambda: ea.analyze(LAZY).rows.scores,
        lambda: ea.analyze(JOINED, id="name").plot.scores(color=np.arange(40)),
    ],
)
def test_lazy_frame_is_never_paired_by_position(call):
    with pytest.raises(ea.DataError, match=r"no stable row order. Call \.collect\(\)"):
        call()


def test_collected_frame_pairs_by_position():
    table = LAZY.collect()
    pipeline = make_pipeline(ea.PCA(), LinearRegression()).fit(table, table["b"])
    assert pipeline.score(table, table["b"]) == pytest.approx(1)


def test_lazy_frame_is_fitted_where_order_is_irrelevant():
    weighted = LAZY.with_columns(w=pl.col("a").gt(0).cast(int) + 1)
    assert_contract(ea.fit(weighted, weights="w"), ROWS, weights=(ROWS[:, 0] > 0) + 1)
    assert "PC1" in repr(ea.analyze(LAZY))
    scores = ea.analyze(JOINED, 2, id="name").rows.scores
    assert_allclose(scores.loc[FRAME.index], ea.fit(ROWS, 2).transform(ROWS))
