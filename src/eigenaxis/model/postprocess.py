"""Conversion of a solution to a model. Null directions, signs and precision are fixed only here."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from eigenaxis.backends import create_block
from eigenaxis.backends.block import EPSILON, Array, Block, Names, NativeArray
from eigenaxis.backends.namespace import (
    create_zeros,
    get_device,
    get_namespace,
    move_like,
    to_host,
    use_device,
)
from eigenaxis.backends.products import matmul, orthonormalize
from eigenaxis.errors import AccuracyError, Keyword
from eigenaxis.linalg.contract import NULL_EPSILONS, Contract
from eigenaxis.linalg.operator import estimate_orthogonality_error
from eigenaxis.model import Model
from eigenaxis.model.certificate import Certificate, list_failed_checks
from eigenaxis.runtime import threads
from eigenaxis.runtime.threads import run_partitioned
from eigenaxis.solvers.moments import ScatterMoments, compute_moments
from eigenaxis.solvers.problem import Solution
from eigenaxis.sources.base import Source

# Elements per chunk of sign normalization, so that a chunk stays in cache.
_SIGN_CHUNK_ELEMENTS = 1 << 16


class FinalEigenpairs(NamedTuple):
    """All the requested eigenpairs, including null ones, in solver units."""

    eigenvalues: Array
    errors: Array
    residuals: Array
    directions: NativeArray
    null_thresholds: Array | None
    """The variance up to which each direction is null, if any is."""


def build_model(
    solution: Solution, features: Names | None, to_device: Callable[[Array], Any] | None = None
) -> Model:
    """Return the certified model of ``solution``, or raise if it violates the accuracy contract."""
    problem = solution.problem
    options, scaling, precision = problem.options, problem.scaling, problem.precision
    with (
        threads.limit_blas_for_columns(len(scaling.factors)),
        use_device(get_device(solution.eigenpairs.vectors)),
    ):
        eigenpairs = finalize_eigenpairs(solution)
        directions, signs = _copy_with_signs(eigenpairs.directions, precision)
        orthogonality = estimate_orthogonality_error(
            directions, problem.contract.orthogonality_tolerance
        )
        if solution.left_vectors is not None:
            left_vectors = solution.left_vectors = solution.left_vectors[:, : len(signs)]
            left_vectors *= move_like(signs[: left_vectors.shape[1]], left_vectors)

    eigenvalues, errors = eigenpairs.eigenvalues, eigenpairs.errors
    failures = list_failed_checks(
        Contract.create_for_data(precision, options.tol),
        eigenvalues,
        errors,
        eigenpairs.residuals,
        orthogonality,
        solution.eigenpairs.max_eigenvalue,
        eigenpairs.null_thresholds,
    )
    total = float(scaling.diagonal.sum())
    remainder = total - float(eigenvalues.sum())
    tolerance = float(errors.sum()) + 64 * EPSILON * total
    if remainder < -tolerance or (
        len(eigenvalues) >= scaling.max_rank
        and remainder > tolerance + scaling.rounding_error * total
    ):
        failures.append("the explained and residual variances do not sum to the total")
    if failures:
        raise AccuracyError(
            f"The result of the {solution.solver} route violates the accuracy contract: "
            f"{'; '.join(failures)}. Ask for fewer components, or loosen the contract with ",
            Keyword("tol"),
            ".",
        )
    return Model(
        directions,
        np.sqrt(eigenvalues) * scaling.unit,
        math.sqrt(total) * scaling.unit,
        scaling.centre,
        scaling.row_count,
        scaling.weight,
        options,
        features,
        build_certificate(solution, eigenpairs, orthogonality, ()),
        to_device,
    )


def compute_fit_scores(solution: Solution, model: Model) -> NativeArray | None:
    """Return the unwhitened scores of the fitted rows as UΣ, if the fit has U accurately enough.

    They differ from the projection of the rows by each eigenpair's relative residual.
    """
    left_vectors, pairs = solution.left_vectors, solution.eigenpairs
    if left_vectors is None or not left_vectors.shape[1]:
        return None
    component_count = left_vectors.shape[1]
    contract, eigenvalues = solution.problem.contract, pairs.values[:component_count]
    errors = np.maximum(pairs.residuals, pairs.errors)[:component_count]
    tolerances = np.minimum(
        contract.variance_tolerance * np.sqrt(eigenvalues * pairs.max_eigenvalue),
        contract.residual_tolerance * eigenvalues,
    )
    if not (errors <= tolerances).all():
        return None
    divisor = model.weight - model.options.ddof
    singular_values = model.deviations[:component_count] * math.sqrt(divisor)
    scores = create_zeros((len(left_vectors), model.n_components), get_device(left_vectors))
    scores[:, :component_count] = left_vectors * move_like(singular_values, left_vectors)
    return scores


def finalize_eigenpairs(solution: Solution) -> FinalEigenpairs:
    """Set the null variances to zero, and add the null directions that the route omitted."""
    problem, pairs = solution.problem, solution.eigenpairs
    component_count = len(pairs) if problem.component_count is None else problem.component_count
    contract, max_eigenvalue = problem.contract, pairs.max_eigenvalue
    eigenvalues, residuals = pairs.values[:component_count], pairs.residuals[:component_count]
    directions = pairs.vectors[:, :component_count].T
    # Rounding in the columns' scales, and in the result itself, is relative to each variance.
    relative_error = 2 * contract.epsilon
    if problem.options.scale:
        relative_error += min(2 * problem.scaling.rounding_error, contract.variance_tolerance / 4)
    errors = pairs.errors[:component_count] + relative_error * np.abs(eigenvalues)

    null_ratio = (NULL_EPSILONS * contract.epsilon) ** 2
    min_threshold = contract.compute_null_threshold(max_eigenvalue)
    max_threshold = max(min_threshold, null_ratio * max_eigenvalue)  # no column variance exceeds λ₁
    if component_count == len(eigenvalues) and (
        not component_count or eigenvalues[-1] > max_threshold
    ):
        return FinalEigenpairs(eigenvalues, errors, residuals, directions, None)

    # A direction w is null if its variance is at most null_ratio · Σ wⱼ²·var(xⱼ).
    thresholds = np.full(component_count, min_threshold)
    candidates = np.flatnonzero(eigenvalues <= max_threshold)
    diagonal = move_like(problem.scaling.diagonal, directions)
    column_variances = to_host(directions[candidates] ** 2 @ diagonal)
    thresholds[candidates] = np.maximum(null_ratio * column_variances, min_threshold)
    # A null direction that precedes a non-null one keeps its variance, to preserve the order.
    nonnull_indices = np.flatnonzero(eigenvalues > thresholds[: len(eigenvalues)])
    nonnull_count = int(nonnull_indices.max(initial=-1)) + 1
    thresholds[:nonnull_count] = min_threshold
    errors[nonnull_count:] += np.maximum(eigenvalues[nonnull_count:], 0.0)
    # Unresolved directions are arbitrary. Deriving them from the others makes all routes agree.
    resolved_count = int((eigenvalues > min_threshold).sum())
    if extra_count := component_count - resolved_count:
        is_constant = problem.scaling.factors == 0
        directions = _complete_basis(directions[:resolved_count], extra_count, is_constant)
    padding_count = component_count - len(eigenvalues)
    return FinalEigenpairs(
        np.append(eigenvalues[:nonnull_count], np.zeros(component_count - nonnull_count)),
        np.append(errors, np.full(padding_count, min_threshold)),
        np.append(residuals, np.full(padding_count, min_threshold + 4 * EPSILON * max_eigenvalue)),
        directions,
        thresholds,
    )


def build_certificate(
    solution: Solution, eigenpairs: FinalEigenpairs, orthogonality: float, failures: tuple[str, ...]
) -> Certificate:
    """Return the certificate of ``eigenpairs``, with the errors converted to the data's units."""
    eigenvalues, max_eigenvalue = eigenpairs.eigenvalues, solution.eigenpairs.max_eigenvalue
    errors, note = _to_data_units(eigenpairs.errors, eigenvalues, solution.problem.scaling.unit)
    reason = solution.reason
    if solution.refinement:
        reason += f"; for the small variances the fit {', and '.join(solution.refinement)}"
    return Certificate(
        solution.solver,
        reason,
        solution.passes,
        eigenpairs.residuals / np.where(eigenvalues > 0, eigenvalues, max_eigenvalue),
        errors,
        orthogonality,
        failures,
        note=note,
        arithmetic=str(solution.arithmetic),
        method=solution.method,
    )


