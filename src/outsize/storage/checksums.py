"""Files and JSON documents that carry checksums."""

import base64
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from outsize.errors import StorageError
from outsize.migration import VERSION, upgraded

# Write a file with its checksums, and tell later whether it is still that file.

_READ_BYTES = 4 << 20
_SAMPLE_PIECES = 16
BLOCK_BYTES = 64 << 10
BLOCK_DIGEST_BYTES = 4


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
    blocks: str = field(default="", compare=False, repr=False)
    """Each `block_digest`, in Base64, so that a part can be checked alone. It may be absent."""


def block_digest(block: bytes | memoryview) -> bytes:
    return xxhash.xxh3_64_digest(block)[:BLOCK_DIGEST_BYTES]


class _Digests:
    """Of a file's bytes, which come in chunks of any size."""

    def __init__(self) -> None:
        self._whole, self._block = xxhash.xxh3_128(), xxhash.xxh3_64()
        self._size, self._blocks = 0, bytearray()

    def add(self, chunk: bytes | memoryview) -> None:
        self._whole.update(chunk)
        rest = memoryview(chunk)
        rest = rest.cast("B") if rest.nbytes else memoryview(b"")
        while part := rest[: BLOCK_BYTES - self._size % BLOCK_BYTES]:
            self._block.update(part)
            self._size, rest = self._size + len(part), rest[len(part) :]
            if not self._size % BLOCK_BYTES:
                self._blocks += self._block.digest()[:BLOCK_DIGEST_BYTES]
                self._block.reset()

    def checksum(self, path: Path) -> Checksum:
        last = self._block.digest()[:BLOCK_DIGEST_BYTES] if self._size % BLOCK_BYTES else b""
        blocks = base64.b64encode(self._blocks + last).decode()
        sample = _sample_digest(path, self._size)
        return Checksum(self._size, self._whole.hexdigest(), sample, blocks)


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> Checksum:
    """Create `path` from `chunks` and sync it. A chunk may be reused once the next is asked for."""
    digests = _Digests()
    try:
        with path.open("xb") as file:
            for chunk in chunks:
                digests.add(chunk)
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        # A failed write or sync does not say which file, and so which disk, it was.
        error.filename = error.filename or str(path)
        raise
    return digests.checksum(path)


def digest_of(chunks: Iterable[bytes | memoryview]) -> str:
    """The `whole` of a file with these bytes."""
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def check_file(path: Path, expected: Checksum, *, whole: bool) -> Checksum:
    """Raise `DamagedError` unless the size and the sample, or with `whole` every byte, match.

    Return the checksum, which with `whole` has its `blocks` even if `expected` lacks them.
    """
    try:
        size = path.stat().st_size
        if size != expected.size:
            raise DamagedError(f"{path} has {size:,} bytes, but {expected.size:,} were saved.")
        if _sample_digest(path, size) != expected.sample:
            raise mismatch(path)
        found = _read_checksum(path) if whole else expected
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing.") from None
    except OSError as error:
        raise DamagedError(f"{path} cannot be read: {error.strerror}.") from error
    if found != expected:
        raise mismatch(path)
    return found


def mismatch(path: Path) -> DamagedError:
    return DamagedError(f"{path} is damaged: its bytes do not match their checksum.")


def _read_checksum(path: Path) -> Checksum:
    digests = _Digests()
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            digests.add(chunk)
    return digests.checksum(path)


def _sample_digest(path: Path, size: int) -> str:
    digest = xxhash.xxh3_128()
    last_start = max(size - BLOCK_BYTES, 0)
    with path.open("rb") as file:
        for piece in range(_SAMPLE_PIECES):
            file.seek(last_start * piece // (_SAMPLE_PIECES - 1))
            digest.update(file.read(BLOCK_BYTES))
    return digest.hexdigest()


# JSON files that state their format and version, and carry their own checksum.

# The checksum is taken over the file's bytes with this in the checksum's own place.
_BLANK = "0" * 32


def write_document(path: Path, kind: str, body: Mapping[str, Any]) -> None:
    header = {"format": kind, "format_version": VERSION, "checksum": _BLANK}
    blank = (json.dumps({**header, **body}, indent=2) + "\n").encode()
    write_file(path, [blank.replace(_BLANK.encode(), xxhash.xxh3_128_hexdigest(blank).encode(), 1)])


def read_document(path: Path, kind: str) -> dict[str, Any]:
    """In today's version. Raise `DamagedError` unless it is whole, of this kind and no newer."""
    try:
        data = path.read_bytes()
        document = json.loads(data)
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing.") from None
    except OSError as error:
        raise DamagedError(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise DamagedError(f"{path} is damaged: it is not JSON ({error}).") from None
    if not isinstance(document, dict) or document.get("format") != kind:
        raise DamagedError(f'{path} is damaged, or is not in the format "{kind}".')
    # Every version has this checksum, so a damaged number is never taken for a later one.
    checksum = str(document.get("checksum")).encode(errors="replace")
    if xxhash.xxh3_128_hexdigest(data.replace(checksum, _BLANK.encode(), 1)).encode() != checksum:
        raise DamagedError(f"{path} is damaged: its bytes do not match their checksum.")
    version = document.get("format_version")
    if isinstance(version, int) and version > VERSION:
        raise TooNewError(
            f'{path} has version {version} of the format "{kind}", but this release reads '
            f"up to version {VERSION}. Upgrade Outsize."
        )
    try:
        return upgraded(document)
    except (LookupError, TypeError, ValueError) as error:
        raise DamagedError(f'{path} does not follow the format "{kind}": {error!r}.') from None
