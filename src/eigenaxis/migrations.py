"""The version of pickled state, and the loading of pickles that predate it.

A pickle names only public classes, as ``eigenaxis.Name``, and holds a dictionary with explicit keys
and a format version. Commits d9b885a and 7414d16 instead pickled internal objects by module path
and attribute name. This module alone knows those layouts:

1. `LegacyFinder` keeps the old module paths importable. An old internal class name resolves to a
   stub, which only stores the pickled attributes.
2. The ``__setstate__`` of a public class calls `upgrade_state`, which converts the stubs to the
   current state.

An old name that a current module still defines resolves to the current class. Unpickling fills its
``__dict__`` with the old attribute names, so it serves as a stub too, unless it has ``__slots__``.
The strings below are old names or state keys: they must not change when the code is renamed.

Every ``import eigenaxis`` loads this module, so it imports only the standard library eagerly.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

type PickleState = dict[str, Any]

FORMAT_VERSION = 3
"""The newest version of the model file and of pickled state."""

VERSION_KEY = "eigenaxis_format_version"

FIT_KEY = "_fitted"
"""The entry of an estimator's state that replaces its private attributes.

Earlier releases ignore the version and keep their fit under this name. They therefore fail on a
new pickle, where under another name they would restart ``partial_fit`` silently.
"""

# The classes that older pickles name, by module path below `eigenaxis`.
_LEGACY_CLASSES = {
    "adapters.distances": ["PrincipalCoordinates"],
    "adapters.fields": ["EOF"],
    "adapters.grids": ["Axes"],
    "adapters.kernel_pca": ["KernelPCA"],
    "adapters.linear_kernel": ["LinearKernel"],
    "adapters.pca": ["IncrementalPCA", "PCA"],
    "adapters.truncated_svd": ["TruncatedSVD"],
    "analysis.limits": ["Limits"],
    "analysis.monitor": ["Monitor"],
    "estimator": ["PCA"],
    "files.options": ["File"],
    "fitting.embedding": ["Embedding"],
    "fitting.incremental": ["Incremental"],
    "fitting.moments": ["Moments"],
    "formats.options": ["File"],
    "kernels.array": ["ArrayBlock"],
    "kernels.block": ["Arithmetic"],
    "kernels.compiled.block": ["CompiledBlock"],
    "kernels.compiled.sparse": ["CompiledSparseBlock"],
    "kernels.dense": ["DenseBlock"],
    "kernels.device": ["CuPy", "Device", "Jax", "Torch"],
    "kernels.native.block": ["CompiledBlock"],
    "kernels.native.sparse": ["CompiledSparseBlock"],
    "kernels.sparse": ["SparseBlock"],
    "model.certificate": ["Certificate"],
    "model.gaps": ["Filler"],
    "model.model": ["Model"],
    "moments.double_centring": ["DoubleCentred", "_Tile"],
    "moments.kernel_functions": ["CallableKernel", "GaussianKernel", "InnerProductKernel"],
    "moments.scaling": ["Centre", "MixedScale"],
    "moments.summary": ["Summary"],
    "preprocessing.alleles": ["Alleles"],
    "preprocessing.indicators": ["Indicators"],
    "preprocessing.pipeline": ["Pipeline"],
    "preprocessing.steps": [
        *("Clr", "Derivative", "Hellinger", "Log", "Log1p", "Normalize", "Snv", "Sqrt")
    ],
    "solvers.options": ["Options"],
    "solvers.problem": ["Options"],
    "solvers.stream": ["Stream"],
}
_LEGACY_PACKAGES = {
    *("adapters", "analysis", "files", "fitting", "formats", "kernels", "kernels.compiled"),
    *("kernels.native", "model", "moments", "preprocessing", "solvers"),
}
_LEGACY_MODULES = {f"eigenaxis.{path}" for path in (*_LEGACY_CLASSES, *_LEGACY_PACKAGES)}


def set_public_module[T: type](cls: T) -> T:
    """Make pickles name a class as ``eigenaxis.Name``, whichever module defines it."""
    cls.__module__ = "eigenaxis"
    return cls


def add_version(state: PickleState) -> PickleState:
    return {VERSION_KEY: FORMAT_VERSION, **state}


def upgrade_state(kind: str, state: PickleState) -> PickleState:
    """Return pickled state in the current format, without its version.

    ``kind`` is a key of ``_CONVERTERS``. Raise `DataError` if the version is too new.
    """
    if VERSION_KEY not in state:
        return _CONVERTERS[kind](state)
    if (version := state[VERSION_KEY]) > FORMAT_VERSION:
        from eigenaxis.errors import DataError

        raise DataError(
            f"The pickled {kind} has format version {version}, and this eigenaxis reads up to "
            f"version {FORMAT_VERSION}. Upgrade to a newer eigenaxis."
        )
    return {key: value for key, value in state.items() if key != VERSION_KEY}


class LegacyFinder:
    """An entry of `sys.meta_path` that serves the module paths that older pickles name."""

    def __init__(self) -> None:
        # Another finder, such as that of a second import of the package, may delegate to this one.
        # The import system holds its global lock during `find_spec`.
        self._pending_names: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _LEGACY_MODULES or name in self._pending_names:
            return None
        finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
        specs = (finder.find_spec(name, path, target) for finder in finders)
        self._pending_names.add(name)
        try:
            spec = next(filter(None, specs), None) or ModuleSpec(name, None)
        finally:
            self._pending_names.discard(name)
        spec.loader = _LegacyLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _LegacyLoader:
    """Adds the old class names to a current module, or to an empty one if ``loader`` is None."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module, path = ModuleType(spec.name), spec.name.removeprefix("eigenaxis.")
        vars(module)["__getattr__"] = partial(resolve_legacy_class, path)
        if path in _LEGACY_PACKAGES:
            # An old package may now be a plain module, and importing a submodule needs a path.
            module.__path__ = list(spec.submodule_search_locations or ())
        # A current module is executed by its own loader, which leaves no trace of this one.
        spec.loader = self._loader or spec.loader
        return module

    def exec_module(self, module: ModuleType) -> None:
        if self._loader:
            self._loader.exec_module(module)


