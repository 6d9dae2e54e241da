"""Read a plain graph straight from its JSON, for a command that calls it a few times and ends.

Torch's reader imports its compiler and SymPy and works out every size, which takes longer than
importing torch. A plain graph is a list of aten's operators and Outsize's, from tensors to tensors,
whose weights all lie in the bundle's other files. The same operators run, so the bits are the same.
"""

import copy
import functools
import json
import math
import operator
import zipfile
from collections.abc import Callable, Sequence, Set
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, TensorArgument
from torch.fx import Graph, GraphModule, Node

from outsize.bundles.graph import guard_lookups
from outsize.bundles.program import Program
from outsize.devices.choice import HOST
from outsize.tables.interface import look_up
from outsize.torch_private import pytree

# As `torch.export` numbers them. Within a major version of its schema, they do not change.
_SCHEMA = 8
_DTYPES = {1: torch.uint8, 4: torch.int32, 5: torch.int64, 6: torch.float16, 7: torch.float32}
_DTYPES |= {8: torch.float64, 12: torch.bool, 13: torch.bfloat16}
_ENUMS: dict[str, dict[int, object]] = {
    "as_scalar_type": dict(_DTYPES),
    "as_layout": {7: torch.strided},
    "as_memory_format": {1: torch.contiguous_format, 4: torch.preserve_format},
}
_BY_KEYWORD = {1: False, 2: True}
_HELD = {"parameter": InputKind.PARAMETER, "buffer": InputKind.BUFFER}
_HELD["tensor_constant"] = InputKind.CONSTANT_TENSOR
_OPERATORS = {"torch.ops.aten": torch.ops.aten, "torch.ops.outsize": torch.ops.outsize}


