"""The files whose replacement saves an on-disk table, or several at once. See docs/formats.md."""

import contextlib
import secrets
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from outsize.segments.chain import find_damage
from outsize.segments.files import FOLDER, Segment
from outsize.storage.checksums import DamagedError, read_document, write_document
from outsize.storage.commits import sync_folder
from outsize.storage.reports import Report
from outsize.tables.saved import SavedRows, Shape
from outsize.tables.usage import USED

MANIFEST = "table.json"
UNFLUSHED = "unflushed.json"
"""A later state, which was saved without being asked for. It counts for as long as it exists."""
LOCK = "table.lock"
UNFINISHED = ".unfinished-"
_COMMIT = "commit-"
_TOKEN = "[0-9a-f]" * 16
_FORMAT = "outsize.table"
_ATTEMPTS = 3


class Manifest(BaseModel, frozen=True):
    """A table's saved state."""

    shape: Shape
    shares: tuple[SavedRows, ...]
    """Empty until the first flush."""

    @property
    def segments(self) -> list[Segment]:
        """All that it needs."""
        return [segment for share in self.shares for segment in share.every_segment]

    @property
    def row_segments(self) -> list[Segment]:
        return [segment for share in self.shares for segment in share.segments]


def read_manifest(path: Path) -> Manifest:
    """Raise `DamagedError` unless the file is a whole manifest."""
    try:
        return Manifest.model_validate(read_document(path, _FORMAT))
    except ValidationError as error:
        raise DamagedError(f"{path} does not describe a table: {error}") from None


def write_manifest(path: Path, manifest: Manifest) -> None:
    """Write beside, sync, rename."""
    draft = path.with_name(f"{UNFINISHED}{secrets.token_hex(8)}")
    try:
        write_document(draft, _FORMAT, manifest.model_dump())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    sync_folder(path.parent)


def replace_manifests(manifests: Mapping[Path, Manifest], name: str) -> None:
    """Write the file `name` of folders that lie side by side, so that all count or none.

    Each folder gets a proposal. One empty file beside the folders then accepts them all.
    """
    for folder in manifests:
        settle(folder)
    if len(manifests) == 1:
        [(folder, manifest)] = manifests.items()
        first = UNFLUSHED if (folder / UNFLUSHED).exists() else name  # Or it would hide the new.
        write_manifest(folder / first, manifest)
        if first != name:
            (folder / first).replace(folder / name)
            sync_folder(folder)
        return
    token, parent = secrets.token_hex(8), next(iter(manifests)).parent
    for folder, manifest in manifests.items():
        write_manifest(folder / f"{name}.{token}", manifest)
    (parent / (_COMMIT + token)).touch()
    sync_folder(parent)
    for folder in manifests:
        settle(folder)
    for commit in parent.glob(f"{_COMMIT}{_TOKEN}"):  # A killed writer's too.
        if not any(parent.glob(f"*/*.json.{commit.name.removeprefix(_COMMIT)}")):
            commit.unlink(missing_ok=True)


def settle(folder: Path) -> None:
    """Carry out a proposal that was accepted, and remove one that was not."""
    for proposal, is_accepted in _proposals(folder):
        if is_accepted:
            (folder / UNFLUSHED).unlink(missing_ok=True)
            proposal.replace(proposal.with_suffix(""))
            sync_folder(folder)
        else:
            proposal.unlink()


def newest_manifest(folder: Path) -> Path:
    """The file that says what the folder opens as."""
    accepted = [proposal for proposal, is_accepted in _proposals(folder) if is_accepted]
    return next(filter(Path.exists, [*accepted, folder / UNFLUSHED]), folder / MANIFEST)


def _proposals(folder: Path) -> list[tuple[Path, bool]]:
    parents = {folder.parent, folder.resolve().parent}
    return [
        (path, any((parent / (_COMMIT + path.suffix[1:])).exists() for parent in parents))
        for path in folder.glob(f"*.json.{_TOKEN}")
    ]


def is_table_folder(folder: Path) -> bool:
    """True also for a table that has lost some of its files."""
    return (folder / MANIFEST).exists() or (folder / LOCK).exists()


def inspect_table(folder: Path) -> Report:
    """Describe and verify the saved state, without taking the lock."""
    try:
        manifest = read_manifest(newest_manifest(folder))
        for _ in range(_ATTEMPTS):
            report, before = _report(folder, manifest), manifest
            # A writer that flushes meanwhile removes files, which is no damage.
            if not report.damage or (manifest := read_manifest(newest_manifest(folder))) == before:
                break
    except DamagedError as error:
        return Report.unreadable(folder, error)
    return report


def _report(folder: Path, manifest: Manifest) -> Report:
    shares, segments = manifest.shares, manifest.segments
    facts = [("table", str(manifest.shape))]
    if shares:
        rows = sum(share.rows for share in shares)
        state = ", ".join(c.name for c in shares[0].layout[1:] if c != USED) or "no state"
        facts += [
            ("rows", f"{rows:,} stored, in {len(segments)} segments"),
            ("optimizer", f"{state}, after {shares[0].step:,} steps"),
            ("workers", str(len(shares))),
        ]
    else:
        facts.append(("rows", "none: it has never been flushed"))
    if (folder / UNFLUSHED).exists():
        facts.append(("saved", f"without a flush; to return to the last one, delete {UNFLUSHED}"))
    damage = [text for segment in segments if (text := find_damage(folder / FOLDER, segment))]
    sizes = [size for segment in segments for size in segment.sizes().values()]
    return Report.verified(folder, facts, sizes, damage)
