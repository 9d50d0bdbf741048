"""Loading and validation of a model file. ``docs/model-file.md`` describes the format."""

import math
from typing import Any

import numpy as np

from eigenaxis._typing import FilePath
from eigenaxis.errors import OptionError
from eigenaxis.model import Model
from eigenaxis.model.serialization import (
    REQUIRED_OPTIONS,
    Archive,
    decode_model,
    decode_names,
    decode_options,
    deserialize_preprocessor,
    encode_options,
    open_archive,
    require_valid,
)
from eigenaxis.solvers.options import Options

_CERTIFICATE_TYPES = {
    "solver": str,
    "reason": str,
    "passes": int,
    "imputed": int,
    "note": str,
    "failures": list,
}


def load(path: FilePath) -> Model:
    """Read a model file. It contains no pickle, so loading it executes no code.

    Parameters
    ----------
    path : str or path-like
        A file from `Model.save`, `Monitor.save` or ``eigenaxis fit --model``. To read a monitor's
        control limits too, use `Monitor.load`.

    Returns
    -------
    Model
        Its results are bitwise identical to the saved model's. Its arrays are NumPy arrays, even
        if it was fitted on a device.

    Raises
    ------
    DataError
        If the file is not a model, is corrupt, or has a newer format version.
    TooLargeError
        If the model does not fit in memory.

    Examples
    --------
    >>> import eigenaxis as ea
    >>> ea.fit(ea.sample("usarrests"), 2).save("model.npz")
    >>> ea.load("model.npz").features
    ('Murder', 'Assault', 'UrbanPop', 'Rape')
    """
    with open_archive(path) as archive:
        return read_model(archive)


def read_model(archive: Archive) -> Model:
    """Read the model in ``archive``, and validate the shape, dtype and range of each entry."""
    directions = archive.read_array("components", (None, None), "f4 f8")
    component_count, column_count = directions.shape
    require_valid(
        column_count and component_count <= column_count,
        f'"components" has shape {directions.shape}',
    )
    squared_norms = np.einsum("ij,ij->i", directions, directions, dtype=np.float64)
    require_valid((np.abs(squared_norms - 1) < 0.01).all(), "the components do not have length 1")

    state: dict[str, Any] = {
        key: archive.read_array(key, (column_count,)) for key in ("mean", "mean_low", "spread")
    }
    require_valid(np.isfinite([state["mean"], state["mean_low"]]).all(), "the mean is not finite")
    deviations = archive.read_array("deviations", (component_count,))
    total = archive.read_array("total_deviation", ())
    metadata = archive.read_json("metadata")
    n_samples = _get_field(metadata, "n_samples", int)
    weight = _get_field(metadata, "weight", float)
    require_valid(n_samples >= 0 and 0 <= weight < math.inf, '"n_samples" or "weight" is not valid')
    for values in (state["spread"], deviations, total):
        # NaN is valid only in a model of supplied components, whose row count is 0.
        known = values if n_samples else values[~np.isnan(values)]
        require_valid(((known >= 0) & (known < np.inf)).all(), "a standard deviation is not valid")
    require_valid(total != 0, "the total variance is zero")
    if n_samples:
        values = np.append(total, deviations)
        require_valid((0.99 * values[1:] <= values[:-1]).all(), "the variances do not decrease")

    options = _read_options(archive, _get_field(metadata, "options", dict), column_count)
    features = metadata["features"] = decode_names(metadata["features"], column_count)
    if options.preprocess or options.top or options.mixed or "preprocessor" in metadata:
        entry = _get_field(metadata, "preprocessor", dict)
        metadata["preprocessor"], arrays = deserialize_preprocessor(
            archive, entry, options, features, column_count
        )
        state |= arrays
    has_filler = "filler_loadings" in archive
    if options.missing in ("mean", "half-min") and not options.matrix:
        require_valid(has_filler or "fill" in archive, "the filler is missing")
    state |= _read_certificate(archive, _get_field(metadata, "certificate", dict), component_count)
    if has_filler:
        state |= _read_filler(archive, column_count)
    if "feature_ids" in metadata:
        ids = _get_field(metadata, "feature_ids", dict)
        require_valid(all(isinstance(id, str) for id in ids.values()), '"feature_ids" is not valid')
    state |= {"components": directions, "deviations": deviations, "total_deviation": total}
    return decode_model(Model, state | {"metadata": metadata})


def _read_filler(archive: Archive, column_count: int) -> dict[str, Any]:
    """Read and validate the ``filler_`` arrays."""
    keys = ("filler_high", "filler_low", "filler_spread", "filler_scale")
    arrays = {key: archive.read_array(key, (column_count,)) for key in keys}
    is_valid = (
        np.isfinite(np.stack([*arrays.values()])).all() and (arrays["filler_scale"] > 0).all()
    )
    loadings = arrays["filler_loadings"] = archive.read_array(
        "filler_loadings", (column_count, None)
    )
    require_valid(
        is_valid and (np.linalg.norm(loadings, axis=0) < 1).all(), "the filler is not valid"
    )
    if "filler_non_negative" in archive:
        arrays["filler_non_negative"] = archive.read_array("filler_non_negative", (column_count,))
    return arrays


def _get_field(fields: dict[str, Any], name: str, field_type: type) -> Any:
    require_valid(
        name in fields and type(fields[name]) is field_type, f'"{name}" is missing or not valid'
    )
    return fields[name]


def _read_options(archive: Archive, fields: dict[str, Any], column_count: int) -> Options:
    has_known_keys = REQUIRED_OPTIONS <= fields.keys() <= encode_options(Options()).keys()
    require_valid(has_known_keys, '"options" has missing or unknown keys')
    _get_field(fields, "least_components", int)
    scale = fields["scale"]
    if scale == "given":
        fields["scale"] = archive.read_array("divisors", (column_count,))
    elif isinstance(scale, dict):
        _get_field(scale, "numbers", int)
        _get_field(scale, "labels", int)
        require_valid(
            0 <= scale["numbers"] <= column_count and scale["labels"] > 0, "the scale is not valid"
        )
    require_valid(not isinstance(scale, list), "the scale is not valid")
    try:
        return decode_options(fields)
    except OptionError:
        raise ValueError("an option is not valid") from None


def _read_certificate(
    archive: Archive, fields: dict[str, Any], component_count: int
) -> dict[str, Any]:
    """Validate the certificate's metadata ``fields``, and read its arrays."""
    optional_types = {key: str for key in ("arithmetic", "method") if key in fields}
    for key, field_type in (_CERTIFICATE_TYPES | optional_types).items():
        _get_field(fields, key, field_type)
    return {
        "residuals": archive.read_array("residuals", (component_count,)),
        "variance_errors": archive.read_array("variance_errors", (component_count,)),
        "orthogonality": archive.read_array("orthogonality", ()),
    }
