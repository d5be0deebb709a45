"""Replacements for scanpy's `pp.neighbors` and `tl.umap`, with the same arguments and keys."""

from __future__ import annotations  # `inspect.signature` would evaluate type-only imports.

import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from lowdim._core.arrays import Matrix
from lowdim._core.optional_imports import import_extra
from lowdim._core.threads import use_threads
from lowdim._core.validation import check_choice, check_n_jobs, clamp_neighbors
from lowdim.graph.conversion import convert_knn_to_csr
from lowdim.io.tables.h5ad_store import find_pca_key
from lowdim.manifold.umap.functional import fuzzy_simplicial_set, simplicial_set_embedding
from lowdim.manifold.umap.options import check_curve
from lowdim.search.neighbors import nearest_neighbors

if TYPE_CHECKING:
    from anndata import AnnData

_GRAPH_NAMES = ("connectivities", "distances")
_INIT_NAMES = ("auto", "recursive", "spectral", "tswspectral", "random", "paga")


def _import_scanpy() -> ModuleType:
    return import_extra("scanpy", "singlecell")


def _import_accessors() -> ModuleType:
    return import_extra("anndata.acc", "singlecell")


def _check_exclusive(**is_given: bool) -> None:
    if all(is_given.values()):
        raise TypeError(f"Pass either {' or '.join(is_given)}, not both.")


def _resolve_accessor(name: str, value: Any, *slots: str) -> tuple[str, Any]:
    """Return the slot and key of an accessor or its string form. `X` is ("layers", None)."""
    acc = _import_accessors()
    match acc.A.resolve(value, vec=False, strict=False) if isinstance(value, str) else value:
        case acc.LayerAcc(k=key) if "layers" in slots:
            return "layers", key
        case acc.MultiAcc(dim="obs", k=key) if "obsm" in slots:
            return "obsm", key
        case acc.GraphAcc(dim="obs", k=key) if "obsp" in slots:
            return "obsp", key
    raise TypeError(
        f"{name}={value!r} must be an accessor into {' or '.join(slots)}, such as "
        f"A.{slots[0]}['key'] or '{slots[0]}.key'."
    )


def _read_matrix(adata: AnnData, slot: str, key: str | None) -> Matrix:
    """Return a matrix of `adata` in memory, even if it is file-backed."""
    if key is not None and key not in getattr(adata, slot):
        known_keys = [existing_key for existing_key in getattr(adata, slot) if existing_key]
        raise ValueError(f"{slot}[{key!r}] does not exist. The keys of {slot} are {known_keys}.")
    matrix = adata.X if key is None else getattr(adata, slot)[key]
    if matrix is None:
        raise ValueError("adata has no X. Choose another matrix with use='obsm.key'.")
    abc = import_extra("anndata.abc", "singlecell")
    if isinstance(matrix, abc.CSRDataset | abc.CSCDataset):
        matrix = matrix.to_memory()
    return sparse.csr_matrix(matrix) if sparse.issparse(matrix) else np.asarray(matrix)


def _resolve_seed(rng: Any, random_state: Any) -> tuple[Any, dict[str, Any]]:
    """Return the source of randomness, and the entry of `params` in `uns` that records it."""
    _check_exclusive(rng=rng is not ..., random_state=random_state is not ...)
    if rng is not ...:
        return np.random.default_rng(rng), {}
    seed = 0 if random_state is ... else random_state
    return seed, {"random_state": seed} if isinstance(seed, int | np.integer) else {}


def _copy_if_requested(adata: AnnData, copy: bool, out: Any) -> AnnData:
    if copy and out is True:
        raise ValueError("copy=True cannot be used with out=True.")
    if not copy:
        return adata
    return adata.to_memory(copy=True) if adata.isbacked else adata.copy()


