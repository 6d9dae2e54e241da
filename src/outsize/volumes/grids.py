"""Where the voxels of a traced value lie in the model's first input, one axis at a time.

A voxel lies at the centre of what it was computed from. Strides and even kernels move that centre
by part of a voxel, which a network that scales up again learns to ignore. So a value that returns
to an earlier size, and nearly to the same place, is taken to lie on that earlier grid.
"""

from __future__ import annotations

from typing import NamedTuple


class Link(NamedTuple):
    """Along one axis, voxel `i` of an operator's result lies at `scale * i + shift` in an input."""

    scale: float = 1
    shift: float = 0
    reach: float = 0
    """How far from there its window ends."""


def stretch(scale: float) -> Link:
    """The link between two grids whose first voxels start at the same edge."""
    return Link(scale, (scale - 1) / 2)


class Ruler(NamedTuple):
    """Voxel `i` of `size` lies at `scale * i + shift` along `axis` of the first input."""

    axis: int
    size: int
    scale: float = 1
    shift: float = 0
    coarsest: float = 1
    """The largest voxel on the way here. The smaller it is, the surer the place."""
    parent: Ruler | None = None

    def follow(self, link: Link, size: int) -> Ruler:
        """The ruler of an operator's result, given this one of its input."""
        if (link.scale, link.shift, size) == (1, 0, self.size):
            return self
        scale, shift = self.scale * link.scale, self.scale * link.shift + self.shift
        coarsest = max(self.coarsest, abs(scale))
        widest, earlier = abs(scale), self
        while True:
            widest = max(widest, abs(earlier.scale))
            slack = max(widest - abs(earlier.scale) / 2, link.reach * abs(self.scale))
            gaps = (abs((scale - earlier.scale) * i + shift - earlier.shift) for i in (0, size - 1))
            if earlier.size == size and max(gaps) <= slack + 1e-9:
                return earlier._replace(coarsest=coarsest)
            if earlier.parent is None:
                return Ruler(self.axis, size, scale, shift, coarsest, self)
            earlier = earlier.parent
