"""Turn what a user names into a device that exists."""

import contextlib
import os
from typing import Any

import torch

from outsize.devices.lists import GpuList, parse_gpus
from outsize.errors import ArgumentError, UnsupportedError

HOST = torch.device("cpu")
KIND = "cuda"
Device = str | int | torch.device


def is_gpu(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def runtime() -> Any:
    """`torch.cuda`, or the module that stands in for it."""
    return getattr(torch, KIND)


def checked(device: Device | None) -> torch.device:
    """None is the CPU, and a number is that GPU. A GPU comes back with its number."""
    if device is None:
        return HOST
    if isinstance(device, int) and not isinstance(device, bool):
        return _gpu(device)
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError):
        raise ArgumentError(
            f'{device!r} is not a device. Give "cpu", "{KIND}", "{KIND}:1" or the number of a GPU.'
        ) from None
    if found.type == "cpu":
        return HOST
    if found.type != KIND:
        raise UnsupportedError(f'device "{found}" is not supported. Use "cpu" or "{KIND}".')
    number: int | None = found.index
    if number is None:  # Asking for the current device would start CUDA, which bars forking.
        number = runtime().current_device() if runtime().is_initialized() else 0
    return _gpu(number)


def gpus(given: GpuList) -> list[torch.device]:
    """The devices of a list such as `"0,1,3"` or `"all"`. Counting them does not start CUDA."""
    numbers = parse_gpus(given)
    if numbers is None and not runtime().device_count():
        raise ArgumentError(f"there is no GPU: {_why_none()}.")
    return [_gpu(number) for number in numbers or range(runtime().device_count())]


def use(device: torch.device) -> None:
    """Make `device` the current one of this thread."""
    if is_gpu(device):
        runtime().set_device(device)


def on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make `device` the current one for a block. Triton launches there, wherever tensors lie."""
    return runtime().device(device) if is_gpu(device) else contextlib.nullcontext()


def _gpu(number: int) -> torch.device:
    count = runtime().device_count()
    if 0 <= number < count:
        return torch.device(KIND, number)
    if not count:
        raise ArgumentError(f"GPU {number} does not exist: {_why_none()}.")
    known = "only GPU 0" if count == 1 else f"GPUs 0 to {count - 1}"
    raise ArgumentError(f"GPU {number} does not exist: torch finds {known}{_restriction()}.")


def _why_none() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    return f"torch finds no GPU with a working driver{_restriction()}"


def _restriction() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if visible is None else f", with CUDA_VISIBLE_DEVICES={visible!r}"
