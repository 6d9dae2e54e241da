"""Record files as a dataset: found by paths and patterns, read once, and kept in a scratch file.

All files are read under the encoding that the first of them settles.
"""

import copy
import glob
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self, TypeAlias

import torch

from outsize.errors import ArgumentError, DataError
from outsize.feed.encoding import Encoding, LabelCensus, Task
from outsize.feed.names import fold, listed, parse_names
from outsize.feed.order import Span, held_out
from outsize.feed.records.file import RecordFile
from outsize.feed.records.layout import Expected
from outsize.feed.scratch import ScratchFile
from outsize.feed.sources import Cursor, Source
from outsize.feed.spool import Batch, Spool
from outsize.storage.paths import at_home

# A row index as pandas writes it, or the gap after a last delimiter.
_UNNAMED = re.compile(r"|Unnamed: [0-9]+|__index_level_[0-9]+__")

Files: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]"


class Listener(Protocol):
    def note(self, text: str) -> None: ...

    def advance(self, stage: str, fraction: float) -> None: ...


@dataclass(frozen=True)
class Wanted:
    label: str
    categorical: tuple[str, ...] | None
    numeric: tuple[str, ...]
    columns: tuple[str, ...]
    task: Task | None
    text_encoding: str | None

    @property
    def named(self) -> tuple[str, ...]:
        return (self.label, *self.numeric, *(self.categorical or ()))


class Reading:
    def __init__(self, wanted: Wanted, listener: Listener | None) -> None:
        self._wanted = wanted
        self._listener = listener
        self.encoding: Encoding | None = None

    def batches(self, paths: Sequence[Path], *, trains: bool) -> Iterator[Batch]:
        """Each holds the model's arguments, and "label". Some of the files may have no rows."""
        label, count = self._wanted.label, 0
        for path in paths:
            with RecordFile(path, self._expected(), self._wanted.text_encoding) as file:
                self.encoding = self.encoding or _choose_encoding(self._wanted, file)
                if trains and self._wanted.categorical is None:
                    self._mind_further_columns(file, self.encoding.columns)
                for rows in file.read((label, *self.encoding.inputs)):
                    yield rows.encode(self.encoding, label)
                    count += len(rows)
                    if self._listener:
                        self._listener.advance(f"reading {path.name}", file.fraction_read)
                if file.skipped and self._listener:
                    self._listener.note(f"{path}: {file.skipped}")
        if paths and not count:
            raise DataError(f"{describe(paths)} has no rows.")

    def _mind_further_columns(self, file: RecordFile, settled: Sequence[str]) -> None:
        """All columns were asked for. A header shows which there are, but JSON keys come and go."""
        file.allow_only(settled)
        known = set(map(fold, settled))
        further = [
            name for name in file.columns if fold(name) not in known and not is_unnamed(name)
        ]
        if further and self._listener:
            self._listener.note(
                f"{file.path}: left out {listed(further)}, which the first file lacks."
            )

    def _expected(self) -> Expected:
        wanted = self._wanted
        if self.encoding is None:
            return Expected(wanted.named, wanted.columns)
        guess = wanted.columns or self.encoding.columns
        return Expected((wanted.label, *self.encoding.inputs), guesses=[guess])


def is_unnamed(column: str) -> bool:
    return bool(_UNNAMED.fullmatch(column))


def describe(paths: Sequence[Path]) -> str:
    others = len(paths) - 1
    return f"{paths[0]} (with {others} more)" if others else str(paths[0])


def _choose_encoding(wanted: Wanted, file: RecordFile) -> Encoding:
    """Columns go by the names that the user typed, which requests to the server then use."""
    typed: dict[int, str] = {}
    positions = file.positions(wanted.named)
    for name in wanted.named:
        if (at := positions[name]) in typed:
            raise ArgumentError(
                f'column "{name}" is named more than once in --label, --categorical and --numeric.'
            )
        typed[at] = name
    categorical = wanted.categorical
    if categorical is None:
        categorical = tuple(
            name for at, name in enumerate(file.columns) if at not in typed and not is_unnamed(name)
        )
    columns = tuple(typed.get(at, name) for at, name in enumerate(file.columns))
    return Encoding(categorical, wanted.numeric, wanted.label, wanted.task, columns)


