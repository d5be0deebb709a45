"""The coarse quantizer of the inverted-file index: k-means, and the choice of `n_probe`."""

import math
from dataclasses import dataclass

import numpy as np

from lowdim._core.arrays import Array, Floats, Ints, compute_prefix_sum
from lowdim._core.progress import pause_progress
from lowdim.cuda.encoding import Points, RobustScaler
from lowdim.cuda.ivf_scan import Scanner
from lowdim.cuda.launch import DeviceArray, get_thread_index, int32, kernel
from lowdim.cuda.memory import download, upload
from lowdim.neighbors.index import RecallTarget

# The cap on a recall target that is not strict. A higher cap requires more probes.
_DEFAULT_RECALL = 0.96
# A rare group that spans several lists is absent from the tuning sample. So every query scans at
# least this many candidates, or this fraction of the lists if that is less.
_MIN_CANDIDATE_COUNT, _MIN_LIST_FRACTION = 30_000, 1 / 8
_PROBE_MARGIN = 1.25  # For a strict recall target, since a sample omits the rarest misses.
# A candidate costs about three times as much through the lists as in one dense product.
_MAX_SCANNED_FRACTION = 1 / 3
_MAX_PROBE_COUNT = 512  # Ranking a query's centroids is quadratic in their number.


@kernel
def _update_centroids(
    count: int,
    values: DeviceArray,
    factors: DeviceArray,
    members: DeviceArray,
    starts: DeviceArray,
    centroids: DeviceArray,
) -> None:
    t = get_thread_index()
    if t < count:
        cluster, c = t // int32(centroids.shape[1]), t % int32(centroids.shape[1])
        size, mean = starts[cluster + 1] - starts[cluster], np.float64(0)
        weight = 1 / np.float64(max(size, 1))
        for member in range(starts[cluster], starts[cluster + 1]):
            mean += factors[members[member]] * values[members[member], c] * weight
        if size > 0:
            centroids[cluster, c] = mean


def select_probe_lists(centroids: Scanner, n_probe: int, points: Points) -> DeviceArray:
    """Return the `n_probe` nearest centroids of each point."""
    with pause_progress():
        return centroids.find_nearest(points, n_probe).positions


def sort_by_label(labels: Ints) -> Array:
    """Return a stable order. NumPy sorts 16-bit labels by radix, with nothing to compile."""
    return np.argsort(labels.astype(np.int16), kind="stable")


@dataclass(frozen=True)
class CoarseQuantizer:
    """The centroids of non-empty lists, and the list of each point."""

    centroids: Scanner
    labels: Ints

    def get_centroids(self) -> Floats:
        """Return the standardized centroids, on the host."""
        return download(self.centroids.scaler.standardize(self.centroids.points))

    def choose_probe_count(
        self, sample: Points, neighbors: Ints, target: RecallTarget
    ) -> int | None:
        """Return the `n_probe` that meets the `target` for a `sample` with the true `neighbors`.

        None means that scanning all the points is faster.
        """
        sizes = np.bincount(self.labels)
        max_count = min(max(1, int(len(sizes) * _MAX_SCANNED_FRACTION)), _MAX_PROBE_COUNT)
        probes = download(select_probe_lists(self.centroids, max_count, sample))
        ranks = np.full((len(probes), len(sizes)), max_count, np.int16)
        np.put_along_axis(ranks, probes, np.arange(max_count), axis=1)
        required_probe_counts = np.take_along_axis(ranks, self.labels[neighbors], axis=1) + 1
        scanned_counts = np.cumsum(sizes[probes].mean(axis=0))

        recall = target.recall if target.is_strict else min(target.recall, _DEFAULT_RECALL)
        # A tenth of the allowed misses is left for the sampling error.
        quantile = int(np.quantile(required_probe_counts, 1 - 0.9 * (1 - recall), method="higher"))
        min_count = min(
            int(np.searchsorted(scanned_counts, _MIN_CANDIDATE_COUNT)),
            _MIN_LIST_FRACTION * len(sizes),
        )
        n_probe = math.ceil(max(quantile * (_PROBE_MARGIN if target.is_strict else 1), min_count))
        if n_probe > max_count or scanned_counts[n_probe - 1] > _MAX_SCANNED_FRACTION * len(
            self.labels
        ):
            return None
        return n_probe


def train_quantizer(
    points: Points,
    scaler: RobustScaler,
    list_count: int,
    training_size: tuple[int, int],
    rng: np.random.Generator,
) -> CoarseQuantizer:
    """Run k-means for at most `list_count` lists, which must fit in int16.

    `training_size` is the number of iterations, and of sampled points for each centroid.
    """
    iteration_count, sample_size = training_size[0], min(len(points), list_count * training_size[1])
    sample = points[rng.choice(len(points), sample_size, replace=False)]
    means = points.values[sample.ids[:list_count]]

    def assign_labels(members: Points) -> Ints:
        centroids = Scanner(Points.from_rows(means, scaler.angular), scaler)
        return download(select_probe_lists(centroids, 1, members))[:, 0]

    for _ in range(iteration_count):
        labels = assign_labels(sample)
        starts = upload(compute_prefix_sum(np.bincount(labels, minlength=list_count)), np.int32)
        _update_centroids(means.size, *sample[sort_by_label(labels)].arrays, starts, means)
    labels = assign_labels(points)
    is_nonempty = np.bincount(labels, minlength=list_count) > 0
    nonempty_centroids = Points.from_rows(means, scaler.angular, np.flatnonzero(is_nonempty))
    return CoarseQuantizer(
        Scanner(nonempty_centroids, scaler), (np.cumsum(is_nonempty, dtype=np.int32) - 1)[labels]
    )
