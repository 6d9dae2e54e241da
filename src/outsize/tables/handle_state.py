"""The entries of a keyed or sharded table in a `state_dict`.

`weight` is a view of this worker's rows, in the order of the optimizer's state. `share` holds the
worker's rank and the number of workers, if the rows are not the whole table. A keyed table also has
`keys`, and `seed` and `initial` (normal or not, shift, scale), which say how later rows start.
"""

import torch
from torch import Tensor

from outsize.errors import ArgumentError
from outsize.tables.handle import Handle
from outsize.tables.keyed import KeyedStore
from outsize.tables.placement import Placement, owners
from outsize.tables.rows import Initial
from outsize.tables.stores import Store

_KEYED_NAMES = ("weight", "keys", "seed", "initial")


def save(handle: Handle, prefix: str) -> dict[str, Tensor]:
    store = handle.store
    rows = store.rows()
    entries = {"weight": rows.matrix}
    if rows.keys is not None:
        seed, *distribution = store.initial
        initial = torch.tensor(distribution, dtype=torch.float64)
        entries |= {"keys": rows.keys, "seed": torch.tensor(seed), "initial": initial}
    if store.is_spread:
        entries["share"] = torch.tensor(store.placement)
    return {prefix + name: value for name, value in entries.items()}


def load(
    handle: Handle, state: dict[str, Tensor], prefix: str, missing: list[str], errors: list[str]
) -> None:
    """Take the table's entries out of `state`, and report faults as `load_state_dict` expects."""
    store = handle.store
    names = _KEYED_NAMES if isinstance(store, KeyedStore) else ("weight",)
    found = {name: state.pop(prefix + name) for name in (*names, "share") if prefix + name in state}
    missing += [prefix + name for name in names if name not in found]
    if "weight" not in found and "keys" not in found:
        return
    try:
        wanted = _part_to_keep(store, found.get("share"))
        if isinstance(store, KeyedStore):
            _load_keyed(store, found, handle.shape[1], wanted)
        else:
            _load_numbered(store, found["weight"], handle.shape, wanted)
    except ArgumentError as error:
        errors.append(f"{prefix}weight: {error}")
    else:
        handle.grad = None  # It refers to rows by their old places.
        torch.autograd.graph.increment_version(handle)


def _part_to_keep(store: Store, share: Tensor | None) -> Placement:
    """This worker's part of a whole table, or all of its own share."""
    here = store.placement or Placement()
    if share is None:
        return here
    if (saved := Placement(*share.tolist())) != here:
        raise ArgumentError(
            f"it holds only the rows of worker {saved.rank} of {saved.workers}, but this is worker "
            f"{here.rank} of {here.workers}. Use outsize.train.save and load, which work across "
            "any number of workers."
        )
    return Placement()


def _load_numbered(store: Store, matrix: Tensor, whole: torch.Size, wanted: Placement) -> None:
    own = store.rows().matrix
    expected = own.shape if wanted.workers == 1 else whole
    if matrix.shape != expected:
        raise ArgumentError(f"expected shape {tuple(expected)}, but found {tuple(matrix.shape)}.")
    own.copy_(matrix.detach()[wanted.rank :: wanted.workers])


def _load_keyed(store: KeyedStore, found: dict[str, Tensor], width: int, wanted: Placement) -> None:
    if "weight" not in found or "keys" not in found:
        raise ArgumentError("a keyed table needs both its weight and its keys.")
    matrix, keys, initial = found["weight"], found["keys"], store.initial
    if keys.dtype != torch.int64 or matrix.shape != (*keys.shape, width) or keys.dim() != 1:
        raise ArgumentError(
            f"expected n int64 keys and a weight of n × {width}, but found "
            f"{tuple(keys.shape)} {keys.dtype} keys and a weight of {tuple(matrix.shape)}."
        )
    if "seed" in found and "initial" in found:
        normal, shift, scale = found["initial"].tolist()
        initial = Initial(int(found["seed"]), bool(normal), shift, scale)
    if wanted.workers > 1:
        kept = owners(keys, wanted.workers, keyed=True) == wanted.rank
        keys, matrix = keys[kept], matrix[kept]
    store.replace(keys, matrix, initial)
