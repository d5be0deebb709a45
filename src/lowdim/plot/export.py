"""Write plots to image files without pyplot, so that no display is required."""

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lowdim.io.suffixes import select_by_suffix

_FORMAT_BY_SUFFIX = {f".{name}": name for name in ["png", "pdf", "svg", "jpg", "jpeg"]}


def get_image_writer(path: Path) -> Callable[[BinaryIO, Callable[[Axes], object]], None]:
    """Return `write_image(file, draw)` for the format that the suffix of `path` specifies."""
    image_format = select_by_suffix(path, _FORMAT_BY_SUFFIX, "draw")

    def write_image(file: BinaryIO, draw: Callable[[Axes], object]) -> None:
        figure = Figure(figsize=(7, 7))
        draw(figure.add_axes((0, 0, 1, 1)))
        figure.savefig(file, format=image_format, dpi=150, bbox_inches="tight")

    return write_image
