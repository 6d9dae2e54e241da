"""Take down the state of the parts, without copying any tensor."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from outsize.optim.base import ROW_ORDERS, TableOptimizer
from outsize.optim.state import columns
from outsize.tables.disk.store import disk_store
from outsize.tables.handle import Handle, rows_of
from outsize.train.snapshots import generators
from outsize.train.snapshots.manifest import SavedPart
from outsize.train.snapshots.parts import Parts, parameters_of, state_of
from outsize.train.snapshots.tables import KEY, WEIGHT, State
from outsize.train.snapshots.trees import encode


class Capture:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.tensors: dict[str, Tensor] = {}
        # For each table, the optimizer state that is saved with its rows, by column name.
        self.columns: dict[str, dict[str, State]] = {name: {} for name in parts.tables}
        self.random = self._encode(generators.capture(parts.gpus()), "random")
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
        slots = optimizer._settle() if isinstance(optimizer, TableOptimizer) else {}
        state = dict(optimizer.state_dict())
        state.pop(ROW_ORDERS, None)  # Here the state is saved with the rows themselves.
        groups, of_parameters = state.pop("param_groups"), state.pop("state")
        numbers = [number for group in groups for number in group["params"]]
        parameters = []
        for number, parameter in zip(numbers, parameters_of(optimizer), strict=True):
            name, table = self._parts.names.get(id(parameter)), self._parts.table_name(parameter)
            own = slots.get(id(parameter), ())
            fills, entries = {slot.name: slot.initial for slot in own}, {}
            if store := disk_store(parameter):
                kept = store.columns_of(columns(own, parameter.shape[1])) or ()
                entries = {key: {"$column": c.name} for key, c in zip(fills, kept, strict=True)}
            for key, value in of_parameters.get(number, {}).items():
                if table is not None and _is_row_state(value, parameter):
                    is_taken = key in (WEIGHT, KEY, "", *self.columns[table])
                    column = f"{part}.{key}" if is_taken else key
                    self.columns[table][column] = State(value, fills.get(key, 0.0))
                    entries[key] = {"$column": column}
                else:
                    entries[key] = self._encode(value, f"{part}.{name or number}.{key}")
            is_lazy = torch.nn.parameter.is_lazy(parameter)
            shape = None if table or is_lazy else list(parameter.shape)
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
