"""The example that a model of the user's own is saved with, and which of its sizes are free."""

import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection
from torch.utils.data import Subset

from outsize import cluster
from outsize.errors import ArgumentError
from outsize.feed import Feed, Records
from outsize.torch_private import assuming_no_sizes, pytree
from outsize.train.jobs.sources import Datasets
from outsize.train.objective import Forward

_SAMPLES_COMPARED = 16
_CROPS = (32, 64, 128, 256)


class Example(NamedTuple):
    model: nn.Module
    arguments: tuple[Any, ...]
    dynamic_shapes: Any = None
    takes_whole_volumes: bool = False

    def exporting(self) -> AbstractContextManager[Any]:
        """Torch would tie a U-Net's graph to whether the crops of its example were contiguous."""
        if not self.takes_whole_volumes:
            return nullcontext()
        return assuming_no_sizes()


def find_example(
    model: nn.Module, forward: Forward, data: Datasets, *, is_whole: bool | None
) -> Example:
    """`is_whole` is None unless the job says whether the model has seen whole volumes.

    `Tiled` cannot be exported, so it is taken out of the model.
    """
    if is_whole is None and _has_tiles(model):
        is_whole = True
    varied = _varied_axes(model, forward, data) if is_whole is None else []
    rows = 1 if is_whole or any(varied) else 2
    arguments, rank = _arguments(model, forward, _first_batch(data.train, rows, data))
    model = _without_tiles(model)
    pairs = [*zip(_tensors(arguments), varied, strict=False)]
    if is_whole or any(x.ndim == rank > 3 and {*axes} - {0, 1} for x, axes in pairs):
        return of_any_size(model, arguments)
    if not any(varied):
        return Example(model, arguments)
    free = ShapesCollection()
    for tensor, axes in pairs:
        free[tensor] = dict.fromkeys({0, *axes} if tensor.ndim else (), Dim.AUTO)
    return Example(model, arguments, free)


def of_any_size(model: nn.Module, arguments: tuple[Any, ...]) -> Example:
    """Saving runs the model without tiles, so it gets the smallest corner that it takes.

    The corner's sizes leave the same remainders as the volume's, on which a network may branch.
    """
    rank = max(tensor.ndim for tensor in _tensors(arguments))
    for side in (*_CROPS, 1 << 40):

        def corner(x: Tensor, side: int = side) -> Tensor:
            spans = (slice(side + size % side) for size in x.shape[2:])
            return x[:, :, *spans].clone() if x.ndim == rank else x

        cropped = pytree.tree_map_only(Tensor, corner, arguments)
        if _shapes(cropped) == _shapes(arguments) or _takes(model, cropped):
            break
    free = ShapesCollection()
    for small, full in zip(_tensors(cropped), _tensors(arguments), strict=True):
        # A size that has been cropped must not come out fixed, as AUTO would allow.
        axes = (0, *range(2, rank)) if small.ndim == rank else range(min(small.ndim, 1))
        free[small] = {a: Dim.DYNAMIC if small.shape[a] < full.shape[a] else Dim.AUTO for a in axes}
    return Example(model, cropped, free, takes_whole_volumes=True)


def _takes(model: nn.Module, arguments: tuple[Any, ...]) -> bool:
    try:
        with torch.no_grad():
            model(*arguments)
    except Exception:  # Whatever the model raises, this size is not for it.
        return False
    return True


def _is_tiled(module: nn.Module) -> bool:
    """A job that has no `Tiled` need not import it."""
    package = sys.modules.get("outsize.volumes")
    return package is not None and isinstance(module, package.Tiled)


def _has_tiles(model: nn.Module) -> bool:
    return any(map(_is_tiled, model.modules()))


def _without_tiles(model: nn.Module) -> nn.Module:
    for name, child in [*model.named_children()]:
        if _has_tiles(child):
            setattr(model, name, _without_tiles(child))
    return model.get_submodule("model") if _is_tiled(model) else model


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _shapes(arguments: tuple[Any, ...]) -> list[torch.Size]:
    return [tensor.shape for tensor in _tensors(arguments)]


def _varied_axes(model: nn.Module, forward: Forward, data: Datasets) -> list[list[int]]:
    """For each tensor among the arguments, the axes along which some samples differ."""
    count = len(data.train)
    if (data.job.batch_size or 0) > cluster.size() or isinstance(data.train, Records):
        return []  # They have shared batches.
    chosen = (Subset(data.train, [at]) for at in range(0, count, -(-count // _SAMPLES_COMPARED)))
    calls = [_shapes(_arguments(model, forward, _first_batch(one, 1, data))[0]) for one in chosen]
    return [
        [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]
        for shapes in zip(*calls, strict=False)
    ]


def _first_batch(samples: Any, size: int, data: Datasets) -> Any:
    with Feed(samples, size, collate_fn=data.collate, sharded=False, device=data.device) as feed:
        return next(iter(feed))


def _arguments(model: nn.Module, forward: Forward, batch: Any) -> tuple[tuple[Any, ...], int]:
    """Those that `forward` calls the model with, all by position, and its results' highest rank."""
    calls: list[tuple[Any, ...]] = []
    signature = inspect.signature(model.get_submodule("model" if _is_tiled(model) else "").forward)

    def watch(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        bound = signature.bind(*args, **kwargs)
        if bound.kwargs:
            bound.apply_defaults()
        calls.append(bound.args)

    with model.register_forward_pre_hook(watch, with_kwargs=True), torch.no_grad():
        output = forward(model, batch)[0]
    if not calls:
        raise ArgumentError(
            "model.forward never calls the model itself, so there is no example to save it with. "
            "Set model.bundle = false, and run again with --resume."
        )
    return calls[0], max((tensor.ndim for tensor in _tensors(output)), default=0)
