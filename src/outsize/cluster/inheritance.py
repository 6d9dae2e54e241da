"""What a worker would inherit, if the caller had started it just now."""

import contextlib
import importlib
import os
import resource
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from outsize.kernels.threads import usable_cores

_LIMITS = [number for name, number in vars(resource).items() if name.startswith("RLIMIT_")]


class Inheritance(NamedTuple):
    environment: dict[str, str]
    path: list[str]
    argv: list[str]
    folder: Path
    umask: int
    limits: dict[int, tuple[int, int]]
    cores: set[int]
    threads: int


def capture(workers: int) -> Inheritance:
    threads = max(1, min(torch.get_num_threads(), usable_cores()) // workers)
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        threads = max(1, int(chosen))
    os.umask(umask := os.umask(0o077))  # It cannot be read without being set.
    limits = {kind: resource.getrlimit(kind) for kind in _LIMITS}
    cores = os.sched_getaffinity(0)
    return Inheritance(
        dict(os.environ), sys.path, sys.argv, Path.cwd(), umask, limits, cores, threads
    )


def adopt(inherited: Inheritance) -> None:
    os.environ.clear()
    os.environ.update(inherited.environment, OMP_NUM_THREADS=str(inherited.threads))
    sys.path[:], sys.argv[:] = inherited.path, inherited.argv
    os.chdir(inherited.folder)
    os.umask(inherited.umask)
    sys.path_importer_cache.clear()
    importlib.invalidate_caches()
    tempfile.tempdir = None
    for kind, limit in inherited.limits.items():
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(kind, limit)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, inherited.cores)
    torch.set_num_threads(inherited.threads)
    # Or every worker of every run would draw the template's numbers.
    torch.default_generator.seed()
    np.random.seed()
    # The old streams remember what kind of file they had. Whole lines survive a kill.
    for name, number, mode in (("stdin", 0, "r"), ("stdout", 1, "w"), ("stderr", 2, "w")):
        old = getattr(sys, name)
        new = open(number, mode, 1, old.encoding, old.errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, new)
