"""How each local worker ended, and which of several failures the caller is told first."""

import contextlib
import pickle
import signal
import time
import traceback
from collections.abc import Mapping
from typing import NamedTuple

from outsize.errors import ClusterError, OutsizeError


class Failure(NamedTuple):
    when: float  # 0 for a worker that could not report: the others' errors follow from that
    summary: str
    trace: str = ""
    own_error: bytes | None = None  # pickled, if it is an OutsizeError


def raised(rank: int, error: BaseException) -> Failure:
    when, own_error = time.monotonic(), None
    if isinstance(error, OutsizeError):
        with contextlib.suppress(Exception):
            pickle.loads(pickled := pickle.dumps(error))
            own_error = pickled
    summary = f"worker {rank} failed with {type(error).__name__}: {error}".removesuffix(": ")
    return Failure(when, summary, "".join(traceback.format_exception(error)).rstrip(), own_error)


def died(rank: int, pid: int, status: int | None) -> Failure:
    """`status` is negative for a signal, and None if it is not known."""
    how = f"exited with status {status} before its function returned."
    if status is None:
        how = "was lost with the process that started it."
    elif status < 0:
        names = {number.value: number.name for number in signal.Signals}
        how = f"was killed by {names.get(-status, f'signal {-status}')}."
        if -status == signal.SIGKILL:
            how += " If nobody sent that, the machine may have run out of memory."
    return Failure(0, f"worker {rank} (pid {pid}) {how}")


def froze(rank: int, pid: int, timeout: float) -> Failure:
    return Failure(
        0, f"worker {rank} (pid {pid}) was frozen, and did not answer for {timeout:g} s."
    )


def root_cause(failures: Mapping[int, Failure]) -> OutsizeError:
    """The first failure as an error, with the tracebacks of the rest as its notes."""
    (rank, first), *rest = sorted(failures.items(), key=lambda item: item[1].when)
    if first.own_error is None:
        error: OutsizeError = ClusterError(f"{first.summary}\n\n{first.trace}".rstrip())
    else:
        error = pickle.loads(first.own_error)
        error.add_note(f"\nIn worker {rank}:\n{first.trace}")
    for rank, failure in rest:
        error.add_note(f"\nThen, in worker {rank}:\n{failure.trace or failure.summary}")
    return error
