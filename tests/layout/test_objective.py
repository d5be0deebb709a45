"""An objective that is defined outside lowdim: the example to follow for a new method."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

from lowdim._core.backend import use_backend
from lowdim._core.kernels import inline_in_kernel
from lowdim.layout.objective import Attraction, Objective, Repulsion, Schedule
from lowdim.layout.sampled.optimizer import minimize_objective
from lowdim.layout.sampled.output_spaces import HyperbolicSpace
from lowdim.layout.sampled.terms import SpringTerm


@inline_in_kernel
def compute_spring_force(squared, stiffness):
    return -stiffness + 0 * squared


@inline_in_kernel
def compute_coulomb_force(squared, softening):
    return 1 / (squared + softening)


def build_spring_electrical_objective(graph, schedule):
    """A force-directed graph layout: edges are springs, and all rows repel each other."""
    return Objective(
        attractions=(Attraction(graph, compute_spring_force, parameter=1.0),),
        repulsion=Repulsion(compute_coulomb_force, sample_count=40, parameter=0.01),
        schedule=schedule,
    )


def make_random_problem():
    rng = np.random.default_rng(0)
    graphs = [sparse.random(40, 40, 0.3, "csr", np.float32, rng) for _ in range(2)]
    return rng.normal(size=(40, 2)).astype(np.float32), graphs


def assert_step_follows(moved_points, points, factors):
    """Check a step of length 1 against the forces of a dense matrix of pair `factors`."""
    force = factors.sum(axis=1)[:, None] * points - factors @ points
    expected = force / np.linalg.norm(force, axis=1, keepdims=True)
    assert np.quantile(np.abs(moved_points - points - expected).max(axis=1), 0.9) < 0.02


def test_toy_objective_draws_a_cycle_as_a_circle():
    cycle = sparse.diags([1.0] * 4, [-31, -1, 1, 31], (32, 32), "csr")
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    noise = np.random.default_rng(0).normal(0, 0.3, (32, 2))
    ellipse = np.column_stack([5 * np.cos(angles), np.sin(angles)]) + noise
    objective = build_spring_electrical_objective(cycle, Schedule(1000, 0.3))
    first, points = minimize_objective(objective, ellipse, seed=0, snapshot_steps=[0])
    assert_array_equal(first, ellipse.astype(np.float32))
    # The springs' force is r (2 - 2 cos(2 pi / n)), and the mean repulsion is 1 / 2r.
    expected_radius = (4 - 4 * np.cos(2 * np.pi / 32)) ** -0.5
    radii = np.linalg.norm(points - points.mean(axis=0), axis=1)
    assert_allclose(radii, expected_radius, rtol=0.1)


def test_step_sums_several_attractions_and_weighted_repulsion():
    points, graphs = make_random_problem()

    def compute_row_weights(points):
        return 1 + np.abs(points[:, 0])

    objective = Objective(
        (
            Attraction(graphs[0], compute_spring_force, 0.5, weight=np.array([0.3])),
            Attraction(graphs[1], compute_coulomb_force, 2.0, weight=-1.5),
        ),
        Repulsion(compute_coulomb_force, 100_000, 0.5, 3, compute_row_weights=compute_row_weights),
        Schedule(1, 1.0),
    )
    squared = cdist(points, points, "sqeuclidean")
    factors = -0.15 * graphs[0].toarray() - 1.5 * graphs[1].toarray() / (squared + 2)
    factors += 3 * compute_row_weights(points)[:, None] / 40 / (squared + 0.5)
    assert_step_follows(minimize_objective(objective, points, 0)[0], points, factors)


def test_edited_formula_outside_lowdim_is_recompiled(tmp_path):
    """The formula is in a module, since a closure would refer to it by name in the cache key."""
    script = """
import numpy as np
from scipy.sparse import csr_matrix
from formulas import compute_force
from lowdim.layout.objective import Attraction, Objective, Repulsion, Schedule
from lowdim.layout.sampled.optimizer import minimize_objective
attraction = Attraction(csr_matrix(1 - np.eye(2)), compute_force)
objective = Objective((attraction,), Repulsion(compute_force, 1, weight=0), Schedule(1, 1.0))
print(round(minimize_objective(objective, np.array([[0.0, 0], [9, 0]]), 0)[0][0, 0]))
"""
    for sign in (-1, 1):
        (tmp_path / "formulas.py").write_text(
            "from lowdim._core.kernels import inline_in_kernel\n"
            f"@inline_in_kernel\ndef compute_force(squared, _):\n    return {sign} * squared\n"
        )
        command = [sys.executable, "-c", script]
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        assert int(subprocess.check_output(command, env=environment)) == -sign


@pytest.fixture
def cuda_backend(monkeypatch):
    pytest.importorskip("cupy", reason="CuPy has no build for this platform")
    import cuda_compiler
    import cuda_simulator

    from lowdim.cuda import backend

    if not shutil.which(cuda_compiler.COMPILER):
        pytest.skip("No C++ compiler")
    cuda_simulator.install(monkeypatch)
    return backend


def test_gpu_compiles_the_objectives_own_formulas(cuda_backend):
    points, (graph, _) = make_random_problem()
    objective = Objective(
        (Attraction(graph, compute_spring_force, 0.5, weight=0.3),),
        Repulsion(compute_coulomb_force, 100_000, 0.5, weight=3),
        Schedule(1, 1.0),
    )
    factors = -0.15 * graph.toarray() + 3 / 40 / (cdist(points, points, "sqeuclidean") + 0.5)
    assert_step_follows(
        cuda_backend.run_optimizer(objective, points, 0, (), int)[0], points, factors
    )


def test_objectives_that_the_gpu_does_not_support_run_on_the_cpu(cuda_backend):
    points, (graph, _) = make_random_problem()
    supported = build_spring_electrical_objective(graph, Schedule(5, 1.0))
    weighted_repulsion = replace(supported.repulsion, compute_row_weights=lambda y: y[:, 0] ** 2)
    assert cuda_backend.supports_objective(supported)
    for objective in (
        replace(supported, attractions=supported.attractions * 2),
        replace(supported, extra_term=SpringTerm(points, np.ones(40))),
        replace(supported, output_space=HyperbolicSpace(1.0)),
        replace(supported, repulsion=weighted_repulsion),
    ):
        assert not cuda_backend.supports_objective(objective)
        with pytest.raises(NotImplementedError, match="one attraction in Euclidean space"):
            cuda_backend.run_optimizer(objective, points, 0, (), int)
    with use_backend(cuda_backend):
        actual = minimize_objective(objective, points, 0)
    assert_array_equal(actual, minimize_objective(objective, points, 0))
