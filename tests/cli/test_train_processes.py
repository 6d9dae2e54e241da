"""`outsize train` as a process among others: stopped, killed, restarted, and on several hosts."""

import contextlib
import json
import multiprocessing
import os
import pty
import random
import runpy
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch.testing import assert_close

from outsize import train

PATIENCE = 240
STEPS = 60
JOB = f"""\
out = "out"
steps = {STEPS}
batch_size = 8
accumulate = 2
clip_norm = 1
loss = "mse"
schedule = "net.py:schedule"
model = {{ name = "net.py:Net", bundle = false }}
data = {{ source = "net.py:Samples", readers = 1 }}
valid = {{ fraction = 0.2, every = 7, keep_best = true }}
optimizer = {{ name = "adam", lr = 0.05 }}
snapshots = {{ every = 4, keep = 2 }}
log = {{ every = 1 }}
"""
CODE = f"""\
import os, random, signal, time
from pathlib import Path
import torch
from torch import nn
from outsize import cluster
from outsize.tables import Embedding

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.keyed = Embedding(50, 4, sharded=True), Embedding(None, 4, sharded=True)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 1))

    def forward(self, ids, noise):
        return self.head(self.rows(ids % 50) + self.keyed(ids * 7) + noise)

class Samples:
    def __len__(self):
        return 203

    def __getitem__(self, index):
        return index, torch.randn(4) * random.random(), float(index % 5)

def schedule(step):
    '''It knows the step, so it is also where a test has the run wait.'''
    Path("draft" + str(cluster.rank())).write_text(str(os.getpid()))
    Path("draft" + str(cluster.rank())).replace("pid" + str(cluster.rank()))
    if Path(f"await a signal at {{step}}").exists() and cluster.rank() == cluster.size() - 1:
        got = []
        for number in (signal.SIGINT, signal.SIGTERM):
            usual = signal.getsignal(number)
            signal.signal(number, lambda *args, usual=usual: got.append(usual(*args)))
        Path(f"await a signal at {{step}}").unlink()
        while not got:
            time.sleep(0.01)
    while step == {STEPS} and Path("never finish").exists():
        time.sleep(0.01)
    return 0.97 ** step
"""


