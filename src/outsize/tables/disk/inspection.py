"""Describe and verify an on-disk table's saved state, without taking its lock."""

from pathlib import Path

from outsize.storage.checksums import DamagedError
from outsize.storage.reports import Report
from outsize.tables.disk.manifest import UNFLUSHED, Manifest, newest_manifest, read_manifest
from outsize.tables.segments.chain import find_damage
from outsize.tables.segments.files import FOLDER

_ATTEMPTS = 3


def inspect(folder: Path) -> Report:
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
        state = ", ".join(column.name for column in shares[0].layout[1:]) or "no state"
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
