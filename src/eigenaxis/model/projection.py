"""A model's operations on one block of rows, on the host or on a device, and their gradients.

Centring, scaling and whitening are applied here. This module must not import PyTorch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from eigenaxis._typing import MissingOption, WhitenOption
from eigenaxis.backends import create_block
from eigenaxis.backends.block import Array, Block, NativeArray
from eigenaxis.backends.namespace import find_array_device, move_like, to_contiguous, to_host
from eigenaxis.errors import OptionError
from eigenaxis.solvers.options import FILL_METHODS
from eigenaxis.solvers.scaling import Centre
from eigenaxis.sources.base import FLOAT32, FLOAT64, SourceMetadata

if TYPE_CHECKING:
    from eigenaxis.backends.gpu import DeviceBlock
    from eigenaxis.preprocessing.imputation import Filler

# Operands are rounded to float32 only if each scale and deviation is within this factor of 1. Their
# products and quotients are then far from overflow and underflow.
_MAX_FLOAT32_FACTOR = 2.0**40


class Operation(Protocol):
    """An unbound method of `Projection` that maps a block to one result per row."""

    def __call__(
        self, projection: Projection, block: Block, /, dtype: np.dtype[Any]
    ) -> NativeArray: ...


def whiten_scores(scores: NativeArray, deviations: Array) -> NativeArray:
    """Divide each column of scores by its standard deviation. A null component gives zeros."""
    return scores / move_like(np.where(deviations > 0, deviations, np.inf), scores)


@dataclass(frozen=True)
class Projection:
    """The map z = (x − centre) / scale @ basis and its inverse, on the block's device."""

    centre: Centre
    scale: Array
    basis: NativeArray
    """p×k, in float64."""
    deviations: Array
    """Standard deviation of each column of z."""
    whiten: WhitenOption
    """With ``"zca"``, the whitened scores are rotated back to the feature axes."""
    missing: MissingOption
    noise_deviation: float
    """Root mean square of the residual per discarded direction."""
    filler: Filler | None = None
    """The imputation model, if the fit imputed any value."""

    @cached_property
    def unwhitened_matrix(self) -> NativeArray:
        """The p×k matrix from centred rows to unwhitened scores."""
        if (self.scale == 1).all():
            return self.basis
        return to_contiguous(self.basis / move_like(self.scale[:, None], self.basis))

    @cached_property
    def whitening_matrix(self) -> NativeArray:
        """The p×k matrix from centred rows to scores of unit variance."""
        if np.isnan(self.deviations).any():
            raise OptionError("This needs the variances. Pass them to Model.from_components.")
        return whiten_scores(self.unwhitened_matrix, self.deviations)

    @cached_property
    def forward_matrix(self) -> NativeArray:
        """The p×k matrix from centred rows to the model's scores, before any ZCA rotation."""
        return self.whitening_matrix if self.whiten else self.unwhitened_matrix

    @cached_property
    def reconstruction_matrix(self) -> NativeArray:
        """The k×p matrix from unwhitened scores to centred rows."""
        return to_contiguous(self.basis.T * move_like(self.scale, self.basis))

    @cached_property
    def _inverse_matrix(self) -> NativeArray:
        """The k×p matrix that inverts `forward_matrix` on the span of the components."""
        if not self.whiten:
            return self.reconstruction_matrix
        return self.reconstruction_matrix * move_like(self.deviations[:, None], self.basis)

    @cached_property
    def _transposed_basis(self) -> NativeArray:
        return to_contiguous(self.basis.T)

    def list_jacobian_factors(self, operation: Operation) -> list[NativeArray] | None:
        """Return the matrices whose product is the Jacobian of ``operation``, if it is affine."""
        is_zca = self.whiten == "zca"
        if operation is Projection.compute_scores:
            return (
                [self.forward_matrix, self._transposed_basis] if is_zca else [self.forward_matrix]
            )
        if operation is Projection.inverse_transform:
            return [self.basis, self._inverse_matrix] if is_zca else [self._inverse_matrix]
        if operation is Projection.reconstruct:
            return [self.unwhitened_matrix, self.reconstruction_matrix]
        return None

    @cached_property
    def _mean_scores(self) -> Array:
        return self.centre.high @ self.forward_matrix

    @cached_property
    def _low_scores(self) -> Array:
        return self.centre.low @ self.forward_matrix

    def standardize_scores(self, scores: NativeArray) -> NativeArray:
        """Whiten unwhitened scores, whether or not the model does."""
        return whiten_scores(scores, self.deviations)

    def apply_whitening(self, scores: NativeArray) -> NativeArray:
        """Convert unwhitened scores to those of `compute_scores`."""
        if not self.whiten:
            return scores
        whitened = self.standardize_scores(scores)
        return whitened @ self.basis.T if self.whiten == "zca" else whitened

    def compute_small_scores(self, rows: Array) -> Array:
        """Return the scores of a small array of finite floats, with minimal call overhead."""
        scores = (rows - self.centre.high).dot(self.forward_matrix)
        scores -= self._low_scores
        return scores.dot(self.basis.T) if self.whiten == "zca" else scores

    def compute_sparse_scores(self, matrix: Any) -> Array | None:
        """Return the scores of a CSR or CSC matrix of floats, without sorting it.

        Return None if it has a non-finite element, or if a column must be centred explicitly.
        """
        from eigenaxis.backends.sparse_input import check_indices, multiply_compressed

        if self.whiten == "zca" or not self.basis.size or not self.centre.is_near_zero:
            return None
        is_sorted = check_indices(matrix)
        with np.errstate(all="ignore"):
            scores = multiply_compressed(matrix, self.forward_matrix, self._mean_scores, is_sorted)
            return scores if np.isfinite(scores[:, 0].sum()) else None

    def compute_scores(self, block: Block, dtype: np.dtype[Any] = FLOAT64) -> NativeArray:
        """Return the scores, whitened if the model whitens."""
        if self.whiten == "zca":
            scores = self.compute_checked(
                block, lambda rows: self.project(rows, self.whitening_matrix)
            )
            return create_block(scores).project(None, self._transposed_basis, None, dtype)
        return self.compute_checked(
            block, lambda rows: self.project(rows, self.forward_matrix, dtype)
        )

    def inverse_transform(self, scores: Block, dtype: np.dtype[Any] = FLOAT64) -> NativeArray:
        """Return the rows with these ``scores`` and zero residual."""
        block, origin = scores, None if scores.integer_offset is None else -scores.integer_offset
        with np.errstate(all="ignore"):
            if self.whiten == "zca":
                block, origin = create_block(scores.project(origin, self.basis, None)), None
            rows = self.expand(block, origin, self._inverse_matrix, dtype)
            if self.missing != "drop" and not self._is_finite_result(scores, rows):
                scores.require_finite()
        return rows

    def reconstruct(self, block: Block, dtype: np.dtype[Any] = FLOAT64) -> NativeArray:
        """Return each row's projection onto the components, in the units of the fitted columns."""
        scores = self.compute_checked(
            block, lambda rows: self.project(rows, self.unwhitened_matrix)
        )
        return self.expand(create_block(scores), None, self.reconstruction_matrix, dtype)

    def compute_q(self, block: Block, dtype: np.dtype[Any] = FLOAT64) -> NativeArray:
        """Return each row's squared residual norm, in scaled units."""

        def compute_residuals(rows: Block) -> NativeArray:
            return rows.compute_residuals(
                *self.centre.split(rows, minimize_offset=True), 1 / self.scale, self.basis
            )

        return _to_dtype(block, self.compute_checked(block, compute_residuals), dtype)

    def compute_t2(self, block: Block, dtype: np.dtype[Any] = FLOAT64) -> NativeArray:
        """Return each row's Hotelling T² statistic."""
        scores = self.compute_checked(block, lambda rows: self.project(rows, self.whitening_matrix))
        return _to_dtype(block, block.xp.vecdot(scores, scores), dtype)

    def project(
        self, block: Block, matrix: NativeArray, dtype: np.dtype[Any] = FLOAT64
    ) -> NativeArray:
        """Return (X − centre) @ matrix, without checking for non-finite values."""
        origin, mean_offset = self.centre.split(block)
        return block.project(origin, matrix, move_like(mean_offset, matrix) @ matrix, dtype)

    def expand(
        self, scores: Block, origin: Array | None, matrix: NativeArray, dtype: np.dtype[Any]
    ) -> NativeArray:
        """Return (scores − origin) @ matrix + centre, without checking for non-finite values."""
        return scores.project(origin, matrix, -self.centre.high, dtype)

    def compute_checked(self, block: Block, compute: Callable[[Block], NativeArray]) -> NativeArray:
        """Return ``compute(block)``, handling non-finite elements only if the result reveals any.

        According to `missing`, a row with missing values raises, is imputed first, or gives NaN.
        """
        with np.errstate(all="ignore"):
            result = compute(block)
            if self._is_finite_result(block, result):
                return result
        if self.missing not in FILL_METHODS:
            block.require_finite(allow_missing=self.missing == "drop")
            return result
        return compute(self.impute_block(block))

    def _is_finite_result(self, block: Block, result: NativeArray) -> bool:
        """Return whether ``block`` is finite. A NaN in a row propagates to all its results."""
        if not self.basis.shape[1]:
            return False
        first_column = result if result.ndim == 1 else result[:, 0]
        return math.isfinite(block.xp.sum(first_column))

    def impute_block(self, block: Block) -> Block:
        """Impute the missing values of ``block``. Raise if it has an infinite element."""
        return self.effective_filler.impute_block(block)

    @cached_property
    def effective_filler(self) -> Filler:
        """The fit's imputation model, or one built from the components if the fit had none."""
        from eigenaxis.preprocessing.imputation import Filler

        return self.filler or Filler.from_components(
            self.centre, self.scale, to_host(self.basis), self.deviations, self.noise_deviation
        )


