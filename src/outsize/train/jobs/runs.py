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
_ORIGIN = ".origin"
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

    def version(self) -> Path | None:
        """The one that it saved, if that is still there."""
        saved = (self.result() or {}).get("version")
        version = saved and self.folder.absolute().parent.parent / Path(saved).name
        return version if version and version.exists() else None

    def origin(self) -> Path | None:
        """The version or snapshot that it went on from."""
        file = self.folder / _ORIGIN
        return (self.folder / os.fsdecode(file.read_bytes())).resolve() if file.exists() else None

    def start_from(self, origin: Path | None) -> None:
        """Call this before the first snapshot. An origin in `OUT` may move with it."""
        (self.folder / _ORIGIN).unlink(missing_ok=True)
        if origin:
            origin, here = origin.resolve(), self.folder.resolve()
            moves = origin.is_relative_to(here.parent.parent)
            path = os.path.relpath(origin, here) if moves else origin
            write_file(self.folder / _ORIGIN, [os.fsencode(path)])

    def reopen(self) -> None:
        """A finished run that trains on is unfinished again."""
        (self.folder / _RESULT).unlink(missing_ok=True)

    def finish(self, result: dict[str, Any]) -> None:
        draft = self.folder / f".{_RESULT}"
        draft.unlink(missing_ok=True)
        write_file(draft, [json.dumps(result, indent=2).encode(), b"\n"])
        draft.replace(self.folder / _RESULT)


def choose_run(out: Path, start: Start) -> Run:
    runs = _newest_first(out)
    if start.is_restart:
        own = next((run for run in runs if _launch_of(run) == start.launch), None)
        # Torchrun may give two launches the same name.
        if own and (Run(own).result() is None or start.resume):
            return Run(own)
    if start.resume and (last := run_to_resume(out)):
        return Run(last)
    saved = next(filter(has_snapshots, runs), None)
    with draft_folder(out / "runs") as draft:
        write_file(draft / _LAUNCH, [start.launch.encode()])
        return Run(commit(draft), saved if saved and Run(saved).result() is None else None)


def run_to_resume(out: Path) -> Path | None:
    if not (runs := _newest_first(out)):
        return None
    # A start that failed before its first snapshot does not hide an unfinished run, nor one that
    # has been resumed and finished since.
    saved = next(filter(has_snapshots, runs), None)
    if saved and (Run(saved).result() is None or _time(saved / _RESULT) > _time(runs[0] / _LAUNCH)):
        return saved
    return runs[0]


def _newest_first(out: Path) -> list[Path]:
    return [*reversed(numbered_folders(out / "runs").values())] if (out / "runs").is_dir() else []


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
