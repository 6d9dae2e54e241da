"""Models on GPUs, each in a real process, against the same models on the host."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from outsize import bundles
from outsize.devices.choice import runtime
from outsize.devices.state import total_bytes
from outsize.feed.encoding import Encoding
from outsize.serve.codes import ServingError
from outsize.serve.servable import ModelSpec
from outsize.serve.settings import Batching, Execution, Loading, ModelSettings
from outsize.tables import EmbeddingBag

WAIT = 120
MIB = 1 << 20


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.top = EmbeddingBag(None, 8, mode="sum"), nn.Linear(9, 1)

    def forward(self, categorical, numeric):
        return self.top(torch.cat([self.bag(categorical), numeric], 1))[:, 0]


class Wide(nn.Module):
    """Each row of a batch takes as much memory as the weights. It gives back its input."""

    def __init__(self, nbytes=MIB):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(nbytes // 4))

    def forward(self, x):
        return (x[:, None] * self.weight).amax(1)


class Picker(nn.Module):
    def __init__(self):
        super().__init__()
        self.values = nn.Parameter(torch.arange(4.0) * 10)

    def forward(self, at):
        return self.values.gather(0, at)


def ask_processes(server, name, function, *args):
    """What `function` returns in each process of an idle model."""
    children = list(server.service.find(ModelSpec(name))._children)
    return [server.begin(child.call(WAIT, function, *args)).result(WAIT) for child in children]


def save_pt2(model, example, version):
    version.mkdir(parents=True)
    exported = torch.export.export(model, (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    torch.export.save(exported, version / "model.pt2")


def test_each_model_runs_where_the_flag_or_its_own_setting_says(tmp_path, start_server, gpu_count):
    torch.manual_seed(0)
    encoding, columns = Encoding(("user",), ("price",)), {"user": ["a", "b"], "price": [1, 2.5]}
    model, encoded = Ranker(), encoding.encode(columns)
    expected = model(**encoded).detach()
    bundles.save(model, tuple(encoded.values()), tmp_path, encoding=encoding)
    last = gpu_count - 1
    own = {"all": Execution(), "last": Execution(None, 2, gpus=str(last))}
    own["host"] = Execution(gpus="none")
    models = [ModelSettings(name, tmp_path, execution=own[name]) for name in own]
    server = start_server(models, gpus="all")
    for name in own:
        status, reply = server.json(f"{name}:predict", {"inputs": columns})
        assert status == 200, reply
        assert_close(torch.tensor(reply["outputs"]), expected)

    def holders(name):
        """How many of its processes have memory on each GPU."""
        held = (
            ask_processes(server, name, runtime().memory_allocated, n) for n in range(gpu_count)
        )
        return [sum(map(bool, sizes)) for sizes in held]

    assert holders("all") == [1] * gpu_count
    assert holders("last") == [0] * last + [2]
    assert ask_processes(server, "host", runtime().is_initialized) == [False]


def test_a_gpu_that_does_not_exist_stops_the_start_but_not_a_running_server(
    tmp_path, start_server, gpu_count
):
    save_pt2(Picker(), torch.tensor([0, 1]), tmp_path / "1")
    absent = [ModelSettings("m", tmp_path, execution=Execution(gpus=f"0,{gpu_count}"))]
    message = f"GPU {gpu_count} does not exist: torch finds "
    with pytest.raises(ServingError, match=f"^{message}"):
        start_server({"m": tmp_path}, gpus=str(gpu_count))
    with pytest.raises(ServingError, match=f'^model "m": {message}'):
        start_server(absent)
    server = start_server({"m": tmp_path}, gpus="0")
    [failure] = server.begin(server.service.reload(absent)).result(WAIT)
    assert (failure.code.name, message in failure.message) == ("FAILED_PRECONDITION", True)
    assert server.json("m:predict", {"instances": [2]}) == (200, {"predictions": [20]})


def test_a_lack_of_memory_fails_only_that_load_or_that_request(tmp_path, start_server, stage, gpu):
    save_pt2(Wide(), torch.ones(2), tmp_path / "1")
    save_pt2(Wide(40 * MIB), torch.ones(2), tmp_path / "2")
    bundles.save(Wide(20 * MIB), (torch.ones(2),), tmp_path)  # It fits, but its example does not.
    server = start_server(
        {"m": tmp_path},
        gpus="0",
        loading=Loading(gpu_fraction=32 * MIB / total_bytes(gpu)),
        batching=Batching(48, wait_seconds=3600),
    )
    for version in (2, 3):
        code, message = server.failure("m", version)
        assert (code, "out of memory" in message) == ("RESOURCE_EXHAUSTED", True), message
    [process], [before] = (
        ask_processes(server, "m", function) for function in (os.getpid, runtime().memory_allocated)
    )

    status, reply = server.json("m:predict", {"instances": [1] * 48})
    assert (status, "out of memory" in reply["error"]) == (429, True)
    assert ask_processes(server, "m", runtime().memory_allocated) == [before]
    assert ask_processes(server, "m", runtime().memory_reserved)[0] <= 4 * MIB
    # These wait for each other, and together they are as large.
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda x: server.json("m:predict", {"instances": [x] * 6}), range(8))
        assert list(replies) == [(200, {"predictions": [x] * 6}) for x in range(8)]
    assert ask_processes(server, "m", os.getpid) == [process]

    # The driver frees all that a process holds when it ends.
    server.begin(server.service.reload([])).result(WAIT)
    stage.until(lambda: not Path(f"/proc/{process}").exists())


def test_a_fault_on_the_gpu_restarts_that_model_and_fails_one_request(tmp_path, start_server):
    save_pt2(Picker(), torch.tensor([0, 1]), tmp_path / "1")
    joined = Execution(Batching(2, wait_seconds=3600))
    models = [ModelSettings("m", tmp_path, execution=joined), ModelSettings("other", tmp_path)]
    server = start_server(models, gpus="0")
    before = {name: ask_processes(server, name, os.getpid) for name in ("m", "other")}
    with ThreadPoolExecutor(2) as pool:
        good, bad = pool.map(lambda at: server.json("m:predict", {"instances": [at]}), (3, 99))
    assert good == (200, {"predictions": [30]})
    assert bad[0] == 500
    # With real CUDA, torch may abort before we can tell, as it frees a tensor.
    assert re.search("its GPU failed: CUDA error|killed by SIGABRT", bad[1]["error"])
    for name in before:
        reply = server.json(f"{name}:predict", {"instances": [1, 2]})
        assert reply == (200, {"predictions": [10, 20]})
    assert ask_processes(server, "m", os.getpid) != before["m"]
    assert ask_processes(server, "other", os.getpid) == before["other"]


@pytest.mark.first
def test_onnx_uses_its_gpu_or_says_why_not(tmp_path, start_server):
    onnxruntime, parser = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx.parser")
    graph = '<ir_version: 9, opset_import: ["" : 20]> m (float[N] x) => (float[N] y) {y = Neg(x)}'
    (tmp_path / "1").mkdir()
    (tmp_path / "1/model.onnx").write_bytes(parser.parse_model(graph).SerializeToString())
    server = start_server({"m": tmp_path}, gpus="0")
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        assert server.json("m:predict", {"instances": [2]}) == (200, {"predictions": [-2]})
    else:
        code, message = server.failure("m")
        assert (code, "Install onnxruntime-gpu" in message) == ("FAILED_PRECONDITION", True)


HANDLER = """
import torch


