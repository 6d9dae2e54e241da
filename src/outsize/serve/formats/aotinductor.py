"""Serve an AOTInductor package, as `aoti_compile_and_package` writes it.

Its machine code reads whatever memory the sizes imply, so inputs are checked first. The package's
own checks would refuse a batch of 1, but their source, which it holds, says what it takes.
"""

import contextlib
import math
import os
import re
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import sympy
import torch

from outsize.bundles.archives import verify_archive
from outsize.bundles.libraries import Needs
from outsize.bundles.signature import input_names, result_names
from outsize.errors import BundleError
from outsize.serve.codes import Code, ServingError, invalid
from outsize.serve.formats import find_model
from outsize.serve.formats.torch_process import answering, prepare, to_array, to_tensor
from outsize.serve.servable import (
    DEFAULT_SIGNATURE,
    DTYPE_NAMES,
    DTYPES,
    Arrays,
    Interface,
    Port,
    Signature,
)
from outsize.serve.settings import Loading
from outsize.torch_private import load_compiled_package, pytree


@dataclass(frozen=True)
class Size:
    """One axis of an input."""

    low: int
    high: float
    formula: Any = None
    """In the symbols that the inputs share, if the size is free."""


def load(folder: Path, loading: Loading) -> "CompiledServable":
    device, path = prepare(loading), find_model(folder, loading.contents.file).path
    try:
        verify_archive(path)
    except BundleError as error:
        raise ServingError(Code.DATA_LOSS, str(error)) from None
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if re.search(r"/model/[^/]*wrapper\.cpp$", n)]
        source = archive.read(names[0]).decode() if names else ""
    inputs = read_inputs(source)
    if not inputs or any(dtype not in DTYPES for dtype, _ in inputs):
        raise ServingError(
            Code.UNIMPLEMENTED,
            f'{path} does not say which tensors its model "model" takes, so requests cannot be '
            "checked. Compile it again with this torch, or load it in a handler.py.",
        )
    # Torch would remove what it unpacks only if this process were to end in peace.
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TMPDIR"] = scratch
        try:
            package = load_compiled_package(path, device)
        except RuntimeError as error:
            message = f"torch {torch.__version__} cannot run {path} on {device}: {error}"
            raise ServingError(Code.FAILED_PRECONDITION, message) from error
        finally:
            os.environ["TMPDIR"] = tempfile.gettempdir()
    if (built_for := package.get_metadata()["AOTI_DEVICE_KEY"]) != device.type:
        message = f"{path} was compiled for {built_for}, but is to run on {device}. See --gpu."
        raise ServingError(Code.FAILED_PRECONDITION, message)
    # Joined offsets would point at another caller's ids, or outside them all.
    flat = [dtype for dtype, sizes in inputs if dtype.startswith("int") and len(sizes) == 1]
    has_offsets = len(flat) > 1 and re.search(r"embedding_bag\w*\(", source)
    return CompiledServable(package, inputs, device, runs_alone=bool(has_offsets))


def read_inputs(source: str) -> list[tuple[str, list[Size]]]:
    """Each input's type and sizes, from the wrapper's C++."""
    inputs = []
    for body in re.findall(r"void check_input_\d+\((.*?)\n}", source, re.DOTALL):
        if not (found := re.search(r"(\w+)_expected_dtype = aoti_torch_dtype_(\w+)\(", body)):
            return []
        name, dtype = found.groups()
        low, high = (dict(re.findall(rf"_size\[(\d+)\] {sign} (\d+)", body)) for sign in "<>")
        fixed = {axis: size for size, axis in re.findall(r"(\d+) != \w+_size\[(\d+)\]", body)}
        # Where the source does not relate the sizes, all are taken to be tied, axis by axis.
        asserted = re.search(rf"assert_size_stride\({name}, {{(.*?)}}", source)
        formulas = re.sub(r"(?<=\d)L+\b", "", asserted[1]).split(",") if asserted else []
        sizes = []
        for axis in map(str, range(len(low.keys() | high.keys() | fixed.keys()))):
            if axis in fixed:
                sizes.append(Size(int(fixed[axis]), int(fixed[axis])))
                continue
            formula = sympy.sympify(formulas[int(axis)] if formulas else f"axis{axis}")
            least = int(low.get(axis, 1))  # Torch's 2 is what it assumed, and it takes 1 too.
            sizes.append(Size(least if least > 2 else 1, float(high.get(axis, math.inf)), formula))
        inputs.append((dtype, sizes))
    return inputs


