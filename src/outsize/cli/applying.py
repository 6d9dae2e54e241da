"""One run of `outsize apply`: one scan or a folder of them, on its workers, with progress shown."""

import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import nn

from outsize import cluster, volumes
from outsize.cli import endings
from outsize.cli.endings import unwinding_on_sigterm
from outsize.cli.networks import Network
from outsize.devices.choice import HOST, gpus
from outsize.errors import ArgumentError, DataError
from outsize.storage.paths import at_home
from outsize.train.progress import Display
from outsize.volumes import places, preview
from outsize.volumes.files import VolumeFile
from outsize.volumes.files.formats import split_name
from outsize.volumes.files.reading import library
from outsize.volumes.files.slices import files_in
from outsize.volumes.geometry import turn_between
from outsize.volumes.nnunet.plans import Plans
from outsize.volumes.operators.calls import PADDING
from outsize.volumes.precision import Precision, is_lowered
from outsize.volumes.processing import Turned
from outsize.volumes.programs import Onnx

if TYPE_CHECKING:
    from outsize.volumes.nnunet.prediction import Prediction

_LINE_SECONDS = 10
_ANY_MEMORY = 1 << 50


@dataclass(frozen=True, kw_only=True)
class Task:
    network: Network
    source: str
    out: str  # not a Path, which would lose the final slash that asks for a folder
    patch: tuple[int, ...] | int | Literal["whole"] | None
    overlap: float | None
    mirror: tuple[int, ...] | bool | None
    normalize: bool | None
    argmax: bool
    precision: Precision
    preview: Path | None
    memory: int
    scratch: Path | None
    workers: int | None
    gpu: str | None
    gpu_memory: int | None


class _Case(NamedTuple):
    source: Any
    out: str | Path
    preview: Path | None
    name: str | None = None
    """Of a scan in a folder of scans."""


class _Setup(NamedTuple):
    model: nn.Module
    cases: list[_Case]
    axes: int
    options: dict[str, Any]
    """Keywords for `volumes.apply` and `volumes.plan`."""
    orientation: str | None
    """Of the scans that the model learnt on."""

    def plan(self, case: _Case, device: torch.device, workers: int) -> volumes.Plan:
        return volumes.plan(**self._arguments(case), device=device, workers=workers)

    def apply(self, case: _Case, progress: Callable[[float], None]) -> None:
        volumes.apply(
            **self._arguments(case),
            preview=case.preview,
            device=cluster.device(),
            sharded=case.name is None,
            progress=progress,
        )

    def _arguments(self, case: _Case) -> dict[str, Any]:
        """Those for one scan. If it is stored another way, the model still sees its own."""
        arguments = {"model": self.model, "source": case.source, "out": case.out, **self.options}
        if not (wanted := self.orientation):
            return arguments
        scratch = places.scratch_folder(self.options["scratch"], [case.out])
        with places.open_sources(case.source, axes=self.axes, scratch=scratch) as (scan,):
            assert isinstance(scan, VolumeFile)
        stored = scan.geometry.orientation
        if not scan.geometry.named or stored == wanted or ("," in stored) != ("," in wanted):
            return arguments
        if (turn := turn_between(stored, wanted)) is None:
            raise DataError(
                f"the slices of {scan.path} run along {stored}, but the model learnt on slices "
                f"along {wanted}. Store the scan that way."
            )
        own = [axis - 2 for axis in turn.axes[2:]]  # The scan's axis for each of the model's.
        patch, mirror = arguments["patch"], arguments["mirror"]
        if isinstance(patch, tuple):
            arguments["patch"] = tuple(patch[own.index(axis)] for axis in range(self.axes))
        if isinstance(mirror, tuple):
            arguments["mirror"] = [own[axis] if axis < self.axes else axis for axis in mirror]
        return arguments | {"model": Turned(self.model, turn)}


class _ByPlans(NamedTuple):
    """In place of a `_Setup`, for an nnU-Net checkpoint."""

    cases: list[_Case]
    prediction: Callable[..., "Prediction"]
    """For a device."""

    def plan(self, case: _Case, device: torch.device, workers: int) -> volumes.Plan:
        return self.prediction(device=device).plan(case.source, case.out)

    def apply(self, case: _Case, progress: Callable[[float], None]) -> None:
        self.prediction(device=cluster.device()).run(case.source, case.out, case.preview, progress)


def describe(task: Task) -> str:
    devices = _devices(task)
    setup = _set_up(task)
    cases = setup.cases
    workers = len(devices) if len(cases) == 1 else 1
    plans = (setup.plan(case, devices[0], workers) for case in cases)
    headings = (f"{case.name}\n" if case.name else "" for case in cases)
    return "\n\n".join(f"{heading}{plan}" for heading, plan in zip(headings, plans, strict=True))


