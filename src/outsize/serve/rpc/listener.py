"""The gRPC port: claim it, open it, and close it without dropping a request."""

import asyncio
import logging
from typing import Any, NoReturn

import grpc

from outsize.errors import ArgumentError
from outsize.serve import addresses
from outsize.serve.access import check_token
from outsize.serve.codes import Code, ServingError, explained, one_line
from outsize.serve.rpc import Handler, health, inference, tensorflow
from outsize.serve.service import Call, Service
from outsize.serve.settings import Settings

log = logging.getLogger(__name__)

_STATUS = {Code(status.value[0]): status for status in grpc.StatusCode}
# A probe has no token.
_OPEN_METHODS = ("Check", "ServerLive", "ServerReady")
_CALLS_PER_CONNECTION = 4


class GrpcListener:
    """Creating it claims the port. Then call `open`, or not, and `close`."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._network, self._limits = service.settings.network, service.settings.limits
        self._server = grpc.aio.server(
            options=_options(service.settings),
            maximum_concurrent_rpcs=self._limits.connections * _CALLS_PER_CONNECTION,
        )
        for name, methods in (tensorflow.SERVICES | inference.SERVICES).items():
            self._register(name, {key: self._unary(key, method) for key, method in methods.items()})
        watch: Any = grpc.stream_stream_rpc_method_handler(self._watch)
        self._register(health.NAME, {"Check": self._unary("Check", health.check), "Watch": watch})
        self.address: tuple[str, int] | None = None
        if self._network.grpc_port is not None:
            # gRPC would not say why it cannot bind.
            with addresses.bind(self._network.host, self._network.grpc_port, "--port") as probe:
                host = probe.getsockname()[0]
            self.address = host, self._bind(addresses.authority(host, self._network.grpc_port))
        if self._network.grpc_socket:
            self._bind(f"unix:{self._network.grpc_socket}")

    async def open(self) -> None:
        await self._server.start()
        if self.address:
            tls = self._network.grpc_tls
            is_guarded = bool(self._network.token or (tls and tls.client_authority))
            where = addresses.authority(*self.address) + (" with TLS" if tls else "")
            log.info("gRPC is at %s, %s", where, addresses.audience(self.address[0], is_guarded))
        if self._network.grpc_socket:
            log.info("gRPC is at unix:%s", self._network.grpc_socket)

    async def close(self) -> None:
        await self._server.stop(self._limits.read_seconds + self._network.rest_seconds)

    def _register(self, service: str, handlers: dict[str, Any]) -> None:
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, handlers)]
        )

    def _bind(self, target: str) -> int:
        try:
            if (tls := self._network.grpc_tls) is None:
                return self._server.add_insecure_port(target)
            credentials = grpc.ssl_server_credentials(
                [(tls.key, tls.certificate)], tls.client_authority, bool(tls.client_authority)
            )
            return self._server.add_secure_port(target, credentials)
        except RuntimeError:
            raise ArgumentError(f"cannot listen for gRPC on {target}.") from None

    def _unary(self, name: str, handler: Handler) -> Any:
        token = None if name in _OPEN_METHODS else self._network.token

        async def answer(_: object, context: Any) -> bytes:
            try:
                if token:
                    given = dict(context.invocation_metadata()).get("authorization", "")
                    check_token(token, given.encode(errors="replace"))
                with Call(self._service, "GRPC") as call:
                    return await handler(call, call.hold(await self._read(context)))
            except Exception as error:
                await _abort(context, error)

        # On the wire it is the same as a unary call. But this way we do the reading, so that it
        # comes after the token's check, and has a deadline.
        return grpc.stream_unary_rpc_method_handler(answer)

    async def _watch(self, _: object, context: Any) -> None:
        try:
            async for status in health.watch(self._service, await self._read(context)):
                await context.write(status)
        except ServingError as error:
            await _abort(context, error)

    async def _read(self, context: Any) -> bytes:
        seconds = self._limits.read_seconds
        try:
            async with asyncio.timeout(seconds):
                data = await context.read()
        except TimeoutError:
            message = f"the request did not arrive within {seconds:g} s."
            raise ServingError(Code.DEADLINE_EXCEEDED, message) from None
        if not isinstance(data, bytes):
            raise ServingError(Code.INVALID_ARGUMENT, "the call has no request.")
        return data


async def _abort(context: Any, error: Exception) -> NoReturn:
    refusal = explained(error)
    # The message travels in a header, which clients cut off at 8 KiB, percent-encoded.
    await context.abort(_STATUS[refusal.code], one_line(refusal.message[:600]))
    raise AssertionError("abort returned")


def _options(settings: Settings) -> list[tuple[str, int | str]]:
    limits = settings.limits
    options: dict[str, int | str] = {
        "grpc.max_receive_message_length": min(limits.body_bytes, 2**31 - 1),
        "grpc.max_allowed_incoming_connections": limits.connections,
        "grpc.server_handshake_timeout_ms": int(limits.read_seconds * 1000),
        # Or a second server on this port would silently take half of the calls.
        "grpc.so_reuseport": 0,
    }
    return list((options | dict(settings.network.grpc_options)).items())
