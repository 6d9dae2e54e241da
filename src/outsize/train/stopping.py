"""When to stop training, and which epoch to keep, from the validation losses alone."""

from collections.abc import Sequence

_GAIN = 5e-4  # a smaller relative improvement does not earn more epochs
_SETBACK = 0.02
_SETBACK_EPOCHS = 2
_FLAT_EPOCHS = 12


def best_epoch(losses: Sequence[float]) -> int:
    """Counted from 1. The earliest wins a tie."""
    return losses.index(min(losses)) + 1


def should_stop(losses: Sequence[float]) -> bool:
    """Stop soon when the loss climbs steeply, which is overfitting, and late when it is flat.

    On sparse data a factor model can stand still for ten epochs, or drift up by a percent as its
    biases settle, before its factors grow.
    """
    best = min(losses)
    recent = losses[-_SETBACK_EPOCHS:]
    if min(recent) > best * (1 + _SETBACK) and list(recent) == sorted(recent):
        return True
    earlier = losses[:-_FLAT_EPOCHS]
    return bool(earlier) and best >= min(earlier) * (1 - _GAIN)


def out_of_patience(losses: Sequence[float], patience: int | None) -> bool:
    return patience is not None and len(losses) - best_epoch(losses) >= patience
