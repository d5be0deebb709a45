"""Supervised UMAP: the intersection of the data's fuzzy graph with one of the targets `y`.

It follows umap-learn. Here "auto" separates classes from quantities, duplicates share one target,
and tied numeric targets do not widen the target graph's neighborhoods.
"""

import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Ints
from lowdim._core.backend import get_backend
from lowdim._core.input_rows import prepare_input_rows
from lowdim.graph.fuzzy import compute_fuzzy_union
from lowdim.graph.set_operations import (
    RowGraph,
    get_edge_rows,
    intersect_graphs,
    reset_local_connectivity,
)
from lowdim.manifold.pipeline import Nodes
from lowdim.manifold.umap.target_kinds import is_quantity
from lowdim.metrics.metric import preprocess_rows
from lowdim.metrics.pair_kernels import compute_pair_distances
from lowdim.metrics.registry import resolve_metric
from lowdim.neighbors.searcher import Searcher, SearchOptions

# Under these metrics each edge is penalized by its targets' distance, and no targets are searched.
_DISCRETE_METRICS = ("hierarchical_categorical", "ordinal", "count", "string", "myers")
# A penalty p multiplies an edge's weight by exp(-p).
_UNLABELED_PENALTY = 1.0  # umap-learn's value, for an edge with an unlabeled endpoint.
_MAX_PENALTY = 600.0  # Keeps the weight above zero in float64, so that a row can be rescaled.
# For an edge to the next level of a tied target. It is just below the default penalty between
# classes, 5, and keeps two levels above the weight of an absent edge.
_LEVEL_PENALTY = 4.0
_TARGET_SEARCH_RECALL = 0.98  # About that of the data's graph, with which it is intersected.


@dataclass(frozen=True)
class TargetOptions:
    """The `target_*` parameters of `lowdim.UMAP`."""

    metric: Any
    metric_kwds: dict[str, Any] | None
    weight: float
    n_neighbors: int

    @property
    def is_categorical(self) -> bool:
        """Whether targets are only equal or unequal."""
        return isinstance(self.metric, str) and self.metric == "categorical"

    @property
    def penalty(self) -> float:
        """The penalty of an edge between classes, by umap-learn's formula."""
        return min(2.5 / max(1 - self.weight, 1e-9), _MAX_PENALTY)


def check_target(
    y: ArrayLike | None, row_count: int, options: TargetOptions, require_finite: bool
) -> Array | None:
    """Return class indices (-1 if missing), rows of numbers (NaN if missing), or None for no `y`.

    Under "auto", `apply_supervision` can still convert rows of numbers to classes.
    """
    if y is None or options.metric is None:
        return None
    values = np.asarray(y)
    if values.ndim not in (1, 2) or len(values) != row_count:
        raise ValueError(f"y must have one entry for each of {row_count} rows, not {values.shape}.")
    values = values.reshape(row_count, -1)
    if options.metric == "auto":
        if str(getattr(y, "dtype", "")) == "category" or not _is_numeric(values):
            return _encode_classes(values)
        if values.dtype.kind in "iu" and len(np.unique(values * 1.0)) < len(np.unique(values)):
            return _encode_classes(values)  # 64-bit identifiers, which float64 would merge.
        values, require_finite = np.where(_find_missing(values), np.nan, values), False
    if options.is_categorical:
        return _encode_classes(values)
    if options.metric in ("string", "myers"):
        return np.ascontiguousarray(values[:, :1].astype(str)).view(np.uint32).astype(np.float64)
    try:
        targets = values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"target_metric={options.metric!r} needs numbers in y: {error}") from None
    if len(invalid := np.argwhere(np.isinf(targets) | (np.isnan(targets) & require_finite))):
        raise ValueError(
            f"y contains {targets[tuple(invalid[0])]} at row {invalid[0, 0]}, counting from 0. "
            "With ensure_all_finite=False, NaN marks a row as unlabeled."
        )
    return targets


