"""Give each sample its own streams from the global generators of torch, NumPy and Python."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import numpy.typing as npt
import torch

from outsize.feed.order import draws_at

SAMPLES, COLLATION = 1, 2


def seeds_for(key: tuple[int, ...], indices: npt.NDArray[np.int64]) -> list[list[int]]:
    """Three seeds for each index: the generators are alike, so one seed would make them agree."""
    places = indices.view(np.uint64)[:, None] * np.uint64(3) + np.arange(3, dtype=np.uint64)
    seeds: list[list[int]] = (draws_at(key, places) >> np.uint64(32)).tolist()
    return seeds


def seed_all(seeds: Sequence[int]) -> None:
    torch.default_generator.manual_seed(seeds[0])  # `torch.manual_seed` would visit every device
    np.random.seed(seeds[1])
    random.seed(seeds[2])


def used_since(seeds: Sequence[int]) -> bool:
    """Whether anything has drawn from a generator since `seed_all(seeds)`."""
    found = _draw()
    seed_all(seeds)
    return found != _draw()


def _draw() -> tuple[float, float, float]:
    uniform = torch.rand((), dtype=torch.float64, device="cpu").item()
    return uniform, np.random.random(), random.random()


@contextmanager
def as_in_a_reader() -> Iterator[None]:
    """Run on one thread, since a sum's last bits depend on that, and put the generators back."""
    states = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()
    threads = torch.get_num_threads()
    try:
        if threads > 1:
            torch.set_num_threads(1)
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
