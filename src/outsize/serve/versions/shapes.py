"""The shapes that a config.pbtxt puts between clients and a model: reshapes, and the most rows."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from outsize.serve.codes import Code, ServingError, invalid
from outsize.serve.servable import DEFAULT_SIGNATURE, Array, Arrays, Interface, Port
from outsize.serve.settings import Execution, Reshape, Shape


class Shapes:
    def __init__(self, execution: Execution) -> None:
        self._max_rows = execution.max_rows
        self._inputs = {reshape.name: reshape for reshape in execution.input_reshapes}
        self._outputs = {reshape.name: reshape for reshape in execution.output_reshapes}

    def __bool__(self) -> bool:
        return bool(self._max_rows or self._inputs or self._outputs)

    def show(self, interface: Interface) -> Interface:
        """The model's interface, as clients are to see it."""
        if not (self._inputs or self._outputs):
            return interface
        own = interface.signature(DEFAULT_SIGNATURE)
        inputs, outputs = _shown(own.inputs, self._inputs), _shown(own.outputs, self._outputs)
        shown = replace(own, inputs=inputs, outputs=outputs, strict_shapes=True)
        return replace(interface, signatures={**interface.signatures, DEFAULT_SIGNATURE: shown})

    def inward(self, inputs: Arrays) -> Arrays:
        for array in inputs.values() if self._max_rows else ():
            if array.ndim and len(array) > self._max_rows:
                most = self._max_rows
                raise invalid(f"the request has {len(array)} rows, but max_batch_size is {most}.")
        return {
            name: _reshaped(array, r.outer, r.inner) if (r := self._inputs.get(name)) else array
            for name, array in inputs.items()
        }

    def outward(self, outputs: Arrays) -> Arrays:
        return {
            name: _reshaped(array, r.inner, r.outer) if (r := self._outputs.get(name)) else array
            for name, array in outputs.items()
        }


def _shown(ports: Iterable[Port], reshapes: Mapping[str, Reshape]) -> tuple[Port, ...]:
    return tuple(
        replace(port, shape=reshapes[port.name].outer) if port.name in reshapes else port
        for port in ports
    )


def _reshaped(array: Array, old: Shape, new: Shape) -> Array:
    """The axes of any size keep their sizes, in order."""
    if not (declared := Port("", "tensor", old)).fits(array.shape):
        message = f"the model's configuration reshapes a {declared}, not {list(array.shape)}."
        raise ServingError(Code.FAILED_PRECONDITION, message)
    free = (found for size, found in zip(old, array.shape, strict=True) if size is None)
    return array.reshape([next(free) if size is None else size for size in new])
