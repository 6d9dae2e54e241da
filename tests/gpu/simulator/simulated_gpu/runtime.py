"""`torch.sim`: the part of `torch.cuda` that Outsize and torch itself call."""

import contextlib
import os
import types

import torch

from simulated_gpu import memory, streams
from simulated_gpu.streams import (  # noqa: F401
    Event,
    Stream,
    current_stream,
    default_stream,
    number_of,
    set_stream,
    stream,
)

generators = [torch.Generator() for _ in range(streams.COUNT)]


def is_available():
    return True


def device_count():
    return streams.COUNT


def is_initialized():
    return memory.started_in == os.getpid()


def _is_in_bad_fork():
    return memory.started_in not in (None, os.getpid())


def current_device():
    memory.start()
    return streams.current.device


def set_device(chosen):
    memory.start()
    streams.current.device = number_of(chosen)


@contextlib.contextmanager
def device(chosen):
    before = current_device()
    try:
        yield set_device(chosen)
    finally:
        set_device(before)


def get_device_name(device=None):
    return "a simulated GPU"


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation=True):
    return True


def manual_seed(seed):
    generators[streams.current.device].manual_seed(seed)


def manual_seed_all(seed):
    for generator in generators:
        generator.manual_seed(seed)


def get_rng_state(device=None):
    memory.start()
    return generators[number_of(device)].get_state()


def set_rng_state(state, device=None):
    generators[number_of(device)].set_state(state)


def mem_get_info(device=None):
    memory.start()
    return memory.TOTAL - memory_allocated(device), memory.TOTAL


def memory_allocated(device=None):
    return memory.allocated[number_of(device)]


def max_memory_allocated(device=None):
    return memory.peak[number_of(device)]


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def reset_peak_memory_stats(device=None):
    memory.peak[number_of(device)] = memory_allocated(device)


def set_per_process_memory_fraction(fraction, device=None):
    memory.start()
    memory.limit[number_of(device)] = int(fraction * memory.TOTAL)


def empty_cache():
    """Nothing is cached."""


def synchronize(device=None):
    memory.start()
    streams.synchronize(device)


def get_device_properties(device=None):
    memory.start()
    return types.SimpleNamespace(
        total_memory=memory.TOTAL, name=get_device_name(), uuid=f"sim-{number_of(device)}"
    )
