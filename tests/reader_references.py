"""The matrix that eigenaxis reads from a file, and a strict parser to compare it with."""

import numpy as np
import scipy.sparse as sp

from eigenaxis.io import Selection
from eigenaxis.sources.file import create_file_source


def read_matrix(path):
    """Return the values that a fit of ``path`` would receive, as a dense array."""
    blocks = create_file_source(path, Selection()).map(lambda block: block.values.copy())
    return np.vstack([values.toarray() if sp.issparse(values) else values for values in blocks])


def parse_matrix_market(content):
    """Parse a Matrix Market file with Python's `int` and `float`, or raise `ValueError`."""
    banner, *lines = [line.split() for line in content.split(b"\n")]
    _, _, layout, field, symmetry = (word.decode().lower() for word in banner[:5])
    sizes, *entries = [line for line in lines if line and not line[0].startswith(b"%")]
    row_count, column_count, *entry_count = map(int, sizes)
    convert = {"real": float, "integer": int}[field]
    sign = {"general": 0, "symmetric": 1, "skew-symmetric": -1}[symmetry]
    if layout == "array":
        indices = [
            (row + 1, column + 1)
            for column in range(column_count)
            for row in range(column + (sign < 0) if sign else 0, row_count)
        ]
        entries = [(*index, *entry) for index, entry in zip(indices, entries, strict=True)]
    elif entry_count != [len(entries)]:
        raise ValueError("wrong number of entries")
    matrix = np.zeros((row_count, column_count))
    for row, column, value in entries:
        row, column = int(row) - 1, int(column) - 1
        if not (0 <= row < row_count and 0 <= column < column_count):
            raise ValueError("index out of range")
        matrix[row, column] += convert(value)
        if sign and row != column:
            matrix[column, row] += sign * convert(value)
    return matrix
