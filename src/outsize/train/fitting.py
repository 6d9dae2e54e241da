"""Train a user's own model."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import Subset

from outsize import cluster
from outsize.devices.choice import HOST, Device, checked, is_gpu, on
from outsize.errors import ArgumentError
from outsize.feed import Feed, ImageFolder
from outsize.storage.paths import at_home
from outsize.train import placing
from outsize.train.archive import Keeping, data_identity, require_tensorboard
from outsize.train.learner import Learner
from outsize.train.loop import Pace, Result, run_loop
from outsize.train.objective import Forward, Objective, WantedMetrics, forward_batch
from outsize.train.parallel import parallel
from outsize.train.parallel.replicas import check_model
from outsize.train.progress import Display
from outsize.train.signals import Stopped, usual_exception
from outsize.train.snapshots.parts import parameters_of

T = TypeVar("T")


def fit(
    model: nn.Module,
    feed: Feed,
    loss: Callable[[Any, Any], Tensor],
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    epochs: int | None = None,
    steps: int | None = None,
    forward: Forward = forward_batch,
    schedule: LRScheduler | Sequence[LRScheduler] | None = None,
    accumulate: int = 1,
    clip_norm: float | None = None,
    device: Device | None = None,
    precision: placing.Precision = "float32",
    valid: Feed | None = None,
    valid_every: int | None = None,
    valid_at_start: bool = False,
    metrics: WantedMetrics = (),
    patience: int | None = None,
    keep_best: bool = False,
    folder: str | os.PathLike[str] | None = None,
    resume: bool = False,
    snapshot_every: int | None = None,
    keep_snapshots: int = 3,
    log_every: int | None = None,
    tensorboard: bool = False,
    quiet: bool = False,
) -> Result:
    """Train `model` in place, and leave it in eval mode. Among workers, every one calls this.

    On Ctrl-C or SIGTERM, all workers finish the same step, save a snapshot, and raise
    `KeyboardInterrupt` or `SystemExit`. Intervals are counted in steps of the optimizer.

    Args:
        loss: From an output and a target to the mean over the batch. A module whose `reduction`
            is "sum" gives the sum instead.
        epochs, steps: How long to train, counted from the start of the run. The earlier counts.
        forward: From the model and a batch to the output and the target. By default a batch is
            `(*inputs, target)`, or a mapping of the model's arguments and "label".
        schedule: Stepped after every step; `ReduceLROnPlateau` after every validation.
        accumulate: Batches for each step. The gradient is that of all their samples at once.
        clip_norm: The largest norm of the gradients of all parameters together.
        device: Where the model, the loss, the optimizer's state and the batches go. By default a
            model on a GPU stays there, and any other goes to `cluster.device()`. A feed that was
            given a device keeps it.
        precision: With "bfloat16", forward passes and losses run under autocast.
        valid: Used every `valid_every` steps, or else every epoch, and at the end.
        valid_at_start: Validate before the first step too, only to report it.
        metrics: For the validation: any of "accuracy", "top5", "rmse" and "auc", and functions
            like `loss`, which go by their names.
        patience: Stop after this many validations in a row without a lower loss.
        keep_best: End with the weights that had the lowest validation loss.
        folder: Where snapshots and metrics go. All workers must see the same one.
        resume: Go on from the newest whole snapshot in `folder`, if there is one.
        snapshot_every: By default every ten minutes. There is always one at the end.
        log_every: By default every 100 steps and at the end of an epoch.
    """
    given = dict(locals())
    _check(given)
    if tensorboard:
        require_tensorboard()
    device = _place(model, loss, _listed(optimizer), device)
    autocast = placing.autocast(precision, device)
    objective = Objective(parallel(model), loss, forward, metrics)
    learner = objective.learner(_listed(optimizer), _listed(schedule), clip_norm)
    learner = replace(learner, autocast=autocast)
    if folder is not None or cluster.size() > 1:
        _check_parameters(model, learner.optimizers)
    pace = Pace(
        batches=len(feed),
        accumulate=accumulate,
        epochs=epochs,
        steps=steps,
        log_every=log_every,
        snapshot_every=snapshot_every,
        validates_at_start=valid_at_start,
    )
    validation = None
    if valid is not None:
        validation = objective.validation(valid, valid_every, None, patience, keep_best)
    settings = {name: given[name] for name in ("accumulate", "clip_norm", "keep_best")} | {
        "feed": data_identity(feed),
        "optimizer": dict(enumerate(_described(each, learner) for each in learner.optimizers)),
        "schedule": [type(each).__name__ for each in learner.schedules],
        "loss": getattr(loss, "__name__", type(loss).__name__),
        "valid": None if valid is None else {**data_identity(valid), "every": valid_every},
    }
    with Display(quiet=quiet) as display, on(device), placing.feeding(device, (feed, valid)):
        keeping = None
        if folder is not None:
            keeping = Keeping(
                folder=at_home(folder),
                resume=resume,
                settings=settings,
                keep=keep_snapshots,
                tensorboard=tensorboard,
            )
        try:
            return run_loop(learner, feed, pace, validation, keeping, display)[0]
        except Stopped as stop:
            display.note(f"{stop} To go on, pass resume=True." if stop.snapshot else str(stop))
            raise usual_exception(stop.number) from None


_COUNTS = (
    *("epochs", "steps", "accumulate", "valid_every", "patience"),
    *("snapshot_every", "keep_snapshots", "log_every"),
)
_NEEDS = {
    "valid": ("valid_every", "valid_at_start", "metrics", "patience", "keep_best"),
    "folder": ("resume", "snapshot_every", "tensorboard", "keep_best"),
}


def _check(given: Mapping[str, Any]) -> None:
    check_model(given["model"])
    for name, value in (("feed", given["feed"]), ("valid", given["valid"])):
        if not isinstance(value, Feed) and (name == "feed" or value is not None):
            raise ArgumentError(
                f"{name} must be a Feed, not a {type(value).__name__}. "
                "Pass outsize.feed.Feed(dataset, batch_size)."
            )
    if given["valid"] is given["feed"]:
        raise ArgumentError("valid needs a Feed of its own, which may read the same dataset.")
    if given["valid"] is not None:
        _check_classes(given["feed"].dataset, given["valid"].dataset)
    for name in _COUNTS:
        if (value := given[name]) is not None and (type(value) is not int or value < 1):
            raise ArgumentError(f"{name} must be a whole number of at least 1, not {value!r}.")
    if given["clip_norm"] is not None and not given["clip_norm"] > 0:
        raise ArgumentError(f"clip_norm must be above 0, not {given['clip_norm']}.")
    for needed, names in _NEEDS.items():
        for name in names:
            if given[name] and given[needed] is None:
                raise ArgumentError(f"{name} needs {needed}= as well.")
    optimizers = _listed(given["optimizer"])
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise ArgumentError("optimizer must be a torch.optim.Optimizer, or a list of them.")
    for each in _listed(given["schedule"]):
        if isinstance(each, ReduceLROnPlateau) and (given["valid"] is None or each.mode != "min"):
            raise ArgumentError(
                'ReduceLROnPlateau follows the validation loss, so it needs valid= and mode="min".'
            )


def _check_classes(train: Any, valid: Any) -> None:
    """A class's number is its place among the folders, so one that is missing shifts the rest."""
    while isinstance(train, Subset):
        train = train.dataset
    while isinstance(valid, Subset):
        valid = valid.dataset
    if isinstance(train, ImageFolder) and isinstance(valid, ImageFolder):
        for number, (ours, theirs) in enumerate(zip(train.classes, valid.classes, strict=False)):
            if ours != theirs:
                raise ArgumentError(
                    f'class {number} is "{ours}" in training, but "{theirs}" in validation. Give '
                    "the validation's ImageFolder the training set's `classes`."
                )


