"""Describe a convolution, or its transpose, as the taps that each result reads."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Triple = tuple[int, int, int]


class Phase(NamedTuple):
    """The results at `spread * p + remainder`. Each reads the input at `step * p + shift`."""

    remainder: int
    taps: tuple[int, ...]  # places in the filter
    shifts: tuple[int, ...]  # rising


class Axis(NamedTuple):
    size: int  # of the results
    filter: int
    step: int
    phases: tuple[Phase, ...]

    @classmethod
    def forward(cls, size: int, filter: int, stride: int, dilation: int, before: int) -> "Axis":
        shifts = tuple(tap * dilation - before for tap in range(filter))
        return cls(size, filter, stride, (Phase(0, tuple(range(filter)), shifts),))

    @classmethod
    def transposed(cls, size: int, filter: int, stride: int, dilation: int, before: int) -> "Axis":
        phases = []
        for remainder in range(stride):
            gaps = {tap: remainder + before - tap * dilation for tap in reversed(range(filter))}
            shifts = {tap: gap // stride for tap, gap in gaps.items() if gap % stride == 0}
            phases.append(Phase(remainder, tuple(shifts), tuple(shifts.values())))
        return cls(size, filter, 1, tuple(phases))

    @property
    def spread(self) -> int:
        return len(self.phases)

    @property
    def positions(self) -> int:
        return -(-self.size // self.spread)

    @property
    def start(self) -> int:
        return min(shift for phase in self.phases for shift in phase.shifts)

    @property
    def span(self) -> int:
        return max(shift for phase in self.phases for shift in phase.shifts) - self.start + 1

    @property
    def layers(self) -> int:
        """How many of the `step` interleaved subsequences of the input are staged."""
        return min(self.step, self.span)

    @property
    def halo(self) -> int:
        """How much longer each of those is than the results."""
        return (self.span - 1) // self.step

    @property
    def is_dense(self) -> bool:
        """Whether neighbouring results and neighbouring taps both read neighbouring inputs."""
        return self.step == self.spread == 1 and self.span == self.filter


class Stencil(NamedTuple):
    samples: int
    groups: int
    inputs: int  # channels in a group
    outputs: int
    z: Axis
    y: Axis
    x: Axis

    @property
    def filter_size(self) -> int:
        return self.z.filter * self.y.filter * self.x.filter

    @property
    def layers(self) -> int:
        """In one staged plane."""
        return self.inputs * self.y.layers * self.x.layers

    def phases(self) -> list[tuple[Phase, Phase, Phase]]:
        return list(itertools.product(self.z.phases, self.y.phases, self.x.phases))

    def taps(
        self, phases: tuple[Phase, Phase, Phase], pitch: int, layer_bytes: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return, by channel and three axes, each tap's (plane, offset) and place in the filter."""
        channels = np.arange(self.inputs)
        z, y, x = (
            np.array(phase.shifts, np.int64) - axis.start
            for phase, axis in zip(phases, (self.z, self.y, self.x), strict=True)
        )
        channel, z, y, x = np.meshgrid(channels, z, y, x, indexing="ij")
        layer = (y % self.y.step * self.x.layers + x % self.x.step) * self.inputs + channel
        offset = layer * layer_bytes + 4 * (y // self.y.step * pitch + x // self.x.step)
        sizes = (self.inputs, self.z.filter, self.y.filter, self.x.filter)
        places = np.arange(math.prod(sizes)).reshape(sizes)
        chosen = np.ix_(channels, *(np.array(phase.taps, np.int64) for phase in phases))
        return np.stack([z, offset], axis=-1), places[chosen]
