"""Time to render large plots, from the coordinates to the bytes of the file."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.datasets import make_blobs

from benchmarks.timing import RUN_COUNT, Row, format_number, time_call
from lowdim import plot
from lowdim.plot.export import get_image_writer


def _render_png(points: np.ndarray, color: np.ndarray) -> bytes:
    file = io.BytesIO()
    get_image_writer(Path("plot.png"))(file, lambda ax: plot.embedding(points, color, ax=ax))
    return file.getvalue()


def _render_page(points: np.ndarray, labels: np.ndarray) -> bytes:
    row_count = len(points)
    columns = {"id": np.arange(row_count).astype(str), "label": labels[:row_count]}
    return plot.interactive(points, columns, trust=np.linspace(0, 1, row_count)).encode()


def measure_large_plots() -> Iterator[Row]:
    points, y = make_blobs(1_000_000, centers=10, random_state=0)
    points, labels = points.astype(np.float32), np.char.add("class ", y.astype(str))
    for name, render, row_count in [
        ("PNG, by ten text labels", partial(_render_png, color=labels), 1_000_000),
        ("PNG, by value", partial(_render_png, color=points[:, 0]), 1_000_000),
        ("Page, with an ID, a label and trust", partial(_render_page, labels=labels), 200_000),
    ]:
        seconds, files = zip(
            *(time_call(render, points[:row_count]) for _ in range(RUN_COUNT)), strict=True
        )
        yield {
            "Plot": name,
            "Points": f"{row_count:,}",
            "Seconds": format_number(np.median(seconds)),
            "MB": format_number(len(files[0]) / 1e6),
        }


TABLES = {"plots": measure_large_plots}
