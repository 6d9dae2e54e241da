"""Compile kernels ahead of their first use, and measure what each costs."""

import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from outsize.errors import OutsizeError
from outsize.kernels.catalog import Kernel

_TIME_LIMIT = 300  # seconds


class Cost(NamedTuple):
    name: str
    seconds: float  # to import the compiler, compile and store
    peak_bytes: int  # the resident size of a whole process that does only that


def compile_ahead(kernel: Kernel) -> Cost:
    """Compile into the cache, even if it is there, in a process that returns its memory after."""
    command = [sys.executable, "-m", __name__, json.dumps(kernel)]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=_TIME_LIMIT)
    except subprocess.TimeoutExpired:
        raise OutsizeError(f"{kernel.name} did not compile within {_TIME_LIMIT} s.") from None
    if child.returncode:
        cause = child.stderr.strip() or f"its process ended with status {child.returncode}"
        raise OutsizeError(f"{kernel.name} was not compiled: {cause}")
    return Cost(*json.loads(child.stdout.splitlines()[-1]))


def peak_bytes() -> int:
    """This process's peak resident size. `getrusage` would count its parent's too."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _compile_here(kernel: Kernel) -> Cost:
    start = time.perf_counter()
    from outsize.kernels import cache, compiler, target

    code = compiler.compile_object(kernel, target.host())
    try:
        cache.write(kernel, code)
    except OSError as error:
        raise OutsizeError(f"{error}. Set OUTSIZE_CACHE to a writable folder.") from error
    return Cost(kernel.name, round(time.perf_counter() - start, 3), peak_bytes())


if __name__ == "__main__":
    # A third of the time would go on garbage, on tidying up, and on a BLAS that no kernel calls.
    gc.disable()
    sys.modules["scipy"] = None  # type: ignore[assignment]
    try:
        print(json.dumps(_compile_here(Kernel(*json.loads(sys.argv[1])))), flush=True)
    except OutsizeError as error:
        sys.exit(str(error))
    os._exit(0)
