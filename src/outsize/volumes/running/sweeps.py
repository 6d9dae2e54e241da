"""Run one chain on one tile after another, forwards or backwards."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from outsize.volumes.buffers import Buffers
from outsize.volumes.graph import Tile, Value
from outsize.volumes.planning.chains import Chain, Spans, as_spans
from outsize.volumes.regions import Region, Span, crop, cut
from outsize.volumes.running.holders import Holder


@dataclass
class Sweep:
    chain: Chain
    holders: Mapping[Value, Holder]
    wholes: Mapping[Value, Tensor]
    buffers: Buffers
    before_step: Callable[[], None]

    def visits(self, region: Region, tile: Sequence[int]) -> Iterator["Visit"]:
        cuts = [*map(cut, region, tile)]
        traced = [self.chain.footprints(axis, as_spans(spans)) for axis, spans in enumerate(cuts)]
        held = {v: [_listed(one[v]) for one, _ in traced] for v in traced[0][0]}
        needs = {
            step: [[_listed(one[step][at]) for _, one in traced] for at in range(len(step.inputs))]
            for step in self.chain.steps
        }
        for at in itertools.product(*(range(len(spans)) for spans in cuts)):
            yield Visit(
                self,
                {value: self._pick(value, spans, at) for value, spans in held.items()},
                {
                    step: [self._pick(step.inputs[0], spans, at) for spans in each]
                    for step, each in needs.items()
                },
            )

    def _pick(self, value: Value, spans: Sequence[Sequence[Span]], at: Sequence[int]) -> Region:
        picked = [axis[index] for axis, index in zip(spans, at, strict=True)]
        return tuple(self.chain.own_order(value, picked))


def _listed(spans: Spans) -> list[Span]:
    return list(zip(spans[0].tolist(), spans[1].tolist(), strict=True))


@dataclass
class Visit:
    """The work on one tile."""

    sweep: Sweep
    held: dict[Value, Region]
    needs: dict[Value, list[Region]]
    tensors: dict[Value, Tensor] = field(default_factory=dict)

    @property
    def region(self) -> Region:
        return self.held[self.sweep.chain.root]

    def _get(self, value: Value) -> Tensor:
        if value not in self.tensors:
            self.tensors[value] = self.sweep.holders[value].read(
                self.held[value], self.sweep.buffers
            )
        return self.tensors[value]

    def _task(self, step: Value) -> Tile:
        sweep, regions = self.sweep, self.needs[step]
        sweep.before_step()
        pairs = zip(step.inputs, regions, strict=True)
        inputs = [crop(self._get(source), self.held[source], region) for source, region in pairs]
        wholes = [sweep.wholes[value] for value in step.wholes]
        return Tile(step, self.held[step], inputs, regions, wholes, sweep.buffers)

    def forward(self, target: Tensor | None, sink: Holder | None) -> Tensor:
        """The root's tile, which is `target` if the last operator could write there.

        Without a target, the tile is laid out to suit `sink` if that costs nothing.
        """
        chain = self.sweep.chain
        for step in chain.steps:
            task = self._task(step)
            task.target = target if step is chain.root else None
            if step is chain.root and target is None and sink and step.operator.fills_target:
                task.target = sink.room_for(self.region, self.sweep.buffers)
            task.spare = task.target is None and step in chain.spare
            self.tensors[step] = step.operator.run(task)
            del task
            for source in step.inputs:
                if chain.last_use[source] is step:
                    self.tensors.pop(source, None)
        self._get(chain.root)
        return self.tensors.pop(chain.root)

    def recompute(self) -> None:
        """Compute and keep everything but the root."""
        for step in self.sweep.chain.steps[:-1]:
            self.tensors[step] = step.operator.run(self._task(step))

    def root(self) -> Tensor:
        """After `recompute`."""
        root = self.sweep.chain.root
        self.sweep.before_step()
        return (
            self._get(root) if root in self.sweep.holders else root.operator.run(self._task(root))
        )

    def backward(
        self, seeds: list[Tensor], holders: Mapping[Value, Holder], totals: dict[Value, Tensor]
    ) -> None:
        """Pull the sum of `seeds` through the chain, and add to the gradients of what it read."""
        chain, buffers = self.sweep.chain, self.sweep.buffers
        grads: dict[Value, Tensor] = {}

        def give(value: Value, region: Region, grad: Tensor) -> None:
            holds = self.held[value]
            if value in chain.reads:
                holders[value].add(region, grad, buffers)
            elif value not in grads and region == holds:
                grads[value] = grad.to(value.dtype)
            else:  # Into a new tensor, since a gradient may be shared among values.
                total = buffers.take(value.shape_of(holds), value.dtype, value.channels_last)
                if region == holds:
                    grads[value] = torch.add(grads[value], grad, out=total)
                else:
                    grads[value] = total.copy_(grads[value]) if value in grads else total.zero_()
                    crop(total, holds, region).add_(grad)

        while seeds:
            give(chain.root, self.region, seeds.pop())
        for step in reversed(chain.steps):
            self.tensors.pop(step, None)
            if step not in grads:
                continue
            sources = (*step.inputs, *step.wholes)
            wanted = [source.requires_grad for source in sources]
            found = step.operator.pull(self._task(step), grads.pop(step), wanted)
            for at, (source, grad) in enumerate(zip(sources, found, strict=True)):
                if grad is not None and wanted[at] and at < len(step.inputs):
                    give(source, self.needs[step][at], grad)
                elif grad is not None and wanted[at]:
                    totals[source] += grad
            del found, grad
        self.tensors.clear()
