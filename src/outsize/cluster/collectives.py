"""Checked transfers between workers: from one to another, and among all."""

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeVar

import torch
from torch import Tensor

from outsize.cluster import envelopes, membership, nccl, shipping
from outsize.cluster.envelopes import TRANSFER, Step, batches, is_packed, packed, spec
from outsize.cluster.membership import check_worker, rank, size, wire
from outsize.devices.choice import HOST
from outsize.errors import ArgumentError, IdError

# Steps that several workers take together.
#
# All are watched and checked, take any size and strides, and give the same bits on every rerun.
# Tensors may be on the host or on a GPU, and arrive on the same kind of device.
# `what` names the step in errors, and must be the same on the workers that take part.

T = TypeVar("T")
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}
_BUCKET = 8 << 20
_WORTH_SCATTERING = 256 << 10  # bytes that a worker would otherwise send


def barrier(*, what: str) -> None:
    if size() > 1:
        _share(Step("barrier", what), [])


def exchange(
    outgoing: Mapping[int, Sequence[Tensor]], sources: Iterable[int], *, what: str
) -> dict[int, list[Tensor]]:
    """Send to some workers and receive from some, at once. Only those named take part.

    What a worker addresses to itself comes back without a copy.
    """
    me = rank()
    sources = [check_worker(peer, "a source") for peer in sources]
    gives = {check_worker(peer, "a destination"): given for peer, given in outgoing.items()}
    if (me in gives) != (me in sources):
        raise ArgumentError(f'"{what}": worker {me} must both send to and expect from itself.')
    incoming = {me: list(gives.pop(me))} if me in gives else {}
    if (takes := set(sources) - {me}) or gives:
        incoming |= wire().meet(Step("exchange", what), gives, takes)
    return {peer: incoming[peer] for peer in sources}


def broadcast(tensor: Tensor | None, source: int, *, what: str) -> Tensor:
    """Return the tensor of worker `source`. Another worker's `tensor`, if any, is filled."""
    source = check_worker(source, "the source")
    step = Step(f"broadcast from worker {source}", what)
    if rank() != source:
        into = None if tensor is None else {source: [tensor.detach()]}
        (received,) = wire().meet(step, {}, (source,), into)[source]
        return received if tensor is None else tensor
    if tensor is None:
        raise ArgumentError(f'"{what}": worker {source} is the source, but has no tensor.')
    if size() > 1:
        wire().meet(step, dict.fromkeys(wire().others, (tensor,)), ())
    return tensor


def gather_objects(value: T, *, what: str) -> list[T]:
    """Return every worker's `value`, which should be small, in the order of their ranks."""
    if size() == 1:
        return [value]
    signer = wire().signer
    found = _share(Step("gather", what), [signer.sign(shipping.dumps(value))])
    return [
        pickle.loads(signer.verified(found[peer][0], peer)) if peer in found else value
        for peer in range(size())
    ]


def all_reduce(
    tensors: Sequence[Tensor], op: Literal["sum", "max", "min"] = "sum", *, what: str
) -> None:
    """Combine each tensor with the other workers', in place.

    The order is that of the ranks, or on GPUs NCCL's own. Either way all get the same bits.
    """
    if op not in _REDUCTIONS:
        raise ArgumentError(f"op is {op!r}, but must be one of {', '.join(_REDUCTIONS)}.")
    if size() == 1:
        return
    alike: dict[tuple[torch.dtype, bool], list[Tensor]] = {}
    for tensor in tensors:
        envelopes.require_plain(tensor)
        alike.setdefault((tensor.dtype, tensor.is_cpu), []).append(tensor.detach())
    step = Step(f"all_reduce ({op})", what, tuple(map(spec, tensors)))
    if not any(tensor.numel() for tensor in tensors):
        _share(step, [])
    for (dtype, on_host), group in alike.items():
        gpus = None if on_host or dtype not in nccl.REDUCIBLE else wire().nccl
        for bucket in batches(group, nccl.BATCH if gpus else _BUCKET):
            with _joined(bucket, gpus.device if gpus else HOST) as flat:
                if gpus:
                    _share(step, [])
                    with wire().turn(step):
                        gpus.all_reduce(flat, op)
                else:
                    _reduce(step, flat, _REDUCTIONS[op])
            step = step._replace(operands=())  # They have been compared.


@contextlib.contextmanager
def _joined(bucket: list[Tensor], device: torch.device) -> Iterator[Tensor]:
    """One packed tensor on `device`, whose values go back into the pieces afterwards."""
    if len(bucket) == 1 and is_packed(bucket[0], device):
        yield bucket[0]
        return
    home = bucket[0].device
    flat = packed(torch.cat([piece.reshape(-1).to(home) for piece in bucket]), device)
    yield flat
    for piece, part in zip(bucket, flat.to(home).split([p.numel() for p in bucket]), strict=True):
        piece.copy_(part.view(piece.shape))


def _reduce(step: Step, tensor: Tensor, combine: Callable[..., Tensor]) -> None:
    if size() == 2 or tensor.nbytes * (size() - 1) < _WORTH_SCATTERING:
        _fold(tensor, _share(step, [tensor]), combine)
        return
    # Each worker combines one slice, so its traffic does not grow with the number of workers.
    slices, others = tensor.view(-1).tensor_split(size()), wire().others
    own, theirs = slices[rank()], {peer: [slices[peer]] for peer in others}
    _fold(own, wire().meet(step, theirs, others), combine)
    wire().meet(step._replace(operands=()), dict.fromkeys(others, (own,)), others, theirs)


