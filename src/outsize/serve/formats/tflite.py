"""Serve a TFLite file with LiteRT."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import Model
from flatbuffers import flexbuffers

from outsize.serve.codes import Code, ServingError, invalid
from outsize.serve.formats import find_model
from outsize.serve.schema import parse
from outsize.serve.servable import (
    DEFAULT_SIGNATURE,
    DTYPE_NAMES,
    Array,
    Arrays,
    Interface,
    Port,
    Signature,
)
from outsize.serve.settings import Loading


def load(folder: Path, loading: Loading) -> "LiteServable":
    path = find_model(folder, loading.contents.file).path
    if loading.gpu:
        message = f'{path} runs only on the CPU. Give the model gpu: "none" in a config file.'
        raise ServingError(Code.FAILED_PRECONDITION, message)
    try:
        interpreter = Interpreter(model_path=str(path), num_threads=loading.threads)
        interpreter.allocate_tensors()
        return LiteServable(interpreter, path)
    except (RuntimeError, ValueError) as error:
        raise ServingError(Code.DATA_LOSS, f"LiteRT cannot load {path}: {error}") from error


def _tensorflow_signatures(path: Path) -> dict[str, Any]:
    """The SignatureDefs that TensorFlow Serving reads from a file's metadata."""
    with path.open("rb") as file:
        model = Model.GetRootAs(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == b"signature_defs_metadata":
            found = flexbuffers.GetRoot(model.Buffers(entry.Buffer()).DataAsNumpy().tobytes()).AsMap
            return {
                key.AsKey: parse("tensorflow.SignatureDef", bytes(value.AsStringBytes))
                for key, value in zip(found.Keys, found.Values, strict=True)
            }
    return {}


def _renamed(details: dict[str, Any], infos: Any) -> dict[str, Any]:
    """The converter may have dropped a tensor's ":0"."""
    renamed = {}
    for name, info in infos.items():
        if not (found := details.get(info.name) or details.get(info.name.removesuffix(":0"))):
            raise ValueError(f'its signature names the tensor "{info.name}", which it lacks.')
        renamed[name] = found
    return renamed


class _MainGraph:
    """What a signature's runner offers, for a file that has no signature of LiteRT's."""

    def __init__(self, interpreter: Any, signature: Any = None) -> None:
        self._interpreter = interpreter
        self._inputs = {each["name"]: each for each in interpreter.get_input_details()}
        self._outputs = {each["name"]: each for each in interpreter.get_output_details()}
        if signature is not None:
            self._inputs = _renamed(self._inputs, signature.inputs)
            self._outputs = _renamed(self._outputs, signature.outputs)

    def get_input_details(self) -> dict[str, Any]:
        return self._inputs

    def get_output_details(self) -> dict[str, Any]:
        return self._outputs

    def __call__(self, /, **inputs: Array) -> Arrays:
        interpreter = self._interpreter
        for name, array in inputs.items():
            interpreter.resize_tensor_input(self._inputs[name]["index"], array.shape)
        interpreter.allocate_tensors()
        for name, array in inputs.items():
            interpreter.set_tensor(self._inputs[name]["index"], array)
        interpreter.invoke()
        return {name: interpreter.get_tensor(each["index"]) for name, each in self._outputs.items()}


class LiteServable:
    def __init__(self, interpreter: Any, path: Path) -> None:
        names = list(interpreter.get_signature_list())
        runners = {name: interpreter.get_signature_runner(name) for name in names} or {
            name: _MainGraph(interpreter, signature)
            for name, signature in (
                _tensorflow_signatures(path) or {DEFAULT_SIGNATURE: None}
            ).items()
        }
        if len(runners) == 1:
            runners.setdefault(DEFAULT_SIGNATURE, *runners.values())
        self._runners = runners
        # As in TensorFlow Serving, an older file's inputs are resized to fit a request.
        signatures = {
            name: Signature(
                _ports(run.get_input_details()),
                _ports(run.get_output_details()),
                strict_shapes=bool(names),
            )
            for name, run in runners.items()
        }
        self.interface = Interface("tensorflow_lite", signatures, is_proven=False)

    def warm(self) -> None:
        """The file holds no example."""

    def predict(self, signature: str, inputs: Arrays, outputs: tuple[str, ...]) -> Arrays:
        try:
            results = self._runners[signature](**inputs)
        except (RuntimeError, ValueError) as error:
            raise invalid(f"the model refuses these inputs: {error}") from error
        return {name: _to_array(results[name]) for name in outputs}


def _ports(details: dict[str, Any]) -> tuple[Port, ...]:
    ports = []
    for name, each in sorted(details.items()):
        dtype = np.dtype(each["dtype"])
        if dtype.kind != "S" and dtype not in DTYPE_NAMES:
            message = f'"{name}" is {dtype}, which no protocol carries.'
            raise ServingError(Code.UNIMPLEMENTED, message)
        shape = tuple(int(size) if size >= 0 else None for size in each["shape_signature"])
        # A scalar and an unknown rank both come as [].
        ports.append(Port(name, DTYPE_NAMES.get(dtype, "string"), shape or None))
    return tuple(ports)


def _to_array(result: Any) -> Array:
    array = np.asarray(result)
    return array.astype(object) if array.dtype.kind == "S" else array
