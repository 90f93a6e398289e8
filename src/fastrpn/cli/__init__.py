"""The `fastrpn` command. Commands import torch only when they run, so that `--help` is quick."""

import atexit
import gc
import sys

import typer

from fastrpn.cli import bench, evaluate, export, inspect, propose, train
from fastrpn.cli.common import printable
from fastrpn.errors import DivergedError, InputError

app = typer.Typer(
    help="Class-agnostic object proposals: run, train and score a Region Proposal Network.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (propose.propose, inspect.inspect, train.train, evaluate.evaluate, export.export, bench.bench):
    app.command("eval" if command is evaluate.evaluate else None)(command)


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # the process is ours: collecting among torch's objects is a fifth of a short command's time
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    try:
        app(arguments, prog_name="fastrpn")
    except (InputError, DivergedError, OSError) as error:
        sys.exit(f"fastrpn: {printable(error)}")
