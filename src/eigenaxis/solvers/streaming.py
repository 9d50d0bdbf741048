"""The route for single-pass data, whose eigenpairs cannot be refined by reading the rows again."""

import copy
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from eigenaxis.backends.block import EPSILON, Arithmetic, Array, Block
from eigenaxis.backends.namespace import (
    compute_column_norms,
    copy_array,
    create_zeros,
    get_namespace,
    move_like,
    to_host,
    use_device,
)
from eigenaxis.errors import AccuracyError, DataError, Keyword, OptionError, TooLargeError
from eigenaxis.linalg import compute_leading_eigenpairs
from eigenaxis.linalg.contract import Contract, Eigenpairs
from eigenaxis.linalg.operator import ExplicitOperator, estimate_scatter_error_norm
from eigenaxis.linalg.refine import estimate_projection_error
from eigenaxis.runtime import limits, threads
from eigenaxis.solvers.moments import ScatterMoments, compute_moments, factorize_moments
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.problem import Problem, Solution
from eigenaxis.solvers.routes import solve_scatter
from eigenaxis.solvers.scaling import Scaling
from eigenaxis.sources.base import FLOAT64, Source
from eigenaxis.sources.materialize import (
    concatenate_blocks,
    copy_block,
    count_stored_bytes,
    create_block_source,
    get_buffer_bytes,
)

MAX_STREAM_COLUMNS = 16_384
"""The maximum column count of a stream, at which the scatter matrix takes 2.1 GB."""

# Bytes of rows to buffer before accumulating. A larger buffer trades memory for fewer p×p merges.
_PENDING_BYTES = 48 << 20

# The minimum size charged for a device batch, which bounds the number of buffered batches.
_MIN_DEVICE_BLOCK_BYTES = 64 << 10

# This many small batches are stacked into one block.
_STACK_BATCH_COUNT = 256


def require_streamable(column_count: int) -> None:
    remedy = "Pass something that can be read again: an array, a file or a list of batches."
    if column_count > MAX_STREAM_COLUMNS:
        raise TooLargeError(
            f"Rows that are read only once may have up to {MAX_STREAM_COLUMNS:,} columns, and "
            f"these have {column_count:,}. {remedy}"
        )
    limits.require_memory(
        5 * 8.0 * column_count**2, f"A stream of {column_count:,} columns", remedy
    )


