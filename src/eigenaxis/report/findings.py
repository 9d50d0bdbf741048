"""The report's findings: sentences on the components, outliers, scaling and missing values."""

from collections.abc import Iterator

import numpy as np

from eigenaxis.analysis.diagnostics import find_dominant_columns
from eigenaxis.analysis.inference.component_count import select_standard_rules
from eigenaxis.analysis.outliers.cellwise import ElementOutlier
from eigenaxis.analysis.rows import format_short_name
from eigenaxis.backends.block import Array
from eigenaxis.errors import (
    Keyword,
    Message,
    format_cli_option,
    format_count,
    format_omitted,
    pluralize,
)
from eigenaxis.fitting.robust import CAP_NOTE
from eigenaxis.plots.text import format_percent, sanitize_label
from eigenaxis.preprocessing.encoding import MISSING_CATEGORY
from eigenaxis.report.context import (
    MAX_DESCRIBED_COMPONENTS,
    SHORT_LABEL_WIDTH,
    Finding,
    ReportContext,
    TextFragments,
    format_fixed,
    format_option,
    format_significant,
    format_value_pair,
    join_labels,
    join_phrases,
    to_labels,
)
from eigenaxis.report.provenance import choose_was_or_were, describe_imputation, format_adequacy

_MAX_REPORTED_COLUMNS = 6
# Rotated components have similar variances, so more of them are described.
_MAX_ROTATED_COMPONENTS = 12
# A covariate is reported if it explains this fraction of a component's variance (r² or η²).
_MIN_ASSOCIATION = 0.2
_IMAGE_REGIONS = (
    *("at the top left", "at the top", "at the top right"),
    *("on the left", "in the middle", "on the right"),
    *("at the bottom left", "at the bottom", "at the bottom right"),
)
_MIRRORED_REGIONS = ("in the top corners", "on both sides", "in the bottom corners")

_MAX_DETAILED_OUTLIERS, _MAX_REPORTED_VALUES = 3, 3
# All outliers are listed up to this count. Only the first few are listed with their suspect values.
_MAX_REPORTED_OUTLIERS = 15
# A larger fraction of outliers indicates a non-normal distribution rather than data errors.
_HIGH_OUTLIER_FRACTION = 0.005

# Above this fraction of missing values, their finding is a warning and is listed first.
_MISSING_WARNING_FRACTION = 0.1


def build_findings(report_context: ReportContext, is_command_line: bool = False) -> list[Finding]:
    """Return all findings, warnings first. ``is_command_line`` selects the syntax of options."""
    findings = [
        *_describe_notes(report_context, is_command_line),
        _describe_component_count(report_context),
        *_describe_adequacy(report_context),
    ]
    findings += _describe_components(report_context)
    if report_context.has_rows:
        findings += [
            _describe_outliers(report_context),
            *_describe_isolated_extremes(report_context),
            _describe_missing_values(report_context),
        ]
    findings += [
        *_describe_scale_dominance(report_context),
        *_describe_excluded_columns(report_context),
    ]
    return sorted(findings, key=lambda finding: not finding.is_warning)


def _count_described_components(report_context: ReportContext) -> int:
    """Return how many unrotated components have a finding: at most 2 if there is a rotation."""
    max_count = MAX_DESCRIBED_COMPONENTS if report_context.rotation is None else 2
    return min(max_count, report_context.model._rank)


def _describe_components(report_context: ReportContext) -> Iterator[Finding]:
    model = report_context.model
    yield from _describe_rotation(report_context)
    correlations = report_context.analysis.columns.correlations.to_numpy(float)
    for index in range(_count_described_components(report_context)):
        parts = _describe_top_columns(
            report_context, model.directions[index].astype(float), correlations[:, index]
        )
        parts += [
            *_describe_associations(report_context, index),
            *_describe_extreme_rows(report_context, index),
        ]
        yield Finding(
            model.component_names[index],
            parts,
            f"{format_percent(model._host_variance_ratios[index])} of the variance",
        )


