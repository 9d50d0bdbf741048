"""The covariance, Gram and Krylov routes: build the operator, solve, and recover the components."""

from copy import copy
from dataclasses import replace
from functools import partial
from operator import attrgetter

import numpy as np

from eigenaxis.backends.block import EPSILON, Arithmetic, Array
from eigenaxis.linalg import CountRule, EigenSolution, compute_leading_eigenpairs
from eigenaxis.linalg.method import Method
from eigenaxis.linalg.operator import ExplicitOperator, Operator
from eigenaxis.runtime import limits
from eigenaxis.solvers import quantized
from eigenaxis.solvers.costs import estimate_krylov_bytes, should_use_row_operator
from eigenaxis.solvers.moments import ScatterMoments, compute_moments
from eigenaxis.solvers.operators import ColumnOperator, RowOperator
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.plan import Plan
from eigenaxis.solvers.problem import Problem, Solution
from eigenaxis.sources.base import Source
from eigenaxis.sources.materialize import materialize_on_device, materialize_source


class PlanExecutor:
    """Executes the plans of one fit. A fallback plan reuses the column moments already computed."""

    def __init__(
        self, source: Source, options: Options, seed: int, previous: Solution | None = None
    ) -> None:
        self.source, self.options, self.seed = source.prepare_for_products(), options, seed
        self.previous = previous
        self.problem: Problem | None = None
        self.operators: list[Operator] = []
        self.moment_pass_count = 0
        self.is_read_once = False

    @property
    def passes(self) -> int:
        """The number of passes over the data, summed over all plans executed so far."""
        if self.is_read_once:
            return 1
        return self.moment_pass_count + sum(operator.pass_count for operator in self.operators)

    def execute(self, plan: Plan) -> Solution:
        """Solve by ``plan``, or raise `AccuracyError` if it cannot meet the contract."""
        handlers = {
            "covariance": self._solve_covariance,
            "gram": self._solve_gram,
            "krylov": self._solve_krylov,
        }
        solution = handlers[plan.route](plan)
        solution.passes, solution.reason = self.passes, plan.reason
        return solution

    def _solve_covariance(self, plan: Plan) -> Solution:
        """Form the p×p covariance matrix."""
        if plan.arithmetic is Arithmetic.QUANTIZED:
            problem = self._ensure_problem()
            row_operator = self._create_row_operator(problem)
            pairs = quantized.solve_quantized(row_operator, problem, plan.method)
            return Solution.from_eigenpairs(
                problem, pairs, row_operator, plan.route, plan.arithmetic
            )
        previous = self.previous
        matrix = previous.matrix if previous and previous.arithmetic is plan.arithmetic else None
        if previous is None or matrix is None:
            moments, problem = self._compute_moments(True, plan.arithmetic)
            return solve_scatter(moments, problem, plan.method, self._create_row_operator(problem))
        problem = previous.problem.with_component_request(self.options)
        self.moment_pass_count += 1  # the certificate counts the pass that formed the matrix
        row_operator = self._create_row_operator(problem)
        return _solve_matrix(copy(matrix), problem, plan.method, row_operator, plan.arithmetic)

    def _solve_gram(self, plan: Plan) -> Solution:
        """Form the n×n Gram matrix from blocks of columns, and then recover the components."""
        if not self.source.metadata.supports_column_blocks:
            gather = materialize_on_device if self.source.metadata.device else materialize_source
            self.source, self.is_read_once = gather(self.source), not self.passes
        problem = self._ensure_problem()
        column_operator = self._create_column_operator(problem, self.source.to_column_blocks())
        arithmetic = plan.arithmetic
        if arithmetic is Arithmetic.QUANTIZED:
            pairs = quantized.solve_quantized(column_operator, problem, plan.method)
        else:
            matrix, arithmetic = column_operator.to_explicit(arithmetic)
            pairs = compute_leading_eigenpairs(
                matrix, problem.eigenpair_request, problem.contract, plan.method
            )
        return self._build_column_solution(problem, pairs, column_operator, plan.route, arithmetic)

    def _solve_krylov(self, plan: Plan) -> Solution:
        """Run block Lanczos on ZᵀZ or ZZᵀ, with one pass over the data for each product."""
        self.source = self.source.with_cache()
        problem = self._ensure_problem()
        operator: RowOperator | ColumnOperator
        if should_use_row_operator(self.source.metadata, problem.scaling.row_count):
            operator = self._create_row_operator(problem)
        else:
            operator = self._create_column_operator(
                problem, self.source.to_column_blocks().with_cache()
            )
        requested = problem.eigenpair_request
        if isinstance(requested, CountRule):
            requested = _limit_to_memory(requested, operator.size, plan.method.block_size)
        pairs = compute_leading_eigenpairs(
            operator, requested, problem.contract, plan.method, self.seed
        )
        if isinstance(operator, RowOperator):
            return Solution.from_eigenpairs(problem, pairs, operator, plan.route, plan.arithmetic)
        return self._build_column_solution(problem, pairs, operator, plan.route, plan.arithmetic)

    def _compute_moments(
        self, full: bool, arithmetic: Arithmetic
    ) -> tuple[ScatterMoments, Problem]:
        """Compute the means and the scatter, or its diagonal unless ``full``, in one pass."""
        options, self.moment_pass_count = self.options, self.moment_pass_count + 1
        block_function = partial(
            compute_moments, full=full, arithmetic=arithmetic, is_scaled=bool(options.scale)
        )
        moments = self.source.reduce(block_function, ScatterMoments.merge)
        if not options.center:
            moments = moments.to_uncentred()
        return moments, Problem.from_moments(moments, options, self.source.metadata.precision)

    def _ensure_problem(self) -> Problem:
        """Return the problem, computing the column means and variances on the first call."""
        if self.problem is None:
            self.problem = self._compute_moments(False, Arithmetic.DOUBLE)[1]
        return self.problem

    def _create_row_operator(self, problem: Problem) -> RowOperator:
        self.operators.append(row_operator := RowOperator(self.source, problem.scaling))
        return row_operator

    def _create_column_operator(self, problem: Problem, column_source: Source) -> ColumnOperator:
        weights = None
        if self.source.metadata.is_weighted:
            weights = np.concatenate(list(self.source.map(attrgetter("weights"), allow_views=True)))
        self.operators.append(
            column_operator := ColumnOperator(column_source, problem.scaling, weights)
        )
        return column_operator

    def _build_column_solution(
        self,
        problem: Problem,
        pairs: EigenSolution,
        column_operator: ColumnOperator,
        route: str,
        arithmetic: Arithmetic,
    ) -> Solution:
        """Convert eigenvectors of ZZᵀ to components. Null ones have none, and are dropped.

        The residual of Zᵀu is no larger than that of u, so the error bounds remain valid.
        """
        solution = Solution.from_eigenpairs(
            problem, pairs, self._create_row_operator(problem), route, arithmetic
        )
        null_threshold = problem.contract.compute_null_threshold(pairs.max_eigenvalue)
        positive = pairs.truncate(int((pairs.values > null_threshold).sum()))
        # An overlap θ with a larger component adds θ·λ₁ to a residual, so a small θ is tolerable.
        contract, values = problem.contract, positive.values
        max_overlap = max(
            contract.residual_tolerance * values[-1] / values[0] / 32, 4 * contract.epsilon
        )
        overlap = min(max_overlap, contract.orthogonality_tolerance / 4)
        directions = column_operator.compute_components(positive.vectors, values, overlap)
        residuals = positive.residuals + overlap * values[0]
        solution.eigenpairs = replace(positive, vectors=directions, residuals=residuals)
        if not self.source.metadata.is_weighted:
            solution.left_vectors = positive.vectors
        return solution


