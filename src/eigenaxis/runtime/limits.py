"""The memory limit and CPU quota of this process, from the hardware, Linux cgroups and ulimits.

A container's limits are on the root cgroup that it sees, but Slurm and systemd put theirs on a
nested cgroup or one of its ancestors. psutil reads neither kind, and joblib only the root.
"""

import functools
import math
import os
import sys
from collections.abc import Iterator

from eigenaxis.errors import TooLargeError, format_byte_size

_CGROUP_MEMBERSHIP_PATH = "/proc/self/cgroup"
_CGROUP_ROOT = "/sys/fs/cgroup"

# Allocations up to this size are not checked, which saves the system calls.
MIN_CHECKED_BYTES = 32 << 20


def read_cgroup_memory_limit() -> float:
    """Return the smallest memory limit in bytes of this process's cgroups, or infinity."""
    # Above memory.high the kernel does not kill a process, but throttles it heavily.
    file_names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    tokens = [
        token
        for directory in _iter_cgroup_directories("memory")
        for token in _read_tokens(directory, *file_names)
    ]
    return min((int(token) for token in tokens if token.isdecimal()), default=math.inf)


def read_cgroup_cpu_quota() -> float:
    """Return the smallest CPU quota of this process's cgroups in cores, or infinity."""
    quota = math.inf
    for directory in _iter_cgroup_directories("cpu"):
        # cgroup v1 and v2 both give a quota and a period. The quota is "max" or -1 if unlimited.
        tokens = _read_tokens(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(tokens) == 2 and tokens[0].isdecimal():
            quota = min(quota, int(tokens[0]) / int(tokens[1]))
    return quota


def _iter_cgroup_directories(controller: str) -> Iterator[str]:
    """Yield the directories of this process's cgroup for ``controller`` and of its ancestors."""
    for line in _read_text(_CGROUP_MEMBERSHIP_PATH).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2 has one hierarchy for all controllers
            root = _CGROUP_ROOT
        elif controller in controllers.split(","):
            root = os.path.join(_CGROUP_ROOT, controller)
        else:
            continue
        segments = [segment for segment in path.split("/") if segment]
        for depth in range(len(segments) + 1):
            yield os.path.join(root, *segments[:depth])


def _read_tokens(directory: str, *file_names: str) -> list[str]:
    return [
        token for name in file_names for token in _read_text(os.path.join(directory, name)).split()
    ]


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


if sys.platform == "win32":

    @functools.cache
    def _read_system_limit() -> float:
        import psutil

        return psutil.virtual_memory().total

    def read_ulimits() -> list[int]:
        return []

else:
    import resource

    @functools.cache
    def _read_system_limit() -> float:
        # psutil gives the same value, but importing it takes longer than a small fit.
        physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return min(physical, read_cgroup_memory_limit())

    def read_ulimits() -> list[int]:
        """Return the soft limits in bytes that are set on address space and on data size."""
        sizes = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        return [size for size in sizes if size > 0 and size != resource.RLIM_INFINITY]


def get_memory_limit() -> float:
    """Return the minimum in bytes of physical memory, the cgroup limit and the ulimits.

    Unlike free memory this is the same in every run, so the planner's choice is reproducible.
    """
    return min([_read_system_limit(), *read_ulimits()])


def require_memory(byte_count: float, operation: str, remedy: str) -> None:
    """Raise `TooLargeError` if ``byte_count`` exceeds the memory limit.

    The message starts with ``operation`` and ends with ``remedy``.
    """
    if byte_count > MIN_CHECKED_BYTES and byte_count > get_memory_limit():
        raise TooLargeError(
            f"{operation} needs about {format_byte_size(byte_count)} of memory, and this "
            f"process may use {format_byte_size(get_memory_limit())}. {remedy}"
        )
