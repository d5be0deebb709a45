"""Scatter plots of an embedding, colored by category, by value or by trust score."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from numpy.typing import ArrayLike

from lowdim._core.arrays import Array, Doubles
from lowdim.plot.axes import (
    PLAIN_TEXT_OPTIONS,
    add_legend,
    escape_controls,
    get_or_create_axes,
    style_embedding_axes,
)
from lowdim.plot.colors import (
    HUE_COUNT,
    PALETTE,
    SEQUENTIAL_COLORMAP,
    Categories,
    assign_category_colors,
    is_categorical,
)
from lowdim.plot.downsampling import (
    assign_grid_cells,
    draw_markers,
    project_to_plane,
    select_visible_rows,
)
from lowdim.plot.validation import check_color, check_points, check_trust

# Taller legend columns overflow a figure of the default height; shorter ones narrow the axes.
_MAX_LEGEND_ROWS = 21
# Longer names are elided in the middle, because the legend takes its width from the axes.
_MAX_NAME_LENGTH = 32


def embedding(
    points: ArrayLike,
    color: ArrayLike | None = None,
    *,
    label: str | None = None,
    categorical: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw an embedding, colored by category or by value.

    The z-order of the markers is random, with the same probability for each category to be on top,
    so neither category size nor row order hides a category. Occluded markers are not drawn. Unless
    color encodes a value, markers in sparse regions have lower opacity.

    Parameters
    ----------
    points : array-like of shape (n_samples, n_components)
        The first two components are drawn. A single component gets vertical jitter.
    color : array-like of shape (n_samples,), optional
        A label or a number for each row. None, NaN and empty strings are gray.
    label : str, optional
        The title of the legend or color bar.
    categorical : bool, optional
        By default, strings and up to 30 distinct integers are categories.
    ax : Axes, optional
        By default, the axes of a new pyplot figure.

    Returns
    -------
    Axes
    """
    points = check_points(points)
    values = None if color is None else check_color(color, len(points))
    ax, xy = get_or_create_axes(ax), project_to_plane(points)
    label = None if label is None else escape_controls(label)
    if values is None:
        rows, opacity = select_visible_rows(xy)
        draw_markers(ax, xy, rows, PALETTE[0], opacity)
    elif is_categorical(values) if categorical is None else categorical:
        categories = assign_category_colors(values)
        rows, opacity = select_visible_rows(xy, categories.codes)
        draw_markers(ax, xy, rows, categories.colors[categories.codes[rows]], opacity)
        _label_categories(ax, xy, categories, label)
    else:
        _draw_values(ax, xy, values, Normalize(), label or "")
    return style_embedding_axes(ax, points.shape[1])


def trust(points: ArrayLike, scores: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw an embedding colored by trust score. Dark markers are unreliable.

    The color scale is always [0, 1], so two such plots are comparable.

    Parameters
    ----------
    points : array-like of shape (n_samples, n_components)
    scores : array-like of shape (n_samples,)
        From `lowdim.quality.row_scores`. NaN is gray.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    points = check_points(points)
    scores = check_trust(scores, len(points), "scores")
    ax = get_or_create_axes(ax)
    _draw_values(ax, project_to_plane(points), scores, Normalize(0, 1), "Trust")
    return style_embedding_axes(ax, points.shape[1])


def _draw_values(ax: Axes, xy: Doubles, values: Array, norm: Normalize, label: str) -> None:
    """Draw opaque markers with a color bar. Transparency would change the apparent value."""
    values = np.ma.masked_invalid(values.astype(np.float64))
    norm.autoscale_None(values if values.count() else [0, 1])
    scale = ScalarMappable(norm, SEQUENTIAL_COLORMAP)
    ax.figure.colorbar(scale, ax=ax, shrink=0.6).set_label(label, **PLAIN_TEXT_OPTIONS)
    rows, _ = select_visible_rows(xy)
    draw_markers(ax, xy, rows, scale.to_rgba(values[rows]))


def _label_categories(ax: Axes, xy: Doubles, categories: Categories, title: str | None) -> None:
    """Add a legend. With more categories than hues, also annotate them on the axes."""
    names = [escape_controls(" ".join(name.split())) for name in categories.names]
    half_length = _MAX_NAME_LENGTH // 2
    names = [
        text if len(text) <= _MAX_NAME_LENGTH else f"{text[:half_length]}…{text[-half_length:]}"
        for text in names
    ]
    if categories.named_count > HUE_COUNT:
        tags = names[: categories.named_count]
        if max(map(len, tags)) > 3:
            tags = [str(i + 1) for i in range(len(tags))]
            names[: len(tags)] = [f"{tag}: {name}" for tag, name in zip(tags, names, strict=False)]
        outline = [withStroke(linewidth=3, foreground="white")]
        style: dict[str, Any] = {
            **PLAIN_TEXT_OPTIONS,
            "size": 9,
            "weight": "bold",
            "path_effects": outline,
        }
        for code, tag in enumerate(tags):
            x, y = _find_density_mode(xy[categories.codes == code])
            ax.annotate(tag, (x, y), (2, 2), textcoords="offset points", **style)
    handles = [
        Line2D([], [], marker="o", ls="", color=tuple(color))
        for color in categories.colors[: len(names)]
    ]
    add_legend(
        ax,
        handles,
        names,
        title=title,
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        ncols=math.ceil(len(names) / _MAX_LEGEND_ROWS),
        handletextpad=0.2,
    )


def _find_density_mode(xy: Doubles) -> Doubles:
    """Return the median of the densest grid cell. The mean can lie between two clusters."""
    cells = assign_grid_cells(xy, 8)
    return np.asarray(np.median(xy[cells == np.bincount(cells).argmax()], axis=0))
