"""Principal component analysis (Pearson 1901), of one matrix or incrementally.

Centering is implicit, so the input is not copied. Whitening gives 0 for a component that holds
only rounding error, instead of amplifying it. The solvers are in `linear/svd.py`.
"""

from dataclasses import KW_ONLY, field
from typing import Self

import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin

from lowdim._core.arrays import Array, Doubles, Matrix, MatrixLike, is_sparse
from lowdim._core.backend import fall_back_to_cpu, get_backend
from lowdim._core.estimator import RandomStateLike, define_estimator
from lowdim._core.input_rows import get_working_dtype
from lowdim._core.memory import limit_memory
from lowdim._core.progress import track_stage
from lowdim._core.rng import draw_seed
from lowdim._core.schema import (
    FEATURE_FIELDS,
    ArrayField,
    InstanceField,
    IntegerField,
    NumberField,
    Schema,
    SizeField,
    TupleField,
)
from lowdim._core.validation import check_choice, check_matrix, get_column_names
from lowdim.decomposition.base import LinearEstimator, compute_finite_moments, validate_n_components
from lowdim.linear.moments import Moments
from lowdim.linear.svd import (
    Spectrum,
    compute_centered_spectrum,
    count_required_components,
    merge_spectra,
)

_SOLVERS = {
    "auto": "auto",
    "full": "direct",
    "covariance_eigh": "direct",
    "arpack": "lanczos",
    "randomized": "randomized",
}
# The rank that `partial_fit` retains between batches. It is exact up to this many columns; memory
# and the time of each merge grow with it.
_MIN_INCREMENTAL_RANK = 1024
# If the mean is within this many standard deviations along every component, `transform` subtracts
# it after the product, which saves a pass over the rows. A larger mean would lose more precision.
_MAX_NEGLIGIBLE_MEAN = 2
# A component is whitened only if its singular value is this many times its rounding error. A lower
# ratio amplifies noise; a higher one discards small components that are real.
_MIN_WHITENING_RATIO = 16


