"""Leading eigenpairs of a symmetric operator, to a stated accuracy.

`compute_leading_eigenpairs` is the entry point. It runs the `DirectSolver` defined here or a solver
from `lanczos` or `subspace`, and passes any pairs that miss the `Contract` to `refine`. It sees
only an `Operator`, so a new analysis method needs a new operator and no new solver.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from eigenaxis.backends.block import Array, NativeArray
from eigenaxis.backends.dispatch import get_throughput
from eigenaxis.backends.namespace import (
    copy_array,
    create_zeros,
    decompose_symmetric,
    get_device,
    get_namespace,
    move_like,
    use_device,
)
from eigenaxis.errors import AccuracyError
from eigenaxis.linalg.contract import Contract, Eigenpairs
from eigenaxis.linalg.lanczos import LanczosSolver, StalledError
from eigenaxis.linalg.method import (
    LANCZOS,
    SUBSPACE,
    TRIDIAGONAL,
    Method,
    choose_direct_method,
    choose_matrix_method,
    plan_lanczos,
)
from eigenaxis.linalg.operator import (
    ExplicitOperator,
    FactoredOperator,
    Operator,
    estimate_residual_norms,
)
from eigenaxis.linalg.refine import THIN_BLOCK_SIZE, Refinement, is_isolated
from eigenaxis.linalg.subspace import SubspaceIteration
from eigenaxis.runtime import threads

# Sort the diagonal in descending order if max/min exceeds this ratio. Householder reduction then
# tends to give each eigenvalue a small relative error, so fewer need refinement.
_GRADED_DIAGONAL_RATIO = 1e3

# Up to this size, refinement takes less time than inspecting the diagonal.
_MAX_UNSORTED_SIZE = 8


class DirectSolver:
    """A factorisation of an explicit matrix, which yields any number of leading eigenpairs."""

    def __init__(self, operator: ExplicitOperator, method: Method) -> None:
        self.operator, self.permutation = operator, _choose_permutation(operator)
        matrix = operator.matrix
        if self.permutation is not None:
            xp, self.permutation = get_namespace(matrix), move_like(self.permutation, matrix)
            matrix = xp.take(operator.row_major_matrix, self.permutation, axis=0)
            matrix = xp.take(matrix, self.permutation, axis=1)
        self.size = len(matrix)
        if method.name == TRIDIAGONAL:
            from eigenaxis.linalg.tridiagonal import TridiagonalForm

            self.factorization: TridiagonalForm | _FullDecomposition = TridiagonalForm(
                matrix, method.in_float32
            )
        else:
            if operator.decomposition is None:
                with threads.configure_blas_for_work(self.size**3):
                    operator.decomposition = decompose_symmetric(matrix, get_device(matrix))
            self.factorization = _FullDecomposition(*operator.decomposition)

    @property
    def spectrum(self) -> Array:
        """All eigenvalues, in descending order."""
        return self.factorization.values

    def compute_leading(self, count: int) -> Eigenpairs:
        """Return the leading ``count`` pairs. Their errors include the matrix's rounding error."""
        count = min(count, self.size)
        values, vectors, min_eigenvalue = self.factorization.compute_leading(count)
        if self.permutation is not None:
            permuted_vectors = vectors
            vectors = create_zeros((self.operator.size, count), self.operator.device)
            vectors[self.permutation] = permuted_vectors
        residuals = estimate_residual_norms(self.operator, values[:count], vectors.T)
        next_eigenvalue = values[count] + 2 * residuals[-1] if count < self.size else -math.inf
        pairs = Eigenpairs(
            values[:count], vectors, residuals, 2 * residuals, next_eigenvalue, -min_eigenvalue
        )
        return pairs.with_matrix_error(self.operator.estimate_error_norm(pairs.max_eigenvalue))


