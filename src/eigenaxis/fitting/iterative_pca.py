"""Regularised iterative PCA: alternate imputation and refitting until convergence.

One pass does both: it imputes each block and multiplies its scatter by the current basis, which is
one step of subspace iteration. No per-row state is stored, so memory is O(p·r) at rank r.
"""

import math
from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from eigenaxis.backends.block import Array, Block
from eigenaxis.fitting.result import fit_complete
from eigenaxis.model import Model
from eigenaxis.preprocessing.imputation import Filler, impute_source
from eigenaxis.solvers.moments import ScatterMoments, compute_moments
from eigenaxis.solvers.scaling import Centre, Scaling
from eigenaxis.solvers.spectrum import MAX_AUTO_COUNT
from eigenaxis.sources.base import Source


class StoppingRule(NamedTuple):
    """The convergence tolerance and the pass limit of an iteration."""

    tolerance: float
    """Stop when a pass changes the fitted rows by less than this fraction of their residual."""
    max_passes: int


STRICT_STOPPING = StoppingRule(1e-3, 500)

LOOSE_STOPPING = StoppingRule(3e-2, 12)
"""Sufficient to compare two ranks, or to initialize the next rank."""

# Absolute tolerance for noiseless data, whose residual is zero. The total deviation is about 1.
_MIN_STEP_NORM = 1e-7

# History length of Anderson acceleration. A longer one adapts more slowly when the map changes.
_ANDERSON_DEPTH = 8

# An outlier with a missing value can form its own component, along which the imputed value
# diverges. That is detected when a column's spread grows by this factor after the initial passes.
# At rank 1 there is no spare component, and such growth is slow convergence from the column means.
_MAX_SPREAD_GROWTH = 1.25

# Maximum rank per observed element of a row or column. A higher rank would interpolate the
# observed values, and leave no residual from which to estimate the noise.
_MAX_RANK_FRACTION = 0.75


class IterationResult(NamedTuple):
    """The filler that an iteration produced, and its convergence status."""

    filler: Filler
    is_converged: bool
    """Whether the tolerance was met within the pass limit."""


class _State(NamedTuple):
    """The iterate: a low-rank model, in units in which the total variance is near 1."""

    shift: Array
    """The centre minus the centre of the initial model."""
    factor: Array
    """p×r, such that factor @ factorᵀ approximates the covariance matrix."""
    residual_deviation: Array
    """The square root of the variance that ``factor`` does not explain, as a 1-element array."""

    def flatten(self) -> Array:
        return np.concatenate([np.ravel(array) for array in self])

    @classmethod
    def from_vector(cls, vector: Array, column_count: int) -> _State:
        shift, factor, residual = np.split(vector, [column_count, -1])
        return cls(shift, factor.reshape(column_count, -1), residual)


