"""One run of `outsize apply`, on its workers and with its progress shown."""

import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch

from outsize import cluster, volumes
from outsize.cli.networks import Network
from outsize.cli.signals import unwinding_on_sigterm
from outsize.devices.choice import HOST, gpus
from outsize.errors import ArgumentError
from outsize.train.display import Display

_LINE_SECONDS = 10


@dataclass(frozen=True)
class Task:
    network: Network
    source: str
    out: str  # not a Path, which would lose the final slash that asks for a folder
    memory: int
    scratch: Path | None
    workers: int | None
    gpu: str | None
    gpu_memory: int | None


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


def describe(task: Task) -> volumes.Plan:
    devices = _devices(task)
    return volumes.plan(
        task.network.load(),
        task.source,
        task.out,
        task.memory,
        device=devices[0],
        device_memory=task.gpu_memory,
        scratch=task.scratch,
        workers=len(devices),
    )


def run(task: Task) -> None:
    workers = len(_devices(task))
    cluster.join()  # Under torchrun, the workers are there already.
    if workers > 1 and cluster.size() == 1:
        cluster.run(_work, task, workers=workers, gpus=task.gpu)
    else:
        cluster.join(gpus=task.gpu)
        _work(task)


def _work(task: Task) -> None:
    with Display() as display, warnings.catch_warnings(), unwinding_on_sigterm():
        warnings.showwarning = lambda message, *_: display.note(f"warning: {message}")
        volumes.apply(
            task.network.load(),
            task.source,
            task.out,
            task.memory,
            device=cluster.device(),
            device_memory=task.gpu_memory,
            scratch=task.scratch,
            sharded=True,
            progress=_reporter(display),
        )
        if task.network.is_factory and not task.network.weights:
            display.note(f"Without --weights, {task.network.name} was used as it comes.")
        display.note(f"Wrote {task.out}")


def _reporter(display: Display) -> Callable[[float], None]:
    """A bar on a terminal. Elsewhere a line now and then, so that a log shows signs of life."""
    started = shown = time.monotonic()

    def report(fraction: float) -> None:
        nonlocal shown
        display.advance("applying", fraction)
        if not sys.stderr.isatty() and (now := time.monotonic()) - shown >= _LINE_SECONDS:
            shown = now
            display.note(f"{fraction:.0%} after {timedelta(seconds=round(now - started))}")

    return report
