"""JSON files that state their format and version, and carry their own checksum."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from outsize.storage.checksums import DamagedError, TooNewError, write_file

# The checksum is taken over the file's bytes with this in the checksum's own place.
_BLANK = "0" * 32


def write_document(path: Path, kind: str, version: int, body: Mapping[str, Any]) -> None:
    header = {"format": kind, "format_version": version, "checksum": _BLANK}
    blank = (json.dumps({**header, **body}, indent=2) + "\n").encode()
    write_file(path, [blank.replace(_BLANK.encode(), xxhash.xxh3_128_hexdigest(blank).encode(), 1)])


def read_document(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """Raise `DamagedError` unless the file is whole, of this kind and no newer than `newest`."""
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
    if isinstance(version, int) and version > newest:
        raise TooNewError(
            f'{path} has version {version} of the format "{kind}", but this release reads '
            f"up to version {newest}. Upgrade Outsize."
        )
    return document
