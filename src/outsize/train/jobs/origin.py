"""The saved model that a job goes on from: find it, fit the job to it, and load all it learnt."""

import json
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch.optim import Optimizer

from outsize import cluster, migration
from outsize.bundles.manifest import GRAPH, Manifest, find_versions, is_bundle, read_manifest
from outsize.errors import ArgumentError, BundleError, StorageError
from outsize.feed.encoding import Encoding
from outsize.feed.names import fold, is_unnamed, listed
from outsize.feed.records.kinds import REST, settings_of
from outsize.storage.commits import numbered_folders
from outsize.train import snapshots
from outsize.train.archive import has_snapshots
from outsize.train.jobs.keys import Job
from outsize.train.jobs.runs import Run, run_to_resume
from outsize.train.jobs.weights import load_weights
from outsize.train.models.cells import tag
from outsize.train.models.interactions import INTERACTIONS
from outsize.train.models.memory import Categories, Memory, RowLayout
from outsize.train.models.record_model import AT_ONCE, RecordModel, TableStorage

_AFRESH = "To train a new model, leave --weights out."


class Learnt(BaseModel, frozen=True):
    """The facts about a built-in model that are not in its tensors."""

    model: str
    dim: int
    bins: int = 0
    """For each number."""
    members: int = 1
    head: dict[str, float]
    rows: int
    """Of all the runs that led to it."""
    prior_epoch: int
    """The epoch whose prior on the factors its first run kept."""
    optimizer: str | None = None
    """As a job named it."""
    row_layout: RowLayout | None = None
    """None if it was saved without a `Memory`."""
    table_steps: int = 0


@dataclass(frozen=True)
class Origin:
    path: Path  # one version, or one snapshot
    encoding: Encoding
    learnt: Learnt | None  # None unless it is a built-in model
    ignored: tuple[str, ...] = ()  # today

    def check_columns(self, today: Encoding) -> None:
        """Without --categorical all columns are inputs, and a saved model cannot gain one."""
        known = {*map(fold, (*self.encoding.columns, *today.inputs, str(today.label)))}
        known |= {*map(fold, (*self.ignored, today.weight or ""))}
        if new := [c for c in today.columns if fold(c) not in known and not is_unnamed(c)]:
            raise ArgumentError(
                f"the model in {self.path} has no column {listed(new)}. To go on without it, "
                f"name it in --ignore. {_AFRESH}"
            )

    def load(self, model: RecordModel, memory: Memory, storage: TableStorage, keeps: bool) -> None:
        """Without `keeps`, `memory` is for another optimizer, and gets only the counts."""
        assert self.learnt
        if (layout := self.learnt.row_layout) is None:
            load_weights(model, self.path, strict=True)
            return
        saved = memory if keeps else Memory(layout, storage, "earlier")
        if is_bundle(self.path):
            for entry in read_manifest(self.path).tensors:
                for name in entry.names:
                    if name.startswith("memory.") and name.count(".") == 1:
                        blank = torch.zeros(entry.shape, dtype=getattr(torch, entry.dtype))
                        saved.register_buffer(name.removeprefix("memory."), blank)
            model.memory = saved
            load_weights(model, self.path, strict=True)
            del model.memory
        else:
            snapshots.load(self.path, random_state=False, model=model, memory=saved)
        if not keeps:
            for keys in _own_pieces(saved.table.keys()):
                memory.count(keys, saved.take(keys)[:, 0])
            saved.table.close()

    def load_optimizers(self, model: RecordModel, optimizers: Sequence[Optimizer]) -> None:
        """From a snapshot. Their settings stay today's, since the rate may be what went wrong."""
        settings = [[dict(group) for group in each.param_groups] for each in optimizers]
        snapshots.load(self.path, random_state=False, model=model, optimizers=list(optimizers))
        for optimizer, groups in zip(optimizers, settings, strict=True):
            optimizer.param_groups = groups

    def estimate_counts(
        self, model: RecordModel, memory: Memory, today: Categories, rows: int
    ) -> None:
        """For a version that has none. What is common among today's `rows` was common before."""
        assert self.learnt
        for column, name in enumerate(model.columns):
            known = model.factors[name].keys()
            for keys in _own_pieces(known):
                # The mean of a Poisson rate, under an exponential prior with the column's mean.
                seen = today.take(tag(keys, column))[:, 0]
                counts = (1 + seen) * self.learnt.rows / (len(known) + rows)
                memory.count(tag(keys, column), counts)


def _own_pieces(keys: torch.Tensor) -> Iterable[torch.Tensor]:
    return (piece[cluster.rank() :: cluster.size()] for piece in keys.split(AT_ONCE))


def find_origin(job: Job, *, resume: bool) -> tuple[Job, Origin | None]:
    """The job with the origin's model and columns in place of its defaults, and the origin.

    There is none if the job's weights are only initial values for a model of another shape.
    """
    path = job.model.weights
    if resume and (run := run_to_resume(job.out)) and has_snapshots(run):
        # By now, the job's `weights` may stand for a newer version.
        path = Run(run).origin()
        if path and not path.exists():
            raise ArgumentError(f"{run} went on from {path}, and cannot be resumed without it.")
        if not path and job.data.source == "records" and _lacks_encoding(run):
            job = job.model_copy(update={"data": job.data.bound(None, is_plain=True)})
    if job.data.source == "images" and job.model.weights and job.model.strict:
        return _with_saved_classes(job, job.model.weights), None
    if path is None or job.data.source != "records":
        return job, None
    origin = _read(path.absolute())
    try:
        if job.model.is_built_in and not (origin and origin.learnt):
            raise ArgumentError(
                f"{path} does not say which columns and labels a built-in model learnt from. Give "
                "--weights a version that outsize train saved; an unfinished run saves one with "
                "--resume. To take its tensors as mere initial values, set model.strict = false."
            )
        return (
            (_fitted(job, origin), replace(origin, ignored=job.data.ignore))
            if origin
            else (job, None)
        )
    except ArgumentError:
        if job.model.strict:
            raise
        return job, None


