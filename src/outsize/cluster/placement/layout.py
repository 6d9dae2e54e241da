"""Which workers own each module, parameter and buffer of a model."""

import difflib
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from outsize.errors import ArgumentError


class Layout(NamedTuple):
    units: dict[nn.Module, tuple[str, int]]  # each runs whole on one worker: its name, that worker
    owners: dict[Tensor, list[int]]
    slots: dict[Tensor, list[tuple[nn.Module, str]]]  # where each is registered


def own_state(module: nn.Module) -> dict[str, Tensor]:
    found = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def lay_out(model: nn.Module, placement: Mapping[str, int]) -> Layout:
    """A module belongs to its nearest placed ancestor's worker, or else to worker 0."""
    modules = dict(model.named_modules(remove_duplicate=False))
    placed: dict[nn.Module, str] = {}
    for name in placement:
        if name not in modules:
            close = difflib.get_close_matches(str(name), modules, 1)
            hint = f"Did you mean {close[0]!r}?" if close else "See model.named_modules()."
            raise ArgumentError(f"the model has no submodule {name!r}. {hint}")
        if placement[other := placed.setdefault(modules[name], name)] != placement[name]:
            raise ArgumentError(
                f"{other!r} and {name!r} are one module, so they cannot be on two workers. "
                "Make two modules, and tie their parameters."
            )
    layout = Layout({}, {}, {})

    def visit(name: str, module: nn.Module, worker: int) -> None:
        if module in placed:
            worker = placement[placed[module]]
        whole = all(placement[placed[m]] == worker for m in module.modules() if m in placed)
        if name and whole and (module in placed or any(map(own_state, module.modules()))):
            layout.units.setdefault(module, (name, worker))
        for key, tensor in own_state(module).items():
            layout.owners[tensor] = sorted({*layout.owners.get(tensor, ()), worker})
            if (module, key) not in layout.slots.setdefault(tensor, []):
                layout.slots[tensor].append((module, key))
        for key, child in module._modules.items():
            if child is not None:
                visit(f"{name}.{key}" if name else key, child, worker)

    visit("", model, 0)
    return layout
