"""Line charts for estimating the dimension of the data."""

from __future__ import annotations  # `inspect.signature` would evaluate type-only imports.

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter, MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from lowdim._core.arrays import Array
from lowdim.plot.axes import add_legend, get_or_create_axes, style_chart_axes
from lowdim.plot.colors import PALETTE
from lowdim.plot.validation import check_curve

if TYPE_CHECKING:
    from lowdim.geometry import Dimension

type Curves = ArrayLike | Mapping[str, ArrayLike]

_MARKERS = "os^Dv<>"
_MAX_MARKERS_PER_LINE = 30  # More would overlap and hide the line at the default figure size.


def scree(explained_variance_ratio: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw the explained variance ratio of each principal component, and the cumulative sum.

    Parameters
    ----------
    explained_variance_ratio : array-like of shape (n_components,)
        As in `PCA.explained_variance_ratio_`.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    variance_ratios = check_curve(explained_variance_ratio, "explained_variance_ratio")
    ax = get_or_create_axes(ax)
    components = np.arange(1, len(variance_ratios) + 1)
    bars = ax.stairs(
        variance_ratios,
        np.arange(len(variance_ratios) + 1) + 0.5,
        fill=True,
        color=tuple(PALETTE[0]),
    )
    cumulative_line = _draw_line(ax, components, np.cumsum(variance_ratios), style_index=1)
    add_legend(ax, [cumulative_line, bars], ["Cumulative", "Each component"], loc="center right")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    _use_integer_x_ticks(ax)
    return style_chart_axes(ax, "Component", "Explained variance")


def residual_variance(residuals: Curves, *, ax: Axes | None = None) -> Axes:
    """Draw the residual variance against the number of components.

    The curve flattens at the intrinsic dimension of the data.

    Parameters
    ----------
    residuals : array-like of shape (n_components,), or a mapping from names to arrays
        As in `Isomap.residual_variance_` and `ClassicalMDS.residual_variance_`.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    ax = _draw_indexed_curves(residuals, "residuals", 1, ax)
    return style_chart_axes(ax, "Dimensions", "Residual variance")


def tree_radii(radii: Curves, *, ax: Axes | None = None) -> Axes:
    """Draw the mean radius of a tree's nodes against their depth.

    The lower the intrinsic dimension, the faster the radius decreases.

    Parameters
    ----------
    radii : array-like of shape (n_levels,), or a mapping from names to arrays
        As in `RPTree.radius_by_level_` and `KDTree.radius_by_level_`.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    return style_chart_axes(
        _draw_indexed_curves(radii, "radii", 0, ax), "Level", "Mean node radius"
    )


def dimension_curve(estimate: Dimension, *others: Dimension, ax: Axes | None = None) -> Axes:
    """Draw the intrinsic dimension against the scale at which it is measured.

    Noise raises a curve at small scales, and curvature biases it at large scales: read the plateau
    between them. A dotted line marks `dimension`, and a band marks ± `spread`.

    Parameters
    ----------
    estimate, *others : Dimension
        From `lowdim.geometry.intrinsic_dimension`.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    ax = get_or_create_axes(ax)
    lines, names = [], []
    for style_index, result in enumerate([estimate, *others]):
        lines.append(_draw_line(ax, result.scales, result.curve, style_index))
        names.append(f"{result.method}: {result.dimension:.1f} ± {result.spread:.1f}")
        color, lower_bound = lines[-1].get_color(), result.dimension - result.spread
        ax.axhline(result.dimension, color=color, linestyle=":", linewidth=1)
        ax.axhspan(
            lower_bound, lower_bound + 2 * result.spread, color=color, alpha=0.12, linewidth=0
        )
    ax.set_xscale("log")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.4)))
    ax.set_ylim(0, 1.1 * ax.dataLim.ymax or 1)
    add_legend(ax, lines, names)
    return style_chart_axes(ax, "Radius, in input units", "Intrinsic dimension")


def _draw_indexed_curves(
    curves: Curves, parameter_name: str, first_x: int, ax: Axes | None
) -> Axes:
    """Draw one curve, or several with a legend, against `first_x`, `first_x` + 1, ..."""
    curves_by_name = curves if isinstance(curves, Mapping) else {"": curves}
    y_arrays = [check_curve(values, parameter_name) for values in curves_by_name.values()]
    ax = get_or_create_axes(ax)
    lines = [
        _draw_line(ax, first_x + np.arange(len(y)), y, style_index)
        for style_index, y in enumerate(y_arrays)
    ]
    if isinstance(curves, Mapping):
        add_legend(ax, lines, list(map(str, curves_by_name)))
    y_max = ax.dataLim.ymax or 1
    ax.set_ylim(-0.03 * y_max, 1.05 * y_max)
    _use_integer_x_ticks(ax)
    return ax


def _draw_line(ax: Axes, x: Array, y: Array, style_index: int) -> Line2D:
    """Draw a line with its own color and marker, so that color is not the only encoding."""
    color, marker = (
        tuple(PALETTE[style_index % len(PALETTE)]),
        _MARKERS[style_index % len(_MARKERS)],
    )
    marker_stride = 1 + len(x) // _MAX_MARKERS_PER_LINE
    return ax.plot(x, y, color=color, marker=marker, ms=4, markevery=marker_stride)[0]


def _use_integer_x_ticks(ax: Axes) -> None:
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5]))