def run(task: Task) -> None:
    workers = len(_devices(task))
    cluster.join()  # Under torchrun, the workers are there already.
    if workers > 1 and cluster.size() == 1:
        shares = cluster.run(_work, task, workers=workers, gpus=task.gpu)
    else:
        cluster.join(gpus=task.gpu)
        shares = [_work(task)]
    outcomes = {name: failure for share in shares for name, failure in share.items()}
    failed = [f"  {name}: {failure}" for name, failure in sorted(outcomes.items()) if failure]
    if done := len(outcomes) - len(failed):
        print(f"Wrote {done:,} of {len(outcomes):,} results to {task.out}", file=sys.stderr)
    if failed:
        raise DataError("\n".join([f"{len(failed):,} of {len(outcomes):,} scans failed:", *failed]))


def _devices(task: Task) -> list[torch.device]:
    """One for each worker."""
    if task.gpu is None:
        return [HOST] * (task.workers or 1)
    found = gpus(task.gpu)
    if task.workers not in (None, len(found)):
        raise ArgumentError(
            f"--workers is {task.workers}, but each GPU gets one worker, and --gpu {task.gpu} "
            f"means {len(found)}. Leave --workers out."
        )
    return found


def _set_up(task: Task) -> _Setup | _ByPlans:
    model, training = task.network.load(task.memory)
    if isinstance(training, Plans):
        return _by_plans(task, model, training)
    if isinstance(model, Onnx) and task.gpu is not None:
        raise ArgumentError("outsize apply runs ONNX models on the CPU. Leave --gpu out.")
    patch = training.patch if task.patch is None else task.patch
    axes = len(patch) if isinstance(patch, tuple) else places.spatial_axes(model)
    cases = _cases(task, axes, training.images, partial(_are_separate, task, model, axes, patch))
    if patch is None:
        _check_whole(model, cases, task.scratch)
    if task.mirror and patch in (None, "whole"):
        raise ArgumentError(
            "--mirror averages each patch over its flips, so it needs --patch SIZE."
        )
    options = {
        "memory": task.memory,
        "patch": None if patch == "whole" else patch,
        "overlap": 0.25 if task.overlap is None else task.overlap,
        "mirror": task.mirror or False,
        "normalize": training.normalize if task.normalize is None else task.normalize,
        "argmax": task.argmax,
        "precision": task.precision,
        "device_memory": task.gpu_memory,
        "scratch": task.scratch,
    }
    return _Setup(model, cases, axes, options, training.orientation)


def _by_plans(task: Task, model: nn.Module, plans: Plans) -> _ByPlans:
    weights = task.network.weights
    assert weights
    given = {"--patch": task.patch, "--normalize": task.normalize, "--mirror": task.mirror or None}
    for flag in (flag for flag, value in given.items() if value is not None):
        advice = ", or give --mirror none" * (flag == "--mirror")
        raise ArgumentError(f"the nnU-Net plans in {weights} settle {flag}. Leave it out{advice}.")
    library("scipy.ndimage", weights)
    from outsize.volumes.nnunet.prediction import Prediction

    on_images = plans.image_reader_writer == "NaturalImage2DIO"
    is_single = len(plans.normalization_schemes) == 1
    cases = _cases(task, 2 if on_images else 3, on_images, lambda _: is_single)
    if cases[0].name is None and max(len(_devices(task)), cluster.size()) > 1:
        raise ArgumentError(
            "with nnU-Net plans, workers take a scan each. Give a folder of scans, or one worker."
        )
    prediction = partial(
        Prediction,
        model=model,
        plans=plans,
        overlap=0.5 if task.overlap is None else task.overlap,
        mirror=task.mirror is None,
        argmax=task.argmax,
        precision=task.precision,
        memory=task.memory,
        device_memory=task.gpu_memory,
        scratch=task.scratch,
    )
    return _ByPlans(cases, prediction)


def _are_separate(task: Task, model: nn.Module, axes: int, patch: Any, paths: list[Path]) -> bool:
    """Whether the model takes one of these files, and not all of them as its channels."""
    scratch = places.scratch_folder(task.scratch, [task.out])
    for path in paths:
        with suppress(DataError):  # Its turn will report it.
            with places.open_sources(path, axes=axes, scratch=scratch, model=model) as (scan,):
                _, channels, *size = scan.shape
            if isinstance(model, Onnx):
                return bool(model.inputs[0].shape[1:2] == [channels])
            if isinstance(patch, int | tuple):
                size = [*patch] if isinstance(patch, tuple) else [patch] * axes
            one, together = ([1, count * channels, *size] for count in (1, len(paths)))
            return not places.takes(model, [together]) and places.takes(model, [one])
    return False


