"""TensorFlow Serving's REST predict. Types come from the model, and shapes from nesting."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from outsize.serve.codecs.json_reading import flatten, is_base64, parse_json, to_array, to_objects
from outsize.serve.codecs.json_writing import nested
from outsize.serve.codes import invalid, quoted
from outsize.serve.servable import DEFAULT_SIGNATURE, Array, Arrays, Interface, Port, Signature

_NOT_CARRIED = frozenset({"float16", "bfloat16", "uint16", "complex64", "complex128"})


class Request(NamedTuple):
    signature: str
    inputs: Arrays
    by_row: bool


def decode_request(body: bytes, interface: Interface, max_depth: int) -> Request:
    request = parse_json(body, max_depth)
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise invalid(
            'the request must be an object with either "instances" (rows) or "inputs" (columns).'
        )
    name = signature_name(request)
    signature = interface.signature(name)
    for port in (*signature.inputs, *signature.outputs):
        if port.dtype in _NOT_CARRIED:
            raise invalid(
                f'"{port.name}" is {port.dtype}, which the REST API does not carry. '
                "Use gRPC, or convert it inside the model, as with .float()."
            )
    if by_row := "instances" in request:
        columns = _from_rows(request["instances"], signature)
    else:
        columns = _from_columns(request["inputs"], signature)
    inputs = {
        port.name: _to_input(columns[port.name], port)
        for port in signature.inputs
        if port.name in columns
    }
    return Request(name, inputs, by_row)


def signature_name(request: dict[str, Any]) -> str:
    if not isinstance(name := request.get("signature_name", ""), str):
        raise invalid('"signature_name" must be a string.')
    return name or DEFAULT_SIGNATURE


def encode_reply(outputs: Arrays, by_row: bool) -> bytes:
    if by_row and (len(sizes := {a.shape[:1] for a in outputs.values()}) != 1 or () in sizes):
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in outputs.items())
        raise invalid(
            f"the outputs do not share a first dimension ({shapes}), so they cannot be given as "
            'rows. Send "inputs" instead of "instances".'
        )
    columns = [nested(array, int(by_row), name) for name, array in outputs.items()]
    rows = columns[0] if len(columns) == 1 else _objects(list(outputs), columns)
    if by_row:
        return f'{{"predictions": [{", ".join(rows)}]}}'.encode()
    return f'{{"outputs": {rows[0]}}}'.encode()


def _objects(names: Sequence[str], columns: Sequence[Sequence[str]]) -> list[str]:
    keys = [json.dumps(name) for name in names]
    return [
        "{" + ", ".join(f"{key}: {text}" for key, text in zip(keys, row, strict=True)) + "}"
        for row in zip(*columns, strict=True)
    ]


def _from_rows(rows: Any, signature: Signature) -> dict[str, Any]:
    if not isinstance(rows, list) or not rows:
        raise invalid('"instances" must be a list of at least one row.')
    if len(signature.inputs) == 1 and not _is_named(rows[0]):
        return {signature.inputs[0].name: rows}
    names = {port.name for port in signature.inputs}
    # Such a row comes from a file with other columns too. A misspelt name still shows as missing.
    takes_records = all(port.raw for port in signature.inputs)
    for index, row in enumerate(rows):
        if not isinstance(row, dict):
            raise invalid(f"instance {index} must be an object. {signature.usage()}")
        if row.keys() != names and not (takes_records and row.keys() > names):
            missing, extra = sorted(names - row.keys()), sorted(row.keys() - names)
            fault = f"lacks {quoted(missing[0])}" if missing else f"has a stray {quoted(extra[0])}"
            raise invalid(f"instance {index} {fault}. {signature.usage()}")
    return {name: [row[name] for row in rows] for name in names}


def _from_columns(columns: Any, signature: Signature) -> dict[str, Any]:
    if not _is_named(columns):
        if len(signature.inputs) != 1:
            raise invalid(f'"inputs" must be an object. {signature.usage()}')
        return {signature.inputs[0].name: columns}
    for port in signature.inputs:
        if not (port.name in columns or port.default):
            raise invalid(f'"inputs" lacks {quoted(port.name)}. {signature.usage()}')
    return dict(columns)


def _to_input(value: Any, port: Port) -> Array:
    shape, flat = flatten(value, port.name)
    array = to_objects(flat, port.name) if port.raw else to_array(flat, port.dtype, port.name)
    return array.reshape(shape)


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not is_base64(value)
