"""Run a 2-D network over the slices of a volume, one after another.

Slices come as the first spatial axis of a 5-D tensor, or as the batch of a file. Tiles hold the
whole batch, so a stack is taken apart wherever that gives the same result.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from outsize.cluster import rank, size
from outsize.devices.choice import HOST, Device
from outsize.errors import ArgumentError, UnsupportedError
from outsize.volumes import sharing
from outsize.volumes.buffers import allocate
from outsize.volumes.files import VolumeFile, VolumeWriter
from outsize.volumes.graph import Graph, Operator, Value
from outsize.volumes.grids import Link
from outsize.volumes.jobs import Job
from outsize.volumes.placement import device_of
from outsize.volumes.places import spatial_axes
from outsize.volumes.plans import Plan
from outsize.volumes.precision import Precision
from outsize.volumes.regions import even_seams
from outsize.volumes.running.forward import Progress, Run

Places = Mapping[Value, Tensor | VolumeWriter]
_BATCH, _DEPTH = 0, 2


def choose_job(
    model: nn.Module,
    sources: Sequence[Any],
    device: Device | None,
    *,
    precision: Precision,
    sharded: bool,
    workers: int,
) -> "Job | StackJob":
    """A model that takes the sources as they are gets them so."""
    try:
        whole = Job(
            model, sources, {}, device, precision=precision, sharded=sharded, workers=workers
        )
    except (ArgumentError, ValueError, RuntimeError, AssertionError) as error:
        deep = [one for one in sources if len(getattr(one, "shape", ())) == 5]
        if not deep or spatial_axes(model) != 2 or isinstance(error, UnsupportedError):
            raise
    else:
        return _by_batch(whole, model, sources, device, sharded, workers) or whole
    seams, depths = even_seams(deep[0].shape[_DEPTH], workers), {one.shape[_DEPTH] for one in deep}
    if len(depths) > 1:
        raise ArgumentError(f"a 2-D model got volumes of {sorted(depths)} slices.")
    if sharded:
        seams = sharing.join_slabs(deep)[0]
    slices = [_first(one, _DEPTH) if any(one is d for d in deep) else one for one in sources]
    job = Job(model, slices, {}, device, precision=precision, sharded=False, among_peers=sharded)
    return StackJob(job, _stacked(job.graph, seams[-1]), deep, seams, None)


def _by_batch(
    whole: Job,
    model: nn.Module,
    sources: Sequence[Any],
    device: Device | None,
    sharded: bool,
    workers: int,
) -> "StackJob | None":
    """Unless one slice's result depends on others, as when the model normalises the stack."""
    files = [*whole.sources.values()]
    count = files[0].shape[_BATCH]
    is_stack = all(isinstance(one, VolumeFile) and one.shape[_BATCH] == count for one in files)
    if not is_stack or count == 1 or whole.graph.axes != 2 or whole.graph.crosses_batch:
        return None
    slices = [_first(one, _BATCH) if isinstance(one, VolumeFile) else one for one in sources]
    try:
        job = Job(
            model,
            slices,
            {},
            device,
            precision=whole.graph.precision,
            sharded=False,
            among_peers=sharded,
        )
    except (ValueError, RuntimeError, AssertionError, IndexError):  # It needs its whole batch.
        return None
    stacked = [
        (count * value.shape[0], *value.shape[1:]) for value in job.graph.outputs if value.shape
    ]
    if (
        stacked != [value.shape for value in whole.graph.outputs]
        or any(value.shape[0] != 1 for value in job.graph.outputs)
        or _sizes(whole.graph, 1) != _sizes(job.graph, count)
    ):
        return None
    return StackJob(
        job, whole.graph, files, even_seams(count, size() if sharded else workers), whole
    )


def _sizes(graph: Graph, times: int) -> list[int]:
    """The elements of each value, if those that come from the input were `times` as many."""
    derived: set[Value] = set()
    for value in graph.live():
        if value.volume or not derived.isdisjoint((*value.inputs, *value.wholes)):
            derived.add(value)
    return sorted(math.prod(v.shape) * (times if v in derived else 1) for v in graph.live())


def _first(source: Any, axis: int) -> Any:
    """What a job needs of one slice: its shape, layout and place."""
    if isinstance(source, Tensor):
        return source.select(axis, 0) if source.shape[axis] else source.sum(axis).to(source.dtype)
    one = copy.copy(source)
    one.shape = (1, *source.shape[1:])
    return one


class _Stacking(Operator):
    """Says where the stacked results of slices lie. It is never run."""

    def __init__(self, graph: Graph, value: Value) -> None:
        self._map = graph.voxel_map(value)
        self.name, self.is_global = "slices", graph.is_global

    def input_axis(self, axis: int) -> int:
        return axis and 1 + int(abs(self._map[:2, axis - 1]).argmax())

    def link(self, at: int, axis: int) -> Link:
        row = self._map[self.input_axis(axis) - 1]
        return Link(row[axis - 1], row[-1]) if axis else Link()


