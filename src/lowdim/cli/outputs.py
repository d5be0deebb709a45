"""Validate the output paths before the fit, and replace the files together after it."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import lowdim
from lowdim._core.arrays import Array
from lowdim.cli.messages import print_message
from lowdim.cli.options import OutputOptions
from lowdim.cli.page import build_page_fields
from lowdim.io import Table, atomic_write, check_writable, get_embedding_writer
from lowdim.io.suffixes import select_by_suffix
from lowdim.io.tables.parquet_dataset import find_parts, is_part
from lowdim.io.tables.readers import detect_format

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def check_output_paths(paths: Iterable[Path | None], protected_paths: list[Path]) -> list[Path]:
    """Return the `paths` that are not None, if they are writable, distinct and not protected."""
    checked_paths: list[Path] = []
    for path in filter(None, paths):
        check_writable(path, [*protected_paths, *checked_paths])
        for directory in filter(Path.is_dir, protected_paths):
            _check_outside_dataset(path, directory)
        checked_paths.append(path)
    return checked_paths


def _check_outside_dataset(path: Path, directory: Path) -> None:
    """Reject a `path` that is or would become a file of a Zarr array or a Parquet dataset."""
    is_zarr = detect_format(directory) == "Zarr"
    if path.resolve().is_relative_to(directory.resolve()) and (is_zarr or is_part(path)):
        raise ValueError(f"{path} would be a part of the input {directory}. Choose another path.")
    if path.exists() and not is_zarr:  # A part can be a link to a file outside the directory.
        check_writable(path, protected_paths=find_parts(directory)[0])


def warn_unused_color(color: str | None, missing_flags: str) -> None:
    """Warn that `color`, if it is set, is not drawn without one of the `missing_flags`."""
    if color is not None:
        print_message(
            f"Warning: without {missing_flags}, --color only excludes {color!r} from the features."
        )


class OutputFiles:
    """The table, the plot and the HTML page of an embedding. The constructor validates them."""

    def __init__(
        self, options: OutputOptions, method: str, data_path: Path, other_inputs: list[Path]
    ) -> None:
        self._options, self._title = options, f"{data_path.absolute().name}: {method}"
        if options.output is not None:
            self._write_embedding = get_embedding_writer(
                options.output, prefix=method, source=data_path, verbatim=options.verbatim
            )
        if options.plot is not None:
            from lowdim.plot.export import get_image_writer

            self._write_image = get_image_writer(options.plot)
        if options.html is not None:
            select_by_suffix(options.html, dict.fromkeys([".html", ".htm"]), "write")
            lowdim.plot.check_interactive()
        elif options.html_columns:
            raise ValueError("--html-columns needs --html.")
        self.paths = check_output_paths(
            [options.output, options.plot, options.html], [data_path, *other_inputs]
        )

    def write(
        self,
        embedding: Array,
        table: Table,
        omitted_from_page: set[str],
        row_scores: Array | None = None,
        before_commit: Callable[[], None] | None = None,
    ) -> None:
        """Write temporary files, call `before_commit`, and only then rename them to `paths`."""
        options = self._options

        def draw_embedding(ax: Axes) -> None:
            lowdim.plot.embedding(embedding, table.color, label=options.color, ax=ax)

        def write_page(file: BinaryIO) -> None:
            fields = build_page_fields(table, options.color, omitted_from_page)
            html = lowdim.plot.interactive(
                embedding, fields, color=options.color, trust=row_scores, title=self._title
            )
            file.write(html.encode())

        writers: list[tuple[Path | None, Callable[[BinaryIO], None]]] = [
            (options.output, lambda file: self._write_embedding(file, embedding, table)),
            (options.plot, lambda file: self._write_image(file, draw_embedding)),
            (options.html, write_page),
        ]
        with ExitStack() as temporary_files:
            for path, write_file in writers:
                if path is not None:
                    write_file(file := temporary_files.enter_context(atomic_write(path)))
                    file.flush()
            if before_commit is not None:
                before_commit()
