"""Let `save_pretrained` and `from_pretrained` of Hugging Face's transformers work on handles.

`from_pretrained` builds a model on the meta device, and never calls `load_state_dict`. For each
entry it reads the module's attribute of that name, compares the shapes, and assigns a marked
parameter. So a keyed table's entries are attributes too, which fit any number of rows.
"""

import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from outsize.errors import ArgumentError, UnsupportedError
from outsize.tables import handle_state
from outsize.tables.handle import Handle, is_keyed, is_paged

_MARK = "_is_hf_initialized"  # also keeps their initialisers off a parameter


class AnyRows(Sequence[int]):
    """Equals any shape that differs only in its first size. A tuple would not be asked."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._shape = torch.Size(shape)

    def __getitem__(self, index: Any) -> Any:
        return self._shape[index]

    def __len__(self) -> int:
        return len(self._shape)

    def __contains__(self, size: object) -> bool:
        return size in self._shape[1:]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(other[1:]) == self._shape[1:]

    def __repr__(self) -> str:
        return repr(self._shape)


class _Keys(Tensor):
    """The entry `keys`, which is also the method of that name."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    method: Callable[[], Tensor]

    @property
    def shape(self) -> AnyRows:  # type: ignore[override]
        return AnyRows(self.size())

    def __call__(self) -> Tensor:
        return self.method()


class AlsoEntry:
    """Makes the method `keys` of a keyed table in memory a tensor that can be called."""

    def __init__(self, function: Callable[[Any], Tensor]) -> None:
        self._function = function

    def __get__(self, table: Any, owner: type | None = None) -> Callable[[], Tensor]:
        method: Callable[[], Tensor] = self._function.__get__(table, owner)
        if table is None or (keys := entry(table._parameters.get("weight"), "keys")) is None:
            return method
        both = keys.as_subclass(_Keys)
        both.method = method
        return both


def entry(weight: Any, name: str) -> Tensor | None:
    """That of a keyed table's `state_dict`, if there is one."""
    is_there = is_keyed(weight) and not is_paged(weight)
    return handle_state.save(weight, "").get(name) if is_there else None


def is_entry(handle: Handle, name: str, value: object) -> bool:
    """Whether an assignment is `from_pretrained`'s, which would put a plain tensor in its place."""
    names = handle_state.KEYED_NAMES if is_keyed(handle) else ("weight",)
    return name in names and type(value) is torch.nn.Parameter and getattr(value, _MARK, False)


def take_entry(handle: Handle, name: str, value: Tensor) -> None:
    """Entries come in the order of their names, so `weight` is the last."""
    entries = vars(handle).setdefault("_entries", {})
    entries[name] = value
    if name == "weight":
        errors: list[str] = []
        handle_state.load(handle, vars(handle).pop("_entries"), "", [], errors)
        if errors:
            raise ArgumentError(errors[0])
        setattr(handle, _MARK, True)


def check_saving(handle: Handle) -> None:
    """`save_pretrained` would write one worker's rows, or none, as if they were the table."""
    if handle.store.is_spread or handle.store.is_paged:
        frames = traceback.walk_stack(sys._getframe())
        if any(frame.f_code.co_name == "save_pretrained" for frame, _ in frames):
            raise UnsupportedError(
                f"save_pretrained cannot reach all the rows of {handle.store.kind}. Use "
                "outsize.train.save or outsize.bundles.save."
            )
