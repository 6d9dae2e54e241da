"""Make the weight of a sharded table. Every worker does so, at the same point."""

import torch
from torch import nn

from outsize.cluster.collectives import gather_objects
from outsize.cluster.membership import join, rank, size
from outsize.tables.handle import parameter
from outsize.tables.keyed import KeyedStore
from outsize.tables.placement import Placement
from outsize.tables.rows import Initial
from outsize.tables.sharding import averaging, members
from outsize.tables.stores import NumberedStore, Store


def placement() -> Placement:
    """Join first: a table built before that would be whole on every worker."""
    join()
    return Placement(rank(), size())


def sharded_weight(length: int | None, width: int, dtype: torch.dtype) -> nn.Parameter:
    """Its rows are zero until the store is restarted."""
    here = placement()
    members.agree([f"{length} × {width} of {dtype}"], what="creating a sharded table")
    store: Store
    if length is None:
        store = KeyedStore(width, dtype, Initial(0), here)
    else:
        store = NumberedStore(length, width, dtype, Initial(0), here)
    weight = parameter(store)
    if store.is_spread:
        averaging.enrol(weight)
    return weight


def common_seed(own: int) -> int:
    return gather_objects(own, what="seeding a sharded table")[0]
