"""Train a model of the user's own."""

import inspect
import random
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Subset

from outsize import cluster
from outsize.errors import ArgumentError
from outsize.feed import Feed, ImageFolder
from outsize.train.jobs.arguments import check_arguments
from outsize.train.jobs.keys import Job
from outsize.train.jobs.losses import make_loss
from outsize.train.jobs.optimizers import make_optimizer
from outsize.train.jobs.references import resolve
from outsize.train.jobs.sources import Datasets, blank_example, open_datasets
from outsize.train.jobs.training import Trained, Training
from outsize.train.objective import Forward, Objective, forward_batch
from outsize.train.parallel import parallel


def train_own(training: Training) -> Trained:
    job, keys = training.job, training.job.valid
    assert job.model.name and job.loss and job.optimizer and job.batch_size  # noqa: PT018
    # What can be wrong is made first, as the data may take long to read.
    _seed(job.seed)
    forward = resolve(job.model.forward, "model.forward") if job.model.forward else forward_batch
    metrics = [resolve(name, "valid.metrics") if ":" in name else name for name in keys.metrics]
    loss = make_loss(job.loss)
    _seed(job.seed)  # again, as the user's files may draw numbers when they are imported
    model = _make_model(job)
    if job.gpu:
        for part in (model, loss):
            if isinstance(part, nn.Module):
                part.to(training.device)
    optimizer = make_optimizer(job.optimizer, model)
    if isinstance(loss, nn.Module) and any(each.requires_grad for each in loss.parameters()):
        training.progress.note("The loss has parameters, but only the model's are trained.")
    objective = Objective(parallel(model), loss, forward, metrics)

    with ExitStack() as stack:
        _seed(job.seed)
        data = replace(open_datasets(job, training.records), device=training.device)
        feed = stack.enter_context(data.training_feed(job.batch_size))
        validation = None
        if data.valid is not None:
            valid = stack.enter_context(data.validation_feed(keys.batch_size or job.batch_size))
            validation = objective.validation(
                valid, keys.every, keys.batches, keys.patience, bool(keys.keep_best)
            )
        training.progress.note(f"Training {job.model.name} on {data.describe('samples')}.")
        _seed(job.seed + 1 + cluster.rank())  # Each worker has dropout masks of its own.
        learner = objective.learner([optimizer], (), None)
        report = training.train(job.model.name, learner, feed, training.pace(feed), validation)
        batch = _first_samples(data) if job.model.bundle else None
    if training.records is not None and forward is forward_batch:
        encoding = training.records.encoding
        return Trained(model, report, partial(blank_example, encoding, training.device), encoding)
    samples = data.train.dataset if isinstance(data.train, Subset) else data.train
    facts = {"classes": samples.classes} if isinstance(samples, ImageFolder) else {}
    return Trained(model, report, partial(_arguments, model, forward, batch), None, facts)


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _make_model(job: Job) -> nn.Module:
    factory = resolve(str(job.model.name), "model.name")
    if isinstance(factory, nn.Module):
        raise ArgumentError(
            f"model.name: {job.model.name} is a model. Name a class or a function that makes one, "
            "so that the job's seed decides its weights."
        )
    check_arguments(factory, job.model.args, f"model.args for {job.model.name}")
    model = factory(**job.model.args)
    if not isinstance(model, nn.Module):
        raise ArgumentError(
            f"model.name: {job.model.name} gave a {type(model).__name__}, not a torch.nn.Module."
        )
    return model


def _first_samples(data: Datasets) -> Any:
    with Feed(data.train, 2, collate_fn=data.collate, sharded=False, device=data.device) as feed:
        return next(iter(feed))


def _arguments(model: nn.Module, forward: Forward, batch: Any) -> tuple[Any, ...]:
    """Those that `forward` calls the model with, all by position."""
    calls: list[tuple[Any, ...]] = []

    def watch(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        bound = inspect.signature(model.forward).bind(*args, **kwargs)
        if bound.kwargs:
            bound.apply_defaults()
        calls.append(bound.args)

    with model.register_forward_pre_hook(watch, with_kwargs=True), torch.no_grad():
        forward(model, batch)
    if not calls:
        raise ArgumentError(
            "model.forward never calls the model itself, so there is no example to save it with. "
            "Set model.bundle = false, and run again with --resume."
        )
    return calls[0]
