"""Tensors from one worker to another."""

from torch import Tensor

from outsize.cluster import membership
from outsize.cluster.steps import TRANSFER, Step
from outsize.errors import ArgumentError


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
