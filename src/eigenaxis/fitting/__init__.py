"""From data to a model: open the source, preprocess, handle missing values, and solve.

The input is either rows of data, or a covariance or correlation matrix.
"""

from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from eigenaxis._typing import (
    ColumnValues,
    ComponentRequest,
    Data,
    MatrixOption,
    MissingOption,
    PreprocessOption,
    ScaleOption,
    SolverOption,
    Weights,
    WhitenOption,
)
from eigenaxis.backends.block import EPSILON
from eigenaxis.errors import AccuracyError, DataError, Keyword, OptionError
from eigenaxis.fitting.result import FitResult, fit_complete
from eigenaxis.io import Selection
from eigenaxis.model import Model
from eigenaxis.model.postprocess import build_model
from eigenaxis.preprocessing import Preprocessor, create_fitting_view, estimate_stored_elements
from eigenaxis.solvers.moments import ScatterMoments
from eigenaxis.solvers.options import Options, align_to_columns
from eigenaxis.solvers.problem import Solution
from eigenaxis.solvers.scaling import MixedScale
from eigenaxis.solvers.streaming import solve_moments
from eigenaxis.sources import DEFAULT_SELECTION, open_source
from eigenaxis.sources.base import MAX_COPY_ELEMENTS, Source, SourceMetadata
from eigenaxis.sources.views import drop_incomplete_rows
from eigenaxis.validation import require_valid_option

if TYPE_CHECKING:
    from eigenaxis.solvers.input_matrices import CovarianceMatrix

__all__ = ["FitResult", "fit", "fit_complete", "fit_source"]

_MATRIX_NOTE = (
    "A matrix does not hold the columns' means, so transform takes rows that are centred, and "
    "standardised if it held correlations."
)


