"""Progress bars on standard error. Reporting is a no-op outside `show_progress`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def show_progress(verbose: object) -> Iterator[None]:
    """Show a progress bar for each stage in this context, if `verbose` is true."""
    if not verbose or _display.get() is not None:
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with (
        Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as display,
        _display.set(display),
    ):
        yield


@contextmanager
def track_stage(name: str) -> Iterator[None]:
    """Add a progress bar labeled `name`, and complete it when the context exits normally."""
    if (display := _display.get()) is not None:
        display.add_task(name, total=1)
    yield
    report_progress(1)


@contextmanager
def pause_progress() -> Iterator[None]:
    """Ignore progress reports in this context."""
    with _display.set(None):
        yield


def report_progress(fraction: float) -> None:
    """Set the completed fraction of the current stage, from 0 to 1."""
    if (display := _display.get()) is not None and display.task_ids:
        display.update(display.task_ids[-1], completed=fraction)
