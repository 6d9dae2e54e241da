"""The optimizer and the rate schedule that a job names.

A schedule gives the factor on the rate after `step` steps, and `steps` is the whole length. All but
`cosine` are the `lr_policy` of that name in Caffe's solver. L1 decay is from there too.
"""

import bisect
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any

import torch
from pydantic import Field, TypeAdapter, ValidationError
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from outsize import optim
from outsize.errors import ArgumentError
from outsize.feed.names import listed
from outsize.tables.interface import is_table
from outsize.train.jobs import keys
from outsize.train.jobs.references import check_arguments, check_name, complaint, resolve


def _adamw(
    params: Any,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> torch.optim.Optimizer:
    return optim.Adam(params, lr, betas, eps, weight_decay, decoupled_weight_decay=True)


# Ours where we have one, as they step dense parameters with torch's code and tables with kernels.
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": optim.SGD,
    "adagrad": optim.Adagrad,
    "rowwise_adagrad": optim.RowwiseAdagrad,
    "adam": optim.Adam,
    "adamw": _adamw,
    "adadelta": torch.optim.Adadelta,
    "rmsprop": torch.optim.RMSprop,
}
_L1 = "l1_decay"
_SCHEDULE_KEYS: dict[str, Any] = {
    "every": keys.Count,
    "steps": keys.Count,
    "midpoint": keys.Natural,
    "at": list[keys.Count],
    "power": keys.Rate,
    "floor": Annotated[keys.Rate, Field(le=1)],
}


def _own_name(name: str) -> str:
    return name if ":" in name else name.lower()


def check_optimizer(section: keys.Optimizer) -> None:
    check_name(_own_name(section.name), "built-in optimizer", OPTIMIZERS)
    for each in (section, *section.groups):
        _l1_decay(each, 0)
    if ":" not in section.name:
        _optimizer_kind(section)


def _optimizer_kind(section: keys.Optimizer) -> Callable[..., torch.optim.Optimizer]:
    kind = OPTIMIZERS.get(_own_name(section.name)) or resolve(section.name, "optimizer.name")
    for own in ({}, *map(_options, section.groups)):
        given = _options(section) | own
        check_arguments(kind, given, f'optimizer "{section.name}"', after=1)
        for name, value in given.items():
            default = getattr(inspect.signature(kind).parameters.get(name), "default", None)
            if isinstance(value, str) and isinstance(default, int | float | tuple):
                raise ArgumentError(
                    f'optimizer.{name} takes no text. Write {value}, not "{value}".'
                )
    return kind


def _options(section: keys.Optimizer | keys.Group) -> dict[str, Any]:
    rate = {} if section.lr is None else {"lr": section.lr}
    given = {key: value for key, value in section.arguments.items() if key != _L1}
    return rate | {k: tuple(v) if type(v) is list else v for k, v in given.items()}


def _l1_decay(section: keys.OpenSection, default: float) -> float:
    try:
        return float(TypeAdapter(keys.Rate).validate_python(section.arguments.get(_L1, default)))
    except ValidationError as error:
        raise ArgumentError(f"optimizer.{_L1} {complaint(error.errors()[0])}") from None


def make_optimizer(section: keys.Optimizer, model: nn.Module) -> torch.optim.Optimizer:
    """A parameter goes to the first group that matches its name, or else to a group of the rest."""
    kind = _optimizer_kind(section)
    rest = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    groups, decays = [], dict.fromkeys(rest, _l1_decay(section, 0))
    for group in section.groups:
        names = [name for name in rest if any(fnmatchcase(name, each) for each in group.match)]
        if not names:
            raise ArgumentError(
                f"optimizer.groups: {', '.join(group.match)} matches none of the parameters "
                f"that are left: {listed(list(rest))}."
            )
        weights = [rest.pop(name).requires_grad_(not group.frozen) for name in names]
        decays |= {name: 0 if group.frozen else _l1_decay(group, decays[name]) for name in names}
        if not group.frozen:
            groups.append({"params": weights, **_options(group)})
    if rest:
        groups.insert(0, {"params": list(rest.values())})
    if not groups:
        raise ArgumentError("the model has no parameter to train.")
    try:
        optimizer = kind(groups, **_options(section))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f'optimizer "{section.name}": {error}') from error
    add_l1_decay(optimizer, model, {name: decay for name, decay in decays.items() if decay})
    return optimizer


def schedule_arguments(section: keys.Schedule, length: int) -> dict[str, Any]:
    """Checked, and with the run's `length` for a schedule that needs one and was given none."""
    check_name(section.name, "built-in schedule", SCHEDULES)
    arguments = section.arguments
    if function := SCHEDULES.get(section.name):
        if "steps" in inspect.signature(function).parameters:
            arguments.setdefault("steps", length)
        check_arguments(function, arguments, f'schedule "{section.name}"', after=1)
        # A sigmoid falls if its gamma is negative. Any other would give a negative rate.
        gamma = keys.Real if section.name == "sigmoid" else keys.Rate
        for name, value in arguments.items():
            try:
                arguments[name] = TypeAdapter(_SCHEDULE_KEYS.get(name, gamma)).validate_python(
                    value
                )
            except ValidationError as error:
                raise ArgumentError(f"schedule.{name} {complaint(error.errors()[0])}") from None
    return arguments


def make_schedules(
    section: keys.Schedule, optimizers: Sequence[torch.optim.Optimizer], length: int
) -> list[LRScheduler]:
    if section.name == "fixed" and not section.warmup:
        return []
    arguments = schedule_arguments(section, length)
    function = SCHEDULES.get(section.name) or resolve(section.name, "schedule.name")
    check_arguments(function, arguments, f'schedule "{section.name}"', after=1)

    def factor(step: int) -> float:
        return function(step, **arguments) * warmed_up(step, section.warmup)

    return [LambdaLR(optimizer, factor) for optimizer in optimizers]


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


def fixed(step: int) -> float:
    return 1.0


def stepped(step: int, *, every: int, gamma: float = 0.1) -> float:
    return gamma ** (step // every)


def multistep(step: int, *, at: Sequence[int], gamma: float = 0.1) -> float:
    return gamma ** bisect.bisect_right(sorted(at), step)


def exp(step: int, *, gamma: float) -> float:
    return gamma**step


def inv(step: int, *, gamma: float, power: float) -> float:
    return math.pow(1 + gamma * step, -power)


def poly(step: int, *, steps: int, power: float = 1.0) -> float:
    return math.pow(max(1 - step / steps, 0), power)


def sigmoid(step: int, *, gamma: float, midpoint: int) -> float:
    return (1 + math.tanh(gamma * (step - midpoint) / 2)) / 2  # which cannot overflow


def cosine(step: int, *, steps: int, floor: float = 0.0) -> float:
    return floor + (1 - floor) * (1 + math.cos(math.pi * min(step / steps, 1))) / 2


def warmed_up(step: int, warmup: int) -> float:
    """A further factor, which rises evenly and is 1 for step number `warmup` and later ones."""
    return min((step + 1) / warmup, 1.0) if warmup else 1.0


SCHEDULES: dict[str, Callable[..., float]] = {
    "fixed": fixed,
    "step": stepped,
    "multistep": multistep,
    "exp": exp,
    "inv": inv,
    "poly": poly,
    "sigmoid": sigmoid,
    "cosine": cosine,
}
