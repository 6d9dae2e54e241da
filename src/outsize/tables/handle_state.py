"""The entries of a keyed or sharded table in a `state_dict`.

`weight` is a view of this worker's rows, in the order of the optimizer's state. `share` holds the
worker's rank and the number of workers, if the rows are not the whole table. A keyed table also has
`keys`, and `seed` and `initial` (normal or not, shift, scale), which say how later rows start.
An on-disk table's one entry is its handle, which cannot be pickled; it loads any other table's.
That entry holds no rows, so it can be loaded back only while the table is unchanged.
"""

import torch
from torch import Tensor

from outsize.errors import ArgumentError
from outsize.tables.disk.store import DiskStore
from outsize.tables.handle import Handle
from outsize.tables.keyed import KeyedStore
from outsize.tables.placement import Placement, owners
from outsize.tables.rows import Initial
from outsize.tables.shares import load_in_chunks
from outsize.tables.stores import Store

KEYED_NAMES = ("weight", "keys", "seed", "initial")


def save(handle: Handle, prefix: str) -> dict[str, Tensor]:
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
    if store.is_spread:
        entries["share"] = torch.tensor(store.placement)
    return {prefix + name: value for name, value in entries.items()}


def load(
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
    found = {name: state.pop(prefix + name) for name in (*names, "share") if prefix + name in state}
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
        own.copy_(matrix.detach()[wanted.rank :: wanted.workers])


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
    if wanted.workers > 1:
        kept = owners(keys.cpu(), wanted.workers, keyed=True) == wanted.rank
        keys, matrix = keys[kept], matrix[kept]
    if isinstance(store, DiskStore):
        store.replace([], store.layout, initial)
        load_in_chunks(handle, keys, matrix)
    else:
        assert isinstance(store, KeyedStore)
        store.replace(keys, matrix, initial)
