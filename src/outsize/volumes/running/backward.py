"""The backward passes: each computes its tiles again, and adds to the gradients of what it read.

Among workers, a whole value's gradient is a share of a sum until something needs all of it.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from outsize.cluster import collectives
from outsize.devices.choice import HOST
from outsize.volumes.buffers import allocate
from outsize.volumes.graph import Function, Value, pull_through
from outsize.volumes.placement import device_of
from outsize.volumes.planning.chains import Chain
from outsize.volumes.planning.schedules import Pass
from outsize.volumes.running import halos
from outsize.volumes.running.forward import Run
from outsize.volumes.running.holders import Holder


class Backward:
    def __init__(self, run: Run, seeds: Mapping[Value, Tensor]) -> None:
        """`seeds` are the gradients of outputs."""
        self._run = run
        if run.sharded:  # Another worker's loss may depend on an output that ours leaves out.
            learning = [value for value in run.graph.outputs if value.requires_grad]
            zeros = {v: torch.zeros((), dtype=v.dtype).expand(run.shape(v)) for v in learning}
            seeds = zeros | dict(seeds)
        self._holders: dict[Value, Holder] = {}
        self._seeds = {
            value: run.holder(value, grad) for value, grad in seeds.items() if value.volume
        }
        self._wholes = {value: grad.to(HOST) for value, grad in seeds.items() if not value.volume}
        self._reached = set(seeds)
        for value in reversed(run.live):
            if value in self._reached:
                self._reached.update(v for v in (*value.inputs, *value.wholes) if v.requires_grad)

    def run(self) -> dict[Value, Tensor]:
        """Return the gradients of the inputs and the constants, each on its tensor's device."""
        run = self._run
        inputs = [value for value in self._reached if value.volume and not value.op]
        grads = {v: allocate(run.shape(v), v.dtype, device_of([run.inputs[v]])) for v in inputs}
        self._holders = {value: run.holder(value, grad) for value, grad in grads.items()}
        with run.working():
            return grads | self._constants()

    def _constants(self) -> dict[Value, Tensor]:
        run, passes = self._run, self._run.passes(backward=True)
        for value in reversed(run.live):
            if value not in self._reached:
                continue
            if isinstance(value.op, Function):
                if value.origin:
                    run.buffers.host.make_room(2 * (value.nbytes + value.op.workspace))
                wanted = [source.requires_grad for source in value.wholes]
                grads = pull_through(value.op.run, run.operands(value), self._take(value), wanted)
                for source, grad in zip(value.wholes, grads, strict=True):
                    self._give(source, grad)
            elif value in passes:
                self._pass(*passes[value])
        found = {
            value: self._take(value) for value in run.graph.constants if value in self._reached
        }
        if run.sharded:
            collectives.all_reduce([*found.values()], what="summing the gradients of weights")
        run.report(1.0)
        return {value: grad.to(run.wholes[value].device) for value, grad in found.items()}

    def _give(self, value: Value, grad: Tensor | None) -> None:
        if grad is not None:
            self._wholes[value] = self._take(value).add(grad.to(HOST)).to(value.dtype)

    def _take(self, value: Value) -> Tensor:
        grad = self._wholes.pop(value, None)
        return torch.zeros(value.shape, dtype=value.dtype) if grad is None else grad

    def _pass(self, one: Pass, chain: Chain) -> None:
        run, root, buffers = self._run, chain.root, self._run.buffers
        seeds = [self._seeds[root]] if root in self._seeds else []
        if root in run.stored and root in self._holders:
            seeds.append(self._holders.pop(root))
        reductions = [
            (v, op, self._take(v)) for v, op in run.reductions[root] if v in self._reached
        ]
        gathered = [self._take(v).contiguous() for v in run.gathered[root] if v in self._reached]
        seeds += [Holder.of_all(root, grad) for grad in gathered]
        if not seeds and not reductions:
            return
        if run.sharded:
            shares = [*gathered, *(grad for *_, grad in reductions)]
            collectives.all_reduce(shares, what="summing statistics")
        pulls = [(op, run.wholes[v].to(run.device), g.to(run.device)) for v, op, g in reductions]
        wholes = [v for v in (*chain.reads, *chain.wholes) if v.requires_grad and not v.volume]
        sums = {v: torch.zeros(v.shape, dtype=torch.float64, device=run.device) for v in wholes}
        for value in chain.reads:
            if value.requires_grad and value.volume and value not in self._holders:
                self._holders[value] = Holder(value, run.new_slab(value, ("gradient", value.index)))
        found = [halo for halo in run.halos(chain) if halo.value.requires_grad]
        holders = run.widened(self._holders, found, ("gradient halo", root.index))
        for value in sums.keys() & chain.reads:
            holders[value] = Holder.of_all(value, sums[value])
        for visit in run.visits(one, chain):
            visit.recompute()
            grads = [seed.read(visit.region, buffers) for seed in seeds]
            if reductions:
                x = visit.root()
                grads += [op.pull(x, visit.region, result, g, buffers) for op, result, g in pulls]
                del x
            visit.backward(grads, holders, sums)
        halos.move(found, holders, buffers.host, back=True)
        for value, total in sums.items():
            self._give(value, total)
