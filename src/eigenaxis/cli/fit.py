"""``eigenaxis fit``, and the flags of a fit, which ``eigenaxis monitor`` shares."""

import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import click

from eigenaxis._typing import (
    ComponentRequest,
    FigureFormat,
    MatrixOption,
    MissingOption,
    RotationMethod,
    ScaleRule,
    WhitenOption,
)
from eigenaxis.analysis import Analysis
from eigenaxis.analysis.pipeline import MIN_PLOT_COMPONENTS, AnalysisRequest, run_analysis
from eigenaxis.analysis.rotation import Rotation
from eigenaxis.cli.files import InputFiles, InputFlags, OutputFiles, Writer
from eigenaxis.cli.options import get_explicit_flags
from eigenaxis.cli.summary import ModelSummary, iter_sections, print_pcoa_summary
from eigenaxis.cli.terminal import format_escaped_names, format_message, print_note, show_progress
from eigenaxis.errors import OptionError, format_count
from eigenaxis.io.formats import distribute_options
from eigenaxis.io.options import STANDARD_INPUT, File
from eigenaxis.preprocessing.steps import normalize_steps
from eigenaxis.solvers.options import Options
from eigenaxis.sources.base import Source

_ROW_FLAGS = (
    *("--weights", "--counts", "--robust", "--missing", "--supplementary", "--samples"),
    *("--scores", "--color", "--plink-out", "--device", "--scheduler"),
)
_DISTANCE_FLAGS = ("-k", "--matrix", "--id", "--columns", "--exclude", "--scores", "--json")


@dataclass(frozen=True, kw_only=True)
class ModelFlags(InputFlags):
    """The parsed flags that determine a model."""

    n_components: ComponentRequest
    preprocess: str | None
    top: int | None
    scale: bool | ScaleRule
    center: bool
    ddof: float
    tol: float | None
    missing: MissingOption
    mixed: bool
    robust: bool
    matrix: MatrixOption | Literal["distances"] | None
    whiten: WhitenOption = False
    n_samples: int | None = None

    def build_request(self, samples: File | None = None) -> AnalysisRequest:
        assert self.matrix != "distances"
        options = Options(
            n_components=self.n_components,
            center=self.center,
            scale=self.scale,
            whiten=self.whiten,
            ddof=self.ddof,
            missing=self.missing,
            tol=self.tol,
            # Unlike in `analyze`, a fraction or "mle" may select a single component.
            least_components=MIN_PLOT_COMPONENTS if self.n_components == "auto" else 0,
            preprocess=normalize_steps(self.preprocess),
            top=self.top,
            mixed=self.mixed,
            matrix=self.matrix,
            n_samples=self.n_samples,
        )
        return AnalysisRequest(options, self.build_roles(), samples=samples, robust=self.robust)


@dataclass(frozen=True, kw_only=True)
class FitFlags(ModelFlags):
    data: tuple[str, ...]
    samples: str | None
    rotate: RotationMethod | None
    model: str | None
    scores: str | None
    loadings: str | None
    report: str | None
    figures: str | None
    figure_format: FigureFormat
    plink_out: str | None
    as_json: bool

    @property
    def is_multipass(self) -> bool:
        """Whether the command reads the data more than once."""
        row_outputs = self.scores, self.report, self.figures, self.rotate, self.plink_out
        row_options = self.supplementary, self.samples, self.weights, self.counts, self.robust
        return self.matrix == "covariance" or any(row_outputs) or any(row_options)


def run_fit(flags: FitFlags) -> None:
    _validate_flags(flags)
    sheets = [] if flags.samples is None else [File(flags.samples, encoding=flags.encoding)]
    inputs = InputFiles.from_flags(flags.data, flags, sheets)
    sheets = distribute_options([*sheets, *inputs.files])[: len(sheets)]
    outputs = _reserve_outputs([*inputs.files, *sheets], flags)
    if flags.matrix == "distances":
        _run_pcoa(inputs, outputs, flags)
        return

    request = flags.build_request(*sheets)
    inputs = inputs.with_selection(request.selection)
    with show_progress(outputs.is_streaming), inputs.open(flags.is_multipass) as source:
        _require_color_column(request, source)
        analysis = run_analysis(request, source)
        rotation = analysis.rotate(flags.rotate) if flags.rotate else None
        summary = _build_summary(inputs.title, analysis, rotation, flags)
        names = [Path(path).name or path for path in flags.data]
        is_piped = STANDARD_INPUT in flags.data
        title = inputs.title if is_piped else format_escaped_names(names, 2, None)
        outputs.write(_build_writers(analysis, source, rotation, title, flags))
    print_missing_value_notes(analysis)
    for text in analysis.notes:
        print_note(text)
    summary.print(flags.as_json, to_stderr=outputs.is_streaming)


def print_missing_value_notes(analysis: Analysis) -> None:
    missing = analysis.model.options.missing
    if imputed_count := analysis.model.certificate.imputed:
        values = format_count(imputed_count, "missing value")
        if missing == "impute":
            print_note(f"imputed {values}. --missing drop excludes such rows.")
        else:
            replacement = "mean" if missing == "mean" else "minimum positive value, halved"
            print_note(f"replaced {values} with the column's {replacement}.")
    if analysis.dropped:
        print_note(f"dropped {format_count(analysis.dropped, 'row')} with missing values.")


