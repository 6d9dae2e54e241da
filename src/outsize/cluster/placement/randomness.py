"""Random state that passes between workers, so that they draw as one process would."""

from typing import NamedTuple

import torch
from torch import Tensor

from outsize.devices.choice import HOST, KIND, checked, runtime
from outsize.devices.state import generator_state, set_generator_state


class RandomState(NamedTuple):
    host: bytes
    gpu: bytes | None


def gpu_in_use() -> torch.device:
    """The current GPU, or the CPU in a process that has used none."""
    return checked(KIND) if runtime().is_initialized() else HOST


def capture() -> RandomState:
    gpu = generator_state(gpu_in_use())
    return RandomState(_bytes(torch.get_rng_state()), None if gpu is None else _bytes(gpu))


def restore(state: RandomState) -> None:
    torch.set_rng_state(_tensor(state.host))
    if state.gpu is not None:
        set_generator_state(gpu_in_use(), _tensor(state.gpu))


def _bytes(state: Tensor) -> bytes:
    return state.numpy().tobytes()


def _tensor(state: bytes) -> Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