class Project:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.run = folder / "out/runs/1"
        (folder / "job.toml").write_text(JOB)
        (folder / "net.py").write_text(CODE)

    def start(self, *flags, workers=2, stderr=subprocess.PIPE):
        command = [sys.executable, "-m", "outsize", "train", "job.toml", f"--workers={workers}"]
        self.process = subprocess.Popen(
            [*command, *flags],
            cwd=self.folder,
            env={**os.environ, "TERM": "xterm"},
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            start_new_session=True,
            # A shell starts its background jobs with this signal ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self._stack.callback(self.process.kill)
        self._is_running = lambda: self.process.poll() is None
        return self

    def fork_workers(self, store):
        """The command on two workers, without the seconds that a new process takes to import."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["outsize.cli.main", "outsize.train.jobs.running"])
        names = [{"folder": self.folder, "store": store, "rank": rank} for rank in range(2)]
        workers = [context.Process(target=exec, args=(WORKER, each)) for each in names]
        for worker in workers:
            worker.start()
            self._stack.callback(worker.kill)
        self._is_running = workers[0].is_alive
        return workers

    def end(self, status):
        self.stdout, stderr = self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == status, stderr
        return stderr

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self._is_running()
            assert time.monotonic() < deadline
            time.sleep(0.002)

    def pid(self, rank):
        file = self.folder / f"pid{rank}"
        return int(file.read_text()) if file.exists() else None

    def step(self):
        file = self.run / "metrics.jsonl"
        return file.read_text().count('"train"') if file.exists() else 0

    def wait_for_a_moment(self, chance, low, high):
        """Some time after a random step, which may be within a snapshot or a validation."""
        step = chance.randrange(low, high)
        self.wait_until(lambda: self.step() >= step)
        time.sleep(chance.uniform(0, 0.03))

    def kill_all(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.end(-signal.SIGKILL)

    def outcome(self):
        """The last and the best weights, and every figure but the times."""
        lines = [json.loads(line) for line in (self.run / "metrics.jsonl").read_text().splitlines()]
        found = [[line["step"], line.get("train", line.get("valid"))["loss"]] for line in lines]
        kept = json.loads((self.run / "result.json").read_text())["kept_step"]
        for folder in ("snapshots", f"best/{kept}"):
            model = runpy.run_path(str(self.folder / "net.py"))["Net"]()
            train.load(self.run / folder, model=model)
            ids = torch.arange(203)
            found += [model.rows.take(ids % 50), model.keyed.take(ids * 7), model.head.state_dict()]
        return found


@pytest.fixture
def project(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Project(tmp_path, stack)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A whole run on two workers with a terminal. Its outcome, and what the terminal got."""
    with contextlib.ExitStack() as stack:
        project = Project(tmp_path_factory.mktemp("unbroken"), stack)
        ours, theirs = pty.openpty()
        stack.callback(os.close, ours)
        shown = bytearray()

        def watch():
            with contextlib.suppress(OSError):  # which is how a terminal says that it is closed
                while data := os.read(ours, 4096):
                    shown.extend(data)

        project.start("--json", stderr=theirs)
        os.close(theirs)
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        project.end(0)
        watcher.join(PATIENCE)
        assert json.loads(project.stdout)["steps"] == STEPS
        return project.outcome(), shown.decode()


def test_one_worker_draws_the_bar_and_prints_the_lines(unbroken):
    _, shown = unbroken
    assert "━" in shown
    assert shown.count("step 7  validation: loss") == 1


@pytest.mark.parametrize("times", [1, pytest.param(2, marks=pytest.mark.big)])
def test_a_run_that_is_stopped_killed_and_restarted_ends_with_the_same_bits(
    project, unbroken, times
):
    chance = random.Random(0)
    stops = ((5, os.kill, signal.SIGTERM), (13, os.killpg, signal.SIGINT))
    for step, send, number in stops[-times:]:
        cue = project.folder / f"await a signal at {step}"
        cue.touch()
        project.start("--resume").wait_until(lambda cue=cue: not cue.exists())
        send(project.process.pid, number)
        told = project.end(128 + number)
        assert told.count(f"Stopped by {number.name} after step {step + 1},") == 1
        assert told.endswith("To go on: outsize train job.toml --workers=2 --resume\n")
        assert "\x1b" not in told

    (project.folder / "never finish").touch()
    if times > 1:
        project.start("--resume").wait_for_a_moment(chance, 16, 25)
        project.kill_all()
    dead = project.pid(0)
    project.start("--resume", "--max-restarts=2")
    for rank, low in ((0, 25), (1, 40))[:times]:
        project.wait_until(lambda dead=dead: project.pid(0) != dead)
        project.wait_for_a_moment(chance, low, low + 15)
        project.wait_until(lambda rank=rank: os.path.exists(f"/proc/{project.pid(rank)}"))  # noqa: PTH110
        dead = project.pid(0)
        os.kill(project.pid(rank), signal.SIGKILL)
    project.wait_until(lambda: project.pid(0) != dead)
    (project.folder / "never finish").unlink()
    assert f"({times} of 2)" in project.end(0)
    assert_close(project.outcome(), unbroken[0], rtol=0, atol=0)


WORKER = """
import os, sys, torch
from outsize.cli.main import main
os.chdir(folder)
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", f"file://{folder}/{store}", rank=rank, world_size=2)
sys.argv = ["outsize", "train", "job.toml", "--resume"]
main()
"""


@pytest.mark.big
@pytest.mark.parametrize("trial", range(20))
def test_a_run_killed_at_random_moments_and_resumed_has_the_same_bits(project, unbroken, trial):
    chance = random.Random(trial)
    (project.folder / "never finish").touch()
    for low in (1, STEPS // 2):
        workers = project.fork_workers(f"store{low}")
        project.wait_for_a_moment(chance, low, low + STEPS // 2 - 1)
        for worker in chance.sample(workers, 2):
            worker.kill()
        for worker in workers:
            worker.join(PATIENCE)
        assert -signal.SIGKILL in [worker.exitcode for worker in workers]
    (project.folder / "never finish").unlink()
    for worker in project.fork_workers("store"):
        worker.join(PATIENCE)
        assert worker.exitcode == 0
    assert_close(project.outcome(), unbroken[0], rtol=0, atol=0)


@pytest.mark.big
def test_a_lone_worker_is_restarted_after_its_death_but_not_after_a_mistake(project):
    ending = """
    if step == 6 and not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return 1 / (9 - step)
"""
    code = CODE.partition("\n    return 0.97")[0] + ending
    (project.folder / "net.py").write_text(code)
    told = project.start("--max-restarts=5", workers=1).end(1)
    assert (told.count("Restart"), told.count("after step 4.")) == (1, 1)
    assert f"net.py, line {len(code.splitlines())}: worker 0 failed with ZeroDivisionError" in told
    assert [run.name for run in project.run.parent.iterdir()] == ["1"]


def test_two_hosts_under_torchrun_give_the_bits_of_two_local_workers(hosts, project, unbroken):
    command = ["-m", "outsize", "train", project.folder / "job.toml"]
    (first, told), (second, silence) = hosts.torchrun(*command)
    assert (first, second) == (0, 0), told + silence
    assert "Its snapshots and metrics are in" in told
    assert "step" not in silence
    assert_close(project.outcome(), unbroken[0], rtol=0, atol=0)
