"""A run that is saved, lost and loaded goes on with the same bits."""

import random
from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch import nn

from outsize import optim
from outsize.errors import ArgumentError
from outsize.tables import Embedding, EmbeddingBag
from outsize.train.snapshots import load, save


class Model(nn.Module):
    def __init__(self, keyed=True, rows=3000):
        super().__init__()
        self.ours = Embedding(rows, 8, max_norm=2.5)
        self.bag = EmbeddingBag(None if keyed else rows, 8)
        self.torchs = nn.Embedding(50, 8)
        self.tied = nn.Linear(8, 50)
        self.tied.weight = self.torchs.weight
        self.norm = nn.BatchNorm1d(8)

    def forward(self, ids):
        rows = self.ours(ids[:, 0]) + self.bag(ids) + self.torchs(ids[:, 1] % 50)
        return self.tied(nn.functional.dropout(self.norm(rows), 0.3))


class Run:
    def __init__(self, make, seed):
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        self.model = Model(keyed=make.__module__.startswith("outsize"))
        options = {"momentum": 0.9} if make.__name__ == "SGD" else {}
        self.optimizer = make(self.model.parameters(), lr=0.05, **options)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5, 5])

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            scale = random.gauss(1, 0.1) + np.random.randn() / 10
            (self.model(torch.randint(3000, (40, 3))).square().mean() * scale).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            self.optimizer.step()
            self.schedule.step()


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        *(optim.SGD, optim.Adagrad, optim.RowwiseAdagrad, optim.Adam),
        *(torch.optim.SGD, torch.optim.AdamW, torch.optim.Adafactor, torch.optim.NAdam),
    ],
)
def test_a_loaded_run_continues_bit_for_bit(make, tmp_path):
    unbroken = Run(make, seed=1)
    for step in range(3):
        unbroken.train(1)
        unbroken.model.bag(torch.tensor([[7, 2999 - step]]))  # keys that have no state yet
        save(tmp_path, **vars(unbroken), step=step)
    unbroken.train(4)

    resumed = Run(make, seed=2)
    resumed.train(1)  # What it has learnt must not survive.
    assert load(tmp_path, **vars(resumed)) == {"step": 2}
    resumed.train(4)
    assert_same(resumed.model, unbroken.model)
    assert resumed.schedule.get_last_lr() == unbroken.schedule.get_last_lr()


def test_saving_does_not_change_the_run(tmp_path):
    models = []
    for saves in (False, True):
        run = Run(optim.Adam, seed=1)
        for _ in range(3):
            run.train(1)
            run.model.bag(torch.randint(10**6, (4, 2)))
            if saves:
                save(tmp_path, **vars(run))
        models.append(run.model)
    assert_same(*models)


def test_plain_values_come_back_as_they_were(tmp_path):
    values = {
        "numbers": [2**80, 0.1, float("inf"), True, None, "é"],
        "nested": {"$tensor": (1, {2}), 3: Counter(a=2), (4, 5): deque([1], 3), "raw": b"\0"},
        "empty": [[], {}, ()],
    }
    tensors = [torch.tensor(3), torch.randn(2, 3).T, torch.randn(2, dtype=torch.complex64).conj()]
    tensors += [torch.empty(0, 2), torch.eye(3).to_sparse(), torch.randn(3).bfloat16()]
    save(tmp_path, **values, tensors=tensors, array=np.arange(4)[::-1], best=np.float32(0.1))
    found = load(tmp_path)
    assert found.path == tmp_path / "1"
    torch.testing.assert_close(found.pop("tensors"), tensors, rtol=0, atol=0)
    assert found.pop("array").tolist() == [3, 2, 1, 0]
    assert repr(found.pop("best")) == repr(np.float32(0.1))
    assert repr(dict(found)) == repr(values)


def test_a_runs_folder_gives_its_newest_snapshot(tmp_path):
    for step in (1, 2):
        save(tmp_path / "snapshots", step=step)
    assert load(tmp_path) == {"step": 2}