def _describe_rotation(report_context: ReportContext) -> Iterator[Finding]:
    """Yield a finding on the rotation, if there is one, and one on each rotated component."""
    rotation = report_context.rotation
    if rotation is None:
        return
    names, component_correlations = rotation.names, rotation.correlations.to_numpy(float)
    text = f"The components were rotated by {rotation.method}. Their total variance is unchanged."
    magnitudes = np.abs(np.triu(component_correlations, 1))
    if magnitudes.max() >= 0.005:
        first, second = np.unravel_index(magnitudes.argmax(), magnitudes.shape)
        correlation = _format_correlation(component_correlations[first, second])
        text += f" They now correlate, {names[first]} and {names[second]} most ({correlation})."
    if len(names) > _MAX_ROTATED_COMPONENTS:
        text += f" The first {_MAX_ROTATED_COMPONENTS} are described here."
    yield Finding("Rotation", [text])
    pattern = rotation.loadings.to_numpy(float)
    correlations = rotation._column_correlations
    for index, ratio in enumerate(rotation.variance.percent[:_MAX_ROTATED_COMPONENTS] / 100):
        direction = pattern[:, index] / np.abs(pattern[:, index]).max()
        parts = _describe_top_columns(
            report_context, direction / np.linalg.norm(direction), correlations[:, index]
        )
        yield Finding(str(names[index]), parts, f"{format_percent(ratio)} of the variance")


def _describe_top_columns(
    report_context: ReportContext, direction: Array, correlations: Array
) -> TextFragments:
    """List the columns with the largest weights in ``direction``, by sign, with correlations."""
    layout = report_context.column_layout
    if layout.image_shape:
        return _describe_image_regions(direction, layout.image_shape)
    weights = np.where(
        [category == MISSING_CATEGORY for _, category in report_context.column_origins],
        0.0,
        direction,
    )
    selected = layout.select_top_columns(weights, _MAX_REPORTED_COLUMNS)
    threshold = (0.3 if layout.is_spectrum else 0.5) * np.abs(weights).max()
    selected = selected[np.abs(direction[selected]) >= threshold]
    is_peak = np.isin(selected, layout.band.columns) & layout.is_spectrum

    def format_columns(columns: Array) -> list[TextFragments]:
        return [
            [report_context.column_labels[index], f" ({_format_correlation(correlations[index])})"]
            for index in columns
        ]

    def format_side(mask: Array) -> TextFragments:
        phrases = format_columns(selected[mask & ~is_peak])
        if (mask & is_peak).any():
            phrases.append(
                ["the signal around ", *join_phrases(format_columns(selected[mask & is_peak]))]
            )
        return join_phrases(phrases)

    is_positive = direction[selected] > 0
    parts = ["It rises with ", *format_side(is_positive)] if is_positive.any() else []
    if not is_positive.all():
        parts += [", and falls with " if parts else "It falls with ", *format_side(~is_positive)]
    if not parts:
        return ["It only shows which rows have a missing category."]
    contribution = float(np.sum(direction[selected] ** 2))
    if contribution < 0.5 and not layout.is_spectrum:
        percentage = format_percent(contribution)
        return [*parts, f". These contribute only {percentage} of it: many columns contribute."]
    return [*parts, "."]