def _cases(
    task: Task, axes: int, on_images: bool, are_separate: Callable[[list[Path]], bool]
) -> list[_Case]:
    pictures = task.preview and at_home(task.preview)
    # Images under a 2-D network are slices if their result is to be one file.
    is_stack = split_name(Path(task.out))[1] and places.is_scan(task.source, 3)
    are_images = on_images and at_home(task.source).is_dir() and files_in(at_home(task.source))
    if is_stack or (not are_images and places.is_scan(task.source, axes)):
        if pictures:
            preview.check(pictures, at_home(task.source), at_home(task.out))
        return [_Case(task.source, task.out, pictures)]
    source, out = at_home(task.source), at_home(task.out)
    scans = places.list_scans(source, axes, are_separate)
    for folder in filter(None, (out, pictures)):
        if folder.is_file() or (split_name(folder)[1] and not folder.is_dir()):
            raise ArgumentError(
                f"{source} is a folder of {len(scans):,} scans, so {folder} must be a folder too."
            )
        if folder.resolve().is_relative_to(source.resolve()):
            raise ArgumentError(f"{folder} lies among the scans. Choose a folder outside {source}.")
    cases = [
        _Case(
            [paths],
            f"{out / name}{places.result_suffix(paths[0], axes, labels=task.argmax)}",
            pictures and pictures / f"{name}.png",
            name,
        )
        for name, paths in scans.items()
    ]
    for case in cases:
        if case.preview:
            preview.check(case.preview, source, Path(case.out))
    return cases


def _check_whole(model: nn.Module, cases: Sequence[_Case], scratch: Path | None) -> None:
    """A network that learnt on patches would give wrong results on a whole scan, without a sign."""
    if isinstance(model, Onnx | torch.jit.ScriptModule):
        raise ArgumentError(
            "TorchScript and ONNX models run by patches. Give --patch SIZE, with the size that "
            "the network learnt on."
        )
    errors = []
    for case in cases:
        try:
            plan = volumes.plan(model, case.source, None, _ANY_MEMORY, scratch=scratch)
        except Exception as error:  # Another scan may do.
            errors.append(error)
            continue
        if plan.is_global:
            raise ArgumentError(
                "this network takes statistics over its whole input, as instance norm does, so it "
                "must see what it saw in training. Give --patch SIZE, as in --patch 96,96,96, if "
                "it learnt on patches, or --patch whole if it learnt on whole scans."
            )
        return
    if PADDING in str(errors[0]):
        raise ArgumentError(f"{errors[0]} If the network learnt on patches, give --patch SIZE.")
    raise errors[0]


def _work(task: Task) -> dict[str, str | None]:
    """Return, for each of this worker's scans in a folder, why it failed."""
    outcomes: dict[str, str | None] = {}
    with Display() as display, warnings.catch_warnings(), unwinding_on_sigterm():
        warnings.showwarning = lambda message, *_: display.note(f"warning: {message}")
        setup = _set_up(task)
        if task.precision != "float32" and not is_lowered(task.precision, cluster.device()):
            display.note("Running in float32: bfloat16 needs a CPU with AMX or AVX-512 BF16.")
        # Workers share the scans of a folder out, and share the work on a single scan.
        together = setup.cases[0].name is None
        mine = setup.cases if together else setup.cases[cluster.rank() :: cluster.size()]
        reporter = _Reporter(display, len(mine))
        for case in mine:
            reporter.begin()
            if case.name is None:
                _apply(setup, case, reporter)
                continue
            try:
                _apply(setup, case, reporter)
                outcomes[case.name] = None
            except Exception as error:
                outcomes[case.name] = endings.describe(error)[0].removeprefix("error: ")
                display.note(f"{case.name} failed")
        if task.network.is_factory and not task.network.weights:
            display.note(f"Without --weights, {task.network.name} was used as it comes.")
    return outcomes


def _apply(setup: _Setup | _ByPlans, case: _Case, reporter: "_Reporter") -> None:
    setup.apply(case, reporter.report)
    for path in filter(None, (case.out, case.preview)):
        reporter.display.note(f"Wrote {path}")


class _Reporter:
    """A bar on a terminal. Elsewhere a line now and then, so that a log shows signs of life."""

    def __init__(self, display: Display, scans: int) -> None:
        self.display, self._scans, self._done = display, scans, -1
        self._started = self._shown = time.monotonic()

    def begin(self) -> None:
        self._done += 1

    def report(self, of_scan: float) -> None:
        fraction = (self._done + of_scan) / self._scans
        self.display.advance("applying", fraction)
        if not sys.stderr.isatty() and (now := time.monotonic()) - self._shown >= _LINE_SECONDS:
            self._shown, passed = now, timedelta(seconds=round(now - self._started))
            self.display.note(f"{fraction:.0%} after {passed}")
