"""Interpretation of a fitted model: result tables, rotation, inference, outliers and monitoring."""

from eigenaxis.analysis.monitoring import Monitor
from eigenaxis.analysis.pipeline import analyze
from eigenaxis.analysis.result import Analysis

__all__ = ["Analysis", "Monitor", "analyze"]
