"""Serve a `model.onnx` with ONNX Runtime."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from outsize.serve.codes import Code, ServingError, invalid
from outsize.serve.formats.faults import exhaustion, gpu_failure
from outsize.serve.servable import DEFAULT_SIGNATURE, DTYPES, Arrays, Interface, Port, Signature
from outsize.serve.settings import Gpu, Loading

# ONNX Runtime cannot exchange the last three with NumPy.
_DTYPES = {
    f"tensor({name})": name for name in DTYPES.keys() - {"bfloat16", "complex64", "complex128"}
} | {"tensor(float)": "float32", "tensor(double)": "float64"}
_FATAL_ONLY = 4
_CPU, _GPU = "CPUExecutionProvider", "CUDAExecutionProvider"
_GPU_FAULT = re.compile(r"\bCU[A-Z]+ (failure|error)\b")


def load(folder: Path, loading: Loading) -> "OnnxServable":
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = loading.threads
    options.log_severity_level = _FATAL_ONLY  # It would log each bad request, besides raising.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    path = folder / "model.onnx"
    providers = [_gpu_provider(loading.gpu, loading.gpu_fraction), _CPU] if loading.gpu else [_CPU]
    try:
        session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)
    except Exception as error:  # Its errors share no base class.
        code = Code.FAILED_PRECONDITION if _GPU_FAULT.search(str(error)) else Code.DATA_LOSS
        raise ServingError(code, f"ONNX Runtime cannot load {path}: {error}") from error
    session.disable_fallback()  # Or after one fault on the GPU, it would go on without it.
    if loading.gpu and _GPU not in session.get_providers():
        raise ServingError(
            Code.FAILED_PRECONDITION,
            f"ONNX Runtime cannot start GPU {loading.gpu.number}. Its lines in the server's log "
            "say why: usually a CUDA or cuDNN library is missing.",
        )
    return OnnxServable(session, on_gpu=bool(loading.gpu))


def _gpu_provider(gpu: Gpu, fraction: float) -> tuple[str, dict[str, object]]:
    if _GPU not in onnxruntime.get_available_providers():
        raise ServingError(
            Code.FAILED_PRECONDITION,
            f"this onnxruntime was built without CUDA, so it cannot use GPU {gpu.number}. Install "
            'onnxruntime-gpu in its place, or give the model gpu: "none" in a config file.',
        )
    if hasattr(onnxruntime, "preload_dlls"):  # It finds the libraries that pip has installed.
        onnxruntime.preload_dlls()
    options: dict[str, object] = {
        "device_id": gpu.number,
        "use_tf32": 0,
        "arena_extend_strategy": "kSameAsRequested",  # Doubling would crowd out other models.
        "cudnn_conv_algo_search": "HEURISTIC",  # The default times them all, at each new shape.
    }
    if fraction:
        options["gpu_mem_limit"] = int(gpu.total_bytes * fraction)
    return _GPU, options


class OnnxServable:
    def __init__(self, session: Any, *, on_gpu: bool) -> None:
        self._session = session
        self._on_gpu = on_gpu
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
            if self._on_gpu and _GPU_FAULT.search(str(error)) and not exhaustion(error):
                raise gpu_failure(error) from None
            raise invalid(f"the model refuses these inputs: {error}") from error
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