def resolve_legacy_class(path: str, name: str) -> type:
    """Return the public class, or the stub, for the old name ``eigenaxis.<path>.<name>``."""
    if name not in _LEGACY_CLASSES.get(path, ()):
        raise AttributeError(f"module 'eigenaxis.{path}' has no attribute {name!r}")
    package = import_module("eigenaxis")
    return getattr(package, name) if name in package.__all__ else _create_stub(name)


@cache
def _create_stub(name: str) -> type:
    from collections import namedtuple
    from enum import IntEnum

    if name == "Arithmetic":
        return IntEnum(name, "BYTES WORDS QUANTIZED SINGLE DOUBLE")  # type: ignore[return-value]
    if name == "Limits":
        return namedtuple(name, "t2 q")
    # A model's device was pickled as the bound method `result`.
    return type(name, (), {"result": lambda self: None})


def _get_fields(stub: Any) -> PickleState:
    """Return the attributes of an old object, from its ``__dict__`` and its slots."""
    state: Any = object.__getstate__(stub)
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else state


def _select(fields: PickleState, *keys: str, **old_keys: str) -> PickleState:
    """Return the entries ``keys``, and for each ``new="old"`` the entry ``old`` as ``new``."""
    selected = {key: fields[key] for key in keys}
    return selected | {key: fields[old_key] for key, old_key in old_keys.items()}


def convert_model_arguments(arguments: Sequence[Any]) -> PickleState:
    """Return the state of a `Model` from the positional arguments that older pickles pass to it."""
    components, deviations, total_deviation, centre, row_count, weight, *others = arguments
    options, features, certificate, to_device, filler, preprocessor, *_ = others
    state = {
        "components": components,
        "deviations": deviations,
        "total_deviation": total_deviation,
        **_select(_get_fields(centre), "spread", mean="high", mean_low="low"),
        "device": _convert_device(to_device),
    }
    metadata = {
        "n_samples": row_count,
        "weight": weight,
        "features": features,
        "options": _convert_options(options),
        "certificate": upgrade_state("certificate", certificate.__getstate__()),
    }
    for key in ("residuals", "variance_errors", "orthogonality"):
        state[key] = metadata["certificate"].pop(key)
    if filler is not None:
        keys = ("high", "low", "spread", "scale", "loadings")
        state |= {f"filler_{key}": _get_fields(filler)[key] for key in keys}
    if preprocessor is not None:
        metadata["preprocessor"], arrays = _convert_preprocessor(preprocessor)
        state |= arrays
    return add_version(state | {"metadata": metadata})


def _convert_options(options: Any) -> PickleState:
    fields = _get_fields(options)
    is_mixed = type(fields["scale"]).__name__ == "MixedScale"
    return fields | {"scale": _get_fields(fields["scale"])} if is_mixed else dict(fields)


def _convert_device(method: Any) -> PickleState | None:
    return method and _select(_get_fields(method.__self__), "library", "name")


def _convert_preprocessor(preprocessor: Any) -> tuple[PickleState, PickleState]:
    import numpy as np

    fields = _get_fields(preprocessor)
    if "levels" in fields:
        return {"kind": "indicators", **_select(fields, "numbers", "labels", "levels")}, {}
    if "pairs" in fields:
        text = " ".join(allele for pair in fields["pairs"] for allele in pair)
        alleles = np.frombuffer(text.encode(), np.uint8)
        return {"kind": "alleles"}, {"alleles": alleles, "fill": fields["fill"]}
    entry = {"kind": "steps", **_select(fields, inputs="names", n_inputs="width")}
    return entry, _select(fields, "kept", "fill")


def _convert_summary(summary: Any) -> PickleState:
    fields = _get_fields(summary)
    return {
        **_select(fields, "weight", "mean", "mean_low", "scatter", "factor"),
        "row_count": fields["rows"],
        "scale_factors": fields["units"],
        "rounding_error": fields["rounding"],
        "factor_rounding_error": fields["factor_rounding"],
        "arithmetic": int(fields.get("arithmetic", 5)),  # d9b885a always summed in float64
    }


