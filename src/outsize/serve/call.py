"""One request, whatever its protocol: its deadline, its share of the server, and its codecs."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar

from outsize.serve.codecs import LIGHT_BINARY_BYTES
from outsize.serve.codecs.compression import decompress
from outsize.serve.codecs.predict_proto import Answerer
from outsize.serve.codes import Code, ServingError, TooLargeError
from outsize.serve.metrics import ModelMetrics
from outsize.serve.records.visits import Work
from outsize.serve.servable import Arrays, ModelSpec
from outsize.serve.service import Service
from outsize.serve.versions.model import Model
from outsize.serve.versions.version import Version

T = TypeVar("T")


class Call:
    """A `with` block. The request's version stays loaded in it, and its outcome is counted."""

    __slots__ = (
        *("_api", "_charged", "_entrypoint", "_held", "_metrics", "_received", "_seconds"),
        *("_started", "_task", "_version", "peek", "service"),
        *("_awaited", "_model", "_span"),
    )

    def __init__(self, service: Service, entrypoint: str, received: int, seconds: float) -> None:
        """The transport has counted `received` bytes against the allowance already."""
        self.service = service
        self.peek: Callable[[], str] = str
        """Guesses the model before the `lease`, so that a large message is decoded in its turn."""
        self._entrypoint = entrypoint
        self._started, self._seconds = time.monotonic(), seconds
        self._api = ""
        self._received, self._held = received, 0
        self._task: asyncio.Task[Any] | None = None
        self._charged: Model | None = None
        self._metrics: ModelMetrics | None = None
        self._version: Version | None = None
        self._model: Model | None = None
        self._awaited: Model | None = None
        self._span: tuple[float, float] | None = None

    def lease(self, spec: ModelSpec, api: str) -> Version:
        """Call it after `decompress`, and again only after `wake`."""
        model = self._model = self.service.models.get(spec.name)
        self._api, self._metrics = api, model.metrics if model else self.service.unknown_model
        version = self._version = self.service.find(spec)
        version.users.enter()
        self._metrics = version.metrics
        if model:
            model.used = self._started
            if len(self.service.models) > 1 and not self._charged:
                self._charge(model)
        if self._seconds <= 0:
            raise self._lateness()
        return version

    async def wake(self, model: Model) -> None:
        """After an `AsleepError`. The model then stays loaded until the call ends."""
        if model.waiters >= self.service.settings.limits.queued_requests:
            message = "the model's queue is full (--max_queued_requests). Try later."
            raise ServingError(Code.UNAVAILABLE, message)
        if len(self.service.models) > 1:
            self._charge(model)
        self._awaited = model
        model.waiters += 1
        await self.service.residency.wake(model)

    def predict(self, name: str, inputs: Arrays, outputs: Sequence[str] = ()) -> Awaitable[Arrays]:
        """On the version that it has leased."""
        version, model = self._version, self._model
        assert version is not None
        answer: Awaitable[Arrays] = version.scheduler.predict(name, inputs, outputs)
        if model and (log := model.settings.request_log):
            answerer = Answerer(version.model, version.number, name)
            answer = self.service.samples.watch(log, answerer, inputs, answer)
        return answer if self.service.visits is None else self._timed(answer)

    def work(self) -> Work:
        name = self._model.settings.name if self._model else ""
        return Work(name, self._version.number if self._version else None, self._span)

    async def decompress(self, body: bytes, limit: int) -> bytes:
        """The result counts against the server's allowance until the call ends."""
        try:
            plain = decompress(body, min(limit, LIGHT_BINARY_BYTES))
        except TooLargeError:
            # zlib lets go of the interpreter's lock.
            plain = await asyncio.to_thread(decompress, body, limit)
        self.service.bodies.take(len(plain))
        self._held += len(plain)
        return plain

    async def decode(self, heavy: bool, function: Callable[..., T], *args: object) -> T:
        """`function(*args, max_bytes)`. A light request that declares large tensors is heavy."""
        limit = self.service.settings.limits.body_bytes
        if not heavy:
            try:
                return function(*args, min(limit, LIGHT_BINARY_BYTES))
            except TooLargeError:
                if limit <= LIGHT_BINARY_BYTES:
                    raise
        return await self.service.codecs.decode(self._owner(), limit, function, *args)

    async def run(self, heavy: bool, function: Callable[..., T], *args: object) -> T:
        """`function(*args)`: in a child if it is `heavy`, else here and now."""
        if not heavy:
            return function(*args)
        return await self.service.codecs.run(self._owner(), function, *args)

    async def _timed(self, answer: Awaitable[Arrays]) -> Arrays:
        started = self._span[0] if self._span else time.monotonic()
        try:
            return await answer
        finally:
            self._span = started, time.monotonic()

    def _owner(self) -> str:
        # Names that are not models share one turn, or a client could mint turns.
        name = self._version.model if self._version else self.peek()
        return name if name in self.service.models else ""

    def _charge(self, model: Model) -> None:
        """A model holds no more of a limit than it leaves, so that a slow one starves no other."""
        service, port = self.service, self._entrypoint
        total, calls = model.body_bytes + self._received + self._held, model.calls[port] + 1
        if model.body_bytes and total > service.bodies.left:
            limit = "--max_queued_bytes"
        elif calls > 1 and calls >= service.settings.limits.connections - service.calls[port]:
            limit = "--max_connections"
        else:
            self._charged, model.body_bytes, model.calls[port] = model, total, calls
            service.calls[port] += 1
            return
        raise ServingError(Code.UNAVAILABLE, f"the model is at its share of {limit}. Try later.")

    def _lateness(self) -> ServingError:
        message = f"gave up after {round(max(self._seconds, 0), 3):g} s of waiting for the model."
        return ServingError(Code.DEADLINE_EXCEEDED, message)

    def __enter__(self) -> Self:
        if self._seconds < math.inf and (task := asyncio.current_task(self.service.deadlines.loop)):
            self._task = task
            self.service.deadlines.add(task, self._started + self._seconds)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        service, lateness = self.service, None
        # If its client has left as well, the task stays cancelled.
        if self._task and service.deadlines.remove(self._task) and not self._task.uncancel():
            error = lateness = self._lateness()
        if self._held:
            service.bodies.give_back(self._held)
        if self._charged:
            self._charged.body_bytes -= self._received + self._held
            self._charged.calls[self._entrypoint] -= 1
            service.calls[self._entrypoint] -= 1
        if self._awaited:
            self._awaited.waiters -= 1
        if self._version:
            self._version.users.leave()
        if self._metrics:
            seconds = time.monotonic() - self._started
            code = _OK if error is None else _code(error)
            self._metrics.answered(self._api, self._entrypoint, code, seconds)
        if lateness:
            raise lateness from None


_OK = Code.OK


def _code(error: BaseException) -> Code:
    if isinstance(error, ServingError):
        return error.code
    return Code.CANCELLED if isinstance(error, asyncio.CancelledError) else Code.INTERNAL
