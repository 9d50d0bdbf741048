"""The shared thread pool, the partitioning of work, and the CPU affinity of workers.

BLAS threads busy-wait for about 0.1 s after a call, and would compete with the pool for cores. A
fit therefore limits BLAS to one thread, and partitions large products with `backends.products`.

The pool is not a `ThreadPoolExecutor`, which acquires locks in Python code, where Ctrl-C can leave
one held, and rejects tasks after the main script has ended. Here a submission is one C call.

Linux often wakes a thread on the core of the thread that woke it, especially in a virtual machine.
The two then share that core for hundreds of milliseconds while another is idle. To prevent this,
the affinity of this package's own workers is set, always within the caller's affinity.
"""

import atexit
import ctypes
import functools
import math
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import copy_context
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any, ClassVar, Self

from eigenaxis.runtime import blas, limits
from eigenaxis.runtime.blas import limit_blas
from eigenaxis.runtime.interrupts import interrupt_safe_context

_sched_getcpu = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None

# Read once, as OpenMP does: a local Dask cluster sets it later in the client, for its workers.
_OMP_NUM_THREADS = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()

# BLAS starts no threads for a matrix with at most this many columns.
_MAX_UNTHREADED_COLUMNS = 32
# Below this many multiply-adds, busy-waiting BLAS threads cost the pool more time than they save.
_MIN_THREADED_WORK = 4e9

# Minimum multiply-adds per partition: for a JIT kernel, and for Python code that wakes a thread.
MIN_JIT_PARTITION_WORK, MIN_PYTHON_PARTITION_WORK = 1 << 20, 6 << 20


def get_allowed_cores() -> set[int]:
    """Return this thread's CPU affinity, or an empty set outside Linux."""
    return os.sched_getaffinity(0) if sys.platform == "linux" else set()


def get_other_cores() -> set[int]:
    """Return the allowed cores except the one on which this thread is running."""
    return get_allowed_cores() - {_sched_getcpu()} if _sched_getcpu else set()


def split_affinity(threads: Sequence[threading.Thread], cores: set[int]) -> None:
    """Restrict alternate ``threads`` to two disjoint halves of ``cores``."""
    for half in (0, 1):
        set_affinity(threads[half::2], set(sorted(cores)[half::2]))


def set_affinity(threads: Iterable[threading.Thread], cores: set[int]) -> None:
    """Restrict ``threads`` to ``cores``. Do nothing if the set is empty or the system refuses."""
    if sys.platform == "linux" and cores:
        with suppress(OSError):
            for thread in threads:
                os.sched_setaffinity(thread.native_id or 0, cores)


class AffinityCache:
    """The affinity last set on a group of threads, to avoid repeating the system calls."""

    def __init__(self) -> None:
        self.last_state: tuple[set[int], int] = set(), 0

    def exclude_current_core(self, threads: Sequence[threading.Thread]) -> None:
        state = get_other_cores(), len(threads)
        if state != self.last_state:
            set_affinity(threads, state[0])
            self.last_state = state


class _ThreadState(threading.local):
    is_serial = False
    """Whether this thread is in a parallel region, where nested work must run serially."""


_thread = _ThreadState()


@functools.cache
def _count_cores() -> int:
    """Return the smaller of the machine's core count and the cgroup CPU quota, rounded up."""
    return math.ceil(min(os.cpu_count() or 1, limits.read_cgroup_cpu_quota()))


def get_thread_count() -> int:
    """Return the number of threads that the calling thread may use.

    This is the minimum of its CPU affinity, the CPU quota, ``OMP_NUM_THREADS`` and the caller's
    BLAS limit. It is 1 inside a pool task and inside `run_serially`.
    """
    if _thread.is_serial:
        return 1
    max_threads = min(_count_cores(), blas.get_caller_limit())
    if sys.platform == "linux":
        max_threads = min(max_threads, len(os.sched_getaffinity(0)))
    if _OMP_NUM_THREADS.isdecimal():
        max_threads = min(max_threads, int(_OMP_NUM_THREADS))
    return max(max_threads, 1)


def limit_blas_for_columns(column_count: int) -> AbstractContextManager[None]:
    """Return `limit_blas`, unless ``column_count`` is too small for BLAS to start threads."""
    return limit_blas() if column_count > _MAX_UNTHREADED_COLUMNS else blas.release_nested_limits()


