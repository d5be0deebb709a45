"""The `lowdim` command. Commands import the library lazily, so that `--help` is fast."""

from lowdim.cli.app import main, run_command

__all__ = ["main", "run_command"]
