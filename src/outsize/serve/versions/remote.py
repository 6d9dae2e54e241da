"""A base path in a bucket, and the bounded folder into which its versions are downloaded."""

import asyncio
import contextlib
import errno
import itertools
import shutil
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from outsize.serve.buckets import Buckets, Object
from outsize.serve.codes import Code, ServingError
from outsize.serve.settings import Downloads, ModelSettings, Url
from outsize.serve.triton import CONFIG_FILE, MAX_CONFIG_BYTES
from outsize.serve.versions.source import Candidate, Scan, Source, shortlist
from outsize.storage.commits import draft_folder, folder_number
from outsize.storage.scratch import scratch_folder
from outsize.units import format_size

_FILES_AT_ONCE = 8
_SHARE_OF_DISK = 0.8


class Cache:
    """It holds only the versions that are loading or loaded, and goes when the server does."""

    def __init__(self, settings: Downloads) -> None:
        self.settings = settings
        self.buckets = Buckets()
        self._stack = contextlib.ExitStack()
        self._folder: Path | None = None
        self._limit, self._used = settings.max_bytes, 0

    @property
    def folder(self) -> Path:
        """Hidden, and for this server alone. Those of servers that were killed are removed."""
        if self._folder is None:
            parent = (self.settings.folder or scratch_folder()).absolute()
            self._folder = self._stack.enter_context(draft_folder(parent))
            self._folder.chmod(0o700)
            self._limit = self._limit or int(shutil.disk_usage(parent).free * _SHARE_OF_DISK)
        return self._folder

    def take(self, nbytes: int) -> None:
        if self._used + nbytes > self._limit:
            raise ServingError(
                Code.RESOURCE_EXHAUSTED,
                f"it has {format_size(nbytes)}, and other downloads hold {format_size(self._used)} "
                f"of the {format_size(self._limit)} that --max_model_cache_bytes allows.",
            )
        self._used += nbytes

    def give_back(self, nbytes: int) -> None:
        self._used -= nbytes

    def close(self) -> None:
        self._stack.close()


@dataclass(frozen=True, kw_only=True)
class _Download(Candidate):
    url: Url
    objects: tuple[Object, ...] = field(compare=False)
    fault: str = field(compare=False)
    source: "BucketSource" = field(compare=False)

    async def fetch(self) -> None:
        if self.fault:
            raise ServingError(Code.DATA_LOSS, f"{self.url} cannot be downloaded: {self.fault}.")
        await self.source.download(self)

    async def release(self) -> None:
        await self.source.discard(self)

    def is_unchanged(self) -> bool:
        return self.path.is_dir()

    def is_from(self, base_path: object) -> bool:
        return self.url.parent == base_path


class BucketSource(Source):
    _numbers = itertools.count()

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache.settings.poll_seconds)
        self._cache, self._buckets = cache, cache.buckets
        self._name = str(next(self._numbers))
        self._config_read: tuple[Object, bytes] | None = None
        # A copy may be loaded again while it is still unloading, or with other settings.
        self._users: dict[Path, int] = {}
        self._changing = asyncio.Lock()

    async def scan(self, model: ModelSettings, doubted: Collection[int]) -> Scan:
        base = model.base_path
        assert isinstance(base, Url)
        folders, objects = await self._buckets.list_folder(base)
        names = {n: name for name in sorted(folders) if (n := folder_number(name)) is not None}
        if not names:  # A bucket does not tell an emptied folder from a missing one.
            raise OSError(errno.ENOENT, "it has no numbered folder, such as 1")
        model = self._configured(model, await self._read_config(base, objects))
        numbers = shortlist(model.policy, names, doubted)
        return Scan(model.policy, [await self._look(model, n, base / names[n]) for n in numbers])

    async def download(self, version: _Download) -> None:
        async with self._changing:
            if version.path not in self._users:
                self._cache.take(version.nbytes)
                try:
                    await self._download(version)
                except BaseException as error:
                    await self._remove(version)
                    cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                    if not isinstance(cause, OSError):
                        raise
                    message = f"{version.url} could not be downloaded: {cause.strerror}."
                    raise ServingError(Code.UNAVAILABLE, message) from None
            self._users[version.path] = self._users.get(version.path, 0) + 1

    async def discard(self, version: _Download) -> None:
        async with self._changing:
            self._users[version.path] -= 1
            if not self._users[version.path]:
                del self._users[version.path]
                await self._remove(version)

    async def _read_config(self, base: Url, objects: list[Object]) -> bytes | None:
        if (listed := next((each for each in objects if each.name == CONFIG_FILE), None)) is None:
            return None
        if listed.size > MAX_CONFIG_BYTES:
            raise OSError(errno.EFBIG, f"its {CONFIG_FILE} is over {MAX_CONFIG_BYTES:,} bytes")
        if self._config_read is None or self._config_read[0] != listed:
            chunks = [chunk async for chunk in self._buckets.read(base, listed)]
            self._config_read = listed, b"".join(chunks)
        return self._config_read[1]

    async def _look(self, model: ModelSettings, number: int, url: Url) -> _Download:
        objects, fault = tuple[Object, ...](), ""
        try:
            objects = await self._buckets.list_tree(url)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            fault = str(error.strerror)
        stamp = xxhash.xxh3_64_intdigest(ascii((url, objects)).encode())
        path = self._cache.folder / f"{self._name}-{stamp:x}" / str(number)
        nbytes = sum(each.size for each in objects)
        more = {"url": url, "objects": objects, "fault": fault, "source": self}
        return _Download(number, path, stamp, model.execution, nbytes, **more)  # type: ignore[arg-type]

    async def _download(self, version: _Download) -> None:
        async def work() -> None:
            for each in waiting:
                await self._save(version, each)

        waiting = iter(version.objects)
        version.path.mkdir(parents=True)
        async with asyncio.TaskGroup() as group:
            for _ in range(_FILES_AT_ONCE):
                group.create_task(work())
        # No upload is atomic, and a part of a version may load. So it must have been left alone.
        quiet = self._cache.settings.quiet_seconds
        age = time.time() - max((each.modified for each in version.objects), default=0)
        await asyncio.sleep(min(max(quiet - age, 0), quiet))
        if await self._buckets.list_tree(version.url) != version.objects:
            raise ServingError(Code.ABORTED, f"{version.url} is still being uploaded.")

    async def _save(self, version: _Download, listed: Object) -> None:
        path = version.path / listed.name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            async for chunk in self._buckets.read(version.url, listed):
                await asyncio.to_thread(file.write, chunk)

    async def _remove(self, version: _Download) -> None:
        try:
            await asyncio.to_thread(shutil.rmtree, version.path.parent, ignore_errors=True)
        finally:
            self._cache.give_back(version.nbytes)
