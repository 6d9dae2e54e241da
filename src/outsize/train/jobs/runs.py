"""Each start of a job gets the next folder in `OUT/runs`, so that none touches an earlier one."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outsize.storage.checksums import write_file
from outsize.storage.commits import commit, draft_folder, numbered_folders
from outsize.train.archive import has_snapshots

_LAUNCH = ".launch"
_RESULT = "result.json"


@dataclass(frozen=True)
class Start:
    resume: bool
    launch: str  # the same for every attempt of one command
    is_restart: bool = False


@dataclass(frozen=True)
class Run:
    folder: Path
    passed_over: Path | None = None  # an unfinished run that could have been resumed

    def result(self) -> dict[str, Any] | None:
        """What it came to, if it has finished."""
        try:
            return dict(json.loads((self.folder / _RESULT).read_bytes()))
        except (FileNotFoundError, ValueError):
            return None

    def reopen(self) -> None:
        """A finished run that trains on is unfinished again."""
        (self.folder / _RESULT).unlink(missing_ok=True)

    def finish(self, result: dict[str, Any]) -> None:
        draft = self.folder / f".{_RESULT}"
        draft.unlink(missing_ok=True)
        write_file(draft, [json.dumps(result, indent=2).encode(), b"\n"])
        draft.replace(self.folder / _RESULT)


def choose_run(out: Path, start: Start) -> Run:
    parent = out / "runs"
    runs = [*reversed(numbered_folders(parent).values())] if parent.is_dir() else []
    if start.is_restart:
        own = next((run for run in runs if _launch_of(run) == start.launch), None)
        # Torchrun may give two launches the same name.
        if own and (Run(own).result() is None or start.resume):
            return Run(own)
    # A start that failed before its first snapshot does not hide an unfinished run.
    saved = next(filter(has_snapshots, runs), None)
    unfinished = saved if saved and Run(saved).result() is None else None
    if start.resume and runs:
        # Nor one that has been resumed and finished since.
        is_last = saved and (unfinished or _time(saved / _RESULT) > _time(runs[0] / _LAUNCH))
        return Run(saved if saved and is_last else runs[0])
    with draft_folder(parent) as draft:
        write_file(draft / _LAUNCH, [start.launch.encode()])
        return Run(commit(draft), unfinished)


def disk_use(run: Path) -> tuple[int, int]:
    """The bytes in `run`, and in the runs beside it. Snapshots share files, which count once."""
    own: dict[int, int] = {}
    others: dict[int, int] = {}
    for folder, _, names in os.walk(run.parent):
        sizes = own if Path(folder).is_relative_to(run) else others
        for name in names:
            with suppress(OSError):  # Another run may be removing it.
                status = Path(folder, name).lstat()
                sizes[status.st_ino] = status.st_size
    return sum(own.values()), sum(size for file, size in others.items() if file not in own)


def _time(file: Path) -> int:
    return file.stat().st_mtime_ns if file.exists() else 0


def _launch_of(run: Path) -> str | None:
    return (run / _LAUNCH).read_text() if (run / _LAUNCH).exists() else None
