"""Boxes in a volume. A region has one `(start, stop)` for each spatial axis; these come last."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

Span = tuple[int, int]
Region = tuple[Span, ...]


def lengths(region: Region) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in region)


def whole(sizes: Sequence[int]) -> Region:
    return tuple((0, size) for size in sizes)


def crop(tensor: Tensor, holds: Region, wanted: Region) -> Tensor:
    """A view of `wanted` in a tensor that holds the region `holds`."""
    if holds == wanted:
        return tensor
    slices = (slice(a - at, b - at) for (at, _), (a, b) in zip(holds, wanted, strict=True))
    index: tuple[Any, ...] = (..., *slices)
    return tensor[index]


def overlap(first: Region, second: Region) -> Region | None:
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return common if all(start < stop for start, stop in common) else None


def cut(span: Span, length: int) -> list[Span]:
    return [(start, min(start + length, span[1])) for start in range(*span, length)]


def tile_count(region: Region, tile: Sequence[int]) -> int:
    return math.prod(-(-size // length) for size, length in zip(lengths(region), tile, strict=True))


def blocks(region: Region, voxels: int) -> Iterator[Region]:
    """Cover a region with blocks of at most `voxels`, each as contiguous as it can be."""
    cuts: list[list[Span]] = []
    for span in reversed(region):
        cuts.insert(0, cut(span, max(voxels, 1)))
        voxels //= span[1] - span[0]
    return itertools.product(*cuts)


def unwrap(span: Span, size: int) -> list[tuple[Span, Span]]:
    """Split a span of an axis that repeats for ever: each piece, and the voxels that it shows."""
    pieces = []
    for base in range(span[0] // size * size, span[1], size):
        start, stop = max(span[0], base), min(span[1], base + size)
        pieces.append(((start, stop), (start - base, stop - base)))
    return pieces


def slabs(seams: Sequence[int], size: int) -> list[Span]:
    """Each worker's share of a first axis of `size`, in proportion to the input's `seams`."""
    return list(itertools.pairwise(seam * size // seams[-1] for seam in seams))


def even_seams(size: int, workers: int) -> tuple[int, ...]:
    return tuple(size * worker // workers for worker in range(workers + 1))
