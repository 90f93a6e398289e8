"""`fastrpn propose`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fastrpn.cli.common import Device, Format, Model, Size, Tile, note, say, table, tracked
from fastrpn.errors import InputError

_ROWS = 10


def propose(
    inputs: Annotated[
        list[Path], typer.Argument(help="Images and folders; with --split, one data set.", show_default=False)
    ],
    model: Model = None,
    top: Annotated[
        int | None,
        typer.Option(min=1, help=f"Proposals per image: 100 (or --draw-top, if more) in files, {_ROWS} in the table."),
    ] = None,
    size: Size = None,
    tile: Tile = None,
    split: Annotated[str | None, typer.Option(help="Read the input as a data set: train, val, test or all.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write COCO results JSON.")] = None,
    draw: Annotated[Path | None, typer.Option(help="Write pictures into this folder.")] = None,
    draw_top: Annotated[int | None, typer.Option(min=1, help="Boxes per picture: --top if given, else 20.")] = None,
    yolo: Annotated[Path | None, typer.Option(help="Write YOLO labels into this folder.")] = None,
    detectron2: Annotated[Path | None, typer.Option(help="Write detectron2's precomputed-proposal file.")] = None,
    min_score: Annotated[float, typer.Option(min=0, max=1, help="Drop boxes that score less.")] = 0.0,
    max_overlap: Annotated[
        float | None, typer.Option(min=0, max=1, help="Drop boxes with more IoU with a better one.")
    ] = None,
    min_size: Annotated[float, typer.Option(min=0, help="Drop boxes with a shorter side, in pixels.")] = 0.0,
    max_size: Annotated[float | None, typer.Option(min=0, help="Drop boxes with a longer side, in pixels.")] = None,
    device: Device = None,
    data_format: Format = None,
) -> None:
    """Find the objects in images. Prints a table unless the boxes go to a file."""
    from fastrpn.data import open_writers, read_dataset, scoring_split
    from fastrpn.images import find_images, load_each
    from fastrpn.proposer.loading import load
    from fastrpn.proposer.predictor import check_sizes

    check_sizes(size, tile)
    dataset, images = None, list[Any]()
    if split is None:
        paths = images = find_images(inputs)
        if draw is not None:  # an earlier call's pictures may lie in a folder that was given
            named = set(inputs)
            paths = images = [path for path in images if path in named or not _is_picture_in(path, draw)]
    elif len(inputs) == 1:
        dataset = read_dataset(inputs[0], format=data_format)
        _, found, notes = scoring_split(dataset, split)
        images, paths = list(found), [sample.path for sample in found]
        note(*dataset.notes, *notes)
    else:
        raise InputError(f"--split takes one data set; got {len(inputs)} inputs.")

    proposer, failures, printed = load(model, device), 0, not (out or yolo or detectron2)
    limits = {"min_score": min_score, "max_overlap": max_overlap, "min_size": min_size, "max_size": max_size}
    drawn = draw_top or top or 20
    with open_writers(
        images, coco=out, detectron2=detectron2, yolo=yolo, draw=draw, draw_top=drawn, dataset=dataset
    ) as write:
        loaded = zip(tracked(paths, "Proposing", hidden=printed), load_each(paths), strict=True)
        for index, (path, pixels) in enumerate(loaded):
            try:
                if isinstance(pixels, InputError):
                    raise pixels
                proposals = proposer(pixels, top or max(100, drawn), size=size, tile=tile, **limits)
            except InputError as error:
                note(f"fastrpn: {error}" if path.name in str(error) else f"fastrpn: {path}: {error}")
                failures += 1
                if failures == len(paths):  # leave earlier output as it is
                    raise typer.Exit(1) from None
                continue
            write(index, proposals, pixels)
            if printed:
                best = list(zip(proposals.scores.tolist(), proposals.boxes.tolist(), strict=True))[: top or _ROWS]
                rows = [(f"{score:.3f}", *(f"{corner:.1f}" for corner in box)) for score, box in best]
                say(path, table(("score", "x1", "y1", "x2", "y2"), rows), "")
    if written := [str(place) for place in (out, yolo, detectron2, draw) if place]:
        note(f"Wrote {len(paths) - failures} image(s) to {', '.join(written)}.")
    if failures:
        note(f"{failures} of {len(paths)} images could not be used.")
        raise typer.Exit(1)


def _is_picture_in(path: Path, folder: Path) -> bool:
    return path.name.endswith("_proposals.jpg") and path.resolve().is_relative_to(folder.resolve())
