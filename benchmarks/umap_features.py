"""UMAP's variants compared with umap-learn, and `lowdim.singlecell` compared with scanpy."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.spatial import KDTree

import lowdim
from benchmarks import peer_functions
from benchmarks.datasets import load_dataset
from benchmarks.peer_worker import PeerMethod, RemoteObject, call_in_worker
from benchmarks.score import compute_embedding_scores
from benchmarks.timing import Row, compare_methods

_make_peer = partial(peer_functions.make_fast_umap, "rinnd")


def _make_methods(y: Any = None, **params: Any) -> tuple[Any, dict[str, Any]]:
    fit = partial(peer_functions.fit_embedding, y=y)
    peers = {"umap-fast": PeerMethod(fit, partial(_make_peer, **params))}
    return partial(fit, partial(lowdim.UMAP, **params)), peers


def compare_supervised() -> Iterator[Row]:
    X, y, _ = load_dataset("fashion")
    methods = _make_methods(y)
    return compare_methods(
        "`fashion`, supervised", X, *methods, partial(compute_embedding_scores, X, y=y)
    )


def compare_densmap() -> Iterator[Row]:
    X, y, _ = load_dataset("fashion")
    input_log_radii = np.log(lowdim.nearest_neighbors(X).distances[:, 1:].mean(axis=1))

    def compute_scores(Z: Any) -> dict[str, float]:
        embedding_log_radii = np.log(KDTree(Z).query(Z, 15)[0][:, 1:].mean(axis=1))
        return compute_embedding_scores(X, Z, y) | {
            "other": np.corrcoef(input_log_radii, embedding_log_radii)[0, 1]
        }

    methods = _make_methods(densmap=True)
    return compare_methods("`fashion`, densMAP", X, *methods, compute_scores, run_count=1)


def compare_inverse_transform() -> Iterator[Row]:
    X_train, X_test = np.split(load_dataset("fashion")[0][:11_000], [10_000])
    model = lowdim.UMAP().fit(X_train)
    run_lowdim = partial(peer_functions.invert_embedding, model, model.transform(X_test))
    peer_model = RemoteObject(peer_functions.fit_model, _make_peer, X_train)
    peer_embedding = call_in_worker(peer_functions.transform_batch, peer_model, X_test)[1]
    run_peer = PeerMethod(peer_functions.invert_embedding, peer_model, peer_embedding)

    def compute_scores(rows: Any) -> dict[str, float]:
        return {"other": 1 - ((rows - X_test) ** 2).mean() / X_test.var(axis=0).mean()}

    return compare_methods(
        "10,000 rows of `fashion`, inverse of 1,000 points",
        X_test,
        run_lowdim,
        {"umap-fast": run_peer},
        compute_scores,
        run_count=1,
        warmup_row_count=10,
    )


def compare_aligned() -> Iterator[Row]:
    X, y, _ = load_dataset("mnist")
    slices, fit = peer_functions.list_overlapping_slices(5700), peer_functions.fit_aligned_slices

    def compute_scores(embeddings: Any) -> dict[str, float]:
        scores = [
            compute_embedding_scores(X[rows], Z, y[rows])
            for rows, Z in zip(slices, embeddings, strict=True)
        ]
        displacements = [
            np.linalg.norm(a[300:] - b[:-300], axis=1).mean() / a.std(axis=0).mean()
            for a, b in pairwise(embeddings)
        ]
        return {key: np.mean([s[key] for s in scores]) for key in scores[0]} | {
            "other": np.mean(displacements)
        }

    peers = {"umap-learn": PeerMethod(fit, peer_functions.make_aligned_umap)}
    return compare_methods(
        "`mnist`, ten aligned slices of 3,000",
        X[:5700],
        partial(fit, lowdim.AlignedUMAP),
        peers,
        compute_scores,
        run_count=1,
        warmup_row_count=950,
    )


def compare_single_cell() -> Iterator[Row]:
    import anndata
    import scanpy

    X, y, _ = load_dataset("pbmc")

    def run_pipeline(neighbors: Any, umap: Any, rows: Any) -> Any:
        adata = anndata.AnnData(rows)
        neighbors(adata)
        umap(adata)
        return adata.obsm["X_umap"]

    run_lowdim = partial(run_pipeline, lowdim.singlecell.neighbors, lowdim.singlecell.umap)
    peers = {"scanpy": partial(run_pipeline, scanpy.pp.neighbors, scanpy.tl.umap)}
    return compare_methods(
        "`pbmc`, neighbors and UMAP",
        X,
        run_lowdim,
        peers,
        partial(compute_embedding_scores, X, y=y),
    )


def compare_umap_variants() -> Iterator[Row]:
    for compare_variant in (
        compare_supervised,
        compare_densmap,
        compare_inverse_transform,
        compare_aligned,
        compare_single_cell,
    ):
        yield from compare_variant()


TABLES = {"umap-features": compare_umap_variants}
