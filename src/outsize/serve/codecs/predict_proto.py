"""TensorFlow Serving's gRPC Predict, and the TensorProto that it carries."""

from typing import Any, NamedTuple

import numpy as np

from outsize.serve.codecs.raw import OBJECT_BYTES, Budget, extend, from_raw, from_values
from outsize.serve.codes import invalid, quoted
from outsize.serve.schema import message_class, parse
from outsize.serve.servable import DEFAULT_SIGNATURE, DTYPE_NAMES, DTYPES, Array, Arrays, ModelSpec


class _Type(NamedTuple):
    name: str
    """In TensorFlow's DataType."""
    field: str
    held_as: str = ""
    """What the field's numbers are, where that is not the type itself."""


TYPES = {
    "bool": _Type("DT_BOOL", "bool_val"),
    "string": _Type("DT_STRING", "string_val"),
    "float16": _Type("DT_HALF", "half_val", "uint16"),
    "bfloat16": _Type("DT_BFLOAT16", "half_val", "uint16"),
    "float32": _Type("DT_FLOAT", "float_val"),
    "float64": _Type("DT_DOUBLE", "double_val"),
    "complex64": _Type("DT_COMPLEX64", "scomplex_val", "float32"),
    "complex128": _Type("DT_COMPLEX128", "dcomplex_val", "float64"),
    **{
        n: _Type(f"DT_{n.upper()}", "int_val")
        for n in ("int8", "int16", "int32", "uint8", "uint16")
    },
    **{n: _Type(f"DT_{n.upper()}", f"{n}_val") for n in ("int64", "uint32", "uint64")},
}
_ENUM = message_class("tensorflow.TensorProto").DESCRIPTOR.fields_by_name["dtype"].enum_type
_NUMBERS = {dtype: _ENUM.values_by_name[found.name].number for dtype, found in TYPES.items()}
_BY_NUMBER = {number: dtype for dtype, number in _NUMBERS.items()}
# What a string that is declared but not sent costs, beside its text. Each is an object to handle.
_STRING_BYTES = 256 - OBJECT_BYTES


class Request(NamedTuple):
    spec: ModelSpec
    signature: str
    inputs: Arrays
    outputs: tuple[str, ...]


class Answerer(NamedTuple):
    """The model_spec of a reply."""

    name: str
    version: int
    signature: str

    def fill(self, spec: Any) -> None:
        spec.name, spec.version.value, spec.signature_name = self


def decode_request(data: bytes, max_bytes: int) -> Request:
    request, budget = parse("tensorflow.serving.PredictRequest", data), Budget(max_bytes)
    inputs = {name: _decode_tensor(tensor, name, budget) for name, tensor in request.inputs.items()}
    spec = request.model_spec
    signature = spec.signature_name or DEFAULT_SIGNATURE
    return Request(to_spec(spec), signature, inputs, tuple(request.output_filter))


def encode_reply(outputs: Arrays, answerer: Answerer, as_content: bool) -> bytes:
    reply = message_class("tensorflow.serving.PredictResponse")()
    answerer.fill(reply.model_spec)
    for name, array in outputs.items():
        _encode_tensor(array, reply.outputs[name], as_content)
    return bytes(reply.SerializeToString())


def to_spec(spec: Any) -> ModelSpec:
    match spec.WhichOneof("choice"):
        case "version":
            return ModelSpec(spec.name, spec.version.value)
        case "version_label":
            return ModelSpec(spec.name, label=spec.version_label)
    return ModelSpec(spec.name)


def _decode_tensor(tensor: Any, name: str, budget: Budget) -> Array:
    if (dtype := _BY_NUMBER.get(tensor.dtype)) is None:
        raise invalid(f"input {quoted(name)} has DataType {tensor.dtype}, which is not supported.")
    if tensor.tensor_shape.unknown_rank:
        raise invalid(f"input {quoted(name)} must have a known rank.")
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    count = budget.count(shape, dtype, name)
    if not (content := tensor.tensor_content):
        return _from_field(tensor, dtype, count, name, budget).reshape(shape)
    if getattr(tensor, TYPES[dtype].field):
        raise invalid(f"input {quoted(name)} has both tensor_content and {TYPES[dtype].field}.")
    if dtype == "string":
        return _strings_from_content(content, count, name).reshape(shape)
    return from_raw(content, dtype, count, name).reshape(shape)


def _from_field(tensor: Any, dtype: str, count: int, name: str, budget: Budget) -> Array:
    """A short list repeats its last value, and an empty one means zeros."""
    values = from_values(getattr(tensor, TYPES[dtype].field), TYPES[dtype].held_as or dtype, name)
    if TYPES[dtype].held_as:
        if values.nbytes % DTYPES[dtype].itemsize:
            raise invalid(f"input {quoted(name)} has a real part without an imaginary one.")
        values = values.view(DTYPES[dtype])
    if len(values) == count:
        return values
    if len(values) > count:
        raise invalid(
            f"input {quoted(name)} has {len(values)} values, but its shape takes {count}."
        )
    for other in TYPES.values():
        if other.field != TYPES[dtype].field and getattr(tensor, other.field):
            raise invalid(
                f"input {quoted(name)} is {TYPES[dtype].name}, so its values belong in "
                f"{TYPES[dtype].field}, not {other.field}."
            )
    if dtype == "string":
        last = values[-1] if len(values) else b""
        budget.pay((len(last) + _STRING_BYTES) * (count - len(values)), name)
        array = np.empty(count, object)
        array.fill(last)
    else:
        array = np.zeros(count, values.dtype)
        if len(values):
            array[:] = values[-1]
    array[: len(values)] = values
    return array


def _strings_from_content(content: bytes, count: int, name: str) -> Array:
    """Every length, as a varint, then every string."""
    lengths: list[int] = []
    at = length = shift = 0
    while len(lengths) < count and at < len(content) and shift < 64:
        length |= (content[at] & 0x7F) << shift
        shift += 7
        if content[at] < 0x80:
            lengths.append(length)
            length = shift = 0
        at += 1
    if len(lengths) != count or at + sum(lengths) != len(content):
        raise invalid(f"the tensor_content of input {quoted(name)} is not {count} strings.")
    return from_values([content[at : (at := at + size)] for size in lengths], "string", name)


def _encode_tensor(array: Array, tensor: Any, as_content: bool) -> None:
    dtype = DTYPE_NAMES[array.dtype]
    tensor.dtype = _NUMBERS[dtype]
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    if as_content and dtype != "string":
        tensor.tensor_content = array.tobytes()
        return
    flat = array.ravel()
    if TYPES[dtype].held_as:
        flat = flat.view(TYPES[dtype].held_as)
    extend(getattr(tensor, TYPES[dtype].field), flat)
