"""The `fastrpn` command. Commands import torch only when they run, so that `--help` is quick."""

import sys

import typer

from fastrpn.cli.bench import bench
from fastrpn.errors import DivergedError, InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (bench,):
    app.command()(command)


@app.callback()
def _root() -> None:
    """Class-agnostic object proposals: train, score and run a Region Proposal Network."""


def main() -> None:
    try:
        app()
    except (InputError, DivergedError, OSError) as error:
        sys.exit(f"fastrpn: {error}")