def fit(
    data: Data,
    n_components: ComponentRequest = None,
    scale: ScaleOption = False,
    center: bool = True,
    whiten: WhitenOption = False,
    weights: Weights | None = None,
    ddof: float = 1,
    missing: MissingOption = "error",
    tol: float | None = None,
    *,
    preprocess: PreprocessOption | None = None,
    top: int | None = None,
    mixed: bool = False,
    matrix: MatrixOption | None = None,
    n_samples: int | None = None,
    mean: ColumnValues | None = None,
    std: ColumnValues | None = None,
    solver: SolverOption = "auto",
    device: object = None,
) -> Model:
    """Compute the exact principal components of ``data``, with an accuracy certificate.

    Parameters
    ----------
    data : array_like, data frame, path or iterable of batches
        One sample in each row: a NumPy array or memmap, a SciPy sparse matrix, a pandas, polars or
        Arrow table, a path, glob or `File`, an iterable of batches, a Dask array or frame, or a
        PyTorch, CuPy or JAX array. It is never modified. The path of a PLINK ``.bed`` file gives
        genotypes, which are scaled by ``"binomial"``, with missing calls replaced by the mean.
    n_components : int, float, "mle", "auto" or None
        A count; a fraction of the variance, for the smallest count that explains more than it;
        Minka's estimate; parallel analysis; or None for all min(n, p) components.
    scale : bool, "pareto", "binomial" or array_like
        Divide each column by its standard deviation, for the PCA of the correlation matrix; by its
        square root; by √(2p(1 − p)), for counts of an allele of frequency p; or by a given number.
    center : bool
        Subtract each column's mean.
    whiten : bool or "zca"
        Make `Model.transform` return scores of unit variance. ``"zca"`` then rotates them back to
        the feature axes, which gives the whitened data that is closest to the original.
    weights : array_like or str, optional
        The frequency weight of each row, or the name of the column that holds the weights.
    ddof : float
        Variances are divided by n − ddof.
    missing : {"error", "drop", "impute", "mean", "half-min"}
        Raise for a missing value, drop its row, or impute it: from the components, with the column
        mean, or with half the column's minimum positive value, for a detection limit.
    tol : float, optional
        Accept this relative error in each variance, in place of the accuracy contract's.
    preprocess : str, optional
        Steps for each row, in order, such as ``"normalize=1e4,log1p"``: ``normalize[=total]``,
        ``log``, ``log1p``, ``sqrt``, ``hellinger``, ``clr[=pseudocount]``, ``snv`` and
        ``derivative[=order:window:degree]``. The model applies them to new rows too.
    top : int, optional
        After those steps, fit only this many columns: those with the largest variances.
    mixed : bool
        Also fit a table's categorical columns, by FAMD, or by MCA if no column is numeric.
    matrix : {"covariance", "data"}, optional
        ``"covariance"`` declares ``data`` to be a covariance or correlation matrix. ``"data"``
        declares a symmetric table with named rows to be samples, which otherwise raises.
    n_samples : int, optional
        The number of rows behind a covariance matrix. ``"auto"`` and ``"mle"`` require it.
    mean, std : array_like, optional
        The column means and, for a correlation matrix, standard deviations. With them the model
        transforms raw rows, and without them only rows that are already standardised.
    solver : {"auto", "covariance", "gram", "krylov"}
        Override the planner's choice of route. Every route meets the accuracy contract.
    device : str or device, optional
        A GPU, such as ``"cuda"``, through which to stream data that is on the host.

    Returns
    -------
    Model
        The components, their variances and the certificate.

    Raises
    ------
    DataError
        If the data cannot be read, or has no principal components.
    OptionError
        If an option is invalid, in itself or for this data.
    TooLargeError
        If the fit needs more memory than is available.
    AccuracyError
        If no route meets the accuracy contract.

    See Also
    --------
    analyze : Fit a labelled table, with tables, plots and tests.
    PCA : The scikit-learn estimator.

    References
    ----------
    .. [1] T. P. Minka, "Automatic choice of dimensionality for PCA", NIPS, 2000.

    Examples
    --------
    >>> import eigenaxis as ea
    >>> model = ea.fit([[2.0, 1.0], [4.0, 5.0], [6.0, 3.0]], 1)
    >>> model.variances.round(6), model.certificate.ok
    (array([6.]), True)
    """
    if preprocess is not None:
        from eigenaxis.preprocessing.steps import normalize_steps

        preprocess = normalize_steps(preprocess)
    options = Options(
        n_components, center, scale, whiten, ddof, missing, tol, solver,  # type: ignore[arg-type]
        preprocess=preprocess, top=top, mixed=mixed, matrix=matrix, n_samples=n_samples,
    )  # fmt: skip
    _require_matrix_arguments(options, mean, std, device)
    needs_labels = options.mixed or options.matrix == "covariance"
    selection = DEFAULT_SELECTION
    if weights is not None or needs_labels:
        # In a mixed table, a row whose numeric values are all missing still has categorical values.
        selection = Selection(weights=weights, labels=needs_labels, keep_empty=mixed)
    source = open_source(data, selection)
    if device is not None:
        from eigenaxis.sources.device_stream import stream_through_device

        source = stream_through_device(source, device)
    model = fit_source(source, options).model
    return model if mean is None else _attach_column_statistics(model, mean, std)


def fit_source(source: Source, options: Options, excluded: Collection[Hashable] = ()) -> FitResult:
    """Fit an open source. ``excluded`` names label columns that ``mixed=True`` must not encode."""
    is_ambiguous = source.metadata.interpretation.roles and not (
        options.matrix or options.rows_confirmed
    )
    if is_ambiguous and _can_be_square(source.known_metadata):
        from eigenaxis.solvers.input_matrices import reject_symmetric_table

        reject_symmetric_table(source)
    options = options.align_scale(source.metadata.features, source.metadata.column_count)
    if source.metadata.custom_fit and not source.metadata.is_preprocessed:
        result: FitResult = source.metadata.custom_fit(source, options)
    elif options.uses_raw_rows or source.metadata.is_preprocessed:
        result = _fit_rows(source, options)
    elif options.matrix:
        result = _fit_matrix(source, options)
    elif options.mixed:
        result = _fit_mixed(source, options, excluded)
    else:
        result = _fit_preprocessed(source, options)
    if ids := source.metadata.interpretation.feature_ids:
        names = [str(name) for name in result.model.input_features or () if name in ids]
        result.model = replace(result.model, feature_ids={name: ids[name] for name in names})
    result.input_source = result.input_source or source
    return result


