"""Register the commands, and convert their exceptions to a one-line message and an exit status."""

import functools
import gc
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

import lowdim
from lowdim.cli.compare import run_compare
from lowdim.cli.compile import run_compile
from lowdim.cli.embed import run_embed
from lowdim.cli.inspect import run_inspect
from lowdim.cli.messages import print_message, use_plain_warnings
from lowdim.cli.options import expand_option_groups
from lowdim.cli.score import run_score
from lowdim.cli.transform import run_transform
from lowdim.cli.words import run_words

_TABLE_COMMANDS: dict[str, Callable[..., None]] = {
    "embed": run_embed,
    "transform": run_transform,
    "inspect": run_inspect,
    "score": run_score,
    "compare": run_compare,
}
# Imports allocate many objects and little garbage. Scanning them for cycles, during the imports and
# again at exit, would add most of a second.
_GC_THRESHOLD = 100_000

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _add_memory_limit(command: Callable[..., None]) -> Callable[..., None]:
    """Run all of `command` under its --max-memory. Its models borrow the rows without a copy."""

    @functools.wraps(command)
    def run_with_limit(**arguments: Any) -> None:
        from lowdim._core.memory import limit_memory
        from lowdim._core.ownership import borrow_rows

        with limit_memory(arguments["read_options"].max_memory), borrow_rows():
            command(**arguments)

    return run_with_limit


for _name, _command in _TABLE_COMMANDS.items():
    app.command(_name)(expand_option_groups(_add_memory_limit(_command)))
app.command("words")(run_words)
app.command("compile")(expand_option_groups(run_compile))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"lowdim {lowdim.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Embed the rows of a table in a low-dimensional space."""


def run_command(args: Sequence[str]) -> int:
    """Run a command. Return 0, or 1 for invalid input, 2 for invalid usage and 130 after Ctrl-C."""
    try:
        with use_plain_warnings():
            return int(app(list(args) or ["--help"], "lowdim", standalone_mode=False) or 0)
    except typer.TyperException as error:
        print_message(f"Error: {error.format_message()}")
        return 2
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        print_message(f"Error: {prefix}{error.strerror or error}.")
    except (ValueError, MemoryError, ImportError) as error:
        print_message(f"Error: {str(error) or 'Out of memory.'}")
    return 1


def main() -> int:
    """Run the command in `sys.argv`, and return its exit status."""
    gc.set_threshold(_GC_THRESHOLD)
    exit_status = run_command(sys.argv[1:])
    gc.freeze()
    return exit_status
