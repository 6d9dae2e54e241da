"""A network in each of the other runtimes, at its best settings."""

import copy
import functools
import io
import os
from collections.abc import Callable

import llvmlite.binding as llvm
import torch
from torch import Tensor, nn

from benchmarks.volumes.measuring import fastest, warm_up
from outsize.kernels import launch
from outsize.kernels.catalog import OPERATIONS, Kernel

Runner = Callable[[Tensor], object]
FORMATS = {"channels-last": torch.channels_last_3d, "contiguous": torch.contiguous_format}
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # OpenVINO's oneDNN reads it too.
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def is_restricted() -> bool:
    """To AVX2. Onnxruntime has no such setting, so it is then left out."""
    return AVX2.items() <= os.environ.items()


def restrict_kernels() -> None:
    """Compile ours for a Haswell, here, since a child process would see the real processor."""
    features = llvm.targets.FeatureMap(avx=True, avx2=True, fma=True)
    llvm.get_host_cpu_name, llvm.get_host_cpu_features = lambda: "haswell", lambda: features
    for name in (name for name, operation in OPERATIONS.items() if operation.emitted):
        launch.load(Kernel(name))


def cube(side: int) -> Tensor:
    return torch.randn(1, 1, side, side, side)


def in_format(model: nn.Module, name: str) -> Runner:
    model = copy.deepcopy(model).to(memory_format=FORMATS[name])

    def run(x: Tensor) -> Tensor:
        # With one channel the two formats differ only in their strides, so this copies nothing.
        return model(x.movedim(1, -1).view(*x[:, 0].shape, 1).movedim(-1, 1))

    return run if name == "channels-last" else model


def best_torch(model: nn.Module, use: Callable, small: Tensor) -> tuple[str, Runner]:
    models = {name: in_format(model, name) for name in FORMATS}
    warm_up(functools.partial(use, model, small))
    name = fastest({name: functools.partial(use, one, small) for name, one in models.items()})
    return f"torch {name}", models[name]


def exported(model: nn.Module) -> bytes:
    file, free = io.BytesIO(), {"x": {2: "d", 3: "h", 4: "w"}}
    torch.onnx.export(model, cube(32), file, input_names=["x"], dynamic_axes=free, dynamo=False)
    return file.getvalue()


def in_onnxruntime(onnx: bytes, side: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    for axis in "dhw":
        options.add_free_dimension_override_by_name(axis, side)
    session = onnxruntime.InferenceSession(onnx, options)
    return lambda x: session.run(None, {"x": x.numpy()})[0]


def in_openvino(onnx: bytes, side: int, precision: str = "f32") -> Runner:
    import openvino

    core = openvino.Core()
    model = core.read_model(onnx)
    model.reshape([1, 1, side, side, side])
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda x: request.infer([x.numpy()], share_inputs=True, share_outputs=True)[0]
