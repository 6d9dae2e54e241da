"""What the Open Inference Protocol's two transports share: type names, and the request."""

from typing import NamedTuple

from outsize.serve.codes import Code, ServingError, invalid, quoted
from outsize.serve.servable import Array, Arrays, ModelSpec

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
