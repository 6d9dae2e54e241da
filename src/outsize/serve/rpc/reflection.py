"""gRPC's server reflection, by which a client such as grpcurl learns the methods and messages."""

import functools
from typing import Any

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)

from outsize.serve.codes import Code
from outsize.serve.rpc import health, inference, tensorflow
from outsize.serve.schema import POOL, message_class, parse

_PACKAGE = "grpc.reflection.v1"
PATHS = {f"/{_PACKAGE}{v}.ServerReflection/ServerReflectionInfo".encode() for v in ("", "alpha")}

_SERVICES = [*tensorflow.SERVICES, *inference.SERVICES, health.NAME, f"{_PACKAGE}.ServerReflection"]
# The server takes these as bytes, which is the same on the wire.
_TRUE_TYPES = {
    "Examples.examples": ".tensorflow.Example",
    "Examples.context": ".tensorflow.Example",
    "ParametersEntry.value": ".inference.InferParameter",
}


def answer(data: bytes) -> bytes:
    request = parse(f"{_PACKAGE}.ServerReflectionRequest", data)
    try:
        fields = _answer(request)
    except KeyError:
        fields = {"error_response": {"error_code": Code.NOT_FOUND, "error_message": "not found"}}
    kind = message_class(f"{_PACKAGE}.ServerReflectionResponse")
    reply = kind(valid_host=request.host, original_request=request, **fields)
    return bytes(reply.SerializeToString())


def _answer(request: Any) -> dict[str, Any]:
    match request.WhichOneof("question"):
        case "list_services":
            return {"list_services_response": {"service": [{"name": name} for name in _SERVICES]}}
        case "all_extension_numbers_of_type":
            found = POOL.FindMessageTypeByName(request.all_extension_numbers_of_type)
            return {"all_extension_numbers_response": {"base_type_name": found.full_name}}
        case "file_by_filename":
            file = POOL.FindFileByName(request.file_by_filename)
        case "file_containing_symbol":
            try:
                file = POOL.FindFileContainingSymbol(request.file_containing_symbol)
            except KeyError:
                file = POOL.FindMethodByName(request.file_containing_symbol).containing_service.file
        case _:
            raise KeyError
    return {"file_descriptor_response": {"file_descriptor_proto": _described(file.name)}}


@functools.cache
def _described(name: str) -> list[bytes]:
    """The file, and then all that it needs."""
    file = FileDescriptorProto.FromString(POOL.FindFileByName(name).serialized_pb)
    for message in file.message_type:
        _show_true_types(message)
    needed = (each for dependency in file.dependency for each in _described(dependency))
    return list(dict.fromkeys([file.SerializeToString(), *needed]))


def _show_true_types(message: DescriptorProto) -> None:
    for field in message.field:
        if field.type == field.TYPE_BYTES and (
            kind := _TRUE_TYPES.get(f"{message.name}.{field.name}")
        ):
            field.type, field.type_name = FieldDescriptorProto.TYPE_MESSAGE, kind
    for nested in message.nested_type:
        _show_true_types(nested)
