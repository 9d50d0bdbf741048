"""Empirical orthogonal functions (EOFs): the PCA of an xarray field, with its labels."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from eigenaxis._typing import (
    ComponentRequest,
    FieldMissingOption,
    FilePath,
    MissingOption,
    RotationMethod,
)
from eigenaxis.backends.block import Array, Names
from eigenaxis.errors import DataError, MissingValueError, OptionError, format_count
from eigenaxis.fitting import fit_source
from eigenaxis.methods.grids import Axes, compute_area_weights, flatten_field, open_field
from eigenaxis.migrations import PickleState, add_version, set_public_module, upgrade_state
from eigenaxis.model import Certificate, Model
from eigenaxis.model.summary import VarianceTable
from eigenaxis.runtime import limits
from eigenaxis.solvers.options import Options
from eigenaxis.sources import open_source
from eigenaxis.validation import FLAG, NONE, validate_option

if TYPE_CHECKING:
    import xarray as xr

# Aliases are evaluated on demand, so the signatures can be inspected without importing xarray.
type DataArray = xr.DataArray
type Field = xr.DataArray | xr.Dataset | FilePath

# Lower bound on a weight relative to the largest, reached at the poles. Its square is below ε.
_MIN_RELATIVE_WEIGHT = 1e-8

# Below this relative weight, a cell's pattern is computed by regression on the scores, because
# dividing the component by the weight would amplify its error.
_REGRESSION_WEIGHT_THRESHOLD = 1e-2


def eof(
    data_array: Field,
    k: ComponentRequest = None,
    dim: Hashable | Sequence[Hashable] = "time",
    coslat: bool | None = None,
    *,
    weights: DataArray | None = None,
    variable: Hashable | None = None,
    missing: FieldMissingOption = "error",
) -> EOF:
    """Compute the leading empirical orthogonal functions of a field, exactly.

    Grid cells that are always missing, such as land in a field of sea temperatures, are excluded.
    So are samples in which every value is missing. Their scores are NaN.

    Parameters
    ----------
    data_array : DataArray, Dataset or path
        A field of any dimensions, in memory or on Dask, or the path of a NetCDF file.
    k : int, float, "mle", "auto" or None
        The number of modes, as ``n_components`` in `eigenaxis.fit`.
    dim : str or sequence of str, default "time"
        The sample dimension or dimensions. The remaining dimensions index the grid cells.
    coslat : bool, optional
        Multiply each cell by √cos(latitude), so that on a latitude-longitude grid it counts in
        proportion to its area. True by default where latitude is a dimension, and otherwise
        required.
    weights : DataArray, optional
        An additional factor for each cell, over a subset of the cells' dimensions.
    variable : str, optional
        The field to take from a Dataset or a file that has several.
    missing : {"error", "drop", "impute"}
        The policy for a cell that is missing in only some samples, as in `eigenaxis.fit`.

    Returns
    -------
    EOF
        The modes, their scores and their variances, with the field's coordinates.

    References
    ----------
    Hannachi, A., Jolliffe, I. T. and Stephenson, D. B. (2007). Empirical orthogonal functions and
    related techniques in atmospheric science: a review. *International Journal of Climatology*,
    27(9), 1119–1152.

    Examples
    --------
    >>> import xarray as xr
    >>> import eigenaxis as ea
    >>> field = xr.DataArray([[2.0, 1.0], [4.0, 5.0], [6.0, 3.0]], dims=["time", "station"])
    >>> ea.eof(field, 1, coslat=False).variance_ratios.values.round(6)
    array([0.75])
    """
    dims = tuple(dim) if isinstance(dim, list | tuple) else (dim,)
    with open_field(data_array, variable, dims) as field:
        if variable not in (None, field.name):
            raise OptionError(
                f"variable={variable!r} selects from a Dataset, and the field is a DataArray named "
                f"{field.name!r}. Pass the Dataset, or omit variable."
            )
        return _fit_field(field, dims, coslat, weights, Options(k, missing=missing))


@set_public_module
@dataclass(frozen=True, eq=False, repr=False)
class EOF:
    """The result of `eof`. Its arrays are DataArrays, whose ``mode`` counts from 1.

    Attributes
    ----------
    model : Model
        The unrotated PCA of the table that has a column for each cell with data.
    """

    model: Model
    _rotation: Array | None
    """Column j holds rotated component j as a combination of the model's. None if unrotated."""
    _sample_axes: Axes
    _grid_axes: Axes
    _valid_indices: Array
    """The flat indices of the grid cells that have data."""
    _scores: Array
    """The model's scores of the fitted samples."""
    _patterns: Array
    """The anomaly in each cell per unit of each of those scores, in the field's units."""
    _name: Hashable
    _attrs: dict[Hashable, Any]

    @property
    def certificate(self) -> Certificate:
        """The accuracy certificate of the unrotated modes."""
        return self.model.certificate

    @cached_property
    def components(self) -> DataArray:
        """The EOFs of the weighted field, each of unit norm. Cells with no data are NaN."""
        return self._to_mode_maps(self._rotate_modes(self.model.directions), "components")

    @cached_property
    def patterns(self) -> DataArray:
        """The anomaly per standard deviation of each score, in the field's units."""
        patterns = self._rotate_modes(self._patterns) * self._deviations[:, None]
        units = {name: text for name, text in self._attrs.items() if name == "units"}
        return self._to_mode_maps(patterns, "patterns").assign_attrs(units)

    @cached_property
    def scores(self) -> DataArray:
        """The principal components: each sample's coordinate on each mode."""
        return self._to_score_array(self._scores, self._sample_axes)

    @cached_property
    def mean(self) -> DataArray:
        """The mean field, from which anomalies are taken."""
        return self._to_field(self.model.centre.high[None, :], Axes((), (), {}))

    @property
    def variances(self) -> DataArray:
        """The variance of each mode's scores."""
        return self._to_mode_array(self._deviations**2, "variances")

    @property
    def variance_ratios(self) -> DataArray:
        """The fraction of the weighted field's variance that each mode explains."""
        return self._to_mode_array(self._variance_ratios, "variance_ratios")

    def transform(self, data_array: Field) -> DataArray:
        """Project a field onto the modes.

        Parameters
        ----------
        data_array : DataArray, Dataset or path
            A field on the fitted grid, matched by coordinates. Its other dimensions index samples.

        Returns
        -------
        DataArray
            The scores, with the sample dimensions and ``mode``.
        """
        with open_field(data_array, self._name, self._grid_axes.dims) as field:
            return self._compute_scores(self._grid_axes.align_field(field, "The field"))

    def inverse_transform(self, scores: DataArray) -> DataArray:
        """Reconstruct a field from its scores.

        Parameters
        ----------
        scores : DataArray
            Scores with a ``mode`` coordinate. Only the modes in that coordinate are used.

        Returns
        -------
        DataArray
            The mean field plus the modes' anomalies, in the field's units.
        """
        if "mode" not in getattr(scores, "coords", ()):
            raise DataError('Pass a DataArray of scores with the coordinate "mode", like `scores`.')
        scores = scores if "mode" in scores.dims else scores.expand_dims("mode")
        modes, mode_count = scores["mode"].values, len(self._deviations)
        if not np.isin(modes, np.arange(1, mode_count + 1)).all():
            raise DataError(f"The scores have modes outside the fitted 1 to {mode_count}.")
        samples = Axes.from_field(scores, tuple(dim for dim in scores.dims if dim != "mode"))
        byte_count = 16.0 * samples.size * self._grid_axes.size
        limits.require_memory(byte_count, "The field", "Pass the scores a part at a time.")
        rows = scores.transpose(*samples.dims, "mode").values.reshape(samples.size, len(modes))
        patterns = self._rotate_modes(self._patterns)[modes.astype(int) - 1]
        return self._to_field(rows @ patterns + self.model.centre.high, samples)

    def rotate(self, method: RotationMethod = "varimax", normalize: bool | None = None) -> EOF:
        """Rotate the non-null modes to localise them in space.

        Parameters
        ----------
        method : {"varimax", "quartimax", "promax", "oblimin"}, default "varimax"
            The rotation criterion.
        normalize : bool, optional
            Apply Kaiser normalization. By default, true for varimax and promax.

        Returns
        -------
        EOF
            The rotated modes, in decreasing order of variance.
        """
        from eigenaxis.analysis.rotation import rotate_components

        matrix = rotate_components(self.model, method, normalize).matrix
        loadings = np.sqrt(self.model._host_variance_ratios[: len(matrix), None]) * matrix
        return replace(self, _rotation=loadings / np.linalg.norm(loadings, axis=0))

    def _compute_scores(self, field: Any) -> Any:
        cells = self._grid_axes
        samples = Axes.from_field(field, tuple(dim for dim in field.dims if dim not in cells.dims))
        table = _take_columns(flatten_field(field, samples, cells), self._valid_indices)
        try:
            return self._to_score_array(np.asarray(self.model.transform(table)), samples)
        except MissingValueError:
            has_missing = np.asarray(np.isnan(table).any(axis=0))
            count = format_count(int(has_missing.sum()), "fitted cell")
            location = cells.format_location(self._valid_indices[has_missing.argmax()])
            raise MissingValueError(
                f"The field has missing values in {count}, such as {location}. Fill them, or fit "
                'with missing="impute".'
            ) from None

    @cached_property
    def _score_rotation(self) -> Array:
        """The matrix that maps the model's scores to the rotated scores."""
        assert self._rotation is not None
        return np.linalg.inv(self._rotation).T

    def _rotate_modes(self, rows: Array) -> Array:
        """Apply the rotation, if any, to an array that has one row per unrotated mode."""
        return rows if self._rotation is None else self._rotation.T @ rows[: len(self._rotation)]

    @property
    def _deviations(self) -> Array:
        if self._rotation is None:
            return self.model.deviations
        ratios = self.model._host_variance_ratios[: len(self._rotation)] @ self._score_rotation**2
        return np.sqrt(ratios) * self.model.total_deviation

    @property
    def _variance_ratios(self) -> Array:
        variance_ratios = self.model._host_variance_ratios
        if self._rotation is None:
            return variance_ratios
        # Oblique modes are correlated. Using each one's covariance with their sum keeps the total.
        return variance_ratios[: len(self._rotation)] @ (self._rotation * self._score_rotation)

    def _to_data_array(self, values: Array, name: Hashable, *axes: Axes) -> Any:
        """Reshape ``values`` to a DataArray with the dimensions and coordinates of ``axes``."""
        import xarray as xr

        shape = [size for group in axes for size in group.shape]
        dims = [dim for group in axes for dim in group.dims]
        values = values.astype(self.model.directions.dtype).reshape(shape)
        array = xr.DataArray(values, dims=dims, name=name)
        for group in axes:
            array = array.assign_coords(group.coords)
        return array

    @property
    def _modes(self) -> Axes:
        mode_count = len(self._deviations)
        return Axes(("mode",), (mode_count,), {"mode": np.arange(1, mode_count + 1)})

    def _to_mode_array(self, values: Array, name: str) -> Any:
        return self._to_data_array(values, name, self._modes)

    def _to_score_array(self, scores: Array, samples: Axes) -> Any:
        if self._rotation is not None:
            scores = scores[:, : len(self._rotation)] @ self._score_rotation
        return self._to_data_array(scores, "scores", samples, self._modes)

    def _expand_to_grid(self, rows: Array) -> Array:
        """Expand the columns from the cells with data to all grid cells, filling with NaN."""
        grid = np.full((len(rows), self._grid_axes.size), np.nan, self.model.directions.dtype)
        grid[:, self._valid_indices] = rows
        return grid

    def _to_mode_maps(self, rows: Array, name: str) -> Any:
        return self._to_data_array(self._expand_to_grid(rows), name, self._modes, self._grid_axes)

    def _to_field(self, rows: Array, samples: Axes) -> Any:
        grid = self._expand_to_grid(rows)
        field = self._to_data_array(grid, self._name, samples, self._grid_axes)
        return field.assign_attrs(self._attrs)

    def __getstate__(self) -> PickleState:
        state = {
            "model": self.model,
            "rotation": self._rotation,
            "sample_axes": _encode_axes(self._sample_axes),
            "grid_axes": _encode_axes(self._grid_axes),
            "grid_indices": self._valid_indices,
            "scores": self._scores,
            "patterns": self._patterns,
            "name_and_attrs": (self._name, self._attrs),
        }
        return add_version(state)

    def __setstate__(self, state: PickleState) -> None:
        state = upgrade_state("EOF result", state)
        result = EOF(
            state["model"],
            state["rotation"],
            _decode_axes(state["sample_axes"]),
            _decode_axes(state["grid_axes"]),
            state["grid_indices"],
            state["scores"],
            state["patterns"],
            *state["name_and_attrs"],
        )
        vars(self).update(vars(result))

    def __repr__(self) -> str:
        table = VarianceTable.from_model(self.model, self._variance_ratios, "mode ")
        title = "EOFs" if self._rotation is None else "Rotated EOFs"
        samples = format_count(self.model.n_samples, "sample")
        cells = f"{len(self._valid_indices):,} of {format_count(self._grid_axes.size, 'cell')}"
        heading = f"{title} of {samples}, on the {cells} that have data"
        status = f"Certificate: {'ok' if self.certificate.ok else 'FAILED'}"
        return "\n".join([heading, *table.format_lines(), status])


