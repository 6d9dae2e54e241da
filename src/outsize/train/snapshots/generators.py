"""The state of Python's, NumPy's and torch's global generators, and of some GPUs'."""

import pickle
import random
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from outsize.devices import choice
from outsize.devices.state import generator_state, set_generator_state


def _or_current(gpus: Sequence[torch.device]) -> Sequence[torch.device]:
    """Without any, take the GPU that this process is using, if it is using one."""
    if gpus or not choice.runtime().is_initialized():
        return gpus
    return [choice.checked(choice.KIND)]


def capture(gpus: Sequence[torch.device] = ()) -> dict[str, Any]:
    """The present states, for `restore`."""
    version, words, spare = random.getstate()
    return {
        "python": [version, torch.tensor(words, device="cpu"), spare],
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "gpus": [generator_state(gpu) for gpu in _or_current(gpus)],
    }


def digests(gpus: Sequence[torch.device]) -> dict[str, str]:
    """Equal for a generator on workers that have seeded it alike."""
    return {
        name: xxhash.xxh3_64_hexdigest(pickle.dumps(state))
        for name, state in (
            ("python", random.getstate()),
            ("numpy", np.random.get_state(legacy=False)),
            ("torch", torch.get_rng_state().tolist()),
            ("gpus", [np.asarray(generator_state(gpu)).tobytes() for gpu in _or_current(gpus)]),
        )
    }


def restore(state: dict[str, Any], but: Container[str], gpus: Sequence[torch.device] = ()) -> None:
    """GPUs are paired in order, whatever their numbers. One without a partner is left alone."""
    if "python" not in but:
        version, words, spare = state["python"]
        random.setstate((version, tuple(words.tolist()), spare))
    if "numpy" not in but:
        np.random.set_state(state["numpy"])
    if "torch" not in but:
        torch.set_rng_state(state["torch"])
    if "gpus" not in but:
        for gpu, saved in zip(_or_current(gpus), state.get("gpus", ()), strict=False):
            set_generator_state(gpu, saved)
