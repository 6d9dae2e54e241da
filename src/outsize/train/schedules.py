"""Rate schedules: each gives the factor on the rate, after `step` steps.

All but `cosine` are the `lr_policy` of that name in Caffe's solver. `steps` is the whole length.
"""

import bisect
import math
from collections.abc import Callable, Sequence


def fixed(step: int) -> float:
    return 1.0


def stepped(step: int, *, every: int, gamma: float = 0.1) -> float:
    return gamma ** (step // every)


def multistep(step: int, *, at: Sequence[int], gamma: float = 0.1) -> float:
    return gamma ** bisect.bisect_right(sorted(at), step)


def exp(step: int, *, gamma: float) -> float:
    return gamma**step


def inv(step: int, *, gamma: float, power: float) -> float:
    return math.pow(1 + gamma * step, -power)


def poly(step: int, *, steps: int, power: float = 1.0) -> float:
    return math.pow(max(1 - step / steps, 0), power)


def sigmoid(step: int, *, gamma: float, midpoint: int) -> float:
    return (1 + math.tanh(gamma * (step - midpoint) / 2)) / 2  # which cannot overflow


def cosine(step: int, *, steps: int, floor: float = 0.0) -> float:
    return floor + (1 - floor) * (1 + math.cos(math.pi * min(step / steps, 1))) / 2


def warmed_up(step: int, warmup: int) -> float:
    """A further factor, which rises evenly and is 1 for step number `warmup` and later ones."""
    return min((step + 1) / warmup, 1.0) if warmup else 1.0


SCHEDULES: dict[str, Callable[..., float]] = {
    "fixed": fixed,
    "step": stepped,
    "multistep": multistep,
    "exp": exp,
    "inv": inv,
    "poly": poly,
    "sigmoid": sigmoid,
    "cosine": cosine,
}
