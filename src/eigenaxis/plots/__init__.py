"""matplotlib figures of a model or an analysis."""

from eigenaxis.plots.analysis import AnalysisPlots
from eigenaxis.plots.model import ModelPlots

__all__ = ["AnalysisPlots", "ModelPlots"]