def _lacks_encoding(run: Path) -> bool:
    """A run whose snapshots do not say how it read its columns took them as they were named."""
    try:
        return "encoding" not in (
            snapshots.load(run / "snapshots", random_state=False) or ["encoding"]
        )
    except StorageError:  # Resuming will say what is wrong.
        return False


def _with_saved_classes(job: Job, path: Path) -> Job:
    """A class that today's folder lacks must not shift the numbers of the others."""
    version = _version(path)
    saved = read_manifest(version).metadata.get("classes") if version else None
    today = {each.name for each in job.data.path[0].glob("[!.]*") if each.is_dir()}
    if not saved or "classes" in job.data.args or not today <= set(saved) or sorted(today) == saved:
        return job
    data = job.data.model_copy(update={"args": job.data.args | {"classes": saved}})
    return job.model_copy(update={"data": data})


def _version(path: Path) -> Path | None:
    """The one that a model's folder, a version's or a finished run's stands for."""
    if path.is_dir() and any(map(is_bundle, [path, *numbered_folders(path).values()])):
        return find_versions(path)[-1]
    return Run(path).version() if path.is_dir() else None


def _read(path: Path) -> Origin | None:
    if version := _version(path):
        manifest = read_manifest(version)
        if manifest.encoding is None:
            return None
        return Origin(version, Encoding.from_json(manifest.encoding), _learnt(version, manifest))
    values = snapshots.load(path, random_state=False) if path.is_dir() else None
    if values is None or "encoding" not in values:
        return None
    learnt = None
    if facts := values.get("learnt"):
        epochs = [record["epoch"] for record in values["standing"]["history"]]
        learnt = Learnt(**facts | {"prior_epoch": facts["prior_epoch"] or max([1, *epochs])})
    return Origin(values.path, Encoding.from_json(values["encoding"]), learnt)


def _learnt(version: Path, manifest: Manifest) -> Learnt | None:
    facts = manifest.metadata
    if "learnt" in facts:
        return Learnt(**facts["learnt"])
    if facts.get("model") not in list(INTERACTIONS) or not facts.keys() >= {"dim", "kept_epoch"}:
        return None
    return Learnt(
        model=facts["model"],
        dim=facts["dim"],
        head=_head_in_graph(version),
        rows=facts["train_rows"] + facts["valid_rows"],
        prior_epoch=facts["kept_epoch"],
    )


def _head_in_graph(version: Path) -> dict[str, float]:
    """No code is run for it."""
    try:
        with zipfile.ZipFile(version / GRAPH) as archive:
            [name] = (each for each in archive.namelist() if each.endswith("models/model.json"))
            return migration.head_of(json.loads(archive.read(name)))
    except (OSError, zipfile.BadZipFile, LookupError, ValueError) as error:
        raise BundleError(f"{version / GRAPH} does not hold the labels' scale: {error}") from None


def _fitted(job: Job, origin: Origin) -> Job:
    old, data, model = origin.encoding, job.data, job.model
    # What the job says, if it says anything, and what the model has.
    named = [name for name in data.categorical or () if name != REST]
    if REST in (data.categorical or ()) or data.ignore:
        named = [*named, *old.categorical]
    pairs: dict[str, tuple[Any, Any]] = {
        "--categorical": (None if data.categorical is None else tuple(named), old.categorical),
        "--numeric": (data.numeric or None, old.numeric),
        "--dates": (tuple(settings_of(data.dates)) or None, old.dates),
        "--lists": (tuple(settings_of(data.lists)) or None, old.lists),
    }
    if used := [name for name in data.ignore if fold(name) in map(fold, old.inputs)]:
        raise ArgumentError(f"the model in {origin.path} needs {listed(used)}. {_AFRESH}")
    columns: dict[str, Any] = {"categorical": old.categorical, "numeric": old.numeric}
    if origin.learnt and model.is_built_in:
        dim = model.dim if "dim" in model.model_fields_set else None
        pairs |= {
            "--label": (data.label, old.label),
            "--task": (data.task, old.task),
            "--model": (model.name, origin.learnt.model),
            "--dim": (dim, origin.learnt.dim),
        }
        columns |= {"label": old.label, "task": old.task}
        columns["sample_weight"] = data.sample_weight or (
            None if _ignores(job, old) else old.weight
        )
        model = model.model_copy(update={"name": origin.learnt.model, "dim": origin.learnt.dim})
    for flag, (given, saved) in pairs.items():
        given, saved = ([str(v) for v in x] if type(x) is tuple else [x] for x in (given, saved))
        if given != [None] and {fold(str(v)) for v in given} != {fold(str(v)) for v in saved}:
            raise ArgumentError(
                f"{flag} is {listed([*map(str, given)])}, but the model in {origin.path} has "
                f"{listed([*map(str, saved)]) or 'none'}. {_AFRESH}"
            )
    model = model.model_copy(update={"weights": origin.path})
    return job.model_copy(update={"model": model, "data": data.bound(old, **columns)})


def _ignores(job: Job, old: Encoding) -> bool:
    return fold(old.weight or "") in map(fold, job.data.ignore)
