"""The state of Python's, NumPy's and torch's global generators."""

import random
from typing import Any

import numpy as np
import torch


def capture() -> dict[str, Any]:
    version, words, spare = random.getstate()
    return {
        "python": [version, torch.tensor(words, device="cpu"), spare],
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }


def restore(state: dict[str, Any]) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
