"""Readers' lives and deaths, and how batches travel."""

import faulthandler
import mmap
import os
import resource
import select
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from outsize.errors import DataError
from outsize.feed import Feed
from outsize.storage.memory import zeros


class Deadly:
    """Sample 7 kills its reader so many times."""

    def __init__(self, times):
        self.left = mmap.mmap(-1, 1)
        self.left[0] = times

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if index == 7 and self.left[0]:
            self.left[0] -= 1
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.rand(2)


class DeadlyBatches(Deadly):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def whole(feed):
    return torch.cat(list(feed))


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def test_a_dead_reader_is_replaced_and_its_batches_redone():
    dataset = Deadly(2)
    assert torch.equal(whole(Feed(dataset, 3, readers=2, prefetch=3)), whole(Feed(Deadly(0), 3)))
    assert dataset.left[0] == 0


def test_readers_killed_from_outside_lose_nothing(children):
    batches = []
    for batch in Feed(Deadly(0), 3, readers=2):
        batches.append(batch)
        for pid in children():
            os.kill(pid, signal.SIGKILL)
    assert torch.equal(torch.cat(batches), whole(Feed(Deadly(0), 3)))


@pytest.mark.parametrize("kind", [Deadly, DeadlyBatches])
def test_a_sample_that_always_kills_its_reader_is_named(kind, children):
    with pytest.raises(DataError, match="sample 7 ended its reader 3 times, last with SIGKILL"):
        list(Feed(kind(99), 3, readers=2))
    assert children() == []


class Freezing(Deadly):
    """Sample 7 stops its reader, or blocks it, so many times."""

    def __init__(self, times, stops):
        super().__init__(times)
        self.stops = stops

    def __getitem__(self, index):
        if index == 7 and self.left[0]:
            self.left[0] -= 1
            os.kill(os.getpid(), signal.SIGSTOP) if self.stops else threading.Event().wait(60)
        return torch.rand(2)


@pytest.mark.parametrize(("stops", "timeout"), [(True, 300), (False, 1)])
def test_a_frozen_reader_is_replaced_and_its_batches_redone(stops, timeout, children, monkeypatch):
    monkeypatch.setattr("outsize.feed.readers._GLANCE", 0.02)
    dataset = Freezing(1, stops)
    found = whole(Feed(dataset, 3, readers=2, prefetch=3, timeout=timeout))
    assert torch.equal(found, whole(Feed(Deadly(0), 3)))
    assert (dataset.left[0], children()) == (0, [])


def test_a_sample_that_always_stops_its_reader_is_named(children, monkeypatch):
    monkeypatch.setattr("outsize.feed.readers._GLANCE", 0.02)
    with pytest.raises(DataError, match="sample 7 ended its reader 3 times, last with a stop"):
        list(Feed(Freezing(99, stops=True), 3, readers=2))
    assert children() == []


def test_a_reader_runs_ahead_while_another_is_held_up():
    source, sink = os.pipe()

    def collate(samples):
        if samples == [0]:
            assert select.select([source], [], [], 60)[0]
        if samples == [15]:  # the other reader's eighth batch
            os.write(sink, b"!")
        return samples[0]

    assert list(Feed(range(40), 1, readers=2, prefetch=8, collate_fn=collate)) == list(range(40))
    os.close(source), os.close(sink)


def test_every_way_out_of_a_loop_frees_readers_and_files(children):
    files, feed = open_files(), Feed(range(100), 2, readers=2)
    for _ in feed:
        assert len(children()) == 2
        break
    assert children() == []

    def interrupted():
        for _ in feed:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert children() == []

    with feed:
        held = iter(feed)
        next(held)
    assert children() == []

    held = iter(Feed(range(100), 2, readers=2))
    next(held)
    del held
    assert (children(), open_files()) == ([], files)


def test_readers_leave_interrupts_to_the_loop(children):
    pids = set()
    for _, pid in Feed(range(8), 1, readers=1, collate_fn=lambda _: (0, os.getpid())):
        pids.add(pid)
        os.kill(pid, signal.SIGINT), os.kill(pid, signal.SIGTERM)
    assert len(pids) == 1