def _choose_permutation(operator: ExplicitOperator) -> Array | None:
    """Return indices that drop zero rows and sort a graded diagonal, or None for the identity."""
    varying_indices = operator.varying_indices
    if operator.size <= _MAX_UNSORTED_SIZE:
        return varying_indices
    diagonal = operator.diagonal if varying_indices is None else operator.diagonal[varying_indices]
    if diagonal.max() <= _GRADED_DIAGONAL_RATIO * diagonal.min():
        return varying_indices
    order = np.argsort(-diagonal, kind="stable")
    return order if varying_indices is None else varying_indices[order]


class _FullDecomposition(NamedTuple):
    """The full eigendecomposition, by divide and conquer in LAPACK or cuSOLVER."""

    values: Array
    vectors: NativeArray

    def compute_leading(self, count: int) -> tuple[Array, NativeArray, float]:
        """Return all eigenvalues, the leading ``count`` eigenvectors, and the lowest eigenvalue."""
        return self.values, copy_array(self.vectors[:, :count]), float(self.values[-1])


type Eigensolver = DirectSolver | LanczosSolver | SubspaceIteration


class CountRule(NamedTuple):
    """A rule that selects the number of eigenpairs from the eigenvalues."""

    initial_count: int
    """Number of eigenvalues to compute before the rule is first applied."""
    choose_count: Callable[[Array], int]
    """Maps leading eigenvalues to a count. A count above their number requests that many values."""
    max_count: int
    """Upper bound on the number of nonzero eigenvalues."""
    tail_index: int = 0
    """Index of the smallest unselected eigenvalue that the rule needs to a few digits."""
    accepts_estimates: bool = False
    """Whether unselected eigenvalues may be underestimated by about 1%."""


@dataclass(slots=True, kw_only=True)
class EigenSolution(Eigenpairs):
    """Eigenpairs that meet their contract, and a record of how they were computed."""

    spectrum: Array
    """The leading eigenvalues that the solver computed, which may outnumber the pairs."""
    method: str
    refinement: tuple[str, ...] = ()
    """Descriptions of the refinement steps that were applied, for the certificate."""


def compute_leading_eigenpairs(
    operator: Operator,
    count: int | CountRule,
    contract: Contract,
    method: Method | None = None,
    seed: int = 0,
    start: Array | None = None,
) -> EigenSolution:
    """Return the algebraically largest eigenvalues of an operator, with their vectors and errors.

    Parameters
    ----------
    count
        The number of eigenpairs, or a rule that selects it.
    contract
        `Contract.create_for_data` for a covariance matrix, otherwise `Contract.create_for_matrix`.
    method
        Defaults to the cheapest for the size, assuming that a product costs as much as a dense one.
    seed
        Seed for the random start vectors of an iterative solver.
    start
        Orthonormal start block for Lanczos, such as the eigenvectors of a nearby operator.

    Raises
    ------
    AccuracyError
        If the contract cannot be met.
    """
    initial_count = count.initial_count if isinstance(count, CountRule) else count
    with threads.limit_blas_for_columns(operator.size), use_device(operator.device):
        method = method or _choose_default_method(operator, initial_count)
        if not isinstance(operator, ExplicitOperator):
            # The safety factor makes the eigenvectors more stable, for one or two more products.
            lanczos = LanczosSolver(operator, contract.with_safety_factor(4), method, seed, start)
            return _solve(lanczos, count, contract, method)
        if operator.device and not method.on_device:
            operator = operator.to_host()
        method_prefix = ""
        if method.name in (LANCZOS, SUBSPACE) or method.in_float32:
            # If the fast method fails, fall back to a float64 factorisation of the matrix.
            with contextlib.suppress(AccuracyError):
                solver = _create_fast_solver(operator, contract, method, seed, start)
                return _solve(solver, count, contract, method)
            method_prefix = f"{_describe_method(method)}, then "
            direct_method = _choose_factorization(operator, initial_count)
            method = direct_method._replace(max_projected_count=method.max_projected_count)
            if operator.device and not method.on_device:
                operator = operator.to_host()
        solution = _solve(DirectSolver(operator, method), count, contract, method)
        solution.method = method_prefix + solution.method
        return solution


