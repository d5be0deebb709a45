"""The estimators for random projection trees (Dasgupta and Freund 2008) and kd-trees."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse

from lowdim._core.arrays import Array, Doubles, Longs
from lowdim._core.estimator import Estimator, RandomStateLike, define_estimator
from lowdim._core.input_rows import estimate_copy_size, prepare_input_rows
from lowdim._core.memory import require_memory
from lowdim._core.ownership import is_referable
from lowdim._core.rng import draw_seed
from lowdim._core.schema import (
    FEATURE_FIELDS,
    INTEGER_DTYPES,
    ArrayField,
    IndexField,
    Schema,
    Sizes,
    State,
    TupleField,
    require_in_range,
    require_valid,
)
from lowdim._core.simd import SIMD_WIDTH
from lowdim._core.validation import (
    check_choice,
    check_integer,
    clamp_neighbors,
    get_column_names,
    validate_input,
)
from lowdim.search.result import Neighbors
from lowdim.trees.node_statistics import SPHERE
from lowdim.trees.partition import Partition, compute_radius_by_level, find_leaves, partition_rows
from lowdim.trees.search import find_nearest
from lowdim.trees.split_rules import COORDINATE, MAX, MEAN

_RANDOM_RULES = {"max": MAX, "mean": MEAN}
_ROUTING_BYTES = 48  # An upper bound on the working memory of `find_leaves` for each query.


def _check_tree(tree: State, sizes: Sizes) -> None:
    row_count, column_count, node_count = sizes["n_samples"], sizes["n_features"], sizes["n_nodes"]
    starts, stops = tree["node_starts"], tree["node_stops"]
    is_valid = ((starts < stops) & (stops <= row_count)).all()
    require_valid(is_valid, "node_stops", f"be above node_starts and at most {row_count}")
    left_children, depths = tree["left_children"], tree["depths"]
    require_in_range(left_children, "left_children", -1, node_count - 1)
    is_internal = left_children >= 0
    child_depths = depths[left_children[is_internal] + np.arange(2)[:, None]]
    is_valid = (child_depths == depths[is_internal] + 1).all() and depths[-1] == depths.max()
    require_valid(is_valid, "depths", "increase by 1 from a node to its children")
    directions = tree["split_directions"]  # Empty in a kd-tree.
    shape = node_count, column_count + -column_count % SIMD_WIDTH
    is_valid = not directions.size or directions.shape == shape
    require_valid(is_valid, "split_directions", f"be empty or have the shape {shape}")
    min_kind = SPHERE if directions.size else 0
    require_in_range(tree["split_kinds"], "split_kinds", min_kind, column_count)


_TREE_SCHEMA = Schema(
    {
        "row_indices": IndexField("n_samples", "n_samples"),
        "node_starts": IndexField("n_nodes", "n_samples"),
        "node_stops": ArrayField("n_nodes", INTEGER_DTYPES),
        "left_children": ArrayField("n_nodes", INTEGER_DTYPES),
        "depths": IndexField("n_nodes", "n_nodes"),
        "means": ArrayField("n_nodes n_features"),
        "radii": ArrayField("n_nodes", require_finite=True),
        "split_kinds": ArrayField("n_nodes", INTEGER_DTYPES),
        "split_directions": ArrayField("* *", (np.float32,)),
        "split_thresholds": ArrayField("n_nodes"),
    },
    _check_tree,
)


class _PartitionTree(Estimator, ABC):
    """A binary space partitioning tree. A subclass selects the split rule."""

    leaf_size: int
    n_node_samples_: Longs
    radius_by_level_: Doubles
    _training_rows: Array
    _tree: Partition

    state_schema = Schema(
        {
            **FEATURE_FIELDS,
            "training_rows": ArrayField("n_samples n_features", attribute="_training_rows"),
            "tree": TupleField(Partition, _TREE_SCHEMA, attribute="_tree"),
            "n_node_samples_": ArrayField("n_nodes", INTEGER_DTYPES),
            "radius_by_level_": ArrayField("n_levels"),
        }
    )

    @property
    def children_left_(self) -> Longs:
        return self._tree.left_children

    @property
    def depths_(self) -> Longs:
        return self._tree.depths

    @property
    def means_(self) -> Doubles:
        return self._tree.means

    @property
    def radii_(self) -> Doubles:
        return self._tree.radii

    @abstractmethod
    def _get_split_rule(self) -> int: ...

    @abstractmethod
    def _draw_seed(self) -> int: ...

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Build the tree of `X`, an array-like of shape (n_samples, n_features); `y` is ignored."""
        leaf_size, rule = check_integer("leaf_size", self.leaf_size, 1), self._get_split_rule()
        rng = np.random.default_rng(self._draw_seed())
        with self._fit_transaction("Tree"):
            matrix, copy = self._validate_dense_input(X, reset=True), not is_referable(X)
            row_count, column_count = matrix.shape
            if row_count >= 1 << 31:
                raise ValueError(
                    f"A tree holds fewer than 2**31 rows, not {row_count:,}. Pass a sample."
                )
            node_count = min(2 * row_count, 5 * row_count / leaf_size)
            # Each node is stored twice while the levels are concatenated.
            tree_bytes = 64 * row_count + 2 * node_count * (12 * column_count + 120)
            require_memory(
                estimate_copy_size(matrix, copy) + tree_bytes,
                f"A tree of {row_count:,} x {column_count:,} values with leaf_size={leaf_size}",
                "Raise leaf_size, or pass a memory map, whose copy stays on disk.",
            )
            self._training_rows = self._prepare_rows(matrix, copy)
            tree = partition_rows(self._training_rows, min(leaf_size, row_count), rule, rng)
            self._tree = tree
            self.n_node_samples_ = tree.stops - tree.starts
            self.radius_by_level_ = compute_radius_by_level(tree)
        return self

    def apply(self, X: ArrayLike) -> Longs:
        """Return the node index of each row's leaf."""
        with self._execution_context("Leaves"):
            return find_leaves(self._get_fitted_tree(), self._prepare_queries(X, _ROUTING_BYTES))

    def quantize(self, X: ArrayLike) -> Doubles:
        """Replace each row by the mean of the training rows in its leaf."""
        with self._execution_context("Leaves"):
            tree = self._get_fitted_tree()
            queries = self._prepare_queries(X, _ROUTING_BYTES + tree.means[0].nbytes)
            return tree.means[find_leaves(tree, queries)]

    def query(self, X: ArrayLike, n_neighbors: int = 15) -> Neighbors:
        """Return the training rows nearest to each row, by exact Euclidean search."""
        with self._execution_context("Neighbors"):
            tree, row_count = self._get_fitted_tree(), len(self._training_rows)
            k = clamp_neighbors(check_integer("n_neighbors", n_neighbors, 1), row_count, row_count)
            queries = self._prepare_queries(X, 12 * k)
            return Neighbors(*find_nearest(tree, self._training_rows, queries, k), 1.0)

    def _get_fitted_tree(self) -> Partition:
        self._require_fit("_tree")
        return self._tree

    def _validate_dense_input(self, X: ArrayLike, *, reset: bool) -> Array:
        if issparse(X):
            raise TypeError(
                f"{type(self).__name__} needs dense rows, but X is sparse. Pass X.toarray(), or "
                "search sparse rows with lowdim.NeighborIndex."
            )
        return validate_input(self, X, reset=reset)

    def _prepare_rows(self, matrix: Array, copy: bool) -> Array:
        rows = prepare_input_rows(matrix, copy=copy, column_names=get_column_names(self))
        return rows.values

    def _prepare_queries(self, X: ArrayLike, bytes_per_result: int) -> Array:
        matrix = self._validate_dense_input(X, reset=False)
        require_memory(
            estimate_copy_size(matrix, False) + len(matrix) * bytes_per_result,
            f"The result for {len(matrix):,} rows",
            "Pass fewer rows at a time.",
        )
        return self._prepare_rows(matrix, False)


