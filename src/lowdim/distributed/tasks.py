"""Build Dask task graphs: map, broadcast, tree reduction and a multi-stage shuffle.

Dask schedules the tasks, transfers and spills their results, and recomputes lost ones. The shape of
a graph never depends on the number of workers, so neither does its result.
"""

import pickle
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import batched, chain, islice, pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, Task, TaskRef
from distributed import Client, Future, as_completed
from distributed.protocol.pickle import dumps

from lowdim._core.arrays import Array
from lowdim._core.progress import report_progress
from lowdim._core.threads import use_threads

# Inputs of one reduction task. More make the tree shallower, but the task holds all of them.
_FAN_IN = 8
# Outputs of one shuffle task. More need fewer stages of network transfer, but create more tasks.
_MAX_FAN_OUT = 64
# One task runs while the next one's inputs are fetched. More would be fetched only to be spilled.
_PENDING_TASKS_PER_THREAD = 2
_EXTRACT_LAYER = "extract"


def _run_single_threaded(function: Callable[..., Any], *arguments: Any) -> Any:
    """Avoid oversubscription: a worker already runs one task on each of its threads."""
    with use_threads(1):
        return function(*arguments)


def _get_priority(key: object) -> int:
    """Extract shards first. Otherwise their source is spilled, and read again for each shard."""
    return int(isinstance(key, tuple) and str(key[0]).startswith(f"{_EXTRACT_LAYER}-"))


def _extract_shard(shards: list[Any], index: int) -> Any:
    """Return a named tuple of arrays that own their memory. A view would retain all `shards`."""
    shard = shards[index]
    return type(shard)(*(np.require(array, requirements="O") for array in shard))


def inline_calls(function: Callable[..., Any], calls: Iterable[Sequence[Any]]) -> list[Task]:
    """Return calls that run inside the task that consumes them, so that Dask never stores them."""
    return [Task(None, _run_single_threaded, function, *arguments) for arguments in calls]


