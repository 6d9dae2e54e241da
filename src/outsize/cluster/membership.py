"""This process's place in the cluster, from joining to leaving."""

import atexit
import contextlib
import math
import os
import socket
import sys
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from numbers import Integral, Real
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.distributed import Store  # type: ignore[attr-defined]

from outsize.cluster import network, rendezvous, trust
from outsize.cluster.wire import Wire
from outsize.devices import choice
from outsize.devices.lists import GpuList
from outsize.errors import ArgumentError
from outsize.torch_private import default_store

_JOINED = "OUTSIZE_JOINED"  # Tells a worker's children that torchrun's variables are not theirs.
_wire: Wire | None = None
_attempt = 0
_device = choice.HOST


def join(timeout: float = 30, *, gpus: GpuList | None = None) -> None:
    """Join the workers that torchrun started, or those of a process group that you made.

    Every worker calls it. Elsewhere, and a second time, it does nothing. A worker that is frozen
    or cut off for `timeout` seconds ends the others' waits with a `ClusterError`.

    With `gpus`, such as "0,1,3" or "all", this host's workers take one each, by `LOCAL_RANK`.
    A process that is alone takes the first. See `device`.
    """
    check_timeout(timeout)
    gpu = None if gpus is None else _local_gpu(gpus)
    if _wire is None:
        _find_workers(timeout)
    if gpu is not None:
        take_gpu(gpu)


def _local_gpu(gpus: GpuList) -> torch.device:
    listed, place = choice.gpus(gpus), int(os.environ.get("LOCAL_RANK", "0"))
    if (local := max(int(os.environ.get("LOCAL_WORLD_SIZE", "1")), place + 1)) > len(listed):
        raise ArgumentError(
            f"this host has {local} workers, but GPUs {gpus!r} are {len(listed)}. "
            "Start one worker for each GPU."
        )
    return listed[place]


def _find_workers(timeout: float) -> None:
    master = os.environ.get("MASTER_ADDR") or socket.gethostname()
    if os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE"):
        master = network.LOOPBACK
    if dist.is_initialized():
        own, count = dist.get_rank(), dist.get_world_size()
        enter(default_store, _key(count), own, count, master, timeout)
    elif _awaited():
        own, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        patience = timedelta(seconds=max(10 * timeout, 60))
        enter(
            lambda: next(dist.rendezvous("env://", timeout=patience))[0],  # type: ignore[attr-defined]
            *(_key(count), own, count, master, timeout),
        )


def _key(workers: int) -> bytes:
    return trust.users_key() if workers > 1 else trust.new_key()


def rank() -> int:
    """This worker's number, from 0. Outside a cluster it is 0."""
    if _wire is not None:
        return _wire.rank
    return dist.get_rank() if _has_group() else 0


def size() -> int:
    """The number of workers. Outside a cluster it is 1."""
    if _wire is not None:
        return _wire.size
    return dist.get_world_size() if _has_group() else 1


def device() -> torch.device:
    """The GPU that `run` or `join` gave this worker, or else the CPU."""
    return _device


def take_gpu(gpu: torch.device) -> None:
    """Every worker calls this."""
    global _device
    _device = gpu
    choice.use(gpu)
    connect_gpus(gpu)


def connect_gpus(gpu: torch.device) -> None:
    """Every worker calls this. If no two name one GPU, their tensors go by NCCL from now on."""
    if size() > 1 and not wire().nccl:
        rendezvous.connect_gpus(wire(), gpu)


def attempt() -> int:
    """How many times the workers have been restarted. It is the same on all of them."""
    return _attempt


def joined() -> bool:
    return _wire is not None


def wire() -> Wire:
    """Call this only where `size()` exceeds 1."""
    if _wire is None:
        join()
    assert _wire is not None
    return _wire


def check_timeout(timeout: float) -> None:
    if not isinstance(timeout, Real) or not 0 < timeout < math.inf:
        raise ArgumentError(f"timeout must be a positive number of seconds, not {timeout!r}.")


def check_worker(worker: int, role: str) -> int:
    if (
        isinstance(worker, bool)
        or not isinstance(worker, int | Integral)
        or not 0 <= worker < size()
    ):
        known = f"the workers are 0 to {size() - 1}."
        if size() == 1:
            known = "there is only worker 0. Use cluster.run, or torchrun and cluster.join()."
        raise ArgumentError(f"{role} is {worker!r}, but {known}")
    return int(worker)


def enter(
    open_store: Callable[[], Store], key: bytes, rank: int, size: int, master: str, timeout: float
) -> None:
    global _wire, _attempt
    _wire, _attempt = rendezvous.connect(open_store, key, rank, size, master, timeout)
    os.environ[_JOINED] = "1"
    atexit.register(_leave, _wire, os.getpid())


def announce(error: BaseException | None) -> None:
    """End the waits for this worker now, since its exit may take long."""
    if _wire is not None:
        failure = f"worker {_wire.rank} failed with {type(error).__name__}: {error}"
        _wire.watch.say_farewell(None if error is None else failure.removesuffix(": "))


def exit_now(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(status)


def _leave(wire: Wire, pid: int) -> None:
    if os.getpid() != pid:
        return
    announce(getattr(sys, "last_value", None))
    wire.watch.linger()
    closed = not wire.nccl or wire.nccl.close(failed=wire.watch.failure is not None)
    if wire.watch.stuck:
        wire.sever()
        time.sleep(0.05)
    # A thread that came back from Gloo while the interpreter shuts down would abort the process.
    if wire.watch.stuck or not closed:
        exit_now(1 if wire.watch.failure else 0)


def _awaited() -> bool:
    return _JOINED not in os.environ and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def _has_group() -> bool:
    if dist.is_initialized():
        return True
    if "RANK" in os.environ and _awaited() and os.environ["WORLD_SIZE"] != "1":
        warnings.warn(
            "this process was started as one of several workers, but acts alone until it calls "
            "outsize.cluster.join().",
            stacklevel=1,
        )
    return False
