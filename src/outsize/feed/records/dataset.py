"""Record files as a dataset: found by paths and patterns, encoded, and kept in a scratch file.

The files are read twice. A survey settles the encoding, under which they are then stored.
"""

import copy
import glob
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self, TypeAlias

import numpy as np

from outsize.errors import ArgumentError, DataError, StorageError
from outsize.feed.encoding import Encoding, list_arguments
from outsize.feed.labels import LabelCensus, Task
from outsize.feed.names import fold, is_unnamed, listed, parse_names
from outsize.feed.order import Span, held_out
from outsize.feed.records.file import RecordFile
from outsize.feed.records.heap import Heap
from outsize.feed.records.kinds import Wanted, decide, how_to_override
from outsize.feed.records.layout import Expected
from outsize.feed.records.rows import Rows
from outsize.feed.records.survey import Survey
from outsize.feed.records.text import open_file
from outsize.feed.scratch import ScratchFile
from outsize.feed.sources import Cursor, Source
from outsize.feed.spool import Batch, Spool
from outsize.storage.paths import at_home

Files: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]"


class Listener(Protocol):
    def note(self, text: str) -> None: ...

    def advance(self, stage: str, fraction: float) -> None: ...


class Reading:
    """The first file settles the columns. Pipes are copied to `folder`, until `stack` closes."""

    def __init__(
        self, wanted: Wanted, listener: Listener | None, folder: Path, stack: ExitStack
    ) -> None:
        self._wanted, self._listener = wanted, listener
        self._folder, self._stack = folder, stack
        self._copies: dict[Path, Path] = {}
        self.columns: tuple[str, ...] = ()

    def settle(self, paths: Sequence[Path]) -> tuple[Encoding, list[str]]:
        """The encoding, and lines that explain it."""
        wanted = self._wanted
        numbers = [name for name, guess in wanted.given if guess == "number"]
        survey = Survey(wanted.label, numbers)
        for rows in self.first_pass(paths):
            survey.add(rows)
        self.widths = survey.widths
        try:
            return decide(self._wanted, self.columns, survey)
        except DataError as error:
            raise DataError(f"{describe(paths)}, {error}") from None

    def first_pass(self, paths: Sequence[Path]) -> Iterator[Rows]:
        """With every column that may be an input. There is at least one row."""
        wanted, count = self._wanted, 0
        for path in paths:
            self._copy_if_pipe(path)
            with self._open(path, wanted.read_of(self.columns)) as file:
                self.columns = self.columns or _as_typed(wanted, file)
                for rows in self._rows(file, wanted.read_of(self.columns), "surveying"):
                    count += len(rows)
                    yield rows
        if not count:
            raise DataError(f"{describe(paths)} has no rows.")

    def batches(
        self, paths: Sequence[Path], encoding: Encoding, *, trains: bool
    ) -> Iterator[Batch]:
        """Each holds the model's arguments, and "label". Some of the files may have no rows."""
        names, count = [*filter(None, (encoding.label, encoding.weight)), *encoding.inputs], 0
        for path in paths:
            with self._open(path, names) as file:
                if trains and self._wanted.takes_rest:
                    self._mind_further_columns(file)
                for rows in self._rows(file, names, "reading"):
                    try:
                        yield rows.encode(encoding, encoding.label)
                    except DataError as error:
                        advice = how_to_override(self._wanted, encoding, str(error))
                        raise DataError(f"{error}{advice}") from None
                    count += len(rows)
                if file.skipped and self._listener:
                    self._listener.note(f"{path}: {file.skipped}")
        if paths and not count:
            raise DataError(f"{describe(paths)} has no rows.")

    def _open(self, path: Path, needed: Sequence[str]) -> RecordFile:
        wanted = self._wanted
        expected = Expected(wanted.named, wanted.columns)
        if self.columns:
            expected = Expected(needed, guesses=[wanted.columns or self.columns])
        return RecordFile(path, expected, wanted.text_encoding, self._copies.get(path))

    def _rows(self, file: RecordFile, names: Sequence[str], stage: str) -> Iterator[Rows]:
        for rows in file.read(names):
            yield rows
            if self._listener:
                self._listener.advance(f"{stage} {file.path.name}", file.fraction_read)

    def _copy_if_pipe(self, path: Path) -> None:
        if path.is_fifo() or path.is_char_device():
            with open_file(path) as pipe:
                if b"\0" * 8 in pipe.peek(8)[:8]:  # as /dev/zero has, which reading refuses
                    return
                try:
                    held = self._stack.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
                    shutil.copyfileobj(pipe, held)
                    held.flush()
                except OSError as error:
                    raise StorageError(
                        f"cannot copy {path} to {self._folder}: {error.strerror}. Set TMPDIR to a "
                        "writable folder with room for the data."
                    ) from None
            self._copies[path] = Path(f"/proc/self/fd/{held.fileno()}")

    def _mind_further_columns(self, file: RecordFile) -> None:
        """All columns were asked for. A header shows which there are, but JSON keys come and go."""
        file.allow_only(self.columns)
        known = set(map(fold, self.columns))
        further = [
            name for name in file.columns if fold(name) not in known and not is_unnamed(name)
        ]
        if further and self._listener:
            self._listener.note(
                f"{file.path}: left out {listed(further)}, which the first file lacks."
            )


