"""Device memory: host memory under another name, counted, with a record of who last used it."""

import ctypes
import os
import weakref

import torch

from simulated_gpu import streams

TOTAL = 8 << 30
limit = [TOTAL] * streams.COUNT
allocated = [0] * streams.COUNT
peak = [0] * streams.COUNT
faults = []  # found where nothing can be raised, and raised by the next operator
started_in = None
broken = False

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_CPU, _DLPACK_OTHER = 1, 12


class RaceError(AssertionError):
    """What a real GPU would get right only by luck."""


def start():
    global started_in
    if started_in not in (None, os.getpid()):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    started_in = os.getpid()
    if broken:
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")
    if faults:
        raise RaceError(faults.pop())


def _renamed(tensor, kind, number):
    capsule = torch._C._to_dlpack(tensor)
    device = (ctypes.c_int32 * 2).from_address(_pointer(capsule, b"dltensor") + 8)
    device[:] = kind, number
    return torch._C._from_dlpack(capsule)


def host_view(tensor):
    """The same memory as a CPU tensor, without any check."""
    return _renamed(tensor, _DLPACK_CPU, 0)


def adopt(tensor, number):
    """Turn a new CPU tensor into one on a device."""
    size = -(-tensor.untyped_storage().nbytes() // 512) * 512
    with streams.lock:
        if allocated[number] + size > limit[number]:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        allocated[number] += size
        peak[number] = max(peak[number], allocated[number])
    if number:  # torch starts one backward thread for a device written in Python.
        torch.autograd.set_multithreading_enabled(False)
    result = _renamed(tensor, _DLPACK_OTHER, number)
    block = result.untyped_storage().block = Block(number, size)
    weakref.finalize(result.untyped_storage(), block.free).atexit = False
    return result


def block_of(tensor):
    return getattr(tensor.untyped_storage(), "block", None)


class Block:
    def __init__(self, number, size):
        self.number, self.size = number, size
        self.home = streams.current_stream(number)
        self.recorded = {self.home}
        self.uses = {}  # stream -> {(first byte, end, written): tick}

    def use(self, tensor, stream, written, what):
        reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        first = tensor.data_ptr()
        end = first + (reach + 1) * tensor.element_size()
        for other, uses in self.uses.items():
            for (low, high, wrote), tick in () if other is stream else uses.items():
                clash = low < end and first < high and (wrote or written)
                if clash and tick > stream.clock.get(other, 0):
                    raise RaceError(f"{what} on {stream.name} did not wait for {other.name}")
        self.uses.setdefault(stream, {})[first, end, written] = stream.clock[stream]

    def free(self):
        """torch hands freed memory to the stream that allocated it, without waiting for others."""
        with streams.lock:
            allocated[self.number] -= self.size
            for other in self.uses.keys() - self.recorded:
                seen = max(self.home.clock.get(other, 0), streams.host_clock.get(other, 0))
                if max(self.uses[other].values()) > seen:
                    faults.append(f"memory in use on {other.name} was freed without record_stream")


def use(tensor, stream, written, what):
    if tensor.numel() and (block := block_of(tensor)):
        with streams.lock:
            block.use(tensor, stream, written, what)


def pin(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False)
