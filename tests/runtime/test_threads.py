"""The thread pool and the BLAS thread limits, with concurrent callers, forks and shutdown."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import eigenaxis as ea
from eigenaxis.backends.products import matmul
from eigenaxis.runtime import blas, threads

DATA = np.random.default_rng(0).standard_normal((4000, 100))


def fit_components(_=None):
    return ea.fit(DATA, 5).components


def read_blas_limits(_=None):
    """Return the set of BLAS thread limits that apply to the calling thread."""
    return {
        library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    }


def run_script(script):
    """Run a script in which `fit()` needs the pool, and return what it prints."""
    preamble = (
        "import threading, numpy as np, eigenaxis as ea\n"
        "from eigenaxis.runtime import threads\n"
        "threads.get_thread_count = lambda: 2\n"
        "data = np.random.default_rng(0).standard_normal((4000, 40))\n"
        "def fit(): print(ea.fit(data, 2).certificate.ok, ea.fit([data] * 5, 2).certificate.ok)\n"
    )
    command = [sys.executable, "-c", preamble + script]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.split()


def map_from_iterator(function, items):
    return list(threads.map_ordered(function, iter(items)))


each_mapper = pytest.mark.parametrize("mapper", [threads.map_parallel, map_from_iterator])
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs a safe fork")


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(threads, "get_thread_count", lambda: 1 if threads._thread.is_serial else 2)


@each_mapper
def test_results_are_ordered_and_tasks_are_concurrent(mapper, two_threads):
    barrier = threading.Barrier(2, timeout=60)

    def run_task(item):
        barrier.wait()
        return -item, threads.get_thread_count()

    assert mapper(run_task, range(20)) == [(-item, 1) for item in range(20)]
    assert mapper(run_task, []) == []


@each_mapper
def test_earliest_error_is_raised_and_cancels_later_items(mapper, two_threads):
    started = []

    def run_task(item):
        started.append(item)
        time.sleep(0.02 * (item == 0))
        raise ValueError(item)

    with pytest.raises(ValueError, match=r"^0$"):
        mapper(run_task, range(100))
    assert len(started) < 50


@each_mapper
def test_tasks_have_one_blas_thread_and_caller_errstate(mapper, two_threads):
    barrier, before = threading.Barrier(2, timeout=60), read_blas_limits()

    def run_task(_):
        barrier.wait()
        return read_blas_limits() - {1}, np.geterr()["over"]

    with np.errstate(over="ignore"):
        assert mapper(run_task, range(4)) == [(set(), "ignore")] * 4
    assert read_blas_limits() == before


def test_overlapping_blas_limits_are_restored():
    before, first, second = read_blas_limits(), threads.limit_blas(), []
    with ThreadPoolExecutor(1) as other:
        first.__enter__()
        other.submit(lambda: second.append(threads.limit_blas()) or second[0].__enter__()).result()
        first.__exit__(None, None, None)
        assert other.submit(read_blas_limits).result() <= {1}
        other.submit(second[0].__exit__, None, None, None).result()
        assert other.submit(read_blas_limits).result() == read_blas_limits() == before


def test_per_thread_blas_limit_is_set_in_each_worker(monkeypatch, two_threads):
    class FakeMkl:
        internal_api, local = "mkl", threading.local()

        def get_num_threads(self):
            return getattr(self.local, "limit", 8)

        def set_num_threads(self, limit):
            self.local.limit = limit

    library, barrier = FakeMkl(), threading.Barrier(2, timeout=60)
    libraries = blas._Libraries(per_thread=(library,))
    monkeypatch.setattr(blas, "_find_libraries", lambda: libraries)
    for mapper in (threads.map_parallel, map_from_iterator):
        assert mapper(lambda _: (barrier.wait(), library.get_num_threads())[1], range(4)) == [1] * 4
        assert library.get_num_threads() == 8


def test_large_lapack_call_overrides_blas_limit():
    thread_count = threads.get_thread_count()
    allowed = {min(limit, thread_count) for limit in read_blas_limits()}
    with threads.limit_blas():
        with threads.configure_blas_for_work(1e15):
            assert read_blas_limits() == allowed
        assert read_blas_limits() <= {1}
        assert threads.get_thread_count() == thread_count


def test_fit_works_during_interpreter_shutdown():
    script = (
        "import atexit\n"
        "atexit._clear(); atexit.register(fit)\n"
        "atexit.register(threads._ThreadPool.stop_shared)\n"
        "fit()\n"
        "threading.Thread(target=lambda: (threading.main_thread().join(), fit())).start()\n"
    )
    assert run_script(script) == ["True"] * 6


def test_fit_is_identical_when_thread_start_fails(monkeypatch, two_threads):
    def raise_start_error(self):
        raise RuntimeError("can't start new thread")

    expected = fit_components(), ea.fit([DATA] * 5, 2).components
    monkeypatch.setattr(threads._ThreadPool, "shared", threads._ThreadPool())
    monkeypatch.setattr(threading.Thread, "start", raise_start_error)
    assert_array_equal(fit_components(), expected[0])
    assert_array_equal(ea.fit([DATA] * 5, 2).components, expected[1])


def test_caller_thread_limits_apply():
    with threadpool_limits(1):
        assert threads.get_thread_count() == 1
    script = (
        "from eigenaxis.runtime.threads import get_thread_count; assert get_thread_count() == 1"
    )
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)


def test_omp_num_threads_set_after_import_is_ignored(monkeypatch):
    before = threads.get_thread_count()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert threads.get_thread_count() == before


def test_blas_can_be_limited_from_any_thread():
    def read_limits_within(context):
        with context():
            return read_blas_limits()

    fit_components()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(read_limits_within, threads.limit_blas).result() <= {1}
        assert pool.submit(read_limits_within, lambda: threadpool_limits(1)).result() <= {1}


def test_blas_limits_are_restored_after_error():
    expected, before = fit_components(), threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(fit_components, range(12)):
            assert_array_equal(result, expected)
    with pytest.raises(ea.DataError):
        ea.fit(np.vstack([DATA, np.full(100, np.inf)]))
    assert threadpool_info() == before


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_creates_new_pool():
    expected = fit_components()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(fit_components).get(timeout=60), expected)


FORK_DURING_IMPORT = """
import os, signal, sys, threading, eigenaxis as ea

