"""The phases of UMAP's optimization (McInnes, Healy and Melville 2018, section 3.2).

umap-learn has one phase. Here a warm-up phase at a small scale and under weak repulsion lets the
parts of a class pass through other classes and merge. The embedding is then expanded for the main
phase, under the full repulsion. densMAP adds a third phase with its density term.

Radii and lengths are in the kernel's coordinates, where q is 1/2 at distance 1.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Floats
from lowdim._core.progress import report_progress
from lowdim.layout.densmap import DensityOptions, DensityTerm
from lowdim.layout.initialization.methods import fit_to_radius, measure_radius
from lowdim.layout.initialization.unrolling import Initialization
from lowdim.layout.objective import Objective, Schedule
from lowdim.layout.sampled.optimizer import minimize_objective
from lowdim.layout.sampled.terms import SpringTerm
from lowdim.layout.umap.objective import LayoutOptions

type Springs = tuple[Floats, Doubles]
"""Each point's anchor, and the stiffness of its spring."""

type _RepulsionRange = tuple[float, float]
"""The multiples of the repulsion's weight in a phase's first and last step."""

_FULL_REPULSION = (1.0, 1.0)
# A longer warm-up merges more split classes, but takes steps from the main phase. Its steps stay
# long relative to its radius, and have more momentum, so that groups cross the embedding.
_WARMUP_SCHEDULE = Schedule(step_count=50, learning_rate=1.4, decay_power=0.3, beta1=0.7)
_WARMUP_RADIUS, _WARMUP_REPULSION = 6.5, (0.02, 0.45)
_WARMUP_SAMPLE_DIVISOR = 5  # Weak repulsion tolerates a noisier estimate, which is cheaper.
# The main phase starts at about its final radius, so that no steps are spent on expanding. Long
# steps let points pass each other, and the fast decay leaves many short ones for the detail.
_MAIN_RADIUS, _MAIN_LEARNING_RATE, _MAIN_DECAY_POWER = 17.0, 2.0, 1.7
# With fewer rows, the learning rate and a line's radius shrink with the root of the row count,
# since long steps tear a small embedding.
_FULL_SCALE_ROWS = 4000
# A one-dimensional embedding needs length for its points, and steps would be slow to stretch it.
# With a longer mean edge than the second constant, it breaks into false clusters.
_MAX_LINE_RADIUS, _MAX_LINE_EDGE_LENGTH = 140.0, 4.0
_EDGE_SAMPLE_ROWS = 2048  # Enough for a mean edge length, at a negligible cost.
# A low-dimensional graph without clusters fills the radius from this many rows on. One with fewer
# would break into false clusters, so its radius shrinks with the root of its row count.
_CONTINUUM_ROWS = 15_000
# An unrolled manifold skips the warm-up. It starts with edges of this mean length, since shorter
# ones buckle it and longer ones tear it, and its repulsion rises slowly for the same reason.
# Regions that start farther apart than the second length do not merge.
_MANIFOLD_EDGE_LENGTH, _MAX_LINK_LENGTH, _MANIFOLD_REPULSION = 0.27, 1.2, (0.12, 1.0)
_MANIFOLD_LINE_SCALE = 0.2  # In one dimension a manifold cannot buckle, and tears sooner.
# A large low-dimensional graph skips it too: the warm-up contracts it into filaments, whose few
# edges cannot close the gaps afterward. More repulsion keeps the filaments wide enough to touch,
# but preserves fewer neighbors. Chosen on `shuttle`, and checked on a tree and a planar comb.
_LOCAL_RADIUS, _LOCAL_REPULSION = 19.0, (1.6, 5.0)
# These phases start from a finished embedding. Higher rates adapt it more, and preserve it less.
_RESUME_LEARNING_RATE, _REFINE_LEARNING_RATE, _DENSITY_LEARNING_RATE = 1.0, 0.4, 1.0
_LATE_DECAY_POWER = 1.3
_DENSITY_EPOCHS = 200  # Added to the default, as in umap-learn.
_INIT_NOISE_STD = 0.01  # Separates coincident points, and is far below the distance between rows.


