"""Run a model over a volume, from a tensor or a file to a tensor or a file."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from outsize.devices.choice import Device
from outsize.errors import ArgumentError
from outsize.modes import evaluating
from outsize.units import parse_size
from outsize.volumes import places
from outsize.volumes.files import VolumeWriter
from outsize.volumes.graph import Value
from outsize.volumes.jobs import Job
from outsize.volumes.placement import parse_budget
from outsize.volumes.places import Place, Source
from outsize.volumes.plans import Plan
from outsize.volumes.programs import Exported
from outsize.volumes.running.forward import Progress
from outsize.volumes.sharing import among_workers

Folder = str | os.PathLike[str] | None


def apply(
    model: nn.Module | ExportedProgram,
    source: Source | Sequence[Source],
    out: Place | Sequence[Place | None] | None = None,
    memory: int | str = "2GiB",
    *,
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

    Tiles run on `device`, by default the GPU that has the model or the input, if any.
    `device_memory` bounds what they take there. New tensors lie where the input does.
    """
    sharded = sharded and among_workers()
    grant = memory, device, device_memory, scratch
    with _prepared(model, source, out, *grant, sharded, 1) as (job, given):
        run = job.start(progress)
        with contextlib.ExitStack() as stack:
            for value, place in given.items():
                if isinstance(place, Tensor):
                    places.check_fits(place, run.shape(value), value.dtype, [*job.sources.values()])
                else:
                    stack.enter_context(place)
            results = run.forward(given)
    return job.assemble([one.result if isinstance(one, VolumeWriter) else one for one in results])


def plan(
    model: nn.Module | ExportedProgram,
    source: Source | Sequence[Source],
    out: Place | Sequence[Place | None] | None = None,
    memory: int | str = "2GiB",
    *,
    device: Device | None = None,
    device_memory: int | str | None = None,
    scratch: Folder = None,
    workers: int = 1,
) -> Plan:
    """What `apply` would do with these arguments, alone or in even slabs on `workers`."""
    if workers < 1:
        raise ArgumentError(f"workers must be at least 1, not {workers}.")
    grant = memory, device, device_memory, scratch
    with (
        torch.random.fork_rng([]),
        _prepared(model, source, out, *grant, False, workers) as (job, _),
    ):
        return job.plan()


@contextlib.contextmanager
def _prepared(
    model: Any,
    source: Any,
    out: Any,
    memory: int | str,
    device: Device | None,
    device_memory: int | str | None,
    scratch: Folder,
    sharded: bool,
    workers: int,
) -> Iterator[tuple[Job, dict[Value, Tensor | VolumeWriter]]]:
    budget, outs = parse_size(memory), places.listed_outs(out)
    module = Exported(model) if isinstance(model, ExportedProgram) else model
    if not isinstance(module, nn.Module):
        raise ArgumentError(
            f"model must be an nn.Module or an ExportedProgram, not {type(model).__name__}. "
            "Make or load the network first, and put any function around it in a module's forward."
        )
    folder = places.scratch_folder(scratch, outs)
    with (
        places.open_sources(source, axes=places.spatial_axes(module), scratch=folder) as sources,
        torch.no_grad(),
        evaluating(module),
    ):
        job = Job(module, sources, {}, device, sharded=sharded, workers=workers)
        if outs and len(outs) != len(job.graph.outputs):
            raise ArgumentError(
                f"the model gives {len(job.graph.outputs)} results, but out has places for "
                f"{len(outs)}."
            )
        given: dict[Value, Tensor | VolumeWriter] = {}
        for value, place in zip(job.graph.outputs, outs, strict=False):
            if isinstance(place, Tensor):
                given[value] = place
            elif place is not None:
                given[value] = places.create_result(
                    place, _file_shape(value), value.dtype, sources, scratch=folder, shared=sharded
                )
        places.check_apart([*given.values()], sources)
        job.prepare(budget, parse_budget(device_memory), folder, given)
        yield job, given


def _file_shape(value: Value) -> tuple[int, ...]:
    if not value.volume or len(value.leading) > 2:
        raise ArgumentError(
            f"a result of shape {list(value.shape)} is not a volume, and cannot go to a file."
        )
    return (*(*value.leading, 1, 1)[:2], *value.spatial)
