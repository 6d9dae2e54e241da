"""How workers know each other from strangers: a key that they share, and that is never sent.

Anyone may reach a worker's ports, and a pickle is code. So every link is tested when it opens. That
does not stop whoever can come between two workers, so every pickle is signed as well.
"""

import contextlib
import hashlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outsize.errors import ArgumentError, ClusterError

VARIABLE = "OUTSIZE_CLUSTER_KEY"
_SHORTEST = 16
_SIGNATURE_BYTES = hashlib.sha256().digest_size
_TAG = 0x7F000000  # Gloo's, apart from those of the wire and of a user's own calls


def new_key() -> bytes:
    return secrets.token_hex(32).encode()


def users_key() -> bytes:
    """For workers that someone else has started. The file is made when it is first needed."""
    if key := os.fsencode(os.environ.get(VARIABLE, "").strip()):
        return _long_enough(key, VARIABLE)
    if (home := Path(os.path.expanduser("~"))).is_absolute():  # noqa: PTH111
        with contextlib.suppress(OSError):  # A container may have no home to write in.
            return _read_key(home / ".config/outsize/cluster.key")
    try:
        return _read_key(Path(tempfile.gettempdir(), f"outsize-{os.getuid()}.key"))
    except OSError as error:
        raise ClusterError(f"the workers' key cannot be kept: {error}. Set {VARIABLE}.") from None


class Signer:
    """Signs for one attempt of one cluster: `roll` holds a fresh number from every worker."""

    def __init__(self, key: bytes, roll: bytes, rank: int) -> None:
        self._key, self._rank = hmac.digest(key, roll, "sha256"), rank

    def sign(self, data: bytes, purpose: str = "pickle") -> Tensor:
        signed = bytearray(self._signature(self._rank, purpose, data)) + data
        return torch.frombuffer(signed, dtype=torch.uint8)

    def verified(self, signed: Tensor, peer: int, purpose: str = "pickle") -> bytes:
        """The data, if `peer` has signed it."""
        whole = signed.view(-1).view(torch.uint8).numpy().tobytes()
        signature, data = whole[:_SIGNATURE_BYTES], whole[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._signature(peer, purpose, data)):
            raise ClusterError(
                f"worker {self._rank} refuses what came as worker {peer}, which lacks its key. "
                f"On hosts that share no home folder, set {VARIABLE} to the same secret."
            )
        return data

    def test_links(self, group: Any, name: str) -> None:
        """Every worker calls this, before anything else crosses the Gloo `group`."""
        peers = [peer for peer in range(group.size()) if peer != self._rank]
        ours = {peer: self.sign(b"", f"{name} link to {peer}") for peer in peers}
        theirs = {peer: torch.zeros_like(ours[peer]) for peer in peers}
        works = [group.recv([theirs[peer]], peer, _TAG) for peer in peers]
        works += [group.send([ours[peer]], peer, _TAG) for peer in peers]
        for work in works:
            work.wait()
        for peer in peers:
            self.verified(theirs[peer], peer, f"{name} link to {self._rank}")

    def _signature(self, sender: int, purpose: str, data: bytes) -> bytes:
        return hmac.digest(self._key, f"{sender} {purpose}\0".encode() + data, "sha256")


def _read_key(path: Path) -> bytes:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
            draft.write(new_key())
            draft.flush()
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):  # Another worker was first.
                os.link(draft.name, path)
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise ClusterError(
                f"{path} must be yours alone, or others could run code in your workers. "
                f"Delete it, or set {VARIABLE}."
            )
        return _long_enough(file.read().strip(), str(path))


def _long_enough(key: bytes, source: str) -> bytes:
    if len(key) < _SHORTEST:
        raise ArgumentError(
            f"{source} must have at least {_SHORTEST} characters, as from `openssl rand -hex 32`."
        )
    return key
