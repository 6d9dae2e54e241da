"""An on-disk table's folder: who may write to it, and how a new state replaces the saved one."""

import contextlib
import gc
import itertools
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from outsize.cluster.shared_folder import require_visible, together
from outsize.errors import ArgumentError, StorageError
from outsize.segments import files
from outsize.segments.files import Segment
from outsize.storage.checksums import DamagedError
from outsize.storage.commits import make_folders, sync_folder
from outsize.storage.locks import Lock, is_held_here
from outsize.storage.raw_files import writing
from outsize.tables.placement import Placement
from outsize.tables.saved import SavedRows, Shape
from outsize.tables.stores.disk.manifest import (
    LOCK,
    MANIFEST,
    UNFINISHED,
    UNFLUSHED,
    Manifest,
    is_table_folder,
    newest_manifest,
    read_manifest,
    replace_manifests,
    settle,
    write_manifest,
)

T = TypeVar("T")


class Folder:
    """All the workers that share the table open it together, and commit to it together."""

    def __init__(self, path: Path, shape: Shape, placement: Placement) -> None:
        self.path, self._placement = path.absolute(), placement
        self.segments = self.path / files.FOLDER
        self.subject = f"the table in {path}"
        self._lock: Lock | None = None
        try:
            self.each(self._let_go_of_garbage)
            states, self._session = self._first(lambda: self._open(shape))
            self.each(self._join)
        except BaseException:
            self.release()
            raise
        # The file that holds the newest saved state, unless a failed commit has left that in doubt.
        self._saved_in: str | None = list(states)[-1]
        self.saved = list(states.values())[-1]
        # What the manifests on disk may name. After a failed commit that is both old and new.
        self._protected = {s.name: s for state in states.values() for s in state.segments}

    def each(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every worker. If it fails on one, all raise."""
        if self._placement.workers > 1:
            return together(action, subject=self.subject, what="opening or saving an on-disk table")
        with writing(self.subject):
            return [action()]

    def _first(self, action: Callable[[], T]) -> T:
        is_first = self._placement.rank == 0
        return self.each(lambda: action() if is_first else None)[0]  # type: ignore[return-value]

    def _let_go_of_garbage(self) -> None:
        if is_held_here(self.path / LOCK):
            gc.collect()

    def _open(self, shape: Shape) -> tuple[dict[str, Manifest], str]:
        if self.path.exists() and not self.path.is_dir():
            raise ArgumentError(f"{self.path} is a file. An on-disk table needs a folder.")
        make_folders(self.path)
        strangers = (entry for entry in self.path.iterdir() if entry.name != "lost+found")
        if any(strangers) and not is_table_folder(self.path):
            raise ArgumentError(f"{self.path} holds other files. Give a table its own folder.")
        self._take_lock(Lock.take_all)
        if not (self.path / MANIFEST).exists() and not self.segments.exists():
            write_manifest(self.path / MANIFEST, Manifest(shape=shape, shares=()))
        settle(self.path)
        names = (MANIFEST, newest_manifest(self.path).name)
        states = {name: read_manifest(self.path / name) for name in dict.fromkeys(names)}
        if (saved := states[MANIFEST]).shape != shape:
            raise ArgumentError(
                f"{self.subject} is {saved.shape}, not {shape}. Open it as it was made, or give "
                "the new table another path."
            )
        make_folders(self.segments)
        files.remove_others((s for state in states.values() for s in state.segments), self.segments)
        for unfinished in self.path.glob(f"{UNFINISHED}*"):
            unfinished.unlink()
        session = f"{UNFINISHED}{secrets.token_hex(8)}"
        if self._placement.workers > 1:
            assert self._lock is not None
            self._lock.keep_first()
            (self.path / session).touch()
        return states, session

    def _join(self) -> None:
        if rank := self._placement.rank:
            require_visible(self.path / self._session, self.path)
            self._take_lock(lambda lock: lock.take(rank))

    def _take_lock(self, take: Callable[[Lock], None]) -> None:
        try:
            self._lock = Lock(self.path / LOCK)
            take(self._lock)
            self._locked = (self.path / LOCK).stat()
        except BlockingIOError:
            holder = "another process" if self._lock else "another table of this process"
            raise StorageError(
                f"{self.subject} is in use by {holder}, and can have only one writer. Close it "
                "there first, or use another path. Workers share a table with sharded=True."
            ) from None

    @property
    def is_gone(self) -> bool:
        if self._lock is None or self._lock.is_orphaned:
            return True
        try:
            return not os.path.samestat(self._locked, (self.path / LOCK).stat())
        except OSError as error:  # Any other is reported by the read or write that follows.
            return isinstance(error, FileNotFoundError | NotADirectoryError)

    def check_present(self) -> None:
        """The path may by now be another table's."""
        if self.is_gone:
            raise StorageError(f"{self.subject} was deleted or moved while it was open.")

    def discard(self, segments: Sequence[Segment]) -> None:
        """Remove segments that are no longer used, unless the saved state needs them."""
        files.remove((s for s in segments if s.name not in self._protected), self.segments)

    def _holds(self, manifest: Manifest, name: str) -> bool:
        return manifest == self.saved and self._saved_in in (name, MANIFEST)

    def _note(self, worker: int) -> Path:
        return self.path / f"{self._session}-{worker}"

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None


def commit(seals: Mapping[Folder, Callable[[], SavedRows]], *, is_asked: bool = True) -> None:
    """Make what the `seals` return on every worker the saved state of their folders, at one stroke.

    A save that was not asked for leaves the last one that was in place, beneath it.
    """
    first, name = next(iter(seals)), MANIFEST if is_asked else UNFLUSHED
    by_worker = first.each(lambda: [seal() for seal in seals.values()])
    changed = {}
    for folder, shares in zip(seals, zip(*by_worker, strict=True), strict=True):
        if not folder._holds(new := Manifest(shape=folder.saved.shape, shares=shares), name):
            changed[folder], folder._saved_in = new, None
            folder._protected |= {segment.name: segment for segment in new.segments}
    if changed:
        first._first(lambda: _replace(changed, name))
    for folder, new in changed.items():
        folder.saved, folder._saved_in = new, name
        if is_asked:
            folder._protected = {segment.name: segment for segment in new.segments}


def commit_at_exit(own: Mapping[Folder, SavedRows]) -> None:
    """Commit unasked and without a message, since other workers may be gone or may never come.

    Each leaves its shares in files. The first that finds them all, at the same step, commits.
    """
    first = next(iter(own))
    rank, workers = first._placement
    if workers == 1:
        commit({folder: partial(own.__getitem__, folder) for folder in own}, is_asked=False)
        return
    with writing(first.subject), contextlib.suppress(DamagedError, FileNotFoundError):
        for folder, share in own.items():
            write_manifest(folder._note(rank), Manifest(shape=folder.saved.shape, shares=(share,)))
        new = {}
        for folder in own:
            shares = [read_manifest(folder._note(worker)).shares[0] for worker in range(workers)]
            if len({share.step for share in shares}) > 1:
                return
            new[folder] = Manifest(shape=folder.saved.shape, shares=tuple(shares))
        for folder in sorted(own, key=lambda folder: folder.path):
            (folder.path / folder._session).unlink()  # Only one worker gets past the first.
        if changed := {f: state for f, state in new.items() if not f._holds(state, UNFLUSHED)}:
            _replace(changed, UNFLUSHED)
        for folder, worker in itertools.product(own, range(workers)):
            folder._note(worker).unlink(missing_ok=True)


def _replace(new: Mapping[Folder, Manifest], name: str) -> None:
    for folder in new:
        sync_folder(folder.segments)
    replace_manifests({folder.path: manifest for folder, manifest in new.items()}, name)
    for folder, manifest in new.items():
        flushed = manifest if name == MANIFEST else read_manifest(folder.path / MANIFEST)
        kept = {segment.name for segment in (*manifest.segments, *flushed.segments)}
        files.remove((s for s in folder._protected.values() if s.name not in kept), folder.segments)


class Unit:
    """Tables that are saved together: a collection's, or one alone.

    They are dropped one by one, so the folders of the first wait, still locked, for the last.
    """

    def __init__(self, count: int = 1) -> None:
        self._staying = count
        self._waiting: dict[Folder, SavedRows] = {}
        self.is_sound = True
        """Whether every table may be saved unasked. If one may not, none is."""

    def leave(self, folder: Folder, unsaved: SavedRows | None) -> None:
        if unsaved is None:
            folder.release()
        else:
            self._waiting[folder] = unsaved
        self._staying -= 1
        if self._staying:
            return
        waiting, self._waiting = self._waiting, {}
        try:
            present = {folder: share for folder, share in waiting.items() if not folder.is_gone}
            if present and self.is_sound:
                commit_at_exit(present)
        finally:
            for left in waiting:
                left.release()
