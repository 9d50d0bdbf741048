"""Checks of a model against data: independent verification, and detection of uncentred rows."""

from dataclasses import replace
from functools import partial
from operator import add, methodcaller

import numpy as np

from eigenaxis.backends import jit
from eigenaxis.backends.block import Array, Block
from eigenaxis.errors import DataError
from eigenaxis.linalg.contract import Contract
from eigenaxis.linalg.operator import estimate_orthogonality_error
from eigenaxis.model.certificate import Certificate, list_failed_checks
from eigenaxis.model.postprocess import build_certificate, finalize_eigenpairs
from eigenaxis.model.state import ModelState
from eigenaxis.preprocessing import preprocess_source
from eigenaxis.solvers import solve
from eigenaxis.solvers.input_matrices import is_correlation
from eigenaxis.solvers.scaling import Centre
from eigenaxis.sources.base import FLOAT32, Source
from eigenaxis.sources.views import drop_incomplete_rows

# Rows sampled per block. More take longer, and barely improve the estimate of a median.
_SAMPLE_SIZE = 1000

# From this many rows, one distant column, no negative value or a small spread is conclusive.
_MIN_ROW_COUNT = 30

# In standard deviations. A rare subgroup or a faulty sensor can be several from 0, and the means of
# large groups are a small fraction of one.
_MAX_DISTANCE, _MIN_SPREAD = 20, 0.05


def verify_model(model: ModelState, source: Source) -> Certificate:
    """Return a new certificate for ``model``, computed without the JIT kernels that a fit uses.

    A small residual shows only that the components are eigenvectors. To show that they are the
    leading ones, the largest eigenvalues are recomputed with a seed that no fit uses.
    """
    with jit.disable():
        if source.metadata.read_seconds:  # blocks may come from another process or from a cache
            source = source.transform_blocks(methodcaller("to_fallback"))
        if model.options.missing == "drop":
            source = drop_incomplete_rows(source)
        elif model.options.fills_missing:
            source = source.transform_blocks(model._projection.impute_block)
        if model.preprocessor and (fixed_centre := model.preprocessor.fixed_centre) is not None:
            source, options = model.preprocessor.subtract_fixed_centre(source, model.options)
            centre = replace(model.centre, high=model.centre.high - fixed_centre)
            model = replace(model, options=options, centre=centre)
        return _verify_eigenpairs(model, source)


def _verify_eigenpairs(model: ModelState, source: Source) -> Certificate:
    options = replace(model.options, n_components=model.n_components, solver="auto")
    if source.metadata.is_weighted and options.ddof and model.weight:
        # A fit may have rescaled survey weights to their effective n. Only their ratios matter
        # here, so the divisor is the same fraction of the total weight as it was in the fit.
        weight = source.reduce(_sum_weights, add)
        options = replace(options, ddof=options.ddof * weight / model.weight)
    solution = solve(source, options, seed=1)
    scaling, max_eigenvalue = solution.problem.scaling, solution.eigenpairs.max_eigenvalue
    is_float32 = FLOAT32 in (model.precision, source.metadata.precision)
    contract = Contract.create_for_data(FLOAT32 if is_float32 else model.precision, options.tol)

    basis, initial_passes = model._projection.basis, solution.covariance.pass_count
    product = solution.covariance.apply(basis) if basis.size else basis
    solution.passes += solution.covariance.pass_count - initial_passes
    reference = finalize_eigenpairs(solution)
    with np.errstate(over="ignore", invalid="ignore"):
        claimed = (model.deviations / scaling.unit) ** 2
        if np.isnan(claimed).any():  # supplied components have no variances: check only the order
            distance = np.abs(np.vecdot(basis.T, product.T) - reference.eigenvalues)
            distance = np.maximum(
                distance - contract.compute_residual_limits(0 * distance, max_eigenvalue), 0
            )
            claimed = reference.eigenvalues
        else:
            distance = np.abs(claimed - reference.eigenvalues)
        residuals = np.linalg.norm(product - basis * claimed, axis=0)
        errors = reference.errors + distance
        orthogonality = estimate_orthogonality_error(model.directions, 0.0)
        failures = list_failed_checks(
            contract,
            claimed,
            errors,
            residuals,
            orthogonality,
            max_eigenvalue,
            reference.null_thresholds,
        )
        failures += _list_column_failures(model, scaling.centre, contract)
        eigenpairs = reference._replace(eigenvalues=claimed, errors=errors, residuals=residuals)
        return build_certificate(solution, eigenpairs, orthogonality, tuple(failures))


