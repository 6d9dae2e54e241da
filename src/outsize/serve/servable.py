"""The terms in which protocols and formats meet: ports, signatures and arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
    node: str = ""
    """What a TensorFlow graph calls it."""
    default: bytes = b""
    """A TensorProto, if a request may leave this input out."""

    def __str__(self) -> str:
        if self.shape is None:
            return self.dtype
        return f"{self.dtype} [{', '.join('?' if n is None else str(n) for n in self.shape)}]"

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and (
            (self.shape[:1] == (None,) and self.shape[1:] == shape[1:])  # The usual case, quickly.
            or all(size in (None, found) for size, found in zip(self.shape, shape, strict=True))
        )


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    method: str = PREDICT
    strict_shapes: bool = True

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(port.name for port in self.outputs)

    def usage(self) -> str:
        return f"The model's inputs are {', '.join(port.name for port in self.inputs)}."

    def check(self, inputs: Arrays, outputs: Sequence[str]) -> None:
        """Refuse what the model is known not to take, before it can spoil a batch."""
        defaults = 0
        for port in self.inputs:
            if (array := inputs.get(port.name)) is None:
                if port.default:
                    defaults += 1
                    continue
                raise invalid(f'input "{port.name}" is missing. {self.usage()}')
            if not (port.raw or array.dtype == DTYPES[port.dtype]) or (
                self.strict_shapes and not port.fits(array.shape)
            ):
                raise invalid(
                    f'input "{port.name}" is {DTYPE_NAMES[array.dtype]} {list(array.shape)}, '
                    f"but the model takes {port}."
                )
        if len(inputs) + defaults > len(self.inputs):
            stray = min(inputs.keys() - {port.name for port in self.inputs})
            raise invalid(f"there is no input {quoted(stray)}. {self.usage()}")
        for index, name in enumerate(outputs):
            if name not in self.output_names:
                known = ", ".join(self.output_names)
                raise invalid(f"there is no output {quoted(name)}, only {known}.")
            if name in outputs[:index]:
                raise invalid(f"output {quoted(name)} is asked for twice.")


@dataclass(frozen=True)
class Interface:
    """All that the server's own process knows about a loaded model."""

    platform: str
    signatures: Mapping[str, Signature]
    independent_rows: bool = False

    def signature(self, name: str, missing: Code = Code.FAILED_PRECONDITION) -> Signature:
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