def describe(paths: Sequence[Path]) -> str:
    others = len(paths) - 1
    return f"{paths[0]} (with {others} more)" if others else str(paths[0])


def _as_typed(wanted: Wanted, file: RecordFile) -> tuple[str, ...]:
    """Columns go by the names that the user typed, which requests to the server then use."""
    typed: dict[int, str] = {}
    positions = file.positions(wanted.named)
    for name in wanted.named:
        if (at := positions[name]) in typed:
            raise ArgumentError(
                f'column "{name}" is named more than once in --label, --categorical, --numeric, '
                "--dates, --lists, --ignore and --sample-weight."
            )
        typed[at] = name
    return tuple(typed.get(at, name) for at, name in enumerate(file.columns))


class Records:
    """The rows of text or Parquet files, of any size, for a `Feed`.

    `files` is a path, a folder, a pattern, or a list of those. Lists of columns may be text, such
    as "I1..I13,price". `categorical` defaults to all other columns, and `columns` names those of
    files without a header. A batch holds "categorical" (int64 keys), "numeric" (float32, NaN if
    missing) and "label", less a kind of which there are no columns. Each of `dates` adds five
    numeric columns. The first of `lists` adds "ids_0" and "offsets_0", and so on. Text without a
    byte-order mark is UTF-8, or in the `encoding` that is named, such as "cp1252".

    `.valid` is a second dataset under the same `.encoding`: the rows of the files `valid`, or a
    `valid_fraction` of these, chosen by `seed`. It is None if neither is given.

    The encoded rows take room in the folder `scratch` until `close`.
    """

    encoding: Encoding
    valid: "Records | None"

    def __init__(
        self,
        files: Files,
        *,
        label: str,
        categorical: Sequence[str] | None = None,
        numeric: Sequence[str] = (),
        dates: Sequence[str] = (),
        lists: Sequence[str] = (),
        ignore: Sequence[str] = (),
        columns: Sequence[str] = (),
        task: Task | None = None,
        encoding: str | None = None,
        valid: "Files | None" = None,
        valid_fraction: float | None = None,
        seed: int = 0,
        scratch: str | os.PathLike[str] | None = None,
        progress: Listener | None = None,
    ) -> None:
        wanted = Wanted(
            label=label,
            categorical=None if categorical is None else _names(categorical),
            numeric=_names(numeric),
            dates=_names(dates),
            lists=_names(lists),
            ignore=_names(ignore),
            columns=_names(columns),
            task=task,
            text_encoding=encoding,
        )
        self._read(files, wanted, valid, valid_fraction, seed, scratch, progress)

    def _read(
        self,
        files: Files,
        wanted: Wanted,
        valid: "Files | None",
        valid_fraction: float | None,
        seed: int,
        scratch: str | os.PathLike[str] | None,
        progress: Listener | None,
    ) -> None:
        if valid is not None and valid_fraction is not None:
            raise ArgumentError("give either valid or valid_fraction, not both.")
        if not 0 <= (valid_fraction or 0) < 1:
            raise ArgumentError(
                f"valid_fraction must be at least 0 and below 1, not {valid_fraction}."
            )
        paths = find_files(files)
        valid_paths = [] if valid is None else find_files(valid)  # now, not after an hour's reading
        folder = at_home(tempfile.gettempdir() if scratch is None else scratch)
        self._rows, self.valid = Spool(ScratchFile(folder)), None
        self._heaps: list[Heap] = []  # which `.valid` shares
        if valid is not None or valid_fraction is not None:
            self.valid = copy.copy(self)
            self.valid._rows = Spool(ScratchFile(folder))
        try:
            with ExitStack() as stack:
                reading = Reading(wanted, progress, folder, stack)
                self.encoding, remarks = reading.settle(paths)
                self._widths = reading.widths  # which a follower compares from file to file
                if progress and remarks:
                    progress.note("\n".join(remarks))
                self._heaps += [Heap(ScratchFile(folder)) for _ in self.encoding.lists]
                census = self._fill(reading, paths, seed, valid_fraction or 0)
                if not (wanted.is_partial and wanted.settled):  # Its labels may be all alike.
                    self._settle_task(census, paths)
                if self.valid is not None:
                    self.valid.encoding = self.encoding
                    for batch in reading.batches(valid_paths, self.encoding, trains=False):
                        self.valid._rows.append(self._flattened(batch))
                    self.valid._rows.finish()
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def fingerprint(self) -> str:
        """A checksum of the encoded rows, whichever files they came from."""
        return self._rows.fingerprint + "".join(heap.fingerprint for heap in self._heaps)

    def close(self) -> None:
        """Give back the scratch space, also that of `.valid`."""
        self._rows.close()
        for heap in self._heaps:
            heap.close()
        if self.valid is not None:
            self.valid.close()

    @property
    def _feed_source(self) -> Source:
        """A feed looks for this, so that its way of reading is not among the public names."""
        return _StoredRows(self._rows, self._heaps, self.encoding.task)

    def _flattened(self, batch: Batch) -> Batch:
        """With one row in every tensor for each of the file's. Lists' ids go to the heaps."""
        for at, heap in enumerate(self._heaps):
            ids, offsets = list_arguments(at)
            batch[ids] = heap.append(batch[ids], batch.pop(offsets))
        return batch

    def _fill(self, reading: Reading, paths: list[Path], seed: int, fraction: float) -> LabelCensus:
        census, start = LabelCensus(), 0
        for batch in map(self._flattened, reading.batches(paths, self.encoding, trains=True)):
            census.add(batch["label"].numpy())
            stop = start + len(batch["label"])
            if fraction and self.valid is not None:
                held = held_out(seed, start, stop, fraction)
                self.valid._rows.append(batch, np.flatnonzero(held))
                self._rows.append(batch, np.flatnonzero(~held))
            else:
                self._rows.append(batch)
            start = stop
        self._rows.finish()
        if not len(self):
            raise DataError(f"every row of {describe(paths)} was held out. Lower --valid-fraction.")
        return census

    def _settle_task(self, census: LabelCensus, paths: list[Path]) -> None:
        try:
            task = census.task(self.encoding.task, self.encoding.classes)
        except DataError as error:
            raise DataError(f'{describe(paths)}, column "{self.encoding.label}": {error}') from None
        self.encoding = replace(self.encoding, task=task)