def _create_fast_solver(
    operator: ExplicitOperator, contract: Contract, method: Method, seed: int, start: Array | None
) -> Eigensolver:
    """Create a solver that is faster than a float64 factorisation but may raise `AccuracyError`."""
    if method.in_float32:
        return DirectSolver(operator, method)
    if method.name == SUBSPACE and operator.device:
        return SubspaceIteration(operator, contract.with_safety_factor(16), method, seed)
    return LanczosSolver(operator, contract.with_safety_factor(16), method, seed, start)


def _choose_factorization(operator: ExplicitOperator, count: int) -> Method:
    """Return the cheapest float64 direct method, on the operator's device or on the host."""
    if operator.device:
        from eigenaxis.linalg.device_costs import choose_device_direct_method, measure_rates

        method = choose_device_direct_method(operator.size, count, measure_rates(operator.device))
        if method.on_device:
            return method
    return choose_direct_method(operator.size, count, get_throughput(operator.size**2))


def _choose_default_method(operator: Operator, count: int) -> Method:
    """Return the cheapest method from the operator's size alone, for a caller without a plan."""
    if operator.device:
        from eigenaxis.linalg.device_costs import choose_device_matrix_method, measure_rates

        return choose_device_matrix_method(operator.size, count, measure_rates(operator.device))
    size, throughput = operator.size, get_throughput(operator.size**2)
    if isinstance(operator, ExplicitOperator):
        return choose_matrix_method(size, count, throughput)
    block_size = 8 if count <= 64 else 16
    product_seconds = throughput.estimate_dense_product_time(size * size, block_size)
    return plan_lanczos(size, count, block_size, product_seconds, throughput)


def _describe_method(method: Method) -> str:
    return f"{method.name} in float32" if method.in_float32 else method.name


def _solve(
    solver: Eigensolver, count: int | CountRule, contract: Contract, method: Method
) -> EigenSolution:
    """Resolve ``count`` if it is a rule, and compute that many eigenpairs to the contract."""
    refinement_steps: set[str] = set()
    compute_pairs = partial(_compute_accurate_pairs, solver, contract, method, refinement_steps)
    if not isinstance(count, CountRule):
        pairs = compute_pairs(count)
        spectrum = pairs.values
    elif isinstance(solver, DirectSolver) and not _is_tail_unresolved(solver, count):
        spectrum = solver.spectrum
        pairs = compute_pairs(count.choose_count(spectrum))
    elif isinstance(solver, LanczosSolver) and (
        result := _apply_rule_to_estimates(solver, count, compute_pairs)
    ):
        pairs, spectrum = result
    else:
        pairs = compute_pairs(
            count.max_count if isinstance(solver, DirectSolver) else count.initial_count
        )
        while (selected_count := count.choose_count(pairs.values)) > len(pairs):
            pairs = compute_pairs(selected_count)
        spectrum, pairs = pairs.values, pairs.truncate(selected_count)
    return EigenSolution(
        pairs.values,
        pairs.vectors,
        pairs.residuals,
        pairs.errors,
        pairs.next_eigenvalue,
        pairs.norm,
        spectrum=spectrum,
        method=_describe_method(method),
        refinement=tuple(sorted(refinement_steps)),
    )


