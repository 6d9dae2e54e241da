"""Count the requests that are using something, so that it can be closed after the last."""

import asyncio
import contextlib


class Occupancy:
    def __init__(self) -> None:
        self._count = 0
        self._vacated: asyncio.Event | None = None

    def enter(self) -> None:
        self._count += 1

    def leave(self) -> None:
        self._count -= 1
        if self._vacated and not self._count:
            self._vacated.set()

    async def drain(self, seconds: float) -> None:
        """Return when nobody is left, or after `seconds`."""
        if self._count:
            self._vacated = asyncio.Event()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._vacated.wait()
