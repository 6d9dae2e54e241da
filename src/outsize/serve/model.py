"""One served model: keep its loaded versions in step with its folder."""

import asyncio
import logging
from dataclasses import dataclass
from enum import IntEnum

from outsize.serve.codes import Code, ServingError
from outsize.serve.policy import Load, Unload, latest, next_change
from outsize.serve.settings import ModelSettings, Settings
from outsize.serve.source import Candidate, scan
from outsize.serve.worker import Loader, Worker

log = logging.getLogger(__name__)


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


class Model:
    def __init__(self, model: ModelSettings, settings: Settings, loader: Loader) -> None:
        self.name = model.name
        self._base_path = model.base_path
        self._settings = settings
        self._loader = loader
        # In order of loading. A number appears twice while its rewritten folder takes over.
        self._loaded: dict[Candidate, Worker] = {}
        self._failed: dict[int, Candidate] = {}
        self._history: dict[int, VersionStatus] = {}
        self._complaint = ""

    def available(self) -> dict[int, Worker]:
        return {worker.version: worker for worker in self._loaded.values()}

    def statuses(self) -> list[VersionStatus]:
        """Of every version since the server started, newest first."""
        serving = {number: VersionStatus(number, State.AVAILABLE) for number in self.available()}
        return sorted((self._history | serving).values(), key=lambda status: -status.version)

    async def refresh(self) -> None:
        """Load and unload until the folder is matched. Call it from one task at a time."""
        tried: set[int] = set()
        while True:
            try:
                wanted = await asyncio.to_thread(
                    latest, scan(self._base_path), list(self._loaded), set(self._failed.values())
                )
            except OSError as error:
                self._complain(f"cannot list {self._base_path}: {error.strerror}")
                return
            match next_change(wanted, self._loaded):
                case Load(candidate) if candidate.number not in tried:
                    tried.add(candidate.number)
                    await self._load(candidate)
                case Unload(candidate):
                    await self._unload(candidate)
                case Load():
                    return  # It is still being copied. The next poll will try again.
                case None:
                    empty = f"{self._base_path} has no numbered version folder that loads"
                    self._complain("" if wanted else empty)
                    return

    async def close(self) -> None:
        for candidate in list(self._loaded):
            await self._unload(candidate)

    async def _load(self, candidate: Candidate) -> None:
        number, worker = candidate.number, Worker(candidate.number)
        self._history[number] = VersionStatus(number, State.LOADING)
        try:
            async with asyncio.timeout(self._settings.load_seconds):
                await worker.start(self._loader, candidate.path)
        except Exception as error:
            code, message = self._describe(error)
            self._failed[number] = candidate
            self._history[number] = VersionStatus(number, State.END, code, message)
            log.error('model "%s": version %d failed to load: %s', self.name, number, message)
            await worker.stop(0)
        else:
            self._loaded[candidate] = worker
            log.info('model "%s": version %d is available', self.name, number)

    async def _unload(self, candidate: Candidate) -> None:
        number, worker = candidate.number, self._loaded.pop(candidate)
        # If its rewritten folder has failed to load, that is what the status should go on saying.
        ended = self._history[number]
        self._history[number] = VersionStatus(number, State.UNLOADING)
        await worker.stop(self._settings.request_seconds)
        self._history[number] = VersionStatus(number, State.END, ended.code, ended.message)
        if number not in self.available():
            log.info('model "%s": version %d is unloaded', self.name, number)

    def _describe(self, error: Exception) -> tuple[Code, str]:
        if isinstance(error, ServingError):
            return error.code, error.message
        if isinstance(error, TimeoutError):
            return Code.DEADLINE_EXCEEDED, f"it took over {self._settings.load_seconds:g} s."
        return Code.UNKNOWN, f"{type(error).__name__}: {error}"

    def _complain(self, complaint: str) -> None:
        """Say it once, not at every poll."""
        if complaint and complaint != self._complaint:
            log.warning('model "%s": %s', self.name, complaint)
        self._complaint = complaint