def _convert_incremental(incremental: Any) -> PickleState:
    fields = _get_fields(incremental)
    stream = _get_fields(fields["stream"])
    return {
        "features": fields["features"],
        "column_count": stream["columns"],
        "dtype": stream["precision"].name,
        "options": _convert_options(stream["options"]),
        "summary": stream["summary"] and _convert_summary(stream["summary"]),
        "blocks": [_convert_block(block) for block in stream["pending"]],
        "buffer_bytes": stream["pending_bytes"],
        "max_sums_of_squares": stream["safe_squares"],
        "device": _convert_device(fields["home"]),
        "model": fields["solved"],
    }


def _convert_block(block: Any) -> PickleState:
    fields = _get_fields(block)
    selected = _select(fields, "values", "weights", "features")
    return selected | {"first_row": fields["start"], "offset": fields["base"]}


def _convert_embedding(embedding: Any) -> PickleState:
    fields = _get_fields(embedding)
    selected = _select(fields, "eigenvalues", "means", "certificate")
    return selected | {"eigenvectors": fields["vectors"], "min_eigenvalue": fields["least"]}


def _convert_kernel(kernel: Any) -> PickleState | None:
    if kernel is None:
        return None
    fields = _get_fields(kernel)
    if "cosine" in fields:
        kind = "cosine" if fields["cosine"] else "linear"
        return {"kind": kind, **_select(fields, "model", "signs")}
    state = {"rows": fields["fitted"]}
    if "degree" in fields:
        return state | {"kind": "inner_product", **_select(fields, "gamma", "offset", "degree")}
    if "gamma" in fields:
        uses_expm1 = fields["function"].__name__ == "expm1"
        return state | {"kind": "gaussian", "gamma": fields["gamma"], "expm1": uses_expm1}
    return state | {"kind": "callable", "function": fields["function"]}


def _convert_estimator(state: PickleState) -> PickleState:
    state = dict(state)
    fit: PickleState = {}
    options: PickleState = {}
    if type(state.get("_fitted")).__name__ == "Incremental":
        fit["incremental"] = _convert_incremental(state.pop("_fitted"))
    elif "_fitted" in state:
        fit["model"] = state.pop("_fitted")
        options = fit["model"].__getstate__()["metadata"]["options"]
    if "_explained" in state:
        fit["variances"], fit["variance_ratios"] = state.pop("_explained")
    if "_solved" in state:
        fit["embedding"] = _convert_embedding(state.pop("_solved"))
    if "_kernel" in state:
        fit["kernel"] = _convert_kernel(state.pop("_kernel"))
    if "_inverse" in state:
        fit["inverse_kernel"] = _convert_kernel(state.pop("_inverse"))
    if "_dual" in state:
        fit["dual_coefficients"] = state.pop("_dual")
    if "svd_solver" in state:
        # `PCA` has gained these parameters. They follow the fit, so that a clone repeats it.
        defaults = {"center": True, "missing": "error", "ddof": 1}
        defaults |= {"preprocess": None, "top": None, "mixed": False}
        state = {key: options.get(key, default) for key, default in defaults.items()} | state
        if state["mixed"]:
            state["scale"] = False
    return state | {FIT_KEY: fit}


def _convert_moments(state: PickleState) -> PickleState:
    return {
        "summary": _convert_summary(state["summary"]),
        "features": state["features"],
        "dtype": state["precision"].name,
    }


def _convert_monitor(state: PickleState) -> PickleState:
    return {
        **_select(state, "model", "alpha", "id_column"),
        "limits": [state["t2_limit"], state["q_limit"]],
        "training_limits": list(state["training"]),
        "note": state.get("note", ""),
    }


def _convert_eof(state: PickleState) -> PickleState:
    return {
        "model": state["model"],
        "rotation": state["_mix"],
        "sample_axes": _select(_get_fields(state["_samples"]), "dims", "shape", "coords"),
        "grid_axes": _select(_get_fields(state["_cells"]), "dims", "shape", "coords"),
        "grid_indices": state["_kept"],
        "scores": state["_scores"],
        "patterns": state["_patterns"],
        "name_and_attrs": state["_about"],
    }


def _convert_coordinates(state: PickleState) -> PickleState:
    tiles = map(_get_fields, _get_fields(state["_operator"])["_tiles"])
    return {
        "labels": state["labels"],
        "embedding": _convert_embedding(state["_embedding"]),
        "tiles": [(tile["rows"].start, tile["columns"].start, tile["values"]) for tile in tiles],
        "distance_scale": state["_unit"],
        "dtype": state["_precision"].name,
    }


_CONVERTERS: dict[str, Callable[[PickleState], PickleState]] = {
    "certificate": lambda state: {"arithmetic": "", "method": ""} | state,
    "estimator": _convert_estimator,
    "moments": _convert_moments,
    "monitor": _convert_monitor,
    "EOF result": _convert_eof,
    "PCoA result": _convert_coordinates,
}
