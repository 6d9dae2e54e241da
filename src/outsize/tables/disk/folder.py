"""An on-disk table's folder: who may write to it, and how a new state replaces the saved one."""

import contextlib
import gc
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from outsize.errors import ArgumentError, StorageError
from outsize.storage.checksums import DamagedError
from outsize.storage.commits import make_folders, sync_folder
from outsize.storage.locks import Lock, is_held_here
from outsize.storage.raw_files import writing
from outsize.tables.disk.manifest import (
    LOCK,
    MANIFEST,
    UNFINISHED,
    Manifest,
    SavedShare,
    Shape,
    is_table,
    read_manifest,
    write_manifest,
)
from outsize.tables.placement import Placement
from outsize.tables.segments import files
from outsize.tables.segments.files import Segment
from outsize.tables.segments.shared_folder import require_visible, together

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
            self.saved, self._session = self._first(lambda: self._open(shape))
            self.each(self._join)
        except BaseException:
            self.release()
            raise
        # What the manifest on disk may name. After a failed commit that is both old and new.
        self._protected = {segment.name: segment for segment in self.saved.segments}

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

    def _open(self, shape: Shape) -> tuple[Manifest, str]:
        if self.path.exists() and not self.path.is_dir():
            raise ArgumentError(f"{self.path} is a file. An on-disk table needs a folder.")
        make_folders(self.path)
        strangers = (entry for entry in self.path.iterdir() if entry.name != "lost+found")
        if any(strangers) and not is_table(self.path):
            raise ArgumentError(f"{self.path} holds other files. Give a table its own folder.")
        self._take_lock(Lock.take_all)
        if not (self.path / MANIFEST).exists() and not self.segments.exists():
            write_manifest(self.path / MANIFEST, Manifest(shape=shape, shares=()))
        saved = read_manifest(self.path / MANIFEST)
        if saved.shape != shape:
            raise ArgumentError(
                f"{self.subject} is {saved.shape}, not {shape}. Open it as it was made, or give "
                "the new table another path."
            )
        make_folders(self.segments)
        files.remove_others(saved.segments, self.segments)
        for unfinished in self.path.glob(f"{UNFINISHED}*"):
            unfinished.unlink()
        session = f"{UNFINISHED}{secrets.token_hex(8)}"
        if self._placement.workers > 1:
            assert self._lock is not None
            self._lock.keep_first()
            (self.path / session).touch()
        return saved, session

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

    def commit(self, seal: Callable[[], SavedShare]) -> None:
        """Make what `seal` returns on every worker the saved state."""
        new = Manifest(shape=self.saved.shape, shares=tuple(self.each(seal)))
        kept = {segment.name: segment for segment in new.segments}
        if new != self.saved or kept != self._protected:
            self._protected |= kept
            self._first(lambda: self._replace(new))
            self.saved, self._protected = new, kept

    def commit_at_exit(self, share: SavedShare) -> None:
        """Commit without a message, since the other workers may be gone or may never come.

        Each leaves its share in a file. The one that finds them all, at the same step, commits.
        """
        rank, workers = self._placement
        if workers == 1:
            self.commit(lambda: share)
            return
        notes = [self.path / f"{self._session}-{worker}" for worker in range(workers)]
        with writing(self.subject), contextlib.suppress(DamagedError):
            write_manifest(notes[rank], Manifest(shape=self.saved.shape, shares=(share,)))
            shares = tuple(read_manifest(note).shares[0] for note in notes)
            if all(other.step == share.step for other in shares):
                self._replace(Manifest(shape=self.saved.shape, shares=shares))
                for note in (*notes, self.path / self._session):
                    note.unlink(missing_ok=True)

    def _replace(self, new: Manifest) -> None:
        sync_folder(self.segments)
        write_manifest(self.path / MANIFEST, new)
        kept = {segment.name for segment in new.segments}
        files.remove((s for s in self._protected.values() if s.name not in kept), self.segments)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None
