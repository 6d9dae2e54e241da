"""Keep slow codecs off the event loop. A thread would not do: they hold the interpreter's lock."""

import asyncio
import contextlib
import resource
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TypeVar

from outsize.serve.codes import Code, KilledError, ServingError, TooLargeError
from outsize.serve.processes.children import Child, Launcher
from outsize.serve.processes.frames import uncopied

T = TypeVar("T")

# With the two copies of the body that a child holds already, a request takes 8 times the limit.
_ROOM_PER_BYTE, _LEAST_ROOM = 6, 32 << 20
_CONTENT = "what the request holds"


def decode_within(max_bytes: int, function: Callable[..., T], *args: object) -> T:
    """In a child, `function(*args, max_bytes)`, with no more memory than a fair request needs.

    A parser allocates before it can be asked what a message holds, so the kernel keeps the count.
    """
    before = resource.getrlimit(resource.RLIMIT_AS)
    with contextlib.suppress(OSError, OverflowError, ValueError):
        used = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
        most = used + max(_ROOM_PER_BYTE * max_bytes, _LEAST_ROOM)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A client could fill the disk.
        resource.setrlimit(resource.RLIMIT_AS, (most, before[1]))
    try:
        with contextlib.suppress(MemoryError):
            return function(*args, max_bytes)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    raise TooLargeError(_CONTENT, max_bytes)


class Turns:
    """`size` at once. An owner that has none gets one even so, up to twice as many in all.

    So one owner's long jobs do not delay another's. A turn that comes free goes to the owner that
    has fewest, and among equals to the one that has waited longest.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._running: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    @contextlib.asynccontextmanager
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
            with contextlib.suppress(KilledError):
                return await self._call(function, *args)
            return await self._call(function, *args)

    async def decode(self, owner: str, limit: int, function: Callable[..., T], *args: object) -> T:
        """`function(*args, limit)`, likewise, and within the memory that `limit` allows."""
        try:
            return await self.run(owner, decode_within, limit, function, *args)
        except ServingError as error:
            # Protobuf's parser crashes when it is refused memory.
            if error.code is Code.INTERNAL and "SIGSEGV" in error.message:
                raise TooLargeError(_CONTENT, limit) from None
            raise

    async def _call(self, function: Callable[..., T], *args: object) -> T:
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