class TaskGraph:
    """A task graph that is built one layer at a time. A `TaskRef` refers to a task's result."""

    def __init__(self, client: Client, graph: dict[Any, Any] | None = None) -> None:
        self.client, self._graph = client, dict(graph or {})

    def copy(self) -> TaskGraph:
        """Return a new graph with the same tasks."""
        return TaskGraph(self.client, self._graph)

    def add_layer(
        self, name: str, function: Callable[..., Any], calls: Iterable[Sequence[Any]]
    ) -> list[TaskRef]:
        """Add one call of `function` for each argument list in `calls`."""
        name, references = f"{name}-{uuid.uuid4().hex}", []
        for i, arguments in enumerate(calls):
            self._graph[name, i] = Task((name, i), _run_single_threaded, function, *arguments)
            references.append(TaskRef((name, i)))
        return references

    def broadcast_value(self, value: object) -> TaskRef:
        """Add a value that is sent once to each worker, and survives the loss of all workers."""
        return self.add_layer("broadcast", pickle.loads, [[dumps(value)]])[0]

    def reduce_tree[T](
        self, merge: Callable[..., T], references: list[TaskRef], *arguments: TaskRef
    ) -> T:
        """Return `merge(*arguments, *references)`, computed in a tree of fixed shape."""
        while len(references) > 1:
            calls = ([*arguments, *batch] for batch in _split_list(references, _FAN_IN))
            references = self.add_layer("merge", merge, calls)
        return next(self.iter_results(references))

    def add_shuffle(
        self,
        split_source: Callable[..., Any],
        sources: list[list[Any]],
        split_shards: Callable[..., Any],
        destinations: range,
    ) -> list[list[TaskRef]]:
        """Return the shards for each of the `destinations`.

        `split_source(boundaries, *source)` returns a shard for each range of destinations between
        two boundaries, and `split_shards(boundaries, *shards)` does the same for shards. Above
        `_MAX_FAN_OUT` destinations the shuffle has several stages, which avoids a task for each
        pair of a source and a destination.
        """
        fan_out = min(len(destinations), _MAX_FAN_OUT)
        boundaries = [
            destinations.start + len(destinations) * i // fan_out for i in range(fan_out + 1)
        ]
        splits = self.add_layer("split", split_source, ([boundaries, *call] for call in sources))
        calls = ([split, i] for i in range(fan_out) for split in splits)
        by_range = _split_list(self.add_layer(_EXTRACT_LAYER, _extract_shard, calls), len(splits))
        by_destination = []
        for shards, (start, stop) in zip(by_range, pairwise(boundaries), strict=True):
            if stop - start == 1:
                by_destination.append(shards)
            else:
                by_destination += self.add_shuffle(
                    split_shards, _split_list(shards, fan_out), split_shards, range(start, stop)
                )
        return by_destination

    def iter_results(self, references: list[TaskRef]) -> Iterator[Any]:
        """Yield the results of `references`, in order."""
        return (result for _, result in self._fetch_results(references, list))

    def iter_completed(self, references: list[TaskRef]) -> Iterator[tuple[int, Any]]:
        """Yield each index into `references` with its result, in order of completion."""
        return self._fetch_results(references, partial(as_completed, loop=self.client.loop))

    def submit_throttled(
        self, name: str, function: Callable[..., Any], calls: list[list[TaskRef]]
    ) -> Iterator[tuple[int, Any]]:
        """Like `iter_completed` of a new layer, with a bounded number of pending tasks.

        A worker fetches the inputs of all its tasks at once, and would spill them a second time.
        """
        name, pending = f"{name}-{uuid.uuid4().hex}", as_completed(loop=self.client.loop)
        with self.persist_results(list(chain(*calls))) as futures, ExitStack() as cleanup:
            input_futures, queued_calls = iter(futures), enumerate(calls)
            for completed_count in range(1, len(calls) + 1):
                thread_count = max(sum(self.client.nthreads().values()), 1)
                free_slots = _PENDING_TASKS_PER_THREAD * thread_count - pending.count()
                for i, call in islice(queued_calls, max(free_slots, 0)):
                    inputs = list(islice(input_futures, len(call)))
                    future = self.client.submit(
                        _run_single_threaded, function, *inputs, key=(name, i)
                    )
                    cleanup.callback(future.release)
                    pending.add(future)
                    _release_futures(inputs)
                result = (future := next(pending)).result()
                future.release()
                report_progress(completed_count / len(calls))
                yield future.key[1], result

    def build_array(self, blocks: list[TaskRef], block_sizes: Array, template: Array) -> da.Array:
        """Return row blocks as a Dask array with the dtype and columns of `template`."""
        name = f"lowdim-{uuid.uuid4().hex}"
        aliases = {(name, i, 0): Alias((name, i, 0), block.key) for i, block in enumerate(blocks)}
        chunks = tuple(block_sizes.tolist()), template.shape[1:]
        return da.Array(self._graph | aliases, name, chunks, meta=template[:0])

    @contextmanager
    def persist_results(self, references: list[TaskRef]) -> Iterator[list[Future]]:
        """Start the tasks, and keep their results on the workers until the context exits."""
        with warnings.catch_warnings(), dask.annotate(priority=_get_priority):
            warnings.filterwarnings("ignore", "Sending large graph")  # It has a broadcast value.
            # Dask would hash a plain dict, including all the bytes of its broadcast values.
            graph = HighLevelGraph.from_collections(uuid.uuid4().hex, self._graph)
            keys = [reference.key for reference in references]
            futures = self.client.get(graph, keys, sync=False)
        try:
            yield futures
        finally:
            _release_futures(futures)

    def _fetch_results(
        self, references: list[TaskRef], order_futures: Callable[[list[Future]], Iterable[Future]]
    ) -> Iterator[tuple[int, Any]]:
        index_by_key = {reference.key: i for i, reference in enumerate(references)}
        with self.persist_results(references) as futures:
            for completed_count, future in enumerate(order_futures(futures), 1):
                result = future.result()
                future.release()
                report_progress(completed_count / len(futures))
                yield index_by_key[future.key], result


def _release_futures(futures: list[Future]) -> None:
    for future in futures:
        future.release()


def _split_list[T](items: list[T], length: int) -> list[list[T]]:
    return list(map(list, batched(items, length, strict=False)))
