"""Where scratch files go, and whether a run's files will fit."""

import contextlib
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from outsize.errors import ArgumentError, StorageError
from outsize.storage.paths import at_home
from outsize.units import format_size


def scratch_folder(output: Path) -> Path:
    """$TMPDIR if set, else the disk that `output` goes to, because /tmp is often held in RAM."""
    if os.environ.get("TMPDIR"):
        return Path(os.environ["TMPDIR"])
    output = output.absolute()
    return next(folder for folder in (output, *output.parents) if folder.exists())


def choose_folder(given: str | os.PathLike[str] | None, near: Sequence[Path] = ()) -> Path:
    """By default the first folder that is on a disk: a tmpfs would hold spills in memory."""
    if given is not None:
        if not (folder := at_home(given)).is_dir():
            raise ArgumentError(f"scratch must be a folder that exists, and {folder} is not.")
        return folder
    folders = [*map(Path, filter(None, [os.environ.get("TMPDIR")])), *near]
    folders += [Path("/var/tmp"), Path("/tmp"), Path()]
    usable = [folder for folder in folders if folder.is_dir() and os.access(folder, os.W_OK)]
    return next((folder for folder in usable if not _in_memory(folder)), [*usable, Path()][0])


def _in_memory(folder: Path) -> bool:
    device = folder.stat().st_dev
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.split(" - ")[1].split()[0] in ("tmpfs", "ramfs")
    return False


def existing(path: Path) -> Path:
    """The nearest folder above a path that exists."""
    return next(folder for folder in path.absolute().parents if folder.is_dir())


def require_disk(needs: Sequence[tuple[Path, int]]) -> None:
    """Needs on one file system add up."""
    totals: Counter[int] = Counter()
    for folder, nbytes in needs:
        if nbytes and not (os.access(folder, os.W_OK) and shutil.disk_usage(folder).total):
            raise StorageError(f"files cannot be written in {folder}. Choose another folder.")
        totals[folder.stat().st_dev] += nbytes
    for folder, nbytes in needs:
        total = totals[folder.stat().st_dev]
        if nbytes and total > (free := shutil.disk_usage(folder).free):
            raise StorageError(
                f"the run needs {format_size(total)} of disk in {folder}, which has "
                f"{format_size(free)} free. Make room, grant more memory, or choose another "
                "scratch or output folder."
            )