def validate_rotation(method: RotationMethod | None, whiten: WhitenOption) -> None:
    if method and whiten == "zca":
        raise OptionError(
            "--whiten zca maps the scores back to the original axes, so --rotate cannot apply. "
            "Use only one of them."
        )


def _validate_flags(flags: FitFlags) -> None:
    """Reject flags that conflict or would have no effect, before any file is read."""
    explicit = get_explicit_flags()
    for flag, section in explicit.items():
        if flags.matrix == "distances":
            is_unsupported = section != "Reading" and flag not in _DISTANCE_FLAGS
        else:
            is_unsupported = flags.matrix == "covariance" and flag in _ROW_FLAGS
        if is_unsupported:
            raise OptionError(
                f"{flag} is for a table of rows, and cannot be used with --matrix {flags.matrix}. "
                "Omit it."
            )
    is_rule = "-k" in explicit and not isinstance(flags.n_components, int | None)
    if is_rule and flags.matrix == "distances":
        raise OptionError("With --matrix distances, -k is a number of axes, or all.")
    if "--color" in explicit and explicit.keys().isdisjoint({"--report", "--figures"}):
        raise OptionError("--color applies to plots. Request them with --report or --figures.")
    if "--figure-format" in explicit and "--figures" not in explicit:
        raise OptionError("--figure-format applies to --figures. Pass --figures with a directory.")
    if "--plink-out" in explicit and not all(path.lower().endswith(".bed") for path in flags.data):
        raise OptionError("--plink-out is for genotypes in a .bed file. Use --scores for others.")
    validate_rotation(flags.rotate, flags.whiten)


def _reserve_outputs(inputs: list[File], flags: FitFlags) -> OutputFiles:
    outputs = OutputFiles(inputs, prints_json=flags.as_json)
    outputs.add_file("--model", flags.model, ".npz")
    outputs.add_table("--scores", flags.scores)
    outputs.add_table("--loadings", flags.loadings)
    outputs.add_file("--report", flags.report, ".html", ".htm")
    outputs.add_directory("--figures", flags.figures)
    outputs.add_prefix("--plink-out", flags.plink_out, ".eigenvec", ".eigenval")
    return outputs


def _run_pcoa(inputs: InputFiles, outputs: OutputFiles, flags: FitFlags) -> None:
    """Run ``fit --matrix distances``. By default, keep every axis with a positive eigenvalue."""
    from eigenaxis.cli.tables import write_pcoa_scores
    from eigenaxis.methods.pcoa import pcoa

    axis_count = flags.n_components if isinstance(flags.n_components, int) else None
    inputs = inputs.with_selection(flags.build_roles().build_selection(is_matrix=True))
    with show_progress(outputs.is_streaming), inputs.with_empty_rows().open() as source:
        result = pcoa(source, axis_count)
        outputs.write({"--scores": partial(write_pcoa_scores, result, source.id_column)})
    notes = list(map(format_message, source.metadata.interpretation.notes))
    print_pcoa_summary(inputs.title, result, notes, flags.as_json, to_stderr=outputs.is_streaming)


def _require_color_column(request: AnalysisRequest, source: Source) -> None:
    """Raise OptionError, before the fit, if ``--color`` names neither a label nor a feature."""
    if (name := request.roles.color) is None:
        return
    labels = [column for column, role in source.roles if role == "label"]
    labels += [] if request.sheet is None else list(map(str, request.sheet.columns))
    if name not in labels and name not in map(str, source.metadata.features or ()):
        raise OptionError(
            f'There is no column "{name}" to colour by. '
            f"The labels are: {format_escaped_names(labels) or 'none'}. "
            "Give --color one of those, or a column that is fitted."
        )


def _build_summary(
    title: str, analysis: Analysis, rotation: Rotation | None, flags: FitFlags
) -> ModelSummary:
    supplementary, has_sheet = flags.supplementary, bool(flags.samples)
    can_reread = bool(rotation or flags.report or flags.figures)
    sections = list(iter_sections(analysis, rotation, supplementary, has_sheet, can_reread))
    return ModelSummary(
        title,
        analysis.model,
        analysis.reading.roles | dict.fromkeys(supplementary, "supplementary"),
        analysis.dropped,
        analysis.reason if isinstance(flags.n_components, str | float) else "",
        analysis.weighting,
        sections,
        list(map(format_message, [*analysis.reading.notes, *analysis.notes])),
    )


def _build_writers(
    analysis: Analysis, source: Source, rotation: Rotation | None, title: str, flags: FitFlags
) -> dict[str, Writer]:
    """Map each output flag to a function that writes that output to a path."""
    model, color, rotate = analysis.model, flags.color, flags.rotate
    command = shlex.join(["eigenaxis", "fit", *click.get_current_context().meta["arguments"]])
    writers: dict[str, Writer] = {
        "--model": model.save,
        "--report": partial(
            analysis.report, command=command, title=title, color=color, rotate=rotate
        ),
        "--figures": partial(
            analysis.figures, format=flags.figure_format, color=color, rotate=rotate
        ),
    }
    if flags.scores or flags.loadings:
        from eigenaxis.cli import tables  # Arrow takes longer to import than a small fit takes

        writers["--loadings"] = partial(tables.write_loadings, model, rotation)
        writers["--scores"] = lambda path: tables.write_scores(
            model, analysis._source, path, rotation, analysis.outliers
        )
    if flags.plink_out:
        from eigenaxis.methods.genotypes import write_plink

        writers["--plink-out"] = partial(write_plink, model, source)
    return writers
