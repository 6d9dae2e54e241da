"""Find a model's versions on disk."""

import contextlib
import functools
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from outsize.serve.formats import is_model_file
from outsize.serve.settings import Execution, ModelSettings
from outsize.storage.commits import numbered_folders

_LARGEST_VERSION = 2**63 - 1  # The protocols carry an int64.
_SAMPLE_BYTES = 256 << 10


@dataclass(frozen=True)
class Candidate:
    """A version folder as it was seen. Once its files or settings change, it is another."""

    number: int
    path: Path
    stamp: int
    execution: Execution

    def is_unchanged(self) -> bool:
        return _stamp(self.path) == self.stamp


def scan(model: ModelSettings) -> Iterator[Candidate]:
    """What the policy may choose from, newest first. A folder is stamped when it is asked for.

    Raises `OSError` if the base path cannot be listed.
    """
    named: Collection[int] = model.policy.numbers or range(_LARGEST_VERSION + 1)
    for number, path in reversed(numbered_folders(model.base_path).items()):
        if number in named:
            yield Candidate(number, path, _stamp(path), model.execution)


def _stamp(version: Path) -> int:
    files = set()
    for folder, _, names in os.walk(version):
        for name in names:
            with contextlib.suppress(OSError):
                found = (path := Path(folder, name)).stat()
                # Most of these begin or end with the checksums of a version's weights.
                is_main = is_model_file(name) or name == "variables.index"
                sample = is_main and _sample(path, found.st_ino, found.st_ctime_ns)
                files.add((folder, name, found.st_mode, found.st_size, found.st_mtime_ns, sample))
    return hash(frozenset(files))


@functools.lru_cache(4096)
def _sample(path: Path, inode: int, changed: int) -> int:
    """A copy may keep sizes and times. The last two arguments also change when no byte does."""
    if not path.is_file():
        return 0
    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - _SAMPLE_BYTES, 0))
        return hash((start, file.read(_SAMPLE_BYTES)))
