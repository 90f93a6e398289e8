"""Checkpoints: safetensors files with their settings inside. Reading one never runs code."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from fastrpn.errors import InputError
from fastrpn.files import atomic_write
from fastrpn.proposer.network import Architecture, ProposalNetwork

FORMAT_VERSION = 1
_KEY, _WEIGHTS = "fastrpn", "network."


class Checkpoint(NamedTuple):
    network: ProposalNetwork
    record: dict[str, Any]  # how it was trained
    extra: dict[str, Tensor]  # the optimiser's state, where there is one


def save_checkpoint(
    path: Path,
    network: ProposalNetwork,
    record: Mapping[str, Any],
    extra: Mapping[str, Tensor] | None = None,
    half: bool = False,
) -> None:
    """Write atomically. With `half`, matrices and filters are stored in float16."""
    tensors = {_WEIGHTS + name: value for name, value in network.state_dict().items()} | dict(extra or {})
    tensors = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    if half:
        tensors |= {
            name: value.half() for name, value in tensors.items() if name.endswith("weight") and value.dim() > 1
        }
    header = {"version": FORMAT_VERSION, "architecture": asdict(network.architecture), "record": record}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, {_KEY: json.dumps(header)}))


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], str | None]:
    """A file's tensors, and its header if fastrpn wrote it."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, (file.metadata() or {}).get(_KEY)  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged, cut short or not a safetensors file ({error}).") from None


def tuples(value: Any) -> Any:
    """JSON's lists as the tuples they were written from."""
    if isinstance(value, dict):
        return {key: tuples(item) for key, item in value.items()}
    return tuple(map(tuples, value)) if isinstance(value, list) else value


def build_checkpoint(path: Path, tensors: dict[str, Tensor], header: str | None) -> Checkpoint:
    try:
        settings = json.loads(header or "")
        if settings["version"] > FORMAT_VERSION:
            raise InputError(f"it has format {settings['version']}, newer than {FORMAT_VERSION}; upgrade fastrpn.")
        with torch.random.fork_rng(devices=[]):  # initialising would otherwise move the caller's generator
            network = ProposalNetwork(Architecture(**tuples(settings["architecture"])))
        weights = [name for name in tensors if name.startswith(_WEIGHTS)]
        network.load_state_dict({name.removeprefix(_WEIGHTS): tensors.pop(name) for name in weights})
        return Checkpoint(network, settings["record"], tensors)
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"{path} is not a usable fastrpn checkpoint: {error}") from None


def load_checkpoint(path: Path) -> Checkpoint:
    return build_checkpoint(path, *read_safetensors(path))
