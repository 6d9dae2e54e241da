"""Serve an ONNX file with ONNX Runtime."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from outsize.serve.codes import Code, ServingError, invalid
from outsize.serve.formats import find_model
from outsize.serve.formats.faults import exhaustion, gpu_failure
from outsize.serve.servable import (
    DEFAULT_SIGNATURE,
    DTYPES,
    Array,
    Arrays,
    Interface,
    Port,
    Signature,
)
from outsize.serve.settings import Gpu, Loading

# ONNX Runtime cannot exchange the last three with NumPy.
_DTYPES = {
    f"tensor({name})": name for name in DTYPES.keys() - {"bfloat16", "complex64", "complex128"}
} | {"tensor(float)": "float32", "tensor(double)": "float64"}
_MAP = re.compile(r"(seq\()?map\((\w+),(tensor\(\w+\))\)\)?")
_SEQUENCE = re.compile(r"seq\((tensor\(\w+\))\)")
_FATAL_ONLY = 4
_CPU, _GPU = "CPUExecutionProvider", "CUDAExecutionProvider"
_GPU_FAULT = re.compile(r"\bCU[A-Z]+ (failure|error)\b")


def load(folder: Path, loading: Loading) -> "OnnxServable":
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = loading.threads
    options.log_severity_level = _FATAL_ONLY  # It would log each bad request, besides raising.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    path = find_model(folder, loading.contents.file).path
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
        # For each port, the graph's output that it comes from.
        self._sources: dict[Port, str] = {
            port: node.name for node in session.get_outputs() for port in _output_ports(node)
        }
        self._outputs = {port.name: port for port in self._sources}
        needed = [node for node in session.get_inputs() if not node.type.startswith("optional(")]
        others = [node for node in session.get_inputs() if node.type.startswith("optional(")]
        others += session.get_overridable_initializers()
        signature = Signature(
            tuple(_port(node, "input") for node in needed),
            tuple(self._sources),
            overrides=tuple(_port(node, "input") for node in others if _content(node) in _DTYPES),
        )
        self.interface = Interface("onnx_onnxv1", {DEFAULT_SIGNATURE: signature}, is_proven=False)

    def warm(self) -> None:
        """The file holds no example, and the session has optimised its graph already."""

    def predict(self, signature: str, inputs: Arrays, outputs: tuple[str, ...]) -> Arrays:
        ports = [self._outputs[name] for name in outputs]
        sources = [self._sources[port] for port in ports]
        try:
            results = self._session.run(sources, _map_strings(bytes.decode, inputs))
        except Exception as error:
            if self._on_gpu and _GPU_FAULT.search(str(error)) and not exhaustion(error):
                raise gpu_failure(error) from None
            raise invalid(f"the model refuses these inputs: {error}") from error
        arrays = {
            port.name: _to_array(result, port, of_keys=port.name != source)
            for port, source, result in zip(ports, sources, results, strict=True)
        }
        return _map_strings(str.encode, arrays)


def _content(node: Any) -> str:
    return re.sub(r"^optional\((.*)\)$", r"\1", node.type)


def _port(node: Any, role: str) -> Port:
    if (kind := _content(node)) not in _DTYPES:
        message = f'{role} "{node.name}" is a {node.type}, which no protocol carries.'
        raise ServingError(Code.UNIMPLEMENTED, message)
    # A scalar and an unknown rank both come as [].
    shape = tuple(size if isinstance(size, int) else None for size in node.shape) or None
    return Port(node.name, _DTYPES[kind], shape)


def _output_ports(node: Any) -> list[Port]:
    """A sequence is stacked. Maps, as of scikit-learn's classifiers, give values and keys."""
    if (found := _MAP.fullmatch(node.type)) and found[3] in _DTYPES:
        shape = (None, None) if found[1] else (None,)
        keys = Port(f"{node.name}.keys", found[2], shape)
        return [Port(node.name, _DTYPES[found[3]], shape), keys]
    if (found := _SEQUENCE.fullmatch(node.type)) and found[1] in _DTYPES:
        return [Port(node.name, _DTYPES[found[1]], None)]
    return [_port(node, "output")]


def _to_array(result: Any, port: Port, *, of_keys: bool) -> Array:
    if isinstance(result, np.ndarray):
        return result

    def listed(item: Any) -> Any:
        return list(item if of_keys else item.values()) if isinstance(item, dict) else item

    if result is None:
        raise invalid(f'the model gives no output "{port.name}" for these inputs.')
    if isinstance(result, dict):
        return np.array(listed(result), DTYPES[port.dtype])
    if not result:
        return np.empty((0,) * len(port.shape or [None]), DTYPES[port.dtype])
    parts = [np.asarray(listed(item), DTYPES[port.dtype]) for item in result]
    if len({part.shape for part in parts}) > 1:
        message = f'the items of output "{port.name}" differ in shape, which no protocol carries.'
        raise ServingError(Code.UNIMPLEMENTED, message)
    return np.stack(parts)


def _map_strings(function: Any, arrays: Arrays) -> Arrays:
    each = np.frompyfunc(function, 1, 1)
    return {
        name: np.asarray(each(array), object) if array.dtype.hasobject else array
        for name, array in arrays.items()
    }
