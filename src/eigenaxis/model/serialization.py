"""The state of a model in files and pickles. ``docs/model-file.md`` describes the format."""

import datetime
import json
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy

from eigenaxis._typing import FilePath
from eigenaxis.backends.block import Array, Names
from eigenaxis.errors import DataError, EigenaxisError, TooLargeError, format_byte_size
from eigenaxis.io.filesystem import replace_atomically
from eigenaxis.migrations import FORMAT_VERSION, PickleState
from eigenaxis.model.certificate import decode_certificate, encode_certificate
from eigenaxis.model.state import ModelState
from eigenaxis.plugins import load_entry_point
from eigenaxis.preprocessing import Preprocessor
from eigenaxis.preprocessing.encoding import IndicatorEncoder
from eigenaxis.preprocessing.imputation import Filler
from eigenaxis.preprocessing.pipeline import Pipeline
from eigenaxis.preprocessing.steps import Normalize, normalize_steps, parse_steps
from eigenaxis.runtime import limits
from eigenaxis.solvers.options import Options
from eigenaxis.solvers.scaling import Centre, MixedScale

if TYPE_CHECKING:
    from eigenaxis.backends.gpu import Device

# Files are written uncompressed, but may be compressed later. The uncompressed size is limited to
# ratio × file size + allowance. Floats compress by about 10%, and a zip bomb by a factor of 1,000.
_MAX_EXPANSION_RATIO, _EXPANSION_ALLOWANCE_BYTES = 16, 16 << 20

# Bytes of memory per stored byte: for an array with its temporary copies, and for parsed JSON.
_ARRAY_COST, _JSON_COST = 3, 32

# The exceptions that zipfile, NumPy and json raise on malformed input.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    SyntaxError,
    EOFError,
    OSError,
)
_INVALID_CONTENT_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError)

_PREPROCESSORS: dict[str, type[Preprocessor]] = {"steps": Pipeline, "indicators": IndicatorEncoder}

_TEMPORAL_TYPES = {"datetime": datetime.datetime, "date": datetime.date, "time": datetime.time}

REQUIRED_OPTIONS = frozenset(
    "n_components least_components center scale whiten ddof missing tol solver".split()  # noqa: SIM905
)
"""The options of format version 1, which every file has. Others are saved only if they are set."""

# These entries of a certificate are arrays of the file, and the others are in its metadata.
_CERTIFICATE_ARRAYS = ("residuals", "variance_errors", "orthogonality")


def write_archive(path: FilePath, arrays: Mapping[str, Any]) -> None:
    """Write ``arrays`` to ``path`` atomically. They must include ``format_version``."""
    with replace_atomically(path) as temporary, open(temporary, "wb") as file:
        np.savez(file, **arrays)


def encode_json(value: Any) -> Array:
    """Return ``value`` as a uint8 array of JSON text, for `Archive.read_json`."""
    return np.frombuffer(json.dumps(value, allow_nan=False).encode(), np.uint8)


class Archive:
    """An open ``.npz`` file. Each array's header is validated before the array is allocated."""

    def __init__(self, members: zipfile.ZipFile, name: str) -> None:
        self._members, self._name = members, name

    def __contains__(self, name: str) -> bool:
        return f"{name}.npy" in self._members.namelist()

    def read_array(self, name: str, shape: tuple[int | None, ...], dtypes: str = "f8") -> Array:
        """Read an array with one of ``dtypes``, such as ``"f4 f8"``. None matches any size."""
        require_valid(name in self, f'it has no array "{name}"')
        entry = self._members.getinfo(f"{name}.npy")
        with self._members.open(entry) as member:
            require_valid(
                npy.read_magic(member) == (1, 0), f'"{name}" has an unsupported .npy version'
            )
            stored_shape, _, dtype = npy.read_array_header_1_0(member)
            require_valid(dtype.str[1:] in dtypes.split(), f'"{name}" has dtype {dtype}')
            matches = len(stored_shape) == len(shape) and all(
                expected in (None, size) for expected, size in zip(shape, stored_shape, strict=True)
            )
            require_valid(matches, f'"{name}" has shape {stored_shape}')
            size = member.tell() + math.prod(stored_shape) * dtype.itemsize
            require_valid(size == entry.file_size, f'"{name}" is not as long as its header says')
            member.seek(0)
            return npy.read_array(member).astype(dtype.newbyteorder("="), copy=False)

    def read_json(self, name: str) -> Any:
        """Parse the array ``name``, which `encode_json` created."""
        text = self.read_array(name, (None,), "u1")
        _require_memory(self._name, _JSON_COST * text.size)
        return json.loads(text.tobytes().decode())


