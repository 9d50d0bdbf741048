"""`Analysis`, the result of `analyze`. Its tables are computed lazily and cached."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from eigenaxis._typing import (
    ColorOption,
    Data,
    DataFrame,
    FigureFormat,
    FilePath,
    FloatArray,
    RotationMethod,
    Series,
)
from eigenaxis.analysis.diagnostics import build_normalization_hint
from eigenaxis.analysis.inference import (
    FULL_CORRELATION_OPTIONS,
    MAX_ADEQUACY_COLUMNS,
    Adequacy,
    compute_adequacy,
    compute_adequacy_from_moments,
    compute_associations,
    require_invertible_shape,
    should_report_adequacy,
)
from eigenaxis.analysis.inference.component_count import (
    describe_component_count,
    evaluate_retention_rules,
)
from eigenaxis.analysis.monitoring import Monitor
from eigenaxis.analysis.monitoring.limits import (
    Limits,
    RowStatistics,
    compute_held_out_statistics,
    compute_new_row_limits,
    compute_training_limits,
    estimate_correlation_time,
    warn_if_reference_is_short,
)
from eigenaxis.analysis.rotation import Rotation, rotate_components
from eigenaxis.analysis.rows import RowResults, open_new_rows, to_dense_array
from eigenaxis.analysis.sample_sheet import Unmatched
from eigenaxis.analysis.summary import (
    describe_column_roles,
    format_html_summary,
    format_text_summary,
)
from eigenaxis.analysis.supplementary import (
    Categories,
    CategoryCodes,
    FittedCategories,
    MixedVariableResults,
    compute_categories,
    compute_mixed_results,
    factorize_labels,
    get_fitted_labels,
    project_numeric_labels,
)
from eigenaxis.analysis.tables import (
    ColumnResults,
    VariableResults,
    build_column_results,
    build_frame,
    build_variance_frame,
    get_feature_names,
)
from eigenaxis.backends.block import Array
from eigenaxis.errors import DataError, Keyword, OptionError, format_count
from eigenaxis.fitting import FitResult, fit_complete, fit_source
from eigenaxis.fitting.robust import CAP_NOTE, RobustDistances
from eigenaxis.io import TableInterpretation
from eigenaxis.model import Model
from eigenaxis.preprocessing.imputation import compute_column_statistics, impute_source
from eigenaxis.runtime.limits import require_memory
from eigenaxis.solvers.spectrum import Spectrum
from eigenaxis.sources.base import Source
from eigenaxis.sources.views import add_labels, count_rows, drop_incomplete_rows, exclude_rows

if TYPE_CHECKING:
    from eigenaxis.analysis import outliers
    from eigenaxis.analysis.inference import bootstrap
    from eigenaxis.plots import AnalysisPlots

# Lazy aliases, so that signatures resolve although these modules are imported on first use.
type Bootstrap = bootstrap.Bootstrap
type Screen = outliers.Screen


class Analysis:
    """A model together with the data that it was fitted on. Get one from `analyze`.

    Tables are labelled pandas DataFrames. Each is computed on first access.

    Attributes
    ----------
    model : Model
        The fitted components, which can transform new rows and be saved.
    arguments : dict
        The arguments of `analyze`. ``data`` is None unless it was a path.
    unmatched : Unmatched
        The names of the ``rows`` that are not in the sample sheet, and of its unused ``samples``.
    outliers : RobustDistances or None
        For a robust fit, each row's ``score`` and ``orthogonal`` distance, their limits, and
        whether the number of outliers was ``capped``.

    References
    ----------
    Lê, Josse and Husson (2008). FactoMineR: an R package for multivariate analysis.
    Journal of Statistical Software 25(1). With ``ddof=0``, the tables follow its definitions.

    Examples
    --------
    >>> import eigenaxis as ea
    >>> a = ea.analyze(ea.sample("usarrests"), 2, scale=True)
    >>> a.variance.percent.round(1).tolist()
    [62.0, 24.7]
    >>> a.rows.scores.shape, a.columns.loadings.shape
    ((50, 2), (4, 2))
    """

    def __init__(
        self,
        fit: FitResult,
        source: Source,
        supplementary: Sequence[Hashable] = (),
        arguments: Mapping[str, Any] | None = None,
        *,
        covariates: Mapping[str, Any] | None = None,
        unmatched: Unmatched | None = None,
        survey_factor: float | None = None,
        outliers: RobustDistances | None = None,
    ) -> None:
        self.model, self.arguments = fit.model, dict(arguments or {})
        self.unmatched, self.outliers = unmatched or Unmatched(), outliers
        self._input_source, self._covariates, self._fit_notes = source, covariates, fit.notes
        self._fit_spectrum = fit.spectrum
        self._categorical_names = {*map(str, supplementary), *get_fitted_labels(fit.model)}
        # The factor that rescaled the survey weights to sum to Kish's effective sample size.
        self._survey_factor = survey_factor
        # With a small covariance matrix, `adequacy` and refits need no further pass over the data.
        is_small = self.has_rows and fit.model.n_features <= MAX_ADEQUACY_COLUMNS
        self._solution = fit.solution if is_small and fit.solution.matrix is not None else None

    @property
    def has_rows(self) -> bool:
        """Whether the data was rows, and not a covariance matrix."""
        return not self.model.options.matrix

    @property
    def reading(self) -> TableInterpretation:
        """The interpretation of the table: each column's role, and what was excluded."""
        return self._input_source.metadata.interpretation

    @property
    def weighting(self) -> str | None:
        """``"weights"``, ``"counts"`` or None. With weights, ``model.weight`` is Kish's n."""
        if not self._input_source.metadata.is_weighted:
            return None
        return "counts" if self._survey_factor is None else "weights"

    @cached_property
    def notes(self) -> list[str]:
        """Notes on the fit, in addition to those of `reading`."""
        notes = list(self._fit_notes)
        if self.weighting == "weights":
            notes.append(f"The effective sample size (Kish) is {self.model.weight:,.1f}.")
        if self._outlier_count:
            notes.append(
                f"The robust fit left out {format_count(self._outlier_count, 'outlying row')}."
            )
        elif self.outliers is not None:
            notes.append("The robust fit found no outlying row.")
        notes += self._cap_notes
        is_rereadable = self.has_rows and self._input_source.metadata.is_rereadable
        hint = build_normalization_hint(self.model, self._fitted_source) if is_rereadable else None
        return [*notes, hint] if hint else notes

    @cached_property
    def variance(self) -> DataFrame:
        """Each component's ``variance``, ``percent`` of the total and ``cumulative_percent``."""
        return build_variance_frame(self.model)

    @property
    def shares(self) -> FloatArray:
        """The explained variance ratios of the scree plot, including components not retained."""
        return self._spectrum.eigenvalues / self._spectrum.total_variance

    @cached_property
    def advice(self) -> DataFrame:
        """The number of ``components`` that each standard rule retains, and what it ``assumes``."""
        if not self.model.n_samples:
            raise OptionError(
                "The rules depend on the sample size of the covariance matrix. Pass ",
                Keyword("n_samples"),
                ".",
            )
        return evaluate_retention_rules(
            self.model, self._spectrum, self._fitted_source if self.has_rows else None
        )

    @property
    def reason(self) -> str:
        """A sentence that explains the number of retained components."""
        return describe_component_count(self.model, self._fit_spectrum)

    @cached_property
    def adequacy(self) -> Adequacy:
        """The Kaiser–Meyer–Olkin measure and Bartlett's test, from the columns' correlations."""
        return self._adequacy_from_moments or compute_adequacy(
            self._refit_model(**FULL_CORRELATION_OPTIONS).model
        )

    @cached_property
    def columns(self) -> ColumnResults:
        """``loadings``, ``correlations``, ``cos2``, ``contributions`` and ``communalities``."""
        return build_column_results(self.model)

    @cached_property
    def variables(self) -> MixedVariableResults:
        """With ``mixed``, each numeric and categorical variable's ``r2`` and ``contributions``."""
        return compute_mixed_results(self.model)

    @cached_property
    def levels(self) -> FittedCategories:
        """With ``mixed``, category ``coordinates``, ``cos2``, ``contributions`` and ``v_test``."""
        return FittedCategories(self.model, lambda: self.categories)

    @cached_property
    def rows(self) -> RowResults:
        """``scores``, ``cos2``, ``contributions``, ``t2``, ``q`` and ``labels`` of the rows."""
        return RowResults(self.model, self._source, self.outliers)

    @cached_property
    def supplementary(self) -> VariableResults:
        """``loadings``, ``correlations`` and ``cos2`` of the supplementary numeric columns."""
        return project_numeric_labels(
            self.model, self._fitted_source, self.rows._label_values, self._weights
        )

    @cached_property
    def categories(self) -> Categories:
        """``scores``, ``cos2``, ``v_test``, ``eta2`` and ``counts`` of categorical columns."""
        weights, factor = self._weights, self._survey_factor
        return compute_categories(
            self.model, self._fitted_source, self._category_codes, weights, factor
        )

    @cached_property
    def associations(self) -> DataFrame:
        """For each covariate and component, η² or r as ``value``, with ``p`` and ``p_adjusted``."""
        is_survey = self.weighting == "weights"
        covariates = self.rows._label_values.drop(columns=list(get_fitted_labels(self.model)))
        scores = build_frame(self.model, self.rows._combined.standardized_scores, None)
        return compute_associations(
            covariates, scores, self._category_codes, self._weights, is_survey
        )

    def project(self, data: Data) -> RowResults:
        """Project supplementary rows onto the components, without refitting.

        Parameters
        ----------
        data : array_like, table or path
            Rows with the fitted columns, matched by name. A 1-D array or a Series is one row.

        Returns
        -------
        RowResults
            As `rows`. Contributions are on the scale of the fitted rows' contributions.
        """
        return RowResults(self.model, open_new_rows(self.model, data, self._source.id_column))

    def extended(self, count: int) -> Model:
        """Fit the same rows with another number of components.

        Parameters
        ----------
        count : int
            The number of components.

        Returns
        -------
        Model
            It has the preprocessing and the imputation model of `model`.
        """
        model = self.model
        refitted = self._refit_model(n_components=count).model
        options = refitted.options
        if not model.options.uses_raw_rows:
            options = replace(model.options, n_components=count)
        return replace(
            refitted, options=options, _filler=model._filler, preprocessor=model.preprocessor
        )

    def bootstrap(self, resamples: int = 1000, level: float = 0.95) -> Bootstrap:
        """Compute confidence intervals for the variances, variance ratios and loadings.

        Parameters
        ----------
        resamples : int
            The number of seeded resamples of the rows, at least 20. Each costs one fit.
        level : float
            The confidence level of each interval, between 0 and 1.

        Returns
        -------
        Bootstrap
            Bias-corrected t intervals, and which components are distinct from adjacent ones.

        References
        ----------
        Efron and Tibshirani (1993). An Introduction to the Bootstrap. Chapman and Hall.

        Examples
        --------
        >>> import eigenaxis as ea
        >>> intervals = ea.analyze(ea.sample("usarrests"), 2, scale=True).bootstrap(100)
        >>> list(intervals.variances.columns)
        ['estimate', 'lower', 'upper']
        """
        from eigenaxis.analysis.inference.bootstrap import compute_bootstrap_intervals

        return compute_bootstrap_intervals(
            self.model, self._fitted_source, self.weighting == "weights", resamples, level
        )

    def rotate(self, method: RotationMethod = "varimax", normalize: bool | None = None) -> Rotation:
        """Rotate the components so that each column loads mostly on one.

        Parameters
        ----------
        method : {"varimax", "quartimax", "promax", "oblimin"}
            The last two are oblique: the rotated scores may be correlated.
        normalize : bool, optional
            Scale each column's loadings to unit length during the rotation (Kaiser
            normalization). As in R, the default is True only for varimax and promax.

        Returns
        -------
        Rotation
            The rotated loadings, variances and scores.

        References
        ----------
        Kaiser (1958). The varimax criterion for analytic rotation in factor analysis.
        Psychometrika 23, 187–200.

        Hendrickson and White (1964). Promax: a quick method for rotation to oblique simple
        structure. British Journal of Statistical Psychology 17, 65–70.

        Examples
        --------
        >>> import eigenaxis as ea
        >>> rotation = ea.analyze(ea.sample("usarrests"), 2, scale=True).rotate("varimax")
        >>> rotation.loadings.idxmax().tolist()
        ['Murder', 'UrbanPop']
        """
        return rotate_components(self.model, method, normalize, lambda: self.rows)

    @cached_property
    def imputed(self) -> DataFrame:
        """The data with its missing values imputed and its observed values unchanged."""
        model = self.model
        require_memory(
            16.0 * model.n_samples * model.n_features,
            "The completed table",
            "Use model.transform or model.reconstruct on batches of rows.",
        )
        values = np.concatenate(list(self._apply_missing_policy(self._source).map(to_dense_array)))
        return build_frame(model, values, self.rows.index, get_feature_names(model))

    @cached_property
    def gaps(self) -> Series:
        """The number of missing values in each column."""
        import pandas as pd

        model = self.model
        may_have_missing = model.certificate.imputed or self.dropped or self._outlier_count
        counts = (
            compute_column_statistics(self._source).missing_counts
            if may_have_missing
            else np.zeros(model.n_features, int)
        )
        return pd.Series(counts, list(get_feature_names(model)), name="gaps")

    @cached_property
    def dropped(self) -> int:
        """The number of rows that ``missing="drop"`` excluded."""
        if self.model.options.missing != "drop" or not self.has_rows:
            return 0
        return count_rows(self._source) - self.model.n_samples - self._outlier_count

    def limits(self, alpha: float = 0.05) -> Limits:
        """Compute control limits on T² and Q for the fitted rows. For new rows, use `monitor`.

        Parameters
        ----------
        alpha : float
            The probability that a normally distributed row exceeds each limit.

        Returns
        -------
        Limits
            The beta limit ``t2``, and the scaled χ² limit ``q``.

        References
        ----------
        Tracy, Young and Mason (1992). Multivariate control charts for individual observations.
        Journal of Quality Technology 24, 88–95.
        """
        return compute_training_limits(self.model, self._training_statistics, alpha)

    def monitor(self, alpha: float = 0.05) -> Monitor:
        """Build a monitor that checks new rows against cross-validated limits on T² and Q.

        Parameters
        ----------
        alpha : float
            The false alarm rate of each limit, for new rows distributed as the fitted ones.

        Returns
        -------
        Monitor

        Examples
        --------
        >>> import eigenaxis as ea
        >>> monitor = ea.analyze(ea.sample("usarrests"), 2, scale=True).monitor(alpha=0.01)
        >>> monitor.check([[7.8, 171, 66, 21.2], [7.8, 171, 66, 90.0]]).q_alarm.tolist()
        [False, True]
        """
        training = self.limits(alpha)
        correlation_time = self._correlation_time
        t2, q = compute_new_row_limits(
            self.model, self._held_out_statistics, alpha, is_autocorrelated=correlation_time > 1
        )
        note = " ".join(
            [*self._cap_notes, warn_if_reference_is_short(self.model.n_samples, correlation_time)]
        ).strip()
        return Monitor(self.model, float(alpha), t2, q, training, self._source.id_column, note)

    def screen(self, alpha: float = 0.05) -> Screen | None:
        """Fit a robust model, on a sample if the table is large, with outlier limits for all rows.

        Parameters
        ----------
        alpha : float
            The probability that any row of a normally distributed table exceeds a limit.

        Returns
        -------
        Screen or None
            None for fewer than ten rows, or if the inliers have no variance.
        """
        from eigenaxis.analysis.outliers import fit_outlier_screen

        return fit_outlier_screen(self.model, self._source, self._row_count, alpha)

    @cached_property
    def plot(self) -> AnalysisPlots:
        """The plots, such as ``a.plot.scree()`` and ``a.plot.biplot(color="Group")``."""
        from eigenaxis.plots import AnalysisPlots

        return AnalysisPlots(self)

    def report(
        self,
        path: FilePath,
        command: str | None = None,
        *,
        title: str | None = None,
        color: ColorOption = None,
        rotate: RotationMethod | None = None,
    ) -> None:
        """Write the findings, figures and tables as one self-contained HTML page.

        Parameters
        ----------
        path : path-like
            The output file. It is replaced atomically.
        command : str, optional
            The shell command that reproduces the report. Directories are stripped from its paths.
            By default, Python code that repeats the call to `analyze`.
        title : str, optional
            The page's heading. By default, the name of the input file.
        color : str or array_like, optional
            The column to colour the rows by, fitted or not, or one value for each row. By default,
            the supplementary column most strongly associated with the first two components.
        rotate : {"varimax", "quartimax", "promax", "oblimin"}, optional
            Add findings, a figure, a table and plot axes for the rotated components.

        Examples
        --------
        >>> import eigenaxis as ea
        >>> ea.analyze("table.csv", scale=True).report("table.html")  # doctest: +SKIP
        """
        from eigenaxis.report import write_report

        write_report(self, path, command, title, color=color, rotate=rotate)

    def figures(
        self,
        folder: FilePath,
        *,
        color: ColorOption = None,
        rotate: RotationMethod | None = None,
        format: FigureFormat = "svg",
    ) -> list[Path]:
        """Write each figure of the report as a file. No file changes unless all can be written.

        Parameters
        ----------
        folder : path-like
            The output directory. It is created if it does not exist.
        color, rotate
            As for `report`.
        format : {"svg", "pdf", "png"}
            The file format.

        Returns
        -------
        list of Path
            The files that were written.
        """
        from eigenaxis.report import write_figures

        return write_figures(self, folder, color=color, rotate=rotate, format=format)

    @cached_property
    def _source(self) -> Source:
        """All the rows, after any preprocessing, with their labels and weights."""
        if not self.has_rows:
            raise OptionError(
                "This result needs the rows, but the data is a covariance matrix. Only variances, "
                "loadings, rotation, advice and adequacy are available. For others, pass the rows."
            )
        source = self.model._open_input(self._input_source)
        return add_labels(source, self._covariates) if self._covariates else source

    @cached_property
    def _fitted_source(self) -> Source:
        """The rows as fitted: missing values imputed or dropped, and outliers excluded."""
        return self._apply_missing_policy(self._inlier_source)

    def _compute_applicable_adequacy(
        self, is_rotated: bool = False, can_reread: bool = True
    ) -> Adequacy | None:
        """Return `adequacy` if it is defined and conventionally reported for this fit, else None.

        Without ``can_reread``, also return None where it would take another pass over the data.
        """
        if not should_report_adequacy(self.model, is_rotated):
            return None
        try:
            return self.adequacy if can_reread or not self.has_rows else self._adequacy_from_moments
        except DataError:  # the correlation matrix is singular
            return None

    @cached_property
    def _adequacy_from_moments(self) -> Adequacy | None:
        require_invertible_shape(self.model)
        moments = None if self._solution is None else self._solution.moments
        return None if moments is None else compute_adequacy_from_moments(moments, self.model)

    @property
    def _outlier_count(self) -> int:
        return 0 if self.outliers is None else int(self.outliers.is_outlier.sum())

    @property
    def _cap_notes(self) -> list[str]:
        return [CAP_NOTE] if self.outliers is not None and self.outliers.capped else []

    @property
    def _row_count(self) -> int:
        return self.model.n_samples + self.dropped + self._outlier_count

    @property
    def _inlier_source(self) -> Source:
        if self.outliers is None:
            return self._source
        return exclude_rows(self._source, self.outliers.is_outlier)

    def _apply_missing_policy(self, source: Source) -> Source:
        """Return ``source`` with its missing values imputed or dropped, as in the fit."""
        options = self.model.options
        # If only outliers have missing values, the fit saw none and stored no imputation model.
        if self.model._filler or (options.fills_missing and self._outlier_count):
            return impute_source(source, self.model._projection.effective_filler)
        return drop_incomplete_rows(source) if options.missing == "drop" else source

    def _refit_model(self, **changes: Any) -> FitResult:
        """Fit the same data again, with ``changes`` applied to the options."""
        if not self.has_rows:
            return fit_source(self._input_source, replace(self.model.options, **changes))
        options = replace(self.model._refit_options, **changes)
        previous = self._solution if changes.keys() == {"n_components"} else None
        preprocessor = None if "center" in changes else self.model.preprocessor
        return fit_complete(self._fitted_source, options, previous, preprocessor)

    @cached_property
    def _spectrum(self) -> Spectrum:
        """Enough eigenvalues for the retention rules. A fit for a fixed count may have fewer."""
        fit_spectrum = self._fit_spectrum
        if fit_spectrum.is_complete or self.model.options.n_components == "auto":
            return fit_spectrum
        refit_spectrum = self._refit_model(n_components="auto" if self.has_rows else None).spectrum
        return max(fit_spectrum, refit_spectrum, key=lambda spectrum: len(spectrum.eigenvalues))

    @property
    def _weights(self) -> Array:
        return self.rows._combined.row_weights

    @cached_property
    def _category_codes(self) -> CategoryCodes:
        return factorize_labels(self.rows._label_values, self._categorical_names)

    @cached_property
    def _training_statistics(self) -> RowStatistics:
        blocks = [self.rows._combined] if "_combined" in vars(self.rows) else self.rows.blocks()
        return RowStatistics.from_blocks(self.model, blocks)

    @cached_property
    def _correlation_time(self) -> float:
        return estimate_correlation_time(self.model, self._fitted_source)

    @cached_property
    def _held_out_statistics(self) -> RowStatistics:
        return compute_held_out_statistics(
            self.model, self._inlier_source.with_cache(), self._row_count, self._correlation_time
        )

    @property
    def _summary_notes(self) -> list[str]:
        roles = describe_column_roles(self.reading.roles, get_fitted_labels(self.model))
        return [*roles, *self.reading.notes, *self.notes]

    def __repr__(self) -> str:
        return format_text_summary(self.model, self._summary_notes)

    def _repr_html_(self) -> str:
        return format_html_summary(self.model, self._summary_notes)
