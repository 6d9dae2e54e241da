"""What the loaders that run on torch share: the device, its faults, and tensors as arrays."""

import contextlib
import traceback
from collections.abc import Iterator

import numpy as np
import torch

from outsize.devices import choice, state
from outsize.errors import OutsizeError
from outsize.serve.codes import Code, ServingError, invalid
from outsize.serve.formats.faults import exhaustion, gpu_failure
from outsize.serve.servable import DTYPES, Array
from outsize.serve.settings import Loading
from outsize.storage.checksums import DamagedError


def prepare(loading: Loading) -> torch.device:
    """Give this process its threads and its GPU."""
    torch.set_num_threads(loading.threads)
    device = choice.checked(loading.gpu.number if loading.gpu else None)
    choice.use(device)
    if loading.gpu and loading.gpu_fraction:
        state.limit_memory(device, loading.gpu_fraction)
    return device


def running(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """No work outlasts the block, so a fault is never blamed on the next batch."""
    return _on_gpu(device) if choice.is_gpu(device) else contextlib.nullcontext()


@contextlib.contextmanager
def answering(device: torch.device) -> Iterator[None]:
    """As `running`, for a graph that has loaded: if it fails, it cannot take these inputs."""
    try:
        with running(device):
            yield
    except DamagedError as error:  # Rows of a large table are verified as they are read.
        raise ServingError(Code.DATA_LOSS, str(error)) from None
    except (IndexError, RuntimeError, ValueError) as error:
        preface = "" if isinstance(error, OutsizeError) else "the model refuses these inputs: "
        raise invalid(f"{preface}{error}") from error


@contextlib.contextmanager
def _on_gpu(device: torch.device) -> Iterator[None]:
    try:
        with state.exact_float32():
            yield
        state.synchronize(device)
    except Exception as error:
        try:
            state.synchronize(device)
        except RuntimeError as fault:
            raise gpu_failure(fault) from None
        if exhaustion(error):  # Other models need what it had taken up to then.
            traceback.clear_frames(error.__traceback__)
            state.release(device)
        raise


def to_tensor(array: Array) -> torch.Tensor:
    if not array.flags.writeable:  # A model may write to its arguments.
        array = array.copy()
    if array.dtype == DTYPES["bfloat16"]:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: torch.Tensor | float) -> Array:
    if not isinstance(tensor, torch.Tensor):
        return np.array(tensor)
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy(force=True).view(DTYPES["bfloat16"])
    return tensor.numpy(force=True)
