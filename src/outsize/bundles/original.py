"""Use the caller's model for a while, on the host, and hand it back as it was."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from outsize.devices.choice import HOST, is_gpu
from outsize.errors import ArgumentError, BundleError
from outsize.storage.tensor_files import DTYPES
from outsize.tables import EmbeddingBagCollection
from outsize.tables.interface import TableFiles, rows_kept
from outsize.torch_private import own_buffers, own_parameters, pytree

# Counters and statistics are small. A larger buffer is a table or a constant.
_STATE_BYTES = 1 << 20


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and data parallelism, which hide its arguments' names."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


@contextlib.contextmanager
def by_position(model: nn.Module, example: Any) -> Iterator[Any]:
    """If `example` holds keywords, yield their values, which `model` meanwhile takes by position.

    Torch cannot free the sizes of what goes to `**kwargs`.
    """
    if not isinstance(example, Mapping):
        yield example
        return
    own, forward = vars(model).get("forward"), model.forward
    try:
        named = inspect.signature(forward).bind(**example).arguments
        names = sorted(example, key=lambda name: [*named, name].index(name))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"example_args is a mapping, so it holds the keywords of `forward`, but: {error}. "
            "For one argument, write (example,)."
        ) from None

    def positional(*values: Any) -> Any:
        return forward(**dict(zip(names, values, strict=True)))

    positional.__signature__ = signature  # type: ignore[attr-defined]
    model.forward = positional
    try:
        yield tuple(example[name] for name in names)
    finally:
        del model.forward
        if own:
            model.forward = own


def call_repeatably(function: Any, args: tuple[Any, ...]) -> Any:
    """Call on copies of `args`, with the same random numbers each time and no gradients."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return function(*pytree.tree_map_only(torch.Tensor, torch.clone, args))


def call_untouched(model: nn.Module, args: tuple[Any, ...]) -> Any:
    """Call `model`, and undo what even eval mode writes: buffers, and rows under `max_norm`."""
    with torch.no_grad(), contextlib.ExitStack() as undo:

        def keep_rows(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            for table, ids in _lookups(module, args, kwargs):
                if table.max_norm is not None:
                    undo.enter_context(rows_kept(table, ids))

        for module in model.modules():
            if isinstance(module, EmbeddingBagCollection) or (
                isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
            ):
                undo.enter_context(module.register_forward_pre_hook(keep_rows, with_kwargs=True))
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.layout == torch.strided and buffer.nbytes <= _STATE_BYTES:
                    undo.callback(_restore_buffer, module, name, buffer, buffer.clone())
        # An output may be a view of a buffer that is about to be restored.
        return pytree.tree_map_only(torch.Tensor, torch.clone, call_repeatably(model, args))


def _lookups(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[Any, torch.Tensor]]:
    """The tables that this call of a table or a collection reads, with their ids."""
    if not isinstance(module, EmbeddingBagCollection):
        yield module, (args[0] if args else kwargs["input"]).flatten()
        return
    for table, ids, *_ in module._calls(args[0] if args else kwargs["inputs"]).values():
        yield table, ids.flatten()


def _restore_buffer(
    module: nn.Module, name: str, buffer: torch.Tensor, values: torch.Tensor
) -> None:
    if getattr(module, name) is not buffer:
        setattr(module, name, buffer)
    if not torch.equal(buffer, values):
        # Through `data`, or a backward pass that is still to come would see a newer version.
        buffer.data.copy_(values)


@contextlib.contextmanager
def on_host(model: nn.Module, tables: Iterable[Tensor], files: TableFiles) -> Iterator[None]:
    """Put stand-ins in place of the tensors and devices that the modules hold. None is moved.

    The stand-in for one of `tables` is its file in the bundle.
    """
    stand_ins: dict[int, Tensor] = {}  # Tied weights stay tied.
    to_file = {id(weight) for weight in tables if _is_on_gpu(weight) and _can_be_mapped(weight)}
    for name, weight in model.named_parameters():
        if id(weight) in to_file:
            mapped = files.place(name, weight, [weight.detach()])
            stand_ins[id(weight)] = nn.Parameter(mapped, requires_grad=False)

    def stand_in(value: Any) -> Any:
        if not _is_on_gpu(value):
            return value
        if isinstance(value, torch.device):
            return HOST
        if id(value) not in stand_ins:
            copy = value.detach().to(HOST)
            is_parameter = isinstance(value, nn.Parameter)
            stand_ins[id(value)] = nn.Parameter(copy, value.requires_grad) if is_parameter else copy
        return stand_ins[id(value)]

    with contextlib.ExitStack() as undo:
        for holder, name, value in list(_holding_gpus(model)):
            undo.callback(holder.__setitem__, name, value)
            holder[name] = pytree.tree_map(stand_in, value)
        try:
            yield
        except BundleError as error:
            if stand_ins:
                error.add_note(
                    "The model was run on the CPU, so that its bundle loads anywhere. Its "
                    "`forward` must take devices from its inputs, weights or attributes."
                )
            raise


def _holding_gpus(model: nn.Module) -> Iterator[tuple[dict[str, Any], str, Any]]:
    for module in model.modules():
        holders = own_parameters(module), own_buffers(module), vars(module)
        for holder in holders:
            for name, value in holder.items():
                is_holder = any(value is each for each in holders)
                if not is_holder and any(map(_is_on_gpu, pytree.tree_leaves(value))):
                    yield holder, name, value


def _is_on_gpu(value: object) -> bool:
    device = value.device if isinstance(value, Tensor) else value
    return isinstance(device, torch.device) and is_gpu(device)


def _can_be_mapped(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.dtype in DTYPES and weight.numel() > 0