def _sum_weights(block: Block) -> float:
    return float(block.shape[0] if block.weights is None else block.weights.sum())


def _list_column_failures(model: ModelState, measured: Centre, contract: Contract) -> list[str]:
    """Check the mean, and the scale if there is one, to the contract's relative accuracy."""
    claimed, tolerance = model.centre, contract.residual_tolerance * measured.spread
    distance = np.abs((claimed.high - measured.high) + (claimed.low - measured.low))
    checks = {"mean": distance <= tolerance + 4 * contract.epsilon * np.abs(measured.high)}
    if model.options.scale:
        checks["scale"] = (np.abs(claimed.spread - measured.spread) <= tolerance) | (
            measured.spread == 0
        )
    names = model.column_names
    return [
        f"the {statistic} of column {names[int(passed.argmin())]!r} is not the data's"
        for statistic, passed in checks.items()
        if not passed.all()
    ]


def check_standardized(model: ModelState, source: Source) -> Source:
    """Apply `require_standardized` to the first block now, or else to each block when read."""
    metadata, check = source.metadata, partial(_check_block, model)
    if not (metadata.is_rereadable and metadata.can_materialize):
        return preprocess_source(
            source, check, metadata.features, metadata.column_count, metadata.density
        )
    next(source.map(check), None)
    return source


def _check_block(model: ModelState, block: Block) -> Block:
    if row_count := block.shape[0]:
        sample = block.take_rows(np.arange(0, row_count, -(-row_count // _SAMPLE_SIZE)))
        values = sample.shift_and_scale(
            None if sample.integer_offset is None else -sample.integer_offset
        )
        require_standardized(model, sample.to_host(values))
    return block


def require_standardized(model: ModelState, values: Array) -> None:
    """Raise `DataError` if the rows of ``values`` are evidently not centred and scaled."""
    if evidence := _find_evidence(model, values):
        action, arguments = "Subtract each column's mean", "mean="
        if is_correlation(model.centre.spread**2):
            action, arguments = f"{action} and divide by its standard deviation", "mean= and std="
        raise DataError(
            f"The model was fitted on a matrix without the columns' means, and these rows seem to "
            f"be raw: {evidence}. {action} first, or pass {arguments} to eigenaxis.fit."
        )


def _find_evidence(model: ModelState, values: Array) -> str | None:
    """Return why rows cannot have mean 0 and the model's standard deviations, or None."""
    spread, row_count = model.centre.spread, len(values)
    z_scores = values / np.where(spread > 0, spread, np.nan)
    distances = np.abs(z_scores)
    if not (max_distance := np.fmax.reduce(distances, axis=None, initial=0)):
        return None
    has_many_rows, has_negative = row_count >= _MIN_ROW_COUNT, (z_scores < 0).any()

    # By Chebyshev's inequality the median |z| is at most √2. The rest allows for a small sample.
    limit = _MAX_DISTANCE if has_negative else 2 + 6 / row_count**0.5
    if max_distance > limit:
        is_far = 2 * (distances > limit).sum(axis=0) > (distances >= 0).sum(axis=0)
        if is_far.mean() >= 0.25 or (has_many_rows and is_far.any()):
            index = int(is_far.argmax())
            name, median = model.column_names[index], np.nanmedian(distances[:, index])
            return f'column "{name}" is typically {median:.3g} standard deviations from 0'
    if has_many_rows and not has_negative:
        return "no value is negative"
    if has_many_rows and (root_mean_square := np.nanmean(distances**2) ** 0.5) < _MIN_SPREAD:
        return f"their root mean square is {root_mean_square:.2g} standard deviations"
    return None
