"""What a worker tells a peer when they meet, and whether the two agree."""

from typing import NamedTuple

import torch
from torch import Tensor

from outsize.devices.choice import is_gpu

Spec = tuple[torch.dtype, tuple[int, ...], bool]  # The last is whether it is on a GPU.
TRANSFER = "transfer"  # the operation of both `send` and `recv`


class Step(NamedTuple):
    """The workers that meet must give equal steps."""

    operation: str
    what: str = ""
    operands: tuple[Spec, ...] = ()

    def __str__(self) -> str:
        return f'{self.operation} "{self.what}"' if self.what else self.operation


class Side(NamedTuple):
    """One worker's half of a meeting of two."""

    step: Step
    gives: tuple[Spec, ...] | None
    takes: tuple[Spec, ...] | bool  # True: whatever the peer gives


def spec(tensor: Tensor) -> Spec:
    return tensor.dtype, tuple(tensor.shape), not tensor.is_cpu and is_gpu(tensor.device)


def show(specs: tuple[Spec, ...]) -> str:
    shown = [
        f"{str(dtype).removeprefix('torch.')}{list(shape)}{' on a GPU' * on_gpu}"
        for dtype, shape, on_gpu in specs[:4]
    ]
    return ", ".join(shown) + (f" and {len(specs) - 4} more" if specs[4:] else "") or "no tensor"


def agree(mine: Side, theirs: Side) -> bool:
    return (
        mine.step == theirs.step
        and _fits(mine.gives, theirs.takes)
        and _fits(theirs.gives, mine.takes)
    )


def _fits(gives: tuple[Spec, ...] | None, takes: tuple[Spec, ...] | bool) -> bool:
    return takes == (gives is not None) if isinstance(takes, bool) else takes == gives


def disagreement(sides: dict[int, Side]) -> str:
    """Show both sides, in the same words on either worker."""
    (low, first), (high, second) = sorted(sides.items())
    pairs = zip(first.step.operands, second.step.operands, strict=False)
    alike = next((index for index, (a, b) in enumerate(pairs) if a != b), 0)
    same_step = first.step == second.step
    stuck = same_step and first.step.operation == TRANSFER
    return (
        f"workers {low} and {high} {'wait for each other' if stuck else 'disagree'}: "
        f"worker {low} {_doing(first, high, alike, same_step)}, but "
        f"worker {high} {_doing(second, low, alike, same_step)}. "
        "Workers must make matching calls in the same order."
    )


def _doing(side: Side, peer: int, alike: int, same_step: bool) -> str:
    step, gives, takes = side
    if step.operation == TRANSFER:
        if gives is None:
            return f"is in recv, for a tensor from worker {peer}"
        return f"is in send, with {show(gives)} for worker {peer}"
    text = f"is in {step}"
    if step.operands:
        skipped = f"{alike} matching tensors, then " if alike else ""
        text += f" with {skipped}{show(step.operands[alike:])}"
    if same_step:
        expected = {True: "tensors", False: "nothing"}[takes] if isinstance(takes, bool) else None
        text += f", sends {'nothing' if gives is None else show(gives)}"
        text += f" and expects {show(takes) if isinstance(takes, tuple) else expected}"
    return text
