"""Make a job from a file, from flags, or from both, and check that its keys go together.

A flag wins over the file. All of this is checked before any data is read.
"""

import io
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from outsize.bundles.manifest import is_bundle
from outsize.devices.choice import gpus
from outsize.errors import ArgumentError
from outsize.feed.names import fold
from outsize.feed.records.text import codec_of, open_file
from outsize.storage.paths import at_home
from outsize.suggestions import closest_key, unknown
from outsize.train.archive import require_tensorboard
from outsize.train.jobs import optimizers
from outsize.train.jobs.keys import SECTIONS, Job
from outsize.train.jobs.losses import LOSSES
from outsize.train.jobs.references import check_name, complaint
from outsize.train.jobs.sources import SOURCES
from outsize.train.metrics import METRICS
from outsize.train.models.interactions import INTERACTIONS

FLAGS = {
    "--out": "out",
    "--epochs": "epochs",
    "--steps": "steps",
    "--batch-size": "batch_size",
    "--seed": "seed",
    "--workers": "workers",
    "--gpu": "gpu",
    "--precision": "precision",
    "--max-restarts": "max_restarts",
    "--model": "model.name",
    "--dim": "model.dim",
    "--table-memory": "model.table_memory",
    "--table-dtype": "model.table_dtype",
    "--min-count": "model.min_count",
    "--max-rows": "model.max_rows",
    "--max-age": "model.max_age",
    "--follow": "follow",
    "--publish-every": "publish_every",
    "--weights": "model.weights",
    "--label": "data.label",
    "--user": "data.user",
    "--item": "data.item",
    "--categorical": "data.categorical",
    "--numeric": "data.numeric",
    "--dates": "data.dates",
    "--lists": "data.lists",
    "--ignore": "data.ignore",
    "--sample-weight": "data.sample_weight",
    "--columns": "data.columns",
    "--task": "data.task",
    "--encoding": "data.encoding",
    "--valid": "valid.path",
    "--valid-fraction": "valid.fraction",
    "--snapshot-every": "snapshots.every",
    "--tensorboard": "log.tensorboard",
}
# What someone who knows Caffe's solver may type.
_CAFFE = {
    "base_lr": "optimizer.lr",
    "learning_rate": "optimizer.lr",
    "momentum": "optimizer.momentum",
    "weight_decay": "optimizer.weight_decay",
    "lr_policy": "schedule.name",
    "stepsize": "schedule.every",
    "max_iter": "steps",
    "iter_size": "accumulate",
    "clip_gradients": "clip_norm",
    "test_interval": "valid.every",
    "test_iter": "valid.batches",
    "test_initialization": "valid.at_start",
    "regularization_type": "optimizer.l1_decay",
    "display": "log.every",
    "random_seed": "seed",
    "solver_mode": "gpu",
    "device_id": "gpu",
}

_SOURCES = (*SOURCES, "scans")

Spell = Callable[[str], str]
"""A key as the user gave it, which may be as a flag."""


def job_from_flags(files: list[Path], flags: Mapping[str, Any]) -> Job:
    """`flags` maps those of `FLAGS` that were given to their values."""
    spelled = {key: flag for flag, key in FLAGS.items()}
    return _build({"data": {"path": files}}, flags, Path(), lambda key: spelled.get(key, key))


def job_from_file(path: Path, flags: Mapping[str, Any]) -> Job:
    document = _parse(path)
    spelled = {FLAGS[flag]: flag for flag in flags}
    flags = {k: at_home(v).absolute() if isinstance(v, Path) else v for k, v in flags.items()}
    try:
        return _build(document, flags, path.absolute().parent, lambda key: spelled.get(key, key))
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None


def _parse(path: Path) -> dict[str, Any]:
    with open_file(path) as file:
        data = file.read()
    try:
        text = io.TextIOWrapper(io.BytesIO(data), codec_of(data)).read()
    except UnicodeDecodeError as error:
        number = len((error.object[: error.start] + b".").splitlines())
        raise ArgumentError(f"{path}, line {number}: a job file must be saved as UTF-8.") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(at[1]) - 1] if at else text.rstrip().rpartition("\n")[2]
        hint = ""
        if "\\" in line:
            hint = " Write paths with /, or between 'single quotes'."
        elif re.search("[\u2018\u2019\u201c\u201d]", line):
            hint = " Quotes must be straight."
        elif re.search(r"[^\S \t]", line):
            hint = " It has a no-break space, or another that is not a plain one."
        elif "Invalid value" in str(error):
            hint = ' Text goes between "quotes", and true and false are in lower case.'
        raise ArgumentError(
            f"{path} is not valid TOML: {error}, in: {line.strip()[:80]}.{hint}"
        ) from None


