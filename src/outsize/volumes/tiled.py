"""A module that runs another one tile by tile, forwards and backwards."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from outsize.devices.choice import Device, checked
from outsize.errors import ArgumentError
from outsize.storage.scratch import scratch_folder
from outsize.torch_private import backward_keeps_graph, pytree
from outsize.units import format_size, parse_size
from outsize.volumes.graph import Value
from outsize.volumes.jobs import Job
from outsize.volumes.placement import parse_budget
from outsize.volumes.plans import Plan
from outsize.volumes.precision import Precision
from outsize.volumes.precision import checked as checked_precision
from outsize.volumes.running.backward import Backward
from outsize.volumes.running.forward import Progress, Run
from outsize.volumes.sharing import among_workers
from outsize.volumes.state import undoing
from outsize.volumes.tracing import Symbol


class Tiled(nn.Module):
    """Gives `model`'s results and gradients on the whole volume, within `memory`.

    It shares the model's parameters and follows its mode. `progress` is called with the fraction
    done, of the forward and then of the backward. With `sharded`, every worker passes its own slab
    and gets its slab of the result, and parameters get the gradient of the sum of workers' losses.
    `precision`, `device` and `device_memory` are as for `apply`. Each gradient lies where its
    tensor does.
    """

    model: nn.Module

    def __init__(
        self,
        model: nn.Module,
        memory: int | str = "2GiB",
        *,
        precision: Precision = "float32",
        device: Device | None = None,
        device_memory: int | str | None = None,
        scratch: str | os.PathLike[str] | None = None,
        sharded: bool = False,
        progress: Progress | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ArgumentError(f"model must be an nn.Module, not {type(model).__name__}.")
        super().__init__()
        self.model, self.training = model, model.training
        self._memory, self._scratch = parse_size(memory), scratch
        self._device = None if device is None else checked(device)
        self._device_memory = parse_budget(device_memory)
        self._precision = checked_precision(precision)
        self._sharded, self._progress = sharded, progress

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(leaf, Symbol) for leaf in pytree.tree_leaves((args, kwargs))):
            return self.model(*args, **kwargs)  # Part of a larger model that is being tiled.
        with undoing(self.model) as state:
            job = self._job(args, kwargs)
            run = job.start(self._progress)
            tensors = job.sources | job.graph.constants
            used = [value for value in run.live if value in tensors]
            results = _Passes.apply(run, used, *map(tensors.get, used))  # type: ignore[no-untyped-call]
            with torch.no_grad():
                for value, update in job.graph.updates:
                    update(run.wholes[value])
            state.keep()
        return job.assemble(results)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """What a call with these arguments would do, with its backward if gradients are on."""
        with undoing(self.model), torch.random.fork_rng([]):
            return self._job(args, kwargs).plan()

    def _job(self, args: Any, kwargs: Any) -> Job:
        sharded = self._sharded and among_workers()
        job = Job(
            self.model,
            args,
            kwargs,
            self._device,
            precision=self._precision,
            sharded=sharded,
            may_change=True,
        )
        job.prepare(self._memory, self._device_memory, scratch_folder(given=self._scratch), {})
        return job

    def extra_repr(self) -> str:
        shown = [f"memory={format_size(self._memory)!r}"]
        shown += [f"precision={self._precision!r}"] * (self._precision != "float32")
        shown += [f"device='{self._device}'"] if self._device else []
        shown += (
            [f"device_memory={format_size(self._device_memory)!r}"] if self._device_memory else []
        )
        return ", ".join(shown + ["sharded=True"] * self._sharded)


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, values: list[Value], *tensors: Tensor) -> Any:
        results = run.forward({})
        ctx.run, ctx.values = run, values
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        outputs = zip(run.graph.outputs, results, strict=True)
        ctx.mark_non_differentiable(*(result for v, result in outputs if not v.requires_grad))
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        _ = ctx.saved_tensors  # Raises if one was changed in place, or if this ran before.
        run = ctx.run
        if not backward_keeps_graph():
            del ctx.run  # The loss may live on, but the stored volumes need not.
        outputs = zip(run.graph.outputs, grads, strict=True)
        found = Backward(run, {v: grad for v, grad in outputs if grad is not None}).run()
        return None, None, *map(found.get, ctx.values)
