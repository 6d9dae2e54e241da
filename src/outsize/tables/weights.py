"""Make a table's weight, wherever its rows are to be."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from outsize.devices.choice import checked, is_gpu
from outsize.errors import ArgumentError
from outsize.storage.memory import zeros
from outsize.tables.disk.creation import Location, disk_weight
from outsize.tables.disk.store import disk_store
from outsize.tables.handle import parameter, store_of
from outsize.tables.keyed import KeyedStore
from outsize.tables.moving import advising_on_memory, host_copy
from outsize.tables.rows import Initial, check_dtype
from outsize.tables.sharding import creation
from outsize.tables.shares import load_in_chunks, share_of


class Home(NamedTuple):
    """The arguments that say where the rows are."""

    host: bool = False
    sharded: bool = False
    path: Location | None = None
    memory: int | str | None = None
    resume: bool = False

    def check(self, device: torch.device, dtype: torch.dtype) -> None:
        check_dtype(dtype)
        if self.path is None and self.memory is not None:
            raise ArgumentError("memory= is the budget of an on-disk table. Give path= as well.")
        if self.path is None and self.resume:
            raise ArgumentError("resume=True continues an on-disk table. Give path= as well.")
        if self.path is not None and device.type == "meta":
            raise ArgumentError("an on-disk table cannot be on the meta device. Pass device='cpu'.")


def device_of(given: Any) -> torch.device:
    """What a `device=` argument stands for. Unlike elsewhere, that may be `meta`."""
    device = torch.get_default_device() if given is None else given
    return torch.device("meta") if str(device) == "meta" else checked(device)


def blank(
    length: int | None, width: int, dtype: torch.dtype, device: torch.device, home: Home
) -> nn.Parameter:
    """A weight whose rows are yet to get their initial values."""
    home.check(device, dtype)
    if home.path is not None:
        return disk_weight(
            home.path, length, width, dtype, home.memory, sharded=home.sharded, resume=home.resume
        )
    if home.sharded:
        return creation.sharded_weight(length, width, dtype)
    if length is None:
        return parameter(KeyedStore(width, dtype, Initial(0)))
    if device.type == "meta" or (is_gpu(device) and not home.host):
        with advising_on_memory():
            return nn.Parameter(torch.empty(length, width, dtype=dtype, device=device))
    return nn.Parameter(zeros((length, width), dtype, f"a table of {length} × {width}"))


def holding(whole: Tensor, home: Home, seed: int) -> nn.Parameter:
    """A weight with the rows of `whole`: its very memory where that will do, or else a copy."""
    home.check(device_of(whole.device), whole.dtype)
    whole, (length, width) = whole.detach(), whole.shape
    if home.path is None and not home.sharded:
        must_move = home.host and is_gpu(whole.device)
        return nn.Parameter(host_copy(whole, whole.dtype) if must_move else whole.contiguous())
    if home.path is None and whole.is_meta:
        raise ArgumentError("a sharded table cannot take its rows from a meta tensor.")
    weight = blank(length, width, whole.dtype, whole.device, home)
    if (store := disk_store(weight)) is None:
        share = share_of(weight)
        share.matrix.copy_(whole[share.placement.rank :: share.placement.workers])
        store_of(weight).initial = Initial(creation.common_seed(seed))
        return weight
    try:
        if not store.continues:
            load_in_chunks(weight, None, whole)
        elif not home.resume:
            store.check_holds(whole)
    except BaseException:  # If some rows were saved, a retry would continue from them.
        store.leave(is_clean=False)
        raise
    return weight
