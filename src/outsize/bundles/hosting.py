"""Let a model that is on a GPU run on the host for a while, so that its bundle names no GPU."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from outsize.bundles.table_files import Written, table_file
from outsize.devices.choice import HOST, is_gpu
from outsize.errors import BundleError
from outsize.storage.tensor_files import DTYPES, map_tensors, write_tensors


@contextlib.contextmanager
def on_host(
    model: nn.Module, tables: Iterable[Tensor], folder: Path, written: list[Written]
) -> Iterator[None]:
    """Put stand-ins in place of the tensors and devices that the modules hold. None is moved.

    The stand-in for one of `tables` is its file in the bundle, which is added to `written`.
    """
    stand_ins: dict[int, Tensor] = {}  # Tied weights stay tied.
    to_file = {id(weight) for weight in tables if _is_on_gpu(weight) and _can_be_mapped(weight)}
    for name, weight in model.named_parameters():
        if id(weight) in to_file:
            written.append(_write(weight, name, folder, table_file(len(written))))
            stand_ins[id(weight)] = nn.Parameter(written[-1].tensor, requires_grad=False)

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
        holders: list[Any] = [module._parameters, module._buffers, vars(module)]
        for holder in holders:
            for name, value in holder.items():
                is_holder = name in ("_parameters", "_buffers")
                if not is_holder and any(map(_is_on_gpu, pytree.tree_leaves(value))):
                    yield holder, name, value


def _is_on_gpu(value: object) -> bool:
    device = value.device if isinstance(value, Tensor) else value
    return isinstance(device, torch.device) and is_gpu(device)


def _can_be_mapped(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.dtype in DTYPES and weight.numel() > 0


def _write(weight: Tensor, name: str, folder: Path, file: str) -> Written:
    (folder / file).parent.mkdir(exist_ok=True)
    checksum = write_tensors(folder / file, {name: weight.detach()})
    return Written(name, file, checksum, map_tensors(folder / file)[name])
