"""Estimate the time and the memory of one pass, for every shape of tile at once.

Footprints are separable, so each axis is traced alone and the three are multiplied out. Times are
nanoseconds, and only serve to compare. Memory is meant never to be too low.

The values that come from gathered volumes take memory beside it, for as long as they are kept.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from outsize.volumes.graph import Function, Gathering, Graph, Indices, Reduction, Value
from outsize.volumes.planning.chains import Chain, Spans, as_spans
from outsize.volumes.regions import Span, cut, slabs

Grid = npt.NDArray[np.float64]
"""A number for each shape of tile."""
Order = tuple[int, ...]
"""The spatial axes of a file, slowest first, with -1 where the channels come."""

CALL_LIMIT = 2**31
"""On a GPU, operands have fewer elements: with more, convolutions have returned zeros."""
TOO_LARGE = 2**62
"""Stands for the memory of a tile that reaches `CALL_LIMIT`."""
GPU_THREADS = 128
"""A GPU is reckoned as this many cores."""
TIME_TO_CROSS = 0.15
"""For a byte between the host and a GPU."""

_SLACK = 1.5  # for blocks that are larger than asked, and those that lie idle
_CACHE_BYTES = 12 << 20  # for each thread
_TIME_PER_BYTE = 0.06  # of one core, in the cache
_TIME_TO_MAP = 0.3  # for a byte that is touched for the first time
_TIME_PER_RUN = 4000  # of consecutive bytes in a file
_TIME_PER_TILE = 60_000.0
_FEWEST_VOXELS = 4096
_ROW_START = 24  # A row takes as long as if it had this many more voxels.


def order_of(order: Sequence[int], axes: int) -> Order:
    """From the order of all of a tensor's axes. The batch is taken to be slowest."""
    leading = len(order) - axes
    return tuple(axis - leading for axis in order if axis - leading >= -1)


class Choice(NamedTuple):
    tile: tuple[int, ...]
    tiles: int
    """How many, over all workers."""
    time: float
    memory: int


class _Axis(NamedTuple):
    lengths: list[int]
    counts: Indices
    tiles: Spans
    """Those of every length, one after another."""


