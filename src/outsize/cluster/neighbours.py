"""Memory that the workers on one host share, so that what they send need not cross a socket.

Each worker makes an anonymous file, which only processes of its own user can reach, through /proc.
It has no name in any folder, takes memory only where it is written, and goes with its last user.
"""

import contextlib
import mmap
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

SWITCH = "OUTSIZE_SHARED_MEMORY"


class Offer(NamedTuple):
    pid: int = 0
    descriptor: int = 0
    nonce: int = 0


@contextlib.contextmanager
def offered(nbytes: int) -> Iterator[Offer]:
    """New memory that `accept` can map during the block. If there is none to be had, it cannot."""
    offer, nonce = Offer(), secrets.randbits(63)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, AttributeError):
            if os.environ.get(SWITCH) != "0":
                stack.callback(os.close, descriptor := os.memfd_create(f"outsize-{nonce}"))
                os.ftruncate(descriptor, nbytes)
                offer = Offer(os.getpid(), descriptor, nonce)
        yield offer


def accept(offer: Offer, nbytes: int) -> Tensor | None:
    """Its bytes, or None if it is out of reach, as that of another host or container is."""
    path = Path(f"/proc/{offer.pid}/fd/{offer.descriptor}")
    with contextlib.suppress(OSError, ValueError):
        if str(path.readlink()).startswith(f"/memfd:outsize-{offer.nonce} "):
            with path.open("r+b", buffering=0) as file:
                return torch.frombuffer(mmap.mmap(file.fileno(), nbytes), dtype=torch.uint8)
    return None
