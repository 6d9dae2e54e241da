"""Put an exported program on a device. What only tables' lookups read stays on the host."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from outsize.bundles.state import identity, like
from outsize.devices.choice import HOST, is_gpu
from outsize.tables.operator import look_up
from outsize.tables.serving.sources import source_of

aten = torch.ops.aten
_LOOKUP = torch.ops.outsize.lookup.default


def place_tensors(exported: ExportedProgram, device: torch.device) -> set[int]:
    """Move the weights and constants. The example goes to the host.

    Return the positions of the arguments that are best left on the host.
    """
    # Tied weights stay tied. The originals are kept, so that no other tensor gets their address.
    moved: dict[tuple[object, torch.device], tuple[Tensor, Tensor]] = {}
    arguments = []
    nodes = exported.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, exported.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            arguments.append(node)
            continue
        holder: Any = (
            exported.state_dict if spec.target in exported.state_dict else exported.constants
        )
        if not isinstance(tensor := holder.get(spec.target), Tensor) or source_of(tensor):
            continue
        home = HOST if _is_only_looked_up(node) else device
        if tensor.device != home and not tensor.is_meta:
            if (key := (identity(tensor), home)) not in moved:
                moved[key] = tensor, tensor.detach().to(home)
            holder[spec.target] = like(tensor, moved[key][1])
    exported._example_inputs = pytree.tree_map_only(
        Tensor, lambda each: each if each.is_meta else each.cpu(), exported.example_inputs
    )
    return {position for position, node in enumerate(arguments) if _is_only_looked_up(node)}


def redirect(module: GraphModule, device: torch.device) -> None:
    """Have the operators of a program's module compute on `device`."""

    def redirected(value: Any) -> Any:
        return device if isinstance(value, torch.device) and value.type != "meta" else value

    for part in graphs(module):
        for node in list(part.graph.nodes):
            if _devices(node):
                node.args, node.kwargs = map_aggregate((node.args, node.kwargs), redirected)
            if not is_gpu(device):
                continue
            if node.target is _LOOKUP:
                _replace(node, look_up, (*node.args, device))
            elif node.target is aten.view.default:  # A GPU's results may have other strides.
                _replace(node, aten.reshape.default, node.args)
            elif node.target is torch.ops.higher_order.wrap_with_autocast:
                node.update_arg(0, device.type)
        part.recompile()


def graphs(module: GraphModule) -> Iterator[GraphModule]:
    """The module and its branches."""
    return (part for part in module.modules() if isinstance(part, GraphModule))


def _is_only_looked_up(node: Node) -> bool:
    """Whether its values reach nothing but lookups, whole or as views, such as columns."""

    def is_harmless(user: Node) -> bool:
        if user.target in (_LOOKUP, aten.sym_size.int):
            return True
        if inner := _within_branches(node, user):
            return all(map(_is_only_looked_up, inner))
        is_view = user.target is operator.getitem or getattr(user.target, "is_view", False)
        return is_view and user.args[0] is node and not _devices(user) and _is_only_looked_up(user)

    return all(map(is_harmless, node.users))


def _within_branches(node: Node, user: Node) -> list[Node]:
    """What `node` becomes as an operand of a `cond`, or of a block such as `no_grad`."""
    inner = []
    leaves = pytree.tree_leaves(user.args)
    for leaf in leaves:
        if isinstance(leaf, Node) and leaf.op == "get_attr":
            branch = operator.attrgetter(str(leaf.target))(user.graph.owning_module)
            if not isinstance(branch, GraphModule):
                continue
            formals = branch.graph.find_nodes(op="placeholder")
            pairs = zip(reversed(leaves), reversed(formals), strict=False)
            inner += [formal for given, formal in pairs if given is node]
    return inner


def _devices(node: Node) -> list[torch.device]:
    leaves = pytree.tree_leaves((node.args, node.kwargs))
    return [leaf for leaf in leaves if isinstance(leaf, torch.device)]


def _replace(node: Node, function: Any, args: tuple[Any, ...]) -> None:
    with node.graph.inserting_before(node):
        node.replace_all_uses_with(node.graph.call_function(function, args))
    node.graph.erase_node(node)
