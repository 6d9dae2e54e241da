"""Random orders and choices, as pure functions of a key and a position.

Snapshots hold positions in these orders, so a change to one needs a new format of the feed's state.
"""

import functools
import math

import numpy as np
import numpy.typing as npt

from outsize.storage.splitmix import GAMMA, mix

_GOLDEN = (math.sqrt(5) - 1) / 2
_CHUNK = 1 << 13  # places worked out at a time, so that small batches share NumPy's overhead


def draws(key: tuple[int, ...], start: int, stop: int) -> npt.NDArray[np.uint64]:
    """Positions `start` to `stop` of the endless random sequence that `key` names."""
    return draws_at(key, np.arange(start, stop, dtype=np.uint64))


def draws_at(key: tuple[int, ...], places: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """NumPy's generators do not promise the same numbers from one release to the next."""
    return mix(_origin(key) + (places + np.uint64(1)) * np.uint64(GAMMA))


@functools.lru_cache(maxsize=16)
def _origin(key: tuple[int, ...]) -> npt.NDArray[np.uint64]:
    state = np.zeros(1, np.uint64)
    for part in key:
        state = mix(state + np.uint64((part + GAMMA) % 2**64))
    return state


def held_out(seed: int, start: int, stop: int, fraction: float) -> npt.NDArray[np.bool_]:
    """For each row position from `start` to `stop`, whether it is kept for validation."""
    return draws((seed,), start, stop) < np.uint64(int(fraction * 2**64))


def permutation(key: tuple[int, ...], count: int) -> npt.NDArray[np.int64]:
    # With the position in the low bits, values are distinct and a plain sort is the fastest way.
    low = np.uint64((1 << count.bit_length()) - 1)
    tagged = draws(key, 0, count) & ~low | np.arange(count, dtype=np.uint64)
    tagged.sort()
    return (tagged & low).astype(np.int64)


class Tour:
    """A visit to each of `range(count)`, whose every stretch covers the range evenly.

    The tour steps by the golden ratio, so it needs no table, and a file sorted by label gives
    each stretch the file's own mix of labels.
    """

    def __init__(self, key: tuple[int, ...], count: int) -> None:
        self._count = count
        self._origin = int(draws(key, 0, 1)[0])
        self._step = round(count * _GOLDEN)
        while math.gcd(self._step, count) != 1:
            self._step += 1

    def visits(self, start: int, stop: int) -> list[int]:
        return [(self._origin + place * self._step) % self._count for place in range(start, stop)]

    def place_of(self, visit: int) -> int:
        return (visit - self._origin) * pow(self._step, -1, self._count) % self._count


def shuffled(key: tuple[int, ...], count: int, start: int, stop: int) -> npt.NDArray[np.int64]:
    """Places `start` to `stop` of a random order of `range(count)`, which needs no table."""
    pieces = [
        _shuffled_chunk(key, count, first)[max(start - first, 0) : stop - first]
        for first in range(start - start % _CHUNK, stop, _CHUNK)
    ]
    return np.concatenate(pieces) if pieces else np.empty(0, np.int64)


@functools.lru_cache(maxsize=4)
def _shuffled_chunk(key: tuple[int, ...], count: int, first: int) -> npt.NDArray[np.int64]:
    side = math.isqrt(count - 1) + 1
    # A small square needs more rounds before all of its orders are about equally likely.
    rounds = draws(key, 0, 6 if side > 256 else 16)
    places = _feistel(np.arange(first, min(first + _CHUNK, count), dtype=np.uint64), side, rounds)
    # Whatever lands beyond `count` goes round again, which keeps the mapping one to one.
    while (beyond := np.flatnonzero(places >= np.uint64(count))).size:
        places[beyond] = _feistel(places[beyond], side, rounds)
    return places.view(np.int64)


def _feistel(
    places: npt.NDArray[np.uint64], side: int, rounds: npt.NDArray[np.uint64]
) -> npt.NDArray[np.uint64]:
    """Permute `range(side * side)`, by shifting each coordinate in turn by a hash of the other."""
    size, half = np.uint64(side), np.uint64(32)
    left = places // size
    right = places - left * size
    for salt in rounds:
        left += (mix(right + salt) >> half) * size >> half
        left, right = right, np.minimum(left, left - size)  # the remainder, as unsigned wraps round
    return left * size + right
