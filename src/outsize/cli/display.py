"""Show a run: a progress bar on a terminal, plain lines elsewhere. All of it goes to stderr."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self

import rich.console
import rich.progress

from outsize.train.progress import Progress

if TYPE_CHECKING:
    from outsize.train.fitting import Report

_NAMES = {"rmse": "RMSE", "log_loss": "log loss", "auc": "AUC"}


class Display(Progress):
    def __init__(self, *, bar: bool = True) -> None:
        self._console = rich.console.Console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not (bar and sys.stderr.isatty()),
        )
        self._stage = "starting"
        self._task = self._bar.add_task(self._stage, total=1)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def note(self, text: str) -> None:
        self._console.out(text, highlight=False)

    def advance(self, stage: str, fraction: float) -> None:
        if stage != self._stage:
            self._stage = stage
            self._bar.reset(self._task, description=stage)
        self._bar.update(self._task, completed=fraction)

    def epoch_done(self, epoch: int, metrics: Mapping[str, float]) -> None:
        figures = (f"{_NAMES[name]} {_figure(value)}" for name, value in metrics.items())
        self.note("  ".join([f"epoch {epoch:2}", *figures]))


def summary(version: Path, report: "Report") -> str:
    lines = []
    if report.metrics:
        lines.append(f"Kept epoch {report.kept_epoch} of {report.epochs}. On the validation rows:")
    for name, value in report.metrics.items():
        constant = _figure(report.baseline[name])
        lines.append(f"  {_NAMES[name]} {_figure(value)} (a constant gets {constant})")
    lines.append(f"Saved {report.model}, with {report.table_rows:,} categories, as {version}")
    return "\n".join(lines)


def _figure(value: float) -> str:
    return f"{value:.4f}" if value >= 0.01 else f"{value:.3g}"
