"""Products of the solvers' float64 matrices, on their device or partitioned over the pool."""

import numpy as np

from eigenaxis.backends import create_block, jit
from eigenaxis.backends.block import EPSILON, NativeArray
from eigenaxis.backends.namespace import (
    create_identity,
    factorize_cholesky,
    get_device,
    get_namespace,
    is_column_major,
    to_device,
)
from eigenaxis.runtime.threads import map_parallel, partition_range, run_partitioned

# Up to this many vectors, a product is bound by reading the large matrix.
_MAX_THIN_VECTORS = 32

# Below this many multiply-adds, a product is a single BLAS call.
_MIN_PARALLEL_WORK = 3 << 20


def matmul(left: NativeArray, right: NativeArray) -> NativeArray:
    """Return ``left @ right`` in float64, partitioned along the longest of its three dimensions."""
    if not isinstance(left, np.ndarray):
        return left @ right
    # A product with fewer than eight vectors is memory-bound, and takes as long as one with eight.
    work = max(left.size * max(right.shape[1], 8), right.size * 8)
    if work < _MIN_PARALLEL_WORK:
        return left @ right
    dimensions = (*left.shape, right.shape[1])
    if dimensions[2] <= min(_MAX_THIN_VECTORS, dimensions[0]) and jit.get_tuned_vector_bytes():
        # BLAS would first pack the large matrix. The result may be row-major or column-major.
        return create_block(left.T).project_transposed(None, right)
    split_axis = dimensions.index(max(dimensions))
    if split_axis == 1:
        head, *others = map_parallel(
            lambda partition: left[:, partition] @ right[partition],
            partition_range(dimensions[1], work),
        )
        return sum(others, head)
    product = np.empty((dimensions[0], dimensions[2]))

    def multiply_partition(partition: slice) -> None:
        if split_axis:
            np.matmul(left, right[:, partition], out=product[:, partition])
        else:
            np.matmul(left[partition], right, out=product[partition])

    run_partitioned(multiply_partition, dimensions[split_axis], work)
    return product


def add_product(matrix: NativeArray, left: NativeArray, right: NativeArray) -> None:
    """Add leftᵀ·right to ``matrix`` in place, in cache-sized panels with no full temporary."""
    if device := get_device(matrix):
        device.accumulate_product(matrix, to_device(left.T, device), to_device(right, device))
        return
    step = max((1 << 15) // max(matrix.shape[1], 1), 4 * len(left))
    if len(left) == 1:  # NumPy does not use BLAS for an inner dimension of 1
        left, right = np.concatenate([left, left]), np.concatenate([right, 0 * right])

    def add_partition(partition: slice) -> None:
        for start in range(partition.start, partition.stop, step):
            rows = slice(start, min(start + step, partition.stop))
            matrix[rows] += left[:, rows].T @ right

    run_partitioned(add_partition, len(matrix), max(len(left), 24) * matrix.size)


def orthonormalize(columns: NativeArray, tolerance: float = 0.0) -> NativeArray:
    """Return Q of the QR factorisation of well conditioned columns, by Cholesky QR.

    Columns that are already orthonormal to within ``tolerance`` are returned unchanged.
    """
    xp, identity = get_namespace(columns), create_identity(columns.shape[1], get_device(columns))
    for _ in range(2):
        deviation = compute_column_gram(columns) - identity
        error = float(abs(deviation).max())
        if np.isnan(error):
            raise np.linalg.LinAlgError("the columns are not finite")
        if error < max(tolerance, 16 * EPSILON):
            break
        if error**2 * len(deviation) < EPSILON:  # the factor's inverse, to first order
            inverse = identity - xp.triu(deviation) + identity * deviation / 2
        else:
            inverse = _invert_cholesky(deviation + identity, identity)
        # Preserve the memory order of the columns.
        is_transposed = is_column_major(columns) and len(deviation) > _MAX_THIN_VECTORS
        columns = matmul(inverse.T, columns.T).T if is_transposed else matmul(columns, inverse)
        if error * len(deviation) < 0.5:
            break
    return columns


def _invert_cholesky(matrix: NativeArray, identity: NativeArray) -> NativeArray:
    """Return the inverse of the upper Cholesky factor."""
    factor, device = factorize_cholesky(matrix), get_device(matrix)
    return np.linalg.inv(factor) if device is None else device.divide_triangular(identity, factor)


def compute_column_gram(columns: NativeArray) -> NativeArray:
    """Return columnsᵀ·columns, at half the cost of a general product."""
    if not isinstance(columns, np.ndarray):
        return columns.T @ columns
    work = columns.size * max(columns.shape[1] / 2, 8)
    if work < _MIN_PARALLEL_WORK:
        return columns.T @ columns
    partitions = partition_range(len(columns), work)
    head, *others = map_parallel(
        lambda partition: columns[partition].T @ columns[partition], partitions
    )
    return sum(others, head)
