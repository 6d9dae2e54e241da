"""How a run tells its caller what it is doing, and how that is shown.

`Display` writes to stderr: a progress bar on a terminal, and plain lines elsewhere.
"""

import sys
from collections.abc import Mapping
from typing import Any, Self

import rich.console
import rich.progress

from outsize import cluster

_NAMES = {"rmse": "RMSE", "log_loss": "log loss", "auc": "AUC", "ndcg@10": "NDCG@10"}


class Progress:
    """Ignores everything. A subclass shows it."""

    def note(self, text: str) -> None:
        """Something that the user should know, such as a choice made from the data."""

    def advance(self, stage: str, fraction: float) -> None:
        """Called often, so it must be cheap."""

    def measured(self, record: Mapping[str, Any]) -> None:
        """A line of `metrics.jsonl` that is worth showing."""


class Display(Progress):
    """Among workers, only the first one's shows anything."""

    def __init__(self, *, bar: bool = True, quiet: bool = False) -> None:
        quiet = quiet or cluster.rank() > 0
        self._console = rich.console.Console(stderr=True, quiet=quiet)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=quiet or not (bar and sys.stderr.isatty()),
        )
        self._stage = "starting"
        self._task = self._bar.add_task(self._stage, total=1)

    def __enter__(self) -> Self:
        self._bar.start()
        if not self._bar.disable:
            self._console.show_cursor()  # A process that is killed could not bring it back.
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def note(self, text: str) -> None:
        self._console.out(text, highlight=False)

    def advance(self, stage: str, fraction: float) -> None:
        if self._bar.disable:
            return
        if stage != self._stage:
            self._stage = stage
            self._bar.reset(self._task, description=stage, completed=fraction)  # type: ignore[arg-type]
        self._bar.update(self._task, completed=fraction)

    def measured(self, record: Mapping[str, Any]) -> None:
        parts = [f"epoch {record['epoch']:2}", f"step {record['step']:,}"]
        if "valid" in record:
            parts.append(f"validation: {figures(record['valid'])}")
        else:
            train = record["train"]
            seconds = max(train["seconds"], 1e-9)
            parts += [
                figures({"loss": train["loss"]}),
                f"rate {train['rate']:.3g}",
                f"{train['samples'] / seconds:,.0f} samples/s",
                f"{train['waited'] / seconds:.0%} waiting for data",
            ]
        self.note("  ".join(parts))


def figures(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{_NAMES.get(name, name)} {figure(value)}" for name, value in metrics.items())


def figure(value: float) -> str:
    return f"{value:.4f}" if 0.01 <= abs(value) < 1e6 else f"{value:.3g}"
