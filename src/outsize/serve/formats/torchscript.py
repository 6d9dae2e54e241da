"""Serve a TorchScript file, from `torch.jit.save`.

A traced one knows its inputs' types and ranks. A scripted one says only "Tensor", so types are
guessed for the protocol that carries none, and are otherwise the client's.
"""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from outsize.bundles.archives import verify_archive
from outsize.bundles.signature import dtype_name, result_names
from outsize.errors import BundleError
from outsize.serve.codes import Code, ServingError
from outsize.serve.formats import find_model
from outsize.serve.formats.torch_process import answering, prepare, to_array, to_tensor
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
from outsize.torch_private import load_torchscript, pytree

_ADVICE = (
    "It must come from torch.jit.save. What torch.save writes lacks the model's code: save a "
    "bundle instead, or load the file in a handler.py."
)
_PLAIN = {"bool": "bool", "int": "int64", "float": "float64", "str": "string"}
_ID_PLACES = {"embedding": (1,), "embedding_bag": (1, 2), "index_select": (2,), "gather": (2,)}
_SIZES_ONLY = {"aten::numel", "aten::size", "prim::GetAttr", "prim::device", "prim::dtype"}
_VIEWS = {"contiguous", "flatten", "reshape", "select", "slice", "squeeze", "unsqueeze", "view"}
_VIEWS |= {"prim::unchecked_cast"}


def load(folder: Path, loading: Loading) -> "ScriptServable":
    device, path = prepare(loading), find_model(folder, loading.contents.file).path
    try:
        verify_archive(path, "TorchScript")
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            module, graph = load_torchscript(path, device)
    except BundleError as error:
        raise ServingError(Code.DATA_LOSS, f"{error} {_ADVICE}") from None
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        message = f"torch cannot load {path}: {cause.rstrip('.')}. {_ADVICE}"
        raise ServingError(Code.DATA_LOSS, message) from error
    if graph is None:
        raise ServingError(Code.FAILED_PRECONDITION, f"{path} has no method forward.")
    return ScriptServable(
        module.eval(), graph, device, [each.name for each in loading.contents.outputs]
    )


class ScriptServable:
    def __init__(
        self, module: Any, graph: Any, device: torch.device, declared: Sequence[str]
    ) -> None:
        """`declared` names the outputs, should the graph not show them."""
        self._module, self._device = module, device
        weights = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
        self._float = dtype_name(next(weights, torch.float32))
        # For each port: its argument, its key if that is a dictionary, and whether it is a tensor.
        self._places: dict[str, tuple[str, str | None, bool]] = {}
        self._traced: dict[str, list[int]] = {}
        needed, optional = list[Port](), list[Port]()
        arguments = list(zip(module.forward.schema.arguments, graph.inputs(), strict=True))
        for argument, value in arguments[1:]:
            has_default = argument.has_default_value()
            (optional if has_default else needed).extend(
                self._ports(argument.name, value, has_default)
            )
        layout = _layout(next(graph.outputs()), declared)
        outputs = [
            Port(name, _PLAIN.get(kind, self._float), None, any_number=kind not in _PLAIN)
            for name, kind in zip(result_names(layout), pytree.tree_leaves(layout), strict=True)
            if kind != "NoneType"
        ]
        # Joined offsets would point at another caller's ids, or outside them all.
        bags = graph.findAllNodes("aten::embedding_bag")
        self._runs_alone = any(_sources(b.inputsAt(2)) - _sources(b.inputsAt(1)) for b in bags)
        self._describe(Signature(tuple(needed), tuple(outputs), overrides=tuple(optional)))

    def _describe(self, signature: Signature) -> None:
        signatures = {DEFAULT_SIGNATURE: signature}
        self.interface = Interface(
            "pytorch_libtorch", signatures, is_proven=False, runs_alone=self._runs_alone
        )

    def _ports(self, name: str, value: Any, has_default: bool) -> Iterator[Port]:
        kind = str(value.type()).removeprefix("Optional[")
        if kind.startswith("Dict[str, Tensor]") and (keys := dict(_items_read(value))):
            for key, item in keys.items():
                self._places[f"{name}.{key}"] = name, key, True
                yield self._tensor_port(f"{name}.{key}", item)
        elif (kind := kind.rstrip("]")) == "Tensor":
            self._places[name] = name, None, True
            yield self._tensor_port(name, value)
        elif (item := kind.removeprefix("List[")) in _PLAIN:
            self._places[name] = name, None, False
            yield Port(name, _PLAIN[item], () if item == kind else (None,))
        elif not has_default:
            message = f'argument "{name}" is a {value.type()}, which no protocol carries.'
            raise ServingError(Code.UNIMPLEMENTED, message)

    def _tensor_port(self, name: str, value: Any) -> Port:
        kind = value.type()
        if kind.kind() == "TensorType" and kind.dtype() and kind.sizes() is not None:
            self._traced[name] = kind.sizes()
            return Port(name, dtype_name(kind.dtype()), (None,) * len(kind.sizes()))
        return Port(name, "int64" if _is_id(value) else self._float, None, any_number=True)

    def warm(self) -> None:
        """Zeros of the traced sizes show the outputs' types and ranks, unless they are refused."""
        signature = self.interface.signature(DEFAULT_SIGNATURE)
        if not signature.input_names <= self._traced.keys():
            return
        zeros = {p.name: np.zeros(self._traced[p.name], p.dtype) for p in signature.inputs}
        with contextlib.suppress(ServingError):
            results = self.predict(DEFAULT_SIGNATURE, zeros, signature.output_names)
            ports = (Port(n, DTYPE_NAMES[a.dtype], (None,) * a.ndim) for n, a in results.items())
            self._describe(replace(signature, outputs=tuple(ports)))

    def predict(self, signature: str, inputs: Arrays, outputs: tuple[str, ...]) -> Arrays:
        with answering(self._device), torch.no_grad():
            arguments: dict[str, Any] = {}
            for name, array in inputs.items():
                argument, key, is_tensor = self._places[name]
                value = to_tensor(array).to(self._device) if is_tensor else array.tolist()
                if key is None:
                    arguments[argument] = value
                else:
                    arguments.setdefault(argument, {})[key] = value
            try:
                result = self._module(**arguments)
            except (RuntimeError, torch.jit.Error) as error:  # It begins with the model's source.
                raise RuntimeError(str(error).strip().rpartition("\n")[2]) from error
            results = _by_name(result)
            for name in outputs:
                if results.get(name) is None:
                    raise ValueError(f'it gives no output "{name}" for them.')
            return {name: _to_array(results[name]) for name in outputs}


