"""One process, or several under torchrun."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from fastrpn.devices import pick_device

Item = TypeVar("Item")


class Processes(NamedTuple):
    rank: int
    total: int
    device: torch.device

    def gather(self, mine: Item) -> list[Item]:
        """Every process's value, in order of rank."""
        everyones = [mine] * self.total
        if self.total > 1:
            distributed.all_gather_object(everyones, mine)
        return everyones

    def copy_from_leader(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.total > 1 else ():
            distributed.broadcast(tensor, 0)

    def wrap(self, network: nn.Module) -> nn.Module:
        # The option stops DDP from regrouping gradients after its first step, which would change the order of a
        # sum of three or more terms, and so the result of a resumed run.
        return DistributedDataParallel(network, find_unused_parameters=self.total > 2) if self.total > 1 else network


@contextmanager
def join_processes(device_name: str | None) -> Iterator[Processes]:
    device = pick_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Processes(0, 1, device)
        return
    if device.type == "cuda":
        device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=1))
    try:
        yield Processes(distributed.get_rank(), distributed.get_world_size(), device)
    finally:
        distributed.destroy_process_group()


@contextmanager
def reproducible(device: torch.device) -> Iterator[None]:
    """A GPU adds in any order unless asked not to."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.use_deterministic_algorithms(before[0], warn_only=before[1])
