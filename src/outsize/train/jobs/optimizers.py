"""The optimizer and the rate schedule that a job names."""

import inspect
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any

import torch
from pydantic import Field, TypeAdapter, ValidationError
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from outsize import optim
from outsize.errors import ArgumentError
from outsize.feed.names import listed
from outsize.train.jobs import keys
from outsize.train.jobs.arguments import check_arguments, complaint
from outsize.train.jobs.decay import add_l1_decay
from outsize.train.jobs.references import check_name, resolve
from outsize.train.schedules import SCHEDULES, warmed_up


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
