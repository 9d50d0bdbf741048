"""The summary of a model and its fit, as terminal text and as JSON."""

import json
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import click
import numpy as np

from eigenaxis.analysis.summary import format_variance_table
from eigenaxis.analysis.supplementary import get_fitted_labels
from eigenaxis.analysis.tables import get_feature_names
from eigenaxis.backends.block import Array, Block
from eigenaxis.cli.terminal import format_escaped_names, print_paragraphs
from eigenaxis.errors import escape_text, format_count
from eigenaxis.model import Model
from eigenaxis.model.summary import EIGENVALUE_HEADER

if TYPE_CHECKING:
    from eigenaxis.analysis import Analysis
    from eigenaxis.analysis.inference import Adequacy
    from eigenaxis.analysis.rotation import Rotation
    from eigenaxis.methods.pcoa import PrincipalCoordinates

MAX_PRINTED_COMPONENTS = 50

_MAX_TABLE_COLUMNS = 8
_MAX_TABLE_ROWS = 40
_FALSE_DISCOVERY_RATE = 0.05


class Section(NamedTuple):
    """An optional part of a summary: its JSON fields, and its paragraphs of text lines."""

    fields: Mapping[str, Any]
    paragraphs: Sequence[Sequence[str]] = ()


@dataclass(frozen=True)
class ModelSummary:
    """What ``fit`` and ``show`` print."""

    title: str
    model: Model
    roles: Mapping[str, str] = field(default_factory=dict)
    dropped_count: int = 0
    reason: str = ""
    """The explanation of the component count, if a rule selected it."""
    weighting: str | None = None
    sections: Sequence[Section] = ()
    notes: Sequence[str] = ()
    """Notes on the interpretation of the table, and on the fit."""

    def print(self, as_json: bool, to_stderr: bool = False) -> None:
        if as_json:
            print_json(self._build_json_fields())
            return
        variances = format_variance_table(self.model, MAX_PRINTED_COMPONENTS)
        sections = [paragraph for section in self.sections for paragraph in section.paragraphs]
        certificate = repr(self.model.certificate).split("\n")
        print_paragraphs([self._format_heading(), variances, *sections, certificate], to_stderr)

    def _build_json_fields(self) -> dict[str, Any]:
        model = self.model
        return {
            "n_samples": model.n_samples,
            "weight": model.weight,
            "n_features": model.n_features,
            "n_components": model.n_components,
            "features": format_column_names(model),
            "roles": self.roles,
            "notes": self.notes,
            "constant_features": _list_constant_columns(model),
            "dropped_rows": self.dropped_count,
            "imputed_cells": model.certificate.imputed,
            "options": asdict(model.options),
            "mean": model.mean,
            "scale": model.scale,
            "total_variance": model.total_variance,
            "variances": model.variances,
            "variance_ratios": model.variance_ratios,
            "components": model.components,
            "supplementary": {},
            **{name: value for section in self.sections for name, value in section.fields.items()},
            "certificate": model.certificate.to_dict(),
        }

    def _format_heading(self) -> list[str]:
        model, options = self.model, self.model.options
        steps = options.describe_transforms()
        if not options.scale:
            steps.insert(len(steps) - 1 if options.whiten else len(steps), "not scaled")
        shape = format_count(model.n_inputs, "column")
        if model.n_samples:
            shape = f"{format_count(model.n_samples, 'row')} × {shape}"

        labels, numeric_names = get_fitted_labels(model), format_column_names(model)
        by_role = {
            "number": numeric_names[: model.n_inputs - len(labels)],
            "fitted label": list(labels),
        }
        for name, role in self.roles.items():
            if role != "number" and name not in labels:
                is_count = role == "weight" and self.weighting == "counts"
                by_role.setdefault("count" if is_count else role, []).append(name)
        entries = {role: format_escaped_names(names) for role, names in by_role.items() if names}
        if constant := _list_constant_columns(model):
            entries["constant"] = (
                f"{format_escaped_names(constant)} (zero variance, so no effect on the result)"
            )
        if self.dropped_count:
            entries["dropped"] = f"{format_count(self.dropped_count, 'row')} with missing values"
        if imputed := model.certificate.imputed:
            entries["imputed"] = format_count(imputed, "missing value")
        components = format_count(model.n_components, "component")
        entries["kept"] = f"{components}. {self.reason}".rstrip(". ")
        lines = (f"  {name:<16}{entry}" for name, entry in entries.items())
        return [f"{self.title}: {shape}, {', '.join(steps)}", *lines]


def print_pcoa_summary(
    title: str, result: PrincipalCoordinates, notes: Sequence[str], as_json: bool, to_stderr: bool
) -> None:
    if as_json:
        print_json({**result.to_dict(), "n_components": len(result.names), "notes": notes})
        return
    negative = "none"
    if min_eigenvalue := result.smallest_eigenvalue:
        negative = f"{min_eigenvalue:.6g} at the lowest, so the distances are not Euclidean"
    heading = [
        f"{title}: principal coordinates of {format_count(result.n_samples, 'sample')}",
        f"  {'negative':<16}{negative}",
    ]
    table = result.table.format_lines(MAX_PRINTED_COMPONENTS, EIGENVALUE_HEADER)
    print_paragraphs([heading, table, repr(result.certificate).splitlines()], to_stderr)


