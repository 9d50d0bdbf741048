"""The fit of a source without missing values, on which every other fit is built, and its result."""

from dataclasses import dataclass, replace
from typing import Any

from eigenaxis.backends.namespace import get_device, get_namespace, use_device
from eigenaxis.model import Model
from eigenaxis.model.postprocess import build_model, compute_fit_scores
from eigenaxis.preprocessing import Preprocessor
from eigenaxis.solvers import solve
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.problem import Solution
from eigenaxis.solvers.spectrum import Spectrum
from eigenaxis.sources.base import Source


@dataclass(slots=True)
class FitResult:
    """A model, with the intermediate results of its fit."""

    model: Model
    solution: Solution
    source: Source
    """The fitted rows: preprocessed, and with missing values dropped or imputed."""
    input_source: Source | None = None
    """The input rows, before preprocessing and imputation."""
    notes: tuple[str, ...] = ()
    """Notes about the fit that must be displayed with the result."""

    def compute_scores(self) -> Any:
        """Return `Model.transform` of the input rows, in the input's container type."""
        model, source = self.model, self.input_source or self.source
        if not source.is_materialized:
            return model.transform(source)
        # The Gram route already has the scores, as UΣ, if it fitted exactly these rows.
        if self.source is self.input_source and source.metadata.tracked_tensor is None:
            with use_device(source.metadata.device):
                if (scores := compute_fit_scores(self.solution, model)) is not None:
                    xp = get_namespace(scores)
                    projection = model._get_projection(get_device(scores))
                    dtype = getattr(xp, source.metadata.precision.name)
                    scores = xp.astype(projection.apply_whitening(scores), dtype, copy=False)
                    return source.wrap_result(scores, model.score_names)
        return model.transform(source if source.plain_array is None else source.plain_array)

    @property
    def spectrum(self) -> Spectrum:
        """All the eigenvalues that the route computed, in units of ``scaling.unit``²."""
        return self.solution.problem.build_spectrum(self.solution.eigenvalues)


def fit_complete(
    source: Source,
    options: Options,
    previous: Solution | None = None,
    preprocessor: Preprocessor | None = None,
) -> FitResult:
    """Fit a source without missing values. If it has one, the error gives its location.

    ``previous`` is as for `solve`. ``preprocessor`` is the one that produced the rows, and its
    fixed centre, if it has one, becomes the model's.
    """
    if preprocessor and (fixed_centre := preprocessor.fixed_centre) is not None:
        result = fit_complete(*preprocessor.subtract_fixed_centre(source, options))
        centre = replace(result.model.centre, high=fixed_centre)
        model = replace(result.model, centre=centre, options=options)
        return FitResult(model, result.solution, source)
    solution = solve(source, options, previous=previous)
    model = build_model(solution, source.metadata.features, source.to_device)
    return FitResult(model, solution, source)
