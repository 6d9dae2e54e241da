"""Keep slow codecs off the event loop. A thread would not do: they hold the interpreter's lock."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from outsize.serve.processes.child import Child
from outsize.serve.processes.frames import uncopied
from outsize.serve.processes.launcher import Launcher

T = TypeVar("T")


class Turns:
    """`size` at once. An owner that has none gets one even so, up to twice as many in all.

    So one owner's long jobs do not delay another's. A turn that comes free goes to the owner that
    has fewest, and among equals to the one that has waited longest.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._running: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def take(self, owner: str) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(owner, deque()).append(turn)
        self._grant()
        try:
            await turn
            yield
        finally:
            if turn.cancel() or turn.cancelled():
                self._withdraw(owner, turn)
            else:
                self._running -= Counter([owner])
                self._grant()

    def _withdraw(self, owner: str, turn: asyncio.Future[None]) -> None:
        if turn in (queue := self._waiting.get(owner, deque())):
            queue.remove(turn)
            if not queue:
                del self._waiting[owner]

    def _grant(self) -> None:
        while self._waiting:
            owner = min(self._waiting, key=self._running.__getitem__)
            if self._running.total() >= self._size * (1 if self._running[owner] else 2):
                return
            queue = self._waiting.pop(owner)
            if not (turn := queue.popleft()).cancelled():
                turn.set_result(None)
                self._running[owner] += 1
            if queue:
                self._waiting[owner] = queue  # To the back.


class Offloader:
    """Its children start when they are first needed."""

    def __init__(self, launcher: Launcher, size: int, seconds: float) -> None:
        self._launcher = launcher
        self._seconds = seconds
        self._turns = Turns(size)
        self._idle: list[Child] = []

    async def run(self, owner: str, function: Callable[..., T], *args: object) -> T:
        """`function(*args)`, in a child, in `owner`'s turn."""
        async with self._turns.take(owner):
            self._idle = [child for child in self._idle if child.alive]
            if self._idle:
                child = self._idle.pop()
            else:
                child = await self._launcher.launch("outsize.serve.codecs")
            try:
                return await child.call(self._seconds, function, *map(uncopied, args))
            finally:
                self._idle.append(child)

    async def close(self) -> None:
        await asyncio.gather(*(child.stop() for child in self._idle))
