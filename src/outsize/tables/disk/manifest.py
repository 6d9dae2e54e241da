"""`table.json`, whose replacement is what saves an on-disk table. See docs/formats.md."""

import contextlib
import secrets
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from outsize.storage.checksums import DamagedError
from outsize.storage.commits import sync_folder
from outsize.storage.documents import read_document, write_document
from outsize.tables.placement import Placement
from outsize.tables.rows import Initial
from outsize.tables.segments.files import Segment
from outsize.tables.segments.records import Layout

MANIFEST = "table.json"
LOCK = "table.lock"
UNFINISHED = ".unfinished-"

_FORMAT = "outsize.table"
_FORMAT_VERSION = 1


class Shape(NamedTuple):
    length: int | None  # None if the table is keyed
    width: int
    dtype: str

    def __str__(self) -> str:
        return f"{'keyed' if self.length is None else self.length} × {self.width} of {self.dtype}"


class SavedShare(BaseModel, frozen=True):
    """One worker's rows, with their optimizer state."""

    placement: Placement
    initial: Initial
    layout: Layout
    step: int
    """How many steps the optimizer has taken whose state the records hold."""
    rows: int
    """The distinct ids in the segments."""
    segments: tuple[Segment, ...]


class Manifest(BaseModel, frozen=True):
    shape: Shape
    shares: tuple[SavedShare, ...]
    """Empty until the first flush."""

    @property
    def segments(self) -> list[Segment]:
        return [segment for share in self.shares for segment in share.segments]


def read_manifest(path: Path) -> Manifest:
    try:
        return Manifest.model_validate(read_document(path, _FORMAT, _FORMAT_VERSION))
    except ValidationError as error:
        raise DamagedError(f"{path} does not describe a table: {error}") from None


def write_manifest(path: Path, manifest: Manifest) -> None:
    """Write beside, sync, rename."""
    draft = path.with_name(f"{UNFINISHED}{secrets.token_hex(8)}")
    try:
        write_document(draft, _FORMAT, _FORMAT_VERSION, manifest.model_dump())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    sync_folder(path.parent)


def is_table(folder: Path) -> bool:
    """True also for a table that has lost some of its files."""
    return (folder / MANIFEST).exists() or (folder / LOCK).exists()