def _describe_image_regions(direction: Array, shape: tuple[int, ...]) -> TextFragments:
    """Describe the regions of a 3×3 grid in which an image component has its largest weights."""
    image = direction.reshape(*shape[:2], -1)
    thirds = [np.arange(side) * 3 // side for side in shape[:2]]
    regions = (3 * thirds[0][:, None] + thirds[1]).ravel()
    means = np.bincount(regions, image.mean(axis=2).ravel()) / np.bincount(regions)

    def locate_maximum(values: Array) -> str:
        region = int(values.argmax())
        row, side = divmod(region, 3)
        is_mirrored = side != 1 and values[region + 2 - 2 * side] > 0.7 * values[region]
        return _MIRRORED_REGIONS[row] if is_mirrored else _IMAGE_REGIONS[region]

    positive_fraction = float(np.sum(direction[direction > 0] ** 2))
    if max(positive_fraction, 1 - positive_fraction) > 0.9:
        verb = "rises" if positive_fraction > 0.5 else "falls"
        return [f"It {verb} with overall brightness, most of all {locate_maximum(np.abs(means))}."]
    return [
        f"It sets some pixels against others: it rises most with those {locate_maximum(means)}, "
        f"and falls most with those {locate_maximum(-means)}."
    ]


def _describe_associations(report_context: ReportContext, index: int) -> TextFragments:
    """List the supplementary and categorical columns associated with component ``index``."""
    parts: TextFragments = []
    correlations = report_context.correlations.iloc[:, index]
    strong = correlations[correlations**2 >= _MIN_ASSOCIATION].sort_values(key=abs, ascending=False)
    if len(strong):
        items = [
            [name, f" ({_format_correlation(r)})"]
            for name, r in zip(to_labels(strong.index), strong, strict=True)
        ]
        parts += [" Of the columns not fitted, it correlates with ", *join_phrases(items, 3), "."]
    related = [
        (name, separations[index])
        for name, separations in zip(
            to_labels(report_context.separations), report_context.separations.values(), strict=True
        )
        if separations[index].eta2
        >= max(_MIN_ASSOCIATION, separations[index].null_eta2 + _MIN_ASSOCIATION / 2)
    ]
    for name, separation in sorted(related, key=lambda pair: -pair[1].eta2)[:2]:
        highest, lowest = to_labels([separation.highest, separation.lowest])
        parts += [" ", name, f" accounts for {separation.eta2:.0%} of it: "]
        parts += [highest, " is highest and ", lowest, " lowest."]
    return parts


def _describe_extreme_rows(report_context: ReportContext, index: int) -> TextFragments:
    """Name the rows with the lowest and highest score, if all rows are named and in the sample."""
    if (
        not report_context.has_rows
        or not report_context.rows.has_names
        or len(report_context.rows.index) < report_context.rows.row_count
    ):
        return []
    scores = report_context.rows.scores[:, index]
    low, high = report_context.build_row_labels([int(scores.argmin()), int(scores.argmax())])
    return [" The rows run from ", low, " at the low end to ", high, " at the high end."]


def _format_correlation(correlation: float) -> str:
    return f"r\xa0=\xa0{format_fixed(correlation)}"


def _describe_outliers(report_context: ReportContext) -> Finding:
    """List the outliers with their suspect values, or the most extreme row if there are none."""
    rows, outlier_count = report_context.rows, report_context.rows.outlier_count
    subtitle = "" if rows.has_names or rows.locations is not None else "counted from 0"
    if not report_context.suspect_values:
        text = "No row lies further out than chance would allow in a table of this size."
        if rows.reference.excludes_outliers:
            text = "The robust fit left out no row."
        (furthest,) = report_context.build_row_labels([int(rows.limit_ratios.max(axis=1).argmax())])
        return Finding("Unusual rows", [text, " The furthest is ", furthest, "."], subtitle)
    parts = [_format_outlier_count(report_context)]
    names = report_context.build_row_labels(list(report_context.suspect_values))
    explained: list[TextFragments] = []
    for name in names[:_MAX_DETAILED_OUTLIERS]:
        values = format_suspect_values(report_context, report_context.suspect_values[name.row])
        explained.append([name, " (", *values, ")"] if values else [name])
    prefix = " It is " if outlier_count == 1 else " They are "
    if outlier_count > _MAX_DETAILED_OUTLIERS:
        prefix = " The furthest are "
    parts += [prefix, *join_phrases(explained), "."]
    if _MAX_DETAILED_OUTLIERS < outlier_count <= _MAX_REPORTED_OUTLIERS:
        others: list[TextFragments] = [[name] for name in names[_MAX_DETAILED_OUTLIERS:]]
        prefix = " The other is " if len(others) == 1 else " The others are "
        parts += [prefix, *join_phrases(others, len(others)), "."]
    if report_context.model.options.preprocess and any(report_context.suspect_values.values()):
        parts += [" Values are those after preprocessing."]
    if is_capped := rows.reference.is_capped:
        parts += [f" {CAP_NOTE}"]
    if rows.reference.excludes_outliers:
        parts += [" The unusual rows are drawn, but not fitted."]
        return Finding("Unusual rows", parts, subtitle, is_capped)
    influence = _describe_influential_row(report_context)
    parts += [*influence, " No row was removed for being unusual."]
    if not report_context.categorical_columns:
        parts += [f" A robust fit leaves such rows out ({format_option(Keyword('robust', True))})."]
    return Finding("Unusual rows", parts, subtitle, bool(influence))


def _describe_isolated_extremes(report_context: ReportContext) -> Iterator[Finding]:
    """List the extreme values in rows that are not outliers, if there are any."""
    extremes = report_context.isolated_extremes
    if not extremes:
        return
    names = report_context.build_row_labels([row for row, _ in extremes])
    items = [
        [name, " (", *format_suspect_values(report_context, [suspect]), ")"]
        for name, (_, suspect) in zip(names, extremes, strict=True)
    ]
    verb = "lies" if len(extremes) == 1 else "each lie"
    prefix = (
        f"{format_count(len(extremes), 'value')} {verb} over twice as far from the column's median "
        "as any other, though the row as a whole is not unusual: "
    )
    suffix = (
        " Values are those after preprocessing." if report_context.model.options.preprocess else ""
    )
    yield Finding("Extreme values", [prefix, *join_phrases(items), f".{suffix}"])


def _format_outlier_count(report_context: ReportContext) -> str:
    outlier_count, row_count = report_context.rows.outlier_count, report_context.rows.row_count
    verb = "lies" if outlier_count == 1 else "lie"
    text = f"{format_count(outlier_count, 'row')} of {row_count:,} {verb} "
    if report_context.rows.reference.excludes_outliers:
        return text + "past the limits of the robust fit. About 2 in 100 normal rows would."
    text += (
        "further out than chance would allow in a table of this size, if the rows were normally "
        "distributed."
    )
    if report_context.categorical_columns:
        return f"{text} Categories are not, and a rare one alone can put a row this far out."
    if outlier_count > max(_HIGH_OUTLIER_FRACTION * row_count, 10):
        return f"{text} So many suggest skewed columns or distinct groups, more than mistakes."
    return text


def format_suspect_values(
    report_context: ReportContext, suspects: list[ElementOutlier]
) -> TextFragments:
    """Format the first few ``suspects``, each with its column, value and expected value."""
    is_float32 = report_context.model.directions.dtype == np.float32
    parts: TextFragments = []
    for suspect in suspects[:_MAX_REPORTED_VALUES]:
        value, expected = format_value_pair(suspect.value, suspect.expected, is_float32)
        comparison = (
            f"about {expected} is usual"
            if suspect.is_marginal
            else f"the other columns suggest {expected}"
        )
        parts += [
            "; ",
            report_context.column_labels[suspect.column],
            f" is {value}, where {comparison}",
        ]
    if len(suspects) > _MAX_REPORTED_VALUES:
        parts += [format_omitted(len(suspects) - _MAX_REPORTED_VALUES, "; ")]
    return parts[1:]


def _describe_influential_row(report_context: ReportContext) -> TextFragments:
    """Return a warning if one outlier contributes over half of a component's variance."""
    rows = report_context.rows
    contributions = rows.compute_contributions(rows.outlier_indices)
    dominated = np.flatnonzero(contributions.max(axis=0) > 0.5)
    if not dominated.size:
        return []
    component = report_context.model.component_names[dominated[0]]
    row_contributions = contributions[:, dominated[0]]
    (name,) = report_context.build_row_labels([rows.outlier_indices[row_contributions.argmax()]])
    return [
        f" {component} is {format_percent(row_contributions.max())} due to ",
        name,
        " alone, so check that row.",
    ]


def _describe_notes(report_context: ReportContext, is_command_line: bool) -> Iterator[Finding]:
    """Yield the notes on how the table was interpreted and analysed."""
    analysis = report_context.analysis
    for topic, notes in (("How it was read", analysis.reading.notes), ("Notes", analysis.notes)):
        if notes:
            format_keyword = format_cli_option if is_command_line else str
            text = " ".join(
                Message(note).render(format_keyword, format_short_name) for note in notes
            )
            yield Finding(topic, [sanitize_label(text)])


def _describe_component_count(report_context: ReportContext) -> Finding:
    """State the number of retained components, their explained variance, and the reason."""
    model = report_context.model
    component_count, ratios = model.n_components, model._host_variance_ratios
    verb = "explains" if component_count == 1 else "explain"
    text = (
        f"{format_count(component_count, 'component')} {verb} {format_percent(ratios.sum())} of "
        f"the variance of {format_count(model.n_features, 'column')}"
    )
    if component_count > 2:
        text += f", and the first two explain {format_percent(ratios[:2].sum())}"
    text += f". {report_context.analysis.reason}"
    if model.n_samples:
        text += f" The usual rules {_format_rule_range(report_context)}."
    described_count = _count_described_components(report_context)
    if report_context.rotation is None and described_count < model._rank:
        text += f" The first {described_count} are described here."
    return Finding("How many", [text])


def _format_rule_range(report_context: ReportContext) -> str:
    """Format the range of the counts that the retention rules suggest, thresholds excluded."""
    rules = select_standard_rules(report_context.analysis.advice)
    min_count, max_count = rules.components.min(), rules.components.max()
    suffix = " or more" if rules.at_least[rules.components == max_count].any() else ""
    if min_count == max_count:
        return f"all suggest {max_count:,}{suffix}"
    return f"suggest from {min_count:,} to {max_count:,}{suffix}"


def _describe_adequacy(report_context: ReportContext) -> Iterator[Finding]:
    adequacy = report_context.adequacy
    if adequacy is None:
        return
    parts = [f"{format_adequacy(adequacy)} A KMO over 0.5 is the usual sign of shared factors."]
    low_columns = np.flatnonzero(adequacy.kmo_by_column < 0.5)
    if adequacy.kmo >= 0.5 and low_columns.size:
        parts += [
            " It is under that for ",
            *join_labels([report_context.column_names[index] for index in low_columns]),
            ".",
        ]
    yield Finding("Adequacy", parts)


def _describe_scale_dominance(report_context: ReportContext) -> Iterator[Finding]:
    """For an unscaled fit, state whether a few columns dominate the total variance."""
    model = report_context.model
    if model.options.scale or np.count_nonzero(model.centre.spread) < 2:
        return
    columns, ratios, dominant_count, typical_deviation = find_dominant_columns(model)
    if not dominant_count:
        prefix = "The columns are not scaled, so each counts by its variance. "
        prefix += "None dominates: the largest, " if ratios[0] < 0.5 else "The largest, "
        largest = report_context.column_labels[columns[0]]
        yield Finding(
            "Units", [prefix, largest, f", holds {format_percent(ratios[0])} of the total."]
        )
        return
    columns = columns[:dominant_count]
    verb, possessive, pronoun = (
        ("alone holds", "Its", "it") if dominant_count == 1 else ("hold", "Their", "them")
    )
    parts = [
        *join_phrases([[report_context.column_labels[index]] for index in columns]),
        f" {verb} {format_percent(ratios[:dominant_count].sum())} of the variance, so the result "
        f"is mostly about {pronoun}. {possessive} standard "
        f"{pluralize(dominant_count, 'deviation')}, ",
        *join_phrases([[format_significant(value)] for value in model.centre.spread[columns]]),
        f", {'dwarfs' if dominant_count == 1 else 'dwarf'} the "
        f"{format_significant(typical_deviation)} that is typical of the rest. If the columns are "
        "in different units, scale them ",
        f"({format_option(Keyword('scale', True))}).",
    ]
    if model.features and report_context.has_rows:
        names = [str(model.features[index]) for index in columns]
        has_short_names = all(len(name) <= SHORT_LABEL_WIDTH for name in names)
        option = Keyword("supplementary", names) if has_short_names else Keyword("supplementary")
        parts += [
            f" If {'it is an outcome' if dominant_count == 1 else 'they are outcomes'}, or of "
            f"another kind than the rest, show {pronoun} without fitting {pronoun} "
            f"({sanitize_label(format_option(option))})."
        ]
    yield Finding(
        "One unit dominates" if dominant_count == 1 else "Units dominate", parts, "", True
    )


def _describe_missing_values(report_context: ReportContext) -> Finding:
    """State how many values are missing, in which columns, and how they were handled."""
    model, analysis = report_context.model, report_context.analysis
    missing_counts = analysis.gaps.to_numpy()
    incomplete_columns = [
        column for column, category in report_context.column_origins if category == MISSING_CATEGORY
    ]
    category_note: TextFragments = []
    if incomplete_columns:
        category_note = [
            " Missing values were fitted as a separate category in ",
            *join_labels(incomplete_columns),
            ".",
        ]
    if not missing_counts.any():
        value_noun = "numeric value" if incomplete_columns else "fitted value"
        return Finding(
            "Missing values", [f"No {value_noun} is missing, so none was imputed.", *category_note]
        )
    if dropped_count := analysis.dropped:
        fraction = dropped_count / (dropped_count + report_context.rows.row_count)
        text = (
            f"{format_count(dropped_count, 'row')} ({format_percent(fraction)}) "
            f"{choose_was_or_were(dropped_count)} left out for missing values."
        )
    else:
        missing_count = int(missing_counts.sum())
        fraction = missing_count / (report_context.rows.row_count * model.n_features)
        text = (
            f"{format_count(missing_count, 'missing value')} ({format_percent(fraction)} of the "
            f"table) {choose_was_or_were(missing_count)} {describe_imputation(model)}."
        )
    order = np.argsort(-missing_counts, kind="stable")[: np.count_nonzero(missing_counts)]
    items = [
        [report_context.column_labels[index], f" ({missing_counts[index]:,})"]
        for index in order[:4]
    ]
    parts = [text, " Values are missing in ", *join_phrases(items, 4, len(order)), "."]
    if fraction > _MISSING_WARNING_FRACTION and model._filler and model._filler.loadings.size:
        parts += [" Imputed values follow the components, so the explained variance is overstated."]
    return Finding(
        "Missing values", parts + category_note, is_warning=fraction > _MISSING_WARNING_FRACTION
    )


def _describe_excluded_columns(report_context: ReportContext) -> Iterator[Finding]:
    """List the supplementary, unused and constant columns."""
    model, interpretation = report_context.model, report_context.analysis.reading
    labels = report_context.rows.labels.columns if report_context.has_rows else []
    supplementary = [label for label in labels if label not in report_context.categorical_columns]
    used = {*labels, *map(str, model.input_features or ()), interpretation.id_column}
    unused = [
        label
        for label, role in interpretation.roles.items()
        if label not in used and role != "weight"
    ]
    constant = [
        report_context.column_names[index] for index in np.flatnonzero(model.centre.spread == 0)
    ]
    parts: TextFragments = []
    for columns, singular, plural in (
        (supplementary, "labels the rows, and is not fitted", "label the rows, and are not fitted"),
        (unused, "is left out", "are left out"),
        (constant, "never varies, so it adds nothing", "never vary, so they add nothing"),
    ):
        if columns:
            parts += [*join_labels(columns), f" {singular if len(columns) == 1 else plural}. "]
    if parts:
        yield Finding("Left out", parts)
