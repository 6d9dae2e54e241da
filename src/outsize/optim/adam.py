"""Adam and AdamW."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from outsize.errors import UnsupportedError
from outsize.optim.base import Group, Parameters, Rule, TableOptimizer
from outsize.tables.interface import Numbers, Slot

_RULE = Rule("adam", (Slot("exp_avg"), Slot("exp_avg_sq")))


class Adam(TableOptimizer):
    """`torch.optim.SparseAdam` on tables, and `torch.optim.Adam` on other parameters.

    Moments and decay touch only the rows that were looked up.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "foreach": foreach,
            "maximize": maximize,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

    def _rule(self, group: Group) -> Rule:
        return _RULE

    def _numbers(self, group: Group, step: int) -> Numbers:
        beta1, beta2 = group["betas"]
        decoupled = group["decoupled_weight_decay"]
        return Numbers(
            rate=group["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step),
            decay=0.0 if decoupled else group["weight_decay"],
            shrink=group["lr"] * group["weight_decay"] if decoupled else 0.0,
            first_beta=1 - beta1,
            second_beta=1 - beta2,
            epsilon=group["eps"],
        )

    def _check_dense(self, params: list[Tensor]) -> None:
        for param in params:
            if param.grad is not None and param.grad.is_sparse:
                raise UnsupportedError(
                    f"a parameter of shape {tuple(param.shape)} has a sparse gradient but is not "
                    "one of our tables. Import its module from outsize.tables."
                )

    def _step_dense(self, group: Group, params: list[Tensor], gradients: list[Tensor]) -> None:
        names = ("lr", "eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay")
        adam(
            params,
            gradients,
            self._dense_state(params, "exp_avg", torch.zeros_like),
            self._dense_state(params, "exp_avg_sq", torch.zeros_like),
            [],
            self._dense_steps(group, params),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            has_complex=any(param.is_complex() for param in params),
            **{name: group[name] for name in (*names, "foreach", "fused")},
        )


class AdamW(Adam):
    """`Adam` with `torch.optim.AdamW`'s decay, and its default of 0.01."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # The state may be a plain Adam's.
            group["decoupled_weight_decay"] = True
