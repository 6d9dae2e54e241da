"""Sort what the user passes to `save` or `load`, and give its parameters names."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from outsize.bundles.original import unwrapped
from outsize.devices.choice import is_gpu
from outsize.errors import StorageError
from outsize.tables.interface import (
    follow_snapshot,
    is_saved_by_rows,
    is_table,
    store_of,
    with_weights,
)


class Parts:
    """What was passed to `save` or `load`, by kind, and the tables among its parameters."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.objects: dict[str, Any] = {}
        self.lists: dict[str, int] = {}  # Their items are parts too, as `name[0]` and so on.
        self.values: dict[str, Any] = {}
        for name, part in given.items():
            self._add(name, part)

        # By the `id` of a parameter: its first name, as in "model.layer.weight".
        self.names: dict[int, str] = {}
        self.tables: dict[str, Tensor] = {}
        for part, module in self.modules.items():
            for name, parameter in module.named_parameters():
                self.names.setdefault(id(parameter), f"{part}.{name}")
            for owner in module.modules():
                for parameter in owner.parameters(recurse=False):
                    if is_saved_by_rows(owner, parameter):
                        self.tables[self.names[id(parameter)]] = parameter
        for part, optimizer in self.optimizers.items():
            for weight in filter(is_table, parameters_of(optimizer)):
                if id(weight) not in self.names:
                    store_of(weight).check_state_alone(part)

    def _add(self, name: str, part: Any) -> None:
        if isinstance(part, nn.Module):
            self.modules[name] = unwrapped(part)
        elif isinstance(part, Optimizer):
            self.optimizers[name] = part
        elif _has_state(part):
            self.objects[name] = part
        elif isinstance(part, list | tuple) and part and all(map(_has_state, part)):
            self.lists[name] = len(part)
            for place, item in enumerate(part):
                self._add(f"{name}[{place}]", item)
        else:
            self.values[name] = part

    def flush(self, snapshot: Path, *, is_saved: bool) -> None:
        """Bring each on-disk table's own folder level with `snapshot`.

        That comes last, so that a table is never ahead of the snapshots. A failure loses nothing.
        """
        try:
            follow_snapshot(self.tables.values(), is_saved=is_saved)
        except StorageError as error:
            logging.getLogger(__name__).warning(
                "%s holds every row, but a table's own folder lags behind it: %s", snapshot, error
            )

    def gpus(self) -> list[torch.device]:
        """Those that hold a parameter or a buffer, by number."""
        held = [t for m in self.modules.values() for t in (*m.parameters(), *m.buffers())]
        held += [p for optimizer in self.optimizers.values() for p in parameters_of(optimizer)]
        return sorted(filter(is_gpu, {t.device for t in held}), key=lambda device: device.index)

    def table_name(self, value: object) -> str | None:
        name = self.names.get(id(value))
        return name if name in self.tables else None


def _has_state(part: object) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Those of all its groups, in order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_of(module: nn.Module) -> dict[str, Any]:
    """A `state_dict` of the very parameters, with a table's weight in place of all its entries.

    What lies on the meta device belongs to another worker, and is left out.
    """
    state = with_weights(module, module.state_dict(keep_vars=True))
    for name in [name for name, value in state.items() if getattr(value, "is_meta", False)]:
        del state[name]
    return state
