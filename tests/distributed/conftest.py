import dask.array as da
import pytest

import lowdim


@pytest.fixture(scope="module")
def module_client():
    """The scheduler runs in this process, so it must not outlive the module's tests."""
    with lowdim.distributed.local_client(2) as client:
        yield client


@pytest.fixture
def client(module_client):
    """Two worker processes on the loopback address, as the current client."""
    module_client.wait_for_workers(2, timeout=300)
    with module_client.as_current():
        yield module_client


@pytest.fixture
def split_unevenly():
    """A function that returns a Dask array with empty, single-row, small and large chunks."""

    def split_unevenly(X):
        large_size = len(X) // 3
        return da.from_array(X, ((0, 1, large_size, 0, 7, len(X) - large_size - 8), -1))

    return split_unevenly