def configure_blas_for_work(work: float) -> AbstractContextManager[None]:
    """Return a context that sets the BLAS threads for a LAPACK call of ``work`` multiply-adds."""
    if work > _MIN_THREADED_WORK and not _thread.is_serial:
        return blas.enable_blas_threads(get_thread_count())
    return limit_blas() if work > _MAX_UNTHREADED_COLUMNS**3 else nullcontext()


@interrupt_safe_context
def run_serially() -> Generator[None]:
    """Disable nested parallelism in this thread, both in the pool and in BLAS."""
    was_serial = _thread.is_serial
    try:
        _thread.is_serial = True
        with limit_blas():
            yield
    finally:
        _thread.is_serial = was_serial


def map_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return ``function(item)`` for every item, computed by this thread and the pool.

    Threads take items from a shared queue, so a worker that wakes late causes no delay. If several
    calls fail, the exception of the earliest item is raised.
    """
    items = list(items)
    worker_count = min(get_thread_count(), len(items)) - 1 if len(items) > 1 else 0
    if not worker_count:
        return [function(item) for item in items]
    tasks = [_Task(function, item) for item in items]
    pool, task_queue = _ThreadPool.shared, deque(tasks)
    with limit_blas():
        try:
            _thread.is_serial = True
            pool.wake_workers(pool.start_workers(worker_count), task_queue)
            _run_tasks(task_queue)
            return [task.wait_for_result() for task in tasks]
        finally:
            _thread.is_serial = False
            task_queue.clear()


def map_ordered[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield ``function(item)`` in input order, computed on the pool with bounded read-ahead.

    Calls start in input order, so a call may wait for an earlier one without deadlock.
    """
    if isinstance(items, Sized) and (len(items) < 2 or len(items) <= get_thread_count()):
        yield from _consume_queue(deque(map_parallel(function, items)))
        return
    pool, iterator = _ThreadPool.shared, iter(items)
    head = deque(islice(iterator, 2))
    thread_count = get_thread_count() if len(head) > 1 else 1
    worker_count = pool.start_workers(thread_count) if thread_count > 1 else 0
    items = chain(_consume_queue(head), iterator)
    if not worker_count:
        # If no worker could start, each call still runs as a pool task would, for identical bits.
        call = functools.partial(_call_serially, function) if thread_count > 1 else function
        yield from map(call, items)
        return
    # This thread runs no tasks, because the queue would empty while it was not reading items.
    # One extra queued task keeps the pool busy while the caller consumes a result. It is omitted if
    # the pool has more workers than this caller may use, where it would start at once.
    pending: deque[_Task[R]] = deque()
    task_queue: deque[_Task[R]] = deque()
    pool.cores = get_allowed_cores()
    split_affinity(pool.get_idle_workers(), pool.cores)
    with blas.limit_blas_detached():
        try:
            for item in items:
                pending.append(_Task(function, item))
                task_queue.append(pending[-1])
                pool.requests.put(task_queue)
                if len(pending) >= worker_count + (worker_count == len(pool.workers)):
                    yield pending.popleft().wait_for_result()
            while pending:
                yield pending.popleft().wait_for_result()
        finally:
            task_queue.clear()


def partition_range(
    length: int, work: float, min_work: int = MIN_PYTHON_PARTITION_WORK, alignment: int = 1
) -> list[slice]:
    """Split ``range(length)`` into equal partitions, at most one for each thread.

    ``work`` is the total number of multiply-adds, and each partition gets at least ``min_work``.
    Each partition starts at a multiple of ``alignment``.
    """
    partition_count = 1 if work < 2 * min_work else int(min(get_thread_count(), work / min_work))
    if partition_count == 1:
        return [slice(0, length)]
    inner_edges = {
        round(length * index / partition_count / alignment) * alignment
        for index in range(1, partition_count)
    }
    edges = [0, *sorted(edge for edge in inner_edges if 0 < edge < length), length]
    return list(map(slice, edges, edges[1:]))


def run_partitioned(function: Callable[[slice], None], length: int, work: float) -> list[slice]:
    """Call ``function`` in parallel on each slice from `partition_range`. Return the slices."""
    partitions = partition_range(length, work)
    if len(partitions) == 1:
        function(partitions[0])
    else:
        map_parallel(function, partitions)
    return partitions


def _call_serially[T, R](function: Callable[[T], R], item: T) -> R:
    with run_serially():
        return function(item)


def _consume_queue[T](queue: deque[T]) -> Iterator[T]:
    """Pop and yield each item, so that ``queue`` keeps no reference to it."""
    while queue:
        yield queue.popleft()


