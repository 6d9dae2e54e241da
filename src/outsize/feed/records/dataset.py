"""Record files as a dataset: read once, encoded, and kept in a scratch file."""

import copy
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from outsize.errors import ArgumentError, DataError
from outsize.feed.encoding import Encoding, Task
from outsize.feed.labels import LabelCensus
from outsize.feed.names import parse_names
from outsize.feed.order import held_out
from outsize.feed.paths import Files, find_files
from outsize.feed.plan import Span
from outsize.feed.records.reading import Listener, Reading, Wanted, describe
from outsize.feed.scratch import ScratchFile
from outsize.feed.sources import Source
from outsize.feed.spool import Batch, Spool
from outsize.feed.stalls import Cursor
from outsize.storage.paths import at_home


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
