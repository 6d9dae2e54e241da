"""The names, types and shapes of what an exported program takes and returns."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from outsize.torch_private import pytree

Form = Literal["starts", "ends", "bounds", "lengths", "other"]
_NUMBERS = {bool: "bool", int: "int64", float: "float64"}
_NUMBERS |= {torch.SymBool: "bool", torch.SymInt: "int64", torch.SymFloat: "float64"}


@dataclass(frozen=True)
class TensorSpec:
    """One input or output of a program."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    """None is a size that may differ from call to call."""

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype} [{sizes}]"


@dataclass(frozen=True)
class Ragged:
    """One input that divides others into rows."""

    divider: str
    form: Form
    """Each row's start, end or length; or with "bounds", the starts and the last end. "other" is
    none of these, or the outputs do not go by its rows."""
    values: tuple[str, ...]
    """The ids, and whatever has one item for each id."""


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    """As manifests spell it, such as `float32`."""
    return str(dtype).removeprefix("torch.")


def argument_names(program: ExportedProgram) -> list[str]:
    """The parameters of `forward` that the example filled."""
    signature = program.module_call_graph[0].signature
    if signature is not None and signature.forward_arg_names is not None:
        return list(signature.forward_arg_names)
    return [f"input_{index}" for index in range(len(program.example_inputs[0]))]


def input_specs(program: ExportedProgram) -> dict[int, TensorSpec]:
    """The tensors among the flattened arguments, by position.

    A tensor inside an argument is named by its path, as in `features.item.0`.
    """
    arguments = dict(zip(argument_names(program), program.example_inputs[0], strict=True))
    names = input_names(arguments)
    nodes = program.graph.find_nodes(op="placeholder")
    specs = zip(nodes, program.graph_signature.input_specs, strict=True)
    return _tensor_specs(names, [node for node, spec in specs if spec.kind == InputKind.USER_INPUT])


def output_specs(program: ExportedProgram, *, numbers: bool = False) -> dict[int, TensorSpec]:
    """The tensors among the flattened results, named by their keys, else `output_0` and on.

    With `numbers`, those too, as scalars.
    """
    structure = program.call_spec.out_spec
    names = result_names(structure.unflatten(range(structure.num_leaves)))
    nodes = program.graph.find_nodes(op="output")[0].args[0]
    specs = zip(nodes, program.graph_signature.output_specs, strict=True)
    results = [node for node, spec in specs if spec.kind == OutputKind.USER_OUTPUT]
    return _tensor_specs(names, results, numbers)


def input_names(arguments: dict[str, Any]) -> list[str]:
    """One for each leaf."""
    return [_dotted(path) for path, _ in pytree.tree_leaves_with_path(arguments)]


def result_names(results: Any) -> list[str]:
    """One for each leaf."""
    return [
        _dotted(path) if path and not hasattr(path[0], "idx") else f"output_{index}"
        for index, (path, _) in enumerate(pytree.tree_leaves_with_path(results))
    ]


def _tensor_specs(
    names: Sequence[str], nodes: Sequence[Any], numbers: bool = False
) -> dict[int, TensorSpec]:
    specs = {}
    for position, (name, node) in enumerate(zip(names, nodes, strict=True)):
        value = node.meta.get("val") if isinstance(node, torch.fx.Node) else node
        if isinstance(value, torch.Tensor):
            # A symbolic size that the model has pinned prints as its value.
            shape = tuple(int(size) if size.isdigit() else None for size in map(str, value.shape))
            specs[position] = TensorSpec(name, dtype_name(value.dtype), shape)
        elif numbers and type(value) in _NUMBERS:
            specs[position] = TensorSpec(name, _NUMBERS[type(value)], ())
    return specs


def path_step(key: object) -> Any:
    """The dictionary key, list index or field name that one step of a pytree path stands for."""
    return next(getattr(key, field) for field in ("key", "idx", "name") if hasattr(key, field))


def _dotted(path: pytree.KeyPath) -> str:
    return ".".join(str(path_step(key)) for key in path)