def _select_representation(
    adata: AnnData, use: Any, use_rep: str | None, n_pcs: int | None
) -> tuple[Matrix, dict[str, Any]]:
    """Return the matrix that scanpy would search, and the entries of `params` that name it."""
    _check_exclusive(use=use is not None, use_rep=use_rep is not None)
    scanpy, params = _import_scanpy(), {"use_rep": use_rep, "n_pcs": n_pcs}
    if use is not None:
        slot, key = _resolve_accessor("use", use, "obsm", "layers")
        params["layer" if slot == "layers" and key else "use_rep"] = key or "X"
    elif use_rep is not None:
        is_x = use_rep == "X" and "X" not in adata.obsm
        slot, key = ("layers", None) if is_x else ("obsm", use_rep)
    elif n_pcs == 0:
        slot, key, params["use_rep"] = "layers", None, "X"  # `ingest` would read 0 components.
    elif adata.n_vars <= scanpy.settings.N_PCS:
        slot, key = "layers", None
    else:
        if find_pca_key(adata.obsm) is None:
            warnings.warn(
                f"obsm has no PCA, so scanpy's PCA of the {adata.n_vars} variables is run first. "
                "Pass use='X' to search X itself.",
                stacklevel=3,
            )
            scanpy.pp.pca(adata, n_comps=n_pcs, chunked=adata.isbacked)
        slot, key = "obsm", find_pca_key(adata.obsm)
    matrix = _read_matrix(adata, slot, key)
    if slot == "obsm" and n_pcs is not None:
        if not 0 < n_pcs <= matrix.shape[1]:
            raise ValueError(f"n_pcs={n_pcs}, but obsm[{key!r}] has {matrix.shape[1]} columns.")
        matrix = matrix[:, :n_pcs]
    return matrix, params


def _resolve_graph_keys(out: Any, key_added: str | None) -> tuple[str, dict[str, str]]:
    """Return the key of `uns`, and the key of `obsp` for each graph to be written."""
    if isinstance(out, bool):
        prefix = "" if key_added is None else f"{key_added}_"
        return key_added or "neighbors", {name: prefix + name for name in _GRAPH_NAMES}
    _check_exclusive(out=True, key_added=key_added is not None)
    if not isinstance(out, Mapping):
        key = _resolve_accessor("out", out, "obsp")[1]
        return key, {"connectivities": key, "distances": f"{key}_distances"}
    if not {"connectivities"} <= out.keys() <= set(_GRAPH_NAMES):
        raise TypeError(f"out must have 'connectivities' and may have 'distances', not {[*out]}.")
    keys = {name: _resolve_accessor("out", value, "obsp")[1] for name, value in out.items()}
    if (key := keys["connectivities"]) == keys.get("distances"):
        raise ValueError(f"out names obsp[{key!r}] for both graphs.")
    return "neighbors" if key == "connectivities" else key, keys


def neighbors(
    adata: AnnData,
    n_neighbors: int = 15,
    n_pcs: int | None = None,
    *,
    use: Any = None,
    use_rep: str | None = None,
    knn: bool = True,
    method: str = "umap",
    metric: Any = "euclidean",
    metric_kwds: Mapping[str, Any] | None = None,
    rng: Any = ...,
    random_state: Any = ...,
    out: Any = False,
    key_added: str | None = None,
    copy: bool = False,
    n_jobs: int | None = -1,
) -> Any:
    """Find each cell's neighbors, and UMAP's weights for them.

    The parameters are those of `scanpy.pp.neighbors`. `use` and `out` take accessors, such as
    `A.obsm["pca"]` or `"obsm.pca"`. Without `rng` and `random_state`, the seed is 0.

    It writes `obsp["distances"]`, `obsp["connectivities"]` and `uns["neighbors"]`, or the keys that
    `out` or `key_added` name. `out=True` returns the two graphs instead, and `copy=True` returns
    a modified copy of `adata`.
    """
    if method != "umap" or not knn:
        raise ValueError(
            f"{method=} with {knn=} is not supported. Only method='umap' with knn=True is; "
            "for other kernels, call "
            "scanpy.pp.neighbors(transformer=lowdim.NeighborsTransformer(n_neighbors), ...)."
        )
    uns_key, graph_keys = _resolve_graph_keys(out, key_added)
    seed, seed_params = _resolve_seed(rng, random_state)
    adata = _copy_if_requested(adata, copy, out)
    X, params = _select_representation(adata, use, use_rep, n_pcs)
    k = clamp_neighbors(n_neighbors, adata.n_obs, adata.n_obs)
    metric, metric_kwds = metric or "euclidean", dict(metric_kwds or {})
    with use_threads(check_n_jobs(n_jobs)):
        knn_result = nearest_neighbors(
            X, k, metric=metric, metric_kwds=metric_kwds, random_state=seed, n_jobs=n_jobs
        )
        indices, distances = knn_result.indices, knn_result.distances
        connectivities = fuzzy_simplicial_set(X, k, None, None, None, indices, distances)[0]
    distances = distances[:, 1:].astype(np.result_type(X.dtype, np.float32))
    graphs = _import_scanpy().pp.NeighborsResult(
        connectivities, convert_knn_to_csr(indices[:, 1:], distances, adata.n_obs)
    )
    if out is True:
        return graphs
    params |= seed_params | {
        "n_neighbors": k,
        "method": method,
        # An .h5ad file cannot store a function.
        "metric": metric if isinstance(metric, str) else getattr(metric, "__name__", None),
        "metric_kwds": metric_kwds or None,
    }
    for name, key in graph_keys.items():
        adata.obsp[key] = getattr(graphs, name)
    adata.uns[uns_key] = {
        **{f"{name}_key": key for name, key in graph_keys.items()},
        "params": {name: value for name, value in params.items() if value is not None},
    }
    return adata if copy else None


