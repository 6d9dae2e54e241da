"""One call of a model: trace it, plan it, and refuse it if it cannot finish."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outsize.devices.choice import HOST, Device, checked, is_gpu
from outsize.errors import ArgumentError, OutOfMemoryError, UnsupportedError
from outsize.storage.scratch import existing, require_disk
from outsize.torch_private import pytree
from outsize.units import format_size
from outsize.volumes import direct, placement, sharing
from outsize.volumes.buffers import is_channels_last, resident_bytes
from outsize.volumes.files import VolumeFile, VolumeWriter
from outsize.volumes.files.raw import WORKING_BYTES
from outsize.volumes.graph import Function, Gathering, Graph, Value
from outsize.volumes.operators.local import add_local
from outsize.volumes.planning.costs import CALL_LIMIT, TOO_LARGE, gathered_bytes, order_of
from outsize.volumes.planning.schedules import Limits, Schedule, make_schedule
from outsize.volumes.plans import Plan, describe
from outsize.volumes.precision import Precision
from outsize.volumes.regions import even_seams
from outsize.volumes.running.forward import Progress, Run
from outsize.volumes.running.halos import ROUND_BYTES
from outsize.volumes.running.staging import PINNED_BYTES
from outsize.volumes.state import undoing
from outsize.volumes.tracing import PATCHES, trace

_SCHEDULES: dict[str, Schedule] = {}
_MOST_SCHEDULES = 256
_MARGIN = 8 << 20  # for what grows between two looks at the resident size
_GPU_RESERVE = 64 << 20  # for cuBLAS, the least of cuDNN's workspaces, and rounded allocations
_THREAD_BYTES = 3 << 20  # the most that one more thread adds to the `overhead`


def threads_within(memory: int) -> int:
    """They get an eighth of the budget, so that one which suits a laptop suits a server too."""
    return min(torch.get_num_threads(), max(memory // (8 * _THREAD_BYTES), 2))


def overhead(graph: Graph, sharded: bool) -> int:
    """What a run adds whatever its tiles: code that is loaded or generated, and whole values."""
    code = (16 << 20) + (1 << 20) * graph.threads
    wholes = [value for value in graph.live() if not value.volume and not value.origin]
    copied = {value for value, tensor in graph.constants.items() if not tensor.is_cpu}
    made = {v for v in wholes if v.op and not (isinstance(v.op, Function) and v.op.is_free)}
    small = sum(v.nbytes * ((v in made or v in copied) + v.requires_grad) for v in wholes)
    if is_gpu(graph.device):  # A piece in transit, its sum with a spill, and a float64 gradient.
        code += 3 * PINNED_BYTES + 4 * max((v.nbytes for v in wholes if v.requires_grad), default=0)
    else:
        code += direct.working_bytes(graph.threads)
    return (
        code
        + graph.loaded
        + small
        + gathered_bytes(graph)
        + WORKING_BYTES
        + 4 * ROUND_BYTES * sharded
    )


def gpu_overhead(graph: Graph) -> int:
    learnt = (t for v, t in graph.constants.items() if v.requires_grad and t.device == graph.device)
    return _GPU_RESERVE + sum(tensor.nbytes for tensor in learnt)


class Job:
    def __init__(
        self,
        model: nn.Module,
        args: Any,
        kwargs: Any,
        device: Device | None,
        *,
        precision: Precision,
        sharded: bool,
        workers: int = 1,
        among_peers: bool = False,
        may_change: bool = False,
        may_gather: bool = True,
    ) -> None:
        """Files and the tensors of the highest rank among the arguments are the volumes.

        With `workers`, they are whole, and the job is only planned as if it were in even slabs.
        With `among_peers`, other workers run the same model on volumes of their own. Unless it
        `may_change`, whatever tracing does to the model is undone.
        """
        self._resident = resident_bytes()
        leaves, structure = pytree.tree_flatten((args, kwargs))
        labels = _labels(leaves) if sharded else set()
        leaves = [leaf[:, None] if at in labels else leaf for at, leaf in enumerate(leaves)]
        sources = volumes_among(leaves)
        shapes = [tuple(source.shape) for source in sources.values()]
        self.seams = even_seams(shapes[0][2], workers)
        if sharded:
            self.seams, shapes = sharing.join_slabs([*sources.values()])
        if min(map(min, shapes)) < 1:
            raise ArgumentError(f"a volume must not be empty, but has the shape {[*shapes[0]]}.")
        self._model, self._sharded = model, sharded or among_peers
        seed = sharing.shared_seed if sharded else sharing.seed
        devices = placement.choose(model, sources.values(), device)
        self.graph = Graph(
            len(shapes[0]) - 2, seed, *devices, may_gather=may_gather, precision=precision
        )
        self.sources: dict[Value, Tensor | VolumeFile] = {}
        for (at, source), shape in zip(sources.items(), shapes, strict=True):
            leaves[at] = value = self._add_input(source, shape)
            self.sources[value] = source
            if at in labels:
                leaves[at] = add_local(self.graph, "view", lambda t: t[:, 0], value)
        with contextlib.nullcontext() if may_change else undoing(model) as state:
            self.assemble = trace(self.graph, model, *pytree.tree_unflatten(leaves, structure))
            if state:
                self.graph.detach_from([buffer for buffer, _ in state.changed()])

    def _add_input(self, source: Tensor | VolumeFile, shape: Sequence[int]) -> Value:
        if isinstance(source, Tensor):
            value = self.graph.add(None, shape, source.dtype)
            value.requires_grad = self.graph.learns and source.requires_grad
            value.channels_last = is_channels_last(source)
        else:
            value = self.graph.add(None, shape, input_dtype(self._model))
        value.volume = True
        return value

    def prepare(
        self,
        memory: int,
        device_memory: int | None,
        scratch: Path,
        places: Mapping[Value, Tensor | VolumeWriter],
        repeats: int = 1,
    ) -> None:
        """`places` are those that the caller has for outputs. Others are made `repeats` times."""
        writers = {v: place for v, place in places.items() if isinstance(place, VolumeWriter)}
        self._scratch, self._writers = scratch, writers
        self.graph.threads = threads_within(memory)
        fresh = repeats * sum(value.nbytes for value in self.graph.outputs if value not in places)
        self._results = Counter({placement.device_of(self.sources.values()): fresh})
        for value, source in self.sources.items():
            if value.requires_grad and is_gpu(device := placement.device_of([source])):
                self._results[device] += value.nbytes
        granted = self._gpu_budget(device_memory)
        reserve = 0 if granted is None else gpu_overhead(self.graph)
        files = [(v, s) for v, s in self.sources.items() if isinstance(s, VolumeFile)]
        opened: list[tuple[Value, VolumeFile | VolumeWriter]] = [*files, *writers.items()]
        fixed = overhead(self.graph, len(self.seams) > 2) + sum(f.working_bytes for _, f in opened)
        orders = tuple((value.index, order_of(file.order, value.axes)) for value, file in opened)
        gpu_room = None if granted is None else granted - reserve
        limits = Limits(memory - fixed, self.seams, self.graph.threads, orders, gpu_room)
        self.schedule = schedule = self._scheduled(limits, memory, granted)
        self.memory, self.device_memory = fixed + schedule.memory, reserve + schedule.gpu_memory
        self.disk = schedule.disk + sum(file.scratch_bytes for _, file in opened)
        if schedule.gpu_memory >= TOO_LARGE:
            raise UnsupportedError(
                f"even the smallest tiles of this model have {CALL_LIMIT:,} elements or more, on "
                "which a GPU's operators cannot be trusted. Use a smaller batch, or the CPU."
            )
        if granted is not None:
            origin = f", a share of what is free on {self.graph.device}" * (device_memory is None)
            check_budget("GPU memory", self.device_memory, granted, origin)
        if self.memory > memory:
            self._check_gathered(memory)
            check_budget("memory", self.least_memory(), memory)

    def _check_gathered(self, memory: int) -> None:
        """Name the operator, if whole tensors are a large part of what does not fit."""
        live = self.graph.live()
        causes = {v.inputs[0]: v.op.cause for v in live if isinstance(v.op, Gathering)}
        if causes and 4 * gathered_bytes(self.graph) > self.memory - memory:
            largest = max((v for v in live if v.origin), key=lambda value: value.nbytes)
            assert largest.origin is not None
            raise OutOfMemoryError(
                f"{causes.get(largest.origin) or next(iter(causes.values()))} It runs on whole "
                f"tensors of up to {format_size(largest.nbytes)}, so this model needs memory of "
                f"at least {math.ceil(self.least_memory() / 2**20)} MiB on this volume, but "
                f"was granted {format_size(memory)}. {PATCHES}"
            )

    def least_memory(self) -> int:
        """The least budget that also holds the threads which it would itself allow."""
        needed = 0
        while True:
            added = max(threads_within(needed) - self.graph.threads, 0) * _THREAD_BYTES
            if self.memory + added <= needed:
                return needed
            needed = math.ceil((self.memory + added) / 2**20) << 20

    def _scheduled(self, limits: Limits, memory: int, gpu_memory: int | None) -> Schedule:
        values = [(v.shape, v.dtype, v.requires_grad) for v in self.graph.values]
        outputs = [value.index for value in self.graph.outputs]
        traced = repr((self.graph.calls, values, outputs, self.graph.precision))
        key = repr((traced, limits, [value.channels_last for value in self.graph.values]))
        schedule = _SCHEDULES.get(key) or make_schedule(self.graph, limits)
        if len(_SCHEDULES) >= _MOST_SCHEDULES:
            _SCHEDULES.clear()
        _SCHEDULES[key] = schedule
        if not self._sharded:
            return schedule
        used = {id(tensor) for tensor in self.graph.constants.values()}
        state = [*self._model.parameters(), *(b for b in self._model.buffers() if id(b) in used)]
        return sharing.agree(schedule, state, traced, memory, gpu_memory)

    def _gpu_budget(self, given: int | None) -> int | None:
        if not is_gpu(device := self.graph.device):
            return None
        if given is not None:
            return given
        budget = placement.default_budget(device, self._results_on(device))
        return sharing.least(budget) if self._sharded else budget

    def _results_on(self, device: torch.device) -> int:
        return self._results[device] // (len(self.seams) - 1)

    def plan(self) -> Plan:
        needs = self.memory, self.device_memory, self.disk
        return describe(self.graph, self.schedule, *needs, self._scratch)

    def start(self, progress: Progress | None) -> Run:
        """Check that all will fit."""
        check_disk(self._scratch, self.disk, self._writers.values())
        if is_gpu(device := self.graph.device):
            placement.require(device, self.device_memory, self._results_on(device))
        placement.require_host(self.memory, self._results_on(HOST))
        spent = max(resident_bytes() - self._resident, 0) + _MARGIN
        room = max(self.memory - spent, self.schedule.memory)
        return Run(
            self.graph, self.schedule, self.seams, self.sources, room, self._scratch, progress
        )


def input_dtype(model: nn.Module) -> torch.dtype:
    """What a file's values become."""
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


