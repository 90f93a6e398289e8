"""`fastrpn bench`."""

import importlib
import json
from typing import Annotated

import typer

from fastrpn.errors import InputError

_SUITES = {
    "network": "rpn",
    "matching": "rpn",
    "nms": "rpn",
    "classic": "classic",
    "detector": "detector",
    "proposer": "proposer",
    "bundled": "proposer",
    "recipe": "proposer",
}


def bench(
    suites: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(_SUITES)}; by default the first three.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    height: Annotated[int, typer.Option(min=64)] = 800,
    width: Annotated[int, typer.Option(min=64)] = 1344,
    batch: Annotated[int | None, typer.Option(min=1, help="By default 1, and 2 for the RPN's training step.")] = None,
    channels: Annotated[int, typer.Option(min=1)] = 256,
    bfloat16: Annotated[bool, typer.Option("--bfloat16", help="Run both sides under autocast.")] = False,
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds; the median counts.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")] = False,
) -> None:
    """Time fastrpn beside torchvision on this machine."""
    suites = suites or list(_SUITES)[:3]
    if unknown := set(suites) - set(_SUITES):
        raise InputError(f"Unknown suite {', '.join(sorted(unknown))}; choose from {', '.join(_SUITES)}.")
    import torch

    from fastrpn.benchmark.timing import Setup, describe_machine, measure
    from fastrpn.devices import pick_device

    torch.manual_seed(0)
    setup = Setup(pick_device(device), height, width, batch, channels, bfloat16)
    if not as_json:
        typer.echo(f"{describe_machine(setup.device)}\n{'':56}{'peer ms':>10}{'fastrpn ms':>12}{'ratio':>9}")
    for suite in suites:
        for case in getattr(importlib.import_module(f"fastrpn.benchmark.{_SUITES[suite]}"), f"{suite}_cases")(setup):
            result = measure(case, setup.device, rounds)
            row = f"{result.name.replace('`', ''):56}{result.peer_ms:10.4g}{result.ours_ms:12.4g}{result.ratio:8.1f}x"
            if result.ours_mb is not None:
                row += f"   peak {result.peer_mb:,.0f} MB against {result.ours_mb:,.0f}"
            typer.echo(json.dumps({**result._asdict(), "ratio": result.ratio}) if as_json else row)
