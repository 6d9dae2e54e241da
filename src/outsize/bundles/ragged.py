"""Find in a graph which inputs are lists: flat values, and another input that divides them in rows.

The offsets of each bag are traced back to an input. What that input holds is then found by trial:
only one way of writing some lists there brings their offsets to the bag.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.fx.node import map_arg

from outsize.bundles.graph import graphs, within_branches
from outsize.bundles.signature import Form, Ragged, input_specs
from outsize.tables.interface import lookups_in
from outsize.torch_private import BAG_OPERATORS, pytree

aten = torch.ops.aten
# Lists of 2, 0, 4 and 1 values.
_TRIALS: dict[Form, list[int]] = {
    "starts": [0, 2, 2, 6],
    "ends": [2, 2, 6, 7],
    "bounds": [0, 2, 2, 6, 7],
    "lengths": [2, 0, 4, 1],
}
_SIZE_ONLY = (aten.sym_size.int, aten.sym_numel.default)
_LIKE = ("new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like")


class _Bag(NamedTuple):
    ids: Node
    offsets: Node
    is_closed: bool


def find_ragged(program: ExportedProgram) -> tuple[Ragged, ...]:
    """The lists that reach bags, Outsize's or torch's."""
    found: dict[str, Ragged] = {}
    if bags := list(_bags(program)):
        flow = _Flow(program)
        for each in (ragged for bag in bags for ragged in flow.explain(bag)):
            first = found.get(each.divider, each)
            form = each.form if each.form == first.form else "other"
            values = tuple(dict.fromkeys(first.values + each.values))
            found[each.divider] = replace(first, form=form, values=values)
    return tuple(found.values())


def _bags(program: ExportedProgram) -> Iterator[_Bag]:
    for node in (node for part in graphs(program.graph_module) for node in part.graph.nodes):
        if node.target is torch.ops.outsize.lookup.default:
            for settings, own in lookups_in(*node.args):
                if "offsets" in own:
                    yield _Bag(own["ids"], own["offsets"], settings.include_last_offset)
        elif getattr(node.target, "overloadpacket", None) in BAG_OPERATORS:
            is_closed = node.args[7:8] == (True,) or node.kwargs.get("include_last_offset", False)
            yield _Bag(node.args[1], node.args[2], is_closed)


class _Flow:
    """Where values come from, through the branches of a graph too."""

    def __init__(self, program: ExportedProgram) -> None:
        self._outer: dict[Node, Node] = {}
        self._constants: dict[Node, Any] = {}
        arguments, held = [], {**program.state_dict, **program.constants}
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                arguments.append(node)
            else:
                self._constants[node] = held.get(str(spec.target))
        self._names = {arguments[at]: spec.name for at, spec in input_specs(program).items()}
        self._sources = {node: frozenset([node]) for node in self._names}
        for node in (node for part in graphs(program.graph_module) for node in part.graph.nodes):
            self._follow(node)
        results = pytree.tree_leaves(program.graph.find_nodes(op="output")[0].args)
        self._output_lengths = {_length(node) for node in results if isinstance(node, Node)}

    def _follow(self, node: Node) -> None:
        operands = node.all_input_nodes
        if any(operand.op == "get_attr" for operand in operands):
            self._outer |= {inner: n for n in operands for inner in within_branches(n, node)}
        if node in self._outer:
            operands = [self._outer[node]]
        elif node.target in _SIZE_ONLY or getattr(node.target, "__name__", "").startswith(_LIKE):
            operands = []
        self._sources.setdefault(node, frozenset().union(*map(self._sources.__getitem__, operands)))

    def explain(self, bag: _Bag) -> Iterator[Ragged]:
        """Nothing for a bag over padded rows, whose ids are chosen by what also counts them."""
        dividers = self._sources[bag.offsets] - self._sources[bag.ids]
        length = _length(bag.ids)
        for divider in (node for node in self._names if node in dividers):
            values = [n for n in self._names if _length(n) == length and n not in dividers]
            # Were the ids as many as the rows in every call, an output could not be told by size.
            is_by_row = length not in self._output_lengths or length == _length(divider)
            is_plain = is_by_row and values and self._sources[bag.ids] <= set(values)
            form = self._form(bag, divider, length) if is_plain else "other"
            yield Ragged(self._names[divider], form, tuple(self._names[n] for n in values))

    def _form(self, bag: _Bag, divider: Node, length: str | None) -> Form:
        wanted = _TRIALS["bounds" if bag.is_closed else "starts"]
        for form, trial in _TRIALS.items():
            given = {divider: torch.tensor(trial, dtype=divider.meta["val"].dtype)}
            for node in self._names.keys() - self._sources[bag.offsets]:
                value = node.meta["val"]
                if value.ndim:  # Its size may be asked for.
                    rows = 7 if _length(node) == length else 4
                    given[node] = torch.zeros(rows, *[1] * (value.ndim - 1), dtype=value.dtype)
            with contextlib.suppress(Exception):  # Whatever is raised, the guess was wrong.
                if self._compute(bag.offsets, given).tolist() == wanted:
                    return form
        return "other"

    def _compute(self, node: Node, known: dict[Node, Any]) -> Any:
        if node in self._outer:
            return self._compute(self._outer[node], known)
        if isinstance(constant := self._constants.get(node), Tensor):
            return constant.cpu()
        if node not in known:
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: self._compute(n, known))
            known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return known[node]


def _length(node: Node) -> str | None:
    """Equal for tensors whose first axes are equal in every call."""
    value = node.meta.get("val")
    return str(value.shape[0]) if isinstance(value, Tensor) and value.ndim else None
