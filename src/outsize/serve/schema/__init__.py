"""The protobuf messages, loaded from `schema.binpb`, which `make schema` compiles from this folder.

Generated code would tie us to one protobuf release, and in the default pool the names would clash
with TensorFlow's own. So the classes are made at run time, in a pool of their own.
"""

import functools
from importlib import resources
from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory, wrappers_pb2
from google.protobuf.message import DecodeError

from outsize.serve.codes import invalid

__all__: list[str] = []

_HARMLESS_BYTES = 256 << 10


def _load_pool() -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    for well_known in (any_pb2, wrappers_pb2):
        pool.AddSerializedFile(well_known.DESCRIPTOR.serialized_pb)
    compiled = resources.files(__name__).joinpath("schema.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.Add(file)
    return pool


POOL = _load_pool()


@functools.cache
def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(name))


def parse(name: str, data: bytes) -> Any:
    try:
        return message_class(name).FromString(data)
    except DecodeError:  # It does not say whether it was refused memory.
        doubt = ", or it holds more than --max_request_bytes allows" * (len(data) > _HARMLESS_BYTES)
        raise invalid(
            f"the request is not a protobuf message of this method's type{doubt}."
        ) from None