def test_readers_outlive_the_thread_that_started_them():
    batches, pids = iter(Feed(range(9), 1, readers=1, collate_fn=lambda _: os.getpid())), []
    thread = threading.Thread(target=lambda: pids.append(next(batches)))
    thread.start(), thread.join()
    assert {*pids, *batches} == {pids[0]}


_ORPHANING = """
import os, signal, threading
from outsize.feed import Feed

def collate(samples):
    if samples == [1]:
        threading.Event().wait(120)

passes = [iter(Feed(range(4), 1, readers=2, collate_fn=collate)) for _ in range(2)]
next(passes[0])
thread = threading.Thread(target=next, args=[passes[1]])
thread.start(), thread.join()
print("started", flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_parent_takes_idle_and_busy_readers_with_it():
    # Readers inherit the pipe, so it ends only when the last of them has gone.
    done = subprocess.run([sys.executable, "-c", _ORPHANING], stdout=subprocess.PIPE, timeout=100)
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, b"started\n")


def test_values_of_every_kind_arrive_as_they_were_made():
    def collate(_):
        return [
            torch.rand(8, 3, 64, 64).contiguous(memory_format=torch.channels_last),
            torch.rand(5, 7).bfloat16()[::2, 1],
            torch.rand(1, 1).expand(3, 4) > 0.5,
            torch.tensor([1j]).conj(),
            torch.tensor(3),
            torch.eye(3).to_sparse(),
            np.asfortranarray(np.random.rand(300, 300)),
            np.empty((0, 2)),
        ]

    here, there = (next(iter(Feed([0], 1, readers=n, collate_fn=collate))) for n in (0, 1))
    torch.testing.assert_close(there, here, rtol=0, atol=0)
    assert there[0].stride() == here[0].stride()
    assert there[6].flags.writeable
    with pytest.raises(DataError, match=r"cannot be sent from its reader.*readers=0"):
        list(Feed([0], 1, readers=1, collate_fn=lambda _: threading.Lock()))


def test_large_batches_stay_whole_while_kept_and_use_no_dev_shm():
    def collate(samples):
        return torch.full((100_000,), samples[0])

    files, kept = open_files(), []
    for step, batch in enumerate(Feed(range(60), 1, readers=2, collate_fn=collate)):
        assert (batch == step).all()
        if step > 20:
            kept.append(batch.add_(1)[-5:])
    assert [part.tolist() for part in kept] == [[step + 1] * 5 for step in range(21, 60)]
    assert open_files() <= files + 3
    lent = [line for line in Path("/proc/self/maps").read_text().split("\n") if "size-feed" in line]
    assert lent
    assert all("/memfd:" in line for line in lent)


def test_a_limit_on_the_size_of_files_is_kept_to():
    def batches(size):
        return Feed(range(9), 1, readers=2, collate_fn=lambda ids: torch.full((size,), ids[0]))

    def limited():  # in a reader of its own, so that this process keeps its limit
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with pytest.raises(DataError, match="ulimit -f"):
            list(batches(1 << 16))
        return [int(batch[-1]) for batch in batches(1000)]

    assert list(Feed([0], 1, readers=1, collate_fn=lambda _: limited())) == [list(range(9))]


def test_readers_hold_no_second_copy_of_a_table():
    def resident(_):
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    (before,) = Feed([0], 1, readers=1, collate_fn=resident)
    table = zeros((64 << 20,), torch.uint8, "a table").fill_(1)
    (after,) = Feed([0], 1, readers=1, collate_fn=resident)
    assert after - before < 16 << 20
    with pytest.raises(DataError, match=r"SIGSEGV. If the dataset reads a big embedding table"):
        list(Feed([0], 1, readers=1, collate_fn=lambda _: (faulthandler.disable(), table.sum())))
    assert table.min() == 1
    volume = zeros((32 << 20,), torch.uint8, "a volume", inherited=True).fill_(2)
    assert list(Feed([0], 1, readers=1, collate_fn=lambda _: int(volume[-1]))) == [2]
