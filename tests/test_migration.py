"""What release 0.1.0 stored is translated as it is read, and replaced only by an atomic save."""

import itertools
import json
import os
import runpy
import shutil
from pathlib import Path

import pytest
import torch

from outsize import bundles, migration, optim, train
from outsize.bundles.manifest import inspect, read_manifest
from outsize.errors import StorageError
from outsize.storage import checksums
from outsize.storage.checksums import DamagedError, read_document, write_document
from outsize.tables import Embedding, bundled

FIXTURES = Path(__file__).parent / "fixtures"
OLD = FIXTURES / "0.1.0"
SNAPSHOTS = runpy.run_path(str(FIXTURES / "write_snapshots.py"))
IDS = torch.arange(6)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def versions(folder):
    return {json.loads(path.read_text())["format_version"] for path in folder.rglob("table.json")}


def test_reading_changes_no_file(tmp_path):
    before = contents(shutil.copytree(OLD, copy := tmp_path / "old"))
    assert not next(inspect(copy / "bundles")).damage
    train.load(copy / "alone/snapshots", **SNAPSHOTS["build_alone"](tmp_path))
    many = SNAPSHOTS["build_alone"](copy / "alone")
    assert SNAPSHOTS["our_tables"](many)[-1].take(IDS)[:, 0].tolist() == [0, 0, 1, 3, 4, 5]
    del many
    assert {path: contents(copy)[path] for path in before} == before


def test_a_save_that_is_cut_short_at_any_step_leaves_the_old_rows_or_the_new(tmp_path, monkeypatch):
    def opened(folder):
        parts = SNAPSHOTS["build_alone"](folder)
        [collection] = (m for m in parts["model"].modules() if hasattr(m, "embedding_bags"))
        return collection, [collection[name] for name in collection]

    def cut_short(function):
        def call(*args, **kwargs):
            if next(calls) >= limit:
                raise OSError("the power has failed")
            return function(*args, **kwargs)

        return call

    outcomes = []
    for limit in itertools.count():
        shutil.copytree(OLD / "alone/many", (folder := tmp_path / str(limit)) / "many")
        (collection, tables), calls, is_saved = opened(folder), itertools.count(), True
        for table in tables:
            table.add(IDS, torch.ones(6, table.embedding_dim))
        with monkeypatch.context() as patch:
            for name in ("fsync", "replace", "unlink"):
                patch.setattr(os, name, cut_short(getattr(os, name)))
            try:
                collection.flush()
            except StorageError:
                is_saved = False
            for table in tables:
                table.weight.store.leave(is_clean=False)
        collection, tables = opened(folder)
        [rows] = {tuple(table.take(IDS)[:, 0].tolist()) for table in tables}
        outcomes.append((rows, *versions(folder)))
        collection.close()
        if is_saved:
            break
    old, new = ((0, 0, 1, 3, 4, 5), 1), ((1, 1, 2, 4, 5, 6), migration.VERSION)
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [old, new]


def test_a_tables_steps_go_to_its_one_optimizer(tmp_path):
    shutil.copytree(OLD / "numbered", tmp_path / "table")
    shares = read_document(tmp_path / "table/table.json", "outsize.table")["shares"]
    assert [share["steps"] for share in shares] == [{"momentum_buffer": 2}] * 2
    table = Embedding(*read_document(OLD / "numbered/table.json", "outsize.table")["shape"][:2],
                      path=tmp_path / "table")  # fmt: skip
    optimizer = optim.SGD(table.parameters(), lr=1, momentum=0.5)
    table(IDS).sum().backward()
    optimizer.step()
    assert optimizer.state[table.weight]["step"] == 3


def test_a_new_version_shares_the_tables_of_an_old_one(tmp_path, monkeypatch):
    monkeypatch.setattr(bundled, "WORTH_SHARING", 1)
    shutil.copytree(OLD / "bundles", base := tmp_path / "bundles")
    model = runpy.run_path(str(FIXTURES / "write_bundles.py"))["Model"](tmp_path).eval()
    for table in model.tables:
        table.put(torch.arange(10), torch.arange(10.0)[:, None].expand(-1, 3))
        table.add(IDS[5:], torch.ones(1, 3))
    new = bundles.save(model, (IDS,), base)
    for table in read_manifest(new).tables:
        segments = [f"segments/{segment.name}.rows" for segment in table.segments]
        whole, _patch = segments or [matrix.file for matrix in table.matrices]
        assert (new / whole).stat().st_nlink == 2
    assert torch.equal(bundles.load(new)(torch.arange(12)), model(torch.arange(12)))


def test_an_old_document_that_lacks_a_field_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "VERSION", 1)
    write_document(tmp_path / "table.json", "outsize.table", {"shares": []})
    with pytest.raises(DamagedError, match=r"table\.json does not follow .*shape"):
        read_document(tmp_path / "table.json", "outsize.table")