@contextmanager
def open_archive(path: FilePath, kind: str = "model") -> Iterator[Archive]:
    """Open a file and check its version. A validation error in the block becomes `DataError`."""
    name = os.fsdecode(path)
    with open(os.path.expanduser(name), "rb") as file:
        try:
            with zipfile.ZipFile(file) as members:
                _validate_unpacked_size(members, name, os.fstat(file.fileno()).st_size)
                archive = Archive(members, name)
                version = int(archive.read_array("format_version", (), "i4 i8"))
                if version > FORMAT_VERSION:
                    raise DataError(
                        f'"{name}" is a version {version} {kind} file, and this eigenaxis reads '
                        f"up to version {FORMAT_VERSION}. Upgrade to a newer eigenaxis."
                    )
                require_valid(version >= 1, f"its version is {version}")
                yield archive
        except EigenaxisError:
            raise
        except (*_CORRUPTION_ERRORS, *_INVALID_CONTENT_ERRORS) as error:
            raise DataError(
                f'"{name}" is not an eigenaxis {kind} file, or it is damaged: {str(error)[:200]}. '
                f"Check the path, or save the {kind} again."
            ) from error


def is_archive(path: FilePath) -> bool:
    """Return whether ``path`` is a saved model or monitor, as opposed to an ``.npz`` of data."""
    if not os.path.isfile(path):
        return False
    try:
        with zipfile.ZipFile(path) as members:
            return "format_version" in Archive(members, "")
    except (*_CORRUPTION_ERRORS, *_INVALID_CONTENT_ERRORS):
        return False


def require_valid(condition: object, message: str) -> None:
    """Raise `ValueError`, which `open_archive` reports as corruption, unless ``condition``."""
    if not condition:
        raise ValueError(message)


def _validate_unpacked_size(members: zipfile.ZipFile, name: str, file_size: int) -> None:
    entries = members.infolist()
    # Unlike deflate, the other methods have no bound on the output of one decompression step.
    methods = {entry.compress_type for entry in entries}
    require_valid(
        methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}, "its compression is unknown"
    )
    unpacked_size = sum(entry.file_size for entry in entries)
    if unpacked_size > _MAX_EXPANSION_RATIO * file_size + _EXPANSION_ALLOWANCE_BYTES:
        raise TooLargeError(
            f'"{name}" has {format_byte_size(file_size)} and would unpack to '
            f"{format_byte_size(unpacked_size)}, over the limit of {_MAX_EXPANSION_RATIO} times "
            "its size. It is damaged, or not a model."
        )
    _require_memory(name, _ARRAY_COST * unpacked_size)


def _require_memory(name: str, byte_count: int) -> None:
    limits.require_memory(
        byte_count, f'Loading "{name}"', "Fit fewer components, or allow more memory."
    )


def encode_names(names: Names | None) -> list[Any] | None:
    """Return ``names`` as JSON-serializable values."""
    return None if names is None else [_encode_name(name) for name in names]


def decode_names(stored: Any, count: int) -> Names | None:
    """Invert `encode_names`, and validate that there are ``count`` unique names."""
    if stored is None:
        return None
    names = tuple(map(_decode_name, stored))
    is_valid = type(stored) is list and len(set(names)) == len(names) == count
    require_valid(is_valid, f"it does not have {count} unique column names")
    return names


def _encode_name(name: Any) -> Any:
    if isinstance(name, np.generic):
        name = name.item()
    if isinstance(name, tuple):
        return [_encode_name(item) for item in name]
    if name is None or isinstance(name, str | int):
        return name
    if isinstance(name, float) and math.isfinite(name):
        return name
    for tag, temporal_type in _TEMPORAL_TYPES.items():
        if isinstance(name, temporal_type) and name == name:  # pandas' NaT is a datetime
            return {tag: name.isoformat()}  # type: ignore[attr-defined]
    raise DataError(
        f"The column name {name!r} cannot be saved. Names may be text, numbers, dates, or tuples "
        "of those. Rename the columns, as with frame.rename(columns=str), and fit again."
    )


def _decode_name(stored: Any) -> Hashable:
    if isinstance(stored, list):
        return tuple(map(_decode_name, stored))
    if isinstance(stored, dict):
        [(tag, text)] = stored.items()
        return _TEMPORAL_TYPES[tag].fromisoformat(text)  # type: ignore[attr-defined]
    return stored


def save_model(model: ModelState, path: FilePath) -> None:
    """Write ``model`` to ``path`` atomically."""
    write_archive(path, serialize_model(model))


