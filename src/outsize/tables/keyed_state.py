"""A keyed table's entries in a `state_dict`.

`weight` and `keys` are views of the rows, in order of arrival, which is also the order of the
optimizer's state. `seed` and `initial` (normal or not, shift, scale) say how later rows start.
"""

import torch
from torch import Tensor

from outsize.errors import ArgumentError
from outsize.tables.handle import Handle
from outsize.tables.rows import Initial

_NAMES = ("weight", "keys", "seed", "initial")


def save(handle: Handle, prefix: str) -> dict[str, Tensor | None]:
    rows = handle.store.rows()
    seed, *distribution = handle.store.initial
    initial = torch.tensor(distribution, dtype=torch.float64)
    values = (rows.matrix, rows.keys, torch.tensor(seed), initial)
    return {prefix + name: value for name, value in zip(_NAMES, values, strict=True)}


def load(
    handle: Handle, state: dict[str, Tensor], prefix: str, missing: list[str], errors: list[str]
) -> None:
    """Take the table's entries out of `state`, and report faults as `load_state_dict` expects."""
    found = {name: state.pop(prefix + name) for name in _NAMES if prefix + name in state}
    missing += [prefix + name for name in _NAMES if name not in found]
    if "weight" not in found and "keys" not in found:
        return
    try:
        if "weight" not in found or "keys" not in found:
            raise ArgumentError("a keyed table needs both its weight and its keys.")
        matrix, keys, initial = found["weight"], found["keys"], handle.store.initial
        if (
            keys.dtype != torch.int64
            or matrix.shape != (*keys.shape, handle.shape[1])
            or keys.dim() != 1
        ):
            raise ArgumentError(
                f"expected n int64 keys and a weight of n × {handle.shape[1]}, but found "
                f"{tuple(keys.shape)} {keys.dtype} keys and a weight of {tuple(matrix.shape)}."
            )
        if "seed" in found and "initial" in found:
            normal, shift, scale = found["initial"].tolist()
            initial = Initial(int(found["seed"]), bool(normal), shift, scale)
        handle.store.replace(keys, matrix, initial)
    except ArgumentError as error:
        errors.append(f"{prefix}weight: {error}")
    else:
        handle.grad = None  # It refers to rows by their old places.
        torch.autograd.graph.increment_version(handle)
