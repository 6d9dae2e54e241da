"""Stochastic gradient descent, with momentum."""

from torch import Tensor
from torch.optim.sgd import sgd

from outsize.optim.base import Group, Parameters, Rule, TableOptimizer
from outsize.tables.interface import Numbers, Slot

_PLAIN = Rule("sgd")
_MOMENTUM = Rule("momentum", (Slot("momentum_buffer"),))


class SGD(TableOptimizer):
    """`torch.optim.SGD`. On a table, momentum and decay touch only the rows that were looked up."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults)

    def _rule(self, group: Group) -> Rule:
        return _MOMENTUM if group["momentum"] else _PLAIN

    def _numbers(self, group: Group, step: int) -> Numbers:
        return Numbers(
            rate=group["lr"],
            decay=group["weight_decay"],
            first_beta=group["momentum"],
            second_beta=group["momentum"] if group["nesterov"] else 0.0,
        )

    def _step_dense(self, group: Group, params: list[Tensor], gradients: list[Tensor]) -> None:
        buffers = [self.state[p].get("momentum_buffer") for p in params if group["momentum"]]
        names = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
        sgd(
            params,
            gradients,
            buffers,
            has_sparse_grad=any(gradient.is_sparse for gradient in gradients),
            **{name: group[name] for name in (*names, "foreach", "fused")},
        )
        for param, buffer in zip(params, buffers, strict=False):
            self.state[param]["momentum_buffer"] = buffer
