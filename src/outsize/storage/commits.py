"""Numbered folders that appear whole or not at all: write beside, sync, rename.

Writers need no lock between them, as only one can rename its folder to a given number. Each holds
a lock of its own while it writes, which tells the next writer whether a draft has been abandoned.
Many mounts grant a lock that another host holds, so a draft's name also says where it was begun.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from outsize.storage.raw_files import NewFile, held_open

_DRAFT = ".draft-"
_BOOT = Path("/proc/sys/kernel/random/boot_id")
_WEEK = 7 * 24 * 3600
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
def draft_folder(parent: Path, *, for_a_file: bool = False) -> Iterator[Path]:
    """A hidden folder to fill and `commit`. If it is still there afterwards, it is removed.

    The drafts of writers that were killed are removed first. It raises at once if the mount
    cannot rename a folder, or a file if that is all that will leave the draft.
    """
    with _hidden_folder(parent) as draft:
        _check_renaming(draft, for_a_file)
        yield draft


@contextlib.contextmanager
def _hidden_folder(parent: Path) -> Iterator[Path]:
    make_folders(parent)
    for stale in parent.glob(f"{_DRAFT}*.lock"):
        with contextlib.suppress(OSError), stale.open("r+b") as lock:
            if _try_lock(lock) and _lock_can_be_trusted(stale):
                _discard(stale)
    with _new_lock(parent) as lock:
        lock_path = Path(lock.name)
        try:
            lock_path.with_suffix("").mkdir()
            yield lock_path.with_suffix("")
        finally:
            if lock_path.exists():
                _discard(lock_path)


@contextlib.contextmanager
def kept_on_failure(draft: Path, result: Path) -> Iterator[None]:
    """For the renaming of a finished `result` out of `draft`. If it fails, nothing is removed."""
    try:
        yield
    except OSError as error:
        if not result.exists():
            raise
        draft.with_suffix(".lock").unlink(missing_ok=True)  # Only drafts with a lock are removed.
        raise OSError(
            error.errno, f"{error.strerror}. It is finished, and is kept as {result}"
        ) from error


def commit(draft: Path) -> Path:
    """Give `draft`, whose files are synced already, the next number. Return its new path."""
    for folder, _, _ in os.walk(draft):
        sync_folder(Path(folder))
    with kept_on_failure(draft, draft):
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
        raise OSError(errno.EBUSY, "Other writers keep taking the next number")


def retire(folder: Path) -> None:
    """Remove a committed folder. If that is cut short, no part of it is left under its number."""
    with _hidden_folder(folder.parent) as draft:
        folder.rename(draft / folder.name)


def hold(folder: Path) -> contextlib.ExitStack:
    """Until the result is closed, `retire_unless_held` spares the folder. That needs locks."""
    held = contextlib.ExitStack()
    with contextlib.suppress(OSError):
        held.callback(os.close, descriptor := held_open(os.open(folder, os.O_RDONLY)))
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return held


def retire_unless_held(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            pass  # This mount has no locks, so nobody holds it.
        retire(folder)
    finally:
        os.close(descriptor)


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


def _check_renaming(draft: Path, for_a_file: bool) -> None:
    before, after = draft / "before", draft / "after"
    before.mkdir()
    (before / "file").touch()
    try:
        if for_a_file:
            (before / "file").replace(before / "renamed")
        else:
            before = before.replace(after)
    except OSError as error:
        raise OSError(
            error.errno,
            f"{draft.parent} is on a mount that cannot rename a "
            f"{'file' if for_a_file else 'folder'} ({error.strerror}), so a result could not "
            "appear there whole. Write to a local disk, and copy it over",
        ) from None
    shutil.rmtree(before)


def _origin(parent: Path) -> tuple[str, str]:
    """Digests of this host's name, and of this mount since the host started."""
    boot = _BOOT.read_text() if _BOOT.exists() else ""
    host, mount = socket.gethostname(), f"{boot} {parent.stat().st_dev}"
    return xxhash.xxh32_hexdigest(os.fsencode(host)), xxhash.xxh32_hexdigest(mount.encode())


def _lock_can_be_trusted(lock_path: Path) -> bool:
    """Whether a free lock means that its writer has ended. Another host's takes a week's quiet."""
    host, mount = _origin(lock_path.parent)
    if lock_path.name.startswith(f"{_DRAFT}{host}-{mount}-"):
        return True
    quiet: float = _WEEK
    if lock_path.name.startswith(f"{_DRAFT}{host}-"):
        quiet = min(quiet, time.clock_gettime(time.CLOCK_BOOTTIME))  # It died with the host.
    parts = (lock_path, *lock_path.with_suffix("").rglob("*"))
    return time.time() - max(part.lstat().st_mtime for part in parts) > quiet


def _new_lock(parent: Path) -> BinaryIO:
    for _ in range(_ATTEMPTS):
        path = parent / f"{_DRAFT}{'-'.join(_origin(parent))}-{secrets.token_hex(8)}.lock"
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
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
