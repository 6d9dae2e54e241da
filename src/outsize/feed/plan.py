"""Which positions of an epoch each worker reads at each step. Arithmetic alone decides that."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from outsize.errors import ArgumentError
from outsize.feed.order import shuffled

_FORMAT = 1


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
