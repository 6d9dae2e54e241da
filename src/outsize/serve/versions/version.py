"""One loaded version: its GPUs, its queue, and the processes that run it."""

import asyncio
import contextlib
import functools
import itertools
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace

from outsize.serve.batching.scheduler import Scheduler
from outsize.serve.codes import Code, KilledError, ServingError, explained, one_line, quoted
from outsize.serve.config import read_version_batching
from outsize.serve.formats import PYTORCH, find_format
from outsize.serve.formats.faults import ProcessUnfitError
from outsize.serve.in_flight import Occupancy
from outsize.serve.metrics import ModelMetrics
from outsize.serve.processes import hosting
from outsize.serve.processes.children import Child, Launcher
from outsize.serve.servable import DEFAULT_SIGNATURE, Arrays, Interface
from outsize.serve.settings import NO_GPU, Batching, Execution, Gpu, Loading, Settings
from outsize.serve.versions.policy import plan_instances
from outsize.serve.versions.remote import Cache
from outsize.serve.versions.shapes import Shapes
from outsize.serve.versions.source import Candidate
from outsize.storage.commits import hold

# Find the GPUs that a setting names. A child looks, since this process must not start CUDA.


class Gpus:
    def __init__(self, launcher: Launcher, seconds: float) -> None:
        self._launcher = launcher
        self._seconds = seconds
        self._found: dict[str, tuple[Gpu, ...]] = {NO_GPU: ()}

    async def find(self, names: str) -> tuple[Gpu, ...]:
        """Raises `ServingError` if one of them does not exist."""
        if names not in self._found:
            child = await self._launcher.launch(PYTORCH.module)
            try:
                self._found[names] = await child.call(self._seconds, hosting.survey, names)
            except ServingError as error:
                if child.alive:
                    raise
                raise ServingError(Code.INTERNAL, f"the search for GPUs failed: {error}") from None
            finally:
                await child.stop()
        return self._found[names]


# Keep hundreds of models from loading all at once.

_TURN_SECONDS = 10


class Turns:
    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        """A turn lapses, so that slow loads hold up the others only so long."""
        await self._free.acquire()
        release = functools.cache(self._free.release)  # Once.
        timer = asyncio.get_running_loop().call_later(_TURN_SECONDS, release)
        try:
            yield
        finally:
            timer.cancel()
            release()


# One loaded version: its queue, and the processes that run it, restarted when they die.

log = logging.getLogger(__name__)

# A process that keeps dying is restarted no more often than this.
_RESTART_SECONDS = 0.25
# One that does not load again is tried ever less often, up to this.
_LONGEST_PAUSE_SECONDS = 30
_KILLED_LOADS = 3
_KEYS = itertools.count(1)
_TFLITE_FILE = "model.tflite"


@dataclass(frozen=True)
class Site:
    """What all the versions of a server share."""

    settings: Settings
    launcher: Launcher
    gpus: Gpus
    cores_per_model: Callable[[], int]
    turns: Turns
    cache: Cache


