"""Chebyshev-filtered subspace iteration (Zhou and Saad, 2007), for a matrix on a GPU."""

import math

import numpy as np

from eigenaxis.backends.block import EPSILON, Array, NativeArray
from eigenaxis.backends.namespace import add_to_diagonal, copy_array
from eigenaxis.backends.products import orthonormalize
from eigenaxis.linalg.contract import Contract, Eigenpairs, estimate_ritz_errors
from eigenaxis.linalg.lanczos import StalledError, compute_ritz_pairs
from eigenaxis.linalg.method import Method, choose_subspace_width
from eigenaxis.linalg.operator import ExplicitOperator

# The natural logarithm of the largest condition number that a filter may give a block. Cholesky QR
# squares it, and has to stay well under 1/ε.
_MAX_LOG_GROWTH = 13.0

# Products before the first Rayleigh–Ritz step, which need no knowledge of the spectrum.
_POWER_STEPS = 3

# Maximum numbers of filters and of products between two Rayleigh–Ritz steps. Beyond them, the
# updated eigenvalue estimates save more than the step costs.
_MAX_FILTERS, _MAX_PRODUCTS = 6, 96

_MAX_ROUNDS = 10

# Upper limit on ‖Av − λv‖/λ, whatever the contract. An audit of the matrix's rounding error would
# otherwise measure the iteration's error instead.
_MAX_RELATIVE_RESIDUAL = 1e-7

# Smallest attainable computed residual, relative to the matrix's norm.
_RESIDUAL_FLOOR = 24 * EPSILON

# Minimum ratio of the gap at the end of the block to the residual. A missed eigenvalue would add
# its distance divided by √size to a residual, so this exceeds √size for any supported size.
_MIN_GAP = 1000

# The block is enlarged if it has fewer than this many vectors beyond the requested count.
_MIN_OVERSAMPLING = 12


