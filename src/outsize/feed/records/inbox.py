"""A folder in which record files keep arriving: which are finished, and which are new."""

import contextlib
import fcntl
import math
import os
import signal
import stat
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outsize.feed.records.dataset import by_numbers, is_data
from outsize.feed.records.ledger import TELLING, Entry, Ledger, Prints, Stamp, opening_of
from outsize.feed.records.parquet import MAGIC
from outsize.feed.records.text import DECOMPRESSORS
from outsize.storage.scratch import file_system

QUIET = 2.0  # seconds without a change, after which a file is finished
QUIET_IN_A_LINE = 20.0  # the same, for text whose last line has no end
LAG = 3600.0  # by which a file server's clock may be behind ours
RETRY = 10.0  # after which a file that the system would not let us read is tried again

_DRAFTS = (".tmp", ".temp", ".part", ".partial", ".crdownload", ".filepart", ".inprogress", "~")
_LATELY_GONE = 16  # files, which keep their prints, as a writer may be about to put them back
_MOST_ALIKE = 16  # earlier forms of a file, with which it is compared
_OVERWRITTEN = Stamp(-1, 0, 0)  # of rows that no file has now, unless it is a copy


def stamp_of(path: Path) -> Stamp | None:
    """None unless it is a regular file."""
    try:
        found = path.stat()
    except OSError:
        return None
    is_file = stat.S_ISREG(found.st_mode)
    return Stamp(found.st_ino, found.st_size, found.st_mtime_ns) if is_file else None


