"""One version's queue, from which each of its instances takes batches."""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass

from outsize.serve.batching.audit import Audit, Check, Kind
from outsize.serve.batching.batches import (
    count_bytes,
    count_rows,
    cut,
    has_rows,
    join,
    layout,
    next_batch,
    overlapping,
    padded_bytes,
    padded_size,
)
from outsize.serve.batching.lists import as_cells
from outsize.serve.codes import Code, KilledError, ServingError, invalid, quoted
from outsize.serve.metrics import ModelMetrics
from outsize.serve.servable import DEFAULT_SIGNATURE, Arrays, Interface, Rows
from outsize.serve.settings import Batching, Limits

log = logging.getLogger(__name__)

Run = Callable[[str, Arrays, tuple[str, ...]], Awaitable[Arrays]]

_SHORT_RUN_SECONDS = 0.01
_GATHER_SECONDS_EACH, _GATHER_SECONDS = 0.001, 0.008
_GATHER_REQUESTS = 24
_KEPT_REQUESTS, _KEPT_BYTES = 4, 1 << 20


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
    check: tuple[Check, Arrays] | None = None
    """While it runs again alone: its batch, and its answer there."""
    fills: bool = True
    """Whether spare rows may bring it to an allowed size."""
    was_killed: bool = False


class Scheduler:
    def __init__(
        self,
        interface: Interface,
        batching: Batching | None,
        limits: Limits,
        metrics: ModelMetrics,
        title: str = "the model",
    ) -> None:
        """With no `batching`, requests run one by one. `title` is for the log."""
        self._title = title
        self._interface = interface
        self._batching = batching or Batching()
        self._limits = limits
        self._metrics = metrics
        self._audits = {
            name: Audit(batching.pad, signature.lists)
            for name, signature in interface.signatures.items()
            if batching
        }
        self._queue: dict[_Job, None] = {}  # A set in order of arrival.
        self._rows = self._bytes = 0
        self._last_run_seconds = math.inf
        self._changed = asyncio.Event()
        self._closed: ServingError | None = None
        self.answered: deque[Arrays] = deque(maxlen=_KEPT_REQUESTS)
        """Some of the latest requests to the default signature, on which to try a successor."""

    async def predict(
        self, name: str, inputs: Arrays, outputs: Sequence[str] = (), *, alone: bool = False
    ) -> Arrays:
        """The one call under every protocol. Cancelled before its turn, it never runs."""
        signature = self._interface.signature(name)
        signature.check(inputs, outputs)
        wanted = tuple(outputs) or signature.output_names
        batching = self._batching
        for column in () if type(inputs) is Rows else signature.list_columns:
            if column in inputs and inputs[column].ndim == 2:
                inputs = {**inputs, column: as_cells(inputs[column])}
        rows = 0
        if (audit := self._audits.get(name)) and audit.joins and not alone:
            rows = count_rows(signature, inputs, batching)
        if batching.request_rows is not None and rows > batching.request_rows:
            raise invalid(
                f"the request has {rows} rows, but max_batch_size is {batching.request_rows}."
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
                if not self._batching.wait_seconds:  # Else the operator has asked for large ones.
                    batch = overlapping(batch, len(self._queue), self._last_run_seconds)
                await self._take(batch, run, now)
                continue
            self._changed.clear()
            if not self._queue:
                await self._changed.wait()
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(job.due for job in self._queue) - now):
                    await self._changed.wait()

    def trust(self, other: "Scheduler") -> None:
        """Go on with what was found out about batches of the same graph."""
        if other._batching == self._batching and other._audits.keys() == self._audits.keys():
            self._audits = other._audits

    def wake(self) -> None:
        self._changed.set()

    def close(self, reason: str) -> None:
        """Fail what is waiting, and whatever comes until `reopen`."""
        self._closed = ServingError(Code.UNAVAILABLE, reason)
        for job in self._queue:
            _fail(job, self._closed)

    def reopen(self) -> None:
        self._closed = None

    @property
    def is_closed(self) -> bool:
        return self._closed is not None

    async def _take(self, batch: Sequence[_Job], run: Run, now: float) -> None:
        for job in batch:
            self._remove(job)
        if batch := [job for job in batch if not job.answer.done()]:
            await self._run(batch, run)
            is_checking = batch[0].check or (self._queue and next(iter(self._queue)).check)
            self._last_run_seconds = time.monotonic() - now
            is_short = self._last_run_seconds < _SHORT_RUN_SECONDS
            if self._queue and batch[0].rows and is_short and not is_checking:
                await self._gather(len(batch))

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
        key = (name, outputs, layout(inputs, self._audits[name].pads)) if rows else object()
        due = now + self._batching.wait_seconds if rows else now
        answer: asyncio.Future[Arrays] = asyncio.Future()
        nbytes = count_bytes(inputs, bool(self._interface.signatures[name].list_columns))
        job = _Job(name, inputs, outputs, answer, key, rows, nbytes, now, due)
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
        step, ragged = self._batching.batch_rows, self._interface.signatures[name].lists
        sizes = [min(step, rows - start) for start in range(0, rows, step)]
        answers: list[Arrays] = []
        for part, size in zip(cut(inputs, sizes, ragged), sizes, strict=True):
            answers.append(await self._submit(name, part, outputs, size))
            if not has_rows(answers[-1], size) or (
                layout(answers[-1], pad=False) != layout(answers[0], pad=False)
            ):
                return await self._submit(name, inputs, outputs, 0)
        whole, audit = join(answers), self._audits[name]
        if audit.due(Kind.SPLIT, outputs, 1):
            # The whole request may not fit the model, so only the rows around a cut run again.
            span = step // 2, step + 1 - step // 2
            part, answer = cut(inputs, span, ragged)[1], cut(whole, span)[1]
            with contextlib.suppress(ServingError):  # It may take only the allowed sizes.
                alone = await self._submit(name, part, outputs, 0)
                self._compare(name, Check(Kind.SPLIT, inputs, answers[0], 1), part, answer, alone)
        return whole if audit.joins else await self._submit(name, inputs, outputs, 0)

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
        spare = self._spare(rows) if first.fills else 0
        is_as_sent = len(batch) == 1 and not spare
        is_padded = self._batching.pad and len({layout(j.inputs, pad=False) for j in batch}) > 1
        if not (is_as_sent or self._may_join(batch, is_padded)):
            return
        started = time.monotonic()
        try:
            inputs = first.inputs if is_as_sent else self._join(batch, spare, is_padded)
            outputs = await run(first.signature, inputs, first.outputs)
        except asyncio.CancelledError:
            for job in batch:
                _fail(job, self._closed or ServingError(Code.UNAVAILABLE, "the model has stopped."))
            raise
        except Exception as error:
            self._recover(batch, error)
            return
        if not (is_as_sent or has_rows(outputs, rows + spare)):
            self._forbid(first.signature, Kind.MIXED, "its outputs do not come in rows")
            self._may_join(batch, is_padded)
            return
        if first.nbytes <= _KEPT_BYTES and first.signature == DEFAULT_SIGNATURE:
            self.answered.append(first.inputs)
        answers = [outputs] if is_as_sent else cut(outputs, sizes)
        if first.check:
            check, answer = first.check
            self._compare(first.signature, check, first.inputs, answer, answers[0])
        else:
            waits = [started - job.arrived for job in batch]
            self._metrics.ran(self._interface.platform, time.monotonic() - started, waits)
        if is_as_sent or first.check:
            _answer(first, answers[0])
        elif self._may_join(batch, is_padded):  # Another instance may have found out meanwhile.
            self._hand_out(batch, inputs, outputs, answers, is_padded)

    def _hand_out(
        self,
        batch: Sequence[_Job],
        inputs: Arrays,
        outputs: Arrays,
        answers: Sequence[Arrays],
        is_padded: bool,
    ) -> None:
        """Answer a batch's requests, but for those that are to be checked: they run again alone."""
        audit = self._audits[batch[0].signature]
        kind = audit.kind(inputs, outputs, is_padded)
        due, doubted = audit.due(kind, outputs, len(batch)), []
        for index, (job, answer) in enumerate(zip(batch, answers, strict=True)):
            trimmed = audit.trim(inputs, job.inputs, answer) if is_padded else answer
            if trimmed is None or (due and index in due):
                doubted.append((job, answer))
            else:
                _answer(job, trimmed)
        if doubted:
            check = Check(kind, inputs, outputs, len(doubted))
            for job, answer in doubted:
                job.check, job.fills = (check, answer), False
            self._retry([[job] for job, _ in doubted])

    def _recover(self, batch: Sequence[_Job], error: Exception) -> None:
        job = batch[0]
        is_refusal = isinstance(error, ServingError) and error.code is Code.INVALID_ARGUMENT
        if len(batch) > 1:
            # Halve it until the culprit is alone. Its error then tells of no other's data.
            self._retry([batch[: len(batch) // 2], batch[len(batch) // 2 :]])
        elif isinstance(error, KilledError) and not job.was_killed:
            job.was_killed = True  # A second death is its own doing.
            self._retry([batch])
        elif is_refusal and not job.fills and self._spare(job.rows):
            job.fills = True  # The model may take only the allowed sizes.
            self._retry([batch])
        else:
            if is_refusal and job.check and job.check[0].kind is Kind.PADDED:
                self._forbid(job.signature, Kind.PADDED, "it took a request that it refuses alone")
            _fail(job, error)

    def _compare(
        self, name: str, check: Check, request: Arrays, answer: Arrays, alone: Arrays
    ) -> None:
        if (output := self._audits[name].compare(check, request, answer, alone)) is not None:
            cause = f"in a batch {check.kind.value}, output {quoted(output)} was not as it is alone"
            self._forbid(name, check.kind, cause)

    def _forbid(self, name: str, kind: Kind, cause: str) -> None:
        if self._audits[name].forbid(kind):
            verb = "padded" if kind is Kind.PADDED else "joined"
            message = "%s: requests to %s are no longer %s: %s"
            log.warning(message, self._title, quoted(name), verb, cause)

    def _may_join(self, batch: Sequence[_Job], is_padded: bool) -> bool:
        """If it has been forbidden since they arrived, they go back to the queue, one by one."""
        audit = self._audits[batch[0].signature]
        if audit.pads if is_padded else audit.joins:
            return True
        for job in batch:
            job.rows, job.check = job.rows if audit.joins else 0, None
        self._retry([[job] for job in batch])
        return False

    def _spare(self, rows: int) -> int:
        return padded_size(rows, self._batching.allowed_sizes) - rows if rows else 0

    def _join(self, batch: Sequence[_Job], spare: int, pad: bool) -> Arrays:
        requests = [job.inputs for job in batch]
        if (spare or pad) and padded_bytes(requests, spare) > self._limits.queued_bytes:
            raise ServingError(Code.RESOURCE_EXHAUSTED, "padding would exceed --max_queued_bytes.")
        return join(requests, spare, pad, self._interface.signatures[batch[0].signature].lists)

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


def _answer(job: _Job, outputs: Arrays) -> None:
    if not job.answer.done():
        job.answer.set_result(outputs)


def _fail(job: _Job, error: Exception) -> None:
    if not job.answer.done():
        job.answer.set_exception(error)
