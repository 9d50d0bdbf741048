"""JIT-compiled kernels for the hot loops, and the switch that enables them.

Every kernel is optional, and has a NumPy or SciPy fallback that meets the same contract. `language`
traces a Python function into LLVM IR, and `loader` compiles, caches and calls it. `tile` is the
matrix product microkernel, `scatter` and `multiply` call it, and `dense` selects among them.

This module must be importable without llvmlite.
"""

import functools
import os
from collections.abc import Callable, Generator
from contextvars import ContextVar

from eigenaxis.errors import CompileError
from eigenaxis.runtime.interrupts import interrupt_safe_context

MIN_JIT_ELEMENTS = 1 << 17
"""Below this size, BLAS takes a fraction of a millisecond, far less than loading llvmlite."""

_is_allowed = ContextVar("is_jit_allowed", default=True)
_is_operational: bool | None = None


def is_enabled() -> bool:
    """Return whether JIT kernels are in use. The first call loads llvmlite and runs a self-test."""
    global _is_operational
    if not _is_allowed.get() or os.environ.get("EIGENAXIS_NATIVE") == "0":
        return False
    if _is_operational is None:
        from eigenaxis.backends.jit.tile import run_self_test

        _is_operational = run_self_test()
    return _is_operational


def get_tuned_vector_bytes() -> int:
    """Return the vector size in bytes if JIT is enabled and the CPU has AVX2 and FMA, else 0."""
    if not is_enabled():
        return 0
    from eigenaxis.backends.jit.loader import detect_cpu

    return detect_cpu().vector_bytes if detect_cpu().has_features("avx2", "fma") else 0


@interrupt_safe_context
def disable() -> Generator[None]:
    """Return a context that disables JIT kernels in this thread and in the tasks it submits."""
    was_allowed = _is_allowed.get()
    try:
        _is_allowed.set(False)
        yield
    finally:
        _is_allowed.set(was_allowed)


def with_fallback[**P, R](fallback: Callable[P, R]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """Decorate a JIT implementation so that ``fallback`` is called when JIT is disabled.

    A `CompileError` disables JIT for the rest of the process, and the call uses ``fallback``.
    """

    def decorate(compiled: Callable[..., R]) -> Callable[P, R]:
        @functools.wraps(compiled)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            global _is_operational
            if is_enabled():
                try:
                    return compiled(*arguments, **keywords)
                except CompileError:
                    _is_operational = False
            return fallback(*arguments, **keywords)

        return call

    return decorate
