"""The state of Python's, NumPy's and torch's global generators."""

import pickle
import random
from collections.abc import Container
from typing import Any

import numpy as np
import torch
import xxhash


def capture() -> dict[str, Any]:
    version, words, spare = random.getstate()
    return {
        "python": [version, torch.tensor(words, device="cpu"), spare],
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }


def digests() -> dict[str, str]:
    """Equal for a generator on workers that have seeded it alike."""
    return {
        name: xxhash.xxh3_64_hexdigest(pickle.dumps(state))
        for name, state in (
            ("python", random.getstate()),
            ("numpy", np.random.get_state(legacy=False)),
            ("torch", torch.get_rng_state().tolist()),
        )
    }


def restore(state: dict[str, Any], but: Container[str]) -> None:
    if "python" not in but:
        version, words, spare = state["python"]
        random.setstate((version, tuple(words.tolist()), spare))
    if "numpy" not in but:
        np.random.set_state(state["numpy"])
    if "torch" not in but:
        torch.set_rng_state(state["torch"])
