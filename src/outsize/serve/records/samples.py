"""Sampled requests with their answers, as `logging_config` asks.

Each is a `PredictionLog` in a TFRecord file, whatever its protocol, so a log is a warm-up file too.
"""

import asyncio
import functools
import os
import random
import struct
import time
from collections.abc import Awaitable, Collection
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from outsize.serve.codecs.predict_proto import Answerer, encode_reply
from outsize.serve.codes import quoted
from outsize.serve.records.spool import File, Spool
from outsize.serve.schema import message_class, parse
from outsize.serve.servable import Array, Arrays
from outsize.serve.settings import RequestLog

_FILE_BYTES = 256 << 20
_CELL_BYTES = 64


class Samples:
    def __init__(self) -> None:
        self._spools: dict[Path, Spool] = {}
        self._dropped_before = 0

    @property
    def dropped(self) -> int:
        return self._dropped_before + sum(spool.dropped for spool in self._spools.values())

    def keep(self, prefixes: Collection[Path]) -> None:
        """Have just these open."""
        for prefix in self._spools.keys() - prefixes:
            self._dropped_before += self._spools[prefix].dropped
            self._spools.pop(prefix).close()
        for prefix in prefixes - self._spools.keys():
            file = File(functools.partial(_next_file, prefix), _FILE_BYTES)
            self._spools[prefix] = Spool(file, f"the request log {quoted(prefix, 500)}")

    async def watch(
        self, log: RequestLog, answerer: Answerer, inputs: Arrays, answer: Awaitable[Arrays]
    ) -> Arrays:
        outputs = await answer
        if random.random() < log.rate and (spool := self._spools.get(log.prefix)):
            record = functools.partial(_encode, answerer, log.rate, time.time(), inputs, outputs)
            spool.put(record, sum(map(_size, (*inputs.values(), *outputs.values()))))
        return outputs

    async def close(self) -> None:
        now = time.monotonic()
        for spool in self._spools.values():
            await asyncio.to_thread(spool.join, now)


def _next_file(prefix: Path) -> Path:
    return Path(f"{prefix}-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{os.getpid()}.tfrecord")


def _size(array: Array) -> int:
    """With the batch of which it may be a part, and which it keeps in memory."""
    nbytes: int = getattr(array.base, "nbytes", array.nbytes)
    return nbytes + (sum(map(_cell_size, array.flat)) if array.dtype.hasobject else 0)


def _cell_size(cell: Any) -> int:
    if isinstance(cell, list):
        return sum(map(_cell_size, cell), _CELL_BYTES)
    return _CELL_BYTES + (len(cell) if isinstance(cell, bytes | str) else 0)


def _encode(answerer: Answerer, rate: float, when: float, inputs: Arrays, outputs: Arrays) -> bytes:
    # A reply holds tensors as a request does, under another field's number.
    given = encode_reply({name: _as_tensor(a) for name, a in inputs.items()}, answerer, True)
    asked = parse("tensorflow.serving.PredictResponse", given)
    request = message_class("tensorflow.serving.PredictRequest")(
        model_spec=asked.model_spec, inputs=dict(asked.outputs)
    )
    data = message_class("tensorflow.serving.PredictionLog")(
        log_metadata={
            "model_spec": asked.model_spec,
            "sampling_config": {"sampling_rate": rate},
            "timestamp_secs": int(when),
        },
        predict_log={
            "request": request.SerializeToString(),
            "response": encode_reply(outputs, answerer, False),
        },
    ).SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join([length, _checksum(length), data, _checksum(data)])


def _as_tensor(array: Array) -> Array:
    """Raw values become text, and lists become padded rows, as a gRPC client would send them."""
    if not array.dtype.hasobject:
        return array
    cells, shape = array.ravel().tolist(), array.shape
    if any(isinstance(cell, list) for cell in cells):
        rows = [cell if isinstance(cell, list) else [cell] for cell in cells]
        width = max(1, *map(len, rows))
        cells = [cell for row in rows for cell in (*row, *[None] * (width - len(row)))]
        shape = (*shape, width)
    return np.array(list(map(_as_text, cells)), object).reshape(shape)


def _as_text(cell: object) -> bytes:
    if cell is None or isinstance(cell, bytes):
        return cell or b""
    return (str(cell).lower() if isinstance(cell, bool) else str(cell)).encode(errors="replace")


def _checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc: int = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
