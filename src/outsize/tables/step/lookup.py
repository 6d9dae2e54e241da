"""Look up several tables as one node of the autograd graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from outsize.errors import UnsupportedError
from outsize.kernels.jobs import ABSENT, PADDING
from outsize.tables.parameter import Handle, claimed, is_keyed, is_paged, rows_of, store_of
from outsize.tables.request import Request
from outsize.tables.rows import Rows, moved_error
from outsize.tables.step.gradient import Pending, RowGradient
from outsize.tables.step.pool import limit_norms, pool, scale_gradient
from outsize.tables.step.resolve import Check, resolve
from outsize.tables.step.transfers import keep_gradients
from outsize.tables.step.update import Kept, Piece, keep_values
from outsize.torch_private import backward_keeps_graph, is_under_ddp


def look_up(requests: Sequence[Request]) -> Sequence[Tensor]:
    """The results of lookups in this process's own rows, as one autograd node."""
    checks: list[Check] = []
    results = pool_with_gradient(requests, prepare(requests, checks))
    for check in checks:
        check()
    return results


def prepare(requests: Sequence[Request], checks: list[Check] | None = None) -> list[Rows]:
    """Resolve the requests, and do what a lookup writes: insert new keys, and apply `max_norm`."""
    if not [request for request in requests if request.settings.max_norm is not None]:
        return resolve(requests, checks)
    tables = resolve(requests)
    for request, rows in zip(requests, tables, strict=True):
        if request.settings.max_norm is not None:
            limit_norms(request, rows, in_place=True)
    return tables


def pool_with_gradient(requests: Sequence[Request], tables: Sequence[Rows]) -> Sequence[Tensor]:
    """As `look_up`, for requests that are resolved already."""
    if not requests or not torch.is_grad_enabled():
        return pool(requests, tables)
    weights = [request.weight for request in requests]
    scales = [request.scales for request in requests if request.scales is not None]
    return _Lookup.apply((requests, tables), *weights, *scales)  # type: ignore[no-any-return,no-untyped-call]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, resolved: tuple[Sequence[Request], Sequence[Rows]], *_: Tensor
    ) -> tuple[Tensor, ...]:
        requests, tables = resolved
        ctx.set_materialize_grads(False)
        ctx.requests, ctx.limits = requests, [rows.count for rows in tables]
        ctx.under_ddp = _is_for_ddp(requests)
        weighted = [r for r in requests if r.scales is not None and r.scales.requires_grad]
        # Only the gradient of per-sample weights reads the rows again, and needs them unchanged.
        ctx.save_for_backward(*[tensor for r in weighted for tensor in (r.weight, r.scales)])
        ctx.has_saved, ctx.has_let_go = bool(weighted), False
        results = pool(requests, tables, for_backward=True)
        frozen = [
            result
            for request, result in zip(requests, results, strict=True)
            if not request.weight.requires_grad and request not in weighted
        ]
        ctx.mark_non_differentiable(*frozen)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        # Reading what was saved checks that it is unchanged, but works only once.
        saved = ctx.saved_tensors if ctx.has_saved else ()
        if not torch.is_grad_enabled():
            return _backward(ctx, gradients)
        compute = functools.partial(_backward, ctx, gradients)
        return _Final.apply(compute, *gradients, *saved)  # type: ignore[no-any-return,no-untyped-call]


class _Final(torch.autograd.Function):
    """Makes a result depend on some tensors, and raises if it is differentiated.

    `once_differentiable` would not do: `autograd.grad` skips its node, and drops the term.
    """

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *_: Tensor | None) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise UnsupportedError("the gradient of a table's lookup cannot be differentiated again.")


