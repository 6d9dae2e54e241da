"""Adagrad, with one accumulator for each element or for each row."""

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad

from outsize.optim.base import Group, Parameters, Rule, TableOptimizer
from outsize.tables.interface import Numbers, Slot


class Adagrad(TableOptimizer):
    """`torch.optim.Adagrad`. On a table, decay touches only the rows that were looked up."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults)

    def _rule(self, group: Group) -> Rule:
        return Rule("adagrad", (Slot("sum", True, group["initial_accumulator_value"]),))

    def _numbers(self, group: Group, step: int) -> Numbers:
        return Numbers(
            rate=group["lr"] / (1 + (step - 1) * group["lr_decay"]),
            decay=group["weight_decay"],
            epsilon=group["eps"],
        )

    def _step_dense(self, group: Group, params: list[Tensor], gradients: list[Tensor]) -> None:
        start = group["initial_accumulator_value"]

        def accumulator(param: Tensor) -> Tensor:
            return torch.full_like(param, complex(start, start) if param.is_complex() else start)

        names = ("lr", "lr_decay", "weight_decay", "eps", "maximize", "foreach", "fused")
        adagrad(
            params,
            gradients,
            self._dense_state(params, "sum", accumulator),
            self._dense_steps(group, params),
            has_sparse_grad=any(gradient.is_sparse for gradient in gradients),
            has_complex=any(param.is_complex() for param in params),
            **{name: group[name] for name in names},
        )


class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row of a table: the mean of its squared gradient.

    The state takes 4 bytes a row. Other parameters get ordinary Adagrad.
    """

    def _rule(self, group: Group) -> Rule:
        return Rule("rowwise_adagrad", (Slot("sum", False, group["initial_accumulator_value"]),))
