"""Which models are loaded, when they load on demand: the least recently used make room."""

import asyncio
import contextlib
import logging
import math
import re
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from outsize.serve.codes import Code, ServingError, quoted
from outsize.serve.settings import Settings
from outsize.serve.versions.model import Model
from outsize.units import format_size

log = logging.getLogger(__name__)

# What a process is taken to need beside its model's files, until it has been measured.
_PROCESS_BYTES = 32 << 20
_MEASURE_SECONDS = 1
_LOOK_SECONDS = 0.01


class Resident(NamedTuple):
    nbytes: int
    used: float
    is_held: bool
    """It is loading, or a request that has waited for it has not been answered."""


def evictions(residents: Sequence[Resident], room: int) -> list[int] | None:
    """The places of those that must go for the rest to fit. None if held ones are in the way."""
    excess, leaving = sum(each.nbytes for each in residents) - room, []
    for place in sorted(range(len(residents)), key=lambda place: residents[place].used):
        if excess > 0 and residents[place].nbytes and not residents[place].is_held:
            excess -= residents[place].nbytes
            leaving.append(place)
    return leaving if excess <= 0 else None


@dataclass
class _Lodging:
    nbytes: int = 0
    """As last measured, also while the model is asleep."""
    is_counted: bool = False
    measured: float = -math.inf
    pids: Collection[int] = ()
    waking: asyncio.Task[ServingError | None] | None = None
    leaving: asyncio.Task[None] | None = None


class Residency:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._limit = settings, settings.memory_bytes
        self._lodgings: dict[Model, _Lodging] = {}
        self._admitting = asyncio.Lock()
        self._warden = asyncio.create_task(self._patrol()) if self._limit else None

    async def wake(self, model: Model) -> None:
        """Return once it has tried to load. A caller that leaves does not interrupt that."""
        lodging = self._lodgings.setdefault(model, _Lodging())
        if lodging.waking is None:
            if not model.is_asleep:
                return
            lodging.waking = asyncio.create_task(self._wake(model, lodging))
        await asyncio.wait([waking := lodging.waking])
        if not waking.cancelled() and (error := waking.result()):
            raise ServingError(error.code, error.message)

    def forget(self, model: Model) -> None:
        if (lodging := self._lodgings.pop(model, None)) and lodging.waking:
            lodging.waking.cancel()

    def close(self) -> None:
        if self._warden:
            self._warden.cancel()

    async def _wake(self, model: Model, lodging: _Lodging) -> ServingError | None:
        try:
            if lodging.leaving:
                await asyncio.wait([lodging.leaving])
            if self._limit:
                await self._admit(model, lodging)
            await model.wake()
            if self._limit:
                await self._measure([model])
                if lodging.nbytes > self._limit:
                    await self._evict([model])
                    raise self._too_large(model, lodging)
                await self._trim()
        except ServingError as error:
            return error
        finally:
            lodging.waking = None
        return None

    async def _admit(self, model: Model, lodging: _Lodging) -> None:
        if lodging.nbytes > self._limit:  # Its files may have been replaced since, but not often.
            if time.monotonic() < lodging.measured + self._settings.retry_seconds:
                raise self._too_large(model, lodging)
            lodging.nbytes = 0
        guess = lodging.nbytes or await model.weigh(_PROCESS_BYTES)
        lodging.nbytes = min(guess, self._limit)
        async with self._admitting:
            while (leaving := self._choose(self._limit - lodging.nbytes)) is None:
                await asyncio.sleep(_LOOK_SECONDS)
            lodging.is_counted = True
            await self._evict(leaving)

    def _choose(self, room: int) -> list[Model] | None:
        models = [model for model, lodging in self._lodgings.items() if lodging.is_counted]
        residents = [
            Resident(own.nbytes, model.used, bool(own.waking or model.waiters))
            for model in models
            for own in [self._lodgings[model]]
        ]
        places = evictions(residents, room)
        return None if places is None else [models[place] for place in places]

    async def _trim(self) -> None:
        await self._evict(self._choose(self._limit) or [])

    async def _evict(self, models: Iterable[Model]) -> None:
        """Return once their memory has been given back, and that of any others that are leaving."""
        for model in models:
            log.info("model %s makes room, under --max_model_memory", quoted(model.settings.name))
            lodging = self._lodgings[model]
            lodging.is_counted, lodging.leaving = False, model.sleep()
        leaving = [own.leaving for own in self._lodgings.values() if own.leaving]
        if leaving := [task for task in leaving if not task.done()]:
            await asyncio.wait(leaving)

    async def _patrol(self) -> None:
        """Models grow with their requests, and with new versions."""
        while True:
            await asyncio.sleep(_MEASURE_SECONDS)
            await self._measure(
                model
                for model, own in self._lodgings.items()
                if own.is_counted and not own.waking
                if model.used > own.measured - _MEASURE_SECONDS or model.pids() != own.pids
            )
            await self._trim()

    async def _measure(self, models: Iterable[Model]) -> None:
        now, pids = time.monotonic(), {model: model.pids() for model in models}
        sizes = await asyncio.to_thread(lambda: [sum(map(_memory, own)) for own in pids.values()])
        for (model, own), nbytes in zip(pids.items(), sizes, strict=True):
            if (lodging := self._lodgings.get(model)) and lodging.is_counted:
                lodging.nbytes, lodging.measured, lodging.pids = nbytes, now, own

    def _too_large(self, model: Model, lodging: _Lodging) -> ServingError:
        return ServingError(
            Code.RESOURCE_EXHAUSTED,
            f"model {quoted(model.settings.name)} takes {format_size(lodging.nbytes)}, but "
            f"--max_model_memory is {format_size(self._limit)}.",
        )


def _memory(pid: int) -> int:
    """A page that several processes share is divided among them."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"\nPss: +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_bytes()):
            return int(found[1]) << 10
    return 0
