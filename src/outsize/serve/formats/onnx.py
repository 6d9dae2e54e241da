"""Serve a `model.onnx` with ONNX Runtime."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from outsize.serve.codes import Code, ServingError, invalid
from outsize.serve.servable import DEFAULT_SIGNATURE, DTYPES, Arrays, Interface, Port, Signature
from outsize.serve.settings import Loading

# ONNX Runtime cannot exchange the last three with NumPy.
_DTYPES = {
    f"tensor({name})": name for name in DTYPES.keys() - {"bfloat16", "complex64", "complex128"}
} | {"tensor(float)": "float32", "tensor(double)": "float64"}
_FATAL_ONLY = 4


def load(folder: Path, loading: Loading) -> "OnnxServable":
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = loading.threads
    options.log_severity_level = _FATAL_ONLY  # It would log each bad request, besides raising.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    path = folder / "model.onnx"
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no base class.
        raise ServingError(Code.DATA_LOSS, f"ONNX Runtime cannot load {path}: {error}") from None
    return OnnxServable(session)


class OnnxServable:
    def __init__(self, session: Any) -> None:
        self._session = session
        if others := [port for port in session.get_inputs() if port.type not in _DTYPES]:
            message = f'input "{others[0].name}" is a {others[0].type}, which no protocol carries.'
            raise ServingError(Code.UNIMPLEMENTED, message)
        # Outputs that are maps or sequences, as scikit-learn's converter adds, are left out.
        outputs = _ports(port for port in session.get_outputs() if port.type in _DTYPES)
        if not outputs:
            raise ServingError(Code.UNIMPLEMENTED, "none of the model's outputs is a tensor.")
        signature = Signature(_ports(session.get_inputs()), outputs)
        self.interface = Interface("onnx_onnxv1", {DEFAULT_SIGNATURE: signature})

    def warm(self) -> None:
        """The file holds no example, and the session has optimised its graph already."""

    def predict(self, signature: str, inputs: Arrays, outputs: tuple[str, ...]) -> Arrays:
        try:
            results = self._session.run(list(outputs), _map_strings(bytes.decode, inputs))
        except Exception as error:
            if "Failed to allocate memory" in str(error):
                raise MemoryError(str(error)) from None
            raise invalid(f"the model refuses these inputs: {error}") from None
        return _map_strings(str.encode, dict(zip(outputs, results, strict=True)))


def _ports(nodes: Iterable[Any]) -> tuple[Port, ...]:
    # A scalar and an unknown rank both come as [].
    return tuple(
        Port(
            node.name,
            _DTYPES[node.type],
            tuple(size if isinstance(size, int) else None for size in node.shape) or None,
        )
        for node in nodes
    )


def _map_strings(function: Any, arrays: Arrays) -> Arrays:
    each = np.frompyfunc(function, 1, 1)
    return {
        name: np.asarray(each(array), object) if array.dtype.hasobject else array
        for name, array in arrays.items()
    }