def _require_matrix_arguments(options: Options, mean: Any, std: Any, device: Any) -> None:
    """Raise for an argument of `fit` that would have no effect, with or without ``matrix``."""
    if std is not None and mean is None:
        raise OptionError("std= needs the columns' means too. Pass them as mean=.")
    if mean is not None and not options.matrix:
        raise OptionError(
            'mean= and std= are for matrix="covariance", and a fit of rows computes its own. '
            "Leave them out."
        )
    if options.matrix and device is not None and str(device) != "cpu":
        raise OptionError("A covariance matrix is solved on the CPU. Leave out device=.")


def _can_be_square(metadata: SourceMetadata) -> bool:
    if metadata.row_count is None:
        return (
            metadata.is_rereadable
            and 0.5 < (metadata.estimated_row_count or 0) / (metadata.column_count or 1) < 2
        )
    return metadata.row_count == metadata.column_count


def _fit_rows(source: Source, options: Options) -> FitResult:
    if options.fills_missing:
        from eigenaxis.fitting.imputation import fit_incomplete

        return fit_incomplete(source, options)
    return fit_complete(
        drop_incomplete_rows(source) if options.missing == "drop" else source, options
    )


def _fit_matrix(source: Source, options: Options) -> FitResult:
    """Fit the covariance matrix in ``source``. The model's ``n_samples`` is 0 if not specified."""
    from eigenaxis.solvers.input_matrices import CovarianceMatrix

    row_options = {
        Keyword("weights"): source.metadata.is_weighted,
        Keyword("ddof", options.ddof): options.ddof != 1,
        Keyword("missing", options.missing): options.missing in ("mean", "half-min"),
        Keyword("solver", options.solver): options.solver in ("gram", "krylov"),
    }
    for keyword, is_set in row_options.items():
        if is_set:
            raise OptionError(
                keyword, " needs rows, and a covariance matrix has none. Leave it out."
            )
    if options.n_samples is None and isinstance(options.n_components, str):
        raise OptionError(
            Keyword("n_components", options.n_components),
            " depends on how many rows the matrix came from. Pass ",
            Keyword("n_samples"),
            ", or ask for a number of components.",
        )
    matrix = CovarianceMatrix.from_source(source)
    model, solution = _solve_matrix(matrix, options, source)
    row_count = options.n_samples or 0
    certificate = replace(
        model.certificate, reason="the covariance matrix was given", note=_MATRIX_NOTE
    )
    model = replace(
        model,
        n_samples=row_count,
        weight=float(row_count),
        options=options,
        certificate=certificate,
        _has_unknown_mean=True,
    )
    return FitResult(model, solution, source)


def _attach_column_statistics(model: Model, mean: Any, std: Any) -> Model:
    """Return the model of a matrix for raw rows with these means and standard deviations."""
    from eigenaxis.solvers.input_matrices import is_correlation

    options, spread = model.options, model.centre.spread
    if is_correlation(spread**2):
        if std is None or not isinstance(options.scale, bool):
            raise OptionError(
                "A correlation matrix needs the columns' standard deviations beside mean=. "
                "Pass them as std=, and leave out scale=."
            )
        spread = align_to_columns("std", std, model.features, model.n_features).copy()
        is_valid = bool(((spread > 0) & (spread < np.inf)).all())
        require_valid_option(is_valid, "std", spread, "positive, finite numbers")
        options = replace(options, scale=True)
    elif std is not None:
        raise OptionError(
            "std= is for a correlation matrix, and this matrix has the variances on its diagonal. "
            "Leave it out. For the PCA of the correlations, pass scale=True."
        )
    means = align_to_columns("mean", mean, model.features, model.n_features).copy()
    require_valid_option(bool(np.isfinite(means).all()), "mean", means, "finite numbers")
    centre = replace(model.centre, high=means, spread=spread)
    certificate = replace(model.certificate, note="")
    return replace(
        model, centre=centre, options=options, certificate=certificate, _has_unknown_mean=False
    )


