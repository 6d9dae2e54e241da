"""A snapshot's JSON files, and how snapshots are found and pruned. See docs/formats.md."""

import contextlib
import os
from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from outsize.errors import ArgumentError
from outsize.storage.checksums import Checksum, DamagedError, read_document, write_document
from outsize.storage.commits import numbered_folders, retire
from outsize.storage.paths import at_home
from outsize.tables.interface import SavedRows

MANIFEST = "snapshot.json"
# By folder, the snapshot last written or verified. Only such a one is built upon.
_trusted: dict[Path, Path] = {}
_damaged: set[Path] = set()
_peeked: list[set[object]] = []


class Manifest(BaseModel, frozen=True):
    """What `snapshot.json` holds."""

    created: str
    outsize_version: str
    torch_version: str
    workers: int


class SavedTensor(BaseModel, frozen=True):
    """Where a tensor outside the tables is kept."""

    dtype: str
    shape: tuple[int, ...]
    worker: int
    """In whose file it lies. Equal tensors are written once."""
    key: str


class SavedPart(BaseModel, frozen=True):
    """One of the things that were passed to `save`."""

    kind: Literal["module", "optimizer", "object", "list", "value"]
    type: str
    state: Any
    """A tree, as `trees` encodes it."""


class Contents(BaseModel, frozen=True):
    """What one worker saved."""

    parts: dict[str, SavedPart]
    random: Any
    tensors: dict[str, SavedTensor]
    tables: dict[str, SavedRows]
    checksum_of_tensors: Checksum


_Document = TypeVar("_Document", Manifest, Contents)
_FORMATS = {Manifest: "outsize.snapshot", Contents: "outsize.snapshot.worker"}


def contents_file(snapshot: Path, worker: int) -> Path:
    return snapshot / f"worker-{worker}.json"


def tensors_file(snapshot: Path, worker: int) -> Path:
    return snapshot / f"worker-{worker}.safetensors"


def write(path: Path, document: Manifest | Contents) -> None:
    """Write and sync a document."""
    write_document(path, _FORMATS[type(document)], document.model_dump())


def read(path: Path, kind: type[_Document]) -> _Document:
    """Raise `DamagedError` unless the file is a whole document of this kind."""
    try:
        return kind.model_validate(read_document(path, _FORMATS[kind]))
    except ValidationError as error:
        raise DamagedError(f"{path} does not describe a snapshot: {error}") from None


def read_all(snapshot: Path) -> list[Contents]:
    """Every worker's contents, by rank."""
    workers = read(snapshot / MANIFEST, Manifest).workers
    return [read(contents_file(snapshot, worker), Contents) for worker in range(workers)]


def checked_path(given: object) -> Path:
    """The folder that a user's argument names."""
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise ArgumentError(f"snapshots need the path of a folder, not {given!r}.")
    return at_home(given)


def is_snapshot(folder: Path) -> bool:
    """True also for a snapshot that has lost some of its files."""
    files = (folder / MANIFEST, contents_file(folder, 0), tensors_file(folder, 0))
    return any(file.exists() for file in files)


def holder_of_snapshots(path: Path) -> Path:
    """A run keeps its snapshots one level down."""
    inner = path / "snapshots"
    return inner if inner.is_dir() and not any(find_snapshots(path)) else path


def find_snapshots(path: Path) -> Iterator[Path]:
    """`path` itself if it is a snapshot, else the snapshots in it, oldest first."""
    if is_snapshot(path):
        yield path
    elif path.is_dir():
        yield from filter(is_snapshot, numbered_folders(path).values())


def trust(snapshot: Path) -> None:
    """Note that it is whole, so that the next snapshot in its folder may build on it."""
    snapshot = snapshot.resolve()
    _trusted[snapshot.parent] = snapshot
    _damaged.discard(snapshot)


def distrust(snapshot: Path) -> None:
    """Note that it is damaged, so that it does not count among those that are kept."""
    _damaged.add(snapshot.resolve())
    _trusted.pop(snapshot.resolve().parent, None)


def trusted(folder: Path) -> Path | None:
    """The snapshot that the next one in `folder` may build on."""
    return _trusted.get(folder.resolve())


def verified_files(*, will_load_again: bool) -> set[object]:
    """A load of no parts is a look at the values. The next load need not repeat its checks."""
    files = _peeked.pop() if _peeked and not will_load_again else set()
    _peeked[:] = [files] if will_load_again else []
    return files


def outdated(snapshots: Sequence[Path], damaged: Set[Path], keep: int) -> Sequence[Path]:
    """Those that are older than the `keep` newest whole ones."""
    whole = [place for place, snapshot in enumerate(snapshots) if snapshot not in damaged]
    return snapshots[: whole[-keep]] if len(whole) >= keep else []


def prune(folder: Path, keep: int) -> None:
    """Each snapshot has names of its own for the files that it shares, so any can go."""
    for snapshot in outdated(list(find_snapshots(folder.resolve())), _damaged, keep):
        with contextlib.suppress(OSError):  # The next snapshot tries again.
            retire(snapshot)
