"""Count the requests that are using something, so that it can be closed after the last."""

import asyncio
import contextlib


class Occupancy:
    def __init__(self) -> None:
        self._count = 0
        self._vacant = asyncio.Event()
        self._vacant.set()

    def enter(self) -> None:
        self._count += 1
        self._vacant.clear()

    def leave(self) -> None:
        self._count -= 1
        if not self._count:
            self._vacant.set()

    async def drain(self, seconds: float) -> None:
        """Return when nobody is left, or after `seconds`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._vacant.wait()