def _build(document: dict[str, Any], flags: Mapping[str, Any], base: Path, spell: Spell) -> Job:
    if isinstance(document.get("model"), str):
        document["model"] = {"name": document["model"]}
    if isinstance(valid := document.get("valid"), dict):
        for flag, other in (("--valid", "fraction"), ("--valid-fraction", "path")):
            if flag in flags:
                valid.pop(other, None)
    for flag, other in (("--epochs", "steps"), ("--steps", "epochs"), ("--gpu", "workers")):
        if flag in flags:
            document.pop(other, None)
    for flag, value in flags.items():
        section, _, key = FLAGS[flag].rpartition(".")
        table = document.setdefault(section, {}) if section else document
        if isinstance(table, dict):
            table[key] = value
    try:
        job = Job.model_validate(document, context={"base": base})
    except ValidationError as error:
        # A mistyped key also leaves the right one missing, so it is the better thing to report.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        place = [str(part) for part in first["loc"] if not isinstance(part, int)]
        if first["type"] == "extra_forbidden":
            raise ArgumentError(_no_such_key(place)) from None
        raise ArgumentError(f"{spell('.'.join(place))} {complaint(first)}") from None
    check(job, spell)
    return job


def _no_such_key(place: list[str]) -> str:
    *section, key = place
    here = list((SECTIONS[section[0]] if section else Job).model_fields)
    where = f" in [{section[0]}]" if section else ""
    homes = {name: f"{s}.{name}" for s, kind in SECTIONS.items() for name in kind.model_fields}
    homes |= _CAFFE | {name: name for name in Job.model_fields}
    near = key if key in homes else None if closest_key(key, here) else closest_key(key, homes)
    if near:
        table, _, name = homes[near].rpartition(".")
        home = f"in [{table}]" if table else "at the top, before the first [section]"
        return f'there is no key "{key}"{where}. Did you mean "{name}" {home}?'
    return unknown("key", key, here).replace(f'"{key}"', f'"{key}"{where}', 1)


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
    _check_following(job, spell)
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
        if data.user or data.item:
            _check_retrieval(job, spell)
        elif not data.label:
            raise ArgumentError(
                f"{spell('data.label')} is missing. It names the column to predict."
            )
        reason = "does not apply to record files"
        _refuse(data, "data", ("args", "transform", "collate"), reason, spell)
        _refuse(valid, "valid", ("args", "transform", "source"), reason, spell)
    else:
        columns: tuple[str, ...] = (
            "label",
            "categorical",
            "numeric",
            "columns",
            "task",
            "encoding",
        )
        columns += ("dates", "lists", "ignore", "sample_weight", "user", "item")
        _refuse(data, "data", columns, 'is for source = "records" only', spell)
        if valid.source == "records":
            raise ArgumentError('valid.source can be "records" only if data.source is.')


def _check_retrieval(job: Job, spell: Spell) -> None:
    user, item = spell("data.user"), spell("data.item")
    if not (job.data.user and job.data.item):
        raise ArgumentError(
            f"{item if job.data.user else user} is missing. Give {user} and {item}."
        )
    if fold(job.data.user) == fold(job.data.item):
        raise ArgumentError(
            f'{user} and {item} must be two columns, but both are "{job.data.item}".'
        )
    if job.model.dim < 2:
        raise ArgumentError(f"{spell('model.dim')} must be at least 2 with {user} and {item}.")
    columns = "categorical numeric dates lists ignore sample_weight columns encoding"
    reason = f"does not go with {user} and {item}"
    _allow_only(job, "", "out epochs seed model data valid", reason, spell)
    _allow_only(job.model, "model", "dim table_dtype", reason, spell)
    _allow_only(job.data, "data", f"source path user item {columns}", reason, spell)
    _allow_only(job.valid, "valid", "path fraction", reason, spell)


def _check_following(job: Job, spell: Spell) -> None:
    flag = spell("follow")
    if not job.follow:
        if "publish_every" in job.model_fields_set:
            raise ArgumentError(f"{spell('publish_every')} needs {flag}.")
        return
    if not job.model.is_built_in:
        raise ArgumentError(f"{flag} is for the built-in models. See bundles.Publisher for others.")
    if len(job.data.path) != 1 or not job.data.path[0].is_dir():
        raise ArgumentError(
            f"{flag} takes one folder, which must exist, and not {job.data.path[-1]}."
        )
    if job.data.path[0].resolve().is_relative_to(job.out.resolve()):
        raise ArgumentError(f"the folder to follow must not be within {spell('out')}.")
    reason = f"does not go with {flag}"
    _allow_only(job, "", "out steps batch_size seed follow publish_every model data", reason, spell)
    _refuse(job.model, "model", ("strict", "bundle"), reason, spell)
    _refuse(job.data, "data", ("shuffle", "drop_last", "prefetch", "readers"), reason, spell)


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
    _refuse(
        job.model,
        "model",
        ("dim", "table_memory", "min_count", "max_rows", "max_age"),
        reason,
        spell,
    )
    _refuse(job.data, "data", ("sample_weight",), "is for the built-in models", spell)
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


def _allow_only(section: BaseModel, name: str, keys: str, reason: str, spell: Spell) -> None:
    for key in sorted(section.model_fields_set - set(keys.split())):
        inner = getattr(getattr(section, key), "model_fields_set", None)
        place = ".".join(filter(None, (name, key, inner and min(inner))))
        raise ArgumentError(f"{spell(place)} {reason}.")


def _refuse(section: BaseModel, name: str, keys: Iterable[str], reason: str, spell: Spell) -> None:
    for key in keys:
        if key in section.model_fields_set:
            raise ArgumentError(f"{spell(f'{name}.{key}')} {reason}.")