def _solve_matrix(
    matrix: CovarianceMatrix, options: Options, source: Source
) -> tuple[Model, Solution]:
    """Solve the matrix as a scatter, or by its factor if small eigenvalues miss the contract."""
    size = len(matrix.values)
    row_count, zeros = options.n_samples or size + 1, np.zeros(size)
    # The matrix is already divided by n − ddof, for whichever ddof was used to compute it.
    options = replace(options, ddof=0)
    moments = ScatterMoments(
        row_count, float(row_count), zeros, zeros, None, matrix.values * row_count, EPSILON
    )
    try:
        solution = solve_moments(moments, options, matrix.precision)
        return build_model(solution, matrix.features, source.to_device), solution
    except AccuracyError:
        factor = matrix.compute_factor() * np.sqrt(row_count)
    if len(factor) >= row_count:
        raise DataError(
            f"The matrix has rank {len(factor):,}, which {row_count:,} rows cannot give. Check ",
            Keyword("n_samples"),
            ".",
        )
    moments = replace(moments, scatter=None, rounding_error=0.0, factor=factor)
    solution = solve_moments(moments, options, matrix.precision)
    return build_model(solution, matrix.features, source.to_device), solution


def _fit_preprocessed(source: Source, options: Options) -> FitResult:
    """Fit the `Pipeline` that ``options`` specify, then fit its output."""
    from eigenaxis.preprocessing.imputation import compute_column_statistics
    from eigenaxis.preprocessing.pipeline import fit_pipeline
    from eigenaxis.preprocessing.steps import format_steps

    pipeline, source = fit_pipeline(source, options)
    options = replace(options, preprocess=format_steps(pipeline.steps))
    if pipeline.selected_columns is None:
        options = replace(options, top=None)
    elif isinstance(options.scale, tuple):
        options = replace(options, scale=np.take(options.scale, pipeline.selected_columns))  # type: ignore[arg-type]
    if options.uses_raw_rows:
        return _fit_rows(source, options)
    if pipeline.fill_values is None:
        return _fit_with_preprocessor(pipeline, source, options)

    statistics = compute_column_statistics(source)
    statistics.require_no_empty_row()
    result = _fit_with_preprocessor(pipeline, source, options, missing="error")
    if missing_count := int(statistics.missing_counts.sum()):
        note = "Missing values became half their column's minimum positive value, before any step."
        certificate = replace(result.model.certificate, imputed=missing_count, note=note)
        result.model = replace(result.model, certificate=certificate)
    return result


def _fit_with_preprocessor(
    preprocessor: Preprocessor,
    source: Source,
    options: Options,
    missing: MissingOption | None = None,
) -> FitResult:
    """Fit the preprocessed rows. ``missing`` overrides ``options.missing`` after preprocessing."""
    rows: Source = create_fitting_view(preprocessor.apply(source, options.missing))
    # Caching is cheaper than a second pass if the output is small, or much smaller than the input.
    if (
        estimate_stored_elements(rows.metadata)
        <= max(MAX_COPY_ELEMENTS, estimate_stored_elements(source.known_metadata) / 4)
        < np.inf
    ):
        rows = rows.with_cache()
    result = _fit_rows(rows, replace(options, missing=missing or options.missing))
    result.model = replace(result.model, options=options, preprocessor=preprocessor)
    result.input_source = source
    return result


def _fit_mixed(source: Source, options: Options, excluded: Collection[Hashable]) -> FitResult:
    """Fit numeric and categorical columns by FAMD, or only categorical ones by MCA."""
    from eigenaxis.preprocessing.encoding import IndicatorEncoder

    if not isinstance(options.scale, bool | MixedScale):
        raise OptionError(
            Keyword("mixed", True),
            " scales each column by its own rule. Leave out ",
            Keyword("scale"),
            ".",
        )
    if not source.metadata.is_rereadable:
        source = source.with_cache()
    encoder = IndicatorEncoder.from_source(source, options.missing, excluded)
    if not encoder.categorical_columns:
        raise OptionError(
            Keyword("mixed", True),
            " needs a categorical column, and there is none to fit. For the PCA of standardised "
            "numbers, pass ",
            Keyword("scale", True),
            " instead. To fit numeric codes as categories, convert them to text, or name their "
            "columns in an analysis with ",
            Keyword("categorical"),
            ".",
        )
    result = _fit_with_preprocessor(encoder, source, replace(options, scale=encoder.scale))
    if options.n_components is None and result.model.n_components > encoder.max_rank:
        result.model = replace(
            result.model.truncate(encoder.max_rank), options=result.model.options
        )
    return result
