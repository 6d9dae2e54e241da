"""A run's folder: its lock, its snapshots, its best weights and its metrics.

snapshots/7/     everything that the next step depends on
best/1200/       the weights of step 1200, while a snapshot may still return to them
metrics.jsonl
"""

import inspect
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from torch.optim import lr_scheduler

from outsize import cluster
from outsize.cluster.shared_folder import on_first, require_visible, together
from outsize.errors import ArgumentError, StorageError, UnsupportedError
from outsize.feed import Feed
from outsize.storage.commits import draft_folder, numbered_folders
from outsize.storage.locks import Lock
from outsize.train import snapshots
from outsize.train.learner import Learner
from outsize.train.snapshots.manifest import checked_path, find_snapshots
from outsize.train.snapshots.writer import save_sharing

LOCK = ".lock"


@dataclass
class Standing:
    """The loop's own state."""

    step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)  # of the validations
    best: int | None = None  # the step whose weights are set aside
    earlier_best: list[int | None] = field(default_factory=list)  # that of each recent snapshot
    journal_bytes: int = 0
    # Sums over the steps that have not been logged yet.
    loss: float = 0.0
    samples: int = 0
    seconds: float = 0.0
    waited: float = 0.0

    def close_interval(self, rate: float) -> dict[str, float]:
        means = {"loss": self.loss / self.samples, "rate": rate, "samples": self.samples}
        times = {"seconds": round(self.seconds, 6), "waited": round(self.waited, 6)}
        self.loss, self.samples, self.seconds, self.waited = 0.0, 0, 0.0, 0.0
        return means | times


class Archive:
    """This one is for a run without a folder, and keeps nothing."""

    def __init__(self) -> None:
        self.standing = Standing()
        self.newest: Path | None = None  # snapshot

    def record(self, record: Mapping[str, Any]) -> None:
        pass

    def is_behind(self) -> bool:
        """Whether a snapshot now would hold anything new."""
        return False

    def snapshot(self) -> None:
        pass

    def keep_as_best(self) -> None:
        pass

    def restore_best(self) -> int:
        """Return the step whose weights the model then has."""
        return self.standing.step


@dataclass(frozen=True, kw_only=True)
class Keeping:
    folder: Path
    resume: bool
    settings: Mapping[str, Any]  # what a resumed run must have in common with its snapshot
    keep: int = 3
    tensorboard: bool = False
    rewinds_optimizers: bool = False  # with the best weights, for a caller that trains on
    beside: Mapping[str, Any] = field(default_factory=dict)  # more parts, saved but not restored
    before_snapshot: Callable[[], None] = lambda: None  # on the first worker


def has_snapshots(folder: Path) -> bool:
    return any(find_snapshots(folder / "snapshots"))


@contextmanager
def open_archive(
    keeping: Keeping, learner: Learner, feed: Feed, note: Callable[[str], None]
) -> Iterator[Archive]:
    """Take the folder for this run alone, and restore the newest snapshot if that is asked for."""
    folder = keeping.folder
    with ExitStack() as stack:
        step = {"subject": str(folder), "what": "opening the run's folder"}

        def take() -> None:
            stack.enter_context(locked(folder))
            with draft_folder(folder):
                pass  # It raises now if the mount could not commit a snapshot.

        on_first(take, **step)
        together(lambda: require_visible(folder / LOCK, folder), **step)
        archive = _FolderArchive(keeping, learner, feed)
        if on_first(lambda: has_snapshots(folder), **step):
            if not keeping.resume:
                raise ArgumentError(
                    f"{folder} holds the snapshots of an earlier run. Pass resume=True to go on "
                    "with it, or name another folder."
                )
            archive.resume()
            note(f"Resuming {folder} after step {archive.standing.step:,}.")
        elif keeping.resume:
            note(f"There is no snapshot in {folder}, so training starts afresh.")
        if cluster.rank() == 0:
            archive.journal = Journal(folder, archive.standing.journal_bytes, keeping.tensorboard)
            stack.callback(archive.journal.close)
        yield archive


