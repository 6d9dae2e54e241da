"""Transfers that autograd can reverse.

Each worker's graph holds only its own part of the model. A token is threaded through its transfers,
so that backward reaches every one, in exactly the reverse order, and peers always meet.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from outsize.cluster.collectives import exchange


def _token() -> Tensor:
    return torch.empty(0, dtype=torch.float32, device="cpu")


class Chain:
    def __init__(self) -> None:
        self._token = _token()

    def start(
        self, shared: Sequence[tuple[Tensor, list[int]]], others: Sequence[Tensor], what: str
    ) -> list[Tensor]:
        """Return an alias of each tensor that several workers hold, whose gradient is their sum.

        The chain also depends on `others`, or `autograd.grad` would skip it as leading nowhere.
        """
        holders, tensors = [group for _, group in shared], [tensor for tensor, _ in shared]
        root = _token().requires_grad_()
        self._token, *aliases = _Start.apply(what, holders, root, *tensors, *others)  # type: ignore[no-untyped-call]
        return list(aliases)

    def send(self, tensor: Tensor, to: int, what: str) -> None:
        exchange({to: [tensor, torch.tensor(tensor.requires_grad, device="cpu")]}, (), what=what)
        if torch.is_grad_enabled():
            self._token = _Sent.apply(what, to, self._token, tensor)  # type: ignore[no-untyped-call]

    def receive(self, source: int, what: str) -> Tensor:
        if not torch.is_grad_enabled():
            return exchange({}, [source], what=what)[source][0]
        self._token, tensor = _Received.apply(what, source, self._token)  # type: ignore[no-untyped-call]
        return tensor  # type: ignore[no-any-return]

    def finish(self, outputs: list[Tensor], counted: list[bool], needs: list[bool]) -> list[Tensor]:
        """Every worker's backward starts the chain, but each output's gradient counts on one."""
        return list(_Finish.apply(counted, needs, self._token, *outputs)) if outputs else []  # type: ignore[no-untyped-call]


class _Start(Function):
    @staticmethod
    def forward(ctx: Any, what: str, holders: list[list[int]], _: Tensor, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.what, ctx.holders, ctx.others = what, holders, len(tensors) - len(holders)
        return _token(), *(tensor.detach() for tensor in tensors[: len(holders)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor, *grads: Tensor | None) -> Any:
        totals = []
        for grad, group in zip(grads, ctx.holders, strict=True):
            own = [] if grad is None else [grad.to_dense() if grad.is_sparse else grad]
            found = exchange(dict.fromkeys(group, own), group, what=f"{ctx.what}, shared gradients")
            parts = [part for worker in group for part in found[worker]]
            totals.append(sum(parts[1:], parts[0]) if parts else None)
        return None, None, None, *totals, *[None] * ctx.others


class _Sent(Function):
    @staticmethod
    def forward(ctx: Any, what: str, to: int, token: Tensor, tensor: Tensor) -> Tensor:
        ctx.what, ctx.to = what, to
        return _token()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> Any:
        found = exchange({}, [ctx.to], what=f"{ctx.what}, backward")[ctx.to]
        return None, None, _token(), found[0] if found else None


class _Received(Function):
    @staticmethod
    def forward(ctx: Any, what: str, source: int, token: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.what, ctx.source = what, source
        tensor, needs_grad = exchange({}, [source], what=what)[source]
        if not needs_grad:
            ctx.mark_non_differentiable(tensor)
        return _token(), tensor

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor, grad: Tensor | None) -> Any:
        exchange({ctx.source: [] if grad is None else [grad]}, (), what=f"{ctx.what}, backward")
        return None, None, _token()


class _Finish(Function):
    @staticmethod
    def forward(ctx: Any, counted: list[bool], needs: list[bool], _: Tensor, *given: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.counted = counted
        outputs = tuple(tensor.detach() for tensor in given)
        ctx.mark_non_differentiable(
            *(t for t, need in zip(outputs, needs, strict=True) if not need)
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        kept = (grad if counts else None for grad, counts in zip(grads, ctx.counted, strict=True))
        return None, None, _token(), *kept
