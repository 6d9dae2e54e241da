"""Resize a volume block by block, with the values of SciPy's `zoom` on the whole of it.

Splines are separable, so SciPy gives the weights along each axis, and torch applies them.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from outsize.volumes.regions import Region, Span, cut

_REACH = {0: 1, 1: 1, 3: 14}  # A cubic spline's weights fall below 1e-8 that far away.
_LONGEST = 256  # of a block's side, since the weights are a dense matrix


@dataclass(frozen=True)
class Resizing:
    """Both sizes cover the same space. Beyond its edges, the volume repeats its last voxels."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    orders: Sequence[int]
    """Of the spline along each axis."""

    def footprint(self, region: Region) -> Region:
        """What a region of the result depends on."""
        axes = zip(self.before, self.after, self.orders, region, strict=True)
        return tuple(itertools.starmap(_footprint, axes))

    def blocks(self, voxels: int) -> Iterator[Region]:
        """Cover the result. If it can, no block has more than `voxels` at any step."""
        axes = [*zip(self.before, self.after, self.orders, strict=True)]

        def widest(side: int, before: int, after: int, order: int) -> int:
            read = math.ceil(side * before / after) + 2 * _REACH[order] + 1
            return side if before == after else max(side, min(read, before))

        sides = [
            after if before == after else min(after, max(_LONGEST * after // max(before, after), 1))
            for before, after, _ in axes
        ]
        # A block that is much shorter than a spline's reach would save little.
        least = [
            1 if a == b else max(_REACH[order] // 2 * b // max(a, b), 1) for a, b, order in axes
        ]
        while longer := [at for at, side in enumerate(sides) if side > least[at]]:
            widths = [widest(side, *axis) for side, axis in zip(sides, axes, strict=True)]
            if math.prod(widths) <= voxels:
                break
            widths[-1] //= 3  # Long rows are read and written faster.
            at = max(longer, key=widths.__getitem__)
            sides[at] = -(-sides[at] // 2)
        return itertools.product(*(cut((0, n), s) for n, s in zip(self.after, sides, strict=True)))

    def along(self, axes: Sequence[int], values: Tensor, region: Region) -> Tensor:
        """Resize these spatial axes of the `footprint` of `region`, which has channels first."""
        for axis in axes:
            if self.before[axis] != self.after[axis]:
                sizes = self.before[axis], self.after[axis]
                weights = _weights(*sizes, self.orders[axis], region[axis])
                values = (values.movedim(axis + 1, -1) @ weights).movedim(-1, axis + 1)
        return values


def _footprint(before: int, after: int, order: int, span: Span) -> Span:
    if before == after:
        return span
    first, last = (math.floor(before / after * (at + 0.5) - 0.5) for at in (span[0], span[1] - 1))
    return max(first + 1 - _REACH[order], 0), min(last + 1 + _REACH[order], before)


@functools.lru_cache(maxsize=32)
def _weights(before: int, after: int, order: int, span: Span) -> Tensor:
    start, stop = _footprint(before, after, order, span)
    places = before / after * (np.arange(*span) + 0.5) - 0.5 - start
    rows = [
        ndimage.map_coordinates(impulse, [places], order=order, mode="nearest")
        for impulse in np.eye(stop - start)
    ]
    weights = torch.from_numpy(np.stack(rows)).float()
    return weights.where(weights.abs() > 1e-12, 0)  # Subnormal products would be slow.
