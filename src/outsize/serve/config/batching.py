"""TensorFlow Serving's batching parameters, wherever they are written."""

import functools
import logging
from pathlib import Path
from typing import Any

from outsize.serve.codes import invalid
from outsize.serve.config.text import reading
from outsize.serve.schema import message_class
from outsize.serve.settings import Batching

log = logging.getLogger(__name__)

_VERSION_FILE = "batching_params.pbtxt"


def read_batching(path: Path | None) -> Batching:
    """With no file, the defaults."""
    if path is None:
        return to_batching(message_class("tensorflow.serving.BatchingParameters")())
    with reading(path, "BatchingParameters") as parameters:
        return to_batching(parameters)


def read_version_batching(folder: Path) -> Batching | None:
    return read_batching(folder / _VERSION_FILE) if (folder / _VERSION_FILE).exists() else None


def read_platform_batching(path: Path) -> Batching | None:
    """The one part of a platform config that has a meaning here."""
    adapter = message_class("tensorflow.serving.SavedModelBundleSourceAdapterConfig")()
    with reading(path, "PlatformConfigMap", skip_unknown=True) as platforms:
        platforms.platform_configs["tensorflow"].source_adapter_config.Unpack(adapter)
        if adapter.legacy_config.HasField("batching_parameters"):
            return to_batching(adapter.legacy_config.batching_parameters)
    return None


def to_batching(parameters: Any) -> Batching:
    def number(name: str, default: int, least: int = 1) -> int:
        value: int = getattr(parameters, name).value if parameters.HasField(name) else default
        if value < least:
            raise invalid(f"{name} is {value}, but must be at least {least}.")
        return value

    for name in ("num_batch_threads", "thread_pool_name"):
        if parameters.HasField(name):
            _warn_of_pool(name)
    request_rows = batch_rows = number("max_batch_size", 1000)
    ceiling = "max_batch_size"
    if parameters.enable_large_batch_splitting.value:
        ceiling = "max_execution_batch_size"
        batch_rows = number(ceiling, min(request_rows, 1000))
    sizes = list(parameters.allowed_batch_sizes)
    if sizes and (sizes != sorted(set(sizes)) or sizes[0] < 1 or sizes[-1] != batch_rows):
        raise invalid(f"allowed_batch_sizes must ascend to {ceiling}, which is {batch_rows}.")
    return Batching(
        batch_rows=batch_rows,
        request_rows=request_rows,
        queue_rows=batch_rows * number("max_enqueued_batches", 10),
        wait_seconds=number("batch_timeout_micros", 0, least=0) / 1e6,
        allowed_sizes=tuple(sizes),
        pad=parameters.pad_variable_length_inputs,
    )


@functools.cache
def _warn_of_pool(name: str) -> None:
    log.warning("%s is ignored: models share no pool; `instances` runs batches at once", name)
