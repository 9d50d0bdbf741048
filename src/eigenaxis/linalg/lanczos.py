"""Block Lanczos with thick restarts (Wu and Simon, 2000), which needs only operator products."""

import math
from dataclasses import dataclass

import numpy as np

from eigenaxis.backends.block import EPSILON, Array, NativeArray
from eigenaxis.backends.dispatch import AVX2_THROUGHPUT
from eigenaxis.backends.namespace import (
    compute_column_norms,
    copy_array,
    create_zeros,
    decompose_symmetric,
    get_device,
    move_like,
    sum_row_squares,
    to_contiguous,
    to_host,
)
from eigenaxis.backends.products import matmul
from eigenaxis.errors import AccuracyError
from eigenaxis.linalg.contract import Contract, Eigenpairs, estimate_ritz_errors
from eigenaxis.linalg.method import Method, choose_basis_size, estimate_eigh_seconds
from eigenaxis.linalg.operator import Operator

# Skip the deflated search if the probability of a missed eigenvalue is below this.
_MAX_MISS_PROBABILITY = 1e-6

# A basis with fewer elements than this fits in cache, where a single BLAS call is fastest.
_MAX_CACHED_ELEMENTS = 1 << 17

# Orthogonalise again if a squared norm fell below this fraction of its initial value, since that
# cancellation amplifies the rounding error.
_REORTHOGONALIZATION_RATIO = 0.02

# Relative residual of an eigenvalue estimate, which leaves the estimate about 1% low.
_ESTIMATE_RESIDUAL = 0.03


class StalledError(AccuracyError):
    """An iterative solver stopped because its remaining steps would cost more than a fallback."""

    def __init__(self) -> None:
        super().__init__("the spectrum is too flat for the iteration to converge in time")