@dataclass(slots=True)
class StreamAccumulator:
    """Accumulates blocks of rows into moments that are accurate enough for ``options``."""

    column_count: int
    precision: np.dtype[Any]
    options: Options
    moments: ScatterMoments | None = None
    pending: list[Block] = field(default_factory=list)
    """Copies of the blocks that are not yet in ``moments``."""
    pending_bytes: int = 0
    max_sums_of_squares: Array | None = None
    """Column sums of squares up to which an unfactored scatter is known to be accurate enough."""

    def __post_init__(self) -> None:
        require_streamable(self.column_count)

    def with_source(
        self, source: Source, precision: np.dtype[Any], options: Options
    ) -> StreamAccumulator:
        """Return a copy that includes ``source``. This accumulator is unchanged, even on error."""
        stream = copy.copy(self)
        stream.pending = self.pending.copy()
        if (precision, options) != (self.precision, self.options):
            stream.precision, stream.options, stream.max_sums_of_squares = precision, options, None
        for block in source.map(_copy_and_validate):
            stream._append_block(block)
        return stream

    def _append_block(self, block: Block) -> None:
        """Buffer ``block``, and flush the buffer into ``moments`` if it is full."""
        self.pending.append(block)
        device = block.device
        # Small device batches are not stacked, so that an invalid one can still be removed.
        self.pending_bytes += max(
            count_stored_bytes(block), _MIN_DEVICE_BLOCK_BYTES if device else 0
        )
        buffer_bytes = get_buffer_bytes(device) if device else _PENDING_BYTES
        if self.pending_bytes >= max(buffer_bytes, 16 * self.column_count**2):
            if self.options.solver in ("gram", "krylov"):
                raise OptionError(
                    Keyword("solver", self.options.solver),
                    " needs all rows at once, and this stream is too long to keep in memory. Leave "
                    "it out, or pass the batches as a list.",
                )
            self._flush_pending()
        elif (
            not device
            and len(recent := self.pending[-_STACK_BATCH_COUNT:]) == _STACK_BATCH_COUNT
            and recent[0].shape[0] < _STACK_BATCH_COUNT * block.shape[0]
        ):
            # A block of one row takes far more memory than the row does.
            self.pending[-_STACK_BATCH_COUNT:] = [concatenate_blocks(recent)]

    def _flush_pending(self) -> None:
        self.moments, self.max_sums_of_squares = self._merge_pending()
        self.pending, self.pending_bytes = [], 0

    def compact_buffer(self) -> StreamAccumulator:
        """Return the accumulator, flushed if its device buffer exceeds the host's buffer limit."""
        if not self.pending or self.pending_bytes < max(_PENDING_BYTES, 16 * self.column_count**2):
            return self
        stream = copy.copy(self)
        stream._flush_pending()
        return stream

    def get_buffered_source(self) -> Source | None:
        """Return all the rows as a source if they are all still buffered, and otherwise None."""
        if self.moments or not self.pending:
            return None
        return create_block_source(self.pending, self.precision)

    def to_moments(self) -> ScatterMoments:
        """Return a copy of the moments of all rows so far, including the buffered ones."""
        if self.pending:
            return self._merge_pending()[0]
        if not self.moments:
            raise DataError("The data has no rows.")
        return self.moments.copy()

    def _merge_pending(self) -> tuple[ScatterMoments, Array | None]:
        """Return the moments including the buffered rows, and the new ``max_sums_of_squares``."""
        source = create_block_source(self.pending, self.precision)
        with use_device(source.metadata.device):
            return self._merge_source(source)

    def _merge_source(self, source: Source) -> tuple[ScatterMoments, Array | None]:
        """Add ``source`` to the scatter if that is accurate enough, and otherwise to the factor."""
        block_results = list(
            source.map(lambda block: (compute_moments(block, full=True), block), allow_views=True)
        )
        if isinstance(self.options.n_components, int):
            moments = self._merge_moments([item for item, _ in block_results])
            max_squares = self.max_sums_of_squares if moments.scale_factors is None else None
            if max_squares is None or (moments.sums_of_squares > max_squares).any():
                component_count = max(self.options.n_components, 1)
                max_squares = self._compute_square_limits(moments, component_count)
            if max_squares is not None:
                return moments, max_squares
        factorized = threads.map_ordered(lambda item: factorize_moments(*item), block_results)
        return self._merge_moments(factorized), None

    def _merge_moments(self, block_moments: Iterable[ScatterMoments]) -> ScatterMoments:
        first, *others = [self.moments, *block_moments] if self.moments else block_moments
        return functools.reduce(ScatterMoments.merge, others, first.copy())

    def _compute_square_limits(self, moments: ScatterMoments, component_count: int) -> Array | None:
        """Return the column sums of squares up to which rounding error keeps λₖ within tolerance.

        Additional rows can only increase λₖ of the scatter, so the limits hold for all later rows.
        Return None if the sums already exceed them.
        """
        options, squares = self.options, moments.sums_of_squares
        if moments.scatter is None or np.count_nonzero(squares) < component_count:
            return None
        scaling = Scaling.from_moments(replace(moments, row_count=2), True, options.scale, ddof=0)
        matrix = scaling.compute_covariance(moments.copy())
        if moments.factor is not None:
            rows = scaling.rescale_rows(copy_array(moments.factor), moments)
            matrix += rows.T @ rows
        loose_contract = replace(
            Contract.create_for_matrix(FLOAT64), variance_tolerance=0.01, residual_tolerance=0.01
        )
        values = compute_leading_eigenpairs(
            ExplicitOperator(matrix), component_count, loose_contract
        ).values
        contract = Contract.create_for_data(self.precision, options.tol, tolerance_fraction=0.1)
        noise = estimate_scatter_error_norm(
            moments.rounding_error, scaling.diagonal, scaling.diagonal.sum() / 4 + values[0]
        )
        growth_factor = contract.compute_variance_limits(values, values[0])[-1] / noise
        if growth_factor < 1:
            return None
        # Unscaled, a small column adds little error until it reaches the mean sum of squares.
        return growth_factor * (squares if options.scale else np.maximum(squares, squares.mean()))