def _apply_rule_to_estimates(
    solver: LanczosSolver, rule: CountRule, compute_pairs: Callable[[int], Eigenpairs]
) -> tuple[Eigenpairs, Array] | None:
    """Apply ``rule`` to eigenvalue estimates, and converge only the pairs that it selects.

    Return those pairs and the known spectrum. Return None if the rule does not accept estimates,
    or needs eigenvalues below 100 times the operator's rounding error.
    """
    estimate_count, pairs = rule.initial_count, None
    while rule.accepts_estimates:
        values = solver.estimate_eigenvalues(estimate_count)
        if values[-1] < 100 * solver.operator.estimate_error_norm(values[0]):
            break
        if pairs is not None:
            values = -np.sort(-np.concatenate([pairs.values, values[len(pairs) :]]))
        selected_count = rule.choose_count(values)
        if selected_count > estimate_count:
            estimate_count = selected_count
        elif pairs is None or selected_count > len(pairs):
            pairs = compute_pairs(selected_count)  # improves the estimates, so reapply the rule
        else:
            return pairs.truncate(selected_count), values if rule.tail_index else pairs.values
    return None


def _is_tail_unresolved(solver: DirectSolver, rule: CountRule) -> bool:
    """Return whether ``rule`` needs an eigenvalue below 100 times the matrix's rounding error."""
    values = solver.spectrum
    return bool(values[rule.tail_index] < 100 * solver.operator.estimate_error_norm(values[0]))


def _compute_accurate_pairs(
    solver: Eigensolver, contract: Contract, method: Method, refinement_steps: set[str], count: int
) -> Eigenpairs:
    """Return the leading ``count`` pairs to the contract. Refinement steps are added to the set."""
    pairs = solver.compute_leading(count)
    count = len(pairs)
    if contract.count_converged(pairs) == count:
        return pairs
    operator = solver.operator
    explicit_operator = operator if isinstance(operator, ExplicitOperator) else None
    factored_operator = operator if isinstance(operator, FactoredOperator) else None
    exact_operator = explicit_operator.exact_operator if explicit_operator else factored_operator
    if explicit_operator:
        pairs = _extend_to_cluster(solver, pairs)
    max_projected_count = 0 if method.in_float32 else method.max_projected_count
    extend = partial(_extend_until_isolated, solver, contract, count)
    return Refinement(
        contract, explicit_operator, exact_operator, extend, max_projected_count, refinement_steps
    ).refine_to_contract(pairs, count)


def _extend_to_cluster(solver: Eigensolver, pairs: Eigenpairs) -> Eigenpairs:
    """Add the eigenpairs whose error intervals overlap that of the last pair."""
    lower_bound = pairs.values[-1] - pairs.errors[-1]
    if pairs.next_eigenvalue < lower_bound:
        return pairs
    if isinstance(solver, DirectSolver):
        cluster_end = int((solver.spectrum + pairs.errors[-1] >= lower_bound).sum())
        return solver.compute_leading(max(cluster_end, len(pairs)))
    return solver.compute_leading(len(pairs) + solver.method.block_size)


def _extend_until_isolated(
    solver: Eigensolver,
    contract: Contract,
    count: int,
    pairs: Eigenpairs,
    converged_count: int,
    coupling_divisor: float,
) -> Eigenpairs:
    """Compute more pairs until the first ``count`` satisfy `is_isolated`, as projection requires.

    Raise `StalledError` if that needs more pairs from an iterative solver on an explicit matrix.
    """
    # A few more directions cost little, and make the eigenvectors more accurate.
    if solver.operator.size - converged_count <= THIN_BLOCK_SIZE:
        coupling_divisor = min(coupling_divisor, 1.0)
    if is_isolated(pairs, count, contract, pairs.next_eigenvalue, coupling_divisor):
        return pairs
    if isinstance(solver, DirectSolver):
        next_eigenvalues = solver.spectrum[count:] + pairs.errors[count - 1]
        is_separated = is_isolated(pairs, count, contract, next_eigenvalues, coupling_divisor)
        required_count = count + int((~is_separated).sum())
        return solver.compute_leading(required_count) if required_count > len(pairs) else pairs
    if not isinstance(solver, LanczosSolver) or isinstance(solver.operator, ExplicitOperator):
        raise StalledError
    return solver.compute_deflated(
        pairs.select(slice(converged_count)), count - converged_count, pairs.max_eigenvalue
    )