def _backward(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    if ctx.has_let_go:
        raise UnsupportedError(
            "the rows of an on-disk table's lookup may have left memory since its backward(). To "
            "go through it again, pass retain_graph=True the first time."
        )
    compact = set() if ctx.under_ddp else claimed()
    requests, wanted = ctx.requests, ctx.needs_input_grad[1:]
    wanted_scales = iter(wanted[len(requests) :])
    matrices = [g if g is None or g.ndim == 2 else g.reshape(-1, g.shape[-1]) for g in gradients]
    kept = {}
    if [request for request in requests if request.uses_gpu]:
        pairs = zip(requests, matrices, strict=True)
        kept = keep_gradients({r: matrix for r, matrix in pairs if matrix is not None})
    of_weights: list[Tensor | None] = []
    of_scales: list[Tensor | None] = []
    for request, gradient, limit, is_wanted in zip(
        requests, matrices, ctx.limits, wanted, strict=False
    ):
        of_weight = of_scale = None
        wants_scale = request.scales is not None and next(wanted_scales)
        if gradient is not None:
            if request.weight.device != request.memory.device:
                raise moved_error()
            own = kept.get(request) if kept else None
            if own is not None and (wants_scale or request.winners is not None):
                gradient = own.arrived()
            if is_wanted:
                if not request.inserts:
                    _check_has_rows(request)
                of_weight = _wrap(request, _piece(request, gradient, own, limit), compact)
            if wants_scale:
                of_scale = scale_gradient(request, gradient, limit)
        of_weights.append(of_weight)
        if request.scales is not None:
            of_scales.append(of_scale)
    _let_go(ctx)
    return None, *of_weights, *of_scales


def _check_has_rows(request: Request) -> None:
    """In eval mode an unseen key gets no row, so its gradient would be lost."""
    if is_keyed(request.weight) and (request.row_tensor() == ABSENT).any():
        raise UnsupportedError(
            f"{request.settings.label}: a key that it has not seen was looked up in eval mode, "
            "and so has no row to take its gradient. Call train() on the table, or "
            "requires_grad_(False) if it is not to learn."
        )


def _let_go(ctx: Any) -> None:
    """The gradient holds the rows from here on, so that a loss that is kept does not."""
    paged = [
        r
        for r in ctx.requests
        if type(r.weight) is Handle and r.fetched is None and r.weight.store.is_paged
    ]
    if paged and not backward_keeps_graph():
        ctx.has_let_go = True
        for request in paged:
            store_of(request.weight).release(request)


def _is_for_ddp(requests: Sequence[Request]) -> bool:
    """DDP reduces only the layout that `sparse=` promised it, which needs a fixed set of rows."""
    if not is_under_ddp():
        return False
    for request in requests:
        if type(request.weight) is Handle and request.weight.requires_grad:
            raise UnsupportedError(
                f"{request.settings.label}: DistributedDataParallel cannot train "
                f"{request.weight.store.kind}. Use outsize.train.parallel instead."
            )
    return True


def _piece(request: Request, values: Tensor, kept: Kept | None, limit: int) -> Piece:
    settings = request.settings
    if request.winners is not None:
        piece = Piece.of_rows(request.row_tensor(), _to_winners(request, values.float()), limit)
        return piece._replace(orders=request.fetched and request.fetched[1])
    if settings.mode is None and settings.padding_idx is not None and not is_keyed(request.weight):
        ids = rows = request.row_tensor()
        if is_paged(request.weight) and request.fetched is None:
            ids = rows_of(request.weight).keys[rows]  # type: ignore[index]
        rows.masked_fill_(ids == settings.padding_idx, PADDING)
    return Piece(
        request.memory,
        request.rows,
        request.count,
        limit,
        request.bags,
        kept or keep_values(values),
        request.bounds,
        request.length,
        request.scales,
        settings.mode == "mean",
        1.0,
        request.fetched and request.fetched[1],
    )


def _to_winners(request: Request, values: Tensor) -> Tensor:
    """Hand each element of a bag's gradient to the id that had the maximum there."""
    count, winners = request.count, request.winners
    assert winners is not None
    if request.bounds:
        starts = request.memory[request.start + count :][: len(values)]
    else:
        starts = torch.arange(len(values), device=values.device) * request.length
    positions = torch.where(winners < 0, count, starts[:, None] + winners)  # Empty bags go last.
    return values.new_zeros(count + 1, values.shape[1]).scatter_(0, positions, values)[:count]


def _wrap(request: Request, piece: Piece, compact: set[int]) -> Tensor:
    """Give our optimizers the compact gradient, and any other what torch's module would."""
    weight = request.weight
    pending = Pending(weight, [piece])
    if pending.store is not None and pending.store.awaits_backward:
        pending.store.first_backward()
    if pending.store is not None or id(weight) in compact:
        return RowGradient(pending)
    if request.settings.sparse:
        return pending.to_sparse()
    return pending.to_dense("an optimizer from outside outsize.optim")