def format_column_name(model: Model, column: Hashable) -> str:
    """Return a column's name as text. Columns that have only an index are x0, x1 and so on."""
    name = str(column) if model.input_features else f"x{column}"
    return name.encode(errors="backslashreplace").decode()  # Arrow rejects lone surrogates


def format_column_names(model: Model) -> list[str]:
    return [format_column_name(model, column) for column in get_feature_names(model)]


def get_score_names(model: Model) -> tuple[str, ...]:
    """Return the output's column names. ZCA-whitened scores have the data's own."""
    is_zca = model.options.whiten == "zca"
    return tuple(format_column_names(model)) if is_zca else model.component_names


def format_row_label(block: Block, id_column: str | None, row: int) -> str:
    """Return a row's id or, if it has none, its location in the file."""
    name = None if id_column is None else block.labels[id_column][row]
    return str(name if name is not None and name.is_valid else block.locate_row(row))


def print_json(fields: Mapping[str, Any]) -> None:
    """Print strict JSON, in which a number that is not finite is null."""
    click.echo(json.dumps(_to_json_value(fields), allow_nan=False))


def build_rotation_section(model: Model, rotation: Rotation) -> Section:
    """Report the rotated variances and loadings and, if oblique, the component correlations."""
    names, columns = rotation.names, format_column_names(model)
    variances, loadings = rotation.variance.to_numpy(), rotation.loadings.to_numpy()
    correlations = rotation.correlations.to_numpy()
    totals = [
        ("variance", [f"{value:.4g}" for value in variances[:, 0]]),
        ("share", [f"{value:.2f}%" for value in variances[:, 1]]),
    ]
    # If there are too many columns to print, keep those with the largest loadings.
    displayed = np.sort(np.argsort(-np.abs(loadings).max(axis=1), kind="stable")[:_MAX_TABLE_ROWS])
    format_spec = ".3f" if 0.01 < np.abs(loadings).max() < 1000 else ".2e"
    rows = [(columns[index], _format_numbers(loadings[index], format_spec)) for index in displayed]
    lines = _format_table(f"loadings after {rotation.method}", names, [*rows, *totals])
    if len(displayed) < len(columns):
        lines.append(
            f"  These are the {len(displayed)} largest of {len(columns):,}. See --loadings."
        )
    paragraphs = [lines]
    if np.abs(np.triu(correlations, 1)).max(initial=0) > 1e-6:
        rows = list(
            zip(names[:_MAX_TABLE_COLUMNS], map(_format_numbers, correlations), strict=False)
        )
        paragraphs.append(_format_table("their correlations", names, rows))
    fields = {
        "method": rotation.method,
        "names": names,
        "variances": variances[:, 0],
        "variance_ratios": variances[:, 1] / 100,
        "loadings": loadings,
        "structure": rotation.structure.to_numpy(),
        "correlations": correlations,
        "matrix": rotation.matrix,
    }
    return Section({"rotation": fields}, paragraphs)


def build_adequacy_section(model: Model, adequacy: Adequacy) -> Section:
    by_column = dict(zip(format_column_names(model), adequacy._kmo_values.tolist(), strict=True))
    low_kmo_names = [name for name, value in by_column.items() if value < 0.5]
    kmo = f"{adequacy.kmo:.4f}"
    if low_kmo_names:
        kmo += f" (under 0.5 for {format_escaped_names(low_kmo_names, 6)})"
    lines = ["Adequacy", f"  {'KMO':<16}{kmo}"]
    chi2, df, p = adequacy.bartlett_chi2, adequacy.bartlett_df, adequacy.bartlett_p
    if not math.isnan(chi2):
        p_text = f"p = {p:.3g}" if p >= 1e-16 else "p < 1e-16"
        df_text = f"{format_count(df, 'degree')} of freedom"
        lines.append(f"  {'Bartlett':<16}chi-square {chi2:,.2f} on {df_text}, {p_text}")
    tests = {"bartlett_chi2": chi2, "bartlett_df": df, "bartlett_p": p}
    fields = {"kmo": adequacy.kmo, "kmo_by_column": by_column, **tests}
    return Section({"adequacy": fields}, [lines])


