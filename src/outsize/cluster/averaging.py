"""Average gradients over the workers when `backward()` ends: when, which, and the dense ones.

Nothing is sent from inside the graph, whose shape and order may differ between workers. What is
sent at its end is up to the `finish` that parameters are watched with.
"""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from outsize.cluster import members
from outsize.cluster.collectives import all_reduce
from outsize.cluster.members import Member
from outsize.cluster.membership import size

Finish = Callable[[], None]

_unaveraged: set[Member] = set()
_scheduled: set[int] = set()  # the backward passes at whose end `_finish` runs
_scheduling = threading.Lock()  # The host and each GPU run their part of a pass on its own thread.
_checked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def watch(parameter: Tensor, finish: Finish) -> Member:
    """Make `parameter` a member, and call `finish` once at the end of a pass that reaches any.

    All members must have the same `finish`, and workers must add them in the same order.
    """
    if (member := members.by_identity.get(id(parameter))) is not None:
        return member
    if parameter.is_floating_point() or parameter.is_complex():
        trainable = parameter.requires_grad  # A frozen one needs the hook for when it is thawed.
        hook = functools.partial(_note, finish)
        parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
        parameter.requires_grad_(trainable)
    _watch_optimizers()
    return members.add(parameter)


def _note(finish: Finish, parameter: Tensor) -> None:
    member = members.by_identity[id(parameter)]
    _unaveraged.add(member)
    if not member.pauses:
        _schedule(finish)


def _schedule(finish: Finish) -> None:
    with _scheduling:
        if (task := torch._C._current_graph_task_id()) not in _scheduled:
            _scheduled.add(task)
            torch.autograd.Variable._execution_engine.queue_callback(
                functools.partial(_finish, finish)
            )


def _finish(finish: Finish) -> None:
    if (node := torch._C._current_autograd_node()) is None:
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


def average_dense(parameters: Sequence[Tensor]) -> None:
    """Give each the mean of the workers' gradients. All pass the same, with or without one."""
    if not parameters:
        return
    gradients, storages = [], set()
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            gradient = parameter.grad = torch.zeros_like(parameter)
        elif gradient.is_sparse:
            gradient = parameter.grad = gradient.to_dense()
        elif gradient.untyped_storage().data_ptr() in storages:
            # Autograd may give two parameters views of one gradient, which would be divided twice.
            gradient = parameter.grad = gradient.clone()
        storages.add(gradient.untyped_storage().data_ptr())
        gradients.append(gradient)
    torch._foreach_div_(gradients, size())  # First, so that a sum of 16-bit values cannot overflow.
    all_reduce(gradients, what="averaging dense gradients")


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
        if parameter.requires_grad and id(parameter) not in members.by_identity
    ]
    if strays:
        warnings.warn(
            f"{len(strays)} of this {type(optimizer).__name__}'s parameters, the first with shape "
            f"{tuple(strays[0].shape)}, will drift apart between the workers, unless you average "
            "their gradients yourself. Pass their model to outsize.train.parallel, and again "
            "after copying it or replacing its parameters.",
            stacklevel=3,
        )
