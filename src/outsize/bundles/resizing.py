"""Make batches of other sizes from one example.

Rows are repeated or dropped in order, which keeps ids in range and offsets ascending from 0. What
an example cannot say is whether its offsets close with the number of ids (`include_last_offset`),
or which tensors have a batch at all. So these functions offer guesses, and the model picks.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from outsize.bundles.signature import path_step
from outsize.errors import ArgumentError

Axes = Mapping[int, Sequence[int]]
"""For the position of a tensor among the flattened arguments, its free axes. The first is taken
to be the batch."""


def leading_axes(leaves: Sequence[Any]) -> Axes:
    return {i: [0] for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.ndim}


def declared_axes(args: tuple[Any, ...], shapes: Sequence[Any]) -> Axes:
    """The axes that `shapes`, torch's `dynamic_shapes` with one entry per argument, sets free."""
    axes = {}
    for position, (path, leaf) in enumerate(pytree.tree_leaves_with_path(args)):
        if not isinstance(leaf, torch.Tensor):
            continue
        shape: Any = shapes
        try:
            for key in path:
                step = path_step(key)
                if shape is not None:
                    is_field = hasattr(key, "name")
                    shape = shape[_field_index(args, path, key)] if is_field else shape[step]
            dims = shape.items() if isinstance(shape, Mapping) else enumerate(shape or ())
            free = [range(leaf.ndim)[axis] for axis, dim in dims if _is_free(dim)]
        except (LookupError, TypeError):
            raise ArgumentError(
                f"dynamic_shapes does not fit example_args{pytree.keystr(path)}, "
                f"which has shape {list(leaf.shape)}."
            ) from None
        if free:
            axes[position] = sorted(free)
    return axes


def resized(leaves: Sequence[Any], axes: Axes, size: Callable[[int], int]) -> Iterator[list[Any]]:
    """Guesses at the example with a batch of `size(n)` wherever it has a batch of `n`."""
    closing = {i: total for i, total in closing_offsets(leaves).items() if i in axes}
    # Offsets that do close all have one length: the batch size plus one.
    for length in [*sorted({len(leaves[i]) for i in closing}), None]:
        guess = list(leaves)
        for position, free in axes.items():
            leaf = leaves[position]
            if position in closing and len(leaf) == length:
                total = size(closing[position])
                starts = _resample(leaf[:-1], 0, size(len(leaf) - 1)).clamp(max=total)
                guess[position] = torch.cat([starts, leaf.new_tensor([total])])
            else:
                guess[position] = _resample(leaf, free[0], size(leaf.shape[free[0]]))
        yield guess


def traceable(leaves: Sequence[Any], axes: Axes) -> Iterator[list[Any]]:
    """Guesses at the example with no free size of 1, which torch would take for a constant."""
    widened = list(leaves)
    for position, free in axes.items():
        for axis in free[1:]:
            if widened[position].shape[axis] == 1:
                widened[position] = _resample(widened[position], axis, 2)
    single = {i: free for i, free in axes.items() if leaves[i].shape[free[0]] == 1}
    if single or any(len(leaves[i]) == 2 for i in closing_offsets(leaves)):
        yield from resized(widened, axes, lambda size: 2 * size)
    yield from resized(widened, single, lambda size: 2 * size)


def closing_offsets(leaves: Sequence[Any]) -> dict[int, int]:
    """By position, the last value of what may be offsets that end with another input's length."""
    flat = {i: leaf for i, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.ndim == 1}
    return {
        position: int(leaf[-1])
        for position, leaf in flat.items()
        if leaf.dtype in (torch.int32, torch.int64)
        and len(leaf) >= 2
        and leaf[0] == 0
        and (leaf.diff() >= 0).all()
        and any(len(ids) == leaf[-1] for i, ids in flat.items() if i != position)
    }


def _resample(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    return tensor.index_select(axis, torch.arange(size) * tensor.shape[axis] // max(size, 1))


def _is_free(dim: object) -> bool:
    return dim is not None and not isinstance(dim, int) and dim != Dim.STATIC


def _field_index(args: tuple[Any, ...], path: pytree.KeyPath, key: object) -> int:
    """`dynamic_shapes` lists a dataclass's fields in order."""
    depth = next(depth for depth, step in enumerate(path) if step is key)
    parent = pytree.key_get(args, path[:depth])
    children = pytree.tree_leaves_with_path(parent, is_leaf=lambda node: node is not parent)
    return [child_path[0] for child_path, _ in children].index(path[depth])