@dataclass(frozen=True)
class DeviceProjection(Projection):
    """A `Projection` whose ``basis`` is on a device. A float32 result uses float32 operands."""

    def project(
        self, block: Block, matrix: NativeArray, dtype: np.dtype[Any] = FLOAT64
    ) -> NativeArray:
        if block.integer_offset is not None:
            return super().project(block, matrix, dtype)

        def prepare() -> tuple[NativeArray, NativeArray]:
            origin, mean_offset = self.centre.split(block)
            return block.to_device(origin), block.to_device(mean_offset) @ matrix

        origin, bias = self._get_operand(matrix, "shift", prepare)
        return block.project(origin, self._round_matrix(block, matrix, dtype), bias, dtype)

    def expand(
        self, scores: Block, origin: Array | None, matrix: NativeArray, dtype: np.dtype[Any]
    ) -> NativeArray:
        bias = self._get_operand(
            self.centre, "negated", lambda: scores.to_device(-self.centre.high)
        )
        return scores.project(origin, self._round_matrix(scores, matrix, dtype), bias, dtype)

    def _round_matrix(self, block: Block, matrix: NativeArray, dtype: np.dtype[Any]) -> NativeArray:
        block = cast("DeviceBlock", block)
        if dtype != FLOAT32 or not (self._is_float32_safe and block.has_float32_product):
            return matrix

        def prepare() -> NativeArray:
            # Tensor cores need each column to be contiguous.
            rows = block.device.allocate(matrix.shape[::-1], block.xp.float32)
            rows[...] = matrix.T
            return rows.T

        return self._get_operand(matrix, "float32", prepare)

    def _get_operand(self, owner: object, name: str, prepare: Callable[[], Any]) -> Any:
        """Return ``prepare()``, cached by the identity of ``owner`` and by ``name``."""
        key = id(owner), name
        if key not in self._operands:
            self._operands[key] = owner, prepare()  # the reference keeps the id from being reused
        return self._operands[key][1]

    @cached_property
    def _operands(self) -> dict[tuple[int, str], tuple[object, Any]]:
        return {}

    @cached_property
    def _is_float32_safe(self) -> bool:
        magnitudes = np.concatenate([self.scale, self.deviations[self.deviations > 0]])
        return bool(
            1 / _MAX_FLOAT32_FACTOR < magnitudes.min() <= magnitudes.max() < _MAX_FLOAT32_FACTOR
        )