@dataclass
class IterativePCA:
    """Fits fillers of any rank to one source, by fixed-point iteration."""

    source: Source
    initial_model: Model
    """The fit of the mean-imputed data."""
    divisors: Array
    """The divisor of each column. It is fixed, so that no step can overflow."""
    sample_count: float
    observed_fraction: float
    """The fraction of the elements that are not missing."""
    passes: int = 0

    @property
    def max_rank(self) -> int:
        """The highest rank that the observed values can determine."""
        row_count = self.initial_model.n_samples - self.initial_model.options.center
        size = min(row_count, int(np.count_nonzero(self.initial_model.centre.spread)))
        return min(
            math.floor(_MAX_RANK_FRACTION * self.observed_fraction * size + 0.25), MAX_AUTO_COUNT
        )

    def run(
        self, rank: int, stopping: StoppingRule, previous: Filler | None = None
    ) -> IterationResult:
        """Iterate to a fixed point at ``rank``, starting from the data as ``previous`` imputes it.

        Without ``previous``, start from ``initial_model``, which must have ``rank`` components.
        """
        start = self.initial_model
        if previous:
            options = replace(start.options, n_components=rank)
            start = fit_complete(impute_source(self.source, previous), options).model
            self.passes += start.certificate.passes
        state = self._initialize_state(start, rank, previous.loadings.shape[1] if previous else 0)
        # Imputed values are rounded to the data's dtype, which is coarse at a large offset.
        magnitudes = np.abs(start.centre.high) * (start.centre.spread > 0) / self.divisors
        rounding_error = float(np.finfo(start.directions.dtype).eps * np.linalg.norm(magnitudes))
        min_step_norm = max(_MIN_STEP_NORM, min(rounding_error, STRICT_STOPPING.tolerance))

        history: deque[tuple[Array, Array]] = deque(maxlen=_ANDERSON_DEPTH)
        accepted = initial = state
        max_spread = np.full(start.n_features, np.inf)
        for pass_index in range(stopping.max_passes):
            next_state, step, spread = self._run_pass(state, stopping)
            step_norm = np.linalg.norm(step)
            if step_norm <= max(
                stopping.tolerance * next_state.residual_deviation[0], min_step_norm
            ):
                return IterationResult(self._build_filler(next_state)[0], True)
            # Reject an extrapolation that more than doubled the step, and use the plain iterate.
            if len(history) > 1 and not step_norm <= 2 * np.linalg.norm(history[-1][1]):
                history.clear()
                state = accepted
            else:
                if (spread > max_spread).any():  # diverging: return the starting filler
                    return IterationResult(previous or self._build_filler(initial)[0], False)
                if pass_index >= LOOSE_STOPPING.max_passes and rank > 1:
                    max_spread = np.minimum(max_spread, _MAX_SPREAD_GROWTH * spread)
                accepted = next_state
                history.append((next_state.flatten(), step))
                state = _State.from_vector(_apply_anderson(history), start.n_features)
        return IterationResult(self._build_filler(accepted)[0], False)

    def _initialize_state(self, model: Model, rank: int, previous_rank: int) -> _State:
        """Return the state for ``model``, a fit of data that was imputed at ``previous_rank``."""
        projection = model._projection
        factor = projection.basis[:, :rank] * (projection.scale / self.divisors)[:, None]
        factor *= projection.deviations[:rank]
        state = self._build_state(model.centre, factor)
        # Mean imputation attenuates the other components, which would be mistaken for noise.
        state.factor[:, previous_rank:] /= math.sqrt(self.observed_fraction)
        return state

    def _build_state(self, centre: Centre, factor: Array) -> _State:
        initial_centre = self.initial_model.centre
        shift = (
            (centre.high - initial_centre.high) + (centre.low - initial_centre.low)
        ) / self.divisors
        residual = np.sum((centre.spread / self.divisors) ** 2) - np.vdot(factor, factor)
        return _State(shift, factor, np.sqrt([max(residual, 0.0)]))

    def _compute_noise_edge_ratio(self, rank: int) -> float:
        """Return the largest eigenvalue expected from noise, divided by the residual variance.

        Shrinking by this Marchenko–Pastur edge, and not by the mean noise variance, prevents pure
        noise components from contributing to the imputed values.
        """
        row_count = self.sample_count - self.initial_model.options.center
        column_count = np.count_nonzero(self.initial_model.centre.spread)
        observed_count = self.observed_fraction * row_count * column_count
        degrees_of_freedom = max(
            observed_count - rank * (row_count + column_count - rank), observed_count / 20
        )
        return row_count / degrees_of_freedom * (1 + math.sqrt(column_count / row_count)) ** 2

    def _build_filler(self, state: _State) -> tuple[Filler, Array, Array, Array]:
        """Return the filler, the factor's left and right singular vectors, and signal ratios."""
        basis, deviations, rotation = np.linalg.svd(state.factor, full_matrices=False)
        noise = self._compute_noise_edge_ratio(len(deviations)) * state.residual_deviation**2
        noise_ratios = noise / np.maximum(deviations**2, np.maximum(noise, 1e-300))
        initial_centre, shift = self.initial_model.centre, state.shift * self.divisors
        high = initial_centre.high + shift
        centre = Centre(
            high, (initial_centre.high - high) + shift + initial_centre.low, initial_centre.spread
        )
        filler = Filler.from_basis(centre, self.divisors, basis, noise_ratios)
        return filler, basis, rotation, 1 - noise_ratios

    def _run_pass(self, state: _State, stopping: StoppingRule) -> tuple[_State, Array, Array]:
        """Make one pass. Return the next state, the convergence step, and the column spreads."""
        self.passes += 1
        options, divisors = self.initial_model.options, self.divisors[:, None]
        filler, basis, rotation, signal_ratios = self._build_filler(state)
        tolerance = (
            stopping.tolerance / 10 * abs(state.residual_deviation[0]) / math.sqrt(len(basis))
        )
        filled = self.source.transform_blocks(partial(filler.impute_block, tolerance=tolerance))
        block_function = partial(_compute_block_sums, filler.centre, basis / divisors)
        moments, product = filled.reduce(
            block_function, lambda a, b: (a[0].merge(b[0]), a[1] + b[1])
        )
        moments = moments if options.center else moments.to_uncentred()
        centre = Scaling.from_moments(moments, options.center, False, options.ddof).centre

        product /= divisors * (moments.weight - options.ddof)
        directions, singular_values, right_vectors = np.linalg.svd(product, full_matrices=False)
        # Rotate to align with the previous factor, so that states can be added and compared.
        next_state = self._build_state(
            centre, (directions * np.sqrt(singular_values)) @ right_vectors @ rotation
        )
        shift, factor, residual = map(np.subtract, next_state, state)
        # A pure noise direction does not affect the imputed values, so it need not converge.
        step = _State(shift, factor @ (rotation.T * signal_ratios) @ rotation, residual).flatten()
        return next_state, step, centre.spread


def _compute_block_sums(
    centre: Centre, matrix: Array, block: Block
) -> tuple[ScatterMoments, Array]:
    """Return a block's column moments, and its scatter about ``centre`` times ``matrix``."""
    return compute_moments(block, full=False), centre.multiply_scatter(block, matrix)


def _apply_anderson(history: deque[tuple[Array, Array]]) -> Array:
    """Return the combination of recent states that minimizes the step norm (Anderson, 1965).

    Its distance from the last state is limited to 1, the total deviation of the data.
    """
    states, steps = (np.array(entries) for entries in zip(*history, strict=True))
    coefficients = np.linalg.lstsq((steps[-1] - steps[:-1]).T, steps[-1], rcond=1e-6)[0]
    extrapolation = coefficients @ (states[:-1] - states[-1])
    return states[-1] + extrapolation / max(float(np.linalg.norm(extrapolation)), 1.0)
