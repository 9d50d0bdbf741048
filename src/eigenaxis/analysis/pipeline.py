"""The path from options to an `Analysis`: open the data, join covariates and weights, and fit.

`analyze` and the command line each build an `AnalysisRequest`, and pass it to `run_analysis`.
"""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

from eigenaxis._typing import (
    ComponentRequest,
    Data,
    DataFrame,
    FilePath,
    MatrixOption,
    MissingOption,
    PreprocessOption,
    ScaleOption,
    SupportsArray,
    SupportsColumns,
    Weights,
    WhitenOption,
)
from eigenaxis.analysis.result import Analysis
from eigenaxis.analysis.sample_sheet import (
    RowAligner,
    Unmatched,
    convert_coded_columns,
    load_sample_sheet,
    split_selection,
    to_arrow_array,
)
from eigenaxis.analysis.supplementary import MAX_CATEGORIES
from eigenaxis.analysis.weights import compute_kish_factor
from eigenaxis.errors import DataError, Keyword, OptionError
from eigenaxis.fitting import fit_source
from eigenaxis.fitting.robust import CAP_NOTE, fit_robust
from eigenaxis.io import Selection
from eigenaxis.io.options import File
from eigenaxis.preprocessing.steps import normalize_steps
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.scaling import Scale
from eigenaxis.sources import open_source
from eigenaxis.sources.base import Source, validate_weights
from eigenaxis.sources.views import exclude_rows
from eigenaxis.validation import FLAG, validate_option

MIN_PLOT_COMPONENTS = 2
"""The minimum number of components that a rule keeps, because a score plot has two axes."""

type SampleSheet = FilePath | File | SupportsColumns | SupportsArray | Mapping[str, Any]