class Version:
    interface: Interface
    scheduler: Scheduler
    gpus: tuple[Gpu, ...]

    def __init__(self, model: str, candidate: Candidate, site: Site, metrics: ModelMetrics) -> None:
        self.model, self.number = model, candidate.number
        self.users = Occupancy()
        self.metrics = metrics.versions[self.number]
        self._candidate = candidate
        self._shapes = Shapes(candidate.execution) or None
        self._site = site
        self._limits = site.settings.limits
        self._model_metrics = metrics
        self._children: dict[Child, int] = {}  # with the key under which each holds it
        self._working: dict[Child, Loading] = {}
        self._instances = 0
        self._held = contextlib.ExitStack()
        self._keepers: list[asyncio.Task[None]] = []

    def __str__(self) -> str:
        return f"model {quoted(self.model)}: version {self.number}"

    def pids(self) -> set[int]:
        return {child.pid for child in self._children if child.pid}

    async def start(
        self, on_lost: Callable[[ServingError], None], others: Sequence["Version"] = ()
    ) -> None:
        """Load and warm, or else join the processes of one of the `others` that was published.

        `on_lost` is called if it has no process, and its files give none.
        """
        await self._candidate.fetch()
        try:
            self._held = await asyncio.to_thread(hold, self._candidate.path)  # against pruning
            batching = await asyncio.to_thread(self._configured_batching)
            own, settings = self._candidate.execution, self._site.settings
            self.gpus = await self._site.gpus.find(own.gpus or settings.gpus)
            host = next((other for other in reversed(others) if other._can_host(own)), None)
            if not (host and await self._join(host)):
                cores, host = self._site.cores_per_model(), None
                await self._launch_all(plan_instances(settings, own, self.gpus, cores))
        except BaseException as error:
            await self._end()
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error from None
        if self.interface.runs_alone:
            batching = None
        elif batching is None and self.interface.independent_rows:
            batching = Batching()
        self.scheduler = Scheduler(self.interface, batching, self._limits, self.metrics, str(self))
        if host:
            self.scheduler.trust(host.scheduler)
        self._instances = len(self._working)
        self._keepers = [
            asyncio.create_task(self._keep(child, loading, on_lost))
            for child, loading in self._working.items()
        ]

    def _can_host(self, execution: Execution) -> bool:
        is_whole = len(self._working) == self._instances
        return self.interface.is_published and is_whole and execution == self._candidate.execution

    async def _join(self, host: "Version") -> bool:
        """Have each of its processes take this version over. False if one cannot."""
        key, folder, seconds = next(_KEYS), self._candidate.path, self._limits.load_seconds
        for child, loading in list(host._working.items()):
            like, is_taken = host._children.get(child, -1), False
            child.hosted.add(key)
            self._add(child, key)
            try:
                taking = child.call(seconds, hosting.take_over, like, key, folder)
                is_taken = await asyncio.shield(taking)
            except ServingError:
                if child.alive:
                    raise
            if not is_taken:
                await self._leave()
                return False
            self._working[child] = loading
        self.interface = host.interface
        return True

    async def _launch_all(self, instances: Sequence[Loading]) -> None:
        async def launch(loading: Loading) -> None:
            self._working[await self._launch(loading)] = loading

        async with (
            self._site.turns.take()
        ):  # One first, so that a broken version costs one process.
            await launch(instances[0])
        async with asyncio.TaskGroup() as group:
            for loading in instances[1:]:
                group.create_task(launch(loading))

    def _add(self, child: Child, key: int) -> None:
        self._children[child] = key
        child.ended.add_done_callback(self._on_end)

    def _on_end(self, ended: object) -> None:
        self._children = {c: key for c, key in self._children.items() if c.ended is not ended}
        if self._keepers:
            self.scheduler.wake()

    async def _leave(self) -> None:
        """A process ends with the last version that it holds."""

        async def leave(child: Child, key: int) -> None:
            child.hosted.discard(key)
            if not child.hosted:
                await child.stop()
                return
            child.ended.remove_done_callback(self._on_end)
            with contextlib.suppress(ServingError):
                await asyncio.shield(child.call(self._limits.run_seconds, hosting.let_go, key))

        children, self._children, self._working = self._children, {}, {}
        await asyncio.gather(*itertools.starmap(leave, children.items()))

    async def stop(self, drain_seconds: float) -> None:
        try:
            await self.users.drain(drain_seconds)
        finally:
            self.scheduler.close(f"{self} was unloaded before it could answer.")
            for keeper in self._keepers:
                keeper.cancel()
            await self._end()

    async def prove(self, rival: "Version") -> None:
        """Raise unless it can answer in place of `rival`, so far as that can be found out.

        A model may rightly refuse made-up inputs, so failures count only where `rival` succeeds.
        """
        for name in rival.interface.signatures.keys() & self.interface.unservable.keys():
            self.interface.signature(name)
        signature = self.interface.signatures.get(DEFAULT_SIGNATURE)
        if self.interface.is_proven or not (signature and signature.inputs):
            return
        real = [inputs for inputs in rival.scheduler.answered if signature.takes(inputs)]
        made_up = signature.stand_ins(self._limits.body_bytes)
        if (error := await self._try([*real, *made_up])) and (
            real or not await rival._try(made_up)
        ):
            raise ServingError(
                Code.FAILED_PRECONDITION,
                f"it fails on requests that version {rival.number} answers. If that is meant, give "
                f"it a warm-up file with a request of its own. The failure: {error}",
            )

    async def _try(self, requests: Sequence[Arrays]) -> ServingError | None:
        """The first failure, unless one of them is answered."""
        errors = []
        for inputs in requests:
            try:
                await self.scheduler.predict(DEFAULT_SIGNATURE, inputs, alone=True)
            except Exception as error:
                errors.append(explained(error))
            else:
                return None
        return errors[0] if errors else ServingError(Code.UNKNOWN, "there is nothing to try.")

    def _configured_batching(self) -> Batching | None:
        if own := self._candidate.execution.batching:
            return own
        if self._site.settings.batching_by_version:
            return read_version_batching(self._candidate.path)
        return self._site.settings.batching

    async def _launch(self, loading: Loading) -> Child:
        """That a process is killed while it loads says little about the version."""
        for _ in range(_KILLED_LOADS - 1):
            with contextlib.suppress(KilledError):
                return await self._launch_once(loading)
            await asyncio.sleep(_RESTART_SECONDS)
        return await self._launch_once(loading)

    async def _launch_once(self, loading: Loading) -> Child:
        folder = self._candidate.path
        is_lite = self._site.settings.prefer_tflite and not loading.contents.file
        if is_lite and await asyncio.to_thread((folder / _TFLITE_FILE).exists):
            loading = replace(loading, contents=replace(loading.contents, file=_TFLITE_FILE))
        found = await asyncio.to_thread(find_format, folder, loading.contents.file)
        child = await self._site.launcher.launch(found.template)
        self._add(child, 0)
        seconds = self._limits.load_seconds
        try:
            interface = await child.call(seconds, hosting.load, found.module, folder, loading)
            # Or it might have read old files and new, or differ from its fellow instances.
            if not await asyncio.to_thread(self._candidate.is_unchanged):
                raise ServingError(Code.ABORTED, f"the files in {folder} have changed.")
        except BaseException:
            child.kill()
            raise
        self.interface = self._shapes.show(interface) if self._shapes else interface
        return child

    async def _keep(
        self, child: Child, loading: Loading, on_lost: Callable[[ServingError], None]
    ) -> None:
        while True:
            started = time.monotonic()
            await self._work(child)
            self._working.pop(child, None)
            log.error("%s: a process %s; starting another", self, await child.stop())
            self._model_metrics.restarts += 1
            await asyncio.sleep(max(started + _RESTART_SECONDS - time.monotonic(), 0))
            try:
                child = await self._replace(loading)
            except ServingError as error:
                on_lost(error)
                return
            self._working[child] = loading
            self.scheduler.reopen()

    async def _replace(self, loading: Loading) -> Child:
        """Try until a process loads. Raises only if none is left and the files are at fault."""
        pause = _RESTART_SECONDS
        while True:
            try:
                return await self._launch(loading)
            except Exception as raised:
                error = explained(raised)
            log.error("%s: a process did not load: %s", self, one_line(error.message))
            if not self._working:
                self.scheduler.close(f"{self} has crashed, and has not loaded again. Try later.")
                is_spoilt = await asyncio.to_thread(self._is_spoilt, error)
                if is_spoilt and not self._working:
                    raise error
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _is_spoilt(self, error: ServingError) -> bool:
        """A base path that is out of reach may come back with the same files."""
        if not os.access(self._candidate.path.parent, os.R_OK):
            return False
        return error.code is Code.DATA_LOSS or not self._candidate.is_unchanged()

    async def _work(self, child: Child) -> None:
        run = self._run_reshaped if self._shapes else self._run
        await self.scheduler.work(functools.partial(run, child), lambda: child.alive)

    async def _run_reshaped(
        self, child: Child, signature: str, inputs: Arrays, outputs: tuple[str, ...]
    ) -> Arrays:
        if not self._shapes or signature != DEFAULT_SIGNATURE:
            return await self._run(child, signature, inputs, outputs)
        inputs = self._shapes.inward(inputs)
        return self._shapes.outward(await self._run(child, signature, inputs, outputs))

    async def _run(
        self, child: Child, signature: str, inputs: Arrays, outputs: tuple[str, ...]
    ) -> Arrays:
        seconds = self._limits.run_seconds
        try:
            key = self._children.get(child, 0)
            call = child.call(seconds, hosting.predict, signature, inputs, outputs, key)
            # If this version is stopped meanwhile, that must not end the others' process.
            return await (asyncio.shield(call) if len(child.hosted) > 1 else call)
        except ServingError as error:
            if isinstance(error, ProcessUnfitError):
                log.error("%s: %s", self, one_line(error.message))
                child.kill()
            if child.alive:
                raise
            kind = KilledError if isinstance(error, KilledError) else ServingError
            raise kind(error.code, f"{self}: {error}") from None

    async def _end(self) -> None:
        try:
            await self._leave()
        finally:
            self._held.close()
            await self._candidate.release()
