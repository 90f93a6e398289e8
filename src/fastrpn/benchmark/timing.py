"""Times a case, and measures its memory."""

import ctypes
import gc
import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torchvision

from fastrpn.ops.kernels.cpu import memory


@dataclass(frozen=True)
class Setup:
    """What a suite is asked to measure."""

    device: torch.device
    height: int = 800
    width: int = 1344
    batch: int | None = None  # by default 1 for inference and 2 for training
    channels: int = 256
    bfloat16: bool = False

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)


class Case(NamedTuple):
    name: str
    peer: Callable[[], object]
    ours: Callable[[], object]
    memory: bool = False


class Result(NamedTuple):
    name: str
    peer_ms: float
    ours_ms: float
    peer_mb: float | None = None
    ours_mb: float | None = None

    @property
    def ratio(self) -> float:
        return self.peer_ms / self.ours_ms


def _seconds(function: Callable[[], object], calls: int, device: torch.device) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
        if device.type != "cpu":
            torch.accelerator.synchronize()
    return (time.perf_counter() - start) / calls


def peak_mb(function: Callable[[], object], device: torch.device) -> float | None:
    """Peak memory of a call above what was in use before it. On a CPU this needs Linux and glibc."""
    gc.collect()
    memory.release()  # so that it counts
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    def high_water() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # so that reused memory counts
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    before = high_water()
    function()
    return (high_water() - before) / 1e6


def measure(case: Case, device: torch.device, rounds: int = 5) -> Result:
    """Medians over rounds that alternate between the two, after a warm-up. Short calls are repeated to fill 50 ms."""
    sides = case.peer, case.ours
    for side in sides:
        _seconds(side, 1, device)
    calls = [max(1, int(0.05 / _seconds(side, 1, device))) for side in sides]
    times = [[_seconds(side, count, device) for side, count in zip(sides, calls, strict=True)] for _ in range(rounds)]
    peer, ours = (1e3 * statistics.median(side) for side in zip(*times, strict=True))
    return Result(case.name, peer, ours, *(peak_mb(side, device) if case.memory else None for side in sides))


def describe_machine(device: torch.device) -> str:
    cpu = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return f"{hardware}; torch {torch.__version__}, torchvision {torchvision.__version__}"
