"""Opening, aligning and weighting xarray fields, and flattening them to samples × grid cells."""

import math
import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from eigenaxis.backends.block import Array, Names
from eigenaxis.errors import DataError, OptionError, import_extra
from eigenaxis.runtime import limits

_LATITUDE_NAMES = {"lat", "lats", "latitude", "latitudes", "nav_lat", "xlat", "tlat"}
# The CF conventions' spellings of the unit of latitude.
_LATITUDE_UNITS = {"degrees_north", "degree_north", "degree_N", "degrees_N", "degreeN", "degreesN"}


@dataclass(frozen=True)
class Axes:
    """A group of dimensions and their coordinates, which are flattened into one matrix axis."""

    dims: Names
    shape: tuple[int, ...]
    coords: Any

    @classmethod
    def from_field(cls, field: Any, dims: Names) -> Axes:
        other_dims = [dim for dim in field.dims if dim not in dims]
        coords = field.coords.to_dataset().drop_dims(other_dims, errors="ignore").compute().coords
        return cls(dims, tuple(field.sizes[dim] for dim in dims), coords)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def format_location(self, index: int) -> str:
        """Return the coordinates of a flat ``index`` as text, such as ``lat=10.0, lon=200.0``."""
        positions = zip(self.dims, np.unravel_index(index, self.shape), strict=True)
        return ", ".join(
            f"{dim}={self.coords[dim].values[position] if dim in self.coords else position}"
            for dim, position in positions
        )

    def flatten_array(self, values: Any) -> Array:
        """Broadcast a DataArray to all of these dimensions, and return it as a float64 vector."""
        sizes = dict(zip(self.dims, self.shape, strict=True))
        return np.asarray(values.variable.set_dims(sizes).values, np.float64).reshape(-1)

    def align_field(self, field: Any, description: str) -> Any:
        """Return ``field`` reindexed to these coordinates along the shared dimensions.

        Indexes are matched first, and then auxiliary coordinates, such as a station's name or a
        two-dimensional latitude. Position is used only where one side has no coordinate.
        """
        indexed = [dim for dim in self.dims if dim in field.indexes and dim in self.coords.indexes]
        for dim in indexed:
            expected, index = self.coords.indexes[dim], field.indexes[dim]
            if not index.equals(expected):
                field = field.isel({dim: _locate_labels(expected, index, f"{description}'s {dim}")})
        fitted, actual = (_get_labels(coords, self.dims) for coords in (self.coords, field.coords))
        shared = [name for name in fitted if name in actual]
        matched_dims = {dim for name in shared for dim in fitted[name].dims}
        if unmatched := _collect_dims(fitted) & _collect_dims(actual) & {*self.dims} - matched_dims:
            raise DataError(
                f"{description} has the coordinates {_format_names(actual)}, and the fitted field "
                f"has {_format_names(fitted)}. Rename them, so that {_format_names(unmatched)} can "
                "be matched."
            )
        auxiliary = [
            name for name in shared if name not in {*field.indexes} & {*self.coords.indexes}
        ]
        if not all(_is_same_coordinate(fitted[name], actual[name]) for name in auxiliary):
            field = self._reorder_cells(field, auxiliary, indexed, description)
        for dim, size in zip(self.dims, self.shape, strict=True):
            if field.sizes.get(dim, size) != size:
                raise DataError(
                    f'{description} has {field.sizes[dim]:,} entries along "{dim}", and the '
                    f"fitted field has {size:,}. Put both on the same grid."
                )
        return field

    def _reorder_cells(
        self, field: Any, names: list[Hashable], indexed: list[Hashable], description: str
    ) -> Any:
        """Select each fitted cell by the coordinates ``names``. ``indexed`` dims stay in order."""
        import xarray as xr

        dims = [dim for dim in self.dims if any(dim in self.coords[name].dims for name in names)]
        remedy = "Put both on the same grid. To ignore a coordinate, remove it with drop_vars."
        if any({*field[name].dims} != {*self.coords[name].dims} for name in names):
            raise DataError(
                f"{description}'s {_format_names(names)} have other dimensions than fitted. "
                f"{remedy}"
            )
        fitted_sizes = {dim: self.coords.sizes[dim] for dim in dims}
        sizes = {dim: field.sizes[dim] for dim in dims}
        fitted_keys = _build_cell_keys(self.coords, names, indexed, fitted_sizes)
        keys = _build_cell_keys(field.coords, names, indexed, sizes)
        if not (keys.is_unique and fitted_keys.is_unique):
            raise DataError(
                f"{description}'s {_format_names(names)} differ from the fitted ones, and do not "
                f"identify its cells, because some values repeat. {remedy}"
            )
        indices = keys.get_indexer(fitted_keys)
        if (is_missing := indices < 0).any():
            example = zip(names, fitted_keys[is_missing.argmax()], strict=False)
            raise DataError(
                f"{description} lacks {is_missing.sum():,} of the {len(indices):,} fitted cells, "
                f"such as {', '.join(f'{name}={value!s}' for name, value in example)}. {remedy}"
            )
        by_dim = np.unravel_index(indices.reshape([*fitted_sizes.values()]), [*sizes.values()])
        indexers = {dim: xr.Variable(dims, index) for dim, index in zip(dims, by_dim, strict=True)}
        return field.drop_vars(list(_get_labels(field.coords, tuple(dims)))).isel(indexers)


