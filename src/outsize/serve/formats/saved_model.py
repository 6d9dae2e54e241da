"""Serve a SavedModel as TensorFlow Serving does: in a session, which runs TF1 and TF2 alike."""

import functools
import importlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.python.framework import op_def_registry
from tensorflow.python.saved_model.loader_impl import SavedModelLoader

from outsize.devices.lists import show_only
from outsize.serve.codes import Code, ServingError
from outsize.serve.formats import find_model
from outsize.serve.formats.faults import exhaustion, gpu_failure
from outsize.serve.servable import DEFAULT_SIGNATURE, DTYPES, Arrays, Interface, Port, Signature
from outsize.serve.settings import Gpu, Loading

_CALLABLES_KEPT = 256
_NOT_DENSE = (
    "is no signature of dense tensors. Export the parts of a sparse or ragged one as tensors of "
    "their own."
)
_GPU_FAULTS = tf.errors.InternalError, tf.errors.UnknownError


def load(folder: Path, loading: Loading) -> "SavedModelServable":
    folder = find_model(folder, loading.contents.file).path.parent
    tf.get_logger().setLevel(logging.ERROR)
    # TensorFlow takes memory on every GPU that it can see.
    show_only(loading.gpu.number if loading.gpu else None)
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=loading.threads,
        inter_op_parallelism_threads=loading.inter_op_threads or loading.threads,
        device_count={"GPU": 1 if loading.gpu else 0},
    )
    if loading.gpu:
        _use_gpu(config, loading.gpu, loading.gpu_fraction)
    session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
    try:
        loader, tags = SavedModelLoader(str(folder)), list(loading.tags)
        _provide_operators(loader.get_meta_graph_def_from_tags(tags).graph_def)
        with session.graph.as_default():
            graph = loader.load(session, tags)
    except (OSError, RuntimeError, ValueError, tf.errors.OpError) as error:
        cause = getattr(error, "message", error)
        raise ServingError(Code.DATA_LOSS, f"TensorFlow cannot load {folder}: {cause}") from error
    return SavedModelServable(session, graph.signature_def, on_gpu=bool(loading.gpu))


def _provide_operators(graph: Any) -> None:
    """Import TensorFlow Text for a model that needs it. TensorFlow Serving has it built in."""
    functions = graph.library.function
    used = {node.op for nodes in (graph.node, *(f.node_def for f in functions)) for node in nodes}
    used -= {function.signature.name for function in functions}

    def missing() -> list[str]:
        return sorted(name for name in used if op_def_registry.get(name) is None)

    cause = "Of other libraries, only TensorFlow Text is imported. Use a handler.py for the rest."
    try:
        if missing():
            importlib.import_module("tensorflow_text")
    except (ImportError, tf.errors.OpError) as error:
        cause = (
            f"If they are TensorFlow Text's, install the tensorflow-text that suits TensorFlow "
            f"{tf.__version__}: {error}"
        )
    if names := missing():
        message = f"the model uses operators that TensorFlow lacks: {', '.join(names[:8])}. {cause}"
        raise ServingError(Code.FAILED_PRECONDITION, message)


def _use_gpu(config: Any, gpu: Gpu, fraction: float) -> None:
    if not tf.config.list_physical_devices("GPU"):
        why = "lacks a CUDA library" if tf.test.is_built_with_cuda() else "was built without CUDA"
        raise ServingError(
            Code.FAILED_PRECONDITION,
            f"this TensorFlow {why}, so it cannot use GPU {gpu.number}. Install "
            '"tensorflow[and-cuda]" in its place, or give the model gpu: "none" in a config file.',
        )
    tf.config.experimental.enable_tensor_float_32_execution(False)
    config.gpu_options.allow_growth = True  # Or the first model would take all of the memory.
    config.gpu_options.per_process_gpu_memory_fraction = fraction
    config.allow_soft_placement = True  # Operators on strings, for example, have no GPU kernel.


