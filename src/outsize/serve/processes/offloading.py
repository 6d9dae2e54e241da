"""Keep slow codecs off the event loop. A thread would not do: they hold the interpreter's lock."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from outsize.serve.processes.child import Child
from outsize.serve.processes.launcher import Launcher

T = TypeVar("T")


class Offloader:
    """Up to `size` children, started when first needed."""

    def __init__(self, launcher: Launcher, size: int, seconds: float) -> None:
        self._launcher = launcher
        self._seconds = seconds
        self._turns = asyncio.Semaphore(size)
        self._idle: list[Child] = []

    async def run(self, heavy: bool, function: Callable[..., T], *args: object) -> T:
        """`function(*args)`: in a child if it is `heavy`, else here and now."""
        if not heavy:
            return function(*args)
        async with self._turns:
            self._idle = [child for child in self._idle if child.alive]
            if self._idle:
                child = self._idle.pop()
            else:
                child = await self._launcher.launch("outsize.serve.codecs")
            try:
                return await child.call(self._seconds, function, *args)
            finally:
                self._idle.append(child)

    async def close(self) -> None:
        await asyncio.gather(*(child.stop() for child in self._idle))