def get_default_epochs(row_count: int) -> int:
    """Return 500 steps up to 7,000 rows, falling smoothly to 200 from 17,500 on."""
    return int(np.clip(3.5e6 / row_count, 200, 500))


def _compute_line_radius(points: Floats, graph: csr_matrix) -> float:
    """Return the radius to which a one-dimensional embedding can be expanded after the warm-up."""
    rows = np.arange(0, len(points), 1 + len(points) // _EDGE_SAMPLE_ROWS)
    edges, line = graph[rows].tocoo(), fit_to_radius(points, 1.0)[:, 0]
    total_length = (edges.data * np.abs(line[rows[edges.row]] - line[edges.col])).sum()
    radius = _MAX_LINE_EDGE_LENGTH * float(edges.data.sum()) / max(float(total_length), 1e-30)
    return min(radius, _MAX_LINE_RADIUS * min(1, math.sqrt(len(points) / _FULL_SCALE_ROWS)))


class Layout:
    """Optimizes the embedding of a symmetric graph, in the internal coordinates of `output_space`.

    `snapshots` collects the points after each of the ascending `snapshot_steps`.
    """

    def __init__(
        self,
        graph: csr_matrix,
        options: LayoutOptions,
        rng: np.random.Generator,
        snapshot_steps: Sequence[int] = (),
    ) -> None:
        self.output_space = options.make_output_space()
        self.snapshots: list[Floats] = []
        self._graph, self._options, self._rng = graph, options, rng
        self._snapshot_steps, self._seed = snapshot_steps, int(rng.integers(2**62))
        default_epochs, self._completed_steps = get_default_epochs(graph.shape[0]), 0
        self._epochs = default_epochs if options.n_epochs is None else options.n_epochs

    def run(
        self,
        initialization: Initialization,
        density: tuple[DensityOptions, Doubles] | None = None,
        springs: Springs | None = None,
        *,
        resumed: bool = False,
    ) -> Floats:
        """Run all phases. Unless `resumed`, the origin and scale of `initialization` are ignored.

        `density` holds densMAP's options and the log radius of each row in the input.
        """
        if density is not None and self._options.n_epochs is None:
            self._epochs += _DENSITY_EPOCHS
        density_steps = 0 if density is None else round(density[0].step_fraction * self._epochs)
        main_stop = self._epochs - density_steps
        if resumed:
            points, repulsion = np.asarray(initialization.points, np.float32), _FULL_REPULSION
            learning_rate = _RESUME_LEARNING_RATE
        else:
            points, repulsion = self._prepare_main_phase(initialization, main_stop)
            scale = float(np.clip(math.sqrt(len(points) / _FULL_SCALE_ROWS), 0.5, 1))
            learning_rate = _MAIN_LEARNING_RATE * scale
        schedule = Schedule(main_stop - self._completed_steps, learning_rate, _MAIN_DECAY_POWER)
        points = self._run_phase(self._build_objective(schedule, repulsion, springs), points)
        if density is not None:
            points = self._run_density_phase(points, density_steps, *density)
        self.snapshots += [points] * (len(self._snapshot_steps) - len(self.snapshots))
        return points

    def refine(self, points: Floats, springs: Springs) -> Floats:
        """Adapt the `points` of a finished embedding to `springs`."""
        schedule = Schedule(self._epochs // 3, _REFINE_LEARNING_RATE, _LATE_DECAY_POWER)
        return self._run_phase(self._build_objective(schedule, springs=springs), points)

    def _prepare_main_phase(
        self, initialization: Initialization, max_steps: int
    ) -> tuple[Floats, _RepulsionRange]:
        """Return the main phase's initial points and its repulsion, after any warm-up."""
        points, component_count = initialization.points, self._options.n_components
        may_skip_warmup = self._options.output_metric in ("euclidean", "l2") and self._epochs > 0
        if may_skip_warmup and initialization.edge_length:
            scale = min(
                _MANIFOLD_EDGE_LENGTH / initialization.edge_length,
                _MAX_LINK_LENGTH / initialization.link_length,
            )
            scale *= _MANIFOLD_LINE_SCALE if component_count == 1 else 1
            return self._normalize(points, scale * measure_radius(points)), _MANIFOLD_REPULSION
        if may_skip_warmup and initialization.is_local and component_count == 2:
            return self._normalize(points, _LOCAL_RADIUS), _LOCAL_REPULSION
        return self._run_warmup_phase(initialization, max_steps // 4), _FULL_REPULSION

    def _normalize(self, initial_embedding: Array, radius: float) -> Floats:
        points = self.output_space.normalize_initialization(initial_embedding, radius)
        points += _INIT_NOISE_STD * self._rng.standard_normal(points.shape, np.float32)
        return points

    def _run_warmup_phase(self, initialization: Initialization, max_steps: int) -> Floats:
        """Return the points after the warm-up, expanded to the main phase's radius."""
        row_count, component_count = initialization.points.shape
        radius = _MAIN_RADIUS * math.sqrt(2 / np.clip(component_count, 2, 8))
        if self._epochs == 0:
            return self.output_space.normalize_initialization(initialization.points, radius)
        step_count = min(_WARMUP_SCHEDULE.step_count, max_steps)
        schedule = replace(_WARMUP_SCHEDULE, step_count=step_count)
        objective = self._build_objective(schedule, _WARMUP_REPULSION)
        sample_count = max(1, objective.repulsion.sample_count // _WARMUP_SAMPLE_DIVISOR)
        repulsion = replace(objective.repulsion, sample_count=sample_count)
        points = self._normalize(initialization.points, _WARMUP_RADIUS)
        points = self._run_phase(replace(objective, repulsion=repulsion), points)
        if initialization.is_continuum:
            radius *= np.clip(math.sqrt(row_count / _CONTINUUM_ROWS), 0.45, 1)
        if component_count == 1:
            radius = max(radius, _compute_line_radius(points, self._graph))
        return self.output_space.rescale_embedding(points, radius)

    def _run_density_phase(
        self, points: Floats, step_count: int, options: DensityOptions, log_radii: Doubles
    ) -> Floats:
        objective = self._build_objective(
            Schedule(step_count, _DENSITY_LEARNING_RATE, _LATE_DECAY_POWER)
        )
        # The density term needs each edge exactly once.
        attraction = replace(objective.attractions[0], use_minibatches=False)
        term = DensityTerm(log_radii, self._options.b, options)
        objective = replace(objective, attractions=(attraction,), extra_term=term)
        return self._run_phase(objective, points)

    def _build_objective(
        self,
        schedule: Schedule,
        repulsion_range: _RepulsionRange = _FULL_REPULSION,
        springs: Springs | None = None,
    ) -> Objective:
        objective = self._options.build_objective(self._graph, schedule)
        weights = objective.repulsion.weight * np.geomspace(*repulsion_range, schedule.step_count)
        return replace(
            objective,
            repulsion=replace(objective.repulsion, weight=weights),
            extra_term=None if springs is None else SpringTerm(*springs),
        )

    def _run_phase(self, objective: Objective, points: Floats) -> Floats:
        start = self._completed_steps
        self._completed_steps = stop = start + objective.schedule.step_count
        *snapshots, points = minimize_objective(
            objective,
            points,
            self._seed + start,
            snapshot_steps=[step - start for step in self._snapshot_steps if start <= step < stop],
            report=lambda step: report_progress((start + step) / self._epochs),
        )
        self.snapshots += snapshots
        return points
