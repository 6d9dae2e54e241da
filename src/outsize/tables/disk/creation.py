"""Make the weights of on-disk tables, and divide a memory budget among several."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from outsize.errors import ArgumentError
from outsize.storage.paths import at_home
from outsize.tables.disk.cache import budget_for
from outsize.tables.disk.store import DiskStore
from outsize.tables.handle import parameter
from outsize.tables.sharding import averaging, creation, members
from outsize.units import parse_size

Location = str | os.PathLike[str]

DEFAULT_MEMORY = "1GiB"


def folder_of(path: Location) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"path must name a folder for the table, not be {path!r}.")
    return at_home(path)


def budget_of(memory: int | str | None) -> int:
    return parse_size(DEFAULT_MEMORY if memory is None else memory)


def disk_weight(
    path: Location,
    length: int | None,
    width: int,
    dtype: torch.dtype,
    memory: int | str | None,
    *,
    sharded: bool,
    resume: bool,
) -> nn.Parameter:
    folder, budget, here = folder_of(path), budget_of(memory), None
    if (length or 0) * width >= 2**63:
        raise ArgumentError(
            f"a table of {length} × {width} has more elements than torch can count. For unbounded "
            "ids, give None as the number of rows."
        )
    if sharded:
        here = creation.placement()
        members.agree([f"{length} × {width} of {dtype} on disk"], what="creating a sharded table")
    weight = parameter(store := DiskStore(folder, length, width, dtype, budget, here, resume))
    if store.is_spread:
        averaging.enrol(weight)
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
