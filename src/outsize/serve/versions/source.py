"""Where a model's versions come from: the interface, and a folder on this machine."""

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from outsize.serve.codes import invalid, quoted
from outsize.serve.formats import is_model_file
from outsize.serve.settings import Execution, ModelSettings, Policy
from outsize.serve.triton import CONFIG_FILE, MAX_CONFIG_BYTES, TritonConfig, to_triton_config
from outsize.storage.commits import numbered_folders

log = logging.getLogger(__name__)

_LARGEST_VERSION = 2**63 - 1  # The protocols carry an int64.
_SAMPLE_BYTES = 256 << 10


@dataclass(frozen=True)
class Candidate:
    """A version folder as it was seen. Once its files or settings change, it is another."""

    number: int
    path: Path
    """On this machine. It may exist only from `fetch` until `release`."""
    stamp: int
    execution: Execution
    nbytes: int = field(default=0, compare=False)

    async def fetch(self) -> None:
        """If it raises, there is nothing to release."""

    async def release(self) -> None:
        """Once no process has its files open."""

    def is_unchanged(self) -> bool:
        return _stamp(self.path)[0] == self.stamp

    def is_from(self, base_path: object) -> bool:
        return self.path.parent == base_path


class Scan(NamedTuple):
    policy: Policy
    """The one in force, which may be that of a config.pbtxt."""
    candidates: list[Candidate]
    """Newest first."""


class Source:
    """One model's base path, wherever it lies. A subclass says how to `scan` it."""

    def __init__(self, poll_seconds: float) -> None:
        self.poll_seconds = poll_seconds
        """With 0, nobody calls `wait`."""
        self.is_lively = False
        """Whether a `Publisher` writes there. It is then scanned ten times as often."""
        self.config: TritonConfig | None = None
        """As of the last scan."""
        self._config_bytes: bytes | None = None

    async def wait(self) -> None:
        """Return when a scan may find something new."""
        await asyncio.sleep(self.poll_seconds / (10 if self.is_lively else 1))

    async def scan(self, model: ModelSettings, doubted: Collection[int]) -> Scan:
        """As many versions as the policy wants, not counting those whose number is `doubted`.

        Raises `OSError` if the base path cannot be listed, and `ServingError` for its config.pbtxt.
        """
        raise NotImplementedError

    def _configured(self, model: ModelSettings, data: bytes | None) -> ModelSettings:
        """`data` is the config.pbtxt. One that has become empty is being written."""
        if data != self._config_bytes and (data != b"" or self.config is None):
            path = f"{model.base_path}/{CONFIG_FILE}"
            self.config = None if data is None else to_triton_config(data, path)
            self._config_bytes = data
            if data == b"":
                log.warning("%s is empty, so the defaults hold", quoted(path, 500))
            if self.config and self.config.ignored:
                names = ", ".join(self.config.ignored)
                log.warning("%s: ignored, as no answer needs them: %s", quoted(path, 500), names)
        return self.config.beneath(model) if self.config else model


def shortlist(policy: Policy, numbers: Iterable[int], doubted: Collection[int]) -> Iterator[int]:
    """The versions that are worth a closer look, newest first."""
    named: Collection[int] = policy.numbers or range(_LARGEST_VERSION + 1)
    count = 0
    for number in sorted(numbers, reverse=True):
        if number in named and count != policy.count:
            yield number
            count += number not in doubted


class FolderSource(Source):
    async def scan(self, model: ModelSettings, doubted: Collection[int]) -> Scan:
        return await asyncio.to_thread(self._scan, model, doubted)

    def _scan(self, model: ModelSettings, doubted: Collection[int]) -> Scan:
        assert isinstance(model.base_path, Path)
        folders = numbered_folders(model.base_path)
        model = self._configured(model, _read_config(model.base_path / CONFIG_FILE))
        candidates = []
        for number in shortlist(model.policy, folders, doubted):
            stamp, nbytes = _stamp(folders[number])
            candidates.append(Candidate(number, folders[number], stamp, model.execution, nbytes))
        return Scan(model.policy, candidates)


def _read_config(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            return file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            return None
        raise invalid(f"{path} cannot be opened: {error.strerror}.") from None


def _stamp(version: Path) -> tuple[int, int]:
    """And the size of its files."""
    files, nbytes = set(), 0
    for folder, _, names in os.walk(version):
        for name in names:
            with contextlib.suppress(OSError):
                found = (path := Path(folder, name)).stat()
                # Most of these begin or end with the checksums of a version's weights.
                is_main = is_model_file(name) or name == "variables.index"
                sample = is_main and _sample(path, found.st_ino, found.st_ctime_ns)
                files.add((folder, name, found.st_mode, found.st_size, found.st_mtime_ns, sample))
                nbytes += found.st_size
    return hash(frozenset(files)), nbytes


@functools.lru_cache(4096)
def _sample(path: Path, inode: int, changed: int) -> int:
    """A copy may keep sizes and times. The last two arguments also change when no byte does."""
    if not path.is_file():
        return 0
    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - _SAMPLE_BYTES, 0))
        return hash((start, file.read(_SAMPLE_BYTES)))