def apply_supervision(
    graph: csr_matrix, nodes: Nodes, targets: Array, options: TargetOptions, seed: int
) -> tuple[csr_matrix, Array | None]:
    """Weaken the edges between nodes whose rows' `targets`, from `check_target`, differ.

    Return the new graph, and the nodes' classes if the targets are categorical.
    """
    targets, options = _resolve_target_metric(targets, options, graph, nodes.rows)
    targets = _merge_duplicate_targets(targets, nodes, options)
    if options.is_categorical:
        left, right = targets[get_edge_rows(graph)], targets[graph.indices]
        penalties = np.where(
            (left < 0) | (right < 0), _UNLABELED_PENALTY, options.penalty * (left != right)
        )
        return reset_local_connectivity(graph, graph.data * np.exp(-penalties)), targets
    is_labeled = _find_labeled(targets)
    if is_labeled.sum() < 2:
        return graph, None
    if options.metric in _DISCRETE_METRICS:
        targets = np.where(is_labeled[:, None], targets, targets[is_labeled][0])
        penalties = np.where(
            is_labeled[get_edge_rows(graph)] & is_labeled[graph.indices],
            np.minimum(options.penalty * _measure_edges(graph, targets, options), _MAX_PENALTY),
            _UNLABELED_PENALTY,
        )
        return reset_local_connectivity(graph, graph.data * np.exp(-penalties)), None
    data_graph = RowGraph(graph, np.arange(len(targets)))
    target_graph = _build_target_graph(targets, is_labeled, options, seed)
    return intersect_graphs(data_graph, target_graph, options.weight), None


def _find_missing(values: Array) -> Array:
    """Return a mask of NaN, None and pandas' NA."""
    if values.dtype.kind != "O":
        return np.asarray(values != values)
    is_missing = np.vectorize(
        lambda value: not isinstance(value, str) and str(value) in ("None", "nan", "<NA>"), [bool]
    )
    return np.asarray(is_missing(values))


def _find_labeled(targets: Array) -> Array:
    return np.asarray(~np.isnan(targets).any(axis=1))


def _is_numeric(values: Array) -> bool:
    if values.dtype.kind == "O":
        return all(isinstance(value, numbers.Number) for value in values[~_find_missing(values)])
    return values.dtype.kind in "biuf"


def _encode_classes(values: Array) -> Array:
    if values.shape[1] != 1:
        raise ValueError(
            f"A categorical y has one column, not {values.shape[1]}. Choose another target_metric."
        )
    labels = values[:, 0]
    if labels.dtype.kind in "biuf":
        is_unlabeled = (labels == -1) | (labels != labels)
    else:
        labels = labels.astype(str)
        is_unlabeled = np.isin(labels, ["-1", "-1.0"]) | _find_missing(values[:, 0])
    return np.where(is_unlabeled, -1, np.unique(labels, return_inverse=True)[1])


def _resolve_target_metric(
    targets: Array, options: TargetOptions, graph: csr_matrix, node_rows: Ints
) -> tuple[Array, TargetOptions]:
    """Replace "auto" by "categorical" or "l2". Node `p` of `graph` is row `node_rows[p]`."""
    if options.metric != "auto":
        return targets, options
    if targets.ndim == 2:
        labeled_targets = targets[_find_labeled(targets)]
        if targets.shape[1] > 1 or (labeled_targets != np.rint(labeled_targets)).any():
            return targets, replace(options, metric="l2")
        # If lower values occur, -1 is a quantity too.
        is_unlabeled = (targets == -1) & (labeled_targets >= -1).all()
        quantities = np.where(is_unlabeled, np.nan, targets)
        if is_quantity(quantities[node_rows, 0], graph):
            return quantities, replace(options, metric="l2")
        targets = _encode_classes(targets)
    return targets, replace(options, metric="categorical")


