"""The entry points through which lower layers reach a domain's package, imported on first use.

``"readers"``
    By file suffix: a function ``(files, selection)`` that returns a `Source`.
``"file_options"``
    By file suffix: the names of the `File` options that the reader supports.
``"preprocessors"``
    By stored kind: a `Preprocessor` subclass. Its class method ``read_arrays(archive, features,
    column_count)`` must return the validated arrays of a model file.
"""

import importlib
from typing import Any, Literal

type EntryPointGroup = Literal["readers", "file_options", "preprocessors"]

_ENTRY_POINTS: dict[tuple[EntryPointGroup, str], str] = {
    ("readers", ".bed"): "eigenaxis.methods.genotypes:open_genotypes",
    ("file_options", ".bed"): "eigenaxis.methods.genotypes:FILE_OPTIONS",
    ("preprocessors", "alleles"): "eigenaxis.methods.genotypes.source:Alleles",
}


def load_entry_point(group: EntryPointGroup, name: str) -> Any:
    """Import and return the object that is registered as ``name`` in ``group``, or None."""
    if (reference := _ENTRY_POINTS.get((group, name))) is None:
        return None
    module, _, attribute = reference.partition(":")
    return getattr(importlib.import_module(module), attribute)
