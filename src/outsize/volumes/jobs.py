"""One call of a model: trace it, plan it, and refuse it if it cannot finish."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from outsize.errors import ArgumentError, OutOfMemoryError, UnsupportedError
from outsize.storage.memory import available_bytes
from outsize.units import format_size
from outsize.volumes import direct, sharing
from outsize.volumes.buffers import is_channels_last, resident_bytes
from outsize.volumes.files import VolumeFile, VolumeWriter
from outsize.volumes.files.raw import WORKING_BYTES
from outsize.volumes.graph import Graph, Value
from outsize.volumes.planning.costs import order_of
from outsize.volumes.planning.schedules import Limits, Schedule, make_schedule
from outsize.volumes.plans import Plan, describe
from outsize.volumes.regions import even_seams
from outsize.volumes.running.forward import Progress, Run
from outsize.volumes.running.halos import ROUND_BYTES
from outsize.volumes.scratch import existing, require_disk
from outsize.volumes.tracing import trace

_SCHEDULES: dict[str, Schedule] = {}
_MOST_SCHEDULES = 256
_MARGIN = 8 << 20  # for what grows between two looks at the resident size


def overhead(graph: Graph, sharded: bool) -> int:
    """What a run adds whatever its tiles: code that is loaded or generated, and small values."""
    code = (16 << 20) + (1 << 20) * torch.get_num_threads() + direct.working_bytes()
    small = sum(
        value.nbytes * ((value.op is not None) + value.requires_grad)
        for value in graph.live()
        if not value.volume
    )
    return code + small + WORKING_BYTES + 4 * ROUND_BYTES * sharded


class Job:
    def __init__(
        self, model: nn.Module, args: Any, kwargs: Any, *, sharded: bool, workers: int = 1
    ) -> None:
        """Files and the tensors of the highest rank among the arguments are the volumes.

        With `workers`, they are whole, and the job is only planned as if it were in even slabs.
        """
        self._resident = resident_bytes()
        leaves, structure = pytree.tree_flatten((args, kwargs))
        sources = _volumes(leaves)
        shapes = [tuple(source.shape) for source in sources.values()]
        self.seams = even_seams(shapes[0][2], workers)
        if sharded:
            self.seams, shapes = sharing.join_slabs([*sources.values()])
        if min(map(min, shapes)) < 1:
            raise ArgumentError(f"a volume must not be empty, but has the shape {[*shapes[0]]}.")
        self._model, self._sharded = model, sharded
        self.graph = Graph(len(shapes[0]) - 2, sharing.shared_seed if sharded else sharing.seed)
        self.sources: dict[Value, Tensor | VolumeFile] = {}
        for (at, source), shape in zip(sources.items(), shapes, strict=True):
            leaves[at] = value = self._add_input(source, shape)
            self.sources[value] = source
        self.assemble = trace(self.graph, model, *pytree.tree_unflatten(leaves, structure))

    def _add_input(self, source: Tensor | VolumeFile, shape: Sequence[int]) -> Value:
        if isinstance(source, Tensor):
            value = self.graph.add(None, shape, source.dtype)
            value.requires_grad = self.graph.learns and source.requires_grad
            value.channels_last = is_channels_last(source)
        else:
            weights = (p.dtype for p in self._model.parameters() if p.is_floating_point())
            value = self.graph.add(None, shape, next(weights, torch.float32))
        value.volume = True
        return value

    def prepare(self, memory: int, scratch: Path, writers: Mapping[Value, VolumeWriter]) -> None:
        self._scratch, self._writers = scratch, writers
        files = [(v, s) for v, s in self.sources.items() if isinstance(s, VolumeFile)]
        opened: list[tuple[Value, VolumeFile | VolumeWriter]] = [*files, *writers.items()]
        fixed = overhead(self.graph, len(self.seams) > 2) + sum(f.working_bytes for _, f in opened)
        orders = tuple((value.index, order_of(file.order, value.axes)) for value, file in opened)
        limits = Limits(memory - fixed, self.seams, torch.get_num_threads(), orders)
        values = [(v.shape, v.dtype, v.requires_grad) for v in self.graph.values]
        traced = repr((self.graph.calls, values, [value.index for value in self.graph.outputs]))
        key = repr((traced, limits, [value.channels_last for value in self.graph.values]))
        schedule = _SCHEDULES.get(key) or make_schedule(self.graph, limits)
        if len(_SCHEDULES) >= _MOST_SCHEDULES:
            _SCHEDULES.clear()
        _SCHEDULES[key] = schedule
        if self._sharded:
            used = {id(tensor) for tensor in self.graph.constants.values()}
            state = [
                *self._model.parameters(),
                *(b for b in self._model.buffers() if id(b) in used),
            ]
            schedule = sharing.agree(schedule, state, traced, memory)
        self.schedule, self.memory = schedule, fixed + schedule.memory
        self.disk = schedule.disk + sum(file.scratch_bytes for _, file in opened)
        if self.memory > memory:
            raise OutOfMemoryError(
                f"this model needs memory of at least {math.ceil(self.memory / 2**20)} MiB on this "
                f"volume, but was granted {format_size(memory)}. It runs much faster with more "
                "than the least."
            )

    def plan(self) -> Plan:
        return describe(self.graph, self.schedule, self.memory, self.disk, self._scratch)

    def start(self, progress: Progress | None, given: Sequence[Value] = ()) -> Run:
        """Check that all will fit. The caller has tensors for the outputs in `given`."""
        outputs = [(existing(file.path), file.disk_bytes) for file in self._writers.values()]
        require_disk([(self._scratch, self.disk), *outputs])
        fresh = {*self.graph.outputs} - {*self._writers, *given}
        results = sum(value.nbytes for value in fresh) // (len(self.seams) - 1)
        if (free := available_bytes()) is not None and self.memory + results > free:
            raise OutOfMemoryError(
                f"the run needs {format_size(self.memory)} of memory and its results "
                f"{format_size(results)}, but {format_size(max(free, 0))} is available. Grant "
                "less memory, or write the result to a file."
            )
        spent = max(resident_bytes() - self._resident, 0) + _MARGIN
        room = max(self.memory - spent, self.schedule.memory)
        return Run(
            self.graph, self.schedule, self.seams, self.sources, room, self._scratch, progress
        )


def _volumes(leaves: Sequence[Any]) -> dict[int, Tensor | VolumeFile]:
    arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor | VolumeFile)}
    rank = max((len(array.shape) for array in arrays.values()), default=0)
    if rank not in (4, 5):
        shapes = " and ".join(str(list(array.shape)) for array in arrays.values()) or "no tensor"
        raise ArgumentError(f"a volume has the axes N, C, D, H, W or N, C, H, W, but got {shapes}.")
    for array in arrays.values():
        if isinstance(array, Tensor) and (not array.is_cpu or array.is_complex()):
            raise UnsupportedError(
                f"volumes are real and on the CPU, but got {array.dtype} on {array.device}."
            )
    ranked = {at: array for at, array in arrays.items() if len(array.shape) == rank}
    return {at: a for at, a in ranked.items() if math.prod(a.shape[2:]) != 1} or ranked