def serialize_model(model: ModelState) -> dict[str, Array]:
    """Return the arrays of a model file by name."""
    state = encode_model(model)
    del state["device"]
    metadata = state.pop("metadata")
    for entry in (metadata, metadata.get("preprocessor", {})):
        for key in entry.keys() & {"features", "inputs", "numbers"}:
            entry[key] = encode_names(entry[key])
    defaults = encode_options(Options(rows_confirmed=model.options.rows_confirmed))
    options = metadata["options"] = {
        key: value
        for key, value in metadata["options"].items()
        if key in REQUIRED_OPTIONS or value != defaults[key]
    }
    if isinstance(options["scale"], tuple):
        options["scale"], state["divisors"] = "given", model._projection.scale
    for key in state.keys() - {"components", "kept"}:
        if np.asarray(state[key]).dtype != np.uint8:  # encoded text stays as bytes
            state[key] = np.asarray(state[key], np.float64)
    # Readers of version 2 would ignore the clipping of imputed values, so that needs version 3.
    version = np.asarray(3 if "filler_non_negative" in state else 2, np.int64)
    return {"format_version": version, "metadata": encode_json(metadata), **state}


def encode_model(model: ModelState) -> PickleState:
    """Return the state that a model file and a pickle share. The keys are those of the file."""
    certificate = encode_certificate(model.certificate)
    metadata: dict[str, Any] = {
        "n_samples": int(model.n_samples),
        "weight": float(model.weight),
        "features": model.features,
        "options": encode_options(model.options),
        "certificate": certificate,
    }
    if model.feature_ids:
        metadata["feature_ids"] = model.feature_ids
    state = {
        "metadata": metadata,
        "device": encode_device(model._to_device),
        "components": model.directions,
        "deviations": model.deviations,
        "total_deviation": float(model.total_deviation),
        "mean": model.centre.high,
        "mean_low": model.centre.low,
        "spread": model.centre.spread,
        **{key: certificate.pop(key) for key in _CERTIFICATE_ARRAYS},
    }
    if model._filler:
        state |= _encode_filler(model._filler)
    if model.preprocessor:
        metadata["preprocessor"], arrays = model.preprocessor.encode_state()
        state |= arrays
    return state


def decode_model[T: ModelState](cls: type[T], state: PickleState) -> T:
    """Invert `encode_model`. The state is trusted: `eigenaxis.load` validates a file's first."""
    metadata, preprocessor = state["metadata"], None
    options = decode_options(metadata["options"])
    if "preprocessor" in metadata:
        entry = metadata["preprocessor"]
        kind = _PREPROCESSORS.get(entry["kind"]) or load_entry_point("preprocessors", entry["kind"])
        preprocessor = kind.decode_state((entry, state), options, metadata["features"])
    certificate = metadata["certificate"] | {key: state[key] for key in _CERTIFICATE_ARRAYS}
    return cls(
        state["components"],
        state["deviations"],
        float(state["total_deviation"]),
        Centre(state["mean"], state["mean_low"], state["spread"]),
        metadata["n_samples"],
        metadata["weight"],
        options,
        metadata["features"],
        decode_certificate(certificate),
        decode_device(state.get("device")),
        _decode_filler(state) if "filler_loadings" in state else None,
        preprocessor,
        metadata.get("feature_ids"),
        # The format has no key for this. A matrix's certificate has a note only without the mean.
        _has_unknown_mean=bool(options.matrix and certificate["note"]),
    )


def _encode_filler(filler: Filler) -> PickleState:
    state = {
        "filler_high": filler.high,
        "filler_low": filler.low,
        "filler_spread": filler.spread,
        "filler_scale": filler.scale,
        "filler_loadings": filler.loadings,
    }
    if filler.non_negative is not None:
        state["filler_non_negative"] = filler.non_negative
    return state


def _decode_filler(state: PickleState) -> Filler:
    mask = state.get("filler_non_negative")
    return Filler(
        state["filler_high"],
        state["filler_low"],
        state["filler_spread"],
        state["filler_scale"],
        state["filler_loadings"],
        None if mask is None else mask == 1,
    )


def encode_options(options: Options) -> PickleState:
    """Return every option as a built-in value."""
    scale: Any = options.scale
    if isinstance(scale, MixedScale):
        scale = {"numbers": scale.numbers, "labels": scale.labels}
    return {
        "n_components": options.n_components,
        "center": options.center,
        "scale": scale,
        "whiten": options.whiten,
        "ddof": options.ddof,
        "missing": options.missing,
        "tol": options.tol,
        "solver": options.solver,
        "least_components": options.least_components,
        "preprocess": options.preprocess,
        "top": options.top,
        "mixed": options.mixed,
        "matrix": options.matrix,
        "n_samples": options.n_samples,
        "rows_confirmed": options.rows_confirmed,
    }


