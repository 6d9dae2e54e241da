"""The Open Inference Protocol's requests and replies, over REST and gRPC."""

import io
from typing import Any, NamedTuple, TypeVar

import orjson

from outsize.serve.codecs.json_arrays import PIECE_VALUES, LongList, parse_json, read_array, spell
from outsize.serve.codecs.raw import Budget, extend, from_raw, from_values, to_raw
from outsize.serve.codes import Code, ServingError, invalid, quoted
from outsize.serve.schema import message_class, parse
from outsize.serve.servable import DTYPE_NAMES, Array, Arrays, ModelSpec

# What the Open Inference Protocol's two transports share: type names, and the request.

_DATATYPES = {
    "bool": "BOOL",
    "string": "BYTES",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{u}int{bits}": f"{u.upper()}INT{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_DTYPES = {datatype: dtype for dtype, datatype in _DATATYPES.items()}


class Request(NamedTuple):
    id: str
    inputs: Arrays
    outputs: dict[str, bool]
    """Those asked for, if any, and whether each is to be binary."""
    binary: bool
    """For outputs that were not asked for by name."""


def to_spec(name: str, version: str) -> ModelSpec:
    """A version that is not a number is a label."""
    if version.isascii() and version.isdigit() and len(version) < 20:
        return ModelSpec(name, int(version))
    return ModelSpec(name, label=version or None)


def to_dtype(datatype: object, name: str) -> str:
    if not isinstance(datatype, str) or datatype not in _DTYPES:
        known = ", ".join(_DTYPES)
        raise invalid(f"input {quoted(name)} has datatype {quoted(datatype)}, not one of {known}.")
    return _DTYPES[datatype]


def to_datatype(dtype: str) -> str:
    if dtype not in _DATATYPES:
        raise ServingError(Code.UNIMPLEMENTED, f"this protocol does not carry {dtype}.")
    return _DATATYPES[dtype]


def add_input(
    inputs: dict[str, Array], name: str, flat: Array, shape: list[int], count: int
) -> None:
    if name in inputs:
        raise invalid(f"input {quoted(name)} is given twice.")
    if len(flat) != count:
        raise invalid(f"input {quoted(name)} has {len(flat)} values, but its shape takes {count}.")
    inputs[name] = flat.reshape(shape)


def add_output(outputs: dict[str, bool], name: str, binary: bool, classified: bool) -> None:
    if name in outputs:
        raise invalid(f"output {quoted(name)} is asked for twice.")
    if classified:
        raise ServingError(Code.UNIMPLEMENTED, "the classification extension is not supported.")
    outputs[name] = binary


# The Open Inference Protocol over REST: JSON, which binary tensors may follow.

T = TypeVar("T")

_INTEGERS = {int}
_KINDS = {
    str: "a string",
    list: "a list",
    dict: "an object",
    bool: "true or false",
    int: "an integer",
}


def decode_json(body: bytes, json_bytes: int, max_depth: int, max_bytes: int) -> Request:
    request, budget = parse_json(body[:json_bytes], max_depth), Budget(max_bytes)
    inputs: dict[str, Array] = {}
    end, sent = json_bytes, Budget(max_bytes)  # The data need not be what its shape says.
    for tensor in _field(request, "inputs", list):
        name, shape = _field(tensor, "name", str), _field(tensor, "shape", list)
        dtype = to_dtype(tensor.get("datatype"), name)
        if not _INTEGERS.issuperset(map(type, shape)):
            raise invalid(f"the shape of input {quoted(name)} must be a list of integers.")
        count = budget.count(shape, dtype, name)
        parameters = _field(tensor, "parameters", dict, {}) if "parameters" in tensor else {}
        if "binary_data_size" in parameters:
            if tensor.get("data"):
                raise invalid(f'input {quoted(name)} has both "data" and binary data.')
            start, end = end, end + _field(parameters, "binary_data_size", int)
            if not start <= end <= len(body):
                raise invalid(f"the binary_data_size of input {quoted(name)} is beyond the body.")
            flat = from_raw(body[start:end], dtype, count, name)
        elif dtype == "bfloat16":
            raise invalid(f"input {quoted(name)} is BF16, so it must be binary.")
        else:
            if type(data := tensor.get("data")) is not LongList:
                data = _field(tensor, "data", list)
            flat = read_array(data, name, dtype, sent).ravel()
        add_input(inputs, name, flat, shape, count)
    if end != len(body):
        raise invalid(f"the body has {len(body)} bytes, but its parts add up to {end}.")
    if len(request) == 1:
        return Request("", inputs, {}, False)
    binary = _field(_field(request, "parameters", dict, {}), "binary_data_output", bool, False)
    outputs: dict[str, bool] = {}
    for output in _field(request, "outputs", list, []):
        parameters = _field(output, "parameters", dict, {})
        is_binary = _field(parameters, "binary_data", bool, binary)
        add_output(outputs, _field(output, "name", str), is_binary, "classification" in parameters)
    # The id is echoed, and half a surrogate pair cannot be.
    identity = _field(request, "id", str, "").encode(errors="replace").decode()
    return Request(identity, inputs, outputs, binary)


def encode_json(
    outputs: Arrays, model: str, version: int, request: Request
) -> tuple[bytes, list[bytes]]:
    """The JSON, and the binary tensors that follow it."""
    described, binaries = [], []
    for name, array in outputs.items():
        datatype = to_datatype(DTYPE_NAMES[array.dtype])
        tensor: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        if request.outputs.get(name, request.binary):
            binaries.append(to_raw(array))
            tensor["parameters"] = {"binary_data_size": len(binaries[-1])}
        else:
            tensor["data"] = _data(array, name)
        described.append(tensor)
    reply = {"model_name": model, "model_version": str(version), "outputs": described}
    if request.id:
        reply["id"] = request.id
    return orjson.dumps(reply), binaries


def _data(array: Array, name: str) -> object:
    if array.dtype.kind in "biu" or (array.dtype.kind == "f" and array.itemsize > 2):
        text = orjson.dumps(array.ravel(), option=orjson.OPT_SERIALIZE_NUMPY)
        if b"null" not in text:  # orjson is much faster, but that is how it writes NaN.
            return orjson.Fragment(text)
    spelled = io.BytesIO()
    flat = array.ravel()
    for start in range(0, len(flat), PIECE_VALUES):
        values = spell(flat[start : start + PIECE_VALUES], name)
        spelled.write(f"{',' if start else ''}{','.join(values)}".encode())
    return orjson.Fragment(b"[%b]" % spelled.getvalue())


def _field(holder: Any, key: str, kind: type[T], default: T | None = None) -> T:
    """Null counts as absent."""
    if type(holder) is not dict:
        raise invalid(f'an object with "{key}" was expected, not {quoted(holder, 40)}.')
    if (value := holder.get(key)) is None:
        value = default
    elif type(value) is LongList:
        value = value.whole()
    if type(value) is not kind:
        raise invalid(f'"{key}" must be {_KINDS[kind]}.')
    return value


# The Open Inference Protocol over gRPC. A reply is raw or typed, as its request was.

_FIELDS = {
    "bool": "bool_contents",
    "string": "bytes_contents",
    "float32": "fp32_contents",
    "float64": "fp64_contents",
    "int64": "int64_contents",
    "uint64": "uint64_contents",
    **{f"{u}int{bits}": f"{u}int_contents" for u in ("", "u") for bits in (8, 16, 32)},
}


def decode_proto(data: bytes, max_bytes: int) -> tuple[ModelSpec, Request]:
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


def encode_proto(outputs: Arrays, model: str, version: int, request: Request) -> bytes:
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
