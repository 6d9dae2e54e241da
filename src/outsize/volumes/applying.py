"""Run a model over a volume, whole or by patches, from a tensor or a file to a tensor or a file."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from outsize.cluster import rank
from outsize.devices.choice import Device
from outsize.errors import ArgumentError
from outsize.modes import evaluating
from outsize.storage.paths import at_home
from outsize.torch_private import pytree
from outsize.units import parse_size
from outsize.volumes import places, processing
from outsize.volumes.files import VolumeFile, VolumeWriter
from outsize.volumes.graph import Value
from outsize.volumes.jobs import Job, volumes_among
from outsize.volumes.patches import Patching, PatchJob, Size
from outsize.volumes.placement import parse_budget
from outsize.volumes.places import Place, Source
from outsize.volumes.plans import Plan
from outsize.volumes.precision import Precision
from outsize.volumes.precision import checked as checked_precision
from outsize.volumes.predictors import OnSlice
from outsize.volumes.preview import check as check_preview
from outsize.volumes.preview import draw
from outsize.volumes.programs import Exported, Onnx
from outsize.volumes.running.forward import Progress
from outsize.volumes.sharing import among_workers
from outsize.volumes.stacks import StackJob, choose_job
from outsize.volumes.state import undoing

Folder = str | os.PathLike[str] | None
Model = nn.Module | ExportedProgram | Any  # The last is an onnxruntime.InferenceSession.


def apply(
    model: Model,
    source: Source | Sequence[Source],
    out: Place | Sequence[Place | None] | None = None,
    memory: int | str = "2GiB",
    *,
    patch: Size | None = None,
    overlap: float = 0.25,
    mirror: bool | Sequence[int] = False,
    normalize: bool = False,
    argmax: bool = False,
    precision: Precision = "float32",
    preview: str | os.PathLike[str] | None = None,
    device: Device | None = None,
    device_memory: int | str | None = None,
    scratch: Folder = None,
    sharded: bool = False,
    progress: Progress | None = None,
) -> Any:
    """Return what the model gives on the whole volume in eval mode, computed tile by tile.

    `source` is a tensor or a file, or one for each input. `out` is a file to write or a tensor to
    fill, or one for each result; a file is returned as its path. `memory` bounds what the run adds
    to the resident size, apart from results in tensors. `progress` is called with the fraction
    done. With `sharded`, every worker calls this, with the same files or with its own slab.

    With `patch`, the model sees patches of that size, which share the fraction `overlap` of each
    side, and its results are blended. `mirror` averages each over the flips of all spatial axes,
    or of those listed. `normalize` first gives each channel of the whole volume a mean of 0 and a
    standard deviation of 1. `argmax` gives labels in place of scores. `preview` is a PNG to draw
    of the first input and the first result, which must be files. `precision="bfloat16"` lets wide
    layers multiply in that, on a processor that has instructions for it.

    Tiles run on `device`, by default the GPU that has the model or the input, if any.
    `device_memory` bounds what they take there. New tensors lie where the input does.
    """
    way = _Way(patch, overlap, mirror, normalize, argmax, checked_precision(precision))
    grant = _Grant(parse_size(memory), device, parse_budget(device_memory), scratch)
    module, sharded = as_module(model), sharded and among_workers()
    picture = None if preview is None else _checked_preview(at_home(preview), source, out)
    with _prepared(module, source, out, way, grant, sharded, None) as call:
        results, assemble = call.run(progress), call.assemble
    del call  # Its buffers make room for the picture.
    if picture and not (sharded and rank()):
        folder, axes = places.scratch_folder(scratch, [picture]), len(results[0].shape) - 2
        with places.open_sources(source, axes=axes, scratch=folder, model=module) as (scan, *_):
            assert isinstance(scan, VolumeFile)
            draw(scan, results[0], picture, folder)
    return assemble([one.result if isinstance(one, VolumeWriter) else one for one in results])


def _checked_preview(picture: Path, source: Any, out: Any) -> Path:
    given = [pytree.tree_leaves(one) for one in (source, out)]
    if not all(some and isinstance(some[0], str | os.PathLike) for some in given):
        raise ArgumentError("a preview is drawn from files, so source and out must be paths.")
    paths = (one for some in given for one in some if isinstance(one, str | os.PathLike))
    check_preview(picture, *map(at_home, paths))
    return picture


def plan(
    model: Model,
    source: Source | Sequence[Source],
    out: Place | Sequence[Place | None] | None = None,
    memory: int | str = "2GiB",
    *,
    patch: Size | None = None,
    overlap: float = 0.25,
    mirror: bool | Sequence[int] = False,
    normalize: bool = False,
    argmax: bool = False,
    precision: Precision = "float32",
    device: Device | None = None,
    device_memory: int | str | None = None,
    scratch: Folder = None,
    workers: int = 1,
) -> Plan:
    """What `apply` would do with these arguments, alone or in even slabs on `workers`."""
    if workers < 1:
        raise ArgumentError(f"workers must be at least 1, not {workers}.")
    way = _Way(patch, overlap, mirror, normalize, argmax, checked_precision(precision))
    grant = _Grant(parse_size(memory), device, parse_budget(device_memory), scratch)
    with (
        torch.random.fork_rng([]),
        _prepared(model, source, out, way, grant, False, workers) as call,
    ):
        return call.job.plan()


@dataclass(frozen=True)
class _Way:
    patch: Size | None
    overlap: float
    mirror: bool | Sequence[int]
    normalize: bool
    argmax: bool
    precision: Precision


@dataclass(frozen=True)
class _Grant:
    memory: int
    device: Device | None
    device_memory: int | None
    scratch: Folder


@contextlib.contextmanager
def _prepared(
    model: Any, source: Any, out: Any, way: _Way, grant: _Grant, sharded: bool, planned: int | None
) -> Iterator["_Whole | _ByPatches"]:
    """`planned` is the number of workers, if the call is not to run."""
    module, outs = as_module(model), places.listed_outs(out)
    folder = places.scratch_folder(grant.scratch, outs)
    if way.patch is None and way.mirror:
        raise ArgumentError("mirror averages each patch over its flips, so it goes with patch.")
    axes = len(way.patch) if isinstance(way.patch, Sequence) else places.spatial_axes(module)
    if axes not in (2, 3):
        raise ArgumentError(f"patch must be one length in voxels, or 2 or 3, not {way.patch!r}.")
    with contextlib.ExitStack() as stack:
        opening = places.open_sources(source, axes=axes, scratch=folder, model=module)
        sources = stack.enter_context(opening)
        stack.enter_context(torch.no_grad())
        stack.enter_context(evaluating(module))
        volumes = volumes_among(sources)
        given = len(next(iter(volumes.values())).shape) - 2
        scalings = {
            at: processing.any_scaling(volume)
            if planned
            else processing.measure_scaling(volume, sharded=sharded)
            for at, volume in volumes.items()
            if way.normalize
        }
        results = _Results(outs, sources, folder, sharded)
        if way.patch is None:
            with processing.hooked(module, scalings, way.argmax) as check:
                job = choose_job(
                    module,
                    sources,
                    grant.device,
                    precision=way.precision,
                    sharded=sharded,
                    workers=planned or 1,
                )
            yield _Whole(job, results, grant, check)
        else:
            # A model without layers says nothing of its axes, and goes by a tensor's.
            patching = Patching.checked(way.patch, way.overlap, way.mirror, min(axes, given))
            if axes < given:
                module, patching = OnSlice(module), patching.over_slices()
            stack.enter_context(undoing(module))
            patches = PatchJob(
                *(module, sources, patching, grant.device),
                scalings=scalings,
                argmax=way.argmax,
                precision=way.precision,
                sharded=sharded,
                workers=planned or 1,
            )
            patches.study(grant.memory, grant.device_memory, folder, runs=not planned)
            yield _ByPatches(patches, results)


def as_module(model: Any) -> nn.Module:
    if isinstance(model, ExportedProgram):
        return Exported(model)
    if type(model).__name__ == "InferenceSession":
        return Onnx(model)
    if not isinstance(model, nn.Module):
        raise ArgumentError(
            "model must be an nn.Module, an ExportedProgram or an ONNX Runtime session, not "
            f"{type(model).__name__}. Make or load the network first, and put any function around "
            "it in a module's forward."
        )
    return model


@dataclass(frozen=True)
class _Results:
    """The places that the caller has for a model's results."""

    outs: Sequence[Any]
    sources: Sequence[Any]
    scratch: Path
    sharded: bool

    def wanted(self, count: int) -> dict[int, Any]:
        if self.outs and len(self.outs) != count:
            raise ArgumentError(
                f"the model gives {count} results, but out has places for {len(self.outs)}."
            )
        return {at: place for at, place in enumerate(self.outs) if place is not None}

    def writer(
        self, place: Any, shape: Sequence[int], dtype: torch.dtype, voxel_map: Any = None
    ) -> VolumeWriter:
        return places.create_result(
            *(place, shape, dtype, self.sources),
            voxel_map=voxel_map,
            scratch=self.scratch,
            shared=self.sharded,
        )

    def open(
        self,
        stack: contextlib.ExitStack,
        place: Tensor | VolumeWriter,
        shape: tuple[int, ...],
        dtype: torch.dtype,
    ) -> None:
        if isinstance(place, Tensor):
            places.check_fits(place, shape, dtype, self.sources)
        else:
            stack.enter_context(place)


