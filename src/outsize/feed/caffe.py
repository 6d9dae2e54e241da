"""Caffe's LMDB databases of `Datum` records."""

import functools
import io
import math
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from torch.utils.data import Dataset

from outsize.errors import DataError, UnsupportedError
from outsize.feed.images import decode, pixels
from outsize.storage.paths import at_home


class CaffeLMDB(Dataset[tuple[Any, int]]):
    """A sample is a float32 tensor C, H, W and a label, in the order of the keys.

    Values are as Caffe's data layer gives them: bytes from 0 to 255, and colours in the order
    blue, green, red. The database is opened read-only and without a lock, so nothing may write to
    it meanwhile.
    """

    def __init__(
        self, path: str | os.PathLike[str], transform: Callable[[torch.Tensor], Any] | None = None
    ) -> None:
        self.path = at_home(path).absolute()
        self.transform = transform
        self._database: _Database | None = None
        # LMDB finds a record by key alone. Keys go end to end, so that readers share their pages.
        keys, ends = bytearray(), [0]
        for key in self._open().walk():
            keys += key
            ends.append(len(keys))
        self._keys, self._ends = bytes(keys), np.array(ends)
        self.fingerprint = xxhash.xxh3_64_hexdigest(self._keys)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_database": None}

    def __getitem__(self, index: int) -> tuple[Any, int]:
        index = range(len(self))[index]
        key = self._keys[self._ends[index] : self._ends[index + 1]]
        name = f'{self.path}, key "{key.decode(errors="backslashreplace")}"'
        image, label = read_datum(self._open().get(key), name)
        return self.transform(image) if self.transform else image, label

    def _open(self) -> "_Database":
        if self._database is None:
            self._database = _Database.at(self.path)
        return self._database


# The library refuses to open one file twice in a process.
_OPEN: "weakref.WeakValueDictionary[object, _Database]" = weakref.WeakValueDictionary()


class _Database:
    @classmethod
    def at(cls, path: Path) -> "_Database":
        file = path / "data.mdb" if path.is_dir() else path
        if not file.is_file():
            leveldb = " This is a LevelDB: convert it to LMDB." * (path / "CURRENT").exists()
            raise DataError(f"{file} does not exist.{leveldb}")
        identity = file.stat().st_dev, file.stat().st_ino
        return _OPEN.get(identity) or _OPEN.setdefault(identity, cls(file))

    def __init__(self, file: Path) -> None:
        try:
            import lmdb
        except ImportError:
            raise UnsupportedError(
                "reading LMDB needs lmdb. Run pip install lmdb, or install Outsize with its "
                '"lmdb" extra.'
            ) from None
        self._file, self._error = file, lmdb.Error
        try:
            self._environment = lmdb.open(
                str(file), subdir=False, readonly=True, lock=False, readahead=False
            )
        except lmdb.Error as error:
            raise self._damaged(error) from None
        pages = self._environment.info()["last_pgno"] + 1
        if pages * self._environment.stat()["psize"] > file.stat().st_size:  # reading would SIGBUS
            raise self._damaged("it is cut short")

    def walk(self) -> Iterator[bytes]:
        try:
            with self._environment.begin() as transaction:
                yield from transaction.cursor().iternext(values=False)
        except self._error as error:
            raise self._damaged(error) from None

    def get(self, key: bytes) -> bytes:
        try:
            with self._environment.begin() as transaction:
                value: bytes | None = transaction.get(key)
        except self._error as error:
            raise self._damaged(error) from None
        if value is None:
            raise self._damaged("it has changed since it was opened")
        return value

    def _damaged(self, cause: object) -> DataError:
        return DataError(f"{self._file} cannot be read as LMDB: {cause}.")


def read_datum(record: bytes, name: str) -> tuple[torch.Tensor, int]:
    try:
        datum = _datum_class().FromString(record)
    except DecodeError:
        raise DataError(f"{name} is not a Caffe Datum.") from None
    if datum.encoded:
        return pixels(decode(io.BytesIO(datum.data), name, None)).flip(0).float(), datum.label
    shape = (datum.channels, datum.height, datum.width)
    data = datum.data
    values = np.array(np.frombuffer(data, np.uint8) if data else datum.float_data, np.float32)
    if min(shape) < 1 or len(values) != math.prod(shape):
        raise DataError(
            f"{name} is not a whole Caffe Datum: it has {len(values)} values for the shape {shape}."
        )
    return torch.from_numpy(values).view(shape), datum.label


@functools.cache
def _datum_class() -> Any:
    """In a pool of its own, so that it cannot clash with Caffe's."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="datum.proto")
    message = file.message_type.add(name="Datum")
    kinds = {
        "channels": field.TYPE_INT32,
        "height": field.TYPE_INT32,
        "width": field.TYPE_INT32,
        "data": field.TYPE_BYTES,
        "label": field.TYPE_INT32,
        "float_data": field.TYPE_FLOAT,
        "encoded": field.TYPE_BOOL,
    }
    for number, (name, kind) in enumerate(kinds.items(), 1):
        label = field.LABEL_REPEATED if name == "float_data" else field.LABEL_OPTIONAL
        message.field.add(name=name, number=number, type=kind, label=label)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Datum"))
