"""UMAP's stages as functions, with umap-learn's names and signatures."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Floats, MatrixLike
from lowdim._core.backend import get_backend
from lowdim._core.estimator import MetricLike, RandomStateLike
from lowdim._core.neighbor_lists import NeighborLists
from lowdim._core.progress import show_progress
from lowdim._core.rng import draw_seed
from lowdim._core.validation import check_integer, check_number
from lowdim.graph.conversion import build_edge_lengths, check_graph, convert_knn_to_csr
from lowdim.graph.fuzzy import compute_fuzzy_union
from lowdim.manifold.pipeline import Nodes, embed_graph
from lowdim.manifold.umap.estimator import UMAP
from lowdim.manifold.umap.graph import UmapGraph, check_precomputed_knn, compute_density_radii
from lowdim.manifold.umap.method import create_umap_method
from lowdim.search.neighbors import nearest_neighbors

_DENSMAP_PARAMETERS = {
    "lambda": "dens_lambda",
    "frac": "dens_frac",
    "var_shift": "dens_var_shift",
    "n_neighbors": "n_neighbors",
}


def _count_rows(X: MatrixLike) -> int:
    shape = getattr(X, "shape", None)  # A sparse or backed matrix is not converted.
    return len(np.asarray(X)) if shape is None else shape[0]


def fuzzy_simplicial_set(
    X: MatrixLike,
    n_neighbors: int,
    random_state: RandomStateLike,
    metric: MetricLike | None,
    metric_kwds: dict[str, Any] | None = None,
    knn_indices: ArrayLike | None = None,
    knn_dists: ArrayLike | None = None,
    angular: bool = False,
    set_op_mix_ratio: float = 1.0,
    local_connectivity: float = 1.0,
    apply_set_operations: bool = True,
    verbose: bool = False,
    return_dists: bool | None = None,
) -> tuple[Any, ...]:
    """Return UMAP's graph and each row's sigma and rho; with `return_dists`, also the distances.

    Given `knn_indices` and `knn_dists`, only the row count of `X` is read. Without
    `apply_set_operations` the graph is directed. `angular` is ignored.
    """
    k = check_integer("n_neighbors", n_neighbors, 2)
    if knn_indices is None or knn_dists is None:
        result = nearest_neighbors(
            X,
            k,
            metric=metric or "euclidean",
            metric_kwds=metric_kwds,
            random_state=random_state,
            verbose=verbose,
        )
        neighbors = NeighborLists(result.indices[:, 1:].copy(), result.distances[:, 1:])
    else:
        row_count = _count_rows(X)
        neighbors = check_precomputed_knn(knn_indices, knn_dists, row_count, k, "knn_indices")
    local_connectivity = check_number("local_connectivity", local_connectivity)
    memberships, sigmas, rhos = get_backend().compute_local_memberships(
        neighbors.distances, local_connectivity
    )
    if apply_set_operations:
        set_op_mix_ratio = check_number("set_op_mix_ratio", set_op_mix_ratio, 0, 1)
        graph = compute_fuzzy_union(neighbors.indices, memberships, set_op_mix_ratio)
    else:
        graph = convert_knn_to_csr(neighbors.indices, memberships, len(memberships))
    graph.sort_indices()
    if return_dists is None:
        return graph, sigmas, rhos
    return graph, sigmas, rhos, build_edge_lengths(*neighbors) if return_dists else None


def simplicial_set_embedding(
    data: MatrixLike | None,
    graph: MatrixLike,
    n_components: int,
    initial_alpha: float,
    a: float,
    b: float,
    gamma: float,
    negative_sample_rate: int,
    n_epochs: int | list[int] | None,
    init: str | ArrayLike,
    random_state: RandomStateLike,
    metric: MetricLike | None = None,
    metric_kwds: dict[str, Any] | None = None,
    densmap: bool = False,
    densmap_kwds: dict[str, Any] | None = None,
    output_dens: bool = False,
    output_metric: MetricLike = "euclidean",
    output_metric_kwds: dict[str, Any] | None = None,
    euclidean_output: bool = True,
    parallel: bool = False,
    verbose: bool = False,
    tqdm_kwds: dict[str, Any] | None = None,
) -> tuple[Floats, dict[str, Any]]:
    """Embed a graph. Return the embedding, and a dict of `rad_orig`, `rad_emb`, `embedding_list`.

    The parameters are those of `UMAP`; `initial_alpha` is `learning_rate` and `gamma` is
    `repulsion_strength`. `densmap_kwds` holds `graph_dists`, and optionally `lambda`, `frac`,
    `var_shift` and `n_neighbors`. `data` is read only for `init="pca"`. `metric`, `metric_kwds`,
    `euclidean_output`, `parallel` and `tqdm_kwds` are ignored.
    """
    densmap_kwds, weights, lengths = densmap_kwds or {}, check_graph(graph), None
    if densmap or output_dens:
        if "graph_dists" not in densmap_kwds:
            raise ValueError("densmap and output_dens require densmap_kwds['graph_dists'].")
        lengths = csr_matrix(densmap_kwds["graph_dists"])
    model = UMAP(
        n_components=n_components,
        learning_rate=initial_alpha,
        a=a,
        b=b,
        repulsion_strength=gamma,
        negative_sample_rate=negative_sample_rate,
        n_epochs=n_epochs,
        init=init,
        densmap=densmap,
        output_metric=output_metric,
        output_metric_kwds=output_metric_kwds,
        **{
            name: densmap_kwds[key]
            for key, name in _DENSMAP_PARAMETERS.items()
            if key in densmap_kwds
        },
    )
    row_count, seed = weights.shape[0], draw_seed(random_state)
    method = create_umap_method(model, row_count, seed, pca_input=data)
    umap_graph = UmapGraph(Nodes.from_row_count(row_count), weights, lengths=lengths)
    with show_progress(verbose):
        embedding, snapshots = embed_graph(umap_graph, method, np.random.default_rng(seed))
    auxiliary: dict[str, Any] = {"embedding_list": snapshots} if snapshots else {}
    if output_dens:
        radii = compute_density_radii(umap_graph, embedding, method.n_neighbors)
        auxiliary["rad_orig"], auxiliary["rad_emb"] = radii
    return embedding, auxiliary
