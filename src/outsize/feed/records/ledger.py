"""Which rows of a followed file have been used, even after it is rewritten or has been away."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import xxhash

from outsize.errors import StorageError
from outsize.feed.encoding import list_arguments
from outsize.feed.spool import Batch
from outsize.storage.splitmix import GAMMA, mix

Prints = npt.NDArray[np.uint32]
"""A hash of each row."""
Spans = tuple[tuple[int, int], ...]

TELLING = 4  # rows, which a new file would not start with by chance
_RUN = 16  # rows, which it would not have anywhere by chance
_BLOB_ROWS = 1 << 22
_TABLES = """
    CREATE TABLE IF NOT EXISTS prints (digest TEXT, part INT, bytes BLOB, UNIQUE (digest, part));
    CREATE TABLE IF NOT EXISTS gone (name BLOB PRIMARY KEY, entry TEXT) WITHOUT ROWID;
"""


class Stamp(NamedTuple):
    inode: int
    size: int
    modified: int


class Entry(NamedTuple):
    """A file as it was when it was last read."""

    stamp: Stamp
    rows: int
    digest: str  # of its prints
    head: str  # of all but the last, since a writer may yet have been completing that row
    todo: Spans  # of the rows that are yet to be used

    @classmethod
    def from_json(cls, saved: Any) -> "Entry":
        stamp, rows, digest, head, todo = saved
        return cls(Stamp(*stamp), rows, digest, head, tuple(map(tuple, todo)))

    def starts(self, prints: Prints) -> bool:
        """Whether a file with these rows is this one, or has grown from it."""
        return _head(prints, self.rows) == self.head

    def count_used(self) -> int:
        return self.rows - sum(stop - start for start, stop in self.todo)

    def after(self, row: int) -> "Entry":
        """Once the rows before this one have been used."""
        return self._replace(todo=tuple((max(a, row), b) for a, b in self.todo if b > row))


class Ledger:
    """What is too large for each snapshot: the prints of files, and the entries of those long gone.

    It may be ahead of the last snapshot. That does no harm, as prints go by their digest, and an
    entry comes here only once a snapshot has had it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._explaining():
            self._database = sqlite3.connect(path)
            self._database.executescript(_TABLES)

    def close(self) -> None:
        self._database.close()

    def enter(self, old: Entry | None, stamp: Stamp, prints: Prints) -> tuple[Entry, int]:
        """A file's entry for its present rows, and how many edited rows are left out."""
        rows, changed = len(prints), 0
        if old is None:
            todo: Spans = ((0, rows),)
        elif old.starts(prints):
            todo = (*old.todo, (old.rows, rows))
        else:
            unused = [np.arange(*span) for span in old.todo]
            used = np.delete(self._prints(old), np.concatenate(unused) if unused else [])
            start, stop, changed = repeated_span(used, prints)
            todo = (0, start), (stop, rows)
        todo = tuple((a, min(b, rows)) for a, b in todo if a < min(b, rows))
        if old and rows < old.rows and not (todo or old.todo or changed):
            return old._replace(stamp=stamp), 0  # The rows that it has lost may come back.
        entry = Entry(stamp, rows, _digest(prints), _head(prints, rows), todo)
        starts = range(0, rows, _BLOB_ROWS)
        parts = ((entry.digest, at, prints[at : at + _BLOB_ROWS].data) for at in starts)
        with self._explaining():
            self._database.executemany("INSERT OR IGNORE INTO prints VALUES (?, ?, ?)", parts)
        return entry, changed

    def recall(self, name: str) -> Entry | None:
        """The entry that the file had when it went."""
        with self._explaining():
            found = self._database.execute("SELECT entry FROM gone WHERE name = ?", [_key(name)])
            return next((Entry.from_json(json.loads(saved)) for [saved] in found), None)

    def commit(self) -> None:
        """Call this before a snapshot."""
        with self._explaining():
            self._database.commit()

    def tidy(self, gone: Mapping[str, Entry], digests: Set[str]) -> None:
        """After a snapshot: take over these entries, and keep only the prints of these digests."""
        entries = [(_key(name), json.dumps(entry)) for name, entry in gone.items()]
        with self._explaining(), self._database as database:
            database.executemany("INSERT OR REPLACE INTO gone VALUES (?, ?)", entries)
            held = database.execute("SELECT DISTINCT digest FROM prints").fetchall()
            spare = [each for each in held if each[0] not in digests]
            database.executemany("DELETE FROM prints WHERE digest = ?", spare)

    def _prints(self, entry: Entry) -> Prints:
        """Those of a file that was long gone are all zero, and so match nothing."""
        prints = np.zeros(entry.rows, np.uint32)
        with self._explaining():
            query = "SELECT part, bytes FROM prints WHERE digest = ?"
            for start, blob in self._database.execute(query, [entry.digest]):
                prints[start : start + _BLOB_ROWS] = np.frombuffer(blob, np.uint32)
        return prints

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StorageError(f"{self._path} cannot be used: {error}.") from None


