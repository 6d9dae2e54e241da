"""Before a bundle is committed: does it answer as the model does, at other batch sizes too?"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from outsize.bundles.capture import Axes, Example, explain, resized
from outsize.bundles.original import call_repeatably
from outsize.bundles.program import Program
from outsize.errors import ArgumentError, BundleError
from outsize.torch_private import pytree

# One row is what a server sees most. The last two are for sizes that are declared within bounds.
_SIZES: tuple[Callable[[int], int], ...] = (lambda n: min(n, 1), lambda n: 3 * n)
_NEAR_SIZES: tuple[Callable[[int], int], ...] = (lambda n: n + 1, lambda n: max(n - 1, 0))


def rehearse(
    program: Program, model: nn.Module, example: Example, axes: Axes, *, declared: bool
) -> None:
    """Raise `BundleError` if `program` and `model` disagree.

    Sizes that the caller has `declared` may have bounds. Otherwise `program` must take every
    batch that `model` takes.
    """
    _compare(program, example)
    passed = 0
    for size in (*_SIZES, *_NEAR_SIZES):
        if size in _NEAR_SIZES and passed >= len(_SIZES):
            return
        other = example.first_accepted(model, _guesses(program, example, axes, size))
        if other is None:
            continue
        try:
            _compare(program, other)
            passed += 1
        except _Refused as refusal:
            if not declared:
                raise BundleError(
                    f"the exported graph is tied to the example's batch size: {refusal} "
                    "Look in `forward` for a loop or a branch on that size, or say with "
                    "dynamic_shapes= which sizes are free; dynamic_shapes={} fixes all of them."
                ) from None


def takes_its_example(program: Program) -> bool:
    """A saved example is all zeros, which a model may refuse: as divisors or lengths, say."""
    try:
        with torch.random.fork_rng(devices=[]):
            program.run(program.example())
    except Exception:
        return False
    return True


class _Refused(BundleError):
    """The graph's guards turned the sizes down."""


def _guesses(
    program: Program, example: Example, axes: Axes, size: Callable[[int], int]
) -> Iterator[list[Any]]:
    """Resize all that was meant to be free, else only what the trace left free."""
    positions = [i for i, leaf in enumerate(example.leaves) if isinstance(leaf, torch.Tensor)]
    specs = dict(zip(positions, program.inputs, strict=True))
    left_free = {i: free for i, free in axes.items() if specs[i].shape[free[0]] is None}
    # Cut to one row, a tensor that has no batch would pass by being broadcast.
    choices = [axes, left_free] if left_free != axes and size(2) > 2 else [left_free]
    return itertools.chain.from_iterable(resized(example.leaves, free, size) for free in choices)


def _compare(program: Program, example: Example) -> None:
    shapes = [list(leaf.shape) for leaf in example.leaves if isinstance(leaf, torch.Tensor)]
    try:
        answer = call_repeatably(program, example.args)
    except ArgumentError as error:
        raise _Refused(str(error)) from None
    except Exception as error:
        raise BundleError(f"the saved graph fails on shapes {shapes}: {explain(error)}") from error
    try:
        for got, wanted in zip(
            pytree.tree_leaves(answer), pytree.tree_leaves(example.expected), strict=True
        ):
            _assert_close(got, wanted)
    except (AssertionError, TypeError, ValueError) as error:
        raise BundleError(
            f"the saved graph and the model disagree on inputs of shapes {shapes}. Look in "
            f"`forward` for Python code that depends on sizes or on earlier calls. {error}"
        ) from None


def _assert_close(got: Any, wanted: Any) -> None:
    if not isinstance(wanted, torch.Tensor):
        if got != wanted:
            raise AssertionError(f"It returned {got!r} instead of {wanted!r}.")
    elif wanted.is_floating_point() and wanted.numel():
        # Eager mode has fused paths, such as attention's, that round otherwise than the graph.
        tolerance = max(8 * torch.finfo(wanted.dtype).eps, 1e-4)
        scale = float(wanted.double().nan_to_num(0, 0, 0).abs().max())
        atol = tolerance * scale + 1e-6
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=atol, equal_nan=True)
    else:
        torch.testing.assert_close(got, wanted)