@define_estimator
class PCA(ClassNamePrefixFeaturesOutMixin, LinearEstimator):
    r"""Project centered rows onto their directions of greatest variance.

    .. math:: X - \mu = U S V^T, \qquad z = (x - \mu) V_k

    The input may be dense, sparse or memory-mapped. No centered copy is allocated.

    Parameters
    ----------
    n_components : int, float or None, default=None
        The number of components; or, between 0 and 1, the fraction of the variance that they must
        exceed; or None for all.
    whiten : bool, default=False
        Give each output unit variance. A component that holds only rounding error gives zeros.
    svd_solver : {"auto", "full", "covariance_eigh", "arpack", "randomized"}, default="auto"
        scikit-learn's names. "full" and "covariance_eigh" decompose the smaller of the scatter and
        Gram matrices, "arpack" runs block Lanczos on it, and "auto" selects the cheaper of the
        two. "randomized" is approximate subspace iteration.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the iterative solvers.
    n_jobs : int or None, default=None
        Threads; None or -1 is all cores. It never changes the result.
    verbose : bool, default=False
        Show progress bars.
    max_memory : int, str or None, default=None
        The limit on working memory, in bytes or such as "8GB"; by default, the available memory.
    device : {"cpu", "cuda"}, default="cpu"
        The device for the products. With "cuda", `X` may be a CuPy array or a CUDA tensor.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, n_features_in_)
        Orthonormal principal axes. The entry of largest magnitude in each is positive.
    explained_variance_, explained_variance_ratio_, singular_values_ : ndarray
        Each component's variance, its fraction of the total, and its singular value.
    mean_ : ndarray of shape (n_features_in_,)
    noise_variance_ : float
        The mean variance of the discarded components.
    n_components_, n_samples_ : int
    """

    n_components: float | None = None
    _: KW_ONLY
    whiten: bool = False
    svd_solver: str = "auto"
    random_state: RandomStateLike = None
    n_jobs: int | None = None
    verbose: bool = False
    max_memory: int | str | None = None
    device: str = "cpu"

    components_: Array = field(init=False)
    explained_variance_: Doubles = field(init=False)
    explained_variance_ratio_: Doubles = field(init=False)
    singular_values_: Doubles = field(init=False)
    mean_: Doubles = field(init=False)
    noise_variance_: float = field(init=False)
    n_samples_: int = field(init=False)
    _column_norms: Doubles = field(init=False)
    _component_stds: Doubles = field(init=False)
    _is_mean_negligible: bool = field(init=False)
    _incremental_spectrum: Spectrum | None = field(init=False)

    state_schema = Schema(
        {
            **FEATURE_FIELDS,
            "n_components_": SizeField("n_components"),
            "n_samples_": IntegerField(1),
            "components_": ArrayField("n_components n_features"),
            "explained_variance_": ArrayField("n_components"),
            "explained_variance_ratio_": ArrayField("n_components"),
            "singular_values_": ArrayField("n_components"),
            "mean_": ArrayField("n_features"),
            "noise_variance_": NumberField(allow_inf=True),
            "column_norms": ArrayField("n_features", attribute="_column_norms"),
            "component_stds": ArrayField("n_components", attribute="_component_stds"),
            "is_mean_negligible": InstanceField(bool, attribute="_is_mean_negligible"),
            "incremental_spectrum": TupleField(
                Spectrum,
                Schema(
                    {
                        "singular_values": ArrayField("rank"),
                        "singular_vectors": ArrayField("n_features rank"),
                    }
                ),
                attribute="_incremental_spectrum",
                allow_none=True,
            ),
        }
    )

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Compute the components of `X`, discarding any previous fit."""
        with self._fit_transaction("Fitting PCA"):
            self._fit_matrix(self._validate_rows(X, reset=True))
        return self

    def fit_transform(self, X: MatrixLike, y: object = None) -> Array:
        """Compute the components, and return the projection of `X` onto them."""
        with self._fit_transaction("Fitting PCA"):
            matrix = self._validate_rows(X, reset=True)
            requested_components = resolve_n_components(self.n_components, *matrix.shape)
            with limit_memory(None):  # Fail before the fit if the output will not fit in memory.
                self._require_output_memory(matrix, max(1, int(requested_components)))
            self._fit_matrix(matrix)
            with track_stage("Projecting"), limit_memory(None):
                return self._transform_matrix(matrix)

    def partial_fit(self, X: MatrixLike, y: object = None) -> Self:
        """Update the components with a batch of any size.

        Between batches 1,024 singular vectors are retained, or `2 * n_components` if that is more.
        Up to that many columns, the result equals that of one `fit`. After `fit`, it continues from
        `components_` alone. The number of components is at most the number of rows so far.
        """
        with self._fit_transaction("Updating PCA"):
            is_first_batch = not hasattr(self, "components_")
            matrix = self._validate_rows(X, reset=is_first_batch)
            column_count = matrix.shape[1]
            requested_components = (
                validate_n_components(self.n_components, column_count, f"n_features={column_count}")
                or column_count
            )
            max_rank = max(_MIN_INCREMENTAL_RANK, 2 * int(requested_components))
            moments, spectrum = self._decompose(matrix, min(max_rank, *matrix.shape))
            if not is_first_batch:
                moments, spectrum = self._merge_batch(moments, spectrum, max_rank)
            variance_ratios = moments.compute_variance_ratios(spectrum.values)
            count = count_required_components(requested_components, variance_ratios)
            count = min(count, len(spectrum.values))
            self.set_decomposition(moments, spectrum, count, get_working_dtype(matrix.dtype))
            self._incremental_spectrum = spectrum
        return self

    def transform(self, X: MatrixLike) -> Array:
        """Project dense or sparse rows. Each row's result is independent of the other rows."""
        self._require_fit("components_")
        with self._execution_context("Projecting"):
            return self._transform_matrix(self._validate_rows(X, reset=False))

    def inverse_transform(self, X: MatrixLike) -> Array:
        """Return the points of the input space whose projections are `X`."""
        self._require_fit("components_")
        scores = check_matrix(X, "X")
        if scores.shape[1] != self.n_components_:
            raise ValueError(
                f"X has {scores.shape[1]} columns, but the model has "
                f"n_components_={self.n_components_}. Pass the output of transform."
            )
        with self._execution_context("Reconstructing"):
            return self._apply_map(self._reconstruct, scores, len(self.mean_), None)

    def set_decomposition(
        self, moments: Moments, spectrum: Spectrum, count: int, dtype: DTypeLike
    ) -> None:
        """Set the fitted attributes from the first `count` components of `spectrum`.

        A distributed fit computes the arguments on its workers.

        :meta private:
        """
        singular_values, axes = spectrum.values[:count], spectrum.axes[:, :count]
        self.n_samples_, self.mean_, self._column_norms = moments
        self.n_components_, self.singular_values_ = count, singular_values
        self.components_ = np.ascontiguousarray(axes, dtype).T
        self.explained_variance_ratio_ = moments.compute_variance_ratios(singular_values)
        self._incremental_spectrum = None

        # Sums of squares are in units of `scale`, since float64 cannot square every norm it holds.
        scale, sqrt_dof = moments.scale, np.sqrt(max(moments.n_rows - 1, 1))
        squared_norms = (moments.norms / scale) ** 2
        residual = max(squared_norms.sum() - ((singular_values / scale) ** 2).sum(), 0.0)
        discarded_count = min(moments.n_rows, len(axes)) - count
        with np.errstate(over="ignore"):
            noise_std = (
                np.sqrt(residual / discarded_count) * scale / sqrt_dof if discarded_count else 0
            )
            self.explained_variance_ = (singular_values / sqrt_dof) ** 2
            self.noise_variance_ = float(noise_std**2)

        # A component inherits the rounding error of the columns that it combines, and the solver's.
        combined_norms = np.sqrt(np.einsum("i,ij,ij->j", squared_norms, axes, axes)) * scale
        with np.errstate(over="ignore", invalid="ignore"):
            squared_means = np.einsum("i,ij,ij->j", (moments.mean / scale) ** 2, axes, axes)
        max_means = _MAX_NEGLIGIBLE_MEAN * combined_norms / scale / sqrt_dof
        self._is_mean_negligible = bool((np.sqrt(squared_means) <= max_means).all())
        rounding_errors = np.maximum(
            np.finfo(self.components_.dtype).eps * combined_norms,
            np.finfo(np.float64).eps * singular_values[0],
        )
        is_significant = singular_values > _MIN_WHITENING_RATIO * rounding_errors
        self._component_stds = np.where(is_significant, singular_values / sqrt_dof, 0.0)

    def _fit_matrix(self, matrix: Matrix) -> None:
        requested_components = resolve_n_components(self.n_components, *matrix.shape)
        solver = _SOLVERS[check_choice("svd_solver", self.svd_solver, _SOLVERS)]
        if solver == "randomized" and (is_sparse(matrix) or requested_components < 1):
            raise ValueError(
                'svd_solver="randomized" requires dense X and an integer n_components. '
                'Use svd_solver="auto".'
            )
        seed = draw_seed(self.random_state)
        moments, spectrum = self._decompose(matrix, requested_components, solver, seed)
        dtype = get_working_dtype(matrix.dtype)
        self.set_decomposition(moments, spectrum, len(spectrum.values), dtype)

    def _decompose(
        self, matrix: Matrix, requested_components: float, solver: str = "auto", seed: int = 0
    ) -> tuple[Moments, Spectrum]:
        with (
            fall_back_to_cpu("Sparse rows", is_sparse(matrix)),
            fall_back_to_cpu("The randomized solver", solver == "randomized"),
        ):
            matrix = get_backend().prepare_for_passes(matrix)
            moments = compute_finite_moments(matrix, get_column_names(self))
            spectrum = compute_centered_spectrum(
                matrix, moments, requested_components, solver, seed
            )
        return moments, spectrum

    def _merge_batch(
        self, batch_moments: Moments, batch_spectrum: Spectrum, max_rank: int
    ) -> tuple[Moments, Spectrum]:
        """Return the moments and the spectrum of the fitted rows and a batch together."""
        moments = Moments(self.n_samples_, self.mean_, self._column_norms)
        spectrum = self._incremental_spectrum or Spectrum(self.singular_values_, self.components_.T)
        mean_shift, moments = (
            moments.compute_mean_shift(batch_moments),
            moments.merge(batch_moments),
        )
        rank = min(max_rank, moments.n_rows)
        return moments, merge_spectra(spectrum, batch_spectrum, mean_shift, rank)

    def _transform_matrix(self, matrix: Matrix) -> Array:
        return self._apply_map(self._project, matrix, self.n_components_, get_column_names(self))

    def _project(self, matrix: Matrix) -> Array:
        with fall_back_to_cpu("Sparse rows", is_sparse(matrix)):
            scores = get_backend().multiply_dense(
                matrix, self.components_.T, self.mean_, self._is_mean_negligible
            )
        if self.whiten:
            with np.errstate(over="ignore", invalid="ignore"):
                scores /= np.where(self._component_stds > 0, self._component_stds, np.inf)
        return scores

    def _reconstruct(self, scores: Matrix) -> Array:
        components = self.components_ * (self._component_stds[:, None] if self.whiten else 1)
        return get_backend().multiply_dense(scores, components, offset=self.mean_)


def resolve_n_components(n_components: object, row_count: int, column_count: int) -> float:
    """Return the requested number of components, or a fraction of the variance below 1."""
    max_count = min(row_count, column_count)
    limit_description = f"n_samples={row_count} and n_features={column_count}"
    return validate_n_components(n_components, max_count, limit_description) or max_count
