"""One record of each request, answered or refused: a line of the access log, and a trace's span."""

import asyncio
import json
import os
import threading
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import unquote

from outsize import __version__
from outsize.serve.codes import Code, invalid
from outsize.serve.records.spool import File, Spool
from outsize.serve.settings import Settings

_TEXT_LENGTH = 512
_CLOSING_SECONDS = 2
_SERVER_FAULTS = {
    *(Code.UNKNOWN, Code.DEADLINE_EXCEEDED, Code.UNIMPLEMENTED, Code.INTERNAL),
    *(Code.UNAVAILABLE, Code.DATA_LOSS),
}


class Work(NamedTuple):
    """What a model did for a request. The times are by `time.monotonic`."""

    model: str = ""
    version: int | None = None
    span: tuple[float, float] | None = None
    """From joining the queue to the answer."""


class Visit(NamedTuple):
    client: object
    """The socket's peer."""
    method: str
    """Empty for gRPC."""
    path: str
    headers: Mapping[bytes, bytes]
    status: int
    """HTTP's, or a `Code`."""
    received: int
    sent: int
    started: float
    work: Work = Work()


class Visits:
    """It is false if nothing is recorded."""

    def __init__(self, settings: Settings) -> None:
        self._token = (settings.network.token or b"").decode()
        self._tracer = _Tracer() if settings.tracing else None
        self._spool = None
        if path := settings.access_log:
            self._spool = Spool(File(1 if str(path) == "-" else lambda: path), "the access log")

    def __bool__(self) -> bool:
        return bool(self._spool or self._tracer)

    @property
    def dropped(self) -> int:
        return self._spool.dropped if self._spool else 0

    def record(self, visit: Visit) -> None:
        ended, now = time.monotonic(), time.time()
        visit = visit._replace(path=self._without_token(visit.path)[:_TEXT_LENGTH])
        if self._spool:
            line = _line(visit, now, ended)
            self._spool.put(line, len(line))
        if self._tracer:
            self._tracer.record(visit, now, ended)

    async def close(self) -> None:
        if self._spool:
            await asyncio.to_thread(self._spool.join, time.monotonic())
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)

    def _without_token(self, text: str) -> str:
        """A client may put it in the wrong place."""
        if self._token and (self._token in text or self._token in unquote(text)):
            return unquote(text.replace(self._token, "TOKEN")).replace(self._token, "TOKEN")
        return text


def _host(visit: Visit) -> str | None:
    return str(visit.client[0]) if isinstance(visit.client, tuple) else None


def _line(visit: Visit, now: float, ended: float) -> bytes:
    """JSON in ASCII, so no client's text can begin a line or command a terminal."""
    fields = {
        "time": datetime.fromtimestamp(now, UTC).isoformat(timespec="milliseconds"),
        "client": _host(visit),
        "protocol": "gRPC" if isinstance(visit.status, Code) else "REST",
        "method": visit.method or None,
        "path": visit.path,
        "status": visit.status.name if isinstance(visit.status, Code) else visit.status,
        "model": visit.work.model or None,
        "version": visit.work.version,
        "bytes_in": visit.received,
        "bytes_out": visit.sent,
        "ms": round((ended - visit.started) * 1000, 3),
    }
    return json.dumps(fields).encode() + b"\n"


class _Tracer:
    """Spans are made once a request has ended, and a thread of the library's sends them."""

    def __init__(self) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
        except ImportError:
            message = '--enable_tracing needs OpenTelemetry. Install the "tracing" extra.'
            raise invalid(message) from None
        is_named = "OTEL_SERVICE_NAME" in os.environ or "service.name=" in os.environ.get(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        )
        resource = Resource.create({} if is_named else {"service.name": "outsize"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("outsize", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def record(self, visit: Visit, now: float, ended: float) -> None:
        from opentelemetry import trace

        def nanoseconds(moment: float) -> int:
            return int((now - (ended - moment)) * 1e9)

        attributes: dict[str, str | int | None]
        if isinstance(code := visit.status, Code):
            # A name is one of few, and only a method that exists has been answered otherwise.
            is_known = code not in (Code.UNIMPLEMENTED, Code.UNAUTHENTICATED) and visit.received
            name, has_failed = visit.path[1:] if is_known else "gRPC", code in _SERVER_FAULTS
            attributes = {"rpc.system": "grpc", "rpc.grpc.status_code": int(code)}
        else:
            name, has_failed = visit.method or "HTTP", code >= 500
            attributes = {"http.request.method": name, "http.response.status_code": code}
        attributes |= {"url.path": visit.path, "client.address": _host(visit)}
        attributes |= {"outsize.model": visit.work.model or None}
        attributes |= {"outsize.version": visit.work.version}
        # Not tracestate, which is a client's own text, and which the library logs if it is faulty.
        parent = {"traceparent": visit.headers.get(b"traceparent", b"").decode("latin-1")}
        span = self._tracer.start_span(
            name,
            self._propagator.extract(parent),
            trace.SpanKind.SERVER,
            {key: value for key, value in attributes.items() if value is not None},
            start_time=nanoseconds(visit.started),
        )
        if has_failed:
            span.set_status(trace.StatusCode.ERROR)
        if visit.work.span and span.is_recording():
            start, end = map(nanoseconds, visit.work.span)
            within = trace.set_span_in_context(span)
            self._tracer.start_span("predict", within, start_time=start).end(end)
        span.end(nanoseconds(ended))

    def close(self) -> None:
        """A collector that does not answer is not waited for."""
        thread = threading.Thread(target=self._provider.shutdown, daemon=True)
        thread.start()
        thread.join(_CLOSING_SECONDS)
