"""Triton's config.pbtxt: each field is honoured, harmless to ignore, or refused by name."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from outsize.serve.codes import Code, ServingError, invalid, quoted
from outsize.serve.config import parsing, to_policy
from outsize.serve.schema import POOL
from outsize.serve.settings import (
    MAX_INSTANCES,
    NO_GPU,
    Batching,
    Contents,
    Declared,
    Execution,
    ModelSettings,
    Policy,
    Reshape,
)

CONFIG_FILE = "config.pbtxt"
MAX_CONFIG_BYTES = 1 << 20

DTYPES = {
    name: name.removeprefix("TYPE_").lower().replace("bf", "bfp").replace("fp", "float")
    for name in POOL.FindEnumTypeByName("inference.DataType").values_by_name
    if name != "TYPE_INVALID"
}

# By platform or backend, the file that Triton opens.
_FILES = {
    **dict.fromkeys(("onnxruntime", "onnxruntime_onnx"), "model.onnx"),
    **dict.fromkeys(("pytorch", "pytorch_libtorch"), "model.pt"),
    **dict.fromkeys(("tensorflow", "tensorflow_savedmodel"), "model.savedmodel"),
    **dict.fromkeys(("armnn_tflite", "tflite"), "model.tflite"),
    "torch_aoti": "model.pt2",
}
_HANDLER = "Write it as a handler.py, and remove this field and any platform or backend"
# With the remedy.
_REFUSED = {
    "sequence_batching": "The server keeps no state between requests",
    "ensemble_scheduling": _HANDLER,
    "batch_input": _HANDLER,
    "batch_output": _HANDLER,
    "cc_model_filenames": "Name one file in default_model_filename",
    "model_operations.op_library_filename": "Load the library in a handler.py",
    "model_transaction_policy.decoupled": "Each request gets one reply",
    "model_repository_agents.agents": "Check or decrypt the files before they are served",
    "input.allow_ragged_batch": _HANDLER,
    **dict.fromkeys(
        (
            *("input.is_shape_tensor", "input.is_non_linear_format_io"),
            *("output.is_shape_tensor", "output.is_non_linear_format_io"),
        ),
        "It is TensorRT's. Serve the ONNX file",
    ),
}
# These change speed, order or monitoring, and no answer. The log names them.
_IGNORED = (
    *("optimization", "model_warmup", "response_cache", "metric_tags", "model_metrics"),
    *("output.label_filename", "instance_group.rate_limiter", "instance_group.profile"),
    *("instance_group.host_policy", "instance_group.secondary_devices"),
    *("dynamic_batching.preferred_batch_size", "dynamic_batching.preserve_ordering"),
    *("dynamic_batching.priority_levels", "dynamic_batching.default_priority_level"),
    "dynamic_batching.priority_queue_policy",
    "dynamic_batching.default_queue_policy.default_timeout_microseconds",
    "dynamic_batching.default_queue_policy.allow_timeout_override",
)
_THREADS = ("intra_op_thread_count", "INTRA_OP_THREAD_COUNT", "TF_NUM_INTRA_THREADS")
_ONLY = {"TF_SIGNATURE_DEF": "serving_default", "TF_GRAPH_TAG": "serve"}
_TUNING = re.compile(
    r"inter_op_thread_count|execution_mode|enable_mem_(arena|pattern)|memory\..*|session\..*"
    r"|cudnn_conv_.*|gpu_mem_limit|arena_extend_strategy|do_copy_in_default_stream"
    r"|INTER_OP_THREAD_COUNT|INFERENCE_MODE|DISABLE_(OPTIMIZED_EXECUTION|CUDNN)"
    r"|ENABLE_(WEIGHT_SHARING|CACHE_CLEANING|NVFUSER|JIT_EXECUTOR|JIT_PROFILING|TENSOR_FUSER)"
    r"|TF_NUM_INTER_THREADS|TF_USE_PER_SESSION_THREADS|MAX_SESSION_SHARE_COUNT"
)


@dataclass(frozen=True)
class TritonConfig:
    message: Any
    """The whole file, as an `inference.ModelConfig`."""
    policy: Policy
    execution: Execution
    ignored: tuple[str, ...]

    def beneath(self, settings: ModelSettings) -> ModelSettings:
        """What the list of models says of this one wins."""
        own = {key: value for key, value in vars(settings.execution).items() if value}
        own["contents"] = self.execution.contents
        policy = settings.policy if settings.policy.is_given else self.policy
        return replace(settings, policy=policy, execution=replace(self.execution, **own))


def to_triton_config(data: bytes, path: str) -> TritonConfig:
    """`path` is for the messages."""
    if len(data) > MAX_CONFIG_BYTES:
        raise invalid(f"{path} is over {MAX_CONFIG_BYTES:,} bytes.")
    with parsing(data, path, "inference.ModelConfig") as config:
        for name, remedy in _REFUSED.items():
            if _is_set(config, name):
                raise _refusal(name, remedy)
        if config.max_batch_size < 0:
            raise invalid("max_batch_size cannot be negative.")
        ignored = [name for name in _IGNORED if _is_set(config, name)]
        ignored += [f"parameter {k}" for k in sorted(config.parameters) if _TUNING.fullmatch(k)]
        instances, gpus, is_even = _to_instances(config.instance_group)
        ignored += [] if is_even else ["the differences between the instance groups"]
        inputs, outputs = (tuple(_to_declared(config, role)) for role in ("input", "output"))
        execution = Execution(
            _to_batching(config),
            instances,
            _to_threads(config.parameters),
            gpus,
            contents=Contents(_to_file(config), inputs, outputs),
            max_rows=config.max_batch_size,
            input_reshapes=tuple(_to_reshapes(config, "input")),
            output_reshapes=tuple(_to_reshapes(config, "output")),
        )
        return TritonConfig(config, to_policy(config.version_policy), execution, tuple(ignored))


def _refusal(what: str, remedy: str) -> ServingError:
    return ServingError(Code.UNIMPLEMENTED, f"{what} is not supported. {remedy}.")


def _is_set(message: Any, path: str) -> bool:
    name, _, rest = path.partition(".")
    for field, value in message.ListFields():
        if field.name == name:
            parts = value if field.is_repeated else [value]
            return not rest or any(_is_set(part, rest) for part in parts)
    return False


def _to_file(config: Any) -> str:
    for field in ("backend", "platform"):
        if (name := getattr(config, field)) and name not in _FILES:
            remedy = _HANDLER if name == "python" else "Export it as ONNX, PyTorch or a SavedModel"
            raise _refusal(f"{field} {quoted(name)}", remedy)
    if config.runtime and not re.fullmatch(r"libtriton_\w+\.so", config.runtime):
        raise _refusal(f"runtime {quoted(config.runtime)}", _HANDLER)
    file: str = config.default_model_filename or _FILES.get(config.platform or config.backend, "")
    if file.startswith("/") or ".." in PurePosixPath(file).parts or "\0" in file:
        raise invalid(f"default_model_filename {quoted(file)} is not inside the version's folder.")
    return file


def _to_declared(config: Any, role: str) -> Iterator[Declared]:
    """As the model sees them."""
    types = POOL.FindEnumTypeByName("inference.DataType").values_by_number
    for port in getattr(config, role):
        if not port.name:
            raise invalid(f"an {role} has no name.")
        dtype = DTYPES.get(types[port.data_type].name, "") if port.data_type in types else ""
        shape = _to_shape(config, port, port.dims) if port.dims else None
        if port.HasField("reshape"):
            shape = _to_shape(config, port, port.reshape.shape)
        yield Declared(port.name, dtype, shape)


def _to_reshapes(config: Any, role: str) -> Iterator[Reshape]:
    for port in getattr(config, role):
        if port.HasField("reshape"):
            outer, inner = (_to_shape(config, port, s) for s in (port.dims, port.reshape.shape))
            if _blocks(outer) != _blocks(inner):
                raise invalid(f"the reshape of {role} {quoted(port.name)} differs in size.")
            yield Reshape(port.name, outer, inner)


def _blocks(shape: tuple[int | None, ...]) -> list[int]:
    """The number of values between one axis of any size and the next."""
    blocks = [1]
    for size in shape:
        blocks[-1:] = [blocks[-1], 1] if size is None else [blocks[-1] * size]
    return blocks


def _to_shape(config: Any, port: Any, dims: Any) -> tuple[int | None, ...]:
    if any(size < 1 and size != -1 for size in dims):
        raise invalid(f"each size of {quoted(port.name)} must be positive, or -1 for any.")
    return (None,) * bool(config.max_batch_size) + tuple(n if n > 0 else None for n in dims)


def _to_batching(config: Any) -> Batching | None:
    if not (config.HasField("dynamic_batching") and (rows := config.max_batch_size)):
        return None
    dynamic = config.dynamic_batching
    queue_rows = rows * dynamic.default_queue_policy.max_queue_size or None
    return Batching(rows, rows, queue_rows, dynamic.max_queue_delay_microseconds / 1e6)


def _to_instances(groups: Any) -> tuple[int, str, bool]:
    """How many run in each place, the places, and whether that is just what the groups say."""
    counts: Counter[int | str] = Counter()
    for group in groups:
        if not group.passive:
            if min([group.count, *group.gpus]) < 0:
                raise invalid("an instance_group's count and gpus cannot be negative.")
            places = {group.KIND_CPU: [NO_GPU], group.KIND_GPU: group.gpus or ["all"]}
            counts.update(dict.fromkeys(places.get(group.kind, [""]), group.count or 1))
    if (most := max(counts.values(), default=0)) > MAX_INSTANCES:
        raise invalid(f"an instance_group's count can be at most {MAX_INSTANCES}.")
    numbers = ",".join(map(str, sorted(place for place in counts if isinstance(place, int))))
    gpus = "all" if "all" in counts else numbers or (NO_GPU if NO_GPU in counts else "")
    kinds = {place if isinstance(place, str) else 0 for place in counts}
    return most, gpus, len(kinds) < 2 and len(set(counts.values())) < 2


def _to_threads(parameters: Any) -> int:
    """Any other parameter must be known to be harmless."""
    threads = 0
    for key in sorted(parameters):
        value = parameters[key].string_value.strip()
        if key in _THREADS:
            if not re.fullmatch("[0-9]{1,3}", value) or int(value) > MAX_INSTANCES:
                raise invalid(f"parameter {key} must be a number up to {MAX_INSTANCES}.")
            threads = int(value)
        elif key in _ONLY and value != _ONLY[key]:
            raise _refusal(f"parameter {key} {quoted(value)}", f'Only "{_ONLY[key]}" is')
        elif not (key in _ONLY or _TUNING.fullmatch(key)):
            raise _refusal(f"parameter {quoted(key)}", "Remove it if the answers do not need it")
    return threads
