"""Row sources: arrays, data frames, files, batches, Dask collections and GPU arrays.

`open_source` is the only function that dispatches on the type of the user's data.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from eigenaxis.backends import is_sparse
from eigenaxis.errors import DataError
from eigenaxis.io import Selection
from eigenaxis.io.options import File
from eigenaxis.sources.array import ArraySource, get_row_weights, open_array, require_real_table
from eigenaxis.sources.base import Source, get_index, is_default_index, require_id_order

DEFAULT_SELECTION = Selection()

_FRAME_LIBRARIES = ("pandas", "polars", "pyarrow", "narwhals", "modin", "cudf")


def open_source(
    data: Any, selection: Selection = DEFAULT_SELECTION, as_frame: bool = True
) -> Source:
    """Return the `Source` for any supported type of ``data``. A `Source` is returned unchanged.

    With ``as_frame=False``, the per-row results of a data frame are arrays instead of frames.
    """
    if isinstance(data, np.ndarray):
        return open_array(data, selection)
    if isinstance(data, Source):
        return data
    if is_sparse(data):
        from eigenaxis.backends.sparse_input import to_validated_csr

        require_real_table(data)
        return ArraySource(to_validated_csr(data), get_row_weights(selection))
    libraries = {base_class.__module__.partition(".")[0] for base_class in type(data).__mro__}
    if _is_file_input(data):
        from eigenaxis.sources.file import open_file

        if is_default_index(weight_index := get_index(selection.weights)):
            return open_file(data, selection)
        source = open_file(data, replace(selection, labels=True))
        require_id_order(source, weight_index)
        return source
    if not libraries.isdisjoint(("dask", "dask_expr")):
        from eigenaxis.sources.dask.collections import open_dask

        return open_dask(data, selection, as_frame, open_source)
    if "cupyx" in libraries:
        from eigenaxis.sources.device import open_cupy_matrix

        return open_cupy_matrix(data, get_row_weights(selection))
    if not libraries.isdisjoint(_FRAME_LIBRARIES):
        from eigenaxis.sources.frame import FrameSource, is_frame

        if "pyarrow" in libraries and hasattr(data, "to_struct_array") and not is_frame(data):
            import pyarrow as pa

            data = pa.table(data)
        if is_frame(data):
            return FrameSource(data, selection, as_frame)
    elif hasattr(data, "__dlpack__"):
        from eigenaxis.sources.device import open_device

        return open_device(data, selection)
    if "anndata" in libraries:
        raise DataError("Pass an AnnData object's matrix, such as adata.X, or its .h5ad file.")
    if _is_series_list(data):
        import pandas as pd

        return open_source(pd.DataFrame(list(data)), selection, as_frame=False)
    if _is_batch_iterable(data):
        from eigenaxis.sources.batches import BatchSource, require_batches

        require_batches(data)
        return BatchSource(data, selection, open_source)
    return open_array(data, selection)


def _is_file_input(data: Any) -> bool:
    files = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(file, str | os.PathLike | File) for file in files)


def _is_series_list(data: Any) -> bool:
    """Return whether data is a list of pandas Series, whose indexes name the columns."""
    if not isinstance(data, list | tuple):
        return False
    are_series = all(get_index(row) is not None and row.ndim == 1 for row in data)
    return are_series and not all(is_default_index(row.index) for row in data)


def _is_batch_iterable(data: Any) -> bool:
    """Return whether ``data`` is an iterable of 2D tables, as opposed to a list of rows."""
    if isinstance(data, list | tuple):
        return bool(data) and len(getattr(data[0], "shape", ())) == 2
    return (
        isinstance(data, Iterable)
        and not isinstance(data, Mapping | bytes | memoryview)
        and not hasattr(data, "__array__")
    )
