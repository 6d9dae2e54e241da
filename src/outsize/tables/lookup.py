"""Look up several tables as one node of the autograd graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.parallel import DistributedDataParallel

from outsize.kernels.jobs import PADDING
from outsize.tables import ownership
from outsize.tables.gradient import RowGradient
from outsize.tables.handle import Handle, rows_of
from outsize.tables.pending import Pending
from outsize.tables.pooling import limit_norms, pool, private_floats, scale_gradient
from outsize.tables.request import Request
from outsize.tables.resolving import resolve
from outsize.tables.updating import Piece


def look_up(requests: Sequence[Request]) -> Sequence[Tensor]:
    resolve(requests)
    for request in requests:
        if request.settings.max_norm is not None:
            limit_norms(request, in_place=True)
    if not requests or not torch.is_grad_enabled():
        return pool(requests)
    weights = [request.weight for request in requests]
    scales = [request.scales for request in requests if request.scales is not None]
    results: Sequence[Tensor] = _Lookup.apply(requests, *weights, *scales)
    return results


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, requests: Sequence[Request], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.requests = requests
        # DDP reduces whichever layout `sparse=` promised it.
        ctx.under_ddp = DistributedDataParallel._get_active_ddp_module() is not None
        ctx.limits = [rows_of(request.weight).matrix.shape[0] for request in requests]
        # Only the weights' gradient reads the rows again, and must find them unchanged.
        ctx.save_for_backward(
            *[r.weight for r in requests if r.scales is not None and r.scales.requires_grad]
        )
        learns = [
            r.weight.requires_grad or (r.scales is not None and r.scales.requires_grad)
            for r in requests
        ]
        results = pool(requests, for_backward=True)
        if not all(learns):
            ctx.mark_non_differentiable(
                *[r for r, on in zip(results, learns, strict=True) if not on]
            )
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # Raises if one was modified.
        claimed = set() if ctx.under_ddp else ownership.claimed()
        wanted = ctx.needs_input_grad[1:]
        of_weights: list[Tensor | None] = []
        of_scales: list[Tensor | None] = []
        for request, gradient, limit in zip(ctx.requests, gradients, ctx.limits, strict=True):
            of_weight = of_scale = None
            if gradient is not None:
                # A copy, since autograd may also hand this memory to another parameter's `.grad`.
                values = private_floats(gradient)
                if values.dim() != 2:
                    values = values.view(-1, values.shape[-1])
                if wanted[len(of_weights)]:
                    of_weight = _wrap(request, _piece(request, values, limit), claimed)
                if request.scales is not None and wanted[len(gradients) + len(of_scales)]:
                    of_scale = scale_gradient(request, values)
            of_weights.append(of_weight)
            if request.scales is not None:
                of_scales.append(of_scale)
        return None, *of_weights, *of_scales


def _piece(request: Request, values: Tensor, limit: int) -> Piece:
    settings = request.settings
    if request.winners is not None:
        return Piece.of_rows(request.row_tensor(), _to_winners(request, values), limit)
    if (
        settings.mode is None
        and settings.padding_idx is not None
        and type(request.weight) is not Handle
    ):
        rows = request.row_tensor()
        rows.masked_fill_(rows == settings.padding_idx, PADDING)
    return Piece(
        request.memory,
        request.rows,
        request.ids.numel(),
        limit,
        values,
        request.bounds,
        request.length,
        request.scales,
        settings.mode == "mean",
    )


def _to_winners(request: Request, values: Tensor) -> Tensor:
    """Hand each element of a bag's gradient to the id that had the maximum there."""
    count, winners = request.ids.numel(), request.winners
    assert winners is not None
    if request.bounds:
        starts = request.memory[request.start + count :][: len(values)]
    else:
        starts = torch.arange(len(values)) * request.length
    positions = torch.where(winners < 0, count, starts[:, None] + winners)  # Empty bags go last.
    return values.new_zeros(count + 1, values.shape[1]).scatter_(0, positions, values)[:count]


def _wrap(request: Request, piece: Piece, claimed: set[int]) -> Tensor:
    """Give our optimizers the compact gradient, and any other what torch's module would."""
    weight = request.weight
    pending = Pending(weight.shape, weight.dtype, type(weight) is Handle, [piece])
    if pending.keyed or id(weight) in claimed:
        return RowGradient(pending)
    if request.settings.sparse:
        return pending.to_sparse()
    return pending.to_dense("an optimizer from outside outsize.optim")
