"""Commands that apply a model: transform, inverse, show, verify, export and monitor."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import pyarrow as pa

from eigenaxis._typing import MissingGenesOption, MissingOption, RotationMethod
from eigenaxis.analysis.monitoring import CheckResult, Monitor
from eigenaxis.analysis.pipeline import AnalysisRequest, RequestedRoles, run_analysis
from eigenaxis.analysis.rotation import Rotation, rotate_components
from eigenaxis.backends.block import Block
from eigenaxis.cli.files import InputFiles, InputFlags, OutputFiles
from eigenaxis.cli.fit import ModelFlags, print_missing_value_notes, validate_rotation
from eigenaxis.cli.options import get_explicit_flags
from eigenaxis.cli.summary import (
    ModelSummary,
    build_rotation_section,
    format_column_name,
    format_row_label,
    print_json,
)
from eigenaxis.cli.tables import MissingCounts, write_inverse, write_loadings, write_scores
from eigenaxis.cli.terminal import (
    format_escaped_names,
    print_lines,
    print_note,
    print_paragraphs,
    show_progress,
)
from eigenaxis.errors import DataError, OptionError, escape_text, format_count
from eigenaxis.io.buffers import to_arrow_numbers, to_arrow_text
from eigenaxis.io.options import File
from eigenaxis.io.writers import OutputRows, write_table
from eigenaxis.methods.missing_columns import exclude_input_columns, supports_missing_columns
from eigenaxis.model import Model
from eigenaxis.model.loading import load
from eigenaxis.model.serialization import is_archive
from eigenaxis.sources.base import Source
from eigenaxis.sources.views import exclude_rows

_ALARM_LINE_FORMAT = "{:<24}  {:<5}  {:>10}  {:>10}  {}"


@dataclass(frozen=True, kw_only=True)
class TransformFlags(InputFlags):
    model: str
    data: tuple[str, ...]
    output: str
    missing: MissingOption | None
    missing_columns: MissingGenesOption
    rotate: RotationMethod | None


def run_transform(flags: TransformFlags) -> None:
    inputs = InputFiles.from_flags(flags.data, flags).with_empty_rows()
    fitted = load(flags.model).with_options(missing=flags.missing)
    outputs = OutputFiles([File(flags.model), *inputs.files])
    outputs.add_table("-o", flags.output)
    rotation = _build_rotation(fitted, flags.rotate)
    if flags.missing_columns == "mean":
        fitted = _drop_missing_columns(fitted, inputs)

    def write(path: str) -> None:
        with show_progress(outputs.is_streaming), ExitStack() as stack:
            try:
                source = stack.enter_context(inputs.open_for_model(fitted))
            except DataError as error:
                if not (supports_missing_columns(fitted) and inputs.find_missing_columns(fitted)):
                    raise
                remedy = " To give the missing ones the model's mean, pass --missing-columns mean."
                raise DataError(error.message, remedy) from None
            missing_counts = write_scores(
                fitted, fitted._open_input(source), path, rotation, keep_all_rows=True
            )
        _print_missing_counts(missing_counts, fitted.options.fills_missing)

    outputs.write({"-o": write})


@dataclass(frozen=True, kw_only=True)
class InverseFlags(InputFlags):
    model: str
    data: tuple[str, ...]
    output: str


def run_inverse(flags: InverseFlags) -> None:
    scores = InputFiles.from_flags(flags.data, flags).with_empty_rows()
    fitted = load(flags.model)
    outputs = OutputFiles([File(flags.model), *scores.files])
    outputs.add_table("-o", flags.output)
    with show_progress(outputs.is_streaming), scores.open_as_scores(fitted) as source:
        outputs.write({"-o": partial(write_inverse, fitted, source)})
    if steps := fitted.options.preprocess:
        print_note(f"the rows are on the preprocessed scale: {steps} is not undone.")


def run_show(
    model: str, rotate: RotationMethod | None, loadings: str | None, as_json: bool
) -> None:
    fitted, outputs = load(model), OutputFiles([File(model)], prints_json=as_json)
    outputs.add_table("--loadings", loadings)
    rotation = _build_rotation(fitted, rotate)
    outputs.write({"--loadings": partial(write_loadings, fitted, rotation)})
    sections = [build_rotation_section(fitted, rotation)] if rotation else []
    ModelSummary(model, fitted, sections=sections).print(as_json, to_stderr=outputs.is_streaming)


@dataclass(frozen=True, kw_only=True)
class VerifyFlags(InputFlags):
    model: str
    data: tuple[str, ...]
    robust: bool
    as_json: bool


def run_verify(flags: VerifyFlags) -> None:
    inputs, fitted = InputFiles.from_flags(flags.data, flags), load(flags.model)
    with (
        show_progress(),
        inputs.open_for_model(fitted, is_multipass=True, preprocessed=not flags.robust) as source,
    ):
        rows = _exclude_outliers(source, fitted, flags.counts) if flags.robust else source
        certificate = fitted.verify(rows)
    if flags.as_json:
        print_json(certificate.to_dict())
    else:
        print_paragraphs([repr(certificate).splitlines()])
    if not certificate.ok:
        if fitted.weight != fitted.n_samples and inputs.selection.weights is None:
            print_note(
                "The model was fitted with weights. Name their column with --weights or --counts."
            )
        elif not flags.robust and (source.known_metadata.row_count or 0) > fitted.n_samples > 0:
            print_note(
                "The model was fitted on fewer rows. If it was with --robust, pass that here too."
            )
        sys.exit(1)


def run_export(model: str, output: str) -> None:
    fitted, outputs = load(model), OutputFiles([File(model)])
    outputs.add_file("-o", output, ".onnx")
    outputs.write({"-o": fitted.to_onnx})


@dataclass
class AlarmReporter:
    """Checks rows with a monitor, reports the alarms and accumulates their counts."""

    monitor: Monitor
    row_count: int = 0
    flagged_count: int = 0
    t2_alarm_count: int = 0
    q_alarm_count: int = 0
    alarms: list[dict[str, Any]] | None = None

    def write(self, source: Source, path: str) -> None:
        """Write every row's T², Q, alarm flags and top columns to ``path``."""
        write_table(path, starmap(self._build_output_rows, self._iter_results(source)))

    def collect_alarms(self, source: Source) -> None:
        self.alarms = [alarm for alarms in self._iter_alarms(source) for alarm in alarms]

    def print_alarms(self, source: Source) -> None:
        """Print a line for each alarm, as the rows arrive."""
        heading = [_ALARM_LINE_FORMAT.format("row", "alarm", "T2", "Q", "top columns")]
        for alarms in filter(None, self._iter_alarms(source)):
            print_lines([*heading, *map(_format_alarm, alarms)])
            heading = []
        print_lines([] if heading else [""])

    def print_totals(self, as_json: bool, to_stderr: bool = False) -> None:
        monitor, model = self.monitor, self.monitor.model
        if as_json:
            limits = {
                "alpha": monitor.alpha,
                "t2_limit": monitor.t2_limit,
                "q_limit": monitor.q_limit,
            }
            totals = {
                "n_rows": self.row_count,
                "t2_alarms": self.t2_alarm_count,
                "q_alarms": self.q_alarm_count,
            }
            alarm_fields = {} if self.alarms is None else {"alarms": self.alarms}
            print_json({"n_components": model.n_components, **limits, **totals, **alarm_fields})
            return
        heading = f"{self.flagged_count:,} of {format_count(self.row_count, 'row')} flagged"
        lines = [heading if self.row_count else "Monitor"]
        for name, limit, count in (
            ("T2", monitor.t2_limit, self.t2_alarm_count),
            ("Q", monitor.q_limit, self.q_alarm_count),
        ):
            exceeded = f", exceeded by {format_count(count, 'row')}" if self.row_count else ""
            lines.append(f"  {f'{name} limit':<16}{limit:.6g}{exceeded}")
        lines.append(f"  {'alpha':<16}each limit flags {100 * monitor.alpha:g}% of normal rows")
        components = format_count(model.n_components, "component")
        lines.append(f"  {'reference':<16}{components} of {format_count(model.n_samples, 'row')}")
        print_paragraphs([lines], to_stderr)

    def _iter_results(self, source: Source) -> Iterator[tuple[Block, CheckResult]]:
        """Yield each block with its result. The counts include a block only after it is yielded."""
        for block, result in source.map(lambda block: (block, self.monitor._check_block(block))):
            yield block, result
            self.row_count += block.shape[0]
            self.flagged_count += int(np.sum(result.t2_alarm | result.q_alarm))
            self.t2_alarm_count += int(result.t2_alarm.sum())
            self.q_alarm_count += int(result.q_alarm.sum())

    def _build_output_rows(self, block: Block, result: CheckResult) -> OutputRows:
        alarm_columns = {
            "t2_alarm": to_arrow_numbers(result.t2_alarm),
            "q_alarm": to_arrow_numbers(result.q_alarm),
            "variables": to_arrow_text(
                [", ".join(self._format_column_names(columns)) for columns in result.variables]
            ),
        }
        statistics = np.column_stack([result.t2, result.q])
        return OutputRows(statistics, ("t2", "q"), block.labels, pa.table(alarm_columns))

    def _iter_alarms(self, source: Source) -> Iterator[list[dict[str, Any]]]:
        for block, result in self._iter_results(source):
            yield [
                {
                    "row": self.row_count + row,
                    "label": format_row_label(block, source.id_column, row),
                    "t2": result.t2[row].item(),
                    "q": result.q[row].item(),
                    "t2_alarm": result.t2_alarm[row].item(),
                    "q_alarm": result.q_alarm[row].item(),
                    "variables": self._format_column_names(result.variables[row]),
                }
                for row in np.flatnonzero(result.t2_alarm | result.q_alarm).tolist()
            ]

    def _format_column_names(self, columns: tuple[Any, ...]) -> list[str]:
        return [format_column_name(self.monitor.model, column) for column in columns]


