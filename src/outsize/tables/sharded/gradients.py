"""Exchange gradients among the workers, when `backward()` ends.

Each worker says which parameters gained a gradient, and all of them average every one that was
named. So a parameter that only some workers used is right, and one that none used keeps `None`. A
table's gradient travels as distinct ids and a float32 row for each: to the rows' owners if the
table is sharded, and else to every worker. The same round finds copies that have drifted apart.
"""

import enum
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from outsize.cluster import averaging
from outsize.cluster.averaging import Member, average_dense, take_due, watch
from outsize.cluster.collectives import (
    Column,
    all_to_all,
    by_worker,
    gather_objects,
    send_messages,
    to_all,
)
from outsize.cluster.membership import size
from outsize.devices.choice import HOST
from outsize.errors import ClusterError
from outsize.storage.tensor_files import tensor_bytes
from outsize.tables.parameter import Handle, is_spread, rows_of, store_of
from outsize.tables.placement import Deal, deal
from outsize.tables.request import Request, Settings
from outsize.tables.rows import Rows
from outsize.tables.sharded.lookup import own_ids
from outsize.tables.step.gradient import Pending, RowGradient, is_compact
from outsize.tables.step.resolve import resolve
from outsize.tables.step.update import Change, Numbers, Piece, update
from outsize.torch_private import version_of

_writes_before = 0  # when the copies were last seen to be equal


class Parcel(NamedTuple):
    """One table's gradient, with an entry for each worker that it goes to or came from."""

    ids: Column
    values: Column


def _for_owners(weights: Sequence[Tensor]) -> list[Parcel]:
    """Sum what this worker's lookups in each sharded table have left unsent."""
    unsent = [[piece for piece in _pieces(weight) if piece.deal is not None] for weight in weights]
    sums = iter(_sum_by_id([piece for pieces in unsent for piece in pieces]))
    parcels = []
    for weight, pieces in zip(weights, unsent, strict=True):
        parts = [next(sums) for _ in pieces]
        dealt, values = parts[0] if len(parts) == 1 else _merge(weight, parts)
        parcels.append(Parcel(dealt.split(dealt.ids), dealt.split(values)))
    return parcels


def _sum_by_id(pieces: Sequence[Piece]) -> list[tuple[Deal, Tensor]]:
    if not pieces:
        return []
    limits = [piece.limit for piece in pieces]
    shapes = [(piece.limit, piece.values.matrix.shape[1]) for piece in pieces]
    sizes = [count * width for count, width in shapes]
    blocks = torch.empty(sum(sizes), dtype=torch.float32, device=HOST).split_with_sizes(sizes)
    all_marks = torch.zeros(sum(limits), dtype=torch.bool, device=HOST)
    marks = all_marks.split_with_sizes(limits)
    changes = [
        Change("assign", Rows(block.view(shape)), [piece], 0, [mark], Numbers(0))
        for piece, block, shape, mark in zip(pieces, blocks, shapes, marks, strict=True)
    ]
    update(changes)
    has_gaps = not all_marks.all()
    found = []
    for piece, change, touched in zip(pieces, changes, marks, strict=True):
        dealt, sums = piece.deal, change.rows.matrix
        assert dealt is not None
        # Padding has no gradient, not even a zero that momentum would see.
        if has_gaps and not touched.all():
            counts = [int(part.sum()) for part in dealt.split(touched)]
            dealt, sums = dealt._replace(ids=dealt.ids[touched], counts=counts), sums[touched]
        found.append((dealt, sums))
    return found


def _merge(weight: Tensor, parts: Sequence[tuple[Deal, Tensor]]) -> tuple[Deal, Tensor]:
    no_ids, no_values = _nothing(weight)
    ids = torch.cat([no_ids, *(dealt.ids for dealt, _ in parts)])
    values = torch.cat([no_values, *(values for _, values in parts)])
    [dealt] = deal([(ids, store_of(weight).length)], size())
    assert dealt is not None
    return _sum_by_id([Piece.of_rows(dealt.slots, values, len(dealt.ids))._replace(deal=dealt)])[0]


