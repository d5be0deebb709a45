"""Initial embeddings by PCA and by landmark MDS, their smoothing along a graph, and their scaling.

All of them limit the influence of outliers, which would otherwise set the axes or the scale.
"""

import numpy as np
from scipy import linalg
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Floats
from lowdim._core.kernels import kernel
from lowdim._core.threads import compute_block_size, run_parallel_blocks, use_serial_blas
from lowdim.graph.coarsening import coarsen_graph
from lowdim.linear.products import multiply_matrices
from lowdim.linear.randomized_pca import clip_outlier_norms, compute_principal_axes
from lowdim.neighbors.vector_transform import TransformedVectors

RADIUS_QUANTILE = 0.9
"""The fraction of the points within an embedding's radius. A higher one lets outliers set it."""

_RADIUS_SAMPLE_SIZE = 8192  # Enough for a median and a quantile, at a cost that does not grow.
_ROWS_PER_GROUP = 16  # Sampled to estimate the weights between groups; more only reduce noise.
_DIFFUSION_STEPS = 8  # More join split classes better, but blur the distances between clusters.
_SELF_WEIGHT = np.float32(1e-3)  # Negligible, except that it fixes a group without edges.
_PCA_SAMPLE_SIZE = 4096  # Enough for the first few axes, at a cost that does not grow.
_PCA_OVERSAMPLING = 14  # More axes make the leading ones converge in fewer power iterations.
# Iterations of stress majorization. The few landmarks can afford many. The other rows start at
# their nearest landmark, and each iteration costs rows x landmarks.
_LANDMARK_ITERATIONS, _ROW_ITERATIONS = 30, 4


def _compress_excess(x: Array, limit: float) -> Array:
    """Return `x` where it is at most `limit`, and grow logarithmically beyond."""
    return np.minimum(x, limit) + 0.5 * limit * np.log(np.clip(x / limit, 1, 1e3))