def _fit_field(field: Any, dims: Names, coslat: bool | None, weights: Any, options: Options) -> EOF:
    """Flatten ``field`` with ``dims`` as the samples, weight its valid cells, and fit the PCA."""
    if "mode" in field.dims or "mode" in field.coords:
        raise DataError('The field has a coordinate "mode", which the results need. Rename it.')
    samples = Axes.from_field(field, dims)
    cells = Axes.from_field(field, tuple(dim for dim in field.dims if dim not in dims))
    cell_weights = _compute_cell_weights(cells, coslat, weights)
    table = flatten_field(field, samples, cells)
    valid_indices, missing = _find_valid_cells(table, cells, options.missing)
    table, cell_weights = _take_columns(table, valid_indices), cell_weights[valid_indices]

    if not (np.isfinite(cell_weights).all() and cell_weights.min() >= 0 and cell_weights.max() > 0):
        raise OptionError(
            "The weights must be finite, >= 0 and not all zero where the field has data."
        )
    cell_weights = np.maximum(cell_weights, _MIN_RELATIVE_WEIGHT * cell_weights.max())
    scale = False if (cell_weights == 1).all() else 1 / cell_weights
    fit = fit_source(open_source(table), replace(options, scale=scale, missing=missing))
    model, scores = fit.model, np.asarray(fit.compute_scores())

    patterns = model.directions / cell_weights
    low_indices = np.flatnonzero(cell_weights < _REGRESSION_WEIGHT_THRESHOLD * cell_weights.max())
    if low_indices.size:
        anomalies = np.asarray(_take_columns(table, low_indices)) - model.centre.high[low_indices]
        patterns[:, low_indices] = _compute_regression_slopes(scores, anomalies)
    name, attrs = field.name, dict(field.attrs)
    return EOF(model, None, samples, cells, valid_indices, scores, patterns, name, attrs)


