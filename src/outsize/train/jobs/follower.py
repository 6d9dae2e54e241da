"""Train on the files of a folder as they arrive, and publish versions as it goes.

One snapshot holds the model, the optimizers and how far each file was used. So whatever a kill
loses is trained again from the same state, and nothing else is.
"""

import itertools
import json
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from outsize import bundles, cluster
from outsize.devices.choice import HOST
from outsize.errors import ArgumentError, DataError
from outsize.feed import Feed, Records
from outsize.feed.encoding import Encoding, list_arguments
from outsize.feed.records.dataset import read_wanted
from outsize.feed.records.inbox import Inbox, stamp_of
from outsize.feed.records.ledger import Ledger, Stamp, prints_of
from outsize.feed.records.survey import mixes_zeros
from outsize.feed.spool import Batch
from outsize.storage.commits import make_folders
from outsize.storage.locks import Lock
from outsize.storage.scratch import scratch_folder
from outsize.tables.interface import key_counts
from outsize.train import snapshots
from outsize.train.jobs.built_in import (
    Scales,
    build_model,
    choose_model,
    count_categories,
    describe,
    measure,
    open_storage,
)
from outsize.train.jobs.keys import Job
from outsize.train.jobs.origin import Learnt, Origin, find_origin
from outsize.train.jobs.sources import blank_example, wanted_of
from outsize.train.models.bins import choose_bins
from outsize.train.models.cells import Cells
from outsize.train.models.memory import Categories, Memory, row_layout
from outsize.train.models.recipe import set_trust
from outsize.train.models.record_model import AT_ONCE, IN_MEMORY, count_outputs
from outsize.train.models.scaling import Moments, RegressionHead
from outsize.train.models.stream import PRIOR_EPOCH, Stream
from outsize.train.progress import Progress
from outsize.train.signals import Stopped, StopRequest

_BATCH_ROWS = 256
_WIDEST = 4  # times the keys in a row that the first file had, for which on-disk tables have room
_LOOK_SECONDS = 0.25
_NO_COLUMN = "there is no column"
# A follower that goes on may differ in these.
_FREE: dict[str, Any] = {
    **dict.fromkeys(("out", "steps", "follow", "publish_every"), True),
    "model": {"weights"},
    "data": {"path", "encoding"},
}


@dataclass(frozen=True)
class Publication:
    version: Path
    rows: int
    """Of all the files so far."""
    metrics: dict[str, float]
    """On the rows since the last version, each from before the model learnt from it."""
    admitted: int
    evicted: int
    table_rows: int


def follow(job: Job, progress: Progress, announce: Callable[[Publication], None]) -> None:
    """Return after `job.steps`. After a signal, publish and raise `Stopped`."""
    cluster.join()
    if cluster.size() > 1:
        raise ArgumentError("--follow trains in one process.")
    with ExitStack() as cleanup:
        make_folders(home := job.out / "follow")
        try:
            cleanup.callback((lock := Lock(home / ".lock")).release)
            lock.take_all()
        except BlockingIOError:
            raise ArgumentError(f"another process is following into {job.out}.") from None
        request = cleanup.enter_context(StopRequest())
        Follower(job, home, progress, announce, cleanup).run(request)


