"""One served model: keep its loaded versions in step with its folder and its settings."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Coroutine
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from outsize.serve.codes import Code, ServingError, explained, one_line, quoted
from outsize.serve.metrics import ModelMetrics
from outsize.serve.settings import ModelSettings, Policy, Url
from outsize.serve.versions.policy import Load, Unload, choose, next_change
from outsize.serve.versions.remote import BucketSource
from outsize.serve.versions.source import Candidate, FolderSource, Source
from outsize.serve.versions.version import Site, Version

log = logging.getLogger(__name__)

_ENDED_VERSIONS_KEPT = 1000


class State(IntEnum):
    LOADING = 20
    AVAILABLE = 30
    UNLOADING = 40
    END = 50


@dataclass(frozen=True)
class VersionStatus:
    version: int
    state: State
    code: Code = Code.OK
    message: str = ""


@dataclass(frozen=True)
class _Failure:
    candidate: Candidate
    status: VersionStatus
    attempts: int
    retry_at: float


class Model:
    def __init__(self, settings: ModelSettings, site: Site) -> None:
        self.settings = settings
        """Replace it at will, then `refresh`."""
        self.metrics = ModelMetrics()
        self.available: dict[int, Version] = {}
        self.is_lost = False
        """Its last version has crashed for good, and no other has loaded yet."""
        self.body_bytes = 0
        """Of the requests that it has yet to answer."""
        self.calls: Counter[str] = Counter()
        """How many those are, on each port."""
        self.is_asleep = site.settings.on_demand
        """It neither loads nor looks for versions until it is woken."""
        self.used = -math.inf
        """When it was last asked for."""
        self.waiters = 0
        """The requests that have had it woken, and are not answered yet."""
        self.fault: ServingError | None = None
        """What is wrong with its config.pbtxt."""
        self._site = site
        self._folder: Source = FolderSource(site.settings.poll_seconds)
        self._bucket: Source = BucketSource(site.cache)
        self._running: set[Version] = set()
        # In order of loading. A number appears twice while its rewritten folder takes over.
        self._loaded: dict[Candidate, Version] = {}
        self._failures: dict[int, _Failure] = {}
        self._history: dict[int, VersionStatus] = {}
        self._found: list[Candidate] = []
        self._complaint = ""
        self._refreshing = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._unloading: set[asyncio.Task[None]] = set()
        self._sleeping: asyncio.Task[None] | None = None

    @property
    def source(self) -> Source:
        return self._bucket if isinstance(self.settings.base_path, Url) else self._folder

    def pids(self) -> set[int]:
        return {pid for version in self._running for pid in version.pids()}

    def statuses(self) -> list[VersionStatus]:
        """Of the versions since the server started, newest first."""
        serving = {number: VersionStatus(number, State.AVAILABLE) for number in self.available}
        return sorted((self._history | serving).values(), key=lambda status: -status.version)

    def failures(self) -> list[VersionStatus]:
        """Of the versions that the last scan found, and that have not loaded as they are."""
        return [each.status for each in self._failures.values() if each.candidate in self._found]

    def can_answer(self, number: int | None) -> bool:
        """With None, whether its highest version can."""
        if self.is_asleep:
            return True
        version = self.available.get(max(self.available, default=-1) if number is None else number)
        return version is not None and not version.scheduler.is_closed

    def serves_another_path(self) -> bool:
        """It does if its base path has changed to one from which nothing has loaded."""
        return not all(loaded.is_from(self.settings.base_path) for loaded in self._loaded)

    def watch(self) -> None:
        """Poll the folder, and retry failed loads, until `close`."""
        if not self.is_asleep:
            self._begin(self._watch())

    def refresh(self) -> asyncio.Task[list[VersionStatus]]:
        """Load and unload until the folder is matched. The result is the loads that failed."""
        return self._begin(asyncio.sleep(0, []) if self.is_asleep else self._refresh())

    async def weigh(self, process_bytes: int) -> int:
        """A guess at the memory that it will take."""
        instances = self._site.settings.instances
        return sum(
            (each.nbytes + process_bytes) * (each.execution.instances or instances)
            for each in await self._wanted({}) or ()
        )

    async def wake(self) -> None:
        await asyncio.wait([self._begin(self._refresh())])
        self.is_asleep, self.used = False, time.monotonic()
        self.watch()

    def sleep(self) -> asyncio.Task[None]:
        """From now on requests wait for `wake`, which must follow the end of this task."""
        self.is_asleep, self.available = True, {}
        task = asyncio.create_task(self._stop())
        self._sleeping = task
        return task

    async def close(self) -> None:
        """Unload each version after its last request."""
        if self._sleeping:
            await self._sleeping
        await self._stop()

    async def _stop(self) -> None:
        while self._tasks:  # A version that is lost meanwhile begins another.
            tasks, self._tasks = self._tasks, set()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for candidate in list(self._loaded):
            self._unload(candidate)
        await asyncio.gather(*self._unloading)

    def _begin(self, work: Coroutine[None, None, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _watch(self) -> None:
        now = -math.inf
        while True:
            if polls := self.source.poll_seconds:
                await self.source.wait()
            else:
                await asyncio.sleep(min(self._site.settings.retry_seconds, 1) or 0.1)
            # A failure whose folder has gone stays due, so each counts only as it falls due.
            before, now = now, time.monotonic()
            if polls or any(before <= f.retry_at <= now for f in self._failures.values()):
                await self._refresh()

    async def _refresh(self) -> list[VersionStatus]:
        known = list(self._failures.values())  # Before the wait: a poll may do our loads for us.
        async with self._refreshing:
            # Each folder gets one try. One that is still being copied waits for the next poll.
            tried: dict[int, Candidate] = {}
            while (wanted := await self._wanted(tried)) is not None:
                match next_change(wanted, self._loaded):
                    case Load(candidate):
                        tried[candidate.number] = candidate
                        await self._load(candidate)
                        # At once, or a publisher that keeps ahead would have them pile up.
                        while isinstance(step := next_change(wanted, self._loaded), Unload):
                            self._unload(step.candidate)
                    case Unload(candidate):
                        self._unload(candidate)
                    case None:
                        break
            return [found.status for found in self._failures.values() if found not in known]

    async def _wanted(self, tried: dict[int, Candidate]) -> list[Candidate] | None:
        settings, now = self.settings, time.monotonic()
        loaded = list(self._loaded)
        failed = {f.candidate for f in self._failures.values() if f.retry_at > now}
        failed |= set(tried.values()).difference(loaded)
        try:
            policy, found = await self.source.scan(settings, {each.number for each in failed})
        except OSError as error:
            self._complain(f"cannot list {quoted(settings.base_path, 500)}: {error.strerror}")
            return None
        except ServingError as error:
            self.fault = error
            self._complain(one_line(error.message))
            return None
        self.fault, self._found = None, found
        wanted = choose(policy, [tried.get(each.number, each) for each in found], loaded, failed)
        self._complain(_shortfall(settings, policy, wanted))
        return wanted

    async def _load(self, candidate: Candidate) -> None:
        version = Version(self.settings.name, candidate, self._site, self.metrics)
        self._running.add(version)
        self._record(VersionStatus(candidate.number, State.LOADING))
        try:
            await version.start(
                lambda error: self._lose(candidate, error), [*self._loaded.values()]
            )
            await self._prove(version)
        except Exception as error:
            self._forget(version)
            self._fail(candidate, explained(error))
        except asyncio.CancelledError:
            self._forget(version)
            self._record(VersionStatus(candidate.number, State.END))
            raise
        else:
            self._failures.pop(candidate.number, None)
            self.is_lost, self._folder.is_lively = False, version.interface.is_published
            self._loaded[candidate] = self.available[candidate.number] = version
            numbers = ",".join(str(gpu.number) for gpu in version.gpus)
            log.info("%s is available on %s", version, f"GPU {numbers}" if numbers else "the CPU")

    async def _prove(self, version: Version) -> None:
        """Against the version whose requests it would get."""
        if not self.available:
            return
        rival = self.available.get(version.number) or self.available[max(self.available)]
        # Beside a newer one it gets none, and a rollback is the operator's own decision.
        if rival.number <= version.number:
            try:
                await version.prove(rival)
            except BaseException:
                await version.stop(0)
                raise

    def _fail(self, candidate: Candidate, error: ServingError) -> None:
        number, settings = candidate.number, self._site.settings
        before = self._failures.get(number)
        attempts = before.attempts + 1 if before and before.candidate == candidate else 1
        # A bucket that cannot be read now says nothing about the version.
        is_retried = attempts <= settings.load_retries or error.code is Code.UNAVAILABLE
        delay = settings.retry_seconds if is_retried else math.inf
        status = VersionStatus(number, State.END, error.code, one_line(error.message))
        self._failures[number] = _Failure(candidate, status, attempts, time.monotonic() + delay)
        self._record(status)
        name = quoted(self.settings.name)
        log.error("model %s: version %d failed to load: %s", name, number, status.message)

    def _lose(self, candidate: Candidate, error: ServingError) -> None:
        if candidate in self._loaded:
            self._fail(candidate, error)
            self._unload(candidate)
            self.is_lost = not self.available
            self.refresh()

    def _unload(self, candidate: Candidate) -> None:
        """It gets no more requests from now on, and ends after those that it has."""
        version = self._loaded.pop(candidate)
        self.available = {loaded.number: loaded for loaded in self._loaded.values()}
        # If it has also failed to load, that is what its status should go on saying.
        if candidate.number not in self._failures:
            self._record(VersionStatus(candidate.number, State.UNLOADING))
        task = asyncio.create_task(self._finish(version))
        self._unloading.add(task)
        task.add_done_callback(self._unloading.discard)

    async def _finish(self, version: Version) -> None:
        settings = self._site.settings
        await version.stop(max(settings.request_seconds, settings.limits.run_seconds))
        self._forget(version)
        with contextlib.suppress(KeyError):
            if self._history[version.number].state is State.UNLOADING:
                self._record(VersionStatus(version.number, State.END))
        if version.number not in self.available:
            log.info("%s is unloaded", version)

    def _forget(self, version: Version) -> None:
        self._running.discard(version)
        self.metrics.forget_versions({each.number for each in self._running})

    def _record(self, status: VersionStatus) -> None:
        self._history.pop(status.version, None)
        self._history[status.version] = status
        if len(self._history) > _ENDED_VERSIONS_KEPT + len(self._loaded):
            del self._history[next(iter(self._history))]

    def _complain(self, complaint: str) -> None:
        """Say it once, not at every poll."""
        if complaint and complaint != self._complaint:
            log.warning("model %s: %s", quoted(self.settings.name), complaint)
        self._complaint = complaint


def _shortfall(settings: ModelSettings, policy: Policy, wanted: list[Candidate]) -> str:
    path = quoted(settings.base_path, 500)
    if missing := policy.numbers - {candidate.number for candidate in wanted}:
        return f"{path} has no version {min(missing)} that loads"
    return "" if wanted else f"{path} has no version that loads, in a numbered folder such as 1"
