"""Which keys go together. All of this is checked before any data is read."""

import os
from collections.abc import Callable, Iterable

from pydantic import BaseModel

from outsize.bundles.manifest import is_bundle
from outsize.devices.choice import gpus
from outsize.errors import ArgumentError
from outsize.train.jobs import optimizers
from outsize.train.jobs.keys import Job
from outsize.train.jobs.losses import LOSSES
from outsize.train.jobs.references import check_name
from outsize.train.jobs.sources import SOURCES
from outsize.train.journal import require_tensorboard
from outsize.train.metrics import METRICS
from outsize.train.models.interactions import INTERACTIONS

_SOURCES = (*SOURCES, "scans")

Spell = Callable[[str], str]
"""A key as the user gave it, which may be as a flag."""


def check(job: Job, spell: Spell) -> None:
    _check_out(job, spell)
    if job.gpu and job.workers not in (None, count := len(gpus(job.gpu))):
        raise ArgumentError(
            f"{spell('gpu')} starts one worker for each GPU, which makes {count}, but "
            f"{spell('workers')} is {job.workers}. Leave that out."
        )
    if job.model.name is not None:
        check_name(job.model.name, "built-in model", INTERACTIONS)
    _check_data(job, spell)
    (_check_built_in if job.model.is_built_in else _check_own)(job, spell)
    if job.model.weights and not job.model.weights.exists():
        raise ArgumentError(f"{spell('model.weights')}: {job.model.weights} does not exist.")
    if job.optimizer:
        optimizers.check_optimizer(job.optimizer)
    optimizers.schedule_arguments(job.schedule, 1)
    if job.log.tensorboard:
        require_tensorboard()


def _check_out(job: Job, spell: Spell) -> None:
    """Saving would refuse these too, but only after the training."""
    out = job.out.absolute()
    nearest = next(folder for folder in (out, *out.parents) if folder.exists())
    if not nearest.is_dir():
        raise ArgumentError(f"{nearest} is a file. {spell('out')} takes a folder for the versions.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise ArgumentError(f"{nearest} is not writable, so the model could not be saved.")
    if is_bundle(out):
        raise ArgumentError(
            f"{job.out} is one version. {spell('out')} takes the folder that holds it."
        )


def _check_data(job: Job, spell: Spell) -> None:
    data, valid = job.data, job.valid
    for source in filter(None, (data.source, valid.source)):
        check_name(source, "data source", _SOURCES)
    if data.source in _SOURCES and not data.path:
        raise ArgumentError("data.path is missing.")
    if valid.has_own_data and valid.fraction is not None:
        raise ArgumentError(
            f"give either {spell('valid.path')} or {spell('valid.fraction')}, not both."
        )
    if (valid.source or data.source) in _SOURCES and valid.has_own_data and not valid.path:
        raise ArgumentError("valid.path is missing.")
    _check_scans(job, spell)
    if data.source == "records":
        if not data.label:
            raise ArgumentError(
                f"{spell('data.label')} is missing. It names the column to predict."
            )
        reason = "does not apply to record files"
        _refuse(data, "data", ("args", "transform", "collate"), reason, spell)
        _refuse(valid, "valid", ("args", "transform", "source"), reason, spell)
    else:
        columns = ("label", "categorical", "numeric", "columns", "task", "encoding")
        _refuse(data, "data", columns, 'is for source = "records" only', spell)
        if valid.source == "records":
            raise ArgumentError('valid.source can be "records" only if data.source is.')


def _check_scans(job: Job, spell: Spell) -> None:
    data, valid = job.data, job.valid
    if data.source != "scans":
        reason = 'is for source = "scans" only'
        _refuse(data, "data", ("patch", "foreground", "normalize"), reason, spell)
        _refuse(job.model, "model", ("memory",), reason, spell)
        if valid.source == "scans":
            raise ArgumentError('valid.source can be "scans" only if data.source is.')
        return
    if data.patch is None:
        raise ArgumentError(
            "data.patch is missing. Give the size of the patches to train on, as in patch = 96, or "
            'patch = "whole".'
        )
    if data.patch == "whole":
        _refuse(data, "data", ("foreground",), "is for patches, not for whole scans", spell)
    _refuse(data, "data", ("args", "collate"), "does not apply to scans", spell)
    _refuse(valid, "valid", ("args", "transform", "source"), "does not apply to scans", spell)


def _check_built_in(job: Job, spell: Spell) -> None:
    if job.data.source != "records":
        raise ArgumentError(
            "the built-in models read record files only. For other data, set model.name to a "
            'function of your own, such as "net.py:make".'
        )
    reason = "is for a model of your own, not for a built-in one"
    _refuse(job.model, "model", ("args", "forward"), reason, spell)
    _refuse(job.valid, "valid", ("metrics",), reason, spell)
    if job.loss:
        raise ArgumentError(f"loss {reason}.")


def _check_own(job: Job, spell: Spell) -> None:
    reason = "is for the built-in models. Use model.args"
    _refuse(job.model, "model", ("dim", "table_memory"), reason, spell)
    for key in ("loss", "optimizer", "batch_size"):
        if getattr(job, key) is None:
            raise ArgumentError(f"{key} is missing. A model of your own needs one.")
    if job.epochs is None and job.steps is None:
        raise ArgumentError("say how long to train: give epochs, steps, or both.")
    assert job.loss
    check_name(job.loss.name, "built-in loss", LOSSES)
    for metric in job.valid.metrics:
        check_name(metric, "built-in metric", METRICS)
    if job.valid.model_fields_set and job.valid.fraction is None and not job.valid.has_own_data:
        raise ArgumentError("[valid] names no samples. Give it a path, args or a fraction.")


def _refuse(section: BaseModel, name: str, keys: Iterable[str], reason: str, spell: Spell) -> None:
    for key in keys:
        if key in section.model_fields_set:
            raise ArgumentError(f"{spell(f'{name}.{key}')} {reason}.")
