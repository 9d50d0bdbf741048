"""Row blocks and their numerical operations, for dense, sparse and GPU arrays."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from eigenaxis.backends.block import Array, Block, Names
from eigenaxis.backends.dispatch import select_dense_block_class, split_integer_offset
from eigenaxis.errors import RowLocation

__all__ = ["create_block", "is_sparse", "split_integer_offset"]


def is_sparse(values: object) -> bool:
    """Return whether ``values`` is a SciPy sparse matrix, without importing SciPy."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(values)


def create_block(
    values: Any,
    weights: Array | None = None,
    start: int = 0,
    *,
    integer_offset: Array | None = None,
    features: Names | None = None,
    labels: Any = None,
    locate: Callable[[int], RowLocation] | None = None,
    split_offset: bool = True,
) -> Block:
    """Wrap ``values`` in the `Block` subclass for its array type, with the given fields.

    If ``split_offset`` is true, large 64-bit integers without an ``integer_offset`` are given one.
    """
    block_class: type[Block]
    split_offset = split_offset and integer_offset is None
    if isinstance(values, np.ndarray):
        if split_offset and values.dtype.kind in "iu" and values.itemsize == 8:
            values, integer_offset = split_integer_offset(values)
        block_class = select_dense_block_class(values)
    elif is_sparse(values):
        from eigenaxis.backends import sparse, sparse_input

        values = sparse.to_canonical_csr(values)
        if split_offset and values.dtype.kind in "iu" and values.dtype.itemsize == 8:
            values, integer_offset = sparse_input.split_sparse_offset(values)
        block_class = sparse_input.select_sparse_block_class(values)
    else:
        from eigenaxis.backends.gpu import DeviceBlock

        block_class = DeviceBlock
    return block_class(values, weights, start, integer_offset, features, labels, locate)
