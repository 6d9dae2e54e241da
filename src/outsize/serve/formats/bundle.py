"""Serve a bundle: raw columns if it has an encoding, else the tensors of its `forward`."""

from collections.abc import Iterable
from pathlib import Path

import torch

from outsize import bundles
from outsize.bundles.signature import TensorSpec
from outsize.errors import BundleError, OutsizeError
from outsize.serve.codes import Code, ServingError, invalid
from outsize.serve.servable import DEFAULT_SIGNATURE, Arrays, Port, Signature


def load(folder: Path) -> "BundleServable":
    try:
        return BundleServable(bundles.load(folder))
    except BundleError as error:
        raise ServingError(Code.DATA_LOSS, str(error)) from error


class BundleServable:
    def __init__(self, bundle: bundles.Bundle) -> None:
        self._bundle = bundle
        inputs = _ports(bundle.program.inputs)
        if encoding := bundle.encoding:
            inputs = (
                *(Port(name, "string", (None,), raw=True) for name in encoding.categorical),
                *(Port(name, "float32", (None,), raw=True) for name in encoding.numeric),
            )
        self.signatures = {DEFAULT_SIGNATURE: Signature(inputs, _ports(bundle.program.outputs))}

    def warm(self) -> None:
        self._bundle.program.run(self._bundle.program.example())
        if encoding := self._bundle.encoding:
            encoding.encode({name: [0] for name in encoding.inputs})

    def predict(self, signature: str, inputs: Arrays) -> Arrays:
        try:
            if self._bundle.encoding:
                outputs = self._bundle.predict({name: a.tolist() for name, a in inputs.items()})
            else:
                tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
                outputs = self._bundle.program.run(tensors)
        except MemoryError as error:
            raise ServingError(Code.RESOURCE_EXHAUSTED, str(error) or "out of memory.") from None
        except (IndexError, RuntimeError, ValueError) as error:
            # The graph has run on its example, so it is these inputs that it cannot take.
            if "can't allocate memory" in str(error):
                raise ServingError(Code.RESOURCE_EXHAUSTED, str(error)) from None
            preface = "" if isinstance(error, OutsizeError) else "the model refuses these inputs: "
            raise invalid(f"{preface}{error}") from None
        return {name: tensor.numpy(force=True) for name, tensor in outputs.items()}


def _ports(specs: Iterable[TensorSpec]) -> tuple[Port, ...]:
    return tuple(Port(spec.name, spec.dtype, spec.shape) for spec in specs)
