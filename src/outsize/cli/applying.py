"""One run of `outsize apply`, on its workers and with its progress shown."""

import contextlib
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from outsize import cluster, volumes
from outsize.cli.networks import Network
from outsize.train.display import Display

_LINE_SECONDS = 10


@dataclass(frozen=True)
class Task:
    network: Network
    source: str
    out: str  # not a Path, which would lose the final slash that asks for a folder
    memory: int
    scratch: Path | None
    workers: int


def describe(task: Task) -> volumes.Plan:
    places = task.network.load(), task.source, task.out
    return volumes.plan(*places, task.memory, scratch=task.scratch, workers=task.workers)


def run(task: Task) -> None:
    cluster.join()  # Under torchrun, the workers are there already.
    if task.workers > 1 and cluster.size() == 1:
        cluster.run(_work, task, workers=task.workers)
    else:
        _work(task)


def _work(task: Task) -> None:
    with Display() as display, warnings.catch_warnings(), _unwinding():
        warnings.showwarning = lambda message, *_: display.note(f"warning: {message}")
        places = task.network.load(), task.source, task.out
        if task.network.is_factory and not task.network.weights:
            display.note(f"Without --weights, {task.network.name} is used as it comes.")
        report = _reporter(display)
        volumes.apply(*places, task.memory, scratch=task.scratch, sharded=True, progress=report)
        display.note(f"Wrote {task.out}")


@contextlib.contextmanager
def _unwinding() -> Iterator[None]:
    """Make SIGTERM an exception, so that the draft of the result is removed."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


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