def analyze(
    data: Data,
    n_components: ComponentRequest = "auto",
    scale: ScaleOption = False,
    center: bool = True,
    whiten: WhitenOption = False,
    weights: Weights | None = None,
    ddof: float = 1,
    missing: MissingOption = "impute",
    tol: float | None = None,
    *,
    id: Hashable | None = None,
    columns: Iterable[Hashable] | None = None,
    exclude: Iterable[Hashable] = (),
    supplementary: Iterable[Hashable] | Mapping[str, Any] = (),
    categorical: Iterable[Hashable] = (),
    numeric: Iterable[Hashable] = (),
    samples: SampleSheet | None = None,
    counts: Weights | None = None,
    robust: bool = False,
    preprocess: PreprocessOption | None = None,
    top: int | None = None,
    mixed: bool = False,
    matrix: MatrixOption | None = None,
    n_samples: int | None = None,
) -> Analysis:
    """Fit a PCA, and return it with the tables, plots and tests that interpret it.

    Parameters
    ----------
    data : array_like, data frame, path, File or iterable of batches
        Anything that `eigenaxis.fit` accepts. Text columns are labels. The result's tables read
        the data on first access, so it must not change while the result is in use.
    n_components : int, float, "mle", "auto" or None, default "auto"
        A count; a fraction of the variance to exceed; Minka's estimate [1]_; parallel analysis
        [2]_ [3]_; or None for all. A fraction or a rule keeps at least two, which plots need.
    scale : bool, "pareto", "binomial" or array_like, default False
        Divide each column by its standard deviation; by the square root of that; by √(2p(1 − p)),
        for counts of an allele of frequency p; or by a given number.
    center : bool, default True
        Subtract each column's mean.
    whiten : bool or "zca", default False
        Scale the scores to unit variance. ``"zca"`` then rotates them back to the feature axes.
    weights : array_like or str, optional
        Survey weights, or the name of their column. Only their ratios matter: tests and limits use
        Kish's effective sample size. A labelled Series is matched to the rows by name.
    ddof : float, default 1
        Variances are divided by n − ddof.
    missing : {"impute", "drop", "error", "mean", "half-min"}, default "impute"
        Impute a missing value from the components, drop its row, raise an error, or replace it with
        its column's mean or with half its column's minimum positive value.
    tol : float, optional
        The relative error to accept in each variance, in place of the accuracy contract's.
    id : hashable, optional
        The column that names the rows. The default is a frame's index.
    columns : sequence of hashable, optional
        Use only these columns. No result has any other column, unless another argument names it.
    exclude : sequence of hashable, optional
        Columns of the data, or of the sample sheet, to exclude.
    supplementary : sequence of hashable or mapping, optional
        Columns to relate to the components without fitting them, or a mapping from a name to one
        value for each row. A labelled Series is matched to the rows by name.
    categorical : sequence of hashable, optional
        Columns to treat as categorical labels, regardless of their type.
    numeric : sequence of hashable, optional
        Columns to fit although they are detected as labels, such as a year or a row counter. In the
        sample sheet, columns to test as numeric although they hold a few distinct integers.
    samples : data frame, mapping, path or File, optional
        A sample sheet: covariates to join to the rows by name, in any order.
    counts : array_like or str, optional
        Frequency weights, or the name of their column. They cannot be combined with ``weights``.
    robust : bool, default False
        Detect the outlying rows, and fit the others.
    preprocess : str, optional
        Steps for each row, such as ``"normalize=1e4,log1p"``. `eigenaxis.fit` lists them.
    top : int, optional
        After those steps, fit only this many columns: those with the largest variances.
    mixed : bool, default False
        Also fit the categorical columns, by FAMD, or by MCA if no column is numeric.
    matrix : {"covariance", "data"}, optional
        ``"covariance"`` declares ``data`` to be a covariance or correlation matrix. ``"data"``
        declares a symmetric table with named rows to be samples, which otherwise raises.
    n_samples : int, optional
        The sample size of a covariance matrix. ``"auto"`` and ``"mle"`` require it.

    Returns
    -------
    Analysis
        The fitted ``model``, with result tables that are computed on first access.

    Raises
    ------
    OptionError
        If an argument is invalid, or conflicts with another.
    DataError
        If the data or the sample sheet cannot be read, or has no principal components.

    See Also
    --------
    eigenaxis.fit : Fit only the model.

    References
    ----------
    .. [1] Minka, T. P. (2000). Automatic choice of dimensionality for PCA. Advances in Neural
       Information Processing Systems 13.
    .. [2] Horn, J. L. (1965). A rationale and test for the number of factors in factor analysis.
       Psychometrika 30, 179–185.
    .. [3] Dobriban, E. and Owen, A. B. (2019). Deterministic parallel analysis: an improved method
       for selecting factors and principal components. Journal of the Royal Statistical Society B
       81, 163–183.

    Examples
    --------
    >>> import eigenaxis as ea
    >>> a = ea.analyze([[2.0, 1.0], [4.0, 5.0], [6.0, 3.0]])
    >>> a.variance.round(6)
         variance  percent  cumulative_percent
    PC1       6.0     75.0                75.0
    PC2       2.0     25.0               100.0

    A text column names the rows, and a supplementary column is not fitted:

    >>> a = ea.analyze("sample:usarrests", 2, scale=True, supplementary=["UrbanPop"])
    >>> a.model.features
    ('Murder', 'Assault', 'Rape')
    >>> a.rows.scores.index[0], a.supplementary.correlations.shape
    ('Alabama', (1, 2))
    """
    arguments = dict(locals(), data=data if isinstance(data, str | os.PathLike | File) else None)
    options = Options(
        n_components=n_components,
        center=center,
        scale=cast("Scale", scale),  # Options converts a vector of divisors
        whiten=whiten,
        ddof=ddof,
        missing=missing,
        tol=tol,
        least_components=MIN_PLOT_COMPONENTS,
        preprocess=normalize_steps(preprocess),
        top=top,
        mixed=mixed,
        matrix=matrix,
        n_samples=n_samples,
    )
    if options.n_components == 0:
        raise OptionError(Keyword("n_components", 0), " leaves nothing to analyse. Pass 1 or more.")
    # A Series has keys too, but iterating over it gives its values.
    has_values = hasattr(supplementary, "keys") and getattr(supplementary, "ndim", None) != 1
    roles = RequestedRoles(
        id=id,
        columns=None if columns is None else _to_name_list(columns),
        exclude=_to_name_list(exclude),
        supplementary=[] if has_values else _to_name_list(supplementary),
        categorical=_to_name_list(categorical),
        numeric=_to_name_list(numeric),
        weights=weights,
        counts=counts,
    )
    covariates: Any = supplementary if has_values else {}
    request = AnalysisRequest(options, roles, covariates=covariates, samples=samples, robust=robust)
    return run_analysis(request, data, arguments)


