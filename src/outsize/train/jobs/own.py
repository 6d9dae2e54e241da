"""Train a model of the user's own."""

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
from outsize.feed import ImageFolder
from outsize.train.jobs.examples import find_example
from outsize.train.jobs.keys import Job
from outsize.train.jobs.losses import make_loss
from outsize.train.jobs.optimizers import make_optimizer
from outsize.train.jobs.references import check_arguments, resolve
from outsize.train.jobs.sources import blank_example, open_datasets
from outsize.train.jobs.training import Trained, Training
from outsize.train.objective import Objective, forward_batch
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
    scans = None
    if job.data.source == "scans":
        from outsize.train.jobs.segmentation import Segmentation  # Other jobs need no `volumes`.

        scans = Segmentation(training, model, forward if job.model.forward else None)
        forward = scans.forward
        metrics = metrics if "metrics" in keys.model_fields_set else ["dice"]
    # Tiles cannot wait for other workers' statistics.
    parallel(model, sync_batch_norm=not (scans and scans.runner is not model))
    objective = Objective(model, loss, forward, metrics)

    with ExitStack() as stack:
        _seed(job.seed)
        data = scans.open(stack) if scans else open_datasets(job, training.records)
        data = replace(data, device=training.device)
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
        pace, beside = training.pace(feed), {"volumes": scans.record} if scans else {}
        report = training.train(job.model.name, learner, feed, pace, validation, **beside)
        if not job.model.bundle:
            return Trained(model, report, tuple, None)
        if training.records is not None and forward is forward_batch:
            encoding = training.records.encoding
            return Trained(
                model, report, partial(blank_example, encoding, training.device), encoding
            )
        is_whole = job.data.patch == "whole" if scans else None
        example = find_example(scans.runner if scans else model, forward, data, is_whole=is_whole)
    samples = data.train.dataset if isinstance(data.train, Subset) else data.train
    facts: dict[str, Any] = {"classes": samples.classes} if isinstance(samples, ImageFolder) else {}
    if scans or example.takes_whole_volumes:
        facts["volumes"] = scans.record if scans else {"patch": "whole", "normalize": False}
    return Trained(
        *(example.model, report, lambda: example.arguments, None, facts),
        dynamic_shapes=example.dynamic_shapes,
        exporting=example.exporting,
    )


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
