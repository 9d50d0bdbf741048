"""Limit the BLAS libraries to one thread, and restore the caller's limits afterwards.

With OpenBLAS on pthreads the limit is process-wide, so the last thread to finish restores it. With
MKL and OpenMP builds it is thread-local, so each thread sets and restores its own.
"""

import os
import sys
import threading
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from eigenaxis.runtime.forks import create_fork_safe_lock
from eigenaxis.runtime.interrupts import interrupt_safe_context

type Library = Any
"""A `threadpoolctl.LibController`."""


class _Libraries(NamedTuple):
    """The loaded BLAS libraries, grouped by the scope of their thread limit."""

    process_wide: tuple[Library, ...] = ()
    per_thread: tuple[Library, ...] = ()
    has_scipy: bool | None = None
    """Whether SciPy, which bundles its own BLAS, was imported when the list was built."""


class _LimitState:
    """The holders of the one-thread limit in one scope (process or thread), and the saved limits.

    Every method is idempotent, so a call interrupted by Ctrl-C can be repeated.
    """

    def __init__(self) -> None:
        self.holders: set[object] = set()
        self.saved_limits: dict[Library, int] = {}

    def acquire(self, holder: object, libraries: tuple[Library, ...]) -> None:
        self.holders.add(holder)
        for library in libraries:
            if library not in self.saved_limits:
                self.saved_limits[library] = limit = library.get_num_threads() or 1
                if limit > 1:
                    _set_limit(library, 1)

    def get_caller_limit(self, libraries: tuple[Library, ...]) -> int:
        """Return the smallest limit of ``libraries``, using the saved limit where there is one."""
        limit = sys.maxsize
        for library in libraries:
            limit = min(limit, self.saved_limits.get(library) or library.get_num_threads() or limit)
        return limit

    def set_max_threads(self, max_threads: float) -> None:
        """Set each library's limit to the smaller of ``max_threads`` and its saved limit."""
        for library, limit in self.saved_limits.items():
            if limit > 1:
                _set_limit(library, int(min(limit, max_threads)))

    def restore_if_unused(self) -> None:
        if self.saved_limits and not self.holders:
            self.set_max_threads(sys.maxsize)
            self.saved_limits = {}


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.state = _LimitState()
        self.libraries = _Libraries()
        """The libraries that were loaded when this thread last set its limit."""


_lock = create_fork_safe_lock()
_libraries = _Libraries()
_process_state = _LimitState()
_thread = _ThreadState()
_NO_OP_CONTEXT = nullcontext()


def _set_limit(library: Library, thread_count: int) -> None:
    # For OpenBLAS, the public method ignores all but the first thread to call it, and here the last
    # thread to leave must restore the limit. `clear_controlling_thread` would take control from the
    # caller's thread, under a lock that Ctrl-C can leave held. Only OpenBLAS has this wrapper.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(thread_count)


def _is_per_thread(library: Library) -> bool:
    if library.internal_api == "openblas":
        # Microsoft's OpenMP has one limit for the whole process.
        return library.threading_layer == "openmp" and sys.platform != "win32"
    return library.internal_api == "mkl"


def _find_libraries() -> _Libraries:
    """Return the loaded BLAS libraries. The result is cached until SciPy's LAPACK is imported."""
    global _libraries
    has_scipy = "scipy.linalg.lapack" in sys.modules
    if _libraries.has_scipy is not has_scipy:
        with _lock:
            from threadpoolctl import ThreadpoolController

            # Existing controllers take precedence, because they are the keys of `saved_limits`.
            discovered = ThreadpoolController().select(user_api="blas").lib_controllers
            known = [*discovered, *_libraries.process_wide, *_libraries.per_thread]
            libraries = {library.filepath: library for library in known}.values()
            _libraries = _Libraries(
                tuple(library for library in libraries if not _is_per_thread(library)),
                tuple(library for library in libraries if _is_per_thread(library)),
                has_scipy,
            )
    return _libraries


def get_caller_limit() -> int:
    """Return the smallest BLAS thread limit set by the caller, ignoring this module's limits."""
    libraries = _find_libraries()
    with _lock:
        process_limit = _process_state.get_caller_limit(libraries.process_wide)
    return min(process_limit, _thread.state.get_caller_limit(libraries.per_thread))


def limit_blas() -> AbstractContextManager[None]:
    """Return a context that limits BLAS to one thread. A nested use is a no-op."""
    if _thread.state.holders and _thread.libraries is _find_libraries():
        return _NO_OP_CONTEXT
    return _limit_libraries(_find_libraries(), release_nested=True)


def release_nested_limits() -> AbstractContextManager[None]:
    """Return a context that sets no limit, but releases on exit those acquired in its body."""
    if _thread.state.holders:
        return _NO_OP_CONTEXT
    return _limit_libraries(None, release_nested=True)


def limit_blas_detached() -> AbstractContextManager[None]:
    """Like `limit_blas`, for a generator, whose lifetime need not nest with other contexts."""
    return _limit_libraries(_find_libraries(), release_nested=False)


@interrupt_safe_context
def _limit_libraries(libraries: _Libraries | None, release_nested: bool) -> Generator[None]:
    """Limit ``libraries`` to one thread for the duration of the context. None sets no limit.

    With ``release_nested``, also release the limits of generators that the body left suspended. A
    traceback keeps such a generator alive, so its own cleanup may not run for a long time.
    """
    holder, thread_state = object(), _thread.state
    outer_holders = thread_state.holders.copy()

    def release() -> None:
        holders = thread_state.holders - outer_holders if release_nested else {holder}
        if libraries is None and not (
            holders or thread_state.saved_limits or _process_state.saved_limits
        ):
            return  # no limit was set, so skip the lock
        with _lock:
            _process_state.holders -= holders
            _process_state.restore_if_unused()
        thread_state.holders -= holders
        # The garbage collector may close a generator on another thread. The limits of the thread
        # that started it are then restored when that thread next exits this context.
        _thread.state.restore_if_unused()

    try:
        if libraries is not None:
            thread_state.acquire(holder, libraries.per_thread)
            with _lock:
                _process_state.acquire(holder, libraries.process_wide)
            _thread.libraries = libraries
        yield
    finally:
        try:
            release()
        except BaseException:
            release()
            raise


def limit_worker_blas() -> None:
    """Permanently set a pool worker's thread-local limits. The submitter sets process-wide ones."""
    libraries = _find_libraries()
    if _thread.libraries is not libraries:
        _thread.state.acquire("worker", libraries.per_thread)
        _thread.libraries = libraries


@interrupt_safe_context
def enable_blas_threads(max_threads: int) -> Generator[None]:
    """Allow BLAS up to ``max_threads`` threads in this context, even inside `limit_blas`."""
    with limit_blas_detached():
        try:
            _set_max_threads(max_threads)
            yield
        finally:
            _set_max_threads(1)


def _set_max_threads(max_threads: int) -> None:
    _thread.state.set_max_threads(max_threads)
    with _lock:
        _process_state.set_max_threads(max_threads)


def _reset_after_fork() -> None:
    """Restore all limits in a forked child, where the threads that held them do not exist."""
    for state in (_process_state, _thread.state):
        state.holders.clear()
        state.restore_if_unused()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)
