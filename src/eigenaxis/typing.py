"""Names for type annotations: the aliases of the options, and the classes of the results.

The result classes are not constructed directly. Importing this module loads pandas and matplotlib,
so a program that needs neither can import it under ``if TYPE_CHECKING:``.
"""

from eigenaxis._typing import (
    ComponentRequest,
    Data,
    FloatArray,
    MatrixOption,
    MissingOption,
    PreprocessOption,
    RotationMethod,
    ScaleOption,
    SolverOption,
    Weights,
    WhitenOption,
)
from eigenaxis.analysis.inference import Adequacy
from eigenaxis.analysis.inference.bootstrap import Bootstrap
from eigenaxis.analysis.monitoring.limits import Limits
from eigenaxis.analysis.outliers import Screen
from eigenaxis.analysis.rotation import Rotation
from eigenaxis.analysis.rows import RowBlock, RowResults
from eigenaxis.analysis.supplementary import Categories, FittedCategories, MixedVariableResults
from eigenaxis.analysis.tables import ColumnResults, VariableResults
from eigenaxis.fitting.robust import RobustDistances
from eigenaxis.plots import AnalysisPlots, ModelPlots

__all__ = [
    "Adequacy",
    "AnalysisPlots",
    "Bootstrap",
    "Categories",
    "ColumnResults",
    "ComponentRequest",
    "Data",
    "FittedCategories",
    "FloatArray",
    "Limits",
    "MatrixOption",
    "MissingOption",
    "MixedVariableResults",
    "ModelPlots",
    "PreprocessOption",
    "RobustDistances",
    "Rotation",
    "RotationMethod",
    "RowBlock",
    "RowResults",
    "ScaleOption",
    "Screen",
    "SolverOption",
    "VariableResults",
    "Weights",
    "WhitenOption",
]
