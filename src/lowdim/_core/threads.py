"""A thread pool for kernels that release the GIL.

Each call owns its pool, so nothing is shared between callers or inherited by a fork. Block
boundaries depend only on the problem size, so the thread count never changes a result.
"""

import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from queue import SimpleQueue

import joblib
from threadpoolctl import ThreadpoolController

from lowdim._core.progress import report_progress

Task = Callable[[int, int], object]

# Reading a container's CPU quota takes longer than a small job; a longer lifetime delays the
# detection of a changed quota.
_CORE_COUNT_TTL_SECONDS = 60
# Operations per block: enough to amortize a call from Python, and few enough that mid-sized inputs
# still split across threads.
_DEFAULT_BLOCK_WORK = 1 << 19


@functools.lru_cache(maxsize=1)
def _read_core_count(*_cache_key: object) -> int:
    return int(joblib.cpu_count())


def _get_core_count() -> int:
    return _read_core_count(os.process_cpu_count(), time.monotonic() // _CORE_COUNT_TTL_SECONDS)


class _ThreadPool:
    """The calling thread plus worker threads, which start on first use."""

    def __init__(self, n_jobs: int | None) -> None:
        self.n_jobs = -1 if n_jobs is None else n_jobs
        self.jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.workers: list[threading.Thread] = []

    @functools.cached_property
    def thread_count(self) -> int:
        return self.n_jobs if self.n_jobs > 0 else max(1, _get_core_count() + 1 + self.n_jobs)

    def _run_worker(self) -> None:
        _active_pool.set(_ThreadPool(1))
        for job in iter(self.jobs.get, None):
            job()

    def run_blocks(self, count: int, block_size: int, task: Task, track_progress: bool) -> None:
        starts = range(0, count, block_size)
        remaining, lock = iter(starts), threading.Lock()
        is_blas_serial = use_serial_blas.owner == threading.get_ident()
        outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

        def claim_block() -> int | None:
            with lock:  # Without the GIL, an iterator can give two threads the same item.
                return next(remaining, None)

        def run_claimed_blocks() -> None:
            for start in iter(claim_block, None):
                try:
                    if is_blas_serial:
                        use_serial_blas.limit_current_thread()
                    task(start, min(start + block_size, count))
                    outcomes.put(None)
                except BaseException as error:
                    outcomes.put(error)

        for index in range(min(self.thread_count, len(starts)) - 1 if len(starts) > 1 else 0):
            if index == len(self.workers):
                # By default, a free-threaded build would copy the caller's backend and budget.
                worker = threading.Thread(target=self._run_worker, daemon=True, context=Context())
                self.workers.append(worker)
                worker.start()
            self.jobs.put(run_claimed_blocks)
        pending_count = len(starts)
        token = _active_pool.set(_ThreadPool(1))  # A nested loop runs on its block's thread.
        try:
            for start in iter(claim_block, None):
                task(start, min(start + block_size, count))
                pending_count -= 1
                if track_progress:
                    report_progress(start / count)
            for _ in range(pending_count):
                if (failure := outcomes.get()) is not None:
                    raise failure
        finally:
            _active_pool.reset(token)
            with lock:  # After an exception, the workers must not start another block.
                remaining = iter(range(0))

    def shutdown(self, wait: bool) -> None:
        for _ in self.workers:
            self.jobs.put(None)
        if wait:
            for worker in self.workers:
                worker.join()


_active_pool: ContextVar[_ThreadPool | None] = ContextVar("active_pool", default=None)


@contextmanager
def use_threads(n_jobs: int | None) -> Iterator[_ThreadPool]:
    """Use `n_jobs` threads in this context: None or -1 is all cores, -2 all but one."""
    pool, has_succeeded = _ThreadPool(n_jobs), False
    try:
        with _active_pool.set(pool):
            yield pool
        has_succeeded = True
    finally:
        pool.shutdown(wait=has_succeeded)


def get_thread_count() -> int:
    """Return the thread count of the active pool, or the core count if there is none."""
    return (_active_pool.get() or _ThreadPool(None)).thread_count


def run_parallel_blocks(
    count: int, block_size: int, task: Task, *, track_progress: bool = False
) -> None:
    """Call `task(start, stop)` for each block of `range(count)`, on the active pool.

    A block should take well under a second, because KeyboardInterrupt is raised only between
    blocks. With `track_progress`, the loop updates the current stage's progress bar.
    """
    if count <= block_size:
        task(0, count)
    elif (pool := _active_pool.get()) is not None:
        pool.run_blocks(count, block_size, task, track_progress)
    else:
        with use_threads(None) as pool:
            pool.run_blocks(count, block_size, task, track_progress)


def compute_block_size(work_per_row: int, block_work: int = _DEFAULT_BLOCK_WORK) -> int:
    """Return the row count, a multiple of the 8-row tile, that costs about `block_work`."""
    return max(8, block_work // max(work_per_row, 1) // 8 * 8)


class _SerialBlas:
    """A context manager that limits BLAS to one thread, as its rounding varies with thread count.

    The limit can be process-wide, and only the thread that set it can remove it, so a lock
    serializes callers. A task of `run_parallel_blocks` that enters while its caller holds the lock
    deadlocks.
    """

    def __init__(self) -> None:
        self.reset_lock()

    def reset_lock(self) -> None:
        self.lock = threading.RLock()
        self.owner: int | None = None

    @functools.cached_property
    def controller(self) -> ThreadpoolController:
        import scipy.linalg  # noqa: F401  (threadpoolctl finds SciPy's BLAS only once loaded.)

        return ThreadpoolController().select(user_api="blas")

    def limit_current_thread(self) -> None:
        """Apply the owner's limit to a worker, because MKL and OpenMP builds keep it per thread.

        A process-wide limit is already in effect, and a thread-local one ends with the worker.
        """
        for library in self.controller.lib_controllers:
            if library.get_num_threads() != 1:
                library.set_num_threads(1)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:
            if self.owner is not None:
                yield
                return
            with self.controller.limit(limits=1):
                try:
                    self.owner = threading.get_ident()
                    yield
                finally:
                    self.owner = None


use_serial_blas = _SerialBlas()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=use_serial_blas.reset_lock)
