"""Check that the workers call a split model alike."""

from typing import NamedTuple

import torch
from torch import Tensor

from outsize.cluster import steps
from outsize.cluster.collectives import gather_objects
from outsize.cluster.placement import randomness
from outsize.errors import ArgumentError, ClusterError


class Input(NamedTuple):
    holders: list[int]
    needs_grad: bool


def compare(tensors: list[Tensor], training: bool, what: str) -> list[Input]:
    """Find who holds each input, and give every worker the random state of worker 0."""
    call = (
        tuple((t.dtype, tuple(t.shape), False) for t in tensors),
        training,
        torch.is_grad_enabled(),
    )
    samples = [None if t.is_meta else (_sample(t), t.requires_grad) for t in tensors]
    calls = gather_objects((call, samples, randomness.capture()), what=what)
    for worker, (other, _, _) in enumerate(calls):
        if other != calls[0][0]:
            raise ClusterError(
                f"worker 0 calls the split model {_describe(*calls[0][0])}, "
                f"but worker {worker} calls it {_describe(*other)}."
            )
    randomness.restore(calls[0][2])
    inputs = []
    for index in range(len(tensors)):
        real = {worker: one for worker, (_, given, _) in enumerate(calls) if (one := given[index])}
        if not real:
            raise ArgumentError(
                f"input {index} of the split model is a meta tensor on all workers."
            )
        values, needs_grad = real[first := min(real)]
        for worker, (other_values, other_needs) in real.items():
            close = torch.isclose(other_values, values, rtol=1e-4, atol=1e-6, equal_nan=True)
            if other_needs != needs_grad or not close.all():
                raise ClusterError(
                    f"input {index} of the split model differs between workers {first} and {worker}"
                    f" in {'its values' if other_needs == needs_grad else 'requires_grad'}. "
                    "Pass the same tensor, or a meta tensor."
                )
        inputs.append(Input(list(real), needs_grad))
    return inputs


def _sample(tensor: Tensor) -> Tensor:
    """A few values catch the usual mistake: that each worker drew a batch of its own."""
    grid = tuple(slice(None, None, -(-length // 3) or 1) for length in tensor.shape)
    return tensor.detach()[grid].flatten()[:256].cpu().to(torch.complex128, copy=True)


def _describe(specs: tuple[steps.Spec, ...], training: bool, gradients: bool) -> str:
    mode = "train" if training else "eval"
    return f"on {steps.show(specs)} in {mode} mode with{'' if gradients else 'out'} gradients"
