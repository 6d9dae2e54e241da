"""What a program did not ask for never costs it the state that it saved."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from outsize import optim
from outsize.errors import ArgumentError, StorageError
from outsize.tables import Embedding, EmbeddingBagCollection
from outsize.tables.stores.disk.manifest import inspect_table as inspect
from outsize.train.snapshots import load, save

IDS = torch.arange(10)


def opened(path, **options):
    return Embedding(10, 2, path=path, **options)


def many(path):
    return EmbeddingBagCollection(dict.fromkeys("abc", (10, 2)), seed=0, path=path)


def fill(value, *tables):
    for table in tables:
        table.put(IDS, torch.full((10, 2), float(value)))


def value_of(table):
    return table.take(IDS).mean().item()


def members(tables):
    return [tables[name] for name in tables]


def test_a_clean_end_saves_and_a_failure_does_not(tmp_path):
    command = [sys.executable, Path(__file__).with_name("endings.py"), tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    clean = ("returns", "exits with 0", "catches its exit")
    for end, found in json.loads(ended.stdout).items():
        assert found == dict.fromkeys(found, 2 if end in clean else 1), end


def test_the_last_flush_outlasts_any_number_of_unasked_saves(tmp_path):
    fill(1, table := opened(tmp_path / "table"))
    snapshot = save(tmp_path / "run", table=table)
    fill(2, table)
    table.close()
    load(snapshot, table=opened(tmp_path / "table"))
    for value in range(1, 12):
        table = opened(tmp_path / "table")
        assert value_of(table) == value
        fill(value + 1, table)
        del table
    assert "delete unflushed.json" in str(inspect(tmp_path / "table"))
    (tmp_path / "table/unflushed.json").unlink()
    assert value_of(opened(tmp_path / "table")) == 2
    assert not (tmp_path / "table/unflushed.json").exists()  # Reading saves nothing.


@pytest.mark.parametrize("bad", ["nan", "inf"])
def test_rows_that_are_not_finite_are_saved_only_on_request(bad, tmp_path, caplog):
    fill(1, *members(tables := many(tmp_path)))
    tables.flush()
    fill(2, *members(tables))
    fill(bad, tables["b"])
    del tables
    assert "not finite" in caplog.text
    tables = many(tmp_path)
    assert [*map(value_of, members(tables))] == [1, 1, 1]
    fill(bad, tables["b"])
    tables.flush()
    tables["b"].put(IDS[0], torch.zeros(2))
    del tables
    assert many(tmp_path)["b"].take(IDS)[:, 0].isfinite().tolist() == [True] + [False] * 9


@pytest.mark.parametrize("is_asked", [True, False])
def test_a_collection_is_saved_at_one_stroke(is_asked, tmp_path, monkeypatch):
    """A copy of the folder before each change to it is what a kill there would leave."""
    path, copies = tmp_path / "many", []
    fill(0, *members(tables := many(path)))
    tables.flush()
    fill(1, *members(tables))
    del tables
    fill(2, *members(tables := many(path)))

    def copying(real):
        def call(*args, **kwargs):
            copies.append(shutil.copytree(path, tmp_path / str(len(copies))))
            return real(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        if is_asked:
            tables.flush()
        del tables
    found = [tuple(value_of(opened(copy / name)) for name in "cba") for copy in (*copies, path)]
    assert [values for values, _ in itertools.groupby(found)] == [(1, 1, 1), (2, 2, 2)]


def test_a_collection_whose_commit_fails_half_way_goes_on(tmp_path, monkeypatch):
    def replace(source, target, real=os.replace):
        if Path(target) == tmp_path / "b/table.json":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        real(source, target)

    fill(1, *members(tables := many(tmp_path)))
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        with pytest.raises(StorageError, match="Input/output error"):
            tables.flush()
    fill(2, *members(tables))
    tables.close()
    assert [*map(value_of, members(many(tmp_path)))] == [2, 2, 2]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]


def build(path, *, is_one_module=True, **options):
    """The same seed each time, as in a script that is run again."""
    torch.manual_seed(0)
    model = nn.Sequential(opened(path, **options), nn.Linear(2, 1))
    if is_one_module:
        optimizers = [optim.Adam(model[0].parameters()), torch.optim.Adam(model[1].parameters())]
    else:
        optimizers = [optim.Adam(model.parameters())]

    def step():
        (model(IDS) if is_one_module else model[1](model[0](IDS))).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return model, step


@pytest.mark.parametrize("is_one_module", [True, False])
def test_saved_rows_are_not_trained_with_fresh_weights_by_accident(is_one_module, tmp_path):
    def run(prepare, **options):
        model, step = build(tmp_path / "table", is_one_module=is_one_module, **options)
        prepare(model)
        before = model[0].take(IDS)
        try:
            step()
        except ArgumentError:
            assert torch.equal(model[0].take(IDS), before)
            raise
        finally:
            model[0].close()
        return model

    first = run(lambda _: None)
    with pytest.raises(ArgumentError, match=r"trained with other weights.*resume=True"):
        run(lambda model: load(tmp_path / "run", model=model))  # There is no snapshot.
    run(lambda model: model[1].load_state_dict(first[1].state_dict()))
    run(lambda model: save(tmp_path / "run", model=model), resume=True)
    run(lambda model: load(tmp_path / "run", model=model))
    load(tmp_path / "run", model=build(tmp_path / "table")[0])
    with pytest.raises(ArgumentError, match="trained with other weights"):
        run(lambda model: model[1].reset_parameters())


def test_pretrained_rows_neither_wipe_a_used_folder_nor_are_ignored(tmp_path):
    rows = torch.randn(10, 2)
    for _ in range(2):
        Embedding.from_pretrained(rows, path=tmp_path).close()
    fill(1, opened(tmp_path))
    for make in (
        lambda **options: Embedding.from_pretrained(rows, path=tmp_path, **options),
        lambda **options: opened(tmp_path, _weight=rows, **options),
    ):
        with pytest.raises(ArgumentError, match="not the pretrained ones"):
            make()
        assert value_of(make(resume=True)) == 1


def test_only_the_constructors_initialiser_is_passed_over(tmp_path):
    def construct(std, **options):
        nn.init.normal_((table := opened(tmp_path, **options)).weight, std=std)
        return table

    fill(1, construct(0.1))
    for make in (lambda: construct(0.2, resume=True), lambda: opened(tmp_path)):
        found = value_of(make())
        assert found == 1
    with pytest.raises(ArgumentError, match="another initialiser"):
        value_of(construct(0.2))
    table = construct(0.1)
    assert value_of(table) == 1
    with pytest.raises(ArgumentError, match="would wipe them"):
        table.reset_parameters()


def step_with(optimizer, table):
    optimizer.zero_grad()
    table(IDS).square().sum().backward()
    optimizer.step()


def test_a_state_dict_is_loaded_or_refused(tmp_path):
    table = opened(tmp_path)
    state = table.state_dict()
    table.load_state_dict(state)
    step_with(optim.Adam(table.parameters()), table)
    with pytest.raises(RuntimeError, match="has changed since this state_dict"):
        table.load_state_dict(state)
    table.close()

    rows, results = torch.randn(10, 2), []
    for table in (opened(tmp_path), Embedding(10, 2)):  # The earlier run's state goes too.
        table.load_state_dict({"weight": rows})
        step_with(optim.Adam(table.parameters()), table)
        results.append(table.take(IDS))
    assert torch.equal(*results)
