"""The forward passes of a schedule, and the state that the backward ones start from."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outsize.cluster import collectives, rank
from outsize.devices.choice import HOST, is_gpu
from outsize.modes import on_threads
from outsize.volumes import sharing
from outsize.volumes.buffers import Buffers, allocate
from outsize.volumes.files import VolumeFile, VolumeWriter
from outsize.volumes.files.raw import RawArray
from outsize.volumes.graph import Function, Gathering, Graph, Reduction, Value
from outsize.volumes.placement import device_of
from outsize.volumes.planning.chains import Chain, Halo
from outsize.volumes.planning.costs import last_uses
from outsize.volumes.planning.schedules import Pass, Place, Schedule
from outsize.volumes.regions import Span, slabs, tile_count, whole
from outsize.volumes.running import halos
from outsize.volumes.running.holders import Holder, Slab, spill
from outsize.volumes.running.staging import Staging
from outsize.volumes.running.sweeps import Sweep, Visit

Progress = Callable[[float], object]


class Run:
    def __init__(
        self,
        graph: Graph,
        schedule: Schedule,
        seams: Sequence[int],
        inputs: Mapping[Value, Tensor | VolumeFile],
        memory: int,
        scratch: Path,
        progress: Progress | None,
    ) -> None:
        self.graph, self.schedule, self.live = graph, schedule, graph.live()
        self._seams, self._scratch, self._progress = seams, scratch, progress
        self.sharded = len(seams) > 2
        self.read_from(inputs)
        self.inputs, self.device, host = inputs, graph.device, Buffers(memory)
        self.buffers = Staging(self.device, host) if is_gpu(self.device) else host
        self._spills: weakref.WeakSet[RawArray] = weakref.WeakSet()
        self.wholes = {value: tensor.detach() for value, tensor in graph.constants.items()}
        self.stored = {graph.values[index] for index in schedule.stored}
        self._spread = self.stored | {v for v, data in inputs.items() if isinstance(data, Tensor)}
        self.reductions: dict[Value, list[tuple[Value, Reduction]]] = {v: [] for v in self.live}
        self.gathered: dict[Value, list[Value]] = {value: [] for value in self.live}
        for value in self.live:
            if isinstance(value.op, Gathering):
                self.gathered[value.inputs[0]].append(value)
            elif isinstance(value.op, Reduction):
                self.reductions[value.inputs[0]].append((value, value.op))

    def read_from(self, inputs: Mapping[Value, Tensor | VolumeFile]) -> None:
        self.holders = {value: self.holder(value, data) for value, data in inputs.items()}

    def span(self, value: Value) -> Span:
        """This worker's slab."""
        return slabs(self._seams, value.spatial[0])[rank() if self.sharded else 0]

    def holder(self, value: Value, data: Tensor | VolumeFile | VolumeWriter) -> Holder:
        """A tensor holds this worker's slab, and a file the whole volume."""
        if isinstance(data, Tensor):
            return Holder(value, Slab(self.span(value), data.detach()))
        return Holder.of_all(value, data)

    def shape(self, value: Value) -> tuple[int, ...]:
        """Of this worker's slab, or of a whole value."""
        if not value.volume:
            return value.shape
        return value.shape_of((self.span(value), *whole(value.spatial[1:])))

    def operands(self, value: Value) -> list[Tensor]:
        """Of a function of whole values, on the host."""
        return [self.wholes[source].to(HOST) for source in value.wholes]

    def new_slab(self, value: Value, place: Place, span: Span | None = None) -> Slab:
        """A gradient's starts as zeros."""
        span = span or self.span(value)
        shape = value.shape_of((span, *whole(value.spatial[1:])))
        if place in self.schedule.spilled and min(shape):
            array = spill(value, shape, self._scratch, for_cpu=not is_gpu(self.device))
            self._spills.add(array)
            return Slab(span, array)
        buffers = self.buffers if place in self.schedule.on_gpu else self.buffers.host
        tensor = buffers.take(shape, value.dtype, value.channels_last, lasting=True)
        return Slab(span, tensor.zero_() if "gradient" in place[0] else tensor)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        try:
            with contextlib.ExitStack() as stack:
                if torch.get_default_device() != HOST:
                    stack.enter_context(HOST)
                for kind in {HOST.type, self.device.type}:
                    stack.enter_context(torch.autocast(kind, enabled=False))
                stack.enter_context(on_threads(self.graph.threads))
                stack.enter_context(self.buffers.open())
                yield
        except BaseException:
            for array in self._spills:  # The traceback would keep them for as long as it lives.
                array.close()
            raise

    def passes(self, backward: bool) -> dict[Value, tuple[Pass, Chain]]:
        chosen = {
            self.graph.values[p.root]: p for p in self.schedule.passes if p.backward == backward
        }
        return {root: (one, Chain.ending_at(root, self.stored)) for root, one in chosen.items()}

    def halos(self, chain: Chain) -> list[Halo]:
        return chain.halos(self._seams, self._spread)

    def widened(
        self, holders: Mapping[Value, Holder], found: Sequence[Halo], place: Place
    ) -> dict[Value, Holder]:
        """The holders, with room for this worker's halos."""
        wide = dict(holders)
        for halo in found:
            if halo.reader == rank():
                slab = self.new_slab(halo.value, place, halo.span)
                wide[halo.value] = Holder(halo.value, *wide[halo.value].slabs, slab)
        return wide

    def visits(self, one: Pass, chain: Chain) -> Iterator[Visit]:
        """This worker's tiles in a pass. Its halos are fetched first."""
        found = self.halos(chain)
        place: Place = ("gradient halo" if one.backward else "halo", one.root)
        holders = self.widened(self.holders, found, place)
        halos.move(found, holders, self.buffers.host)
        for value in chain.reads:
            if not value.volume:
                holders[value] = Holder.of_all(value, self.wholes[value])
        make_room = functools.partial(self.buffers.make_room, one.choice.memory * 2 // 3)
        region = (self.span(chain.root), *whole(chain.root.spatial[1:]))
        peers = [other for other in self.schedule.passes if other.backward == one.backward]
        times = [other.choice.time for other in peers]
        before, count = sum(times[: peers.index(one)]), tile_count(region, one.choice.tile)
        wholes = {value: self.wholes[value].to(self.device) for value in chain.wholes}
        sweep = Sweep(chain, holders, wholes, self.buffers, make_room)
        for done, visit in enumerate(sweep.visits(region, one.choice.tile), 1):
            yield visit
            self.buffers.end_tile()
            self.report(min((before + one.choice.time * done / count) / sum(times), 0.999))
        self.buffers.end_pass()

    def report(self, fraction: float) -> None:
        if self._progress:
            self._progress(fraction)

    def forward(self, given: Mapping[Value, Tensor | VolumeWriter]) -> list[Any]:
        """Return the outputs, in the places `given` or in new tensors beside the input."""
        fresh = [value for value in self.graph.outputs if value not in given]
        device = device_of(self.inputs.values())
        results = {**given, **{v: allocate(self.shape(v), v.dtype, device) for v in fresh}}
        with self.working():
            self.fill(results)
        return [results[value] for value in self.graph.outputs]

    def fill(self, results: Mapping[Value, Tensor | VolumeWriter]) -> None:
        """Compute every output into its place, while `working`."""
        self._forward({v: self.holder(v, data) for v, data in results.items() if v.volume})
        for value, result in results.items():
            if isinstance(result, Tensor) and not value.volume:
                result.copy_(self.wholes[value])

    def _forward(self, outputs: Mapping[Value, Holder]) -> None:
        """Stored volumes remain only if a backward pass reads them."""
        passes = self.passes(backward=False)
        last = {v: root for root, (_, chain) in passes.items() for v in (root, *chain.reads)}
        kept = {v for root, (_, chain) in self.passes(True).items() for v in (root, *chain.reads)}
        ends = last_uses(self.graph)
        for value in self.live:
            if isinstance(value.op, Function):
                if value.origin:
                    self.buffers.host.make_room(value.nbytes + value.op.workspace)
                self.wholes[value] = value.op.run(*self.operands(value))
                for source in {source for source in value.wholes if ends.get(source) is value}:
                    del self.wholes[source]
            elif value in passes:
                self._pass(*passes[value], outputs)
                for done in self.stored - kept:
                    if last[done] is value:
                        del self.holders[done]
        self.report(1.0)

    def _pass(self, one: Pass, chain: Chain, outputs: Mapping[Value, Holder]) -> None:
        root = chain.root
        sinks = [outputs[root]] if root in outputs else []
        if root in self.stored:
            self.holders[root] = Holder(root, self.new_slab(root, ("value", root.index)))
            sinks.insert(0, self.holders[root])
        if gathered := self.gathered[root]:
            self.buffers.host.make_room(root.nbytes)
            self.wholes |= dict.fromkeys(gathered, allocate(root.shape, root.dtype, HOST))
            sinks.append(Holder.of_all(root, self.wholes[gathered[0]]))
        found: dict[Value, list[Tensor]] = {value: [] for value, _ in self.reductions[root]}
        for visit in self.visits(one, chain):
            target = sinks[0].view(visit.region, self.device) if sinks else None
            tile = visit.forward(target, sinks[0] if sinks else None)
            for sink in sinks[tile is target :]:
                sink.write(visit.region, tile, self.buffers)
            for value, op in self.reductions[root]:
                partial = op.partial(tile, visit.region, self.buffers)
                found[value] = [functools.reduce(op.merge, found[value], partial)]
            del tile
        if gathered and self.sharded:
            sharing.join_parts([self.wholes[gathered[0]]], "gathering a volume")
        for value, op in self.reductions[root]:
            shares = [[part.to(HOST) for part in found[value]]]
            if self.sharded:
                shares = collectives.gather_objects(shares[0], what="merging statistics")
            self.wholes[value] = functools.reduce(op.merge, [part for s in shares for part in s])