@dataclass(frozen=True, kw_only=True)
class MonitorFlags(ModelFlags):
    reference: str
    new: tuple[str, ...]
    alpha: float
    output: str | None
    save: str | None
    as_json: bool


def run_monitor(flags: MonitorFlags) -> None:
    output, as_json = flags.output, flags.as_json
    if not flags.new and (flags.save is None or output is not None):
        raise OptionError("Pass NEW rows to check after REFERENCE, or only --save without -o.")
    is_saved = is_archive(os.path.expanduser(flags.reference))
    new_files = [flags.build_file(path) for path in flags.new]
    reference = InputFiles.from_flags([flags.reference], flags, new_files)
    inputs = InputFiles.from_flags(flags.new, flags, [] if is_saved else reference.files)
    outputs = OutputFiles([*reference.files, *inputs.files], prints_json=as_json)
    outputs.add_file("--save", flags.save, ".npz")
    outputs.add_table("-o", output)
    for file in inputs.files:
        file.list_paths()  # raise for a missing file before the fit, not after it

    monitor = _load_monitor(flags.reference) if is_saved else _fit_monitor(reference, flags)
    reporter = AlarmReporter(monitor)
    if not flags.new:
        outputs.write({"--save": monitor.save})
        reporter.print_totals(as_json)
        return

    selection = flags.build_roles().build_selection(is_mixed=flags.mixed)
    if monitor.model.features and not is_saved:
        # New rows have no weights, and need not have the columns that the reference excluded.
        selection = replace(selection, weights=None, categorical=(), numeric=(), mixed=False)
        selection = replace(selection, optional=selection.exclude)
    inputs = inputs.with_selection(selection)
    if flags.id is None and monitor.id_column and monitor.id_column in inputs.peek_roles():
        inputs = inputs.with_selection(replace(selection, id=monitor.id_column))
    is_streaming = outputs.is_streaming or not (output or as_json)
    with show_progress(is_streaming), inputs.open_for_model(monitor.model) as source:
        outputs.write({"--save": monitor.save, "-o": lambda path: reporter.write(source, path)})
        if output is None:
            (reporter.collect_alarms if as_json else reporter.print_alarms)(source)
    reporter.print_totals(as_json, to_stderr=outputs.is_streaming)


