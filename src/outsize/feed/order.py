"""Which rows are held out, and in what order blocks are visited. Both are pure functions."""

import math

import numpy as np
import numpy.typing as npt

_GOLDEN = (math.sqrt(5) - 1) / 2
_GAMMA = 0x9E3779B97F4A7C15


def _mix(state: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """SplitMix64's output function."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def draws(key: tuple[int, ...], start: int, stop: int) -> npt.NDArray[np.uint64]:
    """Positions `start` to `stop` of the endless random sequence that `key` names.

    NumPy's generators do not promise the same numbers from one release to the next.
    """
    state = np.zeros(1, np.uint64)
    for part in key:
        state = _mix(state + np.uint64((part + _GAMMA) % 2**64))
    return _mix(state + np.arange(start + 1, stop + 1, dtype=np.uint64) * np.uint64(_GAMMA))


def held_out(seed: int, start: int, stop: int, fraction: float) -> npt.NDArray[np.bool_]:
    """For each row position from `start` to `stop`, whether it is kept for validation."""
    return draws((seed,), start, stop) < np.uint64(int(fraction * 2**64))


def permutation(key: tuple[int, ...], count: int) -> npt.NDArray[np.int64]:
    # With the position in the low bits, values are distinct and a plain sort is the fastest way.
    low = np.uint64((1 << count.bit_length()) - 1)
    tagged = draws(key, 0, count) & ~low | np.arange(count, dtype=np.uint64)
    tagged.sort()
    return (tagged & low).astype(np.int64)


def spread(key: tuple[int, ...], count: int, start: int, stop: int) -> list[int]:
    """Places `start` to `stop` of a tour of `range(count)` whose every stretch covers it evenly.

    The tour steps by the golden ratio, so it needs no table, and a file sorted by label gives
    each stretch the file's own mix of labels.
    """
    step = round(count * _GOLDEN)
    while math.gcd(step, count) != 1:
        step += 1
    origin = int(draws(key, 0, 1)[0])
    return [(origin + place * step) % count for place in range(start, min(stop, count))]
