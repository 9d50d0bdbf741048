"""A worker pool for JIT kernels, with a dispatch latency of about a microsecond.

Waking a blocked thread takes 50 to 100 µs, and a thread that runs Python must also acquire the GIL.
A fit of a few milliseconds cannot afford that for each product. So, as in OpenMP, a woken worker
stays in machine code and polls a task queue. It yields its core after every poll, and blocks again
after 1 to 2 ms without work.

The caller runs every unclaimed task itself, so a late or missing worker costs only time.
"""

import ctypes
import sys
import threading
from collections.abc import Generator
from functools import cached_property
from queue import SimpleQueue

import numpy as np

from eigenaxis.backends.jit.language import (
    Value,
    Variable,
    View,
    call_address,
    emit_if,
    loop,
    loop_while,
)
from eigenaxis.backends.jit.loader import BoundKernel, kernel
from eigenaxis.runtime import threads
from eigenaxis.runtime.interrupts import acquire_lock, interrupt_safe_context

# Maximum polls of an empty queue before a worker blocks. Each takes a few tenths of a microsecond.
_MAX_IDLE_POLLS = 5000

# Maximum number of calls in the task queue.
_QUEUE_CAPACITY = 256

# Indices into `_TaskQueue.counters`.
_SUBMITTED, _UNCLAIMED, _UNFINISHED = range(3)

_SYSTEM = ctypes.CDLL("kernel32" if sys.platform == "win32" else None)
_YIELD = getattr(_SYSTEM, "SwitchToThread" if sys.platform == "win32" else "sched_yield")
_YIELD_ADDRESS = ctypes.cast(_YIELD, ctypes.c_void_p).value


def run_parallel(calls: list[BoundKernel]) -> bool:
    """Run ``calls`` in parallel, and return whether any of them returned a nonzero value."""
    if len(calls) == 1:
        return bool(calls[0].run())
    if len(calls) > _QUEUE_CAPACITY:
        return run_parallel(calls[:_QUEUE_CAPACITY]) or run_parallel(calls[_QUEUE_CAPACITY:])
    with submit_calls(calls) as parallel_call:
        return bool(parallel_call.run())


@interrupt_safe_context
def submit_calls(calls: list[BoundKernel]) -> Generator[BoundKernel]:
    """Yield one call that runs all ``calls`` in parallel. A kernel may invoke it repeatedly."""
    pool, worker_count = _WorkerPool.shared, min(threads.get_thread_count(), len(calls)) - 1
    # If another caller is using the workers, run the calls serially on a private queue.
    if not worker_count or not acquire_lock(pool.lock, blocking=False):
        yield _TaskQueue().load_calls(calls)
        return
    try:
        pool.wake_workers(worker_count)
        yield pool.task_queue.load_calls(calls)
    finally:
        pool.lock.release()


class _TaskQueue:
    """A fixed-size array of calls, which threads claim through atomic counters."""

    def __init__(self) -> None:
        self.counters = np.zeros(3, np.int64)
        self.calls = np.empty((_QUEUE_CAPACITY, 3), np.int64)
        """For each call: the address of its code, that of its arguments, and its result."""
        self.dispatch_call = _dispatch_calls.bind(self.counters, self.calls, _YIELD_ADDRESS)

    def load_calls(self, calls: list[BoundKernel]) -> BoundKernel:
        self.calls[: len(calls), :2] = [call.addresses for call in calls]
        self.counters[_SUBMITTED] = len(calls)
        return self.dispatch_call


class _WorkerPool(threads.BaseThreadPool):
    """The worker threads and the queue that they poll. One caller at a time may submit."""

    thread_name = "eigenaxis-jit"
    requests: SimpleQueue[BoundKernel | None]

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.Lock()
        self.affinity = threads.AffinityCache()

    @cached_property
    def task_queue(self) -> _TaskQueue:
        return _TaskQueue()

    @cached_property
    def poll_call(self) -> BoundKernel:
        return _poll_queue.bind(self.task_queue.counters, self.task_queue.calls, _YIELD_ADDRESS)

    def wake_workers(self, requested_count: int) -> None:
        """Start up to ``requested_count`` workers if necessary, and make them poll the queue."""
        worker_count = self.start_workers(requested_count)
        self.affinity.exclude_current_core(self.workers)
        # A worker that is about to stop polling finds a request, so it cannot miss these calls.
        for _ in range(worker_count - self.requests.qsize()):
            self.requests.put(self.poll_call)

    def run_worker(self) -> None:
        for poll_call in iter(self.requests.get, None):
            poll_call.run()


def _run_unclaimed(counters: View, calls: View) -> Value:
    """Claim and run calls, last first, until none is unclaimed. Return the number run."""
    completed_count, unclaimed = Variable(0), Variable(counters.atomic_add(_UNCLAIMED, 0))
    for _ in loop_while(lambda: unclaimed.value > 0):
        with emit_if(counters.compare_and_swap(_UNCLAIMED, unclaimed.value, unclaimed.value - 1)):
            call = calls[unclaimed.value]
            call[2] = call_address(call[0], call[1])
            counters.atomic_add(_UNFINISHED, -1)
            completed_count.value += 1
        unclaimed.value = counters.atomic_add(_UNCLAIMED, 0)
    return completed_count.value


@kernel
def _poll_queue(counters: View, calls: View, yield_function: Value) -> None:
    """Run queued calls until ``_MAX_IDLE_POLLS`` consecutive polls find none."""
    idle_polls = Variable(0)
    for _ in loop_while(lambda: idle_polls.value < _MAX_IDLE_POLLS):
        idle_polls.value += 1
        with emit_if(_run_unclaimed(counters, calls) > 0):
            idle_polls.value = 0
        call_address(yield_function)


@kernel
def _dispatch_calls(counters: View, calls: View, yield_function: Value) -> Value:
    """Publish all calls but the first, run that, wait for all, and return the OR of the results."""
    counters.atomic_add(_UNFINISHED, counters[_SUBMITTED] - 1)
    counters.atomic_add(_UNCLAIMED, counters[_SUBMITTED] - 1)
    calls[0, 2] = call_address(calls[0, 0], calls[0, 1])
    _run_unclaimed(counters, calls)
    for _ in loop_while(lambda: counters.atomic_add(_UNFINISHED, 0) > 0):
        call_address(yield_function)
    result = Variable(0)
    for index in loop(0, counters[_SUBMITTED]):
        result.value = result.value | calls[index, 2]
    return result.value


_WorkerPool.create_shared()