def _is_values(result: Any) -> bool:
    """A list of strings or numbers is one output."""
    return isinstance(result, list) and not any(isinstance(r, torch.Tensor) for r in result[:1])


def _by_name(result: Any) -> dict[str, Any]:
    layout = pytree.tree_map(lambda _: 0, result, is_leaf=_is_values)
    return dict(zip(result_names(layout), pytree.tree_leaves(result, _is_values), strict=True))


def _to_array(result: Any) -> Array:
    if isinstance(result, str):
        return np.array(result.encode(), object)
    if isinstance(result, list) and result and isinstance(result[0], str):
        return np.array([text.encode() for text in result], object)
    return to_array(result)


def _is_id(value: Any) -> bool:
    for use in value.uses():
        operator = use.user.kind().removeprefix("aten::")
        if use.offset in _ID_PLACES.get(operator, ()):
            return True
        if operator == "prim::Return" and (branch := use.user.owningBlock().owningNode()):
            if branch.kind() == "prim::If" and _is_id(branch.outputsAt(use.offset)):
                return True
        elif operator in _VIEWS and not use.offset and _is_id(use.user.output()):
            return True
    return False


def _sources(value: Any) -> set[int]:
    """The arguments on whose values it depends."""
    pending, seen, sources = [value], set(), set()
    while pending:
        node = (value := pending.pop()).node()
        if value.unique() in seen or node.kind() in _SIZES_ONLY:
            continue
        if node.kind() == "prim::Param":
            sources.add(value.unique())
        seen.add(value.unique())
        results = [list(block.outputs()) for block in node.blocks()]
        if node.kind() == "prim::If":
            pending += [branch[value.offset()] for branch in results]
        else:
            pending += [*node.inputs(), *(result for body in results for result in body)]
    return sources


def _items_read(dictionary: Any) -> Iterator[tuple[str, Any]]:
    for node in (use.user for use in dictionary.uses()):
        if node.kind() == "aten::__getitem__" and (key := node.inputsAt(1).toIValue()):
            yield key, node.output()


def _field_names(spelled: str) -> list[str]:
    """From a type such as `NamedTuple(a : Tensor, b : (int, int))`. A plain tuple has none."""
    inner, count = spelled.partition("(")[2], 1
    while count:
        inner, count = re.subn(r"\([^()]*\)", "", inner)
    return re.findall(r"(\w+) : ", inner)


def _layout(value: Any, declared: Sequence[str]) -> Any:
    """The result's structure, with the name of a type for each leaf."""
    kind, node = value.type(), value.node()
    parts = list(node.inputs()) if node.kind().endswith("Construct") else []
    if kind.kind() == "TupleType":
        items = [_layout(part, ()) for part in parts] or list(map(str, kind.elements()))
        names = _field_names(kind.str())
        return dict(zip(names, items, strict=True)) if names else items
    if (item := str(kind).removeprefix("List[").rstrip("]")) in _PLAIN:
        return item
    changes = [use.user for use in value.uses() if use.user.kind().startswith("aten::")]
    if kind.kind() == "DictType":
        for change in (each for each in changes if each.kind() == "aten::_set_item"):
            parts += list(change.inputs())[1:]
        keys = [part.toIValue() for part in parts[::2]]
        if keys and None not in keys:
            return {key: _layout(part, ()) for key, part in zip(keys, parts[1::2], strict=True)}
        if declared:
            return dict.fromkeys(declared, "Tensor")
    elif kind.kind() == "ListType":
        if parts and not changes:
            return [_layout(part, ()) for part in parts]
        if declared:
            return ["Tensor"] * len(declared)
    else:
        return str(kind)
    message = f"it returns a {kind} whose items cannot be told from its code. Use a handler.py."
    raise ServingError(Code.UNIMPLEMENTED, message)
