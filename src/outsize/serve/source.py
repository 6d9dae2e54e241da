"""Find a model's versions on disk."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from outsize.storage.commits import numbered_folders


@dataclass(frozen=True)
class Candidate:
    """A version folder as it was seen. Once its files change, it is another candidate."""

    number: int
    path: Path
    stamp: int


def scan(base_path: Path) -> Iterator[Candidate]:
    """Newest first. A folder's files are looked at only when it is asked for.

    Raises `OSError` if `base_path` cannot be listed.
    """
    for number, path in reversed(numbered_folders(base_path).items()):
        yield Candidate(number, path, _stamp(path))


def _stamp(version: Path) -> int:
    files = set()
    for folder, _, names in os.walk(version):
        for name in names:
            with contextlib.suppress(OSError):
                found = Path(folder, name).stat()
                files.add((folder, name, found.st_mode, found.st_size, found.st_mtime_ns))
    return hash(frozenset(files))
