"""The Open Inference Protocol over REST: JSON, which binary tensors may follow."""

import io
from typing import Any, TypeVar

import orjson

from outsize.serve.codecs.inference import Request, add_input, add_output, to_datatype, to_dtype
from outsize.serve.codecs.json_parsing import LongList, parse_json
from outsize.serve.codecs.json_reading import read_array
from outsize.serve.codecs.json_writing import PIECE_VALUES, spell
from outsize.serve.codecs.raw import Budget, from_raw, to_raw
from outsize.serve.codes import invalid, quoted
from outsize.serve.servable import DTYPE_NAMES, Array, Arrays

T = TypeVar("T")

_INTEGERS = {int}
_KINDS = {
    str: "a string",
    list: "a list",
    dict: "an object",
    bool: "true or false",
    int: "an integer",
}


def decode_request(body: bytes, json_bytes: int, max_depth: int, max_bytes: int) -> Request:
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


def encode_reply(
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
