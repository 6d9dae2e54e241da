"""Time several contenders against each other in one process."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

THREADS = 2
ZIPF_EXPONENT = 1.05
_MATRIX = torch.ones(128, 128)


def interleave(
    calls: dict[str, Callable[[int], object]],
    rounds: int = 12,
    turn: int = 6,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Return each contender's median seconds. A call gets the number of the batch to use.

    Contenders take turns, so a slow spell of the machine hits them all. A turn is several calls,
    the first of which is not counted, since it follows another contender's use of the caches. A
    matmul precedes every call and leaves torch's threads spinning, as a real model does.
    """
    warm_up = min(2, rounds)
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(warm_up + rounds):
        for name, call in calls.items():
            for repeat in range(turn):
                _MATRIX @ _MATRIX
                start = clock()
                call(number * turn + repeat)
                if number >= warm_up and repeat:
                    seconds[name].append(clock() - start)
    return {name: statistics.median(found) for name, found in seconds.items()}


def draw_ids(kind: str, rows: int, shape: tuple[int, ...], seed: int = 0) -> torch.Tensor:
    """Draw uniform ids, or Zipf ids whose popular rows are scattered over the table."""
    random = np.random.default_rng(seed)
    if kind == "uniform":
        return torch.from_numpy(random.integers(rows, size=shape))
    cumulative = np.cumsum(np.arange(1.0, rows + 1) ** -ZIPF_EXPONENT)
    ranks = np.searchsorted(cumulative, random.random(shape) * cumulative[-1])
    return torch.from_numpy(random.permutation(rows)[ranks])
