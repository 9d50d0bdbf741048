"""Locks and context managers whose cleanup an asynchronous exception, such as Ctrl-C, cannot skip.

CPython runs signal handlers when a Python function starts, when a loop repeats, and when a call to
a C function returns. It runs none when a Python function returns or an iterator yields an item. So
``__enter__`` is written in Python and acquires through an iterator, and ``__exit__`` is in C.
"""

import functools
import io
from _thread import LockType, RLock
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager


def acquire_lock(lock: LockType | RLock, blocking: bool = True) -> bool:
    """Return ``lock.acquire(blocking)``, with no signal check after the lock is acquired."""
    (acquired,) = map(lock.acquire, [blocking])
    return acquired


class InterruptSafeLock(RLock):  # type: ignore[misc]
    """A reentrant lock. On Python 3.14, ``with`` can leave a standard lock held after Ctrl-C."""

    def __enter__(self) -> bool:  # type: ignore[override]
        return acquire_lock(self)


class _GeneratorScope[T](io.IOBase):
    """A context manager over a generator. `io.IOBase` has an ``__exit__`` in C that calls close."""

    def __init__(self, generator: Generator[T]) -> None:
        self._generator = generator
        self.close = generator.close  # type: ignore[method-assign]

    def __enter__(self) -> T:  # type: ignore[override]
        for value in self._generator:
            return value
        raise RuntimeError("This context manager can be entered only once.")


def interrupt_safe_context[**P, T](
    function: Callable[P, Generator[T]],
) -> Callable[P, AbstractContextManager[T, None]]:
    """Decorate a generator function that cleans up in ``finally``, like `contextmanager`.

    Ctrl-C inside contextlib's own methods skips the cleanup for as long as the traceback is alive,
    which in a notebook is until the next error. The generator does not see the body's exception.
    """

    @functools.wraps(function)
    def create_scope(*arguments: P.args, **keywords: P.kwargs) -> _GeneratorScope[T]:
        return _GeneratorScope(function(*arguments, **keywords))

    return create_scope