def read_wanted(
    files: Files,
    wanted: Wanted,
    *,
    valid: "Files | None",
    valid_fraction: float | None,
    seed: int,
    scratch: Path,
    progress: Listener,
) -> Records:
    """`Records`, with the further choices that a job has."""
    records = Records.__new__(Records)
    records._read(files, wanted, valid, valid_fraction, seed, scratch, progress)
    return records


def scan(records: Records, rows: int, without: Collection[str] = ()) -> Iterator[Batch]:
    """All rows, up to `rows` at a time, in the fixed order that is fastest to read."""
    source = _StoredRows(records._rows, records._heaps, records.encoding.task)
    return map(source.completed, records._rows.scan(rows, without))


@dataclass(frozen=True)
class _StoredRows(Source):
    rows: Spool
    heaps: Sequence[Heap]
    task: Task | None

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, span: Span, cursor: Cursor, *, singly: bool = False) -> Batch:
        return self.completed(self.rows.read(span))

    def completed(self, batch: Batch) -> Batch:
        for at, heap in enumerate(self.heaps):
            ids, offsets = list_arguments(at)
            batch[ids], batch[offsets] = heap.read(batch[ids])
        if self.task == "binary":  # which was not known when a label of -1 was stored
            batch["label"].clamp_(min=0)
        elif self.task == "multiclass":
            batch["label"] = batch["label"].long()
        return batch


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return parse_names(names) if isinstance(names, str) else tuple(names)


def find_files(files: Files) -> list[Path]:
    """Entries keep their order. Within a folder or a pattern, day_2 comes before day_10."""
    entries = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not entries:
        raise ArgumentError("the list of files is empty.")
    found = [path for entry in entries for path in _expand(at_home(entry))]
    seen = set()
    for path in found:
        if (real := path.resolve()) in seen:
            raise ArgumentError(f"{path} is among the files twice, so its rows would be too.")
        seen.add(real)
    return found


def _expand(entry: Path) -> list[Path]:
    if entry.is_dir():
        found = [path for path in entry.rglob("*") if is_data(path.relative_to(entry).parts)]
        if not (found := [path for path in found if not path.is_dir()]):
            raise DataError(f"{entry} is a folder without files.")
    elif entry.exists():  # first, since a real name may hold brackets
        return [entry]
    else:
        root = next((folder for folder in entry.parents if folder.is_dir()), Path())
        pattern = str(entry.relative_to(root))
        if glob.escape(pattern) == pattern:
            raise DataError(f"{entry} does not exist.")
        matches = map(root.joinpath, glob.iglob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
        wanted = entry.name.startswith((".", "_"))
        found = [path for path in matches if wanted or is_data([path.name])]
        if not (found := [path for path in found if not path.is_dir()]):
            raise DataError(f"no file matches {entry}.")
    return sorted(found, key=by_numbers)


def is_data(parts: Iterable[str]) -> bool:
    """Spark and Hadoop leave marks such as _SUCCESS and .part-0.crc beside the data."""
    return not any(part.startswith((".", "_")) for part in parts)


def by_numbers(path: Path) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], str(path)
