"""Tables' gradients as they travel: distinct ids, and a float32 row for each."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outsize.cluster.membership import size
from outsize.cluster.rounds import Column
from outsize.devices.choice import HOST
from outsize.tables.parameter import is_spread, rows_of, store_of
from outsize.tables.placement import Deal, deal
from outsize.tables.request import Request, Settings
from outsize.tables.rows import Rows
from outsize.tables.sharded.lookup import own_ids
from outsize.tables.step.gradient import Pending, RowGradient
from outsize.tables.step.resolve import resolve
from outsize.tables.step.update import Change, Numbers, Piece, update


class Parcel(NamedTuple):
    """One table's gradient, with an entry for each worker that it goes to or came from."""

    ids: Column
    values: Column


def for_owners(weights: Sequence[Tensor]) -> list[Parcel]:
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


def for_replicas(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The whole compact gradient of an unsharded table."""
    if not isinstance(weight.grad, RowGradient):
        return _nothing(weight)
    rows, values = weight.grad.pending.summed()
    keys = rows_of(weight).keys
    return rows if keys is None else keys[rows], values


def receive(parcels: Mapping[Tensor, Parcel]) -> None:
    """Make the mean of the workers' parcels each weight's gradient, in place of what it sent."""
    settings = Settings("another worker's gradient")
    requests = [
        Request(settings, weight, own_ids(weight, parcel.ids), inserts=True)
        for weight, parcel in parcels.items()
    ]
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