def prints_of(batches: Iterable[Batch]) -> Prints:
    """Of the inputs and labels, as they are encoded."""
    return np.concatenate([(_hashes(batch) >> 32).astype(np.uint32) for batch in batches])


def _hashes(batch: Batch) -> npt.NDArray[np.uint64]:
    arrays = {name: values.numpy() for name, values in batch.items() if name != "weight"}
    rows = len(arrays["label"])
    for ids, offsets in map(list_arguments, range(len(batch))):
        if ids in arrays:
            sums = np.append(np.uint64(0), mix(arrays[ids].view(np.uint64)).cumsum())
            arrays[ids] = np.diff(sums[arrays.pop(offsets)], append=sums[-1])
    hashes = np.zeros(rows, np.uint64)
    for name in sorted(arrays):
        for column in arrays[name].view(f"u{arrays[name].itemsize}").reshape(rows, -1).T:
            hashes = mix(hashes + column + np.uint64(GAMMA))
    return hashes


def repeated_span(old: Prints, new: Prints) -> tuple[int, int, int]:
    """Where `new` goes over rows of `old` again, and how many rows in that span are not old's.

    Single rows repeat by chance, so it takes a run of them, or all the same rows in any order.
    """
    is_start = len(new) > TELLING and np.array_equal(old[: len(new)], new)
    if is_start or (len(old) == len(new) > _RUN and np.array_equal(np.sort(old), np.sort(new))):
        return 0, len(new), 0
    before, now = _runs(old), _runs(new)
    (ours, at_old), (theirs, at_new) = _singles(before), _singles(now)
    _, first, second = np.intersect1d(ours, theirs, assume_unique=True, return_indices=True)
    telling = _are_varied(new)[at_new[second]]
    at_old, at_new = at_old[first][telling], at_new[second][telling]
    if not len(at_new):
        return 0, 0, 0
    (a, start), (b, stop) = ((at_old[at], at_new[at]) for at in (at_new.argmin(), at_new.argmax()))
    start -= _common(old[:a][::-1], new[:start][::-1])
    stop += _common(old[b:], new[stop:])
    if 2 * np.isin(now[start : stop - _RUN + 1], before).sum() < stop - start - _RUN:
        return 0, 0, 0
    return int(start), int(stop), int(np.count_nonzero(~np.isin(new[start:stop], old)))


def _runs(prints: Prints) -> npt.NDArray[np.uint64]:
    """A hash of the `_RUN` rows that start at each place."""
    runs, length = prints.astype(np.uint64), 1
    while length < _RUN:
        runs, length = mix(runs[:-length] * np.uint64(GAMMA) + runs[length:]), 2 * length
    return runs


def _are_varied(prints: Prints) -> npt.NDArray[np.bool_]:
    """For each run. Sorted files with few kinds of rows share the others by chance."""
    is_fresh = np.ones(len(prints), bool)
    for back in (1, 2, 3):
        is_fresh[back:] &= prints[back:] != prints[:-back]
    counts = np.append(0, is_fresh.cumsum())
    return counts[_RUN:] - counts[:-_RUN] >= _RUN // 2


def _singles(runs: npt.NDArray[np.uint64]) -> tuple[npt.NDArray[np.uint64], npt.NDArray[np.intp]]:
    """Those that occur once, and their places."""
    values, places, counts = np.unique(runs, return_index=True, return_counts=True)
    return values[counts == 1], places[counts == 1]


def _common(one: Prints, other: Prints) -> int:
    """How many leading rows they share."""
    most = min(len(one), len(other))
    return int(np.append(one[:most] != other[:most], True).argmax())


def _digest(prints: Prints) -> str:
    return xxhash.xxh3_128_hexdigest(prints.data)


def _head(prints: Prints, rows: int) -> str:
    return _digest(prints[: max(rows - 1, 1)])


def _key(name: str) -> bytes:
    return name.encode(errors="surrogateescape")
