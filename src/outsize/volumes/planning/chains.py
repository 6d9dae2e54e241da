"""The chain of operators that one pass runs on each tile, and the footprints along it."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from outsize.volumes.graph import Indices, Operator, Value
from outsize.volumes.regions import Span, slabs, unwrap

Spans = tuple[Indices, Indices]
T = TypeVar("T")


@dataclass(frozen=True)
class Chain:
    root: Value
    steps: tuple[Value, ...]
    """What is computed, in order. The root is last, unless it is an input."""

    @classmethod
    def ending_at(cls, root: Value, stored: Collection[Value]) -> "Chain":
        found, waiting = set(), [root] if isinstance(root.op, Operator) else []
        while waiting:
            found.add(value := waiting.pop())
            for source in value.inputs:
                if isinstance(source.op, Operator) and source not in stored and source not in found:
                    waiting.append(source)
        return cls(root, tuple(sorted(found, key=lambda value: value.index)))

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        sources = [self.root, *(source for step in self.steps for source in step.inputs)]
        computed = set(self.steps)
        return tuple(dict.fromkeys(source for source in sources if source not in computed))

    @cached_property
    def wholes(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(value for step in self.steps for value in step.wholes))

    @cached_property
    def last_use(self) -> dict[Value, Value]:
        return {source: step for step in self.steps for source in step.inputs}

    @cached_property
    def spare(self) -> set[Value]:
        """The steps that may overwrite their first input, since nothing else can see it."""
        shared = set(self.reads)
        for step in self.steps:
            shared.update((step, *step.inputs) if step.operator.views else ())
        firsts = ((step, step.inputs[0]) for step in self.steps)
        return {step for step, x in firsts if x not in shared and self.last_use[x] is step}

    @cached_property
    def turns(self) -> dict[Value, tuple[int, ...]]:
        """For each of the root's spatial axes, the axis of a value that it comes from."""
        turns = {self.root: tuple(range(self.root.axes))}
        for step in reversed(self.steps):
            turned = tuple(map(step.operator.input_axis, turns[step]))
            turns |= dict.fromkeys(step.inputs, turned)
        return turns

    def own_order(self, value: Value, items: Sequence[T]) -> list[T]:
        """One item for each of the root's axes, in the order of the value's axes."""
        return [items[self.turns[value].index(axis)] for axis in range(len(items))]

    def footprints(
        self, axis: int, tiles: Spans
    ) -> tuple[dict[Value, Spans], dict[Value, list[Spans]]]:
        """For spans of the root: the spans of every value, and of each step's inputs.

        No span is empty, and only a wrapping operator's leave the volume.
        """
        held = {self.root: tiles}
        needs: dict[Value, list[Spans]] = {}
        for step in reversed(self.steps):
            needs[step] = []
            for at, source in enumerate(step.inputs):
                start, stop = step.operator.footprint(at, self.turns[step][axis], *held[step])
                if not step.operator.wraps:
                    size = source.spatial[self.turns[source][axis]]
                    start = np.minimum(np.maximum(start, 0), size - 1)
                    stop = np.maximum(np.minimum(stop, size), start + 1)
                needs[step].append((start, stop))
                if source in held:
                    start, stop = (
                        np.minimum(start, held[source][0]),
                        np.maximum(stop, held[source][1]),
                    )
                held[source] = start, stop
        return held, needs

    def halos(self, seams: Sequence[int], spread: Collection[Value]) -> list["Halo"]:
        """What each worker lacks of the values that are `spread` in slabs."""
        if len(seams) <= 2:
            return []
        found, tiles = [], slabs(seams, self.root.spatial[0])
        held, _ = self.footprints(0, as_spans([span for span in tiles if span[0] < span[1]]))
        readers = [worker for worker, (start, stop) in enumerate(tiles) if start < stop]
        values = [value for value in self.reads if value in spread]
        for value, (at, reader) in itertools.product(values, enumerate(readers)):
            size, (start, stop) = value.spatial[0], (int(ends[at]) for ends in held[value])
            if self.turns[value][0]:  # The reader's slab crosses all of this value's.
                start, stop = 0, size
            for _, (first, last) in unwrap(
                (start, stop) if stop - start < size else (0, size), size
            ):
                for owner, slab in enumerate(slabs(seams, size)):
                    span = max(first, slab[0]), min(last, slab[1])
                    if owner != reader and span[0] < span[1]:
                        found.append(Halo(value, owner, reader, span))
        return found


@dataclass(frozen=True)
class Halo:
    """Planes of a volume that one worker holds and another reads."""

    value: Value
    owner: int
    reader: int
    span: Span

    @property
    def nbytes(self) -> int:
        return self.value.nbytes // self.value.spatial[0] * (self.span[1] - self.span[0])


def as_spans(spans: Sequence[Span]) -> Spans:
    starts, stops = np.array(spans, dtype=np.int64).reshape(-1, 2).T
    return starts, stops
