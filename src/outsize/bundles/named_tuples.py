"""Let a saved graph return named tuples, whose classes torch cannot write to a file.

They come back as new classes with the same name and fields.
"""

import collections
import functools
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.utils import _pytree as pytree


@dataclass(frozen=True)
class _StandIn:
    names: list[str]
    """The class's, then its fields'."""
    values: list[Any]


def replace_named_tuples(program: ExportedProgram) -> None:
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
