"""Exchange gradients among the workers, when `backward()` ends.

Each worker says which parameters gained a gradient, and all of them average every one that was
named. So a parameter that only some workers used is right, and one that none used keeps `None`. A
table's gradient travels as ids and float32 rows: if it is sharded, with its lookups' orders to the
rows' owners, and else to every worker. The same round finds copies that have drifted apart.
"""

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from outsize.cluster import averaging, buckets
from outsize.cluster.averaging import Member, average_dense, take_due, watch
from outsize.cluster.collectives import (
    Column,
    all_to_all,
    floats_for,
    gather_objects,
    send_messages,
    to_all,
)
from outsize.cluster.membership import size
from outsize.devices.choice import HOST
from outsize.errors import ClusterError
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import Spread
from outsize.kernels.launch import Work, launch
from outsize.storage.tensor_files import tensor_bytes
from outsize.tables.parameter import Handle, is_spread, rows_of, store_of
from outsize.tables.placement import Order
from outsize.tables.request import Request, Settings
from outsize.tables.rows import address
from outsize.tables.sharded.orders import (
    Received,
    check_orders,
    find_rows,
    needs_resolving,
    read_messages,
    request_for,
    write_message,
)
from outsize.tables.step.gradient import Pending, RowGradient, is_compact
from outsize.tables.step.resolve import resolve
from outsize.tables.step.update import Kept, Piece
from outsize.torch_private import version_of

_SETTINGS = Settings("another worker's gradient")
_PART = 1 << 19  # elements that a thread sums at a time
_writes_before = 0  # when the copies were last seen to be equal


class Parcel(NamedTuple):
    """An unsharded table's gradient, with an entry for each worker that it came from."""

    ids: Column
    values: Column


