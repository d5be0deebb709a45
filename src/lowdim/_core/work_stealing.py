"""A lock-free work-stealing scheduler that runs many short rounds without returning to Python.

Waking a thread costs as much as a layout step on a few thousand rows, so kernels claim blocks from
shared atomic counters instead. Each worker first claims its own blocks, which stay in its cache,
and then steals from the others. A round never waits for a thread that holds no block. An idle
worker spins until a timeout, and then returns from the kernel.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from lowdim._core.arrays import Longs, allocate_aligned_zeros
from lowdim._core.kernels import inline_in_kernel
from lowdim._core.llvm import LONG, define_intrinsic, emit_address
from lowdim._core.threads import get_thread_count, run_parallel_blocks

# The scheduler state is an int64 array: the settings, the count of finished blocks, and each
# worker's count of claimed blocks. The parts are 128 bytes apart to prevent false sharing.
_WORKER_COUNT, _BLOCKS_PER_WORKER, _STOP_ROUND, _ITEM_COUNT = range(4)
_COUNTER_STRIDE = 16
_FINISHED_COUNT, _CLAIMED_COUNTS = _COUNTER_STRIDE, 2 * _COUNTER_STRIDE

# Spinning longer wastes a core that a preempted worker may need; spinning for less than a block
# takes would return to Python in every round.
_SPIN_TIMEOUT_ITERATIONS = 50_000
# Work is counted in steps of a few nanoseconds. A worker or a block must do enough to amortize its
# contended atomic operations, but smaller blocks balance the load better.
_MIN_WORK_PER_WORKER, _WORK_PER_BLOCK = 1 << 12, 1 << 13
# Tens of milliseconds per kernel call: bounds the delay of progress reports and KeyboardInterrupt.
_WORK_PER_CALL = 1 << 23


def _define_atomic(emit: Callable[..., Any]) -> Callable[..., int]:
    @define_intrinsic
    def apply_atomic(_: Any, array: Any, index: Any, value: Any) -> Any:
        def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            pointer = emit_address(context, builder, array, args[0], args[1], 1, LONG)
            return emit(builder, pointer, args[2])

        return types.int64(array, types.intp, types.int64), codegen

    return apply_atomic


_load_atomic = _define_atomic(
    lambda builder, pointer, _: builder.load_atomic(pointer, "acquire", 8)
)
_fetch_and_add = _define_atomic(
    lambda builder, pointer, value: builder.atomic_rmw("add", pointer, value, "acq_rel")
)
_compare_and_increment = _define_atomic(
    lambda builder, pointer, value: builder.extract_value(
        builder.cmpxchg(pointer, value, builder.add(value, LONG(1)), "acq_rel", "acquire"), 0
    )
)


@inline_in_kernel
def claim_block(scheduler_state: Longs, worker: int) -> tuple[int, int, int]:
    """Return `(round, start, stop)`. The round is -1 after a timeout or after the last round."""
    worker_count, item_count = scheduler_state[_WORKER_COUNT], scheduler_state[_ITEM_COUNT]
    blocks_per_worker = scheduler_state[_BLOCKS_PER_WORKER]
    block_count = worker_count * blocks_per_worker
    for _ in range(_SPIN_TIMEOUT_ITERATIONS):
        current_round = _load_atomic(scheduler_state, _FINISHED_COUNT, 0) // block_count
        if current_round >= _load_atomic(scheduler_state, _STOP_ROUND, 0):
            break
        for offset in range(worker_count):
            owner = (worker + offset) % worker_count
            counter_index = _CLAIMED_COUNTS + owner * _COUNTER_STRIDE
            ticket = _load_atomic(scheduler_state, counter_index, 0)
            if ticket // blocks_per_worker == current_round and (
                _compare_and_increment(scheduler_state, counter_index, ticket) == ticket
            ):
                block = owner * blocks_per_worker + ticket % blocks_per_worker
                start = block * item_count // block_count
                return current_round, start, (block + 1) * item_count // block_count
    return -1, 0, 0


@inline_in_kernel
def finish_block(scheduler_state: Longs) -> None:
    """Mark one claimed block as finished."""
    _fetch_and_add(scheduler_state, _FINISHED_COUNT, 1)


def run_rounds(
    rounds: range,
    item_count: int,
    work_per_round: int,
    run_blocks: Callable[[Longs, int, int], object],
    on_progress: Callable[[int], object] = int,
) -> None:
    """Process `item_count` items in each of `rounds`, with a barrier between rounds.

    `run_blocks(scheduler_state, worker, max_blocks)` is a kernel that claims and finishes up to
    `max_blocks` blocks. Its result must not depend on the block boundaries. `on_progress` receives
    the number of finished rounds.
    """
    worker_count = min(item_count, work_per_round // _MIN_WORK_PER_WORKER)
    worker_count = min(worker_count, get_thread_count()) if worker_count > 1 else 1
    blocks_per_worker = max(1, min(item_count, work_per_round // _WORK_PER_BLOCK) // worker_count)
    block_count = worker_count * blocks_per_worker
    state = allocate_aligned_zeros(_CLAIMED_COUNTS + worker_count * _COUNTER_STRIDE, dtype=np.int64)
    state[_WORKER_COUNT], state[_BLOCKS_PER_WORKER] = worker_count, blocks_per_worker
    state[_STOP_ROUND], state[_ITEM_COUNT] = rounds.stop, item_count
    state[_FINISHED_COUNT] = rounds.start * block_count
    state[_CLAIMED_COUNTS::_COUNTER_STRIDE] = rounds.start * blocks_per_worker
    max_blocks = max(1, _WORK_PER_CALL * block_count // max(work_per_round, 1))

    def run_worker(worker: int, _: int) -> None:
        try:
            while state[_FINISHED_COUNT] < state[_STOP_ROUND] * block_count:
                run_blocks(state, worker, max_blocks)
                on_progress(int(state[_FINISHED_COUNT]) // block_count)
                if worker_count > 1:
                    time.sleep(0)  # Yield the core: the round's last block may be preempted.
        finally:
            state[_STOP_ROUND] = 0  # After an exception, this stops the other workers.

    run_parallel_blocks(worker_count, 1, run_worker)
