"""Where a model is trained, and in what precision."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from outsize.devices.choice import is_gpu
from outsize.errors import ArgumentError
from outsize.feed import Feed

Precision = Literal["float32", "bfloat16"]
Autocast = Callable[[], contextlib.AbstractContextManager[object]]


def autocast(precision: Precision, device: torch.device) -> Autocast:
    """What forward passes and losses run within. Weights and gradients keep their dtype."""
    if precision == "float32":
        return contextlib.nullcontext
    if precision == "bfloat16":
        return partial(torch.autocast, device.type, torch.bfloat16)
    raise ArgumentError(f'precision must be "float32" or "bfloat16", not {precision!r}.')


def gpu_of(model: nn.Module) -> torch.device | None:
    """The first GPU that holds some of the model. Its tables may be on the host all the same."""
    devices = (tensor.device for tensor in chain(model.parameters(), model.buffers()))
    return next(filter(is_gpu, devices), None)


def follow_parameters(optimizer: Optimizer) -> None:
    """Move the state that an optimizer had before its model moved. Adagrad's is there at once."""
    for group in optimizer.param_groups:
        counts_there = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            for name, value in (state := optimizer.state.get(parameter, {})).items():
                moves = isinstance(value, Tensor) and (name != "step" or counts_there)
                if moves and value.device != parameter.device:
                    state[name] = value.to(parameter.device)


@contextlib.contextmanager
def feeding(device: torch.device, feeds: Iterable[Feed | None]) -> Iterator[None]:
    """For a block, those that were given no device of their own have this one."""
    undecided = [feed for feed in feeds if feed is not None and feed.device is None]
    try:
        for feed in undecided:
            feed.device = device
        yield
    finally:
        for feed in undecided:
            feed.device = None
