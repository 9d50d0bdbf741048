"""The policy for caching a file's parsed values: in memory, on disk, or not at all."""

import tempfile
from typing import Literal

from eigenaxis.runtime import limits

ITERATIVE_PASS_COUNT = 20
"""The typical number of passes of an iterative solver."""

# Assumed read and write throughput of a temporary file.
_READ_BYTES_PER_SECOND, _WRITE_BYTES_PER_SECOND = 8e9, 1.2e9


def get_memory_budget() -> int:
    """Return the size in bytes up to which parsed values are always cached in memory."""
    return int(min(1 << 26, limits.get_memory_limit() / 32))


def estimate_reread_seconds(byte_count: float) -> float:
    """Estimate the time to read ``byte_count`` bytes from a temporary file."""
    return byte_count / _READ_BYTES_PER_SECOND


def choose_cache(
    byte_count: float, pass_seconds: float, is_sparse: bool, pass_count: int
) -> Literal["memory", "disk"] | None:
    """Return where to cache ``byte_count`` bytes of parsed values, or None to parse on each pass.

    A disk cache is used if the time that it saves on later passes exceeds the time to write it.
    ``pass_seconds`` is the time of one pass over the original file.
    """
    budget: float = get_memory_budget()
    # Iterative solvers are fastest on a few large sparse blocks, so these get a larger budget.
    if is_sparse and pass_count >= ITERATIVE_PASS_COUNT:
        budget = max(budget, min(1 << 28, limits.get_memory_limit() / 32))
    if byte_count <= budget:
        return "memory"
    saved_seconds = (pass_count - 1) * (pass_seconds - 1.5 * estimate_reread_seconds(byte_count))
    if saved_seconds <= byte_count / _WRITE_BYTES_PER_SECOND:
        return None
    import shutil

    return "disk" if 2 * byte_count < shutil.disk_usage(tempfile.gettempdir()).free else None
