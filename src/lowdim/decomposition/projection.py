"""Random projection (Johnson and Lindenstrauss 1984).

The automatic dimension uses the exact tails of `bounds.for_points`, so it has a stated failure
probability. The four kinds of map are drawn in `linear/random_projections.py`.
"""

import math
import warnings
from dataclasses import KW_ONLY, field
from typing import Self

from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.exceptions import DataDimensionalityWarning

from lowdim._core.arrays import Array, Matrix, MatrixLike, is_sparse
from lowdim._core.estimator import RandomStateLike, define_estimator
from lowdim._core.rng import draw_seed
from lowdim._core.schema import (
    FEATURE_FIELDS,
    INTEGER_DTYPES,
    ArrayField,
    Schema,
    SizeField,
    Sizes,
    State,
    TupleField,
    require_in_range,
    require_valid,
)
from lowdim._core.threads import get_thread_count
from lowdim._core.validation import check_choice, check_integer, check_number, get_column_names
from lowdim.bounds.analytic import for_points
from lowdim.decomposition.base import LinearEstimator
from lowdim.linear.linear_maps import compute_hadamard_order
from lowdim.linear.random_projections import (
    DEFAULT_NONZERO_COUNT,
    METHODS,
    RandomMap,
    draw_random_map,
)

_MAX_COMPONENTS = 2**31 - 1  # A sparse map has int32 indices.
# With an automatic dimension, a sparse map's density is at least `eps` over this. Two columns that
# share an output err by one over their nonzero count, so a smaller `eps` needs more nonzeros, and
# each nonzero costs a multiplication.
_EPS_PER_DENSITY = 8


def _check_random_map(state: State, sizes: Sizes) -> None:
    is_hadamard = state["matrix"] is None
    for name in ("hadamard_weights", "hadamard_indices"):
        require_valid((state[name] is not None) == is_hadamard, name, "be None if matrix is not")
    if is_hadamard:
        order = compute_hadamard_order(sizes["n_features"])
        require_in_range(state["hadamard_indices"], "hadamard_indices", 0, order)


_RANDOM_MAP_SCHEMA = Schema(
    {
        "matrix": ArrayField("n_components n_features", allow_sparse=True, allow_none=True),
        "hadamard_weights": ArrayField("n_features", allow_none=True),
        "hadamard_indices": ArrayField("n_components", INTEGER_DTYPES, allow_none=True),
    },
    _check_random_map,
)


