"""A run's metrics as JSON Lines, and for TensorBoard."""

import json
import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from outsize.errors import UnsupportedError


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
