"""Grid downsampling for scatter plots: a z-buffer selects one marker for each grid cell."""

import numpy as np
from matplotlib.axes import Axes

from lowdim._core.arrays import Array, Doubles

# Grid cells per axis. Fewer draw faster, but leave holes once a cell is larger than a marker.
_GRID_SIZE = 500
# Lower shows more contrast in density, but makes isolated points hard to see.
_MIN_OPACITY = 0.3
# Above this count, artists are rasterized in PDF and SVG: a smaller file, at a fixed resolution.
MAX_VECTOR_ELEMENTS = 5000


def project_to_plane(points: Doubles) -> Doubles:
    """Return the first two components. A single component gets random y coordinates."""
    if points.shape[1] > 1:
        return points[:, :2]
    return np.column_stack([points, np.random.default_rng(1).random(len(points))])


def assign_grid_cells(xy: Doubles, grid_size: int) -> Array:
    """Return each point's cell index on a square grid over the bounding box of `xy`."""
    x, y = (((v - v.min()) / (np.ptp(v) or 1) * (grid_size - 1)).round().astype(int) for v in xy.T)
    return np.asarray(x * grid_size + y)


def select_visible_rows(xy: Doubles, codes: Array | None = None) -> tuple[Array, Doubles]:
    """Return one random row of each cell, ordered back to front, and the opacity of each.

    With category `codes`, a category is selected in proportion to the fraction of its rows in the
    cell, so its total size has no effect. The densest 10% of the cells are opaque, and opacity
    decreases with density below that.
    """
    depth = np.random.default_rng(0).standard_exponential((len(xy),))
    if codes is not None:
        # The minimum of m exponential draws, times m, has the same distribution for every m.
        depth *= np.bincount(codes)[codes]
    cells, z_buffer = assign_grid_cells(xy, _GRID_SIZE), np.full(_GRID_SIZE**2, np.inf)
    np.minimum.at(z_buffer, cells, depth)
    rows = np.flatnonzero(depth == z_buffer[cells])
    rows = rows[np.argsort(-depth[rows])]
    counts = np.bincount(cells)[cells[rows]]
    return rows, np.clip(np.sqrt(counts / np.quantile(counts, 0.9)), _MIN_OPACITY, 1)


def draw_markers(
    ax: Axes, xy: Doubles, rows: Array, colors: Array, opacity: Doubles | None = None
) -> None:
    """Draw `rows` of `xy` in one color or one color each. Marker area decreases with `len(xy)`."""
    rgba = np.ones((len(rows), 4))
    rgba[:, :3] = colors[..., :3]
    if opacity is not None:
        rgba[:, 3] = opacity
    area = np.clip(30_000 / len(xy), 2.5, 30)
    x, y = xy[rows].T
    ax.scatter(
        x, y, s=area, c=rgba, linewidths=0, rasterized=len(rows) > MAX_VECTOR_ELEMENTS, zorder=2
    )
