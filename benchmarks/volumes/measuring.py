"""Time contenders in turns, and measure what each adds to the resident size."""

import ctypes
import gc
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

Calls = dict[str, Callable[[], object]]


class Cost(NamedTuple):
    seconds: float
    added_bytes: int


def measure(call: Callable[[], object]) -> Cost:
    gc.collect()
    time.sleep(0.2)  # Let the last contender's threads stop spinning.
    ctypes.CDLL(None).malloc_trim(0)  # Or else one contender would live on what another freed.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    # One thread is timed by the processor's clock, which other programs disturb less.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    before, start = _peak_bytes(), clock()
    result = call()
    cost = Cost(clock() - start, _peak_bytes() - before)
    del result
    return cost


def in_turns(calls: Calls, rounds: int = 3, patience: float = 4.0) -> dict[str, Cost]:
    """Return median times and largest peaks. A call's turns end after `patience` seconds."""
    costs: dict[str, list[Cost]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if sum(cost.seconds for cost in costs[name]) < patience:
                costs[name].append(measure(call))
    return {
        name: Cost(statistics.median(c.seconds for c in own), max(c.added_bytes for c in own))
        for name, own in costs.items()
    }


def fastest(calls: Calls) -> str:
    """Choose a peer's best settings, on a small input."""
    for call in calls.values():
        call()
    costs = in_turns(calls, rounds=2, patience=1)
    return min(costs, key=costs.__getitem__)


def best_seconds(calls: Calls, rounds: int) -> dict[str, float]:
    """Return each call's shortest time. A turn is two calls, so that one finds a warm cache."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            for _ in range(2):
                start = time.perf_counter()
                call()
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def warm_up(call: Callable[[], object], seconds: float = 1.5) -> None:
    """New threads may share a core for a second before the system spreads them."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        call()


def _peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
