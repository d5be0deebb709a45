"""The CPU's particle mesh for t-SNE's repulsion."""

import numpy as np
import pytest

from lowdim.layout.tsne.particle_mesh import ParticleMesh


@pytest.mark.parametrize("seed", range(3))
def test_a_tight_cluster_exerts_no_force_on_itself(seed):
    """Such a force aligns small clusters with the mesh. Two distant points set its spacing."""
    rng = np.random.default_rng(seed)
    cluster = rng.uniform(-1, 1, 2) + rng.normal(0, 0.01, (50, 2))
    points = np.vstack([cluster, [[-40, -40], [40, 40]]]).astype(np.float32)
    mesh, forces = ParticleMesh(2), np.empty_like(points)
    mesh.resize(points)
    mesh.compute_repulsion(points, forces)
    assert np.abs(forces[:50].mean(axis=0)).max() < 1e-3