def _stacked(flat: Graph, depth: int) -> Graph:
    """The first input and the results, as the caller has them."""
    graph, x = Graph(3, flat.draw_seed, flat.home, flat.device), flat.values[0]
    source = graph.add(None, (*x.leading, depth, *x.spatial), x.dtype)
    source.volume = True
    for value in flat.outputs:
        at = _depth_axis(value)
        op = _Stacking(flat, value) if value.volume else None
        shape = (*value.shape[:at], depth, *value.shape[at:])
        graph.outputs.append(graph.add(op, shape, value.dtype, [source]))
    return graph


def _depth_axis(value: Value) -> int:
    return len(value.leading) if value.volume else min(len(value.shape), _DEPTH)


class _FileSlice:
    """One slice of a file, for a holder to read or write."""

    def __init__(self, file: Any, axis: int, at: int) -> None:
        self._file, self._axis, self._at = file, axis, slice(at, at + 1)
        self.shape, self.order = (1, *file.shape[1:]), file.order
        if axis == _DEPTH:
            self.shape = (*file.shape[:axis], *file.shape[axis + 1 :])
            self.order = [dim - (dim > axis) for dim in file.order if dim != axis]

    def read(self, where: Sequence[slice], out: Tensor) -> None:
        self._file.read((self._at, *where[1:]), out)

    def write(self, where: Sequence[slice], tile: Tensor) -> None:
        if self._axis == _BATCH:
            self._file.write((self._at, *where[1:]), tile)
        else:
            self._file.write((*where[:_DEPTH], self._at, *where[_DEPTH:]), tile.unsqueeze(_DEPTH))


class StackJob:
    """Does what a `Job` does, by running one for each slice. Workers share the slices out."""

    def __init__(
        self, job: Job, graph: Graph, stacks: Sequence[Any], seams: Sequence[int], whole: Job | None
    ) -> None:
        """`graph` has the stacked results. `whole` is the job for all slices as one batch."""
        self.graph, self.assemble = graph, job.assemble
        self._job, self._seams, self._whole = job, seams, whole
        self.sources = dict(zip(job.sources, stacks, strict=True))
        self._outputs = dict(zip(graph.outputs, job.graph.outputs, strict=True))
        self._as_batch: Job | None = None

    def prepare(
        self, memory: int, device_memory: int | None, scratch: Path, places: Places
    ) -> None:
        in_files = (isinstance(places.get(v), VolumeWriter) for v in self._outputs if v.volume)
        if self._whole and len(self._seams) > 2 and not all(in_files):
            self._as_batch = self._whole  # A worker's tensor is a slab of every slice.
            self._whole.prepare(memory, device_memory, scratch, places)
            return
        own = {self._outputs[value]: place for value, place in places.items()}
        repeats = max(b - a for a, b in zip(self._seams, self._seams[1:], strict=False))
        self._job.prepare(memory, device_memory, scratch, own, repeats)

    def plan(self) -> Plan:
        if self._as_batch:
            return self._as_batch.plan()
        plan = self._job.plan()
        return replace(plan, tiles=plan.tiles * self._seams[-1], _slices=self._seams[-1])

    def start(self, progress: Progress | None) -> "Run | StackJob":
        if self._as_batch:
            return self._as_batch.start(progress)
        self._span = range(*self._seams[rank() if len(self._seams) > 2 else 0 :][:2])
        self._done, self._progress = 0, progress
        self._run = self._job.start(self._report)
        return self

    def _report(self, fraction: float) -> None:
        if self._progress:
            self._progress(min((self._done + fraction) / len(self._span), 0.999))

    def shape(self, value: Value) -> tuple[int, ...]:
        """Of this worker's slab, or of a result that is no volume."""
        if self._whole or not value.volume:
            return value.shape
        return (*value.leading, len(self._span), *value.spatial[1:])

    def _slice(self, data: Any, value: Value, at: int) -> Any:
        if not isinstance(data, Tensor):
            return _FileSlice(data, _BATCH if self._whole else _DEPTH, at)
        if self._whole:
            return data.narrow(_BATCH, at, 1)
        return data.select(_depth_axis(value), at - self._span.start * value.volume)

    def forward(self, given: Places) -> list[Any]:
        """Return the outputs, in the places `given` or in new tensors beside the input."""
        device, run = device_of(self.sources.values()), self._run
        fresh = (value for value in self._outputs if value not in given)
        results = {**given, **{v: allocate(self.shape(v), v.dtype, device) for v in fresh}}
        small = {v: allocate(v.shape, v.dtype, HOST) for v in self._outputs if not v.volume}
        with run.working():
            for at in self._span:
                run.read_from({v: self._slice(s, v, at) for v, s in self.sources.items()})
                pairs = ((own, small.get(v, results[v])) for v, own in self._outputs.items())
                run.fill({own: self._slice(data, own, at) for own, data in pairs})
                self._done += 1
        if len(self._seams) > 2:
            sharing.join_parts([*small.values()], "gathering the results of slices")
        for value, stacked in small.items():
            result = results[value]
            assert isinstance(result, Tensor)
            result.copy_(stacked)
        if self._progress:
            self._progress(1.0)
        return [results[value] for value in self._outputs]