def flatten_field(field: Any, samples: Axes, cells: Axes) -> Any:
    """Return a field as a samples × cells NumPy or Dask array, without a copy where possible.

    An unchunked field that is large relative to the memory limit is converted to Dask.
    """
    is_large = field.chunks is None and field.nbytes > limits.MIN_CHECKED_BYTES
    if is_large and field.nbytes > limits.get_memory_limit() / 4:
        import_extra("dask.array", "dask")
        field = field.chunk(dict.fromkeys(samples.dims, "auto") | dict.fromkeys(cells.dims, -1))
    values = field.transpose(*samples.dims, *cells.dims).data
    if field.chunks is not None:
        values = values.rechunk({axis: -1 if axis else "auto" for axis in range(values.ndim)})
    return values.reshape(samples.size, cells.size)


@contextmanager
def open_field(data: Any, variable: Hashable | None, dims: Names) -> Iterator[Any]:
    """Yield the DataArray in a DataArray, a Dataset or a NetCDF file, and then close the file."""
    import_extra("xarray", "xarray")
    is_path = isinstance(data, str | os.PathLike)
    with _open_dataset(data) if is_path else nullcontext(data) as container:
        yield _extract_field(container, variable, dims)


def compute_area_weights(cells: Axes, is_explicit: bool) -> Array:
    """Return √cos(latitude) for each cell. Unless ``is_explicit``, latitude must be a dimension.

    Only on a latitude-longitude grid is the cosine proportional to a cell's area.
    """
    latitudes = [
        coordinate
        for name, coordinate in cells.coords.items()
        if str(name).lower() in _LATITUDE_NAMES
        or coordinate.attrs.get("standard_name") == "latitude"
        or coordinate.attrs.get("units") in _LATITUDE_UNITS
    ]
    if len(latitudes) != 1:
        raise OptionError(
            f"coslat needs one latitude among the cells' coordinates, and finds {len(latitudes)}. "
            'Name it "lat", or pass coslat=False, with weights= if the cells differ in area.'
        )
    if not is_explicit and latitudes[0].name not in cells.dims:
        raise OptionError(
            f'The latitude "{latitudes[0].name}" is not a dimension, so the cells\' areas are '
            "unknown. Pass coslat=False, with the square roots of the areas as weights= if they "
            "differ. Pass coslat=True only if the cells are evenly spaced in latitude and "
            "longitude."
        )
    degrees = cells.flatten_array(latitudes[0])
    if str(latitudes[0].attrs.get("units", "")).startswith("rad"):
        degrees = np.degrees(degrees).round(4)
    if (np.abs(degrees) > 90 + 1e-3).any():
        raise DataError(
            f'The latitude "{latitudes[0].name}" reaches {np.nanmax(np.abs(degrees)):g}, and '
            "must be in degrees from −90 to 90. Convert it, or pass coslat=False."
        )
    if not is_explicit and _has_equal_area_bands(degrees):
        raise OptionError(
            f'The sine of the latitude "{latitudes[0].name}" is evenly spaced, so the cells have '
            "equal areas. Pass coslat=False. To weight them by cos(latitude) anyway, pass "
            "coslat=True."
        )
    return np.sqrt(np.maximum(np.cos(np.radians(degrees)), 0.0))


def _get_labels(coords: Any, dims: Names) -> dict[Hashable, Any]:
    """Return the variables of the coordinates that vary along any of ``dims``."""
    return {name: label for name, label in coords.variables.items() if {*label.dims} & {*dims}}