def _copy_and_validate(block: Block) -> Block:
    """Copy a block and check that it is finite. A device defers the check, to avoid a sync."""
    block = copy_block(block)
    if not block.device:
        block.require_finite()
    return replace(block, labels=None, locate=None)


def solve_moments(moments: ScatterMoments, options: Options, precision: np.dtype[Any]) -> Solution:
    """Solve from ``moments`` alone, without the rows. ``moments.scatter`` is overwritten."""
    if not options.center:
        moments = _to_uncentred_factor(moments)
    problem = Problem.from_moments(moments, options, precision)
    if moments.factor is None:
        solution = solve_scatter(moments, problem, None, None)
        solution.reason = "the rows could be read only once"
        return solution
    return _solve_factor(moments, problem)


def _to_uncentred_factor(moments: ScatterMoments) -> ScatterMoments:
    """Uncentre ``moments`` through their factor, since squaring a large mean would lose digits."""
    if moments.factor is None:
        moments = replace(moments, factor=create_zeros((0, len(moments.mean)), moments.device))
    return moments.to_uncentred()


def _solve_factor(moments: ScatterMoments, problem: Problem) -> Solution:
    """Solve by the SVD of the factor, which preserves the eigenvalues that squaring would lose."""
    assert moments.factor is not None
    scaling, noise = problem.scaling, 0.0
    rows = scaling.rescale_rows(copy_array(moments.factor), moments)
    if moments.scatter is not None:
        explicit = ExplicitOperator(
            scaling.compute_covariance(moments), moments.rounding_error + 16 * EPSILON
        )
        xp = get_namespace(rows)
        values, vectors = xp.linalg.eigh(explicit.matrix)
        values = to_host(values)
        rows = xp.concat([rows, (vectors * move_like(np.sqrt(np.maximum(values, 0.0)), rows)).T])
        noise = explicit.estimate_error_norm(values[-1])
    varying = slice(None) if scaling.varying_columns is None else scaling.varying_columns
    if device := moments.device:
        singular_values, directions = device.factorize_svd(rows[:, varying])
    else:
        _, singular_values, directions = np.linalg.svd(rows[:, varying], full_matrices=False)
    values = to_host(singular_values)[: scaling.max_rank] ** 2

    count = problem.eigenpair_request
    if not isinstance(count, int):
        count = count.choose_count(np.append(values, np.zeros(scaling.max_rank - len(values))))
    leading_values = values[:count]
    vectors = create_zeros((rows.shape[1], len(leading_values)), device)
    vectors[varying] = directions[: len(leading_values)].T
    covariance = ExplicitOperator(rows.T @ rows, 0.0)
    residuals = compute_column_norms(
        covariance.apply(vectors) - vectors * move_like(leading_values, rows)
    )
    errors = (
        noise
        + (moments.factor_rounding_error + 64 * EPSILON) * leading_values
        + estimate_projection_error(leading_values, leading_values[0])
    )
    pairs = Eigenpairs(leading_values, vectors, residuals, errors, 0.0)
    if problem.contract.count_converged(pairs) < len(pairs):
        raise AccuracyError(
            "The rows were accumulated under different options, and their moments are not accurate "
            "enough for these eigenvalues. Fit again from the start."
        )
    reason = "the rows could be read only once, and a triangular factor keeps small variances"
    return Solution(
        problem, pairs, values, covariance, "qr", Arithmetic.DOUBLE, "SVD", reason=reason
    )
