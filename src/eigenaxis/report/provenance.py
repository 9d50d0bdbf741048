"""The report's provenance: title, methods paragraph, certificate, and code that reproduces it."""

import glob
import inspect
import math
import os
import shlex
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np

import eigenaxis
from eigenaxis.analysis import Analysis, analyze
from eigenaxis.analysis.inference import Adequacy
from eigenaxis.errors import format_count
from eigenaxis.fitting.robust import CAP_NOTE
from eigenaxis.io.options import File
from eigenaxis.model import Model
from eigenaxis.plots.text import format_percent
from eigenaxis.preprocessing.pipeline import Pipeline
from eigenaxis.report.context import ReportContext, format_p_value, format_significant
from eigenaxis.samples import sample
from eigenaxis.solvers.scaling import MixedScale

_MAX_ARGUMENTS_WIDTH = 60
# The arguments that may hold one value for each row or column.
_VECTOR_ARGUMENTS = ("weights", "counts", "scale", "color")
_Path = str | os.PathLike | File

# Each completes "The rows were …". The format fields are the step's parameters.
STEP_DESCRIPTIONS = {
    "normalize": "normalised to a total of {total:,g}",
    "log": "transformed to log(x)",
    "log1p": "transformed to log(1 + x)",
    "sqrt": "transformed to square roots",
    "hellinger": "Hellinger-transformed",
    "clr": "transformed to centred log-ratios with a pseudocount of {pseudocount:g}",
    "snv": "transformed to standard normal variates",
    "derivative": "differentiated by Savitzky–Golay "
    "(order {order}, window {window}, degree {degree})",
}
_SCALE_DESCRIPTIONS = {
    False: "not scaled",
    True: "scaled to a standard deviation of 1",
    "pareto": "divided by the root of its standard deviation (Pareto scaling)",
    "binomial": "divided by √(2p(1 − p)), where p is its allele frequency",
}


def build_default_title(analysis: Analysis) -> str:
    """Return the name of the input file, or the row count for data in memory."""
    data = analysis.arguments.get("data")
    if data is None:
        return f"A table of {format_count(analysis.model.n_samples, 'row')}"
    return _get_display_name(data.path if isinstance(data, File) else data)


def describe_certificate(model: Model) -> dict[str, str]:
    """Return the text of each entry in the certificate section, by heading."""
    certificate = model.certificate
    status = "Every check meets the accuracy contract."
    if model.options.tol is not None:
        status = f"Every check meets the tolerance that was asked for, {model.options.tol:g}."
    if not certificate.ok:
        status = f"Failed: {'; '.join(certificate.failures)}."
    passes = f"{certificate.passes} pass{'' if certificate.passes == 1 else 'es'}"
    residual = format_significant(float(certificate.residuals.max()), 2)
    error = format_significant(float(certificate.variance_errors.max()), 2)
    orthogonality = format_significant(certificate.orthogonality, 2)
    checks = {
        "Verdict": status,
        "Route": f"{certificate.solver}, in {passes}: {certificate.reason}.",
        "Arithmetic": certificate.arithmetic,
        "Eigenvalues": certificate.method,
        "Residual": f"‖Cw − λw‖ is at most {residual} of λ, for each component w.",
        "Variances": f"None is in error by more than an estimated {error}.",
        "Orthogonality": f"No entry of WᵀW − I exceeds {orthogonality}.",
        "Note": certificate.note,
    }
    return {check: outcome for check, outcome in checks.items() if outcome}


def build_script(analysis: Analysis, path: str | os.PathLike[str], **report_options: Any) -> str:
    """Return Python that repeats the analysis. Data in memory appears by name, never by value."""
    arguments = []
    for name, parameter in inspect.signature(analyze).parameters.items():
        value = analysis.arguments.get(name, parameter.default)
        if name == "data":
            arguments.append(_format_file_argument(value) if isinstance(value, _Path) else name)
        elif name == "samples" and isinstance(value, _Path):
            arguments.append(f"{name}={_format_file_argument(value)}")
        elif _format_argument(name, value) != _format_argument(name, parameter.default):
            arguments.append(f"{name}={_format_argument(name, value)}")
    call = ", ".join(arguments)
    if len(call) > _MAX_ARGUMENTS_WIDTH:
        call = "".join(f"\n    {argument}," for argument in arguments) + "\n"
    keywords = [
        f"{name}={_format_argument(name, value)}"
        for name, value in report_options.items()
        if value is not None
    ]
    return (
        "import eigenaxis as ea\n\n"
        f"analysis = ea.analyze({call})\n"
        f"analysis.report({', '.join([repr(Path(path).name), *keywords])})"
    )