def test_weights_load_alone_and_into_another_dtype(tmp_path):
    run = Run(optim.Adam, seed=1)
    run.train(2)
    snapshot = save(tmp_path, **vars(run))
    model = Model().bfloat16()
    before = torch.get_rng_state()
    load(snapshot, model=model, random_state=False)
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(model, run.model.bfloat16())


def test_lists_extra_state_lazy_and_compiled_modules(tmp_path):
    class Counting(nn.Module):
        count = 0

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    def build():
        conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        return [Counting(), nn.LazyLinear(2), conv]

    saved, loaded = build(), build()
    saved[0].count = 5
    saved[1](torch.ones(3))
    save(tmp_path, modules=[*saved[:2], nn.DataParallel(saved[2])], none=[])
    load(tmp_path, modules=loaded, none=[])
    for first, second in zip(saved, loaded, strict=True):
        assert_same(first, second)


def test_a_misfit_is_named_and_nothing_is_loaded(tmp_path, caplog):
    run = Run(optim.Adam, seed=1)
    run.train(1)
    save(tmp_path, **vars(run))
    model = Model(keyed=False, rows=10)
    model.extra, model.norm = nn.Linear(1, 1, bias=False), nn.Identity()
    bias = model.tied.bias.clone()
    with pytest.raises(ArgumentError) as raised:
        load(tmp_path, model=model)
    for fault in (
        '"model.ours.weight" is 10 × 8, but 3000 × 8 was saved',
        '"model.bag.weight" is 10 × 8, but keyed × 8 was saved',
        '"model.extra.weight" was not saved',
        '"model.norm.bias" was saved, but is not in the model',
    ):
        assert fault in str(raised.value)
    assert torch.equal(model.tied.bias, bias)

    load(tmp_path, model=model, strict=False)
    assert torch.equal(model.tied.bias, run.model.tied.bias)
    assert "model.ours.weight" in caplog.text

    with pytest.raises(ArgumentError, match='"optimizer" is SGD, but Adam was saved'):
        load(tmp_path, model=run.model, optimizer=optim.SGD(run.model.parameters()))
    with pytest.raises(ArgumentError, match=r'no module "net" \(it holds model, optimizer'):
        load(tmp_path, net=run.model)
    with pytest.raises(ArgumentError, match="Pass the model as well"):
        load(tmp_path, optimizer=run.optimizer)


def test_bad_arguments_leave_nothing_behind(tmp_path):
    assert load(tmp_path / "absent") is None
    with pytest.raises(ArgumentError, match=r"config\.act is a function, which a snapshot cannot"):
        save(tmp_path, config={"act": lambda: 0})
    with pytest.raises(ArgumentError, match="keep must be at least 1"):
        save(tmp_path, keep=0)
    for call, path in ((save, None), (load, None), (save, ""), (load, nn.Linear(1, 1))):
        with pytest.raises(ArgumentError, match="need the path of a folder, not"):
            call(path)
    assert not list(tmp_path.iterdir())
    snapshot = save(tmp_path, step=1)
    with pytest.raises(ArgumentError, match="is one snapshot"):
        save(snapshot, step=2)
    with pytest.raises(ArgumentError, match="is a file"):
        load(snapshot / "snapshot.json")


@pytest.mark.parametrize("name", ["weight", "key"])
def test_an_optimizers_state_may_have_any_name(name, tmp_path):
    tables = [nn.Embedding(5, 2), nn.Embedding(5, 2)]
    optimizers = [torch.optim.SGD(table.parameters()) for table in tables]
    optimizers[0].state[tables[0].weight][name] = torch.ones(5, 2)
    save(tmp_path, table=tables[0], optimizer=optimizers[0])
    load(tmp_path, table=tables[1], optimizer=optimizers[1])
    assert_same(*tables)
    assert torch.equal(optimizers[1].state[tables[1].weight][name], torch.ones(5, 2))
