"""Fork hooks that delay a fork while another thread is importing or holds a module-level lock.

eigenaxis imports most modules lazily, inside a call. A child forked during such an import inherits
a partly initialized module with its import lock held, and deadlocks when it imports that module.
"""

import os
import sys
import time
from _thread import RLock, get_ident
from operator import methodcaller
from types import FrameType

from eigenaxis.runtime.interrupts import InterruptSafeLock

# After this timeout, the other thread is assumed to be blocked on the forking thread.
_FORK_TIMEOUT_SECONDS = 30

_locks: list[RLock] = []
_acquired_locks: dict[int, list[RLock]] = {}
"""The locks that `_prepare_fork` has acquired, by the identifier of the forking thread."""


def create_fork_safe_lock() -> RLock:
    """Return a reentrant lock for module state. A fork waits while another thread holds it."""
    _locks.append(lock := InterruptSafeLock())
    return lock


def _is_in_package_import(frame: FrameType | None) -> bool:
    """Return whether the stack that ends in ``frame`` is in an import started by eigenaxis."""
    is_importing = False
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if is_importing and package == "eigenaxis":
            return True
        is_importing = is_importing or package in ("importlib", "_frozen_importlib")
        frame = frame.f_back
    return False


def _prepare_fork() -> None:
    """Acquire all registered locks, once no other thread is in an import started by eigenaxis."""
    deadline = time.monotonic() + _FORK_TIMEOUT_SECONDS
    acquired = _acquired_locks.setdefault(get_ident(), [])
    while time.monotonic() < deadline:
        # This runs entirely in C, so Ctrl-C cannot come between acquiring a lock and recording it.
        acquired += filter(methodcaller("acquire", blocking=False), _locks)
        frames = sys._current_frames()
        del frames[get_ident()]
        if not any(map(_is_in_package_import, frames.values())) and len(acquired) == len(_locks):
            return
        # The other thread may need one of the locks to make progress.
        _release_locks()
        time.sleep(0.001)


def _release_locks() -> None:
    acquired = _acquired_locks.get(get_ident())
    while acquired:
        lock = acquired[-1]
        del acquired[-1]  # unlike pop(), this is not followed by a signal check
        lock.release()


if sys.platform != "win32":
    os.register_at_fork(before=_prepare_fork)
    # Ctrl-C during the fork aborts the next hook as it starts, so the release is registered twice.
    for _ in range(2):
        os.register_at_fork(after_in_parent=_release_locks, after_in_child=_release_locks)
