"""A run with evictions, merges, flushes and snapshots, and a program that kills it over and over.

python crashing.py FOLDER KILLS
"""

import itertools
import os
import random
import shutil
import signal
import sys
import traceback
from pathlib import Path

import torch

from outsize import optim
from outsize.errors import StorageError
from outsize.tables import Embedding
from outsize.train.snapshots import load, save

ROWS, STEPS = 1200, 12
FLUSHES, SNAPSHOTS = (2, 5, 10), (4, 8, 12)
FILE_CALLS = {"write", "fsync", "rename", "replace", "link", "unlink", "mkdir", "rmdir"}


class Run:
    def __init__(self, folder):
        self.folder = folder
        self.table = Embedding(ROWS, 8, seed=1, path=folder / "table", memory="48KiB")
        self.model = torch.nn.ModuleList([self.table, Embedding(2500, 8, seed=2)])
        self.optimizer = optim.Adagrad(self.model.parameters(), lr=0.1)

    def step(self, number):
        self.optimizer.zero_grad()
        ids = torch.randint(ROWS, (150,), generator=torch.Generator().manual_seed(number))
        (self.table(ids) * self.model[1](ids)).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def keep(self, number):
        if number in FLUSHES:
            self.table.flush()
        if number in SNAPSHOTS:
            parts = {"model": self.model, "optimizer": self.optimizer}
            save(self.folder / "snapshots", keep=1, **parts, step=number)

    def resume(self):
        found = load(self.folder / "snapshots", model=self.model, optimizer=self.optimizer)
        return found and found["step"]

    def rows(self):
        return torch.cat([self.table.take(ids) for ids in torch.arange(ROWS).split(200)])


def unbroken(folder):
    """The rows after each number of steps."""
    run = Run(folder)
    states = [run.rows()]
    for number in range(1, STEPS + 1):
        run.step(number)
        run.keep(number)
        states.append(run.rows())
    run.table.close()
    return states


def check_reopens(folder, states, done):
    """After `done` steps with their saves, the folder holds the last save or the one under way."""

    def possible(saves):
        return {max(step for step in (0, *saves) if step <= last) for last in (done, done + 1)}

    run = Run(folder)
    rows = run.rows()
    assert any(torch.equal(rows, states[step]) for step in possible(FLUSHES + SNAPSHOTS)), done
    resumed = run.resume()
    assert (resumed or 0) in possible(SNAPSHOTS), (done, resumed)
    if resumed:
        assert torch.equal(run.rows(), states[resumed])
        run.step(resumed + 1)  # The other table and the optimizer's state are right too.
        assert resumed == STEPS or torch.equal(run.rows(), states[resumed + 1])
    run.table.close()


def in_child(action):
    """Return how the child ended, and how many times it reported."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(120)
            action(lambda count=1: os.writev(writing, [b"." * count]))
            sys.exit(0)
        except Exception:
            traceback.print_exc()
            raise
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        reports = len(pipe.read())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), reports


def train_until(folder, limit, only_files, report):
    """Be killed at a call into C, or if `limit` is None, report how many there are."""
    calls = itertools.count()

    def watch(frame, event, function):
        is_point = event == "c_call" and (not only_files or function.__name__ in FILE_CALLS)
        if is_point and next(calls) == limit:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    run = Run(folder)
    for number in range(1, STEPS + 1):
        run.step(number)
        run.keep(number)
        report(limit is not None)
    report(next(calls) if limit is None else 0)
    os._exit(0)


def check_exits(folder, states):
    """A clean exit flushes, an exception does not, and a writer keeps other processes out."""
    kept = []

    def leave(is_clean):
        kept.append(run := Run(folder))
        run.step(1)
        if not is_clean:
            raise KeyError("as intended")

    for is_clean in (False, True):
        assert in_child(lambda _, is_clean=is_clean: leave(is_clean))[0] == (not is_clean)
        run = Run(folder)
        assert torch.equal(run.rows(), states[is_clean])
        (folder / "table/table.lock").read_bytes()  # as a backup would
        assert in_child(lambda _: check_refused(folder))[0] == 0
        run.table.close()


def check_refused(folder):
    try:
        Run(folder)
    except StorageError as error:
        sys.exit("in use by another process" not in str(error))
    sys.exit("a second writer was let in")


def main(folder, kills):
    torch.set_num_threads(1)
    states = unbroken(folder / "unbroken")
    check_exits(folder / "exits", states)
    choices, progress = random.Random(0), set()
    for only_files in (True, False):

        def train(limit, only_files=only_files):
            return in_child(lambda report: train_until(folder / "run", limit, only_files, report))

        _, points = train(None)
        stretch = points * 49 // 50 // (kills // 2)  # One kill in each, so that all parts get some.
        for limit in (n * stretch + choices.randrange(stretch) for n in range(kills // 2)):
            shutil.rmtree(folder / "run")
            ended, done = train(limit)
            assert ended == -signal.SIGKILL, ended
            check_reopens(folder / "run", states, done)
            progress.add(done)
        shutil.rmtree(folder / "run")
    print(len(progress))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