class PlainGraph:
    """It has the `graph`, `graph_signature`, `state_dict` and `constants` of an `ExportedProgram`.

    Raises `LookupError`, `ValueError` or whatever else if the graph is not plain.
    """

    def __init__(self, path: Path, stored: Set[str]) -> None:
        with zipfile.ZipFile(path) as archive:
            [name] = (name for name in archive.namelist() if name.endswith("/models/model.json"))
            saved = json.loads(archive.read(name))
        module, limits = saved["graph_module"], saved["range_constraints"].values()
        call = module["module_call_graph"][0]["signature"]
        self.graph, self.constants = Graph(), dict[str, Tensor]()
        self.state_dict = dict.fromkeys(stored, torch.zeros(1))
        self._nodes: dict[str, Node] = {}
        self._declared: list[dict[str, Any]] = []
        specs = [self._input(each, module["graph"]) for each in module["signature"]["input_specs"]]
        self.graph_signature = ExportGraphSignature(specs, [])
        for node in module["graph"]["nodes"]:
            self._add(node)
        results = module["signature"]["output_specs"]
        self.graph.output([self._value(each["user_output"]["arg"]) for each in results])
        self.out_spec = pytree.treespec_loads(call["out_spec"])
        self._names, self._guards = call["forward_arg_names"], saved["guards_code"]
        flat = pytree.tree_structure((tuple(self._names), {}))
        if (
            saved["schema_version"]["major"] != _SCHEMA
            or pytree.treespec_loads(call["in_spec"]) != flat
            or any((each["min_val"] or 0) > 2 or each["max_val"] is not None for each in limits)
            or not stored >= {spec.target for spec in specs if spec.target}
        ):
            raise ValueError("it has another schema, nested inputs, bounds or weights of its own")

    def takes(self, args: Sequence[object]) -> bool:
        """Whether it is certain that the graph was exported for these."""
        sizes: dict[str, int] = {}
        if len(args) != len(self._declared):
            return False
        for tensor, declared in zip(args, self._declared, strict=True):
            if not (isinstance(tensor, Tensor) and tensor.is_cpu and tensor.is_contiguous()):
                return False
            if (tensor.dtype, tensor.dim()) != (declared["dtype"], len(declared["sizes"])):
                return False
            for size, wanted in zip(tensor.shape, declared["sizes"], strict=True):
                if size != (wanted if type(wanted) is int else sizes.setdefault(wanted, size)):
                    return False
        given: dict[str, Any] = dict(zip(self._names, args, strict=True))
        for name in self._names:  # What went to `*rest` is named `rest_0` and on.
            rest, _, place = name.rpartition("_")
            if place.isdecimal() and rest not in self._names:
                given.setdefault(rest, {})[int(place)] = given[name]
        names = {"L": given, "math": math, "torch": torch}
        try:  # They are Python, which torch would run too.
            return all(eval(guard, names) for guard in self._guards)
        except Exception:
            return False

    def _input(self, saved: dict[str, Any], graph: dict[str, Any]) -> InputSpec:
        [(kind, spec)] = saved.items()
        is_given = kind == "user_input"
        name = (spec["arg"]["as_tensor"] if is_given else spec["arg"])["name"]
        self._nodes[name] = node = self.graph.placeholder(name)
        if not is_given:
            target = spec[f"{kind}_name"]
            return InputSpec(_HELD[kind], TensorArgument(node.name), target, spec.get("persistent"))
        declared = graph["tensor_values"][name]
        sizes = [*map(_size, declared["sizes"])]
        self._declared.append({"dtype": _DTYPES[declared["dtype"]], "sizes": sizes})
        return InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None)

    def _add(self, saved: dict[str, Any]) -> None:
        args, kwargs = [], {}
        for given in saved["inputs"]:
            if _BY_KEYWORD[given["kind"]]:
                kwargs[given["name"]] = self._value(given["arg"])
            else:
                args.append(self._value(given["arg"]))
        node = self.graph.call_function(_operator(saved["target"]), tuple(args), kwargs)
        results = saved["outputs"]
        if len(results) == 1 and "as_tensors" in results[0]:
            results = [{"as_tensor": each} for each in results[0]["as_tensors"]]
        elif len(results) == 1:
            self._name(results[0], node)
            return
        for place, result in enumerate(results):
            self._name(result, self.graph.call_function(operator.getitem, (node, place)))

    def _name(self, result: dict[str, Any], node: Node) -> None:
        [(kind, value)] = result.items()
        if kind != "as_none":
            self._nodes[value["name" if kind == "as_tensor" else "as_name"]] = node

    def _value(self, saved: dict[str, Any]) -> Any:
        [(kind, value)] = saved.items()
        match kind:
            case "as_int" | "as_ints" | "as_bool" | "as_bools" | "as_string":
                return value
            case "as_none":
                return None
            case "as_float":
                return float(value)  # Infinity is a text.
            case "as_name":
                return self._nodes[value]
            case "as_tensor":
                return self._nodes[value["name"]]
            case "as_tensors":
                return [self._nodes[each["name"]] for each in value]
            case "as_sym_int" | "as_sym_bool":
                return self._value(value)
            case "as_sym_ints" | "as_optional_tensors":
                return [*map(self._value, value)]
            case "as_device" if value["type"] == HOST.type:
                return HOST
        return _ENUMS[kind][value]


def _operator(name: str) -> Any:
    if name.startswith("_operator."):  # on sizes
        return getattr(operator, name.removeprefix("_operator."))
    space, packet, overload = name.rsplit(".", 2)
    return getattr(getattr(_OPERATORS[space], packet), overload)


def _size(saved: dict[str, Any]) -> int | str:
    """A number, or the name of a free size."""
    size: int | str = saved["as_int"] if "as_int" in saved else saved["as_expr"]["expr_str"]
    if isinstance(size, str) and not size.startswith("Symbol("):
        raise ValueError("one size follows from another")
    return size


class PlainProgram:
    """Stands in for the `Program` that `read` gives, and leaves to that all but plain calls."""

    device = HOST

    def __init__(self, exported: PlainGraph, read: Callable[[], Program]) -> None:
        self.exported, self._read = exported, functools.cache(read)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not (plain := self.exported).takes(args):
            return self._read()(*args, **kwargs)
        given, specs = iter(args), plain.graph_signature.input_specs
        inputs = [plain.state_dict[spec.target] if spec.target else next(given) for spec in specs]
        with torch.no_grad():
            return plain.out_spec.unflatten(self._module.forward(*inputs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._read(), name)

    @functools.cached_property
    def _module(self) -> GraphModule:
        graph = copy.deepcopy(self.exported.graph)
        # A call of the operator itself would import torch's compiler.
        for node in graph.find_nodes(op="call_function", target=torch.ops.outsize.lookup.default):
            node.target, node.args = look_up, (*node.args, None)
        guard_lookups(module := GraphModule({}, graph), on_gpu=False)
        return module
