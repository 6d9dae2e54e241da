"""What ONNX Runtime and TensorFlow are told of GPUs, and how their faults are read."""

import importlib
import os
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx.parser
import onnxruntime
import pytest

from outsize.errors import DataError
from outsize.serve.codes import ServingError
from outsize.serve.formats import onnx as onnx_format
from outsize.serve.formats.faults import ProcessUnfitError, exhaustion
from outsize.serve.processes import hosting
from outsize.serve.settings import Execution, Gpu, Loading, Settings
from outsize.serve.versions.policy import plan_instances

ON_GPU = Loading(threads=1, gpu=Gpu(1, 1000), gpu_fraction=0.25)
X = {"x": np.ones(1, np.float32)}


def test_each_gpu_gets_every_instance_and_the_cores_are_shared():
    gpus = Gpu(1, 0), Gpu(3, 0)
    plan = plan_instances(Settings((), instances=5), Execution(instances=2), gpus, 9)
    assert [(found.gpu.number, found.threads) for found in plan] == [(1, 2), (3, 2)] * 2
    assert plan_instances(Settings(()), Execution(), (), 0) == [Loading(threads=1)]


def test_words_that_a_client_sent_are_no_lack_of_memory():
    assert exhaustion(DataError('column "price": "out of memory" is not a number.')) is None


def refusal(monkeypatch, servable):
    monkeypatch.setitem(hosting._hosted, 0, (servable, hosting._MappedFiles(Path(os.devnull))))
    with pytest.raises(ServingError) as raised:
        hosting.predict("serving_default", X, ("y",))
    return raised.value.code.name, isinstance(raised.value, ProcessUnfitError)


@pytest.fixture
def onnx_folder(tmp_path):
    graph = '<ir_version: 9, opset_import: ["" : 20]> m (float[N] x) => (float[N] y) {y = Neg(x)}'
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "model.onnx")
    return tmp_path


def test_onnx_is_not_served_if_its_runtime_falls_back_to_the_cpu(onnx_folder, monkeypatch):
    asked, real = [], onnxruntime.InferenceSession

    def session(path, options, providers, **more):
        asked.extend(providers)
        return real(path, options, providers[1:], **more)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    with pytest.raises(ServingError, match="ONNX Runtime cannot start GPU 1"):
        onnx_format.load(onnx_folder, ON_GPU)
    assert asked[0][1].items() >= {"device_id": 1, "gpu_mem_limit": 250, "use_tf32": 0}.items()


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("CUDA failure 2: out of memory ; GPU=0", "RESOURCE_EXHAUSTED"),
        ("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED", "RESOURCE_EXHAUSTED"),
        ("CUDNN error CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "RESOURCE_EXHAUSTED"),
        ("Available memory of 16 is smaller than requested bytes of 32", "RESOURCE_EXHAUSTED"),
        ("CUDA failure 700: an illegal memory access was encountered ; GPU=0", "INTERNAL"),
        ("Got invalid dimensions for input: x", "INVALID_ARGUMENT"),
    ],
)
def test_of_onnx_runtimes_errors_only_a_gpu_fault_ends_the_process(
    onnx_folder, monkeypatch, message, code
):
    session = onnxruntime.InferenceSession(onnx_folder / "model.onnx")
    monkeypatch.setattr(session, "run", Mock(side_effect=RuntimeError(message)))
    servable = onnx_format.OnnxServable(session, on_gpu=True)
    assert refusal(monkeypatch, servable) == (code, code == "INTERNAL")


def test_tensorflow_sees_its_own_gpu_or_none(tmp_path, monkeypatch, tfs):
    tf, saved_model = tfs.tf, importlib.import_module("outsize.serve.formats.saved_model")
    negate = tf.function(lambda x: {"y": -x}, input_signature=[tf.TensorSpec([None], name="x")])
    tf.saved_model.save(tf.Module(), tmp_path, negate)

    def load(loading, found):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, 7")
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: found)
        return saved_model.load(tmp_path, loading)

    load(Loading(threads=1), [])
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    with pytest.raises(ServingError, match=r"cannot use GPU 1\. Install \"tensorflow\[and-cuda"):
        load(ON_GPU, [])
    servable = load(ON_GPU, ["a GPU"])
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "7"
    options = servable._session._config.gpu_options
    assert (options.allow_growth, options.per_process_gpu_memory_fraction) == (True, 0.25)
    assert servable.predict("serving_default", X, ("y",))["y"] == -1

    for kind, message, code in [
        (tf.errors.InternalError, "CUDA_ERROR_ILLEGAL_ADDRESS", "INTERNAL"),
        (tf.errors.InternalError, "Dst tensor is not initialized.", "RESOURCE_EXHAUSTED"),
        (tf.errors.InvalidArgumentError, "Incompatible shapes", "INVALID_ARGUMENT"),
    ]:
        monkeypatch.setattr(servable, "_callable", Mock(side_effect=kind(None, None, message)))
        assert refusal(monkeypatch, servable) == (code, code == "INTERNAL")
