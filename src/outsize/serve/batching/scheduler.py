"""One version's queue, from which each of its instances takes batches."""

import asyncio
import contextlib
import math
import operator
import time
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass

from outsize.serve.batching.forming import count_rows, joinable_rows, layout, next_batch
from outsize.serve.batching.joining import cut, has_rows, join, padded_bytes, padded_size
from outsize.serve.codes import Code, ServingError, invalid
from outsize.serve.metrics import ModelMetrics
from outsize.serve.servable import Arrays, Interface
from outsize.serve.settings import Batching, Limits

Run = Callable[[str, Arrays, tuple[str, ...]], Awaitable[Arrays]]

_SHORT_RUN_SECONDS = 0.01
_GATHER_SECONDS_EACH, _GATHER_SECONDS = 0.001, 0.008
_GATHER_REQUESTS = 24


@dataclass(eq=False, slots=True)
class _Job:
    signature: str
    inputs: Arrays
    outputs: tuple[str, ...]
    answer: asyncio.Future[Arrays]
    key: Hashable
    rows: int
    nbytes: int
    arrived: float
    due: float


class Scheduler:
    def __init__(
        self, interface: Interface, batching: Batching | None, limits: Limits, metrics: ModelMetrics
    ) -> None:
        """With no `batching`, requests run one by one."""
        self._interface = interface
        self._batching = batching or Batching()
        self._limits = limits
        self._metrics = metrics
        self._joinable = set(interface.signatures) if batching else set()
        self._queue: dict[_Job, None] = {}  # A set in order of arrival.
        self._rows = self._bytes = 0
        self._changed = asyncio.Event()
        self._closed: ServingError | None = None

    async def predict(self, name: str, inputs: Arrays, outputs: Sequence[str] = ()) -> Arrays:
        """The one call under every protocol. Cancelled before its turn, it never runs."""
        signature = self._interface.signature(name)
        signature.check(inputs, outputs)
        wanted = tuple(outputs) or signature.output_names
        batching = self._batching
        rows = sent = 0
        if name in self._joinable:
            rows = joinable_rows(signature, inputs, batching)
            sent = rows or count_rows(signature, inputs, batching)
        if batching.request_rows is not None and sent > batching.request_rows:
            raise invalid(
                f"the request has {sent} rows, but max_batch_size is {batching.request_rows}."
            )
        if batching.request_rows is None or rows <= batching.batch_rows:
            return await self._submit(name, inputs, wanted, rows)
        return await self._submit_in_parts(name, inputs, wanted, rows)

    async def work(self, run: Run, is_alive: Callable[[], bool]) -> None:
        """Run batches for as long as the instance `is_alive`. Call `wake` when it no longer is."""
        sizes = self._batching.batch_rows, self._limits.body_bytes
        while is_alive():
            now = time.monotonic()
            if batch := next_batch(self._queue, now, *sizes):
                for job in batch:
                    self._remove(job)
                if batch := [job for job in batch if not job.answer.done()]:
                    await self._run(batch, run)
                    if (
                        self._queue
                        and batch[0].rows
                        and time.monotonic() - now < _SHORT_RUN_SECONDS
                    ):
                        await self._gather(len(batch))
                continue
            self._changed.clear()
            if not self._queue:
                await self._changed.wait()
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(job.due for job in self._queue) - now):
                    await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()

    def close(self, reason: str) -> None:
        """Fail what is waiting, and whatever comes later."""
        self._closed = ServingError(Code.UNAVAILABLE, reason)
        for job in self._queue:
            _fail(job, self._closed)

    async def _gather(self, answered: int) -> None:
        """After a short run during which others arrived, wait briefly for as many as it answered.

        Otherwise a model that outruns the event loop gets batches of one, whose cost slows the
        loop further. A lone request never meets this.
        """
        wanted = min(len(self._queue) + answered, _GATHER_REQUESTS)
        if len(self._queue) >= wanted:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(answered * _GATHER_SECONDS_EACH, _GATHER_SECONDS)):
                while 0 < len(self._queue) < wanted and self._rows < self._batching.batch_rows:
                    self._changed.clear()
                    await self._changed.wait()

    async def _submit(
        self, name: str, inputs: Arrays, outputs: tuple[str, ...], rows: int
    ) -> Arrays:
        now = time.monotonic()
        key = (name, outputs, layout(inputs, self._batching.pad)) if rows else object()
        due = now + self._batching.wait_seconds if rows else now
        answer: asyncio.Future[Arrays] = asyncio.Future()
        job = _Job(name, inputs, outputs, answer, key, rows, _size(inputs), now, due)
        self._admit(job)
        self._add(job)
        try:
            return await job.answer
        except BaseException:  # An answer comes only to one that has left the queue.
            self._remove(job)
            raise

    async def _submit_in_parts(
        self, name: str, inputs: Arrays, outputs: tuple[str, ...], rows: int
    ) -> Arrays:
        step = self._batching.batch_rows
        sizes = [min(step, rows - start) for start in range(0, rows, step)]
        answers = []
        for part, size in zip(cut(inputs, sizes), sizes, strict=True):
            answers.append(await self._submit(name, part, outputs, size))
            if not has_rows(answers[-1], size):
                return await self._submit(name, inputs, outputs, 0)
        return join(answers)

    def _admit(self, job: _Job) -> None:
        if self._closed:
            raise ServingError(self._closed.code, self._closed.message)
        if not self._queue:
            return
        if len(self._queue) >= self._limits.queued_requests:
            limit = "--max_queued_requests"
        elif self._bytes + job.nbytes > self._limits.queued_bytes:
            limit = "--max_queued_bytes"
        elif self._rows + job.rows > (self._batching.queue_rows or math.inf):
            limit = "max_enqueued_batches"
        else:
            return
        raise ServingError(Code.UNAVAILABLE, f"the model's queue is full ({limit}). Try later.")

    def _add(self, job: _Job) -> None:
        self._queue[job] = None
        self._rows += job.rows
        self._bytes += job.nbytes
        self._changed.set()

    def _remove(self, job: _Job) -> None:
        if job in self._queue:
            del self._queue[job]
            self._rows -= job.rows
            self._bytes -= job.nbytes

    async def _run(self, batch: Sequence[_Job], run: Run) -> None:
        first, sizes = batch[0], [job.rows for job in batch]
        rows = sum(sizes)
        spare = padded_size(rows, self._batching.allowed_sizes) - rows if rows else 0
        is_as_sent = len(batch) == 1 and not spare
        started = time.monotonic()
        try:
            inputs = first.inputs if is_as_sent else self._join(batch, rows, spare)
            outputs = await run(first.signature, inputs, first.outputs)
        except asyncio.CancelledError:
            for job in batch:
                _fail(job, self._closed or ServingError(Code.UNAVAILABLE, "the model has stopped."))
            raise
        except Exception as error:
            if len(batch) == 1:
                _fail(first, error)
            else:
                # Halve it until the culprit is alone. Its error then tells of no other's data.
                self._retry([batch[: len(batch) // 2], batch[len(batch) // 2 :]])
            return
        if not (is_as_sent or has_rows(outputs, rows + spare)):
            # These outputs do not come in rows, so joining is no use, now or later.
            self._joinable.discard(first.signature)
            for job in batch:
                job.rows = 0
            self._retry([[job] for job in batch])
            return
        waits = [started - job.arrived for job in batch]
        self._metrics.ran(self._interface.platform, time.monotonic() - started, waits)
        for job, answer in zip(
            batch, [outputs] if is_as_sent else cut(outputs, sizes), strict=True
        ):
            if not job.answer.done():
                job.answer.set_result(answer)

    def _join(self, batch: Sequence[_Job], rows: int, spare: int) -> Arrays:
        requests, pad = [job.inputs for job in batch], self._batching.pad
        if (spare or pad) and padded_bytes(requests, rows + spare) > self._limits.queued_bytes:
            raise ServingError(Code.RESOURCE_EXHAUSTED, "padding would exceed --max_queued_bytes.")
        return join(requests, spare, pad)

    def _retry(self, batches: Sequence[Sequence[_Job]]) -> None:
        """Put each at the head of the queue, to run as a batch of its own."""
        behind, self._queue = self._queue, {}
        for batch in batches:
            key = object()
            for job in batch:
                job.key, job.due = key, job.arrived
                if self._closed:
                    _fail(job, self._closed)
                elif not job.answer.done():
                    self._add(job)
        self._queue.update(behind)


def _fail(job: _Job, error: Exception) -> None:
    if not job.answer.done():
        job.answer.set_exception(error)


def _size(inputs: Arrays) -> int:
    size = 0
    for array in inputs.values():
        size += array.nbytes
        if array.dtype.hasobject:
            size += sum(map(operator.length_hint, array.flat))  # A number has none.
    return size
