"""Build the interactive plot: one HTML page that embeds its data, its scripts and Plotly."""

import html
import json
import re
from collections.abc import Container, Mapping
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np
from matplotlib.colors import to_hex
from numpy.typing import ArrayLike

from lowdim._core.arrays import Array
from lowdim._core.optional_imports import import_extra
from lowdim.io.tables.names import format_name_list
from lowdim.io.tables.writers import FORMULA_PATTERN
from lowdim.plot.axes import escape_controls
from lowdim.plot.colors import (
    GRAY,
    PALETTE,
    SEQUENTIAL_COLORMAP,
    assign_category_colors,
    factorize_labels,
    is_categorical,
)
from lowdim.plot.validation import check_column, check_points, check_trust

Json = dict[str, Any]

_SCRIPT_NAMES = ["table.js", "page.js"]
_COLORMAP_SIZE = 64  # Colormap samples. Fewer show visible bands; more are not distinguishable.
_is_formula = re.compile(FORMULA_PATTERN).match


def check_interactive() -> None:
    """Raise ImportError, with the install command, if `interactive` cannot run."""
    import_extra("plotly", "html")


def interactive(
    points: ArrayLike,
    columns: Mapping[str, ArrayLike],
    *,
    color: str | None = None,
    trust: ArrayLike | None = None,
    title: str = "",
) -> str:
    """Return an interactive plot of an embedding, as one self-contained HTML page.

    The page supports panning, zooming, tooltips, coloring by any column, search, and downloading a
    lasso selection as CSV. It makes no network requests. This requires the extra `html`.

    Parameters
    ----------
    points : array-like of shape (n_samples, n_components)
        The first two components are drawn. A single component gets vertical jitter.
    columns : mapping from names to array-like of shape (n_samples,), or a pandas DataFrame
        The rows' fields. Every value is stored in the page.
    color : str, optional
        The column that sets the initial colors. The default is `trust`, if that is passed.
    trust : array-like of shape (n_samples,), optional
        From `lowdim.quality.row_scores`.
    title : str, default=""

    Returns
    -------
    str
        The page, to be written as UTF-8.
    """
    check_interactive()
    content = _build_content(points, columns, color, trust)
    resources = files(__package__)
    return Template((resources / "page.html").read_text("utf-8")).substitute(
        title=html.escape(escape_controls(title or "Embedding")),
        # With "<" escaped, no string can close the script element that contains the JSON.
        content=json.dumps(content, separators=(",", ":")).replace("<", r"\u003c"),
        plotly=import_extra("plotly.offline", "html").get_plotlyjs(),
        script="\n".join((resources / name).read_text("utf-8") for name in _SCRIPT_NAMES),
    )


def _build_content(
    points: ArrayLike, columns: Mapping[str, ArrayLike], color: str | None, trust: ArrayLike | None
) -> Json:
    """Return the JSON content of the page. `table.js` documents its schema."""
    xy = check_points(points)[:, :2]
    row_count = len(xy)
    fields = []
    for name, values in columns.items():
        column = check_column(values, row_count, f"Column {name!r}")
        fields.append(_encode_column(str(name), column, "field"))
        fields[-1].update(_build_color_scale(column, fields[-1]["texts"]))
    names = [field["name"] for field in fields]
    if color is not None and str(color) not in names:
        remedy = f"Choose from {format_name_list(names)}." if names else "columns is empty."
        raise ValueError(f"color={color!r} is not one of the columns. {remedy}")
    if trust is not None:
        scores = check_trust(trust, row_count, "trust").round(3)
        fields.append(
            _encode_column(_make_unique_name("trust", names), scores, "trust") | {"range": [0, 1]}
        )
        color = fields[-1]["name"] if color is None else color
    # If float32 represents the points exactly, use its shorter decimal strings.
    with np.errstate(over="ignore"):
        xy_float32 = xy.astype(np.float32)
    axes = zip("xy", (xy_float32 if (xy_float32 == xy).all() else xy).T, strict=False)
    return {
        "rowCount": row_count,
        "indexName": _make_unique_name("index", names),
        "columns": fields
        + [_encode_column(_make_unique_name(name, names), v, "axis") for name, v in axes],
        "color": None if color is None else str(color),
        "defaultColor": to_hex(tuple(PALETTE[0])),
        "missingColor": to_hex(GRAY),
        "colormap": [
            to_hex(rgba) for rgba in SEQUENTIAL_COLORMAP(np.linspace(0, 1, _COLORMAP_SIZE))
        ],
    }


def _encode_column(name: str, values: Array, role: str) -> Json:
    """Dictionary-encode a column. `codes` is None if all its values are distinct."""
    texts, codes = factorize_labels(values)
    if is_unique := len(texts) == len(values):
        texts = [texts[code] for code in codes.tolist()]
    is_numeric = values.dtype.kind in "iuf"
    return {
        "name": name,
        "role": role,
        "isNumeric": is_numeric,
        "texts": texts,
        "codes": None if is_unique else codes.tolist(),
        "formulas": [] if is_numeric else [text for text in texts if _is_formula(text)],
        "nameIsFormula": bool(_is_formula(name)),
    }


def _build_color_scale(values: Array, texts: list[str]) -> Json:
    """Return the value range of a continuous column, or the legend of a categorical one."""
    # Numbers can arrive as strings, which preserve leading zeros. If there are more distinct
    # ones than palette colors, they are continuous.
    if not is_categorical(values) or len(texts) > len(PALETTE):
        numbers = _parse_finite_numbers(texts)
        if len(numbers):
            return {"range": [numbers.min(), numbers.max()]}
    categories = assign_category_colors(values)
    colors = [to_hex(color) for color in categories.colors[: len(categories.names)]]
    return {
        "legend": {"names": categories.names, "colors": colors, "codes": categories.codes.tolist()}
    }


def _parse_finite_numbers(texts: list[str]) -> Array:
    """Return the finite numbers in `texts`, or an empty array if any is not numeric."""
    try:
        # `float` would parse the ID 12_3 as 123.
        numbers = np.array([float(text.replace("_", "?")) for text in texts if text.strip()])
    except ValueError:
        return np.empty(0)
    return numbers[np.isfinite(numbers)]


def _make_unique_name(name: str, existing_names: Container[str]) -> str:
    return _make_unique_name(f"new_{name}", existing_names) if name in existing_names else name
