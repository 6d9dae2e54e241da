"""Volumes that are made of other volumes as they are read: scaled, turned or stacked."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.errors import DataError
from outsize.volumes.files import runs
from outsize.volumes.files.layout import BATCH, CHANNELS, Layout
from outsize.volumes.files.raw import PIECE_BYTES
from outsize.volumes.files.reading import VolumeFile
from outsize.volumes.geometry import Turn, turn_onto


class _View(VolumeFile):
    def __init__(self, parts: Sequence[VolumeFile], layout: Layout, like: VolumeFile) -> None:
        super().__init__(parts[0].path, layout)
        self.parts, self.geometry, self.header = parts, like.geometry, like.header
        self.paths = [path for part in parts for path in part.paths]
        self.scratch_bytes = sum(part.scratch_bytes for part in parts)
        self.working_bytes = max(part.working_bytes for part in parts) + PIECE_BYTES

    def close(self) -> None:
        for part in self.parts:
            part.close()


class Scaled(_View):
    def __init__(self, stored: VolumeFile, slope: float, intercept: float) -> None:
        dtype = torch.float64 if stored.dtype == torch.float64 else torch.float32
        super().__init__([stored], stored.layout._replace(dtype=dtype), stored)
        self._slope, self._intercept = slope, intercept

    def read(self, region: Sequence[slice], out: Tensor) -> None:
        whole = runs.box_of(region, self.shape)
        for box in runs.pieces_in_order(whole, self.order, PIECE_BYTES // 8):
            target = out[runs.within(box, whole)]
            exact = torch.empty(target.shape, dtype=torch.float64, device="cpu")
            self.parts[0].read(runs.region_of(box), exact)
            target.copy_(exact.mul_(self._slope).add_(self._intercept))


class Turned(_View):
    """A scan with its axes permuted and flipped, so that it lies on the grid of another."""

    def __init__(self, scan: VolumeFile, turn: Turn, grid: VolumeFile) -> None:
        layout = scan.layout._replace(
            shape=tuple(scan.shape[axis] for axis in turn.axes),
            axes=grid.layout.axes,
            roles=tuple(turn.axes.index(axis) for axis in scan.order),
        )
        super().__init__([scan], layout, grid)
        self._turn = turn

    def read(self, region: Sequence[slice], out: Tensor) -> None:
        whole, (axes, flips) = runs.box_of(region, self.shape), self._turn
        back = [axes.index(axis) for axis in range(len(axes))]
        for box in runs.pieces_in_order(whole, self.order, PIECE_BYTES // 2 // out.itemsize):
            target = out[runs.within(box, whole)]
            stored = [
                slice(size - span.stop, size - span.start) if at in flips else part
                for at, (span, part, size) in enumerate(
                    zip(box, runs.region_of(box), self.shape, strict=True)
                )
            ]
            self.parts[0].read([stored[axis] for axis in back], target.permute(back))
            if flips:
                target.copy_(target.flip(flips))


class Stacked(_View):
    """Several scans on one grid as the channels of one."""

    def __init__(self, parts: Sequence[VolumeFile]) -> None:
        first = parts[0]
        for part in parts:
            if (part.shape[BATCH], part.shape[2:]) != (first.shape[BATCH], first.shape[2:]):
                raise DataError(
                    f"{part.path} has shape {part.shape} and {first.path} has {first.shape}, so "
                    "they cannot be channels of one input. Resample them to one grid."
                )
        shape = (first.shape[BATCH], sum(part.shape[CHANNELS] for part in parts), *first.shape[2:])
        dtype = first.dtype if len({part.dtype for part in parts}) == 1 else torch.float64
        super().__init__(parts, first.layout._replace(shape=shape, dtype=dtype), best_known(parts))

    def read(self, region: Sequence[slice], out: Tensor) -> None:
        wanted, start = range(self.shape[CHANNELS])[region[CHANNELS]], 0
        for part in self.parts:
            low, high = max(wanted.start, start), min(wanted.stop, start + part.shape[CHANNELS])
            if low < high:
                where = (region[BATCH], slice(low - start, high - start), *region[2:])
                part.read(where, out[:, low - wanted.start : high - wanted.start])
            start += part.shape[CHANNELS]


def best_known(scans: Sequence[VolumeFile]) -> VolumeFile:
    """The first scan, unless it does not say where it lies and another of its size does."""
    alike = (scan for scan in scans if scan.shape[2:] == scans[0].shape[2:])
    return next((scan for scan in alike if scan.geometry.measured), scans[0])


def on_one_grid(scans: Sequence[VolumeFile]) -> list[VolumeFile]:
    """Turn the scans onto the first that has a grid. Those without one are taken as they are."""
    grid = next((scan for scan in scans if scan.geometry.measured), None)
    return [_onto(grid, scan) if grid and scan.geometry.measured else scan for scan in scans]


def _onto(grid: VolumeFile, scan: VolumeFile) -> VolumeFile:
    turn = turn_onto(grid.geometry, grid.shape, scan.geometry, scan.shape)
    if turn is None:
        raise DataError(
            f"{scan.path} and {grid.path} lie on different grids: "
            f"{scan.geometry.describe(scan.shape)}, against {grid.geometry.describe(grid.shape)}. "
            "Resample one onto the grid of the other."
        )
    return scan if turn == (tuple(range(len(scan.shape))), ()) else Turned(scan, turn, grid)
