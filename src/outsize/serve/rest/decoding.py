"""From the body of a predict request to arrays. Types come from the model, shapes from nesting."""

import base64
import json
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt

from outsize.serve.codes import invalid, quoted
from outsize.serve.rest.body import parse_json
from outsize.serve.servable import DEFAULT_SIGNATURE, Arrays, Port, Signature
from outsize.serve.worker import Worker

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint32", "uint64")
# For each type that the protocol has: the JSON values that it takes, and their name in a message.
_ACCEPTED: dict[str, tuple[set[type], str]] = {
    "bool": ({bool}, "true or false"),
    "float32": ({int, float}, "a number"),
    "float64": ({int, float}, "a number"),
    **{dtype: ({int}, "an integer") for dtype in _INTEGERS},
}


@dataclass(frozen=True)
class PredictRequest:
    signature: str
    inputs: Arrays
    by_row: bool


def decode_request(body: bytes, worker: Worker) -> PredictRequest:
    request = parse_json(body)
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise invalid(
            'the request must be an object with either "instances" (rows) or "inputs" (columns).'
        )
    name = request.get("signature_name", "")
    if not isinstance(name, str):
        raise invalid('"signature_name" must be a string.')
    name = name or DEFAULT_SIGNATURE
    signature = worker.signature(name)
    _check_types(signature)
    by_row = "instances" in request
    if by_row:
        columns = _from_rows(request["instances"], signature.inputs)
    else:
        columns = _from_columns(request["inputs"], signature.inputs)
    inputs = {port.name: _to_array(columns[port.name], port) for port in signature.inputs}
    return PredictRequest(name, inputs, by_row)


def _check_types(signature: Signature) -> None:
    for port in (*signature.inputs, *signature.outputs):
        if not port.raw and port.dtype not in _ACCEPTED:
            raise invalid(
                f'"{port.name}" is {port.dtype}, which the REST API does not carry. '
                "Convert it inside the model, as with .float()."
            )


def _from_rows(rows: Any, ports: tuple[Port, ...]) -> dict[str, Any]:
    if not isinstance(rows, list) or not rows:
        raise invalid('"instances" must be a list of at least one row.')
    if len(ports) == 1 and not _is_named(rows[0]):
        return {ports[0].name: rows}
    names = {port.name for port in ports}
    for index, row in enumerate(rows):
        if not isinstance(row, dict):
            raise invalid(f"instance {index} must be an object. {_usage(ports)}")
        if row.keys() != names:
            missing, extra = sorted(names - row.keys()), sorted(row.keys() - names)
            fault = f"lacks {quoted(missing[0])}" if missing else f"has a stray {quoted(extra[0])}"
            raise invalid(f"instance {index} {fault}. {_usage(ports)}")
    return {name: [row[name] for row in rows] for name in names}


def _from_columns(columns: Any, ports: tuple[Port, ...]) -> dict[str, Any]:
    if not _is_named(columns):
        if len(ports) != 1:
            raise invalid(f'"inputs" must be an object. {_usage(ports)}')
        return {ports[0].name: columns}
    for port in ports:
        if port.name not in columns:
            raise invalid(f'"inputs" lacks {quoted(port.name)}. {_usage(ports)}')
    return dict(columns)


def _to_array(value: Any, port: Port) -> npt.NDArray[Any]:
    shape, flat = _flatten(value, port)
    if port.raw:
        array = np.empty(len(flat), object)
        array[:] = [_from_base64(item, port) if type(item) is dict else item for item in flat]
        return array.reshape(shape)
    types, wanted = _ACCEPTED[port.dtype]
    if not types.issuperset(map(type, flat)):
        index = next(index for index, item in enumerate(flat) if type(item) not in types)
        raise invalid(
            f'input "{port.name}" is {port.dtype}, so each value must be {wanted}, '
            f"but the one at position {index} is {_shown(flat[index])}."
        )
    try:
        if port.dtype in _INTEGERS and flat:
            # NumPy 1 wraps around instead of raising.
            bounds = np.iinfo(port.dtype)
            if min(flat) < bounds.min or max(flat) > bounds.max:
                raise OverflowError
        with np.errstate(over="raise"):
            return np.array(flat, port.dtype).reshape(shape)
    except (FloatingPointError, OverflowError):
        raise invalid(f'input "{port.name}" has a value that {port.dtype} cannot hold.') from None


def _flatten(value: Any, port: Port) -> tuple[list[int], list[Any]]:
    shape: list[int] = []
    level = [value]
    while list in (types := set(map(type, level))):
        if len(types) > 1 or len(set(map(len, level))) > 1:
            raise invalid(
                f'input "{port.name}" is ragged: the items at depth {len(shape)} differ in shape.'
            )
        shape.append(len(level[0]))
        level = list(chain.from_iterable(level))
        if len(shape) > len(port.shape):
            break
    if len(shape) != len(port.shape):
        declared = [-1 if size is None else size for size in port.shape]
        raise invalid(f'input "{port.name}" has shape {shape}, but the model takes {declared}.')
    return shape, level


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not _is_base64(value)


def _is_base64(value: dict[str, Any]) -> bool:
    return len(value) == 1 and isinstance(value.get("b64"), str)


def _from_base64(value: dict[str, Any], port: Port) -> bytes:
    if not _is_base64(value):
        raise invalid(f'input "{port.name}" holds an object that is not {{"b64": "..."}}.')
    try:
        return base64.b64decode(value["b64"] + "=" * (-len(value["b64"]) % 4), validate=True)
    except ValueError:
        raise invalid(f'input "{port.name}": {quoted(value["b64"])} is not base64.') from None


def _shown(item: Any) -> str:
    if isinstance(item, str):
        return f"the string {quoted(item)}"
    return "an object" if isinstance(item, dict) else json.dumps(item)


def _usage(ports: tuple[Port, ...]) -> str:
    return f"The model's inputs are {', '.join(port.name for port in ports)}."