class SavedModelServable:
    def __init__(self, session: Any, definitions: Mapping[str, Any], *, on_gpu: bool) -> None:
        self._session = session
        self._on_gpu = on_gpu
        self._definitions = definitions
        self._callable = functools.lru_cache(_CALLABLES_KEPT)(self._make_callable)
        faults = {name: fault for name in sorted(definitions) if (fault := self._find_fault(name))}
        faults.pop("__saved_model_init_op", None)
        signatures = {
            name: Signature(
                _ports(found.inputs, found.defaults),
                _ports(found.outputs, {}),
                found.method_name,
                strict_shapes=False,
            )
            for name, found in sorted(definitions.items())
            if _is_of_dense(found) and name not in faults
        }
        if faults.get(DEFAULT_SIGNATURE, _NOT_DENSE) != _NOT_DENSE:
            message = f'signature "{DEFAULT_SIGNATURE}" {faults[DEFAULT_SIGNATURE]}'
            raise ServingError(Code.FAILED_PRECONDITION, message)
        if not signatures:
            causes = [f'Signature "{name}" {fault}' for name, fault in faults.items()]
            message = " ".join(["the model has no signature that can be served.", *causes[:1]])
            raise ServingError(Code.UNIMPLEMENTED, message)
        self.interface = Interface(
            "tensorflow_savedmodel", signatures, is_proven=False, unservable=faults
        )

    def warm(self) -> None:
        """Optimise each signature's graph, which is most of what a first request waits for."""
        for name, signature in self.interface.signatures.items():
            try:
                self._callable(name, signature.output_names)
            except tf.errors.OpError:
                continue  # The other signatures may be the ones in use.

    def predict(self, signature: str, inputs: Arrays, outputs: tuple[str, ...]) -> Arrays:
        ports = self.interface.signatures[signature].inputs
        defaults = self._definitions[signature].defaults
        feeds = [
            inputs[p.name] if p.name in inputs else tf.make_ndarray(defaults[p.name]) for p in ports
        ]
        try:
            results = self._callable(signature, outputs)(*feeds)
        except tf.errors.OpError as error:
            if self._on_gpu and isinstance(error, _GPU_FAULTS) and not exhaustion(error):
                raise gpu_failure(error.message) from None
            raise ServingError(Code(error.error_code), error.message) from error
        return {
            name: np.asarray(result, object if isinstance(result, bytes) else None)
            for name, result in zip(outputs, results, strict=True)
        }

    def _find_fault(self, name: str) -> str:
        """Why no request to a signature could succeed, as far as its graph shows."""
        if not _is_of_dense(definition := self._definitions[name]):
            return _NOT_DENSE
        graph = self._session.graph
        fed = {info.name for info in definition.inputs.values()}
        try:
            pending = [graph.get_tensor_by_name(info.name) for info in definition.outputs.values()]
        except (KeyError, ValueError) as error:
            return f"names an output that the graph lacks: {error}"
        reached, variables = set(), []
        while pending:
            if (tensor := pending.pop()).name not in fed and tensor.op not in reached:
                reached.add(tensor.op)
                pending += tensor.op.inputs
                variables += [tensor] * (tensor.op.type == "VarHandleOp")
        with graph.as_default():
            asked = [tf.raw_ops.VarIsInitializedOp(resource=handle) for handle in variables]
        for handle, has_value in zip(variables, self._session.run(asked), strict=True):
            if not has_value:
                return (
                    f'uses variable "{handle.op.name}", for which the model holds no value. Write '
                    "a Keras 3 model with model.export(), not tf.saved_model.save()."
                )
        return ""

    def _make_callable(self, signature: str, outputs: tuple[str, ...]) -> Any:
        # `Session.run` would enforce declared shapes, which TensorFlow Serving does not.
        return self._session._make_callable_from_options(
            CallableOptions(
                feed=[port.node for port in self.interface.signatures[signature].inputs],
                fetch=[self._definitions[signature].outputs[name].name for name in outputs],
            )
        )


def _is_of_dense(definition: Any) -> bool:
    return all(
        info.name and info.dtype and tf.as_dtype(info.dtype).base_dtype.name in DTYPES
        for info in (*definition.inputs.values(), *definition.outputs.values())
    )


def _ports(infos: Mapping[str, Any], defaults: Mapping[str, Any]) -> tuple[Port, ...]:
    return tuple(
        Port(
            name,
            tf.as_dtype(info.dtype).base_dtype.name,
            _shape(info.tensor_shape),
            node=info.name,
            default=defaults[name].SerializeToString() if name in defaults else b"",
        )
        for name, info in sorted(infos.items())
    )


def _shape(shape: Any) -> tuple[int | None, ...] | None:
    return None if shape.unknown_rank else tuple(d.size if d.size >= 0 else None for d in shape.dim)
