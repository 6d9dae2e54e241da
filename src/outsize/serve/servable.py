"""What the server needs from a loaded model, whatever its format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy.typing as npt

DEFAULT_SIGNATURE = "serving_default"

Arrays = Mapping[str, npt.NDArray[Any]]


@dataclass(frozen=True)
class Port:
    """One input or output."""

    name: str
    dtype: str
    """NumPy's name for it, or `bfloat16`, or `string`."""
    shape: tuple[int | None, ...]
    raw: bool = False
    """The model parses this column itself. A protocol whose values carry their own types passes
    them on unconverted, in an array of objects."""


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


class Servable(Protocol):
    """Created, warmed and called on one thread."""

    signatures: Mapping[str, Signature]

    def warm(self) -> None:
        """Do whatever the first request would wait for. Raising fails the load."""

    def predict(self, signature: str, inputs: Arrays) -> Arrays:
        """`inputs` has every input of the signature. Raises `ServingError` if they are unfit."""