class Records:
    """The rows of text or Parquet files, of any size, for a `Feed`.

    `files` is a path, a folder, a pattern, or a list of those. Lists of columns may be text, such
    as "I1..I13,price". `categorical` defaults to all other columns, and `columns` names those of
    files without a header. A batch holds "categorical" (int64 keys), "numeric" (float32, NaN if
    missing) and "label", less a kind of which there are no columns. Text without a byte-order mark
    is UTF-8, or in the `encoding` that is named, such as "cp1252".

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
        columns: Sequence[str] = (),
        task: Task | None = None,
        encoding: str | None = None,
        valid: "Files | None" = None,
        valid_fraction: float | None = None,
        seed: int = 0,
        scratch: str | os.PathLike[str] | None = None,
        progress: Listener | None = None,
    ) -> None:
        if valid is not None and valid_fraction is not None:
            raise ArgumentError("give either valid or valid_fraction, not both.")
        if not 0 <= (valid_fraction or 0) < 1:
            raise ArgumentError(
                f"valid_fraction must be at least 0 and below 1, not {valid_fraction}."
            )
        chosen = None if categorical is None else _names(categorical)
        wanted = Wanted(label, chosen, _names(numeric), _names(columns), task, encoding)
        reading = Reading(wanted, progress)
        paths = find_files(files)
        valid_paths = [] if valid is None else find_files(valid)  # now, not after an hour's reading
        folder = at_home(tempfile.gettempdir() if scratch is None else scratch)
        self._rows, self.valid = Spool(ScratchFile(folder)), None
        if valid is not None or valid_fraction is not None:
            self.valid = copy.copy(self)
            self.valid._rows = Spool(ScratchFile(folder))
        try:
            self._fill(reading, paths, seed, valid_fraction or 0)
            if self.valid is not None:
                self.valid.encoding = self.encoding
                for batch in reading.batches(valid_paths, trains=False):
                    self.valid._rows.append(batch)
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
        return self._rows.fingerprint

    def close(self) -> None:
        """Give back the scratch space, also that of `.valid`."""
        self._rows.close()
        if self.valid is not None:
            self.valid.close()

    @property
    def _feed_source(self) -> Source:
        """A feed looks for this, so that its way of reading is not among the public names."""
        return _StoredRows(self._rows, self.encoding.task == "binary")

    def _fill(self, reading: Reading, paths: list[Path], seed: int, fraction: float) -> None:
        census, start = LabelCensus(), 0
        for batch in reading.batches(paths, trains=True):
            census.add(batch["label"].numpy())
            stop = start + len(batch["label"])
            if fraction and self.valid is not None:
                held = torch.from_numpy(held_out(seed, start, stop, fraction))
                self.valid._rows.append({name: values[held] for name, values in batch.items()})
                batch = {name: values[~held] for name, values in batch.items()}
            self._rows.append(batch)
            start = stop
        self._rows.finish()
        if not len(self):
            raise DataError(f"every row of {describe(paths)} was held out. Lower --valid-fraction.")
        assert reading.encoding
        try:
            task = census.task(reading.encoding.task)
        except DataError as error:
            label = reading.encoding.label
            raise DataError(f'{describe(paths)}, column "{label}": {error}') from None
        self.encoding = reading.encoding = replace(reading.encoding, task=task)


@dataclass(frozen=True)
class _StoredRows(Source):
    rows: Spool
    is_binary: bool

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, span: Span, cursor: Cursor, *, singly: bool = False) -> Batch:
        batch = self.rows.read(span)
        if self.is_binary:  # which was not known when a label of -1 was stored
            batch["label"].clamp_(min=0)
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
        found = [path for path in entry.rglob("*") if _is_data(path.relative_to(entry).parts)]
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
        found = [path for path in matches if wanted or _is_data([path.name])]
        if not (found := [path for path in found if not path.is_dir()]):
            raise DataError(f"no file matches {entry}.")
    return sorted(found, key=_by_numbers)


def _is_data(parts: Iterable[str]) -> bool:
    """Spark and Hadoop leave marks such as _SUCCESS and .part-0.crc beside the data."""
    return not any(part.startswith((".", "_")) for part in parts)


def _by_numbers(path: Path) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], str(path)
