"""Export a model with a free batch size, whatever the size of its example.

For batches of other sizes, the example's rows are repeated or dropped in order, which keeps ids in
range and offsets ascending from 0. An example cannot say whether its offsets close with the number
of ids (`include_last_offset`), or which tensors have a batch at all. So `resized` and `traceable`
offer guesses, and the model picks.
"""

import contextlib
import inspect
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from outsize.bundles.original import call_untouched
from outsize.bundles.signature import path_step
from outsize.devices.choice import HOST, is_gpu
from outsize.errors import ArgumentError, BundleError, OutsizeError
from outsize.torch_private import assuming_no_sizes, guards_of, pytree

_TRACING = threading.RLock()
Axes = Mapping[int, Sequence[int]]
"""For the position of a tensor among the flattened arguments, its free axes. The first is taken
to be the batch."""


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Enter this to export or to read a graph: torch keeps the state of both in globals.

    The default device is the host meanwhile, since torch cannot read a graph under another.
    """
    # Torch 2.11 says this of its own buffer whenever it reads a graph.
    warnings.filterwarnings("ignore", "The given buffer is not writable", module=r"torch.export")
    with _TRACING, HOST if is_gpu(torch.get_default_device()) else contextlib.nullcontext():
        yield


@dataclass(frozen=True)
class Example:
    """Flattened arguments that the model accepts, and what it answers."""

    leaves: list[Any]
    structure: pytree.TreeSpec
    expected: Any

    @classmethod
    def of(cls, model: nn.Module, args: tuple[Any, ...]) -> Self:
        # Copies, because one tensor given for two arguments would be traced as one argument.
        leaves, structure = pytree.tree_flatten(pytree.tree_map_only(torch.Tensor, _copy, args))
        try:
            return cls(leaves, structure, call_untouched(model, structure.unflatten(leaves)))
        except Exception as error:
            raise BundleError(f"the model fails on example_args: {explain(error)}") from error

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self.structure.unflatten(self.leaves))

    def first_accepted(self, model: nn.Module, guesses: Iterable[list[Any]]) -> "Example | None":
        for leaves in guesses:
            if all(new is old for new, old in zip(leaves, self.leaves, strict=True)):
                return self
            try:
                expected = call_untouched(model, self.structure.unflatten(leaves))
            except Exception:
                continue  # Whatever the model raises, the guess was wrong.
            return Example(leaves, self.structure, expected)
        return None


def free_sizes(model: nn.Module, args: tuple[Any, ...], dynamic_shapes: Any) -> tuple[Any, Axes]:
    """`dynamic_shapes` as torch is to get it, and the axes that it sets free."""
    if dynamic_shapes is None:
        # AUTO lets the trace find which lengths are equal. Those of ids and offsets are not.
        shapes = torch.export.ShapesCollection()
        args = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        for position in leading_axes(leaves := pytree.tree_leaves(args)):
            shapes[leaves[position]] = {0: Dim.AUTO}
        dynamic_shapes = shapes
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # ShapesCollection or AdditionalInputs
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args)
    if not dynamic_shapes:
        return None, {}
    bound = inspect.signature(model.forward).bind(*args)
    if isinstance(dynamic_shapes, Mapping):
        if unknown := dynamic_shapes.keys() - bound.arguments.keys():
            raise ArgumentError(
                f"dynamic_shapes names {', '.join(sorted(map(str, unknown)))}, "
                f"but the example's arguments are {', '.join(bound.arguments)}."
            )
        dynamic_shapes = [dynamic_shapes.get(name) for name in bound.arguments]
    # To torch, `*args` is one argument.
    grouped = tuple(bound.arguments.values())
    return tuple(dynamic_shapes), declared_axes(grouped, dynamic_shapes)


def traceable_example(model: nn.Module, example: Example, axes: Axes) -> Example:
    """The example, grown so that no free size is 1."""
    for position, free in axes.items():
        if not all(example.leaves[position].shape[axis] for axis in free):
            raise ArgumentError(
                f"a tensor in example_args has shape {list(example.leaves[position].shape)}. "
                "A size that is to be free must be at least 1 in the example."
            )
    grown = example.first_accepted(model, traceable(example.leaves, axes))
    if grown is None:
        raise BundleError(
            "the model fails when the example's single row is repeated, so its batch size cannot "
            "be left free. Give an example of two rows, or say with dynamic_shapes= which sizes "
            "are free; dynamic_shapes={} fixes all of them."
        )
    return grown


def export(model: nn.Module, example: Example, shapes: Any) -> ExportedProgram:
    """Trace the model. Raise `BundleError` if torch cannot."""

    def trace() -> ExportedProgram:
        return torch.export.export(model, example.args, dynamic_shapes=shapes, strict=False)

    try:
        program = trace()
        if (closing_offsets(example.leaves) and _rules_out_one(program)) or _fixes_crop(program):
            # Torch assumes that no size is 1. It lets a plain batch of 1 through all the same,
            # but not the 2 offsets of one closed bag. Without the assumption, though, attention
            # and recurrent layers rule out a batch of 1, so this is not the first choice.
            with assuming_no_sizes():
                program = trace()
        return program
    except OutsizeError:
        raise
    except Exception as error:
        failure = BundleError(f"torch.export cannot capture the model: {explain(error)}")
        if "transformers.cache_utils" in str(error):
            failure.add_note('Give example_args as a mapping, with "use_cache": False in it.')
        elif "which is not a known type" in str(error):
            failure.add_note("Register a dataclass with torch.export.register_dataclass.")
        raise failure from error


def explain(error: Exception) -> str:
    """Another library's error, as part of one of ours."""
    return f"{type(error).__name__}: {error}"


def _rules_out_one(program: ExportedProgram) -> bool:
    return any(guard.endswith("!= 1") for guard in guards_of(program))


def _fixes_crop(program: ExportedProgram) -> bool:
    """Whether it takes only sizes that are padded, or only those that are not, as its example.

    Torch asks if a crop of a padded tensor is contiguous, unless it may assume nothing of sizes.
    """
    return any(re.search(r"%.* [=!]= .*size\(\)", guard) for guard in guards_of(program))


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def leading_axes(leaves: Sequence[Any]) -> Axes:
    """The first axis of every tensor that has one."""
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
