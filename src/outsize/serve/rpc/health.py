"""gRPC's standard health service. It says SERVING from start-up until the server begins to stop."""

from collections.abc import AsyncIterator

from outsize.serve.call import Call
from outsize.serve.codes import Code, ServingError, quoted
from outsize.serve.rpc import inference, tensorflow
from outsize.serve.schema import message_class, parse
from outsize.serve.service import Service

NAME = "grpc.health.v1.Health"

# TensorFlow Serving registers the short names.
_KNOWN = {"", "ModelService", "PredictionService", *tensorflow.SERVICES, *inference.SERVICES}


async def check(call: Call, data: bytes) -> bytes:
    if (name := _asked(data)) not in _KNOWN:
        raise ServingError(Code.NOT_FOUND, f"there is no service {quoted(name)}.")
    return _status("NOT_SERVING" if call.service.stopping.is_set() else "SERVING")


async def watch(service: Service, data: bytes) -> AsyncIterator[bytes]:
    is_known = _asked(data) in _KNOWN
    if not is_known:
        yield _status("SERVICE_UNKNOWN")
    elif not service.stopping.is_set():
        yield _status("SERVING")
    await service.stopping.wait()
    if is_known:
        yield _status("NOT_SERVING")


def _asked(data: bytes) -> str:
    return str(parse("grpc.health.v1.HealthCheckRequest", data).service)


def _status(status: str) -> bytes:
    reply = message_class("grpc.health.v1.HealthCheckResponse")(status=status)
    return bytes(reply.SerializeToString())
