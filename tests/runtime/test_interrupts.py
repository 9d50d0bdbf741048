"""An asynchronous exception leaves no lock, BLAS limit, thread flag or CPU affinity behind."""

import itertools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eigenaxis as ea
from eigenaxis.backends import jit
from eigenaxis.backends.jit import worker_pool
from eigenaxis.backends.jit.loader import kernel
from eigenaxis.runtime import blas, forks, threads
from eigenaxis.sources import open_source


class FakeBlas:
    """A process-wide thread limit above 1, whatever this machine and its environment allow."""

    internal_api, limit = "openblas", 8

    def get_num_threads(self):
        return self.limit

    def set_num_threads(self, limit):
        self.limit = limit


@pytest.fixture
def library(monkeypatch):
    libraries = blas._Libraries(process_wide=(FakeBlas(),))
    monkeypatch.setattr(blas, "_find_libraries", lambda: libraries)
    monkeypatch.setattr(threads, "get_thread_count", lambda: 1 if threads._thread.is_serial else 2)
    return libraries.process_wide[0]


def call_with_interrupt(function, step):
    """Interrupt a call at its `step`-th signal check, and return the exception, if any.

    CPython 3.14 checks for signals when a Python function starts and when a C call returns.
    """

    def profile(frame, event, argument):
        nonlocal step
        if event in ("call", "c_return") and frame.f_code is not call_with_interrupt.__code__:
            step -= 1
            if step < 0:
                raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        function()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(None)
    # An exception in a finalizer does not propagate.
    return KeyboardInterrupt() if step < 0 else None


def find_held_locks():
    """Return the module-level locks that the calling thread cannot acquire."""
    held_locks = []
    for lock in [*forks._locks, worker_pool._WorkerPool.shared.lock]:
        if lock.acquire(timeout=5):
            lock.release()
        else:
            held_locks.append(lock)
    return held_locks


def assert_interrupts_leave_no_state(function, library, stride=1):
    function()
    cores, is_jit_enabled = threads.get_allowed_cores(), jit.is_enabled()
    with ThreadPoolExecutor(1) as other_thread:
        for step in itertools.count(0, stride):
            # The traceback stays alive during the checks, as it does in a REPL or a notebook.
            interrupt = call_with_interrupt(function, step)
            assert other_thread.submit(find_held_locks).result() == [], step
            assert (library.limit, threads.get_thread_count()) == (8, 2), step
            assert (threads.get_allowed_cores(), jit.is_enabled()) == (
                cores,
                is_jit_enabled,
            ), step
            if interrupt is None:
                break
    assert step > 2


pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

SCOPES = {
    "limited BLAS": threads.limit_blas,
    "threaded BLAS": lambda: threads.configure_blas_for_work(1e15),
    "serial": threads.run_serially,
    "disabled JIT": jit.disable,
}


@pytest.mark.parametrize("scope", SCOPES)
def test_interrupted_scope_restores_state(scope, library):
    def enter_scope():
        with SCOPES[scope]():
            pass

    assert_interrupts_leave_no_state(enter_scope, library)


@pytest.mark.parametrize("mapper", [threads.map_parallel, threads.map_ordered])
def test_interrupted_parallel_map_restores_state(mapper, library):
    def map_items():
        assert list(mapper(abs, iter(range(4)))) == [0, 1, 2, 3]

    assert_interrupts_leave_no_state(map_items, library)
    map_items()


@kernel
def increment_count(counts, index):
    counts[index] += 1


@pytest.mark.skipif(not jit.is_enabled(), reason="JIT is disabled")
def test_interrupted_kernel_releases_pool_lock(library):
    def run_kernels():
        counts = np.zeros(2, np.int64)
        worker_pool.run_parallel([increment_count.bind(counts, index) for index in range(2)])
        assert counts.tolist() == [1, 1]

    assert_interrupts_leave_no_state(run_kernels, library)


@pytest.mark.parametrize("column_count", [3, 40])
def test_interrupted_fit_of_batches_restores_state(column_count, library):
    batches = list(np.random.default_rng(0).normal(size=(4, 50, column_count)))
    assert_interrupts_leave_no_state(lambda: ea.fit(iter(batches), 2), library, stride=11)


@pytest.mark.parametrize("column_count", [3, 40])
def test_scope_releases_blas_limit_of_suspended_map(column_count, library):
    results = threads.map_ordered(abs, iter(range(10)))
    with pytest.raises(KeyboardInterrupt), threads.limit_blas_for_columns(column_count):
        next(results)
        assert library.limit == 1
        raise KeyboardInterrupt
    assert library.limit == 8
    results.close()


def test_interrupted_merge_releases_blas_limit(library):
    def interrupt_merge(left, right):
        raise KeyboardInterrupt

    source = open_source([np.ones((40_000, 8))] * 6)
    with pytest.raises(KeyboardInterrupt) as exception_info:
        source.reduce(id, interrupt_merge)
    assert exception_info.tb is not None and library.limit == 8


def test_interrupted_fork_hooks_release_locks(library):
    def run_hooks():
        # As in os.fork, an exception in one hook does not stop the next.
        try:
            forks._prepare_fork()
        finally:
            try:
                forks._release_locks()
            finally:
                forks._release_locks()

    assert_interrupts_leave_no_state(run_hooks, library)


REAL_SIGNALS = """
import signal
from eigenaxis.runtime.forks import create_fork_safe_lock
from eigenaxis.runtime import threads

signal.signal(signal.SIGALRM, signal.default_int_handler)
lock = create_fork_safe_lock()
for iteration in range(500):
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-4)
        while True:
            with lock:
                if iteration % 2:
                    with threads.run_serially():
                        pass
    except KeyboardInterrupt:
        assert not lock._is_owned() and not threads._thread.is_serial
"""


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_real_signals_leave_no_lock_held():
    warm_up = "from eigenaxis.runtime import threads; threads.get_thread_count()"
    subprocess.run([sys.executable, "-c", warm_up + REAL_SIGNALS], check=True, timeout=120)


@pytest.mark.skipif(not jit.is_enabled(), reason="JIT is disabled")
def test_exit_handler_stops_worker_after_interrupted_start(monkeypatch):
    started_threads = []

    def start_and_interrupt(thread, start=threading.Thread.start):
        start(thread)
        started_threads.append(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(worker_pool._WorkerPool, "shared", worker_pool._WorkerPool())
    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        worker_pool._WorkerPool.shared.wake_workers(1)
    worker_pool._WorkerPool.stop_shared()
    started_threads[0].join(60)
    assert not started_threads[0].is_alive()