class LanczosSolver:
    """Block Lanczos for the leading eigenpairs. A later call resumes from the current basis."""

    def __init__(
        self, operator: Operator, contract: Contract, method: Method, seed: int, start: Array | None
    ) -> None:
        if start is not None:
            method = method._replace(block_size=start.shape[1])
        self.operator, self.contract, self.method = operator, contract, method
        self.rng = np.random.default_rng(seed)
        self.xp = np if operator.device is None else operator.device.xp
        self.space = self._create_space(create_zeros((0, operator.size), operator.device), 0.0)
        self.damped_count = 0
        """The number of leading vectors to which `compute_deflated` has applied a power step."""
        if start is not None:
            self.space.next_block = start

    def compute_leading(self, count: int) -> Eigenpairs:
        """Return the leading ``count`` pairs, with the multiplicity of repeated eigenvalues."""
        self.damped_count = 0  # these are new Ritz vectors, which have had no power step
        pairs = self._converge_with_multiplicity(self.space, count)
        return pairs.with_matrix_error(self.operator.estimate_error_norm(pairs.max_eigenvalue))

    def estimate_eigenvalues(self, count: int) -> Array:
        """Return the leading ``count`` eigenvalues to about 1%: much faster on a flat spectrum."""
        return self.space.iterate_to_convergence(count, _ESTIMATE_RESIDUAL).values

    def compute_deflated(
        self, locked_pairs: Eigenpairs, count: int, max_eigenvalue: float
    ) -> Eigenpairs:
        """Deflate ``locked_pairs``, compute the next ``count`` pairs, and return both sets merged.

        The rounding error of the new eigenvalues is relative to the largest of them, and not to
        λ₁, which is ``max_eigenvalue``.
        """
        if len(locked_pairs) > self.damped_count:
            # One power step damps the locked vectors' components along the small eigenvectors. It
            # also adds a product's rounding error, which refinement then removes. A second step on
            # the same vectors would restore that error, and refinement would make no progress.
            self.damped_count = len(locked_pairs)
            locked_pairs.vectors = self.xp.linalg.qr(self.operator.apply(locked_pairs.vectors))[0]
        deflated = self._converge_with_multiplicity(
            self._create_space(locked_pairs.vectors.T, max_eigenvalue), count
        )
        deflated_norm = max(deflated.values[0], 0.0)
        rounding_error = self.operator.rounding_error
        deflated = deflated.with_matrix_error(
            rounding_error * deflated_norm + 4 * EPSILON * math.sqrt(max_eigenvalue * deflated_norm)
        )
        # A relative error δ in the locked vectors can raise a deflated eigenvalue by δ²·λ₁.
        deflated.errors += rounding_error**2 * max_eigenvalue
        return locked_pairs.merge(deflated)

    def _create_space(self, locked: NativeArray, max_eigenvalue: float) -> _KrylovSpace:
        return _KrylovSpace(
            self.operator, self.contract, self.method, self.rng, locked, max_eigenvalue
        )

    def _converge_with_multiplicity(self, space: _KrylovSpace, count: int) -> Eigenpairs:
        """Converge ``count`` pairs, then search for missed copies of repeated eigenvalues.

        A block of b random vectors finds at most b copies of an eigenvalue. If it finds fewer,
        there are no others. If it finds b, the orthogonal complement is searched too.
        """
        pairs = new_pairs = space.iterate_to_convergence(count)
        max_eigenvalue = pairs.max_eigenvalue
        while pairs.next_eigenvalue > -math.inf and self._has_block_sized_cluster(
            new_pairs, pairs.values[-1], max_eigenvalue
        ):
            deflated_space = self._create_space(
                self.xp.concat([space.locked, pairs.vectors.T]), max_eigenvalue
            )
            new_pairs = deflated_space.iterate_to_convergence(self.method.block_size)
            last_value = pairs.values[-1:]
            tolerance = self.contract.compute_variance_limits(last_value, max_eigenvalue)
            if new_pairs.values[0] <= (last_value + tolerance)[0]:
                break
            merged = pairs.merge(new_pairs)
            pairs = space.apply_rayleigh_ritz(merged.vectors, merged.next_eigenvalue)
            pairs = pairs.truncate(count)
        return pairs

    def _has_block_sized_cluster(
        self, pairs: Eigenpairs, min_value: float, max_eigenvalue: float
    ) -> bool:
        """Return whether an eigenvalue above ``min_value`` may have multiplicity >= the block size.

        Eigenvalues are distinct if their gaps are much larger than their residuals. The probability
        that a block converges and misses one is about the product of the ratios residual/gap.
        """
        block_size, rounding_error = self.method.block_size, 64 * EPSILON * max_eigenvalue
        is_larger = pairs.values - pairs.errors - rounding_error > min_value
        values, residuals = pairs.values[is_larger], pairs.residuals[is_larger]
        if len(values) < block_size:
            return False
        uncertainty = residuals[:-1] + residuals[1:] + rounding_error
        ratios = uncertainty / np.maximum(values[:-1] - values[1:], uncertainty)
        log_probabilities = np.convolve(np.log(ratios), np.ones(block_size - 1), "valid")
        return bool(log_probabilities.max() > math.log(_MAX_MISS_PROBABILITY))


