"""The types of the public options, inputs and results.

Each list of string choices is written once, here, and validators read it with `get_choices`.

A ``type`` statement is evaluated only on demand, so an alias can name a class that is imported
only for type checking. `inspect.signature` works on a function that is annotated with the alias,
whereas it raises `NameError` on one that is annotated with the class.
"""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAliasType, get_args

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt
    import pandas as pd

    from eigenaxis.io.options import File
    from eigenaxis.sources.base import Source

# Options of a fit.

type Count = int | np.integer
type ComponentRule = Literal["mle", "auto"]
type ComponentRequest = Count | float | np.floating | ComponentRule | None
type ScaleRule = Literal["pareto", "binomial"]
type ScaleOption = bool | ScaleRule | ColumnValues
type WhitenOption = bool | Literal["zca"]
type FillMethod = Literal["impute", "mean", "half-min"]
type MissingOption = Literal["error", "drop"] | FillMethod
type RouteName = Literal["covariance", "gram", "krylov"]
type SolverOption = Literal["auto"] | RouteName
type MatrixOption = Literal["covariance", "data"]
type PreprocessOption = str | Sequence[str]

# Options of the analyses, plots and related methods.

type RotationMethod = Literal["varimax", "quartimax", "promax", "oblimin"]
type StatisticName = Literal["q", "t2"]
type LoadingsKind = Literal["auto", "bars", "heatmap", "lines", "stack"]
type EllipseKind = Literal["rows", "mean"]
type FigureFormat = Literal["svg", "pdf", "png"]
type FieldMissingOption = Literal["error", "drop", "impute"]
type MissingGenesOption = Literal["error", "mean"]
type SampleName = Literal["usarrests", "iris"]

# Options of `File`.

type DecimalMark = Literal[".", ","]
type MissingTokens = str | float | Iterable[str | float]
type LineNumbers = int | str | Iterable[int | str]

# Options of the scikit-learn estimators.

type SvdSolver = Literal["auto", "full", "covariance_eigh", "arpack", "randomized"]
type SvdAlgorithm = Literal["arpack", "randomized"]
type EigenSolverOption = Literal["auto", "dense", "arpack", "randomized"]
type PowerIterationNormalizer = Literal["auto", "QR", "LU", "none"]
type IteratedPower = int | Literal["auto"]
type KernelName = Literal["linear", "poly", "rbf", "sigmoid", "cosine", "precomputed"]

# Inputs. Other libraries' containers are matched by structure, because those libraries are
# optional or untyped, and a class that resolves to `Any` would match every argument.


class SupportsArray(Protocol):
    """An object that NumPy can convert: an array, a tensor, a series or a frame."""

    def __array__(self) -> Any: ...


class SupportsShape(Protocol):
    """An array of any library, dense or sparse."""

    @property
    def shape(self) -> Any: ...


class SupportsColumns(Protocol):
    """A data frame of any library, eager or lazy."""

    @property
    def columns(self) -> Any: ...


class Tensor(SupportsShape, Protocol):
    """A NumPy, PyTorch, CuPy or JAX array."""

    def __dlpack_device__(self) -> Any: ...


class PandasFrame(SupportsColumns, Protocol):
    """A pandas data frame."""

    @property
    def iloc(self) -> Any: ...


class PolarsFrame[Series](SupportsColumns, Protocol):
    """An eager polars data frame, whose columns have the type ``Series``."""

    def get_column(self, name: str, /) -> Series: ...


type FilePath = str | os.PathLike[str]
type FileInput = FilePath | File | Sequence[FilePath | File]
type Data = FileInput | SupportsArray | SupportsShape | SupportsColumns | Iterable[Any] | Source
"""Rows of data in any supported container. See `eigenaxis.fit`."""
type NumPyData = npt.NDArray[Any] | Sequence[Any] | FileInput
"""The inputs whose per-row results are NumPy arrays."""
type Vector = Sequence[float] | SupportsArray
type ColumnValues = Vector | Mapping[Any, float]
"""One number for each column, by position or by name."""
type Weights = Vector | Hashable
"""One number for each row, or the name of the column that holds them."""
type ColorOption = str | int | Sequence[Any] | SupportsArray | None
"""The name of a column to colour the rows by, or one value for each row."""
type ComponentSelection = int | str | Sequence[int | str]
"""Components by number, counting from 1, or by name, such as ``"PC2"``."""

# Results.

type FloatArray = npt.NDArray[np.floating]
type DataFrame = pd.DataFrame
type Series = pd.Series


def get_choices(alias: object) -> tuple[str, ...]:
    """Return the string literals in an option's alias, in order, including nested aliases'."""
    if isinstance(alias, str):
        return (alias,)
    members = (alias.__value__,) if isinstance(alias, TypeAliasType) else get_args(alias)
    return tuple(choice for member in members for choice in get_choices(member))