class SubspaceIteration:
    """Chebyshev-filtered subspace iteration for a positive semidefinite matrix on a device.

    On a GPU a block product takes microseconds, and a factorisation or a synchronization takes far
    longer. This solver therefore runs many products between a few Rayleigh–Ritz steps, whereas
    Lanczos orthogonalises and synchronizes after every product.

    A random block of b vectors converges to the leading b eigenvalues with their multiplicity, and
    b is well above the requested count. A filter that amplifies the last requested eigenvalue over
    the block's last amplifies every larger one more, so none is missed. If there is no gap between
    those two, nothing is amplified, and the solver raises `StalledError`.
    """

    def __init__(
        self, operator: ExplicitOperator, contract: Contract, method: Method, seed: int
    ) -> None:
        assert operator.device is not None
        self.operator, self.contract, self.method = operator, contract, method
        self.device, self.seed = operator.device, seed
        self.pairs: Eigenpairs | None = None
        """The Ritz pairs of the full block."""
        self.product_count = 0

    def compute_leading(self, count: int) -> Eigenpairs:
        """Return the leading ``count`` pairs, or raise `StalledError` if factorising is faster."""
        try:
            pairs = self._iterate_to_convergence(count)
        except np.linalg.LinAlgError:
            raise StalledError from None
        return pairs.with_matrix_error(self.operator.estimate_error_norm(pairs.max_eigenvalue))

    def _iterate_to_convergence(self, count: int) -> Eigenpairs:
        if self.pairs is None or len(self.pairs) < count + _MIN_OVERSAMPLING:
            self.pairs = self._apply_rayleigh_ritz(self._start_block(choose_subspace_width(count)))
        for _ in range(_MAX_ROUNDS):
            values, residuals = self.pairs.values[:count], self.pairs.residuals[:count]
            next_eigenvalue = float(self.pairs.values[count] + self.pairs.residuals[count])
            errors = estimate_ritz_errors(values, residuals, next_eigenvalue)
            residual_ratios = self._compute_residual_ratios(values, residuals, errors)
            if residual_ratios.max() <= 1:
                self._require_gap(self.pairs, count)
                vectors = self.pairs.vectors[:, :count]
                rounding_error = _RESIDUAL_FLOOR * np.abs(values)
                return Eigenpairs(
                    values, vectors, residuals, errors + rounding_error, next_eigenvalue
                )
            self.pairs = self._apply_rayleigh_ritz(self._filter_block(self.pairs, residual_ratios))
        raise StalledError

    def _require_gap(self, pairs: Eigenpairs, count: int) -> None:
        """Raise `StalledError` if the block ends inside the last requested eigenvalue's cluster."""
        last_value, resolution = pairs.values[count - 1], _RESIDUAL_FLOOR * pairs.max_eigenvalue
        gap, residual = last_value - pairs.values[-1], pairs.residuals[count - 1] + resolution
        # A null cluster is safe: the initial power steps amplify every eigenvalue above it.
        if gap < _MIN_GAP * residual and last_value > self.operator.estimate_error_norm(
            pairs.max_eigenvalue
        ):
            raise StalledError

    def _compute_residual_ratios(self, values: Array, residuals: Array, errors: Array) -> Array:
        """Return the ratio of each residual to its limit: <= 1 once converged."""
        contract, max_eigenvalue = self.contract, float(values[0])
        relative = min(
            contract.tolerance_fraction * contract.residual_tolerance, _MAX_RELATIVE_RESIDUAL
        )
        floor = _RESIDUAL_FLOOR * max_eigenvalue
        residual_ratios = residuals / (relative * np.abs(values) + floor)
        # No limit is set far below the rounding error of the matrix.
        error_limits = np.maximum(
            contract.compute_variance_limits(values, max_eigenvalue),
            self.operator.estimate_error_norm(max_eigenvalue) / 4,
        )
        # An error is proportional to the squared residuals, and the last pair converges slowest.
        residual_ratios[-1] = max(residual_ratios[-1], math.sqrt((errors / error_limits).max()))
        return residual_ratios

    def _start_block(self, block_size: int) -> NativeArray:
        """Return the current Ritz vectors padded with random ones, after a few power steps."""
        operator, device = self.operator, self.device
        if 2 * block_size > operator.varying_count:
            raise StalledError
        block = device.draw_uniform((operator.size, block_size), self.seed + block_size) - 0.5
        if operator.varying_indices is not None:
            block *= device.put(
                np.isin(np.arange(operator.size), operator.varying_indices)[:, None]
            )
        if self.pairs is not None:
            block[:, : len(self.pairs)] = self.pairs.vectors
        # The shift keeps the block independent even if the matrix has a lower rank.
        shift = math.exp(-_MAX_LOG_GROWTH) * float(operator.diagonal.sum())
        for _ in range(_POWER_STEPS):
            device.accumulate_product(product := copy_array(block), operator.matrix, block, shift)
            block = self._condition_block(product)
        return block

    def _filter_block(self, pairs: Eigenpairs, residual_ratios: Array) -> NativeArray:
        """Lock the converged leading vectors, and apply Chebyshev filters to the others.

        The filters damp the eigenvalues below the block's smallest Ritz value.
        """
        xp, values = self.device.xp, pairs.values
        locked_count = int((residual_ratios > 1).argmax())
        locked, active = pairs.vectors[:, :locked_count], pairs.vectors[:, locked_count:]
        largest = max(float(values[locked_count]), _RESIDUAL_FLOOR * pairs.max_eigenvalue)
        # The polynomial is within ±1 on [0, 2·center], and grows by e^rate with each degree above.
        center = max(float(values[-1]) / 2, 2 * math.exp(-_MAX_LOG_GROWTH) * largest)
        rates = np.arccosh(
            np.maximum(values[locked_count : len(residual_ratios)] / center - 1, 1 + 1e-6)
        )
        total_degree = math.ceil(
            1.1 * (np.log(4 * residual_ratios[locked_count:] + 1) / rates).max()
        )
        # Ritz values understate the largest eigenvalue while they are far from converged.
        upper_bound = largest + pairs.residuals[locked_count]
        max_degree = int(_MAX_LOG_GROWTH / math.acosh(max(upper_bound / center - 1, 1 + 1e-6)))
        total_degree = min(total_degree, _MAX_PRODUCTS, _MAX_FILTERS * max(max_degree, 1))
        filter_count = math.ceil(total_degree / max(max_degree, 1))
        self.product_count += total_degree
        if self.product_count > self.method.max_steps:
            raise StalledError
        matrix = self._deflate_matrix(locked, center)
        for _ in range(filter_count):
            active = self._apply_chebyshev(matrix, active, center, -(-total_degree // filter_count))
            if locked_count:
                self.device.accumulate_product(active, locked, locked.T @ active, 1.0, -1.0)
            active = self._condition_block(active)
        return xp.concat([locked, active], axis=1) if locked_count else active

    def _deflate_matrix(self, locked: NativeArray, center: float) -> NativeArray:
        """Return PAP − center·I, where P = I − WWᵀ for the orthonormal columns W = ``locked``."""
        xp, matrix = self.device.xp, copy_array(self.operator.matrix)
        if locked.shape[1]:
            # PAP = A − WYᵀ − YWᵀ, where Y = AW − W(WᵀAW)/2.
            product = self.operator.apply(locked)
            self.device.accumulate_product(product, locked, locked.T @ product, 1.0, -0.5)
            left, right = xp.concat([locked, product], axis=1), xp.concat([product, locked], axis=1)
            self.device.accumulate_product(matrix, left, right.T, 1.0, -1.0)
        add_to_diagonal(matrix, -center)
        return matrix

    def _apply_chebyshev(
        self, matrix: NativeArray, block: NativeArray, center: float, degree: int
    ) -> NativeArray:
        """Return T(matrix / center)·block by the three-term recurrence, one product per degree."""
        previous, current = copy_array(block), matrix @ block / center
        for _ in range(degree - 1):
            self.device.accumulate_product(previous, matrix, current, -1.0, 2 / center)
            previous, current = current, previous
        return current

    def _condition_block(self, block: NativeArray) -> NativeArray:
        """Make columns nearly orthonormal by one Cholesky QR, without synchronizing."""
        return self.device.divide_triangular(block, self.device.factorize_cholesky(block.T @ block))

    def _apply_rayleigh_ritz(self, block: NativeArray) -> Eigenpairs:
        # A failed Cholesky QR has left NaN, for which this raises LinAlgError.
        block = orthonormalize(block)
        values, vectors, residuals = compute_ritz_pairs(block, self.operator.apply(block))
        return Eigenpairs(values, vectors, residuals, residuals)
