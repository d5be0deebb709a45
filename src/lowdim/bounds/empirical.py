"""The empirical dimension of a random projection, by exponential search on a sample of the rows."""

import functools
from dataclasses import dataclass

import numpy as np

from lowdim._core.arrays import Doubles, Matrix, MatrixLike, is_sparse, round_to_power_of_two
from lowdim._core.estimator import Estimator, RandomStateLike
from lowdim._core.input_rows import prepare_input_rows
from lowdim._core.memory import require_memory
from lowdim._core.rng import draw_seed
from lowdim._core.threads import use_threads
from lowdim._core.validation import (
    check_choice,
    check_integer,
    check_n_jobs,
    get_column_names,
    validate_input,
)
from lowdim.bounds.analytic import check_fraction, find_smallest_passing
from lowdim.linear.blocks import read_dense_block
from lowdim.linear.products import compute_squared_distances
from lowdim.linear.random_projections import METHODS, draw_random_map

# The tile of the pairwise distances. More columns mean fewer passes over the result, but a larger
# dense copy of sparse rows. Fewer rows skip more of the unused triangle, but make more calls.
_TILE_COLUMNS, _TILE_ROWS = 1024, 256
# A pair is a duplicate if its squared distance is below this fraction of its squared norms. The
# distance is then 1e-12 of the norms, so float64 rounding is a noticeable part of its distortion.
_DUPLICATE_THRESHOLD = 1e-24
_MEDIAN_SAMPLE_ROWS = 64  # The origin only has to be inside the data, so a rough median suffices.


@dataclass(frozen=True, repr=False)
class Measurement:
    """`RandomProjection(n_components, method=method, random_state=random_state)` meets `eps`.

    `distortion` is its largest relative error in a squared distance among `n_rows` of the
    `n_samples` rows. If no projection to fewer dimensions meets `eps`, then `reduces` is False,
    `n_components` is the number of columns, and `distortion` is 0.
    """

    n_components: int
    distortion: float
    eps: float
    method: str
    random_state: int
    n_rows: int
    n_samples: int
    reduces: bool

    def __index__(self) -> int:
        return self.n_components

    def __repr__(self) -> str:
        subset = "all" if self.n_rows == self.n_samples else f"{self.n_rows:,} of"
        distances = f"the squared distances among {subset} {self.n_samples:,} rows"
        if not self.reduces:
            return (
                f"No {self.method} projection that was tried, to fewer than {self.n_components:,} "
                f"dimensions, preserves {distances} within 1 ± {self.eps:g}."
            )
        return (
            f"RandomProjection({self.n_components}, method={self.method!r}, random_state="
            f"{self.random_state}) preserves {distances} within 1 ± {self.distortion:.3g}."
        )


def _get_upper_triangle(matrix: Doubles) -> Doubles:
    return matrix[~np.tri(len(matrix), dtype=bool)]


def _compute_pairwise_squared_distances(rows: Matrix) -> Doubles:
    """Return the condensed squared distances, computed from differences to avoid cancellation."""
    matrix = rows[:, np.unique(rows.indices)].tocsc() if is_sparse(rows) else rows
    row_count, column_count = matrix.shape
    squared_distances = np.zeros((row_count, row_count))
    for first_column in range(0, column_count, _TILE_COLUMNS):
        block = read_dense_block(matrix[:, first_column : first_column + _TILE_COLUMNS])
        for start in range(0, row_count, _TILE_ROWS):
            stop = start + _TILE_ROWS
            squared_distances[:stop, start:stop] += compute_squared_distances(
                block[:stop], block[start:stop], np.float64
            )
    return _get_upper_triangle(squared_distances)


def _sample_rows(X: MatrixLike, max_rows: int, seed: int) -> tuple[Matrix, Doubles, int]:
    """Return a scaled sample, centered if dense, its squared norms, and the row count of `X`."""
    validator = Estimator()  # Records the column names, for error messages.
    matrix = validate_input(validator, X, reset=True, sparse=True)
    matrix = prepare_input_rows(matrix, column_names=get_column_names(validator)).values
    row_count, column_count = matrix.shape
    sample_size = min(row_count, max_rows)
    require_memory(
        32 * sample_size**2 + (0 if is_sparse(matrix) else 24 * sample_size * column_count),
        f"Measuring all pairs of {sample_size:,} rows",
        "Lower max_rows.",
    )
    rows = matrix[np.sort(np.random.default_rng([seed, 1]).permutation(row_count)[:sample_size])]
    rows = rows.astype(np.float64) / round_to_power_of_two(
        max(float(rows.max()), -float(rows.min()))
    )
    if is_sparse(rows):
        return rows, np.asarray(rows.power(2).sum(axis=1)).ravel(), row_count
    rows -= np.median(rows[:: 1 + sample_size // _MEDIAN_SAMPLE_ROWS], axis=0)
    return rows, np.einsum("ij,ij->i", rows, rows), row_count


def measured(
    X: MatrixLike,
    eps: float = 0.1,
    *,
    method: str = "gaussian",
    max_rows: int = 2000,
    random_state: RandomStateLike = None,
    n_jobs: int | None = None,
) -> Measurement:
    """Find a dimension at which a random projection preserves squared distances within 1 ± eps.

    An exponential search measures every pair among up to `max_rows` sampled rows of `X`. Each
    dimension has an independent projection, so the result is a dimension that passes while the
    next lower one fails. It holds for that projection and those rows only.
    """
    eps, method = check_fraction("eps", eps), check_choice("method", method, METHODS)
    seed = draw_seed(random_state)
    reported_seed = int(random_state) if isinstance(random_state, int | np.integer) else seed
    with use_threads(check_n_jobs(n_jobs)):
        max_rows = check_integer("max_rows", max_rows, 2)
        rows, squared_norms, row_count = _sample_rows(X, max_rows, seed)
        sample_size, column_count = rows.shape
        original = _compute_pairwise_squared_distances(rows)
        is_distinct = original > _DUPLICATE_THRESHOLD * _get_upper_triangle(
            np.add.outer(squared_norms, squared_norms)
        )
        original = original[is_distinct]

        @functools.cache
        def compute_distortion(k: int) -> float:
            projected = _compute_pairwise_squared_distances(
                draw_random_map(method, column_count, k, draw_seed(reported_seed)).apply(rows)
            )
            return float(np.abs(projected[is_distinct] / original - 1).max(initial=0))

        dimension = find_smallest_passing(
            lambda k: k < column_count and compute_distortion(k) <= eps, column_count - 1
        )
    return Measurement(
        n_components=dimension or column_count,
        distortion=compute_distortion(dimension) if dimension else 0.0,
        eps=eps,
        method=method,
        random_state=reported_seed,
        n_rows=sample_size,
        n_samples=row_count,
        reduces=dimension is not None,
    )