def decode_options(state: PickleState) -> Options:
    """Invert `encode_options`. Only the keys in `REQUIRED_OPTIONS` are required."""
    scale = state["scale"]
    return Options(
        n_components=state["n_components"],
        center=state["center"],
        scale=MixedScale(scale["numbers"], scale["labels"]) if isinstance(scale, dict) else scale,
        whiten=state["whiten"],
        ddof=state["ddof"],
        missing=state["missing"],
        tol=state["tol"],
        solver=state["solver"],
        least_components=state["least_components"],
        preprocess=normalize_steps(state.get("preprocess")),
        top=state.get("top"),
        mixed=state.get("mixed", False),
        matrix=state.get("matrix"),
        n_samples=state.get("n_samples"),
        rows_confirmed=state.get("rows_confirmed", False),
    )


def encode_device(to_device: Callable[[Array], Any] | None) -> PickleState | None:
    """Return the library and name of the device that ``to_device`` is a bound method of."""
    if to_device is None:
        return None
    device: Device = to_device.__self__  # type: ignore[attr-defined]
    return {"library": device.library, "name": device.name}


def decode_device(state: PickleState | None) -> Callable[[Array], Any] | None:
    """Invert `encode_device`, without importing the array library."""
    if state is None:
        return None
    from eigenaxis.backends.gpu import CuPyDevice, Device, JaxDevice, TorchDevice

    classes = {
        "array_api_compat.torch": TorchDevice,
        "array_api_compat.cupy": CuPyDevice,
        "jax.numpy": JaxDevice,
    }
    device: Device = classes.get(state["library"], Device)(state["name"], state["library"])
    return device.convert_result


def deserialize_preprocessor(
    archive: Archive,
    entry: dict[str, Any],
    options: Options,
    features: Names | None,
    column_count: int,
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Read a preprocessor's state, and validate that it produces ``column_count`` columns."""
    kind = entry["kind"]
    if options.mixed:
        require_valid(kind == "indicators", 'its preprocessor is not of kind "indicators"')
        return _read_indicators(entry, options, column_count), {}
    if options.preprocess or options.top:
        require_valid(kind == "steps", 'its preprocessor is not of kind "steps"')
        return _read_pipeline(archive, entry, options, column_count)
    plugin = load_entry_point("preprocessors", kind)
    require_valid(plugin, f"its preprocessor is of the unknown kind {kind!r}")
    return entry, plugin.read_arrays(archive, features, column_count)


def read_fill_values(archive: Archive, column_count: int) -> Array:
    """Read and validate a preprocessor's replacement for each column's missing values."""
    fill_values = archive.read_array("fill", (column_count,))
    require_valid(np.isfinite(fill_values).all(), '"fill" is not finite')
    return fill_values


def _read_pipeline(
    archive: Archive, entry: dict[str, Any], options: Options, column_count: int
) -> tuple[dict[str, Any], dict[str, Array]]:
    input_count, arrays = entry["n_inputs"], {}
    require_valid(
        type(input_count) is int and (options.top or input_count) == column_count,
        "n_inputs is not valid",
    )
    if options.top:
        selected = arrays["kept"] = archive.read_array("kept", (column_count,), "i4 i8")
        require_valid(
            (np.diff(selected, prepend=-1, append=input_count) > 0).all(), '"kept" is not in order'
        )
    if options.missing == "half-min":
        arrays["fill"] = read_fill_values(archive, input_count)
    steps = parse_steps(options.preprocess) if options.preprocess else ()
    require_valid(Normalize() not in steps, "normalize has no total")
    return entry | {"inputs": decode_names(entry["inputs"], input_count)}, arrays


def _read_indicators(entry: dict[str, Any], options: Options, column_count: int) -> dict[str, Any]:
    numeric_columns = decode_names(entry["numbers"], len(entry["numbers"])) or ()
    categorical_columns, categories = tuple(entry["labels"]), tuple(map(tuple, entry["levels"]))
    require_valid(
        all(isinstance(name, str) for name in categorical_columns),
        "a categorical column's name is not a string",
    )
    for column_categories in categories:
        are_strings = all(isinstance(category, str | None) for category in column_categories)
        require_valid(
            are_strings and len(set(column_categories)) == len(column_categories) > 0,
            "the categories are not unique strings",
        )
    indicators = IndicatorEncoder(numeric_columns, categorical_columns, categories)
    matches = len(indicators.features) == column_count and options.scale == indicators.scale
    require_valid(matches, "the categories do not match the components")
    return entry | {"numbers": numeric_columns, "labels": categorical_columns, "levels": categories}
