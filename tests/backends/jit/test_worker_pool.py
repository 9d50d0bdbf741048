"""The JIT worker pool runs each call exactly once, and preserves CPU affinity."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eigenaxis as ea
from eigenaxis.backends import jit
from eigenaxis.backends.jit import worker_pool
from eigenaxis.backends.jit.loader import kernel
from eigenaxis.runtime import threads

pytestmark = pytest.mark.skipif(not jit.is_enabled(), reason="JIT is disabled")


@kernel
def increment_count(counts, index, result):
    counts[index] += 1
    return result


def count_executions(call_count, round_count):
    counts = np.zeros(call_count, np.int64)
    bound = [increment_count.bind(counts, index, 0) for index in range(call_count)]
    assert not any(worker_pool.run_parallel(bound) for _ in range(round_count))
    return counts


@pytest.mark.parametrize("worker_count", [1, 4])
def test_calls_run_exactly_once_with_concurrent_callers(worker_count, monkeypatch):
    monkeypatch.setattr(threads, "get_thread_count", lambda: worker_count + 1)
    with ThreadPoolExecutor(3) as pool:
        for counts in pool.map(count_executions, [1, 2, 3, 7, 300], [300] * 5):
            assert (counts == 300).all()


def test_nonzero_result_of_any_call_is_reported():
    counts = np.zeros(5, np.int64)
    for nonzero_index in range(5):
        assert worker_pool.run_parallel(
            [increment_count.bind(counts, index, int(index == nonzero_index)) for index in range(5)]
        )


def test_calls_run_when_thread_start_fails(monkeypatch):
    def raise_start_error(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(worker_pool._WorkerPool, "shared", worker_pool._WorkerPool())
    monkeypatch.setattr(threading.Thread, "start", raise_start_error)
    assert (count_executions(4, 3) == 3).all()


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_caller_and_tasks_keep_full_affinity():
    cores = os.sched_getaffinity(0)
    ea.fit(np.random.default_rng(0).normal(size=(5000, 100)), 3)
    assert os.sched_getaffinity(0) == cores
    for mapper in (threads.map_parallel, threads.map_ordered):
        assert all(
            affinity == cores for affinity in mapper(lambda _: os.sched_getaffinity(0), range(50))
        )


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
@pytest.mark.skipif(
    threads.get_thread_count() < 2, reason="this CPU or its thread limit allows one thread"
)
def test_busy_worker_keeps_affinity_during_other_parallel_map():
    started, released = threading.Event(), threading.Event()

    def get_affinity_after_wait(should_wait):
        if should_wait:
            started.set()
            released.wait(30)
        return os.sched_getaffinity(0)

    results = threads.map_ordered(get_affinity_after_wait, iter([False, True]))
    next(results)
    assert started.wait(30)
    threads.map_parallel(abs, [1, 2])
    released.set()
    assert list(results) == [os.sched_getaffinity(0)]