class Inbox:
    """`entries` go by the files' paths within the folder. Nothing under `but` is looked at."""

    def __init__(self, folder: Path, but: Path, saved: Mapping[str, Any], ledger: Ledger) -> None:
        self.folder, self._but, self._ledger = folder, but.resolve(), ledger
        self.entries = {name: Entry.from_json(each) for name, each in saved.items()}
        self._since: dict[str, tuple[Stamp, float]] = {}  # when a file was first seen as it is
        self._refused: dict[str, tuple[Stamp, float]] = {}  # and until when
        self._gone: list[str] = []

    def finished(self) -> list[tuple[str, Stamp]]:
        """Those with rows to use, in order: first one that was begun, and then by their names."""
        present = self._list()
        self._follow_moves(present)
        for name in present.keys() - self.entries.keys():
            if entry := self._ledger.recall(name):
                self.entries[name] = entry
        now, before = time.monotonic(), self._since
        self._refused = {
            name: (stamp, until)
            for name, (stamp, until) in self._refused.items()
            if present.get(name) == stamp and now < until
        }
        waiting = {
            name: stamp
            for name, stamp in present.items()
            if not self._is_used(name, stamp) and name not in self._refused
        }
        inodes = {stamp.inode for stamp in waiting.values()}
        absent = (name for name in self.entries if name not in present)
        if present:  # A mount that is away looks empty.
            self._gone = [name for name in absent if self.entries[name].stamp.inode not in inodes]
        self._since = {
            name: before[name] if name in before and before[name][0] == stamp else (stamp, now)
            for name, stamp in waiting.items()
        }
        begun = {name for name, entry in self.entries.items() if entry.todo}
        names = sorted(waiting, key=lambda name: (name not in begun, by_numbers(Path(name))))
        return [(name, waiting[name]) for name in names if self._is_finished(name, now)]

    def enter(self, name: str, stamp: Stamp, prints: Prints) -> tuple[Entry, int]:
        """As `Ledger.enter`. An inode may have been reused, so only its rows show a file's past."""
        own, opening = self.entries.get(name), opening_of(prints)
        moved = (
            e for e in self.entries.values() if e.stamp.inode == stamp.inode and e.rows > TELLING
        )
        alike = [entry for entry in self.entries.values() if opening and entry.opening == opening]
        alike += self._ledger.recall_alike(opening) if opening else []
        alike = sorted(alike, key=Entry.count_used, reverse=True)[:_MOST_ALIKE]
        start = next((entry for entry in (*alike, *moved) if entry.starts(prints)), None)
        earlier = dict.fromkeys(filter(None, (own, *alike[:1], start)))
        entry, changed = self._ledger.enter(earlier, stamp, prints)
        if own and own.starts(prints) and (own.opening or own.stamp.inode == stamp.inode):
            del self.entries[name]  # The new entry says all that it did.
        self._put(name, entry)
        return entry, changed

    def refuse(self, name: str, stamp: Stamp, *, for_now: bool) -> None:
        """Pass over the file until it changes, or only for now."""
        self._refused[name] = stamp, time.monotonic() + (RETRY if for_now else math.inf)

    def reconsider(self) -> None:
        self._refused.clear()

    def tidy(self) -> None:
        """Once a snapshot has the entries, those of files that are gone move to the ledger."""
        gone = {name: self.entries.pop(name) for name in self._gone[:-_LATELY_GONE]}
        self._gone = self._gone[-_LATELY_GONE:]
        self._ledger.tidy(gone, {entry.digest for entry in self.entries.values()})

    def _is_used(self, name: str, stamp: Stamp) -> bool:
        entry = self.entries.get(name)
        return entry is not None and entry.stamp == stamp and not entry.todo

    def _list(self) -> dict[str, Stamp]:
        found = {}
        for parent, folders, names in os.walk(self.folder):
            folders[:] = [
                each for each in folders if is_data([each]) and not self._is_output(parent, each)
            ]
            for name in names:
                is_wanted = is_data([name]) and not name.lower().endswith(_DRAFTS)
                if is_wanted and (stamp := stamp_of(path := Path(parent, name))):
                    found[str(path.relative_to(self.folder))] = stamp
        links = [name for name in found if (self.folder / name).is_symlink()]
        root = self.folder.resolve()
        targets = {root / name for name in found.keys() - links} if links else set()
        # A link such as "latest.csv" would have its file's rows used twice.
        for name in sorted(links, key=lambda name: (name not in self.entries, name)):
            if (target := (root / name).resolve()) in targets:
                del found[name]
            targets.add(target)
        return found

    def _is_output(self, parent: str, name: str) -> bool:
        return Path(parent, name).resolve() == self._but

    def _follow_moves(self, present: Mapping[str, Stamp]) -> None:
        """A file that was only renamed keeps its entry. `enter` sees to one that changed too."""
        left = {e.stamp: name for name, e in self.entries.items() if present.get(name) != e.stamp}
        moves = {name: left.pop(stamp) for name, stamp in present.items() if stamp in left}
        for name, entry in {new: self.entries.pop(old) for new, old in moves.items()}.items():
            self._put(name, entry)

    def _put(self, name: str, entry: Entry) -> None:
        """What had the name may live on under another, so its entry stays, as if gone."""
        if old := self.entries.pop(name, None):
            if old.stamp.inode != entry.stamp.inode:
                self.entries[f"{name}/{old.digest}"] = old
            elif old.digest != entry.digest and old.opening:
                self.entries[f"{name}/{old.digest}"] = old._replace(stamp=_OVERWRITTEN)
        self.entries[name] = entry

    def _is_finished(self, name: str, now: float) -> bool:
        stamp, since = self._since[name]
        quiet = max(now - since, time.time() - stamp.modified / 1e9 - LAG)
        if not stamp.size or quiet < QUIET:
            return False
        with contextlib.suppress(OSError), (self.folder / name).open("rb") as file:
            if _has_writer(file.fileno()):
                return False
            is_text = not file.read(16).startswith((MAGIC, *DECOMPRESSORS))
            file.seek(max(stamp.size - 4, 0))
            is_in_a_line = is_text and not file.read(4).rstrip(b"\0").endswith((b"\n", b"\r"))
            return not is_in_a_line or quiet >= QUIET_IN_A_LINE
        return True  # Reading will say what is wrong.


def _has_writer(descriptor: int) -> bool:
    """Linux grants no lease on such a file. It tells only the file's owner, on a local mount."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # The usual SIGIO would kill us.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:  # A file server also refuses it for want of a delegation.
        return file_system(os.fstat(descriptor).st_dev) not in ("nfs", "nfs4", "cifs", "smb3")
    except OSError:
        pass
    return False
