"""Starts local workers."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from outsize.cluster import shipping
from outsize.errors import ClusterError

T = TypeVar("T")
_WORKER = """
import os, sys, pickle, traceback, datetime
folder, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
sys.path[:] = sys.argv[4:]
import torch.distributed as dist
from outsize import OutsizeError
from outsize.cluster import shipping
dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=90), size, rank)
try:
    function, args = pickle.load(open(f"{folder}/call", "rb"))
    outcome = True, function(*args)
    dist.barrier()
except BaseException as error:
    error.add_note(traceback.format_exc())
    outcome = False, error if isinstance(error, OutsizeError) else traceback.format_exc()
with open(f"{folder}/{rank}", "wb") as file:
    shipping.dump(outcome[1], file)
sys.stdout.flush()
os._exit(0 if outcome[0] else 3)
"""


def run(
    function: Callable[..., T],
    *args: Any,
    workers: int = 2,
    timeout: float = 30,
    max_restarts: int = 0,
) -> list[T]:
    """Call `function(*args)` on each of `workers` new processes, and return their results."""
    for attempt in range(max_restarts):
        try:
            return _attempt(function, args, workers, attempt)
        except ClusterError:
            continue
    return _attempt(function, args, workers, max_restarts)


def _attempt(function: Callable[..., T], args: Any, workers: int, attempt: int) -> list[T]:
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCHELASTIC_RESTART_COUNT": str(attempt),
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(shipping.dumps((function, args)))
        command = [sys.executable, "-c", _WORKER, folder]
        children = [
            subprocess.Popen([*command, str(rank), str(workers), *sys.path], env=env)
            for rank in range(workers)
        ]
        try:
            while any(codes := [child.poll() for child in children]) or None in codes:
                for rank, code in enumerate(codes):
                    if code == 3:
                        error = pickle.loads(Path(folder, str(rank)).read_bytes())
                        raise error if isinstance(error, Exception) else ClusterError(error)
                    if code:
                        raise ClusterError(f"worker {rank} ended with status {code}")
                time.sleep(0.02)
        finally:
            for child in children:
                child.kill()
                child.wait()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(workers)]
