"""A call to one of torch's operators, and the table of rules that turn calls into values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from outsize.errors import ArgumentError, UnsupportedError
from outsize.torch_private import pytree
from outsize.volumes.graph import Function, Graph, Value

READS_VALUES = "makes the model's course depend on the values in the volume"
PADDING = (
    "Pad or crop the input to a size that the model takes, often a multiple of 16. F.pad in the "
    "model's forward does so without a copy of the volume."
)


class MixingError(UnsupportedError):
    """A call cannot run on tiles, but can on whole tensors."""


@dataclass
class Call:
    """Tensors among the arguments have become values. `call["dim"]` is an argument by name."""

    graph: Graph
    name: str
    """Of the operator's form that does not work in place."""
    schema: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @cached_property
    def named(self) -> dict[str, Any]:
        named = {argument.name: argument.default_value for argument in self.schema.arguments}
        return named | dict(zip(named, self.args, strict=False)) | self.kwargs

    def __getitem__(self, name: str) -> Any:
        return self.named[name]

    @cached_property
    def values(self) -> list[Value]:
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, Value)]

    @property
    def x(self) -> Value:
        return self.values[0]

    def type_of(self, name: str) -> Any:
        return next(argument.type for argument in self.schema.arguments if argument.name == name)

    def replaced(self, /, **changes: Any) -> "Call":
        args = [changes.pop(name, arg) for name, arg in zip(self.named, self.args, strict=False)]
        return replace(self, args=tuple(args), kwargs=self.kwargs | changes)

    def mapped(self, change: Callable[[Value], Value]) -> "Call":
        args, kwargs = pytree.tree_map_only(Value, change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def run(self) -> Any:
        """Make the call, if its arguments are still tensors."""
        return getattr(torch.ops.aten, self.name)(*self.args, **self.kwargs)

    def per_axis(self, name: str, default: Sequence[int] = ()) -> tuple[int, ...]:
        given = self.named.get(name) or default
        given = (given,) if isinstance(given, int) else tuple(given)
        return given * self.graph.axes if len(given) == 1 else given

    def function(self, order: Sequence[Value], suffix: str = "") -> Callable[..., Any]:
        """The call as a function of one tensor for each value in `order`."""
        operator = _copied if self.name == "copy" else getattr(torch.ops.aten, self.name + suffix)

        def function(*tensors: Tensor) -> Any:
            given = dict(zip(order, tensors, strict=True))
            named = {name: _filled(one, given) for name, one in self.kwargs.items()}
            return operator(*_filled(self.args, given), **named)

        return function

    def expect_layer(self, axes: int) -> None:
        """Insist on a volume of N, C and `axes` more, with nothing but weights beside it."""
        if axes != self.graph.axes and len(self.x.shape) == axes + 2:
            self.mixes("takes other axes for the spatial ones")
        if len(self.x.shape) != axes + 2:
            raise ArgumentError(
                f"{self.name} takes a tensor with axes N, C and {axes} more, but got "
                f"{list(self.x.shape)} from an input with {self.graph.axes} spatial axes."
                + " Add the missing axis, as in x[None]."
                * (axes > self.graph.axes)
            )
        if any(value.volume for value in self.values[1:]):
            self.mixes("has a volume for its weights")

    def mismatch(self, shapes: Sequence[Sequence[int]], advice: str = PADDING) -> ArgumentError:
        return ArgumentError(
            f"{self.name} got sizes that do not match, as it would on the whole volume: "
            f"{' and '.join(str(list(shape)) for shape in shapes)}. {advice}"
        )

    def mixes(self, reason: str = "mixes positions, or has no rule") -> NoReturn:
        raise MixingError(f"{self.name} cannot be tiled: it {reason}.")

    def refuse(self, reason: str) -> NoReturn:
        raise UnsupportedError(f"{self.name} cannot be tiled exactly: it {reason}.")


def _copied(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Torch's own `copy` has no gradient."""
    return target.clone().copy_(source)


def _filled(argument: Any, given: dict[Value, Tensor]) -> Any:
    """Not a closure, which would refer to itself and keep tiles until the next collection."""
    if isinstance(argument, list | tuple):
        return [_filled(item, given) for item in argument]
    if isinstance(argument, torch.device):
        return next(iter(given.values())).device
    return given[argument] if isinstance(argument, Value) else argument


Result = Value | Sequence[Value | None]
Rule = Callable[[Call], Result]
RULES: dict[str, Rule] = {}
ALSO_WHOLE: set[str] = set()
"""The rules that take whole values too. Other calls without a volume simply run."""
ALSO_VIEWS: set[str] = set()
"""The rules that take views too. Other calls are translated for them."""


def rule(
    names: str, *, also_whole: bool = False, also_views: bool = False
) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        ALSO_WHOLE.update(names.split() if also_whole else ())
        ALSO_VIEWS.update(names.split() if also_views else ())
        return function

    return register


def each_of(result: Result, change: Callable[[Value], Value]) -> Result:
    if isinstance(result, Value):
        return change(result)
    return [value and change(value) for value in result]


def each_result(
    function: Callable[..., Any], trial: Any, add: Callable[[Callable[..., Tensor], Tensor], Value]
) -> Result:
    """Add a value for each tensor that `function` returned in a trial."""
    if isinstance(trial, Tensor):
        return add(function, trial)

    def pick(at: int) -> Callable[..., Tensor]:
        return lambda *tensors: function(*tensors)[at]

    return [add(pick(at), part) for at, part in enumerate(trial)]


def whole(call: Call) -> Result:
    """The rule for any operator on whole values."""
    function = operator = call.function(call.values)
    if call.name in ("view", "view_as"):  # The model was told that every tensor is contiguous.

        def function(x: Tensor, *others: Tensor) -> Any:
            return operator(x.contiguous(), *others)

    try:
        trial, workspace = call.graph.attempt(function, call.values)
    except NotImplementedError:
        call.refuse("does not tell the size of its result ahead")
    if not isinstance(trial, Tensor | tuple | list):
        call.refuse(READS_VALUES)
    views = call.schema.returns[0].alias_info is not None

    def add(part: Callable[..., Tensor], result: Tensor) -> Value:
        op = Function(call.name, part, workspace, views)
        return call.graph.add(op, result.shape, result.dtype, wholes=call.values)

    return each_result(function, trial, add)
