"""Describe a convolution, or its transpose, as the taps that each result reads."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outsize.kernels.jobs import Window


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
    def weight_shape(self) -> tuple[int, ...]:
        """Of one group."""
        return self.outputs, self.inputs, self.z.filter, self.y.filter, self.x.filter

    @property
    def layers(self) -> int:
        """In one staged plane."""
        return self.inputs * self.y.layers * self.x.layers

    def phases(self) -> list[tuple[Phase, Phase, Phase]]:
        return list(itertools.product(self.z.phases, self.y.phases, self.x.phases))

    def taps(self, phases: tuple[Phase, Phase, Phase], window: Window) -> NDArray[np.int64]:
        """Return each tap's (plane, offset in bytes), by channel and the three axes."""
        z, y, x = (
            np.array(phase.shifts, np.int64) - axis.start
            for phase, axis in zip(phases, (self.z, self.y, self.x), strict=True)
        )
        channel, z, y, x = np.ix_(np.arange(self.inputs), z, y, x)
        layer = (y % self.y.step * self.x.layers + x % self.x.step) * self.inputs + channel
        inside = y // self.y.step * window.pitch + x // self.x.step
        return np.stack(np.broadcast_arrays(z, layer * window.layer_bytes + 4 * inside), axis=-1)
