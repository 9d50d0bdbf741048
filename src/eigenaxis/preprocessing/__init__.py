"""Row-wise preprocessing: the `Preprocessor` interface, and the source views that apply one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from eigenaxis.backends import create_block
from eigenaxis.backends.block import Array, Block, Names, NativeArray
from eigenaxis.errors import DataError, MissingValueError
from eigenaxis.io import Selection
from eigenaxis.runtime import limits
from eigenaxis.solvers.options import Options
from eigenaxis.sources.base import MAX_COPY_ELEMENTS, Source, SourceMetadata, SourceView

type AddNode = Callable[..., str]
"""Adds an ONNX operator, given its inputs and attributes, and returns the name of its output."""

type PreprocessorState = tuple[dict[str, Any], dict[str, Array]]
"""A preprocessor's entry in a model's metadata, which includes its ``"kind"``, and its arrays."""

# Preprocessing time per stored element and pass, for the planner.
_ELEMENT_SECONDS = 4e-9


def require_column_count(source: Source, column_count: int) -> None:
    """Raise `DataError` unless ``source`` has the ``column_count`` that a model was fitted on."""
    if source.metadata.column_count != column_count:
        raise DataError(
            f"X has {source.metadata.column_count} features, but PCA is expecting {column_count} "
            "features as input. Give the columns that the model was fitted on."
        )


class Preprocessor(ABC):
    """A fitted map from each input row to a row of the model's feature columns."""

    @property
    @abstractmethod
    def input_features(self) -> Names | None:
        """The names of the columns that the data must have."""

    @property
    @abstractmethod
    def n_inputs(self) -> int:
        """The number of input columns."""

    def update_selection(self, selection: Selection) -> Selection:
        """Return ``selection``, changed to read the input columns of this preprocessor."""
        return replace(selection, columns=self.input_features)

    @abstractmethod
    def apply(self, source: Source, missing: str) -> Source:
        """Return a view of ``source`` with the transformed rows. ``missing`` is as in `Options`."""

    @abstractmethod
    def add_to_graph(self, add_node: AddNode, input_name: str) -> str:
        """Add the map to an ONNX graph and return its output name, or raise if unsupported.

        ``input_name`` names a float64 tensor of rows.
        """

    def encode_state(self) -> PreprocessorState:
        """Return what a model file and a pickle store, besides the model's options and features."""
        raise NotImplementedError(f"{type(self).__name__} cannot be stored.")

    @classmethod
    def decode_state(
        cls, state: PreprocessorState, options: Options, features: Names | None
    ) -> Self:
        """Invert `encode_state`. ``options`` and ``features`` are those of the model."""
        raise NotImplementedError(f"{cls.__name__} cannot be stored.")

    @property
    def fixed_centre(self) -> Array | None:
        """The centre of the transformed rows, or None if the fit computes it from them."""
        return None

    def subtract_fixed_centre(self, source: Source, options: Options) -> tuple[Source, Options]:
        """Return the rows minus `fixed_centre`, and the options for their uncentred PCA."""
        return source, options


def replace_values(block: Block, values: NativeArray, features: Names | None) -> Block:
    """Return a block of ``values`` with the weights, labels and row locations of ``block``."""
    weights, labels, locate = block.weights, block.labels, block.locate
    return create_block(
        values, weights, block.start, features=features, labels=labels, locate=locate
    )


def estimate_stored_elements(metadata: SourceMetadata) -> float:
    """Estimate the number of stored elements in a source, or inf if its row count is unknown."""
    row_count = metadata.row_count or metadata.estimated_row_count or math.inf
    return row_count * metadata.column_count * (metadata.density or 1.0)


def preprocess_source(
    source: Source,
    transform: Callable[[Block], Block],
    features: Names | None,
    column_count: int,
    density: float | None,
    needs_labels: bool = False,
) -> Source:
    """Return a view through a ``transform`` that keeps every row and replaces the columns.

    If its output is dense, the transform receives chunks of about `MAX_COPY_ELEMENTS` elements, so
    it can densify sparse rows in bounded memory. ``needs_labels`` is as in `SourceView`.
    """
    input_metadata = source.known_metadata
    metadata = replace(
        input_metadata, column_count=column_count, features=features, density=density
    )
    element_count = max(map(estimate_stored_elements, (input_metadata, metadata)))
    seconds = _ELEMENT_SECONDS * element_count if element_count < math.inf else 0.0
    metadata = replace(
        metadata,
        supports_column_blocks=False,
        is_preprocessed=True,
        read_seconds=metadata.read_seconds + seconds,
    )
    max_rows = MAX_COPY_ELEMENTS // column_count + 1 if column_count and density is None else None
    return SourceView(source, transform, metadata, "rowwise", max_rows, needs_labels)


def create_fitting_view(source: Source) -> Source:
    """Return a view of preprocessed rows for a solver, which makes many passes without labels."""
    return SourceView(
        source, lambda block: block, source.metadata, "zero_copy", build_cache=_cache_preprocessed
    )


def _cache_preprocessed(view: SourceView) -> Source:
    """Keep the preprocessed rows in memory if they fit, so that no pass repeats the work."""
    from eigenaxis.sources.materialize import materialize_source

    metadata = view.metadata
    # An element takes up to 12 bytes, and exists twice while the blocks are concatenated.
    fits_in_memory = 24 * estimate_stored_elements(metadata) < limits.get_memory_limit() / 2
    is_on_host = not (view.to_device or metadata.device)
    if fits_in_memory and is_on_host and metadata.can_materialize and metadata.is_rereadable:
        with suppress(MissingValueError):
            return materialize_source(view).with_metadata(is_preprocessed=True)
    return view.inner.with_cache()
