"""Reach rows directly among workers. Every worker makes each call, with its own ids."""

from collections.abc import Iterable

import torch
from torch import Tensor

from outsize.cluster.collectives import (
    all_to_all,
    broadcast,
    gather_objects,
    sharing_faults,
    to_all,
)
from outsize.cluster.membership import rank
from outsize.errors import UnsupportedError
from outsize.tables import access as local
from outsize.tables.parameter import is_handle, is_paged, is_spread, is_table, store_of
from outsize.tables.request import Request
from outsize.tables.sharded.lookup import deal_requests, describe, own_request, round_name


def take(request: Request) -> Tensor:
    """Copy each worker's rows from their owners."""
    what = describe("take() from", [request])
    with sharing_faults(what):
        [dealt] = deal_requests([request])
    [ids] = all_to_all([dealt.split(dealt.ids)], what)
    rows = local.take(own_request(request, ids)).split_with_sizes([len(part) for part in ids])
    [answers] = all_to_all([rows], f"the answer to {what}")
    return torch.cat(tuple(answers))[dealt.slots]


def put(request: Request, values: Tensor) -> None:
    """Of the workers that write one row, the last wins."""
    what = describe("put() into", [request])
    with sharing_faults(what):
        values = local.one_per_id(request, values)
        [dealt] = deal_requests([request])
    last = local.last_positions(dealt.slots.view(-1), len(dealt.ids))
    values = values[last].to(request.weight.dtype)
    ids, rows = all_to_all([dealt.split(dealt.ids), dealt.split(values)], what)
    local.put(own_request(request, ids), torch.cat(tuple(rows)))


def add(request: Request, values: Tensor) -> None:
    """What all workers add to one row is summed, and rounded once."""
    what = describe("add() to", [request])
    with sharing_faults(what):
        values = local.one_per_id(request, values).float()
        [dealt] = deal_requests([request])
    sums = values.new_zeros(len(dealt.ids), values.shape[1])
    sums.index_add_(0, dealt.slots.view(-1), values)
    seed = torch.tensor([local.rounding_seed(request.weight)], device="cpu")
    ids, rows, seeds = all_to_all([dealt.split(dealt.ids), dealt.split(sums), to_all(seed)], what)
    local.add(own_request(request, ids), torch.cat(tuple(rows)), int(seeds[0]))


def remove(request: Request) -> None:
    """What any worker names is removed."""
    what = describe("remove() from", [request])
    with sharing_faults(what):
        [dealt] = deal_requests([request])
    [ids] = all_to_all([dealt.split(dealt.ids)], what)
    local.remove(own_request(request, ids))


def keys(label: str, weight: Tensor) -> Tensor:
    """All the keys, worker by worker."""
    own = store_of(weight).keys()
    [everyone] = all_to_all([to_all(own)], f"keys() of {round_name(label, weight)}")
    return torch.cat(tuple(everyone))


def row_count(label: str, weight: Tensor) -> int:
    """How many keys all the workers hold."""
    own = torch.tensor([store_of(weight).count()], device="cpu")
    [everyone] = all_to_all([to_all(own)], f"row_count of {round_name(label, weight)}")
    return sum(map(int, everyone))


def check_can_stay_equal(name: str, weight: Tensor) -> None:
    """Refuse a table that workers can neither share nor keep equal copies of."""
    if is_paged(weight) and not is_spread(weight):
        raise UnsupportedError(
            f'"{name}" is an on-disk table that is not shared by the workers. Give it '
            "sharded=True, and the same path on all of them."
        )


def key_counts(weights: Iterable[Tensor]) -> dict[str, int]:
    """How many keys the bounded tables have admitted and evicted so far, on all workers."""
    stores = map(store_of, filter(is_table, weights))
    own = [(s.usage.admitted, s.usage.evicted, s.is_spread) for s in stores if s.usage]
    if not own:
        return {}
    everyone = gather_objects(own, what="counting keys")
    counts = [c for worker, each in enumerate(everyone) for c in each if c[2] or not worker]
    return {"admitted": sum(c[0] for c in counts), "evicted": sum(c[1] for c in counts)}


def take_from_first(tensor: Tensor, what: str) -> None:
    """Make every worker's copy of any parameter or buffer worker 0's. A shard is no copy."""
    if not is_handle(tensor):
        if tensor.layout is torch.strided:
            broadcast(tensor.data, 0, what=what)
        return
    store, is_first = store_of(tensor), rank() == 0
    if store.is_spread:
        return
    rows = store.rows()
    initial = gather_objects(store.initial, what=what)[0]
    keys = broadcast(rows.keys if is_first else None, 0, what=what)
    matrix = broadcast(rows.matrix if is_first else None, 0, what=what)
    del rows  # They would pin the rows in place.
    if not is_first:
        store.replace(keys, matrix, initial)
    if store.usage:
        [(_, used)] = store.uses()
        used[:] = broadcast(torch.from_numpy(used) if is_first else None, 0, what=what).numpy()
        entry = broadcast(store.usage.entry() if is_first else None, 0, what=what)
        store.usage.load_entry(entry, store.owns)
