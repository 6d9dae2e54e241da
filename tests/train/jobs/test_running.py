"""Job files, run in this process. What takes signals or workers is in tests/cli."""

import gc
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

from outsize import bundles, train
from outsize.errors import ArgumentError
from outsize.storage.commits import numbered_folders
from outsize.train.jobs.job_file import job_from_file
from outsize.train.jobs.running import run_job
from outsize.train.signals import Stopped

PAGE = (Path(__file__).parents[3] / "docs/jobs.md").read_text()
CODE = """\
import signal
from pathlib import Path
import torch
from torch import nn

def make(width=4):
    return nn.Sequential(nn.Linear(width, 5), nn.Tanh(), nn.Linear(5, 1))

def data(count):
    inputs = torch.arange(count * 4.0).view(-1, 4).sin()
    return torch.utils.data.TensorDataset(inputs, inputs.sum(1))

def forward(model, batch):
    if Path("stop").exists():
        Path("stop").unlink()
        signal.raise_signal(signal.SIGTERM)
    return model(batch[0]), batch[1]

class Numbers(nn.Linear):
    def forward(self, numeric):
        return super().forward(numeric)[:, 0]

class OnDisk(nn.Module):
    def __init__(self):
        from outsize.tables import Embedding
        super().__init__()
        self.table, self.layer = Embedding(None, 4, path="table", memory="1MiB"), nn.Linear(4, 1)

    def forward(self, x):
        return self.layer(self.table((x[:, 0] * 9).long()))

def pixels():
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(3072), nn.Linear(3072, 100))
"""
JOB = """\
out = "out"
steps = 4
batch_size = 10
loss = "mse"
model = { name = "my code.py:make", forward = "my code.py:forward", bundle = false }
data = { source = "my code.py:data", args = { count = 10 } }
optimizer = { name = "sgd", lr = 0.1 }
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my code.py").write_text(CODE)

    def run(text, resume=False):
        (tmp_path / "job.toml").write_text(text)
        return run_job(job_from_file(tmp_path / "job.toml", {}), resume=resume, folder=tmp_path)

    return run


def test_the_job_in_the_docs_learns_from_images_and_is_saved_once(run, tmp_path, capsys):
    random = np.random.default_rng(0)
    for part, count in (("train", 40), ("valid", 6)):
        for number in range(count):
            pixels = random.integers(99, size=(9, 7, 3), dtype=np.uint8)
            pixels[..., number % 2] += 150
            folder = tmp_path / "images" / part / ["red", "green"][number % 2]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{number}.png")
    (tmp_path / "net.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    job = re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1]
    job = job.replace('"net.py', f'"{tmp_path}/net.py')

    outcome = run(job)
    assert str(tmp_path) in outcome.report.model
    assert str(tmp_path) not in (outcome.version / "bundle.json").read_text()
    assert outcome.report.metrics["accuracy"] == 1
    green_and_red = torch.eye(3)[[1, 0], :, None, None].expand(2, 3, 32, 32)
    assert bundles.load(outcome.version)(green_and_red).argmax(1).tolist() == [0, 1]
    assert run(job, resume=True) == outcome
    assert "had finished already" in capsys.readouterr().err
    assert list(numbered_folders(outcome.version.parent)) == [1]  # all that a server looks at

    # Without the first class, "red" must not take its number.
    shutil.rmtree(tmp_path / "images/train/green")
    later = job.replace("[model]", '[model]\nweights = "models/colours"').replace("= 12", "= 1")
    again = bundles.load(run(later).version)
    assert again.metadata["classes"] == ["green", "red"]
    assert again(green_and_red)[1].argmax() == 1


def test_groups_l1_decay_a_schedule_and_starting_weights_act_as_in_torchs_loop(run, tmp_path):
    code = {}
    exec(CODE, code)
    model, trained, (inputs, target) = code["make"](), code["make"](), code["data"](10)[:]
    torch.save(model.state_dict(), tmp_path / "start.pt")
    groups = [{"params": [model[0].weight, model[2].weight]}, {"params": model[2].bias, "lr": 0.2}]
    optimizer = torch.optim.NAdam(groups, 0.1, betas=(0.5, 0.9))
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, 4)
    for _ in range(4):
        model.zero_grad()
        nn.HuberLoss(delta=0.1)(model(inputs), target[:, None]).backward()
        (0.03 * (model[0].weight.abs().sum() + model[2].weight.abs().sum())).backward()
        optimizer.step()
        schedule.step()

    (tmp_path / "my code.py").write_text(CODE.replace("sum(1)", "sum(1, keepdim=True)"))
    job = JOB.replace('"mse"', '{ name = "torch.nn:HuberLoss", delta = 0.1 }\nschedule = "poly"')
    job = job.replace("bundle", 'weights = "start.pt", bundle').partition("optimizer")[0]
    job += """[optimizer]
        name = "torch.optim:NAdam"
        lr = 0.1
        betas = [0.5, 0.9]
        l1_decay = 0.03
        groups = [
            { match = "0.bias", frozen = true }, { match = "*.bias", lr = 0.2, l1_decay = 0 }
        ]"""
    train.load(run(job).run / "snapshots", model=trained)
    assert_close(trained.state_dict(), model.state_dict())
    with pytest.raises(ArgumentError, match=r"schedule\.steps was 4 and is now 5"):
        run(job.replace("steps = 4", "steps = 5"), resume=True)


def test_each_start_has_a_folder_of_its_own_and_resume_finds_the_last(run, tmp_path, capsys):
    def stopped():
        (tmp_path / "stop").touch()
        with pytest.raises(Stopped) as stop:
            run(JOB)
        return stop.value.snapshot.relative_to(tmp_path / "out/runs")

    assert run(JOB, resume=True).run.name == "1"
    assert "starts afresh" in capsys.readouterr().err
    assert [str(stopped()), str(stopped())] == ["2/snapshots/1", "3/snapshots/1"]
    assert "runs/2 is unfinished, and stays as it is" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        run(JOB.replace("bundle", "args = { width = 3 }, bundle"))

    other = JOB.replace("0.1", "0.2").replace("count = 10", "count = 11")
    with pytest.raises(ArgumentError, match=r"data.samples was 10 and is now 11; optimizer.lr was"):
        run(other, resume=True)
    assert run(JOB, resume=True).run.name == "3"
    assert "after step 1." in capsys.readouterr().err
    whole, resumed = (tmp_path / f"out/runs/{n}/metrics.jsonl" for n in (1, 3))
    losses = [
        [json.loads(line)["train"]["loss"] for line in file.read_text().splitlines()]
        for file in (whole, resumed)
    ]
    assert losses[0] == losses[1]

    assert (tmp_path / "out/runs/3/result.json").exists()
    (tmp_path / "stop").touch()
    with pytest.raises(Stopped):
        run(JOB.replace("steps = 4", "steps = 9"), resume=True)
    assert not (tmp_path / "out/runs/3/result.json").exists()


def test_a_model_of_ones_own_on_record_files_is_saved_with_their_encoding(run, tmp_path):
    for part in (0, 1):
        rows = [f"{n % 5},{n % 3},{n % 5 - 2 * (n % 3)}\n" for n in range(part, 100, 2)]
        (tmp_path / f"part-{part}.csv").write_text("x1,x2,y\n" + "".join(rows))
    job = """out = "out"
        epochs = 20
        batch_size = 10
        loss = "mse"
        model = { name = "my code.py:Numbers", args = { in_features = 2, out_features = 1 } }
        data = { path = "part-*.csv", label = "y", numeric = ["x1..x2"] }
        valid = { fraction = 0.2, metrics = "rmse", at_start = true }
        optimizer = { name = "SGD", lr = 0.05, momentum = 0.5 }"""
    outcome = run(job)
    assert outcome.report.metrics["rmse"] < 0.01
    assert (outcome.run / "metrics.jsonl").read_text().startswith('{"step": 0, "epoch": 0, "valid"')
    (prediction,) = bundles.load(outcome.version).predict({"x1": ["9"], "x2": [1]}).values()
    assert prediction.item() == pytest.approx(7, abs=0.05)

    (tmp_path / "part-0.csv").write_text((tmp_path / "part-0.csv").read_text().replace("4", "6"))
    with pytest.raises(ArgumentError, match=r"data\.fingerprint was"):
        run(job, resume=True)


def test_a_new_run_does_not_pair_an_old_table_on_disk_with_new_dense_weights(run, tmp_path):
    job = JOB.replace("py:make", "py:OnDisk")
    run(job)
    gc.collect()
    with pytest.raises(ArgumentError, match="was trained with other weights than this model has"):
        run(job)
    gc.collect()
    assert run(job.replace("bundle", 'weights = "out/runs/1", bundle')).report.steps == 4


def test_caffes_lmdb_trains(run, real_data):
    outcome = run(f"""out = "out"
        epochs = 3
        batch_size = 1000
        loss = "cross_entropy"
        model = {{ name = "my code.py:pixels", bundle = false }}
        data = {{ source = "lmdb", path = '{real_data / "caffe-lmdb"}' }}
        valid = {{ fraction = 0.1, metrics = ["accuracy", "top5"] }}
        optimizer = {{ name = "adamw", lr = 1e-4 }}""")
    assert outcome.report.train_rows + outcome.report.valid_rows == 380
    lines = map(json.loads, (outcome.run / "metrics.jsonl").read_text().splitlines())
    first, second, third = (line["train"]["loss"] for line in lines if "train" in line)
    assert first > second > third


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("py:make", "py:mak", 'no name "mak". Did you mean "make"'),
        ("my code.py:make", "nowhere.py:make", "nowhere.py does not exist"),
        ("my code.py:make", "nowhere:make", 'no module "nowhere"'),
        ("my code.py:make", "builtins:dict", "gave a dict, not a torch.nn.Module"),
        ("my code.py:make", "./net:make", 'For a file, write "./net.py"'),
        ("lr = 0.1", "l1_decay = -1", "optimizer.l1_decay must be at least 0"),
        ("count =", "cont =", 'no argument "cont". Did you mean "count"'),
        ("lr = 0.1", 'groups = [{ match = "head.*" }]', r"head\.\* matches none .* 0\.weight"),
    ],
)
def test_what_names_nothing_is_refused_before_anything_is_written(run, tmp_path, old, new, message):
    with pytest.raises(ArgumentError, match=message):
        run(JOB.replace(old, new))
    assert not (tmp_path / "out").exists()