def _collect_dims(variables: dict[Hashable, Any]) -> set[Hashable]:
    return {dim for variable in variables.values() for dim in variable.dims}


def _is_same_coordinate(fitted: Any, actual: Any) -> bool:
    """Return whether two coordinate variables are equal, to float32 rounding for floats."""
    if any(actual.sizes.get(dim) != size for dim, size in fitted.sizes.items()):
        return False
    fitted = fitted.set_dims(actual.sizes)
    if fitted.dtype.kind == actual.dtype.kind == "f":
        return np.allclose(fitted, actual, rtol=np.finfo(np.float32).eps, atol=0, equal_nan=True)
    return bool(fitted.equals(actual))


def _build_cell_keys(
    coords: Any, names: list[Hashable], indexed: list[Hashable], sizes: dict[Hashable, int]
) -> Any:
    """Return a MultiIndex of each cell's coordinates, and its position along ``indexed`` dims."""
    import pandas as pd
    import xarray as xr

    variables = [coords[name].variable for name in names]
    variables += [xr.Variable((dim,), np.arange(sizes[dim])) for dim in indexed if dim in sizes]
    levels = [variable.set_dims(sizes).values.reshape(-1) for variable in variables]
    # A file may store the same grid in either precision.
    return pd.MultiIndex.from_arrays(
        [level.astype(np.float32) if level.dtype.kind == "f" else level for level in levels]
    )


def _locate_labels(expected: Any, index: Any, description: str) -> Array:
    """Return the position in ``index`` of each ``expected`` label. Raise if one has no match."""
    indices = index.get_indexer(expected) if index.is_unique else np.full(len(expected), -1)
    if (indices < 0).any():
        raise DataError(
            f"{description} lacks {(indices < 0).sum():,} of the {len(expected):,} fitted values, "
            f"such as {expected[indices.argmin()]}. Put both on the same grid."
        )
    return indices


def _open_dataset(path: str | os.PathLike[str]) -> Any:
    import xarray as xr

    try:
        return xr.open_dataset(path)
    except (OSError, ValueError) as error:
        raise DataError(
            f'xarray cannot open "{os.fspath(path)}". If it needs options, open the file yourself '
            f"and pass the field. xarray raised: {error}"
        ) from error


def _extract_field(data: Any, variable: Hashable | None, dims: Names) -> Any:
    """Return the DataArray in ``data``, validating that it is real-valued and has ``dims``."""
    import xarray as xr

    if isinstance(data, xr.Dataset):
        data = data[_select_variable(data, variable, dims)]
    if not isinstance(data, xr.DataArray):
        raise DataError(
            f"The field is a {type(data).__name__}. Pass an xarray DataArray or Dataset, or the "
            "path of a NetCDF file. For a table, use eigenaxis.fit."
        )
    for dim in dims:
        if dim not in data.dims:
            raise OptionError(
                f'The field has no dimension "{dim}". It has {_format_names(data.dims)}.'
            )
    if data.dtype.kind not in "biuf":
        raise DataError(f"The field holds {data.dtype}, not real numbers.")
    return data


def _select_variable(dataset: Any, variable: Hashable | None, dims: Names) -> Hashable:
    """Return ``variable``, or by default the only numeric field that has ``dims`` and others."""
    bounds = {array.attrs.get("bounds") for array in dataset.variables.values()}
    fields = [
        name
        for name, array in dataset.data_vars.items()
        if set(dims) < set(array.dims) and array.dtype.kind in "biuf" and name not in bounds
    ]
    if variable is None and len(fields) == 1:
        return fields[0]
    if variable is None or variable not in dataset.data_vars:
        raise OptionError(
            f"The dataset has the variables {_format_names(dataset.data_vars)} and the dimensions "
            f"{_format_names(dataset.dims)}. Name one field with variable=, and its samples "
            "with dim=."
        )
    return variable


def _has_equal_area_bands(degrees: Array) -> bool:
    """Return whether latitudes are evenly spaced in their sines, and clearly not in degrees."""
    latitudes = np.radians(np.unique(degrees))
    if len(latitudes) < 4:
        return False
    steps, sine_steps = np.diff(latitudes), np.diff(np.sin(latitudes))
    return bool(sine_steps.max() < 1.02 * sine_steps.min() and steps.max() > 1.1 * steps.min())


def _format_names(names: Any) -> str:
    return ", ".join(f'"{name}"' for name in names)