@define_estimator
class RPTree(_PartitionTree):
    r"""A random projection tree (Dasgupta and Freund 2008).

    Its nodes shrink at a rate set by the data's intrinsic dimension, not by its D columns. For
    a random unit vector v, a row x of the node S goes left if

    .. math:: x \cdot v \le \operatorname{median}_{z \in S}(z \cdot v) + \delta

    Parameters
    ----------
    leaf_size : int, default=40
        A node of more rows is split, unless they are all equal.
    rule : {"max", "mean"}, default="max"
        "max" draws :math:`|\delta| \le 6 |x - y| / \sqrt D`, for a row x and its farthest y.
        "mean" has :math:`\delta = 0`, and splits a node with outliers by distance from its mean.
    random_state : int, RandomState, Generator or None, default=None
        Makes the result reproducible on one machine.
    n_jobs : int or None, default=-1
        The number of threads; -1 and None mean all cores. It never changes the result.
    verbose : bool, default=False
        Show progress bars on standard error.

    Attributes
    ----------
    children_left_ : ndarray of shape (n_nodes,)
        A node's left child, or -1 for a leaf. The right child is the next node; the root is 0.
    depths_, n_node_samples_ : ndarray of shape (n_nodes,)
        A node's level, and the number of training rows in it.
    means_ : ndarray of shape (n_nodes, n_features)
        The mean of those rows.
    radii_ : ndarray of shape (n_nodes,)
        Their maximum distance from that mean.
    radius_by_level_ : ndarray of shape (n_levels,)
        The mean, over the training rows, of the radius of a row's node at each level. Below
        its leaf, a row keeps the leaf's radius.
    """

    leaf_size: int = 40
    _: KW_ONLY
    rule: str = "max"
    random_state: RandomStateLike = None
    n_jobs: int | None = -1
    verbose: bool = False

    def _get_split_rule(self) -> int:
        return _RANDOM_RULES[check_choice("rule", self.rule, _RANDOM_RULES)]

    def _draw_seed(self) -> int:
        return draw_seed(self.random_state)


@define_estimator
class KDTree(_PartitionTree):
    r"""A kd-tree, with the methods and attributes of `RPTree`.

    For the column j of greatest mean absolute deviation, a row x of the node S goes left if

    .. math:: x_j \le \operatorname{median}_{z \in S}(z_j)

    Rows that tie stay on one side: the right, if the median is also the maximum.

    Parameters
    ----------
    leaf_size, n_jobs, verbose
        As for `RPTree`.
    """

    leaf_size: int = 40
    _: KW_ONLY
    n_jobs: int | None = -1
    verbose: bool = False

    def _get_split_rule(self) -> int:
        return COORDINATE

    def _draw_seed(self) -> int:
        return 0  # The split rule is deterministic.
