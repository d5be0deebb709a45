"""Draw a neighbor graph or image thumbnails on top of an embedding."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.patches import Rectangle
from numpy.typing import ArrayLike
from scipy import sparse

from lowdim._core.arrays import Array, Doubles, MatrixLike
from lowdim.plot.axes import get_or_create_axes, style_embedding_axes
from lowdim.plot.colors import GRAY, PALETTE
from lowdim.plot.downsampling import (
    MAX_VECTOR_ELEMENTS,
    assign_grid_cells,
    draw_markers,
    project_to_plane,
    select_visible_rows,
)
from lowdim.plot.validation import check_points


def connectivity(
    points: ArrayLike, graph: MatrixLike, *, max_edges: int = 50_000, ax: Axes | None = None
) -> Axes:
    """Draw the edges of a graph on its embedding.

    Long edges connect neighbors that the embedding separated.

    Parameters
    ----------
    points : array-like of shape (n_samples, n_components)
    graph : sparse or dense matrix of shape (n_samples, n_samples)
        Weights, such as `UMAP.graph_`. Direction is ignored, and opacity increases with weight.
    max_edges : int, default=50_000
        If the graph has more edges, a random sample of this size is drawn.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    points = check_points(points)
    weights = sparse.csr_array(graph if sparse.issparse(graph) else np.asarray(graph))
    if weights.shape != (expected_shape := (len(points), len(points))):
        raise ValueError(f"graph must have shape {expected_shape}, got {weights.shape}.")
    if max_edges < 1:
        raise ValueError(f"max_edges={max_edges} must be at least 1.")
    edges = sparse.triu(weights.maximum(weights.T), k=1, format="coo")
    edge_indices = np.flatnonzero(edges.data > 0)
    if len(edge_indices) > max_edges:
        edge_indices = np.random.default_rng(0).choice(edge_indices, max_edges, replace=False)
    ax, xy = get_or_create_axes(ax), project_to_plane(points)
    rgba = np.zeros((len(edge_indices), 4))
    if len(edge_indices):
        max_opacity = np.clip(40 / np.sqrt(len(edge_indices)), 0.25, 0.8)
        rgba[:, 3] = max_opacity * np.sqrt(
            edges.data[edge_indices] / edges.data[edge_indices].max()
        )
    segments = np.stack([xy[edges.row[edge_indices]], xy[edges.col[edge_indices]]], axis=1)
    lines = LineCollection(
        list(segments),
        colors=rgba,
        linewidths=0.5,
        rasterized=len(edge_indices) > MAX_VECTOR_ELEMENTS,
    )
    ax.add_collection(lines)
    lines.set_zorder(1)
    rows, opacity = select_visible_rows(xy)
    draw_markers(ax, xy, rows, PALETTE[0], opacity)
    return style_embedding_axes(ax, points.shape[1])


def thumbnails(
    points: ArrayLike, images: ArrayLike, *, across: int = 16, ax: Axes | None = None
) -> Axes:
    """Draw the rows' images at their embedding coordinates, as many as fit without overlap.

    Parameters
    ----------
    points : array-like of shape (n_samples, n_components)
        At least two components.
    images : array-like of shape (n_samples, height, width) or (n_samples, height, width, 3 or 4)
        Grayscale on any scale, with the maximum drawn black; or RGB(A) in [0, 1] or [0, 255].
        From a memory map, only the images that are drawn are read.
    across : int, default=16
        The number of images that would span the longer side of the embedding.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    points, images = check_points(points), np.asarray(images)
    if points.shape[1] < 2:
        raise ValueError("points must have at least two components for thumbnails, got 1.")
    if images.ndim < 3 or len(images) != len(points) or images.shape[3:] not in [(), (3,), (4,)]:
        raise ValueError(
            f"images must have shape ({len(points)}, height, width), with a last axis of 3 or 4 "
            f"for color, got {images.shape}. Reshape flat rows, as in X.reshape(-1, 28, 28)."
        )
    if across < 1:
        raise ValueError(f"across={across} must be at least 1.")
    ax, xy = get_or_create_axes(ax), project_to_plane(points)
    height, width = images.shape[1:3]
    size = (np.ptp(xy, axis=0).max() or 1) / across * np.array([width, height]) / max(width, height)
    selected_rows = _select_nonoverlapping_rows(xy, 1.08 * size, 4 * across)
    tiles = images[selected_rows].astype(np.float64)
    if tiles.ndim == 4 and tiles.max() > 1:
        tiles /= 255
    norm = Normalize(np.nanmin(tiles), np.nanmax(tiles))
    draw_markers(ax, xy, select_visible_rows(xy)[0], np.array(GRAY))
    for tile, low, high in zip(
        tiles, xy[selected_rows] - size / 2, xy[selected_rows] + size / 2, strict=True
    ):
        extent = (low[0], high[0], low[1], high[1])
        image = ax.imshow(tile, "gray_r", norm, extent=extent, origin="upper", zorder=3)
        image.sticky_edges.x.clear()
        image.sticky_edges.y.clear()
        ax.add_patch(Rectangle(tuple(low), *size, fill=False, ec="0.6", lw=0.5, zorder=4))
    ax.autoscale()
    return style_embedding_axes(ax, points.shape[1])


def _select_nonoverlapping_rows(xy: Doubles, min_spacing: Doubles, grid_size: int) -> Array:
    """Greedily select rows `min_spacing` apart on either axis, from the densest cells first."""
    shuffled = np.random.default_rng(0).permutation(len(xy))
    _, first_indices, counts = np.unique(
        assign_grid_cells(xy[shuffled], grid_size), return_index=True, return_counts=True
    )
    candidates, selected_rows = shuffled[first_indices[np.argsort(-counts, kind="stable")]], []
    while len(candidates):
        selected_rows.append(candidates[0])
        candidates = candidates[
            (np.abs(xy[candidates] - xy[candidates[0]]) >= min_spacing).any(axis=1)
        ]
    return np.array(selected_rows)
