"""The terms in which protocols and formats meet: ports, signatures and arrays."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np
import numpy.typing as npt

from outsize.serve.codes import Code, ServingError, invalid, quoted

DEFAULT_SIGNATURE = "serving_default"
PREDICT = "tensorflow/serving/predict"

Array = npt.NDArray[Any]
Arrays = Mapping[str, Array]

_NUMERIC = (
    *(np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64, np.bool_),
    *(np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64, np.complex128),
)
DTYPES: dict[str, np.dtype[Any]] = {np.dtype(kind).name: np.dtype(kind) for kind in _NUMERIC}
DTYPES["string"] = np.dtype(object)  # The objects are bytes.
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Rows(Mapping[str, Array]):
    """Columns of single raw values, kept as the rows in which they were parsed.

    It reads as an array of objects for each column. To make, check, join and pickle dozens of those
    would cost a request several times what all else does, so those steps look at `cells`.
    """

    def __init__(self, names: tuple[str, ...], cells: list[tuple[Any, ...]]) -> None:
        self.names, self.cells = names, cells

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self.names, self.cells)

    @cached_property
    def _arrays(self) -> Arrays:
        return {name: np.fromiter(cells, object) for name, cells in self.columns().items()}

    def columns(self) -> dict[str, list[Any]]:
        return dict(zip(self.names, map(list, zip(*self.cells, strict=True)), strict=True))


class ModelSpec(NamedTuple):
    """Whom a request is for. With neither version nor label, the highest available version."""

    name: str
    version: int | None = None
    label: str | None = None


@dataclass(frozen=True)
class Port:
    """One input or output."""

    name: str
    dtype: str
    """A key of `DTYPES`."""
    shape: tuple[int | None, ...] | None
    """None if even the rank is unknown."""
    raw: bool = False
    """The model parses this column itself, so it takes values of any type."""
    is_list: bool = False
    """A raw column whose cells are lists. A request may give it as padded rows."""
    any_number: bool = False
    """The file does not say its type, so `dtype` is a guess, and any numbers are passed on."""
    node: str = ""
    """What a TensorFlow graph calls it."""
    default: bytes = b""
    """A TensorProto, if a request may leave this input out."""

    def __str__(self) -> str:
        if self.shape is None:
            return self.dtype
        return f"{self.dtype} [{', '.join('?' if n is None else str(n) for n in self.shape)}]"

    def takes(self, dtype: np.dtype[Any]) -> bool:
        return self.raw or dtype == DTYPES[self.dtype] or (self.any_number and not dtype.hasobject)

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None or (self.is_list and len(shape) == 2):
            return True
        return len(shape) == len(self.shape) and (
            (self.shape[:1] == (None,) and self.shape[1:] == shape[1:])  # The usual case, quickly.
            or all(size in (None, found) for size, found in zip(self.shape, shape, strict=True))
        )


class Lists(NamedTuple):
    """Inputs that hold the values of all rows end to end, and the input that divides them."""

    divider: str
    form: str
    """What that holds: "starts", "ends", "lengths", "bounds" (both starts and ends) or "other"."""
    values: tuple[str, ...]


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    method: str = PREDICT
    strict_shapes: bool = True
    overrides: tuple[Port, ...] = ()
    """Inputs that the model has values for, so that a request seldom gives them.

    Metadata leaves them out: an exporter may declare every weight so.
    """
    lists: tuple[Lists, ...] = ()

    @cached_property
    def ports(self) -> dict[str, Port]:
        """All that a request may give."""
        return {port.name: port for port in (*self.inputs, *self.overrides)}

    @cached_property
    def input_names(self) -> frozenset[str]:
        return frozenset(port.name for port in self.inputs)

    @cached_property
    def takes_records(self) -> bool:
        """They come from a file with other columns too. A misspelt name still shows as missing."""
        return bool(self.inputs) and all(port.raw for port in self.inputs)

    @cached_property
    def row_names(self) -> tuple[str, ...]:
        """Those of the `Rows` that it takes whatever their values, if there are any."""
        is_plain = all(port.raw and port.shape == (None,) for port in self.inputs)
        return tuple(port.name for port in self.inputs) if is_plain and not self.overrides else ()

    @cached_property
    def complex_ports(self) -> tuple[Port, ...]:
        return tuple(p for p in (*self.inputs, *self.outputs) if p.dtype.startswith("complex"))

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(port.name for port in self.outputs)

    @cached_property
    def list_columns(self) -> tuple[str, ...]:
        return tuple(port.name for port in self.ports.values() if port.is_list)

    def usage(self) -> str:
        return f"The model's inputs are {', '.join(port.name for port in self.inputs)}."

    def check(self, inputs: Arrays, outputs: Sequence[str]) -> None:
        """Refuse what the model is known not to take, before it can spoil a batch."""
        if not (type(inputs) is Rows and inputs.names == self.row_names):
            self._check_inputs(inputs)
        for index, name in enumerate(outputs):
            if name not in self.output_names:
                known = ", ".join(self.output_names)
                raise invalid(f"there is no output {quoted(name)}, only {known}.")
            if name in outputs[:index]:
                raise invalid(f"output {quoted(name)} is asked for twice.")

    def _check_inputs(self, inputs: Arrays) -> None:
        for port in self.inputs:
            if port.name not in inputs and not port.default:
                raise invalid(f'input "{port.name}" is missing. {self.usage()}')
        for name, array in inputs.items():
            if name not in self.ports:
                raise invalid(f"there is no input {quoted(name)}. {self.usage()}")
            port = self.ports[name]
            if not port.takes(array.dtype) or (self.strict_shapes and not port.fits(array.shape)):
                raise invalid(
                    f'input "{port.name}" is {DTYPE_NAMES[array.dtype]} {list(array.shape)}, '
                    f"but the model takes {port}."
                )

    def takes(self, inputs: Arrays) -> bool:
        try:
            self.check(inputs, ())
        except ServingError:
            return False
        return True

    def stand_ins(self, max_bytes: int) -> list[Arrays]:
        """Requests of zeros and of ones, in a few sizes, for a model that brings no example."""
        requests: list[Arrays] = []
        for rows, width in ((1, 1), (2, 32)):
            shapes = {
                port: [n or (width if axis else rows) for axis, n in enumerate(port.shape or ())]
                for port in self.inputs
            }
            if sum(math.prod(s) * DTYPES[p.dtype].itemsize for p, s in shapes.items()) > max_bytes:
                break
            requests += [
                {
                    port.name: np.full(
                        shape, text if port.dtype == "string" else number, DTYPES[port.dtype]
                    )
                    for port, shape in shapes.items()
                }
                for number, text in ((0, b""), (1, b"1"))
            ]
        return requests


@dataclass(frozen=True)
class Interface:
    """All that the server's own process knows about a loaded model."""

    platform: str
    signatures: Mapping[str, Signature]
    independent_rows: bool = False
    is_proven: bool = True
    """Whether it has answered while it loaded: its example, or its warm-up file."""
    unservable: Mapping[str, str] = field(default_factory=dict)
    """The signatures that it has but cannot run, and why."""
    runs_alone: bool = False
    """Whether requests must never be joined or padded, whatever the settings."""
    is_published: bool = False
    """Whether a `Publisher` wrote it, so that its processes may take its successors over."""

    def signature(self, name: str, missing: Code = Code.FAILED_PRECONDITION) -> Signature:
        if name in self.unservable:
            raise ServingError(missing, f"signature {quoted(name)} {self.unservable[name]}")
        if name not in self.signatures:
            known = ", ".join(sorted(self.signatures))
            raise ServingError(missing, f"the model has no signature {quoted(name)}, only {known}.")
        return self.signatures[name]


class Servable(Protocol):
    """Created, warmed and called in a process of its own, on one thread."""

    interface: Interface

    def warm(self) -> None:
        """Do whatever the first request would wait for. Raising fails the load."""

    def predict(self, signature: str, inputs: Arrays, outputs: tuple[str, ...]) -> Arrays:
        """The arguments have passed `Signature.check`. Raises `ServingError` if they are unfit."""
