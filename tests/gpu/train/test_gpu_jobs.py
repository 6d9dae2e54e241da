import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from outsize import bundles
from outsize.devices.choice import runtime
from outsize.errors import ArgumentError
from outsize.tables import EmbeddingBagCollection
from outsize.train.jobs.job_file import job_from_file, job_from_flags
from outsize.train.jobs.running import run_job

CODE = """\
import torch

def make():
    return torch.nn.Linear(4, 1)

def data():
    inputs = torch.arange(40.0).view(-1, 4).sin()
    return torch.utils.data.TensorDataset(inputs, inputs.sum(1))

def forward(model, batch):
    with open("devices", "a") as file:
        print(batch[0].device, file=file)
    return model(batch[0]), batch[1]
"""
JOB = """\
out = "out"
steps = 3
batch_size = 10
loss = "mse"
model = { name = "net.py:make", forward = "net.py:forward" }
data = { source = "net.py:data", readers = 1 }
valid = { fraction = 0.3 }
optimizer = { name = "adam", lr = 0.1 }
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "net.py").write_text(CODE)

    def own(keys="", resume=False, **flags):
        (tmp_path / "job.toml").write_text(f"{keys}\n{JOB}")
        job = job_from_file(tmp_path / "job.toml", {f"--{k}": v for k, v in flags.items()})
        return run_job(job, resume=resume, folder=tmp_path)

    return own


@pytest.fixture
def built_in(tmp_path):
    rows = np.random.default_rng(0).integers(5, size=(96, 3))
    lines = [f"{a},{b},{x},{(a + x) % 2}\n" for a, b, x in rows]
    (file := tmp_path / "rows.csv").write_text("a,b,x,y\n" + "".join(lines))

    def built_in(**flags):
        flags |= {
            "label": "y",
            "numeric": "x",
            "categorical": "a,b",
            "model": "dlrm",
            "out": tmp_path / "out",
            "epochs": 1,
        }
        return run_job(job_from_flags([file], {f"--{k}": v for k, v in flags.items()}))

    return built_in


def test_a_job_goes_on_with_a_gpu_and_its_bundle_runs_without(own, gpu, tmp_path):
    own(steps=2)
    (tmp_path / "devices").unlink()
    resumed = own("gpu = [0]", resume=True)
    assert set((tmp_path / "devices").read_text().split()) == {str(gpu)}
    found, expected = (bundles.load(run.version)(torch.eye(4)) for run in (resumed, own()))
    torch.testing.assert_close(found, expected)


def test_a_built_in_model_on_gpus_is_that_of_the_cpu(built_in, gpu, monkeypatch):
    expected = built_in().report.metrics["log_loss"]
    ids, look_up = set(), EmbeddingBagCollection.forward

    def watched(tables, keys):
        if not torch.compiler.is_exporting():
            ids.update(each.device.type for each in keys.values())
        return look_up(tables, keys)

    monkeypatch.setattr(EmbeddingBagCollection, "forward", watched)
    runtime().synchronize(gpu)  # It has no statistics until it has started.
    runtime().reset_peak_memory_stats(gpu)
    for flags, rel in (({}, 1e-3), ({"precision": "bfloat16"}, 0.05)):
        assert built_in(gpu="0", **flags).report.metrics["log_loss"] == pytest.approx(expected, rel)
    assert runtime().max_memory_allocated(gpu) > runtime().memory_allocated(gpu)
    assert ids == {"cpu"}
    assert built_in(gpu="all").report.metrics["log_loss"] == pytest.approx(expected, 1e-3)


def test_a_built_in_model_trains_on_alike_with_a_gpu(built_in, gpu):
    start = built_in(gpu="0").version
    found, expected = (built_in(weights=start, **flags).report for flags in ({"gpu": "0"}, {}))
    assert found.metrics["log_loss"] == pytest.approx(expected.metrics["log_loss"], 1e-3)


def test_under_torchrun_each_worker_takes_the_gpu_of_its_local_rank(own, gpu, gpu_count, tmp_path):
    expected, count = own().report.metrics, min(gpu_count, 2)
    (tmp_path / "devices").unlink()
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "outsize", "train", tmp_path / "job.toml", "--gpu", "all", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["metrics"] == pytest.approx(expected, 1e-3)
    used = set((tmp_path / "devices").read_text().split())
    assert used == {f"{gpu.type}:{number}" for number in range(count)}


def test_bad_gpus_are_refused_before_anything_is_written(own, gpu_count, tmp_path):
    for keys, message in {
        f"gpu = {gpu_count}": f"GPU {gpu_count} does not exist",
        'gpu = "first"': 'gpu must be "all" or different numbers',
        "gpu = true": 'gpu must be "all" or different numbers',
        "gpu = 0\nworkers = 2": "makes 1, but workers is 2",
        'precision = "half"': "precision .*bfloat16",
    }.items():
        with pytest.raises(ArgumentError, match=message):
            own(keys)
    assert not (tmp_path / "out").exists()
