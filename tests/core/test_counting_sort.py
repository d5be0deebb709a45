import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lowdim
from lowdim._core import counting_sort
from lowdim._core.threads import use_threads


@pytest.fixture(autouse=True)
def force_parallel_ranges(monkeypatch):
    monkeypatch.setattr(counting_sort, "_MIN_ITEMS_PER_THREAD", 1)


@pytest.mark.parametrize("n_jobs", [1, 5])
def test_grouping_is_a_stable_sort(n_jobs):
    labels = np.random.default_rng(0).integers(37, size=1000)
    with use_threads(n_jobs):
        order, sizes = counting_sort.group_by_label(labels, 40)
    assert_array_equal(order, np.argsort(labels, kind="stable"))
    assert_array_equal(sizes, np.bincount(labels, minlength=40))


@pytest.mark.parametrize("metric", ["euclidean", "canberra"])
def test_embedding_is_independent_of_target_ranges(metric, large_path):
    X = np.random.default_rng(0).normal(size=(700, 8))
    serial, parallel = (lowdim.UMAP(metric=metric, random_state=0, n_jobs=n).fit(X) for n in (1, 5))
    assert serial.graph_.nnz > 14 * len(X)
    assert_array_equal(parallel.embedding_, serial.embedding_)