class Follower:
    def __init__(
        self,
        job: Job,
        home: Path,
        progress: Progress,
        announce: Callable[[Publication], None],
        cleanup: ExitStack,
    ) -> None:
        self._home, self._progress = home, progress
        self._announce, self._cleanup = announce, cleanup
        self._settings = job.model_dump(mode="json", exclude=_FREE, exclude_defaults=True)
        self._stream: Stream | None = None
        self._origin: Origin | None = None
        self._causes: dict[str, str] = {}  # of passing files over, which will be tried again
        self._snapshot: Path | None = None
        self._facts: dict[str, Any] = {"steps": 0, "rows": 0, "files": {}, "widths": {}}
        self._loss, self._weight = 0.0, 0.0  # since the last version
        self._is_ahead = self._has_published = False  # of the last version
        if saved := snapshots.load(home, random_state=False):
            self._facts, self._job = json.loads(saved["facts"]), job
            self._resume(saved.path)
        else:
            self._job, self._origin = find_origin(job, resume=False)
        self._ledger = cleanup.enter_context(closing(Ledger(home / "ledger.sqlite")))
        self._inbox = Inbox(job.data.path[0], job.out, self._facts["files"], self._ledger)
        self._due = time.monotonic() + job.publish_every

    def run(self, request: StopRequest) -> None:
        self._progress.note(f"Following {self._inbox.folder}. Stop it with Ctrl-C or SIGTERM.")
        most, work = self._job.steps or math.inf, self._work()
        try:
            while not request.number and self._facts["steps"] < most:
                is_idle = not next(work)
                is_due = time.monotonic() >= self._due or (is_idle and not self._has_published)
                if self._is_ahead and is_due:
                    self._publish()
                elif is_idle:
                    time.sleep(_LOOK_SECONDS)
        finally:
            work.close()
        if self._is_ahead:
            self._publish()
        if request.number:
            raise Stopped(request.number, self._facts["steps"], self._snapshot)

    def _work(self) -> Generator[bool, None, None]:
        """Yields at every point where it may stop: whether it has done anything since the last."""
        for look in itertools.count():
            is_new = self._stream is None
            for name, stamp in (finished := self._inbox.finished()):
                if (records := self._read(name, stamp)) is not None:
                    with records:
                        yield from self._train(name, stamp, records)
                yield True
                if is_new and self._stream:  # A file whose labels are all alike can be used now.
                    self._inbox.reconsider()
                    break
            causes = self._causes.values()
            if not (look or self._stream) and causes and all(_NO_COLUMN in c for c in causes):
                raise DataError(next(iter(causes)))  # The command is at fault, and not the files.
            if not finished:
                yield False

    def _read(self, name: str, stamp: Stamp) -> Records | None:
        """All of the file is checked and copied before any of it is used."""
        job, path, records = self._job, self._inbox.folder / name, None
        wanted = replace(wanted_of(job), is_partial=True)
        if self._stream:
            old = self._stream.model.encoding
            labelling = {"label": old.label, "task": old.task, "weight": old.weight}
            wanted = replace(wanted, settled=old, **labelling)  # type: ignore[arg-type]
        if stamp_of(path) != stamp:
            return None
        try:
            records = read_wanted(
                path,
                wanted,
                valid=None,
                valid_fraction=None,
                seed=job.seed,
                scratch=scratch_folder(job.out),
                progress=self._progress,
            )
        except DataError as error:
            if stamp_of(path) == stamp:
                self._refuse(name, stamp, error)
        if records is not None and stamp_of(path) != stamp:
            records.close()
            return None
        return records

    def _refuse(self, name: str, stamp: Stamp, error: DataError) -> None:
        # The system's reason, such as a lack of permission, may end without a change to the file.
        for_now = isinstance(cause := error.__context__, OSError) and cause.errno is not None
        self._inbox.refuse(name, stamp, for_now=for_now)
        if self._causes.pop(name, None) != str(error):
            until = "can be read" if for_now else "changes"
            self._progress.note(f"Passing over {name} until it {until}: {error}")
        if for_now or not self._stream:
            self._causes[name] = str(error)

    def _train(self, name: str, stamp: Stamp, records: Records) -> Iterator[bool]:
        try:
            scales = measure(records, Progress())
        except DataError as error:
            self._refuse(name, stamp, error)
            return
        self._causes.pop(name, None)
        stream = self._stream or self._begin(records, scales)
        entry, changed = self._inbox.enter(name, stamp, prints_of(Feed(records, AT_ONCE)))
        if changed:
            self._progress.note(
                f"{name} has {changed:,} edited rows among those that were used. They are left "
                "out. To train on them, put them in a file of their own."
            )
        if not entry.todo:
            self._progress.note(f"{name} has no new rows.")
            return
        besides = f", besides {used:,} that were used" if (used := entry.count_used()) else ""
        self._progress.note(f"Training on {entry.rows - used:,} rows of {name}{besides}.")
        self._mind_zeros(name, records)
        stream.model.admit(scales.numbers)
        if isinstance(head := stream.model.head, RegressionHead):
            vars(head).update(RegressionHead(scales.labels, head.constants()).constants())
        size, unused = self._job.batch_size or _BATCH_ROWS, torch.from_numpy(entry.unused())
        with Feed(records, size) as feed:
            for first, batch in zip(itertools.count(0, size), feed):
                if (wanted := unused[first : first + size]).any():
                    self._step(stream, batch if wanted.all() else _some_rows(batch, wanted))
                    self._inbox.entries[name] = entry = entry.after(first + size)
                    yield True

    def _mind_zeros(self, name: str, records: Records) -> None:
        """A file that itself writes one id in two ways has been remarked on when it was read."""
        encoding, seen = records.encoding, self._facts["widths"]
        for column in (*encoding.categorical, *encoding.lists):
            old, own = set(map(tuple, seen.get(column, ()))), records._widths[column]
            seen[column] = sorted(old | own)
            is_known = column in encoding.zeros or mixes_zeros(old) or mixes_zeros(own)
            if mixes_zeros(old | own) and not is_known:
                self._progress.note(
                    f'In "{column}", {name} pads ids with zeros in another way than earlier files. '
                    "The model takes ids such as 007 and 7 for one. If they differ, start anew "
                    "with a first file that has both."
                )

    def _step(self, stream: Stream, batch: Batch) -> None:
        if not math.isfinite(loss := stream.step(batch)):
            raise DataError("the loss is no longer finite. The last version and snapshot stand.")
        rows = len(batch["label"])
        self._loss += loss
        self._weight += (
            float(batch["weight"].sum()) / self._facts["weight"] if "weight" in batch else rows
        )
        self._facts["steps"] += 1
        self._facts["rows"] += rows
        self._is_ahead = True

    def _begin(self, records: Records, scales: Scales) -> Stream:
        """The first file settles what a saved model does not."""
        job, encoding, origin = self._job, records.encoding, self._origin
        learnt = (origin and origin.learnt) or Learnt(
            model=job.model.name or choose_model(encoding, False),
            dim=job.model.dim,
            bins=choose_bins(len(records)),
            head={},
            rows=0,
            prior_epoch=PRIOR_EPOCH,
        )
        self._facts |= {"weight": scales.weight, "widest": scales.widest, "rows": learnt.rows}
        stream = self._open(encoding, learnt, scales)
        model = stream.model
        if origin and origin.learnt:
            self._progress.note(f"Going on from {origin.path}.")
            layout = row_layout(model, stream.trainers)
            keeps = (learnt.optimizer, learnt.row_layout) == (None, layout)
            with ExitStack() as stack:
                storage = open_storage(job, encoding, AT_ONCE, 1, stack, continues=True)
                origin.load(model, memory := Memory(layout, storage), storage, keeps)
                if learnt.row_layout is None:
                    today = Categories(1, storage, "anchors")
                    count_categories(records, [today], Progress())
                    origin.estimate_counts(model, memory, today, len(records))
                stream.inherit(memory, learnt.table_steps if keeps else None)
        elif model.columns:
            counts = Categories(1, IN_MEMORY, "counts")
            with Feed(records, 16 * AT_ONCE) as feed:
                counts.count(Cells.of(sample := next(iter(feed)), encoding).tagged)
                set_trust(model, counts, sample)
        return stream

    def _resume(self, snapshot: Path) -> None:
        if differing := _differences(self._facts["settings"], self._settings):
            raise ArgumentError(
                f"{self._home} was begun with another {differing[0]}. Give the same options, or "
                "another --out with this one as --weights."
            )
        encoding = Encoding.from_json(self._facts["encoding"])
        learnt, width = Learnt(**self._facts["learnt"]), encoding.numeric_width
        labels = Moments(count_outputs(encoding))
        labels.rows = 1
        blank = Scales(Moments(width), torch.zeros(1, width), labels, 1, 1)
        stream = self._open(encoding, learnt, blank)
        snapshots.load(snapshot, random_state=False, **_parts(stream))
        self._snapshot, self._is_ahead = snapshot, True  # A kill may have come before its version.
        self._progress.note(f"Going on after {self._facts['rows']:,} rows, from {snapshot}.")

    def _open(self, encoding: Encoding, learnt: Learnt, scales: Scales) -> Stream:
        job = self._job
        job = job.model_copy(update={"model": job.model.model_copy(update={"dim": learnt.dim})})
        rows, widest = max(job.batch_size or 0, AT_ONCE), self._facts["widest"]
        widest *= _WIDEST if encoding.lists else 1
        storage = open_storage(job, encoding, rows, widest, self._cleanup, continues=False)
        model = build_model(job, encoding, scales, storage, learnt)
        self._stream = Stream(model, storage, learnt.prior_epoch or 1, self._facts["weight"])
        self._learnt = learnt.model_copy(update={"row_layout": None, "optimizer": None})
        self._facts |= {"encoding": encoding.to_json(), "settings": self._settings}
        self._metadata = {"model": learnt.model, "dim": learnt.dim, "seed": job.seed}
        self._publisher = bundles.Publisher(
            model,
            blank_example(encoding, HOST),
            job.out,
            encoding=encoding,
            independent_rows=True,
            metadata=self._metadata,
            table_dtype=job.model.table_dtype,
        )
        self._progress.note(describe(learnt.model, encoding, "rows as they arrive"))
        return self._stream

    def _publish(self) -> None:
        """The snapshot comes first, so that a file may be deleted once a version has its rows."""
        assert self._stream
        model, facts = self._stream.model, self._facts
        now = {"head": model.head.constants(), "rows": facts["rows"]}
        facts["learnt"] = self._metadata["learnt"] = self._learnt.model_dump() | now
        saved = json.dumps(facts | {"files": self._inbox.entries})
        self._ledger.commit()
        self._snapshot = snapshots.save(self._home, keep=2, facts=saved, **_parts(self._stream))
        self._inbox.tidy()
        version = self._publisher.publish()
        metrics = {"log_loss": self._loss / self._weight} if self._weight else {}
        if metrics and isinstance(model.head, RegressionHead):
            metrics = {"rmse": math.sqrt(2 * metrics["log_loss"]) * model.head.deviation}
        tables = [model.factors[name] for name in model.columns]
        held = sum(table.row_count for table in tables)
        evicted = key_counts(model.factors.parameters()).get("evicted", 0)
        self._announce(Publication(version, facts["rows"], metrics, held + evicted, evicted, held))
        self._loss = self._weight = 0.0
        self._is_ahead, self._has_published = False, True
        self._due = time.monotonic() + self._job.publish_every


def _some_rows(batch: Batch, wanted: torch.Tensor) -> Batch:
    lists = {}
    for ids, offsets in map(list_arguments, range(len(batch))):
        if ids in batch:
            lengths = batch[offsets].diff(append=torch.tensor([len(batch[ids])]))
            lists[ids] = batch[ids][wanted.repeat_interleave(lengths)]
            lists[offsets] = lengths[wanted].cumsum(0) - lengths[wanted]
    return {name: lists[name] if name in lists else batch[name][wanted] for name in batch}


def _parts(stream: Stream) -> dict[str, Any]:
    return {"model": stream.model, "counts": stream.counts, "optimizers": stream.optimizers}


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    found = []
    for key in sorted(old | new):
        pair = old.get(key, {}), new.get(key, {})
        if all(isinstance(each, dict) for each in pair):
            found += [f"{key}.{inner}" for inner in _differences(*pair)]
        elif pair[0] != pair[1]:
            found.append(key)
    return found
