"""TensorFlow Serving's REST predict. Types come from the model, and shapes from nesting."""

import io
import json
from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from outsize.serve.codecs.json_arrays import (
    PIECE_VALUES,
    LongList,
    is_base64,
    join_pieces,
    nested,
    parse_json,
    read_array,
    read_lists,
    weigh,
    write,
    write_rows,
)
from outsize.serve.codecs.raw import OBJECT_BYTES, Budget
from outsize.serve.codes import invalid, quoted
from outsize.serve.servable import (
    DEFAULT_SIGNATURE,
    Array,
    Arrays,
    Interface,
    Port,
    Rows,
    Signature,
)

_SINGLE_VALUES = frozenset({str, int, float, bool, type(None)})


class Request(NamedTuple):
    signature: str
    inputs: Arrays
    by_row: bool


def decode_request(body: bytes, interface: Interface, max_depth: int, max_bytes: int) -> Request:
    request = parse_json(body, max_depth)
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise invalid(
            'the request must be an object with either "instances" (rows) or "inputs" (columns).'
        )
    name = signature_name(request)
    signature = interface.signature(name)
    for port in signature.complex_ports:
        raise invalid(
            f'"{port.name}" is {port.dtype}, which the REST API does not carry. '
            "Use gRPC, or have the model take and give real numbers."
        )
    if "instances" in request:
        rows = request["instances"]
        inputs = _as_parsed(rows, signature.row_names, max_bytes)
        return Request(name, inputs or _from_rows(rows, signature, Budget(max_bytes)), True)
    return Request(name, _from_columns(request["inputs"], signature, Budget(max_bytes)), False)


def signature_name(request: dict[str, Any]) -> str:
    if not isinstance(name := request.get("signature_name", ""), str):
        raise invalid('"signature_name" must be a string.')
    if not name and len(request) > 1:  # Or another signature would answer, without a word.
        for key in request:
            if key.lower().startswith("signature") and key != "signature_name":
                raise invalid(f'there is no field {quoted(key)}. Write "signature_name".')
    return name or DEFAULT_SIGNATURE


def encode_reply(outputs: Arrays, by_row: bool) -> bytes:
    if by_row and len(outputs) == 1:  # The usual case, quickly.
        [(name, array)] = outputs.items()
        if array.ndim and 0 < array.size <= PIECE_VALUES:
            return f'{{"predictions": [{", ".join(nested(array, 1, name))}]}}\n'.encode()
    if by_row and (len(sizes := {a.shape[:1] for a in outputs.values()}) != 1 or () in sizes):
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in outputs.items())
        raise invalid(
            f"the outputs do not share a first dimension ({shapes}), so they cannot be given as "
            'rows. Send "inputs" instead of "instances".'
        )
    if sum(map(weigh, outputs.values())) > PIECE_VALUES:
        return _encode_long_reply(outputs, by_row)
    rows = _spell_rows(outputs, int(by_row))
    if by_row:
        return f'{{"predictions": [{", ".join(rows)}]}}\n'.encode()
    return f'{{"outputs": {rows[0]}}}\n'.encode()


def _encode_long_reply(outputs: Arrays, by_row: bool) -> bytes:
    text = io.BytesIO()

    def write_item(item: Arrays) -> None:
        for index, (name, array) in enumerate(item.items()):
            if len(item) > 1:
                text.write(f"{', ' if index else '{'}{json.dumps(name)}: ".encode())
            write(text, array, name)
        text.write(b"}" * (len(item) > 1))

    if by_row:
        text.write(b'{"predictions": ')
        write_rows(text, outputs, lambda rows: _spell_rows(rows, 1), write_item)
    else:
        text.write(b'{"outputs": ')
        write_item(outputs)
    text.write(b"}\n")
    return text.getvalue()


def _spell_rows(outputs: Arrays, kept_axes: int) -> list[str]:
    columns = [nested(array, kept_axes, name) for name, array in outputs.items()]
    return columns[0] if len(columns) == 1 else _objects(list(outputs), columns)


def _objects(names: Sequence[str], columns: Sequence[Sequence[str]]) -> list[str]:
    keys = [json.dumps(name) for name in names]
    return [
        "{" + ", ".join(f"{key}: {text}" for key, text in zip(keys, row, strict=True)) + "}"
        for row in zip(*columns, strict=True)
    ]


def _as_parsed(rows: Any, names: tuple[str, ...], max_bytes: int) -> Rows | None:
    """None leaves to `_from_rows` all that needs a closer look, and so every refusal."""
    if type(rows) is not list or len(names) < 2:
        return None
    if not 0 < len(rows) * len(names) * OBJECT_BYTES <= max_bytes:
        return None
    try:
        cells = [*map(itemgetter(*names), rows)]
    except (KeyError, TypeError):
        return None
    is_plain = _SINGLE_VALUES.issuperset(map(type, chain.from_iterable(cells)))
    return Rows(names, cells) if is_plain else None


def _from_rows(rows: Any, signature: Signature, budget: Budget) -> Arrays:
    if type(rows) not in (list, LongList) or not rows:
        raise invalid('"instances" must be a list of at least one row.')
    first, ports, names = next(iter(rows)), signature.inputs, signature.input_names
    if len(ports) == 1 and not _is_named(first):
        return {ports[0].name: _read(rows, ports[0], budget)}
    if signature.overrides and isinstance(first, dict):
        ports += tuple(port for port in signature.overrides if port.name in first)
        names = frozenset(port.name for port in ports)
    if type(rows) is list:
        _check_rows(rows, 0, names, signature)
        return {p.name: _read([row[p.name] for row in rows], p, budget) for p in ports}
    columns: dict[Port, list[Array]] = {port: [] for port in ports}
    count = 0
    for piece in rows.pieces():
        _check_rows(piece, count, names, signature)
        for port, parts in columns.items():
            start = count * parts[0][:1].size if parts else 0
            parts.append(_read([row[port.name] for row in piece], port, budget, start))
        count += len(piece)
    return {port.name: join_pieces(columns.pop(port), port.name) for port in ports}


def _check_rows(rows: list[Any], start: int, names: frozenset[str], signature: Signature) -> None:
    for index, row in enumerate(rows, start):
        if not isinstance(row, dict):
            raise invalid(f"instance {index} must be an object. {signature.usage()}")
        if row.keys() != names and not (signature.takes_records and row.keys() > names):
            missing, extra = sorted(names - row.keys()), sorted(row.keys() - names)
            fault = f"lacks {quoted(missing[0])}" if missing else f"has a stray {quoted(extra[0])}"
            raise invalid(f"instance {index} {fault}. {signature.usage()}")


def _from_columns(columns: Any, signature: Signature, budget: Budget) -> Arrays:
    if not _is_named(columns):
        if len(signature.inputs) != 1:
            raise invalid(f'"inputs" must be an object. {signature.usage()}')
        columns = {signature.inputs[0].name: columns}
    for port in signature.inputs:
        if not (port.name in columns or port.default):
            raise invalid(f'"inputs" lacks {quoted(port.name)}. {signature.usage()}')
    inputs = {}
    for name, value in columns.items():
        if name in signature.ports:
            inputs[name] = _read(value, signature.ports[name], budget)
        elif not signature.takes_records:
            raise invalid(f"there is no input {quoted(name)}. {signature.usage()}")
    return inputs


def _read(value: Any, port: Port, budget: Budget, start: int = 0) -> Array:
    if port.is_list:
        return read_lists(value, port.name, budget)
    return read_array(value, port.name, None if port.raw else port.dtype, budget, start)


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not is_base64(value)
