"""L1 decay, which Caffe's solver has and torch's optimizers lack."""

from collections.abc import Mapping

import torch
from torch import nn

from outsize.errors import ArgumentError
from outsize.tables.interface import is_table


def add_l1_decay(
    optimizer: torch.optim.Optimizer, model: nn.Module, decays: Mapping[str, float]
) -> None:
    """Before each step, and so after clipping, add to the gradients of the parameters named."""
    weights = [(model.get_parameter(name), decay) for name, decay in decays.items()]
    for name, (weight, _) in zip(decays, weights, strict=True):
        owner = model.get_submodule(name.rpartition(".")[0])
        if is_table(weight) or getattr(owner, "sparse", False) is True:
            raise ArgumentError(
                f'optimizer.l1_decay is for dense parameters, and "{name}" is a table. '
                "Set it in optimizer.groups, for the others."
            )

    def add(*_: object) -> None:
        for weight, decay in weights:
            if weight.grad is not None:
                weight.grad.add_(weight.detach().sign(), alpha=decay)

    if weights:
        optimizer.register_step_pre_hook(add)
