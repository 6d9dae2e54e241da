import copy
import errno
import json
import os
import random
import signal
from itertools import count

import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from outsize import optim, train
from outsize.errors import ArgumentError, OutsizeError, StorageError
from outsize.feed import Feed, ImageFolder
from outsize.tables import Embedding


def samples(count, seed=0):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def records(folder, kind):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[kind]["loss"]) for line in lines if kind in line]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulating_uneven_batches_equals_torchs_loop_on_whole_ones(reduction, tmp_path):
    model, data = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), samples(23)
    twin, loss = copy.deepcopy(model), nn.CrossEntropyLoss(reduction=reduction)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9)
    schedule, expected, limit = StepLR(optimizer, 2, 0.5), [], {"mean": 0.5, "sum": 6}[reduction]
    for inputs, target in [data[:15], data[15:]] * 3:
        optimizer.zero_grad()
        expected.append(functional.cross_entropy(twin(inputs), target).item())
        loss(twin(inputs), target).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), limit)
        optimizer.step()
        schedule.step()

    feed, optimizer = Feed(data, 5), optim.SGD(model.parameters(), 0.1, momentum=0.9)
    next(iter(feed))  # A look at the first batch does not lose it.
    options = {"accumulate": 3, "clip_norm": limit, "schedule": StepLR(optimizer, 2, 0.5)}
    result = train.fit(
        model, feed, loss, optimizer, epochs=3, folder=tmp_path, log_every=1, **options
    )
    assert (result.steps, result.epochs, model.training) == (6, 3, False)
    assert_close(model.state_dict(), twin.state_dict())
    assert [value for _, value in records(tmp_path, "train")] == pytest.approx(expected, rel=1e-5)


def test_metrics_are_those_of_all_validation_samples_at_once(capsys):
    def confidence(output, target):
        return output.softmax(1).amax(1).mean()

    model, valid = nn.Linear(4, 7), samples(23, seed=1)
    result = train.fit(
        *(model, Feed(samples(20), 5), functional.cross_entropy, optim.SGD(model.parameters())),
        steps=7,
        valid=Feed(valid, 10),
        valid_every=3,
        metrics=["accuracy", "top5", confidence],
    )
    inputs, target = valid[:]
    output = model(inputs).detach()
    places = (output > output.gather(1, target[:, None])).sum(1)
    assert result.metrics == pytest.approx(
        {
            "loss": functional.cross_entropy(output, target).item(),
            "accuracy": (places == 0).sum().item() / 23,
            "top5": (places < 5).sum().item() / 23,
            "confidence": confidence(output, target).item(),
        }
    )
    assert [record["step"] for record in result.history] == [3, 6, 7]
    assert "epoch  2  step 7  validation: loss" in capsys.readouterr().err


class Noisy(nn.Module):
    """Draws random numbers in eval mode too, and gains keys as it goes."""

    def __init__(self):
        super().__init__()
        self.table = Embedding(None, 4)
        self.layers = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))

    def forward(self, x):
        return self.layers(x + self.table((x[:, 0] * 9).long()) + torch.rand(()) * random.random())


def noisy_run(folder, interrupt_at=0, number=signal.SIGTERM, data=None, lr=0.3, **options):
    """`interrupt_at` counts the calls of the loss, of which each epoch has 4 and then 3 more."""
    calls = count(1)

    def loss(output, target):
        if next(calls) == interrupt_at:
            signal.raise_signal(number)
            signal.raise_signal(number)  # as when the terminal and a launcher both send it
        return functional.cross_entropy(output, target)

    torch.manual_seed(0)
    random.seed(0)
    model = Noisy()
    optimizer = optim.Adam(model.parameters(), lr)
    options = {"epochs": 30, "patience": 3, "log_every": 3, "keep_snapshots": 1, **options}
    result = train.fit(
        *(model, Feed(data or samples(20), 5, shuffle=True), loss, optimizer),
        schedule=ReduceLROnPlateau(optimizer, patience=1),
        valid=Feed(samples(9, seed=1), 3),
        keep_best=True,
        folder=folder,
        **options,
    )
    return model.state_dict(), result


