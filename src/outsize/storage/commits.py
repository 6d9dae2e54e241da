"""Numbered folders that appear whole or not at all: write beside, sync, rename.

Writers need no lock between them, as only one can rename its folder to a given number. Each holds
a lock of its own while it writes, which tells the next writer whether a draft has been abandoned.
"""

import contextlib
import errno
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from outsize.storage.raw_files import NewFile

if sys.platform != "win32":
    import fcntl

_DRAFT = ".draft-"
_ATTEMPTS = 1000
_COPY_BYTES = 8 << 20
_NO_LINKS = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOSYS, errno.EOPNOTSUPP)


def folder_number(name: str) -> int | None:
    """`00000123` is 123. Anything but digits is not a number."""
    return int(name) if name.isascii() and name.isdigit() else None


def numbered_folders(parent: Path) -> dict[int, Path]:
    """The committed folders, in ascending order."""
    with os.scandir(parent) as entries:
        found = [
            (number, entry.name)
            for entry in entries
            if (number := folder_number(entry.name)) is not None and entry.is_dir()
        ]
    return {number: parent / name for number, name in sorted(found)}


@contextlib.contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder to fill and `commit`. If it is still there afterwards, it is removed.

    The drafts of writers that were killed are removed first.
    """
    make_folders(parent)
    for stale in parent.glob(f"{_DRAFT}*.lock"):
        with contextlib.suppress(OSError), stale.open("r+b") as lock:
            if _try_lock(lock):
                _discard(stale)
    with _new_lock(parent) as lock:
        lock_path = Path(lock.name)
        try:
            lock_path.with_suffix("").mkdir()
            yield lock_path.with_suffix("")
        finally:
            _discard(lock_path)


def commit(draft: Path) -> Path:
    """Give `draft`, whose files are synced already, the next number. Return its new path."""
    for folder, _, _ in os.walk(draft):
        sync_folder(Path(folder))
    for _ in range(_ATTEMPTS):
        taken = (folder_number(entry.name) or 0 for entry in draft.parent.iterdir())
        target = draft.with_name(str(max(taken) + 1))
        try:
            draft.rename(target)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        else:
            sync_folder(target.parent)
            return target
    raise OSError(errno.EBUSY, "Other writers keep taking the next number", str(draft.parent))


def retire(folder: Path) -> None:
    """Remove a committed folder. If that is cut short, no part of it is left under its number."""
    with draft_folder(folder.parent) as draft:
        folder.rename(draft / folder.name)


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file that never changes a second name, or copy and sync it where links fail."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        with source.open("rb") as file, NewFile(target) as copy:
            while chunk := file.read(_COPY_BYTES):
                copy.write(chunk)
            copy.sync()


def _new_lock(parent: Path) -> BinaryIO:
    for _ in range(_ATTEMPTS):
        path = parent / f"{_DRAFT}{secrets.token_hex(8)}.lock"
        lock = path.open("xb")
        try:
            # Until it is locked, another writer may take the new file for an abandoned one.
            if _try_lock(lock) and path.exists():
                return lock
        except OSError:
            # This file system has no locks, so nobody will think that the draft is abandoned.
            return lock
        lock.close()
    raise OSError(errno.EBUSY, "No draft folder could be locked", str(parent))


def _try_lock(file: BinaryIO) -> bool:
    if sys.platform == "win32":
        raise OSError(errno.ENOLCK, "No file locks")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _discard(lock_path: Path) -> None:
    shutil.rmtree(lock_path.with_suffix(""), ignore_errors=True)
    with contextlib.suppress(OSError):
        lock_path.unlink()


def make_folders(path: Path) -> None:
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        sync_folder(folder.parent)


def sync_folder(path: Path) -> None:
    if sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
