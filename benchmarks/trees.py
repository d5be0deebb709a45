"""Decay of node radii in RP-trees and kd-trees, and their speed compared with scikit-learn."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from sklearn import neighbors

import lowdim
from benchmarks.datasets import load_dataset
from benchmarks.timing import RUN_COUNT, Row, format_number, time_call

TREES: dict[str, Callable[..., Any]] = {
    "RP, max": partial(lowdim.RPTree, rule="max"),
    "RP, mean": partial(lowdim.RPTree, rule="mean"),
    "kd": lowdim.KDTree,
}


def sample_axes(column_count: int, row_count: int = 32_768) -> Any:
    """Return points drawn uniformly from the coordinate axes, between -1 and 1."""
    offsets = np.random.default_rng(0).uniform(-1, 1, (row_count, 1))
    return (np.eye(column_count)[np.arange(row_count) % column_count] * offsets).astype(np.float32)


def sample_square(column_count: int, row_count: int = 32_768) -> Any:
    """Return points drawn uniformly from a randomly rotated square."""
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, (row_count, 2))
    return points @ np.linalg.qr(rng.normal(size=(column_count, 2)))[0].T


def compute_halving_depth(tree: Any) -> float:
    """Return the mean depth at which a row's node first has at most half the root's radius."""
    nodes, total_depth = np.array([0]), 0
    while len(nodes := nodes[tree.radii_[nodes] > tree.radii_[0] / 2]):
        total_depth += tree.n_node_samples_[nodes].sum()
        nodes = np.concatenate([tree.children_left_[nodes], tree.children_left_[nodes] + 1])
    return total_depth / tree.n_node_samples_[0]


def measure_halving_depths() -> Iterator[Row]:
    datasets = [
        (name, sample(column_count))
        for name, sample in [("axes", sample_axes), ("square", sample_square)]
        for column_count in (16, 64, 256)
    ]
    for name, X in [*datasets, ("`mnist`", load_dataset("mnist")[0])]:
        row = {"Data": name, "D": str(X.shape[1])}
        for method, make_tree in TREES.items():
            seeds = (
                [{}] if method == "kd" else [{"random_state": seed} for seed in range(RUN_COUNT)]
            )
            depths = [
                compute_halving_depth(make_tree(leaf_size=1, **seed).fit(X)) for seed in seeds
            ]
            row[method] = f"{np.mean(depths):.1f}"
        yield row


def compare_tree_speed() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    builders = {"scikit-learn": neighbors.KDTree} | {
        method: make_tree().fit for method, make_tree in TREES.items()
    }
    for name, X, query_count in [
        ("Gaussian", rng.normal(size=(1_100_000, 3)), 100_000),
        ("Gaussian", rng.normal(size=(102_000, 8)), 2000),
        ("square", sample_square(64, 110_000), 10_000),
        ("`mnist`", load_dataset("mnist")[0][:20_050], 50),
    ]:
        rows, queries = X[:-query_count], X[-query_count:]
        row = {"Data": f"{name}, {len(rows):,} x {X.shape[1]}", "Queries": f"{query_count:,}"}
        for method, fit in builders.items():
            fit(rows[:100]).query(queries[:10], 15)
            builds = [time_call(fit, rows) for _ in range(RUN_COUNT)]
            search = builds[-1][1].query
            searches = [
                time_call(lambda Q, search=search: search(Q, 15), queries) for _ in range(RUN_COUNT)
            ]
            row[method] = " / ".join(
                format_number(median(seconds for seconds, _ in runs)) for runs in (builds, searches)
            )
        yield row


TABLES = {"trees": measure_halving_depths, "trees-speed": compare_tree_speed}
