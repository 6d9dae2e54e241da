"""The entries of a handle in a `state_dict`.

`weight` is a view of this worker's rows, in the order of the optimizer's state. `share` holds the
worker's rank and the number of workers, if the rows are not the whole table. A keyed table also has
`keys`, and `seed` and `initial` (normal or not, shift, scale), which say how later rows start.
A bounded one has `used`, the step at which each row last was, and `usage`, its other counts.
An on-disk table's one entry is its handle, which cannot be pickled; it loads any other table's.
That entry holds no rows, so it can be loaded back only while the table is unchanged.

Hugging Face's `from_pretrained` builds a model on the meta device, and never calls
`load_state_dict`. For each entry it reads the module's attribute of that name, compares the shapes,
and assigns a marked parameter. So a keyed table's entries are attributes too, which fit any number
of rows.
"""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outsize.errors import ArgumentError, UnsupportedError
from outsize.tables.access import begin_loading, load_in_chunks
from outsize.tables.parameter import Handle, is_keyed, is_paged
from outsize.tables.placement import Placement
from outsize.tables.rows import Initial
from outsize.tables.stores.base import Store
from outsize.tables.stores.disk.store import DiskStore
from outsize.torch_private import NO_TORCH_FUNCTION, own_parameters

KEYED_NAMES = ("weight", "keys", "seed", "initial")
BESIDE_WEIGHT = (*KEYED_NAMES[1:], "share", "used", "usage")
"""The names of all the other entries that a handle may have."""
_MARK = "_is_hf_initialized"  # also keeps their initialisers off a parameter


def entries_of(handle: Handle, prefix: str, *, with_usage: bool = True) -> dict[str, Tensor]:
    """The table's entries, which are views of its rows."""
    store = handle.store
    if store.is_paged:
        entry = Handle(store)
        entry.taken_at = handle.edition
        return {f"{prefix}weight": entry}
    rows = store.rows()
    entries = {"weight": rows.matrix}
    if rows.keys is not None:
        seed, *distribution = store.initial
        initial = torch.tensor(distribution, dtype=torch.float64)
        entries |= {"keys": rows.keys, "seed": torch.tensor(seed), "initial": initial}
    if store.usage and with_usage:
        [(_, used)] = store.uses()
        entries |= {"used": torch.from_numpy(used), "usage": store.usage.entry()}
    if store.is_spread:
        entries["share"] = torch.tensor(store.here)
    return {prefix + name: value for name, value in entries.items()}


def with_weights(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """A module's `state_dict`, with each handle in place of all of its entries."""
    for path, owner in module.named_modules(remove_duplicate=False):
        if isinstance(weight := own_parameters(owner).get("weight"), Handle):
            prefix = f"{path}." if path else ""
            for name in BESIDE_WEIGHT:
                state.pop(prefix + name, None)
            state[f"{prefix}weight"] = weight
    return state


def fit_entries(
    module: nn.Module, state: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, str], list[str]]:
    """The entries of `state` that fit, what is wrong for the module's others, and spare names."""
    own = module.state_dict(keep_vars=True)
    weights = module.named_parameters(remove_duplicate=False)
    tables = {name: weight for name, weight in weights if isinstance(weight, Handle)}
    entries = {name.removesuffix("weight") + entry for name in tables for entry in BESIDE_WEIGHT}
    chosen: dict[str, Any] = {}
    faults = {}
    for name, ours in ({k: v for k, v in own.items() if k not in entries} | tables).items():
        prefix, theirs, keyed = name.removesuffix("weight"), state.get(name), is_keyed(ours)
        if theirs is None or (keyed and prefix + "keys" not in state):
            faults[name] = "is missing"
        elif name != prefix and prefix + "keys" in state and not (keyed or prefix + "keys" in own):
            faults[name] = "was saved with keys"
        elif torch.is_tensor(ours) and not torch.is_tensor(theirs):
            faults[name] = "is not a tensor"
        elif torch.is_tensor(ours) and theirs.shape[keyed:] != ours.shape[keyed:]:
            faults[name] = f"has shape {tuple(theirs.shape)}, not {tuple(ours.shape)}"
        else:
            beside = (prefix + entry for entry in BESIDE_WEIGHT if name in tables)
            chosen |= {key: state[key] for key in (name, *beside) if key in state}
    return chosen, faults, [name for name in state if name not in own and name not in entries]


