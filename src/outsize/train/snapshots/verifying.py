"""Check every byte of a snapshot, and mend the files that it may share with others."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from outsize.storage.checksums import DamagedError, check_file
from outsize.tables.segments import chain
from outsize.tables.segments.files import FOLDER, Segment, repair
from outsize.train.snapshots.manifest import Contents, tensors_file


def segments_of(saved: Sequence[Contents]) -> list[Segment]:
    found = (s for contents in saved for table in contents.tables.values() for s in table.segments)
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