def build_outlier_section(analysis: Analysis) -> Section:
    """Report the rows that a robust fit excluded. Reading their names takes one pass."""
    distances, source = analysis.outliers, analysis._source
    assert distances is not None
    indices = np.flatnonzero(distances.is_outlier)
    read_labels = partial(_format_row_labels, indices, source.id_column)
    label_blocks = source.with_row_indices().map(read_labels) if indices.size else ()
    labels = [label for block_labels in label_blocks for label in block_labels]
    distance_pairs = np.column_stack([distances.score[indices], distances.orthogonal[indices]])
    limits = distances.score_limit, distances.orthogonal_limit
    rows = [
        {"row": row, "label": label, "score_distance": score, "orthogonal_distance": orthogonal}
        for row, label, (score, orthogonal) in zip(
            indices.tolist(), labels, distance_pairs.tolist(), strict=True
        )
    ]
    lines = ["Outliers: none"]
    if rows:
        ranking = np.argsort(-distances.limit_ratios[indices].max(axis=1), kind="stable")
        cells = [
            (labels[index], _format_numbers(distance_pairs[index], ".4g"))
            for index in np.sort(ranking[:_MAX_TABLE_ROWS])
        ]
        cells.append(("(limit)", _format_numbers(limits, ".4g")))
        lines = _format_table("Outliers, by distance", ("score", "orthogonal"), cells, width=12)
    if len(rows) > _MAX_TABLE_ROWS:
        lines.append(f"  These are the {_MAX_TABLE_ROWS} furthest of {len(rows):,}. See --scores.")
    bounds = {"score_distance": limits[0], "orthogonal_distance": limits[1]}
    fields = {"outliers": rows, "outlier_limits": bounds, "outliers_capped": distances.capped}
    return Section(fields, [lines])


def build_supplementary_section(analysis: Analysis, names: Sequence[Hashable]) -> Section:
    """Report the correlation or η² of each supplementary column with each component."""
    tables = {"correlation": analysis.supplementary.correlations, "eta2": analysis.categories.eta2}
    fields, paragraphs = {}, []
    for statistic, table in tables.items():
        if selected := {name: table.loc[name].to_numpy() for name in names if name in table.index}:
            fields[statistic] = selected
            rows = ((name, _format_numbers(values)) for name, values in selected.items())
            paragraphs.append(
                _format_table(f"supplementary {statistic}", analysis.model.component_names, rows)
            )
    return Section({"supplementary": fields}, paragraphs)


def build_association_section(analysis: Analysis, is_printed: bool) -> Section:
    """Report each covariate's η² or r with each component: in JSON, and as text if requested."""
    fields = {
        name: {
            "statistic": tests["statistic"].iloc[0],
            **{column: tests[column].to_numpy(float) for column in ("value", "p", "p_adjusted")},
        }
        for name, tests in analysis.associations.groupby("covariate", sort=False)
    }
    if not (is_printed and fields):
        return Section({"associations": fields})
    rows = (
        (f"{escape_text(name, 23)} ({tests['statistic']})", _format_with_significance(tests))
        for name, tests in fields.items()
    )
    lines = _format_table(
        "Associations", [f"{name} " for name in analysis.model.component_names], rows
    )
    lines.append(f"  * marks an adjusted p-value under {_FALSE_DISCOVERY_RATE}.")
    return Section({"associations": fields}, [lines])


def iter_sections(
    analysis: Analysis,
    rotation: Rotation | None,
    supplementary: Sequence[Hashable],
    has_sheet: bool,
    can_reread: bool,
) -> Iterator[Section]:
    """Yield the sections that apply. Adequacy may take another pass only if ``can_reread``."""
    if rotation is not None:
        yield build_rotation_section(analysis.model, rotation)
    if adequacy := analysis._compute_applicable_adequacy(rotation is not None, can_reread):
        yield build_adequacy_section(analysis.model, adequacy)
    if analysis.outliers is not None:
        yield build_outlier_section(analysis)
    if supplementary:
        yield build_supplementary_section(analysis, supplementary)
    if supplementary or has_sheet:
        yield build_association_section(analysis, is_printed=has_sheet)
    if has_sheet:
        yield Section({"unmatched": analysis.unmatched._asdict()})


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist() if np.isfinite(value).all() else _to_json_value(value.tolist())
    if isinstance(value, Mapping):
        return {name: _to_json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _list_constant_columns(model: Model) -> list[str]:
    return [format_column_name(model, column) for column in model.constant_features]


def _format_row_labels(indices: Array, id_column: str | None, block: Block) -> list[str]:
    start, stop = np.searchsorted(indices, [block.start, block.start + block.shape[0]])
    return [
        format_row_label(block, id_column, row - block.start)
        for row in indices[start:stop].tolist()
    ]


def _format_with_significance(tests: dict[str, Any]) -> list[str]:
    pairs = zip(tests["value"], tests["p_adjusted"], strict=True)
    return [f"{value:.3f}{'*' if p < _FALSE_DISCOVERY_RATE else ' '}" for value, p in pairs]


def _format_numbers(values: Iterable[float], format_spec: str = ".3f") -> list[str]:
    return [format(value, format_spec) for value in values]


def _format_table(
    title: str, header: Sequence[str], rows: Iterable[tuple[Any, Sequence[str]]], width: int = 10
) -> list[str]:
    """Format (name, cells) rows under a header, truncated to `_MAX_TABLE_COLUMNS` columns."""
    named_rows = [(title, header), *((f"  {escape_text(name, 30)}", cells) for name, cells in rows)]
    return [
        (
            f"{name:<32}" + "".join(f"{cell:>{width}}" for cell in cells[:_MAX_TABLE_COLUMNS])
        ).rstrip()
        for name, cells in named_rows
    ]