def fits(shapes: list[tuple[int, ...]], sizes: list[list[Size]]) -> bool:
    """Whether some values of the symbols give these shapes, whose ranks are right."""
    pairs = [pair for both in zip(shapes, sizes, strict=True) for pair in zip(*both, strict=True)]
    if not all(size.low <= found <= size.high for found, size in pairs):
        return False
    known: dict[Any, int] = {}
    for found, size in pairs:
        if size.formula is not None and known.setdefault(size.formula, found) != found:
            return False
    if all(formula.is_Symbol for formula in known):
        return True
    solutions = sympy.solve([formula - found for formula, found in known.items()], dict=True)
    return any(all(value.is_integer for value in each.values()) for each in solutions)


class CompiledServable:
    def __init__(
        self,
        package: Any,
        inputs: list[tuple[str, list[Size]]],
        device: torch.device,
        *,
        runs_alone: bool,
    ) -> None:
        self._package, self._device, self._runs_alone = package, device, runs_alone
        self._sizes = [sizes for _, sizes in inputs]
        specs = (pytree.treespec_loads(Needs().readable(text)) for text in package.get_call_spec())
        (args, keywords), results = (spec.unflatten(range(spec.num_leaves)) for spec in specs)
        names = input_names({f"input_{at}": arg for at, arg in enumerate(args)} | keywords)
        if len(names) != len(inputs):  # The package has dropped those that are not tensors.
            names = [f"input_{index}" for index in range(len(inputs))]
        self._inputs = tuple(
            Port(name, dtype, tuple(size.low if size.formula is None else None for size in sizes))
            for name, (dtype, sizes) in zip(names, inputs, strict=True)
        )
        self._outputs = result_names(results)
        self._describe([Port(name, "float32", None, any_number=True) for name in self._outputs])

    def _describe(self, outputs: list[Port], is_proven: bool = False) -> None:
        signatures = {DEFAULT_SIGNATURE: Signature(self._inputs, tuple(outputs))}
        self.interface = Interface(
            "torch_aoti", signatures, is_proven=is_proven, runs_alone=self._runs_alone
        )

    def warm(self) -> None:
        """Zeros show the outputs' types and ranks, unless they are refused."""
        zeros = {
            port.name: np.zeros([size.low for size in sizes], DTYPES[port.dtype])
            for port, sizes in zip(self._inputs, self._sizes, strict=True)
        }
        with contextlib.suppress(ServingError):
            results = self._run(zeros)
            ports = [Port(n, DTYPE_NAMES[a.dtype], (None,) * a.ndim) for n, a in results.items()]
            self._describe(ports, is_proven=True)

    def predict(self, signature: str, inputs: Arrays, outputs: tuple[str, ...]) -> Arrays:
        results = self._run(inputs)
        return {name: results[name] for name in outputs if name in results}

    def _run(self, inputs: Arrays) -> Arrays:
        arrays = [inputs[port.name] for port in self._inputs]
        is_typed = all(
            port.takes(array.dtype) and port.fits(array.shape)
            for port, array in zip(self._inputs, arrays, strict=True)
        )
        if not (is_typed and fits([array.shape for array in arrays], self._sizes)):
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
            raise invalid(f"the model was not compiled for {shapes}.")
        with answering(self._device):
            tensors = [to_tensor(array).to(self._device).contiguous() for array in arrays]
            results = zip(self._outputs, self._package.boxed_run(tensors), strict=True)
            return {name: to_array(result) for name, result in results if result is not None}