def check_disk(scratch: Path, spilled: int, writers: Iterable[VolumeWriter]) -> None:
    require_disk([(scratch, spilled), *((existing(one.path), one.disk_bytes) for one in writers)])


def check_budget(kind: str, needed: int, granted: int, origin: str = "") -> None:
    if needed > granted:
        raise OutOfMemoryError(
            f"this model needs {kind} of at least {math.ceil(needed / 2**20)} MiB on this volume, "
            f"but was granted {format_size(granted)}{origin}. It runs much faster with more than "
            "the least."
        )


def _labels(leaves: Sequence[Any]) -> set[int]:
    """The tensors with the first volume's shape less its channels, which come in slabs too."""
    first = next(iter(volumes_among(leaves).values()))
    shape = (first.shape[0], *first.shape[2:]) if isinstance(first, Tensor) else None
    return {
        at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.shape == shape
    }


def volumes_among(leaves: Sequence[Any]) -> dict[int, Tensor | VolumeFile]:
    arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor | VolumeFile)}
    rank = max((len(array.shape) for array in arrays.values()), default=0)
    if rank not in (4, 5):
        shapes = " and ".join(str(list(array.shape)) for array in arrays.values()) or "no tensor"
        advice = " Add a batch and a channel, as in x[None, None]." * (rank in (2, 3))
        raise ArgumentError(
            f"a volume has the axes N, C, D, H, W or N, C, H, W, but got {shapes}.{advice}"
        )
    for array in arrays.values():
        if isinstance(array, Tensor):
            checked(array.device)
            if array.is_complex():
                raise UnsupportedError(f"volumes hold real numbers, but got {array.dtype}.")
    ranked = {at: array for at, array in arrays.items() if len(array.shape) == rank}
    return {at: a for at, a in ranked.items() if math.prod(a.shape[2:]) != 1} or ranked
