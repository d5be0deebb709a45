"""Validation of the parameters of `lowdim.UMAP`, grouped by the stage that they configure."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from lowdim._core.limits import MAX_ITERATIONS, MAX_LAYOUT_COMPONENTS, MAX_NEGATIVE_SAMPLES
from lowdim._core.validation import check_choice, check_integer, check_number
from lowdim.layout.densmap import DensityOptions
from lowdim.layout.umap.objective import LayoutOptions, find_ab_params
from lowdim.manifold.umap.supervised import TargetOptions
from lowdim.metrics.registry import check_metric

if TYPE_CHECKING:
    from lowdim.manifold.umap.estimator import UMAP

# The upper bounds of these metrics, which are umap-learn's default disconnection distances.
_MAX_DISTANCES: dict[object, float] = {
    "correlation": 2,
    "cosine": 2,
    "hellinger": 1,
    "jaccard": 1,
    "bit_jaccard": 1,
    "dice": 1,
}


@dataclass(frozen=True)
class GraphOptions:
    """The parameters that turn kNN lists into a fuzzy graph."""

    local_connectivity: float = 1.0
    set_op_mix_ratio: float = 1.0
    disconnection_distance: float = np.inf


def build_graph_options(model: UMAP) -> GraphOptions:
    """Validate the parameters of the fuzzy graph."""
    check_metric(model.metric)
    check_choice("transform_mode", model.transform_mode, ("embedding", "graph"))
    max_distance = model.disconnection_distance
    if max_distance is None:
        max_distance = _MAX_DISTANCES.get(model.metric, np.inf)
    elif max_distance != np.inf:
        max_distance = check_number("disconnection_distance", max_distance, exclude_minimum=True)
    return GraphOptions(
        check_number("local_connectivity", model.local_connectivity),
        check_number("set_op_mix_ratio", model.set_op_mix_ratio, 0, 1),
        max_distance,
    )


def build_target_options(model: UMAP, n_neighbors: int) -> TargetOptions:
    """Validate the `target_*` parameters. `n_neighbors` is the default of `target_n_neighbors`."""
    if model.target_metric not in (None, "auto"):
        check_metric(model.target_metric, "target_metric")
    if model.target_n_neighbors != -1:
        n_neighbors = check_integer("target_n_neighbors", model.target_n_neighbors, 2)
    weight = check_number("target_weight", model.target_weight, 0, 1)
    return TargetOptions(model.target_metric, model.target_metric_kwds, weight, n_neighbors)


def build_density_options(model: UMAP) -> DensityOptions | None:
    """Validate the `dens_*` parameters, and return them if `densmap` is set."""
    options = DensityOptions(
        check_number("dens_lambda", model.dens_lambda, 0, 1e6),
        check_number("dens_frac", model.dens_frac, 0, 1),
        check_number("dens_var_shift", model.dens_var_shift),
    )
    if model.densmap and model.output_metric not in ("euclidean", "l2"):
        raise ValueError(f"densmap needs a Euclidean output_metric, not {model.output_metric!r}.")
    return options if model.densmap else None


def build_layout_options(model: UMAP) -> LayoutOptions:
    """Validate the parameters of the objective and the optimizer."""
    options = LayoutOptions(
        *check_curve(model.a, model.b, model.spread, model.min_dist),
        check_epochs(model.n_epochs)[0],
        check_number("learning_rate", model.learning_rate, 0, 1000),
        check_number("repulsion_strength", model.repulsion_strength, 0, 1e6),
        check_integer("negative_sample_rate", model.negative_sample_rate, 0, MAX_NEGATIVE_SAMPLES),
        check_integer("n_components", model.n_components, 1, MAX_LAYOUT_COMPONENTS),
        model.output_metric,
        model.output_metric_kwds,
    )
    options.make_output_space()  # Validates the output metric.
    return options


def get_precomputed_knn(model: UMAP) -> tuple[ArrayLike, ArrayLike] | None:
    """Return the indices and distances in `precomputed_knn`, unless it is unset."""
    if (knn := model.precomputed_knn) is None:
        return None
    if not isinstance(knn, tuple | list) or len(knn) not in (2, 3):
        raise ValueError("precomputed_knn must be a tuple of indices and distances.")
    return None if knn[0] is knn[1] is None else (knn[0], knn[1])


def check_epochs(n_epochs: int | Iterable[int] | None) -> tuple[int | None, list[int]]:
    """Return the step count, and the steps of the snapshots if `n_epochs` is a list."""
    if n_epochs is None:
        return None, []
    if isinstance(n_epochs, str) or not isinstance(n_epochs, Iterable):
        return check_integer("n_epochs", n_epochs, 0, MAX_ITERATIONS), []
    steps = sorted(check_integer("n_epochs", step, 0) for step in n_epochs)
    return check_integer("n_epochs", steps[-1] if steps else n_epochs, 0, MAX_ITERATIONS), steps


def check_curve(
    a: float | None, b: float | None, spread: float, min_dist: float
) -> tuple[float, float]:
    """Validate `a` and `b`; if both are None, fit them to `spread` and `min_dist`."""
    spread = check_number("spread", spread, exclude_minimum=True)
    min_dist = check_number("min_dist", min_dist)
    if (a is None) != (b is None):
        raise ValueError(
            f"a={a} and b={b} must both be set, or both be None to fit them to min_dist and spread."
        )
    if a is None:
        if min_dist > spread:
            raise ValueError(f"min_dist={min_dist} must be at most spread={spread}.")
        return find_ab_params(spread, min_dist)
    a = check_number("a", a, exclude_minimum=True)
    b = check_number("b", b, 0, 5, exclude_minimum=True)
    if not abs(np.log10(a)) <= 40 * b:
        raise ValueError(f"a={a} and b={b} give an embedding whose scale float32 cannot represent.")
    return a, b
