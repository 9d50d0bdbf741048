"""What the report's sections share: cached results of the analysis, and text formatting."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd

from eigenaxis._typing import RotationMethod
from eigenaxis.analysis.diagnostics import Separation, compute_separations
from eigenaxis.analysis.outliers.cellwise import (
    ElementOutlier,
    find_element_outliers,
    find_isolated_outliers,
)
from eigenaxis.analysis.outliers.row_sample import RowSample, format_row_names, resolve_color_column
from eigenaxis.analysis.supplementary import get_fitted_labels, is_mca
from eigenaxis.backends.block import Array
from eigenaxis.errors import Keyword, OptionError, format_cli_option, format_omitted
from eigenaxis.model import Model
from eigenaxis.plots.analysis import CACHED_COMPONENT_COUNT
from eigenaxis.plots.loadings import ColumnLayout
from eigenaxis.plots.scatter import ColourMapping
from eigenaxis.plots.text import shorten_labels
from eigenaxis.preprocessing.encoding import IndicatorEncoder

if TYPE_CHECKING:
    from eigenaxis.analysis import Analysis
    from eigenaxis.analysis.inference import Adequacy
    from eigenaxis.analysis.rotation import Rotation

# Maximum display width of a label: in a sentence, and in a table or a tooltip.
SHORT_LABEL_WIDTH, FULL_LABEL_WIDTH = 48, 400

type TextFragments = list[str]

MAX_DESCRIBED_COMPONENTS = 5
"""The maximum number of components that have a finding."""
_MAX_EXPLAINED_OUTLIERS = 15
# A column with more categories is not the default colour, but can be selected in the explorer.
_MAX_DEFAULT_COLOUR_GROUPS = 12


class Label(str):
    """A user's name for a row, a column or a category. The page renders it in bold."""


class RowLabel(Label):
    """The name of a row. The page links it to that row in the interactive plot."""

    row: int

    def __new__(cls, text: str, row: int) -> Self:
        label = super().__new__(cls, text)
        label.row = row
        return label


class Finding(NamedTuple):
    """One entry of the findings section. Warnings are highlighted and listed first."""

    topic: str
    parts: TextFragments
    subtitle: str = ""
    is_warning: bool = False


def to_labels(labels: Iterable[object]) -> list[Label]:
    """Return ``labels`` shortened to `SHORT_LABEL_WIDTH`, with distinct labels kept distinct."""
    return list(map(Label, shorten_labels(labels, SHORT_LABEL_WIDTH)))


def join_phrases(
    items: Sequence[TextFragments], max_items: int = 6, total_count: int | None = None
) -> TextFragments:
    """Join up to ``max_items`` phrases with commas and "and", ending in "N more" if truncated.

    ``total_count`` is the length of the full list, if ``items`` is already truncated.
    """
    displayed = items[:max_items]
    suffix = format_omitted((total_count or len(items)) - len(displayed))
    separators = ["", *[", "] * (len(displayed) - 2), ", " if suffix else " and "]
    parts = [
        part
        for separator, item in zip(separators, displayed, strict=False)
        for part in (separator, *item)
    ]
    return [*parts, suffix] if suffix else parts


def join_labels(labels: Sequence[object], max_items: int = 6) -> TextFragments:
    return join_phrases([[name] for name in to_labels(labels[:max_items])], max_items, len(labels))


def format_fixed(value: float, decimals: int = 2) -> str:
    return f"{value:z,.{decimals}f}".replace("-", "−")


def format_significant(value: float, digits: int = 3, reference: float | None = None) -> str:
    """Format ``value`` to ``digits`` significant digits, or to the decimals of ``reference``."""
    magnitude = abs(value if reference is None else reference)
    if magnitude == 0:
        return "0"
    if 1e-4 <= magnitude < 1e9:
        return format_fixed(value, max(0, digits - 1 - math.floor(math.log10(magnitude))))
    return f"{value:.{digits - 1}e}".replace("-", "−")


