"""The parameters that workers train together, and the averaging of their gradients."""

import contextlib
import dataclasses
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from outsize.cluster import buckets
from outsize.cluster.collectives import all_reduce, gather_objects
from outsize.cluster.membership import size
from outsize.errors import ClusterError
from outsize.torch_private import after_backward, backward_number, divide_each, running_node

# The parameters that workers train together, under numbers on which they agree.


@dataclasses.dataclass(eq=False)
class Member:
    """A parameter that every worker has under the same `number`."""

    number: int
    parameter: Callable[[], Tensor | None]  # a weak reference
    pauses: int = 0  # while above 0, its gradient only accumulates
    # Called by every worker when the gradient has been averaged, once for all that share it.
    sequel: Callable[[], None] | None = None


by_identity: dict[int, Member] = {}
"""Every member, by its parameter's `id`. It is empty in a lone process."""

_by_number: dict[int, Member] = {}
_next_number = 0


def agree(description: Sequence[str], *, what: str) -> None:
    """Check that every worker is about to enrol the same things, and bring the numbers in step."""
    global _next_number
    answers = gather_objects((_next_number, list(description)), what=what)
    _next_number = max(number for number, _ in answers)
    for rank, (_, other) in enumerate(answers):
        for first, second in zip([*answers[0][1], "nothing"], [*other, "nothing"], strict=False):
            if first != second:
                raise ClusterError(
                    f"workers disagree in {what}: worker 0 has {first} where worker {rank} has "
                    f"{second}. Build the same model on every worker."
                )


def add(parameter: Tensor) -> Member:
    """Give it the next number, for as long as it lives."""
    global _next_number
    forget = functools.partial(_forget, id(parameter), _next_number)
    member = Member(_next_number, weakref.ref(parameter, forget))
    by_identity[id(parameter)] = _by_number[member.number] = member
    _next_number += 1
    return member


def _forget(identity: int, number: int, _: object) -> None:
    del by_identity[identity], _by_number[number]


def find(number: int) -> tuple[Member, Tensor]:
    """Raise `ClusterError` if this worker has no member with that number."""
    member = _by_number.get(number)
    if member is None or (parameter := member.parameter()) is None:
        raise ClusterError(
            "another worker has a gradient for a parameter that this one lacks. Build, copy and "
            "keep the same models on every worker."
        )
    return member, parameter


def among(parameters: Iterable[Tensor]) -> list[Member]:
    """The members among these parameters."""
    return [by_identity[id(parameter)] for parameter in parameters if id(parameter) in by_identity]


@contextlib.contextmanager
def paused(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Within it, the gradients of these parameters only accumulate."""
    members = among(parameters)
    for member in members:
        member.pauses += 1
    try:
        yield
    finally:
        for member in members:
            member.pauses -= 1


# Average gradients over the workers when `backward()` ends: when, which, and the dense ones.
#
# The graph's shape and order may differ between workers, so nothing inside it waits for another:
# `buckets` only sets dense gradients on their way. The rest is up to the `finish` that parameters
# are watched with.

Finish = Callable[[], None]

_unaveraged: set[Member] = set()
_scheduled: set[int] = set()  # the backward passes at whose end `_finish` runs
_scheduling = threading.Lock()  # The host and each GPU run their part of a pass on its own thread.
_checked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def watch(parameter: Tensor, finish: Finish) -> Member:
    """Make `parameter` a member, and call `finish` once at the end of a pass that reaches any.

    All members must have the same `finish`, and workers must add them in the same order.
    """
    if (member := by_identity.get(id(parameter))) is not None:
        return member
    if parameter.is_floating_point() or parameter.is_complex():
        trainable = parameter.requires_grad  # A frozen one needs the hook for when it is thawed.
        hook = functools.partial(_note, finish)
        parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
        parameter.requires_grad_(trainable)
    _watch_optimizers()
    return add(parameter)


def _note(finish: Finish, parameter: Tensor) -> None:
    member = by_identity[id(parameter)]
    _unaveraged.add(member)
    if not member.pauses:
        _schedule(finish)
    buckets.note(parameter, is_final=not member.pauses)


def _schedule(finish: Finish) -> None:
    with _scheduling:
        if (task := backward_number()) not in _scheduled:
            _scheduled.add(task)
            after_backward(functools.partial(_finish, finish))


def _finish(finish: Finish) -> None:
    if (node := running_node()) is None:
        _scheduled.clear()
        finish()
        return

    # This pass ran within a node of another, as a reentrant checkpoint's does. Workers that take
    # different branches run different numbers of those, so only the outermost may average.
    def hand_over(*_: object) -> None:
        hook.remove()
        _schedule(finish)

    hook = node.register_hook(hand_over)


def take_due(even_if_paused: Iterable[Member]) -> dict[int, Tensor]:
    """By ascending number, the parameters that gained a gradient since they were last taken."""
    forced = set(even_if_paused)
    due = {member for member in _unaveraged if not member.pauses or member in forced}
    _unaveraged.difference_update(due)
    return {
        member.number: parameter
        for member in sorted(due, key=lambda member: member.number)
        if (parameter := member.parameter()) is not None and parameter.grad is not None
    }


def average_dense(parameters: Sequence[Tensor], progress: Sequence[int]) -> None:
    """Give each the mean of the workers' gradients. All pass the same, with or without one.

    `progress` is the union of their `buckets.report()`.
    """
    storages = set()
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            gradient = parameter.grad = torch.zeros_like(parameter)
        elif gradient.is_sparse:
            gradient = parameter.grad = gradient.to_dense()
        elif gradient.untyped_storage().data_ptr() in storages:
            # Autograd may give two parameters views of one gradient, which would be divided twice.
            gradient = parameter.grad = gradient.clone()
        storages.add(gradient.untyped_storage().data_ptr())
    late = buckets.finish(parameters, progress)
    if gradients := [parameter.grad for parameter in late if parameter.grad is not None]:
        divide_each(gradients, size())  # First, so that a sum of 16-bit values cannot overflow.
        all_reduce(gradients, what=buckets.WHAT)


@functools.cache
def _watch_optimizers() -> None:
    """From now on, look at every optimizer's first step."""
    register_optimizer_step_pre_hook(_warn_of_strays)


def _warn_of_strays(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or optimizer in _checked:
        return
    _checked.add(optimizer)
    strays = [
        parameter
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad and id(parameter) not in by_identity
    ]
    if strays:
        warnings.warn(
            f"{len(strays)} of this {type(optimizer).__name__}'s parameters, the first with shape "
            f"{tuple(strays[0].shape)}, will drift apart between the workers, unless you average "
            "their gradients yourself. Pass their model to outsize.train.parallel, and again "
            "after copying it or replacing its parameters.",
            stacklevel=3,
        )
