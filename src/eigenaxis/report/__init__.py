"""An analysis as one self-contained HTML page, and its figures as files."""

import base64
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

import eigenaxis
from eigenaxis._typing import ColorOption, FigureFormat, FilePath, RotationMethod
from eigenaxis.analysis import Analysis
from eigenaxis.errors import format_count, pluralize
from eigenaxis.io.filesystem import replace_atomically
from eigenaxis.plots.text import format_percent, sanitize_label
from eigenaxis.report import provenance
from eigenaxis.report.context import Label, ReportContext, RowLabel
from eigenaxis.report.explorer import as_json, build_explorer_data
from eigenaxis.report.figures import build_figures, to_file_stem
from eigenaxis.report.findings import build_findings
from eigenaxis.report.provenance import describe_methods, describe_preprocessing
from eigenaxis.report.tables import build_tables
from eigenaxis.validation import allow_choices, validate_option

__all__ = ["write_figures", "write_report"]

# In dependency order. They are concatenated after page.js into one module, and share its scope.
_EXPLORER_SCRIPTS = ("plot.js", "zoom.js", "explorer.js")


def write_report(
    analysis: Analysis,
    path: FilePath,
    command: str | None = None,
    title: str | None = None,
    *,
    color: ColorOption = None,
    rotate: RotationMethod | None = None,
) -> None:
    """Write the HTML page of ``analysis``. `Analysis.report` documents the parameters."""
    # Entered first, so that an unwritable path fails before the report is computed.
    with replace_atomically(path) as temporary:
        contents = _build_template_variables(
            ReportContext.from_analysis(analysis, color, rotate), command is not None
        )
        if command is None:
            command = provenance.build_script(
                analysis, path, title=title, color=color, rotate=rotate
            )
        else:
            command = provenance.strip_directories(command)
        heading = sanitize_label(title or provenance.build_default_title(analysis))
        page = _load_template().render(contents, title=heading, command=command)
        temporary.write_text(page, encoding="utf-8", errors="replace")


def write_figures(
    analysis: Analysis,
    output_directory: FilePath,
    *,
    color: ColorOption = None,
    rotate: RotationMethod | None = None,
    format: FigureFormat = "svg",
) -> list[Path]:
    """Write the figures of ``analysis``. `Analysis.figures` documents the parameters."""
    validate_option("format", format, allow_choices(FigureFormat))
    sections = build_figures(ReportContext.from_analysis(analysis, color, rotate))
    target = Path(output_directory).expanduser()
    target.mkdir(parents=True, exist_ok=True)
    plots = {
        target / f"{plot.stem}.{format}": plot for section in sections.values() for plot in section
    }
    with ExitStack() as stack:
        for path, plot in plots.items():
            stack.enter_context(replace_atomically(path)).write_bytes(plot.render(format))
    return list(plots)


def _build_template_variables(
    report_context: ReportContext, is_command_line: bool
) -> dict[str, Any]:
    """Return the variables of page.html, apart from ``title`` and ``command``."""
    sections, tables = build_figures(report_context), build_tables(report_context)
    findings = build_findings(report_context, is_command_line)
    linked_rows = {
        part.row for finding in findings for part in finding.parts if isinstance(part, RowLabel)
    }
    scripts = ["page.js", *_EXPLORER_SCRIPTS] if report_context.has_rows else ["page.js"]
    return {
        "version": eigenaxis.__version__,
        "about": describe_preprocessing(report_context),
        "tiles": _build_summary_tiles(report_context),
        "findings": findings,
        "sections": sections,
        "explorer": build_explorer_data(report_context, linked_rows)
        if report_context.has_rows
        else None,
        "tables": tables,
        "exports": as_json({to_file_stem(table.title): table.csv_rows for table in tables}),
        "certificate": provenance.describe_certificate(report_context.model),
        "methods": describe_methods(report_context),
        "style": _read_resource(__name__, "page.css"),
        "script": "\n".join(_read_resource(__name__, name) for name in scripts),
        "plotly": _read_resource("plotly", "package_data/plotly.min.js")
        if report_context.has_rows
        else "",
    }


def _build_summary_tiles(report_context: ReportContext) -> list[tuple[str, str]]:
    """Return the (value, caption) pairs of the summary under the page's heading."""
    model = report_context.model
    tiles = [
        (f"{model.n_features:,}", f"{pluralize(model.n_features, 'column')} fitted"),
        (
            format_percent(model._host_variance_ratios.sum()),
            f"explained by {format_count(model.n_components, 'component')}",
        ),
    ]
    if model.n_samples:
        tiles.insert(0, (f"{model.n_samples:,}", f"{pluralize(model.n_samples, 'row')} fitted"))
    if report_context.has_rows:
        outlier_count = report_context.rows.outlier_count
        tiles.append((f"{outlier_count:,}", pluralize(outlier_count, "unusual row")))
    return tiles


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.tests["name"] = lambda part: isinstance(part, Label)
    environment.tests["row"] = lambda part: isinstance(part, RowLabel)
    environment.filters["stem"] = to_file_stem
    environment.filters["base64"] = lambda image: base64.b64encode(image).decode()
    return environment.from_string(_read_resource(__name__, "page.html"))


def _read_resource(package: str, name: str) -> str:
    return files(package).joinpath(name).read_text(encoding="utf-8")