@functools.lru_cache(maxsize=64)
def _candidates(spans: tuple[Span, ...]) -> _Axis:
    size = max(stop - start for start, stop in spans)
    parts = (base << shift for base in (2, 3) for shift in range(size.bit_length()))
    even = {-(-size // count) for count in parts}
    # Tiles that start at multiples of 4 need narrower halos after a stride.
    lengths = {size, *(-(-n // 4) * 4 for n in even if n >= 8), *(n for n in (1, 2, 4) if n < size)}
    ordered = sorted(lengths, reverse=True)
    cuts = [[tile for span in spans for tile in cut(span, length)] for length in ordered]
    tiles = as_spans([tile for tiles in cuts for tile in tiles])
    return _Axis(ordered, np.array([*map(len, cuts)]), tiles)


def _outer(factors: Sequence[Indices | Grid]) -> Grid:
    return functools.reduce(np.multiply.outer, factors, np.ones(()))


class Costs:
    def __init__(
        self,
        chain: Chain,
        reductions: Sequence[Reduction],
        seams: Sequence[int],
        threads: int,
        on_gpu: bool,
    ) -> None:
        self._chain, self._reduces, self._workers = chain, bool(reductions), len(seams) - 1
        self._fills_target = bool(chain.steps) and chain.root.operator.fills_target
        root = chain.root
        is_plain = root.dtype == torch.float32 and len(root.leading) == 2 and not root.channels_last
        self._are_lean = is_plain and not on_gpu and all(op.is_lean for op in reductions)
        first, *others = chain.root.spatial
        spans = [tuple(slabs(seams, first)), *(((0, size),) for size in others)]
        self._axes = [*map(_candidates, spans)]
        values = (*chain.reads, *chain.steps)
        self._sums: dict[Value, list[Indices]] = {value: [] for value in values}
        self._longest: dict[Value, list[Indices]] = {value: [] for value in values}
        for index, axis in enumerate(self._axes):
            firsts = np.cumsum(axis.counts) - axis.counts
            for value, (start, stop) in chain.footprints(index, axis.tiles)[0].items():
                self._sums[value].append(np.add.reduceat(stop - start, firsts))
                self._longest[value].append(np.maximum.reduceat(stop - start, firsts))
        self._voxels = {value: _outer(lengths) for value, lengths in self._longest.items()}
        self._counts = _outer([axis.counts for axis in self._axes])
        self._threads, self._on_gpu = threads, on_gpu

    def _workspace(self, step: Value) -> Grid:
        per_input, per_result = step.operator.workspace
        x, result = self._padded(step)
        return per_input * x + per_result * result

    def _padded(self, step: Value) -> list[Grid]:
        """The voxels of a step's first input and of its result, as torch's operator sees them."""
        chain, both = self._chain, (step.inputs[0], step)
        lengths = step.operator.padded(*(chain.own_order(v, self._longest[v]) for v in both))
        pairs = zip(both, lengths, strict=True)
        return [_outer([own[axis] for axis in chain.turns[value]]) for value, own in pairs]

    def _largest_operand(self) -> Grid:
        voxels = [*self._voxels.items()]
        for step in self._chain.steps:
            voxels += zip((step.inputs[0], step), self._padded(step), strict=True)
        elements = [math.prod(value.leading) * count for value, count in voxels]
        weights = max((math.prod(value.shape) for value in self._chain.wholes), default=0)
        return functools.reduce(np.maximum, elements, np.full(self._counts.shape, float(weights)))

    def _in_transit(self, backward: bool) -> Grid:
        """What comes to a GPU or leaves it, for one tile and for the one before."""
        chain, moved = self._chain, [*self._chain.reads, self._chain.root]
        if backward:
            used = [source for step in chain.steps for source in step.inputs]
            moved += [chain.root, *(v for v in used if v.requires_grad and v in chain.reads)]
        return 2 * functools.reduce(np.add, (self._voxels[v] * v.voxel_bytes for v in moved))

    def _memory(
        self, backward: bool, stored: Collection[Value], at_hand: Collection[Value]
    ) -> Grid:
        """Tiles of the values `at_hand` are views, and take none."""
        chain = self._chain
        viewed = {v for v in (*chain.reads, *[chain.root] * self._fills_target) if v in at_hand}
        sizes = {v: n * v.voxel_bytes * (v not in viewed) for v, n in self._voxels.items()}
        summing = self._voxels[chain.root] * math.prod(chain.root.leading) * 12
        summing *= not (self._are_lean and self._fills_target and chain.root in stored)
        peak = sizes[chain.root] + (summing if self._reduces else 0)
        if backward:  # Every value is kept, and has a gradient.
            for step in chain.steps:
                peak = np.maximum(
                    peak, 2 * self._workspace(step) + sum(sizes[v] for v in step.inputs)
                )
            return peak + sizes[chain.root] + 2 * sum(sizes.values())
        ends = {value: step.index for value, step in chain.last_use.items()}
        ends[chain.root] = chain.root.index + 1
        for step in reversed(chain.steps):
            for source in step.inputs if step.operator.views else ():
                ends[source] = max(ends[source], ends[step])
        live: set[Value] = set()
        total = np.zeros_like(peak)
        for step in chain.steps:
            for value in {step, *step.inputs} - live:
                total += sizes[value]
                live.add(value)
            peak = np.maximum(peak, total + self._workspace(step))
            for value in [value for value in live if ends[value] <= step.index]:
                total -= sizes[value]
                live.remove(value)
        return np.maximum(peak, total + (summing if self._reduces else 0))

    def _time(self, memory: Grid, files: Mapping[Value, Order]) -> Grid:
        chain, rows = self._chain, _ROW_START * self._axes[-1].counts
        computing, calls = np.zeros_like(memory), _TIME_PER_TILE
        # No tile that keeps a GPU busy fits its cache, so there a smaller one gains nothing.
        misses = 2 if self._on_gpu else 1 + np.minimum(memory / (_CACHE_BYTES * self._threads), 2)
        for value, sums in self._sums.items():
            voxels = _outer([*sums[:-1], sums[-1] + rows])
            is_summed = self._reduces and value is chain.root
            is_lean = self._are_lean and self._fills_target
            sweeps = 2 + is_summed * (1 if is_lean else 4)
            # What is read, or only written, misses the cache whatever the size of the tile.
            passes_through = value in chain.reads or (
                value is chain.root and (is_lean or not is_summed)
            )
            moved = voxels * (value.voxel_bytes * sweeps * _TIME_PER_BYTE)
            computing += moved * (2 if passes_through else misses)
            if value not in chain.reads:
                computing += voxels * value.operator.time_per_voxel
                calls += value.operator.time_per_call
        time: Grid = computing / self._threads
        time += self._counts * (calls + 150_000 * self._reduces)
        for value in chain.reads if self._on_gpu else ():
            if value.op is None:  # What is stored may well stay on the GPU.
                time += _outer(self._sums[value]) * (value.voxel_bytes * TIME_TO_CROSS)
        for value, order in files.items():
            time += self._runs(value, order) * _TIME_PER_RUN
        return time / self._workers

    def _runs(self, value: Value, order: Order) -> Grid:
        """How many unbroken stretches of a file the tiles of a value take."""
        runs, broken = np.ones_like(self._counts), np.zeros(self._counts.shape, dtype=bool)
        sums, counts = np.ix_(*self._sums[value]), np.ix_(*(axis.counts for axis in self._axes))
        for own in reversed(order):
            if own < 0:
                runs *= np.where(broken, math.prod(value.leading), 1)
            else:
                axis = self._chain.turns[value].index(own)
                runs *= np.where(broken, sums[axis], counts[axis])
                broken |= counts[axis] > 1
        return runs

    def options(
        self,
        backward: bool,
        files: Mapping[Value, Order],
        stored: Collection[Value] = (),
        at_hand: Collection[Value] = (),
    ) -> "Options":
        """`files` has the values that are read from or written to one.

        Of those that are `stored`, those `at_hand` lie whole in the memory that has the tiles.
        """
        memory = self._memory(True, (), ()) if backward else self._memory(False, stored, at_hand)
        time = self._time(memory, files) * (3 if backward else 1)
        wholes = {*self._chain.wholes}
        copies = 2 * max((value.nbytes for value in wholes), default=0)
        if backward:  # Gradients are summed in float64.
            wholes.update(value for value in self._chain.reads if not value.volume)
            copies = 2 * copies + sum(8 * math.prod(v.shape) for v in wholes if v.requires_grad)
        time += memory * _TIME_TO_MAP / self._threads
        # Tiles so small that the run would never end are no way to save memory.
        most = max(math.prod(self._chain.root.spatial) // _FEWEST_VOXELS, 1024 * self._workers)
        memory = memory * _SLACK + copies
        if self._on_gpu:
            memory += self._in_transit(backward) + sum(v.nbytes for v in self._chain.wholes)
            memory = np.where(self._largest_operand() < CALL_LIMIT, memory, TOO_LARGE)
        memory = np.where(self._counts <= most, memory, np.inf)
        return Options([axis.lengths for axis in self._axes], self._counts, time, memory)


class Options(NamedTuple):
    lengths: list[list[int]]
    counts: Grid
    time: Grid
    memory: Grid

    def best(self, room: float) -> Choice:
        """The fastest that fits, or else the smallest."""
        fits = self.memory <= min(room, TOO_LARGE / 2)
        scores = np.where(fits, self.time, np.inf) if fits.any() else self.memory
        at = np.unravel_index(scores.argmin(), scores.shape)
        tile = tuple(lengths[index] for lengths, index in zip(self.lengths, at, strict=True))
        return Choice(tile, int(self.counts[at]), float(self.time[at]), math.ceil(self.memory[at]))


def _learns(graph: Graph) -> bool:
    return any(value.requires_grad for value in graph.outputs)


def last_uses(graph: Graph) -> dict[Value, Value]:
    """The values that can be dropped early, each with the function that is the last to read it.

    Any pass may compute an operator again, so what operators read stays until the end.
    """
    if _learns(graph):
        return {}
    live = graph.live()
    ends = {source: value for value in live for source in value.wholes if source.origin}
    kept = {*graph.outputs, *(value for value, _ in graph.updates)}
    kept.update(source for v in live if v.volume for source in (*v.inputs, *v.wholes))
    return {value: end for value, end in ends.items() if value not in kept}


def gathered_bytes(graph: Graph) -> int:
    """The most that gathered values take at once. Tiles are planned as if they always did."""
    values = [value for value in graph.live() if value.origin]
    work = {v: v.op.workspace if isinstance(v.op, Function) else 0 for v in values}
    if _learns(graph):  # All are kept. A gradient arrives in float64, and is added to another.
        kept = sum(value.nbytes * (1 + value.requires_grad) for value in values)
        return kept + max((2 * work[value] + 6 * value.nbytes for value in values), default=0)
    last = last_uses(graph)
    ends = {value: last[value].index if value in last else len(graph.values) for value in values}
    for value in reversed(values):
        if isinstance(value.op, Function) and value.op.views and value.wholes[0] in ends:
            ends[value.wholes[0]] = max(ends[value.wholes[0]], ends[value])
    starts = {v: (v.inputs[0] if isinstance(v.op, Gathering) else v).index for v in values}
    changes = [(starts[v], 0, v.nbytes + work[v]) for v in values]
    changes += [(starts[v], 1, -work[v]) for v in values] + [
        (ends[v], 1, -v.nbytes) for v in values
    ]
    held = peak = 0
    for *_, nbytes in sorted(changes):
        held += nbytes
        peak = max(peak, held)
    return peak