class _Whole:
    def __init__(
        self, job: Job | StackJob, results: _Results, grant: _Grant, check: Callable[[], None]
    ) -> None:
        self.job, self.assemble, self._results = job, job.assemble, results
        self._check = check
        self._given: dict[Value, Tensor | VolumeWriter] = {}
        for at, place in results.wanted(len(job.graph.outputs)).items():
            value = job.graph.outputs[at]
            if not isinstance(place, Tensor):
                shape = _file_shape(value)
                place = results.writer(place, shape, value.dtype, job.graph.voxel_map(value))
            self._given[value] = place
        places.check_apart([*self._given.values()], results.sources)
        job.prepare(grant.memory, grant.device_memory, results.scratch, self._given)

    def run(self, progress: Progress | None) -> list[Any]:
        run = self.job.start(progress)
        with contextlib.ExitStack() as stack:
            for value, place in self._given.items():
                self._results.open(stack, place, run.shape(value), value.dtype)
            results = run.forward(self._given)
            self._check()
        return results


class _ByPatches:
    def __init__(self, job: PatchJob, results: _Results) -> None:
        self.job, self.assemble, self._results = job, job.assemble, results
        self._given: dict[int, Tensor | VolumeWriter] = {}
        for at, place in results.wanted(len(job.blends)).items():
            if not isinstance(place, Tensor):
                place = results.writer(place, job.blends[at].shape, job.blends[at].dtype)
            self._given[at] = place
        places.check_apart([*self._given.values()], results.sources)
        job.prepare(self._given)

    def run(self, progress: Progress | None) -> list[Any]:
        self.job.check_room(self._given)
        with contextlib.ExitStack() as stack:
            for at, place in self._given.items():
                blend = self.job.blends[at]
                self._results.open(stack, place, blend.slab_shape, blend.dtype)
            return self.job.run(self._given, progress)


def _file_shape(value: Value) -> tuple[int, ...]:
    if not value.volume or len(value.leading) > 2:
        raise ArgumentError(
            f"a result of shape {list(value.shape)} is not a volume, and cannot go to a file."
        )
    return (*(*value.leading, 1, 1)[:2], *value.spatial)