def test_a_run_stopped_anywhere_resumes_to_the_same_bits_best_weights_and_metrics(tmp_path, capsys):
    from tensorboard.compat.proto.event_pb2 import Event

    weights, result = noisy_run(tmp_path / "whole")
    assert result.kept_step == result.steps - 3 * 4 > 0
    assert_close(noisy_run(tmp_path / "short", epochs=result.kept_step // 4)[0], weights)

    folder, handler = tmp_path / "broken", signal.getsignal(signal.SIGTERM)
    # Within an epoch, at its last step, within its validation, and at the end of that.
    for call, step in ((2, 2), (2, 4), (1, 4), (3, 5)):
        with pytest.raises(SystemExit) as stop:
            noisy_run(folder, call, resume=True, tensorboard=True)
        assert stop.value.code == 143
        assert f"Stopped by SIGTERM after step {step}," in capsys.readouterr().err
    with pytest.raises(KeyboardInterrupt):
        noisy_run(folder, (result.steps // 4 - 2) * 7, signal.SIGINT, resume=True)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 99, "train": {"loss": 1}}\n{"step": 1')
    resumed, same = noisy_run(folder, resume=True, tensorboard=True)

    assert signal.getsignal(signal.SIGTERM) is handler
    assert same == result
    assert_close(resumed, weights, rtol=0, atol=0)
    for kind in ("train", "valid"):
        assert records(folder, kind) == records(tmp_path / "whole", kind)
    assert [path.name for path in (folder / "best").iterdir()] == [str(result.kept_step)]

    (file,) = (folder / "tensorboard").iterdir()
    data, shown = file.read_bytes(), []
    while data:  # A record is a length, a checksum, an event and another checksum.
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12:end]), data[end + 4 :]
        shown += [
            (event.step, v.simple_value) for v in event.summary.value if v.tag == "valid/loss"
        ]
    assert_close(torch.tensor(shown), torch.tensor(records(folder, "valid")))


def test_an_earlier_run_is_continued_only_on_request_and_with_the_same_settings(tmp_path, capsys):
    noisy_run(tmp_path, epochs=1, resume=True)
    assert "starts afresh" in capsys.readouterr().err
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for options, message in [
        ({}, "snapshots of an earlier run. Pass resume=True"),
        ({"resume": True, "accumulate": 2}, "accumulate was 1 and is now 2"),
        ({"resume": True, "lr": 0.1}, r"optimizer.0.lr was 0.3 and is now 0.1"),
        ({"resume": True, "data": samples(25)}, "feed.samples was 20 and is now 25"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            noisy_run(tmp_path, epochs=1, **options)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    longer = noisy_run(tmp_path, epochs=2, resume=True)[0]
    assert_close(longer, noisy_run(tmp_path / "whole", epochs=2)[0], rtol=0, atol=0)


def test_a_validation_before_the_first_step_is_reported_and_changes_nothing(tmp_path):
    weights, result = noisy_run(tmp_path / "without")
    with pytest.raises(SystemExit):
        noisy_run(tmp_path, 5, valid_at_start=True)
    same, longer = noisy_run(tmp_path, valid_at_start=True, resume=True)
    assert_close(same, weights, rtol=0, atol=0)
    assert longer.history[1:] == result.history
    assert records(tmp_path, "valid")[0] == (0, longer.history[0]["valid"]["loss"])


def test_a_layer_in_eval_mode_stays_so_unless_the_whole_model_is():
    model = nn.Sequential(nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4), nn.Linear(4, 3))
    parts = (Feed(samples(10), 5), functional.cross_entropy, optim.SGD(model.parameters()))
    for expected in ([0, 4], [4, 8]):
        train.fit(model, *parts, epochs=2, valid=Feed(samples(3), 3))
        assert [norm.num_batches_tracked for norm in model[:2]] == expected


def test_what_a_snapshot_would_silently_lose_or_overrule_is_refused(tmp_path):
    model = nn.Linear(4, 3)

    def fit(optimizer, epochs=1, **options):
        parts = (model, Feed(samples(10), 5), functional.cross_entropy, optimizer)
        return train.fit(*parts, epochs=epochs, folder=tmp_path, resume=True, **options)

    def grouped(lr):
        optimizer = optim.SGD([{"params": model.weight}, {"params": model.bias, "lr": lr}], 0.1)
        return {"optimizer": optimizer, "schedule": StepLR(optimizer, 1)}

    with pytest.raises(ArgumentError, match=r"shape \(7,\) that is not the model's"):
        fit(optim.SGD([*model.parameters(), nn.Parameter(torch.ones(7))]))
    used = grouped(0.2)
    with pytest.raises(ArgumentError, match="ReduceLROnPlateau follows the validation loss"):
        fit(used["optimizer"], schedule=ReduceLROnPlateau(used["optimizer"]))
    fit(**used)
    assert fit(**used, epochs=2).steps == 4  # though the schedule has changed the rates
    with pytest.raises(ArgumentError, match=r"groups\.1\.lr was 0\.2 and is now 0\.3"):
        fit(**grouped(0.3))


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer, n: lr_scheduler.CosineAnnealingLR(optimizer, n),
        lambda optimizer, n: lr_scheduler.OneCycleLR(optimizer, 0.1, n, cycle_momentum=False),
        lambda optimizer, n: lr_scheduler.SequentialLR(
            optimizer, [StepLR(optimizer, 1), lr_scheduler.MultiStepLR(optimizer, [n])], [1]
        ),
    ],
)
def test_a_schedule_with_other_arguments_is_not_overruled_by_the_snapshot(make, tmp_path):
    def fit(steps, length):
        model = nn.Linear(4, 3)
        parts = (Feed(samples(10), 5), functional.cross_entropy, optim.SGD(model.parameters()))
        schedule = make(parts[2], length)
        return train.fit(
            model, *parts, steps=steps, schedule=schedule, folder=tmp_path, resume=True
        )

    assert [fit(steps, 8).steps for steps in (2, 3)] == [2, 3]
    with pytest.raises(ArgumentError, match=r"schedule\.0\..* was \[?8]? and is now \[?9"):
        fit(4, 9)


def test_validation_images_whose_classes_are_shifted_are_refused(tmp_path):
    for name in ("train/ant", "train/bee", "valid/bee"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGB", (1, 1)).save(tmp_path / name / "0.png")
    model = nn.Sequential(nn.Flatten(), nn.Linear(3, 2))
    images = ImageFolder(tmp_path / "train")
    parts = (model, Feed(images, 2), functional.cross_entropy, optim.SGD(model.parameters()))
    with pytest.raises(ArgumentError, match='class 0 is "ant" in training, but "bee" in valid'):
        train.fit(*parts, steps=1, valid=Feed(ImageFolder(tmp_path / "valid"), 1))
    train.fit(
        *parts, steps=1, valid=Feed(ImageFolder(tmp_path / "valid", classes=images.classes), 1)
    )


def test_without_an_interval_snapshots_come_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr("outsize.train.loop._SNAPSHOT_SECONDS", 0)
    noisy_run(tmp_path, epochs=1, keep_snapshots=9)
    assert len(list((tmp_path / "snapshots").iterdir())) == 4


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda output, _: output.mean() * torch.inf, "at step 1: the loss is -?inf"),
        (lambda output, _: (output * 0).sqrt().mean(), 'at step 1: "weight" holds NaN'),
    ],
)
@pytest.mark.parametrize("saves", [False, True])
def test_divergence_is_an_error_and_is_never_saved(loss, message, saves, tmp_path):
    model = nn.Linear(4, 3)
    with pytest.raises(OutsizeError, match=f"diverged in epoch 1, {message}"):
        train.fit(
            *(model, Feed(samples(5), 5), loss, optim.SGD(model.parameters())),
            steps=1,
            folder=tmp_path if saves else None,
        )
    assert not (tmp_path / "snapshots").exists()


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("sign", ["NaN", "infinity"])
@pytest.mark.parametrize("kind", ["plain", "keyed", "sharded", "disk"])
def test_one_row_that_is_not_finite_is_an_error_in_every_kind_of_table(kind, sign, saves, tmp_path):
    """Row 0 is used once, at a finite loss. On disk it has left the cache long before the end."""
    on_disk = {"path": tmp_path / "table", "memory": "32KiB"} if kind == "disk" else {}
    table = Embedding(None if kind == "keyed" else 2000, 4, sharded=kind == "sharded", **on_disk)

    def loss(rows, ids):
        slope = torch.where(ids == 0, torch.nan if sign == "NaN" else 1e30, 1)[:, None]
        rows.register_hook(lambda gradient: gradient * slope)
        return rows.sum()

    ids, folder = torch.arange(2000), tmp_path / "run" if saves else None
    parts = (Feed(TensorDataset(ids, ids), 50), loss, optim.SGD(table.parameters(), 1e10))
    with pytest.raises(OutsizeError, match=f'at step 40: "weight" holds {sign}'):
        train.fit(table, *parts, epochs=1, folder=folder)
    assert not (tmp_path / "run/snapshots").exists()