def _read_connectivities(adata: AnnData, use: Any, neighbors_key: str | None) -> Matrix:
    _check_exclusive(use=use is not None, neighbors_key=neighbors_key is not None)
    if use is not None:
        return _read_matrix(adata, *_resolve_accessor("use", use, "obsp"))
    if (key := neighbors_key or "neighbors") not in adata.uns:
        raise ValueError(f"uns[{key!r}] does not exist. Run lowdim.singlecell.neighbors first.")
    return _read_matrix(adata, "obsp", adata.uns[key].get("connectivities_key", "connectivities"))


def _resolve_init(adata: AnnData, init_pos: Any) -> Any:
    """Translate `init_pos` to the `init` of `UMAP`: the name of a method, or coordinates."""
    if isinstance(init_pos, str) and init_pos in adata.obsm:
        return _read_matrix(adata, "obsm", init_pos)
    is_accessor_string = isinstance(init_pos, str) and init_pos.startswith("obsm.")
    if is_accessor_string or isinstance(init_pos, _import_accessors().RefAcc):
        return _read_matrix(adata, *_resolve_accessor("init_pos", init_pos, "obsm"))
    if not isinstance(init_pos, str):
        return "auto" if init_pos is None else init_pos
    check_choice("init_pos", init_pos, (*_INIT_NAMES, *adata.obsm))
    if init_pos != "paga":
        return "auto" if init_pos == "recursive" else init_pos
    if "pos" not in (paga := adata.uns.get("paga", {})):
        raise ValueError(
            "init_pos='paga' requires running scanpy.tl.paga and scanpy.pl.paga first."
        )
    return np.asarray(paga["pos"])[adata.obs[paga["groups"]].cat.codes.to_numpy()]


def umap(
    adata: AnnData,
    *,
    min_dist: float = 0.5,
    spread: float = 1.0,
    n_components: int = 2,
    maxiter: int | None = None,
    alpha: float = 1.0,
    gamma: float = 1.0,
    negative_sample_rate: int = 5,
    init_pos: Any = "auto",
    rng: Any = ...,
    random_state: Any = ...,
    a: float | None = None,
    b: float | None = None,
    method: str = "umap",
    use: Any = None,
    neighbors_key: str | None = None,
    out: Any = False,
    key_added: str | None = None,
    copy: bool = False,
    n_jobs: int | None = -1,
) -> Any:
    """Embed the stored connectivities, from any source; `X` is never read.

    The parameters are those of `scanpy.tl.umap`. `init_pos` is "auto" (or "recursive"),
    "spectral", "tswspectral", "random", "paga", a key or accessor of `obsm`, or an array. Without
    `rng` and `random_state`, the seed is 0.

    It writes `obsm["X_umap"]` and `uns["umap"]`, or the key that `out`, `key_added` or scanpy's
    preset names. `out=True` returns the embedding instead, and `copy=True` returns a modified copy
    of `adata`.
    """
    check_choice("method", method, ("umap",))
    if not isinstance(out, bool):
        _check_exclusive(out=True, key_added=key_added is not None)
        key_added = _resolve_accessor("out", out, "obsm")[1]
    key = key_added or _import_scanpy().settings.preset.umap.key_added
    seed, seed_params = _resolve_seed(rng, random_state)
    graph, init = _read_connectivities(adata, use, neighbors_key), _resolve_init(adata, init_pos)
    a, b = check_curve(a, b, spread, min_dist)
    adata = _copy_if_requested(adata, copy, out)
    with use_threads(check_n_jobs(n_jobs)):
        settings = (n_components, alpha, a, b, gamma, negative_sample_rate, maxiter, init)
        embedding, _ = simplicial_set_embedding(None, graph, *settings, seed)
    if out is True:
        return embedding
    adata.obsm[key or "X_umap"] = embedding
    adata.uns[key or "umap"] = {"params": {"a": a, "b": b, **seed_params}}
    return adata if copy else None
