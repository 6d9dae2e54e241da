"""Make a job from a file, from flags, or from both. A flag wins over the file."""

import io
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from outsize.errors import ArgumentError
from outsize.feed.records.text import codec_of, open_file
from outsize.storage.paths import at_home
from outsize.train.jobs.arguments import complaint
from outsize.train.jobs.keys import SECTIONS, Job
from outsize.train.jobs.rules import Spell, check
from outsize.train.suggestions import closest, unknown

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
    "--weights": "model.weights",
    "--label": "data.label",
    "--categorical": "data.categorical",
    "--numeric": "data.numeric",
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
    near = key if key in homes else None if closest(key, here) else closest(key, homes)
    if near:
        table, _, name = homes[near].rpartition(".")
        home = f"in [{table}]" if table else "at the top, before the first [section]"
        return f'there is no key "{key}"{where}. Did you mean "{name}" {home}?'
    return unknown("key", key, here).replace(f'"{key}"', f'"{key}"{where}', 1)
