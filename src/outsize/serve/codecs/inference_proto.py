"""The Open Inference Protocol over gRPC. A reply is raw or typed, as its request was."""

from outsize.serve.codecs.inference import (
    Request,
    add_input,
    add_output,
    to_datatype,
    to_dtype,
    to_spec,
)
from outsize.serve.codecs.raw import Budget, extend, from_raw, from_values, to_raw
from outsize.serve.codes import invalid, quoted
from outsize.serve.schema import message_class, parse
from outsize.serve.servable import DTYPE_NAMES, Array, Arrays, ModelSpec

_FIELDS = {
    "bool": "bool_contents",
    "string": "bytes_contents",
    "float32": "fp32_contents",
    "float64": "fp64_contents",
    "int64": "int64_contents",
    "uint64": "uint64_contents",
    **{f"{u}int{bits}": f"{u}int_contents" for u in ("", "u") for bits in (8, 16, 32)},
}


def decode_request(data: bytes, max_bytes: int) -> tuple[ModelSpec, Request]:
    request, budget = parse("inference.ModelInferRequest", data), Budget(max_bytes)
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise invalid(f"there are {len(request.inputs)} inputs, but {len(raw)} raw contents.")
    inputs: dict[str, Array] = {}
    for index, tensor in enumerate(request.inputs):
        name, shape = tensor.name, list(tensor.shape)
        dtype = to_dtype(tensor.datatype, name)
        count = budget.count(shape, dtype, name)
        if raw and tensor.HasField("contents") and tensor.contents.ByteSize():
            raise invalid(f"input {quoted(name)} has both raw and typed contents.")
        if raw:
            flat = from_raw(raw[index], dtype, count, name)
        elif dtype in _FIELDS:
            flat = from_values(getattr(tensor.contents, _FIELDS[dtype]), dtype, name)
        else:
            raise invalid(f"input {quoted(name)} is {tensor.datatype}, so it must be raw.")
        add_input(inputs, name, flat, shape, count)
    outputs: dict[str, bool] = {}
    for output in request.outputs:
        add_output(outputs, output.name, bool(raw), "classification" in output.parameters)
    spec = to_spec(request.model_name, request.model_version)
    return spec, Request(request.id, inputs, outputs, bool(raw))


def encode_reply(outputs: Arrays, model: str, version: int, request: Request) -> bytes:
    reply = message_class("inference.ModelInferResponse")(
        model_name=model, model_version=str(version), id=request.id
    )
    dtypes = [DTYPE_NAMES[array.dtype] for array in outputs.values()]
    is_raw = request.binary or not all(dtype in _FIELDS for dtype in dtypes)
    for (name, array), dtype in zip(outputs.items(), dtypes, strict=True):
        tensor = reply.outputs.add(name=name, datatype=to_datatype(dtype), shape=array.shape)
        if is_raw:
            reply.raw_output_contents.append(to_raw(array))
        else:
            extend(getattr(tensor.contents, _FIELDS[dtype]), array.ravel())
    return bytes(reply.SerializeToString())
