"""`FileTable`, the interface of every format: a schema, and rows in independently read chunks."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from eigenaxis.backends.block import Array
from eigenaxis.errors import LocationUnit, Message
from eigenaxis.io.buffers import to_arrow_numbers
from eigenaxis.io.filesystem import ByteSource
from eigenaxis.io.roles import ColumnRequest, Schema
from eigenaxis.runtime import limits

# The name of an unnamed first column.
DEFAULT_INDEX_NAME = "row"


def get_chunk_elements() -> int:
    """Return the stored elements per chunk. More cost memory; fewer cost more p×p merges."""
    return int(min(1 << 21, limits.get_memory_limit() / 512))


@dataclass
class Chunk:
    """Consecutive rows of the requested columns."""

    values: Any
    """An array or a CSR array."""
    integer_offset: Array | None = None
    labels: list[Any] = field(default_factory=list)
    """An Arrow array for each requested label."""
    locations: Sequence[int] | Array = ()
    """Each row's line number or row number, in the format's convention."""
    text_rows: list[list[str]] = field(default_factory=list)
    """For a table to be transposed, the rows that contain text: each one's name, then its cells."""

    @property
    def values_with_offset(self) -> Array:
        """``values + integer_offset``, rounded to float64."""
        return self.values if self.integer_offset is None else self.values + self.integer_offset

    def drop_rows(self, rows: Array) -> Chunk:
        """Return the chunk without the rows at the indices ``rows``."""
        if not rows.size:
            return self
        retained = np.delete(np.arange(len(self.values)), rows)
        labels = [label.take(to_arrow_numbers(retained)) for label in self.labels]
        locations = np.asarray(self.locations)[retained]
        return replace(self, values=self.values[retained], labels=labels, locations=locations)


def find_empty_rows(values: Any) -> Array:
    """Return the indices of the rows of a dense matrix in which every element is NaN."""
    if not values.shape[1] or values.dtype.kind != "f":
        return np.empty(0, np.intp)
    rows = np.flatnonzero(np.isnan(values[:, :1]))
    return rows[np.isnan(values[rows, :]).all(axis=1)] if rows.size else rows


class ChunkLoader(NamedTuple):
    """A deferred read of one chunk."""

    read: Callable[[], Chunk]
    fraction_done: float
    """The fraction of the file that precedes the end of this chunk."""


class RowNote(Message):
    """A note on one row of a file. A source of several files prefixes it with the file's name."""


class FileTable(Schema):
    """One file's columns and rows. A new format needs a subclass and an entry in `formats`."""

    byte_source: ByteSource
    names: Sequence[str] | None = None
    feature_ids: Mapping[str, str] | None = None
    """The stable id of each named column, in a format that has them."""
    notes: list[Message]
    """Messages on the heuristic decisions that were made in reading the file."""
    row_count: int | None = None
    estimated_row_count: int = 0
    density: float | None = None
    read_seconds: float = 0.0
    """The estimated time to read all rows."""
    decimal: str = "."
    """The decimal mark of most columns."""
    location_unit: LocationUnit = "row"
    """What `Chunk.locations` counts."""

    @abstractmethod
    def iter_loaders(self, request: ColumnRequest) -> Iterator[ChunkLoader]:
        """Yield a loader for each chunk, in row order. A loaded chunk may be empty."""

    def get_column_unit(self, column: int) -> str | None:
        """Return the unit symbol in a column's cells: "" for none, or None if it is unknown."""
        return None

    def get_dtype(self, columns: Sequence[int]) -> np.dtype[Any]:
        """Return the dtype of `Chunk.values` for ``columns``."""
        return np.dtype(np.float64)


def make_names_unique(names: Sequence[str], separator: str = ".") -> list[str]:
    """Replace empty names with defaults, and number duplicates as ``mass``, ``mass.1``, ..."""
    names = [
        name or (f"column {index + 1}" if index else DEFAULT_INDEX_NAME)
        for index, name in enumerate(names)
    ]
    used_names = set(names)
    if len(used_names) == len(names):
        return names
    counts: Counter[str] = Counter()
    for index, name in enumerate(names):
        if counts[name]:
            while (candidate := f"{name}{separator}{counts[name]}") in used_names:
                counts[name] += 1
            names[index] = candidate
            used_names.add(candidate)
        counts[name] += 1
    return names
