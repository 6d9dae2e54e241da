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


def scratch_folder(*outputs: Path, given: str | os.PathLike[str] | None = None) -> Path:
    """By default the first usable one of $TMPDIR, the outputs' folders and the system's own.

    One that is held in memory, as /tmp often is, comes last.
    """
    if given is not None:
        if not (folder := at_home(given)).is_dir():
            raise ArgumentError(f"scratch must be a folder that exists, and {folder} is not.")
        return folder
    folders = [*map(Path, filter(None, [os.environ.get("TMPDIR")])), *map(existing, outputs)]
    folders += [Path("/var/tmp"), Path("/tmp"), Path()]
    usable = [folder for folder in folders if folder.is_dir() and os.access(folder, os.W_OK)]
    on_disk = (f for f in usable if file_system(f.stat().st_dev) not in ("tmpfs", "ramfs"))
    return next(on_disk, [*usable, Path()][0])


def file_system(device: int) -> str | None:
    """Its type, such as "ext4", for a file's `st_dev`."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.split(" - ")[1].split()[0]
    return None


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
