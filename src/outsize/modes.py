"""Change a mode for a while: a caller's model to eval, or torch to fewer threads."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each layer has the mode that it had, so a frozen batch norm stays frozen."""
    # Frozen TorchScript has no mode.
    modes = [(module, getattr(module, "training", False)) for module in model.modules()]
    try:
        _set_mode(model, training=False)
        yield
    finally:
        for module, mode in modes:  # Parents come first.
            if module.training != mode:
                _set_mode(module, training=mode)


@contextlib.contextmanager
def on_threads(most: int) -> Iterator[None]:
    if (before := torch.get_num_threads()) <= most:
        yield
        return
    try:
        torch.set_num_threads(most)
        yield
    finally:
        torch.set_num_threads(before)


def _set_mode(model: nn.Module, *, training: bool) -> None:
    try:
        model.train(training)  # A module may override this to do more than set the flag.
    except NotImplementedError:  # A part is an exported graph, whose mode is fixed.
        for module in model.modules():
            module.training = training
