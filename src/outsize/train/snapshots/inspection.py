"""Verify, mend and describe snapshots, without the model that they belong to."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from outsize.segments import chain
from outsize.segments.files import FOLDER, Segment, repair
from outsize.storage.checksums import DamagedError, check_file
from outsize.storage.reports import Report
from outsize.train.snapshots import manifest
from outsize.train.snapshots.manifest import Contents, Manifest, SavedPart, tensors_file
from outsize.train.snapshots.match import Found
from outsize.train.snapshots.trees import tagged

_LONGEST_VALUE = 70


def segments_of(saved: Sequence[Contents]) -> list[Segment]:
    """Every worker's segments, each once."""
    found = (
        s for contents in saved for table in contents.tables.values() for s in table.every_segment
    )
    return list(dict.fromkeys(found))


class Verifier:
    """Reads a segment once, however many snapshots share it."""

    def __init__(
        self, whole: set[object], worker: int = 0, workers: int = 1, *, repairs: bool = False
    ) -> None:
        """`whole` gathers the segments that have passed. Workers each take a share of the files."""
        self._own = slice(worker, None, workers)
        self._whole, self._repairs = whole, repairs

    def find_damage(self, snapshot: Path, saved: Sequence[Contents]) -> Iterator[str]:
        """One sentence for each file that is missing or damaged."""
        for worker, contents in list(enumerate(saved))[self._own]:
            try:
                check_file(tensors_file(snapshot, worker), contents.checksum_of_tensors, whole=True)
            except DamagedError as error:
                yield str(error)
        folder = snapshot / FOLDER
        for segment in sorted(segments_of(saved), key=lambda segment: segment.rows)[self._own]:
            files = (segment, *(_inode(folder / name) for name in segment.sizes()))
            if files not in self._whole:
                if damage := self._damage_of(folder, segment):
                    yield damage
                else:
                    self._whole.add(files)

    def _damage_of(self, folder: Path, segment: Segment) -> str | None:
        damage = chain.find_damage(folder, segment)
        if damage and self._repairs and (mended := repair(segment, folder)):
            for path in mended:
                logging.getLogger(__name__).warning("Rebuilt damaged blocks of %s.", path)
            return chain.find_damage(folder, segment)
        return damage


def _inode(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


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