class _Task[R]:
    """A call that any thread may run, with the context variables of the submitting thread."""

    __slots__ = ("call", "completion_lock", "error", "value")

    def __init__[T](self, function: Callable[[T], R], item: T) -> None:
        # The context includes `numpy.errstate`, which must not depend on the executing thread.
        context = copy_context()
        self.call = lambda: context.run(function, item)
        self.error: BaseException | None = None
        self.completion_lock = threading.Lock()
        self.completion_lock.acquire()

    def run(self) -> None:
        try:
            self.value = self.call()
        except BaseException as error:
            self.error = error
            if not isinstance(error, Exception):  # KeyboardInterrupt propagates immediately
                raise
        finally:
            del self.call
            self.completion_lock.release()

    def wait_for_result(self) -> R:
        self.completion_lock.acquire()
        if self.error is not None:
            raise self.error
        return self.value


def _run_tasks(task_queue: deque[_Task[Any]]) -> None:
    """Run tasks in order until ``task_queue`` is empty. A failure cancels the remaining tasks."""
    while True:
        try:
            task = task_queue.popleft()
        except IndexError:
            return
        task.run()
        if task.error is not None:
            task_queue.clear()


class BaseThreadPool(ABC):
    """Daemon threads that start on demand, and block until a request arrives."""

    thread_name: ClassVar[str]
    shared: ClassVar[Self]
    """The pool of this process, which `create_shared` sets."""

    def __init__(self) -> None:
        self.requests: SimpleQueue[Any] = SimpleQueue()
        """Each entry wakes one worker. None makes it exit."""
        self.workers: list[threading.Thread] = []

    @classmethod
    def create_shared(cls) -> None:
        """Create the `shared` pool. It is replaced in a forked child, and stopped at exit."""
        cls._replace_shared()
        atexit.register(cls.stop_shared)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=cls._replace_shared)

    @classmethod
    def stop_shared(cls) -> None:
        """Stop and join the workers, so that none runs while memory or a library is released."""
        pool = cls.shared
        cls._replace_shared()
        # A start that Ctrl-C interrupted may have left a worker that is not in `pool.workers`.
        for thread in threading.enumerate():
            if thread.name == cls.thread_name:
                pool.requests.put(None)
        for worker in pool.workers:
            worker.join()

    @classmethod
    def _replace_shared(cls) -> None:
        cls.shared = cls()  # type: ignore[assignment]

    def start_workers(self, requested_count: int) -> int:
        """Grow the pool to ``requested_count`` workers. Return how many of those are available."""
        # If the process cannot start more threads, continue with the existing ones.
        with suppress(RuntimeError):
            while len(self.workers) < requested_count:
                worker = threading.Thread(
                    target=self.run_worker, name=self.thread_name, daemon=True
                )
                worker.start()
                self.workers.append(worker)
        return min(len(self.workers), requested_count)

    @abstractmethod
    def run_worker(self) -> None:
        """Serve `requests` until one is None."""


class _ThreadPool(BaseThreadPool):
    """Workers that run queues of Python calls, for any number of calling threads."""

    thread_name = "eigenaxis"
    requests: SimpleQueue[deque[_Task[Any]] | None]

    def __init__(self) -> None:
        super().__init__()
        self.busy_workers: set[threading.Thread] = set()
        self.cores: set[int] = set()
        """The CPU affinity of the most recent caller."""

    def get_idle_workers(self) -> list[threading.Thread]:
        """Return the workers whose affinity may be set. A busy one would remain restricted."""
        return [worker for worker in self.workers if worker not in self.busy_workers]

    def wake_workers(self, worker_count: int, task_queue: deque[_Task[Any]]) -> None:
        """Wake ``worker_count`` workers to run ``task_queue``, away from the caller's core."""
        self.cores = get_allowed_cores()
        set_affinity(self.get_idle_workers(), get_other_cores())
        for _ in range(worker_count):
            self.requests.put(task_queue)

    def run_worker(self) -> None:
        _thread.is_serial, worker = True, threading.current_thread()
        for task_queue in iter(self.requests.get, None):
            self.busy_workers.add(worker)
            # Restore the full affinity after waking, since threads started by a task inherit it.
            set_affinity([worker], self.cores)
            blas.limit_worker_blas()
            with suppress(BaseException):  # the task stores the exception for its caller
                _run_tasks(task_queue)
            self.busy_workers.discard(worker)


_ThreadPool.create_shared()
