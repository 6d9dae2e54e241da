"""Nested state as JSON, with its tensors set aside. Nothing is pickled, so loading runs no code.

What JSON lacks becomes an object with one key that starts with `$`.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.errors import ArgumentError
from outsize.torch_private import sparse_parts

_COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}


def encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Return the tree for `value`, and add its tensors to `tensors` under names from `path`."""

    def inner(item: Any, step: object) -> Any:
        return encode(item, f"{path}.{step}", tensors)

    def each(items: Any) -> list[Any]:
        return [inner(item, place) for place, item in enumerate(items)]

    if isinstance(value, Tensor) and value.is_sparse:
        return {"$sparse": each([*sparse_parts(value), list(value.shape)])}
    if isinstance(value, Tensor):
        _check_plain(value, path)
        while path in tensors:
            path += "'"
        tensors[path] = value.detach()
        return {"$tensor": path}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        tag = "$array" if isinstance(value, np.ndarray) else "$scalar"
        return {
            tag: encode(
                torch.from_numpy(np.require(np.asarray(value), None, ["C", "W"])), path, tensors
            )
        }
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, list):
        return each(value)
    if isinstance(value, deque):
        return {"$deque": [each(value), value.maxlen]}
    if isinstance(value, Counter):
        return {"$counter": encode(dict(value), path, tensors)}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: inner(item, key) for key, item in value.items()}
        return {"$dict": [[inner(key, "key"), inner(item, key)] for key, item in value.items()]}
    for tag, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {tag: each(value)}
    raise ArgumentError(
        f"{path} is a {type(value).__name__}, which a snapshot cannot hold. Use tensors, arrays, "
        "numbers, strings, lists and dictionaries, or an object with state_dict() and "
        "load_state_dict()."
    )


def _check_plain(tensor: Tensor, path: str) -> None:
    if (
        torch.nn.parameter.is_lazy(tensor)
        or type(tensor.data) is not Tensor
        or tensor.layout is not torch.strided
        or tensor.is_quantized
        or tensor.is_nested
        or tensor.is_meta
    ):
        raise ArgumentError(
            f"{path} is a {type(tensor).__name__} without plain values ({tensor.layout}, "
            f"{tensor.dtype}, on {tensor.device}), which a snapshot cannot hold. For a table, "
            "pass its module, not its state_dict()."
        )


def decode(tree: Any, read: Callable[[str], Tensor]) -> Any:
    """The reverse of `encode`. `read` gives the tensor of each name."""
    if isinstance(tree, list):
        return [decode(item, read) for item in tree]
    if not isinstance(tree, dict):
        return tree
    tag = next(iter(tree), "")
    if not tag.startswith("$"):
        return {key: decode(item, read) for key, item in tree.items()}
    body = decode(tree[tag], read)
    return read(body) if tag == "$tensor" else _DECODERS[tag](body)


def tagged(tree: Any, tag: str) -> Any:
    """What `tree` holds under `tag`, or None if it is something else."""
    return tree.get(tag) if isinstance(tree, dict) else None


_DECODERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    "$array": lambda tensor: tensor.cpu().numpy(),
    "$bytes": bytes.fromhex,
    "$counter": Counter,
    "$deque": lambda body: deque(*body),
    "$dict": dict,
    "$float": float,
    "$scalar": lambda tensor: tensor.numpy()[()],
    "$sparse": lambda body: torch.sparse_coo_tensor(*body, check_invariants=True),
}
