"""Steps that several workers take together.

All are watched and checked, take any size and strides, and give the same bits on every rerun.
Tensors may be on the host or on a GPU, and arrive on the same kind of device.
`what` names the step in errors, and must be the same on the workers that take part.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeVar

import torch
from torch import Tensor

from outsize.cluster import envelopes, nccl, shipping
from outsize.cluster.membership import check_worker, rank, size, wire
from outsize.cluster.pieces import batches, is_packed, packed
from outsize.cluster.steps import Step, spec
from outsize.devices.choice import HOST
from outsize.errors import ArgumentError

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