class _KrylovSpace:
    """An orthonormal basis that grows by a block at each step, and the operator projected on it.

    It stays orthogonal to the ``locked`` rows, whose largest eigenvalue is ``max_eigenvalue``.
    """

    def __init__(
        self,
        operator: Operator,
        contract: Contract,
        method: Method,
        rng: np.random.Generator,
        locked: NativeArray,
        max_eigenvalue: float,
    ) -> None:
        self.operator, self.contract, self.method, self.rng = operator, contract, method, rng
        self.locked, self.max_eigenvalue = locked, max_eigenvalue
        self.rows = locked
        """The locked vectors, then the basis, then unused capacity."""
        self.projected = np.zeros((0, 0))
        """The lower triangle of BᵀAB, for the basis B."""
        self.size = 0
        self.coupling_start = 0
        """In exact arithmetic, the next product is orthogonal to the basis before this index."""
        self.next_block = self.remainder = create_zeros((operator.size, 0), operator.device)
        """``remainder`` is the last product's part outside the basis; ``next_block`` spans it."""
        self.all_pairs: Eigenpairs | None = None

    @property
    def basis(self) -> NativeArray:
        return self.rows[len(self.locked) :]

    @property
    def has_capacity(self) -> bool:
        """Whether the basis can take another block without a restart."""
        return self.size + self.method.block_size <= len(self.projected)

    def iterate_to_convergence(self, count: int, relative_residual: float = 0.0) -> Eigenpairs:
        """Expand and restart the basis until the leading ``count`` Ritz pairs meet the contract.

        A nonzero ``relative_residual`` also stops the iteration once every ‖Av − λv‖/λ is below it.
        Raise `StalledError` if convergence would exceed the method's step limit.
        """
        operator, block_size = self.operator, self.method.block_size
        max_basis_size = choose_basis_size(count, block_size)
        free_dimension = operator.varying_count - len(self.locked)
        if free_dimension <= max_basis_size + block_size:  # the basis would span the space
            if self.all_pairs is None:
                vectors = self._orthonormalize(self._draw_random_block(free_dimension), self.locked)
                self.all_pairs = self.apply_rayleigh_ritz(vectors, -math.inf)
            return self.all_pairs.truncate(count)

        self._reserve_basis(max_basis_size)
        schedule = _ConvergenceSchedule(self.method.step_seconds)
        schedule.schedule_test(max((2 * count - self.size) // block_size + 2 * (not self.size), 0))
        while True:
            while schedule.next_test_step > schedule.step_count and self.has_capacity:
                self._expand_basis()
                schedule.step_count += 1
            projected = self.projected[: self.size, : self.size]
            values, coefficients = decompose_symmetric(projected, operator.device)
            coefficients = to_contiguous(coefficients)
            if self.size <= count:
                schedule.schedule_test(1)
                continue
            pairs = self._extract_ritz_pairs(values, coefficients, count)
            digits = self._count_remaining_digits(pairs)
            if relative_residual and pairs.values[-1] > 0:
                max_ratio = (pairs.residuals / pairs.values).max() / relative_residual
                digits = min(digits, math.log10(max(max_ratio, 0.1)))
            if digits <= 0:
                pairs.vectors = matmul(
                    self.basis[: self.size].T, copy_array(coefficients[:, :count])
                )
                # Reorthogonalisation is selective, so the basis has a small orthogonality error.
                pairs.errors += 2 * EPSILON / _REORTHOGONALIZATION_RATIO * np.abs(pairs.values)
                pairs.residuals += 4 * EPSILON * max(abs(values[0]), -values[-1])
                return pairs
            schedule.record_failure(self.size, digits)
            if schedule.is_over_budget(self.method):
                raise StalledError
            if not self.has_capacity:
                self._restart(values, coefficients, count + block_size + (self.size - count) // 4)

    def _reserve_basis(self, capacity: int) -> None:
        """Grow the storage to ``capacity`` basis vectors, and draw a start block if needed."""
        if capacity <= len(self.projected):
            return
        used_rows, size = len(self.locked) + self.size, self.size
        rows, projected = self.rows, self.projected
        self.rows = create_zeros(
            (len(self.locked) + capacity, self.operator.size), self.operator.device
        )
        self.projected = np.zeros((capacity, capacity))
        self.rows[:used_rows] = rows[:used_rows]
        self.projected[:size, :size] = projected[:size, :size]
        if not self.next_block.shape[1]:
            self.next_block = self._orthonormalize(
                self._draw_random_block(self.method.block_size), self.locked
            )

    def _expand_basis(self) -> None:
        """Take one Lanczos step: append ``next_block`` to the basis, and compute its successor."""
        block_slice = slice(self.size, self.size + self.method.block_size)
        self.basis[block_slice], self.size = self.next_block.T, block_slice.stop
        # Column-major order makes each vector contiguous, like the rows of the basis.
        product = to_contiguous(self.operator.apply(self.next_block), "F")
        coupled_basis = self.basis[self.coupling_start : self.size]
        overlap = matmul(coupled_basis, product)
        product -= _combine_rows(coupled_basis, overlap)
        self.projected[block_slice, self.coupling_start : self.size] = to_host(overlap).T
        self.next_block = self._orthonormalize(product, self.rows[: len(self.locked) + self.size])
        self.remainder, self.coupling_start = product, block_slice.start

    def _restart(self, values: Array, coefficients: NativeArray, retained_count: int) -> None:
        """Replace the basis with its leading ``retained_count`` Ritz vectors (a thick restart)."""
        self.basis[:retained_count] = matmul(
            coefficients[:, :retained_count].T, self.basis[: self.size]
        )
        self.projected[:] = 0.0
        self.projected[:retained_count, :retained_count] = np.diag(values[:retained_count])
        self.coupling_start, self.size = 0, retained_count

    def _extract_ritz_pairs(
        self, values: Array, coefficients: NativeArray, count: int
    ) -> Eigenpairs:
        """Return the leading Ritz pairs. Their vectors are still coefficients in the basis."""
        last_rows = coefficients[-self.method.block_size :, : count + 1]
        residual_block = (self.next_block.T @ self.remainder) @ last_rows
        residuals = np.sqrt(sum_row_squares(residual_block.T))
        next_eigenvalue = values[count] + residuals[count]
        norm = max(self.max_eigenvalue, -values[-1])
        values, residuals = values[:count], residuals[:count]
        errors = estimate_ritz_errors(values, residuals, next_eigenvalue)
        return Eigenpairs(values, coefficients, residuals, errors, next_eigenvalue, norm)

    def _count_remaining_digits(self, pairs: Eigenpairs) -> float:
        """Return log10 of the largest ratio of a residual to its limit: <= 0 once converged."""
        contract, values, max_eigenvalue = self.contract, pairs.values, pairs.max_eigenvalue
        # No limit is set below the rounding error of the largest eigenvalue in this subspace.
        largest = (
            max_eigenvalue if contract.matrix_floor else max(values[0], EPSILON * max_eigenvalue)
        )
        floor = max(EPSILON * largest, np.finfo(float).tiny)
        variance_limits = np.maximum(
            contract.compute_variance_limits(values, max_eigenvalue), 16 * floor
        )
        residual_limits = (
            contract.tolerance_fraction * contract.residual_tolerance * np.abs(values) + 4 * floor
        )
        # An eigenvalue's error is proportional to its squared residual.
        max_ratio = max(
            (pairs.residuals / residual_limits).max(),
            math.sqrt((pairs.errors / variance_limits).max()),
        )
        return math.log10(max(max_ratio, 0.1))

    def _draw_random_block(self, count: int) -> NativeArray:
        """Return ``count`` uniform random columns, which are zero in the operator's zero rows."""
        device, shape = self.operator.device, (self.operator.size, count)
        if device is None:
            vectors = self.rng.random(shape) - 0.5
        else:
            vectors = device.draw_uniform(shape, int(self.rng.integers(1 << 62))) - 0.5
        if self.operator.varying_indices is None:
            return vectors
        masked = create_zeros(shape, device)
        masked[self.operator.varying_indices] = vectors[self.operator.varying_indices]
        return masked

    def _orthonormalize(self, vectors: NativeArray, basis: NativeArray) -> NativeArray:
        """Orthonormalise the columns of ``vectors``, also against the orthonormal rows ``basis``.

        Linearly dependent columns are replaced by random ones, so the iteration cannot break down.
        """
        while True:
            max_square = float(sum_row_squares(vectors.T).max())
            if len(basis):
                vectors = vectors - _combine_rows(basis, matmul(basis, vectors))
            vectors, min_square = self._whiten_columns(vectors)
            if min_square > _REORTHOGONALIZATION_RATIO * max_square:
                return vectors

    def _whiten_columns(self, vectors: NativeArray) -> tuple[NativeArray, float]:
        """Return nearly orthonormal columns, and the input's smallest squared singular value."""
        squares, coefficients = np.linalg.eigh(to_host(matmul(vectors.T, vectors)))
        floor = max(squares[-1] * 1e-14, 1e-200)
        vectors = _combine_rows(
            vectors.T, move_like(coefficients / np.sqrt(np.maximum(squares, floor)), vectors)
        )
        if squares[0] < floor:
            null_columns = np.flatnonzero(sum_row_squares(vectors.T) < 1e-20)
            replacements = self._draw_random_block(len(null_columns))
            vectors[:, null_columns] = replacements / math.sqrt(len(vectors))
        return vectors, float(squares[0])

    def apply_rayleigh_ritz(self, vectors: NativeArray, next_eigenvalue: float) -> Eigenpairs:
        """Return the Ritz pairs in the span of orthonormal ``vectors``, with explicit residuals."""
        product = self.operator.apply(vectors)
        product -= self.locked.T @ (self.locked @ product)
        values, vectors, residuals = compute_ritz_pairs(vectors, product)
        errors = np.minimum(
            estimate_ritz_errors(values, residuals, next_eigenvalue), np.linalg.norm(residuals)
        )
        norm = max(self.max_eigenvalue, -values[-1])
        return Eigenpairs(values, vectors, residuals, errors, next_eigenvalue, norm)


def compute_ritz_pairs(
    vectors: NativeArray, product: NativeArray
) -> tuple[Array, NativeArray, Array]:
    """Return the Ritz values, vectors and residuals of orthonormal columns V, given AV."""
    values, coefficients = decompose_symmetric(product.T @ vectors, get_device(vectors))
    coefficients = to_contiguous(coefficients)
    vectors = vectors @ coefficients
    residual_block = product @ coefficients - vectors * move_like(values, coefficients)
    return values, vectors, compute_column_norms(residual_block)


def _combine_rows(rows: NativeArray, coefficients: NativeArray) -> NativeArray:
    """Return rows.T @ coefficients in column-major order."""
    if math.prod(rows.shape) < _MAX_CACHED_ELEMENTS:
        return (coefficients.T @ rows).T
    return to_contiguous(matmul(rows.T, coefficients), "F")


@dataclass
class _ConvergenceSchedule:
    """Schedules the convergence tests, each of which can cost as much as many Lanczos steps."""

    step_seconds: float
    step_count: int = 0
    next_test_step: int = 0
    first_test: tuple[int, float] | None = None
    last_test: tuple[int, float] = (0, 0.0)
    """The step of the latest test, and the number of digits that remained."""

    def schedule_test(self, delay_steps: int) -> None:
        self.next_test_step = self.step_count + delay_steps

    def record_failure(self, basis_size: int, digits: float) -> None:
        """Record a failed convergence test with ``digits`` remaining, and schedule the next one.

        An interval of s steps costs steps·cost/s in tests and s/2 in overshoot, which is minimal
        at s = √(2·steps·cost).
        """
        # Convergence is superlinear, so the observed rate overestimates the remaining steps.
        rate = max((self.last_test[1] - digits) / max(self.step_count - self.last_test[0], 1), 0.3)
        self.last_test = self.step_count, digits
        self.first_test = self.first_test or self.last_test
        remaining_steps = min(digits / rate, 12)
        test_cost = estimate_eigh_seconds(basis_size, AVX2_THROUGHPUT) / self.step_seconds
        interval = max(4 * test_cost, math.sqrt(2 * remaining_steps * test_cost))
        self.schedule_test(math.ceil(min(remaining_steps, interval)))

    def is_over_budget(self, method: Method) -> bool:
        """Return whether convergence would exceed ``method.max_steps``, even at twice the rate.

        Completed steps are a sunk cost, but half of them are counted: the longer an iteration has
        overrun its estimate, the less reliable its next estimate is.
        """
        first_step, first_digits = self.first_test or self.last_test
        last_step, digits = self.last_test
        # Convergence starts slowly, so never stop before the expected number of steps.
        expected_steps = min(method.seconds / method.step_seconds, method.max_steps)
        if last_step <= first_step + 2 or last_step < expected_steps:
            return False
        rate = max(2 * (first_digits - digits) / (last_step - first_step), 0.15)
        return digits / rate + last_step / 2 > method.max_steps
