"""Create and style Matplotlib axes and legends."""

import re
from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes

# User-supplied text is never parsed as mathtext or TeX.
PLAIN_TEXT_OPTIONS: dict[str, Any] = {"parse_math": False, "usetex": False}
# XML forbids most of these, and no font has a glyph for the others. A newline starts a new line.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def escape_controls(text: object) -> str:
    """Replace control characters and lone surrogates with their Python escape sequences."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(text))


def get_or_create_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new pyplot figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def add_legend(ax: Axes, handles: Sequence[Artist], names: Sequence[str], **options: Any) -> None:
    """Add a legend that shows each of `names` literally."""
    placeholders = ["?"] * len(names)  # Matplotlib can skip labels that start with an underscore.
    legend = ax.legend(handles, placeholders, **{"frameon": False, "fontsize": "small", **options})
    legend.get_title().set(**PLAIN_TEXT_OPTIONS)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=escape_controls(name), **PLAIN_TEXT_OPTIONS)


def style_embedding_axes(ax: Axes, component_count: int) -> Axes:
    """Remove the ticks and spines, because embedding coordinates have no unit."""
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
    if component_count == 1:
        ax.set(xlabel="Component 1 (y is random jitter)", box_aspect=0.3)
    else:
        ax.set_aspect("equal", adjustable="datalim")
    if component_count > 2:
        ax.set(
            xlabel=f"Component 1 of {component_count}", ylabel=f"Component 2 of {component_count}"
        )
    return ax


def style_chart_axes(ax: Axes, xlabel: str, ylabel: str) -> Axes:
    """Set the axis labels and hide the top and right spines."""
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    return ax
