"""Which rows of a followed file have been used, even once it is copied, rewritten or long away."""

import bisect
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
Marks = npt.NDArray[np.bool_]
"""A yes or no for each row."""
Spans = tuple[tuple[int, int], ...]

TELLING = 4  # rows, which a new file would not start with by chance
_RUN = 16  # rows, which it would not have anywhere by chance
_OPENING_ROWS = 4096
_BLOB_ROWS = 1 << 22
_TABLES = """
    CREATE TABLE IF NOT EXISTS prints (digest TEXT, part INT, bytes BLOB, UNIQUE (digest, part));
    CREATE TABLE IF NOT EXISTS gone (name BLOB PRIMARY KEY, opening TEXT, entry TEXT) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS openings ON gone (opening);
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
    opening: str  # by which a copy is found, if the file has one

    @classmethod
    def from_json(cls, saved: Any) -> "Entry":
        stamp, rows, digest, head, todo, opening = saved
        return cls(Stamp(*stamp), rows, digest, head, tuple(map(tuple, todo)), opening)

    def starts(self, prints: Prints) -> bool:
        """Whether a file with these rows is this one, or has grown from it."""
        return _head(prints, self.rows) == self.head

    def count_used(self) -> int:
        return self.rows - sum(stop - start for start, stop in self.todo)

    def unused(self) -> Marks:
        marks = np.zeros(self.rows, bool)
        for start, stop in self.todo:
            marks[start:stop] = True
        return marks

    def after(self, row: int) -> "Entry":
        """Once the rows before this one have been used."""
        left = self.todo[bisect.bisect(self.todo, row, key=lambda span: span[1]) :]
        return self._replace(todo=left and ((max(left[0][0], row), left[0][1]), *left[1:]))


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

    def enter(self, earlier: Iterable[Entry], stamp: Stamp, prints: Prints) -> tuple[Entry, int]:
        """The entry of a file that may have rows of these, and how many edited ones it omits."""
        rows = len(prints)
        used, edited = np.zeros(rows, bool), np.zeros(rows, bool)
        for old in earlier:
            same, changed = self._compare(old, prints)
            if rows < old.rows and same.all() and not old.todo:
                return old._replace(stamp=stamp), 0  # The rows that it has lost may come back.
            used, edited = used | same, edited | changed
        edges = np.flatnonzero(np.diff(used | edited, prepend=True, append=True))
        todo = tuple((start, stop) for start, stop in edges.reshape(-1, 2).tolist())
        entry = Entry(stamp, rows, _digest(prints), _head(prints, rows), todo, opening_of(prints))
        starts = range(0, rows, _BLOB_ROWS)
        parts = ((entry.digest, at, prints[at : at + _BLOB_ROWS].data) for at in starts)
        with self._explaining():
            self._database.executemany("INSERT OR IGNORE INTO prints VALUES (?, ?, ?)", parts)
        return entry, int(np.count_nonzero(edited & ~used))

    def recall(self, name: str) -> Entry | None:
        """The entry that the file had when it went."""
        with self._explaining():
            found = self._database.execute("SELECT entry FROM gone WHERE name = ?", [_key(name)])
            return next((Entry.from_json(json.loads(saved)) for [saved] in found), None)

    def recall_alike(self, opening: str) -> list[Entry]:
        """The entries of the files that opened like this, and have gone."""
        with self._explaining():
            found = self._database.execute("SELECT entry FROM gone WHERE opening = ?", [opening])
            return [Entry.from_json(json.loads(saved)) for [saved] in found]

    def commit(self) -> None:
        """Call this before a snapshot."""
        with self._explaining():
            self._database.commit()

    def tidy(self, gone: Mapping[str, Entry], digests: Set[str]) -> None:
        """After a snapshot: take over these entries, and keep only the prints of these digests."""
        entries = [(_key(name), each.opening, json.dumps(each)) for name, each in gone.items()]
        with self._explaining(), self._database as database:
            database.executemany("INSERT OR REPLACE INTO gone VALUES (?, ?, ?)", entries)
            held = database.execute("SELECT DISTINCT digest FROM prints").fetchall()
            spare = [each for each in held if each[0] not in digests]
            database.executemany("DELETE FROM prints WHERE digest = ?", spare)

    def _compare(self, old: Entry, prints: Prints) -> tuple[Marks, Marks]:
        """As `compare`, with the rows of `old` that were used."""
        if not old.starts(prints):
            return compare(self._prints(old)[~old.unused()], prints)
        same = np.zeros(len(prints), bool)
        same[: old.rows] = ~old.unused()[: len(prints)]
        return same, np.zeros_like(same)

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


def opening_of(prints: Prints) -> str:
    """A hash of the first run that no other file would have by chance. Empty if there is none."""
    start = prints[:_OPENING_ROWS]
    runs = _runs(start)[_are_varied(start)]
    return f"{runs[0]:x}" if len(runs) else ""


def compare(old: Prints, new: Prints) -> tuple[Marks, Marks]:
    """Which rows of `new` are rows of `old`, and which stand among those as if they were edited."""
    within = np.zeros(len(new), bool)
    within[slice(*_repeated_span(old, new))] = True
    edited = within & ~np.isin(new, old)
    # A file that is kept sorted gets its new rows among the old ones, which breaks up the runs.
    (ours, _), (theirs, places) = _singles(old), _singles(new)
    shared = places[np.isin(theirs, ours, assume_unique=True)]
    if len(shared) >= max(2 * _RUN, 0.75 * len(ours)):
        same, explained = _paired(old, new), within[shared].mean()
        has_all = same.sum() == len(old)
        if explained < 0.9 or (has_all and (explained < 1 or edited.any())):
            return same, np.zeros_like(same)
    return within & ~edited, edited


def _paired(old: Prints, new: Prints) -> Marks:
    """Of the rows of `new` that are alike, the first as many as `old` has."""
    old, order = np.sort(old), new.argsort(kind="stable")
    rising, same = new[order], np.empty(len(new), bool)
    counts = old.searchsorted(rising, "right") - old.searchsorted(rising)
    same[order] = np.arange(len(new)) - rising.searchsorted(rising) < counts
    return same


def _repeated_span(old: Prints, new: Prints) -> tuple[int, int]:
    """Where `new` goes over rows of `old` again.

    Single rows repeat by chance, so it takes a run of them, or all the same rows in any order.
    """
    is_start = len(new) > TELLING and np.array_equal(old[: len(new)], new)
    if is_start or (len(old) == len(new) > _RUN and np.array_equal(np.sort(old), np.sort(new))):
        return 0, len(new)
    before, now = _runs(old), _runs(new)
    (ours, at_old), (theirs, at_new) = _singles(before), _singles(now)
    _, first, second = np.intersect1d(ours, theirs, assume_unique=True, return_indices=True)
    telling = _are_varied(new)[at_new[second]]
    at_old, at_new = at_old[first][telling], at_new[second][telling]
    if not len(at_new):
        return 0, 0
    (a, start), (b, stop) = ((at_old[at], at_new[at]) for at in (at_new.argmin(), at_new.argmax()))
    start -= _common(old[:a][::-1], new[:start][::-1])
    stop += _common(old[b:], new[stop:])
    if 2 * np.isin(now[start : stop - _RUN + 1], before).sum() < stop - start - _RUN:
        return 0, 0
    return int(start), int(stop)


def _runs(prints: Prints) -> npt.NDArray[np.uint64]:
    """A hash of the `_RUN` rows that start at each place."""
    runs, length = prints.astype(np.uint64), 1
    while length < _RUN:
        runs, length = mix(runs[:-length] * np.uint64(GAMMA) + runs[length:]), 2 * length
    return runs


def _are_varied(prints: Prints) -> Marks:
    """For each run. Sorted files with few kinds of rows share the others by chance."""
    is_fresh = np.ones(len(prints), bool)
    for back in (1, 2, 3):
        is_fresh[back:] &= prints[back:] != prints[:-back]
    counts = np.append(0, is_fresh.cumsum())
    varied: Marks = counts[_RUN:] - counts[:-_RUN] >= _RUN // 2
    return varied


def _singles(hashes: npt.NDArray[Any]) -> tuple[npt.NDArray[Any], npt.NDArray[np.intp]]:
    """Those that occur once, and their places."""
    values, places, counts = np.unique(hashes, return_index=True, return_counts=True)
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
