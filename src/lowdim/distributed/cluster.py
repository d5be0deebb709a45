"""Connect to a Dask cluster or start a local one, and check its workers' memory."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import dask
from distributed import CancelledError, Client, KilledWorker, LocalCluster, default_client

from lowdim._core.memory import format_size
from lowdim._core.threads import get_thread_count
from lowdim._core.validation import check_integer

CLUSTER_ERRORS = KilledWorker, CancelledError
_LOOPBACK_ADDRESS = "127.0.0.1"
# Python and its libraries take about 350 MB, and Dask pauses a worker at 80% of its limit.
_MIN_WORKER_BYTES = 500e6
_LOCAL_SETTINGS = {
    # A failed worker is restarted, but Dask would remove it permanently if that took over 15 s.
    "distributed.deploy.lost-worker-timeout": "1w",
    # These metrics appear only on a dashboard, and collecting them costs worker CPU time.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}


@contextmanager
def local_client(
    n_workers: int | None = None, memory_limit: str | float | None = "auto"
) -> Iterator[Client]:
    """Start workers on this machine, and yield their client. They stop when the context exits.

    Each is a process with one thread and a `memory_limit`. By default there is one for each core,
    and the machine's memory is divided among them. All listen on free ports of the loopback
    address.
    """
    worker_count = get_thread_count() if n_workers is None else n_workers
    with (
        _restore_environment(),
        dask.config.set(_LOCAL_SETTINGS),
        LocalCluster(
            n_workers=check_integer("n_workers", worker_count, 1),
            threads_per_worker=1,
            memory_limit=memory_limit,
            host=_LOOPBACK_ADDRESS,
            dashboard_address=None,
            worker_dashboard_address=f"{_LOOPBACK_ADDRESS}:0",
            # Without a dashboard there is still a server for health checks.
            scheduler_kwargs={"dashboard": False, "dashboard_address": f"{_LOOPBACK_ADDRESS}:0"},
            silence_logs="ERROR",
        ) as cluster,
        Client(cluster, direct_to_workers=True) as client,
    ):
        yield client


@contextmanager
def _restore_environment() -> Iterator[None]:
    """Remove the worker variables that Dask sets, which would limit later work to one thread."""
    names = "PYTHONHASHSEED", *dask.config.get("distributed.nanny.pre-spawn-environ")
    unset_names = [name for name in names if name not in os.environ]
    try:
        yield
    finally:
        for name in unset_names:
            os.environ.pop(name, None)


def get_current_client() -> Client | None:
    """Return the client that Dask would use, if there is one."""
    try:
        return default_client()
    except ValueError:
        return None


@contextmanager
def connect_client(client: Client | str | None) -> Iterator[Client]:
    """Yield a client. It is closed on exit only if it was created here."""
    client = get_current_client() if client is None else client
    with ExitStack() as cleanup:
        if client is None:
            client = cleanup.enter_context(local_client())
        elif isinstance(client, str):
            client = cleanup.enter_context(Client(client, set_as_default=False))
        elif not isinstance(client, Client):
            raise TypeError(f"client must be a Dask Client or a scheduler address, got {client!r}.")
        _warn_if_stall_likely(client)
        yield client


def _warn_if_stall_likely(client: Client) -> None:
    """Dask waits silently for workers to join, and for their memory use to drop."""
    limits = [worker["memory_limit"] for worker in client.scheduler_info()["workers"].values()]
    if not limits:
        warnings.warn("The cluster has no workers yet. Tasks wait until one joins.", stacklevel=2)
    elif (min_limit := min(filter(None, limits), default=_MIN_WORKER_BYTES)) < _MIN_WORKER_BYTES:
        warnings.warn(
            f"A worker has {format_size(min_limit)} of memory, most of which Python and its "
            "libraries use, so it may stall. Start fewer workers, or give them more memory.",
            stacklevel=2,
        )


def require_worker_memory(
    client: Client, required_bytes: float, description: str, remedy: str
) -> None:
    """Raise `MemoryError` unless each thread of a worker has `required_bytes` for a task."""
    workers = client.scheduler_info()["workers"].values()
    thread_limits = [
        worker["memory_limit"] / worker["nthreads"] for worker in workers if worker["memory_limit"]
    ]
    if required_bytes > min(thread_limits, default=required_bytes):
        raise MemoryError(
            f"{description} needs about {format_size(required_bytes)} of memory, but a worker has "
            f"{format_size(min(thread_limits))} for each of its threads. {remedy}"
        )