def strip_directories(command: str) -> str:
    """Return a shell command with each local path replaced by its base name."""
    try:
        arguments = shlex.split(command)
    except ValueError:
        return command
    stripped = []
    for argument in arguments:
        flag, separator, value = (
            argument.partition("=") if argument.startswith("--") else ("", "", argument)
        )
        stripped.append(
            flag + separator + (_get_display_name(value) if _is_local_path(value) else value)
        )
    return command if stripped == arguments else shlex.join(stripped)


def _is_local_path(argument: str) -> bool:
    """Return whether ``argument`` is in an existing directory, unlike "mg/L" or "N/A"."""
    directory = os.path.dirname(os.path.expanduser(argument))
    return bool(directory and Path(argument).name) and (
        os.path.isdir(directory) or bool(glob.glob(directory))
    )


def _get_display_name(path: str | os.PathLike[str]) -> str:
    """Return the base name of ``path``, or "sample:NAME" for a built-in sample."""
    file_path = Path(path)
    if file_path.parent == sample().parent:
        return f"sample:{file_path.stem}"
    return file_path.name or os.fspath(path)


def _format_file_argument(data: str | os.PathLike[str] | File) -> str:
    """Return a Python expression for a path or a `File`, without its directory."""
    if not isinstance(data, File):
        return repr(_get_display_name(data))
    settings = [
        f"{field.name}={getattr(data, field.name)!r}"
        for field in fields(data)[1:]
        if getattr(data, field.name) != field.default
    ]
    return f"ea.File({', '.join([repr(_get_display_name(data.path)), *settings])})"


def _format_argument(name: str, value: Any) -> str:
    """Return a literal for ``value``, or the variable ``name`` if the value contains user data."""
    if (
        hasattr(value, "keys")
        or hasattr(value, "columns")
        or (name in _VECTOR_ARGUMENTS and np.ndim(value))
    ):
        return name
    return repr(np.asarray(value, dtype=object).tolist())


def describe_preprocessing(report_context: ReportContext) -> str:
    """Describe the preprocessing, scaling and weighting that were applied before the fit."""
    return " ".join(_iter_preprocessing_sentences(report_context))


def describe_methods(report_context: ReportContext) -> str:
    """Return a paragraph from which a reader could repeat the analysis."""
    model = report_context.model
    data = format_count(model.n_inputs, "column")
    row_count = model.n_samples
    if report_context.has_rows:
        row_count = report_context.rows.row_count + report_context.rows.dropped_count
    if row_count:
        data = f"{format_count(row_count, 'row')} and {data}"
    sentences = [
        f"Principal component analysis of {data} was done with eigenaxis {eigenaxis.__version__}.",
        *_iter_preprocessing_sentences(report_context),
        *_iter_missing_value_sentences(report_context),
        *_iter_component_count_sentences(report_context),
    ]
    if report_context.rotation is not None:
        sentences.append(f"They were rotated by {report_context.rotation.method}.")
    if report_context.adequacy is not None:
        sentences.append(format_adequacy(report_context.adequacy))
    return " ".join(sentences)


def format_adequacy(adequacy: Adequacy) -> str:
    text = f"The Kaiser–Meyer–Olkin measure (KMO) is {adequacy.kmo:.2f}"
    if math.isnan(adequacy.bartlett_chi2):
        return f"{text}."
    p = format_p_value(adequacy.bartlett_p, "= ")
    return (
        f"{text}, and Bartlett's test of sphericity gives χ² = {adequacy.bartlett_chi2:,.1f} with "
        f"{adequacy.bartlett_df:,} degrees of freedom (p {p})."
    )


