"""The life of one local worker, from the fork to its exit."""

import atexit
import gc
import mmap
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, NoReturn

import torch
from torch.distributed import FileStore  # type: ignore[attr-defined]

from outsize.cluster import inheritance, membership, network, outcomes, shipping, trust
from outsize.errors import ArgumentError

started = False  # whether this process is a worker of `run`


def assign(
    file: IO[bytes],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    size: int,
    timeout: float,
    gpus: Sequence[torch.device],
    stores: Path,
) -> None:
    """In the caller, write what `work` reads. `stores` is a folder that is the user's alone."""
    pickle.dump((inheritance.capture(size), size, timeout, gpus, stores, trust.new_key()), file)
    try:
        shipping.dump((function, args), file)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise ArgumentError(
            "the function or its arguments cannot be sent to the workers: "
            f"{str(error).removesuffix('.')}. Create such objects inside the function."
        ) from error
    file.flush()


def work(rank: int, attempt: int, assignment_file: int, outcome_file: int) -> NoReturn:
    """The outcome is R and the pickled result, or F and a pickled `Failure`."""
    global started
    started = True
    pid, status = os.getpid(), 0
    with open(outcome_file, "wb") as outcome:
        try:
            result = _call(rank, attempt, assignment_file)
            if os.getpid() != pid:  # The function forked, and its child came back too.
                membership.exit_now(0)
            membership.announce(None)
            _report(outcome, b"R", result)
            del result
        except BaseException as error:
            if os.getpid() != pid:
                membership.exit_now(1)
            failure, status = outcomes.raised(rank, error), 1
            sys.last_value = error  # By this, exit handlers know that the exit is not clean.
            membership.announce(error)
            _report(outcome, b"F", failure)
    # What a normal exit does for the user, without the time it takes to unload torch.
    if not status:
        threading._shutdown()  # type: ignore[attr-defined]
    gc.collect()
    atexit._run_exitfuncs()
    membership.exit_now(status)


def _call(rank: int, attempt: int, assignment_file: int) -> Any:
    # Mapped, since the workers share the file's position.
    with mmap.mmap(assignment_file, 0, access=mmap.ACCESS_READ) as pages:
        os.close(assignment_file)
        inherited, size, timeout, gpus, stores, key = pickle.load(pages)
        inheritance.adopt(inherited)
        os.environ.update(
            dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)),
            TORCHELASTIC_RESTART_COUNT=str(attempt),
            GLOO_SOCKET_IFNAME=network.loopback_interface(),
            OUTSIZE_CLEAN_FORK=str(os.getpid()),  # tells kernels that no OpenMP thread was lost
        )
        # Whoever could write to a store on a port could send the workers to an address of theirs.
        store = FileStore(str(stores / str(attempt)), -1)
        store.set_timeout(timedelta(seconds=max(10 * timeout, 60)))
        membership.enter(lambda: store, key, rank, size, network.LOOPBACK, timeout)
        if gpus:
            membership.take_gpu(gpus[rank])
        function, args = pickle.load(pages)
    return function(*args)


def _report(file: IO[bytes], kind: bytes, value: object) -> None:
    file.seek(0)
    file.truncate()
    file.write(kind)
    shipping.dump(value, file)
    file.flush()
