"""The order of samples: which positions each worker reads at each step, and what lies at them.

All of it is a pure function of a key and a position. Snapshots hold positions in these orders, so
a change to one needs a new format of the feed's state.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from outsize.errors import ArgumentError
from outsize.storage.splitmix import GAMMA, mix

_FORMAT = 1

_GOLDEN = (math.sqrt(5) - 1) / 2
_CHUNK = 1 << 13  # places worked out at a time, so that small batches share NumPy's overhead


class Span(NamedTuple):
    """Positions `start` to `stop` in one epoch's order. If it is empty, `start` is still valid."""

    seed: int
    shuffle: bool
    epoch: int
    start: int
    stop: int

    def indices(self, samples: int) -> npt.NDArray[np.int64]:
        if self.shuffle:
            return shuffled((self.seed, self.epoch), samples, self.start, self.stop)
        return np.arange(self.start, self.stop)

    def describe(self) -> str:
        return f"the batch at place {self.start} of epoch {self.epoch}"


@dataclass(frozen=True)
class Plan:
    """All that the global batches depend on."""

    samples: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    fingerprint: str | None  # of the data, if the dataset has one

    @property
    def batches(self) -> int:
        whole, rest = divmod(self.samples, self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def total(self, batch: int) -> int:
        return min(self.batch_size, self.samples - batch * self.batch_size)

    def share(self, epoch: int, batch: int, rank: int, workers: int) -> Span:
        """Workers take consecutive pieces of a global batch, the larger pieces first."""
        each, extra = divmod(self.total(batch), workers)
        count = each + (rank < extra)
        start = batch * self.batch_size + (rank * each + min(rank, extra) if count else 0)
        return Span(self.seed, self.shuffle, epoch, start, start + count)

    def state(self, epoch: int, position: int) -> dict[str, Any]:
        return {"format": _FORMAT, **asdict(self), "epoch": epoch, "position": position}

    def place(self, state: Mapping[str, Any]) -> tuple[int, int]:
        """The epoch and position of a saved state, provided that it belongs to this plan."""
        if not isinstance(state, Mapping) or not state.keys() >= self.state(0, 0).keys():
            raise ArgumentError("this is not a feed's state. Pass what `Feed.state_dict` returned.")
        if state["format"] != _FORMAT:
            raise ArgumentError(
                f"the feed's state has format {state['format']}, but this release reads format "
                f"{_FORMAT}. Upgrade Outsize."
            )
        if found := differences(asdict(self), "here", state, "in the state"):
            raise ArgumentError(
                f"the state was saved by a different feed: {found}. "
                "Resume with the same data and settings, or start a new run."
            )
        epoch, position = state["epoch"], state["position"]
        whole = type(epoch) is type(position) is int
        if not (whole and epoch >= 0 and 0 <= position <= self.batches):
            raise ArgumentError(
                f"the feed's state is damaged: epoch {epoch!r} has no position {position!r}."
            )
        return epoch, position


def differences(ours: Mapping[str, Any], here: str, theirs: Mapping[str, Any], there: str) -> str:
    """Spell out where `theirs` departs from `ours`. The text is empty if it nowhere does."""
    spoken = {"samples": "the number of samples", "fingerprint": "the data's fingerprint"}
    return "; ".join(
        f"{spoken.get(name, name)} is {value} {here} but {theirs.get(name)} {there}"
        for name, value in ours.items()
        if theirs.get(name) != value
    )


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
