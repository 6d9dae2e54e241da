"""Which device runs a call, and how much of a GPU it may take."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from outsize.devices import state
from outsize.devices.choice import HOST, Device, checked, is_gpu
from outsize.errors import OutOfMemoryError
from outsize.storage.memory import available_bytes
from outsize.units import format_size, parse_size


def device_of(arrays: Iterable[Any]) -> torch.device:
    """Of the first tensor. Files are the host's."""
    return next((checked(one.device) for one in arrays if isinstance(one, Tensor)), HOST)


def choose(
    model: nn.Module, sources: Collection[Any], given: Device | None
) -> tuple[torch.device, torch.device]:
    """Where the model lies, and where tiles run: by default, on its GPU or else on the input's."""
    inputs = device_of(sources)
    home = device_of([*model.parameters(), *model.buffers(), *sources])
    if given is not None:
        return home, checked(given)
    return home, home if is_gpu(home) else inputs


def parse_budget(device_memory: int | str | None) -> int | None:
    return None if device_memory is None else parse_size(device_memory, "device_memory")


def default_budget(device: torch.device, results: int) -> int:
    """Up to three quarters of what is free, in steps so coarse that plans seldom change."""
    share = max(state.free_bytes(device) - results, 0) * 3 // 4
    dropped = max(share.bit_length() - 3, 0)
    return share >> dropped << dropped


def require(device: torch.device, needed: int, results: int) -> None:
    if needed + results > (free := state.free_bytes(device)):
        beside = f" and {format_size(results)} for its results" * (results > 0)
        raise OutOfMemoryError(
            f"the run needs {format_size(needed)} on {device}{beside}, but {format_size(free)} is "
            "free there. Grant less GPU memory, or keep the input and the results on the host."
        )


def require_host(needed: int, results: int) -> None:
    if (free := available_bytes()) is not None and needed + results > free:
        raise OutOfMemoryError(
            f"the run needs {format_size(needed)} of memory and its results "
            f"{format_size(results)}, but {format_size(max(free, 0))} is available. Grant "
            "less memory, or write the result to a file."
        )
