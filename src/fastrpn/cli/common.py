"""Options and printing that the commands share. Nothing printed is read as markup."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

Item = TypeVar("Item")

Data = Annotated[Path, typer.Argument(help="A data set's folder, annotation file or YAML file.", show_default=False)]
Model = Annotated[
    str | None,
    typer.Option(
        help="A run folder, a checkpoint, a torchvision state dict or builder name. By default the bundled model."
    ),
]
Size = Annotated[int | None, typer.Option(help="The longer side after resizing. By default the model's own.")]
Tile = Annotated[int | None, typer.Option(min=0, help="Work in overlapping tiles of this many pixels; 0 for none.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, mps... By default CUDA where there is one.")]
Format = Annotated[str | None, typer.Option("--format", help="coco, voc or yolo, for a folder that holds several.")]
VocOrigin = Annotated[
    int | None, typer.Option(help="The first pixel's number in VOC files, 0 or 1. By default inferred.")
]
Levels = Annotated[str, typer.Option(help="fpn (strides 4 to 64), fpn8 (8 to 64) or single (16, the classic design).")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Report = Annotated[Path | None, typer.Option(help="Write a self-contained HTML page.")]


def printable(text: object) -> str:
    """File names can hold control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in str(text))


def say(*lines: object) -> None:
    for line in lines:
        typer.echo(printable(line))


def note(*lines: object) -> None:
    """Remarks go to standard error, so that results can be piped."""
    for line in lines:
        typer.echo(printable(line), err=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)


def percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f}"


def progress_bar(hidden: bool = False) -> Any:
    """A bar with the time left, shown only on a terminal."""
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
    )
    times = progress.TimeRemainingColumn(), progress.TextColumn("left")
    shown = sys.stderr.isatty() and not hidden
    return progress.Progress(
        *columns,
        *times,
        console=Console(stderr=True),
        transient=True,
        speed_estimate_period=600,
        disable=not shown,
        redirect_stdout=False,
    )


def tracked(items: Sequence[Item], label: str, hidden: bool = False) -> Iterator[Item]:
    with progress_bar(hidden) as bar:
        yield from bar.track(items, description=label)
