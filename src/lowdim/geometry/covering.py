"""Covering and doubling dimensions, from greedy nets built by farthest-point traversal.

The nets are built on a sample's full distance matrix. A greedy net is larger than a minimum cover,
so the doubling dimension is an upper estimate.
"""

import numpy as np

from lowdim._core.arrays import Doubles, Longs
from lowdim._core.kernels import kernel
from lowdim._core.threads import run_parallel_blocks
from lowdim.geometry.local_estimators import Estimate

# Balls per scale. More reduce the variance of the mean, and each costs one net per scale.
_BALL_COUNT = 24


@kernel(writes="rows net_distances radii")
def _traverse_farthest_points(
    distances: Doubles, min_radius: float, rows: Longs, net_distances: Doubles, radii: Doubles
) -> int:
    """Fill `radii` and return their count. Rows within `min_radius` of a center are dropped."""
    active_count, center = len(rows), rows[0]
    for size in range(len(radii)):
        center_distances, max_distance, remaining_count = distances[center], min_radius, 0
        for position in range(active_count):
            row = rows[position]
            net_distance = min(net_distances[position], center_distances[row])
            rows[remaining_count], net_distances[remaining_count] = row, net_distance
            remaining_count += net_distance > min_radius
            if net_distance > max_distance:
                max_distance, center = net_distance, row
        radii[size], active_count = max_distance, remaining_count
        if not remaining_count:
            return size + 1
    return len(radii)


def compute_net_radii(distances: Doubles, rows: Longs, min_radius: float, max_size: int) -> Doubles:
    """Return the covering radius of `rows` after each step of a farthest-point traversal.

    The traversal stops at `min_radius`, or at `max_size` centers.
    """
    net_distances, radii = np.full(len(rows), np.inf), np.empty(max_size)
    return radii[
        : _traverse_farthest_points(
            distances, min_radius, rows.astype(np.int64), net_distances, radii
        )
    ]


def estimate_covering_dimension(distances: Doubles) -> tuple[Estimate, list[Estimate]]:
    """Return the slope of log(net size) against log(1 / radius), overall and at each scale.

    Small nets measure the global shape, and large nets saturate at the sample size, so the overall
    slope is fitted to the sizes in between.
    """
    row_count = len(distances)
    radii = compute_net_radii(distances, np.arange(row_count), 0.0, row_count // 3)

    def fit_slope(min_size: float, max_size: float) -> Estimate:
        sizes = np.unique(np.geomspace(min_size, min(max_size, len(radii)), 24).astype(int))
        negative_log_radii = -np.log(np.maximum(radii[sizes - 1], 1e-9 * radii[0]))
        inverse_slope = np.polyfit(np.log(sizes), negative_log_radii, 1)[0]
        return Estimate(1 / max(inverse_slope, 1e-3), 0, np.exp(-negative_log_radii.mean()))

    curve = [fit_slope(min_size, 4 * min_size) for min_size in np.geomspace(len(radii) / 4, 2, 8)]
    overall = fit_slope(max(row_count / 80, 2), max(row_count / 8, 6))
    return overall._replace(
        spread=float(np.std([estimate.dimension for estimate in curve[1:4]]))
    ), curve


def estimate_doubling_dimension(distances: Doubles) -> tuple[Estimate, list[Estimate]]:
    """Return log2 of the number of half-radius balls that cover a ball: maximum, and per scale."""
    row_count, ball_distances = len(distances), distances[:_BALL_COUNT]
    sizes = np.unique(np.geomspace(min(16, row_count // 2), row_count // 2, 7).astype(int))
    radii = np.median(np.sort(ball_distances)[:, sizes], axis=0)
    log_cover_sizes = np.empty((len(radii), len(ball_distances)))

    def cover_ball(ball: int, _: int) -> None:
        order = np.argsort(ball_distances[ball])
        for scale, radius in enumerate(radii):
            rows = order[: (ball_distances[ball] <= radius).sum()]
            log_cover_sizes[scale, ball] = np.log2(
                len(compute_net_radii(distances, rows, radius / 2, row_count))
            )

    run_parallel_blocks(len(ball_distances), 1, cover_ball)
    curve = list(
        map(Estimate, log_cover_sizes.mean(axis=1), log_cover_sizes.std(axis=1), radii, strict=True)
    )
    return max(curve, key=lambda estimate: estimate.dimension), curve