def attach_gradient(
    result: Any, metadata: SourceMetadata, imputes: bool, jacobian: Sequence[NativeArray]
) -> Any:
    """Make autograd treat ``result`` as the product of the tracked tensor and ``jacobian``.

    ``result`` was computed without autograd. A term that is exactly zero carries the derivative,
    so the value is the same with and without gradients.
    """
    tensor = metadata.tracked_tensor.to_dense()
    if metadata.is_preprocessed or (imputes and tensor.isnan().any()):
        step = "preprocessing" if metadata.is_preprocessed else "imputation"
        raise OptionError(
            f"The tensor requires a gradient, and the model's {step} is not differentiable. "
            "Pass tensor.detach(), or call this under torch.no_grad()."
        )
    device, zero_term = find_array_device(result), (tensor - tensor.detach()).to(result.dtype)
    assert device is not None
    for matrix in jacobian:
        # Autograd cannot save a matrix that was cached in inference mode, but it can save a copy.
        zero_term = zero_term @ device.convert_result(matrix).to(result.dtype, copy=True)
    return result + zero_term


def _to_dtype(block: Block, result: NativeArray, dtype: np.dtype[Any]) -> NativeArray:
    with np.errstate(over="ignore"):
        return block.xp.astype(result, getattr(block.xp, dtype.name), copy=False)
