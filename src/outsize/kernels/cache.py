"""Object files on disk, keyed on everything that could change them.

The cache only saves time: an entry that is missing or damaged is compiled again, and one that
cannot be written is used from memory.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import tempfile
from pathlib import Path

from outsize.kernels.catalog import Kernel
from outsize.kernels.target import host

_DIGEST_BYTES = 32


def folder() -> Path:
    if named := os.environ.get("OUTSIZE_CACHE"):
        return Path(os.path.expanduser(named))  # noqa: PTH111 - Path's raises without a home
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(base) / "outsize"


@functools.cache
def fingerprint(sources: Path = Path(__file__).parent) -> str:
    """Hash all of this package's sources, since a kernel inlines helpers from several files."""
    versions = [importlib.metadata.version(name) for name in ("numba", "llvmlite")]
    digest = hashlib.sha256(repr((versions, host())).encode())
    for path in sorted(sources.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:24]


def path_of(kernel: Kernel) -> Path:
    return folder() / "kernels" / fingerprint() / f"{kernel.name}.bin"


def read(kernel: Kernel) -> bytes | None:
    try:
        stored = path_of(kernel).read_bytes()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if stored[:_DIGEST_BYTES] == _digest(kernel, code) else None


def write(kernel: Kernel, code: bytes) -> None:
    """Publish by renaming, so that concurrent writers and readers need no lock."""
    path = path_of(kernel)
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, name = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(_digest(kernel, code) + code)
        Path(name).chmod(0o644)  # An image built by one user is often run by another.
        Path(name).replace(path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            Path(name).unlink()


def _digest(kernel: Kernel, code: bytes) -> bytes:
    # The name is covered too: another kernel's code would write outside this one's rows.
    return hashlib.sha256(f"{fingerprint()}/{kernel.name}".encode() + code).digest()
