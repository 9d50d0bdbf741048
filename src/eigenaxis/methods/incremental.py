"""Mergeable moments of a data set, and the incremental fit that implements ``partial_fit``."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from eigenaxis._typing import (
    ComponentRequest,
    Data,
    FloatArray,
    ScaleOption,
    Weights,
    WhitenOption,
)
from eigenaxis.backends import create_block
from eigenaxis.backends.block import Arithmetic, Array, Block, Names
from eigenaxis.errors import DataError
from eigenaxis.io import Selection, find_column_indices
from eigenaxis.migrations import PickleState, add_version, set_public_module, upgrade_state
from eigenaxis.model import Model
from eigenaxis.model.postprocess import build_model
from eigenaxis.solvers import require_columns, solve_stream
from eigenaxis.solvers.moments import ScatterMoments, compute_moments, factorize_moments
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.spectrum import resolve_fixed_count
from eigenaxis.solvers.streaming import StreamAccumulator, require_streamable, solve_moments
from eigenaxis.sources import open_source
from eigenaxis.sources.base import Source, SourceMetadata
from eigenaxis.sources.views import select_complete_rows

if TYPE_CHECKING:
    from eigenaxis.solvers.scaling import Scale


@set_public_module
@dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """The total weight, mean and scatter matrix of a set of rows, which determine its PCA.

    Create one with `Moments.of`. It is immutable and picklable, and its size is O(p²) for p
    columns and any number of rows. The scatter matrix is stored as a factor, so that every later
    `fit` meets the accuracy contract.

    Attributes
    ----------
    features : tuple or None
        The column names, if the data had any.
    precision : dtype
        The dtype of the results of `fit`.

    References
    ----------
    Chan, T. F., Golub, G. H. and LeVeque, R. J. (1983). Algorithms for computing the sample
    variance: analysis and recommendations. *The American Statistician*, 37(3), 242–247.

    Examples
    --------
    >>> import eigenaxis as ea
    >>> left, right = ea.Moments.of([[2.0, 1.0]]), ea.Moments.of([[4.0, 5.0], [6.0, 3.0]])
    >>> left.merge(right).fit(1).variances.round(6)
    array([6.])
    """

    summary: ScatterMoments
    features: Names | None
    precision: np.dtype[Any]

    @classmethod
    def of(cls, data: Data, weights: Weights | None = None) -> Moments:
        """Compute the moments of ``data`` in one pass.

        Parameters
        ----------
        data : array_like of shape (n_samples, n_features)
            Any data that `eigenaxis.fit` accepts, without missing values. It may have no rows.
        weights : array_like or str, optional
            The frequency weight of each row, or the name of the column that holds the weights.

        Returns
        -------
        Moments
            The moments of the rows.
        """
        source = open_source(data, Selection(weights=weights))
        metadata = source.metadata
        require_streamable(metadata.column_count)
        if metadata.row_count == 0 or not metadata.column_count:
            zeros = np.zeros(metadata.column_count)
            summary = ScatterMoments(0, 0.0, zeros, zeros, None, None, 0.0)
        else:
            summary = source.reduce(_factorize_block, ScatterMoments.merge).to_device(None)
        return cls(summary, metadata.features, metadata.precision)

    @property
    def weight(self) -> float:
        """The sum of the row weights, which is the row count for unweighted rows."""
        return self.summary.weight

    @property
    def mean(self) -> FloatArray:
        """The weighted mean of each column."""
        return self.summary.mean.copy()

    @property
    def scatter(self) -> FloatArray:
        """The scatter matrix, Σ w·(x − mean)(x − mean)ᵀ."""
        factor = self.summary.rescale(None).factor
        return np.zeros((len(self.mean),) * 2) if factor is None else factor.T @ factor

    def merge(self, other: Moments) -> Moments:
        """Combine the moments of two disjoint sets of rows.

        Parameters
        ----------
        other : Moments
            Moments with the same columns. Named columns are matched by name.

        Returns
        -------
        Moments
            The moments of the union.
        """
        column_count, other_column_count = len(self.mean), len(other.mean)
        if column_count != other_column_count:
            raise DataError(
                f"One part has {column_count:,} columns and the other {other_column_count:,}. "
                "Give both the same columns."
            )
        summary = other.summary
        if self.features and other.features and self.features != other.features:
            order = find_column_indices(self.features, other.features)
            reordered = {
                name: array[..., order]
                for name in ("mean", "mean_low", "scale_factors", "factor")
                if (array := getattr(summary, name)) is not None
            }
            summary = replace(summary, **reordered)
        precision = np.promote_types(self.precision, other.precision)
        return Moments(self.summary.merge(summary), self.features or other.features, precision)

    def fit(
        self,
        n_components: ComponentRequest = None,
        scale: ScaleOption = False,
        center: bool = True,
        whiten: WhitenOption = False,
        ddof: float = 1,
        tol: float | None = None,
    ) -> Model:
        """Compute the PCA of the rows from their moments.

        Parameters
        ----------
        n_components, scale, center, whiten, ddof, tol
            As in `eigenaxis.fit`.

        Returns
        -------
        Model
            The model of all the rows.
        """
        options = Options(n_components, center, cast("Scale", scale), whiten, ddof, tol=tol)
        options = options.align_scale(self.features, len(self.mean))
        if not self.summary.row_count:
            raise DataError("The data has no rows or no columns.")
        return build_model(solve_moments(self.summary, options, self.precision), self.features)

    def __getstate__(self) -> PickleState:
        summary = _encode_summary(self.summary)
        return add_version(
            {"summary": summary, "features": self.features, "dtype": self.precision.name}
        )

    def __setstate__(self, state: PickleState) -> None:
        state = upgrade_state("moments", state)
        summary = _decode_summary(state["summary"])
        vars(self).update(vars(Moments(summary, state["features"], np.dtype(state["dtype"]))))

    def __repr__(self) -> str:
        return f"Moments of {self.summary.row_count:,} rows × {len(self.mean):,} columns"


class IncrementalFit:
    """A fit that accumulates batches, and solves only when `model` is accessed.

    ``initial_summary`` holds the moments of any rows that precede the first batch.
    """

    def __init__(
        self,
        metadata: SourceMetadata,
        options: Options,
        initial_summary: ScatterMoments | None = None,
    ) -> None:
        require_columns(metadata)
        self.features: Names | None = metadata.features
        self.n_features = metadata.column_count
        self.stream = StreamAccumulator(
            metadata.column_count, metadata.precision, options, initial_summary
        )
        self.to_device: Callable[[Array], Any] | None = None
        self.cached_model: Model | None = None

    def add(self, batch: Source, options: Options) -> None:
        """Add ``batch`` atomically: none of its rows are added if this raises.

        A batch on a device is validated when its moments are computed, possibly in a later call.
        """
        if batch.metadata.column_count != self.n_features:
            raise DataError(
                f"X has {batch.metadata.column_count} features, but PCA is expecting "
                f"{self.n_features} features as input. Every batch needs the same columns."
            )
        resolve_fixed_count(options.n_components, None, self.n_features)
        precision = np.promote_types(self.stream.precision, batch.metadata.precision)
        if options.missing == "drop":
            batch = batch.transform_blocks(select_complete_rows, row_count=None)
        try:
            # After a solve, compact the buffer, so that later solves do not process its rows again.
            stream = self.stream.compact_buffer() if self.cached_model else self.stream
            self.stream = stream.with_source(batch, precision, options)
        except DataError:
            self._discard_invalid_batches(" The batch of this call was not added: pass it again.")
            raise
        self.to_device, self.cached_model = batch.to_device, None

    @property
    def row_count(self) -> int:
        """The number of rows so far, computed without solving."""
        summary, pending = self.stream.moments, self.stream.pending
        return (summary.row_count if summary else 0) + sum(block.shape[0] for block in pending)

    @property
    def model(self) -> Model:
        """The model of the rows so far, cached until the next batch."""
        if self.cached_model is None:
            try:
                solution = solve_stream(self.stream)
                self.cached_model = build_model(solution, self.features, self.to_device)
            except DataError:
                self._discard_invalid_batches(" Access the result again to fit the others.")
                raise
        return self.cached_model

    def _discard_invalid_batches(self, remedy: str) -> None:
        """Remove the pending device batches that have a non-finite value, and raise if any do."""
        stream, errors, valid = self.stream, [], []
        start = stream.moments.row_count if stream.moments else 0
        for block in stream.pending:
            try:
                if block.device:
                    with block.device.activate():
                        replace(block, start=start).require_finite()
                valid.append(block)
            except DataError as error:
                errors.append((error, block.shape[0]))
            start += block.shape[0]
        if errors:
            stream.pending, first_error = valid, errors[0][0]
            row_count = sum(count for _, count in errors)
            raise type(first_error)(
                first_error.message,
                f" Rows are counted from the first batch. The earlier batches with such values, "
                f"{row_count:,} rows in all, were left out, and the others are kept.{remedy}",
            ) from None


def encode_incremental(incremental: IncrementalFit) -> PickleState:
    """Return the pickled state of a fit in progress. Batches on a device stay there."""
    from eigenaxis.model.serialization import encode_device, encode_options

    stream: StreamAccumulator = incremental.stream
    with suppress(DataError):  # an invalid batch is kept, to be reported after loading
        stream = stream.compact_buffer()
    return {
        "features": incremental.features,
        "column_count": stream.column_count,
        "dtype": stream.precision.name,
        "options": encode_options(stream.options),
        "summary": None if stream.moments is None else _encode_summary(stream.moments),
        "blocks": [_encode_block(block) for block in stream.pending],
        "buffer_bytes": stream.pending_bytes,
        "max_sums_of_squares": stream.max_sums_of_squares,
        "device": encode_device(incremental.to_device),
        "model": incremental.cached_model,
    }


def decode_incremental(state: PickleState) -> IncrementalFit:
    """Invert `encode_incremental`."""
    from eigenaxis.model.serialization import decode_device, decode_options

    # The constructors require memory for solving, which loading a solved fit must not need.
    stream: StreamAccumulator = object.__new__(StreamAccumulator)
    stream.column_count, stream.precision = state["column_count"], np.dtype(state["dtype"])
    stream.options = decode_options(state["options"])
    stream.moments = None if state["summary"] is None else _decode_summary(state["summary"])
    stream.pending = [_decode_block(block) for block in state["blocks"]]
    stream.pending_bytes = state["buffer_bytes"]
    stream.max_sums_of_squares = state["max_sums_of_squares"]
    incremental: IncrementalFit = object.__new__(IncrementalFit)
    incremental.features, incremental.n_features = state["features"], state["column_count"]
    incremental.stream, incremental.cached_model = stream, state["model"]
    incremental.to_device = decode_device(state["device"])
    return incremental


def _encode_summary(summary: ScatterMoments) -> PickleState:
    """Return the pickled state of a summary. Matrices on a device stay there."""
    return {
        "row_count": summary.row_count,
        "weight": summary.weight,
        "mean": summary.mean,
        "mean_low": summary.mean_low,
        "scale_factors": summary.scale_factors,
        "scatter": summary.scatter,
        "rounding_error": summary.rounding_error,
        "factor": summary.factor,
        "factor_rounding_error": summary.factor_rounding_error,
        "arithmetic": int(summary.arithmetic),
    }


def _decode_summary(state: PickleState) -> ScatterMoments:
    """Invert `_encode_summary`."""
    return ScatterMoments(
        row_count=state["row_count"],
        weight=state["weight"],
        mean=state["mean"],
        mean_low=state["mean_low"],
        scale_factors=state["scale_factors"],
        scatter=state["scatter"],
        rounding_error=state["rounding_error"],
        factor=state["factor"],
        factor_rounding_error=state["factor_rounding_error"],
        arithmetic=Arithmetic(state["arithmetic"]),
    )


def _factorize_block(block: Block) -> ScatterMoments:
    return factorize_moments(compute_moments(block, full=True), block)


def _encode_block(block: Block) -> PickleState:
    return {
        "values": block.values,
        "weights": block.weights,
        "first_row": block.start,
        "offset": block.integer_offset,
        "features": block.features,
    }


def _decode_block(state: PickleState) -> Block:
    return create_block(
        state["values"],
        state["weights"],
        state["first_row"],
        integer_offset=state["offset"],
        features=state["features"],
        split_offset=False,
    )
