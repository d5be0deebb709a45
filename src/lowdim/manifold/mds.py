"""The estimator of classical MDS, with landmarks (de Silva and Tenenbaum 2004) for many rows."""

from dataclasses import KW_ONLY, field
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lowdim._core.arrays import Array, Doubles, MatrixLike
from lowdim._core.estimator import MetricLike, RandomStateLike, define_estimator
from lowdim._core.rng import draw_seed
from lowdim._core.schema import ArrayField, Schema
from lowdim.linear.classical_mds import MdsProjection
from lowdim.manifold.base import GraphEmbedding
from lowdim.manifold.landmarks import (
    LANDMARK_MDS_FIELDS,
    fit_landmark_mds,
    measure_landmarks,
    resolve_landmark_count,
)
from lowdim.neighbors.brute import compute_all_distances
from lowdim.neighbors.dataset import Queries

_MAX_EXACT_ROWS = 4000  # The exact method is quadratic: about 200 MB at this size.
# A sparse distance matrix may omit its zeros. With fewer stored entries, it is a kNN graph.
_MIN_STORED_FRACTION = 0.9
_SYMMETRY_BLOCK_SIZE = 256  # Rows per comparison, which bounds the temporary arrays.


def _is_symmetric(distances: Array, landmarks: Array) -> bool:
    tolerance = 1e-5 * distances[0].max()
    for start in range(0, len(landmarks), _SYMMETRY_BLOCK_SIZE):
        block = slice(start, start + _SYMMETRY_BLOCK_SIZE)
        rows, columns = distances[landmarks[block]], distances[landmarks, block]
        if not np.allclose(rows, columns.T, rtol=1e-4, atol=tolerance):
            return False
    return True


@define_estimator
class ClassicalMDS(GraphEmbedding):
    r"""Classical multidimensional scaling, with landmarks for many rows.

    The coordinates are the leading eigenvectors of :math:`-H D^2 H / 2`, for the centering matrix
    H, each scaled by the square root of its eigenvalue. Under the Euclidean metric that is PCA.

    Parameters
    ----------
    n_components : int, default=2
        The dimension of the embedding.
    metric : str or callable, default="euclidean"
        The distance between rows: a name, "precomputed", or a function that Numba can compile.
    metric_params : dict or None, default=None
        The metric's options.
    n_landmarks : int, "auto" or None, default="auto"
        The number of rows in the eigenproblem; the others are triangulated from them. None is all
        rows. "auto" is all of up to 4,000 rows or of precomputed distances, and otherwise 512.
    random_state : int, RandomState, Generator or None, default=0
        Seeds the sample of landmarks.
    n_jobs : int or None, default=-1
        Threads; -1 and None mean all cores. It never changes the result.
    verbose : bool, default=False
        Show progress bars on standard error.

    Attributes
    ----------
    embedding_ : ndarray of shape (n_samples, n_components), float64
    landmarks_ : ndarray of shape (n_landmarks,)
        Their row indices.
    dissimilarity_matrix_ : ndarray of shape (n_samples, n_landmarks)
    eigenvalues_ : ndarray of shape (n_components,)
        Those of the landmarks. A component beyond the rank has 0, and a column of zeros.
    residual_variance_ : ndarray of shape (n_components,)
        One minus the squared correlation between the input distances and those in the first
        1, 2, ... components.
    """

    _output_dtype = "float64"

    n_components: int = 2
    _: KW_ONLY
    metric: MetricLike = "euclidean"
    metric_params: dict[str, Any] | None = None
    n_landmarks: int | str | None = "auto"
    random_state: RandomStateLike = 0
    n_jobs: int | None = -1
    verbose: bool = False

    landmarks_: Array = field(init=False)
    eigenvalues_: Doubles = field(init=False)
    residual_variance_: Doubles = field(init=False)
    dissimilarity_matrix_: Array = field(init=False)
    _projection: MdsProjection = field(init=False)

    state_schema = Schema(
        {**LANDMARK_MDS_FIELDS, "dissimilarity_matrix_": ArrayField("n_samples n_landmarks")}
    )

    def fit(self, X: MatrixLike, y: ArrayLike | None = None) -> Self:
        """Embed the rows of `X`, dense or sparse; `y` is ignored."""
        rng = np.random.default_rng(seed := draw_seed(self.random_state))
        with self._fit_transaction("Distances"):
            matrix, is_precomputed = self._validate_training_input(X), self.metric == "precomputed"
            n_components = self._check_n_components(row_count := matrix.shape[0])
            is_exact_by_default = is_precomputed or row_count <= _MAX_EXACT_ROWS
            landmark_count = resolve_landmark_count(
                self.n_landmarks, n_components, row_count, is_exact_by_default
            )
            min_entry_count = _MIN_STORED_FRACTION * row_count * (row_count - 1)
            if (
                is_precomputed
                and not isinstance(matrix, np.ndarray)
                and matrix.nnz < min_entry_count
            ):
                raise ValueError(
                    f"ClassicalMDS requires all the distances, but X stores {matrix.nnz:,} of "
                    f"{row_count**2:,}. Isomap completes a sparse matrix by shortest paths."
                )
            working_bytes = 12 * row_count * landmark_count
            searcher = self._create_searcher(X, matrix, 1, 1.0, seed, working_bytes)
            rows = np.arange(row_count, dtype=np.int32)
            queries = Queries(searcher.dataset.values, rows, rows)
            compute_distances = partial(self._compute_distances, queries)
            sample = measure_landmarks(searcher, landmark_count, compute_distances, rng)
            sample.distances[sample.landmarks, np.arange(len(sample.landmarks))] = 0
            if is_precomputed and not _is_symmetric(sample.distances, sample.landmarks):
                raise ValueError("X must be symmetric under metric='precomputed'.")
            self._projection, self.embedding_, self.eigenvalues_, self.residual_variance_ = (
                fit_landmark_mds(searcher, sample, n_components, rng)
            )
            self.dissimilarity_matrix_, self.landmarks_ = sample.distances, sample.landmarks
        return self

    def _compute_distances(self, queries: Queries, landmarks: Array) -> Array:
        dataset, finalize_distances = self._searcher.dataset, self._searcher.finalize_distances
        distances = compute_all_distances(dataset, queries, landmarks, finalize_distances)
        if not (distances.min() >= 0 and distances.max() < np.inf):
            raise ValueError(
                f"ClassicalMDS requires finite, non-negative distances, but metric={self.metric!r} "
                f"gives values from {distances.min()} to {distances.max()}."
            )
        return distances

    def _transform_queries(self, queries: Queries) -> Doubles:
        return self._projection.triangulate(self._compute_distances(queries, self.landmarks_))
