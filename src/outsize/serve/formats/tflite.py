"""Serve a TFLite file with LiteRT."""

from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from outsize.serve.codes import Code, ServingError, invalid
from outsize.serve.formats import find_model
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
        return LiteServable(interpreter)
    except (RuntimeError, ValueError) as error:
        raise ServingError(Code.DATA_LOSS, f"LiteRT cannot load {path}: {error}") from error


class _MainGraph:
    """What a signature's runner offers, for a file that has no signature."""

    def __init__(self, interpreter: Any) -> None:
        self._interpreter = interpreter
        self._inputs = {each["name"]: each for each in interpreter.get_input_details()}
        self._outputs = {each["name"]: each for each in interpreter.get_output_details()}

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
    def __init__(self, interpreter: Any) -> None:
        names = list(interpreter.get_signature_list())
        runners = {name: interpreter.get_signature_runner(name) for name in names}
        if len(runners) < 2:
            runners.setdefault(DEFAULT_SIGNATURE, runners[names[0]] if names else None)
        self._runners = {name: run or _MainGraph(interpreter) for name, run in runners.items()}
        signatures = {
            name: Signature(_ports(run.get_input_details()), _ports(run.get_output_details()))
            for name, run in self._runners.items()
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