def format_option(option: Keyword) -> str:
    """Format an option in both its command-line and its Python syntax."""
    return f"{format_cli_option(option)}, or {option}"


def format_p_value(p: float, equals: str = "") -> str:
    """Format ``p`` as an upper bound if it is below 0.001, and otherwise after ``equals``."""
    return "<0.001" if p < 0.001 else f"{equals}{p:.3f}"


def format_value_pair(value: float, expected: float, is_float32: bool = False) -> tuple[str, str]:
    """Format an observed and an expected value with enough digits to show their difference.

    ``value`` keeps all its digits if it is a short decimal, so that it can be searched for in the
    input. ``is_float32`` means that it was stored as float32.
    """
    difference = abs(value - expected)
    rounded = []
    for number in (value, expected):
        digits = (
            3 + max(0, math.floor(math.log10(abs(number) / difference)))
            if number and difference
            else 3
        )
        integer_digits = math.floor(math.log10(abs(number))) + 1 if 1 <= abs(number) < 1e12 else 0
        rounded.append(f"{number:z.{max(digits, integer_digits)}g}")
    stored = float(str(np.float32(value))) if is_float32 else value
    if float(f"{stored:.{6 if is_float32 else 12}g}") == stored:
        rounded[0] = f"{stored:z.12g}"
    return rounded[0].replace("-", "−"), rounded[1].replace("-", "−")