class _FolderArchive(Archive):
    def __init__(self, keeping: Keeping, learner: Learner, feed: Feed) -> None:
        super().__init__()
        self.journal: Journal | None = None
        self._keeping, self._snapshots = keeping, keeping.folder / "snapshots"
        self._settings = json.loads(json.dumps(keeping.settings, default=str))
        self._weights: dict[str, Any] = {"model": learner.model}
        optimizers = {"optimizers": list(learner.optimizers)}
        self._parts: dict[str, Any] = {**self._weights, **optimizers, "feed": feed}
        if learner.schedules:
            self._parts["schedules"] = list(learner.schedules)
        if keeping.rewinds_optimizers:
            self._weights |= optimizers
        self._saved = (0, 0)

    def resume(self) -> None:
        values = snapshots.load(self._snapshots, random_state=False)
        if values is None or not values.keys() >= {"settings", "standing"}:
            raise ArgumentError(f"{self._snapshots} was not written by this loop.")
        self._require_same(values["settings"], self._settings)
        now = schedule_settings(self._parts.get("schedules", ()))
        snapshots.load(values.path, random_state=True, **self._parts)
        # Loading has replaced a schedule's arguments with those that it was saved with.
        self._require_same(schedule_settings(self._parts.get("schedules", ())), now)
        self.standing = Standing(**values["standing"])
        self.newest = values.path
        self._saved = self._moment()

    def _require_same(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        if found := "; ".join(differences(then, now)):
            raise ArgumentError(
                f"cannot resume {self._keeping.folder}: {found}. "
                "Resume with the same data and settings, or start a new run."
            )

    def record(self, record: Mapping[str, Any]) -> None:
        if self.journal:
            self.journal.write(record)

    def is_behind(self) -> bool:
        return self._saved != self._moment()

    def snapshot(self) -> None:
        at, keep = self.standing, self._keeping.keep

        def prepare() -> int:
            self._keeping.before_snapshot()
            return self.journal.sync() if self.journal else 0

        at.journal_bytes = on_first(
            prepare,
            subject=str(self._keeping.folder / "metrics.jsonl"),
            what="syncing the metrics",
        )
        at.earlier_best = [*at.earlier_best, at.best][-keep:]
        parts = {"settings": self._settings, "standing": asdict(at), **self._parts}
        twin = checked_path(self._best()) if at.best == at.step else None
        self.newest = save_sharing(
            checked_path(self._snapshots), keep, parts | {**self._keeping.beside}, twin
        )
        self._saved = self._moment()
        self._drop_unneeded_weights()

    def keep_as_best(self) -> None:
        self.standing.best = self.standing.step
        snapshots.save(self._best(), keep=1, **self._weights)
        self._drop_unneeded_weights()

    def restore_best(self) -> int:
        at = self.standing
        if at.best is None or at.best == at.step:
            return at.step
        if snapshots.load(self._best(), random_state=False, **self._weights) is None:
            raise StorageError(f"the best weights, {self._best()}, have been deleted.")
        return at.best

    def _best(self) -> Path:
        return self._keeping.folder / "best" / str(self.standing.best)

    def _moment(self) -> tuple[int, int]:
        return self.standing.step, len(self.standing.history)

    def _drop_unneeded_weights(self) -> None:
        if cluster.rank() == 0 and self.standing.best:
            for step, folder in numbered_folders(self._best().parent).items():
                if step != self.standing.best and step not in self.standing.earlier_best:
                    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock ends with this process. Readers forked from it do not inherit it."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        lock = None
        try:
            stack.callback((lock := Lock(folder / LOCK)).release)
            lock.take_all()
        except BlockingIOError:
            raise StorageError(f"another run is training in {folder}.") from None
        except OSError:
            if lock is None:  # or else the disk has no locks
                raise
        yield


def data_identity(feed: Feed) -> dict[str, Any]:
    return {name: feed.state_dict()[name] for name in ("samples", "fingerprint")}


def schedule_settings(schedules: Iterable[object], prefix: str = "schedule") -> dict[str, Any]:
    """The arguments of torch's own schedules, which keep them under their names and unchanged."""
    found: dict[str, Any] = {}
    for place, schedule in enumerate(schedules):
        if type(schedule).__module__ != lr_scheduler.__name__:
            continue
        for name in inspect.signature(type(schedule)).parameters:
            value = getattr(schedule, name, getattr(schedule, f"_{name}", None))
            if name == "schedulers":
                found |= schedule_settings(value or (), f"{prefix}.{place}")
            elif name == "milestones":
                found[f"{prefix}.{place}.{name}"] = sorted(map(int, value or ()))
            elif name != "last_epoch" and isinstance(value, int | float | str):
                found[f"{prefix}.{place}.{name}"] = value
    return found


def differences(then: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in {**then, **now}:
        old, new = then.get(key), now.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            yield from differences(old, new, f"{prefix}{key}.")
        elif _spelled(old) != _spelled(new) and old != new:
            yield f"{prefix}{key} was {_spelled(old)} and is now {_spelled(new)}"


def _spelled(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False, sort_keys=True)


class Journal:
    """Opening it drops all but the first `keep` bytes: what a resumed run will write again."""

    def __init__(self, folder: Path, keep: int, tensorboard: bool) -> None:
        self._file = (folder / "metrics.jsonl").open("a+b")
        self._file.seek(0)
        kept = self._file.read(keep)
        kept = kept[: kept.rfind(b"\n") + 1]  # whole lines, even if someone has edited the file
        self._file.truncate(len(kept))
        self._board = _Board(folder / "tensorboard") if tensorboard else None
        if self._board:
            for line in kept.splitlines():
                with suppress(ValueError, LookupError, TypeError):  # a line that is not ours
                    self._board.write(json.loads(line))

    def write(self, record: Mapping[str, Any]) -> None:
        record = _finite({**record, "time": round(time.time(), 3)})
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()
        if self._board:
            self._board.write(record)

    def sync(self) -> int:
        """Make what is written survive a power cut, and return its length."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
        if self._board:
            self._board.file.close()


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, Mapping):
        return {name: _finite(part) for name, part in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def require_tensorboard() -> None:
    try:
        import tensorboard  # noqa: F401
    except ImportError:
        raise UnsupportedError(
            "writing for TensorBoard needs tensorboard. Run pip install tensorboard, or install "
            'Outsize with its "tensorboard" extra.'
        ) from None


class _Board:
    """A new event file in place of the earlier ones. Torch's writer would import TensorFlow."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        for earlier in folder.glob("events.out.tfevents.*.outsize"):
            earlier.unlink()
        self.file: BinaryIO = (folder / f"events.out.tfevents.{time.time_ns()}.outsize").open("wb")
        self._event, self._records = Event, RecordWriter(self.file)
        self._add(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def write(self, record: Mapping[str, Any]) -> None:
        event = self._event(wall_time=record["time"], step=record["step"])
        for kind in ("train", "valid"):
            for name, value in record.get(kind, {}).items():
                number = math.nan if value is None else value
                event.summary.value.add(tag=f"{kind}/{name}", simple_value=number)
        self._add(event)

    def _add(self, event: Any) -> None:
        self._records.write(event.SerializeToString())
        self.file.flush()