@dataclass(frozen=True, kw_only=True, eq=False)
class RequestedRoles:
    """The roles that the user assigns to columns. `analyze` documents the fields."""

    id: Hashable | None = None
    columns: Sequence[Hashable] | None = None
    exclude: Sequence[Hashable] = ()
    supplementary: Sequence[Hashable] = ()
    categorical: Sequence[Hashable] = ()
    numeric: Sequence[Hashable] = ()
    weights: Weights | None = None
    counts: Weights | None = None
    color: str | None = None
    """A label column that plots will use, which is read even if ``columns`` omits it."""

    def __post_init__(self) -> None:
        if self.weights is not None and self.counts is not None:
            raise OptionError(
                "Pass ", Keyword("weights"), " or ", Keyword("counts"), ", not both. With survey "
                "weights, give each respondent a separate row.",
            )  # fmt: skip

    @property
    def row_weights(self) -> Weights | None:
        """The survey weights or the frequency weights, whichever is set."""
        return self.weights if self.counts is None else self.counts

    @property
    def has_labelled_weights(self) -> bool:
        """Whether the weights are a Series, which is matched to the rows once they are open."""
        return hasattr(self.row_weights, "iloc")

    def build_selection(self, is_mixed: bool = False, is_matrix: bool = False) -> Selection:
        """Return the reader's selection for rows, for a mixed table, or for a square matrix."""
        # The color column is omitted if is_mixed, since every label that is read is then fitted.
        extra_labels = () if self.color is None or is_mixed else (self.color,)
        return Selection(
            columns=self.columns,
            exclude=self.exclude,
            id=self.id,
            carry=self.supplementary,
            weights=None if self.has_labelled_weights else self.row_weights,
            labels=True,
            categorical=self.categorical,
            numeric=self.numeric,
            keep_empty=is_mixed,  # a row without numeric values still has categorical ones
            mixed=is_mixed,
            # The row labels of a matrix only repeat its column names, so they are always read.
            allowed_labels=None if self.columns is None or is_matrix else extra_labels,
        )


@dataclass(frozen=True, eq=False)
class AnalysisRequest:
    """Everything that determines an `Analysis`, apart from the data."""

    options: Options
    roles: RequestedRoles
    covariates: Mapping[Any, Any] = field(default_factory=dict)
    """Supplementary variables that are not columns of the data, with one value for each row."""
    samples: SampleSheet | None = None
    robust: bool = False

    def __post_init__(self) -> None:
        validate_option("robust", self.robust, FLAG)

    @property
    def selection(self) -> Selection:
        """The selection with which to open the data. It names no column of the sample sheet."""
        return self._selection_and_sheet[0]

    @property
    def sheet(self) -> DataFrame | None:
        """The sample sheet without its excluded columns. It is read once, on first use."""
        return self._selection_and_sheet[1]

    @cached_property
    def _selection_and_sheet(self) -> tuple[Selection, DataFrame | None]:
        selection = self.roles.build_selection(self.options.mixed, bool(self.options.matrix))
        if self.samples is None:
            return selection, None
        return split_selection(selection, load_sample_sheet(self.samples))


