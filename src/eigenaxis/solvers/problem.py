"""`Problem` and `Solution`: the input and the output of every route."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from eigenaxis.backends.block import EPSILON, Arithmetic, Array, NativeArray
from eigenaxis.linalg import CountRule, EigenSolution
from eigenaxis.linalg.contract import Contract, Eigenpairs
from eigenaxis.linalg.operator import ExplicitOperator, Operator
from eigenaxis.solvers.moments import ScatterMoments
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.scaling import MixedScale, Scaling
from eigenaxis.solvers.spectrum import (
    INITIAL_EIGENVALUE_COUNT,
    Spectrum,
    estimate_required_count,
    resolve_fixed_count,
    select_count,
)


@dataclass(slots=True)
class Problem:
    """The eigenproblem of a fit, defined once the column means and variances are known."""

    options: Options
    precision: np.dtype[Any]
    scaling: Scaling
    contract: Contract
    """Half of each tolerance. The other half covers scaling and rounding the result."""
    component_count: int | None
    """The requested count, including null components. None if it depends on the spectrum."""

    @classmethod
    def from_moments(
        cls, moments: ScatterMoments, options: Options, precision: np.dtype[Any]
    ) -> Problem:
        """Build the problem from ``moments``, which must be uncentred if ``center`` is false."""
        scaling = Scaling.from_moments(moments, options.center, options.scale, options.ddof)
        component_count = resolve_fixed_count(
            options.n_components, moments.row_count, len(moments.mean)
        )
        contract = Contract.create_for_data(precision, options.tol, 0.5).with_column_variances(
            _get_varying_variances(scaling)
        )
        return cls(options, precision, scaling, contract, component_count)

    def with_component_request(self, options: Options) -> Problem:
        """Return the problem for ``options``, which may differ only in ``n_components``."""
        shape = self.scaling.row_count, len(self.scaling.factors)
        count = resolve_fixed_count(options.n_components, *shape)
        return replace(self, options=options, component_count=count)

    @property
    def eigenpair_request(self) -> int | CountRule:
        """The eigenpair count to solve for, between 1 and the maximum rank, or a rule for it."""
        if self.component_count is not None:
            return self._clip_count(self.component_count)
        rank = self.scaling.max_rank
        # "mle" estimates the noise level from the entire tail, and "auto" from its first part.
        tail_depth = {"mle": rank - 1, "auto": 2 * rank // 3}.get(str(self.options.n_components), 0)
        accepts_estimates = self.options.n_components != "mle"
        initial_count = self._clip_count(INITIAL_EIGENVALUE_COUNT)
        return CountRule(initial_count, self._choose_count, rank, tail_depth, accepts_estimates)

    def build_spectrum(self, eigenvalues: Array) -> Spectrum:
        """Return the input of the count rules, given the leading ``eigenvalues``."""
        scaling, scale = self.scaling, self.options.scale
        column_variances, rank = _get_varying_variances(scaling), scaling.max_rank
        if isinstance(scale, MixedScale):
            # The indicators of a categorical column sum to 1, which removes one dimension each.
            dimension = max(scaling.varying_count - scale.labels, 1)
            column_variances = np.full(dimension, column_variances.sum() / dimension)
            rank = min(rank, dimension)
        eigenvalues = eigenvalues[:rank]
        sample_count = scaling.weight if scaling.weight >= 2 else scaling.row_count
        positive = np.where(
            eigenvalues > self.contract.compute_null_threshold(eigenvalues[0]), eigenvalues, 0.0
        )
        return Spectrum(positive, column_variances, sample_count, rank)

    def _choose_count(self, eigenvalues: Array) -> int:
        """Return the count that the rule selects, or a larger one if it needs more eigenvalues."""
        requested, spectrum = self.options.n_components, self.build_spectrum(eigenvalues)
        count = select_count(requested, spectrum) or estimate_required_count(requested, spectrum)
        return self._clip_count(max(count, self.options.least_components))

    def _clip_count(self, count: int) -> int:
        return min(max(count, 1), self.scaling.max_rank)


def _get_varying_variances(scaling: Scaling) -> Array:
    columns = scaling.varying_columns
    return scaling.diagonal if columns is None else scaling.diagonal[columns]


@dataclass(slots=True)
class Solution:
    """Principal directions, with arbitrary signs, and their variances in solver units."""

    problem: Problem
    eigenpairs: Eigenpairs
    """Null directions may be omitted."""
    eigenvalues: Array
    """All the leading eigenvalues that the route computed."""
    covariance: Operator
    """The cheapest operator for further products with the covariance matrix."""
    solver: str
    arithmetic: Arithmetic
    method: str
    refinement: tuple[str, ...] = ()
    passes: int = 1
    reason: str = ""
    left_vectors: NativeArray | None = None
    """The unit eigenvectors of ZZᵀ, if the route computed them and the rows are unweighted."""

    @classmethod
    def from_eigenpairs(
        cls,
        problem: Problem,
        solved: EigenSolution,
        covariance: Operator,
        route: str,
        arithmetic: Arithmetic,
    ) -> Solution:
        # Copy to the base class `Eigenpairs`, so that `replace` needs only its fields.
        eigenpairs = solved.select(slice(None))
        return cls(
            problem,
            eigenpairs,
            solved.spectrum,
            covariance,
            route,
            arithmetic,
            solved.method,
            solved.refinement,
        )

    @property
    def matrix(self) -> ExplicitOperator | None:
        """The covariance matrix, if the route formed it."""
        matrix = self.covariance if self.solver == "covariance" else None
        return matrix if isinstance(matrix, ExplicitOperator) else None

    @property
    def moments(self) -> ScatterMoments | None:
        """The rows' moments, if the route formed the covariance matrix, which they share."""
        scaling, matrix = self.problem.scaling, self.matrix
        if matrix is None or not scaling.is_centred:
            return None
        centre, scale_factors = scaling.centre, np.where(scaling.factors > 0, scaling.factors, 1.0)
        rounding_error = matrix.rounding_error + 2 * EPSILON
        return ScatterMoments(
            scaling.row_count,
            scaling.weight,
            centre.high,
            centre.low,
            scale_factors,
            matrix.matrix,
            rounding_error,
            arithmetic=self.arithmetic,
        )