def describe_imputation(model: Model) -> str:
    """Return the imputation method as a phrase that completes "Missing values were …"."""
    if model.options.missing == "half-min":
        return "set to half of the column's smallest positive value"
    if model._filler is None or not model._filler.loadings.size:
        return "set to the column's mean"
    return "imputed from the other columns"


def _iter_preprocessing_sentences(report_context: ReportContext) -> Iterator[str]:
    model, options = report_context.model, report_context.model.options
    if isinstance(model.preprocessor, Pipeline) and model.preprocessor.steps:
        steps = (
            STEP_DESCRIPTIONS[step.name].format_map(asdict(step))
            for step in model.preprocessor.steps
        )
        yield f"The rows were {', then '.join(steps)}."
    if model.n_features < model.n_inputs:
        yield f"The {model.n_features:,} most variable of {model.n_inputs:,} columns were fitted."
    if options.matrix:
        yield "The data was a covariance or correlation matrix."
        yield f"Each column was {_describe_scaling(model)}."
    elif isinstance(options.scale, MixedScale):
        method = "factor analysis of mixed data (FAMD)"
        if not options.scale.numbers:
            method = "multiple correspondence analysis (MCA)"
        yield f"Each category became an indicator column, and columns were scaled as in {method}."
    else:
        conjunction = "and" if options.center == bool(options.scale) else "but"
        centred = "centred" if options.center else "not centred"
        yield f"Each column was {centred}, {conjunction} {_describe_scaling(model)}."
    if report_context.analysis.weighting == "weights":
        effective_size = format_significant(model.weight)
        yield f"The rows were weighted, for an effective number of {effective_size} (Kish)."
    elif report_context.analysis.weighting == "counts":
        yield f"The rows had frequency weights, {model.weight:,.12g} in all."
    if (outliers := report_context.analysis.outliers) is not None:
        outlier_count = int(outliers.is_outlier.sum())
        search = "A robust search in the manner of ROBPCA"
        if outlier_count:
            excluded = format_count(outlier_count, "outlying row")
            yield f"{search} left out {excluded}, and the other {model.n_samples:,} were fitted."
        else:
            yield f"{search} found no outlying row."
        if outliers.capped:
            yield CAP_NOTE
    if options.whiten:
        yield "The scores were whitened."


def _describe_scaling(model: Model) -> str:
    scale = model.options.scale
    return (
        _SCALE_DESCRIPTIONS[scale] if isinstance(scale, bool | str) else "divided by a given number"
    )


def _iter_missing_value_sentences(report_context: ReportContext) -> Iterator[str]:
    model = report_context.model
    if dropped_count := report_context.analysis.dropped:
        verb = choose_was_or_were(dropped_count)
        yield f"{format_count(dropped_count, 'row')} with missing values {verb} left out."
    if imputed_count := model.certificate.imputed:
        method = describe_imputation(model)
        if model._filler is not None and (rank := model._filler.loadings.shape[1]):
            method += f", by probabilistic PCA with {format_count(rank, 'component')}"
        verb = choose_was_or_were(imputed_count)
        yield f"{format_count(imputed_count, 'missing value')} {verb} {method}."


def _iter_component_count_sentences(report_context: ReportContext) -> Iterator[str]:
    model, requested = report_context.model, report_context.model.options.n_components
    if requested is None:
        yield "The number of components was not limited."
    elif isinstance(requested, int):
        yield "The number of components was given in advance."
    elif isinstance(requested, float):
        yield "The number of components was set by explained variance."
        yield report_context.analysis.reason
    else:
        rule = "a rule based on parallel analysis (Horn, 1965)"
        if requested == "mle":
            rule = "the evidence under probabilistic PCA (Minka, 2000)"
        yield f"The number of components was chosen by {rule}. {report_context.analysis.reason}"
    verb = choose_was_or_were(model.n_components)
    yield (
        f"In all, {format_count(model.n_components, 'component')} {verb} kept, with "
        f"{format_percent(model._host_variance_ratios.sum())} of the variance."
    )


def choose_was_or_were(count: int) -> str:
    return "was" if count == 1 else "were"