def _for_replicas(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The whole compact gradient of an unsharded table."""
    if not isinstance(weight.grad, RowGradient):
        return _nothing(weight)
    rows, values = weight.grad.pending.summed()
    if (keys := rows_of(weight).keys) is None:
        return rows, values
    return (keys[rows], values) if (kept := rows >= 0).all() else (keys[rows[kept]], values[kept])


def _receive(parcels: Mapping[Tensor, Parcel]) -> None:
    """Make the mean of the workers' parcels each weight's gradient, in place of what it sent."""
    settings = Settings("another worker's gradient")
    requests = [
        Request(settings, weight, own_ids(weight, parcel.ids), inserts=True)
        for weight, parcel in parcels.items()
    ]
    for request in requests:
        request.sightings = 0  # A key that has lost its row since the lookup does not get another.
    for request, table, parcel in zip(requests, resolve(requests), parcels.values(), strict=True):
        weight = request.weight
        pieces = [p for p in _pieces(weight) if p.deal is None] if is_spread(weight) else []
        by_worker = request.row_tensor().split_with_sizes([ids.shape[0] for ids in parcel.ids])
        pieces += [
            Piece.of_rows(rows, values.to(rows.device), table.count)._replace(factor=1 / size())
            for rows, values in zip(by_worker, parcel.values, strict=True)
        ]
        if isinstance(weight.grad, RowGradient):
            weight.grad.pending.assign(pieces)
        else:
            weight.grad = RowGradient(Pending(weight, pieces))


def _pieces(weight: Tensor) -> list[Piece]:
    return weight.grad.pending.pieces if isinstance(weight.grad, RowGradient) else []


def _nothing(weight: Tensor) -> tuple[Tensor, Tensor]:
    return (
        torch.empty(0, dtype=torch.int64, device=weight.device),
        torch.empty(0, weight.shape[1], dtype=torch.float32, device=weight.device),
    )


class Form(enum.IntEnum):
    """How a gradient travels."""

    DENSE = 0
    SPARSE = 1  # torch's own, from `sparse=True`
    COMPACT = 2  # an unsharded table's touched rows, to every worker
    SHARDED = 3  # touched rows, to their owners


def enrol(parameter: Tensor) -> Member:
    """Average this parameter's gradient from now on. Workers must enrol in the same order."""
    return watch(parameter, average)


@torch.no_grad()
def average(even_if_paused: Iterable[Member] = ()) -> None:
    """Give every worker the mean of each gradient that any has gained. All workers call this."""
    own = take_due(even_if_paused)
    forms, parcels = _announce(own)
    named = {number: averaging.find(number) for number in sorted(forms)}
    _receive({named[number][1]: parcels[number] for number in sorted(parcels)})
    by_form = defaultdict(list)
    for number, (_, parameter) in named.items():
        by_form[forms[number]].append(parameter)
    _average_rows(by_form[Form.COMPACT], by_form[Form.SPARSE])
    for parameter in by_form[Form.DENSE]:
        if isinstance(parameter.grad, RowGradient):
            parameter.grad = parameter.grad.to_dense()
    average_dense(by_form[Form.DENSE])
    for sequel in dict.fromkeys(member.sequel for member, _ in named.values()):
        if sequel is not None:
            sequel()


def _form(parameter: Tensor) -> Form:
    if is_spread(parameter):
        return Form.SHARDED
    if is_compact(gradient := parameter.grad):
        return Form.COMPACT
    is_sparse = gradient is not None and gradient.is_sparse and gradient.sparse_dim() == 1
    return Form.SPARSE if is_sparse else Form.DENSE


def _announce(own: Mapping[int, Tensor]) -> tuple[dict[int, Form], dict[int, Parcel]]:
    """Learn which gradients any worker has. Those of sharded tables travel in the same round."""
    listing = [(number, _form(parameter)) for number, parameter in own.items()]
    sent = _for_owners([own[n] for n, form in listing if form is Form.SHARDED])
    heading = to_all(
        torch.tensor([(_count_writes(), 0), *listing], dtype=torch.int64, device="cpu")
    )
    columns = [heading, *(column for parcel in sent for column in parcel)]

    forms: dict[int, Form] = {}
    arrived: defaultdict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    writes = set()
    for heading_there, *tensors in send_messages(by_worker(columns), "the end of backward()"):
        rest, [(count, _), *listed] = iter(tensors), heading_there.tolist()
        writes.add(count)
        for number, form in listed:
            if forms.setdefault(number, Form(form)) != form:
                forms[number] = Form.DENSE  # Some worker also used the weight directly.
            if form == Form.SHARDED:
                arrived[number].append((next(rest), next(rest)))
    if len(writes) > 1:
        _compare_copies()
    return forms, {number: Parcel(*zip(*parts, strict=True)) for number, parts in arrived.items()}


def _average_rows(compact: Sequence[Tensor], sparse: Sequence[Tensor]) -> None:
    if not compact and not sparse:
        return
    own = [*map(_for_replicas, compact), *map(_sparse_rows, sparse)]
    columns = [to_all(tensor) for pair in own for tensor in pair]
    arrived = iter(all_to_all(columns, "averaging the gradients of rows"))
    _receive({weight: Parcel(next(arrived), next(arrived)) for weight in compact})
    for weight in sparse:
        ids, values = torch.cat(tuple(next(arrived))), torch.cat(tuple(next(arrived)))
        weight.grad = torch.sparse_coo_tensor(
            ids[None], values / size(), weight.shape, device=weight.device, check_invariants=False
        ).coalesce()


def _sparse_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    if weight.grad is None:
        return weight.new_empty(0, dtype=torch.int64), weight.new_empty(0, *weight.shape[1:])
    gradient = weight.grad.coalesce()
    return gradient.indices()[0], gradient.values()


def _copies() -> dict[int, Tensor]:
    """By number, the trained parameters that every worker holds whole."""
    held = ((member.number, member.parameter()) for member in list(averaging.by_identity.values()))
    return {n: p for n, p in held if p is not None and p.requires_grad and not is_spread(p)}


def _count_writes() -> int:
    """How often this worker has changed its copies. If all have alike, they are not compared."""
    return sum(map(version_of, _copies().values())) - _writes_before


def _compare_copies() -> None:
    """Every worker calls this, when their counts of writes differ."""
    global _writes_before
    own = _copies()
    digests = gather_objects({n: _digest(p) for n, p in own.items()}, what="comparing parameters")
    for rank, other in enumerate(digests):
        for number in sorted(other.keys() & digests[0].keys() & own.keys()):
            if other[number] != digests[0][number]:
                raise ClusterError(
                    f"a parameter of shape {tuple(own[number].shape)} differs between workers 0 "
                    f"and {rank}, since one has changed it alone. Every worker must take each "
                    "optimizer step, and make each put, add or load of an unsharded table."
                )
    _writes_before += _count_writes()


def _digest(parameter: Tensor) -> bytes:
    digest = xxhash.xxh3_128()
    values = parameter.store.rows().matrix if isinstance(parameter, Handle) else parameter
    for chunk in tensor_bytes(values.detach()):
        digest.update(chunk)
    return digest.digest()
