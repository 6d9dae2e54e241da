"""Write a file with its checksums, and tell later whether it is still that file."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import xxhash

from outsize.errors import StorageError

_READ_BYTES = 4 << 20
_SAMPLE_PIECES = 16
_PIECE_BYTES = 64 << 10


class DamagedError(StorageError):
    """A saved file is missing, is not what was written, or has a format that we cannot read."""


class TooNewError(DamagedError):
    """A saved file has a later version of its format than this release knows."""


@dataclass(frozen=True)
class Checksum:
    """XXH3-128 digests in hexadecimal. They catch accidents, not forgery."""

    size: int
    whole: str
    sample: str
    """Covers 1 MiB spread over the file, so that a huge one can be checked in constant time."""


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> Checksum:
    """Create `path` from `chunks` and sync it. A chunk may be reused once the next is asked for."""
    digest = xxhash.xxh3_128()
    try:
        with path.open("xb") as file:
            for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
    except OSError as error:
        # A failed write or sync does not say which file, and so which disk, it was.
        error.filename = error.filename or str(path)
        raise
    return Checksum(size, digest.hexdigest(), _sample_digest(path, size))


def check_file(path: Path, expected: Checksum, *, whole: bool) -> None:
    """Raise `DamagedError` unless the size and the sample, or with `whole` every byte, match."""
    try:
        size = path.stat().st_size
        if size != expected.size:
            raise DamagedError(f"{path} has {size:,} bytes, but {expected.size:,} were saved.")
        if _sample_digest(path, size) != expected.sample or (
            whole and _whole_digest(path) != expected.whole
        ):
            raise DamagedError(f"{path} is damaged: its bytes do not match their checksum.")
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing.") from None
    except OSError as error:
        raise DamagedError(f"{path} cannot be read: {error.strerror}.") from error


def _whole_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def _sample_digest(path: Path, size: int) -> str:
    digest = xxhash.xxh3_128()
    last_start = max(size - _PIECE_BYTES, 0)
    with path.open("rb") as file:
        for piece in range(_SAMPLE_PIECES):
            file.seek(last_start * piece // (_SAMPLE_PIECES - 1))
            digest.update(file.read(_PIECE_BYTES))
    return digest.hexdigest()
