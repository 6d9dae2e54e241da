"""A store that Outsize has never heard of is trained, snapshotted, bundled and served."""

import numpy as np
import torch
from torch import nn

from outsize import bundles, optim, train
from outsize.kernels.jobs import ABSENT
from outsize.tables import EmbeddingBag
from outsize.tables.index import build_index
from outsize.tables.interface import Initial, Rows, Store, parameter

WIDTH = 4


class MappedStore(Store):
    """Up to 100 keyed rows in a scratch file, which the system pages."""

    def __init__(self, path):
        super().__init__(None, Initial(0))
        self._file = torch.from_numpy(np.memmap(path, np.float32, "w+", shape=(100, WIDTH)))
        self._hold([])

    def _hold(self, keys):
        self._places = {key: place for place, key in enumerate(keys)}
        keys = torch.tensor(keys, dtype=torch.int64)
        self._rows = Rows(self._file[: len(keys)], build_index(keys), keys)

    def rows(self):
        return self._rows

    def insert(self, keys, places):
        before, absent = self.count(), places == ABSENT
        self._hold(list(dict.fromkeys([*self._places, *keys[absent].tolist()])))
        self.initial.fill(self._rows, before)
        places[absent] = torch.tensor([self._places[key] for key in keys[absent].tolist()])

    def replace(self, keys, matrix, initial):
        self._file[: len(keys)], self.initial = matrix, initial
        self._hold(keys.tolist())
        self.drop_state(0)


def build(path=None):
    torch.manual_seed(0)
    table = EmbeddingBag(None, WIDTH, mode="sum", seed=7)
    if path:
        table.weight = parameter(MappedStore(path))
        table.reset_parameters()
    model = nn.Sequential(table, nn.Linear(WIDTH, 1))
    return {"model": model, "optimizer": optim.Adam(model.parameters(), lr=0.1)}


def batch(seed):
    return torch.randint(60, (8, 3), generator=torch.Generator().manual_seed(seed)) * 10**12


def run(seeds, model, optimizer):
    for seed in seeds:
        optimizer.zero_grad()
        model(batch(seed)).square().mean().backward()
        optimizer.step()


def test_a_new_store_gives_the_bits_of_the_built_in_one(tmp_path, start_server):
    usual, first, second = build(), build(tmp_path / "first"), build(tmp_path / "second")
    run(range(6), **usual)
    run(range(3), **first)
    train.save(tmp_path / "snapshots", **first)
    run([9], **second)  # The load must replace these keys, and their state.
    train.load(tmp_path / "snapshots", **second)
    run(range(3, 6), **second)
    states = [each["model"].state_dict() for each in (second, usual)]
    torch.testing.assert_close(*states, rtol=0, atol=0)

    bundles.save(second["model"], (batch(0),), tmp_path / "m")
    server, ids = start_server({"m": tmp_path / "m"}), batch(10)
    status, reply = server.json("m:predict", {"inputs": ids.tolist()})
    assert status == 200
    torch.testing.assert_close(torch.tensor(reply["outputs"]), usual["model"].eval()(ids))
