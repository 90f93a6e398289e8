"""`fastrpn train`."""

import time
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from fastrpn.cli.common import Device, Format, Levels, Tile, VocOrigin, note, percent, progress_bar, say
from fastrpn.training.settings import Settings

_LINE_SECONDS = 30.0


class _Terminal:
    """A progress bar, or in a log file, a line every half minute."""

    def __init__(self, bar: Any) -> None:
        self.bar, self.task, self.said = bar, None, time.monotonic()
        self.loss: float | None = None

    def note(self, text: str) -> None:
        self.bar.stop()
        note(text)

    def progress(self, step: int, steps: int, loss: float | None) -> None:
        if self.task is None:
            self.task = self.bar.add_task("Training", total=steps, completed=step)
        if loss is not None:
            self.loss = loss if self.loss is None else 0.95 * self.loss + 0.05 * loss
            self.bar.update(self.task, completed=step, description=f"Training, loss {self.loss:.3f}")
        self.bar.start()
        if self.bar.disable and time.monotonic() - self.said > _LINE_SECONDS:
            self.said, left = time.monotonic(), self.bar.tasks[0].time_remaining or 0
            note(f"step {step} of {steps}, loss {self.loss or 0:.3f}, {left / 60:.1f} min left")

    def validated(self, step: int, recall: dict[str, Any]) -> None:
        self.bar.stop()
        if recall:
            scores = "  ".join(f"AR@{budget} {percent(recall[f'AR@{budget}'])}" for budget in (10, 100, 1000))
            say(f"step {step}: {scores}  on {recall['images']} validation images")


def train(
    context: typer.Context,
    data: Annotated[
        list[Path],
        typer.Argument(help="One or more data sets: folders, annotation files or YAML files.", show_default=False),
    ],
    out: Annotated[Path, typer.Option(help="The run's folder, for checkpoints and the log.", show_default=False)],
    recipe: Annotated[str, typer.Option(help="refined, or paper for the standard RPN.")] = Settings.recipe,
    backbone: Annotated[str, typer.Option(help="Any timm model.")] = Settings.backbone,
    size: Annotated[
        int, typer.Option(help="The longer side of an image, or a tile's side, after resizing.")
    ] = Settings.size,
    tile: Tile = None,
    steps: int = Settings.steps,
    batch: Annotated[int, typer.Option(help="Images per step and process.")] = Settings.batch,
    lr: Annotated[float | None, typer.Option(help="AdamW's peak learning rate. By default the recipe's.")] = None,
    backbone_lr: Annotated[
        float, typer.Option(help="A pretrained backbone's share of it; 0 freezes it.")
    ] = Settings.backbone_lr,
    seed: int = Settings.seed,
    augment: Annotated[str, typer.Option(help="none, light or strong.")] = Settings.augment,
    levels: Levels = Settings.levels,
    channels: Annotated[int, typer.Option(help="The width of the pyramid and the head.")] = Settings.channels,
    anchors: Annotated[
        str, typer.Option(help="standard, fitted, or auto: fitted where standard ones cover poorly.")
    ] = Settings.anchors,
    pretrained: Annotated[bool, typer.Option(help="Start from timm's pretrained weights.")] = Settings.pretrained,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out, with its own settings.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in --out.")] = False,
    device: Device = None,
    workers: Annotated[
        int | None, typer.Option(min=0, help="Processes that prepare batches. By default none on a CPU.")
    ] = None,
    data_format: Format = None,
    voc_origin: VocOrigin = None,
) -> None:
    """Train a proposer. Under torchrun, it uses DistributedDataParallel."""
    # Only what was typed is passed on, so that a resumed run can tell a change from a default.
    sources = {field.name: context.get_parameter_source(field.name) for field in fields(Settings)}
    given = {name: context.params[name] for name, source in sources.items() if source and source.name != "DEFAULT"}
    from fastrpn.training import start

    reporter: Any = _Terminal(progress_bar())
    reading: dict[str, Any] = {"format": data_format, "voc_origin": voc_origin}
    try:
        start.train(
            data,
            out,
            resume=resume,
            overwrite=overwrite,
            device=device,
            workers=workers,
            reporter=reporter,
            **reading,
            **given,
        )
    except KeyboardInterrupt:
        reporter.note(f"Interrupted. To continue, run the same command with --resume{' for --overwrite' * overwrite}.")
        raise typer.Exit(130) from None
    finally:
        reporter.bar.stop()
