"""Where a region of a C-order array lies in its file. All of it is counted in elements."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

Box = tuple[range, ...]


def box_of(region: Sequence[slice], shape: Sequence[int]) -> Box:
    box = tuple(
        range(part.start or 0, size if part.stop is None else part.stop, part.step or 1)
        for part, size in zip(region, shape, strict=True)
    )
    for axis, size in zip(box, shape, strict=True):
        if axis.step != 1 or not 0 <= axis.start <= axis.stop <= size:
            raise IndexError(f"{tuple(region)} is not a region of an array of {tuple(shape)}.")
    return box


def region_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in box)


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    """The part of `box` that lies in `outer`, counted from the corner of `outer`."""
    return tuple(
        slice(max(axis.start, around.start) - around.start, axis.stop - around.start)
        for axis, around in zip(box, outer, strict=True)
    )


def widened(box: Box, shape: Sequence[int], gap: int, most: int) -> Box:
    """Take in inner axes whole, while that fills gaps of at most `gap` and they fit in `most`."""
    inner = 1
    for axis in range(len(shape) - 1, 0, -1):
        missing = (shape[axis] - len(box[axis])) * inner
        inner *= shape[axis]
        if missing and (missing > gap or inner > most):
            break
        box = (*box[:axis], range(shape[axis]), *box[axis + 1 :])
    return box


def pieces(box: Box, most: int) -> Iterator[Box]:
    """Cut a box, in C order, into boxes of at most `most` elements."""
    sizes = [len(axis) for axis in box]
    if 0 in sizes:
        return
    cut = next(axis for axis in range(len(box)) if math.prod(sizes[axis + 1 :]) <= most)
    step = most // math.prod(sizes[cut + 1 :])
    for corner in itertools.product(*box[:cut]):
        outer = [range(index, index + 1) for index in corner]
        for first in range(0, sizes[cut], step):
            yield (*outer, box[cut][first : first + step], *box[cut + 1 :])


def pieces_in_order(box: Box, order: Sequence[int], most: int) -> Iterator[Box]:
    """Like `pieces`, for a file whose axes are in `order`, from the slowest."""
    for piece in pieces(tuple(box[axis] for axis in order), most):
        yield tuple(piece[order.index(axis)] for axis in range(len(box)))


def blocks(box: Box, sides: Sequence[int]) -> Iterator[Box]:
    """Cut a box along the lines of a grid."""
    cuts = [
        [
            range(max(start, axis.start), min(start + side, axis.stop))
            for start in range(axis.start - axis.start % side, axis.stop, side)
        ]
        for axis, side in zip(box, sides, strict=True)
    ]
    return itertools.product(*cuts)


def run_length(box: Box, shape: Sequence[int]) -> int:
    return math.prod(map(len, box[_run_axis(box, shape) :]))


def run_starts(box: Box, shape: Sequence[int]) -> list[int]:
    """Where each unbroken run of the box begins, in C order."""
    cut = _run_axis(box, shape)
    starts = np.zeros(1, np.int64)
    for axis, size in zip((*box[:cut], box[cut][:1]), shape, strict=False):
        starts = (starts[:, None] * size + np.arange(axis.start, axis.stop)).ravel()
    return (starts * math.prod(shape[cut + 1 :])).tolist()


def _run_axis(box: Box, shape: Sequence[int]) -> int:
    return max((axis for axis, size in enumerate(shape) if len(box[axis]) < size), default=0)