def measure_radius(points: Array) -> float:
    """Return the `RADIUS_QUANTILE` of the distances from the median, on a sample of `points`."""
    sample = points[:: 1 + len(points) // _RADIUS_SAMPLE_SIZE]
    distances = np.linalg.norm(sample - np.median(sample, axis=0), axis=1)
    return float(np.quantile(distances, RADIUS_QUANTILE))


def fit_to_radius(points: Array, radius: float) -> Floats:
    """Center `points` and scale them to `radius`, compressing the distances beyond it."""
    scaled, step = np.zeros(points.shape, np.float32), 1 + len(points) // _RADIUS_SAMPLE_SIZE
    center = np.median(points[::step] / 2, axis=0)
    max_offset = max(float(points.max()) / 2 - center.min(), center.max() - float(points.min()) / 2)

    def compute_offsets(rows: Array) -> tuple[Doubles, Doubles]:
        offsets = (rows / 2 - center) / np.float64(max_offset)
        return offsets, np.sqrt(np.einsum("ij,ij->i", offsets, offsets))

    def scale_block(start: int, stop: int) -> None:
        offsets, norms = compute_offsets(points[start:stop])
        factors = (
            _compress_excess(norms, quantile) / np.maximum(norms, 1e-300) * (radius / quantile)
        )
        scaled[start:stop] = offsets * factors[:, None]

    if max_offset > 0:
        quantile = float(np.quantile(compute_offsets(points[::step])[1], RADIUS_QUANTILE)) or 1.0
        run_parallel_blocks(len(points), compute_block_size(points.shape[1], 1 << 15), scale_block)
    return scaled


def initialize_pca(
    points: Floats | TransformedVectors, component_count: int, rng: np.random.Generator
) -> Floats:
    """Project `points` onto the principal axes of a sample whose outliers' norms are clipped."""
    rows = rng.choice(len(points), min(len(points), _PCA_SAMPLE_SIZE), replace=False)
    sample: Array = points[rows]
    sample = clip_outlier_norms(sample - np.median(sample[:63], axis=0))
    axes = compute_principal_axes(
        sample - sample.mean(axis=0), component_count + _PCA_OVERSAMPLING, rng, n_iter=3
    )
    axes = axes[:, :component_count]
    embedding = np.zeros((len(points), component_count), np.float32)

    def project_block(start: int, stop: int) -> None:
        embedding[start:stop, : axes.shape[1]] = multiply_matrices(points[start:stop], axes)

    run_parallel_blocks(len(points), compute_block_size(len(axes)), project_block)
    return embedding


@kernel(writes="points ratios", fastmath=True)
def _majorize_stress(
    points: Floats, landmark_axes: Floats, expected: Floats, ratios: Floats
) -> None:
    """Apply the Guttman transform, which lowers the stress of the distances to the landmarks."""
    landmark_count = len(ratios)
    for i in range(len(points)):
        for j in range(landmark_count):
            ratios[j] = 0
        for axis in range(len(landmark_axes)):
            coordinate = points[i, axis]
            for j in range(landmark_count):
                offset = coordinate - landmark_axes[axis, j]
                ratios[j] += offset * offset
        for j in range(landmark_count):
            ratios[j] = expected[i, j] / np.sqrt(ratios[j] + np.float32(1e-14))
        for axis in range(len(landmark_axes)):
            coordinate, total = points[i, axis], np.float32(0)
            for j in range(landmark_count):
                total += landmark_axes[axis, j] + ratios[j] * (coordinate - landmark_axes[axis, j])
            points[i, axis] = total / landmark_count


def initialize_landmark_mds(distances: Array, landmarks: Array, component_count: int) -> Floats:
    r"""Embed rows so as to preserve their `distances` to the rows `landmarks`.

    .. math:: \min \sum_{il} (|y_i - y_l| - d_{il})^2

    This is metric MDS by stress majorization (de Leeuw 1977), from the classical solution. PCA
    would project a group that differs only along a minor axis onto the other groups.
    """
    landmark_distances = distances[landmarks]
    if not (positive := landmark_distances[landmark_distances > 0]).size:
        return np.zeros((len(distances), component_count), np.float32)
    limit = 2 * float(np.quantile(positive, RADIUS_QUANTILE))
    expected = np.ascontiguousarray(np.minimum(distances / limit, 1e3), np.float32)
    is_far = expected > 1
    expected[is_far] = _compress_excess(expected[is_far], 1.0)
    landmark_distances, ratios = expected[landmarks], np.empty(len(landmarks), np.float32)
    squares = np.square(landmark_distances, dtype=np.float64)
    centered = squares - squares.mean(axis=0) - squares.mean(axis=1)[:, None] + squares.mean()
    largest_indices = max(0, len(landmarks) - component_count), len(landmarks) - 1
    with use_serial_blas():
        values, vectors = linalg.eigh(-centered / 2, subset_by_index=largest_indices)
    landmark_points = np.ascontiguousarray(
        (vectors * np.sqrt(np.maximum(values, 0)))[:, ::-1], np.float32
    )
    for _ in range(_LANDMARK_ITERATIONS):
        _majorize_stress(landmark_points, landmark_points.T.copy(), landmark_distances, ratios)
    points = landmark_points[expected.argmin(axis=1)]
    for _ in range(_ROW_ITERATIONS):
        _majorize_stress(points, landmark_points.T.copy(), expected, ratios)
    return np.pad(points, [(0, 0), (0, component_count - points.shape[1])])


def diffuse_coordinates(points: Floats, groups: Array, graph: csr_matrix) -> Floats:
    """Smooth the `points` of `groups` by a lazy random walk; return each row's group's point.

    Strongly connected groups converge, even if other groups lie between them.
    """
    links = coarsen_graph(graph, groups, _ROWS_PER_GROUP)
    points = points[: links.shape[0]]
    degrees = links @ np.ones((len(points), 1), np.float32) + _SELF_WEIGHT
    for _ in range(_DIFFUSION_STEPS):
        points = (points + (links @ points + _SELF_WEIGHT * points) / degrees) / 2
    return points.take(groups, axis=0)


def propagate_coordinates(points: Floats, is_known: Array, graph: csr_matrix) -> Floats:
    """Set each unknown point to the mean of its known neighbors, in breadth-first order."""
    points, is_known = np.where(is_known[:, None], points, np.float32(0)), is_known.copy()
    while len(frontier := np.flatnonzero(~is_known & ((weights := graph @ is_known) > 0))):
        points[frontier] = graph[frontier] @ points / weights[frontier, None]
        is_known[frontier] = True
    return points