class Handler:
    inputs = {"x": ("float32", [None])}
    outputs = {"y": ("float32", [None]), "kind": ("string", [None])}

    def __init__(self, folder, device):
        self.gain = torch.full((1,), 3.0, device=device)

    def predict(self, inputs):
        y = torch.tensor(inputs["x"]).to(self.gain.device) * self.gain
        return {"y": y, "kind": [y.device.type] * len(y)}
"""


@pytest.mark.first
def test_handlers_and_torchscript_run_on_a_gpu(tmp_path, start_server, gpu):
    for name in ("handler", "scripted", "traced"):
        (tmp_path / name / "1").mkdir(parents=True)
    (tmp_path / "handler/1/handler.py").write_text(HANDLER)
    torch.jit.save(torch.jit.script(Picker()), tmp_path / "scripted/1/model.pt")
    torch.jit.save(torch.jit.trace(Picker(), torch.tensor([0, 1])), tmp_path / "traced/1/model.pt")
    server = start_server({path.name: path for path in tmp_path.iterdir()}, gpus="0")
    reply = server.json("handler:predict", {"instances": [2]})
    assert reply == (200, {"predictions": [{"y": 6, "kind": gpu.type}]})
    for name in ("scripted", "traced"):
        assert server.json(f"{name}:predict", {"instances": [2]}) == (200, {"predictions": [20]})
        assert ask_processes(server, name, runtime().memory_allocated)[0] > 0


def test_tflite_refuses_a_gpu(tmp_path, start_server):
    pytest.importorskip("ai_edge_litert")
    (tmp_path / "1").mkdir()
    (tmp_path / "1/model.tflite").write_bytes(b"\0\0\0\0TFL3")
    code, message = start_server({"m": tmp_path}, gpus="0").failure("m")
    assert (code, "runs only on the CPU" in message) == ("FAILED_PRECONDITION", True)


@pytest.mark.skipif(not shutil.which("g++"), reason="AOTInductor needs a C++ compiler")
@pytest.mark.parametrize(
    "is_for_gpu",
    [pytest.param(False, marks=pytest.mark.big), pytest.param(True, marks=pytest.mark.gpu)],
)
def test_a_compiled_package_runs_only_where_it_was_compiled_for(
    tmp_path, start_server, gpu, is_for_gpu
):
    device = gpu if is_for_gpu else "cpu"
    exported = torch.export.export(Wide(64).to(device), (torch.ones(2, device=device),))
    (tmp_path / "1").mkdir()
    torch._inductor.aoti_compile_and_package(exported, package_path=str(tmp_path / "1/model.pt2"))
    server = start_server({"m": tmp_path}, gpus="0")
    if is_for_gpu:
        assert server.json("m:predict", {"instances": [2, 3]}) == (200, {"predictions": [2, 3]})
    else:
        code, message = server.failure("m")
        assert (code, "was compiled for cpu" in message) == ("FAILED_PRECONDITION", True)


@pytest.mark.gpu
def test_an_onnx_network_on_a_gpu_gives_float32_answers(tmp_path, start_server):
    onnxruntime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 64))
    x, version = torch.randn(16, 32, 8, 8), tmp_path / "1"
    version.mkdir()
    free = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    torch.onnx.export(model.eval(), (x,), version / "model.onnx", dynamo=False, **free)
    server = start_server({"m": tmp_path}, gpus="0")
    status, reply = server.json("m:predict", {"instances": x.tolist()})
    assert status == 200, reply
    # TF32 would be wrong by about 3e-4.
    expected = model.double()(x.double()).float()
    assert_close(torch.tensor(reply["predictions"]), expected, atol=1e-5, rtol=0)


@pytest.mark.long
@pytest.mark.first
def test_two_models_on_one_gpu_never_give_each_others_answers():
    example = Path(__file__).parents[3] / "examples" / "concurrent_models.py"
    requests, swaps = (10_000, 4) if torch.cuda.is_available() else (500, 2)
    command = [sys.executable, example, "--gpu", f"--requests={requests}", f"--swaps={swaps}"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.search(rf"through {swaps} swaps in \d+ s: 0 wrong, 0 failed", run.stdout)
    assert run.stderr.count("is available on GPU 0") == swaps + 3
