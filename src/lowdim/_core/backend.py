"""The `Backend` protocol, which the CPU and the GPU implement, and the choice between them.

A backend is a module: `lowdim._cpu_backend` or `lowdim.cuda.backend`. mypy checks both against the
protocol. The CPU's function of each name has the full documentation.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csr_matrix

from lowdim import _cpu_backend
from lowdim._core.arrays import Array, Doubles, Floats, Ints, Matrix
from lowdim._core.progress import report_progress, track_stage

if TYPE_CHECKING:
    from lowdim.layout.objective import Objective
    from lowdim.layout.tsne.optimizer import TsneOptions
    from lowdim.neighbors.dataset import IndexedDataset
    from lowdim.neighbors.index import Index, RecallTarget
    from lowdim.neighbors.searcher import Searcher, SearchOptions


class CenteredOperator(Protocol):
    """Products with a centered matrix that is never formed."""

    X: Matrix
    row_count: int
    column_count: int
    is_transposed: bool

    @property
    def exact_scatter(self) -> Doubles | None: ...
    def multiply(self, right: Array, /) -> Array: ...
    def multiply_scatter(self, right: Doubles, /) -> Doubles: ...
    def compute_scatter(self, basis: Doubles | None = None, /) -> Doubles: ...


class TsneStepper(Protocol):
    """The state of t-SNE's gradient descent."""

    def start_stage(self, min_weight: float, /) -> None: ...
    def compute_forces(self, precise: bool = False, /) -> float: ...
    def run_steps(
        self, count: int, exaggeration: float, rate: float, momentum: float, /
    ) -> float: ...
    def get_embedding(self) -> Floats: ...
    def compute_edge_sums(self) -> tuple[float, float]: ...


class Backend(Protocol):
    """The stages that dominate a fit. They take and return host arrays."""

    # Linear algebra.
    def prepare_for_passes(self, X: Matrix, /) -> Matrix: ...
    def compute_power_sums(self, X: Array, origin: Doubles, scale: float, /) -> Doubles: ...
    def multiply_dense(
        self,
        X: Matrix,
        right: Array,
        center: Doubles | None = None,
        is_center_small: bool = False,
        offset: Array | None = None,
    ) -> Array: ...
    @property
    def CenteredMatrix(
        self,
    ) -> Callable[[Matrix, Doubles, float, DTypeLike, bool], CenteredOperator]: ...

    # Neighbor search.
    def estimate_search_memory(
        self, X: Matrix, options: SearchOptions, copy: bool, /
    ) -> tuple[int, int]: ...
    def create_searcher(
        self,
        X: Matrix,
        options: SearchOptions,
        copy: bool,
        column_names: Array | None,
        working_bytes: int,
        /,
    ) -> Searcher: ...
    def build_index(
        self, dataset: IndexedDataset, k: int, target: RecallTarget, rng: np.random.Generator, /
    ) -> Index: ...

    # Edge weights.
    def compute_local_memberships(
        self, distances: Doubles, local_connectivity: float = 1.0, /
    ) -> tuple[Floats, Doubles, Doubles]: ...
    def compute_conditional_probabilities(
        self, distances: Doubles, perplexity: float, /
    ) -> Floats: ...
    def symmetrize_graph(
        self, indices: Ints, weights: Floats, sum_coefficient: float, product_coefficient: float, /
    ) -> csr_matrix: ...
    def expand_duplicate_nodes(
        self, graph: csr_matrix, node_rows: Ints, representatives: Ints, /
    ) -> csr_matrix: ...

    # Optimization.
    def supports_objective(self, objective: Objective, /) -> bool: ...
    def run_optimizer(
        self,
        objective: Objective,
        initial_points: Array,
        seed: int,
        snapshot_steps: Sequence[int],
        report: Callable[[int], object],
        /,
    ) -> list[Floats]: ...
    @property
    def TsneOptimizer(self) -> Callable[[csr_matrix, Array, TsneOptions], TsneStepper]: ...


CPU_BACKEND: Backend = _cpu_backend
_active_backend: ContextVar[Backend] = ContextVar("active_backend", default=CPU_BACKEND)


def get_backend() -> Backend:
    """Return the active backend. In a worker of `run_parallel_blocks` it is always the CPU's."""
    return _active_backend.get()


def is_cpu_active() -> bool:
    """Return whether the active backend is the CPU's."""
    return get_backend() is CPU_BACKEND


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Make `backend` the active one inside the block."""
    token = _active_backend.set(backend)
    try:
        yield
    finally:
        _active_backend.reset(token)


@contextmanager
def fall_back_to_cpu(stage_name: str, is_required: bool = True) -> Iterator[None]:
    """Run a stage that the GPU does not implement on the CPU, and label its progress bar."""
    if not is_required or is_cpu_active():
        yield
        return
    report_progress(1)
    with use_backend(CPU_BACKEND), track_stage(f"{stage_name}, on the CPU"):
        yield
