"""A user's program for `test_typing.py`, which type-checks it and does not run it.

`assert_type` states each inferred result. A ``type: ignore`` comment marks a line that mypy must
reject, because an unused one is an error.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, assert_type

import numpy as np
import pandas as pd
import polars as pl
import xarray as xr
from matplotlib.axes import Axes
from numpy.typing import NDArray

import eigenaxis as ea
import eigenaxis.typing as eat
from eigenaxis.typing import FloatArray


class Tensor:
    """The members by which a PyTorch, CuPy or JAX array is recognized."""

    shape: tuple[int, ...]

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, 0


class AnnData:
    """The members by which an AnnData object is recognized."""

    shape: tuple[int, int]
    obsm: dict[str, Any]


array: NDArray[np.float64] = np.ones((20, 2))
frame = pd.DataFrame(array)
polars_frame = pl.DataFrame(array)
tensor = Tensor()


def check_fit(lazy_frame: pl.LazyFrame, missing: eat.MissingOption) -> None:
    assert_type(ea.fit(array), ea.Model)
    assert_type(ea.fit(frame, 0.9, scale=frame.std(), weights="count"), ea.Model)
    assert_type(ea.fit(polars_frame, "auto", scale="pareto", whiten="zca"), ea.Model)
    assert_type(ea.fit(lazy_frame, missing=missing, preprocess=["log1p", "snv"]), ea.Model)
    assert_type(ea.fit(tensor, solver="krylov", device="cuda"), ea.Model)
    assert_type(ea.fit([[1, 2], [3, 5]], scale=[1, 2], weights=array), ea.Model)
    assert_type(ea.fit(array[start : start + 9] for start in (0, 9)), ea.Model)
    assert_type(ea.fit(ea.File("table.csv", decimal=",")), ea.Model)
    assert_type(ea.fit(array, matrix="covariance", mean={"age": 40}), ea.Model)
    assert_type(ea.fit(array, np.int64(2)).truncate(np.int64(1)), ea.Model)
    assert_type(ea.TruncatedSVD(np.int64(2)), ea.TruncatedSVD)
    assert_type(ea.sample("iris"), Path)
    assert_type(ea.load(Path("model.npz")), ea.Model)
    assert_type(ea.Model.from_components([[0.6, 0.8]], [0, 0]), ea.Model)

    ea.no_such_name  # type: ignore[attr-defined]
    ea.fit(array, missing="dorp")  # type: ignore[arg-type]
    ea.fit(array, "mel")  # type: ignore[arg-type]
    ea.fit(array, scale="paerto")  # type: ignore[arg-type]
    ea.fit(array, whiten="zac")  # type: ignore[arg-type]
    ea.fit(array, solver="svd")  # type: ignore[arg-type]
    ea.fit(array, matrix="correlation")  # type: ignore[arg-type]
    ea.fit(array, no_such_option=True)  # type: ignore[call-arg]
    ea.fit(None)  # type: ignore[arg-type]
    ea.sample("irsi")  # type: ignore[arg-type]
    ea.File("table.csv", decimal=";")  # type: ignore[arg-type]


def check_model(model: ea.Model) -> None:
    assert_type(model.transform(array), FloatArray)
    assert_type(model.transform([[1.0, 2.0]]), FloatArray)
    assert_type(model.transform(Path("table.csv")), FloatArray)
    assert_type(model.transform(frame), pd.DataFrame)
    assert_type(model.transform(polars_frame), pl.DataFrame)
    assert_type(model.transform(tensor), Tensor)
    assert_type(model.inverse_transform(array), FloatArray)
    assert_type(model.inverse_transform(frame), pd.DataFrame)
    assert_type(model.inverse_transform(polars_frame), pl.DataFrame)
    assert_type(model.inverse_transform(tensor), Tensor)
    assert_type(model.reconstruct(array), FloatArray)
    assert_type(model.reconstruct(frame), pd.DataFrame)
    assert_type(model.reconstruct(polars_frame), pl.DataFrame)
    assert_type(model.reconstruct(tensor), Tensor)
    assert_type(model.q(array), FloatArray)
    assert_type(model.q(frame), pd.Series)
    assert_type(model.q(polars_frame), pl.Series)
    assert_type(model.q(tensor), Tensor)
    assert_type(model.t2(array), FloatArray)
    assert_type(model.t2(frame), pd.Series)
    assert_type(model.t2(polars_frame), pl.Series)
    assert_type(model.t2(tensor), Tensor)

    assert_type(model.components, FloatArray)
    assert_type(model.variances, FloatArray)
    assert_type(model.variance_ratios, FloatArray)
    assert_type(model.mean, FloatArray)
    assert_type(model.scale, FloatArray)
    assert_type(model.total_variance, float)
    assert_type(model.n_components, int)
    assert_type(model.certificate.residuals, FloatArray)
    assert_type(model.verify(array).ok, bool)
    assert_type(model.truncate(1).with_options(whiten=True), ea.Model)
    assert_type(model.plot, eat.ModelPlots)
    assert_type(model.plot.scree(), Axes)

    model.no_such_name  # type: ignore[attr-defined]
    model.certificate.no_such_name  # type: ignore[attr-defined]
    model.plot.biplot()  # type: ignore[attr-defined]
    model.plot.loadings(kind="bar")  # type: ignore[arg-type]
    model.with_options(missing="dorp")  # type: ignore[arg-type]
    model.n_samples = 0  # type: ignore[misc]


def check_analysis() -> None:
    analysis = ea.analyze(frame, 2, scale=True, supplementary=["group"])
    assert_type(analysis, ea.Analysis)
    assert_type(analysis.model, ea.Model)
    assert_type(analysis.variance, pd.DataFrame)
    assert_type(analysis.rows, eat.RowResults)
    assert_type(analysis.rows.scores, pd.DataFrame)
    assert_type(analysis.rows.t2, pd.Series)
    assert_type(analysis.rows.blocks(), Iterator[eat.RowBlock])
    assert_type(analysis.project(frame), eat.RowResults)
    assert_type(analysis.columns, eat.ColumnResults)
    assert_type(analysis.columns.loadings, pd.DataFrame)
    assert_type(analysis.supplementary, eat.VariableResults)
    assert_type(analysis.categories, eat.Categories)
    assert_type(analysis.levels, eat.FittedCategories)
    assert_type(analysis.variables, eat.MixedVariableResults)
    assert_type(analysis.adequacy, eat.Adequacy)
    assert_type(analysis.bootstrap(), eat.Bootstrap)
    assert_type(analysis.limits(), eat.Limits)
    assert_type(analysis.screen(), eat.Screen | None)
    assert_type(analysis.rotate("promax"), eat.Rotation)
    assert_type(analysis.rotate().transform(array), FloatArray)
    assert_type(analysis.rotate().transform(frame), pd.DataFrame)
    assert_type(analysis.figures("figures", format="pdf"), list[Path])
    assert_type(analysis.plot, eat.AnalysisPlots)
    assert_type(analysis.plot.biplot(color="group"), Axes)
    assert_type(analysis.monitor(), ea.Monitor)
    assert_type(ea.Monitor.load("monitor.npz").check(frame), pd.DataFrame)

    ea.analyze(frame, missing="dorp")  # type: ignore[arg-type]
    analysis.no_such_name  # type: ignore[attr-defined]
    analysis.rotate("varimix")  # type: ignore[arg-type]
    analysis.monitor().contributions(frame, "t3")  # type: ignore[arg-type]


def check_estimators() -> None:
    pca = ea.PCA(2, whiten=True).fit(array)
    assert_type(pca, ea.PCA)
    assert_type(pca.transform(array), FloatArray)
    assert_type(pca.transform(frame), FloatArray)
    assert_type(pca.fit_transform(tensor), Tensor)
    assert_type(pca.components_, FloatArray)
    assert_type(pca.score(array), float)
    assert_type(pca.model_, ea.Model)
    assert_type(pca.plot.scree(), Axes)
    assert_type(ea.IncrementalPCA().partial_fit(array).transform(array), FloatArray)
    assert_type(ea.KernelPCA(kernel="rbf").fit_transform(array), FloatArray)
    assert_type(ea.TruncatedSVD().fit_transform(array), FloatArray)

    ea.PCA().component_  # type: ignore[attr-defined]
    ea.PCA(missing="dorp")  # type: ignore[arg-type]
    ea.PCA(svd_solver="ful")  # type: ignore[arg-type]
    ea.KernelPCA(kernel="rfb")  # type: ignore[arg-type]


def check_methods(field: xr.DataArray, adata: AnnData) -> None:
    assert_type(ea.Moments.of(array).merge(ea.Moments.of(frame)).fit(2), ea.Model)
    assert_type(ea.pcoa(array).scores, FloatArray)
    assert_type(ea.pcoa(array).eigenvalues, FloatArray)
    assert_type(ea.eof(field, 3).rotate("varimax"), ea.EOF)
    assert_type(ea.eof(field, 3).patterns, xr.DataArray)
    assert_type(ea.pp.pca(adata, copy=True), AnnData)
    assert_type(ea.pp.project(adata, adata, copy=True), AnnData)

    ea.eof(field, missing="mean")  # type: ignore[arg-type]
    ea.pp.no_such_name  # type: ignore[attr-defined]
