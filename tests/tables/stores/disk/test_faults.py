"""Kills, failed writes and failed syncs leave the last saved state whole."""

import errno
import itertools
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from outsize.errors import StorageError
from outsize.tables import Embedding, EmbeddingBagCollection
from outsize.train.snapshots import load, save

PROGRAM = Path(__file__).with_name("crashing.py")
crashing = SimpleNamespace(**runpy.run_path(str(PROGRAM)))


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    return crashing.unbroken(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize("kills", [10, pytest.param(100, marks=pytest.mark.big)])
def test_a_killed_run_reopens_at_a_saved_state(kills, states, tmp_path):
    command = [sys.executable, PROGRAM, tmp_path, str(kills)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert ended.returncode == 0, ended.stderr
    assert int(ended.stdout) >= min(kills // 2, crashing.STEPS - 1)  # steps that were hit


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.big)])
def test_a_failed_call_is_an_error_that_loses_nothing(
    stride, states, tmp_path, monkeypatch, caplog
):
    """Every action fails at one call after another, and is tried again."""
    failures, countdown = set(), [-1]

    def failing(name, code):
        real = getattr(os, name)

        def call(*args, **kwargs):
            countdown[0] -= 1
            if countdown[0] == 0:
                failures.add(name)
                raise OSError(code, os.strerror(code))
            return real(*args, **kwargs)

        monkeypatch.setattr(os, name, call)

    for name in ("write", "link", "replace"):
        failing(name, errno.ENOSPC)
    failing("fsync", errno.EIO)
    run = crashing.Run(tmp_path / "run")
    for number in range(1, crashing.STEPS + 1):
        for action in (run.step, run.keep):
            for point in itertools.count(1 + number % stride, stride):
                countdown[0] = point
                caplog.clear()
                try:
                    action(number)
                except StorageError as error:
                    message, countdown[0] = str(error), -1
                else:
                    if countdown[0] > 0:
                        break
                    message, countdown[0] = caplog.text, -1
                    assert "own folder lags" in message, "a failure went unreported"
                assert "What was saved before is whole" in message
                shutil.copytree(tmp_path / "run", tmp_path / "copy")
                crashing.check_reopens(tmp_path / "copy", states, number - 1)
                shutil.rmtree(tmp_path / "copy")
    countdown[0] = -1
    assert {"write", "fsync"} <= failures
    assert torch.equal(run.rows(), states[-1])


def test_a_snapshot_counts_even_if_the_flush_after_it_fails(tmp_path, monkeypatch, caplog):
    def refuse(source, target, real=os.replace):
        if Path(target).name == "table.json":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(source, target)

    table, ids = Embedding(10, 2, path=tmp_path / "table"), torch.arange(10)
    table.put(ids, torch.ones(10, 2))
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refuse)
        snapshot = save(tmp_path / "run", table=table)
    assert f"{snapshot} holds every row" in caplog.text
    assert "No space left on device" in caplog.text
    load(snapshot, table=(other := Embedding(10, 2)))
    assert torch.equal(other.weight, torch.ones(10, 2))


def test_a_collection_that_cannot_write_one_table_saves_none(tmp_path, monkeypatch):
    def opened(path):
        return EmbeddingBagCollection(dict.fromkeys("ab", (10, 2)), seed=0, path=path)

    def write(descriptor, data, real=os.write):
        if Path(f"/proc/self/fd/{descriptor}").readlink().parents[1].name == "b":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, data)

    many, ids = opened(tmp_path / "many"), torch.arange(10)
    for name in many:
        many[name].put(ids, torch.ones(10, 2))
    many.flush()
    for name in many:
        many[name].put(ids, torch.zeros(10, 2))
    monkeypatch.setattr(os, "write", write)
    for action in (many.flush, many.close):
        with pytest.raises(StorageError, match="No space left on device"):
            action()
    monkeypatch.undo()
    copy = opened(shutil.copytree(tmp_path / "many", tmp_path / "copy"))
    assert [copy[name].take(ids).sum() for name in copy] == [20, 20]


def test_everything_is_synced_before_a_rename_makes_it_count(tmp_path, monkeypatch):
    """A kill spares the page cache, so only this shows what a power cut would leave."""
    synced, checked, real_sync = set(), [], os.fsync

    def sync(descriptor):
        real_sync(descriptor)
        synced.add(Path(f"/proc/self/fd/{descriptor}").readlink().name)

    def checking(real):
        def rename(source, target):
            source, target = Path(source), Path(target)
            if target.parent.name in ("table", "snapshots") and checked:
                files = source.rglob("*") if source.is_dir() else target.parent.glob("segments/*")
                assert {source.name, "segments", *(file.name for file in files)} <= synced
                synced.difference_update({name for name in synced if "." not in name[-7:]})
            checked.append(target.name)
            return real(source, target)

        return rename

    monkeypatch.setattr(os, "fsync", sync)
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, checking(getattr(os, name)))
    crashing.unbroken(tmp_path)
    assert checked.count("table.json") == 7


@pytest.mark.big
def test_a_disk_that_is_really_full_is_an_error(states, tmp_path):
    script = f"""
import runpy, pathlib, pytest, torch
from outsize.errors import StorageError
Run = runpy.run_path({str(PROGRAM)!r})["Run"]
folder = pathlib.Path({str(tmp_path)!r})
run = Run(folder)
run.step(1); run.step(2); run.keep(2)
saved = run.rows()
with pytest.raises(OSError):
    (folder / "filler").write_bytes(bytes(2 << 20))
with pytest.raises(StorageError, match="No space left on device"):
    for number in range(3, 9):
        run.step(number)
del run
assert torch.equal(Run(folder).rows(), saved)
"""
    mount = f'mount -t tmpfs -o size=1m none "{tmp_path}"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*inside, mount]).returncode:
        pytest.skip("a small file system cannot be mounted here")
    command = [*inside, f'{mount} && exec "$0" -c "$1"', sys.executable, script]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
