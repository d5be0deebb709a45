"""Connect to the Dask cluster that `--scheduler` or `--workers` specifies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from lowdim.cli.options import ClusterOptions, OutputOptions
from lowdim.io.tables.h5ad import is_h5ad
from lowdim.io.tables.readers import check_remotely_readable

if TYPE_CHECKING:
    from lowdim.distributed.readers import BlockReaders


@contextmanager
def connect_workers(
    cluster_options: ClusterOptions, data_path: Path, output_options: OutputOptions
) -> Iterator[BlockReaders | None]:
    """Yield the cluster's readers for `data_path`, or None if no cluster is specified."""
    if not cluster_options.is_enabled:
        yield None
        return
    address, worker_count = cluster_options.scheduler, cluster_options.workers
    if address is not None and worker_count is not None:
        raise ValueError("--workers starts a cluster, and --scheduler joins one. Pass only one.")
    if output_options.output is not None and is_h5ad(output_options.output):
        raise ValueError("An .h5ad file would hold all the rows. Write .parquet, .npy or .csv.")
    check_remotely_readable(data_path)
    from lowdim.distributed.cluster import CLUSTER_ERRORS, connect_client, local_client
    from lowdim.distributed.readers import BlockReaders

    with local_client(worker_count) if address is None else connect_client(address) as client:
        try:
            yield BlockReaders(client)
        except CLUSTER_ERRORS as error:
            raise ValueError(f"The cluster failed. {error}") from error
