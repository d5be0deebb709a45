"""The GPU's implementation of the `Backend` protocol."""

from lowdim.cuda.graph import (
    compute_conditional_probabilities,
    compute_local_memberships,
    expand_duplicate_nodes,
    symmetrize_graph,
)
from lowdim.cuda.linear import (
    CenteredMatrix,
    compute_power_sums,
    multiply_dense,
    prepare_for_passes,
)
from lowdim.cuda.sampled import run_optimizer, supports_objective
from lowdim.cuda.search import build_index, create_searcher, estimate_search_memory
from lowdim.cuda.tsne import TsneOptimizer

__all__ = [
    "CenteredMatrix",
    "TsneOptimizer",
    "build_index",
    "compute_conditional_probabilities",
    "compute_local_memberships",
    "compute_power_sums",
    "create_searcher",
    "estimate_search_memory",
    "expand_duplicate_nodes",
    "multiply_dense",
    "prepare_for_passes",
    "run_optimizer",
    "supports_objective",
    "symmetrize_graph",
]
