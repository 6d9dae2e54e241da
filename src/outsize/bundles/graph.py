"""Changes to an exported graph: its device, checks before torch's lookups, and named tuples.

On a GPU, what only tables' lookups read stays on the host. Torch's own lookups are checked, since
bad offsets can crash the process, and on a GPU a bad id ends its use of CUDA. Torch cannot write
the class of a named tuple to a file, so results come back as new classes with the same fields.
"""

import collections
import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from outsize.bundles.tensors import TORCH_BAGS, TORCH_LOOKUPS, identity, like
from outsize.devices.choice import HOST, is_gpu
from outsize.errors import ArgumentError, IdError
from outsize.tables.interface import look_up, verifier_of
from outsize.torch_private import pytree, set_example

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
        if not isinstance(tensor := holder.get(spec.target), Tensor):
            continue
        home = HOST if _is_only_looked_up(node) else device
        if tensor.device != home and not tensor.is_meta:
            if (key := (identity(tensor), home)) not in moved:
                moved[key] = tensor, tensor.detach().to(home)
            holder[spec.target] = like(tensor, moved[key][1])
    on_host = pytree.tree_map_only(
        Tensor, lambda each: each if each.is_meta else each.cpu(), exported.example_inputs
    )
    set_example(exported, on_host)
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
                _replace_node(node, look_up, (*node.args, device))
            elif node.target is aten.view.default:  # A GPU's results may have other strides.
                _replace_node(node, aten.reshape.default, node.args)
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
        if user.target is torch.ops.outsize.search.default:  # It answers where its queries are.
            return node is not user.args[2]
        if inner := within_branches(node, user):
            return all(map(_is_only_looked_up, inner))
        is_view = user.target is operator.getitem or getattr(user.target, "is_view", False)
        return is_view and user.args[0] is node and not _devices(user) and _is_only_looked_up(user)

    return all(map(is_harmless, node.users))


def within_branches(node: Node, user: Node) -> list[Node]:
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


def _replace_node(node: Node, function: Any, args: tuple[Any, ...]) -> None:
    with node.graph.inserting_before(node):
        node.replace_all_uses_with(node.graph.call_function(function, args))
    node.graph.erase_node(node)


def guard_lookups(module: GraphModule, *, on_gpu: bool) -> None:
    """Put checks before every lookup in `module` and in its branches."""
    for part in graphs(module):
        for node in list(part.graph.nodes):
            operator = getattr(node.target, "overloadpacket", None)
            with part.graph.inserting_before(node):
                if operator in TORCH_BAGS:
                    part.graph.call_function(check_offsets, node.args[1:3])
                if on_gpu and operator in (*TORCH_LOOKUPS, aten.embedding_renorm_):
                    part.graph.call_function(check_ids, node.args[:2])
                elif operator in TORCH_LOOKUPS:
                    part.graph.call_function(verify_rows, node.args[:2])
        part.recompile()


def verify_rows(weight: Tensor, ids: Tensor) -> None:
    """Verify the rows of a mapped table, if its load left that until they are used."""
    if verify := verifier_of(weight):
        verify(ids.long().numpy().reshape(-1))


def check_ids(weight: Tensor, ids: Tensor) -> None:
    """Refuse an id outside the table."""
    if ids.numel():
        for extreme in torch.stack(ids.aminmax()).tolist():
            if not 0 <= extreme < len(weight):
                raise IdError(f"id {extreme} is outside [0, {len(weight)}).")


def check_offsets(ids: Tensor, offsets: Tensor) -> None:
    """Refuse offsets that do not ascend from 0 within the ids."""
    starts = offsets.numpy(force=True)
    if not len(starts):
        if len(ids):
            raise ArgumentError(f"there are {len(ids)} ids, but no offsets.")
    elif starts[0] != 0 or starts[-1] > len(ids) or (starts[1:] < starts[:-1]).any():
        raise ArgumentError(
            f"offsets must ascend from 0 to at most the number of ids, {len(ids)}, "
            f"but they are {starts[:8].tolist()}{' and more' if len(starts) > 8 else ''}."
        )


@dataclass(frozen=True)
class _StandIn:
    names: list[str]
    """The class's, then its fields'."""
    values: list[Any]


def replace_named_tuples(program: ExportedProgram) -> None:
    """Put stand-ins, which torch can save, in place of the results' named tuples."""
    signature = program.module_call_graph[0].signature
    if signature is not None:
        layout = signature.out_spec.unflatten(range(signature.out_spec.num_leaves))
        signature.out_spec = pytree.tree_structure(_replace(layout))


def _replace(layout: Any) -> Any:
    def stand_in(node: Any) -> Any:
        if not _is_named_tuple(node):
            return node
        return _StandIn([type(node).__name__, *node.__match_args__], _replace(list(node)))

    return pytree.tree_map(stand_in, layout, is_leaf=_is_named_tuple)


def _is_named_tuple(node: Any) -> bool:
    # Unlike `_fields`, this is also on what `torch.topk` and its kin return.
    return isinstance(node, tuple) and hasattr(node, "__match_args__")


@functools.cache
def _named_tuple(name: str, *fields: str) -> Any:
    return collections.namedtuple(name, fields)


pytree.register_pytree_node(
    _StandIn,
    lambda stand_in: (stand_in.values, stand_in.names),
    lambda values, names: _named_tuple(*names)(*values),
    serialized_type_name="outsize.NamedTuple",
)
