"""The centroid scan, the range scan and the recall bound from calibration."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from lowdim import UMAP
from lowdim._core.microkernels import has_fast_int8
from lowdim._core.neighbor_lists import NeighborLists
from lowdim._core.topk import get_indices, get_scores
from lowdim.neighbors.ivf import tuning
from lowdim.neighbors.ivf.centroid_scan import scan_centroids
from lowdim.neighbors.ivf.index import IVFIndex
from lowdim.neighbors.ivf.lists import build_inverted_lists, build_single_list
from lowdim.neighbors.ivf.params import ProbeLimits
from lowdim.neighbors.ivf.range_scan import scan_range, unpack_masks
from lowdim.neighbors.recall import ReferenceSample


@pytest.mark.parametrize("centroid_count", [20, 257, 700])
def test_centroid_scan_stops_at_the_first_list_beyond_the_limits(centroid_count):
    rng = np.random.default_rng(0)
    centroids, queries = (rng.random((count, 5), np.float32) for count in (centroid_count, 43))
    can_stop, biases = (
        np.arange(centroid_count) % 2 == 0,
        rng.random(centroid_count, np.float32) / 50,
    )
    actual = scan_centroids(
        build_single_list(centroids), queries, 20, ProbeLimits(3.0, 2), can_stop, biases
    )
    squares = cdist(queries, centroids, "sqeuclidean") + biases
    order, scores = np.argsort(squares)[:, :20], np.sort(squares)[:, :20]
    is_valid = (scores / scores[:, :1] - 1) * np.sqrt(np.arange(1, 21)) <= 3
    is_valid |= (np.arange(20) < 2) | ~can_stop[order[:, :1]]
    assert_array_equal(get_indices(actual), np.where(is_valid, order, -1))
    assert_allclose(get_scores(actual)[is_valid], scores[is_valid], rtol=1e-5)


def test_centroid_scan_returns_each_tied_centroid_once():
    centroids, can_stop = np.ones((300, 4), np.float32), np.ones(300, bool)
    actual = scan_centroids(
        build_single_list(centroids), centroids[:1], 300, ProbeLimits(), can_stop, centroids[:, 0]
    )
    assert_array_equal(np.sort(get_indices(actual)[0]), np.arange(300))


@pytest.mark.parametrize("use_int8", [False, has_fast_int8()])
@pytest.mark.parametrize("dominant_scale", [1, 200])
def test_range_scan_omits_no_vector_within_the_bound(use_int8, dominant_scale):
    rng = np.random.default_rng(0)
    vectors = rng.choice(np.float32([-1, 1]), (450, 64))
    vectors[:, 0] *= dominant_scale  # The codes of the other columns then round to zero.
    vectors[300:] += 1000
    lists = build_inverted_lists(vectors, np.array([1, 99, 200, 150]), use_int8)
    queries = vectors[::11] + rng.random((41, 64), np.float32)
    distances = cdist(queries, vectors)
    bounds = np.sort(distances)[:, 10].astype(np.float32) * 1.001
    is_candidate, positions = np.zeros(distances.shape, bool), lists.compute_panel_positions()
    for start in range(0, len(lists.panels), 3):
        masks = scan_range(lists, queries, bounds, start, min(start + 3, len(lists.panels)))
        offsets, candidates = unpack_masks(masks, positions[start:])
        is_candidate[np.repeat(np.arange(41), np.diff(offsets)), candidates] = True
    assert is_candidate[distances <= bounds[:, None]].all()
    assert is_candidate.mean() < 0.6


def test_reference_with_observed_misses_gives_a_low_recall_bound():
    distances = np.tile(np.arange(1.0, 11), (200, 1))
    neighbors = NeighborLists(np.zeros((200, 10), np.int32), distances)
    assert ReferenceSample(np.arange(200), distances).compute_min_recall(neighbors) > 0.95
    assert ReferenceSample(np.arange(200), distances + 2).compute_min_recall(neighbors) < 0.8


def test_fit_with_high_recall_needs_no_exact_search(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12_000, 5)) @ rng.normal(size=(5, 40))
    monkeypatch.setattr(IVFIndex, "search_exact", lambda *_: pytest.fail("Exact search ran."))
    UMAP(transform_mode="graph", random_state=0).fit(X)


def test_fit_warns_if_the_work_budget_lowers_ivf_recall(monkeypatch):
    monkeypatch.setattr(tuning, "_WORK_BUDGETS", [(0.992, 0), (0.7, 0)])
    monkeypatch.setattr(tuning, "_NEGLIGIBLE_WORK", 0)
    X = np.random.default_rng(0).normal(size=(12_000, 40))
    with pytest.warns(UserWarning, match="measured recall"):
        UMAP(transform_mode="graph", random_state=0).fit(X)
