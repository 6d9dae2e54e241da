"""Run a model over a volume, from a tensor or a file to a tensor or a file."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from outsize.devices.choice import Device, checked
from outsize.errors import ArgumentError
from outsize.modes import evaluating
from outsize.storage.paths import at_home
from outsize.units import parse_size
from outsize.volumes.files import VolumeFile, VolumeWriter, create_volume, open_volume
from outsize.volumes.graph import Value
from outsize.volumes.jobs import Job
from outsize.volumes.placement import parse_budget
from outsize.volumes.plans import Plan
from outsize.volumes.programs import Exported
from outsize.volumes.running.forward import Progress
from outsize.volumes.scratch import choose_folder, existing
from outsize.volumes.sharing import among_workers

Place = Tensor | str | os.PathLike[str]
Folder = str | os.PathLike[str] | None


def apply(
    model: nn.Module | ExportedProgram,
    source: Place | Sequence[Place],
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
    with _prepared(model, source, out, *grant, sharded, 1) as (job, places):
        run = job.start(progress)
        with contextlib.ExitStack() as stack:
            for value, place in places.items():
                if isinstance(place, Tensor):
                    _check_fits(place, run.shape(value), value.dtype, [*job.sources.values()])
                else:
                    stack.enter_context(place)
            results = run.forward(places)
    return job.assemble([one.path if isinstance(one, VolumeWriter) else one for one in results])


def plan(
    model: nn.Module | ExportedProgram,
    source: Place | Sequence[Place],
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
    budget, outs = parse_size(memory), _listed(out, "out") if out is not None else []
    module = Exported(model) if isinstance(model, ExportedProgram) else model
    if not isinstance(module, nn.Module):
        raise ArgumentError(
            f"model must be an nn.Module or an ExportedProgram, not {type(model).__name__}. "
            "Make or load the network first, and put any function around it in a module's forward."
        )
    if isinstance(out, str) and re.fullmatch(r"[\d.]+ ?[KMGT]i?B?", out):
        raise ArgumentError(f'the third argument is the output. Write memory="{out}".')
    paths = [at_home(one) for one in outs if isinstance(one, str | os.PathLike)]
    folder = choose_folder(scratch, [*map(existing, paths)])
    with contextlib.ExitStack() as stack, torch.no_grad(), evaluating(module):
        sources = [
            stack.enter_context(open_volume(one, scratch=folder, axes=_axes(module)))
            if isinstance(one, str | os.PathLike)
            else one
            for one in _listed(source, "source")
        ]
        job = Job(module, sources, {}, device, sharded=sharded, workers=workers)
        if outs and len(outs) != len(job.graph.outputs):
            raise ArgumentError(
                f"the model gives {len(job.graph.outputs)} results, but out has places for "
                f"{len(outs)}."
            )
        like = next((one for one in sources if isinstance(one, VolumeFile)), None)
        places: dict[Value, Tensor | VolumeWriter] = {}
        for value, place in zip(job.graph.outputs, outs, strict=False):
            if isinstance(place, Tensor):
                places[value] = place
            elif place is not None:
                shape = _file_shape(value)
                places[value] = create_volume(
                    place, shape, value.dtype, like=like, scratch=folder, shared=sharded
                )
        _check_apart(
            [one.path for one in places.values() if isinstance(one, VolumeWriter)], sources
        )
        job.prepare(budget, parse_budget(device_memory), folder, places)
        yield job, places


def _listed(given: Any, name: str) -> list[Any]:
    places = [*given] if isinstance(given, tuple | list) else [given]
    for place in places:
        if not isinstance(place, Tensor | str | os.PathLike | None):
            advice = " Wrap it in torch.from_numpy." * isinstance(place, np.ndarray)
            raise ArgumentError(
                f"{name} must be a tensor or a path, not {type(place).__name__}.{advice}"
            )
    return places


def _axes(model: nn.Module) -> int:
    """A file does not say which of its axes are spatial, so go by what the model takes."""
    for module in model.modules():
        if isinstance(module, Exported):
            return 2 if module.examples[0].ndim == 4 else 3
    ranks = {parameter.ndim for parameter in model.parameters()}
    flat = any(type(module).__name__.endswith("2d") for module in model.modules())
    return 2 if 5 not in ranks and (4 in ranks or flat) else 3


def _file_shape(value: Value) -> tuple[int, ...]:
    if not value.volume or len(value.leading) > 2:
        raise ArgumentError(
            f"a result of shape {list(value.shape)} is not a volume, and cannot go to a file."
        )
    return (*(*value.leading, 1, 1)[:2], *value.spatial)


def _check_apart(outs: list[Path], sources: list[Any]) -> None:
    inputs = [source.path.resolve() for source in sources if isinstance(source, VolumeFile)]
    for at, out in enumerate(outs):
        if any(other.is_relative_to(out) for other in (*inputs, *outs[:at], *outs[at + 1 :])):
            raise ArgumentError(
                f"writing {out} would replace an input or another result. Choose another name."
            )


def _check_fits(
    out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, sources: list[Any]
) -> None:
    if (out.shape, out.dtype) != (shape, dtype):
        raise ArgumentError(
            f"out must be {dtype} {list(shape)}, not {out.dtype} {list(out.shape)}."
        )
    checked(out.device)
    memory = [
        source.untyped_storage().data_ptr() for source in sources if isinstance(source, Tensor)
    ]
    if out.numel() and out.untyped_storage().data_ptr() in memory:
        raise ArgumentError("out shares memory with the input, which later tiles still read.")