class Watcher:
    def find_spec(self, name, *_):
        if name == "eigenaxis.solvers":
            importing.set()

def fit():
    return ea.fit([[1, 2], [3, 1], [0, 0]]).certificate.ok

importing = threading.Event()
sys.meta_path.insert(0, Watcher())
threading.Thread(target=fit).start()
importing.wait()
if not os.fork():
    signal.alarm(120)
    os._exit(not fit())
sys.exit(os.wait()[1] != 0)
"""


@needs_fork
def test_child_forked_during_lazy_import_can_fit():
    subprocess.run([sys.executable, "-W", "ignore", "-c", FORK_DURING_IMPORT], check=True)


class LazyValue:
    def __init__(self, compute):
        self.compute = compute

    @cached_property
    def value(self):
        return self.compute()


def fit_in_child(_=None):
    return read_blas_limits(), LazyValue(fit_components).value


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_child_forked_during_fit_inherits_no_blas_limit():
    before, expected = read_blas_limits(), fit_components()
    inside, forked = threading.Event(), threading.Event()

    def iter_batches():
        yield from [DATA] * 3
        inside.set()
        forked.wait()

    with ThreadPoolExecutor(1) as other:
        fitted = other.submit(lambda: LazyValue(lambda: ea.fit(iter_batches(), 2)).value)
        try:
            assert inside.wait(60)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                limits, result = pool.apply_async(fit_in_child).get(timeout=60)
        finally:
            forked.set()
    assert fitted.result().certificate.ok
    assert limits == before
    assert_array_equal(result, expected)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "dimensions", [(901, 903, 7), (33, 40_001, 8), (40_001, 33, 17), (9, 903, 901), (70, 3001, 71)]
)
def test_partitioned_matmul_matches_numpy(dimensions, order):
    random = np.random.default_rng(0)
    left, right = (
        np.asarray(random.random(dimensions[:2]), order=order),
        random.random(dimensions[1:]),
    )
    assert_allclose(matmul(left, right), left @ right, rtol=1e-13)