def run_analysis(
    request: AnalysisRequest, data: Data, arguments: Mapping[str, Any] | None = None
) -> Analysis:
    """Fit ``data`` as ``request`` specifies.

    Parameters
    ----------
    request : AnalysisRequest
        Its survey weights, ``samples`` and ``robust`` each take further passes over the data.
    data
        Anything that `analyze` accepts, or a `Source` that was opened with ``request.selection``.
    arguments : mapping, optional
        Stored as `Analysis.arguments`, from which a report prints the call to `analyze`.
    """
    options, roles = request.options, request.roles
    source = _open_rows(request, data)
    _require_compatible_options(request, source)
    covariates, unmatched = _join_covariates(request, source)
    label_names = [*roles.supplementary, *request.covariates, *roles.categorical]
    _require_not_fitted([name for name in label_names if name not in request.covariates], source)

    survey_factor = None
    if source.metadata.is_weighted and roles.counts is None:
        survey_factor = compute_kish_factor(source, options)
        source = source.reweight_rows(survey_factor)
    if request.robust:
        source = source.with_cache() if source.metadata.read_seconds else source
        fit, outliers = fit_robust(source, options)
        if survey_factor is not None:
            # Kish's effective sample size is that of the inliers.
            correction = compute_kish_factor(exclude_rows(source, outliers.is_outlier), options)
            source, survey_factor = source.reweight_rows(correction), survey_factor * correction
            fit = fit_source(exclude_rows(source, outliers.is_outlier), options)
        if outliers.capped:
            # The certificate's note is saved with the model, and shown wherever the model is.
            certificate = fit.model.certificate
            certificate = replace(certificate, note=f"{certificate.note} {CAP_NOTE}".lstrip())
            fit.model = replace(fit.model, certificate=certificate)
    else:
        fit = fit_source(source, options, [*roles.supplementary, *request.covariates])
        outliers = None
    if roles.counts is not None and fit.model.weight < 2:
        raise OptionError(
            f"The counts sum to {fit.model.weight:.3g}. For proportions or probabilities, pass ",
            Keyword("weights"),
            ".",
        )

    # A column with nearly one distinct value per row holds identifiers or free text.
    group_names = [
        name
        for name, column in covariates.items()
        if len(column.unique()) <= min(MAX_CATEGORIES, len(column) // 2)
    ]
    return Analysis(
        fit,
        source,
        [*label_names, *group_names],
        arguments,
        covariates=covariates,
        unmatched=unmatched,
        survey_factor=survey_factor,
        outliers=outliers,
    )


def _open_rows(request: AnalysisRequest, data: Data) -> Source:
    """Return ``data`` as a source that has its weights and can be read repeatedly."""
    source = open_source(data, request.selection)
    if not source.metadata.is_rereadable:
        source = source.with_cache()
    if request.roles.has_labelled_weights:
        weights = RowAligner(source).align(request.roles.row_weights, "The weights")
        source = source.reweight_rows(validate_weights(weights, None))
    return source


def _require_compatible_options(request: AnalysisRequest, source: Source) -> None:
    """Raise if the options of ``request`` conflict with each other or with ``source``."""
    options, roles = request.options, request.roles
    row_options = {
        "weights" if roles.counts is None else "counts": source.metadata.is_weighted,
        "robust": request.robust,
        "samples": request.samples is not None,
        "supplementary": bool([*roles.supplementary, *request.covariates]),
    }
    for name, is_set in row_options.items():
        if is_set and options.matrix:
            raise OptionError(
                Keyword(name),
                " applies to rows, and a covariance matrix has none. Omit it, or pass the rows.",
            )
    if request.robust and options.mixed:
        raise OptionError(
            Keyword("robust", True), " would flag the rare categories of ",
            Keyword("mixed", True), " as outliers. Use only one of them.",
        )  # fmt: skip
    has_features = source.metadata.column_count or options.mixed
    if not has_features and "label" in dict(source.roles).values():
        raise DataError(
            "No column holds numbers. To analyse the labels by multiple correspondence analysis, "
            "pass ", Keyword("mixed", True), ".",
        )  # fmt: skip


def _join_covariates(request: AnalysisRequest, source: Source) -> tuple[dict[str, Any], Unmatched]:
    """Return the sheet's columns and the covariates in the data's row order, and the unmatched."""
    aligner, interpretation = RowAligner(source), source.metadata.interpretation
    columns: dict[str, Any] = {}
    unmatched = Unmatched()
    if request.sheet is not None:
        file_numeric = request.samples.numeric if isinstance(request.samples, File) else ()
        numeric = [*request.roles.numeric, *file_numeric]
        sheet = convert_coded_columns(request.sheet, numeric, interpretation)
        columns, unmatched = aligner.join(sheet)
    for note in unmatched.iter_notes():
        interpretation.add_note(note)
    for name in request.covariates:
        values = aligner.align(request.covariates[name], f'The values of "{name}"')
        columns[str(name)] = to_arrow_array(values)
    return columns, unmatched


def _require_not_fitted(label_names: Sequence[Hashable], source: Source) -> None:
    """Raise OptionError if one of ``label_names`` is also a numeric feature of ``source``."""
    fitted = set(source.metadata.features or ()) if label_names else ()
    if duplicates := [name for name in label_names if name in fitted]:
        raise OptionError(
            f'Column "{duplicates[0]}" is in the sample sheet, and is also a numeric column of the '
            "data. Exclude it from the fit with ", Keyword("exclude", duplicates), ".",
        )  # fmt: skip


def _to_name_list(names: Iterable[Hashable] | None) -> list[Hashable]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)