def load_entries(
    handle: Handle, state: dict[str, Tensor], prefix: str, missing: list[str], errors: list[str]
) -> None:
    """Take the table's entries out of `state`, and report faults as `load_state_dict` expects."""
    store = handle.store
    if getattr(state.get(f"{prefix}weight"), "store", None) is store:
        if getattr(state.pop(f"{prefix}weight"), "taken_at", None) not in (None, handle.edition):
            errors.append(
                f"{prefix}weight: the on-disk table has changed since this state_dict was taken, "
                "which holds none of its rows. To go back, use outsize.train.save and load."
            )
        return
    names = KEYED_NAMES if store.length is None else ("weight",)
    optional = ("share", "used", "usage") if store.length is None else ("share",)
    found = {name: state.pop(prefix + name) for name in names + optional if prefix + name in state}
    missing += [prefix + name for name in names if name not in found]
    if "weight" not in found and "keys" not in found:
        return
    try:
        wanted = _part_to_keep(store, found.get("share"))
        if isinstance(found.get("weight"), Handle):
            raise ArgumentError("an on-disk table is copied by outsize.train.save and load.")
        if store.length is None:
            _load_keyed(handle, found, wanted)
        else:
            _load_numbered(handle, found["weight"], wanted)
    except ArgumentError as error:
        errors.append(f"{prefix}weight: {error}")
    else:
        vars(handle).pop("shape", None)  # It no longer waits for rows of any number.
        begin_loading(handle)


def _part_to_keep(store: Store, share: Tensor | None) -> Placement:
    """This worker's part of a whole table, or all of its own share."""
    here = store.here
    if share is None:
        return here
    if (saved := Placement(*share.tolist())) != here:
        raise ArgumentError(
            f"it holds only the rows of worker {saved.rank} of {saved.workers}, but this is worker "
            f"{here.rank} of {here.workers}. Use outsize.train.save and load, which work across "
            "any number of workers."
        )
    return Placement()


def _load_numbered(handle: Handle, matrix: Tensor, wanted: Placement) -> None:
    store = handle.store
    own = store.rows().matrix
    expected = own.shape if wanted.workers == 1 and not store.is_paged else handle.shape
    if matrix.shape != expected:
        raise ArgumentError(f"expected shape {tuple(expected)}, but found {tuple(matrix.shape)}.")
    if isinstance(store, DiskStore):
        store.overwrite()
        load_in_chunks(handle, None, matrix)
    else:
        own.copy_(matrix.detach()[wanted.share])


def _load_keyed(handle: Handle, found: dict[str, Tensor], wanted: Placement) -> None:
    store, width = handle.store, handle.shape[1]
    if "weight" not in found or "keys" not in found:
        raise ArgumentError(
            "a keyed table needs both its weight and its keys. To give it a plain table's rows, "
            "take that entry out of the state_dict, and pass it to the table's put(ids, rows)."
        )
    matrix, keys, initial = found["weight"], found["keys"], store.initial
    if keys.dtype != torch.int64 or matrix.shape != (*keys.shape, width) or keys.dim() != 1:
        raise ArgumentError(
            f"expected n int64 keys and a weight of n × {width}, but found "
            f"{tuple(keys.shape)} {keys.dtype} keys and a weight of {tuple(matrix.shape)}."
        )
    if "seed" in found and "initial" in found:
        normal, shift, scale = found["initial"].tolist()
        initial = Initial(int(found["seed"]), bool(normal), shift, scale)
    used, usage = found.get("used"), found.get("usage")
    if used is not None and (used.shape != keys.shape or usage is None or len(usage) != 3):
        raise ArgumentError("its entries used and usage do not belong to its keys.")
    if wanted.workers > 1:
        kept = store.owns(keys.cpu())
        keys, matrix, used = keys[kept], matrix[kept], None if used is None else used[kept]
    if not store.usage:
        used = None
    elif used is None:
        used = torch.zeros(len(keys), dtype=torch.int32, device="cpu")
    else:
        used = used.to("cpu", copy=True)  # It may be a view of the store's.
    if isinstance(store, DiskStore):
        store.rewrite([], store.layout, initial)
        load_in_chunks(handle, keys, matrix, used)
    else:
        store.replace(keys, matrix, initial)
        if used is not None:
            store.note_used(np.arange(len(used)), used.numpy())
    if store.usage:
        store.usage.load_entry(usage, store.owns)
    if store.evicts:  # The entries do not say whether a key that they lack was evicted or removed.
        store.note_erasure()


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

    __torch_function__ = NO_TORCH_FUNCTION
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
        if (
            table is None
            or (keys := keyed_entry(own_parameters(table).get("weight"), "keys")) is None
        ):
            return method
        both = keys.as_subclass(_Keys)
        both.method = method
        return both


def keyed_entry(weight: Any, name: str) -> Tensor | None:
    """That of a keyed table's `state_dict`, if there is one."""
    is_there = is_keyed(weight) and not is_paged(weight)
    return entries_of(weight, "", with_usage=False).get(name) if is_there else None


def is_entry(handle: Handle, name: str, value: object) -> bool:
    """Whether an assignment is `from_pretrained`'s, which would put a plain tensor in its place."""
    names = KEYED_NAMES if is_keyed(handle) else ("weight",)
    return name in names and type(value) is torch.nn.Parameter and getattr(value, _MARK, False)


def take_entry(handle: Handle, name: str, value: Tensor) -> None:
    """Entries come in the order of their names, so `weight` is the last."""
    entries = vars(handle).setdefault("_entries", {})
    entries[name] = value
    if name == "weight":
        errors: list[str] = []
        load_entries(handle, vars(handle).pop("_entries"), "", [], errors)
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
