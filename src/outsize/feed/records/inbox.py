"""A folder in which record files keep arriving: which are finished, and how far each was read."""

import contextlib
import fcntl
import os
import signal
import stat
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from outsize.feed.encoding import rows_of
from outsize.feed.records.dataset import by_numbers, is_data
from outsize.feed.records.parquet import MAGIC
from outsize.feed.records.text import DECOMPRESSORS
from outsize.feed.spool import Batch

QUIET = 2.0  # seconds without a change, after which a file is finished
QUIET_IN_A_LINE = 20.0  # the same, for text whose last line has no end
LAG = 3600.0  # by which a file server's clock may be behind ours

_DRAFTS = (".tmp", ".temp", ".part", ".partial", ".crdownload", ".filepart", ".inprogress", "~")
_TELLING = 4  # rows, which a new file would not start with by chance
_REMEMBERED = 1000  # files that are gone


class Stamp(NamedTuple):
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path) -> "Stamp | None":
        """None unless it is a regular file."""
        try:
            found = path.stat()
        except OSError:
            return None
        is_file = stat.S_ISREG(found.st_mode)
        return cls(found.st_ino, found.st_size, found.st_mtime_ns) if is_file else None


class Entry(NamedTuple):
    """A file as it was when it was last read."""

    stamp: Stamp
    rows: int = 0
    digest: str = ""  # of those rows
    done: int = 0  # how many of them have been used


class Inbox:
    """`entries` go by the files' paths within the folder. Nothing under `but` is looked at."""

    def __init__(self, folder: Path, but: Path, saved: Mapping[str, Any]) -> None:
        self.folder, self._but = folder, but.resolve()
        self.entries = {name: Entry(Stamp(*each[0]), *each[1:]) for name, each in saved.items()}
        self._since: dict[str, tuple[Stamp, float]] = {}  # when a file was first seen as it is
        self._refused: dict[str, Stamp] = {}

    def finished(self) -> list[tuple[str, Stamp]]:
        """Those with rows to use, in order: first one that was begun, and then by their names."""
        present = self._list()
        self._follow_moves(present)
        waiting = {
            name: stamp
            for name, stamp in present.items()
            if not self._is_used(name, stamp) and self._refused.get(name) != stamp
        }
        now, before = time.monotonic(), self._since
        self._since = {
            name: before[name] if name in before and before[name][0] == stamp else (stamp, now)
            for name, stamp in waiting.items()
        }
        self._refused = {name: stamp for name, stamp in self._refused.items() if name in present}
        begun = {name for name, entry in self.entries.items() if entry.done < entry.rows}
        names = sorted(waiting, key=lambda name: (name not in begun, by_numbers(Path(name))))
        return [(name, waiting[name]) for name in names if self._is_finished(name, now)]

    def refuse(self, name: str, stamp: Stamp) -> None:
        """Pass over the file until it changes."""
        self._refused[name] = stamp

    def reconsider(self) -> None:
        self._refused.clear()

    def _is_used(self, name: str, stamp: Stamp) -> bool:
        entry = self.entries.get(name)
        return entry is not None and entry.stamp == stamp and entry.done == entry.rows

    def _list(self) -> dict[str, Stamp]:
        found = {}
        for parent, folders, names in os.walk(self.folder):
            folders[:] = [
                each for each in folders if is_data([each]) and not self._is_output(parent, each)
            ]
            for name in names:
                is_wanted = is_data([name]) and not name.lower().endswith(_DRAFTS)
                if is_wanted and (stamp := Stamp.of(path := Path(parent, name))):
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
        """A renamed file keeps its entry. If only its inode was reused, the digest will differ."""
        inodes = {name: stamp.inode for name, stamp in present.items()}
        # A name that a file has left keeps an old entry until its next file is read.
        entries = sorted(self.entries.items(), key=lambda each: each[1].stamp.modified)
        left = {e.stamp.inode: e for n, e in entries if inodes.get(n) != e.stamp.inode}
        for name, inode in inodes.items():
            own = self.entries.get(name)
            if (old := left.get(inode)) and (own is None or own.stamp.inode != inode):
                may_go_on = present[name].size >= old.stamp.size and old.rows > _TELLING
                if may_go_on or present[name] == old.stamp:
                    self.entries[name] = old
        homes = {inode: name for name, inode in inodes.items()}
        for name, entry in list(self.entries.items()):
            if name not in present and self.entries.get(homes.get(entry.stamp.inode, "")) == entry:
                del self.entries[name]
        if present:  # A mount that is away looks empty.
            for name in [name for name in self.entries if name not in present][:-_REMEMBERED]:
                del self.entries[name]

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
    except OSError as error:
        return isinstance(error, BlockingIOError) and not _is_on_nfs(descriptor)
    return False


def _is_on_nfs(descriptor: int) -> bool:
    """There a lease is also refused for want of a delegation."""
    device = os.fstat(descriptor).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    return any(m.split()[2] == number and (" - nfs" in m or " - cifs" in m) for m in mounts)


def digest_rows(batches: Iterable[Batch], rows: int) -> str:
    """Of a file's first `rows` rows but the last, which a writer may yet have been completing."""
    left, digest = max(rows - 1, 1), xxhash.xxh3_128()
    for batch in batches:
        part = rows_of(batch, 0, left)
        for name in sorted(part.keys() - {"weight"}):
            digest.update(part[name].numpy().tobytes())
        if (left := left - len(part["label"])) <= 0:
            break
    return digest.hexdigest()
