"""Describe and verify snapshots, without the model that they belong to."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from outsize.storage.checksums import DamagedError
from outsize.storage.reports import Report
from outsize.train.snapshots import manifest
from outsize.train.snapshots.manifest import Contents, Manifest, SavedPart
from outsize.train.snapshots.source import Found
from outsize.train.snapshots.trees import tagged
from outsize.train.snapshots.verifying import Verifier, segments_of

_LONGEST_VALUE = 70


def inspect(path: Path) -> Iterator[Report]:
    """A report on `path` if it is a snapshot, else on each snapshot in it, oldest first."""
    verifier = Verifier(set())
    for snapshot in manifest.find_snapshots(path):
        try:
            about = manifest.read(snapshot / manifest.MANIFEST, Manifest)
            saved = manifest.read_all(snapshot)
        except DamagedError as error:
            yield Report.unreadable(snapshot, error)
            continue
        sizes = [contents.checksum_of_tensors.size for contents in saved]
        sizes += [size for segment in segments_of(saved) for size in segment.sizes().values()]
        damage = list(verifier.find_damage(snapshot, saved))
        yield Report.verified(snapshot, _facts(about, saved), sizes, damage)


def _facts(about: Manifest, saved: Sequence[Contents]) -> Iterator[tuple[str, str]]:
    writers = f"outsize {about.outsize_version}, torch {about.torch_version}"
    yield "saved", f"{about.created} by {writers}"
    yield "workers", str(about.workers)
    parts = {name: part for contents in reversed(saved) for name, part in contents.parts.items()}
    for name, part in parts.items():
        if part.kind != "list":
            yield "parts", f"{name}: {_describe(name, part, saved)}"
    for name in dict.fromkeys(name for contents in saved for name in contents.tables):
        held = (contents.tables[name] for contents in saved if name in contents.tables)
        shares = list({table.placement: table for table in held}.values())
        (weight, *state), length = shares[0].layout, shares[0].length
        shape = f"[{'keyed' if length is None else length}, {weight.shape[0]}]"
        rows, segments = sum(s.rows for s in shares), sum(len(s.segments) for s in shares)
        columns = "".join(f", {column.name}" for column in state)
        yield (
            "tables",
            f"{name}: {weight.dtype} {shape}{columns}; {rows:,} rows, {segments} segments",
        )


def _describe(name: str, part: SavedPart, saved: Sequence[Contents]) -> str:
    if part.kind == "value":
        text = json.dumps(part.state, ensure_ascii=False)
        return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."
    if part.kind != "module":
        return part.type
    shapes = {
        entry: Found(tree, contents).shape()
        for contents in saved
        if name in contents.parts
        for entry, tree in contents.parts[name].state["entries"].items()
        if tagged(tree, "$tensor")
    }
    count = sum(math.prod(size or 0 for size in shape or ()) for shape in shapes.values())
    return f"{part.type}, {count:,} numbers outside the tables"