def solve_scatter(
    moments: ScatterMoments,
    problem: Problem,
    method: Method | None,
    row_operator: RowOperator | None,
) -> Solution:
    """Solve ``moments.scatter``, overwriting it. ``row_operator``, if any, enables refinement."""
    scaling, rounding_error = problem.scaling, moments.rounding_error + 2 * EPSILON
    matrix = ExplicitOperator(
        scaling.compute_covariance(moments),
        rounding_error,
        scaling.diagonal,
        varying_indices=scaling.varying_columns,
    )
    return _solve_matrix(matrix, problem, method, row_operator, moments.arithmetic)


def _solve_matrix(
    matrix: ExplicitOperator,
    problem: Problem,
    method: Method | None,
    row_operator: RowOperator | None,
    arithmetic: Arithmetic,
) -> Solution:
    matrix.exact_operator = row_operator
    pairs = compute_leading_eigenpairs(matrix, problem.eigenpair_request, problem.contract, method)
    matrix.exact_operator = None  # the matrix may outlive the fit, and must not keep the data alive
    return Solution.from_eigenpairs(problem, pairs, matrix, "covariance", arithmetic)


def _limit_to_memory(rule: CountRule, size: int, block_size: int) -> CountRule:
    """Wrap ``rule`` to raise `TooLargeError` for a count whose Lanczos basis exceeds memory."""

    def choose_count(values: Array) -> int:
        count = rule.choose_count(values)
        limits.require_memory(
            estimate_krylov_bytes(size, count, block_size),
            f"Computing more than {len(values):,} components",
            "Pass a fixed number of components.",
        )
        return count

    return rule._replace(choose_count=choose_count)