def _fold(own: Tensor, found: dict[int, list[Tensor]], combine: Callable[..., Tensor]) -> None:
    total, *middle, last = (found[peer][0] if peer in found else own for peer in range(size()))
    for part in middle:
        combine(total, part, out=total)
    combine(total, last, out=own)


def _share(step: Step, tensors: list[Tensor]) -> dict[int, list[Tensor]]:
    others = wire().others
    return wire().meet(step, dict.fromkeys(others, tensors), others)


# One round of messages from every worker to every worker.

# One thing to say, with a tensor for each worker: the ids of one table, say.
Column = Sequence[Tensor]
_FAULTS = (ArgumentError, IdError)
_WORTH_ITS_OWN = 1 << 18  # bytes, from which a copy costs more than it saves


def all_to_all(columns: Sequence[Column], what: str) -> list[Column]:
    """Send entry `w` of each column to worker `w`. Entry `w` of each result is from worker `w`."""
    return list(zip(*send_messages(by_worker(columns), what), strict=True))


def to_all(tensor: Tensor) -> Column:
    """A column that gives every worker the same tensor."""
    return [tensor] * size()


def by_worker(columns: Sequence[Column]) -> list[list[Tensor]]:
    """Each worker's message: its entry of every column."""
    return [[column[worker] for column in columns] for worker in range(size())]


def floats_for(worker: int, count: int) -> Tensor:
    """A blank float32 vector, to end this worker's message in the very next round.

    It may lie in memory that the two share, and so is of no use after that round.
    """
    if worker == rank():
        return torch.empty(count, dtype=torch.float32, device=HOST)
    return wire().blank_for(worker, (torch.float32, (count,), False))


def send_messages(
    messages: Sequence[Sequence[Tensor]],
    what: str,
    meanwhile: Callable[[], None] | None = None,
    *,
    borrows: bool = False,
) -> list[list[Tensor]]:
    """As `all_to_all`, for when workers have different numbers of things to say.

    `meanwhile` is called while the messages travel, and must not use the cluster. With `borrows`,
    what arrives lasts only until the cluster is next used.
    """
    incoming = _swap(messages, what, meanwhile, borrows)
    for worker, message in enumerate(incoming):
        if message and message[0].dtype == torch.uint8:
            kind, *text = message[0].tolist()
            raise _FAULTS[kind](f"on worker {worker}, {bytes(text).decode()}")
    return incoming


def _swap(
    messages: Sequence[Sequence[Tensor]],
    what: str,
    meanwhile: Callable[[], None] | None = None,
    borrows: bool = False,
) -> list[list[Tensor]]:
    me, outgoing = rank(), {}
    packed: dict[tuple[int, ...], list[Tensor]] = {}  # What goes to all is copied only once.
    for worker, message in enumerate(messages):
        if worker != me:
            if (same := tuple(map(id, message))) not in packed:
                packed[same] = pack(message)
            outgoing[worker] = packed[same]
    incoming = {}
    if outgoing:
        incoming = wire().meet(Step("exchange", what), outgoing, outgoing, None, meanwhile, borrows)
    elif meanwhile:
        meanwhile()
    return [list(messages[me]) if w == me else unpack(incoming[w]) for w in range(size())]


@contextlib.contextmanager
def sharing_faults(what: str) -> Iterator[None]:
    """Send a fault in this worker's input in place of round `what`, which must come next.

    Every worker then raises it, and they remain in step, so a program may catch it and go on.
    """
    try:
        yield
    except _FAULTS as error:
        notice = [isinstance(error, IdError), *str(error).encode()]
        message = [torch.tensor(notice, dtype=torch.uint8, device="cpu")]
        _swap([message] * size(), what)
        raise


def pack(message: Sequence[Tensor]) -> list[Tensor]:
    """Return a list of contents, then one tensor for each dtype, device and shape of row."""
    groups: dict[object, tuple[int, list[Tensor]]] = {}
    contents: list[int] = []  # each tensor's group and length
    for place, tensor in enumerate(message):
        length, *row = tensor.shape
        kind = place if tensor.nbytes >= _WORTH_ITS_OWN else (tensor.dtype, tensor.device, *row)
        number, group = groups.setdefault(kind, (len(groups), []))
        group.append(tensor)
        contents += (number, length)
    joined = [group[0] if len(group) == 1 else torch.cat(group) for _, group in groups.values()]
    return [torch.tensor(contents, dtype=torch.int64, device="cpu"), *joined]


def unpack(packed: Sequence[Tensor]) -> list[Tensor]:
    """The message again, as views of what arrived."""
    contents, joined = packed[0].tolist(), packed[1:]
    numbers = contents[::2]
    lengths: list[list[int]] = [[] for _ in joined]
    for number, length in zip(numbers, contents[1::2], strict=True):
        lengths[number].append(length)
    parts = [iter(t.split_with_sizes(sizes)) for t, sizes in zip(joined, lengths, strict=True)]
    return [next(parts[number]) for number in numbers]


# Tensors from one worker to another.


def send(tensor: Tensor, to: int) -> None:
    """Send a tensor of any size, dtype and strides. This waits until worker `to` calls `recv`."""
    peer = _check_peer(to, "to")
    membership.wire().meet(Step(TRANSFER), {peer: [tensor]}, ())


def recv(source: int) -> Tensor:
    """Return the tensor that worker `source` sends, as a new contiguous one."""
    peer = _check_peer(source, "source")
    return membership.wire().meet(Step(TRANSFER), {}, (peer,))[peer][0]


def _check_peer(worker: int, role: str) -> int:
    if (peer := membership.check_worker(worker, f"`{role}`")) == membership.rank():
        raise ArgumentError(f"`{role}` is {peer}, but a worker cannot transfer to itself.")
    return peer
