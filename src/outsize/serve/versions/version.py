"""One loaded version: its queue, and the processes that run it, restarted when they die."""

import asyncio
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from outsize.serve.batching.scheduler import Scheduler
from outsize.serve.codes import Code, ServingError, quoted
from outsize.serve.config.batching import read_version_batching
from outsize.serve.formats import find_format
from outsize.serve.metrics import ModelMetrics
from outsize.serve.occupancy import Occupancy
from outsize.serve.processes import hosting
from outsize.serve.processes.child import Child
from outsize.serve.processes.launcher import Launcher
from outsize.serve.servable import Arrays, Interface
from outsize.serve.settings import Batching, Settings
from outsize.serve.versions.source import Candidate

log = logging.getLogger(__name__)

# A process that keeps dying is restarted no more often than this.
_RESTART_SECONDS = 0.25


@dataclass(frozen=True)
class Site:
    """What all the versions of a server share."""

    settings: Settings
    launcher: Launcher
    cores_per_model: Callable[[], int]


class Version:
    interface: Interface
    scheduler: Scheduler

    def __init__(self, model: str, candidate: Candidate, site: Site, metrics: ModelMetrics) -> None:
        self.model, self.number = model, candidate.number
        self.users = Occupancy()
        self._candidate = candidate
        self._site = site
        self._limits = site.settings.limits
        self._metrics = metrics
        self._instances = candidate.execution.instances or site.settings.instances
        threads = candidate.execution.threads or site.settings.loading.threads
        threads = threads or max(site.cores_per_model() // self._instances, 1)
        self._loading = dataclasses.replace(site.settings.loading, threads=threads)
        self._children: set[Child] = set()
        self._keepers: list[asyncio.Task[None]] = []

    def __str__(self) -> str:
        return f"model {quoted(self.model)}: version {self.number}"

    async def start(self, on_lost: Callable[[ServingError], None]) -> None:
        """Load and warm. `on_lost` is called if a process dies and cannot be replaced."""
        try:
            batching = await asyncio.to_thread(self._configured_batching)
            # One first, so that a broken version costs one process.
            children = [await self._launch()]
            async with asyncio.TaskGroup() as group:
                others = [group.create_task(self._launch()) for _ in range(self._instances - 1)]
        except BaseException as error:
            await self._stop_children()
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error from None
        if batching is None and self.interface.independent_rows:
            batching = Batching()
        self.scheduler = Scheduler(self.interface, batching, self._limits, self._metrics)
        children += [task.result() for task in others]
        self._keepers = [asyncio.create_task(self._keep(child, on_lost)) for child in children]

    async def stop(self, drain_seconds: float) -> None:
        try:
            await self.users.drain(drain_seconds)
        finally:
            self.scheduler.close(f"{self} was unloaded before it could answer.")
            for keeper in self._keepers:
                keeper.cancel()
            await self._stop_children()

    def _configured_batching(self) -> Batching | None:
        if own := self._candidate.execution.batching:
            return own
        if self._site.settings.batching_by_version:
            return read_version_batching(self._candidate.path)
        return self._site.settings.batching

    async def _launch(self) -> Child:
        folder = self._candidate.path
        module = await asyncio.to_thread(find_format, folder)
        try:
            child = await self._site.launcher.launch(module)
        except OSError as error:
            raise ServingError(Code.RESOURCE_EXHAUSTED, f"no process starts: {error}") from None
        self._children.add(child)
        child.ended.add_done_callback(lambda _: self._children.discard(child))
        seconds = self._limits.load_seconds
        interface = await child.call(seconds, hosting.load, module, folder, self._loading)
        # Or it might have read some old files and some new, or differ from its fellow instances.
        if not await asyncio.to_thread(self._candidate.is_unchanged):
            raise ServingError(Code.ABORTED, f"the files in {folder} have changed.")
        self.interface = interface
        return child

    async def _keep(self, child: Child, on_lost: Callable[[ServingError], None]) -> None:
        while True:
            started = time.monotonic()
            await self._work(child)
            log.error("%s: a process %s; starting another", self, await child.stop())
            self._metrics.restarts += 1
            await asyncio.sleep(max(started + _RESTART_SECONDS - time.monotonic(), 0))
            try:
                child = await self._launch()
            except ServingError as error:
                self.scheduler.close(f"{self} has crashed, and does not load again.")
                on_lost(error)
                return

    async def _work(self, child: Child) -> None:
        child.ended.add_done_callback(lambda _: self.scheduler.wake())
        await self.scheduler.work(functools.partial(self._run, child), lambda: child.alive)

    async def _run(
        self, child: Child, signature: str, inputs: Arrays, outputs: tuple[str, ...]
    ) -> Arrays:
        seconds = self._limits.run_seconds
        try:
            return await child.call(seconds, hosting.predict, signature, inputs, outputs)
        except ServingError as error:
            if child.alive:
                raise
            raise ServingError(error.code, f"{self}: {error}") from None

    async def _stop_children(self) -> None:
        await asyncio.gather(*(child.stop() for child in list(self._children)))
