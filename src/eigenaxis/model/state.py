"""The fields of a model, and the properties that derive from them without data."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from eigenaxis._typing import FloatArray
from eigenaxis.backends.block import Array, Names, NativeArray
from eigenaxis.backends.namespace import (
    copy_array,
    get_device,
    get_namespace,
    to_device,
    to_host,
    use_device,
)
from eigenaxis.errors import OptionError
from eigenaxis.model.certificate import Certificate
from eigenaxis.model.projection import DeviceProjection, Projection
from eigenaxis.preprocessing import Preprocessor
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.scaling import Centre, compute_divisors

if TYPE_CHECKING:
    from eigenaxis.backends.gpu.devices import SolverDevice
    from eigenaxis.preprocessing.imputation import Filler

# An alias is evaluated lazily, so `inspect.signature(Model)` does not need the import.
type _OptionalFiller = Filler | None


@dataclass(frozen=True, eq=False, repr=False)
class ModelState:
    """The fields of a `Model`, which documents them. Serialization and display use only these."""

    _stored_directions: NativeArray
    """`directions`, on the device that computed them."""
    deviations: FloatArray
    total_deviation: float
    centre: Centre
    n_samples: int
    weight: float
    options: Options
    features: Names | None
    certificate: Certificate
    _to_device: Callable[[Array], Any] | None = None
    """Converts a host array to the fitted data's library and device."""
    _filler: _OptionalFiller = None
    """The imputation model, if the fit imputed any value."""
    preprocessor: Preprocessor | None = None
    feature_ids: dict[str, str] | None = None
    _has_unknown_mean: bool = False
    """Whether a covariance matrix was fitted without ``mean``, so that rows must be centred."""

    def __post_init__(self) -> None:
        centre = self.centre
        for array in (self.deviations, centre.high, centre.low, centre.spread):
            array.setflags(write=False)
        if isinstance(self._stored_directions, np.ndarray):
            self._stored_directions.setflags(write=False)

    @cached_property
    def directions(self) -> FloatArray:
        """`components` as a NumPy array, copied from the device on first access."""
        directions = to_host(self._stored_directions)
        directions.setflags(write=False)
        return directions

    @property
    def precision(self) -> np.dtype[np.floating]:
        """The dtype of the results: float32 or float64."""
        return np.dtype(f"f{self._stored_directions.itemsize}")

    @property
    def n_components(self) -> int:
        """The number of components, k."""
        return self._stored_directions.shape[0]

    @property
    def n_features(self) -> int:
        """The number of fitted columns, p."""
        return self._stored_directions.shape[1]

    @cached_property
    def component_names(self) -> tuple[str, ...]:
        """The component names: ``PC1``, ``PC2`` and so on."""
        return tuple(f"PC{index + 1}" for index in range(self.n_components))

    @property
    def column_names(self) -> Names:
        """The names of the fitted columns, or their indices if they have no names."""
        return self.features or tuple(range(self.n_features))

    @property
    def score_names(self) -> Names:
        """The columns of `transform`: `component_names`, or `column_names` for ZCA whitening."""
        return self.column_names if self.options.whiten == "zca" else self.component_names

    @property
    def input_features(self) -> Names | None:
        """The column names that new data must have. Preprocessing maps them to `features`."""
        return self.preprocessor.input_features if self.preprocessor else self.features

    @property
    def n_inputs(self) -> int:
        """The number of columns that new data must have."""
        return self.preprocessor.n_inputs if self.preprocessor else self.n_features

    @property
    def _refit_options(self) -> Options:
        """The options that repeat the fit on rows that are already preprocessed."""
        if self.options.uses_raw_rows:
            return self.options
        return replace(
            self.options, preprocess=None, top=None, mixed=False, matrix=None, n_samples=None
        )

    @property
    def _rank(self) -> int:
        """The number of non-null components."""
        return int(np.count_nonzero(self.deviations))

    @cached_property
    def components(self) -> FloatArray:
        """The k×p matrix of orthonormal components, in order of decreasing variance."""
        stored = self._stored_directions
        if isinstance(stored, np.ndarray) or not self._to_device:
            return self._track_writes("components", self._to_output_array(self.directions))
        with use_device(get_device(stored)):
            return self._track_writes("components", self._to_device(copy_array(stored)))

    @cached_property
    def variances(self) -> FloatArray:
        """The variance along each component. It is float64 if any is outside float32's range."""
        with np.errstate(over="ignore"):
            variances = self.deviations**2
        if self.precision == variances.dtype or _is_in_float32_range(variances):
            return self._track_writes("variances", self._to_output_array(variances))
        variances.setflags(write=False)
        convert = self._to_device
        return self._track_writes("variances", convert(variances) if convert else variances)

    @cached_property
    def variance_ratios(self) -> FloatArray:
        """The fraction of the total variance that each component explains."""
        ratios = self._to_output_array(self._host_variance_ratios)
        return self._track_writes("variance_ratios", ratios)

    @property
    def _host_variance_ratios(self) -> Array:
        """`variance_ratios` as float64 on the host."""
        return (self.deviations / self.total_deviation) ** 2

    @property
    def total_variance(self) -> float:
        """The sum of the variances of all p components, retained or not."""
        return self.total_deviation * self.total_deviation

    @cached_property
    def mean(self) -> FloatArray:
        """The value that is subtracted from each column: zeros with ``center=False``."""
        return self._track_writes("mean", self._to_output_array(self.centre.high))

    @cached_property
    def scale(self) -> FloatArray:
        """The divisor of each column: ones with ``scale=False``."""
        divisors = compute_divisors(self.options.scale, self.centre)
        return self._track_writes("scale", self._to_output_array(divisors))

    @property
    def constant_features(self) -> tuple[Hashable, ...]:
        """The `column_names` of the columns with zero variance."""
        indices = np.flatnonzero(self.centre.spread == 0).tolist()
        return tuple(self.features[index] if self.features else index for index in indices)

    def _compute_residual_deviation(self, direction_count: int) -> float:
        """Return the square root of the unexplained variance divided by ``direction_count``."""
        unexplained = 1 - float(self._host_variance_ratios.sum())
        rounding_error = 4 * (self.n_components + 8) * np.finfo(float).eps
        if direction_count <= 0 or unexplained < rounding_error:
            return 0.0
        return self.total_deviation * math.sqrt(unexplained / direction_count)

    @cached_property
    def _projection(self) -> Projection:
        """The model's operations on blocks, with the operands on the host."""
        return self._build_projection(Projection, self.directions)

    def _get_projection(self, device: SolverDevice | None) -> Projection:
        """Return the projection with its operands on ``device``, or on the host for None."""
        if device is None:
            return self._projection
        if device not in self._device_projections:
            directions = to_device(self._stored_directions, device)
            self._device_projections[device] = self._build_projection(DeviceProjection, directions)
        return self._device_projections[device]

    def _require_unmodified(self) -> None:
        """Raise if a property was modified in place. Device arrays cannot be made read-only."""
        for name, is_modified in tuple(self._write_checks.items()):
            if is_modified():
                del self._write_checks[name], self.__dict__[name]
                raise OptionError(
                    f'The model\'s "{name}" array was written to, but a model is read-only. '
                    "The array has been restored. Write to a copy, and pass that to "
                    "Model.from_components to project with it."
                )

    def _track_writes(self, name: str, array: NativeArray) -> NativeArray:
        """Register the property ``name`` with `_require_unmodified`, and return ``array``."""
        if device := get_device(array):
            self._write_checks[name] = device.watch_array(array)
        return array

    @cached_property
    def _write_checks(self) -> dict[str, Callable[[], bool]]:
        return {}

    @cached_property
    def _device_projections(self) -> dict[SolverDevice, Projection]:
        return {}

    def _build_projection(
        self, projection_type: type[Projection], directions: NativeArray
    ) -> Projection:
        options, xp = self.options, get_namespace(directions)
        return projection_type(
            self.centre,
            compute_divisors(options.scale, self.centre),
            xp.astype(directions.T, xp.float64, copy=False),
            self.deviations,
            options.whiten,
            options.missing,
            self._compute_residual_deviation(self.n_features - self.n_components),
            self._filler,
        )

    def _to_output_array(self, array: Array, read_only: bool = True) -> Any:
        """Return a host array in the data's precision and on its device."""
        if array.dtype != self.precision:
            with np.errstate(over="ignore"):
                array = array.astype(self.precision)
        if read_only:
            array.setflags(write=False)
        return self._to_device(array) if self._to_device else array


def _is_in_float32_range(values: Array) -> bool:
    limits = np.finfo(np.float32)
    return not ((values > float(limits.max)) | ((values > 0) & (values < float(limits.tiny)))).any()
