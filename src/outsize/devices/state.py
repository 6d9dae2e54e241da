"""What a GPU keeps between calls: memory, queued work, its generator and its precision."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from outsize.devices.choice import is_gpu, on, runtime
from outsize.torch_private import after_scale_is_sent


def free_bytes(device: torch.device) -> int:
    """What this process can still allocate on a GPU, torch's cache of freed blocks included."""
    free, _ = runtime().mem_get_info(device)
    return int(free + runtime().memory_reserved(device) - runtime().memory_allocated(device))


def total_bytes(device: torch.device) -> int:
    """It starts CUDA, but unlike `free_bytes` takes no memory on that GPU."""
    return int(runtime().get_device_properties(device).total_memory)


def limit_memory(device: torch.device, fraction: float) -> None:
    """Past this share of a GPU's memory, torch raises `OutOfMemoryError` in this process."""
    runtime().set_per_process_memory_fraction(float(fraction), device)


def release(device: torch.device) -> None:
    """Give torch's cache of freed blocks back, so that other processes can use it."""
    if is_gpu(device):
        with on(device):
            runtime().empty_cache()


def synchronize(device: torch.device) -> None:
    if is_gpu(device):
        runtime().synchronize(device)


def make_scalers_wait() -> None:
    """`GradScaler` would unscale a gradient on the host before its GPU's scale has arrived."""

    def wait(source: torch.device, target: torch.device) -> None:
        if target.type == "cpu":
            synchronize(source)

    after_scale_is_sent(wait)


def generator_state(device: torch.device) -> Tensor | None:
    return runtime().get_rng_state(device) if is_gpu(device) else None


def set_generator_state(device: torch.device, state: Tensor | None) -> None:
    if is_gpu(device) and state is not None:
        runtime().set_rng_state(state, device)


@contextlib.contextmanager
def untuned_cudnn() -> Iterator[None]:
    """Use cuDNN, but not its trials of every algorithm on each new shape, in all free memory."""
    cudnn = torch.backends.cudnn
    before = cudnn.enabled, cudnn.benchmark
    try:
        cudnn.enabled, cudnn.benchmark = True, False
        yield
    finally:
        cudnn.enabled, cudnn.benchmark = before


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    """Turn TF32 off, which keeps 10 bits of each factor and is cuDNN's default."""
    cudnn: Any = torch.backends.cudnn
    settings = (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul)
    before = [setting.fp32_precision for setting in settings]
    try:
        cudnn.allow_tf32 = False  # torch.export reads this, which raises if the others disagree.
        for setting in settings:
            setting.fp32_precision = "ieee"
        yield
    finally:
        cudnn.allow_tf32 = before[0] == "tf32"
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision
