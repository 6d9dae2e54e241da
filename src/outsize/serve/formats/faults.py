"""Tell the faults of a model's process from those of its inputs, whatever the framework."""

import re

from outsize.errors import OutsizeError
from outsize.serve.codes import Code, ServingError

# No framework has one class of error for it: the words come from allocators and libraries below.
_NO_MEMORY = re.compile(
    "(can't|cannot|failed to) allocate memory|out.of.memory|OOM when allocating"
    "|_ALLOC(ATION)?_FAILED|is smaller than requested bytes|Dst tensor is not initialized",
    re.IGNORECASE,
)


class ProcessUnfitError(ServingError):
    """The process that raises it can run nothing more, so the server replaces it."""


def gpu_failure(cause: object) -> ProcessUnfitError:
    """After most faults in a kernel, CUDA fails every later call of that process."""
    first_line = str(cause).strip().partition("\n")[0]
    return ProcessUnfitError(Code.INTERNAL, f"its GPU failed: {first_line}")


def exhaustion(error: BaseException | None) -> ServingError | None:
    """What to answer if `error` arose, however indirectly, from a lack of host or GPU memory."""
    while error is not None and not isinstance(error, ProcessUnfitError):
        # Our own messages may quote a path, or a client.
        is_said = not isinstance(error, OutsizeError) and _NO_MEMORY.search(str(error))
        if is_said or isinstance(error, MemoryError):
            return ServingError(Code.RESOURCE_EXHAUSTED, str(error) or "out of memory.")
        error = error.__cause__ or error.__context__
    return None