def _for_owners(weights: Mapping[int, Tensor]) -> list[list[Tensor]]:
    """For each worker, the orders that are unsent in these sharded tables, and their gradients."""
    workers = size()
    unsent = [
        (number, piece, piece.orders, piece.values.matrix.shape[1])
        for number, weight in weights.items()
        for piece in _pieces(weight)
        if piece.orders is not None
    ]
    entries: list[list[tuple[int, int, Order]]] = [[] for _ in range(workers)]
    ends, spans = [0] * workers, []
    for number, _, orders, width in unsent:
        for worker, order in enumerate(orders):
            entries[worker].append((number, ends[worker], order))
            spans.append((4 * ends[worker], count := order.answers))
            ends[worker] += count * width
    values = [floats_for(worker, end) for worker, end in enumerate(ends)]
    targets = np.array(spans, np.int64).reshape(len(unsent), workers, 2)
    targets[:, :, 0] += [own.data_ptr() for own in values]
    places = np.empty(sum([piece.limit for _, piece, _, _ in unsent]), np.int64)

    launches: defaultdict[int, list[Work]] = defaultdict(list)
    target, place, threads = targets.ctypes.data, places.ctypes.data, torch.get_num_threads()
    for _, piece, _, width in unsent:
        if piece.values.arrival is not None:
            piece.values.arrival.get()
        bags = piece.rows, piece.bounds, piece.length, piece.bags, address(piece.scales), piece.mean
        source = piece.values.address, piece.values.row_bytes, piece.factor / workers
        job = Spread(*bags, *source, piece.limit, workers, target, place)
        launches[width].append((job, min(piece.size * width // _PART + 1, threads)))
        target, place = target + 16 * workers, place + 8 * piece.limit
    flags = [
        any(launch(Kernel("spread", "float32", width), work, parallel=sum(ends) > _PART // 8))
        for width, work in launches.items()
    ]
    if any(flags):
        _leave_out_untouched(entries, values, [width for *_, width in unsent], places % 2 == 0)
    return [[write_message(own), block] for own, block in zip(entries, values, strict=True)]


def _leave_out_untouched(
    entries: Sequence[list[tuple[int, int, Order]]],
    values: Sequence[Tensor],
    widths: Sequence[int],
    touched: np.ndarray,
) -> None:
    """Padding has no gradient, not even a zero that momentum would see. Every sum has one."""
    start = 0
    for place, width in enumerate(widths):
        for own, block in zip(entries, values, strict=True):
            number, offset, order = own[place]
            kept = touched[start : (start := start + order.answers)]
            if not kept.all():
                rows = block.numpy()[offset : offset + order.size * width].reshape(-1, width)
                ids = order.words[kept]
                rows[: len(ids)], rows[len(ids) :] = rows[kept], 0
                own[place] = number, offset, Order(ids, len(ids), 0)


def _receive_orders(orders: Mapping[Tensor, Sequence[Received]], values: Sequence[Tensor]) -> None:
    """Make what has arrived each sharded weight's gradient, in place of what it sent."""
    requests: dict[Request, Sequence[Received]] = {}
    for weight, own in orders.items():
        if own and needs_resolving(_SETTINGS, store_of(weight)):
            request = request_for(_SETTINGS, weight, own, inserts=True)
            request.sightings = 0  # A key that has lost its row since the lookup gets no other.
            requests[request] = own
    find_rows(requests)
    tables = [rows_of(weight) for weight in orders]
    check_orders(zip(tables, orders.values(), strict=True))
    for table, (weight, own) in zip(tables, orders.items(), strict=True):
        pieces = [piece for piece in _pieces(weight) if piece.orders is None]
        for order in own:
            block, bags, width = values[order.worker], order.sums or order.size, table.width
            start = block.storage_offset() + order.offset
            kept = Kept.of_private(block.as_strided((bags, width), (width, 1), start))
            ids = order.message, order.rows, order.size, table.count
            pieces.append(Piece(*ids, bags, kept, order.bounds, 1, order.scales))
        _assign(weight, pieces)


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
    requests = [
        Request(_SETTINGS, weight, torch.cat(tuple(parcel.ids)), inserts=True)
        for weight, parcel in parcels.items()
    ]
    for request in requests:
        request.sightings = 0
    for request, table, parcel in zip(requests, resolve(requests), parcels.values(), strict=True):
        by_worker = request.row_tensor().split_with_sizes([ids.shape[0] for ids in parcel.ids])
        pieces = [
            Piece.of_rows(rows, values.to(rows.device), table.count)._replace(factor=1 / size())
            for rows, values in zip(by_worker, parcel.values, strict=True)
        ]
        _assign(request.weight, pieces)


def _assign(weight: Tensor, pieces: Sequence[Piece]) -> None:
    if isinstance(gradient := weight.grad, RowGradient):
        gradient.pending.assign(pieces)
    else:
        weight.grad = RowGradient(Pending(weight, pieces))


def _pieces(weight: Tensor) -> list[Piece]:
    return gradient.pending.pieces if type(gradient := weight.grad) is RowGradient else []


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
    SHARDED = 3  # touched rows or sums, to their owners


_FORMS = list(Form)
_NO_ORDERS = [write_message([]), torch.empty(0, dtype=torch.float32, device=HOST)]


def enrol(parameter: Tensor) -> Member:
    """Average this parameter's gradient from now on. Workers must enrol in the same order."""
    return watch(parameter, average)


@torch.no_grad()
def average(even_if_paused: Iterable[Member] = ()) -> None:
    """Give every worker the mean of each gradient that any has gained. All workers call this."""
    own = take_due(even_if_paused)
    forms, progress, messages = _announce(own)
    named = {number: averaging.find(number) for number in sorted(forms)}
    by_form = defaultdict(list)
    for number, (_, parameter) in named.items():
        by_form[forms[number]].append(parameter)
    if by_form[Form.SHARDED]:
        arrived = read_messages([orders for orders, _ in messages])
        sharded = {p: arrived.get(n, []) for n, (_, p) in named.items() if forms[n] is Form.SHARDED}
        _receive_orders(sharded, [values for _, values in messages])
    _average_rows(by_form[Form.COMPACT], by_form[Form.SPARSE])
    for parameter in by_form[Form.DENSE]:
        if isinstance(parameter.grad, RowGradient):
            parameter.grad = parameter.grad.to_dense()
    average_dense(by_form[Form.DENSE], progress)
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


def _announce(own: Mapping[int, Tensor]) -> tuple[dict[int, Form], list[int], list[list[Tensor]]]:
    """Learn which gradients any worker has, and how far the buckets of dense ones are.

    The gradients of sharded tables travel in the same round, and are returned by worker.
    """
    progress = buckets.report()
    listing = [(number, _form(parameter)) for number, parameter in own.items()]
    words = [_count_writes(), len(progress), *progress, *itertools.chain(*listing)]
    heading = torch.from_numpy(np.array(words, np.int64))
    messages: list[list[Tensor]] = [[]] * size()
    if sharded := {n: own[n] for n, form in listing if form is Form.SHARDED}:
        messages = _for_owners(sharded)
    messages = send_messages([[heading, *rest] for rest in messages], "the end of backward()")

    forms: dict[int, Form] = {}
    writes = set()
    for message in messages:
        count, length, *rest = message.pop(0).tolist()
        writes.add(count)
        progress = [a | b for a, b in zip(progress, rest[:length], strict=True)]
        for number, form in zip(rest[length::2], rest[length + 1 :: 2], strict=True):
            if forms.setdefault(number, _FORMS[form]) != form:
                forms[number] = Form.DENSE  # Some worker also used the weight directly.
    if len(writes) > 1:
        _compare_copies()
    return forms, progress, [message or _NO_ORDERS for message in messages]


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
