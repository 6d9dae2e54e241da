"""Steps that several workers take together."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from outsize.cluster.membership import rank, size
from outsize.cluster.transfers import recv, send

T = TypeVar("T")


def barrier(*, what: str) -> None:
    gather_objects(None, what=what)


def all_reduce(
    tensors: Sequence[Tensor], op: Literal["sum", "max", "min"] = "sum", *, what: str
) -> None:
    for tensor in tensors if size() > 1 else ():
        flat = tensor.detach().contiguous()
        dist.all_reduce(flat, getattr(dist.ReduceOp, op.upper()))
        tensor.detach().copy_(flat)


def broadcast(tensor: Tensor | None, source: int, *, what: str) -> Tensor:
    if rank() == source:
        assert tensor is not None
        for peer in range(size()):
            if peer != source:
                send(tensor, peer)
        return tensor
    if tensor is None:
        return recv(source)
    tensor.detach().copy_(recv(source))
    return tensor


def gather_objects(value: T, *, what: str) -> list[T]:
    values: list[Any] = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


def exchange(
    outgoing: Mapping[int, Sequence[Tensor]], sources: Iterable[int], *, what: str
) -> dict[int, list[Tensor]]:
    me, sources = rank(), list(sources)
    incoming = {me: list(outgoing[me])} if me in sources else {}
    for peer in range(size()):
        for sending in (me < peer, me > peer) if peer != me else ():
            if sending and peer in outgoing:
                send(torch.tensor(len(outgoing[peer])), peer)
                for tensor in outgoing[peer]:
                    send(tensor, peer)
            elif not sending and peer in sources:
                incoming[peer] = [recv(peer) for _ in range(int(recv(peer)))]
    return {peer: incoming[peer] for peer in sources}
