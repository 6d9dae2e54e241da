"""Take down the state of the parts, without copying any tensor."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from outsize.optim.base import TableOptimizer
from outsize.optim.state import needs
from outsize.tables.handle import Handle, rows_of
from outsize.train.snapshots import generators
from outsize.train.snapshots.manifest import SavedPart
from outsize.train.snapshots.parts import Parts, parameters_of, state_of
from outsize.train.snapshots.trees import encode


class Capture:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.tensors: dict[str, Tensor] = {}
        # For each table, the optimizer state that is saved with its rows, by column name.
        self.columns: dict[str, dict[str, Tensor]] = {name: {} for name in parts.tables}
        self.random = self._encode(generators.capture(), "random")
        self.saved: dict[str, SavedPart] = {}
        kinds: Any = (
            ("module", parts.modules, self._module),
            ("optimizer", parts.optimizers, self._optimizer),
            ("object", parts.objects, lambda part, name: self._encode(part.state_dict(), name)),
            ("list", parts.lists, self._encode),
            ("value", parts.values, self._encode),
        )
        for kind, members, take_down in kinds:
            for name, part in members.items():
                state = take_down(part, name)
                self.saved[name] = SavedPart(kind=kind, type=type(part).__name__, state=state)

    def _encode(self, value: Any, path: str) -> Any:
        return encode(value, path, self.tensors)

    def _module(self, module: nn.Module, part: str) -> Any:
        state, entries = state_of(module), {}
        for name, value in state.items():
            if (table := self._parts.table_name(value)) is not None:
                entries[name] = {"$table": table}
            elif not torch.nn.parameter.is_lazy(value):
                entries[name] = self._encode(value, f"{part}.{name}")
        return {"entries": entries, "metadata": self._encode(getattr(state, "_metadata", {}), part)}

    def _optimizer(self, optimizer: Optimizer, part: str) -> Any:
        if isinstance(optimizer, TableOptimizer):
            _complete(optimizer)
        state = dict(optimizer.state_dict())
        groups, of_parameters = state.pop("param_groups"), state.pop("state")
        numbers = [number for group in groups for number in group["params"]]
        parameters = []
        for number, parameter in zip(numbers, parameters_of(optimizer), strict=True):
            name, table = self._parts.names.get(id(parameter)), self._parts.table_name(parameter)
            entries = {}
            for key, value in of_parameters.get(number, {}).items():
                if table is not None and _is_row_state(value, parameter):
                    column = f"{part}.{key}" if key in self.columns[table] else key
                    self.columns[table][column] = value
                    entries[key] = {"$column": column}
                else:
                    entries[key] = self._encode(value, f"{part}.{name or number}.{key}")
            shape = None if table else list(parameter.shape)
            held = not parameter.is_meta
            parameters.append({"name": name if held else None, "shape": shape, "state": entries})
        settings = [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in groups
        ]
        return {
            "groups": self._encode(settings, part),
            "parameters": parameters,
            "rest": self._encode(state, part),
        }


def _is_row_state(value: object, weight: Tensor) -> bool:
    count = rows_of(weight).count if isinstance(weight, Handle) else len(weight)
    return type(value) is Tensor and value.layout is torch.strided and value.shape[:1] == (count,)


def _complete(optimizer: TableOptimizer) -> None:
    """Give state to the keys that have arrived since the last step, as the next step would."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            state = optimizer.state.get(weight)
            if state and isinstance(weight, Handle) and weight.store.length is None:
                slots = [slot for slot in optimizer._rule(group).slots if slot.name in state]
                optimizer._row_state.follow(state, slots, weight.store)
                optimizer._row_state.provide(needs(state, slots, rows_of(weight)))
