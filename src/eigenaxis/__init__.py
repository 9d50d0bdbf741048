"""Exact, certified, fast principal component analysis.

Each public name is imported when it is first used, so that a program pays only for what it needs.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from eigenaxis.migrations import LegacyFinder

# Its hook must be in place before the first lazy import.
from eigenaxis.runtime import forks  # noqa: F401

if TYPE_CHECKING:
    from eigenaxis.analysis import Analysis, Monitor, analyze
    from eigenaxis.errors import (
        AccuracyError,
        DataError,
        EigenaxisError,
        OptionError,
        TooLargeError,
    )
    from eigenaxis.estimators.kernel_pca import KernelPCA
    from eigenaxis.estimators.pca import PCA, IncrementalPCA
    from eigenaxis.estimators.truncated_svd import TruncatedSVD
    from eigenaxis.fitting import fit
    from eigenaxis.io.options import File
    from eigenaxis.methods import single_cell as pp
    from eigenaxis.methods.eof import EOF, eof
    from eigenaxis.methods.genotypes import write_plink
    from eigenaxis.methods.incremental import Moments
    from eigenaxis.methods.pcoa import PrincipalCoordinates, pcoa
    from eigenaxis.model import Certificate, Model
    from eigenaxis.model.loading import load
    from eigenaxis.samples import sample

__version__ = "0.1.0"

__all__ = [
    "EOF",
    "PCA",
    "AccuracyError",
    "Analysis",
    "Certificate",
    "DataError",
    "EigenaxisError",
    "File",
    "IncrementalPCA",
    "KernelPCA",
    "Model",
    "Moments",
    "Monitor",
    "OptionError",
    "PrincipalCoordinates",
    "TooLargeError",
    "TruncatedSVD",
    "analyze",
    "eof",
    "fit",
    "load",
    "pcoa",
    "pp",
    "sample",
    "write_plink",
]

_MODULES = {
    "Analysis": "analysis",
    "Certificate": "model",
    "EOF": "methods.eof",
    "File": "io.options",
    "IncrementalPCA": "estimators.pca",
    "KernelPCA": "estimators.kernel_pca",
    "Model": "model",
    "Moments": "methods.incremental",
    "Monitor": "analysis",
    "PCA": "estimators.pca",
    "PrincipalCoordinates": "methods.pcoa",
    "TruncatedSVD": "estimators.truncated_svd",
    "analyze": "analysis",
    "eof": "methods.eof",
    "fit": "fitting",
    "load": "model.loading",
    "pcoa": "methods.pcoa",
    "pp": "methods.single_cell",
    "sample": "samples",
    "write_plink": "methods.genotypes",
}

# First in the list, since it also extends the current modules that older pickles name.
sys.meta_path.insert(0, LegacyFinder())


# A type checker must not see this function, or it would accept any attribute of the package.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_MODULES.get(name, 'errors')}")
        globals()[name] = module if name == "pp" else getattr(module, name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