def _to_data_units(errors: Array, eigenvalues: Array, unit: float) -> tuple[Array, str]:
    """Return the errors of the variances, and a note if float64 cannot hold the variances."""
    if 1e-100 < unit < 1e100:
        return errors * (unit * unit), ""
    with np.errstate(over="ignore"):
        variances, errors = eigenvalues * unit * unit, errors * unit * unit
    limits = np.finfo(np.float64)
    errors = np.where(np.isinf(variances), np.inf, errors + limits.smallest_subnormal)
    is_out_of_range = np.isinf(variances) | ((variances < limits.tiny) & (eigenvalues > 0))
    note = "Some variances are outside the range of float64. Use model.deviations instead."
    return errors, note if is_out_of_range.any() else ""


def normalize_signs(rows: Array, precision: np.dtype[Any]) -> Array:
    """Make each row's entry of largest magnitude positive: the first, if several nearly tie."""
    return _copy_with_signs(rows, precision)[0]


def _copy_with_signs(
    rows: NativeArray, precision: np.dtype[Any]
) -> tuple[NativeArray, NativeArray]:
    """Return the result of `normalize_signs` as a new array, and the sign applied to each row."""
    if device := get_device(rows):
        result = device.allocate(rows.shape, getattr(device.xp, precision.name))
        result[...] = rows
        return result, _normalize_signs_inplace(result)
    chunk_rows = max(_SIGN_CHUNK_ELEMENTS // max(rows.shape[1], 1), 8)
    if len(rows) <= chunk_rows:
        result = np.array(rows, precision, order="C")
        return result, _normalize_signs_inplace(result)
    result, signs = np.empty(rows.shape, precision), np.empty(len(rows), precision)

    def process_partition(partition: slice) -> None:
        for start in range(partition.start, partition.stop, chunk_rows):
            chunk = slice(start, min(start + chunk_rows, partition.stop))
            result[chunk] = rows[chunk]
            signs[chunk] = _normalize_signs_inplace(result[chunk])

    run_partitioned(process_partition, len(rows), 64 * rows.size)
    return result, signs


def _normalize_signs_inplace(rows: NativeArray) -> NativeArray:
    """Apply `normalize_signs` in place, and return the sign applied to each row."""
    xp, magnitudes, tolerance = get_namespace(rows), abs(rows), 1e-5 if rows.itemsize == 4 else 1e-7
    is_tied = magnitudes >= xp.max(magnitudes, axis=1, keepdims=True) * (1 - tolerance)
    pivots = is_tied.view(xp.uint8).argmax(1)  # PyTorch has no argmax of booleans
    signs = xp.sign(rows[move_like(np.arange(len(rows)), rows), pivots])
    rows *= signs[:, None]
    return signs


def _complete_basis(rows: NativeArray, extra_count: int, is_constant: Array) -> NativeArray:
    """Append ``extra_count`` orthonormal rows: random ones, then the axes of constant columns."""
    constant_columns = np.flatnonzero(is_constant)[:extra_count]
    extra_rows = create_zeros((extra_count, len(is_constant)), get_device(rows))
    extra_rows[np.arange(extra_count - len(constant_columns), extra_count), constant_columns] = 1.0
    random_vectors = np.random.default_rng(0).standard_normal(
        (len(is_constant), extra_count - len(constant_columns))
    )
    random_vectors[is_constant] = 0.0
    random_vectors = move_like(random_vectors, rows)
    for _ in range(2 if random_vectors.shape[1] else 0):
        random_vectors = orthonormalize(
            random_vectors - matmul(rows.T, matmul(rows, random_vectors))
        )
    extra_rows[: extra_count - len(constant_columns)] = random_vectors.T
    return get_namespace(rows).concat([rows, extra_rows])


def compute_centred_variances(model: Model, source: Source) -> tuple[Array, Array]:
    """Return the variances of an uncentred model's scores, and their ratios to the total.

    The model's own variances are mean squares. Both use the divisor n.
    """
    column_summary = source.reduce(partial(compute_moments, full=False), ScatterMoments.merge)
    basis, mean_squares = model.directions.T.astype(np.float64), model.deviations**2
    variances = mean_squares - (column_summary.mean @ basis) ** 2
    # Where the mean dominates a score, the subtraction cancels, so compute the scores directly.
    cancelled = np.flatnonzero(variances < mean_squares / 2)
    if cancelled.size:
        summarize_block = partial(_summarize_scores, np.ascontiguousarray(basis[:, cancelled]))
        variances[cancelled] = _compute_column_variances(
            source.reduce(summarize_block, ScatterMoments.merge)
        )
    return variances, variances / (_compute_column_variances(column_summary).sum() or np.inf)


def _summarize_scores(basis: Array, block: Block) -> ScatterMoments:
    origin = None if block.integer_offset is None else -block.integer_offset
    return compute_moments(create_block(block.project(origin, basis, None)), full=False)


def _compute_column_variances(summary: ScatterMoments) -> Array:
    return summary.rescale(None).sums_of_squares / summary.weight
