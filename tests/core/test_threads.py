import ctypes
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from lowdim._core.kernels import kernel
from lowdim._core.threads import run_parallel_blocks, use_serial_blas, use_threads
from lowdim._core.work_stealing import claim_block, finish_block, run_rounds


@pytest.mark.parametrize("n_jobs", [1, 2, 5])
def test_block_boundaries_are_independent_of_n_jobs(n_jobs):
    blocks, before = [], threading.active_count()
    with use_threads(n_jobs):
        run_parallel_blocks(1000, 64, lambda start, stop: blocks.append((start, stop)))
    assert sorted(blocks) == [(start, min(start + 64, 1000)) for start in range(0, 1000, 64)]
    assert threading.active_count() <= before


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and POSIX threads")
def test_workers_have_exited_when_the_pool_closes():
    libc, key, barrier = ctypes.CDLL(None), ctypes.c_uint(), threading.Barrier(2, timeout=60)
    libc.pthread_key_create(ctypes.byref(key), libc.usleep)  # A slow thread-local destructor.
    worker_ids = []

    def run_block(start, stop):
        barrier.wait()
        if threading.get_native_id() != caller_id:
            worker_ids.append(threading.get_native_id())
            libc.pthread_setspecific(key, ctypes.c_void_p(50_000))

    caller_id = threading.get_native_id()
    with use_threads(2):
        run_parallel_blocks(2, 1, run_block)
    assert [os.path.exists(f"/proc/self/task/{worker_id}") for worker_id in worker_ids] == [False]
    libc.pthread_key_delete(key)


def test_an_error_in_any_block_reaches_the_caller():
    def run_block(start, _):
        if start == 37:
            raise KeyError("block 37")

    with use_threads(3), pytest.raises(KeyError, match="block 37"):
        run_parallel_blocks(100, 1, run_block)


@kernel(writes="scheduler_state buffers", cache=False)
def increment_reversed(scheduler_state, worker, max_blocks, buffers):
    for _ in range(max_blocks):
        current_round, start, stop = claim_block(scheduler_state, worker)
        if current_round < 0:
            break
        for i in range(start, stop):
            buffers[(current_round + 1) % 2, i] = (
                buffers[current_round % 2, buffers.shape[1] - 1 - i] + 1
            )
        finish_block(scheduler_state)


@pytest.mark.parametrize("n_jobs", [1, 2, 7])
def test_a_round_starts_only_after_the_previous_one_finishes(n_jobs):
    buffers = np.zeros((2, 5000), np.int64)
    with use_threads(n_jobs):
        run_rounds(
            range(400), 5000, 1 << 17, lambda *arguments: increment_reversed(*arguments, buffers)
        )
    assert (buffers[0] == 400).all()


def test_blas_is_serial_inside_and_restored_after_concurrent_use():
    def get_thread_counts():
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    def get_max_count_in_context(_):
        with use_serial_blas():
            return max(get_thread_counts())

    get_max_count_in_context(0)
    before = get_thread_counts()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(get_max_count_in_context, range(16))) == {1}
    assert get_thread_counts() == before


def test_workers_limit_a_thread_local_blas(monkeypatch):
    """MKL and OpenMP builds keep a limit for each thread."""

    class ThreadLocalBlas(threading.local):
        thread_count = 8

        def get_num_threads(self):
            return self.thread_count

        def set_num_threads(self, thread_count):
            self.thread_count = thread_count

    library, barrier, counts = ThreadLocalBlas(), threading.Barrier(3, timeout=60), {}

    def record_count(start, stop):
        barrier.wait()
        counts[threading.get_ident()] = library.thread_count

    with use_threads(3), use_serial_blas():
        monkeypatch.setattr(use_serial_blas.controller, "lib_controllers", [library])
        library.set_num_threads(1)
        run_parallel_blocks(3, 1, record_count)
        monkeypatch.undo()
    assert list(counts.values()) == [1, 1, 1]


def test_each_block_runs_once_under_contention():
    starts = []
    with use_threads(8):
        run_parallel_blocks(50_000, 1, lambda start, stop: starts.append(start))
    assert sorted(starts) == list(range(50_000))


def test_workers_do_not_inherit_the_callers_context():
    variable, barrier, values = ContextVar("variable"), threading.Barrier(2, timeout=60), []

    def record_value(start, stop):
        barrier.wait()
        values.append(variable.get("worker"))

    with variable.set("caller"), use_threads(2):
        run_parallel_blocks(2, 1, record_value)
    assert sorted(values) == ["caller", "worker"]