def _compute_cell_weights(cells: Axes, coslat: bool | None, weights: Any) -> Array:
    """Return each cell's multiplier: the area weight, if it applies, times ``weights``."""
    validate_option("coslat", coslat, FLAG | NONE)
    is_weighted = coslat or coslat is None
    factors = (
        compute_area_weights(cells, coslat is not None) if is_weighted else np.ones(cells.size)
    )
    if weights is None:
        return factors
    if not hasattr(weights, "dims") or not set(weights.dims) <= set(cells.dims):
        raise OptionError(f"weights must be a DataArray over some of the dimensions {cells.dims}.")
    return factors * cells.flatten_array(cells.align_field(weights, "The array of weights"))


def _find_valid_cells(
    table: Any, cells: Axes, missing: MissingOption
) -> tuple[Array, MissingOption]:
    """Return the indices of the cells that are not always missing, and the ``missing`` policy.

    ``"error"`` becomes ``"drop"`` if the only other missing values are in all-missing samples.
    """
    missing_counts = np.asarray(np.isnan(table).sum(axis=0, dtype=np.int32))
    is_always_missing = missing_counts == len(table)
    if is_always_missing.all():
        raise DataError("The field has no data: it is empty, or every value is missing.")
    incomplete = np.flatnonzero((missing_counts > 0) & ~is_always_missing)
    if incomplete.size and missing == "error":
        empty_sample_count = int(np.isnan(table).all(axis=1).sum())
        if (missing_counts[incomplete] == empty_sample_count).all():
            return np.flatnonzero(~is_always_missing), "drop"
        incomplete = incomplete[missing_counts[incomplete] > empty_sample_count]
        index = int(incomplete[0])
        raise MissingValueError(
            f"The field has missing values in {format_count(len(incomplete), 'cell')}: "
            f"{cells.format_location(index)} is missing in {missing_counts[index]:,} of "
            f"{format_count(len(table), 'sample')}. Mask such cells, or pass "
            'missing="impute" to impute the values or missing="drop" to exclude those samples.'
        )
    return np.flatnonzero(~is_always_missing), missing


def _take_columns(table: Any, indices: Array) -> Any:
    return table if len(indices) == table.shape[1] else np.take(table, indices, axis=1)


def _compute_regression_slopes(scores: Array, anomalies: Array) -> Array:
    """Return the least-squares slope of each column of ``anomalies`` on each score column.

    The score columns must be uncorrelated. NaN counts as 0, and a zero column has slope 0.
    """
    scores = np.nan_to_num(scores.astype(np.float64))
    squared_norms = np.vecdot(scores.T, scores.T)
    divisors = np.where(squared_norms > 0, squared_norms, np.inf)[:, None]
    return scores.T @ np.nan_to_num(anomalies) / divisors


def _encode_axes(axes: Axes) -> PickleState:
    return {"dims": axes.dims, "shape": axes.shape, "coords": axes.coords}


def _decode_axes(state: PickleState) -> Axes:
    return Axes(state["dims"], state["shape"], state["coords"])
