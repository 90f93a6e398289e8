"""A run's folder: its checkpoints and log, each replaced atomically, so that a kill at any moment loses nothing."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastrpn.errors import InputError
from fastrpn.files import atomic_write
from fastrpn.proposer.checkpoint import load_checkpoint, save_checkpoint
from fastrpn.proposer.loading import BEST, LAST
from fastrpn.proposer.network import ProposalNetwork

LOG = "metrics.jsonl"


@dataclass
class Record:
    """What a checkpoint says about its run."""

    settings: dict[str, Any]
    data: str  # a digest of the samples
    processes: int
    step: int = 0
    best: float | None = None  # validation AR@100 of the best checkpoint
    log: list[dict[str, Any]] = field(default_factory=list)


class RunFolder:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file; a run needs a folder.")
        self.path = path

    def is_used(self) -> bool:
        return any((self.path / name).exists() for name in (LAST, BEST, LOG))

    def start(self, network: ProposalNetwork, record: Record) -> None:
        """Save a new run. An earlier one's files, and nothing else, go only once that has worked."""
        staged = self.path / ".fastrpn-new.tmp"
        save_checkpoint(staged, network, asdict(record))
        for name in (BEST, LOG):
            (self.path / name).unlink(missing_ok=True)
        staged.replace(self.path / LAST)
        self.save_log(record)

    def tidy(self) -> None:
        """Remove what a kill left half written."""
        for leftover in self.path.glob(".fastrpn-*.tmp"):
            leftover.unlink()

    def read(self) -> tuple[ProposalNetwork, Record, dict[str, Tensor]]:
        if not (self.path / LAST).exists():
            raise InputError(f"{self.path} cannot be resumed: {LAST} is missing.")
        network, record, state = load_checkpoint(self.path / LAST)
        return network, Record(**record), state

    def save_best(self, network: ProposalNetwork, record: Record) -> None:
        save_checkpoint(self.path / BEST, network, {**asdict(record), "log": record.log[-1:]})

    def save_last(self, network: ProposalNetwork, record: Record, optimizer: torch.optim.Optimizer) -> None:
        moments = optimizer.state_dict()["state"].items()
        state = {f"optimizer.{index}.{name}": value for index, entry in moments for name, value in entry.items()}
        save_checkpoint(self.path / LAST, network, asdict(record), state)
        self.save_log(record)

    def save_log(self, record: Record) -> None:
        with atomic_write(self.path / LOG) as file:
            file.write("".join(json.dumps(entry) + "\n" for entry in record.log).encode())


def restore_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Tensor]) -> None:
    state: dict[int, dict[str, Tensor]] = {}
    for key, value in saved.items():
        _, index, name = key.split(".")
        state.setdefault(int(index), {})[name] = value.clone()
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
