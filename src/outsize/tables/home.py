"""Make a table's weight, wherever its rows are to be. All workers make a sharded one together."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from outsize.cluster import averaging
from outsize.cluster.collectives import gather_objects
from outsize.cluster.membership import join, rank, size
from outsize.devices.choice import checked, is_gpu
from outsize.errors import ArgumentError
from outsize.storage.memory import zeros
from outsize.storage.paths import at_home
from outsize.tables.access import load_in_chunks
from outsize.tables.parameter import parameter, store_of
from outsize.tables.placement import Placement
from outsize.tables.rows import Initial, advising_on_memory, check_dtype
from outsize.tables.sharded.gradients import enrol
from outsize.tables.stores.base import Store
from outsize.tables.stores.disk.cache import budget_for
from outsize.tables.stores.disk.store import DiskStore, disk_store
from outsize.tables.stores.memory import KeyedStore, NumberedStore
from outsize.tables.to_device import host_copy
from outsize.tables.usage import Limits, Usage
from outsize.units import parse_size

Location = str | os.PathLike[str]
DEFAULT_MEMORY = "1GiB"


class Home(NamedTuple):
    """The arguments that say where the rows are, and how many there may be."""

    host: bool = False
    sharded: bool = False
    path: Location | None = None
    memory: int | str | None = None
    resume: bool = False
    limits: Limits = Limits()

    def usage(self, here: Placement | None) -> Usage | None:
        """What one worker's store needs to keep to the `limits`."""
        if self.limits == Limits():
            return None
        return Usage(self.limits.shared_by(here.workers if here else 1))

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
        return _disk_weight(home.path, length, width, dtype, home)
    if home.sharded:
        return _sharded_weight(length, width, dtype, home)
    if length is None:
        return parameter(KeyedStore(width, dtype, Initial(0), None, home.usage(None)))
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
        own = store_of(weight)
        own.matrix().copy_(whole[own.here.share])
        own.initial = Initial(common_seed(seed))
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


def own_placement() -> Placement:
    """Join first: a table built before that would be whole on every worker."""
    join()
    return Placement(rank(), size())


def _sharded_weight(length: int | None, width: int, dtype: torch.dtype, home: Home) -> nn.Parameter:
    """Its rows are zero until the store is restarted."""
    here = own_placement()
    averaging.agree([f"{length} × {width} of {dtype}"], what="creating a sharded table")
    store: Store
    if length is None:
        store = KeyedStore(width, dtype, Initial(0), here, home.usage(here))
    else:
        store = NumberedStore(length, width, dtype, Initial(0), here)
    weight = parameter(store)
    if store.is_spread:
        enrol(weight)
    return weight


def common_seed(own: int) -> int:
    """Worker 0's seed. Every worker calls this."""
    return gather_objects(own, what="seeding a sharded table")[0]


def folder_of(path: Location) -> Path:
    """What a `path=` argument stands for."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"path must name a folder for the table, not be {path!r}.")
    return at_home(path)


def budget_of(memory: int | str | None) -> int:
    """The bytes that a `memory=` argument stands for."""
    return parse_size(DEFAULT_MEMORY if memory is None else memory)


def _disk_weight(
    path: Location, length: int | None, width: int, dtype: torch.dtype, home: Home
) -> nn.Parameter:
    """The weight of the table in the folder `path`, which is continued if it holds one."""
    folder, budget, here = folder_of(path), budget_of(home.memory), None
    if (length or 0) * width >= 2**63:
        raise ArgumentError(
            f"a table of {length} × {width} has more elements than torch can count. For unbounded "
            "ids, give None as the number of rows."
        )
    if home.sharded:
        here = own_placement()
        averaging.agree([f"{length} × {width} of {dtype} on disk"], what="creating a sharded table")
    store = DiskStore(folder, length, width, dtype, budget, here, home.resume, home.usage(here))
    weight = parameter(store)
    if store.is_spread:
        enrol(weight)
    return weight


def divide(budget: int, shapes: Mapping[str, tuple[int | None, int]]) -> dict[str, int]:
    """Equal shares, except that a table which fits whole, with Adam's state, leaves the rest."""
    needs = {
        name: budget if length is None else budget_for(length, 12 * width)
        for name, (length, width) in shapes.items()
    }
    shares = {}
    for place, name in enumerate(sorted(needs, key=needs.__getitem__)):
        shares[name] = max(min(needs[name], budget // (len(needs) - place)), 1)
        budget -= shares[name]
    return shares