def _drop_missing_columns(model: Model, inputs: InputFiles) -> Model:
    """Return a model that mean-imputes the columns that ``inputs`` lacks, and print a note."""
    if not supports_missing_columns(model):
        raise OptionError(
            "--missing-columns needs a model of named columns, without --mixed or a derivative. "
            "Omit it. Variants that are missing from a .bed file are always mean-imputed."
        )
    if not (missing_names := inputs.find_missing_columns(model)):
        return model
    reduced_model, loading_fraction = exclude_input_columns(model, missing_names)
    print_note(
        f"{inputs.title} lacks {len(missing_names):,} of the model's {model.n_inputs:,} columns: "
        f"{format_escaped_names(missing_names, 3)}. They hold {loading_fraction:.1%} of the "
        "squared loadings, and were given the model's mean, which shrinks scores toward zero."
    )
    return reduced_model


def _print_missing_counts(counts: MissingCounts, is_imputed: bool) -> None:
    rows = format_count(counts.row_count, "row")
    if counts.element_count and is_imputed:
        print_note(f"{format_count(counts.element_count, 'missing value')} imputed, in {rows}.")
    elif counts.element_count:
        print_note(f"{rows} with missing values got no scores.")
    if counts.empty_row_count:
        print_note(f"{format_count(counts.empty_row_count, 'row')} with no numbers got no scores.")