def _place(
    model: nn.Module, loss: object, optimizers: Sequence[Optimizer], device: Device | None
) -> torch.device:
    present = placing.gpu_of(model)
    chosen = (present or cluster.device()) if device is None else checked(device)
    if chosen != (present or HOST):
        model.to(chosen)
    for optimizer in optimizers:
        placing.follow_parameters(optimizer)
    if isinstance(loss, nn.Module) and (is_gpu(chosen) or present):
        loss.to(chosen)
    return chosen


def _check_parameters(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    own = set(map(id, model.parameters()))
    for parameter in (each for optimizer in optimizers for each in parameters_of(optimizer)):
        if id(parameter) not in own:
            raise ArgumentError(
                f"the optimizer trains a parameter of shape {tuple(parameter.shape)} that is not "
                "the model's, so it would be neither in the snapshots nor equal among workers. "
                "Make it part of the model, as `model.loss = loss` does for a loss's."
            )


def _listed(value: T | Sequence[T] | None) -> list[T]:
    return list(value) if isinstance(value, Sequence) else [] if value is None else [value]


def _described(optimizer: Optimizer, learner: Learner) -> dict[str, Any]:
    """As it was made. A schedule may since have changed a group's rate and momentum."""
    numbers = {k: v for k, v in optimizer.defaults.items() if type(v) in (int, float, tuple)}
    groups = {}
    for place, group in enumerate(optimizer.param_groups):
        steady = {key: group.get(key) for key in numbers}
        if learner.schedules:
            steady |= {"lr": group.get("initial_lr"), "momentum": None, "betas": None}
        groups[place] = {k: v for k, v in steady.items() if v not in (None, numbers.get(k))}
    return {"name": type(optimizer).__name__, **numbers, "groups": groups}
