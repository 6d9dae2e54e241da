"""Run an exported program, after checking that the arguments are ones it was exported for."""

import contextlib
import copy
import functools
import inspect
import itertools
import keyword
import logging
import threading
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from outsize.bundles.graph import guard_lookups, place_tensors, redirect
from outsize.bundles.prepared import Array, Prepared
from outsize.bundles.ragged import find_ragged
from outsize.bundles.signature import (
    TensorSpec,
    argument_names,
    dtype_name,
    input_specs,
    output_specs,
)
from outsize.bundles.tape import Unsuitable
from outsize.bundles.tape_tracer import GUARDS
from outsize.devices.choice import HOST, is_gpu
from outsize.devices.transfers import link
from outsize.errors import ArgumentError, OutsizeError
from outsize.tables.interface import readable
from outsize.torch_private import pytree, taken_apart

_ID_DTYPES = ("int32", "int64")
_MANY_TENSORS = 1000
_MOST_SIZES = 256
_PREPARING = threading.Lock()


class Program:
    """Takes the original `forward`'s arguments, or flat tensors by name. Keeps no gradients.

    They may be on any device. The results are on `device`.
    """

    def __init__(self, exported: ExportedProgram, device: torch.device = HOST) -> None:
        self.exported, self.device = exported, device
        for_host = place_tensors(exported, device)
        self._inputs = input_specs(exported)
        self._outputs = output_specs(exported)
        self._links = {at: link(HOST if at in for_host else device) for at in self._inputs}
        self.inputs = tuple(self._inputs.values())
        self.outputs = tuple(self._outputs.values())
        self._example, self._structure = pytree.tree_flatten(tuple(exported.example_inputs[0]))
        self._parameters = inspect.Signature(
            [
                inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
                for name in argument_names(exported)
            ]
        )
        self._names = _rename_tensors(exported)
        module = exported.module()
        self._graph = module.graph if device == HOST else None
        self._prepared: Prepared | None = None
        self._passed: set[object] = set()
        guard_lookups(module, on_gpu=is_gpu(device))
        redirect(module, device)
        # `forward` holds torch's guards on sizes. The hooks around it only repeat our own checks.
        self._function, self._attributes = taken_apart(module)
        self._forward = functools.partial(self._function, _nested(self._attributes))

    def with_tensors(self, tensors: Mapping[str, torch.Tensor]) -> "Program":
        """The same graph over other values. It has no `exported`, which holds the old ones."""
        twin, attributes = copy.copy(self), dict(self._attributes)
        vars(twin).pop("exported", None)
        for name, tensor in tensors.items():
            if (old := attributes.get(self._names[name])) is not None:
                attributes[self._names[name]] = tensor if old.is_cpu else tensor.to(old.device)
        twin._attributes, twin._graph, twin._prepared = attributes, None, None
        with contextlib.suppress(Unsuitable):
            twin._prepared = self._prepared and self._prepared.with_attributes(attributes)
        twin._forward = functools.partial(self._function, _nested(attributes))
        return twin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            leaves = self._structure.flatten_up_to(self._parameters.bind(*args, **kwargs).args)
        except (TypeError, ValueError) as error:
            raise ArgumentError(
                f"the arguments are not laid out as the example's were ({error}). {self._usage()}"
            ) from None
        return self._run(leaves)

    def run(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Named inputs to named outputs. Arguments that are not tensors are the example's."""
        leaves = list(self._example)
        for position, spec in self._inputs.items():
            if spec.name not in tensors:
                raise ArgumentError(f'input "{spec.name}" is missing. {self._usage()}')
            leaves[position] = tensors[spec.name]
        results = self._prepared and self._run_prepared(self._prepared, leaves)
        results = results or pytree.tree_leaves(self._run(leaves))
        return {spec.name: results[position] for position, spec in self._outputs.items()}

    def run_arrays(self, arrays: Mapping[str, Array]) -> dict[str, Array] | None:
        """As `run` without torch, if it is prepared and has run such types and shapes before."""
        if self._prepared:
            inputs = [np.ascontiguousarray(arrays[spec.name]) for spec in self.inputs]
            if _sizes(inputs) in self._passed and (results := self._prepared.run(inputs)):
                return {spec.name: results[place] for place, spec in self._outputs.items()}
        return None

    def prepare(self) -> None:
        """From now on `run` uses one kernel, if the graph suits that and they agree on a trial."""
        with _PREPARING if self._graph else contextlib.nullcontext():
            if self._graph and len(self._inputs) == len(self._example):
                self._prepare(self._graph)
            self._graph = None

    def _prepare(self, graph: torch.fx.Graph) -> None:
        ragged = {
            name for each in find_ragged(self.exported) for name in (each.divider, *each.values)
        }
        lists = {at for at, spec in self._inputs.items() if spec.name in ragged}
        try:
            prepared = Prepared(graph, self._attributes, lists)
            for inputs in prepared.trials(self._example):
                self._check(prepared, inputs)
        except Exception as error:  # No graph that torch can run may fail for want of a tape.
            cause = error if isinstance(error, Unsuitable) else f"preparing it raised {error!r}"
            logging.getLogger("outsize.bundles").debug("Torch runs the graph, as %s.", cause)
        else:
            self._prepared = prepared

    def _check(self, prepared: Prepared, inputs: list[torch.Tensor]) -> None:
        try:
            wanted = pytree.tree_leaves(self._run(list(inputs)))
        except (OutsizeError, IndexError, RuntimeError) as error:
            raise Unsuitable(f"it refuses a trial: {error}") from None
        found = prepared.run([tensor.numpy() for tensor in inputs]) or ()
        for ours, theirs in zip(map(torch.from_numpy, found), wanted, strict=False):
            size = float(theirs.nan_to_num(0, 0, 0).abs().max())
            if ours.shape == theirs.shape and ours.allclose(
                theirs, 1e-5, 1e-5 * size, equal_nan=True
            ):
                wanted = wanted[1:]
        if wanted:
            raise Unsuitable("a trial has come out otherwise")

    def _run_prepared(self, prepared: Prepared, leaves: list[Any]) -> list[torch.Tensor] | None:
        inputs = [readable(_conform(leaves[at], spec).cpu()) for at, spec in self._inputs.items()]
        arrays = [tensor.numpy(force=True) for tensor in inputs]
        # Torch's guards are slow, and on these inputs they depend on the sizes alone.
        if (sizes := _sizes(arrays)) not in self._passed:
            try:
                self._attributes.get(GUARDS, lambda *_: None)(*inputs)
            except AssertionError:
                return None
            self._passed = {*itertools.islice(self._passed, _MOST_SIZES), sizes}
        if (results := prepared.run(arrays)) is None:
            # Torch names a bad input, or else verifies the rows that it reads.
            found = self._run(list(inputs))
            if (results := prepared.run(arrays)) is None:
                return pytree.tree_leaves(found)
        return [*map(torch.from_numpy, results)]

    def include_numbers(self) -> None:
        """From now on `outputs` and `run` also have the results that are Python numbers."""
        self._outputs = output_specs(self.exported, numbers=True)
        self.outputs = tuple(self._outputs.values())

    def example(self) -> dict[str, torch.Tensor]:
        """Inputs that `run` accepts."""
        return {spec.name: self._example[at].clone() for at, spec in self._inputs.items()}

    def _run(self, leaves: list[Any]) -> Any:
        for position, example in enumerate(self._example):
            if spec := self._inputs.get(position):
                leaves[position] = self._links[position].up(_conform(leaves[position], spec)).get()
            elif type(leaves[position]) is not type(example):
                raise ArgumentError(
                    f"an argument that was {example!r} in the example is now "
                    f"a {type(leaves[position]).__name__}. The graph was exported for the former."
                )
        try:
            with torch.no_grad():
                return self._forward(*self._structure.unflatten(leaves))
        except AssertionError as error:
            shapes = ", ".join(f"{s.name} {list(leaves[i].shape)}" for i, s in self._inputs.items())
            raise ArgumentError(f"the model was not exported for {shapes}. {error}") from None

    def _usage(self) -> str:
        return f"The model takes {', '.join(f'{spec.name}: {spec}' for spec in self.inputs)}."


def _sizes(arrays: list[Array]) -> object:
    return tuple([(array.dtype, array.shape) for array in arrays])


def _nested(attributes: Mapping[str, Any]) -> SimpleNamespace:
    """An object that has each under its dotted name, and finds it sooner than a module would."""
    root = SimpleNamespace()
    for name, value in attributes.items():
        holder, (*path, last) = root, name.split(".")
        for part in path:
            holder = vars(holder).setdefault(part, SimpleNamespace())
        setattr(holder, last, value)
    return root


def _rename_tensors(exported: ExportedProgram) -> dict[str, str]:
    """Torch generates `self.tables.class.weight`, but uses `getattr` if a name has a space.

    It also searches all of a module's children for each tensor, so many get names without one.
    """
    names = [*exported.state_dict, *exported.constants]
    flat = {name: f"tensor {n}" for n, name in enumerate(names) if len(names) > _MANY_TENSORS}

    def escaped(path: str) -> str:
        parts = (f"{part} " if keyword.iskeyword(part) else part for part in path.split("."))
        return flat.get(path) or ".".join(parts)

    for holder in (exported.state_dict, exported.constants):
        for name in list(holder):
            holder[escaped(name)] = holder.pop(name)
    signature = exported.graph_signature
    for specs in (signature.input_specs, signature.output_specs):
        for spec in specs:
            spec.target = spec.target and escaped(spec.target)
    return {name: escaped(name) for name in names}


def _conform(value: object, spec: TensorSpec) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise ArgumentError(f'input "{spec.name}" must be a tensor, not a {type(value).__name__}.')
    dtype = dtype_name(value.dtype)
    if dtype != spec.dtype and dtype in _ID_DTYPES and spec.dtype in _ID_DTYPES:
        # Tables take either width, but a graph is exported for one.
        cast = value.to(getattr(torch, spec.dtype))
        if bool((cast == value).all()):
            value, dtype = cast, spec.dtype
    if (
        dtype != spec.dtype
        or value.ndim != len(spec.shape)
        or any(size not in (None, got) for size, got in zip(spec.shape, value.shape, strict=True))
    ):
        raise ArgumentError(
            f'input "{spec.name}" is {dtype} {list(value.shape)}, but the model takes {spec}.'
        )
    # The graph was traced on contiguous tensors, and may view them without asking.
    return value.contiguous()