def _build_rotation(model: Model, method: RotationMethod | None) -> Rotation | None:
    validate_rotation(method, model.options.whiten)
    return None if method is None else rotate_components(model, method)


def _exclude_outliers(source: Source, model: Model, counts: str | None) -> Source:
    """Repeat the deterministic outlier search of a robust fit, and return the inlier rows."""
    request = AnalysisRequest(model.options, RequestedRoles(counts=counts), robust=True)
    distances = run_analysis(request, source).outliers
    assert distances is not None
    return exclude_rows(model._open_input(source), distances.is_outlier)


def _format_alarm(alarm: dict[str, Any]) -> str:
    kinds = " ".join(kind for kind in ("T2", "Q") if alarm[f"{kind.lower()}_alarm"])
    statistics = f"{alarm['t2']:.4g}", f"{alarm['q']:.4g}"
    return _ALARM_LINE_FORMAT.format(
        escape_text(alarm["label"]), kinds, *statistics, ", ".join(alarm["variables"])
    )


def _fit_monitor(reference: InputFiles, flags: MonitorFlags) -> Monitor:
    request = flags.build_request()
    reference = reference.with_selection(request.selection)
    with show_progress(), reference.open(is_multipass=True) as source:
        analysis = run_analysis(request, source)
        monitor = analysis.monitor(flags.alpha)
    print_missing_value_notes(analysis)
    for text in filter(None, dict.fromkeys([*analysis.notes, monitor.note])):
        print_note(text)
    return monitor


def _load_monitor(path: str) -> Monitor:
    for flag, section in get_explicit_flags().items():
        if section == "Model" or flag in ("--weights", "--counts"):
            raise OptionError(
                f'"{path}" is already fitted, so {flag} cannot apply. '
                "Omit it, or pass the reference rows."
            )
    monitor = Monitor.load(path)
    if monitor.note:
        print_note(monitor.note)
    return monitor