def rmse(output, target):
    return 0.0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": None}, "give epochs, steps, or both"),
        ({"epochs": 0}, "epochs must be a whole number of at least 1, not 0"),
        ({"feed": samples(4)}, "feed must be a Feed, not a TensorDataset"),
        ({"feed": Feed([], 2)}, "no batch to train on"),
        ({"feed": Feed(torch.ones(4, 4), 2)}, "give `forward`"),
        ({"forward": lambda model, batch: model(batch[0])}, r"must return \(output, target\)"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, r"one number.* gave shape \(2,\)"),
        ({"resume": True}, "resume needs folder="),
        ({"patience": 2}, "patience needs valid="),
        ({"valid": Feed(samples(2), 2), "metrics": ["acuracy"]}, 'Did you mean "accuracy"'),
        ({"valid": Feed(samples(2), 2), "metrics": [rmse, "rmse"]}, "two measures are called"),
    ],
)
def test_senseless_arguments_are_refused(options, message):
    model = nn.Linear(4, 3)
    usual = {"feed": Feed(samples(4), 2), "loss": functional.cross_entropy, "epochs": 1}
    with pytest.raises(ArgumentError, match=message):
        train.fit(model, optimizer=optim.SGD(model.parameters()), **{**usual, **options})


def test_a_mount_that_cannot_rename_a_folder_is_refused_before_a_step(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    def loss(*_):
        pytest.fail("training began")

    model = nn.Linear(4, 3)
    optimizer = optim.SGD(model.parameters(), 0.1)
    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(StorageError, match="cannot rename a folder"):
        train.fit(model, Feed(samples(8), 4), loss, optimizer, epochs=1, folder=tmp_path)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_pretrained_row_that_is_not_finite_is_found_though_unused(on_disk, tmp_path):
    rows = torch.ones(9, 3).index_fill(0, torch.tensor([8]), torch.nan)
    table = Embedding.from_pretrained(rows, freeze=False, path=tmp_path if on_disk else None)
    feed = Feed(TensorDataset(torch.arange(3), torch.arange(3)), 3)
    with pytest.raises(OutsizeError, match='"weight" holds NaN'):
        train.fit(table, feed, nn.CrossEntropyLoss(), optim.SGD(table.parameters()), steps=1)
