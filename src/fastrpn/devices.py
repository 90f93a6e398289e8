"""Choosing a device by name."""

import torch

from fastrpn.errors import InputError


def pick_device(name: str | torch.device | None) -> torch.device:
    """The named device, checked; for None, CUDA where there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {name} cannot be used: {str(error).splitlines()[0]}") from None