@dataclass(frozen=True, eq=False)
class ReportContext:
    """An analysis and its display options, with the derived results that sections share."""

    analysis: Analysis
    model: Model
    color: Any
    rotation: Rotation | None

    @classmethod
    def from_analysis(
        cls, analysis: Analysis, color: Any = None, rotate: RotationMethod | None = None
    ) -> ReportContext:
        if color is not None and not analysis.has_rows:
            raise OptionError(
                "A covariance matrix has no rows to colour. Leave out ", Keyword("color"), "."
            )
        rotation = None if rotate is None else analysis.rotate(rotate)
        return cls(analysis, analysis.model, color, rotation)

    @property
    def has_rows(self) -> bool:
        return self.analysis.has_rows

    @cached_property
    def rows(self) -> RowSample:
        components = range(self.model.n_components)[:CACHED_COMPONENT_COUNT]
        return RowSample.from_analysis(self.analysis, components, robust=True)

    @cached_property
    def column_layout(self) -> ColumnLayout:
        return ColumnLayout.from_model(self.model)

    @cached_property
    def column_origins(self) -> Sequence[tuple[Hashable, str | None]]:
        """For each fitted column, its input column and, for an indicator, its category."""
        if isinstance(self.model.preprocessor, IndicatorEncoder):
            return self.model.preprocessor.feature_sources
        return [(name, None) for name in self.model.column_names]

    @property
    def numeric_column_count(self) -> int:
        """The number of fitted columns that are not indicators. They precede the indicators."""
        return sum(category is None for _, category in self.column_origins)

    @property
    def categorical_columns(self) -> tuple[str, ...]:
        return get_fitted_labels(self.model)

    @property
    def category_statistic(self) -> str:
        """The name of the statistic that `Analysis.categories` reports as a category's score."""
        return "mean standardised score" if is_mca(self.model) else "mean score"

    @property
    def has_labels(self) -> bool:
        return self.has_rows and not self.rows.labels.columns.empty

    @cached_property
    def correlations(self) -> pd.DataFrame:
        """The correlations of the supplementary numeric columns with the components."""
        if not self.has_labels:
            return pd.DataFrame(columns=self.model.component_names, dtype=float)
        return self.analysis.supplementary.correlations

    @cached_property
    def associations(self) -> pd.DataFrame:
        return self.analysis.associations if self.has_labels else pd.DataFrame()

    @cached_property
    def adequacy(self) -> Adequacy | None:
        """KMO and Bartlett's test, or None if they do not apply to this fit."""
        return self.analysis._compute_applicable_adequacy(is_rotated=self.rotation is not None)

    @cached_property
    def separations(self) -> dict[str, list[Separation]]:
        """For each categorical column, how it separates the rows on each described component."""
        if not self.has_labels:
            return {}
        rows = self.analysis.rows
        labels = rows._label_values[self.analysis.categories.eta2.index]
        scores = rows._combined.coordinates[:, :MAX_DESCRIBED_COMPONENTS]
        return compute_separations(labels, scores, rows._combined.row_weights)

    @cached_property
    def colour_mappings(self) -> dict[str, ColourMapping]:
        return {
            label: ColourMapping.from_column(column) for label, column in self.rows.labels.items()
        }

    @cached_property
    def colour_values(self) -> pd.Series[Any] | None:
        """The column to colour by: ``color``, or else the one most associated with PC1 and PC2."""
        if self.color is not None:
            column = resolve_color_column(self.analysis, self.rows, self.color)
            return column.rename("colour" if column.name is None else str(column.name))
        ratios = self.model._host_variance_ratios[:2]
        strengths = dict(self.correlations.iloc[:, :2] ** 2 @ ratios)
        for label, separations in self.separations.items():
            strengths[label] = [separation.eta2 for separation in separations[:2]] @ ratios
        candidates = [
            label
            for label, strength in strengths.items()
            if strength > 0
            and len(self.colour_mappings[label].groups) <= _MAX_DEFAULT_COLOUR_GROUPS
        ]
        if not candidates:
            return None
        best = max(
            candidates,
            key=lambda label: (bool(self.colour_mappings[label].groups), strengths[label]),
        )
        return self.rows.labels[best]

    @cached_property
    def colour_mapping(self) -> ColourMapping | None:
        if self.colour_values is None:
            return None
        return (
            self.colour_mappings[self.colour_values.name]
            if self.color is None
            else ColourMapping.from_column(self.colour_values)
        )

    @cached_property
    def suspect_values(self) -> dict[int, list[ElementOutlier]]:
        """The suspect values of the most extreme outliers, by row index, most extreme first."""
        outliers = self.rows.outlier_indices[:_MAX_EXPLAINED_OUTLIERS]
        suspects = find_element_outliers(
            self.analysis._source, self.rows, outliers, self.numeric_column_count
        )
        return dict(zip(outliers.tolist(), suspects, strict=True))

    @cached_property
    def isolated_extremes(self) -> list[tuple[int, ElementOutlier]]:
        """(row index, value) for each extreme value in a row that is not itself an outlier."""
        suspects = find_isolated_outliers(
            self.analysis._source, self.rows, self.numeric_column_count
        )
        return [
            (row, suspect) for row, suspect in suspects if self.rows.limit_ratios[row].max() <= 1
        ]

    @cached_property
    def column_names(self) -> list[str]:
        """The full names of the fitted columns."""
        return [_format_label("column", str(name)) for name in self.model.column_names]

    @cached_property
    def column_labels(self) -> list[Label]:
        """`column_names`, shortened for use in sentences."""
        return to_labels(self.column_names)

    def format_row_names(self, rows: Array | list[int]) -> list[str]:
        """Return the full names of the sampled rows with the indices ``rows``."""
        index = self.rows.index
        return [
            _format_label(str(index.name or "row"), label)
            for label in format_row_names(index[rows])
        ]

    def build_row_labels(self, rows: Array | list[int]) -> list[RowLabel]:
        """Return `format_row_names`, shortened for use in sentences and linked to the explorer."""
        return list(
            map(RowLabel, to_labels(self.format_row_names(rows)), np.asarray(rows).tolist())
        )


def _format_label(prefix: str, label: str) -> str:
    """Prefix a label that is all digits, as in "row 12", so that it is not read as a value."""
    return f"{prefix} {label}" if label.isdigit() else label
