"""The parameters that workers train together, under numbers on which they agree."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor

from outsize.cluster.collectives import gather_objects
from outsize.errors import ClusterError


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