def _merge_duplicate_targets(targets: Array, nodes: Nodes, options: TargetOptions) -> Array:
    """Return one target for each node: its rows' unanimous class, their mean, or the first's."""
    node_count, row_nodes = len(nodes.rows), nodes.compute_row_nodes()
    if options.is_categorical:
        min_classes, max_classes = np.full(node_count, len(targets)), np.full(node_count, -1)
        is_labeled = targets >= 0
        np.minimum.at(min_classes, row_nodes[is_labeled], targets[is_labeled])
        np.maximum.at(max_classes, row_nodes[is_labeled], targets[is_labeled])
        return np.where(min_classes == max_classes, max_classes, -1)
    if options.metric == "precomputed":
        return targets[np.ix_(nodes.rows, nodes.rows)]
    if len(row_nodes) == node_count or options.metric in _DISCRETE_METRICS:
        return targets[nodes.rows]
    sums, is_labeled = np.zeros((node_count, targets.shape[1])), _find_labeled(targets)
    np.add.at(sums, row_nodes[is_labeled], targets[is_labeled])
    counts = np.bincount(row_nodes[is_labeled], minlength=node_count)[:, None]
    return sums / np.where(counts > 0, counts, np.nan)


def _build_target_graph(
    targets: Doubles, is_labeled: Array, options: TargetOptions, seed: int
) -> RowGraph:
    """Return the fuzzy graph of the distinct labeled targets."""
    search_options = SearchOptions(
        options.metric, options.metric_kwds, options.n_neighbors, _TARGET_SEARCH_RECALL, False, seed
    )
    searcher = Searcher(search_options.prepare_rows(targets[is_labeled]), search_options)
    indices, distances = searcher.search_self()
    target_nodes = np.full(len(targets), -1)
    target_nodes[is_labeled] = searcher.compute_positions()
    multiplicities = searcher.index.dataset.multiplicities
    memberships = get_backend().compute_local_memberships(distances)[0]
    memberships *= _compute_tie_factors(indices, distances, multiplicities, options.n_neighbors)
    return RowGraph(compute_fuzzy_union(indices, memberships), target_nodes)


def _compute_tie_factors(
    indices: Ints, distances: Doubles, multiplicities: Ints, k: int
) -> Doubles:
    """Return factors that weaken the edges to distinct targets beyond the `k` nearest rows.

    The search merges equal targets, so its `k` nearest can span the range of a rating scale.
    """
    neighbor_counts = multiplicities[indices]
    is_beyond = multiplicities[:, None] + np.cumsum(neighbor_counts, axis=1) - neighbor_counts >= k
    is_beyond &= (distances > 0) & np.isfinite(distances)
    scales = np.where(is_beyond, distances, np.inf).min(axis=1, keepdims=True, initial=np.inf)
    return np.exp(-_LEVEL_PENALTY * np.where(is_beyond, distances, 0) / scales)


def _measure_edges(graph: csr_matrix, targets: Doubles, options: TargetOptions) -> Doubles:
    """Return each edge's distance under a discrete metric, by default in half-ranges of `y`."""
    metric_kwds = dict(options.metric_kwds or {})
    if options.metric == "count":
        metric_kwds.setdefault("poisson_lambda", max(targets.mean(), 1e-9))
    elif options.metric in ("string", "myers"):
        metric_kwds.setdefault("max_distance", targets.shape[1] / 1.5)
    metric = resolve_metric(options.metric, metric_kwds, targets)
    all_nodes = np.arange(len(targets), dtype=np.int32)
    values = prepare_input_rows(preprocess_rows(metric, targets)).values
    pairs = (all_nodes, graph.indptr.astype(np.int64), all_nodes, graph.indices)
    distances = compute_pair_distances(metric, values, values, pairs)
    distances = distances if metric.postprocess is None else metric.postprocess(distances)
    if {"support_size", "normalisation", "cat_hierarchy"} & set(metric_kwds):
        return distances
    return 2 * distances / (metric_kwds.get("max_distance") or values.max() - values.min() or 1)
