"""Plots that compare pairwise distances in an embedding with those in the input."""

from __future__ import annotations  # `inspect.signature` would evaluate type-only imports.

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from lowdim.plot.axes import add_legend, get_or_create_axes, style_chart_axes
from lowdim.plot.colors import PALETTE, SEQUENTIAL_COLORMAP

if TYPE_CHECKING:
    from lowdim.quality import Distortion

_BIN_COUNT = 60  # More bins resolve more detail, but each holds fewer pairs and is noisier.


def shepard(distortion: Distortion, *, ax: Axes | None = None) -> Axes:
    """Draw the Shepard diagram: embedded distance against input distance, for pairs of rows.

    An embedding that preserves distances up to a scale factor puts every pair on the dashed line,
    which is the least-squares fit through the origin.

    Parameters
    ----------
    distortion : Distortion
        From `lowdim.quality.distortion`.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    pairs = np.array([distortion.original, distortion.embedded], np.float64)
    x, y = pairs[:, np.isfinite(pairs).all(axis=0)]
    if not x.any():
        raise ValueError("distortion.original has no finite, nonzero distance to plot.")
    ax = get_or_create_axes(ax)
    x_max, y_max = x.max(), y.max() or 1
    extent = (0, x_max, 0, y_max)
    hexagons = ax.hexbin(
        x, y, gridsize=_BIN_COUNT, extent=extent, mincnt=1, cmap=SEQUENTIAL_COLORMAP.reversed()
    )
    hexagons.set(norm=LogNorm(1, max(np.max(np.asarray(hexagons.get_array())), 10)), linewidth=0.2)
    ax.figure.colorbar(hexagons, ax=ax, shrink=0.6, label="Pairs")
    fitted_y_max = (x / x_max) @ y / np.sum((x / x_max) ** 2)
    line = ax.plot([0, x_max], [0, fitted_y_max], "--", color="black", gapcolor="white")
    add_legend(ax, line, ["Proportional fit"], loc="upper left")
    ax.set(xlim=(0, 1.03 * x_max), ylim=(0, 1.1 * y_max))
    return style_chart_axes(ax, "Input distance", "Embedded distance")


def distortion_histogram(
    distortion: Distortion, *, eps: float | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a histogram of the ratios of embedded distance to input distance.

    Parameters
    ----------
    distortion : Distortion
        From `lowdim.quality.distortion`.
    eps : float, optional
        Shade the range in which squared ratios are within 1 ± `eps`, as in the
        Johnson-Lindenstrauss lemma, and report the fraction of the pairs in that range.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    ratios = np.asarray(distortion.ratios, np.float64)
    ratios = ratios[np.isfinite(ratios)]
    if not len(ratios):
        raise ValueError("distortion.ratios has no finite value to plot.")
    if eps is not None and not eps > 0:
        raise ValueError(f"eps={eps} must be positive.")
    ax = get_or_create_axes(ax)
    # Near-duplicate pairs can have huge ratios, which would compress all others into one bin.
    median, percentile_99 = np.quantile(ratios, [0.5, 0.99])
    visible_ratios = ratios[ratios <= 2 * percentile_99]
    margin = 0.005 * (median or 1)  # Keeps the range nonempty if all ratios are equal.
    bin_range = (visible_ratios.min() - margin, visible_ratios.max() + margin)
    weights = np.full(len(visible_ratios), 1 / len(ratios))
    ax.hist(visible_ratios, _BIN_COUNT, range=bin_range, weights=weights, color=tuple(PALETTE[0]))
    handles: list[Artist] = [ax.axvline(median, ymax=0.82, color="black", linewidth=1)]
    names = [f"Median {median:.3g}"]
    if eps is not None:
        low, high = np.sqrt([max(1 - eps, 0), 1 + eps])
        band = ax.axvspan(low, high, color=tuple(PALETTE[1]), alpha=0.25, lw=0, zorder=0)
        handles.append(band)
        names.append(f"Within eps={eps:g}: {np.mean((low <= ratios) & (ratios <= high)):.1%}")
    outlier_count = len(ratios) - len(visible_ratios)
    title = f"{outlier_count:,} more, up to {ratios.max():.3g}" if outlier_count else None
    add_legend(ax, handles, names, title=title, title_fontsize="small", loc="upper right")
    ax.margins(y=0.25)
    return style_chart_axes(ax, "Embedded distance / input distance", "Fraction of pairs")