@define_estimator
class RandomProjection(ClassNamePrefixFeaturesOutMixin, LinearEstimator):
    r"""Multiply rows by a random matrix that preserves squared norms in expectation.

    .. math:: z = \Phi x, \qquad \mathbb{E} \lVert \Phi x \rVert^2 = \lVert x \rVert^2

    The matrix depends only on the seed and the two dimensions, not on the values of the rows.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        "auto" is `lowdim.bounds.for_points(n_samples, eps, delta)`.
    method : {"gaussian", "sparse", "orthonormal", "hadamard"}, default="gaussian"
        Independent normal entries; a few random signs in each column; a uniformly random
        subspace; or random signs, a Walsh-Hadamard transform and a sample of its outputs.
    eps, delta : float, default=0.1 and 0.01
        For "auto": all squared distances between the fitted rows stay within 1 ± `eps`, except
        with probability `delta`. This is proved for "gaussian".
    density : float or "auto", default="auto"
        The fraction of nonzero entries in a sparse map. "auto" is 8 in each column, or a
        fraction of `eps` / 8 if that is more and `n_components` is "auto".
    random_state : int, RandomState, Generator or None, default=None
    n_jobs : int or None, default=None
        Threads; None or -1 is all cores. It never changes the result.
    verbose : bool, default=False
        Show progress bars.
    max_memory : int, str or None, default=None
        The limit on working memory, in bytes or such as "8GB"; by default, the available memory.

    Attributes
    ----------
    n_components_ : int
    components_ : ndarray or CSR matrix of shape (n_components_, n_features_in_)
        For "hadamard" it is not stored, and is computed on each access.
    """

    n_components: int | str = "auto"
    _: KW_ONLY
    method: str = "gaussian"
    eps: float = 0.1
    delta: float = 0.01
    density: float | str = "auto"
    random_state: RandomStateLike = None
    n_jobs: int | None = None
    verbose: bool = False
    max_memory: int | str | None = None

    _random_map: RandomMap = field(init=False)

    state_schema = Schema(
        {
            **FEATURE_FIELDS,
            "n_components_": SizeField("n_components"),
            "random_map": TupleField(RandomMap, _RANDOM_MAP_SCHEMA, attribute="_random_map"),
        }
    )

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Draw a random matrix for the shape of `X`."""
        with self._fit_transaction("Drawing the matrix"):
            self._require_finite(matrix := self._validate_rows(X, reset=True))
            self.draw_map(*matrix.shape)
        return self

    def fit_transform(self, X: MatrixLike, y: object = None) -> Array:
        """Draw a random matrix and apply it, in one pass over `X`."""
        with self._fit_transaction("Projecting"):
            matrix = self._validate_rows(X, reset=True)
            self.draw_map(*matrix.shape)
            return self._project(matrix)

    def transform(self, X: MatrixLike) -> Array:
        """Project dense or sparse rows to a dense array, each independently of the others."""
        self._require_fit("n_components_")
        with self._execution_context("Projecting"):
            return self._project(self._validate_rows(X, reset=False))

    @property
    def components_(self) -> Matrix:
        return self._random_map.to_matrix()

    def draw_map(self, row_count: int, column_count: int) -> None:
        """Set the fitted attributes for an input of this shape.

        A distributed fit knows the shape without reading the rows.

        :meta private:
        """
        method, nonzero_count = check_choice("method", self.method, METHODS), DEFAULT_NONZERO_COUNT
        if isinstance(self.n_components, str):
            check_choice("n_components", self.n_components, ["auto"])
            count = for_points(max(row_count, 2), self.eps, self.delta)
            if count > column_count:
                raise ValueError(
                    f"eps={self.eps} and delta={self.delta} require {count:,} components for "
                    f"n_samples={row_count}, more than n_features={column_count}. Raise eps, or "
                    "set n_components; lowdim.bounds.measured(X, eps) measures the dimension that "
                    "X needs."
                )
            nonzero_count = max(nonzero_count, math.ceil(self.eps * count / _EPS_PER_DENSITY))
        else:
            count = check_integer("n_components", self.n_components, 1, _MAX_COMPONENTS)
        if count > column_count:
            cause = f"n_components={count} exceeds n_features={column_count}"
            if method in ("orthonormal", "hadamard"):
                raise ValueError(
                    f"{cause}, which method={method!r} does not allow. Lower n_components."
                )
            warnings.warn(
                f"{cause}, so the dimension is not reduced.", DataDimensionalityWarning, 3
            )
        if self.density != "auto":
            density = check_number("density", self.density, 0, 1, exclude_minimum=True)
            nonzero_count = max(1, round(count * density))
        seed = draw_seed(self.random_state)
        self._random_map = draw_random_map(method, column_count, count, seed, nonzero_count)
        self.n_components_ = count

    def _estimate_map_memory(self, column_count: int, output_count: int) -> int:
        matrix = self._random_map.matrix
        if matrix is None:  # A block of the Hadamard transform has up to 32 rows and 2**22 entries.
            order = compute_hadamard_order(column_count)
            return 16 * get_thread_count() * max(order, min(32 * order, 1 << 22))
        if is_sparse(matrix):
            return int(24 * matrix.nnz + 8 * get_thread_count() * column_count)
        return super()._estimate_map_memory(column_count, output_count)

    def _project(self, matrix: Matrix) -> Array:
        column_names = get_column_names(self)
        return self._apply_map(self._random_map.apply, matrix, self.n_components_, column_names)
